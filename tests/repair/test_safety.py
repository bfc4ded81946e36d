"""Storage, backups and restore."""

import contextlib
import json
import shutil
import sqlite3
import sys
import tarfile

import pytest
from support import programs
from support.captures import Capture
from support.home import DATA

import opencode_repair as tool

BOTH = pytest.mark.parametrize("name", ["1.1.65-base-url-swap", "1.19.5-base-url-swap"])


def backup_folder(capture, backup):
    return capture.data / "repair-backups" / backup


@BOTH
def test_a_backup_is_laid_out_private_incremental_and_logged(home, name):
    capture = Capture(home, name)
    first = backup_folder(capture, capture.json("--backup", capture.id)["backup_id"])
    second = backup_folder(capture, capture.json("--repair", capture.id)["backup_id"])
    assert {path.name for path in first.iterdir()} == {
        "session.json",
        "messages",
        "parts",
        "manifest.json",
    }
    assert first.name.endswith(f"_session_{capture.id}")
    assert (first / "session.json").samefile(second / "session.json")
    assert not any(path.stat().st_mode & 0o077 for path in capture.data.glob("repair-*/**/*"))
    index = json.loads((first.parent / "backup-manifest.json").read_text())
    assert {entry["backup_id"] for entry in index["backups"]} == {first.name, second.name}
    assert [each["backup_id"] for each in capture.json("--backups", "demo project")] == [
        second.name,
        first.name,
    ]
    assert second.name in repr(capture.state())
    log = [
        json.loads(line)
        for line in next(capture.data.glob("repair-logs/*")).read_text().splitlines()
    ]
    assert [(e["operation"], e["session"]) for e in log if e["result"] == "done"] == [
        ("backup", capture.id),
        ("repair", capture.id),
    ]


@BOTH
def test_a_deleted_session_comes_back(home, name):
    capture = Capture(home, name)
    before, backup = capture.state(), capture.json("--backup", capture.id)["backup_id"]
    for table in ("part", "message", "session"):
        capture.sql(f"DELETE FROM {table}") if capture.db.exists() else shutil.rmtree(
            capture.data / "storage" / table
        )
    capture.run("--restore", backup)
    assert capture.state() == before


@BOTH
@pytest.mark.parametrize("damage", ["content", "path", "record", "store", "manifest"])
def test_a_damaged_backup_is_refused(home, name, damage):
    capture = Capture(home, name)
    folder = backup_folder(capture, capture.json("--repair", capture.id)["backup_id"])
    manifest = json.loads((folder / "manifest.json").read_text())
    entry = manifest["files"][-1]
    if damage == "content":
        (folder / entry["path"]).write_text("{}")
    elif damage == "path":
        shutil.copy(folder / entry["path"], capture.data / "outside")
        entry["path"] = "../../outside"
    elif damage == "record":
        entry["record"][1] = "../../.."
    elif damage == "store":
        manifest["store"] = "../elsewhere"
    (folder / "manifest.json").write_text(
        json.dumps(manifest)[: 50 if damage == "manifest" else None]
    )
    before = capture.state()
    assert "backup" in capture.run("--restore", folder.name, code=1).stderr
    assert "not a backup's id" in capture.run("--restore", "../storage", code=1).stderr
    assert capture.state() == before


@BOTH
def test_a_repair_that_fails_its_check_is_rolled_back(home, name, monkeypatch, capsys):
    capture = Capture(home, name)
    before = capture.state()
    monkeypatch.setattr(tool, "unsigned", lambda part: tool.Edit(part.key, None))
    assert tool.main(["--repair", capture.id]) == 1
    assert "rolled back" in capsys.readouterr().err and capture.state() == before


