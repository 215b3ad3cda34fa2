"""Tokenizing and detokenizing, for requests that generate nothing."""

from draftline.config.limits import Limits
from draftline.errors import InvalidRequest
from draftline.prompts.encoder import PromptEncoder
from draftline.prompts.text.tokenizer import ChatTokenizer
from draftline.serving.protocol.entries import Entry, Values, pad, strings
from draftline.serving.protocol.prompt_inputs import PromptReader


def tokenize(entries: list[Entry], reader: PromptReader, encoder: PromptEncoder) -> Values:
    return {"output_ids": pad([encoder.tokenize(reader.read(entry))[None] for entry in entries], -1)}


def detokenize(entries: list[Entry], tokenizer: ChatTokenizer, vocab_size: int, limits: Limits) -> Values:
    def text(entry: Entry) -> str:
        if (count := len(entry.get("input_ids", ()))) > (most := limits.max_prompt_bytes):
            raise InvalidRequest(f"input_ids has {count} ids, above limits.max_prompt_bytes ({most})")
        ids = entry.numbers("input_ids")
        if wrong := [id_ for id_ in ids if not -1 <= id_ < vocab_size]:
            raise InvalidRequest(f"input_ids must lie between -1 and {vocab_size - 1}, got {wrong[0]}")
        return tokenizer.decode(ids[: entry.scalar("input_lengths")], entry.scalar("skip_special_tokens"))

    return {"text_output": strings(*map(text, entries))}
