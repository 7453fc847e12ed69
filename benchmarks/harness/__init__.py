"""Drives a real ComfyUI server with generated models. The benchmark and the host tests share it."""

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
