"""What becomes of a model's weights when packs take them, files change and RAM runs short.

It runs in a lab (lab.py), with the files of file_lab.py.
"""

import contextlib
import copy
import gc
import os
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import comfy.model_management
import comfy.sd
import comfy.utils
import folder_paths
import safetensors.torch
import torch
from comfy_execution.utils import CurrentNodeContext
from torch import nn

from paged_quant.aimdo.ram import system_ram
from paged_quant.nodes.host.load import loading
from paged_quant.nodes.host.memory import HostSurroundings
from paged_quant.nodes.host.options import LIMITS, LoadOptions
from paged_quant.quant.files.mapped import FileView
from paged_quant.runtime import Limits, merged, merged_store, scratch
from paged_quant.tests.host import file_lab
from paged_quant.tests.host.file_lab import FOLDER, floats, our_model, stock_model, write_safetensors

NAME, LAYER = "wan_tiny", "diffusion_model.blocks.1.ffn.0"
BUDGET = HostSurroundings.lock_budget
folder_paths.set_temp_directory(str(FOLDER))


def sample(model):
    return file_lab.sample(model, NAME)


def distance(value, reference):
    return float((value.float() - reference.float()).norm() / reference.float().norm())


def stored_as(format):
    """The file, and the floats that it stands for."""
    if format == "gguf":
        clean = file_lab.as_q8_holds(floats(NAME))
        return file_lab.write_gguf(clean), clean
    stored, clean = (
        (floats(NAME), floats(NAME)) if format == "floats" else file_lab.packed_model(NAME, format)
    )
    return write_safetensors(stored), clean


# Packs that take weights


def each(give):
    def both(new, old):
        for name in ("weight", "bias"):
            give(new, old, name)

    return both


def data_of(take):
    return each(lambda new, old, name: setattr(getattr(new, name), "data", take(old, name)))


def parameter_of(take):
    return each(lambda new, old, name: setattr(new, name, nn.Parameter(take(old, name))))


def halves(tensor):
    return torch.cat([nn.Parameter(torch.empty(0)).set_(half) for half in tensor.chunk(2)])


HANDOVERS = {
    "data = data": data_of(lambda old, name: getattr(old, name).data),
    "data = parameter": data_of(getattr),
    "data = detached": data_of(lambda old, name: getattr(old, name).detach()),
    "data = entry": data_of(lambda old, name: old.state_dict()[name].float()),
    "data = cast": data_of(lambda old, name: getattr(old, name).data.double().float()),
    "data = slice": data_of(lambda old, name: getattr(old, name).data[:]),
    "data = moved": data_of(lambda old, name: getattr(old, name).to("cpu")),
    "data = copied": data_of(lambda old, name: copy.deepcopy(getattr(old, name))),
    "data = halves": data_of(lambda old, name: halves(getattr(old, name).data)),
    "parameter": parameter_of(lambda old, name: getattr(old, name).data),
    "same parameter": each(lambda new, old, name: setattr(new, name, getattr(old, name))),
    "set_": each(lambda new, old, name: getattr(new, name).set_(getattr(old, name).data)),
    "copy_": each(lambda new, old, name: getattr(new, name).copy_(getattr(old, name))),
    "swap_tensors": each(
        lambda new, old, name: torch.utils.swap_tensors(getattr(new, name), getattr(old, name))
    ),
    "load": lambda new, old: new.load_state_dict(old.state_dict()),
    "load and assign": lambda new, old: new.load_state_dict(old.state_dict(), assign=True),
}
TAKEOVERS = {
    "swap_tensors": each(
        lambda new, old, name: torch.utils.swap_tensors(getattr(old, name), getattr(new, name))
    ),
    "set_": each(lambda new, old, name: getattr(old, name).set_(getattr(new, name))),
    "load": lambda new, old: old.load_state_dict(new.state_dict()),
    "load and assign": lambda new, old: old.load_state_dict(new.state_dict(), assign=True),
}


def with_lora(model):
    old, generator = model.get_model_object(LAYER), torch.Generator().manual_seed(3)
    lora = {
        f"{LAYER}.lora_up.weight": torch.randn(old.out_features, 4, generator=generator) / 4,
        f"{LAYER}.lora_down.weight": torch.randn(4, old.in_features, generator=generator) / 4,
    }
    return comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0)[0]


def pair(format, inference=True):
    path, clean = stored_as(format)
    with torch.inference_mode(inference):
        return our_model(path), stock_model({key: tensor.float() for key, tensor in clean.items()})


