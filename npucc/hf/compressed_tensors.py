"""Reads a checkpoint that llm-compressor quantized (compressed-tensors), keeping its integers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from npucc.hf.checkpoint import Loader, stored_paths, stored_tensors
from npucc.interp.integer_weight import IntegerWeight, QuantizedSource, pack

# A group's scale becomes a whole multiple of its row's, up to this: 4-bit rows then fit 16 bits.
_MAX_STEP = 2047


def quantization_of(config: Any) -> dict[str, Any] | None:
    """Take the description out of `config`, so that the model is built with plain layers."""
    found = None
    for each in (config, config.get_text_config()):
        found = found or vars(each).get("quantization_config")
        vars(each).pop("quantization_config", None)
    if not found:
        return None
    described: dict[str, Any] = found if isinstance(found, dict) else found.to_dict()
    if described.get("quant_method") != "compressed-tensors":
        raise LookupError(
            f"it is quantized by {described.get('quant_method')}, and only compressed-tensors is"
            " read"
        )
    for name in ("transform_config", "sparsity_config"):
        if (extra := described.get(name)) and extra.get("format") != "dense":
            raise LookupError(f"its {name} is not supported")
    for scheme in _schemes(described):
        weights = scheme["weights"]
        is_by_rows = weights.get("strategy") in ("tensor", "channel", "group")
        if (
            weights.get("type", "int") != "int"
            or weights["num_bits"] not in (4, 8)
            or not is_by_rows
        ):
            raise LookupError(
                f"its weights are {weights.get('type')}{weights['num_bits']} by"
                f" {weights.get('strategy')},"
                " and only int4 and int8 by tensor, channel or group are read"
            )
    return described


def _schemes(described: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [each for each in described.get("config_groups", {}).values() if each.get("weights")]


def _matches(entries: list[str], module: nn.Module, *paths: str) -> bool:
    """Whether a module matches an entry: by its path, the start of one by `re:`, or its class."""
    names = {*paths, *(cls.__name__ for cls in type(module).__mro__)}
    patterns = [entry.removeprefix("re:") for entry in entries if entry.startswith("re:")]
    return not names.isdisjoint(entries) or any(
        re.match(p, path) for p in patterns for path in paths
    )


def ignored_modules(described: Mapping[str, Any], model: Any) -> set[str]:
    spelled, entries = stored_paths(model), described.get("ignore") or []
    return {
        path
        for path, m in model.named_modules()
        if _matches(entries, m, path, spelled.get(path, path))
    }


def _scheme_of(
    described: Mapping[str, Any], module: nn.Module, *paths: str
) -> dict[str, Any] | None:
    """A module's scheme for weights. One that names it comes before one for its whole class."""
    own = (s for s in _schemes(described) if _matches(s.get("targets", []), module, *paths))
    found = min(own, key=lambda s: _matches(s.get("targets", []), module), default=None)
    return found and found["weights"]


def promised(described: Mapping[str, Any], model: Any) -> dict[str, Loader]:
    """The quantized weights as the config describes them: their bits, for a dry run to price."""
    spelled, ignored = stored_paths(model), ignored_modules(described, model)
    return {
        f"{path}.weight": QuantizedSource(
            partial(_read, {}, path, scheme, ()), scheme["num_bits"], module.weight.dtype
        )
        for path, module in model.named_modules()
        if path not in ignored
        and hasattr(module, "weight")
        and (scheme := _scheme_of(described, module, path, spelled.get(path, path)))
    }


def fill(
    source: str, model: Any, described: Mapping[str, Any], dequantize: bool
) -> dict[str, Loader]:
    """Give an empty model its weights. Quantized ones stay empty unless `dequantize`."""
    stored, spelled = stored_tensors(source, model), stored_paths(model)
    loaders: dict[str, Loader] = {}
    for path, module in model.named_modules():
        if f"{path}.weight_scale" in stored:
            if (scheme := _scheme_of(described, module, path, spelled.get(path, path))) is None:
                raise LookupError(f"{path} is quantized, and no scheme of its config targets it")
            if (
                f"{path}.weight_packed" not in stored
                and stored[f"{path}.weight"]().is_floating_point()
            ):
                raise LookupError(f"{path} has scales, but its weights were saved as floats")
            read = partial(_read, stored, path, scheme, tuple(module.weight.shape))
            loaders[f"{path}.weight"] = QuantizedSource(
                read, scheme["num_bits"], module.weight.dtype
            )
    state: dict[str, Tensor] = {}
    for name, own in model.state_dict().items():
        if name in loaders:
            state |= {name: loaders[name]()} if dequantize else {}
        elif name in stored:
            loaders[name] = partial(_converted, stored[name], own.dtype)
            state[name] = loaders[name]()
    model.load_state_dict(state, strict=False, assign=True)
    if getattr(model.config, "tie_word_embeddings", False) and not any(
        f"{path}.weight" in loaders
        for path, m in model.named_modules()
        if m is model.get_output_embeddings()
    ):
        model.tie_weights()
    if missing := [
        name for name, p in model.named_parameters() if p.is_meta and name not in loaders
    ]:
        raise LookupError(f"the checkpoint lacks {len(missing)} weights, such as {missing[0]}")
    return loaders


def _converted(load: Loader, dtype: torch.dtype) -> Tensor:
    return load().to(dtype)


def _read(
    stored: Mapping[str, Loader], path: str, scheme: Mapping[str, Any], shape: tuple[int, ...]
) -> IntegerWeight:
    def part(name: str) -> Tensor | None:
        return stored[f"{path}.{name}"]() if f"{path}.{name}" in stored else None

    (rows, columns), packed, zeros, groups = (
        shape,
        part("weight_packed"),
        part("weight_zero_point"),
        part("weight_g_idx"),
    )
    scales = torch.atleast_2d(stored[f"{path}.weight_scale"]().float())
    scales = scales.expand(rows, -1) if scales.numel() == 1 else scales.reshape(rows, -1)
    bits, group_size = scheme["num_bits"], scheme.get("group_size")
    codes = stored[f"{path}.weight"]() if packed is None else _unpacked(packed, bits)[:, :columns]
    if zeros is not None:
        zeros = _unpacked(zeros.T, bits).T[:rows] if zeros.dtype is torch.int32 else zeros
        zeros = zeros.reshape(-1, scales.shape[1]).expand(rows, -1)
    weight = IntegerWeight(pack(codes, bits), bits, columns, scales[:, 0].contiguous())
    if scales.shape[1] == 1 and (zeros is None or not zeros.any()):
        return weight
    most = _MAX_STEP if scales.shape[1] > 1 else 1
    row_scales = (scales.abs().amax(1) / most).clamp_(min=1e-30)
    if most > 1:  # a power of two keeps most 16-bit scales exact
        row_scales = row_scales.log2().ceil_().exp2_()
    return weight._replace(
        scales=row_scales,
        group_size=group_size if group_size and most > 1 else columns,
        steps=(scales / row_scales[:, None]).round_().to(torch.int16),
        zeros=pack(zeros, bits) if zeros is not None and zeros.any() else None,
        groups=groups.int() if groups is not None and groups.min() >= 0 else None,
    )


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Unpack codes from 32-bit words along the last axis: the first lowest, all made unsigned."""
    raised = words.contiguous().view(torch.uint8)
    if bits == 4:
        raised = torch.stack([raised & 15, raised >> 4], -1).flatten(1)
    return (raised - (1 << bits - 1)).view(torch.int8)
