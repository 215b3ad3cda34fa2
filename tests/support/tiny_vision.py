"""Tiny random checkpoints of each vision family, saved by transformers, with transformers as the oracle."""

import base64
import copy
import io
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers as tf
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from draftline.config import Settings
from draftline.models.checkpoint import locate
from draftline.textfiles import read_json
from tests.support.expert_layouts import as_in_memory, publish, transposed
from tests.support.tiny_gemmas import GEMMAS, write_gemma
from tests.support.tiny_hybrids import DELTA_NET, EXPERTS, ROPE
from tests.support.tiny_models import longrope
from tests.support.tiny_tokenizers import byte_level_tokenizer, parts_template, sentencepiece_tokenizer

HIDDEN = 64
VOCAB = 512
"""Above every tiny tokenizer's size, as real tables are padded."""
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
PINPOINTS = [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]

_root = TemporaryDirectory(prefix="draftline-tiny-vision-")


@dataclass(frozen=True)
class Tiny:
    folder: Path
    model: Any
    processor: Any
    """For a text model, its tokenizer."""

    def settings(self, **values):
        return Settings(**{"model": str(self.folder), "target_device": "cpu", **values})

    def inputs(self, messages, images):
        """What transformers' processor makes of a chat."""
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self.processor(text=text, images=images or None, return_tensors="pt")

    @torch.no_grad()
    def decoder_inputs(self, inputs):
        """The keyword arguments with which transformers calls its language model."""
        seen = {}
        inner = self.model.model
        decoder = getattr(inner, "language_model", None) or inner.text_model
        hook = decoder.register_forward_pre_hook(lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True)
        try:
            self.model(**inputs)
        finally:
            hook.remove()
        return seen


def generate(oracle, length, **inputs):
    """transformers' new ids. Like the engine, it never picks a row that only pads the vocabulary."""
    tokenizer = getattr(oracle.processor, "tokenizer", oracle.processor)
    padding = list(range(len(tokenizer), oracle.model.config.get_text_config().vocab_size)) or None
    options = {"max_new_tokens": length, "do_sample": False, "eos_token_id": None, "suppress_tokens": padding}
    return oracle.model.generate(**options | inputs)[0, -length:].tolist()


