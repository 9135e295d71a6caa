"""The `ugtc` command, as the benchmarks run it, and the tables that they print."""

import subprocess
import sys
import time
from collections.abc import Iterable


def ugtc(*arguments: object) -> float:
    """Run the command, and return the seconds that it took."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "rllib_ugtc", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - start


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: str) -> None:
    print_row(names)
    print("|---" * len(names) + "|")
