"""Damaged, rewound and forked sessions of every agent. The real agents are the judges."""

import contextlib
import json
import random
import re
import shutil
import sqlite3
import subprocess
import tracemalloc
import uuid

import pytest
from support import agents_damage as damage
from support import agents_provider, programs, terminals
from support.agents import Client
from support.captures import Capture
from support.damage import lost
from support.home import Home, jsonl, read_jsonl, wait_for
from support.tmux import Tmux

import orc

TURNS = ("apple [[say pear]]", "banana [[bash echo kiwi]] [[say plum]]", "cherry [[say lime]]")
WORDS = ("apple", "pear", "banana", "plum", "cherry", "lime")
HARMS = {
    "cut": lambda line: line[: len(line) // 2] + b"\n",
    "cut and repeated": lambda line: line[: len(line) // 2] + line,
    "glued": lambda line: line[:-1],
    "doubled": lambda line: line * 2,
    "blank": lambda line: b"\n",
    "BOM": lambda line: b"\xef\xbb\xbf" + line,
    "NULs": lambda line: b"\0" * 50 + line,
    "bad byte": lambda line: line[:-2] + b',"note":"\xff"}\n',
    "CRLF": lambda line: line[:-1] + b"\r\n",
}
DESTROYING = ("cut", "blank")


def harm(path, kind, holding=b""):
    """To the first line that holds those bytes."""
    lines = path.read_bytes().splitlines(True)
    at = next(n for n, line in enumerate(lines) if holding in line)
    lines[at] = HARMS[kind](lines[at])
    path.write_bytes(b"".join(lines))


def stored(home):
    """All that a repair may change."""
    places = (".claude/projects/*/*.jsonl", ".codex/**/rollout-*", ".gemini/tmp/*/chats/*")
    found = {path: path.read_bytes() for place in places for path in home.home.glob(place)}
    for path in home.home.glob(".codex/state_5.sqlite"):
        with contextlib.closing(sqlite3.connect(path)) as db:
            found[path] = db.execute("SELECT id, rollout_path, model_provider FROM threads")
            found[path] = sorted(found[path])
    return found


def row_of(home, name, *flags):
    (row,) = (each for each in home.json("list", "--all", *flags) if each["id"] == name)
    return row


def is_marked(home):
    """Whether the listing shows its only row as damaged."""
    listed = home.orc("list").stdout
    return "✗" in listed or "Damaged" in listed


def check_repair_and_undo(home, name, rule):
    """Check, repair, undo and repair again."""
    before = stored(home)
    (report,) = home.json("check", name, code=3)
    assert report["health"] == "damaged" and rule in [f["rule"] for f in report["findings"]]
    assert any(each["text"] in row_of(home, name)["warning"] for each in report["findings"])
    assert home.json("repair", name)["health"] == "healthy" and stored(home) != before
    assert row_of(home, name)["warning"] is None
    home.orc("undo")
    assert stored(home) == before
    home.orc("repair", name)


def unheard(client, name, words=WORDS):
    """The words that the model is not sent, after the resume that orc prints."""
    line = client.home.orc("continue", "--session", name, "--print").stdout
    request = json.loads(client.follow(line, uuid.uuid4().hex))
    return lost(json.dumps(request.get("input") or request["contents"]), words)


def spoken(home, name):
    turns = home.json("log", name)
    said = [t for t in turns if t["type"] in ("prompt", "reply") and not t.get("abandoned")]
    return [turn["text"].split()[0] for turn in said]


@contextlib.contextmanager
def three_turns(root, agent, version, resume):
    home = Home(root)
    with Client(home, agent, version) as client:
        client.say(TURNS[0])
        (client.path,) = (path for path in stored(home) if path.suffix == ".jsonl")
        head = read_jsonl(client.path)[0]
        client.id = head.get("sessionId") or head["payload"]["id"]
        for prompt in TURNS[1:]:
            client.say(prompt, [resume, client.id])
        shutil.copytree(home.root, root.with_suffix(".sound"), symlinks=True)
        yield client
    home.close()


def afresh(client):
    root = client.home.root
    shutil.rmtree(root)
    shutil.copytree(root.with_suffix(".sound"), root, symlinks=True)
    return client


@pytest.fixture(scope="module")
def sound_codex(tmp_path_factory):
    with three_turns(tmp_path_factory.mktemp("codex"), "codex", "0.177.3", "resume") as client:
        yield client


@pytest.fixture(scope="module")
def sound_gemini(tmp_path_factory):
    with three_turns(tmp_path_factory.mktemp("gemini"), "gemini", "0.72.0", "--resume") as client:
        yield client


@pytest.fixture
def codex(sound_codex):
    return afresh(sound_codex)


@pytest.fixture
def gemini(sound_gemini):
    return afresh(sound_gemini)


# Codex ############################################################################################

PLUM = b'"output_text","text":"plum"'


def resumes_whole(client, name):
    """Without orc: whether one more prompt is answered, with every earlier turn sent once."""
    prompt = uuid.uuid4().hex
    if client.home.run(*client.headless(["resume", name], prompt), code=None).returncode:
        return False
    heard = json.dumps(json.loads(client.heard(prompt))["input"])
    return not lost(heard, WORDS) and heard.count('"plum"') == 1


def unseen(client, name, words):
    """The words that Codex's own screens would not show."""
    with damage.app_server(client.home.env) as call:
        call("thread/resume", threadId=name)
        return lost(json.dumps(call("thread/turns/list", threadId=name, itemsView="full")), words)


@pytest.mark.real
@pytest.mark.parametrize(
    "spoil, rule",
    [
        (damage.codex_foreign_reasoning, "encrypted-reasoning"),
        (damage.codex_plain_reasoning, "plain-reasoning"),
        (damage.codex_provider_renamed, "provider"),
        (damage.codex_stale_path, "stale-path"),
        (damage.codex_no_ordinals, "no-ordinal"),
        (damage.codex_glued_line, "torn-line"),
        (damage.codex_long_call, "long-call"),
        (damage.codex_item_id, "item-id"),
    ],
)
def test_codex_resumes_with_every_turn_after_a_repair(codex, spoil, rule):
    spoil(codex.path)
    assert not resumes_whole(codex, codex.id)
    check_repair_and_undo(codex.home, codex.id, rule)
    assert resumes_whole(codex, codex.id)
    codex.home.orc("check")


@pytest.mark.real
@pytest.mark.parametrize("line", [b"session_meta", PLUM], ids=["first", "reply"])
@pytest.mark.parametrize("kind", HARMS)
def test_check_agrees_with_codex_about_a_damaged_line(codex, kind, line):
    harm(codex.path, kind, line)
    is_whole = resumes_whole(codex, codex.id)
    harm(afresh(codex).path, kind, line)
    (report,) = codex.home.json("check", code=None)
    assert (report["health"] == "healthy") == is_whole
    if not is_whole:
        codex.home.orc("repair", codex.id)
        assert resumes_whole(codex, codex.id)


@pytest.mark.real
def test_a_codex_rewind_is_one_row_that_resumes(codex):
    damage.codex_revert(codex.path, codex.home.env)
    assert [row["id"] for row in codex.home.json("list")] == [codex.id]
    assert unheard(codex, codex.id) == ["cherry", "lime"]
    codex.say("guava [[say melon]]", ["resume", codex.id])
    said = spoken(codex.home, codex.id)
    assert said[:4] + said[6:] == [*WORDS[:4], "guava", "melon"]
    assert [row["id"] for row in codex.home.json("search", "apple", "melon")] == [codex.id]
    codex.home.orc("check")


@pytest.mark.real
@pytest.mark.parametrize(
    "spoil", [damage.codex_foreign_reasoning, damage.codex_glued_line, damage.codex_stale_path]
)
@pytest.mark.parametrize("part", ["inherited", "own"])
def test_a_codex_rewind_resumes_with_every_turn_after_a_repair(codex, part, spoil):
    home, words = codex.home, (*WORDS[:4], "guava")
    is_early = part == "inherited" and spoil is damage.codex_foreign_reasoning
    if is_early:  # it adds a line, which Codex does only before the rewind
        spoil(codex.path)
    page = damage.codex_revert(codex.path, home.env)
    home.run(*codex.headless(["resume", codex.id], "guava [[bash ls]] [[say plum]]"), code=None)
    if not is_early:
        spoil(page if part == "own" else codex.path)
    home.run(*codex.headless(["resume", codex.id], "quince"), code=None)
    home.orc("check", codex.id, code=3)
    home.orc("repair", codex.id)
    assert unheard(codex, codex.id, (*words, "cherry")) == ["cherry"]
    assert unseen(codex, codex.id, (*words, "cherry")) == ["cherry"]
    assert [row["id"] for row in home.json("list")] == [codex.id]
    home.orc("check")


@pytest.mark.real
@pytest.mark.parametrize(
    "spoil", [damage.codex_foreign_reasoning, damage.codex_plain_reasoning, damage.codex_glued_line]
)
def test_a_codex_fork_has_its_inherited_turns_and_outlives_its_parents_repair(codex, spoil):
    spoil(codex.path)
    fork = damage.codex_fork(codex.path, codex.home.env).stem[-36:]
    assert {row["id"] for row in codex.home.json("list")} == {codex.id, fork}
    assert not resumes_whole(codex, codex.id)
    codex.home.orc("repair", codex.id)
    assert spoken(codex.home, fork) == list(WORDS)
    assert resumes_whole(codex, fork) and resumes_whole(codex, codex.id)
    codex.home.orc("check")


@pytest.mark.real
@pytest.mark.parametrize("kind, line", [("cut", b"session_meta"), ("cut and repeated", PLUM)])
def test_a_codex_fork_outlives_damage_that_moved_its_parents_bytes(codex, kind, line):
    fork = damage.codex_fork(codex.path, codex.home.env).stem[-36:]
    codex.say("guava", ["resume", codex.id]), codex.say("quince", ["resume", fork])
    harm(codex.path, kind, line)
    codex.home.orc("check", fork, code=3)
    codex.home.orc("repair", codex.id)
    assert resumes_whole(codex, codex.id) and resumes_whole(codex, fork)
    assert "guava" not in spoken(codex.home, fork)
    codex.say("melon", ["resume", codex.id])
    assert unseen(codex, codex.id, (*WORDS, "melon")) == unseen(codex, fork, WORDS) == []


SHAPES = pytest.mark.parametrize(
    "shape", [damage.codex_fork, damage.codex_revert, damage.codex_archived]
)


def reshaped(codex, shape):
    """Its id then, and the words that it no longer has."""
    name = read_jsonl(shape(codex.path, codex.home.env))[0]["payload"]["id"]
    return name, ["cherry", "lime"] * (shape is damage.codex_revert)


def with_a_clone(home, source):
    home.git("clone", "-q", source.project, home.root / "clone")
    home.project = home.root / "clone"
    return home.root / "carried.tar.gz"


@pytest.mark.real
@SHAPES
def test_a_codex_session_is_exported_resumed_and_imported_back(codex, home, shape):
    name, gone = reshaped(codex, shape)
    assert unheard(codex, name) == gone
    if shape is damage.codex_archived:  # the resume has unarchived it
        shape(codex.path, codex.home.env)
    archive = with_a_clone(home, codex.home)
    codex.home.orc("export", name, "-o", archive)
    with terminals.Codex(home, "0.177.3") as there:
        assert home.json("import", archive)["id"] == name
        assert spoken(home, name) == spoken(codex.home, name)
        there.start(f"orc continue --session {name}", "plum")
        heard = json.loads(there.heard(there.say("guava")[0]))
        assert lost(json.dumps(heard["input"]), WORDS) == gone
    home.orc("export", name, "-o", archive)
    assert codex.home.json("import", archive)["id"] == row_of(codex.home, name, "--hidden")["id"]
    assert unheard(codex, name, (*WORDS, "guava")) == gone
    assert unseen(codex, name, (*WORDS, "guava")) == gone
    codex.home.orc("check")


@pytest.mark.real
@SHAPES
def test_a_kept_codex_session_outlives_all_of_codexs_files(codex, shape):
    name, gone = reshaped(codex, shape)
    codex.home.orc("keep", name)
    for folder in codex.home.home.glob(".codex/*sessions"):
        shutil.rmtree(folder)
    assert unheard(codex, name) == unseen(codex, name, WORDS) == gone
    codex.home.orc("check")


@pytest.mark.real
@pytest.mark.parametrize(
    "shape, kind",
    [(damage.codex_fork, "cut"), (damage.codex_revert, "cut"), (damage.codex_revert, "blank")],
)
def test_a_codex_fork_or_rewind_inherits_again_after_losing_its_first_line(codex, shape, kind):
    name, gone = reshaped(codex, shape)
    codex.say("guava", ["resume", name])
    harm(max(codex.home.home.glob(".codex/**/rollout-*"), key=lambda path: path.stem[-36:]), kind)
    check_repair_and_undo(codex.home, name, "no-header")
    assert unheard(codex, name, (*WORDS, "guava")) == gone
    assert unseen(codex, name, (*WORDS, "guava")) == gone


@pytest.mark.real
def test_an_archived_codex_session_is_repaired_and_still_gives_a_fork_its_turns(codex):
    damage.codex_glued_line(codex.path)
    fork = damage.codex_fork(codex.path, codex.home.env).stem[-36:]
    damage.codex_archived(codex.path, codex.home.env)
    codex.home.orc("check", codex.id, code=3)
    codex.home.orc("repair", codex.id)
    assert spoken(codex.home, fork) == list(WORDS)
    assert unheard(codex, fork) == unheard(codex, codex.id) == []


@pytest.mark.real
def test_a_codex_fork_without_its_parent_is_not_healthy(codex):
    fork = damage.codex_fork(codex.path, codex.home.env).stem[-36:]
    codex.say("guava", ["resume", fork])
    codex.path.unlink()
    (finding,) = codex.home.json("check", fork, code=3)[0]["findings"]
    assert finding["rule"] == "missing-base" and codex.id in finding["text"], finding
    assert not resumes_whole(codex, fork)


@pytest.mark.real
def test_an_archived_codex_session_is_hidden_and_comes_back(codex):
    codex.home.orc("list")
    damage.codex_archived(codex.path, codex.home.env)
    assert codex.home.json("list") == [] and row_of(codex.home, codex.id, "--hidden")["hidden"]
    assert spoken(codex.home, codex.id) == list(WORDS)
    assert [row["id"] for row in codex.home.json("search", WORDS[0])] == [codex.id]
    assert unheard(codex, codex.id) == [] and not row_of(codex.home, codex.id)["hidden"]


@pytest.mark.real
@pytest.mark.parametrize("failure, is_lasting", [("400", True), ("limit", False)])
def test_a_stored_refusal_shows_at_once_until_a_turn_succeeds(codex, failure, is_lasting):
    home = codex.home
    home.run(*codex.headless(["resume", codex.id], f"[[fail {failure}]]"), code=1)
    assert ("scripted" in (row_of(home, codex.id)["warning"] or "")) == is_lasting
    assert is_marked(home) == is_lasting
    assert (home.json("check", code=None)[0]["health"] != "healthy") == is_lasting
    home.orc("repair", codex.id, code=3)
    codex.say("guava", ["resume", codex.id])
    assert row_of(home, codex.id)["warning"] is None
    home.orc("check")


@pytest.mark.real
@pytest.mark.parametrize("action", ["read", "repair", "keep", "import", "no zstd"])
def test_a_compressed_codex_session_and_its_fork_work_as_before(codex, action):
    home = codex.home
    if action == "repair":
        damage.codex_glued_line(codex.path)
    fork = damage.codex_fork(codex.path, home.env).stem[-36:]
    damage.codex_compressed(codex.path, home.env)
    if action == "no zstd":
        without_zstd(home)
        assert "zstd" in home.orc("search", "apple", code=None).stderr
        assert home.json("check", codex.id, code=None)[0]["health"] == "unknown"
    assert {row["id"] for row in home.json("list") if row["valid"]} >= {codex.id, fork}
    if action == "read":
        assert spoken(home, fork) == spoken(home, codex.id) == list(WORDS)
        assert len(home.json("search", "lime")) == 2
        home.orc("check")
    elif action == "repair":
        home.orc("repair", codex.id), home.orc("check")
    elif action == "keep":
        home.orc("keep", codex.id), home.orc("keep", fork)
        shutil.rmtree(home.home / ".codex/sessions")
    elif action == "import":
        home.orc("export", codex.id, "-o", home.root / "a.tar.gz")
        assert home.json("import", home.root / "a.tar.gz")["id"] == codex.id
    assert unheard(codex, fork) == unheard(codex, codex.id) == []


def without_zstd(home):
    """Make the zstd program fail as a missing one does. The tests' Pythons lack the module."""
    home.program("zstd", "exit 127")


# Gemini ###########################################################################################


def copy_of(client):
    name = str(uuid.uuid4())
    path = client.path.with_name(client.path.name.replace(client.id[:8], name[:8]))
    path.write_text(client.path.read_text().replace(client.id, name))
    return name, path


def cut_header(path):
    harm(path, "cut")


GEMINI_DAMAGE = [
    (damage.gemini_buried, "buried"),
    (damage.gemini_empty_twin, "empty-twin"),
    (damage.gemini_cut_document, "cut-document"),
    (cut_header, "no-header"),
]


@pytest.mark.real
@pytest.mark.parametrize("spoil, rule", GEMINI_DAMAGE)
def test_gemini_resumes_with_every_turn_after_a_repair(gemini, spoil, rule):
    spoil(gemini.path)
    check_repair_and_undo(gemini.home, gemini.id, rule)
    assert unheard(gemini, gemini.id) == ["lime"] * (spoil is damage.gemini_cut_document)
    assert [report["health"] for report in gemini.home.json("check")] == ["healthy"]


@pytest.mark.real
def test_what_gemini_would_delete_is_repaired_before_orc_starts_it(gemini):
    home, names = gemini.home, {gemini.id}
    for spoil, _ in GEMINI_DAMAGE:
        name, path = copy_of(gemini)
        spoil(path), names.add(name)
    assert sorted(row["id"] for row in home.json("list")) == sorted(names)
    home.orc("continue", "--session", gemini.id, "--", "-p", "guava")
    assert {path.stem[-8:] for path in stored(home)} == {name[:8] for name in names}
    assert [report["health"] for report in home.json("check")] == ["healthy"] * len(names)


@pytest.mark.real
def test_what_gemini_has_deleted_was_backed_up(gemini):
    home, copies = gemini.home, [copy_of(gemini) for _ in range(2)]
    damage.gemini_aged(copies[0][1]), damage.gemini_buried(copies[1][1])
    home.orc("list")
    gemini.say("guava", ["--resume", gemini.id])
    assert list(stored(home)) == [gemini.path]
    for name, _ in copies:
        assert unheard(gemini, name) == []
    assert len(stored(home)) == 3


@pytest.mark.real
def test_an_old_gemini_session_outlives_a_start_in_the_home_that_imported_it(gemini, home):
    damage.gemini_aged(gemini.path)
    archive = with_a_clone(home, gemini.home)
    gemini.home.orc("export", gemini.id, "-o", archive)
    with Client(home, "gemini", "0.72.0") as there:
        there.say("guava", cwd=home.json("import", archive)["directory"])
        assert unheard(there, gemini.id) == []


@pytest.mark.real
def test_a_gemini_session_follows_a_renamed_directory(gemini, monkeypatch):
    home = gemini.home
    monkeypatch.setattr(home, "project", damage.gemini_moved_folder(gemini.path))
    assert not row_of(home, gemini.id)["valid"]
    with contextlib.closing(Tmux(programs.program("tmux"), home)) as screen:
        screen.run("orc continue --all -- -p quokka")
        screen.wait("Directory not found")
        screen.keys("Enter")
        screen.wait("n back")
        screen.keys("p", "C-u")
        screen.enter(str(home.project))
        screen.wait_exit(0)
    assert lost(json.dumps(json.loads(gemini.heard("quokka"))["contents"]), WORDS) == []
    assert [(row["id"], row["directory"]) for row in home.json("list", "--all")] == [
        (gemini.id, str(home.project))
    ]


@pytest.mark.real
def test_what_gemini_compressed_is_handed_over(gemini, monkeypatch):
    home, settings = gemini.home, gemini.home.home / ".gemini/settings.json"
    gemini.path.write_text(gemini.path.read_text().replace("apple", "apple" + " filler" * 3000))
    eager = {"model": {"name": "gemini-2.5-flash", "compressionThreshold": 1e-6}}
    settings.write_text(json.dumps({**json.loads(settings.read_text()), **eager}))
    obey, summary = agents_provider.directive, "[[say <state_snapshot>Fruit</state_snapshot>]]"
    monkeypatch.setattr(
        agents_provider,
        "directive",
        lambda name, prompts: obey(name, [summary] if "state_snapshot" in prompts[-1] else prompts),
    )
    gemini.say("guava [[say melon]]", ["--resume", gemini.id])
    assert b"removeIds" in gemini.path.read_bytes()
    assert spoken(home, gemini.id) == [*WORDS, "guava", "melon"]
    home.orc("check")
    with Client(home, "codex", "0.177.3") as codex:
        line = home.orc("continue", gemini.id, "--with", "codex", "--print").stdout
        heard = json.dumps(json.loads(codex.follow(line, "quokka"))["input"])
    assert lost(heard.replace("\\n", " "), (*WORDS, "guava", "melon")) == []


@pytest.mark.real
@pytest.mark.parametrize("failure, is_lasting", [("400", True), ("403", False)])
def test_a_refusal_in_geminis_terminal_counts_until_a_turn_succeeds(home, failure, is_lasting):
    with terminals.Gemini(home, "0.72.0") as there:
        there.start("gemini")
        there.say("apple")
        there.send(f"banana [[fail {failure}]]")
        (path,) = stored(home)
        wait_for(lambda: b'"type":"error"' in path.read_bytes())
        assert (home.json("check", code=None)[0]["health"] == "damaged") == is_lasting
        there.say("cherry pie")
        wait_for(lambda: home.json("check", code=None)[0]["health"] == "healthy")


# Claude Code, and all of them #####################################################################


@pytest.mark.parametrize(
    "spoil, rule",
    [
        (damage.claude_foreign_server_call, "foreign-call"),
        (damage.claude_gone_tool, "tool-reference"),
    ],
)
def test_real_claude_resumes_after_a_refused_block_is_taken_out(real, spoil, rule):
    name = str(uuid.uuid4())
    for number, prompt in enumerate(TURNS):
        real.run("claude", "-p", "--resume" if number else "--session-id", name, input=prompt)
    real.provider.refusal, real.provider.override = damage.claude_refusal, ""
    spoil(real.transcript(name))
    real.run("claude", "-p", "--resume", name, input="guava", code=1)
    check_repair_and_undo(real, name, rule)
    real.run("claude", "-p", "--resume", name, input="melon")
    assert lost(json.dumps(real.provider.requests()[-1]["messages"]), WORDS) == []


@pytest.mark.real
@pytest.mark.parametrize("agent", ["claude", "codex", "gemini"])
def test_of_two_files_with_one_id_orc_shows_what_the_agent_loads_and_frees_the_other(
    request, agent
):
    """The user's turn "guava" is in one file, and the later "melon" in the other."""
    if agent == "claude":
        home, name = request.getfixturevalue("real"), str(uuid.uuid4())
        home.run("claude", "-p", "--session-id", name, input="apple")
        path = home.transcript(name)
        twin = path.parents[1] / "-elsewhere" / path.name

        def heard(name, prompt):
            home.run("claude", "-p", "--resume", name, input=prompt)
            return json.dumps(home.provider.requests()[-1]["messages"])
    else:
        client = request.getfixturevalue(agent)
        home, name, path = client.home, client.id, client.path
        twin = path.with_name(re.sub(r"-\d{4}-", "-2099-", path.name, count=1))

        def heard(name, prompt):
            client.say(prompt, ["resume" if agent == "codex" else "--resume", name])
            return client.heard(prompt)

    heard(name, "guava")
    home.orc("check")
    twin.parent.mkdir(exist_ok=True)
    later = re.sub(r'"\d{4}(-\d\d-\d\dT)', r'"2099\1', path.read_text())
    twin.write_text(later.replace("guava", "melon"))
    assert row_of(home, name)["health"] is None
    (shown,) = {"guava", "melon"} & set(spoken(home, name))
    (other,) = {"guava", "melon"} - {shown}
    assert lost(heard(name, "quince"), (shown, other)) == [other]
    assert [f["rule"] for f in home.json("check", name, code=3)[0]["findings"]] == ["shadowed"]
    home.orc("repair", name), home.orc("check")
    (freed,) = {row["id"] for row in home.json("list")} - {name}
    assert lost(heard(freed, "fig"), (shown, other)) == [shown]
    home.orc("undo", name)
    assert path.exists() and twin.exists()
    assert lost(heard(name, "papaya"), (shown, other, "quince")) == [other]


def test_real_doctor_names_each_agent_with_its_version(real):
    versions = {"Codex": "0.177.3", "Gemini": "0.72.0", "OpenCode": "2.2.5"}
    with contextlib.ExitStack() as stack:
        for label, version in versions.items():
            stack.enter_context(Client(real, label.lower(), version))
        lines = real.orc("doctor").stdout.splitlines()
    for label, version in {**versions, "Claude Code": programs.CLAUDE_VERSION}.items():
        (line,) = (each for each in lines if label in each and version in each)
        assert "newer" not in line


def test_doctor_says_when_an_agent_is_newer_than_any_tested(home):
    home.program("codex", "echo codex-cli 0.1000.0")
    (line,) = (each for each in home.orc("doctor").stdout.splitlines() if "0.1000.0" in each)
    assert "Codex" in line and "newer" in line


# Made-up files ####################################################################################


def made_up_codex(home, name, words):
    now, cwd = damage.moment(), str(home.project)
    meta = {"id": name, "timestamp": now, "cwd": cwd, "source": "cli", "model_provider": "openai"}
    records = [("session_meta", {**meta, "originator": "test", "cli_version": "0.177.3"})]
    for prompt, reply in zip(words[::2], words[1::2]):
        asked = {"type": "UserMessage", "content": [{"type": "text", "text": prompt}]}
        told = {"type": "AgentMessage", "content": [{"type": "Text", "text": reply}]}
        user = {"role": "user", "content": [{"type": "input_text", "text": prompt}]}
        model = {"role": "assistant", "content": [{"type": "output_text", "text": reply}]}
        records += [
            ("event_msg", {"type": "task_started", "turn_id": prompt}),
            ("turn_context", {"turn_id": prompt, "cwd": cwd}),
            ("response_item", {"type": "message", **user}),
            ("event_msg", {"type": "item_completed", "item": asked}),
            ("event_msg", {"type": "item_completed", "item": told}),
            ("response_item", {"type": "message", **model}),
            ("event_msg", {"type": "task_complete", "turn_id": prompt}),
        ]
    path = home.home / f".codex/sessions/2026/01/10/rollout-2026-01-10T10-00-00-{name}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [
        {"timestamp": now, "ordinal": number, "type": kind, "payload": payload}
        for number, (kind, payload) in enumerate(records)
    ]
    path.write_bytes(jsonl(*lines))
    return path


def made_up_gemini(home, name, words):
    now, folder = damage.moment(), home.home / ".gemini/tmp/project"
    (folder / "chats").mkdir(parents=True, exist_ok=True)
    (folder / ".project_root").write_text(str(home.project))
    records = [{"sessionId": name, "projectHash": "0" * 64, "startTime": now, "lastUpdated": now}]
    for number, word in enumerate(("<session_context>", *words)):
        kind = "gemini" if number and number % 2 == 0 else "user"
        message = {"id": f"m{number}", "timestamp": now, "type": kind, "content": [{"text": word}]}
        records += [message, {"$set": {"sessionId": name} if number == 2 else {"lastUpdated": now}}]
    path = folder / f"chats/session-2026-01-10T10-00-{name[:8]}.jsonl"
    path.write_bytes(jsonl(*records))
    return path


MADE_UP = {"codex": made_up_codex, "gemini": made_up_gemini}


@pytest.fixture
def call(home, monkeypatch, capsys):
    """orc inside this process, which is quicker. Gives the JSON that it printed."""
    monkeypatch.chdir(home.project)

    def run(*words):
        orc.main([*words, "--json"])
        printed = capsys.readouterr()
        assert printed.out, printed.err
        return json.loads(printed.out)

    return run


def readable(path, errors):
    """The lines that an agent can read: each is parsed alone."""
    found = []
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError):
            found.append(json.loads(line.decode(errors=errors)))
    return found


