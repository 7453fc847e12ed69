"""Reads files with our reader, and has the host detect and build the model in them."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import comfy.model_detection
import comfy.model_management
import comfy.sd
import comfy.utils
import torch
from torch import Tensor

from .... import quant
from ....quant.collector import collector_paused
from ....quant.files.encoders import with_host_names
from ....quant.files.kinds import has_diffusers_names
from ....quant.files.saved_encoders import regrouped
from ....runtime import LazyWeight
from ..kinds import DIFFUSION_MODEL, TEXT_ENCODER, VAE, ModelKind
from ..options import LoadOptions
from ..patch.export import make_savable
from ..server import folders
from . import compiling, compute_type, declined, encoders, probe, refusals, vaes
from .completeness import Audit, is_paged_layer
from .witness import watching

log = logging.getLogger("paged_quant")

# In an all-in-one file, what lies under these goes to our layers. The VAE is built apart.
_PAGED_PARTS = ("model.", "net.", "cond_stage_model.", "conditioner.", "text_encoders.")
_VAE_PARTS = ("first_stage_model.", "vae.")
# LTX's, which are gigabytes that only other nodes read.
_OTHER_LOADERS_PARTS = ("text_embedding_projection.", "audio_vae.", "vocoder.")
_CONTEXT_MODULATION = re.compile(r"\.(\d+)\.norm1_context\.linear\.")
_FROM_A_STRANGE_FILE = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError, NameError, RuntimeError, StopIteration),
    *(TypeError, ValueError),
)
# LTX takes a part of its encoder from an all-in-one checkpoint, so that kind is not among these.
_NEVER_ENCODERS = ("LoRA", "VAE", "ControlNet", "vision tower")


def clip_types() -> list[str]:
    """Stock's loaders also offer "sdxl", which is their default type given two files."""
    return [*(kind.name.lower() for kind in comfy.sd.CLIPType), "sdxl"]


@collector_paused()
def load_model(path: Path, options: LoadOptions, in_fp8: bool = False, **_: Any) -> Any:
    """`in_fp8` says that the node's weight_dtype is set, which in stock outranks the command line."""
    file = quant.open_checkpoint(path)
    paging = _can_page(file.name, comfy.model_management.get_torch_device(), options)
    if paging and not options.only_check:
        compiling.begin([file], options)
    signs = compute_type.signs(file, paging and (in_fp8 or options.quantize != "none"))
    patcher = built(
        [file],
        "diffusion model",
        lambda: comfy.sd.load_diffusion_model_state_dict(
            signs | state_dict(file, paging), metadata=file.metadata, **_arguments(paging, "model_options")
        ),
    )
    return finish(patcher, DIFFUSION_MODEL, [file], options, paging, (load_model, (path, options, in_fp8)))


@collector_paused()
def load_clip(paths: Sequence[Path], clip_type: str, options: LoadOptions) -> Any:
    files = [with_host_names(file) for file in regrouped(quant.open_encoders(paths))]
    for file in files:
        if quant.guess_kind(file.entries) in _NEVER_ENCODERS:
            raise refusals.wrong_kind(file, "text encoder")
        encoders.check_architecture(file)
    paging = _can_page(files[0].name, comfy.model_management.text_encoder_device(), options)
    if paging and not options.only_check:
        compiling.begin(files, options, are_encoders=True)
    with encoders.blaming_twins(files):
        clip = built(
            files,
            "text encoder",
            lambda: comfy.sd.load_text_encoder_state_dicts(
                [state_dict(file, paging) | encoders.signs(file) for file in files],
                embedding_directory=folders.embedding_folders(),
                clip_type=getattr(comfy.sd.CLIPType, clip_type.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION),
                **_arguments(paging, "model_options", encoder="model_options"),
            ),
        )
        encoders.check_type(clip, files, clip_type)
        reload = _reloading(load_clip, paths, clip_type, options)
        finish(clip.patcher, TEXT_ENCODER, files, options, paging, reload)
    return make_savable(clip)


