"""The published GPT-2 under bare `@parallelize`: one device's logits, greedy text and fine-tuning losses."""

from collections.abc import Callable
from typing import Any

import gpt2_model
import jax
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import jaxshard

PROMPT = "The quickest way to split a program over eight devices is"
LESSON = (
    "A plan says where every array lies and what each device sends to the others. It is found by a search, "
    "and it can be read before anything runs. The program that follows it gives the numbers of one device, "
    "so a model can be written once, for one device, and then be run on as many as there are."
)


def greedy(forward: Callable[..., Any], params: Any, prompt: list[int], length: int) -> list[int]:
    """The window has a fixed length, so that one program serves every step."""
    tokens = np.zeros((1, length), np.int32)
    tokens[0, : len(prompt)] = prompt
    for position in range(len(prompt), length):
        tokens[0, position] = np.asarray(forward(params, tokens))[0, position - 1].argmax()
    return tokens[0].tolist()


def losses(step: Callable[..., Any], state: Any, batch: np.ndarray, steps: int = 3) -> list[float]:
    found = []
    for _ in range(steps):
        state, loss = step(state, batch)
        found.append(float(loss))
    return found


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_default_matmul_precision", "highest")
    tokenizer = Tokenizer.from_file(hf_hub_download(gpt2_model.REPOSITORY, "tokenizer.json")).compile()
    weights, prompt = gpt2_model.published_weights(), list(tokenizer.encode(PROMPT).ids)
    window = np.resize(np.int32(prompt), (1, 24))

    forward = jaxshard.parallelize(gpt2_model.logits)
    print(forward.plan(weights, window))
    forward.check(weights, window, tolerance=1e-4)
    sizes = forward.lower(weights, window).compile().memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    share = held / sum(leaf.nbytes for leaf in jax.tree.leaves(weights))
    print(f"\nThe logits are one device's. Each device holds {share:.0%} of the weights' size.")

    text = greedy(forward, forward.place(weights, window)[0], prompt, window.shape[1])
    np.testing.assert_equal(
        text, greedy(jax.jit(gpt2_model.logits), jax.device_put(weights), prompt, len(text))
    )
    print(f"The greedy text is one device's: {tokenizer.decode(text)!r}")

    optimizer = optax.adamw(3e-5)
    step, batch = (
        gpt2_model.training_step(optimizer),
        np.resize(np.int32(tokenizer.encode(LESSON).ids), (4, 17)),
    )
    split, alone = (
        losses(wrap(step, donate_argnums=0), (weights, optimizer.init(weights)), batch)
        for wrap in (jaxshard.parallelize, jax.jit)
    )
    np.testing.assert_allclose(split, alone, rtol=1e-3)
    print(f"The fine-tuning losses are one device's: {np.round(split, 4)} and {np.round(alone, 4)}")


if __name__ == "__main__":
    main()
