"""The RAM that weights wait in: who may lock it, and when.

One thread, the RAM thread (`thread.py`), locks and unlocks the weights of all models, and alone changes what
is known of them (`owner.py`). `policy/ram.py` tells it what to do. Other threads post to it, through a
`RamClient` (`client.py`), and finalizers post without waiting for an answer.

- It may lock at any time, since a step that finds an extent unlocked reads it from its source.
- It unlocks a pager's RAM only between that pager's steps, or while the step waits for its answer. Each step
  asks before its first copy. The thread first waits for the streams that the pager has used.
- Waiting for a stream would ruin a graph that is being recorded. So unless somebody waits for an answer, it
  unlocks only while no pager is in a step. Even then it leaves out a device on which a step is recording,
  but for the RAM of the pager that asks.
- It never reads a file. Helper threads do that (`fetcher.py`), and post what they have brought.

There is no order of locks to keep here: the RAM thread takes no mutex that a thread which waits for it can
hold. A worker that asks it is not kept waiting, and gets no answer.

Pinned RAM that holds no weights is not its business: the slots of `reader.py` and `write_back.py`, a step's
small inputs, and a `HostBuffer`, such as those that hold a decoder's frames for the length of a step.
"""

from ..backends.machine import container_ram, system_ram
from .budget import DEFAULT_LOCK_BUDGET, LockBudget
from .client import RamClient, relieve, unlock_all, wait
from .file_ahead import FileAhead
from .owner import Use

__all__ = [
    "DEFAULT_LOCK_BUDGET",
    "FileAhead",
    "LockBudget",
    "RamClient",
    "Use",
    "container_ram",
    "relieve",
    "system_ram",
    "unlock_all",
    "wait",
]
