"""The client's end of a feed: one call on which the server previews the new tokens of many requests."""

import json
import secrets

import numpy as np

from draftline_client.aio.stream import Inbox
from draftline_client.inputs import Arrays


class Feed:
    """Its id is a secret, since whoever holds the feed sees the answers that name it."""

    has_begun = True

    def __init__(self) -> None:
        self.id = np.array([[secrets.token_hex(16).encode()]], dtype=object)
        self.inboxes: dict[str, Inbox] = {}
        """By request id."""

    def add_response(self, outputs: Arrays) -> None:
        for request_id, *preview in json.loads(outputs["previews"].item()):
            if inbox := self.inboxes.get(request_id):
                inbox.add_preview(*preview)
