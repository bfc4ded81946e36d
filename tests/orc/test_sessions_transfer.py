"""Export, import, and handing a session to another agent."""

import gzip
import io
import json
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest
from support import programs
from support.agents import Client
from support.claude_provider import prompts
from support.home import DATA, jsonl, record
from support.opencode_client import query

import orc


def carry(source, name, target, **more):
    path = source.root / "carried.tar.gz"
    source.orc("export", name, "-o", path)
    return target.json("import", path, **more)


def append(home, name, words):
    cwd = home.json("show", name)["directory"]
    with open(home.transcript(name), "ab") as file:
        file.write(jsonl(record("user", words, cwd)))


def everything(home):
    paths = (p for p in home.root.rglob("*") if p.is_file() and ".cache" not in p.parts)
    return {path: path.read_bytes() for path in paths if path.name != "seen.json"}


def test_work_goes_through_a_pipe_into_a_new_worktree(home, away):
    (home.project / ".gitignore").write_text(".env\n"), (home.project / ".env").write_text("KEY")
    home.commit("Only here")
    (
        (home.project / "web").mkdir(),
        (home.project / "web/draft").write_text("x"),
        (home.project / "README").unlink(),
    )
    name = home.conversation("Hi", home.project / "web")
    side = home.transcript(name).with_suffix("") / "subagents/agent-1.jsonl"
    (
        side.parent.mkdir(parents=True),
        side.write_bytes(jsonl(record("user", "A quokka", isSidechain=True))),
    )
    sent = subprocess.run(
        [*home.command, "export", name, "-o", "-"],
        env=home.env,
        cwd=home.project,
        capture_output=True,
    )
    assert b".env" in sent.stderr
    taken = subprocess.run(
        [*away.command, "import", "-", "--json", "--dir", away.project],
        env=away.env,
        cwd=away.home,
        input=sent.stdout,
        capture_output=True,
    )
    result = json.loads(taken.stdout)
    folder = Path(result["directory"])
    assert result["id"] == name and away.git("status", "--short") == ""
    assert away.git("status", "--short", cwd=folder.parent).split() == ["D", "README", "??", "web/"]
    assert (
        away.git("log", "-1", "--format=%s", cwd=folder) == "Only here"
        and not (folder / "../.env").exists()
    )
    assert away.json("search", "quokka", "--deep")[0]["directory"] == str(folder)


def test_twice_there_and_back_and_both_grown(home, away):
    name = home.conversation("Hi")
    first, before = carry(home, name, away), everything(away)
    assert carry(home, name, away) == {**first, "changed": False}
    assert {p: d for p, d in everything(away).items() if "objects" not in p.parts} == {
        p: d for p, d in before.items() if "objects" not in p.parts
    }
    append(away, name, "There")
    (Path(first["directory"]) / "there").write_text("x")
    assert not carry(home, name, away)["changed"]
    back = carry(away, name, home)
    assert back["id"] == name and (Path(back["directory"]) / "there").exists()
    assert "There" in home.orc("log", name).stdout and len(home.json("list")) == 1
    append(away, name, "Red"), append(home, name, "Blue")
    other = carry(away, name, home)["id"]
    assert "Red" in home.orc("log", other).stdout and "Blue" in home.orc("log", name).stdout
    assert carry(away, name, home)["id"] == other and len(home.json("list")) == 2


def test_a_tasks_commands_and_permissions_wait_for_acceptance(home, away):
    home.steps({"write": {"new": "x"}, "report": "blocked"})
    rights = (
        "--allow",
        "Bash",
        "--permission-mode",
        "bypassPermissions",
        "--verify",
        "touch checked",
    )
    home.new("Go", "--worktree", *rights, "--run", code=3)
    away.new("Another")
    result = carry(home, 1, away)
    folder = Path(result["directory"])
    assert result["id"] == "TASK-002" and "command: touch checked" in away.orc("show", 2).stdout
    assert away.orc("log", 2).stdout.count("Working on it") == 1
    away.orc("resume", 2, code=1)
    assert not away.calls() and not (folder / "checked").exists()
    away.orc("resume", 2, "--accept")
    assert {"Bash", "bypassPermissions", "--resume"} <= set(away.calls()[-1]["args"])
    assert (folder / "checked").exists() and "2 files" in away.orc("diff", 2, "--stat").stdout
    assert carry(away, 2, home)["id"] == "TASK-001" and home.task()["status"] == "completed"
    home.orc("resume", 1, "--accept")
    home.orc("merge", 1)
    assert (home.project / "checked").exists() and len(home.json("list")) == 1


