"""What is particular to OpenCode 2's store."""

import base64
import hashlib
import json
import random
import tarfile

import pytest
from support import programs
from support.captures import Capture, as_stored, unpack
from support.home import DATA
from support.opencode_client import environment
from support.terminals import give_opencode_a_port

import opencode_repair as tool

WITH_AND_WITHOUT_OPENCODE = pytest.mark.parametrize(
    "with_opencode", [False, pytest.param(True, marks=pytest.mark.real)]
)
GIF = b"GIF89a\1\0\1\0" + bytes(20)


def test_an_upgraded_session_is_listed_once_and_its_old_rows_are_left_alone(home):
    capture = Capture(home, "2.2.5-upgraded-duplicate-call-id")
    old = capture.records("part"), capture.sql("SELECT * FROM session")
    assert [(r["store"], r["health"]) for r in capture.json("--list")] == [("opencode.db", "stuck")]
    capture.run("--repair", capture.id)
    assert (capture.records("part"), capture.sql("SELECT * FROM session")) == old


def test_a_refusal_that_the_upgrade_has_resolved_is_ignored(home):
    capture = Capture(home, "2.2.5-upgraded-base-url-swap")
    sql = "SELECT max(seq) FROM session_message WHERE data LIKE '%provider.error%'"
    capture.sql(f"DELETE FROM session_message WHERE seq > ({sql})")
    assert "signature" in capture.rows()[-1][1]["error"]["message"]
    assert capture.health() == "healthy"


def move_content_to_parts(capture):
    for own, data in capture.rows("assistant"):
        for number, item in enumerate(data["content"]):
            values = own, capture.id, number, item["type"], item.get("id"), as_stored(item)
            capture.sql("INSERT INTO session_part VALUES (?, ?, ?, ?, ?, 1, 1, ?)", *values)
        capture.put_row(own, {**data, "content": []})


def add_blob(capture):
    name, (own, data) = hashlib.sha256(GIF).hexdigest(), capture.rows("user")[0]
    capture.sql("INSERT INTO blob VALUES (?, 'image/png', ?, 1, 1, ?, 1)", name, len(GIF), GIF)
    capture.sql("INSERT INTO blob_ref VALUES (?, ?, ?, 4)", capture.id, own, name)
    file = {"mime": "image/png", "source": {"type": "inline"}, "uri": f"media:{name}"}
    capture.put_row(own, {**data, "files": [file]})


@WITH_AND_WITHOUT_OPENCODE
def test_parts_and_blobs_in_their_own_tables_are_what_counts(home, with_opencode):
    capture = Capture(home, "2.2.5-base-url-swap")
    move_content_to_parts(capture), add_blob(capture)
    before = capture.state()
    report = capture.json("--repair", capture.id)
    assert {each["rule"] for each in report["findings"]} == {"signature", "image"}
    assert len(capture.state()["session_part"]) == len(before["session_part"])
    assert capture.rows("user")[0][1]["files"][0]["mime"] == "image/gif"
    assert not with_opencode or capture.go_on().startswith("ok:")
    for table in ("session_part", "session_message", "blob_ref", "blob", "session_v2"):
        capture.sql(f"DELETE FROM {table}")
    capture.run("--restore", report["backup_id"])
    for table in ("session_part", "session_message", "blob_ref", "blob", "session_v2"):
        assert capture.state()[table] == before[table]


@WITH_AND_WITHOUT_OPENCODE
def test_a_row_that_is_not_json_and_a_moved_folder(home, with_opencode):
    capture = Capture(home, "2.2.5-valid-thinking")
    capture.put_row(capture.rows("assistant")[1][0], '{"time": {"crea')
    capture.sql("UPDATE session_v2 SET directory = '/gone'")
    assert "--directory NEW" in capture.run("--repair", capture.id, code=1).stderr
    capture.run("--repair", capture.id, "--directory", capture.folder)
    assert capture.health() == "healthy"
    assert not with_opencode or capture.go_on().startswith("ok:")


@pytest.mark.real
@pytest.mark.parametrize("name", ["image-wrong-type", "missing-step-boundary", "empty-call-id"])
def test_what_an_upgrade_leaves_stuck_is_repaired(home, name):
    capture = Capture(home, f"1.19.5-{name}")
    capture.go_on(code=1, version="2.2.5")
    capture.run("--repair", capture.id)
    assert capture.go_on(version="2.2.5").startswith("ok:")


