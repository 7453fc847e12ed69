"""Shares RAM among all pagers: the one that works first, then those that are expected next."""

from __future__ import annotations

import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from .locking import Chores, Locker
from .policy.tiers import (
    Need,
    Room,
    Standing,
    Tier,
    Visit,
    Wish,
    assign,
    expected,
    urgency,
    urgency_in_shortage,
)
from .ram import LockBudget
from .sources import Extent
from .surplus import Surplus

log = logging.getLogger("paged_quant")

_WATCH_SECONDS = 0.5
# A shortage smaller than this is ignored, because free RAM wavers and each unlocking waits for the device.
_TOLERANCE = 512 << 20
# The share of a step's bytes that it may read from the disk and still leave that mostly idle.
_STRAY = 1 / 16


class Holding(NamedTuple):
    extent: Extent
    need: Need
    #: How early a step uses it.
    position: int


@dataclass(eq=False)
class RamTenant:
    """A pager, as the arbiter knows it."""

    locker: Locker
    #: Gives its extents by their addresses in the VBAR. It is weak, so that the arbiter keeps no pager alive.
    holdings: Callable[[], Callable[[], Sequence[Holding]] | None]
    visit: Visit
    stepping: bool = False
    #: Whether it has stepped since the latest turn began. Two models that alternate steps both work.
    working: bool = False


class _Claim(NamedTuple):
    tenant: RamTenant
    extent: Extent
    need: Need
    position: int


