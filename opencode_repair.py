#!/usr/bin/env python3
"""opencode_repair: find OpenCode sessions that fail at every prompt, back them up and repair them.

Run it with no arguments, or with --help. It is one file and uses only the standard library.

Terms:
    data folder   OpenCode's directory, usually ~/.local/share/opencode
    store         one place in it that holds sessions: JSON files, or a set of SQLite tables
    session       one conversation, made of messages: the user's prompts and the model's replies
    part          a piece of a message, such as text, reasoning, a file or a tool call
    step          the parts of a reply that came from one request to the model
    record        a session, message or part as parsed JSON, in OpenCode 1's format
    snapshot      a session's files or rows, exactly as stored
    history       a session's records in order; the rules read and edit this
    outline       the few fields of a session that the quick scan reads
    version       a letter from A to E for a range of OpenCode releases (see VERSIONS)
    provider      the model's API, such as Anthropic's
    refusal       a stored error in which the provider rejects the request's content, so that a
                  retry fails too
    signature     a provider's token on a reasoning part; a foreign one is another vendor's
    compaction    OpenCode's replacement of earlier messages with a summary
    rule          a function that looks for one kind of problem
    finding       one problem that a rule found, with the edits that repair it
    health        stuck (fails now), at_risk (may fail), healthy, or not_examined

Each section has one job and uses only the sections above it.

Utilities:
    Basics         the error type, untrusted JSON, time
    Text           widths, wrapping, and escaping for a terminal or a shell (pure)
    Files          fast reads, durable writes
    Processes      which processes have a file open

OpenCode's data:
    Model          records, histories, findings and edits (pure)
    Schema         the records that OpenCode's API accepts, and how to make one valid (pure)
    Storage        the interface of a store
    JSON files     the store of OpenCode up to 1.1
    Database       a SQLite file: concurrent reads, corruption, and replacing its content
    V1 tables      the store of OpenCode 1.2 to 1.19
    V2 conversion  OpenCode 2's rows to records, and back (pure)
    V2 tables      the store of OpenCode 2
    Data folder    which store holds a session

Finding problems:
    Refusals       which errors are refusals, in each provider's wording (pure)
    Request        what OpenCode would send next, and the latest refusals (pure)
    Rules          one function for each kind of problem (pure; table: RULES)
    Diagnosis      a session's health, and the plan for its repair (pure)
    Scan           the health of all sessions, in parallel

Changing data:
    Backups        create, verify, list, prune
    Repair         back up, apply, check, roll back, restore, log
    Shrink         measure a database, make it smaller, restore it
    Verification   have the installed OpenCode load a session

Interfaces:
    Screens        the terminal UI's state, `update` and `view` (pure)
    Console        printed output, and commands to paste
    Terminal       the terminal UI's curses loop
    Commands       one function for each command flag
    Command line   argument parsing (table: COMMANDS), `main`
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
Progress = Callable[[str, int, int], None]  # activity, amount done, total (0 if unknown)

DAY = 86_400
MB = 1024 * 1024
IS_MACOS = sys.platform == "darwin"


class RepairError(Exception):
    """An error for the user. Its message gives the cause, then the next step."""


EXPECTED_ERRORS = (RepairError, OSError, sqlite3.Error)


def explain(error: BaseException) -> str:
    """Describe an expected error for the user, with the next step."""
    if isinstance(error, sqlite3.Error):
        advice = "Close OpenCode" if "locked" in str(error) else "Check its space and permissions"
        return f"the database answered: {error}. {advice}, then try again."
    if not isinstance(error, OSError):
        return str(error)
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    advice = "Free some space" if full else "Check its owner and permissions"
    return f"{error.filename or 'system error'}: {error.strerror}. {advice}, then try again."


def get_typed(record: Any, key: str, kind: type[T]) -> T:
    """Return `record[key]` from untrusted JSON if it is a `kind`, else that type's empty value."""
    value = record.get(key) if isinstance(record, dict) else None
    return value if isinstance(value, kind) else kind()


def with_defaults(record: Json, **defaults: Any) -> Json:
    """Return the record with a default for each field that is missing or has another type."""
    for name, default in defaults.items():
        if not isinstance(record.get(name), type(default)):
            record = {**record, name: default}
    return record


def omit(record: Json, *names: str) -> Json:
    """Return a copy of the record without these fields."""
    return {name: value for name, value in record.items() if name not in names}


scan_json: Callable[[str, int], tuple[Any, int]] = vars(json.JSONDecoder())["scan_once"]


def parse_exactly(text: str) -> Any:
    """Parse one JSON value with no surrounding whitespace. Faster than `json.loads`."""
    try:
        value, end = scan_json(text, 0)
    except StopIteration:
        raise ValueError("it is not JSON") from None
    if end != len(text):
        raise ValueError("it has trailing data")
    return value


def parse_object(data: Any) -> Optional[Json]:
    """Parse bytes or text as a JSON object. Return None for anything else."""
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
    """Encode JSON as OpenCode does: raw UTF-8, with lone surrogates escaped."""
    separators = (",", ": " if indent else ":")
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=separators)
    return text.encode(errors="backslashreplace")


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def timestamp(milliseconds: int) -> str:
    """Format a time as ISO 8601 in UTC, clamped to the years 1970 to 9999."""
    whole, part = divmod(min(max(milliseconds, 0), 253_402_300_799_000), 1000)
    return time.strftime(f"%Y-%m-%dT%H:%M:%S.{part:03}Z", time.gmtime(whole))


def local_date(milliseconds: int) -> str:
    seconds = min(max(milliseconds, 0) // 1000, 2**37)
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


# Text #############################################################################################


def count(number: int, noun: str) -> str:
    """Return a number with its noun in the singular or plural: `1 task`, `1,200 tasks`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size_text(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 1000 or unit == "GB":
            break
        size /= 1000
    return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"


# Control characters, line separators, bidirectional overrides, and lone surrogates.
UNSAFE = "[\0-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: str) -> str:
    """Replace the characters that could control a terminal. Line breaks and tabs are kept."""
    return text if text.isprintable() else re.sub(UNSAFE, "\ufffd", text.replace("\r\n", "\n"))


def normalize_accents(text: str) -> str:
    """Normalize to NFC, since macOS treats both spellings of an accent as the same path."""
    return unicodedata.normalize("NFC", text)


def one_line(text: str) -> str:
    """Collapse all white space to single spaces, and make the text safe to print."""
    return printable(" ".join(text.split()))


@functools.lru_cache(maxsize=4096)
def character_width(character: str) -> int:
    """Return how many terminal cells a character takes: 0, 1 or 2."""
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def width(text: str) -> int:
    """Return how many terminal cells printable text takes."""
    return len(text) if text.isascii() else sum(map(character_width, text))


def prefix_within(text: str, cells: int) -> str:
    """Return the longest start of the text that fits in that many terminal cells."""
    if text.isascii():
        return text[: max(cells, 0)]
    for index, character in enumerate(text):
        cells -= character_width(character)
        if cells < 0:
            return text[:index]
    return text


def clip(text: str, cells: int) -> str:
    """Shorten text to fit in that many terminal cells, ending it with an ellipsis if it is cut."""
    if prefix_within(text, cells) == text:
        return text
    return prefix_within(text, cells - 1) + "…" if cells > 0 else ""


def pad(text: str, cells: int) -> str:
    """Clip text, or add spaces to it, so that it takes exactly that many terminal cells."""
    text = clip(text, cells)
    return text + " " * (cells - width(text))


def wrap(text: str, cells: int) -> list[str]:
    """Break one line of printable text into lines of at most `cells`, at spaces where possible."""
    lines = []
    while text:
        line = prefix_within(text, cells) or text[0]
        if len(line) < len(text) and text[len(line)] != " " and " " in line.strip():
            line = line.rpartition(" ")[0]
        lines.append(line)
        text = text[len(line) :].lstrip(" ")
    return lines


def shell_line(*argv: str) -> str:
    """Quote arguments as a shell command, escaping unprintable characters."""

    def quoted(word: str) -> str:
        if word.isprintable():
            return shlex.quote(word)
        return "$'" + "".join(f"\\{b:03o}" for b in word.encode(errors="backslashreplace")) + "'"

    return " ".join(map(quoted, argv))


# Files ############################################################################################

RECORD_LIMIT = 2048 * MB
SCAN_LIMIT = 48 * MB  # diagnosing a record takes several times its size in memory
READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK  # a named pipe in a file's place must not hang us


def read_bytes(path: str, folder: Optional[int] = None, limit: int = RECORD_LIMIT) -> bytes:
    """Read a file of at most `limit` bytes, optionally relative to a directory descriptor.

    A small file takes three system calls, because a scan reads a hundred thousand of them.
    """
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
def open_directory(folder: str) -> Iterator[int]:
    """Yield a directory's descriptor. Opening files relative to it avoids long path lookups."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def pipe() -> Iterator[tuple[BinaryIO, BinaryIO]]:
    """Yield the unbuffered read and write ends of a new pipe."""
    reading, writing = os.pipe()
    with open(reading, "rb", 0) as source, open(writing, "wb", 0) as sink:
        yield source, sink


def list_folder(path: str) -> list[str]:
    """Return the sorted names in a folder, or an empty list if it does not exist."""
    try:
        return sorted(os.listdir(path))
    except (FileNotFoundError, NotADirectoryError):
        return []


def write_new(path: str, data: bytes, mode: int = 0o600, *, barrier: bool = False) -> None:
    """Write and sync a file. On macOS, only `barrier` flushes it and earlier writes to disk."""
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
    """Replace a file atomically. Hold the data folder's lock: the temporary name is fixed."""
    write_new(f"{path}.tmp", data, barrier=True)
    os.replace(f"{path}.tmp", path)


def digest(data: bytes) -> str:
    """Return the SHA-256 of the data, in hex."""
    import hashlib  # slow to load, and a listing does not need it

    return hashlib.sha256(data).hexdigest()


def is_within(path: str, directory: str) -> bool:
    """Return whether a path is that directory or lies under it, comparing only their text."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")


# Processes ########################################################################################

PROC = "/proc"
OWN_COMMAND = r"[^\0]*[Pp]ython[^\0]*\0(-\w+\0)*([^\0]*/)?opencode[-_]repair(\.py)?\0"


def program_output(*argv: str) -> str:
    import subprocess

    return os.fsdecode(subprocess.run(argv, capture_output=True, check=False).stdout)


def open_files(pid: str) -> Iterator[str]:
    with contextlib.suppress(OSError):
        for name in os.listdir(f"{PROC}/{pid}/fd"):
            with contextlib.suppress(OSError):
                yield os.readlink(f"{PROC}/{pid}/fd/{name}")


def processes_using(files: list[str], folder: str = "") -> dict[int, str]:
    """Find the processes that have one of `files`, or any file in `folder`, open.

    Return each one's pid and NUL-separated command line. Runs of this script are excluded.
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
        argv = [lsof, "-t", "--", *files] if lsof else ["pgrep", "-x", "opencode"]
        for pid in program_output(*argv).split():
            line = program_output("ps", "-ww", "-o", "command=", "-p", pid)
            commands[pid] = "".join(f"{word}\0" for word in line.split())
    own = {p for p, line in commands.items() if re.match(OWN_COMMAND, line)}
    own.add(str(os.getpid()))
    return {int(pid): line for pid, line in commands.items() if pid not in own}


def is_service(command: str) -> bool:
    """Return whether a NUL-separated command line is OpenCode 2's background service."""
    return "\0serve\0" in command and "\0--service\0" in command


def refuse_if_running(users: dict[int, str]) -> None:
    """Raise if there is any such process, saying how to stop it."""
    for pid, command in users.items():
        if is_service(command):
            problem = f"OpenCode is running as a background service (pid {pid})"
            raise RepairError(f"{problem}. Stop it, and then try again: opencode service stop")
    if users:
        raise RepairError(
            f"OpenCode is running (pid {min(users)}). Close OpenCode; then try again."
        )


# Model ############################################################################################

# OpenCode's behaviour changed four times. Each letter stands for the releases from that one up to
# the next, so letters can be compared, and a string of letters is a set of versions.
VERSIONS = {"A": "1.0.185", "B": "1.1.65", "C": "1.2.27", "D": "1.19.5", "E": "2.2.5"}
ALL_VERSIONS = "".join(VERSIONS)
NOT_JSON = object()  # stands for a session's JSON column that cannot be parsed
CONTENT = ("reasoning", "text", "tool")  # the types of part that a reply is made of
# In a part's metadata: the refusals that a repair has handled. A refusal stays in storage, and
# this distinguishes it from a later one with the same text.
REPAIR_NOTE = "opencodeRepair"
MALFORMED = "malformed"  # marks, in memory, a record whose stored form is invalid
MIGRATED_ERROR = "CarriedOverError"  # an OpenCode 1 error of which the upgrade kept only the text
NO_MODEL = "None/None"  # `Message.model` of a message that names none
RECORD_ID = re.compile(r"\w[\w.-]{0,199}\Z", re.ASCII)  # safe as a file's name


class Key(NamedTuple):
    """A record's address.

    The parent is a session's project, a message's session, or a part's message.
    """

    kind: str  # session, message or part; among OpenCode 2's rows also blob and blob_ref
    parent: str
    id: str


Records = dict[Key, Optional[Json]]  # None for an unreadable record


class Edit(NamedTuple):
    """A change that sets or deletes one record."""

    key: Key
    value: Optional[Json]  # None deletes the record


class Part(NamedTuple):
    """One piece of a message: text, reasoning, a tool call, a file or a marker."""

    key: Key
    type: str  # empty if it cannot be read
    data: Json

    @property
    def text(self) -> str:
        return get_typed(self.data, "text", str)

    @property
    def state(self) -> Json:
        return get_typed(self.data, "state", dict)

    @property
    def metadata(self) -> Json:
        return get_typed(self.data, "metadata", dict)

    def changed(self, **fields: Any) -> Edit:
        """Return the edit that sets these fields."""
        return Edit(self.key, {**self.data, **fields})


def message_error(data: Json) -> Json:
    """Return a reply's error in the usual shape, or an empty dictionary if it has none.

    Before 1.19, a provider's content filter leaves only a finish reason.
    """
    error = data.get("error")
    if error:
        plain = {"name": "UnknownError", "data": {"message": str(error)}}
        return error if isinstance(error, dict) else plain
    if data.get("finish") == "content-filter":
        text = "The provider's content filter stopped the reply."
        return {"name": "ContentFilterError", "data": {"message": text}}
    return {}


class Message(NamedTuple):
    """A prompt or a reply, with its parts in order."""

    key: Key
    role: str  # empty if it cannot be read
    created: int
    data: Json
    parts: list[Part]

    @property
    def model(self) -> str:
        """The model, as `provider/model`."""
        source = get_typed(self.data, "model", dict) if self.role == "user" else self.data
        return f"{source.get('providerID')}/{source.get('modelID')}"

    @property
    def error(self) -> Json:
        return message_error(self.data)

    @property
    def is_summary(self) -> bool:
        """Whether this is a compaction's summary. A prompt's `summary` field is an object."""
        return self.data.get("summary") is True

    @property
    def is_finished(self) -> bool:
        """Whether this reply ended without an error."""
        return bool(self.data.get("finish")) and not self.data.get("error")

    @property
    def is_finished_summary(self) -> bool:
        return self.is_summary and self.is_finished

    def steps(self) -> list[list[Part]]:
        """Group the content parts by step. OpenCode sends each step as a separate message."""
        steps: list[list[Part]] = [[]]
        for part in self.parts:
            if part.type == "step-start":
                steps.append([])
            elif part.type in CONTENT:
                steps[-1].append(part)
        return [step for step in steps if step]


class Setting(NamedTuple):
    """The facts about a session's environment that a diagnosis needs besides the records."""

    version: str  # the oldest of VERSIONS that may be in use
    now: int
    directory_exists: bool = True
    new_directory: Optional[str] = None
    left_behind: bool = False  # in an older store, beside a newer one that lacks it
    damage: Optional[str] = None  # what SQLite says of a damaged database
    half_written: bool = False  # by a repair or restore that was killed
    broken_diff: Optional[str] = None  # its session_diff file, if that is corrupt


class History:
    """A session's records, with the messages and parts in the order that OpenCode uses."""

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
                created = get_typed(get_typed(data, "time", dict), "created", int) or created
                role, own = data["role"] if data else "", parts.setdefault(key.id, [])
                self.messages.append(Message(key, role, created, data or {}, own))
            else:
                self.key, self.session = key, data or {}
        for own in parts.values():
            own.sort()
        self.messages.sort(key=lambda message: message.key.id)
        if setting.version >= "C":
            self.messages.sort(key=lambda message: message.created)

    def parts(self) -> list[Part]:
        return [part for message in self.messages for part in message.parts]

    def edited(self, edits: Iterable[Edit]) -> "History":
        """Return a new history with the edits applied."""
        records = dict(self.records)
        for key, value in edits:
            if value is None:
                records.pop(key, None)
            else:
                records[key] = value
        return History(records, self.setting)


# Outlines are plain tuples, because a scan builds hundreds of thousands of them.
# (id, (role, time.created, error, providerID, modelID)). JSON files omit the last two.
MessageOutline = tuple[str, Sequence[Any]]
# (message id, part id or index, (type, callID, tool, text, state, metadata)), for each part except
# step markers. The state is True if it is known to be valid.
PartOutline = tuple[str, Any, Sequence[Any]]
Outline = tuple[list[MessageOutline], list[PartOutline]]
MessageCheck = Callable[[list[MessageOutline]], None]  # raises to skip reading the parts


class Finding(NamedTuple):
    """One problem in a session, and the edits that repair it."""

    rule: str
    message: Optional[str]
    part: Optional[str]
    explanation: str
    fix: str  # describes the edits; starts with an imperative, which `past_tense` converts
    edits: Sequence[Edit] = ()
    versions: str = ALL_VERSIONS  # the versions that are affected
    manual: bool = False  # needs a flag that was not given; `fix` names it
    changes_text: Sequence[Key] = ()  # the parts whose text the edits may cut or extend

    def to_json(self) -> Json:
        return {
            "rule": self.rule,
            "message": self.message,
            "part": self.part,
            "explanation": self.explanation,
            "edit": self.fix,
        }


class Session(NamedTuple):
    """A session's summary, as shown in the list."""

    id: str
    title: str
    directory: str
    parent_id: Optional[str]
    created: int
    updated: int
    store: str
    version: str = ""  # empty if the session's record is unusual, which rules out a quick scan
    messages: int = 0
    reasoning_parts: int = 0
    health: str = ""  # stuck, at_risk, healthy or not_examined; empty until it is scanned
    problem: Optional[str] = None
    repairable: bool = False  # whether a repair has something to do, and needs no further flag

    def to_json(self) -> Json:
        fields = self._asdict()
        del fields["version"]
        fields["created_at"] = timestamp(fields.pop("created"))
        fields["updated_at"] = timestamp(fields.pop("updated"))
        return fields


def stuck_first(sessions: Iterable[Session]) -> list[Session]:
    """Sort sessions for display: stuck ones first, then the most recently updated."""
    return sorted(sessions, key=lambda each: (each.health != "stuck", -each.updated, each.id))


def matches_query(text: str, query: str) -> bool:
    """Return whether the text contains every word of the query, ignoring case."""
    folded = normalize_accents(text.casefold())
    return all(word in folded for word in normalize_accents(query.casefold()).split())


def readable(key: Key, data: Optional[Json]) -> Optional[Json]:
    """Return the record, or None if it lacks the `type` or `role` that identifies it."""
    if key.kind == "part":
        return data if data and isinstance(data.get("type"), str) and data["type"] else None
    if key.kind == "message":
        return data if data and data.get("role") in ("user", "assistant") else None
    return data or None


# Schema ###########################################################################################

# OpenCode 1.19 and 2 validate every stored message before their API returns a session, so one bad
# field stops their interfaces from showing any of it. The schemas below follow the OpenAPI
# documents of 1.19.5 and 2.2.5. Unknown fields are allowed, but null never counts as absent.

MISSING = object()
MAX_SAFE_INTEGER = 2**53 - 1


class Schema:
    """The valid values of a field: any value of one of these types.

    `blank` replaces a required value that is invalid and cannot be inferred.
    """

    def __init__(self, blank: Any, *types: type) -> None:
        self.blank, self.types = blank, types

    def accepts(self, value: Any) -> bool:
        return type(value) in self.types

    def convert(self, value: Any, hint: Any) -> Any:
        """Convert an invalid value to a valid one, or return MISSING if nothing can be kept."""
        return MISSING

    def coerce(self, value: Any, hint: Any = None) -> Any:
        """Return the value itself if it is valid; else its conversion, the hint, or the blank."""
        if self.accepts(value):
            return value
        for source in (value, hint, self.blank):
            result = source if self.accepts(source) else self.convert(source, hint)
            if result is not MISSING:
                return result
        return MISSING


class Matching(Schema):
    """A string that matches a pattern."""

    def __init__(self, blank: str, pattern: str) -> None:
        super().__init__(blank)
        self.pattern = pattern

    def accepts(self, value: Any) -> bool:
        return type(value) is str and bool(re.fullmatch(self.pattern, value))


class Integer(Schema):
    """A whole number in a range."""

    def __init__(self, least: int = 0, most: int = MAX_SAFE_INTEGER) -> None:
        super().__init__(least)
        self.least, self.most = least, most

    def accepts(self, value: Any) -> bool:
        whole = type(value) is int or (type(value) is float and value.is_integer())
        return whole and self.least <= value <= self.most

    def convert(self, value: Any, hint: Any) -> Any:
        return int(value) if type(value) is float and self.least <= value <= self.most else MISSING


class ListOf(Schema):
    """A list whose items share a schema."""

    def __init__(self, item: Schema) -> None:
        super().__init__([])
        self.item = item

    def accepts(self, value: Any) -> bool:
        return type(value) is list and all(map(self.item.accepts, value))

    def convert(self, value: Any, hint: Any) -> Any:
        if type(value) is not list:
            return MISSING
        items = (v if self.item.accepts(v) else self.item.convert(v, hint) for v in value)
        return [item for item in items if item is not MISSING]


class MapOf(Schema):
    """An object with any keys, whose values share a schema."""

    def __init__(self, item: Schema) -> None:
        super().__init__({})
        self.item = item

    def accepts(self, value: Any) -> bool:
        return type(value) is dict and all(map(self.item.accepts, value.values()))


class Fields(Schema):
    """An object with named fields. Those in `optional` may be absent."""

    def __init__(self, optional: Optional[dict[str, Schema]] = None, **required: Schema) -> None:
        super().__init__({})
        self.required, self.optional = required, optional or {}

    def accepts(self, value: Any) -> bool:
        # The scan calls this for every record. Testing `types` first saves most of the calls.
        if type(value) is not dict:
            return False
        for name, schema in self.required.items():
            field = value.get(name)
            if type(field) not in schema.types and not schema.accepts(field):
                return False
        for name, schema in self.optional.items():
            if name in value and not schema.accepts(value[name]):
                return False
        return True

    def convert(self, value: Any, hint: Any) -> Any:
        if type(value) is not dict:
            return MISSING
        result, hints = dict(value), hint if isinstance(hint, dict) else {}
        for name, schema in self.required.items():
            result[name] = schema.coerce(value.get(name), hints.get(name))
        for name, schema in self.optional.items():
            if name in value and not schema.accepts(value[name]):
                result[name] = schema.convert(value[name], hints.get(name))
        return {name: field for name, field in result.items() if field is not MISSING}


class Tagged(Schema):
    """One of several objects, chosen by the field `tag`. An unknown tag becomes `fallback`."""

    def __init__(self, tag: str, variants: dict[str, Fields], fallback: str = "") -> None:
        super().__init__({})
        self.tag, self.variants, self.fallback = tag, variants, fallback

    def accepts(self, value: Any) -> bool:
        try:
            return self.variants[value[self.tag]].accepts(value)
        except (KeyError, TypeError):
            return False

    def convert(self, value: Any, hint: Any) -> Any:
        tag = get_typed(value, self.tag, str)
        tag = tag if tag in self.variants else self.fallback
        if not tag or type(value) is not dict:
            return MISSING
        return self.variants[tag].convert({**value, self.tag: tag}, hint)


STRING, BOOLEAN, OBJECT = Schema("", str), Schema(False, bool), Schema({}, dict)
NUMBER, INTEGER = Schema(0, int, float), Integer()
NEVER = Schema(MISSING)
MESSAGE_ID = Matching("msg_unknown", "msg.*")
TOKENS = Fields(
    {"total": NUMBER},
    input=NUMBER,
    output=NUMBER,
    reasoning=NUMBER,
    cache=Fields(read=NUMBER, write=NUMBER),
)

# OpenCode 1.19
API_ERROR = Fields(
    data=Fields(
        {
            "statusCode": INTEGER,
            "responseHeaders": MapOf(STRING),
            "responseBody": STRING,
            "metadata": MapOf(STRING),
        },
        message=STRING,
        isRetryable=BOOLEAN,
    )
)
V1_ERROR = Tagged(
    "name",
    {
        "APIError": API_ERROR,
        "ContentFilterError": Fields(data=Fields(message=STRING)),
        "ContextOverflowError": Fields(data=Fields({"responseBody": STRING}, message=STRING)),
        "MessageAbortedError": Fields(data=Fields(message=STRING)),
        "MessageOutputLengthError": Fields(data=OBJECT),
        "ProviderAuthError": Fields(data=Fields(providerID=STRING, message=STRING)),
        "StructuredOutputError": Fields(data=Fields(message=STRING, retries=INTEGER)),
        "UnknownError": Fields(data=Fields({"ref": STRING}, message=STRING)),
    },
    fallback="UnknownError",
)
FILE_DIFF = Fields(
    {"file": STRING, "patch": STRING, "status": Matching("modified", "added|deleted|modified")},
    additions=NUMBER,
    deletions=NUMBER,
)
V1_MESSAGE = Tagged(
    "role",
    {
        "user": Fields(
            {
                "format": NEVER,  # documented, but 1.19.5 rejects every stored value
                "summary": Fields({"title": STRING, "body": STRING}, diffs=ListOf(FILE_DIFF)),
                "system": STRING,
                "tools": MapOf(BOOLEAN),
            },
            time=Fields(created=NUMBER),
            agent=STRING,
            model=Fields({"variant": STRING}, providerID=STRING, modelID=STRING),
        ),
        "assistant": Fields(
            {"error": V1_ERROR, "summary": BOOLEAN, "variant": STRING, "finish": STRING},
            time=Fields({"completed": INTEGER}, created=INTEGER),
            parentID=MESSAGE_ID,
            modelID=STRING,
            providerID=STRING,
            mode=STRING,
            agent=STRING,
            path=Fields(cwd=STRING, root=STRING),
            cost=NUMBER,
            tokens=TOKENS,
        ),
    },
)
SOURCE_TEXT = Fields(value=STRING, start=NUMBER, end=NUMBER)
POSITION = Fields(line=INTEGER, character=INTEGER)
FILE_SOURCE = Tagged(
    "type",
    {
        "file": Fields(text=SOURCE_TEXT, path=STRING),
        "resource": Fields(text=SOURCE_TEXT, clientName=STRING, uri=STRING),
        "symbol": Fields(
            text=SOURCE_TEXT,
            path=STRING,
            range=Fields(start=POSITION, end=POSITION),
            name=STRING,
            kind=INTEGER,
        ),
    },
)
FILE_PART = Fields({"filename": STRING, "source": FILE_SOURCE}, mime=STRING, url=STRING)
TOOL_ATTACHMENT = Fields(
    FILE_PART.optional,
    id=Matching("prt_unknown", "prt.*"),
    sessionID=Matching("ses_unknown", "ses.*"),
    messageID=MESSAGE_ID,
    type=Matching("file", "file"),
    **FILE_PART.required,
)
TOOL_STATE = Tagged(
    "status",
    {
        "pending": Fields(input=OBJECT, raw=STRING),
        "running": Fields(
            {"title": STRING, "metadata": OBJECT}, input=OBJECT, time=Fields(start=INTEGER)
        ),
        "completed": Fields(
            {"attachments": ListOf(TOOL_ATTACHMENT)},
            input=OBJECT,
            output=STRING,
            title=STRING,
            metadata=OBJECT,
            time=Fields({"compacted": INTEGER}, start=INTEGER, end=INTEGER),
        ),
        "error": Fields(
            {"metadata": OBJECT},
            input=OBJECT,
            error=STRING,
            time=Fields(start=INTEGER, end=INTEGER),
        ),
    },
    fallback="completed",
)
TIME_SPAN = Fields({"end": INTEGER}, start=INTEGER)
V1_PART = Tagged(
    "type",
    {
        "text": Fields(
            {"synthetic": BOOLEAN, "ignored": BOOLEAN, "time": TIME_SPAN, "metadata": OBJECT},
            text=STRING,
        ),
        "reasoning": Fields({"metadata": OBJECT}, text=STRING, time=TIME_SPAN),
        "tool": Fields({"metadata": OBJECT}, callID=STRING, tool=STRING, state=TOOL_STATE),
        "file": FILE_PART,
        "step-start": Fields({"snapshot": STRING}),
        "step-finish": Fields({"snapshot": STRING}, reason=STRING, cost=NUMBER, tokens=TOKENS),
        "snapshot": Fields(snapshot=STRING),
        "patch": Fields(hash=STRING, files=ListOf(STRING)),
        "agent": Fields({"source": Fields(value=STRING, start=INTEGER, end=INTEGER)}, name=STRING),
        "subtask": Fields(
            {"model": Fields(providerID=STRING, modelID=STRING), "command": STRING},
            prompt=STRING,
            description=STRING,
            agent=STRING,
        ),
        "retry": Fields(
            attempt=INTEGER,
            error=Tagged("name", {"APIError": API_ERROR}, fallback="APIError"),
            time=Fields(created=INTEGER),
        ),
        "compaction": Fields({"overflow": BOOLEAN, "tail_start_id": MESSAGE_ID}, auto=BOOLEAN),
    },
)

# OpenCode 2. A reply's items and a prompt's files are checked one by one, as parts.
V2_ERROR = Fields(
    {"status": Integer(100, 599), "response": Fields(body=STRING), "retryAfterMs": INTEGER},
    type=STRING,
    message=STRING,
)
V2_MODEL = Fields({"variant": STRING}, id=STRING, providerID=STRING)
MENTION = Fields(start=NUMBER, end=NUMBER, text=STRING)
COMPACTION_REASON = Matching("auto", "auto|manual")
USAGE_FIELDS = {"cost": NUMBER, "tokens": TOKENS, "native": OBJECT}


def v2_time(*optional: str) -> Fields:
    """Build the schema of an OpenCode 2 `time` field that may have these further times."""
    return Fields(dict.fromkeys(optional, NUMBER), created=Schema(0, int))


def v2_row(optional: Optional[dict[str, Schema]] = None, **required: Schema) -> Fields:
    """Build the schema of an OpenCode 2 row, adding the fields that all rows have."""
    return Fields({"metadata": OBJECT, **(optional or {})}, **{"time": v2_time(), **required})


V2_ROWS: dict[str, Schema] = {
    "user": v2_row(
        {
            "files": Schema([], list),
            "agents": ListOf(Fields({"mention": MENTION}, name=STRING)),
            "skills": ListOf(Fields({"text": STRING, "mention": MENTION}, id=STRING, name=STRING)),
        },
        text=STRING,
    ),
    "assistant": v2_row(
        {
            **USAGE_FIELDS,
            "snapshot": Fields({"start": STRING, "end": STRING, "files": ListOf(STRING)}),
            "rawFinish": STRING,
            "error": V2_ERROR,
            "retry": Fields(attempt=Integer(1), at=NUMBER, error=V2_ERROR),
        },
        agent=STRING,
        model=V2_MODEL,
        content=Schema([], list),
        time=v2_time("streamed", "completed"),
    ),
    "synthetic": v2_row({"description": STRING}, text=STRING),
    "system": v2_row({"description": STRING}, text=STRING),
    "skill": v2_row(skill=STRING, name=STRING, text=STRING),
    "shell": v2_row(
        {"output": Fields(output=STRING, cursor=INTEGER, size=INTEGER, truncated=BOOLEAN)},
        shellID=Matching("sh_unknown", "sh_.*"),
        command=STRING,
        time=v2_time("completed"),
        status=Matching("exited", "running|exited|timeout|killed"),
    ),
    "compaction": Tagged(
        "status",
        {
            "running": v2_row(reason=COMPACTION_REASON, summary=STRING),
            "completed": v2_row(
                {**USAGE_FIELDS, "model": V2_MODEL}, reason=COMPACTION_REASON, summary=STRING
            ),
            "failed": v2_row(USAGE_FIELDS, reason=COMPACTION_REASON, error=V2_ERROR),
        },
        fallback="failed",
    ),
    "idle": v2_row({"error": V2_ERROR}, outcome=Matching("failed", "succeeded|failed|interrupted")),
    "agent-switched": v2_row({"previous": STRING}, agent=STRING),
    "model-switched": v2_row({"previous": V2_MODEL}, model=V2_MODEL),
    "location-switched": v2_row(location=Fields(directory=STRING)),
}
V2_TOOL_STATE = Tagged(
    "status",
    {
        "streaming": Fields(input=STRING),
        "running": Fields(input=OBJECT, metadata=OBJECT),
        "completed": Fields({"metadata": OBJECT}, input=OBJECT),
        "error": Fields({"metadata": OBJECT}, input=OBJECT, error=V2_ERROR),
    },
)
V2_ITEM = Tagged(
    "type",
    {
        "text": Fields({"native": OBJECT, "time": v2_time()}, text=STRING),
        "reasoning": Fields({"native": OBJECT, "time": v2_time("completed")}, text=STRING),
        "tool": Fields(
            {"native": OBJECT, "executed": BOOLEAN},
            id=STRING,
            name=STRING,
            state=V2_TOOL_STATE,
            time=v2_time("ran", "completed"),
        ),
    },
)


# Storage ##########################################################################################

Raw = Union[bytes, Json]  # a file's bytes, or a row's columns
Snapshot = dict[Key, Raw]
Changes = dict[Key, Optional[Raw]]
WriteCheck = Callable[[Snapshot], None]  # raises if what was written is not what was meant
BACKUP_FIELD = "repairBackup"


def changes_between(old: Snapshot, new: Snapshot) -> Changes:
    """Return the new value of each record that differs, with None for a deleted one."""
    return {key: new.get(key) for key in {**old, **new} if old.get(key) != new.get(key)}


class Storage:
    """The interface of a store. `name` is its path relative to the data folder."""

    generation = 1  # OpenCode's major version

    def __init__(self, name: str, path: str) -> None:
        self.name, self.path = name, path

    def sessions(self, only: Optional[str] = None) -> list[Session]:
        """List all sessions, or the one with the id `only`, without examining them."""
        raise NotImplementedError

    def row(self, session_id: str, data: Optional[Json]) -> Session:
        """Build the list entry for a session's record."""
        times = get_typed(data, "time", dict)
        usual = data and NOT_JSON not in data.values() and not data.get("revert")
        return Session(
            id=session_id,
            title=get_typed(data, "title", str) if data else "(unreadable session file)",
            directory=get_typed(data, "directory", str),
            parent_id=get_typed(data, "parentID", str) or None,
            created=get_typed(times, "created", int),
            updated=get_typed(times, "updated", int),
            store=self.name,
            version=self.version(data) if data and usual else "",
        )

    def read(self, session_id: str) -> Snapshot:
        """Read all of a session's files or rows."""
        raise NotImplementedError

    def outline(self, session_id: str, check_messages: MessageCheck) -> Outline:
        """Read a session's outline for the quick scan. Raise at anything unusual."""
        raise NotImplementedError

    def largest_record(self, session_id: str) -> int:
        """Return the size in bytes of the session's largest record."""
        raise NotImplementedError

    def decode(self, key: Key, raw: Raw) -> Optional[Json]:
        """Parse a file or row into a record. Return None if it is unreadable."""
        raise NotImplementedError

    def encode(self, session_id: str, key: Key, value: Json, old: Optional[Raw]) -> Raw:
        """Convert a record to a file or row, keeping what else the `old` row has."""
        raise NotImplementedError

    def records(self, snapshot: Snapshot) -> Records:
        return {key: self.decode(key, raw) for key, raw in snapshot.items()}

    def stored(self, history: History, old: Snapshot, before: Records) -> Snapshot:
        """Convert a history to a snapshot. Records unchanged since `before` keep their bytes."""
        new: Snapshot = {}
        for key, value in history.records.items():
            if key in before and value is before[key]:
                new[key] = old[key]
            else:
                new[key] = self.encode(history.key.id, key, value or {}, old.get(key))
        return new

    def write(self, session_id: str, old: Snapshot, new: Snapshot, check: WriteCheck) -> None:
        """Change a session from `old` to `new` atomically.

        Raise if it no longer equals `old`. Roll back if `check` raises on what was written.
        """
        raise NotImplementedError

    def version(self, session: Json) -> str:
        """Return the oldest of VERSIONS that can be using this session."""
        raise NotImplementedError

    def with_backup_id(self, session: Json, backup_id: str) -> Json:
        """Return the session's record with the backup's id, if the store has a place for it."""
        raise NotImplementedError

    def copy_session(self, session_id: str, folder: str) -> None:
        """Create a data folder that holds only this session."""
        raise NotImplementedError

    def is_half_written(self, session_id: str) -> bool:
        """Return whether a write to this session was interrupted."""
        return False

    def is_unexaminable(self, session_id: str) -> bool:
        """Return whether the session has messages in a table that this store does not read."""
        return False

    def damage(self) -> Optional[str]:
        """Describe the store's repairable corruption, if any. Raise if it is not repairable."""
        return None


def outline_fields(part: Json) -> Sequence[Any]:
    """Extract the fields of a `PartOutline` from a part's record."""
    get = part.get
    return part["type"], get("callID"), get("tool"), get("text"), get("state"), get("metadata")


def reject_lone_surrogates(value: Any) -> None:
    """Raise ValueError if a JSON value has a lone surrogate. This is faster than a search."""
    json.dumps(value, ensure_ascii=False, check_circular=False).encode()


def concurrent_change_error() -> RepairError:
    return RepairError("the session changed after it was read, so nothing was written. Try again.")


# JSON files #######################################################################################

# OpenCode indents its files predictably, so truncation, NUL bytes and trailing garbage can be
# detected without parsing. The quick scan parses little more than the fields of an outline.
MESSAGE_START = re.compile(rb'\n  "role": "(\w+)",\n  "time": \{\n    "created": (\d+)[,\n]')
ESCAPED_SURROGATE = re.compile(rb"\\u[dD]")  # OpenCode writes this escape only for a lone surrogate
COMPLETED_CALL = b',\n  "state": {\n    "status": "completed",\n    "input": {'
CALL_TIMES = re.compile(rb'\n    "time": \{\n      "start": \d+,\n      "end": \d+\n    }\n  }\n}')


def is_complete_file(raw: bytes) -> bool:
    """Return whether an indented JSON file ends at its closing brace and has no NUL bytes."""
    return raw.find(b"\n}") == len(raw) - 2 and 0 not in raw


def message_fields(raw: bytes) -> Sequence[Any]:
    """Extract the fields of a `MessageOutline` from a message file."""
    start = MESSAGE_START.search(raw)
    if not start or not is_complete_file(raw):
        raise ValueError("it is not as OpenCode writes it")
    failed = b'\n  "error"' in raw or b'"content-filter"' in raw
    error = message_error(json.loads(raw)) if failed else None
    return start[1].decode(), int(start[2]), error, None, None


def part_fields(raw: bytes) -> Optional[Sequence[Any]]:
    """Extract the fields of a `PartOutline` from a part file, or None for a step marker.

    Markers are half of the files and tool output is most of the bytes, so neither is parsed.
    """
    kind = raw.find(b'\n  "type": "', 0, 256)
    if kind < 0 or not is_complete_file(raw):
        raise ValueError("it is not as OpenCode writes it")
    if raw[kind + 12 : kind + 17] == b"step-":
        return None
    if ESCAPED_SURROGATE.search(raw):
        raise ValueError("it may contain a lone surrogate")
    state = raw.find(COMPLETED_CALL, 0, 512)
    # Attachments would come after a call's times.
    if state > 0 and CALL_TIMES.search(raw, len(raw) - 96) and b'\n    "output": "' in raw:
        raw = raw[:state] + b',"state":true}'
    return outline_fields(parse_exactly(raw.decode()))


def is_record_key(fields: Any) -> bool:
    """Return whether an untrusted value is a `Key` that is safe to use in a path."""
    if not isinstance(fields, list) or len(fields) != 3:
        return False
    is_name = re.compile(r"[^./\0][^/\0]{0,249}").fullmatch
    safe = all(isinstance(field, str) and is_name(field) for field in fields)
    return safe and fields[0] in ("session", "message", "part", "blob", "blob_ref")


class JsonFiles(Storage):
    """The store of OpenCode up to 1.1, with one file for each record."""

    def file(self, key: Key) -> str:
        return f"{self.path}/{key.kind}/{key.parent}/{key.id}.json"

    def keys(self, kind: str, parent: str) -> list[Key]:
        names = list_folder(f"{self.path}/{kind}/{parent}")
        return [Key(kind, parent, n[:-5]) for n in names if n.endswith(".json") and n[0] != "."]

    def session_keys(self, only: Optional[str]) -> list[Key]:
        """Return the keys of all sessions, or of the one with the id `only`."""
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
            with contextlib.suppress(OSError, RepairError):  # the scan reports the error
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
            with contextlib.suppress(FileNotFoundError):  # a running OpenCode has removed it
                snapshot[key] = read_bytes(self.file(key))
        return snapshot

    def largest_record(self, session_id: str) -> int:
        sizes = [0]
        for key in self.record_keys(session_id):
            with contextlib.suppress(FileNotFoundError):
                sizes.append(os.path.getsize(self.file(key)))
        return max(sizes)

    def outline(self, session_id: str, check_messages: MessageCheck) -> Outline:
        with open_directory(f"{self.path}/message/{session_id}") as folder:
            messages = [
                (name[:-5], message_fields(read_bytes(name, folder, SCAN_LIMIT)))
                for name in os.listdir(folder)
            ]
        check_messages(messages)
        parts = []
        with open_directory(f"{self.path}/part") as folder:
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

    def version(self, session: Json) -> str:
        numbers = [int(n) for n in re.findall(r"\d{1,9}", get_typed(session, "version", str))[:3]]
        return "B" if numbers >= [1, 1, 65] else "A"

    def with_backup_id(self, session: Json, backup_id: str) -> Json:
        return {**session, BACKUP_FIELD: backup_id}

    def journal(self, session_id: str) -> str:
        """Return the folder in which a write to this session is staged."""
        return f"{self.path}/.repair-{session_id}"

    def is_half_written(self, session_id: str) -> bool:
        return os.path.exists(f"{self.journal(session_id)}/plan.json")

    def write(self, session_id: str, old: Snapshot, new: Snapshot, check: WriteCheck) -> None:
        if self.read(session_id) != old:
            raise concurrent_change_error()
        self.stage(session_id, old, new)
        try:
            self.finish(session_id)
            check(self.read(session_id))
        except EXPECTED_ERRORS:
            touched = changes_between(old, new)
            paths = {key: self.file(key) for key in touched}
            now: Snapshot = {key: read_bytes(p) for key, p in paths.items() if os.path.exists(p)}
            self.stage(session_id, now, {key: old[key] for key in touched if key in old})
            self.finish(session_id)
            raise

    def stage(self, session_id: str, old: Snapshot, new: Snapshot) -> None:
        """Write the new files to the journal, then the plan. Only renames remain after that.

        Each step is [kind, parent, id, the old file's hash or None, the staged name or False].
        """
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
        """Apply a staged plan, and return whether there was one.

        This is safe to repeat. A file that has changed since it was staged is left alone.
        """
        folder, pending = self.journal(session_id), self.is_half_written(session_id)
        plan = parse_object(read_bytes(f"{folder}/plan.json")) if pending else None
        for step in get_typed(plan, "steps", list):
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
FULL_CHECK_LIMIT = 16 * MB  # a larger file is only probed: a check reads all of it
DAMAGED = "The database file is damaged"


def quoted_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def is_corruption(error: sqlite3.Error) -> bool:
    return "malformed" in str(error) and "JSON" not in str(error)


def bind_values(values: Iterable[Any]) -> tuple[list[str], list[Any]]:
    """Return SQL placeholders and values. Text is bound as bytes, to preserve invalid UTF-8."""
    values = list(values)
    marks = ["CAST(? AS TEXT)" if isinstance(value, str) else "?" for value in values]
    return marks, [v.encode(errors="surrogateescape") if isinstance(v, str) else v for v in values]


class FileStamp(NamedTuple):
    """The attributes that show whether a file has changed."""

    inode: int
    size: int
    modified: int


def file_stamp(path: str) -> Optional[FileStamp]:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return FileStamp(status.st_ino, status.st_size, status.st_mtime_ns)


def remove_database(path: str) -> None:
    """Delete a database file with its WAL and shared-memory files."""
    for suffix in ("", "-wal", "-shm"):  # Apple's SQLite leaves the last two
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path + suffix)


