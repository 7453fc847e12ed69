"""On a host that lacks an internal we need, the loaders still work, through stock, and say why."""

import time

import pytest

from paged_quant.harness import Graph
from paged_quant.tests.host.support import Host, assert_same_bits

pytestmark = pytest.mark.comfy

# Stands for a later ComfyUI. The host calls `get_combined_hook_patches` only for hook LoRAs.
DRIFT = """
import contextlib
import sys
import threading
import types
from unittest.mock import patch

import comfy.ldm.modules.attention
import comfy.ops
from comfy.model_management import LoadedModel
from comfy.model_patcher import ModelPatcher
from server import PromptServer

hooks = ModelPatcher.get_combined_hook_patches
del ModelPatcher.get_combined_hook_patches


@contextlib.contextmanager
def renamed(owner, name):
    value = vars(owner)[name]
    delattr(owner, name)
    try:
        yield
    finally:
        setattr(owner, name, value)


def forgetting(kind, name, holder):
    construct = kind.__init__

    def init(self, *arguments):
        construct(self, *arguments)
        delattr(holder(self), name)

    return patch.object(kind, "__init__", init)


def recorder_with(*names, method="use_stream"):
    module, library = types.ModuleType("comfy.model_prefetch"), types.ModuleType("comfy_aimdo.malloc_graph")
    vars(module).update(dict.fromkeys(names, False))
    library.MallocGraph = type("MallocGraph", (), {method: None})
    return patch.dict(sys.modules, {module.__name__: module, library.__name__: library})


def changes():
    load_list = ModelPatcher._load_list
    recorder = {"MALLOC_GRAPHS", "cleanup_malloc_graph", "MALLOC_GRAPH_USED"}
    return {
        "CastWeightBiasOp": renamed(comfy.ops, "CastWeightBiasOp"),
        "_load_list": patch.object(ModelPatcher, "_load_list", lambda s: [(*e, 0) for e in load_list(s)]),
        "currently_used": forgetting(LoadedModel, "currently_used", lambda entry: entry),
        "current_weight_patches_uuid": forgetting(
            ModelPatcher, "current_weight_patches_uuid", lambda patcher: patcher.model
        ),
        "get_attn_precision": renamed(comfy.ldm.modules.attention, "get_attn_precision"),
        "get_key_patches": renamed(ModelPatcher, "get_key_patches"),
        "get_free_memory": renamed(ModelPatcher, "get_free_memory"),
        **{name: recorder_with(*recorder - {name}) for name in recorder},
        "use_stream": recorder_with(*recorder, method="on_stream"),
        "whole recorder": recorder_with(*recorder),
        "nothing": patch.dict({}),
    }


class Findings:
    INPUT_TYPES = classmethod(lambda cls: {"required": {}})
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    def run(self):
        (probe,) = [module for name, module in sys.modules.items() if name.endswith(".nodes.host.load.probe")]
        found = {"queue": probe.missing_from_queue(PromptServer.instance)}
        with patch.object(ModelPatcher, "get_combined_hook_patches", hooks, create=True):
            for name, change in changes().items():
                with change:
                    found[name] = probe.missing_internal.__wrapped__()
        return {"ui": {"found": [found]}}


class Condition(threading.Condition):
    def __init__(self, lock):
        inner = threading.Condition(lock)
        self._lock, self.wait, self.notify = lock, inner.wait, inner.notify


# The queue works as before, but no longer shows who waits on it.
queue = PromptServer.instance.prompt_queue
queue.not_empty = Condition(queue.mutex)
NODE_CLASS_MAPPINGS = {"Findings": Findings}
"""


@pytest.fixture(scope="module")
def drifted(testbed):
    server = testbed.server("drifted")
    (server.base / "custom_nodes" / "drift.py").write_text(DRIFT)
    with server:
        yield Host(testbed, server)


def test_a_missing_internal_is_named_and_stock_takes_over(drifted):
    for format in ("bf16", "fp8+nvfp4"):
        name, loras = drifted.flux_file(format), [drifted.adapter()]
        ours = drifted.result(name, loras=loras, watermark=-1)
        assert_same_bits(ours.tensor, drifted.stock_latent(name, loras=loras))
        assert all(entry["owner"] == "comfy" for entry in ours.ui("vbar_stats")[0]["models"])
        (warning,) = [line for line in drifted.server.log().splitlines() if f"leaves {name}" in line]
        assert "ModelPatcher.get_combined_hook_patches" in warning


def test_each_renamed_internal_is_named(drifted):
    graph = Graph()
    graph.add("Findings")
    (found,) = drifted.server.run(graph).ui("found")
    assert found.pop("nothing") is None
    assert found.pop("whole recorder") is None
    assert found.pop("queue") == "PromptServer.prompt_queue.not_empty._waiters"
    assert len(found) == 11
    for name, finding in found.items():
        assert name in str(finding)


def test_the_panel_says_why_its_commands_wait(drifted):
    drifted.stock_latent(drifted.flux_file())
    deadline = time.monotonic() + 20
    while "not_empty._waiters" not in drifted.server.log() and time.monotonic() < deadline:
        drifted.server.stats()
    assert "commands from the panel wait for the next prompt" in drifted.server.log()
