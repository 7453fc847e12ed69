"""Nodes that write and examine model files."""

from __future__ import annotations

import logging
from typing import Any

from comfy_api.latest import io, ui

from .. import quant
from .host import export, folders
from .host.progress import progress
from .host.stock_pager import main_device

logger = logging.getLogger(__name__)

_INSPECTED_FOLDERS = ("diffusion_models", "text_encoders", "checkpoints")


class SaveQuantizedModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SaveQuantizedModel",
            display_name="Save Quantized Model",
            category="paged_quant",
            description="Quantizes a model, LoRAs included, into a file that the stock loader also reads.",
            inputs=[
                io.Model.Input(
                    "model", tooltip="From any loader. An unquantized source gives the least error."
                ),
                io.Combo.Input(
                    "format",
                    options=list(quant.WRITABLE_FORMATS),
                    default="int8_convrot",
                    tooltip="int8_convrot is the most accurate. nvfp4 is about half its size.",
                ),
                io.String.Input(
                    "filename_prefix",
                    default="diffusion_models/quantized",
                    tooltip="Inside the output folder. A number is added, so no file is overwritten.",
                ),
                io.String.Input(
                    "skip_layers",
                    default="",
                    tooltip="More layers to leave unquantized: parts of names, separated by commas, "
                    "with * as a wildcard. Embeddings and the layers outside the blocks always are.",
                ),
            ],
            outputs=[],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, model: Any, format: str, filename_prefix: str, skip_layers: str) -> io.NodeOutput:
        tensors = export.model_tensors(model)
        report = quant.save_quantized(
            tensors,
            folders.output_path(filename_prefix, ".safetensors"),
            format,
            metadata=export.model_metadata(model),
            skip_layers=skip_layers,
            device=model.load_device,
            progress=progress(len(tensors)),
        )
        logger.info("%s", report.summary())
        return io.NodeOutput(ui=ui.PreviewText(report.text()))


class InspectCheckpoint(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = [f"{folder}/{name}" for folder in _INSPECTED_FOLDERS for name in folders.model_names(folder)]
        return io.Schema(
            node_id="InspectCheckpoint",
            display_name="Inspect Checkpoint",
            category="paged_quant",
            description="Reports a file's dialect, formats, suspect scales and kernels, without loading it.",
            inputs=[io.Combo.Input("file", options=files, tooltip="A model, text encoder or checkpoint.")],
            outputs=[io.String.Output(display_name="report", tooltip="The report as text.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, file: str) -> tuple[int, int]:
        status = folders.model_path(*file.split("/", 1)).stat()
        return status.st_size, status.st_mtime_ns

    @classmethod
    def execute(cls, file: str) -> io.NodeOutput:
        path = folders.model_path(*file.split("/", 1))
        text = quant.report_text(quant.inspect_checkpoint(path, main_device()))
        return io.NodeOutput(text, ui=ui.PreviewText(text))
