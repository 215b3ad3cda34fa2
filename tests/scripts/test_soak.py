import argparse
import os
from dataclasses import replace

import numpy as np
import pytest

from scripts import soak
from scripts.checking import hostile
from scripts.checking.flags import loopback_address
from scripts.checking.footprint import Footprint, ServerProcesses
from scripts.checking.traffic import Call, Case
from tests.support.server import Server, wait_for
from tests.support.tiny_vision import HIDDEN, tiny


def test_a_small_soak_passes(gateway_server, capsys):
    flags = "--requests 300 --warm-up 180 --clients 16 --cases 12 --no-hostile"

    status = soak.main(["--url", gateway_server.url, *flags.split()])

    output = capsys.readouterr().out
    assert status == 0, output
    assert "240 valid, 30 invalid, 30 cancelled" in output


def test_a_soak_that_must_preempt_fails_in_a_roomy_pool(gateway_server, capsys, monkeypatch):
    monkeypatch.setattr(soak, "SECONDS_TO_REST", 0)
    flags = "--requests 8 --clients 2 --cases 2 --must-preempt --no-hostile"

    status = soak.main(["--url", gateway_server.url, *flags.split()])

    assert status == 1
    assert "nothing was preempted" in capsys.readouterr().out


@pytest.mark.slow
def test_a_soak_passes_in_a_pool_that_preempts(capsys):
    flags = "--requests 240 --warm-up 150 --clients 32 --cases 28 --must-preempt"
    untimed = "--hostile-seconds inf --hostile-delay inf"
    settings = {"colocate": True, "engine__kv_cache_gib": 4e-4, "engine__prefix_cache": False}
    with Server(tiny("idefics3").folder, "ngram", **settings) as server:
        status = soak.main(["--url", server.url, *flags.split(), *untimed.split()])

    output = capsys.readouterr().out
    assert status == 0, output
    assert all(name in output for name, _ in hostile.hostile_requests())


def test_a_hostile_request_that_is_answered_or_costs_too_much_is_a_fault(gateway_server, monkeypatch):
    monkeypatch.setattr(hostile, "hostile_requests", lambda: [("harmless", {"prompt": "Hello"})])
    args = soak.parse_arguments(["--url", gateway_server.url, "--hostile-seconds", "0", "--hostile-delay", "inf"])

    *answered, too_slow = soak.hostile_faults(args, ServerProcesses(gateway_server.grpc_port, None))

    assert answered == ["'harmless' was answered"] * 2
    assert "s to refuse" in too_slow


def test_each_bound_on_a_hostile_request_counts():
    bounds = hostile.Bounds(2, 1, 512)

    assert not list(hostile.Cost("it", 2, 1, 512).faults(bounds))
    assert list(hostile.Cost("it", 2.5, 1.5, 600).faults(bounds)) == [
        "'it' took 2.5 s to refuse",
        "'it' delayed a short request by 1.5 s",
        "'it' took 600 MiB",
    ]


def test_wrong_answers_refusals_and_missing_refusals_are_faults(gateway_server):
    case = Case("case", {"prompt": "One", "max_tokens": 6})
    right = Call("valid", case, 2, 0, is_streamed=True)
    run = soak.Soak([gateway_server.client], seconds=600)
    run.run_alone([case])
    calls = [
        right,
        replace(right, case=Case("case", case.options | {"prompt": "Another"})),
        replace(right, case=Case("case", case.options | {"top_p": 7})),
        replace(right, fate="invalid"),
    ]

    differs, refused, answered = run.run_together(calls, "")

    assert "differs from the solo run" in differs
    assert "top_p" in refused
    assert "was answered" in answered


def test_blocks_that_stay_held_are_a_fault(gateway_server, monkeypatch):
    monkeypatch.setattr(soak, "_SECONDS_TO_SETTLE", 0)
    with gateway_server.client.stream("On", max_tokens=2000, ignore_eos=True) as stream:
        next(stream), next(stream)
        (fault,) = soak.Soak([gateway_server.client], seconds=600).run_together([], "")

    assert "used_blocks" in fault


def test_the_footprint_covers_the_models_processes_and_their_shared_memory(gateway_server):
    footprint = ServerProcesses(gateway_server.grpc_port, None).footprint()

    assert footprint.memory_mib > 500  # tritonserver alone is far smaller.
    assert footprint.shared_memory_mib > 1


def test_the_footprint_sees_the_shared_memory_that_a_request_holds(gateway_server):
    processes, rows = ServerProcesses(gateway_server.grpc_port, None), np.ones((1024, HIDDEN), np.float32)
    idle = processes.footprint().held_shared_mib

    with gateway_server.client.stream(input_embeds=rows, max_tokens=900, ignore_eos=True) as stream:
        next(stream)
        assert processes.footprint().held_shared_mib - idle == pytest.approx(rows.nbytes / 2**20, abs=0.05)

    wait_for(lambda: processes.footprint().held_shared_mib < idle + 0.05, seconds=30)


def test_growth_is_a_fault():
    warm = Footprint(1000, 50)

    assert not soak.growth_faults(warm, Footprint(1040, 60), 5, 32)
    assert len(soak.growth_faults(warm, Footprint(1060, 90), 5, 32)) == 2


def leaks(memory=(2000,) * 4, held=(0.5,) * 4, gpu=(None,) * 4):
    args = soak.parse_arguments([])
    footprints = map(Footprint, memory, (88,) * 4, gpu, held)
    at_rest = dict(zip(soak.phase_ends(args.requests, args.warm_up), footprints, strict=True))
    return soak.leak_faults(at_rest, args.memory_leak, args.shm_leak)


def test_steady_growth_is_a_fault_however_small_a_share_it_is():
    assert leaks(memory=(2085, 2100, 2119, 2136)) == ["memory keeps growing, by 34.8 KiB a request"]
    assert leaks(memory=(9000, 9006, 9012, 9012)) == ["memory keeps growing, by 12.3 KiB a request"]
    assert leaks(held=(0.5, 0.6, 0.7, 0.8)) == ["/dev/shm keeps growing, by 0.2 KiB a request"]
    assert leaks(gpu=(70000, 70006, 70012, 70018)) == ["GPU memory keeps growing, by 12.3 KiB a request"]


def test_one_new_peak_is_no_leak():
    assert not leaks(memory=(2000, 2001, 2020, 2020), held=(1, 1, 2, 2), gpu=(900, 920, 920, 920))


@pytest.mark.parametrize(
    ("script", "expected"), [("echo 700; echo 50", 750), ("echo '[N/A]'", None), ("echo 'No devices'; exit 6", None)]
)
def test_gpu_memory_is_what_nvidia_smi_tells(tmp_path, monkeypatch, script, expected):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    assert ServerProcesses(0, os.getpid()).footprint().gpu_memory_mib == expected


def test_a_warm_up_must_leave_requests_to_judge():
    with pytest.raises(SystemExit):
        soak.parse_arguments(["--requests", "100", "--warm-up", "98"])


def test_only_loopback_addresses_are_taken():
    for address in ("127.0.0.1:1", "localhost:1", "[::1]:1"):
        assert loopback_address(address) == address
    for address in ("server.invalid:1", "127.0.0.1.invalid:1", "127.0.0.1"):
        with pytest.raises(argparse.ArgumentTypeError):
            loopback_address(address)
