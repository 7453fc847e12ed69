"""Other nodes take memory, or hold on to weights, at moments that a pager does not choose."""

import pytest

from paged_quant.harness import Graph, Sampling, write_adapter
from paged_quant.tests.host.support import PICTURE, assert_same_bits, error

pytestmark = pytest.mark.comfy

SHORTAGE = "Probe: short of memory"


@pytest.mark.parametrize(("format", "watermark"), [("bf16", -1), ("fp8", -1), ("fp8", 0)])
def test_a_shortage_in_mid_step_keeps_the_lora(host, format, watermark):
    name, lora = host.flux_file(format), host.adapter()
    expected = host.latent(name, loras=[lora], watermark=watermark)
    shortages = host.server.log().count(SHORTAGE)

    def disturbed(graph):
        model = graph.watermark(graph.lora(graph.model(name), lora), watermark)
        return graph.add("ProbeShortageInStep", model=model)

    assert_same_bits(host.run(disturbed).tensor, expected)
    assert host.server.log().count(SHORTAGE) == shortages + PICTURE.steps
    assert_same_bits(host.latent(name, loras=[lora], watermark=watermark), expected)


def test_a_model_that_serves_only_the_negative_prompt(host):
    if not host.server.get("/object_info/DualModelGuider"):
        pytest.skip("this ComfyUI has no DualModelGuider")
    positive, negative = host.flux_file(seed=1), host.copy_of(host.flux_file()).name

    def run(*, paged=True, strength=1.0, shortage=False):
        graph = Graph()
        main = graph.model(positive, paged=False)
        guider = graph.add(
            "DualModelGuider",
            model=graph.add("ProbeShortageAtLoad", model=main) if shortage else main,
            model_negative=graph.lora(graph.model(negative, paged=paged), host.adapter(), strength),
            positive=graph.conditioning(PICTURE),
            negative=graph.conditioning(PICTURE, seed=1),
            cfg=2.0,
        )
        latent = graph.add(
            "SamplerCustomAdvanced",
            guider=guider,
            noise=graph.add("RandomNoise", noise_seed=1),
            sampler=graph.add("KSamplerSelect", sampler_name="euler"),
            sigmas=graph.add("BasicScheduler", model=main, scheduler="simple", steps=2, denoise=1.0),
            latent_image=graph.rerun(graph.add("EmptyLatentImage", width=96, height=96, batch_size=1)),
        )
        graph.record(graph.stats(latent))
        return host.server.run(graph)

    ours, shortages = run(), host.server.log().count(SHORTAGE)
    assert len(host.entry(negative, ours)["steps"]) == 2
    assert_same_bits(run(shortage=True).tensor, ours.tensor)
    assert host.server.log().count(SHORTAGE) > shortages
    host.assert_matches(ours.tensor, run(paged=False).tensor, without=run(paged=False, strength=0.0).tensor)


def test_a_model_used_as_a_hook_is_not_changed_by_its_clones(host):
    base, source = host.flux_file(), host.flux_file("fp8", seed=1)

    def hooked(*, clone_runs):
        graph = Graph()
        model = graph.model(source)
        hooks = graph.add("ProbeModelAsHook", model=model)  # cached after the first prompt
        settings = {"cond_NEW": graph.conditioning(PICTURE), "strength": 1.0, "set_cond_area": "default"}
        positive = graph.add("ConditioningSetProperties", hooks=hooks, **settings)
        graph.record(graph.sample(graph.model(base), PICTURE, positive))
        if clone_runs:
            graph.record(graph.sample(graph.lora(model, host.adapter()), PICTURE))
        return host.server.run(graph).tensors[0]

    first = hooked(clone_runs=False)
    assert_same_bits(hooked(clone_runs=True), first)
    assert_same_bits(hooked(clone_runs=False), first)  # the clone's LoRA is on the source's layers now
    assert error(first, host.latent(source, matmul="exact")) < 0.1 * error(first, host.latent(base))


@pytest.mark.usefixtures("emptied")
@pytest.mark.parametrize("kind", [None, "conv"])
def test_a_pack_that_replaces_how_each_layer_convolves(host, kind):
    name, size = host.models.model("sd15_tiny"), Sampling(steps=1)
    loras = [write_adapter(host.models, "sd15_tiny", kind)] if kind else []

    def tiled(paged):
        def build(graph):
            model = graph.model(name, paged=paged)
            return graph.add("ProbeTileSideways", model=graph.lora(model, *loras) if loras else model)

        return host.run(build, size).tensor

    host.assert_matches(tiled(True), tiled(False), without=host.latent(name, size=size, loras=loras))
