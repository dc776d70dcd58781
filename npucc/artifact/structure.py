"""The nests of containers that a model takes and returns, as a file stores them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

# What stands for npucc's own `Record` class. It is a fixed name, and not a path to import.
RECORD = "npucc.runtime.structure:Record"


class _Part(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", validate_by_name=True, serialize_by_alias=True
    )


class TensorRef(_Part):
    tensor: StrictInt  # the number of a graph's input or output


class Items(_Part):
    items: list[Structure]
    kind: Annotated[Literal["list", "tuple"], Field(alias="as")]


class NamedItems(_Part):
    items: list[Structure]
    kind: Annotated[Literal["namedtuple"], Field(alias="as")] = "namedtuple"
    names: list[str]

    @model_validator(mode="after")
    def _names_fit(self) -> Self:
        if len(self.names) != len(self.items):
            raise ValueError("each item needs one name")
        return self


class Fields(_Part):
    fields: list[tuple[Plain, Structure]]
    kind: Annotated[str, Field(alias="as")]  # dict, or a class as module:name


class Array(_Part):
    array: list[Plain]
    of: str
    shape: list[int]


class Scalar(_Part):
    value: bool | int | float | str | None


class NonFinite(_Part):
    float: Literal["inf", "-inf", "nan"]


class TorchDtype(_Part):
    dtype: str


class TorchDevice(_Part):
    device: str


class ClassRef(_Part):
    name: Annotated[str, Field(alias="class")]


class Unstorable(_Part):
    other: str  # its class, or a function's name


Plain = Scalar | NonFinite | TorchDtype | TorchDevice | ClassRef | Unstorable
Structure = TensorRef | Items | NamedItems | Fields | Array | Plain


def children(structure: Structure) -> list[tuple[object, Structure]]:
    """The parts of a container, each with its position or key. A leaf has none."""
    if isinstance(structure, Fields):
        return [(getattr(key, "value", None), part) for key, part in structure.fields]
    return list(enumerate(structure.items)) if isinstance(structure, Items | NamedItems) else []


def walk(structure: Structure, path: str = "") -> Iterator[tuple[str, Structure]]:
    """A structure and all that is inside it, each with its dotted path."""
    yield path, structure
    for key, part in children(structure):
        yield from walk(part, f"{path}.{key}" if path else str(key))


def tensor_numbers(structure: Structure) -> list[int]:
    return [part.tensor for _, part in walk(structure) if isinstance(part, TensorRef)]
