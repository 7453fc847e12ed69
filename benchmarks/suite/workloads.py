"""The files and workflows behind the cases, at full size and as a miniature."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from harness import Graph, Link, ModelFolder, Sampling, write_adapter

from .cases import Case, Model

LORA_RANK = 32
_FORMATS = {"int8": "int8_convrot", "wan": "fp8", "triple": "fp8"}


@dataclass(frozen=True)
class Scale:
    flux: str
    others: Mapping[Model, str]  # the architectures of the models that are not Flux
    warm_up: str
    encoders: Mapping[str, str]  # architecture: format
    encoder_type: str
    picture: Sampling
    video: Sampling


FULL = Scale(
    flux="flux",
    others={"wan": "wan_14b", "triple": "flux_3x"},
    warm_up="flux_shallow",
    encoders={"t5_xxl": "fp8", "clip_l": "bf16"},
    encoder_type="flux",
    picture=Sampling(1024, 1024, tokens=512, context_dim=4096),
    video=Sampling(832, 480, frames=33, tokens=512, context_dim=4096),
)
TINY = Scale(
    flux="flux_tiny",
    others={"wan": "wan_tiny", "triple": "flux_tiny_3x"},
    warm_up="flux_tiny",
    encoders={"t5_base": "bf16"},
    encoder_type="stable_audio",
    picture=Sampling(64, 64),
    video=Sampling(64, 64, frames=5, context_dim=4096),
)


class Workloads:
    def __init__(self, models: ModelFolder, scale: Scale) -> None:
        self._models = models
        self._scale = scale

    def file(self, model: Model) -> Path:
        return self._models.path(*self._recipe(model))

    def _recipe(self, model: Model) -> tuple[str, str]:
        return self._scale.others.get(model, self._scale.flux), _FORMATS.get(model, model)

    def _lora(self, index: int) -> str:
        return write_adapter(self._models, self._scale.flux, rank=LORA_RANK, seed=index)

    def _warm_up_model(self) -> str:
        return self._models.model(self._scale.warm_up, "fp8", seed=1)

    def write(self, cases: Sequence[Case]) -> None:
        """Writes, side by side, the files that these cases of one model need."""
        model = self._models.model
        jobs: list[Callable[[], str]] = [partial(model, *self._recipe(cases[0].model)), self._warm_up_model]
        jobs += [partial(self._lora, index) for index in range(max(case.loras for case in cases))]
        if any(case.task == "prompt" for case in cases):
            jobs += [partial(model, *encoder) for encoder in self._scale.encoders.items()]
            jobs.append(partial(model, "vae_flux"))
        with ThreadPoolExecutor(len(jobs)) as pool:
            list(pool.map(lambda job: job(), jobs))

    def warm_up(self, *, paged: bool) -> Graph:
        """Two of Flux's blocks: enough to load every library and kernel that a step uses."""
        graph = Graph()
        graph.record(graph.sample(graph.model(self._warm_up_model(), paged=paged), self._scale.picture))
        return graph

    def sampling(self, case: Case, steps: int, *, strength: float = 1.0, profile: bool = False) -> Graph:
        graph = Graph()
        model = self._model(graph, case, strength)
        graph.record(graph.sample_timed(model, self._size(case, steps), profile=profile))
        return graph

    def text_to_image(self, case: Case, steps: int, text: str) -> Graph:
        graph = Graph()
        names = [self._models.path(*encoder).name for encoder in self._scale.encoders.items()]
        positive = graph.encode(graph.clip(*names, type=self._scale.encoder_type, paged=case.paged), text)
        latent = graph.sample_timed(self._model(graph, case, 1.0), self._size(case, steps), positive)
        graph.record(graph.decode(latent, self._models.path("vae_flux").name))
        return graph

    def _model(self, graph: Graph, case: Case, strength: float) -> Link:
        name = self.file(case.model).name
        model = graph.model(name, paged=case.paged, matmul=case.matmul, kernels=case.kernels)
        if case.streamed:
            model = graph.watermark(model, 0)
        for index in range(case.loras):
            model = graph.lora(model, self._lora(index), strength)
        return graph.add("ReplaySteps", model=model) if case.replay else model

    def _size(self, case: Case, steps: int) -> Sampling:
        size = self._scale.video if case.model == "wan" else self._scale.picture
        shrink = 2 if case.half_size else 1
        return replace(size, steps=steps, width=size.width // shrink, height=size.height // shrink)
