"""How many pages a model keeps in the coming step, given the room that the device has for it.

"Room" is the bytes that the model's pages and ring may take together, what they hold now included. It is
negative when the step's activations would not fit even without them.
"""

from __future__ import annotations

from typing import NamedTuple

from .placement import MIB

# Free memory wavers, and steps alternate between sizes and adapters. The pages stay still because they
# grow only into room that has lasted some steps, only by a clear margin, and not to the brim.
LASTING_STEPS = 4
_WORTH_GROWING = 128 * MIB
_BRIM = 48 * MIB


class Appetite(NamedTuple):
    """One model, in bytes."""

    #: The most pages that it may keep.
    cap: int
    #: The ring that it needs while it streams.
    ring: int
    #: Whether it streams even at the cap.
    streams_at_cap: bool
    #: Its pages now, and those together with its ring.
    resident: int
    held: int

    @property
    def ideal(self) -> int:
        """More room than this is of no use."""
        return self.cap + (self.ring if self.streams_at_cap else 0)

    @property
    def goal(self) -> int:
        """The room to ask others for. Pages that have yet to grow need the margin too."""
        return self.ideal + (_WORTH_GROWING if self.resident < self.cap else 0)

    @property
    def least(self) -> int:
        """The room without which it cannot run."""
        return min(self.ring, self.ideal)

    def pages_in(self, room: int) -> int:
        return self.cap if room >= self.ideal else max(0, min(self.cap, room - self.ring))


def to_take(appetite: Appetite, room: int, contested: bool) -> int:
    """What to ask of those that the model outranks.

    A model that has the device to itself asks only when it would otherwise have to shrink.
    """
    return max(0, appetite.goal - room) if contested or room < appetite.held else 0


def pages_to_keep(appetite: Appetite, room: int, lasting_room: int) -> int:
    """They shrink to `room` at once, and grow only into `lasting_room`, the least of the last few steps."""
    if appetite.pages_in(lasting_room - _WORTH_GROWING) > appetite.resident:
        return appetite.pages_in(lasting_room - _BRIM)
    # A model that is nearly all resident may fit by growing, since it then needs no ring.
    pages = appetite.pages_in(room)
    return pages if appetite.held > room else min(pages, appetite.resident)


def pages_after_giving(resident: int, size: int, ring_to_come: int, floor: int, page: int) -> int:
    """What stays when `size` bytes are freed in mid-step. A model that begins to stream pays for its ring."""
    return max(floor + -floor % page, resident - size - ring_to_come)
