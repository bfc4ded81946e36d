"""A throw-away home with a git project, in which the scripts and the agents are run."""

import contextlib
import fcntl
import json
import os
import re
import signal
import subprocess
import sys
import time
import uuid
from datetime import datetime, timezone
from pathlib import Path

from . import fork_server

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
STRESS = int(os.environ.get("STRESS") or 1)  # multiplies the cases of every seeded test
SEED = os.environ.get("SEED", "")
ORC = [sys.executable, "-m", "orc"]
API_KEY = "made-up-key-for-the-loopback-provider"
GITCONFIG = "[user]\nname = Demo\nemail = demo@example.invalid\n[init]\ndefaultBranch = main\n"


def wait_for(condition, seconds=40, pause=0.03):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {condition}"
        time.sleep(pause)
    return value


def iso(seconds):
    moment = datetime.fromtimestamp(seconds, timezone.utc)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def record(role, content, cwd="/work", at=None, branch="main", **more):
    """A message in the agent's own shape and key order."""
    return {
        "parentUuid": None,
        "isSidechain": False,
        "type": role,
        "message": {"role": role, "content": content},
        "timestamp": iso(at or time.time()),
        "cwd": str(cwd),
        "sessionId": "any",
        "gitBranch": branch,
        **more,
    }


def jsonl(*records):
    return "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in records).encode()


def read_jsonl(path):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def process_start(pid):
    """As Claude Code writes it in `procStart`."""
    if os.path.exists("/proc/self/stat"):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    env = {**os.environ, "LC_ALL": "C", "TZ": "UTC"}
    words = subprocess.check_output(["ps", "-o", "lstart=", "-p", str(pid)], env=env, text=True)
    return " ".join(words.split())


def holder(lease):
    """The pid in a lease that is held, else None."""
    with contextlib.suppress(OSError, ValueError), open(lease) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return json.load(file).get("pid")
    return None