def test_the_summary_names_everything_and_a_tracked_secret_stays(home, away):
    (home.project / ".env").write_text("KEY=changeme\n"), home.commit("Add the sample")
    (home.project / "notes").write_text("token = abcd12345678\n"), home.commit("Take notes")
    home.steps({"write": {".env": "KEY=live-1234-value\n", "README": "sk-" + "a" * 20, "new": "x"}})
    home.new("Go", "--worktree", "--run")
    home.transcript(home.task()["session_id"]).write_bytes(jsonl(record("user", "Hi")))
    home.orc("keep", "--forget", "--force", 1)
    said = home.orc("export", 1, "-o", home.root / "out").stderr
    assert all(text in said for text in ("Take notes", "README", "new", "2 things"))
    assert ".env" in said.partition("stay here unless")[2].partition("These")[0]
    folder = Path(away.json("import", home.root / "out")["directory"])
    assert (folder / ".env").read_text() == "KEY=changeme\n"
    assert "live-1234" not in away.git("log", "--all", "-p")
    assert "3 things" in home.orc("export", 1, "--include", ".env", "-o", home.root / "out").stderr


def test_keys_in_checkpoints_and_committed_secrets_are_reported(home):
    (home.project / ".gitattributes").write_text("README -diff\n")
    (home.project / ".env").write_text("x"), home.commit("Oops")
    (
        home.new("Go", "--worktree", "--run"),
        Path(home.task()["directory"]).joinpath("README").write_text("sk-" + "a" * 20),
    )
    (
        home.orc("resume", 1, "--message", "More"),
        Path(home.task()["directory"]).joinpath("README").write_text("clean"),
    )
    said = home.orc("export", 1, "-o", home.root / "out").stderr
    assert (
        "1 thing that" in said
        and "is exported whole:\n  .env\n" in said
        and "after implement" in said
    )


def test_a_stored_archive_of_version_2_opens(home):
    home.git("config", "filter.lfs.clean", f"cat > {home.root}/stored")
    home.git("fetch", "-q", DATA / "formats/archive-2.bundle", "main")
    home.git("reset", "-q", "--hard", "FETCH_HEAD")
    home.orc("import", DATA / "formats/archive-2.tar.gz")
    assert home.json("list")[0]["name"] == "Large" and (home.root / "stored").exists()


def test_an_lfs_file_arrives_with_its_content(home, away):
    store = "$(git rev-parse --git-common-dir)/lfs"
    clean = f"mkdir -p {store}; cat > {store}/t; h=$(git hash-object --no-filters {store}/t)"
    for each in (home, away):
        each.git("config", "filter.lfs.clean", f"{clean}; mv {store}/t {store}/$h; echo $h")
        each.git("config", "filter.lfs.smudge", f"cat {store}/$(cat)")
    (home.project / ".gitattributes").write_text("*.bin filter=lfs\n")
    (home.project / "old.bin").write_text("Committed"), home.commit("Large files")
    home.steps({"write": {"new.bin": "Uncommitted"}})
    home.new("Go", "--worktree", "--run")
    folder = Path(carry(home, 1, away)["directory"])
    assert [(folder / name).read_text() for name in ("old.bin", "new.bin")] == [
        "Committed",
        "Uncommitted",
    ]


def test_counting_keys_finds_what_the_pattern_finds(tmp_path):
    samples = [
        f"{start}{'A1' * 8}" for start in "sk- rk_ ghp_ github_pat_ glpat- xoxb- npm_ hf_".split()
    ]
    samples += [f"{start}{'B2' * 8}" for start in "AIza AKIA ASIA".split()]
    samples += [
        f"{word}=value{n}1234" for n, word in enumerate("API_KEY token Secret passwd".split())
    ]
    samples += [
        "Bearer abcd12345678",
        "x://me:pw@host",
        "eyJaaaaaaaa.bbbbbbbb.c",
        "task-" + "a" * 20,
    ]
    samples += ["-----BEGIN PRIVATE KEY-----\nabc\n-----END PRIVATE KEY-----"]
    (tmp_path / "file").write_bytes(
        jsonl(*(record("user", f"Say\n{each} now") for each in samples * 2))
    )
    assert orc.Exporter.count_keys([str(tmp_path / "file")]) == len(samples) - 1


