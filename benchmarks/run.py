"""Times the stock loader and ours through real ComfyUI servers. docs/benchmarks.md has the method."""

from __future__ import annotations

import argparse
import json
import math
import sys
import time
from fnmatch import fnmatch
from functools import reduce
from pathlib import Path
from typing import get_args

import checkout  # noqa: F401
import torch
from suite.arguments import add_kitchen, folder
from suite.cases import Case, Side, in_running_order
from suite.catalogue import FIGURES
from suite.figures import Results
from suite.pages import publish
from suite.paging_figures import PROFILED, QUICK
from suite.plot import plot_card_sizes
from suite.report import duration, faults, kernel_lists, markdown
from suite.runner import Runner
from suite.sides import Sides
from suite.split import PARTS, split
from suite.tasks import Measurement
from suite.workloads import FULL, TINY

from paged_quant.harness.launcher import PACK
from paged_quant.harness.testbed import Testbed, temporary_testbed

SIDES = [side for side in get_args(Side) if side != "profiled"]


def parse_arguments() -> argparse.Namespace:
    keys = ", ".join(figure.key for figure in FIGURES)
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Figures: {keys}")
    add = parser.add_argument
    add("--only", nargs="+", default=[], metavar="FIGURE", help="figures to measure; * matches anything")
    add("--quick", action="store_true", help="the main fp8 and int8 figures, with --no-fast and --repeats 1")
    add("--no-fast", action="store_true", help="leave out stock with --fast")
    add("--sides", nargs="+", choices=SIDES, default=SIDES, help="measure only these (default: all)")
    add("--gguf", type=folder, metavar="FOLDER", help="ComfyUI-GGUF (default: the one in custom_nodes)")
    add_kitchen(parser)
    add("--repeats", type=int, default=2, help="loads and whole prompts to time (default: 2)")
    add("--profile", action="store_true", help="add kernel and Python profiles of our steps")
    add("--tiny", action="store_true", help="miniature models, to try the benchmark itself; needs no GPU")
    add("--deadline", type=float, default=math.inf, metavar="SECONDS", help="start no case after this time")
    add("--out", type=Path, default=Path("build/benchmark"), help="for results (default: %(default)s)")
    add("--scratch", type=Path, help="for the generated models, up to 50 GB (default: the temporary folder)")
    add("--report", action="store_true", help="measure nothing; redo the tables and the plot in --out")
    add("--merge", nargs="+", type=Path, metavar="FILE", help="like --report, from these runs' results.json")
    add("--publish", action="store_true", help="also write the figures into the README and the manual")
    args = parser.parse_args()
    if args.quick:
        args.only, args.no_fast, args.repeats = [*args.only, *QUICK], True, 1
    for pattern in args.only:
        if not any(fnmatch(figure.key, pattern) for figure in FIGURES):
            parser.error(f"no figure matches {pattern!r}; choose from {keys}")
    if args.no_fast:
        args.sides = [side for side in args.sides if side != "fast"]
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    return args


def chosen_cases(args: argparse.Namespace) -> list[Case]:
    figures = [f for f in FIGURES if any(fnmatch(f.key, pattern) for pattern in args.only or ["*"])]
    cases = [case for f in figures for case in f.cases if case.side in args.sides]
    if args.profile:
        cases += [case for case in PROFILED if any(case.model == other.model for other in cases)]
    return in_running_order(cases)


def measure(args: argparse.Namespace, testbed: Testbed) -> None:
    """Saves after every case, so that a run that is cut short keeps what it has."""
    start = time.monotonic()
    gguf = args.gguf or testbed.comfy / "custom_nodes" / "ComfyUI-GGUF"
    runner = Runner(Sides(testbed, gguf, args.kitchen), TINY if args.tiny else FULL)
    runner.machine["models"] = "miniature" if args.tiny else "full-size"
    cases: dict[str, Measurement] = {}
    profiles = ""
    try:
        for case, measurement in runner.run(chosen_cases(args), args.repeats, start + args.deadline):
            print(f"[{time.monotonic() - start:4.0f} s] {case.key}: {outcome(measurement)}", flush=True)
            if "profile" in measurement:
                profiles += f"==== {case.key}\n{measurement['profile']}\n"
                (args.out / "profile.txt").write_text(profiles)
            else:
                cases[case.key] = measurement
            save(Results(runner.machine, cases, runner.skipped), args.out)
            save_logs(runner, args.out)
    finally:
        runner.stop()
        save(Results(runner.machine, cases, runner.skipped), args.out)
        save_logs(runner, args.out)


def outcome(measurement: Measurement) -> str:
    text = str(measurement.get("error") or duration(measurement.get("seconds")))
    if "trace" in measurement:
        parts = split(measurement["trace"])
        text += "".join(f", {part} {duration(parts[part])}" for part in PARTS)
    return text


def save(results: Results, out: Path) -> None:
    (out / "results.json").write_text(json.dumps(vars(results)))


def read(files: list[Path]) -> Results:
    try:
        return reduce(Results.merged, (Results(**json.loads(file.read_text())) for file in files))
    except (OSError, ValueError) as error:
        sys.exit(f"Could not read the results. {error}")


def save_logs(runner: Runner, out: Path) -> None:
    logs = (f"==== {side}\n{server.log()}" for side, server in runner.servers.items())
    (out / "servers.log").write_text("\n".join(logs), encoding="utf-8")


def main() -> int:
    args = parse_arguments()
    saved = args.out / "results.json"
    if not (args.report or args.merge):
        if not (args.tiny or torch.cuda.is_available()):
            sys.exit("Found no CUDA device. Add --tiny to try the benchmark on the CPU.")
        with temporary_testbed(args.scratch) as testbed:
            args.out.mkdir(parents=True, exist_ok=True)
            saved.unlink(missing_ok=True)
            measure(args, testbed)
    results = read(args.merge or [saved])
    if args.merge:
        args.out.mkdir(parents=True, exist_ok=True)
        save(results, args.out)
    (args.out / "kernels.txt").write_text(kernel_lists(results))
    tables = markdown(results)
    (args.out / "results.md").write_text(tables)
    print(f"\n{tables}")
    plot_card_sizes(results, args.out / "card_sizes.png")
    if args.publish:
        try:
            publish(results, PACK)
        except ValueError as error:
            sys.exit(f"Published nothing. {error}")
    if found := faults(results):
        sys.exit("\n".join(found))
    return 0


if __name__ == "__main__":
    sys.exit(main())
