"""The first screen's rows, in Chromium: acting where one looks, in any project."""

from urllib.parse import quote

import pytest
from support.home import wait_for
from support.web import Server, card, other_project, pretend_client, row, settle

import orc

ASK = {"report": "blocked", "summary": "Which port?"}
NEEDY = ".now > .standings .standing b"


@pytest.fixture
def page(home, browser):
    return browser.log_in(Server(home))


def test_answer_allow_review_and_hide_from_the_rows(home, page):
    home.steps(ASK, {"denied": ["make"]}, {"write": {"new": "one\n"}})
    home.new("Asks", "--run", code=3), home.new("Denied", "--run")
    home.new("Wrote", "--worktree", "--run")
    page.wait("1 file, +1 -0", "so work may not be done")
    page.click("Answer", row("Asks"))
    page.type("//dialog[contains(., 'Which port?')]//label[span = 'Your answer']/textarea", "8080")
    page.choose("Send")
    home.wait_status("completed")
    assert "8080" in home.calls()[-1]["prompt"]

    page.click("Allow", row("Denied"))
    page.until(lambda: page.texts("dialog[open] label span") == ["Follow up"])
    page.press(*"Go on")
    assert page.value("dialog textarea") == "Go on" and len(home.calls()) == 4
    page.on("//dialog//button[starts-with(., 'Allow Bash(make')]", "click")
    wait_for(lambda: len(home.calls()) == 5)
    assert home.wait_status("completed", 2)["allow"][0].startswith("Bash(make")
    assert "Go on" in home.calls()[-1]["prompt"]

    page.click("Review", row("Wrote"))
    page.wait("+one", "Merging TASK-003 into main")
    home.run("sh", "-c", "echo two >> new", cwd=home.task(3)["directory"])
    page.choose("Merge")
    page.wait("changed since the preview", "1 file, +2 -0")
    assert not (home.project / "new").exists()
    page.choose("Close"), page.click("Review", row("Wrote"))
    page.wait("+two")
    page.choose("Merge")
    page.until(lambda: sorted(page.texts(NEEDY)) == ["Asks", "Denied"]), settle(home)
    assert (home.project / "new").read_text() == "one\ntwo\n"

    page.click("Hide", row("Asks"))
    page.until(lambda: page.texts(NEEDY) == ["Denied"])
    page.wait("1 hidden")


def test_the_other_steps_of_a_row_in_a_project_with_an_odd_name(home, page):
    other = other_project(home).rename(home.root / "a b: ü&#%?")
    home.steps({"crash": 1}, {}, {}, {"until": "go", "say": "Under way."})
    home.new("Crashed", "--run", cwd=other, code=1)
    home.new("Empty", "--worktree", "--run", cwd=other), home.new("Later", "--queue", cwd=other)
    page.click("Resume", row("Crashed")), page.choose("Resume in UI")
    page.until(lambda: page.texts(".standing .badge") == ["Review", "Done", "Queued"])
    page.click("Remove", row("Empty")), page.choose("Remove")
    page.until(lambda: page.texts(NEEDY) == ["Crashed"])
    page.click("1 queued"), page.click("Start the queue", row("Later"))
    page.click("Follow", row("Later"))
    page.wait("Under way.")
    page.click("Pause")
    page.wait("Resume with a message")
    page.click("Check, export or hand over"), page.click("Open the task")
    page.wait("Resume with a message")
    assert page.texts("#project") == [other.name] and not home.json("list")


def test_another_projects_task_is_driven_from_here(home, page):
    other = other_project(home)
    home.steps(ASK, {"write": {"new": "theirs\n"}, "say": "Port taken."})
    home.new("Ours")
    home.new("Theirs", "--worktree", "--run", cwd=other, code=3)
    page.click("Theirs", row("Theirs"))
    page.wait("Your answer", "Which port?", f"cd {other} &&")
    assert page.script("return location.search") == f"?in={quote(str(other), '')}"
    page.type("//textarea", "8080")
    page.post("/refresh")
    page.click("Send")
    page.wait("Port taken.", "Completed"), settle(home)
    page.click("Changes")
    page.wait("+theirs")
    page.click("Merge")
    page.wait("(merged)"), settle(home)
    assert (other / "new").exists() and not (home.project / "new").exists()
    page.click("Undo…", "//aside"), page.choose("Undo it")
    wait_for(lambda: not (other / "new").exists())
    page.click("Tasks")
    page.until(lambda: page.texts("article h3") == ["Ours"] and page.texts(NEEDY) == ["Theirs"])
    assert page.texts("#project") == ["project"] and home.task()["status"] == "created"
    page.visit(f"/tasks/1?in={home.home}")
    page.wait("orc knows of no tasks in")


