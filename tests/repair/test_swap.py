"""A client that starts just as a whole database is replaced loses nothing."""

import os
import subprocess
import sys

import pytest
from support import programs
from support.captures import Capture

import opencode_repair as tool

# It opens the file at once, and tries to write at each line of its input.
WRITER = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1], timeout=0, isolation_level=None)
print("open", flush=True)
for line in sys.stdin:
    try:
        db.execute("UPDATE project SET name = 'Late'")
        print("written", flush=True)
    except sqlite3.Error as error:
        print(error, flush=True)
db.close()
"""


class Writer:
    def __init__(self, path):
        command = [sys.executable, "-c", WRITER, path]
        self.child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        assert self.child.stdout.readline() == "open\n"

    def write(self):
        print(file=self.child.stdin, flush=True)
        return self.child.stdout.readline().strip()

    def leave(self):
        if not self.child.stdin.closed:
            self.child.communicate()


class Swap:
    """A command that replaces the database, and the writers that arrive while it runs."""

    def __init__(self, home, monkeypatch, kind):
        self.monkeypatch = monkeypatch
        self.writers = []
        if kind == "rebuild":
            self.capture = Capture(home, "1.19.5-malformed-index")
            self.words = ["--repair", self.capture.id]
        else:
            self.capture = Capture(home, "1.19.5-valid-thinking")
            self.words = ["--shrink"]
        if kind == "no backup":
            self.words.append("--no-backup")
        if kind == "restore":
            self.words = ["--restore", self.capture.json("--shrink")["backup_id"]]
        self.before = self.files()

    def files(self):
        """Which file is the database, and what else there is of its kind."""
        others = ("opencode.db.*", "repair-backups/*_database", "repair-backups/.partial")
        paths = [path for pattern in others for path in self.capture.data.glob(pattern)]
        status = self.capture.db.stat()
        return status.st_ino, status.st_nlink, sorted(paths)

    def arrive(self):
        self.writers.append(Writer(self.capture.db))
        return self.writers[-1]

    def run_with_writers_at_the_rename(self, before, after):
        replace = os.replace

        def renaming(source, target):
            is_swap = str(source).endswith(".rebuilding")
            if is_swap and before:
                assert self.arrive().write() == "database is locked"
            replace(source, target)
            if is_swap and after:
                assert self.arrive().write() == "database is locked"

        self.monkeypatch.setattr(os, "replace", renaming)
        return tool.main(self.words)

    def has_the_write(self):
        for writer in self.writers:
            writer.leave()
        return set(self.capture.sql("SELECT name FROM project")) == {("Late",)}


@pytest.fixture(params=["shrink", "no backup", "restore", "rebuild"])
def swap(request, home, monkeypatch):
    swap = Swap(home, monkeypatch, request.param)
    yield swap
    for writer in swap.writers:
        writer.leave()


@pytest.mark.parametrize("then", ["stays", "leaves", "is killed"])
def test_a_write_between_the_two_locks_stops_the_swap(swap, monkeypatch, capsys, then):
    locked = tool.locked

    def locking(path):
        if not swap.writers:
            writer = swap.arrive()
            assert writer.write() == "written"
            if then == "is killed":
                writer.child.kill()
            if then != "stays":
                writer.leave()
        return locked(path)

    monkeypatch.setattr(tool, "locked", locking)
    assert tool.main(swap.words) == 1
    assert "opened the database meanwhile" in capsys.readouterr().err
    assert swap.has_the_write()
    assert swap.files() == swap.before


@pytest.mark.parametrize("proc", ["/proc", "/no-proc"])
def test_a_writer_just_before_the_rename_gets_the_old_file_back(swap, monkeypatch, capsys, proc):
    programs.program("lsof")
    monkeypatch.setattr(tool, "PROC", proc)
    assert swap.run_with_writers_at_the_rename(before=True, after=False) == 1
    assert f"pid {swap.writers[0].child.pid}" in capsys.readouterr().err
    assert swap.writers[0].write() == "written"
    assert swap.has_the_write()
    assert swap.files() == swap.before
    monkeypatch.undo()
    swap.capture.run(*swap.words)


def test_a_writer_just_after_the_rename_gets_the_new_file(swap):
    assert swap.run_with_writers_at_the_rename(before=False, after=True) == 0
    assert swap.writers[0].write() == "written"
    assert swap.has_the_write()
    assert swap.files()[0] != swap.before[0]
    assert not list(swap.capture.data.glob("opencode.db.re*"))


def test_with_a_writer_on_each_side_the_second_is_told_that_it_cannot_write(swap):
    assert swap.run_with_writers_at_the_rename(before=True, after=True) == 1
    first, second = swap.writers
    assert second.write() == "file is not a database"
    assert first.write() == "written"
    assert swap.has_the_write()
    assert swap.files() == swap.before
