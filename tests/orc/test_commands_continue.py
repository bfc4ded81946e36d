"""`orc continue`, from the outside."""

import shutil
import signal
import subprocess
import sys

import pytest
from support.claude_provider import prompts
from support.home import ROOT, wait_for

import orc


def stale(home, name="gone", prompt="Stale work"):
    path = home.worktree(name)
    session = home.conversation(prompt, path, branch=f"worktree-{name}", ago=60)
    shutil.rmtree(path)
    return session, path


def resumed(home):
    call = wait_for(home.calls)[-1]
    return call["args"], call["cwd"]


def test_nothing_found(home):
    assert home.orc("continue", code=1).stderr == "orc: no session to continue in this directory\n"
    home.conversation("Elsewhere", home.root)
    assert "continue --all" in home.orc("continue", code=1).stderr


def test_one_valid_session_resumes_by_itself(home):
    (home.project / "src").mkdir()
    name = home.conversation("The only one", home.project / "src")
    stale(home)
    done = home.orc("continue", "--", "--model", "a b")
    assert resumed(home) == (["--resume", name, "--model", "a b"], str(home.project / "src"))
    assert (
        "The only one" in done.stderr
        and "1 invalid session" in done.stderr
        and "--select" in done.stderr
    )


def test_several_without_a_terminal(home):
    names = [home.conversation("First"), home.conversation("Second")]
    error = home.orc("continue", code=1).stderr
    assert "multiple sessions found" in error and "--continue-worktree" in error
    assert all(name[:8] in error for name in names) and not home.calls()
    home.orc("continue", "second")
    assert resumed(home)[0] == ["--resume", names[1]]


def test_only_invalid_ones(home):
    stale(home)
    error = home.orc("continue", "--non-interactive", code=1).stderr
    assert "no valid sessions to resume" in error and "Worktree directory not found" in error


def test_continue_worktree(home):
    path = home.worktree("one")
    home.conversation("Older", path, ago=9000)
    newest = home.conversation("Newer", path)
    stale(home)
    home.orc("continue", "--continue-worktree", "one")
    assert resumed(home) == (["--resume", newest], str(path))
    assert (
        "worktree not found: two"
        in home.orc("continue", "--continue-worktree", "two", code=1).stderr
    )
    error = home.orc("continue", "--continue-worktree", "gone", code=1).stderr
    assert 'worktree "gone" is invalid: Worktree directory not found' in error


def test_session_by_prefix_in_any_project(home):
    name = home.conversation("Elsewhere", home.root)
    line = home.orc("continue", "--session", name[:8].upper(), "--print").stdout
    assert line == f"cd {home.root} && claude --resume {name}\n"
    shutil.copy(
        home.transcript(name),
        home.transcript(name).with_name(name[:9] + "0000-4000-8000-000000000000.jsonl"),
    )
    assert "fits 2 sessions" in home.orc("continue", "--session", name[:8], code=1).stderr
    assert "session not found" in home.orc("continue", "--session", "zzz", code=1).stderr


def test_a_missing_agent(home):
    home.conversation("Hi")
    error = home.orc("continue", env={"ORC_CLAUDE": "/no/claude"}, code=1).stderr
    assert "npm install" in error and "ORC_CLAUDE" in error


def test_the_selector_moves_previews_filters_and_resumes(home, terminal):
    names = [
        home.conversation(f"Alike {n}", title="認証 alike", reply=f"Reply number {n}", ago=n * 100)
        for n in range(1, 41)
    ]
    other = home.conversation("Far away", home.root)
    screen = terminal()
    screen.run("orc continue")
    screen.wait("Reply number 1\n", "✓ Valid")
    for keys, number in (
        (["j", "Down"], 3),
        (["k"], 2),
        (["End"], 40),
        (["PPage"], 32),
        (["Home"], 1),
    ):
        screen.keys(*keys)
        screen.wait(f"Reply number {number}\n", f"❯ [{number}]")
    screen.keys("?")
    screen.wait("this project or all projects")
    screen.keys("Space", "Tab")
    screen.wait("all projects · 41/41")
    screen.type("/far aw")
    screen.wait("1/41")
    screen.keys("C-u")
    screen.type("認証")
    screen.wait("40/41", "/ 認証")
    screen.keys("Escape", "Tab")
    screen.wait("this project · 40/40")
    screen.tmux("resize-window", "-x", 160, "-y", 20)
    screen.wait("│")
    screen.type("/number 17")  # said, and in no title
    screen.wait("“Reply number 17”", "/ number 17", "· 1/40")
    screen.keys("Enter")
    screen.wait_exit(0)
    assert resumed(home)[0] == ["--resume", names[16]] != ["--resume", other]


