"""Resizing ops whose ONNX forms are right for some sizes or values only."""

from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from blade_opt.ir.nodes import arguments, families, packet, value

NEAREST = families(
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d "
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d"
)
LINEAR = families("upsample_linear1d upsample_bilinear2d upsample_trilinear3d")
_SMOOTH = LINEAR | families("upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa")
_ADAPTIVE = families(
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d "
    "_adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d"
)
_EXACT_FACTORS = (1, 2, 4, 8, 16, 32)


def nearest_by_index(op: Any, given: dict[str, Any]) -> Any:
    """Torch multiplies by a rounded ratio where ONNX divides, and so picks other pixels."""
    (image, sides, sizes, scales), centred = _geometry(given), "exact" in op.name()
    if all(map(_is_exact, sides, sizes, scales)):
        return NotImplemented
    options: dict[str, Any] = {"dtype": torch.float32, "device": image.device}
    for dim, (side, size, scale) in enumerate(zip(sides, sizes, scales), 2):
        whole = torch.full((), side, **options)
        ratio = 1 / scale if scale else whole / torch.full((), size, **options)
        places = (torch.arange(size, **options) + 0.5 * centred) * ratio
        image = image.index_select(dim, torch.where(places < whole, places, whole - 1).long())
    return image


class Taps(NamedTuple):
    """Along one dimension, the two pixels that each new one is made of."""

    near: torch.Tensor
    far: torch.Tensor
    share: torch.Tensor  # of the far one
    copies: torch.Tensor | None  # whether the near one is taken as it is

    def blend(self, near: torch.Tensor, far: torch.Tensor) -> torch.Tensor:
        blended = (1 - self.share) * near + self.share * far
        return blended if self.copies is None else torch.where(self.copies, near, blended)


def linear_taps(given: dict[str, Any]) -> list[Taps]:
    """Those of Torch's own kernels, so that NaN and infinity spread alike. Empty for a copy."""
    image, sides, sizes, scales = _geometry(given)
    if not image.is_cpu and all(statically_known_true(a == b) for a, b in zip(sides, sizes)):
        return []
    options: dict[str, Any] = {"dtype": torch.float32, "device": image.device}
    old, new = ([torch.full((), n, **options) for n in each] for each in (sides, sizes))
    unchanged, taps = reduce(torch.logical_and, map(torch.eq, old, new)), []
    for index, scale in enumerate(scales):
        steps, last = torch.arange(sizes[index], **options), old[index] - 1
        if given["align_corners"]:
            places = steps * torch.where(new[index] > 1, last / (new[index] - 1), 0.0)
        else:
            places = (
                (steps + 0.5) * (1 / scale if scale else old[index] / new[index]) - 0.5
            ).relu()
        # Whatever the scale, a GPU copies an image that keeps its size, and a CPU each such side.
        kept = old[index] == new[index] if image.is_cpu else unchanged
        if scale and 1 < scale < 2:
            places = torch.where(kept, steps, places)
        low = torch.where(places < last, places.floor(), last)
        high = torch.where(low < last, low + 1, low)
        high = torch.where(kept, low, high) if image.is_cpu else high
        share = (places - low)[(..., *[None] * (len(sides) - 1 - index))]
        taps.append(Taps(low.long(), high.long(), share, None if image.is_cpu else unchanged))
    return taps


def linear_by_index(op: Any, given: dict[str, Any]) -> Any:
    source = _geometry(given)[0]
    if not (taps := linear_taps(given)):
        return source.clone()
    image = source.float()
    for dim, each in reversed(list(enumerate(taps, 2))):
        image = each.blend(image.index_select(dim, each.near), image.index_select(dim, each.far))
    return image.to(source.dtype)


def _geometry(given: dict[str, Any]) -> tuple[torch.Tensor, Any, list[Any], list[Any]]:
    """The image, its sides, those of the result, and any factors that the user gave."""
    image = next(iter(given.values()))
    sides = image.shape[2:]
    scales = _scales(given) or [None] * len(sides)
    return image, sides, given["output_size"] or list(map(_scaled, sides, scales)), scales


def _scales(given: dict[str, Any]) -> list[Any]:
    return given.get("scale_factors") or [given[key] for key in given if key.startswith("scales")]


def _scaled(side: Any, scale: float) -> Any:
    """In whole numbers where the side varies, since an engine's floats would round otherwise."""
    above, below = float(scale).as_integer_ratio()
    return int(side * scale) if isinstance(side, int) else side * above // below


def _is_exact(side: Any, size: Any, scale: float | None) -> bool:
    if scale:
        return scale in _EXACT_FACTORS
    return any(statically_known_true(size == factor * side) for factor in _EXACT_FACTORS)


def refuse_rounded_scales(node: fx.Node) -> str | None:
    """At fixed sizes the samples show any difference. Over a range it comes at a few sizes only."""
    if packet(node) not in NEAREST | _SMOOTH:
        return None
    image = value(node.args[0])
    if all(isinstance(size, int) for size in (*image.shape[2:], *value(node).shape[2:])):
        return None
    scales = filter(None, _scales(arguments(node)))
    exact = all(
        isinstance(s, int | float) and (s % 1 == 0 or 1 / s in _EXACT_FACTORS) for s in scales
    )
    in_float32 = packet(node) in _SMOOTH or image.dtype != torch.float64
    return None if exact and in_float32 else "it would round its scale differently at some sizes"


def refuse_varying_windows(node: fx.Node) -> str | None:
    """Decomposing such a pool would fix the sizes, and send every other size to Torch whole."""
    if packet(node) not in _ADAPTIVE:
        return None
    wanted: Any = value(node.args[1])
    sides = value(node.args[0]).shape[-len(wanted) :]
    fixed = all(isinstance(size, int) for size in (*sides, *wanted))
    is_mean = "avg" in packet(node).__name__ and all(statically_known_true(n == 1) for n in wanted)
    return None if fixed or is_mean else "its windows depend on sizes that vary"
