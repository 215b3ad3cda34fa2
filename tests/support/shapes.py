"""Dynamic trees and budgets in tests: in every round that may have them, so that no result depends on timings."""

TREES = {"speculation__tree_draft_tokens": 31}


def always_shaped(engine):
    """Returns the specs of its rounds."""
    loop, specs, launch = engine.parts.loop, [], engine.parts.loop.runner.launch
    loop.planner.policy.choose, loop.planner.policy._length, loop.shapes.pays = lambda *_: 3, 3, lambda _: True
    loop.runner.launch = lambda plan, spec, rounds: specs.append(spec) or launch(plan, spec, rounds)
    return specs
