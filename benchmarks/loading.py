"""Seconds to the first answer: a cold `optimize`, a cached one, and a `load`.

    python -m benchmarks.loading [--device cuda] [--backend auto] [--models bert t5]

Each step has a process of its own, and its clock starts once Torch and blade_opt are imported and
the device is ready. The cold `optimize` and the `load` start with empty Inductor and Triton caches.
Models are prepared side by side, and the latencies are then timed one process at a time.
"""

import argparse
import cProfile
import json
import os
import pstats
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import torch

import blade_opt
from blade_opt.compare import compare
from blade_opt.timing import Schedule, percentile, race

MODELS = ("bert", "t5")


def model_for(name: str, options: argparse.Namespace) -> torch.nn.Module:
    import transformers

    torch.manual_seed(0)
    if name == "bert":
        sizes = {"num_hidden_layers": 1} if options.small else {}
        model = transformers.BertModel(transformers.BertConfig(**sizes))
    else:
        sizes = {"num_layers": 1, "vocab_size": 2000} if options.small else {}
        config = transformers.T5Config(decoder_start_token_id=0, **sizes)
        model = transformers.T5ForConditionalGeneration(config)
    dtype = torch.float32 if options.device == "cpu" else torch.float16
    return model.eval().to(options.device, dtype)


def samples_for(name: str, options: argparse.Namespace) -> list[dict]:
    generator = torch.Generator().manual_seed(1)
    length, tokens = (16, 4) if options.small else (128, 64)
    batches = (1, 2) if options.small else {"bert": (1, 32), "t5": (1, 8)}[name]
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens} if name == "t5" else {}
    prompts = [torch.randint(5, 2000, (size, length), generator=generator) for size in batches]
    prompts = [ids.to(options.device) for ids in prompts]
    return [{"input_ids": i, "attention_mask": torch.ones_like(i), **lengths} for i in prompts]


def work(options: argparse.Namespace) -> None:
    """One step, in its own process. It reports, waits for its turn, and times its calls."""
    (name, step, folder), device = options.worker, torch.device(options.device)
    samples, path = samples_for(name, options), Path(folder, "model.blade")
    model = None if step == "load" else model_for(name, options)
    optimize = blade_opt.optimize if name == "bert" else blade_opt.optimize_generation
    started, profile = time.perf_counter(), cProfile.Profile()
    with profile if options.profile and step != "cold" else nullcontext():
        if model is None:
            fast = blade_opt.load(path)
        else:
            fast = optimize(model, samples, backend=options.backend, cache_dir=folder)
        outputs = [first_tensor(fast(**samples[0]))]
    found = {"seconds": round(time.perf_counter() - started, 1)}
    found["since_launch"] = round(time.time() - float(os.environ["LAUNCHED"]), 1)
    if options.profile and step != "cold":
        pstats.Stats(profile, stream=sys.stderr).sort_stats("cumtime").print_stats(90)
    outputs += [first_tensor(fast(**sample)) for sample in samples[1:]]
    if step == "cold":
        blade_opt.save(fast, path)
        torch.save(outputs, path.with_name("outputs.pt"))
        weights = sum(each.nbytes for each in model.parameters())
        found["file_over_weights"] = round(path.stat().st_size / weights, 2)
    else:
        found["error_against_cold"] = compare(
            outputs, torch.load(path.with_name("outputs.pt"))
        ).error
    report = blade_opt.report(fast).to_dict()
    found["backends"] = [each["backend"] for each in report["clusters"] if each["calls"]]
    print(json.dumps({**found, **{key: report[key] for key in ("fallback_calls", "notes")}}))
    if sys.stdin.readline():
        calls = {str(index): lambda s=sample: fast(**s) for index, sample in enumerate(samples)}
        timings = race(calls, device, Schedule(duration=0.2))
        print(json.dumps([round(percentile(each), 3) for each in timings.values()]))


def first_tensor(result) -> torch.Tensor:
    return (result if isinstance(result, torch.Tensor) else result[0]).cpu()


def start(name: str, step: str, folder: Path) -> subprocess.Popen:
    caches = folder / ("load" if step == "load" else "build")
    environment = {
        **os.environ,
        "LAUNCHED": str(time.time()),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        "TRITON_CACHE_DIR": str(caches / "triton"),
    }
    command = [sys.executable, "-u", "-m", "benchmarks.loading", *sys.argv[1:]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, "--worker", name, step, folder], env=environment, **pipes)


def prepare(name: str, folder: Path) -> dict[str, subprocess.Popen]:
    """The processes that got their first answer, still waiting to be timed."""
    folder.mkdir()
    workers, seconds = {}, {}
    for together in (["cold"], ["load", "cached"]):
        started = {step: start(name, step, folder) for step in together}
        for step, worker in started.items():
            if line := worker.stdout.readline().strip():
                workers[step], seconds[step] = worker, max(json.loads(line)["seconds"], 0.1)
                line += f" {seconds['cold'] / seconds[step]:.1f}x sooner" if step != "cold" else ""
            print(name, step, line or "failed", flush=True)
        if not workers:
            break
    return workers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--small", action="store_true", help="One layer, to try the script.")
    parser.add_argument("--profile", action="store_true", help="Show where the time goes.")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        work(options)
        return
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor() as pool:
        ready = list(pool.map(lambda name: prepare(name, Path(root, name)), options.models))
        for name, workers in zip(options.models, ready):
            for step, worker in workers.items():
                worker.stdin.write("go\n")
                worker.stdin.flush()
                print(name, step, "ms per call:", worker.stdout.readline().strip(), flush=True)
        for worker in (worker for workers in ready for worker in workers.values()):
            worker.communicate()


if __name__ == "__main__":
    main()
