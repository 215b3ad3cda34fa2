"""The models of the repository and the tensors that each takes and gives."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from draftline_client import tensors
from draftline_client.tensors import INPUTS, OUTPUTS, Tensor, name_in_encode, scalar

FRONTEND = "frontend"
MAX_BATCH_SIZE = 256
CALLS_PER_FRONT = 128
"""Unary calls that a front passes on at once. Each holds one of Triton's threads until it is answered."""

_PIXELS = Tensor("pixel_values", "FP32", "slices 3 h w", "The tiles or patches of all images, in order")
_LAYOUT = Tensor("image_layout", "INT32", "images 4", "For each image: slices, rows, and its height and width")
_VISION_FEATURES = Tensor("vision_features", "FP32", "slices tokens width", "The tower's output")
_IMAGE_FEATURES = replace(INPUTS["image_features"], meaning="All images' rows, in prompt order")
_PROJECTED = replace(_IMAGE_FEATURES, name="projected_features", meaning="The projector's `image_features`")
_LAYER_FEATURES = Tensor("layer_features", "FP32", "n rows H", "Image rows for the first n layers")
_PICTURE = (
    *(INPUTS[name] for name in ("image", "image_bytes_input", "image_input")),
    scalar("image_number", "INT32", "What errors call the picture; absent is 1"),
)
_RAW_FEATURES = Tensor("raw_vision_features", "UINT8", "slices tokens bytes", "`vision_features` in the model's dtype")
_RAW_ROWS = Tensor(
    "raw_image_rows", "UINT8", "n rows bytes", "`image_features`, then `layer_features`, in the model's dtype"
)
_RAW_EMBEDS = Tensor("raw_embeds", "UINT8", "n L bytes", "`input_embeds`, then `layer_embeds`, in the model's dtype")
_IDS = (INPUTS["input_ids"], INPUTS["input_lengths"], INPUTS["position_ids"])
_ENCODED = (*_IDS, INPUTS["input_embeds"], INPUTS["layer_embeds"])
_GIVEN_ROWS = tuple(tensor for tensor in tensors.PROMPT if "embeds" in tensor.name)
_ONLY_COUNTED = replace(INPUTS["tokenize"], meaning="The prompt may be longer than the context")

_QUERY_INPUTS = (
    scalar("QUERY", "BYTES", "`text_input`, for TensorRT-LLM's clients; it selects the upper-case outputs"),
    scalar("REQUEST_OUTPUT_LEN", "INT32", "Passed through"),
    Tensor("BAD_WORDS_DICT", "BYTES", "n", "Words to turn into `BAD_WORDS_IDS`"),
    Tensor("STOP_WORDS_DICT", "BYTES", "n", "Words to turn into `STOP_WORDS_IDS`"),
    Tensor("EMBEDDING_BIAS_WORDS", "BYTES", "n", "Words to turn into `EMBEDDING_BIAS`"),
    Tensor("EMBEDDING_BIAS_WEIGHTS", "FP32", "n", "One bias for each word"),
    scalar("END_ID", "INT32", "Absent is the model's own"),
    scalar("PAD_ID", "INT32", "Absent is the model's own"),
)
_QUERY_OUTPUTS = (
    Tensor("INPUT_ID", "INT32", "L", "The prompt's ids, padded with the pad id"),
    scalar("REQUEST_INPUT_LEN", "INT32", "Their count"),
    scalar("REQUEST_OUTPUT_LEN", "INT32", "As it came"),
    Tensor("BAD_WORDS_IDS", "INT32", "2 n", "A word list"),
    Tensor("STOP_WORDS_IDS", "INT32", "2 n", "A word list"),
    Tensor("EMBEDDING_BIAS", "FP32", "V", "Empty if no words came"),
    scalar("OUT_END_ID", "INT32", "The end token"),
    scalar("OUT_PAD_ID", "INT32", "The pad token"),
)
_TOKENS = (
    Tensor("TOKENS_BATCH", "INT32", "beams T", "Ids to turn into text"),
    Tensor("SEQUENCE_LENGTH", "INT32", "beams", "Their counts; absent takes all"),
)
_PASSED_THROUGH = tuple(
    replace(OUTPUTS[name], name=name.upper(), meaning="Passed through")
    for name in ("cum_log_probs", "output_log_probs", "context_logits", "generation_logits")
)


@dataclass(frozen=True)
class Step:
    """A step of an ensemble. Each map goes from the model's names to the ensemble's."""

    model: str
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


@dataclass(frozen=True)
class Model:
    name: str
    purpose: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    required: tuple[str, ...] = ()
    decoupled: bool = False
    batched: bool = True
    takes_gpu_tensors: bool = False
    steps: tuple[Step, ...] = ()


def _same(items: Iterable[Tensor]) -> dict[str, str]:
    return {name: name for tensor in items for name in tensor.names}


def _given(items: Iterable[Tensor]) -> dict[str, str]:
    return {tensor.name: name_in_encode(tensor.name) for tensor in items}


_ALL_INPUTS, _ALL_OUTPUTS = tuple(INPUTS.values()), tuple(OUTPUTS.values())
# Triton fails a step that gets no input at all, before its model can say that the prompt is missing.
_ANY_INPUT = replace(INPUTS["max_tokens"], aliases=())
_SOURCES = (*tensors.PROMPT, tensors.FROM_MESSAGES, *tensors.CHAT, *tensors.IMAGES, _ANY_INPUT)
_ENCODE_INPUTS = (*_SOURCES, *tensors.FUSING, *tensors.EDITS)
_ENCODE_OUTPUTS = (*_ENCODED, tensors.FROM_MESSAGES)
_ANSWER = tuple(tensor for tensor in _ALL_OUTPUTS if tensor.name not in ("status", "model_info", "previews"))
_ENCODED_NAMES = {tensor.name: f"encoded_{tensor.name}" for tensor in _ENCODE_OUTPUTS}
_PREPARED_NAMES = {tensor.name: f"prepared_{tensor.name}" for tensor in _IDS}

