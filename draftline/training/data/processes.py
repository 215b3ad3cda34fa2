"""Runs the workers side by side, and leaves none behind."""

import signal
import sys
from collections.abc import Callable, Sequence
from multiprocessing import parent_process
from multiprocessing.queues import SimpleQueue

import torch
from torch.multiprocessing import ProcessExitedException, get_context, spawn

from draftline.errors import DraftlineError, SetupError


def run_apart(jobs: Sequence[Callable[[], None]]) -> None:
    """Each in a process of its own. The first failure ends the others, and so does the end of this process."""
    complaints, threads = get_context("spawn").SimpleQueue(), max(1, torch.get_num_threads() // (2 * len(jobs)))
    workers = spawn(_run, (jobs, threads, complaints), nprocs=len(jobs), join=False)
    try:
        while not workers.join():
            pass
    except ProcessExitedException as error:
        cause = f"a worker ended with status {error.exit_code}; if memory ran out, lower --workers"
        raise SetupError(cause if complaints.empty() else complaints.get()) from error
    finally:
        for process in workers.processes:
            process.kill()


def _run(index: int, jobs: Sequence[Callable[[], None]], threads: int, complaints: "SimpleQueue[str]") -> None:
    # torch reports a parent's death by SIGINT, which a shell's background job ignores.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if (parent := parent_process()) and not parent.is_alive():  # It died while we were still importing.
        return
    torch.set_num_threads(threads)
    try:
        jobs[index]()
    except DraftlineError as error:
        complaints.put(str(error))
        sys.exit(1)
