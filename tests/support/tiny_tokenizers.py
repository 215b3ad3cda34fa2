"""Small tokenizers of the two kinds that language models use, trained on the spot."""

import json
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import TokenizersBackend

CORPUS = [
    "The ferry leaves at nine and the END of the line is a small town by the river.",
    "to be  or\n  not to be, that is the question\n\nWhich colour is the square? It is red, or blue.",
    "USER: ASSISTANT: system user assistant Hello there, what is in this picture? café naïve 你好",
]
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
"""Takes content as a string only, like the templates of most text models."""


def parts_template(marker):
    """ChatML that takes content as a list of parts only, and writes `marker` for an image."""
    return (
        "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' }}"
        "{% for part in message.content %}"
        f"{{{{ {json.dumps(marker)} if part.type == 'image' else part.text }}}}"
        "{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )


def byte_level_tokenizer(special_tokens=(), chat_template=CHATML, **named_tokens):
    """As Llama 3, Qwen and SmolLM have."""
    backend = Tokenizer.from_str(_byte_level_json())
    return _wrap(backend, special_tokens, chat_template, eos_token="<|endoftext|>", **named_tokens)


def sentencepiece_tokenizer(special_tokens=(), chat_template=CHATML, **named_tokens):
    """As Llama 2 and Mistral have: a space and `<s>` go before a text, and rare characters become bytes."""
    backend = Tokenizer.from_str(_sentencepiece_json())
    return _wrap(backend, special_tokens, chat_template, bos_token="<s>", eos_token="</s>", **named_tokens)


def _wrap(backend, special_tokens, chat_template, **named_tokens):
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", *special_tokens])
    return TokenizersBackend(tokenizer_object=backend, chat_template=chat_template, **named_tokens)


@cache
def _byte_level_json():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=alphabet, special_tokens=["<|endoftext|>"], show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    return backend.to_str()


@cache
def _sentencepiece_json():
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    lines = [line for text in CORPUS for line in text.split("\n")]
    trained.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=160, show_progress=False))
    learnt = json.loads(trained.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocab = {piece: id_ for id_, piece in enumerate(pieces)}
    merges = [tuple(pair) for pair in learnt["merges"]]
    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(pieces[:3])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return backend.to_str()