def handed_over(way, format, made_in_inference, done_in_inference):
    """How far from stock's the result is, with the new layer in the old one's place."""
    results = []
    for model in pair(format, done_in_inference):
        old = model.get_model_object(LAYER)
        with torch.inference_mode(made_in_inference):
            new = nn.Linear(old.in_features, old.out_features)
        with torch.inference_mode(done_in_inference), torch.no_grad():
            HANDOVERS[way](new, old)
        model.add_object_patch(LAYER, new.float())
        results.append(sample(model))
    return distance(*results)


def shared_and_written(way):
    """As above, after a write to the new layer alone, which stays outside the model."""
    results = []
    for model in pair("floats"):
        before, old = sample(model), model.get_model_object(LAYER)
        new = nn.Linear(old.in_features, old.out_features)
        HANDOVERS[way](new, old)
        new.weight.mul_(3)
        results.append(sample(model))
    return distance(*results), distance(results[0], before)


def taken_over(way):
    """The same where the paged layer gets the new one's values."""
    results = []
    for model in pair("floats"):
        before, old = sample(model), model.get_model_object(LAYER)
        torch.manual_seed(0)
        TAKEOVERS[way](nn.Linear(old.in_features, old.out_features), old)
        results.append(sample(model))
    return distance(*results), distance(results[0], before)


def loaded_with_its_own_state(format):
    """The layers that no longer run from their pages."""
    model = our_model(stored_as(format)[0])
    model.model.diffusion_model.load_state_dict(model.model.diffusion_model.state_dict())
    return [name for name, module in model.paging.modules.items() if not module._is_ours()]


def lora_on_a_replaced_layer(was_loaded):
    path, clean = stored_as("floats")
    patched = with_lora(our_model(path))
    old = patched.get_model_object(LAYER)
    new = nn.Linear(old.in_features, old.out_features)
    HANDOVERS["data = data"](new, old)
    if was_loaded:
        sample(patched)
    replaced = patched.clone()
    replaced.add_object_patch(LAYER, new)
    right = sample(with_lora(stock_model(clean)))
    return [distance(sample(model), right) for model in (replaced, patched, replaced)]


# Files that change


def mapped_bytes(path):
    """How much of the file this process has touched through mappings that still exist."""
    pattern = rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+) kB"
    sizes = re.findall(pattern, Path("/proc/self/smaps").read_text())
    assert sizes
    return 1024 * sum(map(int, sizes))


def save(model):
    comfy.sd.save_checkpoint(str(FOLDER / "saved"), model)
    saved = safetensors.torch.load_file(FOLDER / "saved")
    return {key.removeprefix("model.diffusion_model."): tensor.clone() for key, tensor in saved.items()}


def touched_by_a_model(format):
    path = stored_as(format)[0]
    model = our_model(path)
    sample(with_lora(model))
    save(model)
    state = model.model.diffusion_model.state_dict()
    assert all(tensor.float().sum().isfinite() for tensor in state.values())
    if format == "floats":
        safetensors.torch.save_file(state, FOLDER / "theirs")
        torch.save(state, FOLDER / "pickled")
    return mapped_bytes(path)


def touched_by_an_encoder():
    path = write_safetensors(floats("qwen3_4b"))
    clip = loading.load_clip([path], "lumina2", LoadOptions())
    clip.patcher.attachments[LIMITS] = Limits(0)  # so that the embedding is read by the row
    file_lab.encode(clip)
    return mapped_bytes(path)


def saved_under(change, format, disk_is_full):
    """The keys that differ from an undisturbed save, if the file changes just as the writing starts."""
    path = stored_as(format)[0]
    model, write = our_model(path), comfy.utils.save_torch_file
    right = save(model)

    def disturbed(*args, **kwargs):
        with path.open("r+b" if change == "rewritten" else "wb") as stream:  # Windows allows only the first
            stream.write(b"\1" * (path.stat().st_size if change == "rewritten" else 16))
        write(*args, **kwargs)

    with mock.patch.object(comfy.utils, "save_torch_file", disturbed), full_disk(disk_is_full):
        saved = save(model)
    return [
        key
        for key in right
        if not torch.equal(*(each[key].flatten().view(torch.uint8) for each in (right, saved)))
    ]


def full_disk(is_full=True):
    return mock.patch.object(scratch, "_LEFT_FREE", shutil.disk_usage(FOLDER).total if is_full else 0)


def cut_off_during_a_load(format):
    """What the loader says if the file is emptied between its opening and the building of the model."""
    path, build = stored_as(format)[0], comfy.sd.load_diffusion_model_state_dict

    def disturbed(*args, **kwargs):
        os.truncate(path, 0)
        return build(*args, **kwargs)

    with mock.patch.object(comfy.sd, "load_diffusion_model_state_dict", disturbed):
        return file_lab.outcome(lambda: our_model(path), sample, None)


