"""blade_opt makes a PyTorch model fast in one call, and keeps Torch's answer."""

from blade_opt.api import optimize, report, warmup
from blade_opt.compiling import compiled_reports
from blade_opt.config import Config
from blade_opt.errors import (
    BladeError,
    CompilationError,
    ConfigError,
    SampleError,
    UnpreparedCallError,
)
from blade_opt.generation.api import optimize_generation
from blade_opt.saving.api import load, save
from blade_opt.saving.archive import SavedFileError
from blade_opt.serving.export import export_triton
from blade_opt.shape_infer.made_up import Input
from blade_opt.shape_infer.samples import Sample

__all__ = [
    "BladeError",
    "CompilationError",
    "Config",
    "ConfigError",
    "Input",
    "Sample",
    "SampleError",
    "SavedFileError",
    "UnpreparedCallError",
    "compiled_reports",
    "export_triton",
    "load",
    "optimize",
    "optimize_generation",
    "report",
    "save",
    "warmup",
]
