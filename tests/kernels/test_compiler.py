"""The compiler and its cache, with the real NVRTC. No card is needed."""

import logging
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from paged_quant.harness.packed_weights import FORMATS, random_weight
from paged_quant.quant import formula
from paged_quant.quant.fusion import Form
from paged_quant.quant.kernels import (
    attention,
    builds,
    cache,
    compiler,
    convolution,
    frames,
    gemm,
    gemm_hopper,
    gemv,
    launcher,
    passes,
    project,
    readers,
    recoders,
    sparse_attention,
    token_attention,
)
from paged_quant.quant.kernels.card import Card
from paged_quant.quant.kernels.errors import BuildError
from paged_quant.quant.ops import DecodePlan, Request
from paged_quant.quant.ops.registry import first_plan
from paged_quant.tests.kernels.support import BF16, F16, assert_same_bits

pytestmark = pytest.mark.skipif(isinstance(compiler._find_nvrtc(), str), reason="needs NVRTC")

E4M3 = torch.float8_e4m3fn
ELF = b"\x7fELF"
TARGETS = (75, 80, 86, 89, 90, 100, 120)
SMALL = recoders.Converter.source(readers.dense(E4M3, 1, 8), BF16)


def forget():
    for function in (cache.cache_folder, compiler._find_nvrtc, compiler._files, compiler._files_digest):
        function.cache_clear()
    launcher._warn_once.cache_clear()
    builds._builds.clear()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PAGED_QUANT_CACHE", str(tmp_path / "cache"))
    forget()
    yield tmp_path / "cache"
    forget()


