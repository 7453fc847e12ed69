"""The error of `auto` over stock's in every linear layer of three trained models, on each generation's route.

    python -m benchmarks.trained_layers

Needs the pack's `demo` and `dev` extras. It runs on the CPU, where the kernels' twins do each card's
arithmetic. Each layer is checked on one input, as a run's first step would check it, and measured on another.
It fails if a layer errs more than 1.25 times as much as stock's, or if over 5% of a model's leave int8.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from matplotlib import cbook
from PIL import Image
from torch import Tensor

from paged_quant import quant
from paged_quant.benchmarks.accuracy import checked, error, heading, row
from paged_quant.harness.makers import REWRITTEN_FORMATS, Quantizer, quantizers
from paged_quant.harness.stock_routes import GENERATIONS, stock_input_type, stock_linear
from paged_quant.quant.ops.ratings import ALLOWED_RATIO
from paged_quant.runtime.rewrites import Guard

ROOT = Path(__file__).resolve().parents[1]
MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "facebook/dinov2-small")
TOKENS = 192
LEAST_KEPT = 0.95


class Layer(NamedTuple):
    weight: Tensor
    checked: Tensor
    measured: Tensor


def inputs_of(name: str) -> Iterator[Any]:
    """Two that have nothing in common: a licence and a program, or a photograph and a screenshot."""
    if "dino" in name:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        for picture in (cbook.get_sample_data("grace_hopper.jpg"), ROOT / "docs" / "panel.png"):
            yield processor(Image.open(picture).convert("RGB"), return_tensors="pt")
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for file in ("LICENSE", "examples/queue_workflow.py"):
        text = " ".join((ROOT / file).read_text(encoding="utf-8").split())
        yield tokenizer(text, return_tensors="pt", truncation=True, max_length=TOKENS)


def layers_of(name: str) -> list[Layer]:
    model, found = transformers.AutoModel.from_pretrained(name).float().eval(), dict[Any, list[Tensor]]()
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | transformers.Conv1D):
            found[module] = [
                (module.weight if isinstance(module, torch.nn.Linear) else module.weight.T).contiguous()
            ]
            module.register_forward_pre_hook(
                lambda module, inputs: found[module].append(inputs[0][0].clone())
            )
    for inputs in inputs_of(name):
        model(**inputs)
    return [Layer(*tensors) for tensors in found.values()]


def judged(layer: Layer, weight: quant.PackedWeight) -> Iterator[tuple[float, bool]]:
    """For each generation: the ratio, and whether the layer keeps its first route."""
    exact, stocks, ours = layer.measured @ layer.weight.T, dict[Any, float](), dict[Any, float]()
    guard = Guard(weight.shape[1])
    for capability in GENERATIONS.values():
        first = quant.plan_linear(weight, torch.bfloat16, "cpu", capability=capability)
        plan, tensors = checked(weight, first, guard, layer.checked)
        if plan.kernel not in ours:
            plan_in_f32 = (
                plan if plan.quantizes_input else quant.plan_linear(weight, torch.float32, "cpu", "exact")
            )
            ours[plan.kernel] = error(plan_in_f32.bind(tensors, None, None)(layer.measured), exact)
        if (rounding := stock_input_type(weight, capability)) not in stocks:
            stocks[rounding] = error(stock_linear(weight, rounding, layer.measured), exact)
        yield ours[plan.kernel] / stocks[rounding], plan is first


def cell(layers: list[Layer], make: Quantizer, format: str) -> tuple[str, bool]:
    """The table's text, and whether the promise holds. K types take rows in 256s, and tiles 128 a side."""
    multiple = 256 if format.endswith(("_k", "_xs")) else 128 if "blockwise" in format else 32
    fitting = [
        each
        for each in layers
        if not each.weight.shape[1] % multiple and not len(each.weight) % min(multiple, 128)
    ]
    if not fitting:
        return "", True
    results = [list(judged(layer, make(layer.weight))) for layer in fitting]
    worst = max(ratio for own in results for ratio, _ in own)
    kept = sum(all(stays for _, stays in own) for own in results)
    holds = worst <= ALLOWED_RATIO and kept >= LEAST_KEPT * len(fitting)
    return f"{worst:.2f}; {kept} of {len(fitting)}", holds


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help="only these rows")
    parser.add_argument("--ggml", default="libggml-base.so", help="llama.cpp's library, for K and IQ types")
    args = parser.parse_args()
    if unknown := set(args.formats) - set(REWRITTEN_FORMATS):
        parser.error(f"{', '.join(sorted(unknown))} is not among: {', '.join(REWRITTEN_FORMATS)}")
    makers, models, holds = quantizers(args.ggml), [layers_of(name) for name in MODELS], True
    print("The worst layer's error over stock's, on any card; the layers that stay in int8.\n")
    print(heading("Format", *(name.partition("/")[2] for name in MODELS)))
    for format in args.formats or REWRITTEN_FORMATS:
        try:
            cells = [cell(layers, makers[format], format) for layers in models]
        except OSError as problem:
            print(f"{format} is left out: its maker is absent ({problem})", file=sys.stderr)
            continue
        print(row([format, *(text for text, _ in cells)]), flush=True)
        holds &= all(good for _, good in cells)
    return int(not holds)


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
