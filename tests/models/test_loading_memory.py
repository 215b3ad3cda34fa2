"""Loading leaves a GPU holding little more than the weights, in what PyTorch reserves and not only in what it uses."""

import gc

import pytest
import torch

from draftline.models.language import LanguageCheckpoint
from draftline.models.loading import load_decoder
from tests.support.tiny_vision import write_json

COMMON = {"hidden_size": 2048, "num_hidden_layers": 8, "vocab_size": 1024, "pad_token_id": 0}
SHAPES = {
    "a hybrid in FP8": {
        "model_type": "qwen3_5_moe_text",
        "num_experts": 128,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    },
    "latent attention in 16 bits": {"model_type": "glm4_moe_lite", "n_routed_experts": 24},
}


def empty_and_reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHAPES)
def test_a_mixture_with_a_shared_expert_strands_no_memory(tmp_path, name):
    write_json(tmp_path / "config.json", COMMON | SHAPES[name])
    language = LanguageCheckpoint(str(tmp_path), random_weights=True)
    reserved, allocated = empty_and_reserved(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()

    decoder = load_decoder(language, 1024, torch.device("cuda", 0), torch.bfloat16)

    weights = torch.cuda.memory_allocated() - allocated
    assert weights > 2**31
    assert empty_and_reserved() - reserved < 1.06 * weights
    assert torch.cuda.max_memory_reserved() - reserved < weights + 2**31
    del decoder
