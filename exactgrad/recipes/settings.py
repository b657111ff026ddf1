"""Checks on a recipe's settings, which may come from a damaged file."""

import reprlib
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any, TypeVar, get_type_hints

from exactgrad import softfloat as sf
from exactgrad.errors import ArgumentError, ArgumentTypeError
from exactgrad.hyperparameters import real_bits

_Settings = TypeVar("_Settings")

MAX_STEPS = 10_000_000
MAX_CONTEXT = 2**24
MAX_SEED = 2**64 - 1
_MAX_DECIMAL_LENGTH = 100
# Settings that are newer than their recipe. A golden leaves them out when they have these values.
_IMPLIED = {"micro_batches": 1, "bridged": False}
_KINDS = {int: "a whole number", bool: "true or false", str: "a string"}


def settings_to_json(settings: Any) -> dict[str, Any]:
    values = asdict(settings)
    return {k: v for k, v in values.items() if k not in _IMPLIED or v != _IMPLIED[k]}


def with_implied(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {**_IMPLIED, **mapping}


def settings_from_json(cls: type[_Settings], mapping: Any) -> _Settings:
    """The settings that a JSON object spells out. It must give all but the implied ones."""
    if not isinstance(mapping, Mapping):
        raise ArgumentTypeError(f"the settings must be a JSON object, not {_shown(mapping)}")
    kinds = _kinds_of(cls)
    for name in mapping:
        if name not in kinds:
            raise ArgumentError(f"there is no setting {_shown(name)}")
    mapping = {name: value for name, value in with_implied(mapping).items() if name in kinds}
    for name in kinds:
        if name not in mapping:
            raise ArgumentError(f"the setting {name!r} is missing")
    _require_kinds(kinds, mapping)
    return cls(**mapping)


def require_types(settings: Any) -> None:
    _require_kinds(_kinds_of(type(settings)), vars(settings))


def require_within(settings: Any, **limits: tuple[int, int]) -> None:
    """Each named whole number lies within its (least, most)."""
    for name, (least, most) in limits.items():
        if not least <= (value := getattr(settings, name)) <= most:
            raise ArgumentError(f"{name} must be from {least} to {most:,}, not {_shown(value)}")


def require_decimals(settings: Any, **limits: int) -> None:
    """Each named string is a number from 0 to its limit."""
    for name, most in limits.items():
        text = getattr(settings, name)
        if len(text) > _MAX_DECIMAL_LENGTH:
            raise ArgumentError(f"{name} is past the limit of {_MAX_DECIMAL_LENGTH} characters")
        bits = real_bits(text, name)
        if not (sf.le(0, bits) and sf.le(bits, sf.from_number(most))):
            raise ArgumentError(f"{name} must be from 0 to {most:,}, not {_shown(text)}")


def require_at_most(count: int, limit: int, what: str) -> None:
    """For a product of sizes, each of which may be harmless alone."""
    if count > limit:
        raise ArgumentError(f"these sizes need {count:,} {what}, past the limit of {limit:,}")


def require_context(context: int, most: int) -> None:
    if context > most:
        raise ArgumentError(f"the context is past the model's {most:,} positions")


def _kinds_of(cls: Any) -> dict[str, type]:
    hints = get_type_hints(cls)
    return {field.name: hints[field.name] for field in fields(cls)}


def _require_kinds(kinds: Mapping[str, type], values: Mapping[str, Any]) -> None:
    for name, kind in kinds.items():
        if type(values[name]) is not kind:  # to `isinstance`, true is a whole number
            raise ArgumentTypeError(f"{name} must be {_KINDS[kind]}, not {_shown(values[name])}")


def _shown(value: Any) -> str:
    if isinstance(value, int) and value.bit_length() > 100:
        return f"a number of {value.bit_length():,} bits"
    return reprlib.repr(value)
