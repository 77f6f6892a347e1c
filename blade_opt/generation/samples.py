"""From sample calls of `generate` to ranges, and to real inputs for each region."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from blade_opt.config import Config
from blade_opt.errors import BladeError, ConfigError, SampleError, suggest
from blade_opt.generation.decoding import SHORTEST, Decoding, Job, Regions
from blade_opt.generation.request import Request
from blade_opt.generation.settings import Settings, resolve, supported_part
from blade_opt.generation.spec import Spec
from blade_opt.runtime.session import Miss
from blade_opt.shape_infer.samples import each_sample

_MAX_HOT = 8
_MAX_RECORDED = 4  # of the hot calls
_RECORDED_STEPS = 8
_SHAPE_NAMES = ("input_ids", "attention_mask", "output")


@dataclass
class Example:
    ids: Tensor
    mask: Tensor
    options: dict[str, Any]
    settings: Settings

    def resized(self, batch: int, width: int) -> "Example":
        rows = torch.arange(batch, device=self.ids.device) % len(self.ids)
        settings = replace(self.settings, width=width, beam_search=width > 1, sampling=False)
        return Example(self.ids[rows], self.mask[rows], self.options, settings)


def read_samples(sample_inputs: Any, spec: Spec, device: torch.device) -> list[Example]:
    """The most frequent calls, then the one with the longest prompt. Widens `spec` to fit all."""
    counts: Counter[Job] = Counter()
    examples: dict[Job, Example] = {}
    for index, sample in enumerate(each_sample(sample_inputs)):
        try:
            request = Request.of(spec, *sample.args, **sample.kwargs)
            options = supported_part(request.options)
            settings = resolve(options, spec.vocabulary, spec.positions)
        except (BladeError, Miss, TypeError) as error:
            raise SampleError(f"Sample {index} cannot be prepared: {error}") from error
        batch, prompt = request.ids.shape
        _widen(spec, batch, prompt, settings.width, settings.max_length)
        key = Job(settings, batch, prompt, settings.max_length)
        counts[key] += 1
        if key not in examples:
            ids, mask = (each.to(device, copy=True) for each in (request.ids, request.mask))
            examples[key] = Example(ids, mask, options, settings)
    hot = [job for job, _ in counts.most_common(_MAX_HOT)]
    uncached = [job for job in counts if not job.settings.use_cache][:1]
    longest = max(counts, key=lambda job: job.prompt)
    return [examples[job] for job in dict.fromkeys([*hot, *uncached, longest])]


def _widen(spec: Spec, batch: int, prompt: int, width: int, length: int) -> None:
    spec.max_batch, spec.max_prompt = max(spec.max_batch, batch), max(spec.max_prompt, prompt)
    spec.max_width, spec.max_length = max(spec.max_width, width), max(spec.max_length, length)
    if spec.positions is not None:
        spec.max_prompt = min(spec.max_prompt, spec.positions)
        spec.max_length = min(spec.max_length, spec.positions + 1)  # the last token is not fed


def widen_by_config(spec: Spec, config: Config) -> None:
    """Makes room for the model's own generation_config, and for the `shapes` option."""
    try:
        usual = resolve(supported_part(spec.defaults), spec.vocabulary, spec.positions)
        _widen(spec, 1, 1, usual.width, usual.max_length)
    except Miss:
        pass  # the samples replace whatever the loop cannot do
    for entry in config.shapes:
        for name, given in entry.items():
            if name not in _SHAPE_NAMES:
                hint = suggest(name, _SHAPE_NAMES)
                raise ConfigError(f"shapes: no input is named {name!r}. {hint}")
            for shape in filter(None, (given.min, *given.opt, given.max)):
                if len(shape) != 2:
                    meaning = "[beams, length]" if name == "output" else "[batch, length]"
                    raise ConfigError(f"shapes.{name} takes {meaning}, not {list(shape)}.")
                _widen(spec, *((1, 1, *shape) if name == "output" else (*shape, 1, 1)))


def record(
    examples: list[Example], regions: Regions, spec: Spec, device: torch.device
) -> dict[str, list[tuple[Any, ...]]]:
    """Each region's inputs, from running the start of some generations in Torch."""
    calls: dict[str, list[tuple[Any, ...]]] = {"encoder": [], "step": [], "prefix": []}
    for number, example in enumerate(_covering(examples, spec)):
        length = min(example.settings.max_length, spec.max_length, _RECORDED_STEPS + 1)
        settings = replace(example.settings, use_cache=True, max_length=length, forced_last=None)
        batch, prompt = example.ids.shape
        job = Job.of(settings, batch, prompt, spec, rounded=device.type == "cuda")
        decoding = Decoding(job, regions, spec, device)
        decoding.cache.zero_()
        decoding.load(example.ids, example.mask, settings)
        decoding.start()
        calls["encoder"].append((decoding.ids, decoding.mask))
        for done in range(length - 1):
            # Activations peak on the start token, so the first step is checked too.
            if done == length - 2 or done == number == 0:
                calls["step"].append(_copied(decoding.step_inputs(done)))
                calls["prefix"].append(_copied(decoding.prefix_inputs(done)))
            decoding.advance(done)
    return calls


def _covering(examples: list[Example], spec: Spec) -> list[Example]:
    """Adds batches and widths of one and of several, since capture treats each on its own."""
    chosen = {(len(e.ids), e.settings.width, e.ids.shape[1]): e for e in reversed(examples)}
    kept = list(reversed(chosen.values()))
    kept = kept[:_MAX_RECORDED] + kept[_MAX_RECORDED:][-1:]
    seen = {(len(each.ids) > 1, each.settings.width > 1) for each in kept}
    return kept + [
        examples[0].resized(batch, width)
        for batch in {1, min(2, spec.max_batch)}
        for width in {1, min(2, spec.max_width)}
        if (batch > 1, width > 1) not in seen
    ]


def _copied(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(each.clone() if isinstance(each, Tensor) else each for each in inputs)


def shapes_of_regions(spec: Spec) -> dict[str, dict[str, Any]]:
    """The `shapes` option for each region."""
    batch, width = (1, spec.max_batch), (1, spec.max_width)
    prompt, time = (SHORTEST, spec.max_prompt), (SHORTEST, spec.max_length)
    fed = (SHORTEST, min(spec.max_length, spec.positions or spec.max_length))
    heads, size, entries = ((n, n) for n in (spec.heads, spec.head_size, 2 * spec.layers))

    def extent(*sizes: tuple[int, int]) -> dict[str, list[int]]:
        return {"min": [low for low, _ in sizes], "max": [high for _, high in sizes]}

    decoder = {f"memory.{i}": extent(batch, heads, prompt, size) for i in range(2 * spec.layers)}
    decoder |= {"position": extent(batch, width), "mask": extent(batch, prompt)}
    return {
        "encoder": {"input_ids": extent(batch, prompt), "attention_mask": extent(batch, prompt)},
        "step": {
            "tokens": extent(batch, width),
            "ancestry": extent(batch, width, time),
            "cache": extent(time, entries, batch, width, heads, size),
            **decoder,
        },
        "prefix": {"history": extent(batch, width, fed), **decoder},
    }
