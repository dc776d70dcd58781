"""From raw data to an answer in the task's terms: compile, run and verify on small models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf
from PIL import Image

from models import builders
from npucc.data.built_in import babble, dead_leaves

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 32}
GREEDY = ("--allocator", "greedy", "-o", "m.nxq")


def done(result):
    assert result.status == 0, result.err
    return result.out


def verified(npucc, *arguments):
    return json.loads(npucc("verify", "m.nxq", "model", "--json", *arguments).out)


@pytest.fixture
def photos(npucc):
    Path("photos").mkdir()
    for n in range(6):
        dead_leaves(n).resize((60, 40 + n)).save(f"photos/{n}.png")


def save_processor(kind, **fields):
    fields = {"image_processor_type": kind, **fields}
    Path("model/preprocessor_config.json").write_text(json.dumps(fields))


@pytest.fixture
def classifier(photos):
    labels = {n: f"[b]kind {n}" for n in range(8)}
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], id2label=labels)
    hf.ResNetForImageClassification(config).save_pretrained("model")
    save_processor("ViTImageProcessor", size={"height": 32, "width": 32})


def test_a_classifier_names_its_classes_without_the_model(npucc, classifier):
    report = json.loads(
        done(npucc("compile", "model", "--calibration", "photos", "--json", *GREEDY))
    )
    assert report["quantization"]["metric"]["name"] == "top-1"
    result = verified(npucc, "--inputs", "photos")
    assert (result["passed"], result["files"]) == (True, 6)
    assert (result["metric"]["name"], result["metric"]["samples"]) == ("top-1", 6)
    shutil.rmtree("model")
    assert done(npucc("run", "m.nxq", "--inputs", "photos/0.png")).count("%  [b]kind ") == 5


def test_a_picture_that_fills_a_batch_is_one_answer(npucc, classifier):
    shapes = ("--shapes", "pixel_values=4x3x32x32")
    done(npucc("compile", "model", "--calibration", "photos", *shapes, *GREEDY))
    metric = verified(npucc, "--inputs", "photos")["metric"]
    assert (metric["answers"], metric["decides"]) == (6, False)


def test_another_size_gets_the_whole_picture(npucc, classifier):
    shapes = ("--shapes", "pixel_values=1x3x16x24", "--quant", "none")
    done(npucc("compile", "model", *shapes, *GREEDY))
    done(npucc("run", "m.nxq", "--inputs", "photos/0.png", "-o", "y.npz"))
    resized = Image.open("photos/0.png").resize((24, 16), Image.Resampling.BILINEAR)
    x = torch.tensor(np.array(resized)).permute(2, 0, 1)[None] / 127.5 - 1
    expected = hf.ResNetForImageClassification.from_pretrained("model")(x).logits.detach()
    np.testing.assert_allclose(np.load("y.npz")["logits"], expected, atol=2e-3)


def test_the_worst_sample_is_named(npucc, classifier):
    Image.new("RGB", (9, 9), (128, 130, 126)).save("flat.png")
    done(npucc("compile", "model", "--calibration", "flat.png", "--quant", "w8a8", *GREEDY))
    Path("list.txt").write_text("flat.png\nphotos/3.png\nflat.png\n")
    result = verified(npucc, "--inputs", "list.txt")
    assert (result["passed"], result["samples"]) == (False, 3)
    assert result["worst"][0]["name"].endswith("3.png")
    assert [each["code"] for each in result["diagnostics"]] == ["W501", "E504"]


def test_a_metric_that_is_asked_for_decides(npucc, classifier):
    done(npucc("compile", "model", "--calibration", "photos", *GREEDY))
    Path("own.py").write_text("def most(expected, actual):\n    return 0.9\n")
    asked = ("--inputs", "photos", "--metric", "own.py:most")
    assert not verified(npucc, *asked)["passed"]
    assert verified(npucc, *asked, "--min-agreement", "0.8")["passed"]


def test_a_detectors_boxes_are_in_the_pictures_pixels(npucc, photos):
    config = hf.YolosConfig(**SMALL, image_size=[32, 32], num_detection_tokens=4, num_labels=2)
    model = hf.YolosForObjectDetection(config)
    model.class_labels_classifier.layers[-1].bias.data[1] = 4
    model.save_pretrained("model")
    save_processor("YolosImageProcessor", size={"shortest_edge": 32, "longest_edge": 64})
    shapes = ("--shapes", "pixel_values=1x3x32x32")
    done(npucc("compile", "model", "--calibration", "photos", *shapes, *GREEDY))
    metric = verified(npucc, "--inputs", "photos")["metric"]
    assert (metric["name"], metric["agreement"], metric["answers"]) == ("detections", 1, 48)
    first, *_ = done(npucc("run", "m.nxq", "--inputs", "photos/0.png")).splitlines()
    label, corners = first.split(" at ")
    assert label.startswith("LABEL_1")
    assert json.loads(f"[{corners}]") == pytest.approx([15, 10, 45, 30], abs=0.5)


def test_a_detector_with_a_pixel_mask_runs_on_a_photo(npucc, photos):
    stages = {"hidden_sizes": [8], "depths": [1], "out_features": ["stage1"]}
    layers = {
        f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "ffn_dim")
    }
    backbone = {"backbone_config": hf.ResNetConfig(embedding_size=8, **stages)}
    if hf.__version__.startswith("4."):
        backbone |= {"use_timm_backbone": False, "use_pretrained_backbone": False, "backbone": None}
    model = hf.DetrForObjectDetection(
        hf.DetrConfig(d_model=16, num_queries=3, **layers, **backbone)
    )
    model.class_labels_classifier.bias.data[1] = 9
    model.save_pretrained("model")
    save_processor("DetrImageProcessor", size={"shortest_edge": 32, "longest_edge": 64})
    done(npucc("compile", "model", "--quant", "none", "--shapes", "1x3x32x32", *GREEDY))
    answers = done(npucc("run", "m.nxq", "--inputs", "photos/0.png")).splitlines()
    assert sum(line.startswith("LABEL_1") for line in answers) == 3


@pytest.mark.parametrize("shapes", [(), ("--shapes", "input_ids=3x8,attention_mask=3x8")])
def test_a_tagger_labels_each_real_token(npucc, shapes):
    config = hf.BertConfig(**SMALL, vocab_size=16, num_labels=3)
    hf.BertForTokenClassification(config).save_pretrained("model")
    builders.save_tokenizer(Path("model"))
    done(npucc("compile", "model", *shapes, *GREEDY))
    Path("text.txt").write_text("a b\n\nc a b c\n")
    metric = verified(npucc, "--inputs", "text.txt")["metric"]
    assert (metric["name"], metric["samples"], metric["answers"]) == ("labels", 2, 8)
    lines = done(npucc("run", "m.nxq", "--prompt", "c a")).splitlines()
    assert [line.split()[0] for line in lines[1:3]] == ["c", "a"]


@pytest.fixture
def recognizer(npucc):
    front_end = {"conv_dim": [8, 8], "conv_stride": [20, 20], "conv_kernel": [20, 20]}
    config = hf.Wav2Vec2Config(**SMALL, **front_end, vocab_size=5, num_conv_pos_embeddings=4)
    model = hf.Wav2Vec2ForCTC(config)
    Path("vocab.json").write_text(json.dumps({"<pad>": 0, "|": 1, "A": 2, "B": 3, "<unk>": 4}))
    hf.Wav2Vec2CTCTokenizer("vocab.json").save_pretrained("model")
    hf.Wav2Vec2FeatureExtractor().save_pretrained("model")
    Path("clips").mkdir()
    for n in range(4):
        soundfile.write(f"clips/{n}.wav", babble(n)[:8000], 8000)

    def save_without(name):
        kept = {key: each for key, each in model.state_dict().items() if name not in key}
        model.save_pretrained("model", state_dict=kept)

    return save_without


def test_a_recognizer_prints_its_transcript(npucc, recognizer):
    recognizer("masked_spec_embed")  # only training reads it
    done(npucc("compile", "model", "--calibration", "clips", *GREEDY))
    assert "f32[1,160000]" in done(npucc("inspect", "m.nxq"))
    metric = verified(npucc, "--inputs", "clips")["metric"]
    assert (metric["name"], metric["samples"]) == ("transcript", 4)
    words = done(npucc("run", "m.nxq", "--audio", "clips/0.wav")).replace("<unk>", "")
    assert {"A", "B"} >= set("".join(words.split())) != set()


def test_a_missing_weight_that_is_read_is_refused(npucc, recognizer):
    recognizer("lm_head.weight")
    status, _, err = npucc("compile", "model", *GREEDY)
    assert (status, "such as lm_head.weight" in err) == (1, True)


def test_a_recipe_is_kept_in_the_artifact(npucc, photos):
    load = "lambda: (torch.nn.Identity().eval(), (torch.ones(1, 8, 8, 3),))"
    Path("net.py").write_text(f"import torch\nload = {load}")
    Path("npucc.toml").write_text('[preprocess]\nchannels = "bgr"\nmean = [0, 0, 1]\n')
    done(npucc("compile", "net.py:load", "--config", "npucc.toml", *GREEDY))
    Image.new("RGB", (5, 9), "blue").save("blue.png")
    done(npucc("run", "m.nxq", "--inputs", "blue.png", "-o", "y.npz"))
    assert np.load("y.npz")["output"][0, 3, 3].tolist() == [1, 0, -1]


def test_a_picture_without_a_way_to_prepare_it(npucc, photos):
    status, _, err = npucc("compile", "customer.py:classifier", "--calibration", "photos", *GREEDY)
    assert (status, "--preprocess" in err) == (1, True)
    status, _, err = npucc("compile", "customer.py:classifier", "--preprocess", "yolo", *GREEDY)
    assert (status, "no input for a picture" in err) == (2, True)
