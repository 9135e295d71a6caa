"""A run's figures over env steps, as `metrics.csv` and as TensorBoard events."""

import csv
import io
import math
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow.csv
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto
from tensorboard.summary.writer.record_writer import RecordWriter

from rllib_ugtc.runs.files import replacing, write_text, writing

TABLE = "metrics.csv"
EVENTS = "events.out.tfevents.0.ugtc"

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
    """Appends to both files, after dropping what they hold beyond `env_steps`."""

    def __init__(self, run: Path, env_steps: int) -> None:
        self.run, text = run, io.StringIO()
        table = csv.DictWriter(text, COLUMNS, extrasaction="ignore", lineterminator="\n")
        table.writeheader()
        table.writerows(r for r in _whole_rows(run / TABLE) if int(r["env_steps"]) <= env_steps)
        write_text(run / TABLE, text.getvalue())
        self._table = (run / TABLE).open("a", encoding="utf-8")

        kept = [record for step, record in _whole_records(run / EVENTS) if step <= env_steps]
        with replacing(run / EVENTS) as draft:
            draft.write_bytes(b"".join(kept))
        self._events = RecordWriter((run / EVENTS).open("ab"))
        if not kept:
            self._emit(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def write(self, row: dict[str, float], gate_histogram: Sequence[int] | None) -> None:
        present = {name: row[name] for name in COLUMNS if not math.isnan(row.get(name, math.nan))}
        cells = {name: f"{value:.7g}" for name, value in present.items()}
        cells["env_steps"] = str(row["env_steps"])
        with writing(self.run / TABLE):
            self._table.write(",".join(cells.get(name, "") for name in COLUMNS) + "\n")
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
        with writing(self.run / EVENTS):
            self._events.write(event.SerializeToString())
            self._events.flush()


def _whole_rows(path: Path) -> list[dict[str, str]]:
    """A killed run may leave part of a line at the end, and a power cut anything."""
    text = path.read_text("utf-8-sig", errors="replace") if path.exists() else ""
    lines = [line for line in text.split("\n")[:-1] if line.isprintable()]
    return [row for row in csv.DictReader(lines) if row.get("env_steps", "").isdecimal()]


def _whole_records(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each event's step and bytes. A record is its length (8), a CRC (4), the event, a CRC (4)."""
    data, start = path.read_bytes() if path.exists() else b"", 0
    while start + 12 <= len(data):
        end = start + 16 + struct.unpack_from("<Q", data, start)[0]
        if not start + 16 < end <= len(data):
            return
        try:
            event = Event.FromString(data[start + 12 : end - 4])
        except DecodeError:
            return
        yield event.step, data[start:end]
        start = end
