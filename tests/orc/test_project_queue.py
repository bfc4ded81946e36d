import re
import shutil
import signal
import time

import pytest
from support.home import wait_for

import orc

WAIT = {"until": "go"}


def queue(home, number, *flags):
    return [home.new(f"Job {n}", "--queue", *flags) for n in range(number)]


def statuses(home):
    return [task.status for task in orc.TaskStore(str(home.project)).tasks()]


def order(home):
    return [int(call["args"][call["args"].index("--name") + 1][5:8]) for call in home.calls()]


def test_first_in_first_out_and_one_failure_stops_no_other(home):
    for _ in range(4):
        home.new()
    home.orc("queue", "add", 3, 1, 4, 2)
    home.orc("queue", "remove", 4)
    assert "not in the queue" in home.orc("queue", "remove", 4, code=1).stderr
    assert [task["task_id"] for task in home.json("queue")] == ["TASK-003", "TASK-001", "TASK-002"]
    home.steps({"crash": 7})
    assert "exit status 7" in home.orc("queue", "run", code=1).stdout
    assert order(home) == [3, 1, 2] and statuses(home) == [
        "completed",
        "completed",
        "failed",
        "created",
    ]
    assert home.json("queue") == [] and "empty" in home.orc("queue", "run").stderr


def test_two_dispatchers_keep_the_limit_and_start_each_task_once(home):
    queue(home, 5, "--worktree")
    home.steps(default=WAIT)
    dispatchers = [home.start("queue", "run") for _ in range(2)]
    wait_for(lambda: len(home.calls()) == 2)
    orc.Dispatcher(
        orc.Project.around(str(home.project))
    ).step()  # a third finds no free slot either
    assert statuses(home) == ["running"] * 2 + ["queued"] * 3
    home.release()
    assert [child.wait(60) for child in dispatchers] == [0, 0]
    assert sorted(order(home)) == [1, 2, 3, 4, 5] and all(
        "--worktree" in call["args"] for call in home.calls()
    )


def test_tasks_that_share_a_directory_take_turns(home):
    (home.project / "src").mkdir()
    (
        home.new("One", "--queue"),
        home.new("Two", "--queue", "--dir", "src"),
        home.new("Three", "--queue", "--worktree"),
    )
    home.steps(default=WAIT)
    child = home.start("queue", "run", "--parallel", 3)
    wait_for(lambda: len(home.calls()) == 2)
    assert statuses(home) == ["running", "queued", "running"]
    home.release()
    assert child.wait(60) == 0


def test_a_usage_limit_suspends_and_everything_waits(home):
    queue(home, 2)
    home.steps({"limit": 3600, "think": 60})
    child, store = home.start("queue", "run"), orc.TaskStore(str(home.project))
    assert any("Waiting for the usage limit to reset at" in line for line in child.stdout)
    orc.Dispatcher(orc.Project(store)).step()
    assert statuses(home) == ["queued", "queued"] and order(home) == [1]
    with orc.Project(store, print).editing("TASK-001") as task:  # the hour is over
        task.not_before = task.limits["claude"] = orc.timestamp(time.time() - 1)
    assert child.wait(60) == 0
    assert order(home) == [1, 1, 2] and "--resume" in home.calls()[1]["args"]


@pytest.mark.parametrize("command, action", [("queue remove", "dequeue"), ("rm", "remove")])
def test_the_queue_starts_none_of_the_tasks_that_one_command_removes(
    home, monkeypatch, command, action
):
    queue(home, 3)
    project = orc.Project.around(str(home.project))
    with project.editing("TASK-001") as task:  # its usage limit is all that holds the others back
        task.not_before = orc.timestamp(time.time() + 3600)
    remove, started = getattr(orc.Project, action), []

    def remove_and_dispatch(*arguments):
        result = remove(*arguments)
        orc.Dispatcher(project).step()
        return result

    monkeypatch.setattr(orc.Project, action, remove_and_dispatch)
    monkeypatch.setattr(orc.Dispatcher, "start", lambda _, name: started.append(name))
    monkeypatch.chdir(home.project)
    assert orc.dispatch([*command.split(), "1", "2"]) == 0
    assert started == ["TASK-003"]


