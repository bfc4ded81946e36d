"""The list of sessions and its reader, in Chromium, while their files and agents change."""

import pytest
from support.captures import Capture
from support.home import jsonl, record
from support.web import Server, pretend_client

SEARCH = "//input[@type='search']"
SAID = ".log .prose p"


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
    page.script(
        """const real = fetch;
        const gate = new Promise((open) => { window.answer = open; });
        window.fetch = (url, more) => url.includes("content=") ? gate.then(() => real(url, more)) : real(url, more);"""
    )
    page.type(SEARCH, "red fox")
    page.wait("Searching…")
    page.script("answer()")
    page.until(lambda: "Searching…" not in page.text())
    for title, turn in (("Phrase", "A red fox ran"), ("Words", "The fox is red")):
        assert turn in page.texts(".session")[page.texts(".session b").index(title)]
        page.click(title)
        page.until(lambda turn=turn: page.texts(".current p") == [turn])
    path = home.transcript(name)
    replace(path, path.read_bytes().replace(b"Filler", b"Padding"))
    page.wait("Padding")
    assert page.texts(".current p") == ["The fox is red"] and page.in_sight(".current p")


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


def test_a_reader_near_its_end_is_not_moved_while_nothing_is_added(home, page):
    name = home.conversation("Hi", more=turns(home, [f"Turn {number}" for number in range(60)]))
    place = "document.querySelector('.reader .scroller').scrollTop"
    page.visit(f"/sessions/{name}")
    page.until(lambda: "Done." in page.texts(SAID) and page.script(f"return {place}") > 1000)
    moved_to = page.script(
        f"""const real = fetch;
        window.looks = 0;
        window.fetch = (url, more) => (looks += url.includes("seen=") && url.includes("after="), real(url, more));
        {place} -= 20;
        return {place};"""
    )
    page.until(lambda: page.script("return looks") > 1)
    assert page.script(f"return {place}") == moved_to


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
    page.click("Broken 0"), page.click("Repair")
    (preview,) = page.until(lambda: page.texts("dialog[open] pre"))
    heading, what = preview.split("\n", 1)
    assert "will be repaired" in heading and "2 turns" in what and path.read_bytes() == before
    page.choose("Repair it")
    page.wait("Healthy.")
    page.until(lambda: not page.texts(".session .reason") and not page.texts(".abandoned"))
    assert page.texts(SAID) == [f"Broken {n}" for n in range(4)]
    assert page.texts(".reader .notice") == [f"Repaired, after a backup:\n{what}"]
    replace(path, before)
    page.wait("Damaged.")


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
