"""From defaults, presets and the user's own values to checked settings."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, get_args

from pydantic import ValidationError

from rllib_ugtc.errors import InputError, refuse, unknown
from rllib_ugtc.settings.foreign import UNSET, foreign, same
from rllib_ugtc.settings.method import Method
from rllib_ugtc.settings.reading import parse_yaml
from rllib_ugtc.settings.schema import Settings, applies, declared, owners

# The settings that are mappings, whose entries can be given one by one.
MAPPINGS = tuple(
    name for name, field in Settings.model_fields.items() if isinstance(field.default, dict)
)
_FALSE = ("false", "f", "no", "n", "off", "0")  # as pydantic reads them
# What does a setting's work in methods that lack it, by the setting and a trait of theirs.
_COUNTERPARTS = {
    ("lambda_", "ugtc"): "set lambda_fast or lambda_slow",
    ("critic_lr", "optimized"): "set lr, which serves the critics too",
    ("entropy_coeff", "stochastic"): "set initial_alpha or target_entropy",
    ("num_epochs", "off_policy"): "set updates_per_step",
}


@cache
def presets() -> dict[str, dict[str, dict[str, Any]]]:
    """Settings by task and backbone. The task `default` holds each backbone's own defaults."""
    return parse_yaml(files(__package__).joinpath("presets.yaml").read_bytes(), "presets.yaml")


def name_fault(name: object, methods: Sequence[Method] = ()) -> str | None:
    """Why `name` is no setting, or none of these methods', and what to do."""
    if name not in Settings.model_fields:
        if entry := foreign(name, methods[0] if methods else None):
            return f"{name} is not supported: {entry.advice}"
        hint = "`ugtc list` shows them all."
        # A slip of the keys is this near. What is further is another word, with another meaning.
        return str(unknown("setting", name, Settings.model_fields, hint, likeness=0.75))
    if not methods or any(applies(str(name), method) for method in methods):
        return None
    theirs = ", ".join(map(str, owners(str(name))))
    given = ", ".join(dict.fromkeys(map(str, methods)))
    traits = {trait for method in methods for trait in method.traits}
    mends = (
        mend for (own, trait), mend in _COUNTERPARTS.items() if own == name and trait in traits
    )
    mend = next(mends, "remove it, or use such a method")
    return f"{name} belongs to {theirs}, not to {given}; {mend}"


def check_name(name: object) -> None:
    if fault := name_fault(name):
        raise InputError(fault)


def check_belongs(name: str, methods: Sequence[Method]) -> None:
    """Refuse a setting that none of `methods` has."""
    if fault := name_fault(name, methods):
        raise InputError(fault)


def asks_nothing(name: Any, value: Any, method: Method) -> bool:
    """Whether leaving the setting out gives what this value asks for."""
    if name not in Settings.model_fields:
        entry = foreign(name, method)
        return bool(entry and entry.accepts(value))
    if any(same(value, option) for option in UNSET.get(name, ())):
        return True
    off = value is None or value is False
    return off and not applies(name, method) and not Settings.model_fields[name].default


def unpacked(given: Mapping[str, Any]) -> dict[str, Any]:
    """With the settings that RLlib keeps in mappings of their own moved to the top."""
    flat = dict(given)
    for name in ("model", "model_config", "model_config_dict"):
        if isinstance(flat.get(name, ""), dict | None):
            flat |= flat.pop(name) or {}
    if isinstance(inner := flat.get("evaluation_config"), dict) and "explore" in inner:
        flat["evaluation_config"] = rest = dict(inner)
        flat["evaluation_explore"] = rest.pop("explore")
    return flat


def _meant(name: str, value: Any) -> Any:
    """`None` and `ReLU`, as Python and torch spell them, are null and `relu`."""
    options = get_args(Settings.model_fields[name].annotation)
    if value is None and "none" in options:
        return "none"
    if not isinstance(value, str):
        return value
    if value.lower() == "none" and type(None) in options:
        return None
    return value.lower() if value.lower() in options else value


def setting_of(name: Any) -> Any:
    """`env_config.size` is one entry of the setting `env_config`."""
    head = str(name).partition(".")[0]
    return head if head in MAPPINGS else name


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """One mapping of whole settings, in which later layers win key by key, at any depth.

    A dotted name, as `env_config.road.lanes`, sets one entry, and wins over the whole mapping in
    its own layer. No layer is changed.
    """
    result: dict[str, Any] = {}
    for layer in layers:
        for name in sorted(layer, key=lambda name: str(name).count(".")):
            setting, value = setting_of(name), layer[name]
            if setting != name:
                value = _nested(result.get(setting), name.partition(".")[2], value, name)
            if setting in MAPPINGS:
                value = _overlaid(result.get(setting, {}), {} if value is None else value)
            result[setting] = value
    return result


