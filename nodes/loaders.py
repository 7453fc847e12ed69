"""The loaders. Each takes the inputs of the stock loader that it stands for, under the same names."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from comfy_api.latest import io

from .. import quant
from ..runtime.quantizing import QUANTIZE_CHOICES
from ..workflows import NO_FILE
from . import read_ahead
from .fingerprints import fingerprint, watched_path
from .host.load import devices, loading
from .host.options import ATTENTION_MODES, LoadOptions
from .host.server import folders

_MORE_ENCODERS = ("clip_name2", "clip_name3", "clip_name4")
_ALIASES = ("paged", "PagedQuant", "fp8", "int8", "nvfp4")
# The format of the weights, and the `matmul` that treats the activations as the stock loader does.
_WEIGHT_DTYPES = {
    "fp8_e4m3fn": ("float8_e4m3fn", "exact"),
    "fp8_e4m3fn_fast": ("float8_e4m3fn", "fast"),
    "fp8_e5m2": ("float8_e5m2", "exact"),
}


def _option_inputs() -> list[Any]:
    return [
        io.Combo.Input(
            "matmul",
            options=list(quant.MATMUL_MODES),
            default="auto",
            optional=True,
            tooltip="auto takes this card's fastest matmul within 1.25x of the stock loader's error. fast "
            "also takes float, Q8_0 and Q6_K diffusion models through int8, which costs some accuracy. exact "
            "decodes the weights and rounds nothing else, as auto does in a text encoder.",
        ),
        io.Combo.Input(
            "kernels",
            options=list(quant.KERNEL_CHOICES),
            default="auto",
            optional=True,
            tooltip="auto takes the fastest that is available. native uses only PagedQuant's kernels, "
            "kitchen only comfy-kitchen's, and torch neither. The last two turn off fused blocks.",
        ),
        io.Combo.Input(
            "quantize",
            options=list(QUANTIZE_CHOICES),
            default="none",
            optional=True,
            tooltip="Converts the float layers to this format while loading. The result lives in RAM; "
            "SaveQuantizedModel writes it to a file once and for all.",
        ),
    ]


def _attention_input() -> Any:
    return io.Combo.Input(
        "attention",
        options=list(ATTENTION_MODES),
        default="auto",
        optional=True,
        tooltip="auto takes int8 in long layers of a model whose matmuls run in 8 bits, if the layer passes "
        "a check against exact attention. exact takes the fastest exact kernel, int8 takes int8 whatever its "
        "error, and host leaves the choice to ComfyUI. sparse is as auto, with block-sparse attention in "
        "layers of 12,288 tokens or more: it is faster for clips, and changes the picture.",
    )


def _device_input() -> Any:
    return io.Combo.Input(
        "device",
        options=["default", "cpu"],
        default="default",
        optional=True,
        advanced=True,
        tooltip="cpu keeps the encoders off the card, as in the stock loaders.",
    )


def _with_weight_dtype(options: LoadOptions, weight_dtype: str, path: Path) -> LoadOptions:
    """As in the stock loader, it means nothing for a quantized file. The node's own options outrank it."""
    # A link can bring any value, and the stock loader takes one that it does not know for the default.
    if weight_dtype not in _WEIGHT_DTYPES or options.quantize != "none":
        return options
    entries = quant.open_checkpoint(path).entries.values()
    weights = [e if isinstance(e, quant.PackedWeight) else quant.PackedWeight.plain(e) for e in entries]
    if not all(weight.is_plain for weight in weights):
        return options
    format, matmul = _WEIGHT_DTYPES[weight_dtype]
    if matmul == "exact" and devices.rewrites_fp8():
        matmul = "auto"  # unlike fp8 inputs, that route is within the allowed error of stock's decoding
    if any(weight.tensors["weight"].dtype in (torch.float8_e4m3fn, torch.float8_e5m2) for weight in weights):
        format, matmul = "none", "fast" if matmul == "fast" else "auto"  # the file is cast already
    return replace(options, quantize=format, matmul=matmul if options.matmul == "auto" else options.matmul)


