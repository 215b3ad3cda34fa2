"""The first phase: shares the answering among workers, and carries on where an earlier run stopped."""

import json
import time
from functools import partial

import torch
import xxhash

from draftline.config import Settings, load_settings
from draftline.devices import target_device
from draftline.errors import SetupError
from draftline.models.decoder import context_limit
from draftline.models.language import LanguageCheckpoint
from draftline.textfiles import read_json
from draftline.training.data.answering import Progress, Worker
from draftline.training.data.processes import run_apart
from draftline.training.data.sources import PromptFile, split_images
from draftline.training.files import make_folder, replacing
from draftline.training.options import GenerationOptions

_MAX_CONTEXT = 8192
_KV_SHARE = 0.65
"""Of a GPU's free memory, for all workers' KV pools together."""


def generate(settings: Settings, language: LanguageCheckpoint, options: GenerationOptions) -> None:
    started = time.time()
    _claim_folder(language, options)
    workers = [worker for worker in range(options.workers) if not Progress.load(options, worker).is_done(options)]
    if not workers:
        print(f"using the answers in {options.folder}", flush=True)
        return
    settings = _engine_settings(settings, language, options)
    if options.workers == 1:
        Worker(settings, options, 0, started).run()
        torch.cuda.empty_cache()
        return
    # One loop cannot keep a GPU busy at this batch size: its host work takes longer than its kernels.
    run_apart([partial(_work, settings, options, worker, started) for worker in workers])


def _work(settings: Settings, options: GenerationOptions, worker: int, started: float) -> None:
    Worker(settings, options, worker, started).run()


def _claim_folder(language: LanguageCheckpoint, options: GenerationOptions) -> None:
    """Answers made from other inputs would blur the line between trained and held out."""
    images = sorted({(image.name, image.stat().st_size) for image in options.images})
    inputs = {
        "--model": language.fingerprint,
        "--prompts": PromptFile(options.prompts).digest,
        "--images": [image.name for image in split_images(options.images)[1]],
        "files in --images": xxhash.xxh3_64_hexdigest(json.dumps(images).encode()),
        "--workers": options.workers,
    }
    manner = {
        "--max-answer-tokens": options.max_answer_tokens,
        "--image-share": options.image_share,
        "--image-size": options.image_size,
        "--full-size-share": options.full_size_share,
    }
    path, recipe = make_folder(options.folder) / "recipe.json", inputs | manner
    stored = read_json(path) if path.exists() else recipe
    changed = [name for name, value in recipe.items() if stored.get(name, value) != value]  # Older folders hold fewer.
    if any(options.folder.glob("answers/*.table")):
        if other := [name for name in changed if name in inputs]:
            raise SetupError(
                f"the answers in {options.folder} were made with other {' and '.join(other)}; "
                "remove that folder, or choose another with --data"
            )
        if changed:
            print(f"keeping the answers in {options.folder}, made with other {' and '.join(changed)}", flush=True)
        recipe |= stored
    elif changed:
        for prefix in options.folder.glob("scenes/*.safetensors"):
            prefix.unlink()
    with replacing(path) as unfinished:
        unfinished.write_text(json.dumps(recipe))


def _engine_settings(settings: Settings, language: LanguageCheckpoint, options: GenerationOptions) -> Settings:
    device = target_device(settings)
    free_gib = torch.cuda.mem_get_info(device)[0] / 2**30 if device.type == "cuda" else None
    values = {
        "model": settings.model,
        "target_device": str(device),
        "draft": "none",
        "vision": settings.vision.model_dump(exclude_unset=True),
        "limits": settings.limits.model_dump(exclude_unset=True),
        "speculation.max_draft_tokens": 1,
        "engine.max_batch_size": options.batch_size,
        "engine.max_batch_tokens": 8192 if free_gib else None,
        "engine.max_context": min(context_limit(language.config), _MAX_CONTEXT),
        "engine.kv_cache_gib": free_gib and _KV_SHARE * free_gib / options.workers,
        "limits.max_queue_depth": 2 * options.batch_size,
    }
    return load_settings(None, values)