def test_endless_retries_fail_the_task(home):
    queue(home, 1)
    home.steps(
        {
            "emit": [
                {"type": "system", "subtype": "api_retry", "attempt": 11, "error_status": 529}
            ],
            "think": 60,
        }
    )
    assert "529" in home.orc("queue", "run", code=1).stdout


def test_a_slice_makes_way_only_while_others_wait(home):
    queue(home, 2)
    home.steps(WAIT, {}, {"bash": ["sleep 1.5", "true"]})
    home.orc("queue", "run", "--parallel", 1, "--slice", 0.01)
    assert order(home) == [1, 2, 1] and home.task()["session_id"] in home.calls()[2]["args"]


def test_ctrl_c_pauses_all_and_a_kill_loses_nothing(home):
    queue(home, 3, "--worktree")
    home.steps(default=WAIT)
    child = home.start("queue", "run")
    home.wait_tool(), home.wait_tool("TASK-002")
    child.send_signal(signal.SIGINT)
    assert child.wait(30) == 3 and statuses(home) == ["queued"] * 3
    child = home.start("queue", "run")
    wait_for(lambda: len(home.calls()) == 4)
    child.kill()
    orc.send_signal(orc.TaskStore(str(home.project)).lease_holder("TASK-001")["pid"], "SIGKILL")
    home.wait_status("interrupted")
    home.release()
    home.orc("queue", "run")
    assert statuses(home) == ["completed"] * 3 and not (home.fake / "overlaps.jsonl").exists()
    assert all(
        len(orc.TaskStore(str(home.project)).load(f"TASK-00{n}").session_ids) == 1
        for n in (1, 2, 3)
    )


def test_on_a_terminal_it_prints_a_line_for_each_change_and_rings_the_bell(home, terminal):
    queue(home, 2, "--worktree")
    home.steps(default=WAIT)
    screen = terminal()
    screen.run("orc queue run")
    screen.wait("TASK-001  running", "TASK-002  running")
    home.release()
    text = screen.wait_exit(0).partition("The queue is empty.")[0]
    assert re.findall(r"TASK-001  (\w+)", text) == ["queued", "running", "completed"]
    assert text.count("completed") == 2
    assert screen.tmux("display", "-p", "#{window_bell_flag}").strip() == "1"


def test_listing_many_tasks_starts_no_git(home):
    home.new("Go", "--worktree", "--run")
    store = orc.TaskStore(str(home.project))
    task = store.load("TASK-001")
    for _ in range(30):
        orc.Project(store).register(task)
    home.orc("list")  # the day's first asks git for orc.keep
    shutil.rmtree(home.home / ".cache")
    home.program("git", f"touch {home.fake}/git-ran")
    assert len(home.json("list")) == 31 and not (home.fake / "git-ran").exists()


def test_a_task_that_could_not_start_never_adopts_a_session(home):
    (home.project / "src").mkdir()
    home.conversation("The user's own", home.project / "src")
    queue(home, 1, "--dir", "src")
    (home.project / "src").rmdir()
    home.orc("queue", "run", code=1)
    (home.project / "src").mkdir()
    home.orc("resume", 1)
    assert "--session-id" in home.calls()[0]["args"]


def test_an_orphaned_agent_is_stopped_before_the_next_task_gets_its_directory(home):
    queue(home, 2)
    home.steps(WAIT)
    child = home.start("queue", "run")
    home.wait_tool()
    child.kill()
    home.pretend_open(home.task()["session_id"], home.calls()[0]["pid"])
    orc.send_signal(orc.TaskStore(str(home.project)).lease_holder("TASK-001")["pid"], "SIGKILL")
    home.orc("queue", "run")
    assert order(home) == [1, 1, 2]


def test_a_reset_in_the_past_is_waited_for_too(home):
    queue(home, 1)
    home.steps({"emit": [{"usage_limit": {"resets_at": 5}}], "think": 60})
    home.start("queue", "run")
    assert orc.parse_time(wait_for(lambda: home.task()["not_before"])) > time.time() + 30
