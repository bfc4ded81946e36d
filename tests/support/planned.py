"""A model for the real Codex, Gemini and OpenCode that follows the test's plan, not the prompt.

Each request of a turn gets the next step: `[[bash COMMAND]]`, `[[write PATH TEXT]]`,
`[[say TEXT]]`, or any other directive that makes one call in `agents_provider`.
"""

import json
import secrets
from pathlib import Path

from support import agents_provider, opencode_provider, programs
from support.agents import Client


def working_client(home, name, version):
    client = Client(home, name, version)
    if name == "codex":
        give_codex_its_sandbox(home, version)
    elif name == "opencode":  # each further provider slows every start
        config = json.loads(home.env["OPENCODE_CONFIG_CONTENT"])
        config["provider"] = {"anthropic": config["provider"]["anthropic"]}
        config.update(enabled_providers=["anthropic"], small_model=config["model"])
        home.env["OPENCODE_CONFIG_CONTENT"] = json.dumps(config)
    return client


def give_codex_its_sandbox(home, version):
    """That needs its whole package. By default it leaves /tmp open, where the homes lie."""
    whole = programs.fetch(
        f"codex-{version}-whole",
        f"@openai/codex@{version}-{programs.PLATFORM}",
        "/".join(("node_modules/@openai/codex", *programs.codex(version).parts[-4:])),
        whole=True,
    )
    if not isinstance(whole, Path):
        programs.unavailable(whole)
    (home.bin / "codex").unlink()
    (home.bin / "codex").symlink_to(whole)
    with open(home.home / ".codex/config.toml", "a") as config:
        config.write("[sandbox_workspace_write]\nexclude_slash_tmp = true\n")


def report(status="complete", summary="All done."):
    return f"[[say So far.\n```json\n{json.dumps({'status': status, 'summary': summary})}\n```]]"


class Model:
    """`asked` has the requests since the plan was made, as text."""

    def __init__(self, monkeypatch):
        self.plan()
        for module, name, answer in (
            (agents_provider, "codex_events", self.codex),
            (agents_provider, "gemini_events", self.gemini),
            (opencode_provider, "compose", self.opencode),
        ):
            monkeypatch.setattr(module, name, self.for_turns(answer, getattr(module, name)))

    def plan(self, *steps):
        """The last step is repeated."""
        self.steps, self.asked = list(steps or [report()]), []

    def for_turns(self, answer, usual):
        """A request without tools is for a title or the like."""

        def reply(body):
            if not body.get("tools"):
                return usual(body)
            self.asked.append(json.dumps(body))
            return answer(self.steps.pop(0) if self.steps[1:] else self.steps[0], body, usual)

        return reply

    def codex(self, step, body, usual):
        return usual({"input": [{"role": "user", "content": [{"text": step}]}]})

    def gemini(self, step, body, usual):
        return usual({"contents": [{"role": "user", "parts": [{"text": step}]}]})

    def opencode(self, step, body, usual):
        is_first_version = any(tool["name"] == "bash" for tool in body["tools"])
        if command := agents_provider.directive("bash", [step]):
            name = "bash" if is_first_version else "shell"
            given = {"command": command, "description": "Run it"}
        elif write := agents_provider.directive("write", [step]):
            path, _, text = write.partition(" ")
            name = "write"
            given = {"filePath" if is_first_version else "path": path, "content": f"{text}\n"}
        else:
            return [{"type": "text", "text": agents_provider.directive("say", [step])}]
        call = f"toolu_01{secrets.token_hex(11)}"
        return [{"type": "tool_use", "id": call, "name": name, "input": given}]
