"""Main stays green, and another agent takes over at a usage limit."""

import json
import re
import sys
import time
from pathlib import Path

import pytest
from support.home import read_jsonl, wait_for
from support.web import Server

import orc

STALE = "changed since it was verified"
# Every file `uses-NAME` needs the line NAME in `lib`.
CHECK = (
    'for f in uses-*; do [ ! -e "$f" ] || grep -qx "${f#uses-}" lib'
    ' || { echo "no function ${f#uses-}"; exit 1; }; done'
)
LIMITED = {"limit": 3600, "think": 60}


def worked(home, files, *flags):
    """The folder of a new task that has written those files in its worktree."""
    home.steps({"write": files})
    return Path(home.task(home.new("Go", "--worktree", *flags, "--run"))["directory"])


def committed(home, name, text):
    (home.project / name).write_text(text)
    home.commit(f"Write {name}")


def main_of(home):
    return home.git("rev-parse", "main"), home.git("status", "--short")


def counted(home, command="true"):
    """The command, and a way to ask how often it has run."""
    runs = home.root / "runs"
    runs.touch()
    return f"echo >> {runs}; {command}", lambda: len(runs.read_text())


def rename_and_use(home, *flags):
    """Two tasks that pass alone and fail together."""
    committed(home, "lib", "add\n")
    worked(home, {"lib": "plus\n"}, "--verify", CHECK, *flags)
    return worked(home, {"uses-add": "x"}, "--verify", CHECK, *flags)


def in_conflict(home, *flags):
    path = worked(home, {"README": "task\n", "new": "x"}, *flags)
    committed(home, "README", "mine\n")
    return path


# A pass belongs to its files ######################################################################


@pytest.mark.parametrize("change", ["echo more >> new", "echo > other", "rm new", "chmod +x new"])
def test_a_pass_does_not_outlast_a_change(home, change):
    path = worked(home, {"new": "x\n", "second": "x"}, "--verify", "true")
    assert home.task()["verified"] is True and "· verified" in home.orc("status").stdout
    home.run("sh", "-c", change, cwd=path)
    assert home.task()["verified"] is False
    for screen in (home.orc("show", 1).stdout, home.orc("status").stdout):
        assert STALE in screen and "· verified" not in screen
    assert STALE in home.json("status")[0]["detail"]


def test_a_pass_holds_for_the_same_files_however_they_got_there(home):
    committed(home, ".gitignore", "cache\n")
    path = worked(home, {"new": "x"}, "--verify", "true")
    (path / "new").write_text("y")
    assert home.task()["verified"] is False
    (path / "new").write_text("x"), (path / "cache").write_text("ignored")
    home.commit("The same files", path)
    assert home.task()["verified"] is True and STALE not in home.orc("show", 1).stdout


def test_what_the_verify_command_itself_writes_is_no_change_since(home):
    worked(home, {"new": "x"}, "--verify", "echo > report.xml")
    assert home.task()["verified"] is True


def test_a_pass_in_a_shared_checkout_is_outdated_too(home):
    home.steps({"write": {"new": "x"}})
    home.new("Go", "--verify", "true", "--run")
    assert home.task()["verified"] is True
    (home.project / "new").write_text("y")
    assert home.task()["verified"] is False and STALE in home.orc("show", 1).stdout


# The verify command of a merge ####################################################################


def test_a_result_that_has_passed_is_not_verified_again(home):
    check, runs = counted(home)
    worked(home, {"new": "x"}, "--verify", check)
    home.orc("merge", 1)
    assert runs() == 1 and home.task()["verified"] is True


def test_files_that_changed_since_they_passed_are_verified_before_they_merge(home):
    path = worked(home, {"new": "good\n"}, "--verify", "cat new; grep -q good new")
    (path / "new").write_text("broken by hand\n")
    before = main_of(home)
    assert "broken by hand" in home.orc("merge", 1, code=1).stderr and main_of(home) == before
    (path / "new").write_text("good again\n")
    home.orc("merge", 1)
    assert (home.project / "new").read_text() == "good again\n"
    assert home.task()["verified"] is True


