import io
import json
import sys

import pytest

from paged_quant.cli.main import main

STOCK = {
    "1": {"class_type": "UNETLoader", "inputs": {"unet_name": "Mödel.safetensors", "weight_dtype": "default"}}
}
PAGED = {"1": {**STOCK["1"], "class_type": "LoadQuantizedModel"}}
TEXT = json.dumps(STOCK, indent=2, ensure_ascii=False)


def swap(*arguments, to="paged"):
    return main(["workflow", "--to", to, *map(str, arguments)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_swapped_into_a_new_one_and_never_over_another(tmp_path, capsys, encoding):
    source, target = tmp_path / "my flow.json", tmp_path / "my flow-paged.json"
    source.write_text(TEXT, encoding=encoding, newline="\r\n")
    assert swap(source) == 0
    assert json.loads(target.read_bytes()) == PAGED
    assert json.loads(source.read_bytes()) == STOCK
    assert f"1 loader swapped, in {target}" in capsys.readouterr().out

    target.write_text("edited")
    assert swap(source) == 1
    assert f"{target} exists, and is never overwritten" in capsys.readouterr().err
    assert target.read_text() == "edited"


def test_a_folder_becomes_a_new_folder_and_one_bad_file_stops_no_other(tmp_path, capsys):
    folder = tmp_path / "flows"
    (folder / "video").mkdir(parents=True)
    (folder / "a cut.json").write_text(TEXT[:40])
    (folder / "index.json").write_text('{"favorites": []}')
    (folder / "stock.json").write_text(json.dumps(STOCK))
    stats = {"2": {"class_type": "VBARStats", "inputs": {}}}
    (folder / "video" / "b.JSON").write_text(json.dumps(PAGED | stats))
    assert swap(folder, "--output", tmp_path / "out", to="stock") == 1

    (written,) = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert written == tmp_path / "out" / "flows-stock" / "video" / "b.JSON"
    assert json.loads(written.read_bytes()) == STOCK | stats
    out, err = capsys.readouterr()
    assert "Node 2 (VBARStats) stays: it has no stock form." in out
    assert "index.json: skipped" in out and "stock.json: it has no PagedQuant node" in out
    assert "a cut.json: it is not valid JSON" in err


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", None, "cannot be read"),
        ("a.json", b" \n", "is empty"),
        ("a.json", TEXT.encode("cp1252"), "Save it as UTF-8"),
        ("a.json", TEXT[:-3].encode(), "the file ends"),
        ("a.json", b"<!DOCTYPE html>", "at line 1, '<!DOCTYPE html>'"),
        ("a.json", b'{"theme": "dark"}', "holds no workflow"),
        pytest.param("a.json", b"[" * 100_000, "nested too deeply", id="too deep to parse"),
        pytest.param("a.json", b'{"nodes":[' * 300 + b"]}" * 300, "not as ComfyUI", id="too deep to copy"),
        ("a.PNG", b"\x89PNG\r\n", "Open it in ComfyUI"),
    ],
)
def test_a_bad_file_is_one_line_with_its_cause(tmp_path, capsys, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert swap(tmp_path / name) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line and cause in line
    assert not list(tmp_path.glob("*-paged*"))


def test_a_name_that_the_output_cannot_hold_is_escaped(tmp_path, monkeypatch):
    (tmp_path / "模型.json").write_text(TEXT, encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert swap(tmp_path / "模型.json") == 0
    assert rb"\u6a21\u578b-paged.json" in sys.stdout.buffer.getvalue()
