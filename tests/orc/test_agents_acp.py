"""The ACP driver, against a stand-in that misbehaves as a real client rarely does."""

import sys

import orc

# It asks about an edit, and takes no notice of the answer.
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
        call = {"toolCallId": "1", "kind": "edit", "rawInput": {"filePath": "new"}}
        options = [{"kind": "allow_once", "optionId": "once"}]
        send(id=0, method="session/request_permission", params={"toolCall": call, "options": options})
    elif method:
        send(id=method, result=session)
"""


def test_an_edit_that_never_ends_is_cancelled_and_the_turn_goes_on(home, monkeypatch):
    (home.root / "deaf.py").write_text(DEAF)
    home.program("opencode", f'exec "{sys.executable}" "{home.root}/deaf.py"')
    monkeypatch.setattr(orc.AcpDriver, "STUCK_SECONDS", 0.1)
    call = orc.Call(orc.Task("TASK-001", str(home.project)), str(home.root), "Go", False)
    events = list(orc.AGENTS["opencode"].driver().turn(call))
    assert ["stuck" in event.text for event in events if event.kind == "notice"] == [True]
    assert (events[-1].report, events[-1].text) == ("complete", "Went on.")
