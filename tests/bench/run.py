"""Each piece of work beside its peer, in turns, with the answers checked. See docs/performance.md.

    run.py [list] [search] [file] [status] [review] [check] [scale] [backups] [export] [selector] [child] [screen] [keys] [tasks] [merge] [web] [repair]

The generated stores are kept under $ORC_BENCH_DIR (default: the system's temporary folder).
"""

import contextlib
import functools
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

from support import captures, programs, terminals  # noqa: E402
from support.claude_provider import Provider  # noqa: E402
from support.home import Home, jsonl, record, wait_for  # noqa: E402
from support.opencode_client import environment  # noqa: E402
from support.tmux import Tmux  # noqa: E402
from support.web import Browser, Server  # noqa: E402

import orc  # noqa: E402

STORES = Path(os.environ.get("ORC_BENCH_DIR") or tempfile.gettempdir()).resolve() / "orc-bench"
MODULE = [sys.executable, "-m", "orc"]
# A child's peak memory starts from its parent's, so a small process does the starting.
MEASURE = """import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
seconds, used = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
print(seconds, used, usage.ru_maxrss, status, file=sys.stderr)"""
# The least that it takes to know that no transcript has changed.
STAT_ALL = """import os, sys
count = 0
for folder in os.scandir(sys.argv[1]):
    if folder.is_dir():
        for entry in os.scandir(folder):
            if entry.name.endswith(".jsonl"):
                count += bool(entry.stat(follow_symlinks=False))
print(count)"""


def report(work, ours, peer, ratio, target, met):
    print(
        f"| {work} | {ours} | {peer} | {ratio} | {target} | {'met' if met else 'MISSED'} |",
        flush=True,
    )


def compared(ours, peer):
    return f"{ours * 1000:.0f} ms", f"{peer * 1000:.0f} ms", f"{peer / ours:.2f}×"


def faster(work, ours, peer, times):
    report(work, *compared(ours, peer), f"{times:.2g}×", peer / ours >= times)


def at_most(work, value, limit, unit, peer=""):
    report(work, f"{value:.3g} {unit}", peer, "", f"{limit} {unit}", value <= limit)


class Run:
    """One command's median time and peak memory, and its last output."""

    def __init__(self, home, *command, before=None, cwd=None, env=None):
        self.home, self.command, self.before, self.cwd, self.env = home, command, before, cwd, env
        self.times, self.used, self.peaks = [], [], []

    def once(self):
        if self.before:
            self.before()
        with open(self.home.root / "output", "w+") as output:
            command = [sys.executable, "-S", "-c", MEASURE, *map(str, self.command)]
            env, cwd = self.env or self.home.env, self.cwd or self.home.project
            done = subprocess.run(
                command,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                text=True,
            )
            self.output = Path(output.name).read_text()
        seconds, used, peak, status = map(float, done.stderr.split()[-4:])
        assert status == 0, done.stderr
        self.times.append(seconds)
        self.used.append(used)
        self.peaks.append(peak / (2**20 if sys.platform == "darwin" else 2**10))

    @property
    def time(self):
        return statistics.median(self.times[1:])  # the first round only warms up

    @property
    def processor_time(self):
        """Its own and its children's. Other work on the machine changes this much less."""
        return statistics.median(self.used[1:])

    @property
    def megabytes(self):
        return max(self.peaks[1:])


def race(*runs, rounds=7):
    for _ in range(rounds + 1):
        for run in runs:
            run.once()
    return runs


def generated(name, script, *flags):
    path = STORES / name
    manifest = path / "manifest.json"
    if not manifest.exists() or time.time() - manifest.stat().st_mtime > 24 * 3600:
        shutil.rmtree(path, ignore_errors=True)
        subprocess.run(
            [sys.executable, ROOT / "tests/bench" / script, path, *map(str, flags)],
            check=True,
            stdout=sys.stderr,
        )
    return path, json.loads(manifest.read_text())


