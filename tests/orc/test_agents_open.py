"""Sessions that a real agent has open: what orc tells of them, and leaves alone."""

import contextlib
import json
import sys
import time

import pytest
from support import agents_damage as damage
from support import terminals
from support.agents import Client
from support.home import Home, wait_for

import orc


@pytest.fixture
def codex(home):
    with terminals.Codex(home, "0.177.3") as opened:
        yield opened


def rollout(home):
    (path,) = home.home.glob(".codex/sessions/*/*/*/rollout-*")
    return path


def begin_anew(client, gone):
    client.screen.type("/clear")
    time.sleep(0.5)
    client.screen.keys("Enter")
    client.screen.wait(gone, present=False)


def shows(client, expected):
    """Until `status` has just these rows. Each is a pane, a state and its first word, if any.

    Whether an idle agent's reply has been read is left to the contract test.
    """
    deadline = time.monotonic() + 15
    while True:
        listed = client.screen.tmux("list-panes", "-a", "-F", "#{pane_pid} #{pane_id}")
        panes, table, seen = dict(map(str.split, listed.splitlines())), terminals.living(), set()
        for row in client.home.json("status"):
            pid = row["pid"]
            # A process that is newer than the table gets no pane, so this reading cannot match.
            while pid in table and str(pid) not in panes:
                pid = table[pid][0]
            turns = client.home.json("log", row["id"]) if row["session_id"] else []
            words = (turn["text"].split()[0] for turn in turns if turn["type"] == "prompt")
            seen.add(
                (
                    panes.get(str(pid)),
                    row["state"].replace("unread", "idle"),
                    next(words, "").strip('"'),
                )
            )
        if seen == expected:
            return
        titles = client.screen.tmux("list-panes", "-a", "-F", "#{pane_id} #{pane_title}")
        assert time.monotonic() < deadline, f"{seen}, with the titles:\n{titles}"
        time.sleep(0.3)


@pytest.mark.real
@pytest.mark.parametrize(
    "kind, version", [(terminals.Codex, "0.177.3"), (terminals.Gemini, "0.72.0")]
)
def test_agents_in_one_directory_are_distinguished(home, kind, version):
    with kind(home, version) as client:
        client.start(client.name)
        first = client.pane
        client.say("Find the slow pgbouncer")
        client.start(client.name)
        second = client.pane
        shows(client, {(first, "idle", "Find"), (second, "idle", "")})
        client.say("Count the quokkas of Rottnest")
        client.screen.tmux("select-window", "-t", first)
        client.send(client.calling())
        client.screen.wait(client.asks)
        shows(client, {(first, "waiting", "Find"), (second, "idle", "Count")})
        assert client.command in home.json("status")[0]["detail"]
        client.screen.keys("Enter")
        shows(client, {(first, "working", "Find"), (second, "idle", "Count")})

        # It begins another session.
        client.screen.tmux("select-window", "-t", second)
        begin_anew(client, "quokkas")
        client.say("Weigh the wombats of Tasmania")
        shows(client, {(first, "working", "Find"), (second, "idle", "Weigh")})


@pytest.mark.real
@pytest.mark.parametrize(
    "kind, version, line",
    [
        (terminals.Codex, "0.177.3", "codex resume --last"),
        (terminals.OpenCode, "1.19.5", "opencode --continue"),
        (terminals.OpenCode, "2.2.5", "opencode -c"),
    ],
)
def test_an_agent_is_known_before_its_first_prompt(home, kind, version, line):
    with kind(home, version) as client:
        client.start(client.name)  # the first in this home
        shows(client, {(client.pane, "idle", "")})
        _, reply = client.say("Find the slow pgbouncer")
        (row,) = wait_for(lambda: home.json("list"), pause=0.3)
        client.crash()
        client.start(line, reply)
        shows(client, {(client.pane, "idle", "Find")})
        if client.name == "opencode":  # Codex's daemon is the one writer for all its terminals
            assert orc.RUNNING in home.orc("continue", "--session", row["id"], code=1).stderr


@pytest.mark.real
@pytest.mark.parametrize(
    "kind, version", [(terminals.Codex, "0.177.3"), (terminals.Gemini, "0.72.0")]
)
def test_a_session_begun_in_a_resumed_agent_is_reopened(home, kind, version):
    with kind(home, version) as client:
        client.client.say("Count the quokkas [[say Nine]]")
        client.start(home.orc("continue", "--print").stdout.strip(), "Nine")
        begin_anew(client, "quokkas")
        client.say("Weigh the wombats of Tasmania")
        newest = home.json("list")[0]  # a listing, which does not look at the terminal's title
        client.crash()
        assert "wombats" in home.orc("log", newest["id"]).stdout
        assert home.json("reopen")[0]["id"] == newest["id"]


@pytest.mark.real
def test_a_new_gemini_does_not_hold_the_session_that_it_summarises(home):
    with terminals.Gemini(home, "0.72.0") as client:
        client.client.say("Find the slow pgbouncer")
        (earlier,) = home.home.glob(".gemini/tmp/*/chats/*")
        client.start("gemini")
        wait_for(lambda: b'{"$set":{"summary"' in earlier.read_bytes())
        shows(client, {(client.pane, "idle", "")})
        assert [row["valid"] for row in home.json("list")] == [True]
        client.say("Count")
        shows(client, {(client.pane, "idle", "Count")})
        assert [row["valid"] for row in home.json("list")] == [False, True]