def test_two_that_pass_alone_do_not_break_main_together(home):
    path = rename_and_use(home)
    error = home.orc("merge", 1, 2, code=1).stderr
    assert all(words in error for words in ("no function add", "--resolve", "--no-verify"))
    assert [home.task(n)["merged"] for n in (1, 2)] == [True, False]
    assert not (home.project / "uses-add").exists() and home.git("status", "--short") == ""
    assert (path / "lib").read_text() == "plus\n"  # so that the failure can be reproduced there
    assert len(home.git("worktree", "list").splitlines()) == 3
    assert [each["subject"] for each in home.json("undo", "--list")] == ["TASK-001"]


def test_after_a_failed_verify_command_the_next_step_is_not_the_same_merge_again(home):
    path = rename_and_use(home)
    home.orc("merge", 1, 2, code=1)
    assert "--resolve" in home.task(2)["next"]["command"]
    assert "· verified" not in home.orc("status").stdout
    (path / "uses-add").rename(path / "uses-plus")
    home.orc("merge", 2)


def test_the_page_verifies_a_merge_too(home):
    rename_and_use(home)
    server = Server(home)
    server.call("POST", "/api/tasks/1/merge", {})
    assert "no function add" in server.call("POST", "/api/tasks/2/merge", {}, status=409)["error"]
    server.call("POST", "/api/tasks/2/merge", {"no_verify": True})


def test_no_verify_skips_the_verify_command(home):
    rename_and_use(home)
    home.orc("merge", 1, 2, "--no-verify")
    assert (home.project / "uses-add").exists()


@pytest.mark.parametrize("folder", [".", "web"])
def test_the_verify_command_sees_what_main_would_become_where_the_set_up_has_run(home, folder):
    (home.project / "web").mkdir()
    committed(home, "web/.gitignore", "ready\n"), committed(home, ".gitignore", "ready\n")
    seen = home.root / "seen"
    commands = "--setup", "echo > ready", "--verify", f"test -e ready && ls > {seen}"
    worked(home, {"new": "x"}, "--dir", folder, *commands)
    committed(home, f"{folder}/later", "x")
    (home.project / folder / "uncommitted").write_text("x")
    home.orc("merge", 1)
    assert {"ready", "new", "later"} <= set(seen.read_text().split())
    assert "uncommitted" not in seen.read_text() and not (home.project / folder / "ready").exists()


def test_what_the_verify_command_of_a_merge_writes_does_not_reach_main(home):
    worked(home, {"new": "x"}, "--verify", "[ ! -e later ] || { echo > junk; echo > README; }")
    committed(home, "later", "x")
    assert "junk" in home.orc("merge", 1, code=1).stderr
    assert home.git("ls-files").split() == ["README", "later"]
    assert (home.project / "README").read_text() == "hello\n" and main_of(home)[1] == ""


def test_a_commit_on_main_during_the_verify_command_is_not_lost(home):
    commit = f"git -C {home.project} commit -q --allow-empty -m Meanwhile"
    once = f"[ ! -e later ] || ! mkdir {home.root}/once || {commit}"
    worked(home, {"new": "x"}, "--verify", once)
    committed(home, "later", "x")
    done = home.orc("merge", 1, code=None)
    assert "Meanwhile" in home.git("log", "--format=%s") and main_of(home)[1] == ""
    assert (home.project / "new").exists() == (done.returncode == 0)


def test_a_merge_runs_no_verify_command_that_was_not_accepted(home):
    worked(home, {"new": "x"}, "--verify", "echo mine")
    committed(home, "later", "x")
    state = home.state_file().read_text()
    home.state_file().write_text(state.replace("echo mine", f"touch {home.root}/planted"))
    assert "--accept" in home.orc("merge", 1, code=1).stderr
    assert not (home.root / "planted").exists() and not (home.project / "new").exists()


# merge --resolve ##################################################################################


@pytest.mark.parametrize("flags", [[], ["--verify", "test -e new"]])
def test_resolve_gives_the_agent_the_conflict_and_then_merges(home, flags):
    path = in_conflict(home, *flags)
    assert "merge TASK-001 --resolve" in home.orc("merge", 1, code=1).stderr
    assert "--resolve" in home.task()["next"]["command"]
    home.steps({"bash": [f"cp README {home.root}/seen; echo both > README"]})
    home.orc("merge", 1, "--resolve")
    call = home.calls()[-1]
    assert "README" in call["prompt"] and "--resume" in call["args"] and call["cwd"] == str(path)
    assert re.search(r"(?s)<{7}.*task.*mine.*>{7}", (home.root / "seen").read_text())
    assert (home.project / "README").read_text() == "both\n" and (home.project / "new").exists()
    assert home.task()["merged"] and main_of(home)[1] == ""
    assert "<<<<<<<" not in home.git("log", "-p", "main")
    home.orc("undo")
    assert (home.project / "README").read_text() == "mine\n"