def repacked(data, change):
    output = io.BytesIO()
    with (
        tarfile.open(fileobj=io.BytesIO(data)) as old,
        tarfile.open(fileobj=output, mode="w:gz") as new,
    ):
        for entry in old:
            content = change(entry, old.extractfile(entry).read())
            entry.size = len(content)
            new.addfile(entry, io.BytesIO(content))
    return output.getvalue()


def with_entry(**fields):
    def change(entry, content):
        if entry.name.startswith("conversations"):
            for name, value in fields.items():
                setattr(entry, name, value)
        return b"" if "type" in fields else content

    return lambda data: repacked(data, change)


def replacing(old, new):
    return lambda data: repacked(data, lambda entry, content: content.replace(old, new))


def oversized(data):
    entry = tarfile.TarInfo("work.bundle")
    entry.size = 3 * 2**30
    return gzip.compress(entry.tobuf())


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (with_entry(name="conversations/../../x"), "no place"),
        (with_entry(name="/x"), "no place"),
        (with_entry(type=tarfile.SYMTYPE, linkname="/"), "is a link"),
        (replacing(b'"version":1', b'"version":3'), "its version, 3"),
        (replacing(b'"subfolder":""', b'"subfolder":"../x"'), "inside the worktree"),
        (replacing(b'"conversations":["', b'"conversations":["../'), "session id"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (with_entry(name="conversations/" + "a/" * 1500 + "b"), "no place"),
        (replacing(b'"subfolder":""', b'"subfolder":"README"'), "is not a directory"),
        (lambda data: repacked(data, lambda e, c: c[:-30] if "bundle" in e.name else c), "damaged"),
        (lambda data: data[:-4], "cut short"),
        (lambda data: b"hello", "not orc's"),
        (oversized, "past the limit"),
    ],
)
def test_a_bad_archive_is_refused_with_nothing_written(home, away, spoil, cause):
    path = home.project / home.orc("export", home.conversation("Hi")).stdout.strip()
    path.write_bytes(spoil(path.read_bytes()))
    before = everything(away)
    assert cause in away.orc("import", path, code=1).stderr and everything(away) == before


def test_work_arrives_though_the_session_here_is_ahead(home, away):
    name = home.conversation("Hi")
    (Path(carry(home, name, away)["directory"]) / "by-hand").write_text("x")
    append(home, name, "Later")
    assert carry(away, name, home)["changed"] and not carry(away, name, home)["changed"]
    assert len(list(home.project.rglob("by-hand"))) == 1 and "Later" in home.orc("log", name).stdout


def test_export_overwrites_no_other_file_and_packs_no_archive(home, away):
    name = home.conversation("Hi")
    assert "no archive" in home.orc("export", name, "-o", "README", code=1).stderr
    home.orc("export", name)
    folder = away.json("import", home.project / home.orc("export", name).stdout.strip())[
        "directory"
    ]
    assert away.git("status", "--short", cwd=folder) == ""


def test_a_stored_archive_of_version_1_opens(home):
    path = DATA / "formats/archive-1.tar.gz"
    assert "lacks the commits" in home.orc("import", path, code=1).stderr
    with tarfile.open(path) as archive:
        (home.root / "bundle").write_bytes(archive.extractfile("work.bundle").read())
        head = json.load(archive.extractfile("manifest.json"))["work"]["head"]
    home.git("bundle", "unbundle", home.root / "bundle")
    home.git("reset", "--hard", head)
    result = home.json("import", path)
    assert (Path(result["directory"]) / "new").exists() and home.task()["title"] == "Fix the login"


