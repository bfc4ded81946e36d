"""Checks, merges and their undoing, in Chromium."""

from pathlib import Path

import pytest
from support.captures import Capture
from support.home import wait_for
from support.web import ENTER, Server, card, row, settle


@pytest.fixture
def page(home, browser):
    return browser.log_in(Server(home))


def worked(home, files, *flags):
    home.steps({"write": files})
    return Path(home.task(home.new("Go", "--worktree", *flags, "--run"))["directory"])


def undoable(words):
    return f"//*[contains(@class, 'undoable')][contains(., '{words}')]"


def test_a_stale_pass_is_shown_and_the_agent_fixes_a_failing_verify_command(home, page):
    path = worked(home, {"new": "good\n"}, "--verify", "! grep bad new")
    page.wait("✓ Check passed", "1 file, +1 -0 · verified")
    (path / "new").write_text("good\nbad by hand\n")
    text = page.wait("Changed since the check", "1 file, +2 -0 · changed since it was verified")
    assert "heck passed" not in text
    page.click("Merge", card("TASK-001"))
    page.wait("Not merged", "bad by hand")
    assert not (home.project / "new").exists()
    home.steps({"write": {"new": "mended\n"}})
    page.choose("Have its agent resolve it")
    page.wait("· merged"), settle(home)
    assert (home.project / "new").read_text() == "mended\n"
    assert "bad by hand" in home.calls()[-1]["prompt"]


def test_a_pass_goes_stale_without_a_worktree_too(home, page):
    home.new("Go", "--verify", "true", "--run")
    page.wait("✓ Check passed", "no change · verified")
    (home.project / "README").write_text("by hand\n")
    page.wait("Changed since the check", "· changed since it was verified")


def test_a_conflict_is_resolved_from_its_row(home, page):
    worked(home, {"README": "task\n"})
    page.wait("1 file, +1 -1")
    (home.project / "README").write_text("mine\n"), home.commit("Mine")
    page.click("Review", row("Go")), page.choose("Merge")
    page.wait("Not merged", "README")
    page.choose("Cancel")
    page.wait("conflict in README")
    home.steps({"write": {"README": "both\n"}})
    page.click("Resolve", row("Go")), page.choose("Have its agent resolve it")
    page.wait("· merged", "Nothing needs you"), settle(home)
    assert (home.project / "README").read_text() == "both\n"


def test_a_wrong_verify_command_is_changed_or_dropped(home, page):
    home.new("Go", "--verify", "true\ntest -e missing", "--run", code=3)
    page.visit("/tasks/1")
    assert "Your answer" not in page.wait("Blocked", "Check has not passed")
    page.click("Change")
    assert page.until(lambda: page.value("dialog[open] [name]")) == "true\ntest -e missing"
    page.retype("verify", "test -e README" + ENTER)
    page.wait("Completed", "✓ Check passed"), settle(home)
    assert home.task()["verify"] == "test -e README"
    page.click("Change"), page.retype("verify", ""), page.choose("Change it and go on")
    wait_for(lambda: home.task()["verify"] is None, pause=0.15)
    home.wait_status("completed")
    page.until(lambda: "test -e" not in "".join(page.texts("aside .facts")))


def test_a_merged_task_stays_merged_and_its_checkpoints_have_distinct_names(home, page):
    worked(home, {"new": "x\n"})
    home.steps({"write": {"new": "y\n"}})
    home.orc("resume", 1, "--message", "Again"), home.orc("merge", 1)
    page.visit("/tasks/1")
    page.wait("(merged)")
    home.steps({"summary": "It is a y."})
    page.type("//textarea", "What is it?"), page.click("Send")
    page.until(lambda: page.texts("aside .prose") == ["It is a y."])
    page.wait("Follow up", "(merged)")
    assert "Merge" not in page.texts("button") and home.task()["merged"]
    names = page.texts("[data-key=checkpoints] .row > span:first-child")
    assert len({name.partition(" ")[2] for name in names}) == len(names) > 2


def test_an_undo_over_later_changes_shows_them_first(home, page):
    path = worked(home, {"new": "x\n"})
    page.visit("/tasks/1")
    page.on("//*[span = '1. start']/button", "click"), page.choose("Rewind")
    page.wait("Can be undone")
    (path / "new").write_text("by hand\n")
    page.click("Undo")
    assert "force" not in page.wait("What has changed since is saved first")
    assert (path / "new").read_text() == "by hand\n"
    page.choose("Undo it")
    home.wait_status("completed"), settle(home)
    assert (path / "new").read_text() == "x\n"


def test_what_can_be_undone_is_listed_with_its_preview(home, page):
    worked(home, {"new": "x\n"})
    capture = Capture(home, "1.19.5-base-url-swap")
    home.orc("merge", 1), home.orc("rm", home.new("Dropped"))
    page.wait("Can be undone: 2")
    home.orc("repair", capture.id)
    page.click("Can be undone: 3")

    page.click("Undo…", undoable("Repaired Work on the demo project"))
    assert page.until(lambda: page.texts("dialog[open] pre"))[0] and capture.health() == "healthy"
    page.choose("Undo it")
    wait_for(lambda: capture.health() == "stuck", pause=0.15)

    page.click("Undo…", undoable("Removed TASK-002 Dropped")), page.choose("Undo it")
    page.until(lambda: "Dropped" in page.texts("article h3"))

    page.click("Go", card("TASK-001"))
    page.click("Undo…", "//aside" + undoable("Merged TASK-001 Go"))
    assert "new" in page.until(lambda: page.texts("dialog[open] pre"))[0]
    assert (home.project / "new").exists()
    page.choose("Undo it")
    page.wait("The merge was undone.")
    page.until(lambda: "Can be undone" not in page.text())
    assert not (home.project / "new").exists()

    home.orc("rm", 1, "--force")
    page.wait("TASK-001 was removed")
    page.click("Undo…", undoable("Removed TASK-001")), page.choose("Undo it")
    page.wait("Transcript", "Checkpoints")
