"""The pack as users get it: a wheel, a git URL, a folder in custom_nodes, the registry's archive."""

import importlib.metadata
import importlib.util
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from paged_quant.tests.web.examples import NAMES

ROOT = Path(__file__).resolve().parents[2]
SHIPPED = ("aimdo", "cli", "nodes", "quant", "runtime", "web", "workflows")
NODES = {
    "InspectCheckpoint",
    "LoadQuantizedCLIP",
    "LoadQuantizedCheckpoint",
    "LoadQuantizedLTXEncoder",
    "LoadQuantizedModel",
    "LoadQuantizedVAE",
    "ReplaySteps",
    "SaveQuantizedModel",
    "SetCLIPWatermark",
    "SetVRAMWatermark",
    "VBARStats",
}
# Dependencies and the build backend come from the environment that runs the tests.
OFFLINE = ("--no-index", "--no-build-isolation")

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


def run(*command, cwd, **env):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, cwd=cwd, env={**os.environ, **env}, **output)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as a repository of its own, under a name that Python could not import."""
    folder = tmp_path_factory.mktemp("clone") / "ComfyUI-Paged Quant.v1"
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()
    for name in names:
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Copy", cwd=folder)
    return folder


@pytest.fixture
def scripts(tmp_path):
    """The scripts folder of a new environment that sees this one's packages and installs into itself."""
    folder = tmp_path / "env"
    venv.create(folder, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("nt" if os.name == "nt" else "posix_prefix", {"base": str(folder)})
    Path(paths["purelib"], "outer.pth").write_text("\n".join(site.getsitepackages()))
    return Path(paths["scripts"])


def pip(scripts, *arguments):
    return run(scripts / "python", "-m", "pip", *arguments, cwd=scripts)


def shipped_files(clone):
    return {"__init__.py", "__main__.py", *run("git", "ls-files", *SHIPPED, cwd=clone).splitlines()}


def assert_demo_runs(scripts, tmp_path):
    where = run(scripts / "python", "-c", "import paged_quant; print(paged_quant.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(scripts.parent)
    # With no model to download, the demo checks a generated one against its resident run.
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    assert "resident" in run(scripts / "paged-quant", "demo", cwd=tmp_path, **offline)


@pytest.mark.slow
def test_wheel_holds_every_source_file_and_runs_the_demo(clone, scripts, tmp_path):
    source = shutil.copytree(clone, tmp_path / "source" / clone.name)
    pip(scripts, "wheel", *OFFLINE, "--no-deps", "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("paged_quant-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {f"paged_quant/{name}" for name in shipped_files(clone)}
    pip(scripts, "install", *OFFLINE, "--ignore-installed", "--no-deps", wheel)
    assert_demo_runs(scripts, tmp_path)


@pytest.mark.slow
def test_git_url_installs_and_runs_the_demo(clone, scripts, tmp_path):
    pip(scripts, "install", *OFFLINE, f"git+{clone.as_uri()}")
    assert_demo_runs(scripts, tmp_path)


def listed_requirements():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    return [Requirement(line) for line in lines if line and not line.startswith("#")]


def test_requirements_match_the_wheels_and_cannot_reach_torch_or_kitchen():
    tomllib = pytest.importorskip("tomllib")
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [Requirement(line) for line in declared] == [Requirement("torch"), *listed_requirements()]
    assert not any(requirement.specifier for requirement in listed_requirements())

    reached, waiting = set(), listed_requirements()
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        if name not in reached and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            reached.add(name)
            waiting += map(Requirement, importlib.metadata.requires(name) or [])
    assert "tqdm" in reached, "the walk follows gguf's own requirements"
    assert not reached & {"torch", "comfy-kitchen"}


@pytest.mark.comfy
def test_installed_as_the_manager_does_it_the_nodes_load_and_sample(clone, scripts, comfy_path, tmp_path):
    """The manager clones the repository, and hands pip the lines of requirements.txt as arguments."""
    from paged_quant.harness import Graph, ModelFolder, Sampling, Server, newest_entry

    run("git", "clone", "--recursive", clone.as_uri(), clone.name, cwd=tmp_path)
    pack = tmp_path / clone.name
    lines = [line.split("#")[0].strip() for line in (pack / "requirements.txt").read_text().splitlines()]
    before = pip(scripts, "freeze")
    pip(scripts, "install", "--no-index", *filter(None, lines))
    assert "torch==" in before
    assert pip(scripts, "freeze") == before

    models = ModelFolder(comfy_path, tmp_path / "models")
    name = models.model("flux_tiny", "fp8")
    options = {"cpu": True, "pack": pack, "env": {"PAGED_QUANT_TAKE_OVER": "1"}}
    with Server(comfy_path, tmp_path / "server", models.root, **options) as server:
        ours = {
            name for name, node in server.get("/object_info").items() if node["category"] == "paged_quant"
        }
        assert ours == NODES, server.log()
        assert sum(path.endswith("/panel/panel.js") for path in server.get("/extensions")) == 1
        assert sorted(server.get("/workflow_templates")[clone.name]) == sorted(NAMES.values())
        assert server.get("/paged_quant/switch")["take_over"]
        assert server.stats()["models"] == []

        graph = Graph()
        graph.record(graph.sample(graph.model(name, paged=False), Sampling(steps=1)))
        assert server.run(graph).tensor.isfinite().all()
        entry = newest_entry(server.stats(), name)
        assert entry["owner"] == "paged_quant" and entry["bytes_loaded"] > 0


@pytest.mark.skipif(importlib.util.find_spec("comfy_cli") is None, reason="needs comfy-cli")
def test_comfy_cli_validates_and_packs_it(clone, tmp_path):
    def comfy_node(action):
        private = dict.fromkeys(("HOME", "USERPROFILE", "XDG_CONFIG_HOME"), str(tmp_path))
        command = (sys.executable, "-m", "comfy_cli", "--skip-prompt", "node", action)
        return run(*command, cwd=source, DO_NOT_TRACK="1", **private)

    source = shutil.copytree(clone, tmp_path / clone.name)
    validation = comfy_node("validate")
    assert "All validation checks passed" in validation
    assert "warning" not in validation.lower()

    comfy_node("pack")
    with zipfile.ZipFile(source / "node.zip") as archive:
        packed = set(archive.namelist())
    assert packed >= {*shipped_files(clone), "LICENSE", "pyproject.toml", "requirements.txt"}
    assert {name.split("/")[0] for name in packed}.isdisjoint(
        {"tests", "benchmarks", "harness", "package.json"}
    )
