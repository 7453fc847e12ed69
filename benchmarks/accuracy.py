"""The error of each format and `matmul` mode on the real weights of flan-t5-base's encoder.

    python -m benchmarks.accuracy

Needs the pack installed with its `demo` extra. It runs on the CPU, where the kernels' twins do the
arithmetic that each card generation would. The rows for formats that are only read need their makers.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, T5EncoderModel

from paged_quant import quant
from paged_quant.quant.rounding import cast_to_fp8

Quantizer = Callable[[Tensor], quant.PackedWeight]

PROMPTS = (
    "A red fox curled up in fresh snow at the edge of a birch forest, photographed at dawn with a long lens.",
    "An oil painting of a lighthouse in a storm, waves breaking over the rocks, strokes of grey and gold.",
    'A neon sign that reads "Open all night" above a noodle bar, reflected in a wet street full of bicycles.',
    "Studio portrait of an old watchmaker holding a loupe, soft window light, shallow depth of field.",
)

# Each column's `matmul` mode and compute capability.
AMPERE, ADA = (8, 6), (8, 9)
MODES = {
    "`exact`": ("exact", ADA),
    "`auto`, Ampere": ("auto", AMPERE),
    "`auto`, Ada": ("auto", ADA),
    "`fast`, Ampere": ("fast", AMPERE),
    "`fast`, Ada": ("fast", ADA),
}


def by_kitchen(
    format: str, layout_name: str, arguments: Mapping[str, Any], tensor: Tensor
) -> quant.PackedWeight:
    import comfy_kitchen.tensor

    layout = getattr(comfy_kitchen.tensor, layout_name)
    parts = layout.state_dict_tensors(*layout.quantize(tensor, **arguments))
    return quant.get_layout_class(format).read(
        {"weight" + suffix: part for suffix, part in parts.items()}, {}
    )


def by_gguf(kind: str, tensor: Tensor) -> quant.PackedWeight:
    import gguf

    blocks = gguf.quants.quantize(tensor.numpy(), gguf.GGMLQuantizationType[kind])
    return quant.get_layout_class(f"gguf_{kind}").read({"weight": torch.from_numpy(blocks)}, {})


def quantizers() -> Iterator[tuple[str, Quantizer]]:
    """Ours where we write the format, and else its maker's. The `gguf` package cannot make K or IQ types."""
    yield "bfloat16", lambda tensor: quant.PackedWeight.plain(tensor.bfloat16())
    for format in ("int8_convrot", "int8_tensorwise", "float8_e4m3fn", "mxfp8", "float8_e5m2", "nvfp4"):
        yield format, partial(quant.quantize, format=format)
    yield "asym_w4a8_int8", partial(quant.quantize, format="asym_w4a8_int8")
    for format, layout_name, arguments in (
        ("w6a8_int8", "AsymW4A8Int8Layout", {"bits": 6}),
        ("w5a8_int8", "AsymW4A8Int8Layout", {"bits": 5}),
        ("w3a8_int8", "AsymW4A8Int8Layout", {"bits": 3}),
        ("convrot_w4a4", "TensorCoreConvRotW4A4Layout", {}),
    ):
        yield format, partial(by_kitchen, format, layout_name, arguments)
    for kind in ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0"):
        yield f"GGUF {kind}", partial(by_gguf, kind)


def error(found: Tensor, exact: Tensor) -> float:
    return float((found - exact).double().norm() / exact.double().norm())


class Encoder:
    """The f32 model, with each linear layer's real input and output on the prompts."""

    def __init__(self, name: str) -> None:
        self.model = T5EncoderModel.from_pretrained(name).float().eval()
        self.tokens = AutoTokenizer.from_pretrained(name)(" ".join(PROMPTS), return_tensors="pt").input_ids
        self.layers = [module for module in self.model.modules() if isinstance(module, nn.Linear)]
        self.seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self.exact = self._run(lambda layer, inputs, output: self.seen.update({layer: (inputs[0], output)}))

    def errors(self, linears: Mapping[Any, Callable[[Tensor], Tensor]]) -> tuple[float, float]:
        """The mean error of a layer that is given its exact input, and the error of the whole encoder."""
        by_layer = statistics.fmean(error(linears[layer](x), y) for layer, (x, y) in self.seen.items())
        return by_layer, error(self._run(lambda layer, inputs, _: linears[layer](inputs[0])), self.exact)

    def _run(self, hook: Callable[[nn.Module, tuple[Tensor, ...], Tensor], Tensor | None]) -> Tensor:
        handles = [layer.register_forward_hook(hook) for layer in self.layers]
        output = self.model(self.tokens).last_hidden_state
        for handle in handles:
            handle.remove()
        return output


def measure(encoder: Encoder, quantize: Quantizer) -> list[str]:
    """One row of the table, after the format's name."""
    weights = {layer: quantize(layer.weight.data) for layer in encoder.layers}
    bits = (
        8 * sum(weight.nbytes for weight in weights.values()) / sum(layer.weight.numel() for layer in weights)
    )
    stored = statistics.fmean(
        error(weight.dequantize(torch.float32), layer.weight) for layer, weight in weights.items()
    )
    cells = [f"{bits:.1f}", f"{100 * stored:.2f}"]
    by_kernel: dict[str, tuple[float, float]] = {}
    for matmul, capability in MODES.values():
        plans = {
            layer: quant.plan_linear(weight, torch.float32, "cpu", matmul, "torch", capability=capability)
            for layer, weight in weights.items()
        }
        kernel = plans[encoder.layers[0]].kernel
        if kernel not in by_kernel:
            linears = {layer: plan.bind(weights[layer].tensors, None, None) for layer, plan in plans.items()}
            by_kernel[kernel] = encoder.errors(linears)
        cells.append(cell(by_kernel[kernel]))
    return cells


def unscaled_input_errors(encoder: Encoder) -> tuple[float, float]:
    """e4m3 as cuBLAS takes it from a file with no `input_scale`: inputs are cast at scale 1, so they clip."""

    def linear(weight: Tensor, x: Tensor) -> Tensor:
        return cast_to_fp8(x, torch.float8_e4m3fn).float() @ weight.T

    decoded = {
        layer: quant.quantize(layer.weight, "float8_e4m3fn").dequantize(torch.float32)
        for layer in encoder.layers
    }
    return encoder.errors({layer: partial(linear, weight) for layer, weight in decoded.items()})


def cell(errors: tuple[float, float]) -> str:
    return f"{100 * errors[0]:.2f} / {100 * errors[1]:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="google/flan-t5-base", help="a T5 model's name or folder")
    encoder = Encoder(parser.parse_args().model)
    print(f"{len(encoder.layers)} layers, {encoder.tokens.numel()} tokens. Percent error: layer / encoder.\n")
    columns = ["Format", "Bits", "Weights", *MODES]
    print("| " + " | ".join(columns) + " |\n|" + "---|" * len(columns))
    for name, quantize in quantizers():
        try:
            quantize(torch.ones(16, 256))
        except (ImportError, AttributeError, quant.LayoutError) as problem:
            print(
                f"{name} is left out: its maker's package is absent or too old ({problem})", file=sys.stderr
            )
            continue
        print("| " + " | ".join([name, *measure(encoder, quantize)]) + " |", flush=True)
    print(f"\nfloat8_e4m3fn with inputs at scale 1: {cell(unscaled_input_errors(encoder))}")


if __name__ == "__main__":
    with torch.no_grad():
        main()
