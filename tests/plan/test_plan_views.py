import dataclasses
import re
import runpy
from html.parser import HTMLParser

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.extend import core
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import FREE_LINKS, mesh_of

import jaxshard
from jaxshard.plan.places import shortener
from jaxshard.plan.records import Leaf
from jaxshard.plan.views import figures
from jaxshard.plan.views.folding import argument_of, path_of
from jaxshard.plan.views.reading import Reading

SLOW_LINKS = jaxshard.Hardware(1e12, 1e11, 1e9, 0.0, overlaps=False)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def plan_of(fn, *args, **options):
    return jaxshard.parallelize(fn, **{"mesh": mesh_of(8), "hardware": FREE_LINKS, **options}).plan(*args)


def advice(fn, *args, **options):
    return " ".join(Reading(plan_of(fn, *args, **{"hardware": SLOW_LINKS, **options})).advice)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def deep_plan(depth):
    optimizer = optax.adam(0.1)

    def loss(layers, x):
        for layer in layers:
            x = jnp.tanh(x @ layer["up"] + layer["bias"]) @ layer["down"]
        return x.mean()

    def train(state, x):
        updates, moments = optimizer.update(jax.grad(loss)(state[0], x), state[1])
        return optax.apply_updates(state[0], updates), moments

    layers = [{"up": floats(64, 256), "bias": floats(256), "down": floats(256, 64)}] * depth
    state = layers, jax.eval_shape(optimizer.init, layers)
    return plan_of(train, state, floats(512, 64), donate_argnums=0, in_shardings=(None, P("x")))


def assert_fits_a_screen(plan):
    lines = str(plan).splitlines()
    assert len(lines) <= 40 and max(map(len, lines + plan.text(full=True).splitlines())) <= 100


def test_text_gives_layouts_and_each_collective_with_its_line():
    product = lambda x, w: x @ w
    plan = plan_of(
        product, floats(32, 64), floats(64, 32), in_shardings=(P(None, "x"), P("x")), out_shardings=P()
    )
    text, line = " ".join(str(plan).split()), product.__code__.co_firstlineno
    assert "x f32[32, 64@x] 1.0 KiB pinned" in text
    assert re.search(rf"x [\d.]+ KiB x1 test_plan_views.py:{line} sums f32\[32, 32\]\+x into", text)
    assert re.fullmatch(r"<Plan for <lambda> on 8 devices \(x=8\): .* 7.0 KiB received in .*>", repr(plan))


def test_many_layers_read_like_few():
    few, many = deep_plan(6), deep_plan(24)
    assert len(many.text(full=True).splitlines()) == len(few.text(full=True).splitlines())
    assert len(Page(many._repr_html_()).all("tr")) == len(Page(few._repr_html_()).all("tr"))
    assert "state[0][0..23]['up']" in str(many) and "like state[" in str(many)
    assert_fits_a_screen(many)
    reading = Reading(many)
    assert sum(row.bytes for row in reading.arguments) == sum(leaf.bytes for leaf in many.arguments)
    assert sum(row.bytes * row.count for row in reading.collectives) == many.wire_bytes > 0
    assert any(re.match(r"2\d x ", held.layout) for held in many.held_at_peak)


def test_what_does_not_fit_a_screen_is_in_the_full_text():
    names = [f"{'a_long_name_' * 4}{a}{b}" for a in "abcdefg" for b in "abcdefg"]
    arrays = {name: floats(64, size + 1) for size, name in enumerate(names)}
    sums = lambda arrays, tiny: {name: x.sum(0) + tiny for name, x in arrays.items()}
    plan = plan_of(sums, arrays, floats(), in_shardings=(P("x"), None), out_shardings=P())
    assert_fits_a_screen(plan)
    assert "plan.text(full=True)" in str(plan) and "tiny" in str(plan)
    assert "f32[64@x, 49]" in str(plan) and "f32[64@x, 1]" not in str(plan)
    for view in (plan.text(full=True), Page(plan._repr_html_()).text):
        assert all(leaf.layout in view for leaf in plan.arguments)


@pytest.mark.parametrize(
    ("numbers", "folded"),
    [([3], "3"), (range(12), "0..11"), (range(0, 12, 2), "0,2..10"), ([0, 1, 2, 7, 9, 10], "0..2,7,9..10")],
)
def test_a_folded_path_names_its_layers(numbers, folded):
    assert path_of(f"p['layer_{n}'].w1" for n in numbers) == f"p['layer_{folded}'].w1"
    assert argument_of(f"p['layer_{folded}'].w1") == "p"


def test_paths_are_as_short_as_tells_them_apart():
    places = ["/home/me/a/model.py:1", "/home/me/b/model.py:2", "C:\\my code\\train.py:3: add is dense", ""]
    assert list(map(shortener(places), places)) == [
        "a/model.py:1",
        "b/model.py:2",
        "train.py:3: add is dense",
        "",
    ]


def test_source_is_listed_as_it_was_and_stays_text(tmp_path, monkeypatch):
    odd = "</td><script>alert(1)</script>&amp;\x1b[2J\"'"
    lines = ['TOKEN = "private"', "def f(tree):", f"    return [x.sum() for x in tree.values()]  # {odd}"]
    (tmp_path / "<b>.py").write_text("\n".join(lines))
    fn = runpy.run_path(str(tmp_path / "<b>.py"))["f"]
    fn.__name__ = odd
    monkeypatch.chdir(tmp_path)
    plan = plan_of(fn, {odd: floats(64)}, mesh=AbstractMesh((8,), (odd,)), in_shardings=P(odd))
    (tmp_path / "<b>.py").write_text("changed")
    plan.save_html("plan.html")
    plan.save("plan.json")
    page = Page((tmp_path / "plan.html").read_text())
    assert plan.collectives[0].source == "<b>.py:3"
    assert lines[1] in page.text and lines[2] in page.text and page.text.count(odd) > 4
    assert not page.all("script") and len(page.all("b")) == 3
    assert not any({"src", "href"} & set(attributes) for _, attributes in page.tags)
    assert "\x1b" not in str(plan) + repr(plan)
    for stored in ("plan.html", "plan.json"):
        assert not re.search(f"private|{tmp_path}|url\\(|@import", (tmp_path / stored).read_text())


