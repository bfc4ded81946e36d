"""Tasks from the command line, with the fake agent."""

import json
import os
import shutil
import signal
import uuid

import pytest
from support.home import wait_for

import orc

WAIT = {"until": "go"}


def flag(call, name):
    return call["args"][call["args"].index(name) + 1] if name in call["args"] else None


def running(home, *steps, name="TASK-001"):
    home.steps(*(steps or [WAIT]))
    seen = len(home.events(name))
    child = home.start("run", name)
    home.wait_tool(name, seen)
    return child


def paused(home, *flags, weight="trivial"):
    home.new("Fix the login", *flags, weight=weight)
    child = running(home, {**WAIT, "write": {"work": "half"}, "say": "Half way."})
    wait_for(lambda: sum(event["type"] == "tool" for event in home.events()) > 1)
    home.orc("pause", 1)
    assert child.wait() == 3
    return home.task()


def lose(home, session_id):
    for path in list(home.root.rglob(f"{session_id}.jsonl")):
        path.unlink()


def test_phases_iterations_prompts_and_cost(home):
    (home.project / "spec.md").write_bytes(b"\xef\xbb\xbfLine one\r\nLine two\r\n")
    home.steps(
        {"summary": "The plan."}, {"report": "continue"}, {"report": None}, {"summary": "Built."}
    )
    output = home.orc(
        "new", "--weight", "small", "--spec", "spec.md", "--model", "opus", "--run", "--", "-Fix it"
    ).stdout
    task, calls = home.task(), home.calls()
    assert output.startswith("TASK-001\nStarting task TASK-001...\nSession ID: ")
    assert (
        "⏳ implement [iteration 3/30]" in output
        and "> Working on it." in output
        and "Cost: $0.0500" in output
    )
    assert (task["status"], task["phase"], task["cost_usd"]) == ("completed", "test", 0.05)
    sessions = list(task["phase_sessions"].values())
    assert [flag(call, "--session-id") for call in calls] == [
        sessions[0],
        sessions[1],
        None,
        None,
        sessions[2],
    ]
    assert [flag(call, "--resume") for call in calls[2:4]] == [sessions[1]] * 2
    assert all(
        part in calls[4]["prompt"]
        for part in ("-Fix it", "Line one\nLine two", "The plan.", "Built.")
    )
    assert {
        (
            flag(call, "--permission-mode"),
            flag(call, "--model"),
            flag(call, "--allowedTools"),
            flag(call, "--worktree"),
        )
        for call in calls
    } == {("acceptEdits", "opus", None, None)}
    assert json.loads(flag(calls[0], "--json-schema"))["properties"]["status"]["enum"] == [
        "complete",
        "continue",
        "blocked",
    ]
    assert [(row["id"], row["kind"]) for row in home.json("list")] == [("TASK-001", "task")]
    assert [each["label"] for each in task["checkpoints"]] == [
        "start",
        "after spec",
        "after implement",
        "after test",
    ]


@pytest.mark.parametrize("weight, phases", [("TRIVIAL", 1), ("medium", 4), ("large", 5)])
def test_the_weight_gives_the_phases(home, weight, phases):
    home.new("Go", "--run", weight=weight)
    assert len({flag(call, "--session-id") for call in home.calls()}) == phases


@pytest.mark.parametrize(
    "flags, code, message",
    [
        ([" "], 2, "title"),
        (["a", "--weight", "huge"], 2, "trivial, small"),
        (["a", "--max-iterations", "0"], 2, "above 0"),
        (["a", "--budget", "nan"], 2, "above 0"),
        (["a", "--allow=--bare"], 2, "tool names"),
        (["a", "--spec", "none.md"], 1, "not found"),
        (["a", "--dir", "none"], 1, "not a directory"),
    ],
)
def test_bad_options_make_no_task(home, flags, code, message):
    assert message in home.orc("new", *flags, code=code).stderr
    assert home.json("list") == []