def a_pack_keeps_no_copy_in_the_model():
    model = our_model(stored_as("floats")[0]).model.diffusion_model
    safetensors.torch.save_file(model.state_dict(), FOLDER / "theirs")
    return [key for key, entry in model.state_dict().items() if entry.ndim == 2 and not is_in_file(entry)]


def slice_through_its_storage():
    part = our_model(stored_as("floats")[0]).get_model_object(LAYER).state_dict()["weight"][4:8]
    right, where = part.clone(), (part.storage_offset(), part.shape, part.stride())
    return torch.equal(right.new_empty(0).set_(part.untyped_storage(), *where), right)


def is_in_file(entry):
    return isinstance(entry.values_now(), FileView)


# Merged weights


def merged_models(count):
    """Models with a diff on every block's weights, and the bytes that each takes once it is merged."""
    gc.collect()
    path, models = stored_as("float8_e4m3fn")[0], []
    for seed in range(count):
        model, generator = loading.load_model(path, LoadOptions()), torch.Generator().manual_seed(seed)
        layers = {name: module.layer for name, module in model.paging.modules.items() if ".blocks." in name}
        diffs = {name: torch.randn(layer.shape, generator=generator) / 50 for name, layer in layers.items()}
        model.add_patches({f"{name}.weight": ("diff", (diff,)) for name, diff in diffs.items()})
        models.append(model)
    return models, sum(map(merged.merged_bytes, layers.values()))


def ram_for(size):
    return mock.patch.object(merged_store, "_SHARE_OF_RAM", size / system_ram()[1])


def no_free_ram():
    return mock.patch.object(BUDGET, "kept_free", lambda: system_ram()[1])


def scratch_files():
    if sys.platform == "win32":  # There they have names until they are closed.
        return len(list(FOLDER.glob("paged_quant_*")))
    inode = rf"(\d+) +{re.escape(str(FOLDER))}/(?:#|paged_quant_).*deleted"
    return len(set(re.findall(inode, Path("/proc/self/maps").read_text())))


def merges_in(prompts, shortage):
    """After each prompt: the models' worth of merged RAM, the scratch files, and whether it merged anything.

    A prompt is a list of models' numbers. In it, "unload" is a node that unloads all. "free" is /free.
    """
    models, size = merged_models(3)
    right = [sample(model) for model in models]
    comfy.model_management.unload_all_models()
    assert BUDGET.merged == 0
    report = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(ram_for((1.5 if "share" in shortage else 10) * size))
        stack.enter_context(full_disk("disk" in shortage))
        if "free" in shortage:
            stack.enter_context(no_free_ram())
        for number, prompt in enumerate(prompts):
            calls = []
            with mock.patch.object(merged, "merge_once", counting(merged.merge_once, calls)):
                if prompt == "free":
                    comfy.model_management.unload_all_models()
                for action in () if prompt == "free" else prompt:
                    with CurrentNodeContext(f"prompt {number}", "1"):
                        if action == "unload":
                            comfy.model_management.unload_all_models()
                        else:
                            assert torch.equal(sample(models[action]), right[action])
            report.append([round(BUDGET.merged / size, 2), scratch_files(), bool(calls)])
    return report


def counting(function, calls):
    return lambda *args: calls.append(None) or function(*args)


def after_an_interrupted_merge(done):
    """Whether the next prompt has the right bits, and how many layers were merged twice."""
    (whole,), (model,) = (merged_models(1)[0] for _ in range(2))
    right, calls, real = sample(whole), [], merged.merge_once

    def merge_once(*args):
        calls.append(None)
        comfy.model_management.interrupt_current_processing(len(calls) == done)
        return real(*args)

    with mock.patch.object(merged, "merge_once", merge_once), CurrentNodeContext("prompt", "1"):
        with contextlib.suppress(comfy.model_management.InterruptProcessingException):
            sample(model)
        at_the_interrupt = len(calls), model.paged.held_bytes
        return at_the_interrupt, torch.equal(sample(model), right), len(calls) - len(model.patches)


def weights_after_a_drop():
    """How far a loaded model's patched weight is from what it was, once its merge is gone."""
    (model,), _ = merged_models(1)
    sample(model)
    layer = model.get_model_object(LAYER)
    before = layer.weight.float().clone()
    merged_store.drop_all()
    return distance(layer.weight, before), distance(layer.base_weight(), before), BUDGET.merged
