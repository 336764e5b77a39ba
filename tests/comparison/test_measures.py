import math

import numpy as np
import pytest

from vergence.comparison.measures import distance


@pytest.mark.parametrize(("rows", "astray", "counts"), [(1024, 4, False), (1024, 5, True), (255, 1, True)])
def test_only_one_row_in_256_may_stray(rows, astray, counts):
    exact = np.random.default_rng(0).normal(size=(rows, 16))
    ours = 1.001 * exact
    ours[:astray] *= 2
    assert distance(ours, exact) > 0.03 if counts else distance(ours, exact) == pytest.approx(0.001)


def test_one_number_that_is_not_finite_always_counts():
    ours = np.ones((1024, 16))
    ours[7, 7] = np.nan
    assert distance(ours, np.ones((1024, 16))) == math.inf
