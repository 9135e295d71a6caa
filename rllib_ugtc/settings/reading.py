"""YAML and numbers, as people type them."""

import re
from decimal import Decimal, localcontext
from pathlib import Path
from typing import Any

import yaml

from rllib_ugtc.errors import InputError

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 20
MAX_DIGITS = 100
UNSAVED = "<unsaved "

_NUMBER = r"[-+]?(?:\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(?:[eE][-+]?\d{1,3})?"
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}


def number(value: Any) -> Any:
    """The number that text such as `3e-4`, `1_000`, `1,000,000` or `2M` means; else `value`."""
    if isinstance(value, str) and len(value) <= MAX_DIGITS:
        text = value.strip()
        if re.fullmatch(r"\d{1,3}(,\d{3}){2,}", text):  # a single comma may be a decimal one
            text = text.replace(",", "")
        if match := re.fullmatch(rf"({_NUMBER})\s*([kKmMbB]?)", text):
            with localcontext(prec=len(text) + 10):  # the default would round a long seed
                exact = Decimal(match[1].replace("_", "")) * _SUFFIXES[match[2].lower()]
            return int(exact) if exact == exact.to_integral_value() else float(exact)
    return value


class _Loader(yaml.SafeLoader):
    """Numbers are decimal, `3e-4` is one, `None` is null, dates stay text, and no key repeats."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [pair for pair in pairs if not pair[0].endswith((":int", ":float", ":timestamp"))]
        for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"nested more than {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen:
                        line = key.start_mark.line + 1
                        raise yaml.YAMLError(f"line {line} repeats '{key.value}'; keep one of them")
                    seen.add(key.value)
        return node

    def construct_document(self, node: Any) -> Any:
        # A few aliases can stand for billions of values, so count them before building any.
        pending = [node]
        for _ in range(MAX_VALUES):
            if not pending:
                return super().construct_document(node)
            if isinstance(children := pending.pop().value, list):
                pending += [n for c in children for n in (c if isinstance(c, tuple) else [c])]
        raise yaml.YAMLError(f"more than {MAX_VALUES:,} values")


class _Dumper(yaml.SafeDumper):
    """Quotes whatever text `_Loader` would read as a number or as null."""


for _side in (_Loader, _Dumper):
    for _tag, _pattern in (("int", r"[-+]?\d[\d_]*"), ("float", rf"{_NUMBER}|[-+]?\.inf|\.nan")):
        _side.add_implicit_resolver(
            f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), list("-+.0123456789")
        )
    _side.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), ["N"])
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: number(node.value))


def _entries(node: Any) -> list[tuple[Any, Any]]:
    return node.value if isinstance(node, yaml.MappingNode) else []


def parse_yaml(text: str | bytes, source: str, names_under: str = "") -> Any:
    """The keys in the top-level entry `names_under` stay text, even `1.10` and `on`."""
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        for key, entry in _entries(root):
            for name, _ in _entries(entry) if names_under and key.value == names_under else ():
                if isinstance(name, yaml.ScalarNode) and not name.tag.endswith(":merge"):
                    name.tag = "tag:yaml.org,2002:str"
        return root and loader.construct_document(root)
    except (yaml.YAMLError, ValueError) as error:
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            mark, problem = error.problem_mark, error.problem
            if re.search(
                "[\t\xa0]", text if isinstance(text, str) else text.decode(errors="ignore")
            ):
                problem = f"{problem}; put plain spaces in place of tabs and no-break spaces"
            raise InputError(
                f"{source}: line {mark.line + 1} is not valid YAML: {problem}"
            ) from None
        if isinstance(error, yaml.reader.ReaderError):
            raise InputError(f"{source}: this is not plain text; save it as UTF-8") from None
        raise InputError(f"{source}: {error}") from None


def read_mapping(path: Path, names_under: str = "") -> dict[str, Any]:
    """The `key: value` pairs of a YAML file."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(text) > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MiB")
    content = parse_yaml(text, str(path), names_under)
    if not isinstance(content, dict | None):
        raise InputError(f"{path}: expected lines of the form `key: value`")
    return content or {}


def plain(value: Any) -> Any:
    """Lists, dictionaries and scalars. Other objects leave a marker that no env is built with."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if value is None or type(value) in (bool, int, float, str):
        return value
    return str(value) if isinstance(value, Path) else f"{UNSAVED}{type(value).__name__}>"


def to_yaml(content: Any) -> str:
    return yaml.dump(
        content, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True
    )