def _load_clip(paths: list[Path], clip_type: str, device: str, options: dict[str, Any]) -> io.NodeOutput:
    try:
        with read_ahead.loading():
            clip = loading.load_clip(paths, clip_type, LoadOptions(**options))
    except quant.UnsupportedFile as error:
        # That advice would lead in a circle, since an LTX checkpoint alone gives no encoder.
        if clip_type != "ltxv" or "LoadQuantizedCheckpoint" not in error.fix:
            raise
        problem = "LTX-2's encoder is Gemma plus the text_embedding_projection of an LTX-2 checkpoint"
        fix = "Give those two files to LoadQuantizedLTXEncoder."
        raise quant.UnsupportedFile(error.file, problem, fix) from None
    if device == "cpu":
        devices.keep_on_cpu(clip)
    return io.NodeOutput(clip)


class LoadQuantizedModel(io.ComfyNode):
    @staticmethod
    def outputs() -> list[Any]:
        return [io.Model.Output(tooltip="The paged model.")]

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LoadQuantizedModel",
            display_name="Load Quantized Model",
            category="paged_quant",
            search_aliases=[*_ALIASES, "gguf", "unet", "UNETLoader", "Load Diffusion Model"],
            description="Loads a diffusion model, quantized or not. What does not fit in VRAM is streamed.",
            inputs=[
                io.Combo.Input(
                    "unet_name",
                    options=folders.model_names("diffusion_models"),
                    tooltip="A safetensors or GGUF file in models/diffusion_models.",
                ),
                *_option_inputs(),
                io.Combo.Input(
                    "weight_dtype",
                    options=["default", *_WEIGHT_DTYPES],
                    default="default",
                    optional=True,
                    advanced=True,
                    tooltip="As in Load Diffusion Model: keeps a float file's weights in fp8. "
                    "_fast also sets matmul to fast. quantize and matmul outrank it.",
                ),
                _attention_input(),
            ],
            outputs=cls.outputs(),
        )

    @classmethod
    def fingerprint_inputs(cls, unet_name: str | None = None, **_: Any) -> Any:
        return fingerprint("diffusion_models", unet_name)

    @classmethod
    def execute(cls, unet_name: str, weight_dtype: str = "default", **options: Any) -> io.NodeOutput:
        path = watched_path("diffusion_models", unet_name)
        chosen = _with_weight_dtype(LoadOptions(**options), weight_dtype, path)
        with read_ahead.loading():
            model = loading.load_model(path, chosen, weight_dtype in _WEIGHT_DTYPES)
        return io.NodeOutput(model)


class LoadQuantizedCLIP(io.ComfyNode):
    @staticmethod
    def outputs() -> list[Any]:
        return [io.Clip.Output(tooltip="The paged text encoders.")]

    @classmethod
    def define_schema(cls) -> io.Schema:
        names = folders.model_names("text_encoders")
        return io.Schema(
            node_id="LoadQuantizedCLIP",
            display_name="Load Quantized CLIP",
            category="paged_quant",
            search_aliases=[*_ALIASES, "gguf", "text encoder", "CLIPLoader", "DualCLIPLoader", "Load CLIP"],
            description="Loads one to four text encoders. What does not fit in VRAM is streamed.",
            inputs=[
                io.Combo.Input(
                    "clip_name", options=names, tooltip="A safetensors or GGUF file in models/text_encoders."
                ),
                io.Combo.Input(
                    "type",
                    options=loading.clip_types(),
                    default="stable_diffusion",
                    tooltip="The model family that the encoders serve, as in the stock loaders.",
                ),
                *_option_inputs(),
                *(
                    io.Combo.Input(
                        name,
                        options=[NO_FILE, *names],
                        default=NO_FILE,
                        optional=True,
                        tooltip="One more encoder, for models that use several.",
                    )
                    for name in _MORE_ENCODERS
                ),
                _device_input(),
            ],
            outputs=cls.outputs(),
        )

    @staticmethod
    def _names(inputs: dict[str, Any]) -> list[Any]:
        return [
            name for key in ("clip_name", *_MORE_ENCODERS) if (name := inputs.get(key, NO_FILE)) != NO_FILE
        ]

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> Any:
        return [fingerprint("text_encoders", name) for name in cls._names(inputs)]

    @classmethod
    def execute(cls, type: str, device: str = "default", **inputs: str) -> io.NodeOutput:
        paths = [watched_path("text_encoders", name) for name in cls._names(inputs) if name is not None]
        options = {key: value for key, value in inputs.items() if not key.startswith("clip_name")}
        return _load_clip(paths, type, device, options)


