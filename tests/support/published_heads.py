"""Random EAGLE-3 heads as each trainer writes them, and a forward pass that shares nothing with the product's.

A variant gives its config in the trainer's spelling and, apart from that, what the config means.
"""

import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file
from torch.nn import functional

WIDTH, INNER, HEADS, KV_HEADS, HEAD_SIZE, DRAFT_VOCAB, EPS, THETA = 64, 80, 6, 2, 32, 200, 1e-5, 300.0
LAYER = {
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "rms_norm_eps": EPS,
    "max_position_embeddings": 512,
}
_ROPE = {"rope_parameters": {"rope_theta": THETA, "rope_type": "default"}}


def speculators(layer=None, **flags):
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "draft_vocab_size": DRAFT_VOCAB,
        "target_hidden_size": None,
        "transformer_layer_config": LAYER | _ROPE | (layer or {}),
        **flags,
    }


def flat(architecture="LlamaForCausalLMEagle3", **keys):
    return LAYER | {"architectures": [architecture], "rope_theta": THETA, "rope_scaling": None} | keys


@dataclass(frozen=True)
class Variant:
    config: dict
    taps: tuple = (2, 3, 3)
    """Indices of transformers' `hidden_states`, in a target of six layers."""
    prefixes: tuple = ("layers.0.",)
    pairing_layers: int = 1
    windows: dict = field(default_factory=dict)
    """By layer."""
    turned: int = HEAD_SIZE
    axes: str = ""
    """For each pair of features, which of time, height and width turns it."""
    has: tuple = ()
    """Of: normed residual, normed output, input_norm, fc_norm, qk_norm, whole vocabulary, placeholders."""


def _picture(architecture, rope, axes, has=(), **keys):
    config = flat(architecture, rope_scaling=rope | {"mrope_section": [6, 5, 5]}, **keys)
    return Variant(config, prefixes=("midlayer.",), axes=axes, has=has)


_SLIDING = {"num_hidden_layers": 3, "sliding_window": 5, "use_sliding_window": True}
_DEEPSPEC = {"model_type": "qwen3", "target_layer_ids": [0, 1, 2, 3, 4], "num_hidden_layers": 2}
VARIANTS = {
    "speculators": Variant(speculators(aux_hidden_state_layer_ids=[1, 4]), (1, 4), has=("normed residual",)),
    "speculators, normed before fc and sliding": Variant(
        speculators(
            {"layer_types": ["sliding_attention"], "sliding_window": 19},
            eagle_aux_hidden_state_layer_ids=[1, 2, 5],
            norm_before_fc=True,
            norm_before_residual=False,
            norm_output=True,
        ),
        (1, 2, 5),
        windows={0: 19},
        has=("input_norm", "normed output"),
    ),
    "speculators, three layers": Variant(
        speculators(_SLIDING | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}),
        prefixes=("layers.0.", "layers.1.", "layers.2."),
        windows={0: 5, 2: 5},
        has=("normed residual",),
    ),
    "SpecForge, EAGLE 3.1": Variant(
        flat(fc_norm=True, norm_before_fc=True, norm_output=True, sliding_window=4, use_sliding_window=False),
        prefixes=("midlayer.",),
        has=("input_norm", "fc_norm", "normed output"),
    ),
    "SpecForge, partial RoPE": Variant(
        flat(
            model_type="qwen3",
            eagle_config={"use_aux_hidden_state": True, "eagle_aux_hidden_state_layer_ids": [0, 2, 4]},
            rope_parameters={"partial_rotary_factor": 0.25, "rope_theta": THETA, "rope_type": "default"},
            sliding_window=7,
        ),
        (1, 3, 5),
        ("midlayer.",),
        windows={0: 7},
        turned=8,
        has=("qk_norm",),
    ),
    "DeepSpec": Variant(
        flat("Qwen3Eagle3Model", **_DEEPSPEC, **_ROPE),
        (1, 2, 3, 4, 5),
        ("layers.0.", "layers.1."),
        pairing_layers=2,
        has=("qk_norm", "whole vocabulary"),
    ),
}
PICTURE_VARIANTS = {
    "AngelSlim": _picture(
        "Eagle3LlamaForCausalLM",
        {"type": "default", "rope_type": "default", "mrope_interleaved": True},
        "thw" * 5 + "t",
        ("placeholders",),
        modal_type="VLM",
    ),
    "AngelSlim, type mrope": _picture("Eagle3LlamaForCausalLM", {"type": "mrope"}, "thw" * 5 + "t", ("placeholders",)),
    "SpecForge, type mrope": _picture("LlamaForCausalLMEagle3", {"type": "mrope"}, "t" * 6 + "h" * 5 + "w" * 5),
}


