"""The GPU benchmark: `python -m benchmarks.gpu OUT [CASE ...]`.

Each case has a process. They prepare side by side, then wait, and are timed one at a time.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from threading import BrokenBarrierError

import torch

import blade_opt
from benchmarks import models, unet
from blade_opt.benchmarking.contest import Contest, largest_error, ours, table
from blade_opt.benchmarking.peers import peers_on
from blade_opt.capture import torchscript
from blade_opt.pipeline.progress import quietly
from blade_opt.runtime.module import session_of
from blade_opt.timing import Schedule, percentile, race


@dataclass
class Case:
    model: Callable
    calls: Callable
    extras: dict = field(default_factory=dict)  # further ways to run blade_opt
    whole_pass: bool = False
    error: Callable = largest_error
    apart: tuple = ()  # how the names start of the rivals that get a process of their own


def mixed_traffic(seed=0):
    rng = random.Random(seed)
    return [models.tokens(rng.randint(1, 8), rng.randint(8, 256), "cuda") for _ in range(100)]


def photos():
    return [blade_opt.Sample([torch.rand(3, 480, 640, device="cuda").half()]) for _ in range(4)]


def image_case(model, batch, side=224, **extras):
    return Case(model, lambda: [models.images(batch, "cuda", side=side)], extras)


def text_case(model, batch, length=128, **extras):
    return Case(model, lambda: [models.tokens(batch, length, "cuda")], extras)


def unet_case(batch):
    return Case(
        lambda: unet.UNet().eval(), lambda: [blade_opt.Sample(*unet.noisy_images(batch, "cuda"))]
    )


def scripted(module, calls):
    return ours(backend="tensorrt")(torchscript.script(module), calls)


# "again" shows the memory of a module alone, since the first one also loads the libraries.
TENSORRT = ours(backend="tensorrt")
FP8 = ours(precision="fp8")
RESNET, CONVNEXT, SWIN = (
    partial(models.vision, name) for name in ("resnet50", "convnext_tiny", "swin_t")
)
HEADLINE = {
    "resnet50-1": image_case(RESNET, 1, script=scripted, tensorrt=TENSORRT),
    "resnet50-32": image_case(RESNET, 32),
    "bert-1": text_case(models.bert, 1, again=ours(), tensorrt=TENSORRT),
    "bert-32": text_case(models.bert, 32, fp8=FP8),
    "vit-1": image_case(models.vit, 1),
    "vit-32": image_case(models.vit, 32, fp8=FP8),
    "bert-mixed": Case(
        models.bert,
        mixed_traffic,
        {"again": ours()},
        whole_pass=True,
        apart=("torch.compile", "Torch-TensorRT"),
    ),
    "faster-rcnn": Case(
        lambda: models.detector("fasterrcnn_resnet50_fpn", box_score_thresh=0.0),
        photos,
        error=models.score_error,
        apart=("torch.compile", "Torch-TensorRT"),
    ),
}
GELU = {"torch_executed_ops": ["aten::gelu"]}
CASES = {
    **HEADLINE,
    "bert-1-gelu": text_case(models.bert, 1, tensorrt=ours(backend="tensorrt", **GELU)),
    "convnext-1": image_case(CONVNEXT, 1),
    "convnext-64": image_case(CONVNEXT, 64),
    "efficientnet-1": image_case(models.efficientnet, 1),
    "efficientnet-64": image_case(models.efficientnet, 64),
    "gpt2-1": text_case(models.gpt2, 1, 32),
    "gpt2-16": text_case(models.gpt2, 16, 512),
    "swin-1": image_case(SWIN, 1),
    "swin-64": image_case(SWIN, 64),
    "llama-1": text_case(models.llama, 1, 32),
    "llama-16": text_case(models.llama, 16, 512),
    "wav2vec2-1": Case(models.wav2vec2, lambda: [models.sound(1, 3, "cuda")]),
    "wav2vec2-16": Case(models.wav2vec2, lambda: [models.sound(16, 10, "cuda")]),
    "deeplab-1": image_case(models.deeplab, 1, side=512),
    "deeplab-8": image_case(models.deeplab, 8, side=512),
    "qwen-1": text_case(models.qwen, 1, 32),
    "qwen-16": text_case(models.qwen, 16, 256),
    "unet-1": unet_case(1),
    "unet-16": unet_case(16),
    "segformer-1": image_case(models.segformer, 1, side=512),
    "segformer-16": image_case(models.segformer, 16, side=512),
    "clip-1": image_case(models.clip, 1),
    "clip-128": image_case(models.clip, 128),
    "deberta-1": text_case(models.deberta, 1, 64),
    "deberta-16": text_case(models.deberta, 16, 256),
    "modernbert-1": text_case(models.modernbert, 1, 64),
    "modernbert-16": text_case(models.modernbert, 16, 512),
    "regnet-1": image_case(models.regnet, 1),
    "regnet-64": image_case(models.regnet, 64),
}


def rivals_for(name, only):
    keeps_gelu = name.endswith("gelu")
    options = {"torch_executed_ops": {"torch.ops.aten.gelu.default"}} if keeps_gelu else {}
    rivals = {"blade_opt": ours(**(GELU if keeps_gelu else {}))}
    peers = peers_on(torch.device("cuda"), **options)
    # The host's load falls during a run, so rivals whose preparation is compared are neighbours.
    rivals.update({key: peers[key] for key in peers if not keeps_gelu and "TensorRT" not in key})
    rivals.update({f"blade_opt, {key}": each for key, each in CASES[name].extras.items()})
    rivals.update({key: peers[key] for key in peers if "TensorRT" in key})
    return {key: each for key, each in rivals.items() if not only or key in only}


def overhead_microseconds(contest):
    """What a call adds to replaying its CUDA graph."""
    fast, [call] = contest.functions["blade_opt"], contest.calls
    [(replay, _)] = session_of(fast).stretches[0]._replays.values()
    rivals = {"call": lambda: fast(*call.args, **call.kwargs), "bare": replay.graph.replay}
    whole, bare = map(percentile, race(rivals, contest.device, Schedule(300, blocks=6)).values())
    return (whole - bare) * 1e3


def unrepeated_milliseconds(contest):
    """One pass over shapes that no rival has met."""
    met = {call.kwargs["input_ids"].shape for call in contest.calls}
    fresh = {call.kwargs["input_ids"].shape: call for call in mixed_traffic(seed=1)}
    calls, times = [call for shape, call in fresh.items() if shape not in met], {}
    for name in contest.functions.keys() & {"blade_opt", "eager"}:
        start = time.perf_counter()
        contest.run_calls(contest.functions[name], calls)
        times[name] = (time.perf_counter() - start) * 1e3 / len(calls)
    return times


FURTHER = {
    **dict.fromkeys(("resnet50-1", "bert-1", "vit-1"), overhead_microseconds),
    "bert-mixed": unrepeated_milliseconds,
}


def jobs_for(name, only, all_apart):
    """The rivals of a case, by process. One that is slow to prepare gets its own."""
    rivals = list(rivals_for(name, only))
    if all_apart:
        return [[each] for each in rivals]
    together = [each for each in rivals if not each.startswith(CASES[name].apart)]
    apart = [[each for each in rivals if each.startswith(start)] for start in CASES[name].apart]
    return [job for job in (together, *apart) if job]


def out_of_time(*signal_details):
    raise TimeoutError("not prepared within the limit")


def prepare(name, rivals, deadline):
    cache = tempfile.mkdtemp()  # nothing comes from an earlier run
    for variable in ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[variable] = f"{cache}/{variable}"
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True
    case = CASES[name]
    module = case.model().cuda().half()
    contest = Contest(module, case.calls(), torch.device("cuda"), case.whole_pass, case.error)
    signal.signal(signal.SIGALRM, out_of_time)
    for rival, enter in rivals_for(name, rivals).items():
        signal.setitimer(signal.ITIMER_REAL, max(1, deadline - time.time()), 3)
        with quietly(), suppress(TimeoutError):
            contest.enter(rival, enter)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(name, contest.results[rival], flush=True)
        if rival.startswith("blade_opt") and rival in contest.functions:
            plan = session_of(contest.functions[rival]).plan
            print(*plan.placements, *plan.notes, sep="\n", flush=True)
    return contest


def run_job(name, part, rivals, options, deadline, prepared, timing):
    try:
        contest = prepare(name, rivals, deadline)
    finally:
        with suppress(BrokenBarrierError):  # a job that hangs must not cost the others
            prepared.wait(max(1, deadline + 15 - time.time()))
    with timing, quietly(), torch.no_grad():
        results = contest.run(Schedule(iterations=6, warmup=1, duration=options.duration))
        (options.out / f"{name}.{part}.json").write_text(json.dumps(list(map(asdict, results))))
        print(f"\n{name}\n{table(results)}", flush=True)
        if name in FURTHER and "blade_opt" in contest.functions:
            print(f"{FURTHER[name].__name__}: {FURTHER[name](contest)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--only", action="append", help="a rival to run; default: all")
    parser.add_argument(
        "--apart",
        action="store_true",
        help="a fresh process for each rival, to compare preparation",
    )
    parser.add_argument("--duration", type=float, default=0.3, help="seconds of timing per rival")
    parser.add_argument("--limit", type=float, default=1800, help="seconds for all preparation")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    spawn = multiprocessing.get_context("spawn")
    jobs = [
        (name, *job)
        for name in options.cases
        for job in enumerate(jobs_for(name, options.only, options.apart))
    ]
    shared = (options, time.time() + options.limit, spawn.Barrier(len(jobs)), spawn.Lock())
    workers = [spawn.Process(target=run_job, args=(*job, *shared)) for job in jobs]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


if __name__ == "__main__":
    main()
