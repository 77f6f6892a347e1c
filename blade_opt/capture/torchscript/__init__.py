"""The TorchScript front end."""

# From where they are defined, since Torch 2.16 took them out of `torch.jit`.
from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._serialization import load, save
from torch.jit._trace import trace

__all__ = ["freeze", "load", "save", "script", "trace"]