def _overlaid(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {key: _overlaid(under.get(key), value) for key, value in over.items()}


def _nested(under: Any, path: str, value: Any, name: str) -> dict[Any, Any]:
    """`value` at the dotted `path`, under the keys that `under` has already where they fit."""
    if not isinstance(under, dict | None):
        whole = name.removesuffix(f".{path}")
        raise InputError(f"{name} names an entry of {whole}={under!r}, which is no mapping")
    keys = {str(key): key for key in under or {}}
    head, dot, rest = (path, "", "") if path in keys else path.partition(".")
    if not head:
        raise InputError(f"{name} has an empty key; write it as in env_config.size")
    key = keys.get(head, head)
    return {key: _nested((under or {}).get(key), rest, value, name) if dot else value}


def reason_of(error: ValidationError) -> str:
    """pydantic's first complaint, as the end of a sentence."""
    return _reason(error.errors()[0]["msg"])


def _reason(message: str) -> str:
    return message.removeprefix("Value error, ").replace("Input should", "must")


def resolve(
    given: Mapping[str, Any],
    *,
    preset: bool = True,
    sources: Mapping[str, str] | None = None,
    shared: Collection[str] = (),
    faults: Mapping[str, str] | None = None,
) -> Settings:
    """Later wins: defaults, the preset, `given`. One error names all that is refused.

    `sources` names the file behind a setting. Those that are `shared` with other runs need have no
    effect in this one. `faults` are what the caller has refused already, by name.
    """
    given, found = merged(unpacked(given)), dict(faults or {})

    def refuse_found() -> None:
        files = {setting_of(name): source for name, source in (sources or {}).items()}
        refuse([f"{files[n]}: {fault}" if n in files else fault for n, fault in found.items()])

    try:
        method = Method.parse(given.get("method", Settings.model_fields["method"].default))
    except InputError as error:
        found["method"] = str(error)
        refuse_found()
    once_a_rollout = same(given.get("sde_sample_freq"), -1)  # as Stable-Baselines3 says it
    given = {name: value for name, value in given.items() if not asks_nothing(name, value, method)}
    found |= {name: fault for name in given if (fault := name_fault(name, [method]))}
    given = {name: _meant(name, value) for name, value in given.items() if name not in found}
    if str(given.get("preconditioned")).lower() in _FALSE and "critic_lr" not in given:
        found["preconditioned"] = (
            "preconditioned=false has no step size that suits every task; set critic_lr, "
            "starting near 1e-5"
        )

    task = str(given.get("env", ""))
    values = _inherited(method, task if preset else "") | given | {"method": str(method)}
    try:
        settings = _validated(values, fit="minibatch_size" not in given)
    except ValidationError as error:
        found |= _value_faults(error, values)
    else:
        found |= {n: f for n, f in _idle(settings, given).items() if n not in shared}
        if once_a_rollout and settings.use_sde:
            length = settings.rollout_fragment_length
            settings = settings.model_copy(update={"sde_sample_freq": length})
    refuse_found()
    return settings


def switched_by(names: Collection[str]) -> set[str]:
    """The other settings, whose effect depends on one of these."""
    switches = {name: declared(name)["needs"].partition("=")[0] for name in Settings.model_fields}
    return {name for name, switch in switches.items() if switch.removesuffix("!") in names} - {
        *names
    }


def _inherited(method: Method, env: str) -> dict[str, Any]:
    """The backbone's own defaults, under the env's preset."""
    layers = (presets().get(task, {}) for task in ("default", env.rpartition(":")[2]))
    values = merged(*(layer.get(method.backbone, {}) for layer in layers))
    return {name: value for name, value in values.items() if applies(name, method)}


def _validated(values: dict[str, Any], *, fit: bool) -> Settings:
    """With `fit`, an inherited minibatch gives way to a smaller rollout that the user chose."""
    if not fit or "off_policy" in Method.parse(values["method"]).traits:
        return Settings.model_validate(values)
    rollout = Settings.model_validate(values | {"minibatch_size": None}).rollout_steps
    size = values.get("minibatch_size", Settings.model_fields["minibatch_size"].default)
    return Settings.model_validate(values | {"minibatch_size": size and min(size, rollout)})


def _value_faults(error: ValidationError, values: Mapping[str, Any]) -> dict[str, str]:
    faults: dict[str, str] = {}
    for complaint in error.errors():
        reason = _reason(complaint["msg"])
        if complaint["loc"]:
            name = str(complaint["loc"][0])
            faults.setdefault(name, f"{name}={values[name]!r} {reason[0].lower()}{reason[1:]}")
        else:  # about several settings; it begins with the one to change
            faults[reason.partition("=")[0]] = reason
    return faults


def _idle(settings: Settings, given: Mapping[str, Any]) -> dict[str, str]:
    """The given settings that the others leave without an effect."""
    # A saved run lists every setting, used or not, and is no request for each of them.
    if len(given) > sum(applies(name, settings.parts) for name in Settings.model_fields) / 2:
        return {}
    inherited = _inherited(settings.parts, settings.env)
    return {
        name: f"{name}={value} needs {declared(name)['needs']} to have any effect; "
        "change that, or remove it"
        for name, value in settings
        if name in given and not settings.uses(name)
        if value not in (Settings.model_fields[name].default, inherited.get(name))
    }
