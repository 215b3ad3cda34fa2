"""Both sets of kernels within a window, and where rows see past themselves, against the plain formula."""

import pytest
import torch

from draftline.kernels.records import TreeRows
from draftline.rounds.index import ancestor_table
from tests.support.kernel_inputs import DEVICE, assert_close, cpu, gpu, ints, moved
from tests.support.paged_text import SCALE, PagedText

KERNELS = pytest.mark.parametrize("kernels", [gpu] + [cpu] * (DEVICE.type == "cpu"), ids=lambda each: each is gpu)


@KERNELS
@pytest.mark.parametrize(("window", "start"), [(150, 1400), (2, 127), (150, 140)])
def test_a_window_reads_nothing_that_it_has_passed(kernels, window, start):
    text = PagedText(1450, 2, 1, 16, torch.float32, scratch=2**16, window=window)
    layout = text.layout([range(start, start + 20), range(start + 5, start + 6)])
    positions = layout.rows.positions
    last_keys = torch.where((positions > start + 8) & (positions < start + 15), start + 14, positions)
    with text.forgetting(start):
        found = kernels.attend(text.queries[positions], text.cache, layout._replace(last_keys=last_keys), SCALE)
    assert_close(found, text.exact(positions, last_keys).cpu(), torch.float32)


@KERNELS
@pytest.mark.parametrize(("window", "root"), [(150, 382), (2, 255)])
def test_a_tree_nodes_window_follows_its_depth(kernels, window, root):
    """The text goes down nodes 0, 2, 4 and 5."""
    text, path = PagedText(400, 2, 1, 16, torch.float32, scratch=2**16, window=window), [0, 2, 4, 5]
    tree = moved(TreeRows(ints(range(6)), ints([0, 1, 1, 2, 2, 3]), ints(ancestor_table([-1, -1, 0, 1, 3]))))
    entries, queries = torch.randn_like(text.entries[:, :6]), torch.zeros_like(text.queries[:6])
    entries[:, path], queries[path] = text.entries[:, root : root + 4], text.queries[root : root + 4]
    text.store(range(root, root + 6), entries)
    with text.forgetting(root):
        found = kernels.attend(queries, text.cache, text.layout([range(root, root + 6)])._replace(tree=tree), SCALE)
    assert_close(found[path], text.exact(torch.arange(root, root + 4, device=DEVICE)).cpu(), torch.float32)
