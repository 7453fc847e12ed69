"""Asks a server on the CPU what a client of the routes would, and describes the answers."""

import json
import urllib.error

from paged_quant.harness import Graph, Sampling

from .surface import fields, nodes


def _answer(ask, *arguments):
    try:
        return {"status": 200, "body": fields(ask(*arguments))}
    except urllib.error.HTTPError as error:
        return {"status": error.code, "body": fields(json.load(error))}


def describe(server, models):
    """The server must have pages of 64 KiB, and nothing loaded."""
    graph, name = Graph(), models.model("flux_tiny", "fp8")
    model = graph.add("LoadQuantizedModel", unet_name=name, matmul="auto", kernels="auto", quantize="none")
    graph.stats(graph.sample(graph.watermark(model, gb=2**-8), Sampling()))
    (snapshot,) = server.run(graph).ui("vbar_stats")
    (entry,) = snapshot["models"]

    routes = {}
    for prefix in ("/paged_quant", "/api/paged_quant"):
        for label, id in (("{id}", entry["id"]), ("{unknown id}", 10**17), ("{no number}", "first")):
            routes[f"GET {prefix}/layers/{label}"] = _answer(server.get, f"{prefix}/layers/{id}")
            for command in ("prioritize", "release"):
                routes[f"POST {prefix}/{command}/{label}"] = _answer(
                    server.post, f"{prefix}/{command}/{id}", {}
                )
        routes[f"GET {prefix}/stats"] = _answer(server.get, f"{prefix}/stats")
    (released,) = server.stats()["models"]

    fixed = ("name", "owner", "device", "page_bytes", "total_bytes", "cap_pages", "floor_pages", "priority")
    meanings = (*fixed, "watermark_pages", "resident_bytes", "loaded")
    return {
        "nodes": nodes(server.get("/object_info")),
        "routes": routes,
        "statistics": {
            "schema": snapshot["schema"],
            "fields": fields(snapshot),
            "after sampling": {key: entry[key] for key in meanings},
            "after release": {key: released[key] for key in meanings},
        },
    }