class Home:
    """Nothing of the caller's environment gets in but PATH, TZ and coverage's switch."""

    def __init__(self, root):
        self.root = Path(root).resolve()
        self.home, self.bin, self.fake = (self.root / name for name in ("home", "bin", "fake"))
        self.config, self.project = self.home / ".claude", self.root / "project"
        for folder in (self.config, self.bin, self.fake, self.project, self.root / "tmp"):
            folder.mkdir(parents=True)
        (self.home / ".gitconfig").write_text(GITCONFIG)
        self.env = {
            "HOME": str(self.home),
            "PATH": f"{self.bin}:{os.environ['PATH']}",
            "TMPDIR": str(self.root / "tmp"),
            "TERM": "xterm-256color",
            "LANG": "C.UTF-8",
            "PYTHONPATH": str(ROOT),
            "ORC_WEB": "0",
            "FAKE_CLAUDE": str(self.fake),
        }
        if "TZ" in os.environ:
            self.env["TZ"] = os.environ["TZ"]
        if "COVERAGE_LINES" in os.environ:
            self.env["COVERAGE_LINES"] = os.environ["COVERAGE_LINES"]
            self.env["PYTHONPATH"] += f":{ROOT}/tests/support/startup"
        self.command = list(ORC)
        self.children = []
        self.program(
            "claude", f'exec "{sys.executable}" -S "{ROOT}/tests/support/fake_claude.py" "$@"'
        )
        self.program("orc", f'exec "{sys.executable}" -m orc "$@"')
        (self.bin / "python3").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
        (self.bin / "python3").chmod(0o755)
        (self.project / "README").write_text("hello\n")
        self.git("init", "-q")
        self.commit("Start")

    def program(self, name, body):
        (self.bin / name).unlink(missing_ok=True)
        (self.bin / name).write_text(f"#!/bin/sh\n{body}\n")
        (self.bin / name).chmod(0o755)

    def use_real_claude(self, executable, provider):
        (self.bin / "claude").unlink()
        (self.bin / "claude").symlink_to(executable)
        self.provider = provider
        self.env.update(
            ANTHROPIC_BASE_URL=provider.url,
            ANTHROPIC_API_KEY=API_KEY,
            CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
            CLAUDE_CODE_MAX_RETRIES="0",
        )
        state = {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": [API_KEY[-20:]], "rejected": []},
            "projects": {str(self.project): {"hasTrustDialogAccepted": True}},
        }
        (self.home / ".claude.json").write_text(json.dumps(state))

    def run(self, *command, cwd=None, code=0, env=None, **more):
        argv, cwd = [str(word) for word in command], cwd or self.project
        env = {**self.env, **(env or {})}
        if argv[:3] == ORC and not more:
            done = fork_server.run(argv[3:], cwd, env, timeout=180)
        else:
            more = more if "input" in more else {"stdin": subprocess.DEVNULL, **more}
            done = subprocess.run(
                argv, cwd=cwd, env=env, capture_output=True, encoding="utf-8", timeout=180, **more
            )
        done.text = done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        assert code is None or done.returncode == code, f"exit {done.returncode}: {done.text}"
        return done

    def git(self, *words, cwd=None):
        return self.run("git", *words, cwd=cwd).stdout.strip()

    def commit(self, message, cwd=None):
        self.git("add", "-A", cwd=cwd)
        self.git("commit", "-q", "--allow-empty", "-m", message, cwd=cwd)

    def orc(self, *words, **more):
        return self.run(*self.command, *words, **more)

    def on_connecting(self, statement):
        """From now on orc runs this before it opens an SQLite database, whose name is `path`."""
        hook = (
            "import os, runpy, sys\n"
            "def hook(event, values):\n"
            "    if event == 'sqlite3.connect':\n"
            "        path = os.fsdecode(values[0])\n"
            f"        {statement}\n"
            "sys.addaudithook(hook)\n"
            "runpy.run_module('orc', run_name='__main__', alter_sys=True)"
        )
        self.command = [sys.executable, "-c", hook]

    def json(self, *words, **more):
        return json.loads(self.orc(*words, "--json", **more).stdout)

    def spawn(self, *command, cwd=None, **more):
        child = subprocess.Popen(
            [str(word) for word in command],
            cwd=cwd or self.project,
            env=self.env,
            **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, **more},
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.children.append(child)
        return child

    def start(self, *words, **more):
        return self.spawn(*self.command, *words, **more)

    def new(self, title="Fix the login", *flags, weight="trivial", **more):
        return self.orc("new", title, "--weight", weight, *flags, **more).stdout.split()[0]

    def task(self, name="1"):
        return self.json("show", name)

    def state_file(self, name="TASK-001"):
        return self.project / ".orc" / "tasks" / name / "state.yaml"

    def plant(self, text, name="TASK-001"):
        """Write a task's state by hand, and approve it."""
        self.state_file(name).parent.mkdir(parents=True, exist_ok=True)
        self.state_file(name).write_text(text)
        approve = f"orc.Approval(root, {name!r}).record(orc.TaskStore(root).read({name!r}))"
        self.run(sys.executable, "-c", f"import os, orc; root = os.getcwd(); {approve}")

    def events(self, name="TASK-001"):
        return read_jsonl(self.state_file(name).with_name("events.jsonl"))

    def wait_status(self, status, name="1"):
        # Each look starts a process, which takes the processor from what is awaited.
        return wait_for(lambda: (task := self.task(name))["status"] == status and task, pause=0.15)

    def wait_tool(self, name="TASK-001", after=0):
        """Until the task's agent is inside a tool call."""
        wait_for(lambda: any(event["type"] == "tool" for event in self.events(name)[after:]))

    def steps(self, *steps, default=None):
        (self.fake / "steps.json").write_text(json.dumps(steps))
        if default is not None:
            (self.fake / "default.json").write_text(json.dumps(default))

    def calls(self):
        return read_jsonl(self.fake / "calls.jsonl")

    def release(self, name="go"):
        (self.fake / name).touch()

    def transcript(self, session_id):
        return next(self.config.glob(f"projects/*/{session_id}.jsonl"))

    def conversation(
        self,
        prompt,
        cwd=None,
        *,
        reply="Done.",
        title=None,
        ago=3600,
        branch="main",
        more=(),
        name=None,
    ):
        cwd, name, at = cwd or self.project, name or str(uuid.uuid4()), time.time() - ago
        records = [
            record("user", prompt, cwd, at - 1, branch),
            *more,
            record("assistant", [{"type": "text", "text": reply}], cwd, at, branch),
            *([{"type": "custom-title", "customTitle": title, "sessionId": name}] if title else []),
        ]
        path = self.config / "projects" / re.sub("[^A-Za-z0-9]", "-", str(cwd)) / f"{name}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jsonl(*records))
        os.utime(path, (at, at))
        return name

    def worktree(self, name):
        path = self.project / ".claude" / "worktrees" / name
        self.git("worktree", "add", "-q", "--lock", "-b", f"worktree-{name}", path)
        return path

    def pretend_open(self, session_id, pid=None, start=None):
        """The record of a live Claude process; by default this very process."""
        pid = pid or os.getpid()
        entry = {"pid": pid, "sessionId": session_id, "procStart": start or process_start(pid)}
        (self.config / "sessions").mkdir(exist_ok=True)
        (self.config / "sessions" / f"{pid}.json").write_text(json.dumps(entry))
        return self.config / "sessions" / f"{pid}.json"

    def close(self):
        """End what a test left running: its own children, and the holders of orc's leases."""
        for child in self.children:
            if child.poll() is None:
                child.terminate()
        for lease in self.root.glob("*/.orc/**/*lease"):
            pid = holder(lease)
            if pid and pid != os.getpid():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM if "server" in lease.name else signal.SIGKILL)
        for child in self.children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(3)
            child.kill()
            child.wait()
            if child.stdout:
                child.stdout.close()
