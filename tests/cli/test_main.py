import re
from pathlib import Path

import pytest

from paged_quant.cli import doctor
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
