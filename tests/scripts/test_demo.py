import subprocess
import sys

import pytest

from scripts import demo
from tests.support.tiny_vision import tiny


@pytest.mark.slow
def test_no_log_line_interrupts_the_answer(tmp_path):
    config = tmp_path / "draftline.toml"
    config.write_text("[server]\nload_log_seconds = 0.001\n")
    flags = ["--model", tiny("idefics3").folder, "--config", config, "--image-size", "32", "--colocate"]

    run = subprocess.run(
        [sys.executable, demo.__file__, *flags], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )

    assert run.returncode == 0, run.stdout
    answer, summary, _ = run.stdout.partition("Question: ")[2].partition("finish reason: ")
    assert summary and "draftline: " not in answer
