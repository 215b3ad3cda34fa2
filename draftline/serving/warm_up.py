"""Takes a prompt of each kind through the stages, so that no caller waits for what they build on first use."""

import io
import json
from contextlib import suppress

import torch
from PIL import Image

from draftline.config import Settings
from draftline.devices import target_device
from draftline.errors import InvalidRequest
from draftline.prompts.encoder import PromptEncoder
from draftline.prompts.inputs import PromptInput
from draftline.prompts.text.tokenizer import ChatTokenizer


def warm_up(encoder: PromptEncoder, settings: Settings, tokenizer: ChatTokenizer, hidden_size: int) -> None:
    # A control token that a user types needs a second tokenizer, whose making would stop the loop.
    typed = "".join(tokenizer.backend.id_to_token(id_) or "" for id_ in tokenizer.end_ids)
    chat = json.dumps([{"role": "user", "content": f"Hello {typed}"}])
    prompts = [PromptInput(messages=chat), PromptInput(input_embeds=torch.zeros(2, hidden_size))]
    if target_device(settings).type == "cuda":
        # It loads kernels and opens the shared GPU pool. A CPU has neither, and would take seconds over it.
        Image.new("RGB", (640, 480), "gray").save(file := io.BytesIO(), "JPEG")
        prompts.append(PromptInput(text=f"Hello {typed}", images=[file.getvalue()]))
    for prompt in prompts:
        with suppress(InvalidRequest):  # No chat template, a text-only model, or a context too short for the picture.
            encoder.encode(prompt)
