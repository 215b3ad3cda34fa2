"""Settings files as people save and mistype them."""

import os
from pathlib import Path

import pytest

from draftline.config import load_settings
from draftline.errors import SetupError
from draftline.plugins import load_plugin

TEXT = 'model = "grüße/model"\n\n[engine]\nmax_batch_size = 32\n'


def load(folder, content, **overrides):
    path = folder / "draftline.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(path, {name.replace("__", "."): value for name, value in overrides.items()})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\n\r\n"])
def test_every_way_of_saving_gives_the_same_settings(tmp_path, encoding, ending):
    settings = load(tmp_path, TEXT.replace("\n", ending).encode(encoding))
    assert (settings.model, settings.engine.max_batch_size) == ("grüße/model", 32)


def test_settings_may_come_through_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, TEXT.encode())
    os.close(writing)
    assert load_settings(Path(f"/dev/fd/{reading}")).engine.max_batch_size == 32
    os.close(reading)


@pytest.mark.parametrize(
    ("content", "overrides", "message"),
    [
        ("modle = 'a'", {}, "did you mean 'model'"),
        ("max_images = 3", {}, r"did you mean 'limits\.max_images'"),
        ("[limit]\nmax_images = 3", {}, "did you mean 'limits'"),
        ("[server]\ngrpc-port = 3", {}, "server: unknown setting 'grpc-port'; did you mean 'grpc_port'"),
        ("[server]\nmax_image = 3", {}, r"did you mean 'limits\.max_images'"),
        ("[speculation]\ndelta = 0.5", {}, r"did you mean 'speculation\.relaxed\.delta'"),
        (TEXT + "colocate = true", {}, "did you mean 'colocate', which stands above the first table"),
        (TEXT, {"model__size": 1}, r"cannot set model\.size: model is a value"),
        ("", {"target_device": "gpu"}, "target_device: must be auto, cpu, cuda or cuda:N, got 'gpu'"),
        ("", {"model": ""}, "model: .*at least 1"),
        ("[limits]\nmax_images = 0", {}, r"limits\.max_images: .*greater than 0, got 0"),
        ("model = a", {}, "not valid TOML.*line 1"),
        (TEXT.encode("cp1252"), {}, "neither UTF-8 nor UTF-16"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, overrides, message):
    with pytest.raises(SetupError, match=message):
        load(tmp_path, content, **overrides)


def test_paths_are_relative_to_the_file_and_keywords_are_never_paths(tmp_path):
    for name in ("llama", "ngram", "mlp"):
        (tmp_path / name).mkdir()
    settings = load(tmp_path, 'model = "llama"\ndraft = "ngram"\n[vision]\nprojector = "mlp"')
    assert (settings.model, settings.draft, settings.vision.projector) == (str(tmp_path / "llama"), "ngram", "mlp")


@pytest.mark.parametrize(("code", "cause"), [("def hook(:", "SyntaxError.*line 1"), ("hook = hok", "NameError.*hok")])
def test_a_plug_in_that_fails_on_import_is_named(tmp_path, code, cause):
    (tmp_path / "hook.py").write_text(code)
    with pytest.raises(SetupError, match=rf"hook\.py:hook.*{cause}"):
        load_plugin(f"{tmp_path}/hook.py:hook")
