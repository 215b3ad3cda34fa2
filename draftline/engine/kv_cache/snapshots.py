"""The prefix cache's other half for a hybrid model.

Cached blocks are of use only as far as a copy of the recurrent state, which weighs as much as thousands of their
tokens. So few are taken, where a later prompt is likely to resume. A mark asks the device for one.
"""

from collections import Counter, OrderedDict

from draftline.engine.sequence import Mark, Sequence
from draftline.kernels.records import PAGE

PROMPT_STEP, ANSWER_STEP = 4096, 256
_OPENING = 8
"""A chat's next turn may lack the last few tokens of this prompt, such as those that open the model's reasoning."""


class Snapshots:
    def __init__(self, rows: range) -> None:
        self._size, self._blank = len(rows), list(rows)
        self._by_key: OrderedDict[bytes, int] = OrderedDict()
        """The longest unused first."""
        self._due: dict[bytes, int] = {}
        """Those that the round being planned writes. Its own sequences start before that."""
        self._pins: Counter[int] = Counter()
        self._unstarted: set[Sequence] = set()
        """Each pins the row that it will start from."""
        self._awaited: set[Sequence] = set()
        """Each holds a row for a mark in its answer."""

    @property
    def held(self) -> int:
        """Rows that are neither blank nor free to be evicted."""
        return self._size - len(self._blank) - len(self._by_key) - len(self._due) + len(+self._pins)

    def begin_round(self) -> None:
        self._by_key |= self._due
        self._due.clear()

    def usable(self, keys: list[bytes], found: int) -> int:
        """Of so many cached blocks, how many lie before a snapshot."""
        return next((count for count in range(found, 0, -1) if keys[count - 1] in self._by_key), 0)

    def admit(self, sequence: Sequence, found: int) -> None:
        """`found` blocks were cached, whether or not it could use them all."""
        if reused := sequence.num_cached_tokens // PAGE:
            self._by_key.move_to_end(key := sequence.prefill_hashes[reused - 1])
            sequence.source_row = self._by_key[key]
            self._pins[sequence.source_row] += 1
            self._unstarted.add(sequence)
        # Where another prompt parted from this one, a third is likely to.
        sequence.shared_length = found * PAGE if (found - reused) * PAGE >= ANSWER_STEP else 0

    def chunk_end(self, sequence: Sequence) -> int:
        """How far its next chunk may go: a round takes one snapshot of a sequence."""
        shared = sequence.shared_length
        needs_both = sequence.num_computed_tokens < shared < _last_place(sequence)
        return shared if needs_both else sequence.prefill_length

    def note_chunk(self, sequence: Sequence, start: int) -> None:
        self._unpin(sequence)
        end = sequence.num_computed_tokens
        for place in (sequence.shared_length, _last_place(sequence), end // PROMPT_STEP * PROMPT_STEP):
            if start < place <= min(end, len(sequence.prefill_ids) - 1):
                if not self._has(key := sequence.prefill_hashes[place // PAGE - 1]) and (row := self._take()):
                    sequence.mark, self._due[key] = Mark(place, row), row
                return

    def note_decode(self, sequence: Sequence, reach: int) -> None:
        """Before each launch. No round launched so far can have read beyond position `reach`."""
        if sequence not in self._awaited:
            place = (reach // ANSWER_STEP + 1) * ANSWER_STEP
            is_worth_it = place < sequence.prompt_length + sequence.max_tokens
            if is_worth_it and 2 * len(self._awaited) < self._size and (row := self._take()):
                sequence.mark = Mark(place, row)
                self._awaited.add(sequence)
        elif sequence.mark.position < sequence.length:  # This round writes it, if none before has.
            self._awaited.remove(sequence)
            keys = sequence.block_hashes(sequence.text()[: sequence.mark.position])
            if sequence.answer_key in self._by_key:  # So that a long answer does not evict all others.
                self._by_key.move_to_end(sequence.answer_key, last=False)
            sequence.answer_key = keys[-1]
            if self._has(keys[-1]):
                self._blank.append(sequence.mark.row)
            else:
                self._due[keys[-1]] = sequence.mark.row

    def free(self, sequence: Sequence) -> None:
        """Safe with rounds in flight: a row's next writer is queued behind them."""
        self._unpin(sequence)
        if sequence in self._awaited:
            self._awaited.remove(sequence)
            self._blank.append(sequence.mark.row)

    def _has(self, key: bytes) -> bool:
        return key in self._by_key or key in self._due

    def _take(self) -> int | None:
        if self._blank:
            return self._blank.pop()
        key = next((key for key, row in self._by_key.items() if not self._pins[row]), None)
        return self._by_key.pop(key) if key else None

    def _unpin(self, sequence: Sequence) -> None:
        if sequence in self._unstarted:
            self._unstarted.remove(sequence)
            self._pins[sequence.source_row] -= 1


def _last_place(sequence: Sequence) -> int:
    last, shared = (len(sequence.prefill_ids) - _OPENING) // PAGE * PAGE, sequence.shared_length
    return shared if shared and last - shared < ANSWER_STEP else last