@pytest.mark.real
@pytest.mark.parametrize("version", ["1.19.5", "2.2.5"])
def test_opencode_is_known_in_a_session_that_it_has_picked(home, version):
    """Only its terminal's title tells which."""
    with terminals.OpenCode(home, version) as client:
        client.client.say("Find the slow pgbouncer")
        (row,) = home.json("list")
        client.start("opencode")
        first = client.pane
        client.start("opencode")
        client.screen.keys("C-x", "l")
        client.screen.wait(row["name"])
        client.screen.keys("Enter")
        shows(client, {(first, "idle", ""), (client.pane, "idle", "Find")})
        assert orc.RUNNING in home.orc("continue", "--session", row["id"], code=1).stderr


@pytest.mark.real
def test_nothing_replaces_a_file_that_codex_or_its_daemon_has_open(home, codex, tmp_path_factory):
    codex.client.say("apple [[say plum]]")
    path, archive = rollout(home), home.root / "carried.tar.gz"
    name = path.stem[-36:]
    with contextlib.closing(Home(tmp_path_factory.mktemp("away"))) as away:
        away.git("clone", "-q", home.project, away.root / "clone")
        away.project = away.root / "clone"
        home.orc("export", name, "-o", archive)
        with Client(away, "codex", codex.version) as there:
            away.orc("import", archive)
            there.follow(away.orc("continue", "--print").stdout, "banana")
        away.orc("export", name, "-o", archive)
    damage.codex_glued_line(path)
    home.orc("repair", name)

    def refuses(words, cause):
        inode, worktrees = path.stat().st_ino, home.git("worktree", "list")
        assert cause in home.orc(*words, code=1).stderr
        assert (path.stat().st_ino, home.git("worktree", "list")) == (inode, worktrees)

    codex.start(f"codex resume {name}", "plum")
    refuses(["undo"], "open (pid")
    damage.codex_glued_line(path)
    for words in (["repair", name], ["import", archive]):
        refuses(words, "open (pid")
    codex.crash(daemons_too=False)
    for words in (["repair", name], ["import", archive], ["undo"]):
        refuses(words, "daemon still has")

    # The way out that the refusal names.
    home.run("codex", "app-server", "daemon", "stop")
    home.orc("repair", name)
    assert home.json("import", archive)["changed"]
    heard = codex.client.follow(home.orc("continue", "--print").stdout, "cherry")
    assert all(f'"{word}' in heard for word in ("apple", "plum", "banana"))


@pytest.mark.real
@pytest.mark.parametrize("daemon_stays", [False, True])
def test_codex_writes_in_the_new_directory_after_a_move(home, codex, daemon_stays):
    old, new = home.project, home.project.with_name("renamed")
    config = home.home / ".codex/config.toml"
    config.write_text(f'{config.read_text()}[projects."{new}"]\ntrust_level = "trusted"\n')
    codex.start("codex")
    first = codex.say("Find the slow pgbouncer")
    codex.crash(daemons_too=not daemon_stays)
    home.project = old.rename(new)
    codex.open_window()
    codex.screen.enter("orc continue --all")
    codex.screen.wait("Directory not found")
    codex.screen.keys("Enter")
    codex.screen.wait("n back")
    codex.screen.keys("p", "C-u")
    codex.screen.enter(str(new))
    codex.screen.wait(codex.ready, first[1], seconds=90)
    codex.say("[[bash echo kiwi > made]] Write")
    assert (new / "made").exists(), codex.screen.screen()
    assert not old.exists()
    wait_for(lambda: [row["directory"] for row in home.json("list")] == [str(new)], pause=0.3)

    # From then on the resume line names no folder.
    codex.crash()
    codex.start(home.orc("continue", "--print").stdout.strip(), first[1])
    codex.say("[[bash echo lime > more]] Write again")
    assert (new / "more").exists(), codex.screen.screen()


def test_claude_in_its_shell_is_idle(home):
    path = home.pretend_open(home.conversation("Find the slow pgbouncer"))
    path.write_text(json.dumps({**json.loads(path.read_text()), "status": "shell"}))
    assert home.orc("status", "--short").stdout == "1 idle\n"


@pytest.mark.real
def test_without_proc_a_working_opencode_is_seen_in_any_zone(home):
    hide = "import orc, sys; orc.ProcessTable.PROC = '/none'; sys.exit(orc.main())"
    home.command = [sys.executable, "-c", hide]
    with terminals.OpenCode(home, "1.19.5") as client:
        client.start("opencode")
        client.send(client.calling())
        client.screen.wait(client.asks)
        for zone in ("NZST-12", "HST10"):
            rows = home.json("status", env={"TZ": zone})  # `ps` also shows other tests' agents
            (row,) = (each for each in rows if each["directory"] == str(home.project))
            assert row["session_id"] and row["state"] == "waiting"
            home.orc("continue", row["id"], env={"TZ": zone}, code=1)
