"""A server with a short queue and a projector that can be broken, which logs every request in JSON."""

import json

from tests.support.server import Server
from tests.support.tiny_vision import HIDDEN, TOWER, tiny

PLUG_INS = f"""
import time
from pathlib import Path

from torch import nn


class Projector(nn.Linear):
    def __init__(self, rows):
        super().__init__({TOWER["hidden_size"]}, {HIDDEN})
        self.rows = rows

    def forward(self, tokens):
        if Path(__file__).with_name("broken").exists():
            raise RuntimeError("the projector broke\\ndraftline: ready")
        return super().forward(tokens[:, : self.rows])


def slow_down(ids, positions, rows):
    time.sleep(0.02)  # A long answer must outlast whatever a test does beside it.
    return rows
"""


class MonitoredServer(Server):
    def __init__(self, folder, missing_rows=0, **settings):
        vision = tiny("idefics3")
        (folder / "projector.py").write_text(PLUG_INS)
        self.broken = folder / "broken"
        usual = {
            "openai": True,
            "colocate": True,
            "vision__projector": f"{folder / 'projector.py'}:Projector",
            "vision__projector_options__rows": vision.processor.image_seq_len - missing_rows,
            "embeddings__hook": f"{folder / 'projector.py'}:slow_down",
            "vision__feature_cache_mib": 0,
            "engine__max_batch_size": 1,
            "limits__max_queue_depth": 1,
            "speculation__num_draft_tokens": 2,
            "server__log_format": "json",
            "server__access_log": True,
            "server__load_log_seconds": 0.2,
        }
        super().__init__(vision.folder, "auto", **usual | settings)

    def records(self, **fields):
        """Those with these fields. Every whole line must be JSON."""
        records = map(json.loads, self.log.split("\n")[:-1])
        return [record for record in records if fields.items() <= record.items()]
