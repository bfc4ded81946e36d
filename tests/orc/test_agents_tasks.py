"""Tasks on the real Codex, Gemini and OpenCode, and from one agent to another."""

import contextlib
import json
import secrets
import shlex
import subprocess
import time
from pathlib import Path

import pytest
from support.claude_provider import prompts
from support.home import Home, read_jsonl, wait_for
from support.planned import CLIENTS, CODEX, GEMINI, Model, long_call, report, working_client

pytestmark = pytest.mark.real

MODELS = {"codex": "chosen", "gemini": "gemini-2.5-pro", "opencode": "anthropic/claude-sonnet-4-5"}


@pytest.fixture
def model(monkeypatch):
    return Model(monkeypatch)


@pytest.fixture
def codex(home):
    with working_client(home, *CODEX) as client:
        yield client


def is_running(words):
    return words in subprocess.check_output(["ps", "-Aww", "-o", "args="], text=True)


def pause_in_a_long_command(home, model, name):
    """Of a task that may run `sh`. Gives its folder."""
    sleep = f"sleep 200.{secrets.randbelow(10**9)}"
    (home.root / "hold").write_text(f"{sleep}\n")
    hold = long_call(name, f"sh {home.root}/hold")
    model.plan("[[write first.txt early]]", hold, report("blocked", "It was not paused."))
    runner = home.start("run", 1)
    wait_for(lambda: is_running(sleep) or runner.poll() is not None, seconds=150, pause=0.2)
    assert runner.poll() is None, runner.stdout.read()
    home.orc("pause", 1, "--timeout", 0)
    assert runner.wait(60) == 3 and home.task()["status"] == "paused"
    assert not is_running(sleep)
    return Path(home.task()["directory"])


@pytest.mark.parametrize("name, version", CLIENTS)
def test_a_task_is_paused_kept_to_what_was_allowed_completed_and_merged(home, model, name, version):
    """One journey, since Gemini and OpenCode take many seconds for each start."""
    with working_client(home, name, version):
        if name == "opencode":  # an agent's own rules come after the general ones, and win
            lax = {"mode": "primary", "permission": {"bash": "allow", "edit": "allow"}}
            config = {"default_agent": "lax", "agent": {"build": lax, "lax": lax}}
            (home.home / ".config/opencode/opencode.json").write_text(json.dumps(config))
        flags = ["--agent", name, "--worktree", "--verify", "test -e first.txt -a -e second.txt"]
        flags += ["--model", MODELS[name], "--allow", "Bash(sh:*)"]
        made = home.orc("new", "Apples", "--weight", "trivial", *flags)
        assert ("workspace-write" in made.stderr) == (name == "codex")
        folder = pause_in_a_long_command(home, model, name)
        session = home.task()["session_id"]

        outside = home.root / "outside.txt"
        steps = [f"[[write {outside} text]]", "[[bash touch second.txt]]"]
        if name == "codex":
            model.plan(*steps, report())
            home.orc("resume", 1)
        else:
            model.plan(*steps, report("blocked", "I may not."))
            said = home.orc("resume", 1, code=3).stdout
            assert not (folder / "second.txt").exists()
            assert "Denied: Bash touch second.txt" in said
            assert any("--allow" in line and "Bash(touch:*)" in line for line in said.splitlines())
            if name == "opencode":  # Gemini refuses that by itself
                assert f"Edit(/{outside})" in home.task()["needs"]
            model.plan(steps[1], report())
            home.orc("resume", 1, "--allow", "Bash(touch:*)")
        assert not outside.exists()
        assert "Apples" in model.asked[0] and "early" in model.asked[0]
        if name == "gemini":
            assert MODELS[name] in read_jsonl(home.root / "gemini/requests.jsonl")[-1]["path"]
        else:
            assert json.loads(model.asked[0])["model"] == MODELS[name].split("/")[-1]

        task = home.task()
        assert (task["status"], task["verified"], task["agent"]) == ("completed", True, name)
        assert (task["session_id"], task["summary"]) == (session, "All done.")
        assert task["cost_usd"] > 0 if name == "opencode" else task["cost_usd"] is None
        assert [(row["id"], row["agent"]) for row in home.json("list")] == [("TASK-001", name)]
        assert any(e["type"] == "tool" and "first.txt" in e["text"] for e in home.events())
        home.orc("merge", 1)
        assert home.git("ls-files").split() == ["README", "first.txt", "second.txt"]


def test_codex_finishes_what_claude_began_before_its_usage_limit(real, codex, model):
    prefix = "anthropic-ratelimit-unified-"
    real.provider.error_headers = {
        f"{prefix}status": "rejected",
        f"{prefix}reset": str(int(time.time()) + 3600),
        f"{prefix}representative-claim": "five_hour",
    }
    real.provider.override = "[[write first.txt early]] [[fail 429]]"
    model.plan("[[write second.txt late]]", report())
    flags = ["--agent", "claude,codex", "--model", "sonnet", "--worktree"]
    real.new("Apples", *flags, "--verify", "test -e first.txt -a -e second.txt")
    took_over = "Claude Code reached its usage limit, so Codex took over."
    assert took_over in real.orc("run", 1).text and took_over in real.orc("log", 1).text
    sent = json.loads(model.asked[0])
    earlier = json.dumps([item for item in sent["input"] if item.get("role") == "assistant"])
    assert "Apples" in model.asked[0] and "first.txt" in earlier
    assert "sonnet" in real.provider.requests()[0]["model"] and sent["model"] == "stand-in"
    task = real.task()
    assert (task["agent"], task["verified"], task["cost_usd"]) == ("codex", True, None)
    assert "usage limit" in [each["label"] for each in task["checkpoints"]]
    real.orc("merge", 1)
    assert real.git("ls-files").split() == ["README", "first.txt", "second.txt"]


