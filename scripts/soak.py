"""Loads a server on this machine with mixed, invalid and cancelled requests, and checks that it stays right.

Exits with 1 unless every valid answer equals its solo run, every invalid request is refused, all cache blocks
come back, and memory and /dev/shm stay flat after the warm-up.
"""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from queue import SimpleQueue

from tqdm import tqdm

sys.path.append(str(Path(__file__).resolve().parents[1]))  # An installed Draftline has no `scripts`.

from draftline.errors import DraftlineError
from draftline_client import Answer, Client, InvalidRequestError, RequestError
from scripts.checking.flags import loopback_address, positive
from scripts.checking.footprint import Footprint, ServerProcesses
from scripts.checking.traffic import Call, Case, Options, Traffic

_PHASES = 4
"""The first is the warm-up."""
_SECONDS_TO_SETTLE = 30
_MOST_CLIENTS = 512
_SHOWN_FAULTS = 20


class Soak:
    def __init__(self, clients: Sequence[Client], seconds: float) -> None:
        self._monitor = clients[0]
        self._client_count = len(clients)
        self._idle_clients: SimpleQueue[Client] = SimpleQueue()
        for client in clients:
            self._idle_clients.put(client)
        self._deadline = time.monotonic() + seconds
        self._solo_answers: dict[str, object] = {}

    def run_alone(self, cases: Sequence[Case]) -> None:
        for case in tqdm(cases, "solo runs", leave=False, disable=None):
            if time.monotonic() > self._deadline:
                raise DraftlineError("--seconds ran out during the solo runs")
            try:
                self._solo_answers[case.name] = _essence(self._monitor.generate(**case.options, num_draft_tokens=0))
            except RequestError as error:
                hint = "; for a text model, pass --no-images" if "images" in case.options else ""
                raise DraftlineError(f"the solo run of {case.name!r} failed: {error}{hint}") from error

    def run_together(self, calls: Sequence[Call], label: str) -> list[str]:
        """Returns the faults."""
        with ThreadPoolExecutor(self._client_count) as pool:
            outcomes = list(tqdm(pool.map(self._fault_of, calls), label, len(calls), leave=False, disable=None))
        faults = [
            f"{call.fate} {call.case.name!r}: {fault}" for call, fault in zip(calls, outcomes, strict=True) if fault
        ]
        return faults + self._leftovers()

    def _fault_of(self, call: Call) -> str | None:
        if time.monotonic() > self._deadline:
            return "not sent, because --seconds ran out"
        client = self._idle_clients.get()
        try:
            answer = _send(client, call)
        except RequestError as error:
            is_expected = call.fate == "invalid" and isinstance(error, InvalidRequestError)
            return None if is_expected else f"{type(error).__name__}: {error}"
        finally:
            self._idle_clients.put(client)
        if call.fate == "invalid":
            return "was answered"
        if call.fate == "valid" and _essence(answer) != (expected := self._solo_answers[call.case.name]):
            return f"with {call.num_draft_tokens} drafts, {_essence(answer)} differs from the solo run's {expected}"
        return None

    def _leftovers(self) -> list[str]:
        deadline = time.monotonic() + _SECONDS_TO_SETTLE
        while True:
            status = self._monitor.status()
            held = {name: status[name] for name in ("requests", "waiting", "running", "used_blocks") if status[name]}
            if not held or time.monotonic() > deadline:
                return [f"with no client left, the server still holds {held}"] if held else []
            time.sleep(0.05)


def _send(client: Client, call: Call) -> Answer:
    options: Options = {**call.case.options, "num_draft_tokens": call.num_draft_tokens}
    if call.fate != "cancelled" and not call.is_streamed:
        return client.generate(**options)
    with client.stream(**options) as stream:
        if call.fate == "cancelled":
            list(islice(stream, call.chunks_before_cancel))
            stream.cancel()
        return stream.answer()


def _essence(answer: Answer) -> object:
    return [(sequence.token_ids, sequence.text, sequence.finish_reason) for sequence in answer.sequences]


def growth_faults(warm: Footprint, last: Footprint, memory_percent: float, shared_mib: float) -> list[str]:
    faults = []
    if last.memory_mib > warm.memory_mib * (1 + memory_percent / 100):
        faults.append(f"memory grew from {warm.memory_mib:.0f} to {last.memory_mib:.0f} MiB after the warm-up")
    if last.shared_memory_mib > warm.shared_memory_mib + shared_mib:
        faults.append(f"/dev/shm grew from {warm.shared_memory_mib:.0f} to {last.shared_memory_mib:.0f} MiB")
    return faults


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--url", type=loopback_address, default="127.0.0.1:8001", help="the server's gRPC address")
    add("--requests", type=positive, default=2000, help="a tenth are invalid, and a tenth cancelled")
    add("--clients", type=positive, default=64, help="each has a connection of its own")
    add("--cases", type=positive, default=60, help="different valid requests")
    add("--seconds", type=positive, default=1800, help="nothing is sent after this long")
    add("--seed", type=int, default=0, help="chooses the requests")
    add("--no-images", action="store_true", help="for a text model")
    add("--memory-growth", type=float, default=5, metavar="PERCENT", help="what still counts as flat")
    add("--shm-growth", type=float, default=32, metavar="MIB", help="what still counts as flat")
    add("--pid", type=positive, help="tritonserver's process, if `draftline serve` did not start it")
    add("--wait", type=positive, metavar="SECONDS", help="wait for a server that is starting")
    args = parser.parse_args(arguments)
    if args.clients > _MOST_CLIENTS or args.requests < _PHASES:
        parser.error(f"--clients must be {_MOST_CLIENTS} or fewer, and --requests {_PHASES} or more")
    return args


def soak(args: argparse.Namespace, clients: Sequence[Client]) -> list[str]:
    if args.wait:
        clients[0].wait_until_ready(args.wait)
    status = clients[0].status()
    processes = ServerProcesses(int(args.url.rpartition(":")[2]), args.pid)
    traffic = Traffic(status, not args.no_images, args.seed)
    cases = traffic.valid_cases(args.cases)
    calls = traffic.calls(cases, args.requests)
    fates = ", ".join(f"{count} {fate}" for fate, count in Counter(call.fate for call in calls).most_common())
    print(f"{status['model']}: {len(calls)} requests from {len(clients)} clients ({fates})", flush=True)
    run = Soak(clients, args.seconds)
    run.run_alone(cases)
    print("requests  seconds  faults  memory MiB  /dev/shm MiB")
    faults, footprints, started = [], [], time.monotonic()
    for phase in range(_PHASES):
        start, end = (len(calls) * step // _PHASES for step in (phase, phase + 1))
        faults += run.run_together(calls[start:end], f"requests {start + 1} to {end}")
        footprints.append(now := processes.footprint())
        progress = f"{end:>8}  {time.monotonic() - started:>7.1f}  {len(faults):>6}"
        print(f"{progress}  {now.memory_mib:>10.0f}  {now.shared_memory_mib:>12.0f}", flush=True)
    return faults + growth_faults(footprints[0], footprints[-1], args.memory_growth, args.shm_growth)


def main(arguments: Sequence[str] | None = None) -> int:
    args = parse_arguments(arguments)
    with ExitStack() as stack:
        clients = [stack.enter_context(Client(args.url, timeout=args.seconds)) for _ in range(args.clients)]
        try:
            faults = soak(args, clients)
        except (DraftlineError, RequestError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
    for fault, count in Counter(faults).most_common(_SHOWN_FAULTS):
        print(f"{count} x {fault}")
    print(f"FAILED with {len(faults)} faults" if faults else "Passed: answers equal, blocks returned, memory flat")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