@collector_paused()
def load_checkpoint(path: Path, options: LoadOptions, **_: Any) -> tuple[Any, Any, Any]:
    file = quant.open_checkpoint(path)
    paging = _can_page(file.name, comfy.model_management.get_torch_device(), options)
    if paging and not options.only_check:
        compiling.begin([file], options)

    def build() -> Any:
        signs = compute_type.signs(file, paging and options.quantize != "none")
        state = signs | state_dict(file, paging, _PAGED_PARTS, left_out=_VAE_PARTS + _OTHER_LOADERS_PARTS)
        if comfy.model_detection.model_config_from_unet(
            state, comfy.model_detection.unet_prefix_from_state_dict(state), metadata=file.metadata
        ):
            return comfy.sd.load_state_dict_guess_config(
                state,
                output_vae=False,
                embedding_directory=folders.embedding_folders(),
                metadata=file.metadata,
                **_arguments(paging, "model_options", "te_model_options", encoder="te_model_options"),
            )
        return None

    model, clip, *_ = built([file], "all-in-one checkpoint", build)
    finish(model, DIFFUSION_MODEL, [file], options, paging, (load_checkpoint, (path, options), 0))
    if clip is not None:
        reload = _reloading(load_checkpoint, path, options, part=1)
        finish(clip.patcher, TEXT_ENCODER, [file], options, paging, reload)
        make_savable(clip)
    vae = _checkpoints_vae(file, model.model.model_config, options)
    if vae.first_stage_model is not None:
        vae.patcher.cached_patcher_init = _reloading(load_checkpoint, path, options, part=2)
    return model, clip, vae


@collector_paused()
def load_vae(path: Path, options: LoadOptions) -> Any:
    file = quant.open_checkpoint(path)
    state = state_dict(file, paging=True)
    vae, reason = _paged_vae(file, state, options)
    if reason is not None:
        is_plain = len(file.files) == 1 and not any(isinstance(each, LazyWeight) for each in state.values())
        if is_plain and path.suffix.lower() != ".gguf":
            state = comfy.utils.load_torch_file(str(path))  # Its own pager then reads from the file.
        vae = built([file], "VAE", lambda: vaes.build(_for_stock(state), file.metadata, paging=False))
        _decline(vae, file.name, reason)
    vae.patcher.cached_patcher_init = _reloading(load_vae, path, options)
    return vae


def _checkpoints_vae(file: quant.Checkpoint, config: Any, options: LoadOptions) -> Any:
    """A fault in it fails nothing here, as in stock: many workflows load another VAE."""
    prefixes = dict.fromkeys(config.vae_key_prefix, "")
    state = comfy.utils.state_dict_prefix_replace(state_dict(file, paging=True), prefixes, filter_keys=True)
    state, vae, reason = config.process_vae_state_dict(state), None, None
    if state and not options.only_check:
        try:
            vae, reason = _paged_vae(file, state, LoadOptions(options.matmul, options.kernels))
        except quant.CheckpointError as error:
            reason = f"{error.layer}: {error.problem}" if error.layer else error.problem
    if vae is None:
        vae = built([file], "VAE", lambda: comfy.sd.VAE(sd=_for_stock(state), metadata=file.metadata))
    if reason is not None and vae.first_stage_model is not None:
        _decline(vae, f"the VAE of {file.name}", reason)
    return vae


def _paged_vae(
    file: quant.Checkpoint, state: dict[str, Tensor], options: LoadOptions
) -> tuple[Any, str | None]:
    """The VAE, or else why it is not paged."""
    if reason := probe.obstacle(comfy.model_management.vae_device()):
        return None, reason
    vae = built([file], "VAE", lambda: vaes.build(dict(state), file.metadata, paging=True))
    if reason := vaes.obstacle(vae):
        return None, reason
    vaes.lend_estimates(vae)
    finish(vae.patcher, VAE, [file], options, True, None)
    vae.__class__ = vaes.PagedVAE  # The host names the class itself.
    if not options.only_check:
        compiling.for_a_vae(vae, options)
    return vae, None


