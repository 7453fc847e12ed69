"""What the RAM thread knows of the pagers of one budget, and does to them. No other thread runs this code."""

from __future__ import annotations

import functools
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..errors import AimdoError
from ..policy import ram as policy
from ..policy.ram import History, Need, Room, Tier
from ..sources import Extent
from . import thread
from .budget import MARGIN, LockBudget
from .fetcher import Fetcher, Job, Orders
from .locks import TINY, Locks, Span

log = logging.getLogger("paged_quant")


class Use(NamedTuple):
    """What a pager's next steps will do with an extent."""

    extent: Extent
    need: Need
    #: How early a step uses it.
    position: int = 0
    #: Where it ends in the VBAR. A `RESIDENT` extent whose page is taken later has to be filled again.
    end: int = 0
    #: While no step has to copy it, it keeps the lock that it has, if it may, but gets no new one.
    only_if_locked: bool = False


@dataclass(eq=False)
class Member:
    """A pager, as the RAM thread knows it. The pager's own thread sets only the first four fields."""

    stepping: bool = field(default=False, init=False)
    #: Between steps, it is queuing a copy from its locked RAM.
    copying: bool = field(default=False, init=False)
    #: Its step is recording a graph, of which the device's stream for copies is a part.
    recording: bool = field(default=False, init=False)
    #: The streams, beside the one for copies, that may have work queued on its locked RAM.
    streams: frozenset[int] = field(default=frozenset(), init=False)

    locks: Locks
    locks_in_place: bool
    #: The bytes of its pages now.
    loaded_size: Callable[[], int]
    #: By their addresses in the VBAR.
    uses: Sequence[Use]
    history: History = field(default=History(0, 0))
    #: Whether it has stepped since the latest turn began. It ranks the pagers, and guards nothing.
    works: bool = False
    is_closed: bool = False
    #: The jobs that are wanted and not yet done. Helpers hold this dict, so it is never replaced.
    pending: dict[Extent, Job] = field(default_factory=dict)
    #: The extents that were read ahead whole, and have not been moved since.
    read_ahead: set[Extent] = field(default_factory=set)
    #: What the budget counts for it: the bytes that are locked, or about to be.
    charged: int = 0

    @property
    def is_busy(self) -> bool:
        return (self.stepping or self.copying) and not self.is_closed

    def note(self, job: Job) -> list[Job]:
        """Makes it the extent's pending job, and returns it, unless it needs a copy that it is not worth."""
        if job.copies and not job.may_copy:
            self.pending.pop(job.extent, None)
            return []
        self.pending[job.extent] = job
        return [job]

    def give_up(self, is_chosen: Callable[[Job], bool]) -> None:
        for job in list(filter(is_chosen, self.pending.values())):
            del self.pending[job.extent]


