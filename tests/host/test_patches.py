"""Each kind of patch on a quantized model gives what the host gives on the decoded weights."""

from dataclasses import replace

import pytest

from paged_quant.harness import Graph
from paged_quant.tests.host.support import PICTURE, assert_same_bits, error

pytestmark = pytest.mark.comfy

# Slices are a small part of the model, so they need more strength to show.
STACKS = {
    "lora": [("lora", 1.0)],
    "negative": [("lora", -0.7)],
    "qkv_slices": [("qkv_slices", 4.0)],
    "lokr": [("lokr", 1.0)],
    "loha": [("loha", 1.0)],
    "dora": [("dora", 0.8)],
    "oft": [("oft", 1.0)],
    "diff": [("diff", 1.0)],
    "bias_diff": [("bias_diff", 0.5)],
    "low_ranks": [("lora", 0.5), ("qkv_slices", 2.0), ("lokr", 0.5), ("lora", 0.25)],
    "lora_under_oft": [("lora", 1.0), ("oft", 1.0)],
    "lora_over_dora": [("dora", 1.0), ("lora", 1.0)],
}


@pytest.fixture(scope="module")
def files(shared_host):
    """For two seeds, an fp8 file and a float file of its decoded weights."""

    def pair(seed):
        name = shared_host.flux_file("fp8", seed)
        return name, shared_host.decoded_copy(name)

    return [pair(0), pair(1)]


@pytest.fixture
def check(host, files):
    """Runs `workflow(graph, load) -> latent` on both loaders, and ours with everything streamed too."""

    def latent(workflow, paged, watermark=-1):
        graph = Graph()

        def load(index=0, dynamic=True):
            quantized, decoded = files[index]
            if paged:
                return graph.watermark(graph.model(quantized, matmul="exact"), watermark)
            stock = graph.model(decoded, paged=False)
            return stock if dynamic else graph.add("ProbeWithoutDynamicVRAM", model=stock)

        graph.record(workflow(graph, load))
        return host.server.run(graph).tensor

    def compare(workflow, size=PICTURE):
        def unpatched(graph, load):
            return graph.sample(load(), size)

        before, ours = latent(unpatched, paged=True), latent(workflow, paged=True)
        host.assert_matches(ours, latent(workflow, paged=False), without=before)
        assert_same_bits(latent(workflow, paged=True, watermark=0), ours)
        assert_same_bits(latent(unpatched, paged=True), before)
        return ours

    return compare


@pytest.mark.parametrize("stack", STACKS)
def test_adapters(host, check, stack):
    def workflow(graph, load):
        # Under dynamic VRAM, stock logs a dtype error for every OFT layer and leaves it unpatched.
        model = load(dynamic="oft" not in stack)
        for seed, (kind, strength) in enumerate(STACKS[stack]):
            model = graph.lora(model, host.adapter(kind, seed), strength)
        return graph.sample(model, PICTURE)

    check(workflow)


def test_a_merge_of_two_models_and_their_loras(host, check):
    def workflow(graph, load):
        first, second = graph.lora(load(0), host.adapter()), graph.lora(load(1), host.adapter(seed=1))
        return graph.sample(graph.add("ModelMergeSimple", model1=first, model2=second, ratio=0.7), PICTURE)

    check(workflow)


def test_a_stock_model_merged_with_ours(host, files, check):
    def workflow(graph, load):
        stock = graph.model(files[1][1], paged=False)
        return graph.sample(graph.add("ModelMergeSimple", model1=stock, model2=load(), ratio=0.7), PICTURE)

    check(workflow)


def test_a_weight_wrapper(check):
    def workflow(graph, load):
        key = "diffusion_model.single_blocks.0.linear2.weight"
        return graph.sample(graph.add("ProbeWeightWrapper", model=load(), key=key), PICTURE)

    check(workflow)


def hooked(graph, size, lora, keyframes=()):
    hooks = graph.add("CreateHookLoraModelOnly", lora_name=lora, strength_model=1.0)
    schedule = {}
    for start, strength in keyframes:
        frames = graph.add("CreateHookKeyframe", start_percent=start, strength_mult=strength, **schedule)
        schedule = {"prev_hook_kf": frames}
    if keyframes:
        hooks = graph.add("SetHookKeyframes", hooks=hooks, hook_kf=frames)
    inputs = {"cond_NEW": graph.conditioning(size), "strength": 1.0, "set_cond_area": "default"}
    return graph.add("ConditioningSetProperties", hooks=hooks, **inputs)


def test_a_hook_lora_on_the_positive_prompt_alone(host, check):
    size = replace(PICTURE, cfg=2.0)

    def workflow(graph, load):
        return graph.sample(load(), size, hooked(graph, size, host.adapter()))

    check(workflow, size)


def test_a_scheduled_lora_over_a_plain_one(host, files, check):
    size = replace(PICTURE, steps=4)

    def workflow(graph, load):
        positive = hooked(graph, size, host.adapter(seed=1), keyframes=[(0.0, 0.0), (0.4, 1.5)])
        return graph.sample(graph.lora(load(), host.adapter(), 0.3), size, positive)

    scheduled = check(workflow, size)
    for strength in (0.0, 1.5):  # neither end of the schedule held throughout
        loras = [(host.adapter(), 0.3), (host.adapter(seed=1), strength)]
        assert error(scheduled, host.stock_latent(files[0][1], loras=loras, size=size)) > host.rounding


@pytest.mark.parametrize("kind", ["lora", "loha"])
def test_a_hook_beside_a_paged_lora_moves_no_page(host, kind):
    name, size = host.copy_of(host.flux_file()).name, replace(PICTURE, cfg=2.0)

    def run(file, hook, **loader):
        graph = Graph()
        model = graph.lora(graph.model(file, **loader), host.paged_lora(), 0.3)
        positive = [hooked(graph, size, hook)] if hook else []
        graph.record(graph.stats(graph.sample(model, size, *positive)))
        return host.server.run(graph)

    without, ours = (run(name, hook, matmul="exact") for hook in (None, host.adapter(kind, 1)))
    stock = run(host.unpacked_copy(name), host.adapter(kind, 1), paged=False)
    host.assert_matches(ours.tensor, stock.tensor, without=without.tensor)
    assert host.entry(name, ours)["bytes_loaded"] == host.entry(name, without)["bytes_loaded"]


@pytest.mark.slow
def test_in_fp16_a_lora_leaves_nothing_in_the_pages_for_the_next_prompt(host):
    name, size = host.flux_file(), replace(PICTURE, width=32, height=32, steps=3, cfg=2.0)

    def latent(lora, hook, watermark=None, paged=True):
        graph = Graph()
        model = graph.add("ModelComputeDtype", model=graph.model(name, paged=paged), dtype="fp16")
        model = graph.lora(model, lora, 0.8) if lora else model
        model = model if watermark is None else graph.watermark(model, watermark)
        positive = [hooked(graph, size, hook, keyframes=[(0.0, 0.5), (0.4, 1.5)])] if hook else []
        graph.record(graph.sample(model, size, *positive))
        return host.server.run(graph).tensor

    one, other = host.adapter(), host.adapter(seed=1)
    cases = [(None, None), (one, None), (other, None), (one, other)]
    first = {case: latent(*case) for case in cases}
    for case, watermark in zip(cases[::-1], (host.half_of(name), 0, host.half_of(name), None), strict=True):
        assert_same_bits(latent(*case, watermark), first[case])
    for case in cases[1:]:
        assert error(first[case], latent(*case, paged=False)) < error(first[case], first[None, None]) / 20
