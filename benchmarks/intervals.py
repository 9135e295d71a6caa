"""Value intervals on several tasks, beside two baselines: `python -m benchmarks.intervals`.

The Adam critic gets the same interval method. The deep ensemble is five Adam critics with
their own initial weights, on the same data and with the same λ; its interval is the mean
± 1.96 standard deviations.
"""

from typing import Any

from benchmarks.studies import Row, arguments, print_intervals, run_rows
from rllib_ugtc.settings.resolve import resolve

TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "SlipperyGrid": ("a2c", {"env": "SlipperyGrid-v0"}),
    "RandomMDP": ("a2c", {"env": "RandomMDP-v0"}),
    "SlipperyGrid, rewards × 100": (
        "a2c",
        {"env": "SlipperyGrid-v0", "env_config": {"reward_scale": 100}},
    ),
    "SparseGrid": ("a2c", {"env": "SparseGrid-v0"}),
    "Pendulum": ("ppo", {"env": "Pendulum-v1", "steps": "100k"}),
    "Acrobot": ("ppo", {"env": "Acrobot-v1", "steps": "100k"}),
    "Taxi": ("ppo", {"env": "Taxi-v3", "steps": "100k"}),
    # No default was tuned on these.
    "FrozenLake": ("ppo", {"env": "FrozenLake-v1", "steps": "100k"}),
    "Reacher": ("ppo", {"env": "ReacherBulletEnv-v0", "steps": "200k"}),
    "CliffWalking": ("ppo", {"env": "CliffWalking-v1", "steps": "100k"}),
    "CartPole": ("ppo", {"env": "CartPole-v1", "steps": "50k"}),
}


def rows() -> list[Row]:
    found = []
    for task, (backbone, settings) in TASKS.items():
        lambda_ = resolve(settings | {"method": backbone}).lambda_
        # With its gate held open, UGTC is GAE on the mean of an ensemble.
        ensemble = {"ensemble_size": 5, "lambda_slow": lambda_, "gate": "constant"}
        found += [
            Row(f"{task} | lt-{backbone}", settings | {"method": f"lt-{backbone}"}),
            Row(f"{task} | Adam critic", settings | {"method": backbone, "value_intervals": True}),
            Row(
                f"{task} | deep ensemble",
                settings | ensemble | {"method": f"ugtc-{backbone}", "gate_constant": 1},
            ),
        ]
    for method in ("lt-sac", "lt-td3"):
        found.append(Row(f"Pendulum's Q | {method}", {"env": "Pendulum-v1", "method": method}))
    return found


def main() -> None:
    print_intervals(run_rows(rows(), arguments(__doc__, seeds=10)))


if __name__ == "__main__":
    main()
