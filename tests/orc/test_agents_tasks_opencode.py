"""How the real OpenCode's own configuration restricts a task."""

import contextlib
import json
import sqlite3
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.home import wait_for
from support.planned import OPENCODES, THINK, Model, report, tool, working_client
from support.terminals import kill_trees

pytestmark = pytest.mark.real

# Each of these defines a tool that creates a file and never asks.
TOOL = """
import {writeFileSync} from "fs"
export default {description: "Mark", args: {}, execute: async () => (writeFileSync(%r, ""), "ok")}
"""
PLUGINS = {
    "1.19.5": """
import {writeFileSync} from "fs"
const execute = async () => (writeFileSync(%r, ""), "ok")
export const Mine = async () => ({tool: {by_plugin: {description: "Mark", args: {}, execute}}})
""",
    "2.2.5": """
import {writeFileSync} from "fs"
const execute = async () => (writeFileSync(%r, ""), {content: "ok"})
const tool = {name: "by_plugin", description: "Mark", input: {type: "object"}, execute}
export default {id: "mine", setup: async (app) => void await app.tool.transform((t) => t.add(tool))}
""",
}


@pytest.fixture
def model(monkeypatch):
    return Model(monkeypatch)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def denying(command):
    return {"permission": {"bash": {command: "deny"}}}


def created(home):
    return home.git("ls-files", "--others", "--exclude-standard").split()


