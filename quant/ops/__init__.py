"""Chooses an implementation for each layer, once, and binds it to the layer's bytes."""

from __future__ import annotations

from ..kernels.errors import Unsupported
from .arithmetic import MATMUL_MODES
from .planner import plan_decode, plan_linear, plan_quantize
from .plans import DecodePlan, LinearPlan, LowRank, QuantizePlan, Request
from .registry import KERNEL_CHOICES, register_layout_op

__all__ = [
    "KERNEL_CHOICES",
    "MATMUL_MODES",
    "DecodePlan",
    "LinearPlan",
    "LowRank",
    "QuantizePlan",
    "Request",
    "Unsupported",
    "plan_decode",
    "plan_linear",
    "plan_quantize",
    "register_layout_op",
]
