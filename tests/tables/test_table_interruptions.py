"""Ctrl-C and other threads meet a table only between its changes."""

import concurrent.futures
import contextlib
import itertools
import os
import random
import signal
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from table_support import ALL, DIM, ROWS

import jaxshard
from jaxshard import ShardingError, Table

PACKAGE = os.path.dirname(jaxshard.__file__)


def add_one(state, ids):
    return state[0].at[ids].add(1.0), state[1] + 1


def ids_of(step):
    return (7 * step + np.arange(16)) % ROWS


def rows_after(steps):
    counts = np.bincount(np.concatenate([ALL[:0], *map(ids_of, range(steps))]), minlength=ROWS)
    return np.broadcast_to(counts[:, None], (ROWS, DIM))


def fresh_state(store):
    return Table.from_array(np.zeros((ROWS, DIM), np.float32), 24, store, host_cache=3000), jnp.int32(0)


@contextlib.contextmanager
def ctrl_c_at(count):
    """Sends SIGINT before the count-th line that runs in the package, and then lists that line's function."""
    lines, sent = itertools.count(), []

    def trace(frame, event, _):
        if event == "line" and next(lines) == count:
            sent.append(frame.f_code.co_name)
            signal.raise_signal(signal.SIGINT)
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    sys.settrace(trace)
    try:
        yield sent
    finally:
        sys.settrace(None)


def test_ctrl_c_at_every_line_of_a_step(tmp_path):
    step, state = jaxshard.parallelize(add_one, donate_argnums=0), fresh_state(tmp_path)
    for done in range(3):
        state = step(state, ids_of(done))
    consumed = []
    for count in itertools.count():
        with contextlib.suppress(KeyboardInterrupt), ctrl_c_at(count) as sent:
            state = step(state, ids_of(int(state[1])))
            if sent:  # the call handed over its results, so the next one must raise
                step(state, ids_of(0))
                pytest.fail("the interrupt was lost")
        done = state[0].statistics.steps
        np.testing.assert_array_equal(state[0].read(ALL), rows_after(done))
        if state[1].is_deleted():  # as under `jax.jit`, the results were dropped on their way to the caller
            consumed += sent
            jaxshard.save(tmp_path / "saved", state[0])
            state = (
                jaxshard.restore(tmp_path / "saved", state[0]),
                jax.device_put(np.int32(done), state[1].sharding),
            )
        assert state[1] == done and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if not sent:
            break
    assert count > 300 and len(consumed) <= 2


@pytest.mark.parametrize("operation", ["read", "flush", "save", "restore"])
def test_ctrl_c_in_other_operations(operation, tmp_path):
    step, state = jaxshard.parallelize(add_one, donate_argnums=0), fresh_state(tmp_path / "store")
    jaxshard.save(path := tmp_path / "saved", state)
    for count in itertools.count(step=11):
        with contextlib.suppress(KeyboardInterrupt):
            state = step(state, ids_of(int(state[1])))
        with contextlib.suppress(KeyboardInterrupt), ctrl_c_at(count) as sent:
            if operation == "restore":
                state = jaxshard.restore(path, state)
            elif operation == "save":
                jaxshard.save(path, state)
            else:
                state[0].read(ALL) if operation == "read" else state[0].flush()
        np.testing.assert_array_equal(state[0].read(ALL), rows_after(int(state[1])))
        if not sent:
            break
    table, done = jaxshard.restore(path, state)
    np.testing.assert_array_equal(table.read(ALL), rows_after(int(done)))


