"""What the demo runs: real models if they can be had, and generated ones if not."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import quant
from . import demo_vae

PRETRAINED = "google/flan-t5-small"
_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
_PROBE_SECONDS = 10
_MOST_TOKENS = 24


class Subject(NamedTuple):
    name: str
    module: nn.Module
    #: Runs the module on a device. Returns its answer, and every number behind that answer.
    ask: Callable[[torch.device], tuple[str, Tensor]]


class Unavailable(Exception):
    """The pretrained model cannot be had. The message says why."""


def pretrained(prompt: str) -> Subject:
    if importlib.util.find_spec("transformers") is None:
        raise Unavailable("transformers is not installed; the `demo` extra has it")
    folder = _download(PRETRAINED, _FILES)
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    module = transformers.T5ForConditionalGeneration.from_pretrained(folder, use_safetensors=True).eval()
    module.set_input_embeddings(module.shared)  # one module for the tied table, so that it is paged once
    question = tokenizer(prompt, return_tensors="pt", truncation=True).input_ids

    def ask(device: torch.device) -> tuple[str, Tensor]:
        tokens, scores = [module.config.decoder_start_token_id], []
        while len(tokens) <= _MOST_TOKENS and tokens[-1] != module.config.eos_token_id:
            so_far = torch.tensor([tokens], device=device)
            scores.append(
                module(question.to(device), decoder_input_ids=so_far, use_cache=False).logits[0, -1]
            )
            tokens.append(int(scores[-1].argmax()))
        return tokenizer.decode(tokens, skip_special_tokens=True), torch.stack(scores).cpu()

    return Subject(PRETRAINED, module, ask)


def _download(model: str, files: tuple[str, ...]) -> Path:
    import huggingface_hub as hub

    cached = [hub.try_to_load_from_cache(model, name) for name in files]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    try:
        # A download retries for minutes where there is no network. This asks once.
        hub.get_hf_file_metadata(hub.hf_hub_url(model, files[0]), timeout=_PROBE_SECONDS)
        print(f"Downloading {model} (about 300 MB, once).", flush=True)
        paths = [hub.hf_hub_download(model, name) for name in files]
    except Exception as error:  # the hub's HTTP library, and so the errors' types, vary with its version
        raise Unavailable(f"no network, or the hub cannot be reached: {type(error).__name__}") from error
    return Path(paths[0]).parent


def pretrained_vae() -> tuple[nn.Module, dict[str, Any]]:
    """An empty module, and the entries of its file."""
    if importlib.util.find_spec("huggingface_hub") is None:
        raise Unavailable("huggingface_hub is not installed; the `demo` extra brings it")
    file = quant.open_checkpoint(_download(demo_vae.PRETRAINED, (demo_vae.FILE,)) / demo_vae.FILE)
    with torch.device("meta"):
        return demo_vae.Autoencoder(), dict(file.entries)


def generated_vae() -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return demo_vae.Autoencoder(width=32)


class _Stack(nn.Module):
    """The feed-forward half of a transformer."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            )
            for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = x + block(x)
        return x


def generated(width: int = 512, depth: int = 8) -> Subject:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        module, question = _Stack(width, depth), torch.randn(16, width)

    def ask(device: torch.device) -> tuple[str, Tensor]:
        # Twice, because the second step is the first that is prefetched in a learned order.
        values = module(module(question.to(device))).cpu()
        return " ".join(f"{value:+.3f}" for value in values[0, :6].tolist()) + " ...", values

    return Subject("a generated model", module, ask)
