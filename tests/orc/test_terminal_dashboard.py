"""The dashboard of bare `orc`, used in tmux."""

import json
import shutil
import time

import pytest
from support import terminals
from support.home import jsonl, record, wait_for
from support.planned import Model, report

WORK = {"write": {"README": "changed\n"}, "summary": "It says changed now."}


class Dashboard:
    def __init__(self, screen, line="orc"):
        self.screen, self.keys, self.wait = screen, screen.keys, screen.wait
        self.pane = screen.pane()
        screen.run(line)
        screen.wait("? keys")

    def go(self, title, *shown):
        """To the row with that title, by searching for it."""
        self.keys("/", "C-u")
        self.screen.type(title)
        self.keys("Tab")
        return self.wait(f"❯ {title}", "x hide", *shown)

    def choose(self, label):
        self.wait(f"[{label}")
        while f"❯[{label}" not in (before := self.screen.screen()):
            self.keys("Down")
            wait_for(lambda before=before: self.screen.screen() != before)
        self.keys("Enter")

    def come_back(self):
        self.screen.tmux("select-window", "-t", self.pane)


@pytest.fixture
def dashboard(home, terminal):
    home.env["PAGER"] = "cat; exit 1"  # however slow the machine, what it printed then stays
    return lambda *line, **options: Dashboard(terminal(size=(110, 30), **options), *line)


def set_status(path, status):
    path.write_text(json.dumps({**json.loads(path.read_text()), "status": status}))


def test_it_refreshes_in_place_rings_and_is_plain_without_a_screen(home, dashboard):
    name = home.conversation("Mine")
    home.conversation("Older", ago=9000)
    path = home.pretend_open(name, home.spawn("sleep", 600).pid)
    set_status(path, "busy")
    screen = dashboard("orc status --watch")
    screen.wait("❯ Mine", "working", "Older")
    screen.keys("j")
    screen.screen.tmux("pipe-pane", f"cat >> {home.root}/drawn")
    home.steps({"report": "blocked", "summary": "Which port?"})
    home.new("Asks", "--run", code=3)
    screen.wait("Which port?", "❯ Older")
    wait_for(lambda: b"\a" in (home.root / "drawn").read_bytes())
    screen.go("Mine", "⏎ jump")
    screen.keys("Enter")
    screen.wait("is not in tmux")
    screen.keys("C-c")
    screen.screen.wait_exit(0)
    screen.screen.run("TERM=dumb orc")
    screen.wait("--message ANSWER", "--help", "exit=0")
    assert "give a command" in home.orc(code=2).stderr


def test_an_answer_a_review_a_merge_and_its_undoing_in_another_project(home, dashboard):
    home.steps({"report": "blocked", "summary": "Which port?"}, WORK)
    home.new("Serve it", "--worktree", "--verify", "true", "--run", code=3)
    screen = dashboard(cwd=home.root)
    screen.wait("Which port?", "⏎ answer")
    screen.keys("Enter")
    screen.wait("Answer")
    screen.keys("Enter")
    screen.wait("should be text", "Which port?")
    screen.screen.tmux("set-buffer", "8080\nx or q")
    screen.screen.tmux("paste-buffer", "-p")
    screen.wait("x or q")
    screen.keys("Enter")
    screen.wait("1 file, +1 -1 · verified", "It says changed now.", "⏎ review")
    assert "8080\nx or q" in home.calls()[1]["prompt"]
    screen.keys("d")
    screen.wait("+changed", "Press Enter")
    screen.keys("Enter")
    screen.wait("m merge")
    screen.keys("m")
    screen.wait("README | 2", "[Merge]")
    home.run("sh", "-c", "echo more > extra", cwd=home.task()["directory"])
    screen.choose("Merge")
    screen.wait("2 files, +2 -1 · changed since it was verified", "⏎ review")
    screen.keys("m")
    screen.choose("Merge")
    screen.wait("Merged TASK-001 into main.", "u undo")
    assert (home.project / "extra").exists()
    screen.keys("u")
    screen.wait("moves main back")
    screen.choose("Undo")
    screen.wait("⏎ review", "m merge")
    assert not (home.project / "extra").exists()


