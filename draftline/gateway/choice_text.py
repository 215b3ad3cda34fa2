"""The server leaves a stop word at the end of the text; OpenAI's clients expect it gone."""

from collections.abc import Sequence


class ChoiceText:
    def __init__(self, stop_words: Sequence[str], strips_start: bool) -> None:
        self._stop_words = stop_words
        self._is_at_start = strips_start
        self._held = ""

    def push(self, text: str, is_last: bool) -> str:
        """Returns what is safe to show, and holds back what may be the start of a stop word."""
        shown = text = self._held + text
        if self._stop_words:
            end = self._stop_start(text) if is_last else self._possible_stop_start(text)
            shown, self._held = text[:end], text[end:]
        if self._is_at_start:
            shown = shown.lstrip(" ")
            self._is_at_start = not shown
        return shown

    def _stop_start(self, text: str) -> int:
        return len(text) - max((len(word) for word in self._stop_words if text.endswith(word)), default=0)

    def _possible_stop_start(self, text: str) -> int:
        longest = max(map(len, self._stop_words))
        starts = range(max(len(text) - longest, 0), len(text))
        return next((at for at in starts if any(word.startswith(text[at:]) for word in self._stop_words)), len(text))
