"""Codex, Gemini and OpenCode behind the same commands as Claude Code."""

import shutil
import sys

import pytest
from support.agents import Client
from support.captures import Capture
from support.home import ROOT, jsonl

import orc

VERSIONS = [
    ("codex", "0.177.3"),
    ("codex", "0.114.0"),
    ("gemini", "0.72.0"),
    ("gemini", "0.25.0"),
    ("opencode", "1.1.65"),
    ("opencode", "1.19.5"),
    ("opencode", "2.2.5"),
]


@pytest.mark.real
@pytest.mark.parametrize("name, version", VERSIONS)
def test_a_real_session_is_found_read_and_resumed(home, name, version):
    with Client(home, name, version) as client:
        client.say("Why is pgbouncer slow?")
        home.conversation("Why is pgbouncer slow in Claude?")
        (row,) = home.json("search", "pgbouncer", "--agent", name)
        assert (row["agent"], row["directory"]) == (name, str(home.project))
        assert (row["valid"], row["warning"]) == (True, None)
        log = home.orc("log", row["id"]).stdout.partition("\n")[2]
        assert log.count("You: ") == 1 and "pgbouncer" in log and "_context>" not in log
        line = home.orc("continue", "--agent", name, "--print").stdout
        assert "Why is pgbouncer slow?" in client.follow(line, "And the quokka?")
        assert [hit["id"] for hit in home.json("search", "quokka")] == [row["id"]]
        assert len(home.json("list")) == 2


@pytest.mark.real
def test_a_session_of_gemini_in_its_macos_sandbox_is_listed_kept_and_resumed(home):
    with Client(home, "gemini", "0.72.0") as client:
        sandboxed = home.home / ".cache/.gemini"
        shutil.copytree(home.home / ".gemini", sandboxed)
        home.env["SANDBOX"] = "sandbox-exec"
        client.say("Why is pgbouncer slow?")
        (path,) = sandboxed.glob("tmp/*/chats/*.jsonl")
        (row,) = home.json("list")
        path.unlink()
        line = home.orc("continue", "--session", row["id"], "--print").stdout
        assert "Why is pgbouncer slow?" in client.follow(line, "And the quokka?")


def codex_session(home, name, *payloads, cwd=None):
    meta = {"id": name, "cwd": str(cwd or home.project), "timestamp": "2026-01-10T10:00:00.000Z"}
    records = [("session_meta", meta), *(("event_msg", each) for each in payloads)]
    path = home.home / f".codex/sessions/2026/01/10/rollout-2026-01-10T10-00-00-{name}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        jsonl(*({"timestamp": meta["timestamp"], "type": t, "payload": p} for t, p in records))
    )
    return path


def said(words):
    return {"type": "user_message", "message": words}


def test_ids_that_begin_alike_are_printed_long_enough(home):
    names = [f"019b0000-{n}aaa-7000-8000-000000000000" for n in range(2)]
    for number, name in enumerate(names):
        codex_session(home, name, said(f"Prompt {number}"))
    printed = [line.split()[1] for line in home.orc("list").stdout.splitlines()]
    assert sorted(home.json("show", each)["id"] for each in printed) == names


def test_codex_rollbacks_names_and_damage(home):
    name, back = (
        "019b0000-0aaa-7000-8000-000000000000",
        {"type": "thread_rolled_back", "num_turns": 1},
    )
    path = codex_session(home, name, said("One"), said("Two"), back, said("Three"))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b'{"torn')
    (home.home / ".codex/session_index.jsonl").write_bytes(
        jsonl({"id": name, "thread_name": "Mine"})
    )
    assert (
        home.orc("log", name).stdout.split()
        == "Mine You: One (abandoned) You: Two You: Three".split()
    )


def test_a_gemini_file_is_replayed(home):
    name, folder = "0a1b2c3d-0000-4000-8000-000000000000", home.home / ".gemini/tmp/project"
    (folder / "chats").mkdir(parents=True)
    (folder / ".project_root").write_text(f"{home.project}\n")
    call = {"id": "c", "name": "run_shell_command", "args": {"command": "ls"}}
    answer = [{"functionResponse": {"response": {"output": "a.txt"}}}]
    (folder / "chats/session-2026-01-10T10-00-0a1b2c3d.jsonl").write_bytes(
        jsonl(
            {"sessionId": name, "startTime": "2026-01-10T10:00:00.000Z"},
            {"id": "0", "type": "user", "content": [{"text": "<session_context>hush"}]},
            {"id": "1", "type": "user", "content": "List them"},
            {"id": "2", "type": "gemini", "content": "Draft"},
            {"id": "2", "type": "gemini", "content": "Final", "toolCalls": [call]},
            {"$patch": {"updates": [{"id": "2", "toolCalls": [{"id": "c", "result": answer}]}]}},
        )
    )
    log = home.orc("log", name, "--markdown").stdout
    assert "Final" in log and "a.txt" in log and "Draft" not in log and "hush" not in log
    assert (
        home.orc("continue", "--print").stdout == f"cd {home.project} && gemini --resume {name}\n"
    )


