"""Nothing that orc does loses work."""

import contextlib
import functools
import os
import random
import re
import shutil
import time
from pathlib import Path

import pytest
from support.home import DATA, STRESS, jsonl, record

import orc

WORK = {"write": {"README": "changed\n", "new": "untracked\n"}}


def worked(home, step=WORK, *flags, code=0):
    home.steps(step)
    return Path(home.task(home.new("Go", *flags, "--run", code=code))["directory"])


def files(folder):
    found = (p for p in folder.rglob("*") if p.is_file())
    pairs = ((p.relative_to(folder), p) for p in found)
    return {
        str(n): p.read_bytes() for n, p in pairs if n.parts[0] not in (".git", ".orc", ".claude")
    }


def collect_garbage(home):
    home.git("reflog", "expire", "--expire=now", "--all")
    home.git("gc", "-q", "--prune=now")


@pytest.mark.parametrize("command", ["rm", "clean"])
def test_a_removed_worktree_comes_back_whole(home, command):
    (
        (home.project / ".gitignore").write_text(".env\nvendor/\n"),
        (home.project / "quiet").write_text("a"),
    )
    home.commit("Ignore")
    path = worked(home, WORK, "--worktree")
    home.orc("merge", 1)
    script = """echo KEY > .env; git update-index --assume-unchanged quiet; echo b > quiet
        echo staged > README; git add README; echo changed > README
        git init -q vendor/lib; echo inner > vendor/lib/file"""
    home.run("sh", "-ec", script, cwd=path)
    home.orc("rm", 1, code=1)  # for the edit that git does not see
    (path / "quiet").write_text("a")
    before, task, log = files(path), home.task(), home.orc("log", 1).stdout
    home.orc(command, *[1] * (command == "rm"))
    assert not path.exists() and len(home.git("branch").splitlines()) == 1
    assert all(row["valid"] for row in home.json("list"))
    collect_garbage(home)
    assert command in home.orc("undo", "--list").stdout.splitlines()[0]
    assert "worktree" in home.orc("undo", "--dry-run").stdout and not path.exists()
    home.orc("undo", 1)
    assert files(path) == before and home.git("show", ":README", cwd=path) == "staged"
    assert {**home.task(), "updated_at": 0} == {**task, "updated_at": 0}
    assert home.orc("log", 1).stdout.startswith(log) and len(home.json("list")) == 1
    home.orc("rewind", 1, 1), home.orc("resume", 1, "--message", "More")


def test_rewind_then_rm_loses_nothing(home):
    path = worked(home, WORK, "--worktree")
    home.orc("rewind", 1, 1), home.orc("rm", 1)
    assert home.json("list") == []
    collect_garbage(home)
    shutil.rmtree(home.config / "projects")
    home.orc("undo"), home.orc("undo")
    assert (path / "new").read_text() == "untracked\n" and home.task()["status"] == "completed"
    assert home.transcript(home.task()["session_id"]).exists()
    assert "nothing to undo" in home.orc("undo", code=1).stderr


def test_ignored_files_too_large_to_save(home, terminal):
    (home.project / ".git/info/exclude").write_text("big\n.env\n")
    path = worked(home, {"bash": ["echo KEY > .env; echo > big"]}, "--worktree")
    os.truncate(path / "big", 101 * orc.MB)
    error = home.orc("rm", 1, code=1).stderr
    assert "big (105.9 MB)" in error and ".env" not in error and path.exists()
    screen = terminal()
    screen.run("orc rm 1")
    screen.wait("Delete them for good?")
    screen.enter("y")
    screen.wait_exit(0)
    home.orc("undo")
    assert (path / ".env").exists() and not (path / "big").exists()


