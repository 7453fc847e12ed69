"""Run by a server's Python before all else: joins a control group, and has psutil report it as the machine.

ComfyUI 0.33 sizes its pins and caches by psutil, which knows nothing of control groups.
"""

import os
from pathlib import Path

import psutil

group = Path(os.environ["BENCHMARK_GROUP"])
(group / "cgroup.procs").write_text(str(os.getpid()))
total = int(os.environ["BENCHMARK_RAM"])
whole_machine = psutil.virtual_memory


def virtual_memory():
    held = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    # The two versions of control groups name anonymous memory differently.
    used = sum(int(held.get(kind, 0)) for kind in ("anon", "rss", "shmem"))
    available = max(0, total - used)
    return whole_machine()._replace(total=total, available=available, used=used, percent=100 * used / total)


psutil.virtual_memory = virtual_memory
