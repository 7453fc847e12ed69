"""Saved models hold their patches, and saving changes nothing in the loaded one."""

import pytest

from paged_quant.harness import Graph, write_adapter
from paged_quant.tests.host.support import TEXT, assert_same_bits, error

pytestmark = pytest.mark.comfy


def model_save(graph, model, prefix):
    graph.add("ModelSave", model=model, filename_prefix=prefix)


def quantized_save(graph, model, prefix):
    graph.add(
        "SaveQuantizedModel", model=model, format="float8_e4m3fn", filename_prefix=prefix, skip_layers=""
    )


@pytest.mark.parametrize("save", [model_save, quantized_save])
@pytest.mark.parametrize("format", ["bf16", "fp8"])
def test_a_saved_model_includes_its_patches(host, format, save):
    name, loras = host.flux_file(format), [host.adapter(), host.adapter("loha")]
    before = host.latent(name, loras=loras)

    def build(graph, prefix):
        save(graph, graph.lora(graph.lora(graph.model(name), loras[0]), loras[1]), prefix)

    saved = host.saved_by(build)
    wanted = host.stock_latent(host.flux_file(), loras=loras)
    # Two roundings to fp8 at most: the file's, and the one after the merge.
    allowed = 2 * error(host.stock_latent(host.flux_file("fp8")), host.stock_latent(host.flux_file()))
    assert error(host.stock_latent(name), wanted) > 3 * allowed
    assert error(host.stock_latent(saved), wanted) < allowed
    assert error(host.latent(saved), wanted) < allowed
    assert_same_bits(host.latent(name, loras=loras), before)


@pytest.mark.parametrize("format", ["fp8", "int8_convrot+nvfp4+mxfp8"])
def test_saving_an_unpatched_model_keeps_its_weights(host, format):
    name = host.flux_file(format)
    saved = host.saved_by(lambda graph, prefix: model_save(graph, graph.model(name), prefix))
    assert_same_bits(host.latent(saved), host.latent(name))
    assert host.path(saved).stat().st_size < 0.75 * host.path(host.flux_file()).stat().st_size


@pytest.mark.usefixtures("emptied")
@pytest.mark.parametrize("node", ["CLIPSave", "CheckpointSave"])
@pytest.mark.parametrize(("format", "patched"), [("fp8", False), ("bf16", True), ("fp8", True)])
def test_a_saved_encoder_gives_what_the_loaded_one_gave(host, node, format, patched):
    name = host.sd15_checkpoint(format)
    lora = write_adapter(host.models, "clip_l", prefix="text_encoders.clip_l.transformer.")

    def encoded(load):
        graph = Graph()
        graph.record(graph.encode(load(graph), TEXT))
        return host.server.run(graph).tensor

    def our_clip(graph):
        clip = graph.checkpoint(name).output(1)
        return host.clip_lora(graph, clip, lora) if patched else clip

    def save(graph, prefix):
        whole = graph.checkpoint(name)
        others = {"model": whole, "vae": whole.output(2)} if node == "CheckpointSave" else {}
        graph.add(node, clip=our_clip(graph), filename_prefix=prefix, **others)

    wanted = encoded(our_clip)
    saved = host.saved_by(save, "checkpoints" if node == "CheckpointSave" else "text_encoders")
    for paged in (True, False):

        def reloaded(graph, paged=paged):
            if node == "CheckpointSave":
                return graph.checkpoint(saved, paged=paged).output(1)
            return graph.clip(saved, type="stable_diffusion", paged=paged)

        difference = error(encoded(reloaded), wanted)
        print(f"reloaded with {paged=}: {difference:.2%}")
        assert difference < (0.1 if format == "fp8" and patched else 0.02)  # a merged layer is rounded again
