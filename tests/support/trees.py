"""Dynamic trees in tests."""

TREES = {"speculation__tree_draft_tokens": 31}


def always_trees(engine):
    """In every round that may have them, so that no result depends on timings. Returns the rounds' specs."""
    loop, specs = engine.parts.loop, []
    loop.planner.policy.choose = lambda *_: 3
    loop.planner.policy._length = 3
    loop.trees.pays = lambda _: True
    loop.runner.launch = lambda plan, spec, *rest, launch=loop.runner.launch: (
        specs.append(spec) or launch(plan, spec, *rest)
    )
    return specs
