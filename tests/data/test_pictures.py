"""Pictures as people save them, and the recipes that turn them into a model's input."""

import numpy as np
import pytest
import torch
from PIL import Image
from pydantic import ValidationError

from npucc.data.items import Prompt
from npucc.data.pictures import read_picture
from npucc.data.preprocessor import Preprocessor
from npucc.options.preprocess import Recipe
from support import failure_of

RAMP = np.arange(0, 240, 5, dtype=np.uint8).reshape(6, 8)


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer must turn it clockwise
    Image.fromarray(np.rot90(RAMP)).save(path, exif=exif)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("grey.png", Image.fromarray(RAMP).save),
        ("deep.png", Image.fromarray(RAMP.astype(np.uint16) * 257).save),
        ("deep.tif", Image.fromarray(RAMP.astype(np.uint16) * 257).save),
        ("deep.pgm", Image.fromarray(RAMP.astype(np.uint16) * 257).save),
        ("palette.gif", Image.fromarray(RAMP).convert("RGB").quantize(256).save),
        ("opaque.png", Image.fromarray(RAMP).convert("RGBA").save),
        ("ink.tif", Image.fromarray(RAMP).convert("CMYK").save),
        ("turned.png", turned),
    ],
)
def test_each_form_gives_the_same_pixels(name, save, tmp_path):
    save(tmp_path / name)
    assert np.array_equal(read_picture(tmp_path / name), np.stack([RAMP] * 3, -1))


def test_what_is_clear_is_white(tmp_path):
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "alpha.png")
    Image.new("P", (2, 2), 0).save(tmp_path / "palette.png", transparency=0)
    for path in tmp_path.iterdir():
        assert read_picture(path).getpixel((0, 0)) == (255, 255, 255)


def test_float_pixels_have_no_known_white(tmp_path):
    Image.fromarray(RAMP.astype(np.float32)).save(tmp_path / "float.tif")
    assert "32 bits" in str(failure_of("E501", read_picture, tmp_path / "float.tif"))


def prepared(recipe, like, image):
    preprocessor = Preprocessor(Recipe.model_validate(recipe))
    (sample,) = preprocessor.samples(Prompt("it", images=[image]), {"x": like}, False)
    return sample.pieces[0].arguments["x"]


ORANGE = Image.new("RGB", (30, 20), (255, 102, 0))


@pytest.mark.parametrize(
    ("recipe", "pixel"),
    [
        ("resize=stretch", [1, 0.4, 0]),
        ("channels=BGR", [0, 0.4, 1]),
        ("channels=bgr, mean=0:0.2:0.5, std=0.5", [0, 0.4, 1]),
        ("scale=1,mean=100", [155, 2, -100]),
        ("scale=1/255", [1, 0.4, 0]),
        ("imagenet", [0.515 / 0.229, -0.056 / 0.224, -0.406 / 0.225]),
        ("imagenet,mean=0,std=1", [1, 0.4, 0]),
    ],
)
def test_a_recipes_values(recipe, pixel):
    x = prepared(recipe, torch.zeros(1, 3, 8, 6), ORANGE)
    torch.testing.assert_close(x, torch.tensor(pixel).float().view(1, 3, 1, 1).expand(1, 3, 8, 6))


def test_size_layout_and_type_come_from_the_input():
    raw = prepared("resize=crop", torch.zeros(2, 8, 6, 3, dtype=torch.uint8), ORANGE)
    assert (raw.shape, raw.dtype) == ((2, 8, 6, 3), torch.uint8)
    assert raw[1, 4, 3].tolist() == [255, 102, 0]
    grey = prepared("resize=crop", torch.zeros(1, 1, 8, 8, dtype=torch.half), ORANGE)
    assert (grey.dtype, round(grey.max().item(), 2)) == (torch.half, 0.53)


def test_the_ways_to_resize():
    wide, like = Image.new("RGB", (40, 10), "black"), torch.zeros(1, 3, 8, 8)
    wide.paste("white", (10, 0, 30, 10))
    stretched, cropped, boxed = (
        prepared(f"resize={how}", like, wide)[0, 0] for how in ("stretch", "crop", "letterbox")
    )
    assert (stretched[0, 0], stretched[0, 4]) == (0, 1)
    assert cropped.min() == 1
    assert (boxed[0, 4], boxed[4, 0], boxed[4, 4]) == (pytest.approx(114 / 255), 0, 1)


@pytest.mark.parametrize("text", ["imagenet", "yolo", "rate=8000", "channels=grey,scale=127.5"])
def test_a_recipe_is_stored_as_text_that_gives_it_again(text):
    recipe = Recipe.model_validate(text)
    assert Recipe.model_validate(str(recipe)) == recipe


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("mean=0.4,0.5,0.6", "join numbers with colons"),
        ("mean=1:2", "one number, or three"),
        ("std=0", "greater than 0"),
        ("mean=1,mean=2", "twice"),
        ("resize=zoom", "letterbox"),
        ("", "empty"),
    ],
)
def test_a_bad_recipe_is_explained(text, said):
    with pytest.raises(ValidationError, match=said):
        Recipe.model_validate(text)
