"""Times a group norm, SiLU and padding beside comfy-kitchen's `group_norm_silu_pad3d`, which needs 0.2.44."""

from __future__ import annotations

import runpy
import sys

import torch
from kernels import GPU, measure
from suite.workloads import SLICE_MULTIPROCESSORS

from paged_quant.harness.launcher import PROBE_NODES
from paged_quant.quant.formula import FIRST
from paged_quant.quant.frames import Frames, Window
from paged_quant.quant.ops import frames

# Frames, lines, pixels and channels: three levels of Flux's decoder at 1024 px, and two of H3's encoder.
SIZES = ((1, 1024, 1024, 128), (1, 512, 512, 256), (1, 128, 128, 512), (17, 256, 256, 128), (9, 64, 64, 512))
_FORMULA = "silu", ("add", ("mul", FIRST, ("operand", 1)), ("operand", 2))


def _operand(values: torch.Tensor) -> torch.Tensor:
    return values[:, :, None, :, None, :, None, :, None]


def race(size: tuple[int, ...], dtype: torch.dtype) -> str:
    import comfy_kitchen

    (count, lines, pixels, channels), x = size, torch.randn(1, *size, dtype=dtype, device=GPU)
    weight, bias = torch.randn(2, channels, dtype=dtype, device=GPU)
    out = x.new_empty(1, count, lines + 2, pixels + 2, channels)

    def ours() -> torch.Tensor:
        factors = frames.group_factors(Frames(FIRST, (_operand(x),)), count, 32, weight, bias, 1e-6)
        operands = x, *(each[None, :, None, None].expand_as(x) for each in factors)
        frames.write(Frames(_FORMULA, tuple(map(_operand, operands))), out, Window(0, 0, -1, -1, "reflect"))
        return out

    def kitchen() -> torch.Tensor:
        theirs = comfy_kitchen.group_norm_silu_pad3d(x.movedim(4, 1), weight, bias, pad=(1, 1, 1, 1, 0))
        return theirs.movedim(1, 4)

    torch.testing.assert_close(ours(), kitchen(), rtol=0.02, atol=0.02)
    return f"{measure(kitchen)[0]:.0f} / {measure(ours)[0]:.0f}"


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    on_slice = runpy.run_path(str(PROBE_NODES / "green_context.py"))["on_slice"]
    print("| comfy-kitchen / ours, microseconds | The slice: bf16 | fp16 | The whole card: bf16 | fp16 |")
    print("|---" * 5 + "|")
    for size in SIZES:
        cells = ["x".join(map(str, size))]
        for multiprocessors in (SLICE_MULTIPROCESSORS, 0):
            with on_slice(GPU, multiprocessors):
                cells += [race(size, dtype) for dtype in (torch.bfloat16, torch.float16)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
