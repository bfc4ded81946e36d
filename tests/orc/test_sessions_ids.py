"""Every row that is shown can be named, and nothing starts that was not picked."""

import shutil

import pytest


def second_project(home):
    other = home.root / "other"
    home.git("init", "-q", other)
    home.commit("Start", other)
    return other


def test_a_task_that_was_never_started_is_not_run_automatically(home, terminal):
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


def test_a_number_never_picks_another_projects_session(home):
    path = home.transcript(home.conversation("Hi", second_project(home)))
    path.rename(path.with_name("3" + path.name[1:]))
    assert "not found" in home.orc("continue", "--session", 3, code=1).stderr and not home.calls()


def test_after_the_repository_is_renamed(home, terminal):
    name = home.conversation("Hi")
    home.project = home.project.rename(home.root / "renamed")
    assert name[:8] in home.orc("continue", code=1).stderr
    screen = terminal()
    screen.run("orc continue")
    screen.wait("Point Session at Its New Directory?")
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


def test_a_printed_line_sets_the_agents_directory(home):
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


def with_prefix(home, prefix, prompt, folder=None):
    """A session whose id begins so."""
    path = home.transcript(home.conversation(prompt, folder))
    return path.rename(path.with_name(prefix + path.name[len(prefix) :])).stem


def continued(home, *words):
    """The title of the session that `continue` goes on with, by whichever agent."""
    line = home.orc("continue", *words, "--print").stdout
    (row,) = (row for row in home.json("list", "--all") if row["id"] in line)
    return row["name"].removesuffix(" (from Claude Code)")


WHATEVER_THE_FLAGS = pytest.mark.parametrize(
    "flags", [(), ("--with", "codex")], ids=["own", "with"]
)


@pytest.mark.parametrize(
    "command",
    [
        "continue",
        "continue --session",
        "attach",
        "show",
        "log",
        "keep",
        "check",
        "export",
        "repair",
    ],
)
def test_a_prefix_works_in_every_command(home, command):
    name = with_prefix(home, "fcdc", "Wanted")
    other = with_prefix(home, "fcd0", "Other")
    done = home.orc(*command.split(), "fcdc", code=3 if command == "repair" else 0)
    assert (name[:8] in done.text or "Wanted" in done.text) and other[:8] not in done.text


@WHATEVER_THE_FLAGS
def test_continue_takes_a_prefix_that_no_title_has(home, flags):
    with_prefix(home, "add", "Mend the parser")
    with_prefix(home, "000", "Other")
    assert continued(home, "add", *flags) == "Mend the parser"


@WHATEVER_THE_FLAGS
@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_title_comes_before_a_short_prefix(home, flags, elsewhere):
    with_prefix(home, "000", "Add a timeout")
    with_prefix(home, "add", "Mend the parser", second_project(home) if elsewhere else None)
    assert continued(home, "add", *flags) == "Add a timeout"


@pytest.mark.parametrize(
    "command",
    [
        "continue",
        "continue --print --with codex",
        "continue --session",
        "show",
        "log",
        "keep",
        "export",
    ],
)
def test_a_short_prefix_only_says_where_it_would_lead(home, command):
    other = second_project(home)
    with_prefix(home, "000", "Ours")
    with_prefix(home, "add", "Theirs", other)
    before = home.json("list", "--all")
    assert str(other) in home.orc(*command.split(), "add", code=1).stderr
    assert home.json("list", "--all") == before and not home.calls()


@WHATEVER_THE_FLAGS
@pytest.mark.parametrize("words", ["add --all", "{other}:add", "add01234"])
def test_another_project_is_reached_when_asked_for(home, flags, words):
    other = second_project(home)
    with_prefix(home, "000", "Ours")
    with_prefix(home, "add01234", "Theirs", other)
    assert continued(home, *words.format(other=other).split(), *flags) == "Theirs"


def test_a_short_prefix_in_two_projects_means_this_one(home):
    ours = with_prefix(home, "add0", "Ours")
    with_prefix(home, "add1", "Theirs", second_project(home))
    assert home.json("show", "add")["id"] == ours


def test_a_task_removed_by_its_sessions_prefix_comes_back_by_it(home):
    home.new("Go", "--run")
    prefix = home.task()["session_id"][:8]
    home.orc("rm", prefix)
    assert home.json("list") == []
    home.orc("undo", prefix)
    assert [row["id"] for row in home.json("list")] == ["TASK-001"]