def no_progress(doing: str, done: int, total: int) -> None:
    """Ignore a progress report."""


def connect(path: str, options: str) -> sqlite3.Connection:
    """Open a database with these URI options, in autocommit mode."""
    escaped = "".join(f"%{byte:02x}" for byte in os.fsencode(path))
    uri = f"file:{escaped}?{options}"
    connection = sqlite3.connect(uri, timeout=10, uri=True, isolation_level=None)
    connection.text_factory = operator.methodcaller("decode", "utf-8", "surrogateescape")
    return connection


def passes_integrity_check(path: str, progress: Progress) -> bool:
    """Run SQLite's integrity check on a file that no other process has open."""
    connection = connect(path, "immutable=1")
    with contextlib.closing(connection), reporting_progress(connection, progress, "Checking"):
        try:
            return connection.execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)]
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError:
            return False


@contextlib.contextmanager
def reporting_progress(
    connection: sqlite3.Connection, progress: Progress, doing: str
) -> Iterator[None]:
    """Report progress during a long statement, and turn its interruption into Ctrl+C."""
    connection.set_progress_handler(lambda: progress(doing, 0, 0), 100_000)
    try:
        yield
    except sqlite3.OperationalError as error:
        if "interrupted" in str(error):
            raise KeyboardInterrupt from None
        raise


