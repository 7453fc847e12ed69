"""The switch pages VAEs, ControlNets, model patches and latent upsamplers, and the results stay stock's."""

import contextlib

import pytest
import safetensors.torch
import torch

from paged_quant.harness import SAMPLING, Graph, PromptError, Sampling
from paged_quant.harness.vaes import latent_shape
from paged_quant.tests.host.support import PICTURE, assert_same_bits, error
from paged_quant.tests.host.test_controlnet import steered

pytestmark = [pytest.mark.comfy, pytest.mark.usefixtures("emptied")]


@contextlib.contextmanager
def switched_on(host):
    host.server.post("/paged_quant/switch", {"take_over": True})
    try:
        yield
    finally:
        host.server.post("/paged_quant/switch", {"take_over": False})


def both_ways(host, build):
    """Stock's result and ours."""

    def run():
        graph = Graph()
        graph.record(build(graph))
        return host.server.run(graph).tensor

    stock = run()
    with switched_on(host):
        return stock, run()


def parts(host):
    return sorted(model["part"] for model in host.server.stats()["models"] if model["owner"] == "paged_quant")


def reasons(host):
    return [entry["reason"] for entry in host.server.stats()["switch"]["declined"]]


def decoded(graph, vae, family):
    return graph.add("VAEDecode", samples=graph.random_latent(latent_shape(family, 32, 32)), vae=vae)


def test_the_vae_loader(host):
    name = host.models.model("vae_flux_tiny")
    stock, ours = both_ways(host, lambda graph: decoded(graph, graph.vae(name, paged=False), "vae_flux"))
    assert error(ours, stock) < host.rounding and parts(host) == ["VAE"]


def test_pixel_space_is_left_to_its_loader(host):
    def build(graph):
        vae = graph.vae("pixel_space", paged=False)
        return graph.add("VAEDecode", samples=graph.random_latent((1, 3, 8, 8)), vae=vae)

    assert_same_bits(*both_ways(host, build))
    assert reasons(host) == ["pixel_space has no weights"]


def checkpoint(host):
    parts = {"model.diffusion_model.": ("sd15_tiny", "bf16"), "first_stage_model.": ("vae_sdxl_tiny", "bf16")}
    return host.models.checkpoint("sd15-and-vae.safetensors", parts)


def test_a_checkpoints_vae_and_its_saving(host):
    name = checkpoint(host)
    stock, ours = both_ways(host, lambda g: decoded(g, g.checkpoint(name, paged=False).output(2), "vae_sd"))
    assert error(ours, stock) < host.rounding and parts(host) == ["VAE", "diffusion model"]

    def save(graph, prefix):
        graph.add("VAESave", vae=graph.checkpoint(name).output(2), filename_prefix=prefix)

    saved = host.saved_by(save, "vae")
    graph = Graph()
    graph.record(decoded(graph, graph.vae(saved, paged=False), "vae_sd"))
    assert_same_bits(host.server.run(graph).tensor, stock)


@pytest.mark.parametrize(("lost", "said"), [("", []), ("decoder.mid.block_1.conv1.", [True])])
def test_a_checkpoint_whose_vae_is_absent_or_damaged_still_samples(host, lost, said):
    source = host.models.root / "checkpoints" / checkpoint(host)
    tensors = safetensors.torch.load_file(source)
    kept = {key: value for key, value in tensors.items() if not key.startswith(f"first_stage_model.{lost}")}
    safetensors.torch.save_file(kept, path := source.with_name(f"lacking-{len(lost)}.safetensors"))
    graph = Graph()
    graph.record(graph.sample(graph.checkpoint(path.name), Sampling(steps=1)))
    assert host.server.run(graph).tensor.isfinite().all()
    assert [lost[:-1] in reason for reason in reasons(host)] == said


@pytest.mark.parametrize(
    ("model", "control", "size"),
    [("flux_tiny", "controlnet_tiny", PICTURE), ("sd15_tiny", "controlnet_sd15_tiny", Sampling(steps=1))],
)
def test_a_controlnet(host, model, control, size):
    name, control = host.models.model(model), host.models.model(control)
    stock = steered(host, name, control, size, paged=False)
    with switched_on(host):
        ours = steered(host, name, control, size, paged=False)
    if not host.on_gpu:  # A GPU's pages are too large for the miniature to be worth paging.
        entry = host.entry(control)
        assert len(entry["steps"]) == size.steps
        assert {group["fused"] for group in entry["blocks"]} == ({True} if model == "flux_tiny" else set())
    host.assert_matches(ours, stock, without=host.stock_latent(name, size=size))


