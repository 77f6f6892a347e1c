"""Every option, declared once with its default and its check."""

# ruff: noqa: RUF009  # `_option` is a `field`

import math
import os
import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from blade_opt.errors import ConfigError, suggest
from blade_opt.other_tools import advice_for
from blade_opt.yaml_file import read_yaml

Shape = tuple[int, ...]
ToleranceFunction = Callable[[torch.Tensor, torch.Tensor], bool | None]


@dataclass(frozen=True)
class ShapeOverride:
    """What the user said of one input's range. The samples supply the rest."""

    min: Shape | None = None
    opt: tuple[Shape, ...] = ()
    max: Shape | None = None


def _wrong(key: str, wanted: str, value: object) -> ConfigError:
    return ConfigError(f"{key} must be {wanted}, not {reprlib.repr(value)}.")


def _one_of(*choices: str) -> Callable[[str, Any], str]:
    def check(key: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise _wrong(key, f"one of {', '.join(choices)}", value)
        return value

    return check


def _amount(key: str, value: Any) -> float | None:
    return None if value is None else _size(key, value)


def _size(key: str, value: Any) -> float:
    try:
        number = float(value)  # YAML reads 1e-3 as text
    except (TypeError, ValueError):
        number = math.nan
    if isinstance(value, bool) or not 0 <= number < math.inf:
        raise _wrong(key, "a number, zero or more", value)
    return number


def _tolerance(key: str, value: Any) -> float | ToleranceFunction | None:
    return value if callable(value) else _amount(key, value)


def _count(key: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise _wrong(key, "a whole number, 1 or more", value)
    return value


def _flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise _wrong(key, "true or false", value)
    return value


def _folder(key: str, value: Any) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise _wrong(key, "a folder's path", value)
    return Path(value).expanduser()


def _names(key: str, value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    for item in items:
        # Ints are children of a Sequential, which YAML reads as numbers.
        if not isinstance(item, str | int | torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            raise _wrong(key, 'a list of names (in YAML, quote one such as "0.10")', item)
    return tuple(sorted(str(item).strip() for item in items))


def _op_names(key: str, value: Any) -> tuple[str, ...]:
    """Each name as `namespace::op`, which stands for all overloads and the in-place form."""
    names = []
    for given in _names(key, value):
        parts = re.split(r"::|\.", given.removeprefix("torch.ops."))
        namespace, op = parts[:2] if len(parts) > 1 else ("aten", parts[0])
        if not (namespace.isidentifier() and hasattr(getattr(torch.ops, namespace), op)):
            known = {name.split(".")[0] for name in torch._C._dispatch_get_all_op_names()}
            raise ConfigError(f"{key}: no op {given!r}. {suggest(f'{namespace}::{op}', known)}")
        names.append(f"{namespace}::{op}")
    return tuple(names)


def checked_shape(key: str, value: Any) -> Shape:
    if not isinstance(value, list | tuple) or any(type(n) is not int or n < 0 for n in value):
        raise _wrong(key, "a list of sizes such as [1, 128]", value)
    return tuple(value)


def _override(key: str, value: Any) -> ShapeOverride:
    if isinstance(value, ShapeOverride):
        return value
    if not isinstance(value, Mapping):
        raise _wrong(key, "a mapping with min, opt or max", value)
    for bound in value:
        if bound not in ("min", "opt", "max"):
            hint = suggest(str(bound), ["min", "opt", "max"])
            raise ConfigError(f"{key}: unknown key {bound!r}. {hint}")
    opt = value.get("opt", [])
    if not isinstance(opt, list | tuple) or (opt and not isinstance(opt[0], list | tuple)):
        opt = [opt]
    return ShapeOverride(
        min=checked_shape(f"{key}.min", value["min"]) if "min" in value else None,
        opt=tuple(checked_shape(f"{key}.opt", shape) for shape in opt),
        max=checked_shape(f"{key}.max", value["max"]) if "max" in value else None,
    )


_MAX_RANGES = 32


def _listed(key: str, value: Any) -> list[Any]:
    items = list(value) if isinstance(value, list | tuple) else [value]
    if len(items) > _MAX_RANGES:
        raise ConfigError(f"{key} gives {len(items)} ranges; the limit is {_MAX_RANGES}.")
    return items


def _shapes(key: str, value: Any) -> tuple[dict[str, ShapeOverride], ...]:
    """One mapping per range. The list of ranges may stand at the top or under each input."""
    ranges = []
    for entry in _listed(key, () if value is None else value):
        if not isinstance(entry, Mapping):
            raise _wrong(key, "a mapping from input names to min, opt and max", entry)
        lists = {str(name): _listed(f"{key}.{name}", given) for name, given in entry.items()}
        count = max(map(len, lists.values()), default=0)
        for name, given in lists.items():
            if len(given) not in (1, count):
                raise ConfigError(
                    f"{key}.{name} has {len(given)} ranges where others have {count}."
                )
        ranges += [
            {name: _override(f"{key}.{name}", each[i % len(each)]) for name, each in lists.items()}
            for i in range(count)
        ]
    return tuple(_listed(key, ranges))


def _option(default: Any, check: Callable[[str, Any], Any]) -> Any:
    return field(default=default, metadata={"check": check})


@dataclass(frozen=True, init=False)
class Config:
    """The options of `optimize`; docs/config.md describes each."""

    backend: str = _option("auto", _one_of("auto", "tensorrt", "onnxruntime", "inductor", "fused"))
    precision: str = _option("model", _one_of("model", "fp16", "bf16", "fp8", "int8"))
    tolerance: float | ToleranceFunction | None = _option(None, _tolerance)
    on_miss: str = _option("torch", _one_of("torch", "raise"))
    shapes: tuple[dict[str, ShapeOverride], ...] = _option((), _shapes)
    torch_executed_ops: tuple[str, ...] = _option((), _op_names)
    torch_executed_modules: tuple[str, ...] = _option((), _names)
    min_block_size: int = _option(1, _count)
    require_full_compilation: bool = _option(False, _flag)
    time_budget: float | None = _option(None, _amount)
    cache_dir: Path | None = _option(None, _folder)
    cache_limit: float = _option(10.0, _size)
    dump_dir: Path | None = _option(None, _folder)

    def __init__(self, **options: Any) -> None:
        declared = {option.name: option for option in fields(self)}
        for name in options:
            if name not in declared:
                unknown = f"Unknown option {name!r}. {suggest(name, declared)}"
                raise ConfigError(advice_for(name) or unknown)
        for name, option in declared.items():
            value = option.metadata["check"](name, options.get(name, option.default))
            object.__setattr__(self, name, value)


ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str] | None


def resolve_config(config: ConfigLike, options: Mapping[str, Any]) -> Config:
    """The config in any of its accepted forms, with keyword options laid over it."""
    if isinstance(config, str | os.PathLike):
        config = read_yaml(Path(config).expanduser())
    elif isinstance(config, Config):
        config = vars(config)
    elif not isinstance(config, Mapping | None):
        raise _wrong("config", "a Config, a mapping or the path of a YAML file", config)
    return Config(**{str(name): value for name, value in {**(config or {}), **options}.items()})
