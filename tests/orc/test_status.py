"""The commands status, jump and reopen."""

import json
import os
import signal
import time

import pytest
from support.agents import Client
from support.home import jsonl, record, wait_for

import orc


def states(home, **more):
    return [(row["state"], row["name"]) for row in home.json("status", **more)]


def client(home, name, status, pid=None, ago=0, **more):
    path = home.pretend_open(name, pid or home.spawn("sleep", 600).pid)
    moment = int((time.time() - ago) * 1000)
    facts = {"status": status, "statusUpdatedAt": moment, "cwd": str(home.project), **more}
    path.write_text(json.dumps({**json.loads(path.read_text()), **facts}))
    return path


def test_every_state_in_order_from_any_folder(home):
    assert home.orc("status", "--short").stdout == "" and "Nothing" in home.orc("status").stdout
    home.steps(
        {"report": "blocked", "summary": "Which port?"},
        {"crash": 1},
        {"write": {"a": "x\n"}},
        {},
        {"until": "go"},
        {"until": "go"},
    )
    home.new("Blocked", "--run", code=3), home.new("Failed", "--run", code=1)
    home.new("Review", "--worktree", "--verify", "true", "--run"), home.new("Done", "--run")
    for number, title in ((5, "Killed"), (6, "Running")):
        child = home.start("run", home.new(title))
        home.wait_tool(f"TASK-00{number}")
        if title == "Killed":
            child.kill(), child.wait()
    home.new("Queued", "--queue"), home.new("Unbegun")
    asked = record(
        "assistant",
        [{"type": "tool_use", "id": "a", "name": "Bash", "input": {"command": "rm -r x"}}],
    )
    client(
        home,
        home.conversation("Asking", more=[asked]),
        "waiting",
        ago=700,
        waitingFor="permission prompt",
    )
    (
        client(home, home.conversation("Resting"), "idle"),
        client(home, orc.new_session_id(), "busy"),
    )
    assert states(home, cwd=home.home) == [
        ("waiting", "Asking"), ("waiting", "Blocked"), ("failed", "Failed"), ("interrupted", "Killed"), ("review", "Review"),
        ("idle", "Resting"), ("working", "Running"), ("working", "New session"), ("queued", "Queued"),
    ]  # fmt: skip
    short = "2 waiting · 1 failed · 1 interrupted · 1 review · 1 idle · 2 working · 1 queued\n"
    assert home.orc("status", "--short", cwd=home.home).stdout == short
    screen, rows = home.orc("status").stdout, home.json("status", cwd=home.home)
    assert all(
        text in screen
        for text in (
            "11m",
            "permission prompt: Bash rm -r x",
            "Which port?",
            "1 file, +1 -0 · verified",
        )
    )
    assert (
        screen.endswith("The 6 tasks shown cost $0.02 so far.\n")
        and "⚠" not in home.orc("list").stdout
    )
    assert set(home.json("list")[0]) < set(rows[0]) and rows[1]["waiting_for"] == "Which port?"
    home.run("sh", "-c", rows[4]["command"], cwd=home.home)
    assert "review" not in home.orc("status", "--short").stdout


def test_an_unreadable_task_is_reported(home):
    home.new()
    home.state_file().write_text("a: [")
    done = home.orc("status")
    assert "state.yaml" in done.stderr and "Nothing" not in done.stdout
    assert home.orc("status", "--short").stdout == "1 unreadable\n"


def test_a_record_that_names_a_pane_is_not_believed(home, terminal):
    screen = terminal()
    client(home, home.conversation("Mine"), "waiting", tmux="0:@0.%0")
    screen.run("orc jump")
    screen.wait("is not in tmux")
    assert "no agent has" in home.orc("jump", home.conversation("Closed"), code=1).stderr


def test_jump_attaches_from_outside_and_the_selector_takes_over(home, terminal):
    name, there, here = home.conversation("Mine"), terminal(), terminal()
    there.enter(f"echo Landed$?; sh -c 'echo $$ > {home.root}/pid; exec sleep 600'")
    pid = int(wait_for(lambda: (home.root / "pid").exists() and (home.root / "pid").read_text()))
    there.tmux("new-window")
    client(home, name, "waiting", pid)
    here.run("TMUX= orc jump")
    here.wait("Landed0")
    there.tmux("detach-client", "-s", "0")
    here.wait_exit(0)
    here.run("orc continue")
    assert "⚠" not in here.wait("● Live", "q quit")
    here.keys("Enter")
    here.wait("Jump to its terminal", "Fork it", "Take it over")
    here.keys("o")
    here.wait_exit(0)
    assert not orc.processes().start_token(pid) and home.calls()[-1]["args"] == ["--resume", name]


def ended(home, title, ago, *, closed=True, entrypoint="cli"):
    name = home.conversation(title)
    path, facts = home.transcript(name), {"entrypoint": entrypoint, "version": "2.1.358"}
    path.write_bytes(
        path.read_bytes()
        + jsonl(record("user", "Last", home.project, **facts), *[{"type": "cost-state"}] * closed)
    )
    os.utime(path, (time.time() - ago,) * 2)
    return name


