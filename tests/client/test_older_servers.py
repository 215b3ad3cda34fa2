"""A server refuses a tensor that it lacks, so the first release's options may name only that release's tensors."""

import pytest

from draftline_client import Generator

RELEASED = """
    accumulate_tokens exclude_input_in_output finish_reason guided_decoding_guide guided_decoding_guide_type
    max_tokens messages num_input_tokens num_output_tokens num_return_sequences num_rounds num_top_log_probs
    output_ids output_log_probs output_token_bytes return_log_probs return_num_input_tokens
    return_num_output_tokens return_token_bytes seed sequence_index sequence_length stop_words stream
    temperature text_input text_output top_log_prob_ids top_log_probs top_p top_token_bytes
    total_accepted_draft_tokens total_draft_tokens
"""
OPTIONS = {
    "max_tokens": 5,
    "stop_words": ["."],
    "temperature": 1,
    "json_schema": {},
    "num_return_sequences": 2,
    "num_top_log_probs": 2,
    "return_token_bytes": True,
    "return_log_probs": True,
}


class Recorder(Generator):
    def _exchange(self, inputs, outputs, request_id):
        raise LookupError({*inputs, *outputs})

    def close(self):
        pass


def newer_names(method, **options):
    with pytest.raises(LookupError) as sent:
        getattr(Recorder(), method)(**options)
    return sent.value.args[0] - set(RELEASED.split())


@pytest.mark.parametrize("method", ["generate", "stream"])
@pytest.mark.parametrize("options", [{"prompt": "Hi"}, {"messages": [{"role": "user", "content": "Hi"}], **OPTIONS}])
def test_released_options_name_only_released_tensors(method, options):
    assert newer_names(method, **options) == set()


def test_the_cache_count_is_named_on_request():
    assert newer_names("generate", prompt="Hi", return_cached_tokens=True) == {"num_cached_tokens"}
