"""A server that has other packs' nodes beside ours, and a workflow that paints on it."""

import os
import shlex
import shutil
from pathlib import Path

from paged_quant.harness import Graph, Sampling, Server

HERE = Path(__file__).parent


def server_with(packs, comfy_path, models, base):
    """It has not been started. The packs are copied, since some write into their own folder."""
    args = shlex.split(os.environ.get("COMFYUI_ARGS", ""))
    server = Server(comfy_path, base, models.root, cpu=True, args=args)
    for nodes in (HERE / "pack_probes.py", HERE.parent / "cpu_savings.py"):
        shutil.copy(nodes, base / "custom_nodes")
    for pack in packs:
        shutil.copytree(pack, base / "custom_nodes" / pack.name, ignore=shutil.ignore_patterns(".*"))
    return server


def painting(models, loader="UNETLoader", **inputs):
    """The graph, whose loader is node 1, and its picture, which nothing saves yet."""
    if loader == "UNETLoader":
        inputs = {"unet_name": models.model("flux_tiny", "fp8"), "weight_dtype": "default", **inputs}
    graph, sampling = Graph(), Sampling(32, 32, steps=1)
    model, text = graph.add(loader, **inputs), graph.conditioning(sampling)
    fixed = {
        "seed": 1,
        "steps": 1,
        "cfg": 1.0,
        "sampler_name": "euler",
        "scheduler": "simple",
        "denoise": 1.0,
    }
    latent = graph.empty_latent(sampling)
    latent = graph.add("KSampler", model=model, positive=text, negative=text, latent_image=latent, **fixed)
    return graph, graph.decode(latent, models.model("vae_flux"))
