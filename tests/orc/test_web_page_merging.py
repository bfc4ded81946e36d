"""Verify commands, merges and their undoing, in Chromium."""

from pathlib import Path

import pytest
from support.captures import Capture
from support.home import wait_for
from support.web import ENTER, Server, row, settle


@pytest.fixture
def page(home, browser):
    return browser.log_in(Server(home))


def worked(home, files, *flags):
    home.steps({"write": files})
    return Path(home.task(home.new("Go", "--worktree", *flags, "--run"))["directory"])


def undo_row(words):
    return f"//dialog[@open]//*[contains(@class, 'change')][contains(., '{words}')]"


def test_a_stale_pass_is_shown_and_a_failing_verify_command_is_fixed_by_the_agent(home, page):
    path = worked(home, {"new": "good\n"}, "--verify", "! grep bad new")
    page.wait("1 file, +1 -0 · verified")
    (path / "new").write_text("good\nbad by hand\n")
    page.wait("1 file, +2 -0 · changed since it was verified")
    page.menu("Merge…"), page.choose("Merge")
    assert "--resolve" not in page.wait("Not merged", "bad by hand", "Merge without verifying")
    assert not (home.project / "new").exists()
    home.steps({"write": {"new": "fixed\n"}})
    page.choose("Have its agent resolve it")
    page.until(lambda: page.rows(".fold") == {"Go": "Merged: Review"}), settle(home)
    assert (home.project / "new").read_text() == "fixed\n"
    assert "bad by hand" in home.calls()[-1]["prompt"]

    page.click("Review", row("Go"))
    page.wait("This task is merged.", "Verified")
    (path / "new").write_text("bad again\n")
    assert "Verified" not in page.wait("Changed since it was verified", "bad again")
    page.click("Merge"), page.choose("Merge"), page.choose("Merge without verifying")
    wait_for(lambda: (home.project / "new").read_text() == "bad again\n")


def test_without_a_worktree_edits_by_hand_are_shown_and_make_the_pass_stale(home, page):
    home.steps({"write": {"new": "by the agent\n"}})
    home.new("Go", "--verify", "true", "--run")
    page.click("Review", row("Go"))
    page.wait("Verified", "by the agent")
    (home.project / "README").write_text("by hand\n")
    page.wait("Changed since it was verified", "Edited since the task stopped", "by hand")
    assert page.texts(".file-list :is(h3, .path)")[::2] == ["new", "README"]
    assert "Merge" not in page.texts("button")


def test_a_conflict_is_resolved_from_its_row(home, page):
    worked(home, {"README": "task\n"})
    page.wait("1 file, +1 -1")
    (home.project / "README").write_text("mine\n"), home.commit("Mine")
    page.menu("Merge…"), page.choose("Merge")
    assert "--resolve" not in page.wait("Not merged", "README.\nTo resolve it by hand")
    page.choose("Cancel")
    page.wait("conflict in README")
    page.until(lambda: page.rows() == {"Go": "Failed: Resolve"})
    home.steps({"write": {"README": "both\n"}})
    page.click("Resolve", row("Go")), page.choose("Have its agent resolve it")
    page.wait("Merged", "Nothing needs you"), settle(home)
    assert (home.project / "README").read_text() == "both\n"


def test_a_wrong_verify_command_is_changed_or_dropped(home, page):
    home.new("Go", "--verify", "true\ntest -e missing", "--run", code=3)
    page.until(lambda: page.texts(".item .step") == ["Resume"] and "twice" in page.text())
    assert "--verify" not in page.text()
    page.visit("/tasks/1")
    reason = "Its verify command failed with exit status 1 twice"
    assert "Your answer" not in page.wait("Waiting", "Not verified", reason, "implement phase")
    assert not page.texts(".track .done")
    page.click("Change")
    assert page.until(lambda: page.value("dialog[open] [name]")) == "true\ntest -e missing"
    page.retype("verify", "test -e README" + ENTER)
    page.wait("Follow up", "Verified"), settle(home)
    assert home.task()["verify"] == "test -e README"
    page.click("Change"), page.retype("verify", ""), page.choose("Save and run")
    wait_for(lambda: home.task()["verify"] is None, pause=0.15)
    home.wait_status("completed")
    page.until(lambda: "test -e" not in "".join(page.texts("aside .facts")))


def test_a_merged_task_stays_merged_and_an_undo_over_later_edits_shows_them_first(home, page):
    path = worked(home, {"new": "x\n"})
    home.steps({"write": {"new": "y\n"}})
    home.orc("resume", 1, "--message", "Again"), home.orc("merge", 1)
    page.visit("/tasks/1")
    home.steps({"summary": "It is a y."})
    page.type("//textarea", "What is it?"), page.click("Send")
    page.until(lambda: page.texts("aside .prose") == ["It is a y."])
    page.until(lambda: page.texts(".meta .badge") == ["Merged"]), settle(home)
    assert "Merge" not in page.texts("button") and home.task()["merged"]
    names = page.texts(".checkpoint .cut")
    assert len({name.partition(" ")[2] for name in names}) == len(names) > 2

    page.on("//*[span = '1. start']/button", "click"), page.choose("Rewind")
    page.wait("Rewound TASK-001.")
    (path / "new").write_text("by hand\n")
    page.click("Undo")
    assert "force" not in page.wait("What has changed since is saved first")
    assert (path / "new").read_text() == "by hand\n"
    page.choose("Undo it")
    page.wait("The rewind was undone.")
    assert (path / "new").read_text() == "y\n"


def test_only_what_can_be_undone_is_offered_each_with_its_preview(home, page):
    worked(home, {"old": "x\n"}), home.orc("merge", 1)
    worked(home, {"new": "x\n"}), home.orc("merge", 2)
    capture = Capture(home, "1.19.5-base-url-swap")
    home.orc("rm", home.new("Dropped")), home.orc("repair", capture.id)
    page.until(lambda: page.script("return overview.undoable.length") == 4)
    page.click("History"), page.choose("1 change cannot be undone now")
    page.wait("TASK-001's merge has later commits on top")
    assert page.texts(".change:has(button) b") == ["Repaired ", "Removed ", "Merged "]

    page.click("Undo…", undo_row("Repaired Work on the demo project"))
    assert page.until(lambda: page.texts("dialog[open] pre"))[0] and capture.health() == "healthy"
    page.choose("Undo it")
    page.wait("The repair was undone.")
    assert capture.health() == "stuck"

    page.visit("/tasks/3")
    page.wait("TASK-003 was removed", "Dropped")
    page.click("Restore it"), page.choose("Undo it")
    page.wait("The task is restored.", "Transcript")

    page.visit("/tasks/2")
    page.until(lambda: page.script("return overview.loaded"))
    page.menu("Undo a change…"), page.click("Undo…", undo_row("Merged TASK-002 Go"))
    assert "new" in page.until(lambda: page.texts("dialog[open] pre"))[0]
    page.choose("Undo it")
    page.wait("The merge was undone."), settle(home)
    assert not (home.project / "new").exists()

    home.orc("rm", 2, "--force")
    page.click("Restore it"), page.choose("Undo it")
    page.wait("Transcript", "Checkpoints")
