"""What to write here for the options of TorchBlade and Torch-TensorRT. See docs/moving.md."""

_SAMPLES = "Pass sample_inputs, the second argument; blade_opt.Input may stand for a tensor."
_NOT_NEEDED = "Leave it out: "

ADVICE = {
    "TorchBlade": {
        "dynamic_tuning_shapes": "Use shapes={name: {min, opt, max}}.",
        "dynamic_tuning_inputs": "Put the smallest, usual and largest calls in sample_inputs.",
        "model_inputs": _SAMPLES,
        "quantization_calibration_data": "Put the data in sample_inputs.",
        "enable_fp16": "Use precision='fp16'.",
        "enable_int8": "Use precision='int8', which calibrates on sample_inputs.",
        "customize_op_black_list": "Use torch_executed_ops.",
        "optimization_pipeline": "Use backend.",
        "preserved_attributes": f"{_NOT_NEEDED}methods and attributes stay on the result.",
        "allow_tracing": f"{_NOT_NEEDED}capture never bakes in a branch.",
    },
    "Torch-TensorRT": {
        **dict.fromkeys(("inputs", "arg_inputs", "kwarg_inputs", "input_signature"), _SAMPLES),
        "enabled_precisions": "Use precision: 'fp16', 'bf16', 'fp8' or 'int8'.",
        "enable_autocast": "Use precision: 'fp16' or 'bf16'.",
        "calibrator": "Use precision='int8', which calibrates on sample_inputs.",
        "disable_tf32": "Use Torch's own torch.backends settings for TF32, which engines follow.",
        "pass_through_build_failures": "Use require_full_compilation.",
        "optimization_level": "Use time_budget, in seconds.",
        **dict.fromkeys(
            (
                "cache_built_engines",
                "reuse_cached_engines",
                "engine_cache_dir",
                "timing_cache_path",
            ),
            "Use cache_dir.",
        ),
        "debug": "Use dump_dir, or blade_opt.report.",
        "dryrun": "Use python -m blade_opt.debug dump --dry-run.",
        "ir": f"{_NOT_NEEDED}the module's type decides. backend='tensorrt' forces TensorRT.",
        "device": f"{_NOT_NEEDED}move the module and its samples before optimizing.",
        "use_explicit_typing": f"{_NOT_NEEDED}precision='model' keeps the module's dtypes.",
        **dict.fromkeys(
            ("truncate_double", "truncate_long_and_double"),
            f"{_NOT_NEEDED}an op whose dtype a backend lacks stays in Torch.",
        ),
        "workspace_size": f"{_NOT_NEEDED}there is no such limit to set.",
    },
}


def advice_for(name: str) -> str | None:
    for tool, options in ADVICE.items():
        if name in options:
            return f"{name} is an option of {tool}. {options[name]}"
    return None