def test_resolve_gives_the_agent_the_failed_verify_command_and_then_merges(home):
    rename_and_use(home)
    home.orc("merge", 1, 2, code=1)
    home.steps({"bash": ['mv uses-add "uses-$(cat lib)"']})
    home.orc("merge", 2, "--resolve")
    assert "no function add" in home.calls()[-1]["prompt"] and len(home.calls()) == 3
    assert home.git("ls-files").split() == ["README", "lib", "uses-plus"]


def test_resolve_runs_the_set_up_again_on_what_main_brought(home):
    committed(home, ".gitignore", "installed\n"), committed(home, "needs", "1")
    in_conflict(home, "--setup", "cp needs installed", "--verify", "cmp needs installed")
    committed(home, "needs", "2")
    home.steps({"write": {"README": "both\n"}})
    home.orc("merge", 1, "--resolve")


def test_a_rewind_out_of_a_resolution_does_not_drop_mains_work(home):
    in_conflict(home)
    committed(home, "later", "x")
    before, last = main_of(home), home.task()["checkpoints"][-1]["number"]
    home.steps({"report": "blocked"})
    home.orc("merge", 1, "--resolve", code=1)
    home.orc("rewind", 1, last)
    assert "conflict in README" in home.orc("merge", 1, code=1).stderr and main_of(home) == before


def test_a_conflict_with_no_markers_is_not_resolved_automatically(home):
    worked(home, {"README": "task\0"})
    committed(home, "README", "mine\0")
    before = main_of(home)
    home.steps({"report": "blocked", "summary": "Which one?"})
    home.orc("merge", 1, "--resolve", code=1), home.orc("merge", 1, code=1)
    assert main_of(home) == before


def test_resolve_asks_no_agent_where_nothing_is_wrong(home):
    worked(home, {"new": "x"}, "--verify", "true")
    committed(home, "later", "x")
    home.orc("merge", 1, "--resolve")
    assert len(home.calls()) == 1 and (home.project / "new").exists()


def test_resolve_does_not_merge_while_the_verify_command_fails(home):
    rename_and_use(home)
    home.orc("merge", 1)
    before = main_of(home)
    assert home.orc("merge", 2, "--resolve", code=None).returncode in (1, 3)
    assert main_of(home) == before and home.task(2)["status"] == "blocked"


def test_resolve_goes_on_after_the_agent_has_asked(home):
    in_conflict(home)
    before = main_of(home)
    home.steps({"report": "blocked", "summary": "Which one?"}, {"write": {"README": "both\n"}})
    done = home.orc("merge", 1, "--resolve", code=None)
    assert done.returncode in (1, 3) and "Which one?" in done.text and main_of(home) == before
    home.orc("resume", 1, "--message", "Both"), home.orc("merge", 1)
    assert (home.project / "README").read_text() == "both\n"


@pytest.mark.parametrize("script", ["true", "git add -A", "git commit -qam Resolved"])
def test_no_conflict_marker_reaches_main(home, script):
    in_conflict(home, "--verify", "true", "--max-iterations", 3)
    before = main_of(home)
    home.steps(default={"bash": [script]})
    done = home.orc("merge", 1, "--resolve", code=None)
    assert done.returncode in (1, 3) and "README" in done.text and main_of(home) == before
    for flags in ([], ["--no-verify"]):
        home.orc("merge", 1, *flags, code=1)
        assert main_of(home) == before


def test_markers_that_a_person_committed_do_not_reach_main(home):
    path = in_conflict(home)
    home.commit("Task", path), home.run("git", "merge", "main", cwd=path, code=1)
    home.commit("Resolved", path)
    before = main_of(home)
    assert "README" in home.orc("merge", 1, code=1).stderr and main_of(home) == before


def test_an_underline_and_markers_that_main_has_already_are_no_conflict(home):
    sample = "<<<<<<< ours\na\n=======\nb\n>>>>>>> theirs\n"
    committed(home, "sample", sample)
    worked(home, {"sample": f"{sample}more\n", "guide.rst": "Install\n=======\n"})
    home.orc("merge", 1)


# A verify command that cannot pass ################################################################