class Database:
    """One SQLite file. `name` is its path relative to the data folder."""

    def __init__(self, folder: str, name: str) -> None:
        self.name, self.path = name, os.path.realpath(os.path.join(folder, name))
        self.connection: Optional[sqlite3.Connection] = None
        self.unlocked_stamps: Any = None  # the files' stamps, while they are read without a lock
        self.file: BinaryIO  # open only inside `exclusive`
        self.damage: Optional[str] = None
        self.damaged_tables: Optional[list[str]] = None
        self.columns: dict[str, list[str]] = {}
        try:
            for (table,) in self.query("SELECT name FROM sqlite_master WHERE type = 'table'"):
                columns = self.query(f"PRAGMA table_info({quoted_name(table)})")
                self.columns[table] = [column[1] for column in columns]
            self.refuse_if_newer()
        except sqlite3.Error as error:
            if "locked" in str(error):
                raise RepairError(f"{self.path}: {explain(error)}") from None
            advice = f"If it is damaged: {self.salvage_advice()}"
            raise RepairError(f"{self.path} cannot be read: {error}. {advice}") from None
        self.probe()

    def unknown_schema(self, sign: str) -> RepairError:
        advice = "It was not changed. A newer opencode_repair.py may support it."
        return RepairError(f"{self.path} has an unknown schema ({one_line(sign)}). {advice}")

    def refuse_if_newer(self) -> None:
        """Raise if the schema comes from a newer OpenCode than this script supports."""
        for table in self.columns:
            if re.fullmatch(r"session_v\d+", table) and table != "session_v2":
                raise self.unknown_schema(f"table {table} is newer than OpenCode {VERSIONS['E']}")
        if "id" in self.columns.get("migration", ()):
            for (name,) in self.query("SELECT id FROM migration WHERE id > ?", NEWEST_MIGRATION):
                raise self.unknown_schema(
                    f"migration {name} is newer than OpenCode {VERSIONS['E']}"
                )

    def stamps(self) -> Any:
        """Return the stamps of the database file and of its WAL."""
        return file_stamp(self.path), file_stamp(f"{self.path}-wal")

    def reader(self) -> sqlite3.Connection:
        """Return the current connection, opening a read-only one if there is none.

        It sees the WAL without creating or changing any file, which a plain `mode=ro` would do.
        """
        if not self.connection:
            self.unlocked_stamps = _, wal = self.stamps()
            if not wal:
                self.connection = connect(self.path, "immutable=1")
            elif os.path.exists(f"{self.path}-shm"):
                self.connection, self.unlocked_stamps = (
                    connect(self.path, "mode=ro&readonly_shm=1"),
                    None,
                )
            else:  # nobody has it open, so it needs no locks, and the WAL's index can be in memory
                self.connection = connect(self.path, "mode=ro&vfs=unix-none")
                self.connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            self.connection.execute("PRAGMA cache_size = 100")  # a scan reads each page once
        return self.connection

    def close(self) -> None:
        """Close the connection. The next query reopens it."""
        if self.connection:
            self.connection.close()
        self.connection = self.unlocked_stamps = None

    def read_consistently(self, read: Callable[[sqlite3.Connection], T]) -> T:
        """Call `read`, and retry if OpenCode changed the files during a read without locks."""
        for _ in range(20):
            try:
                result = read(self.reader())
                if not self.changed_during_read():
                    return result
            except sqlite3.DatabaseError:
                if not self.changed_during_read():
                    raise
            self.close()
        raise RepairError(f"{self.path} keeps changing while it is read. Try again.")

    def changed_during_read(self) -> bool:
        return self.unlocked_stamps is not None and bool(self.unlocked_stamps != self.stamps())

    def query(self, sql: str, *values: Any) -> list[Any]:
        return self.read_consistently(lambda connection: connection.execute(sql, values).fetchall())

    def rows(self, table: str, where: str = "1", *values: str) -> list[Json]:
        """Select rows as dictionaries, bypassing the indexes if they are corrupt."""
        try:
            found = self.query(f"SELECT * FROM {table} WHERE {where}", *values)
        except sqlite3.DatabaseError as error:
            if not self.record_damage(error):
                raise
            found = self.query(f"SELECT * FROM {table} NOT INDEXED WHERE {where}", *values)
        return [dict(zip(self.columns[table], row)) for row in found]

    def insert(self, table: str, row: Json, verb: str = "INSERT") -> None:
        """Insert a row, ignoring fields for which the table has no column."""
        names = [name for name in self.columns[table] if name in row]
        marks, values = bind_values(row[name] for name in names)
        columns = ", ".join(map(quoted_name, names))
        self.query(f"{verb} INTO {table} ({columns}) VALUES ({', '.join(marks)})", *values)

    def sizes(self, table: str) -> Iterator[tuple[Any, int]]:
        """Yield each row's session id, if it has one, and its size in bytes."""
        columns = self.columns[table]
        owner = next((name for name in ("session_id", "aggregate_id") if name in columns), "NULL")
        size = " + ".join(f"ifnull(length(CAST({quoted_name(c)} AS BLOB)), 0)" for c in columns)
        return self.reader().execute(
            f"SELECT {owner}, {size} FROM {quoted_name(table)} NOT INDEXED"
        )

    def probe(self) -> None:
        """Check the first page of each table and index for corruption, or all of a small file."""
        sources = [f"{quoted_name(table)} NOT INDEXED" for table in self.columns]
        indexes = self.query("SELECT name, tbl_name FROM sqlite_master WHERE type = 'index'")
        for index, table in indexes:
            column = quoted_name(self.query(f"PRAGMA index_info({quoted_name(index)})")[0][2] or "")
            sources += [f"{quoted_name(table)} INDEXED BY {quoted_name(index)} ORDER BY {column}"]
        questions = [f"SELECT 'ok' FROM {source} LIMIT 1" for source in sources]
        if os.path.getsize(self.path) <= FULL_CHECK_LIMIT:
            questions.append("PRAGMA quick_check(1)")
        for question in questions:
            try:
                if self.query(question) not in ([], [("ok",)]):
                    self.damage = "database disk image is malformed"
            except sqlite3.Error as error:
                if is_corruption(error):
                    self.damage = str(error)

    def salvage_advice(self) -> str:
        """Describe how to recover the data with SQLite's own tool."""
        saved = f"{self.path}.salvaged"
        line = f"{shell_line('sqlite3', self.path, '.recover')} | {shell_line('sqlite3', saved)}"
        return (
            f"close OpenCode, keep a copy of the file, and salvage it into a new one with: {line}"
        )

    def refuse_if_tables_damaged(self) -> None:
        """Raise if a table is corrupt. Indexes can be rebuilt, but tables cannot."""
        if self.damage and self.damaged_tables is None:
            self.damaged_tables = [table for table in self.columns if not self.is_readable(table)]
        if self.damaged_tables:
            problem = (
                f"{DAMAGED} in table {one_line(self.damaged_tables[0])}, which this script cannot"
                " repair"
            )
            raise RepairError(
                f"{problem}. Nothing was changed. To continue, {self.salvage_advice()}"
            )

    def record_damage(self, error: sqlite3.Error) -> bool:
        """Record the error if it means corruption, and return whether it does.

        Raise if a table is affected.
        """
        if is_corruption(error):
            self.damage = str(error)
            self.refuse_if_tables_damaged()
        return is_corruption(error)

    def is_readable(self, table: str) -> bool:
        try:
            self.read_consistently(lambda _: sum(size for _, size in self.sizes(table)))
        except sqlite3.DatabaseError as error:
            if not is_corruption(error):
                raise
            return False
        return True

    def copy_tables(
        self, target: str, where: Callable[[str], str], progress: Progress = no_progress
    ) -> None:
        """Create a database with the same schema and the rows that `where(table)` selects."""
        schema = self.query("SELECT type, name, sql FROM sqlite_master WHERE sql IS NOT NULL")
        write_new(target, b"", os.stat(self.path).st_mode & 0o777)
        with contextlib.closing(sqlite3.connect(target, isolation_level=None)) as copy:
            for pragma in ("page_size", "auto_vacuum", "user_version", "application_id"):
                copy.execute(f"PRAGMA {pragma} = {int(self.query(f'PRAGMA {pragma}')[0][0])}")
            copy.executescript("PRAGMA journal_mode = OFF; PRAGMA fullfsync = ON; BEGIN")
            for kind, table, sql in sorted(schema):
                if kind == "table" and not table.startswith("sqlite_"):
                    copy.execute(sql)
                    self.copy_rows(copy, table, where(table), progress)
            if "sqlite_sequence" in self.columns:
                copy.execute("DELETE FROM sqlite_sequence")
                self.copy_rows(copy, "sqlite_sequence", "1", progress)
            with reporting_progress(copy, progress, "Indexing"):
                for sql in (sql for kind, _, sql in schema if kind != "table"):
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
            marks, fields = bind_values(row)
            copy.execute(f"INSERT INTO {name} VALUES ({', '.join(marks)})", fields)
            progress(doing, number, 0)

    def check_copy(self, path: str, where: Callable[[str], str], progress: Progress) -> None:
        """Raise unless the copy passes the integrity check and has exactly the selected rows."""
        if not passes_integrity_check(path, progress):
            raise RepairError(
                "the new database failed its integrity check. Nothing changed. Check the disk."
            )
        with contextlib.closing(sqlite3.connect(path)) as copy:
            copy.text_factory = self.reader().text_factory
            for table in (name for name in self.columns if not name.startswith("sqlite_")):
                old = self.reader().execute(self.select(table, where(table)))
                pairs = itertools.zip_longest(old, copy.execute(self.select(table, "1")))
                for number, (row, duplicate) in enumerate(pairs):
                    if row != duplicate:
                        raise RepairError(f"the copy of table {table} differs. Nothing changed.")
                    progress(f"Comparing {table}", number, 0)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[str]:
        """Lock every other process out. Yield a scratch path for building the new content."""
        scratch_file = f"{self.path}.rebuilding"
        refuse_if_running(processes_using([self.path]))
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
                for scratch in (scratch_file, f"{scratch_file}-old"):
                    remove_database(scratch)  # left by a killed run
                    stack.callback(remove_database, scratch)
                yield scratch_file
            except sqlite3.DatabaseError as error:
                self.record_damage(error)
                raise

    def copy_file(self, target: str, progress: Progress) -> None:
        """Copy the database file byte for byte, and sync the copy. Call it inside `exclusive`."""
        size = os.path.getsize(self.path)
        write_new(target, b"")
        with open(target, "wb") as copy:
            for chunk in iter(lambda: self.file.read(MB), b""):
                copy.write(chunk)
                progress("Backing up", copy.tell(), size)
            copy.flush()
            os.fsync(copy.fileno())

    def overwrite(self, source: str, progress: Progress) -> None:
        """Replace all content with that of `source`, in one transaction, inside `exclusive`.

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
        self.damage = self.damaged_tables = None

    def rebuild(self) -> str:
        """Rebuild the database from its tables. Return the path of a copy of the damaged file."""
        kept = f"{self.path}.damaged-{time.strftime('%Y%m%dT%H%M%S')}-{os.getpid()}"
        with self.exclusive() as scratch_file:
            self.copy_tables(scratch_file, lambda table: "1")
            self.check_copy(scratch_file, lambda table: "1", no_progress)
            self.copy_file(f"{scratch_file}-old", no_progress)
            os.rename(f"{scratch_file}-old", kept)  # so that a partial copy never has that name
            self.overwrite(scratch_file, no_progress)
        return kept


# V1 tables ########################################################################################

# Each session column, and its path in the JSON record.
SESSION_COLUMNS = {
    **{name: (name,) for name in ("slug", "directory", "title", "version")},
    "parent_id": ("parentID",),
    "share_url": ("share", "url"),
    **{f"summary_{name}": ("summary", name) for name in ("additions", "deletions", "files")},
    **{f"time_{name}": ("time", name) for name in ("created", "updated", "archived")},
}
SESSION_JSON_COLUMNS = ("revert", "permission", "metadata")
REQUIRED_SESSION_COLUMNS = "directory title version time_created time_updated"

# For a huge row, json('') makes the query fail before it copies the row.
NOT_HUGE_SQL = f"CASE WHEN length(CAST(data AS BLOB)) <= {SCAN_LIMIT} THEN 1 ELSE json('') END"
# These select blobs, since each text would cost a call of the text factory.
MESSAGE_OUTLINE_SQL = f"""
    SELECT CAST(id AS BLOB), time_created, CAST(data AS BLOB)
    FROM message WHERE session_id = ? AND {NOT_HUGE_SQL}"""
PART_OUTLINE_SQL = f"""
    SELECT CAST(message_id AS BLOB), CAST(id AS BLOB), CAST(data AS BLOB)
    FROM part WHERE session_id = ? AND {NOT_HUGE_SQL}"""
PLAIN_STEP_START = b'{"type":"step-start"}'  # up to a quarter of all parts


class Table(NamedTuple):
    """The table that holds one kind of record."""

    name: str
    parent: str  # the columns that make a row's key
    id: str
    required: str  # the other columns that it must have
    where: str = "session_id = ?"  # a session's rows


def parse_column(text: Any) -> Optional[Json]:
    """Parse a `data` column as a JSON object. Return None if it is not one."""
    if isinstance(text, str) and not text.isascii():  # bad bytes become U+FFFD, as in OpenCode
        text = text.encode(errors="surrogateescape")
    return parse_object(text)


class V1Tables(Storage):
    """The store of OpenCode 1.2 to 1.19: one row for each record, with JSON in `data`."""

    tables: ClassVar[dict[str, Table]] = {
        "session": Table("session", "project_id", "id", REQUIRED_SESSION_COLUMNS, "id = ?"),
        "message": Table("message", "session_id", "id", "time_created data"),
        "part": Table("part", "message_id", "id", "session_id data"),
    }

    def __init__(self, database: Database, name: str) -> None:
        super().__init__(name, database.path)
        self.database = database
        self.new_project: Optional[Json] = None  # for a session whose project has no row yet
        # Whether a deleted session takes its empty project with it.
        self.delete_empty_project = False
        for table in self.tables.values():
            if table.name not in database.columns:
                raise database.unknown_schema(f"no table {table.name}")
            for column in (table.parent, table.id, *table.required.split()):
                if column not in database.columns[table.name]:
                    raise database.unknown_schema(f"no {table.name}.{column}")

    def columns(self, kind: str) -> list[str]:
        return self.database.columns[self.tables[kind].name]

    def key(self, kind: str, row: Json) -> Key:
        table = self.tables[kind]
        return Key(kind, str(row.get(table.parent)), str(row.get(table.id)))

    def project(self, project_id: str) -> list[Json]:
        """Return the project's row in a list, which is empty if there is none."""
        return self.database.rows("project", "id = ?", project_id)

    def has_sessions_in(self, project_id: str) -> bool:
        tables = {"session", "session_v2"} & set(self.database.columns)
        return any(self.database.rows(table, "project_id = ?", project_id) for table in tables)

    def damage(self) -> Optional[str]:
        self.database.refuse_if_tables_damaged()
        return self.database.damage

    def sessions(self, only: Optional[str] = None) -> list[Session]:
        where = ["1"] if only is None else ["id = ?", only]
        rows = self.database.rows(self.tables["session"].name, *where)
        named = (row for row in rows if RECORD_ID.match(str(row["id"])))
        return [self.row(row["id"], self.decode_session(row)) for row in named]

    def outline(self, session_id: str, check_messages: MessageCheck) -> Outline:
        return self.database.read_consistently(
            lambda reader: self.read_outline(reader, session_id, check_messages)
        )

    def read_outline(
        self, reader: sqlite3.Connection, session_id: str, check_messages: MessageCheck
    ) -> Outline:
        """Make one attempt to read a session's outline."""
        validates, now = self.version({}) == "D", now_ms()
        messages: list[MessageOutline] = []
        for name, created, raw in reader.execute(MESSAGE_OUTLINE_SQL, [session_id]):
            data = parse_exactly(raw.decode())
            if created > now or (validates and not V1_MESSAGE.accepts(data)):
                raise ValueError("it needs a full diagnosis")
            model = data.get("providerID"), data.get("modelID")
            fields = data["role"], data["time"]["created"], message_error(data), *model
            messages.append((name.decode(), fields))
        check_messages(messages)
        parts, inputs = [], []
        for message, name, raw in reader.execute(PART_OUTLINE_SQL, [session_id]):
            if raw == PLAIN_STEP_START:
                continue
            data = parse_exactly(raw.decode())
            # 1.19 validates records, and replaces lone surrogates except in a call's input.
            if not V1_PART.accepts(data) if validates else ESCAPED_SURROGATE.search(raw):
                raise ValueError("it needs a full diagnosis")
            if data["type"] == "tool":
                state = data["state"]
                inputs.append(state["input"])
                if validates and not state.get("attachments"):
                    data["state"] = True
            if not data["type"].startswith("step-"):
                parts.append((message.decode(), name, outline_fields(data)))
        reject_lone_surrogates(inputs)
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
            times = get_typed(data, "time", dict)
            if get_typed(raw, "time_created", int) > get_typed(times, "created", int):
                stored, data = data, {**data, "time": {**times, "created": raw["time_created"]}}
                hides_fault = V1_MESSAGE.accepts(data) and not V1_MESSAGE.accepts(stored)
                if hides_fault and self.version({}) == "D":
                    data[MALFORMED] = True
        return data

    def encode(self, session_id: str, key: Key, value: Json, old: Optional[Raw]) -> Raw:
        row = dict(old) if isinstance(old, dict) else {}
        if key.kind == "session":
            row = self.encode_session(key, value, row)
        else:
            body = omit(value, "id", "sessionID", "messageID")
            created = get_typed(get_typed(value, "time", dict), "created", int)
            row = {"time_created": created or now_ms(), "time_updated": created or now_ms(), **row}
            row.update(id=key.id, session_id=session_id, data=encode_json(body).decode())
            if key.kind == "part":
                row["message_id"] = key.parent
            else:
                row["time_created"] = created
        return {column: row[column] for column in self.columns(key.kind) if column in row}

    def encode_session(self, key: Key, value: Json, row: Json) -> Json:
        """Return the session's row, updated from its record."""
        before = self.decode_session(row)
        texts = {"slug": key.id, "directory": "", "title": "", "version": ""}
        blank = {**texts, "time_created": 0, "time_updated": 0}
        row = {**blank, **row, "id": key.id, "project_id": key.parent}
        for column, path in SESSION_COLUMNS.items():
            field = (get_typed(value, path[0], dict) if len(path) == 2 else value).get(path[-1])
            if isinstance(field, (str, int)):
                text = isinstance(field, str) and field != row.get(column)
                row[column] = str(field).encode(errors="replace").decode() if text else field
        for column in SESSION_JSON_COLUMNS:
            if value.get(column) != before.get(column):
                row[column] = encode_json(value[column]).decode() if column in value else None
        if row["directory"] != before.get("directory"):  # `path` is that, from the project's root
            project = [*self.project(key.parent), self.new_project][0]
            root = get_typed(project, "worktree", str) or "/"
            inside = is_within(row["directory"], root)
            row["path"] = row["directory"][len(root) :].lstrip("/") if inside else ""
        return row

    def version(self, session: Json) -> str:
        return "D" if "metadata" in self.columns("session") else "C"

    def with_backup_id(self, session: Json, backup_id: str) -> Json:
        if self.version(session) == "C" or not isinstance(session.get("metadata") or {}, dict):
            return session
        metadata = {**get_typed(session, "metadata", dict), BACKUP_FIELD: backup_id}
        return {**session, "metadata": metadata}

    def change(self, key: Key, row: Optional[Raw], exists: bool) -> None:
        """Insert, update or delete one row. REPLACE is avoided, since its delete cascades."""
        table, query = self.tables[key.kind], self.database.query
        where = f"WHERE {table.parent} = ? AND {table.id} = ?"
        if not isinstance(row, dict):
            query(f"DELETE FROM {table.name} {where}", key.parent, key.id)
        elif exists:
            names = [name for name in self.columns(key.kind) if name in row]
            marks, values = bind_values(row[name] for name in names)
            pairs = ", ".join(f"{quoted_name(name)} = {mark}" for name, mark in zip(names, marks))
            query(f"UPDATE {table.name} SET {pairs} {where}", *values, key.parent, key.id)
        else:
            self.database.insert(table.name, row)

    def write(self, session_id: str, old: Snapshot, new: Snapshot, check: WriteCheck) -> None:
        database = self.database
        database.close()
        database.connection = connect(database.path, "mode=rw")
        try:
            database.query("BEGIN IMMEDIATE")
            if self.read(session_id) != old:
                raise concurrent_change_error()
            changes = changes_between(old, new)
            for key in sorted(changes, key=lambda key: key in new):  # deletions first
                self.change(key, changes[key], key in old)
            for key, raw in changes.items():
                if key.kind == "session" and "project" in database.columns:
                    self.sync_project_row(key.parent, raw)
            check(self.read(session_id))
            database.query("COMMIT")
        finally:
            database.close()  # which rolls back what was not committed

    def sync_project_row(self, project_id: str, session: Optional[Raw]) -> None:
        """Create the project row that a session needs, or delete one that an import created."""
        if session is None:
            if self.delete_empty_project and not self.has_sessions_in(project_id):
                self.database.query("DELETE FROM project WHERE id = ?", project_id)
        elif not self.project(project_id):
            root = "/" if project_id == "global" else get_typed(session, "directory", str)
            row = {
                "id": project_id,
                "worktree": get_typed(self.new_project, "worktree", str) or root,
            }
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

        self.database.read_consistently(
            lambda _: self.database.copy_tables(f"{folder}/opencode.db", where)
        )


# V2 conversion ####################################################################################

# OpenCode 2 keeps a whole message in one row. The rules know one shape, that of OpenCode 1, so a
# row is read as a message with parts. Each keeps its stored form under "stored", and an edit is
# laid over that, so that no field is lost.

CONVERSATION_ROWS = ("user", "assistant", "synthetic", "skill", "shell", "compaction")
EVENT_ROWS = ("system", "idle", "agent-switched", "model-switched", "location-switched")
FINISHES = ("stop", "length", "tool-calls", "content-filter", "error", "unknown")
ERROR_NAMES = {
    "aborted": "MessageAbortedError",
    "provider.auth": "ProviderAuthError",
    "provider.quota": "ProviderAuthError",
    "provider.content-filter": "ContentFilterError",
    "provider.error": MIGRATED_ERROR,
}
SUMMARY_SUFFIX = "+"  # appended to a compaction's id, to give its summary a message id
RECENT = "recent"  # a kept tail that an upgrade or an early release has stored as one text
NO_RESULT = "[The call gave no result.]"


def is_content(entry: Any) -> bool:
    """Return whether a value is a valid text or file entry of a tool's result."""
    names = ("text",) if get_typed(entry, "type", str) == "text" else ("type", "uri", "mime")
    return isinstance(entry, dict) and all(isinstance(entry.get(name), str) for name in names)


def conforming_state(state: Json) -> Json:
    """Return a tool call's state with every field that OpenCode 2 requires."""
    status = state.get("status")
    if status == "streaming":
        return with_defaults(state, input="")
    if status == "running":
        return with_defaults(state, input={}, metadata={})
    content = list(filter(is_content, get_typed(state, "content", list)))
    if status == "completed" or (content and status != "error"):
        content = content or [
            {"type": "text", "text": get_typed(state, "output", str) or NO_RESULT}
        ]
        return with_defaults({**state, "status": "completed", "content": content}, input={})
    message = get_typed(state, "error", str) or NO_RESULT
    error = with_defaults(get_typed(state, "error", dict), type="tool.execution", message=message)
    state = {**omit(state, "content"), "status": "error", "error": error}
    return with_defaults({**state, "content": content} if content else state, input={})


def conforming_item(item: Json, time_ms: int) -> Json:
    """Return an item of a reply's content with every field that OpenCode 2 requires.

    One missing field stops the whole session from loading.
    """
    if item["type"] == "tool" or "time" in item:
        item = {**item, "time": with_defaults(get_typed(item, "time", dict), created=time_ms)}
    if item["type"] == "tool":
        item = {**item, "state": conforming_state(get_typed(item, "state", dict))}
    valid: Json = V2_ITEM.coerce(item)
    return valid


def conforming_row(kind: str, data: Json, time_ms: int) -> Json:
    """Return a message row's data with every field that OpenCode 2 requires."""
    data = {**data, "time": with_defaults(get_typed(data, "time", dict), created=time_ms)}
    if kind == "assistant":
        model = with_defaults(get_typed(data, "model", dict), id="unknown", providerID="unknown")
        data = with_defaults({**data, "model": model}, agent="build", content=[])
        if data.get("finish", "stop") not in FINISHES:
            data["finish"] = "unknown"
    if "error" in data and not data["error"]:
        del data["error"]
    elif "error" in data:
        data["error"] = with_defaults(get_typed(data, "error", dict), type="unknown", message="")
    valid: Json = V2_ROWS[kind].coerce(data)
    return valid


def error_record(error: Json) -> Optional[Json]:
    """Convert an OpenCode 2 error to OpenCode 1's format."""
    if not error:
        return None
    kind, status = get_typed(error, "type", str), error.get("status")
    if not status and kind in ("provider.invalid-request", "provider.unsupported-operation"):
        status = 400
    body = get_typed(error.get("response"), "body", str)
    data = {"message": error.get("message"), "statusCode": status, "responseBody": body}
    return {"name": ERROR_NAMES.get(kind, "APIError"), "data": data}


def stored_error(error: Json) -> Json:
    """Convert an OpenCode 1 error to OpenCode 2's format, as the upgrade does."""
    kind = "aborted" if error.get("name") == "MessageAbortedError" else "provider.error"
    return {"type": kind, "message": get_typed(error.get("data"), "message", str)}


def native_fields(item: Json) -> Json:
    """Return an item's provider metadata. Early releases stored it under other names."""
    older = item.get("providerState" if item["type"] == "tool" else "state")
    native = item.get("native", older)
    return native if isinstance(native, dict) else {}


def file_record(file: Any, blobs: dict[str, bytes]) -> Optional[Json]:
    """Convert an OpenCode 2 file to a part, inlining its blob. Return None if it is invalid."""
    mime, url = get_typed(file, "mime", str), get_typed(file, "uri", str)
    if not mime or not (url or isinstance(file.get("data"), str)):
        return None
    if url in blobs:
        url = f"data:{mime};base64,{base64.b64encode(blobs[url]).decode()}"
    url = url or f"data:{mime};base64,{file['data']}"
    return {"type": "file", "mime": mime, "url": url, "filename": file.get("name"), "stored": file}


def prompt_file_record(file: Any, blobs: dict[str, bytes]) -> Optional[Json]:
    """Convert a prompt's file to a part. A text file becomes text, as OpenCode sends it."""
    record = file_record(file, blobs)
    if record and record["mime"] == "text/plain" and record["url"].startswith("data:"):
        try:
            text = base64.b64decode(record["url"].partition(",")[2]).decode(errors="replace")
        except ValueError:
            return None
        record = {"type": "text", "text": text, "stored": file}
    if record and not get_typed(file, "source", dict):
        record[MALFORMED] = True
    return record


def text_of(content: list[Json]) -> str:
    """Join the text entries of a tool's result."""
    return "\n".join(entry["text"] for entry in content if entry["type"] == "text")


def item_record(item: Any, time_ms: int, blobs: dict[str, bytes]) -> Optional[Json]:
    """Convert an item of a reply's content to a part. Return None if its type is unknown."""
    if get_typed(item, "type", str) not in CONTENT:
        return None
    valid, native = conforming_item(item, time_ms), native_fields(item)
    record = {"type": item["type"], "metadata": {"native": native}, "stored": valid}
    if valid != item:
        record[MALFORMED] = True
    if item["type"] != "tool":
        return {**record, "text": valid["text"]}
    if item.get("executed"):
        record["metadata"]["providerExecuted"] = True
    stored = valid["state"]
    state = {"status": stored["status"], "input": stored["input"], "time": valid["time"]}
    if stored["status"] == "completed":
        files = [file_record(each, blobs) for each in stored["content"] if each["type"] != "text"]
        state.update(output=text_of(stored["content"]), attachments=list(filter(None, files)))
    elif stored["status"] == "error":
        state["error"] = stored["error"]["message"]
    elif stored["status"] == "streaming":
        state.update(status="pending", input={})
    return {**record, "callID": valid["id"], "tool": valid["name"], "state": state}


def text_file(text: str, old: Json) -> Json:
    """Build an OpenCode 2 text attachment, keeping the other fields of `old`."""
    data = base64.b64encode(text.encode(errors="replace")).decode()
    file = {**omit(old, "uri"), "mime": "text/plain", "data": data}
    return with_defaults(file, source={"type": "inline"}, name="note.txt")


def stored_file(record: Json, in_prompt: bool) -> Json:
    """Convert a file part to OpenCode 2's format, for a prompt or a tool's result."""
    file, url = {**get_typed(record, "stored", dict), "mime": record["mime"]}, record["url"]
    if record.get("filename"):
        file["name"] = record["filename"]
    if not get_typed(file, "uri", str).startswith("media:"):  # that names a blob, which stays
        file.update({"data": url.partition(",")[2]} if in_prompt else {"type": "file", "uri": url})
    return with_defaults(file, source={"type": "inline"}) if in_prompt else file


def stored_state(state: Json, old: Json) -> Json:
    """Convert a tool call's state to OpenCode 2's format, keeping the other fields of `old`."""
    status = state.get("status")
    if old and status in ("pending", "running"):
        return {**old, "input": state["input"]} if status == "running" else old
    new = {**old, "status": status, "input": state.get("input")}
    if status != "completed":
        error = {**get_typed(old, "error", dict), "message": state.get("error")}
        return {**new, "status": "error", "error": error}
    content, output = get_typed(old, "content", list), get_typed(state, "output", str)
    texts = [entry for entry in content if entry["type"] == "text"]
    if text_of(texts) != output or not content:
        texts = [{"type": "text", "text": output}]
    files = [stored_file(file, False) for file in get_typed(state, "attachments", list)]
    return {**omit(new, "error"), "content": texts + files}


def stored_item(part: Part, time_ms: int) -> Json:
    """Convert a part to an item of an OpenCode 2 reply."""
    old = get_typed(part.data, "stored", dict)
    item = {**omit(old, "native", "providerState", "state"), "type": part.type}
    # OpenCode 1's metadata goes one level down, where an upgrade puts it and nothing sends it.
    native = part.metadata.get("native") if old else omit(part.metadata, REPAIR_NOTE)
    if native:
        item["native"] = native
    if part.type == "tool":
        state = stored_state(part.state, get_typed(old, "state", dict))
        item.update(id=part.data.get("callID"), name=part.data.get("tool"), state=state)
    else:
        item["text"] = part.text
    return conforming_item(item, time_ms)


def part_records(kind: str, data: Json, blobs: dict[str, bytes]) -> list[Optional[Json]]:
    """Convert the content of a message row to parts."""
    if kind == "assistant":
        return [item_record(item, data["time"]["created"], blobs) for item in data["content"]]
    if kind == "compaction":
        return [
            {"type": "compaction", "tail_start_id": get_typed(data.get("metadata"), "keepID", str)}
        ]
    text = get_typed(data.get("output"), "output", str) if kind == "shell" else data["text"]
    files = [prompt_file_record(file, blobs) for file in get_typed(data, "files", list)]
    return [{"type": "text", "text": text}, *files]


def summary_records(data: Json) -> list[Optional[Json]]:
    """Convert a compaction's summary, and any tail stored as text, to parts."""
    records: list[Optional[Json]] = [{"type": "text", "text": get_typed(data, "summary", str)}]
    recent = get_typed(data.get("metadata"), RECENT, str) or get_typed(data, RECENT, str)
    if recent:
        records.append({"type": "text", "text": recent, RECENT: True})
    return records


def message_record(kind: str, data: Json, model: Json, time_ms: int) -> Json:
    """Convert a message row to a message record, without its parts."""
    ids = {"providerID": model.get("providerID"), "modelID": model.get("id")}
    record = {"time": {**data["time"], "created": time_ms}, "metadata": data.get("metadata")}
    if kind not in ("assistant", "idle"):
        return {**record, "role": "user", "model": ids, "stored": data}
    outcome = {"finish": data.get("finish"), "error": error_record(get_typed(data, "error", dict))}
    return {**record, "role": "assistant", **ids, **outcome, "stored": data}


def message_records(
    session_id: str, rows: list[tuple[Json, Optional[Json]]], items: Json, blobs: dict[str, bytes]
) -> Records:
    """Convert a session's message rows to message and part records.

    `rows` are in order, each with its parsed data. `items` maps a message's id to the content from
    `session_part`, which overrides the row's own.
    """
    records: Records = {}
    model: Json = {}
    time_ms = 0
    errors: list[str] = []  # of the rows that have just failed

    def add(name: str, message: Optional[Json], parts: list[Optional[Json]]) -> None:
        records[Key("message", session_id, name)] = message
        records.update({Key("part", name, f"{name}.{n:04}"): p for n, p in enumerate(parts)})

    for row, found in rows:
        name, kind = str(row["id"]), row["type"]
        if kind not in CONVERSATION_ROWS + EVENT_ROWS:
            problem = f"It has a message of type {one_line(str(kind))}, so it was not examined"
            raise RepairError(f"{problem}. A newer opencode_repair.py may support that type.")
        # The records are ordered by time, so times are made to follow the rows' order.
        time_ms = max(get_typed(row, "time_created", int), time_ms + 1)
        data = conforming_row(kind, found or {}, time_ms)
        if found is None or (kind in EVENT_ROWS and data != found):
            add(name, None, [item_record(item, time_ms, blobs) for item in items.get(name, ())])
            continue
        model = get_typed(data, "model", dict) if kind in ("assistant", "model-switched") else model
        message = message_record(kind, data, model, time_ms)
        if data != found:
            message[MALFORMED] = True
        if kind in CONVERSATION_ROWS:
            content = {"content": items[name]} if name in items else {}
            add(name, message, part_records(kind, {**data, **content}, blobs))
            errors = [*errors, data["error"]["message"]] if "error" in data else []
        elif "error" in data and data["error"]["message"] not in errors:
            # A turn can fail before it has a reply, or for another reason than its reply did.
            add(name, message, [])
        if kind == "compaction":
            time_ms += 1
            finish = "stop" if data.get("status") == "completed" else None
            summary = message_record("assistant", {**data, "finish": finish}, model, time_ms)
            summary["time"]["completed"] = time_ms
            add(
                name + SUMMARY_SUFFIX,
                {**summary, "summary": True, "parentID": name},
                summary_records(data) if finish else [],
            )
    return records


