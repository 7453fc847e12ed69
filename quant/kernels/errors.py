"""Why a kernel cannot be used."""

from __future__ import annotations


class Unsupported(Exception):
    """An implementation cannot serve this layer, and the next one is tried. The message says why."""


class BuildError(Unsupported):
    """A kernel that suits the layer could not be compiled or loaded."""
