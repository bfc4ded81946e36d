"""The decisions that orc makes for Gemini and OpenCode, and what it tells the user about rules."""

import json
import random

import pytest

import orc


def call_for(home, *allow, agents=("gemini", "claude"), verify=None):
    task = orc.Task("TASK-001", str(home.project))
    task.agents, task.agent, task.allow, task.verify = list(agents), agents[0], list(allow), verify
    return orc.AGENTS.turn_request(task, str(home.root), "Go", False)


def decide(call, kind, **given):
    """Ask as an agent would. Return the denial, or None if the call is allowed."""
    told = {"toolCallId": "1", "kind": kind, "rawInput": given}
    request = {"id": 1, "params": {"toolCall": told}}
    driver = orc.AGENTS[call.task.agent].driver()
    driver.request = call
    return next((event for event in driver.decide(request) if event.kind == "denied"), None)


def claude_denies(home, *rules):
    (home.config / "settings.json").write_text(json.dumps({"permissions": {"deny": rules}}))


@pytest.mark.parametrize(
    "name", [".git/config", ".orc/x", ".mcp.json", ".claude/settings.json", "a/.Codex/config.toml"]
)
def test_only_a_rule_for_that_file_opens_a_protected_one(home, name):
    denial = decide(call_for(home, "Edit"), "edit", filePath=name)
    assert denial.rules == [f"Edit(/{home.project}/{name})"]
    assert not decide(call_for(home, *denial.rules), "edit", filePath=name)
    assert decide(call_for(home, *denial.rules), "edit", filePath=".git/hooks/pre-commit")


def test_the_verify_command_is_allowed_and_nothing_wider(home):
    call = call_for(home, verify="cd a && make $X")
    assert not decide(call, "execute", command="cd a && make $X")
    assert decide(call, "execute", command="cd a && make $X; id")


@pytest.mark.parametrize(
    "rule, kind, denied, allowed",
    [
        ("Bash(git push:*)", "execute", "git push -f", "git pushy"),
        ("Bash(git push *)", "execute", "true && A=1 env /bin/git  'push'", "echo git push"),
        ("Bash(rm -rf /)", "execute", "sh -c 'rm -rf /'", "rm -rf /tmp/a"),
        ("Edit(*.lock)", "edit", "deep/a.lock", "deep/a.locked"),
        ("Read(./secrets/**)", "edit", "secrets/a/b", "public/a"),
        ("WebFetch(domain:a.example)", "fetch", "https://A.example/x", "https://b.example/"),
    ],
)
def test_claudes_deny_rules_hold_for_an_agent_that_takes_over(home, rule, kind, denied, allowed):
    claude_denies(home, rule)
    key = {"execute": "command", "edit": "filePath", "fetch": "url"}[kind]
    call = call_for(home, "Bash", "WebFetch")
    denial = decide(call, kind, **{key: denied})
    assert "your settings" in denial.text and not denial.rules
    assert not decide(call, kind, **{key: allowed})


def test_rules_that_orc_cannot_enforce_are_named(home):
    claude_denies(home, "Bash(git push:*)", "Read(.env)")
    for name in ("codex", "gemini"):
        home.program(name, "true")
    said = home.orc("new", "Go", "--agent", "claude,gemini").stderr
    assert "Read(.env)" in said and "git push" not in said
    assert "Bash(git push:*), Read(.env)" in home.orc("new", "Go", "--agent", "claude,codex").stderr


def test_codex_rules_that_leave_its_sandbox_are_named(home):
    home.program("codex", "true")
    rules = home.home / ".codex/rules/default.rules"
    rules.parent.mkdir(parents=True)
    rules.write_text(
        'prefix_rule(pattern=["git", ["commit", "push"]])\n'
        'prefix_rule(pattern=["rm"], decision="forbidden")\n'
    )
    said = home.orc("new", "Go", "--agent", "codex").stderr
    assert "`git commit/push` outside the sandbox" in said and "`rm`" not in said


def test_any_list_of_rules_is_split_into_the_rules_that_it_was_made_of():
    rng = random.Random(29)
    pieces = ["a", " ", ",", "*", ":", "(b,c)", "\\(", "\\)", "é", "/"]
    for _ in range(500):
        rules = [
            (rng.choice(["Bash", "Edit", "mcp__a-b__*"]), "".join(rng.choices(pieces, k=size)))
            for size in rng.choices(range(6), k=3)
        ]
        text = ",".join(f"{tool}({pattern})" if pattern else tool for tool, pattern in rules)
        assert [(rule.tool, rule.pattern) for rule in orc.ToolRule.parse([text])] == rules


def test_with_hooks_off_an_attach_adds_none(home):
    (home.config / "settings.json").write_text('{"disableAllHooks": true}')
    home.new("Go", "--run")
    home.orc("attach", 1)
    assert "--resume" in home.calls()[-1]["args"] and "--settings" not in home.calls()[-1]["args"]


def test_no_rule_is_suggested_where_none_would_help(home):
    claude_denies(home, "Bash(git push:*)")
    edit = {"tool_name": "Write", "tool_input": {"file_path": f"{home.project}/.mcp.json"}}
    push = {"tool_name": "Bash", "tool_input": {"command": "git push"}}
    result = {"type": "result", "permission_denials": [edit, push]}
    driver = orc.AGENTS["claude"].driver()
    driver.request = call_for(home, agents=["claude"])
    denials = [event for event in driver.events(result) if event.kind == "denied"]
    assert [list(event.rules) for event in denials] == [[], []]
    assert "always protects" in denials[0].text and "your settings" in denials[1].text
