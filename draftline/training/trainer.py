"""The second phase: the training loop, its schedule, its checkpoints and the finished head."""

import json
import math
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from draftline.config import Settings
from draftline.devices import dtype_on, target_device
from draftline.errors import SetupError
from draftline.models.decoder import NativeDecoder
from draftline.models.heads.spec import HeadTarget
from draftline.models.language import LanguageCheckpoint
from draftline.prompts.text.tokenizer import ChatTokenizer
from draftline.training.corpus import Corpus, Pack
from draftline.training.files import replacing
from draftline.training.objective import Objective
from draftline.training.optimizers import make_optimizers
from draftline.training.options import HeadOptions, TrainingOptions
from draftline.training.students.base import Student
from draftline.training.students.block import BlockStudent, new_block_config
from draftline.training.students.initial_head import InitialHead
from draftline.training.students.mtp import MtpStudent
from draftline.training.target_features import Channels, TargetFeatureCache
from draftline.training.teacher import Teacher

_WARM_UP_STEPS = 40
_DECAY_SHARE = 0.7
"""The rate falls to zero over this much of the run."""


class Trainer:
    """Expects gradients to be off; the objective turns them on where it needs them."""

    def __init__(
        self,
        settings: Settings,
        language: LanguageCheckpoint,
        data: Path,
        head: HeadOptions,
        options: TrainingOptions,
        initial: InitialHead | None,
    ) -> None:
        self._started, self._step = time.monotonic(), 0
        self._language, self._head, self._options = language, head, options
        self._initial, self._initial_scores = initial, dict[str, float]()
        self._state_file = options.output / "checkpoint.pt"
        device, tokenizer, config = target_device(settings), ChatTokenizer(settings), language.head_config
        self._corpus = corpus = Corpus(data, options.batch_tokens, head.modules, options.seed)
        teacher = Teacher(
            NativeDecoder(language, tokenizer.size, device, dtype_on(device, settings)), data, corpus.packs
        )
        self._features = TargetFeatureCache(teacher, corpus, head, config.rms_norm_eps, options.cache_gib)
        self._student = self._new_student(teacher.decoder.table)
        self._optimizers = make_optimizers(list(self._student.weights.values()), options.learning_rate)
        live_vocab = min(tokenizer.size, language.vocab_size)
        known = initial.token_ids.tolist() if initial else []
        self._token_ids = torch.from_numpy(
            corpus.commonest_tokens(head.draft_vocab, live_vocab, tokenizer.end_ids, known)
        )
        if self._state_file.exists():
            self._resume(device)
        elif initial:
            self._features.channels = channels = self._student.start_from(initial, self._features.channels)
            self._initial_scores = self._scores(
                Objective(self._student, teacher, channels, initial.token_ids.to(device))
            )
            self._say(f"starting from {initial.name}; held-out tokens per round: {_listed(self._initial_scores)}")
        self._objective = Objective(self._student, teacher, self._features.channels, self._token_ids.to(device))

    def run(self) -> None:
        options, packs = self._options, self._corpus.training
        self._say(
            f"{sum(pack.answer_tokens for pack in packs):,} answer tokens in {len(packs):,} batches; "
            f"{self._features.cached_share:.0%} of their features fit in the cache"
        )
        reported_at, tokens = self._elapsed(), 0
        for pack in islice(self._order(), self._step, None):
            loss = self._learn(pack)
            tokens += pack.answer_tokens
            is_last = self._progress() >= 1
            if is_last or self._elapsed() - reported_at >= options.report_seconds:
                scores = self._report(float(loss), tokens / (self._elapsed() - reported_at))
                if is_last:
                    break
                self._checkpoint()
                reported_at, tokens = self._elapsed(), 0
        self._save_head(scores)

    def _new_student(self, table: torch.Tensor) -> Student:
        language, head, seed = self._language, self._head, self._options.seed
        final_gain = language.reader()("norm.weight", (language.hidden_size,)).to(table.device)
        if not head.block_size:
            return MtpStudent(language.head_config, head, final_gain, seed)
        block = (self._initial and self._initial.block) or new_block_config(language.head_config, head, table)
        return BlockStudent(block, head, final_gain, seed)

    def _order(self) -> Iterator[Pack]:
        packs = self._corpus.training
        for epoch in count():
            yield from (
                packs[index] for index in np.random.default_rng([self._options.seed, epoch]).permutation(len(packs))
            )

    def _learn(self, pack: Pack) -> torch.Tensor:
        options = self._options
        scale = min((self._step + 1) / _WARM_UP_STEPS, max(1 - self._progress(), 0) / _DECAY_SHARE, 1)
        loss = self._objective.backward(self._features[pack], options.unroll, options.label_temperature)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = options.learning_rate * scale
            optimizer.step()
            optimizer.zero_grad()
        self._step += 1
        return loss

    def _epochs(self) -> float:
        return self._step / len(self._corpus.training)

    def _progress(self) -> float:
        options = self._options
        return max(self._epochs() / (options.epochs or math.inf), self._elapsed() / (options.seconds or math.inf))

    def _report(self, loss: float, tokens_per_second: float) -> dict[str, float]:
        if not math.isfinite(loss):
            raise SetupError(f"training diverged by step {self._step}; lower --learning-rate")
        scores = self._scores(self._objective)
        self._say(
            f"{min(self._progress(), 1):.0%}, step {self._step:,}, epoch {self._epochs():.1f}, "
            f"{tokens_per_second:,.0f} tokens/s, loss {loss:.2f}; held-out tokens per round: {_listed(scores)}"
        )
        return scores

    def _scores(self, objective: Objective) -> dict[str, float]:
        return {
            kind: round(objective.tokens_per_round((self._features[pack] for pack in packs), self._options.drafts), 3)
            for kind, packs in self._corpus.held_out.items()
        }

    def _checkpoint(self) -> None:
        state = {
            "shape": self._shape(),
            "step": self._step,
            "seconds": self._elapsed(),
            "weights": self._student.weights,
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
            "channels": tuple(self._features.channels),
            "token_ids": self._token_ids,
            "initial_scores": self._initial_scores,
        }
        with replacing(self._state_file) as path:
            torch.save(state, path)

    def _resume(self, device: torch.device) -> None:
        state = self._saved_state(device)
        if changed := [name for name, value in self._shape().items() if state["shape"].get(name) != value]:
            raise SetupError(
                f"{self._state_file} is of a head with other {' and '.join(changed)}; "
                "remove it, or choose another --output"
            )
        for name, weight in self._student.weights.items():
            weight.copy_(state["weights"][name])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self._features.channels, self._token_ids = Channels(*state["channels"]), state["token_ids"].cpu()
        self._step, self._started = state["step"], self._started - state["seconds"]
        self._initial_scores = state.get("initial_scores", {})
        self._say(f"resuming after step {self._step:,}")

    def _saved_state(self, device: torch.device) -> dict[str, Any]:
        path, remedy = self._state_file, "remove it to train from the start on the same answers"
        try:
            state = torch.load(path, map_location=device, weights_only=True)
        except PermissionError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}") from error
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Pickle and zip errors have no common base.
            raise SetupError(f"{path} is cut off or damaged; {remedy}") from error
        if not isinstance(state, dict) or "shape" not in state:
            raise SetupError(f"{path} was not written by train-head; choose another --output, or remove it")
        return state

    def _shape(self) -> dict[str, object]:
        return asdict(self._head) | {
            "target": self._language.fingerprint,
            "--init": self._initial and self._initial.digest,
        }

    def _save_head(self, scores: dict[str, float]) -> None:
        config, output = self._student.stored_config(HeadTarget.of(self._language)), self._options.output
        training = {
            "answer_tokens": sum(pack.answer_tokens for pack in self._corpus.training),
            "steps": self._step,
            "epochs": round(self._epochs(), 2),
            "drafts": self._options.drafts,
            "held_out_tokens_per_round": scores,
        }
        if self._initial:
            training["init"] = {"head": self._initial.name, "held_out_tokens_per_round": self._initial_scores}
        if worse := [kind for kind, score in scores.items() if score < self._initial_scores.get(kind, 0)]:
            self._say(f"--init scored higher on {' and '.join(worse)}; add prompts, or lower --learning-rate")
        with replacing(output / "model.safetensors") as path:
            save_file(self._student.tensors(self._features.channels) | {"token_ids": self._token_ids.int()}, path)
        with replacing(output / "config.json") as path:
            path.write_text(json.dumps(config.model_dump() | {"training": training}, indent=2) + "\n")
        self._state_file.unlink(missing_ok=True)
        self._say(f"saved {(output / 'model.safetensors').stat().st_size / 1e6:.1f} MB; serve it with --draft {output}")

    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _say(self, news: str) -> None:
        print(f"training {self._elapsed():5.0f} s: {news}", flush=True)


def _listed(scores: dict[str, float]) -> str:
    return ", ".join(f"{kind} {score:.2f}" for kind, score in scores.items()) or "no answers"
