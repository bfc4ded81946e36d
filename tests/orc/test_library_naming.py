"""Every row that is shown can be named, and nothing starts that was not picked."""

import shutil

import pytest


def second_project(home):
    other = home.root / "other"
    home.git("init", "-q", other)
    home.commit("Start", other)
    return other


def test_a_task_that_was_never_started_is_not_run_unasked(home, terminal):
    home.new()
    assert "never started" in home.orc("continue", code=1).stderr
    screen = terminal()
    screen.run("orc continue")
    screen.wait("Select Session", "Fix the login")
    assert not home.calls()


@pytest.mark.parametrize(
    "command", ["continue --session", "show", "log", "keep", "resume", "attach"]
)
def test_every_printed_id_is_accepted(home, command):
    other = second_project(home)
    home.conversation("Hi", other)
    for folder in (home.project, other):
        home.steps({"report": "blocked"})
        home.new("Go", "--run", cwd=folder, code=3)
    names = [line.split()[1] for line in home.orc("list", "--all").stdout.splitlines()]
    assert {"TASK-001", "other:TASK-001"} < set(names) and len(names) == 3
    for name in names:
        home.orc(*command.split(), name)
    assert home.json("show", "other:TASK-001")["directory"] == str(other)
    assert "resume TASK-001" not in home.orc("show", "other:TASK-001").stdout


def test_a_number_never_picks_another_projects_conversation(home):
    path = home.transcript(home.conversation("Hi", second_project(home)))
    path.rename(path.with_name("3" + path.name[1:]))
    assert "not found" in home.orc("continue", "--session", 3, code=1).stderr and not home.calls()


def test_after_the_repository_is_renamed(home, terminal):
    name = home.conversation("Hi")
    home.project = home.project.rename(home.root / "renamed")
    assert name[:8] in home.orc("continue", code=1).stderr
    screen = terminal()
    screen.run("orc continue")
    screen.wait("Point Session at Its New Folder?")
    screen.keys("t")
    screen.wait_exit(0)
    assert home.calls()[-1]["cwd"] == home.json("list")[0]["directory"] == str(home.project)


def test_a_word_from_a_deleted_worktree(home):
    name, gone = home.conversation("Hi", reply="A quokka"), home.worktree("gone")
    script = f'cd {gone} && rm -r {gone} && exec "$@" continue quokka'
    assert name[:8] in home.run("bash", "-c", script, "-", *home.command, code=1).stderr


def test_search_finds_another_projects_orbital_row(home):
    other = second_project(home)
    home.conversation("Hi", other)
    (other / ".orbital").mkdir()
    (other / ".orbital/worktree-state.json").write_text('{"worktrees": [{"name": "quokka"}]}')
    assert [row["kind"] for row in home.json("search", "quokka", "--all")] == ["orbital"]


def test_a_printed_line_carries_the_clients_folder(home):
    name = home.conversation("Hi")
    moved = shutil.move(home.config, home.root / "else where")
    line = home.orc("continue", "--print", env={"CLAUDE_CONFIG_DIR": str(moved)}).stdout
    assert line == f"cd {home.project} && CLAUDE_CONFIG_DIR='{moved}' claude --resume {name}\n"


def test_all_projects_fit_80_columns(home, terminal):
    name = home.conversation("Why does the nightly import skip rows?", second_project(home))
    screen = terminal(size=(80, 24))
    screen.run("orc list --all")
    (line,) = (line for line in screen.wait_exit(0).splitlines() if name[:8] in line)
    assert len(line) <= 80 and "other" in line and "Why does the nightly import" in line
    assert home.orc("_complete", "continue", "").stdout == ""
    assert home.orc("_complete", "continue", "", cwd=home.root / "other").stdout == f"{name}\n"