@pytest.mark.parametrize("agent", MADE_UP)
def test_after_any_damage_to_any_lines_a_repair_leaves_every_surviving_turn(home, call, agent):
    rng = random.Random(1)
    cases = [{0: kind} for kind in HARMS]
    for _ in range(60):
        cases.append({n: rng.choice(list(HARMS)) for n in rng.sample(range(15), rng.randint(1, 3))})
    for harms in cases:
        name = str(uuid.UUID(int=rng.getrandbits(128), version=4))
        path = MADE_UP[agent](home, name, WORDS)
        lines = path.read_bytes().splitlines(True)
        left = b"".join(line for n, line in enumerate(lines) if harms.get(n) not in DESTROYING)
        surviving = [word for word in WORDS if f'"text":"{word}"'.encode() in left]
        for at, kind in harms.items():
            lines[at] = HARMS[kind](lines[at])
        path.write_bytes(b"".join(lines))
        (row,) = call("list")
        call("repair", row["id"])
        (report,) = call("check")
        assert not [f for f in report["findings"] if f["remedy"] and f["effect"] != "note"], harms
        records = readable(path, "strict" if agent == "codex" else "replace")
        assert records[0].get("projectHash") or records[0]["type"] == "session_meta", harms
        sent = json.dumps([each for each in records if each.get("type") != "event_msg"])
        assert [word for word in WORDS if f'"text": "{word}"' in sent] == surviving, harms
        assert not lost(json.dumps(call("log", report["id"])), surviving), harms
        path.unlink()


