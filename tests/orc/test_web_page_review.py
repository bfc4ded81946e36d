"""Reviewing tasks and reading sessions in Chromium, at a desktop's width and a phone's."""

import json
import shutil

import pytest
from support.captures import Capture
from support.claude_provider import call
from support.home import jsonl, record, wait_for
from support.web import DOWN, ENTER, ESCAPE, SHIFT, Server, other_project

SEARCH = "//input[@type='search']"


@pytest.fixture(params=[1360, 360])
def page(request, home, browser):
    browser.log_in(Server(home), request.param, 900).wait("No tasks yet")
    yield browser
    assert browser.script("return document.documentElement.scrollWidth") <= request.param


def test_the_first_screen_shows_who_waits_and_takes_the_answer(home, page):
    home.git("config", "orc.verify", "test -e README")
    page.visit("/")
    page.wait("No tasks yet")
    assert page.value("[name=verify]") == "test -e README"
    home.steps({"report": "blocked", "summary": "Which port?"}, default={"summary": "It is 8080."})
    path = home.pretend_open(home.conversation("By hand", other_project(home)))
    path.write_text(
        json.dumps(
            {**json.loads(path.read_text()), "status": "waiting", "waitingFor": "permission prompt"}
        )
    )
    page.type("//textarea[@name='title']", "Serve it" + ENTER)
    page.wait("By hand", "permission prompt", "Which port?")
    wait_for(lambda: page.script("return document.title").startswith("(2) "))
    page.type("//article//textarea", "8080")
    page.click("Send")
    page.wait("Check passed", "It is 8080.")


def test_it_never_acts_on_the_wrong_thing(home, page):
    other = other_project(home)
    home.new("Theirs", "--run", cwd=other), home.new("First"), home.new("Second")
    page.wait("First", "Second")
    (name,) = page.post("/element", using="xpath", value="//article//button[. = 'Run']").values()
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
    page.wait(f"cd {other} &&")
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
    assert "Run now" not in page.wait(f"this server is for {other}")
    page.click("Open that project")
    page.wait("Theirs")


def test_a_slow_answer_does_not_replace_a_newer_one(home, page):
    slow, quick = home.conversation("Slow one"), home.conversation("Quick one")
    page.visit("/sessions")
    page.wait("Slow one")
    page.script(
        """const [real, slow] = [fetch, arguments[0]];
        const gate = new Promise((open) => { window.release = open; });
        window.fetch = (url, more) => real(url, more).then((r) => url.includes(slow) ? gate.then(() => r) : r);""",
        slow,
    )
    page.script("go(arguments[0])", f"/sessions/{quick}")
    page.wait("Copy resume command")
    page.script("go(arguments[0])", f"/sessions/{slow}")
    assert "Copy resume command" not in page.wait("Loading…")
    page.script("go(arguments[0])", f"/sessions/{quick}")
    page.wait(quick)
    page.script("release(); return new Promise((done) => setTimeout(done, 300))")
    assert slow not in page.text()


def test_what_was_typed_is_not_lost(home, page):
    page.type("//textarea[@name='title']", f"One{SHIFT}{ENTER}{SHIFT}Two")
    page.click("More options")
    page.type("//input[@name='budget']", "lots")
    page.click("Sessions"), page.click("Tasks"), page.click("Run now")
    page.wait("Budget in USD should be a number")
    page.click("Close")
    page.on("//input[@name='budget']", "clear")
    page.type("//input[@name='budget']", "5")
    home.steps({"report": "blocked"})
    page.click("Run now")
    assert home.wait_status("blocked")["title"] == "One\nTwo" and page.value("[name=budget]") == ""
    page.visit("/tasks/1")
    page.type("//textarea", "Typed first")
    page.click("Resume"), page.click("Resume in UI")
    home.wait_status("completed")
    assert "Typed first" in home.calls()[1]["prompt"]
    home.pretend_open(home.task()["session_id"])
    page.click("Continue")
    page.type("//dialog//textarea", "Keep me")
    page.click("Send")
    page.wait("is open in Claude Code")
    assert page.value("dialog textarea") == "Keep me"


