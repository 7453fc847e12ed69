"""`paged-quant compare`: have a running ComfyUI run a workflow as stock and on the pack."""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

from ..workflows import WorkflowError
from .workflow import read_workflow

Json = dict[str, Any]

_ROUTE = "/paged_quant/compare"
_POLL_SECONDS = 0.5
_TIMEOUT_SECONDS = 120
_SUFFIXES = {"picture": "png", "clip": "png", "sound": "wav", "text": "txt"}


class _Problem(Exception):
    """The message says what is wrong, then the fix."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workflow", type=Path, metavar="WORKFLOW", help="a workflow in API form")
    parser.add_argument(
        "--server", default="http://127.0.0.1:8188", metavar="URL", help="a running ComfyUI (%(default)s)"
    )
    parser.add_argument(
        "--try",
        dest="tries",
        action="append",
        default=[],
        metavar="VALUE",
        help="also run with a value of matmul or attention, such as fast, sparse or exact; may be repeated",
    )
    parser.add_argument("--allow-paid", action="store_true", help="run even if nodes may cost money")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="a new folder for each side's results")
    parser.add_argument("--json", action="store_true", help="print every measurement, in place of the report")


def run(args: argparse.Namespace) -> int:
    try:
        state = _compare(args)
    except WorkflowError as error:
        print(f"paged-quant: {args.workflow}: {error}", file=sys.stderr)
        return 1
    except _Problem as error:
        print(f"paged-quant: {error}", file=sys.stderr)
        return 1
    print(json.dumps(state, indent=2) if args.json else state["report"])
    failures = [
        f"{side['label']} failed. {side['error']['message']}" for side in state["sides"] if side["error"]
    ]
    for line in (*state["notes"], *failures):
        print(line, file=sys.stderr)
    return int(any(side["error"] for side in state["sides"][1:]))


def _compare(args: argparse.Namespace) -> Json:
    workflow = read_workflow(args.workflow)
    # A file may hold a whole request to /prompt.
    is_request = isinstance(workflow, dict) and isinstance(workflow.get("prompt"), dict)
    request = {
        "allow_paid": args.allow_paid,
        "extra_data": workflow.get("extra_data", {}) if is_request else {},
    }
    server = _Server(args.server)
    offers = server.json(f"{_ROUTE}/values")
    for value in args.tries:
        if value not in offers:
            raise _Problem(f"--try {value} is no setting of this server. Choose from: {', '.join(offers)}.")
    if args.output and args.output.exists():
        raise _Problem(f"{args.output} exists, and is never overwritten. Name another folder with --output.")

    prompt = workflow["prompt"] if is_request else workflow
    state = server.follow(_ROUTE, request | {"name": args.workflow.stem, "prompt": prompt})
    for value in args.tries:
        if any(set(offer["settings"].values()) == {value} for offer in state["offers"]):
            state = server.follow(f"{_ROUTE}/{state['id']}/try", request | {"settings": offers[value]})
        else:
            print(f"--try {value} was left out: this comparison does not offer it.", file=sys.stderr)
    if args.output:
        _save_results(server, state, args.output)
    return state


def _save_results(server: _Server, state: Json, folder: Path) -> None:
    """Of a clip or a batch, each side's file is the frame that differs most."""
    folder.mkdir(parents=True)
    frames = {
        result["stock_index"]: result["distance"]["worst_frame"]
        for result in state["sides"][1]["results"]
        if result["distance"]
    }
    for number, side in enumerate(state["sides"]):
        name = side["label"].lower().replace(",", "").replace(" ", "-")
        for index, result in enumerate(side["results"]):
            if suffix := _SUFFIXES.get(result["kind"]):
                content = server.ask(f"{_ROUTE}/{state['id']}/{number}/{index}/{frames.get(index, 0)}")
                (folder / f"{index + 1}-{name}.{suffix}").write_bytes(content)


class _Server:
    def __init__(self, url: str) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/")
        # A proxy that the environment names is for the internet, and would not find this machine.
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, route: str, body: Json | None = None) -> bytes:
        content = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(self._url + route, content, {"Content-Type": "application/json"})
            with self._opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            if error.headers.get_content_type() != "application/json":
                raise self._is_not_ours(f"it answers {error.code}") from None
            fix = " Add --allow-paid to run them." if error.code == http.HTTPStatus.PAYMENT_REQUIRED else ""
            raise _Problem(f"{json.load(error).get('error')}{fix}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            why = getattr(error, "reason", error)
            raise _Problem(
                f"{self._url} does not answer ({why}). Start ComfyUI, or name it with --server."
            ) from None

    def json(self, route: str, body: Json | None = None) -> Any:
        try:
            return json.loads(self.ask(route, body))
        except ValueError:
            raise self._is_not_ours("its answer is no JSON") from None

    def follow(self, route: str, body: Json) -> Json:
        """Starts the runs, and returns the state after them. Ctrl-C cancels them on the server too."""
        state, said = self.json(route, body), None
        own_id = state["id"]
        try:
            while state and state["id"] == own_id and state["status"] == "running":
                line = "{side}: {activity}".format(**state["progress"])
                if line != said:
                    print(said := line, file=sys.stderr, flush=True)
                time.sleep(_POLL_SECONDS)
                state = self.json(_ROUTE)
        except KeyboardInterrupt:
            with contextlib.suppress(_Problem):
                self.ask(f"{_ROUTE}/{own_id}/cancel", {})
            raise
        if not state or state["id"] != own_id or state["status"] == "cancelled":
            raise _Problem("the comparison was cancelled on the server.")
        if state["status"] == "failed":
            raise _Problem(f"the comparison failed ({state['problem']}). ComfyUI's log has the details.")
        return dict(state)

    def _is_not_ours(self, why: str) -> _Problem:
        return _Problem(
            f"{self._url} cannot compare ({why}). Install or update PagedQuant there, or check --server."
        )