@pytest.mark.parametrize("agent", MADE_UP)
def test_a_check_result_is_cached_as_long_as_the_file_is_unchanged(home, call, agent):
    name = str(uuid.uuid4())
    path = MADE_UP[agent](home, name, WORDS)
    harm(path, "cut and repeated", b'"text":"plum"}]}\n' if agent == "gemini" else PLUM)
    before = path.read_bytes()
    (finding,) = call("check")[0]["findings"]
    assert finding["text"] in call("list")[0]["warning"] and is_marked(home)
    assert not call("repair", name, "--dry-run")["repaired"] and path.read_bytes() == before
    MADE_UP[agent](home, name, WORDS)
    assert call("list")[0]["warning"] is None


@pytest.mark.parametrize("change", ["provider", "database", "base", "empty twin"])
def test_a_verdict_expires_with_what_it_depends_on(home, call, change):
    name = str(uuid.uuid4())
    path = MADE_UP["gemini" if change == "empty twin" else "codex"](home, name, WORDS)
    config = home.home / ".codex/config.toml"
    if change == "provider":
        path.write_text(path.read_text().replace('"openai"', '"proxy"'))
        config.write_text("[model_providers.proxy]\n")
    elif change == "base":
        base = made_up_codex(home, str(uuid.uuid4()), WORDS)
        records = read_jsonl(path)[:1]
        reference = {"thread_id": base.stem[-36:], "end_byte_offset": base.stat().st_size}
        records[0]["payload"]["history_base"] = {**reference, "end_ordinal_exclusive": 22}
        path.write_bytes(jsonl(*records))
    call("check")
    assert row_of(home, name)["health"] == "healthy"
    if change == "provider":
        config.write_text("[model_providers.gateway]\n")
    elif change == "database":
        with contextlib.closing(sqlite3.connect(config.with_name("state_5.sqlite"))) as db, db:
            db.execute("CREATE TABLE threads (id, model_provider, rollout_path)")
            db.execute("INSERT INTO threads VALUES (?, 'openai', '/gone')", [name])
    elif change == "base":
        harm(base, "cut", PLUM)
    else:
        damage.gemini_empty_twin(path)
    assert row_of(home, name)["health"] is None
    assert call("check", name)[0]["health"] == "damaged"


