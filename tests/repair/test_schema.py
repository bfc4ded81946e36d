"""OpenCode's message API can return every session that the script calls healthy."""

import base64
import contextlib
import copy
import json
import os
import re
import signal
import sqlite3
import subprocess
import threading
import urllib.error
import urllib.request

import pytest
from support import programs
from support.captures import Capture, as_stored, unpack
from support.opencode_client import environment
from support.opencode_provider import Provider

import opencode_repair as tool

BOTH = pytest.mark.parametrize("version", ["1.19.5", "2.2.5"])
LEGACY = "UPDATE message SET data = json_remove(data, '$.agent', '$.model', '$.parentID')"
DELETE = object()
SPAN = {"value": "@a", "start": 0, "end": 2}
FILE = {"type": "file", "mime": "text/plain", "url": "data:,x", "filename": "a"}
API_ERROR = {"name": "APIError", "data": {"message": "x", "statusCode": 529, "isRetryable": True}}
# Valid records of the types that the captures lack.
V1_PARTS = [
    {**FILE, "source": {"type": "file", "path": "a", "text": SPAN}},
    {"type": "agent", "name": "plan", "source": SPAN},
    {"type": "patch", "hash": "ab", "files": ["a"]},
    {"type": "snapshot", "snapshot": "ab"},
    {"type": "subtask", "prompt": "Go", "description": "Go", "agent": "plan"},
    {"type": "retry", "attempt": 1, "error": API_ERROR, "time": {"created": 1}},
]
V2_ROWS = {
    "synthetic": {"text": "Go", "description": "a"},
    "skill": {"skill": "a", "name": "a", "text": "Go"},
    "shell": {"shellID": "sh_1", "command": "ls", "status": "exited"},
    "agent-switched": {"agent": "plan"},
    "model-switched": {"model": {"providerID": "anthropic", "id": "claude-opus-4-5"}},
    # Last, so that everything before it is shown but no longer sent.
    "compaction": {"status": "completed", "reason": "auto", "summary": "So far"},
}
# Changes that deleting or retyping an existing field does not produce.
V1_CHANGES = [
    ("user", ("format",), {"type": "text"}),
    ("user", ("summary",), {"title": "Old"}),
    ("user", ("system",), ["Old"]),
    ("assistant", ("parentID",), ""),
    ("assistant", ("time", "completed"), 1.5),
    ("assistant", ("error",), None),
    ("assistant", ("error",), "Lost the connection"),
    ("assistant", ("error",), {"name": "RemovedError", "data": {}}),
    ("assistant", ("error",), {"name": "MessageAbortedError", "data": {}}),
    ("tool", ("state", "attachments"), [FILE]),
    ("text", ("type",), "removed-type"),
    ("snapshot", ("type",), "removed-type"),
]


@contextlib.contextmanager
def message_api(capture):
    """Run the real server on loopback. Yield a function that gets the session's messages."""
    version, provider = capture.entry["version"], Provider()
    program = programs.opencode(version)
    threading.Thread(target=provider.serve_forever, daemon=True).start()
    env = environment(capture.home.root / "server", capture.data, provider.url)
    env.update(OPENCODE_PASSWORD="made-up", OPENCODE_SERVER_PASSWORD="made-up")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    key = base64.b64encode(b"opencode:made-up").decode()
    opener.addheaders = [("Authorization", f"Basic {key}")]
    log = capture.home.root / "server.log"
    with open(log, "w") as errors:
        server = subprocess.Popen(
            [program, "serve", "--hostname", "127.0.0.1", "--port", "0"],
            cwd=capture.folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        )
    try:
        found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stdout)
        address = next(filter(None, found), None)
        assert address, log.read_text()
        url = f"{address[0]}{'/api' * version.startswith('2.')}/session/{capture.id}/message"

        def get():
            try:
                with opener.open(url, timeout=90) as response:
                    return response.status, json.load(response)
            except urllib.error.HTTPError as error:
                with error:
                    return error.code, error.read()

        yield get
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.communicate()
        provider.shutdown()
        provider.server_close()


def with_every_type(home, version):
    capture = Capture(home, f"{version}-valid-thinking")
    if capture.rows():
        for kind, data in V2_ROWS.items():
            capture.add_row(kind, data)
    else:
        name, parent, _ = capture.parts("text")[0]
        for number, part in enumerate(V1_PARTS):
            capture.put("part", f"{name}{number}", parent, part)
    return capture


