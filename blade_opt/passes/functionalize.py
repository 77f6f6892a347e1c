"""Removes writes, so that clustering may reorder nodes by their data edges alone.

Each write becomes an op that makes a new value, scattered back through the views it went through;
stale views are taken again from the new value. Writes that the caller can see, to an input or to
the module's state, become one `copy_` each at the very end. So a graph that stops half way has
changed nothing, and the call can still be given to Torch.
"""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_arg

from blade_opt.ir.host_ops import emit_layout, on_copies
from blade_opt.ir.nodes import (
    arguments,
    aten,
    emit,
    is_random,
    may_alias,
    op_name,
    packet,
    results,
    value,
    written_arguments,
)
from blade_opt.shape_infer.watching import storage_key

_RESHAPES = {
    *(aten.view, aten.reshape, aten._unsafe_view, aten.flatten, aten.unflatten, aten.squeeze),
    *(aten.unsqueeze, aten.view_as, aten.reshape_as, aten.alias, aten.detach, aten.contiguous),
    *(aten.to, aten.dropout, aten.lift_fresh, aten.type_as, aten.ravel),
}
_DROPOUTS = (aten.dropout_, aten.feature_dropout_, aten.alpha_dropout_)
_STRIDED = (aten.as_strided, aten.sym_stride, aten.sym_storage_offset, aten.as_strided_scatter)


class UnsupportedWriteError(Exception):
    """The graph's meaning depends on memory in a way that this pass cannot keep."""


@dataclass
class Functional:
    graph: fx.Graph
    writes: bool  # to inputs or state
    layout_bound: bool  # right only for the traced strides, and for inputs that do not overlap


def functionalize(graph: fx.Graph) -> Functional:
    return _Functionalizer(graph).run()


def _steps(view: fx.Node) -> list[fx.Node]:
    """The calls that make a view: one, or an op such as `split` and the pick from its results."""
    return [view.args[0], view] if view.target is operator.getitem else [view]  # type: ignore[list-item]


