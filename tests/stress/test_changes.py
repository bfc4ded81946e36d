"""A change is whole, or did not happen, wherever it is killed or the disk fills.

After the fault comes the same command again, `undo`, or a listing. All must then be as that leaves
it after the whole change, or after none.

The points are a sample by SEED, which grows with STRESS. POINT takes those that it names, as
FAULT, FAULT:N or FAULT:N:WAY:

    POINT=kill:17:undo pytest 'tests/stress/test_changes.py::test_whole_or_nothing[rm]'
"""

import contextlib
import difflib
import json
import os
import random
import re
import shutil
import stat
import sys
import time
from pathlib import Path

import pytest
from support.home import ROOT, SEED, STRESS, Home, jsonl, record

POINT = os.environ.get("POINT", "")
TALK = "aaaaaaaa-1111-4111-8111-111111111111"
LISTING, UNDO = ("list", "--all", "--json"), ("undo",)

# The rows #########################################################################################

PROJECT = r"""
    git config core.checkStat minimal; git config core.trustctime false  # copies are not edits
    printf '.env\n' > .gitignore; echo '* text=auto' > .gitattributes
    for name in gone staged mine-staged mine-edited; do echo old > $name; done
    seq 9000 > large; git add .; git commit -qm Files
"""
WORK = r"""
    echo changed > README; seq 5000 >> large; rm gone; mkdir deep; echo new > deep/new
    echo key > key.pem; chmod 600 key.pem; printf 'a\r\n' > crlf; ln -s README link
    echo KEY > .env; echo first > staged; git add staged; echo second > staged
"""
OWN_EDITS = r"""
    echo mine > mine-staged; git add mine-staged; printf 'mine\r\n' > mine-edited
    chmod 600 mine-edited; echo MINE > .env; ln -s README mine-link
"""


def begin(home):
    """A task that has worked in its worktree, the user's own edits, and a damaged session."""
    home.run("sh", "-ec", PROJECT)
    home.steps({"bash": [WORK]})
    home.new("Go", "--worktree", "--run")
    home.run("sh", "-ec", OWN_EDITS)
    start = time.time() - 9999
    records = [
        record(("user", "assistant")[n % 2], f"turn{n}", home.project, start + 60 * n)
        | {"uuid": f"u{n}", "parentUuid": parent}
        for n, parent in enumerate((None, "u0", "lost", "u2"))
    ]
    first = home.transcript(home.conversation("Hi"))
    first.write_bytes(jsonl(*records))
    first.chmod(0o600)
    first.rename(first.with_stem(TALK))


def as_it_is(*words):
    return lambda world: words


def cleaning(world):
    world.home.orc("merge", 1, "--force")
    script = "echo other > README; git add README; echo changed > README"
    world.home.run("sh", "-ec", script, cwd=world.home.task()["directory"])
    return ("clean",)


def merging(world):
    """Only the last step of a merge is a transaction. test_project_delivery.py has the others."""
    world.home.orc("merge", 1, "--force"), world.home.orc("undo")
    world.home.run("rm", "-rf", ".git/orc/undo")
    return "merge", 1


def repairing_a_kept_one(world):
    world.home.orc("keep", TALK)
    return "repair", TALK


def importing(world):
    return "import", world.archives()[0]


def importing_over(world):
    world.home.orc(*importing(world))
    return "import", world.archives()[1]


CHANGES = {
    "rm": as_it_is("rm", 1, "--force"),
    "clean": cleaning,
    "rewind": as_it_is("rewind", 1, 1),
    "merge": merging,
    "repair": as_it_is("repair", TALK),
    "repair-kept": repairing_a_kept_one,
    "import-new": importing,
    "import-over": importing_over,
}
ROWS = [*CHANGES, *(f"undo-{name}" for name in CHANGES)]

# What is compared #################################################################################

ORCS_OWN = r"(project/\.orc|project/\.git/orc|home/\.local/share/orc)/"
# Not looked at: a cache, the backups that any listing updates, objects that nothing needs to name, and
# orc's own locks. The rows show an expired session.
NO_STATE = re.compile(
    r"home/\.cache|fake|bin|project/\.git/(objects|hooks|orc[^/]*\.lock)"
    r"|home/\.local/share/orc/backups-1"
    r"|home/\.local/share/orc/approvals-1"  # only added to; the rows show whether a task is approved
    rf"|{ORCS_OWN}(.*[./])?(lease|lock)"
)
JOURNAL = re.compile(r"(project/\.git/orc|home/\.local/share/orc)/undo/")
# Git is asked about its refs and indexes instead; the rest are its notes of what it last did.
ASKED_OF_GIT = re.compile(
    r"project/\.git/(worktrees/[^/]+/)?"
    r"(index|packed-refs|(refs|logs)/.*(?<!\.lock)|(ORIG|FETCH)_HEAD|COMMIT_EDITMSG|AUTO_MERGE)"
)
FOLDERS_THAT_COUNT = re.compile(r"tmp/.*|project/(?!\.git/|\.orc/).*|project/\.git/worktrees/[^/]+")
TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z")


