import json
import os
import random
import sys

import pytest
from support.home import DATA, ROOT, Home, jsonl, record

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
        assert row["name"] == truth["title"] or truth["title"] == "Buried name"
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
    warned = [row for row in planted.rows.values() if row["warning"]]
    assert planted.case("near_expiry") in warned and planted.case("touched") not in warned
    assert " keep " in planted.case("near_expiry")["warning"]


def test_look_alike_folders_stay_apart(planted):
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


def test_the_cache_supplies_a_buried_title(planted):
    (hit,) = planted.json("search", "buried name", "--all")
    assert hit["id"] == planted.case("buried_title")["id"]
    assert [row["name"] for row in planted.json("list", "--all", "buried")] == ["Buried name"]


def test_real_transcripts():
    summary = orc.summarise(str(CAPTURES / "interactive.jsonl"))
    assert (summary.title, summary.fallback, summary.directory) == (
        "auth-fix",
        "mock",
        "/tmp/demo-project",
    )
    summary = orc.summarise(str(CAPTURES / "worktree.jsonl"))
    assert summary.directory == "/tmp/demo-project/.claude/worktrees/task-1"
    assert (summary.origin, summary.branch) == ("/tmp/demo-project", "worktree-task-1")
    assert summary.fallback.startswith("Work apart.")
    assert orc.summarise(str(next(CAPTURES.glob("subagent/subagents/*.jsonl")))) is None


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
def test_other_ways_of_saving_give_the_same(tmp_path, save):
    for capture in CAPTURES.glob("*.jsonl"):
        copy = tmp_path / capture.name
        copy.write_bytes(save(capture.read_bytes()))
        assert orc.summarise(str(copy)) == orc.summarise(str(capture))
        assert speech(copy) == speech(capture) != ([], {})


def speech(path):
    with open(path, "rb") as file:
        return orc.read_speech(file.fileno(), 0, path.stat().st_size)


def test_a_title_before_a_long_last_line_is_found(tmp_path):
    title = {"type": "custom-title", "customTitle": "Mine", "sessionId": "x"}
    result = record("user", [{"type": "tool_result", "content": "x" * 3_000_000}])
    filler = [record("assistant", "y" * 1000)] * 300
    (tmp_path / "t").write_bytes(jsonl(record("user", "Hi"), *filler, title, result))
    assert orc.summarise(str(tmp_path / "t")).title == "Mine"


def test_reading_does_not_grow_with_the_file(tmp_path, monkeypatch):
    middle = jsonl(record("assistant", "y" * 1000)) * 20_000
    (tmp_path / "t").write_bytes(jsonl(record("user", "Hi")) + middle)
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda fd, size, at: sizes.append(size) or pread(fd, size, at))
    assert orc.summarise(str(tmp_path / "t")).fallback == "Hi"
    assert sum(sizes) < 300_000


def test_a_prompt_glued_to_half_a_tool_result_is_still_speech(tmp_path):
    result = jsonl(record("user", [{"type": "tool_result", "content": "x" * 5000}]))
    queued = {
        "attachment": {"type": "queued_command", "prompt": "typed meanwhile"},
        "type": "attachment",
    }
    (tmp_path / "t").write_bytes(result[:3000] + jsonl(record("user", "after the tear"), queued))
    assert speech(tmp_path / "t")[0] == ["after the tear", "typed meanwhile"]


def test_lines_read_either_way_are_the_files_lines(tmp_path):
    rng = random.Random(1)
    for _ in range(40):
        lines = [
            b"x" * rng.choice((0, 1, 50, 4095, 4096, 70_000, 300_000))
            for _ in range(rng.randrange(1, 9))
        ]
        data = b"\n".join(lines)
        (tmp_path / "t").write_bytes(data)
        with open(tmp_path / "t", "rb") as file:
            assert list(orc.lines_forward(file.fileno(), 0, len(data))) == lines
            assert b"".join(reversed(list(orc.blocks_backward(file.fileno(), len(data))))) == data
