"""Runs a model for a turn, and tells where its blocks wait afterwards."""

import os
import sys
import time
from collections import Counter

import pytest

from paged_quant.aimdo import Tier

BLOCKS = 12
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="asks Linux what it has cached")


def work(model, resident_pages, *others, steps=3, prompt=None):
    """A turn, with the background at rest after each step."""
    model.pager.ram.take_turn(prompt)
    for _ in range(steps):
        model.step(resident_pages * model.page, range(BLOCKS))
        for each in (model, *others):
            each.pager.ram.wait()
    model.pager.meter.collect(wait=True)
    return model.pager.meter.history[-1]


def tiers(model):
    count = Counter(model.pager.block_tiers())
    return count[Tier.LOCKED], count[Tier.CACHED], count[Tier.DISK]


def extents(model):
    return [block.parts[0][1] for block in model.pager.blocks]


def in_ram(model):
    return sum(extent.seems_in_ram() for extent in extents(model))


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def empty_the_cache(model):
    file = extents(model)[0].file
    os.fsync(file.fileno())
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached(model):
        pytest.skip("this file system keeps everything in RAM")


def cached(model):
    return sum(extent.is_cached(0, extent.size) for extent in extents(model))
