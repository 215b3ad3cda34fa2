"""The target's tokenizer, chat template and end tokens."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from draftline.chat.model import ChatModel
from draftline.chat.template import ChatTemplate, find_template
from draftline.config import Settings
from draftline.errors import InvalidRequest
from draftline.models.files.formats import config_tables, optional_table
from draftline.prompts.text.token_bytes import TokenBytes


class ChatTokenizer:
    """Thread-safe. Importing it loads no torch; constructing it does, through `AutoTokenizer`."""

    def __init__(self, settings: Settings) -> None:
        from draftline.models.checkpoint import locate, locate_adapter
        from draftline.prompts.text.tokenizer_files import has_tokenizer, load_tokenizer

        folder, adapter = locate(settings.model), locate_adapter(settings.model)
        own = adapter if adapter and has_tokenizer(adapter) else folder  # A fine-tune may bring its own template.
        loaded = load_tokenizer(own, settings.model)
        self.backend: Tokenizer = loaded.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.size: int = max(self.backend.get_vocab().values()) + 1
        """Real ids are below this; a model's table may be padded past it."""
        self.token_bytes = TokenBytes(self.backend, self.size)
        self.special_tokens: dict[str, Any] = loaded.special_tokens_map
        self.class_name = type(loaded).__name__
        template = loaded.chat_template
        self.template_source = find_template(settings, own, template) or find_template(settings, folder, template)
        self.template = self._probed(self.template_source) if self.template_source else None
        added = {token.content: id_ for id_, token in self.backend.get_added_tokens_decoder().items()}
        self.chat = ChatModel(self.template, added_tokens=added, decode=self.decode, tool_format=settings.tool_format)
        end_ids = [*_configured_end_ids(folder), *self._end_of_turn(), loaded.eos_token_id]
        self.end_ids: tuple[int, ...] = tuple(dict.fromkeys(id_ for id_ in end_ids if id_ is not None))
        self.pad_id: int = next(id_ for id_ in (loaded.pad_token_id, *self.end_ids, 0) if id_ is not None)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The batch call releases the GIL and skips offsets.
        return self.backend.encode_batch_fast([valid_unicode(text)], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """Skips -1 and ids past the vocabulary."""
        bytes_of = self.token_bytes.__getitem__ if skip_special_tokens else self.token_bytes.with_special
        data = b"".join([bytes_of(int(id_)) for id_ in ids])
        if self.token_bytes.drops_first_space:
            data = data.removeprefix(b" ")
        return data.decode(errors="replace")

    def word_ids(self, word: str) -> list[tuple[int, ...]]:
        """The id runs that spell `word`, as typed and after a space."""
        if not word:
            return []
        spellings = [word] if word[0].isspace() else [word, f" {word}"]
        return list(dict.fromkeys(run for text in spellings if (run := self._mid_text_ids(text))))

    def _probed(self, source: str) -> ChatTemplate:
        # Jinja's errors are cycles that hold the whole stack. On the caller's, they would keep its engine's weights.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(ChatTemplate, source, self.special_tokens).result()

    def _mid_text_ids(self, text: str) -> tuple[int, ...]:
        if self.token_bytes.drops_first_space:
            # SentencePiece would put a space before the word; a line break in front takes that space.
            lead, ids = (self.encode(part, add_special_tokens=False) for part in ("\n", f"\n{text}"))
            if ids[: len(lead)] == lead:
                return tuple(ids[len(lead) :])
        return tuple(self.encode(text, add_special_tokens=False))

    def _end_of_turn(self) -> list[int]:
        ending = self.template.after_answer().lstrip() if self.template else ""
        added = self.backend.get_added_tokens_decoder()
        return [id_ for id_, token in added.items() if ending.startswith(token.content)]


def valid_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"text must be valid Unicode, got a lone surrogate {text[error.start]!a}") from error
    return text


def _configured_end_ids(folder: Path) -> list[int]:
    generation, config = (optional_table(folder / file) for file in ("generation_config.json", "config.json"))
    for table in (generation, *config_tables(config)):
        if (ids := table.get("eos_token_id")) is not None:
            return ids if isinstance(ids, list) else [ids]
    return []
