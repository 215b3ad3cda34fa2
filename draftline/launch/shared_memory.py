"""The server's files in /dev/shm, which outlive it if it is killed."""

import fcntl
import os
import secrets
from contextlib import suppress
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")
_LOCK = "owner.lock"


class Regions:
    """Files whose names begin with `prefix`. They are in use for as long as any process has `lock` open.

    A process id would not tell: containers can share /dev/shm, and each numbers its processes anew.
    """

    def __init__(self, folder: Path = SHARED_MEMORY) -> None:
        self._folder, self.prefix = folder, f"draftline-{os.getpid()}-{secrets.token_hex(4)}-"
        unlocked = folder / f"{self.prefix}new"
        self.lock = os.open(unlocked, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
        fcntl.flock(self.lock, fcntl.LOCK_EX)
        unlocked.rename(folder / f"{self.prefix}{_LOCK}")  # Only now, or another start could find it free.

    def remove(self) -> None:
        _remove(self._folder, self.prefix)
        os.close(self.lock)


def remove_abandoned_regions(folder: Path = SHARED_MEMORY) -> int:
    """Returns the bytes that they took."""
    freed = 0
    for path in filter(Path.is_file, folder.glob(f"draftline-*-{_LOCK}")):
        with suppress(OSError), path.open("rb") as lock:  # A live server's, or another user's.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            freed += _remove(folder, path.name.removesuffix(_LOCK))
    return freed


def _remove(folder: Path, prefix: str) -> int:
    """The lock goes last, so that the next start finishes a removal that was cut short."""
    freed, paths = 0, (path for path in folder.iterdir() if path.name.startswith(prefix))
    for path in sorted(paths, key=lambda path: path.name.endswith(_LOCK)):
        with suppress(FileNotFoundError):
            size = path.stat().st_size
            path.unlink()
            freed += size
    return freed
