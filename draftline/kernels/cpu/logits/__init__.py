"""From logits to tokens: controls, sampling and log-probabilities."""
