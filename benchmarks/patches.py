"""Times each kind of patch, and text generation, against stock. docs/benchmarks.md has the method."""

from __future__ import annotations

import argparse
import json
import math
import sys
import time
from fnmatch import fnmatch
from pathlib import Path

import torch
from harness.testbed import temporary_testbed
from suite.patch_cases import CASES, Measurement, PatchRunner
from suite.report import duration

#: By case, then by side.
Results = dict[str, dict[str, Measurement]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Cases: {', '.join(c.key for c in CASES)}")
    add = parser.add_argument
    add("--only", nargs="+", default=["*"], metavar="CASE", help="cases to measure; * matches anything")
    add("--tiny", action="store_true", help="miniature models, to try the benchmark itself; needs no GPU")
    add("--deadline", type=float, default=math.inf, metavar="SECONDS", help="load no model after this time")
    add("--out", type=Path, default=Path("build/patches"), help="for results (default: %(default)s)")
    add("--scratch", type=Path, help="for the generated models, about 30 GB (default: the temporary folder)")
    args = parser.parse_args()
    for pattern in args.only:
        if not any(fnmatch(case.key, pattern) for case in CASES):
            parser.error(f"no case matches {pattern!r}; --help lists them")
    return args


def table(results: Results) -> str:
    lines = [
        "| Case | Stock | Ours | Speed-up | Patch's cost | First step: stock | ours | Error: stock | ours |",
        "|---" * 9 + "|",
    ]
    for key, sides in results.items():
        stock, ours = sides.get("stock", {}), sides.get("ours", {})
        plain = results.get(f"{key.rpartition(' ')[0]} none", {}).get("ours", {})
        cells = [
            key,
            *(
                side.get("error", "").partition("\n")[0] or duration(side.get("seconds"))
                for side in (stock, ours)
            ),
            f"{stock['seconds'] / ours['seconds']:.2f}x" if "seconds" in stock and "seconds" in ours else "",
            f"{ours['seconds'] / plain['seconds'] - 1:.1%}"
            if "seconds" in plain and "seconds" in ours
            else "",
            *(duration(side.get("first_step_seconds")) for side in (stock, ours)),
            *(f"{side['deviation']:.2%}" if "deviation" in side else "" for side in (stock, ours)),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def main() -> int:
    args, start = parse_arguments(), time.monotonic()
    if not (args.tiny or torch.cuda.is_available()):
        sys.exit("Found no CUDA device. Add --tiny to try the benchmark on the CPU.")
    cases = [case for case in CASES if any(fnmatch(case.key, pattern) for pattern in args.only)]
    results: Results = {}
    with temporary_testbed(args.scratch) as testbed:
        args.out.mkdir(parents=True, exist_ok=True)
        runner = PatchRunner(testbed, args.tiny)
        try:
            for case, side, measurement in runner.run(cases, start + args.deadline):
                outcome = measurement.get("error") or duration(measurement["seconds"])
                print(f"[{time.monotonic() - start:4.0f} s] {side} {case.key}: {outcome}", flush=True)
                results.setdefault(case.key, {})[side] = measurement
                (args.out / "results.json").write_text(json.dumps(results))
        finally:
            runner.stop()
            (args.out / "results.md").write_text(table(results))
            for side, server in runner.servers.items():
                (args.out / f"{side}.log").write_text(server.log(), encoding="utf-8")
    print(f"\n{table(results)}")
    return int(any("error" in measurement for sides in results.values() for measurement in sides.values()))


if __name__ == "__main__":
    sys.exit(main())
