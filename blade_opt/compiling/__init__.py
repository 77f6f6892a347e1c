"""`torch.compile(module, backend="blade_opt")`: each of Dynamo's graphs goes through `optimize`."""

from importlib.metadata import entry_points

import torch

from blade_opt.compiling.graphs import backend, compiled_reports

__all__ = ["backend", "compiled_reports"]

# Dynamo loads an installed copy by its entry point, and refuses a name that is registered twice.
if not entry_points(group="torch_dynamo_backends", name="blade_opt"):
    torch._dynamo.register_backend(backend, name="blade_opt")
