"""Serving generation: prompts of any length are padded into one batch, and the answers cut back."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.nn.functional import pad

from blade_opt.errors import BladeError
from blade_opt.generation.generator import Generator
from blade_opt.generation.request import Request
from blade_opt.generation.settings import Settings, resolve, supported_part
from blade_opt.runtime.session import Miss
from blade_opt.serving.interface import Interface, Port, Service, Tensors

_PROMPT = ("input_ids", "attention_mask")
_OPTIONS = ("num_beams", "max_length", "max_new_tokens")


class GenerationService(Service):
    """`options` are those of `generate` that apply unless a request says otherwise."""

    def __init__(self, fast: Generator, options: dict[str, Any]) -> None:
        self._fast, self._spec, self._options = fast, fast.spec, options

    def warm_up(self) -> Interface:
        request = {"input_ids": torch.zeros(1, 2, dtype=torch.int32)}
        self.admit(request)
        self.run([request])
        inputs = [
            Port(n, torch.int32, [-1], optional=n != "input_ids", ragged=True) for n in _PROMPT
        ]
        inputs += [Port(name, torch.int32, [1], optional=True) for name in _OPTIONS]
        return Interface(inputs, [Port("output_ids", torch.int64, [-1])], self._spec.max_batch)

    def admit(self, request: Tensors) -> Hashable:
        options = self._options_of(request)
        Request.of(self._spec, **{name: request.get(name) for name in _PROMPT})
        settings, spec = self._settings(options), self._spec
        # These set the memory that a request takes, so no client may choose them freely.
        for name, size, most in (
            ("number of beams", settings.width, spec.max_width),
            ("output length", settings.max_length, spec.max_length),
        ):
            if size > most:
                raise BladeError(f"The {name}, {size}, is above the prepared limit of {most}.")
        too_long = request["input_ids"].shape[1] > spec.max_prompt  # it would slow the others
        return id(request) if too_long else tuple(map(options.get, _OPTIONS))

    def _options_of(self, request: Tensors) -> dict[str, Any]:
        given: dict[str, Any] = {}
        for name in (name for name in _OPTIONS if name in request):
            values = request[name].unique().tolist()
            if len(values) != 1 or values[0] < 1:
                raise BladeError(f"{name} must be 1 or more, and the same in every row.")
            given[name] = values[0]
        if "max_length" in given:  # else a default `max_new_tokens` would win over it
            given.setdefault("max_new_tokens", None)
        return {**self._options, **given}

    def _settings(self, options: dict[str, Any]) -> Settings:
        spec = self._spec
        try:
            known = supported_part({**spec.defaults, **options})
            return resolve(known, spec.vocabulary, spec.positions)
        except Miss as miss:
            raise BladeError(f"Cannot serve these options: {miss}.") from None

    def run(self, requests: list[Tensors]) -> list[Tensors]:
        options, prompts = self._options_of(requests[0]), [each["input_ids"] for each in requests]
        masks = [
            each.get("attention_mask", torch.ones_like(p)) for each, p in zip(requests, prompts)
        ]
        ids, mask = self._batch(prompts), self._batch(masks)
        tokens = self._fast.generate(input_ids=ids, attention_mask=mask, **options).cpu()
        settings = self._settings(options)
        counts = [len(each) * settings.returned for each in prompts]
        parts = tokens[: sum(counts)].split(counts)
        return [{"output_ids": _cut(each, settings.end_tokens)} for each in parts]

    def _batch(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        length = max(tensor.shape[1] for tensor in tensors)
        batch = torch.cat([pad(tensor, (0, length - tensor.shape[1])) for tensor in tensors])
        if self._fast.device.type == "cuda":  # each batch size has CUDA graphs of its own
            rows = min(1 << (len(batch) - 1).bit_length(), self._spec.max_batch)
            batch = torch.cat([batch, batch[:1].expand(max(0, rows - len(batch)), -1)])
        return batch.to(self._fast.device, torch.int64)


def _cut(tokens: torch.Tensor, ends: tuple[int, ...]) -> torch.Tensor:
    """Without the padding that other requests caused. The start token may be an end token too."""
    ended = torch.isin(tokens[:, 1:], torch.tensor(ends, dtype=tokens.dtype)).cumsum(1) > 0
    return tokens[:, : 2 + int((~ended).sum(1).max())]