def walk(folder, prefix=""):
    for entry in os.scandir(folder):
        name = prefix + entry.name
        if not NO_STATE.fullmatch(name):
            yield name, entry
            if entry.is_dir(follow_symlinks=False):
                yield from walk(entry.path, f"{name}/")


def read_disk(root):
    """Each path's mode and bytes, with nothing evened out."""
    found = {}
    for name, entry in walk(root):
        mode, text = entry.stat(follow_symlinks=False).st_mode, ""
        if stat.S_ISLNK(mode):
            text = os.readlink(entry.path)
        elif stat.S_ISREG(mode):
            text = Path(entry.path).read_bytes().decode("latin-1")
        found[name] = f"{stat.filemode(mode)}\n{text}"
    return found


def without_notices(log):
    """A line that a full disk cut short is no event either."""
    mode, *lines = log.split("\n")
    events = [mode]
    for line in lines:
        with contextlib.suppress(ValueError):
            if json.loads(line)["type"] != "notice":
                events.append(line)
    return "\n".join(events)


def files_of(disk):
    found = {}
    for name, text in disk.items():
        if JOURNAL.match(name) or ASKED_OF_GIT.fullmatch(name):
            continue
        if text.startswith("d") and not FOLDERS_THAT_COUNT.fullmatch(name):
            continue
        if re.match(ORCS_OWN, name):
            if name.endswith("/events.jsonl"):
                text = without_notices(text)
            if name.endswith(("/events.jsonl", "/state.yaml", "/marks.json")):
                text = TIME.sub("TIME", text)
        found[name] = text
    return found


def worktrees_of(disk):
    return [name for name in disk if re.fullmatch(r"project/\.claude/worktrees/[^./][^/]*", name)]


def differences(found, wanted):
    lines = []
    for name in sorted({*found, *wanted}):
        if name not in wanted or name not in found:
            lines.append(f"{name}: {'left over' if name in found else 'missing'}")
        elif found[name] != wanted[name]:
            diff = difflib.unified_diff(wanted[name].split("\n"), found[name].split("\n"), n=0)
            changed = [repr(line[:160]) for line in list(diff)[2:] if not line.startswith("@@")]
            lines.append(f"{name}: {' '.join(changed[:6])}")
    return lines


def copy_tree(source, target, linked):
    """With times, modes and hard links."""
    os.mkdir(target)
    for entry in os.scandir(source):
        path = f"{target}/{entry.name}"
        if entry.is_dir(follow_symlinks=False):
            copy_tree(entry.path, path, linked)
        elif entry.inode() in linked:
            os.link(linked[entry.inode()], path, follow_symlinks=False)
        elif "/.git/objects/" in entry.path and not entry.name.startswith("tmp"):
            os.link(entry.path, path)  # git never changes one
        else:
            linked[entry.inode()] = shutil.copy2(entry.path, path, follow_symlinks=False)
    shutil.copystat(source, target)


class World:
    """One home, always at the same path, and copies of it to go back to."""

    def __init__(self, folder):
        self.folder, self.home, self.rows = folder, Home(folder / "live"), {}
        # With one date, a commit has the same hash in every run.
        self.home.env.update(GIT_AUTHOR_DATE="1767225600 +0000")
        self.home.env.update(GIT_COMMITTER_DATE="1767225600 +0000")
        shutil.rmtree(self.home.project / ".git/hooks", ignore_errors=True)
        begin(self.home)
        self.save("beginning")

    def save(self, name):
        shutil.rmtree(self.folder / name, ignore_errors=True)
        copy_tree(self.home.root, self.folder / name, {})

    def restore(self, name):
        shutil.rmtree(self.home.root)
        copy_tree(self.folder / name, self.home.root, {})

    def archives(self):
        """Of a task in a clone, and of the same task after a follow-up."""
        paths = self.folder / "first.tar.gz", self.folder / "second.tar.gz"
        if not paths[1].exists():
            with contextlib.closing(Home(self.folder / "away")) as away:
                away.git("clone", "-q", self.home.project, away.root / "clone")
                away.project = away.root / "clone"
                away.steps({"bash": [WORK]}, {"write": {"more": "more\n"}})
                away.new("From afar", "--worktree", "--run")
                away.orc("export", 1, "-o", paths[0])
                away.orc("resume", 1, "--message", "More")
                away.orc("export", 1, "-o", paths[1])
        return paths

    def row(self, name):
        if name not in self.rows:
            self.rows[name] = Row(self, name)
        return self.rows[name]


