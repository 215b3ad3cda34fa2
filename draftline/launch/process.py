"""A program and everything that it starts, as one process group."""

import ctypes
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


class ProcessGroup:
    """Each line of its output goes to `show`."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], show: Callable[[str], None], lock: int
    ) -> None:
        """The program inherits the descriptor `lock`, and so holds it even if it outlives us."""
        # Orphans then fall to us, so `kill` can wait until they have given back their ports and GPU memory.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            pass_fds=[lock],
            start_new_session=True,  # Ctrl-C reaches only the launcher, which decides the order of things.
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0),
        )
        self.leader = self._process.pid
        self._relay = threading.Thread(target=self._relay_output, args=[show], daemon=True)
        self._relay.start()

    @property
    def exit_status(self) -> int | None:
        return self._process.poll()

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        with suppress(ChildProcessError):
            while True:
                os.waitpid(-self._process.pid, 0)
        self._relay.join(timeout=1)

    def _relay_output(self, show: Callable[[str], None]) -> None:
        assert self._process.stdout
        for line in self._process.stdout:
            show(line)
