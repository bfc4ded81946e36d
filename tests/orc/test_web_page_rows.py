"""The first screen's list, in Chromium: acting where one looks, in any project."""

from pathlib import Path
from urllib.parse import quote

import pytest
from support.home import wait_for
from support.terminals import StandIn
from support.web import DOWN, ENTER, TAB, Server, other_project, pretend_client, row, settle

import orc

ASK = {"report": "blocked", "summary": "Which port?"}
QUEUED = ("Held", "Next", "Last")


@pytest.fixture
def page(home, browser):
    return browser.log_in(Server(home))


def test_one_ranked_list_has_counts_and_each_task_once_with_its_next_step(home, page):
    home.steps({"write": {"new": "x\n"}}, ASK, {"until": "go"})
    home.new("Wrote", "--worktree", "--run"), home.new("Asks", "--run", code=3)
    home.orc("run", home.new("Paused"), "--detach")
    home.wait_tool("TASK-003"), home.orc("pause", 3), home.new("Later")
    for number, status in enumerate(["waiting"] * 16 + ["idle", "busy"]):
        pretend_client(home, home.conversation(f"Agent {number}"), status, waitingFor="a prompt")
    page.wait("19 need you", "Agent 17", "a prompt")
    rows = page.rows()
    assert len(rows) == len(page.texts(".item")) == 22
    assert list(rows)[17:] == ["Wrote", "Paused", "Agent 16", "Agent 17", "Later"]
    counts = ["Waiting17", "Review1", "Paused1", "Idle1", "Working1", "Created1"]
    assert page.texts(".chips button") == counts and page.in_sight(".item:nth-child(17)")
    assert page.script("return document.title").startswith("(17) ")
    for task in page.server.call("GET", "/api/tasks"):
        assert rows[task["title"]].endswith(task["next"]["label"])
    page.click("Review", "//*[contains(@class, 'chips')]")
    assert page.texts(".item :is(.id, .origin, .primary)") == ["TASK-001", "Claude Code", "Review"]

    # A state and a step that the page has never heard of are shown as the server names them.
    page.hold("/api/status")
    page.script(
        """const next = { action: "wake", label: "Wake", purpose: "Wake it", command: "orc wake" };
        overview.rows[0] = { ...overview.rows[0], kind: "session", name: "Odd", state: "asleep", next };
        refresh();"""
    )
    page.click("Asleep")
    assert page.rows() == {"Odd": "Asleep: Wake"}
    page.click("Wake")
    page.wait("orc wake")


def test_answer_allow_and_hide_from_the_rows_and_only_visible_text_is_sent(home, page):
    home.steps(ASK, {"denied": ["make > log"]})
    home.new("Asks", "--run", code=3), home.new("Denied", "--run")
    page.click("Answer", row("Asks"))
    page.type("//dialog[contains(., 'Which port?')]//label[span = 'Your answer']/textarea", "8080")
    page.choose("Send")
    home.wait_status("completed")
    assert "8080" in home.calls()[-1]["prompt"]

    page.menu("Send a message…", row("Denied"))
    page.type("//dialog[@open]//textarea", "Never mind"), page.choose("Cancel")
    page.click("Allow", row("Denied"))
    assert page.until(lambda: page.texts("dialog[open] pre")) == ["Bash make > log"]
    page.wait("Allow every command")
    page.press(*"Go on")
    assert page.value("dialog textarea") == "Go on" and len(home.calls()) == 3
    page.choose("Allow Bash(make > log)")
    wait_for(lambda: len(home.calls()) == 4)
    assert home.wait_status("completed", 2)["allow"] == ["Bash(make > log)"]
    assert "Go on" in home.calls()[-1]["prompt"] and "Never" not in home.calls()[-1]["prompt"]

    page.until(lambda: page.rows() == {"Asks": "Done: Review", "Denied": "Done: Review"})
    page.menu("Hide", row("Asks"))
    page.until(lambda: list(page.rows()) == ["Denied"])
    page.click("Undo")
    page.until(lambda: list(page.rows()) == ["Asks", "Denied"])
    page.press("j", TAB, TAB, ENTER)
    page.until(lambda: page.focused() == "Send a message…")
    while page.focused() != "Hide":
        page.press(DOWN)
    page.press(ENTER)
    page.click("Hidden 1"), page.menu("Unhide", "//details")
    page.until(lambda: len(page.rows()) == 2)


