"""A run's figures over env steps, as `metrics.csv` and as TensorBoard events."""

import math
import re
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow.csv
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto
from tensorboard.summary.writer.record_writer import RecordWriter

from rllib_ugtc.runs.files import write_text, writing

TABLE = "metrics.csv"
EVENTS = "events.out.tfevents.0.ugtc"
_NUMBERS = re.compile(rb"\d+(,(-?(\d+(\.\d*)?([eE][-+]?\d+)?|inf))?)*\r?\n")

# Each column of the table, with its TensorBoard tag. The header is fixed, so a figure that first
# appears late has its place.
COLUMNS = {
    "env_steps": None,
    "train_seconds": None,
    "wall_seconds": None,
    "episode_return_mean": "episodes/return_mean",
    "episode_len_mean": "episodes/length_mean",
    "eval_return_mean": "evaluation/return_mean",
    "eval_return_std": "evaluation/return_std",
    "policy_loss": "losses/policy_loss",
    "vf_loss": "losses/vf_loss",
    "vf_explained_var": "losses/explained_variance",
    "qf_loss": "losses/qf_loss",
    "q_mean": "losses/q_mean",
    "alpha": "policy/alpha",
    "entropy": "policy/entropy",
    "approx_kl": "policy/approx_kl",
    "clip_fraction": "policy/clip_fraction",
    "lr": "policy/lr",
    "step_scale": "policy/step_scale",
    "gate_mean": "gate/mean",
    "disagreement": "gate/disagreement",
    "chain_step_size": "chain/step_size",
    "chain_weight": "chain/importance_weight",
    "chain_batch_noise": "chain/batch_noise_share",
    "pool_effective_size": "chain/effective_sample_size",
    "pool_width": "chain/width",
    "steps_per_second": "speed/steps_per_second",
}


def read_table(run: Path) -> dict[str, np.ndarray]:
    return parse_table((run / TABLE).read_bytes(), list(COLUMNS))


def parse_table(data: bytes, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Those columns of a run's table, with NaN where a figure is absent."""
    whole = data[: data.rfind(b"\n") + 1]  # a killed run may leave part of a line at the end
    columns = pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(names, pyarrow.float64()),
        include_columns=names,
        include_missing_columns=True,
    )
    serial = pyarrow.csv.ReadOptions(use_threads=False)
    table = pyarrow.csv.read_csv(pyarrow.BufferReader(whole), serial, None, columns)
    if not table.num_rows:
        return dict.fromkeys(names, np.empty(0))
    # Through a tensor, because a column's `to_numpy` spends half a second importing pandas.
    block = table.combine_chunks().to_batches()[0].to_tensor(null_to_nan=True).to_numpy()
    return dict(zip(names, block.T, strict=True))


class Logs:
    """Appends to the table and the events, after dropping what they hold beyond `env_steps`."""

    def __init__(self, run: Path, env_steps: int) -> None:
        self.run = run
        rows = [_line(row) for row in _whole_rows(run / TABLE) if row["env_steps"] <= env_steps]
        write_text(run / TABLE, "".join([",".join(COLUMNS) + "\n", *rows]))
        self._table = (run / TABLE).open("a", encoding="utf-8")

        # A running TensorBoard keeps its place in the file, so nothing written may change.
        self._events_name = _appendable_events(run)
        with writing(run / self._events_name):
            file = (run / self._events_name).open("ab")
        self._events = RecordWriter(file)
        if not file.tell():
            self._emit(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # SummaryWriter's `purge_step`. Twice, as TensorBoard takes a run's first for its start.
        restart = SessionLog(status=SessionLog.START)
        for _ in range(2):
            self._emit(Event(wall_time=time.time(), step=env_steps + 1, session_log=restart))

    def write(self, row: dict[str, float], gate_histogram: Sequence[int] | None) -> None:
        present = _present(row)
        with writing(self.run / TABLE):
            self._table.write(_line(row))
            self._table.flush()

        event = Event(wall_time=time.time(), step=row["env_steps"])
        for name, value in present.items():
            if COLUMNS[name]:
                event.summary.value.add(tag=COLUMNS[name], simple_value=value)
        if gate_histogram:
            edges = np.linspace(0, 1, len(gate_histogram) + 1)[1:].tolist()
            count = sum(gate_histogram)
            histogram = HistogramProto(
                min=0, max=1, num=count, sum=count * row["gate_mean"],
                bucket_limit=edges, bucket=gate_histogram,
            )  # fmt: skip
            event.summary.value.add(tag="gate/histogram", histo=histogram)
        self._emit(event)

    def close(self) -> None:
        for log in (self._table, self._events):
            with suppress(OSError):  # all is flushed as it is written, and any failure told then
                log.close()

    def _emit(self, event: Event) -> None:
        with writing(self.run / self._events_name):
            self._events.write(event.SerializeToString())
            self._events.flush()


def _present(row: dict[str, float]) -> dict[str, float]:
    return {name: row[name] for name in COLUMNS if not math.isnan(row.get(name, math.nan))}


def _line(row: dict[str, float]) -> str:
    cells = {name: f"{value:.7g}" for name, value in _present(row).items()}
    cells["env_steps"] = str(int(row["env_steps"]))
    return ",".join(cells.get(name, "") for name in COLUMNS) + "\n"


def _whole_rows(path: Path) -> list[dict[str, float]]:
    """A power cut may leave anything in the file, so only lines of numbers are read."""
    header, *lines = (path.read_bytes() if path.exists() else b"").splitlines(True) or [b""]
    whole = [x for x in lines if _NUMBERS.fullmatch(x) and x.count(b",") == header.count(b",")]
    if not whole:
        return []
    table = parse_table(b"".join([header, *whole]), list(COLUMNS))
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


def _appendable_events(run: Path) -> str:
    """The newest event file's name or, if that ends in a broken record, the next file's."""
    names = sorted(file.name for file in run.glob(f"{EVENTS}*"))
    data, end = (run / names[-1]).read_bytes() if names else b"", 0
    # A record is its length (8 bytes), a CRC (4), the event, and a CRC (4).
    while end + 12 <= len(data) and (length := struct.unpack_from("<Q", data, end)[0]):
        end += 16 + length
    return (names or [EVENTS])[-1] if end == len(data) else f"{EVENTS}.{len(names):06d}"