class Row:
    """A command, the copies `before` and `after` it, and the points that it passes."""

    def __init__(self, world, name):
        self.world, self.home, self.name = world, world.home, name
        self.trace, self.outcomes = world.folder / "trace", {}
        if name in CHANGES:
            world.restore("beginning")
            self.words = CHANGES[name](world)
        else:
            world.restore(f"{world.row(name.removeprefix('undo-')).name} after")
            self.words = UNDO
        self.ways = {"again": self.words, "undo": UNDO, "list": LISTING}
        if self.words == UNDO:
            del self.ways["again"]
        world.save(f"{name} before")
        disk = read_disk(self.home.root)
        self.worktrees = worktrees_of(disk)
        done = self.run("kill", 0)
        assert done.returncode == 0, f"{name} fails with no fault: {done.text}"
        self.points = [line.split(" ", 1) for line in self.trace.read_text().splitlines()]
        world.save(f"{name} after")
        self.ends = [self.files(each) for each in (disk, read_disk(self.home.root))]

    def run(self, fault, at):
        self.world.restore(f"{self.name} before")
        self.trace.with_suffix(".unharmed").unlink(missing_ok=True)
        script = ROOT / "tests/support/faults.py"
        words = "--trace", self.trace, fault, at, "orc", *self.words
        return self.home.run(sys.executable, script, *words, code=None)

    def renamed(self, state, disk):
        """A worktree that the command makes has a random name."""
        new = [name for name in worktrees_of(disk) if name not in self.worktrees]
        for number, name in enumerate(map(os.path.basename, new)):
            state = {
                key.replace(name, f"NEW{number}"): text.replace(name, f"NEW{number}")
                for key, text in state.items()
            }
        return state

    def files(self, disk):
        return self.renamed(files_of(disk), disk)

    def git(self, *words, folder="project"):
        path = self.home.root / folder
        done = self.home.run("git", "--no-optional-locks", "-C", path, *words, code=None)
        return done.stdout if done.returncode == 0 else done.text

    def go_on(self, words):
        """What the command said, and all that is compared once it has run."""
        done = self.home.orc(*words, code=None)
        disk = read_disk(self.home.root)
        state = files_of(disk)
        if self.name == "merge":  # its first step takes a new snapshot of the same files
            state = {name: re.sub("snapshot: .*", "", text) for name, text in state.items()}
        for line in self.git("for-each-ref", "--format=%(refname) %(objectname)").splitlines():
            if not line.startswith("refs/orc/undo/"):
                state[f"ref {line.split()[0]}"] = line
        listed = self.git("worktree", "list", "--porcelain").strip().split("\n\n")
        state.update({each.split("\n")[0]: each for each in listed})
        for folder in ("project", *worktrees_of(disk)):
            flags = "--porcelain=v2", "--branch", "--untracked-files=all"
            state[f"git status in {folder}"] = self.git("status", *flags, folder=folder)
        listing = done if words == LISTING else self.home.orc(*LISTING, code=None)
        state["row errors"] = listing.stderr if listing.returncode else ""
        for row in json.loads(listing.stdout or "[]"):
            key = f"row {row['id']}"
            state[key] = state.get(key, "") + TIME.sub("TIME", json.dumps(row, indent=0))
        return done, self.renamed(state, disk)

    def outcome(self, end, words):
        """Of that command, with no fault, `before` or `after` the change."""
        if (end, words) not in self.outcomes:
            self.world.restore(f"{self.name} {end}")
            self.outcomes[end, words] = self.go_on(words)[1]
        return self.outcomes[end, words]

    def faults(self):
        """Every fault at every point, but for those that cannot differ from their neighbour's."""
        previous = None
        for at, (kind, call) in enumerate(self.points, 1):
            if previous not in ("reader", "sync"):
                yield "kill", at
            if kind in ("write", "sync", "git") or call.startswith(("rename", "replace")):
                yield "ENOSPC", at
            if kind == "git":
                for fault in ("ENOSPC-cut", "kill-locked", "kill-cut", "kill-checkout"):
                    yield fault, at
            previous = kind

    def judge(self, way, succeeded, is_midway):
        """Goes on in that way from what a fault left. Gives what is wrong, in lines."""
        words = self.ways[way]
        done, state = self.go_on(words)
        finished = "Finished the interrupted" in done.stderr
        rolled_back = "Rolled back the interrupted" in done.stderr
        accepted = [] if rolled_back else [("after", words)]
        if not finished and not succeeded:
            accepted.append(("before", words))
            if way == "undo" and self.words != UNDO:  # rolling back may be all that it does
                accepted.append(("before", LISTING))
        if not accepted:
            return [f"it was done, and then: {done.stderr.strip()}"]
        if any(state == self.outcome(*each) for each in accepted):
            if is_midway and not finished and not rolled_back:
                return [f"nothing is said of the interrupted change: {done.text.strip()!r}"]
            return []
        diffs = {each: differences(state, self.outcome(*each)) for each in accepted}
        end, then = nearest = min(diffs, key=lambda each: len(diffs[each]))
        heading = f"it said {done.text.strip()[:300]!r}" if way != "list" else repr(done.stderr)
        return [heading, f"differs from `{then[0]}` {end} the change in:", *diffs[nearest][:12]]

    def attempt(self, fault, at, ways, seen):
        """Yields for each way taken what is wrong with it, or an empty text."""

        def report(way, lines):
            call = self.trace.read_text().splitlines()[-1].split(" ", 1)[1]
            text = "\n    ".join([f"{self.name}: POINT={fault}:{at}:{way} at `{call}`", *lines])
            return text.replace(f"{self.home.root}/", "") if lines else ""

        try:
            done = self.run(fault, at)
        except AssertionError as error:  # a traceback
            yield report(ways[0], [str(error)])
            return
        if self.trace.with_suffix(".unharmed").exists():  # so it is the next point's fault
            return
        if fault.startswith("ENOSPC") and done.returncode:
            if done.returncode != 1 or not re.search(r"(?i)no space left|disk is full", done.text):
                said = f"exit {done.returncode}, {done.stderr.strip()!r}"
                yield report(ways[0], [f"the full disk is not named: {said}"])
        disk = read_disk(self.home.root)
        key = hash((done.returncode == 0, frozenset(disk.items())))
        if key in seen:
            return
        seen.add(key)
        files, names = self.files(disk), {*self.ends[0], *self.ends[1]}
        is_midway = all(any(files.get(n) != end.get(n) for n in names) for end in self.ends)
        if ways[1:]:
            self.world.save("struck")
        for number, way in enumerate(ways):
            if number:
                self.world.restore("struck")
            try:
                lines = self.judge(way, done.returncode == 0, is_midway)
            except AssertionError as error:
                lines = [str(error)]
            yield report(way, lines)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    made = World(tmp_path_factory.mktemp("changes").resolve())
    yield made
    made.home.close()


