"""A mixture of experts."""

import torch
from torch.nn import functional

from draftline.kernels.cpu.products.projections import activate, linear
from draftline.kernels.cpu.rows import enter
from draftline.kernels.packing import expand
from draftline.kernels.records import Experts, Linear, Norm, Stream


def prepare_experts(experts: Experts) -> Experts:
    """Makes two dense stacks of them."""
    stacks = [expand(experts.gate_up), expand(experts.down)]
    if shared := experts.shared_apart:
        stacks = [
            Linear(torch.cat([most.weight, expand(one).weight])) for most, one in zip(stacks, shared, strict=True)
        ]
    return experts._replace(gate_up=stacks[0], down=stacks[1], shared_apart=None)


def add_experts(stream: Stream, experts: Experts, next_norm: Norm | None) -> Stream:
    return enter(stream.residual + mix_experts(stream.values, stream.values, experts), next_norm, stream.values.dtype)


def mix_experts(rows: torch.Tensor, routed_by: torch.Tensor, experts: Experts) -> torch.Tensor:
    """The experts' weighted sum, in float32. The router reads `routed_by`."""
    count = experts.routed
    chosen, shares = route(linear(routed_by.float(), Linear(experts.router.weight.float())), experts)
    if experts.gains is not None:
        shares *= experts.gains[chosen]
    gate_up, down = (
        layer.weight.unflatten(0, (count + experts.has_shared, -1)) for layer in (experts.gate_up, experts.down)
    )
    pairs = chosen.flatten().argsort()
    used, sizes = chosen.flatten().unique(return_counts=True)
    outputs = []
    for expert, own in zip(used.tolist(), rows[pairs // chosen.shape[1]].split(sizes.tolist()), strict=True):
        product = functional.linear(own, gate_up[expert])
        outputs.append(functional.linear(activate(product, experts.is_gelu), down[expert]))
    by_rank = torch.cat(outputs)[pairs.argsort()].unflatten(0, chosen.shape)
    return (by_rank * shares[:, :, None]).sum(1)


def route(outputs: torch.Tensor, experts: Experts) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's experts in order of rank, and their shares."""
    logits, sigmoid = outputs[:, : experts.routed], experts.sigmoid
    if sigmoid:
        grouped = (logits.sigmoid() + sigmoid.bias).unflatten(1, (sigmoid.groups, -1))
        is_out = _best_first(grouped.topk(2).values.sum(2)).argsort(dim=1) >= sigmoid.best_groups
        ranked, shares = grouped.masked_fill(is_out[:, :, None], -torch.inf).flatten(1), logits.sigmoid()
    else:
        ranked, shares = logits, logits.softmax(1)
    chosen = _best_first(ranked)[:, : experts.top_k]
    shares = shares.gather(1, chosen)
    if experts.renormalises:
        shares /= shares.sum(1, keepdim=True) + 1e-20
    if sigmoid:
        shares *= sigmoid.scale
    if not experts.has_shared:
        return chosen, shares
    shared = torch.ones(len(shares), 1) if sigmoid else outputs[:, experts.routed, None].sigmoid()
    return functional.pad(chosen, (0, 1), value=experts.routed), torch.cat([shares, shared], dim=1)


def _best_first(scores: torch.Tensor) -> torch.Tensor:
    return scores.sort(dim=1, descending=True, stable=True).indices
