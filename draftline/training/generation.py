"""The first phase: shares the answering among workers, and carries on where an earlier run stopped."""

import json
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from draftline.config import Settings, load_settings
from draftline.devices import target_device
from draftline.errors import SetupError
from draftline.models.decoder import context_limit
from draftline.models.language import LanguageCheckpoint
from draftline.textfiles import read_json
from draftline.training.answering import Progress, Worker
from draftline.training.files import make_folder, replacing
from draftline.training.options import GenerationOptions
from draftline.training.sources import PromptFile, split_images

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
    threads = max(1, torch.get_num_threads() // (2 * len(workers)))
    with ProcessPoolExecutor(len(workers), get_context("spawn"), torch.set_num_threads, (threads,)) as pool:
        for outcome in [pool.submit(_work, settings, options, worker, started) for worker in workers]:
            outcome.result()


def _work(settings: Settings, options: GenerationOptions, worker: int, started: float) -> None:
    Worker(settings, options, worker, started).run()


def _claim_folder(language: LanguageCheckpoint, options: GenerationOptions) -> None:
    """Answers made from other inputs would blur the line between trained and held out."""
    recipe = {
        "--model": language.fingerprint,
        "--prompts": PromptFile(options.prompts).digest,
        "--images": [image.name for image in split_images(options.images)[1]],
        "--workers": options.workers,
    }
    path = make_folder(options.folder) / "recipe.json"
    if path.exists() and any(options.folder.glob("answers/*.table")):
        stored = read_json(path)
        if changed := [flag for flag, value in recipe.items() if stored.get(flag) != value]:
            raise SetupError(
                f"the answers in {options.folder} were made with other {' and '.join(changed)}; "
                "remove that folder, or choose another with --data"
            )
    elif path.exists() and read_json(path) != recipe:
        for scene in options.folder.glob("scenes/*.safetensors"):
            scene.unlink()
    with replacing(path) as unfinished:
        unfinished.write_text(json.dumps(recipe))


def _engine_settings(settings: Settings, language: LanguageCheckpoint, options: GenerationOptions) -> Settings:
    device = target_device(settings)
    free_gib = torch.cuda.mem_get_info(device)[0] / 2**30 if device.type == "cuda" else None
    values = {
        "model": settings.model,
        "target_device": str(device),
        "draft": "none",
        "speculation.max_draft_tokens": 1,
        "engine.max_batch_size": options.batch_size,
        "engine.max_batch_tokens": 8192 if free_gib else None,
        "engine.max_context": min(context_limit(language.config), _MAX_CONTEXT),
        "engine.kv_cache_gib": free_gib and _KV_SHARE * free_gib / options.workers,
        "limits.max_queue_depth": 2 * options.batch_size,
    }
    return load_settings(None, values)
