"""Miniatures of the host's language models. It fixes their sizes, so only its detection is passed over."""

from __future__ import annotations

import functools
import gc
import importlib
import json
import weakref
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import comfy.sd
import comfy.sd1_clip
import comfy.utils
import folder_paths
import torch

from .for_blocks import TEXT
from .generation import fed_back
from .probe import COUNT, NONCE, Probe
from .slices import pack_module

VOCABULARY, WINDOW = 1024, 8
_SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
_SIZES |= {"num_hidden_layers": 4, "vocab_size": VOCABULARY}
_SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
_SMOLLM2 |= {"num_hidden_layers": 30, "vocab_size": 49152, "rope_theta": 100_000.0}
_TOWER = {"hidden_size": 64, "intermediate_size": 64, "depth": 2, "num_heads": 2}


def _host(name: str) -> Any:
    return importlib.import_module(f"comfy.text_encoders.{name}")


def _llama(config: str, *bases: str, sizes: dict[str, Any] = _SIZES, **changes: Any) -> Any:
    llama = _host("llama")

    def build(self: Any, _: Any, dtype: Any, device: Any, operations: Any) -> None:
        torch.nn.Module.__init__(self)
        own = getattr(llama, config)(**sizes)
        vars(own).update(changes)
        self.model, self.num_layers = llama.Llama2_(own, device, dtype, operations), own.num_hidden_layers

    parents = (getattr(llama, name) for name in ("BaseLlama", *bases, "BaseGenerate"))
    return type("Small", (*parents, torch.nn.Module), {"__init__": build})


def _gemma4() -> Any:
    gemma4 = _host("gemma4")

    def config() -> Any:
        own = gemma4.Gemma4_E2B_Config(**_SIZES, num_kv_shared_layers=2, hidden_size_per_layer_input=64)
        own.sliding_attention = [WINDOW, False]
        own.vision_config = own.vision_config | {"num_hidden_layers": 0, "position_embedding_size": 16}
        return own

    def build(self: Any, _: Any, *rest: Any) -> None:
        torch.nn.Module.__init__(self)
        self._init_model(config(), *rest)

    return type("Small", (gemma4.Gemma4Base,), {"__init__": build})


def _with_tower(name: str) -> Any:
    qwen35, qwen3vl = _host("qwen35"), _host("qwen3vl")
    qwen35.QWEN35_MODELS["small"] = {
        **_SIZES,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "vision": _TOWER,
    }
    qwen3vl.QWEN3VL_CONFIGS["small"] = functools.partial(qwen3vl.Qwen3VL_4BConfig, **_SIZES)
    qwen3vl.QWEN3VL_VISION["small"] = _TOWER | {"deepstack_visual_indexes": [0]}
    return type("Small", (qwen35.Qwen35 if name == "qwen35" else qwen3vl.Qwen3VL,), {"model_type": "small"})


_MODELS = {
    "qwen3": lambda: _llama("Qwen3_06BConfig", "BaseQwen3"),
    "ministral": lambda: _llama("Ministral3_3BConfig", "BaseQwen3", lm_head=True),
    "gemma3": lambda: _llama("Gemma3_4B_Config", sliding_attention=[WINDOW, False]),
    "gemma4": _gemma4,
    "qwen35": lambda: _with_tower("qwen35"),
    "qwen3vl": lambda: _with_tower("qwen3vl"),
    "ace": lambda: _llama("Qwen3_06BConfig", "BaseQwen3", fixed_kv=True),
    "ace_unfixed": lambda: _llama("Qwen3_06BConfig", "BaseQwen3"),
    "smollm2": lambda: _llama("Llama2Config", sizes=_SMOLLM2, head_dim=64, stop_tokens=[]),
}


def _encoder(family: str, device: Any, dtype: Any, model_options: dict[str, Any]) -> Any:
    if family == "music":
        sizes = _SIZES | {"decoder_num_heads": 2, "decoder_intermediate_size": 256, "decoder_num_layers": 2}
        return _host("minimax_music").MiniMaxMusic3TEModel(device, dtype, model_options, sizes)
    # These two hand more than the embeddings to `generate`.
    own = {
        "gemma4": lambda: _host("gemma4").Gemma4Model,
        "qwen3vl": lambda: _host("qwen3vl").Qwen3VLClipModel,
    }
    base = comfy.sd1_clip.SDClipModel
    kind = type("Writer", (base,), {"generate": own.get(family, lambda: base)().generate})
    options = {"textmodel_json_config": {}, "special_tokens": {"pad": 0}, "model_class": _MODELS[family]()}
    writer = functools.partial(kind, **options, enable_attention_masks=True)
    return comfy.sd1_clip.SD1ClipModel(
        device, torch.bfloat16, model_options, name="writer", clip_model=writer
    )