class RamArbiter:
    """Any thread may call. A pager that is in mid-step is changed by its own thread alone."""

    def __init__(self, budget: LockBudget) -> None:
        self._budget = budget
        self._guard = threading.RLock()
        self._tenants: weakref.WeakSet[RamTenant] = weakref.WeakSet()
        self._clock = itertools.count(1)
        #: When the working tenant began its previous turn. Those that followed it then are expected next.
        self._turn_before = 0
        #: The prompt of the latest turn, and when its first turn began.
        self._prompt: Hashable = None
        self._prompt_began = 0
        #: RAM is to be shared out again when a step begins, and when one ends.
        self._due = False
        self._due_after_step = False
        self._watching = False
        self._surplus = Surplus()

    def admit(self, locker: Locker, holdings: Callable[[], Sequence[Holding]]) -> RamTenant:
        """The caller must keep the result: the arbiter holds its tenants weakly."""
        with self._guard:
            tenant = RamTenant(locker, weakref.WeakMethod(holdings), Visit(next(self._clock), 0))
            self._tenants.add(tenant)
        return tenant

    def take_turn(self, tenant: RamTenant, prompt: Hashable = None) -> None:
        """The coming steps are this tenant's, and the others have finished theirs."""
        with self._guard:
            # One that goes on within a prompt, as after merging its patches, is followed by the same others.
            if prompt is None or prompt != self._prompt or not tenant.working:
                self._turn_before = tenant.visit.turn
            for other in self._tenants:
                other.working = other.stepping
            if prompt is None or prompt != self._prompt:
                self._prompt, self._prompt_began = prompt, next(self._clock)

    def keeping_locks(self) -> AbstractContextManager[object]:
        """Inside, no other thread unlocks RAM. One that does so later waits for the copies queued by then."""
        return self._guard

    def begin_step(self, tenant: RamTenant) -> None:
        with self._guard:
            tenant.stepping = True
            if not tenant.working:
                tenant.working = self._due = True
                tenant.visit = tenant.visit._replace(turn=next(self._clock))

    def settle(self, tenant: RamTenant, changed: bool) -> None:
        """Called in a step, once the tenant's pages are decided. `changed` says that its needs are new."""
        if changed or self._due:
            with self._guard:
                self._due = False
                self._due_after_step = self._share(tenant, filling=True)

    def end_step(self, tenant: RamTenant) -> None:
        with self._guard:
            tenant.stepping = False
            if self._due_after_step:
                self._due_after_step = False
                self._share(tenant, filling=False)

    def share(self, tenant: RamTenant) -> None:
        """Starts bringing a tenant's weights into RAM before it steps, as far as those ahead of it allow."""
        with self._guard:
            self._share(tenant, filling=False)

    def release(self, tenant: RamTenant | None = None) -> None:
        """Unlocks all the RAM of one tenant, or of each that is not in mid-step, until it is needed again."""
        with self._guard:
            for each in [tenant] if tenant else list(self._tenants):
                if not each.stepping:
                    each.working = False
                    each.locker.release()

    def stop_expecting(self, tenant: RamTenant) -> None:
        """Nothing is read ahead for the tenant, and it comes last, until it works again."""
        with self._guard:
            tenant.visit = Visit(0, 0)

    def relieve(self) -> None:
        """Gives RAM back if the machine or the application has run short since it was locked."""
        with self._guard:
            room, used = self._budget.measure(), self._budget.used
            if used <= min(room.pins, room.lockable + _TOLERANCE + self._locked_without_files()):
                return
            self._due = True
            # A step may be recording a graph, which a fence from here would ruin.
            if not any(tenant.stepping for tenant in self._tenants):
                self._share(None, filling=False)

    def _locked_without_files(self) -> int:
        return sum(tenant.locker.locked_without_files for tenant in self._tenants)

    def _share(self, asker: RamTenant | None, filling: bool) -> bool:
        """Gives every extent a tier, and returns whether any was left to the disk.

        With no asker it only unlocks, and starts no reading or locking. While the asker is `filling` its
        pages from the disk, a short machine reads nothing ahead.
        """
        standings = self._standings(asker)
        claims = _claims(standings)
        streamed = sum(
            each.extent.size for each in claims if each.tenant.working and each.need is Need.STREAMED
        )
        if filling:
            self._budget.make_room(streamed)
        # Tenants that are in mid-step keep what they have, so that much is not shared out.
        apart = sum(tenant.locker.charged for tenant in self._tenants if tenant not in standings)
        room = Room(*(size - apart for size in self._budget.measure()))
        room = room._replace(ram=min(room.ram, max(streamed, room.ram - self._budget.slack())))
        short = sum(claim.extent.size for claim in claims if claim.extent.file) > room.ram
        absent = {claim.extent for claim in claims if not claim.extent.seems_in_ram()} if short else set()
        filling = filling and _needs_the_disk(claims, absent)
        # The system caches in pieces that straddle extents, so the edges of absent ones may still take RAM.
        room = room._replace(ram=room.ram - sum(extent.cached_bytes() for extent in absent))

        def rank(claim: _Claim) -> tuple[int, ...]:
            standing = standings[claim.tenant]
            if short:
                return urgency_in_shortage(claim.need, standing, claim.extent in absent, filling)
            return urgency(claim.need, standing.place)

        claims.sort(key=rank)
        own: dict[RamTenant, list[_Claim]] = {tenant: [] for tenant in standings}
        for claim, tier in zip(claims, assign(map(_wish, claims), room), strict=True):
            claim.extent.tier = tier
            claim.extent.allow_guesses(not short)
            own[claim.tenant].append(claim)
        # Every tenant unlocks before any locks, so that the limit holds in between too.
        for tenant, its in own.items():
            tenant.locker.keep_only(claim.extent for claim in its if claim.extent.tier is Tier.LOCKED)
        self._plan_surplus(claims if short else [], absent, room.ram)
        for tenant, its in own.items() if asker else ():
            fetches = tenant.working or (standings[tenant].is_due and not filling)
            tenant.locker.start(
                _chores(tenant, its, self._surplus if short else None) if fetches else Chores()
            )
        self._watch()
        return short

    def _standings(self, asker: RamTenant | None) -> dict[RamTenant, Standing]:
        tenants = [each for each in self._tenants if each is asker or not each.stepping]
        tenants.sort(key=lambda each: each.visit.loaded)
        idle = [each for each in tenants if not each.working]
        visits = [each.visit for each in idle]
        awaited = [idle[index] for index in expected(visits, self._turn_before, self._prompt_began)]
        if asker in idle and asker not in awaited:
            awaited.append(asker)
        rest = sorted((each for each in idle if each not in awaited), key=lambda each: -each.visit.turn)
        standings = {each: Standing(0, True) for each in tenants if each.working}
        return standings | {
            each: Standing(place, each in awaited) for place, each in enumerate(awaited + rest, 1)
        }

    def _plan_surplus(self, claims: list[_Claim], absent: set[Extent], ram: int) -> None:
        """`claims` come with the most urgent first."""
        present = [claim for claim in claims if claim.extent.file and claim.extent not in absent]
        coming = [claim for claim in claims if claim.extent in absent and claim.extent.tier is not Tier.DISK]
        leavers = (
            (extent, tenant.locker.uncache)
            for tenant, extent, need, _ in reversed(present)
            # Pages that are about to be filled may as well take whatever of them is cached.
            if extent.tier is Tier.DISK
            and tenant.visit.turn
            and not (tenant.working and need is Need.TO_FILL)
        )
        # A step's own reads give no notice, so their room is made at once.
        at_once = {claim.extent for claim in coming if claim.tenant.working and claim.need < Need.RESIDENT}
        free = ram - sum(claim.extent.size for claim in present)
        newcomers = (claim.extent for claim in coming if claim.extent not in at_once)
        self._surplus.plan(leavers, newcomers, free - sum(extent.size for extent in at_once))

    def _watch(self) -> None:
        if not self._watching and self._budget.used:
            self._watching = True
            threading.Thread(target=self._keep_watch, name="paged-quant-ram", daemon=True).start()

    def _keep_watch(self) -> None:
        """Other nodes and programs take RAM without asking, and the system cannot reclaim what is locked."""
        while True:
            time.sleep(_WATCH_SECONDS)
            with self._guard:
                if not self._budget.used:
                    self._watching = False
                    return
                try:
                    self.relieve()
                except Exception as error:
                    # A broken driver would fail twice a second. The next sharing out starts a new watch.
                    log.warning("PagedQuant could not give back locked RAM: %s.", str(error))
                    self._watching = False
                    return


