"""When an agent is unread or limited, with a stand-in for Claude Code in a real terminal."""

import re
import time

import pytest
from support.home import wait_for
from support.terminals import StandIn

import orc


@pytest.fixture
def agent(home, terminal):
    return StandIn(home, terminal())


def state(home):
    (row,) = home.json("status")
    assert home.orc("status", "--short").stdout == f"1 {row['state']}\n"
    assert row["needs_you"] == (row["state"] != "idle")
    return row["state"]


def test_a_reply_is_unread_until_a_jump_and_the_next_one_is_again(home, agent):
    assert state(home) == "idle"  # its last reply is older than the process
    agent.reply("Which port?")
    assert state(home) == "unread" and "Which port?" in home.orc("status").stdout
    home.orc("jump")
    assert state(home) == "idle"
    agent.reply("And which host?")
    assert state(home) == "unread"


def test_input_in_its_terminal_counts_as_reading(home, agent):
    agent.reply("Which port?")
    assert state(home) == "unread"
    # Linux updates a terminal's access time only once in 8 s.
    wait_for(lambda: agent.screen.keys("Enter") or state(home) == "idle", pause=0.5)


def test_a_reply_in_the_terminal_where_orc_runs_is_not_unread(home, terminal):
    screen = terminal()
    agent = StandIn(home, screen, f"until [ -e {home.root}/go ]; do sleep 0.1; done; orc status")
    agent.reply("Which port?")
    (home.root / "go").touch()
    screen.wait("idle")
    assert state(home) == "idle"


def test_only_a_pane_on_an_attached_screen_is_visible(home, agent, terminal):
    tmux = agent.screen.tmux
    tmux("split-window", "sleep 600"), tmux("resize-pane", "-Z")
    terminal().enter(f"TMUX= {' '.join(agent.screen.base)} attach")
    wait_for(lambda: tmux("list-clients"))
    agent.reply("Which port?")
    assert state(home) == "unread"
    tmux("resize-pane", "-Z")
    assert state(home) == "idle"
    tmux("new-window", "sleep 600")
    assert state(home) == "idle"


@pytest.mark.parametrize(
    "text, is_error, expected",
    [
        ("You've hit your limit · resets in 2 hours", True, "limited"),
        ("API Error: Request rejected (429)", True, "limited"),
        ("Usage limit reached. Try again in 0 seconds.", True, "unread"),
        ("Disk quota exceeded", True, "unread"),
        ("I added a usage limit to the API.", False, "unread"),
    ],
)
def test_only_an_error_about_a_limit_that_still_holds_is_limited(
    home, agent, text, is_error, expected
):
    agent.reply(text, is_error)
    assert state(home) == expected


def test_a_limit_outlasts_a_jump_and_ends_with_a_hand_over(home, agent):
    agent.reply("You've hit your limit · resets in 2 hours", is_error=True)
    path = {"PATH": str(home.bin)}
    assert home.json("status", env=path)[0]["next"]["action"] == "jump"  # there is no other agent
    home.orc("jump")
    home.program("codex", "true")
    (row,) = home.json("status")
    assert row["state"] == "limited" and row["command"].endswith("--with codex")
    assert 7100 < orc.parse_time(row["resets_at"]) - time.time() <= 7200
    home.run("sh", "-c", f"{row['command']} --print", cwd=home.home)
    assert state(home) == "idle"


def test_c_dismisses_in_the_dashboard(home, agent, terminal):
    agent.reply("Which port?")
    screen = terminal()
    screen.run("orc")
    screen.wait("orc 1 unread", "c dismiss")
    screen.keys("c")
    screen.wait("orc 1 idle")


@pytest.mark.parametrize(
    "agent_name, screen, minutes",
    [
        ("opencode", " ■■⬝⬝ Usage limit reached [retrying in 1h 59m attempt #1]  esc", 119),
        ("opencode", " ■■⬝⬝ Usage limit reached [retrying in 8s attempt #3]  esc", None),
        ("gemini", "│ Usage limit reached for pro.  │\n│ Access resets at 2:00 AM UTC. │", 121),
    ],
)
def test_a_reset_time_is_read_from_the_screen(agent_name, screen, minutes):
    midnight = time.mktime((2027, 1, 5, 0, 0, 0, 0, 0, -1))
    found = re.findall(orc.AGENTS[agent_name].limit_on_screen, screen)
    resets = [(orc.usage_limit_reset(text, midnight) - midnight) / 60 for text in found]
    assert resets == ([minutes] if minutes else [])
