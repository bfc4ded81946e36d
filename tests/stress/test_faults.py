"""kill -9, a full disk and missing permissions, at seeded points. STRESS multiplies their number."""

import contextlib
import random
import sys

import pytest
from support.captures import Capture
from support.home import ROOT, STRESS, Home, wait_for

import orc

ERRORS = ("ENOSPC", "EROFS", "EACCES")


def with_fault(home, fault, at, *words):
    return home.run(sys.executable, ROOT / "tests/support/faults.py", fault, at, *words, code=None)


def running(home):
    home.steps({"write": {"a": "1"}}, {"write": {"b": "2"}})
    home.new("Go", "--worktree", weight="small")
    return "run", 1


def pausing(home):
    """The fault is in the runner, which `orc pause` has asked to stop."""
    home.new()
    stop = home.state_file().with_name("stop")
    home.steps({"bash": [f"""echo '{{"status": "paused", "deadline": 1e12}}' > {stop}"""]})
    return "run", 1


def queueing(home):
    home.new("One", "--queue"), home.new("Two", "--queue", "--worktree")
    return "queue", "run"


def creating(home):
    home.new()
    return "new", "Two", "--queue", "--weight", "trivial"


def finish_tasks(home, before):
    """Every file loads, the next commands succeed, and no session is lost or has two writers."""
    store = orc.TaskStore(str(home.project))
    assert set(before) <= {store.load(name).id for name in store.task_ids()}
    home.steps()
    home.orc("queue", "run")
    wait_for(lambda: not any(map(store.lease_holder, store.task_ids())))
    for task in store.tasks():
        if task.status != "completed":
            home.orc("resume", task.id)
    assert {(row["kind"], row["status"], row["valid"]) for row in home.json("list")} == {
        ("task", "completed", True)
    }
    for task in store.tasks():  # one session for each phase: none was abandoned for a new one
        assert len(list(filter(orc.AGENTS["claude"].find, task.session_ids))) == len(task.phases)
    assert not (home.fake / "overlaps.jsonl").exists()


def orc_scenario(prepare):
    def attempt(home, fault, at):
        words = prepare(home)
        before = orc.TaskStore(str(home.project)).task_ids()
        done = with_fault(home, fault, at, "orc", *words)
        finish_tasks(home, before)
        return done

    return attempt


def repair_scenario(name, restoring):
    def attempt(home, fault, at):
        capture = Capture(home, name)
        original, content, words = capture.state(), capture.content(), ("--repair", capture.id)
        if restoring:
            words = ("--restore", capture.json(*words)["backup_id"])
        before = capture.state()
        done = with_fault(home, fault, at, "opencode_repair", *words)
        health, pending = capture.health(), list(capture.data.glob("storage/.repair-*/plan.json"))
        records = {key: value for key, value in capture.state().items() if "/.repair-" not in key}
        if done.returncode == 1 and not pending:
            assert records == before
        assert (
            records == before
            or pending
            or (records == original if restoring else health != "stuck")
        )
        assert capture.run(*words, code=None).returncode in (0, 3)
        assert capture.state() == original if restoring else capture.health() != "stuck"
        assert capture.content() >= content
        return done

    return attempt


def shrinking(home, fault, at):
    capture = Capture(home, "1.19.5-valid-thinking")
    before = capture.state()
    done = with_fault(home, fault, at, "opencode_repair", "--shrink")
    assert capture.sql("PRAGMA integrity_check") == [("ok",)]
    assert capture.state() in (before, {**before, "event": []})
    capture.run("--shrink")
    assert capture.state() == {**before, "event": []} and not list(capture.data.glob("*.rebuild*"))
    return done


SCENARIOS = {
    **{
        prepare.__name__: orc_scenario(prepare)
        for prepare in (running, pausing, queueing, creating)
    },
    "repairing files": repair_scenario("1.1.65-id-wrap", False),
    "repairing rows": repair_scenario("1.19.5-other-account", False),
    "repairing OpenCode 2": repair_scenario("2.2.5-other-account", False),
    "shrinking": shrinking,
    "rebuilding": repair_scenario("1.19.5-malformed-index", False),
    "restoring files": repair_scenario("1.1.65-id-wrap", True),
    "restoring rows": repair_scenario("1.19.5-other-account", True),
}


@pytest.fixture
def attempt(tmp_path_factory, monkeypatch):
    def run(name, fault, at):
        with contextlib.closing(Home(tmp_path_factory.mktemp("f"))) as home:
            monkeypatch.setenv("HOME", str(home.home))
            return SCENARIOS[name](home, fault, at)

    return run


def points_of(attempt, name):
    return range(1, int(attempt(name, "kill", 0).stderr.split()[-1]) + 1)


@pytest.mark.parametrize("name", SCENARIOS)
def test_kill_9(attempt, name):
    points = points_of(attempt, name)
    chosen = random.Random(name).sample(points, min(3 * STRESS, len(points)))
    killed = sum(attempt(name, "kill", at).returncode == -9 for at in chosen)
    print(f"\n{name}: killed at {killed} of {len(points)} points")
    assert killed


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_write_that_fails(attempt, name):
    points, refused = points_of(attempt, name), 0
    chosen = [2, *random.Random(name).sample(points, min(2 * STRESS, len(points)))]
    for at in chosen:
        done = attempt(name, ERRORS[at % 3], at)
        assert done.returncode in (0, 1, 3), done.text
        if done.returncode == 1:
            refused += 1
            assert "try again" in done.text, (at, done.text)
    print(f"\n{name}: {len(chosen)} points failed, {refused} with an error")
    assert refused


def test_a_real_limit_on_file_size(home):
    """No injection here: the kernel refuses the write."""
    home.new()
    capture = Capture(home, "1.19.5-other-account")
    before = home.state_file().read_bytes(), capture.state()
    for words in (["orc", "queue", "add", 1], ["opencode_repair", "--repair", capture.id]):
        done = home.run(
            "sh",
            "-c",
            'ulimit -f 0; exec "$@"',
            "-",
            sys.executable,
            "-B",
            "-m",
            *words,
            code=1,
            env={"COVERAGE_PROCESS_START": ""},
        )
        assert "File too large" in done.stderr
    assert (home.state_file().read_bytes(), capture.state()) == before
