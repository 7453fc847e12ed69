"""What can be measured, and the order that needs the fewest loads."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, get_args

# Ours runs first, so that anything left over from writing a file slows us and not stock.
Side = Literal["ours", "stock", "fast", "int8_attention", "gguf", "profiled"]
#: The small machines' sides of stock, each with its server's arguments.
STOCK = {"stock": [], "fast_disk": ["--fast-disk"]}
# A format alone is Flux.1. The largest file follows no traced case: it needs the whole disk.
Model = Literal[
    "fp8",
    "nvfp4",
    "mxfp8",
    "triple",
    "int8",
    "q4_0",
    "klein",
    "z_image",
    "z_image_bf16",
    "krea2",
    "qwen",
    "wan",
    "ltx",
    "h3",
]
Task = Literal["load", "steps", "strength", "polling", "prompt", "split"]
Clip = Literal["usual", "long", "longest"]


@dataclass(frozen=True)
class Case:
    model: Model
    card: int | None  # GiB; None is the whole card
    task: Task = "steps"
    side: Side = "ours"
    half_size: bool = False
    loras: int = 0
    replay: bool = False
    matmul: str = "auto"
    kernels: str = "auto"
    attention: str = "host"  # stock's, so that a figure shows one thing. The pack's default is "auto".
    streamed: bool = False  # a watermark of 0
    # These go with the task "split" alone.
    sliced: bool = False
    mma: bool = False  # the kernels of Ada, whatever the card
    clip: Clip = "usual"

    @property
    def paged(self) -> bool:
        return self.side in ("ours", "profiled")

    @property
    def traced(self) -> bool:
        return self.task == "split"

    @property
    def server(self) -> str:
        """Traced cases have servers to themselves: the profiler slows kernel launches ever after."""
        return f"{self.side}-traced" if self.traced else self.side

    @property
    def key(self) -> str:
        """Its name in results.json and results.md."""
        parts = {
            self.side: True,
            self.model: True,
            f"{self.card}GiB" if self.card else "whole": True,
            self.task: self.task != "steps",
            "512px": self.half_size,
            f"lora{self.loras}": self.loras > 0,
            "replay": self.replay,
            f"matmul={self.matmul}": self.matmul != "auto",
            f"kernels={self.kernels}": self.kernels != "auto",
            f"attention={self.attention}": self.attention != "host",
            "streamed": self.streamed,
            "slice": self.sliced,
            "mma": self.mma,
            self.clip: self.clip != "usual",
        }
        return " ".join(part for part, shown in parts.items() if shown)

    @property
    def loader(self) -> tuple[object, ...]:
        """Cases that agree in this can use one loaded model."""
        options = self.matmul, self.kernels, self.attention
        return self.model, self.server, *options, self.streamed, self.sliced, self.mma

    @property
    def card_size(self) -> float:
        return self.card or math.inf

    def on(self, side: Side) -> Case:
        """The same work for another side. Only the pack has our options."""
        case = replace(self, side=side)
        if case.paged:
            return case
        return replace(
            case, replay=False, matmul="auto", kernels="auto", attention="host", streamed=False, mma=False
        )


def in_running_order(cases: Iterable[Case]) -> list[Case]:
    """One file at a time, and cards from small to large: a card can grow under a loaded model."""

    def rank(case: Case) -> tuple[object, ...]:
        group = get_args(Model).index(case.model), case.traced, get_args(Side).index(case.side)
        task = get_args(Task).index(case.task)
        work = case.card_size, task, case.replay, case.loras, case.half_size, get_args(Clip).index(case.clip)
        options = case.matmul, case.kernels, case.attention, case.streamed, case.sliced, case.mma
        return *group, *options, case.task == "prompt", *work

    return sorted(set(cases), key=rank)
