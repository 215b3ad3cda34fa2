"""The maths of `MtpModule`, unrolled over its draft steps."""

from collections.abc import Iterator

import torch
from torch.nn import functional

from draftline.models.heads.spec import HeadConfig, HeadTarget
from draftline.training.batch import Batch
from draftline.training.students.attention import attend
from draftline.training.students.base import Student, ahead
from draftline.training.students.layer import StudentLayer, turns_of
from draftline.training.teacher import Teacher

_NORMS = ("embedding_norm", "hidden_norm", "input_layernorm", "post_attention_layernorm")


class MtpStudent(Student):
    def inputs(self, teacher: Teacher, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        return teacher.embed(batch), teacher.head_turns(batch)

    def unroll(
        self, batch: Batch, features: torch.Tensor, embedded: torch.Tensor, rope_rows: torch.Tensor, steps: int
    ) -> Iterator[torch.Tensor]:
        dtype, anchors = features.dtype, batch.anchors
        weights, turns = {name: weight.to(dtype) for name, weight in self.weights.items()}, turns_of(rope_rows, dtype)
        fused, following = functional.linear(features, weights["fuse"]), embedded.roll(-1, dims=0)
        later_tokens, later_turns = ahead(following[anchors], steps), ahead(turns[anchors], steps)
        outputs: list[torch.Tensor] = []
        for step in range(steps):
            if step < self._head.modules:  # A new module has its own cache, of the text and of the drafts so far.
                module = StudentLayer(weights, f"modules.{step}.", self._config)
                stream = _enter(module, following, fused)
                context = module.keys_and_values(module.normed(stream), turns)
                if (seen := batch.context_tokens[step]) is not None:
                    context = context[0].index_select(0, seen), context[1].index_select(0, seen)
                spans = batch.spans[step]
                chain: list[tuple[torch.Tensor, torch.Tensor]] = []
            if not step:
                stream = stream.index_select(0, anchors)
                normed = module.normed(stream)
            for link in range(len(chain) + 1, step + 1):
                stream = _enter(module, later_tokens[link], outputs[link - 1])
                normed = module.normed(stream)
                chain.append(module.keys_and_values(normed, later_turns[link]))
            attended = attend(module.queries(normed, later_turns[step]), context, chain, spans)
            outputs.append(module.norm("output_norm", module.finish(stream, attended)))
            yield outputs[-1]

    def stored_config(self, target: HeadTarget) -> HeadConfig:
        head = self._head
        return HeadConfig(
            target=target,
            num_modules=head.modules,
            intermediate_size=head.intermediate_size,
            feature_layers=list(head.feature_layers),
        )

    def _first_weights(self, final_gain: torch.Tensor) -> dict[str, torch.Tensor]:
        width, weights = len(final_gain), dict[str, torch.Tensor]()
        for module in range(self._head.modules):
            own = {name: torch.ones(width) for name in _NORMS} | {"output_norm": final_gain.clone()}
            own |= {"projection": self._matrix(width, 2 * width, 0.7)} | self._layer_matrices()
            weights |= {f"modules.{module}.{name}": weight for name, weight in own.items()}
        return weights


def _enter(module: StudentLayer, embedded: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    pair = [module.norm("embedding_norm", embedded), module.norm("hidden_norm", hidden)]
    return module.linear("projection", torch.cat(pair, dim=1))
