"""SmolLM2, which not every mirror of the hub serves. Each test of it has a twin on another model."""

import pytest

from draftline.errors import SetupError
from draftline.models.checkpoint import locate

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def skip_unless_served(name):
    """Any other model, and any other failure, is an error."""
    try:
        locate(name)
    except SetupError as error:
        if name == SMOLLM2 and any(status in str(error) for status in ("403 Forbidden", "404 Not Found")):
            pytest.skip(str(error))
        raise