def test_pruning_spares_each_sessions_newest(home):
    capture = Capture(home, "1.1.65-valid-thinking")
    names = [capture.json("--backup", capture.id)["backup_id"] for _ in range(3)]
    assert capture.json("--prune", 1) == []
    assert len(capture.json("--prune", 0, "--dry-run")) == 2 and len(capture.json("--backups")) == 3
    capture.run("--prune", 0)
    assert [each["backup_id"] for each in capture.json("--backups")] == names[-1:]
    last = capture.json("--backup", capture.id, env={"OPENCODE_REPAIR_KEEP_DAYS": "0"})["backup_id"]
    assert [each["backup_id"] for each in capture.json("--backups")] == [last]
    capture.run("--restore", last)
    capture.run("--prune", "soon", code=1)


@pytest.mark.parametrize("left", ["open", "killed", "killed, no shm"])
def test_reading_sees_the_wal_and_changes_nothing(home, left):
    capture = Capture(home, "1.19.5-valid-thinking")
    with contextlib.closing(sqlite3.connect(capture.db, isolation_level=None)) as db:
        db.execute("UPDATE session SET title = 'Only in the WAL'")
        copy = home.root / "copy"
        home.run("cp", "-r", capture.data, copy)
        if left != "open":
            capture.data = copy
        if "no shm" in left:
            (copy / "opencode.db-shm").unlink()
        before = home.run("sh", "-c", "cksum *", cwd=capture.data).stdout
        assert capture.json("--list", "--data-dir", capture.data)[0]["title"] == "Only in the WAL"
        assert home.run("sh", "-c", "cksum *", cwd=capture.data).stdout == before


def hold_open(capture, name):
    (capture.data / "log").mkdir(exist_ok=True)
    code = f"import sqlite3, time; log = open({str(capture.data / 'log/a.log')!r}, 'w')\n"
    code += (
        f"db = sqlite3.connect({str(capture.db)!r}); db.execute('SELECT * FROM project')\n"
        * capture.db.exists()
    )
    child = capture.home.spawn(sys.executable, "-c", code + "print(flush=True); time.sleep(60)")
    child.stdout.readline()
    return child


@BOTH
@pytest.mark.parametrize("proc", ["/proc", "/no-proc"])
def test_a_session_that_is_being_answered_is_not_edited(home, name, proc, monkeypatch, capsys):
    programs.program("lsof")
    monkeypatch.setattr(tool, "PROC", proc)
    capture = Capture(home, name)
    last, parent, data = capture.records("message")[-1]
    capture.put(
        "message",
        last + "z",
        parent,
        {**data, "error": None, "time": {"created": data["time"]["created"] + 1}},
    )
    opencode = hold_open(capture, name)
    assert tool.main(["--repair", capture.id]) == 1
    assert f"pid {opencode.pid}" in capsys.readouterr().err
    opencode.kill()
    opencode.wait()
    assert tool.main(["--repair", capture.id]) == 0


@pytest.mark.parametrize("proc", ["/proc", "/no-proc"])
def test_another_run_of_the_script_is_not_taken_for_opencode(home, proc, monkeypatch):
    programs.program("lsof")
    monkeypatch.setattr(tool, "PROC", proc)
    capture, twin = Capture(home, "1.19.5-base-url-swap"), home.root / "dotfiles/opencode-repair"
    twin.parent.mkdir()
    twin.write_text(
        f"import time; f = open({str(capture.db)!r}); print(flush=True); time.sleep(60)"
    )
    home.spawn(sys.executable, twin, "--list").stdout.readline()
    opencode = hold_open(capture, "")
    assert tool.DataFolder(str(capture.data)).users().keys() == {opencode.pid}


def test_an_idle_opencode_allows_an_edit_but_not_a_rebuild(home):
    capture = Capture(home, "1.19.5-base-url-swap")
    opencode = hold_open(capture, "")
    capture.run("--repair", capture.id)
    opencode.kill()
    capture = Capture(home, "1.19.5-malformed-index")
    opencode = hold_open(capture, "")
    assert "Close OpenCode" in capture.run("--repair", capture.id, code=1).stderr
    opencode.kill()
    opencode.wait()
    capture.run("--repair", capture.id)
    assert capture.sql("PRAGMA integrity_check") == [("ok",)]
    assert len(list(capture.data.glob("opencode.db.damaged-*"))) == 1


