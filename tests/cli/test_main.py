import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from paged_quant.cli import convert, doctor
from paged_quant.cli.main import main

ROOT = Path(__file__).resolve().parents[2]


def test_the_version_is_the_projects(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    version = re.fullmatch(r"paged-quant (\d+\.\d+\.\d+)\n", capsys.readouterr().out)[1]
    assert f'version = "{version}"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("command", ["demo", "doctor", "inspect", "convert"])
def test_every_command_explains_itself(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--device" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments", [[], ["mend"], ["demo", "--format", "int3"], ["doctor", "--device", "cuda:99"]]
)
def test_bad_arguments_get_the_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: paged-quant" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["inspect", "convert"])
def test_a_bad_file_is_one_line_with_its_name(command, tmp_path, capsys):
    (tmp_path / "page.safetensors").write_text("<!DOCTYPE html><html>Sign in</html>")
    for name in ("page.safetensors", "absent.safetensors"):
        assert main([command, str(tmp_path / name), "--device", "cpu"]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("paged-quant: ") and name in line


def test_ctrl_c_ends_without_a_traceback(monkeypatch, capsys):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(doctor, "run", interrupted)
    assert main(["doctor"]) == 130
    assert capsys.readouterr().err == "paged-quant: interrupted\n"


# Runs the command, and presses Ctrl-C at the moment that it first imports torch.
CTRL_C_AT_TORCH = """
import runpy, signal, sys

def press(event, arguments):
    if event == "import" and arguments[0] == "torch":
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(press)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.parametrize(
    ("arguments", "outcome"),
    [(["doctor"], (130, "paged-quant: interrupted\n")), (["--help"], (0, "")), (["workflow", "-h"], (0, ""))],
)
def test_ctrl_c_at_start_up_is_as_quiet_and_light_commands_need_no_torch(arguments, outcome, tmp_path):
    command = [sys.executable, "-c", CTRL_C_AT_TORCH, ROOT / "__main__.py", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == outcome


def piped(*arguments, cwd):
    """As the portable build would run it: from the folder, with nothing installed, into a Windows pipe."""
    env = None if os.name == "nt" else {**os.environ, "PYTHONIOENCODING": "cp1252:surrogateescape"}
    return subprocess.run([sys.executable, "-s", ROOT, *arguments], cwd=cwd, env=env, capture_output=True)


def test_the_folder_runs_as_the_command_and_a_chinese_name_survives_a_pipe(tmp_path):
    safetensors.torch.save_file({"blocks.0.q.weight": torch.ones(64, 256)}, tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").rename(tmp_path / "模型.safetensors")
    converted = piped("convert", "模型.safetensors", "--device", "cpu", cwd=tmp_path)
    assert converted.returncode == 0, converted.stderr
    assert b"-int8_convrot.safetensors" in converted.stdout
    assert (tmp_path / "模型-int8_convrot.safetensors").is_file()
    missing = piped("inspect", "没有.safetensors", "--device", "cpu", cwd=tmp_path)
    assert missing.returncode == 1 and len(missing.stderr.splitlines()) == 1


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGHUP")
@pytest.mark.parametrize(
    ("name", "ignored", "status", "files"),
    [("SIGTERM", False, 130, 1), ("SIGTERM", True, 0, 2), ("SIGHUP", False, 130, 1), ("SIGHUP", True, 0, 2)],
)
def test_a_signal_leaves_no_partial_file(name, ignored, status, files, tmp_path, monkeypatch):
    def hang_up(done):
        assert list(tmp_path.glob("*.partial")), "the signal comes in mid-write"
        signal.raise_signal(getattr(signal, name))

    def unhandled(*_):
        pytest.fail("the command did not handle the signal")

    source = tmp_path / "model.safetensors"
    safetensors.torch.save_file({"blocks.0.q.weight": torch.ones(64, 256)}, source)
    monkeypatch.setattr(convert, "_counter", lambda total: hang_up)
    handler = signal.SIG_IGN if ignored else unhandled
    before = signal.signal(getattr(signal, name), handler)
    try:
        assert main(["convert", str(source), "--device", "cpu"]) == status
    finally:
        assert signal.signal(getattr(signal, name), before) is handler
    assert len(list(tmp_path.iterdir())) == files
