"""The packed, unrolled pass against a head's plain forward pass, one sequence and one draft at a time."""

import numpy as np
import pytest
import torch

from draftline.models.rope import Rope
from draftline.training.batch import lay_out
from draftline.training.data.shards import NO_PREFIX, Answer
from draftline.training.options import HeadOptions
from draftline.training.students.mtp import MtpStudent
from draftline.training.target_features import Channels
from tests.support.engine import random_ids
from tests.support.tiny_heads import TinyHead
from tests.support.tiny_models import save_tiny_model

CPU, STEPS = torch.device("cpu"), 3


def plain_drafting(head, ids, anchor):
    """Each step's output. Vanilla MTP moves its rows up by one for each new module."""
    hidden = head.features(head.embed(ids[: anchor + 1]))
    for step in range(STEPS):
        module = step % head.modules
        output, _ = head.step(module, head.embed(ids[1 : anchor + step + 2])[module:], hidden[module:])
        hidden = torch.cat([hidden, output[None]])
        yield output


@pytest.mark.parametrize("modules", [1, STEPS])
@torch.no_grad()
def test_the_saved_head_drafts_as_it_was_trained(tmp_path, modules):
    target = save_tiny_model(tmp_path)
    config, head = target.config, TinyHead("draftline", target, modules)
    student = MtpStudent(config, HeadOptions(modules, 96, tuple(head.layers), 200), torch.ones(64), seed=0)
    for weight in student.weights.values():
        weight.copy_((weight + 0.2 * torch.randn_like(weight)).bfloat16())
    channels = Channels(0.1 * torch.randn(2, 64), 2.0 ** torch.randint(-1, 2, (2, 64)))
    head.weights = {name: tensor.float() for name, tensor in student.tensors(channels).items()}
    answers = [Answer(np.array(random_ids(size, size)), size - 6, NO_PREFIX, False) for size in (11, 19)]
    batch = lay_out(answers, {}, modules, CPU)

    features = []
    for answer in answers:
        states = target(torch.tensor(answer.ids)[None], output_hidden_states=True).hidden_states
        stacked = torch.stack([states[layer][0] for layer in head.layers], dim=1)
        features.append((torch.rms_norm(stacked, [64], eps=config.rms_norm_eps) - channels.mean) / channels.spread)
    rope_rows = Rope(config, config.head_dim, 32, CPU).at(batch.positions)
    outputs = student.unroll(batch, torch.cat(features).flatten(1), head.embed(batch.ids.tolist()), rope_rows, STEPS)
    outputs = torch.stack(list(outputs), dim=1)

    for answer, first in zip(answers, batch.spans[0].queries, strict=False):
        for offset in range(4):
            expected = plain_drafting(head, answer.ids.tolist(), answer.prompt_length - 1 + offset)
            torch.testing.assert_close(outputs[first + offset], torch.stack(list(expected)), atol=0.01, rtol=0)
