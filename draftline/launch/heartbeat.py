"""Keeps Triton from giving up on a model's process that is only paused."""

import os
import struct
from collections.abc import Sequence

from draftline.errors import SetupError
from draftline.launch.shared_memory import SHARED_MEMORY

_REGION_ARGUMENT, _CONTROL_ARGUMENT = 2, 7
_CONTROL_BLOCK = struct.Struct("I12x4B")
"""A reference count, then the flags that begin the Python backend's `IPCControlShm`. The first is the heartbeat."""
_HEARTBEAT_OFFSET = 16


class Heartbeat:
    """While a model runs a call, Triton clears a flag in shared memory each second, and the model's process must set
    it again. Otherwise Triton fails the call and frees its memory, though the process may yet wake up and answer it.
    No setting changes that second. So the launcher, which tells a pause from a death, sets the flag too."""

    def __init__(self, command_line: Sequence[str]) -> None:
        """Takes that of the model's process, which names the flag's place."""
        self._region = os.open(SHARED_MEMORY / command_line[_REGION_ARGUMENT].lstrip("/"), os.O_RDWR)
        control = int(command_line[_CONTROL_ARGUMENT])
        references, *flags = _CONTROL_BLOCK.unpack(os.pread(self._region, _CONTROL_BLOCK.size, control))
        if references != 1 or max(flags) > 1:  # Only Triton keeps a reference.
            self.close()
            raise SetupError("this Triton's Python backend has an unknown layout in shared memory")
        self._offset = control + _HEARTBEAT_OFFSET

    def beat(self) -> None:
        os.pwrite(self._region, b"\1", self._offset)

    def close(self) -> None:
        os.close(self._region)
