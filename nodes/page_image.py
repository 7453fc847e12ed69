"""Draws a snapshot's pages as a picture, in the panel's dark colours and with its shapes."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from ..runtime import size_text

WIDTH = 768
MARGIN = 24
COLORS = {"resident": "#4c9aff", "pinned": "#c39bff", "streamed": "#f2a73b", "absent": "#5b6069"}
_BACKGROUND, _TEXT, _MUTED = "#18191c", "#f1f2f4", "#a3a8b1"
_STREAMED_TINT = "#4c3b23"
_RESIDENT, _PINNED = 1, 2
_LINE = 24
_LINE_CHARACTERS = 96
_GAP = 2
# Cells shrink until a model's grid is about this tall.
_GRID_HEIGHT = 240
# Each divides the grid's width.
_PITCHES = (20, 16, 12, 10, 8, 6)


def draw_pages(models: Sequence[Mapping[str, Any]]) -> Image.Image:
    blocks = [_model_block(model) for model in models] or [_text_block("No paged model is loaded.")]
    blocks.append(_legend_block())
    image = Image.new("RGB", (WIDTH, MARGIN + sum(block.height + MARGIN for block in blocks)), _BACKGROUND)
    top = MARGIN
    for block in blocks:
        image.paste(block, (0, top))
        top += block.height + MARGIN
    return image


def _canvas(height: int) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (WIDTH, height), _BACKGROUND)
    return image, ImageDraw.Draw(image)


def _write(draw: ImageDraw.ImageDraw, x: int, y: int, text: str, color: str, size: int = 14) -> None:
    draw.text((x, y), " ".join(text.split()), fill=color, font=ImageFont.load_default(size))


def _text_block(text: str) -> Image.Image:
    image, draw = _canvas(_LINE)
    _write(draw, MARGIN, 0, text, _TEXT, 17)
    return image


def _model_block(model: Mapping[str, Any]) -> Image.Image:
    states = [_state(model, page) for page in range(len(model["pages"]))]
    width = WIDTH - 2 * MARGIN
    pitch = next(
        (side for side in _PITCHES if side * side * len(states) <= width * _GRID_HEIGHT), _PITCHES[-1]
    )
    columns = width // pitch
    top = 2 * _LINE + _GAP
    bottom = top + math.ceil(len(states) / columns) * pitch + _GAP
    remarks = [line for text in _block_remarks(model) for line in textwrap.wrap(text, _LINE_CHARACTERS)]
    image, draw = _canvas(bottom + len(remarks) * _LINE)
    _write(draw, MARGIN, 0, model["title"], _TEXT, 17)
    _write(draw, MARGIN, _LINE, _summary(model), _MUTED)
    for row, remark in enumerate(remarks):
        _write(draw, MARGIN, bottom + 3 * _GAP + row * _LINE, remark, _MUTED)

    def corner(page: int) -> tuple[int, int]:
        return MARGIN + page % columns * pitch, top + page // columns * pitch

    for page, state in enumerate(states):
        _cell(draw, *corner(page), pitch - _GAP, state)
    for page in range(min(model["floor_pages"], len(states))):
        x, y = corner(page)
        draw.rectangle((x, y + pitch - _GAP - 2, x + pitch - _GAP - 1, y + pitch - _GAP - 1), fill=_TEXT)
    if model["loaded"] and model["watermark_pages"] < len(states):
        x, y = corner(model["watermark_pages"])
        draw.rectangle((x - _GAP, y - _GAP, x - 1, y + pitch - 1), fill=_TEXT)
    return image


def _state(model: Mapping[str, Any], page: int) -> str:
    flags = model["pages"][page]
    if flags & _RESIDENT:
        return "pinned" if flags & _PINNED else "resident"
    return "streamed" if model["loaded"] and page >= model["watermark_pages"] else "absent"


def _summary(model: Mapping[str, Any]) -> str:
    resident = min(model["resident_bytes"], model["total_bytes"])
    mark = f"watermark at page {model['watermark_pages']} of {len(model['pages'])}"
    return (
        f"{size_text(resident)} of {size_text(model['total_bytes'])} resident on {model['device']}, "
        f"{mark if model['loaded'] else 'not in use'}"
    )


def _block_remarks(model: Mapping[str, Any]) -> list[str]:
    names: dict[str | None, list[str]] = {}
    for group in model.get("blocks") or ():
        names.setdefault(None if group["fused"] else group["reason"], []).append(group["names"])
    cuts = dict.fromkeys(cause for group in model.get("blocks") or () for cause in group["breaks"])
    return [
        f"Fused: {', '.join(blocks)}" if reason is None else f"Not fused: {', '.join(blocks)} ({reason})"
        for reason, blocks in names.items()
    ] + [f"Fused up to and after {cause.replace('`', '')}" for cause in cuts]


def _cell(draw: ImageDraw.ImageDraw, x: int, y: int, side: int, state: str) -> None:
    """Each state has a shape of its own, so the picture reads without colour."""
    right, bottom, color = x + side - 1, y + side - 1, COLORS[state]
    if state == "absent":
        draw.rectangle((x, y, right, bottom), outline=color)
    elif state == "streamed":
        draw.rectangle((x, y, right, bottom), fill=_STREAMED_TINT)
        draw.line((x + 1, bottom - 1, right - 1, y + 1), fill=color, width=max(1, side // 6))
    else:
        draw.rectangle((x, y, right, bottom), fill=color)
    if state == "pinned":
        inset = side // 3
        draw.rectangle((x + inset, y + inset, right - inset, bottom - inset), fill=_BACKGROUND)


def _legend_block() -> Image.Image:
    image, draw = _canvas(16)
    lefts = range(MARGIN, WIDTH, 116)
    for x, state in zip(lefts, COLORS, strict=False):
        _cell(draw, x, 1, 14, state)
    draw.rectangle((lefts[4] + 10, 0, lefts[4] + 11, 15), fill=_TEXT)
    draw.rectangle((lefts[5], 13, lefts[5] + 13, 14), fill=_TEXT)
    for x, label in zip(lefts, (*COLORS, "watermark", "floor"), strict=False):
        _write(draw, x + 20, 0, label, _MUTED)
    return image
