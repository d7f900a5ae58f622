"""Reads a YAML or JSON config, within the limits, and refuses a key that is set twice."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from strop.errors import StropError
from strop.limits import MOST_CONFIG_BYTES, TOO_DEEP, is_too_deep, load_json, read_small


def read_config(path: Path) -> dict[str, Any]:
    kind = "JSON" if path.suffix.lower() == ".json" else "YAML"
    try:
        if kind == "JSON":  # YAML would refuse its tabs
            content = load_json(read_small(path), object_pairs_hook=_unique)
        else:
            content = yaml.load(read_small(path), _Loader)
        if is_too_deep(content):
            raise RecursionError
        if isinstance(content, dict | None):
            return _unique((str(k).replace("-", "_"), v) for k, v in (content or {}).items())
    except OSError as error:
        raise StropError(f"Can't read the config {path}: {error.strerror}.") from None
    except RecursionError:
        raise StropError(f"The config {path} is {TOO_DEEP}.") from None
    except Exception as error:  # a tag, such as !!bool, fails in its own way
        raise StropError(f"The config {path} is not valid {kind}: {error}") from None
    raise StropError(f"The config {path} should hold lines of the form `option: value`.")


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for name, value in pairs:
        if name in content:
            raise ValueError(f"it sets '{name}' twice")
        content[name] = value
    return content


class _Loader(yaml.SafeLoader):
    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._sizes: dict[yaml.Node, float] = {}
        self._repeated = 0.0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Aliases of aliases let a few lines stand for gigabytes."""
        is_alias, before = self.check_event(yaml.AliasEvent), self._repeated
        node: Any = super().compose_node(parent, index)
        if is_alias:
            self._repeated += self._sizes.get(node, math.inf)  # or it holds itself
        else:
            written = node.end_mark.index - node.start_mark.index
            self._sizes[node] = written + self._repeated - before
        if self._repeated > MOST_CONFIG_BYTES:
            raise yaml.YAMLError(
                f"its aliases repeat over the limit of {MOST_CONFIG_BYTES:,} bytes"
            )
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """PyYAML would let the last of two equal keys win in silence."""
        names = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if (name := str(key.value)) in names:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} sets '{name:.80}' again")
            names.add(name)
        return super().construct_mapping(node, deep)