def test_database_precedence(home):
    capture = Capture(home, "1.19.5-base-url-swap")
    for name in ("opencode-dev.db", "other.db"):
        shutil.copy(capture.db, capture.data / name)
    assert [row["store"] for row in capture.json("--list")] == ["opencode.db"]
    assert (
        capture.json("--repair", capture.id, env={"OPENCODE_DB": "other.db"})["store"] == "other.db"
    )
    assert capture.health() == "stuck"
    capture.db.unlink()
    assert [row["store"] for row in capture.json("--list")] == ["opencode-dev.db"]


def test_what_cannot_be_examined_is_reported(home):
    capture = Capture(home, "1.19.5-valid-thinking")
    capture.sql("DELETE FROM message")
    capture.sql("INSERT INTO session_message VALUES ('m', ?, 'user', 1, 0, 0, '{}')", capture.id)
    assert capture.json("--list")[0]["health"] == "not_examined"
    assert "not examined" in capture.run("--repair", capture.id, code=1).stderr
    capture.sql("ALTER TABLE part RENAME TO piece")
    assert "unknown schema" in capture.run("--list", code=1).stderr
    capture.db.write_text("not a database" * 100)
    assert "cannot be read" in capture.run("--list", code=1).stderr
    assert "--data-dir" in capture.run("--list", "--data-dir", home.root, code=1).stderr


def test_naming_a_session(home):
    capture = Capture(home, "1.0.185-git-project-two-sessions")
    assert capture.json("--check", capture.id[:-4])["id"] == capture.id
    assert "matches 2 sessions" in capture.run("--check", "ses_", code=1).stderr
    assert "no session matches" in capture.run("--check", "../..", code=1).stderr
    capture.run("--no-such-flag", code=1)
    assert len(capture.json("--repair-all")) == 1


@pytest.mark.real
@pytest.mark.parametrize(
    "name",
    [
        "1.1.65-zero-byte-part",
        "1.2.27-base-url-swap",
        "1.19.5-truncated-part-row",
        "2.2.5-base-url-swap",
    ],
)
def test_verify_has_real_opencode_load_it(home, name):
    from support.opencode_client import environment

    capture = Capture(home, name)
    (home.bin / "opencode").symlink_to(programs.opencode(capture.entry["version"]))
    env = environment(home.root / "client", capture.data, "http://127.0.0.1:9")
    if "base-url" not in name:
        assert (
            "could not load"
            in capture.run("--check", capture.id, "--verify", env=env, code=1).stderr
        )
    assert "loading only" in capture.run("--repair", capture.id, "--verify", env=env).stderr


@pytest.mark.parametrize(
    "name", ["1.1.65-base-url-swap", "1.19.5-base-url-swap", "2.2.5-upgraded-base-url-swap"]
)
def test_a_backup_of_format_1_restores(home, name):
    capture = Capture(home, name)
    with tarfile.open(DATA / "formats" / "backups-1.tar.xz") as archive:
        for member in archive:
            if member.isfile() and capture.id in member.name:
                (capture.data / member.name).parent.mkdir(parents=True, exist_ok=True)
                (capture.data / member.name).write_bytes(archive.extractfile(member).read())
    (sample,) = capture.json("--backups")
    parts = capture.records("part")
    capture.run("--repair", capture.id, env={"OPENCODE_REPAIR_KEEP_DAYS": "99999"}, code=None)
    rows = capture.rows()
    output = capture.run("--restore", sample["backup_id"]).stderr
    assert capture.records("part") == parts and capture.rows() == rows
    assert ("no effect on what OpenCode 2" in output) == bool(rows)


