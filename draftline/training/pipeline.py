"""Settles the flags' defaults against the target, then runs the two phases."""

from argparse import Namespace
from typing import Any

import torch

from draftline.config import Settings, load_settings
from draftline.devices import target_device, use_device
from draftline.errors import SetupError
from draftline.models.checkpoint import refuse_adapter
from draftline.models.heads.spec import HEAD_FORMAT
from draftline.models.language import LanguageCheckpoint
from draftline.models.vision.families import find_family
from draftline.textfiles import read_json
from draftline.training.data.generation import generate
from draftline.training.data.sources import PromptFile, copy_record, find_images
from draftline.training.files import make_folder
from draftline.training.options import GenerationOptions, HeadOptions, TrainingOptions
from draftline.training.students.initial_head import InitialHead
from draftline.training.trainer import Trainer

_DESIGNS_OF_FLAGS = {"modules": "mtp", "unroll": "mtp", "block_size": "block", "layers": "block"}
_USUAL_BLOCK = 8, 2
"""Its size and its layers."""


def train_head(args: Namespace) -> None:
    settings = _settings(args)
    refuse_adapter(settings.model, "a head's target")
    language, device = LanguageCheckpoint(settings.model), target_device(settings)
    if not language.is_native:
        raise SetupError(f"draft heads need a target on Draftline's own decoder, not {language.config.model_type!r}")
    if (args.output / "config.json").exists() and not _holds_head(args):
        raise SetupError(f"{args.output} holds a model, which the head would overwrite; choose another --output")
    on_gpu = device.type == "cuda"
    initial = InitialHead(args.init, language) if args.init else None
    head = _head_options(args, language, initial)
    training = _training_options(args, head, on_gpu)
    generation = _generation_options(args, settings, on_gpu)
    make_folder(args.output)
    with torch.no_grad():
        use_device(device)  # Builds the CUDA ops once, before any worker wants them.
        generate(settings, language, generation)
        Trainer(settings, language, generation.folder, head, training, initial).run()


def _settings(args: Namespace) -> Settings:
    served = load_settings(args.config, {"model": args.model})
    if "model" not in served.model_fields_set:
        raise SetupError("name the target with --model, or in the file that --config names")
    values = served.model_dump(include={"model", "vision", "limits"}, exclude_unset=True)
    return load_settings(None, values | {"target_device": args.device, "draft": "none"})


def _holds_head(args: Namespace) -> bool:
    config = read_json(args.output / "config.json")
    return isinstance(config, dict) and config.get("format") == HEAD_FORMAT


def _generation_options(args: Namespace, settings: Settings, on_gpu: bool) -> GenerationOptions:
    folder = args.data or args.output / "data"
    source = copy_record(args.prompts, folder) if args.prompts.is_dir() else args.prompts
    prompts = PromptFile(source)
    images = find_images(args.images)
    if images and find_family(settings) is None:
        raise SetupError(f"{settings.model} takes no images; leave out --images")
    chats = f" ({prompts.chats:,} chats, {prompts.chats_with_images:,} of them with images)" if prompts.chats else ""
    print(f"found {prompts.count:,} prompts{chats} and {len(set(images)):,} images", flush=True)
    if prompts.skipped:
        print(f"skipped {prompts.skipped:,} rows in which no user speaks", flush=True)
    answers = args.answers or (None if args.generate_seconds else 2 * prompts.count)
    return GenerationOptions(
        prompts=source,
        images=images,
        folder=folder,
        answers=answers,
        seconds=args.generate_seconds,
        max_answer_tokens=args.max_answer_tokens,
        batch_size=args.batch_size or (768 if on_gpu else 32),
        workers=args.workers,
        scenes=(args.scenes or min(4 * len(images), 4096)) if images else 0,
        image_share=args.image_share,
        image_size=args.image_size,
        full_size_share=args.full_size_share,
        seed=args.seed,
    )


def _mlp_width(config: Any) -> int:
    """A model with no dense MLP has as much as a token's experts together."""
    if not hasattr(config, "moe_intermediate_size"):  # With experts, `intermediate_size` is then the width of one.
        return config.intermediate_size * getattr(config, "num_experts_per_tok", 1)
    return getattr(config, "intermediate_size", None) or config.moe_intermediate_size * config.num_experts_per_tok


def _design(args: Namespace, initial: InitialHead | None) -> str:
    design = ("block" if initial.block else "mtp") if initial else args.design or "mtp"
    if initial and args.design not in (None, design):
        raise SetupError(f"--init {initial.name} has design {design}; leave out --design")
    for name, own in _DESIGNS_OF_FLAGS.items():
        if getattr(args, name) and own != design:
            raise SetupError(f"--{name.replace('_', '-')} is for --design {own}, and this head's is {design}")
    return design


def _head_options(args: Namespace, language: LanguageCheckpoint, initial: InitialHead | None) -> HeadOptions:
    final = language.config.num_hidden_layers
    layers = sorted({*(args.feature_layers or (final * 3 // 8, final * 3 // 4)), final})
    if layers[-1] > final or len(layers) < 2:
        raise SetupError(f"--feature-layers must name layers from 0 to {final - 1}, got {args.feature_layers}")
    block = _USUAL_BLOCK if _design(args, initial) == "block" else (None, None)
    usual = initial.options if initial else HeadOptions(1, _mlp_width(language.config), tuple(layers), 16384, *block)
    head = HeadOptions(
        args.modules or usual.modules,
        args.intermediate_size or usual.intermediate_size,
        tuple(layers) if args.feature_layers else usual.feature_layers,
        args.draft_vocab or usual.draft_vocab,
        args.block_size or usual.block_size,
        args.layers or usual.layers,
    )
    for name in ("modules", "intermediate_size", "feature_layers", "block_size", "layers"):
        if initial and getattr(head, name) != (own := getattr(usual, name)):
            raise SetupError(f"--init {initial.name} has {name} {own}; leave out --{name.replace('_', '-')}")
    return head


def _training_options(args: Namespace, head: HeadOptions, on_gpu: bool) -> TrainingOptions:
    unroll, drafts = (args.unroll or 4, args.drafts) if head.modules == 1 else (head.modules, head.modules)
    if head.block_size:
        unroll, drafts = head.block_size, min(drafts, head.block_size)
    return TrainingOptions(
        output=args.output,
        unroll=unroll,
        drafts=drafts,
        epochs=args.epochs or (None if args.train_seconds else 6),
        seconds=args.train_seconds,
        batch_tokens=args.batch_tokens or (8192 if on_gpu else 1024),
        learning_rate=args.learning_rate or (3e-4 if args.init else 1.5e-3),
        label_temperature=args.label_temperature,
        cache_gib=args.cache_gib,
        report_seconds=args.report_seconds,
        seed=args.seed,
    )
