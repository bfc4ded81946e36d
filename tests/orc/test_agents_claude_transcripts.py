import json
import os
import random
import re
import sys

import pytest
from support.home import DATA, ROOT, Home, jsonl, record
from support.web import Server

import orc

CAPTURES = DATA / "claude" / "transcripts"


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """The benchmark's store, small, with all its planted cases."""
    home = Home(tmp_path_factory.mktemp("planted"))
    store = home.root / "store"
    home.run(
        sys.executable,
        ROOT / "tests/bench/claude_store.py",
        store,
        "--sessions",
        90,
        "--megabytes",
        8,
    )
    home.env["CLAUDE_CONFIG_DIR"] = str(store / "claude")
    home.manifest = json.loads((store / "manifest.json").read_text())
    home.shop = store / "work" / "shop"
    home.rows = {row["id"]: row for row in home.json("list", "--all")}
    home.case = lambda name: home.rows[home.manifest["cases"][name]["id"]]
    return home


def test_every_session_is_as_the_manifest_says(planted):
    truths = [truth for truth in planted.manifest["sessions"] if truth["has_conversation"]]
    assert set(planted.rows) == {truth["id"] for truth in truths}
    for truth in truths:
        row = planted.rows[truth["id"]]
        assert (row["directory"], row["updated_at"]) == (truth["cwd"], truth["last_activity"])
        assert row["name"] == truth["title"]
    times = [row["updated_at"] for row in planted.rows.values()]
    assert times == sorted(times, reverse=True)


def test_exactly_the_stale_cases_are_invalid(planted):
    reasons = {
        name: planted.case(name)["reason"]
        for name, case in planted.manifest["cases"].items()
        if case["has_conversation"]
    }
    assert {name: reason for name, reason in reasons.items() if reason} == {
        "deleted_folder": "Directory not found",
        "moved_folder": "Directory not found",
        "deleted_worktree": "Worktree directory not found",
        "hollow_worktree": "Git no longer knows this worktree",
    }
    assert planted.case("live_worktree")["worktree"] == "live_worktree"
    assert planted.case("relocated")["worktree"] is None
    assert not any(row["warning"] for row in planted.rows.values())


def test_with_backups_off_sessions_near_the_clean_up_get_a_warning(planted):
    (planted.root / "off").write_text("[orc]\nkeep = false\n")
    env = {"GIT_CONFIG_GLOBAL": str(planted.root / "off")}
    warnings = {row["id"]: row["warning"] for row in planted.json("list", "--all", env=env)}
    assert " keep " in warnings[planted.case("near_expiry")["id"]]
    assert warnings[planted.case("touched")["id"]] is None


def test_directories_with_similar_names_are_listed_separately(planted):
    for name in ("alike_dash", "alike_slash", "alike_cjk_1", "alike_cjk_2", "long_path"):
        row = planted.case(name)
        assert [each["id"] for each in planted.json("list", cwd=row["directory"])] == [row["id"]]


def test_hostile_titles_and_paths_stay_text(planted):
    listing = planted.orc("list", "--all").stdout
    assert not set(listing) & set("\x1b\x07\x9b\0\r")
    row = planted.case("quoted_path")
    line = planted.orc("continue", "--session", row["id"], "--print").stdout
    planted.run("sh", "-c", line)
    assert planted.calls()[-1]["cwd"] == row["directory"]


@pytest.mark.parametrize("cache", ["none", "cold", "warm"])
def test_every_needle_finds_exactly_its_sessions(planted, cache):
    env = {"XDG_CACHE_HOME": "/dev/null/unwritable"} if cache == "none" else {}
    for needle in planted.manifest["needles"].values():
        spoken = needle["where"] in ("prompt", "reply")
        for deep in ([], ["--deep"]) if cache == "warm" else ([],):
            expected = needle["sessions"] if spoken or deep else []
            hits = planted.json(
                "search", needle["text"], "--all", *deep, env=env, code=0 if expected else 1
            )
            assert [hit["id"] for hit in hits] == expected, needle
            assert all(needle["text"].lower() in hit["snippet"].lower() for hit in hits)


def test_a_buried_title_is_found_without_a_cache(planted, tmp_path):
    for command in ("list", "search"):
        env = {"XDG_CACHE_HOME": str(tmp_path / command)}
        (hit,) = planted.json(command, "buried name", "--all", env=env)
        assert (hit["id"], hit["name"]) == (planted.case("buried_title")["id"], "Buried name")


def summary_of(path):
    return orc.AGENTS["claude"].summary(orc.AGENTS["claude"].ref(str(path), "any"))


def test_real_transcripts():
    summary = summary_of(CAPTURES / "interactive.jsonl")
    assert (summary.title, summary.fallback, summary.directory) == (
        "auth-fix",
        "mock",
        "/tmp/demo-project",
    )
    summary = summary_of(CAPTURES / "worktree.jsonl")
    assert summary.directory == "/tmp/demo-project/.claude/worktrees/task-1"
    assert (summary.origin, summary.branch) == ("/tmp/demo-project", "worktree-task-1")
    assert summary.fallback.startswith("Work apart.")
    assert summary_of(next(CAPTURES.glob("subagent/subagents/*.jsonl"))) is None


