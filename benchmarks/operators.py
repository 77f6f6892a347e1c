"""PyTorch's own operator samples through `optimize`: `python -m benchmarks.operators`.

Each sample is optimized, then called with other values of the same shapes, with zeros, halves and
ties, with an index out of range, and with a NaN and an infinity. Every answer must be Torch's.
"""

import argparse
import json
import logging
import random
import sys
import traceback
import warnings
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten

import blade_opt
from blade_opt.compare import Tolerance, compare

BACKENDS = {"cpu": "onnxruntime", "cuda": "tensorrt"}
DTYPES = (torch.float32, torch.int64, torch.bool)
# Values that no sample had are not checked by `optimize`, and some ops are ill-conditioned.
UNSEEN_TOLERANCE = Tolerance(5e-3)
# Uninitialized memory, CUDA source compiled on each call, or signs that rounding decides.
UNDEFINED = ("empty", "new_empty", "jiterator", "resize_", "as_strided.partial", "pca_", "svd_low")
ANY_ORDER_OF_TIES = ("topk", "sort", "argsort")


@dataclass
class Outcome:
    name: str
    samples: int = 0
    in_engine: list[str] = field(default_factory=list)  # dtypes in which some sample ran whole
    faults: list[str] = field(default_factory=list)


class Applied(nn.Module):
    """The op with one sample's plain arguments. Its tensors are the module's inputs."""

    def __init__(self, op, sample):
        super().__init__()
        leaves, layout = tree_flatten((sample.input, sample.args, sample.kwargs))

        def apply(tensors):
            filled = [next(tensors) if torch.is_tensor(leaf) else leaf for leaf in leaves]
            first, args, kwargs = tree_unflatten(filled, layout)
            return op.op(first, *args, **kwargs)

        self.apply_to = apply
        self.eval()

    def forward(self, *tensors):
        return self.apply_to(iter(tensors))


def operators():
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
    return [op for op in op_db if not op.full_name.startswith(UNDEFINED)]


def tensors_of(sample):
    leaves = tree_flatten((sample.input, sample.args, sample.kwargs))[0]
    return tuple(leaf for leaf in leaves if torch.is_tensor(leaf))


def round_values(tensor, seed):
    """Values on which conventions differ. Integers may be indices, so they are left alone."""
    if not tensor.is_floating_point() or tensor.layout != torch.strided:
        return tensor
    values = tensor.new_tensor([-2, -1, -0.5, -0.0, 0, 0, 0.5, 1, 2.5, 3])
    return values[
        torch.randint(len(values), tensor.shape, generator=torch.manual_seed(seed))
    ].clone()


def with_one(tensor, place, value):
    changed = tensor.clone(memory_format=torch.contiguous_format)
    changed.view(-1)[place] = value
    return changed


def variations(op, sample, other):
    """The sample, other values for it, and rare values."""
    own, fresh = tensors_of(sample), tensors_of(other)
    yield "the sample", own
    if [(t.shape, t.dtype) for t in own] == [(t.shape, t.dtype) for t in fresh]:
        yield "other values", fresh
    for seed in range(0 if op.name in ANY_ORDER_OF_TIES else 2):
        yield "round values", tuple(round_values(t, seed + 2 * i) for i, t in enumerate(own))
    for place, tensor in enumerate(own):
        # On a GPU, Torch ends the process on a bad index.
        if place and tensor.dtype == torch.int64 and tensor.numel() and tensor.is_cpu:
            for rare in (-1, 99):
                yield f"index {rare}", (*own[:place], with_one(tensor, 0, rare), *own[place + 1 :])
    first = own[0] if own else torch.empty(0)
    if first.is_floating_point() and first.numel() > 2 and first.layout == torch.strided:
        for rare in (torch.nan, torch.inf, -torch.inf):
            yield str(rare), (with_one(first, 1, rare), *own[1:])


def answer(function, tensors):
    torch.manual_seed(0)
    try:
        return function(*(tensor.clone() for tensor in tensors))
    except (RuntimeError, IndexError, ValueError, TypeError, AssertionError) as error:
        return type(error)


