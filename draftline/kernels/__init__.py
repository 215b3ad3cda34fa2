"""The decoder's hot path, twice: `gpu` in OpenAI Triton and CUDA, `cpu` in plain PyTorch.

`cpu` says what each kernel computes, and is what the tests hold `gpu` against.
"""

from functools import cache

import torch

from draftline.errors import SetupError
from draftline.kernels import cpu


class Kernels:
    """The table of kernels, one line each. The type checker holds every call against both versions."""

    def __init__(self, on_gpu: bool) -> None:
        if on_gpu:  # A machine without a GPU need not have Triton.
            from draftline.kernels import gpu

        self.lookup = gpu.rows.lookup if on_gpu else cpu.rows.lookup
        self.enter = gpu.rows.enter if on_gpu else cpu.rows.enter
        self.rms_norm = gpu.rows.rms_norm if on_gpu else cpu.rows.rms_norm
        self.norm_pair = gpu.rows.norm_pair if on_gpu else cpu.rows.norm_pair
        self.add_normed = gpu.post_norm.add_normed if on_gpu else cpu.post_norm.add_normed
        self.cap_logits = gpu.post_norm.cap_logits if on_gpu else cpu.post_norm.cap_logits

        self.prepare = gpu.projections.prepare if on_gpu else cpu.projections.prepare
        self.linear = gpu.projections.linear if on_gpu else cpu.projections.linear
        self.project = gpu.projections.project if on_gpu else cpu.projections.project
        self.gated = gpu.projections.gated if on_gpu else cpu.projections.gated
        self.add_projection = gpu.projections.add_projection if on_gpu else cpu.projections.add_projection
        self.project_pair = gpu.projections.project_pair if on_gpu else cpu.projections.project_pair
        self.project_qkv = gpu.qkv.project_qkv if on_gpu else cpu.projections.project_qkv
        self.prepare_experts = gpu.experts.prepare_experts if on_gpu else cpu.experts.prepare_experts
        self.lora_addend = gpu.lora.lora_addend if on_gpu else cpu.lora.lora_addend
        self.add_experts = gpu.experts.add_experts if on_gpu else cpu.experts.add_experts
        self.mix_experts = gpu.experts.mix_experts if on_gpu else cpu.experts.mix_experts
        self.attend = gpu.attention.attend if on_gpu else cpu.attention.attend
        self.cache_latents = gpu.latent.cache_latents if on_gpu else cpu.latent.cache_latents
        self.project_heads = gpu.latent.project_heads if on_gpu else cpu.latent.project_heads
        self.convolve = gpu.blocks.convolve if on_gpu else cpu.blocks.convolve
        self.gate = gpu.gates.gate if on_gpu else cpu.rows.gate
        self.delta_net = gpu.recurrence.delta_net if on_gpu else cpu.recurrence.delta_net
        self.restore_states = gpu.recurrence.restore_states if on_gpu else cpu.recurrence.restore_states

        self.await_masks = gpu.controls.await_masks if on_gpu else cpu.controls.await_masks
        self.adjust_logits = gpu.controls.adjust_logits if on_gpu else cpu.controls.adjust_logits
        self.ban_tokens = gpu.controls.ban_tokens if on_gpu else cpu.controls.ban_tokens
        self.perturb = gpu.sampling.perturb if on_gpu else cpu.sampling.perturb
        self.count_tokens = gpu.controls.count_tokens if on_gpu else cpu.controls.count_tokens
        self.score_tokens = gpu.logprobs.score_tokens if on_gpu else cpu.controls.score_tokens

        self.locate = gpu.history.locate if on_gpu else cpu.history.locate
        self.commit = gpu.history.commit if on_gpu else cpu.history.commit
        self.pick_drafts = gpu.history.pick_drafts if on_gpu else cpu.history.pick_drafts
        self.pick_and_look_up = gpu.blocks.pick_and_look_up if on_gpu else cpu.blocks.pick_and_look_up
        self.walk_candidates = gpu.blocks.walk_candidates if on_gpu else cpu.blocks.walk_candidates
        self.report_drafts = gpu.history.report_drafts if on_gpu else cpu.history.report_drafts
        self.scatter_words = gpu.history.scatter_words if on_gpu else cpu.history.scatter_words
        self.match_ending = gpu.ngram.match_ending if on_gpu else cpu.ngram.match_ending

        self.share_budget = gpu.budgets.share_budget if on_gpu else cpu.budgets.share_budget
        self.grow_trees = gpu.trees.grow_trees if on_gpu else cpu.trees.grow_trees
        self.prune_trees = gpu.trees.prune_trees if on_gpu else cpu.trees.prune_trees
        self.follow_trees = gpu.trees.follow_trees if on_gpu else cpu.trees.follow_trees
        self.move_rows = gpu.trees.move_rows if on_gpu else cpu.trees.move_rows

        self.resample = gpu.vision.resample if on_gpu else cpu.vision.resample
        self.add_layer_norm = gpu.vision.add_layer_norm if on_gpu else cpu.vision.add_layer_norm
        self.linear_gelu = gpu.vision.linear_gelu if on_gpu else cpu.vision.linear_gelu


@cache
def kernels_for(device: torch.device) -> Kernels:
    try:
        return Kernels(on_gpu=device.type != "cpu")
    except ImportError as error:
        raise SetupError(f"the GPU kernels need OpenAI Triton 3.6 or later: pip install triton ({error})") from error
