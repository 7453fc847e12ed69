"""A scratch file gives back what was put in it, by its mapping and by reads, and leaves nothing behind."""

import errno
import shutil

import pytest
import torch

from paged_quant import aimdo
from paged_quant.aimdo.backends.file_calls import SECTOR
from paged_quant.runtime.scratch import ScratchFile, room_for


def tensors():
    values = torch.randn(70, 33, generator=torch.Generator().manual_seed(0))
    return [values, values.t().bfloat16(), values.to(torch.float8_e4m3fn), values[0, 0], values[:0]]


def bytes_of(tensor):
    return tensor.reshape(-1).view(torch.uint8)


def test_its_tensors_outlast_it_and_take_the_file_with_them(tmp_path):
    file = ScratchFile(tmp_path / "temp", room_for(*tensors()))
    kept = [file.put(tensor) for tensor in tensors()]
    assert file.room == 0
    del file
    assert [(each.shape, each.dtype) for each in kept] == [(each.shape, each.dtype) for each in tensors()]
    assert all(map(torch.equal, map(bytes_of, kept), map(bytes_of, tensors())))
    del kept
    assert not list((tmp_path / "temp").iterdir())


@pytest.mark.parametrize("read", ["read", "read_past_cache"])
def test_a_pager_reads_what_was_just_put(tmp_path, read):
    file = ScratchFile(tmp_path, room_for(*tensors()))
    for tensor in tensors()[:-1]:
        kept = file.put(tensor)
        space = torch.zeros(room_for(tensor) + SECTOR, dtype=torch.uint8)
        target = space[-space.data_ptr() % SECTOR :]
        extent = aimdo.Extent(kept.data_ptr(), kept.nbytes, kept, file, file.offset_of(kept))
        getattr(extent, read)(target.data_ptr(), 0, kept.nbytes)
        assert torch.equal(target[: kept.nbytes], bytes_of(tensor))


def test_it_never_takes_the_last_of_the_disk(tmp_path):
    with pytest.raises(OSError, match=rf"Errno {errno.ENOSPC}\b"):
        ScratchFile(tmp_path, SECTOR, spared=shutil.disk_usage(tmp_path).free)
    assert not list(tmp_path.iterdir())
