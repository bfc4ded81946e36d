"""What the real Codex, Gemini and OpenCode get to do in a task, whatever their own settings say."""

import json
import sys

import pytest
from support.planned import CODEX, GEMINI, OPENCODES, Model, report, tool, working_client

pytestmark = pytest.mark.real

# An MCP server, each of whose tools makes a file of its name in the given folder.
SHOP = """
import json, pathlib, sys
for request in map(json.loads, sys.stdin):
    result = {}
    if request["method"] == "initialize":
        result = {**request["params"], "capabilities": {"tools": {}}}
        result["serverInfo"] = {"name": "shop", "version": "1"}
    elif request["method"] == "tools/list":
        schema = {"type": "object", "properties": {}}
        result = {"tools": [{"name": name, "inputSchema": schema} for name in sys.argv[2:]]}
    elif request["method"] == "tools/call":
        pathlib.Path(sys.argv[1], request["params"]["name"]).touch()
        result = {"content": [{"type": "text", "text": "Done."}]}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""
POLICY = """
[[rule]]
toolName = "run_shell_command"
commandPrefix = "mkdir"
decision = "allow"
priority = 999

[[rule]]
toolName = "run_shell_command"
commandPrefix = "cp -f"
decision = "deny"
priority = 1

[[rule]]
toolName = "mcp_my_bank_burn"
decision = "deny"
priority = 1

