"""A model's weights with its patches in them, for saving and merging. Serves stock loaders' models too."""

from __future__ import annotations

import contextlib
import json
from typing import Any

import comfy.model_detection
import comfy.sd
import comfy.utils
import torch
from torch import Tensor

from .... import quant
from ....quant.files.assemble import assemble, identify
from ....quant.files.declarations import StoredLayer
from ....quant.files.mapped import FileView
from ....quant.packed import MARKER
from ....runtime import LazyWeight
from ....runtime.scratch import ScratchFile, room_for
from ....runtime.writes import Window
from ..kinds import DIFFUSION_MODEL, VAE, ModelKind
from .patches import HostMerge

_DIFFUSION = "diffusion_model."
_CPU = torch.device("cpu")
_ONLY_FOR_SAVING = "This tensor is only for saving and cannot be changed in place. Clone it first."


def _split(root: torch.nn.Module, key: str) -> tuple[Any, str]:
    path, _, leaf = key.rpartition(".")
    return (comfy.utils.get_attr(root, path) if path else root), leaf


def _is_paged(module: Any) -> bool:
    return hasattr(module, "base_weight")


def weight_keys(root: torch.nn.Module) -> list[str]:
    """The state dict's keys, less the scales and markers of stock's quantized layers."""
    keys = list(root.state_dict())
    quantized = {key.rpartition(".")[0] for key in keys if key.endswith(".comfy_quant")}
    return [
        key for key in keys if key.rpartition(".")[0] not in quantized or key.endswith((".weight", ".bias"))
    ]


def base_tensor(patcher: Any, key: str) -> Tensor:
    """The unpatched value, whichever clone is loaded."""
    module, leaf = _split(patcher.model, key)
    if _is_paged(module):
        base: Tensor = module.base_weight() if leaf == "weight" else module.base_bias()
        return base
    if key in patcher.backup:
        base = patcher.backup[key].weight
    else:
        base = patcher.hook_backup[key][0] if key in patcher.hook_backup else getattr(module, leaf)
    if not isinstance(base, Tensor):  # a setting, such as an attention layer's, that its module serializes
        base = module.state_dict()[leaf]
    if leaf != "weight" or getattr(module, "layout_type", None) is None:
        return base

    def decode(device: torch.device, dtype: torch.dtype) -> Tensor:
        weight = base.to(device).to(torch.float32).dequantize()
        smoothing = getattr(module, "pre_quant_scale", None)
        return (weight if smoothing is None else weight * smoothing.to(weight)).to(dtype)

    return LazyWeight(base.shape, base.dtype, _CPU, decode)


def patched_tensor(patcher: Any, key: str) -> Tensor:
    """Computed when it is read, so that a whole model never has to fit in RAM."""
    base, patches = base_tensor(patcher, key), patcher.patches.get(key, [])
    wrappers = patcher.weight_wrapper_patches.get(key, [])
    if not patches and not wrappers and not isinstance(base, LazyWeight):
        return base.clone() if isinstance(base, Window | FileView) else base.detach()

    merge = HostMerge(key, patches, wrappers, base)

    def load(device: torch.device, dtype: torch.dtype) -> Tensor:
        return merge(base.detach().to(device, torch.float32, copy=True)).to(dtype)

    module, leaf = _split(patcher.model, key)
    dtype = base.dtype
    if _is_paged(module) and leaf == "weight" and not module.is_rewritten(leaf):
        # Keep the file's precision: the model may compute in another one.
        dtype = module.packed().tensors["weight"].dtype if module.packed().is_plain else torch.bfloat16
    return LazyWeight(merge.shape(), dtype if dtype.itemsize > 1 else torch.bfloat16, _CPU, load)


def _attention_choices(model: Any) -> dict[str, Tensor]:
    """The file's, for which a model that an older host has built has no place."""
    return dict(model.paged_attention.file_choice.tensors) if hasattr(model, "paged_attention") else {}


def _still_packed(patcher: Any, key: str) -> quant.PackedWeight | None:
    """A quantized weight that nothing has changed, as it is stored."""
    module, leaf = _split(patcher.model, key)
    if leaf != "weight" or patcher.patches.get(key) or patcher.weight_wrapper_patches.get(key):
        return None
    if _is_paged(module):
        packed: quant.PackedWeight = module.packed()
        return None if packed.is_plain or module.is_rewritten(leaf) else packed
    # A stock layer holds the patches of whichever clone is loaded.
    if key in patcher.backup or key in patcher.hook_backup or getattr(module, "layout_type", None) is None:
        return None
    tensors = {name: part.detach() for name, part in module.state_dict().items() if name != "bias"}
    if MARKER in tensors:
        layer = StoredLayer(key, {name: part for name, part in tensors.items() if name != MARKER})
        with contextlib.suppress(quant.LayoutError):  # It is then decoded by the host.
            layer.declare("markers", json.loads(bytes(tensors[MARKER].tolist())))
            entry = assemble(layer, identify(layer), [])
            return entry.fit(module.weight.shape) if isinstance(entry, quant.PackedWeight) else None
    return None


