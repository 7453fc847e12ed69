"""One model's share of its device: how many pages it keeps, and whom it takes them from."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from typing import TYPE_CHECKING

from .. import aimdo
from . import registry
from .budget import MIB, Activations, empty_cache, torch_memory
from .out_of_memory import explain

if TYPE_CHECKING:
    from .model import PagedModel

# Free memory wavers, and steps alternate between sizes and adapters. The pages stay still because they
# grow only into room that has lasted some steps, only by a clear margin, and not to the brim.
_LASTING_STEPS = 4
_WORTH_GROWING = 128 * MIB
_BRIM = 48 * MIB
_FIRST_RELIEF = 256 * MIB


class Share:
    def __init__(self, model: PagedModel) -> None:
        self._model = model
        self._activations = Activations(model.device)
        self._rooms: deque[int] = deque(maxlen=_LASTING_STEPS)
        self._relief = 0
        #: The model was just prioritized, so the next step may take whatever it outranks.
        self.fresh = True
        #: The application allocates some of the activations, unseen by torch's counters.
        self.has_foreign_activations = False

    def cap(self) -> int:
        pager, cap = self._model.pager, self._model.limits.cap_bytes
        page = pager.vbar.page_size
        return pager.page_bytes if cap is None else min(cap // page * page, pager.page_bytes)

    def most_resident(self) -> int:
        """Before the first step: the pages that it could have at best, going by the card as it is now."""
        model = self._model
        ours = sum(other.held_bytes for other in self._others())
        return max(0, aimdo.device_memory(model.device)[0] + ours - model.surroundings.headroom(model.device))

    def plan(self, shape: Hashable, estimate: int, unstaged_bytes: int) -> int:
        """Makes what room it may, and returns the bytes of pages for the coming step."""
        model, pager, cap = self._model, self._model.pager, self.cap()
        fresh, self.fresh = self.fresh, False
        resident, ring = pager.vbar.loaded_size(), pager.full_ring_bytes
        held = resident + pager.ring_bytes
        ideal = cap + (ring if pager.needs_ring(cap) else 0)
        goal = ideal + (_WORTH_GROWING if resident < cap else 0)

        need = self._activations.expected(shape, estimate)
        if fresh and self.has_foreign_activations:  # from the second step on, the free memory shows them
            need = max(need, estimate)
        # A captured graph has taken its memory, but may be captured again: the pages must not grow into it.
        for_a_graph, captured = model.replayer.reserve(need), bool(model.replayer.graphs)
        apart = model.surroundings.headroom(model.device) + unstaged_bytes + (0 if captured else for_a_graph)

        def available() -> int:
            wanted = None if captured else goal - held + apart
            return held - apart + self._activations.spare(shape, need, wanted)

        def pages_in(room: int) -> int:
            return cap if room >= ideal else max(0, min(cap, room - ring))

        room = available()
        if room < goal and (fresh or self._others() or room < held):
            self._take(goal - room, fresh)
            room = available()
        if room < min(ring, ideal):  # even a model of low priority gets to run
            registry.evict(self._others(), ring - room, f"room for {model.name}")
            room = available()

        if fresh:
            self._rooms.clear()
        self._rooms.append(room - (for_a_graph if captured else 0))
        lasting, target = min(self._rooms), min(pages_in(room), resident)
        if pages_in(lasting - _WORTH_GROWING) > resident:
            target = pages_in(lasting - _BRIM)
        if fresh:
            pager.take_turn()
        return target

    def begin_step(self) -> None:
        self._relief = _FIRST_RELIEF

    def start_measuring(self) -> None:
        self._activations.start()

    def end_step(self, shape: Hashable, completed: bool) -> None:
        model = self._model
        self.has_foreign_activations |= model.surroundings.allocates_activations()
        self._activations.finish(shape, completed and not model.replayer.graphs)

    def give(self, size: int, cause: str) -> int:
        """Frees pages for somebody else, down to the floor at most, and returns the bytes freed."""
        model, pager = self._model, self._model.pager
        if not model.stepping:
            return pager.vbar.free_memory(size, cause)
        # Some model patches load a VAE between two layers, while the pages are pinned.
        if model.replayer.capturing:
            return 0
        held, floor = model.held_bytes, min(model.limits.floor_bytes, pager.vbar.loaded_size())
        self._shrink(size, cause, floor)
        return max(0, held - model.held_bytes)

    def clear_a_little(self) -> None:
        """For a small allocation outside a step, on a card that other models have filled."""
        model = self._model
        registry.evict(self._others(), _FIRST_RELIEF, f"room for {model.name}", staging_too=True)
        model.surroundings.make_room(model.device, _FIRST_RELIEF)
        empty_cache(model.device)

    def can_relieve(self) -> bool:
        return not self._model.replayer.capturing and self._relief > 0

    def relieve(self) -> None:
        """In a step that ran out of memory: frees some, and twice as much the next time."""
        model = self._model
        size, self._relief = self._relief, 2 * self._relief
        model.replayer.reset()
        self._activations.measure()
        before = aimdo.device_memory(model.device)[0]
        self._take(size, fresh=True)
        size -= max(0, aimdo.device_memory(model.device)[0] - before)
        if size > 0 and model.pager.vbar.loaded_size():
            self._shrink(size, "out of memory", floor=0)
        elif size > 0 and not registry.evict(self._others(), size, "out of memory", staging_too=True):
            self._relief = 0  # one more attempt, with the emptied cache

    def explain(self) -> RuntimeError:
        """The error for a lack of memory that nothing could cure."""
        name, device = self._model.name, self._model.device
        models = registry.lowest_first(device)
        in_torch = sum(model.adapter_bytes + model.constant_bytes for model in models)
        floors = sum(min(m.limits.floor_bytes, m.pager.vbar.loaded_size()) for m in self._others())
        activations = max(0, torch_memory(device)[1] - in_torch)
        return explain(name, device, sum(model.held_bytes for model in models), floors, activations)

    def _shrink(self, size: int, cause: str, floor: int) -> None:
        pager = self._model.pager
        page, ring_to_come = pager.vbar.page_size, pager.full_ring_bytes - pager.ring_bytes
        pager.resize(max(floor + -floor % page, pager.vbar.loaded_size() - size - ring_to_come), cause)

    def _others(self) -> list[PagedModel]:
        return [other for other in registry.lowest_first(self._model.device) if other is not self._model]

    def _take(self, size: int, fresh: bool) -> None:
        model = self._model
        outranked = [other for other in self._others() if other.rank < model.rank]
        # Two models that take turns would otherwise stage again on every step.
        size -= registry.evict(outranked, size, f"room for {model.name}", staging_too=fresh)
        if size > 0 and model.limits.priority != "low":
            model.surroundings.make_room(model.device, size)
