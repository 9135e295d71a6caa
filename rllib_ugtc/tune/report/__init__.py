"""`ugtc report`: from a folder of runs to one page and its tables. Imports no Ray and no torch."""

from rllib_ugtc.tune.report import formats, tables
from rllib_ugtc.tune.report.figures import draw_charts
from rllib_ugtc.tune.report.folder import Folder
from rllib_ugtc.tune.report.reading import read_trials
from rllib_ugtc.tune.report.study import Study

__all__ = ["write_report"]

PAGE = "report.html"
MARKDOWN = "report.md"


def write_report(folder_or_uri: str) -> str:
    """Write the page and its tables into a folder of runs, and return where the page is."""
    folder = Folder(folder_or_uri)
    study = Study(*read_trials(folder))
    contents = tables.tabulate(study)
    texts = {f"report_{t.name}.csv": formats.to_csv(t) if t.rows else "" for t in contents.values()}
    names = {name: folder.free_name(name) for name in (*texts, MARKDOWN, PAGE)}
    texts[MARKDOWN] = formats.to_markdown(folder.name, study, contents)
    texts[PAGE] = formats.to_html(folder.name, study, contents, draw_charts(study), names)
    folder.replace({names[name]: text for name, text in texts.items()})
    return folder.locate(names[PAGE])