def use_store(home, sessions=2000, megabytes=1000):
    path, manifest = generated(
        f"claude-{sessions}-{megabytes}",
        "claude_store.py",
        "--sessions",
        sessions,
        "--megabytes",
        megabytes,
    )
    home.config.unlink() if home.config.is_symlink() else shutil.rmtree(home.config)
    home.config.symlink_to(path / "claude")
    home.project = path / "work" / "shop"
    # Or the real agent would clean up the store's old transcripts.
    (home.config / "settings.json").write_text('{"cleanupPeriodDays": 30, "disableAllHooks": true}')
    return manifest


def copied(home):
    return [sys.executable, shutil.copy(ROOT / "orc.py", home.root / "copied.py")]


def installed(home, name="orc"):
    home.orc("install", "--to", home.root / "installed")
    return [home.root / "installed" / name]


def fast_resume():
    folder = programs.CACHE / "fast-resume-2.14.0"
    if not (folder / "bin/fr").exists():
        subprocess.run(
            [
                sys.executable,
                "-m",
                "pip",
                "install",
                "-q",
                "--target",
                folder,
                "fast-resume==2.14.0",
            ],
            check=True,
        )
    return folder / "bin/fr"


def without_cache(home, name):
    return lambda: shutil.rmtree(home.home / ".cache" / name, ignore_errors=True)


def bench_list(home):
    manifest, ours = use_store(home), (*installed(home), "list", "--all", "--json")
    peer = (fast_resume(), "--json", "--all")
    first, theirs = race(
        Run(home, *ours, before=without_cache(home, "orc")),
        Run(home, *peer, before=without_cache(home, "fast-resume")),
        rounds=5,
    )
    truths = (each for each in manifest["sessions"] if each["has_conversation"])
    listed = {r["id"]: (r["directory"], r["updated_at"]) for r in json.loads(first.output)}
    assert listed == {each["id"]: (each["cwd"], each["last_activity"]) for each in truths}
    faster("first listing", first.time, theirs.time, 8)
    later, indexed = race(Run(home, *ours), Run(home, *peer), rounds=21)
    assert [row["id"] for row in json.loads(later.output)] == list(listed)
    faster("later listing", later.time, indexed.time, 1.5)
    at_most("memory of a first listing", first.megabytes, 50, "MB", f"{theirs.megabytes:.0f} MB")


def bench_search(home):
    manifest, ours = use_store(home), (*installed(home), "search", "--all", "--json")
    peer = (fast_resume(), "--json", "--limit", 50)

    def pair(word, *flags, before=(None, None), rounds=21):
        runs = (
            Run(home, *ours, *flags, word, before=before[0]),
            Run(home, *peer, word, before=before[1]),
        )
        return race(*runs, rounds=rounds)

    cold = without_cache(home, "orc"), without_cache(home, "fast-resume")
    first, theirs = pair("zqprompt", before=cold, rounds=5)
    for needle in manifest["needles"].values():
        expected = needle["sessions"] if needle["where"] in ("prompt", "reply") else []
        hits = home.json("search", "--all", needle["text"], code=None)
        assert [hit["id"] for hit in hits] == expected, needle
    faster("first search", first.time, theirs.time, 3)
    at_most("memory of a first search", first.megabytes, 50, "MB", f"{theirs.megabytes:.0f} MB")
    huge = home.config.resolve().parent / manifest["cases"]["huge_3"]["path"]
    original = huge.stat()

    def append():
        with open(huge, "ab") as file:
            file.write(jsonl(record("user", "One more line", home.project)))

    try:
        after, theirs = pair("zqprompt", before=(append, append), rounds=7)
    finally:
        os.truncate(huge, original.st_size)
        os.utime(huge, ns=(original.st_atime_ns, original.st_mtime_ns))
    faster("search after an append to 90 MB", after.time, theirs.time, 4)
    later, theirs = pair("zqprompt")
    faster("later search", later.time, theirs.time, 0.65)
    typo, theirs = pair("zqpromtp", "--fuzzy")
    assert {r["id"] for r in json.loads(typo.output)} == {r["id"] for r in json.loads(later.output)}
    faster("a search with a typo", typo.time, theirs.time, 0.5)