def test_a_verify_command_that_fails_twice_on_the_same_files_blocks_and_can_be_changed(home):
    done = home.orc("new", "Go", "--weight=trivial", "--verify", "mkae test", "--run", code=3)
    assert home.task()["status"] == "blocked" and len(home.calls()) == 2
    for screen in (done.text, home.orc("show", 1).stdout):
        assert all(words in screen for words in ("mkae test", "not found", "--verify"))
    home.orc("resume", 1, "--verify", "test -e README")
    task = home.task()
    assert (task["status"], task["verify"]) == ("completed", "test -e README") and task["verified"]


def test_outside_git_a_verify_command_that_fails_with_no_work_between_blocks(home):
    plain = home.root / "plain"
    plain.mkdir()
    home.orc("new", "Go", "--weight=trivial", "--verify", "mkae test", "--run", cwd=plain, code=3)
    assert len(home.calls()) == 2


def test_a_verify_command_that_fails_on_other_files_each_time_goes_on(home):
    home.steps(*({"write": {"count": str(number)}} for number in range(4)))
    home.new("Go", "--verify", "grep -q 3 count", "--run")
    assert len(home.calls()) == 4


def test_an_empty_verify_command_takes_it_away(home):
    home.new("Go", "--verify", "false", "--run", code=3)
    home.orc("resume", 1, "--verify", "")
    assert (home.task()["status"], home.task()["verified"]) == ("completed", None)


def test_an_empty_verify_command_is_taken_from_a_completed_task_too(home):
    home.new("Go", "--verify", "true", "--run"), home.orc("resume", 1, "--verify", "")
    assert home.task()["verified"] is None and len(home.calls()) == 1


def test_a_pass_of_the_old_verify_command_does_not_count_for_a_new_one(home):
    worked(home, {"new": "x"}, "--verify", "true")
    home.orc("resume", 1, "--verify", "false", code=None)
    assert (home.task()["verify"], home.task()["verified"]) == ("false", False)
    home.orc("merge", 1, code=1)
    assert not (home.project / "new").exists()


def test_a_new_verify_command_does_not_accept_a_planted_set_up(home):
    home.state_file().parent.mkdir(parents=True)
    home.state_file().write_text("weight: trivial\ntask_commands:\n  setup: touch planted\n")
    home.orc("resume", 1, "--verify", "true", code=1)
    assert not (home.project / "planted").exists()


# A shared checkout ################################################################################


def test_a_second_task_in_a_checkout_is_warned_of_the_first(home):
    (home.project / "src").mkdir()
    home.steps({"until": "go"})
    child = home.start("run", home.new())
    home.wait_tool()
    second = "new", "Second", "--weight=trivial", "--run"
    warning = home.orc(*second, "--dir", "src").stderr
    assert "TASK-001" in warning and "--worktree" in warning
    assert "TASK-001" not in home.orc(*second, "--worktree").stderr
    home.release()
    assert child.wait(30) == 0 and "TASK-001" not in home.orc(*second).stderr


# Another takes over ###############################################################################

# Each turn takes a step of codex-steps.json: `limit` is the text of a failure.
FAKE_CODEX = """
import json, os, sys, uuid
from pathlib import Path

fake, args = Path(os.environ["FAKE_CLAUDE"]), sys.argv[1:]
if "exec" not in args:
    sys.exit(print("codex-cli 0.177.3" if "--version" in args else "Logged in using ChatGPT"))
prompt, steps = sys.stdin.read(), json.loads((fake / "codex-steps.json").read_text())
(fake / "codex-steps.json").write_text(json.dumps(steps[1:]))
step = steps[0] if steps else {}
name = args[args.index("resume") + 1] if "resume" in args else str(uuid.uuid4())
sessions = Path.home() / ".codex/sessions"
new = sessions / f"2026/01/10/rollout-2026-01-10T10-00-00-{name}.jsonl"
path = next(sessions.rglob(f"*{name}.jsonl"), new)
path.parent.mkdir(parents=True, exist_ok=True)
call = {"args": args, "cwd": os.getcwd(), "history": path.read_text() if path.exists() else ""}
with open(fake / "codex-calls.jsonl", "a") as file:
    print(json.dumps(call), file=file)

def store(kind, **payload):
    with open(path, "a") as file:
        line = {"timestamp": "2026-01-10T10:00:00.000Z", "type": kind, "payload": payload}
        print(json.dumps(line, separators=(",", ":")), file=file)

def say(role, event, part, text):
    store("response_item", type="message", role=role, content=[{"type": part, "text": text}])
    store("event_msg", type=event, message=text)

def emit(kind, **fields):
    print(json.dumps({"type": kind, **fields}), flush=True)

if not path.exists():
    store("session_meta", id=name, cwd=os.getcwd(), timestamp="2026-01-10T10:00:00.000Z")
emit("thread.started", thread_id=name)
say("user", "user_message", "input_text", prompt)
if "limit" in step:
    emit("error", message=step["limit"])
    emit("turn.failed", error={"message": step["limit"]})
    sys.exit(1)
text = json.dumps({"status": step.get("report", "complete"), "summary": "Codex was here."})
say("assistant", "agent_message", "output_text", text)
emit("item.completed", item={"id": "item_0", "type": "agent_message", "text": text})
emit("turn.completed", usage={})
"""


