"""Timing a generation, and its parts, beside transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from blade_opt.api import report
from blade_opt.config import ConfigLike
from blade_opt.errors import BladeError, ConfigError
from blade_opt.generation.api import optimize_generation
from blade_opt.generation.families import family_of
from blade_opt.timing import Schedule, race
from blade_opt.timing import percentile as percentile_of


@dataclass(frozen=True)
class Timing:
    """A step is what follows the encoder, per token: the decoder, the rules and the choice."""

    encoder_ms: float
    step_ms: float
    generation_ms: float
    tokens_per_second: float


@dataclass(frozen=True)
class Benchmark:
    setup: str
    timings: dict[str, Timing]  # of "transformers" and "blade_opt"
    same_tokens: bool

    @property
    def speedup(self) -> float:
        return self.timings["transformers"].generation_ms / self.timings["blade_opt"].generation_ms

    def __str__(self) -> str:
        titles = ("encoder ms", "decoder step ms", "generation ms", "tokens/s")
        rows = [f"{'':12}" + "".join(f"{title:>17}" for title in titles)]
        for name, timing in self.timings.items():
            rows.append(f"{name:12}" + "".join(f"{n:17.3f}" for n in vars(timing).values()))
        tokens = "the same tokens" if self.same_tokens else "different tokens"
        return "\n".join([self.setup, *rows, f"{self.speedup:.2f}x, with {tokens}"])


def random_call(model: Any, batch: int, input_length: int, output_length: int) -> dict[str, Any]:
    """Arguments of `generate`: random prompts, and exactly `output_length` new tokens."""
    vocabulary, generator = model.config.vocab_size, torch.Generator().manual_seed(0)
    ids = torch.randint(vocabulary, (batch, input_length), generator=generator).to(model.device)
    lengths = {"min_length": output_length + 1, "max_length": output_length + 1}
    unset = {"min_new_tokens": None, "max_new_tokens": None}
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **lengths, **unset}


def benchmark(
    model: Any,
    inputs: Mapping[str, Any] | None = None,
    config: ConfigLike = None,
    *,
    batch_size: int | None = None,
    num_beams: int | None = None,
    use_cache: bool | None = None,
    input_seq_len: int | None = None,
    output_seq_len: int | None = None,
    iterations: int = Schedule.iterations,
    number: int = Schedule.number,
    warmup: int = Schedule.warmup,
    duration: float = Schedule.duration,
    percentile: float = 50,
    **options: Any,
) -> Benchmark:
    """Optimizes `model` for one call, and times that call both ways.

    The call is `inputs`, the arguments of `generate`, whose prompts are repeated or cut to
    `batch_size`; or else random tokens of the two lengths. `options` go to `optimize_generation`.
    """
    family_of(model)
    sizes = {"batch_size": batch_size, "num_beams": num_beams, "iterations": iterations}
    sizes |= {"input_seq_len": input_seq_len, "output_seq_len": output_seq_len, "number": number}
    for name, size in sizes.items():
        if size is not None and size < 1:
            raise ConfigError(f"{name} must be 1 or more, not {size}.")
    if not 0 <= percentile <= 100 or warmup < 0 or duration < 0:
        raise ConfigError("percentile must be 0 to 100, and warmup and duration zero or more.")
    if inputs is None and input_seq_len and output_seq_len:
        call = random_call(model, batch_size or 1, input_seq_len, output_seq_len)
    elif inputs is not None and input_seq_len is output_seq_len is None:
        call = _with_batch(inputs, batch_size)
    else:
        raise ConfigError("Give either real prompts, or both input_seq_len and output_seq_len.")
    chosen = {"num_beams": num_beams, "use_cache": use_cache}
    call |= {name: value for name, value in chosen.items() if value is not None}
    fast = optimize_generation(model, call, config, **options)
    schedule = Schedule(iterations, number, warmup, duration)
    with torch.no_grad():
        return _measure(model, fast, call, schedule, percentile)


def _with_batch(inputs: Mapping[str, Any], batch: int | None) -> dict[str, Any]:
    call = dict(inputs)
    for name in ("input_ids", "attention_mask"):
        if batch is not None and isinstance(rows := call.get(name), torch.Tensor) and len(rows):
            call[name] = rows[torch.arange(batch) % len(rows)]
    return call


def _measure(
    model: Any, fast: Any, call: dict[str, Any], schedule: Schedule, rank: float
) -> Benchmark:
    def times(rivals: dict[str, Callable[[], object]]) -> dict[str, float]:
        return {k: percentile_of(v, rank) for k, v in race(rivals, model.device, schedule).items()}

    prompts = {"input_ids": call["input_ids"], "attention_mask": call.get("attention_mask")}
    with fast.decoding(**call) as decoding:
        settings = decoding.search.settings
        encoder = times(
            {"transformers": lambda: model.get_encoder()(**prompts), "blade_opt": decoding.start}
        )
    rivals = {
        "transformers": lambda: model.generate(**call),
        "blade_opt": lambda: fast.generate(**call),
    }
    outputs = {name: rival() for name, rival in rivals.items()}
    whole = times(rivals)
    if misses := report(fast).to_dict()["misses"]:
        raise BladeError(f"The timed calls ran in Torch: {next(iter(misses))}.")
    timings = {}
    for name, output in outputs.items():
        step = (whole[name] - encoder[name]) / (output.shape[1] - 1)
        rate = _new_tokens(output, settings.end_tokens) / whole[name] * 1e3
        timings[name] = Timing(encoder[name], step, whole[name], rate)
    batch, length = call["input_ids"].shape
    setup = (
        f"{type(model).__name__} on {model.device}: batch {batch}, {length} tokens in, "
        f"{outputs['blade_opt'].shape[1] - 1} out, "
        f"beams {settings.width if settings.beam_search else 1}, "
        f"cache {'on' if settings.use_cache else 'off'}, percentile {rank:g}"
    )
    return Benchmark(
        setup, timings, outputs["blade_opt"].tolist() == outputs["transformers"].tolist()
    )


def _new_tokens(output: torch.Tensor, end_tokens: tuple[int, ...]) -> int:
    """Without the start token, and without the padding after each row's end."""
    ends = torch.isin(output[:, 1:], output.new_tensor(end_tokens)).long()
    return int((ends.cumsum(1) - ends == 0).sum())
