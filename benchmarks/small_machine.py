"""Times stock and PagedQuant with little RAM, and without locked files. docs/benchmarks.md has the method."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import checkout  # noqa: F401
import torch
from suite.cases import STOCK
from suite.pages import fill
from suite.small_machine_report import sections
from suite.small_machines import SmallMachines
from suite.workloads import FULL, TINY

from paged_quant.harness import PromptError, ServerGoneError
from paged_quant.harness.launcher import PACK
from paged_quant.harness.testbed import temporary_testbed

CASES = ("windows", "disk", "experts")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=CASES, default=CASES, help="the cases to run (default: all)")
    add("--stock", nargs="*", choices=STOCK, default=list(STOCK), help="stock's sides (default: both)")
    add("--cgroup", type=Path, metavar="FOLDER", help="a memory control group in which to make another")
    add("--tiny", action="store_true", help="miniature models, to try the benchmark itself; needs no GPU")
    add("--out", type=Path, default=Path("build/small_machine"), help="for results (default: %(default)s)")
    add("--scratch", type=Path, help="for the generated models, up to 35 GB, on the disk to be measured")
    add("--report", action="store_true", help="measure nothing; print the tables of the results in --out")
    add("--publish", action="store_true", help="also write the figures into the README and the manual")
    args = parser.parse_args()
    if not (args.tiny or args.report):
        if not torch.cuda.is_available():
            parser.error("found no CUDA device; add --tiny to try the benchmark on the CPU")
        if not args.cgroup and set(args.only) != {"windows"}:
            parser.error("disk and experts limit the server's RAM: give --cgroup, such as /sys/fs/cgroup")
    return args


def measure(args: argparse.Namespace, files: dict[str, Path]) -> None:
    """A case that fails leaves no file."""
    args.out.mkdir(parents=True, exist_ok=True)
    with (
        temporary_testbed(args.scratch) as testbed,
        (args.out / "servers.log").open("w", encoding="utf-8") as log,
    ):
        machines = SmallMachines(testbed, TINY if args.tiny else FULL, args.cgroup, args.stock, log)
        for case, file in files.items():
            file.unlink(missing_ok=True)
            try:
                file.write_text(json.dumps({"sides": getattr(machines, case)(), "tiny": args.tiny}))
            except (PromptError, ServerGoneError) as error:
                print(f"{case} failed: {error}")


def main() -> int:
    args = parse_arguments()
    files = {case: args.out / f"{case}.json" for case in args.only}
    if not args.report:
        measure(args, files)
    saved = {case: json.loads(file.read_text()) for case, file in files.items() if file.exists()}
    texts = sections({case: results["sides"] for case, results in saved.items()})
    print(f"\n{texts['times']}\n\n{texts['ratios']}")
    if args.publish:
        if len(saved) < len(CASES) or any(results["tiny"] for results in saved.values()):
            sys.exit("Published nothing. That takes all the cases, with full-size models.")
        fill(PACK, "small", texts)
    return int(len(saved) < len(files))


if __name__ == "__main__":
    sys.exit(main())
