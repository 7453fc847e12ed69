"""Records what a release promises, by running it: `python tests/released/record.py TREE NAME`."""

import importlib
import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch

HERE = Path(__file__).resolve().parent


def _write_json(path, data):
    path.write_text(json.dumps(data, indent=1) + "\n")


def _record_files(folder, scratch, surface):
    from paged_quant import quant
    from paged_quant.cli.main import main

    torch.manual_seed(0)
    shapes = {"blocks.0.mlp.weight": (64, 256), "blocks.0.mlp.bias": (64,), "head.weight": (4, 64)}
    source = scratch / "floats.safetensors"
    tensors = {key: torch.randn(shape).bfloat16() for key, shape in shapes.items()}
    safetensors.torch.save_file(tensors, source, {"title": "A layer"})
    folder.mkdir()
    fingerprints = {}
    for format in quant.WRITABLE_FORMATS:
        path = folder / f"{format}.safetensors"
        assert main(["convert", str(source), str(path), "--format", format, "--device", "cpu"]) == 0
        for key, entry in quant.open_checkpoint(path).entries.items():
            values = entry if isinstance(entry, torch.Tensor) else entry.dequantize(torch.float32)
            fingerprints[f"{format}/{key}"] = surface.fingerprint(values)
    safetensors.torch.save_file(fingerprints, folder.with_name("fingerprints.safetensors"))


def record(tree, target, scratch):
    runpy.run_path(str(tree / "tests" / "conftest.py"))  # The release is now `paged_quant`.
    sys.path[0] = str(HERE.parent)
    manual, served, surface = (
        importlib.import_module(f"released.{name}") for name in ("documented", "served", "surface")
    )
    from paged_quant.harness import ModelFolder, Server
    from paged_quant.harness.launcher import find_comfy

    shutil.copytree(tree / "example_workflows", target / "workflows", ignore=shutil.ignore_patterns("*.jpg"))
    _write_json(target / "python.json", manual.documented(surface.python_names()))
    _write_json(target / "command_line.json", surface.command_line())
    _record_files(target / "files", scratch, surface)
    comfy, pages = find_comfy(), {"PAGED_QUANT_PAGE_SIZE": "65536"}
    models = ModelFolder(comfy, scratch / "models")
    with Server(comfy, scratch / "server", models.root, cpu=True, env=pages) as server:
        _write_json(target / "server.json", served.describe(server, models))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(sys.argv[1]).resolve(), HERE / sys.argv[2], Path(scratch))
