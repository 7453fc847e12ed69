"""The host backend with streams that really queue, so that the order of work can be tested on any machine.

It stands for no GPU. It holds the pager to the rules of `Backend`, by running queued work as early or as
late as the events allow.
"""

import ctypes
import random
import threading
from collections import defaultdict, deque

from paged_quant.aimdo import DriverError
from paged_quant.aimdo.backends.host import HostBackend


class Work:
    def __init__(self, stream, action=None, touches=(), after=None):
        self.stream, self.action, self.touches, self.after = stream, action, touches, after
        self.done = False


def overlap(first, second):
    return first[0] < sum(second) and second[0] < sum(first)


class QueuedBackend(HostBackend):
    asynchronous = True

    def __init__(self):
        super().__init__()
        self._random = random.Random(0)
        self._queues = defaultdict(deque)
        self._recorded = {}
        self._pinned = {}
        self._hurried = None
        self._guard = threading.RLock()  # readers wait for events on their own threads

    def hold_up(self, stream):
        self._hurried = self.copy_stream if stream == self.current_stream() else self.current_stream()

    def _queue(self, work):
        with self._guard:
            self._queues[work.stream].append(work)
        if self._random.random() < 0.02:
            self._hurried = self._random.choice([self.current_stream(), self.copy_stream, None])
        if work.action and work.stream == self._hurried:
            self._finish(work)
        return work

    def _finish(self, work):
        with self._guard:
            while work and not work.done:
                first = self._queues[work.stream].popleft()
                self._finish(first.after)
                if first.action:
                    first.action()
                first.done = True

    def _assert_idle(self, address, size):
        with self._guard:
            queued = [span for queue in self._queues.values() for work in queue for span in work.touches]
        if any(overlap((address, size), span) for span in queued):
            self._queues.clear()  # running it later would crash the test run
            raise AssertionError("memory was given up under queued work")

    def unmap(self, address, size):
        self._assert_idle(address, size)
        super().unmap(address, size)

    def free(self, address):
        self._assert_idle(address, self._sizes[address])
        super().free(address)

    def allocate_host(self, size):
        address = HostBackend.allocate(self, size)
        self._pinned[address] = size
        return address

    def free_host(self, address):
        self._assert_idle(address, self._pinned.pop(address))
        super().free(address)

    def lock(self, address, size, read_only):
        if any(overlap((address, size), span) for span in list(self._pinned.items())):
            raise DriverError("lock", 1, "already locked")
        self._pinned[address] = size

    def unlock(self, address):
        self._assert_idle(address, self._pinned.pop(address))

    def fill(self, address, byte, size, stream):
        self._queue(Work(stream, lambda: ctypes.memset(address, byte, size), [(address, size)]))

    def copy_on_device(self, target, source, size, stream):
        spans = [(target, size), (source, size)]
        return self._queue(Work(stream, lambda: ctypes.memmove(target, source, size), spans))

    def copy_to_host(self, target, source, size, stream):
        self._finish(QueuedBackend.copy_on_device(self, target, source, size, stream))

    def copy_to_device(self, target, source, size, stream):
        if any(start <= source < start + length for start, length in list(self._pinned.items())):
            QueuedBackend.copy_on_device(self, target, source, size, stream)
        else:  # RAM that is not pinned is read before the call returns
            data = ctypes.string_at(source, size)
            self._queue(Work(stream, lambda: ctypes.memmove(target, data, size), [(target, size)]))

    def record(self, event, stream):
        super().record(event, stream)
        self._recorded[event] = self._queue(Work(stream))

    def wait(self, stream, event):
        self._queue(Work(stream, after=self._recorded.get(event)))

    def synchronize(self, event):
        self._finish(self._recorded.get(event))

    def is_done(self, event):
        return event not in self._recorded or self._recorded[event].done

    def fence(self, streams):
        for stream in streams:
            self._finish(self._queue(Work(stream)))
