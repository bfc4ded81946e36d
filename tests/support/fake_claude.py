"""A stand-in for the `claude` executable, for fast tests of edge cases and for the demo.

Each headless call takes the next step from the JSON list in $FAKE_CLAUDE/steps.json (with none
left: $FAKE_CLAUDE/default.json, else `complete`), and every call is noted in calls.jsonl there.
The keys of a step are handled in `act` and `finish`.
"""

import fcntl
import json
import os
import re
import subprocess
import sys
import time
import uuid
from datetime import datetime, timezone
from pathlib import Path

FOLDER = Path(os.environ["FAKE_CLAUDE"])
CONFIG = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
ARGS = sys.argv[1:]


def flag(name):
    return ARGS[ARGS.index(name) + 1] if name in ARGS else None


def note(name, record):
    with open(FOLDER / name, "a") as file:
        file.write(json.dumps(record) + "\n")


def emit(**message):
    try:
        os.write(1, json.dumps(message).encode() + b"\n")
    except BrokenPipeError:
        pass  # like the real one, it works on when its reader has died


def next_step():
    with open(FOLDER / "steps.json", "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        steps = json.loads(file.read() or "[]")
        file.truncate(0)
        file.write(json.dumps(steps[1:]))
    default = FOLDER / "default.json"
    return steps[0] if steps else json.loads(default.read_text()) if default.exists() else {}


class Conversation:
    def __init__(self, name):
        self.id = name
        found = list(CONFIG.glob(f"projects/*/{name}.jsonl"))
        self.path = found[0] if found else storage_folder() / f"{name}.jsonl"

    def add(self, role, content, stream=True):
        message = {"role": role, "content": content}
        moment = datetime.now(timezone.utc).isoformat(timespec="milliseconds")[:-6] + "Z"
        record = {"type": role, "message": message, "timestamp": moment, "cwd": os.getcwd()}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(self.path, "a") as file:
            file.write(json.dumps({**record, "sessionId": self.id}) + "\n")
        if stream:
            emit(type=role, message=message, session_id=self.id)

    def say(self, text):
        self.add("assistant", [{"type": "text", "text": text}])

    def tool(self, name, arguments, work=lambda: None, output="ok", failed=False):
        self.add("assistant", [{"type": "tool_use", "name": name, "input": arguments}])
        work()
        self.add("user", [{"type": "tool_result", "content": output, "is_error": failed}])
        hook = json.loads(flag("--settings"))["hooks"]["PostToolBatch"][0]["hooks"][0]["command"]
        if subprocess.check_output(hook, shell=True):
            self.end(terminal_reason="hook_stopped")

    def end(self, linger=None, **fields):
        cost = 0.01 * self.path.read_text().count('"role": "user", "content": "')
        result = {"terminal_reason": "completed", "is_error": False, "total_cost_usd": cost}
        emit(type="result", session_id=self.id, **{**result, **fields})
        while linger and not (FOLDER / linger).exists():
            time.sleep(0.02)
        if linger:
            Path("by-a-closing-hook").write_text(self.id)
        sys.exit(1 if fields.get("is_error") else 0)


def storage_folder():
    return CONFIG / "projects" / re.sub("[^A-Za-z0-9]", "-", os.getcwd())


def act(talk, step):
    for message in step.get("emit", ()):
        emit(**message)
    if "limit" in step:
        emit(
            type="system",
            subtype="api_retry",
            usage_limit={"resets_at": time.time() + step["limit"]},
        )
    time.sleep(step.get("think", 0))
    talk.say(step.get("say", "Working on it."))
    for name, text in step.get("write", {}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        arguments = {"file_path": name, "content": text}
        talk.tool("Write", arguments, lambda name=name, text=text: Path(name).write_text(text))
    for command in step.get("bash", ()):
        talk.tool("Bash", {"command": command}, lambda c=command: subprocess.run(c, shell=True))
    for _ in range(step.get("ticks", 0)):
        emit(type="assistant", message={"content": [{"type": "text", "text": f"{time.time()}"}]})
        time.sleep(step.get("tick", 0.1))
    for _ in range(step.get("flood", 0)):
        emit(type="user", message={"content": [{"type": "tool_result", "content": "x" * 100_000}]})
    deadline = time.monotonic() + 120
    while "until" in step and not (FOLDER / step["until"]).exists() and time.monotonic() < deadline:
        talk.tool("Bash", {"command": "wait"}, lambda: time.sleep(0.05))


def finish(talk, step):
    if "crash" in step:
        sys.exit(step["crash"])
    denials = [{"tool_name": "Bash", "tool_input": {"command": c}} for c in step.get("denied", ())]
    for denial in denials:
        talk.tool("Bash", denial["tool_input"], output="This command needs approval", failed=True)
    report = {"status": step.get("report", "complete"), "summary": step.get("summary", "Done.")}
    fields = {"structured_output": report} if report["status"] else {}
    talk.end(step.get("linger"), permission_denials=denials, **{**fields, **step.get("result", {})})


def main():
    if ARGS == ["--version"]:
        print(os.environ.get("FAKE_VERSION", "9.9.9"), "(Fake)")
        return
    prompt = sys.stdin.read() if "-p" in ARGS else None
    if prompt == "":
        sys.exit("Error: Input must be provided")
    note("calls.jsonl", {"args": ARGS, "cwd": os.getcwd(), "prompt": prompt, "pid": os.getpid()})
    if prompt is None:
        print("fake claude " + " ".join(ARGS[:2]))
        return
    step = next_step()
    if flag("--worktree"):
        top = subprocess.getoutput("git rev-parse --show-toplevel")
        if not os.path.isdir(top):
            sys.exit("Error: Can only use --worktree in a git repository")
        path, branch = (
            f"{top}/.claude/worktrees/{flag('--worktree')}",
            f"worktree-{flag('--worktree')}",
        )
        with open(FOLDER / "git.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            subprocess.run(
                ["git", "worktree", "add", "-q", "--lock", "-B", branch, path], check=True
            )
        os.chdir(path)
    latest = sorted(storage_folder().glob("*.jsonl"), key=os.path.getmtime)[-1:]
    continued = latest[0].stem if latest and "--continue" in ARGS else str(uuid.uuid4())
    talk = Conversation(step.get("id") or flag("--resume") or flag("--session-id") or continued)
    if flag("--resume") and (step.get("missing") or not talk.path.exists()):
        emit(type="result", is_error=True, startup_failure_reason="resume_target_not_found")
        sys.exit(1)
    if flag("--session-id") and talk.path.exists():
        sys.exit(f"Error: Session ID {talk.id} is already in use.")
    with open(FOLDER / f"{talk.id}.writer", "w") as writer:
        try:
            fcntl.flock(writer, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            note("overlaps.jsonl", talk.id)
        emit(type="system", subtype="init", session_id=talk.id, cwd=step.get("cwd", os.getcwd()))
        talk.add("user", prompt, stream=False)
        act(talk, step)
        finish(talk, step)


if __name__ == "__main__":
    main()
