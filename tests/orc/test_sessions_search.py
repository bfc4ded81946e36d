"""Search, its cache, and keeping sessions."""

import json
import os
import random
import re
import shutil
import time

import pytest
from support.claude_provider import prompts
from support.home import jsonl, record

import orc


def found(home, *words, **more):
    return [hit["id"] for hit in home.json("search", *words, code=None, **more)]


def cache_files(home):
    return [path for path in (home.home / ".cache").rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "said, typed",
    [
        ("Die STRASSE", "straße"),
        ("ΟΔΥΣΣΕΥΣ", "οδυσσευς"),
        ("İSTANBUL IŞIK", "istanbul ışık"),
        ("cafe\u0301 noir", "CAFÉ"),
        ("検索で形態素解析が", "形態"),
        ('a "C:\\dir/x"\tb', '"c:\\dir/x"\tb'),
        ("x a.*b[ y", "a.*b["),
        ("use --force here", "--force"),
    ],
)
def test_matching_is_literal_and_blind_to_case(home, said, typed):
    name = home.conversation("Hi", reply="ß" * 200 + f" {said} " + "z" * 200)
    tool = home.conversation(
        "Hi", more=[record("user", [{"type": "tool_result", "content": said}])]
    )
    home.conversation("Hi", reply="a--b[ nothing")
    (hit,) = json.loads(home.orc("search", "--json", "--", typed).stdout)
    assert (
        hit["id"] == name and " ".join(said.split()) in hit["snippet"] and len(hit["snippet"]) < 150
    )
    assert {
        hit["id"] for hit in json.loads(home.orc("search", "--json", "--deep", "--", typed).stdout)
    } == {name, tool}


def test_several_arguments_phrases_order_and_no_hit(home):
    titled = home.conversation("Hi", title="Red fox", ago=9000)
    apart = home.conversation("Hi", reply="A fox", title="Red", ago=500)
    recent = home.conversation("Hi", reply="The red fox ran", ago=100)
    home.conversation("Hi", home.root, reply="red fox")
    assert found(home, "red", "fox") == [titled, recent, apart]
    assert found(home, "red fox") == [titled, recent] and found(home, "fox", "--limit", 1) == [
        titled
    ]
    assert len(found(home, "red fox", "--all")) == 3
    assert "The [red fox] ran" in home.orc("search", "RED fox").stdout
    assert home.orc("search", "wolf", "--json", code=1).stdout == "[]\n"
    assert {**home.json("list")[0], "snippet": "The red fox ran"} == home.json("search", "ran")[0]
    home.orc("search", " ", code=2)


def test_what_nobody_said_never_matches(home):
    more = [
        record("user", "<system-reminder>hush</system-reminder>Go"),
        record("user", "hush", isMeta=True),
        record("user", "hush", isCompactSummary=True),
        record("user", "<local-command-stdout>hush</local-command-stdout>"),
    ]
    home.conversation("Hi", more=more)
    assert (
        found(home, "hush")
        == found(home, "hush", "--deep")
        == found(home, "parentUuid", "--deep")
        == []
    )


def test_a_task_is_found_by_any_of_its_sessions(home):
    home.steps({"say": "A quokka"})
    home.new("Go", "--run", weight="small")
    assert found(home, "quokka") == ["TASK-001"]
    shutil.rmtree(home.config / "projects")
    assert found(home, "quokka") == ["TASK-001"]


def test_a_content_match_alone_is_shown_first(home, terminal):
    name = home.conversation("Hi", reply="A quokka")
    assert name[:8] in home.orc("continue", "quokka", code=1).stderr
    screen = terminal()
    screen.run("orc continue quokka")
    screen.wait("“A quokka”")
    assert not home.calls()
    screen.keys("s")
    screen.wait("· kept")
    screen.keys("Enter")
    screen.wait_exit(0)
    assert name in home.orc("keep").stdout


