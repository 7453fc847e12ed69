"""Nodes for these tests, which conftest.py installs in the server."""

import os
import sys
import time
from functools import partial


class Probe:
    CATEGORY = "probe"
    FUNCTION = "run"
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": cls.INPUTS}


class ProbeWaitForFile(Probe):
    """A long node, during which the pack has no safe point."""

    INPUTS = {"path": ("STRING", {})}

    def run(self, path):
        open(f"{path}.waiting", "x").close()
        while not os.path.exists(path):
            time.sleep(0.02)
        return ()


class ProbeTakeOnePage(Probe):
    """Asks both models for memory as the host does, until one page is freed."""

    INPUTS = {"first": ("MODEL", {}), "second": ("MODEL", {})}

    def run(self, first, second):
        any(model.partially_unload(model.offload_device, 1) for model in (first, second))
        return ()


class ProbeTurns(Probe):
    """What the pack has noted of this prompt. Which of it the verdict quotes depends on timings."""

    INPUTS = {"after": ("LATENT", {})}

    def run(self, after):
        (turns,) = [module for name, module in sys.modules.items() if name.endswith(".nodes.host.step.turns")]
        return {"ui": {"turns": turns.notes()[0]}}


class ProbeFaultyOutputs(Probe):
    """Another pack's mistake."""

    INPUTS = {}
    RETURN_TYPES = None
    OUTPUT_NODE = False


class ProbeHideInternal(Probe):
    """Stands for a later ComfyUI that has renamed a method. The host calls this one only for hook LoRAs."""

    INPUTS = {"hidden": ("BOOLEAN", {})}

    def run(self, hidden):
        from comfy.model_patcher import ModelPatcher

        old, new = ("get_combined_hook_patches", "renamed")[:: 1 if hidden else -1]
        setattr(ModelPatcher, new, getattr(ModelPatcher, old))
        delattr(ModelPatcher, old)
        (probe,) = [module for name, module in sys.modules.items() if name.endswith(".nodes.host.load.probe")]
        probe.missing_internal.cache_clear()
        return ()


class ProbeShrinkGemma(Probe):
    """LTX-2's encoder has one size, of 12 billion parameters."""

    INPUTS = {"width": ("INT", {})}

    def run(self, width):
        from comfy.text_encoders import llama

        sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": width}
        sizes |= {"hidden_size": width, "intermediate_size": width}
        llama.Gemma3_12B_Config = partial(llama.Gemma3_12B_Config, **sizes)
        return ()


NODE_CLASS_MAPPINGS = {node.__name__: node for node in Probe.__subclasses__()}
