"""The quick scan of routine sessions must give the same result as the rules."""

import json
import random
import sys

import pytest
from support.captures import Capture, as_stored, index, unpack
from support.home import ROOT

import opencode_repair as tool


def both_ways(path):
    folder = tool.DataFolder(str(path))
    for session in folder.sessions():
        history = folder.load(session).history
        yield (
            tool.quick_scan(folder, session),
            tool.described(session, history, tool.diagnose(history)),
        )
    folder.close()


def test_the_quick_scan_agrees_on_every_capture(home):
    quick_results = 0
    for name in index():
        for quick, full in both_ways(Capture(home, name).data):
            assert quick in (None, full), name
            quick_results += bool(quick)
    assert quick_results > 10


@pytest.mark.parametrize(
    "name",
    [
        "1.0.185-glm-only",
        "1.1.65-valid-thinking",
        "1.2.27-valid-thinking",
        "1.19.5-valid-thinking",
        "1.19.5-model-switch",
    ],
)
def test_the_quick_scan_agrees_on_random_changes(home, name):
    rng, capture = random.Random(1), Capture(home, name)
    parts, quick_results = capture.records("part"), 0
    for _ in range(150):
        (own, parent, data), other = rng.choice(parts), rng.choice(parts)[2]
        value = rng.choice(["", " ", "a.b", "\ud83c", None, 5, other.get("callID")])
        changed = rng.choice([
            other,
            {**data, rng.choice(["text", "callID", "tool", "type"]): value},
            {**data, "metadata": {"anthropic": {rng.choice(["signature", "redactedData"]): value}}},
            {**data, "state": {**data.get("state", {}), rng.choice(["input", "output"]): {"a": value}}} if "state" in data else other,
        ])  # fmt: skip
        text = as_stored(changed, None if capture.db.exists() else 2)
        capture.put("part", own, parent, text[: rng.choice([None] * 6 + [-1, -20])])
        ((quick, full),) = both_ways(capture.data)
        assert quick in (None, full), changed
        quick_results += bool(quick)
        capture.put("part", own, parent, data)
    assert quick_results > 10


@pytest.mark.parametrize(
    "name", ["1.0.185-glm-only", "1.1.65-valid-thinking", "1.19.5-valid-thinking"]
)
def test_the_quick_scan_agrees_on_random_errors_and_damage_to_messages(home, name):
    rng, capture = random.Random(2), Capture(home, name)
    errors = [
        {"name": "MessageAbortedError", "data": {"message": "Aborted"}},
        {
            "name": "APIError",
            "data": {"statusCode": 429, "message": "Too many", "isRetryable": True},
        },
        {"name": "APIError", "data": {"statusCode": 400, "message": "Unheard of"}},
        {"name": "UnknownError", "data": {"message": "messages.1: no"}},
        "text",
    ]
    messages, quick_results = capture.records("message"), 0
    for _ in range(100):
        chosen = rng.sample(messages, rng.randint(1, len(messages)))
        for own, parent, data in chosen:
            changed = {**data, "error": rng.choice(errors[:2] * 4 + errors)}
            text = as_stored(changed, None if capture.db.exists() else 2)
            damaged = [text[:-1], text[: text.index("}") + 1], text + text[-30:]]
            capture.put("message", own, parent, rng.choice([text] * 20 + damaged))
        ((quick, full),) = both_ways(capture.data)
        assert quick in (None, full)
        quick_results += bool(quick)
        for record in chosen:
            capture.put("message", *record)
    assert quick_results > 10 or "glm" in name


