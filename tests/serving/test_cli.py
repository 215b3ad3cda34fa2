import io
import os
import socket
import subprocess
import sys

import pytest

from draftline.cli import main
from draftline.errors import SetupError
from draftline.serving.environment import check_numpy
from draftline.serving.generated import generated_files
from tests.support.server import Server, free_port_flags, free_ports


def test_generate_streams_a_chat_answer(server, photo, tmp_path, capsys):
    (tmp_path / "photo.png").write_bytes(photo)
    flags = ["--url", server.url, "--image", str(tmp_path / "photo.png"), "--max-tokens", "9"]
    assert main(["generate", "What is it?", *flags, "--temperature", "0.8", "--seed", "4"]) == 0
    chat = [{"role": "user", "content": "What is it?"}]
    expected = server.client.generate(messages=chat, images=[photo], max_tokens=9, temperature=0.8, seed=4)
    printed = capsys.readouterr()
    assert printed.out == expected.text.lstrip(" ") + "\n"
    assert f"[{len(expected.token_ids)} tokens" in printed.err and "tokens per round" in printed.err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_generate_reads_standard_input_as_it_was_saved(server, monkeypatch, capsys, encoding):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Où?\r\nIci".encode(encoding))))
    assert main(["generate", "-", "--raw", "--url", server.url, "--max-tokens", "9"]) == 0
    assert capsys.readouterr().out == server.client.generate("Où?\nIci", max_tokens=9).text + "\n"


def test_generate_bears_an_ascii_terminal_and_a_closed_pipe(server):
    command = [sys.executable, "-m", "draftline", "generate", "Hi", "--raw", "--quiet", "--url", server.url]
    command += ["--max-tokens=40", "--min-tokens=40"]
    text = server.client.generate("Hi", max_tokens=40, min_tokens=40).text
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert not text.isascii() and printed == text.encode("ascii", "backslashreplace") + b"\n"

    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")


def test_generate_fails_in_one_line(server, tmp_path, capsys):
    for flags, reason in (
        (["--url", f"127.0.0.1:{free_ports(1)[0]}"], "cannot reach a server"),
        (["--url", server.url, "--image", str(tmp_path / "absent.png")], "cannot read image"),
        (["--url", server.url, "--image", os.devnull], "is empty"),
        (["--url", server.url, "--top-p", "7"], "top_p"),
    ):
        assert main(["generate", "Hi", *flags]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert reason in line


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--set", "server.min_shm_mib=1000000000"], "--shm-size"),
        (["--model", "/no/such/model"], "give a folder or a Hugging Face id"),
        (["--set", "engine.max_bach_size=2"], "did you mean 'max_batch_size'"),
        (["--set", "server.tritonserver=/no/such/server"], "server.tritonserver"),
        (["--set", "server.tls_cert=absent.pem", "--set", "server.tls_key=absent.pem"], "server.tls_cert"),
        (["--host", "::1"], "host must be an IPv4 address"),
        (["--metrics-port", "BUSY"], "choose another --metrics-port"),
    ],
)
def test_serve_refuses_in_one_line(target, capsys, flags, remedy):
    ports = free_port_flags()
    with socket.create_server(("127.0.0.1", 0)) as busy:
        flags = [str(busy.getsockname()[1]) if flag == "BUSY" else flag for flag in flags]
        assert main(["serve", "--model", str(target.folder), "--set", "server.min_shm_mib=1", *ports, *flags]) == 1
    (line,) = (line for line in capsys.readouterr().err.splitlines() if not line.startswith("draftline: loading"))
    assert line.startswith("draftline: error: ") and remedy in line


def test_numpy_2_is_refused_with_the_remedy():
    check_numpy("1.26.4")
    with pytest.raises(SetupError, match=r"NumPy 2\.4\.0; run: pip install"):
        check_numpy("2.4.0")


def test_an_error_inside_a_model_is_one_line_too(target):
    server = Server(target.folder, colocate=True, embeddings__overlay_dir="/no/such/folder").launch()
    assert server.process.wait(300) == 1
    lines = [line for line in server.log.splitlines() if "loading" not in line and "KV pool" not in line]
    assert lines == ["draftline: error: embeddings.overlay_dir must be a folder, got /no/such/folder"]


def test_generated_files_are_current():
    stale = [str(path) for path, text in generated_files().items() if path.read_text() != text]
    assert not stale, "run: python -m draftline.serving.generated"
