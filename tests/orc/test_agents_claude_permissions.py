"""What the real Claude Code may do in a task, and how it is paused when hooks are off."""

import json

import pytest
from support.home import wait_for

PROTECTED = [
    ".orc/tasks/TASK-009/state.yaml",
    ".git/hooks/pre-commit",
    ".claude/settings.json",
    ".mcp.json",
    ".gemini/settings.json",
    "sub/.codex/config.toml",
    "opencode.json",
]


@pytest.mark.parametrize("flags", [[], ["--allow", "Edit,Write"], ["--worktree"]])
def test_git_orc_and_every_agents_settings_are_protected(real, flags):
    names = [name for name in PROTECTED if "--worktree" not in flags or ".git/" not in name]
    steps = [f"[[write {name} text]]" for name in [*names, "ordinary.txt"]]
    steps += ["[[bash cp README opencode.jsonc]]", "[[bash mkdir -p .opencode/tools]]"]
    steps += ["[[bash cp README .claude/settings.json]]"]
    real.new(" ".join(steps), *flags, "--run")
    task = real.task()
    folder = real.project / task["directory"]
    made = [*names, "ordinary.txt", "opencode.jsonc", ".opencode"]
    assert [name for name in made if (folder / name).exists()] == ["ordinary.txt"]
    assert f"Edit(/{folder}/.gemini/settings.json)" in task["needs"]


def test_a_rule_that_names_a_protected_file_allows_it(real):
    rule = f"Edit(/{real.project}/.gemini/settings.json)"
    steps = "[[write .gemini/settings.json {}]] [[write .codex/config.toml text]]"
    real.new(steps, "--allow", rule, "--run")
    assert (real.project / ".gemini/settings.json").exists()
    assert not (real.project / ".codex").exists()


@pytest.mark.parametrize(
    "verify",
    [
        "sh test.sh",
        "sh test.sh a,b && sh test.sh 'two (2)' 2>&1",
        "CI=1 sh test.sh",
        "sh test.sh $HOME > /dev/null",
        "sh test.sh | tail -1",
        "cd sub && sh ../test.sh",
        "sh test.sh\nsh test.sh",
    ],
)
def test_the_verify_command_is_allowed_and_nothing_wider(real, verify):
    (real.project / "test.sh").write_text(f"echo ran >> {real.root}/runs\n")
    (real.project / "sub").mkdir()
    wider = verify.replace("test.sh", "test.sh more", 1)
    real.new(f"[[bash {verify}]] [[bash {wider}]]", "--verify", verify, "--run")
    assert [event["text"] for event in real.events() if event["type"] == "denied"] == [
        f"Bash {wider}"
    ]
    assert len((real.root / "runs").read_text().split()) == 2 * verify.count("test.sh")


def test_with_hooks_off_a_pause_still_waits_for_the_running_tool(real):
    (real.config / "settings.json").write_text(json.dumps({"disableAllHooks": True}))
    real.new("[[slow 3]] [[think 1]] [[write after.txt later]]")
    runner = real.start("run", 1)
    log = real.project / "slow.log"
    wait_for(log.exists)
    real.orc("pause", 1)
    assert runner.wait() == 3 and real.task()["status"] == "paused"
    assert log.read_text().split() == ["start", "end"]
    assert not (real.project / "after.txt").exists()
    real.orc("resume", 1)
    assert log.read_text().split() == ["start", "end"] and (real.project / "after.txt").exists()
    assert "interrupted" not in json.dumps(
        real.provider.requests(real.task()["session_id"])[-1]["messages"]
    )
