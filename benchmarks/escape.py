"""The Latent Trajectory paper's table for Indoor Escape: `python -m benchmarks.escape`."""

from benchmarks.command import print_header
from benchmarks.studies import Row, arguments, mean, run_rows, standard_error


def rows() -> list[Row]:
    found = []
    for backbone in ("a2c", "ppo"):
        task = {"env": "IndoorEscape-v0", "method": f"lt-{backbone}"}
        found += [
            Row(f"lt-{backbone}, N = {size}", task | {"pseudo_population": size})
            for size in ("10k", "20k", "40k")
        ]
        adam = task | {"method": backbone, "value_intervals": True}
        found += [
            Row(f"{backbone}, Adam critic, same actor", adam),
            Row(f"{backbone}, Adam critic, no entropy bonus", adam | {"entropy_coeff": 0}),
        ]
    task = {"env": "IndoorEscape-v0", "method": "lt-a2c"}
    weights = ("monte_carlo", "kernel")
    return found + [Row(f"lt-a2c, {w} weight", task | {"importance_weight": w}) for w in weights]


def main() -> None:
    print_header("Method", "Seeds", "KL", "MSE", "Coverage", "Width", "Optimal", "Seconds")
    for label, runs in run_rows(rows(), arguments(__doc__, seeds=20)).items():
        print(
            f"| {label} | {len(runs)} | {mean(runs, 'kl'):.4f} | {mean(runs, 'mse'):.6f} "
            f"| {mean(runs, 'coverage'):.3f} ± {standard_error(runs, 'coverage'):.3f} "
            f"| {mean(runs, 'width'):.3f} | {mean(runs, 'optimal'):.0%} "
            f"| {mean(runs, 'seconds'):.0f} |"
        )


if __name__ == "__main__":
    main()
