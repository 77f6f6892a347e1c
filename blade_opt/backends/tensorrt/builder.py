"""Parsing ONNX and building an engine. TensorRT for RTX does both without a GPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from blade_opt.backends.base import BuildError
from blade_opt.backends.tensorrt.library import Library
from blade_opt.ir.sizes import Range


def profiles_for(ranges: Sequence[Range]) -> list[Range]:
    """A fixed profile for each hot shape, which runs faster, then one for each whole range."""
    fixed = [Range(shapes, shapes, (shapes,)) for extent in ranges for shapes in extent.opt]
    wide = [Range(extent.min, extent.max, extent.opt[:1]) for extent in ranges]
    return list(dict.fromkeys([*fixed, *wide]))


class Builder:
    def __init__(self, library: Library) -> None:
        self._library, self._trt = library, library.trt
        self._builder = self._trt.Builder(library.native_logger)

    def parse(self, path: Path) -> None:
        self._network(self._builder, path)

    def _network(self, builder: Any, path: Path) -> tuple[Any, Any]:
        """With the parser that owns its weights."""
        typed = getattr(self._trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        network = builder.create_network(0 if typed is None else 1 << int(typed))
        parser = self._trt.OnnxParser(network, self._library.native_logger)
        if not parser.parse_from_file(str(path)):
            causes = [parser.get_error(index).desc() for index in range(parser.num_errors)]
            raise BuildError(f"TensorRT's parser: {causes[0][:400] if causes else 'no cause'}")
        return network, parser

    def build(self, path: Path, profiles: Sequence[Range], allow_tf32: bool) -> Any:
        """The serialized engine. Any thread may call this."""
        builder = self._trt.Builder(self._library.native_logger)
        network, _parser = self._network(builder, path)
        # Not earlier: a parser whose network has a recorder crashes as it is freed.
        builder.error_recorder = self._library.recorder
        config = builder.create_builder_config()
        self._library.target_this_gpu(config)
        (config.set_flag if allow_tf32 else config.clear_flag)(self._trt.BuilderFlag.TF32)
        inputs = [network.get_input(index) for index in range(network.num_inputs)]
        for extent in profiles:
            profile = builder.create_optimization_profile()
            for tensor, low, opt, high in zip(inputs, extent.min, extent.opt[0], extent.max):
                if -1 in tuple(tensor.shape):
                    profile.set_shape(tensor.name, low, opt, high)
            if config.add_optimization_profile(profile) < 0:
                raise BuildError(f"TensorRT refused a profile: {self._library.words()}")
        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise BuildError(f"TensorRT's builder: {self._library.words()}")
        return plan
