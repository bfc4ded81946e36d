"""One protocol, one list of what can be undone, and nothing changed under a running agent."""

import json
import os
import re
import stat
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import programs
from support.home import DATA, ROOT, jsonl, record, wait_for
from support.web import Server, exchange

RECOVERED = re.compile(r"(Finished|Rolled back) the interrupted")
FULL = re.compile(r"(?i)no space left|disk is full")
LARGE = "".join(f"{number}\n" for number in range(20_000))


def worked(home, script="echo A > a", *, worktree=True):
    """The folder of a new task that has run that script."""
    home.steps({"bash": [script]})
    return Path(home.task(home.new("Go", *["--worktree"] * worktree, "--run"))["directory"])


def committed(home, name, text):
    (home.project / name).write_text(text)
    home.commit(f"Add {name}")


def damaged(home, cwd=None):
    name, start = home.conversation("Hi", cwd), time.time() - 9999
    records = [
        record(("user", "assistant")[n % 2], f"turn{n}", cwd or home.project, start + 60 * n)
        | {"uuid": f"u{n}", "parentUuid": parent}
        for n, parent in enumerate((None, "u0", "lost", "u2"))
    ]
    home.transcript(name).write_bytes(jsonl(*records))
    return name


def is_damaged(home, name):
    return b'"lost"' in home.transcript(name).read_bytes()


def files(folder):
    """The mode and the bytes of each of the user's files."""
    return {
        str(path.relative_to(folder)): (stat.filemode(path.lstat().st_mode), path.read_bytes())
        for path in folder.rglob("*")
        if path.is_file() and path.relative_to(folder).parts[0] not in (".git", ".orc", ".claude")
    }


def entries(home, **more):
    return home.json("undo", "--list", **more)


def operations(home):
    return [entry["operation"] for entry in entries(home)]


def with_fault(home, fault, at, *words, code):
    script = ROOT / "tests/support/faults.py"
    flags = "--trace", home.root / "trace", fault, at
    return home.run(sys.executable, script, *flags, "orc", *words, code=code)


def nearly_full(home, *words):
    done = with_fault(home, "nearly-full", 1, *words, code=None)
    assert done.returncode == 0 or FULL.search(done.stderr), done.text
    return done


def exported(source, name=1):
    path = source.root / "carried.tar.gz"
    path.unlink(missing_ok=True)
    source.orc("export", name, "-o", path)
    return path


# One protocol #####################################################################################


def test_an_undo_on_a_nearly_full_disk_cuts_no_file(home):
    committed(home, "large", LARGE)
    path = worked(home)
    before = files(path)
    home.orc("rm", 1, "--force")
    if nearly_full(home, "undo").returncode:
        home.orc("undo", code=None)  # it may have only the first one to finish
    assert files(path) == before
    home.orc("merge", 1)
    assert home.git("diff", "--name-only", "main^", "main") == "a"


def test_a_merge_on_a_nearly_full_disk_cuts_no_file_and_blames_no_one(home):
    committed(home, "large", "short\n")
    path = worked(home, "yes line | head -c 600000 >> large")
    done = nearly_full(home, "merge", 1)
    assert done.returncode == 1 and "your own changes" not in done.text
    assert (home.project / "large").read_text() == "short\n"
    home.orc("merge", 1)
    assert files(home.project) == files(path) and home.git("status", "--short") == ""


def test_a_killed_clean_and_another_leave_a_state_that_can_be_read(home):
    committed(home, ".gitignore", ".env\n")
    path = worked(home, "echo A > a; echo KEY > .env")
    home.orc("merge", 1, "--force")
    before = files(path)
    with_fault(home, "kill", f"after:^(rename|replace) {re.escape(str(path))} ", "clean", code=-9)
    assert RECOVERED.search(home.orc("clean").stderr) and not path.exists()
    assert [row["valid"] for row in home.json("list")] == [True]
    home.orc("undo")
    assert files(path) == before and [row["valid"] for row in home.json("list")] == [True]
    home.orc("rm", 1)
    assert home.json("list") == [] and not path.exists()