def test_a_conflict_is_resolved_and_merged_in_the_background(home, dashboard):
    home.steps(WORK, {"write": {"README": "both\n"}})
    home.new("Go", "--worktree", "--verify", "grep -q . README", "--run")
    (home.project / "README").write_text("mine\n")
    home.commit("Mine")
    screen = dashboard()
    screen.wait("⏎ review")
    screen.keys("m")
    screen.choose("Merge")
    screen.wait("conflict in README", "❯[Back]")
    screen.choose("Have its agent resolve")
    screen.wait("completed · merged")
    assert (home.project / "README").read_text() == "both\n"


def test_a_task_is_made_allowed_paused_resumed_and_removed(home, dashboard):
    home.git("config", "orc.verify", "test -e README")
    home.steps({"denied": ["make > log"], "report": "blocked"}, {"until": "go"})
    screen = dashboard()
    screen.wait("n makes a task")
    screen.keys("n")
    screen.wait("Worktree   [ ]")
    screen.screen.type("Quit x now")
    screen.keys("Tab", "Tab", "z", "Enter")
    screen.wait("agent should be", "Quit x now")
    screen.keys("BSpace", "Tab", "Tab", "Space", "Enter")
    screen.wait("needs Bash(make > log)", "⏎ allow")
    assert home.task()["verify"] == "test -e README" and home.task()["worktree"]
    screen.keys("Enter")
    screen.wait("[Allow every command]")
    screen.choose("Allow Bash(make > log)")
    screen.wait("p pause")
    wait_for(lambda: any(event.get("text") == "wait" for event in home.events()))
    screen.keys("p")
    screen.wait("1 paused", "⏎ resume")
    assert home.task()["allow"] == ["Bash(make > log)"] and home.json("status") == []
    screen.keys("Enter")
    screen.wait("nothing to merge", "⏎ remove")
    screen.keys("Enter")
    screen.choose("Remove it")
    screen.wait("n makes a task", "u undo")
    screen.keys("u")
    screen.choose("Undo")
    screen.wait("❯ Quit x now")


def test_any_row_is_hidden_until_something_new_happens_in_it(home, dashboard):
    home.steps({"crash": 1}, {"report": "blocked", "summary": "Which port?"})
    home.new("Crashes", "--run", code=1)
    home.conversation("Old talk")
    screen = dashboard()
    screen.wait("❯ Crashes", "Old talk")
    screen.keys("x")
    assert "Crashes" not in screen.wait("❯ Old talk", "u undo")
    screen.keys("x")
    screen.wait("Old talk", present=False)
    screen.keys("u")
    screen.wait("❯ Old talk")
    assert [row["state"] for row in home.json("status")] == ["failed"]
    home.orc("resume", 1, code=3)
    screen.wait("Crashes", "Which port?")


def test_a_session_opens_in_a_window_or_outside_tmux_in_place(home, dashboard):
    path = home.worktree("lemur")
    name = home.conversation("Lost its folder", path, branch="worktree-lemur", reply="A quokka")
    shutil.rmtree(path)
    home.program("claude", 'echo "In $PWD with $KEY: $*"; read -r line; sleep 0.4')
    screen = dashboard("KEY=mine orc")
    screen.keys("/")
    screen.screen.type("quokka")
    screen.wait("❯ Lost its folder", "/ quokka", "1/1")
    screen.keys("Enter")
    screen.wait("Rebuild the worktree")
    screen.keys("r")
    screen.wait(f"In {path} with mine: --resume {name}")
    assert screen.screen.pane() != screen.pane
    screen.come_back()
    screen.wait("Rebuilt", "❯[Back]")
    screen.keys("Enter")
    screen.wait("❯ Lost its folder", "⏎ resume")

    screen = dashboard("TMUX= orc")
    screen.wait("⏎ resume")
    screen.keys("Enter")
    screen.wait(f"--resume {name}")
    screen.keys("Enter")
    screen.wait("❯ Lost its folder", "⏎ resume")


