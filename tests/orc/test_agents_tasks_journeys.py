"""All that a task can go through, on the real Codex, Gemini and OpenCode.

The journeys are few and long, since an agent takes many seconds for each start.
"""

import contextlib
import subprocess
import time

import pytest
from support.home import Home, wait_for
from support.opencode_provider import Limit
from support.planned import (
    CLIENTS,
    CODEX,
    GEMINI,
    OPENCODES,
    THINK,
    Model,
    long_call,
    report,
    working_client,
)
from support.terminals import kill_trees, living
from support.web import Server

import orc

pytestmark = pytest.mark.real

TASK = "/api/tasks/TASK-001"
REPLY_COST = (1200 * 5 + 40 * 25) / 1e6  # the provider's tokens at the model's prices
SLOW = """\
touch "$1.began"
until test -e "$1.go" -o ! -e "$0"; do sleep 0.1; done
echo "the $(basename "$1") one ended" | tee "$1.txt"
"""
LATE = """\
#!/bin/sh
{real} "$@" | while read -r line; do
    case $line in *item.started*) until test -e {go}; do sleep 0.1; done; esac
    printf '%s\\n' "$line"
done
"""


@pytest.fixture
def model(monkeypatch):
    return Model(monkeypatch)


@pytest.fixture
def slow(home):
    """A command that lasts until it is let go, or the test ends."""
    script = home.project / "slow"
    script.write_text(SLOW)
    yield script
    script.unlink(missing_ok=True)


def wait_until_begun(home, runner, label):
    began = home.project / f"{label}.began"
    wait_for(lambda: began.exists() or runner.poll() is not None, seconds=150, pause=0.2)
    assert runner.poll() is None, runner.stdout.read()


def pause_gently(home, runner):
    wait_until_begun(home, runner, "first")
    pauser = home.start("pause", 1, "--timeout", 600)
    wait_for(home.state_file().with_name("stop").exists)
    with pytest.raises(subprocess.TimeoutExpired):
        runner.wait(2)
    (home.project / "first.go").touch()
    assert (runner.wait(60), pauser.wait(60)) == (3, 0)
    assert home.task()["status"] == "paused" and (home.project / "first.txt").exists()


def step_in(home, client):
    client.start('orc attach 1; echo "exit=$?."', "slow first")  # once it has loaded its past
    client.send("Typed in between")
    client.screen.wait(f"{client.bullet}Heard", seconds=90)
    assert "interactive agent" in home.orc("resume", 1, code=1).stderr
    client.screen.tell_claude("/exit")
    client.screen.wait("Resume managed execution of TASK-001? [Y/n]")
    client.screen.enter("n")
    client.screen.wait_exit(0)


@pytest.mark.parametrize("name, version", CLIENTS)
def test_phases_a_gentle_pause_stepping_in_a_takeover_and_a_rewind(
    home, model, slow, name, version
):
    with working_client(home, name, version) as client:
        home.new("Apples", "--agent", name, "--allow", "Bash(sh:*)", weight="small")
        spec = ["[[write plan.txt quinces]]", report(summary="Planned well.")]
        calls = [long_call(name, f"sh {slow} first")]
        held = long_call(name, f"sh {slow} next")  # Codex does not ask, so it cannot be held back
        calls += {"codex": [], "gemini": [held], "opencode": [(held, held, held)]}[name]
        model.plan(*spec, *calls, THINK)
        pause_gently(home, home.start("run", 1))
        assert not (home.project / "next.began").exists() and not home.task().get("needs")
        log = home.orc("log", 1).stdout
        assert "slow next" not in log and "✗" not in log
        session = home.task()["session_id"]
        assert home.task()["phase"] == "implement"
        assert "Planned well." in model.asked[2] and "quinces" not in model.asked[2]

        model.plan("[[say Heard]]")
        step_in(home, client)
        assert "the first one ended" in model.asked[0]

        model.plan(long_call(name, f"sh {slow} second"), THINK)
        runner = home.start("resume", 1)
        wait_until_begun(home, runner, "second")
        assert "Typed in between" in model.asked[0]
        assert "currently running" in home.orc("resume", 1, code=1).stderr
        model.plan("[[write code.txt wrong]]", report("blocked", "Is that right?"))
        home.orc("resume", 1, "--force", "--message", "Green ones", code=3)
        assert runner.wait(10) == 3 and home.task()["session_id"] == session
        assert not any(f"{slow} second" in line for _, line in living().values())
        assert "Green ones" in model.asked[0] and (home.project / "code.txt").exists()

        numbers = {each["label"]: each["number"] for each in home.task()["checkpoints"]}
        home.orc("rewind", 1, numbers["attached"])
        assert (home.project / "first.txt").exists() and not (home.project / "code.txt").exists()
        model.plan(report(summary="Built well."), report(summary="Tested well."))
        home.orc("resume", 1)
        assert "Is that right?" in model.asked[0] and "rewound" in model.asked[0]
        assert "Built well." in model.asked[1] and "Green ones" not in model.asked[1]
        assert (home.task()["status"], home.task()["summary"]) == ("completed", "Tested well.")
        assert [(row["id"], row["agent"]) for row in home.json("list")] == [("TASK-001", name)]


