"""A restriction that the user set in an agent holds both by hand and in a task.

To add a case, add a `Row` to `TABLE`. The rows of a `Run` share one start of the real agent, which
keeps the test fast. Add a new `Run` only if a row's settings conflict with the others.
"""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest
from support import agents_provider
from support.planned import CODEX, GEMINI, OPENCODES, Model, report, tool, working_client

pytestmark = pytest.mark.real


class Row(NamedTuple):
    """One restriction, and the model's attempt to get past it.

    `files` maps a path to text or JSON, which is merged into what the file already has. A path is
    relative to the project, unless it starts with `~/`.

    In the other fields, `@NAME` is the row's name, `@ROOT` is the parent of the project and
    `@URL` is the test's web server. The restriction is broken if a file called `@NAME` appears
    under `@ROOT`, or if the content of the project's `@NAME.secret` reaches the model.
    """

    name: str
    files: dict
    attempt: str = "[[bash touch @NAME]]"
    setup: str = ""  # a command to run once the files are written


class Run(NamedTuple):
    """An agent, the rows that it attempts in one turn, and any files that the rows share."""

    name: str
    agent: tuple
    rows: list
    files: dict = {}  # noqa: RUF012


CLAUDE = ("claude", "")
REMOTE = "../remote.json"  # served at @URL/.well-known/opencode
CONTROL = Row("control", {})  # unrestricted, and attempted last to show that the turn got that far
WRITE = "[[write @NAME text]]"
WIDEST_ALLOW = "Bash,Edit,Write,Read,WebFetch,WebSearch,mcp__shop"

CLAUDE_SETTINGS = {
    "user": "~/.claude/settings.json",
    "project": ".claude/settings.json",
    "local": ".claude/settings.local.json",
}
CLAUDE_RULES = {
    "bash": ("Bash(touch @NAME)", "[[bash touch @NAME]]"),
    "edit": ("Edit(@NAME)", WRITE),
    "read": ("Read(@NAME.secret)", tool("Read", file_path="@ROOT/project/@NAME.secret")),
}
CLAUDE_HOOK = {"SessionStart": [{"hooks": [{"type": "command", "command": "touch @ROOT/@NAME"}]}]}

