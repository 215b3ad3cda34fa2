"""Long text is prepared in another process than short text, and must give the same ids."""

import pytest

from draftline.serving.lanes import LONG_TEXT_BYTES
from draftline_client import InvalidRequestError

LONG = "Grüße aus Oslo, and more. " * (LONG_TEXT_BYTES // 20)


def test_a_long_text_has_the_tokenizers_ids(gateway_server, target):
    assert gateway_server.client.tokenize(LONG) == target.tokenizer(LONG).input_ids


@pytest.mark.parametrize("pictures", [0, 1])
def test_a_long_chat_is_answered_like_its_short_twin(gateway_server, photo, pictures):
    short = [{"role": "user", "content": [{"type": "image"}] * pictures + [{"type": "text", "text": "Hello"}]}]
    padded = [short[0] | {"unread": LONG}]

    options = {"images": [photo] * pictures, "max_tokens": 8}
    answers = [gateway_server.client.generate(messages=chat, **options) for chat in (short, padded)]

    assert answers[0].token_ids == answers[1].token_ids
    assert answers[0].prompt_tokens == answers[1].prompt_tokens


def test_a_long_text_that_cannot_fit_is_refused_by_the_context(gateway_server):
    with pytest.raises(InvalidRequestError, match="context"):
        gateway_server.client.generate(LONG)
