import json
import shutil

import pytest
from support.home import record

import orc


def ids(rows):
    return [row["id"] for row in rows]


def test_no_sessions(home):
    assert home.json("list") == []
    assert "No sessions" in home.orc("list").stderr
    assert not (home.project / ".orc").exists()


def test_fields_order_limit_and_query(home):
    old = home.conversation("Fix the parser", ago=9000, branch="feature/lexer")
    new = home.conversation("Other", title="Ship Größe")
    rows = home.json("list")
    assert ids(rows) == [new, old]
    expected = {"kind": "conversation", "name": "Ship Größe", "session_id": new, "worktree": None}
    expected.update(directory=str(home.project), branch="main", valid=True, reason=None)
    assert expected.items() <= rows[0].items()
    assert rows[0]["created_at"] < rows[0]["updated_at"]
    assert ids(home.json("list", "--limit", 1)) == [new]
    assert ids(home.json("list", "LEXER", "fix")) == [old]
    assert ids(home.json("list", "GRÖSSE")) == [new]
    assert ids(home.json("list", "project")) == [new, old]


@pytest.mark.parametrize("how", ["rm", "git"])
@pytest.mark.parametrize(
    "where", ["project/.claude/worktrees/gone", "gone", "project/.worktrees/gone"]
)
def test_a_deleted_worktree_is_an_invalid_row_of_its_project(home, how, where):
    path = home.root / where
    home.git("worktree", "add", "-q", "-b", "topic", path)
    home.conversation("In the worktree", path, branch="topic")
    shutil.rmtree(path) if how == "rm" else home.git("worktree", "remove", path)
    (row,) = home.json("list")
    assert (row["valid"], row["reason"], row["worktree"]) == (
        False,
        "Worktree directory not found",
        "gone",
    )


def test_a_running_session_names_its_pid_and_a_dead_one_does_not_count(home):
    name = home.conversation("Busy")
    child = home.spawn("sleep", 60)
    home.pretend_open(name, child.pid)
    assert (
        home.json("list")[0]["reason"]
        == f"Session is currently running (Claude Code, pid {child.pid})"
    )
    child.kill()  # a zombie for now
    orc.wait_until(lambda: not orc.processes().start_token(child.pid), 5)
    assert home.json("list")[0]["valid"]


def test_a_reused_pid_does_not_count(home):
    import os

    stale = "1" if orc.processes().start_token(os.getpid()).isdigit() else "Mon Jan 1 00:00:00 2024"
    home.pretend_open(home.conversation("Idle"), start=stale)
    assert home.json("list")[0]["valid"]


def test_one_bad_file_hides_no_other(home):
    good = home.conversation("Good")
    folder = home.transcript(good).parent
    (folder / "11111111-1111-4111-8111-111111111111.jsonl").mkdir()
    (folder / "22222222-1111-4111-8111-111111111111.jsonl").symlink_to("/nowhere")
    (folder / "33333333-1111-4111-8111-111111111111.jsonl").write_bytes(b"[" * 100_000)
    (folder / "--dangerously-skip-permissions.jsonl").write_text(
        json.dumps(record("user", "Hi", home.project))
    )
    (home.config / "sessions").mkdir()
    (home.config / "sessions" / "1.json").write_text('{"pid": [], "sessionId": {}}')
    (home.home / ".local/share/orc").mkdir(parents=True)
    (home.home / ".local/share/orc/marks.json").write_text("{broken")
    done = home.orc("list", "--json")
    assert ids(json.loads(done.stdout)) == [good]
    assert "marks.json, line 1" in done.stderr


def test_listing_from_inside_a_deleted_worktree(home):
    path = home.worktree("one")
    home.conversation("In the worktree", path)
    done = home.run(
        "bash",
        "-c",
        f'cd {path}; rm -rf "$PWD"; "$@" list --json',
        "-",
        *home.command[:1],
        "-I",
        orc.SCRIPT,
    )
    assert json.loads(done.stdout)[0]["worktree"] == "one"
