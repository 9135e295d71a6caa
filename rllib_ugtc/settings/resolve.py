"""From defaults, presets and the user's own values to checked settings."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, get_args

from pydantic import ValidationError

from rllib_ugtc.errors import InputError, unknown
from rllib_ugtc.settings.method import Method
from rllib_ugtc.settings.reading import parse_yaml
from rllib_ugtc.settings.schema import Settings, applies, owners

# The settings that are mappings, whose entries can be given one by one.
MAPPINGS = tuple(
    name for name, field in Settings.model_fields.items() if isinstance(field.default, dict)
)
_FALSE = ("false", "f", "no", "n", "off", "0")  # as pydantic reads them

# Names from stock RLlib and Stable-Baselines3 whose nearest spelling here would mislead.
_BATCH = "the batch is num_envs_per_env_runner × rollout_fragment_length for each runner"
_NO_KL = "the objective has no KL penalty; clip_param limits the step"
_NO_MEMORY = "recurrent policies are not supported"
ELSEWHERE = {
    "train_batch_size": _BATCH,
    "train_batch_size_per_learner": _BATCH,
    "vf_clip_param": "the critic's loss is never clipped, as returns are standardised instead",
    "use_kl_loss": _NO_KL,
    "kl_coeff": _NO_KL,
    "kl_target": _NO_KL,
    "use_lstm": _NO_MEMORY,
    "lstm_cell_size": _NO_MEMORY,
    "max_seq_len": _NO_MEMORY,
    "conv_filters": "image policies are not supported",
    "policies": "multi-agent training is not supported",
    "policy_mapping_fn": "multi-agent training is not supported",
    "enable_connectors": "connectors are always enabled",
    "num_gpus": "set num_gpus_per_learner",
    "replay_buffer_config": "set replay_capacity",
    "buffer_size": "set replay_capacity",
    "training_intensity": "set updates_per_step",
    "twin_q": "set num_q_networks",
    "num_workers": "set num_env_runners",
    "num_sgd_iter": "set num_epochs",
    "sgd_minibatch_size": "set minibatch_size",
    "learning_rate": "set lr",
    "batch_size": "set minibatch_size",
    "n_steps": "set rollout_fragment_length",
    "n_envs": "set num_envs_per_env_runner",
    "max_grad_norm": "set grad_clip",
    "net_arch": "set fcnet_hiddens",
}


@cache
def presets() -> dict[str, dict[str, dict[str, Any]]]:
    """Settings by task and backbone. The task `default` holds each backbone's own defaults."""
    return parse_yaml(files(__package__).joinpath("presets.yaml").read_bytes(), "presets.yaml")


def check_name(name: object) -> None:
    if name in ELSEWHERE:
        raise InputError(f"{name} is not supported: {ELSEWHERE[str(name)]}")
    if name not in Settings.model_fields:
        raise unknown("setting", name, Settings.model_fields, "`ugtc list` shows them all.")


def check_belongs(name: str, methods: Sequence[Method]) -> None:
    """Refuse a setting that none of `methods` has."""
    if not any(applies(name, method) for method in methods):
        theirs = ", ".join(map(str, owners(name)))
        given = ", ".join(dict.fromkeys(map(str, methods)))
        gated = name == "lambda_" and any(method.ugtc for method in methods)
        mend = "set lambda_fast or lambda_slow" if gated else "remove it, or use such a method"
        raise InputError(f"{name} belongs to {theirs}, not to {given}; {mend}")


def _meant(name: str, value: Any) -> Any:
    """`None` and `ReLU`, as Python and torch spell them, are null and `relu`."""
    options = get_args(Settings.model_fields[name].annotation)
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
    return error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "must")


def resolve(
    given: Mapping[str, Any], *, preset: bool = True, sources: Mapping[str, str] | None = None
) -> Settings:
    """Later wins: defaults, the preset, `given`. `sources` names the file behind a setting."""

    def blame(name: object, message: object) -> InputError:
        source = (sources or {}).get(str(name))
        return InputError(f"{source}: {message}" if source else str(message))

    given = merged(given)
    name: Any = "method"
    try:
        method = Method.parse(given.get(name, Settings.model_fields[name].default))
        for name in given:
            check_name(name)
            check_belongs(name, [method])
    except InputError as error:
        raise blame(name, error) from None

    if str(given.get("preconditioned")).lower() in _FALSE and "critic_lr" not in given:
        raise blame(
            "preconditioned",
            "preconditioned=false has no step size that suits every task; set critic_lr, "
            "starting near 1e-5",
        )

    task = str(given.get("env", "")).rpartition(":")[2]
    inherited = presets()["default"].get(method.backbone, {})
    if preset:
        inherited = inherited | presets().get(task, {}).get(method.backbone, {})
    values = {name: value for name, value in inherited.items() if applies(name, method)}
    values |= {name: _meant(name, value) for name, value in given.items()}
    values["method"] = str(method)
    try:
        if "minibatch_size" in given or "off_policy" in method.traits:
            return Settings.model_validate(values)
        # An inherited minibatch gives way to a smaller rollout that the user chose.
        rollout = Settings.model_validate(values | {"minibatch_size": None}).rollout_steps
        size = values.get("minibatch_size", Settings.model_fields["minibatch_size"].default)
        return Settings.model_validate(values | {"minibatch_size": size and min(size, rollout)})
    except ValidationError as error:
        first = error.errors()[0]
        reason = reason_of(error)
        if not first["loc"]:
            raise blame(reason.partition("=")[0], reason) from None
        name = first["loc"][0]
        raise blame(name, f"{name}={values[name]!r} {reason[0].lower()}{reason[1:]}") from None
