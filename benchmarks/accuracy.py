"""The error of each format and route, beside stock's, on the real weights of flan-t5-base's encoder.

    python -m benchmarks.accuracy

Needs the pack installed with its `demo` extra. It runs on the CPU, where the kernels' twins do the
arithmetic that each card generation would. The rows for formats that are only read need their makers.
It fails if a route that `auto` picks errs more than 1.25 times as much as stock's.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, T5EncoderModel

from paged_quant import quant
from paged_quant.harness.makers import Quantizer, quantizers
from paged_quant.harness.stock_routes import GENERATIONS, stock_input_type, stock_linear
from paged_quant.quant.balance import BALANCE
from paged_quant.quant.ops.ratings import ALLOWED_RATIO
from paged_quant.quant.packed import Tensors
from paged_quant.quant.rounding import cast_to_fp8
from paged_quant.runtime.rewrites import Guard

PROMPTS = (
    "A red fox curled up in fresh snow at the edge of a birch forest, photographed at dawn with a long lens.",
    "An oil painting of a lighthouse in a storm, waves breaking over the rocks, strokes of grey and gold.",
    'A neon sign that reads "Open all night" above a noodle bar, reflected in a wet street full of bicycles.',
    "Studio portrait of an old watchmaker holding a loupe, soft window light, shallow depth of field.",
)


class Errors(NamedTuple):
    #: Of each layer, given its exact input.
    layers: list[float]
    encoder: float

    @property
    def mean(self) -> float:
        return statistics.fmean(self.layers)

    def __str__(self) -> str:
        return f"{100 * self.mean:.2f} / {100 * self.encoder:.1f}"


def error(found: Tensor, exact: Tensor) -> float:
    return float((found - exact).double().norm() / exact.double().norm())


def checked(
    weight: quant.PackedWeight, plan: quant.LinearPlan, guard: Guard, x: Tensor
) -> tuple[quant.LinearPlan, Tensors]:
    """The route that a run takes if its first input is `x`, and the tensors to bind it to."""
    if plan.rewrite is None:
        return plan, weight.tensors
    balanced = {**weight.tensors, BALANCE: guard.stage(x.device)}
    if guard.judge(weight, plan, balanced, x).balance is None and plan.next_route:
        return plan.next_route(), weight.tensors
    return plan, balanced


class Encoder:
    """The f32 model, with each linear layer's real input and output on the prompts."""

    def __init__(self, name: str) -> None:
        self.model = T5EncoderModel.from_pretrained(name).float().eval()
        self.tokens = AutoTokenizer.from_pretrained(name)(" ".join(PROMPTS), return_tensors="pt").input_ids
        self.layers = [module for module in self.model.modules() if isinstance(module, nn.Linear)]
        self.seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self.exact = self._run(lambda layer, inputs, output: self.seen.update({layer: (inputs[0], output)}))

    def errors(self, linears: Mapping[Any, Callable[[Tensor], Tensor]]) -> Errors:
        by_layer = [error(linears[layer](x), y) for layer, (x, y) in self.seen.items()]
        whole = self._run(lambda layer, inputs, _: linears[layer](inputs[0]))
        return Errors(by_layer, error(whole, self.exact))

    def _run(self, hook: Callable[[nn.Module, tuple[Tensor, ...], Tensor], Tensor | None]) -> Tensor:
        handles = [layer.register_forward_hook(hook) for layer in self.layers]
        output = self.model(self.tokens).last_hidden_state
        for handle in handles:
            handle.remove()
        return output