@pytest.mark.parametrize("diverged", [False, True])
def test_a_merge_is_taken_back_unless_there_are_later_commits(home, diverged):
    path = worked(home, WORK, "--worktree")
    if diverged:
        (home.project / "theirs").write_text("x"), home.commit("Meanwhile")
    before = home.git("rev-parse", "main"), files(path)
    home.orc("merge", 1), home.orc("undo")
    assert (home.git("rev-parse", "main"), files(path)) == before
    assert not (home.project / "new").exists() and not home.task()["merged"]
    home.orc("merge", 1)
    (home.project / "new").write_text("mine")
    assert "in the way (new)" in home.orc("undo", code=1).stderr
    home.git("checkout", "new"), home.commit("Later")
    error = home.orc("undo", code=1).stderr
    home.run("sh", "-c", error.splitlines()[-1], env={"GIT_EDITOR": "true"})
    assert "later commits" in error and not (home.project / "new").exists()


def test_one_undo_takes_back_one_command(home):
    for _ in range(3):
        home.new()
    home.orc("rm", 1), home.orc("rm", 2, 3), home.orc("undo")
    assert {row["id"] for row in home.json("list")} == {"TASK-002", "TASK-003"}


@pytest.mark.parametrize(
    "then, now",
    [
        ("echo file > x", "rm x; git init -q x; echo inner > x/file"),
        (
            "echo file > x",
            "rm x; git init -q x; cd x; echo inner > file; git add .; git commit -qm A",
        ),
        ("echo file > x", "rm x; mkdir x; echo inner > x/file; echo x/ > .gitignore"),
        ("mkdir x; echo file > x/a", "rm -r x; echo inner > x; echo x > .gitignore"),
        (
            "mkdir x; echo file > x/a",
            "git init -q x; cd x; echo inner > a; git add .; git commit -qm A",
        ),
    ],
)
def test_a_rewind_refuses_by_name_what_it_cannot_save(home, then, now):
    worked(home, {"bash": [then]})
    home.run("sh", "-ec", now)
    before = files(home.project)
    assert home.orc("rewind", 1, 2, code=1).stderr.endswith("Move away:\n  x\n")
    assert files(home.project) == before


def test_a_rewind_spares_what_was_ignored_then(home):
    (home.project / ".gitignore").write_text(".env\n"), (home.project / ".env").write_text("KEY")
    worked(home, {"write": {".gitignore": "other\n", "new": "x"}})
    assert ".env" not in home.orc("rewind", 1, 1).stdout
    assert (home.project / ".env").read_text() == "KEY" and not (home.project / "new").exists()


def test_claude_is_told_what_a_rewind_undid(home):
    worked(home)
    home.steps({"write": {"second": "x"}})
    home.orc("resume", 1, "--message", "More"), home.orc("rewind", 1, 2)
    home.orc("resume", 1, "--message", "Again"), home.orc("resume", 1, "--message", "Last")
    assert re.search(r"(?s)is undone.*delete +second", home.calls()[-2]["prompt"])
    assert "undone" not in home.calls()[-1]["prompt"]


def test_a_lost_session_rewinds_to_the_latest_checkpoint_after_a_preview(home, terminal):
    worked(home, {**WORK, "report": "blocked"}, code=3)
    for folder in (home.config / "projects", home.home / ".local/share/orc/backups-1"):
        shutil.rmtree(folder)
    (home.project / "mine").write_text("x")
    screen = terminal()
    for answer, status in (("n", 130), ("y", 0)):
        screen.run("orc resume 1")
        screen.wait("Choice [1]")
        screen.enter("2")
        screen.wait("delete     mine", "Rewind? [y/N]")
        assert (home.project / "mine").exists()
        screen.enter(answer)
        screen.wait_exit(status)
    assert (home.project / "new").exists() and not (home.project / "mine").exists()
    home.orc("undo")
    assert (home.project / "mine").exists()


def test_git_clean_forgets_no_task(home):
    path, _ = worked(home, WORK, "--worktree"), home.new()
    home.orc("rm", 2)
    log = home.orc("log", 1).stdout
    home.git("clean", "-xfd")
    shutil.rmtree(home.config / "projects")
    assert "undo" in home.orc("list").stderr and "undo" in home.orc("show", 1, code=1).stderr
    assert home.new() == "TASK-003"
    home.orc("undo")
    assert home.orc("log", 1).stdout == log and home.git("status", "--short") == ""
    assert "not found" not in home.orc("resume", 1, "--message", "More").stderr
    assert home.calls()[-1]["cwd"] == str(path)


