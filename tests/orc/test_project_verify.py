"""A task's set-up, check and notification."""

import pytest
from support.claude_provider import prompts
from support.home import wait_for

import orc


def test_a_failed_verify_command_goes_back_to_the_same_session(home):
    home.steps({}, {"write": {"fixed": "x"}})
    done = home.orc(
        "new", "Go", "--weight=trivial", "--verify", "echo 3 failed; test -e fixed", "--run"
    )
    first, second = home.calls()
    assert "3 failed\n</output>" in second["prompt"] and first["args"][5] == second["args"][5]
    assert "Its verify command passed" in done.stdout and home.task()["verified"] is True
    assert "3 failed" in home.orc("log", 1).stdout
    home.orc("rewind", 1, 1)
    assert home.task()["verified"] is False and home.task(home.new())["verified"] is None


@pytest.mark.parametrize("limit", [["--max-iterations", 2], ["--budget", 0.015]])
def test_a_task_whose_verify_command_never_passes_is_not_completed(home, limit):
    home.new("Go", "--verify", "false", *limit, "--run", code=3)
    assert (home.task()["status"], home.task()["verified"], len(home.calls())) == (
        "blocked",
        False,
        2,
    )
    assert home.orc("list").stdout.startswith("! ")


def test_a_failed_set_up_stops_the_task_with_its_output(home):
    done = home.orc("new", "Go", "--setup", "echo no npm; test -e npm", "--run", code=1)
    assert "no npm" in done.stderr and not home.calls() and home.orc("list").stdout.startswith("✗ ")
    (home.project / "npm").touch()
    home.orc("resume", 1)
    assert home.orc("log", 1).stdout.count("Running the set-up") == 2


@pytest.mark.parametrize(
    "step, status",
    [({}, "completed"), ({"report": "blocked"}, "blocked"), ({"crash": 7}, "failed")],
)
def test_a_notify_command_gets_its_facts_in_the_environment(home, step, status):
    home.steps(step)
    title, command = (
        "$(touch planted) `touch planted`",
        'echo "$ORC_TASK $ORC_STATUS $ORC_TITLE" > ../told; false',
    )
    home.new(title, "--notify", command, "--queue")
    home.orc("queue", "run", code=None)
    assert (home.root / "told").read_text() == f"TASK-001 {status} {title}\n"
    assert home.task()["status"] == status and not (home.project / "planted").exists()
    assert "notify command failed" in home.orc("log", 1).stdout


def test_a_notify_command_may_act_on_its_task(home):
    home.steps({"write": {"new": "x"}})
    home.new("Go", "--worktree", "--notify", 'orc merge "$ORC_TASK"', "--run")
    assert (home.project / "new").exists()


@pytest.mark.parametrize("kind", ["setup", "verify", "notify"])
def test_each_command_stops_on_a_pause_and_at_its_limit(home, kind):
    home.new("Go", f"--{kind}", "sleep 600 & echo $! > pid; wait", "--max-iterations", 1)
    child = home.start("run", 1)
    pid = int(
        wait_for(lambda: (home.project / "pid").exists() and (home.project / "pid").read_text())
    )
    assert home.orc("list").stdout[0] == ("·" if kind == "notify" else "●")
    home.orc("pause", 1)
    assert child.wait(30) == (0 if kind == "notify" else 3)
    wait_for(lambda: not orc.processes().start_token(pid))
    home.git("config", "orc.timeout", "0.2")
    home.orc("resume", 1, "--message", "Again", code=None)
    assert "time limit of 0.2 s" in home.orc("log", 1).stdout


def test_defaults_come_from_git_config_and_never_from_a_tracked_file(home):
    defaults = {"verify": "make test", "worktree": "yes", "model": "opus", "allow": "WebFetch"}
    for key, value in defaults.items():
        home.git("config", f"orc.{key}", value)
    task = home.task(home.new())
    assert (task["verify"], task["model"], task["allow"]) == ("make test", "opus", ["WebFetch"])
    plain = home.task(home.new("Go", "--verify", "", "--no-worktree"))
    assert task["worktree"] and not plain["worktree"] and plain["verify"] is None
    (home.project / "shared").write_text("[orc]\nsetup = touch planted\n")
    home.commit("Plant"), home.git("config", "include.path", "../shared")
    assert "tracked file" in home.orc("new", "Go", code=1).stderr


def test_real_set_up_verify_notify_and_undo(real):
    check = "test -e fixed || { echo '[[write fixed x]]'; false; }"
    commands = (
        "--setup",
        "echo ready > set",
        "--verify",
        check,
        "--notify",
        f"touch {real.root}/told",
    )
    real.new("[[write first x]]", "--worktree", *commands, "--run")
    assert real.task()["verified"] and (real.root / "told").exists()
    assert "its verify command" in prompts(real.provider.requests()[-1])[-1]
    real.orc("merge", 1), real.orc("rm", 1)
    assert (real.project / "fixed").exists() and real.json("list") == []
    real.orc("undo"), real.orc("undo")
    real.orc("resume", 1, "--message", "[[say More]]")
    assert "[[write first x]]" in prompts(real.provider.requests()[-1])[0]
    assert not (real.project / "fixed").exists()