def test_restoring_a_deleted_session_does_not_prune_its_only_backup(home):
    capture = Capture(home, "1.1.65-valid-thinking")
    backup = capture.json("--backup", capture.id)["backup_id"]
    for kind in ("session", "message"):
        shutil.rmtree(capture.data / "storage" / kind)
    capture.run("--restore", backup, env={"OPENCODE_REPAIR_KEEP_DAYS": "0"})
    assert backup_folder(capture, backup).exists()


def test_nothing_is_imported_while_the_first_database_cannot_be_read(home):
    capture = Capture(home, "1.19.5-json-left-behind")
    shutil.copy(capture.db, capture.data / "opencode-dev.db")
    capture.db.write_text("not a database" * 100)
    assert "cannot be read" in capture.run("--repair", capture.id, code=1).stderr


@pytest.mark.parametrize("name", ["1.19.5-base-url-swap", "2.2.5-base-url-swap"])
def test_any_overwritten_page_is_reported_and_no_bulk_repair_is_offered(home, name, capsys):
    capture, reported = Capture(home, name), 0
    whole = capture.db.read_bytes()
    for page in range(len(whole) // 4096):
        damaged = whole[: page * 4096] + b"\xaa" * 4096 + whole[(page + 1) * 4096 :]
        capture.db.write_bytes(damaged)
        tool.main(["--list"])
        output = capsys.readouterr()
        assert "healthy" not in output.out
        if "damaged" in output.err:
            assert "--repair-all" not in output.err
        if ".recover" in output.err:
            reported += 1
            assert tool.main(["--repair-all"]) == tool.main(["--shrink"]) == 1
            assert capture.db.read_bytes() == damaged
            capsys.readouterr()
    assert reported > 20


def test_an_opencode_that_starts_in_mid_scan_does_not_make_the_read_inconsistent(home):
    capture = Capture(home, "1.19.5-valid-thinking")
    folder = tool.DataFolder(str(capture.data))
    (session,) = folder.sessions()
    capture.sql("UPDATE session SET title = 'Later'")
    capture.sql("DELETE FROM event")
    capture.sql("VACUUM")  # every page moves
    assert tool.examine(folder, session).health == "healthy"
    assert folder.sessions()[0].title == "Later" and not folder.databases[0].damage
    folder.close()


@pytest.mark.parametrize("name", ["1.1.65", "1.19.5", "2.2.5"])
def test_a_huge_record_is_too_large_for_the_list_but_not_for_a_check(home, name):
    capture, text = Capture(home, f"{name}-valid-thinking"), "x" * (tool.SCAN_LIMIT + 999)
    for own, data in capture.rows("user")[:1]:
        capture.put_row(own, {**data, "text": text})
    for own, parent, data in capture.parts("text")[:1]:
        capture.put("part", own, parent, {**data, "text": text})
    (row,) = capture.json("--list")
    assert row["health"] == "not_examined" and "too large to examine" in row["problem"]
    assert capture.health() == "healthy"


def test_damage_that_a_worker_finds_in_a_large_file_stops_every_repair(home):
    capture = Capture(home, "1.19.5-base-url-swap")
    columns = "project_id, slug, directory, title, version, time_created, time_updated"
    for name in (f"ses_{number}" for number in range(30)):
        rows = f"SELECT ?, {columns} FROM session LIMIT 1"
        capture.sql(f"INSERT INTO session (id, {columns}) {rows}", name)
    text = "json_object('role', 'user', 'text', hex(zeroblob(9000000)))"
    capture.sql(f"INSERT INTO message VALUES ('msg_1', 'ses_0', 1, 1, {text})")
    with open(capture.db, "r+b") as file:
        file.seek(4096 * 2000), file.write(b"\xaa" * 4096)
    before = capture.db.read_bytes()
    assert ".recover" in capture.run("--repair-all", code=1).stderr
    assert capture.db.read_bytes() == before
