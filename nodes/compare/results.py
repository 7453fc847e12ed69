"""What a run made, kept on the disk so that it takes no RAM from the runs after it."""

from __future__ import annotations

import io
import uuid
import wave
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from .distance import Array, Distance, between_pictures, between_signals, between_texts


@dataclass(frozen=True)
class Result:
    #: picture, clip, sound, latent or text
    kind: str
    path: Path
    shape: tuple[int, ...]
    is_finite: bool = True
    #: Frames or samples in a second.
    rate: float | None = None

    def values(self) -> Array:
        return np.load(self.path, mmap_mode="r")  # type: ignore[no-any-return]

    def distance_from(self, other: Result) -> Distance:
        if not (self.is_finite and other.is_finite):
            whose = "Both hold" if self.is_finite == other.is_finite else "One of the two holds"
            return Distance("different", f"{whose} values that are no numbers, so the {self.kind} is broken.")
        if self.kind != other.kind:
            return Distance("different", f"A {self.kind} in place of a {other.kind}.")
        if self.kind == "text":
            return between_texts(other.values().item(), self.values().item())
        between = between_pictures if self.kind in ("picture", "clip") else between_signals
        return between(other.values(), self.values(), self.kind)

    def media(self, frame: int) -> tuple[bytes, str]:
        """And its media type. Nothing is compressed with a loss, which would add differences of its own."""
        content = io.BytesIO()
        if self.kind == "text":
            return self.values().item().encode(errors="replace"), "text/plain"
        if self.kind == "latent" or not 0 <= frame < self.shape[0]:
            raise LookupError(frame)
        values = np.array(self.values()[frame])
        if self.kind != "sound":
            Image.fromarray(values[..., 0] if values.shape[2] == 1 else values).save(
                content, "PNG", compress_level=1
            )
            return content.getvalue(), "image/png"
        with wave.open(content, "wb") as sound:
            sound.setparams((len(values), 2, round(self.rate or 0), 0, "NONE", ""))
            sound.writeframes((np.nan_to_num(values).T.clip(-1, 1) * 32767).astype("<i2").tobytes())
        return content.getvalue(), "audio/wav"


def keep(value: Any, folder: Path) -> Iterator[Result]:
    """A clip with sound is two results. What cannot be compared, such as a mesh, is none."""
    path = folder / f"{uuid.uuid4().hex}.npy"
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(value, torch.Tensor) and value.dim() == 3:  # masks
        value = value[..., None]
    if isinstance(value, torch.Tensor) and value.dim() == 4 and value.shape[3] <= 4 and value.numel():
        yield _keep_frames("picture", value, path, None)
    elif hasattr(value, "get_components"):
        parts = value.get_components()
        yield _keep_frames("clip", parts.images, path, float(parts.frame_rate))
        yield from keep(parts.audio, folder)
    elif isinstance(value, dict) and "waveform" in value:
        yield _keep_signal("sound", value["waveform"], path, value["sample_rate"])
    elif isinstance(value, dict) and "samples" in value:
        tensors = getattr(value["samples"], "tensors", [value["samples"]])  # A latent with sound has two.
        yield _keep_signal("latent", torch.cat([each.flatten() for each in tensors]), path, None)
    elif isinstance(value, str):
        np.save(path, np.array([value]))
        yield Result("text", path, (1,))


def _keep_frames(kind: str, frames: torch.Tensor, path: Path, rate: float | None) -> Result:
    """In 8 bits, cut off as ComfyUI's nodes do when they save."""
    shape, is_finite = tuple(frames.shape), True
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
        for frame in frames:
            is_finite &= bool(frame.isfinite().all())
            file.write((frame.float().nan_to_num() * 255).clamp(0, 255).byte().cpu().numpy().tobytes())
    return Result(kind, path, shape, is_finite, rate)


def _keep_signal(kind: str, values: torch.Tensor, path: Path, rate: float | None) -> Result:
    np.save(path, values.float().cpu().numpy())
    return Result(kind, path, tuple(values.shape), bool(values.isfinite().all()), rate)
