"""Where weights wait while they are not on the device: in locked RAM, in the system's cache, or on disk.

`plan` hands RAM out along one list, the most useful bytes first. Within a model that list follows the VBAR's
addresses, any band of which is spread evenly over a step. So what is left for the disk is spread evenly too,
and a little more or less RAM moves only the layers at a band's edge.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

#: Whatever the caller names a run of bytes by.
Key = TypeVar("Key", bound=Hashable)

# The share of a step's bytes that it may read from the disk and still leave that mostly idle.
_STRAY = 1 / 16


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
    #: The same, if the streamed bytes of the models that work need it all.
    ram_for_streamed: int
    #: The part that may be locked. The system cannot take that back, so it is less.
    lockable: int
    #: The limit on pinned memory, which also covers weights that have no file.
    pins: int


class History(NamedTuple):
    """Two times on one clock. A turn is a stretch of steps, such as one sampler's."""

    loaded: int
    #: When the model's latest turn began, or 0 before the first.
    turn: int


@dataclass(frozen=True)
class Part(Generic[Key]):
    key: Key
    size: int
    in_file: bool
    need: Need
    #: How early a step uses it.
    position: int = 0


@dataclass(frozen=True)
class Model(Generic[Key]):
    #: By their addresses in the VBAR.
    parts: Sequence[Part[Key]]
    history: History
    #: Whether it has stepped in this turn. Two models that alternate steps both work.
    works: bool = False
    #: Whether it is expected whatever its history says.
    asks: bool = False
    locks_in_place: bool = True


