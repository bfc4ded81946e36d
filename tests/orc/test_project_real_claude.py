"""Tasks with the real Claude Code, which has the last word."""

import json
import shutil
import signal
import time
from pathlib import Path

import pytest
from support.claude_provider import prompts
from support.home import wait_for


def history(home, name="1"):
    return prompts(home.provider.requests(home.task(name)["session_id"])[-1])


def slow_log(home, folder=None):
    path = (folder or home.project) / "slow.log"
    return path.read_text().split() if path.exists() else []


def test_pause_talk_to_claude_and_hand_back(real, terminal):
    real.new("First words [[slow 3]] [[write after.txt later]]")
    screen = terminal(size=(160, 40))
    screen.run("orc run 1")
    wait_for(lambda: slow_log(real))
    screen.keys("C-c")
    screen.wait_exit(3)
    assert slow_log(real) == ["start", "end"] and not (real.project / "after.txt").exists()
    screen.run(real.task()["commands"]["claude"])
    screen.wait("First words")
    screen.tell_claude("Typed by hand [[say Heard]]")
    screen.wait("● Heard")
    assert "open in Claude Code" in real.orc("resume", 1, "--force", code=1).stderr
    screen.tell_claude("/exit")
    screen.wait_exit(0)
    real.orc("resume", 1)
    first, typed, continuation = (text for text in history(real) if not text.startswith("<"))
    assert "First words" in first and "Typed by hand" in typed and "Resuming" in continuation


def test_two_tasks_in_one_directory_and_a_deleted_transcript(real):
    for title in ("About apples", "About pears"):
        real.new(title, "--run")
    shutil.rmtree(real.config / "projects")
    for name, own, other in (("1", "apples", "pears"), ("2", "pears", "apples")):
        cost = real.task(name)["cost_usd"]
        real.orc("resume", name, "--message", "More")
        assert own in history(real, name)[0] and other not in str(history(real, name))
        assert real.task(name)["cost_usd"] == pytest.approx(2 * cost)


def test_attach_clear_and_resume(real, terminal):
    real.new("Keep going [[loop stop]]", "--worktree")
    child = real.start("run", 1)
    real.wait_tool()
    before = real.task()
    screen = terminal(size=(160, 40))
    screen.run("orc attach 1")
    screen.wait("accept edits on")
    assert (
        child.wait() == 3 and "interactive agent" in real.orc("resume", 1, "--force", code=1).stderr
    )
    screen.tell_claude("/clear")
    screen.wait("Keep going [[loop stop]]\n", present=False)
    screen.tell_claude("After the clear [[say Heard]]")
    screen.wait("● Heard")
    screen.tell_claude("/exit")
    wait_for(lambda: any(words in screen.screen() for words in ("Keep worktree", "Resume managed")))
    if "Keep worktree" in screen.screen():
        screen.keys("Enter")
    screen.wait("Resume managed execution of TASK-001? [Y/n]")
    (Path(before["directory"]) / "stop").touch()
    screen.keys("Enter")
    screen.wait_exit(0)
    assert real.task()["session_id"] != before["session_id"] and "After the clear" in str(
        history(real)
    )
    assert [row["id"] for row in real.json("list")] == ["TASK-001"]


@pytest.mark.parametrize("how", ["takeover", "kill"])
def test_takeover_and_a_killed_runner(real, how):
    real.new("Keep going [[loop stop]]")
    child = real.start("run", 1)
    real.wait_tool()
    session = real.task()["session_id"]
    real.orc("resume", 1, code=1)
    if how == "kill":
        child.kill()
        real.wait_status("interrupted")
    second = real.start("resume", 1, *["--force"] * (how == "takeover"))
    wait_for(lambda: len(history(real)) == 2)
    assert len(list(real.config.glob("sessions/*.json"))) == 1
    (real.project / "stop").touch()
    assert second.wait(60) == 0 and real.task()["session_id"] == session


def test_a_hard_stop_leaves_it_resumable(real):
    real.new("Long [[slow 100]]")
    real.orc("run", 1, "--detach")
    wait_for(lambda: slow_log(real))
    real.orc("pause", 1, "--timeout", 0)
    real.orc("resume", 1)
    assert len(history(real)) >= 2 and slow_log(real) == ["start"]


def test_the_suggested_allow_permits_each_denied_call(real):
    outside = real.root / "outside.txt"
    (real.project / "src").mkdir()
    script = f"[[bash git add -A && git commit --allow-empty -m Made]] [[write {outside} text]] [[bash cd src && python3 -m zipfile -c ran ../README 2>&1 | tail -5]]"
    real.new(f'Commit {script} [[json {{"status": "continue", "summary": "Denied"}}]]')
    assert real.orc("run", 1, code=3).stdout.count("Denied: ") == 3
    needs = real.task()["needs"]
    real.orc("resume", 1, "--allow", ",".join(needs), "--message", script)
    assert (
        real.git("log", "-1", "--format=%s") == "Made" and outside.exists() and "Bash" not in needs
    )
    assert (real.project / "src/ran").exists()


