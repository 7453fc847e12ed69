"""Each kind of patch, on the stock loader and on ours."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch

from paged_quant.harness import SAMPLING, Graph, Link, PromptError, Sampling, Server, write_adapter
from paged_quant.harness.card import Card
from paged_quant.harness.client import Result
from paged_quant.harness.testbed import Testbed

from .runner import STOCK_POLL_SECONDS
from .tasks import PROMPT_TIMEOUT
from .workloads import ADA, LORA_RANK, SLICE_MULTIPROCESSORS

Place = Literal["whole", "slice", "8GiB", "first_8GiB", "first_4GiB"]
Measurement = dict[str, Any]

_STEPS = 4
_GIB = {"8GiB": 8, "first_8GiB": 8, "first_4GiB": 4}
# Between them, these kinds use each kernel that a side compiles or loads once in its life.
_WARMING = ("lora", "loha", "merge")
_WEAKER = 0.8


class Subject(NamedTuple):
    full: str  # the architecture
    tiny: str
    format: str
    kinds: tuple[str, ...]
    places: tuple[Place, ...]
    #: How many inputs the error is taken over. Where both sides compute in floats, one would be a coin toss.
    inputs: int = 1
    #: Steps on the whole card are short and wait for Python, so they scatter more.
    steps_on_whole: int = 40


# Where memory does not matter, ten of Z-Image's 34 blocks take a third of the time. On the whole card they
# wait for Python, so what a side branch costs is also taken there on all the blocks.
_KINDS = ("none", "dora", "dora_by_columns", "lokr", "loha", "oft", "merge")
SUBJECTS = {
    "short_int8": Subject(
        "z_image_short", "z_image_tiny", "int8_convrot", (*_KINDS, "lora", "diff"), ("whole", "slice")
    ),
    "short_bf16": Subject(
        "z_image_short", "z_image_tiny", "bf16", ("lora", "dora", "loha"), ("whole", "slice"), inputs=4
    ),
    "short_fp8": Subject("z_image_short", "z_image_tiny", "fp8", (), ()),
    "z_image_int8": Subject("z_image", "z_image_tiny", "int8_convrot", _KINDS, ("8GiB",)),
    "z_image_whole": Subject("z_image", "z_image_tiny", "int8_convrot", ("none", "dora"), ("whole",)),
    "sdxl": Subject(
        "sdxl",
        "sdxl_narrow",
        "bf16",
        ("none", "locon"),
        ("whole", "slice", "8GiB"),
        inputs=16,
        steps_on_whole=10,
    ),
}


@dataclass(frozen=True)
class PatchCase:
    subject: str
    place: Place
    kind: str

    @property
    def key(self) -> str:
        return f"{self.subject} {self.place} {self.kind}"

    @property
    def is_first_prompt(self) -> bool:
        return self.place.startswith("first")


CASES = [
    PatchCase(name, place, kind)
    for name, subject in SUBJECTS.items()
    for place in subject.places
    for kind in subject.kinds
]
CASES += [
    *(PatchCase("z_image_int8", "first_8GiB", kind) for kind in (*_KINDS, "lora")),
    PatchCase("z_image_int8", "first_4GiB", "lokr"),
    PatchCase("short_int8", "first_8GiB", "diff"),
    PatchCase("short_fp8", "first_8GiB", "loha"),
    PatchCase("short_bf16", "first_8GiB", "loha"),
]
_MERGED_IN = PatchCase("short_bf16", "whole", "lora")


class PatchRunner:
    """A side loads a model once for each place, and runs every kind of patch on it."""

    def __init__(self, testbed: Testbed, tiny: bool) -> None:
        self._models, self._tiny = testbed.models, tiny
        self._card = Card() if testbed.on_gpu else None
        self.servers = {"ours": testbed.server("ours"), "stock": testbed.server("stock", pack=None)}

    def run(
        self, cases: Sequence[PatchCase], deadline: float
    ) -> Iterator[tuple[PatchCase, str, Measurement]]:
        """Yields each side's measurement. No model is loaded after the monotonic `deadline`."""
        for server in self.servers.values():
            server.start()
        self._write(cases)
        if any(case.is_first_prompt for case in cases) and hasattr(os, "sync"):
            os.sync()  # While the files are written back, the side that goes first would be slowed.
        for server in self.servers.values():
            server.wait_ready()
        self.servers["ours"].check_pack()
        if self._card:
            self._card.admit(list(self.servers))
        for (_, place), run in groupby(cases, lambda case: (case.subject, case.place)):
            group = list(run)
            if time.monotonic() > deadline:
                return
            exact = self._references(group) if place == "whole" else {}
            for side, server in self.servers.items():
                self._prepare(side, place)
                if group[0].is_first_prompt:
                    self._warm_up(side, group)
                for case in group:
                    try:
                        yield case, side, self._measure(case, side, exact.get(case))
                    except PromptError as error:
                        yield case, side, {"error": error.message}
                self._empty(side, server)

    def stop(self) -> None:
        for server in self.servers.values():
            server.stop()

    def _architecture(self, case: PatchCase) -> str:
        subject = SUBJECTS[case.subject]
        return subject.tiny if self._tiny else subject.full

    def _file(self, case: PatchCase) -> tuple[str, str]:
        return self._architecture(case), SUBJECTS[case.subject].format

    def _adapter(self, case: PatchCase) -> str:
        return write_adapter(self._models, self._architecture(case), case.kind, rank=LORA_RANK)

    def _write(self, cases: Sequence[PatchCase]) -> None:
        cases = [*cases, *(_MERGED_IN for case in cases if case.kind == "merge")]
        with ThreadPoolExecutor() as pool:
            writers = [pool.submit(self._models.draft(*file)) for file in set(map(self._file, cases))]
            for case in cases:
                if case.kind not in ("none", "merge"):
                    self._adapter(case)
            for writer in writers:
                writer.result()
        torch.cuda.empty_cache()

    def _prepare(self, side: str, place: Place) -> None:
        if self._card:
            self._card.resize(side, _GIB.get(place))
            time.sleep(STOCK_POLL_SECONDS if side == "stock" and place in _GIB else 0)
        if side == "ours":
            graph, sliced = Graph(), place == "slice"
            graph.plan_for(SLICE_MULTIPROCESSORS * sliced, ADA * sliced)
            self.servers[side].run(graph)

    def _empty(self, side: str, server: Server) -> None:
        server.free()
        if self._card:
            self._card.held_by(side)

    def _references(self, cases: Sequence[PatchCase]) -> dict[PatchCase, torch.Tensor]:
        """The file's decoded weights with the patch in them, computed in f32."""
        self._prepare("ours", "whole")
        server, results = self.servers["ours"], {}
        for case in cases:
            graph = Graph()
            model = self._patched(graph, case, paged=True, matmul="exact")
            model = graph.add("ModelComputeDtype", model=model, dtype="fp32")
            results[case] = self._small_latents(server, graph, model, case)
        self._empty("ours", server)
        return results

    def _measure(self, case: PatchCase, side: str, exact: torch.Tensor | None) -> Measurement:
        server, graph, paged = self.servers[side], Graph(), side == "ours"
        if case.is_first_prompt:
            return self._first_prompts(case, side)
        is_short = case.place == "whole" and not self._tiny
        size = replace(self._size(case), steps=SUBJECTS[case.subject].steps_on_whole if is_short else _STEPS)
        part = SLICE_MULTIPROCESSORS * (case.place == "slice")
        graph.sample_timed(self._patched(graph, case, paged), size, multiprocessors=part)
        result = server.run(graph, PROMPT_TIMEOUT)
        timing = result.timing
        # Whatever disturbs a step only adds to it, so the fastest counts.
        measurement = {"seconds": min(timing["step_seconds"]), "samples": timing["step_seconds"]}
        if exact is not None:
            graph = Graph()
            latent = self._small_latents(server, graph, self._patched(graph, case, paged), case)
            measurement["deviation"] = float((latent - exact).norm() / exact.norm())
        return measurement

    def _warm_up(self, side: str, group: Sequence[PatchCase]) -> None:
        for case in [case for case in group if case.kind in _WARMING] or group[:1]:
            with contextlib.suppress(PromptError):  # The case itself reports it.
                self._prompt(case, side, 1.0)

    def _first_prompts(self, case: PatchCase, side: str) -> Measurement:
        """One that loads the model and the patch, and then one with the patch at another strength."""
        self.servers[side].free()
        first = self._prompt(case, side, 1.0)
        return {
            "seconds": first.seconds,
            "first_step_seconds": first.timing["first_step_at"] - first.queued_at,
            "samples": first.timing["step_seconds"],
            "changed_seconds": self._prompt(case, side, _WEAKER).seconds,
        }

    def _prompt(self, case: PatchCase, side: str, strength: float) -> Result:
        graph = Graph()
        model = self._patched(graph, case, side == "ours", strength)
        graph.sample_timed(model, replace(self._size(case), steps=_STEPS))
        return self.servers[side].run(graph, PROMPT_TIMEOUT)

    def _patched(
        self, graph: Graph, case: PatchCase, paged: bool, strength: float = 1.0, **options: str
    ) -> Link:
        model = graph.model(self._models.path(*self._file(case)).name, paged=paged, **options)
        if case.kind != "merge":
            return model if case.kind == "none" else graph.lora(model, self._adapter(case), strength)
        # Stock cannot take the second model from a quantized file.
        other = graph.model(self._models.path(*self._file(_MERGED_IN)).name, paged=paged)
        other = graph.lora(other, self._adapter(_MERGED_IN))
        return graph.add("ModelMergeSimple", model1=model, model2=other, ratio=0.3 * strength)

    def _size(self, case: PatchCase) -> Sampling:
        size = (
            SAMPLING["sdxl"]
            if case.subject == "sdxl"
            else SAMPLING["z_image_tiny" if self._tiny else "z_image"]
        )
        return replace(size, width=64, height=64) if self._tiny else size

    def _small_latents(self, server: Server, graph: Graph, model: Link, case: PatchCase) -> torch.Tensor:
        """One step for each of the subject's inputs, which differ in their noise and their text."""
        size = self._size(case)
        size = replace(size, width=min(size.width, 256), height=min(size.height, 256), steps=1, cfg=1.0)
        for seed in range(SUBJECTS[case.subject].inputs):
            graph.record(graph.sample(model, replace(size, seed=seed + 1), graph.conditioning(size, seed)))
        return torch.cat(server.run(graph, PROMPT_TIMEOUT).tensors)
