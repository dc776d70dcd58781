"""The options of a compilation. Each is a flag of `npucc compile` and a keyword of `compile`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from npucc.color.problem import HOST, device_name
from npucc_ir.diagnostics import Code, count, did_you_mean, error
from npucc_targets.cost import CostModel, Precision
from npucc_targets.schema import Target

Scheme = Literal["auto", "w8a8", "w8a16", "w4a8", "w4a16", "none"]
Allocator = Literal["optimal", "greedy"]


class Pin(BaseModel):
    model_config = ConfigDict(frozen=True)

    selector: str
    device: str  # host, npu:N, or npu for any chip

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        device = device.strip().lower()
        if not re.fullmatch(r"host|npu(:(0|[1-9][0-9]*))?", device):
            raise ValueError(
                f"there is no device {device}; the devices are host, npu:N, and npu for any chip"
            )
        return device

    def allows(self, device: int) -> bool:
        return self.device == device_name(device) or (self.device == "npu" and device != HOST)

    def __str__(self) -> str:
        return f"{self.selector}={self.device}"


class Tie(BaseModel):
    """All the nodes that the selectors match share one device."""

    model_config = ConfigDict(frozen=True)

    selectors: Annotated[tuple[str, ...], Field(min_length=1)]

    def __str__(self) -> str:
        return ",".join(self.selectors)


class Options(BaseModel):
    """Everything that shapes an artifact, and is recorded in it. No paths belong here."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    quant: Scheme = "auto"
    allocator: Allocator = "optimal"
    pin: tuple[Pin, ...] = ()
    tie: tuple[Tie, ...] = ()
    chips: Annotated[int, Field(ge=1, le=64)] = 1
    max_segments: Annotated[int, Field(ge=1)] | None = None
    core_mode: str | None = None
    strict: bool = False
    disable_fold: tuple[str, ...] = ()
    drop_float_round_trips: bool = False

    @field_validator("quant", "allocator", "core_mode", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("disable_fold", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @field_validator("pin", mode="before")
    @classmethod
    def _pins(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            return [{"selector": selector, "device": device} for selector, device in value.items()]
        return [
            _parse_pin(each) if isinstance(each, str) else each for each in cls._one_or_many(value)
        ]

    @field_validator("tie", mode="before")
    @classmethod
    def _ties(cls, value: Any) -> Any:
        ties = cls._one_or_many(value)
        return [_parse_tie(each) for each in ties] if isinstance(ties, list | tuple) else ties

    @staticmethod
    def of(**given: Any) -> Options:
        """Options from a user, with a diagnosed error for a bad one."""
        for name in given.keys() - Options.model_fields.keys():
            help = did_you_mean(name, Options.model_fields)
            raise error(Code.BAD_OPTION, f"there is no option {name}", help=help)
        try:
            return Options(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as failure:
            fault = failure.errors()[0]
            name, problem = str(fault["loc"][0]), fault["msg"].removeprefix("Value error, ")
            raise error(Code.BAD_OPTION, f"bad {name} {given[name]!r}: {problem}") from None

    @property
    def scheme(self) -> Scheme:
        """What `quant` comes to."""
        return "w8a16" if self.quant == "auto" else self.quant

    @property
    def precision(self) -> Precision:
        """What the graph is colored for; `none` colors as `w8a16` does."""
        bits = "w8a16" if self.scheme == "none" else self.scheme
        return Precision(*map(int, bits[1:].split("a")))

    def cost_model(self, target: Target) -> CostModel:
        """The costs on `target`, which must offer what these options ask for."""
        mode = self.core_mode or next(iter(target.core_modes))
        if mode not in target.core_modes:
            help = f"it has {', '.join(target.core_modes)}"
            raise error(Code.BAD_OPTION, f"{target.name} has no core mode {mode}", help=help)
        weight_bits, activation_bits = self.precision
        offered = target.precisions
        if weight_bits not in offered.weight_bits or activation_bits not in offered.activation_bits:
            help = (
                f"its weights have {list(offered.weight_bits)} bits, its activations"
                f" {list(offered.activation_bits)}"
            )
            raise error(Code.BAD_OPTION, f"{target.name} can't run {self.scheme}", help=help)
        if target.max_chips and self.chips > target.max_chips.value:
            most = count(int(target.max_chips.value), "chip")
            raise error(Code.BAD_OPTION, f"{target.name} has {most}, not {self.chips}")
        for pin in self.pin:
            if not any(pin.allows(device) for device in range(1 + self.chips)):
                message = f"--pin {pin} names a chip that isn't there with --chips {self.chips}"
                raise error(Code.BAD_OPTION, message, help="chips are numbered from npu:0")
        return CostModel(target, mode)


def _parse_tie(tie: Any) -> Any:
    if isinstance(tie, str):  # a comma inside a pattern's brackets belongs to the pattern
        tie = [part.strip() for part in re.split(r",(?![^{\[]*[}\]])", tie)]
    return {"selectors": tie} if isinstance(tie, list | tuple) else tie


def _parse_pin(text: str) -> dict[str, str]:
    selector, _, device = text.rpartition("=")
    if not selector.strip():
        raise ValueError("a pin is SELECTOR=DEVICE, such as encoder.layer.0=host")
    return {"selector": selector.strip(), "device": device}