def test_the_id_is_saved_before_the_agent_starts_and_confirmed_by_it(home):
    home.new()
    home.program("spy", f'cp {home.state_file()} {home.fake}/seen; exec claude "$@"')
    reported = str(uuid.uuid4())
    home.steps({"id": reported})
    home.orc("run", 1, env={"ORC_CLAUDE": "spy"})
    assert flag(home.calls()[0], "--session-id") in (home.fake / "seen").read_text()
    assert home.task()["session_id"] == reported


def test_an_agent_in_another_directory_is_stopped(home):
    home.steps({"cwd": "/"})
    assert "started in /, not in" in home.orc("new", "Go", "--run", code=1).stderr


def test_blocked_then_answered_then_followed_up(home):
    home.steps({"report": "blocked", "summary": "Which database?"})
    output = home.orc("new", "Go", "--weight", "trivial", "--run", code=3).stdout
    assert (
        "Which database?" in output and "--message" in output and home.task()["status"] == "blocked"
    )
    home.orc("resume", 1, "--message", "SQLite")
    assert "--message" in home.orc("resume", 1, code=1).stderr
    home.orc("resume", 1, "--message", "Add an index")
    first, answer, follow_up = home.calls()
    assert flag(answer, "--resume") == flag(follow_up, "--resume") == flag(first, "--session-id")
    assert (
        "SQLite" in answer["prompt"]
        and "Add an index" in follow_up["prompt"]
        and "SQLite" not in follow_up["prompt"]
    )
    assert home.task()["status"] == "completed"


def test_running_out_of_iterations_or_budget(home):
    home.steps(default={"report": "continue"})
    home.new("Go", "--max-iterations", 2)
    assert (
        "After 2 iterations, the implement phase is not finished"
        in home.orc("run", 1, code=3).stdout
    )
    assert "[iteration 4/4]" in home.orc("resume", 1, code=3).stdout
    home.new("Go", "--budget", 0.025)
    assert "budget of $0.025 is spent" in home.orc("run", 2, code=3).stdout
    assert [flag(call, "--max-budget-usd") for call in home.calls()[4:]] == [
        "0.025000",
        "0.015000",
        "0.005000",
    ]
    home.steps(
        {
            "result": {
                "terminal_reason": "budget_exhausted",
                "is_error": True,
                "structured_output": None,
            }
        },
        {},
    )
    home.orc("resume", 2, code=3)
    home.orc("resume", 2, "--budget", 1)


@pytest.mark.parametrize("worked, calls", [({}, 1), ({"write": {"a": "b"}}, 2)])
def test_a_denied_task_does_not_spin(home, worked, calls):
    home.steps(default={"denied": ["npm test"], "report": "continue", **worked})
    output = home.orc("new", "Go", "--weight", "trivial", "--run", code=3).stdout
    assert (
        "Denied: Bash npm test" in output and "resume TASK-001 --allow 'Bash(npm test:*)'" in output
    )
    assert (home.task()["status"], len(home.calls())) == ("blocked", calls)
    home.steps({})
    home.orc("resume", 1, "--allow", "Bash(npm test:*)")
    assert flag(home.calls()[-1], "--allowedTools") == "Bash(npm test:*)"


@pytest.mark.parametrize(
    "step, cause",
    [
        ({"crash": 9}, "exit status 9"),
        (
            {
                "result": {
                    "is_error": True,
                    "terminal_reason": "api_error",
                    "result": "Please run /login",
                }
            },
            "auth login",
        ),
    ],
)
def test_a_failure_stops_it_with_the_cause_and_it_resumes(home, step, cause):
    home.steps(step)
    home.new()
    assert cause in home.orc("run", 1, code=1).stderr
    task = home.task()
    assert task["status"] == "failed" and cause in task["reason"]
    home.orc("continue")
    assert flag(home.calls()[1], "--resume") == task["session_id"]