_ENCODE_STEPS = (
    Step(
        "preprocessing",
        _given(_SOURCES),
        _PREPARED_NAMES | _same((_PIXELS, _LAYOUT, tensors.FROM_MESSAGES)),
    ),
    Step("vision_encoder", _same((_PIXELS, _LAYOUT)), _same([_VISION_FEATURES])),
    Step(
        "projector",
        _same((_VISION_FEATURES, _LAYOUT)),
        {"image_features": _PROJECTED.name, "layer_features": "layer_features"},
    ),
    Step(
        "embedding_fuser",
        _PREPARED_NAMES
        | _given(_GIVEN_ROWS)
        | _same((_PROJECTED, _LAYER_FEATURES, _LAYOUT, *tensors.FUSING, *tensors.EDITS)),
        _same(_ENCODED),
    ),
)
_ENSEMBLE_STEPS = (
    Step("encode", {theirs: ours for ours, theirs in _given(_ENCODE_INPUTS).items()}, _ENCODED_NAMES),
    Step("orchestrator", _ENCODED_NAMES | _same((*tensors.CHAT, *tensors.EDITS, *tensors.DECODING)), _same(_ANSWER)),
)


def _front(name: str, purpose: str) -> Model:
    return Model(name, purpose, _ALL_INPUTS, _ALL_OUTPUTS)


def _worker(role: str) -> Model:
    control = Tensor("control", "UINT8", "n", "One call from the loop")
    reply = Tensor("reply", "UINT8", "n", "Its result")
    purpose = f"The {role}'s weights and KV cache; for the orchestrator only, and not loaded when colocated"
    return Model(f"{role}_model", purpose, (control,), (reply,), required=("control",), batched=False)


_MODELS = (
    Model(
        "orchestrator",
        "The front door: schedules, runs the loop, streams, and sees cancellations",
        _ALL_INPUTS,
        _ALL_OUTPUTS,
        decoupled=True,
    ),
    _front("orchestrator_unary", "The orchestrator for plain `infer` calls, over gRPC and HTTP"),
    Model(
        "ensemble",
        "The declared pipeline: `encode`, then the orchestrator",
        tuple(tensor for tensor in _ALL_INPUTS if tensor not in tensors.CONTROL),
        _ANSWER,
        steps=_ENSEMBLE_STEPS,
    ),
    Model(
        "tensorrt_llm_bls",
        "The orchestrator under TensorRT-LLM's name",
        _ALL_INPUTS,
        _ALL_OUTPUTS,
        steps=(Step("orchestrator", _same(_ALL_INPUTS), _same(_ALL_OUTPUTS)),),
    ),
    _front("tensorrt_llm", "Unary; with `input_ids` and no `end_id`, no end token stops it"),
    _front("tensorrt_llm_draft", "`tensorrt_llm` on the draft model's weights"),
    Model(
        "encode",
        "The four stages in a row: a prompt in, its ids and rows out",
        tuple(replace(tensor, name=name_in_encode(tensor.name)) for tensor in _ENCODE_INPUTS),
        _ENCODE_OUTPUTS,
        steps=_ENCODE_STEPS,
    ),
    Model(
        "preprocessing",
        "Text and images to ids and pixels",
        (*_SOURCES, _ONLY_COUNTED, *_QUERY_INPUTS),
        (*_IDS, _PIXELS, _LAYOUT, tensors.FROM_MESSAGES, *_QUERY_OUTPUTS),
    ),
    Model(
        "vision_encoder",
        "Pixels through the vision tower, or one picture through the tower and `projector`",
        (_PIXELS, _LAYOUT, *_PICTURE),
        (_VISION_FEATURES, _RAW_ROWS, _LAYOUT),
        takes_gpu_tensors=True,
    ),
    Model(
        "projector",
        "The tower's features to rows of the language model's width",
        (_VISION_FEATURES, _RAW_FEATURES, _LAYOUT),
        (_IMAGE_FEATURES, _LAYER_FEATURES, _RAW_ROWS),
        required=(_LAYOUT.name,),
        takes_gpu_tensors=True,
    ),
    Model(
        "embedding_fuser",
        "Token rows, image features and your own rows to one matrix",
        (*_IDS, *_GIVEN_ROWS, _PROJECTED, _LAYER_FEATURES, _RAW_ROWS, _LAYOUT, *tensors.FUSING, *tensors.EDITS),
        (*_ENCODED, _RAW_EMBEDS),
    ),
    Model(
        "postprocessing",
        "Ids to text",
        (*_TOKENS, *_PASSED_THROUGH),
        (
            Tensor("OUTPUT", "BYTES", "beams", "The texts of all rows; it has no batch dimension"),
            *(replace(tensor, name=f"OUT_{tensor.name}") for tensor in _PASSED_THROUGH),
        ),
        required=("TOKENS_BATCH",),
    ),
    Model(
        FRONTEND,
        "The orchestrator's parsing and answering in a process of their own; for the gateway, and loaded with it",
        _ALL_INPUTS,
        _ALL_OUTPUTS,
        decoupled=True,
    ),
    _worker("target"),
    _worker("draft"),
)
MODELS = {model.name: model for model in _MODELS}
WORKERS = ("target_model", "draft_model")
