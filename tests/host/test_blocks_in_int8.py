"""Fused blocks that make the codes of int8 attention themselves."""

from dataclasses import replace

import pytest

from paged_quant.benchmarks.harness import SAMPLING, TINY_MODELS
from paged_quant.tests.host.support import assert_same_bits
from paged_quant.tests.host.test_attention import PACKAGE, short_is_enough  # noqa: F401 (a fixture)
from paged_quant.tests.host.test_blocks import eight_bits, file_of, probe, restored  # noqa: F401 (fixtures)

pytestmark = [pytest.mark.comfy, pytest.mark.usefixtures("eight_bits", "short_is_enough")]


def calls(host, function):
    return probe(host, "ProbeCountCalls", function=function).ui("calls")[0]


def assert_same_bits_through_floats(host, name, size):
    """Returns how many calls went through floats before the direct way was shut."""
    served = f"{PACKAGE}.override:Override._by_verdicts"
    before = calls(host, served)
    direct = host.latent(name, size=size)
    between = calls(host, served)
    function = ".nodes.host.attention.override:Override.settled"
    probe(host, "ProbeEditHost", function=function, old="kernel.plan is None", new="True")
    assert_same_bits(host.latent(name, size=size), direct)
    assert between - before < calls(host, served) - between
    return between - before


@pytest.mark.parametrize("architecture", TINY_MODELS)
def test_the_direct_way_gives_the_bits_that_were_checked(host, architecture):
    if architecture == "ltx_tiny":
        host.skip_before_0_33("LTX's block steps aside, so there is no direct way")
    size = replace(SAMPLING[architecture], width=192, height=160)
    assert assert_same_bits_through_floats(host, file_of(host, architecture, "fp8"), size) > 0


def test_so_does_a_long_clip_in_pieces(host):
    probe(host, "ProbeSetNumber", name=".runtime.fused:PIECE_BYTES", value=1)
    in_pieces = ".nodes.host.blocks.h3:_Pieces.codes"
    judged = f"{PACKAGE}.override:Override._record"
    before, checks = calls(host, in_pieces), calls(host, judged)
    name, size = file_of(host, "h3_tiny", "fp8"), replace(SAMPLING["h3_tiny"], width=640, height=512)
    # The check is made in pieces too, so that not even its first step makes the whole result from floats.
    assert assert_same_bits_through_floats(host, name, size) == 0
    made, checked = calls(host, in_pieces) - before, calls(host, judged) - checks
    blocks = 2
    assert made == blocks * (size.steps + 1), "every step of the first run, and the second run's check"
    assert checked == 2 * blocks, "each block is checked once in each of the two runs"
