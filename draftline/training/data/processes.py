"""Runs jobs in processes of their own, which end together."""

import os
import signal
import threading
from collections.abc import Callable, Sequence
from multiprocessing import get_context, parent_process
from multiprocessing.connection import Connection, wait

import torch

from draftline.errors import DraftlineError, SetupError


def run_apart(jobs: Sequence[Callable[[], None]]) -> None:
    """The first failure ends the others. A pool would let them run on, for hours if that is their share."""
    context, threads = get_context("spawn"), max(1, torch.get_num_threads() // (2 * len(jobs)))
    running = {}
    try:
        for job in jobs:
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_run, args=(job, threads, writer))
            process.start()
            writer.close()
            running[reader] = process
        while running:
            ready = wait(list(running))
            for reader in [each for each in running if each in ready]:
                try:
                    raise SetupError(reader.recv())
                except EOFError:
                    (process := running.pop(reader)).join()
                if process.exitcode:
                    raise SetupError(
                        f"a worker ended with status {process.exitcode}; if memory ran out, lower --workers"
                    )
    finally:
        for process in running.values():
            process.kill()
            process.join()


def _run(job: Callable[[], None], threads: int, complaints: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer.
    threading.Thread(target=_follow_parent, daemon=True).start()
    torch.set_num_threads(threads)
    try:
        job()
    except DraftlineError as error:
        complaints.send(str(error))


def _follow_parent() -> None:
    """An orphan would go on writing into the folder of the next run."""
    if parent := parent_process():
        parent.join()
        os._exit(1)
