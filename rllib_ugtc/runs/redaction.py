"""Keeps passwords and tokens out of the files that people pass on."""

import re
from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from typing import Any

from rllib_ugtc.errors import InputError
from rllib_ugtc.settings.schema import Settings

REDACTED = "<redacted>"
WITH_ARGUMENTS = ("env_config", "encoder_config", "wrappers")  # the settings that can hold a secret

# These match a key as lower-case words joined by underscores.
_OWNER = (
    "api|access|secret|private|auth|licen[cs]e|ssh|signing|encryption|client|account|app|"
    "subscription|master|service|session|consumer|refresh|bearer"
)
_PASSWORD = r"pass_?(word|phrase|code)s?|passwd|secrets?"
_SECRET = (
    rf"({_PASSWORD}|credentials?|(?<![a-z])(pass|pwd|creds|auth|"
    rf"authorization|bearer|jwt|cookie)|token|({_OWNER})_?(keys?|tokens))"
)
_ABOUT_ONE = re.compile(
    r"^(n|num|max|min|use|has|is)_|_(file|path|dir|len|length|size|count|limit|dim|type|name|mode)$"
    r"|(^|_)(pad|bos|eos|sos|unk|cls|sep|mask|start|end|stop|goal|target|player)_token|^pass_(?!w|p|c)"
    r"|(^|_)per_"
)
_RANDOM_TEXT = re.compile(r"(?=.*\d)[\w+/=-]{20,}")
_URL_WITH_PASSWORD = re.compile(r"://[^/\s:@]*:[^/\s@]+@")


def is_secret(key: object, value: Any) -> bool:
    """`api_key` and `authToken` name secrets. `max_tokens`, `obs_key` and `token_file` do not."""
    if isinstance(value, str) and _URL_WITH_PASSWORD.search(value):
        return True
    if not isinstance(key, str) or ":" in key or isinstance(value, bool | None):
        return False  # a key with a colon is a wrapper's class
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key.rpartition(".")[2])
    words = "_".join(re.findall("[a-z]+", spaced.lower()))
    if _ABOUT_ONE.search(words):
        return False
    if isinstance(value, Real):  # `secret_bonus: 5` and `reward_pass: 1` are rewards
        return isinstance(value, Integral) and bool(re.search(f"({_PASSWORD}|pwd)$", words))
    if not isinstance(value, str):
        return bool(re.search(f"{_SECRET}$", words))
    return bool(
        re.search(f"{_SECRET}(_|$)", words)
        or (words.endswith("key") and _RANDOM_TEXT.fullmatch(value))
    )


def _entries(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if type(value) in (list, tuple) else []


def _rebuilt(like: Any, entries: dict[Any, Any]) -> Any:
    if all(entries[key] is item for key, item in _entries(like)):
        return like
    return entries if isinstance(like, Mapping) else type(like)(entries.values())


def redacted(value: Any) -> Any:
    """Nested data with a marker in place of each secret."""
    entries = {k: REDACTED if is_secret(k, v) else redacted(v) for k, v in _entries(value)}
    return _rebuilt(value, entries)


def secrets_in(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each secret or marker in nested data, with its dotted name."""
    for key, item in _entries(value):
        if is_secret(key, item) or _is_marker(item):
            yield f"{path}{key}", item
        else:
            yield from secrets_in(item, f"{path}{key}.")


def refilled(value: Any, source: Any) -> Any:
    """`value`, with what `source` has in the same place for each marker."""
    if _is_marker(value):
        return source
    known = dict(_entries(source))
    return _rebuilt(
        value, {k: refilled(v, known[k]) if k in known else v for k, v in _entries(value)}
    )


def check_secrets_given(settings: Settings, names: tuple[str, ...] = WITH_ARGUMENTS) -> None:
    """Refuse to build anything with a marker in place of its secret."""
    found = secrets_in({name: getattr(settings, name) for name in names})
    if missing := [path for path, item in found if _is_marker(item)]:
        setting = missing[0].partition(".")[0]
        key = setting if setting == "wrappers" else missing[0]
        raise InputError(
            f"no checkpoint holds a secret, and so this one lacks {', '.join(missing)}; give it "
            f"again, with --set {key}=... or UGTC.from_checkpoint(path, {setting}=...)"
        )


def _is_marker(value: Any) -> bool:
    return isinstance(value, str) and value == REDACTED
