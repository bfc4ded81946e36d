"""Each real agent in its terminal interface in tmux: what a person types there, and sees."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import time
from datetime import datetime, timezone
from pathlib import Path

from support import claude_provider, opencode_provider, programs
from support.agents import Client
from support.home import jsonl, read_jsonl, record, wait_for
from support.tmux import Tmux


def living():
    """Each process's parent and command line, by its pid."""
    listed = subprocess.check_output(["ps", "-Aww", "-o", "pid=,ppid=,stat=,args="], text=True)
    rows = (line.split(None, 3) for line in listed.splitlines())
    return {int(row[0]): (int(row[1]), row[-1]) for row in rows if row[2][0] != "Z"}


def quiet_port():
    """A free one, below those that the system hands out by itself, so that it stays free."""
    while True:
        port = 10_000 + secrets.randbelow(20_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def give_opencode_a_port(home_directory):
    """Every service of OpenCode 2 wants the same port, which any connection may have taken."""
    config = home_directory / ".config/opencode"
    config.mkdir(parents=True)
    (config / "service.json").write_text(json.dumps({"port": quiet_port()}))


def kill_trees(roots, spared=()):
    """SIGKILL for these and all below them. They are stopped first, so that none sees another go."""
    doomed, found = [], list(roots)
    while found:
        for pid in found:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
        doomed += found
        below = {pid for pid, (parent, _) in living().items() if parent in doomed}
        found = below - {*doomed, *spared}
    for pid in reversed(doomed):  # a parent's death would wake its children with a hang-up
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not living().keys() & set(doomed))


class StandIn:
    """A shell command in a tmux pane that passes for an idle Claude Code with a session open."""

    def __init__(self, home, screen, command="cat"):
        self.home, self.screen, self.id = home, screen, home.conversation("Find the slow pgbouncer")
        pid_file = home.root / f"{self.id}.pid"
        screen.enter(f"sh -c 'echo $$ > {pid_file}; {command}; sleep 600'")
        self.pid = int(wait_for(lambda: pid_file.exists() and pid_file.read_text()))
        path = home.pretend_open(self.id, self.pid)
        facts = {"status": "idle", "cwd": str(home.project)}
        path.write_text(json.dumps({**json.loads(path.read_text()), **facts}))

    def reply(self, text, is_error=False):
        """End a turn now."""
        time.sleep(0.05)  # a process's start is known only to a hundredth of a second
        reply = record("assistant", [{"type": "text", "text": text}], self.home.project)
        reply["timestamp"] = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        reply["message"]["model"] = "<synthetic>" if is_error else "any"
        with self.home.transcript(self.id).open("ab") as file:
            file.write(jsonl(reply))


class Terminal:
    """An agent with its provider, and a tmux server in which it is started."""

    name = ""
    flags = ""  # of a start by hand
    ready = ""  # on the screen once it takes a prompt
    asks = ""  # on the screen at a permission prompt, where Enter allows the command
    bullet = ""  # before a reply on the screen
    command = "sh hold"  # runs for long
    pid_files = ()  # of its daemons, in the home

    def __init__(self, home, version):
        self.home, self.version, self.screen, self.server = home, version, None, None
        self.stack, self.ended = contextlib.ExitStack(), set()
        (home.project / "hold").write_text("sleep 600\n")
        self.install()

    def __enter__(self):
        return self

    def __exit__(self, *details):
        with self.stack:
            self.crash()

    def install(self):
        self.client = self.stack.enter_context(Client(self.home, self.name, self.version))

    def heard(self, prompt):
        """The last request of a turn that had this prompt, as text."""
        return self.client.heard(prompt)

    def scripted(self, words):
        """A prompt that begins with these words, and the reply that it will get."""
        reply = f"Answer{len(words)}"
        return f"{words} [[say {reply}]]", reply

    def calling(self):
        """A prompt at which the model wants to run `command`."""
        return f"Run it [[bash {self.command}]]"

    def reach_limit(self):
        """Send a prompt that the provider refuses with a usage limit."""
        self.send("Use up the allowance [[fail limit]]")

    def open_window(self, beside=None):
        """In its own tmux server, or in that of the agent that it is `beside`."""
        if beside and beside.screen:
            self.screen = beside.screen
        if not self.screen:
            self.screen = Tmux(programs.program("tmux"), self.home, size=(120, 40))
            self.server = int(self.screen.tmux("display", "-p", "#{pid}"))
        self.screen.add_window()
        self.pane = self.screen.pane()

    def start(self, line, *shown, beside=None):
        """Type a line into a new window, and wait for the agent with these on its screen."""
        self.open_window(beside)
        self.screen.enter(line)
        self.screen.wait(self.ready, *shown, seconds=90)

    def send(self, prompt):
        """An agent takes a quick Enter for part of a paste, and drops one while it still starts."""
        self.screen.type(prompt)
        self.screen.wait(prompt[:20])
        for looks in range(180):
            time.sleep(0.5)
            with contextlib.suppress(IndexError):
                self.heard(prompt[:20])
                return
            if looks % 10 == 0:
                self.screen.keys("Enter")
        raise AssertionError(f"the provider never got {prompt!r}:\n{self.screen.screen()}")

    def say(self, words):
        """One whole turn. Gives its prompt and its reply."""
        prompt, reply = self.scripted(words)
        self.send(prompt)
        self.screen.wait(f"{self.bullet}{reply}", seconds=90)
        return prompt, reply

    def daemons(self):
        """Those that still run. A killed one leaves its file, and its pid may pass to another."""
        table, noted = living(), []
        for name in self.pid_files:
            with contextlib.suppress(OSError, ValueError):
                noted.append(json.loads((self.home.home / name).read_text())["pid"])
        return {pid for pid in noted if pid in table and self.name in table[pid][1]} - self.ended

    def crash(self, daemons_too=True):
        """End tmux, the agent, its tools and its daemons at once, as a power cut does."""
        daemons, server = self.daemons(), [self.server] if self.server else []
        if daemons_too:
            kill_trees([*daemons, *server])
            self.ended |= daemons
        else:
            kill_trees(server, spared=daemons)
        if self.server:
            self.screen.close()
        self.screen, self.server = None, None


