"""The ways in which a stranger gets, starts and checks the scripts."""

import json
import marshal
import os
import shutil
import sys

import pytest
from support import programs
from support.captures import Capture
from support.home import ROOT, wait_for

import opencode_repair
import orc

SCRIPTS = ("orc.py", "opencode_repair.py")


def do_the_main_jobs(home, orc_argv, repair_argv):
    home.env.pop("PYTHONPATH")
    home.command = orc_argv
    name = home.conversation("A quokka")
    home.orc("continue")
    assert (
        home.calls()[0]["args"] == ["--resume", name]
        and home.json("search", "quokka")[0]["id"] == name
    )
    home.orc("run", home.new(), "--detach")
    home.wait_status("completed")
    capture = Capture(home, "1.19.5-base-url-swap")
    assert "opencode" in [row["kind"] for row in home.json("list", "--all")]
    undo = (
        home.run(*repair_argv, "--repair", capture.id).stdout.split("To undo: ")[1].splitlines()[0]
    )
    home.run("sh", "-c", undo, cwd="/")
    assert json.loads(home.run(*repair_argv, "--json").stdout)[0]["health"] == "stuck"
    assert orc.__version__ == opencode_repair.__version__
    for words in (orc_argv, repair_argv):
        assert home.run(*words, "--version").stdout.split()[-1] == orc.__version__


@pytest.mark.real
@pytest.mark.parametrize("version", ["3.9", "3.10", "3.11", "3.12", "3.13"])
def test_copied_behind_a_symlink_in_a_read_only_directory_with_no_site(home, version):
    folder = home.root / "dot files"
    folder.mkdir()
    for script in SCRIPTS:
        (home.root / script).symlink_to(shutil.copy(ROOT / script, folder))
    folder.chmod(0o555)
    do_the_main_jobs(
        home,
        *(
            [programs.python(version), "-I", "-S", "-W", "error", home.root / script]
            for script in SCRIPTS
        ),
    )
    assert sorted(os.listdir(folder)) == sorted(SCRIPTS)
    folder.chmod(0o755)


@pytest.mark.real
def test_python_3_8_gets_one_line(home):
    for script in SCRIPTS:
        (line,) = home.run(programs.python("3.8"), ROOT / script, code=1).text.splitlines()
        assert "needs Python 3.9 or newer; this is 3.8" in line


