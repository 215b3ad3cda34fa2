"""The language models that run through transformers' forward."""
