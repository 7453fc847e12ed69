"""Launchers of int8 attention: the passes that make its codes (cuda/attention_codes.cuh), and the kernel."""

from __future__ import annotations

import itertools
import struct
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..fusion import Heads
from ..swizzle import round_up
from .card import AMPERE, HOPPER, Card
from .compiler import Source
from .errors import Unsupported
from .launcher import current_stream, load_all
from .passes import RopeKind, describe_turn, kernel_of
from .readers import element_type
from .rows import NOWHERE, ROWS, Frame

if TYPE_CHECKING:
    from ..attention.codes import Problem

_HEAD_ROWS = f"{ROWS}q"
_SURVEY = struct.Struct(f"{_HEAD_ROWS * 2}2Q4I")
_ROWS = struct.Struct(f"{_HEAD_ROWS}{ROWS * 2}4Q3I2f4x")
_RANGE = struct.Struct(f"{_HEAD_ROWS}Q2I")
_VALUES = struct.Struct(f"{_HEAD_ROWS}3Q3I4x")
_ATTENTION = struct.Struct("7Q6IQ")
_PADDING = 128
#: The most operations that one launch gives a multiprocessor. An RTX 3060 would take about a quarter of a
#: second for them, and Windows resets a card that has not answered for two.
LAUNCH_OPERATIONS = 8 * 10**11
_SURVEY_THREADS, _RANGE_THREADS, _RANGE_KEYS = 512, 256, 256


class Tiling(NamedTuple):
    name: str
    file: str
    rows: int
    keys: int
    threads: int
    stages: int

    def shared_bytes(self, head: int) -> int:
        """The size of the kernel's `Shared`. For wgmma, each stage and the barriers are padded to 1024."""
        if self.name == "sparse mma":
            return (self.rows + 2 * self.keys) * head
        stage = self.keys * (2 * head + 8)
        ring = self.stages * stage if self.name == "mma" else self.stages * round_up(stage, 1024) + 1024
        return self.rows * head + ring

    def macros(self, head: int, dtype: torch.dtype) -> dict[str, str | int]:
        tile = {"TILE_ROWS": self.rows, "TILE_KEYS": self.keys, "THREADS": self.threads}
        return {"HEAD": head, "IN": element_type(dtype), "SATURATE": dtype is torch.float16, **tile}

    def source(self, head: int, dtype: torch.dtype) -> Source:
        return Source.of(
            self.file,
            _ATTENTION,
            STAGES=self.stages,
            SHARED_BYTES=self.shared_bytes(head),
            SPARSE=self.name.startswith("sparse"),
            **self.macros(head, dtype),
        )


MMA = Tiling("mma", "attention_sm80", 128, 64, 128, 2)
#: By the size of a head. Fewer keys in a tile are more accurate, but add more often to a wide head's sums.
WGMMA = {
    64: Tiling("wgmma", "attention_sm90", 256, 64, 512, 6),
    128: Tiling("wgmma", "attention_sm90", 192, 128, 384, 4),
}


class RowsKind(NamedTuple):
    turn: tuple[Any, ...]
    keys: bool
    #: How many of its heads share a key head.
    group: int

    def source(self) -> Source:
        macros = RopeKind(*self.turn).macros()
        return Source.of("attention_rows", _ROWS, KEYS=self.keys, GROUP=self.group, **macros)


def sources(head: int, dtype: torch.dtype, tiling: Tiling) -> tuple[Source, ...]:
    """The kernels that do not depend on the count of heads."""
    common: dict[str, str | int] = {"HEAD": head, "IN": element_type(dtype)}
    return (
        Source.of("attention_survey", _SURVEY, THREADS=_SURVEY_THREADS, **common),
        Source.of("attention_range", _RANGE, THREADS=_RANGE_THREADS, BLOCK_KEYS=_RANGE_KEYS, **common),
        Source.of("attention_values", _VALUES, THREADS=2 * head, **common),
        tiling.source(head, dtype),
    )


