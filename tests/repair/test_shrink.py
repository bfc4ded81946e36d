import collections
import contextlib
import shutil
import sqlite3
import sys

import pytest
from support.captures import Capture

import opencode_repair as tool

BOTH = pytest.mark.parametrize("name", ["1.19.5-valid-thinking", "2.2.5-upgraded-subagent"])


def bloated(home, name):
    capture = Capture(home, name)
    numbers = "WITH n(i) AS (SELECT 1000 UNION ALL SELECT i + 1 FROM n WHERE i < 1399)"
    rows = "SELECT 'evt_' || i, ?, i, 'old', hex(zeroblob(5000)) FROM n"
    capture.sql(
        f"{numbers} INSERT INTO event (id, aggregate_id, seq, type, data) {rows}", capture.id
    )
    return capture


@BOTH
def test_a_dry_run_says_what_uses_the_space_and_a_real_one_frees_that(home, name):
    capture = bloated(home, name)
    files, before = capture.bytes(), capture.state()
    plan = capture.json("--shrink", "--dry-run")
    assert (plan["tables"][0]["name"], plan["sessions"][0]["id"]) == ("event", capture.id)
    assert "would free about 4." in capture.run("--shrink", "--dry-run").stdout
    assert capture.bytes() == files
    done = capture.json("--shrink")
    assert done["bytes_after"] == capture.db.stat().st_size
    assert done["bytes_freed"] == pytest.approx(plan["bytes_freed"], rel=0.05)
    assert capture.state() == {**before, "event": []}
    assert capture.sql("PRAGMA journal_mode") == [("wal",)]
    undo = capture.json("--restore", done["backup_id"])["backup_id"]
    assert capture.state() == before
    assert [each["backup_id"] for each in capture.json("--backups")] == [undo, done["backup_id"]]
    capture.run("--backup", capture.id, env={"OPENCODE_REPAIR_KEEP_DAYS": "0"})
    assert len(capture.json("--prune", 0)) == 2  # only when asked for
    assert not list(capture.data.glob("**/*_database"))


def test_without_a_backup_and_with_what_is_only_in_the_wal(home):
    capture = bloated(home, "1.19.5-valid-thinking")
    with contextlib.closing(sqlite3.connect(capture.db, isolation_level=None)) as db:
        db.execute("UPDATE session SET title = 'Only in the WAL'")
        assert "OpenCode is running" in capture.run("--shrink", code=1).stderr
        home.run("cp", "-r", capture.data, home.root / "copy")
    flags = ("--data-dir", home.root / "copy")
    assert capture.json("--shrink", "--no-backup", *flags)["backup_id"] is None
    assert capture.json("--list", *flags)[0]["title"] == "Only in the WAL"
    assert capture.json("--backups", *flags) == []


def test_it_refuses_when_space_is_short_or_the_copy_differs(home, monkeypatch, capsys):
    capture = bloated(home, "1.19.5-valid-thinking")
    before = capture.db.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("D", "free")(1000))
        assert tool.main(["--shrink"]) == 1 and "1.0 kB free" in capsys.readouterr().err
        free = 10 * tool.MB  # enough for the new content, but not for a copy of the old file too
        patch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("D", "free")(free))
        assert tool.main(["--shrink"]) == 1 and "--no-backup" in capsys.readouterr().err
    bound = tool.bind_values
    monkeypatch.setattr(tool, "bind_values", lambda row: bound(v or "?" for v in row))
    assert tool.main(["--shrink"]) == 1 and "Nothing changed" in capsys.readouterr().err
    assert capture.db.read_bytes() == before and not list(capture.data.glob("*.rebuilding*"))


def test_a_disk_that_fills_during_the_transaction_changes_nothing(home):
    capture = bloated(home, "1.19.5-valid-thinking")
    backup = capture.json("--shrink")["backup_id"]
    before = capture.state()
    limited = ["bash", "-c", 'ulimit -f 2000; exec "$@"', "-", sys.executable]
    done = home.run(*limited, "-m", "opencode_repair", "--restore", backup, code=1)
    assert "Check its space" in done.stderr and capture.state() == before
    assert [each["backup_id"] for each in capture.json("--backups")] == [backup]


def test_a_damaged_backup_of_the_database_is_refused(home):
    capture = bloated(home, "1.19.5-valid-thinking")
    backup = capture.json("--shrink")["backup_id"]
    before = capture.state()
    with open(capture.data / "repair-backups" / backup / "opencode.db", "r+b") as file:
        file.seek(8192), file.write(b"\xaa" * 4096)
    assert "damaged" in capture.run("--restore", backup, code=1).stderr
    assert capture.state() == before


@pytest.mark.real
@BOTH
def test_real_opencode_continues_and_forks_a_session_afterwards(home, name):
    capture = bloated(home, name)
    capture.run("--shrink")
    accepted = [int(capture.go_on(*flags).split()[4]) for flags in ((), ("--fork",))]
    assert 5 < accepted[0] < accepted[1]
