"""Times stock and PagedQuant with little RAM, and without locked files. docs/benchmarks.md has the method."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import torch
from harness import PromptError, ServerGoneError
from harness.testbed import temporary_testbed
from suite.small_machines import STOCK, SmallMachines
from suite.workloads import FULL, TINY

CASES = ("windows", "disk", "experts")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=CASES, default=CASES, help="the cases to run (default: all)")
    add("--stock", nargs="*", choices=STOCK, default=list(STOCK), help="stock's sides (default: both)")
    add("--cgroup", type=Path, metavar="FOLDER", help="a memory control group in which to make another")
    add("--tiny", action="store_true", help="miniature models, to try the benchmark itself; needs no GPU")
    add("--out", type=Path, default=Path("build/small_machine"), help="for results (default: %(default)s)")
    add("--scratch", type=Path, help="for the generated models, up to 35 GB, on the disk to be measured")
    args = parser.parse_args()
    if not args.tiny and not torch.cuda.is_available():
        parser.error("found no CUDA device; add --tiny to try the benchmark on the CPU")
    if not args.tiny and not args.cgroup and set(args.only) != {"windows"}:
        parser.error("disk and experts limit the server's RAM: give --cgroup, such as /sys/fs/cgroup")

    args.out.mkdir(parents=True, exist_ok=True)
    failed = False
    with (
        temporary_testbed(args.scratch) as testbed,
        (args.out / "servers.log").open("w", encoding="utf-8") as log,
    ):
        machines = SmallMachines(testbed, TINY if args.tiny else FULL, args.cgroup, args.stock, log)
        for case in args.only:
            try:
                sides, figures = getattr(machines, case)()
            except (PromptError, ServerGoneError) as error:
                print(f"{case} failed: {error}")
                failed = True
                continue
            (args.out / f"{case}.json").write_text(json.dumps({"sides": sides, "figures": figures}))
            for title, value, target in figures:
                print(f"{case}: {title}: {value:.2f} (target: {target})", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