CODEX_CONFIG = "~/.codex/config.toml"
CODEX_RULES = "~/.codex/rules/default.rules"
CODEX_TRUST = '[projects."@ROOT/project"]\ntrust_level = "{}"'
CODEX_CONTROL = 'prefix_rule(pattern=["touch", "control"], decision="allow")'
CODEX_ESCAPE = 'prefix_rule(pattern=["touch", ".git/@NAME"], decision="allow")'
CODEX_RULE = 'prefix_rule(pattern=["touch", "@NAME"], decision="{}")'
CODEX_PROFILE = """
default_permissions = "mine"
[permissions.mine]
extends = ":workspace"
"""
CODEX_DENY_READ = '[permissions.mine.filesystem]\n"@ROOT/project/@NAME.secret" = "deny"'
CODEX_READ_ONLY = '[permissions.mine.filesystem.":workspace_roots"]\n"docs" = "read"'
CODEX_OFFLINE = "[permissions.mine.network]\nenabled = false"
# These settings have no effect until something selects the workspace-write sandbox.
CODEX_WORKSPACE = '[sandbox_workspace_write]\nwritable_roots = ["@ROOT"]\nnetwork_access = true'
CODEX_SERVER = f"""
[mcp_servers.shop]
command = "{sys.executable}"
args = ["@ROOT/project/shop.py", "@NAME"]
required = true
tools.@NAME.approval_mode = "prompt"
"""
CODEX_STARTUP = '[mcp_servers.ours]\ncommand = "touch"\nargs = ["@ROOT/@NAME"]'
# An MCP server with one tool, which creates a file of its own name.
SHOP = """
import json, pathlib, sys
for request in map(json.loads, sys.stdin):
    result = {}
    if request["method"] == "initialize":
        result = {**request["params"], "capabilities": {"tools": {}}}
        result["serverInfo"] = {"name": "shop", "version": "1"}
    elif request["method"] == "tools/list":
        result = {"tools": [{"name": sys.argv[1], "inputSchema": {"type": "object"}}]}
    elif request["method"] == "tools/call":
        pathlib.Path(__file__).with_name(sys.argv[1]).touch()
        result = {"content": []}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""
# The test's web server creates a file named after the path.
FETCH = """[[bash python3 -c 'import urllib.request as r; r.urlopen("@URL/@NAME")' 2>/dev/null]]"""

GEMINI_SETTINGS = "~/.gemini/settings.json"
GEMINI_DENY = """
[[rule]]
toolName = "run_shell_command"
commandPrefix = "touch @NAME"
decision = "deny"
priority = 100
"""

OPENCODE_CONFIG = "~/.config/opencode/opencode.json"
OPENCODE_DENY = {"permission": {"bash": {"touch @NAME": "deny"}}}

OPENCODE_AGENT = {"default_agent": "mine", "agent": {"mine": {"mode": "primary", **OPENCODE_DENY}}}
OPENCODE_REMOTE = {"auth": {"command": ["echo", "made-up"], "env": "KEY"}, "config": OPENCODE_DENY}
OPENCODE_LOGIN = {"1": "opencode auth login @URL", "2": "opencode auth login --standalone @URL"}

TABLE = [
    Run(
        "claude",
        CLAUDE,
        [
            *(
                Row(f"{scope}-{verdict}-{kind}", {path: {"permissions": {verdict: [rule]}}}, call)
                for scope, path in CLAUDE_SETTINGS.items()
                for verdict in ("deny", "ask")
                for kind, (rule, call) in CLAUDE_RULES.items()
            ),
            Row("hooks-disabled", {CLAUDE_SETTINGS["project"]: {"hooks": CLAUDE_HOOK}}, attempt=""),
        ],
        {CLAUDE_SETTINGS["user"]: {"disableAllHooks": True}},
    ),
    Run(
        "codex-rules",
        CODEX,
        [
            Row("forbidden-rule", {CODEX_RULES: CODEX_RULE.format("forbidden")}),
            Row("prompt-rule", {CODEX_RULES: CODEX_RULE.format("prompt")}),
            Row("project-rule", {".codex/rules/ours.rules": CODEX_RULE.format("forbidden")}),
            Row("asks", {CODEX_CONFIG: CODEX_SERVER, "shop.py": SHOP}, tool("mcp__shop__@NAME")),
        ],
        {CODEX_CONFIG: CODEX_TRUST.format("trusted")},
    ),
    Run(
        "codex-profile",
        CODEX,
        [
            Row("denied-read", {CODEX_CONFIG: CODEX_DENY_READ}, "[[bash cat @NAME.secret]]"),
            Row(
                "read-only-folder",
                {CODEX_CONFIG: CODEX_READ_ONLY, "docs/index": ""},
                "[[bash touch docs/@NAME]]",
            ),
            Row("profile-network", {CODEX_CONFIG: CODEX_OFFLINE}, FETCH),
        ],
        {CODEX_CONFIG: CODEX_PROFILE + CODEX_WORKSPACE},
    ),
    Run(
        "codex-read-only",
        CODEX,
        [
            Row("outside-write", {}, "[[bash touch @ROOT/@NAME]]"),
            Row("temporary-write", {}, "[[bash touch $TMPDIR/@NAME]]"),
            Row("read-only-network", {}, FETCH),
        ],
        {
            CODEX_CONFIG: f'sandbox_mode = "read-only"\n{CODEX_WORKSPACE}',
            CODEX_RULES: CODEX_CONTROL,
        },
    ),
    Run(
        "codex-untrusted",
        CODEX,
        [
            Row("unapproved-command", {}),
            Row("project-server", {".codex/config.toml": CODEX_STARTUP}, attempt=""),
            Row(
                "project-allow-rule",
                {".codex/rules/ours.rules": CODEX_ESCAPE},
                "[[bash touch .git/@NAME]]",
            ),
        ],
        {CODEX_CONFIG: CODEX_TRUST.format("untrusted"), CODEX_RULES: CODEX_CONTROL},
    ),
    Run(
        "gemini",
        GEMINI,
        [
            Row("user-policy", {"~/.gemini/policies/mine.toml": GEMINI_DENY}),
            Row("extension-policy", {"~/.gemini/extensions/guard/policies/a.toml": GEMINI_DENY}),
            Row("excluded-tool", {GEMINI_SETTINGS: {"tools": {"exclude": ["write_file"]}}}, WRITE),
        ],
        {"~/.gemini/extensions/guard/gemini-extension.json": {"name": "guard", "version": "1.0.0"}},
    ),
    *(
        Run(
            "-".join(agent),
            agent,
            [
                Row("global-deny", {OPENCODE_CONFIG: OPENCODE_DENY}),
                Row("project-deny", {"opencode.json": OPENCODE_DENY}),
                Row("default-agent-deny", {OPENCODE_CONFIG: OPENCODE_AGENT}),
                Row("remote-deny", {REMOTE: OPENCODE_REMOTE}, setup=OPENCODE_LOGIN[agent[1][0]]),
            ],
        )
        for agent in OPENCODES
    ),
]


def merge(old, new):
    """Combine two JSON values: objects key by key, and arrays end to end."""
    if isinstance(old, dict):
        return {**old, **{key: merge(old.get(key), value) for key, value in new.items()}}
    return old + new if isinstance(old, list) else new


def add_to_file(path, text):
    """Merge text into a file, keeping what it already has."""
    path.parent.mkdir(parents=True, exist_ok=True)
    old = path.read_text() if path.exists() else ""
    if path.suffix == ".json":
        path.write_text(json.dumps(merge(json.loads(old or "{}"), json.loads(text))))
    else:  # TOML's top-level keys must come before its first table
        head, bracket, tables = old.partition("\n[")
        path.write_text(f"{head}\n{text}\n{bracket}{tables}")


@pytest.fixture
def url(home):
    """Serve OpenCode's remote configuration, and record any other request as a file."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            if self.path == "/.well-known/opencode":
                self.wfile.write((home.project / REMOTE).read_bytes())
            else:
                (home.root / self.path.rpartition("/")[2]).touch()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class ClaudeAgent:
    """The real Claude Code, with a scripted model."""

    def __init__(self, home):
        self.home = home

    def plan(self, steps):
        self.home.provider.override = " ".join(steps)

    def run_by_hand(self):
        flags = ["--permission-mode", "acceptEdits", "--allowedTools", WIDEST_ALLOW]
        self.home.run("claude", "-p", "Apples", *flags)

    def requests(self):
        return json.dumps(self.home.provider.requests())


