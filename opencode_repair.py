#!/usr/bin/env python3
"""opencode_repair: find OpenCode sessions that fail at every prompt, back them up, and mend them.

Start it with no arguments, or with --help. One file, standard library only.

Each section has one job and uses only the sections above it.

Plumbing:
    Basics        the error type, foreign JSON, time
    Text          widths, wrapping, and text made safe for a terminal or a shell (pure)
    Files         quick reads, safe writes
    Processes     who has a file open

OpenCode's data:
    Model         records, a session's history, findings and edits (pure)
    Storage       what every kind of store offers
    JSON files    the store of OpenCode up to 1.1
    Database      a SQLite file: reading beside a client, damage, and replacing its content
    Tables        the store of OpenCode 1.2 to 1.19
    Translation   OpenCode 2's rows as records, and back (pure)
    New tables    the store of OpenCode 2
    Data folder   which store holds a session

Finding what is wrong:
    Refusals      which errors are refusals, in each provider's words (pure)
    Request       what a client would send of a history, and what was last refused (pure)
    Rules         one function for each cause (pure; table: RULES)
    Diagnosis     a session's health, and the edits that mend it (pure)
    Scan          the health of every session, on every core

Mending it:
    Backups       snapshot, verify, list, prune
    Repair        back up, apply, check, roll back, restore, log
    Shrink        what takes a database's room, a smaller copy, and the way back
    Loading       having the installed OpenCode load a session

Interfaces:
    Screens       the four screens' `update` and `view` (pure)
    Console       lines of output, and commands to paste
    Terminal      the screens in curses
    Commands      one short function for each flag
    Command line  the flags (table: COMMANDS), `main`
"""

import sys

# The whole file keeps to syntax that Python 3.6 can parse, so that this line is reached.
if sys.version_info < (3, 9):
    sys.exit("opencode_repair needs Python 3.9 or newer; this is " + sys.version.split()[0] + ".")

import argparse
import base64
import codecs
import contextlib
import errno
import fcntl
import functools
import gc
import itertools
import json
import operator
import os
import re
import select
import shlex
import shutil
import signal
import sqlite3
import time
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    BinaryIO,
    Callable,
    ClassVar,
    NamedTuple,
    NoReturn,
    Optional,
    TextIO,
    TypeVar,
    Union,
)

if TYPE_CHECKING:
    import curses

__all__ = ["main"]
__version__: str = "0.1.0"  # needs Python 3.9 or newer (Python 2 stops here and shows this)


# Basics ###########################################################################################

Json = dict[str, Any]
T = TypeVar("T")
Progress = Callable[[str, int, int], None]  # what is being done, how much of it, and of how much

DAY = 86_400
MB = 1024 * 1024
IS_MACOS = sys.platform == "darwin"


class RepairError(Exception):
    """A failure told in words: the cause, then the next step."""


EXPECTED = (RepairError, OSError, sqlite3.Error)


def explain(error: BaseException) -> str:
    if isinstance(error, sqlite3.Error):
        advice = "Close OpenCode" if "locked" in str(error) else "Check its space and permissions"
        return f"the database answered: {error}. {advice}, then try again."
    if not isinstance(error, OSError):
        return str(error)
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    advice = "Free some space" if full else "Check its owner and permissions"
    return f"{error.filename or 'system error'}: {error.strerror}. {advice}, then try again."


def member(record: Any, key: str, kind: type[T]) -> T:
    """`record[key]` of foreign JSON if it has that type, else the type's empty value."""
    value = record.get(key) if isinstance(record, dict) else None
    return value if isinstance(value, kind) else kind()


def filled(record: Json, **defaults: Any) -> Json:
    """The record, with a default for each field that is missing or of another type."""
    for name, default in defaults.items():
        if not isinstance(record.get(name), type(default)):
            record = {**record, name: default}
    return record


def omitting(record: Json, *names: str) -> Json:
    return {name: value for name, value in record.items() if name not in names}


scan_json: Callable[[str, int], tuple[Any, int]] = vars(json.JSONDecoder())["scan_once"]


def parse_exactly(text: str) -> Any:
    """One JSON value with nothing around it. A scan would feel what `json.loads` adds to this."""
    try:
        value, end = scan_json(text, 0)
    except StopIteration:
        raise ValueError("it is not JSON") from None
    if end != len(text):
        raise ValueError("it has a leftover tail")
    return value


def parse_object(data: Any) -> Optional[Json]:
    """A JSON object, or None for anything else."""
    if isinstance(data, bytes):
        data = data.decode(errors="replace").removeprefix("\ufeff")
    if not isinstance(data, str):
        return None
    try:
        value = parse_exactly(data.strip(" \t\r\n"))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def encode_json(value: Any, indent: Optional[int] = None) -> bytes:
    """As OpenCode writes it: raw UTF-8, with half of a surrogate pair escaped."""
    separators = (",", ": " if indent else ":")
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=separators)
    return text.encode(errors="backslashreplace")


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def timestamp(milliseconds: int) -> str:
    whole, part = divmod(min(max(milliseconds, 0), 253_402_300_799_000), 1000)
    return time.strftime(f"%Y-%m-%dT%H:%M:%S.{part:03}Z", time.gmtime(whole))