@pytest.mark.parametrize("version", ["1.1.65", "1.19.5"])
def test_a_part_that_a_crash_has_damaged_is_not_routine(home, version):
    capture = Capture(home, f"{version}-valid-thinking")
    parts = capture.records("part")
    assert "tool" in [data["type"] for _, _, data in parts]
    for own, parent, data in parts:
        text = as_stored(data, None if capture.db.exists() else 2)
        cuts = [text[: at + 1] for at, character in enumerate(text[:-1]) if character == "}"]
        holes = [text[:at] + "\0" * 8 + text[at + 8 :] for at in range(5, len(text), 50)]
        for damaged in (*cuts, *holes, text + text[-60:]):
            capture.put("part", own, parent, damaged)
            ((quick, full),) = both_ways(capture.data)
            assert quick is None and full.health == "stuck"
        capture.put("part", own, parent, text)
    assert next(both_ways(capture.data))[0]


@pytest.mark.parametrize("version", ["1.2.27", "1.19.5", "2.2.5"])
@pytest.mark.parametrize("field", ["command", "text"])
def test_a_lone_surrogate_is_diagnosed_alike(home, version, field):
    capture = Capture(home, f"{version}-valid-thinking")
    table = "part"
    if version == "2.2.5":
        table = "session_message"
    start = f'"{field}":"'
    capture.sql(f"UPDATE {table} SET data = replace(data, ?, ?)", start, start + "\\ud83c")
    ((quick, full),) = both_ways(capture.data)
    if field == "command" or version == "1.2.27":
        assert quick is None and full.health == "at_risk"
    else:
        assert quick == full


def test_a_data_folder_whose_name_means_something_in_a_uri(home):
    capture = Capture(home, "1.19.5-valid-thinking")
    odd = capture.data.rename(home.root / "a?b#c%41 é")
    assert capture.json("--list", "--data-dir", odd)[0]["health"] == "healthy"


def test_a_provider_named_after_claude(home):
    capture = Capture(home, "1.19.5-valid-thinking")
    for own, parent, data in capture.records("message"):
        names = {"providerID": "claude-proxy", "modelID": "sonnet"}
        capture.put("message", own, parent, {**data, **names, "model": names})
    own, parent, data = next(p for p in capture.records("part") if p[2]["type"] == "reasoning")
    capture.put("part", own, parent, {**data, "metadata": {"anthropic": {"signature": "ab" * 12}}})
    assert capture.json("--list")[0]["health"] == "at_risk"


def generated(home, form):
    unpack(f"{'2.2.5' if form == 'sqlite2' else '1.19.5'}-valid-thinking", home.root)
    flags = f"--format {form} --sessions 100 --parts 3000 --template".split()
    script, store = ROOT / "tests/bench/opencode_store.py", home.root / "store"
    home.run(sys.executable, script, store, *flags, home.root / "opencode.db")
    sessions = json.loads((store / "manifest.json").read_text())["sessions"]
    healths = {"stuck": "stuck", "foreign": "at_risk" if form == "json" else "healthy"}
    return store / "data/opencode", {s["id"]: healths.get(s["kind"], "healthy") for s in sessions}


@pytest.mark.parametrize(
    "fault",
    [
        "os.fork = lambda: os.stat('/none')",
        "examine, pid = t.examine, os.getpid(); "
        "t.examine = lambda f, s: examine(f, s) if os.getpid() == pid or s.id[-1] > 'A' else os.abort()",
        "t.IS_MACOS, os.fork = True, os.abort",
    ],
    ids=["no fork", "workers crash", "no fork after SQLite on macOS"],
)
def test_what_no_worker_examines_is_examined_all_the_same(home, fault):
    data, healths = generated(home, "sqlite")
    code = f"import os, opencode_repair as t; {fault}; t.main()"
    rows = json.loads(home.run(sys.executable, "-c", code, "--data-dir", data, "--json").stdout)
    assert len(rows) == 100 and {row["id"]: row["health"] for row in rows} == healths


@pytest.mark.parametrize("form", ["json", "sqlite", "sqlite2"])
def test_a_generated_store_has_exactly_the_manifests_stuck_sessions(home, form):
    data, healths = generated(home, form)
    done = home.run(sys.executable, "-m", "opencode_repair", "--data-dir", data, "--json")
    assert {row["id"]: row["health"] for row in json.loads(done.stdout)} == healths
