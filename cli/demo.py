"""`paged-quant demo`: quantize a small model, stream it, and check it against the resident run."""

from __future__ import annotations

import argparse
import importlib.util
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from .. import quant, runtime
from ..runtime import size_text
from . import demo_models, demo_vae
from .inspect import add_device_argument

# The smallest page that CUDA maps, so that a small model spans many.
_PAGE_SIZE = 2 << 20
_MAP_WIDTH = 64
_PICTURE_SIZE = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompt", default="Translate to German: The house is wonderful.", help="default: %(default)r"
    )
    parser.add_argument(
        "--format", choices=quant.WRITABLE_FORMATS, default="int8_convrot", help="default: %(default)s"
    )
    parser.add_argument("--generated", action="store_true", help="use a generated model, and no network")
    parser.add_argument(
        "--pictures",
        type=Path,
        metavar="FOLDER",
        help="also send a picture through a paged VAE, and write it here",
    )
    add_device_argument(parser, "where to run")


@torch.no_grad()
def run(args: argparse.Namespace) -> int:
    status = _run_text(args)
    return status | _run_pictures(args) if args.pictures else status


def _run_text(args: argparse.Namespace) -> int:
    subject, device = _choose_subject(args), args.device
    _show("Original", subject.ask(torch.device("cpu"))[0])
    model = runtime.page_module(
        subject.module, device, quantize=args.format, name=subject.name, page_size=_PAGE_SIZE
    )
    try:
        quantized = [layer for layer in model.layers() if layer["format"] == args.format]
        quantized_bytes = sum(layer["bytes"] for layer in quantized)
        kernel = Counter(layer["kernel"] for layer in quantized).most_common(1)[0][0]
        where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
        _show("Quantized", f"{len(quantized)} layers to {size_text(quantized_bytes)} of {args.format}")
        _show("Kernel", f"{kernel}, on {where}")
        return _compare(*_ask_both_ways(subject, model, quantized_bytes // 2))
    finally:
        model.close()


def _run_pictures(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("PIL") is None:
        print("\nCannot write pictures: Pillow is not installed. The `demo` extra has it.")
        return 1
    print()
    name, module, weights = _choose_vae(args)
    original = demo_vae.sunset(_PICTURE_SIZE)
    _show("Model", name)
    _write(original, args.pictures / "original.png")

    def ask(device: torch.device) -> tuple[str, torch.Tensor]:
        picture = module(original.to(device)).cpu().contiguous()
        decibels = -10 * (picture - original).square().mean().log10()
        return f"encoded and decoded, {decibels:.1f} dB from the original", picture

    model = runtime.page_module(
        module, args.device, weights=weights, name=name, convolutions=True, page_size=_PAGE_SIZE
    )
    try:
        half = sum(layer["bytes"] for layer in model.layers()) // 2
        pictures = _ask_both_ways(demo_models.Subject(name, module, ask), model, half)
    finally:
        model.close()
    for stem, picture in zip(("streamed", "resident"), pictures, strict=True):
        _write(picture, args.pictures / f"{stem}.png")
    print()
    _show("Pictures", f"original.png, streamed.png and resident.png, in {args.pictures}")
    return _compare(*pictures)


def _choose_vae(args: argparse.Namespace) -> tuple[str, torch.nn.Module, dict[str, Any]]:
    if not args.generated:
        try:
            return demo_vae.PRETRAINED, *demo_models.pretrained_vae()
        except demo_models.Unavailable as reason:
            print(f"Cannot get {demo_vae.PRETRAINED} ({reason}). Using a generated VAE instead.")
    return "a generated VAE, whose pictures are noise", demo_models.generated_vae(), {}


def _write(picture: torch.Tensor, path: Path) -> None:
    from PIL import Image

    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture[0].movedim(0, -1).mul(255).round().byte().numpy()).save(path)


def _ask_both_ways(
    subject: demo_models.Subject, model: runtime.PagedModel, cap_bytes: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Streaming goes first, from cold, so that no byte can be left over from the resident run."""
    model.set_limits(runtime.Limits(cap_bytes=cap_bytes))
    streamed = _ask_and_show(subject, model, "Streamed")
    model.set_limits(runtime.Limits())
    model.prioritize()
    return streamed, _ask_and_show(subject, model, "Resident")


def _compare(streamed: torch.Tensor, resident: torch.Tensor) -> int:
    if torch.equal(streamed.view(torch.uint8), resident.view(torch.uint8)):
        print(f"\nAll {resident.numel():,} output values have the same bits, streamed and resident.")
        return 0
    print("\nFAILED: the streamed run differs from the resident one. Report it with `paged-quant doctor`.")
    return 1


def _choose_subject(args: argparse.Namespace) -> demo_models.Subject:
    if not args.generated:
        try:
            subject = demo_models.pretrained(args.prompt)
        except demo_models.Unavailable as reason:
            print(f"Cannot get {demo_models.PRETRAINED} ({reason}). Using a generated model instead.")
        else:
            _show("Model", subject.name)
            _show("Prompt", args.prompt)
            return subject
    subject = demo_models.generated()
    _show("Model", subject.name)
    return subject


def _ask_and_show(subject: demo_models.Subject, model: runtime.PagedModel, label: str) -> torch.Tensor:
    before = model.stats()["bytes_streamed"]
    answer, values = subject.ask(model.device)
    stats = model.stats()
    print()
    _show(label, answer)
    for line in _page_map(stats):
        _show("", line)
    _show(
        "",
        f"{size_text(stats['resident_bytes'])} resident (#) in pages of {size_text(stats['page_bytes'])}; "
        f"{size_text(stats['bytes_streamed'] - before)} streamed (.)",
    )
    return values


def _page_map(stats: dict[str, Any]) -> list[str]:
    return textwrap.wrap("".join("#" if flags else "." for flags in stats["pages"]), _MAP_WIDTH)


def _show(label: str, text: str) -> None:
    print(f"{label:<11}{text}", flush=True)