@pytest.mark.parametrize(
    "save",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\n\n"),
        lambda data: data.rstrip(),
        lambda data: b"".join(
            json.dumps(json.loads(line), sort_keys=True).encode() + b"\n"
            for line in data.splitlines()
        ),
    ],
)
def test_line_endings_a_bom_and_key_order_do_not_matter(tmp_path, save):
    for capture in CAPTURES.glob("*.jsonl"):
        copy = tmp_path / capture.name
        copy.write_bytes(save(capture.read_bytes()))
        assert summary_of(copy) == summary_of(capture)
        assert speech(copy) == speech(capture) != []


def speech(path):
    turns = orc.AGENTS["claude"].turns(orc.AGENTS["claude"].ref(str(path), "any"), 0, "speech")
    return [turn.text for turn in turns if turn.is_message]


def test_a_title_before_a_long_last_line_is_found(tmp_path):
    title = {"type": "custom-title", "customTitle": "Mine", "sessionId": "x"}
    result = record("user", [{"type": "tool_result", "content": "x" * 3_000_000}])
    filler = [record("assistant", "y" * 1000)] * 300
    (tmp_path / "t").write_bytes(jsonl(record("user", "Hi"), *filler, title, result))
    assert summary_of(tmp_path / "t").title == "Mine"


def test_a_listing_does_not_read_the_middle_of_a_large_file(home):
    name = home.conversation("Hi")
    filler = jsonl(record("assistant", "y" * 1000, home.project)) * 200
    with open(home.transcript(name), "r+b") as file:
        file.seek(0, os.SEEK_END)
        file.write(filler)
        file.seek(2**40)  # a hole that would take many minutes to read
        file.write(b"\n" + filler + jsonl({"type": "last-prompt", "lastPrompt": "Hi"}))
    done = home.run("sh", "-c", 'ulimit -t 20; exec "$@" list --json', "-", *home.command)
    assert [row["name"] for row in json.loads(done.stdout)] == ["Hi"]
    home.transcript(name).unlink()


def test_a_prompt_after_a_truncated_tool_result_is_still_read(tmp_path):
    result = jsonl(record("user", [{"type": "tool_result", "content": "x" * 5000}]))
    queued = {
        "attachment": {"type": "queued_command", "prompt": "typed meanwhile"},
        "type": "attachment",
    }
    (tmp_path / "t").write_bytes(result[:3000] + jsonl(record("user", "after the tear"), queued))
    assert speech(tmp_path / "t") == ["after the tear", "typed meanwhile"]


def test_lines_read_either_way_are_the_files_lines(tmp_path):
    rng = random.Random(1)
    for _ in range(40):
        lines = [
            b"x" * rng.choice((0, 1, 50, 4095, 4096, 70_000, 300_000))
            for _ in range(rng.randrange(1, 9))
        ]
        data = b"\n".join(lines)
        (tmp_path / "t").write_bytes(data)
        with orc.JsonLines(str(tmp_path / "t")) as file:
            assert [line for _, line in file.lines_from()] == (lines if lines[-1] else lines[:-1])
            assert b"".join(reversed(list(file.blocks_from_end()))) == data


# A session is read as its agent would load it.


def text(words):
    return {"type": "text", "text": words}


def only_row(home):
    (row,) = home.json("list")
    return row


def test_a_command_becomes_the_title_with_all_its_arguments(home):
    tags = "<command-message>mend</command-message>\n<command-name>/mend</command-name>\n"
    command = tags + "<command-args>make List<int> work</command-args>"
    home.conversation(command, more=[record("user", "thanks", home.project)])
    assert only_row(home)["name"] == "/mend make List<int> work"
    assert home.json("search", "List<int>")


def test_an_injected_tag_is_removed_from_the_prompt(home):
    name = home.conversation([text("<ide_opened_file>secret.py</ide_opened_file>Fix the parser")])
    assert only_row(home)["name"] == "Fix the parser"
    assert "secret" not in home.orc("log", name).stdout


@pytest.mark.parametrize("repeats", [{}, {"content": "use tabs"}])
@pytest.mark.parametrize("attached", [False, True])
def test_a_message_typed_mid_turn_is_shown_once(home, repeats, attached):
    queue = {"type": "queue-operation", "sessionId": "x"}
    twin = {"type": "attachment", "attachment": {"type": "queued_command", "prompt": "use tabs"}}
    more = [
        {**queue, "operation": "enqueue", "content": "use tabs"},
        {**queue, "operation": "remove", "reason": "absorbed_mid_turn", **repeats},
        *[twin] * attached,
    ]
    name = home.conversation("Hi", more=more)
    assert home.orc("log", name).stdout.count("use tabs") == 1 and home.json("search", "use tabs")