def test_jump_shows_an_agents_pane_and_no_title_is_a_dead_end(home, page, terminal):
    there, watcher = terminal(), terminal()
    there.enter(f"echo Landed$?; sh -c 'echo $$ > {home.root}/pid; exec sleep 600'")
    pid = int(wait_for(lambda: (home.root / "pid").exists() and (home.root / "pid").read_text()))
    pane = there.pane()
    there.add_window()
    pretend_client(home, home.conversation("Asks"), "waiting", pid, waitingFor="permission prompt")
    pretend_client(home, orc.new_session_id(), "idle")
    page.click("Jump", row("Asks"))
    page.wait("is selected in tmux", "attach-session")
    assert there.pane() == pane
    page.choose("Close")

    there.add_window()
    watcher.enter(f"TMUX= tmux -S {there.base[-1]} attach")
    wait_for(lambda: there.tmux("list-clients"))
    page.click("Asks", row("Asks"))
    page.click("Jump to its terminal")
    watcher.wait("Landed0")
    page.until(lambda: not page.texts("[aria-busy]"))
    assert "Its terminal" not in page.wait("permission prompt")

    page.click("Tasks"), page.click("1 idle"), page.click("New session")
    page.wait("is not in tmux")


def test_a_full_screen_leaves_the_cards_and_the_answer_box_in_sight(home, page):
    long = {**ASK, "say": "Line\n" * 80, "summary": "Which port?\n" * 30}
    home.steps(long, {}, {"until": "go"})
    home.new("Asks", "--run", code=3), home.new("Finished", "--run")
    home.orc("run", home.new("Paused"), "--detach")
    home.wait_tool("TASK-003"), home.orc("pause", 3)
    for number, status in enumerate(["waiting"] * 3 + ["idle", "busy", "busy"]):
        pretend_client(home, home.conversation(f"Agent {number}"), status)
    page.until(lambda: len(page.texts(NEEDY)) == 6)
    text = page.wait("1 idle · 2 working")
    assert {"Asks", "Finished", "Paused"} < set(page.texts(NEEDY)) and "Agent 3" not in text
    assert page.in_sight("article h3")
    page.emulate(360, 740, "light")
    assert page.script("return document.documentElement.scrollWidth") <= 360
    assert page.in_sight(".standing button.primary")
    page.visit("/tasks/1")
    page.wait("Your answer")
    for size in ((360, 740), (1280, 800)):
        page.emulate(*size, "light")
        assert page.in_sight(".answer textarea") and page.in_sight(".answer button"), size
    page.visit("/tasks/3")
    assert "Your answer" not in page.wait("Resume with a message")


def test_a_redraw_takes_no_click_no_focus_and_nothing_typed(home, page):
    def mouse(*actions):
        page.post("/actions", actions=[{"type": "pointer", "id": "mouse", "actions": actions}])

    def focused():
        return page.script(
            "return document.activeElement.closest('[data-key]')?.querySelector('a').textContent"
        )

    home.steps(ASK, {"crash": 1})
    home.new("First", "--run", code=3)
    page.type(card("TASK-001") + "//textarea", "Half")
    home.new("Second", "--run", code=1)
    page.until(lambda: page.texts(NEEDY) == ["First", "Second"])
    page.until(lambda: page.texts("[aria-label='Waiting for you'] h3") == ["Second", "First"])
    page.press(*" done")
    assert page.value("[aria-label=TASK-001] textarea") == "Half done"

    step = page.post("/element", using="xpath", value=row("Second") + "//button[. = 'Resume']")
    page.script("arguments[0].focus()", step)
    home.orc("resume", 1, "--message", "8080")
    page.until(lambda: page.texts(NEEDY) == ["Second", "First"])
    assert focused() == "Second"

    # The news comes in the middle of a click, however slow the machine is.
    page.script(
        """addEventListener("pointerdown", () => {
          overview = { ...overview, rows: overview.rows.toReversed() };
          refresh();
        }, { once: true });"""
    )
    mouse(
        {"type": "pointerMove", "origin": step, "x": 0, "y": 0},
        {"type": "pointerDown", "button": 0},
        {"type": "pointerUp", "button": 0},
    )
    page.until(lambda: page.texts("dialog[open] .clamp") == ["TASK-002 - Second"])


def test_queue_keeps_a_typed_answer(home, page):
    home.steps(ASK)
    home.new("Asks", "--run", code=3)
    page.visit("/tasks/1")
    page.type("//textarea", "Take 8080")
    page.click("Queue")
    page.wait("Completed")
    assert "Take 8080" in home.calls()[1]["prompt"] and page.value("textarea") == ""
