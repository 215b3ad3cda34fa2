"""Runs the target over packed answers, with the serving kernels."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from draftline.kernels import kernels_for
from draftline.kernels.records import PAGE, Layout, Rows, Runs, upload
from draftline.models.cache import KVCache
from draftline.models.decoder import NativeDecoder
from draftline.prompts.feature_cache import FeatureCache
from draftline.training.batch import Batch
from draftline.training.corpus import Pack
from draftline.training.data.image_prefixes import ImagePrefixStore

_PREFIX_BYTES_ON_DEVICE = 4 * 2**30
_SCORED_AT_ONCE = 4096


class Teacher:
    def __init__(self, decoder: NativeDecoder, data_folder: Path, packs: list[Pack]) -> None:
        self.decoder, self.device = decoder, decoder.table.device
        self.prefix = lru_cache(maxsize=256)(ImagePrefixStore(data_folder).read)
        self._uploaded = FeatureCache[torch.Tensor](_PREFIX_BYTES_ON_DEVICE)
        self._rope = decoder.make_rope(2 * max(int(pack.entries["length"].max()) for pack in packs))
        blocks = max(pack.num_tokens // PAGE + len(pack.entries) for pack in packs)
        self._cache = KVCache(decoder.cache_shape, blocks + 1, self.device)

    def embed(self, batch: Batch) -> torch.Tensor:
        embedded = kernels_for(self.device).lookup(self.decoder.table, batch.ids, scale=self.decoder.embedding_scale)
        for start, number in batch.prefixes:
            given = self._prefix_embeddings(number)
            embedded[start : start + len(given)] = given
        return embedded

    def head_turns(self, batch: Batch) -> torch.Tensor:
        """Each token's row of RoPE. A head turns as the sliding layers do."""
        table = self._rope.sliding_table
        return self._rope.at(batch.positions) if table is None else table[batch.positions[:, 0]]

    def prefill(self, batch: Batch, layers: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
        """The features as float32 [tokens, layers, H], and the greedy token at each anchor."""
        layout = self._layout(batch)  # First, since the kernels may read it as soon as the ids are looked up.
        states = self.decoder.forward(self.embed(batch), layout, self._cache, self._layer_rows(batch))
        choices = []
        for hidden in states[-1][batch.anchors].split(_SCORED_AT_ONCE):
            logits = hidden.new_empty(len(hidden), len(self.decoder.table), dtype=torch.float32)
            choices.append(self.decoder.logits(hidden, logits).argmax(1))
        return torch.stack([states[layer].float() for layer in layers], dim=1), torch.cat(choices)

    def _layout(self, batch: Batch) -> Layout:
        lengths, device = batch.lengths, self.device
        pages = -(-lengths // PAGE)
        owned = np.arange(pages.max())
        block_table = (1 + (np.cumsum(pages) - pages)[:, None] + owned) * (owned < pages[:, None])
        numbers = np.arange(lengths.sum())
        slots, positions = (
            np.arange(len(lengths)).repeat(lengths),
            numbers - (np.cumsum(lengths) - lengths).repeat(lengths),
        )
        rows = Rows(upload(slots, device), upload(positions, device), upload(numbers, device), batch.ids)
        layout = Layout(
            rows, Runs(lengths.tolist(), device), self._rope.at(batch.positions), upload(block_table, device)
        )
        if self.decoder.span_token is not None:
            for start, number in batch.prefixes:
                prefix = self.prefix(number).start.with_spans(self.decoder.span_token)
                positions[start : start + len(prefix)] = prefix.last_keys(0, len(prefix))
            layout = layout._replace(last_keys=upload(positions, device))
        return layout if self._rope.sliding_table is None else layout._replace(sliding_rope=self.head_turns(batch))

    def _layer_rows(self, batch: Batch) -> list[torch.Tensor]:
        added = None
        for start, number in batch.prefixes:
            if (given := self.prefix(number).start.layer_rows) is None:
                break
            if added is None:
                added = self.decoder.table.new_zeros(len(given), len(batch.ids), given.shape[2])
            added[:, start : start + given.shape[1]] = upload(given, self.device, added.dtype)
        return [] if added is None else list(added)

    def _prefix_embeddings(self, number: int) -> torch.Tensor:
        key = str(number).encode()
        if (embeddings := self._uploaded.get(key)) is None:
            stored = self.prefix(number).start.rows
            assert stored is not None
            embeddings = upload(stored, self.device, self.decoder.table.dtype)
            self._uploaded.put(key, embeddings)
        return embeddings
