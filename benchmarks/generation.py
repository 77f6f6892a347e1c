"""Generation beside transformers.

python -m benchmarks.generation cpu   # pretrained models: the same tokens? And t5-small's speed.
python -m benchmarks.generation gpu   # fp16 at the real sizes, against transformers at its best
"""

import argparse
import gc
import json
import multiprocessing
import time
from functools import partial, wraps

import torch
import torch._inductor.config
import transformers
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, EncoderDecoderCache, StaticCache

import blade_opt
from blade_opt.errors import summarize
from blade_opt.generation.benchmark import random_call
from blade_opt.runtime.module import session_of
from blade_opt.timing import Schedule, percentile, race
from tests.generation.support import logits_error
from tests.generation.texts import ARTICLES, SENTENCES

CPU = torch.device("cpu")
T5_PROMPTS = [
    *(f"translate English to {to}: {text}" for text in SENTENCES for to in ("German", "French")),
    *(f"summarize: {text}" for text in ARTICLES),
]
PRETRAINED = {
    "google-t5/t5-small": (T5_PROMPTS, {"max_new_tokens": 48}),
    "google/flan-t5-small": (T5_PROMPTS, {"max_new_tokens": 48}),
    "facebook/bart-large-cnn": (ARTICLES, {}),
}
# Batch, beams, tokens in, tokens out.
CASES = [(batch, beams, 128, 64) for batch in (1, 8, 32) for beams in (1, 4)]
CASES += [(1, 1, 512, 256), (8, 4, 512, 256)]


def on_cpu(name, options):
    """Every prompt alone and in a padded batch of eight, greedy and with 2 and 4 beams."""
    texts, lengths = PRETRAINED[name]
    model = AutoModelForSeq2SeqLM.from_pretrained(name)
    encode = partial(AutoTokenizer.from_pretrained(name), padding=True, return_tensors="pt")
    mixed = sorted(texts, key=lambda text: text[::-1])  # so that a batch has unlike lengths
    groups = {
        (size, beams): [
            {**encode(mixed[start : start + size]), "num_beams": beams, **lengths}
            for start in range(0, len(mixed), size)
        ]
        for size in (1, 8)
        for beams in (1, 2, 4)
    }
    samples = [call for calls in groups.values() for call in calls]
    fast = blade_opt.optimize_generation(model, samples, on_miss="raise", **options)
    backends = sorted({each["backend"] for each in blade_opt.report(fast).to_dict()["clusters"]})
    agrees = bool(backends)
    for (size, beams), calls in groups.items():
        pairs = [(fast.generate(**c).tolist(), model.generate(**c).tolist()) for c in calls]
        same = sum(ours == theirs for pair in pairs for ours, theirs in zip(*pair))
        print(f"{name} on {backends}, batch {size}, beams {beams}: {same} of {len(texts)} the same")
        agrees &= same == len(texts)
    if name.endswith("/t5-small"):
        timed = groups[1, 1][:10]
        rivals = {
            "transformers": lambda: [model.generate(**call) for call in timed],
            "blade_opt": lambda: [fast.generate(**call) for call in timed],
        }
        timings = race(rivals, CPU, Schedule(iterations=6, warmup=1, blocks=6))
        theirs, ours = (percentile(each) / len(timed) for each in timings.values())
        print(f"{name}, batch 1, greedy: {theirs:.0f} ms against {ours:.0f}, {theirs / ours:.2f}x")
    return agrees


def random_model(name):
    torch.manual_seed(0)
    if name == "t5-small":
        config = transformers.T5Config(decoder_start_token_id=0)
    else:
        sizes = {"layers": 6, "attention_heads": 12, "ffn_dim": 3072}
        both = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
        config = transformers.BartConfig(d_model=768, **both)
    with torch.device("cuda"):
        return AutoModelForSeq2SeqLM.from_config(config).eval().half()


def call_for(model, case):
    batch, beams, *lengths = case
    return {**random_call(model, batch, *lengths), "num_beams": beams}


class Ours:
    """One optimized model serves all cases."""

    def __init__(self, name, options):
        self.model = random_model(name)
        self.calls = {case: call_for(self.model, case) for case in CASES}
        samples = list(self.calls.values())
        self.fast = blade_opt.optimize_generation(self.model, samples, on_miss="raise", **options)
        self.errors = {
            case: logits_error(self.fast, self.model, **self.calls[case]) for case in CASES[:4]
        }
        self.model = None

    def run(self, case):
        self.fast.generate(**self.calls[case])

    def facts(self, case):
        session_of(self.fast).kept.clear()  # the buffers of the other cases
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        self.run(case)
        clusters = blade_opt.report(self.fast).to_dict()["clusters"]
        used = {each["name"]: each["calls"] for each in clusters}
        self.run(case)
        clusters = blade_opt.report(self.fast).to_dict()["clusters"]
        engines = [each["name"] for each in clusters if each["calls"] > used[each["name"]]]
        return {"MiB": peak_memory(), "engines": engines, "logits error": self.errors.get(case)}


