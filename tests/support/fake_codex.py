"""A stand-in for `codex exec --json`, for the demo. It takes its steps where `fake_claude` does."""

import json
import subprocess
import sys
import time
import uuid
from pathlib import Path

from fake_claude import emit, flag, next_step


def item(event, kind, name, **facts):
    emit(type=f"item.{event}", item={"id": name, "type": kind, **facts})


def main():
    if "exec" not in sys.argv:
        print("fake codex", *sys.argv[1:3])
        return
    sys.stdin.read()
    step = next_step()
    emit(type="thread.started", thread_id=flag("resume") or str(uuid.uuid4()))
    time.sleep(step.get("think", 0))
    item("completed", "agent_message", "said", text=step.get("say", "Working on it."))
    for name, text in step.get("write", {}).items():
        Path(name).write_text(text)
        item("completed", "file_change", name, changes=[{"path": name}], status="completed")
    for command in step.get("bash", ()):
        item("started", "command_execution", command, command=command)
        subprocess.run(command, shell=True)
        item("completed", "command_execution", command, command=command, status="completed")
    report = {"status": step.get("report", "complete"), "summary": step.get("summary", "Done.")}
    item("completed", "agent_message", "report", text=json.dumps(report))
    emit(type="turn.completed")


if __name__ == "__main__":
    main()
