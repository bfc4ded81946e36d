"""Finding the sessions of the real agents by the files that they edited."""

import json

import pytest
from support import agents_provider
from support.planned import CLIENTS, Model, tool, working_client

pytestmark = pytest.mark.real

HELP = "[[write helped.txt text]]"


def edited(home, path):
    return [
        (row["agent"], row["snippet"]) for row in home.json("search", "--file", path, code=None)
    ]


def delegation(name, version):
    errand = {"description": "Help", "prompt": "An errand"}
    if name == "codex":
        step = tool("multi_agent_v1.spawn_agent", message="HELP")
        return step.replace("HELP", HELP.replace("[", r"\u005b").replace("]", r"\u005d"))
    if name == "gemini":
        return tool("invoke_agent", agent_name="generalist", prompt="An errand")
    if version.startswith("2."):
        return tool("subagent", **errand, agent="general")
    return tool("task", **errand, subagent_type="general")


@pytest.mark.parametrize("name, version", CLIENTS)
def test_a_session_is_found_by_its_own_and_its_subagents_edits(home, monkeypatch, name, version):
    usual = agents_provider.codex_events
    model = Model(monkeypatch)
    with working_client(home, name, version) as terminal:
        tree = home.worktree("side")
        steps = [f"[[write {tree}/own.txt text]]", "[[bash cat README]]", delegation(name, version)]
        if name == "codex":  # its subagent works beside it, and follows its own prompt
            wait = "[[bash until test -e helped.txt; do sleep 0.2; done]]"
            model.plan(*steps, wait, "[[say Done.]]")
            planned = agents_provider.codex_events
            monkeypatch.setattr(
                agents_provider,
                "codex_events",
                lambda body: planned(body) if "Plant apples" in json.dumps(body) else usual(body),
            )
        else:
            model.plan(*steps, HELP, "[[say Done.]]")
        flags = ["-s", "workspace-write"] if name == "codex" else []
        terminal.client.say("Plant apples", flags, cwd=tree)
        assert (tree / "own.txt").exists() and (tree / "helped.txt").exists()
        assert name == "codex" or "Plant apples" not in model.asked[3]  # that was the subagent
    home.git("worktree", "remove", "--force", "--force", tree)
    for path in ("own.txt", "helped.txt"):
        ((agent, prompt),) = edited(home, path)
        assert (agent, prompt.strip('"')) == (name, "Plant apples")
    assert edited(home, "README") == []


def test_claude_is_found_by_its_edits_but_not_by_a_failed_one(real):
    def say(prompt):
        real.run("claude", "-p", "--permission-mode", "acceptEdits", prompt)

    missing = {"file_path": str(real.project / "README"), "old_string": "absent", "new_string": "x"}
    say("Plant apples [[write own.txt text]]")
    say(f"Fail [[tool Edit {json.dumps(missing)}]]")
    assert edited(real, "own.txt") == [("claude", "Plant apples [[write own.txt text]]")]
    assert edited(real, "README") == []
