"""The page, in Chromium."""

import re

import pytest
from support.claude_provider import prompts
from support.home import wait_for
from support.web import Server

import orc

WAIT = {"until": "go"}
TITLE = "//textarea[@name='title']"


@pytest.fixture
def server(home, browser):
    server = Server(home)
    browser.open(server.link)
    browser.wait("No tasks yet")
    return server


def running(home):
    home.new("Fix auth timeout bug")
    home.steps(WAIT)
    home.orc("run", 1, "--detach")
    home.wait_tool()
    return home.task()["session_id"]


def test_pause_shows_session_id(home, browser, server):
    session = running(home)
    browser.click("Pause")
    browser.wait("Paused just now", session)


def test_an_edited_task_shows_its_settings_before_it_runs(home, browser, server):
    home.new("Go", "--verify", "true")
    home.state_file().write_text(home.state_file().read_text() + "allow: [Bash]\n")
    browser.wait("needs your approval")
    browser.click("Approve…")
    browser.wait("Allowed tools: Bash", "Verify command: true")
    assert not home.calls()
    browser.click("Approve and run")
    home.wait_status("completed")


def test_session_info_in_paused_card_and_copy_session_id(home, browser, server):
    session = running(home)
    home.orc("pause", 1)
    browser.wait("Open in Claude", "trivial", "implement", "Resume", "$0.01")
    for labels, copied in (
        (["Copy Session ID"], session),
        (["Open in Claude"], f"cd {home.project} && claude --resume {session}"),
        (["Resume", "Copy CLI Command"], "resume TASK-001"),
        (["Resume", "Copy Claude Session ID"], session),
    ):
        for label in labels:
            browser.click(label)
        wait_for(lambda copied=copied: browser.clipboard().endswith(copied))


def test_resume_continues_execution_and_continue_follows_up(home, browser, server):
    session = running(home)
    browser.click("Pause")
    browser.click("Resume")
    browser.wait("Paused at: implement phase, iteration 1")
    browser.click("Resume in UI")
    browser.click("Continue")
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
    browser.click("Resume")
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
    browser.wait(f"+{evil}")
    assert browser.script("return document.querySelectorAll('main img, main script').length") == 0
    browser.type("//textarea", "The first")
    browser.click("Send")
    browser.wait("Follow up")
    assert "The first" in home.calls()[1]["prompt"]
    wait_for(lambda: "Needs you" not in browser.script("return document.title"))
    browser.on("//*[span = '1. start']/button", "click")
    browser.wait("delete")
    browser.click("Rewind")
    wait_for(lambda: not (home.project / "page").exists())
    browser.click("Remove")
    browser.click("Remove")
    browser.wait("No tasks yet")


def test_the_lost_session_choices(home, browser, server):
    session = running(home)
    home.orc("pause", 1)
    for path in list(home.root.rglob(f"{session}.jsonl")):
        path.unlink()
    browser.open(f"{server.url}/tasks/1")
    browser.click("Resume")
    browser.click("Resume in UI")
    browser.wait("Rewind to previous checkpoint")
    browser.click("Start fresh from current phase")
    browser.wait("Starting fresh from implement phase")


def test_the_sessions_view(home, browser, server):
    name = home.conversation("Why are rows skipped?", reply="A quokka ate them.")
    home.conversation("Stale", home.project / "gone")
    browser.click("Sessions")
    browser.wait("⚠ Directory not found")
    browser.type("//input[@type='search']", "quokka")
    assert "Stale" not in browser.wait("“A quokka ate them.”")
    browser.click("Why are rows skipped?")
    browser.click("Copy resume command")
    assert wait_for(browser.clipboard) == f"cd {home.project} && claude --resume {name}"


def test_by_keyboard_at_a_phones_width_in_the_dark(home, browser, server):
    light = browser.script("return getComputedStyle(document.body).backgroundColor")
    browser.emulate(360, 700, "dark")
    assert browser.script("return getComputedStyle(document.body).backgroundColor") != light
    browser.type(TITLE, "w" * 200 + "\ue007")  # Enter
    browser.wait("Completed")
    for path in ("/", "/tasks/1", "/sessions"):
        browser.open(server.url + path)
        browser.wait("wwww")
        assert browser.script("return document.documentElement.scrollWidth") <= 360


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
    browser.click("Run now")
    wait_for(real.events)
    real.wait_tool()
    browser.click("Pause")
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
