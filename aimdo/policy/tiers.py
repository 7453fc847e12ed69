"""Where weights wait while they are not on the device: in locked RAM, in the system's cache, or on disk.

RAM is handed out along one list, the most useful bytes first. Within a model that list follows the VBAR's
addresses, any band of which is spread evenly over a step. So what is left for the disk is spread evenly too,
and a little more or less RAM moves only the layers at a band's edge.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple


class Tier(IntEnum):
    #: Read past the system's cache, so that it cannot push out what is meant to stay there.
    DISK = 0
    #: In RAM that the system may take back. It reaches the device through a few pinned slots.
    CACHED = 1
    LOCKED = 2


class Need(IntEnum):
    """How often a model's next steps will copy some bytes, from the most often down."""

    STREAMED = 0
    TO_FILL = 1
    RESIDENT = 2
    UNUSED = 3


class Room(NamedTuple):
    """Bytes for the weights of all models together, what they hold now included."""

    #: For what files hold, whether cached or locked.
    ram: int
    #: The part of it that may be locked. The system cannot take that back, so it leaves a wider margin.
    lockable: int
    #: The limit on pinned memory, which also covers weights that have no file.
    pins: int


class Wish(NamedTuple):
    size: int
    in_file: bool
    worth_locking: bool


class Standing(NamedTuple):
    #: 0 for a model that works, and counting on through the others.
    place: int
    #: Whether it works, or is expected to.
    is_due: bool


class Visit(NamedTuple):
    """A model's history on one clock. A turn is a stretch of steps, such as one sampler's."""

    loaded: int
    #: When its latest turn began, or 0 before the first.
    turn: int


def assign(wishes: Iterable[Wish], room: Room) -> list[Tier]:
    """The best tier that the wishes before it leave for each."""
    ram, lockable, pins = room
    tiers = []
    for size, in_file, worth_locking in wishes:
        from_ram = size if in_file else 0
        if in_file and size > ram:
            tiers.append(Tier.DISK)
            continue
        ram -= from_ram
        if worth_locking and size <= pins and (not in_file or size <= lockable):
            pins, lockable = pins - size, lockable - from_ram
            tiers.append(Tier.LOCKED)
        else:
            tiers.append(Tier.CACHED)
    return tiers


def urgency(need: Need, place: int) -> tuple[int, int, int]:
    """Sorts the bytes of several models. `place` is 0 for one that works, and counts on through the others.

    A model that works needs no RAM for its resident pages, so the next model's bytes come before those.
    """
    return (0, place, need) if need < Need.RESIDENT else (1, need, place)


def urgency_in_shortage(need: Need, standing: Standing, absent: bool, filling: bool) -> tuple[int, ...]:
    """The same where RAM cannot hold all, so that it matters which bytes are `absent` from it now.

    While a model is `filling` its pages, bytes that it reads only once push out none that are needed later.
    """
    place, is_due = standing
    if need is Need.STREAMED and not place:
        rank, absent = 0, False  # They go by address alone, which spreads what is left for the disk.
    elif need < Need.RESIDENT and is_due:
        rank = 2 if absent and filling else 0
    elif need is Need.RESIDENT and is_due and place and not absent:
        rank = 1  # The pages of a model that comes next are likely to be taken before it does.
    else:
        rank = 3
    return rank, *urgency(need, place), absent


def expected(visits: Sequence[Visit], since: int, prompt_began: int = 0) -> list[int]:
    """The indices of the models that will probably work next, in that order.

    `since` is when the model that works now began its turn before this one, or 0. Prompts repeat, so whoever
    followed it then will follow it again. In its first turn, those are the models that have worked since
    `prompt_began`, if that is known. A model that has been loaded since was loaded to be used.
    """
    new = [(visit.loaded, i) for i, visit in enumerate(visits) if not visit.turn and visit.loaded > since]
    followers = [
        (visit.turn, i) for i, visit in enumerate(visits) if 0 < (since or prompt_began) < visit.turn
    ]
    return [index for _, index in sorted(new) + sorted(followers)]
