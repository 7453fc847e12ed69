"""One real server for all host tests: on the GPU if there is one, else with --cpu.

COMFYUI_ARGS adds to its command line, as in COMFYUI_ARGS=--disable-dynamic-vram.
"""

import os
import shlex
import shutil
from pathlib import Path

import pytest

from paged_quant.harness.testbed import Testbed

pytest.register_assert_rewrite("paged_quant.tests.host.support")

from paged_quant.tests.host.support import Host  # noqa: E402


@pytest.fixture(scope="session")
def testbed(comfy_path, tmp_path_factory):
    root = tmp_path_factory.mktemp("host")
    yield Testbed(comfy_path, root)
    shutil.rmtree(root / "models")  # gigabytes, which pytest would keep for three more runs


@pytest.fixture(scope="session")
def shared_host(testbed):
    args = shlex.split(os.environ.get("COMFYUI_ARGS", ""))
    # Its log has the encoding of a pipe on Windows.
    server = testbed.server("shared", args=args, env={**testbed.small_pages, "PYTHONIOENCODING": "cp1252"})
    if not testbed.on_gpu:
        shutil.copy(Path(__file__).parents[1] / "cpu_savings.py", server.base / "custom_nodes")
    server.start()
    try:
        host = Host(testbed, server)
        host.flux_file()  # while the server starts
        server.wait_ready()
        server.check_pack()
        yield host
    finally:
        server.stop()


@pytest.fixture
def host(shared_host):
    """The server must outlive every test. After one that killed it, the others get a new one."""
    server = shared_host.server
    if not server.running:
        server.start()
        server.wait_ready()
    seen = len(server.log())
    yield shared_host
    print(server.log()[seen:][-6000:])  # shown for a test that failed
    assert server.running, "the server died"


@pytest.fixture
def emptied(host):
    """For tests that read counters, or load something big: no model is loaded before or after them."""
    host.server.free()
    yield
    if host.server.running:
        host.server.free()