def stored_compaction(old: Json, parts: list[Part]) -> Json:
    """Return a compaction row's data, updated from its parts."""
    data = omit(old, "finish")
    metadata = dict(get_typed(old, "metadata", dict))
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
    """Convert a message to the data of an OpenCode 2 row of this type.

    For a compaction, pass its summary, with the parts of both the prompt and the summary.
    """
    source = message.data
    data = dict(get_typed(source, "stored", dict))
    texts = [part for part in message.parts if part.type == "text"]
    if kind == "assistant":
        parts = (part for part in message.parts if part.type in CONTENT)
        data["content"] = [stored_item(part, message.created) for part in parts]
        if "stored" not in source:
            data["model"] = {"providerID": source.get("providerID"), "id": source.get("modelID")}
            data.update({name: source[name] for name in ("agent", "finish") if source.get(name)})
            data["time"] = dict.fromkeys(("created", "completed"), message.created)
            data["error"] = source.get("error") and stored_error(message.error)
    elif kind == "compaction":
        data = stored_compaction(data, message.parts)
    elif kind == "shell":
        if "output" in data:
            data["output"] = {**get_typed(data, "output", dict), "output": texts[0].text}
    else:
        data["text"], files = texts[0].text if texts else "", []
        for part in message.parts:
            if part in texts[1:]:
                files.append(text_file(part.text, get_typed(part.data, "stored", dict)))
            elif part.type == "file" and re.match("data:|media:", get_typed(part.data, "url", str)):
                files.append(stored_file(part.data, True))
        if files or "files" in data:
            data["files"] = files
    for part in message.parts:
        if REPAIR_NOTE in part.metadata:
            note = {REPAIR_NOTE: part.metadata[REPAIR_NOTE]}
            data["metadata"] = {**get_typed(data, "metadata", dict), **note}
    return conforming_row(kind, data, message.created)


def imported_rows(history: History) -> Iterator[tuple[str, str, Json]]:
    """Yield the id, type and data of each OpenCode 2 row for an OpenCode 1 session."""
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
        compaction = compactions.get(get_typed(message.data, "parentID", str))
        if compaction and message.is_finished_summary:
            data = {"status": "completed", "reason": "auto", "summary": ""}
            both = message._replace(data={"stored": data}, parts=[compaction, *message.parts])
            yield f"{name}c", "compaction", stored_message("compaction", both)


# V2 tables ########################################################################################

# A part in a table of its own leaves no rows here.
ROWS_SQL = f"""
    SELECT id, type, CAST(data AS BLOB)
    FROM session_message WHERE session_id = ?1 AND {NOT_HUGE_SQL}
        AND NOT EXISTS (SELECT 1 FROM session_part WHERE session_id = ?1)"""
OWN_BLOBS_SQL = "hash IN (SELECT hash FROM blob_ref WHERE session_id = ?)"


def is_valid_row(kind: str, data: Json) -> bool:
    """Check quickly that `conforming_row` would change nothing."""
    if not V2_ROWS[kind].accepts(data):
        return False
    if kind == "assistant":
        return data.get("finish", "stop") in FINISHES
    return "error" not in data and not data.get("files") and (kind == "user" or kind in EVENT_ROWS)


def item_fields(item: Json) -> Sequence[Any]:
    """Extract the fields of a `PartOutline`. Raise if `conforming_item` might change the item."""
    if not V2_ITEM.accepts(item):
        raise ValueError("OpenCode cannot load it")
    kind, native = item["type"], item.get("native")
    if kind != "tool":
        if "state" in item:
            raise ValueError("it is not as OpenCode writes it")
        return kind, None, None, item["text"], None, {"native": native} if native else None
    state = item["state"]
    if state["status"] == "completed":
        (entry,) = state["content"]
        usual = entry["type"] == "text" and type(entry["text"]) is str
    else:
        usual = state["status"] == "error" and state == conforming_state(state)
    if not usual:
        raise ValueError("it needs a full diagnosis")
    return kind, item["id"], item["name"], None, True, None


class V2Tables(V1Tables):
    """The store of OpenCode 2: one row for each message.

    A reply's `session_part` rows, if it has any, override its content.
    """

    generation = 2
    tables: ClassVar[dict[str, Table]] = {
        "session": Table(
            "session_v2", "project_id", "id", f"{REQUIRED_SESSION_COLUMNS} metadata", "id = ?"
        ),
        "message": Table("session_message", "session_id", "id", "type seq time_created data"),
        "part": Table("session_part", "message_id", "ordinal", "session_id type call_id data"),
        "blob": Table("blob", "hash", "hash", "data", OWN_BLOBS_SQL),
        "blob_ref": Table("blob_ref", "message_id", "hash", "session_id"),
    }

    def version(self, session: Json) -> str:
        return "E"

    def has_upgraded(self) -> bool:
        """Return whether OpenCode 2 has finished migrating OpenCode 1's tables."""
        if "kv" not in self.database.columns:
            return False
        marks = self.database.rows("kv", "key = 'migration.v1-v2'")
        return any(
            get_typed(parse_object(m.get("value")), "phase", str) == "completed" for m in marks
        )

    def read_outline(
        self, reader: sqlite3.Connection, session_id: str, check_messages: MessageCheck
    ) -> Outline:
        messages: list[MessageOutline] = []
        parts: list[PartOutline] = []
        inputs = []
        # Row by row, so that each is parsed into the memory that the last one has just left.
        for name, kind, raw in reader.execute(ROWS_SQL, [session_id]):
            data = parse_exactly(raw.decode())
            if not is_valid_row(kind, data):
                raise ValueError("it needs a full diagnosis")
            if kind == "assistant":
                model = data["model"]
                error = error_record(data.get("error")) or message_error(data)
                messages.append((name, (kind, 0, error, model["providerID"], model["id"])))
                for number, item in enumerate(data["content"]):
                    parts.append((name, number, item_fields(item)))
                    if item["type"] == "tool":
                        inputs.append(item["state"]["input"])
            elif kind == "user":
                messages.append((name, (kind, 0, None, None, None)))
        check_messages(messages)
        reject_lone_surrogates(inputs)  # OpenCode replaces them everywhere else
        return messages, parts

    def of_kind(self, kind: str, snapshot: Snapshot, order: str) -> list[Json]:
        """Return the snapshot's rows of one kind, sorted by the column `order`."""
        rows = (row for key, row in snapshot.items() if key.kind == kind and isinstance(row, dict))
        return sorted(rows, key=lambda row: get_typed(row, order, int))

    def records(self, snapshot: Snapshot) -> Records:
        records = {k: self.decode(k, row) for k, row in snapshot.items() if k.kind == "session"}
        items: Json = {}
        for row in self.of_kind("part", snapshot, "ordinal"):
            items.setdefault(row["message_id"], []).append(parse_column(row["data"]))
        blobs = self.of_kind("blob", snapshot, "bytes")
        media = {f"media:{row['hash']}": get_typed(row, "data", bytes) for row in blobs}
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
        touched = {(k.parent if k.kind == "part" else k.id).rstrip(SUMMARY_SUFFIX) for k in changed}
        messages = {message.key.id: message for message in history.messages}
        for row in self.of_kind("message", old, "seq"):
            if row["id"] in touched:
                message = messages.get(row["id"])
                summary = messages.get(row["id"] + SUMMARY_SUFFIX)
                if message and summary:
                    message = summary._replace(parts=message.parts + summary.parts)
                self.rewrite(new, row, message and stored_message(row["type"], message))
        return new

    def rewrite(self, snapshot: Snapshot, row: Json, data: Optional[Json]) -> None:
        """Set a message's data in the snapshot, or delete it.

        Content in `session_part` stays there.
        """
        own = [p for p in self.of_kind("part", snapshot, "ordinal") if p["message_id"] == row["id"]]
        for part, item in itertools.zip_longest(own, get_typed(data, "content", list)[: len(own)]):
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
            # OpenCode numbers its next message from this counter.
            counter = {"aggregate_id": key.parent, "seq": row["seq"]}
            self.database.insert("event_sequence", counter, "INSERT OR IGNORE")
            sql = "UPDATE event_sequence SET seq = max(seq, ?) WHERE aggregate_id = ?"
            query(sql, row["seq"], key.parent)
        elif key.kind == "session" and row is None:
            query("DELETE FROM event_sequence WHERE aggregate_id = ?", key.id)
            query("DELETE FROM event WHERE aggregate_id = ?", key.id)
            query("DELETE FROM instruction_state WHERE session_id = ?", key.id)


# Data folder ######################################################################################

V1_SUFFIX = ":v1"  # after a database's name: OpenCode 1's tables, in a file of OpenCode 2


def default_folder() -> str:
    base = os.environ.get("XDG_DATA_HOME", "")
    base = base if os.path.isabs(base) else os.path.expanduser("~/.local/share")
    return os.path.join(base, "opencode")


def database_paths(folder: str) -> list[str]:
    """List the databases by precedence: OPENCODE_DB, the default, then channels by last use."""
    names = [name for name in list_folder(folder) if re.fullmatch(r"opencode-.+\.db", name)]
    channels = filter(os.path.isfile, (os.path.join(folder, name) for name in names))
    names = [os.environ.get("OPENCODE_DB", ""), "opencode.db"]
    names += sorted(channels, key=os.path.getmtime, reverse=True)
    paths = (os.path.normpath(os.path.join(folder, name)) for name in names)
    return list(dict.fromkeys(filter(os.path.isfile, paths)))


def looks_like_json_list(path: str) -> bool:
    """Return whether a file is absent, or starts and ends like a JSON list.

    Only the ends are read, because the file may be very large.
    """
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


class LoadedSession(NamedTuple):
    """A session as it was read: its store, its raw data and its parsed history."""

    storage: Storage
    snapshot: Snapshot
    history: History


class DataFolder:
    """OpenCode's data folder and its stores, in order of precedence."""

    def __init__(self, path: str) -> None:
        self.path = os.path.realpath(os.path.expanduser(path))
        self.backups, self.logs = f"{self.path}/repair-backups", f"{self.path}/repair-logs"
        self.problems: list[str] = []
        self.databases: list[Database] = []
        self.stores: dict[str, Storage] = {}
        self.successors: dict[str, V1Tables] = {}  # obsolete store's name: its replacement
        self.refused = ""  # why the database that comes first could not be opened
        for path in database_paths(self.path):
            try:
                name = os.path.relpath(path, self.path) if is_within(path, self.path) else path
                self.add(Database(self.path, name))
            except EXPECTED_ERRORS as error:
                self.problems.append(explain(error))
                self.refused = self.refused or ("" if self.databases else explain(error))
        self.files = self.stores["storage"] = JsonFiles("storage", f"{self.path}/storage")
        if not self.databases and not os.path.isdir(self.files.path):
            absent = f"no OpenCode data in {self.path}. If it is elsewhere, give --data-dir."
            raise RepairError("\n".join(self.problems) or absent)

    def add(self, database: Database) -> None:
        """Register the stores in a database, and note which older stores they replace."""
        name = database.name
        if "session_v2" in database.columns:
            new = V2Tables(database, name)
            stores: list[V1Tables] = [new]
            if "session" in database.columns:
                stores.append(V1Tables(database, name + V1_SUFFIX))
                if new.has_upgraded():
                    self.successors[name + V1_SUFFIX] = new
        else:
            stores = [V1Tables(database, name)]
        self.stores.update({store.name: store for store in stores})
        self.successors.setdefault("storage", stores[0])
        self.databases.append(database)

    def close(self) -> None:
        for database in self.databases:
            database.close()

    def sessions(self, only: Optional[str] = None) -> list[Session]:
        """List each session once, from the store in which OpenCode would look for it."""
        found: dict[str, Session] = {}
        for storage in self.stores.values():
            try:
                found = {**{each.id: each for each in storage.sessions(only)}, **found}
            except EXPECTED_ERRORS as error:
                self.problems.append(f"{storage.path}: {explain(error)}")
        return list(found.values())

    def find(self, text: str) -> Session:
        """Find one session by id, unique id prefix, or words in its title."""
        text = text.strip()
        found = self.sessions(text) if RECORD_ID.match(text) else []
        if not found and text:
            every = self.sessions()
            prefix = text if text.startswith("ses_") else f"ses_{text}"
            found = [each for each in every if each.id.startswith(prefix)]
            found = found or [each for each in every if matches_query(each.title, text)]
        if len(found) == 1:
            return found[0]
        if not found:
            absent = f'no session matches "{text}". See them with --list.'
            raise RepairError("\n".join([absent, *dict.fromkeys(self.problems)]))
        lines = "".join(f"\n  {s.id}  {one_line(s.title)}" for s in stuck_first(found)[:10])
        raise RepairError(f'"{text}" matches {len(found)} sessions. Give one of their ids:{lines}')

    def load(self, session: Session, new_directory: Optional[str] = None) -> LoadedSession:
        """Read and parse a session. `new_directory` is the value of --directory."""
        storage = self.stores[session.store]
        if storage is self.files and self.refused:
            raise RepairError(self.refused)  # that database may be the one that OpenCode reads
        snapshot = storage.read(session.id)
        return LoadedSession(storage, snapshot, self.history(storage, snapshot, new_directory))

    def history(
        self, storage: Storage, snapshot: Snapshot, new_directory: Optional[str] = None
    ) -> History:
        """Parse a snapshot from this store."""
        records = storage.records(snapshot)
        key = next((key for key in records if key.kind == "session"), None)
        if not key:
            raise RepairError("the session has just been deleted. See what is left with --list.")
        data = records[key] or {}
        session = storage.row(key.id, data)._replace(version=storage.version(data))
        return History(records, self.setting(session, new_directory))

    def diff_file(self, session_id: str) -> str:
        """Return the path of OpenCode 1's list of the files that a session changed."""
        return f"{self.files.path}/session_diff/{session_id}.json"

    def setting(self, session: Session, new_directory: Optional[str] = None) -> Setting:
        """Collect the facts about a session that are not in its records."""
        storage, successor = self.stores[session.store], self.successors.get(session.store)
        version = successor.version({}) if successor else session.version
        diff = self.diff_file(session.id)
        return Setting(
            version=version,
            now=now_ms(),
            directory_exists=not session.directory or os.path.isdir(session.directory),
            new_directory=new_directory,
            left_behind=bool(successor),
            damage=storage.damage(),
            half_written=storage.is_half_written(session.id),
            broken_diff=None if version == "E" or looks_like_json_list(diff) else diff,
        )

    def users(self) -> dict[int, str]:
        """Find the processes that have a log or database of this folder open, as OpenCode does."""
        files = [database.path for database in self.databases]
        return processes_using(files, os.path.realpath(f"{self.path}/log"))


# Refusals #########################################################################################

# Patterns for providers' error messages, by cause. All are matched case-insensitively.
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
CONTENT_PROBLEM = "|".join(
    (
        *(BAD_SIGNATURE, EMPTY_MESSAGE, LOST_ITEM, TOO_MANY_BYTES, TOO_MANY_TOKENS, UNCONVERTIBLE),
        *(MODIFIED_THINKING, BAD_CALL_ID, BAD_TOOL_NAME, BAD_IMAGE, MANY_IMAGES, IMAGE_COUNT),
        r"encrypted.content|no tool output found|content.(policy|filter)",
    )
)
# An error without a status of its own, or with a gateway's, is recognised only by its text.
INVALID_REQUEST = (
    rf"invalid.request|ValidationException|INVALID_ARGUMENT|bad request|{CONTENT_PROBLEM}"
)
# These override the status and other text: a single request can exceed a per-minute token limit.
ABOUT_THE_REQUEST = r"request too large|messages\.\d"
NOT_ABOUT_THE_SESSION = (
    r"credit balance|billing|quota|usage limit|rate.?limit|per min|overloaded|throttl"
    r"|insufficient.(balance|credit|funds)|(invalid|incorrect|missing).{0,12}api.?key"
    r"|api.?key.{0,20}(invalid|not valid|expired|missing)|usage.not.included"
)
ACCOUNT_OR_TRANSIENT = (401, 402, 403, 407, 408, 409, 423, 425, 429, 499)


@functools.lru_cache(maxsize=256)  # one cause leaves the same text in many sessions
def mentions(pattern: str, text: str) -> bool:
    """Return whether an error's text matches a pattern, ignoring case."""
    return bool(text and re.search(pattern, text, re.IGNORECASE))


def number_in(pattern: str, text: str) -> Optional[float]:
    """Return the first number that appears where the pattern has `#`."""
    found = re.search(pattern.replace("#", r"(\d[\d,]{0,14}(?:\.\d+)?)"), text, re.IGNORECASE)
    return float(next(filter(None, found.groups())).replace(",", "")) if found else None


def error_text(error: Json) -> str:
    """Return an error's message and response body as one text, for pattern matching."""
    data = get_typed(error, "data", dict)
    text = f"{get_typed(data, 'message', str)}\n{get_typed(data, 'responseBody', str)}"[:20_000]
    if data.get("statusCode") == 413:
        return f"{text}\nHTTP 413"
    if error.get("name") == "ContextOverflowError":
        return f"{text}\nContextOverflowError"
    return text


def is_refusal(error: Json) -> bool:
    """Return whether an error rejects the request's content.

    Account problems and transient failures are not refusals.
    """
    if not error or error.get("name") in ("MessageAbortedError", "ProviderAuthError"):
        return False
    if error.get("name") in ("ContextOverflowError", "ContentFilterError"):
        return True
    status, text = get_typed(error.get("data"), "statusCode", int), error_text(error)
    if mentions(ABOUT_THE_REQUEST, text):
        return True
    if status in ACCOUNT_OR_TRANSIENT:
        return status == 403 and mentions(r"moderation|flagged|content.(policy|filter)", text)
    if mentions(NOT_ABOUT_THE_SESSION, text):
        # A refusal may mention an account too, as in "prompt is too long; see your quota".
        return status in (400, 413, 422) and mentions(CONTENT_PROBLEM, text)
    permanent = status >= 400 or get_typed(error, "data", dict).get("isRetryable") is False
    return (permanent and status < 500) or mentions(INVALID_REQUEST, text)


# Request ##########################################################################################

BASE64_LETTERS = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/_-"
HEX_OR_UUID = re.compile(r"[-0-9a-fA-F]+")
# The fields that hold a signature, under whichever provider's name.
CLAUDE_SIGNATURE_FIELDS = ("signature", "redactedData", "redactedContent")
SIGNATURE_FIELDS = (*CLAUDE_SIGNATURE_FIELDS, "reasoningOpaque", "thoughtSignature")


def signature_in(metadata: Json, names: Sequence[str] = SIGNATURE_FIELDS) -> Optional[str]:
    """Return the first of these signature fields in any provider's metadata."""
    for fields in metadata.values():
        for name in names if isinstance(fields, dict) else ():
            if fields.get(name) is not None:
                return str(fields[name])
    return None


def signature_of(part: Part) -> Optional[str]:
    return signature_in(part.metadata)


def has_foreign_signature(metadata: Json) -> bool:
    """Return whether the metadata has a signature that looks like another vendor's.

    Only Claude's have a known format. Gemini's can be short.
    """
    claude = signature_in(metadata, CLAUDE_SIGNATURE_FIELDS)
    if claude is not None:
        return is_foreign(claude)
    other = signature_in(metadata)
    return other is not None and bool(HEX_OR_UUID.fullmatch(other))


def is_claude(model: str) -> bool:
    return "claude" in model.lower()


def is_foreign(signature: str) -> bool:
    """Return whether a signature cannot be Claude's, which are long and in base64.

    Other vendors use hex digits or a UUID.
    """
    if len(signature) < 80 or HEX_OR_UUID.fullmatch(signature):
        return True
    raw = signature.encode("ascii", "replace")
    rest = raw.translate(None, BASE64_LETTERS)
    return rest not in (b"", b"=", b"==") or not raw.endswith(rest)


def before_revert(history: History) -> list[Message]:
    """Return the messages that are not hidden by an undo. The next prompt deletes the rest."""
    revert = get_typed(history.session, "revert", dict)
    for index, message in enumerate(history.messages):
        if message.key.id == revert.get("messageID"):
            return history.messages[: index + bool(revert.get("partID"))]
    return history.messages


def after_compaction(messages: list[Message], version: str) -> list[Message]:
    """Return the messages that the last finished compaction does not replace."""
    answered = set()
    for index in reversed(range(len(messages))):
        message = messages[index]
        if message.role == "assistant" and message.is_finished_summary:
            answered.add(get_typed(message.data, "parentID", str))
        elif message.key.id in answered:
            for part in (part for part in message.parts if part.type == "compaction"):
                tail = part.data.get("tail_start_id") if version == "D" else None
                ids = [each.key.id for each in messages]
                kept_from = ids.index(tail) if tail in ids else 0
                return messages[kept_from if tail else index :]
    return messages


class KeptTail(NamedTuple):
    """The messages from before a compaction that OpenCode 2 quotes as text beside the summary."""

    compaction: Part
    messages: list[Message]


def kept_tail(messages: list[Message], version: str) -> Optional[KeptTail]:
    """Return the tail that the last compaction keeps, if this is OpenCode 2 and there is one."""
    if version != "E" or not messages:
        return None
    start = len(messages) - len(after_compaction(messages, version))
    ids = [message.key.id for message in messages[:start]]
    for part in messages[start].parts:
        if part.type == "compaction" and part.data.get("tail_start_id") in ids:
            return KeptTail(part, messages[ids.index(part.data["tail_start_id"]) : start])
    return None


def is_sent(message: Message, version: str) -> bool:
    """Return whether this version of OpenCode includes the message in a request."""
    error = message.data.get("error")
    if not error or message.role == "user" or version == "E":
        return bool(message.parts)
    aborted = get_typed(error, "name", str) == "MessageAbortedError"
    return aborted and any(part.type not in ("step-start", "reasoning") for part in message.parts)


def repair_notes(history: History) -> list[Json]:
    """Return the notes that earlier repairs left in the session (see REPAIR_NOTE)."""
    holders = [part.metadata for part in history.parts()]
    holders += [get_typed(message.data, "metadata", dict) for message in history.messages]
    return [get_typed(holder, REPAIR_NOTE, dict) for holder in holders if REPAIR_NOTE in holder]


class Attachment(NamedTuple):
    """A file that is sent in a prompt or in a tool's result."""

    message: Message
    part: Part
    file: Json

    @property
    def mime(self) -> str:
        return get_typed(self.file, "mime", str)

    @property
    def size(self) -> int:
        """The length of its base64, which is what is sent."""
        url = get_typed(self.file, "url", str)
        return len(url) - url.find(",") - 1

    @property
    def is_image(self) -> bool:
        return self.mime.startswith("image/")


class Request:
    """What the next prompt would send, to which model, and how recent requests were refused.

    `refusal` overrides the text of the last stored refusal.
    """

    def __init__(self, history: History, refusal: Optional[str] = None) -> None:
        self.history, self.setting = history, history.setting
        self.version = version = history.setting.version
        messages = before_revert(history)
        self.sent = [m for m in after_compaction(messages, version) if is_sent(m, version)]
        self.replies = [message for message in self.sent if message.role == "assistant"]
        self.parts: dict[str, list[tuple[Message, Part]]] = {}
        for message in self.sent:
            for part in message.parts:
                self.parts.setdefault(part.type, []).append((message, part))
        by_time = sorted(messages, key=lambda message: message.created)
        self.model = next(
            (m.model for m in reversed(by_time) if m.role and m.model != NO_MODEL), ""
        )
        # The refusals since the last real answer. A later abort or rate limit does not clear them.
        self.refusals: list[Message] = []
        self.accepted_until = 0  # the current model has accepted the messages before this time
        for message in (m for m in reversed(by_time) if m.role == "assistant"):
            if is_refusal(message.error) and (self.refusals or self.is_current_model(message)):
                self.refusals.append(message)
            elif message.steps() or (message.data.get("finish") and not message.error):
                self.accepted_until = message.created if message.model == self.model else 0
                break
        self.recent_refusals = "\n".join(error_text(message.error) for message in self.refusals[:8])
        self.note: Json = {}  # left by the repair that handled the last refusal
        for note in repair_notes(history) if self.refusals else ():
            if self.refusals[0].key.id in get_typed(note, "answers", str).split():
                self.note = note
        self.refusal = refusal or ""  # the last refusal's text, unless a repair has handled it
        if refusal is None and self.refusals and not self.note:
            self.refusal = error_text(self.refusals[0].error)

    def is_current_model(self, message: Message) -> bool:
        """Return whether a reply is from the current model. A summary's model does not matter."""
        return message.model in (self.model, NO_MODEL) or message.is_summary

    @property
    def goes_to_claude(self) -> bool:
        """Whether the model's name, or the format of a recent refusal, indicates Claude."""
        return is_claude(self.model) or mentions(
            r"messages(\.\d+)?(\.content[\w.]*)?: ", self.recent_refusals
        )

    def of_type(self, *types: str) -> list[tuple[Message, Part]]:
        """Return the sent parts of these types, each with its message."""
        return [pair for kind in types for pair in self.parts.get(kind, ())]

    @functools.cached_property
    def attachments(self) -> list[Attachment]:
        """The attachments that are sent, oldest first."""
        found = []
        for message in self.sent:
            for part in message.parts:
                files = get_typed(part.data.get("state"), "attachments", list)
                if part.type == "file":
                    files = [part.data]
                elif files and get_typed(part.state, "time", dict).get("compacted"):
                    files = []
                for file in files:
                    is_text = get_typed(file, "mime", str) in (
                        "text/plain",
                        "application/x-directory",
                    )
                    if get_typed(file, "url", str).startswith("data:") and not is_text:
                        found.append(Attachment(message, part, file))
        return found

    def sends_signatures(self, message: Message) -> bool:
        """Return whether a reply's signatures are sent. Since 1.1, only its model gets them."""
        if self.version == "E" and message.data.get("error"):
            return False
        return self.version == "A" or message.model == self.model

    def reaches_model(self, message: Message, part: Part) -> bool:
        """Return whether a part becomes a block of the request to an Anthropic endpoint."""
        if part.type != "reasoning":
            return part.type == "tool" or bool(
                part.text.strip() if self.version == "E" else part.text
            )
        if not self.sends_signatures(message):
            return self.version == "D" and bool(part.text.strip())  # as plain text
        return signature_of(part) is not None and (bool(part.text) or self.version not in "BC")


# Rules ############################################################################################

# From Anthropic's documentation; sizes are of the base64. A limit named in a refusal comes first.
IMAGE_BYTES, IMAGE_BYTES_DIRECT = 5 * MB, 10 * MB  # on Bedrock; on Anthropic's own API
IMAGE_SIDE = 8000
FEW_IMAGES, SIDE_AMONG_MANY = 20, 2000
REQUEST_BYTES, REQUEST_BYTES_DIRECT = 20 * MB, 32 * MB
GATEWAY_BYTES = 4 * MB  # a cautious guess, for a 413 that names no limit
DEFAULT_CONTEXT_TOKENS, BYTES_PER_TOKEN = 128_000, 4
LARGE_TEXT, KEPT_END = 32_000, 4000  # characters: the least worth cutting, and kept at each end
IMAGE_MAGIC = {
    "image/png": b"\x89PNG",
    "image/jpeg": b"\xff\xd8",
    "image/gif": b"GIF8",
    "image/webp": b"RIFF",
}
CLOCK_SLACK = 60_000
FOREIGN_SIGNATURE = "Reasoning carries another vendor's signature, which Claude refuses."
MADE_ELSEWHERE = "another account or endpoint made it"
REMOVE_FIX = "Remove it; the backup has it."
PLACEHOLDER_FIX = "Replace it with a note; the backup has it."
UNSIGN_FIX = "Remove the signature; the text stays."
# An item's id is refused without the reasoning that came with it, so the two go together.
OPENAI_ITEM = ("itemId", "reasoningEncryptedContent")
OPENROUTER_DETAILS = ("reasoning_details", "reasoningDetails")
LONE_SURROGATE = "[\ud800-\udfff]"