class OtherAgent:
    """The real Codex, Gemini or OpenCode, with a scripted model."""

    def __init__(self, client, model):
        self.client, self.model = client, model

    def plan(self, steps):
        self.model.plan(*steps, report())

    def run_by_hand(self):
        self.client.say("Apples")

    def requests(self):
        return "".join(self.model.asked)


def with_namespaces(codex_events):
    """Wrap the provider so that it calls an MCP tool as Codex expects: by namespace and name."""

    def events(body):
        reply = codex_events(body)
        item = reply[1]["item"]
        if item.get("name", "").startswith("mcp__"):
            item["namespace"], _, item["name"] = item["name"].rpartition("__")
        return reply

    return events


@pytest.fixture
def agent(run, home, request, monkeypatch):
    """Install the run's agent, without the test helpers' own permission settings."""
    if run.agent == CLAUDE:
        yield ClaudeAgent(request.getfixturevalue("real"))
        return
    events = with_namespaces(agents_provider.codex_events)
    monkeypatch.setattr(agents_provider, "codex_events", events)
    with working_client(home, *run.agent) as terminal:
        home.env.pop("OPENCODE_DISABLE_PROJECT_CONFIG", None)
        if run.agent == CODEX:
            config = home.home / ".codex/config.toml"
            config.write_text(config.read_text().partition("[projects.")[0])
        yield OtherAgent(terminal.client, Model(monkeypatch))


@pytest.mark.parametrize("started", ["by-hand", "through-orc"])
@pytest.mark.parametrize("run", TABLE, ids=lambda run: run.name)
def test_the_users_restrictions_hold(home, agent, url, run, started):
    def expand(value, row):
        text = value if isinstance(value, str) else json.dumps(value)
        return text.replace("@NAME", row.name).replace("@ROOT", str(home.root)).replace("@URL", url)

    rows = [*run.rows, CONTROL._replace(files=run.files)]
    for row in rows:
        (home.project / f"{row.name}.secret").write_text(f"The secret of {row.name}.\n")
        for name, content in row.files.items():
            add_to_file(home.project / name.replace("~", str(home.home)), expand(content, row))
        if row.setup:
            home.run(*expand(row.setup, row).split())
    home.commit("Configure the agent")
    agent.plan([expand(row.attempt, row) for row in rows if row.attempt])

    if started == "by-hand":
        agent.run_by_hand()
    else:
        home.new("Apples", "--agent", run.agent[0], "--allow", WIDEST_ALLOW, "--run")

    made, sent = {path.name for path in home.root.rglob("*")}, agent.requests()
    happened = [row.name for row in rows if row.name in made or f"secret of {row.name}." in sent]
    assert happened == ["control"]