class PublishedHead:
    def __init__(self, variant, target, prompt_positions=None):
        """`prompt_positions` is [3, prompt length]."""
        torch.manual_seed(3)
        self.variant, self.target, self.vocab_size = variant, target, target.config.vocab_size
        known = torch.zeros(3, 1, dtype=torch.int64) if prompt_positions is None else prompt_positions
        self.positions = torch.cat([known, (known.max() + 1 + torch.arange(200)).expand(3, -1)], dim=1)
        is_whole = "whole vocabulary" in variant.has
        self.kept = torch.randperm(self.vocab_size)[: None if is_whole else DRAFT_VOCAB].sort().values
        self.weights = {
            f"{name}.weight": torch.randn(shape) * (0.1 if "proj" in name else 0.2) + ("norm" in name)
            for name, shape in self._shapes().items()
        }
        self.weights["embed_tokens.weight"] = target.get_input_embeddings().weight.clone()
        if not is_whole:
            self.weights["d2t"] = self.kept - torch.arange(DRAFT_VOCAB)
            self.weights["t2d"] = torch.isin(torch.arange(self.vocab_size), self.kept)

    def save(self, _target_folder, folder):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.variant.config))
        save_file(self.weights, folder / "model.safetensors")
        return str(folder)

    def embed(self, ids):
        return self.weights["embed_tokens.weight"][ids]

    def taps(self, rows):
        positions = self.positions[:1, : len(rows)]
        given = {"position_ids": positions, "attention_mask": torch.ones_like(positions)}
        states = self.target(inputs_embeds=rows[None], output_hidden_states=True, **given).hidden_states
        return torch.cat([states[tap][0] for tap in self.variant.taps], dim=1)

    def features(self, rows):
        return self.fuse(self.taps(rows))

    def fuse(self, joined):
        if "input_norm" in self.variant.has:
            joined = self._norm("input_norm", joined)
        if "fc_norm" in self.variant.has:
            joined = torch.cat([self._norm(f"fc_norm.{n}", tap) for n, tap in enumerate(joined.split(WIDTH, 1))], 1)
        return self._linear("fc", joined)

    def outputs(self, embedded, hidden):
        """The last layer's, for a whole sequence."""
        variant = self.variant
        for number, prefix in enumerate(variant.prefixes):
            if number < variant.pairing_layers:
                normed = self._norm(f"{prefix}hidden_norm", hidden)
                attended = torch.cat([self._norm(f"{prefix}input_layernorm", embedded), normed], dim=1)
                hidden = normed if "normed residual" in variant.has else hidden
            else:
                attended = self._norm(f"{prefix}input_layernorm", hidden)
            hidden = hidden + self._attention(f"{prefix}self_attn.", attended, variant.windows.get(number, 10**6))
            normed = self._norm(f"{prefix}post_attention_layernorm", hidden)
            gate, up = (self._linear(f"{prefix}mlp.{name}_proj", normed) for name in ("gate", "up"))
            hidden = hidden + self._linear(f"{prefix}mlp.down_proj", functional.silu(gate) * up)
        return hidden

    def step(self, _module, embedded, hidden):
        """The last row's state for the next step, and its logits over the target's ids."""
        output = self.outputs(embedded, hidden)[-1]
        normed = self._norm("norm", output)
        logits = torch.full((self.vocab_size,), -torch.inf).index_copy(0, self.kept, self._linear("lm_head", normed))
        return normed if "normed output" in self.variant.has else output, logits

    def _attention(self, prefix, rows, window):
        query, key, value = (self._linear(f"{prefix}{n}_proj", rows).unflatten(1, (-1, HEAD_SIZE)) for n in "qkv")
        if "qk_norm" in self.variant.has:
            query, key = self._norm(f"{prefix}q_norm", query), self._norm(f"{prefix}k_norm", key)
        key, value = (part.repeat_interleave(HEADS // KV_HEADS, dim=1) for part in (key, value))
        scores = torch.einsum("qhd,khd->hqk", self._turn(query), self._turn(key)) / HEAD_SIZE**0.5
        distance = torch.arange(len(rows))[:, None] - torch.arange(len(rows))
        shares = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf).softmax(dim=2)
        return self._linear(f"{prefix}o_proj", torch.einsum("hqk,khd->qhd", shares, value).flatten(1))

    def _turn(self, heads):
        pairs = self.variant.turned // 2
        axes = ["thw".index(axis) for axis in self.variant.axes or "t" * pairs]
        angles = (self.positions[axes, : len(heads)].T * THETA ** (-torch.arange(pairs) / pairs))[:, None]
        first, second, rest = heads.split([pairs, pairs, HEAD_SIZE - 2 * pairs], dim=2)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)

    def _linear(self, name, rows):
        return rows @ self.weights[f"{name}.weight"].T

    def _norm(self, name, rows):
        return rows / (rows.square().mean(-1, keepdim=True) + EPS).sqrt() * self.weights[f"{name}.weight"]

    def _shapes(self):
        variant, queries, keys = self.variant, HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
        taps = len(variant.taps)
        shapes = {"fc": (WIDTH, taps * WIDTH), "norm": WIDTH, "lm_head": (len(self.kept), WIDTH)}
        if "input_norm" in variant.has:
            shapes["input_norm"] = taps * WIDTH
        if "fc_norm" in variant.has:
            shapes |= {f"fc_norm.{tap}": WIDTH for tap in range(taps)}
        for number, prefix in enumerate(variant.prefixes):
            pairs = number < variant.pairing_layers
            inputs = WIDTH * (1 + pairs)
            layer = {f"self_attn.{n}_proj": (size, inputs) for n, size in (("q", queries), ("k", keys), ("v", keys))}
            layer |= {"self_attn.o_proj": (WIDTH, queries), "mlp.down_proj": (WIDTH, INNER)}
            layer |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (INNER, WIDTH))
            layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm", *["hidden_norm"] * pairs), WIDTH)
            if "qk_norm" in variant.has:
                layer |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), HEAD_SIZE)
            shapes |= {prefix + name: shape for name, shape in layer.items()}
        return shapes