class Claude(Terminal):
    name, ready, asks, bullet = "claude", "❯", "Do you want", "● "
    flags = "--permission-mode default"

    def install(self):
        provider = claude_provider.Provider(self.home.root / "requests.jsonl")
        self.home.use_real_claude(programs.claude(), self.stack.enter_context(provider))

    def reach_limit(self):
        self.home.provider.error_message = "Usage limit reached. Try again in 2 hours."
        self.send("Use up the allowance [[fail 429]]")

    def heard(self, prompt):
        bodies = (json.dumps(each) for each in self.home.provider.requests())
        return [text for text in bodies if prompt in text and '"name": "Bash"' in text][-1]


class Codex(Terminal):
    name, ready, asks, bullet = "codex", "stand-in default", "Would you like to run", "• "
    pid_files = tuple(f".codex/app-server-daemon/daemon{each}.pid" for each in ("", "-updater"))

    def install(self):
        """The terminal interface needs the whole package, which it copies for its daemon."""
        super().install()
        inner = programs.codex(self.version).parts[-4:]
        whole = programs.fetch(
            f"codex-{self.version}-whole",
            f"@openai/codex@{self.version}-{programs.PLATFORM}",
            "/".join(("node_modules/@openai/codex", *inner)),
            whole=True,
        )
        if not isinstance(whole, Path):
            programs.unavailable(whole)
        (self.home.bin / "codex").unlink()
        (self.home.bin / "codex").symlink_to(whole)
        root = self.home.home / ".codex"
        with open(root / "config.toml", "a") as config:
            config.write(f'[projects."{self.home.project}"]\ntrust_level = "trusted"\n')
        (root / "app-server-daemon").mkdir(mode=0o700)
        settings = {"updater": {"autoUpdateEnabled": False}}
        (root / "app-server-daemon/settings.json").write_text(json.dumps(settings))
        self.stack.callback(self.tidy, root)

    def heard(self, prompt):
        """It sends a first prompt once more, to get a title."""
        bodies = (each["body"] for each in read_jsonl(self.home.root / "codex/requests.jsonl"))
        turns = (text for text in map(json.dumps, bodies) if "single-line task title" not in text)
        return [text for text in turns if prompt in text][-1]

    def tidy(self, root):
        """The copy takes 400 MB, and the daemon's socket lies outside the home."""
        shutil.rmtree(root / "packages", ignore_errors=True)
        address = (root / "app-server-control/app-server-control.sock").resolve()
        for path in (address, Path(f"{address}.lock")):
            path.unlink(missing_ok=True)

    def calling(self):
        """It asks only about a command that is to leave its sandbox."""
        call = {"cmd": self.command, "sandbox_permissions": "require_escalated"}
        return f"Run it [[tool exec_command {json.dumps({**call, 'justification': 'May I?'})}]]"


class Gemini(Terminal):
    name, ready, asks, bullet = "gemini", "Type your message", "Allow execution", "✦ "


class OpenCode(Terminal):
    name, ready, asks = "opencode", "ctrl+p commands", "Permission required"
    command = "sleep 20"
    pid_files = (".local/state/opencode/service.json",)

    def install(self):
        """By default it asks about nothing."""
        super().install()
        config = json.loads(self.home.env["OPENCODE_CONFIG_CONTENT"])
        config["permission"] = {"bash": "ask"}
        self.home.env["OPENCODE_CONFIG_CONTENT"] = json.dumps(config)
        give_opencode_a_port(self.home.home)

    def reach_limit(self):
        limit = opencode_provider.Limit(429, "Usage limit reached", "Use up the allowance")
        self.client.provider.limits.append(limit)
        self.send("Use up the allowance")

    def scripted(self, words):
        return words, f"Done: {words}"

    def calling(self):
        return "Run it @sleep now"
