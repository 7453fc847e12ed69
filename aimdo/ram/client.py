"""What other threads may post to the RAM thread."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence

from ..backends import Backend
from . import thread
from .budget import LockBudget
from .locks import Locks
from .owner import Member, RamOwner, Use

_owners: weakref.WeakValueDictionary[int, RamOwner] = weakref.WeakValueDictionary()


def _owner_of(budget: LockBudget) -> RamOwner:
    return _owners.get(id(budget)) or _owners.setdefault(id(budget), RamOwner(budget))


def unlock_all(budget: LockBudget) -> None:
    """Unlocks the RAM of each pager that is not in mid-step, until it is needed again."""
    thread.ask(_owner_of(budget).release, None)


def relieve(budget: LockBudget) -> None:
    """Unlocks what no longer fits, now if no pager is in a step, and otherwise at the next step."""
    thread.ask(_owner_of(budget).relieve)


def wait(budget: LockBudget) -> None:
    """Returns once all that was posted is done, and nothing is being fetched or locked. For tests."""
    at_rest = threading.Event()
    thread.ask(_owner_of(budget).notify_at_rest, at_rest)
    at_rest.wait()


class RamClient:
    """One pager's line to the RAM thread, for one thread at a time. Any may read the counts, or close it.

    `uses` describes the pager's extents. Where it is optional, None means that they are as before.
    """

    def __init__(
        self,
        backend: Backend,
        budget: LockBudget,
        uses: Sequence[Use],
        loaded_size: Callable[[], int] = lambda: 0,
        locks_in_place: bool = True,
        former: RamClient | None = None,
    ) -> None:
        """It takes over from a `former` client of the same device and budget, which is to be closed."""
        self._backend, self._budget, self._owner = backend, budget, _owner_of(budget)
        locks = Locks(backend, budget)
        self._member: Member = Member(locks, locks_in_place and backend.locks_files, loaded_size, uses)
        self._was_short = False
        thread.post(self._owner.admit, self._member, former._member if former else None)

    @property
    def stepping(self) -> bool:
        """From `begin_step` to `end_step`. This is the one record that a model is in a step."""
        return self._member.stepping

    @property
    def locked_bytes(self) -> int:
        return self._member.locks.locked_bytes

    @property
    def locked_in_files(self) -> int:
        """The bytes that are locked where they lie in the system's cache."""
        return self._member.locks.bytes_in_files

    @property
    def unlocks(self) -> int:
        """Counts the times that locked addresses have become invalid."""
        return self._member.locks.unlocks

    def take_turn(self, prompt: Hashable = None) -> None:
        """The coming steps are this pager's, and the others have finished theirs.

        Pagers that take their turns for the same `prompt` are expected to do so again.
        """
        thread.ask(self._owner.take_turn, self._member, prompt)

    def share(self, uses: Sequence[Use]) -> None:
        """Starts bringing the extents into RAM, as far as those of the pagers ahead of this one allow."""
        self._note_stream()
        thread.ask(self._owner.share, self._member, uses)

    def begin_step(self) -> None:
        """No copy may be queued until `settle` has returned, since an unlocking may be under way."""
        self._member.stepping = True

    def settle(self, uses: Sequence[Use] | None) -> None:
        """In a step, once its pages are decided. What is locked after this stays so until the next call."""
        self._note_stream()
        streamed = thread.ask(self._owner.begin_step, self._member, uses)
        if streamed is not None:
            self._budget.make_room(streamed)
            self._was_short = bool(thread.ask(self._owner.share, self._member, None, True))

    def end_step(self, uses: Sequence[Use] | None) -> None:
        self._note_stream()
        self._member.stepping = False
        if self._was_short:  # The pages are filled now, so their RAM and the disk can go to the next model.
            self._was_short = False
            thread.ask(self._owner.share, self._member, uses)
        elif uses is not None:
            thread.post(self._owner.note_uses, self._member, uses)

    @contextlib.contextmanager
    def keeping_locks(self) -> Iterator[None]:
        """For a copy between steps. Inside, none of this pager's RAM is unlocked."""
        self._member.copying = True
        try:
            thread.ask(lambda: None)  # An unlocking may be under way.
            yield
        finally:
            self._member.copying = False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """In a step. Inside, no other pager of this device is unlocked, so nobody waits for its streams."""
        self._member.recording = True
        try:
            thread.ask(lambda: None)
            yield
        finally:
            self._member.recording = False

    def unlock(self) -> None:
        """Between steps: gives the locked RAM back, until the next step."""
        thread.ask(self._owner.release, self._member)

    def retire(self) -> None:
        """As `unlock`. Also, nothing is read ahead for this pager until it works again."""
        thread.ask(self._owner.release, self._member, True)

    def wait(self) -> None:
        wait(self._budget)

    def close(self) -> None:
        """Only posts, so a finalizer may call it. The extents are kept alive until they are unlocked."""
        thread.post(self._owner.close, self._member)

    def _note_stream(self) -> None:
        """A graph queues its copies on the stream that it is replayed on."""
        self._member.streams |= {self._backend.current_stream()}
