"""The list of sessions and its reader, in Chromium, while their files and agents change."""

import pytest
from support.captures import Capture
from support.claude_provider import call
from support.home import jsonl, record, wait_for
from support.web import DOWN, END, ENTER, ESCAPE, HOME, SEARCH, Server, pretend_client

SAID = ".log .prose p"
PANES = (".reader .scroller", ".session-list")


@pytest.fixture
def page(home, browser):
    return browser.log_in(Server(home))


def turns(home, texts):
    return [record("assistant", text, home.project) for text in texts]


def replace(path, data):
    path.with_suffix(".new").write_bytes(data)
    path.with_suffix(".new").replace(path)


def test_an_opencode_session_opens_from_a_subdirectory_and_from_a_worktree(home, page):
    capture = Capture(home, "1.19.5-valid-thinking")
    (home.project / "sub").mkdir()
    for folder in (home.project / "sub", home.worktree("side")):
        capture.sql("UPDATE session SET directory = ?", str(folder))
        page.visit("/sessions")
        page.click("Work on the demo project")
        page.wait(f"cd {folder} && opencode", "Reply")
    name, parent, part = capture.parts("text")[-1]
    capture.put("part", name, parent, {**part, "text": "Said anew"})
    capture.sql("UPDATE session SET time_updated = time_updated + 1000")
    page.until(lambda: page.texts(SAID).count("Said anew") == 1)


def test_a_search_says_that_it_runs_and_opens_at_the_turn_of_its_snippet(home, page):
    filler = [f"Filler {number}" for number in range(250)]
    said = ["A red door", *filler, "The fox is red", *filler, "A red fox ran", *filler]
    home.conversation("Phrase", more=turns(home, said))
    name = home.conversation("Words", more=turns(home, said[:-251]))
    page.visit("/sessions")
    page.wait("Phrase")
    page.hold("content=")
    page.type(SEARCH, "red fox")
    page.wait("Searching…")
    page.release()
    page.until(lambda: "Searching…" not in page.text())
    for title, turn in (("Phrase", "A red fox ran"), ("Words", "The fox is red")):
        assert turn in page.texts(".session")[page.texts(".session b").index(title)]
        page.open_session(title)
        page.until(lambda turn=turn: page.texts(".current p") == [turn])
    path = home.transcript(name)
    replace(path, path.read_bytes().replace(b"Filler", b"Padding"))
    page.wait("Padding")
    assert page.texts(".current p") == ["The fox is red"] and page.in_sight(".current p")


