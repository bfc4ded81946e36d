"""The real agent's captured streams, as the Claude driver section reads them."""

import pytest
from support.home import DATA, read_jsonl

import orc

DRIVER = orc.AGENTS["claude"].driver()


def stream(name):
    return read_jsonl(DATA / "claude" / "stream" / f"{name}.jsonl")


def events(kind, messages):
    return [event for each in messages for event in DRIVER.events(each) if event.kind == kind]


@pytest.mark.parametrize(
    "name, kind, words",
    [
        ("normal", "answered", ""),
        ("structured-output", "answered", "mock"),
        ("subagent", "answered", ""),
        ("hook-stopped", "stopped", ""),
        ("sigint", "stopped", ""),
        ("sigterm", "failed", "exit status 143"),
        ("api-error-400", "failed", "400"),
        ("api-error-401", "failed", "Sign in"),
        ("rate-limit", "failed", "429"),
        ("resume-missing", "missing", "No conversation found"),
    ],
)
def test_the_result_message_decides_how_a_turn_ended(name, kind, words):
    results = [message for message in stream(name) if message["type"] == "result"]
    ending = DRIVER.judge(results[-1] if results else {}, 143, "")
    assert ending.outcome == kind and words in ending.text
    assert ending.report == ("complete" if name == "structured-output" else None)


def test_session_id_capture():
    messages = stream("worktree")
    (started,) = events("started", messages)
    assert (started.text, started.directory) == (
        messages[-1]["session_id"],
        "/tmp/demo-project/.claude/worktrees/task-1",
    )
    with pytest.raises(orc.OrcError):
        events("started", [{"type": "system", "subtype": "init", "session_id": "--flag"}])
    assert orc.is_uuid(orc.new_session_id())


def test_limits_retries_and_denials():
    assert [each.number for each in events("limit", stream("usage-limit-wait"))] == [1798200181]
    assert DRIVER.limit_reset({"rate_limit_info": {"status": "rejected", "resetsAt": 5}}) == 5
    assert DRIVER.limit_reset({"rate_limit_info": {"status": "allowed", "resetsAt": 5}}) == 0
    assert [each.number for each in events("retry", stream("api-retry"))] == [1, 2]
    denied = events("denied", stream("permission-denied")[-1:])
    assert [(each.text, each.rules) for each in denied] == [
        ("Write /tmp/demo-project/denied.txt", ["Edit(//tmp/demo-project/denied.txt)"])
    ]


@pytest.mark.parametrize(
    "command, rules",
    [
        ("python3 -m pytest 2>&1", ["Bash(python3:*)"]),
        ("git add -A && git commit -m 'a; b'", ["Bash(git add:*)", "Bash(git commit:*)"]),
        ("git -C x status", ["Bash(git:*)"]),
        ("echo $(id) > x", ["Bash"]),
        ("X=1 make", ["Bash"]),
        ("cd src && make | tail", ["Bash(cd:*)", "Bash(make:*)", "Bash(tail:*)"]),
        ("cd src && git commit", ["Bash"]),
        ("cd src && make | tee log", ["Bash"]),
    ],
)
def test_the_rule_that_would_permit_a_command(command, rules):
    assert DRIVER.permitting_rules("Bash", {"command": command}) == rules


def test_continuation_prompt_construction():
    task = orc.Task("TASK-001", "/p")
    task.title, task.phase, task.iteration = "/clear the cache", "implement", 4
    task.last_summary, task.pending, task.summaries = (
        "Modified auth.go",
        "Use SQLite",
        {"spec": "The plan"},
    )
    prompt = orc.continuation_prompt(task, resumed=True)
    assert all(
        part in prompt
        for part in (
            "iteration 4 of the implement phase",
            "Modified auth.go",
            "Use SQLite",
            "check their state",
        )
    )
    prompt = orc.opening_prompt(task, {"a.md": "The spec"})
    assert (
        all(part in prompt for part in (task.title, "The plan", "a.md", "The spec"))
        and prompt[0] != "/"
    )
