#!/usr/bin/env python3
"""Write a synthetic OpenCode data directory, with known answers, for benchmarks and tests.

    opencode_store.py DIR --format json|sqlite|sqlite2 --sessions 1000 --parts 100000 [--seed N]

    DIR/data/opencode   the store; use DIR/data as XDG_DATA_HOME
    DIR/work            the projects, as git repositories (needs git)
    DIR/manifest.json   "stuck":    ids of the sessions that end with the stored 400
                        "sessions": kind, size, foreign reasoning parts and stored errors of each

`json` follows OpenCode 1.1.65, `sqlite` 1.19.5 and `sqlite2` 2.2.5; the database schema is read from a real
database (--template). The text is made up, and so is the distribution of sizes.

About 2% of the sessions are left as in OpenCode issue 6418: reasoning signed by another vendor, then
Claude turns that stored the 400. OpenCode 1.0.185 is refused again when it continues one of them;
Later versions continue it without repair. The other kinds are there to be left alone: see KINDS.

Claude's signatures here only look right, so they fail with a provider that verifies them. All dates
fall after the wrap of message ids on 2026-08-14. The same DIR and --seed give the same records.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import shutil
import sqlite3
import string
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from claude_store import ENCODER, Filler

Json = dict[str, Any]
Model = tuple[str, str]

VERSIONS = {"json": "1.1.65", "sqlite": "1.19.5", "sqlite2": "2.2.5"}
START_MS = 1_788_220_800_000  # 2026-09-01
SPAN_MS = 90 * 86_400_000
CLAUDE = ("anthropic", "claude-opus-4-5")
GLM = ("zai", "glm-4.7")
DEEPSEEK = ("deepseek", "deepseek-reasoner")
SIGNATURE_ERROR = "messages.1.content.0: Invalid `signature` in `thinking` block"
KINDS: dict[str, tuple[float, Model, str]] = {  # share of the sessions, first model, meaning
    "stuck": (0.02, GLM, "Switched to Claude; ends with one to three stored 400s."),
    "recovered": (0.01, GLM, "Stored the same 400, then went back to GLM and carried on."),
    "rate_limited": (0.01, CLAUDE, "Ends with a stored 429."),
    "quotes_error": (0.01, CLAUDE, "The error's words are in a prompt and in tool output."),
    "foreign": (0.15, GLM, "Has 24-hex signatures but never left GLM."),
    "unsigned": (0.10, DEEPSEEK, "Reasoning without a signature, which the model needs back."),
    "claude": (0.70, CLAUDE, "Claude throughout."),
}


class Session:
    """One session, built in memory. Records carry their ids, as in the JSON store."""

    def __init__(self, fill: Filler, project: Json, version: str) -> None:
        self.fill = fill
        self.clock = START_MS + fill.rng.randrange(SPAN_MS)
        self.id = self.new_id("ses", descending=True)
        self.info: Json = {
            "id": self.id,
            "slug": "-".join(fill.rng.sample(fill.words, 2)),
            "version": version,
            "projectID": project["id"],
            "directory": project["worktree"],
            "title": fill.title(),
            "time": {"created": self.clock, "updated": self.clock},
            "summary": {"additions": 0, "deletions": 0, "files": 0},
        }
        self.messages: list[Json] = []
        self.parts: list[tuple[int, Json]] = []  # with the time of writing
        self.foreign_parts: list[str] = []
        self.error_messages: list[str] = []
        self.prompt_id = ""

    def new_id(self, prefix: str, *, descending: bool = False) -> str:
        """48 bits of milliseconds and a counter, then 14 random characters."""
        self.clock += self.fill.rng.randint(5, 3000)
        stamp = self.clock * 4096 + 1
        tail = "".join(self.fill.rng.choices(string.ascii_letters + string.digits, k=14))
        return f"{prefix}_{(~stamp if descending else stamp) % 2**48:012x}{tail}"

    def message(self, role: str, **fields: Any) -> Json:
        head = {"id": self.new_id("msg"), "sessionID": self.id, "role": role}
        self.messages.append({**head, "time": {"created": self.clock}, "agent": "build", **fields})
        return self.messages[-1]

    def part(self, type_: str, **fields: Any) -> str:
        id_ = self.new_id("prt")
        head = {"id": id_, "sessionID": self.id, "messageID": self.messages[-1]["id"]}
        self.parts.append((self.clock, {**head, "type": type_, **fields}))
        return id_

    def span(self) -> Json:
        return {"start": self.clock, "end": self.clock + 4}

    def prompt(self, model: Model, text: str | None = None) -> None:
        choice = {"providerID": model[0], "modelID": model[1]}
        self.prompt_id = self.message("user", model=choice)["id"]
        self.part("text", text=text or self.fill.prose(120))

    def assistant(self, model: Model, used: int, **fields: Any) -> Json:
        directory = self.info["directory"]
        cache = {"read": 0, "write": 0}
        message = self.message(
            "assistant",
            parentID=self.prompt_id,
            modelID=model[1],
            providerID=model[0],
            mode="build",
            path={"cwd": directory, "root": directory},
            cost=0,
            tokens={"input": used, "output": used // 30, "reasoning": 0, "cache": cache},
            **fields,
        )
        message["time"]["completed"] = self.clock
        return message

    def reasoning(self, model: Model) -> None:
        fields: Json = {"text": self.fill.prose(300), "time": self.span()}
        if model != DEEPSEEK:
            signature = self.fill.token(12) if model == GLM else "EooBCkYI" + self.fill.blob(400)
            fields["metadata"] = {"anthropic": {"signature": signature}}
        id_ = self.part("reasoning", **fields)
        if model == GLM:
            self.foreign_parts.append(id_)

    def step(self, model: Model, output: str | None) -> None:
        """One assistant message: a tool call with that output, or else the final answer."""
        finish = "stop" if output is None else "tool-calls"
        first = len(self.messages) == 1
        message = self.assistant(model, 1200, finish=finish)
        self.part("step-start")
        if first or model == DEEPSEEK or self.fill.rng.random() < 0.6:
            self.reasoning(model)
        if output is None:
            self.part("text", text=self.fill.prose(500), time=self.span())
        else:
            command = f"make {self.fill.rng.choice(self.fill.words)}"
            state = {
                "status": "completed",
                "input": {"command": command, "description": "Run a check"},
                "output": output,
                "title": command,
                "metadata": {"output": output, "exit": 0, "truncated": False},
                "time": self.span(),
            }
            self.part("tool", callID=f"toolu_01{self.fill.token(11)}", tool="bash", state=state)
        self.part("step-finish", reason=finish, cost=0, tokens=message["tokens"])
        message["time"]["completed"] = self.clock

    def work(self, model: Model, parts: int) -> None:
        """Whole turns, until the session has about that many parts."""
        while True:
            self.prompt(model)
            while len(self.parts) + 6 < parts and self.fill.rng.random() < 0.85:
                self.step(model, self.fill.code(1500))
            self.step(model, None)
            if len(self.parts) + 3 >= parts:
                return

    def fail(self, status: int, kind: str, text: str) -> None:
        """A prompt to Claude, and the message without parts that stores its refusal."""
        self.prompt(CLAUDE)
        data = {
            "message": text,
            "statusCode": status,
            "isRetryable": status != 400,
            "responseHeaders": {"content-type": "application/json"},
            "responseBody": ENCODER.encode(
                {"type": "error", "error": {"type": kind, "message": text}}
            ),
        }
        message = self.assistant(CLAUDE, 0, error={"name": "APIError", "data": data})
        self.error_messages.append(message["id"])

    def play(self, kind: str, parts: int) -> None:
        self.work(KINDS[kind][1], parts)
        if kind in ("stuck", "recovered"):
            for _ in range(self.fill.rng.randint(1, 3)):
                self.fail(400, "invalid_request_error", SIGNATURE_ERROR)
        if kind == "recovered":
            self.work(GLM, 0)
        elif kind == "rate_limited":
            self.fail(429, "rate_limit_error", "Too many requests")
        elif kind == "quotes_error":
            self.prompt(CLAUDE, f"What does this mean? {SIGNATURE_ERROR}")
            self.step(CLAUDE, f"APIError: {SIGNATURE_ERROR}")
            self.step(CLAUDE, None)
        self.info["time"]["updated"] = self.clock


class JsonStore:
    def __init__(self, data: Path) -> None:
        self.storage = data / "storage"
        self.storage.mkdir()
        (self.storage / "migration").write_text("2")

    def write(self, record: object, *key: str) -> None:
        path = self.storage.joinpath(*key).with_suffix(".json")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(record, indent=2, ensure_ascii=False), encoding="utf-8")

    def add_project(self, project: Json) -> None:
        self.write(project, "project", project["id"])

    def add_session(self, session: Session) -> None:
        self.write(session.info, "session", session.info["projectID"], session.id)
        self.write([], "session_diff", session.id)
        for message in session.messages:
            self.write(message, "message", session.id, message["id"])
        for _, part in session.parts:
            self.write(part, "part", part["messageID"], part["id"])

    def close(self) -> None:
        pass


class SqliteStore:
    def __init__(self, data: Path, schema: str, event_copies: int) -> None:
        self.event_copies = event_copies
        self.db = sqlite3.connect(data / "opencode.db")
        self.db.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {schema}")

    def insert(self, table: str, **row: object) -> None:
        columns, marks = ", ".join(row), ", ".join("?" * len(row))
        self.db.execute(f"INSERT INTO {table} ({columns}) VALUES ({marks})", tuple(row.values()))

    def add_project(self, project: Json) -> None:
        id_, directory = project["id"], project["worktree"]
        times = {"time_created": START_MS, "time_updated": START_MS}
        self.insert("project", id=id_, worktree=directory, vcs="git", sandboxes="[]", **times)
        self.insert("project_directory", project_id=id_, directory=directory, time_created=START_MS)

    def add_record(self, table: str, record: Json, time: int, **columns: str) -> None:
        """The ids live in columns, not in the JSON."""
        body = {k: v for k, v in record.items() if k not in ("id", "sessionID", "messageID")}
        self.insert(
            table,
            id=record["id"],
            session_id=record["sessionID"],
            time_created=time,
            time_updated=time,
            data=ENCODER.encode(body),
            **columns,
        )

    def add_session(self, session: Session) -> None:
        info = session.info
        self.insert(
            "session",
            **{key: info[key] for key in ("id", "slug", "directory", "title", "version")},
            project_id=info["projectID"],
            path="",
            agent="build",
            time_created=info["time"]["created"],
            time_updated=info["time"]["updated"],
        )
        updates: list[tuple[int, str, Json]] = []
        for message in session.messages:
            self.add_record("message", message, message["time"]["created"])
            updates.append((message["time"]["created"], "message.updated.1", {"info": message}))
        for time, part in session.parts:
            self.add_record("part", part, time, message_id=part["messageID"])
            updates.append((time, "message.part.updated.1", {"part": part, "time": time}))
        events = [(info["time"]["created"], "session.created.1", {"info": info})]
        events += sorted(updates * self.event_copies, key=lambda update: update[0])
        self.insert("event_sequence", aggregate_id=session.id, seq=len(events) - 1)
        for seq, (time, type_, body) in enumerate(events):
            id_ = f"evt_{time * 4096 % 2**48:012x}{session.id[-8:]}{seq:06x}"
            data = ENCODER.encode({"sessionID": session.id, **body})
            self.insert("event", id=id_, aggregate_id=session.id, seq=seq, type=type_, data=data)

    def close(self) -> None:
        self.db.commit()
        self.db.execute("PRAGMA journal_mode = WAL")
        self.db.close()


def content_item(part: Json) -> Json:
    item: Json = {"type": part["type"]}
    if part["type"] == "tool":
        old = part["state"]
        state = {"status": "completed", "input": old["input"]}
        state["content"] = [{"type": "text", "text": old["output"]}]
        state["metadata"] = {"status": "completed", "truncated": False, "exit": 0}
        times = {"created": old["time"]["start"], "completed": old["time"]["end"]}
        return {
            **item,
            "id": part["callID"],
            "name": "shell",
            "executed": False,
            "state": state,
            "time": times,
        }
    item["text"] = part["text"]
    if "metadata" in part:
        item["native"] = part["metadata"]["anthropic"]
    if part["type"] == "reasoning":
        item["time"] = {"created": part["time"]["start"], "completed": part["time"]["end"]}
    return item


class Sqlite2Store(SqliteStore):
    def add_session(self, session: Session) -> None:
        info = session.info
        self.insert(
            "session_v2",
            **{key: info[key] for key in ("id", "slug", "directory", "title", "version")},
            project_id=info["projectID"],
            path="",
            time_created=info["time"]["created"],
            time_updated=info["time"]["updated"],
        )
        parts: dict[str, list[Json]] = {}
        for _, part in session.parts:
            if not part["type"].startswith("step-"):
                parts.setdefault(part["messageID"], []).append(content_item(part))
        for number, message in enumerate(session.messages):
            content, data = parts.get(message["id"], []), {"time": message["time"]}
            if message["role"] == "user":
                data.update(text=content[0]["text"], files=[])
            else:
                model = {"id": message["modelID"], "providerID": message["providerID"]}
                data.update(agent="build", model=model, content=content)
                data.update(finish=message.get("finish", "error"), cost=0, tokens=message["tokens"])
            outcome = {"outcome": "succeeded"}
            if "error" in message:
                old = message["error"]["data"]
                kind = "invalid-request" if old["statusCode"] == 400 else "rate-limit"
                error = {"type": f"provider.{kind}", "message": old["message"]}
                data["error"] = {**error, "status": old["statusCode"]}
                outcome = {"outcome": "failed", "error": data["error"]}
            rows = [(message["id"], message["role"], data)]
            if data.get("finish") in ("stop", "error"):
                rows.append((f"{message['id']}i", "idle", {"time": message["time"], **outcome}))
            for seq, (id_, type_, body) in enumerate(rows, number * 2):
                record, time = (
                    {"id": id_, "sessionID": session.id, **body},
                    message["time"]["created"],
                )
                self.add_record("session_message", record, time, type=type_, seq=str(seq))
        self.insert("event_sequence", aggregate_id=session.id, seq=len(session.messages) * 2)


def read_schema(template: Path) -> str:
    """SQL for an empty database like the template, or "" when that is damaged or too old."""
    with tempfile.TemporaryDirectory() as scratch:  # opening it in place would leave files there
        for file in template.parent.glob(f"{template.name}*"):
            shutil.copyfile(file, Path(scratch, file.name))
        with closing(sqlite3.connect(Path(scratch, template.name))) as db:
            try:
                db.execute("SELECT 1 FROM project_directory, event")
                rows = db.execute(
                    "SELECT sql FROM sqlite_master WHERE name NOT LIKE 'sqlite%' UNION ALL"
                    " SELECT printf('INSERT INTO migration VALUES (%Q, 0)', id) FROM migration"
                )
                return "".join(f"{sql};\n" for (sql,) in rows)
            except sqlite3.DatabaseError:
                return ""


def make_project(directory: Path) -> Json:
    """A repository with one commit, whose hash OpenCode takes as the project's id."""
    directory.mkdir(parents=True)
    env = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1"}
    for role in ("AUTHOR", "COMMITTER"):
        env[f"GIT_{role}_NAME"], env[f"GIT_{role}_EMAIL"] = "Demo", "demo@example.invalid"
        env[f"GIT_{role}_DATE"] = "2026-01-01T00:00:00Z"

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=directory, env=env, text=True)

    git("init", "-q", "-b", "main")
    git("commit", "-q", "--allow-empty", "-m", directory.name)
    id_ = git("rev-parse", "HEAD").strip()
    times = {"created": START_MS, "updated": START_MS}
    return {"id": id_, "worktree": str(directory), "vcs": "git", "sandboxes": [], "time": times}


