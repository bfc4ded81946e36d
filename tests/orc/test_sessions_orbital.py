import json
import os
import shutil
import time

import pytest

import orc

MAIN = {"session_id": "0123456789abcdef", "pid": 2**22 + 5, "working_dir": "/moved/away", "active_files": ["story-2.md"], "started_at": "2026-01-25T11:00:00.123456789+01:00"}  # fmt: skip


def write(home, file, value):
    path = home.project / ".orbital" / file
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(value if isinstance(value, str) else json.dumps(value))
    return path


def entry(home, name, gone=False, **fields):
    path = f".orbital/worktrees/{name}"
    home.git("worktree", "add", "-q", "-b", f"feature/{name}", path)
    if gone:
        shutil.rmtree(home.project / path)
    return {
        "name": name,
        "path": path,
        "branch": f"feature/{name}",
        "originalBranch": "main",
        "specFiles": ["story-1.md"],
        "createdAt": "2026-01-25T09:00:00Z",
        **fields,
    }


def worktrees(home, *entries, **more):
    return write(home, "worktree-state.json", {"worktrees": entries, **more})


def test_only_worktree_sessions(home):
    worktrees(home, entry(home, "deft-lemur"), {**entry(home, "old", specFiles=None), "name": None})
    rows = {row["name"]: row for row in home.json("list")}
    assert set(rows) == {"deft-lemur", "Unnamed worktree"} and all(
        row["valid"] for row in rows.values()
    )
    row = rows["deft-lemur"]
    assert (row["kind"], row["session_id"], row["branch"], row["specs"]) == (
        "orbital",
        None,
        "feature/deft-lemur",
        ["story-1.md"],
    )


def test_only_a_main_session_stale_or_running(home):
    write(home, "state/queue.json", {"queued_files": ["a.md"]})
    write(home, "state/state.json", MAIN)
    (row,) = home.json("list")
    assert (row["name"], row["valid"], row["created_at"]) == (
        "Main session",
        True,
        "2026-01-25T10:00:00.123Z",
    )
    write(home, "state/state.json", {**MAIN, "pid": os.getpid()})
    assert home.json("list")[0]["reason"] == "Session is currently running"


def test_queued_files(home):
    write(home, "state/queue.json", {"queued_files": None, "added_at": None})
    write(home, "worktree-state.json", {"worktrees": None})
    assert home.json("list") == []
    write(
        home,
        "state/queue.json",
        {"queued_files": ["README"], "added_at": {"README": "2026-01-25T09:00:00Z"}},
    )
    assert [(row["kind"], row["name"]) for row in home.json("list")] == [("queue", "Queued files")]
    home.orc("continue")
    assert [row["kind"] for row in home.json("list")] == ["task"] and "hello" in home.calls()[0][
        "prompt"
    ]


def test_mixed_the_crash_is_impossible_and_the_one_valid_session_resumes(home):
    worktrees(home, entry(home, "deft-lemur", gone=True))
    write(home, "state/state.json", MAIN)
    assert [row["reason"] for row in home.json("list")] == [None, "Worktree directory not found"]
    assert (
        'worktree "deft-lemur" is invalid'
        in home.orc("continue", "--continue-worktree", "deft-lemur", code=1).stderr
    )
    assert "Main session" in home.orc("continue").stderr
    (call,) = home.calls()
    assert (
        "--continue" in call["args"]
        and MAIN["session_id"] not in call["args"]
        and call["cwd"] == str(home.project)
    )


def test_a_worktree_session_becomes_a_task_once(home):
    worktrees(home, entry(home, "deft-lemur", sessionId="fedcba9876543210"))
    path = home.project / ".orbital/worktrees/deft-lemur"
    (path / "story-1.md").write_text("The story")
    earlier = home.conversation("orbital's own run", path, ago=10**8)
    home.steps({"report": "blocked"})
    home.orc("continue", "--session", "fedc", code=3)
    home.orc("continue", "--continue-worktree", "deft-lemur")
    assert [row["id"] for row in home.json("list")] == ["TASK-001"]
    task = home.task()
    assert (task["directory"], task["branch"], task["session_id"]) == (
        str(path),
        "feature/deft-lemur",
        earlier,
    )
    assert "The story" in home.calls()[0]["prompt"] and "--worktree" not in home.calls()[0]["args"]
    home.orc("merge", 1)
    assert (home.project / "story-1.md").exists()


def test_the_cleanup_flow_removes_just_that_entry(home, terminal):
    kept = entry(home, "kept", extra={"a": 1}, createdAt="2026-01-01T00:00:00Z")
    path = worktrees(home, entry(home, "deft-lemur", gone=True), kept, unknown=[1])
    before = path.read_bytes()
    screen = terminal()
    screen.run("orc continue --select")
    screen.wait("⎇ deft-lemur (worktree)", "Specs: story-1.md")
    screen.keys("Enter")
    screen.wait("worktree-state.json")
    screen.keys("y")
    screen.wait("1/1")
    assert json.loads(path.read_text()) == {"worktrees": [kept], "unknown": [1]}
    assert (
        path.with_suffix(".json.bak").read_bytes() == before
        and not path.with_suffix(".json.lock").exists()
    )


def test_orbitals_lock_is_honoured(home, monkeypatch):
    path = worktrees(home, entry(home, "gone", gone=True))
    orbital = orc.Orbital(str(home.project))
    (row,) = orbital.rows()
    lock = write(home, "worktree-state.json.lock", str(os.getpid()))
    waiting = orc.wait_until
    monkeypatch.setattr(orc, "wait_until", lambda condition, seconds: waiting(condition, 0.2))
    with pytest.raises(orc.OrcError, match="orbital is writing"):
        orbital.remove(row)
    os.utime(lock, (time.time() - 31,) * 2)
    orbital.remove(row)
    assert json.loads(path.read_text()) == {"worktrees": []}


def test_files_as_people_save_them_and_broken_ones(home):
    text = json.dumps({"worktrees": [entry(home, "one")]}, indent=1)
    write(home, "worktree-state.json", text)
    clean = home.json("list")
    write(
        home,
        "worktree-state.json",
        "\ufeff// mine\r\n" + text.replace("\n", "\r\n").replace("T09:00:00Z", " 10:00 +0100"),
    )
    assert home.json("list") == clean
    write(home, "worktree-state.json", text.replace("2026-01-25T09:00:00Z", "01/02/2026"))
    assert "01/02/2026" in home.json("list")[0]["warning"]
    write(home, "state/state.json", "{\n oops")
    assert "state.json, line 2" in next(
        row["reason"] for row in home.json("list") if not row["valid"]
    )
    assert len(home.json("list")) == 2
