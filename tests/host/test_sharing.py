"""Caps, floors and priorities across prompts, and the host's own ways to take memory back."""

import math
import uuid
from dataclasses import replace

import psutil
import pytest
import torch

from paged_quant.harness import Graph
from paged_quant.tests.host.support import GIB, PICTURE, Host, assert_same_bits

pytestmark = pytest.mark.comfy


def test_limits_hold_across_prompts_and_other_models(host):
    name, other = host.copy_of(host.flux_file("fp8")).name, host.flux_file("nvfp4")
    cap = host.half_of(name)

    def limited(graph):
        return graph.watermark(graph.model(name), cap, keep_gb=cap / 2, priority="high")

    first = host.entry(name, host.run(limited))
    graph = Graph()
    graph.stats(limited(graph))  # not sampled, but the host forgets a model that a prompt does not name
    for paged in (True, False):
        graph.record(graph.sample(graph.model(other, paged=paged), PICTURE))
    host.server.run(graph)
    between = host.entry(name)
    again = host.entry(name, host.run(limited))  # the watermark node is cached and does not run

    for entry in (first, between, again):
        assert entry["cap_pages"] == int(cap * GIB) // entry["page_bytes"]
        assert entry["floor_pages"] == math.ceil(int(cap / 2 * GIB) / entry["page_bytes"])
        assert entry["priority"] == "high"
        assert cap / 2 * GIB <= entry["resident_bytes"] <= cap * GIB
    assert again["bytes_loaded"] == first["bytes_loaded"], "there was room for all three"


def test_limits_travel_with_the_clone(host):
    name = host.copy_of(host.flux_file("fp8")).name

    def capped_then_patched(graph):
        return graph.lora(graph.watermark(graph.model(name), 0, priority="low"), host.adapter())

    capped = host.entry(name, host.run(capped_then_patched))
    assert (capped["resident_bytes"], capped["priority"]) == (0, "low")
    original = host.entry(name, host.result(name))
    assert (original["id"], original["cap_pages"], original["priority"]) == (capped["id"], None, "normal")
    assert original["resident_bytes"] >= original["total_bytes"]


def test_unloading_frees_even_a_floor_and_the_model_comes_back(host):
    name = host.copy_of(host.flux_file("fp8")).name

    def floored(graph):
        return graph.watermark(graph.lora(graph.model(name), host.adapter()), keep_gb=1)

    before = host.run(floored)
    host.server.free(forget=False)
    for entry in host.server.stats()["models"]:
        if entry["owner"] == "paged_quant":
            assert (entry["resident_bytes"], entry["staging_bytes"], entry["adapter_bytes"]) == (0, 0, 0)
            assert entry["locked_bytes"] == 0
    after = host.run(floored)
    assert_same_bits(after.tensor, before.tensor)
    assert host.entry(name, after)["resident_bytes"] == host.entry(name, before)["resident_bytes"] > 0


def test_freeing_memory_forgets_the_model_and_closes_its_file(host):
    path = host.copy_of(host.flux_file("fp8"))
    host.latent(path.name, loras=[host.adapter()], watermark=host.half_of(path.name))
    process = psutil.Process(host.server.pid)

    def files_in_use():
        return {each.path for each in (*process.open_files(), *process.memory_maps())}

    assert str(path) in files_in_use()
    host.server.free()
    assert host.server.stats()["models"] == []
    assert str(path) not in files_in_use()


def test_a_released_model_fills_again(host):
    name = host.copy_of(host.flux_file("fp8")).name
    before = host.result(name)
    host.server.post(f"/paged_quant/release/{host.entry(name)['id']}", {})
    assert host.entry(name, before)["locked_bytes"] > 0 or not host.on_gpu
    assert (host.entry(name)["resident_bytes"], host.entry(name)["locked_bytes"]) == (0, 0)
    after = host.result(name)
    assert_same_bits(after.tensor, before.tensor)
    assert host.entry(name, after)["bytes_loaded"] == 2 * host.entry(name, before)["bytes_loaded"]


def test_a_watermark_on_a_stock_model_caps_it_or_says_why_not(host):
    name = host.copy_of(host.flux_file()).name
    cap, seen = host.half_of(name), len(host.server.log())
    result = host.result(name, paged=False, watermark=cap)
    assert_same_bits(result.tensor, host.stock_latent(host.flux_file()))
    if "DynamicVRAM support detected and enabled" in host.server.log():
        entry = host.entry(name, result)
        assert entry["owner"] == "comfy"
        assert 0 < entry["resident_bytes"] <= cap * GIB
    else:
        assert f"{name} is passed on unchanged" in host.server.log()[seen:]


def test_reserve_vram_is_obeyed(host, testbed):
    name = host.flux_file("fp8")
    everything = torch.cuda.mem_get_info()[1] if host.on_gpu else psutil.virtual_memory().total
    args = ["--reserve-vram", str(everything / GIB)]
    with testbed.server("reserved", args=args, env=testbed.small_pages) as server:
        reserved = Host(testbed, server)
        result = reserved.result(name)
    assert reserved.entry(name, result)["resident_bytes"] == 0
    assert_same_bits(result.tensor, host.latent(name))


@pytest.mark.gpu
def test_pinned_copies_take_the_hosts_idle_pins_and_stay_within_its_limit(host, testbed):
    name = host.flux_file("fp8")
    limit_mib = int(host.half_of(name) * 1024)

    def pinned(limit_mib=limit_mib):
        graph = Graph()
        graph.add("ProbePinning", limit_mib=limit_mib, in_place=False, nonce=uuid.uuid4().hex)
        graph.model(name, paged=False)  # or the host would forget the model, and its pins
        return server.run(graph).ui("pinned_bytes")[0]

    with testbed.server("pins", env=testbed.small_pages) as server:
        short = Host(testbed, server)
        # A host that meets its limit drops all its pins and begins again, so it gets room for its model.
        pinned(4 * limit_mib)
        graph = Graph()
        stock = graph.sample(graph.model(name, paged=False), PICTURE)
        graph.record(stock)
        server.run(graph)
        if pinned() < limit_mib << 19:
            pytest.skip("this host did not pin its model")
        graph.record(
            graph.sample(graph.watermark(graph.model(name), 0), replace(PICTURE, steps=20), latent=stock)
        )
        server.run(graph)
        ours = [entry for entry in server.stats()["models"] if entry["owner"] == "paged_quant"]
        assert limit_mib << 19 < ours[0]["locked_bytes"] <= limit_mib << 20
        assert pinned() <= limit_mib << 20
        assert_same_bits(short.latent(name, watermark=0), host.latent(name))


def test_stats_come_fresh_from_a_prompt_that_is_otherwise_cached(host):
    name = host.copy_of(host.flux_file("fp8")).name
    graph = Graph()
    graph.stats(graph.sample(graph.model(name), PICTURE))
    assert host.entry(name, host.server.run(graph))["resident_bytes"] > 0
    host.server.post(f"/paged_quant/release/{host.entry(name)['id']}", {})
    assert host.entry(name, host.server.run(graph))["resident_bytes"] == 0
