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
from support.web import ESCAPE, Browser, Server

FAKE_CODEX = ROOT / "tests/support/fake_codex.py"
FIX = "def login(user):\n    return post(URL, user, timeout=30)\n"
CLIENT = """import requests

from shop.settings import API_URL


def fetch_order(order_id):
    response = requests.get(f"{API_URL}/orders/{order_id}")
    response.raise_for_status()
    return response.json()
"""
RETRY = """import time


def with_retries(call, attempts=5):
    for attempt in range(attempts - 1):
        response = call()
        if response.status_code < 500:
            return response
        time.sleep(2**attempt)
    return call()
"""
RETRIES = {
    "shop/client.py": CLIENT.replace("from shop", "from shop.retry import with_retries\nfrom shop")
    .replace('response = requests.get(f"', 'url = f"')
    .replace('}")\n', '}"\n    response = with_retries(lambda: requests.get(url, timeout=10))\n'),
    "shop/retry.py": RETRY,
    "tests/test_retry.py": "def test_a_server_error_is_retried(api):\n"
    "    api.fail_once(503)\n    assert fetch_order(7)\n",
}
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


def add_more_tasks(home):
    """Add a task in each remaining state, and return the id of one that is ready for review."""
    (home.project / "shop").mkdir()
    (home.project / "shop/client.py").write_text(CLIENT)
    home.commit("Add the client")

    def run(title, step, *flags):
        home.steps(step)
        return home.new(title, "--worktree", *flags, "--run", code=None)

    summary = "`fetch_order` now retries a server error up to five times, with a growing pause."
    step = {"write": RETRIES, "say": "The client gives up on the first 503.", "summary": summary}
    reviewed = run("Retry failed calls to the orders API", step, "--verify", "test -d tests")
    step = {"denied": ["npm install react@19"], "report": "blocked", "summary": "I need npm."}
    run("Upgrade to React 19", step)
    step = {"write": {"CHANGES.md": "# 2.4\n"}, "summary": "Added the notes for 2.4."}
    home.orc("merge", run("Write the release notes", step))
    home.steps({"summary": "Planned."}, default={"until": "go"})
    paused = home.new("Cache the product pages", "--worktree", weight="small")
    home.orc("run", paused, "--detach"), home.wait_tool(paused), home.orc("pause", paused)
    running = home.new("Remove the old checkout flow", "--worktree")
    home.orc("run", running, "--detach"), home.wait_tool(running)
    home.new("Translate the emails into German")
    return reviewed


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
    reviewed = add_more_tasks(home)
    browser = Browser(home).log_in(Server(home), 1280, 640)
    browser.wait("need you", "Finished", "Open in Claude")
    browser.screenshot(ROOT / "docs/page.png")
    browser.emulate(1280, 800, "light")
    browser.visit(f"/tasks/{reviewed}?tab=changes")
    browser.wait("3 files", "Review")
    browser.on("//*[span[contains(., 'timeout=10')]]/span[2]", "click")
    browser.press(*"Read the timeout from the settings.", ESCAPE)
    browser.script("scrollTo(0, 0)")
    browser.devtools("Input.dispatchMouseEvent", type="mouseMoved", x=0, y=0)
    browser.screenshot(ROOT / "docs/review.png")
    for title, reply, days in (
        ("Why do uploads stall?", "The proxy has a timeout of 60 s, and drops the upload.", 2),
        ("Speed up the test suite", "Three tests wait for a real timeout. I faked the clock.", 9),
    ):
        home.conversation(title, reply=reply, ago=days * 86400)
    browser.emulate(1280, 500, "light")
    browser.visit("/sessions?q=timeout")
    browser.on("//a[.//b = 'Fix the login timeout']", "click")
    browser.wait("Matching message 1")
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
