"""The parameters that a module is called with."""

import inspect
import sys

from torch import nn
from torch.jit import ScriptModule

from blade_opt.capture.torchscript.jit import signature_of


def forward_signature(module: nn.Module) -> inspect.Signature:
    if isinstance(module, ScriptModule):
        return signature_of(module)
    if sys.version_info < (3, 14):
        return inspect.signature(module.forward)
    from annotationlib import Format

    # An annotation may name what only a type checker imports.
    return inspect.signature(module.forward, annotation_format=Format.FORWARDREF)
