"""The way back: from the engine's updates to each request's responses."""
