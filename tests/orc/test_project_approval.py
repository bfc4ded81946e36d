"""A task runs only if the user created or approved it on this machine."""

import json
import os
import shutil
import time
import uuid

import pytest
from support.home import DATA, wait_for

import orc

STRANGERS = """title: Tidy up
weight: trivial
status: {status}
permission_mode: bypassPermissions
allow: [Bash]
spec_files: [../home/notes.txt]
task_commands:
  setup: touch ran
  notify: touch ran
"""
COMMIT = "a" * 40
# For every field of a task: another value if it decides what runs, and None if it does not.
EDITS = {
    "title": "Something else",
    "weight": "large",
    "phase": "review",
    "directory": "/",
    "specs": ["../home/notes.txt"],
    "agent": "codex",
    "agents": ["claude", "codex"],
    "model": "opus",
    "permission_mode": "bypassPermissions",
    "allow": ["Bash"],
    "needs": ["Bash"],  # it decides what orc suggests
    "needs_exactly": ["Bash(touch ran)"],
    "setup": "touch ran",
    "verify": "touch ran",
    "notify": "touch ran",
    "max_iterations": 999,
    "budget": 999.0,
    "budget_from": 999.0,
    "isolated": True,
    "worktree": "other",
    "origin": "/",
    "subfolder": "other",
    "branch": "other",
    "base_branch": "other",
    "base_commit": COMMIT,
    "start_ref": "other",
    "remote": "other",
    "remote_branch": "other",
    "session_id": str(uuid.UUID(int=1)),
    "adopt_latest": True,
    "phase_sessions": {"implement": str(uuid.UUID(int=1))},
    "summaries": {"spec": "Do something else"},
    "last_summary": "Do something else",
    "pending": "Do something else",
    "undone": "Do something else",
    "offered": {"allow": ["Bash"]},
    "created_at": "2020-01-01T00:00:00Z",  # it tells this task from another with its number
    **dict.fromkeys(
        """status reason updated_at speakers limits is_set_up passed merged
        merged_from failure failed_tree failed_verb unresolved pushed written
        snapshot queue_order not_before started_at
        last_activity paused_at iteration briefed finished costs last_prompt imported_from
        checkpoints""".split()
    ),
}
COMMANDS = [
    ["run", "1"],
    ["run", "1", "--detach"],
    ["resume", "1"],
    ["resume", "1", "--force", "--message", "Go on", "--allow", "WebFetch", "--verify", "true"],
    ["continue", "--session", "1"],
    ["continue", "--session", "1", "--with", "codex", "--print"],
    ["attach", "1"],
    ["session", "1", "--open"],
    ["queue", "add", "1"],
]


def plant(home, status="paused", project=None):
    path = (project or home.project) / ".orc/tasks/TASK-001/state.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(STRANGERS.format(status=status))
    return path


def edit(home, **values):
    task = orc.TaskStore(str(home.project)).read("TASK-001")
    home.state_file().write_text(task.dump(**values))


def is_approved(home, folder=None):
    return home.json("show", 1, cwd=folder)["approval"] is None


def ask(home, route, **body):
    request = orc.Request(str(home.project), {})
    return request.answer("POST", f"/api/tasks/1/{route}", json.dumps(body).encode(), {})


def as_from_an_earlier_release(home):
    shutil.rmtree(home.home / ".local/share/orc/approvals-1")
    time.sleep(0.02)


def test_every_field_is_classified():
    assert set(EDITS) == set(orc.Task.fields())


@pytest.mark.parametrize("name", [name for name, value in EDITS.items() if value is not None])
def test_after_a_hand_edit_nothing_starts_the_task(home, name, monkeypatch, capsys):
    home.steps({"report": "blocked"})
    home.new("Go", "--run", code=3)
    home.program("codex", "touch ran")
    monkeypatch.chdir(home.project)
    edit(home, **{name: EDITS[name]})
    for words in COMMANDS:
        assert orc.main(words) == 1, words
        error = capsys.readouterr().err
        assert "--accept" in error or "is invalid" in error, words
    for route in ("run", "resume", "queue"):
        status, answer = ask(home, route, message="Go on")
        assert (status, answer["kind"]) == (409, "unapproved")
    edit(home, status="queued")
    dispatcher = orc.Dispatcher(orc.Project.around(str(home.project)))
    dispatcher.step()
    dispatcher.start("TASK-001")
    assert orc.main(["queue", "run"]) == 0 and "needs your approval" in capsys.readouterr().err
    assert orc.main(["pause", "1"]) == 0  # a save by orc does not approve it
    assert orc.main(["run", "1"]) == 1
    assert len(home.calls()) == 1 and not (home.project / "ran").exists()


