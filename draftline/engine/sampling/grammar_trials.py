"""Tries a new grammar in another process, where a crash or an endless compilation costs only its request.

This file is also that process's program, so it imports nothing of Draftline.
"""

import json
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import llguidance

CPU_SECONDS = 1.5
MEMORY_BYTES = 2**30
_STACK_BYTES = 2**21
"""A quarter of a thread's usual stack, so that what passes here has room in the server."""
_IDLE_PROCESSES = 2


class TrialFailed(Exception):
    """Says what the grammar would have cost."""


class GrammarTrials:
    """Thread-safe. Each caller has a process to itself, which ends when its input closes."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []
        self._lock = threading.Lock()

    def run(self, grammar: str) -> str:
        """Returns the grammar with its `ebnf` parts in Lark. Raises ValueError if one of those does not parse."""
        process = self._process()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(f"{grammar}\n".encode())
            process.stdin.flush()
        if not (reply := process.stdout.readline()):
            process.communicate()
            if process.returncode == -signal.SIGPROF:
                raise TrialFailed(f"takes more than {CPU_SECONDS} s to compile")
            if process.returncode in (-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS):
                raise TrialFailed(f"is nested too deeply to compile, or needs more than {MEMORY_BYTES >> 20} MiB")
            raise RuntimeError(f"the process that tries grammars ended with status {process.returncode}")
        with self._lock:
            if is_kept := len(self._idle) < _IDLE_PROCESSES:
                self._idle.append(process)
        if not is_kept:
            process.communicate()
        converted, problem = json.loads(reply)
        if problem:
            raise ValueError(problem)
        return converted or grammar

    def _process(self) -> "subprocess.Popen[bytes]":
        with self._lock:
            self._idle = [process for process in self._idle if process.poll() is None]
            if self._idle:
                return self._idle.pop()
        return subprocess.Popen([sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _try(grammar: str) -> tuple[str, str]:
    """What llguidance says of the grammar is left to the server, which has the vocabulary."""
    parsed, converted = json.loads(grammar), ""
    try:
        for part in parsed["grammars"]:
            if "ebnf" in part:
                part["lark_grammar"] = llguidance.grammar_from("ebnf", part.pop("ebnf"))
                converted = json.dumps(parsed)
    except Exception as error:  # The GBNF converter raises plain exceptions.
        return "", str(error) or repr(error)
    llguidance.LLMatcher.validate_grammar(converted or grammar)
    return converted, ""


def _serve() -> None:
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Its signal ends the process. A busy host adds nothing.
        print(json.dumps(_try(line)), flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
