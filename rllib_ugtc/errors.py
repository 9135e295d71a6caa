"""The errors that the command turns into an exit status."""

import difflib
from collections.abc import Iterable, Sequence
from importlib.util import find_spec


class InputError(ValueError):
    """The user's input is wrong. The message names the cause and the mend."""


class EnvError(RuntimeError):
    """An env gave something that cannot be learned from."""


def unknown(
    kind: str, name: object, known: Iterable[str], hint: str = "", likeness: float = 0.5
) -> InputError:
    """An error for a name that does not exist, with the nearest one of at least that likeness."""
    by_lower = {option.lower(): option for option in known}
    word = str(name).lower()
    near = difflib.get_close_matches(word, by_lower, n=1, cutoff=likeness)
    near = near or [option for option in by_lower if word in option]
    guess = f"; did you mean '{by_lower[near[0]]}'?" if near else "."
    return InputError(f"unknown {kind} {name!r}{guess} {hint}".rstrip())


def refuse(faults: Sequence[str]) -> None:
    """Raise one error that names every fault, if there is any."""
    if len(faults) > 1:
        raise InputError("\n  ".join([f"{len(faults)} settings are refused:", *faults]))
    if faults:
        raise InputError(faults[0])


def needs_extra(extra: str, module: str) -> None:
    if find_spec(module) is None:
        raise InputError(f"{module} is missing; pip install 'rllib-ugtc[{extra}]'")