def test_no_tick_claims_more_than_was_checked(home, dashboard):
    home.conversation("Sound")
    name = home.conversation("Broken")
    turns = [("user", None), ("assistant", "u0"), ("user", "lost"), ("assistant", "u2")]
    records = (
        record(role, f"Broken {n}", home.project, 1e9 + 60 * n, uuid=f"u{n}", parentUuid=up)
        for n, (role, up) in enumerate(turns)
    )
    home.transcript(name).write_bytes(jsonl(*records))

    def marks():
        return [line[0] for line in home.orc("list").stdout.splitlines() if line[0] != " "]

    assert marks() == ["·", "·"] and {row["health"] for row in home.json("list")} == {None}
    dashboard("orc continue").wait("✓ Valid", "Damaged: Claude Code leaves out 2 turns")
    assert marks() == ["✓", "✗"]
    home.orc("repair", name)
    with open(home.transcript(home.json("list")[0]["id"]), "ab") as file:
        file.write(jsonl(record("user", "More", home.project)))
    assert marks() == ["·", "✓"]


def test_a_stray_enter_agrees_to_nothing_and_an_answer_reaches_only_its_question(home, dashboard):
    home.steps(
        {"denied": ["rm x"], "report": "blocked"},
        {"report": "blocked", "summary": "Which port?"},
        {"report": "blocked", "summary": "Delete all?"},
    )
    home.new("Denied", "--run", code=3)
    home.conversation("Closed")
    screen = dashboard()
    screen.wait("⏎ allow")
    screen.keys("Enter", "Enter", "Enter")
    screen.wait("❯[Back]")
    assert len(home.calls()) == 1
    screen.keys("y")
    screen.wait("⏎ answer")
    screen.keys("Enter")
    screen.wait("⏎ send")
    home.orc("resume", 1, "--message", "8080", code=3)
    screen.screen.enter("yes")
    screen.wait("no longer asks that", "Delete all?", "Answer  yes")
    assert len(home.calls()) == 3
    screen.keys("Escape", "r")
    screen.wait("Answer  yes")
    screen.keys("Escape")
    screen.go("Closed")
    screen.screen.enter("r now, x and then q")
    screen.wait("❯ Closed", "⏎ resume")
    screen.keys("Enter", "Enter", "Enter")
    screen.wait("fake claude --resume")
    assert len(screen.screen.tmux("list-windows").splitlines()) == 2


@pytest.mark.parametrize("term", ["tmux-256color", "screen"])
def test_the_editing_keys_of_a_shell_do_not_end_an_answer(home, dashboard, term):
    home.steps(default={"report": "blocked", "summary": "Which port?"})
    home.new("Serve", "--run", code=3)
    screen = dashboard(f"TERM={term} orc")
    screen.wait("⏎ answer")
    screen.keys("Enter")
    screen.wait("⏎ send")
    screen.screen.type("use port 80")
    screen.keys("M-BSpace", "M-x", "M-Enter", "8", "1", "C-Left", "M-b", "C-d", "P")
    screen.keys("Home", "M-f", "d", "C-Right", ":")
    screen.wait("Answer  used Port: 81")


