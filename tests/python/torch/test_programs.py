import pytest

from support import programs


@pytest.mark.parametrize("first", range(1, 161, 40))
def test_random_programs_equal_their_plain_runs(first, disk):
    evicted = [programs.check(seed, disk) for seed in range(first, first + 40)]
    assert sum(size > 0 for size in evicted) > 15


def test_a_tensor_that_is_released_while_it_is_being_offloaded(disk):
    """This program's first backward pass races with its last write, and its second reads what was written."""
    assert all(programs.check(538, disk) > 0 for _ in range(100))
