"""What orc promises of every agent, proved on its real agent in its terminal interface.

A new agent needs a class in support/terminals.py and a line in CASES.
"""

import time

import pytest
from support import programs, terminals
from support.home import wait_for

import orc

CASES = [
    (terminals.Claude, programs.CLAUDE_VERSION),
    (terminals.Codex, "0.177.3"),
    (terminals.Gemini, "0.72.0"),
    (terminals.OpenCode, "1.19.5"),
    (terminals.OpenCode, "2.2.5"),
]


@pytest.fixture(params=CASES, ids=lambda case: f"{case[0].name}-{case[1]}")
def client(request, home):
    kind, version = request.param
    with kind(home, version) as opened:
        yield opened


def test_every_agent_has_a_case():
    assert {agent.name for agent in orc.AGENTS} == {kind.name for kind, _ in CASES}


def only_row(client):
    (row,) = client.home.json("list", "--agent", client.name)
    assert (row["agent"], row["directory"]) == (client.name, str(client.home.project))
    return row


def spoken(client):
    turns = client.home.json("log", only_row(client)["id"])
    return [turn["text"] for turn in turns if turn["type"] in ("prompt", "reply")]


def standing(client, state, detail=""):
    """Until `status` has one row: the session, under its title, in that state."""
    deadline = time.monotonic() + 15
    while True:
        row, found = only_row(client), client.home.json("status")
        seen = [(each["id"], each["name"], each["state"]) for each in found]
        if seen == [(row["id"], row["name"], state)] and detail in (found[0]["detail"] or ""):
            return
        assert time.monotonic() < deadline, f"not {state} {detail}: {found}"
        time.sleep(0.3)


def is_reached(client, *words):
    client.screen.tmux("select-window", "-t", ":0")
    assert client.screen.pane() != client.pane
    client.home.orc("jump", *words)
    return client.screen.pane() == client.pane


def refuses_a_second_writer(client, name):
    refusal = client.home.orc("continue", "--session", name, code=1)
    assert orc.RUNNING in refusal.stderr or orc.PERHAPS_OPEN in refusal.stderr, refusal.stderr


@pytest.mark.real
def test_the_contract(home, client):
    # Started by hand, it is one row with the turns that were said.
    client.start(f"{client.name} {client.flags}")
    first = client.say("Find the slow pgbouncer")
    wait_for(lambda: home.json("list") and spoken(client) == list(first), pause=0.3)
    name = only_row(client)["id"]
    assert len(home.json("list")) == 1

    # orc tells what it is doing, finds its pane, and is never its second writer.
    standing(client, "unread", first[1])
    assert home.orc("status", "--short").stdout == "1 unread\n"
    assert is_reached(client, name)
    standing(client, "idle")
    refuses_a_second_writer(client, name)
    client.send(client.calling())
    client.screen.wait(client.asks)
    standing(client, "waiting", client.command)
    assert home.orc("status", "--short").stdout == "1 waiting\n"
    assert is_reached(client)
    client.screen.keys("Enter")
    client.screen.wait(client.asks, present=False)
    standing(client, "working")
    assert home.json("reopen") == []

    # After a power cut in the middle of that command, `reopen` brings it back whole.
    client.crash()
    assert home.json("status") == []
    assert [row["id"] for row in home.json("reopen")] == [name]
    (line,) = home.orc("reopen", "--print").stdout.splitlines()
    client.start(f"cd /; {line}", first[1])
    # OpenCode 2 finishes the interrupted turn by itself.
    standing(client, "unread" if (client.name, client.version[0]) == ("opencode", "2") else "idle")
    refuses_a_second_writer(client, name)
    last = client.say("And the quokka")
    heard = client.heard(last[0])
    assert all(
        f'"{text}' in heard for text in first
    )  # each begins a string, though one quotes the other
    wait_for(lambda: spoken(client)[-2:] == list(last), pause=0.3)
    assert only_row(client)["id"] == name and home.json("reopen") == []

    # It reaches its usage limit.
    standing(client, "unread", last[1])
    client.reach_limit()
    standing(client, "limited", "limit")
    assert home.orc("status", "--short").stdout == "1 limited\n"
    (row,) = home.json("status")
    assert row["needs_you"] and row["cost_usd"] is None
    if client.name != "gemini":  # a daily quota's error gives no time
        assert 3400 < orc.parse_time(row["resets_at"]) - time.time() < 7300

    # A daemon that outlives the terminal does not keep the session from being reopened.
    client.crash(daemons_too=False)
    assert home.orc("reopen", "--print").stdout.splitlines() == [line]


@pytest.mark.real
def test_two_agents_in_one_directory_are_both_guarded_and_reopened(home, client):
    """Only Claude Code tells which process has which, so the others' are perhaps open."""
    for words in ("Find the slow pgbouncer", "Count the quokkas"):
        client.start(f"{client.name} {client.flags}")
        client.say(words)
    wait_for(lambda: len(home.json("list")) == 2, pause=0.3)
    names = sorted(row["id"] for row in home.json("list"))
    assert len({row["pid"] for row in home.json("status")}) == 2
    for name in names:
        refuses_a_second_writer(client, name)
    client.crash()
    assert sorted(row["id"] for row in home.json("reopen")) == names


@pytest.mark.real
def test_a_handed_over_session_resumes_in_the_terminal_interface(home, client):
    earlier = ["Find the slow pgbouncer", "Its pool is too small."]
    source = home.conversation(earlier[0], reply=earlier[1])
    if client.name == "claude":  # it has to come from another agent
        home.orc("continue", "--session", source, "--with", "codex", "--print")
        (source,) = (row["id"] for row in home.json("list", "--agent", "codex"))
    before = {row["id"] for row in home.json("list")}
    client.start(f"orc continue --session {source} --with {client.name}", *earlier)
    last = client.say("And the quokka")
    assert all(text in client.heard(last[0]) for text in earlier)
    assert "    at " not in client.screen.screen("-S", "-")  # a line of a stack trace
    (name,) = {row["id"] for row in home.json("list")} - before
    wait_for(
        lambda: [turn["text"] for turn in home.json("log", name)] == [*earlier, *last], pause=0.3
    )
