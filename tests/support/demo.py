"""`make demo`: both scripts in a throw-away home, with stand-ins for Claude and Codex.

With `--pictures`, prints the README's screen and redraws the manual's pictures of the page instead
(needs tmux and Chromium).
"""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from support.captures import Capture
from support.home import ROOT, Home, record
from support.tmux import Tmux
from support.web import Browser, Server

FAKE_CODEX = ROOT / "tests/support/fake_codex.py"
FIX = "def login(user):\n    return post(URL, user, timeout=30)\n"
STEPS = (
    {"think": 2, "say": "`login` never passes a timeout on.", "summary": "Pass 30 s to `post`."},
    {"think": 2, "say": f"The fix:\n```\n{FIX}```", "write": {"auth.py": FIX}, "bash": ["sleep 3"]},
    {"limit": 3600, "think": 60},
    {
        "think": 2,
        "say": "The timeout is in `auth.py` already. What is left is its test.",
        "write": {"test_auth.py": "import auth\n"},
        "bash": ["sleep 2"],
        "summary": "Tested.",
    },
)


def add_sessions(home):
    reply = "The client never passed its timeout on. It does now, and the tests pass."
    home.conversation(
        "Logins hang for a minute. Why?", title="Fix the login timeout", reply=reply, ago=600
    )
    for name, title, ago in (
        ("csv-export", "Export reports as CSV", 7500),
        ("deft-lemur", "Try the new parser", 90_000),
    ):
        path = home.worktree(name)
        home.conversation(title, path, branch=f"worktree-{name}", ago=ago)
    shutil.rmtree(path)
    home.conversation("Why does the nightly import skip rows?", ago=300_000)


def add_activity(home, asker="claude"):
    """Agents and tasks in several states. Only Claude's stand-in can be answered."""
    asked = {"type": "tool_use", "id": "a", "name": "Bash", "input": {"command": "npm run migrate"}}
    for title, status, ago, more in (
        ("Move orders to the new schema", "waiting", 420, [record("assistant", [asked])]),
        ("Profile the search endpoint", "busy", 95, []),
    ):
        name = home.conversation(title, more=more, ago=ago)
        path = home.pretend_open(name, home.spawn("sleep", 600).pid)
        facts = {"status": status, "statusUpdatedAt": int((time.time() - ago) * 1000)}
        facts["waitingFor"] = "permission prompt"
        path.write_text(json.dumps({**json.loads(path.read_text()), **facts}))
    home.steps(
        {"write": {"auth.py": FIX}, "summary": "`login` now passes a timeout of 30 s to `post`."},
        {"report": "blocked", "summary": "Should refunds be in the export too?"},
    )
    home.new("Give logins a timeout", "--worktree", "--verify", "test -e auth.py", "--run")
    home.new("Export invoices as CSV", "--agent", asker, "--worktree", "--run", code=3)


def pictures(home):
    add_activity(home, "codex")
    home.orc("install", "--to", home.root / "installed")
    home.env["PATH"] = f"{home.root / 'installed'}:{home.env['PATH']}"
    home.command = ["orc"]
    with contextlib.closing(Tmux("tmux", home, size=(88, 19))) as screen:
        screen.run("orc")
        screen.wait("2 waiting · 1 review", "Fix the login timeout", "? keys")
        screen.keys("j", "j")
        print(screen.wait("❯ Give logins a timeout", "now passes a timeout", "m merge"), end="")
    server, browser = Server(home), Browser(home)
    browser.emulate(1280, 960, "light")
    browser.open(server.link)
    browser.wait("Needs you, in all projects", "Your answer")
    browser.screenshot(ROOT / "docs/page.png")
    browser.emulate(1280, 640, "light")
    browser.open(f"{server.url}/sessions?q=timeout")
    browser.click("Fix the login timeout")
    browser.wait("Match 1")
    browser.screenshot(ROOT / "docs/sessions.png")
    browser.close()


def step(text):
    print(f"\n== {text}", flush=True)
    if sys.stdin.isatty():
        input("Press Enter. ")


def show(home, script, *words):
    print(f"$ {script}", *words, flush=True)
    before = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl+C is the command's
    subprocess.call([sys.executable, ROOT / script, *words], cwd=home.project, env=home.env)
    signal.signal(signal.SIGINT, before)


def tour(home):
    step("1. The selector, over sample sessions. One has lost its worktree: pick it, or any other.")
    show(home, "orc.py", "continue")
    step(
        "2. The screen of bare `orc`. Enter does a row's next step: answer one task, and review\n"
        "   and merge the other. u undoes, and q goes on with the tour."
    )
    add_activity(home)
    home.steps({"write": {"invoices.py": "REFUNDS = True\n"}, "summary": "Exported, as you said."})
    if sys.stdin.isatty() and sys.stdout.isatty():
        show(home, "orc.py")
    else:
        show(home, "orc.py", "status")
    server = Server(home)
    step(
        "3. A task. Claude meets its usage limit half-way, and Codex finishes it.\n"
        f"   Watch it, pause it and resume it at {server.link}"
    )
    home.steps(*STEPS)
    flags = ("--agent", "claude,codex", "--weight", "small", "--worktree", "--run")
    show(home, "orc.py", "new", "Fix the login timeout", *flags)
    step("4. An OpenCode session that a model switch left failing at every prompt.")
    capture = Capture(home, "1.0.185-model-switch")
    for words in (["--list"], ["--repair", capture.id], ["--list"]):
        show(home, "opencode_repair.py", *words)
    step("That is all. The page stays up until you go on; then the throw-away home is deleted.")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory(prefix="orc-demo-") as root,
        contextlib.closing(Home(root)) as box,
    ):
        box.env["TMUX_TMPDIR"] = root  # or a jump would find the tmux pane of the demo itself
        box.program("codex", f'exec "{sys.executable}" -S "{FAKE_CODEX}" "$@"')
        add_sessions(box)
        if "--pictures" in sys.argv:
            pictures(box)
        else:
            with contextlib.suppress(KeyboardInterrupt, EOFError):
                tour(box)
