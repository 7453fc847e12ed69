"""What the world does to a loaded model: interrupts, changed files, damaged pages and a full card."""

import logging
import os

import pytest
import torch
from safetensors.torch import save_file

from paged_quant import aimdo, quant, runtime
from paged_quant.runtime.quantizing import quantize_layers
from paged_quant.tests.faults.rig import FORMATS, Interrupt

WATERMARKS = pytest.mark.parametrize("pages", [0, 1, None], ids=["streamed", "partial", "resident"])


def test_without_virtual_memory_everything_streams_and_one_line_says_so(rig, monkeypatch, caplog):
    monkeypatch.setattr(aimdo.get_backend(rig.device), "granularity", 0)
    with caplog.at_level(logging.WARNING):
        module, model = rig.load(pages=None)
        for _ in range(3):
            rig.check(module)
    assert ["no virtual memory" in message for message in caplog.messages] == [True]
    assert rig.ledger.count("reserve") == model.stats()["bytes_loaded"] == 0
    model.close()


@WATERMARKS
def test_an_interrupt_before_any_layer_leaves_no_pin_and_the_next_step_is_right(rig, pages):
    def interrupt(*_):
        raise Interrupt

    module, _ = rig.load(pages)
    for layer in [*module, *module]:
        with layer.register_forward_pre_hook(interrupt), pytest.raises(Interrupt):
            module(rig.x)
        rig.assert_nothing_is_pinned()
        rig.check(module)


@pytest.mark.skipif(os.name == "nt", reason="Windows lets nobody change a mapped file")
@WATERMARKS
@pytest.mark.parametrize("lock_limit", [0, 1, 1 << 30], ids=["unpinned", "read", "locked"])
class TestAChangedFile:
    @pytest.fixture
    def loaded(self, rig, pages, lock_limit):
        rig.surroundings.lock_budget = aimdo.LockBudget(lock_limit)
        module, model = rig.load(pages)
        rig.check(module)
        yield module, model
        model.close()

    def test_replaced_or_deleted_it_goes_on_giving_the_old_weights(self, rig, loaded):
        module, model = loaded
        download = rig.path.with_name("download")
        assert not torch.equal(rig.write(download, seed=2), rig.expected)
        for change in (lambda: download.replace(rig.path), rig.path.unlink):
            change()
            rig.check(module)
            model.release()
            model.pager.ram.unlock()
            model.prioritize()
            rig.check(module)

    @pytest.mark.parametrize("kept", [0, 0.5, 1], ids=["emptied", "shortened", "rewritten"])
    def test_changed_in_place_it_is_refused_by_name_until_it_is_loaded_again(self, rig, loaded, kept):
        module, _ = loaded
        other = rig.path.with_name("other")
        expected = rig.write(other, seed=2)
        contents = other.read_bytes()
        rig.path.write_bytes(contents[: int(len(contents) * kept)])
        os.utime(rig.path, (1, 1))  # the test is quicker than some file systems' clocks
        for use in (lambda: module(rig.x), lambda: module[0](rig.x), lambda: module[3].weight.sum()):
            with pytest.raises(quant.CheckpointError, match=rig.path.name):
                use()
        rig.path.write_bytes(contents)
        rig.checkpoint, rig.expected = quant.open_checkpoint(rig.path), expected
        rig.check(rig.load()[0])


@pytest.mark.skipif(os.name == "nt", reason="Windows lets nobody change a mapped file")
def test_a_locked_file_shortened_in_mid_step_is_an_error(rig):
    module, _ = rig.load(pages=0)
    rig.check(module)
    module[0].register_forward_pre_hook(lambda *_: os.truncate(rig.path, 0))
    with pytest.raises((aimdo.ReadError, quant.CheckpointError), match=rig.path.name):
        module(rig.x)
    rig.assert_nothing_is_pinned()


@pytest.mark.skipif(os.name == "nt", reason="Windows lets nobody change a mapped file")
@pytest.mark.parametrize("lock_limit", [0, 1], ids=["unpinned", "read"])
def test_a_file_shortened_in_mid_step_is_an_error_where_it_is_read_and_not_mapped(rig, lock_limit):
    rig.surroundings.lock_budget = aimdo.LockBudget(lock_limit)
    module, _ = rig.load(pages=0)
    module[0].register_forward_pre_hook(lambda *_: os.truncate(rig.path, 0))
    with pytest.raises(aimdo.ReadError, match=f"{rig.path.name} was shortened"):
        module(rig.x)
    rig.assert_nothing_is_pinned()


