"""Loads the checkout as `paged_quant` and skips tests whose hardware or host is absent."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]

# The checkout's folder may have any name, so it is bound to the import name by hand.
_spec = importlib.util.spec_from_file_location(
    "paged_quant", ROOT / "__init__.py", submodule_search_locations=[str(ROOT)]
)
sys.modules["paged_quant"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["paged_quant"])


def _find_comfy():
    named = os.environ.get("COMFYUI_PATH")
    places = [Path(named)] if named else [ROOT.parent.parent, Path.home() / "comfy" / "ComfyUI"]
    return next((place for place in places if (place / "comfy" / "sd.py").is_file()), None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("comfy") and _find_comfy() is None:
        pytest.skip("needs ComfyUI: set COMFYUI_PATH or put it at ~/comfy/ComfyUI")


@pytest.fixture(scope="session")
def comfy_path():
    return _find_comfy()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")
