"""The rules that keep the pack's layers apart and its import cheap."""

import ast
import graphlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MAY_IMPORT = {
    "aimdo": set(),
    "quant": set(),
    "runtime": {"aimdo", "quant"},
    "workflows": set(),
    "cli": {"runtime", "aimdo", "quant", "workflows"},
    "nodes": {"runtime", "aimdo", "quant", "workflows"},
}
PUBLIC_HOST_API = "comfy_api"
HOST_INTERNALS = {"comfy", "comfy_aimdo", "comfy_execution", "comfy_extras"}
HOST_INTERNALS |= {"execution", "folder_paths", "latent_preview", "nodes", "server"}


def imports(path):
    """Yields (line, is_relative, first name below the pack or the top-level module) of every import."""
    folder = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, False, alias.name.split(".")[0]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = folder[: len(folder) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ((node.lineno, node.level > 0, [*base, *module, a.name][0]) for a in node.names)


def allowed(path, package, relative, name):
    if relative:
        return name == package or name in MAY_IMPORT[package]
    if name in HOST_INTERNALS:
        return path.is_relative_to(ROOT / "nodes" / "host")
    if name == PUBLIC_HOST_API:
        return package == "nodes"
    # ComfyUI names the pack after its folder, so an absolute import of the pack would fail there.
    return name != "paged_quant" and name not in MAY_IMPORT


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_point_one_way(package):
    files = sorted((ROOT / package).rglob("*.py"))
    assert files
    wrong = [
        f"{path.relative_to(ROOT)}:{line} imports {name}"
        for path in files
        for line, relative, name in imports(path)
        if not allowed(path, package, relative, name)
    ]
    assert wrong == []


def imported_files(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                named = module / alias.name if (module / alias.name).is_dir() else module
                places = (module / f"{alias.name}.py", module.with_suffix(".py"), named / "__init__.py")
                yield next(place for place in places if place.exists())


def test_no_files_import_each_other():
    """Imports that only the type checker follows count too."""
    files = [path for package in MAY_IMPORT for path in (ROOT / package).rglob("*.py")]
    order = list(graphlib.TopologicalSorter({path: {*imported_files(path)} for path in files}).static_order())
    assert order.index(ROOT / "runtime" / "layer.py") < order.index(ROOT / "runtime" / "model.py")


START_COMFY = """
import asyncio, json, sys, threading

comfy_path, pack, base = sys.argv[1:]
sys.path[0] = comfy_path
sys.argv[1:] = ["--cpu", "--base-directory", base]
import comfy.options
comfy.options.enable_args_parsing()
import utils.install_util  # before `nodes` puts comfy/ on the path, as in main.py
import comfy_config.config_parser, nodes, server, torch
"""
LOAD_IN_COMFY = """
async def load():
    server.PromptServer(asyncio.get_running_loop())
    before, threads = set(sys.modules), threading.active_count()
    loaded = await nodes.load_custom_node(pack)
    print(json.dumps({
        "loaded": loaded,
        "new_modules": sorted(name for name in set(sys.modules) - before if not name.startswith(pack)),
        "new_threads": threading.active_count() - threads,
        "cuda": torch.cuda.is_initialized(),
    }))

asyncio.run(load())
"""


@pytest.mark.comfy
def test_loading_the_pack_is_cheap_and_leaves_cuda_alone(comfy_path, tmp_path):
    """Import time comes from libraries, so the budget is held by what gets imported and not by a clock."""
    command = [sys.executable, "-c", START_COMFY + LOAD_IN_COMFY, comfy_path, ROOT, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    assert report["loaded"], done.stderr
    libraries = {name.split(".")[0] for name in report["new_modules"]} - sys.stdlib_module_names
    assert libraries <= {"PIL", "comfy", "comfy_api"}, report["new_modules"]
    assert not report["cuda"]
    assert report["new_threads"] == 0


def test_nodes_talk_to_a_model_and_not_to_its_parts():
    wrong = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in (ROOT / "nodes").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute) and node.attr in ("pager", "replayer")
    ]
    assert wrong == []