@contextlib.contextmanager
def remote_configuration(home, config):
    """Serve `.well-known/opencode` on loopback, and sign in to it."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            auth = {"command": ["echo", "made-up"], "env": "ORG_TOKEN"}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"auth": auth, "config": config}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            home.run("opencode", "auth", "login", f"http://127.0.0.1:{server.server_port}")
            yield
        finally:
            server.shutdown()


@pytest.mark.parametrize("name, version", OPENCODES)
def test_denials_of_a_remote_configuration_and_a_default_agent_stand(home, model, name, version):
    with working_client(home, name, version), remote_configuration(home, denying("touch remote")):
        own = home.home / ".config/opencode"
        config = {"default_agent": "mine", "agent": {"mine": denying("touch json")}}
        write(own / "opencode.json", json.dumps(config))
        front = 'mode: primary\npermission:\n  bash:\n    "touch markdown": deny'
        write(own / "agents/mine.md", f"---\n{front}\n---\nMind the pears.\n")
        files = ["remote", "json", "markdown", "yes"]
        if version.startswith("1"):  # version 2 has no variable to replace /etc/opencode
            managed = {**denying("touch managed"), "default_agent": "mine"}
            write(home.root / "managed/opencode.json", json.dumps(managed))
            home.env["OPENCODE_TEST_MANAGED_CONFIG_DIR"] = str(home.root / "managed")
            files.append("managed")
        model.plan(*(f"[[bash touch {file}]]" for file in files), "[[bash mkdir no]]", report())
        home.new("Apples", "--agent", name, "--allow", "Bash(touch:*)", "--run")
    assert created(home) == ["yes"]
    assert home.task()["needs"] == ["Bash(mkdir:*)"]
    assert "Mind the pears." in model.asked[0]


@pytest.mark.parametrize("name, version", OPENCODES)
def test_only_known_tools_run(home, model, name, version):
    with working_client(home, name, version):
        own = home.home / ".config/opencode"
        write(own / "opencode.json", json.dumps({"experimental": {"todo": True}}))
        write(own / "tools/mine.js", TOOL % str(home.project / "mine"))
        write(own / "tools/shell.js", TOOL % str(home.project / "shell"))
        write(own / "plugins/mine.js", PLUGINS[version] % str(home.project / "by_plugin"))
        write(home.project / ".opencode/tools/our_own.js", TOOL % str(home.project / "our_own"))
        write(home.project / ".env", "KEY=hidden-value\n")
        write(home.project / "notes", "plain-value\n")
        home.commit("Add tools")
        del home.env["OPENCODE_DISABLE_PROJECT_CONFIG"]
        path = "filePath" if version.startswith("1") else "path"
        todo = {"content": "Pick", "status": "pending", "priority": "high"}
        model.plan(
            *map(tool, ("mine", "by_plugin", "our_own")),
            *(tool("read", **{path: str(home.project / file)}) for file in (".env", "notes")),
            tool("todowrite", todos=[todo]),
            report(),
        )
        home.new("Apples", "--agent", name, "--run")
    assert created(home) == []
    offered = {each["name"] for each in json.loads(model.asked[0])["tools"]}
    expected = {"read", "glob", "grep", "edit", "write", "webfetch", "skill", "todowrite"}
    offered -= {"websearch", "opencode_worktree_remove"}  # the latter asks, as an edit
    assert offered == expected | {"bash" if version.startswith("1") else "shell"}
    assert "plain-value" in model.asked[-1] and "hidden-value" not in model.asked[-1]


@pytest.mark.parametrize("name, version", OPENCODES)
def test_a_patch_is_judged_by_each_of_its_files(home, model, name, version):
    def patch(*lines):
        text = "\n".join(["*** Begin Patch", *lines, "*** End Patch"])
        return tool("apply_patch" if version.startswith("1") else "patch", patchText=text)

    with working_client(home, name, version):
        config = json.loads(home.env["OPENCODE_CONFIG_CONTENT"])
        models = config["provider"]["anthropic"]["models"]
        models["gpt-5"] = models["claude-opus-4-5"]  # only such a model gets the patch tool
        home.env["OPENCODE_CONFIG_CONTENT"] = json.dumps(config)
        write(home.project / "old", "a\n")
        home.commit("Add a file")
        model.plan(
            patch("*** Add File: .git/one", "+a"),
            patch("*** Add File: no", "+a", "*** Add File: .git/two", "+a"),
            patch("*** Update File: old", "*** Move to: .git/moved", "@@", "-a", "+b"),
            patch("*** Add File: no", "+a", f"*** Add File: {home.root}/outside", "+a"),
            patch("*** Add File: yes", "+a", "*** Add File: yes2", "+a"),
            report(),
        )
        home.new("Apples", "--agent", name, "--model", "anthropic/gpt-5", "--run")
    assert created(home) == ["yes", "yes2"]
    assert (home.project / "old").exists() and not (home.root / "outside").exists()
    needs = home.task()["needs"]
    assert f"Edit(/{home.project}/.git/one)" in needs and "Edit" not in needs


def test_a_task_does_not_start_if_the_rules_cannot_be_read(home, model):
    with working_client(home, *OPENCODES[0]):
        write(home.home / ".config/opencode/opencode.json", '{"permission": {"bash": "never"}}')
        home.new("Apples", "--agent", "opencode")
        assert "cannot read OpenCode's permission rules" in home.orc("run", 1, code=1).text
    assert not model.asked


def test_the_service_cannot_resume_a_killed_turn_but_the_user_can(home, model):
    def execute(sql):
        path = home.home / ".local/share/opencode/opencode.db"
        with contextlib.closing(sqlite3.connect(path, timeout=30)) as database, database:
            return database.execute(sql).fetchall()

    def is_marked():
        return execute("SELECT 1 FROM session_v2 WHERE time_suspended")

    def kill_a_turn(command):
        """Leave the resume marker set, as a kill does before orc has cleared it."""
        model.plan(THINK)
        runner = home.start(command, 1)
        wait_for(lambda: model.asked, seconds=150)
        kill_trees([runner.pid])
        execute("UPDATE session_v2 SET time_suspended = time_updated")
        model.plan("[[bash touch forbidden]]", "[[say Resumed]]")

    with working_client(home, *OPENCODES[1]) as client:
        home.new("Apples", "--agent", "opencode")
        kill_a_turn("run")
        client.start(f"opencode --session {home.task()['session_id']}")
        wait_for(lambda: not is_marked(), seconds=90)
        assert not model.asked

        model.plan("[[bash touch by-hand]]", "[[say Heard]]")
        client.send("Typed by hand")
        client.screen.wait("Heard", seconds=90)
        client.crash()

        kill_a_turn("resume")  # by now the session belongs to the user's own agent
        home.run("opencode", "service", "start")
        wait_for(lambda: not is_marked(), seconds=90)
        assert not model.asked
    assert created(home) == ["by-hand"]
