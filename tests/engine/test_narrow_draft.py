import pytest

from draftline.engine.request import Sampling
from tests.support.engine import random_ids, run, start_engine
from tests.support.tiny_models import oracle_ids, save_blurred_copy, save_tiny_model
from tests.support.tiny_tokenizers import byte_level_tokenizer


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0, seed=3)])
def test_the_target_may_read_and_write_ids_that_its_draft_model_lacks(tmp_path, device, sampling):
    """As SmolVLM does beside SmolLM2."""
    narrow = len(byte_level_tokenizer())
    wide = byte_level_tokenizer([f"<extra_{number}>" for number in range(100)])
    model = save_tiny_model(tmp_path / "target", tokenizer=wide)
    save_blurred_copy(model, tmp_path / "draft", vocab_size=narrow)
    prompt = [*random_ids(9), narrow + 5, *random_ids(4)]

    with start_engine(tmp_path / "target", tmp_path / "draft", target_device=device, dtype="float32") as engine:
        plain, drafted = (run(engine, prompt, 60, num_draft_tokens=k, sampling=sampling) for k in (0, 4))

    assert drafted.ids == plain.ids
    assert sampling.temperature or plain.ids == oracle_ids(model, prompt, 60)
    assert max(plain.ids) >= narrow and drafted.usage.draft_tokens > 0
