"""The device layer, the tensors over it, and its errors."""

import gc
import pickle
import sys
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from paged_quant import aimdo
from paged_quant.aimdo.backends import address_space
from paged_quant.aimdo.backends.nvml import FreeMemoryBound
from paged_quant.tests.aimdo.support import finish, hold_up, small_page


def test_bytes_make_the_round_trip_from_a_thread_that_never_used_the_device(backend, ledger):
    size = 100_003
    sent, received = aimdo.HostBuffer(size, backend.device), aimdo.HostBuffer(size, backend.device)
    data = aimdo.hostbuf_to_tensor(sent).random_(256)

    def round_trip():
        first, second, stream = backend.allocate(size), backend.allocate(size), backend.copy_stream
        backend.copy_to_device(first, sent.get_raw_address(), size, stream)
        backend.fill(first + 5, 255, 10, stream)
        backend.copy_on_device(second, first, size, stream)
        backend.copy_to_host(received.get_raw_address(), second, size, stream)
        backend.fence([stream])
        backend.free(first)
        backend.free(second)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(round_trip).result()
    data[5:15] = 255
    assert torch.equal(aimdo.hostbuf_to_tensor(received), data)


@pytest.mark.gpu
def test_a_background_thread_does_not_ruin_the_graph_that_another_pack_records():
    backend, size, graph = aimdo.get_backend(0), 1 << 20, torch.cuda.CUDAGraph()
    address, counter = address_space.allocate(size), torch.zeros(1, device="cuda")

    def lock_and_unlock():
        backend.lock(address, size, read_only=False)
        backend.fence([backend.copy_stream])
        backend.unlock(address)

    with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph):
        counter += 1
        thread.submit(lock_and_unlock).result()
        counter += 2
    address_space.release(address, size)
    graph.replay()
    assert counter.item() == 3


def test_an_allocation_larger_than_any_device_is_a_typed_error_that_names_the_call(device):
    backend = aimdo.get_backend(device)
    with pytest.raises(aimdo.OutOfDeviceMemory, match=r"(cuMemAlloc|mmap|VirtualAlloc) failed") as caught:
        backend.allocate(1 << (41 if device.type == "cuda" else 60))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), vars(copy)) == (caught.type, str(caught.value), vars(caught.value))
    assert torch.ones(2, device=device).sum() == 2


def test_every_spelling_of_a_device_has_the_same_backend(device):
    spellings = ["cpu", "cpu:0"] if device.type == "cpu" else [0, "cuda", "cuda:0"]
    assert {aimdo.get_backend(spelling) for spelling in spellings} == {aimdo.get_backend(device)}
    free, total = aimdo.device_memory(device)
    assert 0 < free <= total


@pytest.mark.parametrize("absent", ["meta", "mps", 99])
def test_a_device_that_cannot_be_paged_says_so(absent):
    with pytest.raises(aimdo.UnsupportedDevice, match=str(absent)):
        aimdo.get_backend(absent)


def test_tensors_are_views_that_keep_their_memory_alive(device):
    page = small_page(aimdo.get_backend(device))
    vbar = aimdo.ModelVBAR(2 * page, device, page)
    vbar.alloc(page - 512)
    alloc = vbar.alloc(1024)
    view = aimdo.aimdo_to_tensor(alloc, device).view(torch.float32)[100:]  # made while the pages are absent
    aimdo.vbar_fault(alloc)
    view.fill_(1.5)
    raw = aimdo.get_tensor_from_raw_ptr(alloc[1] + 400, 624, device)
    assert (raw.dtype, raw.device, raw.data_ptr()) == (torch.uint8, device, view.data_ptr())
    with pytest.raises(ValueError, match="not on meta"):
        aimdo.aimdo_to_tensor(alloc, "meta")

    buffer = aimdo.HostBuffer(16, device)
    pinned = aimdo.hostbuf_to_tensor(buffer)[8:]
    assert device.type == "cpu" or pinned.is_pinned()
    owners = [weakref.ref(vbar), weakref.ref(buffer)]
    del vbar, alloc, buffer
    gc.collect()
    assert all(owner() for owner in owners)
    assert raw.view(torch.float32).tolist() == [1.5] * 156
    del view, pinned
    gc.collect()
    assert not any(owner() for owner in owners)


@pytest.mark.gpu
def test_events_order_the_streams_and_time_them():
    backend = aimdo.get_backend(0)
    compute = backend.current_stream()
    start, end, copied = (backend.create_event(timed=True) for _ in range(3))
    backend.record(start, compute)
    for _ in range(300):
        hold_up(backend, compute)
    backend.record(end, compute)
    backend.fence([backend.copy_stream])
    assert not backend.is_done(end), "the copy stream takes turns with torch's"
    backend.wait(backend.copy_stream, end)
    backend.record(copied, backend.copy_stream)
    backend.synchronize(copied)
    assert backend.is_done(end)
    assert backend.seconds_between(start, end) > 0 > backend.seconds_between(copied, start)
    for event in (start, end, copied):
        backend.destroy_event(event)


@pytest.mark.gpu
@pytest.mark.parametrize("failing", ["cuMemCreate", "cuMemMap", "cuMemSetAccess"])
def test_a_page_that_fails_half_way_through_mapping_is_given_back(failing, monkeypatch):
    backend, size = aimdo.get_backend(0), 1 << 30
    address, real = backend.reserve(size), backend._call
    finish(backend)
    free = backend.memory()[0]

    def call(name, *args):
        if name == failing:
            raise aimdo.DriverError(name, 999, "injected")
        return real(name, *args)

    with monkeypatch.context() as patch, pytest.raises(aimdo.DriverError, match=failing):
        patch.setitem(vars(backend), "_call", call)
        backend.map(address, size)
    assert free - backend.memory()[0] < size // 2
    backend.map(address, size)
    assert free - backend.memory()[0] > size // 2
    backend.unmap(address, size)
    backend.unreserve(address, size)


@pytest.mark.parametrize("installed", [False, True])
def test_without_nvml_or_its_card_one_line_is_logged_and_the_drivers_figure_stands(
    installed, monkeypatch, caplog
):
    if installed:
        pytest.importorskip("pynvml")
    else:
        monkeypatch.setitem(sys.modules, "pynvml", None)
    bound = FreeMemoryBound(str(uuid.UUID(int=0)))
    assert [bound.apply(1 << 60), bound.apply(5)] == [1 << 60, 5]
    (line,) = caplog.messages
    assert ("NVML answered" if installed else "nvidia-ml-py") in line


@pytest.mark.gpu
def test_nvml_finds_the_card_and_bounds_its_free_memory(caplog):
    """As on Windows."""
    pytest.importorskip("pynvml")
    from paged_quant.aimdo.backends.cuda import CudaBackend

    backend = CudaBackend(0, ask_nvml=True)
    free, total = backend.memory()
    assert not caplog.messages
    assert 0 < free <= total and backend._bound.apply(1) == 1
    assert backend._bound.apply(1 << 60) == pytest.approx(aimdo.device_memory(0)[0], abs=total / 20)
