"""Builds any Transformers architecture at a small size, by the common names of config fields."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from npucc.frontend.empty_models import without_weights

TASKS: dict[str, dict[str, Any]] = {
    "causal-lm": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked-lm": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "image": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
_MAX_PARAMETERS = 400_000_000
_TOKENS = 12
_VOCABULARY = 300

# For each size, the fields that get it.
_DEPTH = (
    "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth num_blocks"
)
_SIZES = {
    _VOCABULARY: "vocab_size vocab_size_per_layer_input",
    96: "intermediate_size ffn_dim d_ff dff n_inner d_inner encoder_ffn_dim decoder_ffn_dim"
    " ffn_hidden_size intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"
    " moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group first_k_dense_replace",
}
_WIDTH = "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim embed_dim"
_HEADS = """num_attention_heads n_head n_heads num_heads encoder_attention_heads
decoder_attention_heads attention_heads"""

Fields = dict[str, Any]


def _set(fields: Fields, names: str, size: int) -> None:
    for name in names.split():
        if type(fields.get(name)) is int and fields[name] > size:
            fields[name] = size


def _shallow(fields: Fields, layers: int) -> None:
    depth = next((fields[n] for n in _DEPTH.split() if type(fields.get(n)) is int), None)
    for name, value in fields.items():
        if isinstance(value, list) and len(value) == depth and depth > layers:
            # One entry a layer: keep the first and, if there is one, a layer of another kind.
            other = next((entry for entry in value if entry != value[0]), value[layers - 1])
            fields[name] = [*value[: layers - 1], other]
        elif "token_id" in name and type(value) is int and value >= _VOCABULARY:
            fields[name] = _VOCABULARY - 1 - value % 7
    _set(fields, _DEPTH, layers)
    _set(fields, "num_kv_shared_layers", 0)
    for size, names in _SIZES.items():
        _set(fields, names, size)


def _narrow(fields: Fields) -> None:
    """Fewer heads of the same width, which is what rotary sections and partial factors rest on."""
    width = next((fields[n] for n in _WIDTH.split() if type(fields.get(n)) is int), None)
    heads = next((fields[n] for n in _HEADS.split() if type(fields.get(n)) is int), None)
    if width and heads and heads > 4:
        _set(fields, _WIDTH, width // heads * 4)
        _set(fields, _HEADS, 4)
        is_grouped = (fields.get("num_key_value_heads") or heads) != heads
        _set(fields, "num_key_value_heads num_kv_heads", 2 if is_grouped else 4)
    elif width and not heads:
        _set(fields, _WIDTH, 256)


def _nested(fields: Fields, change: Callable[[Fields], None]) -> None:
    change(fields)
    for name, value in fields.items():
        if isinstance(value, dict) and name.endswith("config"):
            _nested(value, change)


def _configs(architecture: str) -> Iterator[Any]:
    """From the smallest to the default, since some architectures break when they are shrunk."""
    default = transformers.AutoConfig.for_model(architecture)
    for layers, narrow in ((2, True), (4, True), (2, False), (4, False), (1000, True)):
        fields = default.to_dict()
        _nested(fields, lambda each: _shallow(each, layers))  # noqa: B023 (called at once)
        if narrow:
            _nested(fields, _narrow)
        try:
            yield type(default).from_dict(fields)
        except Exception:
            continue
    yield default


def shrunken_model(task: str, architecture: str) -> Any:
    """The first size at which the architecture runs eagerly."""
    name = TASKS[task][architecture]
    model_class = getattr(transformers, name if isinstance(name, str) else name[0])
    failures = []
    for config in _configs(architecture):
        try:
            if model_class.config_class is type(config.get_text_config()):
                config = config.get_text_config()
            with without_weights():
                parameters = model_class(config).num_parameters()
            if parameters > _MAX_PARAMETERS:
                raise MemoryError(f"it still has {parameters:,} parameters")
            torch.manual_seed(0)
            model = model_class(config).float().eval()
            with torch.no_grad():
                for parameter in model.parameters():  # zero gains would hide whole branches
                    parameter.add_(torch.randn_like(parameter), alpha=0.02)
                if not model(**random_inputs(task, model, 0)).logits.isfinite().all():
                    raise ArithmeticError("its logits are not finite")
            return model
        except Exception as failure:
            failures.append(failure)
    raise failures[0]


def random_inputs(task: str, model: Any, seed: int) -> dict[str, torch.Tensor]:
    random = torch.Generator().manual_seed(seed)
    parameters = inspect.signature(model.forward).parameters
    if task == "image" and "pixel_values" in parameters:
        config = getattr(model.config, "vision_config", model.config)
        size = getattr(config, "image_size", None) or 224
        size = size if isinstance(size, list | tuple) else (size, size)
        return {"pixel_values": torch.randn(1, 3, *size, generator=random)}
    ids = torch.randint(5, 20, (1, _TOKENS), generator=random)
    mask = {"attention_mask": torch.ones_like(ids)} if "attention_mask" in parameters else {}
    return {"input_ids": ids, **mask}