def test_undo_after_a_killed_rm_leaves_the_worktree_healthy(home):
    path = worked(home)
    before, moving = files(path), f"before:^(rename|replace) {re.escape(str(path))} "
    with_fault(home, "kill", moving, "rm", 1, "--force", code=-9)
    assert RECOVERED.search(home.orc("undo", code=None).stderr)
    assert files(path) == before and home.git("status", "--short", cwd=path) == "?? a"
    home.orc("merge", 1)
    assert home.git("show", "main:a") == "A"


def test_the_task_arrives_when_a_killed_import_is_repeated(home, away):
    worked(away)
    archive, placed = exported(away), r"after:^(rename|replace|link) .*/projects/\S*\.jsonl$"
    with_fault(home, "kill", placed, "import", archive, code=-9)
    assert RECOVERED.search(home.orc("import", archive).stderr)
    (row,) = home.json("list")
    assert (row["kind"], row["valid"]) == ("task", True)
    assert (Path(row["directory"]) / "a").read_text() == "A\n"
    assert len(home.git("worktree", "list").splitlines()) == 2


@pytest.mark.parametrize(
    "words", [["status"], ["show", 1], ["new", "Other"], ["search", "Go"], ["undo", "--list"]]
)
def test_whichever_command_is_next_settles_the_change_and_says_so_once(home, words):
    path = worked(home)
    before, moved = files(path), f"after:^(rename|replace) {re.escape(str(path))} "
    with_fault(home, "kill", moved, "rm", 1, "--force", code=-9)
    said = RECOVERED.search(home.orc(*words, code=None).stderr)
    assert said and files(path) == ({} if said[1] == "Finished" else before)
    assert not RECOVERED.search(home.orc("list").stderr)


def test_modes_and_line_ends_come_back_after_rm(home):
    committed(home, ".gitattributes", "* text=auto\n")
    path = worked(home, r"printf 'a\r\n' > crlf; echo key > key.pem; chmod 600 key.pem")
    home.orc("merge", 1)
    before = files(path)
    assert before["key.pem"][0] == "-rw-------" and before["crlf"][1] == b"a\r\n"
    home.orc("rm", 1), home.orc("undo")
    assert files(path) == before


@pytest.mark.parametrize("since", ["edited", "staged"])
def test_a_killed_merge_is_rolled_back_sooner_than_overwrite_later_work(home, since):
    path, before = worked(home, "echo task > README; echo A > a"), home.git("rev-parse", "main")
    first = f"before:^(rename|replace|link) {re.escape(str(home.project))}/README "
    with_fault(home, "kill", first, "merge", 1, code=-9)
    name = "README" if since == "edited" else "mine"
    (home.project / name).write_text("by hand\n")
    if since == "staged":
        home.git("add", name)
    assert "Rolled back the interrupted merge" in home.orc("list").stderr
    assert (home.project / name).read_text() == "by hand\n"
    assert home.git("status", "--short") == ("M README" if since == "edited" else "A  mine")
    assert home.git("rev-parse", "main") == before and not home.task()["merged"]
    assert (path / "README").read_text() == "task\n"


