"""A model for the real Codex, Gemini and OpenCode that follows the test's plan, not the prompt.

Each request of a turn gets the next step: `[[bash COMMAND]]`, `[[write PATH TEXT]]`,
`[[tool NAME JSON]]` or `[[say TEXT]]`. For OpenCode, a tuple of steps is one reply.
"""

import contextlib
import json
import secrets
import time

from support import agents_provider, opencode_provider, terminals

CODEX = ("codex", "0.177.3")
GEMINI = ("gemini", "0.72.0")
OPENCODES = [("opencode", "1.19.5"), ("opencode", "2.2.5")]
CLIENTS = [CODEX, GEMINI, *OPENCODES]
THINK = "[[say Too late.]]"  # this reply is held back until there is a new plan
TERMINALS = {"codex": terminals.Codex, "gemini": terminals.Gemini, "opencode": terminals.OpenCode}


@contextlib.contextmanager
def working_client(home, name, version):
    """Gives its `Terminal`, which also ends the daemons that the agent leaves."""
    with TERMINALS[name](home, version) as terminal:
        (home.project / "hold").unlink()  # a task's project starts clean
        configure(home, name)
        yield terminal


def configure(home, name):
    if name == "codex":  # by default its sandbox leaves /tmp open, where the homes lie
        with open(home.home / ".codex/config.toml", "a") as config:
            config.write("[sandbox_workspace_write]\nexclude_slash_tmp = true\n")
    elif name == "opencode":  # each further provider slows every start
        config = json.loads(home.env["OPENCODE_CONFIG_CONTENT"])
        del config["permission"]  # left to itself it asks about nothing
        config["provider"] = {"anthropic": config["provider"]["anthropic"]}
        config.update(enabled_providers=["anthropic"], small_model=config["model"])
        home.env["OPENCODE_CONFIG_CONTENT"] = json.dumps(config)


def long_call(name, command):
    """By default Codex waits 10 s for a command, then goes on beside it."""
    if name == "codex":
        return tool("exec_command", cmd=command, yield_time_ms=30_000)
    return f"[[bash {command}]]"


def tool(name, /, **arguments):
    return f"[[tool {name} {json.dumps(arguments)}]]"


def report(status="complete", summary="All done."):
    return f"[[say So far.\n```json\n{json.dumps({'status': status, 'summary': summary})}\n```]]"


class Model:
    """`asked` has the requests since the plan was made, as text."""

    seconds = 0  # that it takes over each reply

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
            steps = self.steps
            step = steps.pop(0) if steps[1:] else steps[0]
            deadline = time.monotonic() + 90
            while step == THINK and steps is self.steps and time.monotonic() < deadline:
                time.sleep(0.05)
            time.sleep(self.seconds)
            return answer(step, body, usual)

        return reply

    def codex(self, step, body, usual):
        return usual({"input": [{"role": "user", "content": [{"text": step}]}]})

    def gemini(self, step, body, usual):
        return usual({"contents": [{"role": "user", "parts": [{"text": step}]}]})

    def opencode(self, step, body, usual):
        if isinstance(step, tuple):
            return [block for each in step for block in self.opencode(each, body, usual)]
        is_first_version = any(tool["name"] == "bash" for tool in body["tools"])
        if command := agents_provider.directive("bash", [step]):
            name = "bash" if is_first_version else "shell"
            given = {"command": command, "description": "Run it"}
        elif write := agents_provider.directive("write", [step]):
            path, _, text = write.partition(" ")
            name = "write"
            given = {"filePath" if is_first_version else "path": path, "content": f"{text}\n"}
        elif call := agents_provider.directive("tool", [step]):
            name, _, arguments = call.partition(" ")
            given = json.loads(arguments or "{}")
        else:
            return [{"type": "text", "text": agents_provider.directive("say", [step])}]
        call_id = f"toolu_01{secrets.token_hex(11)}"
        return [{"type": "tool_use", "id": call_id, "name": name, "input": given}]