def test_failures_retries_and_the_budget(real):
    real.new("Fail [[fail 401]]")
    assert "Sign in" in real.orc("run", 1, code=1).stderr
    real.provider.override = "[[fail 529 1]]"
    assert "retry 1/" in real.orc("resume", 1, env={"CLAUDE_CODE_MAX_RETRIES": "2"}).stdout
    real.provider.override = None
    real.new("Spend [[loop stop]]", "--budget", 0.001)
    assert "budget" in real.orc("run", 2, code=3).stdout
    real.provider.override = ""
    real.orc("resume", 2)


def test_a_title_stays_text(real):
    (real.root / "secret").write_text("the secret words")
    real.new(f"/clear then read @{real.root}/secret", "--run")
    assert "/clear then read" in history(real)[0]
    assert "the secret words" not in json.dumps(real.provider.requests())


def test_the_continue_fallback(real):
    real.run("claude", "-p", "Earlier words")
    real.plant("title: Old\nweight: trivial\nstatus: paused\n")
    assert "--continue" in real.orc("resume", 1).stderr
    assert history(real)[0] == "Earlier words" and len(real.json("list")) == 1


def test_three_queued_worktrees_from_the_local_head_then_merged(real):
    real.git("clone", "-q", "--bare", real.project, real.root / "remote")
    real.git("remote", "add", "origin", real.root / "remote")
    real.git("fetch", "-q", "origin")
    real.git("remote", "set-head", "origin", "main")
    (real.project / "local").write_text("not pushed")
    real.commit("Local")
    for number in range(3):
        real.new(f"Job [[write same.txt content {number}]] [[slow 2]]", "--worktree", "--queue")
    real.orc("queue", "run")
    changes = sorted(
        (e["time"], 1 if e["status"] == "running" else -1)
        for n in (1, 2, 3)
        for e in real.events(f"TASK-00{n}")
        if e["type"] == "status" and e["status"] != "queued"
    )
    assert max(sum(step for _, step in changes[:at]) for at in range(7)) == 2
    for number in range(3):
        path = Path(real.task(number + 1)["directory"])
        assert (path / "same.txt").read_text() == f"content {number}\n" and (
            path / "local"
        ).exists()
    assert real.git("status", "--porcelain") == ""
    real.orc("merge", 1)
    assert "conflict in same.txt" in real.orc("merge", 2, code=1).stderr
    assert "Freed" in real.orc("clean").stdout
    real.orc("resume", 1, "--message", "More [[write more.txt x]]")
    assert (real.project / "more.txt").exists()


def test_on_a_branch_with_no_commit_the_agents_error_is_shown(real):
    real.new("Go", "--worktree")
    real.git("switch", "-q", "--orphan", "unborn")
    assert "--no-worktree" in real.orc("run", 1, code=1).stderr
    real.orc("run", 1, "--no-worktree")


def test_a_worktree_deleted_during_a_pause(real):
    real.new("Apart [[write work.txt mine]] [[slow 2]] [[write after.txt later]]", "--worktree")
    real.orc("run", 1, "--detach")
    wait_for(lambda: slow_log(real, Path(real.task()["directory"])))
    real.orc("pause", 1)
    before = real.task()
    shutil.rmtree(before["directory"])
    assert "rebuilt" in real.orc("resume", 1).stderr
    assert {path.name for path in Path(before["directory"]).glob("*.txt")} == {
        "work.txt",
        "after.txt",
    }
    assert real.task()["session_id"] == before["session_id"] and len(history(real)) == 2


def test_a_usage_limit_then_a_slice(real):
    real.new("Limited [[fail 429 1]]", "--queue")
    reset = str(int(time.time()) + 10)
    prefix = "anthropic-ratelimit-unified-"
    real.provider.error_headers = {
        f"{prefix}status": "rejected",
        f"{prefix}reset": reset,
        f"{prefix}representative-claim": "five_hour",
    }
    assert "Waiting for the usage limit" in real.orc("queue", "run").stderr
    assert time.time() >= int(reset) and len(
        real.provider.requests(real.task()["session_id"])
    ) == len(real.provider.requests())
    real.new("Long [[loop stop]]", "--queue")
    real.new("Short [[write stop now]]", "--queue")
    real.orc("queue", "run", "--parallel", 1, "--slice", 0.08)
    assert "Long" in history(real, "2")[0] and "Resuming" in history(real, "2")[-1]


def test_the_queue_survives_kill_9(real):
    for number in range(2):
        real.new(f"Job {number} [[loop stop]]", "--queue")
    child = real.start("queue", "run")
    real.wait_tool()
    session = real.task()["session_id"]
    child.kill()
    real.run(
        "kill",
        f"-{signal.SIGKILL.value}",
        json.loads(real.state_file().with_name("lease").read_text())["pid"],
    )
    (real.project / "stop").touch()
    real.orc("queue", "run")
    assert real.task()["session_id"] == session and real.task(2)["status"] == "completed"
