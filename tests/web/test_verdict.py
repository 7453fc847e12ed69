"""The sentence on what limits a prompt, in a real server. benchmarks/advice.py follows it."""

import pytest

pytestmark = pytest.mark.comfy

EARLIER = " That was an earlier prompt: no paged model has run since."


@pytest.fixture
def sampled(harness, models):
    def sampled(graph, format, gb, latent=None):
        model = graph.watermark(graph.model(models.model("flux_tiny", format)), gb)
        return model, graph.sample(model, harness.Sampling(16, 16, steps=4), latent=latent)

    return sampled


def test_a_finished_prompt_is_judged_by_what_was_true_then(harness, server, sampled):
    graph = harness.Graph()
    _, latent = sampled(graph, "bf16", gb=0)
    graph.add("PreviewAny", source=latent)
    server.run(graph)
    verdict, (model,) = server.stats()["advice"], server.stats()["models"]
    assert (
        f"{model['name']} in KSampler (node {latent.node}): " in verdict["text"] and "MiB" in verdict["text"]
    )

    assert server.post(f"/paged_quant/release/{model['id']}", {}) == {"status": "done"}
    assert server.stats()["advice"] == server.stats()["models"][0]["advice"] == verdict
    server.run(graph)  # from the cache
    assert server.stats()["advice"] == {**verdict, "text": verdict["text"] + EARLIER}
    server.free()
    assert server.stats()["models"] == [] and server.stats()["advice"]["text"] == verdict["text"] + EARLIER


def test_the_first_of_two_models_is_named_for_its_unfused_blocks(harness, server, models, sampled):
    graph, name = harness.Graph(), models.model("flux_tiny")
    model = graph.model(name)
    for path in ("double_blocks.0.img_mlp", "single_blocks.0.linear2"):
        model = graph.add("ProbeAwkwardForward", model=model, path=path, kind="extension")
    latent = graph.sample(model, harness.Sampling(16, 16, steps=16))
    graph.nodes[latent.node]["_meta"] = {"title": "High noise"}
    graph.stats(sampled(graph, "fp8", -1, latent)[1])
    advice = server.run(graph).ui("vbar_stats")[0]["advice"]
    assert advice["limit"] == "kernel"
    assert advice["text"].startswith(
        f"Unfused blocks limit this run of {name} in High noise (node {latent.node})"
    )


def test_each_turn_knows_the_nodes_that_set_it_up(harness, server, models):
    graph, size = harness.Graph(), harness.Sampling(16, 16, steps=1)
    clip = graph.clip(models.model("clip_l", "fp8"), type="stable_diffusion")
    limited_clip = graph.add(
        "SetCLIPWatermark", clip=clip, watermark_gb=0.01, keep_gb=0.005, priority="normal"
    )
    text, latent = graph.encode(limited_clip, "a lighthouse"), None
    expected = [
        [f"Load Quantized CLIP (node {clip.node})", f"Set CLIP Watermark (node {limited_clip.node})", []]
    ]
    # The second sampler is nearer to the first one's nodes than to its own.
    for format, links in (("bf16", 0), ("fp8", 4)):
        loader = graph.model(models.model("flux_tiny", format))
        model = limited = graph.watermark(loader, gb=0.001)
        for _ in range(links):
            model = graph.rerun(model)
        latent = graph.sample(model, size, positive=text, latent=latent)
        holders = [["keep_gb", expected[0][1]]]
        expected.append(
            [
                f"Load Quantized Model (node {loader.node})",
                f"Set VRAM Watermark (node {limited.node})",
                holders,
            ]
        )
    graph.add("ProbeTurns", after=latent)
    found = [
        [
            turn["loader"],
            turn["watermark_node"],
            [[each["setting"], each["node"]] for each in turn["holders"]],
        ]
        for turn in server.run(graph).ui("turns")
        if len(turn["steps"]) == turn["step_count"] == 1
    ]
    assert found == expected
    assert [model["matmul"] for model in server.stats()["models"] if "clip" in model["name"]] == ["exact"]


def test_the_packs_own_error_is_in_the_statistics_until_the_next_prompt(harness, server, models):
    (models.root / "diffusion_models" / "empty.safetensors").touch()
    for paged, node in ((True, "Load Quantized Model (node 1)"), (False, None)):
        graph = harness.Graph()
        graph.stats(graph.model("empty.safetensors", paged=paged))
        with pytest.raises(harness.PromptError) as error:
            server.run(graph)
        assert server.stats()["failure"] == (node and {"node": node, "text": error.value.message.strip()})