def bench_file(home):
    """Each session has edited 20 of 500 files. One has also edited another."""
    use_store(home)
    ours = (*installed(home), "search", "--all", "--json", "--file", "src/zqedited.py")
    paths = sorted((home.config / "projects").glob("*/*.jsonl"))
    listed = {row["id"] for row in home.json("list", "--all")}
    paths = [path for path in paths if path.stem in listed]
    originals = {path: path.stat() for path in paths}
    wanted = paths[len(paths) // 2]

    def edit(name):
        call = {"type": "tool_use", "id": name, "name": "Write"}
        call["input"] = {"file_path": f"{home.project}/src/{name}.py", "content": "text"}
        result = {"type": "tool_result", "tool_use_id": name, "content": "Done"}
        return jsonl(record("assistant", [call]), record("user", [result]))

    try:
        for number, path in enumerate(paths):
            names = [f"module{(number + 25 * n) % 500}" for n in range(20)]
            with open(path, "ab") as file:
                file.write(b"\n" + b"".join(map(edit, names + ["zqedited"] * (path == wanted))))
        (first,) = race(Run(home, *ours, before=without_cache(home, "orc")), rounds=1)
        later, peer = race(
            Run(home, *ours),
            Run(home, shutil.which("rg"), "-lF", "zqedited.py", home.config / "projects"),
            rounds=11,
        )
    finally:
        for path, original in originals.items():
            os.truncate(path, original.st_size)
            os.utime(path, ns=(original.st_atime_ns, original.st_mtime_ns))
    assert [row["id"] for row in json.loads(later.output)] == [wanted.stem]
    assert peer.output == f"{wanted}\n"
    print(f"| first search by file | {' | '.join(compared(first.time, peer.time))} | | |")
    faster("later search by file, beside `rg -l`", later.time, peer.time, 0.5)


@contextlib.contextmanager
def busy_clients(home, names):
    try:
        for name in names:
            path = home.pretend_open(name, home.spawn("sleep", 600).pid)
            path.write_text(json.dumps({**json.loads(path.read_text()), "status": "busy"}))
        yield
    finally:
        shutil.rmtree(home.config / "sessions")  # the store outlives this run


def bench_status(home):
    with_made_up_clients(home)
    for version in ("1.19.5", "2.2.5"):
        with contextlib.closing(Home(home.root / version)) as own:
            with_real_clients(own, version)


def with_real_clients(home, opencode_version):
    """All four in one tmux server, each at a permission prompt."""
    cases = [
        (terminals.Claude, programs.CLAUDE_VERSION),
        (terminals.Codex, "0.177.3"),
        (terminals.Gemini, "0.72.0"),
        (terminals.OpenCode, opencode_version),
    ]
    ours = installed(home)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(kind(home, version)) for kind, version in cases]
        for client in reversed(clients):  # the server's owner is the first to be ended
            client.start(f"{client.name} {client.flags}", beside=clients[-1])
            client.say("Find the slow pgbouncer")
            client.send(client.calling())
            client.screen.wait(client.asks)
        short, bare = race(
            Run(home, *ours, "status", "--short"), Run(home, *ours, "--version"), rounds=41
        )
    assert short.output == "4 waiting\n", short.output
    work = f"`status --short` over `orc --version`, four real agents, OpenCode {opencode_version}"
    for name, more, peer in (
        (work, short.time, bare.time),
        ("the same in processor time", short.processor_time, bare.processor_time),
    ):
        at_most(name, (more - peer) * 1000, 60, "ms", f"{peer * 1000:.0f} ms")


def with_made_up_clients(home):
    use_store(home)
    ours = installed(home)
    home.new("Waits", "--queue", "--dir", home.root / "project")
    with busy_clients(home, [str(uuid.uuid4()) for _ in range(8)]):
        short, bare = race(
            Run(home, *ours, "status", "--short"), Run(home, *ours, "--version"), rounds=41
        )
    assert short.output == "8 working · 1 queued\n"
    faster("`status --short`, beside `orc --version`", short.time, bare.time, 1 / 1.5)


