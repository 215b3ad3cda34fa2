"""What the oracles of the models' own MTP layers share."""

import torch
from safetensors.torch import load_file, save_file
from torch import nn


class OwnMtp(nn.Module):
    """Made of transformers' own layer and norms. With a subclass's `step`, it has what `Recorded` asks of a head."""

    def __init__(self, target):
        super().__init__()
        self._target = [target]  # In a list, so that it is no submodule.

    def embed(self, ids):
        return self._target[0].model.embed_tokens.weight[ids]

    def features(self, embedded):
        return self._target[0].model(inputs_embeds=embedded[None]).last_hidden_state[0]


def add_to_checkpoint(folder, tensors):
    file = folder / "model.safetensors"
    save_file(load_file(file) | {name: part.contiguous().clone() for name, part in tensors.items()}, file)


def causal_mask(count):
    return torch.full((count, count), -torch.inf).triu(1)[None, None]
