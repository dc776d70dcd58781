"""Stock models with seeded random weights, for `example:NAME`. None needs a download."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch import nn

from npucc.hf.dummy_inputs import DummyInputs, ShapeProbe
from npucc_ir.diagnostics import Code, error

Example = tuple[nn.Module, dict[str, Any]]


def _qwen2_5_vl(probe: ShapeProbe) -> Example:
    """olmOCR-2's architecture at 17 M parameters, with one image in a short prompt."""
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]}
    is_version_4 = transformers.__version__.startswith("4.")
    config = transformers.Qwen2_5_VLConfig(
        text_config={
            "vocab_size": 2048,
            "hidden_size": 512,
            "intermediate_size": 1408,
            "num_hidden_layers": 4,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "rope_scaling" if is_version_4 else "rope_parameters": rope,
        },
        vision_config={
            "depth": 4,
            "hidden_size": 192,
            "intermediate_size": 512,
            "num_heads": 4,
            "out_hidden_size": 512,
            "fullatt_block_indexes": [3],
        },
        image_token_id=2044,
        video_token_id=2045,
        vision_start_token_id=2046,
        vision_end_token_id=2047,
    )
    model = transformers.Qwen2_5_VLForConditionalGeneration(config).eval()
    return model, DummyInputs(model, None).inputs(probe)


def _resnet(probe: ShapeProbe) -> Example:
    """ResNet-18's architecture."""
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=10
    )
    model = transformers.ResNetForImageClassification(config).eval()
    return model, {"pixel_values": torch.randn(1, 3, 224, 224)}


_EXAMPLES = {"qwen2.5-vl": _qwen2_5_vl, "resnet": _resnet}


def build_example(name: str, probe: ShapeProbe) -> Example:
    if name.lower() not in _EXAMPLES:
        help = f"the examples are {', '.join(_EXAMPLES)}"
        raise error(Code.BAD_SOURCE, f"there is no example {name}", help=help)
    return _EXAMPLES[name.lower()](probe)