def _claims(tenants: Iterable[RamTenant]) -> list[_Claim]:
    return [
        _Claim(tenant, *holding)
        for tenant in tenants
        if (holdings := tenant.holdings()) is not None
        for holding in holdings()
    ]


def _needs_the_disk(claims: list[_Claim], absent: set[Extent]) -> bool:
    """Whether more than a few stray layers of the coming step are absent from RAM."""
    copied = [claim.extent for claim in claims if claim.tenant.working and claim.need < Need.RESIDENT]
    return sum(each.size for each in copied if each in absent) > sum(each.size for each in copied) * _STRAY


def _wish(claim: _Claim) -> Wish:
    """What is copied only once is worth locking in place, but not worth a pinned copy."""
    worth_locking = claim.need is Need.STREAMED or claim.tenant.locker.in_place
    return Wish(claim.extent.size, claim.extent.file is not None, worth_locking)


def _chores(tenant: RamTenant, claims: list[_Claim], surplus: Surplus | None) -> Chores:
    def at(tier: Tier, needs: Sequence[Need] = tuple(Need)) -> list[Extent]:
        return [claim.extent for claim in in_order if claim.extent.tier is tier and claim.need in needs]

    # On a short machine, the step itself reads whatever has not come by then. Going by address leaves that
    # spread over the step, so that the disk works beside the compute and not after it.
    by_address = surplus is not None and not tenant.working
    in_order = sorted(claims, key=lambda claim: (claim.need, 0 if by_address else claim.position))
    return Chores(
        lock=at(Tier.LOCKED),
        copy=frozenset(at(Tier.LOCKED, [Need.STREAMED])),
        # A step's own reads fill the cache.
        cache=() if tenant.working else at(Tier.CACHED, [Need.STREAMED, Need.TO_FILL]),
        surplus=surplus,
    )


_arbiters: weakref.WeakValueDictionary[int, RamArbiter] = weakref.WeakValueDictionary()


def arbiter_of_ram(budget: LockBudget) -> RamArbiter:
    """The pagers of one budget have one arbiter."""
    return _arbiters.get(id(budget)) or _arbiters.setdefault(id(budget), RamArbiter(budget))