def test_what_is_saved_lasts_30_days(home, monkeypatch):
    worked(home, WORK, "--worktree")
    home.orc("rewind", 1, 1), home.orc("rm", 1)
    journal, now = orc.Journal(str(home.project), orc.AGENTS), orc.time.time()
    for days, left in ((29, 2), (31, 0)):
        monkeypatch.setattr(orc.time, "time", lambda days=days: now + days * orc.DAY)
        journal.expire()
        assert len(list(journal.entries([]))) == left
        assert bool(home.git("for-each-ref", "refs/orc")) == bool(left)


def test_an_entry_that_saved_no_file_expires_with_its_refs(home, monkeypatch):
    journal, now = orc.Journal(str(home.project), orc.AGENTS), orc.time.time()
    with journal.transaction("import", "nothing") as transaction:
        transaction.protect_objects(str(home.project), home.git("rev-parse", "HEAD"))
    assert home.git("for-each-ref", "refs/orc")
    monkeypatch.setattr(orc.time, "time", lambda: now + 31 * orc.DAY)
    journal.expire()
    assert journal.names() == [] and home.git("for-each-ref", "refs/orc") == ""


@pytest.mark.parametrize("how", ["truncated", "replaced"])
def test_every_pinned_turn_outlasts_two_losses(home, how):
    name = home.conversation("A quokka", more=[record("assistant", "y" * 500, home.project)])
    home.orc("keep", name)
    path = home.transcript(name)
    for word in ("wombat", "numbat"):
        if how == "replaced":
            path.unlink()
        path.write_bytes(jsonl(record("user", f"A {word}", home.project)))
        home.orc("keep")
    rows = home.json("list", "--hidden")
    assert sorted(row["name"] for row in rows) == ["A numbat", "A quokka", "A wombat"]
    for row in rows:
        home.orc("continue", "--session", row["id"])
        assert row["name"] in home.transcript(home.calls()[-1]["args"][1]).read_text()


@pytest.mark.parametrize("commands", [[["merge", 1], ["clean"]], [["rewind", 1, 1]]])
def test_what_a_filter_strips_comes_back_too(home, commands):
    home.git("config", "filter.strip.clean", "sed /^OUT/d")
    (home.project / ".git/info/attributes").write_text("*.nb filter=strip\n")
    path = worked(home, {"write": {"a/b.nb": "code\nOUT 42\n"}}, "--worktree")
    for words in (*commands, ["undo"]):
        home.orc(*words)
    assert (path / "a/b.nb").read_text() == "code\nOUT 42\n"


def test_a_hidden_edit_is_merged_whatever_the_merge_options(home):
    home.git("config", "branch.main.mergeOptions", "--squash")
    worked(
        home,
        {"bash": ["git update-index --assume-unchanged README; echo new > README"]},
        "--worktree",
    )
    home.orc("merge", 1)
    assert home.git("show", "main:README") == "new"


def test_a_hook_that_rewrites_and_refuses_loses_no_edit(home):
    path = worked(home, WORK, "--worktree")
    (path / "new").write_text("by hand")
    (home.project / ".git/hooks/pre-commit").write_text("#!/bin/sh\necho tidy > new; exit 1\n")
    (home.project / ".git/hooks/pre-commit").chmod(0o755)
    home.orc("merge", 1, code=1), home.orc("rewind", 1)
    assert (path / "new").read_text() == "by hand"


def test_two_merges_with_a_message_are_previewed_and_undone_together(home):
    for name in "ab":
        worked(
            home, {"bash": [f"echo > {name} && git add . && git commit -qm {name}"]}, "--worktree"
        )
    home.orc("merge", 1, 2, "-m", "Mine")
    assert home.git("log", "--first-parent", "--format=%s").split() == ["Mine", "Mine", "Start"]
    assert (
        home.orc("undo", "--dry-run").stdout.splitlines()[:-1]
        == home.orc("undo").stdout.splitlines()[:-1]
    )
    assert home.git("log", "--format=%s") == "Start"