def bench_review(home):
    """Every task has a worktree with an unmerged file, so `status` has to look at each one."""
    home.steps(default={"write": {"README": "changed\n"}})
    for number in range(25):
        home.new(f"Job {number}", "--worktree", "--verify", "true", "--run")
    ours = installed(home)
    status, listing = race(Run(home, *ours, "status"), Run(home, *ours, "list"))
    assert status.output.count("1 file, +1 -1 · verified") == 25, status.output
    faster("`status` with 25 tasks in review, beside `orc list`", status.time, listing.time, 1 / 4)


def bench_check(home):
    huge = use_store(home)["cases"]["huge_3"]
    ours = installed(home)
    home.orc("list", "--all")
    (run,) = race(Run(home, *ours, "check", huge["id"], "--json"), rounds=3)
    assert json.loads(run.output)[0]["health"] == "healthy"
    at_most("checking a transcript of 90 MB", run.time, 2, "s")
    at_most("its memory", run.megabytes, 100, "MB")


def bench_scale(home):
    beside_a_stat_of_each_file(home)
    beside_a_smaller_store(home)


def beside_a_stat_of_each_file(home):
    manifest, ours = use_store(home, 20_000, 1000), installed(home)
    names = [each["id"] for each in manifest["sessions"] if each["has_conversation"]][-4:]
    with busy_clients(home, names):
        search, status, bare = race(
            Run(home, *ours, "search", "--all", "--json", "zqprompt"),
            Run(home, *ours, "status", "--json"),
            Run(home, sys.executable, "-I", "-S", "-c", STAT_ALL, home.config / "projects"),
            rounds=11,
        )
    needles = (each for each in manifest["needles"].values() if "zqprompt" in each["text"])
    hits = {name for each in needles for name in each["sessions"]}
    assert hits and {row["id"] for row in json.loads(search.output)} == hits
    assert sorted(row["id"] for row in json.loads(status.output)) == sorted(names)
    assert int(bare.output) >= 20_000
    for work, run in (("later search", search), ("`status` with 4 open agents", status)):
        figures = compared(run.time, bare.time)
        print(f"| {work}, 20,000 sessions, beside a `stat` of each | {' | '.join(figures)} | | |")
        at_most("its memory", run.megabytes, 50, "MB", f"{bare.megabytes:.0f} MB")


def beside_a_smaller_store(home):
    """The peer is orc itself."""
    results = {}
    for size in ((2000, 100), (2000, 1000), (20_000, 1000)):
        use_store(home, *size)
        commands = {
            "list": ("list", "--all", "--json"),
            "search": ("search", "--all", "--json", "zqprompt"),
        }
        for name, words in commands.items():
            runs = (
                Run(home, *MODULE, *words, before=without_cache(home, "orc")),
                Run(home, *MODULE, *words),
            )
            results[f"first {name}", size], results[f"later {name}", size] = race(*runs, rounds=3)
    faster(
        "first list, transcripts ten times larger",
        results["first list", (2000, 1000)].time,
        results["first list", (2000, 100)].time,
        1 / 1.5,
    )
    for name in ("first list", "later list", "first search", "later search"):
        large, small = results[name, (20_000, 1000)], results[name, (2000, 100)]
        faster(f"{name}, ten times the sessions", large.time, small.time, 0.1)
        at_most(
            "its memory, times that of the small store", large.megabytes / small.megabytes, 10, "×"
        )


def bench_backups(home):
    """The store is a copy, since the clean-up takes half of it."""
    use_store(home, 20_000, 1000)
    original, listing = home.config.resolve(), (*installed(home), "list", "--all", "--json")
    home.config.unlink(), shutil.copytree(original, home.config)
    (home.config / "settings.json").unlink()
    first, after = Run(home, *listing), Run(home, *listing)
    first.once()
    for path in sorted(home.config.glob("projects/*/*.jsonl"))[::2]:
        os.utime(path, (0, 0)), path.unlink()
    after.once()
    assert len(json.loads(after.output)) == len(json.loads(first.output))
    work = "a listing after half of 20,000 sessions expired, beside the first"
    faster(work, after.times[0], first.times[0], 1 / 1.5)


