"""Tables as CSV, Markdown and HTML. In each, a user's names stay text."""

import csv
import io
import math
import re
from importlib.resources import files

import jinja2

from rllib_ugtc.tune.report.figures import Charts
from rllib_ugtc.tune.report.pooling import grouped
from rllib_ugtc.tune.report.study import Study, counted
from rllib_ugtc.tune.report.tables import Row, Table, Value
from rllib_ugtc.tune.statistics import Estimate

# Where a column's heading is not simply its name.
HEADINGS = {
    "env": "Task",
    "iqm": "IQM",
    "kl": "KL",
    "mse": "MSE",
    "return_mean": "Return",
    "return_std": "SD",
    "wall_seconds": "Wall time (s)",
}


def to_csv(table: Table) -> str:
    """At full precision. An estimate takes three columns: `NAME`, `NAME_low` and `NAME_high`."""
    columns = table.rows[0].values
    estimates = {n for row in table.rows for n, v in row.values.items() if isinstance(v, Estimate)}
    estimates.add(table.plotted)
    text = io.StringIO()
    writer = csv.writer(text)
    ends = ("", "_low", "_high")
    writer.writerow(name + end for name in columns for end in ends[: 3 if name in estimates else 1])
    for row in table.rows:
        cells: list[Value] = []
        for name, value in row.values.items():
            if isinstance(value, Estimate):
                cells += value
            else:
                cells += [value] * (3 if name in estimates else 1)
        writer.writerow(map(_csv_cell, cells))
    return text.getvalue()


def to_markdown(title: str, study: Study, tables: dict[str, Table]) -> str:
    blocks = [f"# {_markdown_text(title)}", study.headline]
    blocks.append("\n".join(f"- {_markdown_text(warning)}" for warning in study.warnings))
    for table in tables.values():
        if table.name != "trials" and (table.rows or table.notes):
            blocks += [f"## {table.title}", table.caption, _markdown_table(table.rows)]
            blocks += map(_markdown_text, table.notes)
    return "\n\n".join(filter(None, blocks)) + "\n"


def to_html(
    title: str, study: Study, tables: dict[str, Table], charts: list[Charts], links: dict[str, str]
) -> str:
    """`links` gives the name under which each of the report's files is written."""
    pages = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (files(__package__) / name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = (_columns, _heading, _numeric, _parts, _by_task, _axis, _place, counted)
    pages.globals |= {helper.__name__.lstrip("_"): helper for helper in helpers}
    page = pages.get_template("page.html")
    return page.render(title=title, study=study, tables=tables, charts=charts, links=links)


def _csv_cell(value: Value) -> Value:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value  # or a spreadsheet would run it as a formula
    return None if isinstance(value, float) and math.isnan(value) else value


def _markdown_text(text: str) -> str:
    """An underscore inside a word is left alone: it has no effect there, and is common."""
    text = re.sub(r"[\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]", r"\\\g<0>", text)
    return " ".join(text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").split())


def _markdown_table(rows: list[Row]) -> str:
    def cell(value: Value) -> str:
        return _markdown_text(value) if isinstance(value, str) else spelled(value)

    names = _columns(rows)
    lines = [
        [_heading(name) for name in names],
        ["--:" if _numeric(rows, name) else "---" for name in names],
        *([cell(row.values[name]) for name in names] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def _columns(rows: list[Row]) -> list[str]:
    """Those that hold something."""
    names = rows[0].values if rows else {}
    return [name for name in names if any(row.values[name] not in ("", None) for row in rows)]


def _heading(name: str) -> str:
    return HEADINGS.get(name, name.replace("_", " ").capitalize())


def _numeric(rows: list[Row], name: str) -> bool:
    return name == "seeds" or not isinstance(rows[0].values[name], str)


def spelled(value: Value) -> str:
    return " ".join(_parts(value)).strip()


def _parts(value: Value) -> tuple[str, str]:
    """A value as it is read, and its interval if it has one."""
    if isinstance(value, Estimate):
        if math.isnan(value.low):
            return _rounded(value.value), "(no interval)"
        size = max(map(abs, value))
        centre, low, high = (_rounded(number, size) for number in value)
        return centre, f"[{low}, {high}]"
    if isinstance(value, float):
        return _rounded(value), ""
    if isinstance(value, int):
        return f"{value:,}", ""
    return "–" if value is None else value, ""


def _rounded(value: float, size: float = 0.0) -> str:
    """To three or four digits of `size`, so that an estimate and its ends line up."""
    size = size or abs(value)
    if size and not 1e-2 <= size < 1e9:
        return f"{value:.3g}"
    return f"{value:z.{sum(size < limit for limit in (10, 100, 1000))}f}"


def _by_task(table: Table) -> dict[Value, list[Row]]:
    return grouped(table.rows, lambda row: row.values.get("env"))


def _axis(table: Table, rows: list[Row]) -> tuple[float, float]:
    """Wide enough for every value, and for the intervals of the rows that show at first."""
    ends = [
        end
        for row in rows
        if isinstance(estimate := row.values.get(table.plotted), Estimate)
        for end in (estimate[:1] if row.folded else estimate)
        if math.isfinite(end)
    ]
    ends = [*table.axis, *ends] or [0]
    return min(ends), max(ends)


def _place(value: float, axis: tuple[float, float]) -> float:
    """Percent of the way along the axis."""
    low, high = axis
    return round(100 * min(max((value - low) / (high - low), 0), 1), 1) if high > low else 50