def test_a_rewind_claims_no_verification_and_no_set_up_that_its_files_lack(home):
    worked(home, WORK, "--verify", "test -e new", "--setup", "touch made")
    (home.project / "new").unlink()
    home.orc("rewind", 1, 1), home.orc("rewind", 1, 3)
    assert (home.task()["status"], home.task()["verified"]) == ("paused", False)
    home.orc("rewind", 1, 2)
    assert home.task()["verified"]
    home.orc("rewind", 1, 1), home.steps(WORK), home.orc("run", 1)
    assert (home.project / "made").exists()


def test_a_released_task_is_removed_and_comes_back(home):
    shutil.copytree(DATA / "formats/orc-1/project", home.project / ".orc")
    before = home.state_file().read_bytes()
    home.orc("rm", 1, "--force"), home.orc("undo")
    assert home.state_file().read_bytes() == before
    home.git("clean", "-xfd"), home.orc("undo")
    assert home.state_file().read_bytes() == before


def test_a_stored_entry_of_version_1_is_undone(home):
    shutil.copytree(DATA / "formats/undo-1", home.project / ".git/orc/undo")
    home.orc("undo")
    assert home.task()["title"] == "Fix the login"


def archives(home):
    """Of a session with uncommitted work, at two times. Neither is left on this machine."""
    path = home.worktree("guest")
    name, made = home.conversation("Visit", path, branch="worktree-guest"), []
    for word in ("early", "late"):
        (path / "gift").write_text(word)
        with open(home.transcript(name), "ab") as file:
            file.write(jsonl(record("user", word, path, branch="worktree-guest")))
        made.append(home.root / f"{word}.tar.gz")
        home.orc("export", name, "-o", made[-1])
    home.transcript(name).unlink()
    home.git("worktree", "remove", "--force", "--force", path)
    return name, made


