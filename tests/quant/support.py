"""The decoded values of a file, and their comparison."""

import torch

from paged_quant import quant
from paged_quant.quant.packed import as_floats


def values(path):
    return {key: as_floats(entry) for key, entry in quant.open_checkpoint(path).entries.items()}


def same(found, expected):
    return found.keys() == expected.keys() and all(torch.equal(found[key], expected[key]) for key in found)