class RamOwner:
    def __init__(self, budget: LockBudget) -> None:
        self._budget = budget
        self._members: list[Member] = []
        self._fetcher = Fetcher(budget, self._tell_waiters)
        #: What the helpers have brought, and is yet to be locked.
        self._brought: deque[tuple[Member, Job, Span]] = deque()
        self._waiters: list[threading.Event] = []
        self._clock = itertools.count(1)
        self._prompt: Hashable = None
        self._prompt_began = self._turn_before = 0
        #: Whether the next step has to plan, even if its own pager has not changed.
        self._is_stale = False
        self._is_watching = False

    def admit(self, member: Member, former: Member | None) -> None:
        member.history = History(next(self._clock), 0)
        self._members.append(member)
        if former is not None:  # At once, since no plan may see two members with the same extents.
            self._hand_over(former, member)

    def _hand_over(self, former: Member, heir: Member) -> None:
        """The heir gets the locks of a member that is about to close, and its place among the turns."""
        heir.history, heir.works = former.history, former.works
        former.locks, heir.locks, former.uses = heir.locks, former.locks, ()
        former.pending.clear()
        heir.streams, heir.locks_in_place = heir.streams | former.streams, former.locks_in_place
        self._charge(former)
        self._charge(heir)

    def take_turn(self, member: Member, prompt: Hashable) -> None:
        is_new = prompt is None or prompt != self._prompt
        # One that goes on within a prompt, as after merging its patches, is followed by the same others.
        if is_new or not member.works:
            self._turn_before = member.history.turn
        for each in self._members:
            each.works = each.stepping
        if is_new:
            self._prompt, self._prompt_began = prompt, next(self._clock)

    def note_uses(self, member: Member, uses: Sequence[Use] | None) -> None:
        if uses is not None and not member.is_closed:
            member.uses = uses

    def begin_step(self, member: Member, uses: Sequence[Use] | None) -> int | None:
        """If a plan is due, returns the streamed bytes that it should find pins for."""
        self.note_uses(member, uses)
        if not member.works:
            member.works = self._is_stale = True
            member.history = member.history._replace(turn=next(self._clock))
        if uses is None and not self._is_stale:
            return None
        return policy.streamed_bytes(self._snapshot(self._movable(member), member))

    def share(self, asker: Member, uses: Sequence[Use] | None, step_begins: bool = False) -> bool:
        """Plans, unlocks, and starts fetching. The asker waits meanwhile. Returns whether RAM is short."""
        self.note_uses(asker, uses)
        members = self._movable(asker)
        plan = self._apply(members, replace(self._snapshot(members, asker), step_begins=step_begins))
        self._order(members, plan)
        self._is_stale &= not step_begins
        return plan.is_short

    def release(self, member: Member | None, retires: bool = False) -> None:
        """Unlocks all the RAM of one member, or of each, but not in mid-step."""
        if member and retires:
            member.history = History(0, 0)
        for each in [member] if member else self._members:
            if self._may_unlock(each):
                each.works = False
                each.read_ahead.clear()
                self._keep_only(each, {})

    def close(self, member: Member) -> None:
        """If some pager is in a step, the unlocking is left to the next step or to the watch."""
        member.is_closed, member.uses, member.read_ahead = True, (), set()
        member.pending.clear()
        known = {use.extent for each in self._members for use in each.uses}
        self._fetcher.keep_only(known.__contains__)
        self._is_stale |= self._is_anyone_busy()
        self._watch()
        self._dismiss_closed()

    def relieve(self) -> None:
        """Gives RAM back if the machine or the application has run short since it was locked."""
        self._dismiss_closed()
        room = self._budget.measure()
        # These would be in RAM anyway, so unlocking them frees none.
        held = (extent for each in self._members for extent in each.locks.held)
        fileless = sum(extent.size for extent in held if not extent.costs_ram)
        if self._budget.used > min(room.pins, room.lockable + MARGIN + fileless):
            self._is_stale = True
            if not self._is_anyone_busy():
                self._apply(self._members, self._snapshot(self._members, None))

    def notify_at_rest(self, waiter: threading.Event) -> None:
        self._dismiss_closed()
        self._waiters.append(waiter)
        self._tell_waiters()

    def _is_anyone_busy(self) -> bool:
        return any(member.is_busy for member in self._members)

    def _may_unlock(self, member: Member) -> bool:
        """With several GPUs, one thread may ask while another records a graph."""
        on_its_device = (each for each in self._members if each.locks.backend is member.locks.backend)
        return not member.is_busy and not any(each.recording for each in on_its_device)

    def _movable(self, asker: Member) -> list[Member]:
        return [member for member in self._members if member is asker or self._may_unlock(member)]

    def _dismiss_closed(self) -> None:
        if not self._is_anyone_busy():
            for member in [each for each in self._members if each.is_closed]:
                self._keep_only(member, {})

    def _snapshot(self, members: Sequence[Member], asker: Member | None) -> policy.Snapshot[Extent]:
        models = [
            policy.Model(_parts(each), each.history, each.works, each is asker, each.locks_in_place)
            for each in members
        ]
        # The others are in mid-step and keep what they have, so that much is not shared out.
        apart = sum(each.charged for each in self._members if each not in members)
        room = Room(*(size - apart for size in self._budget.measure()))
        return policy.Snapshot(models, room, self._turn_before, self._prompt_began)

    def _apply(self, members: Sequence[Member], snapshot: policy.Snapshot[Extent]) -> policy.Plan[Extent]:
        """Gives every extent its tier, and unlocks what has lost its place."""
        if policy.is_short(snapshot):
            extents = (part.key for model in snapshot.models for part in model.parts)
            absent = {extent: extent.cached_bytes() for extent in extents if not extent.seems_in_ram()}
            snapshot = replace(snapshot, absent=absent)
        plan = policy.plan(snapshot)
        for extent, tier in plan.tiers.items():
            extent.tier = tier
            extent.allow_guesses(not plan.is_short)
        for member in members:
            self._keep_only(member, plan.tiers)
        return plan

    def _keep_only(self, member: Member, tiers: dict[Extent, Tier]) -> None:
        """Gives up the member's locks and fetches, but for those that agree with `tiers`."""
        member.give_up(lambda job: tiers.get(job.extent) is not job.tier)
        member.read_ahead = {each for each in member.read_ahead if each.was_cached and tiers.get(each)}
        lost = [
            each
            for each in member.locks.held
            if tiers.get(each) is not Tier.LOCKED or not each.locked_address
        ]
        try:
            member.locks.unlock(lost, member.streams)
        finally:
            self._charge(member)
        member.locks.forget({use.extent for use in member.uses} if tiers else ())
        if member.is_closed:
            self._members = [each for each in self._members if each is not member]

    def _order(self, members: Sequence[Member], plan: policy.Plan[Extent]) -> None:
        """Has the helpers start on the plan's fetches, in the place of those of the plan before."""
        member_of = {use.extent: member for member in members for use in member.uses}
        apart = {extent for each in self._members if each not in members for extent in each.pending}
        jobs = deque(job for job in self._fetcher.orders.jobs.copy() if job.extent in apart)
        brought = {job.extent for _, job, _ in self._brought if job.is_wanted()}
        wanted = {part.key for part in plan.fetches}
        for member in members:
            member.give_up(lambda job: job.extent not in wanted)
        for part in plan.fetches:
            extent, member, tier = part.key, member_of[part.key], plan.tiers[part.key]
            is_there = extent in (member.locks.held if tier is Tier.LOCKED else member.read_ahead)
            if not is_there and not (extent in brought and extent in member.pending):
                may_copy = part.need is Need.STREAMED or extent.size < TINY
                place = _place(member, extent) if tier is Tier.LOCKED else None
                on_done = functools.partial(self._on_done, member)
                jobs += member.note(Job(extent, tier, place, may_copy, member.pending, on_done))
        for member in members:
            self._charge(member)
        drops = deque((extent, member_of[extent].locks.views_of(extent)) for extent in plan.drops)
        self._fetcher.orders = Orders(plan.is_short, jobs, drops, plan.spare, plan.newcomers)
        self._fetcher.start()
        self._watch()

    def _on_done(self, member: Member, job: Job, span: Span | None, error: str | None) -> None:
        if span:
            self._budget.copied += job.extent.size * span.is_copy
            self._brought.append((member, job, span))
            if len(self._brought) == 1:
                thread.post(self._lock_next)
        elif job.is_wanted():
            if error is not None and job.tier is Tier.LOCKED:
                self._fall_back(member, job, error)
            else:
                # Only speed depends on the cache. If the disk is failing, the step that reads it will say so.
                del member.pending[job.extent]
                if error is None:
                    member.read_ahead.add(job.extent)

    def _lock_next(self) -> None:
        """Locks one extent and posts itself again, so that a step never waits for more than one."""
        member, job, span = self._brought.popleft()
        thread.post(self._lock_next if self._brought else self._tell_waiters)
        if job.is_wanted():
            try:
                member.locks.lock(job.extent, span)
            except AimdoError as error:
                self._fall_back(member, job, str(error))
            else:
                del member.pending[job.extent]
                member.read_ahead.discard(job.extent)
                if span.is_copy and self._fetcher.orders.is_short:
                    job.extent.uncache()
                return
        member.locks.discard(job.extent, span)

    def _fall_back(self, member: Member, failed: Job, error: str) -> None:
        """What cannot be locked is refunded, so that the application may pin it."""
        if failed.copies:
            log.warning("PagedQuant cannot pin more RAM (%s), so streaming will be slower.", error)
            member.give_up(lambda job: job.copies)
        else:
            refused = [failed]
            if failed.extent.file:
                _stop_locking_in_place(member, error)
                refused = [job for job in member.pending.values() if job.place and job.extent.file]
            for job in reversed(refused):
                self._fetcher.orders.jobs.extendleft(member.note(job._replace(place=None)))
            self._fetcher.start()
        self._charge(member)

    def _charge(self, member: Member) -> None:
        coming = sum(job.extent.size for job in member.pending.values() if job.tier is Tier.LOCKED)
        self._budget.charge(member.locks.locked_bytes + coming - member.charged)
        member.charged = member.locks.locked_bytes + coming

    def _tell_waiters(self) -> None:
        while self._waiters and not self._fetcher.threads and not self._brought:
            self._waiters.pop().set()

    def _watch(self) -> None:
        """Other nodes and programs take RAM without asking, and the system cannot reclaim what is locked."""
        if not self._is_watching and (self._budget.used or any(each.is_closed for each in self._members)):
            self._is_watching = True
            thread.post_later(self._look)

    def _look(self) -> None:
        # A broken driver would fail twice a second, so a failure ends the watch until the next plan.
        self._is_watching = False
        self.relieve()
        self._watch()


def _parts(member: Member) -> list[policy.Part[Extent]]:
    loaded, parts = member.loaded_size(), []
    for extent, need, position, end, only_if_locked in member.uses:
        need = Need.TO_FILL if need is Need.RESIDENT and end > loaded else need
        is_left_out = only_if_locked and need >= Need.RESIDENT and not extent.locked_address
        if not is_left_out and not extent.finish_writing:
            parts.append(policy.Part(extent, extent.size, extent.costs_ram, need, position))
    return parts


def _place(member: Member, extent: Extent) -> Span | None:
    try:
        return member.locks.place(extent) if member.locks_in_place or not extent.file else None
    except (OSError, ValueError) as error:
        _stop_locking_in_place(member, str(error))
        return None


def _stop_locking_in_place(member: Member, error: str) -> None:
    if member.locks_in_place:
        log.info("PagedQuant cannot lock the file's own pages (%s); it pins copies instead.", error)
        member.locks_in_place = False
