"""Calibration data in the forms that users keep it in."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from torch import nn, randn

import npucc
from models import builders
from npucc.data.reader import Reader
from npucc.frontend.sources.resolve import resolve
from support import codes, compile_quantized, failure_of

SHAPE = (1, 3, 6, 5)


def samples_in(calibration):
    artifact = compile_quantized(nn.Conv2d(3, 2, 1), randn(SHAPE), calibration=calibration)
    return artifact.report.quantization.samples


def array(*shape):
    return np.random.default_rng(0).normal(size=shape)


@pytest.mark.parametrize(
    ("shape", "count"), [(SHAPE, 1), (SHAPE[1:], 1), ((4, *SHAPE[1:]), 4), ((4, *SHAPE), 4)]
)
def test_a_file_holds_one_sample_or_a_stack(shape, count, tmp_path):
    np.save(tmp_path / "a.npy", array(*shape))
    np.savez(tmp_path / "b.npz", input=array(*shape))
    assert samples_in(tmp_path / "a.npy") == samples_in(str(tmp_path / "b.npz")) == count
    assert samples_in(tmp_path) == 2 * count


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_of_paths(encoding, tmp_path):
    (tmp_path / "da ta").mkdir()
    for name in ("é.npy", "b.npy"):
        np.save(tmp_path / "da ta" / name, array(*SHAPE))
    text = f'# two files\r\nda ta/é.npy \r\n\r\n"{tmp_path}/da ta/b.npy"\r\n\r\n'
    (tmp_path / "list.txt").write_bytes(text.encode(encoding))
    assert samples_in(tmp_path / "list.txt") == 2


def test_python_iterables():
    assert samples_in(randn(SHAPE) for _ in range(3)) == 3
    assert samples_in([(randn(SHAPE),), {"input": randn(SHAPE)}]) == 2
    assert samples_in(randn(5, *SHAPE[1:])) == 5


def test_random_data_is_warned_of():
    artifact = compile_quantized(nn.Conv2d(3, 2, 1), randn(SHAPE), calibration="random")
    assert codes(artifact.report) == ["W301"]
    assert artifact.report.quantization.samples > 1


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (array(1, 6, 5, 3), "input input has shape [1, 6, 5, 3], with channels last (NHWC)"),
        (array(6, 5, 3), "NHWC"),
        (array(1, 3, 5, 6), "input input has shape [1, 3, 5, 6]"),
        (array(*SHAPE) * np.nan, "input input holds NaN"),
        (array(*SHAPE).astype(np.uint8), "input input is uint8"),
    ],
)
def test_bad_data_names_the_file_and_the_input(data, said, tmp_path):
    np.save(tmp_path / "fine.npy", array(*SHAPE))
    np.save(tmp_path / "odd.npy", data)
    message = str(failure_of("E301", samples_in, tmp_path))
    assert "odd.npy" in message
    assert said in message


@pytest.mark.parametrize(
    ("name", "contents", "said"),
    [
        ("list.txt", "gone.npy\n", "line 1: there is no file gone.npy"),
        ("empty.txt", "\n", "holds no data"),
        ("words.txt", "some words", "no tokenizer"),
        ("photo.jpg", "not a picture", "can't read the image"),
        ("lines.jsonl", "\n{", "line 2 is not JSON"),
        ("lines.jsonl", '{"question": "?"}', "line 1 has no prompt or image"),
        ("table.csv", "1,2", "no kind of data"),
    ],
)
def test_an_unusable_file_is_explained(name, contents, said, tmp_path):
    (tmp_path / name).write_text(contents)
    assert said in str(failure_of("E301", samples_in, tmp_path / name))


def test_no_samples(tmp_path):
    assert "no sample" in str(failure_of("E301", samples_in, []))
    assert "holds no data" in str(failure_of("E301", samples_in, tmp_path))


def prepared(folder, calibration, example=None):
    source = resolve(folder, kwargs=example)
    samples = (source.preprocessor.samples(e, source.example, True) for e in Reader(calibration))
    return [piece.arguments for own in samples for sample in own for piece in sample.pieces]


def test_text_is_cut_into_windows_and_prompts_are_padded(tmp_path):
    builders.decoder("llama").save_pretrained(tmp_path)
    builders.save_tokenizer(tmp_path)
    example = builders.text_inputs(builders.words(1, 4))
    (tmp_path / "text.txt").write_text("a b c\nc b a a")
    windows = prepared(tmp_path, tmp_path / "text.txt", example)
    assert [each["input_ids"].tolist() for each in windows] == [[[1, 3, 4, 5]], [[1, 5, 4, 3]]]
    (short,) = prepared(tmp_path, ["c"], example)
    assert {k: v.tolist() for k, v in short.items()} == {
        "input_ids": [[1, 5, 0, 0]],
        "attention_mask": [[1, 1, 0, 0]],
    }


def test_pictures_and_prompts_for_a_vision_language_model(tmp_path):
    tower = hf.CLIPVisionConfig(
        **builders.TOWER, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = hf.LlavaConfig(
        vision_config=tower,
        text_config=hf.LlamaConfig(**builders.DECODER),
        image_token_index=builders.PLACEHOLDER,
    )
    hf.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    builders.save_tokenizer(tmp_path)
    processor = {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": 8},
        "crop_size": {"height": 8, "width": 8},
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    (tmp_path / "photos").mkdir()
    for shade in (0, 255):
        Image.new("L", (30, 20), shade).save(tmp_path / "photos" / f"{shade}.PNG")
    records = [
        {"prompt": "a b", "image": "photos/0.PNG"},
        {"text": "c", "images": ["photos/255.PNG"]},
    ]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)) + "\n")

    dark, light = prepared(tmp_path, tmp_path / "data.jsonl")
    assert dark["pixel_values"].max() < 0 < light["pixel_values"].min()
    assert light["input_ids"].unique(return_counts=True)[0].tolist() == [5, builders.PLACEHOLDER]
    assert torch.equal(
        dark["input_ids"] == builders.PLACEHOLDER, light["input_ids"] == builders.PLACEHOLDER
    )
    for data in ("data.jsonl", "photos"):
        artifact = npucc.compile(
            tmp_path, calibration=tmp_path / data, allocator="greedy", quant="w8a16", task="forward"
        )
        assert artifact.report.quantization.samples == 2