Findings = Iterator[Finding]


def part_finding(
    part: Part, explanation: str, fix: str, *edits: Edit, versions: str = ALL_VERSIONS
) -> Finding:
    """Build a finding about one part. `findings_of` fills in the rule's name."""
    return Finding("", part.key.parent, part.key.id, explanation, fix, edits, versions)


def session_finding(
    explanation: str, fix: str, *edits: Edit, versions: str = ALL_VERSIONS
) -> Finding:
    """Build a finding about the whole session. `findings_of` fills in the rule's name."""
    return Finding("", None, None, explanation, fix, edits, versions)


def without_metadata(data: Json, *names: str) -> Json:
    """Remove these fields from every provider's metadata. Return `data` itself if it has none."""
    for provider, fields in get_typed(data, "metadata", dict).items():
        if isinstance(fields, dict) and fields.keys() & set(names):
            data = {**data, "metadata": {**data["metadata"], provider: omit(fields, *names)}}
    return data


def unsigned(part: Part) -> Edit:
    """Return the edit that removes a part's signatures."""
    return Edit(part.key, without_metadata(part.data, *SIGNATURE_FIELDS))


def as_text(part: Part, text: str) -> Edit:
    """Return the edit that replaces a part with plain text."""
    kept = {k: v for k, v in part.data.items() if k in ("id", "sessionID", "messageID", "time")}
    return Edit(part.key, {**kept, "type": "text", "text": text})


def half_written(request: Request) -> Findings:
    """Report an interrupted write to the JSON files."""
    if request.setting.half_written:
        yield session_finding("An earlier repair or restore was interrupted.", "Finish it.")


def damaged_database(request: Request) -> Findings:
    """Report corruption that rebuilding the database repairs."""
    if request.setting.damage:
        fix = "Rebuild it from its tables; a copy of the old file is kept."
        yield session_finding(f"{DAMAGED}, though every table can still be read.", fix)


def broken_diff(request: Request) -> Findings:
    """Report a corrupt session_diff file."""
    if request.setting.broken_diff:
        explanation = f"Its list of changed files, {request.setting.broken_diff}, is not JSON."
        yield session_finding(explanation, "Move that file into the backup.")


def left_behind(request: Request) -> Findings:
    """Report a session that exists only in a store that OpenCode no longer reads."""
    if request.setting.left_behind:
        explanation = "It is only in the old JSON files, which OpenCode no longer reads."
        if request.version == "E":
            explanation = "It is only where OpenCode 1 kept it, which OpenCode 2 does not read."
        yield session_finding(explanation, "Copy it to where OpenCode reads; the original stays.")


def unreadable_session(request: Request) -> Findings:
    """Find a session record, or a column of it, that is not JSON."""
    history = request.history
    broken = [name for name, value in history.session.items() if value is NOT_JSON]
    if broken:
        data = omit(history.session, *broken)
        explanation = f"The session's {broken[0]} is not JSON."
        yield session_finding(explanation, "Clear it.", Edit(history.key, data))
    if history.session:
        return
    folders = (get_typed(m.data.get("path"), "cwd", str) for m in reversed(history.messages))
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
    explanation = "The session's own file is not JSON."
    yield session_finding(explanation, "Rebuild it from the messages.", Edit(history.key, data))


def rebuilt_message(history: History, index: int) -> Json:
    """Reconstruct an unreadable message: its role from its parts, the rest from its neighbours."""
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
    folder = get_typed(history.session, "directory", str)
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
    """Find messages that are not JSON. Rebuild those that still have parts."""
    for index, message in enumerate(request.history.messages):
        if not message.role:
            edit, fix = Edit(message.key, None), REMOVE_FIX
            if any(part.type for part in message.parts):
                edit = Edit(message.key, rebuilt_message(request.history, index))
                fix = "Rebuild it around its parts."
            yield Finding("", message.key.id, None, "A message is not JSON.", fix, [edit])


def unreadable_part(request: Request) -> Findings:
    """Find parts that are not JSON."""
    for part in request.history.parts():
        if not part.type:
            yield part_finding(part, "A part is not JSON.", REMOVE_FIX, Edit(part.key, None))


def convertible_state(state: Json, time_ms: int) -> Json:
    """Return a tool call's state with every field that OpenCode needs to build a request."""
    status = state.get("status")
    if status not in ("pending", "running", "completed", "error"):
        state, status = {**state, "status": "completed"}, "completed"
    state, times = with_defaults(state, input={}), {"start": time_ms, "end": time_ms}
    if status != "completed":
        return state
    output, files = state.get("output"), state.get("attachments")
    if isinstance(output, str) and isinstance(state.get("time"), dict) and not files:
        return state
    valid = with_defaults(
        state, output=NO_RESULT if output is None else valid_json(output), time=times
    )
    if files:
        listed = get_typed(state, "attachments", list)
        usable = [
            file for file in listed if get_typed(file, "url", str) and get_typed(file, "mime", str)
        ]
        valid = {**valid, "attachments": usable}
    return state if valid == state else with_defaults(valid, title="", metadata={})


def is_provider_metadata(metadata: Any) -> bool:
    """Return whether metadata has the valid shape: an object for each provider."""
    if not isinstance(metadata, dict):
        return metadata is None
    for name, fields in metadata.items():
        if not isinstance(fields, dict) and name != "providerExecuted":
            return False
    return True


def incomplete_records(request: Request) -> Findings:
    """Find records that lack a field that OpenCode needs to load them or to build a request."""
    fix = "Fill in what is missing."
    sent = request.of_type(*CONTENT, "file")
    sent_keys = {part.key for _, part in sent}
    for message in request.history.messages:
        if MALFORMED in message.data:
            edit = Edit(message.key, omit(message.data, MALFORMED))
            explanation = "A message lacks a field that OpenCode needs, or has a malformed one."
            yield Finding("", message.key.id, None, explanation, fix, [edit])
        for part in message.parts:
            if MALFORMED in part.data and part.key not in sent_keys:
                explanation = f"A {part.type} part is malformed, so OpenCode cannot show it."
                edit = Edit(part.key, omit(part.data, MALFORMED))
                yield part_finding(part, explanation, fix, edit)
    for message, part in sent:
        data = omit(part.data, MALFORMED)
        if part.type == "tool":
            data["state"] = convertible_state(part.state, message.created)
        elif part.type != "file":
            if data.get("text") is None:
                data["text"] = ""
            elif not isinstance(data["text"], str):
                data["text"] = valid_json(data["text"])
            if data != part.data and not part.text:
                # The signature was made for the text that is lost.
                data = without_metadata(data, *SIGNATURE_FIELDS)
        elif not (get_typed(data, "url", str) and get_typed(data, "mime", str)):
            yield part_finding(part, "A file has no URL or type.", REMOVE_FIX, Edit(part.key, None))
        passed_on = message.role == "assistant" and request.sends_signatures(message)
        if passed_on and not is_provider_metadata(data.get("metadata")):
            data["metadata"] = {
                k: v for k, v in part.metadata.items() if is_provider_metadata({k: v})
            }
        if data != part.data:
            explanation = (
                f"A {part.type} part lacks a field that OpenCode needs, or has a malformed one."
            )
            finding = part_finding(part, explanation, fix, Edit(part.key, data))
            yield finding._replace(changes_text=[part.key])


def message_hints(history: History) -> Iterator[tuple[Message, Json]]:
    """Yield each readable message with likely values for its required fields.

    A prompt takes its agent and model from its reply. A reply takes them from earlier messages.
    """
    messages = [message for message in history.messages if message.role]
    known = {"providerID": "unknown", "modelID": "unknown", "agent": "build"}
    folder, prompt = get_typed(history.session, "directory", str), None
    for message, following in zip(messages, [*messages[1:], None]):
        sources = [message.data]
        if message.role == "user":
            prompt = message.key.id
            if following and following.role == "assistant":
                sources.insert(0, following.data)
        for data in sources:
            fields = {"agent": data.get("mode"), **data, **get_typed(data, "model", dict)}
            known = {name: get_typed(fields, name, str) or known[name] for name in known}
        hints = {
            "model": omit(known, "agent"),
            "mode": known["agent"],
            "parentID": prompt or message.key.id,
        }
        path, times = {"cwd": folder, "root": folder}, {"created": message.created}
        yield message, {**known, **hints, "path": path, "time": times}


def valid_message(message: Message, hints: Json) -> Json:
    """Return a message's record, changed as little as OpenCode 1.19's schema allows."""
    data = {**message.data, "error": message.error} if message.data.get("error") else message.data
    valid: Json = V1_MESSAGE.coerce(data, hints)
    return valid


def valid_part(session_id: str, message: Message, part: Part) -> Optional[Json]:
    """Return a part's record, changed to fit OpenCode 1.19's schema, or None to remove it."""
    if part.type not in V1_PART.variants:
        return {"type": "text", "text": part.text} if part.text.strip() else None

    def text_hints(record: Json, *names: str) -> Json:
        return {name: valid_json(record[name]) for name in names if record.get(name) is not None}

    times = dict.fromkeys(("start", "end"), message.created)
    ids = {"id": part.key.id, "sessionID": session_id, "messageID": message.key.id}
    state = {"output": NO_RESULT, **text_hints(part.state, "output", "error")}
    hints = {
        **text_hints(part.data, "text"),
        "time": {"created": message.created} if part.type == "retry" else times,
        "state": {**state, "time": times, "attachments": ids},
        "reason": get_typed(message.data, "finish", str) or "unknown",
    }
    data = with_defaults(part.data, state={}) if part.type == "tool" else part.data
    valid: Json = V1_PART.coerce(data, hints)
    return valid


def schema_violations(request: Request) -> Findings:
    """Find messages and parts that OpenCode 1.19's API rejects, whether or not they are sent.

    `opencode run` still works with most of these, but no interface can show the session.
    """
    if request.version != "D":
        return
    fix = "Correct those fields; the backup has the original."

    def describe(name: str, old: Json, new: Json) -> str:
        fields = ", ".join(
            n for n in sorted({**old, **new}) if old.get(n, MISSING) is not new.get(n, MISSING)
        )
        return f"A {name} does not fit OpenCode's schema ({fields}), so it cannot show the session."

    for message, hints in message_hints(request.history):
        if not V1_MESSAGE.accepts(message.data):
            valid = valid_message(message, hints)
            explanation = describe("message", message.data, valid)
            yield Finding("", message.key.id, None, explanation, fix, [Edit(message.key, valid)])
        for part in (p for p in message.parts if p.type and not V1_PART.accepts(p.data)):
            data = valid_part(request.history.key.id, message, part)
            if part.type in V1_PART.variants:
                explanation, part_fix = describe(f"{part.type} part", part.data, data or {}), fix
            else:
                explanation = f'OpenCode cannot show a part of the type "{part.type[:80]}".'
                part_fix = "Make it plain text." if data else REMOVE_FIX
            finding = part_finding(part, explanation, part_fix, Edit(part.key, data))
            same_text = data and all(data.get(n) == part.data.get(n) for n in ("text", "state"))
            yield finding._replace(changes_text=[] if same_text else [part.key])


def moved_directory(request: Request) -> Findings:
    """Report a session whose project folder no longer exists."""
    history, new = request.history, request.setting.new_directory
    old = get_typed(history.session, "directory", str)
    if request.setting.directory_exists or old == new:
        return
    explanation = f"Its folder, {old}, is gone."
    if new:
        edit = Edit(history.key, {**history.session, "directory": new})
        yield session_finding(explanation, f"Point it at {new}.", edit, versions="CDE")
    else:
        fix = "Name the new place with --directory NEW."
        yield session_finding(explanation, fix, versions="CDE")._replace(manual=True)


def future_timestamps(request: Request) -> Findings:
    """Find messages dated in the future, which make new prompts look answered."""
    messages, now = request.history.messages, request.setting.now
    future = [message for message in messages if message.created > now + CLOCK_SLACK]
    if not future:
        return
    # Before the prompts that went unanswered since, but after the one that these answer.
    parents = {get_typed(message.data, "parentID", str) for message in future}
    sane = [m for m in messages if m.created <= now + CLOCK_SLACK]
    times = [m.created for m in sane if m.role == "assistant" or m.key.id in parents]
    before_all = min([now, *(m.created for m in sane)]) - len(future) - 1
    start = min(max(times, default=before_all), now - len(future))
    for time_ms, message in enumerate(sorted(future, key=lambda each: each.created), start + 1):
        moved = {
            **dict.fromkeys(get_typed(message.data, "time", dict), time_ms),
            "created": time_ms,
        }
        edit = Edit(message.key, {**message.data, "time": moved})
        date = timestamp(message.created)[:10]
        explanation = f"A message is dated {date}, so new prompts count as answered."
        yield Finding("", message.key.id, None, explanation, "Move its time back.", [edit], "CD")


def id_clock(message_id: str) -> int:
    """Return the 48-bit time in a message id. It wraps every 795 days, last on 2026-08-14."""
    try:
        return int(message_id[4:16], 16)
    except ValueError:
        return 0


def current_id_clock(now: int) -> int:
    """Return the highest `id_clock` that a message created now could have."""
    return (now + CLOCK_SLACK) * 4096 % 2**48


def wrapped_ids(request: Request) -> Findings:
    """Find message ids from before the id clock wrapped, which make new prompts look answered."""
    history = request.history
    present = current_id_clock(request.setting.now)
    last = next((m for m in reversed(history.messages) if m.role == "assistant"), None)
    if request.version >= "D" or not last or id_clock(last.key.id) <= present:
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
        value = with_message_ids(data, names)
        if value and new_key != key:
            edits += [Edit(key, None), Edit(new_key, value)]
        elif value and value != data:
            edits.append(Edit(key, value))
    explanation = (
        "Its message ids are higher than a new prompt's, so the prompt counts as answered."
    )
    fix = f"Give {count(len(names), 'message')} low ids, in order."
    yield session_finding(explanation, fix, *edits, versions="ABC")


def with_message_ids(data: Optional[Json], names: dict[str, str]) -> Optional[Json]:
    """Return a record with its references to messages mapped through `names`."""
    if not data:
        return data
    fields = ("parentID", "messageID", "tail_start_id")
    result = {**data, **{f: names[data[f]] for f in fields if get_typed(data, f, str) in names}}
    if get_typed(data, "revert", dict):
        result["revert"] = with_message_ids(data["revert"], names)
    attachments = get_typed(data.get("state"), "attachments", list)
    if attachments:
        files = [
            with_message_ids(each, names) if isinstance(each, dict) else each
            for each in attachments
        ]
        result["state"] = {**data["state"], "attachments": files}
    return result


def refused_signatures(request: Request) -> Findings:
    """Find foreign signatures, or well-formed ones if nothing else explains the refusal."""
    refused = mentions(BAD_SIGNATURE, request.refusal)
    # Copilot and Gemini also sign text and calls.
    pairs = request.of_type(*CONTENT) if refused else request.of_type("reasoning")
    signed = [(message, part) for message, part in pairs if signature_of(part) is not None]
    foreign = [(message, part) for message, part in signed if has_foreign_signature(part.metadata)]
    culprits = [part for message, part in foreign if request.sends_signatures(message)]
    if refused and not culprits:
        # The refusal may come from the older OpenCode that began the session, which sent them all.
        began_old = get_typed(request.history.session, "version", str).startswith("1.0.")
        own = [part for message, part in signed if request.sends_signatures(message)]
        if own and not (foreign and began_old):
            explanation = f"The provider refused a well-formed signature: {MADE_ELSEWHERE}."
            yield from (part_finding(part, explanation, UNSIGN_FIX, unsigned(part)) for part in own)
            return
        culprits = [part for _, part in foreign]
    sent = {part.key for part in culprits}
    strict = refused or (request.refusal and request.goes_to_claude)
    for message, part in foreign:
        # Under another model's name, only 1.0 would send it on to Claude.
        direct = part.key in sent and (strict or is_claude(message.model))
        versions = ALL_VERSIONS if direct else "A"
        yield part_finding(part, FOREIGN_SIGNATURE, UNSIGN_FIX, unsigned(part), versions=versions)


def lone_surrogates(request: Request) -> Findings:
    """Find lone UTF-16 surrogates, which make the request invalid JSON."""
    for _, part in request.of_type(*CONTENT):
        state = part.state
        texts = (state.get("output"), state.get("error")) if state else (part.data.get("text"),)
        in_input = state and has_lone_surrogate(state.get("input"))
        if in_input or has_lone_surrogate(texts):
            valid = part._replace(data=json.loads(valid_json(part.data)))
            # A signature would no longer fit the text.
            edit = unsigned(valid) if signature_of(part) else valid.changed()
            explanation = "Text contains a lone surrogate (half an emoji), which is not valid JSON."
            fix = "Replace it with U+FFFD."
            yield part_finding(
                part, explanation, fix, edit, versions=ALL_VERSIONS if in_input else "ABC"
            )


def valid_json(value: Any) -> str:
    """Serialize a value, replacing lone surrogates with U+FFFD."""
    return re.sub(LONE_SURROGATE, "\ufffd", json.dumps(value, ensure_ascii=False))


def texts_in(value: Any) -> Iterator[str]:
    """Yield every string value nested in a JSON value."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, (dict, list, tuple)):
            pending.extend(value.values() if isinstance(value, dict) else value)


def has_lone_surrogate(value: Any) -> bool:
    return any(not text.isascii() and re.search(LONE_SURROGATE, text) for text in texts_in(value))


def legal_name(name: str) -> str:
    """Replace the characters that the API forbids in a tool name or call id."""
    return re.sub(r"[^a-zA-Z0-9_-]", "_", name)


def bad_call_ids(request: Request) -> Findings:
    """Find empty and duplicate tool call ids."""
    seen = set()
    for _, part in request.of_type("tool"):
        call = legal_name(get_typed(part.data, "callID", str))  # as OpenCode sends it
        if not call or call in seen:
            explanation = (
                f"Two tool calls share the id {call}." if call else "A tool call has no id."
            )
            yield part_finding(
                part, explanation, "Give it a new id.", part.changed(callID=new_call_id(part))
            )
        seen.add(call)


def new_call_id(part: Part) -> str:
    old = get_typed(part.data, "callID", str)
    return "call_" + digest(f"{part.key.id}{old}".encode(errors="replace"))[:24]


def aborted_calls(request: Request) -> Findings:
    """Find aborted tool calls that the refusal names. OpenCode handles the others by itself."""
    named = set(re.findall(r"[\w-]+(?:[.:][\w-]+)*", request.refusal))
    for message, part in request.of_type("tool"):
        call, state = get_typed(part.data, "callID", str), part.state
        if state.get("status") != "completed" and named & {call, legal_name(call)}:
            output = get_typed(state, "error", str) or NO_RESULT
            closed = {**omit(state, "error", "raw"), "status": "completed", "output": output}
            times = with_defaults(
                get_typed(state, "time", dict), start=message.created, end=message.created
            )
            closed = with_defaults({**closed, "time": times}, title="", metadata={})
            data = {
                **without_metadata(part.data, "itemId"),
                "callID": new_call_id(part),
                "state": closed,
            }
            explanation = f"The provider refuses the tool call {call}, which was aborted."
            fix = "Give it a result that says so, and a new id."
            yield part_finding(part, explanation, fix, Edit(part.key, data))


def illegal_tool_names(request: Request) -> Findings:
    """Find tool names that the API does not allow."""
    for _, part in request.of_type("tool"):
        name = get_typed(part.data, "tool", str)
        clean = legal_name(name)[:64] or "invalid"
        if clean != name:
            explanation = f'The tool name "{name[:80]}" is not one that the API allows.'
            yield part_finding(part, explanation, f"Rename it {clean}.", part.changed(tool=clean))


def longest_side(mime: str, data: bytes) -> int:
    """Read an image's longest side, in pixels, from its header."""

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
    """Decode the first 300 kB of a file's data URL."""
    url = get_typed(file, "url", str)
    start = url.find(",") + 1
    try:
        return base64.b64decode(url[start : start + 400_000] + "==")
    except ValueError:
        return b""


class ImageInfo(NamedTuple):
    """An image's real type and size, from its bytes."""

    mime: Optional[str]  # None if it is not a supported image
    longest_side: int


def image_info(file: Any) -> ImageInfo:
    """Inspect the header of an attached image."""
    data = file_start(file)
    actual = next((kind for kind, magic in IMAGE_MAGIC.items() if data.startswith(magic)), None)
    return ImageInfo(actual, longest_side(actual, data) if actual else 0)


def check_image(
    file: Json, max_bytes: float = IMAGE_BYTES, max_pixels: float = IMAGE_SIDE
) -> tuple[Optional[str], Optional[Json]]:
    """Return an image's problem, if any, and the corrected file, or None if it must be removed."""
    mime, url = file["mime"], file["url"]
    start = url.find(",") + 1
    if len(url) - start > max_bytes:
        return f"is over {max_bytes / MB:.3g} MB", None
    actual, side = image_info(file)
    if not actual:
        return "is not a PNG, JPEG, GIF or WebP", None
    if side > max_pixels:
        return f"has a side over {max_pixels:.0f} pixels", None
    if actual != mime or not url.startswith(f"data:{mime};"):
        corrected = {**file, "mime": actual, "url": f"data:{actual};base64,{url[start:]}"}
        return f"is {actual} but labelled {mime}", corrected
    return None, file


def byte_limit_in(text: str) -> Optional[float]:
    """Return the size limit that a refusal states, in bytes."""
    in_bytes = number_in("> # bytes", text) or number_in(r"(?:limit|max)\D{0,20}# bytes", text)
    megabytes = number_in(
        r"# ?Mi?B (?:max|limit)|(?:limit|maximum|max|exceeds)\D{0,20}# ?Mi?B", text
    )
    return in_bytes or (megabytes and megabytes * MB)


def is_anthropic_api(request: Request) -> bool:
    """Return whether the request goes directly to Anthropic, whose size limits are higher."""
    return request.model.startswith("anthropic/")


def placeholder_text(file: Json, reason: str) -> str:
    name = get_typed(file, "filename", str) or get_typed(file, "mime", str)
    return f"[The attachment {name} was taken out: {reason}.]"


def refused_images(request: Request) -> Findings:
    """Find images that are too large, mislabelled, or in an unsupported format."""
    text = request.recent_refusals if mentions(BAD_IMAGE, request.recent_refusals) else ""
    max_bytes = byte_limit_in(text) or (
        IMAGE_BYTES_DIRECT if is_anthropic_api(request) else IMAGE_BYTES
    )
    max_pixels = number_in("allowed size: # pixels", text) or IMAGE_SIDE
    states: dict[Key, Json] = {}  # a call can have several images, and each edit holds those before
    for _, part, file in (each for each in request.attachments if each.is_image):
        fault, corrected = check_image(file, max_bytes, max_pixels)
        if not fault:
            continue
        if part.type == "tool":
            state = states.get(part.key, part.state)
            files = [corrected if each is file else each for each in state["attachments"]]
            states[part.key] = {**state, "attachments": list(filter(None, files))}
            fix = "Correct its label." if corrected else "Drop the attachment; the backup has it."
            yield part_finding(
                part, f"A tool's image {fault}.", fix, part.changed(state=states[part.key])
            )
        elif corrected:
            yield part_finding(
                part, f"An image {fault}.", "Correct its label.", Edit(part.key, corrected)
            )
        else:
            note = as_text(part, placeholder_text(file, f"it {fault}"))
            yield part_finding(part, f"An image {fault}.", PLACEHOLDER_FIX, note)


def replace_with_placeholders(attachments: Iterable[Attachment], reason: str) -> Findings:
    """Yield findings that replace these attachments with a note giving the reason."""
    states: dict[Key, Json] = {}
    for _, part, file in attachments:
        note = placeholder_text(file, reason)
        edit = as_text(part, note)
        if part.type == "tool":
            state = states.get(part.key, part.state)
            files = [each for each in state["attachments"] if each is not file]
            output = f"{get_typed(state, 'output', str)}\n{note}"
            states[part.key] = {**state, "attachments": files, "output": output}
            edit = part.changed(state=states[part.key])
        explanation = f"An attachment cannot be sent: {reason}."
        yield part_finding(part, explanation, PLACEHOLDER_FIX, edit)._replace(
            changes_text=[part.key]
        )


def many_images(request: Request) -> Findings:
    """Find images that exceed the lower size limit for requests with many images.

    Remove either the large ones or the oldest ones, whichever is fewer.
    """
    counted = [
        each for each in request.attachments if each.is_image or not is_anthropic_api(request)
    ]
    if len(counted) > FEW_IMAGES:
        side = (
            number_in("many-image requests: # pixels", request.recent_refusals) or SIDE_AMONG_MANY
        )
        large = [
            each for each in counted if each.is_image and image_info(each.file).longest_side > side
        ]
        reason = f"among more than {FEW_IMAGES} images, none may be over {side:.0f} pixels"
        oldest = counted[:-FEW_IMAGES]
        yield from replace_with_placeholders(large if len(large) < len(oldest) else oldest, reason)


def image_count(request: Request) -> Findings:
    """Find the oldest images beyond the count that the refusal allows."""
    label = r"(?:max(?:imum)?|limit)(?: allowed| number of images)?(?: of| is)?:? \(?"
    limit = number_in(rf"(?:> ?|{label}|at most |up to |than |exceeds? )#", request.refusal)
    documents = mentions("images and documents", request.refusal)
    counted = [each for each in request.attachments if each.is_image or documents]
    if limit is not None:
        excess = counted[: max(len(counted) - int(limit), 0)]
        yield from replace_with_placeholders(
            excess, f"the provider takes at most {count(int(limit), 'image')}"
        )


def refused_attachments(request: Request) -> Findings:
    """Find the attachments most likely to be refused: broken ones, else new ones, else all.

    The refusal does not say which one it means.
    """
    files = request.attachments
    if mentions(NO_IMAGES, request.refusal):
        yield from replace_with_placeholders(
            (each for each in files if each.is_image), "the model takes no images"
        )
        return
    files = [each for each in files if not each.is_image]
    if mentions(r"tool.?result|tool message|function.call.output", request.refusal):
        files = [each for each in files if each.part.type == "tool"] or files
    broken = [f for f in files if f.mime == "application/pdf" and b"%PDF" not in file_start(f.file)]
    recent = [each for each in files if each.message.created >= request.accepted_until]
    yield from replace_with_placeholders(broken or recent or files, "the provider refuses it")


def sent_fields(part: Part) -> Json:
    """Return the fields of a part whose text is sent to the model."""
    if part.type != "tool":
        return {} if part.data.get("ignored") else {"text": part.text}
    cleared = get_typed(part.state, "time", dict).get("compacted")
    names = ("input",) if cleared else ("input", "output", "error")
    return {name: part.state[name] for name in names if name in part.state}


