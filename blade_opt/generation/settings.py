"""The options of one `generate` call, resolved as transformers resolves them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from blade_opt.runtime.session import Miss

_DEFAULT_NEW_TOKENS = 20
_DEFAULTS: dict[str, Any] = {
    "max_length": None,
    "max_new_tokens": None,
    "min_length": 0,
    "min_new_tokens": None,
    "num_beams": 1,
    "num_return_sequences": 1,
    "length_penalty": 1.0,
    "early_stopping": False,
    "no_repeat_ngram_size": 0,
    "repetition_penalty": 1.0,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "use_cache": True,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "decoder_start_token_id": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}
# Options that the loop lacks, at the value that switches each off. Old checkpoints spell them out.
_SWITCHED_OFF: dict[str, Any] = {
    "output_scores": False,
    "output_logits": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "return_dict_in_generate": False,
    "remove_invalid_values": False,
    "renormalize_logits": False,
    "synced_gpus": False,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
}


@dataclass(frozen=True)
class Settings:
    """Equal settings can share a CUDA graph: it reads the other fields from device memory."""

    width: int  # rows per prompt: its beams, or its samples
    beam_search: bool
    returned: int = field(compare=False)
    max_length: int = field(compare=False)  # lengths count the start token
    min_length: int = field(compare=False)
    start_token: int
    end_tokens: tuple[int, ...]
    pad_token: int | None
    forced_first: int | None
    forced_last: int | None
    length_penalty: float
    early_stopping: bool | str
    ngram: int
    repetition_penalty: float
    sampling: bool
    temperature: float = field(compare=False)
    top_k: int
    nucleus: bool
    top_p: float = field(compare=False)
    use_cache: bool

    @property
    def candidates(self) -> int:
        """Enough that all beams go on, even if each has every end token among its best."""
        return self.width * max(2, 1 + len(self.end_tokens))


def options_of(generation_config: Any) -> dict[str, Any]:
    """What a `GenerationConfig` sets, as plain data."""
    known = vars(type(generation_config)())  # transformers itself skips any other entry
    return {
        name: value
        for name, value in generation_config.to_dict().items()
        if name in known and value is not None and name[0] != "_" and name != "transformers_version"
    }


def merge(defaults: Mapping[str, Any], config: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The call's options, over its `generation_config`, over the model's."""
    return {**defaults, **({} if config is None else options_of(config)), **given}


def supported_part(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in _DEFAULTS}


def resolve(options: Mapping[str, Any], vocabulary: int, positions: int | None) -> Settings:
    """Raises Miss for whatever transformers must handle, invalid values included."""
    for name, value in options.items():
        off = value is None or (
            type(value) in (bool, int, float) and value == _SWITCHED_OFF.get(name)
        )
        if name not in _DEFAULTS and not off:
            raise Miss(f"generate was given {name}")
    read = _Reader({**_DEFAULTS, **options}, vocabulary)
    beams, returned = read.whole("num_beams", 1), read.whole("num_return_sequences", 1)
    sampling = read.flag("do_sample")
    if sampling and beams > 1:
        raise Miss("generate was given do_sample together with num_beams")
    if not sampling and returned > beams:
        raise Miss("generate was given more num_return_sequences than beams")
    ends, pad = read.tokens("eos_token_id"), read.token("pad_token_id")
    start = read.token("decoder_start_token_id")
    start = read.token("bos_token_id") if start is None else start
    if start is None:
        raise Miss("generate was given no decoder_start_token_id")
    top_p = read.real("top_p", lambda p: 0 <= p <= 1) if sampling else 1.0
    min_length, max_length = _lengths(read, positions)
    return Settings(
        width=max(beams, returned),
        beam_search=beams > 1,
        returned=returned,
        max_length=max_length,
        min_length=min_length,
        start_token=start,
        end_tokens=ends,
        pad_token=ends[0] if pad is None and ends else pad,
        forced_first=read.token("forced_bos_token_id"),
        forced_last=read.token("forced_eos_token_id"),
        length_penalty=read.real("length_penalty", math.isfinite, unset=None) if beams > 1 else 1.0,
        early_stopping=read.checked("early_stopping", _is_stopping_rule) or False,
        ngram=read.whole("no_repeat_ngram_size", 0, unset=0),
        repetition_penalty=read.real("repetition_penalty", _is_positive),
        sampling=sampling,
        temperature=read.real("temperature", _is_positive) if sampling else 1.0,
        top_k=min(read.whole("top_k", 0, unset=0), vocabulary) if sampling else 0,
        nucleus=top_p < 1,
        top_p=top_p,
        use_cache=read.flag("use_cache"),
    )


def _is_positive(value: float) -> bool:
    return 0 < value < math.inf


def _is_stopping_rule(value: Any) -> bool:
    return value is None or isinstance(value, bool) or value == "never"


class _Reader:
    """Reads options by type. `unset` is what None stands for, if it is allowed."""

    def __init__(self, options: dict[str, Any], vocabulary: int) -> None:
        self.options, self._vocabulary = options, vocabulary

    def checked(self, name: str, valid: Callable[[Any], bool], unset: Any = None) -> Any:
        value = unset if self.options[name] is None else self.options[name]
        if not valid(value):
            raise Miss(f"generate was given {name}={value!r}")
        return value

    def flag(self, name: str) -> bool:
        return self.checked(name, lambda value: type(value) is bool, unset=False)

    def whole(self, name: str, least: int, unset: int | None = None) -> int:
        return self.checked(name, lambda value: type(value) is int and value >= least, unset)

    def real(self, name: str, valid: Callable[[float], bool], unset: float | None = 1.0) -> float:
        return float(self.checked(name, lambda v: type(v) in (int, float) and valid(v), unset))

    def tokens(self, name: str) -> tuple[int, ...]:
        def valid(value: Any) -> bool:
            return all(
                type(each) is int and 0 <= each < self._vocabulary for each in _listed(value)
            )

        return _listed(self.checked(name, valid, unset=()))

    def token(self, name: str) -> int | None:
        found = self.tokens(name)
        if len(found) > 1:
            raise Miss(f"generate was given several tokens as {name}")
        return found[0] if found else None


def _listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _lengths(read: _Reader, positions: int | None) -> tuple[int, int]:
    if read.options["max_new_tokens"] is not None:
        most = read.whole("max_new_tokens", 1) + 1
    else:
        usual = min(_DEFAULT_NEW_TOKENS + 1, positions or _DEFAULT_NEW_TOKENS + 1)
        most = read.whole("max_length", 2, unset=usual)
    if read.options["min_new_tokens"] is not None:
        return read.whole("min_new_tokens", 0) + 1, most
    return read.whole("min_length", 0, unset=0), most