class ProbeDescribeWriter(Probe):
    """Reports the name and the shape of each tensor of a family's file."""

    INPUTS = {"family": TEXT, "nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, family: str, nonce: str) -> dict[str, Any]:
        encoder = _encoder(family, "meta", torch.bfloat16, {"custom_operations": torch.nn})
        model = encoder if family == "music" else encoder.writer.transformer
        tables = {
            f"{name}.weight" for name, each in model.named_modules() if isinstance(each, torch.nn.Embedding)
        }
        tensors = {name: [name in tables, list(each.shape)] for name, each in model.state_dict().items()}
        unpruned = ("model.embed_tokens.weight", "model.lm_head.weight") if family == "music" else ()
        return {"ui": {"tensors": [{name: each for name, each in tensors.items() if name not in unpruned}]}}


class ProbeLoadWriter(Probe):
    INPUTS = {"family": TEXT, "name": TEXT, "paged": ("BOOLEAN", {})}
    RETURN_TYPES = ("CLIP",)

    def run(self, family: str, name: str, paged: bool) -> tuple[Any]:
        @functools.wraps(comfy.sd.load_text_encoder_state_dicts)
        def build(states: list[Any], **options: Any) -> Any:
            encoder = functools.partial(_encoder, family)
            target = SimpleNamespace(params={}, clip=encoder, tokenizer=lambda **_: SimpleNamespace())
            options.pop("clip_type", None)
            names = {"model.language_model.": "model.", "model.visual.": "visual."}
            states = [comfy.utils.state_dict_prefix_replace(each, names) for each in states]
            return comfy.sd.CLIP(target, state_dict=states, **options)

        path = Path(folder_paths.models_dir, "text_encoders", name)
        if not paged:
            return (build([comfy.utils.load_torch_file(str(path))]),)
        options = pack_module("nodes.host.options").LoadOptions()
        with mock.patch.object(comfy.sd, "load_text_encoder_state_dicts", build):
            return (pack_module("nodes.host.load.loading").load_clip([path], "stable_diffusion", options),)


class ProbeWriteText(Probe):
    """Writes `texts` times. A row is a token's logits, or what a music model gives for it."""

    INPUTS = {"clip": ("CLIP", {}), "family": TEXT, "prompt": TEXT, "tokens": COUNT, "texts": COUNT}
    RETURN_TYPES = ("LATENT",)
    OUTPUT_NODE = True

    def run(self, clip: Any, family: str, prompt: str, tokens: int, texts: int) -> dict[str, Any]:
        """`prompt` is a JSON list of tokens. It reports the caches that only the collector would free."""
        write = {"music": _music, "ace": _audio_codes, "ace_unfixed": _audio_codes}.get(family, _text)
        model = next(each for each in clip.cond_stage_model.modules() if hasattr(each, "init_kv_cache"))
        caches = []

        def init_kv_cache(*arguments: Any) -> Any:
            made = type(model).init_kv_cache(model, *arguments)
            caches.append(weakref.ref(made[0][0] if isinstance(made[0], tuple) else made[0].key))
            return made

        gc.disable()
        try:
            model.init_kv_cache = init_kv_cache
            rows = torch.cat([write(clip, family, json.loads(prompt), tokens) for _ in range(texts)])
            alive = [cache() is not None for cache in caches]
        finally:
            del model.init_kv_cache
            gc.enable()
        return {"ui": {"caches_alive": alive}, "result": ({"samples": rows},)}


def _text(clip: Any, family: str, prompt: list[Any], tokens: int) -> torch.Tensor:
    if family == "qwen3vl":
        picture = torch.rand(1, 64, 64, 3, generator=torch.Generator().manual_seed(2))
        prompt.insert(2, {"type": "image", "data": picture, "original_type": "image"})
    # Trained weights write their own text. Random ones would repeat a token.
    with fed_back(clip, None if family == "smollm2" else range(200, VOCABULARY)) as (rows, _):
        clip.generate({"writer": [[(token, 1.0) for token in prompt]]}, do_sample=False, max_length=tokens)
    return torch.cat(rows).float()


def _audio_codes(clip: Any, _family: str, prompt: list[int], tokens: int) -> torch.Tensor:
    """ACE-Step's planner, with a shorter negative prompt. It runs inside the encoding, as there."""
    ace, rows = _host("ace15"), list[torch.Tensor]()
    audio_logits = ace._audio_logits

    def logits(*arguments: Any) -> Any:
        found, end = audio_logits(*arguments)
        rows.append(found.flatten().float().cpu())
        return torch.zeros_like(found).index_fill_(1, torch.tensor([len(rows)], device=found.device), 1), end

    def plan(writer: Any, *_: Any, **__: Any) -> None:
        ids = [prompt, [0, 0, 0, *prompt[3:]]]
        limits = {"min_tokens": tokens, "max_new_tokens": tokens, "audio_start_id": 500, "audio_end_id": 1000}
        ace.sample_manual_loop_no_classes(writer, ids, temperature=0, top_p=1, eos_token_id=7, **limits)

    with (
        mock.patch.object(ace, "_audio_logits", logits),
        mock.patch.object(type(clip.cond_stage_model.writer), "generate", plan),
    ):
        clip.generate({"writer": [[(token, 1.0) for token in prompt]]})
    return torch.stack(rows)


def _music(clip: Any, _family: str, prompt: list[int], tokens: int) -> torch.Tensor:
    request = {"seed": 1, "max_audio_frames": tokens, "cfg_scale": 1.5, "top_k": 50}
    hidden: torch.Tensor = clip.encode_from_tokens(
        {"minimax_music3": [[(each, 1.0) for each in prompt]], **request}
    )
    return hidden[0].float()
