"""Joins `aimdo` and `quant` as plain PyTorch: paged layers, adapters and statistics."""

from .adapters import KroneckerBranch, LayerPatch, LowRankBranch
from .budget import Surroundings
from .layer import PagedLayer
from .lazy import LazyWeight
from .limits import Limits
from .model import PagedModel, arbiter_of, live_models, next_model_id
from .modules import PagedEmbedding, PagedLinear, page_module
from .sizes import size_text

__all__ = [
    "KroneckerBranch",
    "LayerPatch",
    "LazyWeight",
    "Limits",
    "LowRankBranch",
    "PagedEmbedding",
    "PagedLayer",
    "PagedLinear",
    "PagedModel",
    "Surroundings",
    "arbiter_of",
    "live_models",
    "next_model_id",
    "page_module",
    "size_text",
]