def test_a_gentle_pause_spares_a_command_that_codex_has_not_told_of_yet(home, model, slow):
    with working_client(home, *CODEX):
        codex = home.bin / "codex"
        real = codex.resolve()
        codex.unlink()
        codex.write_text(LATE.format(real=real, go=home.project / "first.go"))
        codex.chmod(0o755)
        home.new("Apples", "--agent", "codex")
        model.plan(long_call("codex", f"sh {slow} first"), THINK)
        pause_gently(home, home.start("run", 1))


def test_a_pause_stops_a_quick_codex_between_two_commands(home, model):
    with working_client(home, *CODEX):
        home.new("Apples", "--agent", "codex")
        model.seconds = 0.3
        model.plan(long_call("codex", "echo >> began; sleep 1; echo >> ended"))
        runner = home.start("run", 1)
        wait_for((home.project / "began").exists, seconds=150)
        home.orc("pause", 1)
        assert runner.wait(60) == 3
        began, ended = (len((home.project / name).read_text()) for name in ("began", "ended"))
        assert began == ended < 10


def test_opencode_2_does_not_go_on_by_itself_after_denials_or_a_crash(home, model, slow):
    with working_client(home, *OPENCODES[1]) as client:
        for _ in range(3):
            home.new("Apples", "--agent", "opencode", "--allow", "Bash(sh:*)")
        model.plan("[[bash touch forbidden]]")
        home.orc("run", 1, code=3)
        model.plan(f"[[bash sh {slow} first]]")
        runner = home.start("run", 2)
        wait_until_begun(home, runner, "first")
        kill_trees([runner.pid])
        model.plan(THINK)
        runner = home.start("run", 3)
        wait_for(lambda: model.asked, seconds=150)
        time.sleep(2)  # orc looks for the mark every tenth of a second
        kill_trees([runner.pid])

        model.plan("[[say Heard]]")
        client.start("opencode")
        client.send("Typed by hand")
        client.screen.wait("Heard", seconds=90)
        assert not any("Apples" in request for request in model.asked)


def test_a_session_that_codexs_daemon_still_holds_is_explained(home, model):
    with working_client(home, *CODEX) as client:
        model.plan(report("blocked", "Which apples?"))
        home.new("Apples", "--agent", "codex", "--run", code=3)
        line = home.task()["commands"]["codex"]
        client.start(f'{line}; echo "exit=$?."', "Which apples?")
        client.screen.tell_claude("/exit")
        client.screen.wait_exit(0)
        assert "codex app-server daemon stop" in home.orc("resume", 1, code=1).stderr
        home.run("codex", "app-server", "daemon", "stop")
        model.plan()
        home.orc("resume", 1)


def until_it_stops(server, verb, body):
    """The lines of the log that the page is sent meanwhile, and the task at the end."""
    deadline = time.monotonic() + 180

    def is_stop(message):
        assert time.monotonic() < deadline, message  # the server's pings keep the socket alive
        event = message.get("event", {})
        return event.get("type") == "status" and event["status"] != "running"

    with contextlib.closing(server.socket()) as feed:
        feed.socket.settimeout(180)
        feed.until(lambda message: message["type"] == "ready")
        server.call("POST", f"{TASK}/{verb}", body)
        messages = feed.until(is_stop)
    return [each["event"] for each in messages if "event" in each], server.call("GET", TASK)