def test_sessions_are_found_by_the_file_that_they_edited(home, page):
    call = {"type": "tool_use", "id": "1", "name": "Edit", "input": {"file_path": "src/app.py"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "Done"}
    edit = [record("assistant", [call], home.project), record("user", [result], home.project)]
    home.conversation("Plant apples", title="Editor", more=edit)
    home.conversation("Read src/app.py", title="Reader")
    page.visit("/sessions")
    page.wait("Reader")
    page.type("//input[@name='file']", "src/app.py")
    page.until(lambda: page.texts(".session b") == ["Editor"])
    assert page.texts(".snippet") == ["Plant apples"]


def test_a_reader_follows_a_file_that_grows_or_is_rewritten_and_stays_where_it_is(home, page):
    def place():
        return page.script("return document.querySelector('.reader .scroller').scrollTop")

    said = [f"Turn {number}" for number in range(60)]
    name = home.conversation("Hi", more=turns(home, said))
    path = home.transcript(name)
    page.visit(f"/sessions/{name}")
    page.until(lambda: page.texts(SAID) == ["Hi", *said, "Done."] and place() > 1000)
    page.script(
        """const [real, log] = [fetch, document.querySelector(".reader .scroller")];
        window.asked = [];
        window.fetch = (url, more) => (asked.push(url), real(url, more));
        return new Promise((done) => {
          log.addEventListener("scroll", () => done(), { once: true });
          log.scrollTop = 500;
        });"""
    )
    with open(path, "ab") as file:
        file.write(jsonl(*turns(home, ["More"])))
    page.until(lambda: page.texts(SAID) == ["Hi", *said, "Done.", "More"])
    asked = [url for url in page.script("return asked") if f"{name}?" in url]
    assert asked and all("seen=" in url for url in asked) and place() == 500

    replace(path, path.read_bytes().replace(b'"Hi"', b'"Hi, at much greater length"'))
    page.until(lambda: page.texts(SAID) == ["Hi, at much greater length", *said, "Done.", "More"])
    assert place() == 500
    replace(path, jsonl(record("user", "Anew", home.project), *turns(home, ["Short"])))
    page.until(lambda: page.texts(SAID) == ["Anew", "Short"])
    with open(path, "ab") as file:
        file.write(jsonl(*turns(home, ["Last"])))
    page.until(lambda: page.texts(SAID) == ["Anew", "Short", "Last"])

    client = pretend_client(home, name, "idle")
    page.wait("Jump to its terminal", "currently running")
    client.unlink()
    page.until(lambda: "Jump to its terminal" not in page.text())
    assert "currently running" not in page.text()


def test_a_reader_near_its_end_is_not_moved_by_polling_or_by_typing_a_search(home, page):
    name = home.conversation("Hi", more=turns(home, [f"Turn {number}" for number in range(60)]))
    for number in range(60):
        home.conversation(f"Other {number}", reply="A turn", ago=(number + 1) * 86400)
    reader, rows = (f"document.querySelector('{each}').scrollTop" for each in PANES)
    page.visit(f"/sessions/{name}")
    page.until(lambda: "Done." in page.texts(SAID) and page.script(f"return {reader}") > 1000)
    page.wait("Other 59")
    headings = page.texts(".session-list h2")
    assert "Last 7 days" in headings and len(set(headings)) == len(headings) > 3
    assert page.in_sight(".session:nth-of-type(15)")
    moved_to = page.script(
        f"""const real = fetch;
        window.polls = 0;
        window.fetch = (url, more) => (polls += url.includes("after="), real(url, more));
        {rows} = 600;
        {reader} -= 20;
        return {reader};"""
    )
    page.type(SEARCH, "turn")
    page.wait("61 results")
    assert page.script(f"return {rows}") == 0 and set(page.texts(".snippet mark")) > {"turn"}
    page.until(lambda: page.script("return polls") > 1)
    assert page.script(f"return {reader}") == moved_to


def test_the_list_marks_damage_that_nobody_looked_for_and_repair_says_what_it_does(home, page):
    home.conversation("Sound")
    name = home.conversation("Broken")
    links = [("user", None), ("assistant", "u0"), ("user", "lost"), ("assistant", "u2")]
    path = home.transcript(name)
    before = jsonl(
        *(
            record(role, f"Broken {n}", home.project, 1e9 + 60 * n, uuid=f"u{n}", parentUuid=up)
            for n, (role, up) in enumerate(links)
        )
    )
    path.write_bytes(before)
    assert not any(each["health"] for each in page.server.call("GET", "/api/sessions"))
    page.click("Sessions")
    page.until(lambda: page.texts(".session:has(.reason) b") == ["Broken 0"])
    assert "orc" not in page.texts(".session .reason")[0]
    page.click("Broken 0")
    page.wait("Damaged.", "leaves out 2 turns")
    page.click("Repair")
    (preview,) = page.until(lambda: page.texts("dialog[open] pre"))
    heading, what = preview.split("\n", 1)
    assert "will be repaired" in heading and "2 turns" in what and path.read_bytes() == before
    page.hold("/repair"), page.choose("Repair it")
    page.wait("Repairing…"), page.release()
    assert "Repairing…" not in page.wait("Healthy.")
    page.until(lambda: not page.texts(".session .reason") and not page.texts(".abandoned"))
    assert page.texts(SAID) == [f"Broken {n}" for n in range(4)]
    assert page.texts(".reader .notice") == [f"Repaired, after a backup:\n{what}"]
    page.click("Undo the repair"), page.choose("Undo it")
    page.wait("The repair was undone.", "Damaged.")
    page.click("Repair"), page.choose("Repair it")
    page.wait("Healthy.")
    retried = (
        record("user", "Again", home.project, 2e9 + n, uuid=f"r{n}", parentUuid="u3")
        for n in (0, 1)
    )
    replace(path, before + jsonl(*retried))
    page.wait("Damaged.", "left out when it is resumed")
    assert "Undo the repair" not in page.text()


def test_on_a_phone_a_path_keeps_the_end_that_names_the_project(home, page):
    folder = home.root / ("long-" * 20) / "shop"
    folder.mkdir(parents=True)
    home.conversation("Far", folder)
    page.emulate(360, 740, "light")
    page.visit("/sessions?all=true")
    page.wait("Far")
    assert page.script(
        """const path = document.querySelector(".session .path");
        const [box, text] = [path, path.firstChild].map((each) => each.getBoundingClientRect());
        const end = new Range();
        end.selectNodeContents(path.firstChild.firstChild);
        end.setStart(path.firstChild.firstChild, path.textContent.length - "/shop".length);
        const { left, right } = end.getBoundingClientRect();
        return text.width > box.width && left >= box.left && right <= box.right + 1;"""
    )


def test_a_slow_answer_does_not_replace_a_newer_one(home, page):
    slow, quick = home.conversation("Slow one"), home.conversation("Quick one")
    page.visit("/sessions")
    page.wait("Slow one")
    page.hold(slow)
    page.script("go(arguments[0])", f"/sessions/{quick}")
    page.wait("Copy resume command")
    page.script("go(arguments[0])", f"/sessions/{slow}")
    assert "Copy resume command" not in page.wait("Loading…")
    page.script("go(arguments[0])", f"/sessions/{quick}")
    page.wait(quick)
    page.script("release(); return new Promise((done) => setTimeout(done, 300))")
    assert slow not in page.text()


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
    table = "| kind | legs |\n|---|--:|\n| <b>a\\|b</b> | 4 |"
    home.conversation("Apart", reply=f"A fox that is red\n{table}\nThat is all")
    page.press("/")
    page.type(SEARCH, '"red fox"')
    wait_for(lambda: page.texts(".session b") == ["Long one"])
    page.press(DOWN, ENTER)
    page.wait("Matching message 1 of 2")
    assert page.texts(".current mark") == ["red fox"]
    assert page.script("return document.activeElement.ariaLabel") == "Transcript"
    page.press("n")
    wait_for(lambda: page.texts(".current mark") == ["Red Fox"])
    page.post("/refresh")
    page.wait("Matching message 1 of 2")
    page.press(ESCAPE)
    wait_for(lambda: page.script("return location.pathname") == "/sessions")
    assert page.value("[type=search]") == '"red fox"'
    page.visit("/sessions")
    page.click("Long one")
    page.wait("Filler 299")
    assert page.texts("p[dir=auto]")[-1] == said
    page.press(HOME)
    page.until(lambda: page.texts(SAID)[0] == "Long one" and page.in_sight(".prompt"))
    page.press(END)
    page.until(lambda: page.texts(SAID)[-1] == said and page.in_sight(".log > :last-child"))
    page.click("Start"), page.click("Show later")
    page.wait("The red fox, first", "The Red Fox again")
    page.type(SEARCH, "legs" + ENTER)
    page.wait("Matching message 1 of 1")
    assert page.texts(".log :is(th, td)") == ["kind", "legs", "<b>a|b</b>", "4"]
    assert page.texts(".log .right") == ["legs", "4"] and page.texts(SAID)[-1] == "That is all"


def test_a_result_stays_with_its_call_when_a_page_ends_between_them(home, page):
    use = {"type": "tool_use", "id": "a", "name": "Bash", "input": {"command": "ls"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "a.txt"}
    more = [record("assistant", [use]), record("user", [result]), *turns(home, ["Filler"] * 198)]
    name = home.conversation("Hi", more=more)
    assert page.server.call("GET", f"/api/sessions/{name}")["events"][0]["type"] == "result"
    page.visit(f"/sessions/{name}")
    page.wait("Done.")
    assert not page.texts(".tool")
    page.click("Show earlier")
    assert page.until(lambda: page.texts(".tool pre")) == ["ls", "a.txt"]
    assert page.texts(".tool b") == ["Bash"]


def test_the_command_for_a_damaged_gemini_session_repairs_it_first(home, page):
    name, folder = "0a1b2c3d-0000-4000-8000-000000000000", home.home / ".gemini/tmp/project"
    (folder / "chats").mkdir(parents=True)
    (folder / ".project_root").write_text(f"{home.project}\n")
    header = {"sessionId": name, "projectHash": "p", "startTime": "2026-01-10T10:00:00.000Z"}
    prompt = {"id": "1", "type": "user", "content": "List them"}
    (folder / "chats/session-2026-01-10T10-00-0a1b2c3d.jsonl").write_bytes(jsonl(header, prompt))
    twin = folder / "chats/session-2026-01-10T09-00-0a1b2c3d.jsonl"
    twin.write_bytes(jsonl(header))  # Gemini deletes both files when it finds this one.
    home.program("gemini", f'test ! -e "{twin}"')
    page.visit(f"/sessions/{name}")
    assert "gemini --resume" not in page.wait("Damaged.")
    assert page.texts(".reader .primary") == ["Repair"]
    page.click("Copy resume command")
    home.run("sh", "-c", wait_for(page.clipboard))


def test_a_session_is_resumed_exported_and_handed_over(home, page):
    name = home.conversation("Use ghp_" + "B" * 36, title="Secrets")
    home.conversation("Stale", home.project / "gone")
    for file in (".env", "draft.txt", "build.log"):
        (home.project / file).write_text("x")
    (home.project / ".git/info/exclude").write_text("*.log\n")
    page.devtools("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(home.root))
    page.click("Sessions")
    page.wait("⚠ Directory not found")
    page.open_session("Secrets"), page.click("Copy resume command")
    assert wait_for(page.clipboard) == f"cd {home.project} && claude --resume {name}"
    page.menu("Check for damage")
    page.wait("Healthy.")

    page.menu("Export…")
    archive = home.root / f"{name}.orc.tar.gz"
    page.wait(f"orc import {archive.name}")
    said = " ".join(page.texts("dialog pre")[0].split())
    for words in ("here: build.log", "names them: .env", "exported: draft.txt", "1 thing that"):
        assert words in said
    assert not archive.exists()
    page.choose("Download")
    wait_for(archive.exists)
    imported = home.json("import", archive)
    assert imported["id"] == name
    assert home.git("status", "--short", cwd=imported["directory"]) == "?? draft.txt"

    page.visit("/sessions"), page.open_session("Secrets")
    page.menu("Continue with another agent…"), page.choose("Copy the command for Codex")
    wait_for(lambda: "codex" in page.clipboard())
    home.run("sh", "-c", page.clipboard() + " --print")
    assert home.json("list")[0]["agent"] == "codex"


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