@pytest.mark.parametrize("way_out", ["q", "Escape", "C-c", signal.SIGTERM, signal.SIGHUP])
def test_the_terminal_is_restored(home, terminal, way_out):
    home.conversation("One"), home.conversation("Two")
    screen = terminal()
    screen.enter("trap : INT; stty -g > before")
    screen.run("sh -c 'echo $$ > pid; exec orc continue'")
    screen.wait("Select Session")
    if isinstance(way_out, str):
        screen.keys(way_out)
    else:
        subprocess.run(["kill", f"-{way_out.value}", (home.project / "pid").read_text().strip()])
    assert "Select Session" not in screen.wait_exit(130)
    screen.run("stty -g | cmp - before")
    screen.wait_exit(0)
    assert screen.tmux("display", "-p", "#{cursor_flag}#{alternate_on}").strip() == "10"


def test_removing_only_hides(home, terminal):
    name, _ = stale(home)
    before = home.transcript(name).read_bytes()
    screen = terminal()
    screen.run("orc continue")
    screen.wait("⚠ Worktree directory not found")
    assert "\x1b[38;5;240m" in screen.screen("-e")
    screen.keys("Enter")
    screen.wait("Remove Stale Session?", "❯[No, go back]")
    screen.keys("Enter")
    screen.wait("Select Session")
    screen.keys("Enter", "Left", "Enter")
    screen.wait("0/0")
    screen.keys("q")
    screen.wait_exit(130)
    assert home.json("list") == [] and home.json("list", "--hidden")[0]["hidden"]
    assert home.transcript(name).read_bytes() == before
    home.orc("continue", "--session", name, code=1)
    assert len(home.json("list")) == 1


def test_a_new_place_is_remembered_for_the_whole_directory(home, terminal):
    (home.root / "renamed" / "src").mkdir(parents=True)
    name = home.conversation("Moved", home.root / "old")
    home.conversation("Moved too", home.root / "old" / "src", ago=9000)
    screen = terminal()
    screen.run("orc continue --all")
    screen.wait("Directory not found")
    screen.keys("Enter", "p")
    screen.enter("/nowhere")
    screen.wait("is not a directory")
    screen.keys("C-u")
    screen.type(f"{home.root}/ren")
    screen.keys("Tab", "Enter")
    screen.wait_exit(0)
    assert resumed(home) == (["--resume", name], str(home.root / "renamed"))
    assert [row["directory"] for row in home.json("list", "--all")] == [
        f"{home.root}/renamed",
        f"{home.root}/renamed/src",
    ]


def test_a_running_session_can_only_be_forked(home, terminal):
    name = home.conversation("Busy")
    home.pretend_open(name)
    screen = terminal()
    screen.run("orc continue")
    screen.wait("currently running")
    screen.keys("Enter")
    assert "Yes, remove" not in screen.wait("Fork it", "n back")
    screen.keys("y", "f")
    screen.wait_exit(0)
    assert resumed(home)[0] == ["--resume", name, "--fork-session"]


def test_rebuilding_a_hollow_worktree_keeps_its_files(home):
    path = home.worktree("one")
    home.conversation("Hollow", path, branch="worktree-one")
    (path / "notes").write_text("mine")
    (path / ".git").unlink()
    (row,) = orc.SessionCatalog(str(home.project), False).rows()
    orc.Resumer(row, print).apply_remedy("rebuild")
    assert (
        home.git("status", "--porcelain", cwd=path) == "?? notes" and home.json("list")[0]["valid"]
    )