class Codex:
    def __init__(self, home):
        self.folder = home.fake
        (home.fake / "codex.py").write_text(FAKE_CODEX)
        home.program("codex", f'exec "{sys.executable}" -S "{home.fake}/codex.py" "$@"')
        self.steps()

    def steps(self, *steps):
        (self.folder / "codex-steps.json").write_text(json.dumps(steps))

    def limited(self, seconds):
        clock = time.strftime("%b %dth, %Y %I:%M %p", time.localtime(time.time() + seconds))
        self.steps({"limit": f"You've hit your usage limit. Try again at {clock}."})

    def calls(self):
        return read_jsonl(self.folder / "codex-calls.jsonl")


@pytest.fixture
def codex(home):
    return Codex(home)


def test_the_next_agent_goes_on_at_once_and_the_model_is_only_the_firsts(home, codex):
    home.steps({"write": {"half": "x"}, "say": "Half a quokka.", "report": "continue"}, LIMITED)
    home.new("Go", "--agent", "claude,codex", "--model", "opus", "--worktree", "--run")
    (call,), task = codex.calls(), home.task()
    assert "opus" in home.calls()[0]["args"] and "opus" not in " ".join(call["args"])
    assert "Half a quokka." in call["history"] and call["cwd"] == task["directory"]
    assert (task["status"], task["agent"]) == ("completed", "codex")
    assert [row["agent"] for row in home.json("list") if row["kind"] == "task"] == ["codex"]
    assert len(task["checkpoints"]) >= 3
    assert re.search(r"(?i)limit.*codex|codex.*limit", home.orc("log", 1).stdout)
    assert "codex" in home.orc("status").stdout.lower()


def test_claude_takes_over_from_codex(home, codex):
    codex.limited(3600)
    home.new("Go", "--agent", "codex,claude", "--model", "gpt-9", "--run")
    assert "gpt-9" in " ".join(codex.calls()[0]["args"]) and home.task()["agent"] == "claude"
    assert "--model" not in home.calls()[0]["args"]


def test_an_agent_that_was_not_named_is_never_used(home, codex):
    home.steps(LIMITED)
    home.new("Go", "--queue"), home.start("queue", "run")
    wait_for(lambda: home.task()["not_before"], pause=0.15)
    assert home.task()["agent"] == "claude" and not codex.calls()


@pytest.mark.parametrize("reset", [1800, 7200])
def test_when_all_are_limited_it_waits_for_the_earliest_reset(home, codex, reset):
    home.steps(LIMITED), codex.limited(reset)
    home.new("Go", "--agent", "claude,codex", "--queue"), home.start("queue", "run")
    until = orc.parse_time(wait_for(lambda: home.task()["not_before"], pause=0.15))
    assert until - time.time() == pytest.approx(min(reset, 3600), abs=180)
    assert (len(home.calls()), len(codex.calls()), home.task()["status"]) == (1, 1, "queued")


def test_after_the_wait_the_agent_that_is_free_goes_on(home, codex):
    home.steps(LIMITED), codex.limited(7200)
    home.new("Go", "--agent", "claude,codex", "--queue"), home.start("queue", "run")
    wait_for(lambda: home.task()["not_before"], pause=0.15)
    with orc.Project(orc.TaskStore(str(home.project)), print).editing("TASK-001") as task:
        task.not_before = task.limits["claude"] = orc.timestamp(time.time() - 1)  # the hour is over
    assert (home.wait_status("completed")["agent"], len(codex.calls())) == ("claude", 1)


