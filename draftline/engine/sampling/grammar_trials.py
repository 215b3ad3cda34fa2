"""Tries a new grammar in another process, where a crash or an endless compilation costs only its request.

This file is also that process's program, so it imports nothing of Draftline.
"""

import hashlib
import json
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

import llguidance

CPU_SECONDS = 1.5
MEMORY_BYTES = 2**30
_STACK_BYTES = 2**21
"""A quarter of a thread's usual stack, so that what passes here has room in the server."""
_IDLE_PROCESSES = 2
_KEPT_VERDICTS = 16


class TrialFailed(Exception):
    """Says what the grammar would have cost."""


class _Verdict(NamedTuple):
    """Not an exception, whose traceback would keep each request that it was raised in."""

    converted: str = ""
    problem: str = ""
    cost: str = ""


class GrammarTrials:
    """Thread-safe. Each trial has a process to itself, which ends when its input closes."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []
        self._verdicts: dict[tuple[bytes, str], Future[_Verdict]] = {}
        self._lock = threading.Lock()

    def run(self, grammar: str, cache_salt: str = "") -> str:
        """Returns the grammar with its `ebnf` parts in Lark. Raises ValueError if one of those does not parse."""
        verdict = self._shared_verdict(grammar, cache_salt)
        if verdict.cost:
            raise TrialFailed(verdict.cost)
        if verdict.problem:
            raise ValueError(verdict.problem)
        return verdict.converted or grammar

    def _shared_verdict(self, grammar: str, cache_salt: str) -> _Verdict:
        """A crowd with one grammar, or a client that sends a refused one again, takes a core only once."""
        key, own = (hashlib.sha256(grammar.encode()).digest(), cache_salt), Future[_Verdict]()
        with self._lock:
            verdict = self._verdicts[key] = self._verdicts.pop(key, own)
            if len(self._verdicts) > _KEPT_VERDICTS:
                del self._verdicts[next(iter(self._verdicts))]
        if verdict is own:
            try:
                own.set_result(self._verdict(grammar))
            except Exception as error:
                with self._lock:  # The host's fault, which may pass.
                    self._verdicts.pop(key, None)
                own.set_exception(error)
        return verdict.result()

    def _verdict(self, grammar: str) -> _Verdict:
        process = self._process()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(f"{grammar}\n".encode())
            process.stdin.flush()
        if not (reply := process.stdout.readline()):
            process.communicate()
            if process.returncode == -signal.SIGPROF:
                return _Verdict(cost=f"takes more than {CPU_SECONDS} s to compile")
            if process.returncode in (-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS):
                return _Verdict(cost=f"is nested too deeply to compile, or needs more than {MEMORY_BYTES >> 20} MiB")
            raise RuntimeError(f"the process that tries grammars ended with status {process.returncode}")
        with self._lock:
            if is_kept := len(self._idle) < _IDLE_PROCESSES:
                self._idle.append(process)
        if not is_kept:
            process.communicate()
        return _Verdict(*json.loads(reply))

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
