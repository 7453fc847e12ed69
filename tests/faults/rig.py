"""A small checkpoint in several formats, loaded as an application would load it."""

import functools
import math

import torch
from safetensors.torch import save_file
from torch import nn

from paged_quant import aimdo, quant, runtime
from paged_quant.aimdo.arena import get_arena
from paged_quant.tests.aimdo.support import small_page

FORMATS = ("float8_e4m3fn", "int8_convrot", "float8_e5m2", "mxfp8")


class Interrupt(BaseException):
    """Like ComfyUI's interrupt and Ctrl-C, it passes every `except Exception`."""


@functools.cache
def random_layers(width, seed):
    values = torch.randn(len(FORMATS), width + 1, width, generator=torch.Generator().manual_seed(seed))
    return [
        (quant.quantize(rows[1:], format), rows[0].clone())
        for rows, format in zip(values / width**0.5, FORMATS, strict=True)
    ]


class Rig:
    """The layers fill about two pages, so a watermark of one keeps half of them and streams the rest."""

    def __init__(self, device, folder, ledger):
        self.device, self.ledger = device, ledger
        self.page = small_page(aimdo.get_backend(device))
        self.width = math.isqrt(self.page // 2)
        self.path = folder / "model.safetensors"
        self.surroundings = runtime.Surroundings()
        self.surroundings.lock_budget = aimdo.LockBudget(1 << 30)
        self.x = torch.randn(16, self.width, generator=torch.Generator().manual_seed(0)).to(device)
        self.expected = self.write(self.path, seed=1)
        self.checkpoint = quant.open_checkpoint(self.path)

    def write(self, path, seed):
        """Returns what the model must give, computed by torch alone."""
        tensors, y = {}, self.x
        for index, (weight, bias) in enumerate(random_layers(self.width, seed)):
            tensors |= {**weight.state_dict(f"{index}."), f"{index}.bias": bias}
            moved = weight.with_tensors({name: part.to(self.device) for name, part in weight.tensors.items()})
            y = nn.functional.linear(y, moved.dequantize(torch.float32), bias.to(self.device))
        save_file(tensors, path)
        return y

    def load(self, pages=1, **options):
        module = nn.Sequential(*(nn.Linear(self.width, self.width, device="meta") for _ in FORMATS))
        model = runtime.page_module(
            module,
            self.device,
            weights=self.checkpoint.entries,
            watermark_bytes=None if pages is None else pages * self.page,
            name=self.path.name,
            **{"matmul": "exact", "kernels": "torch", **options},
            page_size=self.page,
            surroundings=self.surroundings,
        )
        model.pager.ram.wait()  # so that every run makes the same calls
        return module, model

    def check(self, module):
        assert torch.equal(module(self.x), self.expected)

    def assert_nothing_is_pinned(self):
        assert not any(any(books.pins) for books in get_arena(self.device).ranges)

    def assert_clean(self):
        self.ledger.assert_empty()
        assert not get_arena(self.device).ranges
        assert self.surroundings.lock_budget.used == self.surroundings.lock_budget.copied == 0
