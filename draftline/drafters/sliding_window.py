"""Sliding-window attention, from kernels that attend to a sequence's whole cache."""

import torch

from draftline.kernels.records import PAGE, Layout, Runs


def within_window(layout: Layout, window: int, single_rows: Runs) -> Layout:
    """The same rows and cache cells, but each row sees only the last `window` positions, its own included.

    Each row becomes a sequence of its own, whose block table starts just before its window. Keys are turned before
    they are cached, so the shift changes no score. `single_rows` is a run for each row.
    """
    rows, table, tree = layout.rows, layout.block_table, layout.tree
    # A tree's node stands at its depth, but is stored as many places after the root as its number says.
    logical = rows.positions + tree.depths[tree.nodes] - tree.nodes if tree else rows.positions
    reach = window + (len(tree.depths) if tree else 0)
    first_pages = (rows.positions - reach).clamp(min=0) // PAGE
    pages = torch.arange(reach // PAGE + 2, device=table.device)
    places = torch.arange(len(pages) * PAGE, device=table.device)
    shifts = first_pages * PAGE
    return layout._replace(
        rows=rows._replace(
            slots=torch.arange(len(shifts), dtype=torch.int32, device=table.device), positions=rows.positions - shifts
        ),
        runs=single_rows,
        block_table=table[rows.slots[:, None], (first_pages[:, None] + pages).clamp(max=table.shape[1] - 1)],
        visible=(places > (logical - shifts - window)[:, None]).view(torch.uint8),
        memo={},
    )
