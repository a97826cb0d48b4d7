import numpy as np
import pytest
from support import applies, normal

from jaxshard.rewrites.always.increments import add_in_place

IDS = np.array([3, 0, 9, -2, 7], np.int32)  # 9 is out of range
NEW_ROWS = {
    "sum": lambda x, y: x[IDS] + y,
    "sum, turned round": lambda x, y: y + x[IDS],
    "difference": lambda x, y: x[IDS] - y,
}
OTHER_ROWS = {
    "taken from the change": lambda x, y: y - x[IDS],
    "other rows": lambda x, y: x[IDS[::-1]] + y,
    "another table": lambda x, y: (2 * x)[IDS] + y,
    "columns": lambda x, y: x[:, IDS].reshape(y.shape) + y,
}


def is_added_in_place(rows, **promise):
    update = lambda x, y: x.at[IDS].set(rows(x, y), mode="drop", **promise)
    return applies(add_in_place, update, normal(0, 8, 8), normal(1, 5, 8))


@pytest.mark.parametrize("name", [*NEW_ROWS, *OTHER_ROWS])
def test_only_a_change_to_the_same_rows_is_added_in_place(name):
    assert is_added_in_place((NEW_ROWS | OTHER_ROWS)[name], unique_indices=True) == (name in NEW_ROWS)


def test_indices_that_may_repeat_are_not_added():
    assert not is_added_in_place(NEW_ROWS["sum"])
