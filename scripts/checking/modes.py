"""The three ways to reach speculation, each with the plain decoding that it is compared with."""

import argparse
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from draftline.bench.passes import Generate
from draftline_client import Client
from draftline_client.inputs import Arrays
from scripts.checking.client_driven import ClientDrivenLoop, TextModels

_CONTROLS = (
    *("temperature", "top_k", "top_p", "seed", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("end_id", "stop_words", "bad_words", "return_context_logits"),
)


@dataclass(frozen=True)
class Mode:
    name: str
    control: Generate
    speculative: Generate

    def with_drafts(self, length: int | None) -> Generate:
        return partial(self.control if length == 0 else self.speculative, num_draft_tokens=length)


class _BlsClient(Client):
    """Adds the switches that only TensorRT-LLM's clients send."""

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args.url_target, model=args.bls_speculative_tensorrt_llm_model_name, timeout=args.timeout)
        names = ("use_draft_logits", "return_perf_metrics")
        self._switches = {name: np.array([[getattr(args, name)]]) for name in names}

    def _exchange(self, inputs: Arrays, outputs: list[str], request_id: str = "") -> Any:
        return super()._exchange(inputs | self._switches, outputs, request_id)


def choose_mode(args: argparse.Namespace) -> Mode:
    options = {name: getattr(args, name) for name in _CONTROLS}
    if args.execute_bls_speculative_decoding:
        bls = partial(_BlsClient(args).generate, return_generation_logits=args.return_generation_logits, **options)
        return Mode("BLS", _control(args, "ensemble", options), bls)
    if args.url_draft:
        return _client_driven(args, options)
    client = Client(args.url_target, timeout=args.timeout)
    direct = partial(client.generate, return_generation_logits=args.return_generation_logits, **options)
    return Mode("orchestrator", _control(args, "orchestrator", options), direct)


def _client_driven(args: argparse.Namespace, options: dict[str, Any]) -> Mode:
    text_models = TextModels(args.url_target, args.preprocessor_model_name, args.postprocessor_model_name)
    options = text_models.with_ids_for_words(options, args.pad_id)
    # On the target's own server, `tensorrt_llm` would be the target drafting for itself.
    usual_draft = "tensorrt_llm_draft" if args.url_draft == args.url_target else "tensorrt_llm"
    loop = ClientDrivenLoop(
        text_models,
        draft=Client(args.url_draft, model=args.draft_tensorrt_llm_model_name or usual_draft, timeout=args.timeout),
        target=Client(args.url_target, model=args.target_tensorrt_llm_model_name, timeout=args.timeout),
        passes_draft_logits=args.return_draft_model_draft_logits,
    )
    logits = args.return_target_model_accepted_token_logits
    speculative = partial(loop.generate, return_generation_logits=logits, **options)
    return Mode("client-driven", _control(args, "ensemble", options), speculative)


def _control(args: argparse.Namespace, model: str, options: dict[str, Any]) -> Generate:
    return partial(Client(args.url_control or args.url_target, model=model, timeout=args.timeout).generate, **options)
