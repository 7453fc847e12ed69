"""Sends one real server hundreds of random prompts, and checks that it repeats itself and stays flat."""

from __future__ import annotations

import argparse
import sys
from statistics import median

import checkout  # noqa: F401

from paged_quant.harness.endurance import LONG_SIDE, SIDES, Endurance
from paged_quant.harness.testbed import temporary_testbed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=500, help="random prompts (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with (
        temporary_testbed() as testbed,
        testbed.server("long_run", env={**testbed.small_pages, "PAGED_QUANT_TAKE_OVER": "1"}) as server,
    ):
        server.check_pack()
        endurance = Endurance(server, testbed.models, testbed.small_flux, args.seed, (*SIDES, LONG_SIDE))
        report = endurance.run(args.prompts)
        if report.problems:
            print(server.log()[-4000:])

    print(f"{report.prompts} prompts on {testbed.models.device}, {report.repeated} of them repeats")
    print(", ".join(f"{count} with {name}" for name, count in report.uses.items()))
    if waits := report.interrupt_seconds:
        print(
            f"{len(waits)} interrupts answered in {median(waits):.2f} s (median), {max(waits):.2f} s at most"
        )
    print(f"{report.polls} statistics requests answered")
    for name in report.readings[0]:
        print(f"{name}: {', '.join(f'{reading[name]:_}' for reading in report.readings)}")
    print(*report.problems or ["No problems."], sep="\n")
    return 1 if report.problems else 0


if __name__ == "__main__":
    sys.exit(main())