def deal_kinds(rng: random.Random, count: int) -> list[str]:
    """Each kind in its share, and at least once as far as `count` allows."""
    kinds = list(KINDS)
    for kind, (share, _, _) in KINDS.items():
        kinds += [kind] * (round(count * share) - 1)
    kinds = (kinds + ["claude"] * count)[:count]
    rng.shuffle(kinds)
    return kinds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path, metavar="DIR", help="must be new or empty")
    parser.add_argument("--format", choices=VERSIONS, required=True)
    parser.add_argument("--sessions", type=int, default=1000)
    parser.add_argument("--parts", type=int, default=100_000, help="about this many in all")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--template", type=Path, metavar="DB", help="a captured database, for its schema"
    )
    parser.add_argument(
        "--event-copies", type=int, default=2, metavar="N", help="event rows per message and part"
    )
    args = parser.parse_args()
    root = args.directory.resolve()
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        parser.error(f"{root} is not an empty directory")
    schema = ""
    if args.format != "json":
        schema = read_schema(args.template) if args.template else ""
        if not schema:
            parser.error(
                f"--template must be a database written by OpenCode {VERSIONS[args.format]}"
            )

    data = root / "data" / "opencode"
    data.mkdir(parents=True)
    tables = Sqlite2Store if args.format == "sqlite2" else SqliteStore
    store = tables(data, schema, args.event_copies) if schema else JsonStore(data)
    rng = random.Random(args.seed)
    fill = Filler(rng)
    projects = [make_project(root / "work" / f"app-{n}") for n in range(1 + args.sessions // 100)]
    for project in projects:
        store.add_project(project)

    popularity = [1 / rank for rank in range(1, len(projects) + 1)]
    weights = [rng.lognormvariate(0, 1.2) for _ in range(args.sessions)]
    weight_left, parts = sum(weights), 0
    truths: list[Json] = []
    for kind, weight in zip(deal_kinds(rng, args.sessions), weights):
        session = Session(fill, rng.choices(projects, popularity)[0], VERSIONS[args.format])
        session.play(kind, round((args.parts - parts) * weight / weight_left))
        store.add_session(session)
        weight_left -= weight
        parts += len(session.parts)
        truths.append(
            {
                **{key: session.info[key] for key in ("id", "title", "directory")},
                "kind": kind,
                "messages": len(session.messages),
                "parts": len(session.parts),
                "foreign_parts": session.foreign_parts,
                "error_messages": session.error_messages,
            }
        )
    store.close()

    stuck = [truth["id"] for truth in truths if truth["kind"] == "stuck"]
    manifest = {
        "format": args.format,
        "seed": args.seed,
        "kinds": {kind: meaning for kind, (_, _, meaning) in KINDS.items()},
        "stuck": stuck,
        "sessions": truths,
    }
    (root / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")
    print(f"{len(truths)} sessions ({len(stuck)} stuck), {parts} parts, in {root}")


if __name__ == "__main__":
    main()
