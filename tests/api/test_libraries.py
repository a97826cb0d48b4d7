"""Training steps written with other libraries, split with no hints."""

import jax
import jax.numpy as jnp
import optax
import pytest
from support import FREE_LINKS, assert_same, integers, normal

import jaxshard

KEY = jax.random.key(0)
IMAGES, TOKENS, LABELS = normal(0, 16, 6, 6, 3), integers(1, 20, 16, 5), integers(2, 4, 16)


def cross_entropy(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()


def assert_trains(step, state, *rest, alone=jax.jit):
    """Two steps agree with one device's, on data that is really split, with a rule for every operation."""
    split = jaxshard.parallelize(step, hardware=FREE_LINKS, strict=True)
    assert any(any(leaf.dims) for leaf in split.plan(state, *rest).arguments)
    got, want = (run(run(state, *rest)[0], *rest) for run in (split, alone(step)))
    arrays = lambda tree: jax.tree.leaves([x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)])
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_same(arrays(got), arrays(want), tolerance=1e-3)


def test_flax_linen():
    nn = pytest.importorskip("flax.linen")
    from flax.training.train_state import TrainState

    class Classifier(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            h = nn.Embed(20, 8)(tokens)
            h += nn.MultiHeadAttention(2, use_bias=False)(nn.LayerNorm()(h))
            return nn.Dense(4)(nn.Dropout(0.2, deterministic=False)(h).mean(1))

    def step(state, tokens):
        rngs = {"dropout": jax.random.fold_in(KEY, state.step)}
        loss, grads = jax.value_and_grad(lambda p: cross_entropy(state.apply_fn(p, tokens, rngs=rngs)))(
            state.params
        )
        return state.apply_gradients(grads=grads), loss

    params = jax.jit(Classifier().init)(KEY, TOKENS)
    assert_trains(
        step, TrainState.create(apply_fn=Classifier().apply, params=params, tx=optax.sgd(0.1, 0.9)), TOKENS
    )


@pytest.mark.nnx
def test_flax_nnx():
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Linear(3, 4, rngs=rngs))
    graph, state = nnx.split(model)

    def step(state, images):
        model = nnx.merge(graph, state)
        loss, grads = nnx.value_and_grad(lambda model: cross_entropy(model(images).max((1, 2))))(model)
        nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model, nnx.Param), grads))
        return nnx.state(model), loss

    assert_trains(step, state, IMAGES)
    with pytest.raises(jaxshard.ShardingError, match=r"changes model.*mean.*in place"):
        jaxshard.parallelize(lambda model, images: model(images))(model, IMAGES)


@pytest.mark.nnx
def test_flax_nnx_with_its_optimizer():
    from flax import nnx

    def step(state, images):
        model, optimizer = state
        loss, grads = nnx.value_and_grad(lambda model: cross_entropy(model(images).max((1, 2))))(model)
        optimizer.update(model, grads)
        return (model, optimizer), loss

    model = nnx.Linear(3, 4, rngs=nnx.Rngs(0))
    assert_trains(step, (model, nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)), IMAGES)


def test_equinox():
    eqx = pytest.importorskip("equinox")

    def step(model, images):
        loss = lambda model: cross_entropy(jax.vmap(model)(images.reshape(16, -1)))
        value, grads = eqx.filter_value_and_grad(loss)(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, grads)), value

    assert_trains(step, eqx.nn.MLP(108, 4, 8, 1, jax.nn.gelu, key=KEY), IMAGES, alone=eqx.filter_jit)


def test_haiku():
    hk = pytest.importorskip("haiku")

    @hk.transform
    def network(tokens):
        core, h = hk.LSTM(8), hk.Embed(20, 8)(tokens)
        states, _ = hk.dynamic_unroll(core, h, core.initial_state(16), time_major=False)
        return hk.Linear(4)(hk.dropout(hk.next_rng_key(), 0.1, states[:, -1]))

    def step(params, tokens):
        loss, grads = jax.value_and_grad(lambda params: cross_entropy(network.apply(params, KEY, tokens)))(
            params
        )
        return jax.tree.map(jnp.subtract, params, grads), loss

    assert_trains(step, jax.jit(network.init)(KEY, TOKENS), TOKENS)


def test_keras(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    layers = (keras := pytest.importorskip("keras")).layers
    constant = lambda shape, dtype: normal(3, *shape) / 4
    convolution = layers.Conv2D(4, 3, use_bias=False, kernel_initializer=constant)
    stack = [convolution, layers.BatchNormalization(), layers.Dropout(0.2, seed=0), layers.MaxPooling2D(4)]
    model = keras.Sequential([keras.Input((6, 6, 3)), *stack, layers.Flatten()])

    def step(state, images):
        def loss(weights):
            logits, statistics = model.stateless_call(weights, state[1], images, training=True)
            return cross_entropy(logits), statistics

        (value, statistics), grads = jax.value_and_grad(loss, has_aux=True)(state[0])
        return (jax.tree.map(jnp.subtract, state[0], grads), statistics), value

    variables = model.trainable_variables, model.non_trainable_variables
    assert_trains(step, jax.tree.map(lambda variable: variable.value, variables), IMAGES)
    with pytest.raises(jaxshard.ShardingError, match=r"state\[0\]\[0\] is a Variable"):
        jaxshard.parallelize(step)(variables, IMAGES)


def test_numpyro():
    numpyro = pytest.importorskip("numpyro")
    distributions, infer = numpyro.distributions, numpyro.infer

    def regression(x, y):
        weights = numpyro.sample("weights", distributions.Normal(0, 1).expand([3]).to_event(1))
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", distributions.Bernoulli(logits=x @ weights), obs=y)

    svi = infer.SVI(regression, infer.autoguide.AutoNormal(regression), optax.sgd(0.01), infer.Trace_ELBO(8))
    data = IMAGES[:, 0, 0], LABELS % 2
    assert_trains(svi.update, svi.init(KEY, *data), *data)
