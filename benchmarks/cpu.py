"""The CPU benchmark, with pretrained weights: `python -m benchmarks.cpu [CASE ...]`."""

import argparse
import random
import time

import timm
import torch
import transformers
from torch import fx, nn

import blade_opt
from benchmarks.real_data import SENTENCES, normalized, photos
from blade_opt.compare import compare
from blade_opt.passes.partition import Partition
from blade_opt.timing import Schedule, percentile, race

CPU = torch.device("cpu")


def versus_eager(title, module, samples, unseen, **options):
    """Times the first unseen call, and takes the error over all of them."""
    start = time.perf_counter()
    fast = blade_opt.optimize(module, samples, cache_limit=0, **options)
    seconds, first = time.perf_counter() - start, unseen[0]
    rivals = {
        name: lambda f=f: f(*first.args, **first.kwargs)
        for name, f in (("eager", module), ("ours", fast))
    }
    eager, ours = map(percentile, race(rivals, CPU, Schedule(duration=1.5, blocks=6)).values())
    error = max(
        compare(fast(*c.args, **c.kwargs), module(*c.args, **c.kwargs)).error for c in unseen
    )
    used = [
        each["backend"] for each in blade_opt.report(fast).to_dict()["clusters"] if each["calls"]
    ]
    cells = f"{eager:.3g} | {ours:.3g} | {eager / ours:.2f}x | {error:.0e} | {seconds:.0f}"
    print(f"| {title} | {cells} | {', '.join(used) or 'none'} |", flush=True)
    return fast


def minilm(**options):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, module = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModel.from_pretrained(name),
    )
    batches = [SENTENCES[9:10], SENTENCES[:7], SENTENCES[11:], SENTENCES[7:9] + SENTENCES[10:]]
    calls = [
        blade_opt.Sample(**tokenizer(each, padding=True, return_tensors="pt")) for each in batches
    ]
    title = " ".join(["MiniLM-L6, one sentence", *options.values()])
    fast = versus_eager(title, module.eval(), calls[:2], calls[2:], **options)
    ours, theirs = (each(**calls[3].kwargs)[0].mean(1) for each in (fast, module))
    print(f"Lowest cosine between embeddings: {torch.cosine_similarity(ours, theirs).min():.4f}")


def resnet(depth):
    module = timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True).eval()
    calls = [blade_opt.Sample(normalized(photos(first, 1, 224, 224))) for first in range(6)]
    versus_eager(f"ResNet-{depth}, one photograph", module, calls[:2], calls[2:])


def untrained(name, batch):
    module = timm.create_model(name).eval()
    calls = [blade_opt.Sample(torch.randn(batch, 3, 224, 224)) for _ in range(2)]
    versus_eager(f"{name}, batch {batch}, random weights", module, calls[:1], calls[1:])


def product():
    calls = [blade_opt.Sample(torch.randn(1024, 2048)) for _ in range(2)]
    versus_eager(
        "One 1024 x 2048 x 2048 product", nn.Linear(2048, 2048).eval(), calls[:1], calls[1:]
    )


def clustering():
    """Cuts random graphs in which one op in fifty is unsupported."""
    for count in (5_000, 50_000):
        rng, graph = random.Random(0), fx.Graph()
        nodes = [graph.placeholder("x")]
        for _ in range(count):
            nodes.append(
                graph.call_function(torch.ops.aten.add.Tensor, (nodes[-1], rng.choice(nodes[-20:])))
            )
        graph.output([nodes[-1]])
        for node in nodes:
            node.meta.update(val=torch.empty(2), joins=rng.random() > 0.02)
        start = time.process_time()
        partition = Partition(graph, lambda node: node.meta["joins"], CPU)
        partition.stitch(partition.pieces)
        print(f"Clustering {count} nodes: {time.process_time() - start:.2f} s")


CASES = {
    "minilm": minilm,
    "minilm-int8": lambda: minilm(precision="int8"),
    "resnet18": lambda: resnet(18),
    "resnet50": lambda: resnet(50),
    "mobilenet": lambda: untrained("mobilenetv3_large_100", 1),
    "efficientnet": lambda: untrained("efficientnet_b0", 8),
    "product": product,
    "clustering": clustering,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    print("| Case | Eager ms | blade_opt ms | Speed-up | Error | Prepare s | Engines |")
    with torch.no_grad():
        for case in parser.parse_args().cases:
            CASES[case]()
