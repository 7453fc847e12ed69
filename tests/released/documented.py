"""The Python names that the manual shows to users. Only these are promised, and so only these are recorded.

A name that the manual gains is added here before the next release is recorded.
"""

_WHOLE = """
aimdo.CorruptPage aimdo.DriverError aimdo.ReadError aimdo.aimdo_to_tensor aimdo.get_backend
aimdo.get_tensor_from_raw_ptr aimdo.get_torch_allocator aimdo.hostbuf_to_tensor aimdo.set_device_budget
aimdo.vbar_fault aimdo.vbar_signature_compare aimdo.vbar_unpin aimdo.vbars_analyze
quant.CheckpointError quant.Layout quant.LayoutError quant.UnsupportedFile quant.open_checkpoint
quant.quantize quant.register_layout_class quant.register_layout_op quant.save_quantized
quant.ops.Unsupported quant.ops.register_layout_op runtime.page_module
"""
_MEMBERS = {
    "aimdo.Backend": "allocate free fill copy_to_device copy_to_host copy_on_device",
    "aimdo.HostBuffer": "__init__",
    "aimdo.ModelVBAR": """__init__ alloc prioritize deprioritize set_tier set_watermark set_watermark_limit
        free_memory loaded_size get_nr_pages get_watermark get_residency""",
    "quant.Checkpoint": "entries",
    "quant.PackedWeight": "__init__ dequantize tensors",
    "quant.ops.DecodePlan": "__init__",
    "quant.ops.Request": "card dtype weight",
    "runtime.LayerPatch": "__init__",
    "runtime.Limits": "__init__",
    "runtime.LowRankBranch": "__init__",
    "runtime.PagedLayer": "set_patch",
    "runtime.PagedModel": "set_limits stats",
}


def documented(names):
    """The part of `surface.python_names()` that is promised."""
    return {
        name: {member: value[member] for member in _MEMBERS[name].split()} if name in _MEMBERS else value
        for name, value in names.items()
        if name in _MEMBERS or name in _WHOLE.split()
    }
