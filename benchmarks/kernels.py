"""Times the decoders and the linear layers at Flux's shapes. docs/kernels.md has the method."""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import checkout  # noqa: F401
import torch

from paged_quant.harness.packed_weights import FORMATS, random_weight
from paged_quant.quant import PackedWeight
from paged_quant.quant.formats.int8 import IntegerLayout
from paged_quant.quant.kernels import readers
from paged_quant.quant.kernels.card import HOPPER, describe
from paged_quant.quant.kernels.gemm import RINGS, AmpereGemm, Gemm
from paged_quant.quant.kernels.gemm_hopper import TILES, HopperGemm
from paged_quant.quant.kernels.launcher import current_stream
from paged_quant.quant.kernels.project import bind_projection
from paged_quant.quant.kernels.recoders import RowQuantizer
from paged_quant.quant.ops import LinearPlan, LowRank, Request, native, plan_decode, plan_linear
from paged_quant.quant.ops.arithmetic import Arithmetic
from paged_quant.quant.packed import Tensors

GPU, BF16, E4M3 = torch.device("cuda", 0), torch.bfloat16, torch.float8_e4m3fn
DECODED_SHAPE = (21504, 3072)

# (M, N, K) and how often a step of Flux.1 at 1024 px calls it.
_DOUBLE_BLOCK = ((9216, 3072), (3072, 3072), (12288, 3072), (3072, 12288))
FLUX = {
    **{(m, n, k): 19 for m in (4096, 512) for n, k in _DOUBLE_BLOCK},
    **dict.fromkeys(((4608, 21504, 3072), (4608, 3072, 15360), (1, 18432, 3072), (1, 9216, 3072)), 38),
}

Planner = Callable[[PackedWeight], LinearPlan]


