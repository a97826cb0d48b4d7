"""Plans a small transformer's training step, checks it against one device, and trains."""

import gpt2_model
import jax
import numpy as np
import optax

import jaxshard


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)  # used only where there is no accelerator
    jax.config.update("jax_default_matmul_precision", "highest")
    config = gpt2_model.Config(width=256, layers=2, heads=8, tokens=1000, context=64)
    params, optimizer = gpt2_model.random_weights(config), optax.adamw(1e-3, eps=1e-3)
    state = params, optimizer.init(params)
    batch = np.random.default_rng(0).integers(0, config.tokens, (16, 33), np.int32)

    step = jaxshard.parallelize(gpt2_model.training_step(optimizer, config.heads), donate_argnums=0)
    print(step.plan(state, batch))
    step.check(state, batch)
    print(f"\nThe results on {jax.device_count()} devices are those of one device.")
    for number in range(5):
        state, loss = step(state, batch)
        print(f"step {number}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
