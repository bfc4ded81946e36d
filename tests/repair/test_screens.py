import random
import shutil

import pytest
from support import programs
from support.captures import Capture, unpack
from support.home import ROOT

import opencode_repair as tool


def test_list_detail_confirm_progress(home, terminal):
    capture = Capture(home, "1.0.185-git-project-two-sessions")
    screen = terminal(size=(110, 30))
    screen.run("python3 -m opencode_repair")
    screen.wait("1 stuck of 2", "❯ ✗ stuck", "Title")
    screen.type("/nothing like 認証")
    screen.wait("/ nothing like 認証", "No sessions match")
    screen.keys("Escape", "d")
    screen.wait("✗ reasoning", "another vendor's signature")
    assert "\x1b[31m" in screen.screen("-e")
    screen.keys("r")
    screen.wait("Repair session: Work on the demo project?")
    screen.keys("n")
    screen.wait("f force repair")
    assert capture.health() == "stuck"
    screen.keys("r", "y")
    screen.wait("To continue:", "✓ backup → ✓ repair → ✓ verify")
    screen.keys("Enter")
    screen.wait("0 stuck of 2")
    screen.keys("q")
    assert "--restore" in screen.wait_exit(0)


def test_repair_all_and_cancelling_in_an_ascii_locale(home, terminal):
    capture = Capture(home, "1.1.65-base-url-swap")
    unpack("1.1.65-empty-call-id", capture.data)
    screen = terminal()
    screen.enter("trap : INT")
    screen.run("LC_ALL=C python3 -m opencode_repair")
    assert screen.wait("2 stuck of 2", "q quit").isascii()
    screen.keys("r", "a")
    screen.wait("0 stuck of 2")
    screen.keys("C-c")
    screen.wait_exit(2)
    screen.run("TERM=dumb python3 -m opencode_repair")
    assert "2 sessions, 0 stuck" in screen.wait_exit(0)


def test_any_keys_at_any_size_give_a_screen_that_fits():
    rng = random.Random(1)
    names = ["認証" * 60, "a\x1b[31m\0\n", "\ud83d", ""]
    rows = [
        tool.Session(
            f"ses_{n}",
            rng.choice(names),
            rng.choice(names),
            None,
            0,
            n,
            "",
            health=rng.choice(list(tool.HEALTH_MARKS)),
        )
        for n in range(50)
    ]
    state = tool.with_sessions(tool.State(text=[[("認 " * 300, "")]] * 5), rows)
    keys = [*"jk/?qynardf認", "enter", "esc", "end", "page-down", "backspace"]
    for _ in range(2000):
        size = rng.randrange(1, 50), rng.randrange(1, 200)
        state = tool.scrolled(tool.update(state, rng.choice(keys)), size)
        state = (
            state._replace(screen=state.effect) if state.effect in ("detail", "confirm") else state
        )
        lines = ["".join(piece for piece, _ in line) for line in tool.view(state, size)]
        assert len(lines) == size[0]
        assert all(tool.width(line) <= size[1] and tool.printable(line) == line for line in lines)


def in_project(home, name):
    capture = Capture(home, name)
    capture.sql("UPDATE session SET directory = ?", str(home.project))
    return capture


def test_orc_says_when_it_cannot_check_opencodes_sessions(home):
    capture = in_project(home, "1.19.5-subagent")
    (row,) = home.json("list")
    assert (row["kind"], row["id"], row["valid"]) == ("opencode", capture.id, True)
    assert (
        home.orc("continue", "--print").stdout
        == f"cd {home.project} && opencode --session {capture.id}\n"
    )
    assert home.json("list", cwd=home.home) == []
    home.command = ["python3", "-I", shutil.copy(ROOT / "orc.py", home.root)]
    assert home.json("list")[0]["warning"].startswith("Not checked: this needs opencode_repair.py")
    shutil.copy(ROOT / "opencode_repair.py", home.bin)
    assert home.json("list")[0]["warning"] is None


def test_the_selector_does_not_wait_for_opencode(home, terminal):
    in_project(home, "1.19.5-valid-thinking")
    home.conversation("One"), home.conversation("Two")
    shutil.copy(ROOT / "orc.py", home.root)
    slow = f"import os, runpy, time\nwhile not os.path.exists('{home.fake}/go'): time.sleep(0.02)\n"
    (home.root / "opencode_repair.py").write_text(
        slow + f"runpy.run_path('{ROOT}/opencode_repair.py', run_name='__main__')"
    )
    screen = terminal()
    screen.run(f"python3 {home.root}/orc.py continue")
    screen.wait("2/2")
    home.release()
    screen.wait("OpenCode: Work on the demo project")


@pytest.mark.real
def test_orc_offers_the_repair_and_opens_real_opencode(home, terminal):
    from support.opencode_client import environment

    capture = in_project(home, "1.19.5-base-url-swap")
    (home.bin / "opencode").symlink_to(programs.opencode("1.19.5"))
    home.env.update(
        environment(home.root / "client", capture.data, "http://127.0.0.1:9"), PATH=home.env["PATH"]
    )
    screen = terminal(size=(120, 40))
    screen.run("orc continue")
    screen.wait("⚠ Stuck")
    screen.keys("Enter")
    screen.wait("Repair Stuck Session?")
    screen.keys("r")
    screen.wait("Done: ", seconds=90)
    assert capture.health() == "healthy"
