"""The files and workflows behind the cases, at full size and as a miniature."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from paged_quant.harness import SAMPLING, Graph, Link, ModelFolder, Sampling, write_adapter

from .cases import Case, Clip, Model

LORA_RANK = 32
SLICE_MULTIPROCESSORS = 16  # of an H100, about an RTX 4080's rate in bf16
ADA = 89


class Recipe(NamedTuple):
    full: str  # the architecture
    tiny: str
    format: str


RECIPES: Mapping[Model, Recipe] = {
    "fp8": Recipe("flux", "flux_tiny", "fp8"),
    "nvfp4": Recipe("flux", "flux_tiny", "nvfp4"),
    "mxfp8": Recipe("flux", "flux_tiny", "mxfp8"),
    "triple": Recipe("flux_3x", "flux_tiny_3x", "fp8"),
    "int8": Recipe("flux", "flux_tiny", "int8_convrot"),
    "q4_0": Recipe("flux", "flux_tiny", "q4_0"),
    "klein": Recipe("flux2_klein", "flux2_tiny", "fp8"),
    "z_image": Recipe("z_image", "z_image_tiny", "int8_convrot"),
    "z_image_bf16": Recipe("z_image", "z_image_tiny", "bf16"),
    "krea2": Recipe("krea2", "krea2_tiny", "fp8"),
    "qwen": Recipe("qwen_image", "qwen_image_tiny", "fp8"),
    "wan": Recipe("wan_14b", "wan_tiny", "fp8"),
    "ltx": Recipe("ltx", "ltx_tiny", "fp8"),
    "h3": Recipe("h3", "h3_tiny", "int8_convrot"),
}


@dataclass(frozen=True)
class Scale:
    tiny: bool
    warm_up: str
    encoders: Mapping[str, str]  # architecture: format
    encoder_type: str
    clips: Mapping[Clip, tuple[int, int, int]]  # H3's other sizes: width, height and frames

    @property
    def flux(self) -> str:
        return self.architecture("fp8")

    @property
    def picture(self) -> Sampling:
        return SAMPLING[self.flux]

    def architecture(self, model: Model) -> str:
        return RECIPES[model].tiny if self.tiny else RECIPES[model].full


FULL = Scale(
    tiny=False,
    warm_up="flux_shallow",
    encoders={"t5_xxl": "fp8", "clip_l": "bf16"},
    encoder_type="flux",
    clips={"long": (1344, 768, 124), "longest": (1344, 768, 243)},
)
TINY = Scale(
    tiny=True,
    warm_up="flux_tiny",
    encoders={"t5_base": "bf16"},
    encoder_type="stable_audio",
    clips={"long": (128, 96, 5), "longest": (128, 96, 22)},
)


class Workloads:
    def __init__(self, models: ModelFolder, scale: Scale) -> None:
        self._models = models
        self._scale = scale

    def missing(self, model: Model) -> str | None:
        return None if self._models.has(self._scale.architecture(model)) else "this ComfyUI lacks the model"

    def file(self, model: Model) -> Path:
        return self._models.path(*self._recipe(model))

    def _recipe(self, model: Model) -> tuple[str, str]:
        return self._scale.architecture(model), RECIPES[model].format

    def _lora(self, index: int) -> str:
        return write_adapter(self._models, self._scale.flux, rank=LORA_RANK, seed=index)

    def _warm_up_model(self) -> str:
        return self._models.model(self._scale.warm_up, "fp8", seed=1)

    def draft(self, cases: Sequence[Case]) -> Callable[[], None]:
        """Writes the other files that these cases of one model need, and returns the model's writer."""
        model = self._models.model
        jobs: list[Callable[[], str]] = [
            partial(self._lora, i) for i in range(max(case.loras for case in cases))
        ]
        if not all(case.traced for case in cases):
            jobs.append(self._warm_up_model)
        if any(case.task == "prompt" for case in cases):
            jobs += [partial(model, *encoder) for encoder in self._scale.encoders.items()]
            jobs.append(partial(model, "vae_flux"))
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda job: job(), jobs))
        return self._models.draft(*self._recipe(cases[0].model))

    def planning(self, case: Case) -> Graph:
        graph = Graph()
        graph.plan_for(_multiprocessors(case), ADA if case.mma else 0)
        return graph

    def warm_up(self, *, paged: bool) -> Graph:
        """Two of Flux's blocks: enough to load every library and kernel that a step uses."""
        graph = Graph()
        graph.record(graph.sample(graph.model(self._warm_up_model(), paged=paged), self._scale.picture))
        return graph

    def sampling(self, case: Case, steps: int, *, strength: float = 1.0, profile: bool = False) -> Graph:
        graph = Graph()
        model = self._model(graph, case, strength)
        size, part = self._size(case, steps), _multiprocessors(case)
        graph.record(
            graph.sample_timed(model, size, profile=profile, trace=case.traced, multiprocessors=part)
        )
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
        if case.side == "gguf":
            return graph.add("UnetLoaderGGUF", unet_name=name)
        options = {"matmul": case.matmul, "kernels": case.kernels, "attention": case.attention}
        model = graph.model(name, paged=case.paged, **options)
        if case.streamed:
            model = graph.watermark(model, 0)
        for index in range(case.loras):
            model = graph.lora(model, self._lora(index), strength)
        return graph.add("ReplaySteps", model=model) if case.replay else model

    def _size(self, case: Case, steps: int) -> Sampling:
        size = SAMPLING.get(self._scale.architecture(case.model), self._scale.picture)
        if case.clip != "usual":
            width, height, frames = self._scale.clips[case.clip]
            size = replace(size, width=width, height=height, frames=frames)
        shrink = 2 if case.half_size else 1
        return replace(size, steps=steps, width=size.width // shrink, height=size.height // shrink)


def _multiprocessors(case: Case) -> int:
    return SLICE_MULTIPROCESSORS if case.sliced else 0