def test_graceful_pause_session_command_and_resume(home):
    task = paused(home)
    stored = orc.YamlReader(home.state_file().read_text()).document()
    assert stored["session"]["paused_at"] == task["paused_at"] is not None
    assert stored["resume_context"]["last_response_summary"] == "Half way."
    session = task["session_id"]
    assert home.json("session", 1) == {
        "task_id": "TASK-001",
        "session_id": session,
        "status": "paused",
        "phase": "implement",
        "paused_at": task["paused_at"],
        "resume_commands": {"orc": "orc resume TASK-001", "claude": f"claude --resume {session}"},
    }
    for command in ("session", "show"):
        assert f"cd {home.project} && claude --resume {session}" in home.orc(command, 1).stdout
    output = home.orc("resume", 1).stdout
    assert "Resuming TASK-001 from implement phase..." in output and "[iteration 2/30]" in output
    assert flag(home.calls()[1], "--resume") == session and "Half way." in home.calls()[1]["prompt"]
    assert home.task()["paused_at"] is None
    assert "not running" in home.orc("pause", 1, code=1).stderr


def test_ctrl_c_pauses_and_a_second_one_or_a_deadline_stops_hard(home):
    home.new()
    child = running(home)
    child.send_signal(signal.SIGINT)
    assert child.wait() == 3 and home.task()["status"] == "paused"
    child = running(home, {"bash": ["sleep 100"]})
    child.send_signal(signal.SIGINT)
    wait_for(lambda: "Ctrl+C again" in home.events()[-1]["text"])
    child.send_signal(signal.SIGINT)
    assert child.wait(20) == 3
    child = running(home, {"bash": ["sleep 100"]})
    home.orc("pause", 1, "--timeout", 0.2)
    assert child.wait(20) == 3 and home.task()["status"] == "paused"


def test_a_pause_between_phases_keeps_a_session_to_talk_to(home):
    home.new(weight="small")
    home.steps({"think": 3})
    child = home.start("run", 1)
    wait_for(home.calls)
    child.send_signal(signal.SIGTERM)
    assert child.wait() == 3
    session = home.task()["session_id"]
    assert home.task()["finished_phases"] == ["spec"] and home.transcript(session)
    home.orc("resume", 1, "--message", "Change the plan")
    assert flag(home.calls()[1], "--resume") == session and len(home.calls()) == 4


def test_concurrent_access_detection_and_takeover(home):
    home.new()
    child = running(home)
    for command in ("run", "resume"):
        error = home.orc(command, 1, code=1).stderr
        assert "Task TASK-001 is currently running" in error and "resume TASK-001 --force" in error
    for command in ("rm", "rewind", "merge"):
        home.orc(command, 1, code=1)
    assert home.json("list")[0]["reason"] == "Session is currently running"
    home.orc("resume", 1, "--force")
    assert child.wait() == 3 and not (home.fake / "overlaps.jsonl").exists()


def test_a_claude_started_by_hand_is_not_taken_over(home):
    home.pretend_open(paused(home)["session_id"])
    assert f"pid {os.getpid()}" in home.orc("resume", 1, "--force", code=1).stderr
    assert not home.json("list")[0]["valid"] and home.task()["status"] == "paused"


def test_a_killed_runner_and_its_orphaned_agent(home):
    home.new()
    running(home).kill()
    home.wait_status("interrupted")
    stray = home.calls()[0]["pid"]
    assert orc.processes().start_token(stray) and home.json("list")[0]["valid"]
    assert "outlived its runner" in home.orc("resume", 1).stderr
    assert not orc.processes().start_token(stray) and not (home.fake / "overlaps.jsonl").exists()


def test_detach_and_follow(home):
    home.new()
    home.steps(WAIT)
    home.orc("run", 1, "--detach")
    assert home.task()["status"] == "running"
    follower = home.start("log", 1, "-f")
    home.wait_tool()
    home.release()
    assert "[completed]" in follower.communicate(timeout=30)[0]
    assert "## Claude\n\nWorking on it." in home.orc("log", 1, "--markdown").stdout


def test_a_deleted_transcript_is_put_back(home):
    session = paused(home)["session_id"]
    os.utime(home.transcript(session), (0, 0))
    shutil.rmtree(home.config / "projects")
    assert "restored" in home.orc("resume", 1).stderr
    assert (
        flag(home.calls()[1], "--resume") == session
        and "Half way." in home.transcript(session).read_text()
    )


