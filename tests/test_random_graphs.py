"""Random programs of views, writes and unsupported ops give eager's results and side effects."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import Net, check, optimize

# Each keeps the shape [4, 4], so that any value can feed any step.
STEPS = {
    "add": lambda m, a, b: a + b,
    "product": lambda m, a, b: (a @ b).tanh(),
    "layer": lambda m, a, b: m.a(a),
    "unsupported": lambda m, a, b: a.abs().add(1).lgamma(),
    "copy": lambda m, a, b: a.clone(),
    "contiguous": lambda m, a, b: a.contiguous(),
    "transpose": lambda m, a, b: a.t(),
    "reshape": lambda m, a, b: a.reshape(2, 8).reshape(4, 4),
    "same": lambda m, a, b: a[None][0].detach(),
    "scale_": lambda m, a, b: a.mul_(0.5),
    "add_": lambda m, a, b: a.add_(b.clone()),
    "row_": lambda m, a, b: (a[1].copy_(b[:, 2].clone()), a)[1],
    "block_": lambda m, a, b: (a[1:3, ::2].neg_(), b)[1],
    "diagonal_": lambda m, a, b: (a.diagonal().fill_(2), a)[1],
    "chunk_": lambda m, a, b: (a.chunk(2)[1].sub_(1), b)[1],
    "state_": lambda m, a, b: m.state.add_(a.clone()) * 0.5,
}
programs = st.lists(
    st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 20), st.integers(0, 20)),
    min_size=3,
    max_size=12,
)


@given(programs)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
def test_random_programs(program):
    def body(m, x, y):
        values = [x, y, m.b(x)]
        for step, first, second in program:
            values.append(STEPS[step](m, values[first % len(values)], values[second % len(values)]))
        return values[2:]

    torch.manual_seed(0)
    module = Net(body, width=4)
    module.register_buffer("state", torch.zeros(4, 4))
    fast = optimize(module, (torch.randn(4, 4), torch.randn(4, 4)))
    for _ in range(2):
        check(fast, module, torch.randn(4, 4), torch.randn(4, 4))
