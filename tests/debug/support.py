"""Models and conversions that several of these tests use."""

import torch
from torch import nn

from blade_opt.backends.onnx.ops import OWN_CONVERSIONS


def convert_tanh_as(monkeypatch, convert):
    monkeypatch.setitem(OWN_CONVERSIONS, torch.ops.aten.tanh.default, convert)


def blocks(count, width=8):
    layers = [nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(count)]
    return nn.Sequential(*layers).eval()
