"""An adapter for each protocol: its body becomes a `Job`, whose `Reply` writes the chunks in its shape."""
