"""Keeps a hybrid target's recurrent states in step with the sequences.

A state cannot forget a rejected draft, so it holds only settled tokens: all but a sequence's newest. The rows after
those are kept in a ring, and the next pass replays the ones that were accepted.
"""

import torch

from draftline.kernels.records import Layout, RecurrentCache
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec


def begin_pass(state: BatchState, stacks: RecurrentCache, spec: RoundSpec, layout: Layout) -> Layout:
    """Starts newcomers from their snapshots."""
    layout.runs.whole_starts()  # Before the pass's barrier, like the rest of the layout.
    if spec.given and state.config.snapshots:
        state.kernels.restore_states([stacks.states, stacks.inputs], layout, state.source_row)
        state.source_row.index_fill_(0, layout.rows.slots.long(), 0)
    return layout._replace(recurrence=state.recurrence)


def end_pass(state: BatchState, layout: Layout) -> None:
    slots = layout.rows.slots.long()
    settled = torch.minimum(layout.rows.positions + 1, state.history.lengths[slots] - 1)
    state.recurrence.held.scatter_reduce_(0, slots, settled, "amax")
