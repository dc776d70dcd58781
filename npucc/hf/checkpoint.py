"""A safetensors checkpoint, read one tensor at a time and under the loaded model's names."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from npucc_ir.diagnostics import Code, error

Loader = Callable[[], Tensor]

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def require_shards_inside(folder: Path) -> None:
    """Refuse a shard index that points outside its folder, where Transformers would follow it."""
    for index in folder.glob("*.index.json"):
        try:
            shards = set(map(Path, json.loads(index.read_bytes())["weight_map"].values()))
        except (AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError):
            continue  # loading will say what is wrong with it
        if outside := [shard for shard in shards if shard.is_absolute() or ".." in shard.parts]:
            raise error(Code.UNSAFE_FILE, f"{index} names {min(outside)}, outside its own folder")


def stored_tensors(source: str, model: Any) -> dict[str, Loader]:
    """A checkpoint's loaders by the model's names, less tensors that loading merges or splits."""
    rename = _renamer(model)
    loaders: dict[str, Loader] = {}
    for path in _files(source):
        with safe_open(path, "pt") as file:
            keys = file.keys()
        loaders |= {name: partial(_read, path, key) for key in keys if (name := rename(key))}
    return loaders


def streamed_weights(source: str, model: Any) -> dict[str, Loader]:
    """Loaders that can stand for the model's parameters.

    Those are mapped from the files too, but for good: each page that is read would stay resident.
    """
    parameters = dict(model.named_parameters())
    return {
        name: load
        for name, load in stored_tensors(source, model).items()
        if name in parameters and _look_alike(parameters[name].detach(), load())
    }


def _look_alike(own: Tensor, stored: Tensor) -> bool:
    if (own.shape, own.dtype) != (stored.shape, stored.dtype) or not own.is_contiguous():
        return False
    middle = slice(own.numel() // 3, own.numel() // 3 + 64)
    return torch.equal(own.view(-1)[middle], stored.view(-1)[middle])


def _read(path: str, key: str) -> Tensor:
    """Read one tensor through a mapping of its own, which ends with the tensor."""
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_slice(key)[...]
        return tensor


def _files(source: str) -> list[str]:
    def find(name: str) -> str | None:
        try:
            found: str | None = transformers.utils.cached_file(source, name)
        except OSError:
            return None
        return found

    if (single := find(_SINGLE)) is not None:
        return [single]
    if (index := find(_INDEX)) is None:
        return []
    shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    return [transformers.utils.cached_file(source, shard) for shard in shards]


def _renamer(model: Any) -> Callable[[str], str | None]:
    modules, prefix = dict(model.named_modules()), f"{model.base_model_prefix}."
    renamings, converters = _transforms(model)

    def rename(key: str) -> str | None:
        for each in renamings:
            key = each(key)
        if any(each(key) != key for each in converters):
            return None
        spellings = (key, key.removeprefix(prefix), prefix + key)
        return next((name for name in spellings if name.rpartition(".")[0] in modules), None)

    return rename


def _transforms(
    model: Any, reverse: bool = False
) -> tuple[list[Callable[[str], str]], list[Callable[[str], str]]]:
    """What Transformers does to a checkpoint's keys: renamings, and those with a conversion."""
    if transformers.__version__.startswith("4."):
        pairs = getattr(model, "_checkpoint_conversion_mapping", {}).items()
        if reverse:
            pairs = [(f"^{new}", re.sub(r"\(.*\)", "", old.lstrip("^"))) for old, new in pairs]
        return [partial(_first_substitution, list(pairs))], []
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    transforms = get_model_conversion_mapping(model, add_legacy=not reverse)
    converting = [each for each in transforms if isinstance(each, WeightConverter)]
    renaming = [each for each in transforms if not isinstance(each, WeightConverter)]
    if reverse:
        renaming, converting = [each.reverse_transform() for each in reversed(renaming)], []

    def renamed(transform: Any, key: str) -> str:
        new, pattern = transform.rename_source_key(key)
        is_converted = pattern is not None and isinstance(transform, WeightConverter)
        return "" if is_converted else str(new)

    return [partial(renamed, each) for each in renaming], [
        partial(renamed, each) for each in converting
    ]


def _first_substitution(pairs: list[tuple[str, str]], key: str) -> str:
    return next((re.sub(old, new, key) for old, new in pairs if re.search(old, key)), key)


def stored_paths(model: Any) -> dict[str, str]:
    """The checkpoint's spelling of each module path that the loaded model spells otherwise."""
    if not isinstance(model, transformers.PreTrainedModel):
        return {}
    renamings, _ = _transforms(model, reverse=True)
    spelled: dict[str, str] = {}
    for name, _ in model.named_parameters(remove_duplicate=False):
        key = name
        for each in renamings:
            key = each(key)
        own, stored = name.split(".")[:-1], key.split(".")[:-1]
        while own and stored:  # the modules above, for as long as both paths have the same shape
            spelled.setdefault(".".join(own), ".".join(stored))
            if own.pop() != stored.pop():
                break
    for path, _ in model.named_modules():  # one without parameters goes by its parent
        parent, _, last = path.rpartition(".")
        if parent in spelled:
            spelled.setdefault(path, f"{spelled[parent]}.{last}")
    return {path: stored for path, stored in spelled.items() if path != stored}
