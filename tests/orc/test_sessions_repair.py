"""Checking and repairing Claude Code's transcripts. The real agent is the judge."""

import json
import random
import time

import pytest
from support import damage, programs
from support.captures import Capture
from support.claude_provider import Provider
from support.home import DATA, Home, jsonl, record, wait_for

import orc


def say(home, prompt, *flags, code=None):
    return home.run(
        "claude", "-p", "--permission-mode", "acceptEdits", *flags, input=prompt, code=code
    )


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A session of four turns by the real agent, and a provider as strict as the API."""
    home = Home(tmp_path_factory.mktemp("sound"))
    with Provider(home.root / "requests.jsonl") as provider:
        home.use_real_claude(programs.claude(), provider)
        name = orc.new_session_id()
        for number, prompt in enumerate(damage.TURNS):
            say(home, prompt, "--resume" if number else "--session-id", name, code=0)
        provider.refusal, provider.override, home.sound = damage.refusal, "", home.transcript(name)
        yield home
    home.close()


def judged(home, path):
    """Whether one more prompt fails, and the words that the model was not sent."""
    home.provider.log.write_text("")
    failed = bool(say(home, "go on", "--resume", path.stem).returncode)
    sent = home.provider.requests()
    heard = [m for m in sent[-1]["messages"] if m["role"] != "system"] if sent else ""
    path.unlink()
    return failed, damage.lost(json.dumps(heard))


@pytest.mark.real
@pytest.mark.parametrize("name", damage.DAMAGES)
def test_check_agrees_with_the_agent_and_a_repair_brings_every_turn(sound, name):
    path = damage.damaged_copy(sound.sound, damage.DAMAGES[name])
    (report,) = sound.json("check", path.stem, code=None)
    before, effects = path.read_bytes(), {each["effect"] for each in report["findings"]}
    failed, lost = judged(sound, path)
    assert report["health"] == ("damaged" if failed or lost else "healthy")
    assert ("refused" in effects) == failed
    path.write_bytes(before)
    if report["health"] == "healthy":
        sound.orc("repair", path.stem, code=3)
        assert path.read_bytes() == before
        return
    if name == "two_writers":
        assert "--force" in sound.orc("repair", path.stem, code=3).stderr
    sound.orc("repair", path.stem, *["--force"] * (name == "two_writers"))
    assert 0 < sum(a != b for a, b in zip(before.split(b"\n"), path.read_bytes().split(b"\n"))) <= 2
    sound.orc("check", path.stem)
    assert judged(sound, path) == (False, ["plum"] if name in ("torn_line", "nul_hole") else [])


@pytest.mark.real
@pytest.mark.parametrize("name", ["large_image", "foreign_call_id", "many_images", "too_long"])
def test_after_a_prompt_the_verdict_foretells_the_next_one(sound, name):
    path = damage.damaged_copy(sound.sound, damage.DAMAGES[name])
    say(sound, "quince", "--resume", path.stem)
    (report,) = sound.json("check", path.stem, code=None)
    failed, _ = judged(sound, path)
    assert any(each["effect"] == "refused" for each in report["findings"]) == failed


def test_real_rewinds_and_a_compaction_are_healthy(real, terminal):
    screen = terminal(size=(120, 40))
    screen.enter("claude --permission-mode default")
    screen.wait("❯")

    def tell(word):
        screen.tell_claude(f"{word} [[say R{word}]]")
        screen.wait(f"● R{word}")
        wait_for(lambda: "idle" in next(real.config.glob("sessions/*.json")).read_text())

    tell("apple"), tell("banana")
    for back, word in ((1, "cherry"), (2, "guava")):
        screen.tell_claude("/rewind")
        screen.wait("(current)")
        for key in [*["Up"] * back, "Enter", "Enter", "C-u"]:
            time.sleep(0.7)
            screen.keys(key)
        tell(word)
        (report,) = real.json("check")
        assert report["findings"] == []
    screen.tell_claude("/exit")
    wait_for(lambda: real.json("list")[0]["valid"])
    say(real, "/compact", "--resume", report["id"]), say(real, "melon", "--resume", report["id"])
    assert b"compact_boundary" in real.transcript(report["id"]).read_bytes()
    assert real.json("check")[0]["findings"] == []
    assert "(abandoned) You: banana" in real.orc("log", report["id"]).stdout


def chained(home, *parents, more=None):
    """Prompts and replies in turn, a minute apart, each with that parent's number."""
    name, now = home.conversation("Hi"), time.time() - 9999
    records = [
        record(
            ("user", "assistant")[n % 2],
            f"turn{n}",
            home.project,
            now + 60 * n,
            uuid=f"u{n}",
            **(more or {}),
        )
        | {"parentUuid": None if up is None else f"u{up}"}
        for n, up in enumerate(parents)
    ]
    home.transcript(name).write_bytes(jsonl(*records))
    return name, home.transcript(name)


