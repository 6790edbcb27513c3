import itertools

import pytest

from gemmery.progress import seconds_left


@pytest.mark.parametrize(
    "gaps",
    [
        [10] + [0.3] * 66,  # a slow start
        [5 if step % 16 == 0 else 0.05 for step in range(400)],  # waves of 16 compilers
        [4] * 3 + [0.2] * 100,  # the large problems first
        [1] * 50,
    ],
)
def test_the_time_left_is_within_a_few_times_the_truth_or_unsaid(gaps):
    marks = list(zip(itertools.accumulate(gaps), itertools.count(1)))
    estimates = {
        marks[-1][0] - marks[done - 1][0]: seconds_left(marks[:done], len(marks))
        for done in range(1, len(marks))
    }
    said = {truth: estimate for truth, estimate in estimates.items() if estimate is not None}
    assert len(said) > len(marks) / 5
    assert all(truth / 2 - 3 < estimate < 2 * truth + 5 for truth, estimate in said.items())
