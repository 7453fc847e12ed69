"""Quantized layouts, checkpoint files and kernels. Knows nothing of paging or of ComfyUI."""

from __future__ import annotations

from . import formats
from .errors import CheckpointError, LayoutError, UnsupportedFile
from .files.checkpoint import Checkpoint, open_checkpoint
from .files.encoders import open_encoders
from .files.kinds import guess_kind
from .files.mapped import MappedFile
from .files.report import inspect_checkpoint, report_text
from .files.write.conversion import ConversionReport, convert_file, save_quantized
from .known_formats import QUANT_ALGOS, get_layout_class, register_layout_class
from .ops import (
    KERNEL_CHOICES,
    MATMUL_MODES,
    DecodePlan,
    LinearPlan,
    LowRank,
    QuantizePlan,
    plan_decode,
    plan_linear,
    plan_quantize,
    register_layout_op,
)
from .packed import Layout, PackedWeight
from .quantizer import WRITABLE_FORMATS, quantize, requantize
from .selection import roundable_floats, should_quantize

__all__ = [
    "KERNEL_CHOICES",
    "MATMUL_MODES",
    "QUANT_ALGOS",
    "WRITABLE_FORMATS",
    "Checkpoint",
    "CheckpointError",
    "ConversionReport",
    "DecodePlan",
    "Layout",
    "LayoutError",
    "LinearPlan",
    "LowRank",
    "MappedFile",
    "PackedWeight",
    "QuantizePlan",
    "UnsupportedFile",
    "convert_file",
    "formats",
    "get_layout_class",
    "guess_kind",
    "inspect_checkpoint",
    "open_checkpoint",
    "open_encoders",
    "plan_decode",
    "plan_linear",
    "plan_quantize",
    "quantize",
    "register_layout_class",
    "register_layout_op",
    "report_text",
    "requantize",
    "roundable_floats",
    "save_quantized",
    "should_quantize",
]