def large_sessions(home):
    """Yield each agent with the id of a session of 300 MB, whose turns are pieces of orc.py."""
    source, name = (ROOT / "orc.py").read_text(), home.conversation("hello")
    for agent in ("gemini", "codex"):
        home.orc("continue", name, "--with", agent, "--print")
    for row in home.json("list"):
        pattern = {"claude": ".claude/**/", "codex": ".codex/**/rollout-", "gemini": ".gemini/**/"}
        (path,) = home.home.glob(f"{pattern[row['agent']]}*.jsonl")
        lines = [json.loads(line) for line in path.read_text().splitlines() if "hello" in line]
        turns = [each for each in lines if not {"$set", "projectHash"} & set(each)]
        with open(path, "a") as file:
            while file.tell() < 300e6:
                at = file.tell() % (len(source) - 5000)
                text = json.dumps(f"turn{file.tell()} {source[at : at + 4500]}")[1:-1]
                for each in turns:
                    each.update({"id": str(uuid.uuid4())} if "id" in each else {})
                    print(json.dumps(each, separators=(",", ":")).replace("hello", text), file=file)
        yield row["agent"], row["id"]
        path.unlink()


def bench_export(home):
    ours = installed(home)
    home.git("config", "--global", "orc.keep", "false")
    for agent, name in large_sessions(home):
        search = Run(home, *ours, "search", "--agent", agent, "hello")
        export = Run(home, *ours, "export", name, "-o", os.devnull)
        search.once(), export.once()
        at_most(f"a first search of a session of 300 MB, {agent}", search.peaks[0], 200, "MB")
        at_most("exporting it", export.times[0], 7, "s")


def bench_selector(home):
    use_store(home)
    commands = {
        "copied script": (" ".join(map(str, copied(home))) + " continue", b"ago"),
        "installed": (f"{installed(home)[0]} continue", b"ago"),
        "claude": ("claude --resume", b"ago"),
    }
    times, drawn = {name: [] for name in commands}, home.root / "drawn"
    with Provider(home.root / "requests.jsonl") as provider:
        home.use_real_claude(programs.claude(), provider)
        for name, (command, sign) in list(commands.items()) * 8:
            without_cache(home, "orc")()
            drawn.write_bytes(b"")
            with contextlib.closing(Tmux(programs.program("tmux"), home)) as screen:
                screen.tmux("pipe-pane", f"cat >> {drawn}")
                screen.enter(f"sleep 0.3; echo GO$?; {command}")
                moments = []
                for text in (b"GO0", sign):
                    while text not in drawn.read_bytes():
                        time.sleep(0.001)
                    moments.append(time.perf_counter())
                times[name].append(moments[1] - moments[0])
    peer = statistics.median(times.pop("claude")[1:])
    for name, target in (("installed", 5), ("copied script", 1)):
        faster(
            f"the selector's first rows, {name}", statistics.median(times[name][1:]), peer, target
        )


def bench_child(home):
    """A child of a copied script, such as a Tab completion, beside the installed form."""
    script = home.run(*copied(home), "completion", "bash").stdout
    child = shlex.split(script.partition("done < <(")[2].partition(" _complete ")[0])
    argv = ("_complete", "res")
    ours, peer = race(Run(home, *child, *argv), Run(home, *installed(home), *argv), rounds=21)
    assert ours.output == peer.output == "resume\n"
    slower = (ours.time - peer.time) * 1000
    work = "a child of a copied script, beside the installed form"
    report(work, *compared(ours.time, peer.time), "within 20 ms", slower <= 20)


