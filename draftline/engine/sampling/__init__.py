"""From a round's logits to its tokens."""