def test_real_a_session_resumes_in_another_home(real, away):
    real.run(
        "claude",
        "-p",
        "--worktree",
        "w",
        "--permission-mode",
        "acceptEdits",
        "apple [[write new x]]",
    )
    away.use_real_claude(programs.claude(), real.provider)
    result = carry(real, real.json("list")[0]["id"], away)
    away.orc("continue", "--", "-p", "--permission-mode", "acceptEdits", "banana [[write more y]]")
    assert [text[:5] for text in prompts(real.provider.requests()[-1])] == ["apple", "banan"]
    assert {"new", "more"} < {path.name for path in Path(result["directory"]).iterdir()}


CLIENTS = [
    ("codex", "0.177.3"),
    ("gemini", "0.72.0"),
    ("opencode", "1.19.5"),
    ("opencode", "2.2.5"),
]


@pytest.mark.real
@pytest.mark.parametrize("name, version", CLIENTS)
def test_other_agents_go_there_and_back(home, away, name, version):
    with Client(home, name, version) as here, Client(away, name, version) as there:
        here.say("About apples")
        sent = home.json("list")[0]["id"]
        assert carry(home, sent, away)["id"] == sent and not carry(home, sent, away)["changed"]
        assert "About apples" in there.follow(away.orc("continue", "--print").stdout, "And pears")
        back = carry(away, sent, home)
        (row,) = home.json("list")
        assert (row["id"], row["directory"]) == (back["id"], back["directory"])
        heard = here.follow(home.orc("continue", "--print").stdout, "And plums")
        assert "And pears" in heard and home.json("list")[0]["directory"] == back["directory"]


def test_real_each_agent_goes_on_with_what_another_began(real):
    real.run(
        "claude", "-p", "--permission-mode", "acceptEdits", "zero [[write a.txt x]] [[say Rzero]]"
    )
    name = first = real.json("list")[0]["id"]
    original, words = real.transcript(first).read_bytes(), ["Rzero", "changed"]
    older = [("codex", "0.114.0"), ("gemini", "0.25.0")]
    for agent, version in [*older, *CLIENTS]:
        with Client(real, agent, version) as client:
            line = real.orc("continue", name, "--with", agent, "--print").stdout
            words.append(f"word-{agent}-{version}")
            heard = client.follow(line, words[-1])
            assert all(word in heard for word in words)
            (row,) = real.json("search", words[-1], "--agent", agent)
            name = row["id"]
    real.orc("continue", name, "--with", "claude", "--", "-p", "last")
    assert all(word in json.dumps(real.provider.requests()[-1]) for word in words)
    assert real.json("list")[0]["name"].endswith("(from OpenCode)")
    assert real.transcript(first).read_bytes() == original


def call(name, **given):
    return record("assistant", [{"type": "tool_use", "id": "a", "name": name, "input": given}])


@pytest.mark.parametrize("agent", ["claude", "codex", "gemini"])
def test_what_goes_over_and_what_stays(home, agent):
    thought = record("assistant", [{"type": "thinking", "thinking": "hush", "signature": "sig"}])
    name = home.conversation(
        "Fix it", more=[thought, call("Edit", file_path="a.py", new_string="x")]
    )
    home.pretend_open(name)
    home.orc("continue", name[:8], "--with", agent, "--print")
    row = home.json("list")[0]
    assert (row["agent"], row["name"], row["directory"]) == (
        agent,
        "Fix it (from Claude Code)",
        str(home.project),
    )
    said = [(turn["type"], turn["text"]) for turn in home.json("log", row["id"])]
    assert said == [("prompt", "Fix it"), ("reply", "[Used Edit: changed a.py]\n\nDone.")]


def test_a_history_too_long_keeps_its_ends_and_its_summary():
    turns = [orc.Turn(("prompt", "reply")[n % 2], f"turn{n} " + "x" * 90) for n in range(100)]
    turns[40:40] = [orc.Turn("summary", "old"), orc.Turn("summary", "The gist")]
    retelling = orc.HandoverTranscript(turns, 1000)
    messages, note = retelling.messages, retelling.note
    text = " ".join(each.text for each in messages)
    assert (
        text.startswith("turn0 ")
        and "The gist" in text
        and "turn99" in text
        and "turn50" not in text
    )
    assert f"{100 - text.count('x' * 90)} turns" in note and note in text and len(text) < 1300


