"""Random block drafters in each published dialect, and their forward pass written out plainly, with no cache."""

import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file
from torch.nn import functional

WIDTH, INNER, HEADS, KV_HEADS, HEAD_SIZE, RANK, MASK, THETA, EPS = 64, 80, 4, 2, 32, 16, 11, 500.0, 1e-5
LAYER = {
    "model_type": "qwen3",
    "attention_bias": False,
    "hidden_act": "silu",
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "rms_norm_eps": EPS,
    "rope_parameters": {"rope_theta": THETA, "rope_type": "default"},
    "layer_types": ["full_attention"] * 2,
    "sliding_window": None,
    "use_sliding_window": False,
}
SLIDES = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9, "use_sliding_window": True}
MARKOV = {"markov_rank": RANK, "markov_head_type": "vanilla"}
MARKOV |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
SECOND = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": RANK, "selector_top_k": 12}
OWN_COPIES = {"embed_tokens", "lm_head"}


def z_lab(name="DFlashDraftModel", top=None, **own):
    own = {"block_size": 8, "mask_token_id": MASK, "target_layer_ids": [0, 1]} | own
    return LAYER | {"architectures": [name], "dflash_config": own} | (top or {})


def deepspec(**own):
    keys = {"architectures": ["Qwen3DSparkModel"], "block_size": 7, "mask_token_id": MASK, "target_layer_ids": [0, 1]}
    return LAYER | keys | own


def speculators(algorithm, layer=None, **own):
    keys = {"speculators_model_type": algorithm, "speculators_version": "0.9.0", "target_hidden_size": None}
    keys |= {"block_size": 8, "mask_token_id": MASK, "aux_hidden_state_layer_ids": [1, 2]}
    return keys | {"transformer_layer_config": LAYER | (layer or {})} | own


@dataclass(frozen=True)
class Variant:
    """A config, and beside it what that config means."""

    config: dict
    has: set = field(default_factory=set)
    taps: tuple = (1, 2)
    causal: tuple = (False, False)
    windows: tuple = (None, None)
    turned: int = HEAD_SIZE
    scales: tuple = (1.0, 1.0, None)
    """Of the embeddings, of the logits, and the logits' cap."""


VARIANTS = {
    "z-lab DFlash": Variant(z_lab()),
    "z-lab DFlash, sliding": Variant(z_lab(top=SLIDES), causal=(True, False), windows=(9, None)),
    "z-lab DFlash, default taps": Variant(z_lab(target_layer_ids=None, top={"num_target_layers": 6}), taps=(2, 4)),
    "z-lab DFlash, partial RoPE and biases": Variant(
        z_lab(top={"partial_rotary_factor": 0.5, "attention_bias": True}), {"biases"}, turned=HEAD_SIZE // 2
    ),
    "z-lab DFlash 2": Variant(
        z_lab(
            "DFlash2DraftModel",
            SLIDES | {"is_causal": False},
            **SECOND | {"input_embedding_scale": 3.0, "output_multiplier": 0.7, "final_logit_softcapping": 5.0},
        ),
        {"convolutions", "selector"},
        windows=(9, None),
        scales=(3.0, 0.7, 5.0),
    ),
    "SpecForge DSpark": Variant(
        z_lab("DSparkDraftModel", projector_type="dspark", attention_mode="gqa", **MARKOV), {"markov", "from anchor"}
    ),
    "DeepSpec DSpark": Variant(deepspec(**MARKOV), {"markov", "from anchor", *OWN_COPIES}),
    "DeepSpec DSpark, not from the anchor": Variant(deepspec(sample_from_anchor=False, **MARKOV), {"markov"}),
    "DeepSpec DFlash": Variant(deepspec(markov_rank=0, enable_confidence_head=False), {"from anchor", *OWN_COPIES}),
    "speculators DFlash": Variant(
        speculators("dflash", SLIDES, draft_vocab_size=200), {"d2t", "lm_head"}, causal=(True, False), windows=(9, None)
    ),
    "speculators DSpark": Variant(
        speculators("dspark", draft_vocab_size=200, **MARKOV), {"markov", "from anchor", "d2t", "lm_head"}
    ),
    "speculators DFlash 2": Variant(
        speculators("dflash2", SLIDES, **SECOND), {"convolutions", "selector"}, windows=(9, None)
    ),
}
DESIGNS = ["z-lab DFlash, sliding", "speculators DSpark", "z-lab DFlash 2"]
"""One of each."""


