import pytest

from draftline_ops.tree import DraftTree


def test_tables_of_unsorted_repeated_choices():
    tree = DraftTree.from_choices([[2, 1, 0], [2], [0, 3], [1], [2, 1], [0], [2, 0], [2]])
    assert tree == DraftTree(
        choices=((0,), (1,), (2,), (0, 3), (2, 0), (2, 1), (2, 1, 0)),
        parents=(-1, -1, -1, 0, 2, 2, 5),
        depths=(1, 1, 1, 2, 2, 2, 3),
        gather=((0,), (0, 2), (5,)),
        top_k=((3,), (1, 2), (1,)),
        cumsum=(0, 3, 6, 7),
    )
    assert (tree.size, tree.depth, tree.max_top_k) == (7, 3, 3)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ([], "at least one choice"),
        ([[0], []], "non-empty list"),
        ([[-1]], "ranks from 0 up"),
        ([[0.0]], "ranks from 0 up"),
        ([0, 1], "non-empty list"),
        ([[0], [1, 0]], r"\[1, 0\] lacks its parent \[1\]"),
    ],
)
def test_bad_choices_are_refused(choices, message):
    with pytest.raises(ValueError, match=message):
        DraftTree.from_choices(choices)