@pytest.mark.parametrize(
    "secret, around",
    [
        ("sk-ant-" + "a1" * 20, "Use {} now"),
        ("ghp_" + "B" * 36, "{}"),
        ("hunter2hunter2", 'DB_PASSWORD="{}"'),
        ("s3cret", "postgres://me:{}@db/x"),
        ("abc123def456", "Authorization: Bearer {}"),
    ],
)
def test_markdown_shows_edits_and_masks_secrets(home, secret, around):
    edit = call(
        "Edit", file_path="a", old_string="key = load(token)", new_string=around.format(secret)
    )
    name = home.conversation(around.format(secret), more=[edit])
    text = home.orc("log", name, "--markdown").stdout
    assert secret not in text and f"-key = load(token)\n+{around.format('[masked]')}" in text
    assert home.orc("log", name, "--markdown", "--raw").stdout.count(secret) == 3


# What leaves the machine ##########################################################################

PRIVATE_KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nmadeup\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def exported(home, name, *flags, **more):
    """What export says, and the text of every git object in its archive."""
    path, store = home.root / "out.tar.gz", tempfile.mkdtemp(dir=home.root)
    said = home.orc("export", name, "-o", path, *flags, **more).stderr
    with tarfile.open(path) as archive:
        Path(store, "bundle").write_bytes(archive.extractfile("work.bundle").read())
    home.git("init", "-q", cwd=store)
    home.git("bundle", "unbundle", "bundle", cwd=store)
    objects = ("git", "cat-file", "--batch", "--batch-all-objects")
    return said, home.run(*objects, cwd=store, errors="replace").stdout


def named(said, heading):
    block = re.search(rf"{heading}.*:\n((?: +.*\n)+)", said)
    return {line.strip() for line in block[1].splitlines()} if block else set()


@pytest.mark.parametrize("flags", [(), ("--worktree",)], ids=["checkout", "worktree"])
def test_no_checkpoint_exports_what_is_now_ignored_deleted_or_secret(home, away, flags):
    files = {"local.yml": "IGNORED", "notes": "DELETED", ".env": "SECRET", "app": "EARLY"}
    home.steps({"write": files}, {"write": {".gitignore": "local.yml\n", "app": "LATE"}})
    home.new("Go", *flags, "--run")
    home.orc("resume", 1, "--message", "More")
    Path(home.task()["directory"], "notes").unlink()
    said, objects = exported(home, 1)
    assert "EARLY" in objects and not re.search("IGNORED|DELETED|SECRET", objects)
    assert named(said, "Ignored") == {"local.yml"} and named(said, "secrets") == {".env"}
    folder = Path(away.json("import", home.root / "out.tar.gz")["directory"])
    away.orc("rewind", 1)
    assert (folder / "app").read_text() == "EARLY"


def test_no_checkpoint_exports_a_key_that_has_since_left_its_file(home):
    home.steps({"write": {"deploy": PRIVATE_KEY}})
    home.new("Go", "--run")
    write(home.project, {"deploy": "Ask the vault\n"})
    assert "PRIVATE KEY" not in exported(home, 1)[1]


def test_a_cleaned_tasks_snapshot_exports_no_secret(home):
    home.steps({"write": {"app": "WORK"}})
    home.new("Go", "--worktree", "--run")
    write(Path(home.task()["directory"]), {".env": "SECRET"})
    home.orc("resume", 1, "--message", "More")
    home.git("worktree", "remove", "-ff", home.task()["directory"])
    assert "SECRET" not in exported(home, 1)[1]


def test_untracked_files_are_named_and_secrets_stay(home):
    secrets = dict.fromkeys([".env", "web/.env.local", "id_rsa", "tls/site.pem"], "SECRET")
    secrets["deploy"] = PRIVATE_KEY + "SECRET"
    plain = dict.fromkeys(["notes.txt", "web/my draft é.md", "id_rsa.pub"], "PLAIN")
    write(home.project, {**secrets, **plain, "README": "EDITED"})
    home.git("add", ".env")
    said, objects = exported(home, home.conversation("Hi"))
    assert named(said, "secrets") == set(secrets) and named(
        said, "untracked files are exported"
    ) == set(plain)
    assert "PLAIN" in objects and "EDITED" in objects and "SECRET" not in objects


