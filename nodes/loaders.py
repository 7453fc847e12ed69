"""The three loaders."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from .. import quant
from ..runtime.quantizing import QUANTIZE_CHOICES
from .host import folders, loading
from .host.options import LoadOptions

_NO_FILE = "none"
_MORE_ENCODERS = ("clip_name2", "clip_name3", "clip_name4")


def _option_inputs() -> list[Any]:
    return [
        io.Combo.Input(
            "matmul",
            options=list(quant.MATMUL_MODES),
            default="auto",
            tooltip="auto computes as the file intends. exact decodes the weights and leaves activations "
            "alone. fast also sends nvfp4, mxfp8 and GGUF weights through the 8-bit tensor cores, which "
            "costs some accuracy.",
        ),
        io.Combo.Input(
            "kernels",
            options=list(quant.KERNEL_CHOICES),
            default="auto",
            tooltip="auto takes the fastest that is available. kitchen prefers comfy-kitchen's kernels, "
            "native prefers PagedQuant's own, and torch uses neither.",
        ),
        io.Combo.Input(
            "quantize",
            options=list(QUANTIZE_CHOICES),
            default="none",
            tooltip="Converts the float layers to this format while loading. The result lives in RAM; "
            "SaveQuantizedModel writes it to a file once and for all.",
        ),
    ]


class LoadQuantizedModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LoadQuantizedModel",
            display_name="Load Quantized Model",
            category="paged_quant",
            description="Loads a diffusion model, quantized or not. What does not fit in VRAM is streamed.",
            inputs=[
                io.Combo.Input(
                    "unet_name",
                    options=folders.model_names("diffusion_models"),
                    tooltip="A safetensors or GGUF file in models/diffusion_models.",
                ),
                *_option_inputs(),
            ],
            outputs=[io.Model.Output(tooltip="The paged model.")],
        )

    @classmethod
    def fingerprint_inputs(cls, unet_name: str | None = None, **_: Any) -> Any:
        return folders.file_identity("diffusion_models", unet_name or "")

    @classmethod
    def execute(cls, unet_name: str, **options: str) -> io.NodeOutput:
        path = folders.model_path("diffusion_models", unet_name)
        return io.NodeOutput(loading.load_model(path, LoadOptions(**options)))


class LoadQuantizedCLIP(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        names = folders.model_names("text_encoders")
        return io.Schema(
            node_id="LoadQuantizedCLIP",
            display_name="Load Quantized CLIP",
            category="paged_quant",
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
                        options=[_NO_FILE, *names],
                        default=_NO_FILE,
                        optional=True,
                        tooltip="One more encoder, for models that use several.",
                    )
                    for name in _MORE_ENCODERS
                ),
            ],
            outputs=[io.Clip.Output(tooltip="The paged text encoders.")],
        )

    @staticmethod
    def _names(inputs: dict[str, Any]) -> list[str]:
        return [
            name
            for key in ("clip_name", *_MORE_ENCODERS)
            if (name := inputs.get(key)) not in (None, _NO_FILE)
        ]

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> Any:
        return [folders.file_identity("text_encoders", name) for name in cls._names(inputs)]

    @classmethod
    def execute(cls, type: str, matmul: str, kernels: str, quantize: str, **files: str) -> io.NodeOutput:
        paths = [folders.model_path("text_encoders", name) for name in cls._names(files)]
        return io.NodeOutput(loading.load_clip(paths, type, LoadOptions(matmul, kernels, quantize)))


class LoadQuantizedCheckpoint(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LoadQuantizedCheckpoint",
            display_name="Load Quantized Checkpoint",
            category="paged_quant",
            description="Loads an all-in-one checkpoint, and pages its model and its text encoders.",
            inputs=[
                io.Combo.Input(
                    "ckpt_name",
                    options=folders.model_names("checkpoints"),
                    tooltip="A safetensors file in models/checkpoints.",
                ),
                *_option_inputs(),
            ],
            outputs=[
                io.Model.Output(tooltip="The paged model."),
                io.Clip.Output(tooltip="The paged text encoders."),
                io.Vae.Output(tooltip="The VAE, as the stock loader gives it."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, ckpt_name: str | None = None, **_: Any) -> Any:
        return folders.file_identity("checkpoints", ckpt_name or "")

    @classmethod
    def execute(cls, ckpt_name: str, **options: str) -> io.NodeOutput:
        path = folders.model_path("checkpoints", ckpt_name)
        return io.NodeOutput(*loading.load_checkpoint(path, LoadOptions(**options)))
