from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from draftline.errors import SetupError
from draftline.models.vision.projector import Projector
from draftline.prompts.encoder import PromptEncoder, Stages
from draftline.prompts.text.tokenizer import ChatTokenizer
from draftline.serving.stages import warm_up as warm_up_module
from draftline.serving.stages.warm_up import warm_up, warm_up_tower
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


@pytest.mark.parametrize(("device", "count"), [("cpu", 0), ("cuda", 3)])
def test_only_a_gpus_tower_sees_further_shapes(monkeypatch, device, count):
    settings = tiny("llava_next").settings()
    project, layouts = Projector(settings), []
    stages = Stages.local(settings, project=lambda *inputs: layouts.append(inputs[1].tolist()) or project(*inputs))
    monkeypatch.setattr(warm_up_module, "find_family", lambda _: SimpleNamespace(device=torch.device(device)))
    warm_up_tower(PromptEncoder(settings, stages), settings)
    assert len(set(map(str, layouts))) == count