@pytest.mark.parametrize(
    "cwd, path", [(".", "web/.env"), ("web", ".env"), (".", "web/"), (".", "{project}/web/.env")]
)
def test_include_takes_the_secret_that_it_names_and_no_other(home, cwd, path):
    write(home.project, {"web/.env": "WANTED", ".env": "SECRET"})
    flags = "--include", path.format(project=home.project)
    said, objects = exported(home, home.conversation("Hi"), *flags, cwd=home.project / cwd)
    assert "WANTED" in objects and "SECRET" not in objects
    assert named(said, "files are exported") == {"web/.env"} and named(said, "secrets") == {".env"}


@pytest.mark.parametrize("path", [".env", "missing", "../home/.gitconfig"])
def test_include_refuses_what_cannot_be_exported(home, path):
    write(home.project, {".gitignore": ".env\n", ".env": "SECRET"})
    done = home.orc("export", home.conversation("Hi"), "--include", path, code=2)
    assert path in done.stderr and not list(home.project.glob("*.tar.gz"))


def test_export_counts_what_looks_like_keys_in_the_session(home):
    first, second = "sk-ant-" + "a1" * 20, "ghp_" + "B" * 36
    name = home.conversation(f"Use {first}", reply=f"I used\n{first}")
    said = exported(home, name)[0]
    assert "whole session" in said and "1 thing that looks like a key" in said
    write(home.transcript(name).with_suffix(""), {"tool-results/a.txt": f"{second}\n"})
    said = exported(home, name)[0]
    assert "2 things that look like keys" in said and first not in said


def test_output_replaces_only_an_archive_of_the_same_session(home):
    name, path = home.conversation("Hi"), home.root / "out.tar.gz"
    home.orc("export", home.conversation("Another"), "-o", path)
    for data in (path.read_bytes(), gzip.compress(b"precious"), b"\x1f\x8b"):
        path.write_bytes(data)
        assert "no archive of" in home.orc("export", name, "-o", path, code=1).stderr
        assert path.read_bytes() == data
    path.unlink()
    home.orc("export", name[:8], "-o", path)
    append(home, name, "Later")
    home.orc("export", name[:8], "-o", path)
    assert b"Later" in gzip.decompress(path.read_bytes())


# What arrives #####################################################################################


@pytest.fixture
def stranger(away):
    """Another home, in a repository that has nothing to do with the project."""
    away.project = away.root / "blog"
    away.git("init", "-q", away.project, cwd=away.root)
    away.commit("Another beginning")
    return away


@pytest.mark.parametrize("pushed", [False, True])
@pytest.mark.parametrize("is_task", [False, True])
def test_an_unrelated_repository_takes_only_the_session_and_by_force(
    home, stranger, pushed, is_task
):
    if pushed:
        home.git("update-ref", "refs/remotes/origin/main", "HEAD")
    name = home.new("Hi", "--worktree", "--run") if is_task else home.conversation("Hi")
    path = home.root / "out.tar.gz"
    home.orc("export", name, "-o", path)
    before = everything(stranger)
    said = stranger.orc("import", path, code=1).stderr
    assert "of project" in said and str(stranger.project) in said and "--force" in said
    assert everything(stranger) == before
    assert stranger.json("import", path, "--force")["directory"] == str(stranger.project)
    assert [(row["id"], row["valid"]) for row in stranger.json("list")] == [(name, True)]
    assert stranger.git("rev-list", "--all", "--count") == "1"
    assert len(stranger.git("worktree", "list").splitlines()) == 1


def test_force_still_brings_work_that_fits(home, away):
    write(home.project, {"draft": "x"})
    home.orc("export", home.conversation("Hi"), "-o", home.root / "out")
    assert Path(away.json("import", home.root / "out", "--force")["directory"], "draft").exists()


def test_damage_that_replaces_a_repair_is_reported(home, away):
    name = home.conversation("Hi")
    turns = [
        record(("user", "assistant")[n % 2], f"turn{n}", home.project, 1.7e9 + 60 * n)
        | {"uuid": f"u{n}", "parentUuid": up}
        for n, up in enumerate((None, "u0", "lost", "u2", "u3"))
    ]
    home.transcript(name).write_bytes(jsonl(*turns[:4]))
    there = carry(home, name, away)["directory"]
    with open(away.transcript(name), "ab") as file:
        file.write(jsonl({**turns[4], "cwd": there}))
    away.orc("export", name, "-o", away.root / "out")
    home.orc("repair", name)
    said = home.orc("import", away.root / "out").stderr
    assert "is damaged" in said
    home.orc(*re.search("To repair it: .* (repair .*)", said)[1].split())
    assert {each["health"] for each in home.json("check")} == {"healthy"}


