"""A tower, a projector and a text model, put together in `[vision]`."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from draftline.config import load_settings
from draftline.errors import SetupError
from draftline.models.vision.encoder import VisionEncoder
from draftline.models.vision.projector import Projected, Projector
from draftline.plugins import load_plugin
from draftline.prompts.encoder import PromptEncoder, Stages
from draftline.prompts.inputs import PromptInput
from draftline.prompts.preprocessor import Preprocessor
from draftline.prompts.prompt import NO_ID
from tests.support.tiny_vision import HIDDEN, TOWER, image_file, picture, randomised, tiny
from tests.vision.original_layouts import tower_folder

EXAMPLE = Path(__file__).parents[2] / "examples" / "conv_projector"
CONV_PROJECTOR = f"{EXAMPLE}/projector.py:ConvProjector"
IMAGE = picture(50, 40)
GIVEN = PromptInput(text="What is this?", images=[image_file(IMAGE)])


def image_rows(**vision):
    prompt = PromptEncoder(tiny("byte_level").settings(vision=vision)).encode(GIVEN)
    return prompt.rows[prompt.ids == NO_ID]


def saved(module, path):
    save_file(module.state_dict(), path)
    return str(path)


def clip_patches(layer=None):
    pixels = tiny("llava").processor.image_processor(IMAGE, return_tensors="pt").pixel_values
    output = tiny("llava").model.model.vision_tower(pixels, output_hidden_states=True)
    return (output.last_hidden_state if layer is None else output.hidden_states[layer])[:, 1:]


def square_pixels(mean=0.5, std=0.5):
    resized = np.array(IMAGE.resize((32, 32), Image.Resampling.BICUBIC))
    return ((torch.tensor(resized) / 255 - mean) / std).permute(2, 0, 1)[None]


def conv_parts():
    projector = randomised(lambda: load_plugin(CONV_PROJECTOR)(tower_width=24, hidden_size=HIDDEN, stride=2))
    return randomised(lambda: nn.Conv2d(3, 24, 8, 8)), projector


def test_transformers_tower_with_a_linear_projector(tmp_path):
    linear = randomised(lambda: nn.Linear(32, HIDDEN))
    weights = saved(linear, tmp_path / "linear.safetensors")
    rows = image_rows(tower=str(tower_folder()), projector="linear", projector_weights=weights)
    torch.testing.assert_close(rows, linear(clip_patches())[0])


def test_an_inner_layer_with_a_deep_mlp_from_a_pickled_file(tmp_path):
    def build():
        later = [layer for _ in range(5) for layer in (nn.GELU(), nn.Linear(HIDDEN, HIDDEN))]
        return nn.Sequential(nn.Linear(32, HIDDEN), *later)

    mlp = randomised(build)
    torch.save(mlp.state_dict(prefix="model.mm_projector."), weights := tmp_path / "mm_projector.bin")
    rows = image_rows(tower=str(tower_folder()), feature_layer=-2, projector="mlp", projector_weights=str(weights))
    torch.testing.assert_close(rows, mlp(clip_patches(-2))[0])


def test_pixel_shuffle_is_internvls(tmp_path):
    mlp = randomised(lambda: nn.Sequential(nn.LayerNorm(128), nn.Linear(128, HIDDEN)))
    weights = saved(mlp, tmp_path / "mlp.safetensors")
    shuffled = tiny("internvl").model.model.pixel_shuffle(clip_patches().reshape(1, 4, 4, 32))
    rows = image_rows(tower=str(tower_folder()), projector="pixel_shuffle", projector_weights=weights)
    torch.testing.assert_close(rows, mlp(shuffled).reshape(4, HIDDEN))


def test_a_tower_with_register_tokens_gives_its_patches_alone(tmp_path):
    config = transformers.Dinov2WithRegistersConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    config.update({"image_size": 64, "patch_size": 8, "num_register_tokens": 3})
    tower = randomised(lambda: transformers.AutoModel.from_config(config))
    tower.save_pretrained(tmp_path / "dino")
    linear = randomised(lambda: nn.Linear(32, HIDDEN))
    weights = saved(linear, tmp_path / "linear.safetensors")
    rows = image_rows(tower=str(tmp_path / "dino"), input_size=32, projector="linear", projector_weights=weights)
    torch.testing.assert_close(rows, linear(tower(square_pixels()).last_hidden_state[0, 4:]), rtol=1e-4, atol=1e-4)


def test_a_whole_siglip_model_serves_as_a_tower(tmp_path):
    text = TOWER | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.SiglipConfig(text_config=text, vision_config=TOWER | {"image_size": 32, "patch_size": 8})
    model = randomised(lambda: transformers.SiglipModel(config))
    model.save_pretrained(tmp_path / "siglip")
    transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "siglip")
    linear = randomised(lambda: nn.Linear(32, HIDDEN))
    weights = saved(linear, tmp_path / "linear.safetensors")
    rows = image_rows(tower=str(tmp_path / "siglip"), projector="linear", projector_weights=weights)
    expected = linear(model.vision_model(square_pixels()).last_hidden_state[0])
    torch.testing.assert_close(rows, expected, rtol=1e-4, atol=1e-4)


def factory_settings(folder):
    tower, projector = conv_parts()
    return {
        "tower": "torch.nn:Conv2d",
        "tower_options": {"in_channels": 3, "out_channels": 24, "kernel_size": 8, "stride": 8},
        "tower_weights": saved(tower, folder / "tower.safetensors"),
        "projector": CONV_PROJECTOR,
        "projector_options": {"tower_width": 24, "hidden_size": HIDDEN, "stride": 2},
        "projector_weights": saved(projector, folder / "projector.safetensors"),
        "input_size": 32,
        "image_rows": 4,
    }


def test_factories_with_convolutions(tmp_path):
    tower, projector = conv_parts()
    rows = image_rows(**factory_settings(tmp_path), image_mean=[0.4] * 3, image_std=[0.2] * 3)
    expected = projector(tower(square_pixels(0.4, 0.2)).flatten(2).mT)[0]
    torch.testing.assert_close(rows, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_rows": None}, r"set vision\.image_rows"),
        ({"image_rows": 5}, "gave 4 rows for an image that has 5 placeholders"),
        ({"input_size": None}, r"set vision\.input_size"),
        ({"projector": "conv"}, "must be linear, mlp, pixel_shuffle, .* got 'conv'"),
        ({"projector": "mlp"}, "conv. is no linear or norm layer"),
        ({"projector": "mlp", "projector_weights": None}, r"needs vision\.projector_weights"),
        ({"projector_weights": "missing.safetensors"}, r"cannot read weights from missing\.safetensors"),
        ({"projector_options": {"width": 3}}, "with the options"),
        ({"projector_options": {"tower_width": 24, "hidden_size": 9, "stride": 2}}, r"\[9, 24, 2, 2\], got \[64,"),
        ({"projector": "torch.nn:Identity", "projector_options": {}}, "has 0 tensors, but its weights are"),
        ({"tower": "builtins:dict"}, r"must return a torch\.nn\.Module, got dict"),
        ({"tower": "torch.nn:Flatten", "tower_options": {}}, r"must give .* got \[1, 3072\]"),
        ({"tower": "missing.onnx"}, r"cannot load vision\.tower from missing\.onnx"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, changes, message):
    with pytest.raises(SetupError, match=message):
        image_rows(**factory_settings(tmp_path) | changes)


def test_a_file_that_holds_no_weights_is_named(tmp_path):
    (tmp_path / "empty.bin").touch()
    torch.save(torch.zeros(2, 2), tmp_path / "bare.bin")
    for name, cause in (("empty.bin", "EOFError"), ("bare.bin", "it holds a Tensor, not a state dict")):
        with pytest.raises(SetupError, match=f"cannot read weights from .*{name}: {cause}"):
            image_rows(**factory_settings(tmp_path) | {"projector_weights": str(tmp_path / name)})


def test_a_mean_that_would_be_ignored_is_refused():
    with pytest.raises(SetupError, match="only with input_size"):
        load_settings(None, {"vision.image_mean": [0.4, 0.4, 0.4]})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fixed_batch", [True, False])
def test_onnx_parts_replace_a_familys_own(tmp_path, fixed_batch):
    inner = tiny("llava_next").model.model

    def export(module, example, name):
        axes = None if fixed_batch else {"input": {0: "tiles"}}
        torch.onnx.export(module, example, tmp_path / name, input_names=["input"], dynamic_axes=axes, dynamo=False)
        return str(tmp_path / name)

    tower = randomised(lambda: nn.Conv2d(3, 32, 8, 8))
    vision = {
        "tower": export(tower, torch.zeros(1, 3, 32, 32), "tower.onnx"),
        "projector": export(inner.multi_modal_projector, torch.zeros(1, 16, 32), "projector.onnx"),
    }
    settings = tiny("llava_next").settings(vision=vision)
    prepared = Preprocessor(settings)(GIVEN)

    features = VisionEncoder(settings)(prepared.pixel_values, prepared.image_layout)
    rows = Projector(settings)(features, prepared.image_layout).image_features

    assert len(features) == 5
    torch.testing.assert_close(features, tower(prepared.pixel_values).flatten(2).mT, rtol=1e-4, atol=1e-4)
    expected = Projector(tiny("llava_next").settings())(features, prepared.image_layout).image_features
    torch.testing.assert_close(rows, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["test_vit", "test_convnext"])
def test_timm_tower(tmp_path, name):
    timm = pytest.importorskip("timm")
    tower = randomised(lambda: timm.create_model(name, num_classes=0))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(tower))
    features = tower.forward_features(transform(IMAGE)[None])[0]
    patches = features[1:] if name == "test_vit" else features.flatten(1).T
    linear = randomised(lambda: nn.Linear(patches.shape[1], HIDDEN))
    rows = image_rows(
        tower=f"timm:{name}",
        tower_weights=saved(tower, tmp_path / "tower.safetensors"),
        projector="linear",
        projector_weights=saved(linear, tmp_path / "linear.safetensors"),
        image_rows=len(patches),
    )
    torch.testing.assert_close(rows, linear(patches), rtol=1e-3, atol=1e-3)


def test_replacement_models_need_no_local_parts():
    vision = {"encoder_model": "my_tower", "projector_model": "my_projector", "input_size": 32, "image_rows": 4}
    settings = tiny("byte_level").settings(vision=vision)
    with pytest.raises(SetupError, match="the Triton model my_tower"):
        VisionEncoder(settings)(torch.zeros(1, 3, 32, 32), torch.tensor([[1, 4, 0, 0]]))

    def encode(rows):
        projected = Projected(rows)
        stages = Stages.local(settings, lambda *_: torch.zeros(1, 1, 1), lambda *_: projected)
        return PromptEncoder(settings, stages).encode(GIVEN)

    prompt = encode(torch.full((4, HIDDEN), 7.0))
    assert prompt.rows[prompt.ids == NO_ID].eq(7).sum() == 4 * HIDDEN
    with pytest.raises(SetupError, match=r"shape \[4, 64\] for this image, got \[8, 64\]"):
        encode(torch.zeros(8, HIDDEN))


@pytest.mark.real_weights
def test_the_example_projector_gives_the_rows_of_smolvlms_own():
    settings = load_settings(EXAMPLE / "draftline.toml", {"target_device": "cpu"})
    own = load_settings(None, {"model": settings.model, "target_device": "cpu"})
    features, layout = torch.randn(1, 1024, 768), torch.tensor([[1, 64, 0, 0]])
    rows, expected = (Projector(each)(features, layout).image_features for each in (settings, own))
    torch.testing.assert_close(rows, expected, rtol=1e-3, atol=1e-3)
