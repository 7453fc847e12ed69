"""Attention on the int8 tensor cores, and the choice among its kernels. docs/attention.md has the recipe."""

from ..fusion import Heads
from ..sparsity import BLOCK, TAU, Sparsity
from .codes import Codes, Problem
from .plan import Int8Attention, plan_attention, sampled_tokens
from .request import AttentionPlan, AttentionRequest, CallForm, Operands, pairs_of_blocks
from .routes import route_attention

__all__ = [
    "BLOCK",
    "TAU",
    "AttentionPlan",
    "AttentionRequest",
    "CallForm",
    "Codes",
    "Heads",
    "Int8Attention",
    "Operands",
    "Problem",
    "Sparsity",
    "pairs_of_blocks",
    "plan_attention",
    "route_attention",
    "sampled_tokens",
]
