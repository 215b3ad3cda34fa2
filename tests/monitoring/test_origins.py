import logging

import pytest

from draftline.config import Settings
from draftline.drafters.choice import choose_drafter
from draftline.models.language import LanguageCheckpoint
from draftline.serving.monitoring.origins import log_origins
from tests.support.tiny_gemmas import write_assistant, write_gemma
from tests.support.tiny_vision import tiny


@pytest.fixture
def lines_for(caplog):
    def run(settings):
        with caplog.at_level(logging.INFO, "draftline"):
            log_origins(settings, choose_drafter(settings, LanguageCheckpoint(settings.model)))
        return caplog.messages

    return run


def test_a_draft_model_goes_by_its_draft_word(lines_for):
    model = tiny("byte_level")
    _, drafter = lines_for(model.settings(draft=str(model.folder)))
    assert drafter == f"drafter: {model.folder} on cpu; weights from {model.folder}"


def test_random_weights_get_a_warning(lines_for, caplog):
    target, drafter, warning = lines_for(tiny("byte_level").settings(draft="none", engine={"random_weights": True}))
    assert target.endswith("; random weights") and drafter == "drafter: none"
    assert "engine.random_weights" in warning and caplog.records[-1].levelname == "WARNING"


def test_parts_of_ones_own_name_their_source(lines_for):
    vision = {"encoder_model": "my_tower", "projector": "mlp", "projector_weights": "/weights/mlp.safetensors"}
    assert lines_for(tiny("byte_level").settings(vision=vision))[2:] == [
        "vision tower: the Triton model my_tower",
        "projector: mlp on cpu; weights from /weights/mlp.safetensors",
    ]


def test_an_assistant_names_its_weights(lines_for, tmp_path):
    model, *_ = write_gemma(tmp_path / "target", "gemma4")
    write_assistant(draft := tmp_path / "draft", model)
    lines = lines_for(Settings(model=str(tmp_path / "target"), draft=str(draft), target_device="cpu"))
    assert lines[1] == f"drafter: {draft} on cpu; weights from {draft}"