def bench_screen(home):
    """Bare `orc` while nothing changes. Its children's time counts too."""
    for _ in range(3):
        home.steps({"write": {"new": "x"}})
        home.new("Done", "--worktree", "--run")
    names = [each["id"] for each in use_store(home)["sessions"] if each["has_conversation"]]
    (ours,) = installed(home)
    with busy_clients(home, names[-4:]), contextlib.closing(Tmux("tmux", home)) as screen:
        screen.enter(f"exec {ours}")
        screen.wait("3 review · 4 working", "✓")
        stat = Path(f"/proc/{screen.tmux('display', '-p', '#{pane_pid}').strip()}/stat")
        ticks = []
        for seconds in (5, 120):
            time.sleep(seconds)
            ticks.append(sum(map(int, stat.read_text().rpartition(")")[2].split()[11:15])))
    share = (ticks[1] - ticks[0]) / os.sysconf("SC_CLK_TCK") / 120
    at_most("the idle screen, with 4 agents and 3 tasks to review", share * 100, 1, "% of a core")


def bench_keys(home):
    use_store(home, 20_000, 1000)
    at_most("a keystroke, 20,000 rows (95th percentile)", keystroke_time(home) * 1000, 16, "ms")


def keystroke_time(home):
    """From a key written to the terminal until the redrawn screen's first bytes come back."""
    import fcntl
    import pty
    import select
    import struct
    import termios

    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
    child = subprocess.Popen(
        [*MODULE, "continue", "--all"],
        cwd=home.project,
        env=home.env,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
    )
    home.orc("search", "--all", "zqprompt")
    times, seen = [], b""
    while b"[1]" not in seen:
        seen += os.read(ours, 65536)
    for key in "jjjjjjjjjjGkkkkkg/" + ("fix the" + "\x7f" * 7 + "refactor" + "\x7f" * 8) * 3:
        while select.select([ours], [], [], 0.12)[0]:
            os.read(ours, 65536)
        start = time.perf_counter()
        os.write(ours, key.encode())
        select.select([ours], [], [], 5)
        times.append(time.perf_counter() - start)
    child.kill()
    child.wait()
    return statistics.quantiles(times, n=20)[-1]


def race_task(home, kind, title, rounds):
    """A three-phase task beside a shell that makes the same three agent calls."""
    task = orc.Task("TASK-001", str(home.project))
    task.title, task.phase, task.session_id, task.allow = title, "spec", "ID", ["Bash"]
    with mock.patch.dict(os.environ, PATH=home.env["PATH"]):
        driver = orc.AGENTS["claude"].driver()
        driver.request = orc.TurnRequest(task, "/nowhere")
        words = driver.headless_argv()
    flags = orc.shell_command(words).replace(" ID ", " $id ")
    (home.root / "prompt").write_text(orc.opening_prompt(task, {}))
    direct = f"for id in $(cat {home.root}/ids); do CLAUDE_CODE_DISABLE_BACKGROUND_TASKS=1 claude {flags} < {home.root}/prompt; done"

    def ids():
        (home.root / "ids").write_text(" ".join(str(uuid.uuid4()) for _ in range(3)))

    words = ("new", title, "--weight", "small", "--allow", "Bash", "--run")
    module, script, peer = race(
        Run(home, *MODULE, *words),
        Run(home, *copied(home), *words),
        Run(home, "/bin/sh", "-c", direct, before=ids),
        rounds=rounds,
    )
    assert script.output.count("✓ complete") == peer.output.count('"structured_output"') == 3
    faster(f"a task of three agent calls {kind}, `-m orc`", module.time, peer.time, 1 / 1.1)
    faster("the same, copied script", script.time, peer.time, 1 / 1.1)


