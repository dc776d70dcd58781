"""Opens a `.pt2` file: checks what it calls, and holds its tensors."""

from __future__ import annotations

import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from npucc.frontend.file_model import DeclaredInput, made_up, missing_operators
from npucc.frontend.pt2 import trees
from npucc.frontend.pt2.archive import DTYPES, Archive
from npucc.frontend.pt2.interpreter import (
    ExportedModel,
    Json,
    all_nodes,
    function_of,
    place_of,
    stored_name,
)
from npucc.frontend.sources.base import Request, Source
from npucc.frontend.sources.graph_file import GraphFileSource
from npucc_ir.diagnostics import Code, NpuccError, Place, describe, error
from npucc_ir.limits import MAX_NODES, require_within

SCHEMA = 8  # the major version of the program's JSON
_PROGRAM, _EXAMPLE = "models/model.json", "data/sample_inputs/model.pt"
_SAVE_AGAIN = "save it again with torch.export.save, in PyTorch 2.8 or later"


def open_pt2(name: str, request: Request) -> Source:
    path = Path(name)
    try:
        with closing(Archive(path, request.trust)) as archive:
            model, example = _open(archive)
    except NpuccError:
        raise
    except zipfile.BadZipFile:
        message = f"{path} is not a .pt2 file, or it is truncated"
        raise error(Code.BAD_SOURCE, message, help=_SAVE_AGAIN) from None
    except Exception as failure:  # any part of the JSON may be missing or of another type
        message = f"can't read the program in {path}: {describe(failure, 200)}"
        raise error(Code.BAD_SOURCE, message, help=_SAVE_AGAIN) from failure
    return GraphFileSource.of(model, request, kwargs=example)


def _open(archive: Archive) -> tuple[ExportedModel, dict[str, Any]]:
    if _PROGRAM not in archive:
        message = f"{archive.path} is truncated, holds no exported program, or is in an old format"
        raise error(Code.BAD_SOURCE, message, help=_SAVE_AGAIN)
    program = archive.json(_PROGRAM)
    if (schema := program["schema_version"]["major"]) != SCHEMA:
        raise ValueError(f"it has schema {schema}, and npucc reads schema {SCHEMA}")
    if "byteorder" in archive and bytes(archive.read("byteorder")) != b"little":
        raise ValueError("it is big-endian")
    module = program["graph_module"]
    stored = archive.tensors("weights") | archive.tensors("constants")
    example = archive.unpickled(_EXAMPLE) if _EXAMPLE in archive else None
    if places := list(_refusals(module["graph"])):
        help = "load the library that defines a custom operator with --plugin"
        raise missing_operators(archive.path.name, places, help)

    call = module["module_call_graph"][0]["signature"]
    positional, keywords = json.loads(call["in_spec"])[1]["children_spec"]
    count = len(positional["children_spec"])
    names = (call.get("forward_arg_names") or [f"arg{n}" for n in range(count)])[:count]
    names.extend(trees.keys_of(keywords, {}) or ())
    specs = dict(zip(names, positional["children_spec"] + keywords["children_spec"], strict=True))
    paths = [path for name, spec in specs.items() for path, _ in trees.leaves(spec, None, name)]
    inputs = zip(module["signature"]["input_specs"], module["graph"]["inputs"], strict=True)
    arguments = dict(zip(paths, (a for spec, a in inputs if not stored_name(spec)), strict=True))
    metas = {
        path: module["graph"]["tensor_values"][argument["as_tensor"]["name"]]
        for path, argument in arguments.items()
        if "as_tensor" in argument
    }
    declared = [
        DeclaredInput(path, DTYPES[meta["dtype"]], tuple(map(_dimension, meta["sizes"])))
        for path, meta in metas.items()
    ]
    model = ExportedModel(program, specs, json.loads(call["out_spec"])[1], declared)
    model.example_shapes = {path: tuple(map(_hint, meta["sizes"])) for path, meta in metas.items()}
    _hold(model, stored)
    if example:
        return model, dict(zip(names, example[0], strict=False)) | example[1]
    generator = torch.Generator().manual_seed(0)
    flat = (
        made_up(model.declared[path], model.example_shapes[path], generator)
        if path in metas
        else model.value(argument, {})
        for path, argument in arguments.items()
    )
    return model, {name: trees.build(spec, flat, {}) for name, spec in specs.items()}


def _refusals(graph: Json) -> Iterator[Place]:
    for position, node in enumerate(all_nodes(graph)):
        require_within(position, MAX_NODES, "nodes")
        place = place_of(node)
        if isinstance(reason := function_of(node["target"]), str):
            label = node["target"].removeprefix("torch.ops.").removesuffix(".default")
            name = str(node.get("name") or f"node_{position}")
            yield Place(name, label.replace(".", "::", 1), "", *place, (("why", reason),))


def _dimension(size: Json) -> int | str:
    if "as_int" in size:
        return int(size["as_int"])
    text = re.sub(r"Symbol\('(\w+)'[^()]*\)", r"\1", size["as_expr"]["expr_str"])
    return re.sub(r"Integer\((-?\d+)\)", r"\1", text)


def _hint(size: Json) -> int:
    return int(size["as_int"] if "as_int" in size else size["as_expr"]["hint"]["as_int"])


def _hold(model: ExportedModel, stored: dict[str, Any]) -> None:
    first_names: dict[int, str] = {}
    for spec in model.program["graph_module"]["signature"]["input_specs"]:
        if (name := stored_name(spec)) is None:
            continue
        if not isinstance(tensor := stored[name], Tensor):
            raise TypeError(f"{name} is not a tensor")
        model.held_as[name] = first_names.setdefault(id(tensor), name)
        if model.held_as[name] == name:
            is_saved = spec.get("buffer", {}).get("persistent", True)
            model.hold(name, tensor.detach(), is_learned="parameter" in spec, is_saved=is_saved)