def test_the_other_steps_of_a_row_in_a_project_with_an_odd_name(home, page):
    other = other_project(home).rename(home.root / "a b: ü&#%?")
    home.steps({"crash": 1}, {}, {}, {"until": "go", "say": "Under way."})
    home.new("Crashed", "--run", cwd=other, code=1)
    home.new("Empty", "--worktree", "--run", cwd=other), home.new("Later", "--queue", cwd=other)
    page.click("Resume", row("Crashed")), page.choose("Resume in UI")
    page.until(lambda: page.texts(".item .badge") == ["Review", "Done", "Queued"])
    page.click("Remove", row("Empty")), page.choose("Remove")
    page.until(lambda: list(page.rows()) == ["Crashed", "Later"])
    page.click("Start the queue", row("Later")), page.click("Follow", row("Later"))
    page.wait("Under way.")
    page.click("Pause")
    page.wait("Resume with a message")
    page.menu("Check, export or hand over"), page.click("Open the task")
    page.wait("Resume with a message")
    assert page.texts("#project") == [other.name] and not home.json("list")
    page.click("Tasks")
    page.wait("Paused just now", "Open in Claude")


def test_the_queue_is_started_once_and_says_when_a_usage_limit_holds_it(home, page):
    other = other_project(home)
    home.steps({"limit": 3600, "think": 60})
    home.new("Held", "--queue")
    page.wait("limit"), settle(home)
    home.new("Next", "--queue"), home.new("Last", "--queue")
    page.until(lambda: list(page.rows().items()) == [(n, "Queued: Run") for n in QUEUED])
    page.server.stop()

    # The server of another project does not work through this queue.
    root, home.project = home.project, other
    page.log_in(Server(home))
    page.click("Start the queue", row("Next"))
    page.wait("A usage limit holds the queue until")
    page.until(lambda: set(page.rows().values()) == {"Queued: Run"})
    assert page.server.call("POST", f"/api/queue?of={root}")["pid"] is None
    home.orc("queue", "remove", 1, 2, 3, cwd=root)
    wait_for(lambda: not orc.TaskStore(str(root)).has_dispatcher())


def test_a_task_that_cannot_be_read_is_shown_and_the_server_and_its_queue_go_on(home, page):
    home.steps(ASK, {"write": {"new": "x\n"}})
    home.new("Typo", "--run", code=3), home.new("Garbled")
    home.new("Damaged", "--worktree", "--verify", "true", "--run")
    index = Path(home.git("rev-parse", "--git-path", "index", cwd=home.task(3)["directory"]))
    sound = index.read_bytes()
    index.write_bytes(b"junk" * 20)
    home.state_file().write_text(home.state_file().read_text() + "agent: claud\n")
    home.state_file("TASK-002").write_text("a: [")
    page.until(lambda: page.texts(".item.unreadable .id") == ["TASK-001", "TASK-002", "TASK-003"])
    page.wait("the agent of TASK-001", "state.yaml, line", "index")
    assert len(page.texts(".item")) == 3 and not page.texts(".note")

    home.new("Sound", "--queue")
    page.until(lambda: page.rows().get("Sound") == "Done: Review")
    assert [task["title"] for task in page.server.call("GET", "/api/tasks")] == ["Sound"]
    assert "TASK-001 cannot be read" in home.orc("status", code=None).text
    index.write_bytes(sound)
    page.until(lambda: page.rows().get("Damaged") == "Review: Review")
    page.visit("/tasks/1")
    page.wait("TASK-001 cannot be read", "the agent of TASK-001")
    page.click("Remove"), page.choose("Remove"), page.choose("Remove anyway")
    page.wait("Removed TASK-001.")


def test_another_projects_task_is_driven_from_here(home, page):
    other = other_project(home)
    home.steps(ASK, {"write": {"new": "theirs\n"}, "say": "Port taken."})
    home.new("Ours")
    home.new("Theirs", "--worktree", "--run", cwd=other, code=3)
    page.click("Theirs", row("Theirs"))
    assert "orc.py" not in page.wait("Your answer", "Which port?")
    assert page.script("return location.search") == f"?in={quote(str(other), '')}"
    page.type("//textarea", "8080")
    page.post("/refresh")
    page.click("Send")
    page.wait("Port taken.", "Follow up"), settle(home)
    page.click("Review")
    page.wait("theirs")
    page.click("Merge"), page.choose("Merge")
    page.wait("This task is merged."), settle(home)
    assert (other / "new").exists() and not (home.project / "new").exists()
    page.click("Undo")
    page.wait("The merge was undone.")
    assert not (other / "new").exists()
    page.click("Tasks")
    page.until(lambda: page.rows() == {"Theirs": "Review: Review", "Ours": "Created: Run"})
    assert page.texts("#project") == ["project"]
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

    page.click("Tasks"), page.click("New session")
    page.wait("is not in tmux")


