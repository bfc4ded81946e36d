"""A task has one next step, wherever it is shown."""

import re

import pytest
from support.web import Server

WORK = {"write": {"README": "changed\n"}}


def next_step(home):
    """Return the command, after checking that all interfaces agree on it and on the state."""
    task, server = home.task(), Server(home)
    step = task["next"]
    command = step["command"]
    assert set(step) == {"command", "purpose", "action", "label"} and all(step.values())
    assert server.call("GET", "/api/tasks/1")["next"] == step
    for rows in (home.json("status"), server.call("GET", "/api/status")["rows"]):
        assert [(row["command"], row["next"]) for row in rows] == [(command, step)]
        assert rows[0]["state"] == task["state"]
    assert command in home.orc("status").stdout
    steps = re.findall(r"(?m)^ +(\S.*?) +# ", home.orc("show", 1).stdout)
    assert steps[0] == command
    return command


@pytest.mark.parametrize(
    "step, words",
    [
        (WORK, "merge TASK-001"),
        ({"report": "blocked"}, "resume TASK-001 --message"),
        ({"crash": 7}, "resume TASK-001"),
        ({"denied": ["npm test"]}, "resume TASK-001 --allow 'Bash(npm test:*)'"),
    ],
    ids=["review", "blocked", "failed", "denied"],
)
def test_the_queue_ends_on_the_step_that_all_others_show(home, step, words):
    home.steps(step)
    home.new("Go", "--worktree", "--queue")
    said = home.orc("queue", "run", code=None).text
    command = next_step(home)
    assert words in command and command in said


@pytest.mark.parametrize(
    "flags, commands, state",
    [
        ([], [], "created"),
        (["--run"], [], "done"),
        (["--run", "--worktree"], ["merge"], "merged"),
        (["--run", "--worktree"], ["push"], "pushed"),
    ],
)
def test_a_task_that_the_status_leaves_out_has_a_state_too(home, flags, commands, state):
    home.git("init", "--quiet", "--bare", home.root / "remote.git")
    home.git("remote", "add", "origin", home.root / "remote.git")
    home.steps(WORK)
    home.new("Go", *flags)
    for command in commands:
        home.orc(command, 1)
    assert home.task()["state"] == state and home.json("status") == []


def test_a_queued_task(home):
    home.new("Go", "--queue")
    (queued,) = home.json("queue")
    assert queued["next"] == home.task()["next"]
    assert [row["command"] for row in home.json("status")] == [queued["next"]["command"]]
    assert queued["next"]["command"].endswith(" queue run")


def test_after_a_conflict_merging_is_not_next_until_it_is_resolved(home):
    home.steps(WORK)
    home.new("Go", "--worktree", "--run")
    (home.project / "README").write_text("mine\n")
    home.commit("Mine")
    advice = home.orc("merge", 1, code=1).stderr.splitlines()[-1]
    assert next_step(home).endswith("merge TASK-001 --resolve")
    home.run("sh", "-c", advice, code=None)
    folder = home.task()["directory"]
    home.run("sh", "-c", "echo both > README", cwd=folder)
    home.commit("Resolve", cwd=folder)
    home.run("sh", "-c", home.task()["next"]["command"])
    assert (home.project / "README").read_text() == "both\n"


def test_a_gemini_task_is_opened_through_orc_which_repairs_it_first(home):
    session = "session:\n  id: 550e8400-e29b-41d4-a716-446655440000\n"
    home.plant(f"title: Go\nstatus: paused\nagent: gemini\n{session}")
    assert home.task()["commands"]["gemini"].endswith(" session TASK-001 --open")