def chosen(row):
    """The trials to make, each as a fault, a point and the ways to go on."""
    ways = list(row.ways)
    if POINT:
        fault, at, way = [*POINT.split(":"), "", ""][:3]
        points = [int(at)] if at else [n for each, n in row.faults() if each == fault]
        return [(fault, n, [way] if way else ways) for n in points]
    rng = random.Random(row.name + SEED)
    faults = list(row.faults())
    if STRESS == 1:  # the other faults often miss, which would waste so small a sample
        faults = [each for each in faults if each[0] in ("kill", "ENOSPC", "kill-locked")]
    sample = rng.sample(faults, min(2 * STRESS, len(faults)))
    return [(fault, at, [rng.choice(ways)]) for fault, at in sample]


@pytest.mark.parametrize("name", ROWS)
def test_whole_or_nothing(world, name):
    row, seen = world.row(name), set()
    assert row.ends[0] != row.ends[1], f"{name} changes nothing"
    trials = chosen(row)
    results = [result for trial in trials for result in row.attempt(*trial, seen)]
    failures = list(filter(None, results))
    summary = f"{name}: {len(row.points)} points, {len(trials)} faults, {len(results)} ways on"
    print(f"\n{summary}")
    assert results or POINT
    if failures:
        pytest.fail("\n".join([f"{summary}, {len(failures)} wrong", *failures]), pytrace=False)


@pytest.mark.parametrize("name", CHANGES)
def test_undo_gives_back_every_byte_and_mode(world, name):
    """orc's own records may tell of the detour; nothing else does."""
    row = world.row(name)
    found, wanted = (
        {key: text for key, text in state.items() if not re.match(f"{ORCS_OWN}|ref refs/orc/", key)}
        for state in (row.outcome("after", UNDO), row.outcome("before", LISTING))
    )
    lines = differences(found, wanted)
    assert not lines, "\n".join(lines)