class _Functionalizer:
    def __init__(self, source: fx.Graph) -> None:
        self.source, self.graph = source, fx.Graph()
        self.parent: dict[fx.Node, fx.Node] = {}  # of each view
        self.root: dict[fx.Node, fx.Node] = {}
        self.same: dict[fx.Node, fx.Node] = {}  # a write's result is the tensor written
        self.version: dict[fx.Node, int] = {}  # of each root that was written
        self.latest: dict[fx.Node, tuple[int, fx.Node]] = {}
        self.initial: dict[fx.Node, fx.Node] = {}
        self.storages: dict[int, list[fx.Node]] = {}
        self.layout_bound = False

    def run(self) -> Functional:
        for node in self.source.nodes:
            if node.op != "output":
                self._visit(node)
        external = [root for root in self.version if self._is_external(root)]
        outputs = [self._resolve(each) for each in results(self.source)]
        finals = {root: self._read(root) for root in external}
        for root, final in finals.items():
            copy = self._emit(final, aten.copy_.default, self.initial[root], final)
            copy.meta.update(write=True, epilogue=True)
        roots = [self.root[each] for each in outputs if isinstance(each, fx.Node)]
        finished: dict[fx.Node, fx.Node] = {}
        self.graph.output([self._output(each, roots, finished) for each in outputs])
        return Functional(self.graph, bool(external), self.layout_bound)

    def _resolve(self, node: Any) -> Any:
        return self.same.get(node, node) if isinstance(node, fx.Node) else node

    def _is_external(self, root: fx.Node) -> bool:
        return root.op == "placeholder" or bool(root.meta.get("state"))

    def _visit(self, node: fx.Node) -> None:
        if packet(node) in _STRIDED:
            raise UnsupportedWriteError(f"{op_name(node)} depends on strides")
        if packet(node) is aten.detach_ or (packet(node) in _DROPOUTS and not is_random(node)):
            self.same[node] = self._resolve(node.args[0])
        elif written := written_arguments(node):
            self._write(node, written)
        elif node.target is operator.getitem and node.args[0] in self.same:
            raise UnsupportedWriteError("an op writes to several of its results")
        else:
            parent = self._viewed_by(node)
            self.root[node] = node if parent is None else self.root[parent]
            if parent is not None:
                self.parent[node] = parent
            self.initial[node] = self._copy(node)
            if node.op == "get_attr":
                self.storages.setdefault(storage_key(node.meta["tensor"]), []).append(node)

    def _viewed_by(self, node: fx.Node) -> fx.Node | None:
        if isinstance(value(node), torch.Tensor):
            for given in _steps(node)[0].all_input_nodes:
                fake = value(given)
                if isinstance(fake, torch.Tensor) and storage_key(fake) == storage_key(value(node)):
                    return self._resolve(given)
        return None

    def _copy(self, node: fx.Node) -> fx.Node:
        copy = self.graph.node_copy(node, self._read)
        self.latest[node] = (self.version.get(self.root[node], 0), copy)
        return copy

    def _read(self, node: fx.Node) -> fx.Node:
        """What the node holds now."""
        node = self._resolve(node)
        version = self.version.get(self.root[node], 0)
        if self.latest[node][0] != version:
            self.latest[node] = (version, self._view_again(node, self._read(self.parent[node]))[-1])
        return self.latest[node][1]

    def _view_again(self, view: fx.Node, base: fx.Node) -> list[fx.Node]:
        """Takes the same view of `base`. Returns the new nodes."""
        made = {self.parent[view]: base}
        for step in _steps(view):
            args, kwargs = map_arg(
                (step.args, step.kwargs), lambda n: made.get(self._resolve(n)) or self._read(n)
            )
            made[step] = self._emit(step, step.target, *args, **kwargs)
        return list(made.values())[1:]

    def _write(self, node: fx.Node, written: list[str]) -> None:
        given = arguments(node)
        if torch.Tag.inplace_view in node.target.tags:  # type: ignore[union-attr]
            raise UnsupportedWriteError(f"{op_name(node)} changes a tensor's shape in place")
        if not all(isinstance(given[name], fx.Node) for name in written):
            raise UnsupportedWriteError(f"{op_name(node)} writes to a list of tensors")
        targets = [self._resolve(given[name]) for name in written]
        fresh = [self._pure_twin(node)] if written == ["self"] else [None]
        result = None
        if fresh[0] is None:
            current = map_arg(given, self._read)
            call = emit(self.graph, node, on_copies, str(node.target), written, current)
            call.meta.update(op=op_name(node), random=is_random(node), write=True)
            parts = [self._emit(node, operator.getitem, call, i) for i in range(len(written) + 1)]
            *fresh, result = parts  # type: ignore[assignment]
        for target, new in zip(targets, fresh):
            assert new is not None
            self._store(node, target, new)
        returns = node.target._schema.returns  # type: ignore[union-attr]
        if returns and returns[0].is_write:
            self.same[node] = targets[0]
        elif result is not None:
            self.root[node], self.latest[node] = node, (0, result)

    def _emit(self, like: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return emit(self.graph, like, target, *args, **kwargs)

    def _pure_twin(self, node: fx.Node) -> fx.Node | None:
        """The same op without the write, if ATen has one."""
        op: Any = node.target
        name = op.overloadpacket.__name__
        name = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
        family = getattr(aten, name, None) if op.namespace == "aten" else None
        signature = [(each.name, str(each.type)) for each in op._schema.arguments]
        for twin in (getattr(family, each) for each in family.overloads()) if family else ():
            theirs = [(each.name, str(each.type)) for each in twin._schema.arguments]
            if theirs == signature and not twin._schema.is_mutable and not is_random(node):
                args, kwargs = map_arg((node.args, node.kwargs), self._read)
                new = self._emit(node, twin, *args, **kwargs)
                if value(new).dtype != value(node).dtype:
                    new = self._emit(node, aten.to.dtype, new, value(node).dtype)
                return new
        return None

    def _store(self, write: fx.Node, target: fx.Node, new: fx.Node) -> None:
        self.layout_bound |= self._may_reach_input(target)
        root, updated = self.root[target], {target: new}
        while target is not root:
            target, new = self._scatter(write, target, new)
            updated[target] = new
        if root.op == "get_attr":
            if not root.meta["owned"]:
                raise UnsupportedWriteError("it writes to a tensor outside the module")
            twins = self.storages[storage_key(root.meta["tensor"])]
            if sum(bool(twin.users) for twin in twins) > 1:
                raise UnsupportedWriteError("it writes to a buffer that shares memory with another")
            root.meta["state"] = self.initial[root].meta["state"] = True
        self.version[root] = self.version.get(root, 0) + 1
        self.latest.update({node: (self.version[root], now) for node, now in updated.items()})

    def _may_reach_input(self, node: fx.Node) -> bool:
        while node in self.parent or (node.op == "call_function" and may_alias(node)):
            node = self.parent.get(node) or self._resolve(node.all_input_nodes[0])
        return node.op == "placeholder"

    def _scatter(self, write: fx.Node, view: fx.Node, new: fx.Node) -> tuple[fx.Node, fx.Node]:
        """The tensor that `view` was taken from, and its value once the view holds `new`."""
        parent = self.parent[view]
        if value(parent).dtype != value(view).dtype:
            raise UnsupportedWriteError("it writes through a view of another dtype")
        old, rest = self._read(parent), map_arg(view.args[1:], self._read)
        if view.target is aten.slice.Tensor:
            return parent, self._emit(write, aten.slice_scatter.default, old, new, *rest)
        if view.target is aten.select.int:
            return parent, self._emit(write, aten.select_scatter.default, old, new, *rest)
        if packet(view) in (aten.transpose, aten.t):
            return parent, self._emit(write, view.target, new, *rest)
        if packet(view) in _RESHAPES:
            return parent, self._emit(write, aten.reshape_as.default, new, old)
        # Any other view: take the same view of the elements' positions.
        flat = self._emit(write, aten.reshape.default, old, [-1])
        count = self._emit(write, aten.sym_size.int, flat, 0)
        where = self._emit(write, aten.arange.default, count, device=value(old).device)
        where = self._emit(write, aten.reshape_as.default, where, old)
        where = self._view_again(view, where)[-1]
        flat = self._emit(write, aten.index_put.default, flat, [where], new)
        return parent, self._emit(write, aten.reshape_as.default, flat, old)

    def _output(self, node: Any, roots: list[fx.Node], finished: dict[fx.Node, fx.Node]) -> Any:
        """An output with the aliasing and strides that Torch would give it."""
        if not isinstance(node, fx.Node):
            return node
        if not isinstance(value(node), torch.Tensor):
            return self._read(node)
        root = self.root[node]
        self.layout_bound |= self._may_reach_input(node)
        if node in finished:
            return finished[node]
        if node is root and self._is_external(root):
            return self.initial[root]
        if node is not root and (self._is_external(root) or roots.count(root) > 1):
            made = self._view_again(node, self._output(self.parent[node], roots, finished))
        else:
            made = [emit_layout(self.graph, node, self._read(node))]
        for each in made:
            each.meta.update(plumbing=True, epilogue=True)
        return finished.setdefault(node, made[-1])