def test_across_file_systems_the_copy_is_kept_fresh(home, monkeypatch):
    def refuse(*paths):
        raise OSError(18, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    name, backups, agent = home.conversation("Hi"), orc.BackupStore(), orc.AGENTS["claude"]
    backups.hold_for_task(agent, name)
    with open(home.transcript(name), "a") as file:
        file.write("{}\n")
    data = home.transcript(name).read_bytes()
    for left in (b"", data.splitlines(keepends=True)[0]):  # neither may replace the copy
        backups.hold_for_task(agent, name)
        home.transcript(name).write_bytes(left)
        backups.hold_for_task(agent, name), backups.sync(agent, [])
        backups.restore(agent, name)
        assert home.transcript(name).read_bytes() == data


def test_session_expiry_without_a_terminal(home):
    session = paused(home)["session_id"]
    lose(home, session)
    assert (
        "not found or expired. Starting fresh from implement phase" in home.orc("resume", 1).stderr
    )
    assert (
        flag(home.calls()[1], "--session-id") not in (None, session)
        and "Fix the login" in home.calls()[1]["prompt"]
    )


def test_a_session_that_the_agent_cannot_open(home):
    paused(home)
    home.steps({"missing": True})
    assert "Starting fresh" in home.orc("resume", 1).stderr


@pytest.mark.parametrize("choice, status", [("", 0), ("2", 0), ("3", 130)])
def test_session_expiry_offers_three_choices(home, terminal, choice, status):
    lose(home, paused(home)["session_id"])
    screen = terminal()
    screen.run("orc resume 1")
    screen.wait("Choice [1]:", "2. Rewind to previous checkpoint")
    screen.enter(choice)
    screen.wait_exit(status)
    assert (home.project / "work").exists()
    assert home.task()["status"] == ("paused" if status else "completed")


@pytest.mark.parametrize("latest", ["free", "running", "owned"])
def test_with_no_stored_id_it_falls_back_to_continue(home, latest):
    home.new("Another", *["--run"] * (latest == "owned"))
    name = home.conversation("Earlier", ago=1 if latest != "owned" else 9000)
    if latest == "running":
        home.pretend_open(name)
    home.plant("title: Old\nweight: trivial\nstatus: paused\n", "TASK-002")
    said = home.orc("resume", 2).stderr
    assert {"free": "using --continue", "running": "is running", "owned": "belongs to TASK-001"}[
        latest
    ] in said
    assert (
        ("--continue" in home.calls()[-1]["args"])
        == (home.task(2)["session_id"] == name)
        == (latest == "free")
    )


def test_picking_a_finished_task_opens_its_session(home):
    home.new("Go", "--run", weight="small")
    task = home.task()
    home.orc("continue")
    assert home.calls()[-1]["args"] == ["--resume", task["session_id"]]
    earlier = task["phase_sessions"]["spec"]
    assert home.orc("continue", "--session", earlier[:8], "--print").stdout.endswith(
        f"--resume {earlier}\n"
    )
    assert [row["id"] for row in home.json("list", "--all", cwd=home.root)] == ["TASK-001"]


def test_attach_pauses_and_follows_clear(home):
    home.new()
    child, cleared = running(home), str(uuid.uuid4())
    hook = json.dumps({"source": "clear", "session_id": cleared})
    home.program(
        "clearing",
        f"echo '{hook}' >> {home.state_file().with_name('starts.jsonl')}; exec claude \"$@\"",
    )
    said = home.orc("attach", 1, env={"ORC_CLAUDE": "clearing"}).stderr
    assert "Orc execution will pause" in said and "needs a terminal" in said
    assert (
        child.wait() == 3 and home.calls()[1]["prompt"] is None and flag(home.calls()[1], "--name")
    )
    assert (home.task()["status"], home.task()["session_id"]) == ("paused", cleared)


def test_attach_tells_the_agent_of_a_rewind(home):
    home.new("Go", "--run")
    store = orc.TaskStore(str(home.project))
    task = store.load("TASK-001")
    task.undone = "Its files were rewound."
    store.save(task)
    home.orc("attach", 1)
    assert flag(home.calls()[-1], "--append-system-prompt") == task.undone


def test_a_spec_outside_the_project_keeps_its_whole_path(home):
    spec = home.root / "spec.md"
    spec.write_text("Do it")
    home.new("Go", "--spec", spec)
    assert home.task()["spec_files"] == [str(spec)]


def test_copying_the_session_id(home, terminal):
    home.new("Go", "--run")
    session = home.task()["session_id"]
    home.program("pbcopy", f"cat > {home.fake}/clipboard")
    assert "copied" in home.orc("session", 1, "--copy").stdout
    assert (home.fake / "clipboard").read_text() == session
    assert session in home.orc("session", 1, "--copy", env={"SSH_TTY": "x"}, code=1).stderr
    screen = terminal()
    screen.tmux("set", "-g", "set-clipboard", "on")
    screen.run("SSH_TTY=x orc session 1 --copy")
    assert f"then copy: {session}" in screen.wait_exit(0)  # some terminals ignore the code
    assert screen.tmux("show-buffer") == session


def test_checkpoints_touch_nothing_and_a_rewind_can_be_undone(home):
    def git_state():
        return [
            home.git(*words.split())
            for words in ("ls-files --stage", "for-each-ref refs/heads refs/stash", "reflog")
        ]

    (home.project / "staged").write_text("mine")
    home.git("add", "staged")
    (home.project / "untracked").write_text("mine")
    before = git_state()
    home.steps(
        {"write": {"plan": "1"}}, {"write": {"README": "new", "untracked": "theirs", "a/b": "2"}}
    )
    home.new("Go", "--run", weight="small")
    assert "after implement" in home.orc("show", 1).stdout
    assert (
        "+theirs" in home.orc("diff", 1).stdout
        and "staged" not in home.orc("diff", 1, "--stat").stdout
    )
    (home.project / "later").write_text("typed since")
    assert (
        "delete     later" in home.orc("rewind", 1, 2, "--dry-run").stdout
        and (home.project / "later").exists()
    )
    undo = home.orc("rewind", 1, 2).stdout.split()[-1]
    assert {path.name for path in home.project.glob("[!.]*")} == {
        "README",
        "staged",
        "untracked",
        "plan",
    }
    assert (home.project / "untracked").read_text() == "mine"
    assert (home.task()["status"], home.task()["finished_phases"]) == ("paused", ["spec"])
    home.orc("rewind", 1, undo)
    assert (home.project / "later").read_text() == "typed since" and home.task()[
        "status"
    ] == "completed"
    assert "no checkpoint 99" in home.orc("rewind", 1, 99, code=1).stderr
    shutil.rmtree(home.config / "projects")
    home.orc("rm", 1)
    assert git_state() == before and home.git("for-each-ref", "refs/orc/TASK-001") == ""
    kept = home.git("for-each-ref", "--format=%(refname)", "refs/orc/removed")
    assert home.git("show", f"{kept}:later") == "typed since"
    assert (home.project / "a/b").exists() and len(home.json("list", "--hidden")) == 3


def test_outside_git_and_before_the_first_commit(home):
    for name in ("plain", "unborn"):
        (home.root / name).mkdir()
    home.git("init", "-q", cwd=home.root / "unborn")
    for name, checkpoints in (("plain", 0), ("unborn", 2)):
        home.new("Go", "--run", cwd=home.root / name)
        assert len(home.json("show", 1, cwd=home.root / name)["checkpoints"]) == checkpoints
    assert (
        "not in a git repository" in home.orc("rewind", 1, cwd=home.root / "plain", code=1).stderr
    )


def test_a_rewind_asks_before_it_touches_later_work(home, terminal):
    home.new("Go", "--run")
    (home.project / "later").write_text("mine")
    screen = terminal()
    screen.run("orc rewind 1")
    screen.wait("[y/N]", "later  (changed since the task stopped)")
    screen.keys("Enter")
    screen.wait_exit(130)
    assert (home.project / "later").exists()


def test_denials_are_reported_at_the_end_and_a_bare_command_is_no_rule(home):
    home.steps(default={"denied": ["make > log"]})
    assert "Permissions were denied" in home.orc("new", "Go", "--run").stdout
    home.new("Go", "--queue")
    told = home.orc("queue", "run").stdout
    assert "--allow 'Bash(make > log)'" in told and "every command" not in told
    home.steps(default={"denied": ["make $(cat goal)"]})  # no rule can name just that
    assert "Bash permits every command" in home.orc("new", "Go", "--run").stdout
    assert "Bash(npm test:*)" in home.orc("new", "Go", "--allow", "npm test", code=2).stderr
    home.new("Go", "--allow", "mcp__notes__*", "--allow", "Bash(git *) Edit,Write")


def test_a_closed_pipe_pauses_and_a_shared_directory_is_pointed_out(home):
    home.new(), home.new()
    running(home)
    assert "TASK-001 is running in the same directory" in home.orc("run", 2).stderr
    home.orc("pause", 1)
    child = home.start("run", home.new())
    child.stdout.close()
    assert child.wait() == 0 and home.task("3")["status"] == "paused"


def test_a_rewind_saves_the_files_that_git_was_told_not_to_see(home):
    (home.project / ".env").write_text("old")
    home.steps({"write": {".gitignore": ".env\n"}})
    home.new("Go", "--run")
    home.git("update-index", "--assume-unchanged", "README")
    for name in (".env", "README"):
        (home.project / name).write_text("new")
    undo = home.orc("rewind", 1, 1).stdout.split()[-1]
    assert (home.project / ".env").read_text() == "old"
    home.orc("rewind", 1, undo)
    assert [(home.project / name).read_text() for name in (".env", "README")] == ["new"] * 2


def test_any_text_from_claude_can_be_stored(home):
    home.steps({"say": "a\0", "report": "blocked", "summary": "b\0\ud83d\x85"})
    home.new("Go", "--run", code=3)
    assert home.task()["reason"] == "b\0\ud83d\x85"
    home.orc("resume", 1)


@pytest.mark.parametrize("way_on", ["exits", "hangs"])
def test_a_phase_ends_at_its_report_but_the_next_waits_for_the_agents_exit(home, way_on):
    home.steps({"linger": "go", "write": {"plan": "text"}})
    child = home.start("run", home.new(weight="small"))
    wait_for(lambda: "after-spec" in home.git("log", "--all", "--format=%f"))
    assert home.task()["finished_phases"] == ["spec"] and len(home.calls()) == 1
    if way_on == "exits":
        home.release()
        assert child.wait() == 0 and len(home.calls()) == 3
    else:
        home.orc("pause", 1, "--timeout", 0)
        assert child.wait() == 3 and not orc.processes().start_token(home.calls()[0]["pid"])
        assert home.task()["cost_usd"] == 0.01


def test_the_last_checkpoint_has_what_the_agent_wrote_after_its_report(home):
    home.steps({"linger": "go"})
    child = home.start("run", home.new())
    wait_for(lambda: home.task()["finished_phases"])
    home.release()
    assert child.wait() == 0 and "by-a-closing-hook" in home.orc("diff", 1).stdout
    assert [each["label"] for each in home.task()["checkpoints"]] == ["start", "after implement"]


def test_a_takeover_with_a_bad_option_leaves_the_runner_at_work(home):
    home.new()
    child = running(home)
    assert "allow should be" in home.orc("resume", 1, "--force", "--allow", "ls", code=2).stderr
    home.release()
    assert child.wait() == 0


def test_denials_are_in_the_last_line_in_list_and_in_show(home):
    home.steps({"denied": ["npm test"], "summary": "Untested, but written."})
    last = home.orc("run", home.new()).stdout.splitlines()[-1]
    for text in (last, " ".join(home.orc("list").stdout.split()), home.orc("show", 1).stdout):
        assert "resume TASK-001 --allow 'Bash(npm test:*)'" in text
    assert "Untested, but written." in home.orc("show", 1).stdout
    home.run("sh", "-c", last.partition("go on: ")[2])
    assert "allowed now" in home.calls()[-1]["prompt"] and home.json("list")[0]["warning"] is None


def test_a_pause_that_overtakes_its_run_holds_it_back(home):
    home.new()
    child = home.spawn("sh", "-c", "until test -e go; do sleep 0.02; done; exec orc run 1")
    home.orc("pause", 1, code=1)
    (home.project / "go").touch()
    assert child.wait(30) == 3 and not home.calls()
    home.orc("run", 1)
