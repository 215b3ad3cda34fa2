"""Decides how many rounds a launch holds: enough to keep the device busy until the host's next turn."""

import math

_LEAST_SECONDS_PER_SEQUENCE, _MOST_SECONDS_PER_SEQUENCE = 50e-6, 300e-6
_LONGEST_TURN = 0.007
"""Longer launches would show as gaps in the streams."""
_RISE, _FALL = 1.25, 0.99
"""They balance where one launch in 23 finds the device idle."""


class Pacer:
    """Rounds launched ahead delay newcomers, and are wasted after an end token. So the host's turn is taken to be
    that of a quick CPU until the device runs dry."""

    def __init__(self, launch_seconds: float, most_rounds: int) -> None:
        """`launch_seconds` is the part of the host's turn that no batch size changes."""
        self._launch_seconds, self._most_rounds = launch_seconds, most_rounds
        self._seconds_per_sequence = _LEAST_SECONDS_PER_SEQUENCE
        self.round_seconds = math.inf
        """Of the latest decode round."""

    def rounds(self, sequences: int) -> int:
        turn = min(self._launch_seconds + self._seconds_per_sequence * sequences, _LONGEST_TURN)
        return max(min(math.ceil(turn / self.round_seconds), self._most_rounds), 1)

    def note_launch(self, found_idle: bool) -> None:
        seconds = self._seconds_per_sequence * (_RISE if found_idle else _FALL)
        self._seconds_per_sequence = min(max(seconds, _LEAST_SECONDS_PER_SEQUENCE), _MOST_SECONDS_PER_SEQUENCE)
