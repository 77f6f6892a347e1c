"""What `optimize_generation` returns."""

from typing import Any, NoReturn

from blade_opt.calls import autocast_state
from blade_opt.config import Config
from blade_opt.errors import BladeError
from blade_opt.generation.decoding import Regions
from blade_opt.generation.request import Request
from blade_opt.generation.session import GenerationSession
from blade_opt.generation.settings import Settings, resolve
from blade_opt.generation.spec import Spec
from blade_opt.plan import Plan, TensorRange
from blade_opt.runtime.module import SESSION_ATTRIBUTE, session_of
from blade_opt.runtime.session import Miss


class Generator:
    """Generates as the model does. All that it needs is what its constructor takes:

    - `modules`: optimized modules by name. "encoder" and "step" are always there, and "prefix" if
      a sample had `use_cache=False`.
    - `state`: plain data, fit for JSON. "spec" holds the fields of a `Spec`, "kernels" says
      whether the step uses the Triton attention, and "hot" lists the calls that `warmup` prepares.
    - `model`: a snapshot of the transformers model. It only serves the calls that the loop cannot.
      Without it, sizes out of range run on the modules' graphs in Torch, and other options raise.
    """

    def __init__(self, modules: dict[str, Any], state: dict[str, Any], model: Any = None) -> None:
        self.modules, self.state, self.model = modules, state, model
        self.spec = Spec(**state["spec"])
        step = session_of(modules["step"])
        self.device = step.device
        regions = Regions(
            modules["encoder"], modules["step"], modules.get("prefix"), state["kernels"]
        )
        config = Config(on_miss=step.config.on_miss)
        plan = _joint_plan(modules, self.spec, state["hot"])
        self._session = GenerationSession(
            config, self.device, plan, spec=self.spec, regions=regions, hot=state["hot"]
        )
        self._session.start_serving()
        vars(self)[SESSION_ATTRIBUTE] = self._session

    def generate(self, inputs: Any = None, generation_config: Any = None, **kwargs: Any) -> Any:
        """Takes what transformers' `generate` takes, and returns what it returns."""
        try:
            request = Request.of(self.spec, inputs, generation_config, **kwargs)
            settings = self._settings(request)
            excess = self._excess(request, settings)
            if excess and self.model is not None:
                raise excess
        except Miss as miss:
            if self.model is None:
                raise BladeError(
                    f"This call needs the transformers model: {miss}. "
                    "Pass that as blade_opt.load(path, module=...)."
                ) from None
            self._session.record(miss)
        else:
            if excess:
                self._session.record(excess)
            buffers = self._session.oversized if excess else self._session.decoding
            with buffers(request.ids, request.mask, settings) as decoding:
                return decoding.run(request.streamer).to(request.ids.device)
        return self.model.generate(inputs, generation_config, **kwargs)

    __call__ = generate

    def decoding(self, **kwargs: Any) -> Any:
        """A context that holds the loop for these arguments of `generate`, to run step by step."""
        try:
            request = Request.of(self.spec, **kwargs)
            settings = self._settings(request)
            if excess := self._excess(request, settings):
                raise excess
            return self._session.decoding(request.ids, request.mask, settings)
        except Miss as miss:
            raise BladeError(f"This call would run in transformers: {miss}.") from None

    def _settings(self, request: Request) -> Settings:
        spec = self.spec
        settings = resolve(request.options, spec.vocabulary, spec.positions)
        if settings.beam_search and request.streamer is not None:
            raise Miss("generate was given a streamer together with num_beams")
        if autocast_state():
            raise Miss("generate was called under autocast")
        if spec.positions is not None and settings.max_length > spec.positions + 1:
            raise Miss(f"the output may pass the model's {spec.positions} positions")
        if not settings.use_cache and "prefix" not in self.modules:
            self._session.plan.note(
                "A call with use_cache=False ran on the cached step, which gives the same tokens. "
                "To run without the cache, give a sample that has use_cache=False."
            )
        return settings

    def _excess(self, request: Request, settings: Settings) -> Miss | None:
        spec = self.spec
        for name, size, most in (
            ("batch", len(request.ids), spec.max_batch),
            ("input length", request.ids.shape[1], spec.max_prompt),
            ("beams or samples per prompt", settings.width, spec.max_width),
            ("output length", settings.max_length, spec.max_length),
        ):
            if size > most:
                return Miss(f"outside the prepared ranges: {name} {size}, above {most}")
        return None

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise BladeError("An optimized model cannot be pickled or copied. Use blade_opt.save.")


def _joint_plan(modules: dict[str, Any], spec: Spec, hot: list[dict[str, Any]]) -> Plan:
    """One plan for `report`, which shares its counters with those of the modules."""
    prompts = [list(shape) for shape in dict.fromkeys(tuple(each["shape"]) for each in hot)]
    outputs = [spec.max_width, spec.max_length]
    joint = Plan(
        inputs=[
            TensorRange("input_ids", "int64", [1, 1], prompts, [spec.max_batch, spec.max_prompt]),
            TensorRange("output", "int64", [1, 2], [outputs], outputs),
        ]
    )
    for name, module in modules.items():
        plan = session_of(module).plan
        for cluster in plan.clusters:
            cluster.name = f"{name}.{cluster.name.removeprefix(f'{name}.')}"
        for placement in plan.placements:
            placement.stretch = f"{name}.{placement.stretch.removeprefix(f'{name}.')}"
        plan.misses = joint.misses
        joint.clusters += plan.clusters
        joint.fallbacks += plan.fallbacks
        joint.placements += plan.placements
        joint.kept_precise += plan.kept_precise
        for note in plan.notes:
            joint.note(note)
    return joint
