"""Vision towers and projectors, with one adapter for each model family."""