@dataclass(frozen=True)
class Snapshot(Generic[Key]):
    models: Sequence[Model[Key]]
    room: Room
    #: The models that were loaded or began a turn after these times are expected next; see `expected`.
    turn_before: int = 0
    prompt_began: int = 0
    step_begins: bool = False
    #: The parts that are not in RAM, each with the bytes of it that linger in the cache. The system caches in
    #: pieces that straddle parts. Finding this out is slow, and it matters only if RAM `is_short`.
    absent: Mapping[Key, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan(Generic[Key]):
    is_short: bool
    tiers: dict[Key, Tier]
    #: The parts to bring to their tiers in the background, in this order.
    fetches: list[Part[Key]]
    #: The parts that may be dropped from the cache, in this order. Each stays until its RAM is needed, since
    #: a turn may end long before the next model has been read, and they would have been dropped for nothing.
    drops: list[Key]
    #: The RAM that is free before anything is fetched or dropped. It may be negative.
    spare: int
    #: The fetches that take from it.
    newcomers: frozenset[Key]


def expected(histories: Sequence[History], turn_before: int, prompt_began: int = 0) -> list[int]:
    """The indices of the models that will probably work next, in that order.

    `turn_before` is when the model that works now began its previous turn, or 0. Prompts repeat, so whoever
    followed it then will follow it again. In its first turn, those are the models that have worked since
    `prompt_began`, if that is known. A model that has been loaded since was loaded to be used.
    """
    since = turn_before or prompt_began
    new = [
        (each.loaded, i) for i, each in enumerate(histories) if not each.turn and each.loaded > turn_before
    ]
    followers = [(each.turn, i) for i, each in enumerate(histories) if 0 < since < each.turn]
    return [index for _, index in sorted(new) + sorted(followers)]


def streamed_bytes(snapshot: Snapshot[Key]) -> int:
    """What the models that work copy on every step."""
    parts = (part for model in snapshot.models if model.works for part in model.parts)
    return sum(part.size for part in parts if part.need is Need.STREAMED)


def is_short(snapshot: Snapshot[Key]) -> bool:
    """Whether RAM cannot hold all that the files hold."""
    return sum(part.size for model in snapshot.models for part in model.parts if part.in_file) > _ram(
        snapshot
    )


def plan(snapshot: Snapshot[Key]) -> Plan[Key]:
    absent, short = snapshot.absent, is_short(snapshot)
    ram = _ram(snapshot) - sum(absent.values())
    waits_for_disk = snapshot.step_begins and _needs_the_disk(snapshot)
    entries = sorted(
        _entries(snapshot), key=lambda each: _rank(each, each.part.key in absent, waits_for_disk)
    )
    tiers = _assign(entries, ram, snapshot.room.lockable, snapshot.room.pins)

    def is_fetched(entry: _Entry[Key]) -> bool:
        tier = tiers[entry.part.key]
        if entry.model.works:
            return tier is Tier.LOCKED  # A step's own reads fill the cache.
        is_worth_it = tier is Tier.LOCKED or (tier is Tier.CACHED and entry.part.need < Need.RESIDENT)
        return is_worth_it and entry.is_due and not waits_for_disk

    def fetch_order(entry: _Entry[Key]) -> tuple[int, ...]:
        part = entry.part
        # Where RAM is short, the next model's step reads whatever has not come by then. Going by address
        # leaves that spread over the step, so that the disk works beside the compute and not after it.
        position = 0 if short and not entry.model.works else part.position
        return part.need >= Need.RESIDENT, entry.place, -tiers[part.key], part.need, position

    present = [each for each in entries if each.part.in_file and each.part.key not in absent]
    coming = [each for each in entries if each.part.key in absent and tiers[each.part.key] > Tier.DISK]
    # A step's own reads give no notice, so their room is made at once.
    taken = sum(each.part.size for each in present) + sum(each.part.size for each in coming if each.is_copied)
    drops = [
        each.part.key
        for each in reversed(present)
        # Pages that are about to be filled may as well take whatever of them is cached.
        if tiers[each.part.key] is Tier.DISK
        and each.model.history.turn
        and not (each.model.works and each.part.need is Need.TO_FILL)
    ]
    fetches = [each.part for each in sorted(filter(is_fetched, entries), key=fetch_order)]
    newcomers = frozenset(each.part.key for each in coming if not each.is_copied)
    return Plan(short, tiers, fetches, drops, ram - taken, newcomers)


@dataclass(frozen=True)
class _Entry(Generic[Key]):
    part: Part[Key]
    model: Model[Key]
    #: 0 for a model that works, and counting on through the others.
    place: int
    #: Whether the model works, or is expected to.
    is_due: bool

    @property
    def is_copied(self) -> bool:
        """By the coming step."""
        return self.model.works and self.part.need < Need.RESIDENT


def _entries(snapshot: Snapshot[Key]) -> list[_Entry[Key]]:
    """After the models that work come those that are expected, and then the rest, the latest first."""
    idle = [model for model in snapshot.models if not model.works]
    due = expected([model.history for model in idle], snapshot.turn_before, snapshot.prompt_began)
    rest = sorted(
        (index for index in range(len(idle)) if index not in due),
        key=lambda index: (not idle[index].asks, -idle[index].history.turn),
    )
    queue = [(model, 0, True) for model in snapshot.models if model.works]
    queue += [(idle[i], place, i in due or idle[i].asks) for place, i in enumerate(due + rest, 1)]
    return [_Entry(part, model, place, is_due) for model, place, is_due in queue for part in model.parts]


def _rank(entry: _Entry[Key], is_absent: bool, waits_for_disk: bool) -> tuple[int, ...]:
    need, place = entry.part.need, entry.place
    if need is Need.STREAMED and entry.model.works:
        return 0, 0, need, False  # They go by address alone, which spreads what is left for the disk.
    if need < Need.RESIDENT and entry.is_due:
        # Bytes that are read only to fill a page must not push out any that are needed later.
        return 2 if is_absent and waits_for_disk else 0, place, need, is_absent
    if need < Need.RESIDENT:
        return 3, place, need, is_absent
    if need is Need.RESIDENT and entry.is_due and place and not is_absent:
        return 1, place  # The pages of a model that comes next are likely to be taken before it does.
    return 4, need, place, is_absent


def _assign(entries: Sequence[_Entry[Key]], ram: int, lockable: int, pins: int) -> dict[Key, Tier]:
    """The best tier that the entries before it leave for each."""
    tiers = {}
    for entry in entries:
        part = entry.part
        if part.in_file and part.size > ram:
            tiers[part.key] = Tier.DISK
            continue
        from_ram = part.size if part.in_file else 0
        ram -= from_ram
        # What is copied only once is worth locking in place, but not worth a pinned copy.
        is_worth_locking = part.need is Need.STREAMED or entry.model.locks_in_place
        if is_worth_locking and part.size <= pins and (not part.in_file or part.size <= lockable):
            pins, lockable = pins - part.size, lockable - from_ram
            tiers[part.key] = Tier.LOCKED
        else:
            tiers[part.key] = Tier.CACHED
    return tiers


def _ram(snapshot: Snapshot[Key]) -> int:
    room = snapshot.room
    return max(room.ram, min(room.ram_for_streamed, streamed_bytes(snapshot)))


def _needs_the_disk(snapshot: Snapshot[Key]) -> bool:
    """Whether more than a few stray parts of the coming step are absent from RAM."""
    parts = (part for model in snapshot.models if model.works for part in model.parts)
    copied = [part for part in parts if part.need < Need.RESIDENT]
    absent = sum(part.size for part in copied if part.key in snapshot.absent)
    return absent > sum(part.size for part in copied) * _STRAY
