import argparse
import json
import random

import pytest

from draftline.training import command
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """Milder weights than the other tests', so that its answers follow rules that a head can learn in seconds."""
    folder = tmp_path_factory.mktemp("target")
    save_tiny_model(folder, initializer_range=0.06)
    return folder


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    draw = random.Random(0)
    texts = ["".join(draw.choices("abcdefghijklmnopqrstuvwxyz ", k=draw.randint(4, 12))) + "?" for _ in range(400)]
    path = tmp_path_factory.mktemp("prompts") / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    return path


@pytest.fixture(scope="session")
def train(target, prompts):
    """Runs the command with the keywords that are not None as flags, and returns the config's `training`."""

    def run(output, **flags):
        defaults = {"model": target, "prompts": prompts, "device": "cpu", "max_answer_tokens": 24, "batch_tokens": 400}
        words = []
        for name, value in (defaults | {"output": output} | flags).items():
            if value is not None:
                words += [f"--{name.replace('_', '-')}", *map(str, value if isinstance(value, list) else [value])]
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        command.run(parser.parse_args(words))
        return json.loads((output / "config.json").read_text())["training"]

    return run