def test_a_named_pipe_on_another_file_system_holds_up_neither_clean_nor_undo(home):
    if not os.access("/dev/shm", os.W_OK) or os.stat("/dev/shm").st_dev == home.root.stat().st_dev:
        programs.unavailable("needs a second file system at /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (home.project / ".git/orc").symlink_to(folder)  # the journal
        path = worked(home, "echo A > a; mkdir run; mkfifo pipe run/pipe")
        home.orc("merge", 1)
        before = files(path)
        assert "Freed" in home.orc("clean").stdout and not path.exists()
        assert not RECOVERED.search(home.orc("list").stderr)
        home.orc("undo")
        assert files(path) == before and [row["valid"] for row in home.json("list")] == [True]


def test_undoing_a_merge_leaves_no_file_modified_by_its_line_ends(home):
    home.git("config", "core.autocrlf", "input")
    (home.project / "crlf").write_bytes(b"one\r\ntwo\r\n")
    home.commit("Add crlf")
    worked(home, "echo three >> crlf")
    home.orc("merge", 1), home.orc("undo")
    assert (home.project / "crlf").read_bytes() == b"one\r\ntwo\r\n"
    assert home.git("status", "--short") == ""
    home.orc("merge", 1)


def test_repairs_at_once_take_turns(home):
    name = damaged(home)
    before = home.transcript(name).read_bytes()
    home.orc("keep", name)
    server = Server(home)

    def repair(_):
        headers = {"Authorization": f"Bearer {server.token}"}
        return exchange(server.port, "POST", f"/api/sessions/{name}/repair", {}, headers)

    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(repair, range(8)))
    assert [each.status for each in responses] == [200] * 8, [each.body for each in responses]
    made = [json.loads(each.body).get("undo") for each in responses]
    (entry,) = entries(home)
    assert list(filter(None, made)) == [entry["id"]] and not is_damaged(home, name)
    home.orc("undo")
    assert home.transcript(name).read_bytes() == before and len(home.json("list")) == 1


# One undo #########################################################################################


def test_bare_undo_takes_the_first_line_whatever_its_kind(home, away):
    worked(home), worked(away), home.new("Spare")
    name = damaged(home)
    home.orc("merge", 1), home.orc("repair", name), home.orc("rm", 2)
    arrived = Path(home.json("import", exported(away))["directory"])
    listed, lines = entries(home), home.orc("undo", "--list").stdout.splitlines()
    assert [entry["operation"] for entry in listed] == ["import", "rm", "repair", "merge"]
    assert [line.split()[0] for line in lines[:4]] == [entry["id"] for entry in listed]
    assert all({"subject", "time", "project"} <= set(entry) for entry in listed)
    assert len({entry["id"] for entry in listed}) == 4
    for count in range(1, 5):
        home.orc("undo")
        undone = [
            not arrived.exists(),
            home.state_file("TASK-002").exists(),
            is_damaged(home, name),
            not (home.project / "a").exists(),
        ]
        assert undone == [n < count for n in range(4)] and entries(home) == listed[count:]
    assert "nothing to undo" in home.orc("undo", code=1).stderr


def test_bare_undo_leaves_another_projects_repair_alone(home):
    other = home.root / "other"
    home.git("init", "-q", other)
    worked(home), home.orc("merge", 1)
    name = damaged(home, other)
    home.orc("repair", name, cwd=other), home.orc("undo")
    assert not (home.project / "a").exists() and not is_damaged(home, name)
    home.orc("undo", cwd=other)
    assert is_damaged(home, name)


def test_an_import_is_undone_with_the_log_that_it_replaced(home, away):
    worked(away)
    first = Path(home.json("import", exported(away))["directory"])
    with open(home.state_file().with_name("events.jsonl"), "ab") as log:
        log.write(jsonl({"v": 1, "time": "2026-01-10T14:30:00Z", "type": "reply", "text": "Mine"}))
    transcript = home.transcript(home.task()["session_id"])
    events, turns = home.events(), transcript.read_bytes()
    away.orc("resume", 1, "--message", "More")
    second = Path(home.json("import", exported(away))["directory"])
    assert "More" in home.orc("log", 1).stdout and second != first
    home.orc("undo")
    assert home.events()[: len(events)] == events and "More" not in home.orc("log", 1).stdout
    assert transcript.read_bytes() == turns and len(home.json("list")) == 1
    assert home.task()["directory"] == str(first) and not second.exists()


def test_an_entry_that_is_named_is_the_one_undone(home):
    home.new("One"), home.new("Two"), home.orc("rm", 1), home.orc("rm", 2)
    newer, older = entries(home)
    assert (newer["subject"], older["subject"]) == ("TASK-002", "TASK-001")
    home.orc("undo", older["id"])
    for refused in (older["id"], "u000000"):
        home.orc("undo", refused, code=1)
        assert [row["id"] for row in home.json("list")] == ["TASK-001"]
        assert entries(home) == [newer]