def test_a_line_past_the_limit_is_refused_with_nothing_written(home, away):
    path = home.project / home.orc("export", home.conversation("Hi")).stdout.strip()
    line = b'{"type":"note","text":"' + b"a" * orc.LINE_LIMIT + b'"}\n'
    path.write_bytes(repacked(path.read_bytes(), lambda e, c: c + line * (".jsonl" in e.name)))
    before = everything(away)
    assert "line past the limit" in away.orc("import", path, code=1).stderr
    assert everything(away) == before


def test_an_import_over_an_open_session_leaves_no_worktree(home, away):
    name = home.conversation("Hi")
    carry(home, name, away)
    append(home, name, "Later")
    write(home.project, {"draft": "x"})
    home.orc("export", name, "-o", home.root / "out")
    away.pretend_open(name)
    before = away.git("worktree", "list"), away.git("branch")
    away.orc("import", home.root / "out", code=1)
    assert (away.git("worktree", "list"), away.git("branch")) == before
    assert len(list(away.project.glob(".claude/worktrees/*/README"))) == 1


@pytest.mark.real
@pytest.mark.parametrize("version", ["1.19.5", "2.2.5"])
def test_real_an_opencode_sessions_subagents_are_exported(home, away, version):
    def family(where):
        table = "session_v2" if version.startswith("2.") else "session"
        return dict(
            query(where.home / ".local/share/opencode", f"SELECT id, parent_id FROM {table}")
        )

    with Client(home, "opencode", version) as here, Client(away, "opencode", version) as there:
        here.say("About apples @delegate")
        (name,) = (row["id"] for row in home.json("list"))
        assert sorted(family(home).values(), key=bool) == [None, name]
        assert carry(home, name, away)["id"] == name and family(away) == family(home)
        assert [row["id"] for row in away.json("list")] == [name]
        assert "About apples" in there.follow(away.orc("continue", "--print").stdout, "And pears")
        back = carry(away, name, home)["id"]
        (child,) = (each for each, parent in family(home).items() if parent == back)
        words = ["session", "export", "--standalone"] if version.startswith("2.") else ["export"]
        assert "Survey the project" in home.run("opencode", *words, child).stdout


def test_a_task_is_handed_over_with_its_earlier_phases(home):
    home.steps({"say": "PHASE1"}, {"say": "PHASE2"}, {"say": "PHASE3"})
    home.new("Go", "--run", weight="medium")
    home.orc("continue", "--session", "TASK-001", "--with", "codex", "--print")
    (row,) = home.json("list", "--agent", "codex")
    replies = [turn["text"] for turn in home.json("log", row["id"]) if turn["type"] == "reply"]
    assert re.findall(r"PHASE(\d)", " ".join(replies)) == ["1", "2", "3"]


@pytest.mark.parametrize("agent", ["codex", "gemini"])
def test_handing_over_again_opens_the_same_copy_until_the_original_changes(home, agent):
    name = home.conversation("Hi")
    words = "continue", "--session", name, "--with", agent, "--print"
    first, second = home.orc(*words), home.orc(*words)
    assert first.stdout == second.stdout and "already has it" in second.stderr
    assert len(home.json("list")) == 2
    append(home, name, "Later")
    assert home.orc(*words).stdout != first.stdout and len(home.json("list")) == 3


@pytest.mark.parametrize("agent", ["codex", "gemini"])
def test_a_handover_copy_that_was_deleted_is_there_again(home, agent):
    words = "continue", "--session", home.conversation("Hi"), "--with", agent, "--print"
    home.orc(*words)
    home.orc("list")
    shutil.rmtree(home.home / f".{agent}")
    line = home.orc(*words).stdout
    (row,) = home.json("list", "--agent", agent)
    assert row["id"] in line