def test_the_lines_add_up_to_the_plan():
    plan = deep_plan(2)
    assert sum(line.seconds for line in plan.lines) == pytest.approx(plan.seconds)
    assert sum(line.wire_bytes for line in plan.lines) == plan.wire_bytes
    assert max(plan.memory) == plan.peak_bytes
    assert "% of the 1.0 GiB limit" in dataclasses.replace(plan, memory_limit=2**30)._repr_html_()


@pytest.mark.parametrize("spec", [P("x"), P(None, "y"), P("y", "x"), P(("y", "x")), P(None, ("x", "y"))])
def test_a_picture_colours_devices_by_the_blocks_that_they_hold(spec):
    mesh = mesh_of(4, 2)
    leaf = plan_of(jnp.sin, floats(64, 64), mesh=mesh, in_shardings=spec).arguments[0]
    picture = Page(figures.placement(leaf, dict(mesh.shape)))
    corners = {box["fill"]: (float(box["y"]) / 28, float(box["x"]) / 64) for box in picture.all("rect")}
    held = NamedSharding(mesh, spec).devices_indices_map((64, 64))
    for device, dot in zip(mesh.devices.flat, picture.all("circle"), strict=True):
        assert corners[dot["fill"]] == tuple((part.start or 0) / 64 for part in held[device])


def test_a_pod_is_drawn_small():
    leaf = Leaf("x", (4096, 4096), (("a",), ("b",)), "", 0, "")
    assert len(Page(figures.placement(leaf, figures.drawn_axes({"a": 512, "b": 8}))).all("circle")) == 16


@pytest.mark.parametrize("overlaps", [True, False])
def test_an_exchange_is_laid_out_in_time(overlaps):
    def experts(up, tokens):
        def layer(_, tokens):
            by_expert = lax.with_sharding_constraint(
                lax.with_sharding_constraint(tokens, P("x")), P(None, "x")
            )
            return lax.with_sharding_constraint(jnp.einsum("ged,edh->geh", by_expert, up), P("x"))

        return lax.fori_loop(0, 2, layer, tokens)

    hardware = jaxshard.Hardware(1e9, 1e11, 1e8, 0.0, overlaps=overlaps)
    plan = plan_of(
        experts,
        floats(8, 32, 32),
        floats(64, 8, 32),
        in_shardings=P("x"),
        exchange_groups=4,
        hardware=hardware,
    )
    (exchange,) = plan.exchanges
    spans = {(span.activity, span.step): (span.start, span.start + span.seconds) for span in exchange.spans}
    assert exchange.count == 2 and len(spans) == 12
    for block in range(1, 5):
        times = np.round([spans[activity, block] for activity in ("send", "compute", "return")], 12).ravel()
        assert list(times) == sorted(times)
    assert (spans["compute", 1][0] == spans["send", 2][0]) == overlaps
    on_links = sum(span.seconds for span in exchange.spans if span.activity != "compute")
    assert 2 * on_links == pytest.approx(plan.wire_bytes / 1e8)
    assert "return 4" in Page(plan._repr_html_()).text


def test_plans_with_nothing_in_them_can_be_read():
    for plan in (
        plan_of(lambda: None),
        plan_of(lambda x: x, floats(0)),
        plan_of(jnp.sin, floats(8), mesh=mesh_of(1)),
    ):
        assert "nothing is sent" in str(plan) and "nothing is sent" in plan._repr_html_()


def test_advice_on_donation():
    update, state = lambda state: jax.tree.map(jnp.sin, state), {"a": floats(1024, 8), "b": floats(1024, 8)}
    assert re.fullmatch(r"Donate state .* its 8.0 KiB on each device\.", advice(update, state))
    assert advice(update, state, donate_argnums=0) == ""
    assert "x is donated but not reused" in advice(lambda x: x.sum(1), floats(1024, 8), donate_argnums=0)


def test_advice_on_pins_that_cost():
    x, total = floats(1024, 1024), lambda x: jnp.sin(x).sum(1)
    assert advice(total, x, in_shardings=P("x"), out_shardings=P("x")) == ""
    assert "The pin on result moves 3.5 MiB" in advice(
        lambda y: y[:, :, None], x, in_shardings=P("x"), out_shardings=P()
    )
    sort = lambda x: jnp.sort(x, 0).sum(0)
    assert "The pin on x moves 448.0 KiB" in advice(sort, x, in_shardings=P("x"))
    arrived = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh_of(8), P("x")))
    assert "The layout in which x arrived moves 448.0 KiB" in advice(sort, arrived)
    inside = lambda x: sort(lax.with_sharding_constraint(x, P("x")))
    assert f"The pin at test_plan_views.py:{inside.__code__.co_firstlineno} moves" in advice(inside, x)


def test_advice_on_a_fallback():
    mystery = core.Primitive("mystery")
    mystery.def_abstract_eval(lambda x: x)
    assert re.search(
        r"mystery at test_plan_views.py:\d+ has no rule", advice(lambda x: mystery.bind(x), floats(64))
    )


def test_advice_on_work_that_is_too_small():
    assert "Nothing is split" in advice(jnp.sum, floats(8), hardware="cpu")
    assert "Starting collectives takes" in advice(jnp.sum, floats(8), hardware="cpu", in_shardings=P("x"))
