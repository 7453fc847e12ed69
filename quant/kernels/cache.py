"""Compiled kernels on disk. Processes may share the folder, and it may be deleted at any time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import uuid
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


@functools.cache
def cache_folder() -> Path:
    chosen = os.environ.get("PAGED_QUANT_CACHE")
    if chosen:
        return Path(chosen)
    root = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    # Path.home() raises for a user with no home, as in some containers. This form does not.
    return Path(root or os.path.expanduser("~/.cache")) / "paged-quant" / "kernels"


def read(name: str) -> bytes | None:
    """None unless the entry is whole: the driver takes no length, and would read past a short one."""
    try:
        stored = (cache_folder() / name).read_bytes()
    except OSError:
        return None
    digest, binary = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return binary if hashlib.sha256(binary).digest() == digest else None


def write(name: str, binary: bytes) -> None:
    """Renames into place, so that no reader sees a part. A failure costs only a compile at the next start."""
    temporary = cache_folder() / f"{uuid.uuid4().hex}.tmp"
    with contextlib.suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_bytes(hashlib.sha256(binary).digest() + binary)
            temporary.replace(cache_folder() / name)
        finally:
            temporary.unlink(missing_ok=True)
