"""A client for ComfyUI's HTTP API."""

from __future__ import annotations

import asyncio
import json
import re
import threading
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from .graph import Graph, Link

Json = dict[str, Any]
Cue = tuple[Link, Callable[[], object]]  # what to do, once, when a node first reports progress

PANEL_PERIOD = 0.5  # seconds between the panel's requests

# The server is on this machine: a proxy named in the environment must not see the requests.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ServerGoneError(RuntimeError):
    """The server crashed, hangs or never started."""


class PromptError(RuntimeError):
    """The server refused a prompt, or a node failed or was interrupted. `message` is what a user reads."""

    def __init__(self, message: str, *, node: str = "", traceback: str = "", interrupted: bool = False):
        super().__init__(f"{node}: {message}\n{traceback}" if node else message)
        self.message = message
        self.node = node
        self.interrupted = interrupted


@dataclass(frozen=True)
class Result:
    """A finished prompt. `outputs` holds the `ui` of each output node, by node id."""

    outputs: dict[str, Json]
    queued_at: float
    seconds: float
    tensors: list[torch.Tensor]  # what the graph recorded, in the order of its `record` calls

    def ui(self, key: str) -> list[Any]:
        """All values that nodes returned under this key."""
        return [value for output in self.outputs.values() for value in output.get(key, [])]

    @property
    def tensor(self) -> torch.Tensor:
        (only,) = self.tensors
        return only

    @property
    def timing(self) -> Json:
        """The sampler's report: `first_step_at`, `step_seconds`, `memory`, and any profile or trace."""
        (only,) = self.ui("timing")
        return dict(only)


class Client:
    def __init__(self, url: str, output_folder: Path) -> None:
        self.url = url
        self.output_folder = output_folder
        self._queued: dict[str, tuple[str, float]] = {}  # each prompt's client id and time

    def get(self, route: str) -> Any:
        return self._request(route, None)

    def post(self, route: str, body: Json) -> Any:
        return self._request(route, json.dumps(body).encode())

    def _request(self, route: str, body: bytes | None) -> Any:
        request = urllib.request.Request(self.url + route, body, {"Content-Type": "application/json"})
        try:
            with _opener.open(request, timeout=60) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError:
            raise
        except OSError as error:
            raise ServerGoneError(f"No answer to {route}: {error}") from error

    def queue(self, graph: Graph | Json) -> str:
        """Queues a graph, or a workflow in API form, and returns the prompt's id."""
        prompt = graph.nodes if isinstance(graph, Graph) else graph
        # One id for each prompt: the server forgets an id when any socket that used it closes.
        client_id, now = uuid.uuid4().hex, time.time()
        try:
            answer = self.post("/prompt", {"prompt": prompt, "client_id": client_id})
        except urllib.error.HTTPError as error:
            raise PromptError(error.read().decode()) from None
        if answer["node_errors"]:  # the server runs the outputs that are valid and drops the others
            raise PromptError(json.dumps(answer["node_errors"]))
        self._queued[answer["prompt_id"]] = client_id, now
        return str(answer["prompt_id"])

    def wait(self, prompt_id: str, timeout: float = 300, *, during: Cue | None = None) -> Result:
        import aiohttp  # ComfyUI brings it, and tests are also collected where there is none

        client_id, queued_at = self._queued.pop(prompt_id)

        async def listen() -> Json:
            async with (
                aiohttp.ClientSession() as session,
                session.ws_connect(f"{self.url}/ws?clientId={client_id}") as socket,
            ):
                events = (message.json() async for message in socket if isinstance(message.data, str))
                return await self._history(prompt_id, events, during)

        # On a thread of its own, since the caller may already be inside an event loop.
        with ThreadPoolExecutor(1) as pool:
            try:
                entry = pool.submit(asyncio.run, asyncio.wait_for(listen(), timeout)).result()
            except (asyncio.TimeoutError, aiohttp.ClientError) as error:
                raise ServerGoneError(f"The prompt did not end within {timeout} s: {error!r}") from error
        seconds = time.time() - queued_at
        _raise_if_failed(entry["status"])
        outputs = dict(sorted(entry["outputs"].items(), key=lambda item: (len(item[0]), item[0])))
        files = [name for output in outputs.values() for name in output.get("recorded", [])]
        return Result(outputs, queued_at, seconds, [self._take(name) for name in files])

    async def _history(self, prompt_id: str, events: AsyncIterator[Json], cue: Cue | None) -> Json:
        # Listens as the frontend does. Polling would take the server's interpreter lock during timed steps.
        async for event in events:
            if cue and event["type"] == "progress" and event["data"]["node"] == cue[0].node:
                cue[1]()
                cue = None
            elif event["type"] == "status":
                history = self.get(f"/history/{prompt_id}")
                if prompt_id in history:
                    return dict(history[prompt_id])
        raise ServerGoneError("The server closed its connection during a prompt.")

    def _take(self, name: str) -> torch.Tensor:
        path = self.output_folder / name
        tensor = safetensors.torch.load(path.read_bytes())["value"]
        path.unlink()
        return tensor

    def run(self, graph: Graph | Json, timeout: float = 300, *, during: Cue | None = None) -> Result:
        return self.wait(self.queue(graph), timeout, during=during)

    def interrupt(self) -> None:
        self.post("/interrupt", {})

    def free(self, *, forget: bool = True, timeout: float = 300) -> None:
        """Unloads all models and, with `forget`, drops the cached nodes too. Returns when that is done."""
        self.post("/free", {"unload_models": True, "free_memory": forget})
        # The worker reads the request after a prompt, so the second of two prompts runs after the work.
        for _ in range(2):
            graph = Graph()
            graph.add("ProbeIdle", nonce=uuid.uuid4().hex)
            self.run(graph, timeout)

    def stats(self) -> Json:
        return dict(self.get("/paged_quant/stats"))

    @contextmanager
    def polled(self, clients: int = 1, period: float = PANEL_PERIOD) -> Iterator[list[int]]:
        """Asks for statistics in the background, as open panels do. Yields each client's count of answers."""
        closed = threading.Event()
        answers = [0] * clients

        def poll(client: int) -> None:
            while not closed.wait(period):
                self.stats()
                answers[client] += 1

        with ThreadPoolExecutor(clients) as pool:
            polls = [pool.submit(poll, client) for client in range(clients)]
            try:
                yield answers
            finally:
                closed.set()
        for finished in polls:
            finished.result()


def newest_entry(snapshot: Json, name: str) -> Json:
    """A file's entry in a statistics snapshot. The host's cache may keep older loads of it alive."""
    entries = [entry for entry in snapshot["models"] if name in entry["name"]]
    if not entries:
        raise LookupError(f"The statistics list no {name}, only {[e['name'] for e in snapshot['models']]}.")
    return dict(max(entries, key=lambda entry: entry["id"]))


def _raise_if_failed(status: Json) -> None:
    for kind, detail in status["messages"]:
        if kind == "execution_interrupted":
            raise PromptError("Interrupted.", node=detail["node_type"], interrupted=True)
        if kind == "execution_error":
            traceback = re.sub(r"(?m)^ *[~^]+\n", "", "".join(detail["traceback"][-12:]))
            raise PromptError(detail["exception_message"], node=detail["node_type"], traceback=traceback)