def local_date(milliseconds: int) -> str:
    seconds = min(max(milliseconds, 0) // 1000, 2**37)
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


# Text #############################################################################################


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size_text(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 1000 or unit == "GB":
            break
        size /= 1000
    return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"


# Control characters, line separators, overrides of the text's direction, and halves of a pair.
UNSAFE = "[\0-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: str) -> str:
    """Text that cannot command a terminal. Line breaks and tabs stay."""
    return text if text.isprintable() else re.sub(UNSAFE, "\ufffd", text.replace("\r\n", "\n"))


def composed(text: str) -> str:
    """One spelling for accents. On macOS both name the same folder."""
    return unicodedata.normalize("NFC", text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


@functools.lru_cache(maxsize=4096)
def character_width(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def width(text: str) -> int:
    """The terminal cells that printable text takes."""
    return len(text) if text.isascii() else sum(map(character_width, text))


def prefix_within(text: str, cells: int) -> str:
    if text.isascii():
        return text[: max(cells, 0)]
    for index, character in enumerate(text):
        cells -= character_width(character)
        if cells < 0:
            return text[:index]
    return text


def clip(text: str, cells: int) -> str:
    if prefix_within(text, cells) == text:
        return text
    return prefix_within(text, cells - 1) + "…" if cells > 0 else ""


def pad(text: str, cells: int) -> str:
    text = clip(text, cells)
    return text + " " * (cells - width(text))


def wrap(text: str, cells: int) -> list[str]:
    """One line of printable text as lines of that width, broken at spaces where there are any."""
    lines = []
    while text:
        line = prefix_within(text, cells) or text[0]
        if len(line) < len(text) and text[len(line)] != " " and " " in line.strip():
            line = line.rpartition(" ")[0]
        lines.append(line)
        text = text[len(line) :].lstrip(" ")
    return lines


def shell_line(*words: str) -> str:
    def quoted(word: str) -> str:
        if word.isprintable():
            return shlex.quote(word)
        return "$'" + "".join(f"\\{b:03o}" for b in word.encode(errors="backslashreplace")) + "'"

    return " ".join(map(quoted, words))


# Files ############################################################################################

RECORD_LIMIT = 2048 * MB
SCAN_LIMIT = 48 * MB  # judging a record takes several times its size in memory
READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK  # a named pipe in a file's place must not hang us


def read_bytes(path: str, folder: Optional[int] = None, limit: int = RECORD_LIMIT) -> bytes:
    """In three system calls for a small file: a scan reads a hundred thousand of them."""
    descriptor = os.open(path, READ_FLAGS, dir_fd=folder)
    try:
        data = os.read(descriptor, 65536)
        if len(data) < 65536:
            return data
        if os.fstat(descriptor).st_size > limit:
            raise RepairError(f"{path} is over {limit // MB} MB. Move it out of the folder.")
        with open(descriptor, "rb", closefd=False) as file:
            return data + file.read()
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def opened(folder: str) -> Iterator[int]:
    """A folder's descriptor. Opening names from it spares the walk along their whole paths."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def pipe() -> Iterator[tuple[BinaryIO, BinaryIO]]:
    reading, writing = os.pipe()
    with open(reading, "rb", 0) as source, open(writing, "wb", 0) as sink:
        yield source, sink


def list_folder(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except (FileNotFoundError, NotADirectoryError):
        return []


def write_new(path: str, data: bytes, mode: int = 0o600, *, barrier: bool = False) -> None:
    """A synced file. On macOS only a `barrier` takes that, and all before it, to the disk."""
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            if barrier and hasattr(fcntl, "F_FULLFSYNC"):
                with contextlib.suppress(OSError):  # not every file system has it
                    fcntl.fcntl(file, fcntl.F_FULLFSYNC)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def write_atomic(path: str, data: bytes) -> None:
    """Only for callers that hold the data folder's lock: the temporary name is fixed."""
    write_new(f"{path}.tmp", data, barrier=True)
    os.replace(f"{path}.tmp", path)


def digest(data: bytes) -> str:
    import hashlib  # slow to load, and a listing does not need it

    return hashlib.sha256(data).hexdigest()


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


# Processes ########################################################################################

PROC = "/proc"
OWN_COMMAND = r"[^\0]*[Pp]ython[^\0]*\0(-\w+\0)*([^\0]*/)?opencode[-_]repair(\.py)?\0"


def program_output(*words: str) -> str:
    import subprocess

    return os.fsdecode(subprocess.run(words, capture_output=True, check=False).stdout)


def open_files(pid: str) -> Iterator[str]:
    with contextlib.suppress(OSError):
        for name in os.listdir(f"{PROC}/{pid}/fd"):
            with contextlib.suppress(OSError):
                yield os.readlink(f"{PROC}/{pid}/fd/{name}")


def users_of(files: list[str], folder: str = "") -> dict[int, str]:
    """The command of each process that has one of the files open, or one in the folder.

    This program is never among the processes.
    """
    commands = {}
    if os.path.isdir(f"{PROC}/self/fd"):
        for pid in filter(str.isdigit, os.listdir(PROC)):
            with contextlib.suppress(OSError):
                if any(p in files or (folder and is_within(p, folder)) for p in open_files(pid)):
                    commands[pid] = os.fsdecode(read_bytes(f"{PROC}/{pid}/cmdline"))
    elif files or list_folder(folder):  # without lsof either, any process named opencode counts
        files = files + [f"{folder}/{name}" for name in list_folder(folder)]
        lsof = shutil.which("lsof")
        words = [lsof, "-t", "--", *files] if lsof else ["pgrep", "-x", "opencode"]
        for pid in program_output(*words).split():
            line = program_output("ps", "-ww", "-o", "command=", "-p", pid)
            commands[pid] = "".join(f"{word}\0" for word in line.split())
    own = {p for p, line in commands.items() if re.match(OWN_COMMAND, line)}
    own.add(str(os.getpid()))
    return {int(pid): line for pid, line in commands.items() if pid not in own}


def is_service(command: str) -> bool:
    return "\0serve\0" in command and "\0--service\0" in command


def refuse_if_running(users: dict[int, str]) -> None:
    for pid, command in users.items():
        if is_service(command):
            problem = f"OpenCode is running as a background service (pid {pid})"
            raise RepairError(f"{problem}. Stop it, and then try again: opencode service stop")
    if users:
        raise RepairError(
            f"OpenCode is running (pid {min(users)}). Close OpenCode; then try again."
        )


# Model ############################################################################################

# The client's behaviour changed four times. Each letter stands for the versions from that one on.
CLIENTS = {"A": "1.0.185", "B": "1.1.65", "C": "1.2.27", "D": "1.19.5", "E": "2.2.5"}
ANY_CLIENT = "".join(CLIENTS)
NOT_JSON = object()  # stands for a session's JSON column that cannot be parsed
CONTENT = ("reasoning", "text", "tool")  # the types of part that a reply is made of
# In a part's metadata: the refusals that a repair has answered. A refusal stays in storage, and
# this tells it from a later one with the same words.
REPAIR_NOTE = "opencodeRepair"
MISSHAPEN = "misshapen"  # marks a record whose stored form lacks what OpenCode 2 insists on
CARRIED_OVER = "CarriedOverError"  # met by OpenCode 1; an upgrade kept nothing of it but its words
RECORD_ID = re.compile(r"\w[\w.-]{0,199}\Z", re.ASCII)  # safe as a file's name


class Key(NamedTuple):
    """A record's place. Parents: a session's project, a message's session, a part's message."""

    kind: str  # session, message or part; among OpenCode 2's rows also blob and blob_ref
    parent: str
    id: str


Records = dict[Key, Optional[Json]]  # None: it cannot be read. Each is without its ids.


class Edit(NamedTuple):
    key: Key
    value: Optional[Json]  # None deletes the record


class Part(NamedTuple):
    key: Key
    type: str  # empty if it cannot be read
    data: Json

    @property
    def text(self) -> str:
        return member(self.data, "text", str)

    @property
    def state(self) -> Json:
        return member(self.data, "state", dict)

    @property
    def metadata(self) -> Json:
        return member(self.data, "metadata", dict)

    def changed(self, **fields: Any) -> Edit:
        return Edit(self.key, {**self.data, **fields})


class Message(NamedTuple):
    key: Key
    role: str  # empty if it cannot be read
    created: int
    data: Json
    parts: list[Part]

    @property
    def model(self) -> str:
        source = member(self.data, "model", dict) if self.role == "user" else self.data
        return f"{source.get('providerID')}/{source.get('modelID')}"

    @property
    def error(self) -> Json:
        return member(self.data, "error", dict)

    @property
    def is_finished_summary(self) -> bool:
        data = self.data
        return data.get("summary") is True and bool(data.get("finish")) and not data.get("error")

    def steps(self) -> list[list[Part]]:
        """The client sends each step of a reply as a message of its own."""
        steps: list[list[Part]] = [[]]
        for part in self.parts:
            if part.type == "step-start":
                steps.append([])
            elif part.type in CONTENT:
                steps[-1].append(part)
        return [step for step in steps if step]


class Setting(NamedTuple):
    """What a diagnosis needs to know besides the records."""

    client: str  # the oldest of CLIENTS that can be the one in use
    now: int
    directory_exists: bool = True
    new_directory: Optional[str] = None
    left_behind: bool = False  # in an older store, beside a newer one that lacks it
    damage: Optional[str] = None  # what SQLite says of a damaged database
    half_written: bool = False  # by a repair or restore that was killed
    broken_diff: Optional[str] = None  # its session_diff file, if a crash has spoilt that


class History:
    """A session's records, in the client's order."""

    def __init__(self, records: Records, setting: Setting) -> None:
        self.records, self.setting = records, setting
        self.messages: list[Message] = []
        parts: dict[str, list[Part]] = {}
        created = 0
        for key, data in records.items():
            if key.kind == "part":
                part = Part(key, data["type"] if data else "", data or {})
                parts.setdefault(key.parent, []).append(part)
            elif key.kind == "message":
                created = member(member(data, "time", dict), "created", int) or created
                role, own = data["role"] if data else "", parts.setdefault(key.id, [])
                self.messages.append(Message(key, role, created, data or {}, own))
            else:
                self.key, self.session = key, data or {}
        for own in parts.values():
            own.sort()
        self.messages.sort(key=lambda message: message.key.id)
        if setting.client >= "C":
            self.messages.sort(key=lambda message: message.created)

    def parts(self) -> list[Part]:
        return [part for message in self.messages for part in message.parts]

    def edited(self, edits: Iterable[Edit]) -> "History":
        records = dict(self.records)
        for key, value in edits:
            if value is None:
                records.pop(key, None)
            else:
                records[key] = value
        return History(records, self.setting)


# The few fields that tell whether a session needs a closer look. Plain tuples, for speed.
# Its id, and (role, time.created, error, providerID, modelID); files need not tell the last two:
MessageOutline = tuple[str, Sequence[Any]]
# Of each part but the steps' marks: its message's id, its own id or place, and
# (type, callID, tool, text, state, metadata), where the state is True if it is known to be sound:
PartOutline = tuple[str, Any, Sequence[Any]]
Outline = tuple[list[MessageOutline], list[PartOutline]]
Vet = Callable[[list[MessageOutline]], None]  # raises if the parts are not worth outlining


class Finding(NamedTuple):
    rule: str
    message: Optional[str]
    part: Optional[str]
    explanation: str
    plan: str  # the edits in words, beginning with the only verb that `in_the_past` changes
    edits: Sequence[Edit] = ()
    clients: str = ANY_CLIENT  # those that meet it
    manual: bool = False  # it takes a flag that was not given; `plan` names it
    rewords: Sequence[Key] = ()  # the parts whose words it may cut or add to

    def to_json(self) -> Json:
        said = {"explanation": self.explanation, "edit": self.plan}
        return {"rule": self.rule, "message": self.message, "part": self.part, **said}


class Session(NamedTuple):
    """One row of the list."""

    id: str
    title: str
    directory: str
    parent_id: Optional[str]
    created: int
    updated: int
    store: str
    client: str = ""  # as its store and its own record tell; empty if that record needs a look
    messages: int = 0
    reasoning_parts: int = 0
    health: str = ""  # stuck, at_risk, healthy or not_examined; empty until it is scanned
    problem: Optional[str] = None
    repairable: bool = False  # whether a repair has something to do, and needs no further flag

    def to_json(self) -> Json:
        fields = self._asdict()
        del fields["client"]
        fields["created_at"] = timestamp(fields.pop("created"))
        fields["updated_at"] = timestamp(fields.pop("updated"))
        return fields


def stuck_first(sessions: Iterable[Session]) -> list[Session]:
    return sorted(sessions, key=lambda each: (each.health != "stuck", -each.updated, each.id))


def has_words(text: str, query: str) -> bool:
    folded = composed(text.casefold())
    return all(word in folded for word in composed(query.casefold()).split())


def readable(key: Key, data: Optional[Json]) -> Optional[Json]:
    """The record if it has the one field that the client switches on."""
    if key.kind == "part":
        return data if data and isinstance(data.get("type"), str) and data["type"] else None
    if key.kind == "message":
        return data if data and data.get("role") in ("user", "assistant") else None
    return data or None


# Storage ##########################################################################################

Raw = Union[bytes, Json]  # a file's bytes, or a row's columns
Snapshot = dict[Key, Raw]
Changes = dict[Key, Optional[Raw]]
Check = Callable[[Snapshot], None]  # raises if what was written is not what was meant
BACKUP_FIELD = "repairBackup"


def changes_between(old: Snapshot, new: Snapshot) -> Changes:
    return {key: new.get(key) for key in {**old, **new} if old.get(key) != new.get(key)}


class Storage:
    """One place where OpenCode keeps sessions. `name` is its path from the data folder."""

    generation = 1  # OpenCode's major version

    def __init__(self, name: str, path: str) -> None:
        self.name, self.path = name, path

    def sessions(self, only: Optional[str] = None) -> list[Session]:
        raise NotImplementedError

    def row(self, session_id: str, data: Optional[Json]) -> Session:
        times = member(data, "time", dict)
        usual = data and NOT_JSON not in data.values() and not data.get("revert")
        return Session(
            id=session_id,
            title=member(data, "title", str) if data else "(unreadable session file)",
            directory=member(data, "directory", str),
            parent_id=member(data, "parentID", str) or None,
            created=member(times, "created", int),
            updated=member(times, "updated", int),
            store=self.name,
            client=self.client(data) if data and usual else "",
        )

    def read(self, session_id: str) -> Snapshot:
        raise NotImplementedError

    def outline(self, session_id: str, vet: Vet) -> Outline:
        """It raises at anything unusual; `read` copes with that."""
        raise NotImplementedError

    def largest_record(self, session_id: str) -> int:
        raise NotImplementedError

    def decode(self, key: Key, raw: Raw) -> Optional[Json]:
        raise NotImplementedError

    def encode(self, session_id: str, key: Key, value: Json, old: Optional[Raw]) -> Raw:
        raise NotImplementedError

    def records(self, snapshot: Snapshot) -> Records:
        return {key: self.decode(key, raw) for key, raw in snapshot.items()}

    def stored(self, history: History, old: Snapshot, before: Records) -> Snapshot:
        """The history in this store's form. What is still as in `before` keeps its bytes."""
        new: Snapshot = {}
        for key, value in history.records.items():
            if key in before and value is before[key]:
                new[key] = old[key]
            else:
                new[key] = self.encode(history.key.id, key, value or {}, old.get(key))
        return new

    def write(self, session_id: str, old: Snapshot, new: Snapshot, check: Check) -> None:
        """All of it or none, provided that the session still is `old`."""
        raise NotImplementedError

    def client(self, session: Json) -> str:
        raise NotImplementedError

    def with_backup_id(self, session: Json, backup_id: str) -> Json:
        raise NotImplementedError

    def copy_session(self, session_id: str, folder: str) -> None:
        """Make a data folder that holds this session alone."""
        raise NotImplementedError

    def is_half_written(self, session_id: str) -> bool:
        return False

    def is_unexaminable(self, session_id: str) -> bool:
        return False

    def damage(self) -> Optional[str]:
        """Damage that a repair can mend. It raises at any other."""
        return None


def outlined(part: Json) -> Sequence[Any]:
    get = part.get
    return part["type"], get("callID"), get("tool"), get("text"), get("state"), get("metadata")


def changed_meanwhile() -> RepairError:
    return RepairError("the session changed meanwhile, so nothing was written. Try again.")


# JSON files #######################################################################################

# In a file as OpenCode indents it, a cut, a run of NUL or a leftover tail shows without a parse.
# So these parse little more than the fields of an outline.
MESSAGE_START = re.compile(rb'\n  "role": "(\w+)",\n  "time": \{\n    "created": (\d+)[,\n]')
ESCAPED_HALF = re.compile(rb"\\u[dD]")  # OpenCode escapes nothing else so
COMPLETED_CALL = b',\n  "state": {\n    "status": "completed",\n    "input": {'
CALL_TIMES = re.compile(rb'\n    "time": \{\n      "start": \d+,\n      "end": \d+\n    }\n  }\n}')


def is_whole(raw: bytes) -> bool:
    return raw.find(b"\n}") == len(raw) - 2 and 0 not in raw


def message_fields(raw: bytes) -> Sequence[Any]:
    start = MESSAGE_START.search(raw)
    if not start or not is_whole(raw):
        raise ValueError("it is not as OpenCode writes it")
    error = json.loads(raw)["error"] if b'\n  "error"' in raw else None
    return start[1].decode(), int(start[2]), error, None, None


def part_fields(raw: bytes) -> Optional[Sequence[Any]]:
    """None for a step's mark. Those are half of the files, and tools' output most of the bytes."""
    kind = raw.find(b'\n  "type": "', 0, 256)
    if kind < 0 or not is_whole(raw):
        raise ValueError("it is not as OpenCode writes it")
    if raw[kind + 12 : kind + 17] == b"step-":
        return None
    if ESCAPED_HALF.search(raw):
        raise ValueError("it may hold half an emoji")
    state = raw.find(COMPLETED_CALL, 0, 512)
    # Attachments would come after a call's times.
    if state > 0 and CALL_TIMES.search(raw, len(raw) - 96) and b'\n    "output": "' in raw:
        raw = raw[:state] + b',"state":true}'
    return outlined(parse_exactly(raw.decode()))


def is_record_key(fields: Any) -> bool:
    """Whether three values from a file are safe to make a path of."""
    if not isinstance(fields, list) or len(fields) != 3:
        return False
    is_name = re.compile(r"[^./\0][^/\0]{0,249}").fullmatch
    safe = all(isinstance(field, str) and is_name(field) for field in fields)
    return safe and fields[0] in ("session", "message", "part", "blob", "blob_ref")


class JsonFiles(Storage):
    """OpenCode up to 1.1: a file for each record."""

    def file(self, key: Key) -> str:
        return f"{self.path}/{key.kind}/{key.parent}/{key.id}.json"

    def keys(self, kind: str, parent: str) -> list[Key]:
        names = list_folder(f"{self.path}/{kind}/{parent}")
        return [Key(kind, parent, n[:-5]) for n in names if n.endswith(".json") and n[0] != "."]

    def session_keys(self, only: Optional[str]) -> list[Key]:
        projects = list_folder(f"{self.path}/session")
        if only is None:
            keys = [key for project in projects for key in self.keys("session", project)]
        else:
            places = (Key("session", project, only) for project in projects)
            keys = [key for key in places if os.path.exists(self.file(key))]
        newest: dict[str, Key] = {}
        for key in (key for key in keys if RECORD_ID.match(key.id)):
            # OpenCode can leave a second file behind when it moves a session to another project.
            other = newest.setdefault(key.id, key)
            if other != key:
                newest[key.id] = max(key, other, key=lambda k: os.path.getmtime(self.file(k)))
        return list(newest.values())

    def sessions(self, only: Optional[str] = None) -> list[Session]:
        rows = []
        for key in self.session_keys(only):
            data = None
            with contextlib.suppress(OSError, RepairError):  # the scan says why
                data = parse_object(read_bytes(self.file(key)))
            rows.append(self.row(key.id, data))
        return rows

    def record_keys(self, session_id: str) -> Iterator[Key]:
        yield from self.session_keys(session_id)
        for message in self.keys("message", session_id):
            yield message
            yield from self.keys("part", message.id)

    def read(self, session_id: str) -> Snapshot:
        snapshot: Snapshot = {}
        for key in self.record_keys(session_id):
            with contextlib.suppress(FileNotFoundError):  # a running client has removed it
                snapshot[key] = read_bytes(self.file(key))
        return snapshot

    def largest_record(self, session_id: str) -> int:
        sizes = [0]
        for key in self.record_keys(session_id):
            with contextlib.suppress(FileNotFoundError):
                sizes.append(os.path.getsize(self.file(key)))
        return max(sizes)

    def outline(self, session_id: str, vet: Vet) -> Outline:
        with opened(f"{self.path}/message/{session_id}") as folder:
            messages = [
                (name[:-5], message_fields(read_bytes(name, folder, SCAN_LIMIT)))
                for name in os.listdir(folder)
            ]
        vet(messages)
        parts = []
        with opened(f"{self.path}/part") as folder:
            for message, _ in messages:
                for name in os.listdir(f"{self.path}/part/{message}"):
                    fields = part_fields(read_bytes(f"{message}/{name}", folder, SCAN_LIMIT))
                    if fields:
                        parts.append((message, name[:-5], fields))
        return messages, parts

    def decode(self, key: Key, raw: Raw) -> Optional[Json]:
        return readable(key, parse_object(raw) if isinstance(raw, bytes) else None)

    def encode(self, session_id: str, key: Key, value: Json, old: Optional[Raw]) -> Raw:
        ids = {"id": key.id, "projectID" if key.kind == "session" else "sessionID": key.parent}
        if key.kind == "part":
            ids.update(sessionID=session_id, messageID=key.parent)
        return encode_json({**value, **ids} if "id" in value else {**ids, **value}, indent=2)

    def client(self, session: Json) -> str:
        version = [int(n) for n in re.findall(r"\d{1,9}", member(session, "version", str))[:3]]
        return "B" if version >= [1, 1, 65] else "A"

    def with_backup_id(self, session: Json, backup_id: str) -> Json:
        return {**session, BACKUP_FIELD: backup_id}

    def journal(self, session_id: str) -> str:
        return f"{self.path}/.repair-{session_id}"

    def is_half_written(self, session_id: str) -> bool:
        return os.path.exists(f"{self.journal(session_id)}/plan.json")

    def write(self, session_id: str, old: Snapshot, new: Snapshot, check: Check) -> None:
        if self.read(session_id) != old:
            raise changed_meanwhile()
        self.stage(session_id, old, new)
        try:
            self.finish(session_id)
            check(self.read(session_id))
        except EXPECTED:
            touched = changes_between(old, new)
            paths = {key: self.file(key) for key in touched}
            now: Snapshot = {key: read_bytes(p) for key, p in paths.items() if os.path.exists(p)}
            self.stage(session_id, now, {key: old[key] for key in touched if key in old})
            self.finish(session_id)
            raise

    def stage(self, session_id: str, old: Snapshot, new: Snapshot) -> None:
        """Write the new files aside, and then the plan. From there on only renames are left."""
        folder, batch, steps = self.journal(session_id), os.urandom(4).hex(), []
        os.makedirs(folder, 0o700, exist_ok=True)
        try:
            for number, (key, raw) in enumerate(changes_between(old, new).items()):
                before, target = old.get(key), self.file(key)
                if isinstance(raw, bytes):
                    model = target if before is not None else self.path
                    write_new(f"{folder}/{batch}-{number}", raw, os.stat(model).st_mode & 0o666)
                was = digest(before) if isinstance(before, bytes) else None
                steps.append([*key, was, raw is not None and f"{batch}-{number}"])
            steps.sort(key=lambda step: not step[4])  # so that no record is ever without a file
            write_atomic(f"{folder}/plan.json", encode_json({"version": 1, "steps": steps}))
        finally:
            if not self.is_half_written(session_id):
                shutil.rmtree(folder, ignore_errors=True)

    def finish(self, session_id: str) -> bool:
        """Carry out a staged plan. Safe to repeat; a file that has changed since is left alone."""
        folder, pending = self.journal(session_id), self.is_half_written(session_id)
        plan = parse_object(read_bytes(f"{folder}/plan.json")) if pending else None
        for step in member(plan, "steps", list):
            if not is_record_key(step[:3] if isinstance(step, list) and len(step) == 5 else None):
                raise RepairError(f"{folder}/plan.json is damaged. Delete its folder.")
            target, (was, staged) = self.file(Key(*step[:3])), step[3:]
            present = digest(read_bytes(target)) if os.path.exists(target) else None
            if present == was and staged and str(staged) in os.listdir(folder):
                os.makedirs(os.path.dirname(target), exist_ok=True)
                os.replace(f"{folder}/{staged}", target)
            elif present == was and was and not staged:
                os.unlink(target)
                with contextlib.suppress(OSError):
                    os.rmdir(os.path.dirname(target))
        if pending:
            os.unlink(f"{folder}/plan.json")
        shutil.rmtree(folder, ignore_errors=True)
        return pending

    def project(self, project_id: str) -> Json:
        path = f"{self.path}/project/{project_id}.json"
        return (parse_object(read_bytes(path)) if os.path.exists(path) else None) or {}

    def copy_session(self, session_id: str, folder: str) -> None:
        keys = self.record_keys(session_id)
        for path in [*map(self.file, keys), f"{self.path}/migration"]:
            target = f"{folder}/storage/{os.path.relpath(path, self.path)}"
            if os.path.exists(path):
                os.makedirs(os.path.dirname(target), exist_ok=True)
                shutil.copyfile(path, target)


# Database #########################################################################################

NEWEST_MIGRATION = "20261030054400_job"  # of OpenCode 2.2.5
CHECKED_WHOLE = 16 * MB  # a larger file is only probed: a check reads all of it
DAMAGED = "The database file is damaged"


def quoted_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def is_damage(error: sqlite3.Error) -> bool:
    return "malformed" in str(error) and "JSON" not in str(error)


def bound(values: Iterable[Any]) -> tuple[list[str], list[Any]]:
    """Placeholders and values. Text goes as bytes, so that what is not UTF-8 stays as it was."""
    values = list(values)
    marks = ["CAST(? AS TEXT)" if isinstance(value, str) else "?" for value in values]
    return marks, [v.encode(errors="surrogateescape") if isinstance(v, str) else v for v in values]


def file_stamp(path: str) -> Optional[tuple[int, int, int]]:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def remove_database(path: str) -> None:
    for suffix in ("", "-wal", "-shm"):  # Apple's SQLite leaves the last two
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path + suffix)


def quietly(doing: str, done: int, total: int) -> None:
    """Progress that nobody watches."""


def connect(path: str, options: str) -> sqlite3.Connection:
    """Open a database with these URI options, in autocommit mode."""
    escaped = "".join(f"%{byte:02x}" for byte in os.fsencode(path))
    uri = f"file:{escaped}?{options}"
    connection = sqlite3.connect(uri, timeout=10, uri=True, isolation_level=None)
    connection.text_factory = operator.methodcaller("decode", "utf-8", "surrogateescape")
    return connection


def is_sound(path: str, progress: Progress) -> bool:
    """For a file that nobody else has open."""
    connection = connect(path, "immutable=1")
    with contextlib.closing(connection), watched(connection, progress, "Checking"):
        try:
            return connection.execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)]
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError:
            return False


@contextlib.contextmanager
def watched(connection: sqlite3.Connection, progress: Progress, doing: str) -> Iterator[None]:
    """Progress through one long statement. SQLite reports a Ctrl+C there as an error of its own."""
    connection.set_progress_handler(lambda: progress(doing, 0, 0), 100_000)
    try:
        yield
    except sqlite3.OperationalError as error:
        if "interrupted" in str(error):
            raise KeyboardInterrupt from None
        raise


class Database:
    """One SQLite file. `name` is its path from the data folder."""

    def __init__(self, folder: str, name: str) -> None:
        self.name, self.path = name, os.path.realpath(os.path.join(folder, name))
        self.connection: Optional[sqlite3.Connection] = None
        self.unlocked: Any = None  # the files' stamps, while they are read without a lock
        self.file: BinaryIO  # open only inside `alone`
        self.damage: Optional[str] = None
        self.lost_tables: Optional[list[str]] = None
        self.columns: dict[str, list[str]] = {}
        try:
            for (table,) in self.query("SELECT name FROM sqlite_master WHERE type = 'table'"):
                columns = self.query(f"PRAGMA table_info({quoted_name(table)})")
                self.columns[table] = [column[1] for column in columns]
            self.refuse_if_newer()
        except sqlite3.Error as error:
            if "locked" in str(error):
                raise RepairError(f"{self.path}: {explain(error)}") from None
            advice = f"If it is damaged: {self.salvage()}"
            raise RepairError(f"{self.path} cannot be read: {error}. {advice}") from None
        self.probe()

    def unknown_schema(self, sign: str) -> RepairError:
        advice = "It was left alone. A newer opencode_repair.py may know it."
        return RepairError(f"{self.path} has an unknown schema ({one_line(sign)}). {advice}")

    def refuse_if_newer(self) -> None:
        for table in self.columns:
            if re.fullmatch(r"session_v\d+", table) and table != "session_v2":
                raise self.unknown_schema(f"table {table} is newer than OpenCode {CLIENTS['E']}")
        if "id" in self.columns.get("migration", ()):
            for (name,) in self.query("SELECT id FROM migration WHERE id > ?", NEWEST_MIGRATION):
                raise self.unknown_schema(f"migration {name} is newer than OpenCode {CLIENTS['E']}")

    def stamps(self) -> Any:
        return file_stamp(self.path), file_stamp(f"{self.path}-wal")

    def reader(self) -> sqlite3.Connection:
        """Sees the WAL, and neither makes nor changes a file, as a plain `mode=ro` would."""
        if not self.connection:
            self.unlocked = _, wal = self.stamps()
            if not wal:
                self.connection = connect(self.path, "immutable=1")
            elif os.path.exists(f"{self.path}-shm"):
                self.connection, self.unlocked = connect(self.path, "mode=ro&readonly_shm=1"), None
            else:  # nobody has it open, so it needs no locks, and the WAL's index can be in memory
                self.connection = connect(self.path, "mode=ro&vfs=unix-none")
                self.connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            self.connection.execute("PRAGMA cache_size = 100")  # a scan reads each page once
        return self.connection

    def close(self) -> None:
        """It opens again when it is next used."""
        if self.connection:
            self.connection.close()
        self.connection = self.unlocked = None

    def steadily(self, read: Callable[[sqlite3.Connection], T]) -> T:
        """No lock keeps a starting client from writing under a reader, so such a read is redone."""
        for _ in range(20):
            try:
                result = read(self.reader())
                if not self.is_overtaken():
                    return result
            except sqlite3.DatabaseError:
                if not self.is_overtaken():
                    raise
            self.close()
        raise RepairError(f"{self.path} keeps changing while it is read. Try again.")

    def is_overtaken(self) -> bool:
        return self.unlocked is not None and bool(self.unlocked != self.stamps())

    def query(self, sql: str, *values: Any) -> list[Any]:
        return self.steadily(lambda connection: connection.execute(sql, values).fetchall())

    def rows(self, table: str, where: str = "1", *values: str) -> list[Json]:
        try:
            found = self.query(f"SELECT * FROM {table} WHERE {where}", *values)
        except sqlite3.DatabaseError as error:
            if not is_damage(error):
                raise
            self.damage = str(error)
            self.refuse_if_ruined()
            found = self.query(f"SELECT * FROM {table} NOT INDEXED WHERE {where}", *values)
        return [dict(zip(self.columns[table], row)) for row in found]

    def insert(self, table: str, row: Json, verb: str = "INSERT") -> None:
        names = [name for name in self.columns[table] if name in row]
        marks, values = bound(row[name] for name in names)
        columns = ", ".join(map(quoted_name, names))
        self.query(f"{verb} INTO {table} ({columns}) VALUES ({', '.join(marks)})", *values)

    def sizes(self, table: str) -> Iterator[tuple[Any, int]]:
        """Each row's session, if it has one, and the bytes in its columns."""
        columns = self.columns[table]
        owner = next((name for name in ("session_id", "aggregate_id") if name in columns), "NULL")
        size = " + ".join(f"ifnull(length(CAST({quoted_name(c)} AS BLOB)), 0)" for c in columns)
        return self.reader().execute(
            f"SELECT {owner}, {size} FROM {quoted_name(table)} NOT INDEXED"
        )

    def probe(self) -> None:
        """Touch the first page of every table and index; check a small file whole."""
        sources = [f"{quoted_name(table)} NOT INDEXED" for table in self.columns]
        indexes = self.query("SELECT name, tbl_name FROM sqlite_master WHERE type = 'index'")
        for index, table in indexes:
            column = quoted_name(self.query(f"PRAGMA index_info({quoted_name(index)})")[0][2] or "")
            sources += [f"{quoted_name(table)} INDEXED BY {quoted_name(index)} ORDER BY {column}"]
        questions = [f"SELECT 'ok' FROM {source} LIMIT 1" for source in sources]
        if os.path.getsize(self.path) <= CHECKED_WHOLE:
            questions.append("PRAGMA quick_check(1)")
        for question in questions:
            try:
                if self.query(question) not in ([], [("ok",)]):
                    self.damage = "database disk image is malformed"
            except sqlite3.Error as error:
                if is_damage(error):
                    self.damage = str(error)

    def salvage(self) -> str:
        saved = f"{self.path}.salvaged"
        line = f"{shell_line('sqlite3', self.path, '.recover')} | {shell_line('sqlite3', saved)}"
        return (
            f"close OpenCode, keep a copy of the file, and salvage it into a new one with: {line}"
        )

    def refuse_if_ruined(self) -> None:
        """Indexes can be made again from the tables. A table cannot."""
        if self.damage and self.lost_tables is None:
            self.lost_tables = [table for table in self.columns if not self.is_readable(table)]
        if self.lost_tables:
            problem = f"{DAMAGED} in table {one_line(self.lost_tables[0])}, which no repair mends"
            raise RepairError(f"{problem}. Nothing was changed. To go on, {self.salvage()}")

    def is_readable(self, table: str) -> bool:
        try:
            self.steadily(lambda _: sum(size for _, size in self.sizes(table)))
        except sqlite3.DatabaseError as error:
            if not is_damage(error):
                raise
            return False
        return True

    def copy_tables(
        self, target: str, where: Callable[[str], str], progress: Progress = quietly
    ) -> None:
        """A new database with this schema, and of each table the rows that `where` selects."""
        schema = self.query("SELECT type, name, sql FROM sqlite_master WHERE sql IS NOT NULL")
        write_new(target, b"", os.stat(self.path).st_mode & 0o777)
        with contextlib.closing(sqlite3.connect(target, isolation_level=None)) as copy:
            for pragma in ("page_size", "auto_vacuum", "user_version", "application_id"):
                copy.execute(f"PRAGMA {pragma} = {int(self.query(f'PRAGMA {pragma}')[0][0])}")
            copy.executescript("PRAGMA journal_mode = OFF; PRAGMA fullfsync = ON; BEGIN")
            for _, table, sql in sorted(s for s in schema if s[0] == "table"):
                if not table.startswith("sqlite_"):
                    copy.execute(sql)
                    self.copy_rows(copy, table, where(table), progress)
            if "sqlite_sequence" in self.columns:
                copy.execute("DELETE FROM sqlite_sequence")
                self.copy_rows(copy, "sqlite_sequence", "1", progress)
            with watched(copy, progress, "Indexing"):
                for _, _, sql in (s for s in schema if s[0] != "table"):
                    copy.execute(sql)
            copy.execute("COMMIT")
            copy.execute("PRAGMA journal_mode = WAL")

    def select(self, table: str, where: str) -> str:
        return f"SELECT * FROM {quoted_name(table)} NOT INDEXED WHERE {where}"

    def copy_rows(
        self, copy: sqlite3.Connection, table: str, where: str, progress: Progress
    ) -> None:
        name, doing = quoted_name(table), f"Copying {table}"
        for number, row in enumerate(self.reader().execute(self.select(table, where))):
            marks, fields = bound(row)
            copy.execute(f"INSERT INTO {name} VALUES ({', '.join(marks)})", fields)
            progress(doing, number, 0)

    def check_copy(self, path: str, where: Callable[[str], str], progress: Progress) -> None:
        """The copy is sound, and has every row that it was meant to have."""
        if not is_sound(path, progress):
            raise RepairError("the new database is not sound. Nothing changed. Check the disk.")
        with contextlib.closing(sqlite3.connect(path)) as copy:
            copy.text_factory = self.reader().text_factory
            for table in (name for name in self.columns if not name.startswith("sqlite_")):
                old = self.reader().execute(self.select(table, where(table)))
                pairs = itertools.zip_longest(old, copy.execute(self.select(table, "1")))
                for number, (row, twin) in enumerate(pairs):
                    if row != twin:
                        raise RepairError(f"the copy of table {table} differs. Nothing changed.")
                    progress(f"Comparing {table}", number, 0)

    @contextlib.contextmanager
    def alone(self) -> Iterator[str]:
        """Lock every other process out. Yield a scratch path for building the new content."""
        fresh = f"{self.path}.rebuilding"
        refuse_if_running(users_of([self.path]))
        self.close()
        with contextlib.ExitStack() as stack:
            # Closing any descriptor of a file drops the process's locks on it, so this one, which
            # `copy_file` reads, is closed after the connection.
            self.file = stack.enter_context(open(self.path, "rb"))
            stack.callback(self.close)
            self.connection = connect(self.path, "mode=rw")
            try:
                # Unlike BEGIN IMMEDIATE, this fails beside an idle OpenCode, and keeps one out.
                self.connection.executescript(
                    "PRAGMA busy_timeout = 1000; PRAGMA locking_mode = EXCLUSIVE;"
                    " PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; BEGIN EXCLUSIVE; COMMIT"
                )
                self.query("PRAGMA wal_checkpoint(TRUNCATE)")  # `copy_file` ignores the WAL
                for scratch in (fresh, f"{fresh}-old"):
                    remove_database(scratch)  # left by a killed run
                    stack.callback(remove_database, scratch)
                yield fresh
            except sqlite3.DatabaseError as error:
                if is_damage(error):
                    self.damage = str(error)
                    self.refuse_if_ruined()
                raise

    def copy_file(self, target: str, progress: Progress) -> None:
        """Copy the database file byte for byte, and sync the copy. Call it inside `alone`."""
        size = os.path.getsize(self.path)
        write_new(target, b"")
        with open(target, "wb") as copy:
            for chunk in iter(lambda: self.file.read(MB), b""):
                copy.write(chunk)
                progress("Backing up", copy.tell(), size)
            copy.flush()
            os.fsync(copy.fileno())

    def overwrite(self, source: str, progress: Progress) -> None:
        """Replace all content with that of `source`, in one transaction. Call it inside `alone`.

        Never rename another file over a database. A process that has opened the old file and is
        waiting for its lock would then write a WAL, under the shared name, that corrupts the new
        one. Here the file stays the same, so SQLite's own locking and crash recovery apply.
        """
        with contextlib.closing(connect(source, "immutable=1")) as new:
            new.backup(
                self.reader(),
                pages=1024,
                progress=lambda _, left, total: progress("Writing", total - left, total),
            )
        # This truncates the file. If it fails, the WAL has the content until a later checkpoint.
        with contextlib.suppress(sqlite3.OperationalError):
            self.query("PRAGMA wal_checkpoint(TRUNCATE)")
        self.damage = self.lost_tables = None

    def rebuild(self) -> str:
        """Rebuild the database from its tables. Return the path of a copy of the damaged file."""
        kept = f"{self.path}.damaged-{time.strftime('%Y%m%dT%H%M%S')}-{os.getpid()}"
        with self.alone() as fresh:
            self.copy_tables(fresh, lambda table: "1")
            self.check_copy(fresh, lambda table: "1", quietly)
            self.copy_file(f"{fresh}-old", quietly)
            os.rename(f"{fresh}-old", kept)  # so that a partial copy never has that name
            self.overwrite(fresh, quietly)
        return kept


# Tables ###########################################################################################

# A session's column: where the JSON form has it.
SESSION_COLUMNS = {
    **{name: (name,) for name in ("slug", "directory", "title", "version")},
    "parent_id": ("parentID",),
    "share_url": ("share", "url"),
    **{f"summary_{name}": ("summary", name) for name in ("additions", "deletions", "files")},
    **{f"time_{name}": ("time", name) for name in ("created", "updated", "archived")},
}
SESSION_JSON_COLUMNS = ("revert", "permission", "metadata")
SESSION_NEEDS = "directory title version time_created time_updated"

# Each use of `data` loads it again, so one use has to tell all: 0 is short, 1 is usual, and at
# anything more a query fails, by json(''), before it makes copies of a huge row.
SIZE_CLASS_SQL = f"(length(CAST(data AS BLOB)) + {SCAN_LIMIT - 400}) / {SCAN_LIMIT}"
NOT_HUGE_SQL = f"CASE WHEN {SIZE_CLASS_SQL} < 2 THEN 1 ELSE json('') END"
# One row for a session: far cheaper than a Python row for each message.
MESSAGE_OUTLINE_SQL = f"""
    SELECT group_concat(id), max(time_created), group_concat(json_extract(
        data, '$.role', '$.time.created', '$.error', '$.providerID', '$.modelID'))
    FROM message WHERE session_id = ? AND {NOT_HUGE_SQL}"""
# Blobs, since each text would cost a call of the text factory.
PART_OUTLINE_SQL = f"""
    SELECT CAST(message_id AS BLOB), CAST(id AS BLOB), CAST(data AS BLOB) FROM part
    WHERE session_id = ? AND CASE {SIZE_CLASS_SQL} WHEN 1 THEN 1
        WHEN 0 THEN CASE WHEN data GLOB '{{"type":"step-*' THEN NOT json_valid(data)
            ELSE ifnull(json_extract(data, '$.type'), '') NOT GLOB 'step-*' END
        ELSE json('') END"""
# Tools' output is most of the bytes. A call that ends with its times is not cut short and has no
# attachments, so its output is not parsed. Its id and its tool come in either order.
CALL_START = re.compile(
    rb'\{"type":"tool",(?:"tool":"([\w-]+)",)?"callID":"([\w-]+)",(?(1)|"tool":"([\w-]+)",)'
    rb'"state":\{"status":"completed","input":\{'
)
CALL_END = re.compile(rb'"time":\{"start":\d+,"end":\d+}}}\Z')


def part_row_fields(raw: bytes) -> Sequence[Any]:
    start = CALL_START.match(raw)
    if start and CALL_END.search(raw, len(raw) - 52) and 0 not in raw:
        output = raw.find(b',"output":"', start.end())
        if output > 0 and not ESCAPED_HALF.search(raw, 0, output):
            return "tool", start[2].decode(), (start[1] or start[3]).decode(), None, True, None
    fields = outlined(parse_exactly(raw.decode()))
    if fields[0] == "tool" and ESCAPED_HALF.search(raw):
        raise ValueError("it may hold half an emoji")
    return fields


class Table(NamedTuple):
    """Where one kind of record is."""

    name: str
    parent: str  # the columns that make a row's key
    id: str
    needs: str  # the other columns that it must have
    where: str = "session_id = ?"  # a session's rows


def parse_column(text: Any) -> Optional[Json]:
    if isinstance(text, str) and not text.isascii():  # bad bytes become U+FFFD, as in OpenCode
        text = text.encode(errors="surrogateescape")
    return parse_object(text)


class Tables(Storage):
    """OpenCode 1.2 to 1.19: a row for each record, with its JSON in a `data` column."""

    tables: ClassVar[dict[str, Table]] = {
        "session": Table("session", "project_id", "id", SESSION_NEEDS, "id = ?"),
        "message": Table("message", "session_id", "id", "time_created data"),
        "part": Table("part", "message_id", "id", "session_id data"),
    }

    def __init__(self, database: Database, name: str) -> None:
        super().__init__(name, database.path)
        self.database = database
        self.new_project: Optional[Json] = None  # for a session whose project has no row yet
        self.spare_project = False  # whether a deleted session takes its empty project with it
        for table in self.tables.values():
            if table.name not in database.columns:
                raise database.unknown_schema(f"no table {table.name}")
            for column in (table.parent, table.id, *table.needs.split()):
                if column not in database.columns[table.name]:
                    raise database.unknown_schema(f"no {table.name}.{column}")

    def columns(self, kind: str) -> list[str]:
        return self.database.columns[self.tables[kind].name]

    def key(self, kind: str, row: Json) -> Key:
        table = self.tables[kind]
        return Key(kind, str(row.get(table.parent)), str(row.get(table.id)))

    def project(self, project_id: str) -> list[Json]:
        return self.database.rows("project", "id = ?", project_id)

    def has_sessions_in(self, project_id: str) -> bool:
        tables = {"session", "session_v2"} & set(self.database.columns)
        return any(self.database.rows(table, "project_id = ?", project_id) for table in tables)

    def damage(self) -> Optional[str]:
        self.database.refuse_if_ruined()
        return self.database.damage

    def sessions(self, only: Optional[str] = None) -> list[Session]:
        where = ["1"] if only is None else ["id = ?", only]
        rows = self.database.rows(self.tables["session"].name, *where)
        named = (row for row in rows if RECORD_ID.match(str(row["id"])))
        return [self.row(row["id"], self.decode_session(row)) for row in named]

    def outline(self, session_id: str, vet: Vet) -> Outline:
        return self.database.steadily(lambda reader: self.read_outline(reader, session_id, vet))

    def read_outline(self, reader: sqlite3.Connection, session_id: str, vet: Vet) -> Outline:
        ((names, latest, text),) = reader.execute(MESSAGE_OUTLINE_SQL, [session_id])
        if latest > now_ms():
            raise ValueError("a message is dated in the future")
        ids = names.split(",")
        fields = json.loads(f"[{text}]")
        if len(ids) != len(fields):
            raise ValueError("a message is not one whole value")
        messages = list(zip(ids, fields))
        vet(messages)
        # 1.19 mends half an emoji by itself, except in a call's input.
        mends_halves = self.client({}) == "D"
        parts = []
        for message, name, raw in reader.execute(PART_OUTLINE_SQL, [session_id]):
            if not mends_halves and ESCAPED_HALF.search(raw):
                raise ValueError("it may hold half an emoji")
            parts.append((message.decode(), name, part_row_fields(raw)))
        return messages, parts

    def largest_record(self, session_id: str) -> int:
        sizes = [0]
        for kind in ("message", "part"):
            name = self.tables[kind].name
            sql = f"SELECT length(CAST(data AS BLOB)) FROM {name} WHERE session_id = ?"
            with contextlib.suppress(sqlite3.DatabaseError):  # `read` deals with damage
                sizes += [size or 0 for (size,) in self.database.query(sql, session_id)]
        return max(sizes)

    def read(self, session_id: str) -> Snapshot:
        return {
            self.key(kind, row): row
            for kind, table in self.tables.items()
            for row in self.database.rows(table.name, table.where, session_id)
        }

    def is_unexaminable(self, session_id: str) -> bool:
        columns = self.database.columns.get("session_message", ())
        if self.generation > 1 or self.database.damage or "session_id" not in columns:
            return False
        sql = "SELECT 1 FROM session_message WHERE session_id = ? LIMIT 1"
        return bool(self.database.query(sql, session_id))

    def decode_session(self, row: Json) -> Json:
        data: Json = {}
        for column, path in SESSION_COLUMNS.items():
            if row.get(column) is not None:
                (data.setdefault(path[0], {}) if len(path) == 2 else data)[path[-1]] = row[column]
        for column in SESSION_JSON_COLUMNS:
            if row.get(column) is not None:
                holder = parse_object(f'{{"value": {row[column]}}}') or {"value": NOT_JSON}
                data[column] = holder["value"]
        return data

    def decode(self, key: Key, raw: Raw) -> Optional[Json]:
        if isinstance(raw, bytes):
            return None
        if key.kind == "session":
            return self.decode_session(raw)
        data = readable(key, parse_column(raw["data"]))
        if data and key.kind == "message":  # the order goes by the column, and "latest" by the JSON
            times = member(data, "time", dict)
            if member(raw, "time_created", int) > member(times, "created", int):
                data["time"] = {**times, "created": raw["time_created"]}
        return data

    def encode(self, session_id: str, key: Key, value: Json, old: Optional[Raw]) -> Raw:
        row = dict(old) if isinstance(old, dict) else {}
        if key.kind == "session":
            row = self.encode_session(key, value, row)
        else:
            body = {k: v for k, v in value.items() if k not in ("id", "sessionID", "messageID")}
            created = member(member(value, "time", dict), "created", int)
            row = {"time_created": created or now_ms(), "time_updated": created or now_ms(), **row}
            row.update(id=key.id, session_id=session_id, data=encode_json(body).decode())
            if key.kind == "part":
                row["message_id"] = key.parent
            else:
                row["time_created"] = created
        return {column: row[column] for column in self.columns(key.kind) if column in row}

    def encode_session(self, key: Key, value: Json, row: Json) -> Json:
        before = self.decode_session(row)
        texts = {"slug": key.id, "directory": "", "title": "", "version": ""}
        blank = {**texts, "time_created": 0, "time_updated": 0}
        row = {**blank, **row, "id": key.id, "project_id": key.parent}
        for column, path in SESSION_COLUMNS.items():
            field = (member(value, path[0], dict) if len(path) == 2 else value).get(path[-1])
            if isinstance(field, (str, int)):
                text = isinstance(field, str) and field != row.get(column)
                row[column] = str(field).encode(errors="replace").decode() if text else field
        for column in SESSION_JSON_COLUMNS:
            if value.get(column) != before.get(column):
                row[column] = encode_json(value[column]).decode() if column in value else None
        if row["directory"] != before.get("directory"):  # `path` is that, from the project's root
            project = [*self.project(key.parent), self.new_project][0]
            root = member(project, "worktree", str) or "/"
            inside = is_within(row["directory"], root)
            row["path"] = row["directory"][len(root) :].lstrip("/") if inside else ""
        return row

    def client(self, session: Json) -> str:
        return "D" if "metadata" in self.columns("session") else "C"

    def with_backup_id(self, session: Json, backup_id: str) -> Json:
        if self.client(session) == "C" or not isinstance(session.get("metadata") or {}, dict):
            return session
        metadata = {**member(session, "metadata", dict), BACKUP_FIELD: backup_id}
        return {**session, "metadata": metadata}

    def change(self, key: Key, row: Optional[Raw], exists: bool) -> None:
        """Never REPLACE: that deletes the row first, and with it all that cascades."""
        table, query = self.tables[key.kind], self.database.query
        where = f"WHERE {table.parent} = ? AND {table.id} = ?"
        if not isinstance(row, dict):
            query(f"DELETE FROM {table.name} {where}", key.parent, key.id)
        elif exists:
            names = [name for name in self.columns(key.kind) if name in row]
            marks, values = bound(row[name] for name in names)
            pairs = ", ".join(f"{quoted_name(name)} = {mark}" for name, mark in zip(names, marks))
            query(f"UPDATE {table.name} SET {pairs} {where}", *values, key.parent, key.id)
        else:
            self.database.insert(table.name, row)

    def write(self, session_id: str, old: Snapshot, new: Snapshot, check: Check) -> None:
        database = self.database
        database.close()
        database.connection = connect(database.path, "mode=rw")
        try:
            database.query("BEGIN IMMEDIATE")
            if self.read(session_id) != old:
                raise changed_meanwhile()
            changes = changes_between(old, new)
            for key in sorted(changes, key=lambda key: key in new):  # deletions first
                self.change(key, changes[key], key in old)
            for key, raw in changes.items():
                if key.kind == "session" and "project" in database.columns:
                    self.tend_project(key.parent, raw)
            check(self.read(session_id))
            database.query("COMMIT")
        finally:
            database.close()  # which rolls back what was not committed

    def tend_project(self, project_id: str, session: Optional[Raw]) -> None:
        """A session needs its project's row."""
        if session is None:
            if self.spare_project and not self.has_sessions_in(project_id):
                self.database.query("DELETE FROM project WHERE id = ?", project_id)
        elif not self.project(project_id):
            root = "/" if project_id == "global" else member(session, "directory", str)
            row = {"id": project_id, "worktree": member(self.new_project, "worktree", str) or root}
            times = dict.fromkeys(("time_created", "time_updated"), now_ms())
            vcs = None if project_id == "global" else "git"
            self.database.insert("project", {**row, **times, "vcs": vcs, "sandboxes": "[]"})

    def copy_session(self, session_id: str, folder: str) -> None:
        own = {table.name: table.where for table in self.tables.values()}
        own.update(event_sequence="aggregate_id = ?", project="1")
        if self.generation > 1:
            own["kv"] = "key LIKE 'migration.%'"
        literal = "'" + session_id.replace("'", "''") + "'"

        def where(table: str) -> str:
            return "1" if "migration" in table else own.get(table, "0").replace("?", literal)

        self.database.steadily(lambda _: self.database.copy_tables(f"{folder}/opencode.db", where))


# Translation ######################################################################################

# OpenCode 2 keeps a whole message in one row. The rules know one shape, that of OpenCode 1, so a
# row is read as a message with parts. Each keeps its stored form under "stored", and an edit is
# laid over that, so that no field is lost.

SPOKEN_ROWS = ("user", "assistant", "synthetic", "skill", "shell", "compaction")
SILENT_ROWS = ("system", "idle", "agent-switched", "model-switched", "location-switched")
FINISHES = ("stop", "length", "tool-calls", "content-filter", "error", "unknown")
ERROR_NAMES = {
    "aborted": "MessageAbortedError",
    "provider.auth": "ProviderAuthError",
    "provider.quota": "ProviderAuthError",
    "provider.content-filter": "ContentFilterError",
    "provider.error": CARRIED_OVER,
}
SUMMARY = "+"  # after a compaction's id: the id of the reply that its summary is read as
RECENT = "recent"  # a kept tail that an upgrade or an early release has stored as one text
NO_RESULT = "[The call gave no result.]"


def is_content(entry: Any) -> bool:
    names = ("text",) if member(entry, "type", str) == "text" else ("type", "uri", "mime")
    return isinstance(entry, dict) and all(isinstance(entry.get(name), str) for name in names)


def conforming_state(state: Json) -> Json:
    status = state.get("status")
    if status == "streaming":
        return filled(state, input="")
    if status == "running":
        return filled(state, input={}, metadata={})
    content = list(filter(is_content, member(state, "content", list)))
    if status == "completed" or (content and status != "error"):
        content = content or [{"type": "text", "text": member(state, "output", str) or NO_RESULT}]
        return filled({**state, "status": "completed", "content": content}, input={})
    words = member(state, "error", str) or NO_RESULT
    error = filled(member(state, "error", dict), type="tool.execution", message=words)
    state = {**omitting(state, "content"), "status": "error", "error": error}
    return filled({**state, "content": content} if content else state, input={})


def conforming_item(item: Json, moment: int) -> Json:
    """A piece of a reply, with all that the client needs. Without, it loads none of the session."""
    if not isinstance(item.get("native", {}), dict):
        item = omitting(item, "native")
    if item["type"] == "tool" or "time" in item:
        item = {**item, "time": filled(member(item, "time", dict), created=moment)}
    if item["type"] != "tool":
        return filled(item, text="")
    return {**filled(item, id="", name=""), "state": conforming_state(member(item, "state", dict))}


def conforming_row(kind: str, data: Json, moment: int) -> Json:
    data = {**data, "time": filled(member(data, "time", dict), created=moment)}
    if kind == "assistant":
        model = filled(member(data, "model", dict), id="unknown", providerID="unknown")
        data = filled({**data, "model": model}, agent="build", content=[])
        if data.get("finish", "stop") not in FINISHES:
            data["finish"] = "unknown"
    elif kind in ("user", "synthetic", "skill", "system"):
        data = filled(data, text="")
    if "error" in data and not data["error"]:
        del data["error"]
    elif "error" in data:
        data["error"] = filled(member(data, "error", dict), type="unknown", message="")
    return data


def error_record(error: Json) -> Optional[Json]:
    if not error:
        return None
    kind, status = member(error, "type", str), error.get("status")
    if not status and kind in ("provider.invalid-request", "provider.unsupported-operation"):
        status = 400
    body = member(error.get("response"), "body", str)
    data = {"message": error.get("message"), "statusCode": status, "responseBody": body}
    return {"name": ERROR_NAMES.get(kind, "APIError"), "data": data}


def stored_error(error: Json) -> Json:
    """As an upgrade carries one over."""
    kind = "aborted" if error.get("name") == "MessageAbortedError" else "provider.error"
    return {"type": kind, "message": member(error.get("data"), "message", str)}


def native_fields(item: Json) -> Json:
    """What the provider attached. Early releases kept it under other names."""
    older = item.get("providerState" if item["type"] == "tool" else "state")
    native = item.get("native", older)
    return native if isinstance(native, dict) else {}


def file_record(file: Any, blobs: dict[str, bytes]) -> Optional[Json]:
    mime, url = member(file, "mime", str), member(file, "uri", str)
    if not mime or not (url or isinstance(file.get("data"), str)):
        return None
    if url in blobs:
        url = f"data:{mime};base64,{base64.b64encode(blobs[url]).decode()}"
    url = url or f"data:{mime};base64,{file['data']}"
    return {"type": "file", "mime": mime, "url": url, "filename": file.get("name"), "stored": file}


def prompt_file_record(file: Any, blobs: dict[str, bytes]) -> Optional[Json]:
    """The client sends a text file as text."""
    record = file_record(file, blobs)
    if record and record["mime"] == "text/plain" and record["url"].startswith("data:"):
        try:
            text = base64.b64decode(record["url"].partition(",")[2]).decode(errors="replace")
        except ValueError:
            return None
        record = {"type": "text", "text": text, "stored": file}
    if record and not member(file, "source", dict):
        record[MISSHAPEN] = True
    return record


def text_of(content: list[Json]) -> str:
    return "\n".join(entry["text"] for entry in content if entry["type"] == "text")


def item_record(item: Any, moment: int, blobs: dict[str, bytes]) -> Optional[Json]:
    if member(item, "type", str) not in CONTENT:
        return None
    whole, native = conforming_item(item, moment), native_fields(item)
    record = {"type": item["type"], "metadata": {"native": native}, "stored": whole}
    if whole != item:
        record[MISSHAPEN] = True
    if item["type"] != "tool":
        return {**record, "text": whole["text"]}
    if item.get("executed"):
        record["metadata"]["providerExecuted"] = True
    stored = whole["state"]
    state = {"status": stored["status"], "input": stored["input"], "time": whole["time"]}
    if stored["status"] == "completed":
        files = [file_record(each, blobs) for each in stored["content"] if each["type"] != "text"]
        state.update(output=text_of(stored["content"]), attachments=list(filter(None, files)))
    elif stored["status"] == "error":
        state["error"] = stored["error"]["message"]
    elif stored["status"] == "streaming":
        state.update(status="pending", input={})
    return {**record, "callID": whole["id"], "tool": whole["name"], "state": state}


def text_file(text: str, old: Json) -> Json:
    data = base64.b64encode(text.encode(errors="replace")).decode()
    file = {**omitting(old, "uri"), "mime": "text/plain", "data": data}
    return filled(file, source={"type": "inline"}, name="note.txt")


def stored_file(record: Json, in_prompt: bool) -> Json:
    file, url = {**member(record, "stored", dict), "mime": record["mime"]}, record["url"]
    if record.get("filename"):
        file["name"] = record["filename"]
    if not member(file, "uri", str).startswith("media:"):  # that names a blob, which stays
        file.update({"data": url.partition(",")[2]} if in_prompt else {"type": "file", "uri": url})
    return filled(file, source={"type": "inline"}) if in_prompt else file


def stored_state(state: Json, old: Json) -> Json:
    status = state.get("status")
    if old and status in ("pending", "running"):
        return {**old, "input": state["input"]} if status == "running" else old
    new = {**old, "status": status, "input": state.get("input")}
    if status != "completed":
        error = {**member(old, "error", dict), "message": state.get("error")}
        return {**new, "status": "error", "error": error}
    content, output = member(old, "content", list), member(state, "output", str)
    texts = [entry for entry in content if entry["type"] == "text"]
    if text_of(texts) != output or not content:
        texts = [{"type": "text", "text": output}]
    files = [stored_file(file, False) for file in member(state, "attachments", list)]
    return {**omitting(new, "error"), "content": texts + files}


def stored_item(part: Part, moment: int) -> Json:
    old = member(part.data, "stored", dict)
    item = {**omitting(old, "native", "providerState", "state"), "type": part.type}
    # OpenCode 1's metadata goes one level down, where an upgrade puts it and nothing sends it.
    native = part.metadata.get("native") if old else omitting(part.metadata, REPAIR_NOTE)
    if native:
        item["native"] = native
    if part.type == "tool":
        state = stored_state(part.state, member(old, "state", dict))
        item.update(id=part.data.get("callID"), name=part.data.get("tool"), state=state)
    else:
        item["text"] = part.text
    return conforming_item(item, moment)


def part_records(kind: str, data: Json, blobs: dict[str, bytes]) -> list[Optional[Json]]:
    if kind == "assistant":
        return [item_record(item, data["time"]["created"], blobs) for item in data["content"]]
    if kind == "compaction":
        return [
            {"type": "compaction", "tail_start_id": member(data.get("metadata"), "keepID", str)}
        ]
    text = member(data.get("output"), "output", str) if kind == "shell" else data["text"]
    files = [prompt_file_record(file, blobs) for file in member(data, "files", list)]
    return [{"type": "text", "text": text}, *files]


def summary_records(data: Json) -> list[Optional[Json]]:
    records: list[Optional[Json]] = [{"type": "text", "text": member(data, "summary", str)}]
    recent = member(data.get("metadata"), RECENT, str) or member(data, RECENT, str)
    if recent:
        records.append({"type": "text", "text": recent, RECENT: True})
    return records


def message_record(kind: str, data: Json, model: Json, moment: int) -> Json:
    ids = {"providerID": model.get("providerID"), "modelID": model.get("id")}
    record = {"time": {**data["time"], "created": moment}, "metadata": data.get("metadata")}
    if kind not in ("assistant", "idle"):
        return {**record, "role": "user", "model": ids, "stored": data}
    outcome = {"finish": data.get("finish"), "error": error_record(member(data, "error", dict))}
    return {**record, "role": "assistant", **ids, **outcome, "stored": data}


def message_records(
    session_id: str, rows: list[tuple[Json, Optional[Json]]], items: Json, blobs: dict[str, bytes]
) -> Records:
    """`rows` come in the client's order, each with its data. `items` override their content."""
    records: Records = {}
    model: Json = {}
    moment, failed = 0, False

    def add(name: str, message: Optional[Json], parts: list[Optional[Json]]) -> None:
        records[Key("message", session_id, name)] = message
        records.update({Key("part", name, f"{name}.{n:04}"): p for n, p in enumerate(parts)})

    for row, found in rows:
        name, kind = str(row["id"]), row["type"]
        if kind not in SPOKEN_ROWS + SILENT_ROWS:
            problem = f"It has a message of type {one_line(str(kind))}, so it was not examined"
            raise RepairError(f"{problem}. A newer opencode_repair.py may know that type.")
        # The records are ordered by time, so times are made to follow the rows' order.
        moment = max(member(row, "time_created", int), moment + 1)
        data = conforming_row(kind, found or {}, moment)
        if found is None or (kind in SILENT_ROWS and data != found):
            add(name, None, [item_record(item, moment, blobs) for item in items.get(name, ())])
            continue
        model = member(data, "model", dict) if kind in ("assistant", "model-switched") else model
        message = message_record(kind, data, model, moment)
        if data != found:
            message[MISSHAPEN] = True
        if kind in SPOKEN_ROWS:
            content = {"content": items[name]} if name in items else {}
            add(name, message, part_records(kind, {**data, **content}, blobs))
            failed = "error" in data
        elif "error" in data and not failed:  # a turn can fail before it has a reply
            add(name, message, [])
        if kind == "compaction":
            moment += 1
            finish = "stop" if data.get("status") == "completed" else None
            summary = message_record("assistant", {**data, "finish": finish}, model, moment)
            summary["time"]["completed"] = moment
            add(
                name + SUMMARY,
                {**summary, "summary": True, "parentID": name},
                summary_records(data) if finish else [],
            )
    return records


def stored_compaction(old: Json, parts: list[Part]) -> Json:
    data = omitting(old, "finish")
    metadata = dict(member(old, "metadata", dict))
    texts = []
    for part in parts:
        if part.type == "compaction" and part.data.get("tail_start_id"):
            metadata["keepID"] = part.data["tail_start_id"]
        elif part.data.get(RECENT) and RECENT in metadata:
            metadata[RECENT] = part.text
        elif part.data.get(RECENT):
            data[RECENT] = part.text
        elif part.type == "text":
            texts.append(part.text)
    if texts:
        data["summary"] = "\n\n".join(texts)
    if metadata:
        data["metadata"] = metadata
    return data


def stored_message(kind: str, message: Message) -> Json:
    """A row's data. For a compaction, the message is its summary, with the parts of both."""
    source = message.data
    data = dict(member(source, "stored", dict))
    texts = [part for part in message.parts if part.type == "text"]
    if kind == "assistant":
        parts = (part for part in message.parts if part.type in CONTENT)
        data["content"] = [stored_item(part, message.created) for part in parts]
        if "stored" not in source:
            data["model"] = {"providerID": source.get("providerID"), "id": source.get("modelID")}
            data.update({name: source[name] for name in ("agent", "finish") if source.get(name)})
            data["time"] = dict.fromkeys(("created", "completed"), message.created)
            data["error"] = message.error and stored_error(message.error)
    elif kind == "compaction":
        data = stored_compaction(data, message.parts)
    elif kind == "shell":
        if "output" in data:
            data["output"] = {**member(data, "output", dict), "output": texts[0].text}
    else:
        data["text"], files = texts[0].text if texts else "", []
        for part in message.parts:
            if part in texts[1:]:
                files.append(text_file(part.text, member(part.data, "stored", dict)))
            elif part.type == "file" and re.match("data:|media:", member(part.data, "url", str)):
                files.append(stored_file(part.data, True))
        if files or "files" in data:
            data["files"] = files
    for part in message.parts:
        if REPAIR_NOTE in part.metadata:
            note = {REPAIR_NOTE: part.metadata[REPAIR_NOTE]}
            data["metadata"] = {**member(data, "metadata", dict), **note}
    return conforming_row(kind, data, message.created)


def imported_rows(history: History) -> Iterator[tuple[str, str, Json]]:
    """The id, type and data of each row for a session of OpenCode 1."""
    compactions = {p.key.parent: p for p in history.parts() if p.type == "compaction"}
    for message in history.messages:
        name = message.key.id
        if message.role == "user":
            if any(part.type in ("text", "file") for part in message.parts):
                yield name, "user", stored_message("user", message)
            continue
        for number, step in enumerate(message.steps() or [[]]):
            data = stored_message("assistant", message._replace(parts=step))
            yield f"{name}{number or ''}", "assistant", data
        compaction = compactions.get(member(message.data, "parentID", str))
        if compaction and message.is_finished_summary:
            data = {"status": "completed", "reason": "auto", "summary": ""}
            both = message._replace(parts=[compaction, *message.parts])
            yield f"{name}c", "compaction", {**data, **stored_message("compaction", both)}


# New tables #######################################################################################

# A part in a table of its own leaves no rows here.
ROWS_SQL = f"""
    SELECT id, type, CAST(data AS BLOB)
    FROM session_message WHERE session_id = ?1 AND {NOT_HUGE_SQL}
        AND NOT EXISTS (SELECT 1 FROM session_part WHERE session_id = ?1)"""
OWN_BLOBS_SQL = "hash IN (SELECT hash FROM blob_ref WHERE session_id = ?)"


def is_usual_row(kind: str, data: Json) -> bool:
    """A quick way to know that `conforming_row` would change nothing."""
    if type(data["time"]["created"]) is not int or "error" in data:
        return kind == "assistant" and data == conforming_row(kind, data, 0)
    if kind == "assistant":
        model = data["model"]
        named = type(data["agent"]) is type(model["id"]) is type(model["providerID"]) is str
        return named and type(data["content"]) is list and data.get("finish", "stop") in FINISHES
    if kind in ("user", "system"):
        return type(data["text"]) is str and not data.get("files")
    return kind in SILENT_ROWS


def item_fields(item: Json) -> Sequence[Any]:
    """For an outline. It raises unless `conforming_item` would change nothing."""
    kind, native = item["type"], item.get("native", {})
    timed = kind == "tool" or "time" in item
    if type(native) is not dict or (timed and type(item["time"]["created"]) is not int):
        raise ValueError("the client cannot load it")
    if kind != "tool":
        if type(item["text"]) is not str or "state" in item or kind not in CONTENT:
            raise ValueError("it is not as OpenCode writes it")
        return kind, None, None, item["text"], None, {"native": native} if native else None
    state = item["state"]
    if state["status"] == "completed" and type(state["input"]) is dict:
        (entry,) = state["content"]
        usual = entry["type"] == "text" and type(entry["text"]) is str
    else:
        usual = state["status"] == "error" and state == conforming_state(state)
    if not usual:
        raise ValueError("it needs a closer look")
    return kind, item["id"], item["name"], None, True, None


class NewTables(Tables):
    """OpenCode 2: a row for each message. A reply's `session_part` rows override its content."""

    generation = 2
    tables: ClassVar[dict[str, Table]] = {
        "session": Table("session_v2", "project_id", "id", f"{SESSION_NEEDS} metadata", "id = ?"),
        "message": Table("session_message", "session_id", "id", "type seq time_created data"),
        "part": Table("session_part", "message_id", "ordinal", "session_id type call_id data"),
        "blob": Table("blob", "hash", "hash", "data", OWN_BLOBS_SQL),
        "blob_ref": Table("blob_ref", "message_id", "hash", "session_id"),
    }

    def client(self, session: Json) -> str:
        return "E"

    def has_upgraded(self) -> bool:
        """Whether the client has carried over all that it ever will from OpenCode 1's tables."""
        if "kv" not in self.database.columns:
            return False
        marks = self.database.rows("kv", "key = 'migration.v1-v2'")
        return any(member(parse_object(m.get("value")), "phase", str) == "completed" for m in marks)

    def read_outline(self, reader: sqlite3.Connection, session_id: str, vet: Vet) -> Outline:
        messages: list[MessageOutline] = []
        parts: list[PartOutline] = []
        inputs = []
        # Row by row, so that each is parsed into the memory that the last one has just left.
        for name, kind, raw in reader.execute(ROWS_SQL, [session_id]):
            data = parse_exactly(raw.decode())
            if not is_usual_row(kind, data):
                raise ValueError("it needs a closer look")
            if kind == "assistant":
                model, error = data["model"], error_record(data.get("error"))
                messages.append((name, (kind, 0, error, model["providerID"], model["id"])))
                for number, item in enumerate(data["content"]):
                    parts.append((name, number, item_fields(item)))
                    if item["type"] == "tool":
                        inputs.append(item["state"]["input"])
            elif kind == "user":
                messages.append((name, (kind, 0, None, None, None)))
        vet(messages)
        # This raises at half an emoji, which the client mends everywhere but in a call's input.
        json.dumps(inputs, ensure_ascii=False, check_circular=False).encode()
        return messages, parts

    def of_kind(self, kind: str, snapshot: Snapshot, order: str) -> list[Json]:
        rows = (row for key, row in snapshot.items() if key.kind == kind and isinstance(row, dict))
        return sorted(rows, key=lambda row: member(row, order, int))

    def records(self, snapshot: Snapshot) -> Records:
        records = {k: self.decode(k, row) for k, row in snapshot.items() if k.kind == "session"}
        items: Json = {}
        for row in self.of_kind("part", snapshot, "ordinal"):
            items.setdefault(row["message_id"], []).append(parse_column(row["data"]))
        blobs = self.of_kind("blob", snapshot, "bytes")
        media = {f"media:{row['hash']}": member(row, "data", bytes) for row in blobs}
        rows = [
            (row, parse_column(row["data"])) for row in self.of_kind("message", snapshot, "seq")
        ]
        for key in list(records):
            records.update(message_records(key.id, rows, items, media))
        return records

    def stored(self, history: History, old: Snapshot, before: Records) -> Snapshot:
        session_id, now = history.key.id, history.records
        session = self.encode(session_id, history.key, history.session, old.get(history.key))
        new = {**old, history.key: session}
        if not before:
            for seq, (name, kind, data) in enumerate(imported_rows(history)):
                times = dict.fromkeys(("time_created", "time_updated"), data["time"]["created"])
                row = {"id": name, "session_id": session_id, "type": kind, "seq": seq, **times}
                new[self.key("message", row)] = {**row, "data": encode_json(data).decode()}
            return new
        changed = [k for k in {**before, **now} if before.get(k, ()) is not now.get(k, ())]
        touched = {(k.parent if k.kind == "part" else k.id).rstrip(SUMMARY) for k in changed}
        messages = {message.key.id: message for message in history.messages}
        for row in self.of_kind("message", old, "seq"):
            if row["id"] in touched:
                message = messages.get(row["id"])
                summary = messages.get(row["id"] + SUMMARY)
                if message and summary:
                    message = summary._replace(parts=message.parts + summary.parts)
                self.rewrite(new, row, message and stored_message(row["type"], message))
        return new

    def rewrite(self, snapshot: Snapshot, row: Json, data: Optional[Json]) -> None:
        """Give a message this data, or delete it. Content that had rows of its own keeps them."""
        own = [p for p in self.of_kind("part", snapshot, "ordinal") if p["message_id"] == row["id"]]
        for part, item in itertools.zip_longest(own, member(data, "content", list)[: len(own)]):
            if not item:
                del snapshot[self.key("part", part)]
            elif item != parse_column(part["data"]):
                columns = {"type": item["type"], "call_id": item.get("id")}
                columns["data"] = encode_json(item).decode()
                snapshot[self.key("part", part)] = {**part, **columns}
        if data:
            text = encode_json({**data, "content": []} if own else data).decode()
            snapshot[self.key("message", row)] = {**row, "data": text}
        else:
            del snapshot[self.key("message", row)]

    def change(self, key: Key, row: Optional[Raw], exists: bool) -> None:
        if key.kind == "blob":  # other sessions may share it
            if isinstance(row, dict):
                self.database.insert("blob", row, "INSERT OR IGNORE")
            return
        super().change(key, row, exists)
        query = self.database.query
        if key.kind == "message" and isinstance(row, dict) and not exists:
            # The client numbers its next message from this counter.
            counter = {"aggregate_id": key.parent, "seq": row["seq"]}
            self.database.insert("event_sequence", counter, "INSERT OR IGNORE")
            sql = "UPDATE event_sequence SET seq = max(seq, ?) WHERE aggregate_id = ?"
            query(sql, row["seq"], key.parent)
        elif key.kind == "session" and row is None:
            query("DELETE FROM event_sequence WHERE aggregate_id = ?", key.id)
            query("DELETE FROM event WHERE aggregate_id = ?", key.id)
            query("DELETE FROM instruction_state WHERE session_id = ?", key.id)


# Data folder ######################################################################################

OLD_TABLES = ":v1"  # after a database's name: OpenCode 1's tables, in a file of OpenCode 2


def default_folder() -> str:
    base = os.environ.get("XDG_DATA_HOME", "")
    base = base if os.path.isabs(base) else os.path.expanduser("~/.local/share")
    return os.path.join(base, "opencode")


def database_paths(folder: str) -> list[str]:
    """OPENCODE_DB's, the usual one, then the other channels', the last used first."""
    names = [name for name in list_folder(folder) if re.fullmatch(r"opencode-.+\.db", name)]
    channels = filter(os.path.isfile, (os.path.join(folder, name) for name in names))
    names = [os.environ.get("OPENCODE_DB", ""), "opencode.db"]
    names += sorted(channels, key=os.path.getmtime, reverse=True)
    paths = (os.path.normpath(os.path.join(folder, name)) for name in names)
    return list(dict.fromkeys(filter(os.path.isfile, paths)))


def is_whole_list(path: str) -> bool:
    """Whether a file, if it is there, begins and ends as a JSON list. It may be very large."""
    try:
        descriptor = os.open(path, READ_FLAGS)
    except OSError:
        return True
    try:
        start = os.read(descriptor, 4096)
        end = os.pread(descriptor, 4096, max(os.fstat(descriptor).st_size - 4096, 0))
    finally:
        os.close(descriptor)
    ends = start.removeprefix(codecs.BOM_UTF8).lstrip()[:1] + end.rstrip()[-1:]
    return ends == b"[]" and 0 not in start + end


class Located(NamedTuple):
    """A session as it was read."""

    storage: Storage
    snapshot: Snapshot
    history: History


class DataFolder:
    """OpenCode's stores, the one that it reads first coming first."""

    def __init__(self, path: str) -> None:
        self.path = os.path.realpath(os.path.expanduser(path))
        self.backups, self.logs = f"{self.path}/repair-backups", f"{self.path}/repair-logs"
        self.problems: list[str] = []
        self.databases: list[Database] = []
        self.stores: dict[str, Storage] = {}
        self.successors: dict[str, Tables] = {}  # of each store that OpenCode no longer reads
        self.refused = ""  # why the database that comes first could not be opened
        for path in database_paths(self.path):
            try:
                name = os.path.relpath(path, self.path) if is_within(path, self.path) else path
                self.add(Database(self.path, name))
            except EXPECTED as error:
                self.problems.append(explain(error))
                self.refused = self.refused or ("" if self.databases else explain(error))
        self.files = self.stores["storage"] = JsonFiles("storage", f"{self.path}/storage")
        if not self.databases and not os.path.isdir(self.files.path):
            absent = f"no OpenCode data in {self.path}. If it is elsewhere, give --data-dir."
            raise RepairError("\n".join(self.problems) or absent)

    def add(self, database: Database) -> None:
        name = database.name
        if "session_v2" in database.columns:
            new = NewTables(database, name)
            stores: list[Tables] = [new]
            if "session" in database.columns:
                stores.append(Tables(database, name + OLD_TABLES))
                if new.has_upgraded():
                    self.successors[name + OLD_TABLES] = new
        else:
            stores = [Tables(database, name)]
        self.stores.update({store.name: store for store in stores})
        self.successors.setdefault("storage", stores[0])
        self.databases.append(database)

    def close(self) -> None:
        for database in self.databases:
            database.close()

    def sessions(self, only: Optional[str] = None) -> list[Session]:
        """Each session once, from the store in which OpenCode would look for it."""
        found: dict[str, Session] = {}
        for storage in self.stores.values():
            try:
                found = {**{each.id: each for each in storage.sessions(only)}, **found}
            except EXPECTED as error:
                self.problems.append(f"{storage.path}: {explain(error)}")
        return list(found.values())

    def find(self, text: str) -> Session:
        """By id, unique prefix, or words that match one title."""
        text = text.strip()
        found = self.sessions(text) if RECORD_ID.match(text) else []
        if not found and text:
            every = self.sessions()
            prefix = text if text.startswith("ses_") else f"ses_{text}"
            found = [each for each in every if each.id.startswith(prefix)]
            found = found or [each for each in every if has_words(each.title, text)]
        if len(found) == 1:
            return found[0]
        if not found:
            absent = f'no session matches "{text}". See them with --list.'
            raise RepairError("\n".join([absent, *dict.fromkeys(self.problems)]))
        lines = "".join(f"\n  {s.id}  {one_line(s.title)}" for s in stuck_first(found)[:10])
        raise RepairError(f'"{text}" matches {len(found)} sessions. Give one of their ids:{lines}')

    def load(self, session: Session, new_directory: Optional[str] = None) -> Located:
        storage = self.stores[session.store]
        if storage is self.files and self.refused:
            raise RepairError(self.refused)  # that database may be the one that OpenCode reads
        snapshot = storage.read(session.id)
        return Located(storage, snapshot, self.history(storage, snapshot, new_directory))

    def history(
        self, storage: Storage, snapshot: Snapshot, new_directory: Optional[str] = None
    ) -> History:
        records = storage.records(snapshot)
        key = next((key for key in records if key.kind == "session"), None)
        if not key:
            raise RepairError("the session has just been deleted. See what is left with --list.")
        data = records[key] or {}
        session = storage.row(key.id, data)._replace(client=storage.client(data))
        return History(records, self.setting(session, new_directory))

    def diff_file(self, session_id: str) -> str:
        """Where OpenCode 1 keeps the list of a session's changes, whichever its store."""
        return f"{self.files.path}/session_diff/{session_id}.json"

    def setting(self, session: Session, new_directory: Optional[str] = None) -> Setting:
        storage, successor = self.stores[session.store], self.successors.get(session.store)
        client = successor.client({}) if successor else session.client
        diff = self.diff_file(session.id)
        return Setting(
            client=client,
            now=now_ms(),
            directory_exists=not session.directory or os.path.isdir(session.directory),
            new_directory=new_directory,
            left_behind=bool(successor),
            damage=storage.damage(),
            half_written=storage.is_half_written(session.id),
            broken_diff=None if client == "E" or is_whole_list(diff) else diff,
        )

    def clients(self) -> list[int]:
        return list(self.users())

    def users(self) -> dict[int, str]:
        """The processes that have a log or a database of this folder open, as OpenCode does."""
        files = [database.path for database in self.databases]
        return users_of(files, os.path.realpath(f"{self.path}/log"))


# Refusals #########################################################################################

# What providers say, by cause. All are searched without regard to case.
BAD_SIGNATURE = (
    r"invalid .?(signature|data).? in .?(redacted_)?thinking|thinking\.signature"
    r"|(corrupt|invalid).{0,60}(thought.?signature|reasoning.?opaque)|invalid (\w+ )?signature"
    r"|(signature|reasoning.?opaque).{0,40}(invalid|not valid|corrupt|(be|not) verified)"
)
MODIFIED_THINKING = r"thinking.? blocks .*cannot be modified"
EMPTY_MESSAGE = (
    r"must have non-empty content|text content blocks must|at messages\.[\w.]+ is (empty|blank)"
    r"|(assistant|message|content|parts).{0,40} (must not|cannot|can't) be empty"
    r"|either content or tool.calls|content or tool.calls must be set"
    r"|empty (text parameter|content)"
)
BAD_CALL_ID = (
    r"tool_use.? ids must be unique|tool_use\.id: |toolUseId.{0,40}constraint"
    r"|duplicate.{0,30}(call.?id|ids\b)|(call.?id|tool_calls\[\d+\]\.id).{0,30}(duplicate|empty)"
)
BAD_TOOL_NAME = r"tool_use\.name: |toolUse\.name|(function|input\[\d+\])\.name"
LOST_ITEM = r"item .{0,20}\b(rs|msg|fc)_\w+.{0,40}(not found|without its required|expired)"
BAD_IMAGE = (
    r"image (exceeds|does not match|cannot be empty)|size: \d+ pixels|\.media_type"
    r"|image was specified using"
    r"|(not represent a valid|could not process|invalid|unsupported) image"
)
MANY_IMAGES = r"many-image requests"
IMAGE_COUNT = r"too (many images|much media)|\d+ images\b|image count|number of images|\d+ image\("
REFUSED_DOCUMENT = (
    r"\bpdf|\.document\b|\bdocument (block|content|type)|\bfile.?(content|part|type|data|input)"
    r"|(variant|type|value):? .?(input_)?(file|document)\b"
    r"|unsupported (file|document|mime|media)"
)
NO_IMAGES = r"(not support|n't support|that support) (the )?(image|vision)|image\w* .{0,20}support"
TOO_MANY_BYTES = (
    r"\b413\b|(request|entity|payload|body).{0,12}too.(large|big)|request size"
    r"|request (exceeds|payload|body) .*size|bytes for the request|too many total bytes"
)
TOO_MANY_TOKENS = (
    r"ContextOverflowError|(prompt|input) is too long|prompt too long|too large to compact"
    r"|context.(length|window|size|limit)|maximum prompt length|token count.*exceeds"
    r"|model token limit|reduce the length of the messages|compaction request cannot be reduced"
)
UNCONVERTIBLE = (
    r"is not an object|not a function|cannot read propert|invalid.?prompt|tool_use\.input"
    r"|failed to decode|decode.?error"
)
# An error without a status of its own, or with a gateway's, is known only by its words.
INVALID_REQUEST = "|".join(
    (
        r"invalid.request|messages\.\d|ValidationException|INVALID_ARGUMENT|bad request",
        *(BAD_SIGNATURE, EMPTY_MESSAGE, LOST_ITEM, TOO_MANY_BYTES, TOO_MANY_TOKENS, UNCONVERTIBLE),
        *(MODIFIED_THINKING, BAD_CALL_ID, BAD_TOOL_NAME, BAD_IMAGE, MANY_IMAGES, IMAGE_COUNT),
        r"encrypted.content|no tool output found",
    )
)
# Whatever the status and the other words: one request can be larger than a minute's allowance.
ABOUT_THE_REQUEST = r"request too large|messages\.\d"
NOT_ABOUT_THE_SESSION = (
    r"credit balance|billing|quota|usage limit|rate.?limit|per min|overloaded|throttl"
    r"|insufficient.(balance|credit|funds)|(invalid|incorrect|missing).{0,12}api.?key"
    r"|api.?key.{0,20}(invalid|not valid|expired|missing)"
)
ACCOUNT_OR_MOMENT = (401, 402, 403, 407, 408, 409, 423, 425, 429, 499)


@functools.lru_cache(maxsize=256)  # one cause leaves the same words in many sessions
def says(pattern: str, words: str) -> bool:
    return bool(words and re.search(pattern, words, re.IGNORECASE))


def number_in(pattern: str, words: str) -> Optional[float]:
    """The first number that stands where the pattern has `#`."""
    found = re.search(pattern.replace("#", r"(\d[\d,]{0,14}(?:\.\d+)?)"), words, re.IGNORECASE)
    return float(next(filter(None, found.groups())).replace(",", "")) if found else None


def error_words(error: Json) -> str:
    data = member(error, "data", dict)
    words = f"{member(data, 'message', str)}\n{member(data, 'responseBody', str)}"[:20_000]
    if data.get("statusCode") == 413:
        return f"{words}\nHTTP 413"
    if error.get("name") == "ContextOverflowError":
        return f"{words}\nContextOverflowError"
    return words


def is_refusal(error: Json) -> bool:
    """Whether what was in the request was turned down, not the account or the moment."""
    if not error or error.get("name") in ("MessageAbortedError", "ProviderAuthError"):
        return False
    if error.get("name") in ("ContextOverflowError", "ContentFilterError"):
        return True
    status, words = member(error.get("data"), "statusCode", int), error_words(error)
    if says(ABOUT_THE_REQUEST, words):
        return True
    if status in ACCOUNT_OR_MOMENT:
        return status == 403 and says(r"moderation|flagged|content.(policy|filter)", words)
    if says(NOT_ABOUT_THE_SESSION, words):
        return False
    return 400 <= status < 500 or says(INVALID_REQUEST, words)


# Request ##########################################################################################

BASE64_LETTERS = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/_-"
HEX_OR_UUID = re.compile(r"[-0-9a-fA-F]+")
# The fields that hold a signature, under whichever provider's name.
CLAUDE_SEALS = ("signature", "redactedData", "redactedContent")
SEALS = (*CLAUDE_SEALS, "reasoningOpaque", "thoughtSignature")


def seal_in(metadata: Json, names: Sequence[str] = SEALS) -> Optional[str]:
    for fields in metadata.values():
        for name in names if isinstance(fields, dict) else ():
            if fields.get(name) is not None:
                return str(fields[name])
    return None


def seal(part: Part) -> Optional[str]:
    return seal_in(part.metadata)


def has_foreign_seal(metadata: Json) -> bool:
    """Only Claude's own have a known form. Gemini's can be short."""
    claude = seal_in(metadata, CLAUDE_SEALS)
    if claude is not None:
        return is_foreign(claude)
    other = seal_in(metadata)
    return other is not None and bool(HEX_OR_UUID.fullmatch(other))


def is_claude(model: str) -> bool:
    return "claude" in model.lower()


def is_foreign(signature: str) -> bool:
    """Claude's are long and in base64. Other vendors put hex digits or a UUID there."""
    if len(signature) < 80 or HEX_OR_UUID.fullmatch(signature):
        return True
    raw = signature.encode("ascii", "replace")
    rest = raw.translate(None, BASE64_LETTERS)
    return rest not in (b"", b"=", b"==") or not raw.endswith(rest)


def before_revert(history: History) -> list[Message]:
    """The next prompt deletes the messages that an undo has hidden."""
    revert = member(history.session, "revert", dict)
    for index, message in enumerate(history.messages):
        if message.key.id == revert.get("messageID"):
            return history.messages[: index + bool(revert.get("partID"))]
    return history.messages


def after_compaction(messages: list[Message], client: str) -> list[Message]:
    """The messages that the last finished compaction does not replace."""
    answered = set()
    for index in reversed(range(len(messages))):
        message = messages[index]
        if message.role == "assistant" and message.is_finished_summary:
            answered.add(member(message.data, "parentID", str))
        elif message.key.id in answered:
            for part in (part for part in message.parts if part.type == "compaction"):
                tail = part.data.get("tail_start_id") if client == "D" else None
                ids = [each.key.id for each in messages]
                kept_from = ids.index(tail) if tail in ids else 0
                return messages[kept_from if tail else index :]
    return messages


class Tail(NamedTuple):
    """The messages from before a compaction that OpenCode 2 quotes as text beside the summary."""

    compaction: Part
    messages: list[Message]


def kept_tail(messages: list[Message], client: str) -> Optional[Tail]:
    if client != "E" or not messages:
        return None
    start = len(messages) - len(after_compaction(messages, client))
    ids = [message.key.id for message in messages[:start]]
    for part in messages[start].parts:
        if part.type == "compaction" and part.data.get("tail_start_id") in ids:
            return Tail(part, messages[ids.index(part.data["tail_start_id"]) : start])
    return None


def is_sent(message: Message, client: str) -> bool:
    error = message.data.get("error")
    if not error or message.role == "user" or client == "E":
        return bool(message.parts)
    aborted = member(error, "name", str) == "MessageAbortedError"
    return aborted and any(part.type not in ("step-start", "reasoning") for part in message.parts)


def repair_notes(history: History) -> list[Json]:
    holders = [part.metadata for part in history.parts()]
    holders += [member(message.data, "metadata", dict) for message in history.messages]
    return [member(holder, REPAIR_NOTE, dict) for holder in holders if REPAIR_NOTE in holder]


class Attachment(NamedTuple):
    """A file that goes out in a prompt, or in a tool's result."""

    message: Message
    part: Part
    file: Json

    @property
    def mime(self) -> str:
        return member(self.file, "mime", str)

    @property
    def size(self) -> int:
        """In base64, as it is sent."""
        url = member(self.file, "url", str)
        return len(url) - url.find(",") - 1

    @property
    def is_image(self) -> bool:
        return self.mime.startswith("image/")


class Request:
    """What the next prompt would send, and to whom."""

    def __init__(self, history: History, refusal: Optional[str] = None) -> None:
        self.history, self.setting = history, history.setting
        self.client = client = history.setting.client
        messages = before_revert(history)
        self.sent = [m for m in after_compaction(messages, client) if is_sent(m, client)]
        self.replies = [message for message in self.sent if message.role == "assistant"]
        self.parts: dict[str, list[tuple[Message, Part]]] = {}
        for message in self.sent:
            for part in message.parts:
                self.parts.setdefault(part.type, []).append((message, part))
        by_time = sorted(messages, key=lambda message: message.created)
        self.model = next((m.model for m in reversed(by_time) if m.role), "")
        # The refusals since the last real answer. An abort or a rate limit since settles nothing.
        self.refusals: list[Message] = []
        self.accepted_until = 0  # this model has taken the messages from before that time
        for message in (m for m in reversed(by_time) if m.role == "assistant"):
            if is_refusal(message.error) and (self.refusals or self.is_present_model(message)):
                self.refusals.append(message)
            elif message.steps() or (message.data.get("finish") and not message.error):
                self.accepted_until = message.created if message.model == self.model else 0
                break
        self.words = "\n".join(error_words(message.error) for message in self.refusals[:8])
        self.note: Json = {}  # of the repair that has answered the last refusal
        for note in repair_notes(history) if self.refusals else ():
            if self.refusals[0].key.id in member(note, "answers", str).split():
                self.note = note
        self.refusal = refusal or ""  # the last one's words, unless a repair has answered it
        if refusal is None and self.refusals and not self.note:
            self.refusal = error_words(self.refusals[0].error)

    def is_present_model(self, message: Message) -> bool:
        """A compaction may have a model of its own."""
        return message.model == self.model or message.data.get("summary") is True

    @property
    def goes_to_claude(self) -> bool:
        """By the model's name, or by the way in which Anthropic's API points at a fault."""
        return is_claude(self.model) or says(r"messages(\.\d+)?(\.content[\w.]*)?: ", self.words)

    def of_type(self, *types: str) -> list[tuple[Message, Part]]:
        return [pair for kind in types for pair in self.parts.get(kind, ())]

    @functools.cached_property
    def attachments(self) -> list[Attachment]:
        """Oldest first."""
        found = []
        for message in self.sent:
            for part in message.parts:
                files = member(part.data.get("state"), "attachments", list)
                if part.type == "file":
                    files = [part.data]
                elif files and member(part.state, "time", dict).get("compacted"):
                    files = []
                for file in files:
                    is_text = member(file, "mime", str) in ("text/plain", "application/x-directory")
                    if member(file, "url", str).startswith("data:") and not is_text:
                        found.append(Attachment(message, part, file))
        return found

    def sends_seals(self, message: Message) -> bool:
        """Since 1.1, a model's signatures go to that same model only."""
        if self.client == "E" and message.error:
            return False
        return self.client == "A" or message.model == self.model

    def reaches_model(self, message: Message, part: Part) -> bool:
        """Whether a part becomes a block of the request to an Anthropic endpoint."""
        if part.type != "reasoning":
            return part.type == "tool" or bool(
                part.text.strip() if self.client == "E" else part.text
            )
        if not self.sends_seals(message):
            return self.client == "D" and bool(part.text.strip())  # as plain text
        return seal(part) is not None and (bool(part.text) or self.client not in "BC")


# Rules ############################################################################################

# From Anthropic's documentation; sizes are of the base64. A limit named in a refusal comes first.
IMAGE_BYTES, IMAGE_BYTES_DIRECT = 5 * MB, 10 * MB  # on Bedrock; on Anthropic's own API
IMAGE_SIDE = 8000
FEW_IMAGES, SIDE_AMONG_MANY = 20, 2000
REQUEST_BYTES, REQUEST_BYTES_DIRECT = 20 * MB, 32 * MB
GATEWAY_BYTES = 4 * MB  # a cautious guess, for a 413 that names no limit
USUAL_WINDOW, BYTES_A_TOKEN = 128_000, 4
BULK, KEPT_END = 32_000, 4000  # what is worth cutting, and the characters that stay at each end
IMAGE_MAGIC = {
    "image/png": b"\x89PNG",
    "image/jpeg": b"\xff\xd8",
    "image/gif": b"GIF8",
    "image/webp": b"RIFF",
}
CLOCK_SLACK = 60_000
FOREIGN_SIGNATURE = "Reasoning carries another vendor's signature, which Claude refuses."
MADE_ELSEWHERE = "another account or endpoint made it"
TAKE_OUT = "Take it out; the backup has it."
NOTE_INSTEAD = "Put a note in its place; the backup has it."
UNSIGN = "Remove the signature; the text stays."
# An item's id is refused without the reasoning that came with it, so the two go together.
OPENAI_ITEM = ("itemId", "reasoningEncryptedContent")
OPENROUTER_DETAILS = ("reasoning_details", "reasoningDetails")
HALF_PAIR = "[\ud800-\udfff]"

Findings = Iterator[Finding]


def at_part(
    part: Part, explanation: str, plan: str, *edits: Edit, clients: str = ANY_CLIENT
) -> Finding:
    """The rule's name is filled in from the table."""
    return Finding("", part.key.parent, part.key.id, explanation, plan, edits, clients)


def at_session(explanation: str, plan: str, *edits: Edit, clients: str = ANY_CLIENT) -> Finding:
    return Finding("", None, None, explanation, plan, edits, clients)


def without(data: Json, *names: str) -> Json:
    """A part's data without those fields in any provider's metadata; itself if it has none."""
    for provider, fields in member(data, "metadata", dict).items():
        if isinstance(fields, dict) and fields.keys() & set(names):
            data = {**data, "metadata": {**data["metadata"], provider: omitting(fields, *names)}}
    return data


def unsigned(part: Part) -> Edit:
    return Edit(part.key, without(part.data, *SEALS))


def as_text(part: Part, text: str) -> Edit:
    kept = {k: v for k, v in part.data.items() if k in ("id", "sessionID", "messageID", "time")}
    return Edit(part.key, {**kept, "type": "text", "text": text})


def half_written(request: Request) -> Findings:
    if request.setting.half_written:
        yield at_session("An earlier repair or restore was cut short.", "Finish it.")


def damaged_database(request: Request) -> Findings:
    if request.setting.damage:
        plan = "Rebuild it from its tables; a copy of the old file is kept."
        yield at_session(f"{DAMAGED}, though every table can still be read.", plan)


def broken_diff(request: Request) -> Findings:
    if request.setting.broken_diff:
        said = f"Its list of changed files, {request.setting.broken_diff}, is not JSON."
        yield at_session(said, "Move that file into the backup.")


def left_behind(request: Request) -> Findings:
    if request.setting.left_behind:
        said = "It is only in the old JSON files, which OpenCode no longer reads."
        if request.client == "E":
            said = "It is only where OpenCode 1 kept it, which OpenCode 2 does not read."
        yield at_session(said, "Copy it to where OpenCode reads; the original stays.")


def unreadable_session(request: Request) -> Findings:
    history = request.history
    broken = [name for name, value in history.session.items() if value is NOT_JSON]
    if broken:
        data = {name: value for name, value in history.session.items() if name not in broken}
        said = f"The session's {broken[0]} is not JSON."
        yield at_session(said, "Clear it.", Edit(history.key, data))
    if history.session:
        return
    folders = (member(m.data.get("path"), "cwd", str) for m in reversed(history.messages))
    prompts = (message for message in history.messages if message.role == "user")
    texts = (part.text for message in prompts for part in message.parts if part.type == "text")
    times = [message.created for message in history.messages] or [request.setting.now]
    data = {
        "slug": "recovered",
        "version": "0.0.0",
        "directory": request.setting.new_directory or next(filter(None, folders), ""),
        "title": clip(one_line(next(texts, "")[:200]), 60) or "Recovered session",
        "time": {"created": min(times), "updated": max(times)},
    }
    said = "The session's own file is not JSON."
    yield at_session(said, "Rebuild it from the messages.", Edit(history.key, data))


def rebuilt_message(history: History, index: int) -> Json:
    """Its parts tell its role; the nearest message with that role gives the rest."""
    message, earlier = history.messages[index], history.messages[:index][::-1]
    types = {part.type for part in message.parts}
    reply = bool(types & {"step-start", "step-finish", "reasoning", "tool"})
    later = history.messages[index + 1 :]
    near = [each for each in (earlier + later if reply else later + earlier) if each.role]
    provider, _, model = (near[0].model if near else "unknown/unknown").partition("/")
    agent = next((each.data["agent"] for each in near if each.data.get("agent")), "build")
    after = [each.created - 1 for each in later if each.role]
    before = [each.created + 1 for each in earlier]
    created = min(before[:1] + after[:1], default=history.setting.now)
    ids = {"providerID": provider, "modelID": model}
    if not reply:
        return {"role": "user", "time": {"created": created}, "agent": agent, "model": ids}
    folder = member(history.session, "directory", str)
    return {
        "role": "assistant",
        "time": {"created": created, "completed": created},
        "parentID": next((each.key.id for each in earlier if each.role == "user"), message.key.id),
        **ids,
        "mode": agent,
        "agent": agent,
        "path": {"cwd": folder, "root": folder},
        "cost": 0,
        "tokens": {"input": 0, "output": 0, "reasoning": 0, "cache": {"read": 0, "write": 0}},
        "finish": "tool-calls" if "tool" in types else "stop",
    }


def unreadable_message(request: Request) -> Findings:
    for index, message in enumerate(request.history.messages):
        if not message.role:
            edit, plan = Edit(message.key, None), TAKE_OUT
            if any(part.type for part in message.parts):
                edit = Edit(message.key, rebuilt_message(request.history, index))
                plan = "Rebuild it around its parts."
            yield Finding("", message.key.id, None, "A message is not JSON.", plan, [edit])


def unreadable_part(request: Request) -> Findings:
    for part in request.history.parts():
        if not part.type:
            yield at_part(part, "A part is not JSON.", TAKE_OUT, Edit(part.key, None))


def convertible_state(state: Json, moment: int) -> Json:
    """A tool call's state with all that the client reads from it."""
    status = state.get("status")
    if status not in ("pending", "running", "completed", "error"):
        state, status = {**state, "status": "completed"}, "completed"
    state, times = filled(state, input={}), {"start": moment, "end": moment}
    if status != "completed":
        return state
    output, files = state.get("output"), state.get("attachments")
    if isinstance(output, str) and isinstance(state.get("time"), dict) and not files:
        return state
    whole = filled(state, output=NO_RESULT if output is None else whole_json(output), time=times)
    if files:
        listed = member(state, "attachments", list)
        usable = [file for file in listed if member(file, "url", str) and member(file, "mime", str)]
        whole = {**whole, "attachments": usable}
    return state if whole == state else filled(whole, title="", metadata={})


def is_provider_metadata(metadata: Any) -> bool:
    """Each provider's fields are under its name."""
    if not isinstance(metadata, dict):
        return metadata is None
    for name, fields in metadata.items():
        if not isinstance(fields, dict) and name != "providerExecuted":
            return False
    return True


def incomplete_records(request: Request) -> Findings:
    plan = "Fill in what is missing."
    for message in after_compaction(request.history.messages, request.client):
        if MISSHAPEN in message.data:
            edit = Edit(message.key, omitting(message.data, MISSHAPEN))
            said = "A message lacks a field that the client needs."
            yield Finding("", message.key.id, None, said, plan, [edit])
    for message, part in request.of_type(*CONTENT, "file"):
        data = omitting(part.data, MISSHAPEN)
        if part.type == "tool":
            data["state"] = convertible_state(part.state, message.created)
        elif part.type != "file":
            if data.get("text") is None:
                data["text"] = ""
            elif not isinstance(data["text"], str):
                data["text"] = whole_json(data["text"])
            if data != part.data and not part.text:
                data = without(data, *SEALS)  # it was made for the text that is lost
        elif not (member(data, "url", str) and member(data, "mime", str)):
            yield at_part(part, "A file has no address or type.", TAKE_OUT, Edit(part.key, None))
        passed_on = message.role == "assistant" and request.sends_seals(message)
        if passed_on and not is_provider_metadata(data.get("metadata")):
            data["metadata"] = {
                k: v for k, v in part.metadata.items() if is_provider_metadata({k: v})
            }
        if data != part.data:
            said = (
                f"A {part.type} part lacks a field that the client needs, or has a misshapen one."
            )
            finding = at_part(part, said, plan, Edit(part.key, data))
            yield finding._replace(rewords=[part.key])


def moved_directory(request: Request) -> Findings:
    history, new = request.history, request.setting.new_directory
    old = member(history.session, "directory", str)
    if request.setting.directory_exists or old == new:
        return
    said = f"Its folder, {old}, is gone."
    if new:
        edit = Edit(history.key, {**history.session, "directory": new})
        yield at_session(said, f"Point it at {new}.", edit, clients="CDE")
    else:
        plan = "Name the new place with --directory NEW."
        yield at_session(said, plan, clients="CDE")._replace(manual=True)


def future_timestamps(request: Request) -> Findings:
    messages, now = request.history.messages, request.setting.now
    future = [message for message in messages if message.created > now + CLOCK_SLACK]
    if not future:
        return
    # Before the prompts that went unanswered since, but after the one that these answer.
    parents = {member(message.data, "parentID", str) for message in future}
    sane = [m for m in messages if m.created <= now + CLOCK_SLACK]
    times = [m.created for m in sane if m.role == "assistant" or m.key.id in parents]
    before_all = min([now, *(m.created for m in sane)]) - len(future) - 1
    start = min(max(times, default=before_all), now - len(future))
    for moment, message in enumerate(sorted(future, key=lambda each: each.created), start + 1):
        moved = {**dict.fromkeys(member(message.data, "time", dict), moment), "created": moment}
        edit = Edit(message.key, {**message.data, "time": moved})
        date = timestamp(message.created)[:10]
        said = f"A message is dated {date}, so new prompts count as answered."
        yield Finding("", message.key.id, None, said, "Move its time back.", [edit], "CD")


def id_clock(message_id: str) -> int:
    """The 48 bits of time in an id. They wrapped on 2026-08-14, and will every 795 days."""
    try:
        return int(message_id[4:16], 16)
    except ValueError:
        return 0


def present_clock(now: int) -> int:
    return (now + CLOCK_SLACK) * 4096 % 2**48


def wrapped_ids(request: Request) -> Findings:
    history = request.history
    present = present_clock(request.setting.now)
    last = next((m for m in reversed(history.messages) if m.role == "assistant"), None)
    if request.client >= "D" or not last or id_clock(last.key.id) <= present:
        return
    names, clock = {}, 0
    for message in sorted(history.messages, key=lambda each: each.created):
        if id_clock(message.key.id) > present:
            clock += 1
            names[message.key.id] = f"msg_{clock:012x}{message.key.id[16:]}"
        else:
            clock = max(clock, id_clock(message.key.id))
    edits = []
    for key, data in history.records.items():
        new_key = Key(key.kind, names.get(key.parent, key.parent), names.get(key.id, key.id))
        value = renamed(data, names)
        if value and new_key != key:
            edits += [Edit(key, None), Edit(new_key, value)]
        elif value and value != data:
            edits.append(Edit(key, value))
    said = "Its message ids are higher than a new prompt's, so the prompt counts as answered."
    plan = f"Give {count(len(names), 'message')} low ids, in order."
    yield at_session(said, plan, *edits, clients="ABC")


def renamed(data: Optional[Json], names: dict[str, str]) -> Optional[Json]:
    """A record with each of its references to a message brought up to date."""
    if not data:
        return data
    fields = ("parentID", "messageID", "tail_start_id")
    result = {**data, **{f: names[data[f]] for f in fields if member(data, f, str) in names}}
    if member(data, "revert", dict):
        result["revert"] = renamed(data["revert"], names)
    attachments = member(data.get("state"), "attachments", list)
    if attachments:
        files = [renamed(each, names) if isinstance(each, dict) else each for each in attachments]
        result["state"] = {**data["state"], "attachments": files}
    return result


def refused_signatures(request: Request) -> Findings:
    refused = says(BAD_SIGNATURE, request.refusal)
    # Copilot and Gemini also sign text and calls.
    pairs = request.of_type(*CONTENT) if refused else request.of_type("reasoning")
    sealed = [(message, part) for message, part in pairs if seal(part) is not None]
    foreign = [(message, part) for message, part in sealed if has_foreign_seal(part.metadata)]
    culprits = [part for message, part in foreign if request.sends_seals(message)]
    if refused and not culprits:
        # The refusal may come from the older client that began the session, which sent them all.
        began_old = member(request.history.session, "version", str).startswith("1.0.")
        own = [part for message, part in sealed if request.sends_seals(message)]
        if own and not (foreign and began_old):
            said = f"The provider refused a well-formed signature: {MADE_ELSEWHERE}."
            yield from (at_part(part, said, UNSIGN, unsigned(part)) for part in own)
            return
        culprits = [part for _, part in foreign]
    sent = {part.key for part in culprits}
    strict = refused or (request.refusal and request.goes_to_claude)
    for message, part in foreign:
        # Under another model's name, only 1.0 would send it on to Claude.
        direct = part.key in sent and (strict or is_claude(message.model))
        clients = ANY_CLIENT if direct else "A"
        yield at_part(part, FOREIGN_SIGNATURE, UNSIGN, unsigned(part), clients=clients)


def half_surrogates(request: Request) -> Findings:
    for _, part in request.of_type(*CONTENT):
        state = part.state
        texts = (state.get("output"), state.get("error")) if state else (part.data.get("text"),)
        in_input = state and has_half_pair(state.get("input"))
        if in_input or has_half_pair(texts):
            whole = part._replace(data=json.loads(whole_json(part.data)))
            # A signature would no longer fit the text.
            edit = unsigned(whole) if seal(part) else whole.changed()
            said = "Text holds half of an emoji, which is not valid JSON."
            plan = "Replace it with U+FFFD."
            yield at_part(part, said, plan, edit, clients=ANY_CLIENT if in_input else "ABC")


def whole_json(value: Any) -> str:
    return re.sub(HALF_PAIR, "\ufffd", json.dumps(value, ensure_ascii=False))


def texts_in(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, (dict, list, tuple)):
            pending.extend(value.values() if isinstance(value, dict) else value)


def has_half_pair(value: Any) -> bool:
    return any(not text.isascii() and re.search(HALF_PAIR, text) for text in texts_in(value))


def legal_name(name: str) -> str:
    return re.sub(r"[^a-zA-Z0-9_-]", "_", name)


def bad_call_ids(request: Request) -> Findings:
    seen = set()
    for _, part in request.of_type("tool"):
        call = legal_name(member(part.data, "callID", str))  # as the client sends it
        if not call or call in seen:
            said = f"Two tool calls share the id {call}." if call else "A tool call has no id."
            yield at_part(part, said, "Give it a new id.", part.changed(callID=new_call_id(part)))
        seen.add(call)


def new_call_id(part: Part) -> str:
    old = member(part.data, "callID", str)
    return "call_" + digest(f"{part.key.id}{old}".encode(errors="replace"))[:24]


def aborted_calls(request: Request) -> Findings:
    """Only one that the refusal names: a client usually answers an aborted call by itself."""
    named = set(re.findall(r"[\w-]+(?:[.:][\w-]+)*", request.refusal))
    for message, part in request.of_type("tool"):
        call, state = member(part.data, "callID", str), part.state
        if state.get("status") != "completed" and named & {call, legal_name(call)}:
            output = member(state, "error", str) or NO_RESULT
            closed = {**omitting(state, "error", "raw"), "status": "completed", "output": output}
            times = filled(member(state, "time", dict), start=message.created, end=message.created)
            closed = filled({**closed, "time": times}, title="", metadata={})
            data = {**without(part.data, "itemId"), "callID": new_call_id(part), "state": closed}
            said = f"The provider refuses the tool call {call}, which was aborted."
            plan = "Give it a result that says so, and a new id."
            yield at_part(part, said, plan, Edit(part.key, data))


def illegal_tool_names(request: Request) -> Findings:
    for _, part in request.of_type("tool"):
        name = member(part.data, "tool", str)
        clean = legal_name(name)[:64] or "invalid"
        if clean != name:
            said = f'The tool name "{name[:80]}" is not one that the API allows.'
            yield at_part(part, said, f"Rename it {clean}.", part.changed(tool=clean))


def longest_side(mime: str, data: bytes) -> int:
    def number(start: int, size: int, order: Any = "big") -> int:
        return int.from_bytes(data[start : start + size], order)

    if mime == "image/png":
        return max(number(16, 4), number(20, 4))
    if mime == "image/gif":
        return max(number(6, 2, "little"), number(8, 2, "little"))
    if mime == "image/webp":
        if data[12:16] == b"VP8X":
            return max(number(24, 3, "little"), number(27, 3, "little")) + 1
        if data[12:16] == b"VP8L":
            return max(number(21, 4, "little") & 0x3FFF, number(21, 4, "little") >> 14 & 0x3FFF) + 1
        return max(number(26, 2, "little") & 0x3FFF, number(28, 2, "little") & 0x3FFF)
    at = 2
    while data[at : at + 1] == b"\xff":  # JPEG: walk the segments to the frame's header
        if 0xC0 <= number(at + 1, 1) <= 0xCF and number(at + 1, 1) not in (0xC4, 0xC8, 0xCC):
            return max(number(at + 5, 2), number(at + 7, 2))
        at += 2 + number(at + 2, 2)
    return 0


def file_start(file: Any) -> bytes:
    url = member(file, "url", str)
    start = url.find(",") + 1
    try:
        return base64.b64decode(url[start : start + 400_000] + "==")
    except ValueError:
        return b""


def image_facts(file: Any) -> tuple[Optional[str], int]:
    """The type that its bytes have, and its longest side."""
    data = file_start(file)
    actual = next((kind for kind, magic in IMAGE_MAGIC.items() if data.startswith(magic)), None)
    return actual, longest_side(actual, data) if actual else 0


def judged_image(
    file: Json, most_bytes: float = IMAGE_BYTES, most_pixels: float = IMAGE_SIDE
) -> tuple[Optional[str], Optional[Json]]:
    """What is wrong with an image, and the file set right if that can be done."""
    mime, url = file["mime"], file["url"]
    start = url.find(",") + 1
    if len(url) - start > most_bytes:
        return f"is over {most_bytes / MB:.3g} MB", None
    actual, side = image_facts(file)
    if not actual:
        return "is not a PNG, JPEG, GIF or WebP", None
    if side > most_pixels:
        return f"has a side over {most_pixels:.0f} pixels", None
    if actual != mime or not url.startswith(f"data:{mime};"):
        mended = {**file, "mime": actual, "url": f"data:{actual};base64,{url[start:]}"}
        return f"is {actual} but labelled {mime}", mended
    return None, file


def named_bytes(words: str) -> Optional[float]:
    in_bytes = number_in("> # bytes", words) or number_in(r"(?:limit|max)\D{0,20}# bytes", words)
    megabytes = number_in(
        r"# ?Mi?B (?:max|limit)|(?:limit|maximum|max|exceeds)\D{0,20}# ?Mi?B", words
    )
    return in_bytes or (megabytes and megabytes * MB)


def is_direct(request: Request) -> bool:
    return request.model.startswith("anthropic/")


def removal_note(file: Json, reason: str) -> str:
    name = member(file, "filename", str) or member(file, "mime", str)
    return f"[The attachment {name} was taken out: {reason}.]"


def refused_images(request: Request) -> Findings:
    words = request.words if says(BAD_IMAGE, request.words) else ""
    most_bytes = named_bytes(words) or (IMAGE_BYTES_DIRECT if is_direct(request) else IMAGE_BYTES)
    most_pixels = number_in("allowed size: # pixels", words) or IMAGE_SIDE
    states: dict[Key, Json] = {}  # a call can have several images, and each edit holds those before
    for _, part, file in (each for each in request.attachments if each.is_image):
        fault, mended = judged_image(file, most_bytes, most_pixels)
        if not fault:
            continue
        if part.type == "tool":
            state = states.get(part.key, part.state)
            files = [mended if each is file else each for each in state["attachments"]]
            states[part.key] = {**state, "attachments": list(filter(None, files))}
            plan = "Correct its label." if mended else "Drop the attachment; the backup has it."
            yield at_part(
                part, f"A tool's image {fault}.", plan, part.changed(state=states[part.key])
            )
        elif mended:
            yield at_part(part, f"An image {fault}.", "Correct its label.", Edit(part.key, mended))
        else:
            note = as_text(part, removal_note(file, f"it {fault}"))
            yield at_part(part, f"An image {fault}.", NOTE_INSTEAD, note)


def as_notes(attachments: Iterable[Attachment], reason: str) -> Findings:
    states: dict[Key, Json] = {}
    for _, part, file in attachments:
        note = removal_note(file, reason)
        edit = as_text(part, note)
        if part.type == "tool":
            state = states.get(part.key, part.state)
            files = [each for each in state["attachments"] if each is not file]
            output = f"{member(state, 'output', str)}\n{note}"
            states[part.key] = {**state, "attachments": files, "output": output}
            edit = part.changed(state=states[part.key])
        said = f"An attachment cannot be sent: {reason}."
        yield at_part(part, said, NOTE_INSTEAD, edit)._replace(rewords=[part.key])


def many_images(request: Request) -> Findings:
    """Either the large ones go, or the oldest until few are left: whichever takes fewer."""
    counted = [each for each in request.attachments if each.is_image or not is_direct(request)]
    if len(counted) > FEW_IMAGES:
        side = number_in("many-image requests: # pixels", request.words) or SIDE_AMONG_MANY
        large = [each for each in counted if each.is_image and image_facts(each.file)[1] > side]
        reason = f"among more than {FEW_IMAGES} images, none may be over {side:.0f} pixels"
        oldest = counted[:-FEW_IMAGES]
        yield from as_notes(large if len(large) < len(oldest) else oldest, reason)


def image_count(request: Request) -> Findings:
    limit = r"(?:max(?:imum)?|limit)(?: allowed| number of images)?(?: of| is)?:? \(?"
    most = number_in(rf"(?:> ?|{limit}|at most |up to |than |exceeds? )#", request.refusal)
    documents = says("images and documents", request.refusal)
    counted = [each for each in request.attachments if each.is_image or documents]
    if most is not None:
        excess = counted[: max(len(counted) - int(most), 0)]
        yield from as_notes(excess, f"the provider takes at most {count(int(most), 'image')}")


def refused_attachments(request: Request) -> Findings:
    """The refusal does not say which. Suspect the broken ones, then those not yet accepted."""
    files = request.attachments
    if says(NO_IMAGES, request.refusal):
        yield from as_notes((each for each in files if each.is_image), "the model takes no images")
        return
    files = [each for each in files if not each.is_image]
    if says(r"tool.?result|tool message|function.call.output", request.refusal):
        files = [each for each in files if each.part.type == "tool"] or files
    broken = [f for f in files if f.mime == "application/pdf" and b"%PDF" not in file_start(f.file)]
    recent = [each for each in files if each.message.created >= request.accepted_until]
    yield from as_notes(broken or recent or files, "the provider refuses it")


def sent_words(part: Part) -> Json:
    """The fields whose words the model is sent."""
    if part.type != "tool":
        return {} if part.data.get("ignored") else {"text": part.text}
    cleared = member(part.state, "time", dict).get("compacted")
    names = ("input",) if cleared else ("input", "output", "error")
    return {name: part.state[name] for name in names if name in part.state}


def quoted_words(message: Message, part: Part) -> Json:
    """The same in a kept tail. It has no reasoning, summaries or files, and clips all output."""
    if part.type == "tool":
        return omitting(sent_words(part), "output")
    is_shell = "command" in member(message.data, "stored", dict)
    is_file = message.role == "user" and "stored" in part.data
    if part.type != "text" or is_shell or is_file or message.data.get("summary") is True:
        return {}
    return sent_words(part)


def weight(value: Any) -> int:
    return sum(len(text.encode(errors="replace")) for text in texts_in(value))


def abridged(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: abridged(each) for name, each in value.items()}
    if isinstance(value, list):
        return [abridged(each) for each in value]
    if not isinstance(value, str) or len(value) < BULK:
        return value
    note = f"[{len(value) - 2 * KEPT_END:,} characters were cut here: too long for the model.]"
    return f"{value[:KEPT_END]}\n{note}\n{value[-KEPT_END:]}"


def room_for_text(words: str, text: int) -> float:
    """The bytes that fit, by the tokens that a refusal allows and those that it has counted."""
    most = number_in(
        r"> # max|(?:length is|length of|limit of|limit:|allowed \(|\): limit) ?#", words
    )
    used = number_in(r"# tokens >|(?:resulted in|requested:?|token count \() ?#", words)
    room = (most or USUAL_WINDOW) * BYTES_A_TOKEN
    if most and used and used > most:  # a token takes a byte at least
        return min(room, text - (used - most) * max(text / used, 1))
    return room


def too_large(request: Request) -> Findings:
    sent = [(part, sent_words(part)) for _, part in request.of_type(*CONTENT)]
    tail = kept_tail(before_revert(request.history), request.client)
    if tail:
        sent += [(part, quoted_words(m, part)) for m in tail.messages for part in m.parts]
    sizes = {part.key: weight(words) for part, words in sent}
    text = sum(sizes.values())
    files = request.attachments
    by_bytes = says(TOO_MANY_BYTES, request.words) and not says("tokens per", request.words)
    if by_bytes and sum(each.size for each in files) > text:
        yield from lightened(request, files, text)
        return
    room = (by_bytes and named_bytes(request.words)) or room_for_text(request.words, text)
    found, left = [], text
    aim = min(room * 0.6, text * 0.75)  # tokens are only estimated here, so well under the limit
    enough = min(room, text * 0.9)
    for part, words in sorted(sent, key=lambda pair: -sizes[pair[0].key]):
        cut = abridged(words)
        if left > aim and cut != words:
            sizes[part.key] = weight(cut)
            left -= weight(words) - weight(cut)
            data = {"state": {**part.state, **cut}} if part.type == "tool" else cut
            edit = unsigned(part._replace(data={**part.data, **data}))
            said = f"A {part.type} part of {size_text(weight(words))} makes the request too large."
            plan = "Cut out its middle; its start and end stay, and the backup has all of it."
            found.append(at_part(part, said, plan, edit)._replace(rewords=[part.key]))
    if left <= enough:  # else no single bulk is the cause
        yield from found
    elif tail:
        yield from shortened_tail(tail, sizes, found, left - aim, left - enough)


def shortened_tail(
    tail: Tail, sizes: dict[Key, int], cuts: list[Finding], wanted: float, needed: float
) -> Findings:
    """The tail starts later by the bytes that are wanted. Its last message always stays in it."""
    weights = {m.key.id: sum(sizes[part.key] for part in m.parts) for m in tail.messages}
    ids = [name for name, size in weights.items() if size]
    start = 0
    freed = 0
    while freed < wanted and start < len(ids) - 1:
        freed += weights[ids[start]]
        start += 1
    if freed < max(needed, BULK):
        return
    yield from (cut for cut in cuts if cut.message not in ids[:start])
    said = "The messages that a compaction has kept make the request too large."
    plan = f"Leave the oldest {count(start, 'message')} out of what is sent; the session keeps all."
    yield at_part(tail.compaction, said, plan, tail.compaction.changed(tail_start_id=ids[start]))


def lightened(request: Request, files: list[Attachment], text: int) -> Findings:
    """As few files go as bring the request under its limit, and the oldest such."""
    total = sum(each.size for each in files)
    documented = REQUEST_BYTES_DIRECT if is_direct(request) else REQUEST_BYTES
    limit = named_bytes(request.words) or documented
    room = limit * 0.95 - text
    if total <= room:  # something on the way takes less: go by what has passed it before
        passed = sum(each.size for each in files if each.message.created < request.accepted_until)
        room = max(passed if passed < total else 0, min(total / 2, GATEWAY_BYTES))
    excess, needed = total - room, 0
    sizes = sorted((each.size for each in files), reverse=True)
    while needed < len(files) and sum(sizes[:needed]) < excess:
        needed += 1
    chosen = []
    for index, each in enumerate(files):
        later = sorted((other.size for other in files[index + 1 :]), reverse=True)
        if needed and each.size + sum(later[: needed - 1]) >= excess:
            chosen.append(each)
            excess, needed = excess - each.size, needed - 1
    yield from as_notes(chosen, "together they make the request too large")


def calls_last(message: Message, said: str) -> Findings:
    """OpenCode 2 has no steps within a message."""
    for step in message.steps():
        first = next((at for at, part in enumerate(step) if part.type == "tool"), len(step))
        late = [part for part in step[first:] if part.type != "tool"]
        for number, part in enumerate(late):
            before = step[first - 1].key.id if first else step[0].key.id[:-1]
            moved = part.key._replace(id=f"{before}-{number:04}")
            edits = Edit(part.key, None), Edit(moved, without(part.data, *SEALS))
            yield at_part(part, said, "Move what follows the call ahead of it.", *edits)


def missing_step_boundaries(request: Request) -> Findings:
    said = "A tool call is not the last thing in its step, so it seems unanswered."
    for message in request.replies:
        open_call = False  # whether nothing has followed a tool call yet
        for index, part in enumerate(message.parts):
            if part.type in ("step-start", "tool"):
                open_call = part.type == "tool" and not part.metadata.get("providerExecuted")
            elif open_call and part.type in CONTENT and request.reaches_model(message, part):
                open_call = False
                if request.client == "E":
                    yield from calls_last(message, said)
                    break
                rest = message._replace(parts=message.parts[index:]).steps()[0]
                thinks = request.sends_seals(message) and any(seal(each) for each in rest)
                between = part.key._replace(id=message.parts[index - 1].key.id + "0")
                edit = Edit(between, {"type": "step-start"})
                clients = ANY_CLIENT if thinks else "ABC"
                yield at_part(part, said, "Start a new step before it.", edit, clients=clients)


def empty_steps(request: Request, any_step: bool) -> Findings:
    for message in request.replies:
        for step in message.steps() if any_step else message.steps()[-1:]:
            sent = [part for part in step if request.reaches_model(message, part)]
            if any(is_substance(p) or (p.type == "reasoning" and not any_step) for p in sent):
                continue
            thoughts = [part for part in step if part.type == "reasoning" and part.text.strip()]
            for part in thoughts:
                said = "A reply has only reasoning that cannot be sent, which leaves it empty."
                edit = as_text(part, part.text)
                yield at_part(part, said, "Make the reasoning plain text.", edit, clients="ABCD")
            clients = "ABCD" if any(each.text for each in step) else "A"  # later ones drop ""
            for part in () if thoughts else step:
                plan, edit = "Delete the empty part.", Edit(part.key, None)
                yield at_part(part, "A reply is empty.", plan, edit, clients=clients)


def bare_steps(request: Request) -> Findings:
    for message in (reply for reply in request.replies if not reply.steps()):
        for part in (part for part in message.parts if part.type.startswith("step-")):
            said = "A reply has nothing but the marks of a step."
            yield at_part(part, said, "Delete them.", Edit(part.key, None))


def empty_replies(request: Request) -> Findings:
    """A reply's step can come to nothing on its way out.

    For Anthropic that matters only in the last step, since earlier ones join the next. Other
    providers take each step as a message, and may not count reasoning as content.
    """
    named = says(EMPTY_MESSAGE, request.refusal)
    found = list(empty_steps(request, any_step=named and not is_claude(request.model)))
    if named:
        found = found or list(empty_steps(request, any_step=True)) or list(bare_steps(request))
    yield from found


def is_substance(part: Part) -> bool:
    return part.type == "tool" or (part.type == "text" and bool(part.text.strip()))


def altered_thinking(request: Request) -> Findings:
    """The API wants the last reply's thinking back as it was, and clients drop its empty blocks."""

    def says_anything(reply: Message) -> bool:
        return any(request.reaches_model(reply, p) for p in reply.parts if p.type in CONTENT)

    message = next(filter(says_anything, reversed(request.replies)), None)
    if not message or not request.sends_seals(message):
        return
    parts = [part for part in message.steps()[-1] if part.type != "reasoning" or seal(part)]
    thinking = [part for part in parts if part.type == "reasoning"]
    found, lost = [], False
    for index, part in enumerate(parts):
        if part.text or part.type == "tool":
            continue
        before = next((p for p in reversed(parts[:index]) if p.text or p.type != "text"), None)
        after = next((p for p in parts[index + 1 :] if p.text or p.type != "text"), None)
        beside = [each in thinking for each in (before, after)]
        space = part.changed(text=" ")
        if part.type == "text" and all(beside):
            said = "The client drops an empty text between two thinking blocks, which joins them."
            found.append(at_part(part, said, "Make it one space.", space, clients="ABC"))
        elif part.type == "reasoning" and any(beside):
            said = "The client drops a thinking block that has no text."
            found.append(at_part(part, said, "Give it one space as text.", space, clients="BC"))
            # A signature covers the text, so only a redacted block can take the space.
            lost = lost or (request.client in "BC" and bool(seal_in(part.metadata, ["signature"])))
    explained = any(request.client in each.clients for each in found)
    if says(MODIFIED_THINKING, request.refusal) and not explained:
        untried = any(part.text == " " for part in parts) and not repair_notes(request.history)
        lost = lost or not untried
    if not lost:
        yield from found
        return
    for part in thinking:
        said = "The last reply's thinking cannot be sent back as the provider made it."
        yield at_part(part, said, UNSIGN, unsigned(part))


def dropped(request: Request, names: Sequence[str], said: str, plan: str) -> Findings:
    for _, part in request.of_type(*CONTENT):
        data = without(part.data, *names)
        if data is not part.data:
            yield at_part(part, said, plan, Edit(part.key, data))


def encrypted_reasoning(request: Request) -> Findings:
    said = f"OpenAI cannot decrypt the stored reasoning; {MADE_ELSEWHERE}."
    plan = "Drop the encrypted copy and its item id; the text stays."
    return dropped(request, OPENAI_ITEM, said, plan)


def lost_items(request: Request) -> Findings:
    """All of them: they expire together, and a refusal names only the first."""
    said = "It refers to items that OpenAI no longer has."
    return dropped(request, OPENAI_ITEM, said, "Drop the reference; the text stays.")


def reasoning_details(request: Request) -> Findings:
    said, names = "OpenRouter refuses the stored reasoning details.", OPENROUTER_DETAILS
    return dropped(request, names, said, "Drop them; the text stays.")


def failed_compaction(request: Request) -> Findings:
    """Left in place, it would run in the next prompt's stead."""
    messages = request.history.messages
    done = [at for at, m in enumerate(messages) if m.data.get("finish") and not m.data.get("error")]
    pending = messages[done[-1] + 1 if done else 0 :]
    for message, part in ((m, p) for m in pending for p in m.parts if p.type == "compaction"):
        pair = [message, *(m for m in pending if m.data.get("parentID") == message.key.id)]
        said_nothing = not any(p.text or p.type in ("tool", "file") for m in pair for p in m.parts)
        keys = [m.key for m in pair] + [p.key for m in pair for p in m.parts]
        edits = (Edit(key, None) for key in (keys if said_nothing else [part.key]))
        said = "A compaction failed, and would run again."
        yield at_part(part, said, "Delete the attempt.", *edits, clients="ABCD")


def compaction_loop(request: Request) -> Findings:
    """Each summary after the first is a summary of a summary."""
    tail: list[Message] = []
    for message in reversed(request.history.messages):
        own = [part for part in message.parts if not part.data.get("synthetic")]
        if message.data.get("summary") is not True and any(map(is_substance, own)):
            break
        tail.insert(0, message)
    starts = [(m, part) for m in tail for part in m.parts if part.type == "compaction"]
    if len(starts) < 2:
        return
    finished = [message.data.get("parentID") for message in tail if message.is_finished_summary]
    for message, part in starts:
        if message.key.id not in finished[:1]:
            pair = [message, *(m for m in tail if m.data.get("parentID") == message.key.id)]
            keys = [m.key for m in pair] + [p.key for m in pair for p in m.parts]
            said = f"It ends with {len(starts)} compactions in a row, and may go on compacting."
            plan = "Delete the repeats; the first summary stays, and the backup has the others."
            finding = at_part(part, said, plan, *(Edit(key, None) for key in keys))
            yield finding._replace(rewords=keys)


def pending_revert(request: Request) -> Findings:
    history = request.history
    if history.session.get("revert") not in (None, NOT_JSON):
        said = "An undo (revert) is left set: the next prompt deletes the messages that it hides."
        plan = "Clear the revert; the messages stay, and no file of the project changes."
        yield at_session(said, plan, Edit(history.key, omitting(history.session, "revert")))


def provider_material(request: Request) -> Findings:
    """What --force does about a refusal that no rule explains."""
    for _, part in request.of_type(*CONTENT):
        metadata = part.metadata
        kept = {k: v for k, v in metadata.items() if k == "providerExecuted"}
        if any(value for name, value in metadata.items() if name not in (*kept, REPAIR_NOTE)):
            said = "It carries a provider's own material."
            yield at_part(part, said, "Remove that; the text stays.", part.changed(metadata=kept))


class Rule(NamedTuple):
    """`scope` says who meets the rule's findings.

    load: the client itself, whatever the model. claude: Claude's API. refused: whoever answered
    with `refusal`, so it is looked for only then. stuck: matters only beside another cause.
    risk: nobody yet, so only --force mends it. harmless: a risk that any repair mends.
    """

    name: str
    find: Callable[[Request], Findings]
    scope: str
    refusal: str = "(?!)"  # a pattern for the provider's words


# In the order of repair: each rule sees the history as those before it have left it.
RULES = (
    Rule("half-written", half_written, "load"),
    Rule("damaged-database", damaged_database, "load"),
    Rule("left-behind", left_behind, "load"),
    Rule("session-diff", broken_diff, "harmless"),
    Rule("unreadable-part", unreadable_part, "load", UNCONVERTIBLE),
    Rule("unreadable-message", unreadable_message, "load", UNCONVERTIBLE),
    Rule("unreadable-session", unreadable_session, "load"),
    Rule("revert", pending_revert, "risk"),
    Rule("incomplete-part", incomplete_records, "load", UNCONVERTIBLE),
    Rule("moved-directory", moved_directory, "load"),
    Rule("future-timestamps", future_timestamps, "load"),
    Rule("encrypted-reasoning", encrypted_reasoning, "refused", r"encrypted.content"),
    Rule("lost-item", lost_items, "refused", LOST_ITEM),
    Rule(
        "reasoning-details",
        reasoning_details,
        "refused",
        rf"reasoning.details|thought.signature|{BAD_SIGNATURE}|{MODIFIED_THINKING}",
    ),
    Rule("signature", refused_signatures, "claude", BAD_SIGNATURE),
    Rule("half-surrogate", half_surrogates, "claude", r"(no low|no high|lone \w*) ?surrogate"),
    Rule("aborted-call", aborted_calls, "refused", r"tool|call|function"),
    Rule("call-id", bad_call_ids, "claude", BAD_CALL_ID),
    Rule("tool-name", illegal_tool_names, "claude", BAD_TOOL_NAME),
    Rule("image", refused_images, "claude", BAD_IMAGE),
    Rule("image-count", image_count, "refused", IMAGE_COUNT),
    Rule("many-images", many_images, "claude", MANY_IMAGES),
    Rule("attachment", refused_attachments, "refused", f"{REFUSED_DOCUMENT}|{NO_IMAGES}"),
    Rule("too-large", too_large, "refused", f"{TOO_MANY_BYTES}|{TOO_MANY_TOKENS}"),
    Rule("step-boundary", missing_step_boundaries, "claude", r"tool_use.? ids were found without"),
    Rule("altered-thinking", altered_thinking, "claude", MODIFIED_THINKING),
    Rule("empty-reply", empty_replies, "claude", EMPTY_MESSAGE),
    Rule("failed-compaction", failed_compaction, "stuck"),
    Rule("compaction-loop", compaction_loop, "risk"),
    Rule("id-wrap", wrapped_ids, "load"),  # last, so that the others name the ids as stored
)
LAST_RESORT = Rule("provider-material", provider_material, "stuck")


# Diagnosis ########################################################################################


WAYS_OUT = "Fork the session before that turn (/fork in OpenCode), or go on with another model."
UNPROVEN = "unproven-repair"


class Diagnosis(NamedTuple):
    health: str
    findings: list[Finding]  # the causes first
    unexplained: bool = False  # whether no rule finds the cause of its refusal


def findings_of(rule: Rule, request: Request) -> list[Finding]:
    """Those that this client meets, or one that could open the same store."""
    if rule.scope == "refused" and not says(rule.refusal, request.refusal):
        return []
    possible = {"C": "CD", "D": "D", "E": "E"}.get(request.client, "ABCD")
    found = [each._replace(rule=rule.name) for each in rule.find(request)]
    return [each for each in found if is_named(rule, request) or set(each.clients) & set(possible)]


def is_named(rule: Rule, request: Request) -> bool:
    """Whether the stored refusal speaks of this rule. That outweighs our guess at the client."""
    return rule.name != "signature" and says(rule.refusal, request.refusal)


def is_met(rule: Rule, finding: Finding, request: Request) -> bool:
    """Whether the session's present model and client would run into it."""
    # A client at least as new as the one that began the session may be in use, so from a session
    # of 1.0 we must expect the faults of 1.1 too.
    clients = "AB" if request.client == "A" else request.client
    if not set(clients) & set(finding.clients) and not is_named(rule, request):
        return False
    if rule.scope != "claude":
        return rule.scope not in ("risk", "harmless")
    return request.goes_to_claude or says(rule.refusal, request.words)


def is_settled(request: Request) -> bool:
    """Whether something has come since a refusal whose cause is no longer found.

    That is an upgrade to OpenCode 2, or a repair by a version of this script that left no note.
    """
    refused, session = request.refusals[0], request.history.session
    if not any(says(rule.refusal, request.refusal) for rule in RULES if rule.scope == "claude"):
        return False
    if refused.error.get("name") == CARRIED_OVER or request.setting.left_behind:
        return True
    backup = member(session, BACKUP_FIELD, str) or member(
        session.get("metadata"), BACKUP_FIELD, str
    )
    refused_at = timestamp(refused.created)[:19].replace(":", "-")
    return backup[:19] >= refused_at and not repair_notes(request.history)


def quoted_refusal(request: Request) -> str:
    words = error_words(request.refusals[0].error).split("\n")
    return one_line(next(filter(None, words), "no reason given"))[:600]


def unexplained_refusal(request: Request) -> Finding:
    said = f"The provider refuses it, and no rule finds the cause: {quoted_refusal(request)}"
    plan = WAYS_OUT
    if may_guess(request):
        plan += " Or --force takes all provider-specific material out of what is sent."
    return Finding("unexplained-refusal", request.refusals[0].key.id, None, said, plan, manual=True)


def may_guess(request: Request) -> bool:
    """Whether --force has anything to try."""
    if says(f"{TOO_MANY_BYTES}|{TOO_MANY_TOKENS}|image|\\bpdf", request.refusal):
        return False
    rules = [LAST_RESORT, *(rule for rule in RULES if rule.scope == "claude")]
    return any(findings_of(rule, request) for rule in rules)


def diagnose(history: History) -> Diagnosis:
    request = Request(history)
    earlier = filter(is_refusal, (message.error for message in history.messages))
    overcome = "" if request.refusals else "\n".join(map(error_words, earlier))
    causes, risks, explained = [], [], False
    for rule in (rule for rule in RULES if rule.scope != "stuck"):
        named = says(rule.refusal, request.refusal)
        for finding in findings_of(rule, request):
            if (named or rule.scope == "load") and is_met(rule, finding, request):
                causes.append(finding)
                explained = explained or named
            elif not says(rule.refusal, overcome):  # else it has recovered
                risks.append(finding)
    if request.refusal and not explained and not is_settled(request):
        return Diagnosis("stuck", [*causes, unexplained_refusal(request), *risks], unexplained=True)
    if causes:
        return Diagnosis("stuck", causes + risks)
    if request.note.get("guess"):
        said = f"It was changed on a guess, after this refusal: {quoted_refusal(request)}"
        plan = f"Only the next prompt can tell. If that is refused too: {WAYS_OUT}"
        risks.insert(0, Finding(UNPROVEN, None, None, said, plan))
    return Diagnosis("at_risk" if risks else "healthy", risks)


class Plan(NamedTuple):
    diagnosis: Diagnosis
    findings: list[Finding]  # what the repair mends, and what it needs a flag for
    result: History
    is_guess: bool = False  # nothing tells that it removes the refusal's cause

    @property
    def obstacle(self) -> Optional[Finding]:
        return next((finding for finding in self.findings if finding.manual), None)


def plan_repair(history: History, force: bool) -> Plan:
    """Every cause that the session would meet; with `force`, every risk too."""
    diagnosis, request = diagnose(history), Request(history)
    if force and any(finding.rule == "revert" for finding in diagnosis.findings):
        # The messages that come back may hold faults of their own.
        first, cleared = apply_rules([r for r in RULES if r.name == "revert"], history, "", force)
        rest = plan_repair(cleared, force)
        return rest._replace(diagnosis=diagnosis, findings=first + rest.findings)
    stuck = diagnosis.health == "stuck"
    needs_flag = [each for each in diagnosis.findings if each.manual]
    if diagnosis.unexplained and not (force and may_guess(request)):
        return Plan(diagnosis, needs_flag, history)
    if stuck or (force and diagnosis.health == "at_risk"):
        rules = [rule for rule in RULES if stuck or rule.scope != "stuck"]
    else:
        named = history.setting.new_directory
        rules = [
            rule
            for rule in RULES
            if rule.scope == "harmless" or (named and rule.find is moved_directory)
        ]
    if diagnosis.unexplained:
        rules.insert(0, LAST_RESORT)
    planned, result = apply_rules(rules, history, request.refusal, force)
    if not planned:
        return Plan(diagnosis, needs_flag if stuck or force else [], history)
    # One edit can lay another fault bare: a reply may be empty once its part is unsigned.
    more = planned
    while more:
        more, result = apply_rules([r for r in rules if r.scope == "claude"], result, "", force)
        planned = planned + more
    result = with_refusals_answered(result, planned, diagnosis.unexplained)
    return Plan(diagnosis, planned, result, diagnosis.unexplained)


def apply_rules(
    rules: list[Rule], history: History, refusal: str, force: bool
) -> tuple[list[Finding], History]:
    request, planned = Request(history, refusal), []
    for rule in rules:
        # Naming the new folder is consent enough.
        anyway = force or rule.scope == "harmless" or rule.find is moved_directory
        found = findings_of(rule, request)
        found = [f for f in found if is_met(rule, f, request) or (anyway and not f.manual)]
        if found:
            planned += found
            history = history.edited(edit for finding in found for edit in finding.edits)
            request = Request(history, refusal)
    return planned, history


def with_refusals_answered(history: History, planned: list[Finding], guess: bool) -> History:
    request = Request(history)
    if not request.refusal:
        return history
    edited = {finding.part for finding in planned}
    parts = [part for part in history.parts() if part.type in CONTENT]
    note: Json = {"answers": " ".join(message.key.id for message in request.refusals[:8])}
    if guess:
        note["guess"] = True
    return history.edited(
        part.changed(metadata={**part.metadata, REPAIR_NOTE: note})
        for part in sorted(parts, key=lambda part: part.key.id in edited)[-1:]
    )


def spoken_content(history: History, but: Iterable[Key] = ()) -> set[tuple[str, int]]:
    """All that a repair must keep: prompts, answers, reasoning, tool calls and their output.

    Parts may get new ids, so words that stand twice are told apart by a number.
    """
    seen: dict[str, int] = {}
    skipped = set(but)
    for part in (part for part in history.parts() if part.key not in skipped):
        fields = (part.text.strip(), *map(part.state.get, ("input", "output", "error")))
        for words in map(whole_json, filter(None, fields)):
            seen[words] = seen.get(words, 0) + 1
    return {(words, number) for words, times in seen.items() for number in range(times)}


def remaining_fault(before: History, plan: Plan, after: History) -> Optional[str]:
    """Why what was written is not the repair that was planned."""
    reworded = [key for finding in plan.findings for key in finding.rewords]
    if not spoken_content(before, reworded) <= spoken_content(after):
        return "Some of its content would be lost."
    diagnosis, request = diagnose(after), Request(after)
    if diagnosis.health == "stuck":
        return diagnosis.findings[0].explanation
    mended = {finding.rule for finding in plan.findings}
    for rule in (rule for rule in RULES if rule.name in mended):
        for finding in findings_of(rule, request):
            if is_met(rule, finding, request):
                return finding.explanation
    return None


def described(session: Session, history: History, diagnosis: Diagnosis) -> Session:
    reasoning = sum(part.type == "reasoning" for part in history.parts())
    problem = diagnosis.findings[0].explanation if diagnosis.findings else None
    harmless = any(finding.rule == "session-diff" for finding in diagnosis.findings)
    mendable = not any(finding.manual for finding in diagnosis.findings)
    return session._replace(
        messages=len(history.messages),
        reasoning_parts=reasoning,
        health=diagnosis.health,
        problem=problem,
        repairable=(diagnosis.health == "stuck" or harmless) and mendable,
    )


# Scan #############################################################################################

NEWER_TABLE = "It is kept only in the newer session_message table, so it was not examined."


def refuse_unexaminable(storage: Storage, snapshot: Snapshot, session_id: str) -> None:
    if all(key.kind != "message" for key in snapshot) and storage.is_unexaminable(session_id):
        raise RepairError(NEWER_TABLE)


PART_LETTERS = {"text": "T", "reasoning": "R", "tool": "t"}
PART_LETTERS.update(dict.fromkeys(("patch", "snapshot", "agent", "retry"), ""))
# A part that needs a look, text or reasoning after a call, or reasoning at a message's end.
UNUSUAL_SHAPE = re.compile(r"!|t[TR]|R(?: |$)")
LEGAL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


# Most sessions are routine: no rule could find anything in them, foreign signatures aside. These
# two spare such a session the rules. When in doubt they say no.


def are_routine_messages(messages: list[MessageOutline], setting: Setting) -> bool:
    ids, fields = zip(*messages)
    roles, times, errors, _, _ = zip(*fields)
    if any(map(is_refusal, filter(None, errors))) or set(roles) - {"user", "assistant"}:
        return False
    if max(times) > setting.now + CLOCK_SLACK:
        return False
    return setting.client >= "D" or max(map(id_clock, ids)) <= present_clock(setting.now)


def is_usual_state(state: Json) -> bool:
    return not state.get("attachments") and convertible_state(state, 0) is state


def are_routine_parts(parts: list[PartOutline], setting: Setting) -> bool:
    shape, calls, tools, current = "", [], set(), None
    for message, _, fields in sorted(parts):
        if message != current:
            shape += " "
            current = message
        letter = PART_LETTERS.get(fields[0], "!")
        if letter == "t":
            _, call, tool, _, state, _ = fields
            calls.append(call)
            tools.add(tool)
            if state is not True and not is_usual_state(state):
                return False
        elif letter in ("T", "R") and (not fields[3] or fields[3].isspace()):
            sent_as_it_is = letter == "R" and setting.client >= "D" and fields[3] is not None
            letter = letter if sent_as_it_is else "!"
        if fields[5] is not None and not is_provider_metadata(fields[5]):
            return False
        shape += letter
    if len(set(calls)) < len(calls) or not all(map(LEGAL_NAME.fullmatch, [*calls, *tools])):
        return False
    return not UNUSUAL_SHAPE.search(shape)


def routine_row(folder: DataFolder, session: Session) -> Optional[Session]:
    storage, setting = folder.stores[session.store], folder.setting(session)
    if not session.client or setting != Setting(session.client, setting.now):
        return None
    if storage is folder.files and folder.refused:
        return None

    def vet(messages: list[MessageOutline]) -> None:
        if not are_routine_messages(messages, setting):
            raise ValueError("it needs a closer look")

    messages, parts = storage.outline(session.id, vet)
    if not are_routine_parts(parts, setting):
        return None
    reasoning = [(message, fields[5]) for message, _, fields in parts if fields[0] == "reasoning"]
    row = session._replace(messages=len(messages), reasoning_parts=len(reasoning), health="healthy")
    foreign = {message for message, fields in reasoning if fields and has_foreign_seal(fields)}
    if not foreign:
        return row
    if setting.client >= "C":  # these send no signature under another model's name
        models = {f"{by}/{model}" for name, (_, _, _, by, model) in messages if name in foreign}
        return None if any(map(is_claude, models)) else row
    all_sent = not any(error for _, (_, _, error, _, _) in messages)
    return row._replace(health="at_risk", problem=FOREIGN_SIGNATURE) if all_sent else None


def glance(folder: DataFolder, session: Session) -> Optional[Session]:
    """What `diagnose` would say of a routine session; None for any other."""
    try:
        return routine_row(folder, session)
    except (*EXPECTED, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None  # a record is not as OpenCode writes it


def examine(folder: DataFolder, session: Session) -> Session:
    """The row with its health. One that cannot be read says why, and hides no other."""
    try:
        routine = glance(folder, session)
        if routine:
            return routine
        size = folder.stores[session.store].largest_record(session.id)
        if size > SCAN_LIMIT:
            problem = f"A record of {size_text(size)} is too large to judge in a list"
            raise RepairError(f"{problem}. --check judges it, with several times that in memory.")
        storage, snapshot, history = folder.load(session)
        refuse_unexaminable(storage, snapshot, session.id)
        return described(session, history, diagnose(history))
    except EXPECTED as error:
        return session._replace(health="not_examined", problem=explain(error))


def examine_tickets(
    folder: DataFolder, batches: list[list[Session]], tickets: int, answers: int
) -> NoReturn:
    """A worker's life: it takes a batch's number, and writes a line of JSON with its rows."""
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        gc.disable()  # records hold no cycles, and looking for them takes a fifth of the time
        with open(answers, "wb") as answer:
            for ticket in iter(lambda: os.read(tickets, 1), b""):
                rows = [examine(folder, session) for session in batches[ticket[0]]]
                answer.write(encode_json(rows) + b"\n")
                answer.flush()
    finally:
        os._exit(0)


class Scan:
    """Examines sessions on every core. `multiprocessing` would add a tenth to a list's time."""

    def __init__(self, folder: DataFolder, sessions: Sequence[Session]) -> None:
        self.folder, self.pending = folder, {session.id: session for session in sessions}
        self.pids: list[int] = []
        self.pipes: dict[int, bytes] = {}  # from each worker: the start of its next line
        # Small batches let the workers end together. A batch's number is one byte.
        size = max(len(sessions) // 256 + 1, 12)
        batches = [list(sessions[at : at + size]) for at in range(0, len(sessions), size)]
        forkable = not (IS_MACOS and folder.databases)  # Apple's SQLite can crash after a fork
        if len(batches) > 2 and forkable:
            with contextlib.suppress(OSError):  # `take` does what no worker does
                self.start_workers(batches)

    def start_workers(self, batches: list[list[Session]]) -> None:
        self.folder.close()  # a connection must not cross a fork
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with pipe() as (tickets, dealer):
            dealer.write(bytes(range(len(batches))))
            dealer.close()
            for _ in range(min(cores or 1, len(batches))):
                with pipe() as (reading, writing):
                    pid = os.fork()
                    if pid == 0:
                        reading.close()
                        examine_tickets(self.folder, batches, tickets.fileno(), writing.fileno())
                    self.pids.append(pid)
                    self.pipes[os.dup(reading.fileno())] = b""

    def take(self, timeout: Optional[float]) -> list[Session]:
        """Those that are examined within the timeout. They leave `pending`."""
        if not self.pipes:  # there are no workers, or one has died
            rows = [examine(self.folder, each) for each in list(self.pending.values())[:16]]
        else:
            rows = []
            for reading in select.select(list(self.pipes), [], [], timeout)[0]:
                data = os.read(reading, 65536)
                *lines, self.pipes[reading] = (self.pipes[reading] + data).split(b"\n")
                rows += [Session(*fields) for line in lines for fields in json.loads(line)]
                if not data:
                    del self.pipes[reading]
                    os.close(reading)
        for row in rows:
            del self.pending[row.id]
            storage = self.folder.stores[row.store]
            if isinstance(storage, Tables) and (row.problem or "").startswith(DAMAGED):
                storage.database.damage = row.problem  # a worker's copy of it has found that
        return rows

    def close(self) -> None:
        for reading in self.pipes:
            os.close(reading)
        for pid in self.pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def scan(folder: DataFolder, sessions: list[Session], progress: Progress) -> list[Session]:
    found: list[Session] = []
    with contextlib.closing(Scan(folder, sessions)) as running:
        while running.pending:
            found += running.take(None)
            progress("Scanning sessions", len(found), len(sessions))
    return stuck_first(found)


# Backups ##########################################################################################

# A backup has the lowest version that can hold it, so that an older script can restore most.
BACKUP_VERSION = 2  # adds OpenCode 2's rows, and whole databases
BACKUP_ID = re.compile(
    r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\dZ(?:-\d+)?_(?:session_(\w[\w.-]*)|database)\Z", re.ASCII
)
DIFF_FILE, DATABASE_FILE = "session_diff.json", "opencode.db"
KEEP_DAYS_VARIABLE = "OPENCODE_REPAIR_KEEP_DAYS"


class Backup(NamedTuple):
    """A folder under repair-backups/, as its manifest.json describes it."""

    id: str
    manifest: Json

    @property
    def session_id(self) -> str:
        """Empty for a whole database."""
        return self.id.partition("_session_")[2]

    @property
    def created(self) -> int:
        return member(self.manifest, "created", int)

    def to_json(self) -> Json:
        facts = {name: member(self.manifest, name, str) for name in ("title", "reason", "store")}
        files = len(member(self.manifest, "files", list))
        head = {"backup_id": self.id, "session_id": self.session_id or None}
        return {**head, "created_at": timestamp(self.created), **facts, "files": files}


def raw_to_bytes(raw: Raw) -> bytes:
    if isinstance(raw, bytes):
        return raw
    row = {
        k: {"base64": base64.b64encode(v).decode()} if isinstance(v, bytes) else v
        for k, v in raw.items()
    }
    return encode_json(row, indent=2)


def bytes_to_row(data: bytes, key: Key, session_id: str) -> Json:
    row = parse_object(data) or {}
    belongs = key.kind == "blob" or row.get("session_id", row.get("id")) == session_id
    tables = [store.tables[key.kind] for store in (Tables, NewTables) if key.kind in store.tables]
    if not belongs or key[1:] not in [(str(row.get(t.parent)), str(row.get(t.id))) for t in tables]:
        raise ValueError("a row of another session")
    return {
        k: base64.b64decode(member(v, "base64", str)) if isinstance(v, dict) else v
        for k, v in row.items()
    }


def backup_names(folder: DataFolder, session_id: Optional[str] = None) -> list[str]:
    matches = filter(None, map(BACKUP_ID.match, list_folder(folder.backups)))
    return [match[0] for match in matches if session_id in (None, match[1])]


def open_backup(folder: DataFolder, name: str) -> Backup:
    path = f"{folder.backups}/{name}/manifest.json"
    manifest = parse_object(read_bytes(path)) if os.path.isfile(path) else None
    if not manifest or manifest.get("version") not in (1, BACKUP_VERSION):
        newer = member(manifest, "version", int) > BACKUP_VERSION
        upgrade = "It is from a newer opencode_repair.py; upgrade."
        advice = upgrade if newer else "Choose another backup."
        raise RepairError(f"{path} cannot be read. {advice}")
    return Backup(name, manifest)


def list_backups(folder: DataFolder, session_id: Optional[str] = None) -> list[Backup]:
    """Oldest first. One that cannot be read is noted among the folder's problems."""
    found = []
    for name in backup_names(folder, session_id):
        try:
            found.append(open_backup(folder, name))
        except EXPECTED as error:
            folder.problems.append(explain(error))
    return sorted(found, key=lambda backup: (backup.created, len(backup.id), backup.id))


def read_backup(folder: DataFolder, backup: Backup) -> Snapshot:
    """Its records, each checked against its hash. Nothing in it can name a path outside."""
    snapshot: Snapshot = {}
    base = os.path.realpath(f"{folder.backups}/{backup.id}")

    def refuse(problem: str) -> NoReturn:
        raise RepairError(f"the backup {backup.id} is damaged: {problem}. Choose another.")

    for entry in member(backup.manifest, "files", list):
        name = member(entry, "path", str)
        path = os.path.realpath(os.path.join(base, name)) if name.isprintable() else ""
        if not is_within(path, base) or not is_record_key(member(entry, "record", list)):
            refuse(f"it names a path outside its folder ({one_line(name)})")
        data = read_bytes(path) if os.path.isfile(path) else None
        if data is None or digest(data) != entry.get("sha256"):
            refuse(f"{name} is missing, or does not match its hash")
        key = Key(*entry["record"])
        try:
            rows = backup.manifest.get("format") == "rows"
            snapshot[key] = bytes_to_row(data, key, backup.session_id) if rows else data
        except ValueError:
            refuse(f"{name} is not a row of this session")
    messages = {key.id for key in snapshot if key.kind == "message"}
    for key, raw in snapshot.items():
        if key.kind not in (
            "session",
            "message",
        ):  # a row names its session itself, and may have lost its message
            own = key.parent in messages or isinstance(raw, dict)
        else:
            own = backup.session_id == (key.id if key.kind == "session" else key.parent)
        if not own:
            refuse(f"{one_line(key.id)} belongs to another session")
    if not snapshot and not backup.manifest.get("absent"):
        refuse("its manifest lists no files")
    return snapshot


@contextlib.contextmanager
def new_backup_folder(folder: DataFolder) -> Iterator[str]:
    partial = f"{folder.backups}/.partial"
    try:
        os.mkdir(partial, 0o700)
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def finish_backup(folder: DataFolder, partial: str, subject: str, facts: Json) -> Backup:
    manifest = {"version": 1, "created": now_ms(), **facts}
    write_new(f"{partial}/manifest.json", encode_json(manifest, indent=1))
    stamp = timestamp(now_ms())[:19].replace(":", "-") + "Z"
    names = (f"{stamp}{f'-{n}' if n > 1 else ''}_{subject}" for n in range(1, 9999))
    name = next(name for name in names if not os.path.exists(f"{folder.backups}/{name}"))
    os.rename(partial, f"{folder.backups}/{name}")
    write_index(folder)
    return open_backup(folder, name)


def create_backup(
    folder: DataFolder,
    session: Session,
    snapshot: Snapshot,
    reason: str,
    diff: Optional[bytes] = None,
    **facts: Any,
) -> Backup:
    """A file that the session's last backup has too is a hard link, so each stands alone."""
    earlier = list_backups(folder, session.id)[-1:]
    known = {
        member(entry, "sha256", str): f"{folder.backups}/{backup.id}/{member(entry, 'path', str)}"
        for backup in earlier
        for entry in member(backup.manifest, "files", list)
    }
    files = []
    with new_backup_folder(folder) as partial:
        for kind in {"message", "part", *(key.kind for key in snapshot)} - {"session"}:
            os.mkdir(f"{partial}/{kind}s", 0o700)
        if diff is not None:
            write_new(f"{partial}/{DIFF_FILE}", diff)
            facts["session_diff"] = digest(diff)
        for number, (key, raw) in enumerate(snapshot.items()):
            name = "session.json" if key.kind == "session" else f"{key.kind}s/{key.id}.json"
            if not RECORD_ID.match(key.id) or os.path.exists(f"{partial}/{name}"):
                name = f"{key.kind}s/{number}.json"
            data = raw_to_bytes(raw)
            link_or_write(known.get(digest(data)), f"{partial}/{name}", data)
            files.append({"path": name, "record": list(key), "sha256": digest(data)})
        rows = any(isinstance(raw, dict) for raw in snapshot.values())
        facts.update(title=session.title, reason=reason, store=session.store)
        facts.update(format="rows" if rows else "files", files=files)
        if folder.stores[session.store].generation > 1:
            facts.update(version=BACKUP_VERSION, generation=2)
        backup = finish_backup(folder, partial, f"session_{session.id}", facts)
    if read_backup(folder, backup) != snapshot:
        raise RepairError(f"the backup {backup.id} does not read back as written. Check the disk.")
    return backup


def link_or_write(twin: Optional[str], path: str, data: bytes) -> None:
    with contextlib.suppress(OSError, ValueError):
        if twin and read_bytes(twin) == data:
            os.link(twin, path)
            return
    write_new(path, data)


def write_index(folder: DataFolder) -> list[Json]:
    """backup-manifest.json: an entry for each backup. The backups' own manifests are the truth."""
    path = f"{folder.backups}/backup-manifest.json"
    old = parse_object(read_bytes(path)) if os.path.isfile(path) else None
    known = {member(entry, "backup_id", str): entry for entry in member(old, "backups", list)}
    entries = []
    for name in backup_names(folder):
        with contextlib.suppress(RepairError):
            entries.append(known.get(name) or open_backup(folder, name).to_json())
    write_atomic(path, encode_json({"version": 1, "backups": entries}, indent=1))
    return entries


def expired_backups(folder: DataFolder, days: float, databases: bool = False) -> list[Backup]:
    """Older than that, and not their session's newest. Whole databases only if asked for."""
    cutoff = now_ms() - int(days * DAY * 1000)
    old = [name for name in backup_names(folder) if name[:10] <= timestamp(cutoff)[:10]]
    every = list_backups(folder) if databases else []
    found = [each for each in every if not each.session_id and each.created <= cutoff]
    for session_id in filter(None, dict.fromkeys(name.partition("_session_")[2] for name in old)):
        backups = list_backups(folder, session_id)
        # Before a restore of a deleted session, its newest backup is of nothing.
        spared = [*backups[-1:], *[each for each in backups if each.manifest.get("files")][-1:]]
        found += [each for each in backups if each.created <= cutoff and each not in spared]
    return found


def delete_backups(folder: DataFolder, backups: list[Backup]) -> None:
    for backup in backups:  # renamed first, so that half of one is never listed
        os.rename(f"{folder.backups}/{backup.id}", f"{folder.backups}/.partial")
        shutil.rmtree(f"{folder.backups}/.partial")
    if backups:
        write_index(folder)


def as_days(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < 1e9:
            return float(text)
    raise RepairError(f'"{text}" is not a number of days. Check --prune and {KEEP_DAYS_VARIABLE}.')


# Repair ###########################################################################################

Stage = Callable[[str], None]  # told as each of backup, repair and verify begins


class Outcome(NamedTuple):
    session: Session  # as it is afterwards
    plan: Plan
    changed: bool = False
    backup_id: Optional[str] = None
    notes: Sequence[str] = ()

    @property
    def is_repaired(self) -> bool:
        return self.changed and not self.plan.is_guess


def write_log(folder: DataFolder, operation: str, **facts: Any) -> None:
    entry = {"version": 1, "time": timestamp(now_ms()), "operation": operation, **facts}
    os.makedirs(folder.logs, 0o700, exist_ok=True)
    path = f"{folder.logs}/{timestamp(now_ms())[:10]}.log"
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
        file.write(encode_json(entry) + b"\n")


@contextlib.contextmanager
def operation(folder: DataFolder, name: str, session_id: Optional[str]) -> Iterator[Json]:
    """One change at a time in a data folder, logged with the facts that the block adds."""
    days = as_days(os.environ.get(KEEP_DAYS_VARIABLE) or "30")
    os.makedirs(folder.backups, 0o700, exist_ok=True)
    with open(os.open(f"{folder.backups}/.lock", os.O_RDWR | os.O_CREAT, 0o600), "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        folder.close()  # what was read before the lock may be out of date
        shutil.rmtree(f"{folder.backups}/.partial", ignore_errors=True)  # left by a killed run
        facts: Json = {"session": session_id}
        write_log(folder, name, result="begun", **facts)
        try:
            yield facts
        except EXPECTED as error:
            with contextlib.suppress(OSError):
                write_log(folder, name, result="failed", error=explain(error), **facts)
            raise
        with contextlib.suppress(OSError):  # the change is made, and must be reported as made
            write_log(folder, name, result="done", **facts)
            expired = expired_backups(folder, days) if name != "prune" else []
            delete_backups(folder, expired)
            if expired:
                write_log(folder, "prune", result="done", backups=[each.id for each in expired])


def refuse_if_answering(folder: DataFolder, history: History) -> None:
    """A client writes a reply back from memory. A killed one leaves the same marks, though."""
    if history.setting.client == "E":  # its service outlives its windows, with state of its own
        refuse_if_running({pid: line for pid, line in folder.users().items() if is_service(line)})
    replies = [message for message in history.messages if message.role == "assistant"]
    last = max(replies, key=lambda message: message.created, default=None)
    if not last:
        return
    completed = member(last.data.get("time"), "completed", int)
    unfinished = not completed and not last.data.get("error")
    between_steps = last.data.get("finish") == "tool-calls" and abs(now_ms() - completed) < 5000
    pids = folder.clients() if unfinished or between_steps else []
    if pids:
        problem = f"a running OpenCode (pid {pids[0]}) is answering in this session"
        raise RepairError(f"{problem}. Wait for the reply, or close OpenCode; then try again.")


def back_up(folder: DataFolder, session: Session) -> Backup:
    with operation(folder, "backup", session.id) as facts:
        folder.files.finish(session.id)
        storage = folder.stores[session.store]
        snapshot = storage.read(session.id)
        refuse_unexaminable(storage, snapshot, session.id)
        backup = create_backup(folder, session, snapshot, "asked for")
        facts["backup_id"] = backup.id
    return backup


def examine_for_repair(
    folder: DataFolder, session: Session, force: bool, directory: Optional[str]
) -> tuple[Located, Outcome]:
    located = folder.load(session, directory)
    refuse_unexaminable(located.storage, located.snapshot, session.id)
    plan = plan_repair(located.history, force)
    return located, Outcome(described(session, located.history, plan.diagnosis), plan)


def repair(
    folder: DataFolder, session: Session, force: bool, directory: Optional[str], stage: Stage
) -> Outcome:
    """Changes nothing unless the outcome says so."""
    outcome = examine_for_repair(folder, session, force, directory)[1]
    half_done = outcome.plan.result.setting.half_written
    if not half_done and (outcome.plan.obstacle or not outcome.plan.findings):
        return outcome
    with operation(folder, "repair", session.id) as facts:
        finished = folder.files.finish(session.id)
        located, outcome = examine_for_repair(folder, session, force, directory)
        if outcome.plan.findings and not outcome.plan.obstacle:
            outcome = apply_plan(folder, located, outcome, stage)
        elif finished:
            last = [backup.id for backup in list_backups(folder, session.id)[-1:]]
            note = "Finished the repair or restore that was cut short."
            outcome = outcome._replace(changed=True, backup_id=next(iter(last), None), notes=[note])
        findings = [finding.to_json() for finding in outcome.plan.findings]
        facts.update(backup_id=outcome.backup_id, findings=findings)
    return outcome


def apply_plan(folder: DataFolder, located: Located, outcome: Outcome, stage: Stage) -> Outcome:
    source, old, history = located
    session, plan, setting = outcome.session, outcome.plan, history.setting
    refuse_if_answering(folder, history)
    successor = folder.successors.get(source.name)
    target, notes = successor or source, []
    facts: Json = {}
    if successor:
        successor.new_project = folder.files.project(history.key.parent)
        facts = {"absent": True, "new_project": not successor.project(history.key.parent)}
        children = {member(p.state.get("metadata"), "sessionId", str) for p in history.parts()}
        for name in sorted(children - {""}):
            notes.append(f"Its subagent's session {name} can be imported too.")
    session = session._replace(store=target.name)
    stage("backup")
    diff = read_bytes(setting.broken_diff) if setting.broken_diff else None
    backup = create_backup(folder, session, old, "before a repair", diff, **facts)
    stage("repair")
    if isinstance(target, Tables) and target.damage():
        notes.append(
            f"The database was rebuilt. The old file is kept as {target.database.rebuild()}"
        )
    marked = Edit(history.key, target.with_backup_id(plan.result.session, backup.id))
    before = history.records
    if successor:
        old, before = target.read(session.id), {}
    new = target.stored(plan.result.edited([marked]), old, before)

    def check(written: Snapshot) -> None:
        nonlocal session
        stage("verify")
        after = folder.history(target, written)
        after.setting = after.setting._replace(broken_diff=None)  # it goes once all else has held
        problem = remaining_fault(history, plan, after)
        if problem:
            raise RepairError(f"the repair did not pass its check, and was rolled back. {problem}")
        session = session._replace(directory=member(after.session, "directory", str))
        session = described(session, after, diagnose(after))

    target.write(session.id, old, new, check)
    if setting.broken_diff:
        os.unlink(setting.broken_diff)
    return Outcome(session, plan, True, backup.id, notes)


def store_of(folder: DataFolder, backup: Backup) -> Storage:
    """After an upgrade, a backup of OpenCode 1's rows belongs in the tables that it left behind."""
    name = member(backup.manifest, "store", str).removesuffix(OLD_TABLES)
    generation, rows = backup.manifest.get("generation", 1), backup.manifest.get("format") == "rows"
    for storage in filter(None, map(folder.stores.get, (name, name + OLD_TABLES))):
        fits = backup.manifest.get("absent") or isinstance(storage, Tables) == rows
        if storage.generation == generation and fits:
            return storage
    if name in folder.stores and isinstance(folder.stores[name], Tables) and rows:
        problem = f"this backup is of OpenCode {generation}'s tables, which {name} does not have"
        raise RepairError(f"{problem}. Restoring it would change nothing that OpenCode reads.")
    advice = folder.refused or "Set OPENCODE_DB to it."
    raise RepairError(f"this backup is of {one_line(name)}, which was not found. {advice}")


def restore_diff(folder: DataFolder, backup: Backup) -> None:
    """The file that a repair moved out, unless OpenCode has written a new one."""
    target = folder.diff_file(backup.session_id)
    if backup.manifest.get("session_diff") and not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        write_atomic(target, read_bytes(f"{folder.backups}/{backup.id}/{DIFF_FILE}"))


def restore(folder: DataFolder, backup: Backup, dry_run: bool) -> tuple[int, Optional[Backup]]:
    """How many records change, and the backup of what was there."""
    saved, session_id = read_backup(folder, backup), backup.session_id
    storage = store_of(folder, backup)
    absent = bool(backup.manifest.get("absent"))  # before an import, the database had nothing
    if isinstance(storage, Tables):
        storage.database.refuse_if_ruined()
        if not absent and not {key.kind for key in saved} <= set(storage.tables):
            raise RepairError(
                f"the backup {backup.id} is damaged: it mixes stores. Choose another."
            )
        storage.spare_project = bool(backup.manifest.get("new_project"))
    wanted = {} if absent else saved
    if dry_run:
        return len(changes_between(storage.read(session_id), wanted)), None
    with operation(folder, "restore", session_id) as facts:
        folder.files.finish(session_id)
        old = storage.read(session_id)
        present = any(key.kind == "session" for key in old)
        if present:
            refuse_if_answering(folder, folder.history(storage, old))
        title = member(backup.manifest, "title", str)
        session = Session(session_id, title, "", None, 0, 0, storage.name)
        marks = {} if old else {"absent": True}
        safety = create_backup(folder, session, old, "before a restore", None, **marks)
        facts.update(restored=backup.id, backup_id=safety.id)

        def check(written: Snapshot) -> None:
            complete = written.keys() == wanted.keys()
            if not complete or not all(same_record(written[key], wanted[key]) for key in wanted):
                raise RepairError("the restore did not read back as written, and was rolled back.")

        storage.write(session_id, old, wanted, check)
        restore_diff(folder, backup)
    return len(changes_between(old, wanted)), safety


def same_record(written: Raw, wanted: Raw) -> bool:
    """A later OpenCode may have added or dropped a column since the backup."""
    if isinstance(written, dict) and isinstance(wanted, dict):
        return all(written[name] == wanted[name] for name in written.keys() & wanted.keys())
    return written == wanted


def repairable_in_bulk(folder: DataFolder, session: Session, force: bool) -> bool:
    """A session that only an older store has may have been deleted on purpose."""
    forced = force and session.health == "at_risk"
    wanted = session.health == "stuck" or session.repairable or forced
    return wanted and session.store not in folder.successors


# Shrink ###########################################################################################

SPARE_TABLE = "event"  # a log of changes that the other tables already hold
ROW_OVERHEAD = 120  # bytes, about: its header, and its entries in indexes


class Usage(NamedTuple):
    """What takes a database's room."""

    size: int
    tables: dict[str, tuple[int, int]]  # rows and bytes
    sessions: dict[str, int]  # bytes
    needed: int  # an estimate of the shrunk file's size


def first_database(folder: DataFolder) -> Database:
    if folder.refused or not folder.databases:
        raise RepairError(folder.refused or f"{folder.path} has no database to shrink.")
    folder.databases[0].refuse_if_ruined()
    return folder.databases[0]


def kept_rows(table: str) -> str:
    return "0" if table == SPARE_TABLE else "1"


def measure(database: Database, tables: Sequence[str], progress: Progress) -> Usage:
    size = sum(stamp[1] for stamp in database.stamps() if stamp)

    def read(_: sqlite3.Connection) -> Usage:
        totals: dict[str, tuple[int, int]] = {}
        sessions: dict[str, int] = {}
        done = 0
        for table in tables:
            rows, start = 0, done
            for owner, weight in database.sizes(table):
                rows, done = rows + 1, done + weight
                sessions[owner] = sessions.get(owner, 0) + weight
                progress("Measuring", done, size)
            totals[table] = rows, done - start
        kept = [totals[table] for table in totals if table != SPARE_TABLE]
        needed = sum(weight * 1.15 + rows * ROW_OVERHEAD for rows, weight in kept)
        roots = database.query("SELECT count(*) * page_size FROM sqlite_master, pragma_page_size")
        return Usage(size, totals, sessions, min(int(needed) + roots[0][0], size))

    try:
        return database.steadily(read)
    except sqlite3.DatabaseError as error:
        if is_damage(error):
            database.damage = str(error)
            database.refuse_if_ruined()
        raise


def refuse_if_short(place: str, needed: int, advice: str = "Free some, then try again.") -> None:
    """Raise unless the disk of `place` has that many bytes free, with a margin."""
    wanted, free = int(needed * 1.1) + 8 * MB, shutil.disk_usage(place).free
    if free < wanted:
        problem = f"this needs about {size_text(wanted)} of space in {os.path.dirname(place)}"
        raise RepairError(f"{problem}, which has {size_text(free)} free. {advice}")


def overwrite_with_backup(
    folder: DataFolder, database: Database, source: str, reason: str, progress: Progress
) -> Backup:
    """Back up the whole database, then replace its content with that of `source`."""
    with new_backup_folder(folder) as partial:
        facts = {"version": BACKUP_VERSION, "title": "The whole database", "reason": reason}
        facts.update(store=database.name, format="database")
        facts["files"] = [{"path": DATABASE_FILE, "bytes": os.path.getsize(database.path)}]
        database.copy_file(f"{partial}/{DATABASE_FILE}", progress)
        backup = finish_backup(folder, partial, "database", facts)
    try:
        database.overwrite(source, progress)
    except sqlite3.Error:  # it was rolled back, probably on a full disk
        delete_backups(folder, [backup])
        raise
    return backup


def space_for_backup(folder: DataFolder, database: Database) -> int:
    """Return the bytes that a backup of the database takes on the database's own disk."""
    same_disk = os.stat(folder.backups).st_dev == os.stat(database.path).st_dev
    return os.path.getsize(database.path) if same_disk else 0


def shrink(folder: DataFolder, keep: bool, progress: Progress) -> tuple[Usage, Optional[Backup]]:
    database, backup = first_database(folder), None
    with operation(folder, "shrink", None) as facts, database.alone() as fresh:
        usage = measure(database, [t for t in database.columns if t != SPARE_TABLE], progress)
        needed = 2 * usage.needed  # once in the scratch file, and once in the WAL
        refuse_if_short(database.path, needed)
        if keep:
            advice = "Free some, or give --no-backup to skip the copy of the old file."
            refuse_if_short(database.path, needed + space_for_backup(folder, database), advice)
        database.copy_tables(fresh, kept_rows, progress)
        database.check_copy(fresh, kept_rows, progress)
        if keep:
            backup = overwrite_with_backup(folder, database, fresh, "before a shrink", progress)
        else:
            database.overwrite(fresh, progress)
        facts.update(backup_id=backup and backup.id, bytes_before=usage.size)
    return usage, backup


def restore_database(
    folder: DataFolder, backup: Backup, dry_run: bool, progress: Progress
) -> Optional[Backup]:
    """Gives the backup of the file that was there."""
    name = member(backup.manifest, "store", str)
    database = next((each for each in folder.databases if each.name == name), None)
    saved = f"{folder.backups}/{backup.id}/{DATABASE_FILE}"
    if not database:
        problem = f"this backup is of {one_line(name)}, which was not found or cannot be read"
        raise RepairError(f"{problem}. Close OpenCode, and copy {saved} to its place.")
    sizes = [member(entry, "bytes", int) for entry in member(backup.manifest, "files", list)]
    if not os.path.isfile(saved) or sizes != [os.path.getsize(saved)]:
        raise RepairError(f"the backup {backup.id} is damaged: its size is wrong. Choose another.")
    if dry_run:
        return None
    with operation(folder, "restore", None) as facts, database.alone():
        growth = max(sizes[0] - os.path.getsize(database.path), 0)
        refuse_if_short(database.path, sizes[0] + growth + space_for_backup(folder, database))
        if not is_sound(saved, progress):
            raise RepairError(
                f"the backup {backup.id} is damaged. Nothing changed. Choose another."
            )
        safety = overwrite_with_backup(folder, database, saved, "before a restore", progress)
        facts.update(restored=backup.id, backup_id=safety.id)
    return safety


# Loading ##########################################################################################


def opencode_program() -> str:
    program = shutil.which("opencode")
    if not program:
        raise RepairError("--verify needs `opencode` on PATH. Install it, or leave the flag out.")
    return os.path.abspath(program)


def verify_loading(folder: DataFolder, session: Session) -> str:
    """On a copy of the session: any OpenCode command may create or migrate a database."""
    import subprocess
    import tempfile

    with tempfile.TemporaryDirectory(prefix="opencode-repair-") as scratch:
        os.mkdir(f"{scratch}/opencode")
        folder.stores[session.store].copy_session(session.id, f"{scratch}/opencode")
        env = {**os.environ, "XDG_DATA_HOME": scratch, "OPENCODE_DISABLE_CHANNEL_DB": "1"}
        env["PWD"] = session.directory if os.path.isdir(session.directory) else scratch
        env.pop("OPENCODE_DB", None)

        def opencode(*words: str) -> "subprocess.CompletedProcess[bytes]":
            return subprocess.run(
                [opencode_program(), *words],
                cwd=env["PWD"],
                env=env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=120,
                check=False,
            )

        try:
            if re.match(rb"\D*[01]\.", opencode("--version").stdout):
                done = opencode("export", session.id)
            else:  # without that flag it would ask the service, which reads the real folder
                done = opencode("session", "export", "--standalone", session.id)
        except subprocess.TimeoutExpired:
            raise RepairError("OpenCode took over two minutes to load it. Try by hand.") from None
    if done.returncode:
        said = re.sub(r"\x1b\[[0-9;]*m", "", (done.stderr or done.stdout).decode(errors="replace"))
        raise RepairError(f"the installed OpenCode could not load it: {one_line(said)[-300:]}")
    caveat = "That proves loading only, not that the provider takes the next prompt."
    return f"OpenCode loads it. {caveat}"


# Screens ##########################################################################################

Line = list[tuple[str, str]]  # pieces of text, each with the name of its style
Size = tuple[int, int]  # lines, columns

SMALLEST = (10, 40)
STAGES = ("backup", "repair", "verify")
HEALTH_MARKS = {
    "stuck": ("✗ stuck", "bad"),
    "at_risk": ("⚠ at risk", "warn"),
    "healthy": ("✓ healthy", "ok"),
    "not_examined": ("? not examined", "dim"),
    "": ("… scanning", "dim"),
}
FOOTERS = {
    "list": "↑/↓ navigate  ⏎ details  r repair  / filter  ? keys  q quit",
    "detail": "↑/↓ scroll  r repair  f force repair  q back",
    "confirm": "y yes  n no  a repair all stuck sessions",
    "progress": "⏎ back to the list",
    "help": "Any key goes back",
}
KEY_HELP = (
    ("↑ ↓  j k", "move; also PgUp, PgDn, Home, End"),
    ("Enter  d", "details"),
    ("r", "repair, after a confirmation"),
    ("f", "force: also mend risks, and refusals that no rule explains"),
    ("/", "filter by title and folder"),
    ("q  Esc", "back, or quit"),
)


class State(NamedTuple):
    """All that the screens show. `effect` asks the terminal's loop for something impure."""

    sessions: Sequence[Session] = ()
    shown: Sequence[Session] = ()
    screen: str = "list"  # or filter, detail, confirm, progress, help
    back: str = "list"  # where a confirmation came from
    cursor: int = 0
    moved: bool = False  # until then the highlight stays at the top while the scan fills in
    top: int = 0
    page: int = 10
    query: str = ""
    force: bool = False
    text: Sequence[Line] = ()  # the body of the detail, confirm and progress screens
    scroll: int = 0
    notice: str = ""
    effect: Optional[str] = None  # quit, cancel, detail, confirm, repair or repair-all

    @property
    def session(self) -> Optional[Session]:
        return self.shown[self.cursor] if self.shown else None


def with_sessions(state: State, news: Iterable[Session]) -> State:
    sessions = stuck_first({each.id: each for each in (*state.sessions, *news)}.values())
    shown = sessions
    if state.query:
        shown = [s for s in sessions if has_words(f"{s.title} {s.directory} {s.id}", state.query)]
    held = state.session.id if state.session and state.moved else None
    cursor = next((at for at, each in enumerate(shown) if each.id == held), 0)
    return state._replace(sessions=sessions, shown=shown, cursor=cursor)


def moved_by(key: str, position: int, page: int, last: int) -> Optional[int]:
    steps = {"down": 1, "up": -1, "page-down": page, "page-up": -page}
    steps.update(home=-position, end=last)
    return max(min(position + steps[key], last), 0) if key in steps else None


def update(state: State, key: str) -> State:
    state = state._replace(effect=None, notice="")
    if key == "ctrl-c":
        return state._replace(effect="cancel")
    if state.screen == "help":
        return state._replace(screen="list")
    if state.screen != "filter":
        key = {"j": "down", "k": "up", "g": "home", "G": "end"}.get(key, key.lower())
    if state.screen in ("list", "filter"):
        return update_list(state, key)
    scroll = moved_by(key, state.scroll, state.page, len(state.text) * 4)
    if scroll is not None:
        return state._replace(scroll=scroll)
    if state.screen == "confirm":
        if key in ("y", "a"):
            return state._replace(effect="repair" if key == "y" else "repair-all")
        if key in ("n", "q", "esc"):
            effect = "detail" if state.back == "detail" else None
            return state._replace(screen="list", effect=effect)
    elif key in ("q", "esc") or (key == "enter" and state.screen == "progress"):
        return state._replace(screen="list")
    elif key in ("r", "f") and state.screen == "detail":
        return state._replace(effect="confirm", force=key == "f", back="detail")
    return state


def update_list(state: State, key: str) -> State:
    cursor = moved_by(key, state.cursor, state.page, len(state.shown) - 1)
    if cursor is not None:
        return state._replace(cursor=cursor, moved=True)
    if key == "esc" and (state.query or state.screen == "filter"):
        return with_sessions(state._replace(screen="list", query=""), ())
    if state.screen == "filter":
        if key == "enter":
            return state._replace(screen="list")
        typed = key if len(key) == 1 and key.isprintable() else ""
        query = {"backspace": state.query[:-1], "ctrl-u": ""}.get(key, state.query + typed)
        return with_sessions(state._replace(query=query, moved=False), ())
    if state.session and key in ("enter", "d", "r", "f"):
        effect = "confirm" if key in ("r", "f") else "detail"
        return state._replace(effect=effect, force=key == "f", back="list", moved=True)
    if key in ("q", "esc"):
        return state._replace(effect="quit")
    return state._replace(screen={"/": "filter", "?": "help"}.get(key, "list"))


def session_line(session: Session, columns: int) -> Line:
    mark, style = HEALTH_MARKS[session.health]
    project = min(max((columns - 44) // 3, 0), 40)
    folder = one_line(session.directory)
    folder = folder if width(folder) <= project else clip(folder[::-1], project)[::-1]
    title = pad(one_line(session.title[:300]), max(min(columns - 44 - project, 60), 20))
    messages = f"{session.messages:5}" if session.health else " " * 5
    rest = f"  {pad(folder, project)} {messages}  {local_date(session.updated)}"
    return [(f"{mark:14} ", style), (title, ""), (rest, "dim")]


PAST = {"Copy": "Copied", "Cut": "Cut", "Drop": "Dropped", "Give": "Gave", "Make": "Made"}
PAST.update(Leave="Left", Put="Put", Rebuild="Rebuilt", Take="Took")


def in_the_past(plan: str) -> str:
    verb, _, rest = plan.partition(" ")
    return f"{PAST.get(verb) or verb.removesuffix('e') + 'ed'} {rest}"


def finding_lines(findings: Sequence[Finding], done: bool = False) -> list[Line]:
    """What is wrong and what will change, or what was done and why. Alike ones are told once."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((one_line(finding.explanation), one_line(finding.plan)), []).append(
            finding
        )
    lines: list[Line] = []
    for (explanation, plan), alike in groups.items():
        times = f" ({count(len(alike), 'place')})" if len(alike) > 1 else ""
        if done:
            lines += [
                [(f"✓ {in_the_past(plan)}{times}", "ok")],
                [(f"  Found: {explanation}", "dim")],
            ]
        else:
            lines += [[(f"• {explanation}{times}", "bad")], [(f"  → {plan}", "")]]
    return lines


def verdict(outcome: Outcome) -> list[Line]:
    session, plan = outcome.session, outcome.plan
    facts = [count(session.messages, "message"), count(session.reasoning_parts, "reasoning part")]
    facts.append(f"updated {local_date(session.updated)}")
    lines: list[Line] = [
        [(one_line(session.title), "bold")],
        [(f"{session.id} in {one_line(session.directory)}", "dim")],
        [HEALTH_MARKS[session.health], (f"  {', '.join(facts)}", "dim")],
    ]
    if outcome.changed:
        return lines + finding_lines(plan.findings, done=True)
    if not plan.findings and any(each.rule != UNPROVEN for each in plan.diagnosis.findings):
        lines.append([("It has not failed, but it may. --force mends it.", "")])
    return lines + finding_lines(plan.findings or plan.diagnosis.findings)


def success_line(outcome: Outcome, title: str = "") -> Line:
    if outcome.is_repaired:
        return [(f"✓ Repaired: {title}" if title else "✓ Repaired.", "ok")]
    caveat = "The refusal's cause is unknown: only the next prompt can tell if that helps."
    return [(f"⚠ Changed {title or 'it'} on a guess. {caveat}", "warn")]


def detail_text(outcome: Outcome, history: History) -> list[Line]:
    findings = [*outcome.plan.findings, *outcome.plan.diagnosis.findings]
    faulty = {finding.part or finding.message for finding in findings}
    lines = [*verdict(outcome), []]
    for message in history.messages:
        style = "bad" if message.key.id in faulty else "accent"
        model = "" if message.model == "None/None" else one_line(message.model)
        lines.append([(f"{message.role or 'unreadable message'}  ", style), (model, "dim")])
        for part in message.parts:
            bad = part.key.id in faulty
            if bad or not part.type.startswith("step-"):
                gist = part.text or member(part.data, "tool", str) or member(part.data, "mime", str)
                text = f"{one_line(part.type) or 'unreadable'}: {clip(one_line(gist[:200]), 60)}"
                lines.append([(f"  ✗ {text}", "bad") if bad else (f"    {text}", "")])
        if message.error:
            words = one_line(error_words(message.error).partition("\n")[0])
            lines.append([(f"    error: {clip(words, 200)}", "warn")])
    return lines


def confirm_text(outcome: Outcome, stuck: int) -> list[Line]:
    findings = outcome.plan.findings
    affected = count(len({edit.key for finding in findings for edit in finding.edits}), "part")
    return [
        [(f"Repair session: {one_line(outcome.session.title)}?", "bold")],
        [],
        *finding_lines(findings),
        [],
        [(f"{affected} affected. A backup is made first.", "")],
        [(f"[y] yes   [n] no   [a] repair all stuck sessions ({stuck})", "accent")],
    ]


def progress_text(title: str, stage: int, share: float, results: Sequence[Line]) -> list[Line]:
    """`stage` counts the stages that are done."""
    track: Line = []
    for number, name in enumerate(STAGES):
        waiting = (name, "bold" if number == stage else "dim")
        track += [(" → ", "dim"), (f"✓ {name}", "ok") if number < stage else waiting]
    full = round(share * 30)
    bar = [("█" * full, "ok"), ("░" * (30 - full), "dim"), (f" {share:.0%}", "")]
    return [[(one_line(title), "bold")], bar, track[1:], [], *results]


def fitted(line: Line, cells: int, fill: bool = False) -> Line:
    result = []
    for text, style in line:
        text = clip(text, cells)
        cells -= width(text)
        result.append((text, style))
    return [*result, (" " * cells, "")] if fill else result


def wrapped(lines: Sequence[Line], cells: int) -> list[Line]:
    """Lines of one piece are prose, and are wrapped."""
    result: list[Line] = []
    for line in lines:
        if len(line) == 1:
            result += [[(text, line[0][1])] for text in wrap(line[0][0], cells) or [""]]
        else:
            result.append(line)
    return result


def scrolled(state: State, size: Size) -> State:
    page = max(size[0] - 5, 1)
    top = max(min(state.top, state.cursor), state.cursor - page + 1)
    most = max(len(wrapped(state.text, max(size[1] - 2, 1))) - page - 1, 0) if state.scroll else 0
    return state._replace(top=top, page=page, scroll=min(state.scroll, most))


def list_body(state: State, size: Size) -> list[Line]:
    height, columns = size
    _, (title, _), (rest, _) = session_line(
        Session("", "Title", "Project", None, 0, 0, ""), columns
    )
    lines: list[Line] = [[(f"  {'Health':15}{title}{rest[:-23]} Msgs  Updated", "dim")]]
    for index in range(state.top, min(state.top + height - 5, len(state.shown))):
        mark, (title, _), details = session_line(state.shown[index], columns)
        pointer, style = ("❯ ", "chosen") if index == state.cursor else ("  ", "")
        lines.append([(pointer, "accent"), mark, (title, style), details])
    return lines if state.shown else [*lines, [("  No sessions match.", "dim")]]


def footer(state: State) -> Line:
    if state.notice:
        return [(f" {one_line(state.notice)}", "warn")]
    if state.screen == "filter" or (state.query and state.screen == "list"):
        caret = (" ", "chosen" if state.screen == "filter" else "")
        return [(" / ", "accent"), (state.query, "bold"), caret]
    return [(f" {FOOTERS[state.screen]}", "dim")]


def view(state: State, size: Size) -> list[Line]:
    """Exactly `size[0]` lines, none wider than `size[1]`."""
    height, columns = size
    if height < SMALLEST[0] or columns < SMALLEST[1]:
        return ([fitted([("Window too small", "")], columns)] + [[]] * height)[:height]
    healths = [session.health for session in state.sessions]
    tally = f"{healths.count('stuck')} stuck of {len(healths):,} "
    if "" in healths:
        tally = f"scanning {1 - healths.count('') / len(healths):.0%} · {tally}"
    if state.screen in ("list", "filter"):
        body = list_body(state, size)
    elif state.screen == "help":
        body = [[(f"  {key:12}", "accent"), (what, "")] for key, what in KEY_HELP]
    else:
        body = [[(" ", ""), *line] for line in wrapped(state.text, columns - 2)[state.scroll :]]
    title = pad(" OpenCode session repair", max(columns - len(tally), 25))
    head = [(title, "bold"), (tally, "dim")]
    rule = [("━" * columns, "dim")]
    body = (body + [[]] * height)[: height - 4]
    return [fitted(line, columns) for line in (head, rule, *body, rule, footer(state))]


# Console ##########################################################################################

COLOURS = {"bold": 1, "dim": 2, "bad": 31, "ok": 32, "warn": 33, "accent": 36}
ASCII_GLYPHS = str.maketrans(dict(zip("━❯✓✗⚠↑↓→·•…█░", "=>+x!^v>-*~#-")))


@functools.cache
def is_ascii_locale() -> bool:
    # Python turns the C locale into UTF-8 for itself, but the terminal may really be ASCII.
    names = [os.environ.get(name, "") for name in ("LC_ALL", "LC_CTYPE", "LANG")]
    if sys.flags.utf8_mode and names[1] in ("C.UTF-8", "C.utf8", "UTF-8"):
        names[1] = ""
    chosen = next(filter(None, names), "")
    return chosen in ("C", "POSIX") or "utf" not in sys.stdout.encoding.lower()


def for_locale(text: str) -> str:
    if text.isascii() or not is_ascii_locale():
        return text
    text = text.replace("⏎ ", "Enter ").translate(ASCII_GLYPHS)
    return "".join(c if c.isascii() else "?" * character_width(c) for c in text)


def show(lines: Iterable[Union[Line, str]]) -> None:
    terminal = sys.stdout.isatty()
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM", "dumb") == "dumb"
    colour = terminal and not plain
    for line in lines:
        line = [(line, "")] if isinstance(line, str) else line
        pieces = [(printable(text), COLOURS.get(style)) for text, style in line]
        text = "".join(f"\x1b[{code}m{t}\x1b[0m" if colour and code else t for t, code in pieces)
        print(for_locale(text) if terminal else text)


def notice(text: str) -> None:
    sys.stdout.flush()
    print(printable(text), file=sys.stderr)


@contextlib.contextmanager
def progress_line() -> Iterator[Progress]:
    """For work that lasts: a line that is redrawn, or without a terminal one now and then."""
    terminal, began = sys.stderr.isatty(), time.monotonic()
    due, drawn = began + (0.4 if terminal else 5), False

    def progress(doing: str, done: int, total: int) -> None:
        nonlocal due, drawn
        now = time.monotonic()
        if now < due:
            return
        amount = f"{min(done / total, 1):.0%}" if total else f"{count(done, 'row')}"
        text = one_line(f"{doing}: {amount}" if done else f"{doing} ({now - began:.0f} s)")
        print(f"\r{text:60}\r" if terminal else f"{text}\n", end="", file=sys.stderr, flush=True)
        due, drawn = now + (0.1 if terminal else 5), terminal

    try:
        yield progress
    finally:
        if drawn:
            print(f"\r{'':60}\r", end="", file=sys.stderr, flush=True)


def scan_with_progress(folder: DataFolder, sessions: list[Session]) -> list[Session]:
    with progress_line() as progress:
        return scan(folder, sessions, progress)


def own_line(folder: DataFolder, *words: str) -> str:
    """A command of this program that can be pasted into a shell."""
    name, script = os.path.basename(sys.argv[0]), os.path.realpath(__file__)
    found = os.path.realpath(shutil.which(name) or "/") if name else ""
    start = ["python3" if shutil.which("python3") else sys.executable, script]
    if found == os.path.realpath(sys.argv[0]) and (name == "opencode-repair" or found == script):
        start = [name]
    if folder.path != os.path.realpath(default_folder()):
        start += ["--data-dir", folder.path]
    return shell_line(*start, *words)


def aftermath(folder: DataFolder, outcome: Outcome) -> list[str]:
    """What to know once a session is repaired."""
    session, lines = outcome.session, list(outcome.notes)
    if outcome.backup_id:
        lines += [
            f"Backup: {outcome.backup_id}",
            f"To undo: {own_line(folder, '--restore', outcome.backup_id)}",
        ]
    place = f"{shell_line('cd', session.directory)} && " if session.directory else ""
    return [*lines, f"To continue: {place}{shell_line('opencode', '--session', session.id)}"]


# Terminal #########################################################################################

# Terminals also send these for keys that their TERM describes otherwise.
ESCAPED_KEYS = {"A": "up", "B": "down", "H": "home", "F": "end", "1~": "home", "4~": "end"}
ESCAPED_KEYS.update({"7~": "home", "8~": "end", "5~": "page-up", "6~": "page-down"})


def supports_curses() -> bool:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return False
    columns, lines = os.get_terminal_size()
    if (lines or 24) < SMALLEST[0] or (columns or 80) < SMALLEST[1]:
        return False
    try:
        import curses
    except ImportError:
        return False
    try:
        curses.setupterm()
    except curses.error:
        return False
    return bool(curses.tigetstr("cup"))


class Window:
    """A curses window that draws `Line`s and names keys."""

    def __init__(self, window: "curses.window") -> None:
        import curses

        self.window = window
        self.decoder = codecs.getincrementaldecoder(window.encoding)("replace")
        self.ahead: Any = None  # what followed an Esc, and was no part of a key's code
        self.keys: dict[Any, str] = {"\n": "enter", "\r": "enter", "\x1b": "esc", "\x15": "ctrl-u"}
        self.keys.update({"\x7f": "backspace", "\b": "backspace", "\x03": "ctrl-c"})
        for name in ("up", "down", "home", "end", "enter", "backspace", "resize"):
            self.keys[getattr(curses, f"KEY_{name.upper()}")] = name
        self.keys.update({curses.KEY_NPAGE: "page-down", curses.KEY_PPAGE: "page-up"})
        self.styles = {"bold": curses.A_BOLD, "chosen": curses.A_REVERSE}
        self.styles.update(bad=curses.A_BOLD, dim=curses.A_DIM)
        with contextlib.suppress(curses.error):
            curses.curs_set(0)
        with contextlib.suppress(curses.error):
            if not os.environ.get("NO_COLOR") and curses.has_colors():
                curses.start_color()
                curses.use_default_colors()
                for pair, style in enumerate(("bad", "ok", "warn", "accent"), 1):
                    curses.init_pair(pair, COLOURS[style] - 30, -1)
                    self.styles[style] = curses.color_pair(pair)

    def draw(self, state: State) -> State:
        import curses

        size = self.window.getmaxyx()
        state = scrolled(state, size)
        self.window.erase()
        for y, line in enumerate(view(state, size)):
            x = 0
            for text, style in line:
                text = prefix_within(for_locale(text), size[1] - x)
                with contextlib.suppress(curses.error, UnicodeError):  # the last cell raises
                    self.window.addstr(y, x, text, self.styles.get(style, 0))
                x += width(text)
        self.window.refresh()
        return state

    def read(self, milliseconds: int) -> Any:
        """A character or a key's number. Not by `get_wch`, which some Pythons for macOS lack."""
        self.window.timeout(milliseconds)
        for code in iter(self.window.getch, -1):
            text = self.decoder.decode(bytes([code])) if code < 256 else None
            if text != "":
                return text[-1] if text else code
        if not os.isatty(0):
            raise KeyboardInterrupt  # the terminal is gone
        return None

    def key(self, milliseconds: int) -> Optional[str]:
        key = self.ahead or self.read(milliseconds)
        self.ahead = self.read(0) if key == "\x1b" else None
        if self.ahead in ("[", "O"):
            self.ahead, rest = None, ""
            while len(rest) < 16 and (not rest or rest[-1] in "0123456789;"):
                rest += str(self.read(0) or "?")
            return ESCAPED_KEYS.get(rest, "unknown")
        return key and self.keys.get(key, key if isinstance(key, str) else "unknown")


@contextlib.contextmanager
def handling_signals(handler: Callable[[], None], *names: str) -> Iterator[None]:
    import signal
    import threading

    if threading.current_thread() is not threading.main_thread():  # a request of the page
        yield
        return
    numbers = [getattr(signal, name) for name in names or ("SIGINT", "SIGTERM", "SIGHUP")]
    # Under nohup a hang-up is meant to change nothing.
    numbers = [n for n in numbers if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    before = [signal.signal(number, lambda *_: handler()) for number in numbers]
    try:
        yield
    finally:
        for number, previous in zip(numbers, before):
            signal.signal(number, previous)


@contextlib.contextmanager
def full_screen(stream: TextIO) -> Iterator["curses.window"]:
    """Curses on that stream's terminal, which is restored on every way out."""
    import curses
    import locale

    def cancel() -> None:
        raise KeyboardInterrupt

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(locale.Error):
            locale.setlocale(locale.LC_CTYPE, "")
        stack.enter_context(handling_signals(cancel, "SIGTERM", "SIGHUP", "SIGQUIT"))
        stdout = os.dup(1)
        stack.callback(os.close, stdout)
        stack.callback(os.dup2, stdout, 1)
        os.dup2(stream.fileno(), 1)
        for name in ("LINES", "COLUMNS"):  # with these, curses would ignore a resize
            if name in os.environ:
                stack.callback(os.environ.__setitem__, name, os.environ.pop(name))
        if "ESCDELAY" not in os.environ:
            os.environ["ESCDELAY"] = "25"
            stack.callback(os.environ.pop, "ESCDELAY")
        window = curses.initscr()
        try:
            curses.noecho()
            curses.cbreak()
            window.keypad(True)
            yield window
        finally:
            with contextlib.suppress(curses.error):
                window.keypad(False)
                curses.endwin()


class Browser:
    """Runs the screens: carries out their effects, and feeds them the scan."""

    def __init__(self, folder: DataFolder, directory: Optional[str], verify: bool) -> None:
        self.folder, self.directory, self.verify = folder, directory, verify
        self.state = with_sessions(State(), folder.sessions())
        self.results: list[Line] = []  # printed on the way out, where commands can be copied
        self.repaired: set[str] = set()

    def run(self) -> None:
        self.scan = Scan(self.folder, self.state.sessions)
        with contextlib.closing(self.scan), full_screen(sys.stdout) as window:
            self.window = Window(window)
            while self.state.effect != "quit":
                self.state = self.window.draw(self.state)
                key = self.window.key(30 if self.scan.pending else 1000)
                if key and key != "resize":
                    self.state = update(self.state, key)
                    self.perform()
                elif self.scan.pending:
                    self.collect(0.05)

    def collect(self, seconds: float) -> None:
        """Take in what the scan finds within that time."""
        news: list[Session] = []
        deadline = time.monotonic() + seconds
        while self.scan.pending and time.monotonic() < deadline:
            news += [each for each in self.scan.take(0.01) if each.id not in self.repaired]
        self.state = with_sessions(self.state, news) if news else self.state

    def perform(self) -> None:
        state, session = self.state, self.state.session
        if state.effect == "cancel":
            raise KeyboardInterrupt
        if session and state.effect in ("detail", "confirm"):
            try:
                self.state = self.looked_at(session)
            except EXPECTED as error:
                self.state = state._replace(notice=explain(error))
        elif session and state.effect == "repair":
            self.repair([session])
        elif session and state.effect == "repair-all":
            self.collect(float("inf"))
            self.repair([session, *(each for each in self.stuck() if each.id != session.id)])

    def stuck(self) -> list[Session]:
        return [
            each for each in self.state.sessions if repairable_in_bulk(self.folder, each, False)
        ]

    def looked_at(self, session: Session) -> State:
        """The detail or the confirmation screen, from the session as it is now."""
        self.folder.close()
        located, outcome = examine_for_repair(
            self.folder, session, self.state.force, self.directory
        )
        state = self.state = with_sessions(self.state, [outcome.session])._replace(scroll=0)
        if state.effect == "detail":
            return state._replace(screen="detail", text=detail_text(outcome, located.history))
        if outcome.plan.diagnosis.unexplained and outcome.plan.obstacle:  # too much for one line
            text = detail_text(outcome, located.history)
            return state._replace(screen="detail", text=text, notice="No rule mends this.")
        if outcome.plan.obstacle:
            return state._replace(notice=outcome.plan.obstacle.plan)
        if outcome.plan.findings:
            return state._replace(screen="confirm", text=confirm_text(outcome, len(self.stuck())))
        if outcome.session.health == "at_risk" and not state.force:
            return state._replace(notice="It has not failed. Press f to mend it anyway.")
        return state._replace(notice="Nothing to repair.")

    def repair_one(self, session: Session, confirmed: bool, stage: Stage) -> None:
        """Force and the new folder are only for the session that was confirmed."""
        force, directory = (self.state.force, self.directory) if confirmed else (False, None)
        outcome = repair(self.folder, session, force, directory, stage)
        self.repaired.add(session.id)
        self.state = with_sessions(self.state, [outcome.session])
        if outcome.plan.obstacle:
            raise RepairError(outcome.plan.obstacle.plan)
        if not outcome.changed:
            self.results.append([(f"Nothing to repair: {one_line(session.title)}", "")])
            return
        self.results.append(success_line(outcome, one_line(session.title)))
        self.results += finding_lines(outcome.plan.findings, done=True)
        self.results += [[(line, "")] for line in aftermath(self.folder, outcome)]
        if self.verify:
            self.results.append([(verify_loading(self.folder, outcome.session), "")])

    def repair(self, sessions: list[Session]) -> None:
        earlier, number = len(self.results), 0

        def draw(done: int) -> None:
            share = (number + done / len(STAGES)) / len(sessions)
            text = progress_text(sessions[number].title, done, share, self.results[earlier:])
            self.state = self.window.draw(
                self.state._replace(screen="progress", text=text, scroll=0)
            )

        for number, session in enumerate(sessions):
            try:
                self.repair_one(session, number == 0, lambda name: draw(STAGES.index(name)))
                draw(len(STAGES))
            except EXPECTED as error:
                self.results.append([(one_line(f"✗ {session.title}: {explain(error)}"), "bad")])
                draw(0)


# Commands #########################################################################################

DONE, FAILED, CANCELLED, NOTHING_FOUND = 0, 1, 2, 3


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def outcome_json(outcome: Outcome) -> Json:
    findings = outcome.plan.findings or outcome.plan.diagnosis.findings
    return {**outcome.session.to_json(), "findings": [finding.to_json() for finding in findings]}


def command_screens(folder: DataFolder, args: Any) -> int:
    if args.json or args.dry_run or not supports_curses():
        return command_list(folder, args)
    browser = Browser(folder, args.directory, args.verify)
    try:
        browser.run()
    finally:
        show(browser.results)
    return DONE


def command_list(folder: DataFolder, args: Any) -> int:
    sessions = folder.sessions()
    if not sessions and folder.problems:
        raise RepairError(folder.problems.pop())
    if args.under:
        tops = [composed(os.path.realpath(top)) for top in args.under]
        sessions = [s for s in sessions if any(is_within(composed(s.directory), t) for t in tops)]
    sessions = scan_with_progress(folder, sessions)
    if args.json:
        # A line for each: `indent` would take longer than many a scan.
        print("[" + ",\n ".join(json.dumps(session.to_json()) for session in sessions) + "]")
        return DONE
    columns = shutil.get_terminal_size((200, 0)).columns - 32 if sys.stdout.isatty() else 170
    for session in sessions:
        show([[(f"{session.id}  ", "dim"), *session_line(session, max(columns, 64))]])
    stuck = [session for session in sessions if session.health == "stuck"]
    mendable = [s for s in stuck if s.repairable and repairable_in_bulk(folder, s, False)]
    tally = f"{count(len(sessions), 'session')}, {len(stuck)} stuck."
    if mendable and not is_damaged(sessions):
        which = "them" if mendable == stuck else f"{len(mendable)} of them"
        tally += f" Mend {which} with: {own_line(folder, '--repair-all')}"
    elif stuck:
        tally += f" See why with: {own_line(folder, '--check', stuck[0].id)}"
    notice(tally)
    tell_unexamined(sessions)
    return DONE


def is_damaged(sessions: list[Session]) -> bool:
    return any((session.problem or "").startswith(DAMAGED) for session in sessions)


def tell_unexamined(sessions: list[Session]) -> None:
    reasons: dict[Optional[str], list[str]] = {}
    for session in sessions:
        if session.health == "not_examined" or is_damaged([session]):
            reasons.setdefault(session.problem, []).append(session.id)
    for reason, ids in reasons.items():
        notice(f"{ids[0] if len(ids) == 1 else count(len(ids), 'session')}: {reason}")


def command_check(folder: DataFolder, args: Any) -> int:
    session = folder.find(args.check)
    try:
        outcome = examine_for_repair(folder, session, args.force, args.directory)[1]
    except RepairError:
        if args.json:
            print_json({**examine(folder, session).to_json(), "findings": []})
        raise
    if args.json:
        print_json(outcome_json(outcome))
    else:
        show(verdict(outcome))
        if outcome.plan.findings and not outcome.plan.obstacle:
            show([f"To repair: {own_line(folder, '--repair', session.id, *repair_flags(args))}"])
    if args.verify:
        notice(verify_loading(folder, session))
    return DONE if outcome.plan.findings else NOTHING_FOUND


def repair_flags(args: Any) -> list[str]:
    force = ["--force"] if args.force else []
    return [*force, "--directory", args.directory] if args.directory else force


def repair_and_report(folder: DataFolder, session: Session, args: Any) -> tuple[int, Json]:
    if args.dry_run:
        outcome = examine_for_repair(folder, session, args.force, args.directory)[1]
    else:
        outcome = repair(folder, session, args.force, args.directory, lambda stage: None)
    report = {**outcome_json(outcome), "backup_id": outcome.backup_id}
    report.update(repaired=outcome.is_repaired, changed=outcome.changed)
    obstacle, pending = outcome.plan.obstacle, bool(outcome.plan.findings)
    if not args.json:
        show(verdict(outcome))
        if outcome.changed:
            show([success_line(outcome), *aftermath(folder, outcome)])
        elif not obstacle:
            show(["Dry run: nothing was changed." if pending else "Nothing to repair."])
    if obstacle:
        flags = ["--directory", "NEW"] if obstacle.rule == "moved-directory" else ["--force"]
        advice = f"Try: {own_line(folder, '--repair', session.id, *repair_flags(args), *flags)}"
        if obstacle.rule != "moved-directory":
            advice = f"{obstacle.plan}\n{advice}" if "--force" in obstacle.plan else obstacle.plan
        notice(f"opencode_repair: not repaired. {obstacle.explanation}\n{advice}")
        return FAILED, report
    if args.verify and not args.dry_run:
        try:
            notice(verify_loading(folder, outcome.session))
        except EXPECTED as error:
            notice(f"opencode_repair: {explain(error)}")
            return FAILED, {**report, "verified": False}
        report["verified"] = True
    return DONE if pending or outcome.changed else NOTHING_FOUND, report


def command_repair(folder: DataFolder, args: Any) -> int:
    status, report = repair_and_report(folder, folder.find(args.repair), args)
    if args.json:
        print_json(report)
    return status


def command_repair_all(folder: DataFolder, args: Any) -> int:
    if args.directory:
        raise RepairError("--directory is for one session. Use it with --repair ID.")
    statuses, reports = [], []
    sessions = scan_with_progress(folder, folder.sessions())
    for session in sessions:
        if repairable_in_bulk(folder, session, args.force):
            try:
                status, report = repair_and_report(folder, session, args)
            except EXPECTED as error:  # one failure does not stop the rest
                notice(f"opencode_repair: {session.id}: {explain(error)}")
                status, report = FAILED, {**session.to_json(), "backup_id": None}
                report.update(repaired=False, changed=False)
            statuses.append(status)
            reports.append(report)
            if not args.json:
                print()
        elif session.health == "stuck":
            advice = f"To import it: {own_line(folder, '--repair', session.id)}"
            notice(f"Skipped {session.id}: it may have been deleted on purpose. {advice}")
    tell_unexamined(sessions)
    unjudged = folder.problems or any(session.health == "not_examined" for session in sessions)
    if args.json:
        print_json(reports)
    elif statuses:
        done = statuses.count(DONE) if args.dry_run else sum(r["repaired"] for r in reports)
        verb = "Would repair" if args.dry_run else "Repaired"
        show([f"{verb} {done} of {count(len(statuses), 'session')}."])
    else:
        show(["Nothing to repair among those examined." if unjudged else "Nothing to repair."])
    if FAILED in statuses or any(DAMAGED in problem for problem in folder.problems):
        return FAILED
    if DONE in statuses:
        return DONE
    return FAILED if is_damaged(sessions) else NOTHING_FOUND


def command_backup(folder: DataFolder, args: Any) -> int:
    session = folder.find(args.backup)
    backup = None if args.dry_run else back_up(folder, session)
    if args.json:
        print_json(backup.to_json() if backup else {"backup_id": None, "session_id": session.id})
    else:
        show([backup.id if backup else f"Would back up {session.id}."])
    return DONE


def command_backups(folder: DataFolder, args: Any) -> int:
    session_id = args.backups or None
    if session_id and not backup_names(folder, session_id):  # a deleted session still has them
        session_id = folder.find(session_id).id
    backups = list_backups(folder, session_id)[::-1]
    if args.json:
        print_json([backup.to_json() for backup in backups])
    elif not backups:
        notice("No backups.")
    else:
        show(one_line("{backup_id} ({reason}) {title}".format_map(b.to_json())) for b in backups)
    return DONE


def command_restore(folder: DataFolder, args: Any) -> int:
    wanted = args.restore.strip().rstrip("/")
    found = [name for name in backup_names(folder) if wanted and name.startswith(wanted)]
    if wanted not in found and len(found) != 1:
        problem = f"fits {len(found)} backups" if found else "is not a backup's id"
        advice = f"See them with: {own_line(folder, '--backups')}"
        raise RepairError(f'"{args.restore}" {problem}. {advice}')
    backup = open_backup(folder, wanted if wanted in found else found[0])
    if not backup.session_id:
        return restore_whole(folder, backup, args)
    changes, safety = restore(folder, backup, args.dry_run)
    if args.json:
        facts = {"restored": backup.id, "session_id": backup.session_id, "changes": changes}
        print_json({**facts, "backup_id": safety and safety.id})
    elif safety:
        show([f"Restored {backup.id} ({count(changes, 'record')} changed)."])
        show([f"What was there is backed up. To undo: {own_line(folder, '--restore', safety.id)}"])
    else:
        show([f"Would change {count(changes, 'record')} of {backup.session_id}."])
    storage = store_of(folder, backup)
    for session in folder.sessions(backup.session_id):
        if session.store == storage.name or backup.manifest.get("absent"):
            continue
        if folder.stores[session.store].generation > storage.generation:
            cause = "the upgrade to OpenCode 2 made a copy of this session, and only that is read"
            notice(
                f"Note: {cause}. So this restore has no effect on what OpenCode 2 shows or sends."
            )
        else:
            notice(f"Note: OpenCode now reads it from {session.store}, which is unchanged.")
    return DONE


def restore_whole(folder: DataFolder, backup: Backup, args: Any) -> int:
    with progress_line() as progress:
        safety = restore_database(folder, backup, args.dry_run, progress)
    if args.json:
        facts = {"restored": backup.id, "session_id": None, "changes": None}
        print_json({**facts, "backup_id": safety and safety.id})
    elif safety:
        show([f"Restored {backup.id}: every session is as it was on {local_date(backup.created)}."])
        show([f"What was there is backed up. To undo: {own_line(folder, '--restore', safety.id)}"])
    else:
        show([f"Would put every session back as it was on {local_date(backup.created)}."])
    return DONE


def report_usage(folder: DataFolder, args: Any) -> int:
    database = first_database(folder)
    with progress_line() as progress:
        usage = measure(database, list(database.columns), progress)
    titles = {session.id: session.title for session in folder.sessions()}
    largest = sorted(titles.keys() & usage.sessions, key=lambda name: -usage.sessions[name])[:10]
    sessions = [{"id": s, "title": titles[s], "bytes": usage.sessions[s]} for s in largest]
    tables: list[Json] = [
        {"name": name, "rows": rows, "bytes": size}
        for name, (rows, size) in sorted(usage.tables.items(), key=lambda pair: -pair[1][1])
    ]
    freed = usage.size - usage.needed
    if args.json:
        sizes = {"bytes_before": usage.size, "bytes_after": usage.needed, "bytes_freed": freed}
        head = {"database": database.path, "shrunk": False, "backup_id": None}
        print_json({**head, **sizes, "tables": tables, "sessions": sessions})
        return DONE
    show([[(f"{database.path}: {size_text(usage.size)}", "bold")], "", "By table:"])
    for table in (table for table in tables[:10] if table["rows"]):
        name = f"{one_line(table['name'])} ({count(table['rows'], 'row')})"
        show([f"{size_text(table['bytes']):>12}  {name}"])
    show(["", "Largest sessions, with their events:"])
    for name in largest:
        show([f"{size_text(usage.sessions[name]):>12}  {name}  {clip(one_line(titles[name]), 50)}"])
    what = f"the {SPARE_TABLE} table's rows and unused pages"
    show(["", f"--shrink would free about {size_text(freed)}: {what}. Nothing was changed."])
    return DONE


def command_shrink(folder: DataFolder, args: Any) -> int:
    if args.dry_run:
        return report_usage(folder, args)
    with progress_line() as progress:
        usage, backup = shrink(folder, not args.no_backup, progress)
    path = folder.databases[0].path
    size = os.path.getsize(path)
    if args.json:
        sizes = {"bytes_before": usage.size, "bytes_after": size, "bytes_freed": usage.size - size}
        print_json({"database": path, "shrunk": True, "backup_id": backup and backup.id, **sizes})
        return DONE
    sizes_text = f"from {size_text(usage.size)} to {size_text(size)}"
    show(
        [
            [
                (
                    f"✓ Rewrote {path} {sizes_text}. Every session's rows are equal.",
                    "ok",
                )
            ]
        ]
    )
    if backup:
        show([f"The old file is the backup {backup.id}, and still takes its room."])
        show([f"To undo: {own_line(folder, '--restore', backup.id)}"])
        show([f"To free the room: {shell_line('rm', '-r', f'{folder.backups}/{backup.id}')}"])
    return DONE


def command_prune(folder: DataFolder, args: Any) -> int:
    days = as_days(args.prune)
    expired = expired_backups(folder, days, databases=True)
    if not args.dry_run:
        with operation(folder, "prune", None) as facts:
            expired = expired_backups(folder, days, databases=True)
            delete_backups(folder, expired)
            facts["backups"] = [backup.id for backup in expired]
    if args.json:
        print_json([backup.to_json() for backup in expired])
    else:
        verb = "Would delete" if args.dry_run else "Deleted"
        show([f"{verb} {count(len(expired), 'backup')}. Each session's newest stays."])
    return DONE


# Command line #####################################################################################

# A flag: its function, the name of its value, and its help.
COMMANDS: dict[str, tuple[Callable[[DataFolder, Any], int], str, str]] = {
    "--list": (command_list, "", "list every session with its health, stuck ones first"),
    "--check": (command_check, "ID", "say what is wrong with a session, and what would change"),
    "--repair": (command_repair, "ID", "back a session up and mend it; asks nothing"),
    "--repair-all": (command_repair_all, "", "do that for every stuck session"),
    "--backup": (command_backup, "ID", "back a session up"),
    "--backups": (command_backups, "[ID]", "list the backups, or one session's"),
    "--restore": (command_restore, "BACKUP_ID", "put a backup back, after backing up the present"),
    "--prune": (command_prune, "DAYS", "delete older backups, but never a session's newest"),
    "--shrink": (command_shrink, "", "rewrite the database without its log of events"),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:  # argparse's own status, 2, means "cancelled" here
        raise RepairError(f"{message}. See --help.")


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        description="Find OpenCode sessions that fail at every prompt, back them up and mend them."
        " With no flag: the screens, or the list when there is no terminal.",
        epilog="ID is a session's id, a unique prefix, or words that match one title."
        " Exit status: 0 done, 1 error, 2 cancelled, 3 nothing to repair.",
        allow_abbrev=False,
    )
    group = parser.add_mutually_exclusive_group()
    for flag, (_, value, text) in COMMANDS.items():
        if value:
            optional: Json = {"nargs": "?", "const": ""} if value.startswith("[") else {}
            group.add_argument(flag, metavar=value.strip("[]"), help=text, **optional)
        else:
            group.add_argument(flag, action="store_const", const="", help=text)
    for flag, text in (
        ("--dry-run", "say what would change, and change nothing"),
        ("--force", "also mend risks, and refusals that no rule explains"),
        ("--verify", "have the installed OpenCode load the session"),
        ("--no-backup", "with --shrink: do not keep the old file"),
        ("--json", "print JSON"),
    ):
        parser.add_argument(flag, action="store_true", help=text)
    parser.add_argument("--directory", metavar="NEW", help="where its folder has moved to")
    parser.add_argument("--under", metavar="DIR", action="append", help="list only what is in DIR")
    parser.add_argument("--data-dir", metavar="DIR", help="default: $XDG_DATA_HOME/opencode")
    parser.add_argument("--version", action="version", version=f"opencode-repair {__version__}")
    return parser


def dispatch(argv: Optional[Sequence[str]]) -> int:
    args = build_parser().parse_args(argv)
    if args.directory is not None:
        args.directory = os.path.realpath(os.path.expanduser(args.directory))
        if not os.path.isdir(args.directory):
            advice = "Give --directory one that exists."
            raise RepairError(f"{args.directory} is not a directory. {advice}")
    if args.no_backup and args.shrink is None:
        raise RepairError("--no-backup goes with --shrink. A repair always makes a backup.")
    if args.verify:
        if args.check is args.repair is args.repair_all is None and not supports_curses():
            raise RepairError("--verify goes with --check ID, --repair ID or --repair-all.")
        opencode_program()
    given = [flag for flag in COMMANDS if vars(args)[flag[2:].replace("-", "_")] is not None]
    run = COMMANDS[given[0]][0] if given else command_screens
    with contextlib.closing(DataFolder(args.data_dir or default_folder())) as folder:
        status = run(folder, args)
        for problem in dict.fromkeys(folder.problems):
            notice(f"opencode_repair: warning: {problem}")
    return status


def main(argv: Optional[Sequence[str]] = None) -> int:
    """Run with these arguments, without the program's name. Returns the exit status."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    try:
        status = dispatch(argv)
        sys.stdout.flush()
        return status
    except SystemExit:  # after --help or --version
        return DONE
    except KeyboardInterrupt:
        return CANCELLED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the flush at exit would complain
        return DONE
    except EXPECTED as error:
        print(printable(f"opencode_repair: {explain(error)}"), file=sys.stderr)
        return FAILED


if __name__ == "__main__":
    exit_status = main()
    gc.freeze()  # spares the collection on the way out
    sys.exit(exit_status)