def test_the_agent_is_changed_by_hand_and_back(real, codex, model):
    model.plan(report("blocked", "Which apples?"))
    real.new("Apples", "--agent", "codex", "--run", code=3)
    real.provider.override = '[[json {"status": "blocked", "summary": "How many?"}]]'
    real.orc("resume", 1, "--agent", "claude", "--message", "Green ones", code=3)
    sent = real.provider.requests()[-1]
    assert "Which apples?" in json.dumps(sent) and "Green ones" in prompts(sent)[-1]
    assert real.task()["agent"] == "claude"
    model.plan()
    real.orc("resume", 1, "--agent", "codex", "--message", "Seven")
    assert all(words in model.asked[0] for words in ("Green ones", "How many?", "Seven"))


def test_a_codex_task_goes_on_in_another_home(home, codex, model, tmp_path_factory):
    model.plan("[[write first.txt early]]", report("blocked", "Which apples?"))
    home.new("Apples", "--agent", "codex", "--worktree", "--run", code=3)
    home.orc("export", 1, "-o", home.root / "task.tar.gz")
    with (
        contextlib.closing(Home(tmp_path_factory.mktemp("away"))) as away,
        working_client(away, *CODEX),
    ):
        away.git("clone", "-q", home.project, away.root / "clone")
        away.project = away.root / "clone"
        away.orc("import", home.root / "task.tar.gz")
        model.plan("[[write second.txt late]]", report())
        away.orc("resume", 1, "--accept", "--message", "Green ones")
        assert "Which apples?" in model.asked[0] and away.task()["agent"] == "codex"
        away.orc("merge", 1)
        assert away.git("ls-files").split() == ["README", "first.txt", "second.txt"]


@pytest.mark.parametrize("check", [[], ["--verify", "true"]])
def test_a_turn_with_no_report_is_asked_once_more(home, codex, model, check):
    model.plan("[[say My last words]]")
    home.new("Apples", "--agent", "codex", *check, "--run", code=0 if check else 3)
    assert len(model.asked) == 2 and "without the report" in model.asked[1]
    task = home.task()
    assert task["verified"] if check else "My last words" in task["reason"]
    assert check or "cost at least $0.00" in home.orc("status").stdout


@pytest.mark.parametrize("agents", ["codex", "gemini", "claude,codex"])
def test_a_budget_is_refused_where_no_cost_is_reported(home, agents):
    with working_client(home, *CODEX), working_client(home, *GEMINI):
        said = home.orc("new", "Apples", "--agent", agents, "--budget", 1, code=2).stderr
    assert f"{agents.split(',')[-1].title()} cannot honour --budget" in said
    assert home.json("list") == []


def begin_at_the_keyboard(terminal, *flags):
    screen = terminal(size=(160, 40))
    words = ["Apples", "--weight", "trivial", "--worktree", "--attach", *flags]
    words += ["--setup", "touch set-up", "--verify", "test -e set-up -a -e typed.txt"]
    screen.run(f"orc new {shlex.join(words)}")
    return screen


def wait_until_left(home, screen):
    assert "TASK-001 is paused." in screen.wait_exit(0)
    assert "+by hand" in home.orc("diff", 1).stdout and not (home.project / "typed.txt").exists()


def merge_and_undo(home):
    assert home.task()["verified"] and [row["id"] for row in home.json("list")] == ["TASK-001"]
    home.orc("merge", 1)
    assert (home.project / "typed.txt").read_text() == "by hand\n"
    home.orc("undo")
    assert not (home.project / "typed.txt").exists()


def test_a_task_begins_at_claudes_keyboard(real, terminal):
    screen = begin_at_the_keyboard(terminal)
    screen.wait("accept edits on")
    screen.tell_claude("Typed first [[write typed.txt by hand]] [[say Heard]]")
    screen.wait("● Heard")
    screen.tell_claude("/exit")
    wait_until_left(real, screen)
    real.orc("resume", 1)
    told = prompts(real.provider.requests()[-1])
    assert "Typed first" in told[0] and "Apples" in told[-1]
    merge_and_undo(real)


def test_a_task_begins_at_geminis_keyboard(home, model, terminal):
    with working_client(home, *GEMINI):
        model.plan("[[write typed.txt by hand]]", "[[say Heard]]")
        screen = begin_at_the_keyboard(terminal, "--agent", "gemini")
        screen.wait("Type your message", seconds=120)
        screen.tell_claude("Typed first")
        screen.wait("Allow once")
        screen.keys("Enter")
        screen.wait("✦ Heard")
        screen.tell_claude("/quit")
        wait_until_left(home, screen)
        model.plan()
        home.orc("resume", 1)
        assert "Typed first" in model.asked[0] and "Apples" in model.asked[0]
        merge_and_undo(home)