def bench_tasks(home):
    peaks = []
    for flood in (10, 1000):
        home.steps({"flood": flood})
        child = home.start("run", home.new())
        peaks.append(0)
        while child.poll() is None and sys.platform == "linux":
            with contextlib.suppress(OSError, IndexError):
                peaks[-1] = int(
                    Path(f"/proc/{child.pid}/status").read_text().split("VmHWM:")[1].split()[0]
                )
            time.sleep(0.01)
    at_most(
        "a runner's memory over 100 MB of stream, times that over 1 MB",
        peaks[1] / (peaks[0] or 1),
        1.2,
        "×",
    )
    with Provider(home.root / "requests.jsonl") as provider:
        home.use_real_claude(programs.claude(), provider)
        race_task(home, "that end at once", "Work [[write a.txt text]] [[bash ls]]", rounds=15)
        race_task(home, "with a tool that takes a second", "Work [[slow 1]]", rounds=5)
    with (
        contextlib.closing(Home(home.root / "many")) as many,
        contextlib.closing(Home(home.root / "none")) as none,
    ):
        many.new("A task", "--run", weight="small")
        store = orc.TaskStore(str(many.project))
        task = store.load("TASK-001")
        for _ in range(499):
            task.id = store.reserve_id()
            store.save(task)
        for name, start in (("copied script", copied(home)), ("`-m orc`", MODULE)):
            full, empty = race(
                Run(many, *start, "list", "--json"), Run(none, *start, "list", "--json")
            )
            assert len(json.loads(full.output)) == 500
            faster(f"`list` with 500 tasks, beside none, {name}", full.time, empty.time, 0.5)


def bench_merge(home):
    """Each round edits one file in the task, and commits another to main."""
    blob = home.run("git", "hash-object", "-w", "--stdin", input="text\n").stdout.strip()
    listed = "".join(f"100644 {blob}\td{n // 100}/f{n % 100}\n" for n in range(100_000))
    home.run("git", "update-index", "--index-info", input=listed)
    (
        home.git("config", "gc.auto", "0"),
        home.git("commit", "-qm", "Files"),
        home.git("reset", "--hard"),
    )
    home.new("Go", "--worktree", "--run")
    folder, branch = Path(home.task()["directory"]), home.task()["branch"]

    def edit():
        (folder / "d1/f1").write_text(str(time.time()))
        (home.project / "d2/f2").write_text(str(time.time()))
        home.git("commit", "-qam", "Theirs")

    by_hand = (
        f"git add -A; git commit -qm Work; work=$(git rev-parse HEAD); git reset -q --hard main;"
        f" git merge -q --no-ff -m Merge $work; git -C {home.project} merge -q --ff-only {branch}"
    )
    ours, peer = race(
        Run(home, *installed(home), "merge", 1, before=edit),
        Run(home, "/bin/sh", "-ec", by_hand, before=edit, cwd=folder),
        rounds=3,
    )
    assert "Merged" in ours.output
    faster("a merge in 100,000 files, beside git by hand", ours.time, peer.time, 0.5)


def bench_web(home):
    server, store = Server(home), orc.TaskStore(str(home.project))
    names = [home.new() for _ in range(10)]
    feeds, delays = [server.socket(f"task={names[n % 10]}") for n in range(49)], []
    browser = Browser(home)
    browser.open(server.link.replace("/#", "/tasks/1#"))
    browser.wait("Live")
    watch = "window.delays = []; new MutationObserver(changes => changes.forEach(c => c.addedNodes.forEach(n => n.textContent.match(/[0-9]{10}[.][0-9]+$/)?.forEach(sent => delays.push(Date.now() / 1000 - sent))))).observe(document.querySelector('.log'), {childList: true})"
    browser.script(watch)

    def read(feed):
        while "report" not in (text := feed.frame()[1].decode())[:130]:
            event = json.loads(text or "{}").get("event", {})
            if event.get("text", "").replace(".", "").isdigit():
                delays.append(time.time() - float(event["text"]))

    readers = [threading.Thread(target=read, args=[feed]) for feed in feeds]
    for reader in readers:
        reader.start()
    home.steps(default={"ticks": 100, "tick": 0.2})
    for name in names:
        server.call("POST", f"/api/tasks/{name}/run")
    for reader in readers:
        reader.join()
    assert len(delays) == 4900
    for name, values in (
        ("49 sockets", delays),
        ("Chromium's page", browser.script("return delays")),
    ):
        at_most(
            f"from the agent's line to {name}, 10 tasks running (95th percentile)",
            statistics.quantiles(values, n=20)[-1] * 1000,
            100,
            "ms",
        )
    wait_for(lambda: not any(map(store.lease_holder, names)))
    for number in range(50_000):
        store.log(names[1], "reply", f"Line {number}.")
    start = time.perf_counter()
    browser.open(f"{server.url}/tasks/2")
    browser.wait("Line 49999.")
    at_most("opening a task with 50,000 events", (time.perf_counter() - start) * 1000, 1000, "ms")
    for feed in feeds:
        feed.close()
    time.sleep(2)

    def cpu_seconds():
        return (
            sum(
                int(path.read_text().split()[0])
                for path in Path(f"/proc/{server.child.pid}/task").glob("*/schedstat")
            )
            / 1e9
        )

    before = cpu_seconds()
    time.sleep(10)
    at_most("an idle server with a page open, of one core", (cpu_seconds() - before) * 10, 1, "%")
    browser.close()


