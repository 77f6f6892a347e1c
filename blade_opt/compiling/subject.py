"""One of Dynamo's graphs as a module that `optimize` can take, with ranges for its inputs.

Dynamo passes weights and sizes as inputs. Here weights become buffers, so that engines can hold
them, a size is read off the tensor that has it, and a float such as an epsilon becomes a constant.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import sympy
import torch
from torch import fx, nn

from blade_opt.calls import shapes_of
from blade_opt.config import ShapeOverride
from blade_opt.ir.nodes import placeholders
from blade_opt.ir.sizes import Binding, bind, expression, shape_at, sizes_of

_HEADROOM = 4  # a dynamic size may grow this much before the graph is optimized again
_LOCATION = re.compile(r'File "([^"]+)", line (\d+)')


class Roles:
    """Which of a graph's inputs are weights, which are sizes of others, and which are passed on."""

    def __init__(self, graph: fx.GraphModule) -> None:
        nodes = placeholders(graph.graph)
        self.graph, self.fakes = graph, [node.meta["example_value"] for node in nodes]
        self.weights = [index for index, node in enumerate(nodes) if _is_weight(node)]
        self.floats = [index for index, node in enumerate(nodes) if _is_float(node)]
        places = {
            size: (index, dim)
            for index, fake in enumerate(self.fakes)
            if isinstance(fake, torch.Tensor)
            for dim, size in enumerate(sizes_of(fake))
        }
        self.sizes = {
            index: places[expression(fake)]
            for index, fake in enumerate(self.fakes)
            if isinstance(fake, torch.SymInt) and expression(fake) in places
        }
        self._shaped = [
            index
            for index, fake in enumerate(self.fakes)
            if isinstance(fake, torch.Tensor | torch.SymInt) and index not in self.weights
        ]
        self._dynamic = [i for i in self._shaped if _symbols(self.fakes[i])]
        sizes = (size for i in self._dynamic for size in _sizes(self.fakes[i]))
        self._env = next((s.node.shape_env for s in sizes if isinstance(s, torch.SymInt)), None)

    def passed(self, held: Sequence[int]) -> list[int]:
        taken = {*held, *self.sizes, *self.floats}
        return [index for index in range(len(self.fakes)) if index not in taken]

    def constants(self, args: Sequence[Any]) -> list[str]:
        return [repr(args[index].item()) for index in self.floats]

    def binding(self, args: Sequence[Any]) -> Binding:
        shapes = shapes_of([args[index] for index in self._dynamic])
        return bind([self.fakes[index] for index in self._dynamic], shapes)

    def span(self, seen: Sequence[Binding]) -> tuple[Binding, Binding]:
        """The ends for each symbol: those of `mark_dynamic`, or else some room around the calls."""
        low, high = {}, {}
        for symbol in seen[0]:
            assert self._env is not None
            allowed, sizes = self._env.bound_sympy(symbol), [each[symbol] for each in seen]
            low[symbol] = min(*sizes, int(max(allowed.lower, 2)))
            bounded = allowed.upper.is_Integer and allowed.upper < 2**31
            high[symbol] = max(*sizes, int(allowed.upper) if bounded else _HEADROOM * max(sizes))
        return low, high

    def shapes(self, passed: Sequence[int], low: Binding, high: Binding) -> dict[str, Any]:
        """The `shapes` option for a `Subject` that is passed these inputs."""
        entry = {}
        for position, index in enumerate(passed):
            if index in self._dynamic and _symbols(self.fakes[index]) <= low.keys():
                ends = list(
                    zip(shape_at(self.fakes[index], low), shape_at(self.fakes[index], high))
                )
                least, most = tuple(map(min, ends)), tuple(map(max, ends))
                entry[f"inputs.{position}"] = ShapeOverride(least, (), most)
        return entry


def _sizes(fake: Any) -> Sequence[Any]:
    return fake.shape if isinstance(fake, torch.Tensor) else [fake]


def _symbols(fake: Any) -> set[sympy.Symbol]:
    return {symbol for size in sizes_of(fake) for symbol in size.free_symbols}


def _is_float(node: fx.Node) -> bool:
    """Under `dynamic=True`, Dynamo wraps a Python float in a tensor that the graph only unwraps."""
    wrapped = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return wrapped and all(user.target == "item" for user in node.users)


def _is_weight(node: fx.Node) -> bool:
    fake = node.meta["example_value"]
    if not isinstance(fake, torch.Tensor) or fake.layout != torch.strided or _symbols(fake):
        return False
    static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(fake, nn.Parameter) or bool(static)


class Subject(nn.Module):
    """The graph with the weights at the `held` positions as its own."""

    def __init__(self, roles: Roles, held: Sequence[int], args: Sequence[Any]) -> None:
        super().__init__()
        for index in held:
            self.register_buffer(f"weight_{index}", args[index].detach())
        passed = roles.passed(held)
        floats = {
            index: SimpleNamespace(item=partial(float, args[index].item()))
            for index in roles.floats
        }

        def run(weights: Sequence[Any], inputs: Sequence[Any]) -> Any:
            given = {**dict(zip(held, weights)), **dict(zip(passed, inputs)), **floats}
            given.update({index: given[at].shape[dim] for index, (at, dim) in roles.sizes.items()})
            tracing = torch.compiler.is_exporting()
            function = _AtSourceLines(roles.graph).run if tracing else roles.graph.forward
            return function(*(given[index] for index in sorted(given)))

        self._run = run  # a function, so that a snapshot does not copy the graph
        self.eval()

    def forward(self, *inputs: Any) -> Any:
        return self._run(list(self._buffers.values()), inputs)


class _AtSourceLines(fx.Interpreter):
    """Runs each node in a frame that bears the user's file and line, for capture to find."""

    def run_node(self, node: fx.Node) -> Any:
        def call(run: Callable[[fx.Node], Any]) -> Any:
            return run(node)

        for file, line in _LOCATION.findall(node.stack_trace or "")[-1:]:
            call.__code__ = call.__code__.replace(co_filename=file, co_firstlineno=int(line) - 1)
        return call(super().run_node)