def measure(call: Callable[[], object], calls: int = 6, repeats: int = 3) -> tuple[float, float]:
    """Median microseconds of the GPU and of the host for one call."""
    call()
    samples = []
    for _ in range(repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # The GPU waits while the host queues the calls, so that neither time holds the other.
        torch.cuda._sleep(400_000 * calls)
        start.record()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        host = time.perf_counter() - began
        end.record()
        end.synchronize()
        samples.append((start.elapsed_time(end) * 1e3 / calls, host * 1e6 / calls))
    gpu_times, host_times = zip(*samples, strict=True)
    return statistics.median(gpu_times), statistics.median(host_times)


@functools.cache
def weight_of(format: str, n: int, k: int) -> PackedWeight:
    if format == "bfloat16":
        return PackedWeight.plain(torch.randn((n, k), dtype=BF16, device=GPU) * 0.02)
    return random_weight(format, n, k, GPU, extras=("weight_codebook", "input_scale"))


def in_parallel(jobs: list[Callable[[], Any]]) -> list[Any]:
    """Most of planning is compiling, which releases the GIL."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda job: job(), jobs))


def to_8_bits(reader: readers.Reader, tensors: Tensors, name: str) -> Callable[[], object]:
    """As a layer does it: rotated on the way to int8."""
    dtype, group = (torch.int8, 256) if name == "int8" else (E4M3, None)
    kernel, matrix = RowQuantizer(reader.rotated(group), dtype, describe(GPU)), reader.matrix(tensors)
    codes = torch.empty((reader.rows, reader.columns), dtype=dtype, device=GPU)
    scales = torch.empty(reader.rows, device=GPU)
    return lambda: kernel(matrix, reader.rows, codes.data_ptr(), scales.data_ptr(), current_stream(GPU.index))


def decoder_calls(weight: PackedWeight) -> list[tuple[Callable[[], object], int]]:
    """Each column's call, and the bytes that it writes for one value."""
    calls: list[tuple[Callable[[], object], int]] = [
        (plan_decode(weight, BF16, GPU, "native").bind(weight.tensors), 2)
    ]
    if not issubclass(weight.layout, IntegerLayout):
        calls += [
            (to_8_bits(readers.stored_values(weight), weight.tensors, name), 1) for name in ("fp8", "int8")
        ]
    return calls


def kitchen_decoder(weight: PackedWeight) -> Callable[[], object] | None:
    """comfy-kitchen's own choice of backend, as stock ComfyUI gets it."""
    try:
        from comfy_kitchen import tensor as layouts
    except ImportError:
        return None
    tensors, scale = weight.tensors, weight.tensors.get("weight_scale")
    known: dict[str, Callable[[], tuple[str, dict[str, Any]]]] = {
        "float8_e4m3fn": lambda: ("TensorCoreFP8Layout", {"scale": scale}),
        "float8_e5m2": lambda: ("TensorCoreFP8Layout", {"scale": scale}),
        "int8_tensorwise": lambda: ("TensorWiseINT8Layout", {"scale": scale, **weight.options}),
        "nvfp4": lambda: (
            "TensorCoreNVFP4Layout",
            {"scale": tensors["weight_scale_2"], "block_scale": scale},
        ),
        "mxfp8": lambda: (
            "TensorCoreMXFP8Layout",
            {"scale": tensors["weight_scale"].view(torch.float8_e8m0fnu)},
        ),
        "convrot_w4a4": lambda: ("TensorCoreConvRotW4A4Layout", {"scale": scale, **weight.options}),
        "asym_w4a8_int8": lambda: (
            "AsymW4A8Int8Layout",
            {
                "scale": tensors["weight_s_rel"],
                "s_channel": tensors["weight_s_channel"],
                "codebook": tensors["weight_codebook"],
                **weight.options,
            },
        ),
    }
    if weight.format not in known:
        return None
    name, fields = known[weight.format]()
    layout = getattr(layouts, name)
    params = layout.Params(orig_dtype=BF16, orig_shape=weight.shape, **fields)
    return lambda: layout.dequantize(tensors["weight"], params)


def decoders() -> None:
    n, k = DECODED_SHAPE
    source = torch.randn((n, k), dtype=BF16, device=GPU)
    copy_rate = 2 * source.nbytes / measure(source.clone)[0]
    print(f"\nDecoding {n} x {k}: us, and share of the copy bandwidth of {copy_rate / 1e6:.2f} TB/s")
    print(f"{'':16}{'kitchen':>8}{'to bf16':>13}{'to fp8':>13}{'to int8':>13}")
    weights = [weight_of(format, n, k) for format in FORMATS]
    jobs = in_parallel([functools.partial(decoder_calls, weight) for weight in weights])
    for format, weight, calls in zip(FORMATS, weights, jobs, strict=True):
        theirs = kitchen_decoder(weight)
        line = f"{format:16}" + (f"{measure(theirs)[0]:8.1f}" if theirs else f"{'-':>8}")
        for call, size in calls:
            taken = measure(call)[0]
            line += f"{taken:8.1f}{(weight.nbytes + n * k * size) / taken / copy_rate:5.0%}"
        print(line, flush=True)


def chosen(kernels: str, matmul: str = "auto", capability: tuple[int, int] | None = None) -> Planner:
    return lambda weight: plan_linear(weight, BF16, GPU, matmul, kernels, capability=capability)


def forced(kind: Callable[..., Gemm], *tuning: Any) -> Planner:
    def plan(weight: PackedWeight) -> LinearPlan:
        operands = "int8" if weight.format == "int8_tensorwise" else "fp8"
        request = Request(weight, BF16, describe(GPU), Arithmetic(operands, ""))
        return native.plan_with(kind(native.operands_of(request), request.card, *tuning), request)

    return plan


def linear_rows(tiles: bool) -> list[tuple[str, str, Planner, tuple[int, ...]]]:
    """(format, label, planner, LoRA ranks)"""
    fp8, int8, plain, ranks = "float8_e4m3fn", "int8_convrot", (0,), (0, 32, 128)
    rows = [
        ("bfloat16", "torch", chosen("torch"), ranks),
        (fp8, "kitchen", chosen("kitchen"), ranks),
        (int8, "kitchen", chosen("kitchen"), ranks),
        ("nvfp4", "kitchen", chosen("kitchen"), plain),
        ("asym_w4a8_int8", "kitchen", chosen("kitchen"), plain),
        ("convrot_w4a4", "kitchen", chosen("kitchen"), plain),
        ("nvfp4", "native, exact", chosen("native", "exact"), plain),
        (int8, "native as sm_75", chosen("native", capability=(7, 5)), plain),
        (int8, "native as sm_86", chosen("native", capability=(8, 6)), ranks),
        (int8, "native", chosen("native"), ranks),
        (fp8, "native", chosen("native"), ranks),
        ("asym_w4a8_int8", "native", chosen("native"), plain),
        ("convrot_w4a4", "native", chosen("native"), plain),
        *((format, "native", chosen("native"), plain) for format in ("nvfp4", "mxfp8", "gguf_q4_k")),
        (fp8, "native as sm_89", chosen("native", capability=(8, 9)), plain),
    ]
    if tiles:
        for ring in RINGS:
            rows.append(
                (int8, "mma, {} columns, {} stages".format(*ring), forced(AmpereGemm, (ring,)), plain)
            )
    if tiles and describe(GPU).target == HOPPER:
        for tile in TILES:
            rows.append((fp8, f"wgmma {tuple(tile)}", forced(HopperGemm, (tile,)), plain))
    return rows


def linears(tiles: bool) -> None:
    print("\nLinear layers: GPU us at each M, N, K; then GPU and host ms for all of a Flux step's calls")
    for axis in range(3):
        print(f"{'':48}" + "".join(f"{shape[axis]:6}" for shape in FLUX) + ("     GPU    host" * (axis == 2)))
    rows = linear_rows(tiles)
    in_parallel([functools.partial(planner, weight_of(format, 3072, 3072)) for format, _, planner, _ in rows])
    for format, label, planner, ranks in rows:
        for rank in ranks:
            times = [time_linear(planner, weight_of(format, n, k), m, rank) for m, n, k in FLUX]
            totals = [
                sum(t[i] * count for t, count in zip(times, FLUX.values(), strict=True)) / 1e3 for i in (0, 1)
            ]
            name = f"{format} {label}" + (f", rank {rank}" if rank else "")
            print(
                f"{name:48}"
                + "".join(f"{gpu:6.0f}" for gpu, _ in times)
                + f"{totals[0]:8.1f}{totals[1]:8.1f}",
                flush=True,
            )


def time_linear(planner: Planner, weight: PackedWeight, m: int, rank: int) -> tuple[float, float]:
    n, k = weight.shape
    x, bias, down, up = (
        torch.randn(shape, dtype=BF16, device=GPU) for shape in ((1, m, k), n, (rank, k), (n, rank))
    )
    linear = planner(weight).bind(weight.tensors, bias, LowRank(down, up) if rank else None)
    return measure(lambda: linear(x))


def parts() -> None:
    print("\nSteps before the matmul: GPU us / host us")
    for m, k in ((4608, 3072), (4608, 15360), (512, 3072), (512, 12288), (1, 3072)):
        x, down = (torch.randn((rows, k), dtype=BF16, device=GPU) for rows in (m, 32))
        calls: dict[str, Callable[[], object]] = {
            "copy": x.clone,
            **{
                f"to {name}": to_8_bits(readers.dense(BF16, m, k), {"weight": x}, name)
                for name in ("fp8", "int8")
            },
            "rank 32 by cuBLAS": functools.partial(torch.mm, x, down.t()),
            "by ours": functools.partial(bind_projection(down, describe(GPU)), x),
        }
        times = ("{} {:.1f} / {:.1f}".format(name, *measure(call)) for name, call in calls.items())
        print(f"{m} x {k}: " + ", ".join(times), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--no-tiles", dest="tiles", action="store_false", help="leave out each tile size alone"
    )
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    print(f"{torch.cuda.get_device_name(GPU)}, torch {torch.__version__}")
    with torch.inference_mode():
        decoders()
        parts()
        linears(args.tiles)


if __name__ == "__main__":
    main()