@pytest.mark.parametrize("problem", ["no zstd", "cut short"])
def test_a_compressed_session_that_cannot_be_read_is_still_listed(home, problem):
    name = str(uuid.uuid4())
    path = made_up_codex(home, name, WORDS)
    subprocess.run(["zstd", "-q", "--rm", path], check=True)
    packed = path.with_name(f"{path.name}.zst")
    whole = packed.read_bytes()
    if problem == "no zstd":
        without_zstd(home)
    else:
        packed.write_bytes(whole[:-30])
    assert "zstd" in home.orc("search", "--all", "plum", code=None).stderr
    assert "zstd" in row_of(home, name)["name"]
    assert "zstd" in home.orc("log", name, code=1).stderr
    if problem == "no zstd":
        (home.bin / "zstd").unlink()
    else:
        packed.write_bytes(whole)
    assert [row["name"] for row in home.json("search", "--all", "plum")] == ["apple"]


def test_doctor_names_the_files_that_orc_does_not_recognise(home):
    paths = [make(home, str(uuid.uuid4()), WORDS) for make in MADE_UP.values()]
    paths.append(home.transcript(home.conversation("Hi")))
    paths[-1].with_name("agent-a1b2.jsonl").touch(), paths[-1].with_name(".DS_Store").touch()
    paths.append(Capture(home, "1.19.5-valid-thinking").db)
    assert "recognise" not in home.orc("doctor", code=None).stdout
    for path in paths:
        path.rename(f"{path}.gz")
    printed = home.orc("doctor", code=None).stdout
    assert [path for path in paths if f"{path}.gz" not in printed] == []


