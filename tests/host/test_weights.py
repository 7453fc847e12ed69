"""Packs that take weights get stock's result, a changing file does no harm, and merges fit in the RAM."""

import sys

import pytest

from paged_quant.tests.host.lab import started

pytestmark = pytest.mark.comfy
pytest.importorskip("gguf")

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="it shortens mapped files, or reads /proc")
SHARING = ["data = data", "data = parameter", "data = detached", "data = slice", "data = moved", "set_"]
HANDOVERS = [
    *(
        *SHARING,
        "data = entry",
        "data = cast",
        "data = copied",
        "data = halves",
        "parameter",
        "same parameter",
    ),
    *("copy_", "swap_tensors", "load", "load and assign"),
]
FORMATS = ["floats", "float8_e4m3fn", "int8_convrot", "nvfp4", "gguf"]
ROUNDING = 1e-4


@pytest.fixture(scope="module")
def lab(comfy_path, tmp_path_factory):
    """Calls a case of weights_lab.py by name."""
    with started("weights_lab", comfy_path, tmp_path_factory.mktemp("lab")) as call:
        yield call


@pytest.mark.parametrize("way", HANDOVERS)
def test_a_pack_hands_a_weight_to_a_layer_of_its_own(lab, way):
    for made_in_inference, done_in_inference in ((True, True), (False, True), (False, False)):
        assert lab("handed_over", way, "floats", made_in_inference, done_in_inference) < ROUNDING
    assert lab("handed_over", way, "float8_e4m3fn", True, True) < ROUNDING


@pytest.mark.parametrize("way", SHARING)
def test_a_write_to_the_packs_layer_reaches_the_one_that_it_shares_with(lab, way):
    from_stock, change = lab("shared_and_written", way)
    assert from_stock < ROUNDING < change / 10


@pytest.mark.parametrize("way", ["swap_tensors", "set_", "load", "load and assign"])
def test_a_pack_hands_its_weight_to_a_paged_layer(lab, way):
    from_stock, change = lab("taken_over", way)
    assert from_stock < ROUNDING < change / 10


@pytest.mark.parametrize("format", FORMATS[:2])
def test_a_model_that_loads_its_own_state_stays_paged(lab, format):
    assert lab("loaded_with_its_own_state", format) == []


@pytest.mark.parametrize("was_loaded", [False, True])
def test_a_lora_reaches_the_layer_that_took_a_paged_ones_place(lab, was_loaded):
    assert max(lab("lora_on_a_replaced_layer", was_loaded)) < ROUNDING


def test_a_slice_of_a_weight_lies_in_its_storage_where_it_says(lab):
    assert lab("slice_through_its_storage")


@pytest.mark.parametrize("change", ["rewritten", pytest.param("shortened", marks=ON_LINUX)])
@pytest.mark.parametrize("format", FORMATS[:2])
@pytest.mark.parametrize("disk_is_full", [False, True])
def test_a_save_that_has_begun_writes_the_loaded_weights(lab, change, format, disk_is_full):
    assert lab("saved_under", change, format, disk_is_full) == []


@ON_LINUX
class TestAFileThatChanges:
    @pytest.mark.parametrize("format", FORMATS)
    def test_loading_sampling_and_saving_touch_no_mapping(self, lab, format):
        assert lab("touched_by_a_model", format) == 0

    def test_encoding_touches_no_mapping(self, lab):
        assert lab("touched_by_an_encoder") == 0

    @pytest.mark.parametrize("format", ["floats", "nvfp4", "gguf"])
    def test_cut_off_during_a_load_it_is_refused_by_name(self, lab, format):
        refusal = lab("cut_off_during_a_load", format)["refusal"]
        assert "model." in refusal and "changed on disk" in refusal

    def test_what_was_read_for_a_packs_saver_is_not_kept(self, lab):
        assert lab("a_pack_keeps_no_copy_in_the_model") == []


@pytest.mark.skipif(sys.platform not in ("linux", "win32"), reason="it cannot count scratch files here")
class TestMergedWeights:
    """The lab checks that each model gives the same bits in every prompt."""

    def test_those_that_fit_are_kept_until_free(self, lab):
        report = lab("merges_in", [[0, 1, 2], [0, "unload", 1], [2], "free", [1]], [])
        assert [round(ram) for ram, _, _ in report] == [3, 3, 3, 0, 1]
        assert [rest for _, *rest in report] == [[0, True], [0, False], [0, False], [0, False], [0, True]]

    def test_idle_models_give_way_to_a_new_merge(self, lab):
        report = lab("merges_in", [[0], [1], [2], [2], [0]], ["share"])
        assert [round(ram, 1) for ram, _, _ in report] == [1] * 5
        assert [rest for _, *rest in report] == [[0, True], [0, True], [0, True], [0, False], [0, True]]

    def test_one_prompts_models_share_the_ram_and_the_rest_goes_to_disk(self, lab):
        first, again, freed = lab("merges_in", [[0, 1, 2], [0, 1, 2], "free"], ["share"])
        assert 1.3 < first[0] <= 1.5 and first[1:] == [2, True]
        assert again == [*first[:2], False]
        assert freed == [0, 0, False]

    def test_without_free_ram_all_goes_to_disk(self, lab):
        assert lab("merges_in", [[0, 1], [0, 1]], ["free"]) == [[0, 2, True], [0, 2, False]]

    def test_without_disk_either_they_stay_in_ram(self, lab):
        ((ram, files, _),) = lab("merges_in", [[0]], ["free", "disk"])
        assert (round(ram, 1), files) == (1, 0)

    def test_an_interrupted_merge_frees_the_card_and_goes_on_where_it_stopped(self, lab):
        assert lab("after_an_interrupted_merge", 7) == [[7, 0], True, 0]

    def test_a_loaded_model_keeps_its_patches_when_its_merge_is_dropped(self, lab):
        after, unpatched, ram = lab("weights_after_a_drop")
        assert after < unpatched / 5 and ram == 0