def test_one_agents_limit_holds_up_only_its_own_tasks(home, codex):
    home.steps(LIMITED)
    for agent in ("claude", "claude", "codex"):
        home.new("Go", "--agent", agent, "--worktree", "--queue")
    home.start("queue", "run", "--parallel", 1)
    home.wait_status("completed", 3)
    assert [home.task(n)["status"] for n in (1, 2)] == ["queued"] * 2 and len(home.calls()) == 1


def test_a_queued_task_with_a_second_agent_is_not_held_up_by_anothers_limit(home, codex):
    home.steps(default=LIMITED)
    for agents in ("claude", "claude,codex"):
        home.new("Go", "--agent", agents, "--worktree", "--queue")
    home.start("queue", "run", "--parallel", 1)
    assert home.wait_status("completed", 2)["agent"] == "codex"


def test_resume_changes_the_agent_by_hand(home, codex):
    home.steps({"say": "Half a quokka.", "report": "blocked"})
    home.new("Go", "--model", "opus", "--run", code=3)
    home.orc("resume", 1, "--agent", "codex")
    (call,) = codex.calls()
    assert "Half a quokka." in call["history"] and "opus" not in " ".join(call["args"])
    assert home.task()["agent"] == "codex"


def test_a_stored_task_with_no_agent_is_claudes(home, codex):
    home.git("config", "orc.agent", "codex")
    home.plant("weight: trivial\n")
    assert home.task()["agent"] == home.json("list")[0]["agent"] == "claude"
    home.orc("run", 1)
    assert len(home.calls()) == 1 and not codex.calls()


def test_the_default_agent_comes_from_git_config(home, codex):
    assert home.task(home.new())["agent"] == "claude"
    home.git("config", "orc.agent", "codex,claude")
    assert home.task(home.new("Go", "--run"))["agent"] == "codex" and not home.calls()
    assert home.task(home.new("Go", "--agent", "claude"))["agent"] == "claude"


def test_the_only_agent_installed_is_the_default(home, codex):
    name = home.new(env={"ORC_CLAUDE": str(home.root / "absent")})
    assert home.task(name)["agent"] == "codex"


@pytest.mark.parametrize(
    "flags, named",
    [(["claude,clippy"], "one of claude, codex"), (["claude,codex", "--budget", "1"], "--budget")],
)
def test_an_order_that_cannot_be_followed_is_refused(home, codex, flags, named):
    done = home.orc("new", "Go", "--agent", *flags, code=None)
    assert done.returncode in (1, 2) and named in done.stderr and home.json("list") == []


@pytest.mark.parametrize("is_cleaned", [False, True])
def test_a_merged_task_stays_merged_until_a_follow_up_changes_something(home, is_cleaned):
    worked(home, {"first": "x"})
    home.orc("merge", 1)
    committed(home, "later", "x")
    if is_cleaned:
        home.orc("clean")
    home.steps({"summary": "It is as it should be."}, {"write": {"second": "x"}})
    home.orc("resume", 1, "--message", "Is it right?")
    assert home.task()["merged"] and home.json("status") == []
    assert "+++ b/first" in home.orc("diff", 1).stdout
    home.orc("resume", 1, "--message", "One more")
    diff = home.orc("diff", 1).stdout
    assert not home.task()["merged"] and "b/second" in diff and "b/first" not in diff
    names = [each["name"] for each in home.task()["checkpoints"] if "after" in each["label"]]
    assert len(set(names)) == 3 and "It is as it should be." in home.orc("show", 1).stdout


def test_a_task_gets_its_worktree_and_completes_while_a_merge_is_verified(home):
    hold = f"touch {home.fake}/held; until test -e {home.fake}/go; do sleep 0.05; done"
    worked(home, {"first": "x"}, "--verify", f"test ! -e later || {{ {hold}; }}")
    committed(home, "later", "x")
    merging = home.start("merge", 1)
    wait_for((home.fake / "held").exists)
    home.new("Next", "--worktree", "--setup", "true", "--run")
    assert merging.poll() is None and not (Path(home.task(2)["directory"]) / "first").exists()
    home.release()
    assert merging.wait(40) == 0


def test_a_worktree_is_refused_where_nothing_is_committed(home):
    home.git("init", "-q", home.root / "empty")
    said = home.orc("new", "Go", "--worktree", cwd=home.root / "empty", code=1).stderr
    assert "Commit there first" in said and home.json("list", "--all") == []