def paths(value, prefix=()):
    """Yield the path of every field, except inside free-form objects."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield (*prefix, key)
        if isinstance(value[key], (dict, list)) and key not in ("input", "metadata", "native"):
            yield from paths(value[key], (*prefix, key))


def changed(data, path, value):
    result = holder = copy.deepcopy(data)
    for key in path[:-1]:
        holder = holder[key]
    if value is DELETE:
        del holder[path[-1]]
    else:
        holder[path[-1]] = value
    return result


def variants(db, version):
    """Yield (table, id, label, data) for each change to the first record of each type."""
    first = {}
    for table in ["session_message"] if version == "2.2.5" else ["message", "part"]:
        for name, text in db.execute(f"SELECT id, data FROM {table} ORDER BY id").fetchall():
            data = json.loads(text)
            kind = data.get("role") or data.get("type")
            if version == "2.2.5":
                (kind,) = db.execute(f"SELECT type FROM {table} WHERE id = ?", [name]).fetchone()
            first.setdefault(kind, (table, name, data))
    changes = [
        (kind, path, value)
        for kind, (_, _, data) in first.items()
        for path in paths(data)
        for value in (DELETE, None)
    ]
    for kind, path, value in changes + (V1_CHANGES if version == "1.19.5" else []):
        table, name, data = first[kind]
        yield table, name, (kind, path, value), changed(data, path, value)


@BOTH
@pytest.mark.parametrize("with_opencode", [False, pytest.param(True, marks=pytest.mark.real)])
def test_any_invalid_field_is_found_by_list_and_check_and_repaired(home, version, with_opencode):
    capture = with_every_type(home, version)
    wrong, repaired = [], 0
    with contextlib.ExitStack() as stack:
        get = with_opencode and stack.enter_context(message_api(capture))
        db = sqlite3.connect(capture.db, isolation_level=None)
        stack.callback(db.close)
        db.execute("PRAGMA synchronous = OFF")
        assert capture.health() == "healthy"
        assert not get or get()[0] == 200
        for table, name, label, data in list(variants(db, version)):
            original = db.execute(f"SELECT * FROM {table} WHERE id = ?", [name]).fetchone()
            db.execute(f"UPDATE {table} SET data = ? WHERE id = ?", [as_stored(data), name])
            listed, checked, edits = diagnose_elsewhere(capture, db)
            assert listed == checked, label
            if get and (get()[0] == 200) != (checked != "stuck"):
                wrong.append((checked, label))
            assert edits.keys() <= {name}, label
            if edits:
                repaired += 1
                if edits[name]:
                    db.execute(f"UPDATE {table} SET data = ? WHERE id = ?", [edits[name], name])
                else:
                    db.execute(f"DELETE FROM {table} WHERE id = ?", [name])
                if get and get()[0] != 200:
                    wrong.append(("repaired", label))
            db.execute(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(original))})", original)
    assert not wrong, "\n".join(map(str, wrong))
    assert repaired > 100


def diagnose_elsewhere(capture, db):
    """Diagnose a copy of the database, which spares a process for each of hundreds of cases.

    Return the health by --list and by --check, and the repaired data of each changed row.
    """
    path = capture.home.root / "copy"
    path.mkdir(exist_ok=True)
    with contextlib.closing(sqlite3.connect(path / "opencode.db")) as target:
        target.execute("PRAGMA synchronous = OFF")
        db.backup(target)
    with contextlib.closing(tool.DataFolder(str(path))) as folder:
        (session,) = folder.sessions()
        storage, old, history = folder.load(session)
        plan = tool.plan_repair(history, force=False)
        new = storage.stored(plan.result, old, history.records)
        assert not tool.remaining_fault(history, plan, folder.history(storage, new))
        changes = tool.changes_between(old, new)
        edits = {
            key.id: row and row["data"] for key, row in changes.items() if key.kind != "session"
        }
        return tool.examine(folder, session).health, plan.diagnosis.health, edits


@pytest.mark.parametrize("with_opencode", [False, pytest.param(True, marks=pytest.mark.real)])
def test_legacy_messages_get_their_original_fields_back(home, with_opencode):
    capture = Capture(home, "1.19.5-valid-thinking")
    messages = capture.records("message")
    capture.sql(LEGACY)
    with message_api(capture) if with_opencode else contextlib.nullcontext() as get:
        assert not get or get()[0] == 400
        (row,) = capture.json("--list")
        assert (row["health"], row["repairable"]) == ("stuck", True)
        assert "(agent, model)" in row["problem"]
        legacy = capture.records("message")
        report = capture.json("--repair", capture.id)
        assert {each["rule"] for each in report["findings"]} == {"schema"}
        assert capture.records("message") == messages and capture.health() == "healthy"
        if get:
            status, body = get()
            assert (status, len(body)) == (200, len(messages))
    capture.run("--restore", report["backup_id"])
    assert capture.records("message") == legacy


def test_versions_that_do_not_validate_are_left_alone(home):
    capture = Capture(home, "1.2.27-valid-thinking")
    capture.sql(LEGACY)
    assert capture.json("--list")[0]["health"] == capture.health() == "healthy"


def test_an_import_from_json_files_fits_the_schema(home):
    capture = Capture(home, "1.0.185-valid-thinking")
    for name, parent, data in capture.records("message"):
        capture.put("message", name, parent, tool.omit(data, "agent", "parentID"))
    unpack("1.19.5-valid-thinking", capture.data)
    capture.run("--repair", capture.id)
    assert capture.in_database()
    assert all(tool.V1_MESSAGE.accepts(data) for _, _, data in capture.records("message"))
