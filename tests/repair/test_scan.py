"""The list's shortcut for routine sessions must say just what the rules would."""

import json
import random
import sys

import pytest
from support.captures import Capture, index, unpack
from support.home import ROOT

import opencode_repair as tool


def both_ways(path):
    folder = tool.DataFolder(str(path))
    for session in folder.sessions():
        history = folder.load(session).history
        yield tool.glance(folder, session), tool.described(session, history, tool.diagnose(history))
    folder.close()


def test_on_every_capture(home):
    glanced = 0
    for name in index():
        for quick, full in both_ways(Capture(home, name).data):
            assert quick in (None, full), name
            glanced += bool(quick)
    assert glanced > 10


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
def test_on_random_changes(home, name):
    rng, capture = random.Random(1), Capture(home, name)
    parts, glanced = capture.records("part"), 0
    for _ in range(150):
        (own, parent, data), other = rng.choice(parts), rng.choice(parts)[2]
        value = rng.choice(["", " ", "a.b", "\ud83c", None, 5, other.get("callID")])
        changed = rng.choice([
            other,
            {**data, rng.choice(["text", "callID", "tool", "type"]): value},
            {**data, "metadata": {"anthropic": {rng.choice(["signature", "redactedData"]): value}}},
            {**data, "state": {**data.get("state", {}), rng.choice(["input", "output"]): {"a": value}}} if "state" in data else other,
        ])  # fmt: skip
        text = json.dumps(changed, indent=None if capture.db.exists() else 2)
        capture.put("part", own, parent, text[: rng.choice([None] * 6 + [-1, -20])])
        ((quick, full),) = both_ways(capture.data)
        assert quick in (None, full), changed
        glanced += bool(quick)
        capture.put("part", own, parent, data)
    assert glanced > 10


@pytest.mark.parametrize("form", ["json", "sqlite"])
def test_a_generated_store_has_exactly_the_manifests_stuck_sessions(home, form):
    unpack("1.19.5-valid-thinking", home.root)
    flags = (
        "--format",
        form,
        "--sessions",
        100,
        "--parts",
        3000,
        "--template",
        home.root / "opencode.db",
    )
    home.run(sys.executable, ROOT / "tests/bench/opencode_store.py", home.root / "store", *flags)
    kinds = {
        each["id"]: each["kind"]
        for each in json.loads((home.root / "store/manifest.json").read_text())["sessions"]
    }
    rows = json.loads(
        home.run(
            sys.executable,
            "-m",
            "opencode_repair",
            "--data-dir",
            home.root / "store/data/opencode",
            "--json",
        ).stdout
    )
    healths = {"stuck": "stuck", "foreign": "at_risk" if form == "json" else "healthy"}
    assert {row["id"]: row["health"] for row in rows} == {
        name: healths.get(kind, "healthy") for name, kind in kinds.items()
    }
