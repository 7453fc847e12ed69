"""Builds workflows in ComfyUI's API form."""

from __future__ import annotations

import uuid
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

LOADER_DEFAULTS = {"matmul": "auto", "kernels": "auto", "quantize": "none"}


class Link(NamedTuple):
    """One output of a node. It serializes to the pair that the API expects."""

    node: str
    slot: int = 0

    def output(self, slot: int) -> Link:
        return Link(self.node, slot)


@dataclass(frozen=True)
class Sampling:
    """What a sampler needs beside the model. The defaults suit `flux_tiny`."""

    width: int = 64
    height: int = 64
    frames: int = 0  # 0 for a picture
    batch: int = 1
    steps: int = 2
    seed: int = 1
    cfg: float = 1.0
    tokens: int = 16
    context_dim: int = 768
    pooled_dim: int = 768
    audio: Literal["h3", "ltx"] | None = None  # the model whose latent has sound beside the video


class Graph:
    def __init__(self) -> None:
        self.nodes: dict[str, dict[str, Any]] = {}

    def add(self, class_type: str, **inputs: Any) -> Link:
        """Adds any node, and returns its first output."""
        node = str(len(self.nodes) + 1)
        self.nodes[node] = {"class_type": class_type, "inputs": inputs}
        return Link(node)

    def model(self, name: str, *, paged: bool = True, **options: str) -> Link:
        if paged:
            return self.add("LoadQuantizedModel", unet_name=name, **{**LOADER_DEFAULTS, **options})
        return self.add("UNETLoader", unet_name=name, weight_dtype="default")

    def clip(self, *names: str, type: str, paged: bool = True, **options: str) -> Link:
        if paged:
            more = {f"clip_name{number}": name for number, name in enumerate(names[1:], start=2)}
            inputs = {**more, **LOADER_DEFAULTS, **options}
            return self.add("LoadQuantizedCLIP", clip_name=names[0], type=type, **inputs)
        if len(names) == 1:
            return self.add("CLIPLoader", clip_name=names[0], type=type)
        first, second = names
        return self.add("DualCLIPLoader", clip_name1=first, clip_name2=second, type=type)

    def checkpoint(self, name: str, *, paged: bool = True) -> Link:
        if paged:
            return self.add("LoadQuantizedCheckpoint", ckpt_name=name, **LOADER_DEFAULTS)
        return self.add("CheckpointLoaderSimple", ckpt_name=name)

    def lora(self, model: Link, name: str, strength: float = 1.0) -> Link:
        return self.add("LoraLoaderModelOnly", model=model, lora_name=name, strength_model=strength)

    def watermark(self, model: Link, gb: float = -1, keep_gb: float = 0, priority: str = "normal") -> Link:
        return self.add("SetVRAMWatermark", model=model, watermark_gb=gb, keep_gb=keep_gb, priority=priority)

    def plan_for(self, multiprocessors: int = 0, generation: int = 0) -> Link:
        """Models that later prompts load get the kernels of such a card. 0 is what the card really has."""
        nonce = uuid.uuid4().hex
        return self.add("ProbePlanFor", multiprocessors=multiprocessors, generation=generation, nonce=nonce)

    def rerun(self, value: Link) -> Link:
        """Passes a value on so that the nodes after it run again, and those before it stay cached."""
        return self.add("ProbeRerun", value=value, nonce=uuid.uuid4().hex)

    def encode(self, clip: Link, text: str) -> Link:
        return self.add("CLIPTextEncode", clip=self.rerun(clip), text=text)

    def conditioning(self, sampling: Sampling, seed: int = 0) -> Link:
        """Seeded random text embeddings, in place of a text encoder."""
        sizes = {name: getattr(sampling, name) for name in ("tokens", "context_dim", "pooled_dim")}
        return self.add("ProbeConditioning", seed=seed, **sizes)

    def empty_latent(self, sampling: Sampling) -> Link:
        size = {"width": sampling.width, "height": sampling.height}
        if sampling.audio == "h3":  # it takes no batch
            return self.add("EmptyMiniMaxH3LatentAV", length=sampling.frames, **size)
        size["batch_size"] = sampling.batch
        if sampling.audio == "ltx":
            video = self.add("EmptyLTXVLatentVideo", length=sampling.frames, **size)
            audio = self.add("ProbeEmptyLTXAudio", frames=sampling.frames, batch=sampling.batch)
            return self.add("LTXVConcatAVLatent", video_latent=video, audio_latent=audio)
        if sampling.frames:
            return self.add("EmptyHunyuanLatentVideo", length=sampling.frames, **size)
        return self.add("EmptyLatentImage", **size)  # the sampler fits its channels to the model

    def sample(
        self,
        model: Link,
        sampling: Sampling,
        positive: Link | None = None,
        negative: Link | None = None,
        latent: Link | None = None,
    ) -> Link:
        """The stock KSampler. It runs on every prompt, also when an equal one ran before."""
        return self.add(
            "KSampler",
            seed=sampling.seed,
            steps=sampling.steps,
            sampler_name="euler",
            scheduler="simple",
            denoise=1.0,
            **self._sampler_inputs(model, sampling, positive, negative, latent),
        )

    def sample_timed(
        self,
        model: Link,
        sampling: Sampling,
        positive: Link | None = None,
        *,
        profile: bool = False,
        trace: bool = False,
        multiprocessors: int = 0,
    ) -> Link:
        """The same sampling through SamplerCustom, with step times in `Result.timing`.

        `trace` adds the last step's kernels. With `multiprocessors`, the steps run on a slice of the card.
        """
        sigmas = self.add(
            "BasicScheduler", model=model, scheduler="simple", steps=sampling.steps, denoise=1.0
        )
        latent = self.add(
            "SamplerCustom",
            add_noise=True,
            noise_seed=sampling.seed,
            sampler=self.add(
                "ProbeTimedEuler", profile=profile, trace=trace, multiprocessors=multiprocessors
            ),
            sigmas=sigmas,
            **self._sampler_inputs(model, sampling, positive, None, None),
        )
        self.add("ProbeTiming", after=latent)
        return latent

    def _sampler_inputs(
        self,
        model: Link,
        sampling: Sampling,
        positive: Link | None,
        negative: Link | None,
        latent: Link | None,
    ) -> dict[str, Any]:
        return {
            "model": model,
            "cfg": sampling.cfg,
            "positive": positive or self.conditioning(sampling),
            "negative": negative or self.conditioning(sampling, seed=1),
            "latent_image": self.rerun(latent or self.empty_latent(sampling)),
        }

    def vae(self, name: str, *, paged: bool = True, **options: str) -> Link:
        return self.add("LoadQuantizedVAE" if paged else "VAELoader", vae_name=name, **options)

    def random_latent(self, shape: tuple[int, ...], seed: int = 0) -> Link:
        return self.add("ProbeRandomLatent", shape=" ".join(map(str, shape)), seed=seed)

    def decode(self, latent: Link, vae_name: str) -> Link:
        return self.add("VAEDecode", samples=latent, vae=self.add("VAELoader", vae_name=vae_name))

    def record(self, value: Link) -> Link:
        """Brings a latent, conditioning or image back to the client, bit for bit, in `Result.tensors`.

        A latent with sound comes as one row for each of the batch: the video's values, then the audio's.
        """
        return self.add("ProbeRecord", value=value)

    def stats(self, after: Link) -> Link:
        return self.add("VBARStats", after=after)
