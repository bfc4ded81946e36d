"""Damage a real Codex, Gemini or Claude Code session in place, as users report it.

Each function takes the path of a healthy file that the real agent wrote, with three turns:

    apple [[say pear]]    banana [[bash echo kiwi]] [[say plum]]    cherry [[say lime]]

Its docstring gives what the real agent then does (Codex 0.177.3 through `exec resume`, Gemini 0.72.0
through `--resume -p`, Claude Code 2.1.358 through `-p --resume`) and an edit that was proven to cure
it there. `codex_revert`, `codex_fork` and `codex_archived` are no damage:
they have the real agent write a shape that a reader must know, and so also take its environment.

A cure must not shorten a Codex file that has a fork: the fork holds a byte offset into it, and then
fails with "cutoff byte offset is past the source rollout". Pad the edited line with spaces instead.

`codex_refusal` in sandbox.py and `claude_refusal` here give the refusals that the reports quote;
they have not been compared with the live APIs.
"""

from __future__ import annotations

import json
import os
import re
import sqlite3
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from support.home import wait_for

Json = dict[str, Any]


def load(path: Path) -> list[Json]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def save(path: Path, records: list[Json]) -> None:
    path.write_text("".join(json.dumps(r, separators=(",", ":")) + "\n" for r in records))


def moment(days_ago: float = 0) -> str:
    when = datetime.fromtimestamp(time.time() - days_ago * 86400, timezone.utc)
    return when.isoformat(timespec="milliseconds").replace("+00:00", "Z")


# Codex: the path is ROOT/sessions/YYYY/MM/DD/rollout-TIME-ID.jsonl ################################


def places(records: list[Json], kind: str) -> list[int]:
    return [at for at, record in enumerate(records) if record["payload"].get("type") == kind]


def insert_item(path: Path, item: Json) -> None:
    """Before the tool call, with the ordinals kept in order."""
    records = load(path)
    at, first = places(records, "function_call")[0], records[0]["ordinal"]
    records.insert(at, {**records[at], "payload": item})
    save(path, [{**record, "ordinal": number} for number, record in enumerate(records, first)])


