"""The RAM that we share with the host: reading ahead, its limit on pins, and /free."""

import os
import sys
import uuid
from dataclasses import replace

import psutil
import pytest

from paged_quant.aimdo.backends import file_calls
from paged_quant.harness import Graph
from paged_quant.quant import MappedFile
from paged_quant.tests.aimdo.turns import until
from paged_quant.tests.host.support import PICTURE

pytestmark = [pytest.mark.comfy, pytest.mark.usefixtures("emptied")]

LIMIT = 1 << 30


def cold_copy(host):
    file = MappedFile(host.copy_of(host.flux_file("fp8")))
    os.fsync(file.fileno())
    file_calls.uncache(file.fileno(), 0, 0)
    if is_cached(file):
        pytest.skip("this file system keeps everything in RAM")
    return file


def is_cached(file):
    return file_calls.cached_bytes(file.address, file.size) == file.size


def is_open_in(server, file):
    return str(file.path) in {each.path for each in psutil.Process(server.pid).open_files()}


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux what it has cached")
@pytest.mark.parametrize("switch", [False, True], ids=["our loaders", "the switch"])
def test_the_next_loaders_file_is_read_while_the_model_before_it_works(host, emptied, switch):
    server, (first, second, third, unconnected) = host.server, (cold_copy(host) for _ in range(4))
    graph, latent = Graph(), None
    for file in (first, second, third):
        model = graph.model(file.path.name, paged=not switch)
        latent = graph.sample(model, replace(PICTURE, steps=10_000), latent=latent)
    # The host hurries what lies within two nodes of an output. In a real workflow, a VAE comes between.
    graph.record(graph.rerun(latent))
    graph.model(unconnected.path.name, paged=not switch)
    request = {"prompt": graph.nodes, "extra_data": {"paged_quant": {"take_over": switch}}}
    prompt_id = server.post("/prompt", request)["prompt_id"]
    try:
        until(lambda: is_cached(second))
        assert [model["name"] for model in server.stats()["models"]] == [first.path.name]
        assert not is_cached(third) and not is_cached(unconnected)
        assert is_open_in(server, second)
    finally:
        server.interrupt()
        until(lambda: server.get(f"/history/{prompt_id}"))
    until(lambda: not is_open_in(server, second))


@pytest.fixture
def set_in_host(host):
    """Sets one of the host's numbers. With --cpu its limit on pins is none, so each test begins with one."""

    def run(node, **inputs):
        graph = Graph()
        graph.add(node, nonce=uuid.uuid4().hex, **inputs)
        graph.model(host.flux_file("fp8"))  # Otherwise the host might drop the model from its cache.
        host.server.run(graph)

    def set_number(name, value):
        run("ProbeSetNumber", name=f"comfy.model_management:{name}", value=value)

    set_number("MAX_PINNED_MEMORY", LIMIT)
    yield set_number
    run("ProbeRestore")


def locked(host):
    return host.entry(host.flux_file("fp8"))["locked_bytes"]


def test_pins_are_given_up_unasked_when_the_host_leaves_fewer(host, set_in_host):
    result = host.result(host.flux_file("fp8"), watermark=0)
    total = host.entry(host.flux_file("fp8"), result)["total_bytes"]
    until(lambda: locked(host) > total * 0.9)
    set_in_host("MAX_PINNED_MEMORY", total // 2)
    until(lambda: total // 4 < locked(host) <= total // 2)


def test_free_unlocks_the_ram_of_a_model_that_is_not_on_the_hosts_list(host, set_in_host):
    graph = Graph()
    graph.stats(graph.model(host.flux_file("fp8")))
    host.server.run(graph)
    until(lambda: locked(host) > 0)
    host.server.post("/api/free", {"unload_models": True})
    until(lambda: locked(host) == 0)