@pytest.mark.skipif(os.name == "nt", reason="Windows lets nobody change a mapped file")
def test_a_file_shortened_while_it_is_quantized_is_an_error(tmp_path, device):
    path = tmp_path / "floats.safetensors"
    save_file({f"blocks.{index}.linear.weight": torch.ones(256, 256) for index in range(2)}, path)
    checkpoint = quant.open_checkpoint(path)
    layers = [
        runtime.PagedLayer(key[:-7], quant.PackedWeight.plain(tensor, checkpoint.file), None, "linear")
        for key, tensor in checkpoint.entries.items()
    ]
    with pytest.raises(quant.CheckpointError, match=path.name):
        quantize_layers(layers, "int8_convrot", device, progress=lambda _: os.truncate(path, 0))


def test_a_loaded_file_can_be_moved_aside_for_another_and_then_deleted(rig):
    """Windows may refuse to put one file over another that is open, but allows this."""
    rig.surroundings.lock_budget = aimdo.LockBudget(0)
    module, model = rig.load(pages=0)
    rig.check(module)
    old = rig.path.rename(rig.path.with_name("old"))
    rig.write(rig.path, seed=2)
    rig.check(module)
    old.unlink()
    rig.check(module)
    model.close()


def test_a_file_rewritten_in_mid_step_does_not_give_a_mixed_result(rig):
    module, _ = rig.load(pages=0)
    other = rig.path.with_name("other")
    rig.write(other, seed=2)

    def rewrite(*_):
        with rig.path.open("r+b") as file:
            file.write(other.read_bytes())
        os.utime(rig.path, (1, 1))

    module[0].register_forward_pre_hook(rewrite)
    with pytest.raises(quant.CheckpointError, match=rig.path.name):
        module(rig.x)


def test_verify_mode_catches_one_altered_bit_in_any_layer_and_loads_it_again(rig):
    module, model = rig.load(pages=None, verify=True)
    rig.check(module)
    for altered in [*([layer] for layer in model.layers()), model.layers()]:
        for layer in altered:
            address = model.pager.vbar.base_addr + layer["offset"] + layer["bytes"] // 2
            aimdo.get_tensor_from_raw_ptr(address, 1, rig.device).bitwise_xor_(1)
        with pytest.raises(aimdo.CorruptPage, match=rf"{rig.path.name}.* of {altered[0]['name']} \(page"):
            module(rig.x)
        rig.check(module)


def short_of_memory(until):
    """A hook that asks torch for more than any machine has, for as long as `until` is false."""

    def hook(module, inputs):
        if not until():
            torch.empty(1 << 50, dtype=torch.uint8, device=inputs[0].device)

    return hook


@pytest.mark.parametrize("layer", range(len(FORMATS)))
def test_a_step_that_runs_out_of_memory_gives_up_pages_and_they_come_back(rig, layer):
    module, model = rig.load(pages=None)
    rig.check(module)
    with module[layer].register_forward_pre_hook(
        short_of_memory(lambda: not model.stats()["resident_bytes"])
    ):
        rig.check(module)
    assert model.stats()["recent_evictions"][-1]["cause"] == "out of memory"
    rig.check(module)
    assert 0 not in model.stats()["pages"]


def test_when_nothing_is_left_to_free_the_message_splits_the_card_and_says_what_to_change(rig):
    kept_module, kept = rig.load(pages=None)
    kept.set_limits(runtime.Limits(floor_bytes=rig.page))
    rig.check(kept_module)
    module, model = rig.load(pages=None)
    with (
        module[1].register_forward_pre_hook(short_of_memory(lambda: False)),
        pytest.raises(torch.cuda.OutOfMemoryError) as caught,
    ):
        module(rig.x)
    for part in (rig.path.name, "weights hold", "activations", "other programs", "keep_gb", "resolution"):
        assert part in str(caught.value)
    assert (model.stats()["resident_bytes"], kept.stats()["resident_bytes"]) == (0, rig.page)
    rig.assert_nothing_is_pinned()
    rig.check(module)
    rig.check(kept_module)