def test_what_counts_as_cut_off(home):
    assert "nothing" in home.orc("reopen").stderr
    wanted = {
        ended(home, "A", 1000),
        ended(home, "B", 1001),
        ended(home, "Power cut", 5000, closed=False),
    }
    ended(home, "Ctrl+D", 20), ended(home, "Headless", 1000, entrypoint="sdk-cli")
    ended(home, "Earlier", 90_000), ended(home, "Earlier too", 90_000)
    client(home, ended(home, "Open", 1000, closed=False), "idle")
    left = {
        "display": "/exit",
        "sessionId": ended(home, "Left", 1000),
        "timestamp": int(time.time() - 1001) * 1000,
    }
    (home.config / "history.jsonl").write_bytes(jsonl(left))
    home.plant("status: running\n")
    assert {row["id"] for row in home.json("reopen")} == {*wanted, "TASK-001"}
    assert home.orc("reopen", "--print").stdout.count("&& claude --resume") == 3
    assert home.task()["status"] == "interrupted" and not home.calls()
    assert home.orc("reopen", env={"PATH": str(home.bin)}).stdout.count("&& claude --resume") == 3
    assert home.task()["status"] == "queued"


def test_real_three_agents_are_shown_reached_and_brought_back(real, terminal):
    screen, panes = terminal(size=(120, 40)), {}
    scripts = {"asking": "[[bash touch x]]", "busy": "[[think 3000]]", "resting": "", "left": ""}

    def by_word():
        return {
            real.json("log", row["id"])[0]["text"].split()[0]: row for row in real.json("status")
        }

    for word, script in scripts.items():
        panes[word] = screen.tmux(
            "new-window",
            "-P",
            "-F",
            "#{pane_id}",
            "-c",
            real.project,
            "claude --permission-mode default",
        ).strip()
        screen.wait("❯")
        screen.tell_claude(f"{word} {script} [[say R{word}]]")
        screen.wait({"asking": "Do you want", "busy": "esc to interrupt"}.get(word, f"● R{word}"))
    screen.tell_claude("/exit")
    wait_for(lambda: real.orc("status", "--short").stdout == "1 waiting · 1 unread · 1 working\n")
    rows = by_word()
    assert {w: r["state"] for w, r in rows.items()} == {
        "asking": "waiting",
        "resting": "unread",
        "busy": "working",
    }
    assert rows["asking"]["detail"] == "permission prompt: Bash touch x"
    names = {row["id"] for row in rows.values()}

    screen.tmux("select-window", "-t", ":0")
    outer = terminal(size=(120, 40))
    outer.enter(f"TMUX= {' '.join(screen.base)} attach")
    wait_for(lambda: screen.tmux("list-clients"))
    screen.enter("orc jump")
    outer.wait("Do you want")

    def reopened(screen):
        assert {row["id"] for row in real.json("reopen")} == names
        screen.run("orc reopen")
        screen.wait("Reopen which?")
        screen.enter("")
        screen.wait_exit(0)
        wait_for(lambda: {r["id"] for r in real.json("status") if r["state"] == "idle"} == names)
        windows = screen.tmux("list-windows", "-F", "#{window_id}").split()[1:]
        wait_for(
            lambda: all(
                f"[[say R{w}]]" in "".join(screen.screen("-t", each) for each in windows)
                for w in rows
            )
        )
        assert len(windows) == 3 and real.json("reopen") == []
        return [row["pid"] for row in real.json("status")]

    for row in rows.values():
        os.kill(row["pid"], signal.SIGKILL)
    wait_for(lambda: len(screen.tmux("list-windows").splitlines()) == 1)
    pids = reopened(screen)
    screen.close()
    wait_for(lambda: not any(map(orc.processes().start_token, pids)))
    screen = terminal(size=(120, 40))
    reopened(screen)
    for window, leaving in (
        ("1", "/exit"),
        ("2", None),
    ):  # what the first kill left still lies there
        screen.tmux("select-window", "-t", f":{window}")
        screen.wait("❯")
        if leaving:
            screen.tell_claude(leaving)
        else:
            screen.keys("C-d", "C-d")
        wait_for(lambda window=window: len(real.json("status")) == 3 - int(window))
    assert real.json("reopen") == []


@pytest.mark.real
def test_real_codex_tells_that_it_works(home):
    with Client(home, "codex", "0.177.3") as codex:
        home.spawn(
            *codex.headless(
                ["--dangerously-bypass-approvals-and-sandbox"], "Busy [[bash sleep 600]]"
            )
        )
        wait_for(
            lambda: any(
                state == "working" and name.startswith("Busy") for state, name in states(home)
            )
        )


def test_queued_rows_stand_in_the_order_in_which_they_will_run(home):
    for number in range(1, 5):
        home.new(f"Job {number}")
    home.orc("queue", "add", 3, 1, 4, 2)
    assert states(home) == [("queued", f"Job {number}") for number in (3, 1, 4, 2)]
