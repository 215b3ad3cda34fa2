"""`preprocessing`."""

from typing import Any

import numpy as np

from draftline.config import Settings
from draftline.devices import target_device
from draftline.errors import InvalidRequest
from draftline.models.language import LanguageCheckpoint
from draftline.prompts.preprocessor import Preprocessor
from draftline.prompts.text.tokenizer import ChatTokenizer
from draftline.serving.lanes import Lanes
from draftline.serving.models.base import ChannelModel
from draftline.serving.protocol.entries import Entry, Values, split_entries, stack_entries
from draftline.serving.protocol.prompt_inputs import PromptReader
from draftline.serving.protocol.wire import TritonChannel, read_tensors
from draftline.serving.protocol.words import WordReader
from draftline_client.inputs import word_list


class PreprocessingModel(ChannelModel):
    """Tokenising, decoding and resizing release the GIL, so a few threads serve several requests at once."""

    def load(self, settings: Settings) -> None:
        self._preprocessor = Preprocessor(settings)
        _ = self._preprocessor.slicer
        self._reader = PromptReader(settings)
        self._tokenizer = ChatTokenizer(settings)
        self._words = WordReader(self._tokenizer, settings.limits)
        self._vocab_size = LanguageCheckpoint(settings.model).vocab_size
        self._pixel_device = target_device(settings) if settings.server.cuda_pool_mib else "cpu"
        self._lanes = Lanes()

    def accept(self, request: Any, channel: TritonChannel) -> None:
        entries = split_entries(read_tensors(request.inputs()))
        self._lanes.of(entries).submit(self._respond, entries, channel)

    def finalize(self) -> None:
        self._lanes.close(cancel_waiting=False)
        super().finalize()

    def _respond(self, entries: list[Entry], channel: TritonChannel) -> None:
        try:
            channel.send(self._query(entries) if "QUERY" in entries[0] else self._prompts(entries), is_last=True)
        except Exception as error:
            channel.fail(error)

    def _prompts(self, entries: list[Entry]) -> Values:
        if others := sorted(name for name in entries[0] if name.isupper()):
            raise InvalidRequest(f"{others[0]} must come with QUERY, got none")
        return stack_entries([self._prompt(entry) for entry in entries], {"input_ids": -1})

    def _prompt(self, entry: Entry) -> Values:
        given = self._reader.read(entry)
        prepared = self._preprocessor(given)
        pixels, layout = prepared.pixel_values, prepared.image_layout
        return {
            "input_ids": prepared.input_ids,
            "input_lengths": np.array([len(prepared.input_ids)], np.int32),
            "position_ids": prepared.position_ids if given.position_ids is None else given.position_ids,
            "pixel_values": None if pixels is None else pixels.to(self._pixel_device),
            # An ensemble runs every step, and a step needs at least one input.
            "image_layout": np.zeros((0, 4), np.int32) if layout is None else layout,
            "from_messages": np.array(["messages" in entry or entry.scalar("from_messages")]),
        }

    def _query(self, entries: list[Entry]) -> Values:
        """The form that TensorRT-LLM's clients call."""
        if others := sorted(name for name in entries[0] if not name.isupper()):
            raise InvalidRequest(f"QUERY cannot be combined with {others[0]}; send text_input instead")
        answers = [self._query_entry(entry) for entry in entries]
        outputs = stack_entries(answers, {"BAD_WORDS_IDS": -1, "STOP_WORDS_IDS": -1, "INPUT_ID": -1})
        outputs["INPUT_ID"] = np.where(outputs["INPUT_ID"] < 0, outputs["OUT_PAD_ID"], outputs["INPUT_ID"])
        for name in ("BAD_WORDS_IDS", "STOP_WORDS_IDS"):
            outputs[name][:, 0].clip(min=0, out=outputs[name][:, 0])
        return outputs

    def _query_entry(self, entry: Entry) -> Values:
        ids = self._preprocessor(self._reader.read(Entry(text_input=entry["QUERY"]))).input_ids.numpy()
        biases = list(self._words.word_bias(entry, "EMBEDDING_BIAS_WORDS", "EMBEDDING_BIAS_WEIGHTS"))
        bias = np.zeros(self._vocab_size if biases else 0, np.float32)
        for id_, weight in biases:
            bias[id_] += weight
        return {
            "INPUT_ID": ids,
            "REQUEST_INPUT_LEN": np.array([len(ids)], np.int32),
            "REQUEST_OUTPUT_LEN": entry.get("REQUEST_OUTPUT_LEN"),
            "BAD_WORDS_IDS": word_list(self._words.runs_of_words(entry, "BAD_WORDS_DICT")).astype(np.int32),
            "STOP_WORDS_IDS": word_list(self._words.runs_of_words(entry, "STOP_WORDS_DICT")).astype(np.int32),
            "EMBEDDING_BIAS": bias,
            "OUT_END_ID": entry.get("END_ID", np.array(self._tokenizer.end_ids[:1] or [-1], np.int32)),
            "OUT_PAD_ID": entry.get("PAD_ID", np.array([self._tokenizer.pad_id], np.int32)),
        }