def variant_of(host, architecture, change):
    tensors = safetensors.torch.load_file(host.models.root / "controlnet" / host.models.model(architecture))
    path = host.models.root / "controlnet" / host.fresh_path().name
    safetensors.torch.save_file(change(tensors), path)
    return path.name


def test_a_controlnet_with_the_original_releases_names(host):
    name, size = host.models.model("sd15_tiny"), Sampling(steps=1)
    control = variant_of(
        host, "controlnet_sd15_tiny", lambda own: {f"control_model.{k}": own[k] for k in own}
    )
    stock = steered(host, name, control, size)
    with switched_on(host):
        host.assert_matches(steered(host, name, control, size), stock)
    assert host.on_gpu or "ControlNet" in parts(host)


def test_a_controlnet_that_lacks_a_layer_is_left_to_its_loader(host):
    layer = "double_blocks.0.txt_mlp.2."  # Its result goes unused.
    control = variant_of(host, "controlnet_tiny", lambda own: {k: own[k] for k in own if layer not in k})
    # Under the host's own pager, a layer that a file lacks has the wrong shape, and stock's loader fails.
    outcome = (
        pytest.raises(PromptError, match="shapes cannot be") if host.on_gpu else contextlib.nullcontext()
    )
    with switched_on(host), outcome:
        assert steered(host, host.models.model("flux_tiny"), control, PICTURE).isfinite().all()
    assert reasons(host) == [f"it lacks {layer}weight"]


def test_a_controlnet_beside_a_model_of_the_hosts_is_left_alone(host):
    source = host.path(host.models.model("flux_tiny"))
    torch.save(safetensors.torch.load_file(source), pickle := host.fresh_path(".pth"))
    with switched_on(host):
        steered(host, pickle.name, host.models.model("controlnet_tiny"), PICTURE, paged=False)
    loaders = {each["loader"]: each["reason"] for each in host.server.stats()["switch"]["loaders"]}
    assert "not paged" in loaders["ControlNetLoader"] and parts(host) == []


def test_a_model_patch_steps_with_its_model(host):
    host.skip_before_0_33("there is no Uni3C")
    names = [host.models.model(name) for name in ("wan_tiny", "patch_uni3c_tiny", "vae_wan21_tiny")]
    size = SAMPLING["wan_tiny"]

    def build(graph):
        model = graph.add(
            "WanUni3CControlnetApply",
            model=graph.model(names[0], paged=False),
            model_patch=graph.add("ModelPatchLoader", name=names[1]),
            vae=graph.vae(names[2], paged=False),
            render_video=graph.add("EmptyImage", width=32, height=32, batch_size=1, color=0x3070B0),
            **{"strength": 1.0, "start_percent": 0.0, "end_percent": 1.0},
        )
        return graph.sample(model, size)

    stock, ours = both_ways(host, build)
    if not host.on_gpu:
        assert parts(host) == ["VAE", "diffusion model", "model patch"]
        assert len(host.entry(names[1])["steps"]) == len(host.entry(names[0])["steps"])
    host.assert_matches(ours, stock, without=host.stock_latent(names[0], size=size))


def test_ltxs_latent_upsampler(host):
    host.skip_before_0_33("the upsampler has no patcher")
    upsampler, vae = host.models.model("upsampler_ltx_tiny"), host.models.model("vae_ltx2_tiny")

    def build(graph):
        return graph.add(
            "LTXVLatentUpsampler",
            samples=graph.random_latent((1, 128, 2, 4, 4)),
            upscale_model=graph.add("LatentUpscaleModelLoader", model_name=upsampler),
            vae=graph.vae(vae, paged=False),
        )

    stock, ours = both_ways(host, build)
    assert ours.shape == (1, 128, 2, 8, 8) and error(ours, stock) < host.rounding
    assert host.on_gpu or len(host.entry(upsampler)["steps"]) == 1