def kept_tail_fields(message: Message, part: Part) -> Json:
    """Return the fields of a part whose text is sent in full in a kept tail.

    The tail omits reasoning, summaries and files, and clips tool output.
    """
    if part.type == "tool":
        return omit(sent_fields(part), "output")
    is_shell = "command" in get_typed(message.data, "stored", dict)
    is_file = message.role == "user" and "stored" in part.data
    if part.type != "text" or is_shell or is_file or message.is_summary:
        return {}
    return sent_fields(part)


def byte_size(value: Any) -> int:
    """Return the total UTF-8 size of the strings in a JSON value."""
    return sum(len(text.encode(errors="replace")) for text in texts_in(value))


def cut_middle(value: Any) -> Any:
    """Replace the middle of each large string in a JSON value with a note."""
    if isinstance(value, dict):
        return {name: cut_middle(each) for name, each in value.items()}
    if isinstance(value, list):
        return [cut_middle(each) for each in value]
    if not isinstance(value, str) or len(value) < LARGE_TEXT:
        return value
    note = f"[{len(value) - 2 * KEPT_END:,} characters were cut here: too long for the model.]"
    return f"{value[:KEPT_END]}\n{note}\n{value[-KEPT_END:]}"


def text_budget(refusal: str, text: int) -> float:
    """Estimate how many of the `text` bytes fit, from the token counts in a refusal."""
    limit = number_in(
        r"> # max|(?:length is|length of|limit of|limit:|allowed \(|\): limit) ?#", refusal
    )
    used = number_in(r"# tokens >|(?:resulted in|requested:?|token count \() ?#", refusal)
    budget = (limit or DEFAULT_CONTEXT_TOKENS) * BYTES_PER_TOKEN
    if limit and used and used > limit:  # a token takes a byte at least
        return min(budget, text - (used - limit) * max(text / used, 1))
    return budget


def too_large(request: Request) -> Findings:
    """Find what to cut from a request that exceeds a size or context limit."""
    sent = [(part, sent_fields(part)) for _, part in request.of_type(*CONTENT)]
    tail = kept_tail(before_revert(request.history), request.version)
    if tail:
        sent += [(part, kept_tail_fields(m, part)) for m in tail.messages for part in m.parts]
    sizes = {part.key: byte_size(fields) for part, fields in sent}
    text = sum(sizes.values())
    files = request.attachments
    by_bytes = mentions(TOO_MANY_BYTES, request.recent_refusals) and not mentions(
        "tokens per", request.recent_refusals
    )
    if by_bytes and sum(each.size for each in files) > text:
        yield from drop_attachments(request, files, text)
        return
    budget = (by_bytes and byte_limit_in(request.recent_refusals)) or text_budget(
        request.recent_refusals, text
    )
    found, left = [], text
    aim = min(budget * 0.6, text * 0.75)  # tokens are only estimated here, so well under the limit
    enough = min(budget, text * 0.9)
    for part, fields in sorted(sent, key=lambda pair: -sizes[pair[0].key]):
        cut = cut_middle(fields)
        if left > aim and cut != fields:
            sizes[part.key] = byte_size(cut)
            left -= byte_size(fields) - byte_size(cut)
            data = {"state": {**part.state, **cut}} if part.type == "tool" else cut
            edit = unsigned(part._replace(data={**part.data, **data}))
            explanation = (
                f"A {part.type} part of {size_text(byte_size(fields))} makes the request too large."
            )
            fix = "Cut out its middle; its start and end stay, and the backup has all of it."
            found.append(
                part_finding(part, explanation, fix, edit)._replace(changes_text=[part.key])
            )
    if left <= enough:  # otherwise cutting large texts is not enough
        yield from found
    elif tail:
        yield from shorten_tail(tail, sizes, found, left - aim, left - enough)


def shorten_tail(
    tail: KeptTail, sizes: dict[Key, int], cuts: list[Finding], wanted: float, needed: float
) -> Findings:
    """Start the kept tail later, to free `wanted` bytes. Yield nothing if `needed` is not met.

    The last message always stays in the tail.
    """
    weights = {m.key.id: sum(sizes[part.key] for part in m.parts) for m in tail.messages}
    ids = [name for name, size in weights.items() if size]
    start = 0
    freed = 0
    while freed < wanted and start < len(ids) - 1:
        freed += weights[ids[start]]
        start += 1
    if freed < max(needed, LARGE_TEXT):
        return
    yield from (cut for cut in cuts if cut.message not in ids[:start])
    explanation = "The messages that a compaction has kept make the request too large."
    fix = f"Leave the oldest {count(start, 'message')} out of what is sent; the session keeps all."
    yield part_finding(
        tail.compaction, explanation, fix, tail.compaction.changed(tail_start_id=ids[start])
    )


def drop_attachments(request: Request, files: list[Attachment], text: int) -> Findings:
    """Remove the fewest attachments that bring the request under its limit, preferring old ones."""
    total = sum(each.size for each in files)
    documented = REQUEST_BYTES_DIRECT if is_anthropic_api(request) else REQUEST_BYTES
    limit = byte_limit_in(request.recent_refusals) or documented
    budget = limit * 0.95 - text
    if total <= budget:  # a gateway has a lower limit: use what it accepted before
        passed = sum(each.size for each in files if each.message.created < request.accepted_until)
        budget = max(passed if passed < total else 0, min(total / 2, GATEWAY_BYTES))
    excess, needed = total - budget, 0
    sizes = sorted((each.size for each in files), reverse=True)
    while needed < len(files) and sum(sizes[:needed]) < excess:
        needed += 1
    chosen = []
    for index, each in enumerate(files):
        later = sorted((other.size for other in files[index + 1 :]), reverse=True)
        if needed and each.size + sum(later[: needed - 1]) >= excess:
            chosen.append(each)
            excess, needed = excess - each.size, needed - 1
    yield from replace_with_placeholders(chosen, "together they make the request too large")


def move_calls_last(message: Message, explanation: str) -> Findings:
    """Move content ahead of a reply's tool calls, since OpenCode 2 has no step markers."""
    for step in message.steps():
        first = next((at for at, part in enumerate(step) if part.type == "tool"), len(step))
        late = [part for part in step[first:] if part.type != "tool"]
        for number, part in enumerate(late):
            before = step[first - 1].key.id if first else step[0].key.id[:-1]
            moved = part.key._replace(id=f"{before}-{number:04}")
            edits = (
                Edit(part.key, None),
                Edit(moved, without_metadata(part.data, *SIGNATURE_FIELDS)),
            )
            yield part_finding(part, explanation, "Move what follows the call ahead of it.", *edits)


def missing_step_boundaries(request: Request) -> Findings:
    """Find text or reasoning that follows a tool call within one step."""
    explanation = "A tool call is not the last thing in its step, so it seems unanswered."
    for message in request.replies:
        open_call = False  # whether nothing has followed a tool call yet
        for index, part in enumerate(message.parts):
            if part.type in ("step-start", "tool"):
                open_call = part.type == "tool" and not part.metadata.get("providerExecuted")
            elif open_call and part.type in CONTENT and request.reaches_model(message, part):
                open_call = False
                if request.version == "E":
                    yield from move_calls_last(message, explanation)
                    break
                rest = message._replace(parts=message.parts[index:]).steps()[0]
                thinks = request.sends_signatures(message) and any(
                    signature_of(each) for each in rest
                )
                between = part.key._replace(id=message.parts[index - 1].key.id + "0")
                edit = Edit(between, {"type": "step-start"})
                versions = ALL_VERSIONS if thinks else "ABC"
                yield part_finding(
                    part, explanation, "Start a new step before it.", edit, versions=versions
                )


def empty_steps(request: Request, any_step: bool) -> Findings:
    """Find steps that are empty when sent: any step, or only the last of each reply."""
    for message in request.replies:
        for step in message.steps() if any_step else message.steps()[-1:]:
            sent = [part for part in step if request.reaches_model(message, part)]
            if any(has_content(p) or (p.type == "reasoning" and not any_step) for p in sent):
                continue
            thoughts = [part for part in step if part.type == "reasoning" and part.text.strip()]
            for part in thoughts:
                explanation = (
                    "A reply has only reasoning that cannot be sent, which leaves it empty."
                )
                edit = as_text(part, part.text)
                yield part_finding(
                    part, explanation, "Make the reasoning plain text.", edit, versions="ABCD"
                )
            versions = "ABCD" if any(each.text for each in step) else "A"  # later ones drop ""
            for part in () if thoughts else step:
                fix, edit = "Delete the empty part.", Edit(part.key, None)
                yield part_finding(part, "A reply is empty.", fix, edit, versions=versions)


def marker_only_replies(request: Request) -> Findings:
    """Find replies that contain only step markers."""
    for message in (reply for reply in request.replies if not reply.steps()):
        for part in (part for part in message.parts if part.type.startswith("step-")):
            explanation = "A reply contains only step markers."
            yield part_finding(part, explanation, "Delete them.", Edit(part.key, None))


def empty_replies(request: Request) -> Findings:
    """Find replies that are empty once OpenCode has dropped what it cannot send.

    For Anthropic only the last step matters, since earlier ones join the next. Other providers take
    each step as a message, and may not count reasoning as content.
    """
    named = mentions(EMPTY_MESSAGE, request.refusal)
    found = list(empty_steps(request, any_step=named and not is_claude(request.model)))
    if named:
        found = (
            found or list(empty_steps(request, any_step=True)) or list(marker_only_replies(request))
        )
    yield from found


def has_content(part: Part) -> bool:
    """Return whether a part is a tool call or non-blank text."""
    return part.type == "tool" or (part.type == "text" and bool(part.text.strip()))


def altered_thinking(request: Request) -> Findings:
    """Find empty blocks that OpenCode drops from the last reply's thinking.

    The API requires that thinking to be sent back unchanged.
    """

    def sends_content(reply: Message) -> bool:
        return any(request.reaches_model(reply, p) for p in reply.parts if p.type in CONTENT)

    message = next(filter(sends_content, reversed(request.replies)), None)
    if not message or not request.sends_signatures(message):
        return
    parts = [part for part in message.steps()[-1] if part.type != "reasoning" or signature_of(part)]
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
            explanation = (
                "OpenCode drops an empty text between two thinking blocks, which joins them."
            )
            found.append(
                part_finding(part, explanation, "Make it one space.", space, versions="ABC")
            )
        elif part.type == "reasoning" and any(beside):
            explanation = "OpenCode drops a thinking block that has no text."
            found.append(
                part_finding(part, explanation, "Give it one space as text.", space, versions="BC")
            )
            # A signature covers the text, so only a redacted block can take the space.
            lost = lost or (
                request.version in "BC" and bool(signature_in(part.metadata, ["signature"]))
            )
    explained = any(request.version in each.versions for each in found)
    if mentions(MODIFIED_THINKING, request.refusal) and not explained:
        untried = any(part.text == " " for part in parts) and not repair_notes(request.history)
        lost = lost or not untried
    if not lost:
        yield from found
        return
    for part in thinking:
        explanation = "The last reply's thinking cannot be sent back as the provider made it."
        yield part_finding(part, explanation, UNSIGN_FIX, unsigned(part))


def drop_metadata(request: Request, names: Sequence[str], explanation: str, fix: str) -> Findings:
    """Yield findings that remove these provider metadata fields from every sent part."""
    for _, part in request.of_type(*CONTENT):
        data = without_metadata(part.data, *names)
        if data is not part.data:
            yield part_finding(part, explanation, fix, Edit(part.key, data))


def encrypted_reasoning(request: Request) -> Findings:
    """Find reasoning that OpenAI encrypted for another account."""
    explanation = f"OpenAI cannot decrypt the stored reasoning; {MADE_ELSEWHERE}."
    fix = "Drop the encrypted copy and its item id; the text stays."
    return drop_metadata(request, OPENAI_ITEM, explanation, fix)


def lost_items(request: Request) -> Findings:
    """Find all references to OpenAI items. They expire together, and a refusal names only one."""
    explanation = "It refers to items that OpenAI no longer has."
    return drop_metadata(request, OPENAI_ITEM, explanation, "Drop the reference; the text stays.")


def reasoning_details(request: Request) -> Findings:
    """Find OpenRouter's stored reasoning details."""
    explanation, names = "OpenRouter refuses the stored reasoning details.", OPENROUTER_DETAILS
    return drop_metadata(request, names, explanation, "Drop them; the text stays.")


def with_replies(prompt: Message, messages: list[Message]) -> list[Message]:
    return [prompt, *(m for m in messages if m.data.get("parentID") == prompt.key.id)]


def record_keys(messages: list[Message]) -> list[Key]:
    """Return the keys of these messages and of their parts."""
    return [m.key for m in messages] + [part.key for m in messages for part in m.parts]


def failed_compaction(request: Request) -> Findings:
    """Find an unfinished compaction, which would run instead of the next prompt."""
    messages = request.history.messages
    done = [at for at, m in enumerate(messages) if m.is_finished]
    pending = messages[done[-1] + 1 if done else 0 :]
    for message, part in ((m, p) for m in pending for p in m.parts if p.type == "compaction"):
        pair = with_replies(message, pending)
        is_empty = not any(p.text or p.type in ("tool", "file") for m in pair for p in m.parts)
        edits = (Edit(key, None) for key in (record_keys(pair) if is_empty else [part.key]))
        explanation = "A compaction failed, and would run again."
        yield part_finding(part, explanation, "Delete the attempt.", *edits, versions="ABCD")


def compaction_loop(request: Request) -> Findings:
    """Find consecutive compactions at the end. Each repeat only summarizes a summary."""
    tail: list[Message] = []
    for message in reversed(request.history.messages):
        own = [part for part in message.parts if not part.data.get("synthetic")]
        if not message.is_summary and any(map(has_content, own)):
            break
        tail.insert(0, message)
    starts = [(m, part) for m in tail for part in m.parts if part.type == "compaction"]
    if len(starts) < 2:
        return
    finished = [message.data.get("parentID") for message in tail if message.is_finished_summary]
    for message, part in starts:
        if message.key.id not in finished[:1]:
            keys = record_keys(with_replies(message, tail))
            explanation = (
                f"It ends with {len(starts)} compactions in a row, and may go on compacting."
            )
            fix = "Delete the repeats; the first summary stays, and the backup has the others."
            finding = part_finding(part, explanation, fix, *(Edit(key, None) for key in keys))
            yield finding._replace(changes_text=keys)


def pending_revert(request: Request) -> Findings:
    """Report an undo that is still set, so that the next prompt would delete messages."""
    history = request.history
    if history.session.get("revert") not in (None, NOT_JSON):
        explanation = (
            "An undo (revert) is left set: the next prompt deletes the messages that it hides."
        )
        fix = "Clear the revert; the messages stay, and no file of the project changes."
        yield session_finding(explanation, fix, Edit(history.key, omit(history.session, "revert")))


def provider_metadata(request: Request) -> Findings:
    """Find all provider metadata. --force removes it when no rule explains a refusal."""
    for _, part in request.of_type(*CONTENT):
        metadata = part.metadata
        kept = {k: v for k, v in metadata.items() if k == "providerExecuted"}
        if any(value for name, value in metadata.items() if name not in (*kept, REPAIR_NOTE)):
            explanation = "It carries provider-specific metadata."
            yield part_finding(
                part, explanation, "Remove that; the text stays.", part.changed(metadata=kept)
            )


class Rule(NamedTuple):
    """One kind of problem, and when it counts. `scope` is one of:

    load      OpenCode itself fails, whatever the model
    claude    Claude's API refuses it
    refused   looked for only after a refusal that matches `refusal`
    stuck     repaired only together with another cause
    risk      nothing fails yet, so only --force repairs it
    harmless  a risk that any repair fixes, without --force
    """

    name: str
    find: Callable[[Request], Findings]
    scope: str
    refusal: str = "(?!)"  # a pattern for the provider's error message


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
    Rule("schema", schema_violations, "load"),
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
    Rule("half-surrogate", lone_surrogates, "claude", r"(no low|no high|lone \w*) ?surrogate"),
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
LAST_RESORT = Rule("provider-material", provider_metadata, "stuck")


# Diagnosis ########################################################################################


WORKAROUNDS = (
    "Fork the session before that turn (/fork in OpenCode), or continue with another model."
)
UNPROVEN = "unproven-repair"


class Diagnosis(NamedTuple):
    """A session's health, and the findings behind it."""

    health: str
    findings: list[Finding]  # the causes first
    unexplained: bool = False  # whether no rule finds the cause of its refusal
    unproven: bool = False  # the same, but an upgrade or an earlier repair may have removed it


def findings_of(rule: Rule, request: Request) -> list[Finding]:
    """Run a rule. Keep the findings that affect any version that could open this store."""
    if rule.scope == "refused" and not mentions(rule.refusal, request.refusal):
        return []
    possible = {"C": "CD", "D": "D", "E": "E"}.get(request.version, "ABCD")
    found = [each._replace(rule=rule.name) for each in rule.find(request)]
    return [
        each
        for each in found
        if refusal_matches(rule, request) or set(each.versions) & set(possible)
    ]


def refusal_matches(rule: Rule, request: Request) -> bool:
    """Return whether the stored refusal matches this rule, which overrides the guessed version."""
    return rule.name != "signature" and mentions(rule.refusal, request.refusal)


def applies(rule: Rule, finding: Finding, request: Request) -> bool:
    """Return whether a finding affects the session's current model and OpenCode version."""
    # OpenCode may have been upgraded since the session began, so a session of 1.0 can also have
    # the problems of 1.1.
    versions = "AB" if request.version == "A" else request.version
    if not set(versions) & set(finding.versions) and not refusal_matches(rule, request):
        return False
    if rule.scope != "claude":
        return rule.scope not in ("risk", "harmless")
    return request.goes_to_claude or mentions(rule.refusal, request.recent_refusals)


def is_refusal_obsolete(request: Request) -> bool:
    """Return whether a refusal with no remaining cause has probably been resolved.

    An upgrade to OpenCode 2 does that, and so did repairs by versions of this script that left no
    note.
    """
    refused, session = request.refusals[0], request.history.session
    if not any(mentions(rule.refusal, request.refusal) for rule in RULES if rule.scope == "claude"):
        return False
    if refused.error.get("name") == MIGRATED_ERROR or request.setting.left_behind:
        return True
    backup = get_typed(session, BACKUP_FIELD, str) or get_typed(
        session.get("metadata"), BACKUP_FIELD, str
    )
    refused_at = timestamp(refused.created)[:19].replace(":", "-")
    return backup[:19] >= refused_at and not repair_notes(request.history)


def is_resolved_by_upgrade(request: Request) -> bool:
    """Return whether the refusal was about OpenCode 1's reasoning, which OpenCode 2 never sends."""
    inherited = request.refusals[0].error.get("name") == MIGRATED_ERROR
    about_reasoning = mentions(f"{BAD_SIGNATURE}|{MODIFIED_THINKING}", request.refusal)
    return request.version == "E" and (inherited or request.setting.left_behind) and about_reasoning


def quoted_refusal(request: Request) -> str:
    """Return the first line of the last refusal, for display."""
    lines = error_text(request.refusals[0].error).split("\n")
    return one_line(next(filter(None, lines), "no reason given"))[:600]


def unexplained_refusal(request: Request) -> Finding:
    """Build the finding for a refusal that no rule explains."""
    explanation = f"The provider refuses it, and no rule finds the cause: {quoted_refusal(request)}"
    fix = WORKAROUNDS
    if can_guess(request):
        fix += " Or use --force to remove all provider-specific metadata from what is sent."
    return Finding(
        "unexplained-refusal", request.refusals[0].key.id, None, explanation, fix, manual=True
    )


def can_guess(request: Request) -> bool:
    """Return whether --force has anything to try for an unexplained refusal."""
    if mentions(f"{TOO_MANY_BYTES}|{TOO_MANY_TOKENS}|image|\\bpdf", request.refusal):
        return False
    rules = [LAST_RESORT, *(rule for rule in RULES if rule.scope == "claude")]
    return any(findings_of(rule, request) for rule in rules)


def diagnose(history: History) -> Diagnosis:
    """Run every rule, and sort the findings into causes of failure and risks."""
    request = Request(history)
    earlier = filter(is_refusal, (message.error for message in history.messages))
    past_refusals = "" if request.refusals else "\n".join(map(error_text, earlier))
    causes, risks, explained = [], [], False
    for rule in (rule for rule in RULES if rule.scope != "stuck"):
        named = mentions(rule.refusal, request.refusal)
        for finding in findings_of(rule, request):
            if (named or rule.scope == "load") and applies(rule, finding, request):
                causes.append(finding)
                explained = explained or named
            elif not mentions(rule.refusal, past_refusals):  # else it has recovered
                risks.append(finding)
    if request.refusal and not explained and not is_refusal_obsolete(request):
        return Diagnosis("stuck", [*causes, unexplained_refusal(request), *risks], unexplained=True)
    unproven = bool(request.refusal) and not explained and not is_resolved_by_upgrade(request)
    if causes:
        return Diagnosis("stuck", causes + risks, unproven=unproven)
    if unproven or request.note.get("guess"):
        change = "upgraded or repaired" if unproven else "changed on a guess,"
        explanation = f"It was {change} after this refusal: {quoted_refusal(request)}"
        fix = f"Only the next prompt can tell. If that is refused too: {WORKAROUNDS}"
        risks.insert(0, Finding(UNPROVEN, None, None, explanation, fix))
    return Diagnosis("at_risk" if risks else "healthy", risks, unproven=unproven)


class Plan(NamedTuple):
    """A planned repair: the diagnosis, the findings to act on, and the resulting history."""

    diagnosis: Diagnosis
    findings: list[Finding]  # those that it repairs, and those that need a flag
    result: History
    is_guess: bool = False  # the refusal's cause is unknown, so the repair may not help

    @property
    def blocker(self) -> Optional[Finding]:
        """The first finding that needs a flag that was not given."""
        return next((finding for finding in self.findings if finding.manual), None)


def plan_repair(history: History, force: bool) -> Plan:
    """Plan the repair of every problem that affects the session; with `force`, of risks too."""
    diagnosis, request = diagnose(history), Request(history)
    if force and any(finding.rule == "revert" for finding in diagnosis.findings):
        # The messages that come back may hold faults of their own.
        first, cleared = apply_rules([r for r in RULES if r.name == "revert"], history, "", force)
        rest = plan_repair(cleared, force)
        return rest._replace(diagnosis=diagnosis, findings=first + rest.findings)
    stuck = diagnosis.health == "stuck"
    needs_flag = [each for each in diagnosis.findings if each.manual]
    if diagnosis.unexplained and not (force and can_guess(request)):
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
    # One edit can expose another problem: a reply may be empty once its part is unsigned.
    more = planned
    while more:
        more, result = apply_rules([r for r in rules if r.scope == "claude"], result, "", force)
        planned = planned + more
    result = mark_refusals_handled(result, planned, diagnosis.unexplained or diagnosis.unproven)
    return Plan(diagnosis, planned, result, diagnosis.unexplained)


def apply_rules(
    rules: list[Rule], history: History, refusal: str, force: bool
) -> tuple[list[Finding], History]:
    """Apply each rule's edits in turn. Return the findings and the edited history."""
    request, planned = Request(history, refusal), []
    for rule in rules:
        # Naming the new folder is consent enough.
        anyway = force or rule.scope == "harmless" or rule.find is moved_directory
        found = findings_of(rule, request)
        found = [f for f in found if applies(rule, f, request) or (anyway and not f.manual)]
        if found:
            planned += found
            history = history.edited(edit for finding in found for edit in finding.edits)
            request = Request(history, refusal)
    return planned, history


def mark_refusals_handled(history: History, planned: list[Finding], guess: bool) -> History:
    """Add a note that marks the current refusals as handled (see REPAIR_NOTE)."""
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


def protected_content(history: History, excluding: Iterable[Key] = ()) -> set[tuple[str, int]]:
    """Return all that a repair must keep: prompts, answers, reasoning, tool input and output.

    Parts may get new ids, so each item is a text and its occurrence number.
    """
    seen: dict[str, int] = {}
    skipped = set(excluding)
    for part in (part for part in history.parts() if part.key not in skipped):
        fields = (part.text.strip(), *map(part.state.get, ("input", "output", "error")))
        for text in map(valid_json, filter(None, fields)):
            seen[text] = seen.get(text, 0) + 1
    return {(text, number) for text, times in seen.items() for number in range(times)}


def remaining_fault(before: History, plan: Plan, after: History) -> Optional[str]:
    """Check a written repair. Return the reason if it lost content or left a problem."""
    text_changed = [key for finding in plan.findings for key in finding.changes_text]
    if not protected_content(before, text_changed) <= protected_content(after):
        return "Some of its content would be lost."
    diagnosis, request = diagnose(after), Request(after)
    if diagnosis.health == "stuck":
        return diagnosis.findings[0].explanation
    repaired = {finding.rule for finding in plan.findings}
    for rule in (rule for rule in RULES if rule.name in repaired):
        for finding in findings_of(rule, request):
            if applies(rule, finding, request):
                return finding.explanation
    return None


def described(session: Session, history: History, diagnosis: Diagnosis) -> Session:
    """Return the list entry with its health and counts filled in from a diagnosis."""
    reasoning = sum(part.type == "reasoning" for part in history.parts())
    problem = diagnosis.findings[0].explanation if diagnosis.findings else None
    harmless = any(finding.rule == "session-diff" for finding in diagnosis.findings)
    repairable = not any(finding.manual for finding in diagnosis.findings)
    return session._replace(
        messages=len(history.messages),
        reasoning_parts=reasoning,
        health=diagnosis.health,
        problem=problem,
        repairable=(diagnosis.health == "stuck" or harmless) and repairable,
    )


# Scan #############################################################################################

UNSUPPORTED_TABLE = "It is kept only in the newer session_message table, so it was not examined."


def refuse_unexaminable(storage: Storage, snapshot: Snapshot, session_id: str) -> None:
    """Raise if the session's messages are only in a table that its store does not read."""
    if all(key.kind != "message" for key in snapshot) and storage.is_unexaminable(session_id):
        raise RepairError(UNSUPPORTED_TABLE)


PART_LETTERS = {"text": "T", "reasoning": "R", "tool": "t"}
PART_LETTERS.update(dict.fromkeys(("patch", "snapshot", "agent", "retry"), ""))
# A session's shape has a letter for each part and a space between messages. This matches an
# unusual part, text or reasoning after a tool call, or reasoning at the end of a message.
UNUSUAL_SHAPE = re.compile(r"!|t[TR]|R(?: |$)")
LEGAL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


# Most sessions are routine: no rule could find anything in them, except foreign signatures.
# These checks let the scan skip the rules for such a session. When in doubt they return False.


def are_routine_messages(messages: list[MessageOutline], setting: Setting) -> bool:
    """Return whether no rule could find a problem in these messages."""
    ids, fields = zip(*messages)
    roles, times, errors, _, _ = zip(*fields)
    if any(map(is_refusal, filter(None, errors))) or set(roles) - {"user", "assistant"}:
        return False
    if max(times) > setting.now + CLOCK_SLACK:
        return False
    return setting.version >= "D" or max(map(id_clock, ids)) <= current_id_clock(setting.now)


def is_routine_state(state: Json) -> bool:
    return not state.get("attachments") and convertible_state(state, 0) is state


