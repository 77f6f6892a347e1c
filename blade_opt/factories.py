"""A model by the name of the code that makes it, for the command line and for a server."""

import functools
import importlib
import sys

from torch import nn

from blade_opt.errors import BladeError, summarize


def make_model(name: str) -> nn.Module:
    """`name` is `package.module:factory`. The factory takes no arguments, or is the model."""
    sys.path.insert(0, "")
    try:
        module_name, _, attribute = name.partition(":")
        found = functools.reduce(
            getattr, attribute.split("."), importlib.import_module(module_name)
        )
        model = found if isinstance(found, nn.Module) else found()  # type: ignore[operator]
    except Exception as error:  # the user's code
        raise BladeError(f"Cannot make the model {name}: {summarize(error)}") from error
    if not isinstance(model, nn.Module):
        raise BladeError(f"{name} gave a {type(model).__name__}, not an nn.Module.")
    return model
