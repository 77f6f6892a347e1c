"""The files in one version's folder, and the service that they make."""

import json
from pathlib import Path
from typing import Any

import torch

from blade_opt.factories import make_model
from blade_opt.generation.generator import Generator
from blade_opt.saving.api import load
from blade_opt.serving.generation import GenerationService
from blade_opt.serving.interface import Service
from blade_opt.serving.modules import ModuleService

MODEL, SETTINGS, EXAMPLE = "model.blade", "settings.json", "example.pt"


def open_service(folder: Path, device: torch.device | str) -> Service:
    settings: dict[str, Any] = json.loads((folder / SETTINGS).read_text(encoding="utf-8"))
    module = settings["module"] and make_model(settings["module"])
    fast = load(folder / MODEL, device, module)
    if isinstance(fast, Generator):
        return GenerationService(fast, settings["generate"])
    path = folder / EXAMPLE
    example = torch.load(path, "cpu", weights_only=True) if path.exists() else None
    return ModuleService(fast, settings["kind"], settings["batching"], example)
