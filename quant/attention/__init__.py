"""Attention on the int8 tensor cores. docs/attention.md has the recipe."""

from ..fusion import Heads
from .codes import Codes, Problem
from .plan import Int8Attention, plan_attention, sampled_tokens

__all__ = ["Codes", "Heads", "Int8Attention", "Problem", "plan_attention", "sampled_tokens"]
