"""A process that opens the database while its content is replaced loses no write."""

import os
import signal
import subprocess
import sys

import pytest
from support.captures import Capture

# Opens the file at once, and tries to write at each line of its input.
WRITER = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1], timeout=0, isolation_level=None)
print("open", flush=True)
for line in sys.stdin:
    try:
        db.execute("UPDATE project SET name = ifnull(name, '') || '+'")
        print("written", flush=True)
    except sqlite3.Error as error:
        print(error, flush=True)
db.close()
"""

# Runs the script, and waits for a line of input at one stage of the replacement.
PAUSED_SCRIPT = """
import signal, sys
import opencode_repair as tool

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
stage, *argv = sys.argv[1:]
overwrite, copy_file = tool.Database.overwrite, tool.Database.copy_file

def reach(name):
    global stage
    if name == stage:
        stage = None
        print("paused", flush=True)
        input()

def pausing_copy(database, target, progress):
    copy_file(database, target, lambda *_: reach("backing up"))

def pausing_overwrite(database, source, progress):
    reach("before")
    overwrite(database, source, lambda _, done, total: reach("writing" if done < total else "committed"))
    reach("after")

tool.Database.overwrite, tool.Database.copy_file = pausing_overwrite, pausing_copy
sys.exit(tool.main(argv))
"""
KINDS = ["shrink", "no backup", "restore", "rebuild"]
STAGES = ["backing up", "before", "writing", "committed", "after"]


class Child:
    """A Python program that is driven line by line."""

    def __init__(self, home, code, *argv):
        self.process = subprocess.Popen(
            [sys.executable, "-c", code, *argv],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=home.env,
        )
        assert self.process.stdout.readline() in ("open\n", "paused\n")

    def step(self):
        print(file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()

    def finish(self):
        if not self.process.stdin.closed:
            self.process.communicate()
        return self.process.returncode


@pytest.fixture
def start(home):
    children = []

    def start_child(code, *argv):
        children.append(Child(home, code, *argv))
        return children[-1]

    yield start_child
    for child in children:
        child.process.kill()
        child.finish()


def prepare(home, kind):
    """Return a capture and the arguments that replace its database in this way."""
    capture = Capture(
        home, f"1.19.5-{'malformed-index' if kind == 'rebuild' else 'valid-thinking'}"
    )
    capture.sql("CREATE TABLE padding AS SELECT zeroblob(5000000)")  # for more than one write step
    if kind == "restore":
        return capture, ["--restore", capture.json("--shrink")["backup_id"]]
    if kind == "rebuild":
        return capture, ["--repair", capture.id]
    return capture, ["--shrink", *(["--no-backup"] if kind == "no backup" else [])]


def assert_intact(capture, messages, writes):
    assert set(capture.sql("SELECT name FROM project")) == {("+" * writes,)}
    assert capture.records("message") == messages


@pytest.mark.parametrize(
    "kind, stage",
    [(k, s) for k in KINDS for s in STAGES if (k, s) != ("no backup", "backing up")],
)
def test_kill_9_loses_no_write_of_a_waiting_or_a_later_process(home, start, kind, stage):
    capture, argv = prepare(home, kind)
    messages, events = capture.records("message"), capture.state()["event"]
    script = start(PAUSED_SCRIPT, stage, *argv)
    waiting = start(WRITER, capture.db)
    assert waiting.step() == "database is locked"
    os.kill(script.process.pid, signal.SIGKILL)
    assert script.finish() == -signal.SIGKILL
    later = start(WRITER, capture.db)
    assert [waiting.step(), later.step(), waiting.step()] == ["written"] * 3
    waiting.finish(), later.finish()

    assert_intact(capture, messages, writes=3)
    committed = stage in ("committed", "after")
    if kind != "rebuild":
        assert (capture.state()["event"] != events) == committed
    if kind != "rebuild" or committed:
        assert capture.sql("PRAGMA integrity_check") == [("ok",)]
    capture.run("--shrink", "--no-backup")
    assert_intact(capture, messages, writes=3)
    assert not [*capture.data.glob("*.rebuilding*"), *capture.data.glob("*/.partial")]


@pytest.mark.parametrize("kind", KINDS)
def test_a_waiting_process_writes_to_the_new_content(home, start, kind):
    capture, argv = prepare(home, kind)
    messages, inode = capture.records("message"), capture.db.stat().st_ino
    script = start(PAUSED_SCRIPT, "before", *argv)
    waiting = start(WRITER, capture.db)
    assert waiting.step() == "database is locked"
    script.step()
    assert script.finish() == 0
    assert waiting.step() == "written"
    waiting.finish()
    assert_intact(capture, messages, writes=1)
    assert capture.sql("PRAGMA integrity_check") == [("ok",)]
    assert capture.db.stat().st_ino == inode


def test_ctrl_c_during_the_transaction_rolls_it_back(home, start):
    capture, argv = prepare(home, "no backup")
    before = capture.state()
    script = start(PAUSED_SCRIPT, "writing", *argv)
    script.process.send_signal(signal.SIGINT)
    assert script.process.wait(30) == 2
    assert capture.state() == before