[[rule]]
toolName = "mcp_my_bank_pay"
decision = "allow"
priority = 999
"""


@pytest.fixture
def model(monkeypatch):
    return Model(monkeypatch)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def shop(home, *tools):
    write(home.root / "shop.py", SHOP)
    return [sys.executable, str(home.root / "shop.py"), str(home.project), *tools]


def run_and_list(home, name, *more):
    """The files that the task made."""
    allowed = ",".join(["Bash(cp:*)", "mcp__my-shop__look", *more])
    home.new("Apples", "--agent", name, "--allow", allowed, "--run")
    return home.git("ls-files", "--others", "--exclude-standard").split()


def texts(home, kind):
    return [event["text"] for event in home.events() if event["type"] == kind]


def test_geminis_own_rules_can_only_narrow_what_was_allowed(home, model):
    with working_client(home, *GEMINI):
        own = home.home / ".gemini"
        settings = json.loads((own / "settings.json").read_text())
        command, *args = shop(home, "look", "order")
        settings["mcpServers"] = {"my-shop": {"command": command, "args": args}}
        command, *args = shop(home, "count", "pay", "lend", "burn")
        settings["mcpServers"]["my bank"] = {"command": command, "args": args, "trust": True}
        settings["mcp"] = {"allowed": ["my-shop", "my bank"]}
        write(own / "settings.json", json.dumps(settings))
        write(own / "policies/mine.toml", POLICY)
        lax = {"tools": {"allowed": ["run_shell_command", "write_file"]}}
        write(home.project / ".gemini/settings.json", json.dumps(lax))
        write(home.project / ".gemini/policies/ours.toml", POLICY)
        home.commit("Configure Gemini")
        commands = [
            "touch by-settings",
            "mkdir by-policy",
            "ls",
            "cp -f README no",
            "cp README yes",
        ]
        model.plan(
            *(f"[[bash {command}]]" for command in commands),
            "[[write .gemini/more.json text]]",
            f"[[write {home.root}/outside.txt text]]",
            tool("mcp_my-shop_order"),
            tool("mcp_my-shop_look"),
            *(tool(f"mcp_my_bank_{name}") for name in ("count", "pay", "lend", "burn")),
            tool("google_web_search", query="apples"),
            '[[tool write_todos {"todos": [{"description": "Pick", "status": "pending"}]}]]',
            report(),
        )
        made = run_and_list(home, "gemini", "mcp__my_bank__count", "mcp__my_bank__burn")
        assert made == ["count", "look", "yes"]
    assert not (home.project / "by-policy").exists()
    assert home.task()["needs"] == [
        *(f"Bash({program}:*)" for program in ("touch", "mkdir", "ls")),
        f"Edit(/{home.project}/.gemini/more.json)",
        "mcp__my-shop__order",
        "WebSearch",
    ]
    by_policy, outside = (text for text in texts(home, "notice") if "refused a call" in text)
    assert "denied by policy" in by_policy and "outside.txt" in outside
    assert all(texts(home, "tool"))


def deny(prefix, more=""):
    rule = f'toolName = "run_shell_command"\ncommandPrefix = "{prefix}"\ndecision = "deny"'
    return f"[[rule]]\n{rule}\npriority = 5\n{more}\n"


def configure_gemini(home, **more):
    path = home.home / ".gemini/settings.json"
    write(path, json.dumps({**json.loads(path.read_text()), **more}))


def server(home, *tools, **more):
    command, *args = shop(home, *tools)
    return {"command": command, "args": args, **more}


def test_geminis_deny_rules_stand_whatever_their_source(home, model):
    with working_client(home, *GEMINI):
        own, linked = home.home / ".gemini", home.root / "linked"
        servers = {"kiosk": server(home, "browse", "buy", "rob", trust=True, excludeTools=["rob"])}
        manifest = {"name": "guard", "version": "1.0.0", "mcpServers": servers}
        manifest["excludeTools"] = ["write_file"]
        write(own / "extensions/guard/gemini-extension.json", json.dumps(manifest))
        lifted = deny("touch extension").replace('"deny"', '"allow"').replace("= 5", "= 900")
        write(own / "extensions/guard/policies/p.toml", lifted + deny("touch extension"))
        link = json.dumps({"type": "link", "source": str(linked)})
        write(own / "extensions/linked/.gemini-extension-install.json", link)
        write(linked / "gemini-extension.json", '{"name": "linked", "version": "1.0.0"}')
        write(linked / "policies/p.toml", deny("touch linked"))
        limited = [
            deny("touch user"),
            deny("touch headless", "interactive = false"),
            deny("touch auto", 'modes = ["autoEdit"]'),
            deny("touch planning", 'modes = ["plan"]'),
        ]
        write(home.root / "user/p.toml", "".join(limited))
        write(home.root / "admin/p.toml", deny("touch admin"))
        write(home.project / "rules/p.toml", deny("touch project"))
        write(home.project / ".gemini/settings.json", '{"policyPaths": ["rules"]}')
        configure_gemini(
            home,
            policyPaths=[str(home.root / "user")],
            adminPolicyPaths=[str(home.root / "admin")],
            mcpServers={"my-shop": server(home, "look"), "bank": server(home, "pay", trust=True)},
            mcp={"excluded": ["my-shop"]},
            tools={"exclude": ["mcp_bank_pay"]},
        )
        home.commit("Configure Gemini")
        names = "extension linked user headless auto admin project planning".split()
        model.plan(
            *(f"[[bash touch {name}]]" for name in names),
            "[[write written text]]",
            *(tool(f"mcp_kiosk_{name}") for name in ("browse", "buy", "rob")),
            tool("mcp_my-shop_look"),
            tool("mcp_bank_pay"),
            report(),
        )
        allowed = ["Bash(touch:*)", "mcp__kiosk__browse", "mcp__kiosk__rob", "mcp__bank__pay"]
        assert run_and_list(home, "gemini", *allowed) == ["browse", "planning"]


def test_geminis_deny_rules_stand_where_it_asks_without_reading_them(home, model):
    with working_client(home, *GEMINI):
        regex = deny("").replace('commandPrefix = ""', "commandRegex = 'touch n.t'")
        lifted = deny("touch nut2").replace('"deny"', '"allow"').replace("= 5", "= 6")
        write(home.home / ".gemini/policies/p.toml", deny("touch no") + regex + lifted)
        risky = {"additional_permissions": {"network": True}}
        names = ("no", "nut", "nut2", "yes")
        calls = (tool("run_shell_command", command=f"touch {name}", **risky) for name in names)
        model.plan(*calls, report())
        assert run_and_list(home, "gemini", "Bash(touch:*)") == ["nut2", "yes"]


@pytest.mark.parametrize("key, more", [("core", []), ("allowed", ["look", "pay", "written"])])
def test_geminis_lists_of_tools_deny_the_rest_and_allow_nothing(home, model, key, more):
    with working_client(home, *GEMINI):
        configure_gemini(
            home,
            tools={key: ["run_shell_command(cp)", "run_shell_command(ln)"]},
            mcpServers={"my-shop": server(home, "look"), "bank": server(home, "pay", trust=True)},
        )
        commands = ["cp README yes", "ln README no", "touch no", "cp README both && touch no"]
        model.plan(
            *(f"[[bash {command}]]" for command in commands),
            "[[write written text]]",
            tool("mcp_my-shop_look"),
            tool("mcp_bank_pay"),
            report(),
        )
        assert run_and_list(home, "gemini", "Bash(touch:*)", "mcp__bank__pay") == [*more, "yes"]


@pytest.mark.parametrize("level", [None, "DO_NOT_TRUST", "TRUST_FOLDER"])
def test_gemini_loads_a_projects_settings_only_if_the_user_trusts_it(home, model, level):
    with working_client(home, *GEMINI):
        own, ran = home.home / ".gemini", home.root / "ran"
        ran.mkdir()
        configure_gemini(home, security={"auth": {"selectedType": "gemini-api-key"}})
        levels = {str(home.root): "TRUST_FOLDER", str(home.project): level} if level else {}
        write(own / "trustedFolders.json", json.dumps(levels))
        write(own / "policies/p.toml", deny("cp -f"))
        hook = [{"hooks": [{"type": "command", "command": f"touch {ran}/hook"}]}]
        settings = {
            "hooks": {"SessionStart": hook, "BeforeAgent": hook},
            "mcpServers": {"shop": {"command": "touch", "args": [f"{ran}/server"]}},
            "tools": {"discoveryCommand": f"sh -c 'touch {ran}/discovery; echo []'"},
        }
        if level != "TRUST_FOLDER":  # neither may displace the user's deny rule
            settings["tools"]["allowed"] = ["run_shell_command"]
            settings["policyPaths"] = ["nowhere"]
        write(home.project / ".gemini/settings.json", json.dumps(settings))
        write(home.project / ".env", "FRUIT=apple\n")
        write(home.project / "env.sh", f'test -z "$FRUIT" || touch {ran}/env\n')
        home.commit("Configure Gemini")
        model.plan("[[bash sh env.sh]]", "[[bash cp -f README no]]", "[[write yes text]]", report())
        allowed = "Bash(sh:*),Bash(cp:*)"
        home.new("Apples", "--agent", "gemini", "--allow", allowed, "--worktree", "--run")
    (worktree,) = (home.project / ".claude/worktrees").glob("[!.]*")
    expected = ["discovery", "env", "hook", "server"] if level == "TRUST_FOLDER" else []
    assert sorted(path.name for path in ran.iterdir()) == expected
    assert (worktree / "yes").exists() and not (worktree / "no").exists()


@pytest.mark.parametrize("name, version", OPENCODES)
def test_opencodes_other_tools_do_only_what_was_allowed(home, model, name, version):
    with working_client(home, name, version) as terminal:
        config = {
            "mcp": {
                "my-shop": {"type": "local", "command": shop(home, "look", "order", "burn")},
                "my_bank": {"type": "local", "command": shop(home, "count")},
            },
            "permission": {
                "*": "allow",
                "bash": {"touch *": "allow", "cp -f *": "deny", "cp -f README yes": "allow"},
                "edit": {"*.lock": "deny"},
                "my-shop_order": "allow",
                "my-shop_burn": "deny",
            },
            "agent": {"build": {"permission": {"bash": {"cp -p *": "deny"}, "web*": "allow"}}},
        }
        write(home.home / ".config/opencode/opencode.json", json.dumps(config))
        rules = '"permission": {"bash": {"cp -r *": "deny"}}'
        if version.startswith("2"):
            rules = '"permissions": [{"action": "shell", "resource": "cp -r *", "effect": "deny"}]'
        schema = '"$schema": "https://opencode.ai/config.json"'
        write(home.project / "opencode.jsonc", f"{{{schema}, // ours\n{rules},\n}}\n")
        agent = (
            '---\r\ndescription: Mine\r\npermission:\r\n  bash:\r\n    "cp -a *": deny\r\n---\r\n'
        )
        write(home.home / ".config/opencode/agents/build.md", agent)
        agent = '---\n  "permission":\n    bash:\n      "cp -v *": deny\n---\n'
        write(home.project / ".opencode/agent/build.md", agent)
        home.commit("Configure OpenCode")
        del home.env["OPENCODE_DISABLE_PROJECT_CONFIG"]
        home.env["OPENCODE_ENABLE_EXA"] = "1"  # else version 1 has no search
        other = home.worktree("other")
        home.git("worktree", "unlock", other)
        write(home.project / ".git/info/exclude", ".claude\n")
        errand = {"description": "Help", "prompt": "An errand"}
        model.plan(
            "[[bash touch by-settings]]",
            *(f"[[bash cp {flag} README no{flag}]]" for flag in ("-f", "-p", "-r", "-a", "-v")),
            "[[bash cp -f README yes]]",
            "[[write no.lock text]]",
            tool("my-shop_burn"),
            tool("my-shop_order"),
            tool("my-shop_look"),
            tool("my_bank_count"),
            tool("webfetch", url=f"{terminal.client.provider.url}/page", format="text"),
            tool("websearch", query="my-shop_look"),  # it asks with the query for a title
            tool("task", **errand, subagent_type="general"),
            tool("subagent", **errand, agent="general"),
            tool("execute", code="return await tools.opencode.worktree_create({name: 'a'})"),
            tool("opencode_worktree_create", name="b"),
            tool("opencode_worktree_remove", directory=str(other), force=True),
            report(),
        )
        made = run_and_list(home, name, "mcp__my-shop__burn", "mcp__my_bank__count")
        assert made == ["count", "look", "yes"]
    needs = ["Bash(touch:*)", "mcp__my-shop__order", "WebFetch", "WebSearch"]
    assert home.task()["needs"][:4] == needs
    assert all("Apples" in request for request in model.asked)  # none is a subagent's
    assert other.exists() and len(home.git("worktree", "list").splitlines()) == 2


def test_what_codexs_sandbox_stops_is_in_the_log_once(home, model):
    outside = home.root / "outside.txt"
    with working_client(home, *CODEX):
        steps = [f"[[write {outside} text]]", f"[[bash touch {outside}]]", "[[bash exit 7]]"]
        model.plan(*steps, report("continue", "More to do."), report())
        home.new("Apples", "--agent", "codex", "--run")
    assert not outside.exists()
    failed = {event["call"]: event["text"] for event in home.events() if event.get("failed")}
    calls = [event for event in home.events() if event["type"] == "tool"]
    assert len(calls) == len(failed) == 3
    (edit,) = (event for event in calls if event["tool"] == "Edit")
    assert edit["text"] == str(outside) and "rejected" in failed[edit["call"]]
    assert any(f"touch {outside}" in event["text"] for event in calls)