def test_an_agent_is_dismissed_or_continued_with_another(home, page, terminal):
    agent = StandIn(home, terminal())
    home.program("codex", f'echo "$@" > {home.root}/started')
    agent.reply("Here is the plan.\n\nWhich port?")
    page.wait("Unread", "Which port?")
    assert page.script("return document.title").startswith("(1) Needs you")
    page.menu("Dismiss")
    page.wait("Nothing needs you")

    agent.reply("You've hit your limit · resets in 2 hours", is_error=True)
    page.wait("Limited", "Resets")
    overflows = (
        "return [...document.querySelectorAll('.step')].some((b) => b.scrollWidth > b.clientWidth)"
    )
    assert not page.script(overflows)
    page.click("Switch agent")
    page.wait("to Codex's provider")
    assert len(home.json("list")) == 1
    page.choose("Continue")
    page.wait("new tmux window", "Nothing needs you")
    started = home.root / "started"
    assert "resume" in wait_for(lambda: started.exists() and started.read_text())


def test_a_running_task_is_removed_after_a_second_question(home, page):
    home.steps({"until": "go"})
    home.new("Busy", "--worktree", "--detach"), home.wait_tool("TASK-001")
    page.wait("Working")
    page.menu("Remove…"), page.choose("Remove")
    page.wait("It is running. orc stops it first")
    assert home.task()["status"] == "running"
    page.choose("Remove anyway")
    page.wait("Removed TASK-001.")
    assert page.server.call("GET", "/api/tasks") == []


def test_the_focus_moves_to_the_next_row_when_its_row_is_hidden(home, page):
    for title in ("One", "Two", "Three"):
        home.new(title, "--run")
    page.wait("3 need you")
    _, second, third = page.rows()
    page.press("j", "j")
    page.menu("Hide", row(second))
    page.wait("is hidden.", "2 need you")
    assert page.script("return document.activeElement.textContent") == third


def test_a_redraw_takes_no_click_no_focus_and_nothing_typed(home, page):
    home.steps(ASK, {"crash": 1})
    home.new("First", "--run", code=3)
    page.click("Answer"), page.type("//dialog[@open]//textarea", "Half")
    home.new("Second", "--run", code=1)
    page.until(lambda: list(page.rows()) == ["First", "Second"])
    page.press(*" done")
    assert page.value("dialog textarea") == "Half done"
    page.choose("Cancel")

    step = page.post("/element", using="xpath", value=row("Second") + "//button[. = 'Resume']")
    page.script("arguments[0].focus()", step)
    home.orc("resume", 1, "--message", "8080")
    page.until(lambda: list(page.rows()) == ["Second", "First"])
    assert page.focused() == "Resume"

    # The news comes in the middle of a click, however slow the machine is.
    page.script(
        """addEventListener("pointerdown", () => {
          overview = { ...overview, rows: overview.rows.toReversed() };
          refresh();
        }, { once: true });"""
    )
    actions = [
        {"type": "pointerMove", "origin": step, "x": 0, "y": 0},
        {"type": "pointerDown", "button": 0},
        {"type": "pointerUp", "button": 0},
    ]
    page.post("/actions", actions=[{"type": "pointer", "id": "mouse", "actions": actions}])
    page.until(lambda: page.texts("dialog[open] .clamp") == ["TASK-002 - Second"])


def test_it_never_acts_on_the_wrong_thing(home, page):
    other = other_project(home)
    home.new("Theirs", "--run", cwd=other), home.new("First"), home.new("Second")
    page.wait("First", "Second", "Theirs")
    (name,) = page.post("/element", using="xpath", value=row("Second") + "//button").values()
    click = [{"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}]
    origin = {"element-6066-11e4-a52e-4f735466cecf": name}
    page.script("arguments[0].scrollIntoView({block: 'center'})", origin)
    moves = [
        {"type": "pointerMove", "origin": origin, "x": 0, "y": 0},
        *click,
        {"type": "pause", "duration": 250},
        *click,
    ]
    page.post("/actions", actions=[{"type": "pointer", "id": "mouse", "actions": moves}])
    home.wait_status("completed", 2)
    assert home.task(1)["status"] == "created"

    page.visit("/sessions?all=true#token=wrong")
    page.click("Theirs")
    page.until(lambda: page.texts("#project") == ["other"] and page.texts("h1") == ["Theirs"])
    name = home.conversation("Twin here")
    twin = home.transcript(home.conversation("Twin there", other))
    twin.rename(twin.with_name(f"{name}.jsonl"))
    for title, folder in (("Twin here", home.project), ("Twin there", other)):
        page.visit("/sessions/?all=true")
        page.click(title)
        page.wait(f"cd {folder} && claude")

    page.visit("/")
    page.wait("First")
    page.server.stop()
    home.project = other
    Server(home, page.server.port)
    assert "Worktree" not in page.wait(f"this server is for {other}")
    page.click("Open that project")
    page.wait("Theirs")