def test_changes_are_true_and_everything_can_be_undone(home, page):
    script = "mkdir 'plan b'; echo x > 'plan b/notes.txt'; git mv README READ; rm old"
    (home.project / "old").write_text("other words"), home.commit("Old")
    wait = f"until test -e {home.fake}/more; do sleep 0.05; done; {script}"
    hold = f"until test -e {home.fake}/go; do sleep 0.05; done"
    home.steps({"bash": [wait, hold]})
    home.orc("run", home.new("Go", "--worktree"), "--detach")
    home.wait_tool()
    page.visit("/tasks/1")
    page.click("Changes")
    page.wait("No changes.")
    home.release("more")
    page.wait("plan b/notes.txt new", "README → READ renamed", "old deleted")
    page.click("Pause")
    page.wait("Pausing")
    home.release()
    page.click("Merge")
    page.click("Merge what it has")
    wait_for((home.project / "READ").exists)
    page.click("Undo")
    wait_for((home.project / "README").exists)
    page.click("Remove"), page.click("Remove")
    page.wait("exists nowhere else")
    page.click("Remove anyway")
    page.wait("refs/orc/removed/")
    page.click("Close"), page.click("Undo")
    page.wait("Paused")
    shutil.rmtree(home.task()["directory"])
    page.wait("Worktree directory not found")
    home.state_file().write_text("a: [")
    page.wait("Unreadable", "state.yaml, line 1")


def test_denials_the_queue_and_a_rewind_are_shown_accurately(home, page):
    home.steps(
        {"denied": ["make > log"]}, {"write": {"a": "x"}, "report": "blocked", "summary": "Why?"}
    )
    home.new("Denied", "--run")
    page.wait("Permissions were denied")
    assert [t for t in page.texts("button") if "Allow" in t] == [
        "Allow Bash(make > log)",
        "Allow every command",
    ]
    page.click("Allow Bash(make > log)")
    assert home.wait_status("blocked")["allow"] == ["Bash(make > log)"]
    page.visit("/tasks/1")
    page.on("//*[span = '1. start']/button", "click")
    page.wait("delete")
    page.click("Rewind")
    home.wait_status("created")
    page.click("Undo")
    assert home.wait_status("blocked")["reason"] == "Why?"
    home.steps(default={"until": "go"})
    for title in ("Runs", "Next", "Last"):
        home.new(title, "--queue")
    page.visit("/")
    wait_for(lambda: page.texts("[aria-label='To do'] h3") == ["Next", "Last"])
    home.release()


def test_a_search_opens_at_the_match_and_by_keyboard(home, page):
    filler = [record("assistant", f"Filler {n}", home.project) for n in range(300)]
    said = "2 ** 3 and a**b**c\n# no heading\n```one line``` שלום"
    more = [
        record("user", "The red fox, first"),
        *filler,
        record("user", "The Red Fox again"),
        *filler,
    ]
    more.append(record("user", "see\r\n```js\r\nlet a\r\n```\r\nok"))
    home.conversation("Long one", reply=said, more=more)
    home.conversation("Apart", reply="A fox that is red")
    page.press("/")
    page.type(SEARCH, '"red fox"')
    wait_for(lambda: page.texts(".session b") == ["Long one"])
    page.press(DOWN, ENTER)
    page.wait("Match 1 of 2")
    assert page.texts(".current mark") == ["red fox"]
    page.click("Next")
    wait_for(lambda: page.texts(".current mark") == ["Red Fox"])
    page.post("/refresh")
    page.wait("Match 1 of 2")
    page.press(ESCAPE)
    wait_for(lambda: page.script("return location.pathname") == "/sessions")
    assert page.value("[type=search]") == '"red fox"'
    page.visit("/sessions")
    page.click("Long one")
    page.wait("Filler 299")
    assert page.texts("p[dir=auto]")[-1] == said and "/" in page.texts(".who")[-1]
    assert page.script("return document.querySelector('.back').offsetParent !== null") == (
        page.script("return innerWidth") < 500
    )


def test_the_list_is_live_filtered_and_shows_its_errors_and_limits(home, page):
    home.conversation("Old one", ago=40 * 86400)
    page.visit("/sessions")
    page.wait("Old one")
    Capture(home, "1.19.5-valid-thinking"), home.conversation("New one")
    page.wait("New one")
    page.on("//option[. = 'Last 7 days']", "click")
    wait_for(lambda: page.texts(".session b") == ["New one"])
    page.visit("/sessions?all=true&agent=opencode")
    wait_for(lambda: page.texts(".session b") == ["Work on the demo project"])
    page.visit("/sessions?since=never")
    assert "No sessions found" not in page.wait("should be such as")
    for _ in range(501):
        home.conversation("Hi", reply="A quokka")
    page.visit("/sessions?q=quokka")
    page.wait("Only the first 500 matches")
    page.visit("/nowhere")
    page.wait("There is no such page")


