"""A loader whose file's name comes from another node notices a replaced file, and otherwise stays cached."""

import os
import shutil
import sys

import pytest
import safetensors.torch

pytestmark = pytest.mark.comfy

# The folder, the input that is linked, and the other inputs.
LOADERS = {
    "LoadQuantizedModel": ("diffusion_models", "unet_name", {}),
    "UNETLoader": ("diffusion_models", "unet_name", {"weight_dtype": "default"}),
    "LoadQuantizedCheckpoint": ("checkpoints", "ckpt_name", {}),
    "LoadQuantizedCLIP": ("text_encoders", "clip_name", {"type": "stable_diffusion"}),
}


def overwrite(new, path):
    if sys.platform == "win32":
        pytest.skip("Windows does not let a mapped file be written")
    shutil.copyfile(new, path)


def rename_over(new, path):
    os.replace(shutil.copyfile(new, path.with_suffix(".part")), path)


@pytest.mark.parametrize(
    ("loader", "change"), [*((loader, overwrite) for loader in LOADERS), ("LoadQuantizedModel", rename_over)]
)
def test_a_replaced_file_is_loaded_once_more(harness, server, models, tmp_path, loader, change):
    folder, linked, inputs = LOADERS[loader]
    is_encoder = folder == "text_encoders"
    own_folder = models.root / (folder if is_encoder else "diffusion_models")
    versions = [
        own_folder / models.model("clip_l" if is_encoder else "flux_tiny", "fp8", seed) for seed in (0, 1)
    ]
    if folder == "checkpoints":
        for seed, source in enumerate(versions):
            tensors = safetensors.torch.load(source.read_bytes())
            versions[seed] = tmp_path / source.name
            prefixed = {"model.diffusion_model." + key: tensor for key, tensor in tensors.items()}
            safetensors.torch.save_file(prefixed, versions[seed])
    path = models.root / folder / f"linked-{loader}-{change.__name__}.safetensors"
    server.post("/paged_quant/switch", {"take_over": True})

    def run(is_linked=True):
        """The result, and which loaded model is the newest."""
        graph, name = harness.Graph(), path.name
        if is_linked:
            name = graph.add("ComfySwitchNode", switch=True, on_true=name, on_false=name)
        loaded = graph.rerun(graph.add(loader, **{linked: name}, **inputs))
        size = harness.Sampling(32, 32, steps=1)
        graph.record(graph.encode(loaded, "a kite") if is_encoder else graph.sample(loaded, size))
        return server.run(graph).tensor, max(model["id"] for model in server.stats()["models"])

    shutil.copyfile(versions[0], path)
    old, first = run()
    assert run()[1] == first
    change(versions[1], path)
    new, second = run()
    assert second != first and run()[1] == second
    assert new.equal(run(is_linked=False)[0]) and not new.equal(old)
    path.unlink()