def test_it_stays_usable_during_a_slow_merge_and_reports_its_result_after_quitting(home, dashboard):
    hold = f"touch {home.fake}/held; until test -e {home.fake}/go; do sleep 0.05; done"
    home.steps(WORK, {"until": "go"})
    home.new("Slow", "--worktree", "--verify", f"test ! -e later || {{ {hold}; }}", "--run")
    (home.project / "later").write_text("x")
    home.commit("Later")
    home.orc("run", home.new("Runs"), "--detach")
    home.wait_tool("TASK-002")
    screen = dashboard()
    screen.go("Slow", "m merge")
    screen.keys("m", "y")
    wait_for((home.fake / "held").exists)
    screen.keys("r")
    screen.wait("Wait for this to end: Merging TASK-001")
    screen.keys("Enter", "C-z")
    screen.wait("Stopped")
    screen.screen.enter("fg")
    screen.go("Runs", "r reply", "Merging TASK-001")
    screen.keys("r")
    screen.screen.enter("Use tabs")
    screen.wait("no verify command", "Runs")
    assert "Use tabs" in home.calls()[-1]["prompt"]
    screen.keys("C-c")
    screen.wait("⏎", present=False)
    home.release()
    screen.wait("Merged TASK-001 into main.")


@pytest.mark.real
def test_a_day_with_two_real_agents_and_three_tasks_needs_no_id(home, monkeypatch):
    model = Model(monkeypatch)
    with terminals.Claude(home, "") as claude, terminals.Codex(home, "0.177.3") as codex:
        provider = home.provider
        model.plan(report("blocked", "Green or red?"))
        home.new("Pick apples", "--agent", "codex", "--worktree", "--run", code=3)
        provider.override = "[[write pears.txt ripe]]"
        home.new("Pick pears", "--worktree", "--verify", "test -e pears.txt", "--run")
        provider.override = None
        model.plan("[[say Counted]]")
        home.run(*codex.client.headless([], "Count the quokkas"))
        claude.start(f"claude {claude.flags}")
        claude.send(claude.calling())
        claude.screen.wait(claude.asks)
        claude.screen.add_window()
        home.program("less", "cat; read -r line < /dev/tty; sleep 0.4")
        screen = Dashboard(claude.screen, "PAGER=less orc")
        screen.wait("2 waiting · 1 review", "Bash sh hold", "Green or red?", "Count the quokkas")

        # Answer one agent's task, and make a third for the other.
        model.plan("[[write apples.txt green]]", report())
        screen.go("Pick apples", "⏎ answer")
        screen.keys("Enter")
        screen.wait("⏎ send")
        screen.screen.enter("Green ones")
        screen.wait("1 file, +1 -0 · no verify command", "Codex: All done.", "⏎ review", seconds=90)
        assert "Green ones" in model.asked[0]
        provider.override = "[[write plums.txt blue]]"
        screen.keys("n")
        screen.wait("New task")
        screen.screen.type("Pick plums")
        screen.keys("Up", "Space", "Enter")
        screen.wait("without your uncommitted files: hold")
        screen.keys("Enter")
        screen.wait("3 review", seconds=120)

        # Review and merge them all, and take the last back.
        for fruit, line in (("apples", "+green"), ("pears", "+ripe"), ("plums", "+blue")):
            screen.go(f"Pick {fruit}", "⏎ review")
            screen.keys("d")
            screen.wait(line)
            screen.keys("Enter")
            screen.wait("m merge")
            screen.keys("m")
            screen.choose("Merge")
            screen.wait("completed · merged", "u undo")
        screen.keys("u")
        screen.choose("Undo")
        screen.wait("m merge")
        assert home.git("ls-files").split() == ["README", "apples.txt", "pears.txt"]

        # Go to the agent that asks, and open a closed session beside the screen.
        screen.keys("Escape", "g")
        screen.wait("⏎ jump", "permission prompt: Bash sh hold")
        screen.keys("Enter")
        screen.wait(claude.asks)
        assert claude.screen.pane() == claude.pane
        screen.come_back()
        screen.go("Count the quokkas", "⏎ resume")
        screen.keys("Enter")
        screen.wait(codex.ready, "• Counted", seconds=90)
        screen.come_back()
        screen.wait("❯ Count the quokkas", "idle  Codex", "⏎ jump")


