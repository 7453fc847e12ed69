import subprocess
import sys
from pathlib import Path

import pytest
import torch

from paged_quant import aimdo
from paged_quant.aimdo.arena import get_arena
from paged_quant.tests.aimdo.support import EXHAUSTIVE, small_page

ROOT = Path(__file__).resolve().parents[2]


def test_an_allocation_evicts_from_the_lowest_rank_and_spares_pins_and_floors(backend, ledger, monkeypatch):
    page, arena = small_page(backend), get_arena(backend.device)
    old, new = (aimdo.ModelVBAR(4 * page, backend.device, page) for _ in range(2))
    for vbar in (old, new):
        vbar.fault(vbar.base_addr, 4 * page)
        vbar.unpin(vbar.base_addr + page, 3 * page)
    new.set_watermark_limit(2 * page)
    monkeypatch.setitem(vars(backend), "memory", lambda: (arena.headroom, 0))

    backend.free(arena.allocate(2 * page))
    assert (old.get_residency(), new.get_residency()) == ([3, 1, 0, 0], [3, 1, 1, 1])

    def refuse(call):
        if call == "allocate":
            raise aimdo.OutOfDeviceMemory(call, 2, "full")

    ledger.before = refuse
    with pytest.raises(aimdo.OutOfDeviceMemory):
        arena.allocate(1 << 50)
    assert new.loaded_size() == 4 * page, "a hopeless request costs no page"
    with pytest.raises(aimdo.OutOfDeviceMemory):
        arena.allocate(page)
    assert (old.get_residency(), new.get_residency()) == ([3, 0, 0, 0], [3, 1, 0, 0])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_there_is_no_allocator():
    with pytest.raises(aimdo.UnsupportedDevice, match="NVIDIA GPU"):
        aimdo.get_torch_allocator()


SCRIPT = """
import contextlib, sys, torch
from cuda.bindings import driver
from paged_quant import aimdo, runtime

GIB, pooled, alone = 1 << 30, sys.argv[1] == "pool", sys.argv[2] == "True"
allocator = aimdo.get_torch_allocator()
assert not torch.cuda.is_initialized()
if pooled:
    pool = torch.cuda.MemPool(allocator.allocator())
else:
    torch.cuda.change_current_allocator(allocator)

with torch.cuda.use_mem_pool(pool) if pooled else contextlib.nullcontext():
    layers = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))).requires_grad_(False)
    x = torch.randn(8, 1024)
    expected = layers(x)
    runtime.page_module(layers, 0, watermark_bytes=0)
    assert torch.allclose(layers(x.cuda()).cpu(), expected, atol=1e-4)
    print("a paged model runs", flush=True)

    for turn in range(20):  # freed while its kernels are queued, and its memory asked for again at once
        torch.cuda._sleep(2_000_000)
        total = torch.full((1 << 20,), turn, device="cuda").sum()
        torch.zeros(1 << 20, dtype=torch.int64, device="cuda")
        assert total == turn << 20
    print("frees keep their order", flush=True)

    vbar = aimdo.ModelVBAR(2 * GIB, 0)
    pinned, rest = vbar.alloc(aimdo.PAGE_SIZE), vbar.alloc(2 * GIB - aimdo.PAGE_SIZE)
    aimdo.vbar_fault(pinned), aimdo.vbar_fault(rest), aimdo.vbar_unpin(rest)
    weights = aimdo.aimdo_to_tensor(pinned, 0).fill_(3)
    free, total = aimdo.device_memory(0)
    if not alone:  # a headroom that nothing satisfies makes the card look full
        free, aimdo.arena.get_arena(0).headroom = 0, total
    large = torch.empty(free + GIB, dtype=torch.uint8, device="cuda")
    assert large[-GIB:].fill_(5)[-1] == 5 and 0 < vbar.loaded_size() <= GIB and weights.min() == 3
    print("a tensor larger than the free memory evicts", flush=True)

    if pooled:
        try:
            torch.empty(total, dtype=torch.uint8, device="cuda")
        except torch.cuda.OutOfMemoryError:
            print("what cannot fit raises", flush=True)
    else:
        address = large.data_ptr()
        del large
        print("freed", bool(driver.cuMemGetAddressRange(address)[0]), flush=True)
# Tensors are still alive here: the exit must be clean.
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "last_line"), [("pool", "what cannot fit raises"), ("global", "freed True")]
)
def test_torch_allocations_evict_pages(mode, last_line, tmp_path):
    """In a process of its own, since torch's allocator cannot be changed back."""
    (tmp_path / "paged_quant").symlink_to(ROOT, target_is_directory=True)
    command = [sys.executable, "-X", "faulthandler", "-c", SCRIPT, mode, str(EXHAUSTIVE)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=90)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1] == last_line
