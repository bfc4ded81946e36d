"""Pausing, resuming and taking over tasks in Chromium, as the hand-over specification asks."""

import re

import pytest
from support.claude_provider import prompts
from support.home import wait_for
from support.web import ENTER, TITLE, Server, settle

import orc

WAIT = {"until": "go"}


@pytest.fixture
def server(home, browser):
    return browser.log_in(Server(home)).server


def running(home):
    home.new("Fix auth timeout bug")
    home.steps(WAIT)
    home.orc("run", 1, "--detach")
    home.wait_tool()
    return home.task()["session_id"]


def test_an_edited_task_shows_its_settings_before_it_runs(home, browser, server):
    home.new("Go", "--verify", "true")
    home.state_file().write_text(home.state_file().read_text() + "allow: [Bash]\n")
    browser.wait("needs your approval")
    browser.click("Approve")
    browser.wait("Allowed tools: Bash", "Verify command: true")
    assert not home.calls()
    browser.click("Approve and run")
    home.wait_status("completed")


def test_pause_shows_the_card_whose_session_is_copied_resumed_and_continued(home, browser, server):
    session = running(home)
    browser.menu("Pause")
    browser.wait("Paused just now", session, "Open in Claude", "trivial", "implement", "$0.01")
    for labels, copied in (
        (["Copy Session ID"], session),
        (["Open in Claude"], f"cd {home.project} && claude --resume {session}"),
        (["Resume", "Copy CLI Command"], "resume TASK-001"),
        (["Resume", "Copy Claude Session ID"], session),
    ):
        for label in labels:
            browser.click(label)
        wait_for(lambda copied=copied: browser.clipboard().endswith(copied))
    browser.click("Resume")
    browser.wait("Paused at: implement phase, iteration 1")
    browser.choose("Resume in UI")
    browser.wait("no change"), settle(home)
    browser.menu("Send a message…")
    browser.type("//dialog//textarea", "One more thing")
    browser.click("Send")
    wait_for(lambda: len(home.calls()) == 3)
    assert (
        all(session in call["args"] for call in home.calls())
        and "One more thing" in home.calls()[2]["prompt"]
    )


def test_concurrent_access_warning(home, browser, server):
    running(home)
    browser.open(f"{server.url}/tasks/TASK-001")  # with no token in it
    browser.menu("Take over…")
    browser.wait("Task is currently running")
    browser.click("Force takeover")
    browser.wait("Completed")


def test_a_blocked_task_text_stays_text_diff_and_rewind(home, browser, server):
    evil = "<img src=x onerror=alert(1)><script>alert(1)</script>"
    home.steps(
        {
            "say": f"See `{evil}`\n```\ncode\n```",
            "write": {"page": evil},
            "denied": ["make"],
            "report": "blocked",
            "summary": "Which one?",
        }
    )
    home.new(evil, "--run", code=3)
    wait_for(lambda: "Needs you" in browser.script("return document.title"))
    browser.click(evil)
    browser.wait("Your answer", "Denied.")
    assert browser.script(
        "return [...document.querySelectorAll('.log .prose pre, .log details.tool[open]')].map(n => n.innerText)"
    ) == ["```\ncode\n```"]
    browser.click("Changes")
    browser.until(lambda: browser.texts(".line .code") == [f"+{evil}"])
    assert browser.script("return document.querySelectorAll('main img, main script').length") == 0
    browser.click("Transcript"), browser.type("//textarea", "The first")
    browser.click("Send")
    browser.wait("Follow up")
    assert "The first" in home.calls()[1]["prompt"]
    wait_for(lambda: "Needs you" not in browser.script("return document.title"))
    settle(home)
    browser.on("//*[span = '1. start']/button", "click")
    browser.wait("delete")
    browser.choose("Rewind")
    wait_for(lambda: not (home.project / "page").exists())
    browser.click("Undo")
    browser.wait("The rewind was undone.")
    assert (home.project / "page").exists()
    browser.menu("Remove…"), browser.choose("Remove")
    browser.wait("No tasks yet")


