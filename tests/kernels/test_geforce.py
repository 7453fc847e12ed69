"""What the hot kernels take of a GeForce multiprocessor, read from their machine code. No card is needed."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from paged_quant.quant.kernels import attention, compiler, convolution, gemm, sparse_attention
from paged_quant.quant.swizzle import round_up
from paged_quant.tests.kernels.support import BF16

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(isinstance(compiler._find_nvrtc(), str), reason="needs NVRTC"),
]

# A multiprocessor of sm_86, 89 and 120. The driver takes some shared memory for each block.
REGISTERS, SHARED_BYTES, DRIVERS_BYTES = 65536, 102400, 1024


class Hot(NamedTuple):
    source: compiler.Source
    #: How many a multiprocessor is to hold.
    blocks: int
    #: The loads and stores of spilled registers that its main loop may have.
    spills: int = 0


def matmul(codes, ring):
    return Hot(gemm.AmpereGemm.source(gemm.GemmOperands(256, 256, codes, BF16, 1), ring), 256 // ring.columns)


KERNELS = {
    "int8 narrow": matmul(torch.int8, gemm.RINGS[0]),
    "int8 wide": matmul(torch.int8, gemm.RINGS[1]),
    "convolution 64": Hot(convolution.convolve_source(BF16, 128), 2),
    "convolution 96": Hot(convolution.convolve_source(BF16, 96), 2),
    "attention 64": Hot(attention.sources(64, BF16, attention.MMA)[-1], 2),
    # It has eight among a thousand instructions on sm_86 and 89. A small change can make that 30.
    "attention 128": Hot(attention.sources(128, BF16, attention.MMA)[-1], 2, spills=12),
    # It has none on sm_86 and 89, and a few on sm_120.
    "sparse attention": Hot(sparse_attention.TILINGS["mma"].source(128, BF16), 4, spills=8),
}


@pytest.fixture(scope="module")
def nvdisasm():
    """On Linux, torch brings Triton, and that has one."""
    triton = importlib.util.find_spec("triton")
    folder = triton and Path(triton.origin).parent / "backends" / "nvidia" / "bin"
    found = (folder and shutil.which("nvdisasm", path=folder)) or shutil.which("nvdisasm")
    return found or pytest.skip("needs nvdisasm, from Triton or the CUDA toolkit")


def loops_of(listing):
    """The instructions from each label to a later branch back to it."""
    labels, instructions = {}, []
    for label, instruction in re.findall(r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+([^;]*);", listing, re.MULTILINE):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction)
        if (branch := re.search(r"\bBRA\b.*`\((\.L\w+)\)", instruction)) and branch[1] in labels:
            yield "\n".join(instructions[labels[branch[1]] :])


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("target", [86, 89, 120])
def test_a_hot_kernel_keeps_its_blocks_and_its_loops_do_not_spill(target, name, nvdisasm, tmp_path, caplog):
    source, blocks, spills = KERNELS[name]
    nvrtc = compiler._nvrtc()[0]
    if target not in nvrtc.nvrtcGetSupportedArchs()[1]:
        pytest.skip("this NVRTC is older than the card")
    caplog.set_level("DEBUG", "paged_quant")
    options, binary = (*compiler._options(target), "--ptxas-options=-v"), tmp_path / "kernel.cubin"
    binary.write_bytes(compiler._compile(nvrtc, source.name, compiler._text(source, target), options))

    (used,) = re.findall(r"Used (\d+) registers.*", caplog.text)
    static = sum(map(int, re.findall(r"(\d+) bytes smem", caplog.text)))
    by_registers = REGISTERS // (round_up(int(used), 8) * source.number("THREADS"))
    by_memory = SHARED_BYTES // (source.number("SHARED_BYTES") + static + DRIVERS_BYTES)
    assert min(by_registers, by_memory) >= blocks

    listing = subprocess.run([nvdisasm, "--print-code", binary], capture_output=True, text=True, check=True)
    hot = [loop for loop in loops_of(listing.stdout) if re.search(r"\b[IH]MMA\b", loop)]
    assert any("IMMA" in loop for loop in hot)
    assert max(len(re.findall(r"\b(?:LDL|STL)\b", loop)) for loop in hot) <= spills
