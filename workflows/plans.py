"""Plans the swap of one loader, given what lies outside its node: its files, and the server's switch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .loaders import DEFAULTS, FILE_INPUTS, PAGED_LOADERS, Replacement, Stays, is_pickle, plan_swap, tiny_vae


@dataclass(frozen=True)
class Planner:
    to: str
    #: What the switch gives to stock loaders, so that a copy runs as the original did.
    options: Mapping[str, str] = field(default_factory=dict)
    #: Why our loaders do not read a file, for a caller that can look into it.
    obstacle: Callable[[str], str | None] = lambda _: None

    def plan(
        self, node_type: str, values: Mapping[str, Any], linked: Collection[str], origin: Mapping[str, Any]
    ) -> Replacement | None:
        """As `plan_swap`."""
        if node_type in PAGED_LOADERS:  # What the switch will give to the stock loader is not lost.
            kept = (name for name, value in self.options.items() if values.get(name) == value)
            values = {**values, **{name: DEFAULTS[name] for name in kept}}
        plan = plan_swap(self.to, node_type, values, linked, origin)
        if plan is not None and plan.type in PAGED_LOADERS:
            self.check_files(plan, map(plan.values.get, FILE_INPUTS))
            changed = {name: value for name, value in self.options.items() if value != DEFAULTS.get(name)}
            plan.values |= {name: value for name, value in changed.items() if name in plan.widgets}
        return plan

    def check_files(self, plan: Replacement, values: Iterable[Any]) -> None:
        """Raises `Stays` if one of them names a file that our loaders refuse, and a stock one may read."""
        for name in (value for value in values if isinstance(value, str)):
            if is_pickle(name):
                raise Stays(f"PagedQuant reads only safetensors and GGUF files, and not {name}")
            if plan.type == "LoadQuantizedVAE" and (reason := tiny_vae(name)):
                raise Stays(reason)
            if problem := self.obstacle(name):
                raise Stays(f"PagedQuant does not read {name} ({problem})")


def files_linked(plan: Replacement, linked: Iterable[str]) -> list[str]:
    """The old names of a new loader's files that come through a link."""
    return [name for name in linked if plan.type in PAGED_LOADERS and plan.names.get(name) in FILE_INPUTS]
