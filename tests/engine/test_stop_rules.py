"""The stop rules, without any tensor."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engine import sequence_for

seeded = settings(derandomize=True, deadline=None, max_examples=150)
tokens = st.integers(0, 3)


@seeded
@given(st.lists(st.lists(tokens, min_size=1, max_size=6), min_size=1), st.integers(1, 20), st.data())
def test_blocks_of_tokens_stop_where_single_tokens_would(rounds, max_tokens, data):
    ends = data.draw(st.sets(tokens, max_size=1))
    words = tuple(data.draw(st.lists(st.lists(tokens, min_size=1, max_size=3).map(tuple), max_size=2)))
    text, expected = [token for block in rounds for token in block], None
    for count in range(1, len(text) + 1):
        if text[count - 1] in ends:
            expected = text[: count - 1], "stop"
        elif any(tuple(text[:count][-len(word) :]) == word for word in words):
            expected = text[:count], "stop"
        elif count == max_tokens:
            expected = text[:count], "length"
        if expected:
            break

    sequence, emitted = sequence_for([1], max_tokens, ends, stop_ids=words), []
    for block in rounds:
        kept, reason = sequence.append(block)
        emitted += kept
        if reason:
            break
    assert (emitted, reason) == (expected or (text, None))
