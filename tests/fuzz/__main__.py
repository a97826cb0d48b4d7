"""Runs the programs of a range of seeds, split and on one device. From tests/: `python -m fuzz 0 10000`."""

import argparse
import contextlib
import sys
from collections import Counter

from fuzz.drawing import draw
from fuzz.shrinking import shrink
from fuzz.worker import Worker


def main():
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, nargs="?", help="one past the last seed; without it, one seed runs")
    parser.add_argument("--shrink", action="store_true", help="also print a smaller form of each failure")
    parser.add_argument("--show", action="store_true", help="print the programs that pass too")
    parser.add_argument("--timeout", type=float, default=90, help="seconds after which a program has hung")
    options = parser.parse_args()
    seeds = range(options.start, options.start + 1 if options.stop is None else options.stop)
    kinds, split = Counter(same=0, refused=0, different=0), 0
    with contextlib.closing(Worker(options.timeout)) as worker:
        for program in map(draw, seeds):
            verdict = worker.verdict_of(program)
            kinds[verdict.kind] += 1
            split += verdict.is_split
            if options.show or verdict.kind != "same":
                report(program, verdict)
            if options.shrink and verdict.kind != "same":
                report_smallest(program, verdict.kind, worker)
    print(
        f"{len(seeds)} programs, {split} really split:", ", ".join(f"{n} {kind}" for kind, n in kinds.items())
    )
    return kinds["same"] < len(seeds)


def report(program, verdict):
    print(f"{verdict.kind.upper()} {program}\n{verdict.detail}\n", flush=True)


def report_smallest(program, kind, worker):
    smallest = shrink(program, lambda smaller: worker.verdict_of(smaller).kind == kind)
    print("Shrunk:", end=" ")
    report(smallest, worker.verdict_of(smallest))


if __name__ == "__main__":
    sys.exit(main())
