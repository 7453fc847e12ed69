"""What a comparison runs: the part of a workflow that makes its results, in a stock form and in ours."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...workflows import FILE_INPUTS, NO_FILE, PAGED_LOADERS, STOCK_LOADERS, swap_loaders
from ...workflows.links import ancestors, links_of, needed_for
from ...workflows.loaders import OTHER_PAGED_NODES
from ...workflows.other_packs import EQUIVALENTS
from .. import switch
from ..host.server import registered
from ..host.server.taken_over import as_it_runs
from ..take_over import take_over

Json = dict[str, Any]

#: In the order in which they are shown.
STAGES = ("Loading", "Text", "Sampling", "VAE", "Other")

_MODELS = {"MODEL", "CLIP", "VAE"}
_STAGE_OF_INPUT = {"MODEL": "Sampling", "GUIDER": "Sampling", "CLIP": "Text", "VAE": "VAE"}
_MEDIA = {"IMAGE", "VIDEO", "AUDIO"}
# The input that each of our other nodes passes on as its first output.
_PASSED_ON = ("model", "clip", "after")
_KEY_OF_A_SERVICE = re.compile(r"api_?(key|token)", re.IGNORECASE)


class CannotCompare(ValueError):
    """The message says why, and what to do."""


class End(NamedTuple):
    """An output of a node that the workflow would save or show."""

    node: str
    slot: int
    type: str


class Plan:
    def __init__(self, prompt: Any, options: Json) -> None:
        _check_form(prompt)
        prompt = _relinked(prompt, _before_savers)
        running, loaders = take_over(prompt, options)
        ours = {key for key, node in running.items() if as_it_runs(node)["class_type"] in PAGED_LOADERS}
        reasons = {
            each["node"]: f"{each['loader']} (node {each['node']}) is not taken over: {each['reason']}."
            for each in loaders
            if each["reason"]
        }
        only_vaes = all(as_it_runs(running[key])["class_type"] == "LoadQuantizedVAE" for key in ours)
        if not ours or (only_vaes and reasons):  # Stock's sampling on both sides would drown the difference.
            why = (
                " ".join(reasons.values())
                or "It has no loader of a diffusion model, a text encoder or a VAE."
            )
            raise CannotCompare(
                f"No part of this workflow{' but its VAE' * bool(ours)} would run on PagedQuant. {why}"
            )
        #: All that has to be computed, and the part of it that is compared, the last to be made first.
        self.ends, self.results = _ends(prompt, ours)
        self.prompt = needed_for(prompt, [end.node for end in self.ends])
        self.left_alone = {key: reason for key, reason in reasons.items() if key in self.prompt}

    def paged(self, changes: Json) -> Json:
        """The switch's options reach the stock loaders. `changes` also outrank those of our own nodes."""
        prompt = copy.deepcopy(self.prompt)
        for node in prompt.values():
            widgets = PAGED_LOADERS.get(node["class_type"], ())
            node.setdefault("inputs", {}).update({name: changes[name] for name in changes if name in widgets})
        return prompt

    def stock(self) -> tuple[Json, list[str]]:
        """And a sentence for each thing that has no stock form."""
        prompt = needed_for(_relinked(self.paged({}), _before_our_nodes), [end.node for end in self.ends])
        for node in prompt.values():  # These are what is being compared, so their loss is no news.
            for name in switch.OPTIONS if node["class_type"] in PAGED_LOADERS else ():
                node["inputs"].pop(name, None)
        swapped = swap_loaders(prompt, "stock")
        if any(node["class_type"] in PAGED_LOADERS for node in swapped.workflow.values()):
            raise CannotCompare(f"This workflow has no stock form. {' '.join(swapped.notes)}")
        return swapped.workflow, swapped.notes

    def paid_nodes(self) -> list[str]:
        paid = (node_id for node_id, node in self.prompt.items() if _may_cost_money(node))
        return [f"{title(self.prompt, node_id)} (node {node_id})" for node_id in paid]

    def files(self, options: Json) -> list[str]:
        """Those that our loaders read, without their folders."""
        nodes = map(as_it_runs, take_over(self.prompt, options)[0].values())
        inputs = [node["inputs"] for node in nodes if node["class_type"] in PAGED_LOADERS]
        names = [each.get(name, NO_FILE) for each in inputs for name in FILE_INPUTS]
        return [re.split(r"[\\/]", name)[-1] for name in names if isinstance(name, str) and name != NO_FILE]


def title(prompt: Json, node_id: str) -> str:
    node = prompt[node_id]
    return str((node.get("_meta") or {}).get("title") or node["class_type"])


def stage_of(node_type: str) -> str:
    if _only_prepares(node_type):
        return "Loading"
    taken = registered.inputs(node_type).values()
    return next((stage for kind, stage in _STAGE_OF_INPUT.items() if kind in taken), "Other")


def uses_of_models(prompt: Json) -> Iterator[tuple[str, str]]:
    """The nodes and inputs at which a loaded and patched model is put to work."""
    for node_id, node in prompt.items():
        if not _only_prepares(node["class_type"]):
            types = registered.inputs(node["class_type"])
            yield from ((node_id, name) for name in links_of(prompt, node_id) if types.get(name) in _MODELS)


