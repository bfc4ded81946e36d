"""What all commands share: help, bad usage, and the standard streams."""

import re

import pytest


def test_bad_usage_and_a_closed_pipe(home):
    assert "Did you mean `list`" in home.orc("lsit", code=2).stderr
    assert "whole number" in home.orc("list", "--limit", "-1", code=2).stderr
    home.conversation("Hi")
    child = home.start("list")
    child.stdout.close()
    assert child.wait() == 0


@pytest.mark.parametrize("words", ["continue", "list", "new Go --run"])
def test_a_closed_stdin(home, words):
    home.conversation("Hi")
    assert home.run("sh", "-c", f'exec "$@" {words} <&-', "-", *home.command).stdout


def test_stdin_another_repository_and_a_detached_queue(home):
    other = home.root / "other"
    home.git("init", "-q", other)
    home.orc("new", "-", "--dir", other, "--queue", input="\ufeffTwo\r\nlines\r\n")
    assert not (home.project / ".orc").exists()
    home.project = other
    home.orc("queue", "run", "--detach")
    assert home.wait_status("completed")["title"] == "Two\nlines"
    assert "closed" in home.orc("new", "Go", "--allow", "Bash(npm test", code=2).stderr


def test_a_task_that_the_system_refuses_does_not_stop_the_others(home):
    home.new(), home.new()
    lease = home.state_file().with_name("lease")
    lease.unlink(missing_ok=True)
    lease.mkdir()
    done = home.orc("rm", 1, 2, code=1)
    assert "TASK-001" in done.stderr and "Removed TASK-002" in done.stdout
    assert home.state_file().exists() and not home.state_file("TASK-002").exists()


def test_help_is_grouped_by_job_with_the_daily_commands_first(home):
    groups = re.findall(r"(?m)^\S.*\n((?:  +\S.*\n)+)", home.orc("--help").stdout)
    groups = [re.findall(r"(?m)^  +([a-z]+(?: [a-z]+)?)  ", group) for group in groups]
    groups = [group for group in groups if group]
    assert len(groups) >= 3 and {"status", "continue"} <= set(groups[0])
    names = [name for group in groups for name in group]
    assert len(names) == len(set(names)) and {"new", "merge", "export", "doctor"} < set(names)


@pytest.mark.parametrize("slip, meant", [("stauts", "status"), ("queue rnu", "queue run")])
def test_a_mistyped_command_gets_a_suggestion_and_no_more(home, slip, meant):
    done = home.orc(*slip.split(), code=2)
    assert f"Did you mean `{meant}`" in done.stderr and not done.stdout
    assert len(done.stderr.splitlines()) <= 3


def test_an_empty_option_turns_the_repositorys_default_off(home):
    for name, value in (("allow", "Bash"), ("model", "opus"), ("verify", "true")):
        home.git("config", f"orc.{name}", value)
    task = home.task(home.new("Go", "--allow", "", "--model", "", "--verify", ""))
    assert (task["allow"], task["model"], task["verify"]) == ([], None, None)
