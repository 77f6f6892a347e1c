"""`export_triton`: adding one version of a model to a repository."""

import json
import math
import os
import re
import secrets
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from blade_opt.calls import Call
from blade_opt.errors import BladeError, SampleError, summarize
from blade_opt.generation.generator import Generator
from blade_opt.runtime.module import session_of
from blade_opt.saving.api import save
from blade_opt.saving.archive import replacing
from blade_opt.saving.modules import needs_module
from blade_opt.serving.interface import config_text
from blade_opt.serving.modules import signature_for
from blade_opt.serving.version import EXAMPLE, MODEL, SETTINGS, open_service
from blade_opt.shape_infer.samples import each_sample

_NAME = re.compile(r"\w[\w.-]{0,127}")  # Triton hands it to a shell unquoted
_CONFIG = "config.pbtxt"
_MODEL_PY = "from blade_opt.serving.backend import TritonPythonModel  # noqa: F401\n"


def export_triton(
    fast: Any,
    repository: str | os.PathLike[str],
    name: str,
    *,
    version: int | None = None,
    batching: bool = False,
    instances: int = 1,
    queue_delay_ms: float = 2.0,
    generate: Mapping[str, Any] | None = None,
    module: str | None = None,
    sample_inputs: Any = None,
) -> Path:
    """Writes a model for Triton's Python backend, and returns the new version's folder.

    `batching` says that rows are independent, so requests may share a call; generation always
    batches. `instances` is the count on each GPU. docs/deployment.md describes every option.
    """
    _check_options(name, version, instances, queue_delay_ms)
    settings, example = _settings(fast, batching, generate, module, sample_inputs)
    device, home = session_of(fast).device, Path(repository).expanduser() / name
    draft = home / f".{secrets.token_hex(8)}.partial"  # Triton reads only folders named by a number
    try:
        numbers = [int(each.name) for each in _versions(home)]
        if version in numbers:
            raise BladeError(f"{home / str(version)} exists, and a version is never overwritten.")
        draft.mkdir(parents=True)
        save(fast, draft / MODEL)
        (draft / SETTINGS).write_text(settings, encoding="utf-8")
        (draft / "model.py").write_text(_MODEL_PY, encoding="utf-8")
        if example is not None:
            torch.save(example, draft / EXAMPLE)
        # Loaded as the server will load it, so that what would fail there fails here.
        interface = open_service(draft, device).warm_up()
        delay = round(queue_delay_ms * 1000)
        config = config_text(name, interface, device.type == "cuda", instances, delay)
        (draft / _CONFIG).write_text(config, encoding="utf-8")
        folder = draft.rename(home / str(version or max(numbers, default=0) + 1))
        _publish_config(home, folder)
    except OSError as error:
        raise BladeError(f"Cannot write to {home}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if home.is_dir() and not any(home.iterdir()):  # Triton refuses to start on an empty model
            home.rmdir()
    return folder


def _check_options(name: Any, version: Any, instances: Any, delay: Any) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise BladeError(f"A model's name has only letters, digits, _, . and -, unlike {name!r}.")
    for key, count in (("version", 1 if version is None else version), ("instances", instances)):
        if type(count) is not int or count < 1:
            raise BladeError(f"{key} must be a whole number, 1 or more, not {count!r}.")
    if type(delay) not in (int, float) or not 0 <= delay < math.inf:
        raise BladeError(f"queue_delay_ms must be a number, zero or more, not {delay!r}.")


def _settings(
    fast: Any, batching: bool, generate: Any, module: Any, sample_inputs: Any
) -> tuple[str, list[Any] | None]:
    """The text of settings.json, and the leaves of a real call if there is one."""
    session, generates = session_of(fast), isinstance(fast, Generator)
    if not isinstance(module, str | None):
        raise BladeError('The server imports the module, so name it as "package.module:factory".')
    if module is None and (cause := needs_module(fast)):
        raise BladeError(f'{cause}. Name the original as module="package.module:factory".')
    if generate is not None and not (generates and isinstance(generate, Mapping)):
        raise BladeError("generate is a mapping of options, for a model from optimize_generation.")
    if generates and sample_inputs is not None:
        raise BladeError("Generation needs no sample_inputs. Give its options as generate.")
    if batching and session.has_state:
        raise BladeError("Cannot batch requests: calls change the module's state.")
    kind, example = (0, None) if sample_inputs is None else _example(fast, sample_inputs)
    settings = {"kind": kind, "batching": bool(batching), "module": module}
    try:
        return json.dumps({**settings, "generate": dict(generate or {})}, indent=2), example
    except TypeError as error:
        raise BladeError(f"generate must hold plain values: {summarize(error)}") from error


def _example(fast: Any, sample_inputs: Any) -> tuple[int, list[Any]]:
    sample, kinds = next(iter(each_sample(sample_inputs))), list(session_of(fast).ranges)
    try:
        call = Call.bind(signature_for(fast), sample.args, sample.kwargs)
    except TypeError as error:
        raise SampleError(f"The sample does not fit the module: {error}") from error
    if call.kind not in kinds:
        raise SampleError("optimize saw no call with the sample's dtypes, devices and flags.")
    return kinds.index(call.kind), list(call.copy().leaves)


def _versions(home: Path) -> list[Path]:
    found = home.iterdir() if home.is_dir() else ()
    return sorted((each for each in found if each.name.isdecimal()), key=lambda e: int(e.name))


def _publish_config(home: Path, new: Path) -> None:
    """Triton serves the highest version, by the one config that users may have edited."""
    current, versions = home / _CONFIG, _versions(home)
    written = [(v / _CONFIG).read_bytes() for v in versions if (v / _CONFIG).exists()]
    if new != versions[-1]:
        return
    if not current.exists() or current.read_bytes() in written:
        with replacing(current) as file:
            file.write(written[-1])
    elif written[-2:-1] != written[-1:]:
        warnings.warn(
            f"{current} was edited, so it is kept. Compare {new / _CONFIG}.", stacklevel=3
        )
