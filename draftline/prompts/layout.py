"""Turns text, messages or ids into ids with room for each image."""

import re
from collections.abc import Sequence
from functools import partial

import torch

from draftline.chat.messages import parse_messages, user_turn
from draftline.chat.options import ChatOptions
from draftline.chat.template import IMAGE_MARKER, Message
from draftline.config import Settings
from draftline.errors import InvalidRequest, SetupError
from draftline.models.vision.family import Family, ImageLayout
from draftline.prompts.inputs import PromptInput
from draftline.prompts.prompt import NO_ID
from draftline.prompts.text.control_tokens import ControlTokens
from draftline.prompts.text.length import refuse_if_far_too_long
from draftline.prompts.text.tokenizer import ChatTokenizer

_ONE_ROW = ImageLayout(slices=1, rows=1, height=0, width=0)


class PromptLayout:
    """With no images, each marker becomes an image of one row, which the fuser widens to fit features."""

    def __init__(self, settings: Settings, family: Family | None) -> None:
        self._settings = settings
        self._family = family
        self._tokenizer = ChatTokenizer(settings)
        self._placeholder = IMAGE_MARKER
        if family and family.placeholder_id != NO_ID:
            self._placeholder = self._tokenizer.backend.id_to_token(family.placeholder_id) or ""
            if not self._placeholder:
                raise SetupError(f"the tokenizer of {settings.model} lacks the image token {family.placeholder_id}")
        self._runs = re.compile(f"(?:{re.escape(self._placeholder)})+")
        self._controls = ControlTokens(self._tokenizer, {IMAGE_MARKER, self._placeholder} if family else ())

    def render(self, given: PromptInput) -> tuple[list[str], bool]:
        """The text before, between and after the images, and whether the tokenizer adds its special tokens."""
        image_count = len(given.pictures)
        if given.messages is not None:
            messages = parse_messages(given.messages, image_count, self._settings.limits)
            if self._family is None and _has_image_part(messages):
                raise InvalidRequest(f"messages has an image part, but {self._settings.model} takes no images")
            text, is_chat = self._chat(messages, given.chat_options), True
        else:
            text, is_chat = given.text or "", False
            if image_count and IMAGE_MARKER not in text and self._placeholder not in text:
                if self._tokenizer.template:
                    text, is_chat = self._chat(user_turn(text, image_count), given.chat_options), True
                else:
                    text = f"{IMAGE_MARKER}\n" * image_count + text
        add_special_tokens = self._adds_special_tokens(text, is_chat, given.add_special_tokens)
        if self._family is None:
            return [text], add_special_tokens
        if self._family.template_marker:
            text = text.replace(self._family.template_marker, IMAGE_MARKER)
        texts = text.replace(IMAGE_MARKER, self._family.marker(self._placeholder)).split(self._placeholder)
        if image_count and len(texts) - 1 != image_count:
            raise InvalidRequest(f"the prompt has {len(texts) - 1} image markers, but {image_count} images came")
        return texts, add_special_tokens

    def refuse_if_far_too_long(self, texts: list[str], context: int) -> None:
        if (markers := len(texts) - 1) > context:
            raise InvalidRequest(f"the prompt has {markers} image markers, but the context holds {context} tokens")
        # Each image takes a token or more, as does the space that stands for it here.
        encode = partial(self._controls.encode, add_special_tokens=False)
        refuse_if_far_too_long(" ".join(texts), "the prompt", context, encode)

    def encode(self, texts: list[str], add_special_tokens: bool, images: Sequence[ImageLayout]) -> list[int]:
        if self._family and self._family.placeholder_id == NO_ID:
            # With no token to stand for an image, the texts are encoded apart, as original LLaVA does.
            ids = self._controls.encode(texts[0], add_special_tokens)
            for index, text in enumerate(texts[1:]):
                ids += [NO_ID] * (images[index].rows if images else 1) + self._controls.encode(text, False)
            return ids
        # One pass, because the text around an image may merge with the line breaks inside it.
        fillers = [self._image_text(image) for image in images or [_ONE_ROW] * (len(texts) - 1)]
        joined = texts[0] + "".join(filler + text for filler, text in zip(fillers, texts[1:], strict=True))
        return (
            self._encode_runs(joined, add_special_tokens)
            if images
            else self._controls.encode(joined, add_special_tokens)
        )

    def expand(self, ids: torch.Tensor, images: Sequence[ImageLayout]) -> list[int]:
        """`ids` has one placeholder for each image, or already one for each of their rows."""
        if not images or self._family is None:
            return ids.tolist()
        slots = ((ids == self._family.placeholder_id) | (ids == NO_ID)).nonzero().flatten().tolist()
        rows = sum(image.rows for image in images)
        expanded = ids.tolist()
        if len(slots) == len(images):
            for slot, image in zip(reversed(slots), reversed(images), strict=True):
                expanded[slot : slot + 1] = self.encode(["", ""], False, [image])
        elif len(slots) != rows:
            raise InvalidRequest(
                f"input_ids must have one placeholder (id {self._family.placeholder_id}) for each of the "
                f"{len(images)} images or for each of their {rows} rows, got {len(slots)}"
            )
        return expanded

    def _encode_runs(self, text: str, add_special_tokens: bool) -> list[int]:
        """The tokenizer sees one placeholder of each run, since a thousand would take it a millisecond."""
        assert self._family
        placeholder_id, ids = self._family.placeholder_id, []
        counts = (len(run) // len(self._placeholder) for run in self._runs.findall(text))
        for id_ in self._controls.encode(self._runs.sub(lambda _: self._placeholder, text), add_special_tokens):
            ids += [id_] * (next(counts, 1) if id_ == placeholder_id else 1)
        return ids

    def _image_text(self, image: ImageLayout) -> str:
        assert self._family
        return self._family.image_text(image, self._placeholder)

    def _chat(self, messages: list[Message], options: ChatOptions) -> str:
        if self._tokenizer.template is None:
            raise InvalidRequest(f"messages needs a chat template and {self._settings.model} has none; send text_input")
        return self._tokenizer.chat.render(messages, options, self._controls.escape)

    def _adds_special_tokens(self, text: str, is_chat: bool, asked: bool | None) -> bool:
        """A text that begins with the BOS token was templated, by us or by the client, and gets no second one."""
        if (first_token := self._tokenizer.special_tokens.get("bos_token")) and text.startswith(first_token):
            return False
        return asked if asked is not None else not is_chat or bool(self._family and self._family.adds_special_tokens)


def _has_image_part(messages: list[Message]) -> bool:
    contents = (message["content"] for message in messages if isinstance(message["content"], list))
    return any(part["type"] == "image" for content in contents for part in content)
