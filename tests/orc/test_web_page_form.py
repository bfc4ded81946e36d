"""The form for a new task, in Chromium: what it shows is what runs."""

import sys

import pytest
from support.home import ROOT
from support.web import ENTER, SHIFT, TITLE, Server, other_project, row, settle


@pytest.fixture
def page(home, browser):
    home.program("codex", f'exec "{sys.executable}" -S "{ROOT}/tests/support/fake_codex.py" "$@"')
    for name, value in (("allow", "Bash"), ("model", "opus"), ("verify", "test -e README")):
        home.git("config", f"orc.{name}", value)
    return browser.log_in(Server(home))


def shown(page):
    return [page.value(f"[name={name}]") for name in ("allow", "model", "verify")]


def pick(page, name, value):
    page.on(f"//select[@name='{name}']/option[@value='{value}']", "click")


def test_an_emptied_default_stays_empty_and_the_worktree_switch_stays_on(home, page):
    assert shown(page) == ["Bash", "opus", "test -e README"] and "Run now" not in page.text()
    page.click("Worktree"), page.retype("title", "Bare")
    for name in ("allow", "model", "verify"):
        page.retype(name, "")
    page.post("/refresh")
    page.until(lambda: shown(page) == ["", "", ""])
    page.click("Run now")
    assert "Run now" not in page.wait("nothing to merge")
    task = home.task()
    assert (task["allow"], task["model"], task["verify"]) == ([], None, None) and task["worktree"]
    assert not {"Bash", "opus"} & set(home.calls()[0]["args"])

    assert shown(page) == ["Bash", "opus", "test -e README"]
    page.retype("title", "Usual"), page.click("Queue")
    page.wait("TASK-002")
    task = home.task(2)
    assert (task["allow"], task["model"]) == (["Bash"], "opus") and task["worktree"]


def test_another_repository_has_its_own_defaults(home, page):
    other = other_project(home)
    home.git("config", "orc.verify", "true\ntrue", cwd=other)
    page.retype("title", "Theirs"), page.retype("directory", str(other))
    page.until(lambda: shown(page) == ["", "", "true\ntrue"])
    page.click("Run now")
    page.click("Review", row("Theirs"))
    page.wait("No changes")
    task = home.json("show", 1, cwd=other)
    assert (task["allow"], task["model"], task["verify"]) == ([], None, "true\ntrue")
    page.click("Tasks")
    page.until(lambda: shown(page) == ["Bash", "opus", "test -e README"])
    assert page.server.call("GET", "/api/tasks") == []


def test_its_errors_name_fields_and_no_flags(home, page):
    def refusal():
        page.click("Run now")
        (text,) = page.until(lambda: page.texts("dialog[open] [role=alert]"))
        page.choose("Close")
        assert "--" not in text
        return text

    empty = home.root / "empty"
    home.git("init", "-q", empty)
    page.retype("title", "Go"), page.retype("allow", "Bash(make")
    assert refusal().startswith("Allowed tools should be")
    page.retype("allow", ""), page.retype("budget", "2"), pick(page, "agent", "codex")
    assert refusal().startswith("Codex cannot honour Budget in USD.")
    page.retype("budget", ""), page.click("Worktree"), page.retype("directory", str(empty))
    page.until(lambda: shown(page) == ["", "", ""])
    assert "a worktree starts from a commit" in refusal()
    assert not list(home.root.glob("*/.orc/tasks/*")) and page.value("[name=title]") == "Go"


def test_the_default_model_goes_only_to_its_own_agent_and_one_may_report_no_cost(home, page):
    home.steps({"write": {"new": "x\n"}, "summary": "By Codex."})
    page.retype("title", "Go")
    page.wait("Model for Claude Code", "At its usage limit")
    pick(page, "agent", "codex"), pick(page, "agent1", "claude")
    page.wait("Model for Codex", "applies only to the first agent", "Codex runs any command")
    page.click("Run now")
    text = page.wait("1 file, +1 -0 · verified")
    task = home.task()
    assert (task["agents"], task["model"]) == (["codex", "claude"], None) and not home.calls()
    assert "$" not in text and "NaN" not in text and "null" not in text
    assert [page.value(f"[name={name}]") for name in ("agent", "agent1")] == ["codex", "claude"]
    page.click("Go", row("Go"))
    page.wait("Not reported", "Codex, Claude Code", "Codex's summary", "Codex runs any command")
    assert home.task(home.new("Theirs", "--agent", "codex"))["model"] is None
    assert home.task(home.new("Ours", "--agent", "claude,codex"))["model"] == "opus"


def test_two_quick_clicks_make_one_task_and_its_warnings_are_shown(home, page):
    home.steps(default={"until": "go"})
    page.type(TITLE, "Once")
    page.hold("/api/tasks?")
    page.click("Queue"), page.click("Run now"), page.release()
    page.until(lambda: page.rows() == {"Once": "Working: Follow"})
    assert len(page.server.call("GET", "/api/tasks")) == 1

    page.type(TITLE, "Beside it"), page.click("Run now")
    page.wait("TASK-001 is running in the same directory")
    (home.project / "draft").write_text("x")
    page.type(TITLE, "Apart"), page.click("Worktree"), page.click("Run now")
    page.wait("without your uncommitted files: draft")
    (home.project / "draft").rename(home.project / "sketch")
    page.type(TITLE, "Later"), page.click("Queue")
    page.wait("without your uncommitted files: sketch")
    home.release()


def test_what_was_typed_is_not_lost(home, page):
    page.type(TITLE, f"One{SHIFT}{ENTER}{SHIFT}Two")
    page.retype("budget", "lots")
    page.click("Sessions"), page.click("Tasks"), page.click("Run now")
    page.wait("Budget in USD should be a number")
    page.choose("Close"), page.retype("budget", "5")
    home.steps({"report": "blocked"}, {"report": "blocked"})
    page.click("Run now")
    page.wait("Waiting")
    assert home.task()["title"] == "One\nTwo" and page.value("[name=budget]") == ""

    page.visit("/tasks/1")
    page.type("//textarea", "Typed first"), page.menu("Resume…")
    assert page.until(lambda: page.texts("dialog[open] pre")) == ["Typed first"]
    page.choose("Resume in UI")
    page.until(lambda: len(home.calls()) == 2), home.wait_status("blocked"), settle(home)
    page.type("//textarea", "Take 8080"), page.menu("Queue")
    page.wait("Follow up"), settle(home)
    assert "Typed first" in home.calls()[1]["prompt"] and "Take 8080" in home.calls()[2]["prompt"]
    assert page.value("textarea") == ""

    home.pretend_open(home.task()["session_id"])
    page.menu("Send a message…"), page.type("//dialog//textarea", "Keep me"), page.choose("Send")
    page.wait("is open in Claude Code")
    assert page.value("dialog textarea") == "Keep me"