def tiling_for(head: int, dtype: torch.dtype, card: Card) -> Tiling:
    """Raises `Unsupported` where there are no kernels."""
    if card.generation < AMPERE or not card.is_cuda:
        raise Unsupported("our int8 attention needs an RTX 30 or a later card")
    if dtype not in (torch.bfloat16, torch.float16):
        raise Unsupported(f"there is no int8 attention for {dtype}")
    if head not in WGMMA:
        raise Unsupported(f"there is no int8 attention for heads of {head}")
    return WGMMA[head] if card.generation == card.target == HOPPER else MMA


def launches(blocks: int, tiling: Tiling, head: int, keys: int, card: Card) -> list[range]:
    """The blocks of each. No block reads another's result, so the bits are those of one launch."""
    # An even number for each multiprocessor, which may hold two at a time.
    each = max(LAUNCH_OPERATIONS // (4 * tiling.rows * keys * head) // 2, 1) * 2
    step = each * card.multiprocessors
    return [range(first, min(first + step, blocks)) for first in range(0, blocks, step)]


class AttentionKernels:
    def __init__(self, head: int, dtype: torch.dtype, card: Card) -> None:
        self.tiling = tiling_for(head, dtype, card)
        self.name, self.card = self.tiling.name, card
        self.survey, self.range, self.values, self.attend = (
            kernel.launch for kernel in load_all(sources(head, dtype, self.tiling), card)
        )


class KernelCodes:
    def __init__(self, kernels: AttentionKernels, problem: Problem, room: int = 0) -> None:
        """`room` is for how many keys and values, if for more than the problem has."""
        q, k, self._tokens, self._keys, self._to_logits, self._bias, _ = problem
        (items, _, heads, head), key_heads = q.shape, k.shape[2]
        self._kernels, self._dtype, self._index = kernels, q.dtype, kernels.card.device.index
        self._items, self._heads, self._key_heads, self._head = items, heads, key_heads, head
        tokens, keys = round_up(self._tokens, _PADDING), round_up(room or self._keys, _PADDING)
        self._padded = tokens, keys

        # One allocation holds the codes of q and of k, the notes of each, the survey and the ranges.
        queries, keys, channels = items * heads * tokens, items * key_heads * keys, items * key_heads * head
        sizes = queries * head, keys * head, 4 * queries, 8 * keys, 4 * channels * q.itemsize, 16 * channels
        self._memory, places = self._allocate(*sizes)
        self._codes, self._notes, (self._survey, self._ranges) = places[:2], places[2:4], places[4:]

        (q, of_q), (k, of_k) = self._locate(q, heads), self._locate(k, key_heads)
        sizes_of_sample = q.shape[1], k.shape[1], key_heads, heads // key_heads
        params = _SURVEY.pack(*of_q, *of_k, self._survey, self._ranges, *sizes_of_sample)
        kernels.survey(items * key_heads, _SURVEY_THREADS, 0, current_stream(self._index), params)

    def add_queries(self, part: Heads, first_token: int) -> None:
        self._add_rows(part, first_token, False, self._heads, self._tokens, None)

    def add_keys(self, part: Heads, first_token: int) -> None:
        self._add_rows(part, first_token, True, self._key_heads, self._keys, self._bias)

    def add_values(self, values: Tensor) -> None:
        values, located = self._locate(values, self._key_heads)
        if values.shape[1] != self._keys:
            raise Unsupported("k and v differ in length")
        matrices, keys, stream = self._items * self._key_heads, self._padded[1], current_stream(self._index)
        self._values = self._memory.new_empty(matrices * keys * self._head)
        params = _RANGE.pack(*located, self._ranges, self._keys, self._key_heads)
        self._kernels.range(matrices * -(-self._keys // _RANGE_KEYS), _RANGE_THREADS, 0, stream, params)
        places = self._ranges, self._values.data_ptr(), self._notes[1]
        params = _VALUES.pack(*located, *places, self._keys, self._key_heads, keys)
        self._kernels.values(matrices * -(-self._keys // _PADDING), 2 * self._head, 0, stream, params)

    def attend(self) -> Tensor:
        return self._launch(self._kernels.attend, self._kernels.tiling)

    def _allocate(self, *sizes: int) -> tuple[Tensor, list[int]]:
        """One tensor for parts of so many bytes, and the address of each."""
        memory = torch.empty(sum(sizes), dtype=torch.uint8, device=self._kernels.card.device)
        return memory, list(itertools.accumulate(sizes[:-1], initial=memory.data_ptr()))

    def _launch(self, launch: Callable[..., None], tiling: Tiling, chosen: int = 0) -> Tensor:
        heads = self._heads
        out = self._memory.new_empty((self._items, self._tokens, heads * self._head), dtype=self._dtype)
        places = *self._codes, self._values.data_ptr(), *self._notes, self._ranges, out.data_ptr()
        sizes = self._tokens, *self._padded, heads, heads // self._key_heads
        blocks = self._items * heads * -(-self._tokens // tiling.rows)
        stream, shared_bytes = current_stream(self._index), tiling.shared_bytes(self._head)
        for part in self._launches(blocks, tiling):
            params = _ATTENTION.pack(*places, *sizes, part.start, chosen)
            launch(len(part), tiling.threads, shared_bytes, stream, params)
        return out

    def _launches(self, blocks: int, tiling: Tiling) -> Iterator[range]:
        for part in launches(blocks, tiling, self._head, self._padded[1], self._kernels.card):
            if part.start and sys.platform == "win32" and not torch.cuda.is_current_stream_capturing():
                # Until it is asked, the driver gathers launches into one packet, which is what is timed.
                torch.cuda.current_stream(self._index).query()
            yield part

    def _add_rows(
        self, part: Heads, first: int, are_keys: bool, heads: int, limit: int, bias: Tensor | None
    ) -> None:
        (values, located), norm = self._locate(part.values, heads), part.norm
        frame = Frame(values[:, :, 0])
        if not 0 <= first <= limit - frame.tokens:
            raise Unsupported(f"{frame.tokens} tokens from {first} on are not among {limit}")
        turn, table = describe_turn(frame, heads * self._head, self._head, norm, part.rope)
        mask = NOWHERE
        if bias is not None:
            mask = frame.locate(
                bias[:, first : first + frame.tokens, None], torch.float32, frame.tokens, 1, 4
            )
        params = _ROWS.pack(
            *located,
            *table,
            *mask,
            frame.vector(norm and norm.weight, turn[3]),
            self._survey,
            self._codes[are_keys],
            self._notes[are_keys],
            frame.tokens,
            first,
            self._padded[are_keys],
            norm.eps if norm else 0.0,
            self._to_logits,
        )
        launch, threads = kernel_of(RowsKind, (turn, are_keys, heads // self._key_heads), self._kernels.card)
        launch(frame.items * frame.tokens, threads, 0, current_stream(self._index), params)
        if norm and values is not part.values:  # the kernel has turned an aligned copy
            part.values.copy_(values)

    def _locate(self, x: Tensor, heads: int) -> tuple[Tensor, tuple[int, ...]]:
        """The tensor, or a copy of it that is aligned, and its `HeadRows`."""
        items, _, *rest = x.shape
        expected = self._items, [heads, self._head], self._dtype, self._index
        if (items, rest, x.dtype, x.get_device()) != expected:
            raise Unsupported(f"{x.dtype} {list(x.shape)} on {x.device} does not go with the queries")
        *strides, last = x.stride()
        item_bytes, row_bytes, head_bytes = (stride * x.itemsize for stride in strides)
        if last != 1 or (x.data_ptr() | item_bytes | row_bytes | head_bytes) % 16:
            return self._locate(x.new_empty(x.shape).copy_(x), heads)
        return x, (x.data_ptr(), item_bytes, row_bytes, head_bytes)