def _only_prepares(node_type: str) -> bool:
    """Some packs' samplers give their model back, beside their result."""
    gives_a_model = not _MODELS.isdisjoint(registered.outputs(node_type))
    return node_type in EQUIVALENTS or (gives_a_model and not _is_sampler(node_type))


def _is_sampler(node_type: str) -> bool:
    gives_a_result = not {"LATENT", *_MEDIA}.isdisjoint(registered.outputs(node_type))
    return gives_a_result and "MODEL" in registered.inputs(node_type).values()


def _may_cost_money(node: Json) -> bool:
    """Comfy's partner nodes say so themselves. Another pack's is known by asking for a key."""
    names = [*node.get("inputs", {}), *registered.inputs(node["class_type"])]
    return registered.is_billed(node["class_type"]) or any(map(_KEY_OF_A_SERVICE.search, names))


def _check_form(prompt: Any) -> None:
    if isinstance(prompt, dict) and isinstance(prompt.get("nodes"), list):
        raise CannotCompare(
            "This workflow is in UI form, which only ComfyUI's frontend can run. Open it there, and "
            "compare it in the Pages tab or write it with Export (API)."
        )
    if not isinstance(prompt, dict):
        raise CannotCompare("This is no workflow. In ComfyUI, write one with Export (API).")
    for node_id, node in prompt.items():
        if not (
            isinstance(node, dict)
            and isinstance(node.get("class_type"), str)
            and isinstance(node.get("inputs", {}), dict)
        ):
            raise CannotCompare(
                f"Node {node_id} has no class_type or no inputs. Install the pack that it comes from, and "
                "write the workflow again with Export (API)."
            )
        if not (registered.is_installed(node["class_type"]) or node["class_type"] in STOCK_LOADERS):
            raise CannotCompare(
                f"ComfyUI has no {node['class_type']} (node {node_id}). Install the pack that it comes from."
            )


def _ends(prompt: Json, ours: set[str]) -> tuple[list[End], list[End]]:
    """The nodes that save are left out, so that a comparison writes and sends nothing."""
    used = {link[0] for node_id in prompt for link in links_of(prompt, node_id).values()}
    shown: list[End] = []
    loose: list[End] = []
    for node_id, node in prompt.items():
        takes = registered.inputs(node["class_type"])
        own = [End(node_id, slot, kind) for slot, kind in enumerate(registered.outputs(node["class_type"]))]
        if not registered.is_output(node["class_type"]):
            loose += own if node_id not in used else []
        elif _is_sampler(node["class_type"]):  # a sampler with a preview of its own
            shown += own
        elif node["class_type"] not in OTHER_PAGED_NODES or node_id not in used:
            links = links_of(prompt, node_id).items()
            shown += [_end(prompt, _before_our_nodes(prompt, link), takes.get(name)) for name, link in links]

    def of_interest(ends: list[End]) -> list[End]:
        before = {
            end: ancestors(prompt, [end.node])
            for end in ends
            if end.type not in _MODELS and prompt[end.node]["class_type"] not in OTHER_PAGED_NODES
        }
        return sorted((end for end in before if before[end] & ours), key=lambda end: -len(before[end]))

    shown, loose = of_interest(shown), of_interest(loose)
    # A blueprint has no node that saves: its picture is an output that leads nowhere.
    for results in (
        [end for end in shown if end.type in _MEDIA],
        [end for end in loose if end.type in _MEDIA],
        shown,
        loose,
    ):
        if results:
            return list(dict.fromkeys(results + shown)), results
    raise CannotCompare("This workflow makes nothing with its models. Add a sampler and a node that saves.")


def _end(prompt: Json, link: list[Any], taken_as: str | None) -> End:
    """A switch gives any type, and a preview takes any, so both sides of the link are asked."""
    given = registered.outputs(prompt[link[0]]["class_type"])[link[1] : link[1] + 1]
    known = [kind for kind in (*given, taken_as) if kind in _MEDIA | _MODELS]
    return End(link[0], link[1], [*known, *given, "*"][0])


def _relinked(prompt: Json, source_of: Callable[[Json, list[Any]], list[Any]]) -> Json:
    changed = copy.deepcopy(prompt)
    for node_id in prompt:
        for name, link in links_of(prompt, node_id).items():
            changed[node_id]["inputs"][name] = source_of(prompt, link)
    return changed


def _before_savers(prompt: Json, link: list[Any]) -> list[Any]:
    """ComfyUI's own savers pass their first input on. Another pack's node may change it."""
    for _ in prompt:  # The host has not yet refused a cycle.
        node_type = prompt[link[0]]["class_type"]
        if not registered.is_output(node_type) or registered.is_from_another_pack(node_type):
            break
        name, kind = next(iter(registered.inputs(node_type).items()), ("", ""))
        if node_type in OTHER_PAGED_NODES or registered.outputs(node_type) != [kind]:
            break
        link = links_of(prompt, link[0]).get(name, link)
    return link


def _before_our_nodes(prompt: Json, link: list[Any]) -> list[Any]:
    for _ in prompt:
        if prompt[link[0]]["class_type"] not in OTHER_PAGED_NODES or link[1] != 0:
            break
        links = links_of(prompt, link[0])
        link = next((links[name] for name in _PASSED_ON if name in links), link)
    return link
