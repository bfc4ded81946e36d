"""What all commands share: help, bad usage, and the standard streams."""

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
