"""Small stock Transformers models with random weights, and inputs for them."""

import math

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

IS_VERSION_4 = hf.__version__.startswith("4.")
WORDS = range(3, 90)
PLACEHOLDER, OPEN, CLOSE = 96, 98, 99
MARKERS = {
    "image_token_id": PLACEHOLDER,
    "video_token_id": 97,
    "vision_start_token_id": OPEN,
    "vision_end_token_id": CLOSE,
}
DECODER_LAYERS, TOWER_LAYERS = 2, 3
DECODER = {
    "vocab_size": 100,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": DECODER_LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
TOWER = {"hidden_size": 24, "intermediate_size": 40}
PATCH = 4


def words(*shape):
    return torch.randint(WORDS.start, WORDS.stop, shape)


def text_inputs(ids):
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def prompt(placeholders):
    """Words around a run of placeholders for each image."""
    parts = [words(3)]
    for count in placeholders:
        parts += [torch.tensor([OPEN, *[PLACEHOLDER] * count, CLOSE]), words(2)]
    return text_inputs(torch.cat(parts)[None])


def with_other_content(inputs):
    """Other words and pixels, in the same layout."""
    ids = inputs["input_ids"]
    changed = {"input_ids": torch.where(ids < WORDS.stop, words(*ids.shape), ids)}
    if "pixel_values" in inputs:
        changed["pixel_values"] = torch.randn_like(inputs["pixel_values"])
    return inputs | changed


def decoder(architecture="qwen3", **fields):
    config = hf.AutoConfig.for_model(architecture, **DECODER | fields)
    return hf.AutoModelForCausalLM.from_config(config).eval()


def _packed_images(grids, patch_shape):
    patches = [math.prod(grid) for grid in grids]
    return prompt([count // 4 for count in patches]) | {
        "pixel_values": torch.randn(sum(patches), *patch_shape),
        "image_grid_thw": torch.tensor(grids),
    }


def _qwen_vl(model_class, grids, rope, **tower):
    rope = rope | {"rope_type": "default", "rope_theta": 1e4}
    tower |= {"depth": TOWER_LAYERS, "num_heads": 2, "out_hidden_size": 48, "patch_size": PATCH}
    config = model_class.config_class(
        text_config=DECODER | {"rope_scaling" if IS_VERSION_4 else "rope_parameters": rope},
        vision_config=TOWER | tower,
        **MARKERS,
    )
    inputs = _packed_images(grids, [3 * 2 * PATCH * PATCH])
    if not IS_VERSION_4:
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == PLACEHOLDER).int()
    return model_class(config).eval(), inputs


def qwen2_5_vl(grids=((1, 6, 10),)):
    """Windows of 4 x 4 patches, which the grid doesn't fill, and M-RoPE in sections."""
    model_class, rope = hf.Qwen2_5_VLForConditionalGeneration, {"mrope_section": [2, 2, 2]}
    return _qwen_vl(model_class, grids, rope, window_size=4 * PATCH, fullatt_block_indexes=[1])


def qwen2_5_vl_with_three_images():
    return qwen2_5_vl([(1, 4, 6), (1, 2, 2), (1, 6, 2)])


def qwen3_vl():
    """Interleaved M-RoPE, and image features added between decoder layers."""
    return _qwen_vl(
        hf.Qwen3VLForConditionalGeneration,
        [(1, 2, 6), (1, 4, 2)],
        {"mrope_section": [2, 2, 2], "mrope_interleaved": True},
        num_position_embeddings=25,
        deepstack_visual_indexes=[0, 1],
    )


def mistral3():
    """Two images of different sizes, padded to one, under a block-diagonal mask."""
    tower = TOWER | {"num_hidden_layers": TOWER_LAYERS, "num_attention_heads": 2, "head_dim": 12}
    config = hf.Mistral3Config(
        text_config=hf.MistralConfig(**DECODER, sliding_window=5),
        vision_config=hf.PixtralVisionConfig(**tower, image_size=32, patch_size=PATCH),
        image_token_index=PLACEHOLDER,
    )
    images = {
        "pixel_values": torch.randn(2, 3, 16, 24),
        "image_sizes": torch.tensor([[8, 24], [16, 16]]),
    }
    return hf.Mistral3ForConditionalGeneration(config).eval(), prompt([3, 4]) | images


def moonvit():
    tower = TOWER | {"num_hidden_layers": TOWER_LAYERS, "num_attention_heads": 2}
    config = hf.Kimi_K25Config(
        text_config=hf.Qwen2Config(**DECODER),
        vision_config=tower | {"pos_emb_height": 5, "pos_emb_width": 5, "patch_size": PATCH},
        projection_hidden_size=24,
        **MARKERS,
    )
    inputs = _packed_images([(1, 2, 4), (1, 6, 2)], [3, PATCH, PATCH])
    return hf.Kimi_K25ForConditionalGeneration(config).eval(), inputs


def save_tokenizer(folder, **fields):
    """The words are a, b, c, and w6 to w99; an image's placeholder is <image>."""
    vocabulary = ["<pad>", "<s>", "<unk>", "a", "b", "c", *(f"w{n}" for n in range(6, 100))]
    vocabulary[PLACEHOLDER] = "<image>"
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(vocabulary)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(["<image>"])
    fast = hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", **fields
    )
    fast.save_pretrained(folder)
    return fast