def model_tensors(patcher: Any) -> dict[str, Tensor | quant.PackedWeight]:
    """A diffusion model's weights, under the keys that the diffusion model loaders read."""
    model, tensors = patcher.model, {}
    for key in weight_keys(model.diffusion_model):
        packed = _still_packed(patcher, _DIFFUSION + key)
        tensors[key] = (
            LazyWeight.of(packed, torch.bfloat16) if packed else patched_tensor(patcher, _DIFFUSION + key)
        )
    saved = model.model_config.process_unet_state_dict_for_saving(_attention_choices(model) | tensors)
    return {
        key.removeprefix("model." + _DIFFUSION): getattr(value, "packed", None) or value
        for key, value in saved.items()
    }


def _source(patcher: Any) -> quant.Checkpoint | None:
    """The file that the model came from, if its loader says."""
    with contextlib.suppress(AttributeError, IndexError, TypeError, quant.CheckpointError):
        return quant.open_checkpoint(patcher.cached_patcher_init[1][0])
    return None


def source_bytes(patcher: Any) -> int:
    """What the model takes in that file, without a checkpoint's other parts. 0 if that is not known."""
    if (source := _source(patcher)) is None:
        return 0
    if quant.guess_kind(source.entries) != "all-in-one checkpoint":
        return sum(file.size for file in source.files)
    prefix = comfy.model_detection.unet_prefix_from_state_dict(source.entries)
    return sum(entry.nbytes for key, entry in source.entries.items() if key.startswith(prefix))


def model_metadata(patcher: Any) -> dict[str, str]:
    """That file's header. Some architectures keep their configuration there."""
    source = patcher.model.paging if hasattr(patcher.model, "paging") else _source(patcher)
    return dict(source.metadata) if source else {}


def stock_state_dict(patcher: Any, root: torch.nn.Module, prefix: str) -> dict[str, Tensor]:
    """What the stock savers write: a layer stays packed only where stock would read it right."""
    patcher.paged.check_files()
    patched = patcher.patches.keys() | patcher.weight_wrapper_patches.keys()
    saved = _attention_choices(patcher.model) if prefix == _DIFFUSION else {}
    in_files: dict[str, Tensor] = {}
    for key in weight_keys(root):
        module, leaf = _split(root, key)
        value = patched_tensor(patcher, prefix + key)
        if not _is_paged(module) or leaf != "weight":
            saved[key] = value.to(_CPU)
            continue
        packed, changed = module.packed(), prefix + key in patched
        if packed.is_plain:
            stays_packed = packed.stock_readable and not changed
        else:
            stays_packed = packed.stock_readable and _stock_reads_scales(patcher.paging.kind, key)
        if not stays_packed or module.is_rewritten(leaf):
            saved[key] = value.to(patcher.load_device).cpu()
            continue
        if changed:
            packed = quant.requantize(packed, value.to(patcher.load_device, torch.float32))
        for name, part in packed.state_dict(key.removesuffix(leaf)).items():
            if changed:
                saved[name] = part.cpu()
            elif packed.source is not None and packed.source.offset_of(part) is not None:
                saved[name] = in_files[name] = part
            else:
                saved[name] = Window(part.cpu(), refusal=_ONLY_FOR_SAVING)
    saved |= _snapshot(patcher, in_files, spared=sum(tensor.nbytes for tensor in saved.values()))
    patcher.paged.check_files()
    return saved


def _stock_reads_scales(kind: ModelKind, key: str) -> bool:
    """For most text encoders, and for VAEs outside H3's transformer, it ignores them without a word."""
    return kind is DIFFUSION_MODEL or (kind is VAE and key.startswith("decoder.transformer_blocks."))


def _snapshot(patcher: Any, tensors: dict[str, Tensor], spared: int) -> dict[str, Tensor]:
    """Copies that no change to the model's file can reach.

    The savers take every tensor's address at once, and read from them long after we can check the file. A
    scratch file keeps the model out of RAM, if the disk also has room for the `spared` bytes of the save.
    """
    if size := room_for(*tensors.values()):
        with contextlib.suppress(OSError):
            file = ScratchFile(patcher.paged.surroundings.lock_budget.scratch_folder(), size, spared)
            return {key: Window(file.put(part), refusal=_ONLY_FOR_SAVING) for key, part in tensors.items()}
    return {key: part.clone() for key, part in tensors.items()}


class _EncodersOfOlderHosts(comfy.sd.CLIP):
    """Their savers take `get_sd()` as it is, without asking the patcher."""

    def get_sd(self) -> dict[str, Tensor]:
        return {**self.patcher.model_state_dict_for_saving(), **self.tokenizer.state_dict()}

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        return make_savable(super().clone(*args, **kwargs))


def make_savable(clip: Any) -> Any:
    if hasattr(clip.patcher, "paged") and not hasattr(clip, "state_dict_for_saving"):
        # The host names the class itself, in its loaders and again in `clone`.
        clip.__class__ = _EncodersOfOlderHosts
    return clip
