"""What looks wrong in a file by its names and shapes alone, for when no model can be built from it."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from ..errors import excerpt
from ..packed import Entry

_IN_A_BLOCK = re.compile(r"(.*?\.)(\d+)(\..+\..+|\.(?!weight$|bias$)\w+)")


def suspects(entries: Mapping[str, Entry]) -> Iterator[str]:
    """Phrases, the surest first. Good files have such things too, so none is a reason to refuse one."""
    leaves = Counter(key.rpartition(".")[0] for key in entries)
    for key, bias in entries.items():
        layer = key.removesuffix(".bias")
        if layer == key:
            continue
        weight, name = entries.get(layer + ".weight"), excerpt(layer, 200)
        if weight is None and leaves[layer] == 1:
            yield f"{name}.weight is missing, though its bias is there"
        elif weight is not None and math.prod(bias.shape) not in weight.shape[:2]:
            yield f"{name}.weight has shape {list(weight.shape)}, and its bias {list(bias.shape)}"
    yield from _unlike_other_blocks(entries)


def _unlike_other_blocks(entries: Mapping[str, Entry]) -> Iterator[str]:
    blocks: dict[str, set[str]] = defaultdict(set)
    shapes: dict[tuple[str, str], dict[str, tuple[int, ...]]] = defaultdict(dict)
    for found in filter(None, map(_IN_A_BLOCK.fullmatch, entries)):
        stack, number, rest = found.groups()
        blocks[stack].add(number)
        shapes[stack, rest][number] = tuple(entries[found.string].shape)
    for (stack, rest), by_block in shapes.items():
        if len(by_block) == len(blocks[stack]) - 1:
            (number,) = blocks[stack] - by_block.keys()
            yield f"{excerpt(stack + number + rest, 200)} is missing, though the other blocks have one"
        counts = Counter(by_block.values())
        odd = next((number for number, shape in by_block.items() if counts[shape] == 1), None)
        if len(counts) == 2 and odd is not None:
            name = excerpt(stack + odd + rest, 200)
            yield f"{name} has shape {list(by_block[odd])}, unlike that of the other blocks"