class Quantized:
    """The encoder in one format. Cards that compute alike share a measurement."""

    def __init__(self, encoder: Encoder, quantize: Quantizer) -> None:
        self.encoder = encoder
        self.weights = {layer: quantize(layer.weight.data) for layer in encoder.layers}
        self._measured: dict[object, Errors] = {}

    def ours(self, matmul: str, capability: tuple[int, int]) -> Errors:
        how: dict[str, Any] = {"capability": capability, "round_floats": True}

        def plan_of(weight: quant.PackedWeight) -> quant.LinearPlan:
            return quant.plan_linear(weight, torch.float32, "cpu", matmul, **how)

        def linear(layer: nn.Module, weight: quant.PackedWeight) -> Callable[[Tensor], Tensor]:
            plan, tensors = checked(
                weight, plan_of(weight), Guard(weight.shape[1]), self.encoder.seen[layer][0]
            )
            return plan.bind(tensors, None, None)

        first = plan_of(self.weights[self.encoder.layers[0]])
        allowance = first.arithmetic and first.arithmetic.allowance
        return self._measure((first.kernel, allowance) if first.quantizes_input else None, linear)

    def stocks(self, capability: tuple[int, int]) -> Errors:
        rounding = stock_input_type(self.weights[self.encoder.layers[0]], capability)
        return self._measure(rounding, lambda _, weight: partial(stock_linear, weight, rounding))

    def _measure(self, route: object, linear: Callable[..., Callable[[Tensor], Tensor]]) -> Errors:
        if route not in self._measured:
            linears = {layer: linear(layer, weight) for layer, weight in self.weights.items()}
            self._measured[route] = self.encoder.errors(linears)
        return self._measured[route]

    def format_cells(self) -> list[str]:
        weights = self.weights.items()
        bits = (
            8
            * sum(weight.nbytes for _, weight in weights)
            / sum(layer.weight.numel() for layer, _ in weights)
        )
        stored = statistics.fmean(
            error(weight.dequantize(torch.float32), layer.weight) for layer, weight in weights
        )
        modes = [("exact", "Ada"), ("fast", "Ampere"), ("fast", "Hopper"), ("fast", "RTX 50")]
        errors = [str(self.ours(matmul, GENERATIONS[card])) for matmul, card in modes]
        return [f"{bits:.1f}", f"{100 * stored:.2f}", *errors]

    def against_stock(self) -> tuple[list[str], float]:
        """The cells of the second table, and the largest ratio of the means."""
        pairs = [(self.ours("auto", card), self.stocks(card)) for card in GENERATIONS.values()]
        cells = [f"{100 * a.mean:.2f} / {100 * b.mean:.2f} = {a.mean / b.mean:.2f}" for a, b in pairs]
        layer = max(x / y for a, b in pairs for x, y in zip(a.layers, b.layers, strict=True))
        encoder = max(a.encoder / b.encoder for a, b in pairs)
        return [*cells, f"{layer:.2f}", f"{encoder:.2f}"], max(a.mean / b.mean for a, b in pairs)


def unscaled_input_errors(encoder: Encoder) -> Errors:
    """e4m3 as cuBLAS takes it from a file with no `input_scale`: inputs are cast at scale 1, so they clip."""

    def linear(weight: Tensor, x: Tensor) -> Tensor:
        return cast_to_fp8(x, torch.float8_e4m3fn).float() @ weight.T

    decoded = {
        layer: quant.quantize(layer.weight, "float8_e4m3fn").dequantize(torch.float32)
        for layer in encoder.layers
    }
    return encoder.errors({layer: partial(linear, weight) for layer, weight in decoded.items()})


def row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def heading(*columns: str) -> str:
    return row(columns) + "\n|" + "---|" * len(columns)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help="only these rows")
    parser.add_argument("--model", default="google/flan-t5-base", help="a T5 model's name or folder")
    parser.add_argument("--ggml", default="libggml-base.so", help="llama.cpp's library, for K and IQ types")
    args = parser.parse_args()
    makers = quantizers(args.ggml)
    if unknown := set(args.formats) - set(makers):
        parser.error(f"{', '.join(sorted(unknown))} is not among: {', '.join(makers)}")
    encoder = Encoder(args.model)
    print(f"{len(encoder.layers)} layers, {encoder.tokens.numel()} tokens. Percent error: layer / encoder.\n")
    print(heading("Format", "Bits", "Weights", "`exact`", "`fast`, RTX 20 to 40", "Hopper", "RTX 50"))
    second_table, failures = [heading("Format", *GENERATIONS, "Worst layer", "Encoder")], []
    for name in args.formats or makers:
        try:
            makers[name](torch.ones(128, 256))
        except (ImportError, AttributeError, OSError, quant.LayoutError) as problem:
            print(f"{name} is left out: its maker is absent or too old ({problem})", file=sys.stderr)
            continue
        model = Quantized(encoder, makers[name])
        print(row([name, *model.format_cells()]), flush=True)
        cells, ratio = model.against_stock()
        second_table.append(row([name, *cells]))
        failures += [name] * (ratio > ALLOWED_RATIO)
    print("\nA layer's percent error: `auto` / stock.\n", *second_table, sep="\n")
    print(f"\nfloat8_e4m3fn with inputs at scale 1: {unscaled_input_errors(encoder)}")
    if failures:
        print(
            f"`auto` is beyond {ALLOWED_RATIO}x of stock's error for {', '.join(failures)}.", file=sys.stderr
        )
    return int(bool(failures))


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
