"""The `[limits]` table: what one request may bring or ask for."""

from pydantic import PositiveInt

from draftline.config.section import Section


class Limits(Section):
    max_queue_depth: PositiveInt = 1024
    """Sequences waiting for a place in the batch."""
    max_sequences: PositiveInt = 32
    """Return sequences or beams in one request."""
    max_images: PositiveInt = 64
    """Images in one request."""
    max_image_bytes: PositiveInt = 64 * 2**20
    """Size of one image file."""
    max_image_pixels: PositiveInt = 128 * 10**6
    """Width times height of one image."""
    max_prompt_bytes: PositiveInt = 4 * 2**20
    """Size of `text_input`, `messages`, `tools`, a guide or a prediction."""
    max_embedding_bytes: PositiveInt = 2**30
    """Size of one tensor of embedding rows."""
    max_messages: PositiveInt = 8192
    """Turns in `messages`."""
    max_message_depth: PositiveInt = 32
    """Nesting of the JSON in `messages` and `tools`."""
    max_json_values: PositiveInt = 2**17
    """JSON values in `messages`, and in `tools`. A body at the gateway may have three times that."""
    max_token_ids: PositiveInt = 2**22
    """Token ids in one body at the gateway, over all its prompts."""
    max_words: PositiveInt = 1024
    """Stop words, and bad words, in one request."""
    max_word_length: PositiveInt = 256
    """Characters or ids in one stop word or bad word."""
    max_logits_bytes: PositiveInt = 2**30
    """Context and generation logits returned for one request."""