@pytest.mark.parametrize("route", ["/api/undo/{}", "/api/tasks/1/undo"])
def test_the_undo_of_a_merge_never_takes_a_later_rewind(home, route):
    path, server = worked(home), Server(home)
    merge = server.call("POST", "/api/tasks/1/merge", {})["undo"]
    rewind = server.call("POST", "/api/tasks/1/rewind", {"checkpoint": "1"})["undo"]
    assert [entry["id"] for entry in server.call("GET", "/api/undo")] == [rewind, merge]
    body = {"entry": merge} if "tasks" in route else {}
    headers = {"Authorization": f"Bearer {server.token}"}
    status = exchange(server.port, "POST", route.format(merge), body, headers).status
    left = [entry["id"] for entry in entries(home)]
    assert (status, left) in ((200, [rewind]), (409, [rewind, merge]))
    assert (home.project / "a").exists() == (status == 409) and not (path / "a").exists()


def test_the_api_names_each_entry_and_undoes_it_once(home):
    home.new()
    name, server = damaged(home), Server(home)
    repair = server.call("POST", f"/api/sessions/{name}/repair", {})["undo"]
    removal = server.call("DELETE", "/api/tasks/1", {})["undo"]
    assert server.call("GET", "/api/undo") == entries(home)
    assert [entry["id"] for entry in entries(home)] == [removal, repair]
    server.call("POST", f"/api/undo/{repair}", {"dry_run": True})
    assert not is_damaged(home, name)
    server.call("POST", f"/api/undo/{repair}", {})
    assert is_damaged(home, name) and not home.state_file().exists()
    headers = {"Authorization": f"Bearer {server.token}"}
    assert exchange(server.port, "POST", f"/api/undo/{repair}", {}, headers).status in (404, 409)
    assert operations(home) == ["rm"]


def rewound_and_edited(home, worktree=True):
    path = worked(home, "echo task > README; echo A > a", worktree=worktree)
    home.orc("rewind", 1, 1)
    (path / "README").write_text("by hand\n")
    return path


@pytest.mark.parametrize("worktree", [False, True])
def test_undoing_a_rewind_names_later_edits_and_needs_force(home, worktree):
    path = rewound_and_edited(home, worktree)
    before = files(path)
    assert "README" in home.orc("undo", "--dry-run").stdout
    refusal = home.orc("undo", code=1).text
    assert "README" in refusal and "--force" in refusal and files(path) == before
    home.orc("undo", "--force")
    assert (path / "README").read_text() == "task\n" and (path / "a").exists()


def test_undoing_a_rewind_asks_at_a_terminal(home, terminal):
    path, screen = rewound_and_edited(home), terminal()
    for answer, status, text in (("n", 130, "by hand\n"), ("y", 0, "task\n")):
        screen.run("orc undo")
        screen.wait("README", "[y/N]")
        screen.enter(answer)
        screen.wait_exit(status)
        assert (path / "README").read_text() == text


def test_undoing_a_rewind_through_the_api_needs_force_too(home):
    path, server = rewound_and_edited(home), Server(home)
    route = f"/api/undo/{entries(home)[0]['id']}"
    assert "README" in server.call("POST", route, {"dry_run": True})["message"]
    server.call("POST", route, {}, status=409)
    assert (path / "README").read_text() == "by hand\n"
    server.call("POST", route, {"force": True})
    assert (path / "README").read_text() == "task\n"


def test_undone_work_does_not_come_back_unsaid(home):
    worked(home, "echo BAD > bad"), home.orc("merge", 1)
    worked(home, "echo B > b"), home.orc("undo")
    before = home.git("rev-parse", "main")
    refusal = home.orc("merge", 2, code=1).stderr
    assert "TASK-001" in refusal and "--force" in refusal
    assert home.git("rev-parse", "main") == before and not (home.project / "bad").exists()
    home.orc("merge", 2, "--force")
    assert (home.project / "b").exists()