class Walk:
    """Steps that may come in any order. Each holds its own preview to its effect."""

    TASK = "TASK-001"
    REFUSALS = "Move away|nothing to undo|in the way|conflict |later commits|gone on since|rejected|was pushed"

    def __init__(self, home, seed):
        self.home, self.rng = home, random.Random(seed)
        self.path = worked(home, WORK, "--worktree")
        self.store = orc.TaskStore(str(home.project))
        self.project, self.repo = orc.Project(self.store, print), orc.Repo(str(self.path))
        self.project.confirm = print  # every question is answered with yes
        self.guest, self.archives = archives(home)
        for backup in home.home.glob(f".local/share/orc/backups-1/**/{self.guest}.jsonl"):
            backup.unlink()  # so that the session is new here, as on another machine
        self.talk, self.turns = home.conversation("Hi"), 0
        home.transcript(self.talk).write_bytes(b"")
        self.speak(), self.speak(broken=True)
        self.blobs = set()  # that refs must still reach at the end
        self.contents = set()  # that refs or a file must
        self.repairs, self.imports = [], []  # how things were before each that can be undone
        self.theirs = {}  # the files that a colleague has committed to main
        home.git("init", "-q", "--bare", home.root / "remote")
        home.git("remote", "add", "origin", home.root / "remote")
        self.edit_main()

    def transcripts(self):
        return {path: path.read_bytes() for path in self.home.config.glob("projects/*/*.jsonl")}

    def imported(self):
        return {top: files(top) for top in sorted(self.path.parent.glob("import-*"))}

    def everything(self):
        tip = self.home.git("rev-parse", "main")
        return files(self.path), files(self.home.project), self.transcripts(), self.imported(), tip

    def blob(self, data):
        return self.home.run("git", "hash-object", "--stdin", input=data.decode()).stdout.strip()

    def edit(self):
        rng = self.rng
        target = self.path / rng.choice(["a", "b/c", "b", "README", ".env", ".gitignore"])
        with contextlib.suppress(OSError):
            if rng.random() < 0.3:
                shutil.rmtree(target) if target.is_dir() else target.unlink()
            else:
                target.parent.mkdir(exist_ok=True)
                ignored = rng.choice([".env", "b", ""]) if target.name == ".gitignore" else ""
                target.write_text(f"{ignored}\n# {rng.random()}\n")

    def edit_main(self):
        self.mine = str(self.rng.random())
        (self.home.project / "mine").write_text(self.mine)
        if self.rng.random() < 0.2:
            self.home.git("add", "mine"), self.home.git("commit", "-qm", "Mine", "mine")

    def edit_imported(self):
        for top in self.imported():
            (top / self.rng.choice(["gift", "note"])).write_text(str(self.rng.random()))

    def speak(self, broken=False):
        """A prompt and its reply. A broken prompt names a parent that is not there."""
        with open(self.home.transcript(self.talk), "ab") as file:
            for role in ("user", "assistant"):
                number = self.turns
                parent = f"u{number - 1}" if number else None
                if broken and role == "user":
                    parent = f"lost{number}"
                at = time.time() - 99_999 + 60 * number
                turn = record(role, f"turn{number}", self.home.project, at, uuid=f"u{number}")
                file.write(jsonl({**turn, "parentUuid": parent}))
                self.turns += 1

    def checkpoint(self):
        with self.project.editing(self.TASK) as task:
            commit = orc.Workspace(task).checkpoint("edited")["commit"]
        self.blobs.update(entry.split()[2] for entry in self.repo.entries(commit).values())

    def check_listed_files(self, preview, before):
        after = files(self.path)
        shown = set(re.findall(r"(?m)^  (?:bring back|delete    |revert    ) (\S+)", preview))
        assert shown == {n for n in {*before, *after} if before.get(n) != after.get(n)}
        self.blobs.update(self.blob(data) for n, data in before.items() if after.get(n) != data)

    def rewind(self):
        said, before = [], files(self.path)
        wanted = str(self.rng.choice(self.store.load(self.TASK).rewindable_checkpoints)["number"])
        orc.Project(self.store, said.append).rewind(self.TASK, wanted)
        self.check_listed_files(said[0], before)

    def colleague(self):
        """Commit a file of their own, and sometimes one that the task edits too."""
        name = f"theirs{self.rng.randrange(3)}"
        self.theirs[name] = str(self.rng.random())
        names = [name, *["README"] * (self.rng.random() < 0.6)]
        for each in names:
            (self.home.project / each).write_text(self.theirs[name])
        self.home.git("add", *names), self.home.git("commit", "-qm", "Theirs", *names)

    def merge(self, resolve=False):
        before = self.home.git("rev-parse", "main")
        options = orc.DeliveryOptions(resolve=resolve)
        options.expect = orc.Delivery(self.project, self.TASK, options).preview().expect
        changes = orc.Workspace(self.store.load(self.TASK)).changes()
        shown = set() if changes.merged else self.repo.changed_paths(changes.start, changes.end)
        self.home.steps({"write": {"README": f"both {self.rng.random()}\n"}})
        self.is_partial = resolve
        self.project.deliver(self.TASK, options, lambda: self.home.orc("resume", 1))
        assert self.repo.changed_paths(before, "main") <= shown | ({"README"} if resolve else set())

    def push(self):
        before = self.home.git("rev-parse", "main")
        self.project.deliver(self.TASK, orc.DeliveryOptions("push"))
        assert self.home.git("rev-parse", "main") == before

    def remove(self):
        before = files(self.path)
        self.project.remove(self.TASK, force=True)
        collect_garbage(self.home)
        self.undo(self.TASK)
        assert files(self.path) == before

    def repair(self):
        def repairer():
            return orc.Repairer(orc.SessionCatalog(self.store.root).ids.find(self.talk), print)

        if self.rng.random() < 0.7:
            self.speak(broken=True)
        path, before = self.home.transcript(self.talk), self.transcripts()
        preview, _ = repairer().repair(False, dry_run=True)
        assert self.transcripts() == before
        report, entry = repairer().repair(False)
        assert report == preview and bool(entry) == (b"lost" in before[path])
        assert self.transcripts() == {**before, path: path.read_bytes()}
        assert repairer().repair(False, dry_run=True)[0].findings == []
        if entry:
            self.repairs.append(before[path])
            self.contents.add(before[path])

    def take_in(self):
        archive = self.rng.choice(self.archives)
        transcripts, tops = self.transcripts(), self.imported()
        result, after = self.home.json("import", archive), self.imported()
        assert {top: after[top] for top in tops} == tops
        if not result["changed"]:
            assert (self.transcripts(), after) == (transcripts, tops)
            return
        (top,) = after.keys() - tops.keys()
        assert after[top]["gift"].decode() == archive.name.partition(".")[0]
        guests = {path: data for path, data in transcripts.items() if path.stem == self.guest}
        self.imports.append((top, after[top], guests))
        self.contents.update(guests.values())

    def undo(self, subject):
        preview, said, before = [], [], self.everything()
        worktree, _, _, tops, tip = before
        latest = self.project.history.select(subject, None)[0]
        orc.Undo(self.store, preview.append).undo(subject, None, dry_run=True)
        assert self.everything() == before
        orc.Undo(self.store, said.append).undo(subject, None, force=True)
        assert said[0] == preview[0]
        listed = [line.strip() for line in said[0].splitlines()[1:]]
        if latest.operation == "rewind":
            self.check_listed_files(said[0], worktree)
        elif latest.operation == "merge":
            assert listed == list(map(" ".join, self.repo.changes(tip, "main")))
        elif latest.operation == "repair":
            assert self.home.transcript(self.talk).read_bytes() == self.repairs.pop()
        elif latest.operation == "import":
            top, brought, guests = self.imports.pop()
            edited = {n: data for n, data in tops.pop(top).items() if brought.get(n) != data}
            assert listed == [str(top / name) for name in sorted(edited)]
            assert self.imported() == tops
            assert {p: d for p, d in self.transcripts().items() if p.stem == self.guest} == guests
            self.contents.update(edited.values())

    def run(self):
        steps = [self.edit] * 8 + [self.checkpoint, self.rewind] * 3 + [self.merge, self.remove]
        steps += [self.edit_main, self.speak] + [self.edit_imported, self.repair, self.take_in] * 2
        steps += [self.colleague, functools.partial(self.merge, True)] * 2 + [self.push]
        for subject in (self.TASK, self.TASK, self.talk, self.guest, None):
            steps.append(functools.partial(self.undo, subject))
        for step in self.rng.sample(steps * 2, len(steps) * 2):
            before, self.is_partial = self.everything(), False
            try:
                step()
            except orc.OrcError as error:
                assert re.search(self.REFUSALS, str(error)), error
                after = self.everything()
                # A resolution that fails has still changed the worktree and the transcript.
                assert after == before or (self.is_partial and after[-1] == before[-1]), error
            for name, text in self.theirs.items():
                assert self.home.git("show", f"main:{name}") == text
            assert (self.home.project / "mine").read_text() == self.mine


@pytest.mark.stress
@pytest.mark.parametrize("seed", range(STRESS))
def test_whatever_is_done_nothing_is_lost_and_previews_are_true(home, seed):
    walk = Walk(home, seed)
    walk.run()
    reachable = {
        line.split()[0] for line in home.git("rev-list", "--objects", "--all").splitlines()
    }
    assert walk.blobs and walk.blobs <= reachable
    on_disk = {path.read_bytes() for path in home.root.rglob("*") if path.is_file()}
    assert walk.contents and set(map(walk.blob, walk.contents - on_disk)) <= reachable


def test_a_private_directory_comes_back_private(home):
    worked(home, {"bash": ["mkdir -p keys/old; chmod 700 keys; echo x > keys/old/key"]})
    home.orc("rewind", 1)
    assert not (home.project / "keys").exists()
    home.orc("undo")
    assert (home.project / "keys/old/key").exists()
    assert (home.project / "keys").stat().st_mode & 0o777 == 0o700