def are_routine_parts(parts: list[PartOutline], setting: Setting) -> bool:
    """Return whether no rule could find a problem in these parts, except foreign signatures."""
    shape, calls, tools, current = "", [], set(), None
    for message, _, (kind, call, tool, text, state, metadata) in sorted(parts):
        if message != current:
            shape += " "
            current = message
        letter = PART_LETTERS.get(kind, "!")
        if letter == "t":
            calls.append(call)
            tools.add(tool)
            if state is not True and not is_routine_state(state):
                return False
        elif letter in ("T", "R") and (not text or text.isspace()):
            sent_unchanged = letter == "R" and setting.version >= "D" and text is not None
            letter = letter if sent_unchanged else "!"
        if metadata is not None and not is_provider_metadata(metadata):
            return False
        shape += letter
    if len(set(calls)) < len(calls) or not all(map(LEGAL_NAME.fullmatch, [*calls, *tools])):
        return False
    return not UNUSUAL_SHAPE.search(shape)


def routine_result(folder: DataFolder, session: Session) -> Optional[Session]:
    """Diagnose a session from its outline. Return None, or raise, if it is not routine."""
    storage, setting = folder.stores[session.store], folder.setting(session)
    if not session.version or setting != Setting(session.version, setting.now):
        return None
    if storage is folder.files and folder.refused:
        return None

    def check_messages(messages: list[MessageOutline]) -> None:
        if not are_routine_messages(messages, setting):
            raise ValueError("it needs a full diagnosis")

    messages, parts = storage.outline(session.id, check_messages)
    if not are_routine_parts(parts, setting):
        return None
    reasoning = [
        (message, metadata)
        for message, _, (kind, _, _, _, _, metadata) in parts
        if kind == "reasoning"
    ]
    row = session._replace(messages=len(messages), reasoning_parts=len(reasoning), health="healthy")
    foreign = {message for message, fields in reasoning if fields and has_foreign_signature(fields)}
    if not foreign:
        return row
    if setting.version >= "C":  # these send no signature under another model's name
        models = {
            f"{provider}/{model}"
            for name, (_, _, _, provider, model) in messages
            if name in foreign
        }
        return None if any(map(is_claude, models)) else row
    all_sent = not any(error for _, (_, _, error, _, _) in messages)
    return row._replace(health="at_risk", problem=FOREIGN_SIGNATURE) if all_sent else None