def test_the_cache_is_private_and_drops_what_is_gone(home):
    name, other = (
        home.conversation("A secret"),
        home.conversation("A quokka"),
    )
    assert found(home, "secret") == [name]
    assert not any(path.stat().st_mode & 0o077 for path in (home.home / ".cache/orc").rglob("*"))
    path, before = home.transcript(name), home.transcript(name).stat()
    path.write_bytes(path.read_bytes().replace(b"secret", b"public"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    home.transcript(other).unlink()
    assert found(home, "secret", "--all") == found(home, "quokka", "--all") == []
    assert not any(
        word in path.read_bytes() for path in cache_files(home) for word in (b"secret", b"quokka")
    )


def test_only_what_was_appended_is_read_until_it_is_a_hit(home):
    filler = [record("assistant", "y" * 1000)] * 100
    name = home.conversation("Hi", more=[*filler, record("user", "A wombat"), *filler])
    assert found(home, "wombat") == [name]
    data = home.transcript(name).read_bytes().replace(b"wombat", b"numbat")
    home.transcript(name).write_bytes(data + jsonl(record("user", "A quokka", home.project)))
    assert found(home, "numbat") == [] and found(home, "quokka", "numbat") == [name]


def test_whatever_happens_to_files_and_cache_the_answers_are_the_same(home, monkeypatch):
    rng, words = random.Random(1), [f"word{n}x" for n in range(6)]
    paths = [home.transcript(home.conversation("Hi")) for _ in range(4)]

    def answers():
        return [
            [
                (row.id, row.name, row.snippet)
                for row in orc.Search(orc.SessionCatalog(str(home.project), False)).find([word])
            ]
            for word in words
        ]

    for _ in range(150):
        path, line = rng.choice(paths), jsonl(record("user", rng.choice(words), home.project))
        victim = rng.choice(cache_files(home) or [home.root / "none"])
        change = rng.randrange(8)
        if change < 4:
            title = jsonl(
                {"type": "custom-title", "customTitle": rng.choice(words), "sessionId": "x"}
            )
            with open(path, "ab") as file:
                file.write([line, line[:-1], line[:50], title][change])
        elif change == 4:
            path.write_bytes(line * rng.randrange(1, 9))
        elif victim.exists():
            data = victim.read_bytes()
            victim.unlink() if change == 5 else victim.write_bytes(
                data.replace(b"word", b"ward", rng.randrange(1, 9)) if change == 6 else data[:-3]
            )
        cached = answers()
        with monkeypatch.context() as patch:
            patch.setenv("XDG_CACHE_HOME", "/dev/null/none")
            assert cached == answers()


def test_processes_that_build_the_cache_at_once_agree(home):
    names = {home.conversation("Hi", reply=f"A quokka {n}") for n in range(300)}
    children = [home.start("search", "quokka", "--json") for _ in range(4)]
    outputs = [child.communicate()[0] for child in children]
    assert any("orc backs up your" in text for text in outputs)
    hits = [json.loads(re.sub("orc backs up your.*", "", text)) for text in outputs]
    assert [{hit["id"] for hit in each} for each in hits] == [names] * 4


@pytest.mark.parametrize(
    "typed, said",
    [
        ("conection", "connection"),
        ("pgbouncr", "PgBouncer"),
        ("kubernets", "Kubernetes"),
        ("timoeut", "timeout"),
    ],
)
def test_a_typo_finds_the_closest_and_says_so(home, typed, said):
    name = home.conversation("Hi", reply=f"The {said} is full")
    home.conversation("Other", reply="Nothing of the kind")
    done = home.orc("search", typed)
    assert (
        name[:8] in done.stdout and f"[{said}]" in done.stdout and "No exact match" in done.stderr
    )
    assert "Deleted sessions are not searched" in done.stderr
    assert found(home, typed) == []
    (hit,) = home.json("search", typed, "--fuzzy")
    assert (hit["id"], hit["approximate"]) == (name, True)
    assert "approximate" not in home.json("search", said, "--fuzzy")[0]
    assert "the closest" in home.orc("continue", typed, code=1).stderr and not home.calls()


def test_since_and_until(home):
    new, old = home.conversation("A fox", ago=60), home.conversation("A fox", ago=5 * orc.DAY)
    date = orc.local_time(orc.timestamp(time.time() - 5 * orc.DAY), "%Y/%m/%d")
    for flags, expected in (
        (["--since", "2d"], [new]),
        (["--since", "Yesterday"], [new]),
        (["--until", "yesterday"], [old]),
        (["--since", date, "--until", date], [old]),
    ):
        assert [row["id"] for row in home.json("list", *flags)] == expected
        assert found(home, "fox", *flags) == expected
        assert expected[0] in home.orc("continue", "--print", *flags).stdout
    assert "year first" in home.orc("list", "--since", "01/02/2026", code=2).stderr


def test_a_directorys_name_is_no_hit(home):
    (home.project / "billing").mkdir()
    home.conversation("Hi", home.project / "billing")
    name = home.conversation("About billing")
    assert found(home, "billing") == [row["id"] for row in home.json("list", "billing")] == [name]


def test_listing_writes_nothing_but_the_cache_and_the_backups(home):
    name = home.conversation("Hi")
    home.orc("keep", name), home.new("Go", "--run")
    with open(home.transcript(name), "ab") as file:
        file.write(jsonl(record("user", "Later", home.project)))

    def files():
        paths = (p for p in home.root.rglob("*") if p.is_file() and ".cache" not in p.parts)
        return {p: p.stat().st_mtime_ns for p in paths if "backups-1" not in p.parts}

    before = files()
    home.orc("list", "--all"), home.orc("search", "later")
    assert files() == before


def test_keep_follows_later_turns_and_subagents(home):
    name = home.conversation("Old words", ago=28 * orc.DAY)
    home.conversation("Not kept")
    assert "0 sessions kept" in home.orc("keep").stdout
    home.orc("keep", name[:8])
    assert home.json("list", "old")[0]["warning"] is None
    path = home.transcript(name)
    with open(path, "ab") as file:
        file.write(jsonl(record("user", "Later words", home.project)))
    (path.with_suffix("") / "subagents").mkdir(parents=True)
    (path.with_suffix("") / "subagents/agent-1.jsonl").write_bytes(
        jsonl(record("assistant", "A quokka", isSidechain=True))
    )
    home.orc("keep")
    shutil.rmtree(home.config / "projects")
    assert (
        found(home, "later words")
        == found(home, "quokka", "--deep")
        == [row["id"] for row in home.json("list")]
        == [name]
    )
    assert (
        name in home.orc("keep").stdout and "You: Later words" in home.orc("log", name[:8]).stdout
    )
    assert "## You\n\nOld words" in home.orc("log", name, "--markdown").stdout
    home.orc("continue")
    assert (path.with_suffix("") / "subagents/agent-1.jsonl").exists() and len(
        home.json("list")
    ) == 1
    home.orc("keep", "--forget", name)
    assert path.exists() and not home.json("list")[0]["kept"]


def test_keep_all_and_forgetting_a_last_copy(home):
    names = [home.conversation("One"), home.conversation("Two", home.root)]
    home.orc("keep", "--all")
    assert "2 sessions kept" in home.orc("keep").stdout
    home.transcript(names[0]).unlink()
    home.orc("keep", "--forget", code=2)
    home.orc("keep", "--forget", "--all", code=1)
    assert "2 sessions kept" in home.orc("keep").stdout
    assert "Deleted the last copy" in home.orc("keep", "--forget", "--all", "--force").stdout
    assert [row["id"] for row in home.json("list", "--all")] == names[1:]


def test_real_a_kept_session_resumes_with_its_history(real):
    real.run("claude", "-p", "About apples")
    (row,) = real.json("list")
    real.orc("keep", row["id"])
    real.orc("continue", "--", "-p", "A later turn")
    shutil.rmtree(real.config / "projects")
    assert found(real, "later turn") == [row["id"]]
    real.orc("continue", "--", "-p", "And now")
    assert prompts(real.provider.requests()[-1]) == ["About apples", "A later turn", "And now"]


def test_the_expiry_warning_returns_when_a_row_is_no_longer_kept(home, terminal):
    (home.config / "settings.json").write_text('{"cleanupPeriodDays": 30}')
    home.conversation("Old", ago=27 * orc.DAY)
    screen = terminal()
    screen.run("orc continue --select")
    for present in (True, False, True):
        screen.wait("will delete it in 3 days", present=present)
        screen.keys("s")


def test_an_unreadable_subagent_hides_no_other(home):
    name = home.conversation("Hi")
    folder = home.transcript(name).with_suffix("") / "subagents"
    folder.mkdir(parents=True)
    (folder / "a.jsonl").symlink_to("a.jsonl")
    (folder / "b.jsonl").write_bytes(jsonl(record("user", "A quokka")))
    done = home.orc("search", "quokka", "--deep")
    assert name[:8] in done.stdout and "a.jsonl" in done.stderr


def test_a_fault_in_the_program_is_not_taken_for_a_damaged_cache(home):
    home.conversation("A quokka")
    assert home.json("search", "quokka")
    caches = {path: path.read_bytes() for path in cache_files(home)}
    home.on_connecting("if path != ':memory:': raise TypeError('planted')")
    child = home.start("search", "quokka")
    assert "planted" in child.communicate(timeout=60)[0] and child.returncode == 1
    assert caches and {path: path.read_bytes() for path in cache_files(home)} == caches


def test_deep_finds_long_output_that_is_stored_beside_the_transcript(home):
    name = home.conversation("Hi")
    folder = home.transcript(name).with_suffix("") / "tool-results"
    folder.mkdir(parents=True)
    (folder / "b7w7xkway.txt").write_text("".join(f"line {n}.\n" for n in range(200_000)))
    for number in (0, 123_456, 199_999):
        (row,) = home.json("search", f"line {number}.", "--deep")
        assert row["id"] == name and str(number) in row["snippet"]
    home.orc("search", "line 123456.", code=1)


@pytest.mark.parametrize(
    "words, snippet",
    [
        ("red fox", "A Red Fox at last"),
        ("fox red", "The fox is red"),
        ("fox only", "A fox"),
    ],
)
def test_the_snippet_is_the_turn_with_the_phrase_or_else_with_all_the_words(home, words, snippet):
    said = ("Only red", "A fox", "The fox is red", "A Red Fox at last")
    home.conversation("Hi", more=[record("user", text) for text in said])
    assert [row["snippet"] for row in home.json("search", *words.split())] == [snippet]
    events = [{"type": "prompt", "offset": at, "text": text} for at, text in enumerate(said)]
    assert said[orc.Search.find_in_events(events, words, "Hi").best] == snippet
