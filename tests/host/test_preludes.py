"""Layers that a model runs from `extra_conds` share one step, and are copied ahead."""

import pytest

from paged_quant.tests.host.lab import started

pytestmark = pytest.mark.comfy


@pytest.fixture(scope="module")
def lab(comfy_path, tmp_path_factory):
    with started("prelude_lab", comfy_path, tmp_path_factory.mktemp("preludes")) as call:
        yield call


@pytest.mark.parametrize("cap", [0, 1 << 20, None])
@pytest.mark.parametrize("name", ["ltx_2", "ltx_2_3", "anima", "h3"])
def test_a_call_is_one_step_that_leaves_the_others_alone(lab, name, cap):
    outcome = lab("beside_stray_steps", name, cap)
    assert outcome["same_bits"] and outcome["same_steps"]
    calls = outcome["calls"]  # the positive and the negative prompt, twice
    assert [(call["steps"], call["plans"]) for call in calls] == [(1, 1), (1, 0)] * 2
    assert all(stray["steps"] == stray["layers"] > 1 for stray in outcome["stray_calls"])
    assert all(call["unforeseen"] == 0 and call["copies"] <= call["layers"] for call in calls[1:])
    if cap == 0:
        assert all(call["copies"] >= call["layers"] - 1 for call in calls)  # a table is not streamed


def test_a_model_that_runs_no_layer_there_is_not_planned(lab):
    outcome = lab("beside_stray_steps", "flux", 0)
    assert outcome["same_bits"] and outcome["same_steps"]
    assert [sum(call.values()) for call in outcome["calls"]] == [0] * 4


def test_a_pack_may_replace_the_method_after_the_load(lab):
    assert lab("calls_of_a_later_replacement") == 2
