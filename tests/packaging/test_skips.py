"""A run says what it did not test, and fails if it should have tested it."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from paged_quant.tests import skips

ROOT = Path(__file__).resolve().parents[2]
RUN = "import sys; del sys.path[0]; import pytest; sys.exit(pytest.main())"
BIND = f"""
import runpy
names = runpy.run_path({str(ROOT / "tests" / "conftest.py")!r})
globals().update(item for item in names.items() if item[0].startswith("pytest_"))
"""


def folder_of_version(folder, version):
    """Only its version is read, and nothing is run in it."""
    (folder / "comfy").mkdir(parents=True)
    (folder / "comfy" / "sd.py").touch()
    (folder / "comfyui_version.py").write_text(f'__version__ = "{version}"')
    return folder


@pytest.mark.parametrize(("version", "count"), [("0.19.3", 0), ("0.33.0", 1), ("1.2.0", 1)])
def test_only_an_old_host_may_lack_what_a_test_needs(tmp_path, version, count):
    reasons = ["this ComfyUI has no h3_tiny", "this file system shows no holes"]
    reports = [SimpleNamespace(longrepr=("file", 1, f"Skipped: {reason}")) for reason in reasons]
    assert skips.unexpected(reports, folder_of_version(tmp_path, version)) == reports[:count]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("has_comfy", "status", "words"),
    [(True, 1, "The run has FAILED"), (False, 0, "nodes/host was NOT tested")],
)
def test_the_last_line_of_a_run_that_skipped_a_file(tmp_path, has_comfy, status, words):
    if has_comfy:
        folder_of_version(tmp_path / "host", "0.33.0")
    (tmp_path / "conftest.py").write_text(BIND)
    (tmp_path / "test_passes.py").write_text("def test_it(): pass")
    (tmp_path / "test_skips.py").write_text("import pytest; pytest.importorskip('no_such_package')")
    environment = {**os.environ, "COMFYUI_PATH": str(tmp_path / "host")}
    command = [sys.executable, "-c", RUN, "test_passes.py", "test_skips.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "1 passed, 1 skipped" in done.stdout, done.stdout + done.stderr
    assert done.returncode == status and done.stdout.splitlines()[-1].startswith(words)
    assert ("no_such_package" in done.stdout.splitlines()[-2]) == has_comfy
