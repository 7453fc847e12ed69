"""Nodes that record H3's blocks with comfy-aimdo's allocation graph, at the points where later hosts do.

The graph is the real one. It opens before the first block, has a scope for each, and closes after the last.
"""

import threading

import comfy.model_prefetch as prefetch
import torch
from comfy_aimdo import malloc_graph

# More than a graph has addresses for, so it fails as on a full card and takes nothing from other programs.
TOO_MUCH = 1 << 40
graphs = prefetch.MALLOC_GRAPHS = {}
prefetch.MALLOC_GRAPH_USED = False
seen = {"attempts": 0, "aborts": 0, "failures": 0, "outlived_a_block": 0, "peak": 0}
kept = []


def end_recording():
    graph = graphs.pop(threading.get_ident(), None)
    if graph is not None and graph._comfy_active:
        seen["aborts"] += 1
        graph.abort()
    torch.cuda.synchronize()


def before_blocks(blocks, device, options):
    if not options.get("recorded"):
        return None
    seen["attempts"] += 1
    thread = threading.get_ident()
    if thread in graphs:
        graphs[thread].push()
    else:
        graphs[thread] = malloc_graph.record(torch.cuda.current_stream(device))
    graphs[thread]._comfy_active = prefetch.MALLOC_GRAPH_USED = True
    return blocks


def at_block(blocks, device, block, *_, **__):
    if blocks is None:
        return
    graph = graphs[threading.get_ident()]
    before = graph.rogue_count
    graph.iterate(None if block is None else "block")
    seen["outlived_a_block"] += graph.rogue_count - before
    if block is None:
        seen["peak"] = max(seen["peak"], graph.peak_used)
        graph.pop()
        graph._comfy_active = False


def after_each_node(host_cleanup=prefetch.cleanup_prefetch_queues):
    end_recording()
    prefetch.MALLOC_GRAPH_USED = False
    host_cleanup()


prefetch.cleanup_malloc_graph, prefetch.cleanup_prefetch_queues = end_recording, after_each_node
prefetch.make_prefetch_queue, prefetch.prefetch_queue_pop = before_blocks, at_block


def fail_once(device):
    if not seen["failures"]:
        seen["failures"] += 1
        torch.empty(TOO_MUCH, dtype=torch.uint8, device=device)


def fail_in_a_layer(model):
    layer = model.get_model_object("diffusion_model.blocks.1.mlp.fc2").layer

    def bind(*arguments):
        del layer._bind
        run = layer._bind(*arguments)
        return lambda argument: fail_once(model.load_device) or run(argument)

    layer._bind = bind


def fail_in_attention(model):
    def attend(attention, *args, **kwargs):
        if getattr(graphs.get(threading.get_ident()), "_comfy_active", False):
            fail_once(model.load_device)
        return attention(*args, **kwargs)

    model.model_options["transformer_options"]["optimized_attention_override"] = attend


def run_paused_first(model):
    """As Qwen-Image 2.1 does for its prefix: what the paused block makes is kept until sampling ends."""

    def twice(arguments, extra):
        graph = graphs[threading.get_ident()]
        graph.pause()
        kept.append(extra["original_block"](arguments | {"img": arguments["img"].clone()})["img"].clone())
        graph.resume()
        return extra["original_block"](arguments)

    for index in range(len(model.get_model_object("diffusion_model.blocks"))):
        model.set_model_patch_replace(twice, "dit", "double_block", index)


EVENTS = {
    "nothing": lambda model: None,
    "layer": fail_in_a_layer,
    "attention": fail_in_attention,
    "pause": run_paused_first,
}


class Recorded:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"model": ("MODEL",), "event": ("STRING", {})}})
    RETURN_TYPES, FUNCTION = ("MODEL",), "run"

    def run(self, model, event):
        seen.update(dict.fromkeys(seen, 0))
        model.paged.unstage()  # so that every layer is bound under the graph
        clone = model.clone()
        clone.model_options["transformer_options"]["recorded"] = True
        EVENTS[event](clone)
        return (clone,)


class Record:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"after": ("*",)}})
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    def run(self, after):
        kept.clear()
        return {"ui": {"seen": [dict(seen)]}}


NODE_CLASS_MAPPINGS = {"Recorded": Recorded, "Record": Record}
