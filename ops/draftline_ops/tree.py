"""The tables that describe a static draft tree."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class DraftTree:
    """A tree of drafts laid out level by level. A node's column is its index in `choices`."""

    choices: tuple[tuple[int, ...], ...]
    """Each node's path of child ranks from the root, which itself has no column."""
    parents: tuple[int, ...]
    """Each node's parent column; -1 under the root."""
    depths: tuple[int, ...]
    """Each node's depth; 1 under the root."""
    gather: tuple[tuple[int, ...], ...]
    """Per step, the columns of the nodes it expands; (0,) stands for the root at step 0."""
    top_k: tuple[tuple[int, ...], ...]
    """Per step, how many children each expanded node has."""
    cumsum: tuple[int, ...]
    """Per step, the first column it writes; then `size`."""

    @classmethod
    def from_choices(cls, choices: Iterable[Sequence[int]]) -> Self:
        paths = _sorted_paths(choices)
        columns = {(): -1} | {path: column for column, path in enumerate(paths)}
        for path in paths:
            if path[:-1] not in columns:
                raise ValueError(f"tree choice {list(path)} lacks its parent {list(path[:-1])}")
        parents = tuple(columns[path[:-1]] for path in paths)
        depths = tuple(map(len, paths))
        child_counts = [
            Counter(parent for parent, depth in zip(parents, depths, strict=True) if depth == step + 1)
            for step in range(depths[-1])
        ]
        return cls(
            choices=paths,
            parents=parents,
            depths=depths,
            gather=((0,), *(tuple(counts) for counts in child_counts[1:])),
            top_k=tuple(tuple(counts.values()) for counts in child_counts),
            cumsum=tuple(sum(depth <= level for depth in depths) for level in range(depths[-1] + 1)),
        )

    @property
    def size(self) -> int:
        return len(self.choices)

    @property
    def depth(self) -> int:
        return self.depths[-1]

    @property
    def max_top_k(self) -> int:
        return max(map(max, self.top_k))


def _sorted_paths(choices: Iterable[Sequence[int]]) -> tuple[tuple[int, ...], ...]:
    paths = set()
    for choice in choices:
        is_path = isinstance(choice, Sequence) and all(type(rank) is int and rank >= 0 for rank in choice)
        if not is_path or not choice:
            raise ValueError(f"a tree choice must be a non-empty list of ranks from 0 up, got {choice!r}")
        paths.add(tuple(choice))
    if not paths:
        raise ValueError("a draft tree needs at least one choice")
    return tuple(sorted(paths, key=lambda path: (len(path), path)))
