"""Random valid calls. Tokens and logits come from small ranges, so that ties and matches are common."""

import torch

from draftline_ops.tree import DraftTree
from tests.ops.calls import Call

WIDE_TREE = DraftTree.from_choices(
    [[a] for a in range(10)]
    + [[a, b] for a in range(9) for b in range(10 - a)]
    + [[a, b, 0] for a in range(9) for b in range(10 - a)]
    + [[a, b, 1] for a in range(6) for b in range(5)]
    + [[a, b, c, 0] for a in range(6) for b in range(5) for c in range(2)]
    + [[a, 0, 0, 0, 0] for a in range(3)]
    + [[a, b, 0, 0] for a in range(6, 9) for b in range(2)]
)


def integers(low, high, *shape, device, dtype=torch.int32):
    return torch.randint(low, high, shape, device=device, dtype=dtype)


def accept_greedy(device, dtype=torch.float32, batch=5, context=2, drafts=3, vocab=20_011):
    generation = batch - context
    rows = context + generation * (drafts + 1)
    # About three ids share each row's maximum.
    logits = torch.rand(rows, vocab, device=device).sub_(2).to(dtype)
    logits.scatter_(1, integers(0, vocab, rows, 3, device=device, dtype=torch.int64), -0.5)
    right = logits[context:].argmax(dim=1).view(generation, drafts + 1)[:, :-1].int()
    is_right = torch.rand(generation, drafts, device=device) > 1 / (drafts + 2)
    args = {
        "logits": logits,
        "draftTokens": right.where(is_right, -1).flatten(),
        "targetTokens": integers(-9, 0, rows + 2, device=device),
        "numMTPModules": drafts,
        "batchSize": batch,
        "numContextRequest": context,
        "vocabSize": vocab,
    }
    return Call("accept_greedy", args)


def accept_relaxed(device, dtype=torch.float32, batch=5, context=2, drafts=3, top_k=4, slots=torch.int32):
    generation, width = batch - context, drafts + 1
    # Sixteenths are exact in every dtype, so values land on the threshold itself.
    values = integers(0, 8, generation, width, top_k, device="cpu").sort(descending=True).values / 16
    ids = integers(0, 12, generation, width, top_k, device=device, dtype=torch.int64)
    ranks = integers(0, top_k, generation, drafts, 1, device=device, dtype=torch.int64)
    args = {
        "reqSlotIds": torch.randperm(batch + 3).to(device, slots),
        "topKValue": values.to(device, dtype),
        "topKIndices": ids,
        "draftTokens": ids[:, :-1].gather(2, ranks).view(generation, drafts).int(),
        "mtpRelaxedDelta": integers(0, 8, batch + 3, device=device) / 16,
        "numAcceptedTokens": integers(1, 2, batch, device=device),
        "acceptedTokens": integers(0, 12, batch, width, device=device),
        "numMTPModules": drafts,
        "batchSize": batch,
        "numContextRequest": context,
        "relaxedTopK": top_k,
        "relaxedDelta": 0.6,
        "beginThinkingTokens": 3,
        "endThinkingTokens": 4,
    }
    return Call("accept_relaxed", args)


def _windows(device, dtype, batch, prompts, drafts, hidden):
    lengths = [*prompts, *[drafts + 1] * (batch - len(prompts))]
    args = {
        "inputIds": integers(0, 50_000, sum(lengths), device=device),
        "seqLens": torch.tensor(lengths, dtype=torch.int32, device=device),
        "mtpPastHiddenStatesPtrs": torch.randn(batch + 1, drafts, hidden, device=device, dtype=dtype),
        "mtpPastTokensPtrs": integers(0, 50_000, batch + 1, drafts, device=device),
        "numAcceptedTokens": integers(1, drafts + 2, batch, device=device),
        "numMTPModules": drafts,
        "batchSize": batch,
        "numContextRequest": len(prompts),
        "hiddenSize": hidden,
    }
    return args, torch.randn(sum(lengths), hidden, device=device, dtype=dtype)


def update_windows(device, dtype=torch.float32, batch=5, prompts=(1, 6), drafts=3, hidden=24):
    args, rows = _windows(device, dtype, batch, prompts, drafts, hidden)
    return Call("update_windows", args | {"targetModelHiddenStates": rows})


def prepare_drafter_inputs(device, dtype=torch.float32, batch=5, prompts=(1, 6), drafts=3, hidden=24):
    args, rows = _windows(device, dtype, batch, prompts, drafts, hidden)
    args |= {
        "hiddenStates": rows,
        "acceptedTokens": integers(0, 50_000, batch, drafts + 1, device=device),
        "returnInputIds": integers(-9, 0, len(rows), device=device),
        "returnHiddenStates": torch.randn_like(rows),
    }
    return Call("prepare_drafter_inputs", args)


def extract_tree_tokens(device, batch=5, step=1, tree=WIDE_TREE):
    sources = 1 if step == 0 else tree.size + 1
    return Call.from_lists(
        "extract_tree_tokens",
        device,
        newDraftTokens=integers(0, 50_000, batch, sources, tree.max_top_k, device=device, dtype=torch.int64),
        draftTokensBuffer=integers(-9, 0, batch + 1, tree.size + 1, device=device, dtype=torch.int64),
        tokensGatherIdxForDrafterModel=list(tree.gather[step]),
        topKList=list(tree.top_k[step]),
        draftTokensIndicesCumsum=list(tree.cumsum),
        curDraftIdx=step,
        batchSize=batch,
        maxDraftLen=tree.depth,
        maxTotalDraftTokens=tree.size,
        maxTopK=tree.max_top_k,
    )
