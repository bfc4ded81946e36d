"""An overflow in the messages that OpenCode 2 keeps beside a compaction's summary."""

import json

import pytest
from support.captures import Capture

import opencode_repair as tool

BIG = "THE-START " + "word " * 200_000 + "THE-END"
OVERFLOW = "prompt is too long: 250113 tokens > 200000 maximum"
IRREDUCIBLE = (
    "The compaction request cannot be reduced further without losing the latest exchange"
    " or checkpoint"
)


def compact(capture, **fields):
    data = {"status": "completed", "reason": "auto", "summary": "The summary"}
    capture.add_row("compaction", {**data, **fields})


def keep_all(capture):
    compact(capture, metadata={"keepID": capture.rows("user")[0][0]})


def big_prompt(capture, number=-1):
    own, data = capture.rows("user")[number]
    capture.put_row(own, {**data, "text": BIG})


def change_item(capture, kind, change):
    own, data = capture.rows("assistant")[0]
    change(next(item for item in data["content"] if item["type"] == kind))
    capture.put_row(own, data)


def long_turn(capture):
    """No message of it is large enough to be cut."""
    capture.add_row("user", {"text": "Write it all"})
    reply = capture.rows("assistant")[-1][1]
    for number in range(40):
        text = f"STEP-{number} " + "word " * 5000
        capture.add_row("assistant", {**reply, "content": [{"type": "text", "text": text}]})


def repair(capture):
    (row,) = capture.json("--list")
    assert (row["health"], row["repairable"]) == ("stuck", True)
    report = capture.json("--repair", capture.id)
    assert report["repaired"] and {each["rule"] for each in report["findings"]} == {"too-large"}
    assert capture.health() == "healthy"
    return report["backup_id"]


def last_request(capture):
    log = capture.home.root / "requests.jsonl"
    capture.go_on("--log", log)
    (line,) = log.read_text().splitlines()  # so OpenCode has not compacted its way out
    return line


@pytest.fixture
def capture(home):
    return Capture(home, "2.2.5-valid-thinking")


@pytest.mark.real
def test_opencode_keeps_a_large_prompt_is_refused_and_then_continues(capture):
    big_prompt(capture)
    assert "prompt is too long" in capture.go_on(code=1)
    assert capture.rows("compaction")[0][1]["metadata"]["keepID"] == capture.rows("user")[-2][0]
    capture.go_on(code=1)
    assert capture.rows("compaction")[-1][1]["error"]["message"] == IRREDUCIBLE
    repair(capture)
    sent = last_request(capture)
    assert all(each in sent for each in ("## Objective", "THE-START", "THE-END", "Done: Sum up"))


@pytest.mark.parametrize("with_opencode", [False, pytest.param(True, marks=pytest.mark.real)])
def test_a_tail_of_many_small_messages_starts_later(capture, with_opencode):
    long_turn(capture)
    if with_opencode:
        assert "prompt is too long" in capture.go_on(code=1)
    else:
        keep_all(capture)
        capture.refuse(OVERFLOW)
    before = capture.state()
    content = capture.content()
    backup = repair(capture)
    assert capture.content() == content
    start = dict(capture.rows())[capture.rows("compaction")[0][1]["metadata"]["keepID"]]
    assert start["content"][0]["text"].startswith("STEP-2")
    if with_opencode:
        sent = last_request(capture)
        assert "STEP-39 " in sent and "STEP-0 " not in sent
    else:
        capture.run("--restore", backup)
        assert capture.state() == before


def kept_prompt(capture):
    big_prompt(capture)
    keep_all(capture)


def kept_call(capture):
    change_item(capture, "tool", lambda item: item["state"].update(input={"command": BIG}))
    keep_all(capture)


def upgraded(capture):
    compact(capture, metadata={"recent": BIG})


def early_release(capture):
    compact(capture, recent=BIG)


@pytest.mark.parametrize("plant", [kept_prompt, kept_call, upgraded, early_release])
def test_large_text_is_cut_and_the_backup_has_it(capture, plant):
    plant(capture)
    assert capture.health() == "healthy"
    capture.refuse(OVERFLOW)
    before = capture.state()
    backup = repair(capture)
    stored = json.dumps(capture.rows())
    assert "THE-START" in stored and "THE-END" in stored and "word " * 2000 not in stored
    assert capture.rows("compaction")[0][1]["summary"] == "The summary"
    capture.run("--restore", backup)
    assert capture.state() == before


@pytest.mark.real
def test_opencode_continues_from_a_tail_that_is_stored_as_text(capture):
    upgraded(capture)
    capture.go_on(code=1)
    repair(capture)
    sent = last_request(capture)
    assert all(each in sent for each in ("The summary", "THE-START", "THE-END"))


def test_a_compaction_that_cannot_be_reduced_is_an_overflow(capture):
    kept_prompt(capture)
    capture.add_row("user", {"text": "Go on"})
    error = {"type": "compaction.failed", "message": IRREDUCIBLE}
    capture.add_row("compaction", {"status": "failed", "reason": "auto", "error": error})
    repair(capture)


def test_an_imported_compaction_keeps_its_tail(home):
    capture = Capture(home, "1.19.5-foreign-in-compaction-tail")
    ((_, _, part),) = capture.parts("compaction")
    folder = tool.DataFolder(str(capture.data))
    history = folder.load(folder.find(capture.id)).history
    folder.close()
    (row,) = (data for _, kind, data in tool.imported_rows(history) if kind == "compaction")
    assert row["metadata"] == {"keepID": part["tail_start_id"]} and row["summary"]


def test_large_text_that_is_not_sent_is_not_cut(capture):
    big_prompt(capture, 0)
    output = [{"type": "text", "text": BIG}]
    change_item(capture, "tool", lambda item: item["state"].update(content=output))
    change_item(capture, "reasoning", lambda item: item.update(text=BIG))
    compact(capture, summary=BIG)
    capture.add_row("shell", {"command": "make", "output": {"output": BIG}})
    compact(capture, metadata={"keepID": capture.rows("assistant")[0][0]})
    capture.refuse("The context window is exceeded")
    assert "no rule finds the cause" in capture.run("--repair", capture.id, code=1).stderr
