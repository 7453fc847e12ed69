import functools
import io
import re
import socket
import sys

import pytest
import torch

from paged_quant import aimdo, runtime
from paged_quant.cli import demo, demo_models, demo_vae
from paged_quant.cli.main import main


@pytest.fixture(autouse=True)
def small_generated_model(monkeypatch):
    monkeypatch.setattr(demo_models, "generated", functools.partial(demo_models.generated, depth=2))


def test_the_demo_streams_and_compares(device, capsys):
    assert main(["demo", "--generated", "--device", str(device)]) == 0
    streamed, resident = capsys.readouterr().out.split("\nStreamed")[1].split("\nResident")
    assert re.search(r"\n +#+\.+\n", streamed) and "MiB streamed" in streamed
    assert re.search(r"\n +#+\n", resident) and "0 B streamed" in resident and "same bits" in resident


def test_the_demo_writes_a_picture_streamed_and_resident(device, monkeypatch, tmp_path, capsys):
    image = pytest.importorskip("PIL.Image")
    monkeypatch.setattr(demo, "_PICTURE_SIZE", 32)
    assert main(["demo", "--generated", "--device", str(device), "--pictures", str(tmp_path / "new")]) == 0
    streamed, resident = capsys.readouterr().out.split("\nStreamed")[2].split("\nResident")
    assert "MiB streamed" in streamed and "0 B streamed" in resident and "3,072 output values" in resident
    pictures = {path.stem: image.open(io.BytesIO(path.read_bytes())) for path in (tmp_path / "new").iterdir()}
    assert pictures["streamed"].tobytes() == pictures["resident"].tobytes() != pictures["original"].tobytes()


def test_paged_convolutions_give_torchs_result(device):
    module, picture = demo_models.generated_vae().to(device), demo_vae.sunset(32).to(device)
    with torch.no_grad():
        expected = module(picture)
        model = runtime.page_module(module, device, convolutions=True, watermark_bytes=0)
        torch.testing.assert_close(module(picture), expected, atol=1e-3, rtol=0)
    assert "decoder.conv_out" in [layer["name"] for layer in model.layers()]


def test_the_demo_fails_if_a_streamed_byte_is_wrong(monkeypatch, capsys):
    backend = aimdo.get_backend("cpu")
    copy, spoiled = backend.copy_to_device, []

    def spoil_the_first_copy(target, source, size, stream):
        copy(target, source, size, stream)
        if not spoiled and not any(target in range(*span) for span in pages):
            spoiled.append(backend.fill(target, 1, 16, stream))

    def remember(address, size):
        pages.append((address, address + size))
        map_page(address, size)

    pages, map_page = [], backend.map
    monkeypatch.setitem(vars(backend), "map", remember)
    monkeypatch.setitem(vars(backend), "copy_to_device", spoil_the_first_copy)
    assert main(["demo", "--generated", "--device", "cpu"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_with_no_network_it_says_so_after_one_try(monkeypatch, tmp_path, capsys):
    pytest.importorskip("transformers")
    hub = pytest.importorskip("huggingface_hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "hf_hub_download", lambda *_: pytest.fail("a download retries for minutes"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as deaf:  # ours, and not listening
        deaf.bind(("127.0.0.1", 0))
        endpoint = "http://{}:{}".format(*deaf.getsockname())
        monkeypatch.setattr(hub, "hf_hub_url", functools.partial(hub.hf_hub_url, endpoint=endpoint))
        assert main(["demo", "--device", "cpu"]) == 0
    assert re.search(r"no network.*Using a generated model.*same bits", capsys.readouterr().out, re.S)


def test_without_transformers_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(demo_models.Unavailable, match="`demo` extra"):
        demo_models.pretrained("")
