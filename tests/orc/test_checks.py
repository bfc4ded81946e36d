"""A task's set-up, check and notification, and saying no more than is true of it."""

import json
import os

import pytest
from support.claude_provider import prompts
from support.home import wait_for

import orc


def test_a_failed_check_goes_back_to_the_same_conversation(home):
    home.steps({}, {"write": {"fixed": "x"}})
    done = home.orc(
        "new", "Go", "--weight=trivial", "--verify", "echo 3 failed; test -e fixed", "--run"
    )
    first, second = home.calls()
    assert "3 failed\n</output>" in second["prompt"] and first["args"][5] == second["args"][5]
    assert "Its check passed" in done.stdout and home.task()["verified"] is True
    assert "3 failed" in home.orc("log", 1).stdout
    home.orc("rewind", 1, 1)
    assert home.task()["verified"] is False and home.task(home.new())["verified"] is None


@pytest.mark.parametrize("limit", [["--max-iterations", 2], ["--budget", 0.015]])
def test_a_task_whose_check_never_passes_is_not_completed(home, limit):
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
def test_a_notification_gets_its_facts_in_the_environment(home, step, status):
    home.steps(step)
    title, command = (
        "$(touch planted) `touch planted`",
        'echo "$ORC_TASK $ORC_STATUS $ORC_TITLE" > ../told; false',
    )
    home.new(title, "--notify", command, "--queue")
    home.orc("queue", "run", code=None)
    assert (home.root / "told").read_text() == f"TASK-001 {status} {title}\n"
    assert home.task()["status"] == status and not (home.project / "planted").exists()
    assert "notification failed" in home.orc("log", 1).stdout


def test_a_notification_may_act_on_its_task(home):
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
    assert home.orc("list").stdout[0] == ("✓" if kind == "notify" else "●")
    home.orc("pause", 1)
    assert child.wait(30) == (0 if kind == "notify" else 3)
    wait_for(lambda: not orc.process_start(pid))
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


def test_commands_in_a_state_that_orc_did_not_write_wait_for_acceptance(home):
    home.state_file().parent.mkdir(parents=True)
    home.state_file().write_text("weight: trivial\ntask_commands:\n  setup: touch planted\n")
    assert "setup: touch planted" in home.orc("run", 1, code=1).stderr
    assert not (home.project / "planted").exists()
    home.orc("run", 1, "--accept")
    assert (home.project / "planted").exists()


def test_denials_are_in_the_last_line_in_list_and_in_show(home):
    home.steps({"denied": ["npm test"], "summary": "Untested, but written."})
    last = home.orc("run", home.new()).stdout.splitlines()[-1]
    for text in (last, " ".join(home.orc("list").stdout.split()), home.orc("show", 1).stdout):
        assert "resume TASK-001 --allow 'Bash(npm test:*)'" in text
    assert "Untested, but written." in home.orc("show", 1).stdout
    home.run("sh", "-c", last.partition("go on: ")[2])
    assert "allowed now" in home.calls()[-1]["prompt"] and home.json("list")[0]["warning"] is None


def test_stdin_another_repository_and_a_detached_queue(home):
    other = home.root / "other"
    home.git("init", "-q", other)
    home.orc("new", "-", "--dir", other, "--queue", input="\ufeffTwo\r\nlines\r\n")
    assert not (home.project / ".orc").exists()
    home.project = other
    home.orc("queue", "run", "--detach")
    assert home.wait_status("completed")["title"] == "Two\nlines"
    assert "closed" in home.orc("new", "Go", "--allow", "Bash(npm test", code=2).stderr


def test_a_pause_that_overtakes_its_run_holds_it_back(home):
    home.new()
    child = home.spawn("sh", "-c", "until test -e go; do sleep 0.02; done; exec orc run 1")
    home.orc("pause", 1, code=1)
    (home.project / "go").touch()
    assert child.wait(30) == 3 and not home.calls()
    home.orc("run", 1)


def test_a_task_removed_while_its_lease_is_awaited_is_missing(home):
    store = orc.Store(str(home.project))
    name = store.resolve(home.new())
    home.orc("rm", 1)
    with pytest.raises(orc.OrcError, match="no task TASK-001"):
        orc.take_lease(store, name, print)


UUID = "550e8400-e29b-41d4-a716-446655440000"


@pytest.mark.parametrize(
    "text, attribute, value",
    [
        ("Status: paused", "status", "paused"),
        (f"Session:\n  ID: {UUID}", "session_id", UUID),
        (f"session:\nid: {UUID}", "session_id", UUID),
        ("budget: 2.50", "budget", 2.5),
        ("Max-Iterations: 3", "max_iterations", 3),
        ("title: No", "title", "No"),
        ("Title: 1.10  # a version", "title", "1.10"),
        ("id: 7", "document", {"id": 7}),
        (
            "status: created\nStatus: paused",
            "remarks",
            ["state.yaml, line 2: `Status` is ignored, since `status` is set. Remove one."],
        ),
        (
            "Status: asleep",
            "remarks",
            ["state.yaml, line 1: `Status` is ignored; check its value."],
        ),
    ],
)
def test_keys_and_values_as_people_type_them(text, attribute, value):
    assert getattr(orc.load_task(text, "TASK-001", "/"), attribute) == value


@pytest.mark.parametrize(
    "text, cause",
    [
        ("title: `make` fails", "cannot begin with `"),
        ("version: 0", "no version 0"),
        ("version: 2", "newer"),
    ],
)
def test_a_refusal_names_the_true_cause(text, cause):
    with pytest.raises(orc.OrcError, match=cause):
        orc.load_task(text, "TASK-001", "/")


def test_an_old_client_is_refused_for_tasks_alone(home):
    home.env["FAKE_VERSION"] = "2.1.100"
    for words in (["run", home.new()], ["doctor"]):
        assert "2.1.100 is too old" in home.orc(*words, code=1).text
    assert not home.calls()
    home.orc("continue", "--session", home.conversation("Hi"))


@pytest.mark.parametrize("place", ["settings.json", "settings.local.json", "managed-settings.json"])
def test_the_clean_up_period_is_read_wherever_it_is_set(home, monkeypatch, place):
    home.conversation("Hi", ago=3 * orc.DAY)
    monkeypatch.setattr(orc, "MANAGED_FOLDER", str(home.root))
    folder = home.root if place.startswith("managed") else home.project / ".claude"
    os.makedirs(folder, exist_ok=True)
    (folder / place).write_text(json.dumps({"cleanupPeriodDays": 5}))
    assert "in 2 days" in orc.Survey(str(home.home), True).rows()[0].warning


def test_real_set_up_check_notification_and_undo(real):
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
    assert "its check" in prompts(real.provider.requests()[-1])[-1]
    real.orc("merge", 1), real.orc("rm", 1)
    assert (real.project / "fixed").exists() and real.json("list") == []
    real.orc("undo"), real.orc("undo")
    real.orc("resume", 1, "--message", "[[say More]]")
    assert "[[write first x]]" in prompts(real.provider.requests()[-1])[0]
    assert not (real.project / "fixed").exists()
