"""Runs a module's functions in a process that has ComfyUI imported, on the CPU and without a server.

Importing ComfyUI parses the command line and takes the name `nodes`, so pytest's own process never does.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import subprocess
import sys
import traceback
from pathlib import Path

import pytest


@contextlib.contextmanager
def started(module, comfy, folder):
    """Gives `call(function, *arguments)`. The functions work in `folder`, which is emptied after each."""
    if not (comfy / "comfy" / "text_encoders" / "minimax.py").exists():
        pytest.skip("this ComfyUI is older than the models of the labs")
    command = [sys.executable, "-B", __file__, module, comfy.resolve()]
    environment = {**os.environ, "PAGED_QUANT_PAGE_SIZE": "65536"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process:

        def call(function, *arguments):
            print(json.dumps([function, arguments]), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
            assert "result" in answer, answer["failure"]
            return answer["result"]

        try:
            yield call
        finally:
            process.kill()


def _serve(name, comfy_path):
    sys.path[0] = comfy_path
    answers, sys.stdout = sys.stdout, sys.stderr
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "conftest.py"))  # It binds `paged_quant`.
    importlib.import_module("paged_quant.harness.architectures")  # It keeps ComfyUI on the CPU.
    import comfy.model_management
    import torch

    module = importlib.import_module(f"paged_quant.tests.host.{name}")
    gc.freeze()  # ComfyUI collects after each unload, and its imports alone take half a second to scan.
    for line in sys.stdin:
        function, arguments = json.loads(line)
        try:
            with torch.inference_mode():
                answer = {"result": getattr(module, function)(*arguments)}
        except Exception:
            answer = {"failure": traceback.format_exc()}
        comfy.model_management.unload_all_models()
        for file in Path.cwd().iterdir():
            file.unlink()
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