def real_processor(name):
    """A published SmolVLM's, with the PIL image processor whether or not torchvision is installed."""
    folder = locate(name)
    return tf.Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(folder),
        tf.AutoTokenizer.from_pretrained(folder),
        image_seq_len=64,
        chat_template=read_json(folder / "chat_template.json")["chat_template"],
    )


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def image_file(image, file_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def data_url(png):
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def image_part(png):
    """As chat completions take it."""
    return {"type": "image_url", "image_url": {"url": data_url(png)}}


def user_message(*parts):
    """A one-turn chat; None stands for an image."""
    content = [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]
    return [{"role": "user", "content": content}]


def new_folder(name):
    folder = Path(_root.name) / name
    folder.mkdir()
    return folder


@cache
def tiny(name):
    """One of `FAMILIES`, or a text model: `byte_level` or `sentencepiece`. Built once for each test run."""
    if name in GEMMAS:
        return _gemma(name)
    model_class, config, processor = _BUILDERS[name]()
    model = randomised(lambda: model_class(config))
    model.generation_config = tf.GenerationConfig(pad_token_id=0)
    folder = new_folder(name)
    tf.utils.logging.disable_progress_bar()
    model.save_pretrained(folder)
    if name == "qwen3_vl_moe":
        publish(model, folder, transposed)
    elif name.startswith("qwen3_5"):
        publish(model, folder, as_in_memory)
    if isinstance(processor, tf.ProcessorMixin):
        # Not the processor's own save, which would need its video half.
        processor.image_processor.save_pretrained(folder)
        processor.tokenizer.save_pretrained(folder)
    else:
        processor.save_pretrained(folder)
    return Tiny(folder, model, processor)


def randomised(build):
    """Biases and norms are drawn too, so that a tensor that is loaded into the wrong place shows."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        module = build().eval().requires_grad_(False)
        for name, parameter in module.named_parameters():
            if parameter.ndim == 1:
                parameter.normal_(1.0 if name.endswith("weight") else 0.0, 0.1)
            else:
                # A tied table as large as an untied one would make each token predict itself.
                is_large = "embed_tokens" in name and not getattr(module.config, "tie_word_embeddings", False)
                parameter.normal_(0, 1.0 if is_large else 1.5 * parameter[0].numel() ** -0.5)
    return module


def write_json(path, value):
    path.write_text(json.dumps(value))


def _text(**extra):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    ends = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    return {"vocab_size": VOCAB, "num_hidden_layers": 3, "max_position_embeddings": 2048} | sizes | ends | extra


def _processor(processor_class, tokenizer, **arguments):
    """Video processors need torchvision, and play no part here."""

    class WithoutVideo(processor_class):
        def check_argument_for_proper_class(self, argument_name, argument):
            return None

    return WithoutVideo(tokenizer=copy.deepcopy(tokenizer), chat_template=tokenizer.chat_template, **arguments)


def _gemma(name):
    model, tokenizer, images = write_gemma(folder := new_folder(name), name)
    if name == "gemma3":
        return Tiny(
            folder, model, _processor(tf.Gemma3Processor, tokenizer, image_processor=images, image_seq_length=36)
        )
    parts = {"image_processor": images, "feature_extractor": None, "video_processor": None}
    return Tiny(folder, model, _processor(tf.Gemma4Processor, tokenizer, **parts))


def _idefics3(config_class, model_class, image_processor_class):
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokens = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *grid]
    tokenizer = byte_level_tokenizer(tokens, parts_template("<image>"))
    config = config_class(
        vision_config=TOWER | {"image_size": 48, "patch_size": 8},
        text_config=_text(model_type="llama"),
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        scale_factor=2,
        pad_token_id=0,
    )
    images = image_processor_class(size={"longest_edge": 144}, max_image_size={"longest_edge": 48})
    return model_class, config, _processor(tf.Idefics3Processor, tokenizer, image_processor=images, image_seq_len=9)


def _llava(tiled=False, siglip=False):
    tokenizer = sentencepiece_tokenizer(["<image>"], parts_template("<image>\n"))
    strategy = "full" if siglip else "default"
    shared = {
        "vision_config": TOWER
        | {"image_size": 32, "patch_size": 8, "model_type": "siglip_vision_model" if siglip else "clip_vision_model"},
        "text_config": _text(model_type="mistral" if tiled else "llama"),
        "image_token_index": tokenizer.convert_tokens_to_ids("<image>"),
        "vision_feature_layer": [-3, -1] if siglip else -2,
        "vision_feature_select_strategy": strategy,
    }
    counts = {"patch_size": 8, "vision_feature_select_strategy": strategy, "num_additional_image_tokens": 1 - siglip}
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    if tiled:
        images = tf.LlavaNextImageProcessorPil(image_grid_pinpoints=PINPOINTS, **sizes)
        processor = _processor(tf.LlavaNextProcessor, tokenizer, image_processor=images, **counts)
        config = tf.LlavaNextConfig(image_grid_pinpoints=PINPOINTS, **shared)
        return tf.LlavaNextForConditionalGeneration, config, processor
    images = tf.SiglipImageProcessorPil(size=sizes["crop_size"]) if siglip else tf.CLIPImageProcessorPil(**sizes)
    processor = _processor(tf.LlavaProcessor, tokenizer, image_processor=images, **counts)
    return tf.LlavaForConditionalGeneration, tf.LlavaConfig(**shared), processor


def _internvl(text_type="qwen2", text=None, **tower):
    named = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
        "video_token": "<video>",
    }
    tokenizer = byte_level_tokenizer(named.values(), parts_template("<IMG_CONTEXT>\n"), extra_special_tokens=named)
    config = tf.InternVLConfig(
        vision_config=TOWER | {"image_size": 32, "patch_size": 8} | tower,
        text_config=_text(model_type=text_type, **text or {}),
        image_token_id=tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>"),
        tie_word_embeddings=False,
    )
    images = tf.GotOcr2ImageProcessorPil(
        size={"height": 32, "width": 32},
        max_patches=6,
        image_mean=[0.485, 0.456, 0.406],
        image_std=[0.229, 0.224, 0.225],
    )
    processor = _processor(tf.InternVLProcessor, tokenizer, image_processor=images, image_seq_length=4)
    return tf.InternVLForConditionalGeneration, config, processor


def _qwen(prefix, tower, tied=False, text=None, **rope):
    tokens = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer = byte_level_tokenizer(tokens, parts_template("<|vision_start|><|image_pad|><|vision_end|>"))
    start, end, image, video = tokenizer.convert_tokens_to_ids(tokens)
    rope_parameters = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [4, 2, 2], **rope}
    config = getattr(tf, f"{prefix}Config")(
        vision_config={"depth": 3, "num_heads": 2, "patch_size": 4} | tower,
        text_config=_text(rope_parameters=rope_parameters, head_dim=16, **text or {}),
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
        tie_word_embeddings=tied,
    )
    images = tf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 16 * 16, "longest_edge": 64 * 64})
    processor = _processor(
        getattr(tf, "Qwen3VLProcessor" if prefix.startswith("Qwen3") else f"{prefix}Processor"),
        tokenizer,
        image_processor=images,
    )
    return getattr(tf, f"{prefix}ForConditionalGeneration"), config, processor


_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": HIDDEN}
_VISION_BUILDERS = {
    "idefics3": lambda: _idefics3(tf.Idefics3Config, tf.Idefics3ForConditionalGeneration, Idefics3ImageProcessorPil),
    "smolvlm2": lambda: _idefics3(tf.SmolVLMConfig, tf.SmolVLMForConditionalGeneration, SmolVLMImageProcessorPil),
    "llava": _llava,
    "llava_siglip": lambda: _llava(siglip=True),
    "llava_next": lambda: _llava(tiled=True),
    "internvl": lambda: _internvl(attention_bias=True),
    "internvl_llama": lambda: _internvl("llama", use_qk_norm=True, norm_type="rms_norm"),
    "qwen2_vl": lambda: _qwen("Qwen2VL", {"embed_dim": 32, "hidden_size": HIDDEN}, tied=True),
    "qwen2_5_vl": lambda: _qwen(
        "Qwen2_5_VL", _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}, tied=True
    ),
    "qwen3_vl": lambda: _qwen(
        "Qwen3VL",
        _QWEN_TOWER | {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]},
        mrope_interleaved=True,
    ),
    "qwen3_vl_moe": lambda: _qwen(
        "Qwen3VLMoe",
        _QWEN_TOWER | {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]},
        text={"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
        mrope_interleaved=True,
    ),
    "qwen3_5": lambda: _qwen("Qwen3_5", _QWEN_TOWER | {"num_position_embeddings": 36}, text=DELTA_NET, **ROPE),
    "qwen3_5_moe": lambda: _qwen(
        "Qwen3_5Moe", _QWEN_TOWER | {"num_position_embeddings": 36}, text=DELTA_NET | EXPERTS, **ROPE
    ),
}
_BUILDERS = _VISION_BUILDERS | {
    "internvl_phi3": lambda: _internvl("phi3", longrope(16, 256)[0], attention_bias=True),
    "byte_level": lambda: (tf.LlamaForCausalLM, tf.LlamaConfig(**_text()), byte_level_tokenizer()),
    "sentencepiece": lambda: (tf.LlamaForCausalLM, tf.LlamaConfig(**_text()), sentencepiece_tokenizer()),
}
FAMILIES = (*_VISION_BUILDERS, *GEMMAS)
