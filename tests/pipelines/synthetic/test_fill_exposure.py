"""Generated images carry the exposure of everything that their generator was fitted on."""

import siftlake
from tests.support.basics import create_image, query_value, write_file
from tests.support.diffusion_models import save_pixel_model


def test_fills_are_dropped_once_their_generator_has_seen_held_out_groups(lake, tmp_path, tiny_vit):
    for index in range(60):
        colour = "red" if index < 45 else "blue"
        write_file(tmp_path / "images" / colour / f"{index}.png", create_image(index, colour))
    siftlake.ingest(lake, tmp_path / "images", labels="folders")
    siftlake.embed(lake, encoder=tiny_vit, precision="fp32")
    siftlake.split(lake, val=0.2, test=0.2)
    siftlake.fill(lake, model=save_pixel_model(tmp_path / "generator"), per_class=20, share=1)
    before = siftlake.train(lake, minutes=0)
    assert (before.synthetic > 0, before.exposed) == (True, 0)

    siftlake.split(lake, redraw=True, seed=1)
    assert query_value(lake, "SELECT count(*) FROM samples WHERE synthetic AND split = 'train'") > 0
    after = siftlake.train(lake, minutes=0)
    assert (after.synthetic, after.exposed) == (0, 0)
    assert any("generated images were not used" in note for note in after.notes)
