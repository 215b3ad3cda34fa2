import subprocess

import psutil
import pytest

from draftline.errors import SetupError
from draftline.launch.heartbeat import Heartbeat
from draftline.launch.watch import Watch
from tests.support.server import wait_for


@pytest.fixture
def sleeper():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield psutil.Process(process.pid)
        process.kill()


def test_a_pause_is_a_fault_only_once_it_has_lasted(sleeper):
    patient, hasty = Watch(hang_seconds=600), Watch(hang_seconds=0.05)
    for watch in (patient, hasty):
        watch.add({"sleep": sleeper.pid})

    sleeper.suspend()
    assert wait_for(hasty.check) == "the process of sleep has been paused for 0.05 s (server.hang_seconds)"
    assert patient.check() is None

    sleeper.kill()
    assert wait_for(patient.check) == "the process of sleep died"


def test_memory_of_an_unknown_layout_is_not_written_to(tmp_path, monkeypatch):
    monkeypatch.setattr("draftline.launch.heartbeat.SHARED_MEMORY", tmp_path)
    (tmp_path / "region").write_bytes(bytes(range(256)))

    with pytest.raises(SetupError, match="unknown layout"):
        Heartbeat(["stub", "model.py", "region", "0", "0", "0", "backend", "64"])
