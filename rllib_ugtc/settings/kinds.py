"""The types that settings have, each lenient about spelling and strict about meaning."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema

from rllib_ugtc.settings.reading import number


def _numeric(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return number(value)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


Int = Annotated[int, BeforeValidator(_numeric)]
Float = Annotated[float, BeforeValidator(_numeric), Field(allow_inf_nan=False)]
Listed = BeforeValidator(_listed)
Widths = Annotated[
    tuple[Annotated[Int, Field(ge=1, le=16_384)], ...], Listed, Field(min_length=1, max_length=32)
]


def _spaced(arguments: dict[Any, Any]) -> dict[Any, Any]:
    """YAML reads `{size:5}` and `{size=5}` as one key without a value."""
    for key, value in arguments.items():
        if isinstance(value, dict):
            _spaced(value)
        elif value is None and re.search("[:=]", str(key)):
            raise ValueError(f"has no value for {key!r}; write `key: value`, with the space")
    return arguments


Arguments = Annotated[dict[str, Any], AfterValidator(_spaced)]

# A class itself, or its name as module:Class. Nothing is imported here.
type ClassRef = str | type
# A wrapper, alone or as the one key of a mapping to its arguments.
type Wrapper = ClassRef | dict[ClassRef, dict[str, Any]]


def class_name(ref: ClassRef) -> str:
    return ref if isinstance(ref, str) else f"{ref.__module__}:{ref.__qualname__}"


def wrapper_parts(wrapper: Wrapper) -> tuple[ClassRef, dict[str, Any]]:
    """An entry of `wrappers` as its class and its keyword arguments."""
    return next(iter(wrapper.items())) if isinstance(wrapper, dict) else (wrapper, {})


def _class_ref(value: Any, expected: str) -> ClassRef:
    if isinstance(value, type):
        return value
    # The brackets are those of `<locals>`, in the saved name of a class made in a function.
    pattern = r"([\w.-]+):([\w.<>]+)|([\w.]+)\.(\w+)"
    if isinstance(value, str) and (match := re.fullmatch(pattern, value.strip())):
        return ":".join(filter(None, match.groups()))
    raise ValueError(f"must be {expected}")


def _encoder(value: Any) -> ClassRef:
    word = value.strip().lower() if isinstance(value, str) else None
    if word == "cnn":
        raise ValueError("is not available yet; give a torch module of your own, as module:Class")
    if word == "mlp":
        return word
    return _class_ref(value, "mlp, a torch module's class, or its name as module:Class")


def _wrapper(value: Any) -> Wrapper:
    expected = "a list, each entry a class, module:Class or {module:Class: {arguments}}"
    if not isinstance(value, dict):
        return _class_ref(value, expected)
    if len(value) == 1:
        ((ref, arguments),) = value.items()
        if arguments is None or arguments == {}:
            return _class_ref(ref, expected)
        if isinstance(arguments, dict) and all(isinstance(key, str) for key in arguments):
            return {_class_ref(ref, expected): _spaced(dict(arguments))}
    raise ValueError(f"must be {expected}")


def _wrappers(value: Any) -> tuple[Wrapper, ...]:
    if value is None:
        return ()
    return tuple(map(_wrapper, value if isinstance(value, list | tuple) else [value]))


Encoder = Annotated[
    ClassRef, PlainValidator(_encoder), WithJsonSchema({"enum": ["mlp", "module:Class"]})
]
Wrappers = Annotated[
    tuple[Wrapper, ...], PlainValidator(_wrappers), WithJsonSchema({"const": "list of classes"})
]

# A number, or points (when, value) joined by straight lines and held flat beyond both ends.
# `when` is a count of env steps or, like "50%", a share of the budget.
Points = tuple[tuple[int | str, float], ...]
# Or the Latent Trajectory paper's scale / (offset + k^power), where k counts iterations from 1.
Decay = dict[str, float]


def _schedule(value: Any) -> float | Points | Decay:
    def amount(item: Any) -> float:
        item = _numeric(item)
        if isinstance(item, str) or not 0 <= item < float("inf"):
            raise ValueError
        return float(item)

    def moment(item: Any) -> int | str:
        if isinstance(item, str) and item.endswith("%"):
            return f"{amount(item[:-1]):g}%"
        if 0 < amount(item) < 1:
            raise ValueError
        return round(amount(item))

    try:
        if isinstance(value, dict) and set(value) == {"scale", "offset", "power"}:
            return {key: amount(item) for key, item in value.items()}
        if isinstance(value, str) and value.startswith("lin_"):  # as RL Zoo writes a decay to 0
            value = [[0, value.removeprefix("lin_")], ["100%", 0]]
        if not isinstance(value, list | tuple):
            return amount(value)
        return tuple((moment(when), amount(level)) for when, level in value)
    except TypeError, ValueError:
        raise ValueError(
            "must be a number of at least 0, or a schedule such as [[0, 3e-4], [100%, 3e-5]] "
            "or {scale: 0.1, offset: 100, power: 0.6}"
        ) from None


def _ordered(value: Any) -> Any:
    if isinstance(value, tuple):
        later = [when for when, _ in value if _position(when, 100)]
        if len({type(when) for when in later}) > 1:
            raise ValueError("must give its times all in steps or all in percent")
        times = [_position(when, 100) for when, _ in value]
        if later and later[-1] == 1:
            raise ValueError("ends at env step 1; for the end of training, write 100%")
        if not times or times != sorted(set(times)):
            raise ValueError("must list one or more [when, value] points in order of time")
    return value


Schedule = Annotated[float | Points | Decay, BeforeValidator(_schedule), AfterValidator(_ordered)]


def _position(when: int | str, budget: int) -> float:
    return float(when[:-1]) * budget / 100 if isinstance(when, str) else when


def value_at(
    schedule: float | Points | Decay, env_steps: int, budget: int, iteration: int = 0
) -> float:
    if isinstance(schedule, dict):
        return schedule["scale"] / (schedule["offset"] + (iteration + 1) ** schedule["power"])
    if not isinstance(schedule, tuple):
        return schedule
    start, level = 0.0, schedule[0][1]
    for when, target in schedule:
        end = _position(when, budget)
        if env_steps < end:
            return level + (target - level) * (env_steps - start) / (end - start)
        start, level = end, target
    return level
