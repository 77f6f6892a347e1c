"""`optimize_generation`."""

from dataclasses import asdict
from typing import Any

import torch

from blade_opt.api import warmup
from blade_opt.capture.snapshot import snapshot
from blade_opt.capture.state import same_randomness
from blade_opt.compare import HALVES
from blade_opt.config import Config, ConfigLike, resolve_config
from blade_opt.errors import BladeError
from blade_opt.generation.decoding import Regions
from blade_opt.generation.families import family_of
from blade_opt.generation.generator import Generator
from blade_opt.generation.recalling import describe_model, optimize_region
from blade_opt.generation.samples import read_samples, record, shapes_of_regions, widen_by_config
from blade_opt.generation.settings import options_of
from blade_opt.generation.spec import Spec
from blade_opt.kernels.registry import has_triton
from blade_opt.passes.half_precision import HEADROOM
from blade_opt.pipeline.optimize import check_module_names
from blade_opt.pipeline.sampling import device_of


def optimize_generation(
    model: Any, sample_inputs: Any, config: ConfigLike = None, **options: Any
) -> Generator:
    """An object whose `generate` gives the tokens of `model.generate`, faster.

    `model` is a T5 or BART from transformers, and is left as it is. Each sample holds the keyword
    arguments of one `generate` call. `config` and the options are those of `optimize`.
    """
    resolved = resolve_config(config, options)
    family_of(model)
    if any(module.training for module in model.modules()):
        raise BladeError("The model is in training mode. Call model.eval() before optimizing.")
    check_module_names(model, resolved)
    device = device_of(model)
    assert device is not None
    with torch.inference_mode(False), torch.no_grad(), same_randomness(device):
        fast = _prepare(snapshot(model), sample_inputs, resolved, device)
        warmup(fast)
    return fast


def _prepare(model: Any, sample_inputs: Any, config: Config, device: torch.device) -> Generator:
    from blade_opt.generation import regions  # it imports transformers

    spec, kernels = _spec_of(model), has_triton(device)
    described = describe_model(model) if config.cache_limit else None
    examples = read_samples(sample_inputs, spec, device)
    widen_by_config(spec, config)
    modules = {"encoder": regions.Encoder(model, spec), "step": regions.Step(model, spec, kernels)}
    if not all(example.settings.use_cache for example in examples):
        modules["prefix"] = regions.Prefix(model)
    plain = Regions(modules["encoder"], modules["step"], None, kernels)
    calls = record(examples, plain, spec, device)
    if kernels and (narrow := _narrower_cache(calls["step"], spec, config.precision)):
        spec.cache_dtype = narrow
        calls = record(examples, plain, spec, device)
    shapes = shapes_of_regions(spec)
    optimized, made_of = {}, described and [described, repr(spec), kernels]
    for name, module in modules.items():
        own = {
            "backend": _backend(config, device),
            "shapes": shapes[name],
            "torch_executed_modules": _paths_in(module, config.torch_executed_modules),
            "time_budget": config.time_budget and config.time_budget / len(modules),
            "dump_dir": config.dump_dir and config.dump_dir / name,
        }
        optimized[name] = optimize_region(
            module.eval(), calls[name], resolve_config(config, own), device, made_of
        )
    hot = [
        {"shape": list(example.ids.shape), "options": example.options}
        for example in examples
        if example.settings.max_length <= spec.max_length
    ]
    return Generator(optimized, {"spec": asdict(spec), "kernels": kernels, "hot": hot}, model)


def _backend(config: Config, device: torch.device) -> str:
    """A step is bound by reading its weights, so slower compilers would add minutes for nothing."""
    if config.backend != "auto":
        return config.backend
    if device.type == "cuda":
        return "fused"
    return "onnxruntime" if config.precision == "model" else "auto"  # lower may be slower there


def _spec_of(model: Any) -> Spec:
    family = family_of(model)(model)
    projections = family.prompt_projections()
    weight: Any = projections[0].weight
    return Spec(
        vocabulary=model.get_output_embeddings().out_features,
        positions=getattr(model.config, "max_position_embeddings", None),
        layers=len(projections) // 2,
        heads=family.heads,
        head_size=len(weight) // family.heads,
        cache_dtype=str(weight.dtype).removeprefix("torch."),
        defaults=options_of(model.generation_config),
    )


def _narrower_cache(steps: list[tuple[Any, ...]], spec: Spec, precision: str) -> str | None:
    """The dtype that `precision` asks for, if the samples' keys and values fit it."""
    if precision not in HALVES or spec.dtype != torch.float32:
        return None
    peak = max(each.abs().max() for *_, cache, _, memory in steps for each in (cache, *memory))
    fits = peak * HEADROOM <= torch.finfo(HALVES[precision]).max
    return str(HALVES[precision]).removeprefix("torch.") if fits else None


def _paths_in(region: torch.nn.Module, names: tuple[str, ...]) -> list[str]:
    """The region's own paths for modules that the user named by their path in the model."""
    return [
        path
        for path, module in region.named_modules()
        if any(f"{vars(module).get('path_in_model')}.".startswith(f"{name}.") for name in names)
    ]
