"""Loads a checkpoint's tokenizer without running any code that came with it."""

from base64 import b64decode
from pathlib import Path
from typing import Any

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from draftline.errors import SetupError
from draftline.models.files.formats import optional_table
from draftline.textfiles import read_text

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "qwen.tiktoken")
_QWEN_CONTROLS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{n}|>" for n in range(205)))


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).exists() for file in _FILES)


def tokenizer_file(folder: Path, name: str) -> str:
    for file in _FILES:
        if (folder / file).exists():
            return file
    raise SetupError(f"{name} has no tokenizer: expected {', '.join(_FILES[:-1])} or {_FILES[-1]}")


def load_tokenizer(folder: Path, name: str) -> Any:
    file = tokenizer_file(folder, name)
    config = optional_table(folder / "tokenizer_config.json")
    has_remote_class = "auto_map" in config and not hasattr(transformers, config.get("tokenizer_class") or "")
    try:
        if file == "tokenizer.model":
            return _from_sentencepiece(folder, config)
        if file == "qwen.tiktoken":
            return _from_qwen_tiktoken(folder, config)
        if has_remote_class:
            return transformers.TokenizersBackend.from_pretrained(folder)
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers, tokenizers and protobuf raise errors with no common base.
        raise SetupError(f"cannot load the tokenizer of {name}: {' '.join(str(error).split())}") from error


def _from_sentencepiece(folder: Path, config: dict[str, Any]) -> Any:
    """For original LLaVA and InternLM2.

    transformers would convert the file through the sentencepiece package, which needs a newer protobuf than
    tritonclient allows.
    """
    from transformers.utils import sentencepiece_model_pb2_new as schema

    model = schema.ModelProto.FromString((folder / "tokenizer.model").read_bytes())  # type: ignore[attr-defined]
    if model.trainer_spec.model_type != model.trainer_spec.BPE:
        raise SetupError("tokenizer.model must be a BPE model; save other kinds as tokenizer.json")
    backend = _bpe_tokenizer(model, _added_tokens(folder, config, model), config.get("legacy", False))
    names = {"bos_token": model.trainer_spec.bos_piece, "eos_token": model.trainer_spec.eos_piece} | _named(config)
    if config.get("add_bos_token", True):
        first = names["bos_token"]
        known = [(first, backend.token_to_id(first))]
        backend.post_processor = processors.TemplateProcessing([first, "$A"], special_tokens=known)
    return _with_template(backend, folder, config, names)


def _from_qwen_tiktoken(folder: Path, config: dict[str, Any]) -> Any:
    """The file has a token in base64 and its rank on each line. All else is in Qwen's code, and as in Qwen2.

    transformers would read it through the tiktoken package, whose cache goes by path and so misses a changed file.
    """
    from transformers.convert_slow_tokenizer import bytes_to_unicode
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX
    from transformers.tokenization_utils_base import generate_merges

    if config.get("extra_vocab_file"):
        raise SetupError("its extra_vocab_file is not read; save the whole vocabulary as tokenizer.json")
    letters = bytes_to_unicode()
    lines = (line.split() for line in read_text(folder / "qwen.tiktoken").splitlines() if line)
    vocab = {b64decode(token, validate=True).decode("latin-1").translate(letters): int(rank) for token, rank in lines}
    if sorted(vocab.values()) != list(range(len(vocab))) or not vocab.keys() >= set(letters.values()):
        raise SetupError("qwen.tiktoken lacks some ranks or bytes; download it again")
    backend = Tokenizer(models.BPE(vocab, generate_merges(vocab), ignore_merges=True))
    backend.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(_QWEN_CONTROLS))
    return _with_template(backend, folder, config, {"eos_token": _QWEN_CONTROLS[0]} | _named(config))


def _named(config: dict[str, Any]) -> dict[str, str]:
    tokens = {name: config.get(name) for name in ("bos_token", "eos_token", "unk_token", "pad_token")}
    return {name: token["content"] if isinstance(token, dict) else token for name, token in tokens.items() if token}


def _with_template(backend: Tokenizer, folder: Path, config: dict[str, Any], names: dict[str, str]) -> Any:
    template_file = folder / "chat_template.jinja"
    template = read_text(template_file) if template_file.exists() else config.get("chat_template")
    return transformers.TokenizersBackend(tokenizer_object=backend, chat_template=template, **names)


def _added_tokens(folder: Path, config: dict[str, Any], model: Any) -> dict[int, AddedToken]:
    """These win over the model's pieces: InternLM2 gives spare pieces the names of its control tokens."""
    pieces = enumerate(model.pieces)
    special = {id_: piece.piece for id_, piece in pieces if piece.type in (piece.CONTROL, piece.UNKNOWN)}
    special |= {id_: text for text, id_ in optional_table(folder / "added_tokens.json").items()}
    return {id_: AddedToken(text, special=True, normalized=False) for id_, text in special.items()} | {
        int(id_): AddedToken(**token | {"normalized": False})
        for id_, token in config.get("added_tokens_decoder", {}).items()
    }


def _bpe_tokenizer(model: Any, added: dict[int, AddedToken], space_after_controls: bool) -> Tokenizer:
    from transformers.tokenization_utils_base import generate_merges

    pieces = {id_: piece for id_, piece in enumerate(model.pieces) if id_ not in added}
    vocab = {piece.piece: id_ for id_, piece in pieces.items()}
    scores = {piece.piece: piece.score for piece in pieces.values() if piece.type == piece.NORMAL}
    merges = generate_merges({piece: vocab[piece] for piece in scores}, scores)
    vocab |= {token.content: id_ for id_, token in added.items()}
    backend = Tokenizer(models.BPE(vocab, merges, unk_token=model.trainer_spec.unk_piece, byte_fallback=True))
    has_prefix = model.normalizer_spec.add_dummy_prefix
    scheme = "never" if not has_prefix else "always" if space_after_controls else "first"
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(has_prefix))])
    # SentencePiece matches user-defined pieces whole, after it has replaced the spaces.
    whole = (piece.piece for piece in pieces.values() if piece.type == piece.USER_DEFINED)
    backend.add_tokens([*added.values(), *(AddedToken(piece, normalized=True) for piece in whole)])
    return backend
