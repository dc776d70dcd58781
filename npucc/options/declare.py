"""What an option is declared with. Its flag, help, keyword and config key follow from that."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict


@dataclass(frozen=True)
class Flag:
    """Describes an option, in the `Annotated` type of its field."""

    help: str  # the default is added to it
    metavar: str | None = None
    short: str = ""  # a second flag, such as -o
    for_generating: bool = False  # giving it implies `--task generate`
    what_if: bool = False  # it changes nothing before coloring, so an artifact can be asked


class OptionGroup(BaseModel):
    """Options that `--help` lists together. Each field has a `Flag`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    heading: ClassVar[str]

    @classmethod
    def flags(cls) -> dict[str, Flag]:
        return {
            name: next(each for each in field.metadata if isinstance(each, Flag))
            for name, field in cls.model_fields.items()
        }

    @classmethod
    def heading_of(cls, name: str) -> str:
        groups = (base for base in cls.__mro__ if issubclass(base, OptionGroup))
        return next(group.heading for group in groups if name in group.__annotations__)

    @classmethod
    def value_type(cls, name: str) -> Any:
        """An option's type, without the None that leaves it unset."""
        hint = cls.model_fields[name].annotation
        if type(None) in get_args(hint):
            hint = next(each for each in get_args(hint) if each is not type(None))
        return get_args(hint)[0] if get_origin(hint) is Annotated else hint


def any_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def one_or_many(value: Any) -> Any:
    return (value,) if isinstance(value, str | os.PathLike) else value


ANY_CASE = BeforeValidator(any_case)
ONE_OR_MANY = BeforeValidator(one_or_many)
