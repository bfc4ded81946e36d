"""The commands in the README and the guides work, and print what those pages show.

A page's commands run in order, in a project that `SCENES` prepares. The lines that a `console` block
shows must appear in that order in the real output. Ids and numbers may differ, and `…` matches anything.
"""

import re
import shutil
import sys
import time

import pytest
from support.captures import Capture
from support.home import ROOT, jsonl, record

SESSION = "3f2a9c41-7b1e-4d58-9a60-c2f4e8d1b735"
FIX = {
    "say": "`login` never passed a timeout on.",
    "write": {"auth.py": "TIMEOUT = 30\n"},
    "summary": "Logins now time out after 30 s.",
}
NOT_RUN = {"make demo", "make test"}  # test_install.py runs the demo


def add_sessions(home):
    reply = "The connection pool was exhausted. I raised its size to 20."
    home.conversation("Why is checkout slow?", reply=reply, ago=2 * 86400, name=SESSION)
    call = {"type": "tool_use", "id": "1", "name": "Edit", "input": {"file_path": "src/auth.py"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "Done"}
    edit = [record("assistant", [call], home.project), record("user", [result], home.project)]
    return home.conversation("Logins hang.", title="Fix the login timeout", ago=600, more=edit)


def add_remote(home):
    remote = home.home / "shop.git"
    home.git("init", "-q", "--bare", remote)
    home.git("remote", "add", "origin", remote), home.git("push", "-qu", "origin", "main")
    hook = remote / "hooks/post-receive"
    hook.write_text("#!/bin/sh\necho Create a pull request: https://example.com/shop/pull/new\n")
    hook.chmod(0o755)


def readme(home):
    """The project has copies of the scripts, as it has for a user who has not installed them."""
    for script in ROOT.glob("*.py"):
        shutil.copy(script, home.project)
    (home.project / "Makefile").write_text("check:\n\t@test -e auth.py\n")
    home.commit("Add the scripts"), add_remote(home)
    home.conversation("Is the connection pool too small?", name=SESSION)
    return {"ID": Capture(home, "1.0.185-model-switch").id}


def find_and_resume(home):
    killed = add_sessions(home)
    home.orc("list")
    home.pretend_open(killed, pid=2**22 - 1, start="1")
    return {"orc list --hidden": f"rm {home.transcript(SESSION)}; orc list --hidden"}


def set_up(home):
    home.program("npm", "echo passed")


def merge_or_push(home):
    add_remote(home)
    home.new("Fix the login timeout", "--worktree", "--verify", "test -e auth.py", "--run")
    home.steps({"write": {"invoices.py": "FORMAT = 'csv'\n"}, "summary": "Invoices export as CSV."})
    home.new("Export invoices as CSV", "--worktree", "--run")


def switch(home):
    add_sessions(home)
    (home.project / "README").write_text("The pool has 20 connections.\n")
    home.program("codex", f'exec "{sys.executable}" "{ROOT}/tests/support/fake_codex.py" "$@"')
    home.program("ssh", 'export HOME="$TMPDIR/box"; git clone -q . "$HOME/shop"; cd; sh -c "$2"')
    elsewhere = f"export CLAUDE_CONFIG_DIR={home.home}/.claude-elsewhere"
    return {"git clone": f"{elsewhere}; git clone"}


def repair(home):
    add_sessions(home)
    turns = [("user", None), ("assistant", "u0"), ("user", "u99"), ("assistant", "u2")]
    records = [
        record(
            role, "Why is checkout slow?", home.project, time.time() - 999 + 60 * at, uuid=f"u{at}"
        )
        | {"parentUuid": parent, "sessionId": SESSION}
        for at, (role, parent) in enumerate(turns)
    ]
    home.transcript(SESSION).write_bytes(jsonl(*records))
    Capture(home, "1.0.185-model-switch")


def uninstall(home):
    add_sessions(home), home.orc("list")


SCENES = {
    "README.md": readme,
    "find-and-resume.md": find_and_resume,
    "set-up.md": set_up,
    "merge-or-push.md": merge_or_push,
    "switch.md": switch,
    "repair.md": repair,
    "agent-search.md": add_sessions,
    "uninstall.md": uninstall,
}
EXIT_STATUS = {"orc check": 3}


def examples(text):
    """Yield each command of a page, with the output that the page shows for it."""
    for kind, block in re.findall(r"(?ms)^```(sh|console)\n(.*?)^```", text):
        for example in (
            re.split(r"(?m)^\$ ", block)[1:] if kind == "console" else block.splitlines()
        ):
            command, *shown = example.splitlines()
            yield re.sub(" +# .*", "", command), shown


def outputs(home, page):
    """Run a page's commands. Yield each with the lines that the page shows, and its real output."""
    home.project = home.project.rename(home.home / "shop")
    home.steps(default=FIX)
    if page.name != "README.md":
        home.orc("install")
    (home.bin / "orc").unlink()
    home.env["PATH"] = f"{home.home}/.local/bin:{home.env['PATH']}"
    replaced = SCENES[page.name](home)
    for command, shown in examples(page.read_text()):
        if command not in NOT_RUN:
            line = command
            for old, new in replaced.items() if isinstance(replaced, dict) else ():
                line = line.replace(old, new)
            done = home.run("sh", "-c", f"exec 2>&1; {line}", code=EXIT_STATUS.get(command, 0))
            yield command, shown, done.stdout.replace(str(home.home), "/home/me")


def generalised(text):
    return re.sub(" +", " ", re.sub(r"\b[0-9a-f-]{6,}\b|ses_\w+|\d+", "0", text))


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/guides/*.md"))], ids=lambda page: page.name
)
def test_the_commands_print_what_the_page_shows(home, page):
    results = list(outputs(home, page))
    assert any(shown for _, shown, _ in results)
    for command, shown, output in results:
        lines = (re.escape(generalised(line).strip()).replace("…", ".*") for line in shown)
        pattern = r"(?:.*\n)+?.*?".join(filter(None, lines))
        assert re.search(pattern, generalised(output)), f"{command}\n{output}"
