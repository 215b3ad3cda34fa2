"""InternVL2 as its authors publish it, translated to transformers' InternVL so that no remote code runs."""

from functools import cached_property
from typing import Any

import torch
import transformers
from PIL import Image
from transformers.utils.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from draftline.config import Settings
from draftline.errors import SetupError
from draftline.models.checkpoint import Checkpoint
from draftline.models.language import LanguageCheckpoint
from draftline.models.vision.families.internvl import InternVL
from draftline.models.vision.family import ImageLayout
from draftline.models.vision.weights import Weights
from draftline.textfiles import read_json

_PLACEHOLDER = "<IMG_CONTEXT>"
_TOWER_NAMES = {
    "class_embedding": "cls_token",
    "patch_embedding": "patch_embeddings.projection",
    "position_embedding": "position_embeddings",
    "layers": "layer",
    "attn": "attention",
    "proj": "projection_layer",
    "ls1": "lambda_1",
    "ls2": "lambda_2",
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
}
_PROJECTOR_NAMES = {"0": "layer_norm", "1": "linear_1", "3": "linear_2"}


class OriginalInternVL(InternVL):
    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        # Phi-3's templates may leave the BOS token, which InternVL2-4B was trained with, to the tokenizer.
        self.adds_special_tokens = checkpoint.config.get("template") == "phi3-chat"

    @cached_property
    def config(self) -> Any:
        given = self.checkpoint.config
        tower = given["vision_config"]
        if given.get("ps_version", "v1") != "v2":
            raise SetupError(f"{self.checkpoint.name} must have ps_version v2, as InternVL 1.5 and later do")
        sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        vision_config = transformers.InternVLVisionConfig(
            **{name: tower[name] for name in (*sizes, "image_size", "patch_size")},
            hidden_act=tower.get("hidden_act", "gelu"),
            layer_norm_eps=tower.get("layer_norm_eps", 1e-6),
            norm_type=tower.get("norm_type", "rms_norm"),
            attention_bias=tower.get("qkv_bias", False),
            use_qk_norm=tower.get("qk_normalization", True),
        )
        return transformers.InternVLConfig(
            vision_config=vision_config,
            text_config=LanguageCheckpoint(self.checkpoint).config,
            downsample_ratio=given.get("downsample_ratio", 0.5),
            vision_feature_layer=given.get("select_layer", -1),
        )

    @property
    def slice_shape(self) -> tuple[int, int, int]:
        edge = self.checkpoint.config.get("force_image_size")
        return (3, edge, edge) if edge else super().slice_shape

    @cached_property
    def placeholder_id(self) -> int:
        """Only the tokenizer's files record it."""
        folder = self.checkpoint.folder
        added = {}
        if (folder / "added_tokens.json").exists():
            added = read_json(folder / "added_tokens.json")
        elif (folder / "tokenizer.json").exists():
            added = {token["content"]: token["id"] for token in read_json(folder / "tokenizer.json")["added_tokens"]}
        if _PLACEHOLDER not in added:
            raise SetupError(f"{self.checkpoint.name} has no {_PLACEHOLDER} in added_tokens.json or tokenizer.json")
        return added[_PLACEHOLDER]

    @cached_property
    def image_processor(self) -> Any:
        """The checkpoint's preprocessor_config.json describes CLIP's cropping, which the model never used."""
        given = self.checkpoint.config
        _, height, width = self.slice_shape
        return transformers.GotOcr2ImageProcessorPil(
            size={"height": height, "width": width},
            image_mean=IMAGENET_DEFAULT_MEAN,
            image_std=IMAGENET_DEFAULT_STD,
            min_patches=given.get("min_dynamic_patch", 1),
            max_patches=given.get("max_dynamic_patch", 12) if given.get("dynamic_image_size") else 1,
        )

    def slice_image(self, image: Image.Image) -> tuple[torch.Tensor, ImageLayout]:
        tiles, _ = super().slice_image(image)
        if len(tiles) > 1 and not self.checkpoint.config.get("use_thumbnail"):
            tiles = tiles[:-1]
        return tiles, self.layout(len(tiles) - 1, 0)

    def tower_weights(self) -> Weights:
        tensors = {}
        for name, tensor in self.checkpoint.under("vision_model.").items():
            renamed = ".".join(["vision_tower", *(_TOWER_NAMES.get(word, word) for word in name.split("."))])
            if ".qkv." in renamed:
                for letter, third in zip("qkv", tensor.chunk(3), strict=True):
                    tensors[renamed.replace(".qkv.", f".{letter}_proj.")] = third
            else:
                tensors[renamed] = tensor
        return tensors

    def projector_weights(self) -> Weights:
        return {
            ".".join(["multi_modal_projector", *(_PROJECTOR_NAMES.get(word, word) for word in name.split("."))]): tensor
            for name, tensor in self.checkpoint.under("mlp1.").items()
        }
