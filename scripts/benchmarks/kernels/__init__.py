"""Times parts of a round on a GPU, with no server."""
