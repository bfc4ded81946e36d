"""Reviewing a task's changes in Chromium."""

import shutil
from pathlib import Path

import pytest
from support.home import wait_for
from support.web import CONTROL, DOWN, ENTER, ESCAPE, TAB, Server, row, settle

FOLLOW_UP = """Please address these review comments.

README:1 (removed line)
> hello
Keep this.

src/app.py:2
> b = 2
Why 2?

Thanks."""


@pytest.fixture
def page(home, browser):
    return browser.log_in(Server(home))


def test_a_change_is_reviewed_commented_on_and_merged_by_keyboard_alone(home, page):
    home.steps({"write": {"README": "hi\n", "src/app.py": "a = 1\nb = 2\n"}})
    home.new("Go", "--worktree", "--run")
    page.wait("2 files")
    page.press("j", TAB, ENTER)
    page.wait("b = 2")
    assert page.texts(".file-list .path") == ["README", "src/app.py"]
    assert page.texts(".line .number") == ["1", "", "", "1", "", "1", "", "2"]
    assert page.texts("main .primary") == ["Merge"] and page.in_sight(".push-button")

    page.press("j", "c")
    assert page.texts(".comment .cut") == ["Comment on README:1 (removed line)"]
    page.press(ESCAPE, "n", "c")  # On a file's header, it comments on the first line.
    assert page.texts(".comment .cut") == ["Comment on src/app.py:1"]
    page.press(ESCAPE, "p", "n", "j", DOWN, "c", *"Why 2?", CONTROL + ENTER)
    page.press("k", "c", ESCAPE)  # An empty comment is dropped.
    page.press("p", "j", ENTER, *"Keep this.", ESCAPE)
    page.post("/refresh")
    page.wait("Send 2 comments", "Comment on src/app.py:2")
    home.steps({"write": {"src/app.py": "a = 1\nb = 3\n"}})
    page.press("s", *"Thanks.", ESCAPE)  # What was typed is there when the dialog opens again.
    page.until(lambda: page.script("return document.querySelector('dialog').open") is False)
    page.press("s", CONTROL + ENTER)
    page.wait("b = 3"), home.wait_status("completed"), settle(home)
    assert len(home.calls()) == 2 and FOLLOW_UP in home.calls()[1]["prompt"]
    page.until(lambda: page.texts("main .primary") == ["Merge"])
    assert not page.texts(".comment")

    page.press("m")
    page.wait("Merging TASK-001 into main")
    page.press(ENTER)
    page.wait("This task is merged.")
    assert (home.project / "src/app.py").read_text() == "a = 1\nb = 3\n"
    page.until(lambda: "Merge or push" not in page.text())
    page.click("Undo")
    assert "files changed" not in page.wait("so these changes are not merged", "Merge or push")
    assert page.script("return document.activeElement.ariaLabel") == "Changes"


def test_comments_follow_their_lines_and_only_what_was_seen_is_merged(home, page):
    home.steps({"write": {"new": "one\ntwo\n", "large": "x\n" * 600}})
    home.new("Go", "--worktree", "--run")
    path = Path(home.task()["directory"], "new")
    page.click("Review", row("Go"))
    for code in ("one", "two"):
        page.on(f"//*[span = '+{code}']/span[2]", "click"), page.press(*f"On {code}")
    path.write_text("zero\nhalf\ntwo\n")
    page.wait("The files changed", "new:1 (this line has changed since)", "Comment on new:3")
    page.press("!")
    page.click("Send 2 comments")
    assert page.texts("dialog pre")[0].endswith("> one\nOn one\n\nnew:3\n> two\nOn two!")
    page.choose("Cancel"), page.click("Delete")
    assert len(page.texts(".line")) == 3
    page.click("large", "//nav")
    page.until(lambda: len(page.texts(".line")) == 603)

    page.click("Merge")
    page.wait("1 unsent comment")
    path.write_text("unseen\n")
    page.choose("Merge")
    page.wait("changed since the preview", "unseen")
    page.choose("Close"), page.hold("/diff")
    path.write_text("unseen too\n")
    page.click("Merge"), page.release()
    page.wait("The files have just changed", "unseen too")
    assert not (home.project / "new").exists()

    page.choose("Close")
    path.write_bytes(b"dos\r\n")
    path.with_name("large").write_bytes(b"\0")
    path.with_name("README").chmod(0o755)
    page.wait("dosCR", "This is a binary file.", "to an executable file (mode 100755)")
    assert page.texts(".file-list .stat") == ["mode", "binary", "+1 −0"]
    page.on("//*[contains(@class, 'remark')]/span[2]", "click")
    assert "Comment on README" in page.texts(".comment .cut")


def test_changes_are_live_and_a_merge_and_a_removal_can_be_undone(home, page):
    script = "mkdir 'plan b'; echo x > 'plan b/notes.txt'; git mv README READ; rm old"
    (home.project / "old").write_text("other words"), home.commit("Old")
    wait = f"until test -e {home.fake}/more; do sleep 0.05; done; {script}"
    hold = f"until test -e {home.fake}/go; do sleep 0.05; done"
    home.steps({"bash": [wait, hold]})
    home.orc("run", home.new("Go", "--worktree"), "--detach")
    home.wait_tool()
    page.visit("/tasks/1")
    page.click("Changes")
    page.wait("No changes")
    home.release("more")
    page.wait("plan b/notes.txt\nnew", "README → READ\nrenamed", "old\ndeleted")
    page.click("Pause")
    page.wait("Pausing", "Stop now")
    home.release()
    page.click("Merge")
    page.wait("is paused, not completed")
    page.choose("Merge")
    wait_for((home.project / "READ").exists)
    page.click("Undo")
    page.wait("The merge was undone.")
    assert (home.project / "README").exists()
    page.menu("Remove…"), page.choose("Remove")
    assert "--force" not in page.wait("exists nowhere else")
    page.choose("Remove anyway")
    page.wait("refs/orc/removed/")
    page.choose("Close"), page.click("Undo")
    page.click("Go", row("Go"))
    page.wait("Resume with a message")
    shutil.rmtree(home.task()["directory"])
    page.wait("Worktree directory not found")
