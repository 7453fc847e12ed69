"""Nodes such as other packs have. `pack_server.py` installs them."""

import json
import time

import torch


class Passes:
    CATEGORY = "probe"
    FUNCTION = "run"
    RETURN_TYPES = ("IMAGE",)
    INPUTS = {}

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"image": ("IMAGE", {}), **cls.INPUTS}}


class ProbePaid(Passes):
    """Says of itself what Comfy's partner nodes do, and calls nobody."""

    API_NODE = True

    def run(self, image):
        return (image,)


class ProbeChance(Passes):
    def run(self, image):
        return (torch.rand(image.shape, generator=torch.Generator().manual_seed(time.time_ns())),)


class ProbeUntilInterrupted(Passes):
    def run(self, image):
        import comfy.model_management
        import comfy.utils

        comfy.utils.ProgressBar(10).update_absolute(3)
        while True:
            comfy.model_management.throw_exception_if_processing_interrupted()
            time.sleep(0.05)


class ProbeOnlyPaged(Passes):
    """Fails under the stock loader, as a model does that fits only when it is paged."""

    INPUTS = {"model": ("MODEL", {})}

    def run(self, image, model):
        if "Paged" not in type(model).__name__:
            raise MemoryError("no room for /home/someone/a lighthouse")
        return (image,)


class ProbeReadsPrompt(Passes):
    """Looks through the running prompt as the packs do that write a model's name into a picture."""

    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {**super().INPUT_TYPES(), "hidden": {"prompt": "PROMPT", "texts": "EXTRA_PNGINFO"}}

    def run(self, image, prompt, texts):
        import nodes

        workflow = None if texts is None else texts["workflow"]
        seen = {
            key: {"class_type": node["class_type"], "inputs": node["inputs"]} for key, node in prompt.items()
        }
        assert all(node["class_type"] in nodes.NODE_CLASS_MAPPINGS for node in seen.values())
        return {"ui": {"seen": [json.loads(json.dumps([seen, workflow]))]}, "result": (image,)}


class ProbeClassNames(Passes):
    """Gives the name of each node type's class, by which LoRA Manager knows a loader."""

    OUTPUT_NODE = True

    def run(self, image):
        import nodes

        names = {key: node.__name__ for key, node in nodes.NODE_CLASS_MAPPINGS.items()}
        return {"ui": {"names": [names]}, "result": (image,)}


class ProbeOwnLoader(Passes):
    """A loader of a kind that the switch does not know. It is never run."""

    RETURN_TYPES = ("MODEL", "STRING")

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"name": ("STRING", {})}}


NODE_CLASS_MAPPINGS = {node.__name__: node for node in Passes.__subclasses__()}