def bench_repair(home):
    script = [sys.executable, shutil.copy(ROOT / "opencode_repair.py", home.root)]
    for form, version, times in (
        ("sqlite2", "2.2.5", 2),
        ("sqlite", "1.19.5", 2),
        ("json", "1.1.65", 1),
    ):
        captures.unpack(f"{version}-valid-thinking", home.root / "template")
        repairs = []
        for sessions in (1000, 50):
            flags = (
                "--format",
                form,
                "--sessions",
                sessions,
                "--parts",
                sessions * 100,
                "--template",
                home.root / "template/opencode.db",
            )
            path, manifest = generated(f"opencode-{form}-{sessions}", "opencode_store.py", *flags)
            data = ["--data-dir", path / "data/opencode"]
            if sessions == 1000:
                env = environment(home.root / form, path / "data/opencode", "http://127.0.0.1:9")
                peer = Run(
                    home,
                    programs.opencode(version),
                    "session",
                    "list",
                    *(["--standalone"] if form == "sqlite2" else []),
                    env=env,
                    cwd=path / "work/app-0",
                )
                words = (*data, "--list", "--json")
                ours, _ = race(
                    Run(home, *installed(home, "opencode-repair"), *words), peer, rounds=9
                )
                assert {
                    row["id"] for row in json.loads(ours.output) if row["health"] == "stuck"
                } == set(manifest["stuck"])
                faster(
                    f"`--list`, {form}, beside `opencode session list`", ours.time, peer.time, times
                )
                at_most(
                    "its memory, each process", ours.megabytes, 60, "MB", f"{peer.megabytes:.0f} MB"
                )
                repairs.append(
                    min(
                        (s for s in manifest["sessions"] if s["kind"] == "stuck"),
                        key=lambda s: s["parts"],
                    )
                )
                large = path
            else:
                # The same session, alone with this smaller store's.
                backup = json.loads(
                    home.run(
                        *script,
                        "--data-dir",
                        large / "data/opencode",
                        "--backup",
                        repairs[0]["id"],
                        "--json",
                    ).stdout
                )["backup_id"]
                shutil.copytree(
                    large / "data/opencode/repair-backups" / backup,
                    path / "data/opencode/repair-backups" / backup,
                )
        runs = []
        for store in (large, path):
            command = [*script, "--data-dir", store / "data/opencode"]
            runs.append(
                Run(
                    home,
                    *command,
                    "--repair",
                    repairs[0]["id"],
                    before=functools.partial(home.run, *command, "--restore", backup),
                )
            )
        race(*runs)
        for run, store in zip(runs, (large, path)):
            run.before()
            shutil.rmtree(store / "data/opencode/repair-backups")
        faster(
            f"one repair, {form}, beside a store of a twentieth the size",
            runs[0].time,
            runs[1].time,
            1 / 1.5,
        )


if __name__ == "__main__":
    every = [name[6:] for name in list(globals()) if name.startswith("bench_")]
    print(
        f"Python {sys.version.split()[0]}, {os.cpu_count()} cores\n\n| work | ours | peer | ratio | target | |\n|---|---|---|---|---|---|"
    )
    for chosen in sys.argv[1:] or every:
        with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Home(scratch)) as box:
            globals()[f"bench_{chosen}"](box)
