from hypothesis import given
from hypothesis import strategies as st

from draftline.gateway.choice_text import ChoiceText


@given(st.text("ab ", max_size=12), st.lists(st.text("ab ", min_size=1, max_size=4), max_size=3), st.data())
def test_pieces_join_to_the_text_before_the_stop_word_however_they_are_cut(text, stop_words, data):
    ends = [(text.index(word) + len(word), text.index(word)) for word in stop_words if word in text]
    end, start = min(ends, default=(len(text), len(text)))
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, end), max_size=6))), end]
    choice = ChoiceText(stop_words, strips_start=False)

    pieces = [choice.push(text[cuts[at] : cuts[at + 1]], is_last=at == len(cuts) - 2) for at in range(len(cuts) - 1)]

    assert "".join(pieces) == text[:start]


def test_only_a_possible_stop_word_is_held_back_and_only_the_first_spaces_go():
    choice = ChoiceText(["END"], strips_start=True)

    assert [choice.push(text, is_last=False) for text in (" ", " The E", "N", "d", " x")] == [
        "",
        "The ",
        "",
        "ENd",
        " x",
    ]