def test_s_pins_and_unpins_a_backup_of_the_highlighted_session(home, dashboard):
    home.conversation("Mine")
    screen = dashboard()
    screen.wait("❯ Mine")
    for notice, is_kept in ("Kept from its agent's clean-up", True), ("No longer kept", False):
        screen.keys("s")
        screen.wait(notice)
        assert home.json("list")[0]["kept"] == is_kept


def test_it_offers_to_reopen_explains_marks_and_folds_sessions_without_a_directory(home, dashboard):
    killed = home.spawn("sleep", 600)
    path = home.pretend_open(home.conversation("Cut off"), killed.pid)
    path.write_text(json.dumps({**json.loads(path.read_text()), "updatedAt": 10**13}))
    killed.kill(), killed.wait()
    for number in 1, 2:
        home.conversation(f"Lost {number}", home.root / "gone", ago=9000 * number)
    listed = home.orc("list", "--all").stdout.splitlines()
    assert len(listed) == 3 and listed[2].endswith("Directory not found")
    assert "✓ checked and healthy" in " ".join(home.orc("list", "--help").stdout.split())

    screen = dashboard()
    shown = screen.wait("R reopens 1 session that a crash closed.", "Lost 2").splitlines()
    first, second = (at for at, line in enumerate(shown) if "Directory not found" in line)
    assert second == first + 1 and "Lost 1" in shown[first]
    screen.keys("?", "NPage")
    screen.wait("checked and healthy")
    screen.keys("Escape", "R")
    screen.wait("Cut off", "Reopen which?")
    screen.keys("Enter")
    assert wait_for(home.calls)[-1]["args"][0] == "--resume"


@pytest.mark.real
def test_an_agent_that_finishes_out_of_sight_is_announced(home, terminal):
    with terminals.Claude(home, "") as claude:
        claude.start("claude")
        tmux = claude.screen.tmux
        user = terminal(size=(120, 40))
        user.enter(f"TMUX= {' '.join(claude.screen.base)} attach")
        wait_for(lambda: tmux("list-clients"))

        # A reply in front of the user is not announced, even after they have left it.
        claude.say("Find the slow pgbouncer")
        wait_for(lambda: home.orc("status", "--short").stdout == "1 idle\n")
        claude.screen.add_window()
        screen = Dashboard(claude.screen)
        screen.wait("orc 1 idle")
        tmux("pipe-pane", f"cat >> {home.root}/drawn")

        tmux("send-keys", "-t", claude.pane, "-l", "Fix it [[think 1]] [[say Which port?]]")
        wait_for(lambda: "Fix it" in claude.screen.screen("-t", claude.pane))
        time.sleep(0.5)
        tmux("send-keys", "-t", claude.pane, "Enter")
        screen.wait("orc 1 unread", "Claude · Which port?", "⏎ jump")
        wait_for(lambda: b"\a" in (home.root / "drawn").read_bytes())
        screen.keys("Enter")
        user.wait("● Which port?")
        screen.come_back()
        screen.wait("orc 1 idle")


@pytest.mark.real
def test_a_limited_agent_continues_on_another_from_the_dashboard(home):
    with terminals.Claude(home, "") as claude, terminals.Codex(home, "0.177.3") as codex:
        codex.start("codex")
        earlier = codex.say("Find the slow pgbouncer")
        codex.reach_limit()
        codex.screen.add_window()
        screen = Dashboard(codex.screen)
        screen.wait("orc 1 limited", "Resets", "⏎ switch agent")
        assert home.json("status")[0]["command"].endswith("--with claude")
        screen.keys("Enter")
        screen.wait("to Claude Code's provider")
        assert len(home.json("list")) == 1
        home.provider.override = "[[say Answer14]]"
        screen.keys("y")
        screen.wait("Claude Code v", f"● {earlier[1]}", seconds=90)
        claude.screen = codex.screen
        prompt, _ = claude.say("And the quokka")
        assert all(text in claude.heard(prompt) for text in earlier)
        states = {row["agent"]: row["state"] for row in home.json("status")}
        assert states["codex"] == "idle"