@pytest.mark.parametrize("version", ["1.1.65", "1.19.5", "2.2.5"])
def test_opencodes_text_is_searched_and_its_health_cached(home, version):
    capture = Capture(home, f"{version}-valid-thinking")
    (row,) = home.json("list", "--all")
    assert (row["id"], row["agent"], row["valid"]) == (capture.id, "opencode", True)
    reply = home.orc("log", capture.id).stdout.split("OpenCode: ")[-1].splitlines()[0]
    assert [hit["id"] for hit in home.json("search", "--all", reply)] == [capture.id]
    script = home.root / "opencode_repair.py"
    script.write_text(f"open('{home.fake}/runs', 'a').write('x'); print('[]')")
    home.command = [sys.executable, "-I", shutil.copy(ROOT / "orc.py", home.root)]
    home.orc("list", "--all"), home.orc("list", "--all")
    assert (home.fake / "runs").read_text() == "x"


def test_a_stuck_session_of_opencode_2_is_invalid_and_doctor_names_it(home):
    Capture(home, "2.2.5-base-url-swap")
    assert home.json("list", "--all")[0]["reason"].startswith("Stuck: ")
    assert "1 stuck" in home.orc("doctor").stdout


@pytest.mark.real
def test_opencode_2_is_never_given_an_id_that_it_lacks(home):
    capture = Capture(home, "1.1.65-valid-thinking")
    with Client(home, "opencode", "2.2.5"):
        done = home.orc("continue", "--session", capture.id, "--print", code=1)
    assert "OpenCode 2 does not have" in done.stderr


def test_an_agent_that_is_not_installed_says_nothing(home):
    for folder in (".local/share/opencode", ".codex", ".gemini"):
        (home.home / folder).mkdir(parents=True)
    home.conversation("Hi")
    (notice,) = home.orc("list", "--all").stderr.splitlines()
    assert notice.startswith("orc backs up your sessions")
    assert home.orc("list", "--all").stderr == "" and "OpenCode" not in home.orc("doctor").stdout
    assert "one of claude, codex" in home.orc("list", "--agent", "vim", code=2).stderr
    assert [row["agent"] for row in home.json("list", "--agent", "Claude")] == ["claude"]


def test_a_new_agent_is_one_class_and_one_row(home, monkeypatch, capsys):
    blocks = (ROOT / "docs/architecture.md").read_text().split("```python")[1:]
    source = "".join(block.split("```")[0] for block in blocks)
    monkeypatch.setattr(orc, "COMMANDS", dict(orc.COMMANDS))
    monkeypatch.setattr(orc.AGENTS, "by_name", dict(orc.AGENTS.by_name))
    scope = dict(vars(orc))
    exec(f"from __future__ import annotations\n{source}", scope)
    orc.AGENTS.by_name["notes"] = scope["Notes"]()
    (home.home / ".notes").mkdir()
    (home.home / ".notes/a1.txt").write_text(f"{home.project}\nA quokka\nIndeed\n")
    monkeypatch.chdir(home.project)
    for words in (["search", "indeed"], ["log", "a1"], ["continue", "--print"], ["count"]):
        assert orc.main(words) == 0
    output = capsys.readouterr().out
    assert "[Indeed]" in output and "You: A quokka" in output and "&& notes --open a1" in output
    assert output.endswith("\n1\n")

    del scope["Notes"].resume_argv
    assert orc.main(["continue", "--print"]) == 1
    assert "orc cannot resume the sessions of Notes" in capsys.readouterr().err


def test_a_database_that_never_stops_changing_is_given_up_on(home):
    database, tries = Capture(home, "1.19.5-valid-thinking").data / "opencode.db", home.root / "n"
    name = home.conversation("Hi")
    home.on_connecting(
        f"if 'opencode' in path: "
        f"open('{tries}', 'ab', 0).write(b'.'); "
        f"os.utime('{database}', (0, os.path.getsize('{tries}')))"
    )
    assert name in [row["id"] for row in home.json("list", "--all")]
    assert 1 < tries.stat().st_size < 100
