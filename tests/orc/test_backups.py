"""orc automatically backs up sessions before their agents' clean-up deletes them."""

import json
import os
import random
import re
import shutil
import sys
import tarfile
import tempfile
import time
import uuid
from pathlib import Path

import pytest
from support import programs
from support.agents import Client
from support.claude_provider import prompts
from support.home import DATA, STRESS, iso, jsonl, record, wait_for
from support.web import Server

from orc import DAY

NOTICE = "orc backs up your sessions"
KINDS = pytest.mark.parametrize("kind", ["claude", "gemini.jsonl", "gemini.json"])


def talk(home, kind="claude", words="A quokka", days=31):
    """The id and the file of a session that was last used so many days ago."""
    if kind == "claude":
        name = home.conversation(words, ago=days * DAY)
        return name, home.transcript(name)
    name, at = str(uuid.uuid4()), iso(time.time() - days * DAY)
    folder = home.home / ".gemini/tmp/project"
    (folder / "chats").mkdir(parents=True, exist_ok=True)
    (folder / ".project_root").write_text(str(home.project))
    head = {"sessionId": name, "projectHash": "0", "startTime": at, "lastUpdated": at}
    messages = [
        {"id": "1", "timestamp": at, "type": "user", "content": words},
        {"id": "2", "timestamp": at, "type": "gemini", "content": "Done."},
    ]
    path = folder / f"chats/session-2026-01-10T10-00-{name[:8]}{kind.removeprefix('gemini')}"
    if kind.endswith("l"):
        path.write_bytes(jsonl(head, *messages))
    else:
        path.write_text(json.dumps({**head, "messages": messages}, indent=2))
    return name, path


def add_sides(path):
    for name, data in {
        "subagents/agent-1.jsonl": jsonl(record("user", "A wombat", isSidechain=True)),
        "tool-results/b7w7xkway.txt": b"A numbat\n",
    }.items():
        (path.with_suffix("") / name).parent.mkdir(parents=True, exist_ok=True)
        (path.with_suffix("") / name).write_bytes(data)


def delete(path):
    path.unlink()
    shutil.rmtree(path.with_suffix(""), ignore_errors=True)


def ids(home, *words):
    return [row["id"] for row in home.json(*words or ["list"], code=None)]


def data(home):
    return Path(home.env.get("XDG_DATA_HOME", home.home / ".local/share")) / "orc"


def holding(folder, word):
    return [p for p in folder.rglob("*") if p.is_file() and word.encode() in p.read_bytes()]


def days_later(home, days):
    """From now on orc's clock is so far ahead."""
    home.command = [
        sys.executable,
        "-c",
        "import runpy, time\n"
        "now = time.time\n"
        f"time.time = lambda: now() + {days * DAY}\n"
        f"time.time_ns = lambda: int(time.time() * 1e9)\n"
        "runpy.run_module('orc', run_name='__main__', alter_sys=True)",
    ]


def settle(path, settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(settings))


def retention(**chosen):
    return {"general": {"sessionRetention": chosen}}


