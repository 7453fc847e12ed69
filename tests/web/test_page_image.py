import pytest

pytest.importorskip("PIL")

from PIL import ImageColor

from paged_quant.nodes.page_image import COLORS, WIDTH, draw_pages
from paged_quant.tests.web.samples import BLOCKS, model


def ink(state, *models):
    counts = {color: count for count, color in draw_pages(models).getcolors(1 << 16)}
    return counts[ImageColor.getrgb(COLORS[state])]


def test_ink_grows_with_the_pages_in_each_state():
    in_legend = ink("resident")
    one_page = ink("resident", model(resident=1)) - in_legend
    assert one_page > 0
    assert ink("resident", model(resident=24), model(resident=6)) - in_legend == 30 * one_page
    assert ink("streamed", model()) > ink("streamed", model(loaded=False)) == ink("streamed")


@pytest.mark.parametrize("pages", [0, 3000])
def test_any_model_gives_a_picture_of_modest_size(pages):
    image = draw_pages([model(pages=pages, resident=0, name="模型\nname " * 60)])
    assert image.width == WIDTH
    assert image.height < 500


def test_fused_blocks_a_break_and_the_reason_against_get_a_line_each():
    plain, fused, broken, mixed = (draw_pages([model(blocks=BLOCKS[:count])]) for count in range(4))
    assert plain.tobytes() == draw_pages([model()]).tobytes()
    assert mixed.height - broken.height == broken.height - fused.height == fused.height - plain.height > 0
    assert draw_pages([model(blocks=[*BLOCKS[:2], {**BLOCKS[2], "reason": "other"}])]) != mixed
