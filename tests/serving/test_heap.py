"""In a process of its own, since the allocator's settings cannot be undone."""

import platform
import subprocess
import sys

import pytest

BURST = """
import re, threading, time
from draftline.serving import heap

def resident_mib():
    return int(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

def burst():
    pieces = [b"x" * 2**16 for _ in range(800)]
    kept.extend(pieces[-1:] * {is_pinned})

heap._QUIET_SECONDS = 0.05
trimmer, kept, before = heap.HeapTrimmer(), [], resident_mib()
bytes(30 * 2**20)  # Once a large block is freed, glibc leaves up to twice that on top of each arena.
thread = threading.Thread(target=burst)
thread.start(), thread.join()
trimmer.note_call()
deadline = time.monotonic() + 20
while resident_mib() - before > 10 and time.monotonic() < deadline:
    time.sleep(0.05)
trimmer.close()
print(resident_mib() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize("is_pinned", [True, False], ids=["below a live block", "on top of the heap"])
def test_what_a_burst_has_freed_goes_back_to_the_system(is_pinned):
    script = BURST.format(is_pinned=is_pinned)

    kept_mib = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout

    assert int(kept_mib) <= 10
