"""Judges a run's skips. Beside a ComfyUI, one that is not listed here fails the run.

A test that skips looks like one that passes. So a file that the host has renamed, or a package that failed to
install, could switch off whole folders without anybody noticing.
"""

import re
import runpy
import sys

import torch

#: The host that the pack is developed against. It and later ones must have all that the tests ask of them.
FULL_HOST = (0, 33)
NO_BROWSER = "needs Chromium"

_ON_ANY_MACHINE = [
    # The test is for another card, system or disk.
    "needs a machine without a GPU|it is a CPU that cuDNN fails on|it takes two devices",
    "a GPU computes as itself here|needs (sm_80|Hopper|a Hopper card)|this generation has no fp8",
    "the card (cannot run|has no)|this NVRTC is older than the card|this driver locks no file in place",
    "this file system |needs nvdisasm",
    # It needs what `scripts/test` does not install, or what ComfyUI pins to an older release.
    NO_BROWSER,
    "set PAGED_QUANT_|needs .* in the folder that PAGED_QUANT_|needs a git checkout|needs SmolLM2's weights",
    "only llama.cpp's libggml-base.so|needs compressed-tensors|this gguf package is older than",
    "this comfy-kitchen (cannot write|has no int8 attention)|the installed comfy-aimdo has no malloc_graph",
]
_OFF_LINUX = [
    "Windows |asks Linux |probes with a POSIX pipe|needs a limit on file size|needs a signal",
    "it shortens mapped files|it cannot count scratch files",
]


def expected(comfy):
    """Patterns for how the reasons may begin, on this machine and beside this ComfyUI."""
    version = runpy.run_path(str(comfy / "comfyui_version.py"))["__version__"]
    is_old_host = tuple(map(int, version.split(".")[:2])) < FULL_HOST
    return [
        *_ON_ANY_MACHINE,
        *_OFF_LINUX * (sys.platform != "linux"),
        *["needs a CUDA device"] * (not torch.cuda.is_available()),
        *["needs NVRTC"] * (not torch.version.cuda),
        *["could not import 'tomllib'"] * (sys.version_info < (3, 11)),
        *["(this|in) ComfyUI |this host "] * is_old_host,
    ]


def reason_of(report):
    return report.longrepr[2].removeprefix("Skipped: ")


def unexpected(reports, comfy):
    if comfy is None:
        return []
    pattern = re.compile("|".join(expected(comfy)))
    return [report for report in reports if not pattern.match(reason_of(report))]


def last_words(reports, comfy):
    """What the count of passed tests would hide."""
    surprises = unexpected(reports, comfy)
    for reason, nodeid in {reason_of(report): report.nodeid for report in surprises}.items():
        yield f"UNEXPECTED SKIP {nodeid}: {reason}"
    if surprises:
        yield "The run has FAILED. Supply what is missing, or list the reason in tests/skips.py."
    if any(reason_of(report).startswith(NO_BROWSER) for report in reports):
        yield "The panel was NOT tested: there is no Chromium. Put it on PATH or set CHROMIUM."
    if comfy is None:
        yield "nodes/host was NOT tested, nor was any node: there is no ComfyUI. Set COMFYUI_PATH to one."
