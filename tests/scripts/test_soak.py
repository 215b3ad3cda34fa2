import argparse
from dataclasses import replace

import pytest

from scripts import soak
from scripts.checking.flags import loopback_address
from scripts.checking.footprint import Footprint, ServerProcesses
from scripts.checking.traffic import Call, Case


def test_a_small_soak_passes(gateway_server, capsys):
    # Thirty requests are too short a warm-up for the usual bound on memory.
    flags = "--requests 120 --clients 16 --cases 12 --memory-growth 15"

    status = soak.main(["--url", gateway_server.url, *flags.split()])

    output = capsys.readouterr().out
    assert status == 0, output
    assert "96 valid, 12 invalid, 12 cancelled" in output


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


def test_growth_is_a_fault():
    warm = Footprint(1000, 50)

    assert not soak.growth_faults(warm, Footprint(1040, 60), 5, 32)
    assert len(soak.growth_faults(warm, Footprint(1060, 90), 5, 32)) == 2


def test_only_loopback_addresses_are_taken():
    for address in ("127.0.0.1:1", "localhost:1", "[::1]:1"):
        assert loopback_address(address) == address
    for address in ("server.invalid:1", "127.0.0.1.invalid:1", "127.0.0.1"):
        with pytest.raises(argparse.ArgumentTypeError):
            loopback_address(address)
