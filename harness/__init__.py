"""What the tests and the benchmarks share. It is not shipped, and the product imports nothing of it.

Most of it drives a real ComfyUI server with generated models. `packed_weights`, `makers` and `stock_routes`
need no server: they make weights in every format, and give stock's arithmetic to compare with.
"""

from .adapters import write_adapter
from .checkpoints import FORMATS, ModelFolder
from .client import Client, PromptError, Result, ServerGoneError, newest_entry
from .families import SAMPLING, TINY_MODELS
from .graph import Graph, Link, Sampling
from .launcher import Server, find_comfy

__all__ = [
    "FORMATS",
    "SAMPLING",
    "TINY_MODELS",
    "Client",
    "Graph",
    "Link",
    "ModelFolder",
    "PromptError",
    "Result",
    "Sampling",
    "Server",
    "ServerGoneError",
    "find_comfy",
    "newest_entry",
    "write_adapter",
]
