"""Keeps control tokens that a user typed from acting as control tokens."""

import json
import re
import secrets
from collections.abc import Collection
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer

from draftline.prompts.text.tokenizer import ChatTokenizer, valid_unicode


class ControlTokens:
    """`escape` breaks up the control tokens in a user's strings with a secret, before the template runs.

    `encode` then reads what is still whole as control tokens and what was broken as plain text.
    """

    def __init__(self, tokenizer: ChatTokenizer, markers: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.backend.get_added_tokens_decoder()
        named = {*markers, *tokenizer.chat.control_tokens}
        self._controls = {
            token.content
            for id_, token in self._added.items()
            if token.special or id_ in tokenizer.end_ids or token.content in named
        }
        # Digits survive a template's filters for case and JSON.
        self._break, self._alias = (str(10**30 + secrets.randbelow(10**30)) for _ in range(2))
        self._whole = re.compile(_any_of(self._controls))
        # A string that ends in the start of a control token could be completed by the next string.
        self._typed = re.compile(f"({_any_of(self._controls | set(markers), or_cut_short=True)})")

    def escape(self, value: Any) -> Any:
        if isinstance(value, str):
            pieces = self._typed.split(value)  # A call for each match would take a second over 4 MiB of them.
            broken = {typed: typed[0] + self._break + typed[1:] for typed in set(pieces[1::2])}
            pieces[1::2] = map(broken.__getitem__, pieces[1::2])
            return "".join(pieces)
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return value

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if self._break not in text:
            return self._tokenizer.encode(text, add_special_tokens)
        aliased = self._whole.sub(lambda match: self._alias_of(match[0]), valid_unicode(text))
        twin, real_ids = self._twin
        (encoding,) = twin.encode_batch_fast([aliased.replace(self._break, "")], add_special_tokens=add_special_tokens)
        # What the post-processor adds already has its real id.
        pairs = zip(encoding.ids, encoding.special_tokens_mask, strict=True)
        return [id_ if appended else real_ids.get(id_, id_) for id_, appended in pairs]

    def _alias_of(self, content: str) -> str:
        return f"\ue000{self._alias}{content}" if content in self._controls else content

    @cached_property
    def _twin(self) -> tuple[Tokenizer, dict[int, int]]:
        """The same tokenizer with its control tokens renamed, and the way back to their ids.

        One pass over the whole text keeps the spaces around control tokens as they would be otherwise,
        which encoding the text between them piece by piece would not.
        """
        saved = json.loads(self._tokenizer.backend.to_str())
        model = saved["model"]
        if "merges" in model:  # Converted SentencePiece models can merge their way to `<s>`.
            model["merges"] = [pair for pair in model["merges"] if "".join(pair) not in self._controls]
        twin = Tokenizer.from_str(json.dumps(saved | {"added_tokens": []}))
        renamed = {
            id_: AddedToken(
                self._alias_of(token.content),
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for id_, token in self._added.items()
        }
        twin.add_tokens(list(renamed.values()))
        twin_ids = {token.content: id_ for id_, token in twin.get_added_tokens_decoder().items()}
        return twin, {twin_ids[token.content]: id_ for id_, token in renamed.items()}


def _any_of(words: Collection[str], or_cut_short: bool = False, depth: int = 0) -> str:
    """A pattern for the longest of `words`, shaped as a trie so that a thousand cost no more than one."""
    longer = sorted(word for word in words if len(word) > depth)
    branches = [
        re.escape(letter) + _any_of(list(group), or_cut_short, depth + 1)
        for letter, group in groupby(longer, key=lambda word: word[depth])
    ]
    if len(longer) < len(words):
        branches.append("")
    elif or_cut_short and depth:
        branches.append(r"(?=\s*\Z)")
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"