@pytest.mark.real
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed(home, source):
    clone, venv = home.root / "clone", home.root / "venv"
    clone.mkdir()
    for name in (*SCRIPTS, "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    home.git("init", "-q", cwd=clone)
    home.commit("Release", cwd=clone)
    home.run(sys.executable, "-m", "venv", venv)
    outside = {**programs.USER_ENV, "PYTHONPATH": ""}
    if home.run(
        venv / "bin/pip", "download", "setuptools", cwd=venv, env=outside, code=None
    ).returncode:
        programs.unavailable("cannot fetch setuptools")
    if source == "wheel":
        home.run(venv / "bin/pip", "wheel", clone, cwd=venv, env=outside)
    home.run(
        venv / "bin/pip",
        "install",
        next(venv.glob("orc-*.whl"), f"git+file://{clone}"),
        env=outside,
    )
    shutil.rmtree(clone)
    home.env["PATH"] = f"{venv}/bin:{home.env['PATH']}"
    do_the_main_jobs(home, ["orc"], ["opencode-repair"])
    assert home.task()["commands"]["orc"] == "orc resume TASK-001"


def test_without_git_or_curses(home, terminal):
    (home.root / "lacking").mkdir()
    (home.root / "lacking/_curses.py").write_text("raise ImportError")
    home.conversation("One"), home.conversation("Two")
    Capture(home, "1.1.65-valid-thinking")
    screen = terminal()
    screen.enter(f"PATH={home.bin} PYTHONPATH={home.root}/lacking:{ROOT}; clear() {{ :; }}")
    screen.run("orc new Go --run && python3 -m opencode_repair && orc continue")
    screen.wait("Select a session by number", "1 session, 0 stuck")
    screen.enter("2")
    screen.wait_exit(0)
    assert "Install git" in home.orc("doctor", env={"PATH": str(home.bin)}).stdout


def test_a_project_behind_a_symlink_as_on_macos_and_without_proc(home, monkeypatch):
    (home.root / "link").symlink_to(home.project)
    name = home.conversation("Recorded by the link's name", home.root / "link")
    assert [row["id"] for row in home.json("list", cwd=home.root / "link")] == [name]
    home.command = [
        sys.executable,
        "-c",
        "import orc, sys; orc.ProcessTable.PROC = '/none'; sys.exit(orc.main())",
    ]
    home.steps({"until": "go"})
    child = home.start("run", home.new("Go", "--dir", home.root / "link"))
    home.wait_tool()
    child.kill()
    child.wait()
    assert "outlived its runner" in home.orc("resume", 1).stderr
    assert home.task()["directory"] == str(home.project)


def test_a_directory_whose_accents_are_decomposed_as_on_macos(home):
    """There both spellings open the folder, and Claude records the composed one."""
    on_disk, recorded = home.root / "cafe\u0301", home.root / "caf\u00e9"
    on_disk.mkdir()
    if not recorded.exists():
        recorded.symlink_to(on_disk)
    home.git("init", "-q", cwd=on_disk)
    name = home.conversation("With an accent", recorded)
    code = "import orc, sys; orc.IS_MACOS = True; sys.exit(orc.main())"
    home.command = [sys.executable, "-c", code]
    (row,) = home.json("list", cwd=on_disk)
    assert (row["id"], row["project"]) == (name, str(recorded))
    home.new("Go", "--run", cwd=on_disk)
    assert home.json("show", 1, cwd=on_disk)["directory"] == str(recorded)
    assert home.calls()[0]["cwd"] == str(on_disk)


@pytest.mark.parametrize("shell, start, load", [
    ("bash", "bash --norc", 'eval "$(orc completion bash)"'),
    ("zsh", "zsh -f", 'eval "$(orc completion zsh)"'),
    ("fish", "fish --no-config", "orc completion fish | source"),
])  # fmt: skip
def test_completion_in_its_shell(home, terminal, shell, start, load):
    programs.program(shell)
    home.new()
    home.conversation("Apart", home.worktree("deft-lemur"))
    screen = terminal()
    screen.enter(start)
    screen.enter(f"{load}; touch loaded")
    wait_for((home.project / "loaded").exists)
    for typed, completed in (
        ("orc res", "orc resume"),
        ("TA", "resume TASK-001"),
        ("--fo", "TASK-001 --force"),
        ("; orc queue rem", "queue remove"),
        ("; orc continue --continue-w", "--continue-worktree"),
        ("de", "worktree deft-lemur"),
    ):
        screen.type(typed)
        screen.keys("Tab")
        screen.wait(completed)


def test_doctor_says_what_to_do(home):
    home.conversation("Old", ago=29 * orc.DAY)
    said = home.orc("doctor", env={"ORC_CLAUDE": "/none"}, code=1).stdout
    for words in ("npm install", "git version", str(home.config), "30 days"):
        assert words in said


def test_doctor_with_the_real_agent(real):
    assert programs.CLAUDE_VERSION in real.orc("doctor").stdout
    del real.env["ANTHROPIC_API_KEY"]
    assert "not signed in" in real.orc("doctor", code=1).stdout


def test_the_demo(home, terminal):
    screen = terminal(size=(120, 50))
    screen.run(f"make -s -C {ROOT} demo PYTHON='python3 -I -S'")
    screen.wait("1. The selector")
    screen.keys("Enter")
    screen.wait("Worktree directory not found")
    screen.keys("Enter")
    screen.wait("2. The screen", "q goes on")
    screen.keys("Enter")
    screen.wait("2 waiting · 1 review", "q quit")
    screen.keys("q")
    for step, *signs in (
        ("3. A task", "localhost"),
        ("4. An OpenCode", "so Codex took over", "TASK-003 completed"),
        ("That is all", "✓ Repaired"),
    ):
        screen.wait(step, *signs)
        screen.keys("Enter")
    assert "1 session, 0 stuck" in screen.wait_exit(0)
    assert not list((home.root / "tmp").glob("orc-demo-*"))


def test_install_upgrade_and_remove(home):
    source, target = home.root / "dot files", home.home / ".local/bin"
    source.mkdir()
    for name in ("orc.py", "opencode_repair.py"):
        shutil.copy(ROOT / name, source)
    install = (sys.executable, "-I", source / "orc.py", "install")
    assert "not on PATH" in home.run(*install).stderr
    assert len(list(target.rglob("*.pyc"))) == 2
    (source / "orc.py").write_text((ROOT / "orc.py").read_text().replace('= "0.1.0"', '= "9.9.9"'))
    home.run(*install)
    shutil.rmtree(source)
    assert home.run(target / "orc", "--version").stdout == "orc 9.9.9\n"
    assert "--repair" in home.run(target / "opencode-repair", "--help").stdout
    home.run(target / "orc", "new", "Go", "--run")
    home.run(target / "orc", "install", "--remove")
    assert list(target.iterdir()) == []
    (target / "orc").write_text("mine")
    assert "Nothing was changed" in home.orc("install", code=1).stderr
    home.orc("install", "--remove")
    assert [path.read_text() for path in target.iterdir()] == ["mine"]


def test_a_copied_script_starts_its_children_from_cached_bytecode(home):
    script, cache = home.root / "my 'orc'", home.home / ".cache/orc/bytecode"
    shutil.copy(ROOT / "orc.py", script)
    completion = home.run(sys.executable, script, "completion", "bash").stdout
    child = completion.partition("done < <(")[2].partition(" _complete ")[0]
    for module in ("orc", "json", "shlex", "importlib"):
        (home.project / f"{module}.py").write_text("raise SystemExit('a stranger ran')")

    def version():
        return home.run("sh", "-c", f"{child} --version", env={"PYTHONPATH": "."}).stdout.split()[1]

    assert version() == orc.__version__
    (bytecode,) = (path for path in cache.rglob("*") if path.is_file())
    assert not any(path.stat().st_mode & 0o077 for path in (cache, *cache.rglob("*")))

    # The bytecode is what runs, but only from a directory that nobody else can write.
    original = bytecode.read_bytes()
    bytecode.write_bytes(original[:16] + marshal.dumps(compile("print('orc cached')", "", "exec")))
    assert version() == "cached"
    cache.chmod(0o777)
    assert version() == orc.__version__
    cache.chmod(0o700)

    # An edit is noticed even if it keeps the size and the modification time.
    before = script.stat()
    script.write_text(script.read_text().replace(f'= "{orc.__version__}"', '= "9.9.9"'))
    os.utime(script, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert version() == "9.9.9"

    bytecode.write_bytes(bytecode.read_bytes()[:1000])
    assert version() == "9.9.9"
    shutil.rmtree(cache)
    cache.write_text("not a directory")
    assert version() == "9.9.9"
    assert sorted(path.name for path in home.root.glob("*orc*")) == [script.name]
    assert not list(home.root.rglob("__pycache__"))
