"""Running statistics against numpy's."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rllib_ugtc.core.networks.normalizer import Normalizer


@given(
    sizes=st.lists(st.integers(1, 40), min_size=2, max_size=6),
    offset=st.sampled_from([0, -3, 1e4]),
    spread=st.sampled_from([1e-2, 1, 1e6]),
)
def test_statistics_equal_numpys_however_the_data_is_split(sizes, offset, spread):
    data = np.random.default_rng(0).normal(offset, spread, (sum(sizes), 3)).astype(np.float32)
    normalizer = Normalizer(torch.ones(3, dtype=torch.bool))
    for batch in torch.tensor(data).split(sizes):
        normalizer.update(batch)
    np.testing.assert_allclose(normalizer.shift, data.mean(0, dtype=float), rtol=1e-6)
    np.testing.assert_allclose(normalizer.scale, data.std(0, dtype=float), rtol=1e-6)


def test_inactive_features_pass_and_restore_undoes_standardize():
    data = 5 + 3 * torch.randn(100, 2, generator=torch.Generator().manual_seed(0))
    normalizer = Normalizer(torch.tensor([True, False]))
    normalizer.update(data)
    standardized = normalizer.standardize(data)
    assert_close(standardized[:, 0], (data[:, 0] - data[:, 0].mean()) / data[:, 0].std(False))
    assert torch.equal(standardized[:, 1], data[:, 1])
    assert_close(normalizer.restore(standardized), data)


@pytest.mark.parametrize("constant", [0.0, 0.1, -1e7 / 3])
def test_a_constant_keeps_a_scale_of_one_until_it_varies(constant):
    normalizer = Normalizer(torch.tensor(True))
    for size in (7, 13, 100):
        normalizer.update(torch.full((size,), constant))
    assert normalizer.blank()
    assert (normalizer.scale, normalizer.standardize(torch.tensor(constant))) == (1, 0)
    normalizer.update(torch.tensor([constant + 100]))
    assert not normalizer.blank()
    assert normalizer.scale == pytest.approx(np.std([0] * 120 + [100]), rel=1e-3)


def test_updates_leave_the_data_alone():
    data = torch.arange(6, dtype=torch.float64).view(3, 2)
    normalizer = Normalizer(torch.ones(2, dtype=torch.bool))
    normalizer.update(data)
    normalizer.standardize(data)
    assert data.flatten().tolist() == [0, 1, 2, 3, 4, 5]
