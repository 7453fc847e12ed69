"""What can be measured, and the order that needs the fewest loads."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, get_args

# Ours runs first, so that anything left over from writing a file slows us and not stock.
Side = Literal["ours", "stock", "fast", "profiled"]
Model = Literal["fp8", "int8", "nvfp4", "mxfp8", "wan", "triple"]
Task = Literal["load", "steps", "strength", "polling", "prompt"]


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
    streamed: bool = False  # a watermark of 0

    @property
    def paged(self) -> bool:
        return self.side in ("ours", "profiled")

    @property
    def key(self) -> str:
        """Its name in results.json and in the table of all cases."""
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
            "streamed": self.streamed,
        }
        return " ".join(part for part, shown in parts.items() if shown)

    @property
    def loader(self) -> tuple[object, ...]:
        """Cases that agree in this can use one loaded model."""
        return self.model, self.side, self.matmul, self.kernels, self.streamed

    @property
    def card_size(self) -> float:
        return self.card or math.inf

    def on(self, side: Side) -> Case:
        """The same work for the stock loader, which has none of our options."""
        return replace(self, side=side, replay=False, matmul="auto", kernels="auto", streamed=False)


def in_running_order(cases: Iterable[Case]) -> list[Case]:
    """One file at a time, and cards from small to large: a card can grow under a loaded model."""

    def rank(case: Case) -> tuple[object, ...]:
        group = get_args(Model).index(case.model), get_args(Side).index(case.side)
        task = get_args(Task).index(case.task)
        work = case.card_size, task, case.replay, case.loras, case.half_size
        return *group, case.matmul, case.kernels, case.streamed, case.task == "prompt", *work

    return sorted(set(cases), key=rank)
