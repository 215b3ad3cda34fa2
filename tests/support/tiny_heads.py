"""Random draft heads in every format, and their forward passes written out plainly, with no cache."""

import copy
import json
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from draftline.models.heads.spec import HeadConfig, HeadTarget
from draftline.models.language import LanguageCheckpoint
from draftline.models.mixers.attention import head_size_of

MTP_NAMES = {
    # prefix, embedding norm, hidden norm, projection, output norm
    "deepseek": ("model.layers.{after}.", "enorm", "hnorm", "eh_proj", "shared_head.norm"),
    "mimo": ("model.mtp_layers.{module}.", "token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm"),
    "qwen": ("mtp.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"),
    "draftline": ("modules.{module}.", "embedding_norm", "hidden_norm", "projection", "output_norm"),
}


@dataclass
class TinyHead:
    style: str
    target: torch.nn.Module
    modules: int = 1
    normed_residual: bool = False

    def __post_init__(self):
        torch.manual_seed(3)
        config = self.config = self.target.config
        width, layers, self.weights = config.hidden_size, config.num_hidden_layers, {}
        self.layers = {"eagle3": [2, layers // 2, layers - 3], "draftline": [1, layers]}.get(self.style, [layers])
        self.kept = torch.randperm(config.vocab_size)[:200].sort().values
        if self.style == "eagle":
            self._add({"fc.weight": (width, 2 * width), "fc.bias": (width,)})
            self.weights["embed_tokens.weight"] = self.target.get_input_embeddings().weight.clone()
            self._add_block("layers.0.", width)
        elif self.style == "eagle3":
            norms = ["norm", "midlayer.input_layernorm", "midlayer.hidden_norm"]
            self._add({"fc.weight": (width, 3 * width), "lm_head.weight": (200, width)})
            self._add({f"{name}.weight": (width,) for name in norms})
            self._add_block("midlayer.", 2 * width)
            self.weights["d2t"] = self.kept - torch.arange(200)
        else:
            for module in range(self.modules):
                prefix, block, (*norms, projection, output_norm) = self._names(module)
                self._add({f"{prefix}{name}.weight": (width,) for name in (*norms, output_norm)})
                self._add(
                    {f"{prefix}{projection}.weight": (width, 2 * width), f"{block}input_layernorm.weight": (width,)}
                )
                self._add_block(block, width)
                if self.style == "deepseek":
                    self._add({f"{prefix}shared_head.head.weight": (config.vocab_size, width)})
                    self.weights[f"{prefix}embed_tokens.weight"] = self.target.get_input_embeddings().weight.clone()
        if self.style == "draftline":
            self._add({"fuse.weight": (width, 2 * width)})
            self.weights["token_ids"] = self.kept

    def save(self, target_folder, folder):
        """Returns the `draft` setting. Published MTP modules go into the target's own checkpoint."""
        if self.style in ("deepseek", "mimo", "qwen"):
            file = target_folder / "model.safetensors"
            merged = {name: value.clone() for name, value in load_file(file).items()} | self.weights
            save_file(merged, file)
            return "mtp"
        config = self.config.to_diff_dict() | {"num_hidden_layers": 1, "norm_before_residual": self.normed_residual}
        if self.style == "draftline":
            config = HeadConfig(
                target=HeadTarget.of(LanguageCheckpoint(str(target_folder))),
                num_modules=self.modules,
                intermediate_size=self.config.intermediate_size,
                feature_layers=self.layers,
            ).model_dump()
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        save_file(self.weights, folder / "model.safetensors")
        return str(folder)

    def embed(self, ids):
        return self.target.get_input_embeddings()(torch.tensor(ids))

    def features(self, rows):
        states = self.target(inputs_embeds=rows[None], output_hidden_states=True).hidden_states
        parts = [states[layer][0] for layer in self.layers]
        if self.style == "draftline":
            levelled = [functional.rms_norm(part, part.shape[1:], eps=self.config.rms_norm_eps) for part in parts]
            return self._linear("fuse", torch.cat(levelled, dim=1))
        return self._linear("fc", torch.cat(parts, dim=1)) if self.style == "eagle3" else parts[0]

    def step(self, module, embedded, hidden):
        """Over a whole sequence; returns the last row's hidden state and its logits over the target's ids."""
        head = self.target.lm_head.weight
        if self.style == "eagle":
            start = self._linear("fc", torch.cat([embedded, hidden], dim=1))
            carried = self._block("layers.0.", start, start)[-1]
            return carried, head @ carried
        if self.style == "eagle3":
            normed = self._norm("midlayer.hidden_norm", hidden)
            joined = torch.cat([self._norm("midlayer.input_layernorm", embedded), normed], dim=1)
            carried = self._block("midlayer.", normed if self.normed_residual else hidden, joined)[-1]
            return carried, self._spread(self._linear("lm_head", self._norm("norm", carried)))
        prefix, block, (embedding_norm, hidden_norm, projection, output_norm) = self._names(module)
        pair = [self._norm(prefix + embedding_norm, embedded), self._norm(prefix + hidden_norm, hidden)]
        start = self._linear(prefix + projection, torch.cat(pair[::-1] if self.style == "mimo" else pair, dim=1))
        carried = self._norm(
            prefix + output_norm, self._block(block, start, self._norm(f"{block}input_layernorm", start))[-1]
        )
        logits = self.weights.get(f"{prefix}shared_head.head.weight", head) @ carried
        return carried, self._spread(logits[self.kept]) if self.style == "draftline" else logits

    def _spread(self, logits):
        return torch.full((self.config.vocab_size,), -torch.inf).index_copy(0, self.kept, logits)

    def _names(self, module):
        template, *names = MTP_NAMES[self.style]
        prefix = template.format(module=module, after=self.config.num_hidden_layers + module)
        return prefix, f"mtp.layers.{module}." if self.style == "qwen" else prefix, names

    def _add(self, shapes):
        for name, shape in shapes.items():
            self.weights[name] = 0.2 * torch.randn(shape) + ("norm" in name and self.style != "qwen")

    def _add_block(self, prefix, inputs):
        config = self.config
        width, inner = config.hidden_size, config.intermediate_size
        queries, keys = (count * config.head_dim for count in (config.num_attention_heads, config.num_key_value_heads))
        attention = {"q": (queries, inputs), "k": (keys, inputs), "v": (keys, inputs), "o": (width, queries)}
        mlp = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        self._add({f"{prefix}self_attn.{name}_proj.weight": shape for name, shape in attention.items()})
        self._add({f"{prefix}mlp.{name}_proj.weight": shape for name, shape in mlp.items()})
        self._add({f"{prefix}post_attention_layernorm.weight": (width,)})

    def _linear(self, name, rows):
        return functional.linear(rows, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, name, rows):
        gain = self.weights[f"{name}.weight"] + (self.style == "qwen")
        return rows / (rows.square().mean(-1, keepdim=True) + self.config.rms_norm_eps).sqrt() * gain

    def _block(self, prefix, residual, attended):
        cos, sin = self.target.model.rotary_emb(residual, torch.arange(len(residual))[None])
        query, key, value = (
            self._linear(f"{prefix}self_attn.{name}_proj", attended)
            .unflatten(1, (-1, self.config.head_dim))
            .transpose(0, 1)
            for name in "qkv"
        )

        def turn(heads):
            first, second = heads.chunk(2, dim=-1)
            return heads * cos + torch.cat([-second, first], dim=-1) * sin

        mixed = functional.scaled_dot_product_attention(turn(query), turn(key), value, is_causal=True, enable_gqa=True)
        residual = residual + self._linear(f"{prefix}self_attn.o_proj", mixed.transpose(0, 1).flatten(1))
        normed = self._norm(f"{prefix}post_attention_layernorm", residual)
        gated = functional.silu(self._linear(f"{prefix}mlp.gate_proj", normed)) * self._linear(
            f"{prefix}mlp.up_proj", normed
        )
        return residual + self._linear(f"{prefix}mlp.down_proj", gated)


def write_own_head(target_folder, folder, modules=1):
    """For a target of any family, whose own forward `TinyHead` could not use."""
    language = LanguageCheckpoint(str(target_folder))
    config = copy.copy(language.head_config)
    config.head_dim, config.vocab_size = head_size_of(config), language.vocab_size
    TinyHead("draftline", SimpleNamespace(config=config), modules).save(target_folder, folder)
