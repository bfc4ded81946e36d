#!/usr/bin/env python3
"""Write a synthetic Claude Code config directory, with known answers, for benchmarks and tests.

    claude_store.py DIR --sessions 2000 --megabytes 1000 [--seed N] [--now EPOCH]

    DIR/claude          use as CLAUDE_CONFIG_DIR
    DIR/work            the project folders; one is a git repository with worktrees (needs git)
    DIR/manifest.json   "sessions": the truth about every transcript
                        "cases":    the planted ones by name, each with a note
                        "needles":  search terms, where each was put, and the sessions that hold it

Record shapes follow Claude Code 2.1.358, without some bookkeeping fields. The text is made up, and
so is the distribution of sizes. Three transcripts take 21% of the bytes (55, 65 and 90 MB of 1000).
The planted cases add about 13 MB, whatever size is asked for. Transcripts hold absolute paths, so a
store cannot be moved. The same DIR, --seed and --now give the same transcripts.
"""

from __future__ import annotations

import argparse
import base64
import itertools
import json
import os
import random
import re
import struct
import subprocess
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

Json = dict[str, Any]

VERSION = "2.1.358"
MODEL = "claude-opus-5-6"
DAY = 86_400
MB = 1_000_000
HUGE_SHARES = (0.055, 0.065, 0.09)
PREAMBLE_BYTES = 140_000  # what the agent stores about itself during the first turn
PREAMBLE_NEEDLE = "zqpreamble"
COMMON_WORDS = (
    "the to a and in of is it that for this with not test file error fix add we should function"
    " return value config build user request login cache query retry timeout parser migration"
)
VERBS = ("Fix", "Add", "Refactor", "Debug", "Review", "Document", "Speed up", "Remove")
ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def folder_name(cwd: Path) -> str:
    """The agent's lossy name for a directory. It counts UTF-16 units, so an emoji is two dashes."""
    units = [unit for (unit,) in struct.iter_unpack("<H", str(cwd).encode("utf-16-le"))]
    name = re.sub("[^a-zA-Z0-9]", "-", "".join(map(chr, units)))
    if len(name) <= 200:
        return name
    digest = 0
    for unit in units:
        digest = (digest * 31 + unit) % 2**32
    digest, suffix = min(digest, 2**32 - digest), ""
    while digest:
        digest, digit = divmod(digest, 36)
        suffix = "0123456789abcdefghijklmnopqrstuvwxyz"[digit] + suffix
    return f"{name[:200]}-{suffix or 0}"


def iso(seconds: float) -> str:
    moment = datetime.fromtimestamp(seconds, timezone.utc)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def encode(record: Json) -> bytes:
    """One line as the agent writes it: compact raw UTF-8, with lone surrogates escaped."""
    return ENCODER.encode(record).encode(errors="backslashreplace") + b"\n"