BROKEN = (None, 0, 99, 2)


@pytest.mark.parametrize(
    "save", [bytes, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n")]
)
def test_repair_changes_one_value_and_undo_puts_it_back(home, save):
    name, path = chained(home, *BROKEN)
    path.write_bytes(before := save(path.read_bytes()))
    home.orc("keep", name)
    assert "leaves out 2 turns" in home.orc("check", code=3).stdout
    assert (
        home.json("repair", name, "--dry-run")["repaired"] is False and path.read_bytes() == before
    )
    assert home.json("repair", name)["health"] == "healthy"
    assert path.read_bytes() == before.replace(b"u99", b"u1") and len(home.json("list")) == 1
    home.orc("undo", name)
    assert path.read_bytes() == before
    home.orc("repair", name)
    path.write_bytes(path.read_bytes() + jsonl(record("user", "More", home.project)))
    assert "has gone on since" in home.orc("undo", name, code=1).stderr


@pytest.mark.parametrize("sign", ["hook", "plan", "neither"])
def test_clearing_the_context_for_a_plan_is_no_damage(home, sign):
    name, path = chained(home, None, 0, 7, 2)
    records = [json.loads(line) for line in path.read_text().splitlines()]
    data = {"hookName": "SessionStart:clear" if sign == "hook" else "SessionStart:resume"}
    records[2].update({"planContent": "# Plan"} if sign == "plan" else {})
    records.insert(2, {"parentUuid": None, "type": "progress", "uuid": "u7", "data": data})
    path.write_bytes(jsonl(*records))
    rules = [each["rule"] for each in home.json("check", name, code=None)[0]["findings"]]
    assert rules == ["second-root"] * (sign == "neither")


REFUSED = ("API Error: 400 Unheard of", "unknown")
LIMITED = ("API Error: 429 Slow down", "rate_limit")


@pytest.mark.parametrize(
    "replies, health",
    [
        ([REFUSED], "damaged"),
        ([("Prompt is too long", "invalid_request")], "damaged"),
        ([REFUSED, LIMITED], "damaged"),
        ([REFUSED, ("No response requested.", None)], "damaged"),
        ([REFUSED, "an answer"], "healthy"),
        ([REFUSED, "a rewind"], "healthy"),
        ([LIMITED], "healthy"),
        ([("API Error: 400 Credit balance is too low", "billing_error")], "healthy"),
        ([("API Error: 529 Overloaded", "server_error")], "healthy"),
        ([("Invalid API key", "authentication_failed")], "healthy"),
    ],
)
def test_a_refusal_counts_until_an_answer_or_a_rewind(home, replies, health):
    name, path = chained(home, None, *range(2 * len(replies) - 1))
    records = [json.loads(line) for line in path.read_text().splitlines()]
    for stored, reply in zip(records[1::2], replies):
        if reply == "a rewind":
            records[-2:] = [{"type": "last-prompt", "explicit": True}]
        elif reply != "an answer":
            stored["message"].update(content=reply[0], model="<synthetic>")
            stored.update(error=reply[1], isApiErrorMessage=bool(reply[1]))
    path.write_bytes(jsonl(*records))
    assert home.json("check", name, code=None)[0]["health"] == health


def test_no_repair_while_an_agent_has_it_open(home):
    name, path = chained(home, *BROKEN)
    home.pretend_open(name)
    assert "open (pid" in home.orc("repair", name, code=1).stderr and b"u99" in path.read_bytes()


def test_an_old_agents_branch_is_taken_for_a_rewind_and_says_so(home):
    name, _ = chained(home, None, 0, 1, 2, 1, 4)
    assert "two writers would look the same" in home.orc("check", name).stdout
    home.orc("repair", name, code=3), home.orc("repair", name, "--force")
    assert home.json("check", name)[0]["findings"] == []


def test_writers_that_took_turns_need_no_force(home):
    name, _ = chained(home, None, 0, 1, 2, 1, 4, 3, 6)
    assert "at once" in home.orc("check", name, code=3).stdout
    home.orc("repair", name)
    assert "abandoned" not in home.orc("log", name).stdout


@pytest.mark.parametrize("parents", [(None, 0, 1, 2, 3, 3, 4), (None, 0, 1, 2, 99, 3, 4)])
def test_a_reply_that_another_writer_overtook_is_not_left_out(home, parents):
    name, _ = chained(home, *parents)
    home.orc("check", name, code=3), home.orc("repair", name)
    assert home.json("check", name)[0]["findings"] == []


def test_a_line_too_long_to_read_is_not_called_healthy(home, monkeypatch):
    name = home.conversation("Hi", more=[record("user", "x" * 500_000)])
    monkeypatch.setattr(orc, "LINE_LIMIT", 400_000)
    ref = orc.AGENTS["claude"].find(name)
    assert orc.CheckReport(name, orc.AGENTS["claude"].check([ref])[ref]).health == "unknown"


def test_a_record_after_a_truncated_one_gets_its_own_line(home):
    name, path = chained(home, None, 0, 1, 2)
    lines = path.read_bytes().splitlines(True)
    path.write_bytes(b"".join([*lines[:2], b'{"type":"mo', *lines[2:]]))
    home.orc("repair", name)
    assert path.read_bytes() == b"".join([*lines[:2], b'{"type":"mo\n', *lines[2:]])


def test_opening_warns_or_offers_the_repair(home, terminal):
    name, path = chained(home, *BROKEN)
    assert "damaged" not in home.orc("list").text
    assert f"repair {name}" in home.orc("continue").stderr and b"u99" in path.read_bytes()
    screen = terminal()
    screen.run(f"orc resume {name}")
    screen.wait("leaves out 2 turns", "Repair it first?")
    screen.enter("")
    screen.wait_exit(0)
    assert b"u99" not in path.read_bytes() and len(home.calls()) == 2
    home.plant(f"status: paused\nsession:\n  id: {chained(home, *BROKEN)[0]}\n")
    assert "repair TASK-001" in home.orc("attach", 1).stderr
    home.orc("repair", 1), home.orc("undo", 1)
    assert "repair TASK-001" in home.orc("resume", 1).stderr


def test_what_real_agents_wrote_is_healthy():
    for path in DATA.glob("claude/transcripts/*.jsonl"):
        assert orc.AGENTS["claude"].findings(orc.AGENTS["claude"].ref(str(path), "any")) == []


def test_opencode_is_handed_to_its_script(home):
    capture = Capture(home, "1.19.5-base-url-swap")
    assert home.json("check", capture.id, code=3)[0]["health"] == "damaged"
    (
        home.orc("repair", capture.id),
        home.orc("check", "--all"),
        home.orc("repair", capture.id, code=3),
    )


def test_opencodes_schema_and_refusals_decide_the_verdict(home):
    capture = Capture(home, "1.19.5-valid-thinking")
    home.orc("check", capture.id)
    capture.sql("UPDATE message SET data = json_remove(data, '$.agent', '$.model', '$.parentID')")
    home.orc("check", capture.id, code=3)
    home.orc("repair", capture.id), home.orc("check", capture.id)
    capture.refuse("Unheard of")
    assert "Unheard of" in home.orc("check", capture.id, code=3).stdout


def test_after_a_forced_repair_of_any_tree_no_damage_is_left(home):
    rng = random.Random(1)
    for _ in range(150):
        ups = [
            rng.choice([None, 99, rng.randrange(1, max(n, 2), 2), 11, n - 1, n - 1, n - 1])
            if n % 2 == 0
            else n - 1
            for n in range(12)
        ]
        name, path = chained(home, None, *ups[1:])
        ref = orc.AGENTS["claude"].ref(str(path), name)
        edits = [edit for each in orc.AGENTS["claude"].findings(ref, True) for edit in each.edits]
        path.write_bytes(b"".join(list(orc.AGENTS["claude"].edited_lines(str(path), edits))))
        assert orc.AGENTS["claude"].findings(ref, True) == [], ups
        assert len(orc.RecordTree(orc.read_lines(str(path))).chain) == 12, ups
