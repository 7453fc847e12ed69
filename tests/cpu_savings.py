"""Installed in the tests' servers that run with --cpu, to save time without changing any result."""

import gc

import torch

NODE_CLASS_MAPPINGS = {}


def _int_mm(a, b):
    """The same integers, since f64 holds every sum. Torch's own is a plain loop on most processors."""
    return (a.double() @ b.double()).int()


# Only the stock loader's int8 layers call it on a CPU.
torch._int_mm = _int_mm
# ComfyUI collects after each unload, and would scan all that it has imported every time.
gc.freeze()