@pytest.fixture
def other_disk(home):
    """orc's data folder is where no hard link can reach."""
    if not os.access("/dev/shm", os.W_OK) or os.stat("/dev/shm").st_dev == home.root.stat().st_dev:
        programs.unavailable("needs a second file system at /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        home.env["XDG_DATA_HOME"] = folder
        yield


# Kept, and brought back ###########################################################################


@pytest.mark.parametrize("command", ["list", "search quokka", "status", "status --short"])
def test_a_listing_backs_up_a_session_as_a_link_with_its_side_files(home, command):
    name, path = talk(home)
    add_sides(path)
    home.orc(*command.split())
    (link,) = holding(data(home), "quokka")
    assert link.samefile(path) and data(home).stat().st_mode & 0o077 == 0
    delete(path)
    for word in ("quokka", "wombat", "numbat"):
        assert ids(home, "search", word, "--deep") == [name]


def test_the_page_backs_up_sessions_too(home):
    name, path = talk(home)
    Server(home).call("GET", "/api/status")
    delete(path)
    assert ids(home) == [name]


@pytest.mark.parametrize("first", ["list", "keep"])
def test_turns_and_side_files_that_come_later_are_kept(home, first):
    name, path = talk(home, days=0)
    home.orc(first, *[name] * (first == "keep"))
    with open(path, "ab") as file:
        file.write(jsonl(record("user", "A bilby", home.project)))
    home.orc("list")
    add_sides(path)
    home.orc("list")
    days_later(home, 31)
    os.utime(path, (time.time() - 31 * DAY,) * 2)
    delete(path)
    for word in ("bilby", "wombat", "numbat"):
        assert ids(home, "search", word, "--deep") == [name]


@KINDS
def test_an_expired_session_is_listed_found_read_and_exported(home, kind):
    name, path = talk(home, kind)
    assert home.json("list")[0]["warning"] is None
    delete(path)
    assert "You: A quokka" in home.orc("log", name[:8]).stdout
    (row,) = home.json("list")
    assert (row["id"], row["valid"], row["kept"], row["warning"]) == (name, True, False, None)
    assert ids(home, "search", "quokka") == [name]
    assert "0 sessions kept" in home.orc("keep").stdout
    home.orc("export", name, "-o", home.root / "out")
    with tarfile.open(home.root / "out") as archive:
        assert any(b"quokka" in archive.extractfile(each).read() for each in archive)
    assert not path.exists()


@KINDS
def test_resuming_restores_an_expired_session_and_backs_it_up_again(home, kind):
    name, path = talk(home, kind)
    home.orc("list")
    delete(path)
    assert name in home.orc("continue", "--print").stdout
    (back,) = holding(path.parents[2], "quokka")
    if kind == "claude":
        assert back.stat().st_mtime > time.time() - DAY
    else:
        dates = re.findall(r'"lastUpdated": ?"(.*?)"', back.read_text())
        assert dates[-1] > iso(time.time() - DAY)
    assert [each.samefile(back) for each in holding(data(home), "quokka")] == [True]
    assert ids(home, "list", "--hidden") == [name]


@KINDS
def test_an_expired_session_can_be_pinned(home, kind):
    name, path = talk(home, kind)
    home.orc("list")
    delete(path)
    home.orc("keep", name)
    assert [(row["id"], row["kept"]) for row in home.json("list")] == [(name, True)]


def test_only_a_pinned_copy_survives_a_file_that_is_cut_short(home):
    (name, path), (_, other) = talk(home, days=1), talk(home, words="A bilby", days=1)
    home.orc("list")
    home.orc("keep", name)
    path.write_bytes(b"")
    other.write_bytes(b"")
    assert ids(home, "search", "quokka") == [name] and ids(home, "search", "bilby") == []


@KINDS
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("edit", ["shorter", "scrubbed"])
def test_what_a_replaced_file_lost_is_hidden_restorable_and_reported_once(home, kind, pinned, edit):
    name, path = talk(home, kind, days=1)
    home.orc("search", "Done"), home.orc("keep", *[name] * pinned)
    new = path.with_suffix(".new")
    new.write_bytes(path.read_bytes().replace(b"Done.", b"" if edit == "shorter" else b"Gone."))
    new.replace(path)
    assert [home.orc("list").stderr.count("cut short") for _ in range(2)] == [1, 0]
    assert ids(home) == [name] and ids(home, "search", "Done") == []
    (old,) = set(ids(home, "list", "--hidden")) - {name}
    assert "Done." in home.orc("log", old).stdout
    days_later(home, 31)
    assert (old in ids(home, "list", "--hidden")) == pinned


@pytest.mark.parametrize("looks", [False, True])
def test_an_expired_session_whose_id_is_used_again_stays_listed(home, looks):
    name, path = talk(home)
    home.orc("list"), delete(path)
    if looks:
        home.orc("list")
    path.write_bytes(jsonl(record("user", "A bilby", home.project)))
    os.utime(path, (time.time() - 31 * DAY,) * 2)
    for _ in range(2):
        assert ids(home, "search", "bilby") == [name] and len(ids(home, "search", "quokka")) == 1
        path.unlink(missing_ok=True)


def test_text_that_was_overwritten_in_place_is_not_found(home):
    filler = [record("user", "x" * 20_000, home.project)]
    name = home.conversation(
        "Hi", more=[*filler, record("user", "A quokka", home.project), *filler]
    )
    assert ids(home, "search", "quokka") == [name]
    path = home.transcript(name)
    path.write_bytes(
        path.read_bytes().replace(b"quokka", b"XXXXXX") + jsonl(record("user", "More"))
    )
    assert ids(home, "search", "quokka") == [] and not holding(home.home / ".cache", "quokka")


def test_each_home_has_backups_of_its_own(home):
    name, path = talk(home)
    home.orc("list")
    other = {"CLAUDE_CONFIG_DIR": str(home.root / "other")}
    for _ in range(2):
        assert home.json("list", "--hidden", env=other) == []
        home.orc("continue", "--session", name, env=other, code=1)
        path.unlink(missing_ok=True)
        assert ids(home) == [name]


def test_a_home_that_is_away_is_left_alone(home):
    name, _ = talk(home, days=1)
    home.orc("list")
    away = home.config.rename(home.root / "away")
    assert ids(home, "list", "--hidden") == []
    away.rename(home.config)
    assert ids(home, "list", "--hidden") == [name]


@pytest.mark.parametrize("days", [1, 31])
def test_a_session_that_moves_to_another_directory_has_one_backup(home, days):
    name, path = talk(home, days=days)
    add_sides(path)
    home.orc("list")
    moved = path.parent.rename(path.parent.with_name("-moved")) / path.name
    assert ids(home, "list", "--hidden") == [name]
    assert [each.samefile(moved) for each in holding(data(home), "quokka")] == [True]
    delete(moved)
    home.orc("continue", "--session", name, "--print")
    assert ids(home, "search", "wombat", "--deep") == [name]


def test_gemini_going_on_in_its_new_format_is_one_session(home):
    name, old = talk(home, "gemini.json")
    home.orc("list")
    head = json.loads(old.read_text())
    messages = [*head.pop("messages"), {"id": "3", "type": "user", "content": "A bilby"}]
    new = old.with_suffix(".jsonl")
    new.write_bytes(jsonl(head, *messages))
    assert ids(home, "list", "--hidden") == [name]
    old.unlink()
    new.unlink()
    assert ids(home, "search", "bilby") == ids(home, "list", "--hidden") == [name]
    home.orc("continue", "--print")
    assert "A bilby" in home.orc("log", name).stdout and holding(old.parents[2], "bilby")


def test_listings_at_once_lose_nothing(home):
    made = [talk(home) for _ in range(20)]
    for sweep in (False, True):
        for _, path in made * sweep:
            delete(path)
        for child in [home.start("list") for _ in range(3)]:
            assert "warning" not in child.communicate(timeout=90)[0] and child.returncode == 0
    assert sorted(ids(home)) == sorted(name for name, _ in made)


def test_links_are_found_though_seen_json_and_the_agents_directory_are_gone(home):
    """The notes are not synced to the disk, so a power cut can empty them."""
    name, path = talk(home)
    home.orc("list")
    next(data(home).rglob("seen.json")).write_bytes(b"")
    shutil.rmtree(path.parent)
    assert ids(home) == [name]


def test_the_old_reserve_1_layout_is_migrated(home):
    shutil.copytree(DATA / "formats/reserve-1", data(home) / "reserve-1")
    home.env["CLAUDE_CONFIG_DIR"] = "/nonexistent/.claude"  # whose one folder it has links of
    for path in data(home).rglob("*.jsonl"):  # git stores no times
        os.utime(path, (time.time() - 31 * DAY,) * 2)
    rows = home.json("list", "--all")
    assert sorted(row["name"] for row in rows) == ["Linked", "Swept", "Swept by Gemini"]
    assert len(ids(home, "search", "--all", "--deep", "wombat", "numbat")) == 2
    hidden = [row for row in home.json("list", "--all", "--hidden") if row["hidden"]]
    assert [row["name"] for row in hidden] == ["Vanished"]


def test_an_old_backup_of_no_known_home_is_restored_only_by_name(home):
    name, path = talk(home)
    (data(home) / "kept-1").mkdir(parents=True)
    path.rename(data(home) / "kept-1" / path.name)
    assert ids(home) == [name] and "older backup" in home.orc("continue", code=1).stderr
    home.orc("continue", "--session", name, "--print")
    assert path.exists() and home.json("list")[0]["kept"]
    assert home.json("list", env={"CLAUDE_CONFIG_DIR": str(home.root / "other")}) == []


@pytest.mark.stress
def test_a_migration_that_is_killed_at_any_point_loses_nothing(home, tmp_path):
    """It has every earlier layout, and a pinned copy whose link has a later turn."""
    shutil.copytree(DATA / "formats/reserve-1", data(home) / "reserve-1")
    shutil.copytree(DATA / "formats/orc-1/data/kept-1", data(home) / "kept-1")
    shutil.copytree(DATA / "formats/orc-1/project", home.project / ".orc")
    (copy,) = (data(home) / "kept-1").iterdir()
    Path(f"{copy}.link").write_bytes(copy.read_bytes() + jsonl(record("user", "A bilby")))
    home.env["CLAUDE_CONFIG_DIR"] = "/nonexistent/.claude"
    home.run("cp", "-a", home.home, home.project, tmp_path)

    def killed_at(point):
        home.run("sh", "-ec", f"rm -rf home project; cp -a {tmp_path}/* .", cwd=home.root)
        words = sys.executable, DATA.parent / "support/faults.py", "kill", point, "orc", "list"
        done = home.run(*words, code=None)
        rows = {(row["name"], row["kept"]) for row in home.json("list", "--all", "--hidden")}
        sides = {
            path.name for path in (data(home) / "backups-1").rglob("*") if path.suffix == ".txt"
        }
        return done, (rows, len(ids(home, "search", "--all", "bilby")), sides)

    done, wanted = killed_at(0)
    assert len(wanted[0]) == 6 and wanted[1] == 1
    points = range(1, int(done.stderr.split()[-1]) + 1)
    for point in random.Random(31).sample(points, min(6 * STRESS, len(points))):
        assert killed_at(point)[1] == wanted, point


def test_a_stored_backup_store_of_version_1_opens(home):
    shutil.copytree(DATA / "formats/backups-1", data(home) / "backups-1")
    rows = {
        row["name"]: (row["hidden"], row["kept"]) for row in home.json("list", "--all", "--hidden")
    }
    assert rows == {"Swept": (False, False), "Vanished": (True, True)}


# Where no link can be made ########################################################################


@KINDS
def test_on_another_disk_those_due_within_14_days_are_copied(home, other_disk, kind):
    name, path = talk(home, kind, days=17)
    talk(home, kind, "A bilby", days=15)
    home.orc("list")
    assert holding(data(home), "quokka") and not holding(data(home), "bilby")
    days_later(home, 2)
    home.orc("list")
    assert holding(data(home), "bilby")
    days_later(home, 14)
    delete(path)
    assert ids(home, "search", "quokka") == [name]
    home.orc("continue", "--session", name, "--print")
    assert holding(path.parents[2], "quokka")


def test_on_another_disk_side_files_are_copied_too(home, other_disk):
    name, path = talk(home)
    add_sides(path)
    home.orc("list")
    delete(path)
    assert ids(home, "search", "wombat", "numbat", "--deep") == [name]


def test_on_another_disk_a_copy_follows_later_turns(home, other_disk):
    name, path = talk(home, days=20)
    home.orc("list")
    with open(path, "ab") as file:
        file.write(jsonl(record("user", "A bilby", home.project)))
    days_later(home, 17)
    home.orc("list")
    days_later(home, 31)
    delete(path)
    assert ids(home, "search", "bilby") == [name]


def test_on_another_disk_the_notice_promises_no_links(home, other_disk):
    talk(home, days=1)
    said = home.orc("list").stderr
    assert NOTICE in said and ("hard links" not in said or "cop" in said)


def test_a_read_only_data_directory_is_reported_once_and_the_warning_is_back(home):
    name, _ = talk(home, days=27)
    data(home).mkdir(parents=True, mode=0o500)
    if os.geteuid() == 0:  # or the mode would not count
        home.command[:0] = [programs.program("setpriv"), "--bounding-set=-dac_override,-fowner"]
    first, second = home.orc("list"), home.orc("list")
    assert name[:8] in first.stdout and first.stdout == second.stdout
    assert "cannot be kept" in first.stderr and NOTICE not in first.stderr and second.stderr == ""
    assert "in 3 days" in home.json("list")[0]["warning"]
    assert "cannot be kept" in home.orc("doctor").stdout
    data(home).chmod(0o700)
    assert NOTICE in home.orc("list").stderr and home.json("list")[0]["warning"] is None


# A decision #######################################################################################


@pytest.mark.parametrize(
    "kind, place, settings",
    [
        ("claude", "home/.claude/settings.json", {"cleanupPeriodDays": 7}),
        ("gemini.jsonl", "home/.gemini/settings.json", retention(enabled=True, maxAge="7d")),
        ("gemini.json", "home/.gemini/settings.json", retention(enabled=True, maxAge="1w")),
        ("gemini.jsonl", "system.json", retention(enabled=True, maxAge="168h")),
    ],
)
def test_a_period_that_was_set_is_honoured_for_that_agent_alone(home, kind, place, settings):
    home.env["GEMINI_CLI_SYSTEM_SETTINGS_PATH"] = str(home.root / "system.json")
    settle(home.root / place, settings)
    _, path = talk(home, kind, days=4)
    talk(home, "gemini.jsonl" if kind == "claude" else "claude", "A bilby")
    assert "in 3 days" in home.json("list", "quokka")[0]["warning"]
    assert holding(data(home), "bilby") and not holding(data(home), "quokka")
    assert "after 7 days" in home.orc("doctor").stdout
    delete(path)
    assert ids(home, "list", "quokka", "--hidden") == []


@KINDS
@pytest.mark.parametrize("days", [2, 3650])
def test_a_projects_period_turns_no_backups_off(home, kind, days):
    settle(home.project / ".claude/settings.json", {"cleanupPeriodDays": days})
    settle(home.project / ".gemini/settings.json", retention(enabled=True, maxAge=f"{days}d"))
    name, path = talk(home, kind, days=min(days, 30) + 1)
    assert "orc keeps them" in home.orc("doctor").stdout
    delete(path)
    assert ids(home) == [name]


def test_geminis_settings_may_have_comments(home):
    talk(home, "gemini.jsonl", days=4)
    text = json.dumps(retention(enabled=True, maxAge="7d"))
    (home.home / ".gemini/settings.json").write_text(f"// Our policy\n{text}")
    home.orc("list")
    assert not holding(data(home), "quokka")


def test_a_gemini_that_never_deletes_needs_no_keeping(home):
    talk(home, "gemini.jsonl")
    settle(home.home / ".gemini/settings.json", retention(enabled=False))
    assert home.json("list")[0]["warning"] is None and not holding(data(home), "quokka")
    assert "Gemini deletes them never" in home.orc("doctor").stdout


def turn_off(home):
    home.git("config", "--global", "orc.keep", "false")


def set_a_period(home):
    settle(home.config / "settings.json", {"cleanupPeriodDays": 30})


@pytest.mark.parametrize("decide", [turn_off, set_a_period])
def test_turning_backups_off_removes_the_links_and_leaves_expired_sessions(home, decide):
    talk(home, days=27)
    name, path = talk(home, words="A bilby")
    home.orc("list")
    delete(path)
    home.orc("list")
    decide(home)
    assert "in 3 days" in home.json("list", "quokka")[0]["warning"]
    assert not holding(data(home), "quokka") and ids(home, "search", "bilby") == [name]


def test_lengthening_the_period_after_a_clean_up_destroys_no_last_copy(home):
    """It is what one does on finding a session gone."""
    name, path = talk(home)
    home.orc("list")
    delete(path)
    settle(home.config / "settings.json", {"cleanupPeriodDays": 3650})
    assert ids(home) == [name]


def test_turned_off_nothing_is_kept_or_said_until_it_is_on_again(home):
    turn_off(home)
    talk(home)
    talk(home, "gemini.jsonl")
    assert home.orc("list").stderr == "" and not holding(data(home), "quokka")
    home.git("config", "--global", "--unset", "orc.keep")
    assert NOTICE in home.orc("list").stderr and len(holding(data(home), "quokka")) == 2


# Deleted before it was due ########################################################################


@KINDS
def test_a_session_deleted_early_is_hidden_and_can_be_restored(home, kind):
    name, path = talk(home, kind, days=2)
    assert ids(home, "search", "quokka") == [name]
    delete(path)
    assert ids(home) == ids(home, "search", "quokka") == []
    (row,) = home.json("list", "--hidden")
    assert row["hidden"] and "30 days" in row["warning"]
    assert not holding(home.home / ".cache", "quokka")
    assert row["warning"].endswith(f" continue --session {name[:8]}")
    home.orc("continue", "--session", name[:8], "--print")
    assert ids(home) == [name] and holding(path.parents[2], "quokka")


@KINDS
def test_a_deleted_sessions_backup_goes_after_30_days(home, kind):
    name, path = talk(home, kind, days=2)
    if kind == "claude":
        add_sides(path)
    home.orc("list")
    delete(path)
    home.orc("list")
    days_later(home, 29)
    assert ids(home, "list", "--hidden") == [name]
    days_later(home, 31)
    assert ids(home, "list", "--hidden") == []
    assert not holding(home.home, "quokka") and not holding(home.home, "wombat")


def test_an_early_deletion_that_orc_sees_late_is_not_taken_for_a_clean_up(home):
    _, path = talk(home, days=20)
    home.orc("list")
    delete(path)
    days_later(home, 15)
    assert [row["hidden"] for row in home.json("list", "--hidden")] == [True]


# Forgetting #######################################################################################


@KINDS
def test_a_forgotten_session_is_not_backed_up_again_automatically(home, kind):
    name, path = talk(home, kind, days=27)
    home.orc("list")
    assert "Forgot" in home.orc("keep", "--forget", name[:8]).stdout and path.exists()
    talk(home, kind, "A bilby")
    assert "in 3 days" in home.json("list", "quokka")[0]["warning"]
    home.orc("continue", "--session", name, "--print")
    assert not holding(data(home), "quokka")
    home.orc("keep", name)
    assert holding(data(home), "quokka")


@KINDS
@pytest.mark.parametrize("days", [2, 31], ids=["deleted", "expired"])
def test_forgetting_a_last_copy_needs_force(home, kind, days):
    name, path = talk(home, kind, days=days)
    home.orc("search", "quokka")
    delete(path)
    assert "--force" in home.orc("keep", "--forget", name, code=1).stderr
    assert ids(home, "list", "--hidden") == [name]
    assert "Deleted the last copy" in home.orc("keep", "--forget", name, "--force").stdout
    assert not holding(home.home, "quokka")


def test_at_a_terminal_forgetting_a_last_copy_asks(home, terminal):
    name, path = talk(home)
    home.orc("list")
    delete(path)
    for answer, left in (("n", [name]), ("y", [])):
        screen = terminal()
        screen.run(f"orc keep --forget {name}; echo ended-$((1))")
        screen.wait("Delete the last copy too?")
        screen.keys(answer, "Enter")
        screen.wait("ended-1")
        assert ids(home) == left
        screen.close()


def test_forgetting_reaches_the_backup_of_a_repair(home):
    name, path = talk(home, days=1)
    records = (
        record(("user", "assistant")[n % 2], f"A quokka {n}", home.project, 1.7e9 + 60 * n)
        | {"uuid": f"u{n}", "parentUuid": up}
        for n, up in enumerate((None, "u0", "lost", "u2"))
    )
    path.write_bytes(jsonl(*records))
    home.orc("keep", name)
    home.orc("repair", name)
    delete(path)
    home.orc("keep", "--forget", name, "--force")
    assert not holding(home.root, "quokka")
    home.orc("undo", name, code=1)
    assert ids(home, "list", "--hidden") == []


def test_forgetting_reaches_the_backup_of_an_import(home):
    name, path = talk(home, days=1)
    short = path.read_bytes()
    path.write_bytes(short + jsonl(record("user", "More", home.project)))
    home.orc("export", name, "-o", home.root / "out")
    path.write_bytes(short)
    assert home.json("import", home.root / "out")["changed"]
    home.orc("list")
    delete(home.transcript(name))
    home.orc("keep", "--forget", name, "--force")
    assert not holding(home.home, "quokka") and not holding(home.project, "quokka")


def test_forgetting_all_leaves_no_link_either(home):
    talk(home)
    home.orc("list")
    home.orc("keep", "--forget", "--all", "--force")
    assert not holding(data(home), "quokka")


@pytest.mark.parametrize("is_removed", [False, True])
def test_forgetting_reaches_a_tasks_log_and_summaries(home, is_removed):
    home.steps({"say": "A quokka", "summary": "The quokka"})
    (
        home.new("Go", "--run"),
        home.orc("search", "quokka"),
        home.orc("rewind", 1, 1),
        home.orc("undo"),
    )
    name = home.task()["session_id"]
    if is_removed:
        home.orc("rm", 1)
    home.orc("keep", "--forget", name), home.orc("list", "--hidden")
    assert holding(home.root, "quokka") == [home.transcript(name)]
    if is_removed:
        home.orc("undo")
    assert ids(home, "search", "quokka") == ["TASK-001"] and home.task()["approval"] is None
    assert holding(home.root, "quokka") == [home.transcript(name)]


def test_forgetting_names_a_sessions_earlier_content_before_it_deletes_that(home):
    name, path = talk(home)
    home.orc("list"), delete(path), home.orc("list")
    path.write_bytes(jsonl(record("user", "A bilby", home.project)))
    assert "A quokka (the last copy)" in home.orc("keep", "--forget", name, code=1).stderr


def test_a_tasks_session_that_no_listing_saw_is_found_and_forgotten(home):
    talk(home, words="A bilby"), home.orc("list")
    home.steps(default={"say": "A quokka"})
    home.new("Go", "--run")
    for words in (["--all"], [1]):  # the second time, orc has no backup of it
        home.transcript(home.task()["session_id"]).unlink()
        home.orc("keep", "--forget", "--force", *words)
        assert not holding(home.home, "quokka") and not holding(home.project, "quokka")
        home.orc("resume", 1, "--message", "More")


def test_an_old_backup_joins_the_home_that_turns_out_to_have_its_session(home):
    name, path = talk(home, days=1)
    (data(home) / "kept-1").mkdir(parents=True), shutil.copy(path, data(home) / "kept-1")
    other = {"CLAUDE_CONFIG_DIR": str(home.root / "other")}
    assert len(home.json("list", env=other)) == 1
    with open(path, "ab") as file:
        file.write(jsonl(record("user", "A bilby", home.project)))
    home.orc("list"), path.write_bytes(b"")
    assert ids(home, "search", "bilby") == [name] and home.json("list", env=other) == []


def test_a_deleted_backup_of_an_unknown_home_is_removed_after_30_days(home):
    name, path = talk(home)
    unknown = data(home) / "backups-1/claude-unknown"
    (unknown / "copies").mkdir(parents=True), shutil.move(path, unknown / "copies")
    entries = {name: {"state": "deleted", "since": time.time() - 31 * DAY}}
    (unknown / "entries.json").write_text(json.dumps({"version": 1, "entries": entries}))
    talk(home, words="A bilby"), home.orc("list")
    assert not holding(unknown, "quokka")


def test_forgetting_takes_filters_and_previews(home):
    talk(home, words="Old", days=20), talk(home, words="New", days=1)
    talk(home, "gemini.jsonl", "Other", days=20)
    said = home.orc("keep", "--forget", "--agent", "claude", "--until", "10d").stderr
    assert "Old" in said and "New" not in said and "Other" not in said
    assert [bool(holding(data(home), word)) for word in ("Old", "New", "Other")] == [
        False,
        True,
        True,
    ]
    assert sorted(row["name"] for row in home.json("list")) == ["New", "Old", "Other"]


def test_uninstalling_lists_what_stays_with_commands_that_delete_it(home):
    home.new("Go", "--worktree", "--run"), home.orc("list")
    said = home.orc("install", "--remove").stdout
    assert re.search(r"Backups.*\d.*B\) stay", said)
    for line in re.findall(r"(?m)^  (rm .*)", said):
        home.run("sh", "-ec", line)
    assert not [
        path
        for path in home.root.rglob("*orc*")
        if path.parent != home.bin and "refs" not in path.parts
    ]
    assert home.git("for-each-ref", "refs/orc") == ""
    assert len(home.git("worktree", "list").splitlines()) == 1


# What is said #####################################################################################


@pytest.mark.parametrize("command", ["list --json", "search quokka", "status"])
def test_it_says_once_where_it_keeps_them_and_how_to_stop(home, command):
    assert NOTICE not in home.orc("list").stderr
    talk(home)
    done = home.orc(*command.split())
    assert NOTICE not in done.stdout and done.stderr.count(NOTICE) == 1
    assert str(data(home)) in done.stderr and "git config --global orc.keep false" in done.stderr
    talk(home)
    assert home.orc("list").stderr == ""


def test_doctor_gives_the_periods_and_the_space_that_only_orc_uses(home):
    _, path = talk(home, words="x" * 3_000_000)
    talk(home, "gemini.jsonl")
    said = home.orc("doctor").stdout
    for client in ("Claude Code", "Gemini"):
        assert re.search(f"{client} deletes them after 30 days .*orc keeps them", said)
    assert "MB of extra space" not in said
    delete(path)
    assert re.search(r"(2\.9|3(\.0)?) MB of extra space", home.orc("doctor").stdout)


# The real agents' clean-up #######################################################################


def let_claude_sweep(real, victim):
    """An agent sweeps some seconds after its start, unless another has lately."""
    (real.config / ".last-cleanup").unlink(missing_ok=True)
    (real.project / "over").unlink(missing_ok=True)
    child = real.spawn("claude", "-p", "[[loop over]]")
    wait_for(lambda: not victim.exists(), 90)
    (real.project / "over").touch()
    child.communicate(timeout=60)


def test_real_what_claudes_clean_up_deleted_is_found_and_resumed(real):
    real.env["CLAUDE_CODE_DISABLE_BACKGROUND_TASKS"] = "1"
    helper = json.dumps(
        {"description": "Look", "prompt": "Look", "subagent_type": "general-purpose"}
    )
    prompt = f"About quokkas [[tool Agent {helper}]] [[bash seq 40000]]"
    real.run("claude", "-p", prompt, "--allowedTools", "Bash")
    (name,) = ids(real)
    path = real.transcript(name)
    sides = [each for each in path.with_suffix("").rglob("*") if each.is_file()]
    assert {"subagents", "tool-results"} <= {each.parent.name for each in sides}
    contents = [each.read_bytes() for each in sides]
    for each in (path, path.with_suffix(""), *path.with_suffix("").rglob("*")):
        os.utime(each, (time.time() - 40 * DAY,) * 2)
    let_claude_sweep(real, path)
    assert not any(each.exists() for each in sides)
    assert ids(real, "search", "quokkas") == ids(real, "search", "31999", "--deep") == [name]
    real.orc("continue", "--session", name, "--print")
    let_claude_sweep(real, talk(real, words="Bait", days=40)[1])
    assert [each.read_bytes() for each in sides] == contents
    real.orc("continue", "--session", name, "--", "-p", "And now")
    assert prompts(real.provider.requests(name)[-1]) == [prompt, "And now"]


@pytest.mark.real
@pytest.mark.parametrize("writer", ["0.72.0", "0.25.0"])
def test_real_what_geminis_clean_up_deleted_is_found_and_resumed(home, writer):
    """0.72 copies an older version's folder, and sweeps only the copy that it reads."""
    store = home.home / ".gemini/tmp"
    with Client(home, "gemini", writer) as client:
        client.say("About quokkas")
    with Client(home, "gemini", "0.72.0") as client:
        if writer != "0.72.0":
            client.say("The first start after an upgrade")
        for path in store.glob("*/chats/*"):
            if "quokkas" in path.read_text():
                old = iso(time.time() - 40 * DAY)
                path.write_text(re.sub(r"\d{4}-\d\d-\d\dT[\d:.]{12}Z", old, path.read_text()))
        (name,) = ids(home, "search", "quokkas")
        client.say("Something else")
        assert not list(store.glob(f"project/chats/*{name[:8]}*"))
        assert ids(home, "search", "quokkas") == [name]
        line = home.orc("continue", "--session", name, "--print").stdout
        client.say("Another start, which sweeps again")
        assert "About quokkas" in client.follow(line, "And wombats")
        assert ids(home, "search", "wombats") == [name]
