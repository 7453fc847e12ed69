"""Quantized layouts, checkpoint files and kernels. Knows nothing of paging or of ComfyUI."""

from __future__ import annotations

from . import formats
from .errors import CheckpointError, LayoutError
from .files.checkpoint import Checkpoint, open_checkpoint
from .files.kinds import guess_kind
from .files.mapped import MappedFile
from .layout import QUANT_ALGOS, Layout, get_layout_class, register_layout_class
from .packed import PackedWeight
from .quantizer import WRITABLE_FORMATS, quantize, requantize
from .selection import should_quantize

__all__ = [
    "QUANT_ALGOS",
    "WRITABLE_FORMATS",
    "Checkpoint",
    "CheckpointError",
    "Layout",
    "LayoutError",
    "MappedFile",
    "PackedWeight",
    "formats",
    "get_layout_class",
    "guess_kind",
    "open_checkpoint",
    "quantize",
    "register_layout_class",
    "requantize",
    "should_quantize",
]
