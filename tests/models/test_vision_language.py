"""Vision-language models, whose Python reads grids and token ids, compile as they are."""

import pytest
import torch
from torch import nn
from transformers import PreTrainedModel

import npucc
from models import builders
from models.builders import DECODER_LAYERS, TOWER_LAYERS, with_other_content
from models.comparison import assert_agrees, compiled, opaque_inside_blocks
from support import failure_of, operators

FAMILIES = [
    builders.qwen2_5_vl,
    builders.qwen2_5_vl_with_three_images,
    builders.qwen3_vl,
    builders.mistral3,
    builders.moonvit,
]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_reloaded_artifact_matches_on_other_pixels_and_words(family, attention, tmp_path):
    model, inputs = family()
    model.set_attn_implementation(attention)
    compiled(model, inputs).save(tmp_path / "model.nxq")
    artifact = npucc.load(tmp_path / "model.nxq")
    for _ in range(2):
        assert_agrees(artifact, model, with_other_content(inputs))
    kinds, layers = operators(artifact), DECODER_LAYERS + TOWER_LAYERS
    assert (kinds["attention"], kinds["rope"]) == (layers, 2 * layers)
    assert not kinds.keys() & {"softmax", "neg", "rsqrt", "sin", "cos"}
    assert not opaque_inside_blocks(artifact)


def test_qwen2_5_vl_refuses_another_layout_by_name():
    model, inputs = builders.qwen2_5_vl()
    artifact = compiled(model, inputs)
    turned = inputs | {"image_grid_thw": torch.tensor([[1, 10, 6]])}
    assert "image_grid_thw" in str(failure_of("E502", artifact, **turned))
    _, smaller = builders.qwen2_5_vl([(1, 4, 4)])
    assert "input_ids has shape" in str(failure_of("E501", artifact, **smaller))
    failure_of("E502", artifact, **{name: x.roll(1, -1) for name, x in inputs.items()})


def test_qwen2_5_vl_pays_only_for_what_each_window_sees():
    artifact = compiled(*builders.qwen2_5_vl())
    windowed, full = [n.macs for n in artifact._file.graph.nodes if n.op.kind == "attention"][:2]
    windows = [16, 16, 8, 8, 8, 4]
    assert (windowed, full) == (2 * 24 * sum(n * n for n in windows), 2 * 24 * 60 * 60)


def renamed(model):
    """Every module gets a class of another name, and is registered under another name."""

    def look_up(self, name):
        aliases = self.__dict__["aliases"]
        return nn.Module.__getattr__(self, aliases.get(name, name))

    for number, module in enumerate(list(model.modules())):
        members = {"__module__": type(module).__module__}
        if not isinstance(module, nn.ModuleList | nn.Sequential):
            module.aliases = {name: f"part{n}" for n, name in enumerate(module._modules)}
            module._modules = {module.aliases[name]: m for name, m in module._modules.items()}
            members["__getattr__"] = look_up
        # Transformers finds which outputs a whole model records by the name of its class.
        name = type(module).__name__ if isinstance(module, PreTrainedModel) else f"Thing{number}"
        module.__class__ = type(name, (type(module),), members)
    return model


@pytest.mark.parametrize("family", FAMILIES[1:4])
def test_renaming_every_module_changes_nothing_but_names(family):
    model, inputs = family()
    before, after = compiled(model, inputs), compiled(renamed(model), inputs)
    assert any("part" in node.module for node in after.report.nodes)
    assert not any("attn" in node.module for node in after.report.nodes)
    plans = [[(n.name, n.op, n.device) for n in each.report.nodes] for each in (before, after)]
    assert plans[0] == plans[1]
    assert torch.equal(before(**inputs).logits, after(**inputs).logits)