class TinyBlocks:
    def __init__(self, variant, target):
        torch.manual_seed(3)
        self.variant, self.target, has, vocab = variant, target, variant.has, target.config.vocab_size
        self.ids = torch.randperm(vocab)[:200].sort().values if "d2t" in has else torch.arange(vocab)
        matrices = {"fc.weight": (WIDTH, len(variant.taps) * WIDTH)}
        gains = {"hidden_norm": WIDTH, "norm": WIDTH}
        for layer in ("layers.0.", "layers.1."):
            sizes = {"q": HEADS * HEAD_SIZE, "k": KV_HEADS * HEAD_SIZE, "v": KV_HEADS * HEAD_SIZE}
            matrices |= {f"{layer}self_attn.{name}_proj.weight": (size, WIDTH) for name, size in sizes.items()}
            matrices[f"{layer}self_attn.o_proj.weight"] = WIDTH, sizes["q"]
            matrices |= {f"{layer}mlp.{name}_proj.weight": (INNER, WIDTH) for name in ("gate", "up")}
            matrices[f"{layer}mlp.down_proj.weight"] = WIDTH, INNER
            gains |= {f"{layer}{name}_layernorm": WIDTH for name in ("input", "post_attention")}
            gains |= {f"{layer}self_attn.{name}_norm": HEAD_SIZE for name in "qk"}
            if "biases" in has:
                matrices |= {f"{layer}self_attn.{name}_proj.bias": (n,) for name, n in (sizes | {"o": WIDTH}).items()}
            for part in ("attention", "mlp") if "convolutions" in has else ():
                matrices[f"{layer}{part}_conv.base_kernel"] = 2, 2, WIDTH
                matrices[f"{layer}{part}_conv.kernel_projection.weight"] = 2 * 2 * WIDTH // 16, WIDTH
        matrices |= {f"{name}.weight": (len(self.ids), WIDTH) for name in has & OWN_COPIES}
        if "markov" in has:
            matrices |= {"markov_head.markov_w1.weight": (vocab, RANK), "confidence_head.proj.bias": (1,)}
            matrices["markov_head.markov_w2.weight"] = len(self.ids), RANK
            matrices["confidence_head.proj.weight"] = 1, WIDTH + RANK
        if "selector" in has:
            matrices |= {f"candidate_selector.{side}_codebook": (vocab, RANK) for side in ("predecessor", "successor")}
            matrices["candidate_selector.hidden_projection.weight"] = RANK, WIDTH
        self.weights = {
            name: torch.randn(matrices[name]) * (0.6 if "_w" in name or name.endswith(("book", "kernel")) else 0.15)
            for name in sorted(matrices)
        }
        self.weights |= {f"{name}.weight": 1 + 0.2 * torch.randn(size) for name, size in gains.items()}
        if "d2t" in has:
            self.weights |= {"d2t": self.ids - torch.arange(200), "t2d": torch.isin(torch.arange(vocab), self.ids)}

    def save(self, _, folder):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.variant.config))
        save_file(self.weights, folder / "model.safetensors")
        return str(folder)

    def embed(self, ids):
        return self.target.get_input_embeddings()(torch.as_tensor(ids))

    def features(self, rows):
        states = self.target(inputs_embeds=rows[None], output_hidden_states=True).hidden_states
        return torch.cat([states[tap][0] for tap in self.variant.taps], dim=1)

    def drafts(self, features, anchor, count, choose):
        """After the tokens that have `features`, and then `anchor`. `choose` gets scores by id, and a position."""
        has, weights, chain = self.variant.has, self.weights, [anchor]
        _, multiplier, cap = self.variant.scales
        hidden = self.outputs(features, anchor, count + ("from anchor" not in has))[-count:]
        all_logits = hidden @ weights.get("lm_head.weight", self.target.lm_head.weight).T * multiplier
        for state, logits in zip(hidden, (all_logits / cap).tanh() * cap if cap else all_logits, strict=True):
            ids, previous = self.ids, chain[-1]
            if "markov" in has:
                logits = logits + self._linear(
                    "markov_head.markov_w2", weights["markov_head.markov_w1.weight"][previous]
                )
            if "selector" in has:
                logits, ids = logits.topk(SECOND["selector_top_k"])
                query = self._linear("candidate_selector.hidden_projection", state)
                query = query * weights["candidate_selector.predecessor_codebook"][previous]
                logits = logits + weights["candidate_selector.successor_codebook"][ids] @ query
            scores = torch.full((self.target.config.vocab_size,), -torch.inf).index_put((ids,), logits)
            chain.append(choose(scores, len(features) + len(chain)))
        return chain[1:]

    def outputs(self, features, anchor, size):
        table = self.weights.get("embed_tokens.weight", self.target.get_input_embeddings().weight)
        stream = table[[anchor] + [MASK] * (size - 1)] * self.variant.scales[0]
        context = self._norm("hidden_norm", self._linear("fc", features))
        for number in range(2):
            layer = f"layers.{number}."
            rows, finish = self._convolved(f"{layer}attention_conv", self._norm(f"{layer}input_layernorm", stream))
            stream = stream + finish(self._attend(number, context, rows))
            rows, finish = self._convolved(f"{layer}mlp_conv", self._norm(f"{layer}post_attention_layernorm", stream))
            gate, up = (self._linear(f"{layer}mlp.{name}_proj", rows) for name in ("gate", "up"))
            stream = stream + finish(self._linear(f"{layer}mlp.down_proj", functional.silu(gate) * up))
        return self._norm("norm", stream)

    def _attend(self, number, context, rows):
        variant, name, both = self.variant, f"layers.{number}.self_attn.", torch.cat([context, rows])
        queries, keys, values = (self._linear(f"{name}{x}_proj", both).view(len(both), -1, HEAD_SIZE) for x in "qkv")
        queries, keys = self._turn(self._norm(f"{name}q_norm", queries)), self._turn(self._norm(f"{name}k_norm", keys))
        keys, values = (part.repeat_interleave(HEADS // KV_HEADS, dim=1) for part in (keys, values))
        distance = torch.arange(len(both))[:, None] - torch.arange(len(both))
        unseen = (distance.abs() >= (variant.windows[number] or 10**6)) | ((distance < 0) & variant.causal[number])
        scores = torch.einsum("qhd,khd->hqk", queries, keys).masked_fill(unseen, -torch.inf) / HEAD_SIZE**0.5
        attended = torch.einsum("hqk,khd->qhd", scores.softmax(2), values)
        return self._linear(f"{name}o_proj", attended[len(context) :].flatten(1))

    def _turn(self, heads):
        half = self.variant.turned // 2
        angles = torch.arange(len(heads))[:, None, None] * THETA ** -(torch.arange(half) / half)
        first, second, rest = heads.tensor_split([half, 2 * half], dim=2)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)

    def _convolved(self, name, rows):
        """A branch's input, and what is done to its output."""
        if "convolutions" not in self.variant.has:
            return rows, lambda output: output
        dynamic = self._linear(f"{name}.kernel_projection", rows).view(len(rows), 2, 2, -1)
        taps = self.weights[f"{name}.base_kernel"] + dynamic.repeat_interleave(16, dim=3)

        def convolve(side, x):
            return taps[:, side, 0] * x + taps[:, side, 1] * torch.cat([torch.zeros(1, WIDTH), x[:-1]])

        return convolve(0, rows), lambda output: convolve(1, output)

    def _linear(self, name, rows):
        return functional.linear(rows, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, name, rows):
        return functional.rms_norm(rows, rows.shape[-1:], self.weights[f"{name}.weight"], EPS)
