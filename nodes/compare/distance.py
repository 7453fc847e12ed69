"""How far two results are apart, in numbers and in words."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]

#: From the nearest to the furthest.
LEVELS = ("same", "invisible", "details", "composition", "different")

# The limits are rules of thumb. A tile has changed if its pixels moved by more than so many of 255 levels.
_TILE, _VISIBLE_LEVELS, _NEGLIGIBLE_AREA = 8, 5, 0.001
# The layout is a thumbnail of so many cells a side. Its error is a share of its own contrast.
_CELLS, _LEAST_CONTRAST, _SAME_PICTURE, _SAME_COMPOSITION = 16, 2.0, 0.1, 0.5
# The same, for sound and latents: the error as a share of the signal.
_SHARES = {"invisible": 0.01, "details": 0.1, "composition": 0.5, "different": math.inf}


class Distance(NamedTuple):
    level: str
    text: str
    #: Over all frames. None if they are the same, or are no pictures.
    psnr: float | None = None
    worst_frame: int = 0


def between_pictures(stock: Array, ours: Array, noun: str) -> Distance:
    """Both are frames x height x width x channels, in 8 bits. The worst frame decides the words."""
    if stock.shape != ours.shape:
        return Distance("different", f"A {noun} of another size or length.")
    frames = [_frame_distance(*pair) for pair in zip(stock, ours, strict=True)]
    if not any(frame.squared_error for frame in frames):
        return Distance("same", f"The same {noun}, pixel for pixel.")
    worst = max(range(len(frames)), key=frames.__getitem__)
    level, area = LEVELS[frames[worst].level], _percent(frames[worst].changed_area)
    text = {
        "invisible": f"The same {noun} to the eye. Its pixels differ too little to see.",
        "details": f"The same {noun}, with other fine detail in {area} of it.",
        "composition": f"The same composition, but shapes or colours differ in {area} of it.",
        "different": f"A different {noun}.",
    }[level]
    if len(frames) > 1 and level != "invisible":
        text += f" {'Frame' if noun == 'clip' else 'Number'} {worst + 1} of {len(frames)} differs most."
    squared_error = sum(frame.squared_error for frame in frames) / len(frames)
    return Distance(level, text, 10 * math.log10(255**2 / squared_error), worst)


def between_signals(stock: Array, ours: Array, noun: str) -> Distance:
    if stock.shape != ours.shape:
        return Distance("different", f"A {noun} of another size or length.")
    if np.array_equal(stock, ours):
        return Distance("same", f"The same {noun}, value for value.")
    sizes = [float(np.linalg.norm(each.astype(np.float64))) for each in (stock - ours, stock, ours)]
    share = sizes[0] / (sizes[1] or sizes[2])
    level = next(level for level, most in _SHARES.items() if share <= most)
    return Distance(level, f"The {noun} differs by {_percent(share)} of its strength.")


def between_texts(stock: str, ours: str) -> Distance:
    if stock == ours:
        return Distance("same", "The same text, letter for letter.")
    pairs = enumerate(zip(stock, ours, strict=False))
    shared = next((index for index, (a, b) in pairs if a != b), min(len(stock), len(ours)))
    return Distance(
        "different", f"Another text, from character {shared + 1} of {max(len(stock), len(ours))} on."
    )


class _Frame(NamedTuple):
    level: int
    squared_error: float
    changed_area: float


def _frame_distance(stock: Array, ours: Array) -> _Frame:
    if np.array_equal(stock, ours):
        return _Frame(0, 0.0, 0.0)
    reference = stock.astype(np.float32)
    difference = ours - reference
    squares = np.square(difference).mean(axis=2, keepdims=True)
    changed = float((_means(squares, _TILE) > _VISIBLE_LEVELS**2).mean())
    cell = math.ceil(max(stock.shape[:2]) / _CELLS)
    contrast = max(math.sqrt(_means(reference, cell).var(axis=(0, 1)).mean()), _LEAST_CONTRAST)
    layout_error = math.sqrt(np.square(_means(difference, cell)).mean()) / contrast
    if changed <= _NEGLIGIBLE_AREA:
        level = "invisible"
    elif layout_error <= _SAME_PICTURE:
        level = "details"
    else:
        level = "composition" if layout_error <= _SAME_COMPOSITION else "different"
    return _Frame(LEVELS.index(level), float(squares.mean()), changed)


def _means(picture: Array, side: int) -> Array:
    """Of each square of `side` pixels. Those at the far edges may be smaller."""
    for axis in (0, 1):
        starts = np.arange(0, picture.shape[axis], side)
        sizes = np.diff(starts, append=picture.shape[axis]).reshape(-1, *[1] * (2 - axis))
        picture = np.add.reduceat(picture, starts, axis) / sizes
    return picture


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"