@pytest.mark.parametrize("place", ["side", "index", "middle", "summary"])
def test_a_name_is_the_title_wherever_it_is_kept(home, place):
    filler = [record("assistant", "y" * 1000, home.project)] * 1100
    note = {"type": "custom-title", "customTitle": "Mine", "sessionId": "x"}
    more = [*filler, note, *filler] if place == "middle" else [record("user", "Go", uuid="leaf")]
    name = home.conversation("Hi", more=more)
    path = home.transcript(name)
    assert only_row(home)["name"] == ("Mine" if place == "middle" else "Hi")
    if place == "side":
        path.with_suffix("").mkdir()
        (path.with_suffix("") / "custom-title.json").write_text('{"customTitle": "Mine"}')
    elif place == "index":
        entries = [{"sessionId": name, "customTitle": "Mine"}]
        path.with_name("sessions-index.json").write_text(json.dumps({"entries": entries}))
    elif place == "summary":
        summary = {"type": "summary", "summary": "Mine", "leafUuid": "leaf"}
        path.write_bytes(jsonl(summary) + path.read_bytes())
    assert only_row(home)["name"] == "Mine" and home.json("search", "mine")


def test_rewound_turns_are_marked(home):
    turns = [
        ("user", "Hi", None),
        ("assistant", "Yes?", 0),
        ("user", "Red", 1),
        ("assistant", "Reddened", 2),
        ("user", "Blue", 1),
        ("assistant", "Blued", 4),
    ]
    name = home.conversation("Hi")
    records = (
        record(role, words, home.project, uuid=f"u{n}", parentUuid=None if up is None else f"u{up}")
        for n, (role, words, up) in enumerate(turns)
    )
    home.transcript(name).write_bytes(jsonl(*records))
    marked = [line for line in home.orc("log", name).stdout.splitlines() if "(abandoned)" in line]
    assert marked == ["(abandoned) You: Red", "(abandoned) Claude: Reddened"]


def test_parallel_calls_are_paired_by_id(home):
    calls = [
        {"type": "tool_use", "id": n, "name": "Bash", "input": {"command": f"call-{n}"}}
        for n in "ab"
    ]
    results = [{"type": "tool_result", "tool_use_id": n, "content": f"result-{n}"} for n in "ba"]
    more = [*(record("assistant", [c]) for c in calls), *(record("user", [r]) for r in results)]
    log = home.orc("log", home.conversation("Hi", more=more), "--markdown").stdout
    assert re.findall(r"(?:call|result)-\w", log) == ["call-a", "result-a", "call-b", "result-b"]


def test_text_after_an_image_is_found(home):
    image = {"type": "image", "source": {"type": "base64", "data": "A" * 400_000}}
    home.conversation("Hi", more=[record("user", [image, text("x " * 50_000 + "quokka")])])
    assert home.json("search", "quokka")


def test_an_old_versions_subagent_files_are_not_listed(home):
    path = home.transcript(home.conversation("Hi"))
    path.with_name("agent-a1b2c3d.jsonl").write_bytes(path.read_bytes())
    assert only_row(home)["id"] == path.stem


def chain(home, *texts):
    """Prompts and replies in turn, whose uuids are u0, u1 and so on."""
    return [
        record(
            "assistant" if n % 2 else "user",
            [text(words)],
            home.project,
            uuid=f"u{n}",
            parentUuid=f"u{n - 1}" if n else None,
        )
        for n, words in enumerate(texts)
    ]


@pytest.mark.parametrize("order", ["each", "whole"])
def test_records_that_were_written_twice_are_shown_once(home, order):
    records = chain(home, "Again", "First reply", "Again", "Second reply")
    twice = records * 2 if order == "whole" else [each for one in records for each in (one, one)]
    name = home.conversation("Hi")
    home.transcript(name).write_bytes(jsonl(*twice))
    turns = re.findall(r"(?m)^.*(?:You|Claude): .*", home.orc("log", name).stdout)
    assert turns == ["You: Again", "Claude: First reply", "You: Again", "Claude: Second reply"]
    events = Server(home).call("GET", f"/api/sessions/{name}")["events"]
    assert [each["text"] for each in events] == [turn.partition(": ")[2] for turn in turns]


@pytest.mark.parametrize("size", [1, 3_000_000], ids=["short", "long"])
@pytest.mark.parametrize(
    "leaves, better, title",
    [
        (["u3"], None, "Up to u3"),
        (["u3", "foreign"], None, "Up to u3"),
        (["foreign"], None, "Hi"),
        (["u3"], {"type": "custom-title", "customTitle": "Mine"}, "Mine"),
        (["u3"], {"type": "ai-title", "aiTitle": "Newer"}, "Newer"),
    ],
    ids=["own", "among others", "foreign", "named", "titled"],
)
def test_an_older_agents_summary_is_the_title_of_its_own_session(home, size, leaves, better, title):
    notes = [{"type": "summary", "summary": f"Up to {leaf}", "leafUuid": leaf} for leaf in leaves]
    records = [*notes, *chain(home, "Hi", "y" * size, "More", "Done."), *filter(None, [better])]
    home.transcript(home.conversation("Hi")).write_bytes(jsonl(*records))
    assert only_row(home)["name"] == title
