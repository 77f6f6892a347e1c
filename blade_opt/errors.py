"""The errors that users see, and the wording they share."""

import difflib
from collections.abc import Iterable


class BladeError(Exception):
    """Base of every error that a user can cause and fix."""


class ConfigError(BladeError):
    """An option, a shape override or a YAML file is wrong."""


class SampleError(BladeError):
    """The samples are missing, do not fit the module, or make it raise."""


class CompilationError(BladeError):
    """`require_full_compilation` was set and some op stays in Torch."""


class UnpreparedCallError(BladeError):
    """`on_miss="raise"` was set and a call left what was prepared."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or lists a few."""
    names = sorted(known)
    if near := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {near[0]!r}?"
    return f"Known: {', '.join(names[:16]) or 'none'}{', ...' if len(names) > 16 else ''}."


def summarize(error: BaseException) -> str:
    """One line on the root cause of an exception."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    # TorchScript puts its own traceback first and the cause last.
    line = lines[-1] if "TorchScript interpreter" in lines[0] else lines[0]
    return f"{type(error).__name__}: {line[:400]}"