class Theirs:
    """transformers on one case: eager, and compiled with a new or a reused static cache."""

    def __init__(self, name, case):
        self.model = random_model(name)
        self.call, self.failed = call_for(self.model, case), {}
        _, beams, prompt, output = case
        decoder = self.model.config.get_text_config(decoder=True)
        self.cache = EncoderDecoderCache(
            *(StaticCache(config=decoder, max_cache_len=n) for n in (output, prompt))
        )
        if beams > 1:
            compile_beam_search(self.model)
        self.ways = ["eager"]
        for way in ("compiled", "compiled, cache reused"):
            try:
                for _ in range(2):
                    self.run(way)
                self.ways.append(way)
            except Exception as error:
                self.failed[way] = summarize(error)
        self.run("eager")

    def run(self, way):
        if way == "compiled, cache reused":
            self.cache.reset()
            self.model.generate(**self.call, past_key_values=self.cache)
        else:
            self.model.generate(
                **self.call, cache_implementation="static" * (way != "eager") or None
            )

    def facts(self, way):
        torch.cuda.reset_peak_memory_stats()
        self.run(way)
        return {"their MiB": peak_memory(), "failed": self.failed}

    def working(self):
        return self.ways


def compile_beam_search(model):
    """transformers compiles greedy steps only. This does the same for its beam search, and
    reorders the static cache in place, without which CUDA graphs cannot be used."""
    eager, compiled = model.forward, torch.compile(model.forward, mode="reduce-overhead")

    def forward(*args, **kwargs):
        cache = kwargs.get("past_key_values", kwargs.get("cache"))
        filled = cache.is_compileable and any(cache.is_updated.values())
        return (compiled if filled else eager)(*args, **kwargs)

    def reorder(layer, beams):
        for tensor in (layer.keys, layer.values):
            tensor.copy_(tensor.index_select(0, beams))

    model.forward = wraps(eager)(forward)
    transformers.StaticLayer.reorder_cache = reorder


def peak_memory():
    return torch.cuda.max_memory_allocated() >> 20


def serve(pipe, kind, *args):
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    started = time.monotonic()
    with torch.no_grad():
        served = kind(*args)
        pipe.send(round(time.monotonic() - started))
        while True:
            method, *given = pipe.recv()
            answer = getattr(served, method)(*given)
            torch.cuda.synchronize()
            pipe.send(answer)


class Remote:
    """A rival in a process of its own, so that all compile at once and none shares an allocator."""

    def __init__(self, *args):
        context = multiprocessing.get_context("spawn")
        self.pipe, other = context.Pipe()
        context.Process(target=serve, args=(other, *args), daemon=True).start()
        other.close()

    def __call__(self, *message):
        self.pipe.send(message)
        return self.pipe.recv()


def on_gpu(names, options):
    ours = {name: Remote(Ours, name, options) for name in names}
    theirs = {(name, case): Remote(Theirs, name, case) for case in CASES for name in names}
    seconds = {key: remote.pipe.recv() for key, remote in (ours | theirs).items()}
    print(torch.cuda.get_device_name(), torch.__version__, transformers.__version__, options)
    for (name, case), peer in theirs.items():
        row = {"model": name, "batch, beams, in, out": case, **ours[name]("facts", case)}
        ways = {way: partial(peer, "run", way) for way in peer("working")}
        trial = race(ways, CPU, Schedule(iterations=1, warmup=0))
        best = min(trial, key=trial.get)
        rivals = {"ours": partial(ours[name], "run", case), "theirs": ways[best]}
        timings = race(rivals, CPU, Schedule(iterations=3, warmup=0, duration=0.45))
        row |= {"their best": best, **peer("facts", best)}
        row |= {f"{key} ms": round(percentile(each), 2) for key, each in timings.items()}
        row["speedup"] = round(row["theirs ms"] / row["ours ms"], 2)
        row["their trials ms"] = {way: round(each[0]) for way, each in trial.items()}
        row["seconds to prepare"] = {"ours": seconds[name], "theirs": seconds[name, case]}
        print(json.dumps(row), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--backend", default="auto")
    given = parser.parse_args()
    options = {"backend": given.backend}
    transformers.logging.set_verbosity_error()
    if given.device == "gpu":
        on_gpu(given.models or ["t5-small", "bart-base"], options)
    elif sum(not on_cpu(name, options) for name in given.models or PRETRAINED):
        raise SystemExit("Some tokens differ, or no engine ran.")


if __name__ == "__main__":
    main()
