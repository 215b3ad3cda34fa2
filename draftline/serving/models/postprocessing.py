"""`postprocessing`."""

from functools import cached_property

from draftline.config import Settings
from draftline.errors import InvalidRequest
from draftline.prompts.text.tokenizer import ChatTokenizer
from draftline.serving.models.base import CallModel
from draftline.serving.protocol.entries import Values, strings


class PostprocessingModel(CallModel):
    def load(self, settings: Settings) -> None:
        """Few clients call this model, so the seconds that transformers takes to import wait for them."""

    @cached_property
    def _tokenizer(self) -> ChatTokenizer:
        return ChatTokenizer(self.settings)

    def answer(self, inputs: Values) -> Values:
        tokens = inputs.pop("TOKENS_BATCH")
        beams = [beam for entry in tokens.tolist() for beam in entry]
        if (lengths := inputs.pop("SEQUENCE_LENGTH", None)) is not None:
            if lengths.shape != tokens.shape[:2] or ((lengths < 0) | (lengths > tokens.shape[2])).any():
                raise InvalidRequest(
                    f"SEQUENCE_LENGTH must have shape {list(tokens.shape[:2])} and values from 0 to "
                    f"{tokens.shape[2]}, got {lengths.tolist()!s:.100}"
                )
            beams = [beam[:length] for beam, length in zip(beams, lengths.flat, strict=True)]
        passed_through = {f"OUT_{name}": value for name, value in inputs.items()}
        return {"OUTPUT": strings(*map(self._tokenizer.decode, beams)), **passed_through}
