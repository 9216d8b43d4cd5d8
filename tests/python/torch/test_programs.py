import pytest

from support import programs


@pytest.mark.parametrize("first", range(1, 161, 40))
def test_random_programs_equal_their_plain_runs(first, disk):
    evicted = [programs.check(seed, disk) for seed in range(first, first + 40)]
    assert sum(size > 0 for size in evicted) > 15
