"""Queues a workflow on a running ComfyUI, waits for it, and prints the paging statistics.

    python examples/queue_workflow.py example_workflows/api/image.json

Needs only the standard library.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
import urllib.error
import urllib.request
import uuid
from pathlib import Path
from typing import Any

MIB = 1 << 20


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        sys.exit(f"{url} answered {error.code}: {error.read().decode(errors='replace')}")
    except OSError as error:
        sys.exit(f"No answer from {url} ({error}). Start ComfyUI, or give its address with --server.")


def read_workflow(path: Path) -> dict[str, Any]:
    try:
        workflow = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {path}: {error}")
    if not isinstance(workflow, dict) or "nodes" in workflow:
        sys.exit(f"{path} is not in API form. In ComfyUI, save it with Export (API).")
    return workflow


def run(server: str, workflow: dict[str, Any]) -> dict[str, Any]:
    """Returns the finished prompt's entry in the history."""
    answer = call(f"{server}/prompt", {"prompt": workflow, "client_id": uuid.uuid4().hex})
    if answer["node_errors"]:
        print(f"ComfyUI skips part of the workflow: {json.dumps(answer['node_errors'])}", file=sys.stderr)
    prompt_id = answer["prompt_id"]
    while any(item[1] == prompt_id for items in call(f"{server}/queue").values() for item in items):
        time.sleep(0.5)
    entry = call(f"{server}/history/{prompt_id}").get(prompt_id)
    if entry is None:
        sys.exit("The prompt was taken off the queue before it ran.")
    for kind, detail in entry["status"]["messages"]:
        if kind in ("execution_error", "execution_interrupted"):
            sys.exit(f"{detail['node_type']}: {detail.get('exception_message', 'interrupted')}")
    return dict(entry)


def print_summary(snapshot: dict[str, Any]) -> None:
    for device in snapshot["devices"]:
        free, total = device["free_bytes"] // MIB, device["total_bytes"] // MIB
        print(f"{device['device']}: {free} of {total} MiB free")
    for model in snapshot["models"]:
        pages = "".join("#" if flags & 1 else "." for flags in model["pages"])
        print(f"\n{model['name']}: {pages.count('#')} of {len(pages)} pages resident")
        for start in range(0, len(pages), 64):
            print(f"  {pages[start : start + 64]}")
        if model["bytes_streamed"] is not None:
            print(f"  streamed {model['bytes_streamed'] // MIB} MiB, stalled {model['stall_seconds']:.2f} s")
    print(f"\n{snapshot['advice']['text']}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Queue a workflow and print the paging statistics.")
    parser.add_argument("workflow", type=Path, help="a workflow in API form")
    parser.add_argument("--server", default="http://127.0.0.1:8188", help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print the whole snapshot as JSON")
    args = parser.parse_args()

    server = args.server.rstrip("/")
    outputs = run(server, read_workflow(args.workflow))["outputs"].values()
    # A VBARStats node saw the pages at its own place in the workflow; the route sees them now.
    taken = [snapshot for output in outputs for snapshot in output.get("vbar_stats", [])]
    snapshot = taken[-1] if taken else call(f"{server}/paged_quant/stats")
    if args.json:
        print(json.dumps(snapshot))
    else:
        print_summary(snapshot)


if __name__ == "__main__":
    main()