def quick_scan(folder: DataFolder, session: Session) -> Optional[Session]:
    """Return what a full diagnosis would for a routine session, or None for any other."""
    try:
        return routine_result(folder, session)
    except (*EXPECTED_ERRORS, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None  # a record is not as OpenCode writes it


def examine(folder: DataFolder, session: Session) -> Session:
    """Return the list entry with its health. An error makes only this session `not_examined`."""
    try:
        routine = quick_scan(folder, session)
        if routine:
            return routine
        size = folder.stores[session.store].largest_record(session.id)
        if size > SCAN_LIMIT:
            problem = f"A record of {size_text(size)} is too large to examine in a list"
            raise RepairError(f"{problem}. Use --check, which needs several times that in memory.")
        storage, snapshot, history = folder.load(session)
        refuse_unexaminable(storage, snapshot, session.id)
        return described(session, history, diagnose(history))
    except EXPECTED_ERRORS as error:
        return session._replace(health="not_examined", problem=explain(error))


def run_worker(
    folder: DataFolder, batches: list[list[Session]], tickets: int, answers: int
) -> NoReturn:
    """Run a worker process: read batch numbers from `tickets`, and write a JSON line for each."""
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
    """A running scan in forked workers. `multiprocessing` would make --list a tenth slower."""

    def __init__(self, folder: DataFolder, sessions: Sequence[Session]) -> None:
        self.folder, self.pending = folder, {session.id: session for session in sessions}
        self.pids: list[int] = []
        self.pipes: dict[int, bytes] = {}  # from each worker: the start of its next line
        # Small batches let the workers end together. A batch's number is one byte.
        size = max(len(sessions) // 256 + 1, 12)
        batches = [list(sessions[at : at + size]) for at in range(0, len(sessions), size)]
        forkable = not (IS_MACOS and folder.databases)  # Apple's SQLite can crash after a fork
        if len(batches) > 2 and forkable:
            with contextlib.suppress(OSError):  # `take` examines whatever the workers do not
                self.start_workers(batches)

    def start_workers(self, batches: list[list[Session]]) -> None:
        """Fork a worker for each core. They take batch numbers from a shared pipe."""
        self.folder.close()  # a connection must not cross a fork
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with pipe() as (tickets, ticket_writer):
            ticket_writer.write(bytes(range(len(batches))))
            ticket_writer.close()
            for _ in range(min(cores or 1, len(batches))):
                with pipe() as (reading, writing):
                    pid = os.fork()
                    if pid == 0:
                        reading.close()
                        run_worker(self.folder, batches, tickets.fileno(), writing.fileno())
                    self.pids.append(pid)
                    self.pipes[os.dup(reading.fileno())] = b""

    def take(self, timeout: Optional[float]) -> list[Session]:
        """Return the sessions examined within the timeout, and remove them from `pending`."""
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
            if isinstance(storage, V1Tables) and (row.problem or "").startswith(DAMAGED):
                storage.database.damage = row.problem  # a worker process found it
        return rows

    def close(self) -> None:
        for reading in self.pipes:
            os.close(reading)
        for pid in self.pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def scan(folder: DataFolder, sessions: list[Session], progress: Progress) -> list[Session]:
    """Examine all these sessions, and return them in display order."""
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
        """The session's id, or an empty string for a backup of a whole database."""
        return self.id.partition("_session_")[2]

    @property
    def created(self) -> int:
        return get_typed(self.manifest, "created", int)

    def to_json(self) -> Json:
        facts = {name: get_typed(self.manifest, name, str) for name in ("title", "reason", "store")}
        files = len(get_typed(self.manifest, "files", list))
        head = {"backup_id": self.id, "session_id": self.session_id or None}
        return {**head, "created_at": timestamp(self.created), **facts, "files": files}


def raw_to_bytes(raw: Raw) -> bytes:
    """Serialize a file or row for a backup. Binary columns become base64."""
    if isinstance(raw, bytes):
        return raw
    row = {
        k: {"base64": base64.b64encode(v).decode()} if isinstance(v, bytes) else v
        for k, v in raw.items()
    }
    return encode_json(row, indent=2)


def bytes_to_row(data: bytes, key: Key, session_id: str) -> Json:
    """Parse a backed-up row. Raise ValueError if it does not match this key and session."""
    row = parse_object(data) or {}
    belongs = key.kind == "blob" or row.get("session_id", row.get("id")) == session_id
    tables = [store.tables[key.kind] for store in (V1Tables, V2Tables) if key.kind in store.tables]
    if not belongs or key[1:] not in [(str(row.get(t.parent)), str(row.get(t.id))) for t in tables]:
        raise ValueError("a row of another session")
    return {
        k: base64.b64decode(get_typed(v, "base64", str)) if isinstance(v, dict) else v
        for k, v in row.items()
    }


def backup_names(folder: DataFolder, session_id: Optional[str] = None) -> list[str]:
    matches = filter(None, map(BACKUP_ID.match, list_folder(folder.backups)))
    return [match[0] for match in matches if session_id in (None, match[1])]


def open_backup(folder: DataFolder, name: str) -> Backup:
    """Read a backup's manifest. Raise if it is unreadable or has a newer format."""
    path = f"{folder.backups}/{name}/manifest.json"
    manifest = parse_object(read_bytes(path)) if os.path.isfile(path) else None
    if not manifest or manifest.get("version") not in (1, BACKUP_VERSION):
        newer = get_typed(manifest, "version", int) > BACKUP_VERSION
        upgrade = "It is from a newer opencode_repair.py; upgrade."
        advice = upgrade if newer else "Choose another backup."
        raise RepairError(f"{path} cannot be read. {advice}")
    return Backup(name, manifest)


def list_backups(folder: DataFolder, session_id: Optional[str] = None) -> list[Backup]:
    """List backups, oldest first. Unreadable ones are added to `folder.problems`."""
    found = []
    for name in backup_names(folder, session_id):
        try:
            found.append(open_backup(folder, name))
        except EXPECTED_ERRORS as error:
            folder.problems.append(explain(error))
    return sorted(found, key=lambda backup: (backup.created, len(backup.id), backup.id))


def read_backup(folder: DataFolder, backup: Backup) -> Snapshot:
    """Read a backup's records, checking each one's hash, path and session."""
    snapshot: Snapshot = {}
    base = os.path.realpath(f"{folder.backups}/{backup.id}")

    def refuse(problem: str) -> NoReturn:
        raise RepairError(f"the backup {backup.id} is damaged: {problem}. Choose another.")

    for entry in get_typed(backup.manifest, "files", list):
        name = get_typed(entry, "path", str)
        path = os.path.realpath(os.path.join(base, name)) if name.isprintable() else ""
        if not is_within(path, base) or not is_record_key(get_typed(entry, "record", list)):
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
        if key.kind not in ("session", "message"):
            # A row names its session itself, and may have lost its message.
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
    """Yield a temporary folder for a backup, which is deleted unless `finish_backup` renames it."""
    partial = f"{folder.backups}/.partial"
    try:
        os.mkdir(partial, 0o700)
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def finish_backup(folder: DataFolder, partial: str, subject: str, facts: Json) -> Backup:
    """Write the manifest, and rename the temporary folder to the backup's id."""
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
    """Back up a snapshot, and verify it by reading it back.

    A file that is unchanged since the session's last backup is a hard link, so each backup is
    complete by itself.
    """
    earlier = list_backups(folder, session.id)[-1:]
    known = {
        get_typed(
            entry, "sha256", str
        ): f"{folder.backups}/{backup.id}/{get_typed(entry, 'path', str)}"
        for backup in earlier
        for entry in get_typed(backup.manifest, "files", list)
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


def link_or_write(duplicate: Optional[str], path: str, data: bytes) -> None:
    """Hard-link `duplicate` to `path` if it has this content. Otherwise write the content."""
    with contextlib.suppress(OSError, ValueError):
        if duplicate and read_bytes(duplicate) == data:
            os.link(duplicate, path)
            return
    write_new(path, data)


def write_index(folder: DataFolder) -> list[Json]:
    """Update backup-manifest.json, an index derived from the backups' own manifests."""
    path = f"{folder.backups}/backup-manifest.json"
    old = parse_object(read_bytes(path)) if os.path.isfile(path) else None
    known = {get_typed(entry, "backup_id", str): entry for entry in get_typed(old, "backups", list)}
    entries = []
    for name in backup_names(folder):
        with contextlib.suppress(RepairError):
            entries.append(known.get(name) or open_backup(folder, name).to_json())
    write_atomic(path, encode_json({"version": 1, "backups": entries}, indent=1))
    return entries


def expired_backups(folder: DataFolder, days: float, databases: bool = False) -> list[Backup]:
    """List backups older than `days`, except each session's newest.

    Backups of whole databases are included only if `databases` is true.
    """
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


def parse_days(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < 1e9:
            return float(text)
    raise RepairError(f'"{text}" is not a number of days. Check --prune and {KEEP_DAYS_VARIABLE}.')


# Repair ###########################################################################################

StageCallback = Callable[[str], None]  # called as backup, repair and verify begin


class Outcome(NamedTuple):
    """The result of examining or repairing a session."""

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
    """Lock the data folder for one change, log it, and then prune old backups.

    The block can add facts for the log to the yielded dictionary.
    """
    days = parse_days(os.environ.get(KEEP_DAYS_VARIABLE) or "30")
    os.makedirs(folder.backups, 0o700, exist_ok=True)
    with open(os.open(f"{folder.backups}/.lock", os.O_RDWR | os.O_CREAT, 0o600), "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        folder.close()  # what was read before the lock may be out of date
        shutil.rmtree(f"{folder.backups}/.partial", ignore_errors=True)  # left by a killed run
        facts: Json = {"session": session_id}
        write_log(folder, name, result="begun", **facts)
        try:
            yield facts
        except EXPECTED_ERRORS as error:
            with contextlib.suppress(OSError):
                write_log(folder, name, result="failed", error=explain(error), **facts)
            raise
        with contextlib.suppress(OSError):  # the change is made, and must be reported as made
            write_log(folder, name, result="done", **facts)
            expired = expired_backups(folder, days) if name != "prune" else []
            delete_backups(folder, expired)
            if expired:
                write_log(folder, "prune", result="done", backups=[each.id for each in expired])


def refuse_if_replying(folder: DataFolder, history: History) -> None:
    """Raise if a running OpenCode is replying in this session, since it would overwrite edits.

    A killed OpenCode also leaves an unfinished reply, so this looks for a process too.
    """
    if history.setting.version == "E":  # its service outlives its windows, with state of its own
        refuse_if_running({pid: line for pid, line in folder.users().items() if is_service(line)})
    replies = [message for message in history.messages if message.role == "assistant"]
    last = max(replies, key=lambda message: message.created, default=None)
    if not last:
        return
    completed = get_typed(last.data.get("time"), "completed", int)
    unfinished = not completed and not last.data.get("error")
    between_steps = last.data.get("finish") == "tool-calls" and abs(now_ms() - completed) < 5000
    pids = list(folder.users()) if unfinished or between_steps else []
    if pids:
        problem = f"a running OpenCode (pid {pids[0]}) is replying in this session"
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
) -> tuple[LoadedSession, Outcome]:
    """Load a session and plan its repair, without changing anything."""
    loaded = folder.load(session, directory)
    refuse_unexaminable(loaded.storage, loaded.snapshot, session.id)
    plan = plan_repair(loaded.history, force)
    return loaded, Outcome(described(session, loaded.history, plan.diagnosis), plan)


def repair(
    folder: DataFolder,
    session: Session,
    force: bool,
    directory: Optional[str],
    stage: StageCallback,
) -> Outcome:
    """Back up and repair a session. `Outcome.changed` says whether anything was written."""
    _, outcome = examine_for_repair(folder, session, force, directory)
    half_done = outcome.plan.result.setting.half_written
    if not half_done and (outcome.plan.blocker or not outcome.plan.findings):
        return outcome
    with operation(folder, "repair", session.id) as facts:
        finished = folder.files.finish(session.id)
        loaded, outcome = examine_for_repair(folder, session, force, directory)
        if outcome.plan.findings and not outcome.plan.blocker:
            outcome = apply_plan(folder, loaded, outcome, stage)
        elif finished:
            last = [backup.id for backup in list_backups(folder, session.id)[-1:]]
            note = "Finished the repair or restore that was interrupted."
            outcome = outcome._replace(changed=True, backup_id=next(iter(last), None), notes=[note])
        findings = [finding.to_json() for finding in outcome.plan.findings]
        facts.update(backup_id=outcome.backup_id, findings=findings)
    return outcome


def apply_plan(
    folder: DataFolder, loaded: LoadedSession, outcome: Outcome, stage: StageCallback
) -> Outcome:
    """Back up the session, write the planned repair, and roll it back if its check fails."""
    source, old, history = loaded
    session, plan, setting = outcome.session, outcome.plan, history.setting
    refuse_if_replying(folder, history)
    successor = folder.successors.get(source.name)
    target, notes = successor or source, []
    facts: Json = {}
    if successor:
        successor.new_project = folder.files.project(history.key.parent)
        facts = {"absent": True, "new_project": not successor.project(history.key.parent)}
        children = {get_typed(p.state.get("metadata"), "sessionId", str) for p in history.parts()}
        for name in sorted(children - {""}):
            notes.append(f"Its subagent's session {name} can be imported too.")
    session = session._replace(store=target.name)
    stage("backup")
    diff = read_bytes(setting.broken_diff) if setting.broken_diff else None
    backup = create_backup(folder, session, old, "before a repair", diff, **facts)
    stage("repair")
    if isinstance(target, V1Tables) and target.damage():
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
        after.setting = after.setting._replace(broken_diff=None)  # deleted after the write succeeds
        problem = remaining_fault(history, plan, after)
        if problem:
            raise RepairError(f"the repair did not pass its check, and was rolled back. {problem}")
        session = session._replace(directory=get_typed(after.session, "directory", str))
        session = described(session, after, diagnose(after))

    target.write(session.id, old, new, check)
    if setting.broken_diff:
        os.unlink(setting.broken_diff)
    return Outcome(session, plan, True, backup.id, notes)


def store_of(folder: DataFolder, backup: Backup) -> Storage:
    """Return the store to restore into. OpenCode 1's rows go to its own tables after an upgrade."""
    name = get_typed(backup.manifest, "store", str).removesuffix(V1_SUFFIX)
    generation, rows = backup.manifest.get("generation", 1), backup.manifest.get("format") == "rows"
    for storage in filter(None, map(folder.stores.get, (name, name + V1_SUFFIX))):
        fits = backup.manifest.get("absent") or isinstance(storage, V1Tables) == rows
        if storage.generation == generation and fits:
            return storage
    if name in folder.stores and isinstance(folder.stores[name], V1Tables) and rows:
        problem = f"this backup is of OpenCode {generation}'s tables, which {name} does not have"
        raise RepairError(f"{problem}. Restoring it would change nothing that OpenCode reads.")
    advice = folder.refused or "Set OPENCODE_DB to it."
    raise RepairError(f"this backup is of {one_line(name)}, which was not found. {advice}")


def restore_diff(folder: DataFolder, backup: Backup) -> None:
    """Restore the session_diff file that a repair removed, unless there is a new one."""
    target = folder.diff_file(backup.session_id)
    if backup.manifest.get("session_diff") and not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        write_atomic(target, read_bytes(f"{folder.backups}/{backup.id}/{DIFF_FILE}"))


def restore(folder: DataFolder, backup: Backup, dry_run: bool) -> tuple[int, Optional[Backup]]:
    """Restore a session. Return the number of changed records and the previous state's backup."""
    saved, session_id = read_backup(folder, backup), backup.session_id
    storage = store_of(folder, backup)
    absent = bool(backup.manifest.get("absent"))  # before an import, the database had nothing
    if isinstance(storage, V1Tables):
        storage.database.refuse_if_tables_damaged()
        if not absent and not {key.kind for key in saved} <= set(storage.tables):
            raise RepairError(
                f"the backup {backup.id} is damaged: it mixes stores. Choose another."
            )
        storage.delete_empty_project = bool(backup.manifest.get("new_project"))
    wanted = {} if absent else saved
    if dry_run:
        return len(changes_between(storage.read(session_id), wanted)), None
    with operation(folder, "restore", session_id) as facts:
        folder.files.finish(session_id)
        old = storage.read(session_id)
        present = any(key.kind == "session" for key in old)
        if present:
            refuse_if_replying(folder, folder.history(storage, old))
        title = get_typed(backup.manifest, "title", str)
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
    """Compare two records, ignoring columns that OpenCode has added or dropped since a backup."""
    if isinstance(written, dict) and isinstance(wanted, dict):
        return all(written[name] == wanted[name] for name in written.keys() & wanted.keys())
    return written == wanted


def repairable_in_bulk(folder: DataFolder, session: Session, force: bool) -> bool:
    """Return whether --repair-all includes this session.

    One that exists only in an older store is skipped: it may have been deleted on purpose.
    """
    forced = force and session.health == "at_risk"
    wanted = session.health == "stuck" or session.repairable or forced
    return wanted and session.store not in folder.successors


# Shrink ###########################################################################################

EVENT_TABLE = "event"  # a log of changes that the other tables already hold
ROW_OVERHEAD = 120  # bytes, about: its header, and its entries in indexes


class TableSize(NamedTuple):
    """A table's number of rows, and their size in bytes."""

    rows: int
    size: int


class Usage(NamedTuple):
    """A database's size, broken down by table and by session."""

    size: int
    tables: dict[str, TableSize]
    sessions: dict[str, int]  # bytes
    needed: int  # an estimate of the shrunk file's size


def first_database(folder: DataFolder) -> Database:
    """Return the database that OpenCode reads. Raise if it is missing or unusable."""
    if folder.refused or not folder.databases:
        raise RepairError(folder.refused or f"{folder.path} has no database to shrink.")
    folder.databases[0].refuse_if_tables_damaged()
    return folder.databases[0]


def kept_rows(table: str) -> str:
    """Return the SQL condition for the rows of a table that --shrink keeps."""
    return "0" if table == EVENT_TABLE else "1"


def measure(database: Database, tables: Sequence[str], progress: Progress) -> Usage:
    """Measure these tables, and estimate the database's size after a shrink."""
    size = sum(stamp.size for stamp in database.stamps() if stamp)

    def read(_: sqlite3.Connection) -> Usage:
        totals: dict[str, TableSize] = {}
        sessions: dict[str, int] = {}
        done = 0
        for table in tables:
            rows, start = 0, done
            for owner, row_size in database.sizes(table):
                rows, done = rows + 1, done + row_size
                sessions[owner] = sessions.get(owner, 0) + row_size
                progress("Measuring", done, size)
            totals[table] = TableSize(rows, done - start)
        kept = [totals[table] for table in totals if table != EVENT_TABLE]
        needed = sum(row_size * 1.15 + rows * ROW_OVERHEAD for rows, row_size in kept)
        roots = database.query("SELECT count(*) * page_size FROM sqlite_master, pragma_page_size")
        return Usage(size, totals, sessions, min(int(needed) + roots[0][0], size))

    try:
        return database.read_consistently(read)
    except sqlite3.DatabaseError as error:
        database.record_damage(error)
        raise


def require_free_space(place: str, needed: int, advice: str = "Free some, then try again.") -> None:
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
    """Rewrite the database without its event log, after a backup if `keep` is true."""
    database, backup = first_database(folder), None
    with operation(folder, "shrink", None) as facts, database.exclusive() as scratch_file:
        usage = measure(database, [t for t in database.columns if t != EVENT_TABLE], progress)
        needed = 2 * usage.needed  # once in the scratch file, and once in the WAL
        require_free_space(database.path, needed)
        if keep:
            advice = "Free some, or give --no-backup to skip the copy of the old file."
            require_free_space(database.path, needed + space_for_backup(folder, database), advice)
        database.copy_tables(scratch_file, kept_rows, progress)
        database.check_copy(scratch_file, kept_rows, progress)
        if keep:
            backup = overwrite_with_backup(
                folder, database, scratch_file, "before a shrink", progress
            )
        else:
            database.overwrite(scratch_file, progress)
        facts.update(backup_id=backup and backup.id, bytes_before=usage.size)
    return usage, backup


def restore_database(
    folder: DataFolder, backup: Backup, dry_run: bool, progress: Progress
) -> Optional[Backup]:
    """Restore a whole database. Return the previous state's backup, or None in a dry run."""
    name = get_typed(backup.manifest, "store", str)
    database = next((each for each in folder.databases if each.name == name), None)
    saved = f"{folder.backups}/{backup.id}/{DATABASE_FILE}"
    if not database:
        problem = f"this backup is of {one_line(name)}, which was not found or cannot be read"
        raise RepairError(f"{problem}. Close OpenCode, and copy {saved} to its place.")
    sizes = [get_typed(entry, "bytes", int) for entry in get_typed(backup.manifest, "files", list)]
    if not os.path.isfile(saved) or sizes != [os.path.getsize(saved)]:
        raise RepairError(f"the backup {backup.id} is damaged: its size is wrong. Choose another.")
    if dry_run:
        return None
    with operation(folder, "restore", None) as facts, database.exclusive():
        growth = max(sizes[0] - os.path.getsize(database.path), 0)
        require_free_space(database.path, sizes[0] + growth + space_for_backup(folder, database))
        if not passes_integrity_check(saved, progress):
            raise RepairError(
                f"the backup {backup.id} is damaged. Nothing changed. Choose another."
            )
        safety = overwrite_with_backup(folder, database, saved, "before a restore", progress)
        facts.update(restored=backup.id, backup_id=safety.id)
    return safety


# Verification #####################################################################################


def opencode_program() -> str:
    program = shutil.which("opencode")
    if not program:
        raise RepairError("--verify needs `opencode` on PATH. Install it, or leave the flag out.")
    return os.path.abspath(program)


def verify_loading(folder: DataFolder, session: Session) -> str:
    """Have the installed OpenCode export a copy of the session, and describe the result.

    It gets a copy because any OpenCode command may create or migrate a database.
    """
    import subprocess
    import tempfile

    with tempfile.TemporaryDirectory(prefix="opencode-repair-") as scratch:
        os.mkdir(f"{scratch}/opencode")
        folder.stores[session.store].copy_session(session.id, f"{scratch}/opencode")
        env = {**os.environ, "XDG_DATA_HOME": scratch, "OPENCODE_DISABLE_CHANNEL_DB": "1"}
        env["PWD"] = session.directory if os.path.isdir(session.directory) else scratch
        env.pop("OPENCODE_DB", None)

        def opencode(*argv: str) -> "subprocess.CompletedProcess[bytes]":
            return subprocess.run(
                [opencode_program(), *argv],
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
        output = re.sub(
            r"\x1b\[[0-9;]*m", "", (done.stderr or done.stdout).decode(errors="replace")
        )
        raise RepairError(f"the installed OpenCode could not load it: {one_line(output)[-300:]}")
    caveat = "That proves loading only, not that the provider accepts the next prompt."
    return f"OpenCode loads it. {caveat}"


# Screens ##########################################################################################

Line = list[tuple[str, str]]  # (text, style name) pieces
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
    ("f", "force: also repair risks, and refusals that no rule explains"),
    ("/", "filter by title and folder"),
    ("q  Esc", "back, or quit"),
)


class State(NamedTuple):
    """The terminal UI's state. `effect` asks the main loop to perform an action."""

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


def with_sessions(state: State, updates: Iterable[Session]) -> State:
    """Merge updated sessions into the state, then sort, filter and keep the selection."""
    sessions = stuck_first({each.id: each for each in (*state.sessions, *updates)}.values())
    shown = sessions
    if state.query:
        shown = [
            s for s in sessions if matches_query(f"{s.title} {s.directory} {s.id}", state.query)
        ]
    held = state.session.id if state.session and state.moved else None
    cursor = next((at for at, each in enumerate(shown) if each.id == held), 0)
    return state._replace(sessions=sessions, shown=shown, cursor=cursor)


def position_after(key: str, position: int, page: int, last: int) -> Optional[int]:
    """Return the position after a navigation key, or None for any other key."""
    steps = {"down": 1, "up": -1, "page-down": page, "page-up": -page}
    steps.update(home=-position, end=last)
    return max(min(position + steps[key], last), 0) if key in steps else None


def update(state: State, key: str) -> State:
    """Return the state after a key press."""
    state = state._replace(effect=None, notice="")
    if key == "ctrl-c":
        return state._replace(effect="cancel")
    if state.screen == "help":
        return state._replace(screen="list")
    if state.screen != "filter":
        key = {"j": "down", "k": "up", "g": "home", "G": "end"}.get(key, key.lower())
    if state.screen in ("list", "filter"):
        return update_list(state, key)
    scroll = position_after(key, state.scroll, state.page, len(state.text) * 4)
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
    """Handle a key press on the list screen or in its filter."""
    cursor = position_after(key, state.cursor, state.page, len(state.shown) - 1)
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
    """Format a session as a row of the list."""
    mark, style = HEALTH_MARKS[session.health]
    project = min(max((columns - 44) // 3, 0), 40)
    folder = one_line(session.directory)
    folder = folder if width(folder) <= project else clip(folder[::-1], project)[::-1]
    title = pad(one_line(session.title[:300]), max(min(columns - 44 - project, 60), 20))
    messages = f"{session.messages:5}" if session.health else " " * 5
    rest = f"  {pad(folder, project)} {messages}  {local_date(session.updated)}"
    return [(f"{mark:14} ", style), (title, ""), (rest, "dim")]


PAST = {"Copy": "Copied", "Cut": "Cut", "Drop": "Dropped", "Give": "Gave", "Make": "Made"}
PAST.update(Leave="Left", Rebuild="Rebuilt")


def past_tense(fix: str) -> str:
    """Convert the imperative that starts a fix's description to the past tense."""
    verb, _, rest = fix.partition(" ")
    return f"{PAST.get(verb) or verb.removesuffix('e') + 'ed'} {rest}"


def finding_lines(findings: Sequence[Finding], done: bool = False) -> list[Line]:
    """Format findings as planned changes, or as completed ones if `done`. Group duplicates."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((one_line(finding.explanation), one_line(finding.fix)), []).append(
            finding
        )
    lines: list[Line] = []
    for (explanation, fix), similar in groups.items():
        times = f" ({count(len(similar), 'place')})" if len(similar) > 1 else ""
        if done:
            lines += [
                [(f"✓ {past_tense(fix)}{times}", "ok")],
                [(f"  Found: {explanation}", "dim")],
            ]
        else:
            lines += [[(f"• {explanation}{times}", "bad")], [(f"  → {fix}", "")]]
    return lines


def summary_lines(outcome: Outcome) -> list[Line]:
    """Format a session's title, health and findings."""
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
        lines.append([("It has not failed, but it may. --force repairs it.", "")])
    return lines + finding_lines(plan.findings or plan.diagnosis.findings)


def success_line(outcome: Outcome, title: str = "") -> Line:
    if outcome.is_repaired:
        return [(f"✓ Repaired: {title}" if title else "✓ Repaired.", "ok")]
    caveat = "The refusal's cause is unknown: only the next prompt can tell if that helps."
    return [(f"⚠ Changed {title or 'it'} on a guess. {caveat}", "warn")]


def detail_text(outcome: Outcome, history: History) -> list[Line]:
    """Format the detail screen: the findings, then every message, with faulty parts marked."""
    findings = [*outcome.plan.findings, *outcome.plan.diagnosis.findings]
    faulty = {finding.part or finding.message for finding in findings}
    lines = [*summary_lines(outcome), []]
    for message in history.messages:
        style = "bad" if message.key.id in faulty else "accent"
        model = "" if message.model == NO_MODEL else one_line(message.model)
        lines.append([(f"{message.role or 'unreadable message'}  ", style), (model, "dim")])
        for part in message.parts:
            bad = part.key.id in faulty
            if bad or not part.type.startswith("step-"):
                excerpt = (
                    part.text
                    or get_typed(part.data, "tool", str)
                    or get_typed(part.data, "mime", str)
                )
                text = f"{one_line(part.type) or 'unreadable'}: {clip(one_line(excerpt[:200]), 60)}"
                lines.append([(f"  ✗ {text}", "bad") if bad else (f"    {text}", "")])
        if message.error:
            error = one_line(error_text(message.error).partition("\n")[0])
            lines.append([(f"    error: {clip(error, 200)}", "warn")])
    return lines


def confirm_text(outcome: Outcome, stuck: int) -> list[Line]:
    """Format the confirmation screen. `stuck` is the number of sessions that `a` repairs."""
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
    """Format the progress screen. `stage` is the number of completed stages."""
    track: Line = []
    for number, name in enumerate(STAGES):
        waiting = (name, "bold" if number == stage else "dim")
        track += [(" → ", "dim"), (f"✓ {name}", "ok") if number < stage else waiting]
    full = round(share * 30)
    bar = [("█" * full, "ok"), ("░" * (30 - full), "dim"), (f" {share:.0%}", "")]
    return [[(one_line(title), "bold")], bar, track[1:], [], *results]


def fitted(line: Line, cells: int, fill: bool = False) -> Line:
    """Clip a line of styled text to that many terminal cells. With `fill`, pad it to them too."""
    result = []
    for text, style in line:
        text = clip(text, cells)
        cells -= width(text)
        result.append((text, style))
    return [*result, (" " * cells, "")] if fill else result


def wrapped(lines: Sequence[Line], cells: int) -> list[Line]:
    """Wrap the lines that have a single piece, which are prose."""
    result: list[Line] = []
    for line in lines:
        if len(line) == 1:
            result += [[(text, line[0][1])] for text in wrap(line[0][0], cells) or [""]]
        else:
            result.append(line)
    return result


def scrolled(state: State, size: Size) -> State:
    """Adjust the scroll positions to the window's size and the cursor."""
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
    """Render the screen as exactly `size[0]` lines, none wider than `size[1]`."""
    height, columns = size
    if height < SMALLEST[0] or columns < SMALLEST[1]:
        return ([fitted([("Window too small", "")], columns)] + [[]] * height)[:height]
    healths = [session.health for session in state.sessions]
    totals = f"{healths.count('stuck')} stuck of {len(healths):,} "
    if "" in healths:
        totals = f"scanning {1 - healths.count('') / len(healths):.0%} · {totals}"
    if state.screen in ("list", "filter"):
        body = list_body(state, size)
    elif state.screen == "help":
        body = [[(f"  {key:12}", "accent"), (what, "")] for key, what in KEY_HELP]
    else:
        body = [[(" ", ""), *line] for line in wrapped(state.text, columns - 2)[state.scroll :]]
    title = pad(" OpenCode session repair", max(columns - len(totals), 25))
    head = [(title, "bold"), (totals, "dim")]
    rule = [("━" * columns, "dim")]
    body = (body + [[]] * height)[: height - 4]
    return [fitted(line, columns) for line in (head, rule, *body, rule, footer(state))]


# Console ##########################################################################################

COLOURS = {"bold": 1, "dim": 2, "bad": 31, "ok": 32, "warn": 33, "accent": 36}
ASCII_GLYPHS = str.maketrans(dict(zip("━❯✓✗⚠↑↓→·•…█░", "=>+x!^v>-*~#-")))


@functools.cache
def is_ascii_locale() -> bool:
    """Return whether the terminal may be unable to show anything but ASCII."""
    # Python turns the C locale into UTF-8 for itself, but the terminal may really be ASCII.
    names = [os.getenv(name, "") for name in ("LC_ALL", "LC_CTYPE", "LANG")]
    if sys.flags.utf8_mode and names[1] in ("C.UTF-8", "C.utf8", "UTF-8"):
        names[1] = ""
    chosen = next(filter(None, names), "")
    return chosen in ("C", "POSIX") or "utf" not in sys.stdout.encoding.lower()


def for_locale(text: str) -> str:
    """Return text with ASCII substitutes for its other characters, if the locale needs that."""
    if text.isascii() or not is_ascii_locale():
        return text
    text = text.replace("⏎ ", "Enter ").translate(ASCII_GLYPHS)
    return "".join(c if c.isascii() else "?" * character_width(c) for c in text)


def show(lines: Iterable[Union[Line, str]]) -> None:
    """Print lines to stdout, in colour on a terminal."""
    terminal = sys.stdout.isatty()
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM", "dumb") == "dumb"
    colour = terminal and not plain
    for line in lines:
        line = [(line, "")] if isinstance(line, str) else line
        pieces = [(printable(text), COLOURS.get(style)) for text, style in line]
        text = "".join(f"\x1b[{code}m{t}\x1b[0m" if colour and code else t for t, code in pieces)
        print(for_locale(text) if terminal else text)


def notice(text: str) -> None:
    """Print a message to stderr, after any pending output."""
    sys.stdout.flush()
    print(printable(text), file=sys.stderr)


@contextlib.contextmanager
def progress_line() -> Iterator[Progress]:
    """Yield a progress callback that redraws one line, or without a terminal prints every 5 s."""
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


def own_command(folder: DataFolder, *argv: str) -> str:
    """Return a shell command that runs this script on this data folder with these arguments."""
    name, script = os.path.basename(sys.argv[0]), os.path.realpath(__file__)
    found = os.path.realpath(shutil.which(name) or "/") if name else ""
    start = ["python3" if shutil.which("python3") else sys.executable, script]
    if found == os.path.realpath(sys.argv[0]) and (name == "opencode-repair" or found == script):
        start = [name]
    if folder.path != os.path.realpath(default_folder()):
        start += ["--data-dir", folder.path]
    return shell_line(*start, *argv)


def next_steps(folder: DataFolder, outcome: Outcome) -> list[str]:
    """Return the lines shown after a repair: its notes, how to undo it, and how to continue."""
    session, lines = outcome.session, list(outcome.notes)
    if outcome.backup_id:
        lines += [
            f"Backup: {outcome.backup_id}",
            f"To undo: {own_command(folder, '--restore', outcome.backup_id)}",
        ]
    place = f"{shell_line('cd', session.directory)} && " if session.directory else ""
    return [*lines, f"To continue: {place}{shell_line('opencode', '--session', session.id)}"]


# Terminal #########################################################################################

# Terminals also send these for keys that their TERM describes otherwise.
ESCAPED_KEYS = {"A": "up", "B": "down", "H": "home", "F": "end", "1~": "home", "4~": "end"}
ESCAPED_KEYS.update({"7~": "home", "8~": "end", "5~": "page-up", "6~": "page-down"})


def supports_curses() -> bool:
    """Return whether stdin and stdout are a terminal that can show the UI."""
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
    """A curses window that draws a `State` and reads keys by name."""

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
        """Draw the state, and return it with its scroll positions adjusted."""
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
        """Read a character or a key code. This avoids `get_wch`, which some macOS builds lack."""
        self.window.timeout(milliseconds)
        for code in iter(self.window.getch, -1):
            text = self.decoder.decode(bytes([code])) if code < 256 else None
            if text != "":
                return text[-1] if text else code
        if not os.isatty(0):
            raise KeyboardInterrupt  # the terminal is gone
        return None

    def key(self, milliseconds: int) -> Optional[str]:
        """Wait for a key and return its name or character, or None on a timeout."""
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
    """Call `handler` on the named signals during the block; by default on INT, TERM and HUP.

    Outside the main thread this does nothing. Under nohup, SIGHUP stays ignored.
    """
    import signal

    with contextlib.ExitStack() as stack:
        for name in names or ("SIGINT", "SIGTERM", "SIGHUP"):
            number = getattr(signal, name)
            if name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:
                with contextlib.suppress(ValueError):  # this is not the main thread
                    previous = signal.signal(number, lambda *_: handler())
                    stack.callback(signal.signal, number, previous)
        yield


@contextlib.contextmanager
def full_screen(stream: TextIO) -> Iterator["curses.window"]:
    """Run curses on a stream's terminal and yield its window. The terminal is always restored."""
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
    """The terminal UI's main loop, which performs effects and collects the scan's results."""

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
        """Add the results that the scan produces within that time to the state."""
        updates: list[Session] = []
        deadline = time.monotonic() + seconds
        while self.scan.pending and time.monotonic() < deadline:
            updates += [each for each in self.scan.take(0.01) if each.id not in self.repaired]
        self.state = with_sessions(self.state, updates) if updates else self.state

    def perform(self) -> None:
        """Perform the effect that the last key requested."""
        state, session = self.state, self.state.session
        if state.effect == "cancel":
            raise KeyboardInterrupt
        if session and state.effect in ("detail", "confirm"):
            try:
                self.state = self.session_screen(session)
            except EXPECTED_ERRORS as error:
                self.state = state._replace(notice=explain(error))
        elif session and state.effect == "repair":
            self.repair([session])
        elif session and state.effect == "repair-all":
            self.collect(float("inf"))
            self.repair([session, *(each for each in self.stuck() if each.id != session.id)])

    def stuck(self) -> list[Session]:
        """Return the sessions that "repair all" includes."""
        return [
            each for each in self.state.sessions if repairable_in_bulk(self.folder, each, False)
        ]

    def session_screen(self, session: Session) -> State:
        """Examine the session again, and return the state for its detail or confirmation screen."""
        self.folder.close()
        loaded, outcome = examine_for_repair(self.folder, session, self.state.force, self.directory)
        state = self.state = with_sessions(self.state, [outcome.session])._replace(scroll=0)
        if state.effect == "detail":
            return state._replace(screen="detail", text=detail_text(outcome, loaded.history))
        if outcome.plan.diagnosis.unexplained and outcome.plan.blocker:  # too much for one line
            text = detail_text(outcome, loaded.history)
            return state._replace(screen="detail", text=text, notice="No rule can repair this.")
        if outcome.plan.blocker:
            return state._replace(notice=outcome.plan.blocker.fix)
        if outcome.plan.findings:
            return state._replace(screen="confirm", text=confirm_text(outcome, len(self.stuck())))
        if outcome.session.health == "at_risk" and not state.force:
            return state._replace(notice="It has not failed. Press f to repair it anyway.")
        return state._replace(notice="Nothing to repair.")

    def repair_one(self, session: Session, confirmed: bool, stage: StageCallback) -> None:
        """Repair one session. Force and --directory apply only to the one that was confirmed."""
        force, directory = (self.state.force, self.directory) if confirmed else (False, None)
        outcome = repair(self.folder, session, force, directory, stage)
        self.repaired.add(session.id)
        self.state = with_sessions(self.state, [outcome.session])
        if outcome.plan.blocker:
            raise RepairError(outcome.plan.blocker.fix)
        if not outcome.changed:
            self.results.append([(f"Nothing to repair: {one_line(session.title)}", "")])
            return
        self.results.append(success_line(outcome, one_line(session.title)))
        self.results += finding_lines(outcome.plan.findings, done=True)
        self.results += [[(line, "")] for line in next_steps(self.folder, outcome)]
        if self.verify:
            self.results.append([(verify_loading(self.folder, outcome.session), "")])

    def repair(self, sessions: list[Session]) -> None:
        """Repair these sessions in turn, showing progress. The first is the confirmed one."""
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
            except EXPECTED_ERRORS as error:
                self.results.append([(one_line(f"✗ {session.title}: {explain(error)}"), "bad")])
                draw(0)


# Commands #########################################################################################

DONE, FAILED, CANCELLED, NOTHING_FOUND = 0, 1, 2, 3


def print_json(value: Any) -> None:
    """Print a value to stdout as indented JSON."""
    print(json.dumps(value, indent=2))


def outcome_json(outcome: Outcome) -> Json:
    findings = outcome.plan.findings or outcome.plan.diagnosis.findings
    return {**outcome.session.to_json(), "findings": [finding.to_json() for finding in findings]}


def command_browse(folder: DataFolder, args: Any) -> int:
    """Run the terminal UI, or list the sessions for --json, --dry-run or a lack of curses."""
    if args.json or args.dry_run or not supports_curses():
        return command_list(folder, args)
    browser = Browser(folder, args.directory, args.verify)
    try:
        browser.run()
    finally:
        show(browser.results)
    return DONE


def command_list(folder: DataFolder, args: Any) -> int:
    """Run --list."""
    sessions = folder.sessions()
    if not sessions and folder.problems:
        raise RepairError(folder.problems.pop())
    if args.under:
        tops = [normalize_accents(os.path.realpath(top)) for top in args.under]
        sessions = [
            s for s in sessions if any(is_within(normalize_accents(s.directory), t) for t in tops)
        ]
    sessions = scan_with_progress(folder, sessions)
    if args.json:
        # A line for each: `indent` would take longer than many a scan.
        print("[" + ",\n ".join(json.dumps(session.to_json()) for session in sessions) + "]")
        return DONE
    columns = shutil.get_terminal_size((200, 0)).columns - 32 if sys.stdout.isatty() else 170
    for session in sessions:
        show([[(f"{session.id}  ", "dim"), *session_line(session, max(columns, 64))]])
    stuck = [session for session in sessions if session.health == "stuck"]
    repairable = [s for s in stuck if s.repairable and repairable_in_bulk(folder, s, False)]
    totals = f"{count(len(sessions), 'session')}, {len(stuck)} stuck."
    if repairable and not is_damaged(sessions):
        which = "them" if repairable == stuck else f"{len(repairable)} of them"
        totals += f" Repair {which} with: {own_command(folder, '--repair-all')}"
    elif stuck:
        totals += f" See why with: {own_command(folder, '--check', stuck[0].id)}"
    notice(totals)
    report_unexamined(sessions)
    return DONE


def is_damaged(sessions: list[Session]) -> bool:
    """Return whether any of these sessions is in a corrupt database."""
    return any((session.problem or "").startswith(DAMAGED) for session in sessions)


def report_unexamined(sessions: list[Session]) -> None:
    """Print why sessions could not be examined, grouped by reason."""
    reasons: dict[Optional[str], list[str]] = {}
    for session in sessions:
        if session.health == "not_examined" or is_damaged([session]):
            reasons.setdefault(session.problem, []).append(session.id)
    for reason, ids in reasons.items():
        notice(f"{ids[0] if len(ids) == 1 else count(len(ids), 'session')}: {reason}")


def command_check(folder: DataFolder, args: Any) -> int:
    """Run --check."""
    session = folder.find(args.check)
    try:
        _, outcome = examine_for_repair(folder, session, args.force, args.directory)
    except RepairError:
        if args.json:
            print_json({**examine(folder, session).to_json(), "findings": []})
        raise
    if args.json:
        print_json(outcome_json(outcome))
    else:
        show(summary_lines(outcome))
        if outcome.plan.findings and not outcome.plan.blocker:
            show([f"To repair: {own_command(folder, '--repair', session.id, *repair_flags(args))}"])
    if args.verify:
        notice(verify_loading(folder, session))
    return DONE if outcome.plan.findings else NOTHING_FOUND


def repair_flags(args: Any) -> list[str]:
    """Return the given flags that a suggested --repair command must repeat."""
    force = ["--force"] if args.force else []
    return [*force, "--directory", args.directory] if args.directory else force


def repair_and_report(folder: DataFolder, session: Session, args: Any) -> tuple[int, Json]:
    """Repair one session and print the result. Return the exit status and the JSON report."""
    if args.dry_run:
        _, outcome = examine_for_repair(folder, session, args.force, args.directory)
    else:
        outcome = repair(folder, session, args.force, args.directory, lambda stage: None)
    report = {**outcome_json(outcome), "backup_id": outcome.backup_id}
    report.update(repaired=outcome.is_repaired, changed=outcome.changed)
    blocker, pending = outcome.plan.blocker, bool(outcome.plan.findings)
    if not args.json:
        show(summary_lines(outcome))
        if outcome.changed:
            show([success_line(outcome), *next_steps(folder, outcome)])
        elif not blocker:
            show(["Dry run: nothing was changed." if pending else "Nothing to repair."])
    if blocker:
        flags = ["--directory", "NEW"] if blocker.rule == "moved-directory" else ["--force"]
        advice = f"Try: {own_command(folder, '--repair', session.id, *repair_flags(args), *flags)}"
        if blocker.rule != "moved-directory":
            advice = f"{blocker.fix}\n{advice}" if "--force" in blocker.fix else blocker.fix
        notice(f"opencode_repair: not repaired. {blocker.explanation}\n{advice}")
        return FAILED, report
    if args.verify and not args.dry_run:
        try:
            notice(verify_loading(folder, outcome.session))
        except EXPECTED_ERRORS as error:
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
    """Run --repair-all. One session's failure does not stop the others."""
    if args.directory:
        raise RepairError("--directory is for one session. Use it with --repair ID.")
    statuses, reports = [], []
    sessions = scan_with_progress(folder, folder.sessions())
    for session in sessions:
        if repairable_in_bulk(folder, session, args.force):
            try:
                status, report = repair_and_report(folder, session, args)
            except EXPECTED_ERRORS as error:  # one failure does not stop the rest
                notice(f"opencode_repair: {session.id}: {explain(error)}")
                status, report = FAILED, {**session.to_json(), "backup_id": None}
                report.update(repaired=False, changed=False)
            statuses.append(status)
            reports.append(report)
            if not args.json:
                print()
        elif session.health == "stuck":
            advice = f"To import it: {own_command(folder, '--repair', session.id)}"
            notice(f"Skipped {session.id}: it may have been deleted on purpose. {advice}")
    report_unexamined(sessions)
    incomplete = folder.problems or any(session.health == "not_examined" for session in sessions)
    if args.json:
        print_json(reports)
    elif statuses:
        done = statuses.count(DONE) if args.dry_run else sum(r["repaired"] for r in reports)
        verb = "Would repair" if args.dry_run else "Repaired"
        show([f"{verb} {done} of {count(len(statuses), 'session')}."])
    else:
        show(["Nothing to repair among those examined." if incomplete else "Nothing to repair."])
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
    """Run --restore, and warn if OpenCode no longer reads the restored store."""
    wanted = args.restore.strip().rstrip("/")
    found = [name for name in backup_names(folder) if wanted and name.startswith(wanted)]
    if wanted not in found and len(found) != 1:
        problem = f"matches {len(found)} backups" if found else "is not a backup's id"
        advice = f"See them with: {own_command(folder, '--backups')}"
        raise RepairError(f'"{args.restore}" {problem}. {advice}')
    backup = open_backup(folder, wanted if wanted in found else found[0])
    if not backup.session_id:
        return command_restore_database(folder, backup, args)
    changes, safety = restore(folder, backup, args.dry_run)
    if args.json:
        facts = {"restored": backup.id, "session_id": backup.session_id, "changes": changes}
        print_json({**facts, "backup_id": safety and safety.id})
    elif safety:
        show([f"Restored {backup.id} ({count(changes, 'record')} changed)."])
        show(
            [
                "The previous state is backed up. To undo:"
                f" {own_command(folder, '--restore', safety.id)}"
            ]
        )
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


def command_restore_database(folder: DataFolder, backup: Backup, args: Any) -> int:
    """Run --restore for a backup of a whole database."""
    with progress_line() as progress:
        safety = restore_database(folder, backup, args.dry_run, progress)
    if args.json:
        facts = {"restored": backup.id, "session_id": None, "changes": None}
        print_json({**facts, "backup_id": safety and safety.id})
    elif safety:
        show([f"Restored {backup.id}: every session is as it was on {local_date(backup.created)}."])
        show(
            [
                "The previous state is backed up. To undo:"
                f" {own_command(folder, '--restore', safety.id)}"
            ]
        )
    else:
        show([f"Would put every session back as it was on {local_date(backup.created)}."])
    return DONE


def report_usage(folder: DataFolder, args: Any) -> int:
    """Run --shrink --dry-run: show what uses the database's space."""
    database = first_database(folder)
    with progress_line() as progress:
        usage = measure(database, list(database.columns), progress)
    titles = {session.id: session.title for session in folder.sessions()}
    largest = sorted(titles.keys() & usage.sessions, key=lambda name: -usage.sessions[name])[:10]
    sessions = [{"id": s, "title": titles[s], "bytes": usage.sessions[s]} for s in largest]
    tables: list[Json] = [
        {"name": name, "rows": rows, "bytes": size}
        for name, (rows, size) in sorted(usage.tables.items(), key=lambda pair: -pair[1].size)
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
    what = f"the {EVENT_TABLE} table's rows and unused pages"
    show(["", f"--shrink would free about {size_text(freed)}: {what}. Nothing was changed."])
    return DONE


def command_shrink(folder: DataFolder, args: Any) -> int:
    """Run --shrink."""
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
    show([[(f"✓ Rewrote {path} {sizes_text}. All sessions are unchanged.", "ok")]])
    if backup:
        show([f"The old file is the backup {backup.id}, and still uses disk space."])
        show([f"To undo: {own_command(folder, '--restore', backup.id)}"])
        show([f"To free the space: {shell_line('rm', '-r', f'{folder.backups}/{backup.id}')}"])
    return DONE


def command_prune(folder: DataFolder, args: Any) -> int:
    days = parse_days(args.prune)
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


class Command(NamedTuple):
    """A flag that selects what the script does."""

    run: Callable[[DataFolder, Any], int]
    metavar: str  # empty if the flag takes no value; in brackets if the value is optional
    help: str


COMMANDS = {
    "--list": Command(command_list, "", "list all sessions with their health, stuck ones first"),
    "--check": Command(command_check, "ID", "show a session's problems and the planned repair"),
    "--repair": Command(command_repair, "ID", "back up and repair a session, without asking"),
    "--repair-all": Command(command_repair_all, "", "back up and repair every stuck session"),
    "--backup": Command(command_backup, "ID", "back up a session"),
    "--backups": Command(command_backups, "[ID]", "list all backups, or those of one session"),
    "--restore": Command(
        command_restore, "BACKUP_ID", "back up the current state, then restore this backup"
    ),
    "--prune": Command(
        command_prune, "DAYS", "delete backups older than DAYS, except each session's newest"
    ),
    "--shrink": Command(command_shrink, "", "make the database smaller by dropping its event log"),
}


class Parser(argparse.ArgumentParser):
    """An argument parser whose usage errors exit with status 1."""

    def error(self, message: str) -> NoReturn:  # argparse's own status, 2, means "cancelled" here
        raise RepairError(f"{message}. See --help.")


def build_parser() -> argparse.ArgumentParser:
    """Build the parser for COMMANDS and the options that modify them."""
    parser = Parser(
        description="Find OpenCode sessions that fail at every prompt and repair them."
        " With no command, open the terminal UI, or list the sessions if there is no terminal.",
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
        ("--dry-run", "show what would change, without changing anything"),
        ("--force", "also repair sessions at risk, and try a repair for unexplained refusals"),
        ("--verify", "check that the installed OpenCode can load the session"),
        ("--no-backup", "with --shrink: do not back up the database first"),
        ("--json", "print the result as JSON"),
    ):
        parser.add_argument(flag, action="store_true", help=text)
    parser.add_argument(
        "--directory",
        metavar="NEW",
        help="the new path of a session's project folder, if that has moved",
    )
    parser.add_argument(
        "--under",
        metavar="DIR",
        action="append",
        help="list only sessions whose project folder is in DIR; can be repeated",
    )
    parser.add_argument(
        "--data-dir",
        metavar="DIR",
        help="OpenCode's data folder (default: $XDG_DATA_HOME/opencode)",
    )
    parser.add_argument("--version", action="version", version=f"opencode-repair {__version__}")
    return parser


def dispatch(argv: Optional[Sequence[str]]) -> int:
    """Validate the arguments, open the data folder and run the command."""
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
    run = COMMANDS[given[0]].run if given else command_browse
    with contextlib.closing(DataFolder(args.data_dir or default_folder())) as folder:
        status = run(folder, args)
        for problem in dict.fromkeys(folder.problems):
            notice(f"opencode_repair: warning: {problem}")
    return status


def main(argv: Optional[Sequence[str]] = None) -> int:
    """Run with these arguments, excluding the program's name. Return the exit status."""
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
    except EXPECTED_ERRORS as error:
        print(printable(f"opencode_repair: {explain(error)}"), file=sys.stderr)
        return FAILED


if __name__ == "__main__":
    exit_status = main()
    gc.freeze()  # spares the collection on the way out
    sys.exit(exit_status)
