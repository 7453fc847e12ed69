"""Which steps and which calls are sparse, and which of their tokens are not.

The loader's input has the schedule and the limit of ComfyUI's `BlockSparseAttention`, whose quality is known.
A request for `comfy_kitchen_sol` has neither in stock, and no dense tokens, so it has none here.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ....quant.attention import AttentionPlan, AttentionRequest, CallForm, Sparsity
from ....quant.ops import Unsupported
from . import kernels
from .tokens import Kinds
from .wishes import Caller, Rules

FEWEST_TOKENS = 12288
DENSE_SHARE = 0.2
TOO_EARLY = "the first fifth of the noise schedule stays dense"


def is_due(model_sampling: Any, sigmas: Tensor) -> bool:
    """Whether a step is past the dense ones. It waits for the GPU, so it is asked once for all layers."""
    return float(sigmas.flatten()[0]) <= float(model_sampling.percent_to_sigma(DENSE_SHARE))


class Choice(NamedTuple):
    plan: AttentionPlan
    sparsity: Sparsity
    #: It holds in the later steps alone.
    is_scheduled: bool


class Chooser:
    """For one try at a step."""

    def __init__(self, rules: Rules, kinds: Kinds) -> None:
        self._rules, self._kinds = rules, kinds
        self._largest = 0
        #: What to say if the loader's input has made no layer sparse. It is said of the largest call.
        self.why_dense = ""

    def choose(self, caller: Caller, form: CallForm, options: Mapping[str, Any]) -> Choice | None:
        rules = self._rules
        request = AttentionRequest(form, rules.card, rules.kernels, True)
        if rules.is_sparse_step:
            try:
                if min(form.queries, form.keys) < FEWEST_TOKENS:
                    raise Unsupported(f"the longest has fewer than {FEWEST_TOKENS} tokens")
                plan, sparsity = kernels.choose_sparse(request), self._kinds.sparsity(form.queries, options)
            except Unsupported as refusal:
                self._explain(form, str(refusal))
            else:
                self._explain(form, "those that were have gone back to exact attention")
                return Choice(plan, sparsity, True)
        if caller.tau is not None and not rules.has_only_the_twin:
            with contextlib.suppress(Unsupported):
                return Choice(kernels.choose_sparse(request), Sparsity(caller.tau), False)
        return None

    def _explain(self, form: CallForm, why_dense: str) -> None:
        if (size := form.queries * form.keys) > self._largest:
            self._largest, self.why_dense = size, why_dense