@pytest.mark.parametrize(
    "prefix, size", [("TERM=dumb", (80, 24)), ("TERM=no-such", (80, 24)), ("", (80, 8))]
)
def test_the_plain_list(home, terminal, prefix, size):
    home.conversation("One")
    second = home.conversation("Two", ago=9000)
    stale(home)
    screen = terminal(size=size)
    screen.run(f"{prefix} orc continue")
    screen.wait("Select a session by number")
    screen.enter("1")
    screen.wait("Choice [5]")
    screen.enter("4")
    screen.wait("Removed Stale work")
    screen.enter("2")
    screen.wait_exit(0)
    assert resumed(home)[0] == ["--resume", second]


def test_ascii_locale_no_colour_and_print_in_a_substitution(home, terminal):
    name = home.conversation("認証 \x1b[31m")
    home.conversation("Other", home.worktree("one"), ago=9000)
    screen = terminal()
    screen.run('line=$(LC_ALL=C NO_COLOR=1 orc continue --print); echo "got $line"')
    assert screen.wait("Select Session", "q quit").isascii()
    assert "38;5" not in screen.screen("-e") and "\x1b[31m" not in screen.screen("-e")
    screen.keys("Enter")
    assert f"got cd {home.project} && claude --resume {name}" in screen.wait_exit(0)


def ask_real(home, *words, **more):
    home.run("claude", "-p", *words, **more)
    return max(home.config.glob("projects/*/*.jsonl"), key=lambda path: path.stat().st_mtime).stem


def history(home):
    return prompts(home.provider.requests()[-1])


def test_real_each_session_resumes_alone(real):
    shutil.copy(ROOT / "orc.py", real.root)
    real.command = [sys.executable, "-I", "-S", real.root / "orc.py"]
    (real.project / "src").mkdir()
    ask_real(real, "About apples")
    ask_real(real, "About pears")
    real.orc("continue", "apples", "--", "-p", "More")
    assert history(real) == ["About apples", "More"]
    real.orc(
        "continue",
        "pears",
        "--",
        "-p",
        "Where? [[bash pwd > here]]",
        "--allowedTools",
        "Bash",
        cwd=real.project / "src",
    )
    assert history(real) == ["About pears", "Where? [[bash pwd > here]]"]
    assert (real.project / "here").read_text().strip() == str(real.project)


@pytest.mark.parametrize("key", ["r", "m"])
def test_real_a_deleted_worktree_comes_back_from_the_dialog(real, terminal, key):
    name = ask_real(real, "Work apart", "--worktree", "one")
    path = real.project / ".claude" / "worktrees" / "one"
    (path / "work").write_text("committed")
    real.commit("Work", cwd=path)
    shutil.rmtree(path)
    screen = terminal()
    screen.run("orc continue")
    screen.wait("⎇ one (worktree)")
    screen.keys("Enter")
    screen.wait("Rebuild the worktree")
    screen.keys(key)
    screen.wait("Done.")
    assert "pid" in wait_for(lambda: real.json("list")[0]["reason"])
    screen.tell_claude("Typed by hand [[say Heard]]")
    screen.wait("● Heard")
    assert history(real) == ["Work apart", "Typed by hand [[say Heard]]"]
    (row,) = real.json("list")
    assert (row["id"], row["directory"]) == (name, str(path if key == "r" else real.project))
    assert (path / "work").exists() == (key == "r")


def test_a_long_list_opens_on_its_newest_rows_and_then_has_them_all(home, terminal):
    names = [home.conversation(f"Number {n}", ago=n * 100) for n in range(1, 121)]
    screen = terminal()
    screen.run("orc continue")
    screen.wait("120/120", "❯ [1] Number 1 ")
    screen.keys("End", "Enter")
    screen.wait_exit(0)
    assert resumed(home)[0] == ["--resume", names[-1]]
