"""The report, on made-up run folders."""

import base64
import csv
import json
import math
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from itertools import product
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import sets, ugtc
from markdown_it import MarkdownIt
from scipy import stats

from rllib_ugtc.errors import InputError
from rllib_ugtc.tune import report
from rllib_ugtc.tune.report import write_report
from rllib_ugtc.tune.report.figures import BEST_EVALUATION, align
from rllib_ugtc.tune.report.run import Run

LEVELS = [{"level": at, "coverage": at - 0.1, "width": 4 * at} for at in (0.5, 0.8, 0.95)]
CALIBRATION = {"coverage": 0.85, "width": 3.8, "mse": 0.4, "levels": LEVELS}


def make_run(folder, method="ppo", env="A", seed=0, score=1.0, start=0.0, reached=1000, **config):
    """Returns rise evenly from `start` to `score`."""
    folder.mkdir(parents=True)
    identity = {"method": method, "env": env, "seed": seed, "steps": 1000}
    (folder / "config.yaml").write_text(json.dumps(identity | config))
    figures = {"env_steps": reached, "wall_seconds": 2.0, "eval_return_mean": score}
    (folder / "summary.json").write_text(json.dumps(identity | figures))
    rows = ["env_steps,a_new_column,wall_seconds,episode_return_mean,eval_return_mean,gate_mean"]
    for row, value in enumerate(np.linspace(start, score, 10), 1):
        evaluation, gate = "" if row % 2 else value, 0.6 if "ugtc" in method else ""
        rows.append(f"{reached * row // 10},x,{row / 5},{value},{evaluation},{gate}")
    (folder / "metrics.csv").write_text("\n".join(rows) + "\n")
    return folder


def make_sweep(root, trials):
    """Each trial is `make_run`'s arguments, with any `variant` and `settings`."""
    listed = []
    for index, trial in enumerate(trials):
        label = {"variant": trial.pop("variant", ""), "settings": trial.pop("settings", {})}
        make_run(root / f"runs/{index}", **trial | label["settings"])
        identity = {"method": "ppo", "env": "A", "seed": 0} | trial
        listed.append({"folder": f"runs/{index}", **identity, **label})
    (root / "sweep.json").write_text(json.dumps({"format_version": 1, "trials": listed}))


