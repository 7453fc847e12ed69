"""Our steps give torch's attention one order of kernels, whoever made the process's first call."""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from paged_quant.nodes.host.step import attention_order
from paged_quant.tests.host.support import assert_same_bits
from paged_quant.tests.host.test_blocks import probe

FLASH, EFFICIENT, MATH, CUDNN = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.CUDNN_ATTENTION,
)
AT_THE_START, AFTER_A_SMALL_CALL = [FLASH, EFFICIENT, MATH, CUDNN], [CUDNN, FLASH, EFFICIENT, MATH]
CHOSEN = [CUDNN, EFFICIENT, FLASH, MATH]


def order():
    return [SDPBackend(number) for number in torch._C._get_sdp_priority_order()[:4]]


@pytest.mark.parametrize(
    ("reorders", "found", "in_a_step"),
    [
        (True, AT_THE_START, AT_THE_START),
        (True, AFTER_A_SMALL_CALL, AT_THE_START),
        (True, CHOSEN, CHOSEN),
        (False, AFTER_A_SMALL_CALL, AFTER_A_SMALL_CALL),
    ],
)
def test_only_torchs_own_change_is_undone_and_only_for_the_step(reorders, found, in_a_step, monkeypatch):
    monkeypatch.setattr(attention_order, "reordering_cards", {torch.device("cuda", 0)} if reorders else set())
    with sdpa_kernel(found, set_priority=True):
        with pytest.raises(InterruptedError), attention_order.steady():
            assert order() == in_a_step
            raise InterruptedError
        assert order() == found


def test_a_step_keeps_its_order_when_an_earlier_one_on_another_card_ends(monkeypatch):
    monkeypatch.setattr(attention_order, "reordering_cards", {torch.device("cuda", 0)})
    with sdpa_kernel(AFTER_A_SMALL_CALL, set_priority=True):
        with contextlib.ExitStack() as earlier:
            earlier.enter_context(attention_order.steady())
            with attention_order.steady():
                earlier.close()
                assert order() == AT_THE_START
        assert order() == AFTER_A_SMALL_CALL


@pytest.mark.comfy
@pytest.mark.gpu
def test_the_bits_do_not_depend_on_the_first_call(host):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")

    def set_order(backends):
        numbers = " ".join(str(int(each)) for each in backends)
        return probe(host, "ProbeAttentionOrder", order=numbers).ui("former")

    name = host.flux_file("fp8")
    host.latent(name)  # Torch makes its own change no later than here.
    former = set_order(AT_THE_START)
    try:
        expected = host.latent(name)
        set_order(AFTER_A_SMALL_CALL)
        assert_same_bits(host.latent(name), expected)
    finally:
        left = set_order(former)
    assert left == list(map(int, AFTER_A_SMALL_CALL))