def try_sample(op, sample, other, backend, outcome, label):
    module, own = Applied(op, sample), tensors_of(sample)
    if isinstance(answer(module, own), type) or not own:
        return
    outcome.samples += 1
    fast = blade_opt.optimize(module, own, backend=backend, cache_limit=0)
    has_engines = bool(blade_opt.report(fast).to_dict()["clusters"])
    for index, (what, tensors) in enumerate(variations(op, sample, other)):
        if index > 0 and not has_engines:  # rare values could only test Torch against itself
            break
        expected = answer(module, tensors)
        if compare(answer(module, tensors), expected, UNSEEN_TOLERANCE).problem:
            continue  # Torch itself gives no one answer
        if problem := compare(answer(fast, tensors), expected, UNSEEN_TOLERANCE).problem:
            outcome.faults.append(f"{label}, {what}: {problem}")
    report = blade_opt.report(fast).to_dict()
    if any(cluster["calls"] for cluster in report["clusters"]) and not report["fallbacks"]:
        outcome.in_engine = sorted({*outcome.in_engine, label.split()[0]})


def try_operator(op, device, per_dtype, backend=None):
    outcome = Outcome(op.full_name)
    for dtype in filter(op.supported_dtypes(device).__contains__, DTYPES):
        drawn = []
        for seed in (0, 1):
            torch.manual_seed(seed)
            drawn.append(list(op.sample_inputs(device, dtype, set_seed=False)))
        pairs = list(enumerate(zip(*drawn)))
        count = per_dtype if dtype.is_floating_point else per_dtype // 2
        for index, pair in random.Random(op.full_name).sample(pairs, min(count, len(pairs))):
            label = f"{str(dtype).removeprefix('torch.')} sample {index}"
            try:
                try_sample(op, *pair, backend or BACKENDS[device], outcome, label)
            except Exception:
                outcome.faults.append(f"{label} crashed: {traceback.format_exc(limit=-3)}")
    return outcome


def write_table(results: Path, page: Path):
    """The docs' table, from the lines that runs appended to `results`."""
    rows = [json.loads(line) for line in results.read_text().splitlines()]
    lines = [
        "# Supported operators\n",
        "Generated by `python -m benchmarks.operators RESULTS --table PAGE` from PyTorch's",
        "operator samples. An operator is listed under a dtype if a sample of it ran wholly in an",
        "engine. Others run in Torch. `fused` and `inductor` take any ATen op, and are not shown.",
    ]
    for device in dict.fromkeys(row["device"] for row in rows):
        own = {row["name"]: row for row in rows if row["device"] == device}
        groups = {}
        for name, row in sorted(own.items()):
            groups.setdefault(", ".join(row["in_engine"]), []).append(f"`{name}`")
        groups.pop("", None)
        samples = sum(row["samples"] for row in own.values())
        faulty = ", ".join(f"`{name}`" for name, row in sorted(own.items()) if row["faults"])
        lines += [
            f"\n## {BACKENDS[device]}\n",
            f"{sum(map(len, groups.values()))} of {len(own)} operators tried ran in an engine. "
            f"In {samples} samples, these gave a wrong answer or crashed: {faulty or 'none'}.\n",
            "| Dtypes | Operators |\n|---|---|",
            *(f"| {dtypes} | {', '.join(names)} |" for dtypes, names in sorted(groups.items())),
        ]
    page.write_text("\n".join(lines) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "results", type=Path, help="gets one line per operator; a second run resumes"
    )
    parser.add_argument("--device", default="cpu", choices=BACKENDS)
    parser.add_argument("--backend", help="in place of the ONNX one; give it results of its own")
    parser.add_argument("--samples", type=int, default=10**6, help="per operator in float32")
    parser.add_argument("--part", default="0/1", help="such as 2/8, to share the work")
    parser.add_argument("--only", nargs="*", help="operators by name")
    parser.add_argument("--table", type=Path, help="write the docs' table and run nothing")
    options = parser.parse_args()
    if options.table:
        return write_table(options.results, options.table)
    warnings.simplefilter("ignore")
    logging.getLogger("blade_opt").setLevel(logging.ERROR)
    part, parts = map(int, options.part.split("/"))
    chosen = [op for op in operators() if not options.only or op.full_name in options.only]
    options.results.touch()
    rows = map(json.loads, options.results.read_text().splitlines())
    faults, done = 0, {row["name"] for row in rows if row["device"] == options.device}
    for op in (op for op in chosen[part::parts] if op.full_name not in done):
        outcome = try_operator(op, options.device, options.samples, options.backend)
        with options.results.open("a") as file:
            print(json.dumps({"device": options.device, **asdict(outcome)}), file=file)
        for fault in outcome.faults:
            faults += 1
            print(outcome.name, fault, flush=True)
    return sys.exit(f"{faults} faults" if faults else 0)


if __name__ == "__main__":
    main()