def _for_stock(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Stock layers may adopt a tensor and write to it, and our mapping is read-only."""
    return {key: value if type(value) is Tensor else value.clone() for key, value in state.items()}


def _decline(vae: Any, name: str, reason: str) -> None:
    log.info("PagedQuant leaves %s to ComfyUI's own memory management: %s.", name, reason)
    declined.note(vae, name, declined.HOST, reason)


def _reloading(load: Callable[..., Any], *arguments: Any, part: int | None = None) -> tuple[Any, ...]:
    """How the host is to get a new patcher for a CLIP or a VAE, which may be a `part` of a checkpoint."""

    def reload(*given: Any, **_: Any) -> Any:
        return (load(*given) if part is None else load(*given)[part]).patcher

    return reload, arguments


def _can_page(name: str, device: torch.device, options: LoadOptions) -> bool:
    obstacle = None if options.only_check else probe.obstacle(device)
    if obstacle:
        ignored = (
            "" if options == LoadOptions() else " matmul, kernels, quantize and attention have no effect."
        )
        log.warning("PagedQuant leaves %s to ComfyUI's own memory management: %s.%s", name, obstacle, ignored)
    return not obstacle


def _arguments(paging: bool, *names: str, encoder: str | None = None) -> dict[str, Any]:
    if not paging:
        return {}
    from ..operations import PagedOperations  # subclasses what the probe has only now vouched for

    arguments: dict[str, Any] = {name: {"custom_operations": PagedOperations} for name in names}
    if encoder:
        arguments[encoder]["initial_device"] = torch.device("cpu")  # or its constructor loads it at once
    return {**arguments, "disable_dynamic": True}


def state_dict(
    file: quant.Checkpoint, paging: bool, paged_parts: tuple[str, ...] = ("",), left_out: tuple[str, ...] = ()
) -> dict[str, Tensor]:
    """A quantized layer is one lazy tensor of its true shape, so no renaming can part it from its scales."""
    state: dict[str, Tensor] = {}
    rewritten = _rewritten_by_the_host(file)
    for key, value in file.entries.items():
        if key.startswith(left_out):
            continue
        ours = paging and key.startswith(paged_parts) and key not in rewritten
        if isinstance(value, Tensor):
            # Stock layers may adopt a tensor and write to it, and the mapping is read-only.
            state[key] = value if ours else value.clone()
        elif ours:
            state[key] = LazyWeight.of(value, torch.bfloat16)
        elif not paging and value.stock_readable and key.startswith(paged_parts) and not rewritten:
            state.update(
                {name: part.clone() for name, part in value.state_dict(key.removesuffix("weight")).items()}
            )
        else:
            state[key] = value.dequantize(torch.bfloat16)
    return state


def _rewritten_by_the_host(file: quant.Checkpoint) -> set[str]:
    """Its converter for Diffusers' names swaps the halves of the last modulation layers, in place."""
    if not has_diffusers_names(file.entries):
        return set()
    log.info(
        "PagedQuant: %s has Diffusers' names. ComfyUI joins its q, k and v, which stay decoded in RAM.",
        file.name,
    )
    contexts = [found for key in file.entries if (found := _CONTEXT_MODULATION.search(key))]
    last = max((int(found[1]) for found in contexts), default=None)
    return {key for key in file.entries if "norm_out.linear." in key} | {
        found.string for found in contexts if int(found[1]) == last
    }


def built(files: Sequence[quant.Checkpoint], wanted: str, build: Callable[[], Any]) -> Any:
    with watching() as offers:
        try:
            result = build()
        except quant.CheckpointError:
            raise
        except _FROM_A_STRANGE_FILE as error:
            if isinstance(error, torch.cuda.OutOfMemoryError):
                raise
            raise refusals.unbuildable(files, wanted, error, offers) from error
    if result is None:
        raise refusals.wrong_kind(files[0], wanted)
    return result


def finish(
    patcher: Any,
    kind: ModelKind,
    files: Sequence[quant.Checkpoint],
    options: LoadOptions,
    paging: bool,
    reload: tuple[Any, ...] | None,
) -> Any:
    # Some checkpoints' encoder is a tokenizer alone.
    if paging and any(map(is_paged_layer, patcher.model.modules())):
        from .assembly import page

        page(patcher, kind, files, options)
    else:
        Audit(patcher.model, kind, files).check()
    patcher.cached_patcher_init = reload  # how the host makes a copy for another GPU
    return patcher
