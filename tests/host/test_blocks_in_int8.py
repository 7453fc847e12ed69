"""Fused blocks that make the codes of int8 attention themselves, as H3's do in pieces for a long clip."""

from dataclasses import replace
from functools import partial

import pytest

from paged_quant.harness import SAMPLING, TINY_MODELS
from paged_quant.tests.host.support import assert_same_bits, error
from paged_quant.tests.host.test_attention import (
    HEAD_LIMIT,
    PACKAGE,
    ROUTES,
    TOO_LARGE,
    counter,
    reasons,
    rows,
    short_is_enough,  # noqa: F401 (a fixture)
)
from paged_quant.tests.host.test_blocks import eight_bits, file_of, probe, restored  # noqa: F401 (fixtures)

pytestmark = [pytest.mark.comfy, pytest.mark.usefixtures("eight_bits", "short_is_enough")]

LONG_CLIP = replace(SAMPLING["h3_tiny"], width=640, height=512)


def calls(host, function):
    return probe(host, "ProbeCountCalls", function=function).ui("calls")[0]


def assert_same_bits_through_floats(host, name, size):
    """Returns how many calls went through floats before the direct way was shut."""
    served = f"{PACKAGE}.override:Override._by_verdicts"
    before = calls(host, served)
    direct = host.latent(name, size=size)
    between = calls(host, served)
    function = ".nodes.host.attention.override:Override.attend_directly"
    probe(host, "ProbeSetResult", function=function, result="null")
    assert_same_bits(host.latent(name, size=size), direct)
    assert between - before < calls(host, served) - between
    return between - before


@pytest.mark.parametrize("architecture", TINY_MODELS)
def test_the_direct_way_gives_the_bits_that_were_checked(host, architecture):
    size = replace(SAMPLING[architecture], width=192, height=160)
    assert assert_same_bits_through_floats(host, file_of(host, architecture, "fp8"), size) > 0


def test_so_does_a_long_clip_in_pieces(host):
    probe(host, "ProbeSetNumber", name=".runtime.fusing.products:PIECE_BYTES", value=1)
    name, size, blocks = file_of(host, "h3_tiny", "fp8"), LONG_CLIP, 2
    made, made_again, checked, whole = map(
        partial(counter, host),
        (
            f"{PACKAGE}.deferred:_Pieces.in_int8",
            f"{PACKAGE}.deferred:_Pieces.exact",
            f"{PACKAGE}.checks:Checks._record",
            f"{PACKAGE}.override:Override._by_verdicts",
        ),
    )
    in_pieces = host.latent(name, size=size)
    # The check is made in pieces too, in the same pass, so that no step makes the whole result from floats.
    assert (made(), checked(), made_again(), whole()) == (blocks * size.steps, blocks * size.steps, 0, 0)
    function = f"{PACKAGE}.override:Override.attend_in_pieces"
    probe(host, "ProbeSetResult", function=function, result="null")
    assert_same_bits(host.latent(name, size=size), in_pieces)
    assert made() == 0


def test_a_long_clip_goes_by_heads_in_int8_and_by_queries_where_it_is_exact(host):
    # In fp8 the least change redraws the inputs' rounding, which is coarser than what is measured here.
    name, size = file_of(host, "h3_tiny", "int8_convrot"), LONG_CLIP
    whole = host.result(name, size=size)
    probe(host, "ProbeSetNumber", name=f"{ROUTES}:WHOLE_BYTES", value=1)
    by_heads = host.result(name, size=size)
    assert reasons(name, by_heads)["blocks.0-1.attn"] is None
    assert error(by_heads.tensor, whole.tensor) < 1e-2

    # With pieces, a block makes its own check, so even its first step hands no whole call to the override.
    probe(host, "ProbeSetNumber", name=".runtime.fusing.products:PIECE_BYTES", value=1)
    whole_calls, exact_calls = (
        counter(host, f"{PACKAGE}.override:{f}") for f in ("Override._by_verdicts", "_exact")
    )
    ahead = host.result(name, size=size)
    assert reasons(name, ahead) == reasons(name, whole)
    assert rows(name, ahead)[0]["error"] == pytest.approx(rows(name, whole)[0]["error"], rel=0.2)
    assert error(ahead.tensor, whole.tensor) < 1e-2
    refiners = exact_calls()
    probe(host, "ProbeSetNumber", name=HEAD_LIMIT, value=0)
    failed = host.result(name, size=size)
    (blocks,) = [row for row in rows(name, failed) if row["names"].startswith("blocks")]
    assert blocks["reason"] == TOO_LARGE and blocks["error"] > 0
    assert whole_calls() == 0
    assert exact_calls() - refiners >= size.steps * 2 * 3
    exact = host.result(name, size=size, attention="exact")
    assert_same_bits(exact.tensor, host.latent(name, size=size, attention="host"))
    assert_same_bits(failed.tensor, exact.tensor)


def test_a_long_clips_check_makes_no_whole_q_k_and_v_and_leaves_no_tensor_behind(host):
    name, size = file_of(host, "h3_tiny", "fp8"), replace(LONG_CLIP, steps=1)
    probe(host, "ProbeSetNumber", name=".runtime.fusing.products:PIECE_BYTES", value=1)
    projections = partial(probe, host, "ProbeCountCalls", function=".runtime.layer:PagedLayer.multiply")
    projections()
    result = host.run(lambda graph: graph.add("ProbeNoGarbage", model=graph.model(name)), size)
    assert reasons(name, result)["blocks.0-1.attn"] is None
    rows_of_a_piece, width = 256, 3 * 4 * 128
    assert projections().ui("largest") == [rows_of_a_piece * width]