def test_undone_work_does_not_come_back_unsaid_after_a_rebase(home):
    worked(home, "echo BAD > bad"), home.orc("merge", 1)
    path = worked(home, "echo B > b && git add b && git commit -qm B")
    home.orc("undo")
    committed(home, "later", "x")
    home.git("rebase", "main", cwd=path)
    assert "TASK-001: bad" in home.orc("merge", 2, code=1).stderr
    assert not (home.project / "bad").exists()


def test_an_undone_merge_is_no_obstacle_to_itself_or_to_other_work(home):
    worked(home), worked(home, "echo B > b")
    home.orc("merge", 1), home.orc("undo"), home.orc("merge", 2), home.orc("merge", 1)
    assert {"a", "b"} <= set(files(home.project))


def unpack_sample(home, operation):
    """A home just after that command of the release with version 1 of the journal.

    Its task had changed README, deleted `gone`, and made `new`, `link` and an ignored `.env`. The
    archive has marks in place of the home's path, and the entries are made a minute old.
    """
    home.run("rm", "-rf", ".git", "README")
    flat = re.sub("[^A-Za-z0-9]", "-", str(home.root))
    with tarfile.open(DATA / "formats/journal-1.tar.xz") as archive:
        members = [each for each in archive if each.name.startswith(f"{operation}/")]
        stamps = sorted({s for each in members for s in re.findall(r"/undo/(\d{19})", each.name)})
        marks = {old: str(time.time_ns() - 60 * 10**9 + n) for n, old in enumerate(stamps)}
        marks.update({"@ROOT@": str(home.root), "@FLAT@": flat})

        def filled(text):
            return re.sub("|".join(marks), lambda found: marks[found[0]], text)

        for each in members:
            path = home.root / filled(each.name.partition("/")[2])
            if each.issym():
                path.symlink_to(each.linkname)
                continue
            if each.isdir():
                path.mkdir(exist_ok=True)
            else:
                text = archive.extractfile(each).read().decode("latin-1")
                path.write_bytes(filled(text).encode("latin-1"))
            path.chmod(each.mode)


@pytest.mark.parametrize("operation", ["rm", "clean", "rewind", "merge"])
def test_a_released_entry_about_a_task_is_undone(home, operation):
    unpack_sample(home, operation)
    entry = entries(home)[0]
    assert (entry["operation"], entry["subject"]) == (operation, "TASK-001")
    home.orc("undo", entry["id"])
    path = Path(home.task()["directory"])
    assert path != home.project and {name: data for name, (_, data) in files(path).items()} == {
        ".env": b"KEY\n",
        ".gitignore": b".env\n",
        "README": b"changed\n",
        "link": b"changed\n",
        "new": b"new\n",
    }
    assert home.task()["merged"] == (home.project / "new").exists() == (operation == "clean")
    assert [(row["status"], row["valid"]) for row in home.json("list")] == [("completed", True)]
    assert entry not in entries(home) and home.git("status", "--short") == ""


def test_a_released_entry_about_a_repair_is_undone(home):
    unpack_sample(home, "repair")
    (before,) = home.home.glob(".local/share/orc/undo/*/before")
    (row,), original = home.json("list", "--all"), before.read_bytes()
    assert not is_damaged(home, row["id"])
    home.orc("undo", row["id"])
    assert home.transcript(row["id"]).read_bytes() == original and is_damaged(home, row["id"])


# Never under someone's feet #######################################################################


