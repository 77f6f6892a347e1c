"""Watching a real run for what its shapes cannot tell: the path taken, and values read."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from blade_opt.ir.nodes import aten, tensors_in

# Ops that choose by order or threshold, where a near-tie may go either way.
TIE_SENSITIVE = {
    *("aten::topk", "aten::sort", "aten::argsort", "aten::argmax", "aten::argmin", "aten::max"),
    *("aten::min", "aten::kthvalue", "aten::median", "aten::multinomial", "torchvision::nms"),
    *("aten::gt", "aten::ge", "aten::lt", "aten::le", "blade_opt::batched_nms"),
}


def reads_value(op: OpOverload) -> bool:
    return torch.Tag.data_dependent_output in op.tags and op is not aten.index.Tensor


def may_size_by_data(op: OpOverload) -> bool:
    return torch.Tag.dynamic_output_shape in op.tags or op.namespace not in ("aten", "prims")


class Trail:
    """Names a place in a program by the ops that led to it, since TorchScript has no stack."""

    def __init__(self) -> None:
        self._recent: deque[OpOverload] = deque(maxlen=3)

    def site(self, op: OpOverload) -> tuple[OpOverload, ...]:
        if not op.is_view and op.namespace != "prim":  # these come and go with sizes and fakes
            self._recent.append(op)
        return tuple(self._recent)


class Watch(TorchDispatchMode):
    """Records one run. `before_write` sees each tensor just before an op changes it."""

    supports_higher_order_operators = True

    def __init__(
        self, weights: frozenset[int], before_write: Callable[[torch.Tensor], None]
    ) -> None:
        super().__init__()
        self._weights, self._before_write = weights, before_write
        self._touched: set[Any] = set()
        self.outcomes: dict[Any, list[Any]] = defaultdict(list)  # by op, and by `Trail.site`
        self._trail = Trail()
        self.data_sizes: list[int] = []
        self.counts: set[int] = set()
        self.ties = False

    @property
    def path(self) -> int:
        """Equal for runs that use the same ops on the same weights after the same first choices."""
        choices = [o for o in self.outcomes.get(aten._local_scalar_dense.default, []) if o is True]
        return hash((frozenset(self._touched), bool(choices)))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            for index, declared in enumerate(op._schema.arguments):
                if declared.is_write:
                    given = args[index] if index < len(args) else kwargs.get(declared.name)
                    for tensor in tensors_in(given):
                        self._before_write(tensor)
        result = op(*args, **kwargs)
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        self._touched.add(op)
        self._touched.update(self._weights.intersection(map(storage_key, tensors)))
        if op._schema.name in TIE_SENSITIVE and tensors[0].is_floating_point():
            self.ties = True
        site = self._trail.site(op)
        if reads_value(op):
            self.outcomes[op].append(result)
            self.outcomes[site].append(result)
        elif may_size_by_data(op) and op.namespace != "blade_opt":
            shapes = [tuple(tensor.shape) for tensor in tensors_in(result)]
            self.outcomes[op].append(shapes)
            self.outcomes[site].append(shapes)
            if op is not aten.index.Tensor or any(t.dtype == torch.bool for t in tensors_in(args)):
                self.data_sizes.append(sum(map(sum, shapes)))
                self.counts.update(shape[0] for shape in shapes if shape)
        return result


def storage_key(tensor: torch.Tensor) -> int:
    """The same for all views of one tensor."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)
