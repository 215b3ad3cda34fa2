import os
import subprocess

from draftline.launch.shared_memory import Regions, remove_abandoned_regions


def with_a_region(folder):
    regions = Regions(folder)
    (folder / f"{regions.prefix}pool").write_bytes(bytes(100))
    return regions


def test_only_a_dead_servers_regions_are_removed(tmp_path):
    for name in ("triton_python_backend_shm_region_1", "draftline-client-1-x", "draftline-1-unlocked-pool"):
        (tmp_path / name).touch()
    others = set(tmp_path.iterdir())
    live = with_a_region(tmp_path)
    kept = set(tmp_path.iterdir())
    os.close(with_a_region(tmp_path).lock)

    assert remove_abandoned_regions(tmp_path) == 100
    assert set(tmp_path.iterdir()) == kept
    live.remove()
    assert set(tmp_path.iterdir()) == others


def test_they_stay_while_a_program_outlives_its_launcher(tmp_path):
    regions = with_a_region(tmp_path)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[regions.lock]):
        os.close(regions.lock)
        assert remove_abandoned_regions(tmp_path) == 0

    assert remove_abandoned_regions(tmp_path) == 100