class LoadQuantizedLTXEncoder(io.ComfyNode):
    outputs = staticmethod(LoadQuantizedCLIP.outputs)

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LoadQuantizedLTXEncoder",
            display_name="Load Quantized LTX Encoder",
            category="paged_quant",
            search_aliases=[*_ALIASES, "gemma", "LTX-2", "Load LTXV Audio Text Encoder"],
            description="Loads LTX-2's text encoder: Gemma, and the part of it that lies in the checkpoint.",
            inputs=[
                io.Combo.Input(
                    "text_encoder",
                    options=folders.model_names("text_encoders"),
                    tooltip="Gemma, as a safetensors or GGUF file in models/text_encoders.",
                ),
                io.Combo.Input(
                    "ckpt_name",
                    options=folders.model_names("checkpoints"),
                    tooltip="The LTX-2 checkpoint in models/checkpoints. Only its text layers are read.",
                ),
                *_option_inputs(),
                _device_input(),
            ],
            outputs=cls.outputs(),
        )

    @classmethod
    def fingerprint_inputs(
        cls, text_encoder: str | None = None, ckpt_name: str | None = None, **_: Any
    ) -> Any:
        return [fingerprint("text_encoders", text_encoder), fingerprint("checkpoints", ckpt_name)]

    @classmethod
    def execute(
        cls, text_encoder: str, ckpt_name: str, device: str = "default", **options: Any
    ) -> io.NodeOutput:
        paths = [watched_path("text_encoders", text_encoder), watched_path("checkpoints", ckpt_name)]
        return _load_clip(paths, "ltxv", device, options)


class LoadQuantizedCheckpoint(io.ComfyNode):
    @staticmethod
    def outputs() -> list[Any]:
        return [
            io.Model.Output(tooltip="The paged model."),
            io.Clip.Output(tooltip="The paged text encoders."),
            io.Vae.Output(tooltip="The paged VAE."),
        ]

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LoadQuantizedCheckpoint",
            display_name="Load Quantized Checkpoint",
            category="paged_quant",
            search_aliases=[*_ALIASES, "ckpt", "CheckpointLoaderSimple", "Load Checkpoint"],
            description="Loads an all-in-one checkpoint, and pages its model, its text encoders and its VAE.",
            inputs=[
                io.Combo.Input(
                    "ckpt_name",
                    options=folders.model_names("checkpoints"),
                    tooltip="A safetensors file in models/checkpoints.",
                ),
                *_option_inputs(),
                _attention_input(),
            ],
            outputs=cls.outputs(),
        )

    @classmethod
    def fingerprint_inputs(cls, ckpt_name: str | None = None, **_: Any) -> Any:
        return fingerprint("checkpoints", ckpt_name)

    @classmethod
    def execute(cls, ckpt_name: str, **options: Any) -> io.NodeOutput:
        path = watched_path("checkpoints", ckpt_name)
        with read_ahead.loading():
            model, clip, vae = loading.load_checkpoint(path, LoadOptions(**options))
        return io.NodeOutput(model, clip, vae)


class LoadQuantizedVAE(io.ComfyNode):
    @staticmethod
    def outputs() -> list[Any]:
        return [io.Vae.Output(tooltip="The paged VAE.")]

    @classmethod
    def define_schema(cls) -> io.Schema:
        matmul, kernels, _ = _option_inputs()
        matmul.tooltip = (
            "auto keeps a float file in floats, and takes this card's fastest matmul for a quantized one. "
            "fast also takes float layers and convolutions through int8, which costs some accuracy. exact "
            "decodes the weights and rounds nothing else."
        )
        return io.Schema(
            node_id="LoadQuantizedVAE",
            display_name="Load Quantized VAE",
            category="paged_quant",
            search_aliases=[*_ALIASES, "VAELoader", "Load VAE"],
            description="Loads a VAE, quantized or not. It takes only the VRAM that it needs.",
            inputs=[
                io.Combo.Input(
                    "vae_name",
                    options=folders.model_names("vae"),
                    tooltip="A safetensors or GGUF file in models/vae.",
                ),
                matmul,
                kernels,
            ],
            outputs=cls.outputs(),
        )

    @classmethod
    def fingerprint_inputs(cls, vae_name: str | None = None, **_: Any) -> Any:
        return fingerprint("vae", vae_name)

    @classmethod
    def execute(cls, vae_name: str, **options: Any) -> io.NodeOutput:
        vae = loading.load_vae(watched_path("vae", vae_name), LoadOptions(**options))
        return io.NodeOutput(vae)