def table(root, name, *columns):
    with (root / f"report_{name}.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [tuple(row[column] for column in columns) for row in rows] if columns else rows


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def each(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def page_of(root):
    write_report(str(root))
    return Page((root / "report.html").read_text(encoding="utf-8"))


@pytest.fixture
def no_charts(monkeypatch):
    """They take most of a report's time."""
    monkeypatch.setattr(report, "draw_charts", lambda study: [])


def test_the_tables_hold_scipys_figures(tmp_path, no_charts):
    rng = np.random.default_rng(0)
    starts = {"Big": 100.0, "Negative": -1500.0}
    scores = {
        (method, env): rng.normal(centre + lead, 100, 5)
        for method, lead in (("ppo", 0), ("ugtc-ppo", 80))
        for env, centre in (("Big", 3000), ("Negative", -400))
    }
    for ((method, env), values), seed in product(scores.items(), range(5)):
        make_run(tmp_path / env / method / str(seed), method, env, seed, values[seed], starts[env])
    assert "20 of 20 trials finished · 2 tasks · 2 methods · 5 seeds each" in page_of(tmp_path).text

    rows = table(tmp_path, "scores")
    assert len(rows) == 4
    for row in rows:
        values = scores[row["method"], row["env"]]
        expected = [values.mean(), *stats.ttest_1samp(values, 0).confidence_interval()]
        found = [float(row[f"return_mean{end}"]) for end in ("", "_low", "_high")]
        assert found == pytest.approx(expected)

    best = {env: max(*scores["ppo", env], *scores["ugtc-ppo", env]) for env in starts}
    rows = table(tmp_path, "aggregate", "method", "iqm")
    assert len(rows) == 2
    for method, iqm in rows:
        normalised = [(scores[method, e] - low) / (best[e] - low) for e, low in starts.items()]
        assert float(iqm) == pytest.approx(stats.trim_mean(normalised, 0.25, axis=None))

    wins = [stats.mannwhitneyu(scores["ugtc-ppo", e], scores["ppo", e]).statistic for e in starts]
    [(method, baseline, chance)] = table(
        tmp_path, "improvement", "method", "baseline", "probability"
    )
    assert (method, baseline, float(chance)) == ("ugtc-ppo", "ppo", pytest.approx(sum(wins) / 50))


def test_the_page_is_self_contained_repeatable_and_draws_what_applies(tmp_path):
    for seed in range(2):
        make_run(tmp_path / f"a{seed}", "ppo", "A", seed, seed)
        run = make_run(tmp_path / f"b{seed}", "ugtc-lt-sac", "B", seed, seed)
        (run / "calibration.json").write_text(json.dumps(CALIBRATION))
    page = page_of(tmp_path)
    curves = ["Training return", "Training return, by wall time", "Best evaluation so far"]
    extras = ["Mean gate", "Coverage of value intervals", "Width of value intervals"]
    assert [image["alt"].partition(":")[0] for image in page.each("img")] == 2 * curves + extras
    for image in page.each("img"):
        kind, _, content = image["src"].partition(",")
        assert kind == "data:image/svg+xml;base64"
        assert ElementTree.fromstring(base64.b64decode(content)).tag.endswith("svg")
    assert not page.each("script") + page.each("link")
    assert all(a["href"][0] == "#" or (tmp_path / a["href"]).exists() for a in page.each("a"))
    assert table(tmp_path, "calibration", "seeds", "coverage", "width") == [("2", "0.85", "3.8")]
    assert page_of(tmp_path).tags == page.tags


def test_coverage_is_never_shown_without_width(tmp_path, no_charts):
    file = make_run(tmp_path / "run", "lt-ppo") / "calibration.json"
    file.write_text(json.dumps(CALIBRATION))
    assert "Coverage" in page_of(tmp_path).texts
    file.write_text(json.dumps({"coverage": 0.95}))
    assert "Coverage" not in page_of(tmp_path).texts
    assert not (tmp_path / "report_calibration.csv").exists()


def test_curves_end_with_the_shortest_seed_and_best_so_far_never_looks_ahead():
    def trial(steps, returns):
        metrics = {"env_steps": np.array(steps), "eval_return_mean": np.array(returns)}
        return Run(None, metrics=metrics)

    trials = [trial([0, 10, 20, 30], [1, 5, 2, 9]), trial([0, 5, 10, 25], [3, math.nan, 0, 4])]
    grid, values = align(BEST_EVALUATION.of(trials), stepwise=True)
    assert (grid[0], grid[-1]) == (0, 25)
    np.testing.assert_array_equal(values, [np.where(grid < 10, 1, 5), np.where(grid < 25, 3, 4)])


def test_one_seed_is_shown_without_an_interval(tmp_path):
    page = page_of(make_run(tmp_path / "run"))
    assert "One seed gives no interval" in page.text
    assert table(tmp_path / "run", "scores", "seeds", "return_mean_low") == [("1", "")]


def test_missing_failed_and_stopped_trials_are_named_and_not_pooled(tmp_path):
    trials = [{"seed": seed, "score": 10.0**seed} for seed in range(6)]
    trials[4]["reached"] = trials[5]["reached"] = 250
    make_sweep(tmp_path, trials)
    shutil.rmtree(tmp_path / "runs/2")
    (tmp_path / "runs/3/summary.json").unlink()
    (tmp_path / "runs/4/error.txt").write_text("Traceback\nRuntimeError: boom\n")
    make_run(tmp_path / "stray", seed=9, score=-50)
    page = page_of(tmp_path)
    assert table(tmp_path, "scores", "seeds", "return_mean", "left_out") == [
        ("2", "5.5", "3 missing, 1 stopped early")
    ]
    assert table(tmp_path, "problems", "folder", "status", "remarks") == [
        ("runs/2", "missing", "logged no steps"),
        ("runs/3", "missing", "reached 1,000 steps"),
        ("runs/4", "missing", "failed with RuntimeError: boom; reached 250 steps"),
        ("runs/5", "stopped early", "at 250 of 1,000 steps"),
        ("stray", "not in the sweep", "sweep.json does not list it"),
    ]
    assert {"runs/2", "runs/3", "runs/4", "runs/5", "stray"} <= set(page.texts)


def test_a_sweep_with_nothing_finished_has_a_report(tmp_path):
    make_sweep(tmp_path, [{"seed": 0}, {"seed": 1}])
    shutil.rmtree(tmp_path / "runs")
    assert "0 of 2 trials finished" in page_of(tmp_path).text


def test_different_settings_are_not_pooled_nor_a_seed_counted_twice(tmp_path, no_charts):
    make_run(tmp_path / "a", seed=0, score=1, gamma=0.99)
    make_run(tmp_path / "b", seed=1, score=2, gamma=0.99, checkpoint_seconds=5)
    make_run(tmp_path / "c", seed=1, score=2, gamma=0.99)
    make_run(tmp_path / "d", seed=2, score=9, gamma=0.5)
    page_of(tmp_path)
    assert table(tmp_path, "scores", "variant", "seeds", "return_mean") == [
        ("gamma=0.5", "1", "9.0"),
        ("", "2", "1.5"),
    ]
    assert table(tmp_path, "problems", "folder", "status") == [("c", "repeated seed")]


def test_two_sweeps_pool_only_where_their_settings_agree(tmp_path, no_charts):
    for seed, gamma in enumerate([0.8, 0.8, 0.5]):
        make_sweep(tmp_path / str(seed), [{"seed": seed, "gamma": gamma}])
    page_of(tmp_path)
    found = table(tmp_path, "scores", "variant", "seeds")
    assert sorted(found) == [("gamma=0.5", "1"), ("gamma=0.8", "2")]


def test_a_variant_of_one_name_in_two_sweeps_is_told_apart(tmp_path, no_charts):
    for name, (seed, lr) in enumerate([(0, 0.5), (1, 0.5), (0, 0.25)]):
        make_sweep(
            tmp_path / str(name), [{"seed": seed, "variant": "fast", "settings": {"lr": lr}}]
        )
    page_of(tmp_path)
    found = table(tmp_path, "scores", "variant", "seeds")
    assert sorted(found) == [("fast, lr=0.25", "1"), ("fast, lr=0.5", "2")]


def test_each_variant_meets_the_backbone_that_shares_its_settings(tmp_path, no_charts):
    def trial(method, score=1, **settings):
        variant = " ".join(f"{name}={value}" for name, value in settings.items())
        return {"method": method, "score": score, "variant": variant, "settings": settings}

    backbones = [trial("ppo", 0, lr=1), trial("ppo", 2, lr=2), trial("a2c", 0)]
    others = [trial("ugtc-ppo", lr=1, gate="x"), trial("lt-ppo", lr=3), trial("ugtc-lt-a2c", lr=1)]
    make_sweep(tmp_path, [*backbones, *others, trial("ugtc-sac")])
    page_of(tmp_path)
    assert sorted(table(tmp_path, "improvement", "method", "baseline", "probability")) == [
        ("lt-ppo", "ppo (the best variant on each task)", "0.0"),
        ("ugtc-lt-a2c", "a2c", "1.0"),
        ("ugtc-ppo", "ppo (lr=1)", "1.0"),
    ]


def test_the_aggregate_compares_on_the_same_tasks(tmp_path, no_charts):
    trials = [{"env": env} for env in "AB"] + [{"method": "a2c", "score": 2}]
    trials += [{"env": "Flat", "score": 0}]
    trials += [{"method": "lt-ppo", "env": env, "variant": env, "score": 2} for env in "AB"]
    make_sweep(tmp_path, trials)
    page = page_of(tmp_path)
    assert table(tmp_path, "aggregate", "method", "variant", "iqm") == [
        ("lt-ppo", "the best variant on each task", "1.0"),
        ("ppo", "", "0.5"),
    ]
    assert "without a row: a2c" in page.text
    assert "Flat is left out: all runs score the same" in page.text


def test_a_search_shows_its_leaders_and_folds_the_rest(tmp_path):
    variants = [{"method": "ugtc-ppo", "variant": f"#{n}", "score": n} for n in range(1, 40)]
    make_sweep(tmp_path, [{"score": 0.5}, *variants])
    page = page_of(tmp_path)
    assert len(table(tmp_path, "scores")) == 40
    assert page.texts.count("1 seed") == 8  # the legend
    assert {"ppo", "ugtc-ppo (#39)"} <= set(page.texts)
    assert "ugtc-ppo (#32)" not in page.texts
    assert sum(row.get("class") == "folded" for row in page.each("tr")) == 32 + 31 + 32
    assert "Confirm it on fresh seeds" in page.text


def test_many_methods_are_drawn_by_backbone(tmp_path):
    methods = product(["", "ugtc-", "lt-", "ugtc-lt-"], ["a2c", "ppo", "sac"])
    make_sweep(tmp_path, [{"method": parts + backbone} for parts, backbone in methods])
    page = page_of(tmp_path)
    assert page.texts.count("Training return") == 2
    assert page.texts.count("1 seed") == 12


SUMMARY = '{"method": "ppo", "env": "A", "seed": 1, "env_steps": 9, "eval_return_mean": %s}'


@pytest.mark.parametrize(
    ("name", "content", "status"),
    [
        ("summary.json", b"", "damaged"),
        ("summary.json", b'{"method": "pp', "damaged"),
        ("summary.json", b"[]", "damaged"),
        ("summary.json", (SUMMARY % "NaN").encode(), "damaged"),
        ("summary.json", (SUMMARY % "null").encode(), "damaged"),
        ("config.yaml", b"method: [", "damaged"),
        ("config.yaml", b"\xff\x00", "damaged"),
        ("config.yaml", b"", "damaged"),
        ("metrics.csv", b"", "finished"),
        ("metrics.csv", b"env_steps,gate_mean\n1,oops\n", "finished"),
        ("metrics.csv", b"env_steps,gate_mean\n\xff\n", "finished"),
        ("calibration.json", b"{", "finished"),
    ],
)
def test_a_damaged_file_is_named_and_not_fatal(tmp_path, no_charts, name, content, status):
    make_run(tmp_path / "good")
    (make_run(tmp_path / "bad", seed=1) / name).write_bytes(content)
    assert f"{name} is damaged" in page_of(tmp_path).text
    assert table(tmp_path, "problems", "folder", "status") == [("bad", status)]
    assert table(tmp_path, "scores", "seeds") == [("2" if status == "finished" else "1",)]


def test_short_and_half_written_tables_are_drawn(tmp_path):
    endings = ["", "5,,\n", "5,3,1\n", "5,3,1\n9,inf,2\n12,"]
    for index, ending in enumerate(endings):
        run = make_run(tmp_path / str(index), "ppo" if index < 3 else "a2c", seed=index)
        (run / "metrics.csv").write_text(f"env_steps,episode_return_mean,wall_seconds\n{ending}")
    assert "Best training return so far" in page_of(tmp_path).texts
    assert not (tmp_path / "report_problems.csv").exists()


def test_a_damaged_listing_is_named_and_a_newer_one_refused(tmp_path, no_charts):
    make_run(tmp_path / "run")
    (tmp_path / "sweep.json").write_text('{"format_version": 1, "tri')
    assert "sweep.json is damaged" in page_of(tmp_path).text
    (tmp_path / "sweep.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="upgrade"):
        write_report(str(tmp_path))


def test_names_stay_text(tmp_path):
    formulas = ["=1+1", "+x", "-x", "@SUM(A1)"]
    names = ["<script>alert(1)</script>", "a|b", r"$\frac{$", '"><b x="', "[a](b) *c* _d_ &lt;"]
    names += formulas
    trials = [{"method": name, "variant": name, "score": -2, "start": -3} for name in names]
    make_sweep(tmp_path, [trial | {"env": names[0]} for trial in trials])
    page = page_of(tmp_path)
    markdown = Page(MarkdownIt().enable("table").render((tmp_path / "report.md").read_text()))
    for shown in (page, markdown):
        assert set(names) <= set(shown.texts)
        assert not shown.each("script")
    assert all(image["alt"].endswith(names[0]) for image in page.each("img"))
    expected = {("'" * (name in formulas) + name, "-2.0") for name in names}
    assert set(table(tmp_path, "scores", "variant", "return_mean")) == expected


def test_a_uri_is_read_and_written(tmp_path, no_charts):
    make_run(tmp_path / "with space" / "run")
    uri = (tmp_path / "with space").as_uri()
    assert write_report(uri + "/") == f"{uri}/report.html"
    assert table(tmp_path / "with space", "trials", "folder") == [("run",)]


def test_links_are_followed_once(tmp_path, no_charts):
    root = make_run(tmp_path / "runs" / "real").parent
    (root / "latest").symlink_to("real")
    (root / "real" / "up").symlink_to(root)
    (root / "linked").symlink_to(make_run(tmp_path / "elsewhere", seed=1))
    page_of(root)
    assert table(root, "trials", "folder") == [("linked",), ("real",)]


def test_bad_input_exits_with_2(tmp_path):
    (tmp_path / "file").touch()
    for place in (tmp_path, tmp_path / "nowhere", tmp_path / "file", "nonsense://a"):
        outcome = ugtc("report", place)
        assert outcome.status == 2
        assert "".join(str(place).split()) in "".join(outcome.err.split())
    assert [file.name for file in tmp_path.iterdir()] == ["file"]


def test_real_runs_are_reported_without_ray_or_torch(tmp_path):
    for seed in range(2):
        arguments = ["--steps", 128, "--seed", seed, "--out", tmp_path / str(seed), *sets()]
        assert ugtc("train", "ugtc-ppo", "CartPole-v1", *arguments).status == 0
    script = (
        "import sys; from rllib_ugtc.tune.report import write_report; write_report(sys.argv[1]); "
        "assert not {'ray', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert table(tmp_path, "scores", "method", "variant", "seeds") == [("ugtc-ppo", "", "2")]
    assert "Mean gate" in (tmp_path / "report.html").read_text()


def test_only_the_reports_own_files_are_replaced(tmp_path):
    summary = {"method": "ppo", "env": "A-v0", "seed": 0, "env_steps": 1, "eval_return_mean": 1}
    (tmp_path / "run").mkdir()
    for name in ("summary.json", "config.yaml"):
        (tmp_path / "run" / name).write_text(json.dumps(summary))
    own = {"report.md": "# My notes\n", "report_calibration.csv": "a,b\n"}
    for name, text in own.items():
        (tmp_path / name).write_text(text)
    for _ in range(2):
        assert write_report(str(tmp_path)) == str(tmp_path / "report.html")
    assert sorted(file.name for file in tmp_path.glob("*.md")) == ["report.2.md", "report.md"]
    page = (tmp_path / "report.html").read_text()
    assert 'href="report.2.md"' in page

    own["report.html"] = page + "<p>My conclusions</p>"
    (tmp_path / "report.html").write_text(own["report.html"])
    assert write_report(str(tmp_path)) == str(tmp_path / "report.2.html")
    assert {name: (tmp_path / name).read_text() for name in own} == own
