"""Shares one device among the models on it. It measures and acts, and `aimdo/policy/share.py` decides."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, Protocol, TypeVar

import torch

from .. import aimdo
from ..aimdo.policy import share
from .budget import MIB, Activations, Surroundings, empty_cache, torch_memory
from .limits import Limits
from .out_of_memory import explain
from .replay import Replayer
from .staging import Staging

_FIRST_RELIEF = 256 * MIB


class Account:
    """What the arbiter remembers of one model from step to step."""

    def __init__(self, device: torch.device) -> None:
        self.activations = Activations(device)
        self.rooms: deque[int] = deque(maxlen=share.LASTING_STEPS)
        #: The shape of the latest step, if its room was reckoned from an estimate of its activations.
        self._guessed: list[Hashable] = []
        #: What to free if the step runs out of memory. It is 0 once nothing is left.
        self.relief = 0
        #: The model was just prioritized, so the next step may take whatever it outranks.
        self.fresh = True
        #: The application allocates some of the activations, unseen by torch's counters.
        self.has_foreign_activations = False

    def begin_step(self) -> None:
        self.relief = _FIRST_RELIEF

    def note_room(self, shape: Hashable, room: int) -> None:
        """A room that came from an estimate stops counting once that step has been measured.

        Estimates are generous, and would keep the pages small for most of a first prompt.
        """
        if (
            self.rooms
            and any(map(self.activations.has_seen, self._guessed))
            and not self.has_foreign_activations
        ):
            self.rooms.pop()
        self.rooms.append(room)
        self._guessed = [] if self.activations.has_seen(shape) else [shape]


class ModelOnDevice(Protocol):
    """A model, as the arbiter knows it."""

    name: str
    pager: aimdo.Pager
    limits: Limits
    surroundings: Surroundings
    replayer: Replayer
    account: Account
    staging: Staging

    @property
    def stepping(self) -> bool: ...

    @property
    def held_bytes(self) -> int: ...

    def unstage(self) -> int: ...


Model = TypeVar("Model", bound=ModelOnDevice)


def cap_of(model: ModelOnDevice) -> int:
    """The most that its pages may hold."""
    pager, cap = model.pager, model.limits.cap_bytes
    page = pager.vbar.page_size
    return pager.page_bytes if cap is None else min(cap // page * page, pager.page_bytes)


class DeviceArbiter(Generic[Model]):
    """It keeps no model alive. Any thread may list the models; the rest is for the thread that steps."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._models: weakref.WeakValueDictionary[int, Model] = weakref.WeakValueDictionary()

    def admit(self, model: Model) -> None:
        self._models[id(model)] = model

    def dismiss(self, model: Model) -> None:
        self._models.pop(id(model), None)

    def lowest_first(self) -> list[Model]:
        models = (model for reference in self._models.valuerefs() if (model := reference()) is not None)
        return sorted(models, key=lambda model: model.pager.vbar.rank)

    def most_pages(self, model: Model) -> int:
        """A guess for a model that has not stepped: the most bytes of pages that the device could give it."""
        ours = sum(other.held_bytes for other in self._others(model))
        return max(0, self._free() + ours - model.surroundings.headroom(self.device))

    def plan(self, model: Model, shape: Hashable, estimate: int, unstaged_bytes: int) -> int:
        """Makes what room it may, and returns the bytes of pages for the model's coming step."""
        account, pager, cap = model.account, model.pager, cap_of(model)
        resident, others = pager.vbar.loaded_size(), self._others(model)
        appetite = share.Appetite(
            cap, pager.full_ring_bytes, pager.needs_ring(cap), resident, resident + pager.ring_bytes
        )
        fresh, account.fresh = account.fresh, False
        if fresh:
            account.rooms.clear()
            pager.ram.take_turn(model.surroundings.prompt())

        need = account.activations.expected(shape, estimate)
        # Torch cannot measure what the application allocates. From the second step on, free memory shows it.
        if fresh and account.has_foreign_activations:
            need = max(need, estimate)
        measure_room = self._gauge(model, appetite, shape, need, unstaged_bytes)

        room = measure_room()
        if lack := share.to_take(appetite, room, contested=fresh or bool(others)):
            self._take(model, lack, staging_too=fresh)
            room = measure_room()
        if room < appetite.least:  # even a model of low priority gets to run
            self.evict(others, appetite.ring - room, f"room for {model.name}")
            room = measure_room()

        # A captured graph has taken its memory, but may be captured again: the pages must not grow into it.
        account.note_room(shape, room - (model.replayer.reserve(need) if model.replayer.graphs else 0))
        return share.pages_to_keep(appetite, room, min(account.rooms))

    def evict(self, models: Sequence[Model], size: int, cause: str, staging_too: bool = False) -> int:
        """Takes pages from `models` in turn, never below a floor, and returns the bytes freed."""
        freed = 0
        for model in models:
            if freed < size:
                freed += _give(model, size - freed, cause)
            if freed < size and staging_too and not model.stepping:
                freed += model.unstage()
        return freed

    def clear_a_little(self, model: Model) -> None:
        """For a small allocation outside a step, on a device that other models have filled."""
        self.evict(self._others(model), _FIRST_RELIEF, f"room for {model.name}", staging_too=True)
        model.surroundings.make_room(self.device, _FIRST_RELIEF)
        empty_cache(self.device)

    def can_relieve(self, model: Model) -> bool:
        return not model.replayer.capturing and model.account.relief > 0

    def relieve(self, model: Model) -> None:
        """In a step that ran out of memory: frees some, and twice as much the next time.

        It comes from those that the model outranks, then from its own pages, then from anyone.
        """
        account = model.account
        size, account.relief = account.relief, 2 * account.relief
        model.replayer.reset()
        account.activations.measure()
        before = self._free()
        self._take(model, size, staging_too=True)
        size -= max(0, self._free() - before)
        if size > 0 and model.pager.vbar.loaded_size():
            _shrink(model.pager, size, "out of memory", floor=0)
        elif size > 0 and not self.evict(self._others(model), size, "out of memory", staging_too=True):
            account.relief = 0  # Nothing is left to free, so the next attempt is the last.

    def explain(self, model: Model) -> RuntimeError:
        """The error for a lack of memory that nothing could cure."""
        models = self.lowest_first()
        weights = sum(each.held_bytes for each in models)
        in_torch = sum(each.staging.nbytes for each in models)
        floors = sum(map(_floor, self._others(model)))
        return explain(
            model.name, self.device, weights, floors, max(0, torch_memory(self.device)[1] - in_torch)
        )

    def _gauge(
        self, model: Model, appetite: share.Appetite, shape: Hashable, need: int, unstaged_bytes: int
    ) -> Callable[[], int]:
        """A function that measures the model's room, beside activations of `need` bytes."""
        captured = bool(model.replayer.graphs)
        apart = model.surroundings.headroom(self.device) + unstaged_bytes
        if not captured:
            apart += model.replayer.reserve(need)
        wanted = None if captured else appetite.goal - appetite.held + apart
        return lambda: appetite.held - apart + model.account.activations.spare(shape, need, wanted)

    def _take(self, model: Model, size: int, staging_too: bool) -> None:
        """Frees `size` bytes from the models that this one outranks, and then from the application.

        Without `staging_too` they lose only pages, so two that alternate need not stage on every step.
        """
        rank = model.pager.vbar.rank
        outranked = [other for other in self._others(model) if other.pager.vbar.rank < rank]
        size -= self.evict(outranked, size, f"room for {model.name}", staging_too)
        if size > 0 and model.limits.priority != "low":
            model.surroundings.make_room(self.device, size)

    def _others(self, model: Model) -> list[Model]:
        return [other for other in self.lowest_first() if other is not model]

    def _free(self) -> int:
        return aimdo.device_memory(self.device)[0]


def _floor(model: ModelOnDevice) -> int:
    return min(model.limits.floor_bytes, model.pager.vbar.loaded_size())


def _give(model: ModelOnDevice, size: int, cause: str) -> int:
    if not model.stepping:
        return model.pager.vbar.free_memory(size, cause)
    # Some model patches load a VAE between two layers, while the pages are pinned.
    if model.replayer.capturing:
        return 0
    held = model.held_bytes
    _shrink(model.pager, size, cause, _floor(model))
    return max(0, held - model.held_bytes)


def _shrink(pager: aimdo.Pager, size: int, cause: str, floor: int) -> None:
    vbar, ring_to_come = pager.vbar, pager.full_ring_bytes - pager.ring_bytes
    pager.resize(
        share.pages_after_giving(vbar.loaded_size(), size, ring_to_come, floor, vbar.page_size), cause
    )
