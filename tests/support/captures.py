"""OpenCode data folders that real versions wrote, and an independent way to read and edit them."""

import contextlib
import functools
import json
import shutil
import sqlite3
import sys
import tarfile
from pathlib import Path

from support import programs
from support.home import DATA, ROOT

ARCHIVES = {"": DATA / "opencode-captures.tar.xz", "2": DATA / "opencode-2-captures.tar.xz"}
CAPTURED_FOLDER = "/tmp/demo-project"


@functools.cache
def files(generation):
    with tarfile.open(ARCHIVES[generation]) as archive:
        return {m.name[2:]: archive.extractfile(m).read() for m in archive if m.isfile()}


@functools.cache
def index():
    entries = (e for generation in ARCHIVES for e in json.loads(files(generation)["index.json"]))
    return {entry["name"]: entry for entry in entries}


def unpack(name, target):
    for path, data in files("2" if name.startswith("2.") else "").items():
        if path.startswith(f"{name}/"):
            file = Path(target, path.partition("/")[2])
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)


def as_stored(data, indent=None):
    """JSON as OpenCode spells it."""
    separators = (",", ": " if indent else ":")
    text = json.dumps(data, indent=indent, separators=separators, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()


class Capture:
    """One capture as the home's OpenCode data, with its project folder moved into the home."""

    def __init__(self, home, name):
        self.home, self.entry = home, index()[name]
        self.id, self.data = self.entry["session"], home.home / ".local/share/opencode"
        self.db, self.folder = self.data / "opencode.db", home.root / "demo-project"
        shutil.rmtree(self.data, ignore_errors=True)
        unpack(name, self.data)
        self.folder.mkdir(exist_ok=True)
        for path in self.data.glob("storage/*/*/*.json"):
            path.write_bytes(
                path.read_bytes().replace(CAPTURED_FOLDER.encode(), bytes(self.folder))
            )
        for table in {"session", "session_v2"} & self.tables():
            self.sql(
                f"UPDATE {table} SET directory = replace(directory, ?, ?)",
                CAPTURED_FOLDER,
                str(self.folder),
            )
        for path in self.data.glob("storage/session/*/*.json"):
            if path.parent.name != "global":  # a git project, whose id OpenCode caches
                folder = Path(json.loads(path.read_bytes())["directory"])
                home.git("init", "-q", folder)
                (folder / ".git" / "opencode").write_text(path.parent.name)

    def sql(self, statement, *values):
        with contextlib.closing(sqlite3.connect(self.db, isolation_level=None)) as db:
            return db.execute(statement, values).fetchall()

    def tables(self):
        sql = "SELECT name FROM sqlite_master WHERE type = 'table'"
        return {name for (name,) in self.sql(sql)} if self.db.exists() else set()

    def rows(self, kind=None):
        """OpenCode 2's messages in their order: id and data."""
        if "session_v2" not in self.tables():
            return []
        sql = "SELECT id, type, data FROM session_message WHERE session_id = ? ORDER BY seq"
        return [
            (id_, json.loads(data))
            for id_, type_, data in self.sql(sql, self.id)
            if kind in (None, type_)
        ]

    def put_row(self, name, data):
        text = data if isinstance(data, str) else as_stored(data)
        self.sql("UPDATE session_message SET data = ? WHERE id = ?", text, name)

    def add_row(self, kind, data):
        ((seq, moment),) = self.sql(
            "SELECT max(seq) + 1, max(time_created) + 9 FROM session_message"
        )
        name, data = (
            f"msg_added{seq:04}",
            {"time": {"created": moment, "completed": moment}, **data},
        )
        values = name, self.id, kind, seq, moment, moment, as_stored(data)
        self.sql("INSERT INTO session_message VALUES (?, ?, ?, ?, ?, ?, ?)", *values)
        self.sql("UPDATE event_sequence SET seq = max(seq, ?)", seq)
        return name

    def run(self, *words, **more):
        return self.home.run(sys.executable, "-m", "opencode_repair", *words, **more)

    def json(self, *words, **more):
        return json.loads(self.run(*words, "--json", **more).stdout)

    def health(self):
        return self.json("--check", self.id, code=None)["health"]

    def bytes(self):
        return {path: path.read_bytes() for path in self.data.rglob("*") if path.is_file()}

    def state(self):
        """Every file of the JSON store and every row of the database."""
        state = {str(p): p.read_bytes() for p in self.data.glob("storage/**/*") if p.is_file()}
        for table in self.tables():
            state[table] = sorted(self.sql(f'SELECT * FROM "{table}" NOT INDEXED'), key=repr)
        return state

    def in_database(self):
        return "session" in self.tables() and self.sql(
            "SELECT 1 FROM session NOT INDEXED WHERE id = ?", self.id
        )

    def records(self, kind):
        """The session's readable messages or parts: id, parent's id and data, by id."""
        if self.in_database():
            parent = "message_id" if kind == "part" else "session_id"
            rows = self.sql(
                f"SELECT id, {parent}, data FROM {kind} NOT INDEXED WHERE session_id = ?", self.id
            )
        else:
            paths = list(self.data.glob(f"storage/message/{self.id}/*.json"))
            if kind == "part":
                paths = [
                    part
                    for path in paths
                    for part in self.data.glob(f"storage/part/{path.stem}/*.json")
                ]
            rows = [(path.stem, path.parent.name, path.read_bytes()) for path in paths]
        found = []
        for name, parent, data in sorted(rows):
            with contextlib.suppress(ValueError):
                found.append((name, parent, json.loads(data)))
        return found

    def parts(self, kind):
        return [each for each in self.records("part") if each[2]["type"] == kind]

    def put(self, kind, name, parent, data):
        if self.in_database():
            text = data if isinstance(data, str) else as_stored(data)
            moment = data["time"]["created"] if kind == "message" and data is not text else 0
            owners = (parent, self.id) if kind == "part" else (self.id,)
            self.sql(
                f"REPLACE INTO {kind} VALUES (?, {'?, ' * len(owners)}?, ?, ?)",
                name,
                *owners,
                moment,
                moment,
                text,
            )
        else:
            ids = {
                "id": name,
                "sessionID": self.id,
                **({"messageID": parent} if kind == "part" else {}),
            }
            path = self.data / "storage" / kind / parent / f"{name}.json"
            path.parent.mkdir(exist_ok=True)
            path.write_text(data if isinstance(data, str) else as_stored({**ids, **data, **ids}, 2))

    def refuse(self, words, status=400):
        """Append a failed reply, like the last reply but for its error."""
        if self.rows():
            error = {"type": "provider.invalid-request", "message": words, "status": status}
            last = self.rows("assistant")[-1][1]
            fields = {"agent": "build", "model": last["model"], "content": [], "finish": "error"}
            self.add_row("assistant", {**fields, "error": error})
            self.add_row("idle", {"outcome": "failed", "error": error})
            return
        name, parent, data = [m for m in self.records("message") if m[2]["role"] == "assistant"][-1]
        error = {
            "name": "APIError",
            "data": {"message": words, "statusCode": status, "isRetryable": False},
        }
        moment = data["time"]["created"] + 1000
        data = {**data, "error": error, "time": {"created": moment, "completed": moment}}
        data.pop("finish", None)
        self.put("message", name + "z", parent, data)

    def content(self):
        """All that was said and done, with half an emoji counted as its replacement."""
        parts = [data for _, _, data in self.records("part")]
        for _, row in self.rows():
            parts += [row, *row.get("content", [])]
        parts += [entry for part in parts for entry in part.get("state", {}).get("content", [])]
        texts = [part.get("text", "").strip() for part in parts]
        texts += [
            str(part["state"].get(key, ""))
            for part in parts
            if "state" in part
            for key in ("input", "output")
        ]
        return {
            text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            for text in texts
            if text
        }

    def go_on(self, *flags, code=0, version=None, model=None, limit=None):
        """Have the real client send one more message."""
        client = programs.opencode(version or self.entry["version"])
        script = ROOT / "tests/support/opencode_client.py"
        words = [
            "--opencode",
            client,
            "--data",
            self.data,
            "--session",
            self.id,
            "--model",
            model or self.entry["model"],
            *flags,
            *(["--limit", json.dumps(limit)] if limit else []),
        ]
        words += ["--cwd", self.folder] if "oracle_args" in self.entry else []
        return self.home.run(
            sys.executable, script, *words, code=code, env={"PYTHONPATH": str(ROOT / "tests")}
        ).stdout
