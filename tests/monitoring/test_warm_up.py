from dataclasses import replace

import pytest

from draftline.errors import SetupError
from draftline.models.vision.projector import Projector
from draftline.prompts.encoder import PromptEncoder, Stages
from draftline.prompts.text.tokenizer import ChatTokenizer
from draftline.serving.warm_up import warm_up
from tests.support.tiny_vision import FAMILIES, HIDDEN, tiny


@pytest.mark.parametrize("family", FAMILIES)
def test_a_picture_reaches_every_familys_projector(family):
    settings = tiny(family).settings()
    project, tokenizer = Projector(settings), ChatTokenizer(settings)

    def drop_a_row(*inputs):
        projected = project(*inputs)
        return replace(projected, image_features=projected.image_features[1:])

    warm_up(PromptEncoder(settings), settings, tokenizer, HIDDEN)
    with pytest.raises(SetupError, match="the dummy picture did not go through: the projector must give"):
        warm_up(PromptEncoder(settings, Stages.local(settings, project=drop_a_row)), settings, tokenizer, HIDDEN)