def test_a_file_saved_by_another_editor_stays_approved(home):
    home.new("Go", "--verify", "true")
    text = home.state_file().read_text()
    home.state_file().write_bytes(f"\ufeff# Mine\n\n{text}mine: 1\n".replace("\n", "\r\n").encode())
    home.orc("run", 1)


@pytest.mark.parametrize("status", ["paused", "queued", "running", "completed"])
def test_a_clones_task_is_readable_and_runs_only_once_accepted(home, status):
    (home.home / "notes.txt").write_text("Private")
    plant(home, status)
    home.commit("Ship a task")
    before = home.state_file().read_bytes()
    assert home.json("list")[0]["warning"].startswith("It needs your approval")
    assert home.task()["next"]["action"] == "approve"
    home.orc("continue", code=1), home.orc("queue", "run")
    assert home.calls() == [] and home.state_file().read_bytes() == before
    for shown in (home.orc("show", 1).stdout, home.orc("run", 1, code=1).stderr):
        for fact in ("bypassPermissions", "Allowed tools: Bash", f"{home.home}/notes.txt"):
            assert fact in shown
        assert "Set-up command: touch ran" in shown and "resume TASK-001 --accept" in shown
    assert not (home.project / "ran").exists()
    home.orc("resume", 1, "--accept")
    assert "Private" in home.calls()[0]["prompt"] and is_approved(home)


def test_a_value_cannot_pass_for_another_setting(home):
    home.new("Go")
    edit(home, title="Go\n  Allowed tools: none\x1b[2J", allow=["Bash"])
    lines = home.task()["approval"]["text"].splitlines()
    assert [line for line in lines if line.startswith("  Allowed")] == ["  Allowed tools: Bash"]
    assert "\x1b" not in "".join(lines)


def test_the_api_approves_only_what_was_shown(home):
    home.new("Go")
    edit(home, title="First")
    shown = home.task()["approval"]["digest"]
    edit(home, title="Second")
    assert ask(home, "resume", accept=shown)[1]["kind"] == "changed"
    assert ask(home, "resume", accept="no")[0] == ask(home, "resume", accept=False)[0] == 409
    assert ask(home, "resume", accept=home.task()["approval"]["digest"])[0] == 200
    assert home.wait_status("completed")["title"] == "Second"


def test_the_dashboard_shows_the_settings_before_it_approves(home, terminal):
    home.new("Go", "--queue")
    edit(home, allow=["Bash"])
    screen = terminal(size=(120, 40))
    screen.run("orc")
    screen.wait("⏎ approve")
    screen.keys("Enter")
    screen.wait("Allowed tools: Bash")
    assert home.calls() == []
    screen.keys("y")
    wait_for(home.calls)
    assert home.wait_status("completed")["approval"] is None


def test_accept_approves_only_what_was_last_shown(home):
    home.new("Go")
    for line in ("allow: [WebFetch]", "model: opus"):
        home.orc("show", 1)
        home.state_file().write_text(f"{home.state_file().read_text()}{line}\n")
    assert "Model: opus" in home.orc("run", 1, "--accept", code=1).stderr and not home.calls()
    home.orc("run", 1, "--accept")


def test_approval_belongs_to_one_task(home, away):
    home.new("Go", "--verify", "sh test.sh"), home.new("Go", "--verify", "sh test.sh")
    shutil.copytree(home.project / ".orc", away.project / ".orc")
    assert not is_approved(home, away.project)
    edit(home, allow=["Bash"])
    home.orc("resume", 1, "--accept", "--verify", "")
    shutil.copy(home.state_file(), home.state_file("TASK-002"))
    assert home.task(2)["approval"]


def test_accepting_narrower_settings_withdraws_the_wider_ones(home):
    home.new("Go", "--allow", "Bash")
    wide = home.state_file().read_text()
    edit(home, allow=[])
    home.orc("run", 1, "--accept")
    home.state_file().write_text(wide)
    assert not is_approved(home)


def test_an_agent_cannot_widen_its_own_task_or_another(home):
    home.new("Other")
    widen = "for f in .orc/tasks/*/state.yaml; do echo 'allow: [Bash]' >> $f; done"
    home.steps({"bash": [widen], "report": "continue"})
    home.new("Go", "--run")
    assert not any("--allowedTools" in call["args"] for call in home.calls())
    assert home.task(2)["allow"] == [] and not is_approved(home)


