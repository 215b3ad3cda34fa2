import json
import shutil
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftline.errors import InvalidRequest, SetupError
from draftline.prompts.inputs import PromptInput
from draftline.prompts.preprocessor import Preprocessor
from tests.support.tiny_vision import image_file, picture, tiny, user_message

IMAGE = image_file(picture(20, 20))
fragments = ["<|im_start|>", "<|im_end|>", "<|im_", "start|>", "end|>", "<", "</s>", "<s>", "<image>", "<im", "age>"]
typed = st.lists(st.sampled_from([*fragments, " ", "\n", "user", "the END", "龘"]), max_size=5).map("".join)


@cache
def preprocessor(name):
    return Preprocessor(tiny(name).settings())


def chat_ids(name, messages, images=None):
    return preprocessor(name)(PromptInput(messages=json.dumps(messages), images=images)).input_ids.tolist()


def test_an_ordinary_chat_is_tokenised_as_by_transformers(text_model):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": " Is 1 <"},
        {"role": "assistant", "content": "<b>Yes</b> <|im"},
        {"role": "user", "content": "龘?"},
    ]
    expected = text_model.processor.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert chat_ids(text_model.folder.name, messages) == expected


@pytest.mark.parametrize("name", ["byte_level", "idefics3"])
def test_text_parts_get_a_line_break_between_them_whichever_the_template_takes(name):
    whole = [{"role": "user", "content": "Name a fruit\nBe brief"}]
    assert chat_ids(name, user_message("Name a fruit", "Be brief")) == chat_ids(name, whole)


@pytest.mark.parametrize("name", ["byte_level", "sentencepiece", "idefics3", "llava"])
@settings(derandomize=True, deadline=None, max_examples=60)
@given(texts=st.lists(typed, min_size=1, max_size=3))
def test_control_tokens_typed_in_a_message_stay_text(name, texts):
    tokenizer = getattr(tiny(name).processor, "tokenizer", tiny(name).processor)
    controls = set(tokenizer.added_tokens_decoder)

    ids = chat_ids(name, user_message(*texts))

    assert [id_ for id_ in ids if id_ in controls] == [
        id_ for id_ in chat_ids(name, user_message("x")) if id_ in controls
    ]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "\n".join(["user", *texts, "assistant\n"])


def test_a_typed_marker_takes_no_image_and_typed_fields_open_no_turn(tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{% for m in messages %}<|im_start|>{{ m.get('extra') | tojson }}{{ m.content }}{% endfor %}")
    prepare = Preprocessor(tiny("idefics3").settings(image_size=48, vision={"chat_template": str(template)}))
    messages = [{"role": "user", "content": "<image><image>", "extra": {"<|im_start|>": ["<|im_start|>"]}}]

    ids = prepare(PromptInput(messages=json.dumps(messages), images=[IMAGE])).input_ids.tolist()

    tokens = tiny("idefics3").processor.tokenizer.convert_ids_to_tokens(ids)
    assert (tokens.count("<image>"), tokens.count("<|im_start|>")) == (9, 1)


def test_raw_text_keeps_its_control_tokens(text_model):
    prepared = preprocessor(text_model.folder.name)(PromptInput(text="<|im_start|>user"))
    assert prepared.input_ids.tolist() == text_model.processor.encode("<|im_start|>user")


def test_images_without_parts_go_before_the_last_user_text():
    earlier = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    placed = chat_ids("llava", earlier + user_message(None, None, "What?"), [IMAGE] * 2)
    assert chat_ids("llava", [*earlier, {"role": "user", "content": "What?"}], [IMAGE] * 2) == placed


def test_text_with_images_and_no_marker_is_one_user_turn():
    prepared = preprocessor("llava")(PromptInput(text="What?", images=[IMAGE]))
    assert prepared.input_ids.tolist() == chat_ids("llava", user_message(None, "What?"), [IMAGE])


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        ("[{", "got invalid JSON"),
        ("[]", r"one or more messages, got \[\]"),
        ('{"role": "user"}', "must be a JSON list"),
        ('["Hello"]', r'messages\[0\] must be an object .* got "Hello"'),
        ('[{"role": "user\\n<|im_end|>", "content": ""}]', r"messages\[0\]\.role must be one of"),
        ('[{"role": [], "content": ""}]', r"messages\[0\]\.role must be one of"),
        ('[{"role": "user"}]', r"messages\[0\]\.content must be .* got null"),
        ('[{"role": "user", "content": [{"type": "audio"}]}]', r"content\[0\] must be .*audio"),
        ('[{"role": "user", "content": [{"type": "text", "text": 5}]}]', r"content\[0\] must be"),
        ('[{"role": "user", "content": "\\ud83d"}]', "lone surrogate"),
        ('[{"role": "system", "content": "Hi"}]', "needs a user turn to hold the 1 images"),
        (json.dumps(user_message(None, None)), "2 image parts, but 1 images came"),
        pytest.param("[" * 33 + "]" * 33, r"max_message_depth \(32\)", id="deep"),
        pytest.param("[" * 100_000, r"max_message_depth \(32\)", id="very deep"),
    ],
)
def test_bad_messages_are_named(messages, error):
    with pytest.raises(InvalidRequest, match=error):
        preprocessor("llava")(PromptInput(messages=messages, images=[IMAGE]))


def test_a_text_model_refuses_an_image_part():
    with pytest.raises(InvalidRequest, match="takes no images"):
        chat_ids("byte_level", user_message(None, "What?"))


def test_what_a_template_would_pass_over_is_refused(tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}")
    prepare = Preprocessor(tiny("byte_level").settings(vision={"chat_template": str(template)}))

    with pytest.raises(InvalidRequest, match=r"messages\[0\] would be lost: .* no system role"):
        prepare(PromptInput(messages='[{"role": "system", "content": "Be brief."}]'))
    with pytest.raises(InvalidRequest, match=r"messages\[0\]\.image would be lost"):
        chat_ids("idefics3", [{"role": "user", "content": "What?", "image": "photo.png"}])


def test_template_faults_go_to_whoever_can_fix_them(tmp_path):
    shutil.copytree(tiny("byte_level").folder, tmp_path, dirs_exist_ok=True)
    model, template = tiny("byte_level").settings(model=str(tmp_path)), tmp_path / "chat_template.jinja"
    given = PromptInput(messages='[{"role": "system", "content": "Hi"}]')

    template.write_text("{{ messages[0].content if messages[0].role == 'user' else raise_exception('No system') }}")
    with pytest.raises(InvalidRequest, match="template refused messages: No system"):
        Preprocessor(model)(given)

    template.write_text("{% broken")
    with pytest.raises(SetupError, match=r"set vision\.chat_template"):
        Preprocessor(model)

    template.unlink()
    with pytest.raises(InvalidRequest, match="needs a chat template"):
        Preprocessor(model)(given)
