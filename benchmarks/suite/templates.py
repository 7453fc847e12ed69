"""The official templates' workflows, with stock's loaders, and generated files in the place of theirs.

Sound is sampled but not decoded, and nothing is saved: both sides would run the same code for that.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from shutil import copyfile
from typing import Any, ClassVar

from paged_quant.harness import SAMPLING, Graph, Link, ModelFolder, Sampling, write_adapter

File = tuple[str, str]  # architecture and format

_NEGATIVE = "blurry still frame with subtitles"


class Template:
    """An instance builds one prompt at a time."""

    TITLE: ClassVar[str]
    #: Each as the template has it, and as a miniature.
    MODEL: ClassVar[tuple[File, File]]
    VAE: ClassVar[tuple[File, File]]
    ENCODER: ClassVar[tuple[File, File]]
    ENCODER_TYPE: ClassVar[str]
    STEPS: ClassVar[int]

    def __init__(self, models: ModelFolder, tiny: bool, most_steps: int | None) -> None:
        self.models, self.tiny, self.graph = models, tiny, Graph()
        self.model, self.vae, self.encoder = self.MODEL[tiny], self.VAE[tiny], self.ENCODER[tiny]
        self.steps = min(self.STEPS, most_steps or self.STEPS)
        self.size = replace(SAMPLING[self.model[0]], steps=self.steps)

    def write(self) -> None:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda job: job(), self.writers()))

    def writers(self) -> list[Callable[[], object]]:
        return [partial(self.draft, file) for file in (self.model, self.vae, self.encoder)]

    def draft(self, file: File) -> None:
        self.models.draft(*file)()

    def name(self, file: File) -> str:
        return self.models.path(*file).name

    def prompt(self, text: str, nonce: str) -> Graph:
        graph = self.graph = Graph()
        graph.add("ProbeNodeClock", nonce=nonce)
        # In the templates, a node that makes the video or the like lies between the decoder and the saver.
        graph.add("ProbeNodeTimes", images=graph.add("ProbeRerun", value=self.images(text), nonce=nonce))
        return graph

    def images(self, text: str) -> Link:
        raise NotImplementedError

    def clip(self) -> Link:
        type = "stable_audio" if self.encoder[0] == "t5_base" else self.ENCODER_TYPE
        return self.graph.clip(self.name(self.encoder), type=type, paged=False)

    def encode(self, clip: Link, text: str | Link) -> Link:
        encoded = self.graph.add("CLIPTextEncode", clip=clip, text=text)
        if not self.tiny:
            return encoded
        return self.graph.add("ProbeRefit", conditioning=encoded, context_dim=self.size.context_dim)

    def load_model(self) -> Link:
        return self.graph.model(self.name(self.model), paged=False)

    def sample_and_decode(self, model: Link, positive: Link, sampler: str) -> Link:
        """With no guidance."""
        graph = self.graph
        latent = graph.add(
            "KSampler",
            model=model,
            positive=positive,
            negative=graph.add("ConditioningZeroOut", conditioning=positive),
            latent_image=graph.empty_latent(self.size),
            **{"seed": 1, "steps": self.steps, "cfg": 1.0, "denoise": 1.0},
            **{"sampler_name": sampler, "scheduler": "simple"},
        )
        return graph.decode(latent, self.name(self.vae))


_SMALL_ENCODER = ("t5_base", "bf16")


class H3(Template):
    TITLE, ENCODER_TYPE, STEPS = "H3 int8, 864x480x124", "minimax", 20
    MODEL = ("h3", "int8_convrot"), ("h3_tiny", "int8_convrot")
    VAE = ("vae_h3", "int8_convrot"), ("vae_h3_tiny", "int8_convrot")
    ENCODER = ("qwen3_vl_32b", "nvfp4"), _SMALL_ENCODER

    def images(self, text: str) -> Link:
        return self.sample_and_decode(self.load_model(), self.encode(self.clip(), text), "res_multistep")


class ZImage(Template):
    TITLE, ENCODER_TYPE, STEPS = "Z-Image Turbo bf16, 1024 px", "lumina2", 8
    MODEL = ("z_image", "bf16"), ("z_image_tiny", "bf16")
    VAE = ("vae_flux", "bf16"), ("vae_flux_tiny", "bf16")
    ENCODER = ("qwen3_4b", "bf16"), _SMALL_ENCODER

    def images(self, text: str) -> Link:
        model = self.graph.add("ModelSamplingAuraFlow", model=self.load_model(), shift=3.0)
        return self.sample_and_decode(model, self.encode(self.clip(), text), "res_multistep")


class Krea2(Template):
    TITLE, ENCODER_TYPE, STEPS = "Krea 2 Turbo fp8, 1024 px, with rewriting", "krea2", 8
    MODEL = ("krea2", "fp8"), ("krea2_tiny", "fp8")
    VAE = ("vae_wan21", "bf16"), ("vae_wan21_tiny", "bf16")
    ENCODER = ("qwen3_vl_4b", "fp8"), ("qwen3_06b", "bf16")

    def images(self, text: str) -> Link:
        clip = self.clip()
        rewritten = self.graph.add("ProbeRewrite", clip=clip, text=text, tokens=2 if self.tiny else 192)
        return self.sample_and_decode(self.load_model(), self.encode(clip, rewritten), "euler")


class Wan(Template):
    """Two experts, each with a LoRA that makes four steps enough."""

    TITLE, ENCODER_TYPE, STEPS = "Wan 2.2 fp8, 640x640x81", "wan", 4
    MODEL = ("wan_14b", "fp8"), ("wan_tiny", "fp8")
    VAE = ("vae_wan21", "bf16"), ("vae_wan21_tiny", "bf16")
    ENCODER = ("umt5_xxl", "fp8"), _SMALL_ENCODER

    def writers(self) -> list[Callable[[], object]]:
        return [*super().writers(), *(partial(self.lora, expert) for expert in range(2))]

    def write(self) -> None:
        super().write()
        copyfile(self.expert(0), self.expert(1))  # A link would share the file's cache and its locks.

    def expert(self, index: int) -> Path:
        return self.models.path(*self.model, seed=index)

    def lora(self, expert: int) -> str:
        return write_adapter(self.models, self.model[0], rank=64, seed=expert)

    def images(self, text: str) -> Link:
        graph, clip = self.graph, self.clip()
        texts = {"positive": self.encode(clip, text), "negative": self.encode(clip, _NEGATIVE)}
        latent = graph.empty_latent(self.size if self.tiny else Sampling(640, 640, frames=81))
        steps, halves = max(2, self.steps), ("enable", "disable")
        for expert, is_first in enumerate(halves):
            model = graph.lora(graph.model(self.expert(expert).name, paged=False), self.lora(expert))
            latent = graph.add(
                "KSamplerAdvanced",
                model=graph.add("ModelSamplingSD3", model=model, shift=5.0),
                latent_image=latent,
                **{"add_noise": is_first, "return_with_leftover_noise": is_first, "noise_seed": 1},
                **{"start_at_step": expert * steps // 2, "end_at_step": (expert + 1) * steps // 2},
                **{"steps": steps, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", **texts},
            )
        return graph.decode(latent, self.name(self.vae))


class LTX(Template):
    """One checkpoint with a distilling LoRA. It samples at half size, upsamples, and samples again."""

    TITLE, ENCODER_TYPE, STEPS = "LTX-2.3 fp8, 1280x704x121", "ltxv", 8
    MODEL = ("ltx", "fp8"), ("ltx_tiny", "fp8")
    VAE = ("vae_ltx2", "bf16"), ("vae_ltx2_tiny", "bf16")
    ENCODER = ("gemma3_12b", "nvfp4"), _SMALL_ENCODER
    CHECKPOINT = "ltx.safetensors"
    SIGMAS = (1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875), (0.85, 0.725, 0.4219)

    def writers(self) -> list[Callable[[], object]]:
        parts = {"model.diffusion_model.": self.model, "vae.": self.vae}
        if not self.tiny:
            parts["text_embedding_projection."] = "ltx_text_projection", "bf16"
        return [
            lambda: self.models.draft_checkpoint(self.CHECKPOINT, parts)(),
            *(partial(self.draft, self.encoder), self.lora, self.upsampler),
        ]

    def lora(self) -> str:
        return write_adapter(self.models, self.model[0], rank=8 if self.tiny else 384)

    def upsampler(self) -> str:
        return self.models.model("upsampler_ltx_tiny" if self.tiny else "upsampler_ltx")

    def clip(self) -> Link:
        if self.tiny:
            return super().clip()
        files = {"text_encoder": self.name(self.encoder), "ckpt_name": self.CHECKPOINT}
        return self.graph.add("LTXAVTextEncoderLoader", device="default", **files)

    def images(self, text: str) -> Link:
        graph, clip = self.graph, self.clip()
        checkpoint = graph.checkpoint(self.CHECKPOINT, paged=False)
        texts = {"positive": self.encode(clip, text), "negative": self.encode(clip, _NEGATIVE)}
        both = graph.add("LTXVConditioning", frame_rate=25.0, **texts)
        shared = {
            "model": graph.lora(checkpoint, self.lora(), 0.5),
            "positive": both,
            "negative": both.output(1),
        }
        half = (
            replace(self.size, width=64, height=64)
            if self.tiny
            else replace(self.size, width=640, height=352)
        )
        first = self.sample(graph.empty_latent(half), "euler_ancestral_cfg_pp", self.SIGMAS[0], shared)
        upsampler = graph.add("LatentUpscaleModelLoader", model_name=self.upsampler())
        video = graph.add(
            "LTXVLatentUpsampler", samples=first, upscale_model=upsampler, vae=checkpoint.output(2)
        )
        latent = graph.add("LTXVConcatAVLatent", video_latent=video, audio_latent=first.output(1))
        second = self.sample(latent, "euler_cfg_pp", self.SIGMAS[1], shared)
        tiles = {"tile_size": 768, "overlap": 64, "temporal_size": 4096, "temporal_overlap": 4}
        return graph.add("VAEDecodeTiled", samples=second, vae=checkpoint.output(2), **tiles)

    def sample(self, latent: Link, sampler: str, sigmas: tuple[float, ...], shared: dict[str, Any]) -> Link:
        """Gives the video's latent, and the sound's as its second output."""
        graph = self.graph
        sampled = graph.add(
            "SamplerCustom",
            sampler=graph.add("KSamplerSelect", sampler_name=sampler),
            sigmas=graph.add("ManualSigmas", sigmas=", ".join(map(str, (*sigmas[: self.steps], 0.0)))),
            latent_image=latent,
            **{"add_noise": True, "noise_seed": 1, "cfg": 1.0, **shared},
        )
        return graph.add("LTXVSeparateAVLatent", av_latent=sampled)


TEMPLATES: dict[str, type[Template]] = {"z_image": ZImage, "krea2": Krea2, "wan": Wan, "ltx": LTX, "h3": H3}
