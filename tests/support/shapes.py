"""Dynamic trees and budgets in tests: in every round that may have them, so that no result depends on timings."""

from itertools import cycle

TREES = {"speculation__tree_draft_tokens": 31}


def always_shaped(engine, turns=(0,)):
    """Launches take these of their batch's shapes in turn, or chains for None. Returns the specs of all rounds."""
    loop, specs, launch, turns = engine.parts.loop, [], engine.parts.loop.runner.launch, cycle(turns)

    def choose(batch):
        shapes, turn = loop.shapes._shapes[batch], next(turns)
        return None if turn is None else shapes[turn % len(shapes)].spec

    loop.planner.policy.choose, loop.planner.policy._length, loop.shapes.choose = lambda *_: 3, 3, choose
    loop.runner.launch = lambda plan, spec, rounds: specs.append(spec) or launch(plan, spec, rounds)
    return specs
