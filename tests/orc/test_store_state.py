"""A task's state file, its log and its lease."""

import os
import random
import shutil

import pytest
from support.home import DATA

import orc

SAMPLE = (DATA / "formats" / "specification-state.yaml").read_text()
SESSION = "550e8400-e29b-41d4-a716-446655440000"


def plant(home, text, name="TASK-001"):
    home.state_file(name).parent.mkdir(parents=True, exist_ok=True)
    home.state_file(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return orc.TaskStore(str(home.project))


@pytest.mark.parametrize(
    "text",
    [
        SAMPLE,
        SAMPLE.replace("\n", "\r\n"),
        "\ufeff" + SAMPLE,
        SAMPLE.replace("running\n", "'Running'\n")
        .replace(SESSION, f'"{SESSION.upper()}"')
        .replace(": 3", ': "3"'),
        *(
            SAMPLE.replace("2026-01-10T14:30:00Z", time)
            for time in (
                "2026-01-10 14:30:00",
                "2026/01/10 15:30 +01:00",
                "2026-01-10t14:30:00.123456789z",
            )
        ),
    ],
    ids=lambda text: str(len(text)),
)
def test_the_specifications_sample_loads_however_it_was_saved(home, text):
    task = plant(home, text).load("TASK-001")
    assert (task.status, task.phase, task.iteration, task.session_id) == (
        "interrupted",
        "implement",
        3,
        SESSION,
    )
    assert (task.started_at, task.paused_at) == ("2026-01-10T14:30:00Z", None)
    assert task.session_ids == [SESSION]


def test_state_yaml_round_trip_keeps_the_resume_context_and_unknown_fields(home):
    store = plant(
        home, SAMPLE.replace("  iterations", "  colour: blue\n  iterations") + "mine: [1, {a: b}]\n"
    )
    task = store.load("TASK-001")
    task.last_summary, task.pending = 'multi\nline: "認証" #', "yes"
    store.save(task)
    again = store.load("TASK-001")
    assert {**vars(again), "document": None, "reason": None} == {
        **vars(task),
        "document": None,
        "reason": None,
    }
    assert (
        again.document["mine"] == [1, {"a": "b"}] and again.document["session"]["colour"] == "blue"
    )
    assert (
        again.document["resume_context"]["last_prompt"]
        == "Continue implementing the auth timeout fix..."
    )
    assert again.document["version"] == 1


@pytest.mark.parametrize(
    "text, message",
    [
        (SAMPLE.replace("status: running", "status: asleep"), "line 4: `status` should be one of"),
        (
            SAMPLE.replace(SESSION, "--dangerously-skip-permissions"),
            "line 8: `session.id` should be a session id",
        ),
        (
            SAMPLE.replace("2026-01-10T14:30:00Z", "01/02/2026"),
            "line 9: `session.started_at` should be a time with the year first",
        ),
        ("status: paused\nsession: 3\n", "line 2: `session` should be"),
        ("title: a\nmodel: --bare\n", "line 2: `model`"),
        ("checkpoints:\n- number: 1\n", "line 1: `checkpoints`"),
        ("version: 2\n", "upgrade orc"),
        ("", "line 1: expected"),
        ("title: a\n\xff".encode("latin-1"), "line 2: not UTF-8"),
        ("#" * 2_000_000, "over the limit"),
    ],
    ids=lambda value: str(value[-25:]),
)
def test_an_unreadable_state_is_an_invalid_row_that_names_file_and_line(home, text, message):
    plant(home, SAMPLE, "TASK-002")
    plant(home, text)
    rows = {row["id"]: row for row in home.json("list")}
    assert rows["TASK-002"]["valid"]
    assert (
        ".orc/tasks/TASK-001/state.yaml" in rows["TASK-001"]["reason"]
        and message in rows["TASK-001"]["reason"]
    )
    assert message in home.orc("resume", "1", code=1).stderr


def test_an_unreadable_task_can_be_removed_by_force(home):
    plant(home, "a: [")
    home.orc("rm", 1, code=1)
    home.orc("rm", 1, "--force")
    assert (
        home.json("list") == []
        and (home.project / ".orc/TASK-001.unreadable.yaml").read_text() == "a: ["
    )


def test_too_large_a_state_is_not_written(home):
    store = plant(home, SAMPLE)
    task = store.load("TASK-001")
    task.pending = "x" * orc.TaskStore.STATE_LIMIT
    with pytest.raises(orc.OrcError, match="Send less"):
        store.save(task)
    assert home.state_file().read_text() == SAMPLE


def test_a_failed_write_names_the_file_and_leaves_the_old_state(home, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    store = plant(home, SAMPLE)
    orc.Approval.upgrade_time()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError) as caught:
        store.save(store.load("TASK-001"))
    assert orc.error_message(caught.value).startswith(f"{home.state_file()}: No space")
    assert (
        home.state_file().read_text() == SAMPLE
        and len(list(home.state_file().parent.iterdir())) == 1
    )


def test_a_runner_that_finishes_while_we_look_is_not_interrupted(home, monkeypatch):
    store = plant(home, SAMPLE)
    monkeypatch.setattr(
        store,
        "has_runner",
        lambda name: plant(home, SAMPLE.replace(": running", ": paused")) and {},
    )
    assert store.load("TASK-001").status == "paused"


def test_the_store_is_private_ignored_found_from_anywhere_and_movable(home):
    (home.project / "src").mkdir()
    assert home.new(cwd=home.project / "src") == "TASK-001"
    assert home.new(cwd=home.worktree("one")) == "TASK-002"
    assert (home.project / ".orc").stat().st_mode & 0o077 == 0
    assert ".orc" not in home.git("status", "--porcelain")
    assert [home.task(name)["task_id"] for name in ("TASK-001", "task-1", "1")] == ["TASK-001"] * 3
    home.project = home.project.rename(home.root / "moved")
    assert home.task()["directory"] == str(home.project / "src")


def test_a_number_is_never_used_twice(home):
    home.new(), home.new()
    home.orc("rm", 2)
    (home.project / ".orc/tasks/TASK-003").mkdir()  # left by a killed `new`
    assert home.new() == "TASK-004"
    assert [row["id"] for row in home.json("list")] == ["TASK-004", "TASK-001"]
    assert "no task TASK-002" in home.orc("show", 2, code=1).stderr
    assert "no task ../x" in home.orc("diff", "../x", code=1).stderr


def test_a_torn_event_costs_no_other(home):
    store = plant(home, SAMPLE)
    store.log("TASK-001", "notice", "one")
    with open(store.path("TASK-001", "events.jsonl"), "a") as file:
        file.write('[]\n{"type": "no')
    assert [event["text"] for event in store.events("TASK-001", 0)[0]] == ["one"]
    store.log("TASK-001", "notice", "two")
    events, end = store.events("TASK-001", 0)
    assert [event["text"] for event in events] == ["one", "two"] and end == store.log_size(
        "TASK-001"
    )


def test_any_walk_through_the_transitions_saves_and_loads(home):
    rng, store = random.Random(1), plant(home, SAMPLE)
    task = store.read("TASK-001")
    for _ in range(200):
        before, wanted = task.status, rng.choice(list(orc.TRANSITIONS))
        if wanted == before or wanted in orc.TRANSITIONS[before]:
            task.set_status(wanted)
        else:
            with pytest.raises(orc.OrcError):
                task.set_status(wanted)
        store.save(task)
        task = store.read("TASK-001")
        assert task.status in (before, wanted) and (task.paused_at is not None) == (
            task.status == "paused"
        )


def test_format_1_opens_whole(home):
    sample = DATA / "formats" / "orc-1"
    shutil.copytree(sample / "project", home.project / ".orc")
    shutil.copytree(sample / "data", home.home / ".local/share/orc")
    task = home.task()
    assert (task["title"], task["status"], task["finished_phases"]) == (
        "Fix the login",
        "blocked",
        ["spec"],
    )
    assert task["summaries"] == {"spec": "The plan."} and len(task["checkpoints"]) == 3
    assert "Which database?" in home.orc("log", 1).stdout
    assert {row["name"]: row["hidden"] for row in home.json("list", "--all", "--hidden")} == {
        "Fix the login": False,
        "A kept one": True,
    }
    home.orc("resume", 1, "--message", "SQLite")
    argv = home.calls()[0]["args"]
    assert argv[argv.index("--resume") + 1] == task["session_id"]
    assert os.path.exists(home.transcript(task["session_id"]))


def test_a_task_removed_while_its_lease_is_awaited_is_missing(home):
    store = orc.TaskStore(str(home.project))
    name = store.load(home.new()).id
    home.orc("rm", 1)
    with pytest.raises(orc.OrcError, match="no task TASK-001"):
        orc.Project(store, print).lease(name)
