"""Finding sessions by the files that they edited, and by words that are only partly right."""

import time
import uuid

import pytest
from support.home import jsonl, record
from support.web import Server

import orc


def call(tool, at=None, failed=False, **arguments):
    """The records of one tool call and its result."""
    name = uuid.uuid4().hex
    use = {"type": "tool_use", "id": name, "name": tool, "input": arguments}
    result = {"type": "tool_result", "tool_use_id": name, "content": "", "is_error": failed}
    return [record("assistant", [use], cwd="", at=at), record("user", [result], at=at)]


def edit(path, **more):
    return call("Edit", file_path=str(path), **more)


def hits(home, *words, **more):
    return [(row["id"], row["snippet"]) for row in home.json("search", *words, code=None, **more)]


def found(home, *words, **more):
    return [name for name, _ in hits(home, *words, **more)]


def test_only_sessions_that_edited_the_file_are_listed_newest_first(home):
    path, now = home.project / "src/app.py", time.time()
    later = [
        record("user", "Now\nrename it", home.project, now - 50),
        *edit(path, at=now - 40),
        record("user", "Thanks", home.project, now - 30),
    ]
    twice = home.conversation("Add apples", more=[*edit(path, at=now - 60), *later], ago=100)
    shell = home.conversation("Add pears", more=call("Bash", command="echo > src/app.py"), ago=200)
    for more in (
        call("Read", file_path=str(path)),
        call("Bash", command="git commit -m 'old.py -> src/app.py'"),
        call("Write", file_path=str(home.project / "notes"), content=str(path)),
        edit(path, failed=True),
        edit(path)[:1],
        edit(home.project / "app.py"),
        edit(home.project / "src/myapp.py"),
        edit(home.root / "elsewhere/src/app.py"),
        edit("\0"),
        call("Edit", file_path=7),
    ):
        home.conversation(f"Edit {path}", more=more)
    assert hits(home, "--file", "src/app.py") == [(twice, "Now rename it"), (shell, "Add pears")]
    path.parent.mkdir()
    (home.project / "link").symlink_to(path)
    assert found(home, "--file", "app.py", cwd=path.parent) == [twice, shell]
    assert found(home, "--file", "link") == found(home, "--file", path) == [twice, shell]
    assert found(home, "pears", "--file", path) == [shell]
    assert found(home, "--file", path, "--limit", 1) == [twice]
    assert found(home, "--file", path, "paers", "--fuzzy") == [shell]
    assert found(home, "--file", path, "plums") == found(home, "--file", "none", "pears") == []
    assert "    Add pears" in home.orc("search", "--file", path).stdout
    rows = Server(home).call("GET", "/api/sessions?file=src/app.py&q=pears")
    assert [(row["id"], row["snippet"]) for row in rows] == [(shell, "Add pears")]


@pytest.mark.parametrize("words", [(), ("--file", ""), ("--file", ".")])
def test_a_search_needs_a_word_or_a_file(home, words):
    assert "Give " in home.orc("search", *words, code=2).stderr


def test_edits_in_worktrees_count_even_after_their_removal(home):
    inside, beside = home.worktree("inside"), home.root / "beside"
    home.git("worktree", "add", "-q", "-b", "beside", beside)
    names = [
        home.conversation("One", inside, more=edit(inside / "README"), ago=1),
        home.conversation("Two", beside, more=edit(beside / "README"), ago=2, branch="beside"),
        home.conversation("Three", more=edit(inside / "README"), ago=3),
        home.conversation("Four", more=edit(home.project / "README"), ago=4),
    ]
    assert found(home, "--file", "README") == found(home, "--file", "README", cwd=beside) == names
    for tree in (inside, beside):
        home.git("worktree", "remove", "--force", "--force", tree)
    assert found(home, "--file", "README") == names


def test_a_subagents_edit_has_the_users_prompt_and_later_edits_are_noticed(home):
    name, now = home.conversation("Plant apples"), time.time()
    assert found(home, "--file", "a.py") == []
    side = home.transcript(name).with_suffix("") / "subagents/agent-1.jsonl"
    side.parent.mkdir(parents=True)
    records = [record("user", "An errand", at=now - 9), *edit(home.project / "a.py", at=now - 8)]
    side.write_bytes(jsonl(*(each | {"isSidechain": True} for each in records)))
    with open(home.transcript(name), "ab") as file:
        file.write(jsonl(record("user", "Thanks", home.project)))
    assert hits(home, "--file", "a.py") == [(name, "Plant apples")]


def test_a_forgotten_sessions_edits_are_found_but_not_stored(home):
    name = home.conversation("Plant zqapples", more=edit(home.project / "zqfile"))
    assert found(home, "--file", "zqfile") == [name]
    home.orc("keep", "--forget", "--force", name)
    assert hits(home, "--file", "zqfile") == [(name, "Plant zqapples")]
    stored = b"".join(p.read_bytes() for p in (home.home / ".cache").rglob("index*"))
    assert b"zqapples" not in stored and b"zqfile" not in stored


@pytest.mark.parametrize(
    "said, typed",
    [
        ("mix phx.server doesnt seem to start", ["server", "wont", "start"]),
        ("mix phx.server doesnt seem to start", ["server wont start"]),
        ("mix phx.server doesnt seem to start", ["doesn't seem to start"]),
        ("mix phx.server doesn’t seem to start", ["doesnt seem to start"]),
        ("mix phx.server doesn't seem to start", ["doesn’t"]),
        ("the 'pgbouncer' pool", ["pgbuoncer", "start", "yesterday"]),
    ],
)
def test_a_misremembered_query_ranks_its_session_first(home, said, typed):
    wanted = home.conversation("Hi", reply=said, ago=9000)
    for other in ("start the tests", "how to start", "a server to buy", "I want to start", "Tea"):
        home.conversation("Hi", reply=other)
    assert found(home, *typed) == []
    rows = home.json("search", "--fuzzy", *typed)
    assert (rows[0]["id"], rows[0]["snippet"]) == (wanted, said)
    assert all(row["approximate"] and "Tea" not in row["snippet"] for row in rows)


def test_one_rare_word_outweighs_two_common_ones(home):
    rare = home.conversation("Hi", reply="pgbouncer", ago=9000)
    for _ in range(12):
        home.conversation("Hi", reply="fix the tests")
    assert found(home, "--fuzzy", "fix", "the", "pgbouncer")[0] == rare


@pytest.mark.parametrize(
    "command, written",
    [
        ("cd src && echo x > a.txt; cd /b; ls 2>&1 >>c", ["/work/src/a.txt", "/b/c"]),
        ("grep -n '> README' docs.md; git commit -m \"Use cmd > out.log\"", []),
        ("cat <<'E' > 'app/[slug]/a b.tsx'\n> Makefile isn't\nE\nls", ["/work/app/[slug]/a b.tsx"]),
        ("abcd x | tee -a log; f() -> y", ["/work/log"]),
    ],
)
def test_a_shell_command_is_read_as_words(command, written):
    turn = orc.Turn("tool", "", "Bash", {"command": command}, directory="/work")
    assert orc.written_paths(turn, "/") == written


def test_words_of_two_letters_alone_find_nothing(home):
    home.conversation("This one")
    assert "No match" in home.orc("search", "kubernetes is on fire", code=1).stderr
