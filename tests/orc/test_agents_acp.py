"""The ACP driver, with an agent that loses an answer. A stand-in does so at will."""

import json
import os
import sys

import pytest
from support.planned import OPENCODES, Model, report, working_client

import orc

# It asks about a call, and takes no notice of the answer.
DEAF = """
import json, sys
def send(**message):
    print(json.dumps(message), flush=True)
session = {"sessionId": "ses_" + "a" * 26}
for message in map(json.loads, sys.stdin):
    method = message.get("method")
    if method == "session/cancel":
        send(id="session/prompt", result={"stopReason": "cancelled"})
    elif method == "session/prompt" and "stuck" in json.dumps(message):
        text = {"text": '```json\\n{"status": "complete", "summary": "Went on."}\\n```'}
        update = {"sessionUpdate": "agent_message_chunk", "content": text}
        send(method="session/update", params={"update": update})
        send(id=method, result={"stopReason": "end_turn"})
    elif method == "session/prompt":
        call = json.loads(sys.argv[1])
        options = [{"kind": "allow_once", "optionId": "once"}]
        send(id=0, method="session/request_permission", params={"toolCall": call, "options": options})
    elif method:
        send(id=method, result=session)
"""


def turn_events(home):
    task = orc.Task("TASK-001", str(home.project))
    task.allow = ["Bash(sleep:*)"]
    return list(
        orc.AGENTS["opencode"].driver().turn(orc.TurnRequest(task, str(home.root), "Go", False))
    )


@pytest.mark.parametrize(
    "kind, given",
    [
        ("edit", {"filePath": "new"}),
        ("execute", {"command": "sleep 1"}),
        ("execute", {"command": "denied"}),
    ],
)
def test_a_call_that_hangs_is_cancelled_and_the_turn_goes_on(home, monkeypatch, kind, given):
    (home.root / "deaf.py").write_text(DEAF)
    call = json.dumps({"toolCallId": "1", "kind": kind, "rawInput": given})
    home.program("opencode", f"""exec "{sys.executable}" "{home.root}/deaf.py" '{call}'""")
    monkeypatch.setattr(orc.OpenCode, "default_agent", lambda *_: ({"permission": []}, []))
    monkeypatch.setattr(orc.AcpDriver, "STUCK_SECONDS", 0.1)
    events = turn_events(home)
    assert ["stuck" in event.text for event in events if event.kind == "notice"] == [True]
    assert (events[-1].report, events[-1].text) == ("complete", "Went on.")


@pytest.mark.parametrize("name, is_busy", [("gemini", True), ("opencode", False)])
def test_a_pause_waits_for_a_running_call_but_not_for_one_that_has_yet_to_ask(name, is_busy):
    driver = orc.AGENTS[name].driver()
    driver.is_stopping = True
    update = {"sessionUpdate": "tool_call", "toolCallId": "1", "status": "in_progress"}
    events = list(driver.update_events(update))
    assert (bool(events), driver.is_busy()) == (is_busy, is_busy)


@pytest.mark.real
@pytest.mark.parametrize("name, version", OPENCODES)
def test_a_long_and_silent_command_is_not_taken_for_stuck(home, monkeypatch, name, version):
    model = Model(monkeypatch)
    with working_client(home, name, version):
        model.plan("[[bash sleep 25]]", report())
        monkeypatch.setattr(os, "environ", home.env)
        monkeypatch.setattr(orc.AcpDriver, "STUCK_SECONDS", 20)
        events = turn_events(home)
    assert [event.text for event in events if event.kind == "notice"] == []
    results = [event.turn for event in events if event.turn and event.turn.kind == "result"]
    assert [turn.failed for turn in results] == [False] and events[-1].report == "complete"
