"""Resizing ops whose ONNX forms are right for some sizes only."""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from blade_opt.ir.nodes import families, packet, value

NEAREST = families(
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d "
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d"
)
_ADAPTIVE = families(
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d "
    "_adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d"
)
_EXACT_FACTORS = (1, 2, 4, 8, 16, 32)


def nearest_by_index(op: Any, given: dict[str, Any]) -> Any:
    """Torch multiplies by a rounded ratio where ONNX divides, and so picks other pixels."""
    image, centred = next(iter(given.values())), "exact" in op.name()
    sides, scales = image.shape[2:], given.get("scale_factors")
    if "scale_factors" not in given:
        scales = [given[key] for key in given if key.startswith("scales")]
    scales = scales or [None] * len(sides)
    sizes = given["output_size"] or [torch.sym_int(n * scale) for n, scale in zip(sides, scales)]
    if all(map(_is_exact, sides, sizes, scales)):
        return NotImplemented
    options: dict[str, Any] = {"dtype": torch.float32, "device": image.device}
    for dim, (side, size, scale) in enumerate(zip(sides, sizes, scales), 2):
        whole = torch.full((), side, **options)
        ratio = 1 / scale if scale else whole / torch.full((), size, **options)
        places = (torch.arange(size, **options) + 0.5 * centred) * ratio
        image = image.index_select(dim, torch.where(places < whole, places, whole - 1).long())
    return image


def _is_exact(side: Any, size: Any, scale: float | None) -> bool:
    if scale:
        return scale in _EXACT_FACTORS
    return any(statically_known_true(size == factor * side) for factor in _EXACT_FACTORS)


def refuse_varying_windows(node: fx.Node) -> str | None:
    """Decomposing such a pool would fix the sizes, and send every other size to Torch whole."""
    if packet(node) not in _ADAPTIVE:
        return None
    wanted: Any = value(node.args[1])
    sides = value(node.args[0]).shape[-len(wanted) :]
    fixed = all(isinstance(size, int) for size in (*sides, *wanted))
    is_mean = "avg" in packet(node).__name__ and all(statically_known_true(n == 1) for n in wanted)
    return None if fixed or is_mean else "its windows depend on sizes that vary"
