"""The shared test vectors, most of which carry numbers from TensorRT-LLM's tests."""

import json

import pytest
import torch

import draftline_ops
from draftline_ops.tree import DraftTree
from tests.ops.calls import OPS, WINDOWS, Call


@pytest.fixture(scope="module")
def cases(shared):
    return json.loads((shared / "specs" / "mtp-op-cases.json").read_text())["cases"]


def test_every_case(cases, device):
    aliases = {getattr(draftline_ops, name): name for name in OPS}
    seen = set()
    for case in cases:
        call = Call.from_lists(aliases[getattr(torch.ops.trtllm, case["op"]).default], device, **case["args"])
        arguments = call.op_arguments()
        assert list(arguments) == list(case["args"]), case["id"]

        returned = call.op(*arguments.values()) or ()

        windows = {arguments[key].data_ptr(): call.args[key] for key in WINDOWS if key in arguments}
        contents = [windows.get(tensor.data_ptr(), tensor).tolist() for tensor in returned]
        assert contents == case["expect"]["returns"], case["id"]
        for key in call.tensors:
            assert call[key] == case["expect"]["after"].get(key, case["args"][key]), (case["id"], key)
        seen.add(call.name)
    assert seen == set(OPS)


def test_tree_tables_follow_from_the_choices(cases):
    tree_cases = [case for case in cases if "treeChoices" in case]
    assert tree_cases
    for case in tree_cases:
        tree, args = DraftTree.from_choices(case["treeChoices"]), case["args"]
        assert list(tree.gather[args["curDraftIdx"]]) == args["tokensGatherIdxForDrafterModel"]
        assert list(tree.top_k[args["curDraftIdx"]]) == args["topKList"]
        assert list(tree.cumsum) == args["draftTokensIndicesCumsum"]
        assert tree.depth == args["maxDraftLen"]
        assert tree.size == args["maxTotalDraftTokens"]
        assert tree.max_top_k == args["maxTopK"]