def test_check_repair_export_and_hand_over(home, page):
    name = home.conversation("Hi")
    turns = [
        ("user", None),
        ("assistant", "u0"),
        ("user", "lost"),
        ("assistant", "u2"),
        ("user", "u3"),
        ("user", "u3"),
    ]
    records = (
        record(role, f"turn{n}", home.project, 1e9 + 60 * n, uuid=f"u{n}", parentUuid=up)
        for n, (role, up) in enumerate(turns)
    )
    home.transcript(name).write_bytes(jsonl(*records))
    page.devtools("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(home.root))
    page.visit(f"/sessions/{name}")
    page.wait("Damaged.", "leaves out 2 turns", "left out when it is resumed")
    page.click("Repair"), page.choose("Repair it")
    page.wait("Healthy.")
    page.click("Undo the repair"), page.choose("Undo it")
    page.wait("Damaged.")
    page.click("Export")
    page.wait("whole session")
    page.click("Download")
    wait_for((home.root / f"{name}.orc.tar.gz").exists)
    assert home.json("import", home.root / f"{name}.orc.tar.gz")["id"] == name
    page.click("Continue with…"), page.click("Copy the command for Codex")
    home.run("sh", "-c", wait_for(page.clipboard) + " --print")
    assert home.json("list")[0]["agent"] == "codex"


def test_export_shows_what_would_leave_before_the_download(home, page):
    name = home.conversation("Use ghp_" + "B" * 36)
    for file in (".env", "draft.txt", "build.log"):
        (home.project / file).write_text("x")
    (home.project / ".git/info/exclude").write_text("*.log\n")
    page.devtools("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(home.root))
    page.visit(f"/sessions/{name}")
    page.click("Export")
    archive = home.root / f"{name}.orc.tar.gz"
    page.wait(f"orc import {archive.name}")
    said = " ".join(page.texts("dialog pre")[0].split())
    for words in ("here: build.log", "names them: .env", "exported: draft.txt", "1 thing that"):
        assert words in said
    assert page.script(
        "let d = document.querySelector('dialog'); return d.scrollWidth <= d.clientWidth"
    )
    assert not archive.exists()
    page.click("Download")
    wait_for(archive.exists)
    folder = home.json("import", archive)["directory"]
    assert home.git("status", "--short", cwd=folder) == "?? draft.txt"


def test_real_a_stuck_session_is_repaired_from_the_page_and_goes_on(home, browser):
    capture = Capture(home, "1.19.5-base-url-swap")
    capture.go_on(code=1)
    server = Server(home)
    browser.open(server.link.replace("/#", f"/sessions/{capture.id}#"))
    browser.wait("Damaged.")
    browser.click("Repair")
    browser.wait("(3 times)")
    notes = browser.texts(".note:has(button), dialog pre")
    assert [text.count("another vendor's signature") for text in notes] == [1, 1]
    browser.choose("Repair it")
    browser.wait("Healthy.")
    assert capture.go_on().startswith("ok")


def test_real_parallel_calls_are_shown_with_their_own_results(real, browser):
    calls = [
        call("Bash", {"command": command})
        for command in ("sleep 2; echo slow-$((1))", "echo quick")
    ]
    real.provider.together = calls
    real.new("Go", "--allow", "Bash", "--run")
    server, session = Server(real), real.task()["session_id"]
    for path in ("/tasks/1", f"/sessions/{session}"):
        browser.open(server.link.replace("/#", f"{path}#"))
        browser.wait("echo quick")
        folds = browser.script(
            "return [...document.querySelectorAll('.tool')].map(n => [...n.querySelectorAll('pre')].map(p => p.textContent))"
        )
        assert folds[:2] == [["sleep 2; echo slow-$((1))", "slow-1"], ["echo quick", "quick"]]


def test_after_a_takeover_the_terminal_says_so(home):
    home.steps({"until": "go"})
    child = home.start("run", home.new())
    home.wait_tool()
    home.orc("resume", 1, "--force")
    output = child.communicate()[0]
    assert "taken over" in output and "is paused" not in output
