"""`blade-opt generate`."""

from typing import Annotated, Any

import torch
import typer
from typer import Option

from blade_opt.cli.common import ConfigFile
from blade_opt.errors import BladeError, summarize
from blade_opt.generation import benchmark as timing
from blade_opt.generation.api import optimize_generation
from blade_opt.timing import Schedule


def command(
    model: Annotated[str, typer.Argument(help="A T5 or BART: its hub name, or its folder.")],
    text: Annotated[list[str] | None, typer.Argument(help="The prompts.")] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Prompts per call. A benchmark repeats them to fill it.")
    ] = None,
    num_beams: Annotated[int | None, Option(min=1, help="By default, the model's own.")] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="By default, the model's own.")
    ] = None,
    cache: Annotated[bool, Option(help="Keep the keys and values of earlier tokens.")] = True,
    device: Annotated[str | None, Option(help="By default cuda, if there is one.")] = None,
    backend: Annotated[str | None, Option(help="As for optimize.")] = None,
    precision: Annotated[str | None, Option(help="As for optimize.")] = None,
    config: ConfigFile = None,
    benchmark: Annotated[bool, Option("--benchmark", help="Time it beside transformers.")] = False,
    input_seq_len: Annotated[int | None, Option(min=1, help="Random tokens in.")] = None,
    output_seq_len: Annotated[int | None, Option(min=1, help="Exactly so many out.")] = None,
    iterations: Annotated[int, Option(min=1, help="The fewest timings.")] = Schedule.iterations,
    number: Annotated[int, Option(min=1, help="Calls per timing.")] = Schedule.number,
    warmup: Annotated[int, Option(min=0, help="Calls before timing.")] = Schedule.warmup,
    duration: Annotated[float, Option(min=0, help="The fewest seconds.")] = Schedule.duration,
    percentile: Annotated[float, Option(min=0, max=100, help="Of the timings.")] = 50,
) -> None:
    """Generate text with a T5 or BART model, or time that."""
    if input_seq_len or output_seq_len:
        if text or max_new_tokens or not (benchmark and input_seq_len and output_seq_len):
            raise BladeError(
                "--input-seq-len and --output-seq-len go together, with --benchmark, "
                "and in place of TEXT and --max-new-tokens."
            )
    elif not text or not all(map(str.strip, text)):
        raise BladeError("The prompt is empty: give some TEXT.")
    options = _given(backend=backend, precision=precision)
    loaded = _load("AutoModelForSeq2SeqLM", model).to(_device(device))
    tokenizer = _load("AutoTokenizer", model) if text else None

    def call(prompts: list[str]) -> dict[str, Any]:
        assert tokenizer is not None
        encoded = tokenizer(prompts, padding=True, return_tensors="pt").to(loaded.device)
        given = _given(num_beams=num_beams, max_new_tokens=max_new_tokens, use_cache=cache)
        return {name: encoded[name] for name in ("input_ids", "attention_mask")} | given

    if benchmark:
        result = timing.benchmark(
            loaded,
            call(text) if text else None,
            config,
            batch_size=batch_size,
            num_beams=num_beams,
            use_cache=cache,
            input_seq_len=input_seq_len,
            output_seq_len=output_seq_len,
            iterations=iterations,
            number=number,
            warmup=warmup,
            duration=duration,
            percentile=percentile,
            **options,
        )
        print(result)
        return
    assert text and tokenizer is not None
    size = batch_size or len(text)
    calls = [call(text[start : start + size]) for start in range(0, len(text), size)]
    fast = optimize_generation(loaded, calls, config, **options)
    for each in calls:
        print(*tokenizer.batch_decode(fast.generate(**each), skip_special_tokens=True), sep="\n")


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _device(name: str | None) -> torch.device:
    try:
        return torch.empty(
            0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError) as error:
        raise BladeError(f"Cannot use the device {name!r}: {summarize(error)}") from error


def _load(loader: str, name: str) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise BladeError("generate needs: pip install 'blade_opt[transformers]'") from error
    try:
        return getattr(transformers, loader).from_pretrained(name)
    except (OSError, ValueError) as error:
        raise BladeError(f"Cannot load {name} as a T5 or BART: {summarize(error)}") from error
