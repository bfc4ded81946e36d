"""Every parser, on seeded damage to real input: an answer or a clear error, and no hang."""

import contextlib
import faulthandler
import json
import random
import sys

import pytest
from support.captures import Capture
from support.home import DATA, STRESS, read_jsonl

import opencode_repair as tool
import orc

CASES = 500 * STRESS
PIECES = [
    *(bytes([byte]) for byte in b"\0\n\r\t \"'\\:#-[]{},|>&*\xff"),
    b"null",
    b"\\ud83d",
    b"9" * 30,
    b"../",
    b"\n  ",
]
VALUES = [
    None,
    True,
    -1,
    1e308,
    10**30,
    "",
    "x",
    "\0",
    "\ud83d",
    "../..",
    "/",
    "--flag",
    [],
    [None],
    [[]],
    {},
    {"type": {}},
]


@pytest.fixture(autouse=True)
def no_hang():
    faulthandler.dump_traceback_later(600, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def damaged(rng, data):
    for _ in range(rng.randrange(1, 5)):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        data = (
            data[:at]
            + rng.choice([b"", rng.choice(PIECES), data[other : other + 40]])
            + data[at + rng.choice([0, 1, 30]) :]
        )
    return data


def twisted(rng, value):
    """The JSON value with one thing inside it replaced."""
    if not value or not isinstance(value, (dict, list)) or rng.random() < 0.1:
        return rng.choice(VALUES)
    copy, key = (
        value.copy(),
        rng.choice(list(value) if isinstance(value, dict) else range(len(value))),
    )
    copy[key] = twisted(rng, copy[key])
    return copy


def either(rng, value):
    return (
        damaged(rng, json.dumps(value).encode())
        if rng.random() < 0.3
        else json.dumps(twisted(rng, value)).encode()
    )


def table_text(rows, library):
    table = orc.RowText.table(rows, library, 1000)
    return ["".join(piece for piece, _ in line) for lines in table for line in lines]


def test_state_yaml(home):
    rng, project = random.Random(1), orc.Project(orc.TaskStore(str(home.project)))
    text = (
        DATA / "formats/orc-1/project/tasks/TASK-001/state.yaml"
    ).read_bytes() + b"x: [a, {b: 'c'}]\ny: |\n  text\n"
    document, loaded = orc.YamlReader(text.decode()).document(), 0
    for _ in range(CASES):
        case = (
            damaged(rng, text).decode(errors="replace")
            if rng.random() < 0.6
            else orc.yaml_block(twisted(rng, document))
        )
        with contextlib.suppress(orc.OrcError):
            task = orc.Task.parse(case, "TASK-001", "/")
            loaded += 1
            json.dumps(project.describe(task))
        if loaded and rng.random() < 0.3:
            assert orc.Task.parse(task.dump(), "TASK-001", "/").dump() == task.dump()
    assert loaded > CASES / 10


def test_transcripts(home):
    """Whatever lies between them, the sound records at both ends are read."""
    rng, name = random.Random(1), home.conversation("Hi", reply="A quokka")
    path, records = home.transcript(name), read_jsonl(DATA / "claude/transcripts/worktree.jsonl")
    records = [each for each in records if each["type"] in ("user", "assistant", "worktree-state")]
    first, last = path.read_bytes().splitlines()
    for _ in range(CASES // 4):
        path.write_bytes(
            b"\n".join([first, *(either(rng, r) for r in rng.sample(records, 4)), last])
        )
        library = orc.SessionCatalog(str(home.project), True)
        (row,) = orc.Search(library, deep=True).find(["quokka"])
        assert (row.id, row.name, row.snippet) == (name, "Hi", "A quokka")
        assert all(orc.printable(line) == line for line in table_text([row], library))
        assert orc.AGENTS["claude"].recent_messages(row.ref)[-1].text == "A quokka"
        events = orc.AGENTS["claude"].events(row.ref)
        shown = [orc.EventText(event, "Claude").markdown() for event in events]
        assert (shown[0], shown[-1]) == ("## You\n\nHi\n", "## Claude\n\nA quokka\n")


def test_the_agents_stream(home):
    rng, store = random.Random(1), orc.TaskStore(str(home.project))
    messages = [each for path in sorted(DATA.glob("claude/stream/*")) for each in read_jsonl(path)]
    task, shown = store.load(home.new()), []
    store.save = lambda task: orc.Task.parse(task.dump(), task.id, "/")
    runner = orc.Runner(store, task, lambda event: shown.append(orc.EventText(event).line(True)))
    iteration = orc.Iteration(runner, orc.TurnRequest(task, str(home.state_file().parent)))
    driver = orc.AGENTS["claude"].driver()
    for _ in range(CASES * 2):
        message = orc.parse_record(either(rng, rng.choice(messages)))
        with contextlib.suppress(orc.OrcError):
            for event in driver.events(message):
                iteration.handle(event)
        assert driver.judge(message, 0, "").kind == "ended"
        list(driver.events({**message, "type": "result"}))  # for its cost and its denials
    assert shown


def test_websocket_frames():
    rng, frames = random.Random(1), 0
    for _ in range(CASES * 2):
        data, buffer = damaged(rng, b"\x89\x82abcdhi\x81\xfe\0\x80mask" + b"x" * 128), bytearray()
        with contextlib.suppress(ValueError):
            for at in range(0, len(data), 7):
                buffer += data[at : at + 7]
                while orc.Frames.take(buffer):
                    frames += 1
    assert frames


def test_orbitals_files(home):
    rng, moment = random.Random(1), "2026-01-25T09:00:00Z"
    files = {
        orc.Orbital.WORKTREES: {
            "worktrees": [
                {
                    "name": "a",
                    "path": "a",
                    "branch": "b",
                    "specFiles": ["s"],
                    "sessionId": "1",
                    "createdAt": moment,
                }
            ]
        },
        orc.Orbital.MAIN: {
            "session_id": "2",
            "pid": 1,
            "working_dir": ".",
            "active_files": ["s"],
            "started_at": moment,
        },
        orc.Orbital.QUEUE: {"queued_files": ["s"], "added_at": {"s": moment}},
    }
    (home.project / ".orbital/state").mkdir(parents=True)
    for _ in range(CASES):
        for name, value in files.items():
            (home.project / name).write_bytes(either(rng, value))
        rows, library = (
            orc.Orbital(str(home.project)).rows(),
            orc.SessionCatalog(str(home.project), True),
        )
        assert all(orc.printable(line) == line for line in table_text(rows, library))


@pytest.mark.parametrize("name", ["1.1.65-image-too-tall", "1.19.5-foreign-in-compaction-tail"])
def test_backup_manifests_and_opencodes_records(home, name):
    rng, capture = random.Random(1), Capture(home, name)
    backup = capture.json("--backup", capture.id)["backup_id"]
    path, folder = (
        capture.data / "repair-backups" / backup / "manifest.json",
        tool.DataFolder(str(capture.data)),
    )
    manifest, history, refused = (
        json.loads(path.read_text()),
        folder.load(folder.find(capture.id)).history,
        0,
    )
    for _ in range(CASES // 4):
        path.write_bytes(either(rng, manifest))
        try:
            tool.open_backup(folder, backup).to_json()
            tool.restore(folder, tool.open_backup(folder, backup), dry_run=True)
        except tool.RepairError:
            refused += 1
        records = {
            key: tool.readable(key, tool.parse_object(either(rng, value)))
            if rng.random() < 0.3
            else value
            for key, value in history.records.items()
        }
        case = tool.History(records, history.setting)
        plan = tool.plan_repair(case, force=True)
        tool.detail_text(
            tool.Outcome(tool.described(folder.find(capture.id), case, plan.diagnosis), plan), case
        )
    assert refused


@pytest.mark.parametrize(
    "file, text",
    [
        (".orc/tasks/TASK-001/state.yaml", lambda: "a: " + "[" * 900_000),
        (".orc/tasks/TASK-001/state.yaml", lambda: "- " * 400_000),
        (".orc/tasks/TASK-001/state.yaml", lambda: "a" + " " * 900_000 + "b"),
        (".orc/tasks/TASK-001/state.yaml", lambda: 'a: "' + '\\"' * 400_000),
        (".orc/tasks/TASK-001/state.yaml", None),
        (".orbital/worktree-state.json", lambda: "[" * 3_000_000),
        (".orbital/worktree-state.json", lambda: '//\n"' + '\\"' * 1_500_000),
        (".orbital/worktree-state.json", None),
    ],
)
def test_input_past_a_limit_is_refused_under_a_cap_on_memory_and_processor(home, file, text):
    (home.project / file).parent.mkdir(parents=True)
    with open(home.project / file, "w") as target:
        target.write(text()) if text else target.truncate(10 * 2**30)
    cap = "ulimit -t 10; " + "ulimit -v 250000; " * (sys.platform == "linux")
    (row,) = json.loads(
        home.run("sh", "-c", cap + 'exec "$@" list --json', "-", *home.command).stdout
    )
    assert file in row["reason"]
