"""A mixture of experts."""

import torch
from torch.nn import functional

from draftline.kernels.cpu.projections import linear
from draftline.kernels.cpu.rows import enter
from draftline.kernels.records import Experts, Norm, Stream


def add_experts(stream: Stream, experts: Experts, next_norm: Norm | None) -> Stream:
    rows, count = stream.values, experts.router.outputs
    logits = linear(rows.float(), experts.router._replace(weight=experts.router.weight.float()))
    chosen = logits.sort(dim=1, descending=True, stable=True).indices[:, : experts.top_k]
    shares = logits.gather(1, chosen).softmax(1) if experts.renormalises else logits.softmax(1).gather(1, chosen)
    gate_up, down = (layer.weight.unflatten(0, (count, -1)) for layer in (experts.gate_up, experts.down))
    pairs = chosen.flatten().argsort()
    used, sizes = chosen.flatten().unique(return_counts=True)
    outputs = []
    for expert, own in zip(used.tolist(), rows[pairs // experts.top_k].split(sizes.tolist()), strict=True):
        product = functional.linear(own, gate_up[expert])
        outputs.append(functional.linear(functional.silu(product[:, 0::2]) * product[:, 1::2], down[expert]))
    by_rank = torch.cat(outputs)[pairs.argsort()].unflatten(0, chosen.shape)
    return enter(stream.residual + (by_rank * shares[:, :, None]).sum(1), next_norm, rows.dtype)
