"""Every number and constraint of a target says what it rests on."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Basis = Literal["published", "derived", "fitted", "assumed"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Fact(Section):
    basis: Basis
    note: str = ""


class Amount(Fact):
    value: Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Rate(Fact):
    value: Annotated[float, Field(gt=0, allow_inf_nan=False)]
