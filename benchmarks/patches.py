"""Times each kind of patch against stock. docs/benchmarks.md has the method."""

from __future__ import annotations

import argparse
import json
import math
import sys
import time
from fnmatch import fnmatch
from pathlib import Path

import checkout  # noqa: F401
import torch
from suite.pages import fill
from suite.patch_cases import CASES, PatchRunner
from suite.patch_report import Results, every_case, first_prompts, kinds
from suite.report import duration

from paged_quant.harness.launcher import PACK
from paged_quant.harness.testbed import temporary_testbed


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Cases: {', '.join(c.key for c in CASES)}")
    add = parser.add_argument
    add("--only", nargs="+", default=["*"], metavar="CASE", help="cases to measure; * matches anything")
    add("--tiny", action="store_true", help="miniature models, to try the benchmark itself; needs no GPU")
    add("--deadline", type=float, default=math.inf, metavar="SECONDS", help="load no model after this time")
    add("--out", type=Path, default=Path("build/patches"), help="for results (default: %(default)s)")
    add("--scratch", type=Path, help="for the generated models, about 30 GB (default: the temporary folder)")
    add("--report", action="store_true", help="measure nothing; redo the table in --out")
    add("--publish", action="store_true", help="also write the figures into the manual")
    args = parser.parse_args()
    for pattern in args.only:
        if not any(fnmatch(case.key, pattern) for case in CASES):
            parser.error(f"no case matches {pattern!r}; --help lists them")
    return args


def measure(args: argparse.Namespace, saved: Path) -> None:
    """Saves after every case, so that a run that is cut short keeps what it has."""
    start = time.monotonic()
    cases = [case for case in CASES if any(fnmatch(case.key, pattern) for pattern in args.only)]
    results: Results = {}
    with temporary_testbed(args.scratch) as testbed:
        args.out.mkdir(parents=True, exist_ok=True)
        saved.unlink(missing_ok=True)
        runner = PatchRunner(testbed, args.tiny)
        try:
            for case, side, measurement in runner.run(cases, start + args.deadline):
                outcome = measurement.get("error") or duration(measurement["seconds"])
                print(f"[{time.monotonic() - start:4.0f} s] {side} {case.key}: {outcome}", flush=True)
                results.setdefault(case.key, {})[side] = measurement
                saved.write_text(json.dumps({"cases": results, "tiny": args.tiny}))
        finally:
            runner.stop()
            for side, server in runner.servers.items():
                (args.out / f"{side}.log").write_text(server.log(), encoding="utf-8")


def main() -> int:
    args = parse_arguments()
    saved = args.out / "results.json"
    if not args.report:
        if not (args.tiny or torch.cuda.is_available()):
            sys.exit("Found no CUDA device. Add --tiny to try the benchmark on the CPU.")
        measure(args, saved)
    if not saved.exists():
        sys.exit(f"{args.out} has no results.")
    run = json.loads(saved.read_text())
    results, text = run["cases"], every_case(run["cases"])
    (args.out / "results.md").write_text(f"{text}\n")
    print(f"\n{text}")
    if args.publish:
        has_steps = all(case.key in results for case in CASES if not case.is_first_prompt)
        if run["tiny"] or not (has_steps or first_prompts(results)):
            sys.exit("Published nothing. That takes full-size models, and first prompts or all other cases.")
        if has_steps:
            fill(PACK, "patches", {"kinds": kinds(results)})
        if first_prompts(results):
            fill(PACK, "merges", {"first": first_prompts(results)})
    return int(any("error" in measurement for sides in results.values() for measurement in sides.values()))


if __name__ == "__main__":
    sys.exit(main())
