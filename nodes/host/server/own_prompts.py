"""Prompts that the pack queues by itself, and watches node by node."""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable, Collection
from typing import Any

import execution  # type: ignore[import-not-found]
from aiohttp import web
from comfy_execution.progress import ProgressHandler, add_progress_handler, get_progress_state
from server import PromptServer

Json = dict[str, Any]


class Refused(Exception):
    """The host will not run a prompt. The message is the host's own."""

    def __init__(self, error: Json, node_errors: Json) -> None:
        problems = [
            f"{node['class_type']} (node {node_id}): {each['message']}: {each['details']}"
            for node_id, node in node_errors.items()
            for each in node["errors"]
        ]
        super().__init__("; ".join(problems) or error["message"])


class _Request:
    """A client's request with another body."""

    def __init__(self, original: web.Request, body: Json) -> None:
        self._original, self._body = original, body

    async def json(self) -> Json:
        return self._body

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


async def check(prompt: Json) -> None:
    """Raises `Refused` even if only one output is wrong, which the host would leave out."""
    is_valid, error, _, node_errors = await execution.validate_prompt(str(uuid.uuid4()), prompt, None)
    if not is_valid or node_errors:
        raise Refused(error, node_errors)


async def submit(asker: web.Request, prompt: Json, outputs: list[str], extra_data: Json) -> str:
    """Goes through the host's own route, so that every pack's prompt hook acts as it does for a client."""
    (route,) = (
        each
        for each in PromptServer.instance.routes
        if (getattr(each, "method", None), getattr(each, "path", None)) == ("POST", "/prompt")
    )
    # The host sends a prompt's events to its client alone, so with an id of nobody's no canvas shows them.
    body = {
        "prompt": prompt,
        "partial_execution_targets": outputs,
        "extra_data": extra_data,
        "client_id": uuid.uuid4().hex,
    }
    answer = json.loads((await route.handler(_Request(asker, body))).text)
    if "prompt_id" not in answer:
        raise Refused(answer["error"], answer["node_errors"])
    return str(answer["prompt_id"])


def is_queued(prompt_id: str) -> bool:
    """Whether it runs or waits."""
    running, waiting = PromptServer.instance.prompt_queue.get_current_queue_volatile()
    return any(item[1] == prompt_id for item in (*running, *waiting))


def withdraw(prompt_ids: Collection[str]) -> None:
    """Takes those that still wait off the queue."""
    queue = PromptServer.instance.prompt_queue
    with queue.mutex:
        while queue.delete_queue_item(lambda item: item[1] in prompt_ids):
            pass


def interrupt(prompt_ids: Collection[str]) -> None:
    """The lock keeps the worker from going on to somebody else's prompt meanwhile."""
    queue = PromptServer.instance.prompt_queue
    with queue.mutex:
        if any(item[1] in prompt_ids for item in queue.get_current_queue_volatile()[0]):
            execution.nodes.interrupt_processing()


def take_ending(prompt_id: str) -> tuple[str, Json]:
    """The last event of a prompt that has left the queue. Takes the prompt out of the history."""
    queue = PromptServer.instance.prompt_queue
    entry = queue.get_history(prompt_id, map_function=lambda found: found).get(prompt_id)
    queue.delete_history_item(prompt_id)
    queue.server.queue_updated()
    if entry is None:  # The user has cleared the queue.
        return "execution_interrupted", {}
    event, detail = entry["status"]["messages"][-1]
    return event, detail


def prompts_begun() -> int:
    return int(PromptServer.instance.prompt_queue.task_counter)


def free_after_this_prompt() -> None:
    """Has the host unload every model and empty its cache, before it takes the next prompt."""
    for flag in ("unload_models", "free_memory"):
        PromptServer.instance.prompt_queue.set_flag(flag, True)


def watch_this_prompt(
    on_start: Callable[[str], None], on_step: Callable[[float, float], None], on_finish: Callable[[], None]
) -> None:
    """On the worker's thread. A node that another expands into counts as that one."""
    real_id = get_progress_state().dynprompt.get_real_node_id

    class Watcher(ProgressHandler):
        def start_handler(self, node_id: str, *_: Any) -> None:
            on_start(real_id(node_id))

        def update_handler(self, node_id: str, value: float, most: float, *_: Any) -> None:
            on_step(value, most)

        def finish_handler(self, *_: Any) -> None:
            on_finish()

    add_progress_handler(Watcher("paged_quant"))
