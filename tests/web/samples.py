"""Snapshots written by hand, for the code that only reads them."""

MIB = 1 << 20
GIB = 1 << 30
PAGE = 32 * MIB
NOW = 1_000_000.0


def step(index=1, seconds=0.2, stall=0.0, ram=0, disk=0, uncached=0, time=NOW):
    return {
        "index": index,
        "time": time,
        "seconds": seconds,
        "stall_seconds": stall,
        "ram_bytes": ram,
        "disk_bytes": disk,
        "uncached_bytes": uncached,
    }


def model(pages=40, resident=24, name="flux-fp8.safetensors", **changes):
    return {
        "id": 1,
        "name": name,
        "title": name,
        "owner": "paged_quant",
        "device": "cuda:0",
        "page_bytes": PAGE,
        "pages": [1] * resident + [0] * (pages - resident),
        "watermark_pages": resident,
        "floor_pages": 0,
        "cap_pages": None,
        "priority": "normal",
        "loaded": True,
        "layout": 1,
        "total_bytes": pages * PAGE,
        "resident_bytes": resident * PAGE,
        "evictions": 0,
        "fallback_layers": 0,
        "fallback_reason": None,
        "steps": [],
        "recent_evictions": [],
        "blocks": [],
        "page_tiers": [2] * pages,
        # With these, it is also the note of a turn.
        "step_count": len(changes.get("steps", ())),
        "layer_count": 100,
        "kernels": "auto",
        "free_bytes": 8 * GIB,
        "node": None,
        "loader": None,
        "watermark_node": None,
        "holders": [],
        **changes,
    }


BLOCKS = [
    {"names": "double_blocks.0-18", "count": 19, "fused": True, "reason": None, "breaks": []},
    {
        "names": "single_blocks.0-2",
        "count": 3,
        "fused": True,
        "reason": None,
        "breaks": ["`sort` in NAG's attend"],
    },
    {
        "names": "single_blocks.3",
        "count": 1,
        "fused": False,
        "reason": "another pack has replaced or skipped it",
        "breaks": [],
    },
]


def attention_row(names, count, kernel, reason=None, **errors):
    worst = max(errors.values(), default=None)
    measured = {"error": worst, "head_error": worst and 2 * worst, "row_error": worst and 3 * worst}
    measured["layer_errors"] = errors
    return {"names": names, "count": count, "kernel": kernel, "reason": reason, **measured}


SWITCH = {
    "take_over": False,
    "matmul": "auto",
    "attention": "auto",
    "loaders": None,
    "error": None,
    "declined": [],
}


def layer(name, first_page, pages):
    where = {"offset": int(first_page * PAGE), "bytes": int(pages * PAGE)}
    return {"name": name, "format": "nvfp4", "kernel": "native decode", "reason": "", **where}


CARD = {
    "device": "cuda:0",
    "total_bytes": 8 * GIB,
    "paged_bytes": 4 * GIB,
    "host_bytes": GIB // 2,
    "activation_bytes": 2 * GIB,
    "other_bytes": GIB,
    "free_bytes": GIB // 2,
}