def sources_for(target):
    """Every kernel that the card can run. The formats' readers hold nothing that depends on the card, so
    each card takes a share of them.
    """
    index = TARGETS.index(target)
    dtype = (F16, BF16)[index % 2]
    inputs, weight = readers.dense(dtype, 1, 256), random_weight("nvfp4", 16, 256)
    int8, fp8 = (gemm.GemmOperands(256, 256, codes, dtype, 1) for codes in (torch.int8, E4M3))
    for format in FORMATS[index :: len(TARGETS)]:
        yield recoders.Converter.source(readers.true_values(random_weight(format, 16, 256)), dtype)
    yield recoders.Converter.source(inputs.wrapped("Divided"), torch.float8_e5m2)
    yield recoders.RowQuantizer.source(inputs.rotated(256), (torch.int8, E4M3)[index % 2])
    yield recoders.BlockQuantizer.source(inputs, (16, 32)[index % 2])
    yield recoders.RowQuantizer.source(
        readers.stored_values(weight).balanced().rotated(256), torch.int8, True
    )
    yield recoders.Converter.source(inputs.wrapped("ColumnDivided").rotated(256), dtype)
    yield recoders.ColumnSurvey.source(readers.stored_values(weight))
    yield recoders.RowComparer.source(readers.true_values(weight), dtype)
    yield recoders.ScaleFinder.source(inputs)
    yield gemv.Gemv.source(weight, dtype, (1, 2, 4)[index % 3])
    yield token_attention.source(64, 3, dtype)
    yield gemm.CublasGemm.source(int8)
    form = (Form(torch.int8, 256), Form(E4M3), None)[index % 3]
    other, operands = ("operand", 1), ((dtype, 1, True), (torch.float32, (1, 64)[index % 2], False))
    normed = "mul", (formula.layer_norm, formula.rms_norm)[index % 2](formula.FIRST, ("number", 0)), other
    yield passes.PrepareKind(normed, operands, dtype, 768, form=form, factors=True).source()
    everything = formula.FIRST
    for name in sorted(formula.OPERATIONS.keys() - {"mean"}):
        count = {"finite": 4}.get(name, name in ("add", "sub", "mul", "div", "max", "min"))
        everything = name, everything, *[other] * count
    yield passes.PrepareKind(everything, operands, dtype, 768, 256, form).source()
    yield passes.RopeKind(dtype, 384, 128, (128, 384)[index % 2], pairs=48, split=index % 3 == 0).source()
    of_frames = (dtype, index % 2 == 0, 1 + index % 3 // 2), (torch.float32, True, 0)
    yield frames.PassKind(("silu", normed), of_frames, 3, dtype, index % 3 > 0, False).source()
    yield frames.PassKind(everything, of_frames, 0, (dtype, None)[index % 2], False, True).source()
    yield frames.factors_source(dtype)
    if target >= 80:
        yield convolution.codes_source(dtype, (96, 128)[index % 2])
        yield convolution.convolve_source(dtype, (96, 128)[index % 2])
        yield gemm.AmpereGemm.source(fp8 if target in (89, 120) else int8, gemm.RINGS[index % 2])
        yield project.source(dtype, form and form.codes)
        if form:
            yield project.source(dtype, form.codes, project.TALL_TILE)
        head = (64, 128)[target in (86, 90, 120)]
        yield from attention.sources(head, dtype, attention.MMA)
        yield from sparse_attention.sources(head, dtype, attention.MMA)
        yield attention.RowsKind((dtype, 384, head, head * (index % 2)), index % 2 == 0, 1).source()
    if target == 90:
        yield from (attention.sources(head, dtype, tiling)[-1] for head, tiling in attention.WGMMA.items())
        yield sparse_attention.TILINGS["wgmma"].source(128, dtype)
        yield gemm_hopper.HopperGemm.source(int8, gemm_hopper.TILES[0])
        yield gemm_hopper.HopperGemm.source(fp8, gemm_hopper.TILES[-1], residual=True)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles(target, monkeypatch, caplog):
    monkeypatch.setattr(compiler, "_OPTIONS", (*compiler._OPTIONS, "--ptxas-options=--warn-on-spills"))
    caplog.set_level(logging.DEBUG, "paged_quant")
    if target not in compiler._nvrtc()[0].nvrtcGetSupportedArchs()[1]:
        pytest.skip("this NVRTC is older than the card")
    sources = list(sources_for(target))
    with ThreadPoolExecutor(4) as pool:
        binaries = list(pool.map(lambda source: compiler.build(source, target, target), sources))
    for source, binary in zip(sources, binaries, strict=True):
        assert binary.startswith(ELF) and source.name.encode() in binary
    # These three use every register. On sm_120 the matmul spills the most, but only after its main loop.
    allowed = {
        "attention_sm80": 96,
        "attention_sparse_sm80": 32,
        "gemm_sm80": {90: 192, 100: 640, 120: 640}.get(target, 32),
    }
    # A pass over frames gives up a few values that never change, for one more block on each multiprocessor.
    allowed["frames"] = 64
    spills = re.findall(r"in function '(\w+)', (\d+) bytes spill stores", caplog.text)
    assert [(name, size) for name, size in spills if int(size) > allowed.get(name, 0)] == []
    if target == 90:
        assert {source.name for source in sources} == {
            path.stem for path in compiler.SOURCE_FOLDER.glob("*.cu")
        }


def test_the_cache_is_used_and_a_damaged_entry_is_rebuilt(folder):
    binary = compiler.build(SMALL, 86, 86)
    (entry,) = folder.iterdir()
    cache.write(entry.name, b"from the cache")
    assert compiler.build(SMALL, 86, 86) == b"from the cache"
    entry.write_bytes(entry.read_bytes()[:-1])
    assert compiler.build(SMALL, 86, 86) == binary == cache.read(entry.name)


@pytest.fixture
def own_sources(tmp_path, monkeypatch):
    """An empty folder in the place of the pack's kernels."""
    (tmp_path / "cuda").mkdir()
    monkeypatch.setattr(compiler, "SOURCE_FOLDER", tmp_path / "cuda")
    return tmp_path / "cuda"


def test_the_key_follows_the_headers_and_the_card(folder, own_sources):
    kernel = 'extern "C" __global__ void fill(int* out) { *out = VALUE + ARCH; }'
    (own_sources / "fill.cu").write_text(f'#include "value.cuh"\n{kernel}\n')
    binaries = set()
    for value, generation in [(1, 86), (1, 75), (2, 86)]:
        (own_sources / "value.cuh").write_text(f"constexpr int VALUE = {value};\n")
        forget()
        binaries.add(compiler.build(compiler.Source("fill", ()), generation, 86))
    assert len(binaries) == len(list(folder.iterdir())) == 3


def test_the_log_has_every_error_of_a_kernel(own_sources, caplog):
    caplog.set_level(logging.INFO, "paged_quant")
    (own_sources / "wrong.cu").write_text("int first() { return one; }\nint second() { return two; }\n")
    with pytest.raises(BuildError, match=r'wrong\.cu\(1\): error.*"one"'):
        compiler.build(compiler.Source("wrong", (("WIDTH", 7),)), 86, 86)
    assert all(words in caplog.text for words in ("#define WIDTH 7", '"one"', '"two"'))


def test_a_cache_that_cannot_be_written_costs_nothing_but_time(folder):
    folder.write_text("a file where the folder should be")
    assert compiler.build(SMALL, 86, 86).startswith(ELF)


_RACER = """
import runpy, sys
cache = runpy.run_path(sys.argv[1])
for turn in range(200):
    cache["write"]("entry", sys.argv[2].encode() * 100_000)
    found = cache["read"]("entry")
    assert sys.platform == "win32" or (found is not None and len(set(found)) == 1 and len(found) == 100_000)
"""


def test_processes_never_see_part_of_an_entry(folder):
    racers = [subprocess.Popen([sys.executable, "-c", _RACER, cache.__file__, byte]) for byte in "abc"]
    assert [racer.wait(60) for racer in racers] == [0, 0, 0]
    assert [path.name for path in folder.iterdir()] == ["entry"]


@pytest.fixture(params=["missing", "mismatched", "compile error", "unknown card", "refused by the driver"])
def breakage(request, monkeypatch):
    """A card on which our kernels cannot be had, and what the log should say of it."""
    target, expected = 86, 'pip install "cuda-bindings=='
    if request.param == "missing":
        monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    elif request.param == "mismatched":
        monkeypatch.setattr(torch.version, "cuda", "11.8")
    elif request.param == "compile error":
        (request.getfixturevalue("own_sources") / "convert.cu").write_text("not C++")
        expected = "convert.cu did not compile: convert.cu(1): error"
    elif request.param == "unknown card":
        target, expected = 999, "cannot compile for sm_999"
    else:
        # Where there is no driver, loading fails for that. Where there is, the code is for another card.
        target = 75 if torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 7 else 80
        expected = "Update the NVIDIA driver"
    launcher._load.cache_clear()
    yield Card(torch.device("cuda", 0), target, target, 1), expected
    launcher._load.cache_clear()


def test_without_kernels_the_twin_runs_and_one_line_says_why(breakage, caplog):
    card, expected = breakage
    for format in ("mxfp8", "gguf_q8_0"):
        weight, refusals = random_weight(format, 32, 64), []
        plan: DecodePlan = first_plan("decode", format, Request(weight, BF16, card), "native", refusals)
        assert (plan.kernel, plan.fallback) == ("torch: decode", True)
        assert expected in refusals[0]
        assert_same_bits(plan.bind(weight.tensors)(), weight.dequantize(BF16))
    (record,) = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert expected in record.getMessage() and "\n" not in record.getMessage()
    with pytest.raises(BuildError):
        launcher.load(SMALL, card)