@pytest.mark.parametrize("agent", MADE_UP)
@pytest.mark.parametrize("data", [b"", b"\0" * 99, b"[1]\nnull\n", b'{"payload":7,"$set":[]}\n'])
def test_a_file_with_nothing_to_save_does_not_disturb_the_rest(home, call, agent, data):
    name = str(uuid.uuid4())
    MADE_UP[agent](home, name, WORDS)
    MADE_UP[agent](home, str(uuid.uuid4()), WORDS).write_bytes(data)
    assert {"id": name, "health": "healthy", "findings": []} in call("check")


@pytest.mark.parametrize("spoil", [damage.gemini_aged, damage.gemini_buried])
def test_gemini_is_backed_up_in_a_home_without_claudes_sessions(home, call, spoil):
    name = str(uuid.uuid4())
    path = made_up_gemini(home, name, WORDS)
    spoil(path), call("list"), path.unlink()
    assert [row["id"] for row in call("list")] == [name]


@pytest.mark.parametrize("agent", MADE_UP)
def test_a_long_session_is_indexed_whole_without_being_held_in_memory(
    home, call, monkeypatch, agent
):
    monkeypatch.setattr(orc.IndexJob, "MAX_PASSAGES", 2)
    name, words = str(uuid.uuid4()), [f"turn{n}x" + " filler" * 3000 for n in range(600)]
    if agent == "codex":  # it would also store each prompt as the id of its turn
        words[::2] = (word.split()[0] for word in words[::2])
    size = MADE_UP[agent](home, name, words).stat().st_size
    call("list")
    tracemalloc.start()
    try:
        (last,) = call("search", "turn599x")
        (first,) = call("search", "turn1x", "filler")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert last["id"] == first["id"] == name and "turn1x filler" in first["snippet"]
    assert peak < size / 3
