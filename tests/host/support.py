"""Short ways to sample a file and to compare latents."""

import json
import shutil
import uuid

import pytest
import safetensors.torch
import torch

from paged_quant import quant
from paged_quant.harness import Graph, Sampling, newest_entry, write_adapter

GIB = 2**30
PICTURE = Sampling(96, 96)
TEXT = "a lighthouse on a cliff at dusk"
RESIDENT, PINNED = 1, 2


def error(value, reference):
    assert value.shape == reference.shape
    return float((value.float() - reference.float()).norm() / reference.float().norm())


def assert_same_bits(value, reference):
    assert value.isfinite().all()
    assert torch.equal(value, reference), f"they differ by {error(value, reference):.2e}"


def marker(**fields):
    """A layer's `comfy_quant` tensor."""
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def decoded_fp8(tensors):
    """The tensors of an fp8 file as a float file would hold them."""
    decoded = dict(tensors)
    for layer in [key.removesuffix("comfy_quant") for key in tensors if key.endswith("comfy_quant")]:
        decoded[layer + "weight"] = decoded[layer + "weight"].float() * decoded.pop(layer + "weight_scale")
        del decoded[layer + "comfy_quant"]
    return decoded


class Host:
    def __init__(self, testbed, server):
        self.server = server
        self.models = testbed.models
        self.flux = testbed.small_flux
        self.on_gpu = testbed.on_gpu
        # Two right results differ by rounding: the host computes in 16 bits on a GPU, and in 32 on the CPU.
        self.rounding = 2e-2 if self.on_gpu else 1e-4
        self._stock_latents, self._unpacked = {}, {}

    def flux_file(self, format="bf16", seed=0):
        return self.models.model(self.flux, format, seed)

    def sd15_checkpoint(self, encoder_format="bf16"):
        parts = {
            "model.diffusion_model.": ("sd15_tiny", "bf16"),
            "cond_stage_model.transformer.": ("clip_l", encoder_format),
            "first_stage_model.": ("vae_sd", "bf16"),
        }
        return self.models.checkpoint(f"sd15-{encoder_format}.safetensors", parts)

    def adapter(self, kind="lora", seed=0):
        return write_adapter(self.models, self.flux, kind, seed=seed)

    def paged_lora(self):
        """It is larger than 32 of the server's small pages."""
        return write_adapter(self.models, self.flux, rank=384 if self.on_gpu else 128)

    def path(self, name):
        return self.models.root / "diffusion_models" / name

    def fresh_path(self, suffix=".safetensors"):
        """A name that the server has never seen, so that nothing of it is cached."""
        return self.path(uuid.uuid4().hex[:12] + suffix)

    def copy_of(self, name):
        return shutil.copyfile(self.path(name), self.fresh_path())

    def tensors(self, name):
        return safetensors.torch.load(self.path(name).read_bytes())

    def save(self, tensors):
        path = self.fresh_path()
        safetensors.torch.save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path)
        return path.name

    def decoded_copy(self, name, on_gpu=torch.bfloat16):
        """An fp8 model's weights in the type that stock computes in: its hooks fail on any other."""
        dtype = on_gpu if self.on_gpu else torch.float32
        return self.save({key: tensor.to(dtype) for key, tensor in decoded_fp8(self.tensors(name)).items()})

    def unpacked_copy(self, name):
        """The same for any format, by the decoders that tests/quant holds against comfy-kitchen's."""
        if name not in self._unpacked:
            dtype = torch.bfloat16 if self.on_gpu else torch.float32
            entries = quant.open_checkpoint(self.path(name)).entries
            self._unpacked[name] = self.save(
                {
                    key: entry.to(dtype, copy=True) if torch.is_tensor(entry) else entry.dequantize(dtype)
                    for key, entry in entries.items()
                }
            )
        return self._unpacked[name]

    def half_of(self, name):
        """A watermark, in GiB, that leaves about half of a file to stream."""
        return self.path(name).stat().st_size / 2 / GIB

    def skip_before_0_33(self, reason):
        version = self.server.get("/system_stats")["system"]["comfyui_version"]
        if tuple(map(int, version.split(".")[:2])) < (0, 33):
            pytest.skip(f"in ComfyUI {version}, {reason}")

    def skip_unless_stock_reads(self, format):
        if "int8" in format:
            self.skip_before_0_33("the stock loader does not read int8")

    def runnable_in_stock(self, name):
        """On a card with fp8, stock multiplies e5m2 by e5m2, which torch refuses. This copy opts out."""
        if "e5m2" not in name:
            return name
        plain = marker(format="float8_e5m2")
        asked = marker(format="float8_e5m2", full_precision_matrix_mult=True)
        tensors = self.tensors(name)
        markers = [key for key in tensors if key.endswith("comfy_quant") and torch.equal(tensors[key], plain)]
        return self.save(tensors | {key: asked.clone() for key in markers})

    def run(self, build, size=PICTURE):
        """Samples the model that `build(graph)` returns, and takes the statistics after it."""
        graph = Graph()
        graph.record(graph.stats(graph.sample(build(graph), size)))
        return self.server.run(graph)

    def result(self, name, *, loras=(), watermark=None, size=PICTURE, **loader):
        """`loras` are names, or pairs of a name and a strength."""

        def build(graph):
            model = graph.model(name, **loader)
            for lora in loras:
                model = graph.lora(model, *([lora] if isinstance(lora, str) else lora))
            return model if watermark is None else graph.watermark(model, watermark)

        return self.run(build, size)

    def latent(self, name, **options):
        return self.result(name, **options).tensor

    def stock_latent(self, name, *, loras=(), size=PICTURE):
        key = name, tuple(loras), size
        if key not in self._stock_latents:
            self._stock_latents[key] = self.latent(name, loras=loras, size=size, paged=False)
        return self._stock_latents[key]

    def clip_lora(self, graph, clip, lora):
        """The only stock node that patches an encoder wants a model too."""
        inputs = {"model": graph.model(self.flux_file(), paged=False), "strength_model": 0.0}
        return graph.add("LoraLoader", clip=clip, lora_name=lora, strength_clip=1.0, **inputs).output(1)

    def embedding(self, name, type, *, paged=True, lora=None, watermark=-1):
        graph = Graph()
        clip = graph.clip(name, type=type, paged=paged)
        if lora:
            clip = self.clip_lora(graph, clip, lora)
        if paged:
            clip = graph.add(
                "SetCLIPWatermark", clip=clip, watermark_gb=watermark, keep_gb=0, priority="normal"
            )
        graph.record(graph.encode(clip, TEXT))
        return self.server.run(graph).tensor

    def entry(self, name, result=None):
        """The model's statistics: as VBARStats returned them in `result`, or else as they are now."""
        return newest_entry(result.ui("vbar_stats")[0] if result else self.server.stats(), name)

    def assert_matches(self, ours, stock, *, without=None, rounding=0.0):
        """`without` is stock's result without the patch under test, which must lie well outside rounding."""
        rounding = max(rounding, self.rounding)
        assert error(ours, stock) < rounding
        if without is not None:
            assert error(without, stock) > 2 * rounding, "the patch changes too little to prove anything"

    def saved_by(self, build, folder="diffusion_models"):
        """Runs `build(graph, filename_prefix)`, and returns the name of the one model file that it wrote."""
        graph, stem = Graph(), uuid.uuid4().hex[:12]
        build(graph, f"{folder}/{stem}")
        self.server.run(graph)
        (saved,) = (self.server.output_folder / folder).glob(f"*{stem}*")
        return saved.rename(self.models.root / folder / saved.name).name
