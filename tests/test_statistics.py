"""The statistics equal SciPy's, and their intervals cover. Run it as a script for more tables."""

import math

import numpy as np
import pytest
from scipy import stats

from rllib_ugtc.tune import statistics
from rllib_ugtc.tune.statistics import interquartile_mean, mean, probability_of_improvement

SCORES = np.array(
    [
        [0.31, 0.52, 0.47, 0.05, 0.66],
        [0.92, 0.71, 0.88, 1.00, 0.47],
        [0.12, 0.40, 0.33, 0.58, 0.21],
    ]
)
RIVALS = SCORES[::-1, :4].round(1)

# How a task's scores vary among seeds.
LAWS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "skewed": lambda rng, shape: -rng.lognormal(0, 0.75, shape),
    "failing": lambda rng, shape: 0.3 * rng.normal(size=shape) - 3 * (rng.random(shape) < 0.2),
}


def draw(rng, law, tasks, seeds):
    """Scores [tasks, seeds], the tasks differing in level and in spread."""
    level, spread = np.linspace(0, 2, tasks), np.roll(np.linspace(1, 0.4, tasks), tasks // 2)
    return level[:, None] + spread[:, None] * LAWS[law](rng, (tasks, seeds))


def covered(intervals, truth):
    return np.mean([low <= truth <= high for *_, low, high in intervals])


def iqm_coverage(law, tasks, seeds, repeats):
    """Ours, and that of the percentiles of the same bootstrap."""
    rng = np.random.default_rng(0)
    truth = stats.trim_mean(draw(rng, law, tasks, 100_000), 0.25, axis=None)
    studies = [list(draw(rng, law, tasks, seeds)) for _ in range(repeats)]
    plain = (np.quantile(statistics.stratified_bootstrap(s), [0.025, 0.975]) for s in studies)
    return covered(map(interquartile_mean, studies), truth), covered(plain, truth)


def improvement_coverage(law, tasks, seeds, repeats, lead=1.0):
    """Ours, and that of the percentiles of a stratified bootstrap."""
    rng = np.random.default_rng(0)
    truth = np.mean(draw(rng, law, tasks, 100_000) + lead > draw(rng, law, tasks, 100_000))
    ours, plain = [], []
    for _ in range(repeats):
        a, b = draw(rng, law, tasks, seeds) + lead, draw(rng, law, tasks, seeds)
        ours.append(probability_of_improvement(list(a), list(b)))
        times = rng.multinomial(seeds, [1 / seeds] * seeds, (2, 200, tasks)) / seeds
        wins = np.einsum("rki,rkj,kij->r", *times, 1.0 * (a[:, :, None] > b[:, None])) / tasks
        plain.append(np.quantile(wins, [0.025, 0.975]))
    return covered(ours, truth), covered(plain, truth)


def mean_coverage(law, tasks, seeds, repeats):
    """Ours, and that of the mean ± 1.96 standard errors, on the first task."""
    rng = np.random.default_rng(0)
    truth = draw(rng, law, tasks, 400_000)[0].mean()
    samples = draw(rng, law, tasks, repeats * seeds)[0].reshape(repeats, seeds)
    reach = 1.96 * stats.sem(samples, axis=1)
    plain = samples.mean(axis=1)[:, None] + np.outer(reach, [-1, 1])
    return covered(map(mean, samples), truth), covered(plain, truth)


def test_the_mean_and_its_band_match_scipy():
    expected = stats.ttest_1samp(SCORES, 0, axis=1).confidence_interval(0.95)
    band = statistics.mean_band(SCORES.T)
    np.testing.assert_allclose(band, [SCORES.mean(axis=1), *expected])
    assert mean(SCORES[0]) == pytest.approx([part[0] for part in band])


@pytest.mark.parametrize("tasks", [1, 2, 3])
@pytest.mark.parametrize("seeds", [1, 2, 3, 4, 5])
def test_the_interquartile_mean_matches_scipy(tasks, seeds):
    scores = SCORES[:tasks, :seeds]
    expected = stats.trim_mean(scores, 0.25, axis=None)
    assert interquartile_mean(list(scores)).value == pytest.approx(expected)


def test_the_stratified_bootstrap_matches_scipy():
    def iqm(*tasks, axis):
        return stats.trim_mean(np.concatenate(tasks, axis=axis), 0.25, axis=axis)

    expected = stats.bootstrap(tuple(SCORES), iqm, method="percentile", rng=0)
    resampled = statistics.stratified_bootstrap(list(SCORES))
    assert resampled.std() == pytest.approx(expected.standard_error, rel=0.05)
    ends = np.quantile(resampled, [0.025, 0.975])
    assert ends == pytest.approx(expected.confidence_interval, abs=0.015)


def test_a_task_with_more_seeds_weighs_no_more():
    even = [SCORES[0, :4], SCORES[1, :4]]
    uneven = [np.tile(even[0], 3), even[1]]
    assert interquartile_mean(uneven).value == pytest.approx(interquartile_mean(even).value)
    assert stats.trim_mean(np.concatenate(uneven), 0.25) < interquartile_mean(even).value - 0.05


def test_the_order_of_seeds_changes_nothing():
    reordered = interquartile_mean(list(SCORES[:, ::-1]))
    assert reordered == pytest.approx(interquartile_mean(list(SCORES)))


def test_the_probability_of_improvement_matches_scipy():
    assert np.isin(SCORES[2], RIVALS[2]).any() or np.isin(SCORES[1], RIVALS[1]).any()  # a tie
    wins = stats.mannwhitneyu(SCORES, RIVALS, axis=1, method="asymptotic").statistic
    estimate = probability_of_improvement(list(SCORES), list(RIVALS))
    assert estimate.value == pytest.approx(wins.mean() / (5 * 4))


@pytest.mark.parametrize("tasks_won", [0, 2, 3])
def test_its_interval_is_wilsons_even_when_every_run_wins(tasks_won):
    ours = [scores + (2 if task < tasks_won else -2) for task, scores in enumerate(SCORES)]
    expected = stats.binomtest(4 * tasks_won, 12).proportion_ci(method="wilson")
    assert probability_of_improvement(ours, list(RIVALS))[1:] == pytest.approx(expected)


def test_one_seed_gives_no_interval():
    tasks = [SCORES[0], SCORES[1, :1]]
    for value, *ends in (
        mean([3.0]),
        interquartile_mean(tasks),
        probability_of_improvement(tasks, list(RIVALS[:2])),
    ):
        assert math.isfinite(value)
        assert np.isnan(ends).all()


def test_equal_scores_give_an_interval_of_no_width():
    assert interquartile_mean([np.ones(3), np.ones(4)]) == pytest.approx((1, 1, 1))


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize(("law", "tasks"), [("normal", 1), ("normal", 4), ("skewed", 4)])
def test_the_interquartile_mean_covers_where_percentiles_do_not(law, tasks, seeds, monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 200)
    ours, percentiles = iqm_coverage(law, tasks, seeds, repeats=800)
    assert 0.93 <= ours <= 0.99
    assert percentiles < 0.92


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize(("tasks", "seeds"), [(1, 3), (1, 5), (4, 3)])
def test_the_probability_of_improvement_covers_where_percentiles_do_not(law, tasks, seeds):
    ours, percentiles = improvement_coverage(law, tasks, seeds, repeats=500)
    assert ours >= 0.94
    assert percentiles < 0.92


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_the_mean_covers_where_two_standard_errors_do_not(seeds):
    ours, normal = mean_coverage("normal", 1, seeds, repeats=3000)
    assert ours == pytest.approx(0.95, abs=0.012)
    assert normal < 0.9


if __name__ == "__main__":
    statistics.RESAMPLES = 200
    studies = [(mean_coverage, 1)]
    studies += [(study, n) for study in (iqm_coverage, improvement_coverage) for n in (1, 2, 4, 10)]
    print("Percent covered at 3, 5 and 10 seeds, with the control's in brackets")
    for study, tasks in studies:
        for law in LAWS:
            rates = (study(law, tasks, seeds, 1000) for seeds in (3, 5, 10))
            cells = (f"{100 * ours:.0f} ({100 * control:.0f})" for ours, control in rates)
            print(study.__name__, tasks, law, *cells, sep=" | ", flush=True)
