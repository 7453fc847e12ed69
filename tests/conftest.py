"""Loads the checkout as `paged_quant`, picks the tests of a run, and skips those that lack a need."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]
# Tests that need ComfyUI take most of the suite's time, so the quick run has only these files of them.
QUICK_WITH_COMFY = {
    "tests/host/test_bad_files.py",
    "tests/host/test_file_names.py",
    "tests/host/test_patches.py",
}

# The checkout's folder may have any name, so it is bound to the import name by hand.
_spec = importlib.util.spec_from_file_location(
    "paged_quant", ROOT / "__init__.py", submodule_search_locations=[str(ROOT)]
)
sys.modules["paged_quant"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["paged_quant"])

from paged_quant.tests import skips  # noqa: E402


def _find_comfy():
    named = os.environ.get("COMFYUI_PATH")
    places = [Path(named)] if named else [ROOT.parent.parent, Path.home() / "comfy" / "ComfyUI"]
    return next((place for place in places if (place / "comfy" / "sd.py").is_file()), None)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every test, and not only the quick ones")
    parser.addoption("--gpu", action="store_true", help="run every test that uses the GPU, and no other")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Each process starts a ComfyUI of its own. Two would disturb each other's readings of a card."""
    return 0 if torch.cuda.is_available() else 2


def pytest_configure(config):
    if config.getoption("gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("--gpu needs a CUDA device, and torch finds none.")
    if config.getoption("numprocesses", None):
        # Torch's threads spin while they wait for each other, on cores that the other process needs.
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def _uses_gpu(item):
    return item.get_closest_marker("gpu") or "testbed" in item.fixturenames


def _is_quick(item):
    if item.get_closest_marker("slow"):
        return False
    return not item.get_closest_marker("comfy") or item.nodeid.split("::")[0] in QUICK_WITH_COMFY


def pytest_collection_modifyitems(config, items):
    option = config.option
    if option.gpu:
        wanted = _uses_gpu
    elif option.full or option.file_or_dir or option.keyword or option.markexpr:
        return
    else:
        wanted = _is_quick
    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("comfy") and _find_comfy() is None:
        pytest.skip("needs ComfyUI: set COMFYUI_PATH or put it at ~/comfy/ComfyUI")


def _skipped(config):
    """With several processes, the first has the reports of all."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    return reporter.stats.get("skipped", []) if reporter else []


def pytest_sessionfinish(session):
    if skips.unexpected(_skipped(session.config), _find_comfy()):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def pytest_unconfigure(config):
    """It is the one hook that comes after pytest's own last line."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter and reporter.stats and not hasattr(config, "workerinput"):
        for line in skips.last_words(_skipped(config), _find_comfy()):
            reporter.write_line(line, red=True)


@pytest.fixture(scope="session")
def comfy_path():
    return _find_comfy()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")
