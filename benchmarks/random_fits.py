"""Fit random models to difficult data, and try every combination of model, term and method.

    python benchmarks/random_fits.py --cases 20000    # resumes if interrupted
    python benchmarks/random_fits.py --crossed
    python benchmarks/random_fits.py --crossed --models gamma "negbin(zero='inflated')"
    python benchmarks/random_fits.py --again          # the cases that failed, after a fix
    python benchmarks/random_fits.py --seeds 17 4711  # print these cases and their results

The cases and checks are those of ``tests/crossing``. A seed means another case once a model or a
term is added, so to keep a case, copy what ``--seeds`` prints to ``tests/crossing/regressions.py``.
The limit on CPU time needs a Unix.
"""

import argparse
import collections
import gc
import json
import re
import signal
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

from common import result_path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from crossing.cases import CELLS, LAPS, VARIANTS, crossed, drawn
from crossing.checks import check_invariance, examine
from crossing.methods import run_due_checks

CPU_SECONDS = 20  # a hundred times what a usual case takes


def out_of_time(*_):
    raise TimeoutError(f"over {CPU_SECONDS} CPU seconds")


def run(seed, cross):
    start = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS, CPU_SECONDS)
    if cross:
        outcome = examine(crossed(seed), check_invariance, run_due_checks)
    else:
        outcome = examine(drawn(seed), check_invariance, hard=True)
    signal.setitimer(signal.ITIMER_PROF, 0)
    record = asdict(outcome) | {"answered": len(outcome.answered)}
    return {"seed": seed, **record, "seconds": round(time.process_time() - start, 3)}


def summarise(records, kind):
    """Print each message with its seeds. Messages that differ only in numbers count as one."""
    seeds = collections.defaultdict(list)
    for record in records:
        for step, message in record[kind].items():
            plain = re.sub(r"-?\d[\d.,e+-]*", "#", " ".join(message.split()))
            seeds[f"{step}: {plain[:130]}"].append(record["seed"])
    for message, found in sorted(seeds.items(), key=lambda item: -len(item[1])):
        print(f"{len(found):5} {message} {found[:6]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, help="by default 20,000, or all that are crossed")
    parser.add_argument("--backwards", action="store_true", help="for a second process")
    parser.add_argument("--crossed", action="store_true", help="each model, term and covariance")
    parser.add_argument("--models", nargs="+", choices=VARIANTS, help="only the cases of these")
    parser.add_argument("--again", action="store_true", help="replay the cases that failed")
    parser.add_argument("--seeds", type=int, nargs="+", help="print these, and record nothing")
    parser.add_argument("--refusals", action="store_true", help="list them too")
    given = parser.parse_args()
    signal.signal(signal.SIGPROF, out_of_time)
    gc.freeze()
    case_of = crossed if given.crossed else drawn
    if given.seeds:
        for seed in given.seeds:
            print(case_of(seed), run(seed, given.crossed), sep="\n")
        return
    path = result_path("crossed_fits.jsonl" if given.crossed else "random_fits.jsonl")
    path.touch()

    def recorded():
        return {each["seed"]: each for each in map(json.loads, path.read_text().splitlines())}

    done, commit = recorded(), subprocess.getoutput("git describe --always --dirty")
    count = given.cases or (len(CELLS) * LAPS if given.crossed else 20_000)
    seeds = range(count)[:: -1 if given.backwards else 1]
    if given.again:
        seeds, done = [seed for seed, each in done.items() if each["faults"]], {}
    if given.models:
        seeds = [seed for seed in seeds if case_of(seed).variant in given.models]
    for seed in (seed for seed in seeds if seed not in done):
        with path.open("a") as file:
            print(json.dumps(run(seed, given.crossed) | {"commit": commit}), file=file)
        done = recorded() if seed % 200 == 0 and not given.again else done
    records = recorded().values()
    print(
        f"{len(records):,} cases, {sum(each['fits'] for each in records):,} fits,",
        f"{sum(each['converged'] is None for each in records):,} not fitted,",
        f"{sum(each['converged'] is False for each in records):,} warned of convergence,",
        f"{sum(bool(each['faults']) for each in records):,} with a fault,",
        f"{sum(each['seconds'] for each in records):,.0f} CPU seconds",
    )
    for kind in ("faults", "refusals")[: 1 + given.refusals]:
        summarise(records, kind)


if __name__ == "__main__":
    main()