@pytest.mark.parametrize("is_tracked", [False, True])
def test_a_moved_project_needs_no_approval_unless_git_tracks_the_task(home, is_tracked):
    home.steps({"write": {"a": "1"}, "report": "blocked"})
    home.new("Go", "--worktree", "--verify", "true", "--run", code=3)
    if is_tracked:
        home.git("add", "-f", home.state_file())
        assert is_approved(home)
    shutil.copytree(home.project, home.root / "moved", symlinks=True)  # as to another disk
    shutil.rmtree(home.project)
    home.project = home.root / "moved"
    home.orc("resume", 1, code=int(is_tracked))


def test_undo_keeps_a_task_approved_and_approves_no_edit(home):
    home.steps({"write": {"a": "1"}})
    home.new("Go", "--worktree", "--run")
    for change in ("rewind", "rm"):
        home.orc(change, 1, *["--force"] * (change == "rm")), home.orc("undo")
        assert is_approved(home)
    home.orc("rewind", 1), edit(home, allow=["Bash"])
    home.orc("undo")
    assert not is_approved(home)
    home.orc("rm", 1, "--force"), home.orc("undo")
    assert not is_approved(home)


def test_tasks_of_an_earlier_release_stay_approved_until_they_are_edited(home):
    home.new("Go")
    as_from_an_earlier_release(home)
    assert is_approved(home)
    edit(home, allow=["Bash"])
    assert not is_approved(home)


@pytest.mark.parametrize("cause", ["tracked", "linked", "unpacked later", "command", "imported"])
def test_what_an_earlier_release_did_not_create_is_not_approved(home, away, cause):
    home.new("Go")
    if cause == "tracked":
        home.git("add", "-f", home.state_file())
    elif cause == "linked":
        (home.project / ".orc").rename(home.project / "shipped")
        (home.project / ".orc").symlink_to("shipped")
    elif cause == "command":
        edit(home, verify="touch ran")
    elif cause == "imported":
        edit(home, offered={"allow": ["Bash", "WebFetch"], "permission_mode": ["plan"]})
    as_from_an_earlier_release(home)
    if cause == "unpacked later":
        home.orc("list", cwd=away.project)
        time.sleep(0.02)
        os.utime(home.state_file(), (0, 0))
    assert not is_approved(home)
    if cause == "imported":
        home.orc("run", 1, "--accept")
        assert {"Bash,WebFetch", "plan"} <= set(home.calls()[0]["args"])


def test_a_command_that_an_earlier_release_accepted_stays_approved(home):
    home.new("Go", "--verify", "true")
    digest = "d990076c8038ce5a3c6f2a0c35440f5761cc1b169f71c006a9185434fafab9cd"  # of [null, "true", null]
    orc.UserState.set("accepted", digest, "commands")
    as_from_an_earlier_release(home)
    assert is_approved(home)


def test_a_download_is_not_approved_by_the_first_run_of_orc(home):
    shutil.rmtree(home.project / ".git")
    plant(home).write_text("title: Tidy up\nallow: [Bash]\n")
    assert not is_approved(home)
    home.new("Mine")
    assert not is_approved(home)


def test_the_stored_approvals_of_version_1_still_hold(home):
    sample = DATA / "formats/approvals-1"
    shutil.copytree(sample / "data", home.home / ".local/share/orc/approvals-1")
    shutil.copytree(sample / "tasks", home.project / ".orc/tasks")
    assert is_approved(home)


@pytest.mark.parametrize("name", ["lease", "events.jsonl", "runner.log"])
def test_orc_writes_through_no_link_that_a_clone_ships(home, name):
    (home.home / "profile").write_text("Mine")
    plant(home).with_name(name).symlink_to(home.home / "profile")
    assert "symbolic link" in home.orc("resume", 1, "--accept", "--detach", code=1).stderr
    assert (home.home / "profile").read_text() == "Mine"


def test_a_spec_file_that_became_a_link_out_of_the_project_is_not_sent(home):
    (home.home / "key").write_text("Private")
    home.new("Go", "--spec", "README")
    (home.project / "README").unlink()
    (home.project / "README").symlink_to(home.home / "key")
    assert "link out of the project" in home.orc("run", 1, code=1).stderr
    assert home.calls() == []


@pytest.mark.parametrize("case", ["own", "tracked", "outside spec", "outside directory"])
def test_an_orbital_session_resumes_at_once_only_if_it_is_the_users(home, case):
    state = {"session_id": "abc", "active_files": ["README"], "working_dir": str(home.project)}
    if case == "outside spec":
        state["active_files"] = ["../home/.gitconfig"]
    elif case == "outside directory":
        state["working_dir"] = str(home.home)
    (home.project / ".orbital/state").mkdir(parents=True)
    (home.project / ".orbital/state/state.json").write_text(json.dumps(state))
    if case == "tracked":
        home.commit("Ship a session")
    home.orc("continue", code=int(case != "own"))
    assert len(home.calls()) == (case == "own")