def running_client(home, agent, folder, session_id=None):
    """A process that `status` takes for that agent's agent, at work in that folder."""
    if agent == "claude":
        child = home.spawn("sleep", 600, cwd=folder)
        path = home.pretend_open(session_id or home.conversation("Mine", folder), child.pid)
        facts = {**json.loads(path.read_text()), "cwd": str(folder), "status": "idle"}
        path.write_text(json.dumps(facts))
    else:
        store = {"codex": ".codex/sessions", "gemini": ".gemini/tmp"}[agent]
        (home.home / store).mkdir(parents=True, exist_ok=True)
        (home.bin / agent).symlink_to(home.run("sh", "-c", "command -v bash").stdout.strip())
        child = home.spawn(
            home.bin / agent, "-s", *filter(None, [session_id]), cwd=folder, stdin=subprocess.PIPE
        )
    wait_for(lambda: child.pid in [row["pid"] for row in home.json("status")])
    return child


def leave(child):
    child.kill()
    child.communicate()


@pytest.mark.parametrize("agent", ["claude", "codex", "gemini"])
@pytest.mark.parametrize(
    "words", [["clean"], ["clean", "--force"], ["rm", 1], ["rm", 1, "--force"]]
)
def test_a_worktree_stays_while_an_agent_is_in_it(home, agent, words):
    path = worked(home, "mkdir deep; echo A > deep/a")
    home.orc("merge", 1)
    before, child = files(path), running_client(home, agent, path / "deep")
    assert str(child.pid) in home.orc(*words, code=None).text
    assert files(path) == before and home.task()["directory"] == str(path)
    leave(child)
    home.orc(*words)
    assert not path.exists()


@pytest.mark.parametrize("agent", ["claude", "codex"])
@pytest.mark.parametrize("undoing", [False, True])
def test_no_rewind_replaces_files_under_an_agent(home, agent, undoing):
    path, words = worked(home), ("rewind", 1, 1)
    if undoing:
        home.orc(*words)
        words = ("undo",)
    before, child = files(path), running_client(home, agent, path)
    assert str(child.pid) in home.orc(*words, code=1).stderr and files(path) == before
    leave(child)
    home.orc(*words)
    assert (path / "a").exists() == undoing


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_an_import_is_not_undone_under_an_agent(home, away, agent):
    worked(away)
    path = Path(home.json("import", exported(away))["directory"])
    child = running_client(home, agent, path)
    assert str(child.pid) in home.orc("undo", code=1).stderr and (path / "a").exists()
    leave(child)
    home.orc("undo")
    assert not path.exists()


def test_a_repair_is_not_undone_while_the_session_is_open(home):
    name = damaged(home)
    home.orc("repair", name)
    child = running_client(home, "claude", home.project, name)
    assert str(child.pid) in home.orc("undo", code=1).stderr and not is_damaged(home, name)
    leave(child)
    home.orc("undo")
    assert is_damaged(home, name)


def test_no_import_replaces_an_open_session(home, away):
    worked(away)
    home.orc("import", exported(away))
    task = home.task()
    before = home.transcript(task["session_id"]).read_bytes()
    away.orc("resume", 1, "--message", "More")
    child = running_client(home, "claude", Path(task["directory"]), task["session_id"])
    assert str(child.pid) in home.orc("import", exported(away), code=1).stderr
    assert home.transcript(task["session_id"]).read_bytes() == before
    assert len(home.git("worktree", "list").splitlines()) == 2


def test_an_agent_elsewhere_holds_nothing_up(home):
    path = worked(home)
    home.orc("merge", 1)
    running_client(home, "claude", home.project), running_client(home, "codex", home.project)
    home.orc("clean")
    assert not path.exists()


def test_what_a_rewind_left_because_it_was_ignored_is_not_committed(home):
    path = worked(home, "echo creds.json >> .gitignore; echo SECRET > creds.json")
    home.orc("rewind", 1, "start")
    home.steps({"write": {"b": "B"}})
    home.orc("resume", 1)
    done = home.orc("merge", 1, code=None)
    assert (home.project / "b").exists() if done.returncode == 0 else "creds.json" in done.stderr
    assert home.git("log", "--branches", "--format=%h", "--", "creds.json") == ""
    assert (path / "creds.json").read_text() == "SECRET\n"
