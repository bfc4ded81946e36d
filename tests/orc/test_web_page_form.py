"""The form for a new task, in Chromium: what it shows is what runs."""

import sys

import pytest
from support.home import ROOT
from support.web import Server, card, other_project, row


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
    assert shown(page) == ["Bash", "opus", "test -e README"]
    page.retype("title", "Bare"), pick(page, "weight", "trivial"), page.click("Worktree")
    for name in ("allow", "model", "verify"):
        page.retype(name, "")
    page.post("/refresh")
    page.until(lambda: shown(page) == ["", "", ""])
    page.click("Run now")
    page.wait("Completed")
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
    page.wait("No changes.")
    task = home.json("show", 1, cwd=other)
    assert (task["allow"], task["model"], task["verify"]) == ([], None, "true\ntrue")
    assert shown(page) == ["Bash", "opus", "test -e README"]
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


def test_it_chooses_the_agents_and_one_may_report_no_cost(home, page):
    assert "At its usage limit" in page.text() and page.value("[name=agent]") == "claude"
    home.steps({"write": {"new": "x\n"}, "summary": "By Codex."})
    page.retype("title", "Go"), page.retype("model", ""), pick(page, "weight", "trivial")
    pick(page, "agent", "codex"), pick(page, "agent1", "claude")
    page.wait("Codex runs any command")
    page.click("Run now")
    text = page.wait("By Codex.", "Check passed", "1 file, +1 -0")
    assert home.task()["agents"] == ["codex", "claude"] and not home.calls()
    assert "$" not in text and "NaN" not in text and "null" not in text
    assert [page.value("[name=agent]"), page.value("[name=agent1]")] == ["codex", "claude"]
    page.click("Go", card("TASK-001"))
    page.wait("not reported", "Codex, Claude Code", "Codex's summary", "Codex runs any command")
