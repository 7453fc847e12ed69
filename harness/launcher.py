"""Starts and stops a real ComfyUI server in a folder of its own."""

from __future__ import annotations

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from .client import Client, ServerGoneError

PACK = Path(__file__).resolve().parents[1]
PROBE_NODES = Path(__file__).resolve().parent / "probe_nodes"
_NOT_COPIED = shutil.ignore_patterns(".*", "node_modules", "__pycache__")


def find_comfy() -> Path | None:
    """The ComfyUI named by COMFYUI_PATH, else the one that the pack is installed in, else ~/comfy/ComfyUI."""
    named = os.environ.get("COMFYUI_PATH")
    places = [Path(named)] if named else [PACK.parent.parent, Path.home() / "comfy" / "ComfyUI"]
    return next((place for place in places if (place / "comfy" / "sd.py").is_file()), None)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Server(Client):
    """A server on the loopback interface, with the host's defaults apart from `cpu` and `args`.

    It keeps everything under `base`, and reads its models from `models`, which servers may share.
    `pack` is installed under its folder's name; None leaves the host stock.
    As a context manager it starts, waits until it answers, and stops.
    """

    def __init__(
        self,
        comfy: Path,
        base: Path,
        models: Path,
        *,
        cpu: bool,
        args: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        pack: Path | None = PACK,
    ) -> None:
        self._port = _free_port()
        super().__init__(f"http://127.0.0.1:{self._port}", base / "output")
        self.base = base
        self.log_path = base / "server.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._env = {**os.environ, **(env or {})}
        self._command = [sys.executable, str(comfy / "main.py"), *self._host_args(cpu), *args]

        (base / "custom_nodes").mkdir(parents=True)
        (base / "frontend").mkdir()
        packs = [PROBE_NODES] if pack is None else [PROBE_NODES, pack]
        if os.name == "nt":  # A link takes an administrator's rights there.
            self._command += ["--models-directory", str(models)]
            for folder in packs:
                shutil.copytree(folder, base / "custom_nodes" / folder.name, ignore=_NOT_COPIED)
        else:
            (base / "models").symlink_to(models, target_is_directory=True)
            for folder in packs:
                (base / "custom_nodes" / folder.name).symlink_to(folder, target_is_directory=True)

    def _host_args(self, cpu: bool) -> list[str]:
        args = ["--listen", "127.0.0.1", "--port", str(self._port), "--disable-api-nodes"]
        args += ["--base-directory", str(self.base), "--database-url", "sqlite:///:memory:"]
        if importlib.util.find_spec("comfyui_frontend_package") is None:
            args += ["--front-end-root", str(self.base / "frontend")]
        return [*args, "--cpu"] if cpu else args

    @property
    def pid(self) -> int:
        if self._process is None:
            raise ServerGoneError("The server has not been started.")
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def start(self) -> None:
        """Returns at once, so that servers can start side by side; `wait_ready` completes it."""
        with self.log_path.open("ab") as log:
            self._process = subprocess.Popen(
                self._command, cwd=self.base, env=self._env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def wait_ready(self, timeout: float = 900) -> None:
        deadline = time.monotonic() + timeout
        while self.running and time.monotonic() < deadline:
            try:
                arguments = self.get("/system_stats")["system"]["argv"]
            except ServerGoneError:
                time.sleep(0.1)
                continue
            # The port was free when it was chosen, but another ComfyUI may have started on it since.
            if str(self.base) in arguments:
                return
            self.stop()
            raise ServerGoneError(f"Another ComfyUI took port {self._port} while this one started.")
        self.stop()
        raise ServerGoneError(f"ComfyUI did not start. Its log ends:\n{self.log()[-4000:]}")

    def check_pack(self) -> None:
        """ComfyUI starts all the same when a pack does not load."""
        if not self.get("/object_info/LoadQuantizedModel"):
            raise RuntimeError(f"ComfyUI did not load the pack. Its log ends:\n{self.log()[-4000:]}")

    def stop(self) -> None:
        # It holds nothing worth saving, and a server stuck in a driver call ignores gentler signals.
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def __enter__(self) -> Server:
        self.start()
        self.wait_ready()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
