"""Reading a YAML config, strictly and within limits."""

from pathlib import Path
from typing import Any

import yaml

from blade_opt.errors import ConfigError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16


class _StrictLoader(yaml.SafeLoader):
    """Refuses deep nesting and duplicate keys, which PyYAML would let the last one win."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _problem(f"nested more than {MAX_DEPTH} deep", self.peek_event().start_mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise _problem(f"duplicate key {key.value!r}", key.start_mark)
                seen.add(key.value)
        return node

    def flatten_mapping(self, node: Any) -> None:
        super().flatten_mapping(node)
        # Merges of merges double at each step unless overridden keys are dropped.
        node.value = list({str(key.value): (key, value) for key, value in node.value}.values())


def _problem(text: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


def _invisible_cause(mark: Any) -> str:
    """Text copied from a web page looks right, and fails on a later line."""
    before, found, _ = (getattr(mark, "buffer", None) or "").partition("\N{NO-BREAK SPACE}")
    line = len(f"{before}.".splitlines())
    return f" Line {line} has a no-break space, which is no space to YAML." if found else ""


def read_yaml(path: Path) -> dict[Any, Any]:
    """The mapping that the file holds; an empty file is an empty mapping."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config {path}: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES // 1024} KiB.")
    try:
        content = yaml.load(data, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        opened = error.context_mark
        context = f" ({error.context}, line {opened.line + 1})" if opened else ""
        hint = _invisible_cause(error.problem_mark)
        raise ConfigError(f"{path}, line {line}: {error.problem}{context}.{hint}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not YAML in UTF-8: {str(error).splitlines()[0]}") from error
    if not isinstance(content, dict | None):
        raise ConfigError(f"{path} must hold `option: value` lines, with a space after the colon.")
    return content or {}
