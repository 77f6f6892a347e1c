"""blade_opt makes a PyTorch model fast in one call, and keeps Torch's answer."""

from blade_opt.api import optimize, report, warmup
from blade_opt.config import Config
from blade_opt.errors import (
    BladeError,
    CompilationError,
    ConfigError,
    SampleError,
    UnpreparedCallError,
)
from blade_opt.generation.api import optimize_generation
from blade_opt.shape_infer.samples import Sample

__all__ = [
    "BladeError",
    "CompilationError",
    "Config",
    "ConfigError",
    "Sample",
    "SampleError",
    "UnpreparedCallError",
    "optimize",
    "optimize_generation",
    "report",
    "warmup",
]