@pytest.mark.parametrize("kind", ["memory", "lmdb", "valkey"])
def test_ctrl_c_at_random_times(kind, store_of):
    """JAXSHARD_LONG=N presses it N times as often."""
    step, state = jaxshard.parallelize(add_one, donate_argnums=0), fresh_state(store_of(kind))
    state, rng = step(step(state, ids_of(0)), ids_of(1)), random.Random(0)
    for _ in range(15 * int(os.environ.get("JAXSHARD_LONG", 1))):
        timer = threading.Timer(0.01 * rng.random(), os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            for done in range(int(state[1]), 10**5):
                state = step(state, ids_of(done))
        np.testing.assert_array_equal(state[0].read(ALL), rows_after(int(state[1])))


def test_ctrl_c_does_not_wait_for_the_search(monkeypatch):
    step, state, searched = jaxshard.parallelize(add_one, donate_argnums=0), fresh_state(None), []

    def plan(*args):
        signal.raise_signal(signal.SIGINT)
        searched.append(args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("jaxshard.api.parallelized.Parallelized.plan", plan)
        step(state, ids_of(0))
    assert not searched
    np.testing.assert_array_equal(step(state, ids_of(0))[0].read(ALL), rows_after(1))


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(number, before)


def test_a_handler_that_flushes_just_before_the_launch_loses_no_update(tmp_path, monkeypatch):
    step, state = jaxshard.parallelize(add_one, donate_argnums=0), fresh_state(tmp_path)
    monkeypatch.setattr(state[0]._handle, "check_room", lambda *_: signal.raise_signal(signal.SIGTERM))
    with handling(signal.SIGTERM, state[0].flush):
        step(state, ids_of(0))[0].close()
    np.testing.assert_array_equal(Table(DIM, ROWS, 24, tmp_path).read(ALL), rows_after(1))


@pytest.mark.parametrize("order", [1, -1])
def test_ctrl_c_does_not_swallow_another_signal(order, monkeypatch):
    (table, _), handled = fresh_state(None), []
    send = lambda: list(map(signal.raise_signal, [signal.SIGINT, signal.SIGTERM][::order]))
    monkeypatch.setattr(table._handle, "flush", send)
    with handling(signal.SIGTERM, lambda: handled.append(True)), pytest.raises(KeyboardInterrupt):
        table.flush()
    assert handled == [True]


def test_a_step_runs_off_the_main_thread_and_under_a_notebooks_own_handler(monkeypatch):
    step, state, handled = jaxshard.parallelize(add_one, donate_argnums=0), fresh_state(None), []
    with handling(signal.SIGINT, lambda: handled.append(True)):
        own = signal.getsignal(signal.SIGINT)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            state = pool.submit(step, state, ids_of(0)).result()
        monkeypatch.setattr(state[0]._handle, "check_room", lambda *_: signal.raise_signal(signal.SIGINT))
        state = step(state, ids_of(1))
        assert handled == [True] and signal.getsignal(signal.SIGINT) is own
    np.testing.assert_array_equal(state[0].read(ALL), rows_after(2))


@pytest.mark.parametrize("kind", ["memory", "lmdb", "valkey"])
def test_other_threads_read_flush_and_save_whole_steps(kind, store_of, tmp_path):
    step, state = jaxshard.parallelize(add_one, donate_argnums=0), fresh_state(store_of(kind))
    first, is_over = state[0], threading.Event()

    def assert_whole(table):
        rows = table.read(ALL)
        np.testing.assert_array_equal(rows, rows_after(int(rows[:, 0].sum()) // 16))

    def save():
        jaxshard.save(tmp_path / "saved", first)
        assert_whole(jaxshard.restore(tmp_path / "saved", Table(DIM, ROWS, 24)))

    def repeat(use):
        while not is_over.wait(0.001):
            use()

    with concurrent.futures.ThreadPoolExecutor() as pool:
        users = [pool.submit(repeat, use) for use in (first.flush, lambda: assert_whole(first), save)]
        try:
            for done in range(60):
                state = step(state, ids_of(done))
                time.sleep(0.001)
        finally:
            is_over.set()
    for user in users:
        user.result()
    np.testing.assert_array_equal(state[0].read(ALL), rows_after(60))


def test_a_state_that_a_step_has_consumed_is_not_saved_with_newer_rows(tmp_path):
    step, (table, _) = jaxshard.parallelize(add_one, donate_argnums=0), fresh_state(None)
    step((table, 0), ids_of(0))
    with pytest.raises(ShardingError, match="donated"):
        jaxshard.save(tmp_path, (table, 0))
