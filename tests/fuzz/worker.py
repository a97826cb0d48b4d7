"""Runs programs in another process, so that a hang or an abort in XLA is a verdict like any other."""

import gc
import multiprocessing
import traceback
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

import jax
from fuzz.running import Verdict, verdict_of

_PROGRAMS_PER_PROCESS = 500  # compiled programs hold memory, and mappings, of which Linux allows only so many


class Worker:
    def __init__(self, seconds=90):
        self._seconds, self._pool = seconds, _new_pool()

    def verdict_of(self, program):
        try:
            return self._pool.submit(verdict_of, program).result(self._seconds)
        except TimeoutError:
            verdict = Verdict("hung", f"no result in {self._seconds} seconds")
        except BrokenExecutor:
            verdict = Verdict("aborted", "the process died")
        except Exception:
            return Verdict("invalid", traceback.format_exc())
        self._pool.kill_workers()
        self._pool = _new_pool()
        return verdict

    def close(self):
        self._pool.shutdown()


def _new_pool():
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _set_up, max_tasks_per_child=_PROGRAMS_PER_PROCESS)


def _set_up():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.set_threshold(100_000)  # tracing makes many objects, and few cycles