@WITH_AND_WITHOUT_OPENCODE
@pytest.mark.parametrize(
    "name", ["1.1.65-base-url-swap", "1.1.65-missing-step-boundary", "1.1.65-image-wrong-type"]
)
def test_a_session_in_json_files_is_imported_by_name(home, name, with_opencode):
    capture = Capture(home, name)
    texts = {data["text"].strip() for _, _, data in capture.parts("text")}
    unpack("2.2.5-valid-thinking", capture.data)
    before = capture.state()
    assert "on purpose" in capture.run("--repair-all", code=None).stderr
    backup = capture.json("--repair", capture.id)["backup_id"]
    assert all(json.dumps(text)[1:-1] in json.dumps(capture.rows()) for text in texts)
    if with_opencode:
        assert capture.go_on(version="2.2.5").startswith("ok:")
    else:
        capture.run("--restore", backup)
        assert capture.state() == before


def test_a_session_in_the_old_tables_alone_counts_once_the_upgrade_is_done(home):
    capture = Capture(home, "2.2.5-upgraded-base-url-swap")
    capture.sql("DELETE FROM session_v2"), capture.sql("DELETE FROM session_message")
    assert "OpenCode 2 does not read" in capture.json("--list")[0]["problem"]
    capture.sql('UPDATE kv SET value = \'{"phase": "sessions"}\'')
    assert "signature" in capture.json("--list")[0]["problem"]


@pytest.mark.parametrize(
    "change, named",
    [
        ("INSERT INTO migration VALUES ('20270105000000_threads', 1)", "20270105000000_threads"),
        ("CREATE TABLE session_v3 (id)", "session_v3"),
        ("ALTER TABLE session_message RENAME COLUMN seq TO place", "session_message.seq"),
        ("UPDATE session_message SET type = 'thread' WHERE type = 'idle'", "thread"),
    ],
)
def test_what_is_newer_than_we_know_is_refused_by_name(home, change, named):
    capture = Capture(home, "2.2.5-base-url-swap")
    capture.sql(change)
    before = capture.bytes()
    assert named in capture.run("--list", code=None).stderr
    assert named in capture.run("--repair", capture.id, code=1).stderr
    assert capture.bytes() == before


@pytest.mark.real
def test_the_background_service_counts_as_running(home):
    capture = Capture(home, "2.2.5-base-url-swap")
    env = environment(home.root / "client", capture.data, "http://127.0.0.1:9")
    program = programs.opencode("2.2.5")
    give_opencode_a_port(home.root / "client")
    home.run(program, "service", "start", env=env)
    try:
        for argv in (("--repair", capture.id), ("--shrink",)):
            assert "opencode service stop" in capture.run(*argv, code=1).stderr
        assert capture.health() == "stuck"
    finally:
        home.run(program, "service", "stop", env=env)
    capture.run("--repair", capture.id)


def test_a_backup_of_format_2_restores(home):
    capture = Capture(home, "2.2.5-base-url-swap")
    rows = capture.rows()
    with tarfile.open(DATA / "formats" / "backups-2.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (capture.data / member.name).parent.mkdir(parents=True, exist_ok=True)
            (capture.data / member.name).write_bytes(archive.extractfile(member).read())
    samples = capture.json("--backups")
    assert {each["session_id"] for each in samples} == {capture.id, None}
    for sample in samples:
        capture.sql("DELETE FROM session_message")
        capture.run("--restore", sample["backup_id"], env={"OPENCODE_REPAIR_KEEP_DAYS": "99999"})
        assert capture.rows() == rows


def test_any_change_to_a_row_is_diagnosed_alike_by_list_and_check_and_can_be_repaired(home):
    rng, capture = random.Random(1), Capture(home, "2.2.5-valid-thinking")
    rows, repaired = capture.rows(), 0
    values = [None, "", " ", 5, [], {}, "a.b", "\ud83c", base64.b64encode(GIF).decode()]

    def damage(value):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        key = rng.choice([*keys, *(["content"] * 6 if "content" in keys else [])])
        if isinstance(value[key], (dict, list)) and value[key] and rng.random() < 0.9:
            damage(value[key])
        elif rng.random() < 0.3:
            del value[key]
        else:
            value[key] = rng.choice(values)

    for _ in range(400):
        own, data = rng.choice(rows)
        damage(changed := json.loads(json.dumps(data)))
        capture.put_row(own, changed)
        folder = tool.DataFolder(str(capture.data))
        (session,) = folder.sessions()
        storage, snapshot, history = folder.load(session)
        plan = tool.plan_repair(history, force=True)
        assert tool.quick_scan(folder, session) in (
            None,
            tool.described(session, history, plan.diagnosis),
        )
        after = folder.history(storage, storage.stored(plan.result, snapshot, history.records))
        assert not tool.remaining_fault(history, plan, after), changed
        repaired += bool(plan.findings)
        folder.close()
        capture.put_row(own, data)
    assert repaired > 100


def test_the_detail_names_no_model_for_a_prompt_that_has_none(home):
    folder = tool.DataFolder(str(Capture(home, "2.2.5-valid-thinking").data))
    located, outcome = tool.examine_for_repair(folder, folder.sessions()[0], False, None)
    folder.close()
    assert "None" not in str(tool.detail_text(outcome, located.history))