class Filler:
    """Made-up prose and code, cut from pools with natural word frequencies. No word holds "zq"."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        syllables = [c + v for c in "bdfgklmnprstv" for v in "aeiou"]
        self.words = COMMON_WORDS.split()
        self.words += ["".join(rng.choices(syllables, k=rng.randint(2, 4))) for _ in range(30_000)]
        weights = list(itertools.accumulate(1 / rank for rank in range(1, len(self.words) + 1)))
        stream = rng.choices(self.words, cum_weights=weights, k=600_000)
        forms = (
            "def {}_{}({}):\n",
            '    {} = {}["{}"]\n',
            "    if {} and not {}.{}:\n",
            "\t// {} {} {}\n",
            'src/{}/{}.ts:41: warning: "{}" is unused\n',
        )
        triples = (stream[i : i + 3] for i in range(0, len(stream), 3))
        self.code_pool = "".join(rng.choice(forms).format(*triple) for triple in triples)
        self.prose_pool = " ".join(stream)

    def cut(self, pool: str, size: int) -> str:
        start = self.rng.randrange(len(pool) - size)
        return pool[start : start + size].strip()

    def size(self, median: int) -> int:
        return min(max(int(median * self.rng.lognormvariate(0, 1)), 20), 50_000)

    def prose(self, median: int) -> str:
        return self.cut(self.prose_pool, self.size(median))

    def code(self, median: int) -> str:
        return self.cut(self.code_pool, self.size(median))

    def title(self) -> str:
        return " ".join([self.rng.choice(VERBS), *self.rng.sample(self.words[13:600], 3)])

    def token(self, size: int) -> str:
        return self.rng.randbytes(size).hex()

    def blob(self, size: int) -> str:
        return base64.b64encode(self.rng.randbytes(size * 3 // 4)).decode()

    def uuid(self) -> str:
        return str(uuid.UUID(int=self.rng.getrandbits(128), version=4))


class Transcript:
    """One session, built in memory record by record."""

    def __init__(self, fill: Filler, cwd: Path, clock: float, *, headless: bool = False) -> None:
        self.fill = fill
        self.id = fill.uuid()
        self.home = cwd  # where to resume; it also names the storage folder
        self.cwd = cwd  # what the next record says
        self.branch = "main"
        self.clock = clock
        self.headless = headless
        self.agent_id: str | None = None
        self.ai_title: str | None = None if headless else fill.title()
        self.custom_title: str | None = None
        self.worktree: Json | None = None
        self.prompts: list[tuple[float, str]] = []
        self.subagents: list[Transcript] = []
        self.leaf: str | None = None
        self.prompt_id = ""
        self.data = bytearray()
        self.bytes_by_kind: Counter[str] = Counter()
        self.touched: float | None = None  # modification time, when later than the last message

    def write(self, kind: str, record: Json) -> None:
        line = encode(record)
        self.data += line
        self.bytes_by_kind[kind] += len(line)

    def note(self, type_: str, **fields: Any) -> None:
        """A record outside the chain of messages."""
        self.write("bookkeeping", {"type": type_, **fields, "sessionId": self.id})

    def link(self, kind: str, body: Json, **after: Any) -> None:
        """A record in the chain. As in real files, "cwd" comes after the content, however long."""
        self.clock += self.fill.rng.uniform(0.2, 6)
        parent, self.leaf = self.leaf, self.fill.uuid()
        record = {
            "parentUuid": parent,
            "isSidechain": self.agent_id is not None,
            **({"agentId": self.agent_id} if self.agent_id else {}),
            **body,
            "uuid": self.leaf,
            "timestamp": iso(self.clock),
            **after,
            "userType": "external",
            "entrypoint": "sdk-cli" if self.headless else "cli",
            "cwd": str(self.cwd),
            "sessionId": self.id,
            "version": VERSION,
            "gitBranch": self.branch,
        }
        self.write(kind, record)

    def user(self, kind: str, content: str | list[Json], **after: Any) -> None:
        message = {"role": "user", "content": content}
        self.link(kind, {"promptId": self.prompt_id, "type": "user", "message": message}, **after)

    def assistant(self, block: Json) -> None:
        """The agent writes one record per content block, with "type" after the message."""
        message = {
            "id": f"msg_{self.fill.token(12)}",
            "type": "message",
            "role": "assistant",
            "model": MODEL,
            "content": [block],
            "stop_reason": "end_turn" if block["type"] == "text" else "tool_use",
            "stop_sequence": None,
            "usage": {
                "input_tokens": 6,
                "cache_creation_input_tokens": 900,
                "cache_read_input_tokens": 24_000,
                "output_tokens": 180,
                "service_tier": "standard",
            },
        }
        self.link("assistant", {"message": message, "type": "assistant"})

    def prompt(self, text: str, image: str | None = None) -> None:
        self.prompt_id = self.fill.uuid()
        content: str | list[Json] = text
        if image:
            source = {"type": "base64", "media_type": "image/png", "data": image}
            content = [{"type": "image", "source": source}, {"type": "text", "text": text}]
        if self.headless and not self.agent_id:
            self.note(
                "queue-operation", operation="enqueue", timestamp=iso(self.clock), content=text
            )
            self.note("queue-operation", operation="dequeue", timestamp=iso(self.clock))
        source_name = "sdk" if self.headless else "typed"
        self.user("prompts", content, permissionMode="default", promptSource=source_name)
        self.prompts.append((self.clock, text))

    def think(self, text: str) -> None:
        self.assistant({"type": "thinking", "thinking": text, "signature": self.fill.blob(400)})

    def say(self, text: str) -> None:
        self.assistant({"type": "text", "text": text})

    def tool(self, name: str, arguments: Json, output: str, details: Json) -> None:
        call = f"toolu_{self.fill.token(12)}"
        self.assistant({"type": "tool_use", "id": call, "name": name, "input": arguments})
        result = {"tool_use_id": call, "type": "tool_result", "content": output}
        self.user(
            "tool_results", [result], toolUseResult=details, sourceToolAssistantUUID=self.leaf
        )

    def bash(self, command: str, output: str) -> None:
        """Tool output is stored twice in its record."""
        details = {"stdout": output, "stderr": "", "interrupted": False, "isImage": False}
        self.tool("Bash", {"command": command}, output, details)

    def read(self, content: str) -> None:
        path = f"{self.cwd}/src/{self.fill.rng.choice(self.fill.words)}.py"
        file = {"filePath": path, "content": content, "numLines": content.count("\n") + 1}
        self.tool("Read", {"file_path": path}, f"1\t{content}", {"type": "text", "file": file})

    def rename(self, title: str) -> None:
        self.custom_title = title
        self.note("custom-title", customTitle=title)
        self.note("agent-name", agentName=title)

    def restate(self) -> None:
        """The small records that the agent writes first and repeats as the file grows."""
        if self.prompts:
            self.note("last-prompt", lastPrompt=self.prompts[-1][1][:200], leafUuid=self.leaf)
        if self.custom_title:
            self.note("custom-title", customTitle=self.custom_title)
        if self.ai_title:
            self.note("ai-title", aiTitle=self.ai_title)
        if not self.headless:
            self.note("mode", mode="normal")
            self.note("permission-mode", permissionMode="default")
        if self.worktree:
            self.note("worktree-state", worktreeSession=self.worktree)

    def preamble(self, size: int) -> None:
        """Skill list, system prompt and tool schemas. They repeat the prompt and common words."""
        text = f"{PREAMBLE_NEEDLE} {self.fill.prose_pool[: size // 3]}"
        skills = {"type": "skill_listing", "content": text[: size // 10], "isInitial": True}
        self.link("preamble", {"attachment": skills, "type": "attachment"})
        header = {"sessionId": self.id, "timestamp": iso(self.clock), "version": VERSION}
        shape = {"system": [{"type": "text", "text": text}], "tools": []}
        self.write("preamble", {"type": "api-request-shape", **header, "shape": shape})
        echo = {"role": "user", "content": [{"type": "text", "text": self.prompts[0][1]}]}
        blob = {"sessionId": self.id, "hash": self.fill.token(32), "message": echo}
        self.write("preamble", {"type": "api-request-blob", **blob})
        snapshot = {"type": "prompt_snapshot", "systemPrompt": [text, text[: size // 5]]}
        self.link("preamble", {"attachment": snapshot, "type": "attachment"})

    def begin(self, text: str | None = None, preamble: int = 10_000) -> None:
        self.restate()
        self.prompt(text or self.fill.prose(150))
        self.preamble(preamble)

    def work(self, size: int) -> None:
        """Add about `size` bytes of turns; the last one ends with a reply."""
        fill, rng, end = self.fill, self.fill.rng, len(self.data) + size
        while len(self.data) < end:
            if rng.random() < 0.3:
                self.think(fill.prose(300))
            output = fill.code(3500)[: max((end - len(self.data)) // 2, 100)]
            if rng.random() < 0.5:
                self.read(output)
            else:
                self.bash(f"make {rng.choice(fill.words)}", output)
            if rng.random() < 0.15 and not self.agent_id:
                self.say(fill.prose(600))
                self.restate()
                self.prompt(fill.prose(100))
        self.say(fill.prose(600))

    def talk(self, prompt: str | None = None) -> None:
        """A short, whole session."""
        self.begin(prompt)
        self.work(12_000)
        self.restate()

    def delegate(self, size: int, task: str | None = None) -> None:
        agent = Transcript(self.fill, self.cwd, self.clock, headless=self.headless)
        agent.id, agent.agent_id = self.id, "a" + self.fill.token(8)
        agent.prompt(self.fill.prose(400))
        if task:
            agent.say(task)
        agent.work(size)
        self.subagents.append(agent)
        arguments = {"description": "Look around", "prompt": agent.prompts[0][1]}
        self.tool("Agent", arguments, self.fill.prose(800), {"agentId": agent.agent_id})

    def compact(self) -> None:
        boundary = {"logicalParentUuid": self.leaf, "type": "system", "subtype": "compact_boundary"}
        self.leaf = None
        self.link(
            "bookkeeping", boundary, compactMetadata={"trigger": "auto", "preTokens": 160_000}
        )
        summary = self.fill.prose(4000)
        self.user("bookkeeping", summary, isVisibleInTranscriptOnly=True, isCompactSummary=True)


class Store:
    def __init__(self, root: Path, seed: int, now: float) -> None:
        self.root = root
        self.now = now
        self.rng = random.Random(seed)
        self.fill = Filler(self.rng)
        self.repo = self.folder("shop")
        self.sessions: list[Json] = []
        self.cases: dict[str, Json] = {}
        self.needles: dict[str, Json] = {}
        self.history: list[Json] = []
        self.bytes_by_kind: Counter[str] = Counter()

    def folder(self, name: str) -> Path:
        path = self.root / "work" / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def git(self, *arguments: str) -> None:
        identity = ["-c", "user.name=Demo", "-c", "user.email=demo@example.invalid"]
        env = {
            "PATH": os.environ.get("PATH", os.defpath),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_AUTHOR_DATE": "2026-01-01T00:00:00Z",
            "GIT_COMMITTER_DATE": "2026-01-01T00:00:00Z",
        }
        subprocess.run(["git", *identity, *arguments], cwd=self.repo, env=env, check=True)

    def start(self, cwd: Path, *, headless: bool = False) -> Transcript:
        began = self.now - self.rng.uniform(2, 25) * DAY
        return Transcript(self.fill, cwd, began, headless=headless)

    def save(self, t: Transcript) -> Json:
        path = self.root / "claude" / "projects" / folder_name(t.home) / f"{t.id}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(t.data)
        os.utime(path, (t.touched or t.clock,) * 2)
        self.bytes_by_kind += t.bytes_by_kind
        for agent in t.subagents:
            file = path.with_suffix("") / "subagents" / f"agent-{agent.agent_id}.jsonl"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(agent.data)
            file.with_suffix(".meta.json").write_bytes(encode({"agentType": "general-purpose"}))
            self.bytes_by_kind += agent.bytes_by_kind
        for moment, text in () if t.headless else t.prompts:
            entry = {"display": text, "pastedContents": {}, "timestamp": int(moment * 1000)}
            self.history.append({**entry, "project": str(t.home), "sessionId": t.id})
        first_prompt = t.prompts[0][1][:200] if t.prompts else None
        truth = {
            "id": t.id,
            "path": str(path.relative_to(self.root)),
            "bytes": len(t.data),
            "cwd": str(t.home),
            "cwd_exists": t.home.is_dir(),
            "title": t.custom_title or t.ai_title or first_prompt,
            "first_prompt": first_prompt,
            "last_activity": iso(t.clock) if t.prompts else None,
            "headless": t.headless,
            "has_conversation": bool(t.prompts),
        }
        self.sessions.append(truth)
        return truth

    @contextmanager
    def case(
        self, name: str, note: str, cwd: Path | None = None, *, headless: bool = False
    ) -> Iterator[Transcript]:
        t = self.start(cwd or self.repo, headless=headless)
        yield t
        self.cases[name] = {"note": note, **self.save(t)}

    def needle(self, name: str, text: str, where: str, t: Transcript | None = None) -> str:
        self.needles[name] = {"text": text, "where": where, "sessions": [t.id] if t else []}
        return text


def plant_folders(store: Store) -> None:
    work = store.root / "work"
    store.folder("renamed-to")
    for name, note, cwd in (
        ("plain", "Nothing is wrong.", store.repo),
        ("deleted_folder", "The folder is gone.", work / "deleted"),
        ("moved_folder", "The folder is now work/renamed-to.", work / "renamed-from"),
        ("alike_dash", "Shares its storage folder with alike_slash.", store.folder("data-lake")),
        ("alike_slash", "Shares its storage folder with alike_dash.", store.folder("data/lake")),
        ("alike_cjk_1", "Shares its storage folder with alike_cjk_2.", store.folder("東京")),
        ("alike_cjk_2", "Shares its storage folder with alike_cjk_1.", store.folder("大阪")),
        (
            "long_path",
            "The storage name is cut and hashed.",
            store.folder(f"{'a' * 110}/😀{'b' * 110}"),
        ),
        ("quoted_path", "A printed command must quote this.", store.folder('it\'s $HOME; a "dir"')),
    ):
        with store.case(name, note, cwd) as t:
            t.talk()
    with store.case("changed_directory", "Later records name a subfolder; resume at the top.") as t:
        t.talk()
        t.cwd = store.folder("shop/src")
        t.talk()


def plant_worktrees(store: Store) -> None:
    store.git("init", "-q", "-b", "main")
    store.git("commit", "-q", "--allow-empty", "-m", "Start")
    for name, note in (
        ("live_worktree", "The worktree exists."),
        ("deleted_worktree", "The worktree was removed by hand; its branch is kept."),
        ("hollow_worktree", "The folder exists but is no worktree: git finds the main checkout."),
        ("relocated", "The agent removed the worktree on exit; only `relocated` has the folder."),
    ):
        path, branch = store.repo / ".claude" / "worktrees" / name, f"worktree-{name}"
        if name == "live_worktree":
            store.git("worktree", "add", "-q", "-b", branch, str(path))
        elif name == "deleted_worktree":
            store.git("branch", branch)
        elif name == "hollow_worktree":
            path.mkdir(parents=True)
        with store.case(name, note, path) as t:
            t.branch = branch
            t.worktree = {
                "originalCwd": str(store.repo),
                "worktreePath": str(path),
                "worktreeName": name,
                "worktreeBranch": branch,
                "originalBranch": "main",
                "sessionId": t.id,
            }
            t.talk()
            if name == "relocated":
                t.home = store.repo
                t.note("relocated", relocatedCwd=str(store.repo))
                t.note("worktree-state", worktreeSession=None)


def plant_titles(store: Store) -> None:
    for name, note, title in (
        ("cjk_title", "Wide characters.", "認証フローの不具合を調べて（再現手順と表示）を直す" * 4),
        ("emoji_title", "Joined emoji, a flag, an accent.", "Ship 🚀 👩‍👩‍👧 🇯🇵 cafe\u0301"),
        (
            "escape_title",
            "Must not reach a terminal raw.",
            "Red \x1b[31m\x1b]0;title\x07\r\n\x9b2J\x00",
        ),
        ("markup_title", "Must be escaped in HTML.", '<b>bold</b> & "quoted" <script>0</script>'),
        ("surrogate_title", "Half an emoji: cannot be encoded as UTF-8.", "Cut short \ud83d"),
    ):
        with store.case(name, note) as t:
            t.talk()
            t.rename(title)
    with store.case("renamed_twice", "The last name wins, also over a later ai-title.") as t:
        t.rename("Old name")
        t.talk()
        t.rename("New name")
        t.restate()
    with store.case("buried_title", "The only name lies 1 MB from both ends.") as t:
        t.begin()
        t.work(MB)
        t.rename("Buried name")
        t.custom_title = None  # so that it is not repeated
        t.work(MB)
        t.custom_title = "Buried name"
    with store.case(
        "decoy_title", "A tool's input has title and cwd keys; they do not count."
    ) as t:
        t.talk()
        decoy = {"type": "custom-title", "customTitle": "Decoy", "cwd": "/decoy"}
        t.tool("mcp__notes__save", decoy, ENCODER.encode(decoy), {})
        t.say("Saved.")
    with store.case(
        "untitled", "No title record, and a slash command before the first prompt."
    ) as t:
        t.ai_title = None
        t.user("bookkeeping", "<local-command-caveat>Local.</local-command-caveat>", isMeta=True)
        t.user("bookkeeping", "<command-name>/clear</command-name>")
        t.talk("Why does the nightly import skip rows?")


def plant_damage(store: Store) -> None:
    stub = '{"parentUuid":null,"type":"user","message":{"role":"user","content":"日本'.encode()[:-1]
    with store.case("torn_last_line", "The file ends inside a record and inside a character.") as t:
        t.talk()
        t.data += stub
    with store.case("glued_line", "Half a record and a whole one share a line.") as t:
        t.talk()
        t.data += b'{"type":"last-prompt","lastPro'
        t.restate()
        t.talk(f"Go on with {store.needle('after_glued', 'zqafterglued', 'prompt', t)}")
    with store.case("bad_utf8", "A line in the middle is not UTF-8.") as t:
        t.talk()
        t.data += stub + b"\n"
        t.talk(f"Go on with {store.needle('after_bad_utf8', 'zqafterbadbytes', 'prompt', t)}")
    with store.case("nul_blocks", "A line of NUL in the middle and 143 KB of NUL at the end.") as t:
        t.talk()
        t.data += bytes(600) + b"\n"
        t.talk(f"Go on with {store.needle('after_nul', 'zqafternul', 'prompt', t)}")
        t.data += bytes(143_000)
    with store.case("not_objects", "Some lines are valid JSON of the wrong shape.") as t:
        t.talk()
        t.data += b'\nnull\n[]\n42\n{"type":"user","message":null}\n{"type":"future-kind"}\n'
    with store.case("empty_file", "Zero bytes: nothing to resume.") as t:
        t.ai_title = None
    with store.case("no_messages", "Only bookkeeping records: nothing to resume.") as t:
        t.ai_title = None
        t.restate()


def plant_shapes(store: Store) -> None:
    with store.case("first_line_5mb", "The first prompt holds an image; cwd comes after it.") as t:
        t.ai_title = None
        t.prompt("What is wrong in this screenshot?", image=store.fill.blob(5 * MB))
        t.work(100_000)
    with store.case("last_line_5mb", "Killed just after a huge tool result.") as t:
        t.talk()
        t.bash("git diff", store.fill.code_pool[: 5 * MB // 2])
    with store.case("headless", "Started with -p.", headless=True) as t:
        t.talk("Summarise the open TODO comments")
    with store.case("near_expiry", "29 days old; the agent deletes at 30 by default.") as t:
        t.clock = store.now - 29 * DAY
        t.talk()
    with store.case("touched", "Modified a minute ago; the last message is days old.") as t:
        t.talk()
        t.touched = store.now - 60
    with store.case("line_separator", "Raw U+2028 and U+0085 in a prompt end no line.") as t:
        t.talk(
            f"Pasted\u2028text\x85with {store.needle('line_separator', 'zqpasted', 'prompt', t)}"
        )
    with store.case("compacted", "A summary in the middle; the chain of parents restarts.") as t:
        t.talk(f"Remember {store.needle('before_compaction', 'zqcompacted', 'prompt', t)}")
        t.compact()
        t.talk()


def plant_needles(store: Store) -> None:
    """Each needle is in the middle of a session of its own, and in no title."""
    for name, text, where, sentence in (
        ("prompt", "zqprompt", "prompt", "Please look at {} next."),
        ("short_prompt", "zqshort", "prompt", "{}"),
        ("reply", "zqreply", "reply", "The cause is {} after all."),
        ("thinking", "zqthinking", "thinking", "Maybe {} matters."),
        ("tool_input", "zqtoolinput", "tool_input", "make {}"),
        ("tool_output", "zqtooloutput", "tool_output", "error: {} not found"),
        ("subagent", "zqsubagent", "subagent", "I found {} in the parser."),
        ("cjk", "形態素解析", "prompt", "検索で{}が失敗する理由を調べて"),
        ("other_case", "überprüfung", "prompt", "Die ÜBERPRÜFUNG schlägt fehl."),
        ("inside_word", "zqinner", "prompt", "Rename parse{}Header everywhere."),
        ("json_escaped", '"C:\\zqdir"', "prompt", "It fails on {} only."),
    ):
        with store.case(f"needle_{name}", f"Holds the needle `{name}`.") as t:
            said = sentence.format(store.needle(name, text, where, t))
            t.talk()
            t.prompt(said if where == "prompt" else store.fill.prose(100))
            if where == "reply":
                t.say(said)
            elif where == "thinking":
                t.think(said)
            elif where == "tool_input":
                t.bash(said, "ok")
            elif where == "tool_output":
                t.bash("make", said)
            elif where == "subagent":
                t.delegate(5000, said)
            t.say(store.fill.prose(300))
            t.talk()
    store.needle("preamble", PREAMBLE_NEEDLE, "preamble")  # in almost every file, said by nobody
    store.needle("absent", "zqnowhere", "nowhere")


def plant_huge(store: Store, total: int) -> None:
    for number, share in enumerate(HUGE_SHARES, 1):
        name = f"huge_{number}"
        with store.case(name, f"{share:.1%} of the store, with a needle half way.") as t:
            t.begin()
            t.work(int(total * share / 2))
            t.compact()
            t.prompt(f"Now try {store.needle(name, f'zqhuge{name[-1] * 4}', 'prompt', t)}")
            t.work(int(total * share / 2))
            t.restate()


def add_ordinary(store: Store, count: int, budget: int) -> None:
    """Log-normal sizes over projects of very unequal popularity."""
    rng, fill = store.rng, store.fill
    projects = [
        store.repo,
        *(store.folder(f"app-{word}") for word in fill.words[100:][: count // 35]),
    ]
    popularity = [1 / rank for rank in range(1, len(projects) + 1)]
    weights = [rng.lognormvariate(0, 1.3) for _ in range(count)]
    weight_left = sum(weights)
    for weight in weights:
        size = max(int((budget - sum(store.bytes_by_kind.values())) * weight / weight_left), 3000)
        weight_left -= weight
        t = store.start(rng.choices(projects, popularity)[0], headless=rng.random() < 0.1)
        t.branch = rng.choice(("main", "main", f"feature/{rng.choice(fill.words)}"))
        t.begin(preamble=min(PREAMBLE_BYTES, size // 3))  # real ones never shrink; these must fit
        if size > 300_000 and rng.random() < 0.5:
            for _ in range(rng.randint(1, 3)):
                t.delegate(size // 10)
        if not t.headless and rng.random() < 0.1:
            t.rename(fill.title())
        t.work(size - len(t.data) - sum(len(agent.data) for agent in t.subagents))
        t.restate()
        store.save(t)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path, metavar="DIR", help="must be new or empty")
    parser.add_argument("--sessions", type=int, default=2000, help="planted cases included")
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--now", type=int, default=int(time.time()), metavar="EPOCH")
    args = parser.parse_args()
    root = args.directory.resolve()
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        parser.error(f"{root} is not an empty directory")

    store = Store(root, args.seed, args.now)
    for plant in (plant_worktrees, plant_folders, plant_titles, plant_damage, plant_shapes):
        plant(store)
    plant_needles(store)
    plant_huge(store, args.megabytes * MB)
    add_ordinary(store, max(args.sessions - len(store.sessions), 0), args.megabytes * MB)

    store.history.sort(key=lambda entry: entry["timestamp"])
    (root / "claude" / "history.jsonl").write_bytes(b"".join(map(encode, store.history)))
    manifest = {
        "seed": args.seed,
        "now": args.now,
        "bytes_by_kind": store.bytes_by_kind,
        "cases": store.cases,
        "needles": store.needles,
        "sessions": store.sessions,
    }
    (root / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")
    size = sum(store.bytes_by_kind.values()) / MB
    print(f"{len(store.sessions)} sessions ({len(store.cases)} planted), {size:.0f} MB, in {root}")


if __name__ == "__main__":
    main()