def test_a_lost_session_is_started_afresh_or_rewound_even_after_a_question(home, browser, server):
    def lose():
        settle(home)
        for path in list(home.root.rglob(f"{home.task()['session_id']}.jsonl")):
            path.unlink()

    running(home), home.orc("pause", 1), lose()
    home.steps({"write": {"a": "x"}, "report": "blocked", "summary": "Which port?"})
    browser.visit("/tasks/1")
    browser.click("Resume"), browser.choose("Resume in UI")
    browser.choose("Start fresh from current phase")
    browser.wait("Starting fresh from implement phase", "Your answer"), lose()
    browser.type("//textarea", "Take 8080"), browser.click("Send")
    browser.choose("Rewind to previous checkpoint"), browser.choose("Rewind")
    browser.wait("Follow up")
    assert "Take 8080" in home.calls()[-1]["prompt"]


def test_on_a_phone_in_the_dark_every_screen_fits(home, browser, server):
    light = browser.script("return getComputedStyle(document.body).backgroundColor")
    browser.emulate(360, 700, "dark")
    assert browser.script("return getComputedStyle(document.body).backgroundColor") != light
    wide = "w" * 200
    question = {"report": "blocked", "summary": "Which port?\n" * 30}
    home.steps({**question, "say": f"{wide}\n" * 40, "write": {wide: wide}})
    browser.click("Worktree"), browser.type(TITLE, wide + ENTER)
    session = home.wait_status("blocked")["session_id"]
    for path, text, controls in (
        ("/", "Answer", [".step"]),
        ("/tasks/1", "Your answer", [".answer textarea", ".answer button"]),
        ("/tasks/1?tab=changes", "@@", [".merge-button"]),
        ("/sessions", "Today", [".session"]),
        (f"/sessions/{session}", "Reply", [".back", ".reader .primary"]),
    ):
        browser.visit(path)
        browser.wait(text, "wwww")
        assert browser.script("return document.documentElement.scrollWidth") <= 360, path
        assert all(map(browser.in_sight, controls)), path
    browser.emulate(1280, 800, "dark"), browser.visit("/tasks/1")
    browser.wait("Your answer")
    assert browser.in_sight(".answer textarea")


def test_without_the_token_it_says_what_to_do(home, browser):
    server = Server(home)
    browser.open(server.url)
    browser.wait("This browser needs the link")
    browser.open(server.link)
    browser.wait("No tasks yet")
    assert browser.script("return location.hash") == ""


def test_real_start_in_the_page_and_finish_in_a_terminal(real, browser, server):
    browser.type(TITLE, "Go [[if in its spec phase: loop stop]] [[say Finished here]]")
    assert not browser.script("return document.querySelector('[name=worktree]').checked")
    browser.click("Worktree")
    browser.on("//select[@name='weight']/option[@value='small']", "click")
    browser.click("Run now")
    wait_for(real.events)
    real.wait_tool()
    browser.menu("Pause")
    browser.wait("Paused just now")
    task = real.task()
    assert task["directory"] == f"{real.project}/.claude/worktrees/{task['worktree']}"
    browser.open(f"{server.url}/tasks/TASK-001")
    real.run("touch", "stop", cwd=task["directory"])
    real.orc("resume", 1)
    browser.wait("Follow up", "test · iteration 1")
    assert len(prompts(real.provider.requests(task["session_id"])[-1])) == 2


def test_real_start_in_a_terminal_restart_the_server_and_pause_in_the_page(
    real, browser, server, terminal
):
    real.new("Go [[loop stop]]")
    screen = terminal(size=(150, 200))
    screen.run("orc run 1")
    browser.open(re.search(r"Monitor in browser: (\S+)", screen.wait("Press Ctrl+C"))[1])
    browser.wait("sleep 0.3")
    server.stop()
    browser.wait("Reconnecting")
    real.wait_tool(after=len(real.events()) + 2)
    Server(real, server.port)
    browser.wait("Live")
    browser.click("Pause")
    screen.wait_exit(3)
    calls = [
        str(e["offset"])
        for e in orc.TaskStore(str(real.project)).events("TASK-001", 0)[0]
        if e["type"] == "tool"
    ]
    wait_for(
        lambda: (
            browser.script(
                "return [...document.querySelectorAll('.tool')].map(n => n.dataset.offset)"
            )
            == calls
        )
    )


def test_after_a_takeover_the_terminal_says_so(home):
    home.steps({"until": "go"})
    child = home.start("run", home.new())
    home.wait_tool()
    home.orc("resume", 1, "--force")
    output = child.communicate()[0]
    assert "taken over" in output and "is paused" not in output
