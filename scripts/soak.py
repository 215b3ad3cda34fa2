"""Loads a server on this machine with mixed, invalid and cancelled requests, and checks that it stays right.

Exits with 1 unless every valid answer equals its solo run, every invalid request is refused, all cache blocks
come back, memory, /dev/shm and GPU memory stay flat after the warm-up, and hostile requests cost little.
"""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from queue import SimpleQueue
from statistics import median_low

from tqdm import tqdm

sys.path.append(str(Path(__file__).resolve().parents[1]))  # An installed Draftline has no `scripts`.

from draftline.errors import DraftlineError
from draftline.serving.heap import SECONDS_TO_REST
from draftline_client import Answer, Client, InvalidRequestError, RequestError
from scripts.checking.flags import loopback_address, positive
from scripts.checking.footprint import Footprint, ServerProcesses
from scripts.checking.hostile import Bounds, HostileTrial
from scripts.checking.traffic import Call, Case, Options, Traffic

_PHASES = 4
"""The first is the warm-up."""
_SECONDS_TO_SETTLE = 30
_MEMORY_NOISE_MIB, _SHARED_NOISE_MIB = 5, 1 / 16
"""What a phase may add however short it is, since bounded caches change their contents."""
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
        return faults + self.leftovers()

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

    def leftovers(self) -> list[str]:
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


def leak_faults(at_rest: Mapping[int, Footprint], memory_kib: float, shared_kib: float) -> list[str]:
    """Takes footprints by the requests sent. A new peak is one step up, while a leak shows in most phases."""
    phase_length = median_low(after - before for before, after in pairwise(at_rest))
    faults = []
    for name, sizes, most_kib, noise_mib in (
        ("memory", [each.memory_mib for each in at_rest.values()], memory_kib, _MEMORY_NOISE_MIB),
        ("/dev/shm", [each.held_shared_mib for each in at_rest.values()], shared_kib, _SHARED_NOISE_MIB),
        ("GPU memory", [each.gpu_memory_mib or 0 for each in at_rest.values()], memory_kib, _MEMORY_NOISE_MIB),
    ):
        rise_mib = median_low(after - before for before, after in pairwise(sizes))
        if rise_mib > max(most_kib * phase_length / 1024, noise_mib):
            faults.append(f"{name} keeps growing, by {rise_mib * 1024 / phase_length:.1f} KiB a request")
    return faults


def phase_ends(requests: int, warm_up: int) -> list[int]:
    return [warm_up + (requests - warm_up) * phase // (_PHASES - 1) for phase in range(_PHASES)]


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
    add("--must-preempt", action="store_true", help="fail unless the server's KV pool ran out and it preempted")
    add("--warm-up", type=positive, metavar="REQUESTS", help="how many of the requests, if not a quarter")
    add("--memory-growth", type=float, default=5, metavar="PERCENT", help="the most growth after the warm-up")
    add("--shm-growth", type=float, default=32, metavar="MIB", help="the most growth after the warm-up")
    add("--memory-leak", type=float, default=2, metavar="KIB", help="the most steady growth a request, host or GPU")
    add("--shm-leak", type=float, default=0.05, metavar="KIB", help="the most steady growth a request")
    add("--no-hostile", action="store_true", help="leave out the hostile requests")
    add("--hostile-seconds", type=float, default=2, metavar="SECONDS", help="the longest that a refusal may take")
    add("--hostile-delay", type=float, default=1, metavar="SECONDS", help="the most that a short request may lose")
    add("--hostile-memory", type=float, default=512, metavar="MIB", help="the most that two at once may take")
    add("--pid", type=positive, help="tritonserver's process, if `draftline serve` did not start it")
    add("--wait", type=positive, metavar="SECONDS", help="wait for a server that is starting")
    args = parser.parse_args(arguments)
    if args.clients > _MOST_CLIENTS or args.requests < _PHASES:
        parser.error(f"--clients must be {_MOST_CLIENTS} or fewer, and --requests {_PHASES} or more")
    args.warm_up = args.warm_up or args.requests // _PHASES
    if args.requests - args.warm_up < _PHASES - 1:
        parser.error(f"--warm-up must leave {_PHASES - 1} or more of the {args.requests} requests")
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
    print("requests  seconds  faults  memory MiB  at rest MiB  /dev/shm MiB  held KiB  GPU MiB")
    faults, after_load, at_rest, started = [], [], {}, time.monotonic()
    for start, end in pairwise([0, *phase_ends(len(calls), args.warm_up)]):
        faults += run.run_together(calls[start:end], f"requests {start + 1} to {end}")
        after_load.append(processes.footprint())
        time.sleep(SECONDS_TO_REST)
        at_rest[end] = processes.footprint()
        progress = f"{end:>8}  {time.monotonic() - started:>7.1f}  {len(faults):>6}"
        print(f"{progress}  {_columns(after_load[-1], at_rest[end])}", flush=True)
    preemptions = clients[0].status().get("preemptions", 0) - status.get("preemptions", 0)
    print(f"{preemptions} preemptions, in a pool of {status['total_blocks']} blocks")
    if args.must_preempt and not preemptions:
        faults.append("nothing was preempted; lower the server's engine.kv_cache_gib")
    faults += growth_faults(after_load[0], after_load[-1], args.memory_growth, args.shm_growth)
    faults += leak_faults(at_rest, args.memory_leak, args.shm_leak)
    return faults if args.no_hostile else faults + hostile_faults(args, processes) + run.leftovers()


def hostile_faults(args: argparse.Namespace, processes: ServerProcesses) -> list[str]:
    """They come last, since their size makes Triton's pools grow."""
    trial = HostileTrial(partial(Client, args.url, timeout=args.seconds), processes.memory_mib)
    bounds, faults = Bounds(args.hostile_seconds, args.hostile_delay, args.hostile_memory), list[str]()
    print(f"{'twice at once, beside 16 streams':<32}  refused in s  others' delay s  memory MiB")
    for cost in trial.costs():
        print(f"{cost.name:<32}  {cost.seconds:>12.2f}  {cost.delay_seconds:>15.2f}  {cost.memory_mib:>10.0f}")
        faults += cost.faults(bounds)
    return trial.faults + faults


def _columns(after_load: Footprint, at_rest: Footprint) -> str:
    gpu = "-" if at_rest.gpu_memory_mib is None else f"{at_rest.gpu_memory_mib:.0f}"
    shared = f"{at_rest.shared_memory_mib:>12.0f}  {at_rest.held_shared_mib * 1024:>8.0f}"
    return f"{after_load.memory_mib:>10.1f}  {at_rest.memory_mib:>11.1f}  {shared}  {gpu:>7}"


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