@contextmanager
def app_server(env: dict[str, str]) -> Iterator[Callable[..., Json]]:
    """Calls to `codex app-server` on stdio, which is what Codex's own screens use."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        ["codex", "app-server"], env=env, cwd=env["HOME"], text=True, **pipes
    ) as server:

        def call(method: str, **params: Any) -> Json:
            print(
                json.dumps({"id": method, "method": method, "params": params}),
                file=server.stdin,
                flush=True,
            )
            return next(r for r in map(json.loads, server.stdout) if r.get("id") == method)[
                "result"
            ]

        call(
            "initialize",
            clientInfo={"name": "trial", "version": "1"},
            capabilities={"experimentalApi": True},
        )
        yield call
        server.stdin.close()
        server.wait()


def codex_revert(path: Path, env: dict[str, str]) -> Path:
    """Take back the last turn; returns the file in which the session goes on.

    That is `rollout-TIME-ID_PAGE.jsonl`, with the same `id` and a `history_base` that says where to
    stop in the first file. `resume ID` works. `resume PAGE` fails: "thread source changed during
    resume". No cure is needed: read the files as one session, and resume by ID.
    """
    records, thread = load(path), path.stem[-36:]
    turn = records[places(records, "task_started")[-1]]["payload"]["turn_id"]
    with app_server(env) as call:
        call("thread/resume", threadId=thread)
        call("thread/revert", threadId=thread, beforeTurnId=turn)
    return next(path.parents[3].rglob(f"*{thread}_*.jsonl"))


def codex_fork(path: Path, env: dict[str, str]) -> Path:
    """Fork it; returns the fork's file, which holds none of the earlier turns.

    Its `history_base` names the parent, an ordinal and a byte offset. The model is sent everything.
    Without the parent's file the fork fails: "missing source rollout". Cure: put that file back.
    """
    with app_server(env) as call:
        fork = call("thread/fork", threadId=path.stem[-36:])["thread"]["id"]
    return next(path.parents[3].rglob(f"*{fork}.jsonl"))


def codex_archived(path: Path, env: dict[str, str]) -> Path:
    """Archive it; returns its new place, in ROOT/archived_sessions.

    A resume fails: "is archived". Cure: `codex unarchive ID`.
    """
    subprocess.run(
        ["codex", "archive", path.stem[-36:]],
        env=env,
        cwd=env["HOME"],
        capture_output=True,
        check=True,
    )
    return next((path.parents[4] / "archived_sessions").rglob(path.name))


def codex_foreign_reasoning(path: Path) -> None:
    """Reasoning that another account encrypted.

    Every prompt is refused (`invalid_encrypted_content`), and the refusal is stored in the `error`
    of `task_complete`. Cure: delete that line; or, at the same length, drop its `id` and set
    `encrypted_content` to null.
    """
    insert_item(
        path,
        {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [],
            "encrypted_content": "foreign" + "A" * 80,
        },
    )


def codex_plain_reasoning(path: Path) -> None:
    """Reasoning with a `content` list, as third-party providers write it.

    Every prompt is refused (`array_above_max_length`). Cure: remove that `content`.
    """
    insert_item(
        path,
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hmm."}],
        },
    )


def codex_item_id(path: Path) -> None:
    """A tool call with an id that a gateway made.

    Every prompt is refused (`invalid_value`). Cure: remove that `id`.
    """
    records = load(path)
    records[places(records, "function_call")[0]]["payload"]["id"] = "item_c0ffee00"
    save(path, records)


def codex_compressed(path: Path, env: dict[str, str]) -> None:
    """Have Codex compress every session, as it can after a week without use.

    Each becomes NAME.zst, while the database goes on naming the plain file. A resume works, and
    decompresses that session but not its base.
    """
    root = path.parents[4]
    config, usual = root / "config.toml", (root / "config.toml").read_text()
    config.write_text(
        usual.replace("[features]", "[features]\nlocal_thread_store_compression = true")
    )
    for each in root.glob("sessions/**/*.jsonl"):
        os.utime(each, (time.time() - 9 * 86400,) * 2)
    with app_server(env):
        wait_for(lambda: not list(root.glob("sessions/**/*.jsonl")))
    config.write_text(usual)


def codex_long_call(path: Path) -> None:
    """A tool call whose arguments are over a megabyte.

    Every prompt is refused (`string_above_max_length`). Cure: shorten them.
    """
    records = load(path)
    call = records[places(records, "function_call")[0]]["payload"]
    call["arguments"] = json.dumps({"cmd": "x" * 1_100_000})
    save(path, records)


def codex_provider_renamed(path: Path) -> None:
    """`config.toml` no longer has the provider that the session names.

    A resume fails: "no longer configured". Cure: set `threads.model_provider` in `state_5.sqlite`
    to the new name; or give the old name its entry again and resume with `-c model_provider=OLD`.
    These do not cure it: `-c model_provider=NEW`, the old entry alone, an edit of the file alone.
    """
    config = path.parents[4] / "config.toml"
    config.write_text(
        config.read_text().replace(load(path)[0]["payload"]["model_provider"], "gateway")
    )


def codex_stale_path(path: Path) -> None:
    """The database names the file's place in an earlier home.

    A resume fails: "no rollout found". Cure: set `threads.rollout_path` to where the file is.
    """
    root = path.parents[4]
    with closing(sqlite3.connect(root / "state_5.sqlite")) as db, db:
        gone = root.with_name("earlier-home") / path.relative_to(root)
        name = load(path)[0]["payload"]["id"]
        db.execute("UPDATE threads SET rollout_path = ? WHERE id = ?", [str(gone), name])


def codex_no_ordinals(path: Path) -> None:
    """The last turn has no ordinals, as if an older agent had added it.

    A resume fails: "missing an ordinal". Cure: number those lines on from the one before.
    """
    records = load(path)
    for record in records[places(records, "task_started")[-1] :]:
        del record["ordinal"]
    save(path, records)


def codex_glued_line(path: Path) -> None:
    """A write was cut short, and then repeated on the same line.

    It resumes, and silently leaves out that reply ("plum"). Cure: cut the stub off the line.
    """
    lines = path.read_bytes().splitlines(keepends=True)
    at = next(n for n, line in enumerate(lines) if b'"output_text","text":"plum"' in line)
    lines[at] = lines[at][:150] + lines[at]
    path.write_bytes(b"".join(lines))


# Gemini: the path is ~/.gemini/tmp/PROJECT/chats/session-TIME-ID8.jsonl ###########################


def gemini_buried(path: Path) -> None:
    """A second header follows, and a `$set` of `messages` that has only the agent's context.

    A resume fails: "No previous sessions found", and the next start DELETES the file. Cure: delete
    those two lines.
    """
    records = load(path)
    save(path, [*records, records[0], {"$set": {"messages": [records[1]]}}])


def gemini_empty_twin(path: Path) -> Path:
    """A later file with the same id and no turns, as older agents left at a resume; returns it.

    The next start of Gemini in that project DELETES BOTH files. Cure: delete the twin before that.
    """
    head, context = load(path)[:2]
    now = moment(-1 / 1440)  # a minute on, so that the name differs
    twin = path.with_name(f"session-{now[:16].replace(':', '-')}-{head['sessionId'][:8]}.jsonl")
    save(twin, [{**head, "startTime": now, "lastUpdated": now}, context])
    return twin


def gemini_aged(path: Path, days: int = 39) -> None:
    """Last used that many days ago.

    The next start in that project deletes it, without a word. Cure: a copy, made before and put back.
    """
    path.write_text(re.sub(r"\d{4}-\d\d-\d\dT[\d:.]+Z", moment(days), path.read_text()))
    os.utime(path, (time.time() - days * 86400,) * 2)


def gemini_cut_document(path: Path) -> Path:
    """The older format, one JSON document, cut inside its last message; returns that file.

    A resume fails: "No previous sessions found", and the next start DELETES the file. Cure: drop
    the cut message and close the brackets.
    """
    records, old = load(path), path.with_suffix(".json")
    messages = list({record["id"]: record for record in records if "id" in record}.values())
    text = json.dumps({**records[0], "messages": messages}, indent=2)
    old.write_text(text[: text.rindex('"lime"')])
    path.unlink()
    return old


def gemini_moved_folder(path: Path) -> Path:
    """The project's folder is renamed; returns the new one.

    A resume from there fails: "No previous sessions found". Cure: copy the file, unchanged, into the
    `chats` folder that Gemini has for the new place.
    """
    folder = Path((path.parents[1] / ".project_root").read_text().strip())
    return folder.rename(folder.with_name(f"{folder.name}-renamed"))


# Claude Code: the path is ROOT/projects/FOLDER/ID.jsonl ###########################################


def claude_foreign_server_call(path: Path) -> None:
    """Another provider's web search, whose id does not begin with `srvtoolu_`.

    Every prompt is refused. Cure: take the call and its result out of that reply.
    """
    records = load(path)
    replies = (record["message"]["content"] for record in records if record["type"] == "assistant")
    content = next(blocks for blocks in replies if blocks[0].get("text") == "plum")
    content[:0] = [
        {
            "type": "server_tool_use",
            "id": "call_7f3a",
            "name": "web_search",
            "input": {"query": "plums"},
        },
        {"type": "web_search_tool_result", "tool_use_id": "call_7f3a", "content": []},
    ]
    save(path, records)


def claude_gone_tool(path: Path) -> None:
    """A search for tools found one that is no longer offered.

    Every prompt is refused, and each refusal is stored. Cure: take the reference out.
    """
    records = load(path)
    replies = (record["message"]["content"] for record in records if record["type"] == "assistant")
    content = next(blocks for blocks in replies if blocks[0].get("text") == "plum")
    tools = [{"type": "tool_reference", "tool_name": "GoneTool"}]
    found = {"type": "tool_search_tool_search_result", "tool_references": tools}
    content[:0] = [
        {
            "type": "server_tool_use",
            "id": "srvtoolu_1",
            "name": "tool_search_tool_regex",
            "input": {},
        },
        {"type": "tool_search_tool_result", "tool_use_id": "srvtoolu_1", "content": found},
    ]
    save(path, records)


def claude_refusal(body: Json) -> tuple[int, str] | None:
    """For `Provider.refusal` of shared/claude/provider.py."""
    if '"tool_name": "GoneTool"' in json.dumps(body["messages"]):
        return 400, "Tool reference 'GoneTool' not found in available tools"
    for at, message in enumerate(body["messages"]):
        for n, block in enumerate(
            message["content"] if isinstance(message["content"], list) else []
        ):
            if block["type"] == "server_tool_use" and not block["id"].startswith("srvtoolu_"):
                pattern = "'^srvtoolu_[a-zA-Z0-9_]+$'"
                return (
                    400,
                    f"messages.{at}.content.{n}.server_tool_use.id: String should match pattern {pattern}",
                )
    return None
