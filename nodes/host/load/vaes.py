"""Has the host build a VAE with paged layers, and tells which VAEs are better left to it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import comfy.sd
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from . import copies
from .completeness import is_paged_layer


def build(state: dict[str, Tensor], metadata: dict[str, str], paging: bool) -> Any:
    """None if the host finds no VAE."""
    if not paging:
        vae = comfy.sd.VAE(sd=state, metadata=metadata or None)
        return None if vae.first_stage_model is None else vae
    from .adopting import adopting, plain_patcher  # subclasses what the probe has only now vouched for

    with adopting():
        vae = build(state, metadata, paging=False)
    if vae is not None:
        vae.patcher = plain_patcher(vae.patcher)
    return vae


def obstacle(vae: Any) -> str | None:
    """Why a VAE that the host has built is not to be paged, if it is not."""
    model = vae.first_stage_model
    modules = {type(module).__module__ for module in model.modules()}
    if any(name.startswith("comfy.taesd.") for name in modules):
        return "it is a tiny autoencoder, with too few weights to page"
    if vae.output_channels == 2:
        return "it is an audio VAE, which PagedQuant does not page"
    if vae.latent_dim == 1 or not hasattr(model, "decode"):
        return "it decodes neither pictures nor clips"
    if not any(map(is_paged_layer, model.modules())):
        return "it has no layer that can be paged"
    if vae.disable_offload:
        return "ComfyUI keeps all of this VAE's weights on the card"
    if "comfy.ldm.modules.temporal_ae" in modules:
        return "it blends the frames of a batch, and ComfyUI makes that as large as the card allows"
    return None


def lend_estimates(vae: Any) -> None:
    """A step has only the model."""
    vae.first_stage_model.paged_estimators = {
        "decode": vae.memory_used_decode,
        "encode": vae.memory_used_encode,
    }


class _TakenByTheStep(float):
    """An estimate that sizes the host's batches and tiles, but adds nothing to the memory that it frees.

    The host would evict other models for all of it. A step takes what it needs by itself.
    """

    def __add__(self, reserve: float) -> float:
        return reserve


class PagedVAE(comfy.sd.VAE):
    """The host's own methods do the work, its fallback to tiles included."""

    def decode(self, *args: Any, **kwargs: Any) -> Any:
        return self._asking_no_room().decode(*args, **kwargs)

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        return self._asking_no_room().encode(*args, **kwargs)

    def decode_tiled(self, *args: Any, **kwargs: Any) -> Any:
        return self._asking_no_room().decode_tiled(*args, **kwargs)

    def encode_tiled(self, *args: Any, **kwargs: Any) -> Any:
        return self._asking_no_room().encode_tiled(*args, **kwargs)

    def get_sd(self) -> dict[str, Tensor]:
        """The savers take each tensor's address, which a paged weight lacks."""
        if not hasattr(self.patcher, "paged"):
            return dict(super().get_sd())
        return dict(self.patcher.model_state_dict_for_saving())

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin, patcher = copies.without(self, ["patcher"], comfy.sd.VAE, memo), self.patcher
        twin.patcher = ModelPatcher(twin.first_stage_model, patcher.load_device, patcher.offload_device)
        return twin

    def _asking_no_room(self) -> Any:
        """On a copy, since a pack that runs the decoder by itself needs the host to make room."""
        if not hasattr(self.first_stage_model, "paging"):  # A pack has put another in its place.
            return super()
        view = copy.copy(self)
        view.memory_used_decode = _taken_by_the_step(self.memory_used_decode)
        view.memory_used_encode = _taken_by_the_step(self.memory_used_encode)
        return super(PagedVAE, view)


def _taken_by_the_step(estimator: Callable[..., float]) -> Callable[..., float]:
    return lambda *args, **kwargs: _TakenByTheStep(estimator(*args, **kwargs))