@pytest.mark.parametrize("name, version", CLIENTS)
def test_a_task_of_the_page_is_finished_in_another_home(
    home, model, tmp_path_factory, name, version
):
    archive = home.root / "task.tar.gz"
    with working_client(home, name, version):
        server = Server(home)
        options = {"title": "Apples", "weight": "trivial", "worktree": True, "agent": name}
        assert server.call("POST", "/api/tasks", options, 201)["agent"] == name
        model.plan("[[write first.txt early]]", report("blocked", "Which apples?"))
        pushed, task = until_it_stops(server, "run", {})
        assert (task["status"], task["reason"]) == ("blocked", "Which apples?")
        for events in (pushed, server.call("GET", f"{TASK}/events")["events"]):
            calls = [each for each in events if each["type"] == "tool"]
            assert [(each["tool"], each["text"][-9:]) for each in calls] == [("Edit", "first.txt")]
        assert "+early" in server.call("GET", f"{TASK}/diff")["diff"]
        server.stop()
        home.orc("export", 1, "-o", archive)
    with (
        contextlib.closing(Home(tmp_path_factory.mktemp("away"))) as away,
        working_client(away, name, version),
    ):
        away.git("clone", "-q", home.project, away.root / "clone")
        away.project = away.root / "clone"
        away.orc("import", archive)
        server = Server(away)
        model.plan("[[write second.txt late]]", report())
        _, moved = until_it_stops(server, "resume", {"message": "Green ones", "accept": True})
        assert (moved["status"], moved["agent"]) == ("completed", name)
        assert moved["session_id"] == task["session_id"]
        assert "Which apples?" in model.asked[0] and "Green ones" in model.asked[0]
        files = server.call("GET", f"{TASK}/diff")["files"]
        assert [each["name"] for each in files] == ["first.txt", "second.txt"]
        server.call("POST", f"{TASK}/merge")
        assert away.git("ls-files").split() == ["README", "first.txt", "second.txt"]


@pytest.mark.parametrize(
    "limited, free",
    [(CODEX, GEMINI), (GEMINI, OPENCODES[0]), (OPENCODES[1], CODEX)],
    ids="-".join,
)
def test_a_usage_limit_holds_up_only_its_own_agents_tasks(home, model, limited, free):
    with working_client(home, *limited) as spent, working_client(home, *free):
        if limited in OPENCODES:  # the others' provider takes it from the title
            spent.client.provider.limits = [
                Limit(429, "You have reached your usage limit.", size=0)
            ]
        home.new("First [[fail limit]]", "--agent", limited[0], "--queue")
        home.new("Second", "--agent", limited[0], "--queue")
        home.new("Third", "--agent", free[0], "--queue")
        model.plan("[[write third.txt text]]", report())
        dispatcher = home.start("queue", "run")
        wait_for(lambda: home.task(3)["status"] not in ("queued", "running"), seconds=200, pause=1)
        first, second, third = (home.task(number) for number in (1, 2, 3))
        assert third["status"] == "completed" and (home.project / "third.txt").exists()
        assert first["status"] == "queued" and "Usage limit reached" in first["reason"]
        assert (second["status"], second["session_id"]) == ("queued", None)
        assert dispatcher.poll() is None


@pytest.mark.parametrize("error", ["insufficient_quota", "usage_not_included"])
def test_codex_waits_at_any_error_that_it_counts_as_a_usage_limit(home, error):
    with working_client(home, *CODEX):
        home.new(f"Apples [[fail {error}]]", "--agent", "codex", "--queue")
        home.start("queue", "run")
        wait_for(lambda: home.task()["reason"], seconds=60, pause=0.5)
        assert "Usage limit reached" in home.task()["reason"]


@pytest.mark.parametrize("name, version", OPENCODES)
def test_opencode_does_not_sleep_through_a_long_retry_after(home, name, version):
    with working_client(home, name, version) as spent:
        spent.client.provider.limits = [Limit(429, "Slow down.", size=0)]  # Retry-After: 7200
        home.new("Apples", "--agent", name, "--queue")
        home.start("queue", "run")
        wait_for(lambda: "Usage limit" in (home.task()["reason"] or ""), seconds=60, pause=1)
        reset = orc.parse_time(orc.TaskStore(str(home.project)).load("TASK-001").limits[name])
        wait = 900 if version.startswith("2.") else 7200  # version 2 waits no longer than that
        assert wait - 100 < reset - time.time() < wait + 10


@pytest.mark.parametrize("name, version", OPENCODES)
def test_opencode_stops_once_its_budget_is_spent(home, model, name, version):
    with working_client(home, name, version):
        model.plan("[[write first.txt early]]", report("continue", "More to do."))
        home.new("Apples", "--agent", name, "--budget", 0.01, "--run", code=3)
        task = home.task()
        assert "budget of $0.01 is spent" in task["reason"] and len(model.asked) == 2
        assert round(task["cost_usd"] / REPLY_COST, 6) in (2, 3)  # version 2 counts the title too
        model.plan()
        home.orc("resume", 1)
        assert home.task()["cost_usd"] == pytest.approx(task["cost_usd"] + REPLY_COST)
