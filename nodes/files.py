"""Nodes that write and examine model files."""

from __future__ import annotations

import dataclasses
import logging
from pathlib import Path
from typing import Any

from comfy_api.latest import io, ui

from .. import quant
from . import switch
from .host.load import checking
from .host.load.devices import name_for_commands
from .host.patch import export
from .host.server import folders
from .host.server.progress import progress

logger = logging.getLogger(__name__)

_INSPECTED_FOLDERS = ("diffusion_models", "text_encoders", "checkpoints")

# The prefix, path and identity of each file that the node has reported as written.
_written: list[tuple[str, Path, Any]] = []


class SaveQuantizedModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SaveQuantizedModel",
            display_name="Save Quantized Model",
            category="paged_quant",
            search_aliases=["paged", "convert model", "quantize", "fp8", "int8", "nvfp4"],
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
                    tooltip="Inside the output folder, where loaders look only under diffusion_models/. "
                    "A number is added, so no file is overwritten. %date:yyyy-MM-dd% is filled in.",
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
    def fingerprint_inputs(cls, filename_prefix: str | None = None, **_: Any) -> list[int]:
        """Changes when a file goes, so that the cache never reports it. A linked prefix is None here."""
        return [
            number
            for number, (prefix, path, identity) in enumerate(_written)
            if filename_prefix in (None, prefix) and folders.identity(path) != identity
        ]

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
        report = dataclasses.replace(report, source_bytes=export.source_bytes(model))
        logger.info("%s", report.summary())
        _written.append((filename_prefix, report.path, folders.identity(report.path)))
        # A terminal shows a report's end, and a node its start.
        rows = report.text().removesuffix(report.summary()).rstrip()
        table = f"\n\n  Error  Layer\n{rows}" if rows else ""
        return io.NodeOutput(ui=ui.PreviewText(f"{report.summary()}\n{_whereabouts(report.path)}{table}"))


def _whereabouts(path: Path) -> str:
    if name := folders.name_in_menu("diffusion_models", path):
        return f"The loaders list it as {name}, after a refresh (R)."
    return (
        "No diffusion model loader looks in that folder. Move the file to models/diffusion_models, "
        "and next time begin filename_prefix with diffusion_models/."
    )


class InspectCheckpoint(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = [f"{folder}/{name}" for folder in _INSPECTED_FOLDERS for name in folders.model_names(folder)]
        return io.Schema(
            node_id="InspectCheckpoint",
            display_name="Inspect Checkpoint",
            category="paged_quant",
            search_aliases=["paged", "model info", "check file", "safetensors", "gguf"],
            description="Says whether a file loads, and reports its formats, suspect scales and kernels.",
            inputs=[io.Combo.Input("file", options=files, tooltip="A model, text encoder or checkpoint.")],
            outputs=[io.String.Output(display_name="report", tooltip="The report as text.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, file: str | None = None) -> Any:
        if not file:
            return float("nan")
        folder, name = file.split("/", 1)
        return folders.file_identity(folder, name), _matmul_for(folder)

    @classmethod
    def execute(cls, file: str) -> io.NodeOutput:
        folder, name = file.split("/", 1)
        path = folders.model_path(folder, name)
        try:
            contents = quant.report_text(
                quant.inspect_checkpoint(path, name_for_commands(), _matmul_for(folder))
            )
            text = f"{checking.verdict(folder, path)}\n\n{contents}"
        except quant.CheckpointError as error:
            text = f"{error}\n\nPagedQuant's loaders refuse this file."
        return io.NodeOutput(text, ui=ui.PreviewText(text))


def _matmul_for(folder: str) -> str:
    """What a file gets from the switch while that is on, and else from our loader as it comes."""
    matmul = switch.options_in_effect().get("matmul", "auto")
    return "exact" if folder == "text_encoders" and matmul == "auto" else matmul
