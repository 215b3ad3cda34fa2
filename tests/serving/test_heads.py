"""Draft heads, and with them all five ops, in the loop of a real server."""

import pytest

from draftline.engine.request import Sampling
from tests.engine.conftest import TREE
from tests.support.engine import random_ids, run, start_engine
from tests.support.server import Server
from tests.support.tiny_blocks import VARIANTS, TinyBlocks
from tests.support.tiny_heads import TinyHead
from tests.support.tiny_models import oracle_ids, save_tiny_model

pytestmark = pytest.mark.slow

PROMPT, BEGIN, END = random_ids(40), 396, 397
# An embedding hook is loaded where the target and the drafter run, and so can watch the ops there.
SPY = """
from pathlib import Path

import draftline_ops


def watch(name, op):
    def spy(*arguments):
        (Path(__file__).parent / f"{op}.called").touch()
        return op(*arguments)

    setattr(draftline_ops, name, spy)


for name in ("accept_greedy", "accept_relaxed", "update_windows", "prepare_drafter_inputs", "extract_tree_tokens"):
    watch(name, getattr(draftline_ops, name))


def hook(ids, positions, rows):
    return rows
"""
GREEDY = "mtp_sampling_and_accepted_draft_tokens_op"
RELAXED = {
    f"speculation__relaxed__{name}": value
    for name, value in {"top_k": 300, "delta": 1.0, "begin_token": BEGIN, "end_token": END}.items()
}
MODES = {
    # Modules (none in a block drafter), settings, and the ops that the mode calls.
    "eagle": (1, RELAXED, {GREEDY, "mtp_relaxed_acceptance_op"}),
    "vanilla": (3, {}, {GREEDY, "mtp_update_hidden_states_op", "mtp_prepare_drafter_inputs_op"}),
    "block": (0, {}, {GREEDY}),
    "tree": (1, {"speculation__tree": TREE}, {GREEDY, "extract_real_draft_tokens_op"}),
}


@pytest.mark.parametrize(
    ("mode", "colocate"), [*((mode, False) for mode in MODES), *((mode, True) for mode in MODES if mode != "block")]
)
def test_a_head_drafts_through_triton_and_changes_no_answer(tmp_path, mode, colocate):
    modules, settings, ops = MODES[mode]
    model = save_tiny_model(tmp_path / "target")
    head = TinyHead("draftline", model, modules) if modules else TinyBlocks(VARIANTS["DeepSpec DSpark"], model)
    draft = head.save(tmp_path / "target", tmp_path / "head")
    (tmp_path / "spy.py").write_text(SPY)
    unmarked = {"bad_ids": ((BEGIN,),)}
    with start_engine(tmp_path / "target", draft, **settings) as engine:
        plain, drafted = (run(engine, PROMPT, 60, sampling=Sampling(4.0), num_draft_tokens=k) for k in (0, 3))

    settings = settings | {"colocate": colocate, "embeddings__hook": f"{tmp_path}/spy.py:hook"}
    with Server(tmp_path / "target", draft, **settings) as server:

        def ask(ids=PROMPT, **options):
            return server.client.generate(input_ids=ids, max_tokens=60, ignore_eos=True, num_draft_tokens=3, **options)

        sampled, greedy, thinking = ask(temperature=4.0, seed=0), ask(**unmarked), ask([*PROMPT, BEGIN])

    assert sampled.token_ids == plain.ids
    assert sampled.accepted_draft_tokens == drafted.usage.accepted_draft_tokens > 0
    assert greedy.token_ids == oracle_ids(model, PROMPT, 60, suppress_tokens=[BEGIN])
    assert (thinking.token_ids != oracle_ids(model, [*PROMPT, BEGIN], 60)) == (mode == "eagle")
    called = {file.name.split(".")[1] for file in tmp_path.glob("*.called")}
    assert called == (ops if colocate else ops & {"extract_real_draft_tokens_op"})
