"""Finding programs, telling whether a process lives, and sharing work among workers."""

import os
import shutil
import subprocess
import time

import pytest

import orc


def test_liveness_without_proc(monkeypatch):
    monkeypatch.setattr(orc.ProcessTable, "PROC", "/no-such-folder")
    with subprocess.Popen(["sleep", "60"]) as child:
        start = orc.processes().start_token(child.pid)
        assert orc.parse_time(start) is None and len(start.split()) == 5
        assert orc.processes().is_same_process(
            child.pid, start
        ) and orc.processes().is_same_process(child.pid, "12345")
        assert not orc.processes().is_same_process(child.pid, "Mon Jan  1 00:00:00 2024")
        child.kill()
        assert orc.wait_until(lambda: not orc.processes().start_token(child.pid), 5)
    assert not any(map(orc.processes().start_token, (child.pid, 0, -1, True, "1", 2**40)))


@pytest.mark.parametrize("zone", ["NZST-12", "HST10"])
def test_without_proc_a_start_time_is_right_in_any_zone(monkeypatch, zone):
    with monkeypatch.context() as patch, subprocess.Popen(["sleep", "60"]) as child:
        patch.setattr(orc.ProcessTable, "PROC", "/no-such-folder")
        patch.setenv("TZ", zone)
        time.tzset()
        started = orc.processes().started_at(child.pid)
        child.kill()
    time.tzset()
    assert abs(started - time.time()) < 600


def test_a_program_is_found_as_the_standard_library_finds_it(tmp_path, monkeypatch):
    for name, mode in {
        "a/plain": 0o644,
        "a/both": 0o755,
        "b/both": 0o755,
        "b/plain": 0o755,
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch(mode)
    (tmp_path / "a/folder").mkdir()
    monkeypatch.chdir(tmp_path / "b")
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in (f"{tmp_path}/a:{tmp_path}/b", "/nowhere:../a", "/nowhere:"):
        monkeypatch.setenv("PATH", path)
        for name in ("both", "plain", "folder", "none", "", "./both", "../a/plain", "a/both"):
            expected = shutil.which(name)
            assert orc.find_program(name) == (expected and os.path.abspath(expected))
    assert orc.find_program("~/a/both") == str(tmp_path / "a/both")


def doubled(job):
    parent, number = job
    return number * 2 if os.getpid() == parent or number != 40 else os._exit(1)


def test_a_worker_that_dies_costs_no_result():
    jobs = [(os.getpid(), number) for number in range(100)]
    batches = orc.Workers(doubled, jobs, [1.0] * 100).results()
    assert sorted(done for batch in batches for _, done in batch) == list(range(0, 200, 2))
