"""Runs a function as a recorded block, with no ComfyUI."""

import torch
from torch.nn import functional

from paged_quant.runtime.fusing.operands import Context
from paged_quant.runtime.fusing.recorder import Recorder, thread


def recorder_for(model):
    """Its `steps` are those of every plan so far, and its `breaks` what has cut a trace."""
    recorder = Recorder(Context(model.device, model))
    recorder.steps, recorder.breaks = [], []
    recorder.context.on_plan = lambda steps, _: recorder.steps.extend(steps)
    recorder.on_break = recorder.context.on_refusal = recorder.breaks.append
    return recorder


def products(layers, x):
    """As siblings in a fused block."""
    with torch.no_grad():
        return recorder_for(layers[0].model).run(lambda: [layer.linear(x) for layer in layers])


def attention(q, k, v):
    """From [items, tokens, heads, head] to [items, tokens, heads * head]."""
    result = thread.recorder and thread.recorder.attention(_attend, q, k, v, None)
    return _exact(q, k, v) if result is None else result


def _exact(*operands):
    by_heads = (each.transpose(1, 2).contiguous() for each in operands)
    return functional.scaled_dot_product_attention(*by_heads).transpose(1, 2).flatten(2).contiguous()


def _attend(work):
    parts = work.whole()
    parts.turn()
    return _exact(parts.q, *(each.repeat_interleave(work.repeats, dim=2) for each in parts[1:3]))


def error(value, reference):
    return float((value.double() - reference.double()).norm() / reference.double().norm())
