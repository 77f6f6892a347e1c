"""A U-Net with the residual blocks of a diffusion model, and none of its attention."""

import torch
from torch import nn
from torch.nn import functional as F

_TIME_WIDTH = 512


def _layer(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, 1, 1))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = _layer(inputs, outputs), _layer(outputs, outputs)
        self.time = nn.Linear(_TIME_WIDTH, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        return self.shortcut(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 128, 3, 1, 1), _layer(128, 3)
        self.down = nn.ModuleList([Block(128, 128), Block(128, 256)])
        self.shrink = nn.ModuleList(nn.Conv2d(width, width, 3, 2, 1) for width in (128, 256))
        self.middle, self.up = Block(256, 512), nn.ModuleList([Block(768, 256), Block(384, 128)])

    def forward(self, x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        x, skipped = self.stem(x), []
        for block, shrink in zip(self.down, self.shrink):
            skipped.append(block(x, time))
            x = shrink(skipped[-1])
        x = self.middle(x, time)
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), skipped.pop()], 1), time)
        return self.head(x)


def noisy_images(batch: int, device: str) -> tuple[torch.Tensor, ...]:
    shapes = (batch, 3, 128, 128), (batch, _TIME_WIDTH)
    return tuple(torch.randn(shape, device=device, dtype=torch.float16) for shape in shapes)
