#!/usr/bin/env python3
"""orc: find, check and resume coding agents' conversations, and run tasks through them.

Start with `orc.py continue` or `orc.py --help`. One file, standard library only.

It has twelve rooms. A room is a few sections behind the door that is named here. Each section has
one job, and uses only the sections above it.

Plumbing: functions
    Basics            the error type, records, foreign JSON, waiting
    Text              widths, wrapping, and text made safe for a terminal or a shell (pure)
    Time              reading and writing dates
    Files             careful reads and writes, real paths, locks
    Processes         the process table; starting and signalling programs
    Workers           work spread over the cores
    YAML              the subset that state.yaml needs (pure)

Model: Task, Session, Turn
    Checks            of values from a file, a flag or a request (pure)
    Tasks             a task's fields, statuses and file
    Conversations     rows, summaries, turns and findings, whichever client they are of (pure)

Repo: Repo, Place
    Places            the repository and worktree of a folder, read from git's files
    Git               snapshots, refs and worktrees, by running git

Store: Store, Journal
    Marks             what the user said of sessions: hidden rows, moved folders
    Journal           changes that are whole or did not happen, and what they replaced
    Store             .orc/: task state, event log, leases, stop requests

Agents: Agent, Driver. No other room names a client
    Lines             large files with a record on each line
    Agent             what every agent offers, down to a headless turn as events
    Agent files       what agents share whose conversations are files
    Claude records    what a line of a transcript or of Claude's stream says
    Claude damage     what keeps a transcript from loading whole (pure)
    Claude driver     Claude Code's flags and its stream
    Claude            Claude Code's folder
    Codex driver      the flags and the stream of `codex exec`
    ACP driver        the protocol of Gemini and OpenCode, and what their calls may do
    Codex             Codex's folder
    Gemini            Gemini's folder
    OpenCode          OpenCode's three stores, and opencode_repair.py
    Agents            all of them (table: AGENTS)

Library: Library, Keeper
    Shelves           copies of conversations that only grow
    Reserve           conversations that are kept without being asked
    Keeper            all of those as one
    Orbital           orbital's state files
    Index             every conversation's summary and speech, cached in SQLite
    Library           rows, and the one resolver of ids
    Search            queries over what was said

Project: Project, Dispatcher
    Workspace         a task's files: checkpoints, its worktree, its diff
    User commands     a task's set-up, check and notification
    Runner            one task's prompts, phases and iterations
    Writer            becoming a task's only writer
    File actions      rewind, merge, remove, clean
    Undo              the one list, and taking an entry back
    Project           creating, starting, pausing and describing tasks; what to do next
    Queue             watching the tasks, and the dispatcher

Carry: Carry, Import
    Archives          writing one, and reading one without trusting it
    Carry             a row's ways back, its repair, its export and its hand-over
    Import            an archive's conversations, work and task, put in place

Status: Status, Pane
    Panes             finding a process in tmux, and opening windows
    Status            who needs the person, and what was open before a crash

Terminal: Selection, Desk, RowText, and the functions of Console
    Rows              how a row and an event read (pure)
    Picker            the selector's state, `update` and `view` (pure)
    Console           lines of output, questions, the clipboard
    Screen            the picker in curses, and its plain fallback
    Board             the picker as the screen of bare `orc`: who needs you, and dialogs (pure)
    Desk              the board's actions, and keeping it fresh

Web: Server
    Page              HTML, CSS and JavaScript
    Routes            the HTTP API
    Sockets           WebSockets that follow the tasks
    Server            who may ask, listening, starting and stopping

Commands: main
    Flags             how a command declares itself
    Task commands     new, run, pause, show, attach, rewind, merge and the like
    Queue commands    queue and serve, which dispatch
    Session commands  continue, list, search, keep, log
    Status commands   status, jump, reopen
    Carry commands    check, repair, undo, export, import
    Install           launchers on the PATH
    Doctor            checks of the machine, the clients and the stores
    Command line      help, completion, `main`
"""

from __future__ import annotations

import sys

# The whole file keeps to syntax that Python 3.8 can parse, so that this line is reached.
if sys.version_info < (3, 9):
    sys.exit("orc needs Python 3.9 or newer; this is " + sys.version.split()[0] + ".")

# Start-up time is most of a listing's time, so slower modules are imported where they are used.
import collections
import contextlib
import errno
import fcntl
import functools
import gc
import itertools
import json
import marshal
import operator
import os
import re
import time
import zlib

TYPE_CHECKING = False  # importing `typing` would add a tenth to every start
if TYPE_CHECKING:
    import argparse
    import curses
    import socket
    import sqlite3
    from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
    from typing import (
        IO,
        Any,
        ClassVar,
        Literal,
        TextIO,
        TypeVar,
        Union,
        dataclass_transform,
    )

    T = TypeVar("T")
    R = TypeVar("R", bound="Record")
    Json = dict[str, Any]
    Notify = Callable[[str], None]
    Progress = Callable[[float], None]  # hears the share that is done
    Stamp = tuple[int, int, int, int]  # a file's INODE, SIZE, MODIFIED and CHANGED
else:

    def dataclass_transform():
        return lambda cls: cls


__all__ = ["main"]
__version__: str = "0.1.0"  # orc needs Python 3.9 or newer (Python 2 stops here and shows this)


# ==== The Plumbing room ===========================================================================

# Basics ###########################################################################################

KB = 1024
MB = 1024 * KB
SCRIPT = os.path.realpath(__file__)
INSTALLED = ".orc-modules"  # beside the launchers that `install` makes
IS_MACOS = sys.platform == "darwin"


class OrcError(Exception):
    """A failure told in words: the cause, then the next step.

    `kind` lets an interface choose its code: invalid, usage, missing, busy, running (a runner
    has the task), lost (its conversation is gone), far (it is in another project), overloaded or
    cancelled.
    """

    def __init__(self, message: str, kind: str = "invalid", field: str = "") -> None:
        super().__init__(message)
        self.kind = kind
        self.field = field  # the option that the message begins with


@dataclass_transform()
class Record:
    """A value whose fields are its annotated names. A dataclass takes too long to define."""

    FIELDS: ClassVar[tuple[str, ...]] = ()  # two at least
    GET_ALL: ClassVar[operator.attrgetter[tuple[Any, ...]]]

    def __init_subclass__(cls) -> None:
        cls.FIELDS = (*cls.FIELDS, *filter(str.islower, cls.__annotations__))
        cls.GET_ALL = operator.attrgetter(*cls.FIELDS)
        cls.__init__ = Record.__init__  # type: ignore[method-assign]  # not its parent's

    def __init__(self, *values: Any, **named: Any) -> None:
        """As a dataclass's is, the real one is compiled; but only for a class that is used."""
        cls = type(self)
        names = (f"{name}=cls.{name}" if hasattr(cls, name) else name for name in cls.FIELDS)
        body = "; ".join(f"self.{name} = {name}" for name in cls.FIELDS)
        scope: Json = {"cls": cls}
        exec(f"def __init__(self, {', '.join(names)}): {body}\ncls.__init__ = __init__", scope)
        scope["__init__"](self, *values, **named)

    def values(self) -> tuple[Any, ...]:
        return self.GET_ALL(self)

    def but(self: R, **changes: Any) -> R:
        """A copy with other values in those fields."""
        return type(self)(**{**vars(self), **changes})

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.values() == other.values()

    def __hash__(self) -> int:
        return hash(self.values())

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.values()}"


def explain(error: Exception) -> str:
    """An expected error as a sentence for the user."""
    if not isinstance(error, OSError):
        return str(error)
    advice = {
        errno.ENOSPC: "Free some space and try again.",
        errno.EDQUOT: "Free some space and try again.",
        errno.EROFS: "Make that folder writable and try again.",
        errno.EACCES: "Check its owner and permissions, then try again.",
        errno.EPERM: "Check its owner and permissions, then try again.",
    }.get(error.errno or 0, "Put that right and try again.")
    return f"{error.filename or 'system error'}: {error.strerror or error}. {advice}"


def member(record: Any, key: str, kind: type[T]) -> T:
    """`record[key]` of foreign JSON if it has that type, else the type's empty value."""
    value = record.get(key) if isinstance(record, dict) else None
    return value if isinstance(value, kind) else kind()


def strings_in(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, (dict, list)):
            pending.extend(reversed(value.values() if isinstance(value, dict) else value))


def wait_until(condition: Callable[[], T | None], seconds: float) -> T | None:
    """The condition's first true value within that time."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if value or time.monotonic() >= deadline:
            return value or None
        time.sleep(0.02)


def ignore(*details: Any) -> None:
    """For a caller that shows no progress, or no notices."""


def digest_of(value: Any) -> int:
    """A number that changes with a value made of plain types."""
    data = marshal.dumps(value, 2)  # later versions depend on what else refers to an object
    return zlib.crc32(data) << 31 ^ zlib.adler32(data)


# Text #############################################################################################


def is_os_text(text: str) -> bool:
    """Whether text from a file can be a path or an argument: no NUL, no half of an emoji."""
    return text.isprintable() or not re.search("[\0\ud800-\udc7f\udd00-\udfff]", text)


def absolute_path(text: str) -> str | None:
    if text.startswith("/") and len(text) <= 4096 and is_os_text(text):
        return text
    return None


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def indented(lines: Iterable[str]) -> str:
    """A list to put after a colon."""
    return "".join(f"\n  {line}" for line in lines)


def byte_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000 or unit == "GB":
            break
        size /= 1000
    if unit == "B":
        return f"{size:.0f} B"
    return f"{size:.1f} {unit}"


# Control characters, line separators, overrides of the text's direction, and halves of a pair.
UNSAFE = "[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


# What looks like a key or a token. No list of them is complete.
SECRETS = (
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)"
    r"|\b(?:sk|pk|rk)[-_][\w-]{16,}|\b(?:gh[pousr]_|github_pat_|glpat-|xox[a-z]-|npm_"
    r"|hf_|AIza)[\w-]{16,}"
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+"
    r"|(?P<before>(?i:\bbearer +|(?:key|token|secret|passw(?:or)?d)"
    r"[\"']? {0,3}[=:] {0,3}[\"']?))"
    r"(?=[^\s\"']{0,200}\d)[\w.+/=~!@#$%^&*-]{8,}"
    r"|(?P<user>://[^\s/:@]{1,100}:)[^\s/@]{1,200}(?=@)"
)


def printable(text: str) -> str:
    """Text that cannot command a terminal. Line breaks and tabs stay."""
    return text if text.isprintable() else re.sub(UNSAFE, "\ufffd", text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


@functools.lru_cache(maxsize=4096)
def character_width(character: str) -> int:
    import unicodedata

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


def shortened(value: Any, limit: int = 4000) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    rest = len(text) - limit
    if rest > 0:
        return f"{text[:limit]}\n… {rest:,} more characters"
    return text


def fold(text: str) -> str:
    """Text with case and the encoding of accents taken out, for matching."""
    if text.isascii():
        return text.lower()
    import unicodedata

    # The Turkish dotted and dotless i fold to neither of each other's capitals.
    folded = text.casefold().replace("i\u0307", "i").replace("\u0131", "i")
    return unicodedata.normalize("NFC", folded)


def shell_word(word: str) -> str:
    import shlex

    if printable(word) == word and "\n" not in word and "\t" not in word:
        return shlex.quote(word)
    return "$'" + "".join(f"\\{byte:03o}" for byte in word.encode(errors="backslashreplace")) + "'"


def shell_line(
    words: Iterable[str], directory: str | None = None, env: dict[str, str] | None = None
) -> str:
    """A command that can be pasted into a shell."""
    settings = [f"{name}={shell_word(value)}" for name, value in (env or {}).items()]
    line = " ".join([*settings, *map(shell_word, words)])
    if directory:
        return f"cd {shell_word(directory)} && {line}"
    return line


# Time #############################################################################################

DAY = 86_400


def timestamp(seconds: float | None = None, *, precise: bool = False) -> str:
    """RFC 3339 in UTC. Precise ones have milliseconds, and sort as text."""
    whole, milliseconds = divmod(round((time.time() if seconds is None else seconds) * 1000), 1000)
    text = "{:04}-{:02}-{:02}T{:02}:{:02}:{:02}".format(*time.gmtime(whole))
    if precise:
        return f"{text}.{milliseconds:03}Z"
    return text + "Z"


def parse_time(text: Any) -> float | None:
    """A date with the year first, in any usual spelling. Without a zone it is UTC."""
    import datetime

    if isinstance(text, str) and len(text) in (20, 24) and text[10] + text[-1] == "TZ":
        with contextlib.suppress(ValueError):  # as orc and the clients write it
            return datetime.datetime.fromisoformat(f"{text[:-1]}+00:00").timestamp()
    pattern = (
        r"(?ai)(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[T ] *(\d\d?):(\d\d)(?::(\d\d)([.,]\d+)?)?)?"
        r" *(?:Z|UTC|GMT|([-+])(\d\d?):?(\d\d)?(?: [A-Z]+)?)?"
    )
    match = re.fullmatch(pattern, text.strip()) if isinstance(text, str) else None
    if not match:
        return None
    year, month, day, hour, minute, second = (int(part or 0) for part in match.groups()[:6])
    try:
        moment = datetime.datetime(year, month, day, hour, minute, second, 0, datetime.timezone.utc)
    except ValueError:
        return None
    offset = (int(match[9] or 0) * 3600 + int(match[10] or 0) * 60) * (-1 if match[8] == "-" else 1)
    return moment.timestamp() + float((match[7] or "0").replace(",", ".")) - offset


def sortable_time(text: Any, default: float = 0) -> str:
    if isinstance(text, str) and len(text) == 24 and text[10::13] == "TZ":
        return text
    seconds = parse_time(text)
    return timestamp(default if seconds is None else seconds, precise=True)


def local_time(text: Any, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(form, time.localtime(parse_time(text) or 0))


def typed_time(text: str, end: bool) -> str:
    """`2d`, `yesterday` or a date, in local time. A whole day gives its start, or its `end`."""
    words = text.strip().lower()
    now = time.time()
    units = {"m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600, "d": DAY, "day": DAY}
    units.update(w=7 * DAY, week=7 * DAY, month=30 * DAY, y=365 * DAY, year=365 * DAY)
    span = re.fullmatch(r"(\d{1,6}) ?([a-z]+?)s?(?: ago)?", words)
    if span and span[2] in units:
        return timestamp(max(now - int(span[1]) * units[span[2]], 0), precise=True)
    seconds = parse_time(text)
    if words in ("today", "yesterday"):
        year, month, day = time.localtime(now)[:3]
        fields = [year, month, day - (words == "yesterday") + end, 0, 0, 0]
    elif seconds is None or seconds < DAY:
        raise ValueError("such as 2d, 3h, yesterday, or a date with the year first: 2026-01-10")
    elif re.search(r":.*(z|utc|gmt|[-+]\d)", words):
        return timestamp(seconds, precise=True)
    else:
        fields = list(time.gmtime(seconds + DAY * (end and ":" not in words))[:6])
    local = time.mktime((*fields, 0, 0, -1))  # type: ignore[arg-type]
    return timestamp(min(local, 250e9), precise=True)  # a year of five digits would sort first


def age(text: str, now: float) -> str:
    seconds = now - (parse_time(text) or 0)
    units = (("year", 365 * DAY), ("month", 30 * DAY), ("day", DAY), ("hour", 3600), ("minute", 60))
    for unit, length in units:
        if seconds >= length:
            return f"{count(int(seconds // length), unit)} ago"
    return "just now"


def short_age(text: str, now: float) -> str:
    """Such as `5m` or `2mo`."""
    return re.sub(r" (mo|\w)\w* ago", r"\1", age(text, now)).replace("just ", "")


# Files ############################################################################################

INODE, SIZE, MODIFIED, CHANGED = range(4)


def user_folder(variable: str, default: str, name: str = "orc") -> str:
    """A program's folder under one of the XDG base folders."""
    base = os.environ.get(variable, "")
    return os.path.join(base if os.path.isabs(base) else os.path.expanduser(default), name)


def make_private_folder(path: str) -> None:
    os.makedirs(path, mode=0o700, exist_ok=True)


def list_folder(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove_file(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def remove_tree(path: str) -> None:
    """A file, a link or a whole folder, if it is there."""
    import shutil

    if is_real_folder(path):
        shutil.rmtree(path)
    else:
        remove_file(path)


def is_real_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def folders_above(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:length]) for length in range(1, len(parts))]


def files_under(folder: str) -> list[str]:
    return [f"{top}/{name}" for top, _, names in os.walk(folder) for name in sorted(names)]


def folder_size(path: str) -> int:
    return sum(os.lstat(file).st_size for file in files_under(path))


file_stamp: Callable[[os.stat_result], Stamp] = operator.attrgetter(
    "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns"
)


def stamp_of(path: str) -> Stamp | None:
    try:
        return file_stamp(os.stat(path))
    except OSError:
        return None


def stamped_files(
    folder: str, problems: list[str], endings: tuple[str, ...], others: list[str] | None = None
) -> dict[str, Stamp]:
    """Those in a folder whose names end so. The other names go into `others`, if that is given."""
    found = {}
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        if isinstance(error, PermissionError):
            problems.append(explain(error))
        return {}
    try:
        for name in os.listdir(descriptor):
            try:
                if name.endswith(endings):
                    found[name] = file_stamp(os.stat(name, dir_fd=descriptor))
                elif others is not None:
                    others.append(name)
            except OSError as error:
                problems.append(f"{folder}/{explain(error)}")
    finally:
        os.close(descriptor)
    return found


def composed(path: str) -> str:
    """On macOS both spellings of an accent name one file, and Claude records the composed one."""
    if not IS_MACOS or path.isascii():
        return path
    import unicodedata

    return unicodedata.normalize("NFC", path)


def real_path(path: str) -> str:
    """The spelling in which folders are compared."""
    return composed(os.path.realpath(path))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def read_text(path: str, limit: int) -> str:
    """A file that a person may have saved: a BOM and CRLF make no difference."""
    # O_NONBLOCK: a named pipe in the file's place must not hang us.
    with open(path, "rb", 0, opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
        size = os.fstat(file.fileno()).st_size
        if size > limit:
            raise OrcError(f"{path} is over the limit of {limit // KB} KB. Shorten it.")
        data = file.read(size) or b""
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise OrcError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None


def without_comments(text: str) -> str:
    """JSON less the comments that editors allow in settings. Its lines keep their numbers."""
    unescaped = text.replace("\\\\", "__").replace('\\"', "__")
    pieces = []
    at = 0
    for match in re.finditer(r'"[^"\n]*"?|(//.*|/\*[\s\S]*?(?:\*/|\Z))', unescaped):
        if match[1]:
            pieces += [text[at : match.start()], "\n" * match[1].count("\n")]
            at = match.end()
    return "".join([*pieces, text[at:]])


def read_json(path: str, limit: int = 4 * MB) -> Json:
    text = read_text(path, limit)
    try:
        try:
            value = json.loads(text)
        except ValueError:
            value = json.loads(without_comments(text))
    except (ValueError, RecursionError) as error:
        line = getattr(error, "lineno", 1)
        cause = getattr(error, "msg", "too deep or too long")
        raise OrcError(f"{path}, line {line}: not JSON ({cause}). Correct or delete it.") from None
    if not isinstance(value, dict):
        raise OrcError(f"{path}, line 1: expected a JSON object. Correct or delete it.")
    return value


def peek_json(path: str, limit: int = 4 * MB) -> Json:
    """A JSON object from a file that may be absent or half written; then it is empty."""
    try:
        return read_json(path, limit)
    except (OSError, OrcError):
        return {}


@contextlib.contextmanager
def replacing(path: str, ending: str = "") -> Iterator[str]:
    """A temporary name that takes the place of `path`, unless the block fails.

    Writers that take turns give an `ending`, so that each clears up after one that was killed.
    """
    temporary = path + (ending or f".{os.urandom(4).hex()}.tmp")
    try:
        yield temporary
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def write_file(
    path: str, data: bytes | Iterable[bytes], mode: int = 0o600, durable: bool = True
) -> None:
    with open(
        os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, mode), "wb"
    ) as file:
        file.writelines([data] if isinstance(data, bytes) else data)
        file.flush()
        if durable:
            os.fsync(file.fileno())


def write_atomic(
    path: str, data: bytes | Iterable[bytes], *, mode: int = 0o600, durable: bool = True
) -> None:
    with replacing(path) as temporary:
        write_file(temporary, data, mode, durable)


def chunks_of(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(functools.partial(file.read, MB), b"")


def copy_file(source: str, target: str) -> None:
    """With its mode and times. A named pipe or a socket holds nothing, and is left out."""
    import shutil

    if os.path.isfile(source) or os.path.islink(source):
        shutil.copy2(source, target, follow_symlinks=False)


def move_over(source: str, target: str) -> None:
    """Move a folder's files into another, replacing those of the same name."""
    import shutil

    for name in os.listdir(source):
        old = os.path.join(source, name)
        new = os.path.join(target, name)
        if is_real_folder(old) and is_real_folder(new):
            move_over(old, new)
        else:
            remove_tree(new)
            shutil.move(old, new, copy_file)


def try_lock(path: str) -> int | None:
    """A descriptor that holds the file's lock until it is closed, or None if another has it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def is_locked(path: str) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        # Shared, so that two who only look do not take each other for the holder.
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def label_lock(descriptor: int, **facts: Any) -> None:
    """Write into a held lock who holds it. The label means nothing once the lock is free."""
    os.pwrite(descriptor, json.dumps(facts).encode().ljust(512), 0)


@contextlib.contextmanager
def locked(path: str, seconds: float = 30) -> Iterator[None]:
    descriptor = wait_until(lambda: try_lock(path), seconds)
    if descriptor is None:
        raise OrcError(f"another process keeps {path} locked. Try again when it is done.", "busy")
    try:
        yield
    finally:
        os.close(descriptor)


# Processes ########################################################################################


class Answer(Record):
    """How a program ended."""

    status: int
    output: bytes
    errors: str

    @property
    def text(self) -> str:
        return os.fsdecode(self.output).removesuffix("\n")


def run(
    *words: str,
    directory: str | None = None,
    env: Json | None = None,
    stdin: str = "",
    seconds: float | None = 30,
    apart: bool = False,
    into: IO[bytes] | None = None,
) -> Answer:
    """None in `env` unsets a variable. A program that runs `apart` does not hear Ctrl+C."""
    import subprocess

    settings = {**os.environ, **(env or {})}
    try:
        done = subprocess.run(
            words,
            cwd=directory,
            env={name: value for name, value in settings.items() if value is not None},
            input=os.fsencode(stdin),
            stdout=into or subprocess.PIPE,
            stderr=subprocess.PIPE,
            timeout=seconds,
            start_new_session=apart,
            check=False,
        )
    except (FileNotFoundError, PermissionError, subprocess.TimeoutExpired) as error:
        return Answer(127, b"", explain(error))
    return Answer(done.returncode, done.stdout or b"", os.fsdecode(done.stderr).strip())


class ProcessTable:
    """What runs now, as /proc tells it."""

    FOLDER = "/proc"

    def entries(self, pid: int, name: str) -> list[str]:
        """Of a file in which NUL separates them."""
        try:
            with open(f"{self.FOLDER}/{pid}/{name}", "rb", 0) as file:
                return os.fsdecode(file.read()).split("\0")
        except OSError:
            return []

    def facts(self, pid: int) -> list[str]:
        """Its state, its parent and when it started; nothing if there is no such process."""
        fields = "".join(self.entries(pid, "stat")).rpartition(")")[2].split()
        return fields[:2] + fields[19:20]

    def commands(self) -> dict[int, list[str]]:
        pids = map(int, filter(str.isdigit, os.listdir(self.FOLDER)))
        return {pid: self.entries(pid, "cmdline") for pid in pids}

    def paths(self, pid: int) -> list[str]:
        """Its working folder, then the files that it has open. Nothing of another user's."""
        paths = []
        with contextlib.suppress(OSError):
            for link in ["cwd", *(f"fd/{name}" for name in os.listdir(f"{self.FOLDER}/{pid}/fd"))]:
                with contextlib.suppress(FileNotFoundError):
                    paths.append(os.readlink(f"{self.FOLDER}/{pid}/{link}"))
        return paths

    def terminal(self, pid: int) -> str | None:
        return next((p for p in self.paths(pid) if p.startswith(("/dev/pts/", "/dev/tty"))), None)

    def environment(self, pid: int) -> dict[str, str]:
        """Empty where it is not to be had."""
        return dict(each.split("=", 1) for each in self.entries(pid, "environ") if "=" in each)

    def start(self, pid: Any) -> str | None:
        """What tells this process from a later one with its pid; None if it is dead or a zombie."""
        if type(pid) is not int or not 0 < pid < 2**31:
            return None
        facts = self.facts(pid)
        if len(facts) < 3 or facts[0][0] in "ZX":
            return None
        return " ".join(facts[2:])

    def is_same(self, pid: Any, start: Any) -> bool:
        """Whether the pid lives and, as far as `start` can tell, was not given to another since."""
        actual = self.start(pid)
        recorded = " ".join(str(start or "").split())
        if actual is None or not recorded or recorded.isdigit() != actual.isdigit():
            return actual is not None
        return actual == recorded

    def ancestry(self, pid: int) -> list[int]:
        """The process, its parent, and so on."""
        line: list[int] = []
        while pid > 1 and pid not in line:
            line.append(pid)
            pid = int("".join(self.facts(pid)[1:2]) or 0)
        return line

    def started_at(self, pid: int) -> float:
        start = self.start(pid) or "0"
        if not start.isdigit():
            return time.mktime(time.strptime(start))
        booted = time.time() - time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", 0))
        return booted + int(start) / os.sysconf("SC_CLK_TCK")

    def birth_order(self) -> list[float]:
        """Sorts this process among others by when each was started."""
        start = self.start(os.getpid()) or "0"
        return [int(start) if start.isdigit() else time.mktime(time.strptime(start)), os.getpid()]


class AskedProcessTable(ProcessTable):
    """The same where there is no /proc, as on macOS."""

    def facts(self, pid: int) -> list[str]:
        columns = ("-o", "stat=", "-o", "ppid=", "-o", "lstart=")
        return run("ps", *columns, "-p", str(pid), env={"LC_ALL": "C", "TZ": "UTC"}).text.split()

    def commands(self) -> dict[int, list[str]]:
        lines = run("ps", "-axww", "-o", "pid=", "-o", "command=").text.splitlines()
        return {int(pid): words for pid, *words in map(str.split, lines)}

    def paths(self, pid: int) -> list[str]:
        lines = run("lsof", "-Fn", "-p", str(pid)).text.splitlines()
        return [line[1:] for line in lines if line.startswith("n/")]


def processes() -> ProcessTable:
    if os.path.exists(f"{ProcessTable.FOLDER}/self/stat"):
        return ProcessTable()
    return AskedProcessTable()


class Scratch:
    """A folder for a while. One that a killed process has left goes at the next `sweep`."""

    def __init__(self, parent: str) -> None:
        self.path = f"{parent}/scratch/{os.getpid()}-{os.urandom(4).hex()}"

    def __enter__(self) -> str:
        make_private_folder(os.path.dirname(os.path.dirname(self.path)))
        make_private_folder(self.path)
        return self.path

    def __exit__(self, *details: object) -> None:
        with contextlib.suppress(OSError):
            remove_tree(self.path)

    @staticmethod
    def sweep(parent: str) -> None:
        for name in list_folder(f"{parent}/scratch"):
            pid = name.partition("-")[0]
            if pid.isdecimal() and not processes().start(int(pid)):
                with contextlib.suppress(OSError):
                    remove_tree(f"{parent}/scratch/{name}")


def find_program(name: str) -> str | None:
    import shutil

    path = shutil.which(os.path.expanduser(name))
    if path:
        return os.path.abspath(path)
    return None


@functools.cache
def own_name() -> tuple[str, ...]:
    """The words that start this program from any folder."""
    started = sys.argv[0]
    name = os.path.basename(started)
    # Not by `find_program`, whose import would show in a listing's time.
    paths = (f"{folder}/{name}" for folder in os.get_exec_path())
    on_path = next((path for path in paths if os.access(path, os.X_OK)), None)
    if on_path and os.path.realpath(on_path) == os.path.realpath(started):
        if name == "orc" or os.path.realpath(on_path) == SCRIPT:
            return (name,)
    if len(self_command()) == 1:
        return tuple(self_command())
    return ("python3" if find_program("python3") else sys.executable, SCRIPT)


def orc_line(*words: str, directory: str | None = None) -> str:
    return shell_line([*own_name(), *words], directory)


def self_command() -> list[str]:
    """This very program for a child to run: installed, with its bytecode."""
    folder = os.path.dirname(SCRIPT)
    launcher = f"{os.path.dirname(folder)}/orc"
    if os.path.basename(folder) == INSTALLED and os.path.isfile(launcher):
        return [launcher]
    return [sys.executable, SCRIPT]


def send_signal(pid: int, name: str, *, group: bool = False) -> None:
    import signal

    # macOS answers EPERM for a group that holds only zombies.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(-pid if group else pid, getattr(signal, name))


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


def spawn_self(words: list[str], directory: str, log: str, keep: Sequence[int] = ()) -> int:
    """Start this script again, apart from our terminal and our lifetime. Gives its pid."""
    import subprocess
    import threading

    with open(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as errors:
        child = subprocess.Popen(
            [*self_command(), *words],
            cwd=directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            pass_fds=keep,
            start_new_session=True,
        )
    threading.Thread(target=child.wait, daemon=True).start()  # or it would stay as a zombie
    return child.pid


# Workers ##########################################################################################


class Workers:
    """Runs one function over many items, in forked processes where that pays."""

    BATCH = 0.03  # seconds of work for one message
    WORTHWHILE = 0.05

    def __init__(self, work: Callable[[Any], Any], items: list[Any], costs: list[float]) -> None:
        """Each cost is a guess in seconds. An item that costs nothing stays in this process."""
        self.work = work
        self.total = sum(costs)
        self.batches: list[list[Any]] = []
        self.costs: list[float] = []
        enough = max(self.BATCH, self.total / 1000)  # so that their numbers fit in a pipe
        for at in sorted(range(len(items)), key=lambda at: -costs[at]):
            if not costs[at]:
                break
            if not self.costs or self.costs[-1] > enough:
                self.batches.append([])
                self.costs.append(0)
            self.batches[-1].append(items[at])
            self.costs[-1] += costs[at]
        self.own = [item for item, cost in zip(items, costs) if not cost]

    def cores(self) -> int:
        """How many to start."""
        threading = sys.modules.get("threading")
        if threading and threading.active_count() > 1:  # forking beside threads can hang
            return 0
        cores = os.cpu_count() or 1
        if hasattr(os, "sched_getaffinity"):
            cores = len(os.sched_getaffinity(0))
        if cores < 2 or len(self.batches) < 2 or self.total < self.WORTHWHILE:
            return 0
        return min(cores, 8)

    def serve(self, queue: int, results: int) -> int:
        """In a worker. Once its parent is gone, its next message fails and ends it."""
        import pickle

        try:
            # It is to hold no lock of its parent's, and no other worker's pipe.
            os.closerange(3, min(queue, results))
            os.closerange(min(queue, results) + 1, max(queue, results))
            os.closerange(max(queue, results) + 1, 1024)
            with open(results, "wb") as file:
                for token in iter(functools.partial(os.read, queue, 2), b""):
                    number = int.from_bytes(token, "big")
                    data = pickle.dumps((number, list(map(self.work, self.batches[number]))))
                    file.write(len(data).to_bytes(8, "big") + data)
                    file.flush()
        finally:
            os._exit(0)

    def forked(self, cores: int) -> Iterator[tuple[int, list[Any]]]:
        """Each batch's number with its results, as far as the workers get."""
        import pickle
        import select

        queue, feed = os.pipe()
        os.write(feed, b"".join(n.to_bytes(2, "big") for n in range(len(self.batches))))
        os.close(feed)
        pids: dict[int, int] = {}  # by the pipe that it answers on
        try:
            for _ in range(cores):
                reading, writing = os.pipe()
                pids[reading] = 0
                with contextlib.suppress(OSError):
                    pids[reading] = os.fork() or self.serve(queue, writing)
                os.close(writing)
            unread = {pipe: bytearray() for pipe in pids}
            while unread:
                for pipe in select.select(list(unread), [], [])[0]:
                    data = unread[pipe]
                    more = os.read(pipe, MB)
                    data += more
                    while 8 <= (end := 8 + int.from_bytes(data[:8], "big")) <= len(data):
                        yield pickle.loads(data[8:end])
                        del data[:end]
                    if not more:
                        del unread[pipe]
        finally:
            os.close(queue)
            for pipe, pid in pids.items():
                os.close(pipe)
                if pid:
                    os.kill(pid, 9)
                    os.waitpid(pid, 0)

    def results(self, progress: Progress = ignore) -> Iterator[list[tuple[Any, Any]]]:
        """The items with their results, in batches. What a worker leaves undone is done here."""
        left = dict(enumerate(self.batches))
        spent = 0.0

        def remaining() -> Iterator[tuple[int, list[Any]]]:
            for number, batch in list(left.items()):
                yield number, list(map(self.work, batch))

        cores = self.cores()
        for number, done in itertools.chain(self.forked(cores) if cores else (), remaining()):
            yield list(zip(left.pop(number), done))
            spent += self.costs[number]
            progress(spent / self.total)
        for at in range(0, len(self.own), 50):
            yield [(item, self.work(item)) for item in self.own[at : at + 50]]


# YAML #############################################################################################

YAML_CONSTANTS: Json = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **{form: True for word in ("true", "yes", "on") for form in (word, word.title(), word.upper())},
    **{form: False for w in ("false", "no", "off") for form in (w, w.title(), w.upper())},
}


class YamlError(OrcError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


class YamlReader:
    """Mappings, lists and scalars in block or flow style; no anchors, tags or second document."""

    DEPTH = 32
    ESCAPES: ClassVar[dict[str, str]] = dict(
        zip('0abt\tnvfre "/\\N_LP', '\0\a\b\t\t\n\v\f\r\x1b "/\\\x85\xa0\u2028\u2029')
    )

    @staticmethod
    @functools.cache
    def compiled() -> dict[str, re.Pattern[str]]:
        quoted = r""""[^"\\]*(?:\\[\s\S][^"\\]*)*"|'[^']*(?:''[^']*)*'"""
        bare_key = r"""[^\s"'\[\]{}#&*!|>%@`](?:(?! #).){0,1023}?"""
        patterns = {
            # What orc itself writes takes one match a line.
            "simple": r'([A-Za-z0-9_][\w-]*): (?:"([^"\\]*)"|([\w.-]+))$',
            "key": rf"({quoted}|{bare_key}) {{0,99}}:(?:[ \t]+|$)",
            "quoted": quoted,
            "token": rf"\s+|#.*|[\[\]{{}},:]|{quoted}|(?:[^\s\[\]{{}},:]+|:(?=[^\s,\]}}])| (?!#))+",
            "int": r"[-+]?(?:0|[1-9][0-9]{0,30})$",
            "float": r"(?:[-+]?[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][-+][0-9]+)?$",
        }
        return {name: re.compile(pattern) for name, pattern in patterns.items()}

    def __init__(self, text: str) -> None:
        self.lines = text.split("\n")
        self.at = 0
        self.patterns = self.compiled()
        self.key_lines: dict[tuple[str, ...], int] = {}
        self.typed: dict[tuple[str, ...], str] = {}  # bare scalars, before `No` became false

    def fail(self, cause: str) -> YamlError:
        return YamlError(min(self.at + 1, len(self.lines)), cause)

    def document(self) -> Any:
        if self.next_indent() < 0 and self.at < len(self.lines) and "-" in self.lines[self.at][:1]:
            self.at += 1
        value = self.block(0, ())
        if self.next_indent() < 0:
            self.at += 1
        if self.next_indent() >= 0:
            raise self.fail("this line does not belong to what is above it; check its indentation")
        return value

    def next_indent(self) -> int:
        """Pass blank lines and comments. The next line's indentation, or -1 at a document's end."""
        while self.at < len(self.lines):
            line = self.lines[self.at]
            text = line.lstrip(" ")
            if text and text[0] not in "#\t-.":
                return len(line) - len(text)
            if text.strip()[:1] not in ("", "#"):
                if text[0] == "\t":
                    raise self.fail("a tab indents this line; use spaces")
                if line.split(" ")[0] in ("---", "..."):
                    return -1
                return len(line) - len(text)
            self.at += 1
        return -1

    def is_item(self, indent: int) -> bool:
        return self.lines[self.at][indent : indent + 2] in ("- ", "-")

    def block(self, least: int, path: tuple[str, ...]) -> Any:
        indent = self.next_indent()
        if indent < least:
            return None
        if len(path) > self.DEPTH:
            raise self.fail(f"nested deeper than the limit of {self.DEPTH} levels")
        if self.is_item(indent):
            items: list[Any] = []
            while self.next_indent() == indent and self.is_item(indent):
                self.lines[self.at] = " " * (indent + 1) + self.lines[self.at][indent + 1 :]
                items.append(self.block(indent + 1, (*path, str(len(items)))))
            return items
        if self.patterns["key"].match(self.lines[self.at], indent):
            return self.mapping(indent, path)
        return self.value(self.lines[self.at][indent:], least - 1, path)

    def mapping(self, indent: int, path: tuple[str, ...]) -> Json:
        result: Json = {}
        simple = self.patterns["simple"].match
        following = indent
        while following == indent:
            line = self.lines[self.at]
            short = simple(line, indent)
            match = short or self.patterns["key"].match(line, indent)
            if not match or (not short and self.is_item(indent)):
                raise self.fail("expected `name: value`")
            key = self.unquote(match[1]) if match[1][0] in "\"'" else match[1]
            if key in result:
                raise self.fail(f"`{one_line(key)}` is given twice")
            self.key_lines[(*path, key)] = self.at + 1
            start = self.at
            if short:
                self.at += 1
                following = self.next_indent()
                if following <= indent:
                    bare = short[2] is None
                    result[key] = self.plain(short[3], (*path, key)) if bare else short[2]
                    continue
                self.at = start
            rest = line[match.end(1) + 2 :] if short else line[match.end() :]
            if rest[:1] in ("", "#"):
                self.at += 1
                level_list = self.next_indent() == indent and self.is_item(indent)
                result[key] = self.block(indent + (not level_list), (*path, key))
            else:
                result[key] = self.value(rest, indent, (*path, key))
            following = self.next_indent()
        if following > indent:
            raise self.fail("this line is indented more than the one above it")
        return result

    def value(self, first: str, indent: int, path: tuple[str, ...]) -> Any:
        """The scalar or flow collection that starts with `first` and goes on in deeper lines."""
        end = self.at + 1
        while end < len(self.lines):
            line = self.lines[end]
            closes = first[0] in "[{" and line.lstrip()[:1] in ("]", "}")
            if line[: indent + 1].strip(" \t") and not closes:
                break
            end += 1
        more = self.lines[self.at + 1 : end]
        text = "\n".join([first, *more])
        if first[0] in "|>":
            value: Any = self.block_scalar(first, more, indent)
        elif first[0] in "[{\"'":
            tokens = self.tokens(text)
            value = self.flow(tokens, len(path))
            if tokens:
                raise self.fail("unexpected text after the closing quote or bracket")
        else:
            text = re.sub(r"(?m)(?:^|[ \t])#.*", "", text).strip()
            problem = re.search(r":(?:\s|$)", text)
            if problem:
                self.at += text.count("\n", 0, problem.start())
                raise self.fail("unexpected `:`; check the indentation, or put the value in quotes")
            value = self.plain(self.unfold(text), path)
        self.at = end
        return value

    def block_scalar(self, header: str, lines: list[str], indent: int) -> str:
        match = re.fullmatch(r"([|>])([-+]?)([1-9]?)([-+]?)\s*(?:#.*)?", header)
        if not match:
            raise self.fail("text follows `|` or `>` on the same line; put the value in quotes")
        first = next((line for line in lines if line.strip()), "")
        margin = max(indent, 0) + int(match[3]) if match[3] else len(first) - len(first.lstrip(" "))
        for offset, line in enumerate(lines, 1):
            if line[:margin].strip()[:1] not in ("", "#"):
                raise YamlError(self.at + offset + 1, "indented less than the text above it")
        text = "".join(line[margin:] + "\n" for line in lines if not line[:margin].strip())
        if match[1] == ">":
            text = re.sub(r"(?m)^(\S.*)\n(\n*)(?=\S)", lambda m: m[1] + (m[2] or " "), text)
        chomp = match[2] + match[4]
        body = text.rstrip("\n")
        if chomp == "+":
            return text
        if chomp == "-" or not body:
            return body
        return body + "\n"

    def tokens(self, text: str) -> list[str]:
        """The tokens of a flow value, last first."""
        found = (token.strip() for token in self.patterns["token"].findall(text))
        return [token for token in found if token and token[0] != "#"][::-1]

    def flow(self, tokens: list[str], depth: int) -> Any:
        if depth > self.DEPTH:
            raise self.fail(f"nested deeper than the limit of {self.DEPTH} levels")
        token = tokens.pop() if tokens else ","
        if token in ("]", "}", ",", ":"):
            raise self.fail("a value is missing, or a bracket is not closed")
        if token not in ("[", "{"):
            if token[0] in "\"'":
                return self.unquote(token)
            return self.plain(token)
        closing = "]" if token == "[" else "}"
        items = []
        while tokens[-1:] != [closing]:
            item = self.flow(tokens, depth + 1)
            if token == "{":
                if not tokens or tokens.pop() != ":":
                    raise self.fail("expected `name: value` inside the braces")
                item = (str(item), self.flow(tokens, depth + 1))
            items.append(item)
            if tokens[-1:] != [closing] and (not tokens or tokens.pop() != ","):
                raise self.fail(f"expected `,` or `{closing}`")
        tokens.pop()
        if token == "[":
            return items
        return dict(items)

    def unfold(self, text: str) -> str:
        """One line break inside a scalar is a space; more are kept, less one."""
        if "\n" not in text:
            return text
        first, *middle, last = text.split("\n")
        lines = [first.rstrip(" \t"), *(line.strip(" \t") for line in middle), last.lstrip(" \t")]
        return re.sub(r"\n(\n*)", lambda m: m[1] or " ", "\n".join(lines))

    def unquote(self, token: str) -> str:
        if not self.patterns["quoted"].fullmatch(token):
            raise self.fail("a quote is not closed")
        if token[0] == "'":
            return self.unfold(token[1:-1]).replace("''", "'")

        def unescape(match: re.Match[str]) -> str:
            code = match[1]
            if len(code) > 1 and int(code[1:], 16) <= sys.maxunicode:
                return chr(int(code[1:], 16))
            if code not in self.ESCAPES:
                raise self.fail(f"unknown escape \\{one_line(code)}; write \\\\ for a backslash")
            return self.ESCAPES[code]

        text = self.unfold(re.sub(r"(\\.)|\\\n[ \t]*", lambda m: m[1] or "", token[1:-1]))
        text = re.sub(r"(?s)\\(x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8}|.)", unescape, text)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")  # pairs

    def plain(self, text: str, path: tuple[str, ...] = ()) -> Any:
        self.typed[path] = text
        if text in YAML_CONSTANTS:
            return YAML_CONSTANTS[text]
        if text[0] in "%@`":
            raise self.fail(f"a bare value cannot begin with {text[0]}; put the value in quotes")
        if text[0] in "&*!":
            raise self.fail("anchors, aliases and tags are not supported; put the value in quotes")
        if self.patterns["int"].match(text):
            return int(text)
        if self.patterns["float"].match(text):
            return float(text)
        return text


def yaml_scalar(value: Any) -> str:
    if isinstance(value, float):
        text = repr(max(min(value, sys.float_info.max), -sys.float_info.max))
        if "." in text:  # YAML 1.1 needs the dot
            return text
        return text.replace("e", ".0e")
    if not isinstance(value, str):
        return json.dumps(value)
    # Bare only where no YAML version could read it as anything but text.
    bare = r"[A-Za-z][A-Za-z0-9_-]+|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    if re.fullmatch(bare, value) and value.lower() not in YAML_CONSTANTS:
        return value
    unprintable = "[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]"
    text = json.dumps(value, ensure_ascii=False)
    return re.sub(unprintable, lambda match: f"\\u{ord(match[0]):04x}", text)


def yaml_lines(value: Any) -> list[str]:
    if not value or not isinstance(value, (dict, list)):
        return [yaml_scalar(value)]
    lines = []
    if isinstance(value, list):
        for first, *rest in map(yaml_lines, value):
            lines += [f"- {first}", *(f"  {line}" for line in rest)]
        return lines
    for key, item in value.items():
        if item and isinstance(item, (dict, list)):
            lines += [f"{yaml_scalar(key)}:", *(f"  {line}" for line in yaml_lines(item))]
        else:
            lines.append(f"{yaml_scalar(key)}: {yaml_scalar(item)}")
    return lines


# ==== The Model room ==============================================================================

# Checks ###########################################################################################

PHASES = {
    "trivial": ("implement",),
    "small": ("spec", "implement", "test"),
    "medium": ("spec", "implement", "test", "docs"),
    "large": ("spec", "implement", "test", "docs", "review"),
}
PERMISSION_MODES = (
    "acceptEdits",
    "auto",
    "bypassPermissions",
    "default",
    "dontAsk",
    "manual",
    "plan",
)
# Any stopped task can be started, queued, or rewound (to created, paused or completed).
FROM_STOPPED = ("running", "queued", "created", "paused", "completed", "failed")
TRANSITIONS = {
    "created": FROM_STOPPED,
    "queued": FROM_STOPPED,
    "running": ("queued", "paused", "interrupted", "blocked", "failed", "completed"),
    "paused": FROM_STOPPED,
    "interrupted": FROM_STOPPED,
    "blocked": FROM_STOPPED,
    "failed": FROM_STOPPED,
    "completed": ("running", "created", "paused"),
}


def is_uuid(text: str) -> bool:
    """Told without a pattern, which would be compiled at each start."""
    has_shape = len(text) == 36 and text[8:24:5] == "----" and text.count("-") == 4
    return has_shape and not text.strip("0123456789abcdefABCDEF-")


def task_name(text: str) -> str | None:
    """`TASK-001` for `TASK-001`, `task-1` and `1`."""
    number = text.strip().lower()
    if number.startswith("task"):
        number = number[4:].removeprefix("-")
    if number.isascii() and number.isdigit() and len(number) <= 9:
        return f"TASK-{int(number):03}"
    return None


class As:
    """Each gives a value in its proper form, or raises ValueError with what it expected."""

    NAMED_ID = r"(?a)[a-z]+_\w{8,80}"  # of a conversation, where that is no UUID
    MESSAGE_LIMIT = 64 * KB

    @staticmethod
    def option(name: str, check: Callable[[Any], T], value: Any) -> T:
        """A checked value, or an error for the person that names the option."""
        try:
            return check(value)
        except ValueError as error:
            raise OrcError(f"{name.replace('_', '-')} should be {error}.", "usage", name) from None

    @staticmethod
    def message(name: str, value: Any) -> str:
        """An option that is a title or a message."""
        if not isinstance(value, str) or not 0 < len(value.strip()) <= As.MESSAGE_LIMIT:
            wanted = f"{name} should be text of 1 to {As.MESSAGE_LIMIT:,} characters."
            raise OrcError(f"{wanted} Longer text goes in a spec file.", "usage", name)
        return value.strip()

    @staticmethod
    def text(value: Any) -> str:
        if isinstance(value, (dict, list)):
            raise ValueError("text")
        return str(value)

    @staticmethod
    def matching(value: Any, pattern: str, expected: str) -> str:
        if not re.fullmatch(pattern, As.text(value)) or not is_os_text(str(value)):
            raise ValueError(expected)
        return str(value)

    @staticmethod
    def choice(choices: Iterable[str]) -> Callable[[Any], str]:
        def check(value: Any) -> str:
            for choice in choices:
                if choice.lower() == str(value).strip().lower():
                    return choice
            raise ValueError("one of " + ", ".join(choices))

        return check

    @staticmethod
    def number(
        value: Any, kind: Callable[[str], Any], least: float, most: float, expected: str
    ) -> Any:
        with contextlib.suppress(ValueError):
            if least <= kind(str(value)) <= most:
                return kind(str(value))
        raise ValueError(expected)

    @staticmethod
    def count(value: Any) -> int:
        return int(As.number(value, int, 0, 1e19, "a whole number"))

    @staticmethod
    def offset(value: Any) -> int:
        return int(As.number(value, int, 0, 2**50, "a whole number"))

    @staticmethod
    def port(value: Any) -> int:
        return int(As.number(value, int, 0, 65535, "a port, from 0 to 65535"))

    @staticmethod
    def positive(value: Any) -> int:
        return int(As.number(value, int, 1, 1e19, "a whole number above 0"))

    @staticmethod
    def amount(value: Any) -> float:
        return float(As.number(value, float, 0, 1e19, "a number, such as 2.50"))

    @staticmethod
    def positive_amount(value: Any) -> float:
        return float(As.number(value, float, 1e-9, 1e19, "a number above 0, such as 2.50"))

    @staticmethod
    def flag(value: Any) -> bool:
        flag = YAML_CONSTANTS.get(str(value).lower())
        if not isinstance(flag, bool):
            raise ValueError("true or false")
        return flag

    @staticmethod
    def time(value: Any) -> str:
        seconds = parse_time(value)
        if seconds is None:
            raise ValueError("a time with the year first, such as 2026-01-10T14:30:00Z")
        return timestamp(seconds)

    @staticmethod
    def conversation(value: Any) -> str:
        if is_uuid(str(value)):
            return str(value).lower()
        return As.matching(value, As.NAMED_ID, "a conversation id, such as a UUID")

    @staticmethod
    def agent(value: Any) -> str:
        return As.matching(str(value).strip().lower(), "[a-z]+", "an agent's name")

    @staticmethod
    def several(check: Callable[[Any], T]) -> Callable[[Any], list[T]]:
        return lambda value: list(map(check, value if isinstance(value, list) else [value]))

    @staticmethod
    def mapping(check: Callable[[Any], T]) -> Callable[[Any], dict[str, T]]:
        def check_all(value: Any) -> dict[str, T]:
            if not isinstance(value, dict):
                raise ValueError("lines of `name: value`")
            return {key: check(item) for key, item in value.items() if item is not None}

        return check_all

    @staticmethod
    def phase(value: Any) -> str:
        return As.choice(PHASES["large"])(value)

    @staticmethod
    def commit(value: Any) -> str:
        return As.matching(value, r"[0-9a-f]{40,64}", "a commit's full hash")

    @staticmethod
    def path(value: Any) -> str:
        return As.matching(value, r"(?s).{0,4096}", "a path")

    @staticmethod
    def subfolder(value: Any) -> str:
        inside = r"(?s)(?!/|(?:.*/)?\.\.(?:/|$)).{1,4096}"
        return As.matching(value, inside, "a path inside the worktree")

    @staticmethod
    def command(value: Any) -> str:
        return As.matching(value, r"(?s).{0,8192}", "a shell command of up to 8,192 characters")

    @staticmethod
    def branch(value: Any) -> str:
        return As.matching(value, r"[^-\s][^\s]*", "a branch name")

    @staticmethod
    def model(value: Any) -> str:
        return As.matching(value, r"\w\S*", "a model's name")

    @staticmethod
    def worktree(value: Any) -> str:
        return As.matching(value, r"\w[^/\0]*", "a worktree's name")

    @staticmethod
    def tools(value: Any) -> list[str]:
        pattern = r"[A-Za-z](?:\w*__[\w*-]*|(?<=[A-Z])\w*)(?:[(, ].*)?"
        expected = "tool names, such as WebFetch, or for a command 'Bash(npm test:*)'"
        return As.several(lambda rules: As.matching(rules, pattern, expected))(value)

    @staticmethod
    def new_tools(value: Any) -> list[str]:
        """Stricter than what a stored task may have: an open bracket swallows the later rules."""
        if any(rules.count("(") > rules.count(")") for rules in As.tools(value)):
            raise ValueError("rules whose brackets are closed, such as 'Bash(npm test:*)'")
        return As.tools(value)

    @staticmethod
    def checkpoint(value: Any) -> Json:
        try:
            return {
                **value,
                "number": As.count(value["number"]),
                "commit": As.commit(value["commit"]),
                "label": As.text(value["label"]),
                "time": As.time(value["time"]),
                "phase": As.phase(value["phase"]),
                "finished": As.several(As.phase)(value["finished"]),
                "iteration": As.count(value["iteration"]),
                "session": value["session"] and As.conversation(value["session"]),
            }
        except (KeyError, TypeError):
            raise ValueError("checkpoints as orc writes them") from None


# Tasks ############################################################################################


class Field(Record):
    """All that is known of one attribute of a task. Its traits are any of:

    always   it is written even when it has its default
    option   `orc new` and the API set it
    config   `git config orc.NAME` gives its default
    offered  an archive only offers it
    shown    `orc show --json` has it under the attribute's name
    bulky    a row does without it
    """

    path: tuple[str, ...]  # in state.yaml
    check: Callable[[Any], Any]
    traits: list[str]
    default: Any


def field(path: str, check: Callable[[Any], Any], traits: str = "", default: Any = None) -> Any:
    return Field(tuple(path.split(".")), check, traits.split(), default)


class Task:
    """What state.yaml holds. `document` keeps the fields that this version does not know."""

    VERSION = 1

    title: str = field("title", As.text, "always shown", "")
    weight: str = field("weight", As.choice(PHASES), "always option shown", "small")
    phase: str = field("current_phase", As.phase, "always shown", "")
    status: str = field("status", As.choice(TRANSITIONS), "always shown", "created")
    reason: str | None = field("reason", As.text, "shown")  # why it stopped
    created_at: str | None = field("created_at", As.time, "shown")
    updated_at: str | None = field("updated_at", As.time, "shown")
    directory: str = field("directory", As.path, "", "")
    specs: list[str] = field("spec_files", As.several(As.path), "", [])
    # With none it is the default agent's. `agents` are those that may take over, in order.
    agent: str | None = field("agent", As.agent)
    agents: list[str] = field("agents", As.several(As.agent), "shown", [])
    speakers: dict[str, str] = field("conversation_agents", As.mapping(As.agent), "", {})
    limits: dict[str, str] = field("usage_limits", As.mapping(As.time), "", {})  # each one's end
    model: str | None = field("model", As.model, "option config shown")
    permission_mode: str = field(
        "permission_mode", As.choice(PERMISSION_MODES), "option offered shown", "acceptEdits"
    )
    allow: list[str] = field("allow", As.tools, "option config offered shown", [])
    # What `allow` would need for the denied calls; and the very commands, where that is all of
    # Bash.
    needs: list[str] = field("needs", As.tools, "shown", [])
    needs_exactly: list[str] = field("needs_exactly", As.tools, "shown", [])
    setup: str | None = field("task_commands.setup", As.command, "option config offered shown")
    verify: str | None = field("task_commands.verify", As.command, "option config offered shown")
    notify: str | None = field("task_commands.notify", As.command, "option config offered shown")
    # Whether `setup` has succeeded in its present folder, and `verify` since the last turn.
    is_set_up: bool = field("task_commands.is_set_up", As.flag, "", False)
    passed: bool = field("task_commands.passed", As.flag, "", False)
    max_iterations: int = field("max_iterations", As.positive, "option shown", 30)
    budget: float | None = field("budget_usd", As.positive_amount, "option")
    budget_from: float = field("budget_from_usd", As.amount, "", 0.0)  # the cost when it was set
    isolated: bool = field("worktree", As.flag, "always", False)
    worktree: str | None = field("worktree_name", As.worktree, "shown")
    origin: str | None = field("git.origin", As.path)  # where it began, once its worktree exists
    subfolder: str = field("git.subfolder", As.subfolder, "", "")  # of its worktree; it works there
    branch: str | None = field("git.branch", As.branch, "shown")
    base_branch: str | None = field("git.base_branch", As.branch, "shown")
    base_commit: str | None = field("git.base_commit", As.commit)
    merged: str | None = field("git.merged", As.commit)
    merged_from: str | None = field("git.merged_from", As.commit)  # the merge base of that merge
    conflict: str | None = field("git.conflict", As.commit)  # what it could not be merged into
    breaks_base: bool = field("git.breaks_base", As.flag, "", False)  # its merge failed the check
    resolving: bool = field("git.resolving", As.flag, "", False)  # a merge that orc has begun
    snapshot: str | None = field("git.snapshot", As.commit)  # the files as orc last saw them
    queue_order: int | None = field("queue.order", As.count, "shown")  # also while it runs
    not_before: str | None = field("queue.not_before", As.time, "shown")
    session_id: str | None = field("session.id", As.conversation, "always shown")
    started_at: str | None = field("session.started_at", As.time, "always")
    last_activity: str | None = field("session.last_activity", As.time, "always")
    paused_at: str | None = field("session.paused_at", As.time, "always shown")
    iteration: int = field("session.iterations", As.count, "always shown", 0)
    # Whether this conversation has answered the phase's full prompt.
    briefed: bool = field("session.briefed", As.flag, "", True)
    # Whether it ran before, though its conversation's id is unknown.
    adopt_latest: bool = field("session.adopt_latest", As.flag, "", False)
    phase_sessions: dict[str, str] = field(
        "phase_sessions", As.mapping(As.text), "always shown", {}
    )
    finished: list[str] = field("finished_phases", As.several(As.phase), "", [])
    summaries: dict[str, str] = field("summaries", As.mapping(As.text), "shown bulky", {})
    costs: dict[str, float] = field("conversations", As.mapping(As.amount), "", {})  # of each
    last_prompt: str | None = field("resume_context.last_prompt", As.text, "always bulky")
    last_summary: str | None = field(
        "resume_context.last_response_summary", As.text, "always bulky"
    )
    # What the agent has yet to be told: a message, and of a rewind.
    pending: str | None = field("resume_context.pending_action", As.text, "always bulky")
    undone: str | None = field("resume_context.undone", As.text, "bulky")
    imported_from: str | None = field("imported_from", As.text)
    # Commands and permissions that are not in force.
    offered: dict[str, list[str]] = field("offered", As.mapping(As.several(As.text)), "shown", {})
    checkpoints: list[Json] = field("checkpoints", As.several(As.checkpoint), "shown bulky", [])

    @staticmethod
    @functools.cache
    def fields(trait: str = "") -> dict[str, Field]:
        """By attribute; with a trait, only those that have it."""
        every = {name: each for name, each in vars(Task).items() if isinstance(each, Field)}
        return {name: each for name, each in every.items() if not trait or trait in each.traits}

    def __init__(self, name: str, directory: str) -> None:
        for attribute, each in self.fields().items():
            fresh = isinstance(each.default, (list, dict))
            setattr(self, attribute, each.default.copy() if fresh else each.default)
        self.id = name
        self.title = name
        self.directory = directory
        self.document: Json = {}
        self.remarks: list[str] = []  # about keys of a hand-edited state that were passed over

    @property
    def phases(self) -> tuple[str, ...]:
        """The weight's phases, and the current one if a hand-written state names another."""
        return tuple(p for p in PHASES["large"] if p in PHASES[self.weight] or p == self.phase)

    @property
    def folder(self) -> str:
        """Where the agent works."""
        if self.origin and self.subfolder:
            return f"{self.directory}/{self.subfolder}"
        return self.directory

    @property
    def is_reported(self) -> bool:
        """Whether the agent has said of the last phase that it is complete."""
        return self.phase == self.phases[-1] and self.phase in self.finished

    @property
    def is_done(self) -> bool:
        return self.is_reported and (self.passed or not self.verify)

    @property
    def closing_summary(self) -> str | None:
        if self.is_reported:
            return self.summaries.get(self.phase)
        return self.last_summary

    @property
    def cost(self) -> float:
        return round(float(sum(self.costs.values())), 6)

    @property
    def budget_left(self) -> float:
        if self.budget:
            return self.budget_from + self.budget - self.cost
        return float("inf")

    @property
    def awaits_worktree(self) -> bool:
        """Whether it is to have a worktree that the client has not made yet."""
        return self.isolated and not self.origin

    @property
    def conversations(self) -> list[str]:
        """Every conversation that it has had, the current one first."""
        ids = dict.fromkeys([self.session_id or "", *self.costs, *self.phase_sessions.values()])
        return [name for name in ids if is_uuid(name) or re.fullmatch(As.NAMED_ID, name)]

    @property
    def present_model(self) -> str | None:
        """`model` is one of the first agent's."""
        if self.agents and self.agent != self.agents[0]:
            return None
        return self.model

    @property
    def outlasts_limits(self) -> bool:
        """Whether at a usage limit it waits or changes its agent, and does not fail."""
        return self.queue_order is not None or len(self.agents) > 1

    @property
    def rewindable(self) -> list[Json]:
        """Its checkpoints, less those of a worktree that was cleaned away."""
        return [each for each in self.checkpoints if not each.get("cleaned")]

    def checkpoint_ref(self, checkpoint: Json) -> str:
        # The hash in the name: refs outlive a deleted .orc/, whose task numbers then start again.
        return f"refs/orc/{self.id}/{checkpoint['number']}-{checkpoint['commit'][:8]}"

    @staticmethod
    def checkpoint_name(checkpoint: Json) -> str:
        """A task with follow-ups has many of one label."""
        if checkpoint["iteration"] > 1:
            return f"{checkpoint['label']}, iteration {checkpoint['iteration']}"
        return str(checkpoint["label"])

    @property
    def is_merged(self) -> bool:
        """While it runs, that is open: a checkpoint with other files ends it."""
        return bool(self.merged) and self.status not in ("running", "interrupted")

    @property
    def is_asking(self) -> bool:
        """Whether it is blocked by its agent's question."""
        is_quoted = bool(self.reason) and (self.reason or "")[:1000] in (self.last_summary or "")
        return self.status == "blocked" and is_quoted

    @property
    def grants(self) -> dict[str, list[str]]:
        """Ways to allow what was denied, by their names. The narrowest comes first."""
        narrow = self.needs
        ways = {}
        if "Bash" in self.needs:
            others = [rule for rule in self.needs if rule != "Bash"]
            narrow = self.needs_exactly and [*self.needs_exactly, *others]
        if narrow:
            ways[f"Allow {', '.join(narrow)}"] = narrow
        if "Bash" in self.needs:
            ways["Allow every command"] = self.needs
        return ways

    @property
    def resume_flags(self) -> list[str]:
        """What `orc resume` needs to get it going."""
        flags = []
        if self.needs:
            flags += ["--allow", ",".join(self.needs)]
        if self.is_asking:
            flags += ["--message", "ANSWER"]
        elif self.status == "completed" and not self.needs:
            flags += ["--message", "TEXT"]
        return flags

    def move_to(self, status: str, reason: str | None = None) -> None:
        if status != self.status and status not in TRANSITIONS[self.status]:
            raise OrcError(f"{self.id} is {self.status}, so it cannot become {status}.", "busy")
        self.status = status
        self.reason = reason
        self.paused_at = timestamp() if status == "paused" else None
        if status != "queued":
            self.not_before = None
        if status not in ("queued", "running", "interrupted"):
            self.queue_order = None

    def use_conversation(self, session_id: str, *, briefed: bool) -> None:
        self.session_id = self.phase_sessions[self.phase] = session_id
        self.costs.setdefault(session_id, 0.0)
        if self.agent:
            self.speakers[session_id] = self.agent
        self.started_at = timestamp()
        self.briefed = briefed
        self.adopt_latest = False

    def start_afresh(self) -> None:
        self.use_conversation(new_conversation_id(), briefed=False)

    def drop_unused_conversation(self) -> None:
        """The id that it had ready, where the client has chosen another."""
        if not self.briefed:
            self.costs.pop(self.session_id or "", None)
            self.speakers.pop(self.session_id or "", None)

    def enter_next_phase(self) -> None:
        self.phase = self.phases[self.phases.index(self.phase) + 1]
        self.iteration = 0
        self.last_summary = None

    def tell(self, message: str) -> None:
        self.pending = f"{self.pending}\n\n{message}" if self.pending else message

    def rewind_to(self, checkpoint: Json) -> None:
        self.snapshot = checkpoint["commit"]
        self.merged = None
        self.passed = checkpoint.get("passed") is True
        self.is_set_up = self.is_set_up and checkpoint["label"] != "start"
        self.phase = checkpoint["phase"]
        self.finished = list(checkpoint["finished"])
        self.iteration = checkpoint["iteration"]
        self.session_id = checkpoint["session"]
        self.briefed = bool(self.session_id)
        self.adopt_latest = False
        self.last_summary = None
        self.phase_sessions.pop(self.phase, None)
        if self.session_id:
            self.phase_sessions[self.phase] = self.session_id
            self.agent = self.speakers.get(self.session_id)
        self.undone = None
        self.conflict = None
        self.breaks_base = False
        stopped = "paused" if self.session_id else "created"
        self.move_to("completed" if self.is_done else stopped)
        if checkpoint.get("status") in ("blocked", "failed"):  # as it was before an earlier rewind
            self.status = checkpoint["status"]
            self.reason = member(checkpoint, "reason", str) or None

    def name_worktree(self) -> None:
        """Never a name used before: the client would reset its branch and drop the commits."""
        self.worktree = f"{self.id.lower()}-{os.urandom(3).hex()}"

    @classmethod
    def parse(cls, text: str, name: str, directory: str) -> Task:
        reader = YamlReader(text)
        document = reader.document()
        if not isinstance(document, dict) or not document:
            raise YamlError(1, "expected lines of `name: value`")
        version = document.get("version")
        if version not in (None, cls.VERSION, str(cls.VERSION)):
            cause = f"there is no version {one_line(str(version))[:20]}; write `version: 1`"
            if re.fullmatch(r"\d{1,9}", str(version)) and int(str(version)) > cls.VERSION:
                cause = "its format is newer than this orc; upgrade orc"
            raise YamlError(reader.key_lines.get(("version",), 1), cause)
        task = cls(name, directory)
        task.document = document
        task.remarks = cls.respell(reader, document)
        for attribute, each in cls.fields().items():
            path = each.path
            value = document.get(path[0])
            try:
                if len(path) == 2 and value is not None:
                    if not isinstance(value, dict):
                        path = path[:1]
                        raise ValueError("indented lines of `name: value`")
                    value = value.get(path[1])
                if isinstance(value, (int, float)):  # `title: 1.10` is text
                    value = reader.typed.get(path, value)
                if value is not None and value != "":
                    setattr(task, attribute, each.check(value))
            except ValueError as error:
                line = reader.key_lines.get(path, 1)
                raise YamlError(line, f"`{'.'.join(path)}` should be {error}") from None
        task.phase = task.phase or task.phases[-1 if task.status == "completed" else 0]
        if not task.session_id and task.status not in ("created", "queued"):
            with contextlib.suppress(ValueError):
                task.session_id = As.conversation(task.phase_sessions.get(task.phase))
            task.adopt_latest = not task.session_id
        return task

    @staticmethod
    def respell(reader: YamlReader, document: Json) -> list[str]:
        """Move keys as people type them, such as `Status` or `budget`, to where they belong.

        Gives a remark on each that had to stay, since its place was taken.
        """
        checks = {each.path: each.check for each in Task.fields().values()}
        tops = {path[0]: path[:1] for path in checks}
        aliases = {path[-1]: path for path in checks}
        aliases.update(
            budget=("budget_usd",), phase=("current_phase",), session_id=("session", "id")
        )
        remarks = []

        def spelling(key: str) -> str:
            return key.lower().replace("-", "_").replace(" ", "_")

        def move(holder: Json, old: tuple[str, ...], new: tuple[str, ...]) -> None:
            target = document
            if len(new) == 2:
                target = document[new[0]] = document.get(new[0]) or {}
            if not isinstance(target, dict) or target.get(new[-1]) is not None:
                said = f"`{'.'.join(old)}` is ignored, since `{'.'.join(new)}` is set. Remove one."
                remarks.append(f"state.yaml, line {reader.key_lines.get(old, 1)}: {said}")
                return
            target[new[-1]] = holder.pop(old[-1])
            tables: list[dict[tuple[str, ...], Any]] = [reader.key_lines, reader.typed]
            for table in tables:
                table.update(
                    {new + p[len(old) :]: v for p, v in table.items() if p[: len(old)] == old}
                )

        for key in [key for key in document if key not in tops]:
            new = tops.get(spelling(key)) or aliases.get(spelling(key))
            with contextlib.suppress(ValueError):  # then it is another program's key
                if new and new in checks:
                    checks[new](document[key])
                if new and (new in checks or isinstance(document[key], dict)):
                    move(document, (key,), new)
        for top in (top for top in tops if (top,) not in checks):
            for key in list(member(document, top, dict)):
                if (top, key) not in checks and (top, spelling(key)) in checks:
                    move(document[top], (top, key), (top, spelling(key)))
        known = (key for key in document if key not in tops and spelling(key) in {*tops, "budget"})
        named = "".join(remarks)
        return remarks + [
            f"state.yaml, line {reader.key_lines.get((key,), 1)}: `"
            f"{key}` is ignored; check its value."
            for key in known
            if f"`{key}`" not in named
        ]

    def dump(self, **replaced: Any) -> str:
        """Its file's text, with those values in the place of its own."""
        document = {"version": self.VERSION, "task_id": self.id, **self.document}
        for attribute, each in self.fields().items():
            holder = document
            value = replaced.get(attribute, getattr(self, attribute))
            if len(each.path) == 2:
                holder = dict(document.get(each.path[0]) or {})
                document[each.path[0]] = holder
            if "always" in each.traits or value != each.default:
                holder[each.path[-1]] = value
            else:
                holder.pop(each.path[-1], None)
        optional = ("git", "queue", "task_commands")
        kept = {key: value for key, value in document.items() if value or key not in optional}
        return "\n".join(yaml_lines(kept)) + "\n"


def new_conversation_id(seed: bytes = b"") -> str:
    digits = (seed or os.urandom(16))[:16].hex()
    variant = "89ab"[int(digits[16], 16) % 4]
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-{variant}{digits[17:20]}-{digits[20:]}"


# Conversations ####################################################################################

RUNNING = "Session is currently running"
PERHAPS_OPEN = "Session is perhaps open in a client that does not tell which one it has"
if TYPE_CHECKING:
    Depth = Literal[
        "speech", "log", "deep"
    ]  # what was said; with tools; with thinking and subagents
    Path = tuple[Union[str, int], ...]  # to a value inside a record


class Ref(Record):
    """Where one conversation is stored."""

    agent: str
    id: str  # or its start, where the client's file names have no more
    location: str
    stamp: tuple[Any, ...]  # changes whenever the conversation does; a file's begins with its own
    shelved: bool = False  # whether only orc's copy has all of it
    alias: str = ""  # the id of a copy that its conversation has left behind


class Session(Record):
    """One row of `orc list`: something that can be resumed, or the reason why it cannot."""

    id: str
    kind: str  # task, orbital or queue; for a conversation, its agent's `kind`
    name: str
    agent: str
    created_at: str
    updated_at: str
    session_id: str | None = None
    directory: str | None = None
    worktree: str | None = None
    branch: str | None = None
    project: str | None = None
    reason: str | None = None
    remedies: tuple[str, ...] = ()  # keys of Picker.REMEDIES
    warning: str | None = None
    source: str = ""  # the file that it was read from
    specs: tuple[str, ...] = ()
    status: str | None = None
    kept: bool = False
    hidden: bool = False
    snippet: str | None = None
    merged: bool = False
    approximate: bool = False  # found by a word near to the one that was asked for
    ref: Ref | None = None
    health: str | None = None  # healthy or damaged, if that is known of it as it is now

    @property
    def is_conversation(self) -> bool:
        return self.kind not in ("task", "orbital", "queue")

    @property
    def caption(self) -> str:
        """Its name within a sentence or a short line."""
        return clip(one_line(self.name[:400]), 60)

    @property
    def is_live(self) -> bool:
        """Then it has a `reason` not to be resumed a second time, but nothing is wrong with it."""
        return (self.reason or "").startswith((RUNNING, PERHAPS_OPEN))

    @property
    def key(self) -> str:
        """Unique across projects, which a task's id is not."""
        if self.is_conversation:
            return self.id
        return f"{self.project}:{self.id}"

    @property
    def address(self) -> str:
        """Its id with its place, which names it from anywhere."""
        home = self.project
        if self.is_conversation:
            home = self.directory
        return f"{home or ''}:{self.id}"

    @property
    def words(self) -> str:
        """What a QUERY is matched against."""
        task = self.id if self.kind == "task" else ""
        return fold(f"{self.name}\n{task}\n{self.branch or ''}\n{self.worktree or ''}\n")

    def mark_damage(self, cause: str) -> None:
        if cause:
            self.health = "damaged"
            self.warning = f"Damaged: {cause} See: {orc_line('check', self.id)}"

    def json_line(self, shared: Callable[[Any], str] = json.dumps) -> str:
        """Spelled out, since a listing has thousands.

        `shared` encodes values that many rows have.
        """
        text = json.encoder.encode_basestring_ascii
        more = ""
        if self.snippet is not None:
            more += f', "snippet": {text(self.snippet)}'
        if self.approximate:
            more += ', "approximate": true'
        return (
            f'{{"id": {text(self.id)}, "kind": {shared(self.kind)}, "name": {text(self.name)},'
            f' "session_id": {text(self.session_id) if self.session_id else "null"},'
            f' "directory": {shared(self.directory)}, "worktree": {shared(self.worktree)},'
            f' "branch": {shared(self.branch)}, "created_at": {text(self.created_at)},'
            f' "updated_at": {text(self.updated_at)}, "reason": {shared(self.reason)},'
            f' "warning": {text(self.warning) if self.warning else "null"},'
            f' "project": {shared(self.project)}, "specs": {shared(tuple(self.specs))},'
            f' "status": {shared(self.status)}, "kept": {shared(self.kept)},'
            f' "hidden": {shared(self.hidden)}, "agent": {shared(self.agent)},'
            f' "health": {shared(self.health)}, "valid": {shared(self.reason is None)}{more}}}'
        )

    def to_json(self) -> Json:
        return dict(json.loads(self.json_line()))

    @staticmethod
    def newest_first(rows: Iterable[Session]) -> list[Session]:
        return sorted(rows, key=lambda row: (row.updated_at, len(row.id), row.id), reverse=True)

    @staticmethod
    def matching(rows: list[Session], query: str, *, folders: bool = False) -> list[Session]:
        """By title, branch and worktree; with `folders`, by their paths too."""
        words = fold(query).split()
        if not words:
            return rows
        texts = (row.words + fold(row.directory or "") * folders for row in rows)
        return [row for row, text in zip(rows, texts) if all(word in text for word in words)]

    @staticmethod
    def named_by(rows: list[Session], query: str) -> list[Session]:
        """A folder's path fits all that is in it, so it counts only when nothing else does."""
        return Session.matching(rows, query) or Session.matching(rows, query, folders=True)


class Summary(Record):
    """What a listing needs of a conversation."""

    id: str
    directory: str | None
    origin: str | None  # the checkout that its worktree was made from
    branch: str | None
    title: str | None  # the user's own
    fallback: str  # the generated title, else the first prompt
    created_at: str
    updated_at: str
    damage: str = ""  # as far as what it was made from shows any
    is_archived: bool = False


class Turn(Record):
    # prompt, command, reply, thinking, tool, result, error or summary; or, for a name that the
    # conversation was given, the field of Summary that it sets: title or fallback
    kind: str
    text: str
    tool: str = ""
    arguments: Any = None
    failed: bool = False
    call: str = ""  # the id that a tool call and its result share
    time: str = ""
    at: int = 0  # its place in the conversation: an offset in a file that only grows, or a count
    abandoned: bool = False  # by a rewind
    is_report: bool = False  # whether the tool call is how an agent ends a task's turn

    @classmethod
    def of_tool(cls, name: str, arguments: Any, call: str = "") -> Turn:
        """Its text is the argument that best says what the call does."""
        names = "command cmd file_path filePath path pattern url query description summary".split()
        texts = (member(arguments, name, str) for name in names)
        gist = next(filter(None, texts), "") or next(strings_in(arguments), "")
        return cls("tool", gist, name, arguments, call=call)

    @property
    def is_speech(self) -> bool:
        return self.kind in ("prompt", "reply") or (self.kind == "command" and " " in self.text)

    @property
    def is_shown(self) -> bool:
        return self.kind not in ("thinking", "summary", "title", "fallback")

    def event(self) -> Json:
        """As an event of a task's log. Only tools' input and output are cut short."""
        event: Json = {"type": self.kind, "text": self.text}
        if self.kind == "tool":
            arguments = self.arguments if isinstance(self.arguments, dict) else {}
            inputs = {key: shortened(value) for key, value in list(arguments.items())[:20]}
            event.update(text=shortened(self.text), tool=self.tool, input=inputs, call=self.call)
        elif self.kind == "result":
            event.update(text=shortened(self.text), failed=self.failed, call=self.call)
        if self.time:
            event["time"] = self.time
        if self.abandoned:
            event["abandoned"] = True
        return event

    def changed_paths(self) -> list[str]:
        """The files that a tool call edits, by any client's tools."""
        patch = "\n".join(strings_in(self.arguments))
        paths = re.findall(r"(?m)^\*\*\* (?:Add|Update|Delete) File: (.+)", patch)
        if re.search("(?i)edit|write|replace", self.tool):
            keys = ("file_path", "filePath", "path", "notebook_path")
            paths += [member(self.arguments, key, str) for key in keys]
        return list(filter(None, paths))

    @staticmethod
    def opening_words(turns: Iterable[Turn]) -> str:
        """The first thing that was typed. A command without arguments counts only if it is all."""
        bare = ""
        for turn in turns:
            if turn.is_speech and turn.kind != "reply":
                return turn.text[:200]
            if turn.kind == "command":
                bare = bare or turn.text[:200]
        return bare

    @staticmethod
    def paired(events: Iterable[Json]) -> Iterator[Json]:
        """Each result right after its own call, though calls made together end in any order."""
        held: list[list[Json]] = []
        waiting: dict[str, list[Json]] = {}
        for event in events:
            call = member(event, "call", str)
            if event["type"] == "result" and call in waiting:
                waiting.pop(call).append(event)
            else:
                held.append([event])
                if event["type"] == "tool" and call:
                    waiting[call] = held[-1]
            if not waiting or event["type"] == "prompt":
                yield from (each for group in held for each in group)
                held = []
                waiting = {}
        yield from (each for group in held for each in group)


class Edit(Record):
    """A new value in the record on one line. With no path, that record just gets its own line.

    A value of bytes takes the place of the whole line. An `at` below zero is in no line.
    """

    at: int
    path: Path
    value: Any

    @staticmethod
    def by_line(edits: Iterable[Edit]) -> dict[int, list[Edit]]:
        found: dict[int, list[Edit]] = {}
        for edit in edits:
            found.setdefault(edit.at, []).append(edit)
        return found


class Finding(Record):
    """Why a client would not load a conversation whole."""

    rule: str
    effect: str  # left_out, refused, unknown, or note for what is most likely in order
    text: str
    turns: int = 0  # that are left out
    remedy: str = ""  # empty if there is none
    edits: Sequence[Edit] = ()
    needs_force: bool = False
    mended: bool = False  # by the repair that gave it, or it would be

    def to_json(self) -> Json:
        return {
            name: getattr(self, name) for name in self.FIELDS if name not in ("edits", "mended")
        }


class Report(Record):
    id: str
    findings: list[Finding]

    @property
    def damage(self) -> str:
        """Its first cause, if there is any."""
        own = (each.text for each in self.findings if each.effect in ("left_out", "refused"))
        return next((text or "Its next prompt would fail." for text in own), "")

    @property
    def health(self) -> str:
        if self.damage:
            return "damaged"
        if any(finding.effect == "unknown" for finding in self.findings):
            return "unknown"
        return "healthy"

    @property
    def mendable(self) -> list[Finding]:
        return [each for each in self.findings if each.remedy and each.effect != "note"]

    @property
    def needs_force(self) -> bool:
        return any(each.needs_force for each in self.mendable)

    def to_json(self) -> Json:
        findings = [finding.to_json() for finding in self.findings]
        return {"id": self.id, "health": self.health, "findings": findings}


class Message(Record):
    """Of a conversation that is retold for another client."""

    role: str  # user or assistant
    text: str


# ==== The Repo room ===============================================================================

# Places ###########################################################################################

WORKTREE_GONE = "Worktree directory not found"
WORKTREE_HOLLOW = "Git no longer knows this worktree"
FOLDER_GONE = "Directory not found"
WORKTREES = "/.claude/worktrees"  # of all tasks, since one client makes its own there
REMAINS = ".orc-remains"  # beside a worktree, until it is rebuilt


class Place(Record):
    """Where a folder lies, as far as git is concerned.

    Read from git's files: a listing has many.
    """

    root: str | None = None  # the repository's main checkout
    checkout: str | None = None  # the top of the working tree that holds the folder
    worktree: str | None = None  # that tree's name, if it is a linked one
    problem: str | None = None

    @classmethod
    def of(cls, directory: str) -> Place:
        problem = None if os.path.isdir(directory) else FOLDER_GONE
        top = directory
        while True:
            parent, _, name = top.rpartition("/")
            private = cls.git_folder(top, bare=False)
            linked = private.rpartition("/")[0].endswith("/worktrees")
            if linked and os.path.isdir(private):
                return cls(cls.main_checkout(real_path(private + "/../..")), top, name, problem)
            if private and not linked:
                return cls(real_path(top), top, None, problem)
            if linked or parent.endswith(WORKTREES):
                home = parent.removesuffix(WORKTREES)
                if home == parent:
                    home = os.path.dirname(os.path.dirname(private)).removesuffix("/.git")
                if len(home) < len(top) and is_within(top, home):
                    home = cls.of(home).root or home
                return cls.lost(home, top)
            if top in ("", "/"):
                return cls(problem=problem)
            top = parent or "/"

    @classmethod
    def lost(cls, root: str, top: str) -> Place:
        """Of a worktree that cannot be used."""
        problem = WORKTREE_HOLLOW if os.path.isdir(top) else WORKTREE_GONE
        return cls(root, top, os.path.basename(top), problem)

    def problem_for(self, task: Task) -> str | None:
        """What is wrong with this place, which is that of the task's directory."""
        half_rebuilt = task.origin and os.path.isdir(task.directory + REMAINS)
        if half_rebuilt or (task.origin and self.checkout != task.directory):
            return Place.lost("", task.directory).problem
        return self.problem

    @staticmethod
    def read_pointer(path: str) -> str:
        """The absolute path that a `.git` or `gitdir` file points to."""
        try:
            target = read_text(path, 8 * KB).strip().removeprefix("gitdir:").strip()
        except (OSError, OrcError):
            return ""
        return composed(
            os.path.normpath(os.path.join(os.path.dirname(path), target.replace("\0", "")))
        )

    @staticmethod
    def is_repository(folder: str) -> bool:
        """By git's own test. An empty `.git`, which a sandbox may leave, is none."""
        return all(os.access(f"{folder}/{name}", os.F_OK) for name in ("HEAD", "objects", "refs"))

    @classmethod
    def git_folder(cls, checkout: str, bare: bool = True) -> str:
        """Git's own files for a working tree, a submodule or a `bare` repository; else empty."""
        marker = f"{checkout}/.git"
        if os.access(marker, os.F_OK):
            if cls.is_repository(marker):
                return marker
            target = cls.read_pointer(marker)
            if os.path.dirname(target).endswith("/worktrees") or cls.is_repository(target):
                return target
        if bare and cls.is_repository(checkout):
            return checkout
        return ""

    @staticmethod
    def main_checkout(common: str) -> str:
        """Of the repository whose git folder that is.

        A submodule's is named in its configuration.
        """
        if not common.endswith("/.git"):
            with contextlib.suppress(OSError, OrcError):
                match = re.search(
                    r'(?m)^\s*worktree = "?(.*?)"?$', read_text(f"{common}/config", MB)
                )
                if match:
                    return real_path(os.path.join(common, match[1]))
                return common
        return common.removesuffix("/.git")

    @staticmethod
    def worktree_records(root: str) -> dict[str, str]:
        """The linked worktrees that git has on record, deleted ones too, each with its record."""
        folder = f"{Place.git_folder(root) or root}/worktrees"
        pointers = {
            Place.read_pointer(f"{folder}/{name}/gitdir"): name for name in list_folder(folder)
        }
        return {
            os.path.dirname(path): f"{folder}/{name}" for path, name in pointers.items() if path
        }

    @staticmethod
    def may_have_branch(root: str, branch: str) -> bool:
        """False when git's files show, with no need to ask git, that it is gone."""
        if os.path.exists(f"{root}/.git/refs/heads/{branch}"):
            return True
        if os.path.isdir(f"{root}/.git/reftable") or not os.path.isdir(f"{root}/.git"):
            return True
        try:
            return f" refs/heads/{branch}\n" in read_text(f"{root}/.git/packed-refs", 1 * MB)
        except (OSError, OrcError) as error:
            return not isinstance(error, FileNotFoundError)


# Git ##############################################################################################


class Repo:
    """Git, run in one folder. Where a method speaks of files, that is the top of a checkout."""

    NO_HOOKS = ("-c", "core.hooksPath=/dev/null")
    NOT_SPARSE = ("-c", "core.sparseCheckout=false")
    IDENTITY: ClassVar[Json] = {
        f"GIT_{role}_{part}": value
        for role in ("AUTHOR", "COMMITTER")
        for part, value in (("NAME", "orc"), ("EMAIL", "orc@localhost"))
    }

    def __init__(self, folder: str, **env: str) -> None:
        self.folder = folder
        self.env = env

    def using(self, **env: str) -> Repo:
        return Repo(self.folder, **{**self.env, **env})

    @property
    def private(self) -> str:
        return Place.git_folder(self.folder)

    @property
    def common(self) -> str:
        """Git's files that all worktrees share."""
        return re.sub(r"/worktrees/[^/]+$", "", self.private)

    def scratch(self) -> Scratch:
        return Scratch(f"{self.common}/orc")

    def run(self, *words: str, stdin: str = "") -> Answer:
        # Inside a git hook these point at the hook's repository and index.
        env: Json = dict.fromkeys(("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"))
        env.update(self.env, GIT_OPTIONAL_LOCKS="0")
        command = ("git", "-C", self.folder, "-c", "core.quotePath=false", *words)
        # Apart, since Ctrl+C asks for a pause; it must not cut a checkpoint short.
        done = run(*command, env=env, stdin=stdin, seconds=None, apart=True)
        if done.status == 127 and not find_program("git"):
            raise OrcError("this needs git, which is not on PATH. Install git.")
        if done.status < 0:  # then it has not said no
            raise OSError(errno.EINTR, f"ended by signal {-done.status}", "git")
        if done.status and self.met_full_disk(done.errors):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), self.folder)
        return done

    def met_full_disk(self, errors: str) -> bool:
        """Git often says only that it could not write."""
        if "No space left" in errors or "Out of diskspace" in errors:
            return True
        if "writ" not in errors and "unable to create" not in errors.lower():
            return False
        disk = os.statvfs(self.folder)
        return disk.f_bavail * disk.f_frsize < 64 * KB

    def git(self, *words: str, stdin: str = "") -> str:
        done = self.run(*words, stdin=stdin)
        if done.status:
            verb = next(word for word in words if word != "-c" and "=" not in word)
            raise OrcError(f"git {verb} failed: {done.errors or done.text.strip()}")
        return done.text

    def ask(self, *words: str) -> str | None:
        """Git's answer, or None where it says no."""
        try:
            return self.git(*words)
        except OrcError:
            return None

    def names(self, verb: str, *words: str) -> list[str]:
        """The entries of a command that takes -z."""
        return self.git(verb, "-z", *words).split("\0")[:-1]

    def commit_of(self, name: str | None) -> str | None:
        if not name:
            return None
        return self.ask("rev-parse", "--verify", "--quiet", f"{name}^{{commit}}")

    def tip(self, branch: str | None) -> str | None:
        return self.commit_of(branch and f"refs/heads/{branch}")

    def branch(self) -> str | None:
        return self.ask("branch", "--show-current") or None

    def head(self) -> str:
        """The ref that a commit would move."""
        return self.ask("symbolic-ref", "--quiet", "HEAD") or "HEAD"

    def branches(self) -> set[str]:
        return set(
            (self.ask("for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads") or "").split()
        )

    def is_ancestor(self, older: str, newer: str) -> bool:
        return self.ask("merge-base", "--is-ancestor", older, newer) is not None

    def objects(self, names: list[str]) -> dict[str, str | None]:
        """The hash that each name stands for, if the repository has that object."""
        listed = "".join(f"{name}\n" for name in names)
        lines = self.git("cat-file", "--batch-check=%(objectname)", stdin=listed).splitlines()
        return {name: None if " " in line else line for name, line in zip(names, lines)}

    def set_refs(self, refs: Json) -> None:
        """None deletes one."""
        lines = (f"update {ref} {new}\n" if new else f"delete {ref}\n" for ref, new in refs.items())
        self.git("update-ref", "--stdin", stdin="".join(lines))

    def checkout_of(self, branch: str) -> str | None:
        """The working tree that has this branch checked out, if it still exists."""
        for entry in self.git("worktree", "list", "--porcelain").split("\n\n"):
            lines = entry.split("\n")
            path = lines[0].removeprefix("worktree ")
            if real_path(path) == real_path(self.private):  # a submodule's
                path = self.folder
            if f"branch refs/heads/{branch}" in lines and os.path.exists(f"{path}/.git"):
                return path
        return None

    def unfinished_operation(self) -> str | None:
        """The git command that is under way there."""
        signs = {"rebase-apply/applying": "am", "rebase-merge": "rebase", "rebase-apply": "rebase"}
        signs.update(MERGE_HEAD="merge", CHERRY_PICK_HEAD="cherry-pick", REVERT_HEAD="revert")
        signs.update(sequencer="cherry-pick", BISECT_LOG="bisect")
        folder = self.private
        return next(
            (name for sign, name in signs.items() if os.path.exists(f"{folder}/{sign}")), None
        )

    def refuse_if_rewriting(self, branch: str) -> None:
        """A rebase or a bisect goes back to its branch, though no checkout has that meanwhile."""
        for folder in (self.private, *Place.worktree_records(self.folder).values()):
            for name in ("rebase-merge/head-name", "rebase-apply/head-name", "BISECT_START"):
                with contextlib.suppress(FileNotFoundError):
                    if (
                        read_text(f"{folder}/{name}", 8 * KB).strip().removeprefix("refs/heads/")
                        == branch
                    ):
                        raise OrcError(f"a rebase or a bisect of {branch} is under way")

    def hook_flags(self, hooks: bool) -> tuple[str, str]:
        """Of the main checkout: a worktree lacks the hooks that are in an ignored folder."""
        if not hooks:
            return self.NO_HOOKS
        return "-c", f"core.hooksPath={self.path_of('hooks')}"

    def path_of(self, name: str) -> str:
        """Where git keeps that file or folder of its own."""
        return os.path.join(self.folder, self.git("rev-parse", "--git-path", name))

    def settings(self) -> Json:
        """The values of `git config orc.NAME`. A clone or an agent could plant a tracked one."""
        words = ("config", "-z", "--show-origin", "--get-regexp", r"^orc\.")
        fields = (self.ask(*words) or "").split("\0")
        place = Place.of(self.folder)
        values: Json = {}
        for origin, setting in zip(fields[::2], fields[1::2]):
            key, has_value, value = setting.removeprefix("orc.").partition("\n")
            path = real_path(os.path.join(place.checkout or self.folder, origin.partition(":")[2]))
            if key not in (*Task.fields("config"), "agent", "worktree", "timeout"):
                continue
            if origin.startswith("file:") and path != real_path(os.path.expanduser("~/.gitconfig")):
                tops = (top for top in (place.root, place.checkout) if top and is_within(path, top))
                if any(Repo(top).ask("ls-files", "--", f":(literal){path}") for top in tops):
                    advice = f"Remove it there, and set it with: git config orc.{key} VALUE"
                    raise OrcError(f"orc.{key} is set in the tracked file {path}. {advice}")
            if key == "allow":
                values.setdefault(key, []).append(value)
            elif key == "worktree":
                values[key] = {"1": "true", "0": "false"}.get(value, value) if has_value else "true"
            else:
                values[key] = value
        return values

    def entries(self, tree: str) -> dict[str, str]:
        """Each path, with its mode, type and hash."""
        lines = self.names("ls-tree", "-r", "--full-tree", tree)
        return {name: entry for entry, _, name in (line.partition("\t") for line in lines)}

    @staticmethod
    def is_gitlink(entry: str | None) -> bool:
        return (entry or "").startswith("160000")

    @contextlib.contextmanager
    def spare_index(self, *, copied: bool = True) -> Iterator[Repo]:
        """Itself with a throw-away index."""
        import shutil

        with self.scratch() as folder:
            # The copy keeps git's record of unchanged files, and with the time, its trust in it.
            if copied and os.path.exists(f"{self.private}/index"):
                shutil.copy2(f"{self.private}/index", f"{folder}/index")
            yield self.using(GIT_INDEX_FILE=f"{folder}/index", LC_ALL="C")

    def tree_of(self, entries: dict[str, str]) -> str:
        with self.spare_index(copied=False) as spare:
            listed = "".join(f"{entry}\t{name}\0" for name, entry in entries.items())
            spare.git(*self.NOT_SPARSE, "update-index", "-z", "--index-info", stdin=listed)
            return spare.git(*self.NOT_SPARSE, "write-tree", "--missing-ok")

    def changes(self, old: str, new: str) -> list[tuple[str, str]]:
        """The status letter and the path of each difference between two trees."""
        fields = self.names("diff-tree", "-r", "--name-status", old, new)
        return list(zip(fields[::2], fields[1::2]))

    def changed(self, old: str, new: str) -> set[str]:
        return {name for _, name in self.changes(old, new)}

    def commit_tree(self, tree: str, message: str, parent: str = "HEAD") -> str:
        """A commit of orc's own that no branch points to."""
        repo = self.using(**self.IDENTITY)
        words = ("commit-tree", "--no-gpg-sign", tree)
        try:
            return repo.git(*words, "-p", parent, stdin=message)
        except OrcError:
            if self.commit_of(parent):
                raise
            return repo.git(*words, stdin=message)  # before the first commit

    def untracked(self) -> list[str]:
        return self.names("ls-files", "--others", "--exclude-standard")

    def ignored(self) -> list[str]:
        """A folder that is ignored whole is named once, with a slash at its end."""
        return self.names("ls-files", "--others", "--ignored", "--exclude-standard", "--directory")

    def once_ignored(self) -> list[str]:
        """Untracked files that orc left in place as ignored, and then took their rule from."""
        listed = member(peek_json(f"{self.private}/orc-left.json"), "names", list)
        left = set(strings_in(listed))
        if not left:
            return []
        return [name for name in self.untracked() if left & {name, *folders_above(name)}]

    def borrowed_links(self) -> list[str]:
        """The links to the main checkout's folders that a worktree gets, if it is set to."""
        place = Place.of(self.folder)
        if not place.worktree:
            return []
        links = (name for name in self.untracked() if os.path.islink(f"{self.folder}/{name}"))
        return [
            n for n in links if real_path(f"{self.folder}/{n}") == real_path(f"{place.root}/{n}")
        ]

    def has_file(self, name: str) -> bool:
        """Not one that is reached through a link."""
        path = f"{self.folder}/{name}"
        expected = os.path.normpath(f"{os.path.realpath(self.folder)}/{name}/..")
        reachable = os.path.realpath(os.path.dirname(path)) == expected
        return reachable and os.path.lexists(path) and not is_real_folder(path)

    def repository_above(self, name: str) -> str | None:
        return next(
            (f for f in folders_above(name) if os.path.lexists(f"{self.folder}/{f}/.git")), None
        )

    def update_index(self, flag: str, names: list[str]) -> None:
        if names:
            self.git(
                *self.NOT_SPARSE, "update-index", flag, "-z", "--stdin", stdin="\0".join(names)
            )

    @contextlib.contextmanager
    def staged(self, target: str | None = None) -> Iterator[Repo]:
        """Itself with a throw-away index that holds every file that git does not ignore.

        With the commit that a rewind is about to put there, also all that it would overwrite.
        """
        with self.spare_index() as spare:
            if target or Place.of(self.folder).worktree:  # where a hidden edit is the task's work
                entries = spare.git(*self.NOT_SPARSE, "ls-files", "-z", "-v").split("\0")[:-1]
                unseen = [
                    each[2:] for each in entries if each[0] in "hsS" and self.has_file(each[2:])
                ]
                spare.update_index("--no-assume-unchanged", unseen)
                spare.update_index("--no-skip-worktree", unseen)
            apart = [f":(exclude,glob)[.]{WORKTREES[2:]}/**", ":(exclude,glob)**/[.]orc/**"]
            apart += [
                f":(exclude,literal){n}" for n in spare.borrowed_links() + spare.once_ignored()
            ]
            words = (
                "add",
                "--all",
                "--ignore-errors",
                "--pathspec-from-file=-",
                "--pathspec-file-nul",
            )
            done = spare.run(*self.NOT_SPARSE, *words, stdin="\0".join([".", *apart]))
            errors = re.findall(r"(?m)^(?:error|fatal): .*", done.errors)
            # A repository inside it that has no commit yet cannot be added, and need not be.
            if done.status and not (errors and all("/'" in error for error in errors)):
                raise OrcError(f"git add failed: {done.errors}")
            if target:
                absent = spare.names(
                    "diff-index", "--cached", "--name-only", "--diff-filter=D", target
                )
                spare.update_index(
                    "--add",
                    [n for n in absent if self.has_file(n) and not self.repository_above(n)],
                )
            yield spare

    def files_stamp(self) -> int:
        """It changes with `present_tree` and with HEAD, and costs much less."""
        lines = self.names("status", "--porcelain=v2", "--branch", "--no-renames", "-uall")
        names = (line.split(" ", {"1": 8, "u": 10}.get(line[:1], 1))[-1] for line in lines)
        return digest_of((lines, [stamp_of(f"{self.folder}/{name}") for name in names]))

    def present_tree(self, target: str | None = None) -> str:
        with self.staged(target) as spare:
            return spare.git("write-tree")

    def nested_repositories(self) -> list[str]:
        """Submodules and other repositories inside it. No snapshot holds their files."""
        with self.staged() as spare:
            entries = spare.names("ls-files", "--stage")
            unadded = spare.untracked()
        names = [entry.partition("\t")[2] for entry in entries if self.is_gitlink(entry)]
        names += [name[:-1] for name in unadded if name.endswith("/")]
        return [name for name in names if os.path.exists(f"{self.folder}/{name}/.git")]

    def nested_work(self) -> list[str]:
        """Those with work of their own."""
        questions = (("status", "--short"), ("log", "-1", "--all", "--not", "--remotes"))
        names = self.nested_repositories()
        return [
            n for n in names if any(Repo(f"{self.folder}/{n}").git(*words) for words in questions)
        ]

    def ignored_under(self, entries: dict[str, str], names: list[str]) -> set[str]:
        """Those that git would ignore by the `.gitignore` files among a tree's entries."""
        if not names:
            return set()
        with self.scratch() as scratch:
            for name, entry in entries.items():
                if os.path.basename(name) == ".gitignore" and not self.is_gitlink(entry):
                    os.makedirs(os.path.dirname(f"{scratch}/{name}"), exist_ok=True)
                    with open(f"{scratch}/{name}", "wb") as file:
                        file.write(self.run("cat-file", "blob", entry.split()[2]).output)
            return Repo(scratch, GIT_DIR=self.private, GIT_WORK_TREE=scratch).would_ignore(names)

    def would_ignore(self, names: list[str]) -> set[str]:
        listed = "".join(f"./{name}\0" for name in names)
        done = self.run("check-ignore", "--no-index", "-z", "--stdin", stdin=listed)
        return {name[2:] for name in done.text.split("\0")[:-1]}

    def in_the_way(self, name: str, held: dict[str, str]) -> str | None:
        """What writing that file would destroy, and is not among the files that are `held`."""

        def is_held(path: str) -> bool:
            return path in held and not self.is_gitlink(held[path])

        for above in folders_above(name):
            if os.path.lexists(f"{self.folder}/{above}") and not is_real_folder(
                f"{self.folder}/{above}"
            ):
                if is_held(above):
                    return None
                return above
        if is_real_folder(f"{self.folder}/{name}"):
            for top, folders, files in os.walk(f"{self.folder}/{name}"):
                leaves = files + [each for each in folders if os.path.islink(f"{top}/{each}")]
                if not all(
                    is_held(os.path.relpath(f"{top}/{each}", self.folder)) for each in leaves
                ):
                    return name
        elif os.path.lexists(f"{self.folder}/{name}") and not is_held(name):
            return self.repository_above(name) or name
        return self.repository_above(name)

    def hide_worktrees(self) -> None:
        """Keep the tasks' worktrees out of the main checkout's `git status`."""
        os.makedirs(self.folder + WORKTREES, exist_ok=True)
        if not os.path.exists(f"{self.folder}{WORKTREES}/.gitignore"):
            with open(f"{self.folder}{WORKTREES}/.gitignore", "wb") as file:
                file.write(b"*\n")

    def rebuild_worktree(self, path: str, branch: str, snapshot: str | None = None) -> list[str]:
        """Make the worktree again from its branch, a snapshot's uncommitted work and what is left.

        Gives the files that were not taken from the snapshot, because the branch has changed them.
        The folder of remains exists until all is done, so a rebuild that was cut short is noticed
        and goes on. Its `.git` exists until the checkout is whole.
        """
        tip = self.tip(branch)
        if not tip and not snapshot:
            raise OrcError(f"the branch {branch} is gone too. Resume in the main checkout instead.")
        holder = self.checkout_of(branch)
        if holder and holder != path:
            raise OrcError(
                f"{branch} is checked out in {holder}. Switch that to another branch first."
            )
        if snapshot and (
            not tip or self.is_ancestor(tip, f"{snapshot}^")
        ):  # it had left its branch
            self.git("update-ref", f"refs/heads/{branch}", f"{snapshot}^")
        if is_within(path, self.folder + WORKTREES):
            self.hide_worktrees()
        remains = path + REMAINS
        skipped = []
        if (
            not os.path.isdir(remains)
            or os.path.lexists(f"{remains}/.git")
            or not os.path.isdir(path)
        ):
            if os.path.lexists(path):
                os.rename(
                    path, f"{remains}-{time.time_ns()}" if os.path.isdir(remains) else remains
                )
            os.makedirs(remains, exist_ok=True)
            write_atomic(f"{remains}/.git", b"")
            # Twice, because a task's worktree is locked, and git keeps a deleted one's record.
            self.git(*self.NO_HOOKS, "worktree", "add", "--force", "--force", path, branch)
            if snapshot:
                skipped = Repo(path).restore_uncommitted(snapshot)
            remove_file(f"{remains}/.git")
        move_over(remains, path)
        remove_tree(remains)
        return skipped

    def restore_uncommitted(self, snapshot: str) -> list[str]:
        names = self.changed(f"{snapshot}^", snapshot)
        newer = self.changed(f"{snapshot}^", "HEAD")
        if names - newer:
            flags = ("--pathspec-from-file=-", "--pathspec-file-nul", f"--source={snapshot}")
            literal = self.using(GIT_LITERAL_PATHSPECS="1")
            literal.git(*self.NO_HOOKS, "restore", *flags, stdin="\0".join(names - newer))
        return sorted(names & newer & self.changed("HEAD", snapshot))

    def furnish(self, path: str, sparse: list[str], linked: list[str]) -> None:
        """Give a new worktree its sparse paths, its links, and what `.worktreeinclude` names."""
        import shutil

        root = self.folder
        if sparse and Repo(path).ask("sparse-checkout", "init", "--cone") is not None:
            Repo(path).git("sparse-checkout", "set", *sparse)
        for name in linked:
            if os.path.isdir(f"{root}/{name}") and not os.path.lexists(f"{path}/{name}"):
                os.makedirs(os.path.dirname(f"{path}/{name}"), exist_ok=True)
                os.symlink(f"{root}/{name}", f"{path}/{name}")
        if not os.path.isfile(f"{root}/.worktreeinclude"):
            return
        named = self.names("ls-files", "--others", "--ignored", "--exclude-from=.worktreeinclude")
        for name in self.would_ignore([name for name in named if not name.endswith("/")]):
            if not os.path.lexists(f"{path}/{name}") and not os.path.islink(f"{root}/{name}"):
                os.makedirs(os.path.dirname(f"{path}/{name}"), exist_ok=True)
                shutil.copy2(f"{root}/{name}", f"{path}/{name}")


class Reset(Record):
    """Putting a checkout's files back to a commit. Both the preview and the act come from it."""

    repo: Repo
    commit: str
    present: str  # the tree of the files now, with all that would be overwritten
    goal: str  # the commit's tree, with what is to stay as it is

    @classmethod
    def plan(cls, repo: Repo, commit: str) -> Reset:
        present = repo.present_tree(commit)
        now = repo.entries(present)
        goal = repo.entries(commit)
        newer = [name for name in now if name not in goal]
        # A file that was ignored then is in no checkpoint, and may well have been there.
        ignored = repo.ignored_under(goal, newer)
        staying = {name for name in newer if name in ignored or repo.is_gitlink(now[name])}
        staying |= {name for name, entry in goal.items() if repo.is_gitlink(entry)}
        held = {name: entry for name, entry in now.items() if name not in staying}
        written = (n for n, entry in goal.items() if now.get(n) != entry and n not in staying)
        obstacles = sorted(set(filter(None, (repo.in_the_way(n, held) for n in written))))
        if obstacles:
            what = "That would overwrite a repository or ignored files, which no checkpoint holds"
            raise OrcError(f"nothing was changed. {what}. Move away:{indented(obstacles)}", "busy")
        goal = {name: entry for name, entry in goal.items() if name not in staying}
        goal.update({name: now[name] for name in staying if name in now})
        return cls(repo, commit, present, repo.tree_of(goal) if staying else commit)

    def changes(self) -> list[tuple[str, str]]:
        return self.repo.changes(self.present, self.goal)


# ==== The Store room ==============================================================================

# Marks ############################################################################################


def data_folder() -> str:
    return user_folder("XDG_DATA_HOME", "~/.local/share")


class Marks:
    """What the user told orc about sessions in any project: hidden rows, moved folders."""

    VERSION = 1

    @classmethod
    def read(cls) -> Json:
        path = f"{data_folder()}/marks.json"
        marks = read_json(path) if os.path.exists(path) else {}
        if marks.get("version", cls.VERSION) != cls.VERSION:
            raise OrcError(f"{path} has a newer format than this orc. Upgrade orc.")
        return marks

    @classmethod
    def table(cls, name: str) -> Json:
        return member(cls.read(), name, dict)

    @classmethod
    def set(cls, table: str, key: str, value: str | None) -> None:
        if cls.table(table).get(key) == value:
            return
        make_private_folder(data_folder())
        with locked(f"{data_folder()}/marks.lock"):
            marks = {"version": cls.VERSION, **cls.read()}
            entries = {**member(marks, table, dict), key: value}
            marks[table] = {name: entry for name, entry in entries.items() if entry is not None}
            with replacing(f"{data_folder()}/marks.json", ".new") as temporary:
                write_file(temporary, json.dumps(marks, indent=1).encode())


# Journal ##########################################################################################


class Clients:
    """What a change has to know of the programs around it."""

    def in_use(self) -> dict[str, str]:
        """Each folder and file that a running client uses, with that client in words."""
        raise NotImplementedError

    def carry_out(self, words: list[str]) -> Json:
        """A step that only a client's own program can take. Gives facts for the entry.

        It can be repeated.
        """
        raise NotImplementedError


class Entry:
    """A folder of what one change replaced, and its facts."""

    def __init__(self, journal: Journal, name: str, facts: Json) -> None:
        self.journal = journal
        self.name = name  # the time at which it began, in nanoseconds
        self.facts = facts
        self.folder = f"{journal.folder}/undo/{name}"

    @property
    def id(self) -> str:
        return f"u{zlib.crc32(self.name.encode()):08x}"[:7]

    @property
    def operation(self) -> str:
        return member(self.facts, "operation", str)

    @property
    def subject(self) -> str:
        return member(self.facts, "id", str)

    def commit(self, key: str) -> str:
        with contextlib.suppress(ValueError):
            return As.commit(self.facts.get(key))
        return ""

    def steps(self, kind: str) -> list[Any]:
        return member(self.facts, kind, list)

    def absolute(self, path: str) -> str:
        """Paths inside the project are stored relative to it, since it may be moved."""
        return path and os.path.normpath(os.path.join(self.journal.root, path))


class Change(Entry):
    """A change that is whole, or did not happen.

    It is built beside what it replaces, while a note in `changing/` says that it has begun. Its
    plan is then written, and from there on it has only steps that can be repeated: refs, marks, a
    client's own program, and renames. The plan becomes the entry once they are done. Whoever finds
    a note whose writer is gone carries out its plan, or with none, throws away what was built.
    """

    def __init__(self, journal: Journal, name: str, facts: Json) -> None:
        super().__init__(journal, name, facts)
        self.note = f"{journal.folder}/changing/{name}"
        self.scraps: list[str] = list(strings_in(peek_json(self.note).get("scraps")))
        self.expected: dict[str, Stamp | None] = {}
        self.numbers = itertools.count()
        self.used: dict[str, str] = {}

    def relative(self, path: str) -> str:
        if path and is_within(path, self.journal.root):
            return os.path.relpath(path, self.journal.root)
        return path

    def write_note(self, *scraps: str) -> None:
        """Before anything is made outside its folder: its path, so that it can be cleared away."""
        self.scraps += scraps
        facts = {"operation": self.operation, "id": self.subject, "scraps": self.scraps}
        make_private_folder(os.path.dirname(self.note))
        with replacing(self.note, ".new") as temporary:
            write_file(temporary, json.dumps(facts).encode())

    @staticmethod
    def can_rename(one: str, other: str) -> bool:
        """Between two folders. Linux names two mounts of one disk before it misses the file."""
        try:
            os.rename(f"{one}/.orc-none", f"{other}/.orc-none")
        except OSError as error:
            if error.errno == errno.EXDEV:
                return False
        return os.stat(one).st_dev == os.stat(other).st_dev

    def room_for(self, path: str) -> str:
        """A folder of its own from which a rename reaches that path."""
        near = os.path.dirname(path)
        while not os.path.isdir(near):
            near = os.path.dirname(near)
        if self.can_rename(self.folder, near):
            return self.folder
        room = f"{near}/.orc-{self.name}"
        if room not in self.scraps:
            self.write_note(room)
            make_private_folder(room)
        return room

    def spare(self, path: str) -> str:
        """An unused name at which to build what is to be at that path."""
        folder = f"{self.room_for(path)}/new"
        make_private_folder(folder)
        return f"{folder}/{next(self.numbers)}"

    def put(self, path: str, new: str, saved_as: str = "", top: str = "") -> None:
        """`new` is to take the place of what is at `path`; with none, that just goes.

        What is replaced is saved in the entry. Folders that this empties go too, up to a `top`.
        """
        if not new and not os.path.lexists(path):
            return
        name = saved_as or f"old/{next(self.numbers)}"
        old = f"{self.room_for(f'{top}/.' if top else path)}/{name}"
        paths = {"path": path, "old": old, "new": new, "top": top}
        swap = {key: self.relative(value) for key, value in paths.items()}
        made = os.path.isfile(new) and (stamp_of(new) or ())[SIZE:CHANGED]
        was = self.sign_of(path)
        self.facts["swaps"].append({**swap, "name": name, "made": made, "was": was})

    @staticmethod
    def sign_of(path: str) -> list[int]:
        """What tells whether a file was edited. Empty for a folder, and for nothing."""
        with contextlib.suppress(OSError):
            if not is_real_folder(path):
                return list(file_stamp(os.lstat(path))[:CHANGED])
        return []

    def edited_since(self) -> list[str]:
        """The files that it has yet to replace, and that are no longer those that it meant."""
        return [
            path
            for step, (path, old, new, top) in zip(self.steps("swaps"), self.swaps())
            if (top or path.endswith("/index"))
            and (os.path.lexists(new) if new else not os.path.lexists(old))
            and self.sign_of(path) not in ([], step.get("was"))
        ]

    def remove(self, path: str, saved_as: str = "") -> None:
        self.put(path, "", saved_as)

    def write(self, path: str, data: bytes | Iterable[bytes], saved_as: str = "") -> str:
        """A file that is replaced hands on its mode. Gives the place where the new one waits."""
        new = self.spare(path)
        write_file(new, data)
        if os.path.isfile(path):
            os.chmod(new, os.stat(path).st_mode & 0o777)
        self.put(path, new, saved_as)
        return new

    def link(self, path: str, source: str) -> None:
        """A second name for a file, where the disk allows one."""
        new = self.spare(path)
        try:
            os.link(source, new)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise
            new = ""
        self.put(path, new)

    def bring(self, path: str, source: str) -> str:
        """A file or folder of an earlier entry, as it is. Gives the place where it waits."""
        import shutil

        if self.room_for(path) != self.room_for(source) or not is_real_folder(source):
            original = source
            source = self.spare(path)
            if is_real_folder(original):
                shutil.copytree(original, source, symlinks=True, copy_function=copy_file)
            else:
                shutil.copy2(original, source, follow_symlinks=False)
        self.put(path, source)
        return source

    def waiting(self, path: str) -> str:
        """Where what is to be at that path waits; empty if the change leaves it alone."""
        return next((new for place, _, new, _ in self.swaps() if place == path), "")

    def expect(self, path: str, stamp: Stamp | None) -> None:
        """It is called off if that file has changed by the time that all is built."""
        self.expected[path] = stamp

    def ref(self, folder: str, name: str, old: str | None, new: str | None) -> None:
        if old != new:
            self.facts["refs"].append([self.relative(folder), name, old, new])

    def hold(self, folder: str, *objects: str | None) -> None:
        """Keep them from `git gc` for as long as the entry lasts."""
        for each in filter(None, objects):
            self.ref(folder, f"refs/orc/undo/{self.name}/{each}", None, each)

    def mark(self, table: str, key: str, value: str | None) -> None:
        self.facts["marks"].append([table, key, Marks.table(table).get(key), value])

    def call(self, *words: str) -> None:
        self.facts["calls"].append(words)

    def scratch_worktree(self, repo: Repo, commit: str, near: str = "") -> Repo:
        """An empty worktree at that commit. Git's record of it goes with what was built."""
        name = f"orc-{self.name}-{next(self.numbers)}"
        self.write_note(f"{repo.private}/worktrees/{name}")
        path = f"{self.spare(near or self.note)}/{name}"
        repo.git(*repo.NO_HOOKS, "worktree", "add", "--no-checkout", "--detach", path, commit)
        return Repo(path)

    def check_out(self, repo: Repo, old: str, new: str, exact: Sequence[str] = ()) -> None:
        """Take a checkout's files from one tree to another. `repo` has a throw-away index of `old`.

        Where a folder of `exact` has a file's own bytes, those are taken, and not git's.
        """
        import shutil

        top = repo.folder
        folder = self.spare(f"{top}/.")
        os.mkdir(folder)
        builder = Repo(folder, **repo.env, GIT_DIR=repo.private, GIT_WORK_TREE=folder)
        builder.git("read-tree", "--no-recurse-submodules", "-m", "-u", old, new)
        changes = sorted(repo.changes(old, new), key=lambda change: change[0] != "D")
        copied = []
        for letter, name in changes:
            path = f"{top}/{name}"
            built = f"{folder}/{name}"
            saved = next(filter(os.path.lexists, (f"{each}/{name}" for each in exact)), None)
            if letter == "D":
                built = ""
                if is_real_folder(path):  # a submodule, which git leaves too
                    continue
            elif saved and not is_real_folder(saved) and not is_real_folder(built):
                os.makedirs(os.path.dirname(built), exist_ok=True)
                remove_file(built)
                shutil.copy2(saved, built, follow_symlinks=False)
                os.utime(built, follow_symlinks=False)  # or `make` would miss it
                copied.append(name)
            elif not os.path.lexists(built) or (is_real_folder(built) and os.path.isdir(path)):
                continue  # outside a sparse checkout, or a submodule
            elif letter == "M" and not os.path.islink(built) and os.path.isfile(path):
                mode = os.stat(path).st_mode & 0o666
                os.chmod(built, mode | (mode >> 2 & os.stat(built).st_mode & 0o111))
            self.put(path, built, f"files/{name}", top)
        if copied:  # with other line ends it has another size, which git would take for an edit
            builder.run("update-index", "-z", "--stdin", stdin="\0".join(copied))
        if any(os.path.basename(name) == ".gitignore" for _, name in changes):
            self.remember_ignored(repo, new)

    def reset(self, reset: Reset, exact: Sequence[str] = ()) -> None:
        """The index and the branch stay."""
        with reset.repo.staged(reset.commit) as staged:
            if staged.git("write-tree") != reset.present:
                raise OrcError("files changed meanwhile, so nothing was done. Try again.", "busy")
            self.check_out(staged, reset.present, reset.goal, exact)

    def tie(self, worktree: str, record: str, pointed_at: str) -> None:
        """Make a worktree and git's record of it name each other, unless they do already."""
        if pointed_at != f"{worktree}/.git":
            os.chmod(self.write(f"{worktree}/.git", os.fsencode(f"gitdir: {record}\n")), 0o644)
            os.chmod(self.write(f"{record}/gitdir", os.fsencode(f"{worktree}/.git\n")), 0o644)

    def reverse(self, entry: Entry) -> None:
        """Take back another change's steps, whatever has become of what they made."""
        swaps = {
            entry.absolute(swap["path"]): f"{entry.folder}/{swap['name']}"
            for swap in entry.steps("swaps")
        }
        for path, saved in reversed(swaps.items()):
            if swaps.keys() & folders_above(path):
                continue  # it goes with its folder
            if os.path.lexists(saved):
                self.bring(path, saved)
            else:
                self.remove(path)
        for folder, name, old, _ in entry.steps("refs"):
            if not name.startswith("refs/orc/undo/"):
                now = Repo(entry.absolute(folder)).objects([name])[name]
                self.hold(entry.absolute(folder), now)
                self.ref(entry.absolute(folder), name, now, old)
        for table, key, old, _ in entry.steps("marks"):
            if table != "projects":
                self.mark(table, key, old)

    def remember_ignored(self, repo: Repo, tree: str) -> None:
        """Files that stay because they are ignored, and that tree's rules no longer ignore."""
        names = repo.ignored()
        still = repo.ignored_under(repo.entries(tree), names)
        left = [name.rstrip("/") for name in names if name not in still]
        path = f"{repo.private}/orc-left.json"
        if left:
            known = strings_in(peek_json(path).get("names"))
            self.write(path, json.dumps({"version": 1, "names": sorted({*known, *left})}).encode())

    def adopt_index(self, repo: Repo) -> None:
        """Its throw-away index is to become the checkout's own."""
        path = f"{repo.private}/index"
        if os.path.exists(f"{path}.lock"):
            raise OrcError(f"git is at work there, or has left {path}.lock behind")
        self.bring(path, repo.env["GIT_INDEX_FILE"])

    def move_branch(
        self, root: Repo, branch: str, old: str, new: str, exact: Sequence[str] = ()
    ) -> None:
        """With the files of the checkout that has it, unless changes there are in the way."""
        root.refuse_if_rewriting(branch)
        top = root.checkout_of(branch)
        self.ref(top or root.folder, f"refs/heads/{branch}", old, new)
        if not top:
            return
        repo = Repo(top)
        if repo.unfinished_operation():
            raise OrcError(f"a {repo.unfinished_operation()} is under way in {top}")
        self.expect(f"{repo.private}/index", stamp_of(f"{repo.private}/index"))
        changes = repo.changes(old, new)
        held = repo.entries(old)
        with repo.spare_index() as spare:
            spare.run("update-index", "-q", "--refresh")
            edited = {
                line[3:] for line in spare.names("status", "--porcelain", "--no-renames", "-uno")
            }
            obstacles = {name for _, name in changes if name in edited and repo.has_file(name)}
            obstacles |= {
                repo.in_the_way(name, held) or "" for letter, name in changes if letter == "A"
            }
            refusal = ", ".join(sorted(obstacles - {""}))
            if not refusal:
                trial = spare.run(
                    "read-tree", "--no-recurse-submodules", "-n", "-m", "-u", old, new
                )
                refusal = trial.errors if trial.status else ""
            if refusal:
                raise OrcError(f"your own changes in {top} are in the way ({refusal})")
            self.check_out(spare, old, new, exact)
            self.adopt_index(spare)

    def swaps(self) -> list[tuple[str, str, str, str]]:
        """Each one's path, where the old is saved, where the new waits, and its top."""
        return [
            (
                self.absolute(s["path"]),
                self.absolute(s["old"]),
                self.absolute(s["new"]),
                self.absolute(s["top"]),
            )
            for s in self.steps("swaps")
        ]

    def has_swapped(self) -> bool:
        return any(
            not os.path.lexists(new) if new else os.path.lexists(old)
            for _, old, new, _ in self.swaps()
        )

    @staticmethod
    def refuse_if_used(paths: Iterable[str], used: dict[str, str]) -> None:
        real = {os.path.join(real_path(os.path.dirname(p)), os.path.basename(p)) for p in paths}
        for each, who in used.items():
            for path in real.intersection([each, *folders_above(each)]):
                raise OrcError(
                    f"{who} is using {path}, so nothing was changed. Leave it first.", "busy"
                )

    def move_refs(self, forward: bool) -> None:
        """Going back, a ref that is not where this change put it is left alone."""
        for folder in dict.fromkeys(step[0] for step in self.steps("refs")):
            repo = Repo(self.absolute(folder))
            own = {
                name: (old, new) for place, name, old, new in self.steps("refs") if place == folder
            }
            now = repo.objects([*own, *filter(None, itertools.chain(*own.values()))])
            lines = []
            for name, ends in own.items():
                old, new = ends if forward else reversed(ends)
                if now[name] == new or (new and not now[new]) or (now[name] != old and not forward):
                    continue
                if now[name] != old:
                    raise OrcError(f"{name} has moved meanwhile, so nothing was changed.", "busy")
                if not new:
                    lines.append(f"delete {name} {old}\n")
                else:
                    lines.append(f"update {name} {new} {old or '0' * len(new)}\n")
            if lines:
                reason = f"orc {self.operation} {self.subject}"
                repo.git("update-ref", "-m", reason, "--stdin", stdin="".join(lines))

    def clear_git_locks(self) -> None:
        """Those that a git of ours left when it was killed. One that is at work lets go in time."""
        paths = set()
        for folder, name, _, _ in self.steps("refs"):
            private = Repo(self.absolute(folder)).private
            common = Repo(self.absolute(folder)).common
            paths |= {f"{common}/{name}", f"{private}/HEAD", f"{common}/packed-refs"}
            paths.add(f"{common}/reftable/tables.list")
        began = int(self.name) - 2 * 10**9
        stamps = {f"{path}.lock": stamp_of(f"{path}.lock") for path in paths}
        left = {path: stamp for path, stamp in stamps.items() if stamp and stamp[MODIFIED] > began}
        if not wait_until(lambda: all(stamp_of(path) != left[path] for path in left), 0.5):
            for path in left:
                if stamp_of(path) == left[path]:
                    remove_file(path)
                    if path.endswith("/packed-refs.lock"):
                        remove_file(path.removesuffix("lock") + "new")

    def prune(self, path: str, top: str) -> None:
        """The folders above a path that are empty now, up to the top."""
        folder = os.path.dirname(path)
        with contextlib.suppress(OSError):
            while top and len(folder) > len(top) and folder not in self.used:
                os.rmdir(folder)
                folder = os.path.dirname(folder)

    @staticmethod
    def rename(source: str, target: str) -> None:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(source, target)

    def swap(self, path: str, old: str, new: str, top: str) -> None:
        if not new:
            if os.path.lexists(path) and not os.path.lexists(old):
                self.rename(path, old)
            self.prune(path, top)
            return
        if not os.path.lexists(new):
            return
        if top and is_real_folder(path):  # only empty folders are left of it
            for folder, _, _ in os.walk(path, topdown=False):
                os.rmdir(folder)
        if os.path.isfile(path) and os.path.isfile(new):  # a reader must never find it absent
            os.makedirs(os.path.dirname(old), exist_ok=True)
            remove_file(old)
            with contextlib.suppress(OSError):
                os.link(path, old, follow_symlinks=False)
        if os.path.lexists(path) and not os.path.lexists(old):
            self.rename(path, old)
        self.rename(new, path)
        remove_file(new)  # a rename does nothing between two names of one file

    def unswap(self, path: str, old: str, new: str, top: str) -> None:
        if new and not os.path.lexists(new) and os.path.lexists(path):
            self.rename(path, new)
            self.prune(path, top)
        if os.path.lexists(old) and not os.path.lexists(path):
            self.rename(old, path)

    def write_plan(self) -> None:
        with replacing(f"{self.folder}/plan.json", ".new") as temporary:
            write_file(temporary, json.dumps(self.facts, indent=1).encode())

    def finish(self) -> None:
        """What can still fail comes first. After it there are only renames."""
        self.used = self.journal.clients.in_use()
        if not self.has_swapped():
            self.refuse_if_used((path for path, *_ in self.swaps()), self.used)
            self.move_refs(forward=True)
            for table, key, _, value in self.steps("marks"):
                Marks.set(table, key, value)
        for swap in self.swaps():
            self.swap(*swap)
        for words in self.steps("calls"):
            self.facts.update(self.journal.clients.carry_out(list(words)))
            self.write_plan()
        os.rename(f"{self.folder}/plan.json", f"{self.folder}/entry.json")

    def roll_back(self) -> None:
        for swap in reversed(self.swaps()):
            self.unswap(*swap)
        for table, key, value, _ in reversed(self.steps("marks")):
            Marks.set(table, key, value)
        self.clear_git_locks()
        self.move_refs(forward=False)
        os.unlink(f"{self.folder}/plan.json")

    def clear_away(self, keep: bool) -> None:
        """What is left once it is done or called off. With `keep`, its folder stays."""
        for scrap in self.scraps:
            if self.name not in os.path.basename(scrap):  # a number that it had taken
                with contextlib.suppress(OSError):
                    os.rmdir(scrap)
                continue
            if keep and os.path.basename(scrap).startswith(".orc-") and os.path.isdir(scrap):
                remove_tree(f"{scrap}/new")
                move_over(scrap, self.folder)
            remove_tree(scrap)
        if os.path.exists(f"{self.folder}/entry.json"):
            for name in ("new", *self.steps("dropped")):
                remove_tree(f"{self.folder}/{name}")
        elif not keep:
            remove_tree(self.folder)
        remove_file(f"{self.note}.new")
        remove_file(self.note)

    def __enter__(self) -> Change:
        try:
            self.write_note()
            make_private_folder(self.folder)
        except BaseException:
            self.call_off()
            raise
        return self

    def call_off(self) -> None:
        with contextlib.suppress(OSError):  # else the next command does
            self.clear_away(keep=False)

    def __exit__(self, kind: object, failure: BaseException | None, trace: object) -> None:
        if failure:
            self.call_off()
            return
        plan = f"{self.folder}/plan.json"
        try:
            for path, stamp in self.expected.items():
                if (stamp_of(path) or ())[:CHANGED] != (stamp or ())[:CHANGED]:
                    raise OrcError(
                        f"something wrote to {path} meanwhile, so nothing was changed.", "busy"
                    )
            self.write_plan()
            self.finish()
        except (OSError, OrcError) as error:
            try:
                if os.path.exists(plan):
                    self.roll_back()
            except (OSError, OrcError):
                later = "orc's next command finishes the change or rolls it back."
                raise OrcError(f"{explain(error)} Then {later}") from None
            self.call_off()
            raise
        with contextlib.suppress(OSError):
            self.clear_away(keep=True)

    def recover(self) -> str:
        """After its command was cut short. Gives what became of it."""
        what = one_line(f"the interrupted {self.operation} of {self.subject}")
        begun = self.has_swapped()
        cause = ""
        if os.path.exists(f"{self.folder}/plan.json"):
            try:
                self.clear_git_locks()
                edited = self.edited_since()
                if edited:
                    raise OrcError(f"{one_line(', '.join(edited[:5]))} changed meanwhile.")
                self.finish()
            except (OSError, OrcError) as error:
                cause = f" {explain(error)}"
                self.roll_back()
        done = os.path.exists(f"{self.folder}/entry.json")
        self.clear_away(keep=done or begun)  # what it took back may have been edited meanwhile
        if done:
            return f"Finished {what}."
        return f"Rolled back {what}.{cause}"


class Journal:
    """A repository's changes, kept in its git folder. Those of no repository are the user's."""

    VERSION = 2
    DAYS = 30

    def __init__(self, root: str | None, clients: Clients, notify: Notify = ignore) -> None:
        private = root and Place.git_folder(root)
        self.root = root if root and private else "/"
        self.folder = f"{private}/orc" if private else data_folder()
        self.lock = f"{private}/orc.lock" if private else f"{self.folder}/undo.lock"
        self.clients = clients
        self.notify = notify
        self.has_turn = False

    def recover(self) -> None:
        """Finish or roll back what was cut short, unless its writer is still at work."""
        Scratch.sweep(self.folder)
        notes = list_folder(f"{self.folder}/changing")
        if notes and not self.has_turn:
            descriptor = try_lock(self.lock)
            if descriptor is None:
                return
            with self.holding(descriptor):
                self.recover()
            return
        for name in sorted(notes):
            if not name.isdigit():
                remove_file(f"{self.folder}/changing/{name}")
                continue
            folder = f"{self.folder}/undo/{name}"
            facts = peek_json(f"{self.folder}/changing/{name}")
            for path in filter(os.path.exists, (f"{folder}/plan.json", f"{folder}/entry.json")):
                facts = self.read(path)
            self.notify(Change(self, name, facts).recover())

    @contextlib.contextmanager
    def holding(self, descriptor: int) -> Iterator[None]:
        self.has_turn = True
        try:
            yield
        finally:
            self.has_turn = False
            os.close(descriptor)

    @contextlib.contextmanager
    def turn(self, conversations: bool = False) -> Iterator[None]:
        """Changes take turns; so does other work on branches, since git's own locks fail at once.

        One that also changes `conversations` needs the turn of the user's journal too.
        """
        with contextlib.ExitStack() as held:
            if not self.has_turn:
                make_private_folder(self.folder)
                descriptor = wait_until(lambda: try_lock(self.lock), 600)
                if descriptor is None:
                    raise OrcError(
                        f"another process keeps {self.lock} locked. Try again later.", "busy"
                    )
                held.enter_context(self.holding(descriptor))
                self.recover()
            if conversations and self.folder != data_folder():
                held.enter_context(Journal(None, self.clients, self.notify).turn())
            yield

    @property
    def is_busy(self) -> bool:
        """Whether another process has the turn."""
        descriptor = try_lock(self.lock)
        if descriptor is not None:
            os.close(descriptor)
        return descriptor is None

    @property
    def stamp(self) -> tuple[Any, ...]:
        """It changes as a change begins, and again as it ends."""
        return stamp_of(f"{self.folder}/undo"), list_folder(f"{self.folder}/changing")

    def read(self, path: str) -> Json:
        facts = read_json(path, 256 * MB)
        if facts.get("version") not in (1, self.VERSION):
            raise OrcError(f"{path} has a format that this orc does not know. Upgrade orc.")
        return facts

    def names(self) -> list[str]:
        names = list_folder(f"{self.folder}/undo")
        return sorted((name for name in names if len(name) == 19 and name.isdigit()), reverse=True)

    def entries(self, problems: list[str]) -> list[Entry]:
        """The newest first."""
        found = []
        for name in self.names():
            try:
                found.append(Entry(self, name, self.read(f"{self.folder}/undo/{name}/entry.json")))
            except (OSError, OrcError) as error:
                if not isinstance(error, FileNotFoundError):
                    problems.append(explain(error))
        return found

    def expire(self) -> None:
        """An undone merge's facts stay, so that its work does not come back unsaid."""
        for name in self.names():
            folder = f"{self.folder}/undo/{name}"
            if int(name) / 1e9 > time.time() - self.DAYS * DAY:
                continue
            facts = peek_json(f"{folder}/entry.json", 256 * MB)
            if facts.get("version", 1) not in (1, self.VERSION) or list_folder(folder) == [
                "entry.json"
            ]:
                continue
            refs = Repo(self.root).ask(
                "for-each-ref", "--format=%(refname)", f"refs/orc/undo/{name}/"
            )
            if refs:
                Repo(self.root).set_refs(dict.fromkeys(refs.split()))
            if facts.get("operation") == "merge" and facts.get("undone"):
                for file in set(list_folder(folder)) - {"entry.json"}:
                    remove_tree(f"{folder}/{file}")
            else:
                remove_tree(folder)

    @contextlib.contextmanager
    def change(self, operation: str, subject: str, **facts: Any) -> Iterator[Change]:
        """It is carried out when the block ends. Those that share a `batch` are one command's."""
        with self.turn():
            self.expire()
            name = str(time.time_ns())
            facts.update(version=self.VERSION, operation=operation, id=subject, time=timestamp())
            facts.update(batch=facts.get("batch") or name, swaps=[], refs=[], marks=[], calls=[])
            with Change(self, name, facts) as change:
                yield change


# Store ############################################################################################


class Store:
    """A project's `.orc/` folder."""

    STATE_LIMIT = 1 * MB
    EVENT_VERSION = 1
    FILES = ("state.yaml", "events.jsonl")  # of a task

    def __init__(self, root: str) -> None:
        self.root = root
        self.folder = os.path.join(root, ".orc")
        self.tasks_folder = f"{self.folder}/tasks"
        self.shelf = f"{self.folder}/conversations"

    @functools.cached_property
    def vault(self) -> str:
        """For what has to outlast `git clean`, which deletes `.orc/`."""
        private = Place.git_folder(self.root)
        if private:
            return f"{private}/orc"
        return f"{self.folder}/vault"

    def twin(self, path: str) -> str:
        """The second name, in the vault, of a file of `.orc/`."""
        return f"{self.vault}/{os.path.relpath(path, self.folder)}"

    def mirror(self, *paths: str) -> None:
        """Give files of `.orc/` a second name in the vault."""
        for path in paths:
            twin = self.twin(path)
            with contextlib.suppress(OSError):  # a spare is no reason to fail
                if not os.path.exists(twin) or not os.path.samefile(path, twin):
                    make_private_folder(self.vault)
                    make_private_folder(os.path.dirname(twin))
                    with replacing(twin) as temporary:
                        os.link(path, temporary)

    def lost_names(self) -> list[str]:
        """The tasks that only the vault still has."""
        names = (n for n in list_folder(f"{self.vault}/tasks") if task_name(n) == n)
        lost = (name for name in names if self.is_vacant(name))
        return sorted(n for n in lost if os.path.exists(f"{self.vault}/tasks/{n}/state.yaml"))

    @classmethod
    def around(cls, directory: str) -> Store:
        """At the main checkout's root; outside git, the nearest one above, else right here."""
        root = Place.of(directory).root
        top = directory
        while not root and top != "/":
            if os.path.isdir(f"{top}/.orc/tasks") and os.stat(f"{top}/.orc").st_uid == os.getuid():
                root = top
            top = os.path.dirname(top)
        return cls(root or directory)

    def create(self) -> None:
        make_private_folder(self.folder)
        if not (stamp_of(f"{self.folder}/.gitignore") or (0, 0))[SIZE]:
            os.chmod(self.folder, 0o700)
            write_file(f"{self.folder}/.gitignore", b"*\n")
        make_private_folder(self.tasks_folder)
        if not os.path.isdir(f"{self.vault}/tasks"):  # an older orc kept no spares
            for name in self.names():
                self.mirror(self.path(name), self.path(name, "events.jsonl"))

    def path(self, name: str, file: str = "state.yaml") -> str:
        return f"{self.tasks_folder}/{name}/{file}"

    def names(self) -> list[str]:
        """The ids of its tasks, in order. A folder that a killed `new` left empty is none."""
        found = [name for name in list_folder(self.tasks_folder) if task_name(name) == name]
        found.sort(key=lambda name: int(name[5:]))
        return [name for name in found if not self.is_vacant(name)]

    def is_vacant(self, name: str) -> bool:
        try:
            os.lstat(self.path(name))
        except OSError as error:
            return not isinstance(error, PermissionError)
        return False

    def missing(self, text: str) -> OrcError:
        name = task_name(text)
        advice = f"See what there is with: {orc_line('list')}"
        if name in self.lost_names():
            advice = f"It was deleted with .orc/. Bring it back with: {orc_line('undo')}"
        return OrcError(f"no task {name or one_line(text)} in {self.root}. {advice}", "missing")

    def take_name(self, change: Change | None = None) -> str:
        """A number never used here before: a removed task leaves its folder under `removed`."""
        self.create()
        removed = f"{self.folder}/removed"
        folders = (self.tasks_folder, removed, f"{self.vault}/tasks")
        used = (task_name(name) for folder in folders for name in list_folder(folder))
        number = max((int(name[5:]) for name in used if name), default=0)
        while True:
            number += 1
            name = f"TASK-{number:03}"
            if change:
                change.write_note(self.path(name, ""))
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.path(name, ""), 0o700)
                if not os.path.exists(f"{removed}/{name}"):
                    return name
                os.rmdir(self.path(name, ""))

    def discard(self, name: str, change: Change) -> None:
        make_private_folder(f"{self.folder}/removed/{name}")
        make_private_folder(f"{self.vault}/tasks/{name}")
        for file in self.FILES:
            change.remove(self.path(name, file), file)
            change.remove(self.twin(self.path(name, file)))
        change.remove(f"{self.tasks_folder}/{name}")

    def revive(self, name: str, source: str, change: Change) -> None:
        """Put a task's files back from a folder that has copies."""
        self.create()
        make_private_folder(self.path(name, ""))
        for file in reversed(self.FILES):
            if os.path.exists(f"{source}/{file}"):
                path = self.path(name, file)
                change.link(self.twin(path), change.bring(path, f"{source}/{file}"))

    def read(self, name: str, path: str = "") -> Task:
        path = path or self.path(name)
        try:
            task = Task.parse(read_text(path, self.STATE_LIMIT), name, self.root)
        except YamlError as error:
            raise OrcError(f"{path}, {error}") from None
        # Relative to the project, so that the tasks follow when it is moved.
        task.directory = os.path.normpath(os.path.join(self.root, task.directory))
        task.origin = task.origin and os.path.normpath(os.path.join(self.root, task.origin))
        return task

    def load(self, name: str) -> Task:
        """The task as it really is: `running` without a runner is `interrupted`."""
        task = self.read(name)
        if task.status == "running" and not self.has_runner(name):
            task = self.read(name)  # the runner may have finished since the first read
            if task.status == "running" and not self.has_runner(name):
                task.move_to("interrupted", "Its runner was stopped before it could save.")
        return task

    def tasks(self) -> list[Task]:
        """The readable ones."""
        found = []
        for name in self.names():
            with contextlib.suppress(OSError, OrcError):
                found.append(self.load(name))
        return found

    def save(self, task: Task, change: Change | None = None) -> None:
        """At once, or as a part of that change."""
        task.updated_at = timestamp()
        path = self.path(task.id)
        origin = task.origin and self.relative(task.origin)
        data = task.dump(directory=self.relative(task.directory), origin=origin).encode()
        if len(data) > self.STATE_LIMIT:
            raise OrcError(
                f"{task.id}'s state would pass {self.STATE_LIMIT // KB} KB. Send less text."
            )
        if change:
            change.link(self.twin(path), change.write(path, data, "state.yaml"))
            return
        write_atomic(path, data)
        self.mirror(path)
        self.pulse()

    def pulse(self) -> None:
        """One `stat` tells a watcher that some task has changed."""
        with contextlib.suppress(OSError):
            os.utime(self.tasks_folder, ns=(time.time_ns(),) * 2)

    def relative(self, path: str) -> str:
        if is_within(path, self.root):
            return os.path.relpath(path, self.root)
        return path

    def log(self, name: str, kind: str, text: str = "", **facts: Any) -> Json:
        event = {
            "v": self.EVENT_VERSION,
            "time": timestamp(precise=True),
            "type": kind,
            "text": text,
        }
        event.update(facts)
        path = self.path(name, "events.jsonl")
        try:
            with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
                size = file.tell()
                torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
                file.write((b"\n" if torn else b"") + json.dumps(event).encode() + b"\n")
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        if not size or kind == "status":
            self.mirror(path)
        return event

    def log_size(self, name: str) -> int:
        try:
            return os.stat(self.path(name, "events.jsonl")).st_size
        except OSError:
            return 0

    def events(self, name: str, start: int, end: int | None = None) -> tuple[list[Json], int]:
        """About 256 KB of the whole events from that offset, and the offset to go on from.

        An event's `offset` is where its line ends, which makes it its sequence number.
        """
        found = []
        with contextlib.suppress(FileNotFoundError):
            with open(self.path(name, "events.jsonl"), "rb") as file:
                file.seek(start)
                for line in file.readlines(256 * KB if end is None else max(end - start, 1)):
                    if not line.endswith(b"\n") or (end is not None and start >= end):
                        break
                    start += len(line)
                    with contextlib.suppress(ValueError, RecursionError):
                        event = json.loads(line)
                        if member(event, "type", str) and isinstance(event.get("text"), str):
                            found.append({**event, "offset": start})
        return found, start

    def holder(self, name: str) -> Json:
        """Who holds the task's lease (`role`, `pid`, `since`); empty if nobody does."""
        path = self.path(name, "lease")
        if is_locked(path):
            return {"role": "edit", **peek_json(path)}
        return {}

    def has_runner(self, name: str) -> bool:
        return self.holder(name).get("role") == "runner"

    def stray_client(self, name: str) -> int | None:
        """The pid of the client that holds the second lease. A tool it started does not count."""
        path = self.path(name, "client.lease")
        label = peek_json(path) if is_locked(path) else {}
        if processes().is_same(label.get("pid"), label.get("start")):
            return int(label["pid"])
        return None

    def request_stop(self, name: str, status: str, seconds: float, **facts: Any) -> None:
        """Ask the runner to stop with that status: gently at first, hard after `seconds`."""
        request = {"status": status, "deadline": time.time() + seconds, **facts}
        write_atomic(self.path(name, "stop"), json.dumps(request).encode(), durable=False)

    def is_notifying(self, name: str) -> bool:
        return is_locked(self.path(name, "notify.lock"))

    def hold_back(self, name: str) -> None:
        """For a pause that overtakes a run which was started before it, and has no lease yet."""
        facts = {"order": processes().birth_order(), "time": time.time()}
        write_atomic(self.path(name, "hold"), json.dumps(facts).encode(), durable=False)

    def is_held_back(self, name: str) -> bool:
        hold = peek_json(self.path(name, "hold"))
        recent = abs(time.time() - member(hold, "time", float)) < 60
        return recent and processes().birth_order() < member(hold, "order", list)

    def server(self) -> Json:
        """The `pid`, `port`, `token` and `dispatch` of its server; empty if it has none."""
        path = f"{self.folder}/server.lease"
        label = peek_json(path) if is_locked(path) else {}
        if label.get("port"):
            return label
        return {}


class Lease:
    """The sole right to write one task's state. The kernel takes it back when its holder dies."""

    PAUSE_SECONDS = 60.0  # how long a pause waits for the running tool
    TAKEOVER_SECONDS = 10.0
    TAKEN_OVER = "It was taken over from elsewhere."

    def __init__(self, store: Store, name: str, descriptor: int, role: str) -> None:
        self.store = store
        self.name = name
        self.descriptor = descriptor
        self.label(role)

    def label(self, role: str, pid: int | None = None) -> None:
        label_lock(self.descriptor, role=role, pid=pid or os.getpid(), since=timestamp())

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, *details: object) -> None:
        # Closed, never unlocked: a detached runner may share this very lock.
        os.close(self.descriptor)

    @staticmethod
    def refusal(name: str, holder: Json) -> OrcError:
        if holder.get("role") == "attach":
            return OrcError(
                f"Task {name} is currently running in its interactive client (attached by pid"
                f" {holder.get('pid')}). Leave that session first.",
                "busy",
            )
        since = local_time(holder.get("since"), "%H:%M")
        return OrcError(
            f"Task {name} is currently running (pid {holder.get('pid')},"
            f" since {since}).\n\nOptions:\n"
            f"  • Wait for it to pause or complete, or pause it: {orc_line('pause', name)}\n"
            f"  • Force takeover: {orc_line('resume', name, '--force')}\n"
            "    (This interrupts the current execution)",
            "running",
        )

    @staticmethod
    def wait(store: Store, name: str, grace: float | None, reason: str) -> int:
        began = since = time.monotonic()
        asked = 0  # the runner that has been asked to stop
        while True:
            with contextlib.suppress(FileNotFoundError):
                descriptor = try_lock(store.path(name, "lease"))
                if descriptor is not None:
                    return descriptor
            if store.is_vacant(name):
                raise store.missing(name)
            holder = store.holder(name)
            waited = time.monotonic() - began
            if holder.get("role") == "runner" and grace is not None and waited < grace + 30:
                if holder.get("pid") != asked:
                    asked = member(holder, "pid", int)
                    since = time.monotonic()
                    store.request_stop(name, "paused", max(grace - waited, 0), reason=reason)
                elif asked > 1 and time.monotonic() > since + grace + 20:
                    send_signal(asked, "SIGKILL")  # it hangs, or was suspended with Ctrl+Z
            elif holder and waited > (120 if holder["role"] == "edit" else 0.3):
                raise Lease.refusal(name, holder)
            time.sleep(0.02)

    @classmethod
    def take(
        cls, store: Store, name: str, notify: Notify, grace: float | None, reason: str
    ) -> Lease:
        """With `grace`, a runner gets that many seconds to stop."""
        store.create()
        with contextlib.ExitStack() as on_failure:
            lease = on_failure.enter_context(
                cls(store, name, cls.wait(store, name, grace, reason), "edit")
            )
            if store.is_vacant(name):
                raise store.missing(name)
            lease.stop_stray_client(notify)
            remove_file(store.path(name, "stop"))
            on_failure.pop_all()
        return lease

    def stop_stray_client(self, notify: Notify) -> None:
        store = self.store
        name = self.name
        pid = store.stray_client(name)
        if not pid:
            return
        notify(f"Stopping the client (pid {pid}) that outlived its runner.")
        store.request_stop(name, "paused", 0)  # its hook still watches this file
        for signal_name, seconds in (
            ("", self.TAKEOVER_SECONDS / 2),
            ("SIGTERM", 5),
            ("SIGKILL", 5),
        ):
            if signal_name:
                send_signal(pid, signal_name, group=True)
            if wait_until(lambda: not store.stray_client(name), seconds):
                return
        raise OrcError(f"its client (pid {pid}) does not stop. End it, then try again.", "busy")

    def detach(self, merge: Json | None = None) -> None:
        """Hand a begun task and this lease to a process of its own.

        `merge` has the options with which that merges it, once it is completed.
        """
        store = self.store
        name = self.name
        words = ["_runner", store.root, name, str(self.descriptor), json.dumps(merge)]
        pid = spawn_self(words, "/", store.path(name, "runner.log"), [self.descriptor])
        self.label("runner", pid)


# ==== The Agents room =============================================================================

# Lines ############################################################################################

LINE_LIMIT = 64 * MB  # a longer record is passed over
DOCUMENT_LIMIT = 256 * MB  # of a conversation that is one record
NEAR_END = 64 * KB  # how far from a file's end a client repeats what it wants found
if TYPE_CHECKING:
    Skip = Callable[
        [bytes, int, int], bool
    ]  # whether the line between two offsets is of no interest
decode_json = json.JSONDecoder(strict=False).raw_decode


def record_at(text: str, start: int) -> Json:
    """The object that begins there and ends the line; else nothing."""
    try:
        record, end = decode_json(text, start)
    except (ValueError, RecursionError):
        return {}
    whole = end + 1 >= len(text) or not text[end:].strip(" \0\r\n")
    if whole and isinstance(record, dict):
        return record
    return {}


def parse_record(line: bytes) -> Json:
    """A line's record; of a damaged line, the whole record at its end, if it has one."""
    text = line.decode(errors="replace")
    record = record_at(text, 0)
    if not record and text.find("{") > 0:  # after a BOM or a run of NUL
        record = record_at(text, text.find("{"))
    return record


def as_line(record: Json) -> bytes:
    """As JavaScript writes it: half of a pair, which UTF-8 cannot hold, is escaped."""
    text = json.dumps(record, separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="backslashreplace")


def write_records(path: str, records: Iterable[Json]) -> None:
    make_private_folder(os.path.dirname(path))
    write_atomic(path, (as_line(record) + b"\n" for record in records))


class Lines:
    """A file with a JSON record on each line. It may be very large, damaged or still growing."""

    def __init__(self, path: str, size: int | None = None) -> None:
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.path = path
        self.size = os.fstat(self.descriptor).st_size if size is None else size

    def __enter__(self) -> Lines:
        return self

    def __exit__(self, *details: object) -> None:
        os.close(self.descriptor)

    def read(self, start: int, end: int) -> bytes:
        try:
            return os.pread(self.descriptor, min(end, self.size) - start, start)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None

    def forward(self, start: int = 0, skip: Skip | None = None) -> Iterator[tuple[int, bytes]]:
        """Each line with its offset. One that is skipped is never even copied."""
        step = 4 * KB  # many a caller wants only the first
        while start < self.size:
            data = self.read(start, start + step)
            at = 0
            stop = data.find(b"\n")
            step = min(step * 4, 256 * KB)
            if stop < 0:  # a long line, or the last
                end = self.find(b"\n", start + len(data))
                if end - start <= LINE_LIMIT:
                    data = self.read(start, end)
                    if not skip or not skip(data, 0, len(data)):
                        yield start, data
                at = end + 1 - start
            while stop >= 0:
                if not skip or not skip(data, at, stop):
                    yield start + at, data[at:stop]
                at = stop + 1
                stop = data.find(b"\n", at)
            start += at

    def records(self, start: int = 0, skip: Skip | None = None) -> Iterator[tuple[int, Json]]:
        return ((at, parse_record(line)) for at, line in self.forward(start, skip))

    def find(self, mark: bytes, start: int) -> int:
        """The next offset of one byte, or the file's end."""
        for at in range(start, self.size, NEAR_END):
            found = self.read(at, at + NEAR_END).find(mark)
            if found >= 0:
                return at + found
        return self.size

    def line_start(self, offset: int) -> int:
        """Where the line that is open at that offset begins."""
        for end in range(offset, 0, -16 * KB):
            start = max(end - 16 * KB, 0)
            at = self.read(start, end).rfind(b"\n")
            if at >= 0:
                return start + at + 1
        return 0

    def tail_start(self, reach: int) -> int:
        """Where the lines that cover its last `reach` bytes begin."""
        return self.line_start(max(self.size - reach, 0))

    def backward(self, end: int | None = None) -> Iterator[bytes]:
        """Runs of whole lines from the end towards the start."""
        end = self.size if end is None else end
        while end > 0:
            start = max(end - NEAR_END, 0)
            data = self.read(start, end)
            cut = data.find(b"\n", 0, len(data) - 1) + 1 if start else 0
            if start and not cut:  # a long line
                start = self.line_start(start)
                data = self.read(start, end) if end - start <= LINE_LIMIT else b""
            yield data[cut:]
            end = start + cut

    def fingerprint(self, offset: int) -> int:
        """A sum over both ends of the first `offset` bytes."""
        step = min(offset, 16 * KB, self.size)
        return zlib.crc32(
            self.read(min(offset, self.size) - step, offset), zlib.crc32(self.read(0, step))
        )

    def begins(self, other: Lines) -> bool:
        """Whether the other file is this one, with perhaps more at its end."""
        return self.size <= other.size and self.fingerprint(self.size) == other.fingerprint(
            self.size
        )

    @staticmethod
    def of(path: str) -> Iterator[Json]:
        with Lines(path) as lines:
            yield from (record for _, record in lines.records() if record)

    @staticmethod
    def holding(word: bytes, block: bytes) -> Iterator[bytes]:
        """Those of a run of lines that hold the word, the last first."""
        at = block.rfind(word)
        while at >= 0:
            start = block.rfind(b"\n", 0, at) + 1
            stop = block.find(b"\n", at)
            yield block[start:stop] if stop >= 0 else block[start:]
            at = block.rfind(word, 0, start)

    @staticmethod
    def last_note(
        blocks: Iterable[bytes], kind: str, parse: Callable[[bytes], Json] = parse_record
    ) -> Json:
        """The last record of that type in runs of lines. A tool's input may hold the same words."""
        word = f'"{kind}"'.encode()
        for block in blocks:
            for record in map(parse, Lines.holding(word, block)):
                if record.get("type") == kind:
                    return record
        return {}

    @staticmethod
    def grow_copy(source: str, target: str) -> None:
        """Make `target` a file of its own like `source`, by appending where that is enough."""
        import shutil

        make_private_folder(os.path.dirname(target))
        # An older orc's copy, which has no link beside it, may be the client's own file.
        if os.path.exists(target) and (
            os.stat(target).st_nlink == 1 or os.path.exists(target + LINK)
        ):
            with Lines(source) as lines, Lines(target) as copy:
                if copy.begins(lines):
                    if copy.size < lines.size:
                        with open(target, "ab") as file:
                            file.writelines(
                                lines.read(a, a + MB) for a in range(copy.size, lines.size, MB)
                            )
                            file.flush()
                            os.fsync(file.fileno())
                    return
        write_atomic(target, chunks_of(source))
        shutil.copystat(source, target)


LINK = ".link"  # on a shelf, after the name of a conversation's file

# Agent ############################################################################################


class Call(Record):
    """What one turn of a task is to be."""

    task: Task  # for its conversation, folder, model, permissions and budget
    folder: str  # of the task's own files, such as its `stop` file and its client's lease
    prompt: str = ""
    resuming: bool = False


class Event(Record):
    """Something that happened in a headless turn. By its `kind`:

    started  `text` is the conversation's id, and `directory` where the client works
    turn     `turn`; it is `nested` if a subagent's
    cost     `number` is what the conversation has cost so far
    denied   `text` is the call; `rules` would permit it, and `exact` only that very command
    retry    `text` says why, and `number` counts the attempts
    limit    a usage limit, which ends at the time `number`
    notice   `text`
    tick     nothing; one comes every tenth of a second
    ended    `outcome` is answered, stopped, budget, missing or failed; `report` is the agent's
             own verdict, and `text` its summary or the cause
    """

    kind: str
    text: str = ""
    number: float = 0
    directory: str = ""
    turn: Turn | None = None
    nested: bool = False
    rules: Sequence[str] = ()
    exact: Sequence[str] = ()
    outcome: str = ""
    report: str | None = None  # one of Driver.REPORTS


class Driver:
    """One headless turn. Its process holds the task's `client.lease` for as long as it lives."""

    REPORTS = ("complete", "continue", "blocked")
    SCHEMA: ClassVar[Json] = {
        "type": "object",
        "properties": {
            "status": {"type": "string", "enum": REPORTS},
            "summary": {"type": "string"},
        },
        "required": ["status", "summary"],
    }
    REPORT_FORM = (
        "\n\nThe report is the last thing in your reply, a block of JSON:"
        ' {"status": "complete" or "continue" or "blocked", "summary": "..."}'
    )

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.stopped_at: float | None = None
        self.unsent = b""
        self.converses = False  # whether its input stays open
        self.running: set[str] = set()  # the tool calls that a gentle stop waits for
        self.offspring: dict[int, str | None] = {}  # at a hard stop: each pid with its start

    @functools.cached_property
    def program(self) -> str:
        return self.agent.executable()

    def refuse_if_unfit(self) -> None:
        """Raises if this client cannot run tasks."""
        self.agent.executable()

    def sign_in(self) -> str:
        """How it is signed in, in words. Raises if it is not."""
        raise NotImplementedError

    def turn(self, call: Call) -> Generator[Event, None, None]:
        """The last that counts is `ended`, which may come while the client is still closing."""
        raise NotImplementedError

    def attach(self, call: Call) -> list[str]:
        """Open the conversation for the person. Gives those that they went on to, in order."""
        import subprocess

        task = call.task
        words = []
        if call.resuming:
            words = self.agent.resume_words(task.session_id or "", task.folder, False)
        before = {ref.id for ref in self.agent.refs(self.agent.root(), [])}
        subprocess.call(
            [self.program, *words], cwd=task.folder, env={**os.environ, "PWD": task.folder}
        )
        refs = (ref for ref in self.agent.refs(self.agent.root(), []) if ref.id not in before)
        begun = sorted(
            filter(None, map(self.agent.summary, refs)), key=lambda each: each.updated_at
        )
        return [each.id for each in begun if each.directory == task.folder]

    @staticmethod
    def permitting_rules(tool: str, arguments: Any) -> list[str]:
        """The narrowest `--allow` rules that would permit a call."""
        path = member(arguments, "file_path", str)
        if tool in ("Read", "Write", "Edit") and re.fullmatch(r"/[\w./@+-]+", path):
            return [f"{'Read' if tool == 'Read' else 'Edit'}(/{path})"]
        command = member(arguments, "command", str)
        # With these, the client judges more than each command's first words.
        if tool != "Bash" or re.search(r"[$`<>\n]", command.replace("2>&1", "")):
            if re.fullmatch(r"[A-Z]\w*|mcp__[\w-]*", tool):
                return [tool]
            return []
        rules = []
        unquoted = re.sub(r""""[^"]*"|'[^']*'""", "_", command.replace("2>&1", ""))
        for words in filter(None, map(str.split, re.split(r"[;|&]+", unquoted))):
            if not re.fullmatch(r"[\w./+-]+", words[0]) or words[0] in ("for", "if", "while"):
                return ["Bash"]
            has_verb = words[0] in ("git", "npm", "cargo", "go", "docker") and len(words) > 1
            start = " ".join(words[:2]) if has_verb and words[1].isalpha() else words[0]
            rules.append(f"Bash({start}:*)")
        # After a `cd`, the client takes no narrow rule for git or for a command that writes files.
        guarded = r"Bash\((git|tee|touch|mkdir|rmdir|rm|mv|cp|sed)\b"
        if "Bash(cd:*)" in rules and any(re.match(guarded, rule) for rule in rules):
            return ["Bash"]
        return list(dict.fromkeys(rules)) or ["Bash"]

    def denial(self, tool: str, given: Json) -> Event:
        gist = Turn.of_tool(tool, given).text[:300]
        rules = self.permitting_rules(tool, given)
        event = Event("denied", f"{tool} {gist}", rules=rules)
        if rules == ["Bash"] and re.fullmatch(r"[^()*\n]{1,290}", gist) and is_os_text(gist):
            event.exact = [f"Bash({gist})"]
        return event

    def answered(self, reply: str) -> Event:
        """With the report, if the reply's last block of JSON is one."""
        for start in list(re.finditer(r'\{\s*"(status|summary)"', reply))[-1:]:
            with contextlib.suppress(ValueError, RecursionError):
                report, end = decode_json(reply, start.start())
                status = member(report, "status", str).lower()
                if status in self.REPORTS and not reply[end:].strip("`. \n"):
                    summary = member(report, "summary", str)
                    return Event("ended", summary, outcome="answered", report=status)
        return Event("ended", reply, outcome="answered")

    def failure(self, said: str) -> Iterator[Event]:
        """A usage limit that names no end is tried again after an hour."""
        if re.search(r"(?i)usage limit|quota|\b429\b|rate.limit", said):
            reset = time.time() + 3600
            told = re.search(
                r"(?i)try again at (?:(\w{3} \d+)\w*, (\d{4}) )?(\d+:\d\d [AP]M)", said
            )
            with contextlib.suppress(ValueError):
                if told:
                    day = f"{told[1]} {told[2]}" if told[1] else time.strftime("%b %d %Y")
                    reset = time.mktime(time.strptime(f"{day} {told[3]}", "%b %d %Y %I:%M %p")) + 60
            yield Event("limit", number=reset)
        yield Event("ended", f"{self.agent.label}: {said}", outcome="failed")

    def noted(self, turn: Turn) -> Event:
        if turn.kind == "tool":
            self.running.add(turn.call)
        elif turn.kind == "result":
            self.running.discard(turn.call)
        return Event("turn", turn=turn)

    def start(self, call: Call, words: list[str], env: dict[str, str]) -> None:
        import subprocess

        directory = call.task.folder
        lease_path = f"{call.folder}/client.lease"
        remove_file(lease_path)  # a daemon that an earlier tool left may still hold the old one
        lease = wait_until(lambda: try_lock(lease_path), 5)
        if lease is None:
            raise OrcError(f"another process keeps {lease_path} locked. Try again.", "busy")
        self.errors_path = f"{call.folder}/client.log"
        try:
            write_file(self.errors_path, b"", durable=False)
            with open(self.errors_path, "ab") as errors:
                self.process = subprocess.Popen(
                    [self.program, *words],
                    cwd=directory,
                    env={**os.environ, **env, "PWD": directory},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    bufsize=0,
                    pass_fds=[lease],
                    start_new_session=True,  # Ctrl+C must reach us alone
                )
            # Before the prompt is sent: a client whose pid was never recorded has nothing to do.
            label_lock(lease, pid=self.process.pid, start=processes().start(self.process.pid))
        finally:
            os.close(lease)

    def messages(self, prompt: str) -> Iterator[Json]:
        """Its stream until it exits, with an empty message at least every tenth of a second."""
        import select

        stdin = self.process.stdin
        stdout = self.process.stdout
        assert stdin and stdout
        os.set_blocking(stdin.fileno(), False)
        self.unsent += prompt.encode(errors="replace")
        line = bytearray()
        while True:
            ended = self.process.poll() is not None  # a tool it left may keep the pipe open
            ready = select.select([stdout], [stdin] if self.unsent else [], [], 0 if ended else 0.1)
            if ready[1]:
                try:
                    self.unsent = self.unsent[os.write(stdin.fileno(), self.unsent) :]
                except BlockingIOError:  # macOS can call a full pipe writable
                    time.sleep(0.002)
                except BrokenPipeError:
                    self.unsent = b""
                if not self.unsent and not self.converses:
                    stdin.close()
            data = os.read(stdout.fileno(), 64 * KB) if ready[0] else b""
            *whole, rest = data.split(b"\n")
            for piece in whole:
                yield parse_record(bytes(line + piece))
                line.clear()
            if len(line) < LINE_LIMIT:
                line += rest
            if ended and not data:
                yield parse_record(bytes(line))
                return
            if ready[0] and not data:
                time.sleep(0.002)  # it has closed its output and is about to exit
            yield {}

    def stop(self, gently: bool = False) -> None:
        """A hard stop kills the running tool, and leaves the conversation resumable."""
        if self.process.poll() is not None or (gently and self.is_busy()):
            return
        if self.stopped_at is None:
            self.stopped_at = time.monotonic()
            self.note_offspring()
            self.interrupt()
        elif time.monotonic() > self.stopped_at + 5:
            send_signal(self.process.pid, "SIGKILL", group=True)

    def is_busy(self) -> bool:
        """Whether a gentle stop has to wait."""
        return bool(self.running)

    def interrupt(self) -> None:
        send_signal(self.process.pid, "SIGTERM", group=True)

    def note_offspring(self) -> None:
        """Some clients leave their tool running. A service that others share is no tool."""
        table = processes()
        commands = table.commands() if self.running else {}
        for pid in commands:
            line = table.ancestry(pid)
            if self.process.pid in line[1:]:
                below = line[: line.index(self.process.pid)]
                if not any("--service" in commands.get(each, ()) for each in below):
                    self.offspring[pid] = table.start(pid)

    def close(self) -> tuple[int, str]:
        """Its exit status and the end of its error output."""
        while self.process.poll() is None:
            self.stop()
            time.sleep(0.02)
        for pid, start in self.offspring.items():
            if processes().is_same(pid, start):
                send_signal(pid, "SIGKILL")
        for pipe in filter(None, (self.process.stdin, self.process.stdout)):
            pipe.close()
        with open(self.errors_path, "rb") as file:
            file.seek(max(os.path.getsize(self.errors_path) - 2000, 0))
            return self.process.returncode, file.read().decode(errors="replace").strip()


UNTITLED = "Untitled conversation"


class Presence(Record):
    """A client that is running now."""

    agent: str
    pid: int
    session_id: str | None
    directory: str | None
    state: str = "open"  # waiting, working or idle, where the client tells
    waiting_for: str | None = None
    since: str | None = None
    perhaps: tuple[str, ...] = ()  # the conversations that it may have, the latest first
    asks: str = ""  # what it wants to be allowed, if its conversation does not show that

    def waiting(self, asks: str = "") -> Presence:
        return self.but(state="waiting", waiting_for="permission", asks=asks)


class Folder(Record):
    """Some of an agent's conversations, which need no look while their stamp stays the same."""

    path: str
    stamp: Any  # made of plain types
    refs: Callable[[], Iterable[Ref]]


class Agent:
    """One client: how it keeps conversations, and how one is resumed. Nothing else knows that."""

    name = ""  # as in --agent, and of its program
    label = ""  # as its makers write it
    kind = "conversation"  # of its rows
    variables: tuple[str, ...] = ()  # in the environment: they say where its conversations are
    settings: tuple[str, ...] = ()  # the files and folders of a project that configure it
    appends = False  # whether a conversation is a file that only grows, and can be read from `at`
    tested = ""  # its newest version that the tests run
    can: frozenset[str] = frozenset()  # in a task: preset_id, report, cost, mode, worktree
    confinement = ""  # what a person has to know of what its tasks may do
    forks = False  # whether it can resume a copy of a conversation
    usual_retention = float("inf")  # the days after which it deletes a conversation by default
    retention_setting = ""  # with which a person changes that
    notes_its_end = False  # whether `cut_off` can tell what was open before a crash
    is_dear = False  # whether a row has to wait for another program's `check`

    def root(self) -> str:
        """The folder that holds its conversations."""
        raise NotImplementedError

    def scan(self, root: str, problems: list[str]) -> Iterator[Folder]:
        """The conversations in its folder, or in a copy of that. It reads as little as it can."""
        raise NotImplementedError

    def summary(self, ref: Ref, thorough: bool = False) -> Summary | None:
        """None if there is nothing to resume. Only a `thorough` one may read a large file whole."""
        raise NotImplementedError

    def turns(self, ref: Ref, start: int = 0, depth: Depth = "log") -> Iterator[Turn]:
        """At least those of that depth, from the place `start` on. The one reader of all."""
        raise NotImplementedError

    def resume_words(self, session_id: str, directory: str, fork: bool) -> list[str]:
        raise NotImplementedError

    def write(self, title: str, directory: str, messages: list[Message]) -> str:
        """Store a new conversation in the client's own format. Gives its id."""
        raise OrcError(f"orc cannot write a conversation for {self.label}. Choose another agent.")

    def check(self, refs: list[Ref], progress: Progress = ignore) -> dict[Ref, list[Finding]]:
        """What the client would leave out or refuse of each."""
        return {
            ref: [Finding("not_examined", "unknown", f"orc has no rules for {self.label}.")]
            for ref in refs
        }

    def repair(self, ref: Ref, force: bool, change: Change | None) -> list[Finding]:
        """With no change, it only says what it would mend. `force` takes doubtful remedies too."""
        return self.check([ref])[ref]

    def unrepair(self, ref: Ref, entry: Entry, change: Change | None) -> None:
        """Raises if later turns would be lost. With a change, puts back what a repair replaced."""
        raise NotImplementedError

    def export(self, ref: Ref, folder: str) -> None:
        """All that the conversation needs, into a folder."""
        raise NotImplementedError

    def exported(self, folder: str, session_id: str) -> Ref | None:
        """A conversation in a folder that `export` has filled."""
        raise NotImplementedError

    def place(
        self,
        source: Ref,
        names: dict[str, str],
        directory: str,
        earlier: Ref | None,
        change: Change,
    ) -> str:
        """Take an exported one in, for that folder and in the place of an `earlier` one.

        `names` has each id with what it is to be here. Gives the new location, if it is a file.
        """
        raise NotImplementedError

    def unplace(self, entry: Entry, session_id: str, change: Change) -> None:
        """Take back what `place` did other than through files."""

    def can_replace(self) -> bool:
        """Whether `place` takes a conversation under an id that the client already has."""
        return True

    def carry_out(self, words: list[str]) -> Json:
        """A step that it has asked a change for."""
        raise NotImplementedError

    def driver(self) -> Driver:
        raise NotImplementedError

    def acp_launch(self, model: str | None) -> tuple[list[str], dict[str, str]]:
        """The words and the environment with which it speaks ACP, and asks before every call."""
        raise NotImplementedError

    def program(self) -> str:
        """As a printed command names it."""
        return self.name

    def executable(self) -> str:
        path = find_program(self.program())
        if not path:
            raise OrcError(f"cannot find `{self.name}`. Install {self.label}, or put it on PATH.")
        return path

    def environment(self) -> dict[str, str]:
        return {name: os.environ[name] for name in self.variables if os.environ.get(name)}

    def is_id(self, text: str) -> bool:
        return is_uuid(text)

    def derived_id(self, session_id: str, seed: bytes) -> str:
        """For a copy that goes on by itself."""
        return new_conversation_id(seed)

    @staticmethod
    @functools.lru_cache(maxsize=1)
    def commands(moment: int) -> dict[int, list[str]]:
        """Of all processes. Agents that ask at the same `moment` share one look."""
        return processes().commands()

    def is_client(self, pid: int, words: list[str]) -> bool:
        """Not a service of the same program, nor a client with another home."""
        names = [os.path.basename(word).partition(".")[0] for word in words[:4] if word[:1] != "-"]
        if names[:1] in (["node"], ["bun"]):
            del names[0]
        services = {"serve", "service", "app-server", "mcp-server"}
        if names[:1] != [self.name] or services.intersection(names[1:2]):
            return False
        settings = processes().environment(pid)
        return not settings or settings.get("HOME") == os.path.expanduser("~")

    def presences(self) -> list[Presence]:
        """Its running clients, as far as their processes tell."""
        if not os.path.isdir(self.root()):
            return []
        found = []
        for pid, words in self.commands(int(time.time() * 4)).items():
            paths = processes().paths(pid) if self.is_client(pid, words) else []
            if paths:
                found.append(self.presence(pid, words, paths))
        launchers = {parent for each in found for parent in processes().ancestry(each.pid)[1:2]}
        found = [each for each in found if each.pid not in launchers]
        named = {each.session_id for each in found}
        for each in found:
            with contextlib.suppress(OSError, OrcError):
                own = self.candidates(each.directory or "", processes().started_at(each.pid))
                each.perhaps = tuple(name for name in dict.fromkeys(own) if name not in named)
        for each in found:
            is_alone = [other.directory for other in found].count(each.directory) == 1
            if is_alone and not each.session_id and len(each.perhaps) == 1:
                each.session_id = each.perhaps[0]
                each.perhaps = ()
        return found

    def presence(self, pid: int, words: list[str], paths: list[str]) -> Presence:
        named = (word.rpartition("=")[2] for word in words)
        return Presence(self.name, pid, next(filter(self.is_id, named), None), composed(paths[0]))

    def candidates(self, directory: str, since: float) -> list[str]:
        """The conversations that a client started there and then may have, the latest first."""
        return []

    def is_titled(self, session_id: str, title: str) -> bool:
        """Whether a terminal with that title shows that conversation."""
        ref = self.find(session_id)
        summary = ref and self.summary(ref)
        name = one_line(summary.title or summary.fallback)[:30] if summary else ""
        return bool(name) and any(part.strip().startswith(name) for part in title.split("|"))

    def observed(self, client: Presence, title: str, screen: Callable[[], str]) -> Presence:
        """With what it is doing. The title and the screen are its terminal's, in tmux."""
        return client

    def live(self) -> dict[str, int]:
        """The pid of the process that has each conversation open, or may have."""
        found = self.presences()
        live = {name: each.pid for each in found for name in each.perhaps}
        return {**live, **{each.session_id: each.pid for each in found if each.session_id}}

    def open_in(self, session_id: str | None) -> int | None:
        if session_id:
            return self.live().get(session_id)
        return None

    def refuse_if_open(self, session_id: str | None) -> None:
        pid = self.open_in(session_id)
        if pid:
            raise OrcError(
                f"{self.label} has {session_id} open (pid {pid}). Leave it first.", "busy"
            )

    def end_client(self, session_id: str) -> None:
        """On this signal it saves its conversation and leaves."""
        pid = self.open_in(session_id)
        if pid:
            send_signal(pid, "SIGTERM")
            if not wait_until(
                lambda: not self.open_in(session_id) and not processes().start(pid), 15
            ):
                raise OrcError(f"{self.label} (pid {pid}) does not stop. End it yourself.", "busy")

    def cut_off(self, refs: list[Ref]) -> dict[str, str]:
        """The conversations that were open in a terminal and were not left on purpose, and how."""
        return {}

    def prepare(self, session_id: str) -> None:
        """Raises if the client would not open that very conversation."""

    def move(self, session_id: str, directory: str) -> None:
        """Tell the client of a conversation's new folder, if it has to know."""

    def folder_of(self, ref: Ref, folders: Callable[[], Iterable[str]]) -> str | None:
        """For a conversation that does not name its folder: which of these it is."""
        return None

    def chosen_retention(self, folders: Iterable[str]) -> float | None:
        """The days after which it deletes a conversation, if someone has set them.

        `folders` are those in which it may be started.
        """
        return None

    def retention(self, folders: Iterable[str]) -> float:
        chosen = self.chosen_retention(folders)
        if chosen is None:
            return self.usual_retention
        return chosen

    def last_use(self, ref: Ref, updated_at: str) -> float:
        """The time from which its clean-up counts."""
        return parse_time(updated_at) or 0

    def furnishing(self, root: str) -> tuple[list[str], list[str]]:
        """By its settings, a new worktree's sparse paths, and the folders that it gets as links."""
        return [], []

    def newest(self, near: str) -> Iterable[Ref]:
        """Those of a folder and of the folders below it, if they can be had at a glance."""
        return ()

    def latest_in(self, directory: str) -> str | None:
        """The conversation that the client would go on with there, if given no id."""
        return None

    def effort(self, ref: Ref) -> float:
        """The seconds that reading its speech takes.

        Zero where a fork is unsafe, as with SQLite.
        """
        return 0

    def subagents(self, ref: Ref) -> list[Ref]:
        return []

    def long_outputs(self, ref: Ref) -> list[str]:
        """Files of plain text with what its tools printed, where that is not in its turns."""
        return []

    def settle(self, ref: Ref, directory: str) -> Ref:
        """Before it is resumed in that folder: see that the client finds it from there."""
        return ref

    def endangered(self, directory: str) -> list[str]:
        """The damaged conversations that the client would delete if it were started there."""
        return []

    def version(self) -> tuple[int, ...]:
        """Of the installed client; empty if it does not tell."""
        told = re.search(r"\d+\.\d+\.\d+", run(self.executable(), "--version").text)
        if told:
            return tuple(map(int, told[0].split(".")))
        return ()

    def renew(self, ref: Ref) -> None:
        """Before it is resumed: see that the client's next clean-up does not take it."""

    def refs(self, root: str, problems: list[str]) -> Iterator[Ref]:
        return (ref for folder in self.scan(root, problems) for ref in folder.refs())

    def find(self, session_id: str, root: str | None = None) -> Ref | None:
        """The latest of the places that hold this conversation."""
        found = {}
        for ref in self.refs(root or self.root(), []):
            summary = session_id.startswith(ref.id) and self.summary(ref)
            if summary and summary.id == session_id:
                found[summary.updated_at, ref.location] = ref
        if found:
            return found[max(found)]
        return None

    def is_taken(self, session_id: str) -> bool:
        """Whether the client would refuse to begin a conversation under that id."""
        return False

    def refreshed(self, ref: Ref, session_id: str) -> Ref | None:
        return self.find(session_id)

    def tail(self, ref: Ref, reach: int, depth: Depth) -> tuple[Iterator[Turn], bool]:
        """The turns of about its last `reach` bytes, and whether those are all."""
        start = 0
        if self.appends:
            with Lines(ref.location) as lines:
                start = lines.tail_start(reach)
        return self.turns(ref, start, depth), not start

    def recent(self, ref: Ref, wanted: int = 8) -> list[Turn]:
        """The last things that were said."""
        found: list[Turn] = []
        for reach in (256 * KB, 8 * MB):
            turns, is_all = self.tail(ref, reach, "speech")
            found = [turn for turn in turns if turn.is_speech]
            if len(found) >= wanted or is_all:
                break
        return found[-wanted:]

    def open_call(self, ref: Ref) -> str:
        """The tool call that has no result yet."""
        calls = {}
        for turn in self.tail(ref, MB, "deep")[0]:
            if turn.kind == "tool":
                calls[turn.call] = f"{turn.tool} {turn.text[:500]}"
            elif turn.kind == "result":
                calls.pop(turn.call, None)
            elif turn.kind == "prompt":
                calls.clear()
        return next(iter(calls.values()), "")

    def events(self, ref: Ref, start: int = 0) -> Iterator[Json]:
        """Its turns as the events of a log."""
        turns = self.turns(ref, start)
        return Turn.paired({"offset": turn.at, **turn.event()} for turn in turns if turn.is_shown)

    def history(self, ref: Ref) -> list[int]:
        """What tells whether one copy of a conversation is the beginning of another."""
        own = (turn for turn in self.turns(ref) if turn.is_speech or turn.kind == "tool")
        return [zlib.crc32(turn.text.encode(errors="replace")) for turn in own]

    @staticmethod
    def query(path: str, *questions: Sequence[Any]) -> list[list[Any]]:
        """Ask its database, each question with its values, and make no file beside it."""
        import sqlite3

        def stamps() -> list[tuple[int, ...]]:
            """Without the change time: run by root, SQLite sets the WAL's owner at each opening."""
            return [(stamp_of(each) or ())[:CHANGED] for each in (real, f"{real}-wal")]

        real = os.path.realpath(path)
        name = "".join(
            chr(b) if chr(b).isalnum() and b < 128 else f"%{b:02x}" for b in os.fsencode(real)
        )
        for _ in range(5):
            before = stamps()
            has_wal = before[1] and before[1][SIZE]  # SQLite would delete an empty one
            locks = before[1] and os.path.exists(f"{real}-shm")
            if locks:
                options = "mode=ro&readonly_shm=1"
            else:
                options = "mode=ro&vfs=unix-none" if has_wal else "immutable=1"
            problem = None
            try:
                with contextlib.closing(
                    sqlite3.connect(f"file:{name}?{options}", timeout=10, uri=True)
                ) as database:
                    database.text_factory = lambda data: data.decode(errors="replace")
                    if not locks:  # the WAL's index is then in memory
                        database.execute("PRAGMA locking_mode = EXCLUSIVE")
                    answers = [
                        database.execute(sql, values).fetchall() for sql, *values in questions
                    ]
            except sqlite3.Error as error:
                problem = OrcError(
                    f"{path} cannot be read: {error}. Check it with opencode_repair.py."
                )
            # With no lock, a client that started meanwhile may have torn what was read.
            if locks or before == stamps():
                if problem:
                    raise problem
                return answers
        raise OrcError(f"{path} keeps changing while it is read. Try again in a moment.", "busy")

    @staticmethod
    def moments(number: int) -> list[float]:
        """Distinct times that end now, for the messages of a retold conversation."""
        now = time.time()
        return [now - (number - at) / 1000 for at in range(number)]

    @staticmethod
    def home_folder(variable: str, default: str) -> str:
        return os.path.abspath(os.path.expanduser(os.environ.get(variable) or default))


class Launch(Record):
    """A client that takes this program's place."""

    agent: Agent
    directory: str
    words: list[str]

    @property
    def line(self) -> str:
        """To paste into any shell: from elsewhere a client would work in the wrong folder."""
        return shell_line(
            [self.agent.program(), *self.words], self.directory, self.agent.environment()
        )


# Agent files ######################################################################################


class FileAgent(Agent):
    """An agent that keeps each conversation in files of its own, which can be copied."""

    RECORD_START = ""  # a pattern
    is_strict = False  # whether its client drops a line for a byte that is not UTF-8
    depth = 1  # how many names of a file's path matter to the client

    def side_files(self, path: str) -> list[str]:
        """The other files that a conversation needs."""
        return []

    def relocated(self, record: Json, directory: str) -> Json | None:
        """A record of its file as it has to be in another folder; None to drop it."""
        return record

    def shelf_root(self, shelf: str) -> str:
        return f"{shelf}/{self.name}"

    def relative_path(self, path: str) -> str:
        """Where a conversation's file goes in a copy of the client's folder."""
        return "/".join(path.split("/")[-self.depth :])

    def home_path(self, name: str, directory: str | None) -> str:
        """Where the client looks for the file with that `relative_path`."""
        return f"{self.root()}/{name}"

    def ref(self, path: str, session_id: str) -> Ref:
        return Ref(self.name, session_id, path, file_stamp(os.stat(path)))

    def stubs(self, session_id: str) -> list[str]:
        """The files under that id, where one with nothing in it would be taken for the real one."""
        return []

    def is_taken(self, session_id: str) -> bool:
        return bool(self.stubs(session_id))

    def refreshed(self, ref: Ref, session_id: str) -> Ref | None:
        return self.ref(ref.location, ref.id)

    def effort(self, ref: Ref) -> float:
        return float(3e-4 + ref.stamp[SIZE] * 1.5e-9)

    def subagents(self, ref: Ref) -> list[Ref]:
        paths = (path for path in self.side_files(ref.location) if path.endswith(".jsonl"))
        return [Ref(self.name, ref.id, path, stamp_of(path) or (0, 0, 0, 0)) for path in paths]

    def findings(self, ref: Ref, force: bool = False) -> list[Finding]:
        """What the client would leave out or refuse. With `force`, doubtful remedies count too."""
        raise NotImplementedError

    def salvaged(self, line: bytes) -> list[Json]:
        """The whole records in a damaged line."""
        text = line.decode(errors="replace")
        found = []
        end = 0
        for start in re.finditer(self.RECORD_START, text):
            with contextlib.suppress(ValueError, RecursionError):
                if start.start() >= end:
                    record, end = decode_json(text, start.start())
                    found.append(record)
        return found

    def examined_lines(
        self, lines: Iterable[tuple[int, bytes]], found: list[Finding]
    ) -> Iterator[tuple[int, Json]]:
        """Every record that still exists. What is wrong with the lines is added to `found`."""
        edits = []
        for at, line in lines:
            text = line.decode(errors="replace")
            record = record_at(text.lstrip(" \t"), 0)
            if record and not (self.is_strict and "\ufffd" in text and text.encode() != line):
                yield at, record
            elif line.strip():
                records = self.salvaged(line)
                edits.append(Edit(at, (), b"".join(as_line(each) + b"\n" for each in records)))
                yield from ((at, each) for each in records)
        if edits:
            said = f"{count(len(edits), 'line')} cannot be read, so whatever was there is left out."
            remedy = "Keep each whole record that is there, and take out the rest."
            found.insert(0, Finding("torn-line", "left_out", said, 0, remedy, edits))

    def check(self, refs: list[Ref], progress: Progress = ignore) -> dict[Ref, list[Finding]]:
        def checked(ref: Ref) -> list[Finding]:
            try:
                return self.findings(ref)
            except (OSError, OrcError) as error:
                return [Finding("unreadable", "unknown", explain(error))]

        workers = Workers(checked, refs, [self.effort(ref) * 8 for ref in refs])
        return dict(itertools.chain.from_iterable(workers.results(progress)))

    def edited(self, line: bytes, edits: list[Edit]) -> bytes:
        for edit in edits:
            if isinstance(edit.value, bytes):
                line = edit.value
        if not any(edit.path for edit in edits):
            return line
        *others, last = line.rstrip(b"\r\n").split(b"\n")
        return b"\n".join([*others, self.rewritten(parse_record(last), edits), b""])

    @staticmethod
    def rewritten(record: Json, edits: list[Edit]) -> bytes:
        for edit in (each for each in edits if each.path):
            holder: Any = record
            for step in edit.path[:-1]:
                holder = holder[step]
            if callable(edit.value):
                holder[edit.path[-1]] = edit.value(holder[edit.path[-1]])
            else:
                holder[edit.path[-1]] = edit.value
        return as_line(record)

    def edited_lines(self, path: str, edits: Iterable[Edit]) -> Iterator[bytes]:
        """The file with those edits, and every other line byte for byte."""
        by_line = Edit.by_line(edits)
        at = 0
        with open(path, "rb") as file:
            for line in file:
                yield self.edited(line, by_line[at]) if at in by_line else line
                at += len(line)

    def repair(self, ref: Ref, force: bool, change: Change | None) -> list[Finding]:
        stamp = stamp_of(ref.location)
        found = self.findings(ref, force)
        for finding in found:
            finding.mended = bool(finding.edits) and (force or not finding.needs_force)
        edits = [edit for finding in found if finding.mended for edit in finding.edits]
        if edits and change:
            change.expect(ref.location, stamp)
            with Lines(
                change.write(ref.location, self.edited_lines(ref.location, edits), "before")
            ) as lines:
                change.facts.update(size=lines.size, fingerprint=lines.fingerprint(lines.size))
        return found

    def unrepair(self, ref: Ref, entry: Entry, change: Change | None) -> None:
        size = member(entry.facts, "size", int)
        backup = f"{entry.folder}/before"
        stamp = stamp_of(ref.location)
        with Lines(ref.location) as lines:
            same = lines.size >= size and lines.fingerprint(size) == entry.facts.get("fingerprint")
            if not same or any(turn.is_shown for turn in self.turns(ref, size)):
                where = f"The file as it was before the repair is {backup}"
                raise OrcError(
                    f"{entry.subject} has gone on since, and those turns would be lost. {where}",
                    "busy",
                )
            notes = lines.read(size, lines.size)
        if change:
            change.expect(ref.location, stamp)
            change.write(ref.location, itertools.chain(chunks_of(backup), [notes]))

    def comparison(self, copy: Ref, other: Ref) -> str:
        """Whether a copy is `behind` the other file or level with it, `ahead` of it, or `apart`."""
        with Lines(copy.location, copy.stamp[SIZE]) as one, Lines(
            other.location, other.stamp[SIZE]
        ) as two:
            if one.begins(two):
                return "behind"
            if two.begins(one):
                return "ahead"
        kept, now = (
            [t.text for t in self.turns(r, 0, "speech") if t.is_speech] for r in (copy, other)
        )
        if kept == now[: len(kept)]:
            return "behind"
        if now == kept[: len(now)]:
            return "ahead"
        return "apart"

    @staticmethod
    def renamed(name: str, old: str, new: str) -> str:
        """A file's name for another id. It may have only the start of one."""
        if old in name:
            return name.replace(old, new)
        return name.replace(old[:8], new[:8])

    def copy(self, ref: Ref, target: str, old: str = "", new: str = "") -> str:
        """With its side files. Given its id and a `new` one, the copy has that."""
        folder, name = os.path.split(target)
        for path in self.side_files(ref.location):
            relative = os.path.relpath(path, os.path.dirname(ref.location)).replace(old, new)
            place = os.path.normpath(f"{folder}/{relative}")
            if place != path and not path.endswith((".older", ".tmp")):
                if not os.path.exists(place) or os.path.getsize(place) <= os.path.getsize(path):
                    Lines.grow_copy(path, place)
        if not old:
            Lines.grow_copy(ref.location, target)
            return target
        target = f"{folder}/{self.renamed(name, old, new)}"
        make_private_folder(folder)
        with open(ref.location, "rb") as file:
            write_atomic(target, (line.replace(old.encode(), new.encode()) for line in file))
        return target

    def export(self, ref: Ref, folder: str) -> None:
        self.copy(ref, f"{folder}/{self.relative_path(ref.location.removesuffix(LINK))}")

    def exported(self, folder: str, session_id: str) -> Ref | None:
        return self.find(session_id, folder)

    def relocated_lines(self, path: str, names: dict[str, str], directory: str) -> Iterator[bytes]:
        with open(path, "rb") as file:
            for line in [file.read()] if path.endswith(".json") else file:
                for old, new in names.items():
                    line = line.replace(old.encode(), new.encode())
                record = record_at(line.decode("utf-8-sig", "replace").strip(), 0)
                moved = self.relocated(record, directory) if record else record
                if moved is not None:
                    yield line if moved == record else as_line(moved) + b"\n"

    def place(
        self,
        source: Ref,
        names: dict[str, str],
        directory: str,
        earlier: Ref | None,
        change: Change,
    ) -> str:
        old = next(name for name in names if name.startswith(source.id))
        name = self.renamed(self.relative_path(source.location), old, names[old])
        target = self.home_path(name, directory)
        sides = {}
        make_private_folder(os.path.dirname(target))
        for holder in filter(None, (earlier, source)):
            for path in self.side_files(holder.location):
                inner = os.path.relpath(path, os.path.dirname(holder.location)).replace(
                    old, names[old]
                )
                if not inner.startswith(".."):
                    sides[f"{os.path.dirname(target)}/{inner}"] = path
        for place, path in sides.items():
            if place != path:
                change.write(place, chunks_of(path))
        # With the same turns, the file here may have a newer title or a repair.
        if earlier and self.history(earlier) == self.history(source):
            source = earlier
        change.write(target, self.relocated_lines(source.location, names, directory))
        if earlier:
            change.expect(earlier.location, earlier.stamp[:4])
            if earlier.location != target:
                change.remove(earlier.location)
        return target


# Claude records ###################################################################################


class ClaudeRecords:
    """Reads the records of a transcript, and the messages of the client's stream."""

    REPORT_TOOL = "StructuredOutput"
    # What the client puts beside a person's words, or in their place.
    CLIENT_TAGS = r"system-reminder|local-command-\w+|bash-std\w+|task-notification|ide_\w+"
    CLIENT_TEXT = rf"(?s)<({CLIENT_TAGS})>.*?</\1>|\A\s*<(?:{CLIENT_TAGS})>.*"
    NOT_SPOKEN = ("[Request interrupted by user", "Caveat: The messages below were generated")
    # How the client begins the records that make up nearly all of a transcript's bytes.
    BULK_RECORD = (
        rb'\{"parentUuid":[^{]*\{(?:'
        rb'(?P<result>"role":"user","content":\[\{"tool_use_id":"[^"]*","type":"tool_result")'
        rb'|(?P<call>"(?:id|model)":"[^{]*\{"type":"t(?:ool_use|hinking)")'
        rb'|"type":"(?!queued_command)[^"]*","(?:content|systemPrompt)")'
        rb'|\{"type":"(?:api-request|file-history'
        rb'|(?P<note>last-prompt|mode|permission-mode)"[^{]*\Z)'
    )

    @staticmethod
    def parse(line: bytes) -> Json:
        """Also a message or a note that is glued to a torn record."""
        record = parse_record(line)
        if record:
            return record
        text = line.decode(errors="replace")
        starts = [text.rfind('{"parentUuid"')]
        end = len(text)
        for _ in range(3):
            end = text.rfind('{"type"', 0, max(end, 0))
            starts.append(end)
        records = (record_at(text, start) for start in starts if start > 0)
        return next((record for record in records if "sessionId" in record), {})

    @classmethod
    def last_note(cls, blocks: Iterable[bytes], kind: str) -> Json:
        return Lines.last_note(blocks, kind, cls.parse)

    @staticmethod
    def bulk_test() -> Skip:
        """Tells a line with no speech, and nothing glued on, from its two ends."""
        begins = re.compile(ClaudeRecords.BULK_RECORD).match

        def is_bulk(data: bytes, start: int, end: int) -> bool:
            match = begins(data, start, end)
            if not match:
                return False
            kind = match.lastgroup
            at = match.end()
            near_end = end - 640 if end - 640 > at else at
            if kind == "result":
                return data.rfind(b'"sourceToolAssistantUUID"', near_end, end) > 0
            if kind == "call":  # or thinking; unless the same record also has text
                last = data.rfind(b'"type":"assistant"', near_end, end)
                whole = last > 0 and data.find(b'{"p', last, end) < 0
                return whole and data.rfind(b'"type":"text"', at, last) < 0
            if kind == "note":
                return True
            glued_title = data.find(b'-title"', near_end, end) > 0
            return not glued_title and data.rfind(b'{"parentUuid"', at, end) < 0

        return is_bulk

    @staticmethod
    def typed_turn(text: str) -> Turn | None:
        """What the user typed, without what the client put beside it or in its place."""
        text = (re.sub(ClaudeRecords.CLIENT_TEXT, "", text) if "<" in text else text).strip()
        if text.startswith(("<command-", "<bash-input>")):
            parts = re.findall(r"(?s)<(command-name|command-args|bash-input)>(.*)</\1>", text)
            return Turn("command", " ".join(words for _, words in parts).strip())
        if text and not text.startswith(ClaudeRecords.NOT_SPOKEN):
            return Turn("prompt", text)
        return None

    @staticmethod
    def blocks(holder: Any) -> list[Any]:
        text = member(holder, "content", str)
        if text:
            return [{"type": "text", "text": text}]
        return member(holder, "content", list)

    @staticmethod
    def turns(record: Json) -> list[Turn]:
        """What happened in a record of a transcript, or in a message of the client's stream."""
        role = record.get("type")
        message = record.get("message")
        if (
            role == "attachment"
            and member(record.get("attachment"), "type", str) == "queued_command"
        ):
            role = "user"  # typed mid-turn
            message = {"content": record["attachment"].get("prompt")}
        if role not in ("user", "assistant") or record.get("isMeta"):
            return []
        turns: list[Turn | None] = []
        for block in ClaudeRecords.blocks(message):
            kind = member(block, "type", str)
            if kind == "text" and record.get("isCompactSummary"):
                turns.append(Turn("summary", member(block, "text", str)))
            elif kind == "text" and role == "user":
                turns.append(ClaudeRecords.typed_turn(member(block, "text", str)))
            elif kind == "text":
                made_up = member(message, "model", str) == "<synthetic>"
                turns.append(Turn("error" if made_up else "reply", member(block, "text", str)))
            elif kind == "thinking":
                turns.append(Turn("thinking", member(block, "thinking", str)))
            elif kind == "tool_use":
                name = member(block, "name", str)
                call = member(block, "id", str)
                turn = Turn.of_tool(name, block.get("input"), call)
                turn.is_report = name == ClaudeRecords.REPORT_TOOL
                turns.append(turn)
            elif kind == "tool_result":
                text = "\n".join(
                    member(inner, "text", str) for inner in ClaudeRecords.blocks(block)
                )
                failed = bool(block.get("is_error"))
                call = member(block, "tool_use_id", str)
                turns.append(Turn("result", text, failed=failed, call=call))
            elif kind in ("image", "document") and role == "user":
                turns.append(Turn("command", f"[{kind}]"))
        return [turn for turn in turns if turn]

    @staticmethod
    def version(record: Json) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d{1,6}", member(record, "version", str))[:3]))

    @staticmethod
    def is_message(record: Json) -> bool:
        """Whether a record is more than a command, in the main conversation."""
        turns = [] if record.get("isSidechain") else ClaudeRecords.turns(record)
        return any(turn.is_speech or turn.kind not in ("command", "summary") for turn in turns)


class Link(Record):
    """A record's place in the tree that the client follows back from the newest."""

    uuid: str
    parent: str | None
    at: int
    kind: str  # prompt, user, assistant, compaction or other
    time: str

    @staticmethod
    def of(at: int, record: Json) -> Link | None:
        uuid = member(record, "uuid", str)
        kind = record.get("type")
        if not uuid or record.get("isSidechain") or "parentUuid" not in record:
            return None
        if record.get("subtype") == "compact_boundary":
            kind = "compaction"
        elif kind == "user" and any(
            turn.kind in ("prompt", "command") for turn in ClaudeRecords.turns(record)
        ):
            kind = "prompt"
        elif kind not in ("user", "assistant"):
            kind = "other"
        parent = member(record, "parentUuid", str) or None
        return Link(uuid, parent, at, kind, member(record, "timestamp", str))

    @staticmethod
    def abandoned(links: list[Link]) -> list[Link]:
        """A rewind starts a new prompt from an old one's parent, and leaves the old turns there."""
        by_uuid = {link.uuid: link for link in links}
        newest = next((link for link in reversed(links) if link.kind != "other"), None)
        current: set[str] = set()
        while newest and newest.uuid not in current:
            current.add(newest.uuid)
            newest = by_uuid.get(newest.parent or "")
        first_prompts: dict[str | None, list[Link]] = {}
        for link in links:
            if link.kind == "prompt" and link.parent:
                first_prompts.setdefault(link.parent, []).append(link)
        gone = set()
        for rivals in (each for each in first_prompts.values() if len(each) > 1):
            kept = next((link for link in rivals if link.uuid in current), rivals[-1])
            gone |= {link.uuid for link in rivals if link.uuid != kept.uuid}
        for link in links:
            if link.parent in gone:
                gone.add(link.uuid)
        return [link for link in links if link.uuid in gone]


# Claude damage ####################################################################################

MARKS_REWINDS = (2, 1, 358)  # the oldest client that is known to note each rewind


class Node(Record):
    """What the rules need of one record, which is far less than all of it."""

    link: Link
    said: bool  # whether it is a prompt or a reply
    characters: int
    large: list[tuple[Path, str, int]]  # each image, large text and foreign call, with its size
    refused: list[tuple[Path, str]]  # each call id and tool name that the API does not take
    tokens: int  # of the request that it answers
    failed: bool  # whether it is the client's note of an API error
    notes_rewinds: bool  # whether its writer would have noted a rewind, or cannot make one
    glued: bool  # to a torn record before it

    @staticmethod
    def parts(holder: Any, path: Path) -> Iterator[tuple[Path, str, Any]]:
        """Each text, image, input, id and name in a message, with its path and its kind."""
        if member(holder, "content", str):
            yield (*path, "content"), "text", holder["content"]
        for number, block in enumerate(member(holder, "content", list)):
            kind = member(block, "type", str)
            place = (*path, "content", number)
            if kind in ("image", "document"):
                yield place, kind, member(block.get("source"), "data", str)
            elif kind == "text":
                yield (*place, "text"), "text", member(block, "text", str)
            elif kind == "tool_use":
                yield (*place, "id"), "id", member(block, "id", str)
                yield (*place, "name"), "name", member(block, "name", str)
                for key, value in member(block, "input", dict).items():
                    own = "input" if isinstance(value, str) else "nested"
                    yield from (((*place, "input", key), own, text) for text in strings_in(value))
            elif kind == "server_tool_use" or kind.endswith("_tool_result"):
                name = member(block, "id", str) or member(block, "tool_use_id", str)
                if not kind.startswith("mcp_") and not name.startswith("srvtoolu_"):
                    yield place, "foreign", name
            elif kind == "tool_result":
                yield (*place, "tool_use_id"), "id", member(block, "tool_use_id", str)
                yield from Node.parts(block, place)

    @staticmethod
    def of(link: Link, record: Json, glued: bool) -> Node:
        message = member(record, "message", dict)
        characters = 0
        large = []
        refused = []
        said = link.kind == "prompt"
        for path, kind, value in Node.parts(message, ("message",)):
            if kind == "foreign":
                large.append((path, kind, 0))
                continue
            if kind in ("id", "name"):
                if value and not re.fullmatch(r"[A-Za-z0-9_-]{1,128}", value):
                    refused.append((path, value))
                continue
            characters += len(value) if kind not in ("image", "document") else 0
            said = said or (link.kind == "assistant" and kind == "text" and bool(value))
            if kind in ("image", "document") or (
                kind != "nested" and len(value) > Transcript.LARGE_TEXT
            ):
                large.append((path, kind, len(value)))
        usage = member(message, "usage", dict)
        tokens = sum(member(usage, name, int) for name in usage if name.endswith("input_tokens"))
        notes = (
            ClaudeRecords.version(record) >= MARKS_REWINDS or record.get("entrypoint") == "sdk-cli"
        )
        failed = bool(record.get("isApiErrorMessage"))
        return Node(
            link, said and not failed, characters, large, refused, tokens, failed, notes, glued
        )

    def joined_to(self, parent: str | None) -> Edit:
        return Edit(self.link.at, ("parentUuid",), parent)


class Transcript:
    """The tree of records as the client follows it, with the repairs that are planned so far."""

    BRIDGED_SECONDS = 5  # the client takes a record this much older for a missing parent
    IMAGE_LIMIT = 5 * MB  # of base64
    REQUEST_LIMIT = 31_000_000  # the API's 32 MB less the client's own
    CONTEXT_TOKENS = 200_000
    WIDE_CONTEXT_TOKENS = 1_000_000
    CHARACTERS_A_TOKEN = 4
    LARGE_TEXT = 100_000

    def __init__(self, steps: list[Node], torn: list[int], rewinds: list[int]) -> None:
        self.steps = steps
        self.torn = torn  # the offsets of damaged lines
        self.rewinds = rewinds  # and of the client's notes of a rewind
        self.by_uuid = {step.link.uuid: step for step in steps}
        self.parents = {step.link.uuid: step.link.parent for step in steps}
        compactions = (step.link.at for step in reversed(steps) if step.link.kind == "compaction")
        self.start = next(compactions, 0)  # what lies before is replaced by a summary
        self.follow()

    def follow(self) -> None:
        """Sets `chain`, oldest first, and `bridged`, whose parents the client has to guess."""
        step = next((s for s in reversed(self.steps) if s.link.kind != "other"), None)
        seen: dict[str, Node] = {}
        self.bridged: list[tuple[Node, Node]] = []
        while step and step.link.at >= self.start:
            seen[step.link.uuid] = step
            parent = self.parents[step.link.uuid]
            if parent and (parent in seen or parent not in self.by_uuid):
                guess = self.just_before(step, seen)
                self.bridged += [(step, guess)] if guess else []
                step = guess
            else:
                step = self.by_uuid.get(parent or "")
        self.chain = list(seen.values())[::-1]
        self.is_whole = step is not None
        self.apart = [s for s in self.steps if s.link.uuid not in seen and s.link.at >= self.start]

    def just_before(self, step: Node, seen: dict[str, Node]) -> Node | None:
        moment = parse_time(step.link.time) or 0
        first, last = (timestamp(moment - gap, precise=True) for gap in (self.BRIDGED_SECONDS, 0))
        near = (s for s in self.steps if first <= s.link.time <= last and s.link.uuid not in seen)
        return max(near, key=lambda each: (each.link.time, each.link.at), default=None)

    def was_rewound_to(self, prompt: Node) -> bool:
        """The client's note of a rewind comes shortly before or after the next prompt."""
        at = prompt.link.at
        before = max((s.link.at for s in self.steps if s.said and s.link.at < at), default=0)
        later = (s.link.at for s in self.steps if s.link.kind == "prompt" and s.link.at > at)
        after = next(later, float("inf"))
        return any(before < note < after for note in self.rewinds)

    def next_prompt(self, step: Node) -> Node:
        """On the chain, from that step on; else the step itself."""
        later = self.chain[self.chain.index(step) :]
        return next((each for each in later if each.link.kind == "prompt"), step)

    def branches(self) -> Iterator[tuple[Node, list[Node]]]:
        """Each set of records with an answered prompt that leaves the chain, and where."""
        on_chain = {step.link.uuid: at for at, step in enumerate(self.chain[:-1])}
        groups: dict[str, list[Node]] = {}
        for step in self.apart:
            group = groups[step.link.uuid] = groups.get(self.parents[step.link.uuid] or "", [])
            group.append(step)
        for group in {id(each): each for each in groups.values()}.values():
            fork = on_chain.get(self.parents[group[0].link.uuid] or "")
            if fork is None:  # with no parent on the chain, its place in the file decides
                earlier = (
                    at for at, s in enumerate(self.chain[:-1]) if s.link.at < group[0].link.at
                )
                fork = max(earlier, default=None)
            answers = itertools.dropwhile(lambda step: step.link.kind != "prompt", group)
            if fork is None:
                continue
            successor = self.chain[fork + 1]
            # One that opens while another is answering goes on from that other's prompt.
            overtaken = (s for s in group if s.said and s.link.at > successor.link.at)
            if successor.link.kind == "prompt" and any(overtaken):
                yield successor, group
            elif any(step.link.kind == "assistant" and not step.failed for step in answers):
                yield successor, group

    @staticmethod
    def leaves_out(steps: Iterable[Node]) -> tuple[int, str]:
        turns = sum(step.said for step in steps)
        return turns, f"Claude Code leaves out {count(turns, 'turn')}"

    def torn_lines(self) -> Iterator[Finding]:
        for step in (each for each in self.chain if each.glued):
            turns, effect = self.leaves_out([step])
            said = f"{effect}: a record is glued to one that was cut short."
            edits = [Edit(step.link.at, (), None)]
            yield Finding("torn-line", "left_out", said, turns, "Give it a line of its own.", edits)
        for child, parent in self.bridged:
            if any(parent.link.at < at < child.link.at for at in self.torn):
                said = (
                    "Claude Code leaves out what was in a damaged line."
                    " That cannot be brought back."
                )
                edits = [child.joined_to(parent.link.uuid)]
                yield Finding(
                    "torn-line", "left_out", said, 1, "Join the records around it.", edits
                )

    def broken_chain(self) -> Iterator[Finding]:
        if not self.chain or self.is_whole:
            return
        root = self.chain[0]
        earlier = [step for step in self.apart if step.link.at < root.link.at]
        if not any(step.said or step.link.kind == "compaction" for step in earlier):
            return
        rule = "broken-chain"
        cause = "a record's parent is missing"
        if not self.parents[root.link.uuid]:
            rule = "second-root"
            cause = "the conversation starts anew in the middle"
            if self.was_rewound_to(self.next_prompt(root)):
                return
        for step in self.apart[len(earlier) :]:  # the first part may have gone on meanwhile
            if self.parents[step.link.uuid] == earlier[-1].link.uuid:
                earlier.append(step)
        turns, effect = self.leaves_out(earlier)
        edits = [root.joined_to(earlier[-1].link.uuid)]
        yield Finding(rule, "left_out", f"{effect}: {cause}.", turns, "Join the two parts.", edits)

    def two_writers(self) -> Iterator[Finding]:
        for successor, group in self.branches():
            prompt = self.next_prompt(successor)
            if group[0].link.at < prompt.link.at and self.was_rewound_to(prompt):
                continue
            turns, effect = self.leaves_out(group)
            edits = [prompt.joined_to(group[-1].link.uuid)]
            if self.parents[group[0].link.uuid] != self.parents[prompt.link.uuid]:
                edits.append(group[0].joined_to(self.parents[prompt.link.uuid]))
            remedy = "Put both sets of turns in one line."
            found = Finding("two-writers", "left_out", "", turns, remedy, edits)
            if any(
                step.said and step.link.at > prompt.link.at for step in group
            ):  # they took turns
                yield found.but(text=f"{effect}: two clients wrote to it at once.")
            elif prompt.notes_rewinds:
                said = (
                    f"{effect}: two clients seem to have written to it, but a rewind looks alike."
                )
                yield found.but(text=said, needs_force=True)
            else:
                said = f"{effect}, most likely after a rewind; two writers would look the same."
                yield found.but(effect="note", text=said, needs_force=True)

    @staticmethod
    def accepted_name(name: str) -> str:
        start = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:50]
        return f"{start}_{zlib.crc32(name.encode(errors='replace')):08x}"

    def refused_names(self) -> Iterator[Finding]:
        """Calls that were made together lie beside the chain, and are sent too."""
        loaded = {name for step in self.chain for _, name in step.refused}
        every = [(s.link.at, *each) for s in self.chain + self.apart for each in s.refused]
        for rule, what in (("call-id", "call id"), ("tool-name", "tool name")):
            own = [each for each in every if (each[1][-1] == "name") == (rule == "tool-name")]
            names = [name for _, _, name in own if name in loaded]
            if names:
                said = (
                    f"Every prompt fails: the API refuses the {what} {json.dumps(names[0][:40])}."
                )
                edits = [Edit(at, path, self.accepted_name(name)) for at, path, name in own]
                yield Finding(rule, "refused", said, 0, "Rename it.", edits)

    def foreign_calls(self) -> Iterator[Finding]:
        note = {"type": "text", "text": "[orc removed a call that another provider made here.]"}
        edits = [
            Edit(step.link.at, path, note)
            for step in self.chain
            for path, kind, _ in step.large
            if kind == "foreign"
        ]
        if edits:
            said = "Every prompt fails: the API refuses a call that another provider made."
            yield Finding("foreign-call", "refused", said, 0, "Put a note in its place.", edits)

    @staticmethod
    def cut_text(text: str) -> str:
        note = f"[orc cut {len(text) - 6000:,} characters here, since they filled the context.]"
        return f"{text[:4000]}\n{note}\n{text[-2000:]}"

    def oversized(self) -> Iterator[Finding]:
        chain = self.chain
        parts = [(size, s.link.at, path, kind) for s in chain for path, kind, size in s.large]
        parts.sort(key=lambda part: -part[0])
        characters = sum(step.characters for step in chain)
        files = [p for p in parts if p[3] in ("image", "document")]
        # After one failure the client drops such an image by itself.
        last_failure = max((step.link.at for step in chain if step.failed), default=-1)
        cut = [
            p for p in files if p[3] == "image" and p[0] > self.IMAGE_LIMIT and p[1] > last_failure
        ]
        said = "The next prompt fails: an image is over 5 MB."
        effect = "refused"
        turns = sum(step.said for step in chain)
        only_way = f"Claude Code can go on only by a compaction that drops {count(turns, 'turn')}"
        kept = sorted(set(files).difference(cut), key=lambda part: (-part[0], part[1]))
        total = characters + sum(part[0] for part in kept)
        for part in kept:
            if total > self.REQUEST_LIMIT:
                said = f"{only_way}: its images make a request of over 32 MB."
                effect = "left_out"
                total -= part[0]
                cut.append(part)
        if cut:
            note = {
                "type": "text",
                "text": "[orc removed an image or a file here, since it was too large.]",
            }
            edits = [Edit(at, path, note) for _, at, path, _ in cut]
            remedy = f"Put a note in the place of {count(len(cut), 'image')}."
            yield Finding(
                "large-image", effect, said, turns * (effect == "left_out"), remedy, edits
            )
        is_wide = any(step.tokens > self.CONTEXT_TOKENS for step in self.steps)
        room = (
            self.WIDE_CONTEXT_TOKENS if is_wide else self.CONTEXT_TOKENS
        ) * self.CHARACTERS_A_TOKEN
        edits = []
        rest = characters
        for size, at, path, kind in parts if characters > room else ():
            if kind in ("text", "input") and rest > room * 3 // 4:  # or the client would compact
                edits.append(Edit(at, path, self.cut_text))
                rest -= size
        if edits and rest <= room:
            said = f"{only_way}: {count(len(edits), 'long text')} in it would fill the context."
            yield Finding(
                "large-text", "left_out", said, turns, "Keep only both ends of each.", edits
            )

    def damage(self, force: bool) -> list[Finding]:
        # The first three may join records, which brings more of them before the rules.
        rules = (
            self.torn_lines,
            self.broken_chain,
            self.two_writers,
            self.refused_names,
            self.foreign_calls,
            self.oversized,
        )
        found: list[Finding] = []
        uuids = {step.link.at: step.link.uuid for step in self.steps}
        for _ in range(len(self.steps) + 1):
            rest = []
            for finding in (each for rule in rules for each in rule()):
                joins = [edit for edit in finding.edits if edit.path == ("parentUuid",)]
                if joins and (force or not finding.needs_force):
                    self.parents.update({uuids[edit.at]: edit.value for edit in joins})
                    self.follow()
                    found.append(finding)
                    break
                rest.append(finding)
            else:
                return found + rest
        return found


# Claude driver ####################################################################################


class ClaudeDriver(Driver):
    OLDEST = (2, 1, 277)  # older ones count cost in another way, or ignore a pause

    def refuse_if_unfit(self) -> None:
        match = re.match(r"(\d+)\.(\d+)\.(\d+)", run(self.program, "--version").text.strip())
        if match and tuple(map(int, match.groups())) < self.OLDEST:
            needed = ".".join(map(str, self.OLDEST))
            raise OrcError(
                f"Claude Code {match[0]} is too old to run tasks, which need {needed} or newer. Run"
                " `claude update`. Listing and resuming conversations work as it is."
            )

    def is_busy(self) -> bool:
        """Its hook watches the task's `stop` file, so it stops by itself."""
        return True

    def sign_in(self) -> str:
        answer = run(self.program, "auth", "status")
        if answer.status:
            raise OrcError("not signed in. Run `claude auth login`, or set ANTHROPIC_API_KEY.")
        method = member(parse_record(answer.output), "authMethod", str)
        if method:
            return f"signed in ({method})"
        return "signed in"

    @staticmethod
    def hook_settings(event: str, command: str, **more: Any) -> list[str]:
        # Without the explicit false, a project's `disableAllHooks` would silently turn ours off.
        hooks = {event: [{"hooks": [{"type": "command", "command": command}]}]}
        return ["--settings", json.dumps({"disableAllHooks": False, "hooks": hooks, **more})]

    @staticmethod
    def task_flags(task: Task) -> list[str]:
        """A resume restores none of these.

        Without a name, leaving the client deletes a worktree.
        """
        flags = ["--name", f"{task.id} {task.phase}: {clip(one_line(task.title), 60)}"]
        flags += ["--permission-mode", task.permission_mode]
        flags += ["--model", task.present_model] if task.present_model else []
        return flags + (["--allowedTools", ",".join(task.allow)] if task.allow else [])

    def headless_flags(self, call: Call) -> list[str]:
        task = call.task
        flags = ["-p", "--output-format", "stream-json", "--verbose"]
        if task.session_id:
            flags += ["--resume" if call.resuming else "--session-id", task.session_id]
        else:
            flags.append("--continue")
        if task.awaits_worktree and task.worktree:
            flags += ["--worktree", task.worktree]
        if task.budget:  # the client counts it for each process
            flags += ["--max-budget-usd", f"{max(task.budget_left, 1e-6):f}"]
        stop = f"""if [ -e {self.quoted(call, "stop")} ]; then echo '{{"continue":false}}'; fi"""
        flags += self.hook_settings("PostToolBatch", stop, worktree={"baseRef": "head"})
        flags += ["--json-schema", json.dumps(self.SCHEMA), "--disallowedTools", "EnterWorktree"]
        return flags + self.task_flags(task)

    @staticmethod
    def quoted(call: Call, name: str) -> str:
        import shlex

        return shlex.quote(f"{call.folder}/{name}")

    def attach(self, call: Call) -> list[str]:
        """A hook reports each conversation that the client enters, as it does after `/clear`."""
        import subprocess

        task = call.task
        starts = f"{call.folder}/starts.jsonl"
        words = [
            self.program,
            "--resume" if call.resuming else "--session-id",
            task.session_id or "",
        ]
        words += self.hook_settings(
            "SessionStart", f"(cat; echo) >> {self.quoted(call, 'starts.jsonl')}"
        )
        if task.undone:
            words += ["--append-system-prompt", task.undone]
        write_file(starts, b"", durable=False)
        subprocess.call(words + self.task_flags(task), cwd=task.folder)
        cleared = [record for record in Lines.of(starts) if record.get("source") == "clear"]
        remove_file(starts)
        return list(filter(is_uuid, (member(record, "session_id", str) for record in cleared)))

    @staticmethod
    def without_mentions(prompt: str, directory: str) -> str:
        """The client attaches the file that an `@path` names, unasked. A backslash stops that."""

        def escape(match: re.Match[str]) -> str:
            name = os.path.expanduser(match[1].replace("\0", "").strip('"').partition("#")[0])
            names = filter(None, (name, re.sub(r"\W+$", "", name[:4096])))
            exists = any(os.path.lexists(os.path.join(directory, each)) for each in names)
            if exists:
                return "\\" + match[0]
            return match[0]

        return re.sub(r'(?<![^\s。、？！])@("[^"\n]+"|\S+)', escape, prompt)

    @staticmethod
    def limit_reset(message: Json) -> float | None:
        """When the usage limit that this message announces ends."""
        info = member(message, "rate_limit_info", dict)
        rejected = info.get("status") == "rejected" and not info.get("isUsingOverage")
        moment = member(message, "usage_limit", dict).get("resets_at")
        moment = info.get("resetsAt") if rejected else moment
        if isinstance(moment, (int, float)) and 0 < moment < 1e11:
            return moment
        return None

    def events(self, message: Json) -> Iterator[Event]:
        """What a message of the stream tells."""
        kind = (message.get("type"), message.get("subtype"))
        reset = self.limit_reset(message)
        if kind == ("system", "init"):
            session_id = member(message, "session_id", str)
            if not is_uuid(session_id):
                raise OrcError("Claude Code reported no usable conversation id. Check its version.")
            yield Event(
                "started", session_id, directory=absolute_path(member(message, "cwd", str)) or ""
            )
        if reset:
            yield Event("limit", number=reset)
        if kind == ("system", "api_retry"):
            attempt = member(message, "attempt", int)
            delay = message.get("retry_delay_ms")
            cause = f"{message.get('error_status') or 'no connection'} {message.get('error') or ''}"
            text = f"API error ({cause.strip()}); retry {attempt}/{message.get('max_retries')}"
            if isinstance(delay, (int, float)) and delay < 1e9:
                text += f" in {delay / 1000:.0f} s"
            yield Event("retry", text, attempt)
        elif kind[1] == "model_fallback":
            yield Event("notice", member(message, "content", str))
        elif kind[0] == "result":
            cost = message.get("total_cost_usd")
            if isinstance(cost, (int, float)) and 0 < cost < 1e9:
                yield Event("cost", number=float(cost))
            for each in member(message, "permission_denials", list):
                yield self.denial(member(each, "tool_name", str), member(each, "tool_input", dict))
        for turn in ClaudeRecords.turns(message):
            yield Event("turn", turn=turn, nested=bool(message.get("parent_tool_use_id")))

    @classmethod
    def judge(cls, result: Json, exit_status: int, errors: str) -> Event:
        """Neither the exit status nor `subtype` tells how a call ended; `terminal_reason` does."""
        reason = result.get("terminal_reason")
        said = member(result, "result", str) or " ".join(strings_in(result.get("errors"))) or errors
        if not result:
            how = f"signal {-exit_status}" if exit_status < 0 else f"exit status {exit_status}"
            cause = f": {errors}" if errors else "."
            return Event("ended", f"Claude Code ended with {how}{cause}", outcome="failed")
        if result.get("startup_failure_reason") == "resume_target_not_found":
            return Event("ended", said, outcome="missing")
        if reason in ("hook_stopped", "aborted_tools", "aborted_streaming"):
            return Event("ended", outcome="stopped")
        if reason == "budget_exhausted":
            return Event("ended", outcome="budget")
        if result.get("is_error") and reason != "max_turns":
            said = said or f"Claude Code stopped: {reason}"
            if result.get("api_error_status") == 401 or "/login" in said:
                said += "\nSign in with `claude auth login`, or check the API key."
            return Event("ended", said, outcome="failed")
        report = result.get("structured_output")
        status = member(report, "status", str)
        if status in cls.REPORTS:
            return Event("ended", member(report, "summary", str), outcome="answered", report=status)
        return Event("ended", member(result, "result", str), outcome="answered")

    def turn(self, call: Call) -> Generator[Event, None, None]:
        # In the background a subagent or a command would outlive a pause.
        env = {"CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1"}
        if call.task.outlasts_limits:  # only then does it say when a usage limit resets
            env["CLAUDE_CODE_RETRY_WATCHDOG"] = "1"
        self.start(call, self.headless_flags(call), env)
        result: Json = {}
        reported = False
        try:
            for message in self.messages(self.without_mentions(call.prompt, call.task.folder)):
                yield from self.events(message) if message else [Event("tick")]
                if message.get("type") == "result" and not reported:
                    result = message
                    reported = bool(self.judge(result, 0, "").report)
                    if reported:  # at once, so that the runner's checkpoint overlaps its exit
                        yield self.judge(result, 0, "")
        finally:
            ending = self.close()
        if not reported:
            yield self.judge(result, *ending)


# Claude ###########################################################################################


class Claude(FileAgent):
    name = "claude"
    tested = "2.1.358"
    notes_its_end = True
    can = frozenset(("preset_id", "report", "cost", "mode", "worktree"))
    label = "Claude Code"
    variables = ("CLAUDE_CONFIG_DIR",)
    settings = (".claude", ".mcp.json")
    usual_retention = 30
    retention_setting = "cleanupPeriodDays"
    appends = True
    forks = True

    REOPEN_DAYS = 14
    CLOSED_TOGETHER = 3  # seconds
    NOTES_ITS_END = (2, 1, 358)  # the oldest client that is known to write a record as it closes
    MANAGED_FOLDER = "/Library/Application Support/ClaudeCode" if IS_MACOS else "/etc/claude-code"
    # A record's type, its field with a name for the conversation, and what that sets in a Summary.
    TITLE_RECORDS: ClassVar[Json] = {
        "custom-title": ("customTitle", "title"),
        "ai-title": ("aiTitle", "fallback"),
    }

    def home(self) -> str:
        return self.home_folder("CLAUDE_CONFIG_DIR", "~/.claude")

    def root(self) -> str:
        return f"{self.home()}/projects"

    def program(self) -> str:
        chosen = os.environ.get("ORC_CLAUDE")
        if chosen:
            return find_program(chosen) or chosen
        return "claude"

    def executable(self) -> str:
        path = find_program(self.program())
        if path:
            return path
        raise OrcError(
            f"cannot find Claude Code ({self.program()}). Install it with `npm install -g"
            " @anthropic-ai/claude-code`, or set ORC_CLAUDE to its executable."
        )

    def resume_words(self, session_id: str, directory: str = "", fork: bool = False) -> list[str]:
        return ["--resume", session_id, *(["--fork-session"] if fork else [])]

    def driver(self) -> Driver:
        return ClaudeDriver(self)

    @staticmethod
    def storage_name(directory: str) -> str:
        """The client's name for a directory's folder. Past 200 characters it adds a hash."""
        return re.sub("[^A-Za-z0-9]", lambda m: "--" if m[0] > "\uffff" else "-", directory)[:200]

    def scan(self, root: str, problems: list[str], near: str = "") -> Iterator[Folder]:
        """With `near`, only where it keeps the conversations of that folder and those below."""
        recent = time.time_ns() - DAY * 10**9
        folders = [root]  # a shelf has no folders for projects
        if root == self.root():
            start = near and self.storage_name(near)
            folders = [f"{root}/{name}" for name in list_folder(root) if name.startswith(start)]
        for folder in folders:
            others: list[str] = []
            files: Json = stamped_files(folder, problems, (".jsonl", "sessions-index.json"), others)
            for name in others:  # each one's side files
                if os.access(f"{folder}/{name}/custom-title.json", os.F_OK):
                    files[name] = stamp_of(f"{folder}/{name}/custom-title.json")
                if (
                    files.get(f"{name}.jsonl", (0, 0, 0))[MODIFIED] > recent
                ):  # it may still get more
                    sides = ("subagents", "tool-results")
                    files[f"{name}/"] = [stamp_of(f"{folder}/{name}/{each}") for each in sides]
            yield Folder(folder, files, functools.partial(self.refs_in, folder, files, files))

    def refs_in(self, folder: str, files: Json, names: Iterable[str]) -> Iterator[Ref]:
        index = files.get("sessions-index.json")
        for name in names:
            if name.endswith(".jsonl") and is_uuid(name[:-6]):
                stamp = (*files[name], files.get(name[:-6]), index)
                yield Ref(self.name, name[:-6], f"{folder}/{name}", stamp)

    def newest(self, near: str) -> Iterator[Ref]:
        files = [
            (stamp[MODIFIED], name, folder)
            for folder in self.scan(self.root(), [], near)
            for name, stamp in folder.stamp.items()
            if name.endswith(".jsonl")
        ]
        for _, name, folder in sorted(files, key=lambda file: -file[0]):
            yield from self.refs_in(folder.path, folder.stamp, [name])

    def stubs(self, session_id: str) -> list[str]:
        paths = (f"{self.root()}/{name}/{session_id}.jsonl" for name in list_folder(self.root()))
        return [path for path in paths if os.path.isfile(path)]

    def find(self, session_id: str, root: str | None = None) -> Ref | None:
        """An empty stub, which cannot be resumed, is none."""
        paths = self.stubs(session_id)
        if root and root != self.root():
            paths = list(filter(os.path.isfile, [f"{root}/{session_id}.jsonl"]))
        refs = filter(self.summary, (self.ref(path, session_id) for path in paths))
        return max(refs, key=lambda ref: ref.stamp[MODIFIED], default=None)

    def latest_in(self, directory: str) -> str | None:
        name = self.storage_name(directory)
        own = (
            r
            for r in self.newest(directory)
            if os.path.basename(os.path.dirname(r.location))[:200] == name
        )
        return next((ref.id for ref in own if self.summary(ref)), None)

    def ending(self, lines: Lines) -> tuple[Json, list[bytes]]:
        """The last message, and the runs of lines around it, in which the notes are."""
        last: Json = {}
        blocks = []
        passed = 0
        for block in lines.backward():
            passed += len(block)
            if len(block) <= NEAR_END:
                blocks.append(block)
            if last or passed > LINE_LIMIT:
                break
            for line in Lines.holding(b'"message"', block):
                last = ClaudeRecords.parse(line)
                if ClaudeRecords.is_message(last):
                    break
                last = {}
            # Where a long line fills the end, the notes are in the lines before it.
            if last and len(line) < NEAR_END // 4 and NEAR_END // 2 < len(block) <= NEAR_END:
                break
        return last, blocks

    def beginning(self, lines: Lines, need_prompt: bool) -> tuple[Json, str, bytes]:
        """The first message, the opening words, and the notes that come before."""
        first: Json = {}
        notes: list[bytes] = []
        turns: list[Turn] = []
        for at, line in lines.forward():
            if b'"message"' in line:
                record = ClaudeRecords.parse(line)
                own = [] if record.get("isSidechain") else ClaudeRecords.turns(record)
                turns += [turn for turn in own if turn.kind in ("prompt", "command")]
                if own and not first.get("cwd"):
                    first = record
            else:
                notes.append(line[: 8 * KB])
            spoken = not need_prompt or any(turn.is_speech for turn in turns)
            if (first.get("cwd") and spoken) or at > LINE_LIMIT:
                break
        return first, Turn.opening_words(turns), b"\n".join(notes)

    def whereabouts(
        self, path: str, first: Json, last: Json, blocks: list[bytes]
    ) -> tuple[str, str, str]:
        """A conversation's folder, the checkout that its worktree was made from, and its branch."""
        began = member(first, "cwd", str)
        ended = member(last, "cwd", str)
        branch = member(last, "gitBranch", str)
        # Looking for a note that is absent is the dearest part of a listing.
        if began == ended and b'"worktree-state"' not in blocks[-1]:
            tail = blocks[0][-4 * KB :]
            if b'"worktree-state"' not in tail and b'"relocated"' not in tail:
                return began, "", branch
        worktree = ClaudeRecords.last_note(blocks, "worktree-state").get("worktreeSession")
        relocated = member(ClaudeRecords.last_note(blocks, "relocated"), "relocatedCwd", str)
        directory = member(worktree, "worktreePath", str) or relocated or began or ended
        if directory == began != ended and self.storage_name(began) != self.storage_name(ended):
            # Later records also name any subfolder that Claude went into. Only when the client has
            # filed the conversation under the later folder has it really moved there.
            if os.path.basename(os.path.dirname(path)) == self.storage_name(ended):
                directory = ended
        if directory != ended and (worktree or relocated):
            branch = member(worktree, "worktreeBranch", str)
        return directory, member(worktree, "originalCwd", str), branch

    def names(self, ref: Ref) -> tuple[str, str]:
        """The user's title and a generated one, from the files that some clients keep them in."""
        if not any(ref.stamp[4:]):
            return "", ""
        side = peek_json(f"{os.path.dirname(ref.location)}/{ref.id}/custom-title.json")
        index = peek_json(f"{os.path.dirname(ref.location)}/sessions-index.json")
        entries = (
            e for e in member(index, "entries", list) if member(e, "sessionId", str) == ref.id
        )
        entry = next(entries, None)
        title = member(side, "customTitle", str) or member(side, "title", str)
        return title or member(entry, "customTitle", str), member(entry, "summary", str)

    def older_title(self, lines: Lines, blocks: Iterable[bytes]) -> str:
        """Up to 2.0 it wrote summaries, of this conversation and of others. The last of its own."""
        titles: dict[str, str] = {}
        for block in blocks:
            for note in map(ClaudeRecords.parse, Lines.holding(b'"leafUuid"', block)):
                if note.get("type") == "summary" and member(note, "leafUuid", str).isascii():
                    titles.setdefault(member(note, "leafUuid", str), member(note, "summary", str))
        for block in lines.backward() if titles else ():
            for uuid in re.findall(rb'"uuid": ?"([\w-]+)"', block)[::-1]:
                if uuid.decode() in titles:
                    return titles[uuid.decode()]
        return ""

    def summary(self, ref: Ref, thorough: bool = False) -> Summary | None:
        last_note = ClaudeRecords.last_note
        with Lines(ref.location, ref.stamp[SIZE]) as lines:
            last, blocks = self.ending(lines)
            generated = member(last_note(blocks, "ai-title"), "aiTitle", str)
            first, prompt, early = self.beginning(lines, not generated)
            blocks.append(early)
            named = last_note(blocks, "custom-title")
            # A client that repeats its last prompt near the end repeats the title there too.
            is_old = not generated and b'"last-prompt"' not in blocks[0]
            if not named and last and (thorough or is_old):
                named = last_note(lines.backward(), "custom-title")
            generated = generated or member(last_note([early], "ai-title"), "aiTitle", str)
            if not named and not generated:
                generated = self.older_title(
                    lines, lines.backward() if thorough or is_old else blocks
                )
        if not last and (not first or lines.size <= LINE_LIMIT):
            return None
        last = last or first
        directory, origin, branch = self.whereabouts(ref.location, first, last, blocks)
        title, older = self.names(ref)
        title = member(named, "customTitle", str) or title
        modified = ref.stamp[MODIFIED] / 1e9
        return Summary(
            ref.id,
            absolute_path(directory),
            absolute_path(origin),
            branch if branch and is_os_text(branch) else None,
            title[:1000] or None,
            (generated or older)[:1000] or prompt or UNTITLED,
            sortable_time(first.get("timestamp") or last.get("timestamp"), modified),
            sortable_time(last.get("timestamp"), modified),
        )

    def absorbed_text(self, lines: Lines, at: int, record: Json) -> str:
        """What was typed. Where the record does not repeat it, it is the oldest in the queue."""
        if "content" in record:
            return member(record, "content", str)
        earlier = itertools.islice(lines.backward(at), 128)
        records = [
            ClaudeRecords.parse(each)
            for b in earlier
            for each in Lines.holding(b'"queue-operation"', b)
        ]
        queue: list[str] = []
        for each in reversed(records):
            text = member(each, "content", str)
            if each.get("operation") == "enqueue":
                queue.append(text)
            elif each.get("operation") == "popAll":
                queue.clear()
            elif queue and each.get("type") == "queue-operation":
                queue.remove(text if text in queue else queue[0])
        if queue:
            return queue[0]
        return ""

    def abandoned(self, lines: Lines) -> set[str]:
        """The uuids of the records that a rewind left behind."""
        links = (Link.of(at, ClaudeRecords.parse(line)) for at, line in lines.forward())
        return {link.uuid for link in Link.abandoned(list(filter(None, links)))}

    def turns(self, ref: Ref, start: int = 0, depth: Depth = "log") -> Iterator[Turn]:
        with Lines(ref.location, ref.stamp[SIZE]) as lines:
            abandoned = self.abandoned(lines) if depth == "log" and not start else set()
            unmatched: list[tuple[str, str]] = []  # typed mid-turn, which two records may tell
            repeated = b""  # the client writes the same title again after every turn
            seen: set[str | bytes] = set()  # it has been known to write every record twice
            for at, line in lines.forward(
                start, ClaudeRecords.bulk_test() if depth == "speech" else None
            ):
                if line == repeated:
                    continue
                record = ClaudeRecords.parse(line)
                kind = member(record, "type", str)
                uuid = member(record, "uuid", str)
                if kind in self.TITLE_RECORDS:
                    field, name = self.TITLE_RECORDS[kind]
                    repeated = line
                    yield Turn(name, member(record, field, str)[:1000], at=at)
                    continue
                if kind == "queue-operation" and record.get("reason") == "absorbed_mid_turn":
                    typed = ClaudeRecords.typed_turn(self.absorbed_text(lines, at, record))
                    turns = [typed] if typed and line not in seen else []
                    seen.add(line)
                elif uuid in seen or (record.get("isSidechain") and depth != "deep"):
                    continue
                else:
                    turns = ClaudeRecords.turns(record)
                if uuid:
                    seen.add(uuid)
                for turn in turns:
                    if kind in ("queue-operation", "attachment"):
                        twin = "attachment" if kind == "queue-operation" else "queue-operation"
                        if (twin, turn.text) in unmatched:
                            unmatched.remove((twin, turn.text))
                            continue
                        unmatched.append((kind, turn.text))
                    turn.time = member(record, "timestamp", str)
                    turn.at = at
                    turn.abandoned = uuid in abandoned
                    yield turn

    def findings(self, ref: Ref, force: bool = False) -> list[Finding]:
        steps = []
        torn = []
        rewinds = []
        size = 0
        with Lines(ref.location) as lines:
            for at, line in lines.forward():
                size += len(line) + 1
                record = record_at(line.decode("utf-8-sig", "replace").lstrip("\0 "), 0)
                is_torn = not record and bool(line.strip())
                if is_torn:
                    torn.append(at)
                    record = ClaudeRecords.parse(line)
                link = Link.of(at, record)
                if link:
                    steps.append(Node.of(link, record, is_torn))
                elif record.get("type") == "last-prompt" and record.get("explicit"):
                    rewinds.append(at)
        if size < lines.size:
            said = f"It has a line of over {LINE_LIMIT // MB} MB, which orc does not read."
            return [Finding("long-line", "unknown", said)]
        return Transcript(steps, torn, rewinds).damage(force)

    def edited(self, line: bytes, edits: list[Edit]) -> bytes:
        """An edit with no path parts the record from the torn one before it."""
        torn = b""
        if not all(edit.path for edit in edits):
            torn = line[: line.rfind(b'{"parentUuid"')] + b"\n"
        return (
            torn
            + self.rewritten(ClaudeRecords.parse(line), edits)
            + line[len(line.rstrip(b"\r\n")) :]
        )

    def relocated(self, record: Json, directory: str) -> Json | None:
        """With these notes the client would go back to the old worktree, or to its permissions."""
        if record.get("type") in ("worktree-state", "relocated", "permission-mode"):
            return None
        if "cwd" in record:
            return {**record, "cwd": directory}
        return record

    def write(self, title: str, directory: str, messages: list[Message]) -> str:
        name = new_conversation_id()
        records = []
        parent = None
        for (role, text), moment in zip(map(Message.values, messages), self.moments(len(messages))):
            uuid = new_conversation_id()
            message = {"role": role, "content": [{"type": "text", "text": text}]}
            head: Json = {
                "parentUuid": parent,
                "isSidechain": False,
                "type": role,
                "message": message,
            }
            when = timestamp(moment, precise=True)
            records.append(
                {**head, "uuid": uuid, "timestamp": when, "cwd": directory, "sessionId": name}
            )
            parent = uuid
        records.append({"type": "custom-title", "customTitle": title, "sessionId": name})
        write_records(self.home_path(f"{name}.jsonl", directory), records)
        return name

    def side_files(self, path: str) -> list[str]:
        """Its subagents, its long tool outputs and its name."""
        folder = path.rpartition(".jsonl")[0]
        if not os.access(folder, os.F_OK):
            return []
        return files_under(folder)

    def renew(self, ref: Ref) -> None:
        if self.last_use(ref, "") < time.time() - DAY:
            for path in [ref.location, *self.side_files(ref.location)]:
                os.utime(path)

    def shelf_root(self, shelf: str) -> str:
        return shelf

    def home_path(self, name: str, directory: str | None) -> str:
        return f"{self.root()}/{self.storage_name(directory or '/')}/{name}"

    def process_records(self) -> Iterator[tuple[Json, bool]]:
        """What each client says of itself, and whether it lives. Only a kill leaves one behind."""
        folder = f"{self.home()}/sessions"
        records = (peek_json(f"{folder}/{n}") for n in list_folder(folder) if n.endswith(".json"))
        return ((r, processes().is_same(r.get("pid"), r.get("procStart"))) for r in records)

    def presences(self) -> list[Presence]:
        states = {"waiting": "waiting", "busy": "working", "idle": "idle", "shell": "idle"}
        found = []
        for record in (each for each, lives in self.process_records() if lives):
            directory = absolute_path(member(record, "cwd", str))
            presence = Presence(
                self.name, record["pid"], member(record, "sessionId", str), directory
            )
            presence.state = states.get(member(record, "status", str), "open")
            if presence.state == "waiting":
                presence.waiting_for = member(record, "waitingFor", str) or "an answer"
            moment = member(record, "statusUpdatedAt", int) or member(record, "startedAt", int)
            if 0 < moment < 1e14:
                presence.since = timestamp(moment / 1000, precise=True)
            found.append(presence)
        return found

    def typed_exits(self) -> dict[str, float]:
        """When each conversation was last left with a command."""
        exits: dict[str, float] = {}
        with contextlib.suppress(OSError), Lines(f"{self.home()}/history.jsonl") as lines:
            for _, record in lines.records(lines.tail_start(4 * MB)):
                if member(record, "display", str).strip() in ("/exit", "/quit", "exit", "quit"):
                    exits[member(record, "sessionId", str)] = (
                        member(record, "timestamp", int) / 1000
                    )
        return exits

    def closing(self, ref: Ref) -> str | None:
        """Of one that was last used in a terminal: `closed`, or `killed` before it could be."""
        with Lines(ref.location) as lines:
            last, blocks = self.ending(lines)
        if last.get("entrypoint") != "cli" or not blocks:
            return None
        note = blocks[0].rfind(b'"cost-state"')
        if note > blocks[0].rfind(b'"parentUuid"'):  # later notes hide when that was
            if b"\n" in blocks[0][note:].strip():
                return None
            return "closed"
        if ClaudeRecords.version(last) >= self.NOTES_ITS_END:
            return "killed"
        return None

    @staticmethod
    def boot_time() -> float:
        return time.time() - time.clock_gettime(
            getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
        )

    def cut_off(self, refs: list[Ref]) -> dict[str, str]:
        """A shutdown leaves no sign but that several conversations were closed at one time."""
        exits = self.typed_exits()
        live = self.live()
        oldest = time.time() - self.REOPEN_DAYS * DAY
        found = {}
        closed = []
        killed = dict[str, float]()
        for record, lives in self.process_records():
            name = member(record, "sessionId", str)
            moment = member(record, "updatedAt", int) / 1000
            if not lives and record.get("entrypoint") != "sdk-cli":
                killed[name] = max(killed.get(name, 0), moment)
        for ref in refs:
            moment = ref.stamp[MODIFIED] / 1e9
            how = None
            if ref.id in live or max(moment, killed.get(ref.id, 0)) < oldest:
                continue
            with contextlib.suppress(OSError):
                how = self.closing(ref)
            if ref.id in killed and not (how == "closed" and moment > killed[ref.id]):
                found[ref.id] = "killed"
            elif how == "killed" and exits.get(ref.id, 0) < moment - 10:
                found[ref.id] = how
            elif how == "closed" and exits.get(ref.id, 0) < moment - 10:
                closed.append((moment, ref.id))
        closed.sort(reverse=True)
        for moment, _ in closed:
            together = [
                name for other, name in closed if 0 <= moment - other <= self.CLOSED_TOGETHER
            ]
            if len(together) > 1 or 0 < self.boot_time() - moment < 300:
                return {**dict.fromkeys(together, "shut down"), **found}
        return found

    def managed_settings(self) -> list[Json]:
        """Those that overrule all others, the strongest first."""
        folder = self.MANAGED_FOLDER
        parts = [n for n in list_folder(f"{folder}/managed-settings.d") if n.endswith(".json")]
        paths = [f"{folder}/managed-settings.d/{name}" for name in sorted(parts, reverse=True)]
        paths = [f"{self.home()}/remote-settings.json", *paths, f"{folder}/managed-settings.json"]
        return list(map(peek_json, paths))

    def project_settings(self, folder: str) -> list[Json]:
        if not os.path.isdir(f"{folder}/.claude"):
            return []
        return [peek_json(f"{folder}/.claude/settings{kind}.json") for kind in (".local", "")]

    def worktree_setting(self, root: str, name: str) -> list[str]:
        """Paths inside the repository, from `symlinkDirectories` or `sparsePaths`."""
        own = peek_json(f"{self.home()}/settings.json")
        every = [*self.managed_settings(), *self.project_settings(root), own]
        paths = strings_in([member(each.get("worktree"), name, list) for each in every])
        inside = (os.path.normpath(path) for path in paths if is_os_text(path))
        return list(
            dict.fromkeys(p for p in inside if not p.startswith(("/", "..", "-")) and p != ".")
        )

    def chosen_retention(self, folders: Iterable[str]) -> float | None:
        """A client sweeps every project by its own project's settings, so the shortest counts."""

        def periods(settings: Iterable[Json]) -> list[float]:
            values = (each.get("cleanupPeriodDays") for each in settings)
            return [days for days in values if isinstance(days, (int, float)) and days > 0]

        managed = periods(self.managed_settings())
        if managed:
            return managed[0]
        own = periods([peek_json(f"{self.home()}/settings.json")])
        others = [days for f in folders for days in periods(self.project_settings(f))[:1]]
        if not own and not others:
            return None
        return min((own or [self.usual_retention]) + others)

    def last_use(self, ref: Ref, updated_at: str) -> float:
        return float(ref.stamp[MODIFIED] / 1e9)

    def long_outputs(self, ref: Ref) -> list[str]:
        return [path for path in self.side_files(ref.location) if "/tool-results/" in path]

    def furnishing(self, root: str) -> tuple[list[str], list[str]]:
        return self.worktree_setting(root, "sparsePaths"), self.worktree_setting(
            root, "symlinkDirectories"
        )


# Codex driver #####################################################################################


class CodexDriver(Driver):
    def words(self, call: Call) -> list[str]:
        task = call.task
        schema = f"{call.folder}/report.json"
        write_records(schema, [{**self.SCHEMA, "additionalProperties": False}])
        words = ["exec", "--json", "--skip-git-repo-check", "--output-schema", schema]
        words += ["-s", "workspace-write", "-c", 'approval_policy="never"', "-C", task.folder]
        if task.present_model:
            words.append(f"--model={task.present_model}")
        if call.resuming:
            words += ["resume", task.session_id or ""]
        return [*words, "-"]

    def item_turns(self, item: Json, is_done: bool) -> Iterator[Turn]:
        name = member(item, "id", str)
        kind = member(item, "type", str)
        if kind == "agent_message":
            said = self.answered(member(item, "text", str))
            yield Turn("thinking" if said.report else "reply", said.text)
        elif kind == "reasoning":
            yield Turn("thinking", member(item, "text", str))
        elif kind not in ("error", "todo_list"):
            if name not in self.running:
                path = member(next(iter(member(item, "changes", list)), None), "path", str)
                given = {"command": item.get("command"), "path": path, "query": item.get("query")}
                tool = {"command_execution": "Bash", "file_change": "Edit"}.get(kind, kind)
                yield Turn.of_tool(
                    tool, {key: value for key, value in given.items() if value}, name
                )
            if is_done:
                failed = item.get("status") in ("failed", "declined")
                yield Turn(
                    "result", member(item, "aggregated_output", str), failed=failed, call=name
                )

    def turn(self, call: Call) -> Generator[Event, None, None]:
        self.start(call, self.words(call), {})
        reply = ""
        end: Json = {}
        retries = itertools.count(1)
        try:
            for message in self.messages(call.prompt + self.REPORT_FORM):
                kind = message.get("type")
                item = member(message, "item", dict)
                if kind == "thread.started" and is_uuid(member(message, "thread_id", str)):
                    yield Event("started", message["thread_id"])
                elif kind in ("item.started", "item.completed"):
                    if item.get("type") == "agent_message":
                        reply = member(item, "text", str)
                    yield from map(self.noted, self.item_turns(item, kind == "item.completed"))
                elif kind == "error" and member(message, "message", str).startswith("Reconnecting"):
                    yield Event("retry", message["message"], next(retries))
                elif kind in ("turn.completed", "turn.failed"):
                    end = message
                elif not message and not end:
                    yield Event("tick")
        finally:
            status, errors = self.close()
        if end.get("type") == "turn.completed":
            yield self.answered(reply)
        elif end:
            yield from self.failure(member(end.get("error"), "message", str))
        elif self.stopped_at:
            yield Event("ended", outcome="stopped")
        else:
            yield Event(
                "ended", f"Codex ended with exit status {status}: {errors}", outcome="failed"
            )


# ACP driver #######################################################################################


class AcpDriver(Driver):
    """Speaks the Agent Client Protocol. The client asks before each call, and orc decides."""

    DENIED = "That call is not allowed. Go on without it; if you cannot, report `blocked`."
    TOOLS: ClassVar[dict[str, str]] = {
        "execute": "Bash",
        "edit": "Edit",
        "delete": "Edit",
        "move": "Edit",
        "read": "Read",
        "search": "Read",
        "fetch": "WebFetch",
    }

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self.converses = True
        self.session_id = ""
        self.is_prompted = False
        self.reply = ""  # since the last tool call
        self.calls: dict[str, Json] = {}
        self.asked: dict[str, Json] = {}  # the last request of each method
        self.was_denied = False  # since the last prompt

    def send(self, **message: Any) -> None:
        self.unsent += as_line({"jsonrpc": "2.0", **message}) + b"\n"

    def ask(self, method: str, **params: Any) -> None:
        self.asked[method] = params
        self.send(id=method, method=method, params=params)

    def prompt(self, text: str) -> None:
        self.is_prompted = True  # until now it has only replayed the conversation
        self.was_denied = False
        prompt = [{"type": "text", "text": text + self.REPORT_FORM}]
        self.ask("session/prompt", sessionId=self.session_id, prompt=prompt)

    def interrupt(self) -> None:
        if self.is_prompted:
            self.send(method="session/cancel", params={"sessionId": self.session_id})
        else:
            super().interrupt()

    def tool_call(self, told: Json) -> tuple[str, Json]:
        """The tool under the name that `--allow` has for it, and what it is given."""
        known = self.calls.setdefault(member(told, "toolCallId", str), {})
        known.update({key: value for key, value in told.items() if value and value != "other"})
        given = dict(member(known, "rawInput", dict))
        tool = self.TOOLS.get(member(known, "kind", str), "Other")
        holders = [given, *member(known, "locations", list), *member(known, "content", list)]
        keys = ("path", "filePath", "filepath", "file_path")
        paths = [
            path for each in holders for key in keys for path in [member(each, key, str)] if path
        ]
        paths = [path for path in paths if path != given.get("parentDir")] or paths
        if tool == "Bash":
            given = {"command": member(given, "command", str) or member(known, "title", str)}
        elif paths:
            given.update(file_path=paths[0], paths=list(dict.fromkeys(paths)))
        return tool, given or {"description": member(known, "title", str)}

    @staticmethod
    def covers(pattern: str, text: str) -> bool:
        if pattern.endswith((":*", " *")):
            return f"{text} ".startswith(f"{pattern[:-2]} ")
        return text == pattern

    def permits(self, task: Task, tool: str, given: Json) -> bool:
        rules = re.findall(r"(\w+)(?:\(((?:[^()]|\([^()]*\))*)\))?", ",".join(task.allow))
        patterns = [pattern for name, pattern in rules if name == tool]
        command = member(given, "command", str)
        if "" in patterns or (tool == "Bash" and command in patterns):
            return True
        if tool == "Bash":
            command = command.replace("2>&1", "")
            parts = [
                " ".join(part.split()) for part in re.split(r"[;|&\n]+", command) if part.strip()
            ]
            is_plain = bool(parts) and not re.search(r"[$`<>(]", command)
            return is_plain and all(any(self.covers(p, part) for p in patterns) for part in parts)
        # With its own settings, or git's, an agent could give itself more.
        guarded = {".git", ".orc", *self.agent.settings}
        top = real_path(task.folder)
        paths = [real_path(os.path.join(top, path)) for path in member(given, "paths", list)]
        for path in paths:
            names = set(os.path.relpath(path, top).lower().split("/"))
            is_own = is_within(path, top) and (tool == "Read" or not names & guarded)
            if not is_own and f"/{path}" not in patterns:
                return False
        return tool in ("Edit", "Read") and bool(paths)

    def decide(self, task: Task, request: Json) -> Iterator[Event]:
        params = member(request, "params", dict)
        told = member(params, "toolCall", dict)
        tool, given = self.tool_call(told)
        is_allowed = self.permits(task, tool, given) and not self.stopped_at
        wanted = "allow_once" if is_allowed else "reject_once"
        outcome = {"outcome": "cancelled"}
        for each in member(params, "options", list):
            if member(each, "kind", str) == wanted:
                outcome = {"outcome": "selected", "optionId": each.get("optionId")}
        self.send(id=request["id"], result={"outcome": outcome})
        name = member(told, "toolCallId", str)
        yield from self.shown(name)
        if not is_allowed:
            self.running.discard(name)
            self.was_denied = True
            yield self.denial(tool, given)

    def shown(self, name: str) -> Iterator[Event]:
        """A call goes into the log once, after what was said before it."""
        known = self.calls[name]
        if "is_shown" not in known:
            known["is_shown"] = True
            if self.reply.strip():
                yield self.noted(Turn("reply", self.reply.strip()))
            self.reply = ""
            yield self.noted(Turn.of_tool(*self.tool_call(known), name))

    def updates(self, update: Json) -> Iterator[Event]:
        kind = update.get("sessionUpdate")
        name = member(update, "toolCallId", str)
        if kind == "agent_message_chunk":
            self.reply += member(update.get("content"), "text", str)
        elif kind == "agent_thought_chunk":
            yield self.noted(Turn("thinking", ""))
        elif kind == "usage_update" and member(update.get("cost"), "amount", float):
            yield Event("cost", number=update["cost"]["amount"])
        elif kind in ("tool_call", "tool_call_update"):
            self.tool_call(update)
            status = update.get("status")
            if status != "pending":
                yield from self.shown(name)
            if status in ("completed", "failed"):
                parts = (member(each, "content", dict) for each in member(update, "content", list))
                text = "\n".join(member(part, "text", str) for part in parts)
                yield self.noted(Turn("result", text, failed=status == "failed", call=name))

    def converse(self, call: Call) -> Generator[Event, None, Json]:
        """Gives the answer to the prompt, or to the request that failed."""
        task = call.task
        retries = 0
        denials = 0
        self.ask("initialize", protocolVersion=1, clientCapabilities={})
        for message in self.messages(""):
            method = message.get("method")
            if method == "session/request_permission" and "id" in message:
                yield from self.decide(task, message)
            elif method and "id" in message:
                self.send(id=message["id"], error={"code": -32601, "message": "Method not found"})
            elif method == "session/update" and self.is_prompted:
                yield from self.updates(member(message.get("params"), "update", dict))
            elif "error" in message:
                # On a busy machine OpenCode 2 gives up waiting for its own start.
                is_early = not self.is_prompted and message.get("id") in self.asked
                retries += 1
                if not is_early or retries > 5 or "ServiceUnavailable" not in str(message):
                    return message
                self.ask(message["id"], **self.asked[message["id"]])
            elif message.get("id") == "session/prompt":
                # OpenCode ends its turn at a denial, where the others let the model go on.
                denials += 1
                if not self.was_denied or self.reply.strip() or self.stopped_at or denials > 5:
                    return message
                self.prompt(self.DENIED)
            elif message.get("id") == "initialize" and call.resuming:
                self.ask("session/load", sessionId=task.session_id, cwd=task.folder, mcpServers=[])
            elif message.get("id") == "initialize":
                self.ask("session/new", cwd=task.folder, mcpServers=[])
            elif message.get("id") in ("session/new", "session/load"):
                name = member(message.get("result"), "sessionId", str) or task.session_id or ""
                if not self.agent.is_id(name):
                    raise OrcError(f"{self.agent.label} reported no usable conversation id.")
                self.session_id = name
                yield Event("started", name)
                self.prompt(call.prompt)
            elif not message:
                yield Event("tick")
        return {}

    def turn(self, call: Call) -> Generator[Event, None, None]:
        words, env = self.agent.acp_launch(call.task.present_model)
        self.start(call, words, env)
        try:
            answer = yield from self.converse(call)
        finally:
            self.is_prompted = False
            assert self.process.stdin
            self.process.stdin.close()  # on which it saves, and leaves
            if self.running:
                self.note_offspring()
            wait_until(lambda: self.process.poll() is not None, 5)
            was_stopped = self.stopped_at is not None
            self.stopped_at = None
            status, errors = self.close()
        ending = self.answered(self.reply.strip())
        if ending.text or ending.report:
            yield self.noted(Turn("thinking" if ending.report else "reply", ending.text))
        if was_stopped and not ending.report:
            yield Event("ended", outcome="stopped")
        elif "error" in answer:
            error = member(answer, "error", dict)
            yield from self.failure(f"{' '.join(strings_in(error))} ({error.get('code')})")
        elif not answer:
            said = f"{self.agent.label} ended with exit status {status}: {errors}"
            yield Event("ended", said, outcome="failed")
        else:
            yield ending


# Codex ############################################################################################


class Codex(FileAgent):
    """A fork, and what follows a rewind, is a file that begins at a byte offset of another."""

    name = "codex"
    label = "Codex"
    variables = ("CODEX_HOME",)
    settings = (".codex",)
    appends = True
    forks = True
    tested = "0.177.3"
    confinement = "Codex runs any command, inside its own workspace-write sandbox."
    NAME = r"rollout-(\d{4})-(\d\d)-(\d\d)T.*-([0-9a-f-]{36})(_[0-9a-f-]{36})?\.jsonl"
    RECORD_START = r'\{\s*"timestamp":'
    ARGUMENTS_LIMIT = 1_048_576
    MENDED = "Mended by orc."
    SHOWN = "thread_history_1.sqlite"
    is_strict = True
    STATES: ClassVar[Json] = {
        "task_started": "working",
        "task_complete": "idle",
        "turn_aborted": "idle",
    }
    UNSPOKEN = (
        rb'\{"timestamp":"[^"]*",(?:"ordinal":\d+,)?"type":"(?:turn_context|world_state|token_usage'
        rb'|response_item","payload":\{"type":"(?!message)|event_msg","payload":\{"type":"token_count)'
    )

    def home(self) -> str:
        return self.home_folder("CODEX_HOME", "~/.codex")

    def root(self) -> str:
        return f"{self.home()}/sessions"

    def resume_words(self, session_id: str, directory: str, fork: bool) -> list[str]:
        """Without -C it works in the folder that it has stored, whoever calls it."""
        ref = self.find(session_id)
        summary = ref and self.summary(ref)
        moved = ["-C", directory] if summary and summary.directory != directory else []
        return ["fork" if fork else "resume", session_id, *moved]

    def scan(self, root: str, problems: list[str]) -> Iterator[Folder]:
        index = f"{self.home()}/session_index.jsonl"

        @functools.cache
        def names() -> dict[str, str]:
            with contextlib.suppress(OSError):
                return {
                    member(r, "id", str): member(r, "thread_name", str) for r in Lines.of(index)
                }
            return {}

        def refs(folder: str, files: dict[str, Stamp]) -> Iterator[Ref]:
            for name, stamp in files.items():
                match = re.fullmatch(self.NAME, name)
                if match and is_uuid(match[4]):
                    title = names().get(match[4])
                    yield Ref(self.name, match[4], f"{folder}/{name}", (*stamp, title))

        named = stamp_of(index)
        for top in (root, self.archive()) if root == self.root() else (root,):
            for folder, _, _ in os.walk(top):
                files = stamped_files(folder, problems, (".jsonl",))
                yield Folder(folder, (files, named), functools.partial(refs, folder, files))

    def driver(self) -> Driver:
        return CodexDriver(self)

    def archive(self) -> str:
        return f"{self.home()}/archived_sessions"

    def relative_path(self, path: str) -> str:
        name = os.path.basename(path)
        return f"{name[8:18].replace('-', '/')}/{name}"

    def settle(self, ref: Ref, directory: str) -> Ref:
        if not is_within(ref.location, self.archive()):
            return ref
        answer = run(self.executable(), "unarchive", ref.id)
        if answer.status:
            raise OrcError(f"`codex unarchive {ref.id}` failed: {one_line(answer.errors)}")
        return self.find(ref.id) or ref

    def header(self, path: str) -> Json:
        """Empty if it is lost."""
        with Lines(path) as lines:
            for _, line in lines.forward():
                for record in filter(None, [parse_record(line)] if line.strip() else []):
                    if record.get("type") != "session_meta":
                        return {}
                    return member(record, "payload", dict)
        return {}

    def bases(self, path: str) -> list[tuple[str, int]]:
        """The files that it continues, the oldest first, each with the offset at which it does.

        One that is missing has an empty path.
        """
        found: list[tuple[str, int]] = []
        while path:
            base = member(self.header(path), "history_base", dict)
            name = member(base, "thread_id", str)
            if not is_uuid(name) or any(each.endswith(f"{name}.jsonl") for each, _ in found):
                break
            tops = (os.path.dirname(path), self.root(), self.archive())
            paths = (f"{f}/{n}" for top in tops for f, _, names in os.walk(top) for n in names)
            path = next((each for each in paths if each.endswith(f"{name}.jsonl")), "")
            found.insert(0, (path, self.base_end(path, base) if path else 0))
        return found

    def base_end(self, path: str, base: Json) -> int:
        """Where a file's inherited part ends. If damage has moved its bytes, the ordinals tell."""
        end = member(base, "end_byte_offset", int)
        first = member(base, "end_ordinal_exclusive", int)
        with Lines(path) as lines:
            if 0 < end <= lines.size and lines.line_start(end) == end:
                return end
            ordinal = -1
            for at, record in lines.records():
                ordinal = member(record, "ordinal", int) or ordinal
                if ordinal >= first:
                    return at
            if ordinal >= first - 2:
                return lines.size
            return end

    def chained_lines(self, path: str) -> Iterator[tuple[int, bytes]]:
        """All that the client loads. The places of inherited lines are below -1."""
        places = itertools.count(-2, -1)
        for base, end in self.bases(path):
            if base:
                with Lines(base, min(end, os.path.getsize(base))) as lines:
                    yield from ((next(places), line) for _, line in lines.forward())
        with Lines(path) as lines:
            yield from lines.forward()

    def standing_alone(self, path: str, edits: Iterable[Edit] = ()) -> Iterator[bytes]:
        """The file with what it inherits, and with those edits. Every line keeps its ordinal."""
        by_line = Edit.by_line(edits)
        own = self.header(path)
        own.pop("history_base", None)
        head = {"timestamp": own.get("timestamp"), "ordinal": 0, "type": "session_meta"}
        yield as_line({**head, "payload": own}) + b"\n"
        for at, stored in self.chained_lines(path):
            for line in super().edited(stored + b"\n", by_line.get(at, [])).splitlines():
                record = parse_record(line) if b'"session_meta"' in line[:200] else {}
                if record.get("type") != "session_meta":
                    yield line + b"\n"
                elif record.get("ordinal"):  # the client reads backwards, and would stop here
                    filler = {"type": "event_msg", "payload": {"type": "token_count"}}
                    yield as_line({**record, **filler}) + b"\n"

    def free_heirs(self, path: str, change: Change, moves: bool = True) -> None:
        """If bytes of a file move, or have moved, those that continue it get its turns, mended."""
        for ref in list(self.refs(self.root(), [])):
            if not any(base == path for base, _ in self.bases(ref.location)):
                continue
            found = self.findings(ref)
            if moves or any(each.rule == "shifted-base" for each in found):
                edits = [edit for each in found for edit in each.edits if edit.at < -1]
                self.refuse_if_open(ref.id)
                change.expect(ref.location, ref.stamp[:4])
                change.write(ref.location, self.standing_alone(ref.location, edits))
                self.show_anew(ref.location, change)

    def show_anew(self, path: str, change: Change) -> None:
        """Its screen shows an index of the file, made by byte offset. Without one it makes one."""
        if os.path.exists(f"{self.home()}/{self.SHOWN}"):
            change.call(self.name, "shown", path[-42:-6], "")

    def copy(self, ref: Ref, target: str, old: str = "", new: str = "") -> str:
        bases = self.bases(ref.location)
        if old or not bases or not bases[0][0]:
            return super().copy(ref, target, old, new)
        make_private_folder(os.path.dirname(target))
        write_atomic(target, self.standing_alone(ref.location))
        return target

    def export(self, ref: Ref, folder: str) -> None:
        name = self.relative_path(ref.location.removesuffix(LINK))
        self.copy(ref, f"{folder}/{re.sub(r'_[0-9a-f-]{36}', '', name)}")

    def place(
        self,
        source: Ref,
        names: dict[str, str],
        directory: str,
        earlier: Ref | None,
        change: Change,
    ) -> str:
        """The client's database names the file that it has, so that one is replaced."""
        if not earlier or earlier.shelved:
            return super().place(source, names, directory, None, change)
        change.expect(earlier.location, earlier.stamp[:4])
        if self.history(earlier) == self.history(source):
            source = earlier
        new = change.write(
            earlier.location, self.relocated_lines(source.location, names, directory)
        )
        with Lines(earlier.location) as before, Lines(new) as after:
            if not before.begins(after):
                self.free_heirs(earlier.location, change)
                self.show_anew(earlier.location, change)
        return earlier.location

    def refusal(self, record: Json) -> str:
        """What ended a turn, if trying again cannot cure it."""
        error = member(record.get("payload"), "error", dict)
        said = " ".join(strings_in(error))
        lasting = r"(?i)invalid_|above_max|bad.?request|context.(window|length)|\b(400|413)\b"
        passing = r"(?i)api.key|unauthorized|usage.limit|rate.limit|quota"
        if not re.search(lasting, said) or re.search(passing, said):
            return ""
        message = member(error, "message", str)
        message = member(record_at(message, 0).get("error"), "message", str) or message
        return f"Its last prompt was refused: {clip(one_line(message), 300)}"

    def summary(self, ref: Ref, thorough: bool = False) -> Summary | None:
        meta = self.header(ref.location)
        with Lines(ref.location, ref.stamp[SIZE]) as lines:
            blocks = list(itertools.islice(lines.backward(), 4))
        prompt = Turn.opening_words(self.turns(ref, 0, "speech"))
        if not prompt and member(meta, "history_base", dict):
            prompt = "A fork without its beginning"
        if not prompt or "subagent" in member(meta, "source", dict):
            return None
        context = member(Lines.last_note(blocks, "turn_context"), "payload", dict)
        records = (
            parse_record(line) for block in blocks for line in Lines.holding(b'"timestamp"', block)
        )
        ends = (parse_record(e) for b in blocks for e in Lines.holding(b'"task_complete"', b))
        modified = ref.stamp[MODIFIED] / 1e9
        branch = member(meta.get("git"), "branch", str)
        return Summary(
            ref.id,
            absolute_path(member(context, "cwd", str) or member(meta, "cwd", str)),
            None,
            branch if branch and is_os_text(branch) else None,
            next(iter(ref.stamp[4:]), None) or None,
            prompt,
            sortable_time(meta.get("timestamp"), modified),
            sortable_time(next(filter(None, records), {}).get("timestamp"), modified),
            self.refusal(next(ends, {})),
            "/archived_sessions/" in ref.location,
        )

    def settings_text(self) -> str:
        folders = (self.home(), "/etc/codex")
        paths = (f"{f}/{name}" for f in folders for name in sorted(list_folder(f)))
        own = sorted(paths, key=lambda path: not path.endswith("/config.toml"))
        return "\n".join(read_text(path, MB) for path in own if path.endswith(".toml"))

    def usable_provider(self, name: str) -> str:
        """That one if the client still has it, else the one that it uses now."""
        text = self.settings_text()
        is_built_in = name in ("openai", "ollama", "lmstudio", "amazon-bedrock")
        if is_built_in or (name and re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text)):
            return name
        top = re.split(r"(?m)^\s*\[", text)[0]
        chosen = re.search(r"""(?m)^\s*model_provider\s*=\s*["'](.+?)["']""", top)
        if chosen:
            return chosen[1]
        return "openai"

    def database(self) -> str:
        return f"{self.home()}/state_5.sqlite"

    def thread(self, session_id: str) -> dict[str, str]:
        """What the client's database says of it, which outweighs its file."""
        columns = ("model_provider", "rollout_path")
        if os.path.exists(self.database()):
            sql = f"SELECT {', '.join(columns)} FROM threads WHERE id = ?"
            for row in self.query(self.database(), [sql, session_id])[0]:
                return dict(zip(columns, row))
        return {}

    def carry_out(self, words: list[str]) -> Json:
        import sqlite3

        column, session_id, value = words
        path = f"{self.home()}/{self.SHOWN}" if column == "shown" else self.database()
        try:
            with contextlib.closing(sqlite3.connect(path, timeout=10)) as database, database:
                if column == "shown":
                    for table in ("items", "turns", "history_projection_state"):
                        sql = f"DELETE FROM thread_{table} WHERE thread_id = ?"
                        database.execute(sql, (session_id,))
                elif column in self.thread(session_id):
                    sql = f"UPDATE threads SET {column} = ? WHERE id = ?"
                    database.execute(sql, (value, session_id))
        except sqlite3.Error as error:
            raise OrcError(f"{path}: {error}. Leave Codex, and try again.") from None
        return {}

    def new_header(self, name: str, directory: str, moment: str) -> Json:
        meta = {"id": name, "timestamp": moment, "cwd": directory, "originator": "orc"}
        meta.update(cli_version="0.0.0", source="cli", model_provider=self.usable_provider(""))
        return {"timestamp": moment, "type": "session_meta", "payload": meta}

    def item_findings(self, ref: Ref, found: list[Finding]) -> None:
        edits = collections.defaultdict[str, list[Edit]](list)
        ordinal = None
        end: tuple[int, Json] = 0, {}
        seen = set()
        for at, record in self.examined_lines(self.chained_lines(ref.location), found):
            item = member(record, "payload", dict)
            if type(record.get("ordinal")) is int:
                ordinal = record["ordinal"]
            elif ordinal is not None:
                ordinal += 1
                edits["no-ordinal"].append(Edit(at, ("ordinal",), ordinal))
            if item.get("type") == "task_complete":
                end = at, record
            if record.get("type") == "response_item" and "ordinal" in record:
                if (ordinal, record.get("timestamp")) in seen:
                    edits["doubled-line"].append(Edit(at, (), b""))
                    continue
                seen.add((ordinal, record.get("timestamp")))
            if len(member(item, "arguments", str)) > self.ARGUMENTS_LIMIT:
                cut = json.dumps({"cut": Transcript.cut_text(item["arguments"])})
                edits["long-call"].append(Edit(at, ("payload", "arguments"), cut))
            if item.get("type") == "reasoning":
                bare = {k: v for k, v in item.items() if k not in ("id", "content")}
                edit = Edit(at, ("payload",), {**bare, "encrypted_content": None})
                if item.get("content"):
                    edits["plain-reasoning"].append(edit)
                elif item.get("encrypted_content"):
                    edits["encrypted-reasoning"].append(edit)
        refusal = self.refusal(end[1])
        # Whose key it was encrypted with shows only in the refusal.
        if not refusal or "encrypted" not in " ".join(strings_in(end[1])):
            edits.pop("encrypted-reasoning", None)
        rules = {
            "no-ordinal": ("some of its lines have no number", "Number them.", "ordinal"),
            "long-call": ("a tool call is too long", "Keep both ends of it.", "arguments"),
            "plain-reasoning": ("it has another provider's reasoning", "Drop that.", "content"),
            "encrypted-reasoning": ("it has another account's reasoning", "Drop that.", "encrypt"),
        }
        if "doubled-line" in edits:
            said = "A line is there twice, and the model is sent both."
            own = edits.pop("doubled-line")
            found.append(Finding("doubled-line", "left_out", said, 0, "Take one out.", own))
        for rule, own in edits.items():
            cause, remedy, sign = rules[rule]
            if sign in refusal:
                own.append(Edit(end[0], ("payload", "error", "message"), self.MENDED))
                own.append(Edit(end[0], ("payload", "error", "codex_error_info"), "other"))
                refusal = ""
            found.append(
                Finding(rule, "refused", f"OpenAI or Codex refuses it: {cause}.", 0, remedy, own)
            )
        if refusal:
            advice = "orc has no cure. Take that turn back in Codex, or hand it to another agent."
            found.append(Finding("refusal", "refused", f"{refusal} {advice}"))

    def findings(self, ref: Ref, force: bool = False) -> list[Finding]:
        found: list[Finding] = []
        self.item_findings(ref, found)
        torn = found[0].edits if found and found[0].rule == "torn-line" else ()
        blanks = [
            Edit(at, (), b"") for at, line in self.chained_lines(ref.location) if not line.strip()
        ]
        if torn or blanks:
            self.rebuild_messages(ref, [*torn, *blanks])
        if any(edit.value for edit in blanks):
            said = "A message's line is blank, so it is left out."
            edits = [edit for edit in blanks if edit.value]
            remedy = "Write it anew from its other copy."
            found.append(Finding("blank-line", "left_out", said, 0, remedy, edits))
        meta = self.header(ref.location)
        thread = {} if ref.shelved else self.thread(ref.id)
        bases = self.bases(ref.location)
        if any(not base or os.path.getsize(base) < end for base, end in bases):
            name = one_line(member(meta.get("history_base"), "thread_id", str))
            said = f"It continues {name}, whose file is missing or cut short. Put that back."
            found.append(Finding("missing-base", "refused", said))
        elif bases and bases[-1][1] != meta["history_base"].get("end_byte_offset"):
            said = "Codex does not open it: the file that it continues has been changed."
            edits = [Edit(-sys.maxsize, (), b"")]
            remedy = "Give it those turns as its own."
            found.append(Finding("shifted-base", "refused", said, 0, remedy, edits))
        if not meta:
            found.append(self.lost_header(ref))
        provider = thread.get("model_provider") or member(meta, "model_provider", str)
        usable = self.usable_provider(provider)
        if meta and (provider != usable or not meta.get("model_provider")):
            with Lines(ref.location) as lines:
                at = next(at for at, record in lines.records() if record)
            edits = [Edit(at, ("payload", "model_provider"), usable)]
            edits.append(Edit(-1, ("model_provider",), usable))
            said = "Codex cannot go on with it: it names no provider that is configured."
            found.append(Finding("provider", "refused", said, 0, f"Name {usable}.", edits))
        if not os.path.exists(thread.get("rollout_path") or ref.location):
            said = "Codex does not find it: its database names another place for the file."
            edits = [Edit(-1, ("rollout_path",), ref.location)]
            found.append(Finding("stale-path", "refused", said, 0, "Name this one.", edits))
        return found

    def rebuild_messages(self, ref: Ref, edits: Sequence[Edit]) -> None:
        """What was said is stored twice, so a message in a torn line may be in an event near it."""
        torn = Edit.by_line(edits)
        stored: list[tuple[Edit | None, Json]] = []
        for at, line in self.chained_lines(ref.location):
            edit = torn.get(at, [None])[0]
            if (
                b'_message"' in line[:300]
                or b'Message"' in line[:400]
                or b'"message"' in line[:300]
            ):
                stored += [(None, record) for record in self.salvaged(line)]
            elif line.strip() and not edit:
                stored.append((None, {"ordinal": parse_record(line).get("ordinal")}))
            if edit and not edit.value:
                stored.append((edit, {}))
        sent = {
            text for _, r in stored if r.get("type") == "response_item" for text in strings_in(r)
        }
        noted = {text for _, r in stored if r.get("type") == "event_msg" for text in strings_in(r)}
        for number, (_, record) in enumerate(stored):
            event = member(record, "payload", dict)
            item = member(event, "item", dict) or event
            kind = member(item, "type", str).lower().replace("_", "")
            parts = (member(part, "text", str) for part in member(item, "content", list))
            text = member(item, "message", str) or "".join(parts)
            near = (n for n in (number - 1, number + 1, number + 2) if 0 < n < len(stored))
            gaps = [(n, gap) for n in near for gap in [stored[n][0]] if gap and not gap.value]
            if kind in ("usermessage", "agentmessage") and text and text not in sent and gaps:
                place, gap = gaps[0]
                message = self.message_item(
                    Message("user" if kind[0] == "u" else "assistant", text)
                )
                new = {**record, "type": "response_item", "payload": message}
                if type(stored[place - 1][1].get("ordinal")) is int:
                    new["ordinal"] = stored[place - 1][1]["ordinal"] + 1
                gap.value = as_line(new)
            after = stored[number + 1][0] if number + 1 < len(stored) else None
            is_typed = item.get("role") == "user" and not text.startswith(("<", "# AGENTS.md"))
            if is_typed and after and not after.value and text not in noted:
                note = {"type": "user_message", "message": text}
                new = {**record, "type": "event_msg", "payload": note}
                if type(new.get("ordinal")) is int:
                    new["ordinal"] += 1
                after.value = as_line(new)

    @staticmethod
    def message_item(message: Message) -> Json:
        part = "input_text" if message.role == "user" else "output_text"
        content = [{"type": part, "text": message.text}]
        return {"type": "message", "role": message.role, "content": content}

    def lost_header(self, ref: Ref) -> Finding:
        summary = self.summary(ref)
        header = self.new_header(ref.id, (summary and summary.directory) or "/", timestamp())
        with Lines(ref.location) as lines:
            first = self.salvaged(next(lines.forward(), (0, b""))[1])
            ordinal = next((r for _, r in lines.records() if r), {}).get("ordinal")
        if ordinal is not None:
            header["ordinal"] = 0
            header["payload"]["history_mode"] = "paginated"
        if not any(each.get("type") == "session_meta" for each in first):
            first.insert(0, header)
        edits = [Edit(0, (), b"".join(as_line(each) + b"\n" for each in first))]
        said = "Codex does not open it: its first line, which says what it is, is lost."
        return Finding("no-header", "refused", said, 0, "Write that line anew.", edits)

    def edited(self, line: bytes, edits: list[Edit]) -> bytes:
        """Never shorter, since other files and the client's databases hold offsets."""
        return super().edited(line, edits).rstrip(b"\n").ljust(len(line) - 1) + b"\n"

    def edited_lines(self, path: str, edits: Iterable[Edit]) -> Iterator[bytes]:
        if any(edit.at < -1 for edit in edits):
            return self.standing_alone(path, edits)
        return super().edited_lines(path, edits)

    def repair(self, ref: Ref, force: bool, change: Change | None) -> list[Finding]:
        found = super().repair(ref, force, change)
        if change and change.waiting(ref.location):
            thread = self.thread(ref.id)
            for edit in (edit for each in found for edit in each.edits if edit.at == -1):
                column = str(edit.path[0])
                if column in thread:
                    change.facts.setdefault("thread", {})[column] = thread[column]
                    change.call(self.name, column, ref.id, edit.value)
            moves = change.facts["size"] != os.path.getsize(ref.location)
            self.free_heirs(ref.location, change, moves)
            self.show_anew(ref.location, change)
        return found

    def unrepair(self, ref: Ref, entry: Entry, change: Change | None) -> None:
        super().unrepair(ref, entry, change)
        if change:
            for column, value in member(entry.facts, "thread", dict).items():
                change.call(self.name, column, ref.id, value)
            self.show_anew(ref.location, change)
            if os.path.getsize(f"{entry.folder}/before") != entry.facts["size"]:
                self.free_heirs(ref.location, change)

    def presence(self, pid: int, words: list[str], paths: list[str]) -> Presence:
        """Without its daemon, it keeps its conversation's file open."""
        found = super().presence(pid, words, paths)
        if "fork" in words:
            found.session_id = None
        for ref in self.among(paths)[:1]:
            found.session_id = ref.id
        return found

    def among(self, paths: list[str]) -> list[Ref]:
        """The conversations among a process's open files, the latest first."""
        root = os.path.realpath(self.root())
        refs = []
        for path in (each for each in paths if is_within(each, root)):
            match = re.fullmatch(self.NAME, os.path.basename(path))
            stamp = stamp_of(path)
            if match and stamp:
                refs.append(Ref(self.name, match[4], path, stamp))
        return sorted(refs, key=lambda ref: -ref.stamp[MODIFIED])

    def daemon(self) -> int | None:
        """It does the work of all terminals, and goes on with a turn when one is gone."""
        pid = member(peek_json(f"{self.home()}/app-server-daemon/daemon.pid"), "pid", int)
        if processes().start(pid):
            return pid
        return None

    def loaded(self) -> list[Ref]:
        pid = self.daemon()
        if pid:
            return self.among(processes().paths(pid))
        return []

    def candidates(self, directory: str, since: float) -> list[str]:
        recent = (ref for ref in self.loaded() if ref.stamp[MODIFIED] / 1e9 > since)
        summaries = filter(None, map(self.summary, recent))
        return [each.id for each in summaries if each.directory == directory]

    def refuse_if_open(self, session_id: str | None) -> None:
        super().refuse_if_open(session_id)
        lock = f"{self.home()}/thread-writer-locks/{session_id}.lock"
        if is_uuid(session_id or "") and os.path.exists(lock) and is_locked(lock):
            advice = "Wait a while, or end it with: codex app-server daemon stop"
            raise OrcError(f"Codex's daemon still has {session_id} open. {advice}", "busy")

    def observed(self, client: Presence, title: str, screen: Callable[[], str]) -> Presence:
        """Its file notes when a turn begins and ends, but not that it asks."""
        refs = self.among(processes().paths(client.pid)) + self.loaded()
        for ref in [each for each in refs if each.id == client.session_id][:1]:
            with Lines(ref.location) as lines:
                blocks = itertools.islice(lines.backward(), 32)
                for line in (e for block in blocks for e in Lines.holding(b'"event_msg"', block)):
                    record = parse_record(line)
                    state = self.STATES.get(member(record.get("payload"), "type", str))
                    if state:
                        since = sortable_time(record.get("timestamp"))
                        client = client.but(state=state, since=since)
                        break
        if re.match(r"\[ [!.] \] Action Required", title):
            return client.waiting()
        began = processes().started_at(self.daemon() or client.pid)
        if client.state == "working" and (parse_time(client.since) or 0) < began - 1:
            return client.but(state="idle")  # a crash cut that turn short
        if client.state == "working" and self.daemon():
            thread = member(self.ask_daemon(client.session_id or ""), "thread", dict)
            if any(flag.startswith("waitingOn") for flag in strings_in(thread.get("status"))):
                return client.waiting()
        return client

    def ask_daemon(self, session_id: str) -> Json:
        """It speaks JSON-RPC in WebSocket frames, whose mask may be all zeros."""
        import socket

        def send(**call: Any) -> None:
            data = as_line(call)
            size = bytes([128 + len(data)])
            if len(data) > 125:
                size = b"\xfe" + len(data).to_bytes(2, "big")
            line.sendall(b"\x81" + size + bytes(4) + data)

        def answer(name: int) -> Json:
            for head in iter(lambda: reader.read(2), b""):
                size = head[-1]
                if size > 125:
                    size = int.from_bytes(reader.read(2 if size == 126 else 8), "big")
                reply = parse_record(reader.read(min(size, LINE_LIMIT)))
                if reply.get("id") == name:
                    return member(reply, "result", dict)
            return {}

        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as line:
            line.settimeout(0.5)
            line.connect(real_path(f"{self.home()}/app-server-control/app-server-control.sock"))
            line.sendall(
                b"GET / HTTP/1.1\r\nHost: localhost\r\n"
                b"Upgrade: websocket\r\nConnection: Upgrade\r\n"
                b"Sec-WebSocket-Key: b3JjIGFza3MgYSBjb2RleA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
            )
            with line.makefile("rb") as reader:
                while reader.readline().strip():
                    pass
                about = {"name": "orc", "version": __version__}
                send(id=1, method="initialize", params={"clientInfo": about})
                answer(1)
                send(method="initialized")
                send(id=2, method="thread/read", params={"threadId": session_id})
                return answer(2)
        return {}

    def turn_of(self, record: Json) -> Turn | None:
        """A prompt is read from its event, since the model's copy has the client's own text too."""
        payload = member(record, "payload", dict)
        kind = payload.get("type")
        call = member(payload, "call_id", str)

        def text(holder: Any, key: str = "content") -> str:
            parts = (member(part, "text", str) for part in member(holder, key, list))
            return member(holder, key, str) or "\n".join(filter(None, parts))

        if record.get("type") == "compacted":
            return Turn("summary", text(payload, "message"))
        if kind == "user_message":
            return Turn("prompt", text(payload, "message"))
        if kind == "item_completed" and member(payload.get("item"), "type", str) == "UserMessage":
            return Turn("prompt", text(payload["item"]))
        if kind == "thread_rolled_back":
            return Turn("rewind", "", arguments=member(payload, "num_turns", int))
        if kind == "message" and payload.get("role") == "assistant":
            return Turn("reply", text(payload))
        if kind == "reasoning":
            return Turn("thinking", text(payload, "summary"))
        if kind in ("function_call", "custom_tool_call"):
            given = text(payload, "arguments") or text(payload, "input")
            return Turn.of_tool(
                member(payload, "name", str), record_at(given, 0) or {"input": given}, call
            )
        if kind in ("function_call_output", "custom_tool_call_output"):
            output = text(payload, "output")
            failed = bool(
                re.search(r"(?m)^(Process exited with code|Exit code:) [1-9]", output[:400])
            )
            return Turn("result", output, failed=failed, call=call)
        return None

    def read(self, ref: Ref, start: int, depth: Depth) -> Iterator[Turn]:
        unspoken = re.compile(self.UNSPOKEN).match
        skip = (lambda *line: bool(unspoken(*line))) if depth == "speech" else None
        with Lines(ref.location, ref.stamp[SIZE]) as lines:
            seen = set()  # a line that is there twice, time and all, happened once
            for at, line in lines.forward(start, skip):
                record = parse_record(line)
                turn = self.turn_of(record)
                if turn and (turn.text or turn.kind != "prompt") and hash(line) not in seen:
                    seen.add(hash(line))
                    yield turn.but(time=member(record, "timestamp", str), at=at)

    def turns(self, ref: Ref, start: int = 0, depth: Depth = "log") -> Iterator[Turn]:
        """Those that it inherits all have the place 0."""
        for base, end in [] if start else self.bases(ref.location):
            if not base:
                continue
            for turn in self.own_turns(self.ref(base, ref.id), 0, depth):
                if turn.at < end:
                    yield turn.but(at=0)
                elif depth == "log" and ref.id in os.path.basename(base):
                    yield turn.but(at=0, abandoned=True)
        yield from self.own_turns(ref, start, depth)

    def own_turns(self, ref: Ref, start: int, depth: Depth) -> Iterator[Turn]:
        prompts: list[int] = []
        rewound = []
        for turn in self.read(ref, 0, "speech") if depth == "log" and not start else ():
            if turn.kind == "prompt":
                prompts.append(turn.at)
            elif turn.kind == "rewind" and turn.arguments > 0 and prompts:
                rewound.append(range(prompts[-turn.arguments :][0], turn.at))
                del prompts[-turn.arguments :]
        for turn in self.read(ref, start, depth):
            if turn.kind != "rewind":
                yield turn.but(abandoned=any(turn.at in each for each in rewound))

    def relocated(self, record: Json, directory: str) -> Json | None:
        def moved(holder: Json) -> Json:
            inner = {
                key: moved(holder[key])
                for key in ("payload", "thread_settings")
                if member(holder, key, dict)
            }
            # On a resume its sandbox lets it write in these roots, whatever its folder is.
            places = {"cwd": directory, "runtime_workspace_roots": [directory]}
            return {**holder, **inner, **{key: places[key] for key in places if key in holder}}

        record = moved(record)
        meta = member(record, "payload", dict)
        if record.get("type") == "session_meta":
            meta["model_provider"] = self.usable_provider(member(meta, "model_provider", str))
        return record

    def write(self, title: str, directory: str, messages: list[Message]) -> str:
        digits = f"{time.time_ns() // 10**6:012x}"
        name = f"{digits[:8]}-{digits[8:]}-7{new_conversation_id()[15:]}"
        now = timestamp(precise=True)
        meta = self.new_header(name, directory, now)["payload"]
        payloads: list[tuple[str, Json]] = [("session_meta", meta)]
        for message in messages:
            kind = "user_message" if message.role == "user" else "agent_message"
            payloads.append(("response_item", self.message_item(message)))
            payloads.append(("event_msg", {"type": kind, "message": message.text}))
        path = f"{self.root()}/{time.strftime('%Y/%m/%d/rollout-%Y-%m-%dT%H-%M-%S')}-{name}.jsonl"
        times = (timestamp(moment, precise=True) for moment in self.moments(len(payloads)))
        records = zip(times, payloads)
        write_records(path, ({"timestamp": at, "type": t, "payload": p} for at, (t, p) in records))
        with open(f"{self.home()}/session_index.jsonl", "ab") as index:
            index.write(as_line({"id": name, "thread_name": title, "updated_at": now}) + b"\n")
        return name


# Gemini ###########################################################################################


class Gemini(FileAgent):
    name = "gemini"
    label = "Gemini"
    variables = ("GEMINI_CLI_HOME",)
    settings = (".gemini",)
    usual_retention = 30
    retention_setting = "general.sessionRetention"
    depth = 3
    tested = "0.72.0"
    RECORD_START = (
        r'\{\s*"(\$set|\$patch|\$rewindTo|sessionId|id":\s*"[^"]*",\s*"(timestamp|type))"'
    )
    WRITES_LINES = (0, 39)  # the first version that does; older ones write one document
    THANKS = "Got it. Thanks for the additional context!"  # follows a compression's summary

    def root(self) -> str:
        return f"{self.home_folder('GEMINI_CLI_HOME', '~')}/.gemini/tmp"

    def resume_words(self, session_id: str, directory: str, fork: bool) -> list[str]:
        return ["--resume", session_id]

    def driver(self) -> Driver:
        return AcpDriver(self)

    def acp_launch(self, model: str | None) -> tuple[list[str], dict[str, str]]:
        words = ["--acp", "--skip-trust", "--approval-mode", "default"]
        if model:
            words.append(f"--model={model}")
        return words, {}

    def marker(self, path: str) -> str:
        """The file that names the folder of a conversation's project. Old versions have none."""
        return f"{os.path.dirname(os.path.dirname(path))}/.project_root"

    def side_files(self, path: str) -> list[str]:
        return list(filter(os.path.isfile, [self.marker(path)]))

    def folder(self, root: str, project: str, problems: list[str]) -> Folder:
        def refs() -> Iterator[Ref]:
            for name, stamp in files.items():
                match = re.fullmatch(r"session-.*-(\w{8})\.jsonl?", name)
                if match and f"{name}l" not in files:  # a newer client goes on in a file of its own
                    yield Ref(self.name, match[1], f"{path}/{name}", (*stamp, marker))

        path = f"{root}/{project}/chats"
        files = stamped_files(path, problems, (".json", ".jsonl"))
        marker = stamp_of(f"{root}/{project}/.project_root")
        return Folder(path, (files, marker), refs)

    def scan(self, root: str, problems: list[str]) -> Iterator[Folder]:
        folders = (self.folder(root, project, problems) for project in list_folder(root))
        return (folder for folder in folders if folder.stamp[0])

    @staticmethod
    def is_document(ref: Ref) -> bool:
        return ref.location.endswith((".json", f".json{LINK}"))

    def document(self, ref: Ref, found: list[Finding]) -> Json:
        """Of one that is damaged, its head and each message that is whole."""
        text = read_text(ref.location, LINE_LIMIT)
        whole = record_at(text.strip(), 0)
        if whole:
            return whole
        head = text.partition('"messages"')[0]
        document: Json = dict(re.findall(r'"(\w+)":\s*"([^"\\]*)"', head[:2000]))
        document = {**self.new_header(ref, text), **document}
        document["messages"] = [r for r in self.salvaged(text.encode()) if "type" in r]
        said = "Gemini cannot read it, and deletes it at its next start in that folder."
        edits = [Edit(0, (), as_line(document))]
        found.append(Finding("cut-document", "refused", said, 0, "Keep each whole message.", edits))
        return document

    def new_header(self, ref: Ref, text: str) -> Json:
        """Where its id is lost too, the file's name has only the start of it."""
        known = re.search(rf'"sessionId":\s*"({ref.id[:8]}[0-9a-f-]{{28}})', text)
        name = known[1] if known else f"{ref.id[:8]}-0000-4000-8000-000000000000"
        moment = timestamp(ref.stamp[MODIFIED] / 1e9, precise=True)
        project = self.project_hash(self.marked_folder(ref))
        return {
            "sessionId": name,
            "projectHash": project,
            "startTime": moment,
            "lastUpdated": moment,
        }

    def records(self, ref: Ref, found: list[Finding]) -> Iterator[Json]:
        """As they would be once the file is mended. What is wrong is added to `found`."""
        if self.is_document(ref):
            yield self.document(ref, found)
            return
        has_head = False
        has_speech = False
        burying = []
        names = set[str]()
        with Lines(ref.location) as lines:
            torn: list[Finding] = []
            for at, record in self.examined_lines(lines.forward(), torn):
                listed = member(record, "$set", dict).get("messages")
                if "sessionId" in record and has_head and "messages" not in record:
                    burying.append(Edit(at, (), b""))
                elif has_speech and isinstance(listed, list) and not self.says_something(listed):
                    burying.append(Edit(at, (), b""))
                elif "$rewindTo" in record and member(record, "$rewindTo", str) not in names:
                    burying.append(Edit(at, (), b""))  # the client would drop every message
                else:
                    own = listed if isinstance(listed, list) else [record]
                    names.update(member(each, "id", str) for each in own)
                    has_head = has_head or {"sessionId", "projectHash"} <= record.keys()
                    has_speech = has_speech or self.says_something(own)
                    yield record
            found += torn
            first = next(lines.forward(), (0, b""))[1]
            if not has_head:
                head = self.new_header(ref, lines.read(0, MB).decode(errors="replace"))
                yield {key: head[key] for key in ("sessionId", "projectHash")}
                first = b"".join(as_line(each) + b"\n" for each in [head, *self.salvaged(first)])
        doom = "Gemini deletes it at its next start in that folder"
        if not has_head or (torn and torn[0].edits[0].at == 0):
            edits = [] if has_head else [Edit(0, (), first)]
            said = f"{doom}: its first line, which says what it is, cannot be read."
            remedy = "Write that line anew."
            found.append(Finding("no-header", "refused", said, 0, remedy, edits or torn[0].edits))
        if burying:
            said = f"{doom}: a later line takes all of its turns away."
            found.append(Finding("buried", "refused", said, 0, "Take that out.", burying))

    def says_something(self, messages: Any) -> bool:
        own = (each for each in messages if isinstance(each, dict))
        return any(turn.is_speech for each in own for turn in self.message_turns(each))

    def empty_twins(self, ref: Ref) -> list[str]:
        """Files of its id with no turn. The client deletes those, and this one with them."""
        folder = os.path.dirname(ref.location)
        names = (n for n in list_folder(folder) if re.search(rf"-{ref.id[:8]}\.jsonl?$", n))
        paths = {f"{folder}/{name}" for name in names} - {ref.location}
        replays = ((path, self.replayed(self.ref(path, ref.id))) for path in sorted(paths))
        return [path for path, (_, messages) in replays if not self.says_something(messages)]

    def findings(self, ref: Ref, force: bool = False) -> list[Finding]:
        found: list[Finding] = []
        self.replayed(ref, found)
        if self.empty_twins(ref):
            said = "Gemini deletes it at its next start in that folder: an empty file has its id."
            edits = [Edit(-1, (), None)]
            found.append(Finding("empty-twin", "refused", said, 0, "Remove that file.", edits))
        return found

    def edited_lines(self, path: str, edits: Iterable[Edit]) -> Iterator[bytes]:
        whole = [edit.value for edit in edits if edit.at == 0]
        if whole and path.endswith(".json"):
            return iter(whole)
        return super().edited_lines(path, edits)

    def repair(self, ref: Ref, force: bool, change: Change | None) -> list[Finding]:
        found = super().repair(ref, force, change)
        if change:
            for path in self.empty_twins(ref):
                change.remove(path, f"twins/{os.path.basename(path)}")
        return found

    def unrepair(self, ref: Ref, entry: Entry, change: Change | None) -> None:
        super().unrepair(ref, entry, change)
        if change:
            for name in list_folder(f"{entry.folder}/twins"):
                path = f"{os.path.dirname(ref.location)}/{name}"
                change.bring(path, f"{entry.folder}/twins/{name}")

    def refs_in(self, directory: str) -> Iterator[Ref]:
        """The conversations of one project."""
        for project in list_folder(self.root()):
            ref = Ref(self.name, "", f"{self.root()}/{project}/chats/any", ())
            if self.marked_folder(ref) == directory or project == self.project_hash(directory):
                yield from self.folder(self.root(), project, []).refs()

    def candidates(self, directory: str, since: float) -> list[str]:
        """It keeps no file open, but writes to the one that it begins or resumes."""
        refs = [ref for ref in self.refs_in(directory) if ref.stamp[MODIFIED] / 1e9 > since]
        refs.sort(key=lambda ref: -ref.stamp[MODIFIED])
        return [summary.id for summary in map(self.summary, refs) if summary]

    def is_titled(self, session_id: str, title: str) -> bool:
        return False

    def observed(self, client: Presence, title: str, screen: Callable[[], str]) -> Presence:
        if title.startswith("✋"):
            return client.waiting()
        return client.but(
            state={"◇": "idle", "✦": "working", "⏲": "working"}.get(title[:1], "open")
        )

    def endangered(self, directory: str) -> list[str]:
        found = []
        for ref in self.refs_in(directory):
            with contextlib.suppress(OSError, OrcError):
                summary = self.summary(ref)
                if summary and (summary.damage or self.empty_twins(ref)):
                    found += [summary.id for e in self.findings(ref) if e.effect == "refused"]
        return list(dict.fromkeys(found))

    def settle(self, ref: Ref, directory: str) -> Ref:
        """It looks only among one project's, so one from a folder that has moved is copied."""
        if self.marked_folder(ref) == directory and not self.registered(directory):
            return ref
        target = self.home_path(ref.location, directory)
        if target == ref.location:
            return ref
        if os.path.exists(target) and self.comparison(self.ref(target, ref.id), ref) != "behind":
            return self.ref(target, ref.id)
        write_atomic(target, self.relocated_lines(ref.location, {}, directory))
        self.renew(self.ref(target, ref.id), 0)  # which makes it the later of the two
        return self.ref(target, ref.id)

    def marked_folder(self, ref: Ref) -> str:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return read_text(self.marker(ref.location), 8 * KB).strip()
        return ""

    def remove_messages(self, messages: dict[str, Json], names: Iterable[str]) -> None:
        """What a compression removes was said, and the copies that it makes were not."""

        def speech(message: Json) -> str:
            return "".join(turn.text for turn in self.message_turns(message))

        gone = set(names) & messages.keys()
        texts = {speech(messages[name]) for name in gone}
        rest = [m for name, m in messages.items() if name not in gone and "gone" not in m]
        thanks = [at for at, message in enumerate(rest) if speech(message) == self.THANKS]
        is_compression = thanks or any(speech(m).startswith("<state_snapshot>") for m in rest)
        is_compression = is_compression and not any("copied" in message for message in rest)
        for name in gone:
            messages[name]["gone"] = True
            if not is_compression:
                messages[name]["abandoned"] = True
        for at, message in enumerate(rest) if is_compression else ():
            if at + 1 in thanks:
                message["is_summary"] = True
            elif at in thanks or speech(message) in texts:
                message["copied"] = True

    def replayed(self, ref: Ref, found: list[Finding] | None = None) -> tuple[Json, list[Json]]:
        """What it says of itself, and its messages as they last were. Lines edit earlier ones."""
        facts: Json = {}
        messages: dict[str, Json] = {}
        for record in self.records(ref, [] if found is None else found):
            patch = member(record, "$patch", dict)
            changes = member(record, "$set", dict)
            if member(record, "$rewindTo", str) in messages:
                for name in list(messages)[list(messages).index(record["$rewindTo"]) :]:
                    messages[name]["abandoned"] = True
            elif patch:
                self.apply_patch(messages, patch)
            elif member(record, "id", str):
                messages[record["id"]] = record
            else:
                facts.update(changes or record)
            if "messages" in facts:
                listed = [m for m in member(facts, "messages", list) if isinstance(m, dict)]
                fresh = {member(m, "id", str) or str(n): m for n, m in enumerate(listed)}
                gone = [n for n, m in messages.items() if n not in fresh and "gone" not in m]
                messages.update(fresh)
                self.remove_messages(messages, gone)
                del facts["messages"]
        return facts, [message for message in messages.values() if "copied" not in message]

    def apply_patch(self, messages: dict[str, Json], patch: Json) -> None:
        for update in (patch, *member(patch, "updates", list)):
            message = messages.get(member(update, "id", str), {})
            if message and "content" in update:
                message["content"] = update["content"]
            calls = {member(c, "id", str): c for c in member(message, "toolCalls", list)}
            for call in member(update, "toolCalls", list):
                if member(call, "id", str) and call["id"] in calls:
                    calls[call["id"]].update(call)
        if patch.get("removeIds"):
            self.remove_messages(messages, strings_in(patch["removeIds"]))

    def message_turns(self, message: Json) -> Iterator[Turn]:
        shown = "displayContent" if message.get("displayContent") else "content"  # without @files
        parts = [p for p in member(message, shown, list) if not member(p, "thought", bool)]
        texts = [member(message, shown, str), *(member(part, "text", str) for part in parts)]
        text = "\n".join(
            each for each in texts if each and not each.startswith("<session_context>")
        )
        kinds = {"user": "prompt", "gemini": "reply", "error": "error"}
        for thought in member(message, "thoughts", list):
            yield Turn(
                "thinking", "\n".join(member(thought, k, str) for k in ("subject", "description"))
            )
        if text.startswith("<state_snapshot>") or "is_summary" in message:
            yield Turn("summary", text)
        elif text.strip() and member(message, "type", str) in kinds:
            yield Turn(kinds[message["type"]], text.strip())
        for call in member(message, "toolCalls", list):
            name = member(call, "id", str)
            yield Turn.of_tool(member(call, "name", str), member(call, "args", dict), name)
            answers = (
                member(part, "functionResponse", dict) for part in member(call, "result", list)
            )
            output = "\n".join(strings_in([answer.get("response") for answer in answers]))
            status = member(call, "status", str)
            if status not in ("scheduled", "awaiting_approval", "executing"):
                yield Turn("result", output, failed=status == "error", call=name)

    def turns(self, ref: Ref, start: int = 0, depth: Depth = "log") -> Iterator[Turn]:
        pairs = ((m, turn) for m in self.replayed(ref)[1] for turn in self.message_turns(m))
        for at, (message, turn) in itertools.islice(enumerate(pairs), start, None):
            moment = member(message, "timestamp", str)
            abandoned = "abandoned" in message
            yield turn.but(time=moment, at=at, abandoned=abandoned)

    def summary(self, ref: Ref, thorough: bool = False) -> Summary | None:
        found: list[Finding] = []
        facts, messages = self.replayed(ref, found)
        prompt = Turn.opening_words(
            turn for message in messages for turn in self.message_turns(message)
        )
        session_id = member(facts, "sessionId", str)
        modified = ref.stamp[MODIFIED] / 1e9
        if not prompt or not is_uuid(session_id) or facts.get("kind") == "subagent":
            return None
        return Summary(
            session_id,
            absolute_path(self.marked_folder(ref)),
            None,
            None,
            None,
            member(facts, "summary", str)[:1000] or prompt,
            sortable_time(facts.get("startTime"), modified),
            sortable_time(facts.get("lastUpdated"), modified),
            found[-1].text if found else "",
        )

    def chosen_retention(self, folders: Iterable[str]) -> float | None:
        system = "/Library/Application Support/GeminiCli" if IS_MACOS else "/etc/gemini-cli"
        paths = [
            os.environ.get("GEMINI_CLI_SYSTEM_SETTINGS_PATH") or f"{system}/settings.json",
            f"{os.path.dirname(self.root())}/settings.json",
            os.environ.get("GEMINI_CLI_SYSTEM_DEFAULTS_PATH") or f"{system}/system-defaults.json",
            *(f"{folder}/.gemini/settings.json" for folder in sorted(folders)),
        ]
        units = {"h": 1 / 24, "d": 1, "w": 7, "m": 30}
        for path in filter(os.path.isfile, paths):
            chosen = member(peek_json(path).get("general"), "sessionRetention", dict)
            period = re.fullmatch(r"(\d{1,6})([hdwm])", member(chosen, "maxAge", str))
            if chosen.get("enabled") is False:
                return float("inf")
            if period:
                return int(period[1]) * units[period[2]]
            if "maxCount" in chosen:
                return self.usual_retention
        return None

    def renew(self, ref: Ref, fresh: float = DAY) -> None:
        """It goes by the date inside, and deletes a file's older twin together with the file."""
        now = timestamp(precise=True)
        for path in filter(os.path.isfile, {ref.location, ref.location.removesuffix("l")}):
            found: list[Finding] = []
            last = self.replayed(ref.but(location=path), found)[0].get("lastUpdated")
            if (parse_time(last) or 0) > time.time() - fresh or (found and path.endswith(".json")):
                continue
            if path.endswith(".json"):
                write_records(path, [{**read_json(path, LINE_LIMIT), "lastUpdated": now}])
                continue
            with Lines(path) as lines, open(path, "ab") as file:
                torn = lines.line_start(lines.size) < lines.size
                file.write(b"\n" * torn + as_line({"$set": {"lastUpdated": now}}) + b"\n")

    def project_hash(self, directory: str) -> str:
        import hashlib

        return hashlib.sha256(os.fsencode(directory)).hexdigest()

    def projects(self) -> Json:
        """The client's own table: for each project, the name of its folder."""
        return member(peek_json(f"{os.path.dirname(self.root())}/projects.json"), "projects", dict)

    def registered(self, directory: str) -> str:
        """The name of the client's folder for that project, if it has given it one."""
        own = self.projects()
        if re.fullmatch(r"[\w-]+", member(own, directory, str)):
            return str(own[directory])
        return ""

    def home_path(self, name: str, directory: str | None) -> str:
        """In the client's folder for that project. It adopts one that names the project."""
        if not directory:
            return super().home_path(name, directory)
        project = self.registered(directory) or self.project_hash(directory)
        path = f"{self.root()}/{project}/chats/{os.path.basename(name)}"
        make_private_folder(os.path.dirname(path))
        if not os.path.exists(self.marker(path)):
            write_atomic(self.marker(path), os.fsencode(directory))
        return path

    def relocated(self, record: Json, directory: str) -> Json | None:
        if "projectHash" in record:
            return {**record, "projectHash": self.project_hash(directory)}
        return record

    def write(self, title: str, directory: str, messages: list[Message]) -> str:
        """A newer client would copy a document, and 30 days later delete both."""
        name = new_conversation_id()
        now = timestamp(precise=True)
        stored = []
        for role, text in map(Message.values, messages):
            if role == "user" and text.lstrip().startswith(("/", "?")):  # it would pass them over
                text = f"> {text}"
            kind = "user" if role == "user" else "gemini"
            stored.append(
                {"id": new_conversation_id(), "timestamp": now, "type": kind, "content": text}
            )
        head = {"sessionId": name, "projectHash": self.project_hash(directory), "summary": title}
        head.update(startTime=now, lastUpdated=now)
        path = self.home_path(f"session-{now[:16].replace(':', '-')}-{name[:8]}.json", directory)
        if find_program(self.name) and () < self.version() < self.WRITES_LINES:
            write_records(path, [{**head, "messages": stored}])
        else:
            write_records(f"{path}l", [{**head, "kind": "main"}, *stored])
        return name

    def folder_of(self, ref: Ref, folders: Callable[[], Iterable[str]]) -> str | None:
        """Up to 0.25 a project is known only by the hash of its folder's path."""
        wanted = os.path.basename(os.path.dirname(self.marker(ref.location)))
        own = self.projects()
        known = filter(absolute_path, itertools.chain(folders(), own))
        return next((folder for folder in known if self.project_hash(folder) == wanted), None)


# OpenCode #########################################################################################


class OpenCode(Agent):
    """A location is a session's JSON file, or a database with `#` and its table of sessions."""

    name = "opencode"
    kind = "opencode"
    label = "OpenCode"
    can = frozenset(("cost",))
    variables = ("OPENCODE_DB",)
    settings = (".opencode", "opencode.json", "opencode.jsonc")
    is_dear = True
    tested = "2.2.5"

    EXPORTED = "#exported"  # in the location of what `export` wrote
    # For each table of sessions: what tells that one has changed, without reading its parts.
    CHANGES: ClassVar[dict[str, str]] = {
        "session_v2": "SELECT count(*) || ' ' || total(time_updated) FROM session_message",
        "session": "SELECT count(*) || ' ' || total(time_updated) || ' ' ||"
        " (SELECT count(*) || max(rowid) FROM part WHERE session_id = s.id) FROM message",
    }

    def root(self) -> str:
        return user_folder("XDG_DATA_HOME", "~/.local/share", "opencode")

    def resume_words(self, session_id: str, directory: str, fork: bool) -> list[str]:
        return ["--session", session_id]

    def is_id(self, text: str) -> bool:
        return bool(re.fullmatch(r"(?a)ses_\w+", text))

    def derived_id(self, session_id: str, seed: bytes) -> str:
        return session_id[:16] + seed[:7].hex()

    @staticmethod
    def script_command() -> list[str] | None:
        """How to run opencode_repair.py, if it is here."""
        beside = [os.path.dirname(SCRIPT), os.path.dirname(sys.argv[0]) or "/"]
        launcher = f"{os.path.dirname(beside[0])}/opencode-repair"
        if os.path.basename(beside[0]) == INSTALLED and os.path.isfile(launcher):
            return [launcher]
        for folder in [*beside, *filter(os.path.isabs, os.get_exec_path())]:
            if os.path.isfile(f"{folder}/opencode_repair.py"):
                return [sys.executable, f"{folder}/opencode_repair.py"]
        installed = find_program("opencode-repair")
        if installed:
            return [installed]
        return None

    def script(self, *words: str) -> str:
        """What opencode_repair.py answers."""
        command = self.script_command()
        if not command:
            advice = "It comes with orc.py: put it beside that, or on PATH."
            raise OrcError(
                f"this needs opencode_repair.py, which is neither beside orc nor on PATH. {advice}"
            )
        answer = run(*command, *words, seconds=None)
        if answer.status not in (0, 3):
            raise OrcError(answer.errors or "opencode_repair.py failed")
        return answer.text.strip()

    def databases(self) -> list[str]:
        """The one that the client reads comes first."""
        root = self.root()
        channels = {
            n: stamp
            for n, stamp in stamped_files(root, [], (".db",)).items()
            if n.startswith("opencode-")
        }
        names = [os.environ.get("OPENCODE_DB", ""), "opencode.db"]
        names += sorted(channels, key=lambda name: -channels[name][MODIFIED])
        return list(dict.fromkeys(filter(os.path.isfile, (os.path.join(root, n) for n in names))))

    def session_files(self) -> Iterator[tuple[str, str, tuple[Any, ...]]]:
        storage = f"{self.root()}/storage"
        for project in list_folder(f"{storage}/session"):
            for name, stamp in stamped_files(
                f"{storage}/session/{project}", [], (".json",)
            ).items():
                messages = f"{storage}/message/{name[:-5]}"
                last = stamp_of(f"{messages}/{max(list_folder(messages), default='')}")
                yield (
                    name[:-5],
                    f"{storage}/session/{project}/{name}",
                    (*stamp, stamp_of(messages), last),
                )

    def scan(self, root: str, problems: list[str]) -> Iterator[Folder]:
        """Its stamp also has the script's, whose verdicts stand for as long as it does."""
        files = [(stamp_of(path), stamp_of(f"{path}-wal")) for path in self.databases()]
        older = sorted(self.session_files())
        if files or older:
            stamp = files, older, stamp_of((self.script_command() or [""])[-1])
            yield Folder(root, stamp, functools.partial(self.sessions, problems))

    def sessions(self, problems: list[str]) -> Iterator[Ref]:
        found: dict[str, Ref] = {}
        for path in self.databases():
            try:
                tables = self.query(path, ["SELECT name FROM sqlite_master"])[0]
                for table in (name for name in self.CHANGES if (name,) in tables):
                    changes = f"{self.CHANGES[table]} WHERE session_id = s.id"
                    columns = "id, title, directory, time_created, time_updated"
                    sql = f"SELECT {columns}, ({changes}) FROM {table} s WHERE parent_id IS NULL"
                    for name, *stamp in self.query(path, [sql])[0]:
                        found.setdefault(
                            name, Ref(self.name, name, f"{path}#{table}", tuple(stamp))
                        )
            except OrcError as error:
                problems.append(str(error))
        for name, path, stamp in sorted(self.session_files(), key=lambda file: -file[2][MODIFIED]):
            found.setdefault(name, Ref(self.name, name, path, stamp))
        return (ref for name, ref in found.items() if self.is_id(str(name)))

    def summary(self, ref: Ref, thorough: bool = False) -> Summary | None:
        if ref.location.endswith(".json"):
            data = peek_json(ref.location)
            if data.get("parentID"):
                return None
            times = member(data, "time", dict)
            facts = [
                data.get("title"),
                data.get("directory"),
                times.get("created"),
                times.get("updated"),
            ]
        else:
            facts = list(ref.stamp[:4])
        title, directory = (each if isinstance(each, str) else "" for each in facts[:2])
        moments = (min(max(each, 0), 1e14) if isinstance(each, int) else 0 for each in facts[2:])
        created, updated = (timestamp(each / 1000, precise=True) for each in moments)
        name = title[:1000] or Turn.opening_words(self.turns(ref)) or ref.id
        return Summary(ref.id, absolute_path(directory), None, None, None, name, created, updated)

    def messages(self, ref: Ref) -> list[tuple[Json, list[Json]]]:
        """Each message of a session in the client's order, with its id, its role and its parts."""
        if ref.location.endswith(self.EXPORTED):
            listed = [
                m for m in member(self.document(ref), "messages", list) if isinstance(m, dict)
            ]
            infos = (
                member(each, "info", dict) or {**each, "role": each.get("type")} for each in listed
            )
            return list(
                zip(infos, (member(m, "parts", list) or member(m, "content", list) for m in listed))
            )
        if ref.location.endswith(".json"):
            storage = ref.location.rsplit("/", 3)[0]

            def read(folder: str) -> list[Json]:
                names = sorted(list_folder(f"{storage}/{folder}"))
                return [
                    {**peek_json(f"{storage}/{folder}/{n}", LINE_LIMIT), "id": n[:-5]}
                    for n in names
                ]

            found = [(each, read(f"part/{each['id']}")) for each in read(f"message/{ref.id}")]
            return sorted(found, key=lambda pair: member(pair[0].get("time"), "created", int))
        path, _, table = ref.location.rpartition("#")
        own = f"WHERE session_id = ? AND length(CAST(data AS BLOB)) < {LINE_LIMIT} ORDER BY"
        if table == "session":
            heads = f"SELECT id, NULL, data FROM message {own} time_created, id"
            pieces = f"SELECT message_id, data FROM part {own} id"
        else:
            heads = f"SELECT id, type, data FROM session_message {own} seq"
            pieces = f"SELECT message_id, data FROM session_part {own} ordinal"
        rows, part_rows = self.query(path, [heads, ref.id], [pieces, ref.id])
        parts: dict[str, list[Json]] = {}
        for name, data in part_rows:
            parts.setdefault(name, []).append(record_at(str(data), 0))
        messages = [
            {"role": role, **record_at(str(data), 0), "id": name} for name, role, data in rows
        ]
        return [(each, parts.get(each["id"]) or member(each, "content", list)) for each in messages]

    def message_turns(self, message: Json, parts: list[Json]) -> Iterator[Turn]:
        role = message.get("role")
        if role == "compaction":
            yield Turn("summary", member(message, "summary", str))
        elif role == "shell":
            yield Turn("command", member(message, "command", str))
        elif role == "user" and member(message, "text", str):
            yield Turn("prompt", message["text"])
        spoken = "prompt" if role == "user" else "reply"
        for part in parts:
            kind = member(part, "type", str)
            text = member(part, "text", str)
            state = member(part, "state", dict)
            if kind == "text" and text.strip() and not part.get("synthetic"):
                yield Turn("summary" if message.get("summary") is True else spoken, text)
            elif kind == "reasoning":
                yield Turn("thinking", text)
            elif kind == "tool":
                call = member(part, "callID", str) or member(part, "id", str)
                name = member(part, "tool", str) or member(part, "name", str)
                texts = [member(entry, "text", str) for entry in member(state, "content", list)]
                error = member(state, "error", str) or member(state.get("error"), "message", str)
                output = "\n".join(filter(None, [error, member(state, "output", str), *texts]))
                yield Turn.of_tool(name, state.get("input"), call)
                yield Turn("result", output, failed=state.get("status") == "error", call=call)
        failure = member(message, "error", dict)
        words = member(failure, "message", str) or member(failure.get("data"), "message", str)
        if words and role == "assistant":
            yield Turn("error", words)

    def turns(self, ref: Ref, start: int = 0, depth: Depth = "log") -> Iterator[Turn]:
        pairs = (
            (m, turn) for m, parts in self.messages(ref) for turn in self.message_turns(m, parts)
        )
        for at, (message, turn) in itertools.islice(enumerate(pairs), start, None):
            moment = min(max(member(message.get("time"), "created", int), 0), 10**14)
            yield turn.but(time=timestamp(moment / 1000, precise=True), at=at)

    def check(self, refs: list[Ref], progress: Progress = ignore) -> dict[Ref, list[Finding]]:
        """By one run of opencode_repair.py."""
        folders = {summary.directory for summary in map(self.summary, refs) if summary}
        under = (
            [] if None in folders or len(folders) > 50 else [f"--under={each}" for each in folders]
        )
        answer = self.script("--list", "--json", *under)
        rows = {
            row["id"]: row for row in member(record_at(f'{{"rows": {answer}}}', 0), "rows", list)
        }
        found: dict[Ref, list[Finding]] = {}
        for ref in refs:
            row = rows.get(ref.id, {"health": "not_examined", "problem": "Its store was refused."})
            health = member(row, "health", str)
            problem = member(row, "problem", str)
            if health == "stuck":
                problem = problem or "its next prompt would fail"
                found[ref] = [
                    Finding(health, "refused", problem, 0, "Repair it with opencode_repair.py.")
                ]
            elif health == "healthy":
                found[ref] = []
            else:
                found[ref] = [
                    Finding(health, "unknown" if health == "not_examined" else "note", problem)
                ]
        return found

    def repair(self, ref: Ref, force: bool, change: Change | None) -> list[Finding]:
        """The script makes its own backup, and its own change whole."""
        flags = ["--force"] if force else []
        answer = record_at(self.script("--repair", ref.id, "--json", "--dry-run", *flags), 0)
        mended = force or answer.get("health") == "stuck"
        if change:
            change.call(self.name, "repair", ref.id, *flags)
        return [
            Finding(
                member(each, "rule", str),
                "refused" if mended else "note",
                member(each, "explanation", str),
                remedy=member(each, "edit", str),
                mended=mended,
            )
            for each in member(answer, "findings", list)
        ]

    def unrepair(self, ref: Ref, entry: Entry, change: Change | None) -> None:
        backup = member(entry.facts, "backup_id", str)
        summary = self.summary(ref)
        if summary and summary.updated_at[:19] > member(entry.facts, "time", str)[:19]:
            line = shell_line(
                [*(self.script_command() or ["opencode_repair.py"]), "--restore", backup]
            )
            raise OrcError(
                f"{ref.id} has gone on since, and those turns would"
                f" be lost. To go back anyway: {line}",
                "busy",
            )
        if change:
            change.call(self.name, "restore", backup)

    def unplace(self, entry: Entry, session_id: str, change: Change) -> None:
        """A session that was new is only hidden, since not every version can delete one."""
        if entry.facts.get("backup_id"):
            change.call(self.name, "restore", entry.facts["backup_id"])
        else:
            change.mark("hidden", session_id, timestamp(precise=True))

    def carry_out(self, words: list[str]) -> Json:
        if words[0] == "repair":
            self.script(f"--repair={words[1]}", *["--force"] * ("--force" in words))
            backups = json.loads(self.script(f"--backups={words[1]}", "--json") or "[]")
            return {"backup_id": member(next(iter(backups), None), "backup_id", str)}
        if words[0] == "restore":
            self.script(f"--restore={words[1]}")
        else:
            self.load(read_json(words[1], DOCUMENT_LIMIT), words[2])
        return {}

    def prepare(self, session_id: str) -> None:
        """OpenCode 2 begins a blank session under an id that it does not find."""
        ref = self.find(session_id)
        if not ref:
            raise OrcError(f"OpenCode no longer has {session_id}. Pick another session.", "missing")
        if ref.location.endswith("#session_v2") or not find_program(self.name):
            return
        path, _, table = ref.location.rpartition("#")
        # It carries over what a database of OpenCode 1 has, but only when it first opens that.
        upgraded = "SELECT 1 FROM sqlite_master WHERE name = 'session_v2'"
        if table == "session" and not self.query(path, [upgraded])[0]:
            return
        if self.is_second():
            advice = "Start OpenCode once if it is new here, then import it with opencode_repair.py"
            raise OrcError(f"OpenCode 2 does not have {session_id}. {advice} --repair {session_id}")

    def candidates(self, directory: str, since: float) -> list[str]:
        found = []
        for path in self.databases()[:1]:
            tables = self.query(path, ["SELECT name FROM sqlite_master"])[0]
            for table in (name for name in self.CHANGES if (name,) in tables):
                own = "parent_id IS NULL AND directory = ? AND time_updated > ?"
                sql = f"SELECT id FROM {table} WHERE {own} ORDER BY time_updated DESC"
                found += [name for (name,) in self.query(path, [sql, directory, since * 1000])[0]]
        return found

    def driver(self) -> Driver:
        return AcpDriver(self)

    def acp_launch(self, model: str | None) -> tuple[list[str], dict[str, str]]:
        """Left to itself it runs anything. Both versions take this form."""
        config = record_at(os.environ.get("OPENCODE_CONFIG_CONTENT", "").strip(), 0)
        asked = ("bash", "edit", "webfetch", "websearch", "external_directory")
        config["permission"] = {**dict.fromkeys(asked, "ask"), "task": "deny", "question": "deny"}
        # The rules of one of its agents come after the general ones, and win.
        config["default_agent"] = "build"
        build = {"permission": config["permission"]}
        config["agent"] = {**member(config, "agent", dict), "build": build}
        if model:
            config["model"] = model
        return ["acp"], {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "OPENCODE_PERMISSION": ""}

    def ask_service(self, path: str, directory: str) -> Any:
        """None unless OpenCode 2's service runs. `http.client` would take 20 ms to import."""
        import binascii
        import socket

        state = user_folder("XDG_STATE_HOME", "~/.local/state", "opencode")
        service = peek_json(f"{state}/service.json")
        port = re.fullmatch(r"http://127\.0\.0\.1:(\d{1,5})/?", member(service, "url", str))
        if not port or not processes().start(service.get("pid")):
            return None
        key = binascii.b2a_base64(f"opencode:{service.get('password')}".encode(), newline=False)
        folder = "".join(f"%{byte:02x}" for byte in os.fsencode(directory))
        request = (
            f"GET {path} HTTP/1.0\r\nHost: 127.0.0.1:{port[1]}\r\nConnection: close\r\n"
            f"Authorization: Basic {key.decode()}\r\nx-opencode-directory: {folder}\r\n\r\n"
        )
        with contextlib.suppress(OSError, OverflowError), socket.socket() as line:
            line.settimeout(0.5)
            line.connect(("127.0.0.1", int(port[1])))
            line.sendall(request.encode())
            with line.makefile("rb") as reader:
                return parse_record(reader.read(MB).partition(b"\r\n\r\n")[2]).get("data")
        return None

    def observed(self, client: Presence, title: str, screen: Callable[[], str]) -> Presence:
        name = client.session_id
        directory = client.directory or "/"
        if not name:
            return client
        active = self.ask_service("/api/session/active", directory)
        if isinstance(active, dict):
            if name not in active:
                return client.but(state="idle")
            for request in self.ask_service("/api/permission/request", directory) or ():
                if member(request, "sessionID", str) == name:
                    asks = [member(request, "action", str), *strings_in(request.get("resources"))]
                    return client.waiting(" ".join(asks))
            return client.but(state="working")
        for path in self.databases()[:1]:
            last = "FROM message WHERE session_id = ? ORDER BY time_created DESC, id DESC LIMIT 1"
            parts = f"SELECT data FROM part WHERE message_id = (SELECT id {last})"
            heads, rows = self.query(path, [f"SELECT data {last}", name], [parts, name])
            for (head,) in heads:
                times = record_at(str(head), 0).get("time")
                was_cut = member(times, "created", int) / 1000 < processes().started_at(client.pid)
                if was_cut or member(times, "completed", int):
                    return client.but(state="idle")
                for part in (record_at(str(data), 0) for (data,) in rows):
                    state = member(part, "state", dict)
                    tool = member(part, "tool", str)
                    # A command has its metadata from the moment at which it really runs.
                    is_held = tool == "question" or (tool == "bash" and "metadata" not in state)
                    if state.get("status") == "running":
                        if is_held or "Permission required" in screen():
                            call = Turn.of_tool(tool, state.get("input"))
                            return client.waiting(f"{tool} {call.text[:500]}")
                return client.but(state="working")
        return client

    def move(self, session_id: str, directory: str) -> None:
        self.script("--repair", session_id, "--directory", directory)

    def is_second(self) -> bool:
        """Whether the installed client is OpenCode 2."""
        return run(self.executable(), "--version").text.startswith("opencode v")

    def can_replace(self) -> bool:
        return not self.is_second()

    def ask(self, directory: str, *words: str) -> str:
        """Its output goes to a file, since into a pipe it is cut short."""
        import tempfile

        with tempfile.TemporaryFile() as output:
            done = run(
                self.executable(),
                *words,
                directory=directory,
                env={"PWD": directory},
                seconds=None,
                into=output,
            )
            output.seek(0)
            answer = output.read().decode(errors="replace")
        if done.status:
            raise OrcError(
                f"`opencode {words[0]}` failed: {one_line(done.errors or answer)[-500:]}"
            )
        return answer

    def has(self, session_id: str) -> bool:
        """Also a subagent's session."""
        for path in self.databases():
            tables = self.query(path, ["SELECT name FROM sqlite_master"])[0]
            table = next((name for name in self.CHANGES if (name,) in tables), None)
            if table and self.query(path, [f"SELECT 1 FROM {table} WHERE id = ?", session_id])[0]:
                return True
        return any(name == session_id for name, _, _ in self.session_files())

    def family(self, ref: Ref) -> list[str]:
        """Its id, then those of its subagents and of theirs."""
        path, _, table = ref.location.rpartition("#")
        if ref.location.endswith(".json"):
            parents = {
                name: peek_json(file).get("parentID") for name, file, _ in self.session_files()
            }
        else:
            parents = dict(
                self.query(path, [f"SELECT id, parent_id FROM {table} WHERE parent_id NOT NULL"])[0]
            )
        names = [ref.id]
        for name in names:
            names += [
                n
                for n, parent in parents.items()
                if parent == name and n not in names and self.is_id(n)
            ]
        return names

    def export(self, ref: Ref, folder: str) -> None:
        summary = self.summary(ref)
        directory = (summary and summary.directory) or "/"
        words = ["session", "export", "--standalone"] if self.is_second() else ["export"]
        for number, name in enumerate(self.family(ref)):
            answer = self.ask(directory if os.path.isdir(directory) else "/", *words, name).strip()
            document = record_at(answer, max(answer.find("{"), 0))
            if member(document.get("info"), "id", str) != name:
                raise OrcError(f"OpenCode did not export {name}. Try `opencode {words[0]}` itself.")
            write_records(
                f"{folder}/{ref.id}/{number:05}.json" if number else f"{folder}/{name}.json",
                [document],
            )

    def document(self, ref: Ref) -> Json:
        return peek_json(ref.location.removesuffix(self.EXPORTED), DOCUMENT_LIMIT)

    def exported(self, folder: str, session_id: str) -> Ref | None:
        ref = Ref(self.name, session_id, f"{folder}/{session_id}.json{self.EXPORTED}", ())
        if member(self.document(ref).get("info"), "id", str) == session_id:
            return ref
        return None

    def place(
        self,
        source: Ref,
        names: dict[str, str],
        directory: str,
        earlier: Ref | None,
        change: Change,
    ) -> str:
        document = self.document(source)
        new = names[source.id]
        is_second = "location" in member(document, "info", dict)
        if is_second != self.is_second():
            advice = "Install the same one here, or hand it to another agent there and export that."
            raise OrcError(
                f"OpenCode {1 + is_second} made this, and the other one is here. {advice}"
            )
        documents = {source.id: document}
        for path in files_under(source.location.removesuffix(f".json{self.EXPORTED}")):
            child = peek_json(path, DOCUMENT_LIMIT)
            name = member(child.get("info"), "id", str)
            is_child = self.is_id(name) and member(child["info"], "parentID", str) in documents
            if is_child and not self.find(name):  # it may not pass for a session that is here
                documents.setdefault(name, child)
        member(document, "info", dict).pop("parentID", None)
        if earlier:
            answer = record_at(self.script("--backup", new, "--json"), 0)
            change.facts["backup_id"] = answer.get("backup_id")
        for each in documents.values():
            text = json.dumps(each)
            if new != source.id:  # its subagents, messages and parts need new ids too, in order
                text = re.sub(r'"((?:msg|prt)_\w{12})(\w{7})\w{7}"', rf'"\1\g<2>{new[-7:]}"', text)
                for name in documents:
                    text = text.replace(name, new if name == source.id else name[:-7] + new[-7:])
            path = change.spare(change.note)
            write_file(path, text.encode())
            change.call(self.name, "load", path, directory)
        return ""

    def load(self, document: Json, directory: str) -> None:
        """Through the client's own import. Permissions that it came with are left out."""
        import tempfile

        dropped = ("permission", "permissions", "share", "workspaceID")
        info = {k: v for k, v in member(document, "info", dict).items() if k not in dropped}
        info.update({"directory": directory} if "directory" in info else {})
        words = ["session", "import", "--standalone"] if "location" in info else ["import"]
        with tempfile.NamedTemporaryFile(suffix=".json") as file:
            file.write(as_line({**document, "info": info}))
            file.flush()
            answer = ""
            if "location" not in info or not self.has(info["id"]):  # OpenCode 2 takes it once
                answer = self.ask(directory, *words, file.name)
        if not self.has(info["id"]):
            raise OrcError(f"OpenCode did not take the session in: {one_line(answer)[:300]}")
        ref = self.find(info["id"])
        summary = ref and self.summary(ref)
        if summary and summary.directory != directory:
            self.move(info["id"], directory)

    def default_model(self, directory: str) -> Json:
        """OpenCode 1 goes on with the model of the last prompt, so that has to be a real one."""
        state = peek_json(
            f"{user_folder('XDG_STATE_HOME', '~/.local/state', 'opencode')}/model.json"
        )
        recent = next(iter(member(state, "recent", list)), None)
        name = member(record_at(self.ask(directory, "debug", "config").strip(), 0), "model", str)
        if not name and member(recent, "modelID", str):
            name = f"{member(recent, 'providerID', str)}/{member(recent, 'modelID', str)}"
        provider, _, model = (name or self.ask(directory, "models").partition("\n")[0]).partition(
            "/"
        )
        return {"providerID": provider, "modelID": model}

    def first_messages(
        self, name: str, directory: str, heads: list[tuple[Message, Json]]
    ) -> list[Json]:
        """As OpenCode 1 exports them."""
        model = self.default_model(directory)
        stored = []
        prompt = ""
        for message, head in heads:
            role = message.role
            info = {**head, "role": role, "sessionID": name, "agent": "build"}
            if role == "user":
                prompt = head["id"]
                info["model"] = model
            else:
                info.update(
                    model, parentID=prompt, mode="build", path={"cwd": directory, "root": directory}
                )
            owners = {"id": f"prt{head['id'][3:]}", "sessionID": name, "messageID": head["id"]}
            stored.append(
                {"info": info, "parts": [{**owners, "type": "text", "text": message.text}]}
            )
        return stored

    def second_message(self, message: Message, head: Json) -> Json:
        """As OpenCode 2 exports it."""
        if message.role == "user":
            return {**head, "type": "user", "text": message.text, "files": []}
        model = {"id": "retold", "providerID": "orc"}
        content = {"type": "text", "text": message.text}
        return {**head, "type": "assistant", "model": model, "content": [content]}

    def write(self, title: str, directory: str, messages: list[Message]) -> str:
        def new_id(prefix: str, clock: int) -> str:
            return f"{prefix}_{clock % 2**48:012x}{os.urandom(7).hex()}"

        times = [int(moment * 1000) for moment in self.moments(len(messages))]
        tokens = {"input": 0, "output": 0, "reasoning": 0, "cache": {"read": 0, "write": 0}}
        name = new_id("ses", ~(times[0] << 12))
        heads = []
        for number, (message, moment) in enumerate(zip(messages, times)):
            head: Json = {"id": new_id("msg", (moment << 12) + number % 4096)}
            head["time"] = {"created": moment}
            if message.role == "assistant":
                head.update(cost=0, tokens=tokens, agent="build", finish="stop")
                head["time"]["completed"] = moment
            heads.append((message, head))
        info: Json = {
            "id": name,
            "projectID": "global",
            "title": title,
            "cost": 0,
            "tokens": tokens,
        }
        info["time"] = {"created": times[0], "updated": times[-1]}
        if self.is_second():
            info["location"] = {"directory": directory}
            stored = [self.second_message(*each) for each in heads]
        else:
            info.update(slug=name[-8:], directory=directory, version="1")
            stored = self.first_messages(name, directory, heads)
        self.load({"info": info, "messages": stored}, directory)
        return name


# Agents ###########################################################################################


class Agents(Clients):
    """All of them. A task that names none is the first one's."""

    def __init__(self, *agents: Agent) -> None:
        self.by_name = {agent.name: agent for agent in agents}
        self.default = agents[0]

    def __getitem__(self, name: str) -> Agent:
        return self.by_name[name]

    def __iter__(self) -> Iterator[Agent]:
        return iter(self.by_name.values())

    def of(self, task: Task, session_id: str | None = None) -> Agent:
        """Its present one; or the one that had that conversation of it."""
        name = task.agent
        if session_id not in (None, task.session_id):
            name = task.speakers.get(session_id or "")
        return self.named(f"the agent of {task.id}", name or self.default.name)

    def order(self, task: Task) -> list[Agent]:
        """Those that the task may use, the present one first."""
        named = (self.named(f"the agents of {task.id}", name) for name in task.agents)
        return list(dict.fromkeys([self.of(task), *named]))

    def usual(self) -> Agent:
        """For a new task: the default one, unless another is the only one installed."""
        installed = [agent for agent in self if find_program(agent.program())]
        if len(installed) == 1:
            return installed[0]
        return self.default

    def cost_of(self, task: Task) -> float | None:
        """None if an agent that tells no cost has had a part in it."""
        agents = {self.of(task, name) for name in (None, *task.conversations)}
        if all("cost" in agent.can for agent in agents):
            return task.cost
        return None

    def named(self, option: str, value: Any) -> Agent:
        """As a person typed it."""
        return self[As.option(option, As.choice(self.by_name), value)]

    def with_files(self) -> dict[str, FileAgent]:
        return {agent.name: agent for agent in self if isinstance(agent, FileAgent)}

    def presences(self) -> list[Presence]:
        return [each for agent in self for each in agent.presences()]

    def in_use(self) -> dict[str, str]:
        used = {}
        for each in self.presences():
            who = f"{self[each.agent].label} (pid {each.pid})"
            for path in filter(absolute_path, [each.directory or "", *processes().paths(each.pid)]):
                used[real_path(path)] = who
        return used

    def carry_out(self, words: list[str]) -> Json:
        return self.named("agent", words[0]).carry_out(words[1:])


AGENTS = Agents(Claude(), Codex(), Gemini(), OpenCode())

# ==== The Library room ============================================================================

# Shelves ##########################################################################################


class Shelf:
    """Copies of conversations that outlast a client's clean-up, and whatever cuts a file short.

    A copy only grows. Beside it is a hard link, which follows the turns that come before the
    next copying. A copy that its conversation has left behind becomes a conversation of its own.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.agents = AGENTS.with_files()

    def refs(self, problems: list[str]) -> Iterator[Ref]:
        """For each kept conversation, the fuller of its copy and its link."""
        for agent in self.agents.values() if os.path.isdir(self.folder) else ():
            yield from map(self.fullest, agent.refs(agent.shelf_root(self.folder), problems))

    def copy_path(self, ref: Ref) -> str:
        """Where the copy of a conversation belongs, wherever the ref is."""
        if is_within(ref.location, self.folder):
            return ref.location.removesuffix(LINK)
        agent = self.agents[ref.agent]
        name = agent.relative_path(ref.location.removesuffix(LINK))
        return f"{agent.shelf_root(self.folder)}/{name}"

    def fullest(self, copy: Ref) -> Ref:
        stamp = stamp_of(copy.location + LINK)
        if stamp and stamp[SIZE] > copy.stamp[SIZE]:
            link = copy.but(location=copy.location + LINK, stamp=stamp + copy.stamp[4:])
            if self.agents[copy.agent].comparison(copy, link) == "behind":
                return link
        return copy

    def find(self, agent: Agent, session_id: str) -> Ref | None:
        if agent.name not in self.agents:
            return None
        copy = agent.find(session_id, self.agents[agent.name].shelf_root(self.folder))
        return copy and self.fullest(copy)

    def put(self, ref: Ref) -> None:
        """Keep a conversation with its side files, or bring its copy up to date."""
        agent = self.agents[ref.agent]
        target = self.copy_path(ref)
        make_private_folder(os.path.dirname(self.folder))
        make_private_folder(self.folder)
        with locked(f"{self.folder}/.lock"):
            if os.path.exists(target):
                kept = self.fullest(agent.ref(target, ref.id))
                Lines.grow_copy(kept.location, target)
                relation = agent.comparison(agent.ref(target, ref.id), ref)
                if relation == "ahead":
                    return
                if relation == "apart":
                    self.set_apart(agent.ref(target, ref.id))
            agent.copy(ref, target)
            with contextlib.suppress(OSError):  # on another disk
                with replacing(target + LINK) as temporary:
                    os.link(ref.location, temporary)

    def set_apart(self, copy: Ref) -> str:
        """Give a kept conversation the id under which it has been listed since it was left."""
        agent = self.agents[copy.agent]
        path = self.copy_path(copy)
        Lines.grow_copy(copy.location, path)
        summary = agent.summary(copy)
        new = self.id_apart(copy)
        agent.copy(agent.ref(path, copy.id), path, (summary or copy).id, new)
        remove_file(path + LINK)
        os.unlink(path)
        return new

    @staticmethod
    def id_apart(copy: Ref) -> str:
        import hashlib

        with Lines(copy.location, copy.stamp[SIZE]) as lines:
            seed = f"{copy.id} {lines.size} {lines.fingerprint(lines.size)}"
        return new_conversation_id(hashlib.sha256(seed.encode()).digest())

    def files(self, agent: Agent, session_id: str) -> list[str]:
        """All that it has of a conversation, the copy last."""
        ref = self.find(agent, session_id)
        if not ref:
            return []
        path = self.copy_path(ref)
        paths = dict.fromkeys((path.removesuffix(".jsonl"), path + LINK, f"{path}.older", path))
        return list(filter(os.path.lexists, paths))

    def put_back(self, agent: Agent, session_id: str, present: Ref | None) -> Ref | None:
        """Give the client its copy if that has more than the `present` file.

        Gives the file then.
        """
        kept = self.find(agent, session_id)
        summary = kept and agent.summary(kept)
        if not kept or not summary:
            return present
        owner = self.agents[agent.name]
        if not present or owner.comparison(kept, present) == "ahead":
            copy = self.copy_path(kept)
            Lines.grow_copy(kept.location, copy)
            name = os.path.relpath(copy, owner.shelf_root(self.folder))
            target = present.location if present else owner.home_path(name, summary.directory)
            for stub in owner.stubs(session_id):
                os.replace(stub, f"{stub}.stub")
            path = owner.copy(owner.ref(copy, kept.id), target)
            owner.renew(owner.ref(path, kept.id))
            present = owner.ref(path, kept.id)
        return present

    def link_sides(self, ref: Ref, copy: bool = False) -> None:
        """Give a conversation's side files second names here; with `copy`, copy those it cannot."""
        home = os.path.dirname(self.copy_path(ref))
        for path in self.agents[ref.agent].side_files(ref.location):
            place = os.path.normpath(
                f"{home}/{os.path.relpath(path, os.path.dirname(ref.location))}"
            )
            have = stamp_of(place)
            now = stamp_of(path)
            if now and (not have or have[SIZE] < now[SIZE]):
                if not self.link(path, place) and copy:
                    Lines.grow_copy(path, place)

    @staticmethod
    def link(path: str, place: str) -> bool:
        """False where the disk allows no second name there."""
        try:
            try:
                os.link(path, place)
            except (FileNotFoundError, FileExistsError):
                make_private_folder(os.path.dirname(place))
                with replacing(place, ".tmp") as temporary:
                    remove_file(temporary)
                    os.link(path, temporary)
        except OSError as error:
            if error.errno not in (
                errno.EXDEV,
                errno.EPERM,
                errno.ENOTSUP,
                errno.EMLINK,
                errno.ENOENT,
            ):
                raise
            return False
        return True

    def drop(self, agent: Agent, session_id: str) -> None:
        for path in self.files(agent, session_id):
            remove_tree(path)


# Reserve ##########################################################################################


class Reserve:
    """Keeps every conversation of a client that deletes, without being asked.

    Under `linked/` each of the client's folders has a shelf of hard links. When a conversation's
    own file is gone, its link moves to `swept/` if the clean-up was due, and else to `vanished/`.
    """

    COPY_DAYS = 14  # where no link can be made, so long before it is due
    VANISHED_DAYS = 30
    COPIED = ".copied"  # after the name of one that is no link

    def __init__(self) -> None:
        self.folder = f"{data_folder()}/reserve-1"  # the number is the layout's version
        self.swept = Shelf(f"{self.folder}/swept")
        self.vanished = Shelf(f"{self.folder}/vanished")
        self.covered: set[str] = set()  # the agents whose conversations are all safe
        self.has_changed = False  # whether this look has moved or linked files

    @functools.cached_property
    def seen(self) -> Json:
        """What it last found of git's settings, and of each folder. It only saves work."""
        return peek_json(f"{self.folder}/seen.json", 64 * MB)

    def linked(self, folder: str) -> Shelf:
        return Shelf(f"{self.folder}/linked/{digest_of(folder):x}")

    def is_wanted(self) -> bool:
        """Git is asked only when its files have changed, or a day has passed."""
        paths = [
            os.path.expanduser("~/.gitconfig"),
            user_folder("XDG_CONFIG_HOME", "~/.config", "git/config"),
        ]
        paths += [os.environ.get("GIT_CONFIG_GLOBAL", ""), "/etc/gitconfig"]
        stamp = digest_of(
            [*map(stamp_of, paths), os.environ.get("GIT_CONFIG_COUNT"), time.time() // DAY]
        )
        if self.seen.get("settings") != stamp:
            answer = run("git", "-C", "/", "config", "--type=bool", "--get", "orc.keep").text
            self.seen.update(settings=stamp, wanted=answer != "false")
        return self.seen.get("wanted") is not False

    def tend(self, scanned: dict[str, list[Folder]], homes: Callable[[], Iterable[str]]) -> None:
        """Catch up with each agent's folders. `homes` are where a client may be started."""
        if not any(scanned.values()) and not os.path.isdir(self.folder):
            return
        before = json.dumps(self.seen)
        with contextlib.ExitStack() as held:

            @functools.cache
            def begin() -> None:
                make_private_folder(os.path.dirname(self.folder))
                make_private_folder(self.folder)
                held.enter_context(locked(f"{self.folder}/lock"))

            for name, folders in scanned.items():
                agent = self.swept.agents[name]
                known = self.seen.setdefault("folders", {})
                own = {path for path in known if is_within(path, agent.root())}
                if not own:  # what it had seen may be lost, and the links not
                    present = {self.linked(each.path).folder for each in folders}
                    for shelf in self.shelves()[2:]:
                        if shelf.folder not in present and any(
                            agent.refs(agent.shelf_root(shelf.folder), [])
                        ):
                            begin()
                            self.release(agent, shelf)
                if not own and not folders:
                    continue
                if not self.is_wanted() or agent.chosen_retention(homes()) is not None:
                    for path in own:
                        begin()
                        self.release(agent, self.linked(path))
                        del known[path]
                    continue
                gone = (
                    path
                    for path in own - {each.path for each in folders}
                    if not os.path.exists(path) or not list_folder(path)
                )
                for folder in [*folders, *(Folder(path, None, list) for path in gone)]:
                    digest, last, until = known.get(folder.path, (None, 0, 0))
                    if digest != digest_of(folder.stamp) or time.time() > until:
                        begin()
                        known[folder.path] = self.tend_folder(agent, folder, last)
                    if folder.stamp is None:
                        del known[folder.path]
                self.covered.add(name)
            if self.seen.get("expires", float("inf")) < time.time():
                begin()
                self.expire()
            if json.dumps(self.seen) != before:
                begin()
                with replacing(f"{self.folder}/seen.json", ".new") as temporary:
                    write_file(temporary, json.dumps(self.seen).encode(), durable=False)

    def due(self, agent: FileAgent, ref: Ref) -> float:
        """When the client's clean-up may take it."""
        updated_at = timestamp(ref.stamp[MODIFIED] / 1e9)
        with contextlib.suppress(OSError, OrcError):
            summary = agent.summary(ref)
            if summary:
                updated_at = summary.updated_at
        return agent.last_use(ref, updated_at) + agent.usual_retention * DAY

    def tend_folder(
        self, agent: FileAgent, folder: Folder, last: float
    ) -> tuple[int, float, float]:
        """Gives its digest, the time of this look, and the time until which that stands."""
        shelf = self.linked(folder.path)
        now = time.time()
        until = now + 3650 * DAY
        links = {ref.location: ref for ref in agent.refs(agent.shelf_root(shelf.folder), [])}
        forgotten = {name[:length] for name in Marks.table("forgotten") for length in (8, 36)}
        for ref in folder.refs():
            place = shelf.copy_path(ref)
            link = links.pop(place, None)
            if ref.id in forgotten:
                continue
            if link and link.stamp[INODE] == ref.stamp[INODE]:
                if ref.stamp[MODIFIED] / 1e9 > last - DAY:
                    shelf.link_sides(ref)
            elif shelf.link(ref.location, place):
                self.has_changed = True
                shelf.link_sides(ref)
                if link:
                    remove_file(place + self.COPIED)
            else:
                until = now + DAY / 4
                if (
                    os.path.exists(ref.location)
                    and self.due(agent, ref) < now + self.COPY_DAYS * DAY
                ):
                    shelf.link_sides(ref, copy=True)
                    Lines.grow_copy(ref.location, place)
                    os.utime(place, ns=(ref.stamp[MODIFIED],) * 2)
                    write_file(place + self.COPIED, b"", durable=False)
        for link in links.values():
            self.retire(agent, link)
        if folder.stamp is None:
            remove_tree(shelf.folder)
        return digest_of(folder.stamp), now, until

    def release(self, agent: FileAgent, shelf: Shelf) -> None:
        """A folder's links go, but for those that are all that is left of a conversation."""
        present = {(ref.id, ref.stamp[INODE]) for ref in agent.refs(agent.root(), [])}
        for link in list(agent.refs(agent.shelf_root(shelf.folder), [])):
            if (link.id, link.stamp[INODE]) not in present:
                self.retire(agent, link)
        remove_tree(shelf.folder)

    def retire(self, agent: FileAgent, link: Ref) -> None:
        """A link whose conversation is no longer in its folder."""
        deleted = link.stamp[CHANGED] / 1e9  # a file changes when it loses a name
        if os.path.exists(link.location + self.COPIED):
            deleted = time.time()
        summary = None
        with contextlib.suppress(OrcError):
            summary = agent.summary(link)
        moved = summary and agent.find(summary.id)
        if summary and not (moved and agent.comparison(link, moved) == "behind"):
            target = self.swept
            if deleted < self.due(agent, link) - 3600 and not summary.damage:
                target = self.vanished
                self.seen.setdefault("expires", time.time() + self.VANISHED_DAYS * DAY)
            target.link_sides(link, copy=True)
            Change.rename(link.location, target.copy_path(link))
        for path in (
            link.location.removesuffix(".jsonl"),
            link.location + self.COPIED,
            link.location,
        ):
            remove_tree(path)
        self.has_changed = True

    def goes_at(self, ref: Ref) -> float:
        """Of a vanished one. Its file last changed when it was moved there."""
        return float(ref.stamp[CHANGED] / 1e9 + self.VANISHED_DAYS * DAY)

    def expire(self) -> None:
        del self.seen["expires"]
        for ref in list(self.vanished.refs([])):
            if self.goes_at(ref) > time.time():
                self.seen["expires"] = min(
                    self.seen.get("expires", float("inf")), self.goes_at(ref)
                )
            else:
                remove_tree(ref.location.removesuffix(".jsonl"))
                remove_file(ref.location)

    def shelves(self) -> list[Shelf]:
        linked = (f"{self.folder}/linked/{name}" for name in list_folder(f"{self.folder}/linked"))
        return [self.swept, self.vanished, *map(Shelf, linked)]

    def news(self) -> str | None:
        """What the person is told the first time that something is kept."""
        if not self.covered or os.path.exists(f"{self.folder}/told"):
            return None
        with contextlib.suppress(OSError):
            write_file(f"{self.folder}/told", b"", durable=False)
        return (
            "orc keeps your conversations from their clients' clean-up,"
            f" as hard links in {self.folder}; from another disk, as copies made"
            f" {self.COPY_DAYS} days before they are due."
            " To turn that off: git config --global orc.keep false"
        )


# Keeper ###########################################################################################


class Retelling:
    """A conversation as messages that take turns, from the user's to the assistant's."""

    ROOM = 300_000  # characters: well inside the smallest context of the four clients' models

    @staticmethod
    def retold(turn: Turn) -> Message | None:
        """Thinking and signatures stay behind. A tool call becomes a line of text."""
        if turn.abandoned or (not turn.text.strip() and turn.kind != "tool"):
            return None
        if turn.kind in ("prompt", "command"):
            return Message("user", turn.text)
        if turn.kind == "reply":
            return Message("assistant", turn.text)
        if turn.kind == "tool" and not turn.is_report:
            paths = turn.changed_paths()
            what = f"changed {', '.join(paths)}" if paths else clip(one_line(turn.text[:1000]), 200)
            return Message("assistant", f"[Used {turn.tool}: {what}]")
        if turn.kind == "tool":
            return Message("assistant", member(turn.arguments, "summary", str) or "[Reported]")
        if turn.kind == "result" and turn.failed:
            return Message("assistant", f"[A call failed: {clip(one_line(turn.text[:1000]), 200)}]")
        return None

    def __init__(self, turns: Iterable[Turn], room: int = ROOM) -> None:
        self.note = ""  # what was left out
        messages: list[Message] = []
        summary = ""
        prompts = []  # their places among the messages
        for turn in turns:
            message = self.retold(turn)
            if message and turn.kind == "prompt":
                prompts.append(len(messages))
            if turn.kind == "summary":
                summary = turn.text
            messages += filter(None, [message])
        if sum(len(each.text) for each in messages) > room:
            messages = self.cut(messages, next(iter(prompts), 0), summary, room)
        runs = itertools.groupby(messages, key=lambda message: message.role)
        self.messages = [
            Message(role, "\n\n".join(each.text for each in run)) for role, run in runs
        ]
        if messages and messages[0].role != "user":
            self.messages.insert(0, Message("user", "[The first prompt is not known.]"))
        if messages and messages[-1].role == "user":
            self.messages.append(Message("assistant", "[This was not answered yet.]"))

    def cut(self, messages: list[Message], opening: int, summary: str, room: int) -> list[Message]:
        """The first prompt, the client's own summary, and as much of the end as fits."""
        most = room // 4
        head = [Message("user", shortened(messages[opening].text, most))]
        if summary:
            head.append(
                Message("user", f"[Summary of the earlier part:]\n{shortened(summary, most)}")
            )
        left = room - sum(len(each.text) for each in head)
        tail = list[Message]()
        for message in reversed(messages[opening + 1 :]):
            text = shortened(message.text, most)
            left -= len(text)
            if left < 0:
                break
            tail.append(Message(message.role, text))
        missing = count(len(messages) - len(tail) - 1, "turn")
        self.note = (
            f"It is too long to go whole: {missing} after the first prompt were left out, and any"
            f" of over {most:,} characters cut."
        )
        return [*head, Message("user", f"[{self.note}]"), *reversed(tail)]


class Keeper:
    """Every copy that orc has of conversations: the user's own, and those of a project's tasks."""

    def __init__(self, root: str) -> None:
        self.store = Store(root)
        self.users = Shelf(f"{data_folder()}/kept-1")  # the number is the layout's version
        self.tasks = Shelf(self.store.shelf)
        self.reserve = Reserve()

    @classmethod
    def of(cls, row: Session) -> Keeper:
        root, is_kept, _ = row.source.rpartition("/.orc/conversations/")
        return cls(root if is_kept else row.project or row.directory or "/")

    @property
    def twins(self) -> Shelf:
        """Second names for the tasks' copies, which outlast `git clean`."""
        return Shelf(self.store.twin(self.store.shelf))

    def find(self, agent: Agent, session_id: str) -> Ref | None:
        """The client's own, else a copy. It puts nothing back."""
        copies = (
            shelf.find(agent, session_id) for shelf in (self.tasks, self.users, self.reserve.swept)
        )
        return agent.find(session_id) or next(filter(None, copies), None)

    def restore(self, agent: Agent, session_id: str, notify: Notify = ignore) -> Ref | None:
        """The conversation where its client looks, brought back from a copy that has more of it."""
        present = agent.find(session_id)
        was_there = bool(present)
        for shelf in (self.tasks, self.users, self.reserve.swept, self.reserve.vanished):
            present = shelf.put_back(agent, session_id, present)
        for shelf in (self.tasks, self.users):
            if present and shelf.find(agent, session_id):
                shelf.put(present)
        for shelf in (self.reserve.swept, self.reserve.vanished):
            spare = shelf.find(agent, session_id)
            if (
                present
                and spare
                and shelf.agents[agent.name].comparison(spare, present) == "behind"
            ):
                shelf.drop(agent, session_id)
        if present and not was_there:
            notify(f"{agent.label} had deleted this conversation; restored it from orc's copy.")
        return present

    def forget(self, agent: Agent, session_id: str, roots: Iterable[str]) -> None:
        """Every copy, also those of these projects and in the journals. It is not kept again."""
        Marks.set("forgotten", session_id, timestamp())
        keepers = [Keeper(root) for root in {self.store.root, *roots}]
        for journal in (Journal(root, AGENTS) for root in (None, *(k.store.root for k in keepers))):
            if os.path.isdir(f"{journal.folder}/undo"):
                with journal.turn():
                    for entry in journal.entries([]):
                        self.purge(entry, agent, session_id)
        for shelf in (
            self.users,
            *self.reserve.shelves(),
            *(s for k in keepers for s in (k.tasks, k.twins)),
        ):
            while shelf.find(agent, session_id):
                shelf.drop(agent, session_id)

    @staticmethod
    def purge(entry: Entry, agent: Agent, session_id: str) -> None:
        """An entry whose point was that conversation can then no longer be undone."""
        saved = [
            f"{entry.folder}/{swap['name']}"
            for swap in entry.steps("swaps")
            if session_id in swap["path"]
            or re.search(rf"-{session_id[:8]}\.jsonl?(\.link)?$", swap["path"])
        ]
        saved += Shelf(f"{entry.folder}/conversations").files(agent, session_id)
        if entry.subject == session_id:
            saved.append(f"{entry.folder}/before")
        found = list(filter(os.path.lexists, saved))
        if found and entry.operation in ("repair", "import"):
            facts = {**entry.facts, "forgotten": timestamp()}
            write_atomic(f"{entry.folder}/entry.json", json.dumps(facts, indent=1).encode())
        for path in found:
            remove_tree(path)

    def own_size(self) -> int:
        """The bytes that only orc's copies hold."""
        files = [
            os.lstat(path)
            for top in (self.users.folder, self.reserve.folder)
            for path in files_under(top)
        ]
        names = collections.Counter(each.st_ino for each in files)
        return sum({e.st_ino: e.st_size for e in files if e.st_nlink <= names[e.st_ino]}.values())

    def hold(self, agent: Agent, session_id: str) -> bool:
        """Keep one of a task's conversations. False if the client has not written it yet."""
        ref = agent.find(session_id)
        if ref and agent.name in self.tasks.agents:
            self.tasks.put(ref)
            self.store.mirror(*filter(os.path.isfile, self.tasks.files(agent, session_id)))
        return ref is not None

    def hand_over(self, task: Task, agent: Agent) -> None:
        """The task goes on with that agent, who is told its conversation so far."""
        earlier = AGENTS.of(task)
        ref = self.restore(earlier, task.session_id) if task.session_id else None
        messages = Retelling(earlier.turns(ref)).messages if ref and task.briefed else []
        name = ""
        if messages:
            title = f"{task.id} {task.phase}: {clip(one_line(task.title), 60)}"
            name = agent.write(f"{title} (from {earlier.label})", task.folder, messages)
        task.agents = list(dict.fromkeys([*(task.agents or [earlier.name]), agent.name]))
        task.agent = agent.name
        task.use_conversation(name or new_conversation_id(), briefed=bool(name))

    def release(self, agent: Agent, session_id: str, change: Change) -> None:
        """A removed task's copy goes into the journal. The client gets it too, if it has none."""
        self.restore(agent, session_id)
        for path in self.tasks.files(agent, session_id):
            change.remove(path, os.path.relpath(path, self.store.folder))
        for path in self.twins.files(agent, session_id):
            change.remove(path)

    def take_back(self, shelf: Shelf, agent: Agent, session_id: str, change: Change) -> None:
        """A task's copy, from the journal or from the twins."""
        for source in shelf.files(agent, session_id):
            path = f"{self.tasks.folder}/{os.path.relpath(source, shelf.folder)}"
            waiting = change.bring(path, source)
            if os.path.isfile(waiting):
                change.link(self.store.twin(path), waiting)

    def follow(
        self, agent: Agent, session_id: str, location: str, change: Change, hold: bool = False
    ) -> None:
        """Where a change rewrites a conversation on purpose, its copies change with it.

        With `hold` it is a task's, and gets a copy if it has none.
        """
        new = change.waiting(location)
        for shelf in (self.tasks, self.users) if new else ():
            kept = shelf.find(agent, session_id)
            if hold and not kept and shelf is self.tasks:
                kept = Ref(agent.name, session_id, location, ())
            if kept:
                path = shelf.copy_path(kept)
                copy = change.write(path, chunks_of(new))
                change.link(path + LINK, new)
                if shelf is self.tasks:
                    change.link(self.store.twin(path), copy)
                    change.link(self.store.twin(path + LINK), new)


# Orbital ##########################################################################################


class Orbital:
    """The state files that orbital keeps in one folder."""

    WORKTREES = ".orbital/worktree-state.json"
    MAIN = ".orbital/state/state.json"
    QUEUE = ".orbital/state/queue.json"

    def __init__(self, root: str) -> None:
        self.root = root

    def path(self, value: Any) -> str | None:
        usable = isinstance(value, str) and value and printable(value) == value
        if usable:
            return real_path(os.path.join(self.root, value))
        return None

    def row(self, file: str, identity: Any, files: Any, began: Any) -> Session:
        """`identity` makes the id.

        orbital's own ids are no conversation ids, and may be missing.
        """
        source = f"{self.root}/{file}"
        moment = sortable_time(began, os.path.getmtime(source))
        name = (
            identity if isinstance(identity, str) and re.fullmatch(r"\w{1,64}", identity) else None
        )
        name = name or f"orbital-{zlib.crc32(json.dumps(identity).encode()):08x}"
        specs = tuple(filter(is_os_text, strings_in(files)))
        row = Session(name, "orbital", "", AGENTS.default.name, moment, moment, directory=self.root)
        if began is not None and parse_time(began) is None:
            row = row.but(warning=f"Its date, {began}, is unclear; write it with the year first")
        return row.but(project=self.root, source=source, specs=specs)

    def worktree(self, entry: Any) -> Session:
        path = self.path(member(entry, "path", str))
        identity = member(entry, "sessionId", str) or [member(entry, "path", str) or entry]
        began = entry.get("createdAt") if isinstance(entry, dict) else None
        row = self.row(self.WORKTREES, identity, member(entry, "specFiles", list), began)
        name = member(entry, "name", str)
        branch = member(entry, "branch", str)
        if not path or not os.path.exists(path):
            reason: str | None = WORKTREE_GONE
        elif not os.path.isdir(path):
            reason = "Worktree path is not a directory"
        else:
            reason = None if os.path.isfile(f"{path}/.git") else WORKTREE_HOLLOW
        can_rebuild = path and branch and not os.path.exists(path)
        ways = ("rebuild", "remove") if can_rebuild else ("remove",)
        return row.but(
            name=name or "Unnamed worktree",
            directory=path,
            worktree=name or os.path.basename(path or "") or None,
            branch=branch or None,
            reason=reason,
            remedies=ways if reason else (),
        )

    def worktrees(self) -> list[Session]:
        path = f"{self.root}/{self.WORKTREES}"
        entries = read_json(path).get("worktrees") or []
        if not isinstance(entries, list):
            raise OrcError(f"{path}: `worktrees` should be a list. Correct or delete it.")
        return [self.worktree(entry) for entry in entries]

    def main(self) -> list[Session]:
        state = read_json(f"{self.root}/{self.MAIN}")
        began = state.get("started_at")
        identity = state.get("session_id") or [began]
        row = self.row(self.MAIN, identity, state.get("active_files"), began)
        directory = self.path(state.get("working_dir"))
        pid = str(state.get("pid"))
        alive = re.fullmatch(r"[0-9]{1,9}", pid) and processes().start(int(pid))
        row = row.but(name="Main session", reason=RUNNING if alive else None)
        # The file moves with its project; the path inside it does not.
        return [
            row.but(directory=directory if directory and os.path.isdir(directory) else self.root)
        ]

    def queue(self) -> list[Session]:
        if peek_json(f"{self.root}/{self.MAIN}"):
            return []
        queue = read_json(f"{self.root}/{self.QUEUE}")
        files = member(queue, "queued_files", list)
        added = member(queue, "added_at", dict)
        began = max(added.values(), key=sortable_time, default=None)
        row = self.row(self.QUEUE, [files, added], files, began)
        if row.specs:
            return [row.but(kind="queue", name="Queued files")]
        return []

    def sessions(self) -> list[Session]:
        rows: list[Session] = []
        for file, read in (
            (self.WORKTREES, self.worktrees),
            (self.MAIN, self.main),
            (self.QUEUE, self.queue),
        ):
            if os.path.exists(f"{self.root}/{file}"):
                try:
                    rows += read()
                except (OSError, OrcError) as error:
                    row = self.row(file, [file], None, None)
                    rows.append(row.but(name=f"Unreadable {file}", reason=explain(error)))
        return rows

    def base_branch(self, row: Session) -> str:
        entries = member(peek_json(row.source), "worktrees", list)
        own = (e for e in entries if self.worktree(e).id == row.id)
        return member(next(own, None), "originalBranch", str)

    @staticmethod
    @contextlib.contextmanager
    def lock(path: str) -> Iterator[None]:
        """orbital's own protocol: a file with the holder's pid, stale after 30 s or its death."""

        def take() -> bool:
            try:
                with open(path, "x") as file:
                    file.write(f"{os.getpid()}\n")
                return True
            except FileExistsError:
                with contextlib.suppress(FileNotFoundError):
                    pid = read_text(path, KB).strip()
                    dead = pid.isdecimal() and not processes().start(int(pid))
                    if dead or time.time() - os.path.getmtime(path) > 30:
                        os.unlink(path)
                return False

        if not wait_until(take, 5):
            raise OrcError(f"orbital is writing its state ({path}). Try again in a moment.", "busy")
        try:
            yield
        finally:
            remove_file(path)

    def remove(self, row: Session) -> None:
        path = row.source
        with self.lock(f"{path}.lock"):
            state = read_json(path)
            entries = member(state, "worktrees", list)
            rows = (self.worktree(entry) for entry in entries)
            identities = [(each.id, each.directory, each.name) for each in rows]
            if (row.id, row.directory, row.name) not in identities:
                return
            del entries[identities.index((row.id, row.directory, row.name))]
            mode = os.stat(path).st_mode & 0o777
            with open(path, "rb") as file:
                write_atomic(f"{path}.bak", file.read(), mode=mode)
            write_atomic(path, json.dumps(state, indent=2).encode() + b"\n", mode=mode)


# Index ############################################################################################

if TYPE_CHECKING:
    # A conversation as the index has it: its key, the values of its Ref and those of its Summary.
    Facts = tuple[bytes, tuple[Any, ...], tuple[Any, ...]]


class Reading(Record):
    """How much of a conversation's speech the index has."""

    stamp: tuple[Any, ...]
    end: int  # of its last whole line; what follows is read again next time
    fingerprint: int
    names: Json  # the titles that it met, which a summary from the file's ends may miss


class Job(Record):
    """A conversation that has changed, and what is wanted of it."""

    PASSAGE_BYTES: ClassVar[int] = 128 * KB  # of speech in one row

    key: bytes
    folder: int
    ref: Ref
    earlier: bytes | None  # its Reading, as it is stored
    speech: bool
    thorough: bool = False

    def still_holds(self) -> Reading | None:
        """The earlier reading, if the file has at most been appended to since."""
        if not self.earlier or not AGENTS[self.ref.agent].appends:
            return None
        reading = Reading(*marshal.loads(self.earlier))
        stamp = self.ref.stamp
        grew = stamp[INODE] == reading.stamp[INODE] and stamp[SIZE] > reading.stamp[SIZE]
        with Lines(self.ref.location, stamp[SIZE]) as lines:
            same = grew and lines.fingerprint(reading.end) == reading.fingerprint
        if same or stamp[:4] == reading.stamp[:4]:
            return reading
        return None

    def read_speech(self, known: Reading | None) -> tuple[Reading, list[tuple[int, bytes, bytes]]]:
        """With its passages: from a place on, turns that each end with NUL, folded and plain."""
        ref = self.ref
        agent = AGENTS[self.ref.agent]
        start = known.end if known else 0
        reading = Reading(ref.stamp, 0, 0, dict(known.names if known else {}))
        if agent.appends:
            with Lines(ref.location, ref.stamp[SIZE]) as lines:
                reading.end = max(lines.line_start(lines.size), start)
                reading.fingerprint = lines.fingerprint(reading.end)
        groups: dict[int, list[str]] = {}
        began = -1
        size = 0
        for turn in agent.turns(ref, start, "speech"):
            if turn.is_speech:
                is_full = size > self.PASSAGE_BYTES and turn.at > began
                if began < 0 or is_full or turn.at >= reading.end > began:
                    began = turn.at
                    size = 0
                groups.setdefault(began, []).append(turn.text.replace("\0", " ") + "\0")
                size += len(turn.text)
            elif turn.kind in ("title", "fallback") and turn.text:
                reading.names[turn.kind] = turn.text
        return reading, [
            (
                at,
                "".join(map(fold, texts)).encode(errors="replace"),
                "".join(texts).encode(errors="replace"),
            )
            for at, texts in groups.items()
        ]

    def run(self) -> str | tuple[tuple[Any, ...], int, list[tuple[int, bytes, bytes]]]:
        """The problem; or its row, the place from which its old speech is void, and the new."""
        ref = self.ref
        passages: list[tuple[int, bytes, bytes]] = []
        try:
            reading = self.still_holds()
            void = 2**62 if reading else 0
            summary = AGENTS[ref.agent].summary(ref, self.thorough and not reading)
            if self.speech and summary:
                void = reading.end if reading else 0
                reading, passages = self.read_speech(reading)
        except (OSError, OrcError) as error:
            return explain(error)
        stored = reading and marshal.dumps(reading.values())
        if not summary:
            facts = marshal.dumps((self.key, ref.values(), ()))
            return (self.key, self.folder, None, None, None, 0, None, facts), 0, []
        is_read = bool(reading and reading.stamp == ref.stamp)
        if reading and is_read:
            summary = summary.but(**reading.names)
        elif reading:
            summary.title = summary.title or reading.names.get("title")
        summary.id = ref.alias or summary.id
        columns = (
            summary.id.lower(),
            Index.encoded(summary.directory or ""),
            fold(summary.title or summary.fallback).encode(errors="replace"),
        )
        facts = marshal.dumps((self.key, ref.values(), summary.values()))
        return (self.key, self.folder, *columns, not is_read, stored, facts), void, passages


class Index:
    """Every conversation's summary and speech, in one SQLite file that is safe to delete.

    It only saves work. Writers take turns, and each seals the file when it is done, by giving it a
    time of a whole second. A file that is not sealed was damaged or cut short, and is made again.
    """

    # What a query needs is in columns. The rest is packed: SQLite takes no half of an emoji.
    SCHEMA = """
        PRAGMA page_size = 16384; BEGIN;
        CREATE TABLE folders (path BLOB PRIMARY KEY, digest INTEGER);
        CREATE TABLE conversations (key BLOB PRIMARY KEY, folder INTEGER, id TEXT, directory BLOB,
            heading BLOB, is_unread INTEGER, reading BLOB, facts BLOB);
        CREATE INDEX by_folder ON conversations (folder);
        CREATE INDEX by_id ON conversations (id);
        CREATE INDEX by_directory ON conversations (directory);
        CREATE INDEX unread ON conversations (is_unread) WHERE is_unread;
        CREATE TABLE speech (key BLOB, at INTEGER, folded BLOB, PRIMARY KEY (key, at));
        CREATE TABLE quotes (key BLOB, at INTEGER, plain BLOB, PRIMARY KEY (key, at));
        CREATE TABLE memos (name BLOB PRIMARY KEY, is_derived INTEGER, value BLOB);
        COMMIT"""
    THOROUGH_BYTES = 128 * MB  # so much may be read whole for a listing, to find a buried title

    def __init__(self, problems: list[str]) -> None:
        roots = "\0".join(agent.root() for agent in AGENTS)
        self.folder = user_folder("XDG_CACHE_HOME", "~/.cache")
        self.path = f"{self.folder}/index2-{zlib.crc32(os.fsencode(roots)):08x}.sqlite"
        self.lock = f"{self.folder}/lock"
        self.problems = problems
        self.stored = True  # else it is in memory
        self.is_new = False  # whether it has been thrown away once already
        self.connection: sqlite3.Connection | None = None
        self.updates: list[Callable[[], None]] = []  # to be repeated if it has to be made again

    @staticmethod
    def encoded(text: str) -> bytes:
        return text.encode(errors="surrogatepass")

    def is_sealed(self) -> bool:
        stamp = stamp_of(self.path)
        return bool(stamp and stamp[SIZE] and stamp[MODIFIED] % 10**9 == 0)

    def connect(self) -> sqlite3.Connection:
        import sqlite3

        self.connection = sqlite3.connect(
            self.path if self.stored else ":memory:", timeout=5, check_same_thread=False
        )
        self.connection.executescript(
            "PRAGMA secure_delete = ON; PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY"
        )
        if not self.stored:
            self.connection.executescript(self.SCHEMA)
        return self.connection

    @property
    def database(self) -> sqlite3.Connection:
        if not self.connection and self.stored and not self.is_sealed():
            if not os.path.exists(self.path) or not is_locked(self.lock):
                with self.writing():
                    pass
        return self.connection or self.connect()

    def close(self) -> None:
        if self.connection:
            self.connection.close()
            self.connection = None

    def __del__(self) -> None:
        self.close()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        if not self.stored:
            yield
            return
        make_private_folder(os.path.dirname(self.folder))
        make_private_folder(self.folder)
        with locked(self.lock, 5):
            if not self.is_sealed():
                if self.connection:
                    raise OSError(errno.EIO, "changed by another", self.path)
                for name in list_folder(self.folder):  # an older orc's has the same text
                    if name.startswith(("index-", "1-", os.path.basename(self.path))):
                        remove_tree(f"{self.folder}/{name}")
                write_file(self.path, b"", durable=False)
                self.connect().executescript(self.SCHEMA)
            if not self.connection:
                self.connect()
            try:
                yield
            except KeyboardInterrupt:  # each transaction is whole
                os.utime(self.path, (int(time.time()),) * 2)
                raise
            os.utime(self.path, (int(time.time()),) * 2)

    def attempt(self, work: Callable[[], T]) -> T:
        """A damaged file is made again; one that cannot be had is done without."""
        import sqlite3

        updates: list[Callable[[], None]] = []
        while True:
            try:
                for update in updates:
                    update()
                return work()
            except (OSError, OrcError, sqlite3.OperationalError, sqlite3.DatabaseError) as error:
                if not self.stored or isinstance(error, sqlite3.ProgrammingError):
                    raise
                self.close()
                if self.is_new or "locked" in str(error):
                    self.stored = False
                else:
                    self.is_new = True
                    with contextlib.suppress(OSError):
                        os.unlink(self.path)
                updates = self.updates

    def select(self, sql: str, *values: Any) -> list[Any]:
        return self.attempt(lambda: self.database.execute(sql, values).fetchall())

    def update(self, work: Callable[[], None]) -> None:
        self.attempt(work)
        self.updates.append(work)

    def recall(self, name: str) -> Any:
        rows = self.select("SELECT value FROM memos WHERE name = ?", self.encoded(name))
        if rows:
            return marshal.loads(rows[0][0])
        return None

    def remember(self, name: str, value: Any, is_derived: bool = False) -> None:
        """What `is_derived` from the conversations goes when any of them changes."""

        def write() -> None:
            row = self.encoded(name), is_derived, marshal.dumps(value)
            with self.writing(), self.database as database:
                database.execute("REPLACE INTO memos VALUES (?, ?, ?)", row)

        self.attempt(write)

    def sync(
        self, folders: Callable[[], Iterable[Folder]], group: str, speech: bool, progress: Progress
    ) -> None:
        """Take these for all the folders of that group, and read what has changed in them."""

        def work() -> None:
            sql = "SELECT path, digest FROM folders WHERE substr(path, 1, 1) = ?"
            known = dict(self.database.execute(sql, [group.encode()]))
            changed = {}
            for folder in folders():
                path = self.encoded(group + folder.path)
                digest = digest_of(folder.stamp)
                if known.pop(path, None) != digest:
                    changed[path] = folder, digest
            for path in known:
                changed[path] = Folder("", None, list), 0
            if changed:
                with self.writing():
                    self.take_in(changed, speech, progress)

        self.update(work)

    def take_in(
        self, changed: dict[bytes, tuple[Folder, int]], speech: bool, progress: Progress
    ) -> None:
        jobs = []
        gone = []
        before = len(self.problems)
        for path, (folder, _) in changed.items():
            sql = "SELECT key, reading, facts FROM conversations WHERE folder = ?"
            number = digest_of(path)
            known = {key: rest for key, *rest in self.database.execute(sql, [number])}
            for ref in folder.refs():
                key = self.encoded(f"{ref.id} {ref.location}")
                reading, facts = known.pop(key, (None, None))
                if not facts or marshal.loads(facts)[1] != ref.values():
                    jobs.append(Job(key, number, ref, reading, speech))
            gone += [(key,) for key in known]
        with self.database as database:
            database.executemany(
                "REPLACE INTO folders VALUES (?, NULL)", ([path] for path in changed)
            )
            for table in ("conversations", "speech", "quotes"):
                database.executemany(f"DELETE FROM {table} WHERE key = ?", gone)
            if gone:
                database.execute("DELETE FROM memos WHERE is_derived")
        size = sum(job.ref.stamp[SIZE] for job in jobs if AGENTS[job.ref.agent].appends)
        for job in jobs:
            job.thorough = not speech and size < self.THOROUGH_BYTES
        self.run(jobs, progress)
        with self.database as database:
            for path, (folder, digest) in changed.items():
                if not folder.path:
                    database.execute("DELETE FROM folders WHERE path = ?", [path])
                elif len(self.problems) == before:  # else they are met, and told, again next time
                    database.execute("REPLACE INTO folders VALUES (?, ?)", (path, digest))

    def run(self, jobs: list[Job], progress: Progress) -> None:
        def cost(job: Job) -> float:
            effort = AGENTS[job.ref.agent].effort(job.ref)
            if job.speech and not job.earlier:
                return effort
            return min(effort, 2e-4)

        for batch in Workers(Job.run, jobs, list(map(cost, jobs))).results(progress):
            rows = []
            with self.database as database:
                database.execute("DELETE FROM memos WHERE is_derived")
                for job, result in batch:
                    if isinstance(result, str):
                        self.problems.append(result)
                        database.execute("DELETE FROM conversations WHERE key = ?", [job.key])
                        self.store_speech(job, 0, [])
                    else:
                        rows.append(result[0])
                        self.store_speech(job, *result[1:])
                database.executemany(
                    "REPLACE INTO conversations VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows
                )

    def store_speech(self, job: Job, void: int, passages: list[tuple[int, bytes, bytes]]) -> None:
        for table in ("speech", "quotes") if job.earlier else ():
            self.database.execute(f"DELETE FROM {table} WHERE key = ? AND at >= ?", (job.key, void))
        for at, folded, plain in passages:
            self.database.execute("REPLACE INTO speech VALUES (?, ?, ?)", (job.key, at, folded))
            self.database.execute("REPLACE INTO quotes VALUES (?, ?, ?)", (job.key, at, plain))

    def read_speech(self, wanted: Callable[[Facts], bool], progress: Progress) -> None:
        """Of those that are wanted, and have said something since they were last read."""

        def unread() -> list[Job]:
            sql = "SELECT folder, reading, facts FROM conversations WHERE is_unread"
            rows = (
                (folder, reading, marshal.loads(facts))
                for folder, reading, facts in self.database.execute(sql)
            )
            return [
                Job(facts[0], folder, Ref(*facts[1]), old, True)
                for folder, old, facts in rows
                if wanted(facts)
            ]

        def work() -> None:
            if unread():
                with self.writing():
                    self.run(unread(), progress)

        self.update(work)

    def conversations(self, condition: str = "1", *values: Any) -> Iterator[Facts]:
        sql = f"SELECT facts FROM conversations WHERE +id NOT NULL AND {condition}"
        return (marshal.loads(facts) for (facts,) in self.select(sql, *values))

    def having(self, column: str, values: Iterable[Any]) -> list[Facts]:
        wanted = list(values)
        found: list[Facts] = []
        for at in range(0, len(wanted), 500):
            part = wanted[at : at + 500]
            found += self.conversations(f"{column} IN ({','.join('?' * len(part))})", *part)
        return found

    def with_ids(self, ids: Iterable[str]) -> list[Facts]:
        return self.having(
            "id", {name.lower() for name in ids if is_os_text(name) and name.isprintable()}
        )

    def beginning(self, prefix: str) -> list[Facts]:
        """Those whose id begins so."""
        if not prefix or not prefix.isascii():
            return []
        return list(self.conversations("id BETWEEN ? AND ?", prefix, prefix + "\x7f"))

    def ids_beginning(self, prefix: str) -> list[str]:
        sql = "SELECT DISTINCT id FROM conversations WHERE id BETWEEN ? AND ?"
        return [name for (name,) in self.select(sql, prefix, prefix + "\x7f")]

    def directories(self) -> list[str]:
        """Empty for conversations that name none."""
        rows = self.select("SELECT DISTINCT directory FROM conversations WHERE directory NOT NULL")
        return [directory.decode(errors="surrogatepass") for (directory,) in rows]

    def saying(self, word: bytes) -> dict[bytes, int]:
        """The key of each conversation with that folded word, and the place of a passage."""
        return dict(
            reversed(self.select("SELECT key, at FROM speech WHERE instr(folded, ?)", word))
        )

    def titled(self, word: bytes) -> set[bytes]:
        return {
            key
            for (key,) in self.select("SELECT key FROM conversations WHERE instr(heading, ?)", word)
        }

    def turns_with(self, key: bytes, words: list[bytes]) -> Iterator[tuple[bytes, bytes]]:
        """Each turn of a conversation that has all those folded words: folded, and as it was."""
        sql = "SELECT folded, plain FROM speech JOIN quotes USING (key, at) WHERE key = ?"
        sql += " AND instr(folded, ?)" * len(words) + " ORDER BY at"
        for folded, plain in self.select(sql, key, *words):
            for turn in zip(folded.split(b"\0"), plain.split(b"\0")):
                if all(word in turn[0] for word in words):
                    yield turn

    def turn_with(self, key: bytes, at: int, word: bytes) -> str:
        """The turn that has a folded word, in the passage at that place."""
        sql = (
            "SELECT folded, plain FROM speech JOIN quotes USING (key, at) WHERE key = ? AND at = ?"
        )
        for folded, plain in self.select(sql, key, at):
            number = folded.count(b"\0", 0, max(folded.find(word), 0))
            return str(plain.split(b"\0", number + 1)[number].decode())
        return ""

    def words(self, keys: set[bytes] | None) -> str:
        """Every distinct word of those conversations, or of all, folded, one on each line."""

        def collect() -> str:
            table = bytes(b if b > 127 or chr(b).isalnum() or b == 95 else 32 for b in range(256))
            found: set[bytes] = set()
            sql = "SELECT key, folded FROM speech UNION ALL SELECT key, heading FROM conversations"
            for key, folded in self.database.execute(sql):
                if folded and (keys is None or key in keys):
                    found.update(folded.translate(table).split())
            return b"\n".join(word for word in found if 3 <= len(word) <= 80).decode()

        name = f"words {keys and digest_of(sorted(keys))}"
        words: str | None = self.recall(name)
        if words is None:
            words = self.attempt(collect)
            self.remember(name, words, is_derived=True)
        return words

    def tasks(self, store: Store) -> Iterator[tuple[str, Task | Exception]]:
        """Each id with its task less the bulky fields, or the error that reading it gave.

        Parsing 500 states takes half a second.
        """
        names = store.names()
        memo = f"tasks {store.root} {' '.join(Task.fields())}"
        old = (names and self.recall(memo)) or {}
        new = {}
        for name in names:
            known, facts = old.get(name, (None, {}))
            try:
                stamp = file_stamp(os.stat(store.path(name)))
                if stamp == known:
                    task = Task(name, store.root)
                    vars(task).update(facts)
                else:
                    task = store.load(name)
                    blank = vars(Task(name, store.root))
                    light = vars(task).keys() - {"document", *Task.fields("bulky")}
                    facts = {key: vars(task)[key] for key in light if vars(task)[key] != blank[key]}
            except (OSError, OrcError) as error:
                yield name, error
                continue
            if task.status not in ("running", "interrupted"):  # those depend on the lease too
                new[name] = stamp, facts
            yield name, task
        if new != old:
            self.remember(memo, new)


# Library ##########################################################################################


class Filter(Record):
    """Which rows are wanted, by their agent and their last activity."""

    agent: str | None = None
    since: str | None = None
    until: str | None = None

    @classmethod
    def typed(cls, agent: str | None, since: str | None, until: str | None) -> Filter:
        return cls(
            agent and AGENTS.named("agent", agent).name,
            since and As.option("since", lambda text: typed_time(text, False), since),
            until and As.option("until", lambda text: typed_time(text, True), until),
        )

    def __bool__(self) -> bool:
        return any(self.values())

    def admits(self, row: Session) -> bool:
        in_time = (self.since or "") <= row.updated_at < (self.until or "~")
        return in_time and self.agent in (None, "", row.agent)


class Sightings:
    """The conversations that orc last saw open, of clients that leave no sign of a crash."""

    DAYS = 14

    def __init__(self) -> None:
        self.path = f"{user_folder('XDG_CACHE_HOME', '~/.cache')}/open-1.json"
        self.seen = peek_json(self.path)

    def note(self, clients: list[Presence]) -> None:
        """One that is gone while the shell that started it lives on was left on purpose."""
        table = processes()
        now = {}
        for name, facts in self.seen.items():
            is_recent = member(facts, "day", int) > time.time() // DAY - self.DAYS
            if is_recent and not table.is_same(facts.get("shell"), facts.get("start")):
                now[name] = facts
        taken = {each.session_id for each in clients}
        for each in sorted(clients, key=lambda client: len(client.perhaps)):
            agent = AGENTS[each.agent]
            own = each.session_id or next((n for n in each.perhaps if n not in taken), None)
            taken.add(own)
            if own and not agent.notes_its_end and table.terminal(each.pid):
                commands = agent.commands(int(time.time() * 4))
                line = table.ancestry(each.pid)
                shell = next((p for p in line if not agent.is_client(p, commands.get(p, []))), 1)
                now[own] = {
                    "shell": shell,
                    "start": table.start(shell),
                    "day": int(time.time() // DAY),
                }
        if now != self.seen:
            self.seen = now
            with contextlib.suppress(OSError):  # it only helps
                make_private_folder(os.path.dirname(self.path))
                with replacing(self.path) as temporary:
                    write_file(temporary, json.dumps(now).encode())


class Library:
    """One look at the sessions of the current project, or of every project.

    It reads nothing until it is asked, and then only what the answer needs.
    """

    FEW = 20  # conversations: enough for a first screen
    SHORTEST_FAR_PREFIX = 8

    def __init__(
        self,
        here: str,
        everywhere: bool = False,
        only: Filter | None = None,
        progress: Progress = ignore,
    ) -> None:
        self.here = here
        self.everywhere = everywhere
        self.only = only or Filter()
        self.progress = progress
        self.notes: list[str] = []  # about files that could not be read
        self.index = Index(self.notes)
        self.locate = functools.cache(Place.of)
        self.rows = functools.cache(self.find_rows)
        self.real = functools.cache(real_path)
        self.place = functools.cache(self.find_place)
        self.linked = functools.cache(Place.worktree_records)
        self.retention = functools.cache(lambda name: AGENTS[name].retention(self.homes()))
        self.root = self.locate(here).root
        self.store = Store.around(here)
        self.now = time.time()
        self.reserve = Reserve()
        self.trouble = ""  # why it cannot keep conversations
        self.is_synced = False
        self.few: list[Facts] = []  # all that a glance sees
        self.kept: set[str] = set()  # as `Ref.id`: those on the user's shelf
        self.outgrown: set[str] = set()  # the locations of files that a copy has more than
        self.owners: dict[str, Session] = {}  # a conversation's id: its task's row
        self.imported: set[str] = set()  # keys of orbital's rows that are tasks now

    @classmethod
    def glance(cls, here: str, everywhere: bool) -> Library | None:
        """One that sees only the newest conversations. None if there are but few anyway."""
        library = cls(here, everywhere)
        near = "" if everywhere else library.root or here
        refs = [ref for agent in AGENTS for ref in itertools.islice(agent.newest(near), cls.FEW)]
        if len(refs) < cls.FEW:
            return None
        with contextlib.suppress(OSError, OrcError):  # the whole look that follows reports it
            library.kept = {ref.id for ref in Keeper(here).users.refs([])}
        for ref in refs:
            with contextlib.suppress(OSError):
                summary = AGENTS[ref.agent].summary(ref)
                if summary:
                    library.few.append((b"", ref.values(), summary.values()))
        library.folders = [facts[2][1] for facts in library.few if facts[2][1]]
        library.is_synced = True
        return library

    @functools.cached_property
    def marks(self) -> Json:
        try:
            return Marks.read()
        except (OSError, OrcError) as error:
            self.notes.append(explain(error))
            return {}

    @functools.cached_property
    def registered(self) -> list[str]:
        """This project, and those that have tasks."""
        others = filter(os.path.isdir, member(self.marks, "projects", dict))
        return list(dict.fromkeys([self.store.root, *others]))

    @functools.cached_property
    def clients(self) -> list[Presence]:
        found = AGENTS.presences()
        Sightings().note(found)
        return found

    @functools.cached_property
    def live(self) -> dict[str, int]:
        return {each.session_id: each.pid for each in self.clients if each.session_id}

    @functools.cached_property
    def perhaps_live(self) -> dict[str, int]:
        return {name: each.pid for each in self.clients for name in each.perhaps}

    def scan(self, agent: Agent) -> list[Folder]:
        try:
            return list(agent.scan(agent.root(), self.notes))
        except OSError as error:
            self.notes.append(explain(error))
            return []

    def tend_reserve(self) -> dict[str, list[Folder]]:
        """Keep what is new or has changed. Gives the folders of the agents that it looked at."""

        def homes() -> set[str]:
            folders = list(filter(None, self.index.directories()))
            return {
                self.here,
                *self.registered,
                *folders,
                *(self.locate(f).root or f for f in folders),
            }

        deleting = [
            agent for agent in AGENTS.with_files().values() if agent.usual_retention < float("inf")
        ]
        scanned = {agent.name: self.scan(agent) for agent in deleting}
        try:
            self.reserve.tend(scanned, functools.cache(homes))
        except (OSError, OrcError) as error:
            self.reserve.covered.clear()
            self.trouble = (
                f"conversations cannot be kept from their clients' clean-up. {explain(error)}"
            )
        if self.reserve.has_changed:  # a file's stamp changes with the number of its names
            return {}
        return scanned

    def news(self) -> list[str]:
        """What is said once and for all, of keeping."""
        if self.trouble and not self.index.recall("told of trouble"):
            self.index.remember("told of trouble", True)
            return [f"orc: warning: {self.trouble}"]
        return list(filter(None, [self.reserve.news()]))

    def synced(self, speech: bool = False) -> Index:
        """The index, once it has caught up with the clients' folders and with the copies."""

        def as_swept(folder: Folder) -> Iterator[Ref]:
            return (ref.but(shelved=True) for ref in folder.refs())

        def folders() -> Iterator[Folder]:
            for agent in AGENTS:
                yield from scanned.pop(agent.name) if agent.name in scanned else self.scan(agent)
            swept = self.reserve.swept
            for owner in swept.agents.values() if os.path.isdir(swept.folder) else ():
                for folder in owner.scan(owner.shelf_root(swept.folder), self.notes):
                    yield folder.but(refs=functools.partial(as_swept, folder))

        if not self.is_synced:
            self.is_synced = True
            scanned = self.tend_reserve()
            self.index.sync(folders, "a", speech, self.progress)
            copies = self.telling_copies()
            shelf = Folder("copies", [ref.values() for ref in copies], lambda: copies)
            self.index.sync(lambda: [shelf] if copies else [], "k", speech, self.progress)
        return self.index

    def telling_copies(self) -> list[Ref]:
        """The kept copies that have something which the client's own file lacks."""
        users = Keeper(self.here).users
        copies: dict[Ref, Shelf] = {}
        for shelf in (users, *(Keeper(root).tasks for root in self.registered)):
            try:
                own = list(shelf.refs(self.notes))
            except (OSError, OrcError) as error:
                self.notes.append(explain(error))
                continue
            copies.update(dict.fromkeys(own, shelf))
            if shelf is users:
                self.kept = {ref.id for ref in own}
        known = self.index.with_ids(ref.id for ref in copies)
        for start in {ref.id for ref in copies if not is_uuid(ref.id)}:
            known += self.index.beginning(start)
        refs = sorted((Ref(*facts[1]) for facts in known), key=lambda ref: ref.stamp[SIZE])
        swept = self.reserve.swept.folder
        largest = {r.id: r for r in refs if not r.shelved or is_within(r.location, swept)}
        telling = []
        for copy, shelf in copies.items():
            rival = largest.get(copy.id)
            relation = "ahead"
            if rival and not rival.shelved and copy.location.endswith(LINK):  # it has gone on
                with contextlib.suppress(OSError):
                    shelf.link_sides(rival)
            if rival and rival.stamp[SIZE] == copy.stamp[SIZE]:
                continue
            try:
                if rival:
                    relation = users.agents[copy.agent].comparison(copy, rival)
                if relation == "apart":
                    telling.append(copy.but(shelved=True, alias=Shelf.id_apart(copy)))
            except (OSError, OrcError) as error:
                self.notes.append(explain(error))
                continue
            if relation == "ahead":
                largest[copy.id] = copy
                telling.append(copy.but(shelved=True))
                if rival:
                    self.outgrown.add(rival.location)
        return telling

    @functools.cached_property
    def folders(self) -> list[str]:
        return list(filter(None, self.synced().directories()))

    @functools.cached_property
    def projects(self) -> list[str]:
        """All that orc knows of."""
        roots = filter(None, (self.locate(folder).root for folder in self.folders))
        return list(dict.fromkeys([*self.registered, *roots]))

    def homes(self) -> set[str]:
        """Where a client may be started."""
        return {self.here, *self.folders, *self.projects}

    def known_folders(self) -> list[str]:
        above = [self.here, *reversed(folders_above(self.here)[1:])]
        return [*above, *self.linked(self.store.root), *self.registered, *self.folders]

    def find_place(self, directory: str | None, branch: str | None, origin: str | None) -> Place:
        """`locate`, which also finds the repository of a deleted worktree that lay outside it."""
        if not directory:
            return Place(problem="It records no directory")
        place = self.locate(directory)
        if place.worktree or (place.root and not place.problem):
            return place
        real = self.real(directory)
        if not place.problem and (real != directory or not self.linked(self.store.root)):
            return self.locate(real)
        for root in self.projects:
            for top in self.linked(root):
                if is_within(real, top):
                    return Place.lost(root, top)
        root = (origin and self.locate(origin).root) or ""
        if not root and self.root and branch and self.was_worktree(self.root, real, place, branch):
            root = self.root
        if root:
            return Place.lost(root, directory)
        return place

    @functools.cached_property
    def side_branches(self) -> set[str]:
        repo = Repo(self.store.root)
        return repo.branches() - {"main", "master", repo.branch()}

    def was_worktree(self, root: str, folder: str, place: Place, branch: str) -> bool:
        """After `git worktree remove` only its branch still ties a folder to its repository."""
        beside = not place.root and is_within(folder, os.path.dirname(root))
        inside = place.root == root and is_within(folder, f"{root}/.worktrees")
        if not place.problem or not (beside or inside) or branch in ("main", "master"):
            return False
        return branch in self.side_branches

    def is_near(self, row: Session) -> bool:
        """Whether it is of this project. Outside git that is this folder alone."""
        if row.kind == "task" and row.project == self.store.root:
            return bool(self.root) or self.here in (self.store.root, row.directory)
        if not row.is_conversation:
            return row.kind != "task" and row.project in (self.store.root, self.here)
        if self.root:
            return row.project == self.root
        return row.directory is not None and self.real(row.directory) == self.here

    def present_folder(self, session_id: str, directory: str) -> str:
        """The folder, or where the user said to find it once it was gone."""
        moves = member(self.marks, "moved", dict)
        for _ in moves:
            if not self.locate(directory).problem:
                break
            old = max((f for f in moves if is_within(directory, f)), key=len, default=None)
            if member(moves, session_id, str) not in ("", directory):
                directory = moves[session_id]
            elif old:
                directory = member(moves, old, str) + directory[len(old) :]
        return directory

    def remedies(self, place: Place, branch: str | None) -> tuple[str, ...]:
        """The ways back for a conversation whose folder has a problem."""
        ways = ["move", "remove"]
        if place.root and os.path.isdir(place.root):
            ways.insert(0, "main")
            if (
                place.problem != FOLDER_GONE
                and branch
                and Place.may_have_branch(place.root, branch)
            ):
                ways.insert(0, "rebuild")
        return tuple(ways)

    @staticmethod
    def open_elsewhere(agent: Agent, pid: int) -> str:
        return f"{RUNNING} ({agent.label}, pid {pid})"

    @functools.cached_property
    def forgotten(self) -> Json:
        return member(self.marks, "forgotten", dict)

    @functools.cached_property
    def is_safe(self) -> dict[str, bool]:
        """For each agent, whether its conversations outlast its clean-up. A glance cannot tell."""
        safe = {
            agent.name: bool(self.few) or agent.usual_retention == float("inf") for agent in AGENTS
        }
        for name in self.reserve.covered:
            safe[name] = AGENTS[name].chosen_retention(self.homes()) is None
        return safe

    def expiry_warning(self, ref: Ref, row: Session) -> str | None:
        days = (
            self.retention(ref.agent)
            - (self.now - AGENTS[ref.agent].last_use(ref, row.updated_at)) / DAY
        )
        if days >= 7:
            return None
        return self.expiry_text(ref.agent, round(days) if days >= 1 else 0) + row.id[:8]

    @staticmethod
    @functools.cache
    def expiry_text(agent: str, days: int) -> str:
        when = f"in {count(days, 'day')}" if days else "within a day"
        client = AGENTS[agent].label.split()[0]
        return f"{client}'s clean-up will delete it {when}. Keep it: {orc_line('keep')} "

    @functools.cached_property
    def verdicts(self) -> dict[str, tuple[Any, str]]:
        """For each file that was checked: its stamp then, and the cause of any damage."""
        if self.few:
            return {}
        return self.index.recall("verdicts") or {}

    def note_verdicts(self, found: dict[Ref, list[Finding]]) -> None:
        verdicts = dict(self.verdicts)
        for ref, findings in found.items():
            report = Report(ref.id, findings)
            verdicts.pop(ref.location, None)
            if report.health != "unknown":
                verdicts[ref.location] = ref.stamp[:CHANGED], report.damage
        if verdicts != self.verdicts:
            self.verdicts = {path: each for path, each in verdicts.items() if os.path.exists(path)}
            self.index.remember("verdicts", self.verdicts)

    def judge(self, row: Session, ref: Ref, damage: str) -> None:
        """By a check of its file as it is now; else by the `damage` that its summary shows."""
        verdict = self.verdicts.get(ref.location)
        if verdict and verdict[0] == ref.stamp[:CHANGED]:
            damage = verdict[1]
            if not damage:
                row.health = "healthy"
        if damage and row.session_id not in self.live:  # else its last line may be half written
            row.mark_damage(damage)

    def conversation_row(self, facts: Facts) -> Session:
        ref = Ref(*facts[1])
        name, directory, origin, branch, title, fallback, created_at, updated_at = facts[2][:8]
        damage, is_archived = facts[2][8:]
        agent = AGENTS.by_name[ref.agent]
        if not directory:
            told = member(self.marks.get("moved"), name, str)
            directory = agent.folder_of(ref, self.known_folders) or told or None
        if directory and "moved" in self.marks:
            moved = self.present_folder(name, directory)
            if moved != directory:
                directory = moved
                origin = None
        place = self.place(directory, branch, origin)
        row = Session(
            id=name,
            kind=agent.kind,
            name=title or fallback,
            agent=ref.agent,
            created_at=created_at,
            updated_at=updated_at,
            session_id=name,
            directory=directory,
            worktree=place.worktree,
            branch=branch,
            project=place.root or directory,
            reason=place.problem,
            source=ref.location,
            kept=ref.id in self.kept,
            hidden=is_archived,
            ref=ref,
        )
        if name in self.live:
            row.reason = self.open_elsewhere(agent, self.live[name])
            row.remedies = ("jump", "fork", "takeover") if agent.forks else ("jump", "takeover")
        elif name in self.perhaps_live:
            row.reason = f"{PERHAPS_OPEN} ({agent.label}, pid {self.perhaps_live[name]})"
            row.remedies = ("jump", "anyway")
        elif row.reason:
            row.remedies = self.remedies(place, branch)
        if (
            not row.kept
            and not ref.shelved
            and (not self.is_safe[ref.agent] or name in self.forgotten)
        ):
            row.warning = self.expiry_warning(ref, row)
        self.judge(row, ref, damage)
        return row

    def rows_of(self, conversations: Iterable[Facts]) -> list[Session]:
        """Two files may hold one conversation; the later one stands for it."""
        unique: dict[tuple[str, str | None], Session] = {}
        for row in map(self.conversation_row, conversations):
            if row.source not in self.outgrown:
                rival = unique.setdefault((row.id, row.directory), row)
                if rival.updated_at < row.updated_at:
                    unique[row.id, row.directory] = row
        return list(unique.values())

    def vanished_rows(self) -> list[Session]:
        """Those that were deleted before they were due. They are hidden, and not in the index."""
        rows = []
        for ref in self.reserve.vanished.refs(self.notes):
            with contextlib.suppress(OSError, OrcError):
                summary = AGENTS[ref.agent].summary(ref)
                if summary and not self.synced().with_ids([summary.id]):
                    row = self.conversation_row(
                        (b"", ref.but(shelved=True).values(), summary.values())
                    )
                    days = count(max(round((self.reserve.goes_at(ref) - self.now) / DAY), 1), "day")
                    line = orc_line("continue", "--session", row.id[:8])
                    row.warning = f"It was deleted. For {days} more it can be brought back: {line}"
                    row.hidden = True
                    rows.append(row)
        return rows

    def with_ids(self, ids: Iterable[str]) -> list[Session]:
        """The rows of those conversations, wherever they are and whoever has them."""
        return self.marked(self.rows_of(self.synced().with_ids(ids)))

    def may_be_near(self, directory: str) -> bool:
        """Where a folder is gone or unknown, only the conversation's row can tell."""
        if not directory or self.locate(directory).problem:
            return True
        if self.root:
            return self.place(directory, None, None).root == self.root
        return self.real(directory) == self.here

    def conversations(self) -> Iterable[Facts]:
        """At least all that are in sight."""
        if self.few:
            return self.few
        index = self.synced()
        if self.everywhere:
            return index.conversations()
        return index.having(
            "directory", map(index.encoded, filter(self.may_be_near, ["", *self.folders]))
        )

    @staticmethod
    def denial_warning(task: Task, name: str) -> str | None:
        if not task.needs or task.status in ("running", "queued"):
            return None
        line = orc_line("resume", name, "--allow", ",".join(task.needs))
        wide = " (Bash permits every command)" if "Bash" in task.needs else ""
        return (
            f"Permissions were denied, so work may not be done. Allow them{wide} and go on: {line}"
        )

    def task_row(self, store: Store, name: str, task: Task | Exception) -> Session:
        agent = AGENTS.default
        source = store.path(name)
        if isinstance(task, Task):
            try:
                agent = AGENTS.of(task)
            except OrcError as error:
                task = error
        if not isinstance(task, Task):
            moment = timestamp(os.path.getmtime(store.path(name, "")), precise=True)
            row = Session(name, "task", name, agent.name, moment, moment, directory=store.root)
            reason = f"Unreadable state: {explain(task)}".replace(f"{store.root}/", "")
            return row.but(reason=reason, remedies=("remove",), project=store.root, source=source)
        place = self.locate(task.directory)
        updated = task.updated_at or task.last_activity or timestamp(os.path.getmtime(source))
        row = Session(
            id=name,
            kind="task",
            name=task.title,
            agent=agent.name,
            created_at=(task.created_at or task.started_at or updated).replace("Z", ".000Z"),
            updated_at=updated.replace("Z", ".000Z"),
            session_id=task.session_id,
            directory=task.folder,
            worktree=task.worktree or place.worktree,
            branch=task.branch or task.base_branch,
            project=store.root,
            reason=place.problem_for(task),
            source=source,
            specs=tuple(task.specs),
            status=task.status,
            merged=task.is_merged,
            kept=True,
        )
        handle = name if store.root == self.store.root else f"{store.root}:{name}"
        row.warning = self.denial_warning(task, handle) or next(iter(task.remarks), None)
        pid = self.live.get(task.session_id or "")
        if task.status == "running":
            row.reason = RUNNING
            row.remedies = ("takeover",)
        elif pid and pid != store.stray_client(name):
            row.reason = self.open_elsewhere(agent, pid)
            row.remedies = ("jump", "takeover")
        elif row.reason:
            row.remedies = ("rebuild" if task.origin else "move", "remove")
        self.owners.update(dict.fromkeys(task.conversations, row))
        self.imported.add(f"{store.root}:{task.imported_from}")
        return row

    def project_rows(self, everywhere: bool) -> list[Session]:
        """The tasks, which claim their conversations, and what orbital has that is no task yet."""
        roots = self.projects if everywhere else [self.store.root]
        rows = []
        for store in (Store(root) for root in roots if os.access(f"{root}/.orc", os.F_OK)):
            try:
                rows += [self.task_row(store, *each) for each in self.index.tasks(store)]
            except OSError as error:
                self.notes.append(explain(error))
        current = {row.session_id.lower(): row for row in rows if row.session_id}
        for _, ref, values in self.synced().with_ids(current):
            summary = Summary(*values)
            row = current[summary.id.lower()]
            if row.status != "running":
                self.judge(row, Ref(*ref), summary.damage)
            row.branch = row.branch or summary.branch
            row.updated_at = max(row.updated_at, summary.updated_at)  # typed turns count too
        for root in dict.fromkeys([self.here, *roots]):
            if os.access(f"{root}/.orbital", os.F_OK):
                home = Store.around(root).root
                rows += [
                    r for r in Orbital(root).sessions() if f"{home}:{r.id}" not in self.imported
                ]
        return rows

    def marked(self, rows: list[Session]) -> list[Session]:
        """A row stays hidden until something new happens in it."""
        marks = member(self.marks, "hidden", dict)
        for row in rows if marks else ():
            row.hidden = row.hidden or row.updated_at <= member(marks, row.key, str)
        return rows

    def in_sight(self, rows: list[Session], hidden: bool = False) -> list[Session]:
        """Those that were asked for, with the newest activity first."""
        if not self.everywhere:
            rows = list(filter(self.is_near, rows))
        if self.only:
            rows = list(filter(self.only.admits, rows))
        return Session.newest_first(row for row in self.marked(rows) if hidden or not row.hidden)

    def find_rows(self, *, hidden: bool = False, dear: bool = True) -> list[Session]:
        """Without `dear`, none that would have to wait for another program's check."""
        rows = self.project_rows(self.everywhere)
        lost = self.store.lost_names()
        if lost:
            advice = f"Bring them back with: {orc_line('undo')}"
            self.notes.append(f"{count(len(lost), 'task')} went when .orc/ was deleted. {advice}")
        free = (facts for facts in self.conversations() if facts[2][0] not in self.owners)
        if not dear:
            free = (facts for facts in free if not AGENTS[facts[1][0]].is_dear)
        rows += self.rows_of(free)
        if hidden:
            rows += self.vanished_rows()
        return self.examined(self.in_sight(rows, hidden))

    def dear_rows(self) -> list[Session]:
        """Those that `rows` leaves out without `dear`."""
        own = [facts for facts in self.conversations() if AGENTS[facts[1][0]].is_dear]
        return self.examined(self.in_sight(self.rows_of(own)))

    def dear_findings(self, agent: Agent, refs: list[Ref]) -> dict[Ref, list[Finding]]:
        """They stand for as long as its store and the conversations' folders do."""
        gone = [folder for folder in self.folders if self.locate(folder).problem]
        stamp = digest_of(([folder.stamp for folder in agent.scan(agent.root(), [])], gone))
        memo = f"findings {agent.name}"
        known = self.index.recall(memo)
        verdicts = known[1] if known and known[0] == stamp else {}
        unknown = [ref for ref in refs if ref.id not in verdicts]
        if unknown:
            for ref, findings in agent.check(unknown).items():
                verdicts[ref.id] = [finding.values() for finding in findings]
            self.index.remember(memo, (stamp, verdicts), is_derived=True)
        return {ref: [Finding(*values) for values in verdicts[ref.id]] for ref in refs}

    def check(self, rows: list[Session], insist: bool = False) -> list[Report]:
        """Would each load whole? With `insist`, a check that cannot be made is an error."""
        refs = list(map(self.ref_of, rows))
        found = {}
        for agent in AGENTS:
            own = [ref for ref in refs if ref and ref.agent == agent.name]
            try:
                if own and agent.is_dear:
                    found.update(self.dear_findings(agent, own))
                elif own:
                    checked = agent.check(own, self.progress)
                    self.note_verdicts(checked)
                    found.update(checked)
            except (OSError, OrcError) as error:
                if insist:
                    raise
                found.update(
                    {ref: [Finding("not_examined", "unknown", explain(error))] for ref in own}
                )
        missing = Finding("missing", "unknown", "It has no conversation to check.")
        return [Report(row.id, found[ref] if ref else [missing]) for row, ref in zip(rows, refs)]

    def check_in_passing(self, rows: Iterable[Session]) -> None:
        """Give their `health` to rows on a screen, where that is quickly had."""
        for row in rows:
            ref = None
            if not row.health and not row.reason and not AGENTS[row.agent].is_dear:
                ref = self.ref_of(row)
            if ref and ref.stamp[SIZE] < 20 * MB:
                self.check([row])
                self.judge(row, ref, "")

    def examined(self, rows: list[Session]) -> list[Session]:
        """With the verdict of the other program, where a row needs that."""
        agents = {agent.name for agent in AGENTS if agent.is_dear}
        own = [row for row in rows if row.agent in agents and row.ref]
        for row, report in zip(own, self.check(own)):
            if report.health != "unknown":
                row.health = report.health
            if report.health == "damaged" and not row.reason:
                row.reason = f"Stuck: {report.findings[0].text}"
                row.remedies = ("repair", "remove")
            elif report.health == "unknown":
                row.warning = f"Not checked: {report.findings[0].text}"
        return rows

    @staticmethod
    def ref_of(row: Session) -> Ref | None:
        """Where a row's conversation can be read, also a task's."""
        if row.ref or not row.session_id:
            return row.ref
        return Keeper.of(row).find(AGENTS[row.agent], row.session_id)

    def short_id(self, name: str) -> str:
        """Long enough to fit no other: the ids of some clients begin alike for a minute."""
        if not is_uuid(name):
            return name
        others = [each for each in self.index.ids_beginning(name[:8]) if each != name]
        starts = (name[:length] for length in (8, 13, 18, 23))
        return next((s for s in starts if not any(each.startswith(s) for each in others)), name)

    def handles(self, rows: Sequence[Session]) -> list[str]:
        """For each row, the shortest words that name it from here."""
        names = [self.short_id(row.id) for row in rows]
        times = collections.Counter(row.id for row in rows)
        for at, row in enumerate(rows):
            home = None
            if row.is_conversation and times[row.id] > 1:
                home = row.directory
            elif not row.is_conversation and row.project not in (self.store.root, self.here):
                home = row.project
            if home:
                others = {*self.projects, *(each.directory or "" for each in rows)}
                names[at] = f"{self.shortest_ending(home, others)}:{names[at]}"
        return names

    @staticmethod
    def shortest_ending(path: str, others: Iterable[str]) -> str:
        """The fewest last names of a path that end none of the others."""
        parts = path.split("/")
        rivals = [other for other in others if other != path]
        endings = ("/".join(parts[-length:]) for length in range(1, len(parts)))
        return next(
            (e for e in endings if not any(other.endswith(f"/{e}") for other in rivals)), path
        )

    def listed(self, rows: list[Session]) -> str:
        pairs = zip(self.handles(rows[:10]), rows)
        return indented(f"{name}  {r.caption}  {r.project}" for name, r in pairs)

    def find(
        self, text: str, *, far_tasks: bool = False, others: Sequence[Session] = ()
    ) -> Session:
        """The one session that a task's name, an id or its prefix means, in any command.

        `FOLDER:ID` names its place. Another project is reached only so, by a look at every project,
        or by a prefix that is too long to be a slip; with `far_tasks`, also by a task's full id.
        `others` are rows that nothing has stored yet.
        """
        home, _, wanted = text.strip().rpartition(":")
        name = task_name(wanted)
        wanted = wanted.lower()
        if name and not home and not self.store.is_vacant(name):
            try:
                return self.task_row(self.store, name, self.store.load(name))
            except (OSError, OrcError) as error:
                return self.task_row(self.store, name, error)
        prefix = wanted if not wanted.isdecimal() or len(wanted) > 2 else ""  # `2` means a task
        rows = [
            row
            for row in (*self.project_rows(True), *others)
            if row.id == name
            or (prefix and row.kind != "task" and row.id.lower().startswith(prefix))
        ]
        rows = self.marked(rows + self.rows_of(self.synced().beginning(prefix)))
        if prefix and not rows:
            rows = [row for row in self.vanished_rows() if row.id.startswith(prefix)]
        if home:
            ending = "/" + home.strip("/")
            homes = [
                (row, row.directory or "", "" if row.is_conversation else row.project or "")
                for row in rows
            ]
            rows = [row for row, *own in homes if home in own]
            rows = rows or [
                row for row, *own in homes if any(each.endswith(ending) for each in own)
            ]
        far = []
        if not home and not self.everywhere:
            is_long = len(wanted) >= self.SHORTEST_FAR_PREFIX
            far = [
                r
                for r in rows
                if not self.is_near(r) and not (is_long and (far_tasks or r.kind != "task"))
            ]
        rows = [row for row in rows if not any(row is each for each in far)]
        found = [row for row in rows if row.id == name or row.id.lower() == wanted] or rows
        if len({row.key for row in found}) == 1:
            return self.examined([next(filter(self.is_near, found), found[0])])[0]
        if found:
            raise OrcError(f"{text} fits {len(found)} sessions. Name one:{self.listed(found)}")
        problem = f"session not found: {one_line(text)}."
        if name and not home:
            problem = f"session not found: {self.store.missing(name)}"
        elif not far:
            problem += f" See them all with: {orc_line('list', '--all', '--hidden')}"
        if far:
            problem += (
                f"\nOther projects have it. To go there, name it as it is here:{self.listed(far)}"
            )
        raise OrcError(problem, "far" if far else "missing")

    def find_task(self, text: str) -> Session:
        """A task, by its name or by one of its conversations."""
        try:
            row = self.find(text)
        except OrcError as error:
            raise self.store.missing(text) if error.kind == "missing" else error from None
        if row.kind == "task":
            return row
        if task_name(text) and len(text) < self.SHORTEST_FAR_PREFIX:
            raise self.store.missing(text)
        if row.id not in self.owners:
            raise OrcError(
                f"{row.id} is no task. See it with: {orc_line('show', row.id)}", "missing"
            )
        return self.owners[row.id]


# Search ###########################################################################################


class Matches(Record):
    """Of a query, in one conversation."""

    offsets: list[int]
    terms: list[str]
    best: int | None = None  # the turn of its snippet
    rank: int = 9  # of that turn; 0 if it has the whole phrase


class Search:
    """Looks through a library's titles and what was said. A term is a list of its spellings."""

    MARGIN = 70  # of a snippet
    LIVE_HITS = 500  # the most that the selector or the page takes

    def __init__(self, library: Library, deep: bool = False, limit: int | None = None) -> None:
        self.library = library
        self.deep = deep
        self.limit = limit
        self.spellings: list[str] = []  # those that the last rows were found by
        self.keys: set[bytes] | None = None  # of the conversations in sight, unless all are
        is_whole = library.everywhere and not library.only
        self.index = library.synced(speech=is_whole)
        self.others = library.project_rows(library.everywhere)
        if not is_whole:
            every = [*library.conversations(), *self.index.with_ids(library.owners)]
            shown = {row.source for row in library.in_sight(library.rows_of(every))}
            self.keys = {
                key
                for key, ref, summary in every
                if ref[2] in shown or summary[0] in library.owners
            }
        self.index.read_speech(self.is_in_sight, library.progress)

    def is_in_sight(self, facts: Facts) -> bool:
        return self.keys is None or facts[0] in self.keys

    def exactly(self, phrases: Sequence[str]) -> list[Session]:
        terms = [[fold(phrase)] for phrase in phrases if phrase.strip()]
        if not terms:
            raise OrcError("there is nothing to search for. Give a word or a phrase.", "usage")
        return self.rows(terms)

    def nearly(self, phrases: Sequence[str]) -> list[Session]:
        """With the closest words in place of those that occur nowhere."""
        named = re.findall(r"\w+", fold(" ".join(row.name for row in self.others)))
        words = "\n".join([self.index.words(self.keys), *named])
        terms = []
        for phrase in filter(str.strip, phrases):
            pieces = re.split(r"(\w+)", fold(phrase))
            choices = [self.closest_words(p, words) if n % 2 else [p] for n, p in enumerate(pieces)]
            terms.append(list(map("".join, itertools.islice(itertools.product(*choices), 16))))
        if all(terms):
            return [row.but(approximate=True) for row in self.rows(terms)]
        return []

    def quote(self, key: bytes, at: int, word: str) -> str:
        return (
            self.passage(self.index.turn_with(key, at, word.encode(errors="replace")), word) or ""
        )

    def best_quote(self, keys: list[bytes], words: list[str], other: Callable[[], str]) -> str:
        """Of the first turn with the words as a phrase, else with all of them; else the `other`."""
        phrase = " ".join(words)
        wanted = [word.encode(errors="replace") for word in words[:20]]
        for term, needles in ((phrase, [phrase.encode(errors="replace")]), (words[0], wanted)):
            for key in keys if len(words) > 1 else ():
                for _, plain in self.index.turns_with(key, needles):
                    return self.passage(plain.decode(), term) or ""
        return other()

    def holdings(self, terms: list[list[str]]) -> dict[bytes, dict[int, Callable[[], str]]]:
        """For each conversation and each term that it holds, a way to get the passage."""
        found: dict[bytes, dict[int, Callable[[], str]]] = {}
        for number, term in enumerate(terms):
            for word in term:
                for key, at in self.index.saying(word.encode(errors="replace")).items():
                    found.setdefault(key, {}).setdefault(
                        number, functools.partial(self.quote, key, at, word)
                    )
        every = filter(self.is_in_sight, self.index.conversations() if self.deep else ())
        jobs = [
            (key, Ref(*ref), terms) for key, ref, _ in every if len(found.get(key, ())) < len(terms)
        ]
        costs = [AGENTS[ref.agent].effort(ref) * 4 for _, ref, _ in jobs]
        for batch in Workers(self.deep_passages, jobs, costs).results(self.library.progress):
            for (key, _, _), (passages, problems) in batch:
                self.library.notes += problems
                for number, text in passages.items():
                    found.setdefault(key, {}).setdefault(number, functools.partial(str, text))
        return found

    def rows(self, terms: list[list[str]]) -> list[Session]:
        """Those in which every term occurs: title matches first, then the most recent."""
        library = self.library
        held = self.holdings(terms)
        self.spellings = [word for term in terms for word in term]
        titles = [
            {key for word in term for key in self.index.titled(word.encode(errors="replace"))}
            for term in terms
        ]
        keys = {
            key
            for key in {*held, *titles[0]}
            if all(
                key in titled or number in held.get(key, ()) for number, titled in enumerate(titles)
            )
        }
        holders: dict[str, dict[int, Callable[[], str]]] = collections.defaultdict(dict)
        parts: dict[str, list[bytes]] = collections.defaultdict(list)  # each row's conversations
        for key, _, summary in self.index.with_ids(library.owners):
            owner = library.owners[summary[0].lower()].key
            holders[owner].update(held.get(key, {}))
            parts[owner].append(key)
        hits = [
            facts for facts in self.index.having("key", keys) if facts[2][0] not in library.owners
        ]
        for key, _, summary in hits:
            holders[summary[0]].update(held.get(key, {}))
            parts[summary[0]].append(key)
        words = [term[0] for term in terms]
        titled: list[tuple[Session, Callable[[], str | None]]] = []
        spoken: list[tuple[Session, Callable[[], str | None]]] = []
        for row in library.in_sight(self.others + library.rows_of(hits)):
            title = fold(row.name)
            present = [next((word for word in term if word in title), None) for term in terms]
            missing = [number for number, word in enumerate(present) if not word]
            if not missing:
                titled.append((row, functools.partial(self.passage, row.name, present[0] or "")))
            elif all(number in holders[row.key] for number in missing):
                other = holders[row.key][missing[0]]
                spoken.append(
                    (row, functools.partial(self.best_quote, parts[row.key], words, other))
                )
        shown = [*titled, *spoken][: self.limit]
        return library.examined([row.but(snippet=cut()) for row, cut in shown])

    @staticmethod
    def folded_offset(text: str, position: int) -> int:
        """The index in `text` of that position in its folded form, whose length may differ."""
        low, high = (position, position) if text.isascii() else (0, len(text))
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (
                (middle, high) if len(fold(text[:middle])) <= position else (low, middle - 1)
            )
        return low

    @staticmethod
    def span(text: str, term: str) -> tuple[int, int] | None:
        """Where a folded term lies in the text."""
        at = fold(text).find(term)
        if at >= 0:
            return (Search.folded_offset(text, at), Search.folded_offset(text, at + len(term)))
        return None

    @staticmethod
    def passage(text: str, term: str) -> str | None:
        span = Search.span(text, term)
        if not span:
            return None
        start = max(span[0] - Search.MARGIN // 2, 0)
        end = span[1] + Search.MARGIN
        before = "…" if start else ""
        after = "…" if end < len(text) else ""
        return before + " ".join(text[start:end].split()) + after

    @staticmethod
    def edit_distance(typed: str, word: str) -> int:
        """The slips between what was typed and the word, or its start.

        Swapping two letters is one.
        """
        older = [0]
        row = list(range(len(word) + 1))
        for i, letter in enumerate(typed, 1):
            new = [i]
            for j, other in enumerate(word, 1):
                cost = min(row[j] + 1, new[j - 1] + 1, row[j - 1] + (letter != other))
                if i > 1 and j > 1 and letter == word[j - 2] and typed[i - 2] == other:
                    cost = min(cost, older[j - 2] + 1)
                new.append(cost)
            older = row
            row = new
        return min(row)

    @staticmethod
    def closest_words(typed: str, words: str) -> list[str]:
        """Of those on the lines of `words`: within one slip, or two for a long word."""
        if typed in words or not 4 <= len(typed) <= 60:
            return [typed]
        slips = 1 if len(typed) < 9 else 2
        # A slip can spoil only one of these pieces, since a letter is left out between them.
        step = (len(typed) + 1) / (slips + 1)
        pieces = [typed[round(n * step) : round((n + 1) * step) - 1] for n in range(slips + 1)]
        near = set()
        for match in re.finditer("|".join(map(re.escape, pieces)), words):
            start = words.rfind("\n", 0, match.start()) + 1
            end = words.find("\n", match.start())
            near.add(words[start:end] if end >= 0 else words[start:])
        letters = set(typed)
        likely = (word for word in near if len(letters.difference(word)) <= slips)
        ranked = sorted(
            (Search.edit_distance(typed, w[: len(typed) + slips]), len(w), w) for w in likely
        )
        return [word for distance, _, word in ranked[:8] if distance == ranked[0][0] <= slips]

    @staticmethod
    def plain_turns(path: str) -> Iterator[Turn]:
        with Lines(path) as lines:
            yield from (
                Turn("result", block.decode(errors="replace")) for block in lines.backward()
            )

    @staticmethod
    def deep_passages(job: tuple[bytes, Ref, list[list[str]]]) -> tuple[dict[int, str], list[str]]:
        """For each term that occurs anywhere in a conversation or its subagents, a passage."""
        _, ref, terms = job
        agent = AGENTS[ref.agent]
        found = dict[int, str]()
        problems = list[str]()
        sources = [agent.turns(each, 0, "deep") for each in [ref, *agent.subagents(ref)]]
        for turns in [*sources, *map(Search.plain_turns, agent.long_outputs(ref))]:
            try:
                for turn in turns:
                    texts = strings_in(turn.arguments) if turn.kind == "tool" else [turn.text]
                    for text in texts if turn.is_shown or turn.kind == "thinking" else ():
                        folded = fold(text)
                        for number, spellings in enumerate(terms):
                            word = next((word for word in spellings if word in folded), None)
                            if word and number not in found:
                                found[number] = Search.passage(text, word) or ""
                    if len(found) == len(terms):
                        return found, problems
            except (OSError, OrcError) as error:  # one file hides no other
                if not isinstance(error, FileNotFoundError):
                    problems.append(explain(error))
        return found, problems

    @staticmethod
    def phrases(query: str) -> list[str]:
        """The words of a typed query. Those in double quotes stay together."""
        return [quoted or word for quoted, word in re.findall(r'["“]([^"”]+)["”]|(\S+)', query)]

    @staticmethod
    def places(events: list[Json], query: str, title: str) -> Matches:
        """The turns that hold any of a query's phrases, or the closest words."""
        said = [
            (e["offset"], fold(e["text"]))
            for e in events
            if e["type"] in ("prompt", "command", "reply")
        ]
        terms = [[fold(phrase)] for phrase in Search.phrases(query) if phrase.strip()]
        if terms and not any(term[0] in text for _, text in said for term in terms):
            known = "\n".join({word for _, text in said for word in re.findall(r"\w+", text)})
            near = (Search.closest_words(word, known) for word in re.findall(r"\w+", fold(query)))
            terms = list(filter(None, near))
        spellings = [word for term in terms for word in term]
        hits = [(at, text) for at, text in said if any(word in text for word in spellings)]
        words = [term[0] for term in terms]
        unnamed = [word for word in words if word not in fold(title)]
        # In the order in which a snippet is chosen.
        for rank, wanted in enumerate(([" ".join(words)], words, unnamed[:1], [])):
            for at, text in hits:
                if all(word in text for word in wanted):
                    return Matches(sorted(dict(hits)), spellings, at, rank)
        return Matches([], spellings)

    @staticmethod
    def apart(library: Library, query: str, nearly: bool = True) -> list[Session]:
        """In a process of its own, so that a screen or a server stays quick."""
        request = [
            library.here,
            library.everywhere,
            library.only.values(),
            Search.phrases(query),
            nearly,
        ]
        done = run(*self_command(), "_search", stdin=json.dumps(request), seconds=None)
        if done.status:
            raise OrcError(done.errors.removeprefix("orc: ") or "the search failed. Try again.")
        return [Session(*values) for values in json.loads(done.output)]

    @staticmethod
    def answer(request: str) -> str:
        """The other end of `apart`."""
        directory, everywhere, only, phrases, nearly = json.loads(request)
        search = Search(Library(directory, everywhere, Filter(*only)), limit=Search.LIVE_HITS)
        rows = search.exactly(phrases)
        if not rows and nearly:
            rows = search.nearly(phrases)
        return json.dumps([row.but(ref=None).values() for row in rows])


# ==== The Project room ============================================================================

# Workspace ########################################################################################


class Changes(Record):
    """A task's own work, between two trees. `diff` shows it, and `merge` brings exactly it."""

    start: str
    end: str
    merged: bool = False  # there is nothing new, and this is what its last merge brought


class Workspace:
    """One task's files."""

    IGNORED_LIMIT = 100 * MB  # of ignored files that are saved with a removed worktree

    def __init__(self, task: Task) -> None:
        self.task = task

    @property
    def place(self) -> Place:
        """A worktree that has moved with its project is tied to git's record of it again."""
        path = self.task.directory
        place = Place.of(path)
        if place.problem and place.root and os.path.isfile(f"{path}/.git"):
            lost = Place.read_pointer(f"{path}/.git")
            record = f"{Repo(place.root).private}/worktrees/{os.path.basename(lost)}"
            partner = Place.read_pointer(f"{record}/gitdir")
            if lost != record and partner and not os.path.exists(partner):
                write_atomic(f"{record}/gitdir", os.fsencode(f"{path}/.git\n"))
                write_atomic(f"{path}/.git", os.fsencode(f"gitdir: {record}\n"))
                return Place.of(path)
        return place

    @property
    def problem(self) -> str | None:
        return self.place.problem_for(self.task)

    @property
    def checkout(self) -> Repo | None:
        """The working tree that it changes. In a hollow worktree git would find the wrong one."""
        place = self.place
        if self.task.awaits_worktree or place.problem_for(self.task) or not find_program("git"):
            return None
        if place.checkout:
            return Repo(place.checkout)
        return None

    @property
    def root(self) -> str | None:
        return Place.of(self.task.origin or self.task.directory).root

    @property
    def repo(self) -> Repo:
        root = self.root
        if not root:
            raise OrcError(
                f"{self.task.id} is not in a git repository, so it has no record of its files."
            )
        return Repo(root)

    @property
    def shared_folder(self) -> str | None:
        """What it would fight over with another task; None while it awaits a worktree."""
        if self.task.awaits_worktree:
            return None
        return Place.of(self.task.directory).checkout or self.task.directory

    def has_passed_on(self, repo: Repo, commit: str) -> bool:
        passed = (each["commit"] for each in self.task.rewindable if each.get("passed"))
        return any(not repo.changes(each, commit) for each in filter(repo.commit_of, passed))

    @functools.cached_property
    def is_verified(self) -> bool:
        """Whether its check has passed on the very files that it has now."""
        task = self.task
        checkout = self.checkout if task.passed else None
        if not checkout or not task.rewindable or (task.is_merged and not task.origin):
            return task.passed
        return self.has_passed_on(checkout, checkout.present_tree())

    @property
    def verdict(self) -> str:
        if self.is_verified:
            return "passed"
        if self.task.passed:
            return "changed since the check"
        return "has not passed"

    def outgrows_merge(self, repo: Repo, files: str) -> bool:
        """Whether a merged task has new work. Without its worktree, that is since it went on."""
        task = self.task
        if not task.merged or not (task.origin or task.rewindable):
            return False
        merged = task.merged if task.origin else task.rewindable[0]["commit"]
        return not repo.commit_of(merged) or bool(repo.changes(merged, files))

    def add_checkpoint(
        self, repo: Repo, commit: str, label: str, change: Change | None = None
    ) -> Json:
        task = self.task
        checkpoint = {
            "number": max((each["number"] for each in task.checkpoints), default=0) + 1,
            "label": label,
            "commit": commit,
            "time": timestamp(),
            "phase": task.phase,
            "finished": list(task.finished),
            "iteration": task.iteration,
            "session": task.session_id if task.briefed else None,
        }
        # The check passed on the files that the agent left, and says nothing of later edits.
        if task.passed and (label == f"after {task.phase}" or self.has_passed_on(repo, commit)):
            checkpoint["passed"] = True
        if label == f"after {task.phase}" and task.summaries.get(task.phase):
            checkpoint["note"] = clip(one_line(task.summaries[task.phase][:400]), 80)
        if self.outgrows_merge(repo, commit):
            task.merged = None
        if change:
            change.ref(self.repo.folder, task.checkpoint_ref(checkpoint), None, commit)
        else:
            repo.git("update-ref", task.checkpoint_ref(checkpoint), commit)
        task.checkpoints.append(checkpoint)
        task.snapshot = commit
        return checkpoint

    def checkpoint(
        self, label: str, change: Change | None = None, tree: str = "", parent: str = "HEAD"
    ) -> Json:
        """Save its files, uncommitted and untracked ones too. Empty outside git."""
        repo = self.checkout
        if not repo:
            return {}
        commit = repo.commit_tree(tree or repo.present_tree(), f"{self.task.id}: {label}", parent)
        return self.add_checkpoint(repo, commit, label, change)

    def choose_checkpoint(self, repo: Repo, wanted: str | None) -> Json:
        """By number, label or hash; without one, the latest that differs from the files now."""
        tree = None if wanted else repo.present_tree()
        for each in reversed(self.task.rewindable):
            if tree and repo.changes(tree, each["commit"]):
                return each
            by_hash = wanted and len(wanted) >= 7 and each["commit"].startswith(wanted)
            if by_hash or (wanted or "").lower() in (str(each["number"]), each["label"]):
                return each
        what = f"no checkpoint {one_line(wanted)}" if wanted else "no checkpoint with other files"
        advice = f"They are listed by: {orc_line('show', self.task.id)}"
        raise OrcError(f"{self.task.id} has {what}. {advice}", "missing")

    def plan_worktree(self, journal: Journal, by_client: bool, notify: Notify) -> None:
        """Get ready for the one launch that has the client make the task's worktree.

        The client's first turn follows at once, at the worktree's top. So for a task that has a
        set-up, or that began in a subfolder, orc makes it.
        """
        task = self.task
        place = Place.of(self.task.directory)
        if not place.root or not place.checkout:
            return  # the client's own error says what is wrong
        root = Repo(place.root)
        here = Repo(task.directory)
        path = f"{place.root}{WORKTREES}/{task.worktree}"
        task.subfolder = task.directory[len(place.checkout) + 1 :]
        if task.base_commit and os.path.isfile(f"{path}/.git") and not Place.of(path).problem:
            self.enter_worktree(
                path, notify
            )  # an earlier launch made it, and died before saying so
            return
        if task.base_commit or not task.worktree:
            task.name_worktree()
        task.base_commit = here.commit_of("HEAD")
        task.base_branch = here.branch()
        root.hide_worktrees()
        left = [line[3:] for line in here.names("status", "--porcelain", "--no-renames")]
        if left:
            names = ", ".join(left[:5]) + (", …" if left[5:] else "")
            notify(
                f"Its worktree starts from the last commit, without your uncommitted files: {names}"
            )
        if task.base_commit and (task.setup or task.subfolder or not by_client):
            path = f"{place.root}{WORKTREES}/{task.worktree}"
            with journal.turn():
                root.git(
                    "worktree",
                    "add",
                    "--lock",
                    "-b",
                    f"worktree-{task.worktree}",
                    path,
                    task.base_commit,
                )
            root.furnish(path, *AGENTS.default.furnishing(root.folder))
            self.enter_worktree(path, notify)

    def enter_worktree(self, path: str, notify: Notify) -> None:
        task = self.task
        place = Place.of(path)
        repo = Repo(path)
        if not place.worktree or place.checkout == Place.of(task.directory).checkout:
            raise OrcError(
                f"its client started in {path}, not in a new worktree. Check its version."
            )
        task.origin = task.directory
        task.directory = path
        task.branch = repo.branch()
        if task.base_commit:
            start = repo.commit_tree(f"{task.base_commit}^{{tree}}", "", task.base_commit)
            self.add_checkpoint(repo, start, "start").update(iteration=0, session=None)
        os.makedirs(task.folder, exist_ok=True)
        notify(f"Working in {task.folder}, on the branch {task.branch}.")

    def mend(self, notify: Notify) -> None:
        """Rebuild the task's worktree if it is gone. Any other missing folder is an error."""
        task = self.task
        problem = self.problem
        if not problem:
            os.makedirs(task.folder, exist_ok=True)  # git keeps no empty subfolder
            return
        if not task.origin or not self.root or not task.branch:
            advice = f"Put it back, or name its new place: {orc_line('continue', '--select')}"
            raise OrcError(f"{task.id} cannot run. {problem}: {task.directory}. {advice}")
        root = self.repo
        skipped = root.rebuild_worktree(task.directory, task.branch, task.snapshot)
        root.furnish(task.directory, *AGENTS.default.furnishing(root.folder))
        os.makedirs(task.folder, exist_ok=True)
        task.is_set_up = False
        source = f"{task.branch} and its last checkpoint" if task.snapshot else task.branch
        notify(f"{problem}: rebuilt {task.directory} from {source}.")
        if skipped:
            versions = f"The checkpoint's versions are in the commit {task.snapshot}."
            notify(f"The branch has other versions of {', '.join(skipped)}, which stay. {versions}")

    def latest_files(self) -> str | None:
        """A tree or commit of its files: as they are, or for a lost worktree as last saved."""
        task = self.task
        checkout = self.checkout
        # In a shared folder, what changed after the task stopped is not its work.
        if checkout and (task.origin or task.status in ("running", "interrupted")):
            return checkout.present_tree()
        return task.snapshot

    def tip(self) -> str | None:
        checkout = self.checkout
        if checkout:
            return checkout.commit_of("HEAD")
        return self.repo.commit_of(self.task.branch) or (
            self.task.snapshot and f"{self.task.snapshot}^"
        )

    def changes(self) -> Changes | None:
        task = self.task
        root = self.repo
        end = self.latest_files()
        if (not task.checkpoints and not task.origin) or not end:
            return None
        if task.origin:
            # Once the base branch has been merged into it, that branch's changes are not its own.
            checkout = self.checkout
            merging = checkout.commit_of("MERGE_HEAD") if checkout else None
            tips = filter(None, (self.tip(), merging))
            start = root.ask("merge-base", f"refs/heads/{task.base_branch}", *tips)
            start = start or task.base_commit or "HEAD"
            if not task.merged or root.changes(start, end):
                return Changes(start, end)
        if task.merged and (task.origin or not self.outgrows_merge(root, end)):
            return Changes(task.merged_from or task.base_commit or task.merged, task.merged, True)
        return Changes((task.rewindable or task.checkpoints)[0]["commit"], end)

    def diff(self, changes: Changes | None, *words: str) -> str:
        if not changes:
            return ""
        return self.repo.git("diff-tree", "-r", "-M", changes.start, changes.end, *words)

    def diff_files(self, changes: Changes | None, patch: str) -> list[Json]:
        """Each file of a patch, with its true name and what became of it."""
        fields = iter(self.diff(changes, "-z", "--name-status").split("\0")[:-1])
        files = []
        sections = iter(re.split(r"(?m)^diff --git .*\n", patch)[1:])
        kinds = {"A": "new", "D": "deleted", "R": "renamed"}
        for status in fields:
            old = next(fields) if status[0] == "R" else None
            # A file that became a link, or the reverse, has two sections.
            text = "".join(itertools.islice(sections, 2 if status == "T" else 1))
            files.append(
                {
                    "name": next(fields),
                    "old_name": old,
                    "change": kinds.get(status[0], "changed"),
                    "patch": text,
                }
            )
        return files

    @functools.cached_property
    def size(self) -> str:
        """Of its work, in words. Empty if there is none."""
        if not self.task.origin and not self.task.checkpoints:
            return ""
        try:
            stat = self.diff(self.changes(), "--shortstat")
        except (OSError, OrcError) as error:
            return f"Its changes cannot be read: {explain(error)}"
        numbers = {word[0]: int(number) for number, word in re.findall(r"(\d+) (\w+)", stat)}
        if not numbers:
            return ""
        return f"{count(numbers['f'], 'file')}, +{numbers.get('i', 0)} -{numbers.get('d', 0)}"

    @property
    def standing(self) -> str:
        """Of work that is to be reviewed: its size, its check, and what is in its way."""
        task = self.task
        facts = [self.size or "nothing to merge", "no check"]
        if not self.size and not task.origin:
            facts[0] = "no change"
        if task.verify:
            words = {"passed": "check passed", "has not passed": "check not passed"}
            facts[1] = words.get(self.verdict, self.verdict)
        if task.breaks_base:
            facts[1] = f"check failed on what {task.base_branch} would become"
        if task.needs:
            facts.append("permissions were denied")
        if self.conflict_line():
            facts.append(f"in conflict with {task.base_branch}")
        return " · ".join(facts)

    def conflict_line(self) -> str | None:
        """The commands that resolve what kept it from being merged, while they are still needed."""
        task = self.task
        checkout = self.checkout
        if not task.conflict or not checkout or checkout.is_ancestor(task.conflict, "HEAD"):
            return None
        private = (f":(exclude,literal){name}" for name in checkout.once_ignored())
        add = shell_line(["git", "add", "-A", *private])
        steps = f"{add} && git commit -m {task.id}; git merge {shell_word(task.base_branch or '')}"
        if checkout.unfinished_operation():
            steps = "git status"
        return f"cd {shell_word(task.directory)} && {steps}"

    def unsaved_work(self) -> list[str]:
        """The changes and commits that exist only in the task's worktree or on its branch."""
        task = self.task
        root = self.repo
        tip = self.tip()
        checkout = self.checkout
        if not tip:
            return []
        files = self.latest_files()
        tips = filter(None, (tip, root.commit_of(task.branch)))
        elsewhere = ("--not", f"--exclude={task.branch}", "--branches", "--tags", "--remotes")
        lines = [f"{letter} {name}" for letter, name in root.changes(tip, files or tip)]
        lines += root.git("log", "--format=commit %h %s", *tips, *elsewhere).splitlines()
        if checkout:
            lines += [f"work in the repository {name}" for name in checkout.nested_work()]
        elif list_folder(task.directory):
            lines.append(f"the files left in {task.directory}")
        return lines

    def refuse_unmergeable(self, changes: Changes) -> None:
        """Where a merge would succeed and yet bring only a part of the work."""
        task = self.task
        repo = Repo(self.task.directory)
        go = f"cd {shell_word(repo.folder)} &&"
        operation = repo.unfinished_operation() or (repo.git("ls-files", "--unmerged") and "merge")
        if operation:
            way = "git bisect reset" if operation == "bisect" else f"git {operation} --continue"
            advice = f"Finish or abort it, then merge again:\n  {go} {way}"
            raise OrcError(f"a {operation} is under way in {task.id}'s worktree. {advice}", "busy")
        if (
            task.branch
            and repo.commit_of(task.branch)
            and not repo.is_ancestor(task.branch, "HEAD")
        ):
            advice = (
                f"Go back to it, or merge it there:\n  {go} git merge {shell_word(task.branch)}"
            )
            raise OrcError(f"the worktree lacks commits of its branch. {advice}", "busy")
        before = repo.entries(changes.start)
        modules = repo.ask("config", "-f", ".gitmodules", "--get-regexp", r"\.path$") or ""
        for name in repo.nested_repositories():
            if not repo.is_gitlink(before.get(name)) and f".path {name}\n" not in f"{modules}\n":
                away = shell_line(
                    ["mv", f"{name}/.git", f"{repo.private}/{os.path.basename(name)}.git"]
                )
                advice = f"Make it a submodule, or plain files, then merge again:\n  {go} {away}"
                raise OrcError(
                    f"{name} is a repository of its own, and would arrive empty. {advice}", "busy"
                )
        for name in repo.nested_work():
            advice = f"Commit and push it in {repo.folder}/{name}, then merge again."
            raise OrcError(
                f"the submodule {name} has work that a merge would leave. {advice}", "busy"
            )

    def bulky_ignored(self) -> dict[str, int]:
        """The largest ignored files and folders, until the rest is small enough to save.

        One with a repository in it is always saved.
        """
        task = self.task
        checkout = self.checkout
        sizes = dict[str, int]()
        bulky = {}
        for entry in checkout.ignored() if checkout else ():
            name = entry.rstrip("/")
            path = f"{task.directory}/{entry.rstrip('/')}"
            if any(folder in sizes for folder in folders_above(name)):
                continue
            if not is_real_folder(path):
                sizes[name] = os.lstat(path).st_size
            elif not any(".git" in folders + files for _, folders, files in os.walk(path)):
                sizes[name] = folder_size(path)
        total = sum(sizes.values())
        for name in sorted(sizes, key=lambda name: -sizes[name]):
            if total > self.IGNORED_LIMIT:
                bulky[name] = sizes[name]
                total -= sizes[name]
        return bulky

    @staticmethod
    def is_copy_of(path: str, original: str) -> bool:
        import filecmp

        if os.path.islink(path):
            return os.path.islink(original) and os.readlink(path) == os.readlink(original)
        if os.path.isdir(path):
            return all(
                Workspace.is_copy_of(f"{path}/{n}", f"{original}/{n}") for n in os.listdir(path)
            )
        return os.path.isfile(original) and filecmp.cmp(path, original, shallow=False)

    def stow(self, change: Change, dropped: Iterable[str]) -> None:
        """Move the worktree and git's record of it into the entry, whole, and delete its branch.

        Only the `dropped` files are deleted, and only once that is done.
        """
        task = self.task
        root = self.repo
        checkout = self.checkout
        tip = root.tip(task.branch)
        record = Place.worktree_records(root.folder).get(task.directory)
        change.hold(root.folder, tip)
        if checkout:
            lines = (line.partition("\t") for line in checkout.names("ls-files", "--stage"))
            staged = {f"{entry[-1]}/{name}": entry[:-2] for entry, _, name in lines}
            change.hold(root.folder, checkout.tree_of(staged), checkout.commit_of("HEAD"))
        change.facts.update(tip=tip, record=record and os.path.basename(record))
        change.facts["dropped"] = [f"worktree/{name}" for name in dropped]
        change.remove(task.directory, "worktree")
        if record:
            change.remove(record, "record")
        if task.branch not in (None, task.base_branch):
            if root.checkout_of(task.branch or "") in (None, task.directory):
                change.ref(root.folder, f"refs/heads/{task.branch}", tip, None)

    def unstow(self, entry: Entry, change: Change) -> None:
        task = self.task
        root = self.repo
        tip = entry.commit("tip")
        path = task.directory
        record = f"{root.private}/worktrees/{os.path.basename(member(entry.facts, 'record', str))}"
        moves = {f"{entry.folder}/record": record, f"{entry.folder}/worktree": path}
        moves = {source: target for source, target in moves.items() if os.path.lexists(source)}
        for target in filter(os.path.lexists, moves.values()):
            raise OrcError(f"{target} is in the way. Move it, then undo again.", "busy")
        if tip and task.branch:
            if root.tip(task.branch) not in (None, tip):
                raise OrcError(
                    f"the branch {task.branch} is in the way. Rename it, then undo again.", "busy"
                )
            change.ref(root.folder, f"refs/heads/{task.branch}", root.tip(task.branch), tip)
        if is_within(path, root.folder + WORKTREES):
            root.hide_worktrees()
        if len(moves) == 2 and os.path.exists(f"{entry.folder}/from-index"):
            self.complete_from_index(entry, change)
        for source, target in moves.items():
            change.bring(target, source)
        if len(moves) == 2 and os.path.isfile(f"{entry.folder}/worktree/.git"):
            change.tie(path, record, Place.read_pointer(f"{entry.folder}/record/gitdir"))

    def complete_from_index(self, entry: Entry, change: Change) -> None:
        """An entry of version 1 lacks the files that git's index had as they were."""
        saved = f"{entry.folder}/worktree"
        built = change.spare(entry.folder)
        names = os.fsdecode(b"".join(chunks_of(f"{entry.folder}/from-index"))).split("\0")
        absent = [name for name in names if name and not os.path.lexists(f"{saved}/{name}")]
        os.mkdir(built)
        index = f"{entry.folder}/record/index"
        repo = Repo(built, GIT_DIR=self.repo.private, GIT_WORK_TREE=built, GIT_INDEX_FILE=index)
        repo.git("checkout-index", "-z", "--stdin", stdin="\0".join(absent))
        for name in absent:
            change.put(f"{saved}/{name}", f"{built}/{name}")


# User commands ####################################################################################


class Ran(Record):
    failure: str | None  # in words; None if it succeeded
    output: str  # its end
    stopped: bool = False  # by us, for a pause


class UserCommands:
    """A task's set-up, check and notification."""

    SECONDS: ClassVar[dict[str, float]] = {"setup": 1800, "verify": 1800, "notify": 60}
    NAMES: ClassVar[dict[str, str]] = {
        "setup": "set-up",
        "verify": "check",
        "notify": "notification",
    }
    OUTPUT_TAIL = 8 * KB

    def __init__(self, store: Store, task: Task) -> None:
        self.store = store
        self.task = task

    def lines(self) -> list[str]:
        return [
            f"{name}: {getattr(self.task, name)}" for name in self.NAMES if getattr(self.task, name)
        ]

    def digest(self) -> str:
        import hashlib

        commands = [getattr(self.task, name) for name in self.NAMES]
        return hashlib.sha256(json.dumps(commands).encode()).hexdigest()

    def accept(self) -> None:
        """Noted outside the project, since a clone or an agent could write a task's state too."""
        if self.lines():
            Marks.set("accepted", self.digest(), "commands")

    def are_accepted(self) -> bool:
        return not self.lines() or self.digest() in Marks.table("accepted")

    def run(self, kind: str, must_stop: Callable[[], bool]) -> Ran:
        import subprocess
        import tempfile

        task = self.task
        facts = {"TASK": task.id, "STATUS": task.status, "TITLE": task.title, "REASON": task.reason}
        env = {f"ORC_{k}": printable(value or "")[:8000] for k, value in facts.items()}
        folder = task.folder if os.path.isdir(task.folder) else self.store.root
        seconds = self.SECONDS[kind]
        with contextlib.suppress(KeyError, ValueError, OrcError):
            seconds = As.positive_amount(Repo(folder).settings()["timeout"])
        deadline = time.monotonic() + seconds
        failure = None
        stopped = False
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                ["sh", "-c", getattr(task, kind)],
                cwd=folder,
                env={**os.environ, **env, "PWD": folder},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            wait_until(lambda: process.poll() is not None or must_stop(), seconds)
            if process.poll() is None:
                stopped = time.monotonic() < deadline
                failure = "was stopped" if stopped else f"ran past its time limit of {seconds:g} s"
                send_signal(process.pid, "SIGTERM", group=True)
                wait_until(lambda: process.poll() is not None, 3)
                send_signal(process.pid, "SIGKILL", group=True)
            if process.wait() and not failure:
                failure = f"failed with exit status {process.returncode}"
            output.seek(max(os.fstat(output.fileno()).st_size - self.OUTPUT_TAIL, 0))
            text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", output.read().decode(errors="replace"))
        return Ran(failure, text.strip(), stopped)

    def log(self, kind: str, ran: Ran) -> Json:
        text = f"The {self.NAMES[kind]} {ran.failure or 'succeeded'}: {getattr(self.task, kind)}"
        return self.store.log(
            self.task.id, "ran", text, command=kind, failed=bool(ran.failure), output=ran.output
        )

    def send_notification(self) -> None:
        interrupts: list[bool] = []

        def must_stop() -> bool:
            return bool(interrupts) or os.path.exists(self.store.path(self.task.id, "stop"))

        with contextlib.suppress(OSError, OrcError), handling_signals(
            lambda: interrupts.append(True)
        ):
            if self.are_accepted():
                self.log("notify", self.run("notify", must_stop))


class Notification:
    """Around a run and its lease, so that the command runs once the task is free to act on."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.pending: list[tuple[Task, int | None]] = []

    def plan(self, task: Task) -> None:
        """While the lease is still held. A lock tells others that the command is yet to end."""
        if task.notify and task.status in ("completed", "blocked", "failed"):
            self.pending.append((task, try_lock(self.store.path(task.id, "notify.lock"))))

    def __enter__(self) -> Notification:
        return self

    def __exit__(self, *details: object) -> None:
        for task, lock in self.pending:
            UserCommands(self.store, task).send_notification()
            if lock is not None:
                os.close(lock)


# Runner ###########################################################################################


class Prompts:
    """What the agent is told in each phase."""

    SPEC_LIMIT = 256 * KB
    BRIEFS: ClassVar[dict[str, str]] = {
        "spec": "Read the code that this task touches and work out what has to change. Do not"
        " implement it yet. Your summary is the plan that the next phase works from: the intended"
        " behaviour, the files to change, the edge cases, and how to tell that it works.",
        "implement": "Make the change. Follow the conventions of the code around it, finish what"
        " you start, and leave unrelated code alone.",
        "test": "Show that the change works. Add or update tests for the new behaviour and its edge"
        " cases, run them and the existing ones, and mend what"
        " fails. If you could not run them, say"
        " so; never report a result that you did not see.",
        "docs": "Bring the documentation in line with the change: the README, reference pages, help"
        " texts and comments that it made wrong or incomplete.",
        "review": "Review the whole change as a careful colleague would: against the task, for"
        " bugs, missed cases, security problems and needless complexity. Mend what you find.",
    }
    HOW_TO_REPORT = (
        "Nobody is watching this run. End your turn with the structured report. Its status is"
        " `complete` when this phase is done, `continue` when work"
        " remains that you can do in another"
        " turn, or `blocked` when you cannot go on without an answer or a permission; then put the"
        " question in the summary. Later phases see your summary and not this conversation."
    )

    def __init__(self, task: Task) -> None:
        self.task = task

    def message(self) -> list[str]:
        if self.task.pending:
            return [f"<message>\n{self.task.pending}\n</message>"]
        return []

    def opening(self, specs: dict[str, str]) -> str:
        """Never starts with the user's text: the client would run a leading `/clear`."""
        task = self.task
        parts = [
            f"You are working on {task.id}, in its {task.phase} phase.",
            f"<task>\n{task.title}\n</task>",
        ]
        for path, text in specs.items():
            parts.append(f"<file path={json.dumps(path)}>\n{text.strip()}\n</file>")
        for phase in task.phases[: task.phases.index(task.phase)]:
            if phase in task.summaries:
                parts.append(f'<summary phase="{phase}">\n{task.summaries[phase]}\n</summary>')
        parts.append(self.BRIEFS[task.phase])
        if task.iteration > 1:
            parts.append("An earlier attempt may have done part of this. Check the files first.")
        parts += [task.undone] if task.undone else []
        return "\n\n".join([*parts, *self.message(), self.HOW_TO_REPORT])

    def resolution(self, conflicts: list[str], failure: str) -> str:
        told = (
            f"orc has merged {self.task.base_branch} into your folder. Run no git command for it."
        )
        if conflicts:
            what = "Resolve them so that the work of both sides is kept, and leave no marker"
            return f"{told} These files are in conflict. {what}:{indented(conflicts[:200])}"
        cause = failure.partition("\nNo branch changed.")[0]
        return (
            f"{told} Mend the cause of this, and leave the check as"
            f" it is:\n<output>\n{cause}\n</output>"
        )

    def continuation(self, resumed: bool) -> str:
        task = self.task
        parts = [f"Continue {task.id} with iteration {task.iteration} of the {task.phase} phase."]
        if resumed:
            parts[0] = f"Resuming after a stop. {parts[0]}"
            if task.last_summary:
                parts.append(f"Where you left off:\n{task.last_summary}")
            parts.append(
                "Take in anything that the user has said here since."
                " A command may have been cut off"
                " and files may have changed, so check their state before you rely on it."
            )
        if task.undone:
            parts.append(task.undone)
        if task.pending:
            parts += ["Act on this message first:", *self.message()]
        return "\n\n".join([*parts, self.HOW_TO_REPORT])


class Stop(Record):
    status: str
    reason: str | None = None


class Runner:
    """Drives one task, whose lease its caller holds, until it is complete or has to stop."""

    QUEUE_RETRIES = 10  # told to outwait usage limits, a client would try 300 times
    SUMMARY_LIMIT = 16_000

    def __init__(self, store: Store, task: Task, show: Callable[[Json], None]) -> None:
        self.store = store
        self.task = task
        self.show = show
        self.workspace = Workspace(task)
        self.keeper = Keeper(store.root)
        self.stop_file = store.path(task.id, "stop")
        self.request: Json = {}  # how to stop, once that has been asked for
        self.interrupts = 0
        self.resumed = True
        self.refused = False  # whether the last iteration had a call denied
        self.changes = 0  # iterations in which a tool call succeeded
        self.unreported = 0  # turns in a row that ended with no report
        self.failed_on: str | None = None  # the files on which the check last failed
        self.announced: str | None = None
        self.limit = task.max_iterations  # of this run's iterations in the phase

    @property
    def agent(self) -> Agent:
        return AGENTS.of(self.task)

    def emit(self, kind: str, text: str = "", **facts: Any) -> None:
        self.show(self.store.log(self.task.id, kind, text, **facts))

    def interrupt(self) -> None:
        """Called in a signal handler, so it only counts."""
        self.interrupts += 1

    def ask_to_stop(self, status: str, seconds: float, **facts: Any) -> None:
        self.request = {"status": status, "deadline": time.time() + seconds, **facts}
        with contextlib.suppress(OSError):  # then the deadline stops it
            self.store.request_stop(self.task.id, status, seconds, **facts)

    def stop_requested(self) -> bool:
        if self.interrupts and not self.request:
            self.ask_to_stop("paused", Lease.PAUSE_SECONDS)
            self.emit("notice", "Pausing once the running tool is done. Ctrl+C again stops it now.")
        if os.path.exists(self.stop_file):
            self.request = {**self.request, **peek_json(self.stop_file), "asked": True}
        return bool(self.request)

    def is_overdue(self) -> bool:
        return self.interrupts > 1 or time.time() >= member(self.request, "deadline", float)

    def requested_stop(self) -> Stop:
        status = self.request.get("status")
        reason = member(self.request, "reason", str) or None
        return Stop(status if status in ("queued", "failed") else "paused", reason)

    def run(self) -> Task:
        task = self.task
        with handling_signals(self.interrupt):
            try:
                stop = self.run_phases()
            except (OSError, OrcError) as error:
                stop = Stop("failed", explain(error))
            self.checkpoint(f"after {task.phase}" if stop.status == "completed" else stop.status)
            task.move_to(stop.status, stop.reason)
            if stop.status == "queued":
                task.not_before = member(self.request, "not_before", str) or None
                if self.request.get("yields") or not task.queue_order:
                    task.queue_order = time.time_ns()
            self.store.save(task)
            remove_file(self.stop_file)
            self.emit("status", task.reason or "", status=task.status, cost=task.cost)
        return task

    def checkpoint(self, label: str) -> None:
        try:
            self.workspace.checkpoint(label)
        except (OSError, OrcError) as error:
            with contextlib.suppress(OSError):
                self.emit("notice", f"No checkpoint was taken: {explain(error)}")

    def run_phases(self) -> Stop:
        task = self.task
        if not task.rewindable:
            self.checkpoint("start")
        # A resume after the last allowed iteration grants as many again.
        self.limit = task.max_iterations * (task.iteration // task.max_iterations + 1)
        while not task.is_done:
            if self.stop_requested():
                return self.requested_stop()
            stop = self.prepare_folder()
            if not stop:
                stop = self.check() if task.is_reported else self.advance()
            if stop:
                return stop
        return Stop("completed")

    def advance(self) -> Stop | None:
        task = self.task
        if task.budget_left <= 0:
            return self.out_of_budget()
        if task.phase in task.finished:
            task.enter_next_phase()
            self.limit = task.max_iterations
            task.start_afresh()
        if task.limits.get(self.agent.name, "") > timestamp():
            return self.outlast_limit()
        return self.iterate()

    def outlast_limit(self) -> Stop | None:
        """With the next agent that has none; if all have one, until the first of them ends."""
        task = self.task
        now = timestamp()
        agent = min(AGENTS.order(task), key=lambda each: max(task.limits.get(each.name, ""), now))
        until = task.limits.get(agent.name, "")
        if until > now:
            reason = f"Usage limit reached. It resets at {local_time(until)}."
            if task.queue_order:
                self.request = {"not_before": until}
                return Stop("queued", reason)
            task.reason = reason
            self.store.save(task)
            self.emit("notice", f"{reason} Waiting.")
            while timestamp() < until and not self.stop_requested():
                time.sleep(0.1)
            task.reason = None
            return None
        task.reason = f"{self.agent.label} reached its usage limit, so {agent.label} took over."
        self.checkpoint("usage limit")
        self.keeper.hand_over(task, agent)
        self.resumed = True
        self.store.save(task)
        self.emit("notice", task.reason)
        return None

    def run_command(self, kind: str) -> Ran:
        commands = UserCommands(self.store, self.task)
        self.store.save(self.task)
        self.emit("notice", f"Running the {commands.NAMES[kind]}: {getattr(self.task, kind)}")
        ran = commands.run(kind, self.stop_requested)
        self.show(commands.log(kind, ran))
        return ran

    def prepare_folder(self, by_client: bool = True) -> Stop | None:
        task = self.task
        notify = functools.partial(self.emit, "notice")
        self.workspace.mend(notify)
        if task.awaits_worktree:
            journal = Journal(self.store.root, AGENTS, notify)
            while os.path.exists(journal.lock) and journal.is_busy:  # as long as a merge's check
                if self.stop_requested():
                    return self.requested_stop()
                time.sleep(0.05)
            self.workspace.plan_worktree(
                journal, by_client and "worktree" in self.agent.can, notify
            )
        if not task.setup or task.is_set_up or task.awaits_worktree:
            return None
        ran = self.run_command("setup")
        if ran.stopped:
            return self.requested_stop()
        if ran.failure:
            return Stop(
                "failed", f"Its set-up {ran.failure}: {task.setup}\n{ran.output[-2000:]}".strip()
            )
        task.is_set_up = True
        return None

    def check(self) -> Stop | None:
        """The agent says that it is done. If the check does not agree, it hears why."""
        task = self.task
        ran = self.run_command("verify")
        task.passed = not ran.failure
        if ran.stopped or task.passed:
            return None
        checkout = self.workspace.checkout
        files = f"after {self.changes} changes"  # outside git nothing else tells
        if checkout:
            files = checkout.present_tree()
        if files == self.failed_on:
            said = f"Its check {ran.failure} twice on the same files: {task.verify}"
            advice = f"To change it: {orc_line('resume', task.id, '--verify', 'CMD')}"
            return Stop("blocked", f"{said}{indented(ran.output[-2000:].splitlines())}\n{advice}")
        self.failed_on = files
        task.finished.remove(task.phase)
        task.tell(
            f"The task is not done: its check `{task.verify}` {ran.failure}. Mend the cause, and"
            f" leave the check as it is. The end of its output:\n<output>\n{ran.output}\n</output>"
        )
        if task.iteration < self.limit:
            return None
        spent = f"After {count(task.iteration, 'iteration')} its check still {ran.failure}."
        return Stop("blocked", f"{spent} Resuming grants {task.max_iterations} more.")

    def out_of_budget(self) -> Stop:
        spent = f"The budget of ${self.task.budget:g} is spent (${self.task.cost:.4f} so far)."
        return Stop("blocked", f"{spent} Resuming grants as much again.")

    def read_spec(self, name: str) -> str:
        """From the task's worktree if it has the file, else from the project."""
        folders = [self.task.directory, self.store.root] if self.task.origin else [self.store.root]
        paths = [os.path.join(folder, name) for folder in folders]
        try:
            return read_text(next(filter(os.path.exists, paths), paths[-1]), Prompts.SPEC_LIMIT)
        except FileNotFoundError:
            self.emit("notice", f"The spec file {name} was not found.")
            return "(This file was not found.)"

    def prompt(self, resuming: bool) -> str:
        prompts = Prompts(self.task)
        if self.task.briefed and resuming:
            return prompts.continuation(self.resumed)
        lead = "Resuming after a stop. Continue from where you were.\n\n" if resuming else ""
        return lead + prompts.opening({name: self.read_spec(name) for name in self.task.specs})

    def iterate(self) -> Stop | None:
        """One call of the client. None means: go on."""
        task = self.task
        agent = self.agent
        pid = agent.open_in(task.session_id)
        if pid:
            return Stop("paused", f"Its conversation was opened in {agent.label} (pid {pid}).")
        ref = task.session_id and self.keeper.restore(agent, task.session_id)
        resuming = bool(ref)
        if ref:
            agent.renew(agent.settle(ref, task.folder))
        if task.session_id and not resuming and agent.is_taken(task.session_id):
            task.start_afresh()
        task.iteration = task.iteration + 1
        task.passed = False
        prompt = self.prompt(resuming)
        task.last_prompt = clip(prompt, 2000)
        task.last_activity = timestamp()
        self.resumed = False
        self.store.save(task)  # with the id, before the client can write anything under it
        if resuming or "preset_id" in agent.can:
            self.announce()
        self.emit("phase", phase=task.phase, iteration=task.iteration, limit=self.limit)
        said = task.pending or ("Continue." if task.briefed and resuming else task.title)
        self.emit("prompt", clip(prompt, 20_000), said=said)
        return Iteration(
            self, Call(task, f"{self.store.tasks_folder}/{task.id}", prompt, resuming)
        ).follow()

    def announce(self) -> None:
        if self.task.session_id and self.task.session_id != self.announced:
            self.announced = self.task.session_id
            self.emit("session", self.announced)

    def conclude(self, ending: Event, iteration: Iteration) -> Stop | None:
        task = self.task
        if iteration.is_limited and not ending.report:
            task.iteration -= 1  # it does not count against the task
            return None
        self.changes += iteration.worked
        is_silent = ending.outcome == "answered" and not ending.report and not iteration.denied
        self.unreported = (self.unreported + 1) * (is_silent and "report" not in self.agent.can)
        if self.unreported == 1:
            task.tell("Your turn ended without the report. Give it now.")
        elif self.unreported:
            ending = ending.but(text=ending.text or "It ended without a word.")
            ending.report = "complete" if task.verify else "blocked"  # the check decides
        if ending.outcome == "answered" and ending.text:
            task.last_summary = clip(ending.text, 2000)
        if ending.report:
            self.unreported = 0
            self.emit("report", ending.text, status=ending.report, cost=task.cost)
        if ending.report == "complete":
            task.summaries[task.phase] = clip(ending.text, self.SUMMARY_LIMIT)
            task.finished.append(task.phase)
            self.store.save(task)  # now, since a checkpoint can take a while
            if task.phase != task.phases[-1]:  # the last one waits for the client's closing hooks
                self.checkpoint(f"after {task.phase}")
            return None
        if ending.report == "blocked":
            return Stop("blocked", clip(ending.text, self.SUMMARY_LIMIT))
        if self.stop_requested() and (ending.outcome != "answered" or task.iteration < self.limit):
            return self.requested_stop()
        if ending.outcome == "budget":
            task.budget_from = min(task.budget_from, max(task.cost - (task.budget or 0), 0))
            return self.out_of_budget()
        if ending.outcome == "missing":
            task.start_afresh()
            self.emit(
                "notice", f"{self.agent.label} cannot open that conversation. Starting fresh."
            )
            if iteration.call.resuming:
                return None
            return Stop("failed", ending.text)
        if ending.outcome == "stopped":
            return Stop("paused", f"{self.agent.label} was stopped by a hook or a signal.")
        if ending.outcome == "failed":
            advice = f"\nTo run it without a worktree: {orc_line('run', task.id, '--no-worktree')}"
            return Stop(
                "failed", clip(ending.text, 2000) + (advice if task.awaits_worktree else "")
            )
        refused_before = self.refused
        self.refused = bool(iteration.denied)
        in_vain = (refused_before or self.refused) and not iteration.worked
        if in_vain or (refused_before and self.refused):
            return Stop("blocked", "It cannot go on without a permission that was denied.")
        if task.iteration >= self.limit:
            spent = f"{count(task.iteration, 'iteration')} did not finish the {task.phase} phase."
            return Stop("blocked", f"{spent} Resuming grants {task.max_iterations} more.")
        return None


class Iteration:
    """Follows one call of the client: records what it does, and stops it when it must."""

    def __init__(self, runner: Runner, call: Call) -> None:
        self.runner = runner
        self.call = call
        self.store = runner.store
        self.task = runner.task
        self.denied: list[str] = []
        self.worked = False  # whether any tool call succeeded
        self.answered = False
        self.shelved = False
        self.waiting = False  # between retries there is no tool to wait for
        self.is_limited = False  # whether the agent has met its usage limit
        self.reporting = False  # whether the running tool is the report

    def follow(self) -> Stop | None:
        runner = self.runner
        driver = self.runner.agent.driver()
        stop = None
        try:
            with contextlib.closing(driver.turn(self.call)) as events:
                for event in events:
                    if event.kind == "ended":
                        self.task.last_activity = timestamp()
                        stop = runner.conclude(event, self)
                    elif event.kind != "tick":
                        self.handle(event)
                    elif self.is_limited:
                        driver.stop()
                    elif runner.stop_requested():
                        driver.stop(gently=not self.waiting and not runner.is_overdue())
        finally:
            self.task.last_activity = timestamp()
            self.shelve()
        return stop

    def shelve(self) -> None:
        try:
            self.shelved = self.runner.keeper.hold(self.runner.agent, self.task.session_id or "")
        except (OSError, OrcError) as error:
            self.shelved = True
            self.runner.emit("notice", f"No copy of the conversation was kept: {explain(error)}")

    def handle(self, event: Event) -> None:
        runner = self.runner
        task = self.task
        if event.turn:
            self.record(event.turn, event.nested)
        elif event.kind == "started":
            self.confirm(event.text, event.directory)
        elif event.kind == "cost" and task.session_id:
            task.costs[task.session_id] = round(event.number, 6)
        elif event.kind == "denied" and event.text not in self.denied:
            self.denied.append(event.text)
            with contextlib.suppress(ValueError):
                task.needs = list(dict.fromkeys(task.needs + As.tools(list(event.rules))))
            task.needs_exactly = list(dict.fromkeys([*task.needs_exactly, *event.exact]))
            runner.emit("denied", event.text, allow=",".join(event.rules))
        elif event.kind == "limit" and task.outlasts_limits:
            self.is_limited = True
            reset = event.number + 0.5
            if event.number < time.time():  # by a wrong clock; it must not make the task spin
                reset = time.time() + 60
            task.limits[runner.agent.name] = timestamp(reset)
        elif event.kind == "retry" and not self.is_limited:
            self.waiting = True
            runner.emit("retry", event.text)
            if task.outlasts_limits and event.number > runner.QUEUE_RETRIES:
                runner.ask_to_stop("failed", 0, reason=event.text.partition(";")[0])
        elif event.kind == "notice" and event.text:
            runner.emit("notice", event.text)

    def confirm(self, session_id: str, directory: str) -> None:
        """Take the conversation id and the folder from the client's own report."""
        task = self.task
        if task.awaits_worktree:
            self.runner.workspace.enter_worktree(
                directory, functools.partial(self.runner.emit, "notice")
            )
        elif directory and not (
            os.path.isdir(directory) and os.path.samefile(directory, task.folder)
        ):
            raise OrcError(
                f"{self.runner.agent.label} started in {directory}, not in {task.folder}."
            )
        elif session_id == task.session_id:
            return
        if session_id != task.session_id:
            if "preset_id" not in self.runner.agent.can and not self.call.resuming:
                task.drop_unused_conversation()
            task.use_conversation(session_id, briefed=task.briefed and self.call.resuming)
        self.store.save(task)
        self.runner.announce()

    def record(self, turn: Turn, nested: bool) -> None:
        task = self.task
        if turn.kind in ("reply", "tool", "thinking"):
            self.waiting = False
            if not self.answered:
                self.answered = True
                task.briefed = True
                task.pending = None
                task.undone = None
                self.store.save(task)
            if not self.shelved:
                self.shelve()
        if turn.kind == "reply" and not nested:
            task.last_summary = clip(turn.text, 2000)
        if turn.kind == "tool":
            self.reporting = turn.is_report
        is_work = turn.kind in ("tool", "result") and not self.reporting
        if is_work or turn.kind in ("reply", "error"):
            self.worked = self.worked or (turn.kind == "result" and not turn.failed)
            event = turn.event()
            self.runner.emit(event.pop("type"), event.pop("text"), **event)


# Writer ###########################################################################################


class Writer:
    """What all actions on a project's tasks share."""

    def __init__(self, store: Store, notify: Notify = ignore, prefix: str = "") -> None:
        """`prefix` names the project, where the person is in another."""
        self.store = store
        self.notify = notify
        self.prefix = prefix
        self.keeper = Keeper(store.root)
        self.journal = Journal(store.root, AGENTS, notify)

    def line(self, verb: str, name: str, *words: str) -> str:
        """A command about one task, to be run where the person is."""
        return orc_line(verb, self.prefix + name, *words)

    def lease(self, name: str, grace: float | None = None, reason: str = "") -> Lease:
        self.journal.recover()
        return Lease.take(self.store, name, self.notify, grace, reason)

    @contextlib.contextmanager
    def editing(self, name: str) -> Iterator[Task]:
        """A stopped task, under its lease, saved afterwards."""
        with self.lease(name):
            task = self.store.load(name)
            yield task
            self.store.save(task)

    @contextlib.contextmanager
    def changing(self, operation: str, subject: str, **facts: Any) -> Iterator[Change]:
        self.store.create()
        with self.journal.change(operation, subject, projects=[self.store.root], **facts) as change:
            yield change
        self.store.pulse()

    def note(self, name: str, text: str) -> None:
        """In the task's log, of something that is done whether or not it can be noted."""
        with contextlib.suppress(OSError):
            self.store.log(name, "notice", text)

    def refuse_if_open(self, task: Task) -> None:
        pid = AGENTS.of(task).open_in(task.session_id)
        if pid:
            raise OrcError(
                f"Task {task.id} is currently running: its conversation"
                f" is open in {AGENTS.of(task).label}"
                f" (pid {pid}). Leave that session first; --force stops only orc's own runner.",
                "busy",
            )

    def mend(self, task: Task, notify: Notify | None = None) -> None:
        """Saved at once, since a rebuilt worktree needs its set-up again whatever happens next."""
        was_set_up = task.is_set_up
        Workspace(task).mend(notify or self.notify)
        if was_set_up != task.is_set_up:
            self.store.save(task)

    def rewindable_checkout(self, task: Task) -> Repo:
        workspace = Workspace(task)
        self.refuse_if_open(task)
        root = workspace.repo.folder
        self.mend(task)
        checkout = workspace.checkout
        if not checkout or not task.rewindable:
            merged = "is merged and its worktree is gone. Undo it with git revert."
            why = merged if task.merged else "has no checkpoints yet. Run it first."
            raise OrcError(f"{task.id} {why}")
        for other in self.store.tasks():
            if other.status == "running" and Workspace(other).shared_folder == checkout.folder:
                raise OrcError(f"{other.id} is running in the same folder. Pause it first.", "busy")
        callers = processes().ancestry(os.getpid())
        for client in (each for each in AGENTS.presences() if each.pid not in callers):
            is_there = (
                client.directory
                and Place.of(real_path(client.directory)).checkout == checkout.folder
            )
            if is_there and (checkout.folder != root or client.state != "idle"):
                who = f"{AGENTS[client.agent].label} (pid {client.pid})"
                raise OrcError(f"{who} is using {checkout.folder}. Leave it first.", "busy")
        return checkout

    @staticmethod
    def effect_of(reset: Reset, known: str | None, when: str) -> tuple[str, bool]:
        """What it would change, in words, and whether some of that came after the `known` files."""
        verbs = {"A": "bring back", "D": "delete"}
        since = reset.repo.changed(known or reset.present, reset.present)
        lines = []
        foreign = False
        for letter, name in reset.changes():
            foreign = foreign or name in since
            note = f"  (changed since {when})" if name in since else ""
            lines.append(f"{verbs.get(letter, 'revert'):10} {one_line(name)}{note}")
        files = f"{count(len(lines), 'file')}:{indented(lines)}" if lines else "no file."
        return f"changes {files}", foreign


# File actions #####################################################################################

if TYPE_CHECKING:
    Proceed = Callable[[bool, Reset], bool]  # hears whether changes not the task's are affected
    Consent = Callable[[str], bool]  # to deleting what cannot be saved


class Done(Record):
    """What an action did."""

    message: str
    undo: str | None = None  # the id of its entry in the journal


class FileActions(Writer):
    def undo_line(self, name: str) -> str:
        return f"Undo it with: {self.line('undo', name)}"

    def rewind(self, task: Task, wanted: str | None, proceed: Proceed) -> Done:
        """The caller holds the lease."""
        workspace = Workspace(task)
        checkout = self.rewindable_checkout(task)
        if task.resolving and checkout.commit_of("MERGE_HEAD"):  # or it would undo the base's work
            problem = f"a merge of {task.base_branch} is under way in its worktree"
            way = shell_line(["git", "reset", "-q"], checkout.folder)
            raise OrcError(f"{problem}. Give that up, then rewind again:\n  {way}", "busy")
        checkpoint = workspace.choose_checkpoint(checkout, wanted)
        target = f"checkpoint {checkpoint['number']} ({task.checkpoint_name(checkpoint)})"
        reset = Reset.plan(checkout, checkpoint["commit"])
        stopped = None if task.status == "interrupted" else task.snapshot
        effect, foreign = self.effect_of(reset, stopped, "the task stopped")
        self.notify(f"Rewinding {task.id} to {target} {effect}")
        if not proceed(foreign, reset):
            return Done("")
        with self.changing("rewind", task.id, goal=reset.goal) as change:
            present = workspace.checkpoint("before rewind", change, reset.present)
            if foreign:
                present["foreign"] = True  # so that it outlives the task
            if task.status in ("blocked", "failed"):
                present.update(status=task.status, reason=task.reason)
            change.facts["files"] = present["commit"]
            change.hold(workspace.repo.folder, reset.goal)
            change.reset(reset)
            task.rewind_to(checkpoint)
            if task.session_id:
                task.undone = (
                    f"The user rewound this task to {target} of {checkpoint['time']}. What was done"
                    " after that is undone, though you may remember it. Check the files. It"
                    f" {clip(effect, 3000)}"
                )
            self.store.save(task, change)
        self.note(task.id, f"Rewound to {target}.")
        forward = self.line("rewind", task.id, str(present["number"]))
        return Done(
            f"{self.undo_line(task.id)}\nThose files stay a checkpoint too: {forward}", change.id
        )

    @staticmethod
    def has_work_of(repo: Repo, merge: Entry, base: str) -> bool:
        """Its commit; or, after a rebase, one with the same changes."""
        work = merge.commit("work")
        if repo.is_ancestor(work, "HEAD"):
            return True
        return bool(re.search(r"(?m)^- ", repo.ask("cherry", work, "HEAD", base) or ""))

    def refuse_undone_work(self, task: Task, base: str) -> None:
        """A task that began on a merge which was undone since would bring that back."""
        repo = Repo(task.directory)
        names = []
        for entry in self.journal.entries([]):
            work = entry.commit("work")
            if (
                entry.operation == "merge"
                and entry.facts.get("undone")
                and entry.subject != task.id
            ):
                if (
                    work
                    and not repo.is_ancestor(work, base)
                    and self.has_work_of(repo, entry, base)
                ):
                    files = sorted(repo.changed(entry.commit("base"), entry.commit("merged")))
                    names.append(f"{entry.subject}: {clip(one_line(', '.join(files)), 300)}")
        if names:
            advice = f"To merge it with that: {self.line('merge', task.id, '--force')}"
            problem = f"{task.id} began on work whose merge was undone, and would bring it back"
            raise OrcError(f"{problem}:{indented(dict.fromkeys(names))}\n{advice}", "busy")

    def check_result(self, task: Task, change: Change, merged: str) -> None:
        """Run the task's check on what its base branch would become, unless that has passed."""
        workspace = Workspace(task)
        root = workspace.repo
        if workspace.has_passed_on(root, merged):
            return
        skip = f"To merge it unchecked: {self.line('merge', task.id, '--no-verify')}"
        if not UserCommands(self.store, task).are_accepted():
            accept = self.line("resume", task.id, "--accept")
            raise OrcError(f"its check is not one that you gave orc. Accept it: {accept}\n{skip}")
        trial = Task.parse(task.dump(), task.id, task.directory)
        is_own = (task.is_set_up or not task.setup) and not root.changes(
            workspace.latest_files() or merged, merged
        )
        if not is_own:  # not under .git, which many a tool passes over
            root.hide_worktrees()
            trial.directory = f"{root.folder}{WORKTREES}/check-{change.name}"
            change.write_note(trial.directory, f"{root.private}/worktrees/check-{change.name}")
            root.git(*Repo.NO_HOOKS, "worktree", "add", "--detach", trial.directory, merged)
            root.furnish(trial.directory, *AGENTS.default.furnishing(root.folder))
            os.makedirs(trial.folder, exist_ok=True)
        commands = UserCommands(self.store, trial)
        interrupts: list[bool] = []
        for kind in ("setup", "verify") if task.setup and not is_own else ("verify",):
            name = commands.NAMES[kind]
            self.notify(f"Running the {name} on what {task.base_branch} would become...")
            with handling_signals(lambda: interrupts.append(True)):
                ran = commands.run(kind, lambda: bool(interrupts))
            commands.log(kind, ran)
            if ran.failure:
                said = f"its {name} {ran.failure} on what {task.base_branch} would become"
                told = f"{said}: {getattr(task, kind)}{indented(ran.output.splitlines())}"
                advice = f"To have its agent mend that: {self.line('merge', task.id, '--resolve')}"
                kind = "busy" if ran.stopped else "unchecked"
                raise OrcError(f"{told}\nNo branch changed. {advice}\n{skip}", kind)
        if is_own:
            task.passed = True
            workspace.checkpoint("checked", change)["passed"] = True

    def commit_worktree(self, task: Task, message: str) -> None:
        """All that a checkpoint would hold. It also concludes a merge that is under way."""
        repo = Repo(task.directory)
        identity = {} if repo.ask("var", "GIT_COMMITTER_IDENT") else Repo.IDENTITY
        with repo.staged() as staged:
            is_changed = staged.run("diff-index", "--cached", "--quiet", "HEAD").status
            if is_changed or repo.commit_of("MERGE_HEAD"):
                words = (*Repo.NO_HOOKS, "commit", "--no-gpg-sign", "-F", "-")
                staged.using(**identity).git(*words, stdin=f"{message} ({task.id})")
                write_atomic(f"{repo.private}/index", chunks_of(staged.env["GIT_INDEX_FILE"]))

    def bring_base(self, name: str) -> list[str]:
        """Begin to merge the base branch into the worktree. Gives the files in conflict."""
        with self.editing(name) as task, self.journal.turn():
            repo = Repo(task.directory)
            Workspace(task).checkpoint("before resolve")
            task.resolving = True
            task.is_set_up = False  # the base may need other dependencies
            self.store.save(task)
            if not repo.commit_of("MERGE_HEAD"):
                self.commit_worktree(task, clip(one_line(task.title), 72))
                words = ("merge", "--no-ff", "--no-commit", f"refs/heads/{task.base_branch}")
                done = repo.using(**Repo.IDENTITY).run(*Repo.NO_HOOKS, *words)
                if done.status and not repo.commit_of("MERGE_HEAD"):
                    raise OrcError(f"git merge failed in {task.directory}: {done.errors}")
            return repo.names("diff", "--name-only", "--diff-filter=U")

    def refuse_markers(self, task: Task, base: str) -> None:
        """Lines that git leaves in a conflict, which the base branch does not have."""
        repo = Repo(task.directory)
        words = ("diff-tree", "-r", "--name-only", "--diff-filter=AM", "-G^(<{7}|>{7}) ", base)
        tree = repo.present_tree()
        names = [
            name
            for name in repo.names(*words, tree)
            if re.search(
                rb"(?m)^(<{7}|>{7}) ", repo.run("cat-file", "blob", f"{tree}:{name}").output
            )
        ]
        if names:
            advice = (
                "Take them out, or have its agent do it: "
                f"{self.line('merge', task.id, '--resolve')}"
            )
            problem = f"there are conflict markers in {one_line(', '.join(names))}"
            raise OrcError(f"{task.id} was not merged: {problem}. {advice}", "conflict")

    def build_merge(self, task: Task, change: Change, message: str | None, hooks: bool) -> None:
        """Its commits are made in a scratch worktree, where no branch moves."""
        workspace = Workspace(task)
        repo = Repo(task.directory)
        root = workspace.repo
        branch = task.base_branch or ""
        identity = {} if repo.ask("var", "GIT_COMMITTER_IDENT") else Repo.IDENTITY
        subject = f"{clip(one_line(task.title), 72)} ({task.id})"
        flags = root.hook_flags(hooks)
        base = root.git("rev-parse", f"refs/heads/{branch}")
        head = repo.git("rev-parse", "HEAD")
        with repo.spare_index() as spare:
            index = spare.git("write-tree")
        scratch = change.scratch_worktree(root, head).using(**identity)
        try:
            with repo.staged() as staged:
                if staged.run("diff-index", "--cached", "--quiet", "HEAD").status:
                    writer = staged.using(
                        **identity, GIT_DIR=scratch.private, GIT_WORK_TREE=repo.folder
                    )
                    writer.git(
                        *flags, "commit", "--no-gpg-sign", "-F", "-", stdin=message or subject
                    )
                change.adopt_index(staged)
            work = scratch.git("rev-parse", "HEAD")
            if not root.is_ancestor(base, work) or (message and work == head):
                scratch.git(*Repo.NO_HOOKS, "reset", "--quiet", "--hard", base)
                words = (
                    "merge",
                    "--no-ff",
                    "--no-squash",
                    "--commit",
                    "-m",
                    message or f"Merge {subject}",
                )
                scratch.git(*flags, *words, work)
        except OrcError as error:
            names = scratch.names("diff", "--name-only", "--diff-filter=U")
            if names:
                task.conflict = base
                advice = (
                    f"To have its agent resolve it: {self.line('merge', task.id, '--resolve')}"
                    "\nOr resolve it in the worktree, commit, and merge again:"
                    f"\n  {workspace.conflict_line()}"
                )
                raise OrcError(
                    f"conflict in {', '.join(names)}. No branch changed. {advice}", "conflict"
                ) from None
            advice = (
                "If a hook refused it, mend that or skip it: "
                f"{self.line('merge', task.id, '--no-verify')}"
            )
            raise OrcError(f"{error}. No branch changed. {advice}") from None
        merged = scratch.git("rev-parse", "HEAD")
        if task.verify and hooks:
            self.check_result(task, change, merged)
        change.facts.update(base=base, head=head, index=index, work=work, merged=merged)
        change.hold(root.folder, merged, base, index)
        change.ref(repo.folder, repo.head(), head, work)
        try:
            change.move_branch(root, branch, base, merged)
        except OrcError as error:
            advice = "Commit, stash or finish what you were doing, then merge again."
            raise OrcError(f"{error}. No branch changed. {advice}") from None
        workspace.checkpoint("merged", change, parent=work)
        task.merged = work
        task.conflict = None
        task.breaks_base = False
        task.resolving = False

    def mergeable(self, name: str) -> Task:
        task = self.store.load(name)
        if not task.origin:
            why = "is already merged" if task.merged else "has no worktree, so nothing to merge"
            raise OrcError(f"{name} {why}. See its changes with: {self.line('diff', name)}")
        return task

    def merge_preview(self, name: str) -> tuple[str, str | None]:
        """What a merge would bring, in words; and those files, for `merge` to `expect`."""
        task = self.mergeable(name)
        workspace = Workspace(task)
        changes = workspace.changes()
        if not changes or changes.merged:
            return f"{name} has nothing that is not already in {task.base_branch}.", None
        lines = [f"Merging {name} into {task.base_branch}: {workspace.standing}"]
        if task.status != "completed":
            lines.append(f"It is {task.status}, not completed.")
        if task.verify:
            lines.append(f"{task.base_branch} changes only if the result passes: {task.verify}")
        lines += workspace.diff(changes, "--stat=72").splitlines()[:-1]
        return "\n".join(lines), changes.end

    def merge(
        self,
        name: str,
        message: str | None = None,
        hooks: bool = True,
        force: bool = False,
        batch: str = "",
        expect: str | None = None,
    ) -> Done:
        with self.lease(name), self.journal.turn():
            task = self.mergeable(name)
            workspace = Workspace(task)
            branch = task.base_branch
            self.refuse_if_open(task)
            self.mend(task)
            root = workspace.repo
            changes = workspace.changes()
            base = root.tip(branch)
            if not changes or not base:
                lost = f"{branch}, where it began, is gone" if branch else "it began on no branch"
                raise OrcError(
                    f"{lost}. Commit in {task.directory}, then merge {task.branch} yourself."
                )
            if expect and root.changes(expect, changes.end):
                raise OrcError(
                    "its files have changed since the preview. Look at it again.", "busy"
                )
            if task.resolving:
                self.refuse_markers(task, base)
                if task.status != "completed" and Repo(task.directory).git("ls-files", "-u"):
                    advice = f"Let it finish: {self.line('resume', name)}"
                    raise OrcError(f"{name}'s agent has conflicts left. {advice}", "conflict")
                self.commit_worktree(task, f"Merge {branch}")
            workspace.refuse_unmergeable(changes)
            if changes.merged or not root.changes(changes.start, changes.end):
                task.merged = workspace.tip()
                self.store.save(task)
                done = Done(f"{name} has nothing that is not already in {branch}.")
            else:
                if not force:
                    self.refuse_undone_work(task, base)
                    self.refuse_markers(task, changes.start)
                done = self.merge_changes(task, changes, message, hooks, batch)
        if task.status != "completed":
            done.message += f" It is still {task.status}."
        self.note(name, done.message)
        return done

    def merge_changes(
        self, task: Task, changes: Changes, message: str | None, hooks: bool, batch: str
    ) -> Done:
        workspace = Workspace(task)
        root = workspace.repo
        left = Repo(task.directory).once_ignored()
        if root.changes(task.snapshot or changes.start, changes.end):
            with self.changing("checkpoint", task.id) as change:  # a hook may rewrite files
                workspace.checkpoint("before merge", change, changes.end)
                self.store.save(task, change)
        try:
            with self.changing("merge", task.id, batch=batch) as change:
                self.build_merge(task, change, message, hooks)
                task.merged_from = changes.start
                self.store.save(task, change)
        except OrcError as error:
            if error.kind in ("conflict", "unchecked"):
                task.breaks_base = error.kind == "unchecked"
                self.store.save(task)
            kind = "conflict" if error.kind in ("conflict", "unchecked") else "busy"
            raise OrcError(f"{task.id} was not merged: {error}", kind) from None
        with contextlib.suppress(OSError, OrcError):
            top = root.checkout_of(task.base_branch or "")
            hook = f"{root.path_of('hooks')}/post-merge"
            if top and os.access(hook, os.X_OK):
                run(hook, "0", directory=top, seconds=None)
        if left:
            names = indented(map(one_line, left[:20]))
            self.notify(
                "These were ignored until a rewind, and are left out;"
                f" `git add` takes one in:{names}"
            )
        return Done(f"Merged {task.id} into {task.base_branch}.", change.id)

    def remove(self, name: str, force: bool, consent: Consent, batch: str = "") -> Done:
        """Its conversations stay with the client, hidden. In a shared folder its files stay too."""
        store = self.store
        with self.lease(name), self.journal.turn():
            try:
                task = store.load(name)
            except OrcError as error:
                if not force:
                    advice = f"To remove it unread: {self.line('rm', name, '--force')}"
                    raise OrcError(f"{error}\n{advice}") from None
                with self.changing("rm", name, batch=batch) as change:
                    change.write(
                        f"{store.folder}/{name}.unreadable.yaml", chunks_of(store.path(name))
                    )
                    store.discard(name, change)
                return Done(
                    f"Removed {name}. Any worktree that it had is left. {self.undo_line(name)}",
                    change.id,
                )
            self.refuse_if_open(task)
            workspace = Workspace(task)
            work = list[str]()
            dropped = dict[str, int]()
            if task.origin:
                self.refuse_if_shared(task)
                work = workspace.unsaved_work()
                if work and not force:
                    raise OrcError(
                        f"{name}'s worktree has work that exists nowhere else:"
                        f"{indented(map(one_line, work[:50]))}\nMerge"
                        f" it: {self.line('merge', name)}"
                        f"\nOr remove it anyway: {self.line('rm', name, '--force')}",
                        "busy",
                    )
                dropped = self.unsaveable(task, force, consent)
                if work:
                    self.mend(task)
            with self.changing("rm", name, batch=batch) as change:
                rescue = self.discard_checkpoints(task, change)
                if work:
                    rescue += self.rescue_work(task, change)
                if task.origin:
                    workspace.stow(change, dropped)
                for session_id in task.conversations:
                    self.keeper.release(AGENTS.of(task, session_id), session_id, change)
                    change.mark("hidden", session_id, timestamp(precise=True))
                store.discard(name, change)
        return Done(
            f"Removed {name}.{self.deleted_note(dropped)} {self.undo_line(name)}{rescue}", change.id
        )

    def rescue(self, task: Task, commit: str, change: Change) -> str:
        """Keep a commit of a task that is being removed, for good. Gives its ref."""
        ref = f"refs/orc/removed/{task.id}-{commit[:8]}"
        change.ref(Workspace(task).repo.folder, ref, None, commit)
        return ref

    def discard_checkpoints(self, task: Task, change: Change) -> str:
        """Gives the way back to those that hold the user's own work."""
        root = Workspace(task).root
        said = ""
        for each in task.checkpoints if root else ():
            change.hold(root or "", each["commit"])
            change.ref(root or "", task.checkpoint_ref(each), each["commit"], None)
            if each.get("foreign") and Repo(root or "").commit_of(each["commit"]):
                ref = self.rescue(task, each["commit"], change)
                said += f"\nYour own changes that a rewind took away are kept at {ref}."
        return said

    def rescue_work(self, task: Task, change: Change) -> str:
        """Keep unmerged work for good. Gives the way back to it."""
        root = Workspace(task).repo
        repo = Repo(task.directory)
        commit = repo.commit_tree(repo.present_tree(), f"{task.id}: removed")
        ref = self.rescue(task, commit, change)
        tip = root.commit_of(task.branch)
        if tip and not root.is_ancestor(tip, commit):  # the worktree had left its branch
            self.rescue(task, tip, change)
        back = shell_line(["git", "branch", f"recovered-{task.id.lower()}", ref], root.folder)
        return f"\nIts work is also kept at {ref}. To get it back as a branch:\n  {back}"

    def refuse_if_shared(self, task: Task) -> None:
        for other in self.store.tasks():
            inside = other.id != task.id and is_within(other.directory, task.directory)
            if inside and other.status != "completed":
                advice = "Finish or remove that first."
                raise OrcError(f"{other.id} works in its worktree. {advice}", "busy")

    def unsaveable(self, task: Task, force: bool, consent: Consent) -> dict[str, int]:
        """The ignored files that would be deleted for good, once that is agreed to."""
        bulky = Workspace(task).bulky_ignored()
        root = Workspace(task).repo.folder
        unique = [
            n
            for n in bulky
            if not force and not Workspace.is_copy_of(f"{task.directory}/{n}", f"{root}/{n}")
        ]
        listed = indented(f"{one_line(name)} ({byte_size(bulky[name])})" for name in unique)
        problem = f"{task.id}'s worktree has ignored files that are too large to save:{listed}"
        if unique and not consent(problem):
            raise OrcError(
                f"{problem}\nMove them away, or delete them for good with --force.", "busy"
            )
        return bulky

    @staticmethod
    def deleted_note(dropped: dict[str, int]) -> str:
        if dropped:
            return f" Too large to save, and deleted: {', '.join(dropped)}."
        return ""

    def is_merged(self, task: Task) -> bool:
        if not task.origin or task.status in ("running", "queued") or not task.base_branch:
            return False
        workspace = Workspace(task)
        tip = workspace.tip()
        by_hand = task.status == "completed" and tip != task.base_commit
        if not tip or not (task.merged or by_hand):
            return False
        return workspace.repo.is_ancestor(tip, task.base_branch) and not workspace.unsaved_work()

    def clean(
        self, name: str, dry_run: bool, force: bool, consent: Consent, batch: str
    ) -> tuple[int, dict[str, int]] | None:
        """Remove a merged task's worktree. Gives its size, and what was too large to save."""
        with self.lease(name), self.journal.turn():
            task = self.store.load(name)
            if not self.is_merged(task):
                return None
            self.refuse_if_open(task)
            self.refuse_if_shared(task)
            Change.refuse_if_used([task.directory], AGENTS.in_use())
            size = folder_size(task.directory)
            dropped = self.unsaveable(task, force, consent)
            if dry_run:
                return size, dropped
            with self.changing("clean", name, batch=batch) as change:
                task.merged = Workspace(task).tip()
                Workspace(task).stow(change, dropped)
                task.directory = task.origin or self.store.root
                task.origin = None
                task.isolated = False
                task.worktree = None
                task.is_set_up = False
                task.checkpoints = [{**each, "cleaned": True} for each in task.checkpoints]
                self.store.save(task, change)
        return size, dropped


# Undo #############################################################################################


class Undo(Writer):
    """Takes entries back. Each reversal says what it will do, and builds it if `proceed` agrees."""

    TASK_OPERATIONS = ("rm", "clean", "rewind", "merge")

    def __init__(self, store: Store, notify: Notify = ignore, prefix: str = "") -> None:
        super().__init__(store, notify, prefix)
        self.problems: list[str] = []
        self.proceed: Callable[[bool], bool] = lambda foreign: True  # hears if later changes go
        self.tips: dict[str, str] = {}  # where branches are once the entries before are undone
        self.library = Library(store.root, everywhere=True)

    def journals(self) -> list[Journal]:
        users = Journal(None, AGENTS, self.notify)
        if users.folder != self.journal.folder:
            return [self.journal, users]
        older = Journal(None, AGENTS)  # outside git, version 1 is in the vault
        older.folder = self.store.vault
        return [users, older]

    def projects_of(self, entry: Entry) -> list[str]:
        """That of what it changed, and that in which the command was given."""
        if entry.journal.folder != data_folder():
            return [self.store.root]
        if "projects" not in entry.facts:  # a repair of version 1
            rows = self.library.with_ids([entry.subject])
            return [Store.around(row.project or "/").root for row in rows]
        return list(strings_in(entry.facts["projects"]))

    def can_undo(self, entry: Entry) -> bool:
        if entry.facts.get("undone") or entry.facts.get("forgotten"):
            return False
        if entry.operation == "repair":
            return "size" in entry.facts or "backup_id" in entry.facts
        if entry.operation in self.TASK_OPERATIONS:
            is_known = task_name(entry.subject) == entry.subject
        else:
            is_known = entry.operation == "import" and "swaps" in entry.facts
        return is_known and self.store.root in self.projects_of(entry)

    def entries(self, subject: str | None = None) -> list[Entry]:
        """What can be undone, the newest first: this project's, and repairs of any project."""
        found = [entry for journal in self.journals() for entry in journal.entries(self.problems)]
        found = sorted(filter(self.can_undo, found), key=lambda entry: entry.name, reverse=True)
        lost = (
            Entry(self.journal, name, {"operation": "lost", "id": name, "batch": "lost"})
            for name in self.store.lost_names()
        )
        return [
            each for each in (*lost, *found) if subject is None or subject in self.names_in(each)
        ]

    def names_in(self, entry: Entry) -> list[str]:
        """Of the task and the conversations that it changed."""
        task = member(entry.facts, "task", str).removeprefix(f"{self.store.root}:")
        return list(
            filter(None, [entry.subject, task, *strings_in(entry.facts.get("conversations"))])
        )

    def describe(self, entry: Entry) -> Json:
        return {
            "id": entry.id,
            "operation": entry.operation,
            "subject": entry.subject,
            "time": member(entry.facts, "time", str) or None,
            "project": next(iter(self.projects_of(entry)), None),
        }

    def title_of(self, entry: Entry) -> str:
        """Of the task or the conversation that it changed, if that can still be told."""
        with contextlib.suppress(OSError, OrcError):
            if entry.operation == "rm":
                return self.earlier(entry).title
            if task_name(entry.subject) == entry.subject:
                return self.store.load(entry.subject).title
            for row in self.library.with_ids([entry.subject]):
                return row.name
        return ""

    def preview(self, entry_id: str) -> tuple[str, bool]:
        """What undoing would do, in words, and whether some of that has changed since."""
        said: list[str] = []
        foreign: list[bool] = []

        def proceed(is_foreign: bool) -> bool:
            foreign.append(is_foreign)
            return False

        Undo(self.store, said.append).undo(None, entry_id, proceed)
        return "\n".join(said), any(foreign)

    def chosen(self, subject: str | None, entry_id: str | None) -> list[Entry]:
        entries = self.entries(subject)
        if entry_id is not None:
            named = next((each for each in entries if each.id == entry_id), None)
            if not named:
                advice = f"See what can be: {orc_line('undo', '--list')}"
                raise OrcError(
                    f"{one_line(entry_id)} cannot be undone, or already is. {advice}", "missing"
                )
            for later in entries[: entries.index(named)]:
                if set(self.names_in(later)) & set(self.names_in(named)):
                    advice = f"Undo that first: {orc_line('undo', later.id)}"
                    raise OrcError(
                        f"the {later.operation} of {later.subject} came later. {advice}", "busy"
                    )
            return [named]
        if subject is None:
            entries = [each for each in entries if self.store.root in self.projects_of(each)]
        if not entries:
            raise OrcError(
                f"there is nothing to undo{f' for {subject}' if subject else ''}.", "missing"
            )
        return [
            each for each in entries if each.facts.get("batch") == entries[0].facts.get("batch")
        ]

    def undo(
        self, subject: str | None, entry_id: str | None, proceed: Callable[[bool], bool]
    ) -> None:
        """That entry; or the latest change to one subject; or the latest command's changes."""
        self.proceed = proceed
        try:
            entries = self.chosen(subject, entry_id)
        finally:
            for problem in self.problems:
                self.notify(problem)
        for entry in entries:
            name = entry.subject
            with contextlib.ExitStack() as held:
                if entry.operation in ("clean", "rewind", "merge") or (
                    entry.operation == "import" and name in self.store.names()
                ):
                    held.enter_context(self.lease(name))
                held.enter_context(
                    self.journal_for(entry).turn(conversations=entry.operation == "import")
                )
                if peek_json(f"{entry.folder}/entry.json", 256 * MB).get("undone"):
                    raise OrcError(f"the {entry.operation} of {name} is already undone.", "missing")
                getattr(self, f"undo_{entry.operation}")(entry)

    def journal_for(self, entry: Entry) -> Journal:
        if entry.operation == "repair":
            return entry.journal
        return self.journal

    def agreed(self, entry: Entry, effect: str, foreign: bool = False) -> bool:
        when = local_time(entry.facts.get("time"))
        self.notify(f"Undoing the {entry.operation} of {entry.subject} ({when}) {effect}")
        return self.proceed(foreign)

    @contextlib.contextmanager
    def undoing(self, entry: Entry) -> Iterator[Change]:
        """A change like any other. The entry's refs stay until it expires."""
        with self.journal_for(entry).change("undo", entry.subject) as change:
            yield change
            facts = {**entry.facts, "undone": timestamp()}
            change.write(f"{entry.folder}/entry.json", json.dumps(facts, indent=1).encode())
        self.store.pulse()
        if entry.operation in ("clean", "rewind", "merge"):
            self.note(entry.subject, f"The {entry.operation} was undone.")

    def earlier(self, entry: Entry) -> Task:
        return self.store.read(entry.subject, f"{entry.folder}/state.yaml")

    def stopped_task(self, entry: Entry) -> Task:
        task = self.store.load(entry.subject)
        self.refuse_if_open(task)
        return task

    def restore_state(self, entry: Entry, present: Task, change: Change) -> None:
        """Checkpoints and costs that came since are not forgotten."""
        task = self.earlier(entry)
        known = {each["number"] for each in task.checkpoints}
        later = [each for each in present.checkpoints if each["number"] not in known]
        if entry.operation == "clean":  # they are of another folder
            later = [{**each, "cleaned": True} for each in later]
        else:
            task.snapshot = entry.commit("files")
            if present.last_activity != task.last_activity:
                task.undone = (
                    "The user took back the rewind, and all since is undone. Check the files."
                )
        task.checkpoints += later
        task.costs = {**task.costs, **present.costs}
        task.speakers = {**task.speakers, **present.speakers}
        task.allow = present.allow
        self.store.save(task, change)

    def revive(self, name: str, source: str, shelf: Shelf, change: Change) -> Task:
        task = Task(name, self.store.root)
        with contextlib.suppress(OrcError):  # it was removed unread
            task = self.store.read(name, f"{source}/state.yaml")
        if self.store.is_vacant(name):
            self.store.revive(name, source, change)
        for session_id in task.conversations:
            self.keeper.take_back(shelf, AGENTS.of(task, session_id), session_id, change)
        return task

    def undo_lost(self, entry: Entry) -> None:
        """A task that went with `.orc/`."""
        name = entry.subject
        self.notify(f"Undoing the deletion of .orc/ brings back {name}.")
        if self.proceed(False):
            with self.changing("undo", name) as change:
                task = self.revive(
                    name, f"{self.store.vault}/tasks/{name}", self.keeper.twins, change
                )
                if is_within(task.directory, self.store.root + WORKTREES):
                    Repo(self.store.root).hide_worktrees()
            self.restore_conversations(task)

    def restore_conversations(self, task: Task) -> None:
        """Resuming does this too, so nothing is lost if it fails."""
        for session_id in task.conversations:
            with contextlib.suppress(OSError, OrcError):
                if not AGENTS.of(task, session_id).find(session_id):
                    self.keeper.restore(AGENTS.of(task, session_id), session_id)

    def undo_rm(self, entry: Entry) -> None:
        worktree = ", with its worktree and branch" if "tip" in entry.facts else ""
        if not self.agreed(entry, f"brings back the task and its log{worktree}."):
            return
        with self.undoing(entry) as change:
            task = self.revive(
                entry.subject, entry.folder, Shelf(f"{entry.folder}/conversations"), change
            )
            root = Workspace(task).root
            if worktree:
                Workspace(task).unstow(entry, change)
            for each in task.checkpoints if root else ():
                change.ref(root or "", task.checkpoint_ref(each), None, each["commit"])
            for session_id in task.conversations:
                change.mark("hidden", session_id, None)
        self.restore_conversations(task)

    def undo_clean(self, entry: Entry) -> None:
        task = self.stopped_task(entry)
        if self.agreed(entry, "brings back its worktree and branch."):
            with self.undoing(entry) as change:
                Workspace(self.earlier(entry)).unstow(entry, change)
                self.restore_state(entry, task, change)

    def undo_rewind(self, entry: Entry) -> None:
        task = self.stopped_task(entry)
        reset = Reset.plan(self.rewindable_checkout(task), entry.commit("files"))
        effect, foreign = self.effect_of(reset, entry.commit("goal") or task.snapshot, "the rewind")
        if self.agreed(entry, effect, foreign):
            with self.undoing(entry) as change:
                Workspace(task).checkpoint("before undo", change, reset.present).update(
                    foreign=foreign
                )
                change.reset(reset, [f"{entry.folder}/files", f"{entry.folder}/filtered"])
                self.restore_state(entry, task, change)

    def refuse_if_built_on(self, entry: Entry, root: Repo, branch: str, tip: str | None) -> None:
        base, merged, work = map(entry.commit, ("base", "merged", "work"))
        if tip == merged and not root.git("branch", "--remotes", "--contains", merged):
            return
        why = "has later commits on top of" if tip != merged else "was pushed with"
        words = ["-m", "1", merged] if merged != work else [f"{base}..{merged}"]
        folder = root.checkout_of(branch) or root.folder
        way = shell_line(["git", "revert", *words], folder)
        if merged == work and root.git("rev-list", "--merges", f"{base}..{merged}"):
            words = ["git", "diff-tree", "-p", "--binary", merged, base]  # no revert can do it
            way = f"{shell_line(words, folder)} | git apply --3way"
        raise OrcError(
            f"{branch} {why} {entry.subject}'s merge, so it is not rewritten. To take the changes"
            f" out, run on {branch}:\n  {way}",
            "busy",
        )

    def undo_merge(self, entry: Entry) -> None:
        task = self.stopped_task(entry)
        workspace = Workspace(task)
        branch = task.base_branch or ""
        root = workspace.repo
        repo = workspace.checkout if task.origin else None
        base, merged, work, head = map(entry.commit, ("base", "merged", "work", "head"))
        tip = self.tips.get(branch) or root.tip(branch)
        is_in = bool(merged and tip and root.is_ancestor(merged, tip))
        effect = f"marks it as not merged; {branch} stays."
        if is_in:
            self.refuse_if_built_on(entry, root, branch, tip)
            self.tips[branch] = base
            lines = (f"{letter} {one_line(name)}" for letter, name in root.changes(merged, base))
            effect = f"moves {branch} back to {base[:8]}:{indented(lines)}"
        if not self.agreed(entry, effect):
            return
        with self.undoing(entry) as change:
            if is_in:
                change.move_branch(root, branch, merged, base, [f"{entry.folder}/files"])
            parent = "HEAD"
            if repo and repo.commit_of("HEAD") == work:
                with repo.spare_index() as spare:
                    if not spare.run("diff-index", "--cached", "--quiet", work).status:
                        spare.git("reset", "--quiet", entry.commit("index"), "--", ".")
                        change.adopt_index(spare)
                        change.ref(repo.folder, repo.head(), work, head)
                        parent = head
            earlier = self.earlier(entry)
            task.merged = earlier.merged
            task.merged_from = earlier.merged_from
            workspace.checkpoint("merge undone", change, parent=parent)
            self.store.save(task, change)

    def undo_repair(self, entry: Entry) -> None:
        row = self.library.find(entry.subject)
        agent = AGENTS[row.agent]
        keeper = Keeper.of(row)
        agent.refuse_if_open(row.id)
        ref = keeper.restore(agent, row.id)
        if not ref:
            raise OrcError(f"the conversation {row.id} is gone.", "missing")
        agent.unrepair(ref, entry, None)
        if self.agreed(entry, "puts back what it replaced."):
            with self.undoing(entry) as change:
                agent.unrepair(ref, entry, change)
                keeper.follow(agent, row.id, ref.location, change)

    def changed_since(self, entry: Entry) -> list[str]:
        """What an import put there, and has changed."""
        paths = []
        for swap in entry.steps("swaps"):
            path = entry.absolute(swap["path"])
            stamp = stamp_of(path)
            is_ours = is_within(path, self.store.vault) or is_within(path, self.store.folder)
            if swap["made"] and stamp and list(stamp[SIZE:CHANGED]) != swap["made"] and not is_ours:
                paths.append(path)
        top = entry.absolute(member(entry.facts, "worktree", str))
        if top and not Place.of(top).problem:
            repo = Repo(top)
            paths += [
                f"{top}/{name}"
                for name in sorted(repo.changed(entry.commit("files"), repo.present_tree()))
            ]
        return paths

    def undo_import(self, entry: Entry) -> None:
        agent = AGENTS.named("agent", entry.facts.get("agent"))
        conversations = list(strings_in(entry.facts.get("conversations")))
        for session_id in conversations:
            agent.refuse_if_open(session_id)
        changed = self.changed_since(entry)
        effect = "takes out what it brought, and puts back what it replaced."
        if changed:
            effect += f" These changed since:{indented(map(one_line, changed[:50]))}"
        if not self.agreed(entry, effect, bool(changed)):
            return
        with self.undoing(entry) as change:
            change.reverse(entry)
            for session_id in conversations:
                agent.unplace(entry, session_id, change)


# Project ##########################################################################################


class Step(Record):
    """Something to do next. A screen offers its `action` where a listing prints its command."""

    LABELS: ClassVar[dict[str, str]] = {
        "allow": "Allow",
        "answer": "Answer",
        "diff": "Review",
        "dispatch": "Start the queue",
        "follow": "Follow",
        "follow-up": "Follow up",
        "jump": "Jump",
        "merge": "Review",
        "resolve": "Resolve",
        "resume": "Resume",
        "rm": "Remove",
        "run": "Run",
    }

    command: str
    purpose: str
    action: str = ""

    @property
    def label(self) -> str:
        return self.LABELS[self.action]

    def to_json(self) -> Json:
        return {**vars(self), "label": self.label}


class Project(Writer):
    """A project's tasks. The command line, the selector and the page all act through this."""

    @classmethod
    def of(cls, library: Library, row: Session, notify: Notify = ignore) -> Project:
        """That of a task's row, as seen from where the library is."""
        prefix = library.handles([row])[0].removesuffix(row.id)
        return cls(Store(row.project or ""), notify, prefix)

    @property
    def files(self) -> FileActions:
        return FileActions(self.store, self.notify, self.prefix)

    @property
    def history(self) -> Undo:
        return Undo(self.store, self.notify, self.prefix)

    @staticmethod
    def recover_all(here: str, notify: Notify) -> None:
        """Before any command: finish or roll back what was cut short, in any project."""
        roots: list[str | None] = [None, Place.of(here).root]
        with contextlib.suppress(OSError, OrcError):
            roots += Marks.table("projects")
        for root in dict.fromkeys(roots):
            try:
                Journal(root, AGENTS, notify).recover()
            except (OSError, OrcError) as error:
                notify(f"A change was interrupted, and cannot be finished yet. {explain(error)}")

    def register(self, task: Task) -> Task:
        """Give a task its number and its first state."""
        task.id = self.store.take_name()
        task.created_at = timestamp()
        task.phase = task.phases[0]
        if task.isolated and not task.worktree:
            task.name_worktree()
        self.store.save(task)
        with contextlib.suppress(OSError, OrcError):  # only other projects' commands need it
            Marks.set("projects", self.store.root, "tasks")
        return task

    @staticmethod
    def defaults(directory: str) -> Json:
        """For a new task there."""
        defaults = Repo(directory).settings()
        if not Place.of(directory).root:
            defaults.pop("worktree", None)
        return defaults

    def create(self, here: str, options: Json) -> tuple[Project, Task]:
        """`options` has `title`, `directory`, `spec`, `worktree` and the fields that are options.

        Paths start `here`. A task in another repository is filed there: its project is given too.
        """

        def path_of(text: str) -> str:
            return real_path(os.path.join(here, os.path.expanduser(text)))

        task = Task("", path_of(As.option("directory", As.path, options.get("directory") or "")))
        task.title = As.message("title", options.get("title"))
        if not os.path.isdir(task.directory):
            raise OrcError(f"{task.directory} is not a directory. Create it, or name another.")
        root = Place.of(task.directory).root
        defaults = self.defaults(task.directory)
        project = self
        if root and root != self.store.root:
            project = Project(Store(root), self.notify, f"{root}:")
        checks = {name: each.check for name, each in Task.fields("option").items()}
        for name, check in {**checks, "allow": As.new_tools, "worktree": As.flag}.items():
            label = name
            value = options.get(name)
            if value is None:
                label = f"git config orc.{name}"
                value = defaults.get(name)
            if value not in (None, ""):
                setattr(
                    task, "isolated" if name == "worktree" else name, As.option(label, check, value)
                )
        label = "agent" if options.get("agent") else "git config orc.agent"
        names = str(options.get("agent") or defaults.get("agent") or AGENTS.usual().name)
        agents = list(dict.fromkeys(AGENTS.named(label, name) for name in names.split(",")))
        if agents != [AGENTS.default]:
            task.agents = [agent.name for agent in agents]
            task.agent = task.agents[0]
            self.refuse_unhonoured(task, agents)
            for agent in agents:
                agent.executable()
                if agent.confinement:
                    self.notify(agent.confinement)
        if task.isolated and not root:
            advice = "Run `git init` and commit there, or do without a worktree."
            raise OrcError(
                f"a worktree needs a git repository, and {task.directory} is in none. {advice}"
            )
        if task.isolated and find_program("git") and not Repo(task.directory).commit_of("HEAD"):
            advice = "Commit there first, or do without a worktree."
            raise OrcError(f"a worktree starts from a commit, and {root} has none. {advice}")
        for path in map(path_of, As.option("spec", As.several(As.path), options.get("spec") or [])):
            if not os.path.isfile(path):
                raise OrcError(f"the spec file {path} was not found. Check its path.")
            read_text(path, Prompts.SPEC_LIMIT)
            task.specs.append(project.store.relative(path))
        UserCommands(project.store, task).accept()
        return project, project.register(task)

    def adopt_orbital(self, row: Session) -> str:
        """The task for one of orbital's sessions, made on first use."""
        store = self.store
        home = row.project or ""
        store.create()
        with locked(f"{store.folder}/import.lock"):
            for task in store.tasks():
                if task.imported_from == row.id:
                    return task.id
            task = Task("", row.directory or home)
            task.title = f"{row.name}: {', '.join(row.specs)}" if row.specs else row.name
            task.imported_from = row.id
            task.adopt_latest = True
            task.weight = "trivial"
            task.specs = [store.relative(os.path.join(home, name)) for name in row.specs]
            if row.source.endswith(Orbital.WORKTREES):
                repo = Repo(task.directory)
                task.isolated = True
                task.origin = home
                task.branch = repo.branch()
                task.worktree = re.sub(r"^\W+|[/\0]", "", row.worktree or "") or None
                with contextlib.suppress(ValueError):
                    task.branch = task.branch or As.branch(row.branch or "")
                    task.base_branch = As.branch(Orbital(home).base_branch(row))
                    task.base_commit = repo.ask("merge-base", task.base_branch, "HEAD")
            return self.register(task).id

    def bring_back(self, task: Task, notify: Notify | None = None) -> Ref | None:
        """The task's conversation, put back if its client has deleted it."""
        if not task.session_id:
            return None
        return self.keeper.restore(AGENTS.of(task), task.session_id, notify or self.notify)

    def plan_adoption(self, task: Task, notify: Notify) -> None:
        """With no stored id, take the folder's latest conversation, unless it is someone else's."""
        latest = AGENTS.of(task).latest_in(task.folder)
        owner = next((t.id for t in self.store.tasks() if latest in t.conversations), task.id)
        pid = AGENTS.of(task).open_in(latest)
        task.briefed = False
        if pid or owner != task.id:
            why = f"belongs to {owner}" if owner != task.id else f"is running (pid {pid})"
            notify(f"No conversation id is stored, and the latest one here {why}. Starting fresh.")
            task.adopt_latest = False
        else:
            notify("No conversation id is stored; using --continue, the latest one in its folder.")

    def settle_conversation(
        self, task: Task, notify: Notify, if_lost: Callable[[Task], str], proceed: Proceed
    ) -> None:
        """Make sure that the task has a conversation to go on in, or an id for a new one."""
        ref = self.bring_back(task, notify)
        summary = ref and AGENTS.of(task).summary(ref)
        spoken_since = summary and summary.updated_at[:19] > (task.last_activity or "9")[:19]
        if task.phase in task.finished and (task.pending or spoken_since):
            task.finished.remove(task.phase)  # the phase has something new to take in
        if ref or task.phase in task.finished:
            return
        if task.session_id and task.briefed:
            choice = if_lost(task)
            lost = f"Session {task.session_id} not found or expired."
            if choice == "rewind":
                self.rewind_to_latest(task, notify, proceed)
            elif choice == "ask":
                raise OrcError(lost, "lost")
            elif choice == "cancel":
                raise OrcError("cancelled", "cancelled")
            notify(f"{lost} Starting fresh from {task.phase} phase...")
        elif task.adopt_latest and not task.awaits_worktree:
            self.plan_adoption(task, notify)
            if task.adopt_latest:
                return
        if task.phase not in task.finished:
            task.start_afresh()

    def rewind_to_latest(self, task: Task, notify: Notify, proceed: Proceed) -> None:
        own = [each for each in task.rewindable if not each["label"].startswith("before ")]
        if not own:
            raise OrcError(f"{task.id} has no checkpoint to rewind to. Start fresh instead.")
        actions = FileActions(self.store, notify, self.prefix)
        notify(actions.rewind(task, str(own[-1]["number"]), proceed).message)
        task.undone = None  # a new conversation remembers nothing
        if task.phase in task.finished and task.pending:
            task.finished.remove(task.phase)

    def apply_options(self, task: Task, options: Json, notify: Notify) -> None:
        if options.get("message") is not None:
            task.tell(As.message("message", options["message"]))
        elif task.status == "completed" and not (
            options.get("allow") or options.get("accept") or options.get("verify") is not None
        ):
            follow_up = self.line("resume", task.id, "--message", "TEXT")
            raise OrcError(f"{task.id} is completed. Send it a follow-up: {follow_up}")
        granted = As.option("allow", As.new_tools, options.get("allow") or [])
        if granted and task.briefed and task.session_id:
            task.tell(f"These are allowed now, so try again what was denied: {', '.join(granted)}")
        task.allow = list(dict.fromkeys(task.allow + granted))
        task.needs = []
        task.needs_exactly = []
        if options.get("budget") is not None:
            task.budget = As.option("budget", As.positive_amount, options["budget"])
            task.budget_from = task.cost
        elif task.budget_left <= 0 and not options.get("queued"):
            task.budget_from = task.cost
            notify(f"The budget was spent; granting another ${task.budget:g}.")
        self.refuse_unhonoured(task, [*AGENTS.order(task), self.chosen_agent(task, options)])
        if options.get("verify") is not None:
            were_accepted = UserCommands(self.store, task).are_accepted()
            task.verify = As.option("verify", As.command, options["verify"]) or None
            task.passed = False
            for checkpoint in task.checkpoints:
                checkpoint.pop("passed", None)
            if were_accepted:  # a takeover comes here before its commands are looked at
                UserCommands(self.store, task).accept()
        if options.get("no_worktree"):
            if task.origin:
                raise OrcError(f"{task.id} already has its worktree. Run it without --no-worktree.")
            task.isolated = False
            task.worktree = None
            task.base_commit = None

    def offer_text(self, task: Task) -> str:
        listed = indented(
            f"{name}: {one_line(', '.join(each))}" for name, each in task.offered.items()
        )
        line = self.line("resume", task.id, "--accept")
        return f"{task.id} came with these, which are not in force:{listed}\nTo accept them: {line}"

    def accept_offer(self, task: Task) -> None:
        for name, each in Task.fields("offered").items():
            if task.offered.get(name):
                value = task.offered[name] if name == "allow" else task.offered[name][0]
                setattr(task, name, As.option(name, each.check, value))
        task.offered = {}
        UserCommands(self.store, task).accept()

    @staticmethod
    def chosen_agent(task: Task, options: Json) -> Agent:
        if options.get("agent"):
            return AGENTS.named("agent", options["agent"])
        return AGENTS.of(task)

    @staticmethod
    def refuse_unhonoured(task: Task, agents: Iterable[Agent]) -> None:
        """An option that one of them would pass over."""
        asked = {}
        if task.budget:
            asked["cost"] = "budget"
        if task.permission_mode != Task.fields()["permission_mode"].default:
            asked["mode"] = "permission-mode"
        for agent in agents:
            for option in (name for need, name in asked.items() if need not in agent.can):
                advice = "Leave it out, or choose another agent."
                raise OrcError(f"{agent.label} cannot honour --{option}. {advice}", "usage")

    def check_takeover(self, name: str, options: Json) -> None:
        """Refuse now, while the runner works on, what `begin` would refuse once it is stopped."""
        task = self.store.load(name)
        self.chosen_agent(task, options).driver().refuse_if_unfit()
        self.apply_options(task, options, ignore)

    def point_out_rivals(self, task: Task, notify: Notify) -> None:
        for name in filter(self.store.has_runner, self.store.names()):
            with contextlib.suppress(OSError, OrcError):
                if Workspace(self.store.read(name)).shared_folder == Workspace(task).shared_folder:
                    notify(
                        f"{name} is running in the same folder, so their changes will mix."
                        " A task made with --worktree has a folder of its own."
                    )

    def logging(self, name: str) -> Notify:
        """Its notices go into the task's log too."""

        def notify(text: str) -> None:
            self.store.log(name, "notice", text)
            self.notify(text)

        return notify

    def begin(
        self,
        lease: Lease,
        options: Json,
        if_lost: Callable[[Task], str] = lambda task: "fresh",
        proceed: Proceed = lambda foreign, reset: True,
    ) -> Task:
        """Check everything, then mark the task as running. The caller then runs or detaches it.

        `options` may have `queued`, and the options of `orc run` and `orc resume`.
        `if_lost` answers fresh, rewind, cancel or ask when the conversation is gone.
        """
        store = self.store
        task = self.store.load(lease.name)
        notify = self.logging(lease.name)
        agent = self.chosen_agent(task, options)
        agent.driver().refuse_if_unfit()
        self.refuse_if_open(task)
        if options.get("accept"):
            self.accept_offer(task)
        if task.offered:
            notify(self.offer_text(task))
        commands = UserCommands(store, task)
        if not commands.are_accepted():
            listed = indented(commands.lines())
            line = self.line("resume", task.id, "--accept")
            raise OrcError(
                f"{task.id} has commands that you did not give orc:{listed}\nTo run them: {line}"
            )
        for remark in task.remarks:
            notify(remark)
        self.apply_options(task, options, notify)
        if task.merged and task.branch and not task.origin:
            notify(f"Its worktree was removed after the merge, so it goes on in {task.directory}.")
            task.branch = None
        self.mend(task, notify)
        if not task.isolated:
            self.point_out_rivals(task, notify)
        self.settle_conversation(task, notify, if_lost, proceed)
        if agent is not AGENTS.of(task):
            self.keeper.hand_over(task, agent)
            notify(f"{agent.label} takes over. {agent.confinement}".strip())
        if not options.get("queued"):
            task.queue_order = None
            task.limits = {}  # the person may know better
        task.conflict = None
        task.breaks_base = False
        task.move_to("running")
        lease.label("runner")
        store.save(task)
        store.log(task.id, "status", status="running")
        return task

    def start(
        self,
        name: str,
        options: Json,
        if_lost: str = "ask",
        grace: float | None = None,
        merge: Json | None = None,
    ) -> None:
        """In the background. With `grace` it is taken over; with `merge`, merged at its end."""
        with Project(self.store, self.logging(name)).lease(name, grace, Lease.TAKEN_OVER) as lease:
            self.begin(lease, options, lambda task: if_lost)
            lease.detach(merge)

    def resolve(self, name: str, merge: Json, run: Callable[[Json], Any] | None = None) -> Done:
        """Merge it with those options, once its agent has mended what is in the way.

        `run` runs the task with some options. Without it, all that goes on in the background.
        """
        try:
            return self.files.merge(name, **merge)
        except OrcError as error:
            if error.kind != "conflict":
                raise
            conflicts = self.files.bring_base(name)
            options = {"message": Prompts(self.store.load(name)).resolution(conflicts, str(error))}
        merge = {**merge, "expect": None}
        if not run:
            Project(self.store).start(name, options, "fresh", merge=merge)
            return Done(f"{name}'s agent is mending it. It is merged once it is completed.")
        run(options)
        return self.merge_resolved(name, merge)

    def merge_resolved(self, name: str, merge: Json) -> Done:
        if self.store.load(name).status != "completed":
            again = self.line("merge", name)
            raise OrcError(f"{name} was not merged. Once it is completed: {again}", "busy")
        return self.files.merge(name, **merge)

    def dispatch(self, *flags: str) -> int:
        """Work through the queue in the background. Gives that process's pid."""
        store = self.store
        return spawn_self(["queue", "run", *flags], store.root, f"{store.folder}/queue.log")

    def pause(self, name: str, seconds: float = Lease.PAUSE_SECONDS) -> Task:
        """Returns once the task is saved. One that finishes first stays finished."""
        stoppable = ("running", "queued", "interrupted", "paused")
        active = self.store.holder(name).get("role") in (
            "edit",
            "runner",
        )  # an edit may be a run's start
        if self.store.is_notifying(name) and not active:
            self.store.request_stop(name, "paused", 0)
            wait_until(lambda: not self.store.is_notifying(name), 10)
            return self.store.load(name)
        task = self.store.load(name)
        if not active and task.status not in stoppable:
            raise OrcError(f"{name} is not running; it is {task.status}.", "busy")
        if task.status == "paused" and not active:
            return task
        with self.lease(name, seconds):
            task = self.store.load(name)
            if task.status in ("queued", "interrupted"):
                if task.status == "interrupted":
                    Workspace(task).checkpoint("paused")
                self.set_aside(task)
        return task

    def set_aside(self, task: Task) -> None:
        task.move_to("paused" if task.session_id else "created")
        self.store.save(task)
        self.store.log(task.id, "status", status=task.status, cost=task.cost)

    def enqueue(self, name: str, message: Any = None) -> Task:
        with self.editing(name) as task:
            if message is not None:
                task.tell(As.message("message", message))
            if task.status == "completed":
                raise OrcError(f"{name} is completed, so there is nothing to queue.")
            if task.status != "queued":
                if task.budget_left <= 0:
                    task.budget_from = task.cost
                task.move_to("queued")
                task.queue_order = time.time_ns()
                self.store.log(name, "status", status="queued")
        return task

    def dequeue(self, name: str) -> None:
        with self.editing(name) as task:
            if task.status != "queued" and not task.queue_order:
                raise OrcError(f"{name} is not in the queue; it is {task.status}.")
            self.set_aside(task)

    def prepare_for_person(self, task: Task) -> None:
        """Its worktree and set-up, as before a first turn."""

        def show(event: Json) -> None:
            self.notify(event["text"])

        runner = Runner(self.store, task, show)
        try:
            stop = runner.prepare_folder(by_client=False)
        finally:
            self.store.save(task)
        if stop:
            raise OrcError(stop.reason or "its set-up was stopped.")
        if not task.rewindable:
            runner.checkpoint("start")
        task.start_afresh()
        task.last_activity = timestamp()
        self.set_aside(task)

    def attach(self, name: str, grace: float | None, begins: bool = False) -> Task:
        """Open the task's conversation in its interactive client, as its only writer."""
        store = self.store
        AGENTS.of(store.load(name)).executable()  # which says if the client is missing
        with self.lease(name, grace) as lease:
            task = store.load(name)
            driver = AGENTS.of(task).driver()
            self.refuse_if_open(task)
            self.mend(task)
            resuming = bool(self.bring_back(task))
            if begins:
                self.prepare_for_person(task)
            elif not resuming:
                raise OrcError(
                    f"{name} has no conversation to open. Start one: {self.line('run', name)}"
                )
            if task.status in ("queued", "interrupted"):
                self.set_aside(task)
            lease.label("attach")
            store.log(name, "notice", f"Opened in interactive {AGENTS.of(task).label}.")
            with handling_signals(ignore):  # they are the client's to handle; we have yet to save
                for session_id in driver.attach(
                    Call(task, f"{store.tasks_folder}/{name}", "", resuming)
                ):
                    if begins and "preset_id" not in AGENTS.of(task).can:
                        task.drop_unused_conversation()
                        begins = False
                    self.keeper.hold(AGENTS.of(task), task.session_id or "")
                    task.use_conversation(session_id, briefed=False)
                    self.logging(name)(f"Its conversation is now {session_id}.")
                store.save(task)
                self.keeper.hold(AGENTS.of(task), task.session_id or "")
                Workspace(task).checkpoint("attached")
                store.save(task)
        return task

    def client_line(self, task: Task) -> str | None:
        if not task.session_id or Workspace(task).problem:
            return None
        return Launch(
            AGENTS.of(task),
            task.folder,
            AGENTS.of(task).resume_words(task.session_id, task.folder, False),
        ).line

    def next_steps(self, workspace: Workspace) -> list[Step]:
        """What makes sense now. The first is the task's next step, wherever that is shown."""
        task = workspace.task

        def step(purpose: str, verb: str, *words: str, action: str = "") -> Step:
            return Step(self.line(verb, task.id, *words), purpose, action or verb)

        def resolve(purpose: str) -> Step:
            return step(purpose, "merge", "--resolve", action="resolve")

        if task.status == "running":
            follow = step("Follow", "log", "-f", action="follow")
            return [follow, step("Pause", "pause"), step("Step in", "attach")]
        if task.status == "created":
            return [step("Start it now", "run")]
        if task.status == "queued":
            start = orc_line("queue", "run", directory=self.store.root if self.prefix else None)
            return [Step(start, "Work through the queue", "dispatch"), step("Start it now", "run")]
        is_done = task.status == "completed"
        steps = []
        if is_done and task.origin and not task.merged:
            conflict = workspace.conflict_line()
            if conflict:
                steps.append(resolve("Have its agent resolve the conflict"))
                steps.append(Step(conflict, "Or resolve it yourself, then merge it"))
            elif task.breaks_base:
                steps.append(resolve("Have its agent mend the failed check"))
            elif workspace.size:
                steps.append(step("Merge it", "merge"))
            else:
                steps.append(step("Remove it: it has nothing to merge", "rm"))
        if is_done and task.checkpoints:
            steps.append(step("See what changed", "diff"))
        resume = step("Follow up" if is_done else "Continue in orc", "resume", *task.resume_flags)
        if task.needs:
            resume.action = "allow"
        elif task.is_asking:
            resume.action = "answer"
        elif is_done:
            resume.action = "follow-up"
        if "Bash" in task.needs:
            resume.purpose += " (Bash permits every command)"
        steps.insert(0 if task.needs else len(steps), resume)
        line = self.client_line(task)
        if line and (task.briefed or AGENTS.of(task).find(task.session_id or "")):
            steps.append(Step(line, f"Direct {AGENTS.of(task).label.split()[0]} session"))
        return steps

    def describe(self, task: Task) -> Json:
        """The object of `orc show --json` and of the HTTP API."""
        workspace = Workspace(task)
        return {
            "task_id": task.id,
            **{name: getattr(task, name) for name in Task.fields("shown")},
            "directory": task.folder,
            "agent": AGENTS.of(task).name,
            "verified": workspace.is_verified if task.verify else None,
            "changed_since_check": task.passed and not workspace.is_verified,
            "summary": task.closing_summary,
            "cost_usd": AGENTS.cost_of(task),
            "budget_usd": task.budget,
            "spec_files": task.specs,
            "phases": task.phases,
            "finished_phases": task.phases if task.status == "completed" else task.finished,
            "checkpoints": [
                {**each, "name": task.checkpoint_name(each)} for each in task.checkpoints
            ],
            "merged": task.is_merged,
            "problem": workspace.problem,
            "is_asking": task.is_asking,
            "grants": task.grants,
            "next": self.next_steps(workspace)[0].to_json(),
            "commands": {
                "orc": self.line("resume", task.id),
                AGENTS.of(task).name: self.client_line(task),
            },
        }

    def describe_session(self, task: Task) -> Json:
        """The object of `orc session --json`. Its commands work, since it puts the file back."""
        agent = AGENTS.of(task)
        line = None
        if task.session_id:
            line = shell_line(
                [agent.name, *agent.resume_words(task.session_id, task.folder, False)]
            )
            if task.status != "running":
                self.bring_back(task)
        return {
            "task_id": task.id,
            "session_id": task.session_id,
            "status": task.status,
            "phase": task.phase,
            "paused_at": task.paused_at,
            "resume_commands": {"orc": f"orc resume {task.id}", agent.name: line},
        }


# Queue ############################################################################################


class Watcher:
    """A store's tasks, read again only when their files change. Cheap enough to poll."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.tasks: dict[str, Task] = {}
        self.errors: dict[str, str] = {}  # of those that cannot be read
        self.stamps: dict[str, Stamp] = {}
        self.pulse: int | None = None
        self.next_scan = self.next_probe = 0.0

    def poll(self, *, thorough: bool = False) -> set[str]:
        """The ids of the tasks that have changed or gone since the last call."""
        now = time.monotonic()
        changed = set()
        try:
            pulse = os.stat(self.store.tasks_folder).st_mtime_ns
        except OSError:
            pulse = 0
        if thorough or pulse != self.pulse or now >= self.next_scan:  # hand edits give no pulse
            self.pulse = pulse
            self.next_scan = now + 3
            stamps = {}
            for name in list_folder(self.store.tasks_folder):
                with contextlib.suppress(OSError):
                    stamps[name] = file_stamp(os.stat(self.store.path(name)))
            changed = {n for n in {*stamps, *self.stamps} if stamps.get(n) != self.stamps.get(n)}
            self.stamps = stamps
        if thorough or now >= self.next_probe:  # nor does a runner's death
            self.next_probe = now + 0.5
            running = (name for name, task in self.tasks.items() if task.status == "running")
            changed |= {name for name in running if not self.store.has_runner(name)}
        for name in changed:
            self.tasks.pop(name, None)
            self.errors.pop(name, None)
            try:
                if task_name(name) == name:
                    self.tasks[name] = self.store.load(name)
            except (OSError, OrcError) as error:
                if not isinstance(error, FileNotFoundError):
                    self.errors[name] = explain(error)
        return changed


class Dispatcher:
    """Starts queued tasks. It keeps no state that matters, so any number may run, or be killed."""

    def __init__(self, store: Store, parallel: int, slice_seconds: float | None = None) -> None:
        self.store = store
        self.parallel = parallel
        self.slice_seconds = slice_seconds
        self.watcher = Watcher(store)
        self.crashes: dict[str, int] = {}

    @staticmethod
    def ordered(tasks: Iterable[Task]) -> list[Task]:
        """The tasks that wait or that a dispatcher started, first in first."""
        members = [task for task in tasks if task.status == "queued" or task.queue_order]
        live = [task for task in members if task.status in ("queued", "running", "interrupted")]
        return sorted(live, key=lambda task: task.queue_order or 0)

    def queue(self) -> list[Task]:
        return self.ordered(self.watcher.tasks.values())

    def held_until(self, task: Task) -> str:
        """A usage limit is an account's, so it holds every task that has no other agent."""
        ends = dict.fromkeys(AGENTS.by_name, "")
        for each in self.queue():
            own = {each.agent or AGENTS.default.name: each.not_before or "", **each.limits}
            for name in own.keys() & ends.keys():
                ends[name] = max(ends[name], own[name])
        return min(
            ends.get(name, "") for name in task.agents or [task.agent or AGENTS.default.name]
        )

    def startable(self) -> list[Task]:
        now = timestamp()
        waiting = [task for task in self.queue() if task.status != "running"]
        if not any(task.not_before or task.limits for task in self.queue()):
            return waiting
        return [task for task in waiting if self.held_until(task) <= now]

    def resumes_at(self) -> str | None:
        """When the first task can go on, if all that wait are held by usage limits."""
        if self.startable():
            return None
        return min(
            (self.held_until(t) for t in self.queue() if t.status != "running"), default=None
        )

    def step(self) -> None:
        self.watcher.poll()
        if not self.startable():
            return
        turn = try_lock(f"{self.store.folder}/queue.lock")  # the choice and the claim are one step
        if turn is None:
            return
        try:
            self.watcher.poll(thorough=True)
            self.fill_slots()
        finally:
            os.close(turn)

    def fill_slots(self) -> None:
        running = [task for task in self.watcher.tasks.values() if task.status == "running"]
        for task in self.startable():
            folder = Workspace(task).shared_folder
            rivals = [
                other for other in running if folder and Workspace(other).shared_folder == folder
            ]
            ours = [other for other in running if other.queue_order]
            if rivals or len(ours) >= self.parallel:
                ended = self.end_slice([other for other in rivals or ours if other.queue_order])
                if ended or not rivals:
                    return
            elif AGENTS.by_name.get(task.agent or "", AGENTS.default).open_in(task.session_id) in (
                None,
                self.store.stray_client(task.id),
            ):
                running += self.start(task.id)

    def end_slice(self, candidates: list[Task]) -> bool:
        """Ask the one that has run longest to make way, if its time is up."""
        if not self.slice_seconds or not candidates:
            return False
        # The lease is labelled as its runner starts.
        starts = {
            task.id: os.path.getmtime(self.store.path(task.id, "lease")) for task in candidates
        }
        name = min(starts, key=starts.__getitem__)
        began = starts[name]
        if time.time() - began < self.slice_seconds:
            return False
        client = self.store.path(name, "client.lease")
        if not os.path.exists(client) or os.path.getmtime(client) < began:
            return False  # however short the slice, it gets to call the client once
        if not os.path.exists(self.store.path(name, "stop")):
            reason = "Its time slice ended while others waited."
            self.store.request_stop(
                name, "queued", 10 * Lease.PAUSE_SECONDS, yields=True, reason=reason
            )
        return True

    def count_crash(self, name: str) -> None:
        self.crashes[name] = self.crashes.get(name, 0) + 1
        if self.crashes[name] > 3:
            del self.crashes[name]
            raise OrcError(f"Its runner keeps dying. See {self.store.path(name, 'runner.log')}")

    def start(self, name: str) -> list[Task]:
        """The task, if it was started."""
        store = self.store
        if store.holder(name):
            return []
        project = Project(store)
        with contextlib.suppress(OrcError), Project(store, project.logging(name)).lease(
            name
        ) as lease:
            task = store.load(name)
            if not self.ordered([task]):
                return []
            try:
                if task.status == "interrupted":
                    self.count_crash(name)
                if not task.queue_order:  # queued by hand, in its state file
                    task.queue_order = time.time_ns()
                    store.save(task)
                started = project.begin(lease, {"queued": True})
                lease.detach()
                return [started]
            except (OSError, OrcError) as error:
                if not task.session_id and not task.adopt_latest:  # or it would seem to have run
                    task.start_afresh()
                task.move_to("failed", explain(error))
                store.save(task)
                store.log(name, "status", task.reason or "", status="failed", cost=task.cost)
                if task.notify:
                    spawn_self(["_notify", store.root, name], "/", store.path(name, "runner.log"))
        return []

    def suspend_all(self, seconds: float) -> list[str]:
        """Ask every task that the queue runs to stop and keep its place. Gives their ids."""
        self.watcher.poll(thorough=True)
        names = [task.id for task in self.queue() if task.status == "running"]
        for name in names:
            self.store.request_stop(name, "queued", seconds, reason="The queue was stopped.")
        return names


# ==== The Carry room ==============================================================================

# Archives #########################################################################################


class Bounded:
    """A stream that refuses any one large read, which only a false header could ask for."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        self.left = 0

    def read(self, size: int) -> bytes:
        data = self.stream.read(size)
        self.left -= len(data)
        if self.left < 0:
            raise Archive.bad("it has more in it than its entries declare")
        return data


class Archive:
    """What an unpacked archive holds, with every value checked."""

    VERSION = 1
    ENDING = ".orc.tar.gz"
    MOST_BYTES = 2048 * MB  # unpacked
    MOST_FILES = 50_000
    NAMES = r"manifest\.json|work\.bundle|task/(?:state\.yaml|events\.jsonl)|conversations/.+"

    @staticmethod
    def bad(cause: str) -> OrcError:
        return OrcError(
            f"the archive is refused, and nothing was written: {cause}. Export it again."
        )

    @classmethod
    def pack(cls, folder: str, output: IO[bytes]) -> None:
        """A tar.gz, with its manifest first."""
        import gzip
        import tarfile

        if folder_size(folder) > cls.MOST_BYTES:
            advice = "Push the repository's commits, or move large files away."
            raise OrcError(f"it is over the limit of {cls.MOST_BYTES // MB:,} MB. {advice}")
        with gzip.GzipFile("", "wb", 6, output) as packed, tarfile.open(
            None, "w|", packed
        ) as archive:
            for path in files_under(folder):
                entry = tarfile.TarInfo(os.path.relpath(path, folder))
                entry.size = os.path.getsize(path)
                entry.mode = 0o600
                entry.mtime = int(time.time())
                with open(path, "rb") as file:
                    archive.addfile(entry, file)

    @staticmethod
    def within_limits(name: str, file: IO[bytes]) -> Iterator[bytes]:
        """A record has to be held whole to be read: a line, or all of a JSON document."""
        length = 0
        for chunk in iter(functools.partial(file.read, MB), b""):
            if name.endswith(".jsonl") and length + len(chunk.partition(b"\n")[0]) > LINE_LIMIT:
                raise Archive.bad(
                    f"{one_line(name)} has a line past the limit of {LINE_LIMIT // MB} MB"
                )
            if name.endswith(".json") and length > DOCUMENT_LIMIT:
                raise Archive.bad(
                    f"{one_line(name)} is past the limit of {DOCUMENT_LIMIT // MB} MB"
                )
            if name.endswith(".jsonl") and b"\n" in chunk:
                length = len(chunk.rpartition(b"\n")[2])
            else:
                length += len(chunk)
            yield chunk

    @staticmethod
    def conversations_in(path: str) -> list[str]:
        """By its manifest alone. Nothing if the file is no archive."""
        import tarfile

        with contextlib.suppress(tarfile.TarError, EOFError, zlib.error, OSError), tarfile.open(
            path, "r|gz"
        ) as archive:
            for entry in itertools.islice(archive, 3):
                file = (
                    archive.extractfile(entry)
                    if entry.name == "manifest.json" and entry.isreg()
                    else None
                )
                if file:
                    return list(strings_in(parse_record(file.read(MB)).get("conversations")))
        return []

    @staticmethod
    def unpack(source: IO[bytes], folder: str) -> None:
        """Into a scratch folder. Only plain files with expected names get there."""
        import gzip
        import tarfile

        total = 0
        try:
            stream: Any = Bounded(gzip.GzipFile("", "rb", fileobj=source))  # type: ignore[arg-type]
            stream.left = MB
            with tarfile.open(None, "r|", stream) as archive:
                for number, entry in enumerate(archive):
                    name = entry.name
                    total = total + entry.size
                    leaves = {"", ".", ".."} & set(name.split("/")) or not is_os_text(name)
                    leaves = leaves or name.count("/") > 16
                    if leaves or not entry.isreg() or not re.fullmatch(Archive.NAMES, name):
                        if entry.isdir() and not leaves:
                            continue
                        raise Archive.bad(
                            f"{one_line(name)[:100]} is a link, or has no place in it"
                        )
                    if total > Archive.MOST_BYTES or number >= Archive.MOST_FILES:
                        raise Archive.bad(
                            f"it is past the limit of {Archive.MOST_BYTES // MB:,} MB or"
                            f" {Archive.MOST_FILES:,} files"
                        )
                    stream.left = entry.size + MB
                    file = archive.extractfile(entry)
                    assert file
                    make_private_folder(os.path.dirname(f"{folder}/{name}"))
                    write_atomic(
                        f"{folder}/{name}", Archive.within_limits(name, file), durable=False
                    )
            while stream.read(64 * KB):  # gzip's checksum is at the very end
                pass
        except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise Archive.bad(f"it is cut short, damaged or not orc's ({error})") from None
        except (FileExistsError, NotADirectoryError, IsADirectoryError):
            raise Archive.bad("it has a file and a folder of one name") from None

    def __init__(self, folder: str) -> None:
        self.folder = folder
        manifest = peek_json(f"{folder}/manifest.json")
        if not manifest:
            raise self.bad("it has no manifest")
        if manifest.get("version") != self.VERSION:
            version = one_line(str(manifest.get("version")))[:20]
            raise self.bad(f"its version, {version}, is not one that this orc knows; upgrade orc")
        work = member(manifest, "work", dict)
        try:
            self.agent = AGENTS[As.choice(AGENTS.by_name)(manifest.get("agent"))]
            self.ids = As.several(As.text)(manifest.get("conversations") or "")
            if not all(map(self.agent.is_id, self.ids)):
                raise ValueError("a conversation id")
            self.head, self.snapshot = (
                As.commit(work.get(k)) if work else "" for k in ("head", "snapshot")
            )
            self.subfolder = As.subfolder(work["subfolder"]) if work.get("subfolder") else ""
            self.branch = As.branch(work["branch"]) if work.get("branch") else None
            self.roots = As.several(As.commit)(work.get("roots") or [])
        except ValueError as error:
            raise self.bad(f"its manifest lacks {error}") from None
        self.repository = clip(one_line(member(work, "repository", str)), 100)
        self.task = None
        if os.path.exists(f"{folder}/task/state.yaml"):
            self.task = self.read_task()
        self.turns = {name: self.agent.history(self.ref(name)) for name in self.ids}

    def read_task(self) -> Task:
        """It may not lay claim to conversations that are here already."""
        try:
            task = Task.parse(
                read_text(f"{self.folder}/task/state.yaml", Store.STATE_LIMIT), "", ""
            )
        except OrcError as error:
            raise self.bad(f"its task cannot be read ({error})") from None
        task.costs = {name: cost for name, cost in task.costs.items() if name in self.ids}
        task.phase_sessions = {p: n for p, n in task.phase_sessions.items() if n in self.ids}
        task.adopt_latest = False
        for checkpoint in task.checkpoints:
            if checkpoint["session"] not in self.ids:
                checkpoint["session"] = None
        if task.session_id not in self.ids:
            task.start_afresh()
        return task

    def ref(self, session_id: str) -> Ref:
        ref = self.agent.exported(f"{self.folder}/conversations", session_id)
        if not ref:
            raise self.bad(f"it lacks the conversation {session_id}")
        return ref


class Parcel:
    """The work that travels with a conversation: commits that no remote has, and what is
    uncommitted.
    """

    KEY = rb"-----BEGIN [A-Z ]*PRIVATE KEY"
    PRIVATE_NAMES = (
        r"(?i)\.env.*|.*\.(env|pem|key|p12|pfx|jks|keystore|ppk|kdbx|tfvars|tfstate)|id_(rsa|dsa|ecdsa|ed25519)(?!.*\.pub).*"
        r"|\.(netrc|npmrc|pypirc|pgpass|htpasswd|git-credentials)"
        r"|\.?(credentials?|creds|secrets?|service.?account.*)(\.(json|ya?ml|toml|ini|txt))?"
    )

    def __init__(self, directory: str, notify: Notify) -> None:
        self.directory = directory
        self.notify = notify
        self.place = Place.of(directory)
        self.is_there = bool(self.place.checkout and not self.place.problem)
        self.repo = Repo((self.place.checkout if self.is_there else self.place.root) or "")

    def tell(self, heading: str, names: Iterable[str]) -> None:
        lines = [one_line(name) for name in sorted(names)]
        if len(lines) > 200:
            lines[200:] = [f"and {len(lines) - 200:,} more"]
        if lines:
            self.notify(f"{heading}:{indented(lines)}")

    def looks_private(self, name: str, entry: str) -> bool:
        if re.fullmatch(self.PRIVATE_NAMES, os.path.basename(name)):
            return True
        if self.is_there and os.path.isfile(f"{self.repo.folder}/{name}"):
            with contextlib.suppress(OSError):  # reading it is quicker than asking git
                return bool(re.search(self.KEY, next(chunks_of(f"{self.repo.folder}/{name}"), b"")))
        return self.holds_key(entry)

    def holds_key(self, entry: str) -> bool:
        if self.repo.is_gitlink(entry):
            return False
        return bool(re.search(self.KEY, self.repo.run("cat-file", "blob", entry.split()[2]).output))

    def included(self, wanted: Sequence[str], files: Iterable[str]) -> set[str]:
        """A path is taken from where the person is, or else from the top of the checkout."""
        found: set[str] = set()
        for path in wanted:
            own: set[str] = set()
            for meant in (os.path.relpath(path, self.repo.folder), os.path.normpath(path)):
                own = own or {name for name in files if meant in (name, *folders_above(name))}
            if not own:
                advice = "Check its path. An ignored file never travels."
                raise OrcError(
                    f"--include {one_line(path)} is not among its files. {advice}", "usage"
                )
            found |= own
        return found

    def travelling(self, tree: str, head: str, include: Sequence[str]) -> dict[str, str]:
        """The entries of that tree which go."""
        repo = self.repo
        files = repo.entries(tree)
        committed = repo.entries(head)
        new = [name for name in files if name not in committed]
        # Archives are of other conversations, which are not to travel with this one.
        staying = {name for name in new if name.endswith(Archive.ENDING)} | repo.ignored_under(
            files, new
        )
        asked = self.included(include, files.keys() - staying)
        private = {
            n
            for n in new
            if n not in staying and n not in asked and self.looks_private(n, files[n])
        }
        if self.is_there:
            ours = rf"(^|/)\.orc/|(^|/){WORKTREES[1:]}/|^{os.path.dirname(WORKTREES[1:])}/$"
            left = (*repo.ignored(), *repo.once_ignored(), *repo.nested_work())
            self.tell(
                "Ignored files and nested repositories stay here",
                (n for n in left if not re.search(ours, n)),
            )
        self.tell("These look like secrets, and stay here unless --include names them", private)
        self.tell("These untracked files travel", set(new) - staying - private)
        return {name: entry for name, entry in files.items() if name not in staying | private}

    def cleansed(self, commit: str, head: str, files: dict[str, str]) -> str:
        """A checkpoint that adds no file to the history but those that travel anyway."""
        repo = self.repo
        parent = repo.commit_of(f"{commit}^")
        if not parent or not repo.is_ancestor(parent, head):  # it was amended, or reset away
            parent = head
        committed = repo.entries(parent)
        entries = {}
        for name, entry in repo.entries(commit).items():
            is_known = entry in (files.get(name), committed.get(name))
            if name in files and (is_known or not self.holds_key(entry)):
                entries[name] = entry
            elif name in committed:
                entries[name] = committed[name]
        return repo.commit_tree(repo.tree_of(entries), "Checkpoint", parent)

    def bundle(self, task: Task | None, include: Sequence[str], path: str | None) -> Json:
        """Gives the manifest's `work`. The task's checkpoints become those in the bundle."""
        repo = self.repo
        tree = task.snapshot if task else None
        head = repo.folder and tree and repo.commit_of(f"{tree}^")
        if self.is_there:
            tree = repo.present_tree()
            head = repo.commit_of("HEAD")
        if not tree or not head:
            self.notify(
                "No files go with it: its folder is gone, or is in no git repository with a commit."
            )
            return {}
        files = self.travelling(tree, head, include)
        if not path:
            return {}
        commits = [repo.commit_tree(repo.tree_of(files), "Uncommitted work", head)]
        if task:
            known = (each for each in task.rewindable if repo.commit_of(each["commit"]))
            task.checkpoints = [
                {**each, "commit": self.cleansed(each["commit"], head, files)} for each in known
            ]
            commits += [each["commit"] for each in task.checkpoints]
        start = f"refs/orc/export/{os.urandom(4).hex()}"
        refs = {f"{start}/{each}": each for each in commits}
        repo.set_refs(refs)
        try:
            repo.git("bundle", "create", path, *refs, "--not", "--remotes")
        finally:
            repo.set_refs(dict.fromkeys(refs))
        return {
            "head": head,
            "snapshot": commits[0],
            "subfolder": self.directory[len(self.place.checkout or self.directory) + 1 :],
            "branch": repo.branch(),
            "repository": os.path.basename(self.place.root or ""),
            "roots": repo.git("rev-list", "--max-parents=0", head).split()[:20],
        }


# Carry ############################################################################################


class Carry:
    """What can be done with one row, whichever agent it is of."""

    def __init__(self, row: Session, notify: Notify = ignore) -> None:
        self.row = row
        self.notify = notify
        self.agent = AGENTS[row.agent]
        self.keeper = Keeper.of(row)

    @property
    def project(self) -> Project:
        return Project(Store(self.row.project or "/"), self.notify)

    def restored(self) -> Ref:
        """Its conversation where its client looks. A kept one is put back first."""
        row = self.row
        agent = self.agent
        ref = self.row.ref
        agent.prepare(row.session_id or "")
        if ref and ref.alias:  # a kept copy that goes on under a new id
            self.keeper.restore(agent, (agent.summary(ref) or row).id)
        ref = self.keeper.restore(agent, row.session_id, self.notify) if row.session_id else None
        if not ref:
            advice = "Pick another session."
            if row.kind == "task":
                advice = f"Go on with: {orc_line('resume', row.id, '--message', 'TEXT')}"
            raise OrcError(f"the conversation of {row.id} is gone. {advice}")
        return ref

    def ready(self) -> Ref:
        """The same, for its client to open: safe from the next clean-up, and from later ones."""
        ref = self.agent.settle(self.restored(), self.row.directory or "")
        self.mend_endangered()
        if self.agent.usual_retention < float("inf"):
            if not self.agent.open_in(self.row.session_id):
                self.agent.renew(ref)
            library = Library(self.row.project or "/")
            library.tend_reserve()
            for text in library.news():
                self.notify(text)
        return self.agent.refreshed(ref, self.row.session_id or "") or ref

    def mend_endangered(self) -> None:
        """Those that its client would delete as it starts in that folder."""
        names = self.agent.endangered(self.row.directory or "")
        for row in Library(self.row.project or "/").with_ids(names) if names else ():
            if not row.is_live and Carry(row).repair(False)[1]:
                self.notify(
                    f'Repaired "{row.caption}", which {self.agent.label} would have deleted.'
                    f" To undo it: {orc_line('undo', row.id)}"
                )

    def launch(self, extra: Sequence[str] = (), *, fork: bool = False) -> Launch:
        directory = self.row.directory or ""
        words = self.agent.resume_words(self.row.session_id or "", directory, fork)
        return Launch(self.agent, directory, [*words, *extra])

    def hide(self, hidden: bool = True) -> None:
        """Until something new happens in it."""
        until = max(self.row.updated_at, timestamp(precise=True))
        Marks.set("hidden", self.row.key, until if hidden else None)

    def rebuild(self) -> None:
        row = self.row
        root = Repo(row.project or "")
        directory = row.directory or ""
        if row.kind == "task":
            with self.project.editing(row.id) as task:
                Workspace(task).mend(self.notify)
            return
        known = (top for top in Place.worktree_records(root.folder) if is_within(directory, top))
        place = Place.of(directory)
        top = (place.checkout if place.worktree else next(known, None)) or directory
        root.rebuild_worktree(top, row.branch or "")
        root.furnish(top, *self.agent.furnishing(root.folder))
        os.makedirs(directory, exist_ok=True)
        self.notify(f"Rebuilt {top} from the branch {row.branch}.")

    def move(self, typed: str, moved: str) -> None:
        """Remember its new folder.

        `moved` is its id, or the old folder, which takes others along.
        """
        new = real_path(os.path.expanduser(typed)) if typed else "That"
        if not typed or not os.path.isdir(new):
            raise OrcError(f"{new} is not a directory. Name one that exists.")
        if self.row.kind == "task":
            with self.project.editing(self.row.id) as task:
                task.directory = new
        else:
            self.agent.move(self.row.id, new)
            Marks.set("moved", moved, new)
        self.row = self.row.but(directory=new)

    def apply_remedy(self, remedy: str, folder: str = "") -> Session | None:
        """Do what the dialog offered. Gives the row to resume, or None once it is removed."""
        row = self.row
        if remedy == "remove":
            if row.source.endswith(Orbital.WORKTREES):
                Orbital(row.project or "").remove(row)
            else:
                self.hide()
            return None
        if remedy == "repair":
            self.notify(self.mend(False).message)
        elif remedy == "rebuild":
            self.rebuild()
        elif remedy == "main":
            self.move(row.project or "", row.id)
        elif remedy in ("move", "here"):
            self.move(folder.strip(), row.directory or row.id)
        if not os.path.isdir(self.row.directory or ""):
            raise OrcError(f"{FOLDER_GONE}: {self.row.directory}. Put it back first.")
        return self.row.but(reason=None, remedies=())

    @property
    def is_last_copy(self) -> bool:
        """Whether only a shelf still has all of the conversation."""
        return bool(self.row.ref and self.row.ref.shelved)

    def why_not_kept(self) -> str | None:
        if self.row.kind == "task":
            return (
                f"{self.row.id}'s conversations are already kept, for as long as the task exists."
            )
        if not self.row.ref or self.row.agent not in self.keeper.users.agents:
            return f"{self.row.id} needs no keeping: nothing deletes it unasked."
        return None

    def keep(self, kept: bool = True) -> None:
        ref = self.row.ref
        if not ref or self.why_not_kept():
            raise OrcError(self.why_not_kept() or "")
        if ref.alias:
            ref = self.restored()
        if kept:
            self.keeper.users.put(ref)
            Marks.set("forgotten", self.row.id, None)
        else:
            self.keeper.users.drop(self.agent, self.row.id)

    def repair(
        self, force: bool, dry_run: bool = False, here: str = ""
    ) -> tuple[Report, Entry | None]:
        """What was found, each marked if it was mended or would be; and the journal's entry."""
        row = self.row
        agent = self.agent
        journal = Journal(None, AGENTS, self.notify)
        session_id = row.session_id or ""
        with contextlib.nullcontext() if dry_run else journal.turn():
            ref = Library.ref_of(row)
            if not ref:
                raise OrcError(f"{row.id} has no conversation to repair.")
            report = Report(
                row.id, agent.repair(agent.refreshed(ref, session_id) or ref, force, None)
            )
            if dry_run or not any(each.mended for each in report.findings):
                return report, None
            agent.refuse_if_open(session_id)
            if not agent.is_dear:  # else it may be just what its client cannot open yet
                ref = self.restored()
            projects = [Store.around(folder).root for folder in (row.project, here) if folder]
            with journal.change("repair", session_id, task=row.key, projects=projects) as change:
                report.findings = agent.repair(ref, force, change)
                self.keeper.follow(agent, session_id, ref.location, change)
        return report, change

    def mend(self, force: bool, here: str = "", dry_run: bool = False) -> Done:
        """A repair, told in words."""
        report, entry = self.repair(force, dry_run, here)
        mended = [f"{each.text} {each.remedy}" for each in report.findings if each.mended]
        if not mended:
            return Done("There is nothing that orc can mend. Nothing was changed.")
        if entry:
            return Done(f"Repaired, after a backup:{indented(mended)}", entry.id)
        return Done(f"After a backup, this will be mended:{indented(mended)}")

    def refs(self, task: Task | None) -> list[Ref]:
        """Its conversation; or all of its task's, the current one first."""
        names = task.conversations if task else [self.row.session_id]
        return list(filter(None, (Library.ref_of(self.row.but(session_id=name)) for name in names)))

    @property
    def task(self) -> Task | None:
        if self.row.kind != "task":
            return None
        return self.project.store.load(self.row.id)

    def hand_over(self, agent: Agent) -> Session:
        """A conversation for that agent, in the same folder. The original is only read.

        If it was handed to that agent before, and has not changed since, it is that one.
        """
        row = self.row
        if not os.path.isdir(row.directory or ""):
            advice = f"Recover it first: {orc_line('continue', '--session', row.id)}"
            raise OrcError(f"{FOLDER_GONE}: {row.directory}. {advice}")
        refs = self.refs(self.task)
        retelling = Retelling(turn for ref in refs[1:] + refs[:1] for turn in self.agent.turns(ref))
        if not retelling.messages:
            raise OrcError(f"{row.id} has no conversation to hand over.")
        title = f"{clip(one_line(row.name), 80)} (from {self.agent.label})"
        key = f"{agent.name} {row.key}"
        digest = f"{digest_of([row.directory, *map(Message.values, retelling.messages)]):x}"
        known, _, name = member(Marks.table("handed"), key, str).partition(" ")
        if known == digest and agent.is_id(name) and self.keeper.restore(agent, name):
            self.notify(f'{agent.label} already has it, as "{title}" ({name}).')
        else:
            name = agent.write(title, row.directory or "", retelling.messages)
            Marks.set("handed", key, f"{digest} {name}")
            self.notify(f'Wrote "{title}" ({name}) for {agent.label}. {retelling.note}'.strip())
        return row.but(
            id=name, session_id=name, agent=agent.name, kind=agent.kind, name=title, ref=None
        )

    def export(self, output: IO[bytes] | None, include: Sequence[str] = ()) -> None:
        """It says what goes and what stays. With no output, that is all that it does."""
        row = self.row
        task = self.task
        refs = self.refs(task)
        if not refs:
            raise OrcError(f"{row.id} has no conversation to export. Run it first.")
        with Scratch(data_folder()) as folder:
            work = Parcel(row.directory or "/", self.notify).bundle(
                task, include, f"{folder}/work.bundle" if output else None
            )
            for ref in refs:
                self.agent.export(ref, f"{folder}/conversations")
            if task:
                log = self.project.store.path(row.id, "events.jsonl")
                make_private_folder(f"{folder}/task")
                write_file(
                    f"{folder}/task/state.yaml", task.dump(directory=".", origin=None).encode()
                )
                if os.path.exists(log):
                    Lines.grow_copy(log, f"{folder}/task/events.jsonl")
            keys = self.count_keys(
                path for path in files_under(folder) if not path.endswith(".bundle")
            )
            self.notify(
                "The conversation goes whole, with whatever its tools printed. It has"
                f" {count(keys, 'thing')} that "
                f"{'looks like a key' if keys == 1 else 'look like keys'}."
            )
            manifest = {
                "version": Archive.VERSION,
                "agent": row.agent,
                "title": row.name,
                "work": work,
                "conversations": [(self.agent.summary(ref) or ref).id for ref in refs],
            }
            write_records(f"{folder}/manifest.json", [manifest])
            if output:
                Archive.pack(folder, output)

    @staticmethod
    def count_keys(paths: Iterable[str]) -> int:
        """Each counts once, however often it is there."""
        found = set()
        for path in paths:
            with Lines(path) as lines:
                for _, line in lines.forward():
                    for text in strings_in(parse_record(line) or line.decode(errors="replace")):
                        for match in re.finditer(SECRETS, text):
                            found.add(
                                match[0]
                                .removeprefix(match["before"] or match["user"] or "")
                                .strip()
                            )
        return len(found)


# Import ###########################################################################################


class Import:
    """Puts an archive's work in a new worktree, and its conversations and its task with that."""

    def __init__(self, archive: Archive, here: str, notify: Notify, force: bool = False) -> None:
        """With `force`, an archive whose work does not fit here still gives its conversations."""
        self.force = force
        self.archive = archive
        self.agent = archive.agent
        self.here = here
        self.notify = notify
        self.library = Library(here, everywhere=True)
        self.project = Project(self.library.store, notify)
        self.store = self.project.store
        self.repo = Repo(self.project.store.root)
        self.names = {name: name for name in archive.ids}  # each one's id here
        self.outgrown: list[Session] = []  # replaced by a longer copy with another id
        self.row_of = functools.cache(self.find_row)
        self.history = functools.cache(self.agent.history)

    def find_row(self, name: str) -> Session | None:
        rows = Session.newest_first(self.library.with_ids([name]))
        return next((row for row in rows if row.agent == self.agent.name), None)

    def relation(self, name: str) -> str:
        """How the copy here stands to the archive's: absent, behind, same, ahead or apart."""
        row = self.row_of(self.names[name])
        theirs = self.archive.turns[name]
        if not row or not row.ref:
            return "absent"
        ours = self.history(row.ref)
        if ours == theirs[: len(ours)]:
            if ours == theirs:
                return "same"
            return "behind"
        if theirs == ours[: len(theirs)]:
            return "ahead"
        return "apart"

    def choose_names(self) -> set[str]:
        """Where both have grown, the archive's go on under new ids. Gives the relations then."""
        import hashlib

        while True:
            relations = set(map(self.relation, self.names))
            blocked = "behind" in relations and not self.agent.can_replace()
            if not (blocked or "apart" in relations or {"ahead", "behind"} <= relations):
                return relations
            for name, last in self.names.items():
                if blocked:
                    self.outgrown += filter(None, [self.row_of(last)])
                self.names[name] = self.agent.derived_id(
                    name, hashlib.sha256(last.encode()).digest()
                )

    def owner(self) -> Task | None:
        return next(
            (t for t in self.store.tasks() if set(t.conversations) & {*self.names.values()}), None
        )

    def unrelated(self) -> OrcError:
        theirs = f"{self.archive.repository or 'a repository'} (at {self.archive.head[:8]})"
        problem = f"the archive is of {theirs}, and {self.repo.folder} shares no commit with that."
        return OrcError(f"{problem} Import it in a clone of that project.", "unfit")

    def try_bundle(self, bundle: str) -> None:
        """In a scratch store of objects, so that a bad one leaves nothing in the repository."""
        archive = self.archive
        scratch = f"{self.archive.folder}/objects"
        objects = self.repo.path_of("objects")
        make_private_folder(f"{scratch}/info")
        write_atomic(f"{scratch}/info/alternates", os.fsencode(objects), durable=False)

        def ask(*words: str) -> str:
            return self.repo.using(GIT_OBJECT_DIRECTORY=scratch).ask(*words) or ""

        ask("bundle", "unbundle", bundle)
        if ask("rev-parse", "--verify", f"{archive.snapshot}^") != archive.head:
            raise archive.bad("its bundle is damaged, or lacks the commits that its manifest names")
        history = ("rev-list", "--count", archive.head)
        if ask(*history) == ask(*history, "--not", "--all"):
            raise self.unrelated()
        for name in folders_above(f"{archive.subfolder}/x") if archive.subfolder else ():
            is_file = ask("cat-file", "-t", f"{archive.snapshot}:{name}") == "blob"
            if is_file or os.path.basename(name).lower() == ".git":
                raise archive.bad(f"its conversation's folder, {one_line(name)}, is no folder")

    def fetch_work(self) -> str:
        """Gives what tells this work from other work."""
        archive = self.archive
        bundle = f"{self.archive.folder}/work.bundle"
        if not archive.snapshot:
            return ""
        if not self.library.root:
            raise OrcError(
                f"{self.here} is in no git repository. Import it in a clone, or"
                " name one with --dir.",
                "unfit",
            )
        done = self.repo.run("bundle", "verify", bundle)
        if done.status:
            is_shallow = os.path.exists(f"{self.repo.common}/shallow")
            if (
                archive.roots
                and not is_shallow
                and not any(self.repo.objects(archive.roots).values())
            ):
                raise self.unrelated()
            said = one_line(done.errors)[:300]
            raise OrcError(
                f"this repository cannot take its commits ({said}). Run `git fetch`, or"
                " import it in a clone of the same project.",
                "unfit",
            )
        self.try_bundle(bundle)
        self.repo.git("bundle", "unbundle", bundle)
        return f"{archive.head} {self.repo.git('rev-parse', archive.snapshot + '^{tree}')}"

    def is_there(self, work: str, row: Session) -> bool:
        """Whether that work is in the conversation's folder, or was put there before."""
        place = Place.of(row.directory or "/")
        if place.problem or not work:
            return not place.problem
        if Marks.table("imported").get(row.id) == work:
            return True
        top = place.checkout
        return (
            top is not None and work == f"{Repo(top).commit_of('HEAD')} {Repo(top).present_tree()}"
        )

    def build_worktree(self, change: Change) -> str:
        """With the archive's last commit checked out, and its uncommitted work on top."""
        archive = self.archive
        root = self.repo
        name = f"import-{os.urandom(3).hex()}"
        path = f"{root.folder}{WORKTREES}/{name}"
        branch = f"refs/heads/worktree-{name}"
        root.hide_worktrees()
        scratch = change.scratch_worktree(root, archive.head, path)
        scratch.git("read-tree", "--no-recurse-submodules", "--reset", "-u", archive.snapshot)
        scratch.git(*Repo.NO_HOOKS, "reset", "--quiet", archive.head)
        scratch.git("symbolic-ref", "HEAD", branch)
        write_file(f"{scratch.private}/locked", b"", 0o644)
        record = f"{root.private}/worktrees/{name}"
        change.ref(root.folder, branch, None, archive.head)
        change.hold(root.folder, archive.snapshot)
        change.put(record, scratch.private)
        change.put(path, scratch.folder)
        change.tie(path, record, "")
        change.facts.update(worktree=change.relative(path), files=archive.snapshot)
        names = {each for agent in AGENTS for each in agent.settings}
        changed = sorted(root.changed(root.commit_of("HEAD") or archive.head, archive.snapshot))
        settings = [each for each in changed if names.intersection(each.split("/"))]
        if settings:
            listed = indented(map(one_line, settings[:20]))
            self.notify(
                f"It changes an agent's settings, which can run commands. Read them first:{listed}"
            )
        return path

    def place_conversation(self, name: str, directory: str, change: Change, is_tasks: bool) -> None:
        new = self.names[name]
        old = self.row_of(self.names[name])
        keeper = self.project.keeper
        earlier = None
        if old:
            earlier = Carry(old).restored() if not self.agent.is_dear else old.ref
            keeper = keeper if is_tasks else Keeper.of(old)
        location = self.agent.place(self.archive.ref(name), self.names, directory, earlier, change)
        keeper.follow(self.agent, new, location, change, hold=is_tasks)
        change.mark("hidden", new, None)

    def adapted(self, task: Task, top: str, files: str, present: Task | None) -> Task:
        """The archive's task as it is to be at `top`, whose `files` wait elsewhere so far.

        Its commands and permissions are only offered.
        """
        blank = present or Task("", "")
        root = self.repo
        archive = self.archive
        task.offered = {}
        for name in Task.fields("offered"):
            value = getattr(task, name)
            if value and value != getattr(blank, name):
                task.offered[name] = value if isinstance(value, list) else [value]
            setattr(task, name, getattr(blank, name))
        folders = (real_path(files), root.folder)
        task.specs = [
            n
            for n in task.specs
            if all(is_within(real_path(os.path.join(f, n)), f) for f in folders)
        ]
        task.directory = top
        task.origin = None
        task.imported_from = None
        task.merged = None
        task.queue_order = None
        task.not_before = None
        task.is_set_up = False
        task.resolving = False
        task.limits = {}
        task.agents = []  # only the person here may name others
        task.agent = None
        task.speakers = {}
        if self.agent is not AGENTS.default:
            task.agent = self.agent.name
            task.agents = [task.agent]
            task.speakers = dict.fromkeys(task.conversations, task.agent)
        task.isolated = False
        if task.status in ("running", "queued", "interrupted"):
            task.status = "paused"
        task.checkpoints = [c for c in task.rewindable if root.commit_of(c["commit"])]
        task.worktree = None
        task.branch = None
        task.snapshot = None
        task.conflict = None
        task.breaks_base = False
        if archive.snapshot:
            wanted = (task.base_branch, archive.branch, root.branch())
            branches = root.branches()
            task.base_branch = next((each for each in wanted if each in branches), None)
            task.isolated = True
            task.origin = root.folder
            task.subfolder = archive.subfolder
            task.worktree = os.path.basename(top)
            task.branch = f"worktree-{os.path.basename(top)}"
            task.base_commit = root.commit_of(task.base_commit) or archive.head
        return task

    def place_task(self, archived: Task, top: str, present: Task | None, change: Change) -> Task:
        store = self.store
        root = self.repo
        text = archived.dump(model=archived.present_model)
        for old, new in self.names.items():
            text = text.replace(old, new)
        task = self.adapted(Task.parse(text, "", ""), top, change.waiting(top) or top, present)
        task.document.pop("task_id", None)
        task.id = present.id if present else store.take_name(change)
        if present and present.origin:
            self.notify(f"Its earlier worktree is left as it is: {present.directory}")
        if self.archive.snapshot:
            known = root.objects(list(map(task.checkpoint_ref, task.checkpoints)))
            for each in task.checkpoints:
                change.ref(
                    root.folder,
                    task.checkpoint_ref(each),
                    known[task.checkpoint_ref(each)],
                    each["commit"],
                )
            commit = root.commit_tree(
                f"{self.archive.snapshot}^{{tree}}", f"{task.id}: imported", self.archive.head
            )
            Workspace(task).add_checkpoint(root, commit, "imported", change)
        log = f"{self.archive.folder}/task/events.jsonl"
        path = store.path(task.id, "events.jsonl")
        if os.path.exists(log):
            change.link(store.twin(path), change.write(path, chunks_of(log), "events.jsonl"))
        store.save(task, change)
        change.mark("projects", store.root, "tasks")
        change.facts["id"] = task.id
        return task

    def run(self) -> Json:
        """Gives `id`, `directory` and whether anything `changed`."""
        archive = self.archive
        try:
            work = self.fetch_work()
        except OrcError as error:
            if error.kind != "unfit":
                raise
            if not self.force:
                raise OrcError(
                    f"{error} To take the conversation without its work, add --force."
                ) from None
            self.notify("Its work does not fit this folder, and is left out.")
            work = ""
            archive.snapshot = ""
            archive.subfolder = ""
        with self.project.journal.turn(conversations=True):
            relations = self.choose_names()
            name = self.names[archive.ids[0]]
            owner = self.owner()
            row = self.row_of(name)
            if not row or not relations <= {"same", "ahead"}:
                return self.take_in(name, owner, work)
            result = {
                "id": owner.id if owner else name,
                "directory": row.directory,
                "changed": False,
            }
            if self.is_there(work, row):
                return result
            if "ahead" not in relations:
                return self.take_in(name, owner, work)
            if not work or Marks.table("imported").get(name) == work:
                return result
            with self.project.changing("import", name, agent=self.agent.name) as change:
                top = self.build_worktree(change)
                change.mark("imported", name, work)
            self.notify(
                f"The conversation here has more turns, and stays. The archive's files: {top}"
            )
            return {**result, "changed": True}

    def take_in(self, name: str, owner: Task | None, work: str) -> Json:
        archive = self.archive
        row = self.row_of(name)
        task = self.archive.task or owner
        for each in self.names.values():
            self.agent.refuse_if_open(each)
        placed = [each for each in archive.ids if self.relation(each) != "ahead"]
        facts = {"agent": self.agent.name, "conversations": [self.names[each] for each in placed]}
        with self.project.lease(owner.id) if owner else contextlib.nullcontext():
            with self.project.changing("import", name, **facts) as change:
                top = self.build_worktree(change) if work else self.here
                directory = os.path.normpath(f"{top}/{archive.subfolder}")
                if work:
                    os.makedirs(f"{change.waiting(top)}/{archive.subfolder}", exist_ok=True)
                for old in placed:
                    self.place_conversation(old, directory, change, bool(task))
                task = task and self.place_task(task, top, owner, change)
                change.mark("imported", name, work)
                for outgrown in self.outgrown:
                    change.mark("hidden", outgrown.key, outgrown.updated_at)
        if task:
            self.project.note(task.id, "Imported.")
        if row and row.directory != directory and not owner:
            self.notify(f"It has moved there from {row.directory}, which is left as it is.")
        if name != archive.ids[0] and not self.outgrown:
            self.notify(
                f"It has gone on both here and there, so both are kept. This one is {name}."
            )
        if task and task.offered:
            self.notify(self.project.offer_text(task))
        return {"id": task.id if task else name, "directory": directory, "changed": True}


# ==== The Status room =============================================================================

# Panes ############################################################################################


class Jump(Record):
    message: str
    attach: list[str] | None = None  # what shows the pane in this terminal, if none does
    is_shown: bool = False


class Pane(Record):
    socket: str
    id: str
    title: str = ""
    session: str = ""

    @staticmethod
    def own_socket() -> str:
        """Empty outside tmux."""
        return os.environ.get("TMUX", "").rsplit(",", 2)[0]

    @property
    def is_on_own_server(self) -> bool:
        return os.path.realpath(self.own_socket() or "/") == os.path.realpath(self.socket)

    def tmux(self, *words: str) -> list[str]:
        return ["tmux", "-S", self.socket, *words, "-t", self.id]

    @classmethod
    def of(cls, pid: int) -> Pane | None:
        """The pane that really holds the process. A pane's name alone could be another server's."""
        inherited = processes().environment(pid).get("TMUX", "").rsplit(",", 2)[0]
        line = processes().ancestry(pid)
        for address in dict.fromkeys([inherited, cls.own_socket(), ""]):
            for entry in cls.listing(address, int(time.time() * 4)):
                shell, name, path, title = f"{entry}\t\t\t".split("\t")[:4]
                if shell in map(str, line):
                    return cls(path, name, title)
        return None

    @staticmethod
    @functools.lru_cache(maxsize=8)
    def listing(address: str, moment: int) -> list[str]:
        """Of one server's panes. Those who ask at the same `moment` share it."""
        server = ["-S", address] if address else ["-L", "default"]
        form = "#{pane_pid}\t#{pane_id}\t#{socket_path}\t#{pane_title}"
        return run("tmux", "-u", *server, "list-panes", "-a", "-F", form, seconds=5).text.split(
            "\n"
        )

    def screen(self) -> str:
        return run(*self.tmux("capture-pane", "-p"), seconds=5).text

    @classmethod
    def reach(cls, pid: int | None, row: Session, from_afar: bool = False) -> Jump:
        """Select the pane of a row's client. `from_afar`, any terminal of its server shows it."""
        if not pid or not processes().start(pid):
            line = orc_line("continue", "--session", row.id)
            raise OrcError(f"no client has {row.id} open. Resume it: {line}", "missing")
        pane = cls.of(pid)
        if not pane:
            where = f"pid {pid}, on {processes().terminal(pid) or 'no terminal'}"
            return Jump(f'"{row.caption}" is not in tmux. It is {where}, in {row.directory}.')
        for verb in ("select-window", "select-pane"):
            run(*pane.tmux(verb))
        if (from_afar or pane.is_on_own_server) and not run(*pane.tmux("switch-client")).status:
            return Jump(f'Switched to "{row.caption}".', is_shown=True)
        attach = pane.tmux("attach-session")
        said = f'"{row.caption}" is selected in tmux. See it with: {shell_line(attach)}'
        if pane.is_on_own_server:
            return Jump(said)
        return Jump(said, attach)

    @staticmethod
    def open_window(title: str, directory: str, command: list[str], session: str | None) -> Pane:
        """In that tmux session, or a new one. A shell outlasts the command.

        A window has its server's environment, so it is told where ours has things.
        """
        names = ["PATH", "ORC_CLAUDE", "XDG_DATA_HOME", "XDG_CACHE_HOME"]
        names += [name for agent in AGENTS for name in agent.variables]
        settings = (f"{name}={os.environ[name]}" for name in names if os.environ.get(name))
        script = 'cd "$0" && "$@"; exec "${SHELL:-sh}"'
        name = re.sub(r"[#;\\]", " ", clip(one_line(title), 24))  # tmux gives these a meaning
        words = ["new-session" if session is None else "new-window"]
        if session:
            words += ["-t", f"{session}:"]
        words += ["-d", "-P", "-F", "#{pane_id} #{session_id} #{socket_path}", "-n", name.strip()]
        command = ["sh", "-c", script, f"{directory}/.", "env", *settings, *command]
        done = run("tmux", *words, *(re.sub(r";$", r"\\;", word) for word in command))
        if done.status:
            raise OrcError(f"tmux could not open a window: {done.errors}. Open it yourself.")
        pane, session, socket = done.text.split(" ", 2)
        return Pane(socket, pane, session=session)

    @staticmethod
    def outside() -> dict[str, str]:
        """The environment in which tmux attaches, also from inside another of its servers."""
        return {name: value for name, value in os.environ.items() if name != "TMUX"}

    @classmethod
    def attach(cls, command: list[str]) -> None:
        """In this process's place."""
        os.execvpe("tmux", command, cls.outside())


# Status ###########################################################################################


class Standing(Record):
    """One row of the status."""

    row: Session
    state: str
    since: str
    step: Step  # that deals with it
    waiting_for: str | None = None
    detail: str = ""
    said: str = ""  # the last words of a task's agent
    denied: Sequence[str] = ()  # the narrowest rules that would allow what it was denied
    pid: int | None = None
    cost: float | None = 0.0
    order: int = 0  # in the queue

    @property
    def about(self) -> str:
        """What a screen shows of it. A listing has the denied rules in its command."""
        if self.denied:
            return f"needs {', '.join(self.denied)} · {self.detail}"
        return self.detail

    def to_json(self) -> Json:
        names = ("state", "waiting_for", "since", "detail", "about", "pid")
        return {
            **self.row.to_json(),
            **{name: getattr(self, name) for name in names},
            "command": self.step.command,
            "next": self.step.to_json(),
            "needs_you": self.state in Status.NEEDY,
            "is_stored": bool(self.row.source),
            "cost_usd": self.cost,
        }


class Reopenable(Record):
    row: Session
    how: str  # killed, shut down, last seen open, or for a task, interrupted

    @property
    def line(self) -> str:
        row = self.row
        if self.how == "interrupted":
            return orc_line("queue", "add", row.id, directory=row.project)
        if row.reason:
            return orc_line("continue", "--session", row.id)  # which offers the ways back
        return Carry(row).launch().line


class Status:
    """All that is going on, in all projects. It is quick to get; its rows take longer."""

    NEEDY = ("waiting", "failed", "interrupted", "review", "done", "paused")
    STATES = (*NEEDY, "idle", "open", "working", "queued")
    DONE_DAYS = 7
    FILES_SECONDS = 5  # between two looks at a worktree that awaits its review

    def __init__(self, here: str, for_screen: bool = False) -> None:
        """A screen, where a row can be hidden, also has the tasks that are `done` or `paused`."""
        self.library = Library(here, everywhere=True)
        self.problems = self.library.notes
        self.tasks: dict[tuple[str, str], Task] = {}  # by project and id
        for store in map(Store, self.library.registered):
            try:
                for name, task in self.library.index.tasks(store):
                    if not isinstance(task, Task):
                        self.problems.append(explain(task))
                    elif self.state_of(task, for_screen):
                        self.tasks[store.root, name] = task
            except OSError as error:
                self.problems.append(explain(error))
        # A task's own client tells no more than its lease does.
        own = {t.session_id for t in self.tasks.values() if t.status in ("running", "interrupted")}
        self.clients = [self.observed(c) for c in AGENTS.presences()]
        Sightings().note(self.clients)
        self.clients = [c for c in self.clients if not c.session_id or c.session_id not in own]
        attached = {each.session_id for each in self.clients if each.session_id}
        self.tasks = {
            key: task for key, task in self.tasks.items() if task.session_id not in attached
        }

    @staticmethod
    def observed(client: Presence) -> Presence:
        """A terminal's title may tell what its client is doing, and in which conversation."""
        agent = AGENTS[client.agent]
        if client.state != "open":
            return client
        pane = None
        if "TMUX" in processes().environment(client.pid) or IS_MACOS:
            pane = Pane.of(client.pid)
        title = pane.title if pane else ""
        with contextlib.suppress(OSError, OrcError):  # it stays `open`
            shown = [name for name in client.perhaps if title and agent.is_titled(name, title)]
            if len(shown) == 1:
                client = client.but(session_id=shown[0], perhaps=())
            return agent.observed(client, title, pane.screen if pane else str)
        return client

    @classmethod
    def state_of(cls, task: Task, for_screen: bool = False) -> str | None:
        """None for a task that is settled."""
        if task.status == "completed" and not task.merged:
            if task.origin:
                return "review"
            if for_screen and (task.updated_at or "") > timestamp(
                time.time() - cls.DONE_DAYS * DAY
            ):
                return "done"
        state = {"blocked": "waiting", "running": "working"}.get(task.status, task.status)
        if state in cls.STATES and (for_screen or state != "paused"):
            return state
        return None

    @classmethod
    def files_stamp(cls, directory: str) -> int | None:
        return cls.files_at(directory, int(time.time() / cls.FILES_SECONDS))

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def files_at(directory: str, moment: int) -> int | None:
        """Those who ask at the same `moment` share one look."""
        with contextlib.suppress(OSError, OrcError):
            return Repo(directory).files_stamp()
        return None

    @property
    def stamp(self) -> str:
        """The same for as long as nothing changes."""
        facts: list[Any] = [self.problems, [each.values() for each in self.clients]]
        facts.append(self.library.marks.get("hidden"))
        for root in (None, *self.library.registered):
            facts.append(Journal(root, AGENTS).stamp)
        for key, task in self.tasks.items():
            facts.append((key, task.status, stamp_of(Store(key[0]).path(key[1]))))
            if self.state_of(task) == "review":  # a person may edit it, or commit to its base
                base = f"{Place.git_folder(key[0])}/refs/heads/{task.base_branch}"
                facts.append((self.files_stamp(task.directory), stamp_of(base)))
        return f"{digest_of(facts):x}"

    def keep_up(self, seconds: float = 0) -> None:
        """Keep new conversations, unless this look has or another has within that time."""
        path = f"{self.library.reserve.folder}/lock"
        last = (stamp_of(path) or (0, 0, 0))[MODIFIED] / 1e9
        if not self.library.is_synced and abs(time.time() - last) >= seconds:
            problems = list(self.problems)
            self.library.tend_reserve()
            self.problems = problems
            with contextlib.suppress(OSError):
                os.utime(path)

    @classmethod
    def tally(cls, states: Sequence[str | None]) -> str:
        present = (state for state in (*cls.STATES, "unreadable") if state in states)
        return " · ".join(f"{states.count(state)} {state}" for state in present if state != "open")

    def short(self) -> str:
        states = [*map(self.state_of, self.tasks.values()), *(each.state for each in self.clients)]
        return self.tally(states + ["unreadable"] * len(self.problems))

    @classmethod
    def task_standing(cls, project: Project, row: Session) -> Standing:
        task = project.store.load(row.id)
        workspace = Workspace(task)
        state = cls.state_of(task, for_screen=True) or task.status
        since = task.updated_at
        detail = task.reason or ""
        if task.status == "completed":
            detail = workspace.standing
        elif state == "working":
            detail = " · ".join(filter(None, [f"{task.phase}, iteration {task.iteration}", detail]))
            since = project.store.holder(task.id).get("since")
        elif state == "paused":
            detail = detail or f"at {task.phase}, iteration {task.iteration}"
        since = sortable_time(since or row.updated_at)
        standing = Standing(row, state, since, project.next_steps(workspace)[0], detail=detail)
        standing.cost = AGENTS.cost_of(task)
        if standing.step.action == "allow":
            standing.denied = next(iter(task.grants.values()))
        if state == "waiting":
            standing.waiting_for = task.reason or "an answer"
        elif state == "queued":
            standing.order = task.queue_order or 0
        elif state != "working":
            standing.said = task.closing_summary or ""
        return standing

    def unknown_row(self, client: Presence) -> Session:
        """It has had no prompt yet, or its process does not tell which conversation it has."""
        agent = AGENTS[client.agent]
        place = Place.of(client.directory or "/")
        now = client.since or sortable_time(timestamp(processes().started_at(client.pid)))
        return Session(
            id=client.session_id or f"pid-{client.pid}",
            kind=agent.kind,
            name="New conversation" if client.session_id else f"A client (pid {client.pid})",
            agent=agent.name,
            created_at=now,
            updated_at=now,
            session_id=client.session_id,
            directory=client.directory,
            worktree=place.worktree,
            project=place.root or client.directory,
            reason=Library.open_elsewhere(agent, client.pid),
        )

    def client_standing(self, client: Presence, rows: list[Session]) -> Standing:
        own = (row for row in rows if row.agent == client.agent and row.session_id)
        row = next(
            (row for row in own if row.session_id == client.session_id), None
        ) or self.unknown_row(client)
        step = Step("", "Go to its terminal", "jump")
        since = client.since or row.updated_at
        standing = Standing(row, client.state, since, step, client.waiting_for, pid=client.pid)
        if client.state == "open":
            standing.detail = "Its client does not tell what it is doing."
        elif client.state == "waiting":
            ref = Library.ref_of(row)
            asked = client.asks
            with contextlib.suppress(OSError):
                if ref and not asked:
                    asked = AGENTS[row.agent].open_call(ref)
            standing.detail = ": ".join(filter(None, [client.waiting_for, asked]))
        return standing

    def standings(self) -> list[Standing]:
        """Those who need the person most come first, and of those, who has waited longest."""
        if not self.tasks and not self.clients:
            return []
        library = self.library
        found = []
        problems = list(self.problems)
        rows = library.marked(library.project_rows(True))
        for row in rows:
            if (row.project, row.id) in self.tasks:
                with contextlib.suppress(OSError, OrcError):  # it was removed just now
                    found.append(self.task_standing(Project.of(library, row), row))
        found = [each for each in found if each.state in self.STATES]  # or settled just now
        rows += Session.newest_first(
            library.with_ids(each.session_id or "" for each in self.clients)
        )
        clients = [self.client_standing(client, rows) for client in self.clients]
        for standing, handle in zip(clients, library.handles([each.row for each in clients])):
            standing.step.command = orc_line("jump", handle)
        self.problems = problems  # those of conversations are for a listing to tell
        hidden = member(library.marks, "hidden", dict)
        for each in found + clients:
            latest = max(each.since, each.row.updated_at)
            each.row.hidden = latest <= member(hidden, each.row.key, str)
        return sorted(
            found + clients,
            key=lambda each: (self.STATES.index(each.state), each.order, each.since),
        )

    def undoable(self) -> list[Json]:
        """Of all projects, the newest first. `of` is a project in which it can be undone."""
        found = {}
        self.problems = list(self.problems)  # those of conversations are for a listing to tell
        for root in self.library.registered:
            history = Undo(Store(root))
            history.library = self.library
            for entry in (each for each in history.entries() if each.folder not in found):
                facts = {"title": history.title_of(entry), "names": history.names_in(entry)}
                found[entry.folder] = {**history.describe(entry), **facts, "of": root}
        newest = sorted(found, key=os.path.basename, reverse=True)
        return [found[folder] for folder in newest]

    @staticmethod
    def reopenable(library: Library) -> list[Reopenable]:
        """From what the clients left behind; for those that leave nothing, from what orc saw."""
        rows = library.rows(dear=False)
        sightings = Sightings()
        sightings.note(library.clients)
        ended = dict.fromkeys(sightings.seen, "last seen open")
        dear = (row for row in library.with_ids(ended) if AGENTS[row.agent].is_dear)
        rows = Session.newest_first([*rows, *dear])
        refs = [Ref(*facts[1]) for facts in library.conversations()]
        for agent in AGENTS:
            ended.update(
                agent.cut_off([r for r in refs if r.agent == agent.name and not r.shelved])
            )
        others = (row for row in rows if row.status != "interrupted" and not row.is_live)
        found = [
            Reopenable(row, ended[row.session_id]) for row in others if row.session_id in ended
        ]
        return found + [
            Reopenable(row, "interrupted") for row in rows if row.status == "interrupted"
        ]


# ==== The Terminal room ===========================================================================

# Rows #############################################################################################

if TYPE_CHECKING:
    Line = list[tuple[str, str]]  # pieces of text, each with the name of its style
    Size = tuple[int, int]  # lines, columns
    P = TypeVar("P", bound="Picker")
    Trail = Sequence[tuple[str, list[int]]]  # ever longer starts of a query, each with its rows


def fitted(line: Line, cells: int, fill: bool = False) -> Line:
    result = []
    for text, style in line:
        text = clip(text, cells)
        cells -= width(text)
        result.append((text, style))
    return [*result, (" " * cells, "")] if fill else result


def diff_lines(diff: str) -> Iterator[tuple[str, str]]:
    styles = {"+": "ok", "-": "bad", "@": "accent", "d": "bold"}
    return ((line.rstrip("\r"), styles.get(line[:1], "")) for line in diff.split("\n"))


class RowText:
    """How one row reads, in every list and on every screen."""

    STYLES: ClassVar[dict[str, str]] = {  # of states
        "waiting": "warn",
        "failed": "bad",
        "interrupted": "warn",
        "review": "ok",
        "done": "ok",
        "paused": "warn",
        "working": "accent",
    }

    def __init__(self, row: Session) -> None:
        self.row = row

    @property
    def mark(self) -> tuple[str, str]:
        """A glyph and its style. ✓ is only for what was checked as it is now."""
        if self.row.is_live:
            return "● ", "accent"
        if self.row.reason:
            return "⚠ ", "warn"
        if self.row.status == "failed" or self.row.health == "damaged":
            return "✗ ", "bad"
        if self.row.status in ("blocked", "interrupted") or (self.row.status and self.row.warning):
            return "! ", "warn"
        if self.row.health or self.row.kind in ("orbital", "queue"):  # those have but a folder
            return "✓ ", "ok"
        return "· ", "dim"

    @property
    def is_greyed(self) -> bool:
        return bool(self.row.reason) and not self.row.is_live

    @property
    def speaker(self) -> str:
        return AGENTS[self.row.agent].label.split()[0]

    def title(self, *, with_id: bool = True, with_worktree: bool = True) -> str:
        row = self.row
        title = one_line(row.name[:400])
        if row.agent != AGENTS.default.name:
            title = f"{AGENTS[row.agent].label}: {title}"
        if row.kind == "task" and with_id and title != row.id:
            title = f"{row.id} {title}"
        if not row.worktree or not with_worktree:
            return title
        if row.kind == "orbital":
            return f"⎇ {title} (worktree)"
        return f"{title}  ⎇ {one_line(row.worktree)} (worktree)"

    @property
    def project(self) -> str:
        """As a column."""
        return pad(one_line((self.row.project or "").rpartition("/")[2]), 12) + "  "

    def details(self, with_folder: bool) -> str:
        row = self.row
        details = [
            row.status,
            row.merged and "merged",
            row.branch and f"Branch: {row.branch}",
            row.specs and f"Specs: {', '.join(row.specs)}",
            row.kept and row.kind == "conversation" and "kept",
            (with_folder or (row.directory != row.project and not row.worktree)) and row.directory,
        ]
        return one_line(
            " · ".join(detail for detail in details if isinstance(detail, str) and detail)
        )

    def notes(self) -> list[tuple[str, str]]:
        """Why it cannot simply be resumed, and its warning, each with its style."""
        texts = filter(None, (self.row.reason, self.row.warning))
        return [(one_line(text), "dim" if text.startswith(RUNNING) else "warn") for text in texts]

    @classmethod
    def table(cls, rows: Sequence[Session], library: Library, columns: int) -> Iterator[list[Line]]:
        """Each row's lines, cut to that width; the title last of all."""
        now = time.time()
        texts = list(map(cls, rows))
        names = [one_line(name) for name in library.handles(rows)]
        narrow = columns < 120
        age_of = short_age if narrow else age
        ages = [age_of(row.updated_at, now) for row in rows]
        # One long id, such as OpenCode's, moves only its own row.
        id_width = max((len(name) for name in names if len(name) <= 20 or not narrow), default=0)
        age_width = max(map(len, ages), default=0)
        project_width = 14 * (narrow and library.everywhere)
        titles = [text.title(with_id=False) for text in texts]
        room = columns - id_width - age_width - project_width - 8
        title_width = min(max(map(width, titles), default=0), max(room * 3 // 4, 20), 70)
        for name, when, title, text in zip(names, ages, titles, texts):
            project = text.project if project_width else ""
            line = [
                text.mark,
                (f"{name:{id_width}}  {when:{age_width}}  {project}", "dim"),
                (pad(title, title_width), "grey" if text.is_greyed else ""),
                ("  hidden · " if text.row.hidden else "  ", "dim"),
                (text.details(library.everywhere and not narrow), "dim"),
            ]
            notes = (
                [(f"    {piece}", style)]
                for note, style in text.notes()
                for piece in wrap(note, columns - 4)
            )
            yield [fitted(line, columns), *notes]

    @classmethod
    def standing(cls, standing: Standing, columns: int) -> list[Line]:
        text = cls(standing.row)
        state = standing.state
        head = [
            (f"{state:11} ", cls.STYLES.get(state, "dim")),
            (f"{short_age(standing.since, time.time()):>3}  {text.project}", "dim"),
            (text.title(with_worktree=False), "bold" if state == "waiting" else ""),
        ]
        details = wrap(
            clip(one_line(standing.detail[:2000]), 3 * (columns - 8)), max(columns - 4, 1)
        )
        lines = [fitted(head, columns), *([(f"    {each}", "")] for each in details)]
        return [*lines, [(f"    {one_line(standing.step.command)}", "dim")]]


class EventText:
    """How an event of a log reads."""

    def __init__(self, event: Json, speaker: str = "") -> None:
        self.event = event
        self.speaker = speaker

    def line(self, brief: bool) -> tuple[str, str]:
        """An event of a log as text and a style; no text for one that a brief view leaves out."""
        event = self.event
        kind = event["type"]
        text = member(event, "text", str)
        shown = clip(one_line(text[:2000]), 300) if brief else text
        cost = f" (${member(event, 'cost', float):.4f} so far)" if event.get("cost") else ""
        rules = member(event, "allow", str)
        mark = "✓" if event.get("status") == "complete" else "•"
        if kind == "phase":
            iteration = f"{event.get('iteration')}/{event.get('limit')}"
            return f"\n⏳ {event.get('phase')} [iteration {iteration}]", "bold"
        if kind == "denied":
            advice = f"To permit it: --allow {shell_word(rules)}"
            if rules == "Bash":
                advice += " (Bash permits every command)"
            return f"⚠ Denied: {shown}\n  {advice}", "warn"
        if kind == "ran":
            output = member(event, "output", str).splitlines()
            if brief:
                output = output[-10:] if event.get("failed") else []
            mark, style = ("✗", "bad") if event.get("failed") else ("✓", "ok")
            return f"{mark} {text}{indented(output)}", style
        if kind == "status":
            return "" if brief else f"[{event.get('status')}]{cost} {text}".rstrip(), "bold"
        return {
            "session": (f"Session ID: {text}", "dim"),
            "prompt": ("" if brief else f"\nYou: {event.get('said') or text}\n", "accent"),
            "command": ("" if brief else f"You: {text}", "accent"),
            "reply": (f"> {shown}" if brief else f"{self.speaker}: {text}", ""),
            "tool": (f"> {event.get('tool')} {clip(one_line(text), 300)}", "dim"),
            "result": (f"  ✗ {clip(one_line(text), 300)}" if event.get("failed") else "", "bad"),
            "report": (f"{mark} {event.get('status')}: {shown}{cost}", "ok"),
            "retry": (f"⚠ {shown}", "warn"),
            "error": (f"✗ {shown}", "bad"),
        }.get(kind, (text, "warn"))

    @staticmethod
    def masked(text: str) -> str:
        """Without what looks like a key or a token. It cannot know every kind."""
        return re.sub(
            SECRETS,
            lambda match: f"{match['before'] or match['user'] or ''}[masked]",
            text,
        )

    @staticmethod
    def fenced(text: str, language: str = "") -> str:
        fence = "`" * max(3, max(map(len, re.findall("`+", text)), default=0) + 1)
        if text:
            return f"{fence}{language}\n{text}\n{fence}\n"
        return ""

    @staticmethod
    def edit_diff(given: Json) -> str:
        """What an editing tool was given, as the lines of a diff."""
        signs = dict.fromkeys(("old_string", "oldString"), "-")
        signs.update(dict.fromkeys(("new_string", "newString", "content", "new_source"), "+"))
        signs.update(edits="", patchText="")
        pairs = ((sign, member(given, key, str)) for key, sign in signs.items())
        return "\n".join(sign + line for sign, text in pairs for line in text.splitlines())

    def markdown(self) -> str:
        event = self.event
        kind = event["type"]
        text = member(event, "text", str)
        if kind in ("prompt", "command", "reply"):
            mark = " (abandoned)" if event.get("abandoned") else ""
            return f"## {self.speaker if kind == 'reply' else 'You'}{mark}\n\n{text}\n"
        if kind in ("tool", "result"):
            label = f"**{event.get('tool')}**\n\n" if kind == "tool" else ""
            return (
                label
                + self.fenced(text)
                + self.fenced(self.edit_diff(member(event, "input", dict)), "diff")
            )
        line = self.line(brief=False)[0].strip()
        if line:
            return "> " + line.replace("\n", "\n> ") + "\n"
        return ""


# Picker ###########################################################################################

SMALLEST = (10, 40)
PASTED = "pasted:"  # begins a key that is a whole pasted text


class Frame(Record):
    """What a screen shows."""

    title: str
    body: list[Line]
    keys: str
    scope: str = ""


class Picker(Record):
    """The selector's whole state. `effect` asks the terminal's loop for something impure."""

    REMEDIES: ClassVar[dict[str, tuple[str, str]]] = {
        "rebuild": ("r", "Rebuild the worktree from its branch, and resume"),
        "here": ("t", "This folder is its new place: resume here"),
        "main": ("m", "Resume in the main checkout"),
        "move": ("p", "Name the folder's new place, and resume"),
        "jump": ("g", "Jump to its terminal"),
        "fork": ("f", "Fork it: resume a copy"),
        "takeover": ("o", "Take it over: stop it there, and resume here"),
        "anyway": ("a", "It is not open there: resume it here"),
        "repair": ("r", "Repair it (a backup is made first), and resume"),
        "remove": ("y", "Yes, remove"),
        "back": ("n", "No, go back"),
    }
    KEY_HELP: ClassVar[tuple[tuple[str, str], ...]] = (
        ("↑ ↓  j k", "move"),
        ("PgUp PgDn", "move by a page"),
        ("Home End  g G", "first, last"),
        ("Enter", "resume; on a greyed row, remove or recover it"),
        ("/", "filter by title, folder, branch and what was said"),
        ("Tab  a", "this project or all projects"),
        ("s", "keep it from its client's clean-up, or stop keeping it"),
        ("?", "these keys"),
        ("q  Esc", "quit (Esc first clears a filter)"),
    )

    rows: list[Session]
    words: list[str]  # each row's `words`, folded once
    places: dict[str, int]  # each row's index, by its key
    shown: list[Session]
    everywhere: bool = False
    now: float = 0
    page: int = 5
    cursor: int = 0
    top: int = 0
    query: str = ""
    passages: dict[str, str] | None = None  # content matches by row key; None while searching
    near: bool = False  # whether the passages are only the closest matches
    mode: str = "list"  # or filter, help, dialog, folder
    choice: int = 0
    folder: str = ""
    notice: str = ""
    effect: str | None = None  # quit, resume, scope, keep, complete, or a remedy
    trail: Trail = ()

    @property
    def row(self) -> Session | None:
        if self.shown:
            return self.shown[self.cursor]
        return None

    @staticmethod
    def indexed(rows: list[Session]) -> Json:
        """The fields of a Picker that come from its rows."""
        places = {row.key: index for index, row in enumerate(rows)}
        return {"rows": rows, "words": [row.words for row in rows], "places": places, "trail": ()}

    def with_rows(self: P, rows: list[Session]) -> P:
        """New rows under the same filter. The highlight stays on its row."""
        return self.but(**self.indexed(rows)).refiltered(self.row)

    @staticmethod
    def narrowed(trail: Trail, query: str, texts: list[str]) -> Trail:
        """The trail up to that query.

        A key looks only at the rows that the query before it left.
        """
        query = fold(query)
        trail = [step for step in trail if query.startswith(step[0])] or [
            ("", [*range(len(texts))])
        ]
        before, hits = trail[-1]
        for word in set(query.split()).difference(before.split()):
            hits = [index for index in hits if word in texts[index]]
        if query == before:
            return trail
        return [*trail, (query, hits)]

    def refiltered(self: P, follow: Session | None = None) -> P:
        trail = self.narrowed(self.trail, self.query, self.words)
        hits = trail[-1][1]
        spoken = {self.places[key] for key in self.passages or () if key in self.places}
        if not self.near:
            hits = hits + sorted(spoken.difference(hits))
        if not hits and self.passages is not None:
            in_folder = Session.matching(self.rows, self.query, folders=True)
            hits = [self.places[row.key] for row in in_folder] or sorted(spoken)
        cursor = min(self.cursor, max(len(hits) - 1, 0))
        held = follow and self.places.get(follow.key)
        if isinstance(held, int) and held in hits:
            cursor = hits.index(held)
        every = len(hits) == len(self.rows) and not self.passages
        shown = self.rows if every else [self.rows[at] for at in hits]
        return self.but(shown=shown, cursor=cursor, trail=trail)

    @staticmethod
    def choices(row: Session) -> list[str]:
        return [*row.remedies, "back"]

    @staticmethod
    def edited(text: str, key: str, limit: int = 1000) -> str:
        if key.startswith(PASTED):
            return (text + printable(key.removeprefix(PASTED)))[:limit]
        if key == "backspace":
            return text[:-1]
        if key == "ctrl-u":
            return ""
        if key == "ctrl-w":
            return re.sub(r"[^ /]*[ /]*$", "", text, count=1)
        if len(key) == 1 and printable(key) == key and len(text) < limit:
            return text + key
        return text

    def update(self, key: str) -> Picker:
        return self.but(effect=None, notice="").take(key)

    def take(self, key: str) -> Picker:
        if key == "ctrl-c":
            return self.but(effect="quit")
        if self.mode == "help":
            return self.but(mode="list")
        if self.mode in ("dialog", "folder"):
            if self.row:
                return self.update_dialog(key)
            return self.but(mode="list")
        if self.mode == "list":
            key = {"j": "down", "k": "up", "g": "home", "G": "end", "a": "tab"}.get(key, key)
        last = len(self.shown)
        steps = {"down": 1, "up": -1, "page-down": self.page, "page-up": -self.page}
        step = {**steps, "home": -last, "end": last}.get(key)
        if step is not None:
            return self.but(cursor=max(min(self.cursor + step, last - 1), 0))
        if key == "enter" and self.row:
            if self.row.reason:
                return self.but(mode="dialog", choice=len(self.row.remedies))
            return self.but(effect="resume")
        if key == "tab":
            return self.but(effect="scope", everywhere=not self.everywhere, passages=None)
        if key == "esc" and (self.query or self.mode == "filter"):
            return self.but(mode="list", query="", passages=None).refiltered(self.row)
        if self.mode == "filter":
            query = self.edited(self.query, key)
            if query == self.query:
                return self
            return self.but(query=query, passages=None, cursor=0).refiltered()
        if key in ("q", "esc"):
            return self.but(effect="quit")
        if key == "s" and self.row:
            return self.but(effect="keep")
        if key in list("123456789") and int(key) <= last:
            return self.but(cursor=int(key) - 1)
        return self.but(mode={"/": "filter", "?": "help"}.get(key, "list"))

    def update_dialog(self, key: str) -> Picker:
        if self.mode == "folder":
            if key in ("enter", "tab"):
                return self.but(effect="move" if key == "enter" else "complete")
            if key == "esc":
                return self.but(mode="dialog")
            return self.but(folder=self.edited(self.folder, key))
        choices = self.choices(self.shown[self.cursor])
        if key in ("left", "up", "h", "k", "right", "down", "l", "j", "tab"):
            step = -1 if key in ("left", "up", "h", "k") else 1
            choice = self.choice + step
            choice = (
                choice % len(choices) if key == "tab" else max(min(choice, len(choices) - 1), 0)
            )
            return self.but(choice=choice)
        shortcuts = {self.REMEDIES[choice][0]: choice for choice in choices}
        current = choices[min(self.choice, len(choices) - 1)]
        chosen = {**shortcuts, "enter": current, "esc": "back", "q": "back"}.get(key.lower())
        if chosen == "move":
            return self.but(mode="folder", folder="")
        if chosen:
            return self.leave_dialog(chosen)
        return self

    def leave_dialog(self, choice: str) -> Picker:
        return self.but(mode="list", effect=None if choice == "back" else choice)

    @staticmethod
    def layout(size: Size) -> tuple[int, int, int]:
        """The list's height and width, and that of a preview below it (0: beside, or none)."""
        body = size[0] - 4
        if size[1] >= 140:
            return body, size[1] * 11 // 20, 0
        below = min(body // 3, 12) if body >= 15 else 0
        return body - below, size[1], below

    def note(self, row: Session) -> tuple[str, str] | None:
        if row.reason:
            return f"{'' if row.is_live else '⚠ '}{one_line(row.reason)}", "grey"
        said = (self.passages or {}).get(row.key)
        if said and (self.near or said != row.name):
            return f"{'Closest: ' * self.near}“{one_line(said)}”", "accent"
        if row.warning:
            return (f"⚠ {one_line(row.warning)}", "warn")
        return None

    def scrolled(self, size: Size) -> Picker:
        """The state with the highlighted row in sight."""
        height = self.layout(size)[0]
        top = self.cursor + 1
        room = height
        while top > min(self.top, self.cursor) and self.shown:
            room -= 3 if self.note(self.shown[top - 1]) else 2
            if room < 0:
                break
            top -= 1
        return self.but(top=min(top, self.cursor), page=max(height // 2 - 1, 1))

    def row_lines(self, index: int, cells: int) -> list[Line]:
        row = self.shown[index]
        chosen = index == self.cursor
        number = f"[{index + 1}] "
        bar = ("▌ " if chosen else "  ", "accent")
        indent = " " * len(number)
        plain = "bold" if chosen else ""
        faint = "dim"
        text = RowText(row)
        if text.is_greyed:
            plain = faint = "grey"
        when = f" {age(row.updated_at, self.now)} "
        title = pad(text.title(), cells - 2 - len(number) - len(when))
        details = text.details(self.everywhere) or (row.id[:8] if row.reason else "")
        mark, style = text.mark
        verdict = {"✓ ": "✓ Valid  ", "● ": "● Live  ", "⚠ ": "", "· ": ""}.get(mark, mark)
        lines = [
            [("❯ " if chosen else "  ", "accent"), (number, faint), (title, plain), (when, faint)],
            [bar, (indent, ""), (verdict, style), (details, faint)],
        ]
        note = self.note(row)
        if note:
            return [*lines, [bar, (indent, ""), note]]
        return lines

    def preview_lines(self, turns: Sequence[Turn], size: Size) -> list[Line]:
        """The end of the conversation. Each turn gets a share, so that a long reply hides none."""
        row = self.row
        lines: list[Line] = []
        most = max(size[0] // 3, 1)
        name = f"{row and RowText(row).speaker}: "
        for turn in turns:
            speaker = ("You:".ljust(len(name)), "accent")
            if turn.kind == "reply":
                speaker = (name, "ok")
            wrapped = wrap(
                one_line(turn.text[: (most + 1) * size[1]]), max(size[1] - len(name) - 2, 1)
            )
            if len(wrapped) > most:
                wrapped[most - 1 :] = [wrapped[most - 1] + "…"]
            for at, text in enumerate(wrapped):
                lines.append([(" ", ""), (" " * len(name), "") if at else speaker, (text, "")])
        if row and not turns:
            lines = [[(f" {one_line(text)}", "dim")] for text in (row.id, row.directory or "")]
        return lines[-size[0] :]

    def why_empty(self) -> str:
        if self.query and self.passages is None:
            return "Searching…"
        if self.everywhere:
            return "No sessions match."
        return "No sessions match. Tab looks in every project."

    def list_body(self, size: Size, turns: Sequence[Turn]) -> list[Line]:
        height, cells, below = self.layout(size)
        lines: list[Line] = []
        for index in range(self.top, len(self.shown)):
            more = self.row_lines(index, cells)
            if len(lines) + len(more) > height:
                break
            lines += more
        if not self.shown:
            lines = [[], [(f"   {self.why_empty()}", "dim")]]
        lines += [[]] * (height - len(lines))
        if below:
            preview = self.preview_lines(turns, (below - 1, cells))
            return [*lines, [("─" * cells, "dim")], *preview]
        if cells < size[1]:
            preview = self.preview_lines(turns, (height, size[1] - cells - 1)) + [[]] * height
            return [[*fitted(a, cells, True), ("│", "dim"), *b] for a, b in zip(lines, preview)]
        return lines

    @staticmethod
    def dialog_text(row: Session) -> tuple[str, list[str]]:
        """The dialog's title and paragraphs."""
        said = [
            f'The session "{row.caption}" cannot be resumed:',
            one_line(row.reason or ""),
        ]
        if row.reason in (WORKTREE_GONE, WORKTREE_HOLLOW, FOLDER_GONE) and row.directory:
            said.append(one_line(row.directory))
        if row.is_live:
            verb = "may be" if "anyway" in row.remedies else "is"
            return "Session Is Live", [f'"{row.caption}" {verb} in use.', *said[1:]]
        if "remove" not in row.remedies:
            return "Session Not Available", said
        if row.source.endswith(Orbital.WORKTREES):
            effect = "That deletes its entry in worktree-state.json."
        else:
            effect = "That only hides its row; nothing is deleted."
        if "here" in row.remedies:
            question = "If its folder was renamed or moved, point it at the new place."
            return "Point Session at Its New Folder?", [*said, "", question]
        if "repair" in row.remedies:
            return "Repair Stuck Session?", [*said, "", "Repair it? Removing only hides its row."]
        return "Remove Stale Session?", [*said, "", f"Remove this stale entry? {effect}"]

    def dialog_body(self, row: Session, size: Size) -> list[Line]:
        def button(choice: str) -> Line:
            chosen = choices[min(self.choice, len(choices) - 1)] == choice
            label = f"[{self.REMEDIES[choice][1]}]"
            return [(" ❯" if chosen else "  ", "accent"), (label, "chosen" if chosen else "")]

        choices = self.choices(row)
        ways = [choice for choice in choices if choice not in ("remove", "back")]
        buttons = [[*button(way), (f" {self.REMEDIES[way][0]}", "dim")] for way in ways]
        buttons.append([piece for choice in choices[len(ways) :] for piece in button(choice)])
        if self.mode == "folder":
            typed = one_line(self.folder + ".")[-(size[1] - 15) : -1]
            buttons = [[("  New place: ", "accent"), (typed, ""), (" ", "chosen")]]
        texts = [
            line for text in self.dialog_text(row)[1] for line in wrap(text, size[1] - 4) or [""]
        ]
        lines: list[Line] = [[], *([(f"  {text}", "")] for text in texts), []]
        room = size[0] - 4 - len(buttons)
        return (lines if len(lines) <= room else lines[1 : room + 1]) + buttons

    def list_frame(self, size: Size, turns: Sequence[Turn]) -> Frame:
        where = "all projects" if self.everywhere else "this project"
        keys = "↑/↓ navigate  ⏎ select  / filter  Tab scope  ? keys  q quit"
        scope = f"{where} · {len(self.shown):,}/{len(self.rows):,} "
        return Frame("orc continue - Select Session", self.list_body(size, turns), keys, scope)

    def frame(self, size: Size, turns: Sequence[Turn]) -> Frame:
        if self.mode == "help":
            body = [[(f"  {key:15}", "accent"), (what, "")] for key, what in self.KEY_HELP]
            return Frame("Keys", body, "Any key goes back")
        if self.mode not in ("dialog", "folder") or not self.row:
            return self.list_frame(size, turns)
        keys = "←/→ choose  ⏎ confirm  n back"
        if self.mode == "folder":
            keys = "Tab complete  ⏎ confirm  Esc back"
        elif "remove" in self.row.remedies:
            keys = "←/→ choose  ⏎ confirm  y remove  n back"
        return Frame(self.dialog_text(self.row)[0], self.dialog_body(self.row, size), keys)

    def query_line(self) -> Line:
        busy = "  searching content…" if self.query.strip() and self.passages is None else ""
        caret = (" ", "chosen" if self.mode == "filter" else "")
        typed = one_line(self.query + ".")[:-1]  # with a space at its end, if it has one
        return [(" / ", "accent"), (typed, "bold"), caret, (busy, "dim")]

    def bottom(self, keys: Line, rule: Line) -> list[Line]:
        """The last two lines."""
        if self.notice:
            return [rule, [(f" {one_line(self.notice)}", "warn")]]
        if self.mode == "filter" or (self.query and self.mode == "list"):
            return [rule, self.query_line()]
        return [rule, keys]

    def view(self, size: Size, turns: Sequence[Turn] = ()) -> list[Line]:
        """Exactly `size[0]` lines, none wider than `size[1]`. `turns` ends the highlighted row."""
        if size[0] < SMALLEST[0] or size[1] < SMALLEST[1]:
            return ([fitted([("Window too small", "")], size[1])] + [[]] * size[0])[: size[0]]
        frame = self.frame(size, turns)
        title = pad(f" {one_line(frame.title)}", max(size[1] - len(frame.scope), 31))
        rule = [("━" * size[1], "dim")]
        body = (frame.body + [[]] * size[0])[: size[0] - 4]
        bottom = self.bottom([(f" {frame.keys}", "dim")], rule)
        head = [(title, "bold"), (frame.scope, "dim")]
        return [fitted(line, size[1]) for line in (head, rule, *body, *bottom)]


# Console ##########################################################################################

COLOURS = {
    "bold": 1,
    "dim": 2,
    "grey": 2,
    "bad": 31,
    "ok": 32,
    "warn": 33,
    "accent": 36,
    "match": 7,
}
# Each stand-in is as wide as its glyph.
ASCII_GLYPHS = str.maketrans(
    {**dict(zip("━─│▌❯⎇✓✗⚠●↑↓←→·•…“”", '=-||>Y+x!*^v<>-*~""')), "⏎": ">", "⏳": "..", "⏸": "="}
)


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


def paint(text: str, style: str, stream: TextIO | None = None) -> str:
    """Printable text, in colour if the stream is a terminal that wants it."""
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM", "dumb") == "dumb"
    if plain or style not in COLOURS or not (stream or sys.stdout).isatty():
        return printable(text)
    return f"\x1b[{COLOURS[style]}m{printable(text)}\x1b[0m"


def write_line(text: str = "", stream: TextIO | None = None) -> None:
    """For text that has been through `paint` or `printable`."""
    stream = stream or sys.stdout
    print(for_locale(text) if stream.isatty() else text, file=stream, flush=True)


def write_lines(lines: Iterable[Line]) -> None:
    write_line("\n".join("".join(paint(*piece) for piece in line).rstrip() for line in lines))


def say(text: str = "", style: str = "") -> None:
    write_line(paint(text, style))


def notice(text: str, style: str = "") -> None:
    write_line(paint(text, style, sys.stderr), sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_rows(rows: Sequence[Session]) -> None:
    """A JSON array with a line for each row."""
    shared = functools.cache(json.dumps)
    for at in range(0, len(rows), 50):
        lines = [row.json_line(shared) for row in rows[at : at + 50]]
        sys.stdout.write((",\n" if at else "[\n") + ",\n".join(lines))
    print("\n]" if rows else "[]")


def terminal_size(stream: TextIO | None = None) -> Size:
    try:
        columns, lines = os.get_terminal_size((stream or sys.stdout).fileno())
    except (OSError, ValueError):
        return 1000, 1000
    return lines or 24, columns or 80


def can_ask() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def ask(question: str) -> str:
    """The answer, without its spaces. The end of input cancels."""
    print(for_locale(question), end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not answer:
        raise OrcError("cancelled", "cancelled")
    return answer.strip()


def confirm(question: str) -> None:
    """Cancels unless the answer is yes. Without a terminal the command itself is the answer."""
    if can_ask() and ask(f"{question} [y/N] ").lower() not in ("y", "yes"):
        raise OrcError("cancelled", "cancelled")


def choose(labels: Sequence[str], default: int) -> int:
    for number, label in enumerate(labels, 1):
        notice(f"  {number}. {label}")
    while True:
        answer = ask(f"\nChoice [{default + 1}]: ") or str(default + 1)
        if answer in map(str, range(1, len(labels) + 1)):
            return int(answer) - 1
        notice(f"Type a number from 1 to {len(labels)}.")


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """Shown on a terminal once the work has taken a noticeable time."""
    due = time.monotonic() + 0.4
    drawn = False

    def show(share: float) -> None:
        nonlocal due, drawn
        if time.monotonic() >= due:
            due = time.monotonic() + 0.05
            drawn = True
            bar = ("#" * int(share * 20)).ljust(20, "-")
            print(f"\r{label} [{bar}] {share:4.0%}", end="", file=sys.stderr, flush=True)

    try:
        yield show if sys.stderr.isatty() else ignore
    finally:
        if drawn:
            print("\r" + " " * (len(label) + 28) + "\r", end="", file=sys.stderr, flush=True)


def tell_terminal(code: str) -> bool:
    """Send a control code. False if there is no terminal."""
    stream = next((each for each in (sys.stderr, sys.stdout) if each.isatty()), None)
    if stream:
        print(code, end="", file=stream, flush=True)
    return stream is not None


def ring_bell() -> None:
    tell_terminal("\a")


def copy_to_clipboard(text: str) -> None:
    import base64
    import subprocess

    # Over SSH those programs would fill the clipboard of the wrong machine.
    remote = os.environ.get("SSH_TTY") or os.environ.get("SSH_CONNECTION")
    programs = ("pbcopy", "wl-copy", "xclip -selection clipboard", "xsel -ib", "clip.exe")
    for command in () if remote else map(str.split, programs):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            quiet = subprocess.DEVNULL  # xclip stays behind, and would keep a pipe open
            data = text.encode()
            subprocess.run(command, input=data, stdout=quiet, stderr=quiet, timeout=5, check=True)
            return
    if not tell_terminal(f"\x1b]52;c;{base64.b64encode(text.encode()).decode()}\a"):
        advice = "Install wl-copy, xclip or xsel, or copy it by hand"
        raise OrcError(f"no clipboard here. {advice}: {text}")
    notice(f"Sent to the terminal. Some, such as Apple's, ignore that; then copy: {text}", "dim")


def say_facts(*facts: tuple[str, Any]) -> None:
    for label, value in facts:
        if value:
            say(f"{label + ':':12}{value}")


def say_steps(steps: list[Step]) -> None:
    column = min(max(len(step.command) for step in steps), 50)
    for step in steps:
        write_line(f"  {printable(step.command):{column}}  {paint(f'# {step.purpose}', 'dim')}")


def tell_news(library: Library) -> None:
    for text in library.news():
        notice(text, "dim")
    warn_of(library.notes)


def warn_of(problems: list[str]) -> None:
    """Each is told once."""
    for problem in dict.fromkeys(problems):
        notice(f"orc: warning: {problem}", "warn")
    problems.clear()


# Screen ###########################################################################################


class Choice(Record):
    row: Session
    way: str = ""  # for a live one: jump, fork, takeover or anyway


def mark_pastes(wanted: bool) -> None:
    """So that a pasted line's end is no Enter, and its letters are no commands."""
    with contextlib.suppress(OSError):
        tell_terminal("\x1b[?2004h" if wanted else "\x1b[?2004l")


@contextlib.contextmanager
def full_screen(stream: TextIO) -> Iterator[curses.window]:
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
            mark_pastes(True)
            yield window
        finally:
            mark_pastes(False)
            with contextlib.suppress(curses.error):
                window.keypad(False)
                curses.endwin()


class Screen:
    """A curses window that draws `Line`s and names keys."""

    # Terminals also send these for keys that their TERM describes otherwise.
    ESCAPED: ClassVar[dict[str, str]] = {
        "A": "up",
        "B": "down",
        "C": "right",
        "D": "left",
        "H": "home",
        "F": "end",
        "1~": "home",
        "7~": "home",
        "4~": "end",
        "8~": "end",
        "5~": "page-up",
        "6~": "page-down",
    }

    @staticmethod
    def is_possible() -> bool:
        """Whether the terminal on stderr can show the full selector."""
        lines, columns = terminal_size(sys.stderr)
        if lines < SMALLEST[0] or columns < SMALLEST[1]:
            return False
        try:
            import curses
        except ImportError:
            return False
        try:
            curses.setupterm(fd=sys.stderr.fileno())
        except curses.error:
            return False
        return bool(curses.tigetstr("cup"))

    @staticmethod
    def key_names() -> dict[Any, str]:
        import curses

        names: dict[Any, str] = {"\n": "enter", "\r": "enter", "\t": "tab", "\x1b": "esc"}
        names.update({"\x7f": "backspace", "\b": "backspace", "\x03": "ctrl-c", "\x04": "ctrl-c"})
        names.update({"\x0e": "down", "\x10": "up", "\x15": "ctrl-u", "\x17": "ctrl-w"})
        for name in ("up", "down", "left", "right", "home", "end", "enter", "backspace", "resize"):
            names[getattr(curses, f"KEY_{name.upper()}")] = name
        return {**names, curses.KEY_NPAGE: "page-down", curses.KEY_PPAGE: "page-up"}

    def __init__(self, window: curses.window) -> None:
        import codecs
        import curses

        self.window = window
        self.keys = self.key_names()
        self.decoder = codecs.getincrementaldecoder(window.encoding)("replace")
        self.ahead: Any = None  # what followed an Esc, and was no part of a key's code
        self.styles = {"bold": curses.A_BOLD, "chosen": curses.A_REVERSE}
        self.styles.update(dim=curses.A_DIM, grey=curses.A_DIM)
        with contextlib.suppress(curses.error):
            curses.curs_set(0)
        with contextlib.suppress(curses.error):
            if not os.environ.get("NO_COLOR") and curses.has_colors():
                curses.start_color()
                curses.use_default_colors()
                colours = {"bad": 1, "ok": 2, "warn": 3, "accent": 6}
                colours.update({"grey": 240, "dim": 245} if curses.COLORS >= 256 else {})
                for pair, (style, colour) in enumerate(colours.items(), 1):
                    curses.init_pair(pair, colour, -1)
                    self.styles[style] = curses.color_pair(pair)

    def draw(self, lines: list[Line]) -> None:
        import curses

        self.window.erase()
        columns = self.window.getmaxyx()[1]
        for y, line in enumerate(lines):
            x = 0
            for text, style in line:
                text = prefix_within(for_locale(text), columns - x)
                with contextlib.suppress(curses.error, UnicodeError):  # the last cell raises
                    self.window.addstr(y, x, text, self.styles.get(style, 0))
                x += width(text)
        self.window.refresh()

    def read(self, milliseconds: int) -> Any:
        """A character or a key's number. Not by `get_wch`, which some Pythons for macOS lack."""
        self.window.timeout(milliseconds)
        for code in iter(self.window.getch, -1):
            text = self.decoder.decode(bytes([code])) if code < 256 else None
            if text != "":
                if text:
                    return text[-1]
                return code
        if not os.isatty(0):
            raise KeyboardInterrupt  # the terminal is gone
        return None

    def lend(self, command: list[str], env: dict[str, str], text: str | None = None) -> None:
        """The terminal, to another program.

        What one says that fails or ends at once stays a while.
        """
        import curses
        import subprocess

        mark_pastes(False)
        curses.endwin()
        began = time.monotonic()
        try:
            with handling_signals(ignore, "SIGINT", "SIGQUIT"):
                done = subprocess.run(
                    command, env=env, input=text, text=True, errors="replace", check=False
                )
            if done.returncode not in (0, 130) or time.monotonic() < began + 0.3:
                with contextlib.suppress(OrcError):
                    ask("Press Enter to go back. ")
        finally:
            self.window.refresh()
            mark_pastes(True)

    def pasted(self) -> str:
        end = [*"\x1b[201~"]
        characters: list[str] = []
        for each in iter(functools.partial(self.read, 500), None):
            if isinstance(each, str):
                characters.append(each)
            if characters[-len(end) :] == end:
                del characters[-len(end) :]
                break
        return PASTED + "".join(characters).replace("\r", "\n")

    def key(self, milliseconds: int) -> str | None:
        key = self.ahead or self.read(milliseconds)
        self.ahead = self.read(0) if key == "\x1b" else None
        if self.ahead in ("[", "O"):
            self.ahead = None
            rest = ""
            while len(rest) < 16 and (not rest or rest[-1] in "0123456789;"):
                rest += str(self.read(0) or "?")
            if rest == "200~":
                return self.pasted()
            return self.ESCAPED.get(rest, "unknown")
        return key and self.keys.get(key, key if isinstance(key, str) else "unknown")


class Selection:
    """Runs a Picker: carries out its effects, and feeds it what arrives in the background.

    `missing` is what it has yet to fetch, in order: the `quick` rows, and the `dear` ones.
    """

    def __init__(
        self, library: Library, rows: list[Session], query: str = "", missing: Sequence[str] = ()
    ) -> None:
        self.library = library
        self.missing = list(missing)
        self.state = Picker([], [], {}, [], library.everywhere, time.time(), query=query).with_rows(
            rows
        )
        self.notices: list[str] = []
        self.jobs: dict[str, list[Any]] = {}  # the name of each: its result, once it is there
        self.searching: tuple[str, bool] = ("", False)
        self.previews: dict[str, list[Turn]] = {}
        self.checked: dict[str, Session] = {}  # by key

    def start(self, name: str, work: Callable[[], Any]) -> None:
        import threading

        result = self.jobs[name] = []

        def run() -> None:
            try:
                result.append(work())
            except (OSError, OrcError, ValueError):
                result.append({})

        sys.setswitchinterval(0.0005)  # so that a key never waits long for this thread
        threading.Thread(target=run, daemon=True).start()

    def fresh_library(self) -> Library:
        return Library(self.library.here, self.state.everywhere, self.library.only)

    def spoken_matches(self, query: str) -> Json:
        """The fields of a Picker that come from the first content matches."""
        rows = Search.apart(self.fresh_library(), query)
        passages = {row.key: row.snippet or "" for row in rows}
        return {"passages": passages, "near": any(row.approximate for row in rows)}

    def more_rows(self, dear: bool, known: list[Session]) -> Json:
        library = self.fresh_library()
        if not dear:
            return Picker.indexed(library.rows(dear=False))
        rows = library.dear_rows()
        if rows:
            return Picker.indexed(Session.newest_first(known + rows))
        return {}

    def check_rows_in_sight(self) -> None:
        state = self.state
        if self.jobs.get("check"):
            del self.jobs["check"]
            self.state = state.but()  # its rows have changed
        if "check" in self.jobs or self.missing:
            return
        rows = state.shown[state.top : state.top + state.page + 2]
        rows = [row for row in rows if not row.health and self.checked.get(row.key) is not row]
        self.checked.update({row.key: row for row in rows})
        if rows:
            self.start("check", lambda: self.fresh_library().check_in_passing(rows))

    def tend_jobs(self) -> None:
        """Called whenever no key is waiting."""
        state = self.state
        jobs = self.jobs
        wanted = (state.query, state.everywhere)
        if state.mode in ("list", "filter"):  # nothing may move under an open dialog
            if jobs.get("rows"):
                del self.missing[0]
                state = state.but(**jobs.pop("rows")[0]).refiltered(state.row)
            if jobs.get("search"):
                found = jobs.pop("search")[0] or {"passages": {}, "notice": "The search failed."}
                if self.searching == wanted:
                    state = state.but(**found).refiltered(state.row)
        if self.missing and "rows" not in jobs:
            self.start(
                "rows", functools.partial(self.more_rows, self.missing[0] == "dear", state.rows)
            )
        if state.query.strip() and state.passages is None and "search" not in jobs:
            self.searching = wanted
            self.start("search", lambda: self.spoken_matches(wanted[0]))
        self.state = state
        if "search" not in jobs:
            self.check_rows_in_sight()

    def set_rows(self, rows: list[Session], notice: str = "") -> None:
        self.jobs.pop("rows", None)  # it began before this change, so it is started again
        self.state = self.state.with_rows(rows).but(notice=notice)

    def preview(self, row: Session | None) -> list[Turn]:
        if not row or not row.session_id:
            return []
        if row.key not in self.previews:
            if len(self.previews) > 100:
                self.previews.clear()
            self.previews[row.key] = []
            with contextlib.suppress(OSError, OrcError):
                ref = Library.ref_of(row)
                turns = AGENTS[row.agent].recent(ref) if ref else []
                self.previews[row.key] = [turn.but(text=turn.text[:4000]) for turn in turns]
        return self.previews[row.key]

    def toggle_kept(self, row: Session) -> None:
        if row.kept and Carry(row).is_last_copy:
            raise OrcError(f"This is its last copy. To delete it: keep --forget {row.id[:8]}")
        Carry(row).keep(not row.kept)
        changed = row.but(kept=not row.kept, warning=None)
        said = "Kept from its client's clean-up." if changed.kept else "No longer kept."
        if not changed.kept:
            self.missing = ["quick", "dear"]  # a new look tells whether it is about to expire
        self.set_rows([changed if each is row else each for each in self.state.rows], said)

    @staticmethod
    def completed_folder(text: str) -> str:
        parent, start = os.path.split(text)
        folder = os.path.expanduser(parent) or "."
        with contextlib.suppress(OSError):
            names = [n + "/" for n in os.listdir(folder) if os.path.isdir(os.path.join(folder, n))]
            fitting = [name for name in names if name.startswith(start)]
            return os.path.join(parent, os.path.commonprefix(fitting) or start)  # noqa: RUF071
        return text

    def new_place(self, row: Session) -> str:
        """Where in this project a conversation of its old folder belongs."""
        parts = (row.directory or "").split("/")
        root = self.library.root or self.library.here
        gone = next(
            (n for n in range(2, len(parts) + 1) if not os.path.isdir("/".join(parts[:n]))), 0
        )
        below = os.path.join(root, *parts[gone:])
        if gone and os.path.isdir(below):
            return below
        return self.library.here

    def perform(self) -> Choice | None:
        """Carry out the state's effect. Gives the session to resume, once there is one."""
        state = self.state
        effect = state.effect
        row = state.row
        if effect == "quit":
            raise OrcError("selection cancelled", "cancelled")
        try:
            if effect == "scope":
                self.missing = ["dear"]
                self.set_rows(self.fresh_library().rows(dear=False))
            elif effect == "complete":
                self.state = state.but(folder=self.completed_folder(state.folder))
            elif effect == "keep" and row:
                self.toggle_kept(row)
            elif effect == "resume" and row:
                return Choice(row)
            elif effect and row:
                folder = self.new_place(row) if effect == "here" else state.folder
                mended = Carry(row, self.notices.append).apply_remedy(effect, folder)
                if mended:
                    return Choice(mended, effect if row.is_live else "")
                others = [each for each in state.rows if each is not row]
                self.set_rows(others, f"Removed {row.name}")
        except (OSError, OrcError) as error:
            self.state = state.but(notice=explain(error))
            self.notices.append(explain(error))
        return None

    def patience(self) -> int:
        """The milliseconds for which it waits for a key, before it tends its jobs."""
        if self.state.query and self.state.passages is None:
            return 150
        if self.missing or self.jobs:
            return 10
        return 250

    def draw(self) -> None:
        size = self.screen.window.getmaxyx()
        self.state = self.state.scrolled(size)
        if not self.previews:  # the first rows do not wait for it
            self.screen.draw(self.state.view(size))
        self.screen.draw(self.state.view(size, self.preview(self.state.row)))

    def run_in_curses(self) -> Choice:
        with full_screen(sys.stderr) as window:  # so that `$(orc continue --print)` works
            self.screen = Screen(window)
            while True:
                self.draw()
                drawn = self.state
                key = None
                while not key and self.state is drawn:
                    key = self.screen.key(self.patience())
                    if not key:
                        self.tend_jobs()
                while key:  # all that was typed ahead, before the next redraw
                    if key != "resize":
                        self.state = self.state.update(key)
                        choice = self.perform()
                        if choice:
                            return choice
                    key = self.screen.key(0)

    def run_plainly(self) -> Choice:
        """A numbered list and typed answers, for a terminal that can do no more."""
        if self.missing:
            self.set_rows(self.fresh_library().rows())
        while True:
            state = self.state
            if state.query and state.passages is None:
                state = state.but(**self.spoken_matches(state.query)).refiltered()
            if not state.rows:
                raise OrcError("no session to continue in this directory")
            for index in range(min(len(state.shown), 20)):
                for line in state.but(cursor=-1).row_lines(index, 80):
                    notice("".join(text for text, _ in line).rstrip())
            if len(state.shown) > 20:
                notice(f"  and {len(state.shown) - 20:,} more")
            answer = ask("Select a session by number (other text filters, q quits): ")
            if answer.lower() == "q":
                raise OrcError("selection cancelled", "cancelled")
            if not answer.isdecimal() or not 0 < int(answer[:9]) <= len(state.shown):
                self.state = state.but(query=answer, passages=None).refiltered()
                continue
            self.state = state.but(cursor=int(answer) - 1).update("enter")
            if self.state.mode == "dialog":
                self.state = self.plain_dialog(self.state)
            choice = self.perform()
            if choice:
                return choice
            self.notices.clear()
            notice(self.state.notice)

    def plain_dialog(self, state: Picker) -> Picker:
        row = state.shown[state.cursor]
        title, paragraphs = state.dialog_text(row)
        notice("\n".join(["", title, "", *paragraphs, ""]))
        choices = state.choices(row)
        chosen = choices[choose([state.REMEDIES[each][1] for each in choices], len(choices) - 1)]
        folder = ask("New place: ") if chosen == "move" else ""
        return state.but(folder=folder).leave_dialog(chosen)

    def run(self) -> Choice:
        try:
            if Screen.is_possible():
                return self.run_in_curses()
            return self.run_plainly()
        finally:
            for text in self.notices:
                notice(text)


# Board ############################################################################################


class Offer(Record):
    label: str
    act: Callable[[], None] = ignore


class Dialog(Record):
    """A text with offers to choose from, or with fields to fill in."""

    title: str
    text: str
    offers: Sequence[Offer] = ()
    fields: Json = {}  # noqa: RUF012  # each label with its text, or with whether it is on
    send: Callable[[Json], None] = ignore  # takes the fields
    at: int = 0  # the offer or the field
    offset: int = 0  # of the text's first line in sight

    def edited(self, key: str) -> Dialog:
        if key in ("tab", "down", "up"):
            return self.but(at=(self.at + (-1 if key == "up" else 1)) % len(self.fields))
        label, value = list(self.fields.items())[self.at]
        if isinstance(value, str):
            value = Picker.edited(value, key, As.MESSAGE_LIMIT)
        elif key in (" ", "left", "right"):
            value = not value
        return self.but(fields={**self.fields, label: value})

    def take(self, key: str) -> Dialog:
        scrolls = {"page-up": -10, "page-down": 10}
        if key in scrolls:
            return self.but(offset=max(self.offset + scrolls[key], 0))
        if self.fields:
            return self.edited(key)
        step = (key in ("down", "j", "right", "tab")) - (key in ("up", "k", "left"))
        return self.but(at=(self.at + step) % len(self.offers))

    @staticmethod
    def wrapped(text: str, cells: int) -> list[str]:
        lines = printable(text[:20_000]).expandtabs(4).split("\n")
        return [piece for line in lines for piece in wrap(line, cells) or [""]]

    def controls(self, size: Size) -> list[Line]:
        lines: list[Line] = []
        for at, offer in enumerate(self.offers):
            label = f"[{one_line(offer.label)}]"
            if at == self.at:
                lines.append([(" ❯", "accent"), (label, "chosen")])
            else:
                lines.append([(f"  {label}", "")])
        column = max(map(len, self.fields), default=0) + 4
        for at, (label, value) in enumerate(self.fields.items()):
            if isinstance(value, bool):
                value = "[x]" if value else "[ ]"
            pieces = self.wrapped(value[-4000:] + ".", size[1] - column - 1)
            pieces[-1] = pieces[-1][:-1]  # so that a space at its end shows
            most = max((size[0] - 4) // 3, 1) if at == self.at else 1
            for number, piece in enumerate(pieces[-most:]):
                lines.append([(f"  {'' if number else label:{column - 2}}", "accent"), (piece, "")])
            if at == self.at:
                lines[-1].append((" ", "chosen"))
        return lines

    def overflow(self, size: Size) -> int:
        """The lines of its text for which there is no room."""
        room = max(size[0] - 5 - len(self.controls(size)), 0)
        return max(len(self.wrapped(self.text, size[1] - 4)) - room, 0)

    def frame(self, size: Size) -> Frame:
        texts = self.wrapped(self.text, size[1] - 4)
        overflow = self.overflow(size)
        texts = texts[self.offset : self.offset + len(texts) - overflow]
        keys = "↑/↓ choose  ⏎ confirm  Esc back"
        if len(self.fields) > 1:
            keys = "⏎ send  Tab next field  Space switch  Esc back"
        elif self.fields:
            keys = "⏎ send  Esc back"
        scope = f"PgDn: {overflow - self.offset} more lines " if overflow > self.offset else ""
        body: list[Line] = [[(f"  {text}", "")] for text in texts]
        return Frame(self.title, [*body, [], *self.controls(size)], keys, scope)


class Board(Picker):
    """Its rows are those of the status, then all others. `effect` may also be one of `ACTIONS`."""

    ACTIONS: ClassVar[dict[str, str]] = {
        "r": "reply",
        "d": "diff",
        "m": "merge",
        "p": "pause",
        "o": "open",
        "u": "undo",
        "x": "hide",
        "n": "new",
    }
    KEY_HELP = (
        ("↑ ↓  j k", "move; also PgUp, PgDn, Home and End"),
        ("Enter", "do the row's next step"),
        ("r", "reply to a task"),
        ("d", "show a task's diff in the pager"),
        ("m", "merge a task, after a preview"),
        ("p", "pause a task"),
        ("o", "open a task's conversation; fork or take over a client's"),
        ("u", "undo, after a preview"),
        ("x", "hide a row until something new happens in it"),
        ("n", "make a task, and run it"),
        ("/", "search titles and what was said"),
        ("s", "keep a conversation from its client's clean-up"),
        ("q  Esc", "quit (Esc first clears a search)"),
    )

    standings: dict[str, Standing] = {}  # noqa: RUF012  # by row key
    recent: Sequence[Session] | None = None  # None until they have been read
    focus: Standing | None = None  # of the highlighted row, also if it is a settled task
    can_undo: bool = False
    dialog: Dialog | None = None
    busy: Sequence[str] = ()  # what goes on behind
    problem: str = ""

    def refreshed(self, **changes: Any) -> Board:
        """With other `standings` or `recent` rows. The highlight stays on its row."""
        state = self.but(**changes)
        rows = [each.row for each in state.standings.values()]
        rows += [row for row in state.recent or () if row.key not in state.standings]
        return state.with_rows([row for row in rows if not row.hidden])

    @property
    def actions(self) -> list[str]:
        """Those that apply to the highlighted row."""
        row = self.row
        if not row:
            return ["undo"] * self.can_undo + ["new"]
        is_task = row.kind == "task" and bool(self.focus) and not (self.focus and self.focus.pid)
        is_running = row.status == "running"
        has_begun = is_task and bool(row.session_id)
        applies = {
            "reply": is_task and not is_running,
            "diff": row.kind == "task" and bool(row.session_id),
            "merge": has_begun and bool(row.worktree) and not row.merged and not is_running,
            "pause": is_task and row.status in ("running", "queued"),
            "open": has_begun or (row.is_live and bool(row.remedies)),
            "undo": self.can_undo,
        }
        return [name for name in self.ACTIONS.values() if applies.get(name, True)]

    @property
    def has_step(self) -> bool:
        """Else Enter does what it does in the selector."""
        row = self.row
        if not row or not self.focus:
            return False
        return bool(self.focus.pid) or row.is_live or "move" not in row.remedies

    def take(self, key: str) -> Picker:
        dialog = self.dialog
        if dialog and key != "ctrl-c":
            if key == "enter" or (key == "y" and len(dialog.offers) == 2 and not dialog.at):
                return self.but(effect="accept")
            if key == "esc" or (key in ("n", "q") and dialog.offers):
                return self.but(dialog=None)
            return self.but(dialog=dialog.take(key))
        if self.mode == "filter" and key in ("enter", "tab"):
            state = self.but(mode="list")
            if key == "tab":
                return state
            return state.take(key)
        if self.mode == "list":
            if key == "enter" and self.row:
                return self.but(effect="step")
            if key in self.ACTIONS:
                return self.but(effect=self.ACTIONS[key])
            if key in ("tab", "a"):
                return self
        return super().take(key)

    def scrolled(self, size: Size) -> Picker:
        dialog = self.dialog
        if dialog and dialog.offset and min(size) > 9:
            return self.but(dialog=dialog.but(offset=min(dialog.offset, dialog.overflow(size))))
        return super().scrolled(size)

    def note(self, row: Session) -> tuple[str, str] | None:
        """What its state tells is not told twice."""
        standing = self.standings.get(row.key)
        if standing and row.is_live:
            row = row.but(reason=None)
        if standing and standing.denied:
            row = row.but(warning=None)
        return super().note(row)

    def row_lines(self, index: int, cells: int) -> list[Line]:
        row = self.shown[index]
        text = RowText(row)
        standing = self.standings.get(row.key)
        is_chosen = index == self.cursor
        style = "bold" if is_chosen else ""
        if text.is_greyed:
            style = "grey"
        facts = [row.id if row.kind == "task" else "", text.speaker]
        if standing:
            mark = f"{standing.state}  ", RowText.STYLES.get(standing.state, "dim")
            facts.append(one_line(standing.about[:400]))
        else:
            mark = text.mark
            facts.append(text.details(False))
        when = short_age(standing.since if standing else row.updated_at, self.now)
        where = f"  {clip(text.project.strip(), cells // 5)} {when:>3} "
        title = pad(one_line(row.name[:400]), cells - 2 - width(where))
        bar = ("▌ " if is_chosen else "  ", "accent")
        lines = [
            [("❯ " if is_chosen else "  ", "accent"), (title, style), (where, "dim")],
            [bar, ("  ", ""), mark, (" · ".join(filter(None, facts)), "dim")],
        ]
        note = self.note(row)
        if note:
            lines.append([bar, ("  ", ""), note])
        return lines

    def preview_lines(self, turns: Sequence[Turn], size: Size) -> list[Line]:
        """What the row is about comes first; then as much as fits of its conversation."""
        focus = self.focus
        if not focus:
            return super().preview_lines(turns, size)
        style = RowText.STYLES.get(focus.state, "")
        texts = {focus.about: style}
        if focus.said[:1000] not in focus.detail:
            texts[f"{RowText(focus.row).speaker}: {focus.said}"] = ""
        lines: list[Line] = []
        for text, style in texts.items():
            pieces = Dialog.wrapped(text[: size[0] * size[1]], size[1] - 2) if text else []
            lines += [[(f" {piece}", style)] for piece in pieces]
        room = size[0] - len(lines)
        if focus.row.kind == "task" and not focus.pid:  # its prompts are orc's own
            turns = [turn for turn in turns if turn.kind == "reply" and not focus.said]
        if room > 0 and turns:
            lines += super().preview_lines(turns, (room, size[1]))
        return lines[: size[0]]

    def why_empty(self) -> str:
        if self.recent is None:
            return "Looking…"
        if self.rows:
            return super().why_empty()
        return "Nothing is running, and there are no conversations yet. n makes a task."

    def list_frame(self, size: Size, turns: Sequence[Turn]) -> Frame:
        states = [each.state for each in self.standings.values() if not each.row.hidden]
        keys = [f"{key} {name}" for key, name in self.ACTIONS.items() if name in self.actions]
        if self.focus and self.has_step:
            keys.insert(0, f"⏎ {self.focus.step.label.lower()}")
        elif self.row:
            keys.insert(0, "⏎ ways back" if self.row.reason else "⏎ resume")
        if self.mode == "filter":
            keys = [*keys[:1], "Tab back to the rows", "Esc clear"]
        else:
            keys += ["/ search", "? keys", "q quit"]
        while len(keys) > 2 and len("  ".join(keys)) >= size[1] and self.mode != "filter":
            keys.remove(next((k for k in ("q quit", "/ search") if k in keys), keys[-2]))
        title = f"orc  {Status.tally(states)}"
        scope = f"{len(self.shown):,}/{len(self.rows):,} " if self.query else "all projects "
        return Frame(title, self.list_body(size, turns), "  ".join(keys), scope)

    def frame(self, size: Size, turns: Sequence[Turn]) -> Frame:
        if self.dialog:
            return self.dialog.frame(size)
        return super().frame(size, turns)

    def bottom(self, keys: Line, rule: Line) -> list[Line]:
        """The keys stay in sight."""
        if self.mode == "filter" or (self.query and not self.notice and not self.dialog):
            return [self.query_line(), keys]
        said = self.notice or " ".join(self.busy) or self.problem
        if said:
            said = f" {one_line(said)} "
            return [[("━", "dim"), (said, "warn"), (rule[0][0][width(said) + 1 :], "dim")], keys]
        return [rule, keys]


# Desk #############################################################################################


class Desk(Selection):
    """Runs a Board. It acts through what the commands and the page act through."""

    IDLE_SHARE = 0.005  # of a processor, that looking may take while nothing changes
    PAUSES = (1.0, 5.0)  # the shortest and the longest between two looks, in seconds

    def __init__(self, here: str) -> None:
        super().__init__(Library(here, everywhere=True), [])
        self.state = Board(**vars(self.state))
        self.stamp = ""  # of the status on the screen
        self.told_at = 0.0
        self.dues = {"look": 0.0, "recent": 0.0}
        self.focuses: dict[str, tuple[Standing | None, Offer | None]] = {}
        self.gone: list[Offer] = []  # each brings back a row that was hidden or removed here

    @property
    def board(self) -> Board:
        assert isinstance(self.state, Board)
        return self.state

    def show(self, **changes: Any) -> None:
        self.state = self.state.but(**changes)

    def project_of(self, root: str | None, notify: Notify = ignore) -> Project:
        store = Store(root or "/")
        if store.root == self.library.store.root:
            return Project(store, notify)
        return Project(store, notify, f"{store.root}:")

    def look(self) -> Json:
        """The board's new fields, if anything has changed. A dear look is made less often."""
        began = sum(os.times()[:4])
        gc.collect()  # the last look's library holds the index open
        try:
            status = Status(self.library.here, for_screen=True)
            stamp = status.stamp
            pause = (sum(os.times()[:4]) - began) / self.IDLE_SHARE
            if stamp == self.stamp:
                self.dues["look"] += min(pause, self.PAUSES[1]) - min(pause, self.PAUSES[0])
                return {}
            standings: dict[str, Standing] = {}
            for each in status.standings():
                standings.setdefault(each.row.key, each)
        except (OSError, OrcError) as error:
            self.stamp = ""
            return {"problem": f"The status is unknown: {explain(error)}"}
        self.stamp = stamp
        problem = next(iter(status.problems), "")
        return {"standings": standings, "problem": problem}

    def read_recent(self) -> Json:
        """At first without those that take long, so that the screen fills."""
        is_first = self.board.recent is None
        if is_first:
            self.dues["recent"] = 0
        return {"recent": self.fresh_library().rows(dear=not is_first)}

    def take_in(self, changes: Json) -> None:
        before = self.board
        self.state = before.refreshed(**changes, now=time.time())
        self.previews.clear()
        self.focuses.clear()
        if "standings" in changes and time.monotonic() > self.told_at + 3:
            self.show(notice="")  # it may be untrue by now
        if "standings" in changes and before.recent is not None:
            self.dues["recent"] = 0
            waiting = [
                {(key, each.since) for key, each in standings.items() if each.state == "waiting"}
                for standings in (before.standings, changes["standings"])
            ]
            if waiting[1] - waiting[0]:
                ring_bell()

    def tend_jobs(self) -> None:
        jobs = self.jobs
        if self.board.dialog or self.state.mode not in ("list", "filter"):
            return  # nothing may move under it
        for label in (each for each in self.board.busy if jobs.get(each)):
            self.show(busy=[each for each in self.board.busy if each != label])
            self.dues = dict.fromkeys(self.dues, 0.0)
            jobs.pop(label)[0]()
            return
        for name, work, pause in (
            ("look", self.look, self.PAUSES[0]),
            ("recent", self.read_recent, 60),
        ):
            if jobs.get(name):
                changes = jobs.pop(name)[0]
                if changes:
                    self.take_in(changes)
                elif self.board.focus and self.board.focus.state == "working":
                    self.previews.clear()  # it says more, though its state stays
                    self.show()
            if name not in jobs and time.monotonic() >= self.dues[name]:
                self.dues[name] = time.monotonic() + pause
                self.start(name, work)
            if not self.stamp and "look" in jobs:
                break  # or the highlight would begin on a recent row
        super().tend_jobs()

    def patience(self) -> int:
        if self.board.dialog:
            return 1000
        if self.jobs or self.state.query:
            return 40
        return max(int(1000 * (min(self.dues.values()) - time.monotonic())), 10)

    def set_rows(self, rows: list[Session], notice: str = "") -> None:
        self.missing = []
        self.dues["recent"] = 0
        self.jobs.pop("recent", None)  # it began before this change
        self.state = self.board.refreshed(recent=rows)
        self.show(notice=notice)
        self.told_at = time.monotonic()

    def find_focus(self, row: Session) -> tuple[Standing | None, Offer | None]:
        """With the undoing of its latest change."""
        standing = self.board.standings.get(row.key)
        project = self.project_of(Store.around(row.project or "/").root)
        with contextlib.suppress(OSError, OrcError):
            if not standing and row.kind == "task":
                standing = Status.task_standing(project, row)
            for entry in project.history.entries(row.id):
                undo = functools.partial(self.offer_undo, project, entry.id)
                return standing, Offer(entry.id, undo)
        return standing, None

    def refocus(self) -> Offer | None:
        """Gives what `u` would do: bring a row back, else undo this one's latest change."""
        row = self.state.row
        focus = None
        undo = None
        if row:
            if row.key not in self.focuses:
                self.focuses[row.key] = self.find_focus(row)
            focus, undo = self.focuses[row.key]
        if self.gone:
            undo = self.gone[-1]
        self.show(focus=focus, can_undo=bool(undo))
        return undo

    def draw(self) -> None:
        self.refocus()
        size = self.screen.window.getmaxyx()
        self.state = self.state.scrolled(size)
        self.screen.draw(self.state.view(size, self.preview(self.state.row)))

    def ask(self, title: str, text: str, *offers: Offer, at: int = 0) -> None:
        import curses

        curses.flushinp()  # it is answered only once it has been seen
        self.show(dialog=Dialog(title, text, [*offers, Offer("Back")], at=at))

    def tell(self, text: str, title: str = "Done") -> None:
        """On the bottom line, if it fits."""
        if "\n" in text or width(text) > self.screen.window.getmaxyx()[1] - 4:
            self.ask(title, text)
        else:
            self.show(notice=text)
            self.told_at = time.monotonic()

    def behind(self, label: str, work: Callable[[], Callable[[], None]]) -> None:
        """For what may take long. It gives what is to be shown of it."""

        def attempt() -> Callable[[], None]:
            try:
                return work()
            except (OSError, OrcError) as error:
                return functools.partial(self.tell, explain(error), "That did not work")

        if label not in self.board.busy:
            self.show(busy=[*self.board.busy, label])
            self.start(label, attempt)

    def open_apart(self, row: Session, *words: str) -> None:
        """A command of orc's: in a window of its own, or outside tmux until it ends."""
        command = [*self_command(), *words]
        if not Pane.own_socket():
            self.screen.lend(command, dict(os.environ))
            return
        folder = next(filter(os.path.isdir, (row.directory or "", self.library.here)), "/")
        run(*Pane.open_window(row.name, folder, command, "").tmux("select-window"))

    def jump(self, row: Session, pid: int | None) -> None:
        jump = Pane.reach(pid, row)
        if jump.attach:
            self.screen.lend(jump.attach, Pane.outside())
        else:
            self.tell(jump.message, row.caption)

    def start_task(self, row: Session, options: Json, if_lost: str = "ask") -> None:
        said: list[str] = []
        try:
            self.project_of(row.project, said.append).start(row.id, options, if_lost)
        except OrcError as error:
            if error.kind != "lost":
                raise
            again = functools.partial(self.start_task, row, options, "fresh")
            self.ask(
                "Conversation not found", str(error), Offer("Start fresh from its phase", again)
            )
        else:
            self.tell("\n".join([f"Started {row.id}.", *said]))

    def reply(self, row: Session) -> None:
        def send(fields: Json) -> None:
            self.start_task(row, {"message": fields[label]})

        focus = self.board.focus
        label = "Message"
        text = ""
        if focus:
            text = focus.waiting_for or focus.said
            if focus.step.action == "answer":
                label = "Answer"
        self.show(dialog=Dialog(f"{row.id} {row.caption}", text, fields={label: ""}, send=send))

    def allow(self, row: Session) -> None:
        task = self.project_of(row.project).store.load(row.id)
        offers = [
            Offer(label, functools.partial(self.start_task, row, {"allow": rules}))
            for label, rules in task.grants.items()
        ]
        text = f"{task.reason or task.closing_summary or ''}\n\nIts agent was denied a permission."
        self.ask(f"{row.id} {row.caption}", text.strip(), *offers)

    def diff(self, row: Session) -> None:
        workspace = Workspace(self.project_of(row.project).store.load(row.id))
        diff = workspace.diff(workspace.changes(), "--stat", "--patch")
        if not diff:
            self.tell(f"{row.id} has changed nothing.")
            return
        pager = workspace.repo.ask("var", "GIT_PAGER") or "cat"
        env = {**os.environ, "LESS": f"{os.environ.get('LESS', '')} -R -+F"}
        text = "".join(f"{paint(*line)}\n" for line in diff_lines(diff))
        self.screen.lend(["sh", "-c", pager], env, text)

    def merge(self, row: Session) -> None:
        project = self.project_of(row.project)
        text, expect = project.files.merge_preview(row.id)
        mend = Offer("Have its agent mend that, then merge", lambda: self.resolve(row))

        def work() -> Callable[[], None]:
            try:
                return functools.partial(
                    self.tell, project.files.merge(row.id, expect=expect).message
                )
            except OrcError as error:
                if error.kind != "conflict":
                    raise
                return functools.partial(self.ask, "Not merged", str(error), mend, at=1)

        merge = Offer("Merge", lambda: self.behind(f"Merging {row.id}…", work))
        self.ask(f"{row.id} {row.caption}", text, merge)

    def resolve(self, row: Session) -> None:
        def work() -> Callable[[], None]:
            done = self.project_of(row.project).resolve(row.id, {})
            return functools.partial(self.tell, done.message)

        self.behind(f"Resolving {row.id}…", work)

    def pause(self, row: Session) -> None:
        def work() -> Callable[[], None]:
            task = self.project_of(row.project).pause(row.id)
            return functools.partial(self.tell, f"{row.id} is {task.status}.")

        self.behind(f"Pausing {row.id} once its running tool is done…", work)

    def remove(self, row: Session) -> None:
        project = self.project_of(row.project)

        def work() -> Callable[[], None]:
            entry = project.files.remove(row.id, False, lambda problem: False).undo or ""
            self.gone.append(Offer(entry, lambda: self.offer_undo(project, entry)))
            return functools.partial(self.tell, f"Removed {row.id}. u brings it back.")

        self.behind(f"Removing {row.id}…", work)

    def offer_undo(self, project: Project, entry: str) -> None:
        def work() -> Callable[[], None]:
            if project.history.preview(entry) != (text, is_foreign):
                raise OrcError("something has changed since the preview. Look at it again.")
            project.history.undo(None, entry, lambda foreign: True)
            return functools.partial(self.tell, "Undone.")

        if self.board.busy:
            raise OrcError("Wait until what is going on has ended.")
        self.gone = [each for each in self.gone if each.label != entry]
        text, is_foreign = project.history.preview(entry)
        label = "Undo; what changed since is saved first" if is_foreign else "Undo"
        undo = Offer(label, lambda: self.behind("Undoing…", work))
        self.ask("Undo", text, undo, at=int(is_foreign))

    def hide(self, row: Session) -> None:
        def show_again() -> None:
            Carry(row).hide(False)
            self.gone.pop()
            self.tell(f'"{row.caption}" is back.')

        Carry(row).hide()
        self.gone.append(Offer(row.key, show_again))
        row.hidden = True
        others = [each for each in self.state.rows if each.key not in self.board.standings]
        self.set_rows(others, "Hidden until it has news. u undoes.")

    def new(self, row: Session | None) -> None:
        """Here; or outside a repository, in the row's project."""

        def send(fields: Json) -> None:
            options = {label.lower(): value for label, value in fields.items() if value != ""}
            options.update(verify=options.get("check"), directory=options.get("folder"))
            said: list[str] = []
            project = Project(self.library.store, said.append)
            project, task = project.create(self.library.here, options)
            self.show(dialog=None)  # it is made, whatever becomes of its start
            project.start(task.id, {})
            self.tell("\n".join([f"Started {task.id}.", *said]))

        folder = self.library.here
        if not self.library.root and row and os.path.isdir(row.project or ""):
            folder = row.project or ""
        fields: Json = {"Title": "", "Folder": folder, "Agent": "", "Check": ""}
        default = Project.defaults(folder).get("worktree", False)
        fields["Worktree"] = As.option("git config orc.worktree", As.flag, default)
        text = "It runs at once. What you leave empty comes from the repository's git config."
        self.show(dialog=Dialog("New task", text, fields=fields, send=send))

    def open(self, row: Session) -> None:
        if self.board.focus and self.board.focus.pid:
            self.show(mode="dialog", choice=len(row.remedies))
        else:
            self.open_apart(row, "attach", row.address)

    def step(self, row: Session, focus: Standing) -> None:
        action = focus.step.action
        title = f"{row.id} {row.caption}"
        if action == "jump":
            self.jump(row, focus.pid)
        elif action in ("run", "resume"):
            self.start_task(row, {})
        elif action in ("answer", "follow-up"):
            self.reply(row)
        elif action == "follow":
            self.open_apart(row, "log", row.address, "-f")
        elif action == "dispatch":
            self.project_of(row.project).dispatch()
            self.tell("The queue runs in the background.")
        elif action == "resolve":
            self.ask(title, focus.detail, Offer(focus.step.purpose, lambda: self.resolve(row)))
        elif action == "rm":
            self.ask(title, focus.said, Offer(focus.step.purpose, lambda: self.remove(row)))
        else:
            getattr(self, action)(row)

    def accept(self, dialog: Dialog) -> None:
        if dialog.offers:
            self.show(dialog=None)
            dialog.offers[dialog.at].act()
            return
        self.show(notice="Starting…")
        self.draw()
        dialog.send(dialog.fields)
        if self.board.dialog is dialog:  # after an error it stays, with what was typed
            self.show(dialog=None)

    def act(self, effect: str) -> None:
        undo = self.refocus()
        board = self.board
        row = board.row
        if effect == "accept" and board.dialog:
            self.accept(board.dialog)
        elif effect == "step" and row and board.focus and board.has_step:
            self.step(row, board.focus)
        elif effect == "undo":
            (undo or Offer("", lambda: self.tell("This row has nothing to undo."))).act()
        elif effect in board.actions:
            getattr(self, effect)(row)
        elif effect in board.ACTIONS.values():
            self.tell(f"There is nothing to {effect} here.")
        else:
            if effect == "step":
                self.state = Picker.take(board.but(effect=None), "enter")
            choice = super().perform()
            if choice and choice.way == "jump":
                self.jump(choice.row, AGENTS[choice.row.agent].open_in(choice.row.session_id))
            elif choice:
                self.open_apart(choice.row, "_open", choice.row.address, choice.way)

    def perform(self) -> Choice | None:
        effect = self.state.effect
        if effect == "quit":
            return super().perform()
        if not effect:
            return None
        try:
            self.act(effect)
        except (OSError, OrcError) as error:
            dialog = self.board.dialog
            if dialog:
                self.show(dialog=dialog.but(text=explain(error), offset=0), notice="Not sent.")
            else:
                self.show(notice="")
                self.tell(explain(error), "That did not work")
        self.notices.clear()
        self.dues = dict.fromkeys(self.dues, 0.0)
        return None

    def stay(self) -> None:
        """Until the person leaves, and what goes on behind has ended."""
        gc.freeze()  # so that collecting before each look is quick
        with contextlib.suppress(OrcError, KeyboardInterrupt):
            self.run_in_curses()
        for label in self.board.busy:
            notice(label, "dim")
            wait_until(functools.partial(self.jobs.get, label), float("inf"))


# ==== The Web room ================================================================================

# Page #############################################################################################

ICON = """<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 32 32">
<rect width="32" height="32" rx="8" fill="#4f52d9"/>
<path d="M23 12a8 8 0 1 0 1 4M24 7v6h-6" fill="none" stroke="#fff" stroke-width="3"
 stroke-linecap="round" stroke-linejoin="round"/></svg>
"""

HTML = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>orc</title>
<link rel="icon" href="/icon.svg">
<link rel="stylesheet" href="/app.css">
<script src="/app.js" defer></script>
</head>
<body>
<header class="top">
  <a class="brand" href="/"><img src="/icon.svg" alt="" width="24" height="24">orc</a>
  <span id="project" class="project"></span>
  <nav aria-label="Views"><a href="/">Tasks</a><a href="/sessions">Sessions</a></nav>
  <span id="connection" class="connection" role="status"></span>
</header>
<main id="view"></main>
<dialog id="dialog" aria-labelledby="dialog-title"></dialog>
<div id="toast" class="toast" role="status" aria-live="polite"></div>
<noscript>This page needs JavaScript.</noscript>
</body>
</html>
"""

CSS = """
:root {
  --page: #f6f7f9; --card: #fff; --well: #eef0f4; --line: #dcdfe6; --text: #1b1e27;
  --faint: #5d6475; --accent: #4f52d9; --on-accent: #fff; --ok: #17753a; --warn: #8f5c00;
  --bad: #c2262e; --shadow: 0 1px 2px #1b1e2710;
  --mono: ui-monospace, SFMono-Regular, Menlo, Consolas, "DejaVu Sans Mono", monospace;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #0f1116; --card: #181b23; --well: #20242e; --line: #2e3340; --text: #e6e8ee;
    --faint: #99a0b2; --accent: #9295ff; --on-accent: #12132b; --ok: #56c878; --warn: #e3b04b;
    --bad: #ff7f84; --shadow: none;
  }
}
* { box-sizing: border-box; }
html { scroll-padding-top: 60px; }
[hidden] { display: none !important; }
body {
  margin: 0; background: var(--page); color: var(--text);
  font: 14px/1.5 system-ui, -apple-system, "Segoe UI", Roboto, sans-serif;
}
h1, h2, h3, p { margin: 0; overflow-wrap: anywhere; }
h1 { font-size: 20px; line-height: 1.3; }
h2 { font-size: 13px; }
a { color: inherit; text-decoration: none; }
code, pre { font: 12.5px/1.55 var(--mono); overflow-wrap: anywhere; }
pre { margin: 0; padding: 10px 12px; background: var(--well); border-radius: 6px; overflow: auto; }
:focus-visible { outline: 2px solid var(--accent); outline-offset: 2px; }
main { max-width: 1400px; margin: auto; padding: 24px; }
.faint { color: var(--faint); }
.small { font-size: 12px; }
.row { display: flex; flex-wrap: wrap; align-items: center; gap: 8px; }
.stack { display: grid; grid-template-columns: minmax(0, 1fr); align-content: start; gap: 12px; }
.push { margin-left: auto; }
.whole { flex-basis: 100%; margin-top: -8px; overflow-wrap: anywhere; }
.cut { min-width: 0; overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
.panel {
  padding: 16px; background: var(--card); border: 1px solid var(--line); border-radius: 10px;
  box-shadow: var(--shadow);
}

.top {
  position: sticky; top: 0; z-index: 2; display: flex; align-items: center; gap: 16px;
  height: 52px; padding: 0 24px; background: var(--card); border-bottom: 1px solid var(--line);
}
.brand { display: flex; align-items: center; gap: 8px; font-size: 16px; font-weight: 700; }
.project { overflow: hidden; color: var(--faint); text-overflow: ellipsis; white-space: nowrap; }
.project:not(:empty)::before { content: "/"; margin: 0 8px 0 -6px; color: var(--line); }
.project { margin-right: 16px; font-family: var(--mono); font-size: 13px; }
.top nav { display: flex; gap: 4px; }
.top nav a { padding: 5px 12px; border-radius: 6px; color: var(--faint); font-weight: 500; }
.top nav a[aria-current] { background: var(--well); color: var(--text); }
.connection { margin-left: auto; color: var(--warn); font-size: 12px; white-space: nowrap; }
.connection::before { content: "● "; }
.connection.live { color: var(--ok); }

button, input, select, textarea { color: inherit; font: inherit; }
button {
  padding: 5px 11px; background: var(--card); border: 1px solid var(--line); border-radius: 6px;
  max-width: 100%; font-size: 13px; font-weight: 500; overflow-wrap: anywhere; cursor: pointer;
}
button:hover { background: var(--well); }
button[aria-busy] { opacity: .55; cursor: progress; }
button.primary { background: var(--accent); border-color: var(--accent); color: var(--on-accent); }
button.danger { color: var(--bad); }
button.quiet { text-align: left; }
button.quiet { padding: 0; background: none; border: 0; color: var(--accent); font-size: 12px; }
input, select, textarea {
  width: 100%; padding: 6px 10px; background: var(--page); border: 1px solid var(--line);
  border-radius: 6px;
}
textarea { display: block; resize: vertical; }
textarea[name=title] { max-height: 30vh; field-sizing: content; }
.field { display: grid; flex: 1 1 170px; gap: 3px; }
.field > span { color: var(--faint); font-size: 12px; font-weight: 500; }
.fields { display: flex; flex-wrap: wrap; align-items: end; gap: 12px; }
.fields > button, .fields .switch { min-height: 35px; }
.fields select, .fields input:not([role]) { height: 35px; }
.switch { display: inline-flex; align-items: center; gap: 8px; cursor: pointer; }
.switch input {
  width: 34px; height: 20px; margin: 0; padding: 0; border: 0; border-radius: 10px;
  background: radial-gradient(circle, #fff 7px, #0000 7.5px) 0 / 20px no-repeat var(--faint);
  appearance: none; cursor: pointer; transition: background-position .12s;
}
.switch input:checked { background-color: var(--accent); background-position: 14px; }
summary { cursor: pointer; }
form details[open] > summary { margin-bottom: 8px; }

.running, .working, .renamed { --tone: var(--accent); }
.completed, .complete, .review, .badge.done, .new { --tone: var(--ok); }
.waiting, .paused, .blocked, .interrupted, .denied, .retry { --tone: var(--warn); }
.failed, .error, .deleted { --tone: var(--bad); }
.created, .queued, .notice, .continue { --tone: var(--faint); }
.badge {
  padding: 1px 9px; border-radius: 20px; color: var(--tone, var(--faint)); font-size: 12px;
  font-weight: 600; background: color-mix(in srgb, var(--tone, var(--faint)) 12%, transparent);
}
.tag { padding: 0 7px; border: 1px solid var(--line); border-radius: 5px; font-size: 12px; }
.note {
  padding: 8px 12px; border-left: 3px solid var(--tone); border-radius: 4px;
  background: color-mix(in srgb, var(--tone) 9%, transparent);
  overflow-wrap: anywhere; white-space: pre-wrap;
}
.note > b { color: var(--tone); }

.board { display: grid; grid-template-columns: repeat(4, minmax(0, 1fr)); gap: 16px; }
.board h2 { padding: 8px 2px 0; }
.board .none { padding: 18px; border: 1px dashed var(--line); border-radius: 10px; }
.card { gap: 10px; padding: 14px; }
.card h3 { font-size: 14px; }
.card h3 a:hover { color: var(--accent); }
.clamp { display: -webkit-box; -webkit-box-orient: vertical; -webkit-line-clamp: 3; }
.clamp { overflow: hidden; }
.empty { justify-items: center; padding: 48px 16px; text-align: center; }
.empty p { max-width: 54ch; }
.track { display: flex; margin: 0; padding: 0; list-style: none; }
.track li { display: grid; flex: 1 1 auto; gap: 4px; color: var(--faint); font-size: 11.5px; }
.track li + li { margin-left: 4px; }
.track li::before { content: ""; height: 5px; background: var(--line); border-radius: 3px; }
.track .done::before { background: var(--ok); }
.track [aria-current] { color: var(--text); font-weight: 600; }
.track [aria-current]::before { background: var(--tone); }
@media (prefers-reduced-motion: no-preference) {
  .running .track [aria-current]::before { animation: pulse 1.6s steps(8) infinite; }
}
@keyframes pulse { 50% { opacity: .35; } }

.split {
  display: grid; grid-template-columns: minmax(0, 1fr) 300px; align-items: start; gap: 16px;
}
.facts { display: grid; grid-template-columns: auto minmax(0, 1fr); gap: 6px 12px; margin: 0; }
.facts dt { color: var(--faint); }
.facts dd { margin: 0; overflow-wrap: anywhere; }
.tabs { display: flex; gap: 18px; margin-top: -6px; border-bottom: 1px solid var(--line); }
.tabs button { padding: 6px 0 9px; background: none; border: 0; border-radius: 0; }
.tabs [aria-selected=true] { box-shadow: 0 2px var(--accent); }
.tabs [aria-selected=false] { color: var(--faint); }
.scroller { height: max(300px, 100vh - 380px); padding: 3px; overflow: auto; }
.log { gap: 8px; }
.log .phase { padding-top: 10px; color: var(--faint); font-size: 12px; font-weight: 600; }
.log .phase::after { content: ""; flex: 1; border-top: 1px solid var(--line); }
.log .prompt { padding: 10px 12px; background: var(--well); border-radius: 8px; }
.log .prompt pre { background: var(--card); }
.log .who { color: var(--faint); font-size: 12px; font-weight: 600; }
.prose { gap: 6px; }
.prose p { white-space: pre-wrap; }
.prose p code { padding: 1px 5px; background: #8882; border-radius: 4px; }
.tool { border: 1px solid var(--line); border-radius: 6px; }
.tool summary { padding: 4px 10px; font-size: 13px; }
.tool summary code { margin-left: 8px; color: var(--faint); }
.tool > div { gap: 4px; padding: 0 10px 10px; }
.tool pre { max-height: 320px; white-space: pre-wrap; }
.tool.failed { border-color: var(--bad); }
.tool.failed b { color: var(--bad); }
.diff pre { display: grid; padding: 0; background: none; }
.diff pre span { padding: 0 10px; }
.diff .added { background: color-mix(in srgb, var(--ok) 14%, transparent); }
.diff .removed { background: color-mix(in srgb, var(--bad) 14%, transparent); }
.diff .hunk { background: var(--well); color: var(--faint); }
.diff.tool pre { max-height: none; white-space: pre; }

.sessions { grid-template-columns: minmax(0, 2fr) minmax(0, 3fr); }
.sessions .scroller { height: max(300px, 100vh - 250px); }
.session { display: grid; grid-template-columns: minmax(0, 1fr); padding: 8px 10px; }
.session { border-radius: 8px; overflow-wrap: anywhere; }
.session:hover, .session[aria-current] { background: var(--well); }
.session .row { flex-wrap: nowrap; white-space: nowrap; }
.session.invalid b { color: var(--faint); font-weight: 400; }
.reason { color: var(--warn); }
.filters { flex-wrap: wrap; }
.filters select { flex: 1; width: auto; }
.back { display: none; color: var(--accent); }
.reader .scroller { height: max(300px, 100vh - 340px); }
.abandoned { opacity: .6; }
.syntax { color: var(--faint); font-weight: 400; }
mark { background: #f5c54277; color: inherit; border-radius: 2px; }
.current mark { background: #f5c542; color: #1b1e27; }
.path { direction: rtl; text-align: left; }
.now { gap: 4px; padding: 10px 16px; }
.standings { max-height: max(240px, 32vh); margin: 0 -4px; padding: 0 4px; overflow: auto; }
.standing { display: grid; align-items: center; gap: 2px 12px; padding: 3px 0; }
.standing { grid-template-columns: 92px minmax(0, 2fr) minmax(0, 3fr) 170px 150px; }
.standing .badge { justify-self: start; }
.standing > :last-child { flex-wrap: nowrap; justify-content: end; }
.standing a:hover { color: var(--accent); }
.standing .title { padding: 0; background: none; border: 0; font: inherit; text-align: left; }
.undoable { flex-wrap: nowrap; padding: 3px 0; }
.undoable button { flex: none; }
.asking .note { max-height: 24vh; overflow: auto; }
.answer { position: sticky; bottom: 0; padding: 4px 0 8px; background: var(--card); }

dialog {
  width: min(520px, 100vw - 24px); padding: 20px; background: var(--card); color: inherit;
  border: 1px solid var(--line); border-radius: 12px; box-shadow: 0 16px 48px #0005;
}
dialog:has(.diff) { width: min(960px, 100vw - 24px); }
dialog .diffs { max-height: 50vh; overflow: auto; }
dialog::backdrop { background: #0b0d1288; }
dialog h2 { font-size: 17px; }
dialog p, dialog pre { white-space: pre-wrap; }
.option { display: grid; gap: 2px; padding: 10px 14px; font-size: 14px; text-align: left; }
.option span { font-size: 12.5px; font-weight: 400; opacity: .85; overflow-wrap: anywhere; }
.toast {
  position: fixed; bottom: 20px; left: 50%; z-index: 3; max-width: 90vw; padding: 8px 16px;
  background: var(--text); color: var(--page); border-radius: 8px; transform: translateX(-50%);
}
.toast { width: max-content; pointer-events: none; }
.toast:empty { padding: 0; }
.toast button { margin-left: 12px; color: var(--text); pointer-events: auto; }

@media (max-width: 1100px) {
  .board { grid-template-columns: repeat(2, minmax(0, 1fr)); }
  .standing { grid-template-columns: auto minmax(0, 1fr) auto; padding: 6px 0; }
  .standing > :nth-child(2), .standing > .detail { grid-column: 2 / -1; }
  .standing > .detail { grid-column: 1 / -1; white-space: normal; max-height: 4.5em; }
  .standing > .faint { grid-column: 1 / 3; }
}
@media (max-width: 760px) {
  main { padding: 12px; }
  .top { gap: 10px; padding: 0 12px; }
  .project, .board .vacant, .sessions.reading > :first-child { display: none; }
  .sessions:not(.reading) > :last-child { display: none; }
  .back { display: block; }
  .standings { max-height: none; }
  .connection { min-width: 0; overflow: hidden; text-overflow: ellipsis; }
  .board, .split { grid-template-columns: minmax(0, 1fr); }
  button { padding: 8px 12px; }
  input, select, textarea { font-size: 16px; }
}
"""

JAVASCRIPT = r"""
"use strict";

// Elements ---------------------------------------------------------------------------------------

const $ = (id) => document.getElementById(id);
const present = (items) => items.flat(Infinity).filter((item) => item || item === 0);

// The only way that anything gets into the page. Strings become text nodes, never markup.
function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag || "div");
  if (classes.length) node.className = classes.join(" ");
  for (const [name, value] of Object.entries(rest[0]?.constructor === Object ? rest.shift() : {})) {
    if (name.startsWith("on")) node[name] = value;
    else if (value || value === "") node.setAttribute(name, value);
  }
  node.append(...present(rest));
  return node;
}

const fill = (node, ...children) => node.replaceChildren(...present(children));

// A row is known by its key, and a button by its words, so that neither turns into another.
function keyOf(node) {
  if (node.nodeName === "BUTTON") return `button ${node.textContent}`;
  return node.dataset?.key ?? `${node.nodeName} ${node.classList?.[0]}`;
}

// Like `fill`, but what is there stays, and changes only where it differs. Gives the children.
function patch(parent, ...children) {
  const spare = new Map();
  for (const old of [...parent.childNodes].reverse()) {
    if (!spare.has(keyOf(old))) spare.set(keyOf(old), []);
    spare.get(keyOf(old)).push(old);
  }
  const nodes = present(children).map((child) => {
    const fresh = child instanceof Node ? child : new Text(child);
    const old = spare.get(keyOf(fresh))?.pop();
    if (old && old !== fresh) update(old, fresh);
    return old || fresh;
  });
  for (const old of [...spare.values()].flat()) old.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
  return nodes;
}

// The person opens and closes folds, and `attempt` marks a busy button.
function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (["open", "aria-busy"].includes(name) || value === old.getAttribute(name)) continue;
    value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
  }
  old.onclick = fresh.onclick;
  patch(old, [...fresh.childNodes]);
}

let postponed = null;  // redraws that wait while a button of the mouse is down
let pressLimit;

// Nothing moves in the middle of a click, and the keyboard's focus stays in its row.
function steadily(draw) {
  if (postponed) return postponed.add(draw);
  const focused = document.activeElement;
  const key = focused.closest("[data-key]")?.dataset.key;
  draw();
  if (document.activeElement === focused) return;
  const row = key && document.querySelector(`[data-key="${CSS.escape(key)}"]`);
  const controls = row ? [...row.querySelectorAll("a, button, textarea")] : [];
  const twin = controls.find((each) => keyOf(each) === keyOf(focused));
  const heir = focused.isConnected ? focused : twin || row?.querySelector("a") || row;
  heir?.focus({ preventScroll: true });
}

function release() {
  const draws = postponed || [];
  postponed = null;
  for (const draw of draws) steadily(draw);
}

addEventListener("pointerdown", () => {
  postponed ??= new Set();
  clearTimeout(pressLimit);
  pressLimit = setTimeout(release, 5000);  // a menu may swallow the end of the press
});
for (const name of ["pointerup", "pointercancel"]) {
  addEventListener(name, () => {
    clearTimeout(pressLimit);
    pressLimit = setTimeout(release, 50);  // after the click
  });
}

// Runs an action once at a time, and shows its error.
async function attempt(control, action) {
  if (control.hasAttribute("aria-busy")) return;
  control.setAttribute("aria-busy", "true");
  try {
    await action(control);
  } catch (error) {
    showError(error);
  } finally {
    control.removeAttribute("aria-busy");
  }
}

// The second click of a double click may land on whatever has taken the first one's place.
function button(label, action, kind = "") {
  function onclick(event) {
    if (event.detail < 2) attempt(event.currentTarget, action);
  }
  return h(`button${kind}`, { type: "button", onclick }, label);
}

function option(label, detail, action, kind = "") {
  const choose = () => { $("dialog").close(); return action(); };
  return button([label, h("span", detail)], choose, `.option${kind}`);
}

function showDialog(title, body, leave = "Cancel") {
  const close = button(leave, () => $("dialog").close(), ".push");
  fill($("dialog"), h(".stack", h("h2", { id: "dialog-title" }, title), body, h(".row", close)));
  $("dialog").close();
  $("dialog").showModal();
}

// An option of the API, or a flag, is named as the form labels it.
function errorNote({ message, field: name, ofForm }) {
  const labelOf = (option) => document.querySelector(`[name="${CSS.escape(option)}"]`)
    ?.closest("label")?.firstChild.textContent;
  let text = name && labelOf(name) ? labelOf(name) + message.slice(name.length) : message;
  if (ofForm) text = text.replace(/(?<= )--([a-z]+)/g, (flag, option) => labelOf(option) || flag);
  return h(".note.error", { role: "alert" }, text);
}

// In a dialog that is open, so that what was typed there stays; else in one of its own.
function showError(error) {
  if (!$("dialog").open) return showDialog("That did not work", errorNote(error), "Close");
  $("dialog").querySelector("[role=alert]")?.remove();
  $("dialog-title").after(errorNote(error));
}

// An offer stays beside later messages, until it is used, replaced or half a minute old.
function toast(text, offer, seconds = offer ? 30 : 4) {
  const line = h("div", text, offer);
  if (offer) $("toast").querySelector("button")?.parentNode.remove();
  $("toast").append(line);
  setTimeout(() => line.remove(), seconds * 1000);
  return line;
}

// Gives a function for requests whose answer counts only if no later one has been made.
function latestOnly() {
  let last = 0;
  return async (request, use, fail) => {
    const mine = ++last;
    const [act, value] = await request.then((answer) => [use, answer], (error) => [fail, error]);
    if (mine === last) act(value);
  };
}

const draftName = (key) => `${served} ${key}`;
const draftOf = (key) => JSON.parse(sessionStorage.getItem(draftName(key)));
const valueName = (control) => control.type === "checkbox" ? "checked" : "value";

// A control whose value outlasts navigation and a reload, until its draft is dropped.
function drafted(key, control) {
  const name = draftName(key);
  const property = valueName(control);
  control[property] = draftOf(key) ?? control[property];
  control.dataset.draft = name;
  for (const kind of ["input", "change"]) {
    control.addEventListener(kind, () => {
      sessionStorage.setItem(name, JSON.stringify(control[property]));
      for (const twin of boxesOf(name)) if (twin !== control) twin.value = control.value;
    });
  }
  return control;
}

function dropDraft(key) {
  sessionStorage.removeItem(draftName(key));
  for (const box of boxesOf(draftName(key))) box.value = "";
}

const boxesOf = (draft) =>
  [...document.querySelectorAll("textarea")].filter((box) => box.dataset.draft === draft);

async function copy(text, what) {
  try {
    await navigator.clipboard.writeText(text);
    toast(`${what} copied`);
  } catch {
    showDialog("Copy it from here", [h("pre", text)], "Close");
  }
}

function ageText(time) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  const units = [["day", 86400], ["hour", 3600], ["minute", 60]];
  const [unit, length] = units.find(([, size]) => seconds >= size) || [];
  const number = Math.floor(seconds / length);
  return unit ? `${number} ${unit}${number === 1 ? "" : "s"} ago` : "just now";
}

const ago = (time) =>
  time && h("time", { datetime: time, title: new Date(time).toLocaleString() }, ageText(time));
const money = (amount) =>
  amount === null ? "not reported" : `$${amount.toFixed(amount && amount < 0.1 ? 4 : 2)}`;
const capital = (word) => word[0].toUpperCase() + word.slice(1);
const field = (label, control) => h("label.field", h("span", label), control);
const toggle = (label, attributes) =>
  h("label.switch", h("input", { type: "checkbox", role: "switch", ...attributes }), label);
const emptyState = (title, ...body) => h(".panel.stack.empty", h("h1", title), body);

function submitOnControlEnter(event) {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.target.form.querySelector("button.primary").click();
  }
}

// The server -------------------------------------------------------------------------------------

const tasks = new Map();
const unreadable = new Map();  // each such task's error
let overview = { rows: [], problems: [], undoable: [] };  // what bare `orc` shows
let served;  // the root of the project that this page was opened for
let project = null;  // the one whose tasks are in view
let view = {};  // of the current address: `refresh` and `events`, and `feed` for the socket's query
let socket = null;
let reconnection;

// The one way to ask the server. `of` is the project that the request is about.
async function api(path, { query, body, method = body ? "POST" : "GET", token, of } = {}) {
  const headers = { Authorization: `Bearer ${token ?? localStorage.getItem("orc-token")}` };
  const address = `/api${path}?${queryText({ ...scope(of), ...query })}`;
  const response = await fetch(address, { method, headers, body: JSON.stringify(body) })
    .catch(() => { throw new Error("The server does not answer. Start it with: orc serve"); });
  const value = await response.json();
  if (response.ok) return value;
  throw Object.assign(new Error(value.error), value, { status: response.status });
}

const scope = (root = project?.root) => ({ project: served, of: root !== served && root });

const queryText = (values) =>
  new URLSearchParams(Object.entries(values).filter(([, value]) => value || value === 0));

// A link's token replaces the stored one only if it works.
async function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  try {
    await api("/project", { token: token.replace(/[^!-~]/g, "?") });
    localStorage.setItem("orc-token", token);
  } catch (error) {
    if (error.status !== 401) throw error;
  }
  history.replaceState(null, "", location.pathname + location.search);
}

function showConnection(text) {
  $("connection").textContent = text;
  $("connection").classList.toggle("live", text === "Live");
}

function disconnect() {
  clearTimeout(reconnection);
  if (socket) socket.onclose = socket.onmessage = null;
  socket?.close();
}

function forget(id) {
  tasks.delete(id);
  unreadable.delete(id);
}

// Each connection starts with every task, then the lines after the last one that the view has.
function connect() {
  disconnect();
  const access = { token: localStorage.getItem("orc-token"), ...scope() };
  const query = queryText({ ...access, ...(view.feed?.() || { quiet: true }) });
  const seen = new Set();
  let ready = false;
  socket = new WebSocket(`ws://${location.host}/api/events?${query}`);
  socket.onmessage = ({ data }) => {
    const message = JSON.parse(data);
    if (message.type === "event") return view.events?.([message.event]);
    const { type, task_id: id, task, pausing } = message;
    forget(id);
    if (type === "task") tasks.set(id, { ...task, pausing, home: project.root });
    if (type === "unreadable") unreadable.set(id, message.error);
    seen.add(id);
    if (type === "ready") {
      [...tasks.keys(), ...unreadable.keys()].filter((each) => !seen.has(each)).forEach(forget);
      ready = true;
      showConnection("Live");
    }
    if (ready) refresh();
  };
  socket.onclose = () => {
    showConnection("Reconnecting…");
    reconnection = setTimeout(reconnect, 700);
  };
}

async function reconnect() {
  const current = view;
  try {
    const about = await api("/project");
    if (view === current) project = about;
    if (view.task) await api(`/tasks/${view.task}`);
    if (view === current) connect();
  } catch (error) {
    if (view !== current) return;
    if (error.status) route();
    else reconnection = setTimeout(reconnect, 700);
  }
}

const redraw = () => view.refresh?.();

function refresh() {
  const waiting = overview.rows.filter((row) => row.state === "waiting" && !row.hidden).length;
  const alert = waiting ? `(${waiting}) Needs you · ` : "";
  document.title = `${alert}${view.task ? `${view.task} · ` : ""}orc`;
  steadily(redraw);
}

const latestStatus = latestOnly();

function loadStatus() {
  const show = (answer) => {
    if (!answer.rows) return;
    overview = answer;
    refresh();
  };
  const fail = ({ message }) =>
    show({ rows: [], undoable: [], problems: [`The status is unknown: ${message}`] });
  return latestStatus(api("/status", { query: { seen: overview.stamp, all: true } }), show, fail);
}

// Clients that were started by hand send us nothing, so the status has to be asked for.
async function followStatus() {
  if (socket?.readyState === WebSocket.OPEN) await loadStatus();
  setTimeout(followStatus, overview.stamp ? 1500 : 300);
}

// What can be undone -----------------------------------------------------------------------------

// It takes back that very entry of the journal, whatever has happened since.
async function undo({ id, of }, force) {
  await api(`/undo/${id}`, { body: { force }, of });
  $("toast").querySelector("button")?.parentNode.remove();
  toast("Undone");
  await loadStatus();
}

const offerUndo = (text, id, of) => toast(text, button("Undo", () => undo({ id, of })));

async function undoDialog(entry) {
  const { message, needs_force: force } =
    await api(`/undo/${entry.id}`, { body: { dry_run: true }, of: entry.of });
  const detail = force ? "What has changed since is saved first" : "As it says above";
  showDialog("Undo",
    [h("pre", message), option("Undo it", detail, () => undo(entry, force), ".primary")]);
}

function undoableNode(entry) {
  const verbs = { rm: "Removed", clean: "Cleaned", rewind: "Rewound", merge: "Merged",
    repair: "Repaired", import: "Imported", lost: "Deleted with .orc/" };
  const name =
    present([(!entry.title || entry.subject.startsWith("TASK-")) && entry.subject, entry.title]);
  const where =
    entry.project && entry.project !== project.root && `${folderName(entry.project)} · `;
  return h(".row.undoable", { "data-key": `undo ${entry.of} ${entry.id}` },
    h("span.cut", { title: name.join(" ") }, h("b", `${verbs[entry.operation]} `), name.join(" ")),
    h("span.small.faint.push.cut", where, ago(entry.time)),
    button("Undo…", () => undoDialog(entry)));
}

// What can be done to a task ---------------------------------------------------------------------

const askTask = (task, route, options) =>
  api(`/tasks/${task.task_id}${route}`, { ...options, of: task.home });
const taskName = (task) => h("p.clamp", h("b", task.task_id), ` - ${task.title}`);
const agentName = (task) => project.agents[task.agent].split(" ")[0];
const clientLine = (task) => task.commands[task.agent];
const messageKey = (task) => `message ${task.home} ${task.task_id}`;
const typedFor = (task) => draftOf(messageKey(task))?.trim() || null;
const taskAddress = (id, home) =>
  home === served ? `/tasks/${id}` : `/tasks/${id}?${queryText({ in: home })}`;

async function act(task, verb, body = {}) {
  const answer = await askTask(task, `/${verb}`, { body });
  if (!body.dry_run) loadStatus();
  return answer;
}

// A message that is typed in the task's box goes along, whichever button starts it.
async function resume(task, body = {}) {
  try {
    await act(task, "resume", { if_lost: "ask", message: typedFor(task), ...body });
    dropDraft(messageKey(task));
    $("dialog").close();
    if (body.force) toast("Taking over…");
  } catch (error) {
    if (error.kind === "lost") return lostDialog(task, body, error.message);
    if (error.kind === "running") return takeoverDialog(task, body);
    throw error;
  }
}

function takeoverDialog(task, body) {
  showDialog("Task is currently running", [
    taskName(task),
    h(".note.blocked", "Only one process may write to a conversation. Wait for it to pause or ",
      "complete, or take it over."),
    option("Force takeover", "Interrupts the current execution, then resumes it here",
      () => resume(task, { ...body, force: true, if_lost: "fresh" }), ".danger"),
  ]);
}

function lostDialog(task, body, message) {
  showDialog("Conversation not found", [
    h(".note.blocked", message),
    option("Start fresh from current phase", "The files stay as they are",
      () => resume(task, { ...body, if_lost: "fresh" }), ".primary"),
    task.checkpoints.length > 0 &&
      option("Rewind to previous checkpoint", "You see first what that changes", () =>
        rewindDialog(task, task.checkpoints.findLast((each) => !each.label.startsWith("before ")),
          () => resume(task, { ...body, if_lost: "fresh" }))),
  ]);
}

// Asking for the session also puts back a transcript that its client has cleaned up.
const copyForClient = (task, text, what) =>
  Promise.all([copy(text, what), askTask(task, "/session")]);

async function resumeDialog(task) {
  const id = task.session_id;
  const { cd } = await api("/project", { of: task.home });
  showDialog("Resume Task", [
    taskName(task),
    h("p.faint", `${capital(task.status)} at: ${task.phase} phase, iteration ${task.iteration}`),
    h(`.stack.asking.${task.status}`, taskNotes(task)),
    option("Resume in UI", "Continue managed execution with live monitoring",
      () => resume(task), ".primary"),
    option("Copy CLI Command", h("code", task.commands.orc),
      () => copy(`${cd} && ${task.commands.orc}`, "Command")),
    id && option(`Copy ${agentName(task)} Session ID`, h("code", id),
      () => copyForClient(task, id, "Session ID")),
  ]);
}

function messageForm(task) {
  const box = h("textarea", {
    rows: 2, name: "message", dir: "auto", required: true, onkeydown: submitOnControlEnter });
  const send = ({ form }) => form.reportValidity() && resume(task, { message: form[0].value });
  return h("form.fields", field(messageLabel(task), drafted(messageKey(task), box)),
    button("Send", send, ".primary"));
}

function messageLabel(task) {
  if (task.is_asking) return "Your answer";
  return task.status === "completed" ? "Follow up" : "Resume with a message";
}

function continueDialog(task) {
  showDialog("Continue Task", [
    taskName(task),
    h(`.stack.asking.${task.status}`, taskNotes(task)),
    task.needs.length > 0 && h(".row", allowButtons(task)),
    messageForm(task),
  ]);
}

function checkDialog(task) {
  const box = h("input", { name: "check", value: task.verify, placeholder: "none" });
  const change =
    button("Change it and go on", () => resume(task, { verify: box.value }), ".primary");
  box.onkeydown = (event) => { if (event.key === "Enter") change.click(); };
  showDialog("Change the check",
    [taskName(task), h(".fields", field("Check command", box), change)]);
}

async function rewindDialog(task, { number: checkpoint }, then) {
  const { message, expect } = await act(task, "rewind", { checkpoint, dry_run: true });
  async function rewind() {
    offerUndo("Rewound", (await act(task, "rewind", { checkpoint, expect })).undo, task.home);
    await then?.();
  }
  showDialog("Rewind",
    [h("pre", message), option("Rewind", "The present is saved first", rewind, ".primary")]);
}

async function merge(task, body) {
  const going = toast(task.verify ? "Checking, then merging…" : "Merging…", null, 3600);
  try {
    const { message, undo: entry } = await act(task, "merge", body);
    if (entry) offerUndo(message, entry, task.home);
    else toast(message);
  } catch (error) {
    if (error.kind !== "conflict" || body?.resolve) throw error;
    resolveDialog(task, error.message);
  } finally {
    going.remove();
  }
}

function resolveDialog(task, refusal) {
  showDialog(refusal ? "Not merged" : "Resolve the merge", [
    taskName(task),
    refusal && h("pre.diffs", refusal),
    option(refusal ? "Have its agent mend that" : task.next.purpose,
      `It gets ${task.base_branch}, and is merged once it is completed`,
      () => merge(task, { resolve: true }), ".primary"),
  ]);
}

// What is merged from here is exactly what was shown.
async function reviewDialog(task) {
  const canMerge = task.next.action === "merge";
  const preview = canMerge && await act(task, "merge", { dry_run: true });
  const panel = h(".stack.diffs", { tabindex: "0", "aria-label": "Changes" });
  showDiff(panel, await askTask(task, "/diff"));
  showDialog("Review", [
    taskName(task),
    task.summary && h(".small.clamp", { dir: "auto" }, task.summary),
    panel,
    canMerge && option("Merge", preview.message.split("\n")[0],
      () => merge(task, { expect: preview.expect }), ".primary"),
    option("Follow up", "In the task's own conversation", () => continueDialog(task)),
  ], "Close");
}

function mergeDialog(task) {
  showDialog("Merge an unfinished task?", [
    taskName(task),
    option("Merge what it has so far", `It is ${task.status}, not completed`, () => merge(task)),
  ]);
}

function removeDialog(task, refusal) {
  async function remove() {
    const request = { method: "DELETE", body: { force: Boolean(refusal) } };
    try {
      const { message, undo: entry } = await askTask(task, "", request);
      await go("/");
      offerUndo(`Removed ${task.task_id}`, entry, task.home);
      if (refusal) showDialog("Removed", h("pre", message), "Close");
    } catch (error) {
      if (refusal || !error.message.includes("--force") || error.kind === "running") throw error;
      removeDialog(task, error.message);
    }
  }
  const effect = refusal ? "Despite what is said above" : "This can be undone for 30 days";
  showDialog("Remove Task", [
    taskName(task),
    refusal && h("pre", refusal),
    option(refusal ? "Remove anyway" : "Remove", effect, remove, ".danger"),
  ]);
}

const allowButtons = (task) => Object.entries(task.grants).map(([label, allow]) =>
  button(label, () => resume(task, { allow })));

async function startQueue(home) {
  await api("/queue", { body: {}, of: home });
  toast("The queue runs in the background");
}

async function queue(task) {
  await act(task, "queue", { message: typedFor(task) });
  dropDraft(messageKey(task));
  const isDispatched = project.dispatching && task.home === project.root;
  toast("Queued", !isDispatched && button("Start the queue", () => startQueue(task.home)));
}

async function jump(pid) {
  const { message, is_shown: isShown } = await api("/jump", { body: { pid } });
  if (isShown) toast(message);
  else showDialog("Its terminal", h("p", message), "Close");
}

// What each `action` of a next step is on this page.
const STEPS = {
  allow: continueDialog,
  answer: continueDialog,
  diff: reviewDialog,
  dispatch: (task) => startQueue(task.home),
  follow: (task) => go(taskAddress(task.task_id, task.home)),
  "follow-up": continueDialog,
  merge: reviewDialog,
  resolve: resolveDialog,
  resume: resumeDialog,
  rm: removeDialog,
  run: resume,
};

async function takeStep(row) {
  if (row.pid) return jump(row.pid);
  const task = { ...await api(`/tasks/${row.id}`, { of: row.project }), home: row.project };
  if (task.next.action === row.next.action) return STEPS[row.next.action](task);
  toast(`${row.id} is ${task.status} by now`);
  return loadStatus();
}

function taskActions(task, everything) {
  const { status, session_id: id } = task;
  const pause = (body) => act(task, "pause", body);
  if (status === "running") {
    return [
      !task.pausing && button("Pause", () => pause({}), ".primary"),
      (everything || task.pausing) && button("Stop now", () => pause({ force: true })),
      everything && button("Resume", () => resume(task)),
    ];
  }
  const start = {
    created: () => button("Run", () => resume(task), ".primary"),
    queued: () => button("Run now", () => resume(task)),
    completed: () => button("Continue", () => continueDialog(task), ".primary"),
  }[status] || (() => button("Resume", () => resumeDialog(task), ".primary"));
  const stopped = !["created", "queued", "completed"].includes(status);
  const done = status === "completed";
  return [
    start(),
    (stopped || done) && allowButtons(task),
    status === "failed" && task.worktree && !task.branch &&
      button("Run without worktree", () => resume(task, { no_worktree: true })),
    status === "queued" && button("Unqueue", () => act(task, "pause")),
    (status === "created" || (everything && stopped)) && button("Queue", () => queue(task)),
    task.next.action === "resolve" && button("Resolve", () => resolveDialog(task)),
    task.branch && !task.merged && (everything || task.next.action === "merge") &&
      button("Merge", () => (done ? merge : mergeDialog)(task)),
    id && (stopped || everything) && [
      button("Copy Session ID", () => copyForClient(task, id, "Session ID")),
      clientLine(task) && button(`Open in ${agentName(task)}`,
        () => copyForClient(task, clientLine(task), "Command")),
    ],
    everything && id && h("a.tag", { href: sessionAddress(task.task_id, project.root) },
      "Check, export or hand over"),
    everything && button("Remove", () => removeDialog(task), ".danger"),
  ];
}

// The board --------------------------------------------------------------------------------------

const COLUMNS = [
  ["To do", ["created", "queued"]],
  ["Running", ["running"]],
  ["Waiting for you", ["paused", "blocked", "failed", "interrupted"]],
  ["Done", ["completed"]],
];

const badge = ({ status, pausing }) =>
  h(`span.badge.${status}`, pausing ? "Pausing" : capital(status));

function phaseTrack(task) {
  return h("ol.track", { "aria-label": "Phases" }, task.phases.map((phase) => {
    const done = task.finished_phases.includes(phase);
    const current = !done && phase === task.phase && task.status !== "created";
    return h(done ? "li.done" : "li", { "aria-current": current && "step" }, phase);
  }));
}

function taskNotes(task) {
  const problem = task.problem && task.problem + (task.branch ? ". Resuming rebuilds it." : "");
  const denied = task.status === "completed" && task.needs.length > 0;
  return [
    present([problem, task.reason]).map((text) => h(".note.small", { dir: "auto" }, text)),
    denied && h(".note.small.denied", "Permissions were denied, so work may not be done."),
  ];
}

function checkText({ verified, status, changed_since_check }) {
  if (changed_since_check) return "Changed since the check";
  if (verified === null) return status === "completed" && "No check was run";
  return verified ? "✓ Check passed" : status !== "created" && "Check has not passed";
}

function card(task) {
  const { task_id: id, status } = task;
  const when = status === "running"
    ? [`Iteration ${task.iteration} · created `, ago(task.created_at)]
    : [`${capital(status)} `, ago(task.paused_at || task.updated_at)];
  const waiting = COLUMNS[2][1].includes(status);
  return h(`article.panel.stack.card.${status}`, { "data-key": id, "aria-label": id },
    h(".row", h("code.faint", id), badge(task), h("span.tag.faint.push", task.weight)),
    h("h3.clamp", { dir: "auto" }, h("a", { href: `/tasks/${id}` }, task.title)),
    phaseTrack(task),
    taskNotes(task),
    status === "blocked" && messageForm(task),
    status === "completed" && task.summary && h(".small.clamp", { dir: "auto" }, task.summary),
    checkText(task) && h(".small.faint", checkText(task)),
    status === "completed" && task.branch && !task.merged &&
      h(".small.faint", `Next: ${task.next.purpose}`),
    waiting && task.session_id && h(".small.faint.cut", "Session ", h("code", task.session_id)),
    task.worktree && h(".small.faint.cut", `Worktree ${task.worktree}`, task.merged && " · merged"),
    h(".row.small.faint", h("span", when),
      h("span.push", agentName(task), task.cost_usd !== null && ` · ${money(task.cost_usd)}`)),
    h(".row", taskActions(task, false)));
}

function unreadableCard([id, error]) {
  const remove = () =>
    removeDialog({ task_id: id, title: "its state cannot be read", home: project.root });
  return h("article.panel.stack.card.failed", { "data-key": id, "aria-label": id },
    h(".row", h("code.faint", id), h("span.badge", "Unreadable")),
    h(".note.small", error), h(".row", button("Remove", remove, ".danger")));
}

// Each further choice appears once the one before it is made.
function agentFields() {
  const options = () => Object.entries(project.agents).map(([value, label]) =>
    h("option", { value }, label, !project.installed.includes(value) && " (not installed)"));
  return Object.keys(project.agents).map((_, at) =>
    field(["Agent", "At its usage limit"][at] || "After that",
      h("select", { name: `agent${at || ""}` },
        at > 0 && h("option", { value: "" }, "No other"), options())));
}

// What it shows is what runs: every option is sent, also an empty one.
function creationForm() {
  const input = (name, placeholder, more) => h("input", { name, placeholder, ...more });
  const weights = Object.entries(project.weights).map(([name, phases]) =>
    h("option", { value: name }, `${name}: ${phases.join(", ")}`));
  const agents = agentFields();
  const isLasting = ({ name }) => name === "worktree" || name.startsWith("agent");
  let shownFor = "", typing;

  function chosenAgents() {
    const names = agents.map((each) => each.lastChild.value);
    const chosen = names.slice(0, [...names, ""].indexOf(""));
    const most = Math.max(project.installed.length, chosen.length);
    agents.forEach((each, at) => { each.hidden = at > chosen.length || at >= most; });
    return chosen.join(",");
  }

  // In each control that the person has not set. Gives whether any has changed.
  function showDefaults({ defaults, usual_agent: usual }) {
    const before = JSON.stringify([...new FormData(form)]);
    const names = (defaults.agent || usual).toLowerCase().split(",").map((name) => name.trim());
    const values = { ...defaults, weight: "small", allow: defaults.allow?.join(","),
      worktree: /^(true|yes|on)$/i.test(defaults.worktree) };
    agents.forEach((each, at) => { values[each.lastChild.name] = names[at]; });
    for (const control of controls.filter(({ name }) => draftOf(`new ${name}`) === null)) {
      control[valueName(control)] = values[control.name] ?? "";
    }
    chosenAgents();
    const options = form.querySelector("details");  // nothing that is set stays folded away
    options.open ||= [...options.querySelectorAll("input")].some((each) => each.value);
    return before !== JSON.stringify([...new FormData(form)]);
  }

  // Another repository has its own permissions and its own check.
  async function followFolder() {
    const directory = form.elements.directory.value;
    if (directory === shownFor) return false;
    const about = await api("/project", { query: { directory } });
    if (directory !== form.elements.directory.value) return true;
    shownFor = directory;
    return showDefaults(about);
  }

  async function create(start) {
    if (!form.reportValidity()) return;
    if (await followFolder()) return toast("These are that folder's defaults. Send it again.");
    const values = Object.fromEntries(new FormData(form));
    const spec = present(values.spec.split(",").map((name) => name.trim()));
    const body = { ...values, spec, agent: chosenAgents(), worktree: "worktree" in values };
    const task = await api("/tasks", { body })
      .catch((error) => { throw Object.assign(error, { ofForm: true }); });
    const { title } = form.elements;
    const typedSince = title.value.replace(values.title, "");
    for (const { name } of controls.filter((each) => !isLasting(each))) dropDraft(`new ${name}`);
    shownFor = "";
    showDefaults(project);
    title.value = typedSince;
    title.dispatchEvent(new Event("input"));
    if (task.project) toast(`${task.task_id} is filed in ${task.project}`);
    await start({ ...task, home: task.project || project.root });
  }

  // Enter runs it. In the title, Shift+Enter begins a new line.
  function onkeydown(event) {
    const isText = event.target.matches("textarea, input:not([role])") && !event.isComposing;
    if (event.key !== "Enter" || event.shiftKey || !isText) return;
    event.preventDefault();
    run.click();
  }

  function oninput() {
    clearTimeout(typing);
    typing = setTimeout(() => followFolder().catch(() => {}), 200);  // `create` tells what fails
  }

  const run = button("Run now", () => create(resume), ".primary");
  const placeholder = "What is to be done? Shift+Enter begins a new line.";
  const form = h("form.panel.stack",
    { "aria-label": "New task", autocomplete: "off", onkeydown, onchange: chosenAgents },
    field("Title",
      h("textarea", { name: "title", rows: 1, dir: "auto", required: true, placeholder })),
    h(".fields", agents,
      field("Check command", input("verify", "none")),
      field("Weight", h("select", { name: "weight" }, weights)),
      toggle("Worktree", { name: "worktree" }),
      button("Queue", () => create(queue)), run),
    h("details", h("summary.small.faint", "More options"), h(".fields",
      field("Working directory", input("directory", project.root, { oninput })),
      field("Set-up command", input("setup", "none")),
      field("Notify command", input("notify", "none")),
      field("Spec files", input("spec", "docs/plan.md, …")),
      field("Allowed tools", input("allow", "none, or such as Bash(npm test:*)")),
      field("Model", input("model", "the agent's default")),
      field("Budget in USD", input("budget", "none", { inputmode: "decimal" })))));
  const controls = [...form.querySelectorAll("[name]")];
  for (const control of controls) drafted(`new ${control.name}`, control);
  showDefaults(project);
  oninput();
  return form;
}

const folderName = (path) => (path || "").split("/").pop();

function standingNode(row) {
  const title = h("b", { dir: "auto" }, row.name);
  const hide = () => act({ task_id: row.id, home: row.project }, "hide");
  const step = button(row.next.label, () => takeStep(row), row.needs_you ? ".primary" : "");
  step.title = `${row.next.purpose}: ${row.command}`;
  return h(".standing", { "data-key": `${row.project} ${row.id} ${row.pid}` },
    h(`span.badge.${row.state}`, capital(row.state)),
    row.is_stored ? h("a.cut", { href: rowAddress(row) }, title)
      : button(title, () => takeStep(row), ".title.cut"),
    h(".detail.small.cut", { dir: "auto", title: row.about }, row.about),
    h("span.faint.cut", `${folderName(row.project)} · `, ago(row.since)),
    h(".row", row.needs_you && !row.hidden && !row.pid && button("Hide", hide, ".quiet"), step));
}

// Those who do not need the person are folded.
function statusPanel({ rows, problems, undoable }) {
  const cost = rows.reduce((sum, row) => sum + row.cost_usd, 0);
  const needy = rows.filter((row) => row.needs_you && !row.hidden);
  const others = rows.filter((row) => !needy.includes(row));
  const states = others.map((row) => row.needs_you ? "hidden" : row.state);
  const tally = [...new Set(states)].map((state) =>
    `${states.filter((each) => each === state).length} ${state}`);
  const fold = (key, summary, nodes) => nodes.length > 0 &&
    h("details", { "data-key": key }, h("summary.small.faint", summary), h(".standings", nodes));
  return [
    h(".row",
      h("h2", needy.length + problems.length ? "Needs you, in all projects" : "Nothing needs you"),
      cost > 0 && h("span.small.faint.push", `These tasks cost ${money(cost)} so far`)),
    h(".standings", needy.map(standingNode)),
    problems.map((text) => h(".note.error.small", text)),
    fold("others", tally.join(" · "), others.map(standingNode)),
    fold("undoable", `Can be undone: ${undoable.length}`, undoable.map(undoableNode)),
  ];
}

// The queue in the order in which it will run; all else with the newest first.
function boardOrder(a, b) {
  const place = (task) => task.status === "queued" ? task.queue_order || 0 : Number.MAX_VALUE;
  return place(a) - place(b) || b.task_id.localeCompare(a.task_id, "en", { numeric: true });
}

function boardView() {
  const now = h("section.panel.stack.now", { "aria-label": "Status", hidden: true });
  const columns = COLUMNS.map(([title]) => h("section.stack", { "aria-label": title }));
  const board = h(".board", { hidden: true }, columns);
  const cards = new WeakMap();  // a task's object is replaced whenever the task changes
  let drawn;

  function drawColumn([title, statuses], at) {
    const own = [...tasks.values()].filter((task) => statuses.includes(task.status));
    const broken = statuses.includes("failed") ? [...unreadable].map(unreadableCard) : [];
    const nodes = [...own.sort(boardOrder).map((task) => cards.get(task) || card(task)), ...broken];
    columns[at].classList.toggle("vacant", !nodes.length);
    const [, ...kept] = patch(columns[at], h("h2", `${title} `, h("span.faint", nodes.length)),
      nodes.length ? nodes : h(".none.small.faint", "Nothing here"));
    own.forEach((task, index) => cards.set(task, kept[index]));
  }

  const welcome = emptyState("No tasks yet",
    h("p.faint", "Describe one above and run it. You can pause it at any time, and pick the ",
      "same conversation up here, in a terminal, or in its agent's own client."),
    h("pre", `${project.orc} new "Fix the login timeout" --run`));
  welcome.hidden = true;

  return {
    node: h(".stack", now, creationForm(), board, welcome),
    refresh() {
      const { rows, problems, undoable } = overview;
      if (drawn !== overview) patch(now, statusPanel(drawn = overview));
      now.hidden = !(rows.length + problems.length + undoable.length);
      board.hidden = !(tasks.size + unreadable.size);
      welcome.hidden = !board.hidden;
      COLUMNS.forEach(drawColumn);
    },
  };
}

// Transcripts ------------------------------------------------------------------------------------

// Fenced code, `code`, **bold** and headings are styled. Every character stays, marks too.
function prose(text) {
  const paragraphs = text.split(/(^ *```[^`\n]*\n[^]*?\n *``` *$)/m).map((piece, index) => {
    if (index % 2 === 0) return piece.trim() && h("p", { dir: "auto" }, inline(piece.trim()));
    const [, opening, code, closing] = piece.match(/^([^\n]*\n)([^]*)(\n[^\n]*)$/);
    return h("pre", h("span.syntax", opening), code, h("span.syntax", closing));
  });
  return h(".stack.prose", paragraphs);
}

function inline(text) {
  return text.split(/(`[^`\n]+`|\*\*[^*\n]+\*\*|^#{1,4} .+)/m).map((piece, index) => {
    if (index % 2 === 0) return piece;
    return h(piece[0] === "`" ? "code" : "b", piece);
  });
}

function speaker(name, { time, abandoned }) {
  const when = Date.parse(time) && new Date(time).toLocaleString();
  return h(".who", present([name, when, abandoned && "left out when it is resumed"]).join(" · "));
}

function promptNode(event) {
  const { text, said } = event;
  const details = said && h("details.small", h("summary.faint", "The whole prompt"), prose(text));
  return h(".prompt.stack.prose", speaker("Prompt", event), prose(said || text), details);
}

function markTerms(node, terms) {
  const literal = (term) => term.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  const pattern = new RegExp(`(${terms.map(literal).join("|")})`, "iu");
  const walker = document.createTreeWalker(node, NodeFilter.SHOW_TEXT);
  const texts = [];
  while (walker.nextNode()) texts.push(walker.currentNode);
  for (const text of texts.filter((each) => !each.parentNode.matches(".who"))) {
    const pieces = text.data.split(pattern);
    text.replaceWith(...pieces.map((piece, index) => index % 2 ? h("mark", piece) : piece));
  }
}

function toolNode({ tool, text, input }) {
  const inputs = Object.entries(input || {}).map(([name, value]) =>
    [h(".small.faint", name), h("pre", value)]);
  return h("details.tool", h("summary.cut", h("b", tool), h("code", text)), h(".stack", inputs));
}

const marked = (kind, title, ...body) => h(`.note.${kind}`, title && h("b", `${title} `), body);

const EVENT_NODES = {
  phase: (event) => h(".row.phase", `${event.phase} · iteration ${event.iteration}/${event.limit}`),
  prompt: promptNode,
  command: (event) => h(".prompt", speaker("Command", event), h("code", event.text)),
  reply: (event) => h(".stack.prose", speaker("Reply", event), prose(event.text)),
  tool: toolNode,
  result: (event) => toolNode({ tool: "Result", text: "", input: { output: event.text } }),
  report: (event) => marked(event.status, `${capital(event.status)}.`, event.text),
  denied: (event) => marked("denied", "Denied.", h("code", event.text), "\nIt needs: ",
    h("code", event.allow)),
  error: (event) => marked("error", "Error.", event.text),
  retry: (event) => marked("retry", "Retrying.", event.text),
  notice: (event) => marked("notice", "", event.text),
  ran: (event) => marked(event.failed ? "failed" : "complete", "", event.text,
    event.output && h("pre", event.output)),
  status: (event) => !["running", "blocked"].includes(event.status) &&
    h(".row.small.faint", badge(event), event.text),
};

// Shows a page of a log. `load(query)` fetches another; `add` takes live events.
function transcript(first, load) {
  const list = h(".stack.log", { role: "log", "aria-live": "off" });
  const earlier = button("Show earlier", async () => {
    const page = await load({ before: start });
    const height = node.scrollHeight;
    list.prepend(...nodesOf(page.events, []));
    setStart(page.start);
    node.scrollTop += node.scrollHeight - height;
  }, ".quiet");
  const later = button("Show later", async () => {
    const page = await load({ from: next });
    list.append(...nodesOf(page.events, unanswered));
    setNext(page.next);
  }, ".quiet");
  const node = h(".scroller", { tabindex: "0", "aria-label": "Transcript" }, earlier, list, later);
  const unanswered = [];
  let start, next, last = -1, following = !first.matches?.length, scrolling = false;
  const setNext = (offset) => { next = offset; later.hidden = !offset; };
  const setStart = (offset) => { start = offset; earlier.hidden = !offset; };
  node.addEventListener("scroll", () => {
    if (!scrolling) following = node.scrollHeight - node.scrollTop - node.clientHeight < 40;
  });

  // A result goes into the fold of its call; in an old log without ids, of the oldest open one.
  function nodesOf(events, calls) {
    for (const { offset } of events) last = Math.max(last, offset);
    return present(events.map((event) => {
      if (["phase", "prompt", "status"].includes(event.type)) calls.length = 0;
      const own = Math.max(calls.findIndex((each) => each.dataset.call === event.call), 0);
      const [call] = event.type === "result" ? calls.splice(own, 1) : [];
      if (call) {
        call.classList.toggle("failed", event.failed);
        if (event.failed) call.querySelector("b").prepend("✗ ");
        call.lastChild.append(h(".small.faint", "result"), h("pre", event.text || "(none)"));
        return null;
      }
      const made = EVENT_NODES[event.type]?.(event);
      if (made) made.dataset.offset = event.offset ?? "";
      if (event.abandoned) made?.classList.add("abandoned");
      if (made && first.matches?.includes(event.offset)) markTerms(made, first.terms);
      if (event.type === "tool") {
        made.dataset.call = event.call || "";
        calls.push(made);
      }
      return made;
    }));
  }

  function add(events) {
    list.append(...nodesOf(events, unanswered));
    while (following && list.childElementCount > 3000 && list.firstChild.dataset.offset) {
      setStart(Number(list.firstChild.dataset.offset));
      list.firstChild.remove();
    }
    if (!following || scrolling) return;
    scrolling = true;
    requestAnimationFrame(() => { node.scrollTop = node.scrollHeight; scrolling = false; });
  }

  // Whether the turn at that offset is on this page; then it is brought into sight.
  function reveal(offset) {
    const turn = list.querySelector(`[data-offset="${offset}"]`);
    list.querySelector(".current")?.classList.remove("current");
    turn?.classList.add("current");
    (turn?.querySelector("mark") || turn)?.scrollIntoView({ block: "center" });
    return Boolean(turn);
  }

  // Its file was rewritten. What is shown is read again, and only what differs changes.
  async function reread() {
    let page = await load({ from: start, count: list.childElementCount * 2 + 100 });
    const hasLostEnd = following && !next && page.next;
    if (!page.events.length || hasLostEnd) page = await load({ before: 2 ** 50 });
    const calls = [];
    [first, last] = [page, -1];
    const made = nodesOf(page.events, calls);
    const current = list.querySelector(".current")?.dataset.offset;
    made.find((each) => each.dataset.offset === current)?.classList.add("current");
    const kept = patch(list, made);
    unanswered.splice(0, Infinity, ...calls.map((call) => kept[made.indexOf(call)]));
    setStart(page.start);
    setNext(page.next);
    add([]);
    return page;
  }

  setStart(first.start);
  setNext(first.next);
  add(first.events);
  return { node, add, reveal, reread, reachesEnd: () => !next, last: () => last };
}

// One task ---------------------------------------------------------------------------------------

function diffFile({ name, old_name: old, change, patch: text }) {
  const lines = text.trimEnd().split("\n");
  const changes = lines.slice(Math.max(lines.findIndex((line) => line.startsWith("@@")), 0));
  const tally = (sign) => changes.filter((line) => line[0] === sign).length;
  const kinds = { "+": ".added", "-": ".removed", "@": ".hunk" };
  const body = h("pre");
  for (const line of changes) body.append(h(`span${kinds[line[0]] || ""}`, line || " "));
  const title = [h("b", old ? `${old} → ${name}` : name), " ",
    change !== "changed" && h(`span.badge.${change}`, change),
    text && h("code", `+${tally("+")} −${tally("-")}`)];
  const facts = { open: changes.length < 500, "data-key": `file ${name}` };
  return h("details.tool.diff", facts, h("summary.cut", title), body);
}

function showDiff(panel, { files, truncated, merged }) {
  patch(panel,
    merged && marked("notice", "", "It is merged, and has nothing new. This is what it brought."),
    files.map(diffFile),
    !files.length && h("p.faint", "No changes."),
    truncated && marked("notice", "", "Cut at 2 MB. See the rest with: orc diff"));
}

function undoPanel(id) {
  const own = overview.undoable
    .filter((each) => each.project === project.root && each.names.includes(id));
  return own.length > 0 &&
    h(".panel.stack", { "data-key": "undoable" }, h("h2", "Can be undone"), own.map(undoableNode));
}

function sidebar(task) {
  const facts = [
    ["Next", [task.next.purpose, h("br"),
      h("code", task.home !== served && `${project.cd} && `, task.next.command)]],
    ["Agent",
      [...new Set([task.agent, ...task.agents])].map((name) => project.agents[name]).join(", ")],
    ["Weight", task.weight],
    ["Iteration", task.iteration > 0 && `${task.iteration} of ${task.phase}`],
    ["Cost", money(task.cost_usd) + (task.budget_usd ? ` (budget $${task.budget_usd})` : "")],
    ["Created", ago(task.created_at)],
    ["Session", task.session_id && h("code", task.session_id)],
    ["Folder", h("code", task.directory)],
    ["Branch", task.branch && h("code", task.branch, task.merged && " (merged)")],
    ["Specs", task.spec_files.join(", ")],
    ["Allowed", task.allow.join(", ")],
    ["Set-up", task.setup && h("code", task.setup)],
    ["Check", [task.verify ? h("code", task.verify) : "none", " ",
      task.status !== "running" && button("Change", () => checkDialog(task), ".quiet"),
      task.verify && h("div", checkText(task))]],
  ].filter(([, value]) => value);
  const checkpoints = task.checkpoints.map((each) => h(".row",
    { "data-key": `checkpoint ${each.number}` },
    h("span", `${each.number}. ${each.name}`), h("span.small.faint.push", ago(each.time)),
    task.status !== "running" && !each.cleaned &&
      button("Rewind", () => rewindDialog(task, each), ".quiet"),
    each.note && h(".small.faint.whole", { dir: "auto" }, each.note)));
  return [
    h(`.panel.stack.${task.status}`, phaseTrack(task),
      h("dl.facts", facts.map(([name, value]) => [h("dt", name), h("dd", value)]))),
    undoPanel(task.task_id),
    task.summary && h(".panel.stack", h("h2", `${agentName(task)}'s summary`), prose(task.summary)),
    checkpoints.length > 0 && h(".panel.stack", { "data-key": "checkpoints" },
      h("h2", "Checkpoints"), checkpoints.reverse()),
  ];
}

async function taskView(name) {
  const [loaded, page] = await Promise.all([api(`/tasks/${name}`), api(`/tasks/${name}/events`)]);
  const id = loaded.task_id;
  loaded.home = project.root;
  const log = transcript(page, (query) => api(`/tasks/${id}/events`, { query }));
  const changes = h(".scroller.stack", { hidden: true, tabindex: "0", "aria-label": "Changes" });
  const latest = latestOnly();
  let changesDue, shownDiff;

  // Files change without any event, by a running tool or by hand, so an open tab keeps asking.
  async function loadChanges() {
    clearTimeout(changesDue);
    if (changes.hidden || !changes.isConnected) return;
    await latest(api(`/tasks/${id}/diff`), (diff) => {
      if (JSON.stringify(diff) !== shownDiff) showDiff(changes, diff);
      shownDiff = JSON.stringify(diff);
    }, (error) => {
      shownDiff = null;
      fill(changes, errorNote(error));
    });
    clearTimeout(changesDue);
    changesDue = setTimeout(loadChanges, 1500);
  }

  const tabs = [["Transcript", log.node], ["Changes", changes]].map(([label, panel], index) =>
    h("button", { role: "tab", "aria-selected": String(!index), onclick() {
      tabs.forEach((tab, at) => tab.setAttribute("aria-selected", at === index));
      log.node.hidden = changes.hidden = true;
      panel.hidden = false;
      loadChanges();
    } }, label));
  const head = h(".stack", { "data-key": "head", tabindex: "-1" });
  const side = h("aside.stack");
  const gone = h(".stack");
  const form = messageForm(loaded);
  form.classList.add("answer");
  const main = h(".panel.stack", h(".tabs", { role: "tablist" }, tabs), log.node, changes, form);
  let offset = page.end;
  tasks.set(id, loaded);
  return {
    task: id,
    node: h(".stack", head, h(".split", main, side)),
    feed: () => ({ task: id, after: offset }),
    events(events) {
      log.add(events.filter((event) => event.offset > offset));
      offset = Math.max(offset, events.at(-1).offset);
    },
    refresh() {
      const task = tasks.get(id);
      const title = unreadable.has(id) ? `${id} cannot be read` : `${id} was removed`;
      const shown = task ? this.node : gone;
      if (!shown.isConnected) fill($("view"), shown);
      if (!task) return patch(gone, emptyState(title, h("p", unreadable.get(id))), undoPanel(id));
      patch(head,
        h(".row", h("code.faint", id), badge(task), h(".row.push", taskActions(task, true))),
        h("h1.clamp", { dir: "auto" }, task.title),
        present(taskNotes(task)).length > 0 && h(`.stack.asking.${task.status}`, taskNotes(task)));
      patch(side, sidebar(task));
      form.hidden = task.status === "running";
      patch(form.querySelector("span"), messageLabel(task));
    },
  };
}

// Every session ----------------------------------------------------------------------------------

const parameters = () => Object.fromEntries(new URLSearchParams(location.search));
const homeOf = (row) =>
  ["task", "orbital", "queue"].includes(row.kind) ? row.project : row.directory;

const addressOf = (row) => `${homeOf(row) || ""}:${row.id}`;

// An id may be in two folders, and every project has a TASK-001, so an address names the place.
const sessionAddress = (id, home, more) => `/sessions/${id}?${queryText({ ...more, in: home })}`;

function rowAddress(row, more = {}) {
  if (row.kind === "task" && !more.q) return taskAddress(row.id, row.project);
  return sessionAddress(row.id, homeOf(row), more);
}

function sessionLink(row) {
  const here = parameters();
  const isOpen = location.pathname === `/sessions/${row.id}` &&
    [undefined, homeOf(row)].includes(here.in);
  const where = present([project.agents[row.agent], row.kind === "task" && row.id, row.worktree,
    row.branch, row.kept && row.kind !== "task" && "kept"]);
  const folder = row.worktree ? row.project : row.directory;
  const live = row.reason?.startsWith("Session is currently running");
  const facts = { href: rowAddress(row, here), "aria-current": isOpen, tabindex: "-1",
    "data-key": addressOf(row) };
  return h(row.valid || live ? "a.session" : "a.session.invalid", facts,
    h(".row", h("b.cut", { dir: "auto" }, row.name),
      h("span.small.faint.push", ago(row.updated_at))),
    h(".small.faint.cut", live && "● Live · ", where.join(" · ")),
    folder && folder !== project.root && h(".small.faint.cut.path", h("bdi", folder)),
    row.snippet && row.snippet !== row.name && h(".small", { dir: "auto" }, `“${row.snippet}”`),
    present([!live && row.reason, row.warning]).map((text) => h(".small.reason", `⚠ ${text}`)));
}

function download({ name, base64 }) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/gzip" }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

// What would leave the machine is shown first.
async function exportDialog(ask) {
  const { message, command } = await ask("/export", { query: { dry_run: true } });
  showDialog("Export", [
    h("pre", message),
    h("p", "To take it in, run this in a clone of the project: ", h("code", command)),
    option("Download", "The archive, with all that is named above",
      () => ask("/export").then(download), ".primary"),
  ]);
}

function handOverDialog(commands) {
  showDialog("Continue with another agent", Object.entries(commands).map(([name, command]) =>
    option(`Copy the command for ${project.agents[name]}`, h("code", command),
      () => copy(command, "Command"))));
}

// What a check found, with the repair. `ask(route, options)` asks about this conversation.
function healthNodes({ health, findings, undo: entry }, ask, changed) {
  const mendable = findings.filter((each) => each.remedy && each.effect !== "note");
  const force = mendable.some((each) => each.needs_force);
  const change = async (route, body) => changed((await ask(route, { body })).message);

  // Each says beforehand what it will do, and afterwards what it did.
  const previewed = (title, route, body, label, detail) => async () => {
    const { message } = await ask(route, { body: { ...body, dry_run: true } });
    showDialog(title,
      [h("pre", message), option(label, detail, () => change(route, body), ".primary")]);
  };
  const tone = { healthy: "complete", damaged: "error" }[health] || "notice";
  return marked(tone, `${capital(health)}.`, findings.map((each) => `${each.text} `),
    mendable.length > 0 && button(force ? "Repair: I did not rewind it" : "Repair",
      previewed("Repair", "/repair", { force }, "Repair it", "This can be undone for 30 days")),
    entry && button("Undo the repair",
      previewed("Undo", "/undo", { entry }, "Undo it", "As it says above")));
}

// It begins at the best match. `page()` gives the latest page, since a rewritten file moves them.
function matchStepper(page, show) {
  const position = h("span.small.faint");
  let at = page().matches.indexOf(page().best);
  async function step(by) {
    const { matches } = page();
    if (!matches.length) return fill(position, "No match is left");
    at = (at + by + matches.length) % matches.length;
    fill(position, `Match ${at + 1} of ${matches.length}`);
    return show(matches[at]);
  }
  const stepper = (label, by) =>  // unlike other buttons, these take quick clicks
    h("button", { type: "button", onclick: () => { step(by).catch(showError); } }, label);
  return { node: h(".row", position, stepper("Previous", -1), stepper("Next", 1)), step };
}

// One conversation. Its buttons exist only once its own page has come.
function conversationView(page, ask, listChanged) {
  const head = h(".stack", { "data-key": "reader", tabindex: "-1" });
  const [health, turns] = [h(".stack", { hidden: true }), h("div")];
  const silence = h("p.faint", "Nothing was said here.");
  const load = (query) => ask("", { query });
  let log, catching = Promise.resolve();
  const showPage = (shown) => fill(turns, (log = transcript(shown, load)).node);

  function draw() {
    const { session: row, command, pid, hand_over: others } = page;
    const standing = overview.rows.find((each) => pid && each.pid === pid);
    turns.hidden = log.last() < 0;
    silence.hidden = !turns.hidden;
    patch(head,
      h("h1.clamp", { dir: "auto" }, row.name),
      h("code.faint", command),
      h(".row",
        pid && button("Jump to its terminal", () => jump(pid), ".primary"),
        button("Copy resume command", () => copy(command, "Command"), pid ? "" : ".primary"),
        (!turns.hidden || row.health === "damaged") && button("Check", () => check(true)),
        !turns.hidden && [
          button("Export", () => exportDialog(ask)),
          button("Continue with…", () => handOverDialog(others)),
        ],
        row.kind === "task" &&
          h("a.tag", { href: taskAddress(row.id, row.project) }, "Open the task")),
      row.reason && marked("blocked", standing && `${capital(standing.state)}.`,
        present([standing?.detail, row.reason]).join("\n")));
  }

  async function showMatch(offset) {
    if (log.reveal(offset)) return;
    showPage(await load({ from: offset }));
    log.reveal(offset);
  }

  async function check(asked, done) {
    const report = await ask("/check");
    const changed = (message) => Promise.all([check(true, message), catchUp(), listChanged()]);
    health.hidden = !asked && report.health !== "damaged" && !report.can_undo;
    patch(health, done && marked("notice", "", done), healthNodes(report, ask, changed));
  }

  // The server reads nothing while nothing has changed, and of a file that grew only its end.
  async function takeNews() {
    const shown = log;
    const { added, ...news } = await load({ seen: page.stamp, after: Math.max(log.last(), 0) });
    if (shown !== log) return;
    if (!added) Object.assign(news, await log.reread());
    else if (log.reachesEnd()) log.add(added.filter((each) => each.offset > log.last()));
    page = { ...page, ...news };
    steadily(draw);
    if (!added && !health.hidden && !health.querySelector(".notice")) await check(true);
  }

  function catchUp() {
    catching = catching.then(takeNews).catch(({ status, message }) => {
      if (status !== 404) return;
      page = { ...page, pid: null, session: { ...page.session, reason: message } };
      steadily(draw);
    });
    return catching;
  }

  showPage(page);
  draw();
  const stepper = page.matches.length > 0 && matchStepper(() => page, showMatch);
  const nodes = [head, health, stepper && stepper.node, turns, silence];
  return { nodes, draw, check, catchUp, shown: () => stepper && stepper.step(0) };
}

// The list is one stop for Tab; the arrows move within it.
function moveInList(event, list, search) {
  const links = [...list.querySelectorAll("a.session")];
  const at = links.indexOf(document.activeElement);
  const to = { ArrowDown: at + 1, ArrowUp: at - 1 }[event.key];
  if (to === undefined || event.target.matches("select")) return;
  event.preventDefault();
  (to < 0 ? search : links[to])?.focus();
}

function sessionsView() {
  const choice = (name, label, options) =>
    h("select", { name, "aria-label": label, onchange: changed },
      Object.entries(options).map(([value, text]) => h("option", { value }, text)));
  const search = h("input", { type: "search", name: "q", "aria-label": "Search", dir: "auto",
    placeholder: "Search titles and what was said  ( / )", oninput: changed });
  const periods = { "": "Any time", today: "Today", "7d": "Last 7 days", "30d": "Last 30 days" };
  if (parameters().since) periods[parameters().since] ??= `Since ${parameters().since}`;
  const filters = [
    choice("agent", "Agent", { "": "All agents", ...project.agents }),
    choice("since", "Last used", periods),
  ];
  const everywhere = toggle("All projects", { name: "all", onchange: changed });
  const list = h(".scroller", { tabindex: "-1", onscrollend: checkInSight }, "Loading…");
  const reader = h(".panel.stack.reader", { tabindex: "-1" });
  const onkeydown = (event) => moveInList(event, list, search);
  const progress = h("span.small.faint.push", { role: "status" });
  const side = h(".panel.stack", { onkeydown }, search,
    h(".row.filters", filters, everywhere, progress), list);
  const checked = new Set();
  const node = h(".split.sessions", side, reader);
  const [latestRows, latestPage] = [latestOnly(), latestOnly()];
  let rows = null, asked, limit = 200, timer, reading, readFor;

  function draw() {
    if (!rows) return;
    const links = rows.slice(0, limit).map(sessionLink);
    (links.find((link) => link.hasAttribute("aria-current")) || links[0])
      ?.setAttribute("tabindex", "0");
    patch(list,
      rows.some((row) => row.approximate) && marked("notice", "", "No exact match. The closest:"),
      links,
      rows.length > limit && button("Show more", () => { limit += 500; draw(); }),
      rows.filter((row) => row.snippet).length >= project.most_hits &&
        marked("notice", "", `Only the first ${project.most_hits} matches are here. Add a word.`),
      !rows.length && h("p.faint", "No sessions found."));
    checkInSight();
  }

  // A listing knows only of damage that was found before. The rows on the screen are looked at.
  async function checkInSight() {
    const { top, bottom } = list.getBoundingClientRect();
    const links = list.querySelectorAll("a.session");
    const due = (rows || []).slice(0, links.length).filter((row, at) => {
      if (row.health || !row.valid || checked.has(addressOf(row) + row.updated_at)) return false;
      const box = links[at].getBoundingClientRect();
      return box.bottom > top && box.top < bottom;
    });
    for (const row of due) checked.add(addressOf(row) + row.updated_at);
    if (!due.length) return;
    const found = await api("/check", { body: { ids: due.map(addressOf) } }).catch(() => []);
    const damaged = new Map(found.filter((row) => row.health === "damaged")
      .map(({ health, warning, ...row }) => [addressOf(row), { health, warning }]));
    if (!damaged.size || !rows) return;
    rows = rows.map((row) => ({ ...row, ...damaged.get(addressOf(row)) }));
    steadily(draw);
  }

  // What was said comes first, with its snippets; then rows that match by branch or folder.
  async function find({ q, agent, since, all }) {
    const ask = (more) => api("/sessions", { query: { q, agent, since, all, ...more } });
    const [named, hits] = await Promise.all([ask(), q ? ask({ content: true, fuzzy: true }) : []]);
    const sure = hits.filter((row) => !row.approximate || !named.length);
    const known = new Set(sure.map((row) => rowAddress(row)));
    return [...sure, ...named.filter((row) => !known.has(rowAddress(row)))];
  }

  function load() {
    const show = (found) => {
      if (!timer) fill(progress);
      if (JSON.stringify(found) === JSON.stringify(rows)) return;
      rows = found;
      steadily(draw);
    };
    const fail = (error) => {
      rows = null;
      fill(progress);
      fill(list, errorNote(error));
    };
    return latestRows(find(parameters()), show, fail);
  }

  const showProgress = () => fill(progress, parameters().q ? "Searching…" : "Loading…");

  function changed() {
    const values = Object.fromEntries([search, ...filters].map((each) => [each.name, each.value]));
    const query = queryText({ ...parameters(), ...values, all: everywhere.firstChild.checked });
    history.replaceState(null, "", `${location.pathname}?${query}`);
    asked = listQuery();
    clearTimeout(timer);
    showProgress();
    const name = location.pathname.split("/")[2];
    timer = setTimeout(() => {
      timer = null;
      load();
      if (name && (parameters().q || "") !== readFor) read(name);
    }, 200);
  }

  function read(name) {
    const { q, in: home } = parameters();
    readFor = q || "";
    const ask = (route, { query, body } = {}) =>
      api(`/sessions/${name}${route}`, { query: { q, in: home, ...query }, body });
    const back = h("a.back", { href: `/sessions?${listQuery()}` }, "← All sessions");
    reading = null;
    fill(reader, name && back, h("p.faint.empty", name ? "Loading…" : "Choose a session."));
    return latestPage(name ? ask("") : Promise.resolve(), (page) => {
      if (!page) return;
      reading = conversationView(page, ask, load);
      fill(reader, back, reading.nodes);
      reading.shown();
      if (page.events.length || page.session.health === "damaged") reading.check().catch(showError);
    }, (error) => fill(reader, back, errorNote(error)));
  }

  function open(name) {
    const here = parameters();
    for (const control of [search, ...filters]) control.value = here[control.name] || "";
    everywhere.firstChild.checked = /^(true|yes|on)$/i.test(here.all);
    node.classList.toggle("reading", Boolean(name));
    if (asked !== listQuery()) {
      showProgress();
      load();
    }
    asked = listQuery();
    draw();
    read(name);
    if (name) reader.focus({ preventScroll: true });
  }

  // Escape goes back a step: from the conversation to the list, then it empties the search.
  function onkey(event) {
    if (event.key === "/" && !event.target.matches("input, textarea")) {
      event.preventDefault();
      if (!search.offsetParent) go(`/sessions?${listQuery()}`);
      search.focus();
    } else if (event.key === "Escape" && !side.contains(event.target)) {
      const address = list.querySelector("[aria-current]")?.getAttribute("href");
      go(`/sessions?${listQuery()}`);
      [...list.querySelectorAll("a")].find((a) => a.getAttribute("href") === address)?.focus();
    }
  }

  // Each waits for its answer, and then for that many seconds.
  async function keepFresh(seconds, look) {
    await new Promise((done) => setTimeout(done, seconds() * 1000));
    if (view.node !== node) return;
    if (!document.hidden) await look();
    keepFresh(seconds, look);
  }

  keepFresh(() => parameters().q ? 15 : 3, load);
  keepFresh(() => 2, () => reading?.catchUp());
  return { node, open, onkey, refresh: () => reading?.draw() };
}

const listQuery = () => String(queryText({ ...parameters(), in: null }));

// Addresses --------------------------------------------------------------------------------------

let visits = 0;

async function route() {
  const [, section, name] = location.pathname.split("/");
  const visit = ++visits;
  for (const link of document.querySelectorAll("nav a")) {
    const here = (link.pathname === "/sessions") === (section === "sessions");
    here ? link.setAttribute("aria-current", "page") : link.removeAttribute("aria-current");
  }
  if (section === "sessions" && view.open && !location.hash) return view.open(name);
  disconnect();
  view = {};
  try {
    await takeToken();
    const home = section === "tasks" && name && parameters().in;
    served ??= (await api("/project")).root;
    const about = await api("/project", { of: home || served });
    if (visit !== visits) return;
    if (about.root !== project?.root) [...tasks.keys(), ...unreadable.keys()].forEach(forget);
    project = about;
    $("project").textContent = folderName(project.root);
    const views = { "": boardView, tasks: name ? taskView : boardView, sessions: sessionsView };
    if (!Object.hasOwn(views, section)) {
      throw Object.assign(new Error("There is no such page."), { status: 404 });
    }
    const made = await views[section](name);
    if (visit !== visits) return;
    view = made;
    fill($("view"), view.node);
    view.open?.(name);
    if (tasks.size) refresh();
    connect();
  } catch (error) {
    if (visit !== visits) return;
    showConnection("Not connected");
    const title = { 401: "This browser needs the link", 404: "Not found" }[error.status];
    const other = error.kind === "project" && button("Open that project", () => {
      location.href = "/";
    });
    fill($("view"), emptyState(title || "Something is wrong", errorNote(error), other));
    if (!error.status) reconnection = setTimeout(route, 2000);
  }
}

function go(path) {
  history.pushState(null, "", path);
  return route();
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link || event.metaKey || event.ctrlKey || event.shiftKey) return;
  event.preventDefault();
  go(link.pathname + link.search);
});
document.addEventListener("keydown", (event) => {
  if ($("dialog").open || event.ctrlKey || event.metaKey || event.altKey) return;
  if (view.onkey) return view.onkey(event);
  if (event.key === "/" && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    go("/sessions").then(() => document.querySelector("[type=search]")?.focus());
  }
});
addEventListener("popstate", () => {
  $("dialog").close();
  route();
});
setInterval(() => {
  for (const time of document.querySelectorAll("time")) patch(time, ageText(time.dateTime));
}, 30000);
route();
followStatus();
"""

# Routes ###########################################################################################

ROUTES: dict[str, Callable[[Request], Any]] = {}


def route(*names: str) -> Callable[[Callable[[Request], T]], Callable[[Request], T]]:
    def register(answer: Callable[[Request], T]) -> Callable[[Request], T]:
        ROUTES.update(dict.fromkeys(names, answer))
        return answer

    return register


class Gate:
    """Lets a few threads work at once and a few more wait. The rest are turned away."""

    def __init__(self, working: int, waiting: int) -> None:
        import threading

        self.working = threading.Semaphore(working)
        self.admitted = threading.Semaphore(working + waiting)

    @contextlib.contextmanager
    def passed(self) -> Iterator[None]:
        if not self.admitted.acquire(blocking=False):
            raise OrcError("the server has too much to do. Try again in a moment.", "overloaded")
        try:
            with self.working:
                yield
        finally:
            self.admitted.release()


class Reader:
    """One conversation, as the page reads it."""

    def __init__(self, row: Session, query: str) -> None:
        self.row = row
        self.query = query
        self.agent = AGENTS[row.agent]
        self.ref = Library.ref_of(row)

    def commands(self, root: str) -> Json:
        row = self.row
        home = root if row.is_conversation else row.project
        words = [*own_name(), "continue", "--session"]
        command = shell_line([*words, row.id], home)
        if not row.reason and row.is_conversation and not Carry(row).is_last_copy:
            command = Carry(row).launch().line
        words.append(row.address if row.is_conversation else row.id)
        others = (name for name in AGENTS.by_name if name != row.agent and self.ref)
        lines = {name: shell_line([*words, "--with", name], home) for name in others}
        return {"command": command, "hand_over": lines}

    def ending(self, ref: Ref, size: int) -> str:
        """What tells whether a file of that size has only grown since."""
        with open(ref.location, "rb") as file:
            data = os.pread(file.fileno(), min(size, 64 * KB), max(size - 64 * KB, 0))
        return f"{digest_of((ref.location, ref.stamp[0], data)):x}"

    @functools.cached_property
    def stamp(self) -> str:
        ref = self.ref
        if not ref:
            return "none"
        if self.agent.appends:
            return f"{ref.stamp[MODIFIED]}-{ref.stamp[SIZE]}-{self.ending(ref, ref.stamp[SIZE])}"
        return f"{digest_of((ref.location, ref.stamp)):x}"

    def added(self, seen: str, after: int) -> list[Json] | None:
        """The events past that one since that stamp. None if earlier ones may have changed too."""
        ref = self.ref
        if seen == self.stamp:
            return []
        known = re.fullmatch(r"\w+-(\d{1,15})-(\w+)", seen)
        if not ref or not known or not self.agent.appends or not after:
            return None
        if int(known[1]) >= ref.stamp[SIZE] or known[2] != self.ending(ref, int(known[1])):
            return None
        return [event for event in self.agent.events(ref, after) if event["offset"] > after]

    def turns(self) -> tuple[list[Json], Matches]:
        """Of a task's conversations, the one that fits the query best."""
        row = self.row
        refs = [self.ref]
        if row.kind == "task" and self.query:
            refs = [*Carry(row).refs(Carry(row).task)]
        found = []
        for ref in filter(None, refs):
            events = list(AGENTS[ref.agent].events(ref))
            found.append((events, Search.places(events, self.query, row.name)))
        return min(found, key=lambda each: each[1].rank, default=([], Matches([], [])))

    def page(self, first: int | None, before: int | None, most: int) -> Json:
        """From an offset on, or before one; else around the best match, or the last turns."""
        every, matches = self.turns()
        offsets = sorted({event["offset"] for event in every})
        shown = [at for at in offsets if before is None or at < before][-most:]
        if first is not None:
            shown = [at for at in offsets if at >= first][:most]
        elif matches.best is not None and before is None:
            shown = offsets[max(offsets.index(matches.best) - 10, 0) :][:most]
        return {
            "events": [each for each in every if shown and shown[0] <= each["offset"] <= shown[-1]],
            "start": shown[0] if shown and shown[0] != offsets[0] else 0,
            "next": next((at for at in offsets if shown and at > shown[-1]), None),
            "matches": matches.offsets,
            "best": matches.best,
            "terms": matches.terms,
        }


class Request:
    """An authorised request to the API."""

    DIFF_LIMIT = 2 * MB
    PAGE_BYTES = 128 * KB  # of a log in one answer
    PAGE_EVENTS = 200  # of a conversation
    STATUSES: ClassVar[dict[str, int]] = {
        "missing": 404,
        "far": 404,
        "busy": 409,
        "conflict": 409,
        "running": 409,
        "lost": 409,
        "overloaded": 503,
    }

    def __init__(self, store: Store, query: dict[str, str]) -> None:
        self.store = store
        self.query = query
        self.name = ""  # the `:id` of the route
        self.body: Json = {}
        self.said: list[str] = []

    def answer(
        self, method: str, path: str, data: bytes, gates: dict[str, Gate]
    ) -> tuple[int, Any]:
        """The status and the JSON."""
        parts = path.split("/")
        self.name = "".join(parts[3:4])
        pattern = "/".join([*parts[:3], ":id", *parts[4:]]) if self.name else path.rstrip("/")
        handler = ROUTES.get(f"{method} {pattern}")
        if not handler:
            return 404, {"error": f"no route {method} {path}"}
        try:
            body = json.loads(data or b"{}")
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, dict):
            return 400, {"error": "the body should be a JSON object"}
        self.body = body
        gate = gates.get("search" if "content" in self.query else parts[2])
        try:
            Project.recover_all(self.store.root, notice)
            with gate.passed() if gate else contextlib.nullcontext():
                return 201 if handler is Request.create else 200, handler(self)
        except OrcError as error:
            facts = {"error": str(error), "kind": error.kind}
            if error.field:
                facts["field"] = error.field
            return self.STATUSES.get(error.kind, 400), facts
        except OSError as error:
            return 500, {"error": explain(error)}
        finally:
            gc.collect()  # a library refers to itself, and holds the index open until it goes

    @functools.cached_property
    def task(self) -> str:
        row = Library(self.store.root).find_task(self.name)
        if row.project != self.store.root:
            raise self.store.missing(self.name)
        return row.id

    @property
    def project(self) -> Project:
        """Its notices go into the task's log."""
        return Project(self.store, lambda text: Project(self.store).note(self.task, text))

    def number(self, key: str, default: int) -> int:
        return int(As.option(key, As.offset, self.query.get(key, default)))

    def flag(self, key: str) -> bool:
        return As.option(key, As.flag, self.body.get(key) or self.query.get(key) or False)

    def find_row(self) -> tuple[Library, Session]:
        """`in` is its folder or its project, since an id may be in two."""
        library = Library(self.store.root)
        home = self.query.get("in")
        return library, library.find(f"{home}:{self.name}" if home else self.name, far_tasks=True)

    @route("GET /api/project")
    def about(self) -> Json:
        root = self.store.root
        defaults = {}
        with contextlib.suppress(OrcError):  # creating a task says what is wrong
            typed = As.option("directory", As.path, self.query.get("directory", "."))
            defaults = Project.defaults(real_path(os.path.join(root, os.path.expanduser(typed))))
        return {
            "root": root,
            "orc": orc_line(),
            "cd": shell_line(["cd", root]),
            "dispatching": bool(self.store.server().get("dispatch")),
            "agents": {agent.name: agent.label for agent in AGENTS},
            "installed": [agent.name for agent in AGENTS if find_program(agent.program())],
            "usual_agent": AGENTS.usual().name,
            "most_hits": Search.LIVE_HITS,
            "weights": PHASES,
            "defaults": defaults,
        }

    @route("GET /api/tasks")
    def tasks(self) -> list[Json]:
        return list(map(self.project.describe, self.store.tasks()))

    @route("GET /api/tasks/:id")
    def described(self) -> Json:
        return self.project.describe(self.store.load(self.task))

    @route("POST /api/tasks")
    def create(self) -> Json:
        should_run = self.flag("run")
        should_queue = self.flag("queue")
        spec = self.body.get("spec") or self.body.get("spec_files")
        directory = self.body.get("directory") or self.body.get("dir")
        project, task = self.project.create(
            self.store.root, {**self.body, "spec": spec, "directory": directory}
        )
        request = Request(project.store, self.query)
        request.name = task.id
        if should_queue:
            request.queue()
        elif should_run:
            request.resume()
        if project.store.root == self.store.root:
            return request.described()
        return {**request.described(), "project": project.store.root}

    @route("POST /api/tasks/:id/run", "POST /api/tasks/:id/resume")
    def resume(self) -> Json:
        """Returns once the task has its runner. A takeover, which has to wait, goes on behind."""
        import threading

        store = self.store
        name = self.task
        body = self.body
        keys = ("message", "allow", "budget", "agent")
        options = {key: body.get(key) for key in keys if body.get(key) != ""}
        options["verify"] = body.get("verify")
        options["no_worktree"] = self.flag("no_worktree")
        as_answer = As.choice(("fresh", "rewind", "ask"))
        if_lost = As.option("if_lost", as_answer, body.get("if_lost") or "fresh")

        def take_over() -> None:
            try:
                Project(store).start(name, options, if_lost, Lease.TAKEOVER_SECONDS)
            except (OSError, OrcError) as error:
                with contextlib.suppress(OSError):
                    store.log(name, "error", f"The takeover failed: {explain(error)}")

        if self.flag("force") and store.has_runner(name):
            self.project.check_takeover(name, options)
            threading.Thread(target=take_over, name="takeover").start()
        else:
            Project(store).start(name, options, if_lost)
        return self.described()

    @route("POST /api/tasks/:id/queue")
    def queue(self) -> Json:
        task = self.project.enqueue(self.task, self.body.get("message") or None)
        return self.project.describe(task)

    @route("POST /api/queue")
    def dispatch(self) -> Json:
        self.store.create()
        return {"pid": self.project.dispatch()}

    @route("POST /api/tasks/:id/hide")
    def hide(self) -> Json:
        Carry(Library(self.store.root).find_task(self.task)).hide()
        return {"hidden": True}

    @route("POST /api/tasks/:id/pause")
    def pause(self) -> Json:
        seconds = 0 if self.flag("force") else Lease.PAUSE_SECONDS
        task = self.project.pause(self.task, seconds)
        return {
            "status": task.status,
            "session_id": task.session_id,
            "paused_at": task.paused_at,
            "can_resume": task.status != "completed",
        }

    @route("GET /api/tasks/:id/session")
    def session(self) -> Json:
        return self.project.describe_session(self.store.load(self.task))

    @route("GET /api/tasks/:id/events")
    def events(self) -> Json:
        """The last events, or those just before an offset."""
        store = self.store
        name = self.task
        end = min(self.number("before", 2**50), store.log_size(name))
        start = 0
        if end > self.PAGE_BYTES:
            with Lines(store.path(name, "events.jsonl")) as lines:
                start = lines.line_start(end - self.PAGE_BYTES)
        events, end = store.events(name, start, end)
        return {"events": events, "start": start, "end": end}

    @route("GET /api/tasks/:id/diff")
    def diff(self) -> Json:
        workspace = Workspace(self.store.load(self.task))
        changes = workspace.changes()
        diff = workspace.diff(changes, "--patch")
        return {
            "diff": diff[: self.DIFF_LIMIT],
            "truncated": len(diff) > self.DIFF_LIMIT,
            "files": workspace.diff_files(changes, diff[: self.DIFF_LIMIT]),
            "merged": bool(changes and changes.merged),
        }

    @route("POST /api/tasks/:id/rewind")
    def rewind(self) -> Json:
        wanted = self.body.get("checkpoint")
        shown = []

        def proceed(foreign: bool, reset: Reset) -> bool:
            shown.append(reset.present)
            if self.body.get("expect") not in (None, reset.present):
                raise OrcError("files have changed since the preview. Look at it again.", "busy")
            return not self.flag("dry_run")

        if wanted is not None:
            wanted = As.option("checkpoint", As.text, wanted)
        with self.project.lease(self.task):
            done = FileActions(self.store, self.said.append).rewind(
                self.store.load(self.task), wanted, proceed
            )
        return {
            "message": "\n".join([*self.said, done.message]).strip(),
            "expect": shown[0],
            "undo": done.undo,
        }

    @route("POST /api/tasks/:id/merge")
    def merge(self) -> Json:
        if self.flag("dry_run"):
            text, expect = self.project.files.merge_preview(self.task)
            return {"message": text, "expect": expect, "undo": None}
        options: Json = {"hooks": not self.flag("no_verify"), "force": self.flag("force")}
        if self.body.get("message"):
            options["message"] = As.message("message", self.body["message"])
        if self.body.get("expect"):
            options["expect"] = As.option("expect", As.commit, self.body["expect"])
        if self.flag("resolve"):
            done = self.project.resolve(self.task, options)
        else:
            done = self.project.files.merge(self.task, **options)
        return {"message": done.message, "undo": done.undo}

    @route("DELETE /api/tasks/:id")
    def remove(self) -> Json:
        done = self.project.files.remove(self.task, self.flag("force"), lambda text: False)
        return {"message": done.message, "undo": done.undo}

    def undo(self, subject: str | None, entry: Any) -> Json:
        changed = []

        def proceed(foreign: bool) -> bool:
            changed.append(foreign)
            if foreign and not self.flag("dry_run") and not self.flag("force"):
                raise OrcError(
                    "\n".join([*self.said, "Some of that changed since, so it needs `force`."]),
                    "busy",
                )
            return not self.flag("dry_run")

        if entry is not None:
            entry = As.option("entry", As.text, entry)
        Undo(self.store, self.said.append).undo(subject, entry, proceed)
        return {"message": "\n".join(self.said), "needs_force": any(changed)}

    @route("GET /api/undo")
    def undoable(self) -> list[Json]:
        history = Undo(self.store)
        return list(map(history.describe, history.entries()))

    @route("POST /api/undo/:id")
    def undo_entry(self) -> Json:
        return self.undo(None, self.name)

    @route("POST /api/tasks/:id/undo")
    def undo_task(self) -> Json:
        return self.undo(task_name(self.name) or self.task, self.body.get("entry"))

    @route("POST /api/sessions/:id/undo")
    def undo_repair(self) -> Json:
        return self.undo(self.find_row()[1].session_id or "", self.body.get("entry"))

    @route("GET /api/sessions")
    def sessions(self) -> list[Json]:
        only = Filter.typed(*map(self.query.get, Filter.FIELDS))
        query = self.query.get("q", "")
        library = Library(self.store.root, self.flag("all"), only)
        rows = []
        if not self.flag("content"):
            rows = Session.named_by(library.rows(), query)
        elif query.strip():
            rows = Search.apart(library, query, self.flag("fuzzy"))
        return [row.to_json() for row in rows]

    @route("POST /api/check")
    def check_in_passing(self) -> list[Json]:
        library = Library(self.store.root)
        rows = []
        for name in As.option("ids", As.several(As.text), self.body.get("ids") or [])[:50]:
            with contextlib.suppress(OrcError):  # it has gone since
                rows.append(library.find(name, far_tasks=True))
        library.check_in_passing(rows)
        return [row.to_json() for row in rows]

    @route("GET /api/sessions/:id")
    def conversation(self) -> Json:
        """A row, its commands, and a page of turns; or with `seen`, what is new since that."""
        library, row = self.find_row()
        reader = Reader(row, self.query.get("q", ""))
        facts = {
            "session": row.to_json(),
            "pid": {**library.perhaps_live, **library.live}.get(row.session_id or ""),
            "stamp": reader.stamp,
            **reader.commands(self.store.root),
        }
        if "seen" in self.query:
            return {**facts, "added": reader.added(self.query["seen"], self.number("after", 0))}
        first = None
        if "from" in self.query:
            first = self.number("from", 0)
        before = None
        if "before" in self.query:
            before = self.number("before", 0)
        most = min(max(self.number("count", 0), self.PAGE_EVENTS), 25 * self.PAGE_EVENTS)
        return {**facts, **reader.page(first, before, most)}

    @route("GET /api/sessions/:id/check")
    def check(self) -> Json:
        library, row = self.find_row()
        latest = Undo(self.store).entries(row.session_id or "")[:1]
        entry = next((each.id for each in latest if each.operation == "repair"), None)
        return {**library.check([row])[0].to_json(), "can_undo": bool(entry), "undo": entry}

    @route("POST /api/sessions/:id/repair")
    def repair(self) -> Json:
        carry = Carry(self.find_row()[1])
        done = carry.mend(self.flag("force"), self.store.root, self.flag("dry_run"))
        return {**self.check(), "message": done.message, "undo": done.undo}

    @route("GET /api/sessions/:id/export")
    def export(self) -> Json:
        import base64
        import io

        row = self.find_row()[1]
        archive = io.BytesIO()
        Carry(row, self.said.append).export(None if self.flag("dry_run") else archive)
        if archive.tell() > 200 * MB:
            raise OrcError(f"it is too large for a browser. Run: {orc_line('export', row.id)}")
        data = base64.b64encode(archive.getvalue()).decode()
        name = row.id + Archive.ENDING
        return {
            "name": name,
            "base64": data,
            "message": "\n".join(self.said),
            "command": f"orc import {name}",
        }

    @route("GET /api/status")
    def status(self) -> Json:
        """`rows` is null if nothing has changed since the answer whose `stamp` is `seen`."""
        status = Status(self.store.root, for_screen=self.flag("all"))
        answer: Json = {"stamp": status.stamp, "rows": None}
        if answer["stamp"] != self.query.get("seen"):
            answer["rows"] = [each.to_json() for each in status.standings()]
            if self.flag("all"):
                answer["undoable"] = status.undoable()
        status.keep_up(60)
        return {**answer, "problems": status.problems}

    @route("POST /api/jump")
    def jump(self) -> Json:
        pid = As.option("pid", As.positive, self.body.get("pid"))
        for each in Status(self.store.root).standings():
            if each.pid == pid:
                jump = Pane.reach(pid, each.row, from_afar=True)
                return {"message": jump.message, "is_shown": jump.is_shown}
        raise OrcError(f"the client with pid {pid} has ended.", "missing")


# Sockets ##########################################################################################


class Frames:
    """The frames of a WebSocket."""

    TEXT = 1
    CLOSE = 8
    PING = 9
    PONG = 10
    LIMIT = 4 * KB  # a page sends us nothing but pings and goodbyes

    @staticmethod
    def packed(opcode: int, payload: bytes) -> bytes:
        size = len(payload)
        if size < 126:
            return bytes([0x80 | opcode, size]) + payload
        marker, digits = (126, 2) if size < 2**16 else (127, 8)
        return bytes([0x80 | opcode, marker]) + size.to_bytes(digits, "big") + payload

    @staticmethod
    def take(buffer: bytearray) -> tuple[int, bytes] | None:
        """Remove a client's first frame, if all of it is there.

        ValueError if it breaks the rules.
        """
        if len(buffer) < 2:
            return None
        size = buffer[1] & 0x7F
        digits = {126: 2, 127: 8}.get(buffer[1] & 0x7F, 0)
        if len(buffer) < 2 + digits:
            return None
        size = int.from_bytes(buffer[2 : 2 + digits], "big") if digits else size
        if not buffer[1] & 0x80 or size > Frames.LIMIT:
            raise ValueError("unmasked, or too long")
        start = 6 + digits
        if len(buffer) < start + size:
            return None
        opcode = buffer[0] & 0x0F
        mask = buffer[start - 4 : start]
        payload = bytes(byte ^ mask[at % 4] for at, byte in enumerate(buffer[start : start + size]))
        del buffer[: start + size]
        return opcode, payload

    @staticmethod
    def answer(connection: socket.socket, received: bytearray) -> bool:
        """Read what has arrived. False once the peer has left, or has broken the rules."""
        data = connection.recv(4 * KB)
        received += data
        try:
            for opcode, payload in iter(functools.partial(Frames.take, received), None):
                if opcode in (Frames.CLOSE, Frames.PING):
                    connection.sendall(
                        Frames.packed(
                            Frames.CLOSE if opcode == Frames.CLOSE else Frames.PONG, payload[:125]
                        )
                    )
                if opcode == Frames.CLOSE:
                    return False
        except ValueError:
            return False
        return bool(data)


class Hub:
    """Watches the store for all pages at once, and wakes each one's thread on a change."""

    def __init__(self, store: Store) -> None:
        import threading

        self.store = store
        self.watcher = Watcher(store)
        self.lock = threading.Lock()
        self.listeners: set[int] = set()  # a pipe to each
        # Each task's message and its log's size. Replaced whole, so readers need no lock.
        self.messages: dict[str, bytes] = {}
        self.sizes: dict[str, int] = {}
        self.warm: dict[str, float] = {}  # whose logs may be growing, and until when
        self.surroundings: dict[str, tuple[bool, bool, bool, int | None]] = {}
        self.last_use = time.monotonic()

    def changed_outside(self, everything: bool, is_watched: bool) -> set[str]:
        """Those whose folder or files have changed, or that were asked to stop. No state tells."""
        changed = set()
        for name, task in self.watcher.tasks.items():
            if everything or task.status == "running":
                pausing = task.status == "running" and os.path.exists(self.store.path(name, "stop"))
                files = None
                if is_watched and Status.state_of(task) == "review":
                    files = Status.files_stamp(task.directory)
                has_git = os.path.exists(f"{task.directory}/.git")
                facts = pausing, has_git, os.path.isdir(task.directory), files
                if self.surroundings.get(name) != facts:
                    self.surroundings[name] = facts
                    changed.add(name)
        return changed

    def poll(self, *, thorough: bool = False) -> None:
        with self.lock:
            now = time.monotonic()
            scan = self.watcher.next_scan
            changed = self.watcher.poll(thorough=thorough)
            tasks = self.watcher.tasks
            everything = bool(changed) or scan != self.watcher.next_scan
            changed |= self.changed_outside(everything, thorough or bool(self.listeners))
            if changed:
                messages = {n: m for n, m in self.messages.items() if n not in changed}
                for name in changed & set(self.watcher.errors):
                    error = {
                        "type": "unreadable",
                        "task_id": name,
                        "error": self.watcher.errors[name],
                    }
                    messages[name] = json.dumps(error).encode()
                for name in changed & set(tasks):
                    task = Project(self.store).describe(tasks[name])
                    news = {"type": "task", "task_id": name, "status": task["status"], "task": task}
                    messages[name] = json.dumps(
                        {**news, "pausing": self.surroundings[name][0]}
                    ).encode()
                    self.warm[name] = now + (float("inf") if task["status"] == "running" else 1)
                self.messages = messages
            self.warm = {n: until for n, until in self.warm.items() if until > now and n in tasks}
            names = self.warm if scan == self.watcher.next_scan else tasks
            sizes = {name: self.store.log_size(name) for name in names}
            if changed or any(self.sizes.get(name) != size for name, size in sizes.items()):
                self.sizes = {**self.sizes, **sizes}
                for pipe in self.listeners:
                    with contextlib.suppress(BlockingIOError):
                        os.write(pipe, b"!")

    @contextlib.contextmanager
    def listening(self) -> Iterator[int]:
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        try:
            with self.lock:
                self.listeners.add(writing)
            yield reading
        finally:
            with self.lock:
                self.listeners.discard(writing)
            os.close(reading)
            os.close(writing)
            self.last_use = time.monotonic()


class Feed:
    """What one WebSocket has yet to be sent. It reads the logs itself, so nothing piles up."""

    def __init__(self, hub: Hub, only: str | None, after: int | None, lines: bool) -> None:
        hub.poll(thorough=True)
        self.hub = hub
        self.only = only
        self.lines = lines
        self.sent: dict[str, bytes] = {}
        self.offsets = dict(hub.sizes)
        if only and after is not None:
            self.offsets[only] = min(after, hub.sizes.get(only, 0))

    def news(self) -> list[bytes]:
        messages = self.hub.messages
        sizes = self.hub.sizes
        found = []
        if messages is not self.sent:
            found += [text for name, text in messages.items() if self.sent.get(name) is not text]
            gone = (name for name in self.sent if name not in messages)
            found += [json.dumps({"type": "removed", "task_id": name}).encode() for name in gone]
            self.sent = messages
        followed = [self.only] if self.only else list(sizes)
        for name in followed if self.lines else ():
            start = self.offsets.get(name, 0)
            if sizes.get(name, 0) > start:
                events, self.offsets[name] = self.hub.store.events(name, start)
                wrapped = ({"type": "event", "task_id": name, "event": each} for each in events)
                found += [json.dumps(each).encode() for each in wrapped]
        return found

    def pump(self, connection: socket.socket) -> None:
        import selectors

        received = bytearray()
        with self.hub.listening() as bell, selectors.DefaultSelector() as waiting:
            waiting.register(bell, selectors.EVENT_READ)
            waiting.register(connection, selectors.EVENT_READ)
            news = [*self.news(), b'{"type": "ready"}']
            while True:
                if news:
                    connection.sendall(b"".join(Frames.packed(Frames.TEXT, text) for text in news))
                ready = [key.fileobj for key, _ in waiting.select(0 if news else 20)]
                if bell in ready:
                    os.read(bell, 4 * KB)
                if connection in ready and not Frames.answer(connection, received):
                    return
                if not ready and not news:
                    connection.sendall(Frames.packed(Frames.PING, b""))  # finds a peer that is gone
                news = self.news()


# Server ###########################################################################################


class Exchange:
    """One HTTP request: who may ask, and what they get. `handler` is http.server's."""

    BODY_LIMIT = 1_000_000
    SOCKET_ROUTE = "/api/events"
    SECURITY_HEADERS: ClassVar[dict[str, str]] = {
        "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self';"
        " img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none';"
        " frame-ancestors 'none'",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-store",
    }
    ASSETS: ClassVar[dict[str, tuple[str, str]]] = {
        "/app.css": ("text/css", CSS),
        "/app.js": ("text/javascript", JAVASCRIPT),
        "/icon.svg": ("image/svg+xml", ICON),
    }

    def __init__(self, handler: Any, server: Server) -> None:
        import urllib.parse

        self.handler = handler
        self.server = server
        self.hub = server.hub
        self.token = server.token
        self.gates = server.gates
        path, _, query = handler.path.partition("?")
        self.path = urllib.parse.unquote(path)
        self.query = dict(urllib.parse.parse_qsl(query))
        self.header: Callable[[str], str | None] = handler.headers.get

    @staticmethod
    def is_local(host: str, origin: str | None) -> bool:
        """Any port will do, since `ssh -L` changes it. A foreign name is DNS rebinding."""
        local = re.fullmatch(r"(?ai)(localhost|127\.0\.0\.1|\[::1\])(:\d{1,5})?", host)
        return bool(local) and (origin is None or origin.lower() == f"http://{host.lower()}")

    def send(self, status: int, kind: str, text: str) -> None:
        data = text.encode()
        headers = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(data))}
        self.send_head(status, {**headers, **self.SECURITY_HEADERS, "Connection": "close"})
        if self.handler.command != "HEAD":
            self.handler.connection.sendall(data)

    def send_head(self, status: int, headers: dict[str, str]) -> None:
        self.handler.send_response_only(status)
        for name, value in headers.items():
            self.handler.send_header(name, value)
        self.handler.end_headers()
        self.handler.close_connection = True

    def refuse(self, status: int, text: str, **facts: str) -> None:
        import socket

        self.send(status, "application/json", json.dumps({"error": text, **facts}))
        # Closing over unread bytes resets the connection, and the client would lose the answer.
        connection = self.handler.connection
        deadline = time.monotonic() + 2
        connection.shutdown(socket.SHUT_WR)
        connection.settimeout(1)
        while time.monotonic() < deadline and connection.recv(256 * KB):
            pass

    def is_authorised(self) -> bool:
        import hmac

        scheme, _, given = (self.header("Authorization") or "").partition(" ")
        if scheme.lower() != "bearer":  # a browser cannot put a header on a WebSocket
            given = self.query.get("token", "") if self.path == self.SOCKET_ROUTE else ""
        return hmac.compare_digest(given.strip().encode(errors="replace"), self.token.encode())

    def respond(self) -> None:
        method = self.handler.command
        length = self.header("Content-Length") or "0"
        if not self.is_local(self.header("Host") or "", self.header("Origin")):
            return self.refuse(403, "only a page of this server, on localhost, may use it")
        self.hub.last_use = time.monotonic()
        if not is_within(self.path, "/api"):
            page = re.fullmatch(r"/|/(?:tasks|sessions)(?:/[\w-]+)?/?", self.path)
            asset = ("text/html", HTML) if page else self.ASSETS.get(self.path)
            if not asset and method == "GET" and "text/html" in (self.header("Accept") or ""):
                return self.send(404, "text/html", HTML)  # which says so in words
            if not asset or method not in ("GET", "HEAD"):
                return self.refuse(404, "no such page")
            return self.send(200, *asset)
        if not self.is_authorised():
            return self.refuse(401, "this needs the token. Open the link that `orc serve` prints.")
        if not re.fullmatch(r"[0-9]{1,18}", length) or self.header("Transfer-Encoding"):
            return self.refuse(400, "a body needs a Content-Length")
        if int(length) > self.BODY_LIMIT:
            return self.refuse(413, "the body is over the limit of 1 MB")
        meant = self.query.get("project")
        root = self.hub.store.root
        if meant is not None and meant != os.fsencode(root).decode(errors="replace"):
            return self.refuse(409, f"this server is for {root}, not for {meant}.", kind="project")
        try:
            self.hub = self.server.hub_of(self.query.get("of", root))
        except (OSError, OrcError) as error:
            return self.refuse(404, explain(error))
        if self.path == self.SOCKET_ROUTE:
            return self.upgrade()
        data = self.handler.rfile.read(int(length))
        status, value = Request(self.hub.store, self.query).answer(
            method, self.path, data, self.gates
        )
        return self.send(status, "application/json", json.dumps(value))

    def upgrade(self) -> None:
        import base64
        import hashlib

        key = self.header("Sec-WebSocket-Key")
        request = Request(self.hub.store, self.query)
        if not key or (self.header("Upgrade") or "").lower() != "websocket":
            return self.refuse(400, "this route is a WebSocket")
        try:
            request.name = self.query.get("task", "")
            only = request.task if "task" in self.query else None
            after = request.number("after", 0) if "after" in self.query else None
            feed = Feed(self.hub, only, after, lines=not request.flag("quiet"))
        except OrcError as error:
            return self.refuse(Request.STATUSES.get(error.kind, 400), str(error))
        digest = hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest()
        accept = {"Sec-WebSocket-Accept": base64.b64encode(digest).decode()}
        self.send_head(101, {"Upgrade": "websocket", "Connection": "Upgrade", **accept})
        return feed.pump(self.handler.connection)


class Server:
    """A project's web server."""

    IDLE_SECONDS = 600  # until a server that nobody asked for leaves
    MOST_CONNECTIONS = 200

    def __init__(self, store: Store) -> None:
        self.store = store

    @staticmethod
    def default_port() -> int:
        return int(As.option("ORC_PORT", As.port, os.environ.get("ORC_PORT") or 8080))

    @staticmethod
    def access_token() -> str:
        chosen = os.environ.get("ORC_TOKEN")
        if chosen:
            return As.option(
                "ORC_TOKEN",
                lambda text: As.matching(text, r"[!-~]{1,256}", "printable ASCII"),
                chosen,
            )
        path = f"{data_folder()}/token"
        make_private_folder(data_folder())
        with locked(f"{data_folder()}/marks.lock"):
            if not os.path.exists(path) or not read_text(path, KB).strip():
                write_atomic(path, os.urandom(16).hex().encode() + b"\n")
        return read_text(path, KB).strip()

    @staticmethod
    def link(server: Json, path: str = "/") -> str:
        import urllib.parse

        token = urllib.parse.quote(server["token"], "")
        return f"http://localhost:{server['port']}{path}#token={token}"

    def stop(self) -> bool:
        server = self.store.server()
        if server:
            send_signal(server["pid"], "SIGTERM")
            if not wait_until(lambda: self.store.server().get("pid") != server["pid"], 10):
                raise OrcError(f"the server (pid {server['pid']}) does not stop. End it by hand.")
        return bool(server)

    def monitor_link(self, name: str, *, start: bool) -> str | None:
        """The task's page. With `start`, a server is started if the project has none."""
        server: Json | None = self.store.server()
        if not server and start and os.environ.get("ORC_WEB") != "0":
            with contextlib.suppress(OSError):
                self.store.create()
                pid = spawn_self(
                    ["_server", self.store.root], "/", f"{self.store.folder}/server.log"
                )
                wait_until(lambda: self.store.server() or not processes().start(pid), 5)
                server = self.store.server()
        if server:
            return self.link(server, f"/tasks/{name}")
        return None

    def hub_of(self, root: str) -> Hub:
        """The first screen has the tasks of all projects, so it serves those too."""
        if root not in self.hubs and (
            root not in Marks.table("projects") or not os.path.isdir(root)
        ):
            raise OrcError(f"orc knows of no tasks in {one_line(root)}.", "missing")
        return self.hubs.get(root) or self.hubs.setdefault(root, Hub(Store(root)))

    def listen(self, port: int | None) -> Any:
        """On loopback. Only a port given by flag is insisted on."""
        import http.server
        import resource
        import socket
        import socketserver
        import threading

        owner = self
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        most = min(self.MOST_CONNECTIONS, files // 5) if files > 0 else self.MOST_CONNECTIONS
        places = threading.Semaphore(most)  # a WebSocket takes four descriptors

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            timeout = 15
            disable_nagle_algorithm = True

            def respond(self) -> None:
                Exchange(self, owner).respond()

            do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = respond  # noqa: N815

            def handle(self) -> None:
                with contextlib.suppress(OSError):  # the client went away
                    super().handle()

            def log_message(self, *details: Any, **named: Any) -> None:
                """A request's line may hold the token."""

        class Listener(socketserver.ThreadingTCPServer):  # HTTPServer would look up our name in DNS
            allow_reuse_address = True
            daemon_threads = True
            request_queue_size = 1024

            def verify_request(self, request: Any, client_address: Any) -> bool:
                return places.acquire(blocking=False) or owner.turn_away(request)

            def process_request_thread(self, request: Any, client_address: Any) -> None:
                try:
                    super().process_request_thread(request, client_address)
                finally:
                    places.release()

        first = self.default_port() if port is None else port
        for number in range(first, min(first + 100, 65536) if port is None else first + 1):
            try:
                # `localhost` may be ::1 too, and macOS lets us bind beside a listener on all
                # addresses.
                socket.create_connection(("localhost", number), 1).close()
            except OSError:
                with contextlib.suppress(OSError):
                    return Listener(("127.0.0.1", number), Handler)
        raise OrcError(
            f"cannot listen on port {first}: it is taken or reserved. Give another --port."
        )

    def turn_away(self, connection: socket.socket) -> bool:
        """With no thread of its own. It stays open a while, or its client could lose the answer."""
        body = json.dumps(
            {
                "error": "the server has too many connections. Try again in a moment.",
                "kind": "overloaded",
            }
        )
        head = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close"
        with contextlib.suppress(OSError):
            connection.setblocking(False)
            connection.send(f"HTTP/1.1 503 Service Unavailable\r\n{head}\r\n\r\n{body}".encode())
            self.turned_away.append(connection.dup())
        while len(self.turned_away) > 16:
            with contextlib.suppress(OSError), self.turned_away.pop(0) as oldest:
                oldest.recv(256 * KB)
        return False

    def serve(
        self, port: int | None, announce: Callable[[str, bool], None], *, dispatch: bool
    ) -> None:
        """Until a signal. One that does not dispatch was not asked for, and leaves when idle."""
        import threading

        store = self.store
        store.create()
        self.token = self.access_token()
        other = store.server()
        if dispatch and other and not other["dispatch"]:
            self.stop()
            port = other["port"] if port is None else port  # its open pages reconnect to us
        lease = wait_until(lambda: store.server() or try_lock(f"{store.folder}/server.lease"), 5)
        if not isinstance(lease, int):
            if not lease:
                raise OrcError("another server is starting for this project. Try again.", "busy")
            if port and port != lease["port"]:
                advice = f"Stop it first: {orc_line('serve', '--stop')}"
                raise OrcError(f"this project is already served on port {lease['port']}. {advice}")
            announce(self.link(lease), False)
            return
        gc.freeze()  # so that collecting after each request is quick
        label_lock(lease)  # wipes the last server's label
        hub = Hub(store)
        stopped = []
        self.hub = hub
        self.hubs = {store.root: hub}
        self.turned_away: list[socket.socket] = []
        # A search is a process of its own, and a look at the sessions may be a large one.
        self.gates = {"search": Gate(2, 8), "sessions": Gate(4, 32), "status": Gate(2, 32)}
        self.gates["check"] = self.gates["sessions"]
        with self.listen(port) as server, handling_signals(lambda: stopped.append(True)):
            label = {"port": server.server_address[1], "token": self.token, "dispatch": dispatch}
            threading.Thread(target=server.serve_forever, daemon=True).start()
            if dispatch:
                threading.Thread(target=self.dispatch_for_ever, daemon=True).start()
            label_lock(lease, pid=os.getpid(), **label)
            announce(self.link(label), True)
            while not stopped and os.path.isdir(store.folder):
                heard = [each for each in list(self.hubs.values()) if each.listeners]
                for each in {hub, *heard}:
                    with contextlib.suppress(OSError):
                        each.poll()
                if heard or hub.warm:
                    hub.last_use = time.monotonic()
                elif not dispatch and time.monotonic() > hub.last_use + self.IDLE_SECONDS:
                    break
                watched = 0.02 if any(each.warm for each in heard) else 0.05
                time.sleep(watched if heard else 0.2)
            server.shutdown()
        os.close(lease)
        for thread in threading.enumerate():
            if thread.name == "takeover":  # it outlasts `serve --stop`
                thread.join()

    def dispatch_for_ever(self) -> None:
        dispatcher = Dispatcher(self.store, parallel=2)
        while True:
            with contextlib.suppress(OSError, OrcError):  # a full disk may be put right meanwhile
                dispatcher.step()
            time.sleep(0.25)


# ==== The Commands room ===========================================================================

# Flags ############################################################################################

DONE = 0
FAILED = 1
BAD_USAGE = 2
STOPPED_SHORT = 3
CANCELLED = 130
if TYPE_CHECKING:
    Argument = tuple[tuple[str, ...], Json]
    Run = TypeVar("Run", bound=Callable[..., int])


class Command(Record):
    run: Callable[..., int]  # it takes its arguments by name
    group: str  # of the overview
    help: str
    arguments: Sequence[Argument]
    exclusive: Sequence[str]  # flags of which only one may be given

    def switched(self, words: list[str]) -> Json | None:
        """Its arguments, if the words are just switches.

        Loading argparse takes a tenth of a listing.
        """
        given: Json = {}
        left = set(words)
        for names, details in self.arguments:
            name = details.get("dest") or names[-1].lstrip("-").replace("-", "_")
            if details.get("action") == "store_true":
                given[name] = not left.isdisjoint(names)
                left -= set(names)
            elif names[0].startswith("-") or details.get("nargs") in ("?", "*"):
                given[name] = [] if details.get("nargs") == "*" else details.get("default")
            else:
                return None
        if left or len(set(words).intersection(self.exclusive)) > 1:
            return None
        return given


COMMANDS: dict[str, Command] = {}
GROUPS = {
    "daily": "Every day",
    "conversations": "Read, keep, mend and carry conversations",
    "tasks": "Steer a task",
    "files": "A task's files",
    "queue": "The queue and the page",
    "set-up": "Set-up",
}


def command(
    name: str, group: str, text: str, *arguments: Argument, exclusive: Sequence[str] = ()
) -> Callable[[Run], Run]:
    def register(function: Run) -> Run:
        COMMANDS[name] = Command(function, group, text, arguments, exclusive)
        return function

    return register


def option(names: str, text: str, value: str = "", **more: Any) -> Argument:
    """A switch, or with `value` (its name in the help) an option or a positional argument."""
    kind = {"metavar": value} if value else {"action": "store_true"}
    return tuple(names.split()), {"help": text, **kind, **more}


def checked(check: Callable[[Any], T]) -> Callable[[str], T]:
    def convert(text: str) -> T:
        import argparse

        try:
            return check(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"should be {error}") from None

    return convert


TASK = option("name", "a task: TASK-001, task-1 or 1", "ID")
TASKS = option("names", "tasks: TASK-001, task-1 or 1", "ID", nargs="+")
SESSION = option("name", "a task, or a conversation's id or unique prefix", "ID")
QUERY = option("query", "words of the title, folder or branch", "QUERY", nargs="*")
ALL = option("--all", "every project, not only this one", dest="everywhere")
AS_JSON = option("--json", "print JSON", dest="as_json")
FILTER = (
    option("--agent", f"only this agent's: {', '.join(AGENTS.by_name)}", "NAME"),
    option("--since", "last used since then: 2d, 3h, yesterday or a date", "WHEN"),
    option("--until", "last used until then", "WHEN"),
)
LIMIT = option("--limit", "at most this many rows", "N", type=checked(As.count))
DETACH = option("--detach", "run in the background")
ACCEPT = option("--accept", "accept commands that reached the task from elsewhere")
DRY_RUN = option("--dry-run", "say what would change, and change nothing")
ALLOW = option("--allow", "tools to permit, such as 'Bash(npm test:*)'", "TOOLS", action="append")
BUDGET = option("--budget", "stop once this much is spent", "USD", type=checked(As.positive_amount))


def working_folder() -> str:
    try:
        return composed(os.getcwd())
    except FileNotFoundError:  # a worktree deleted under the shell: the very case we are here for
        gone = os.environ.get("PWD", "")
        if os.path.isabs(gone):
            return real_path(gone)
        raise OrcError("the current folder has been deleted. Change to another.") from None


def named_task(text: str) -> tuple[Project, str]:
    library = Library(working_folder())
    row = library.find_task(text)
    return Project.of(library, row, notice), row.id


def named_row(text: str) -> tuple[Library, Session]:
    library = Library(working_folder())
    return library, library.find(text)


def own_project() -> Project:
    return Project(Store.around(working_folder()), notice)


# Task commands ####################################################################################


@command(
    "new",
    "daily",
    "create a task and print its id",
    option("title", "what the agent is to do; - reads it from stdin", "TITLE"),
    option("--spec", "files that describe it; after TITLE", "FILE", nargs="+", action="extend"),
    option("--weight", "trivial, small (default), medium or large", "W"),
    option("--dir", "the folder to work in (default: this one)", "DIR", dest="directory"),
    option("--agent", "who does it; with A,B the next takes over at a usage limit", "NAMES"),
    option("--model", "the first agent's model", "M"),
    option("--permission-mode", "Claude's mode (default: acceptEdits)", "M"),
    ALLOW,
    option("--max-iterations", "for each phase (default: 30)", "N"),
    BUDGET,
    option("--worktree", "work in a git worktree of its own"),
    option("--no-worktree", "not, though `git config orc.worktree` says so"),
    option("--setup", "a command to run in its folder before the first turn", "CMD"),
    option("--verify", "a command that has to pass before it is completed", "CMD"),
    option("--notify", "a command to run when it completes, blocks or fails", "CMD"),
    option("--run", "start it now", dest="starting"),
    option("--queue", "add it to the queue"),
    option("--attach", "open its agent now, and begin at the keyboard"),
    exclusive=("--run", "--queue", "--attach"),
)
def command_new(
    starting: bool, queue: bool, attach: bool, no_worktree: bool, **options: Any
) -> int:
    if options["title"] == "-":
        text = sys.stdin.buffer.read(4 * As.MESSAGE_LIMIT + 4).decode("utf-8-sig", "replace")
        options["title"] = text.replace("\r\n", "\n")
    options["worktree"] = False if no_worktree else options["worktree"] or None
    project, task = own_project().create(working_folder(), options)
    print(task.id, flush=True)
    if project.prefix:
        notice(f"It is filed in {project.store.root}, the repository that it works in.")
    if starting:
        return run_task(project, task.id, {})
    if attach:
        return step_in(project, task.id, None, begins=True)
    if queue:
        task = project.enqueue(task.id)
    if sys.stderr.isatty():
        start = project.next_steps(Workspace(task))[0].command
        notice(f"{'Queued' if queue else 'Created'}. Start it with: {start}", "dim")
    return DONE


def ask_about_lost(task: Task) -> str:
    notice(f"⚠  Session {task.session_id} not found or expired.\n\nOptions:", "warn")
    labels = ("Start fresh from current phase", "Rewind to previous checkpoint", "Cancel")
    return ("fresh", "rewind", "cancel")[choose(labels, 0)]


def offer_repair(row: Session, asking: bool) -> None:
    """Check the one conversation that is about to open."""
    agent = AGENTS[row.agent]
    ref = Library.ref_of(row)
    if not ref or agent.is_dear or row.status == "running":
        return
    report = Report(row.id, agent.check([ref])[ref])
    for finding in (each for each in report.findings if each.effect != "note"):
        verdict = "could not be checked" if finding.effect == "unknown" else "is damaged"
        notice(f"⚠ This conversation {verdict}. {finding.text}", "warn")
    doubtful = report.needs_force
    if report.mendable and asking and can_ask() and not agent.open_in(row.session_id):
        answer = ask(
            f"Repair it first? A backup is made. {'[y/N]' if doubtful else '[Y/n]'} "
        ).lower()
        if answer in ("y", "yes") or not (answer or doubtful):
            Carry(row).repair(doubtful, here=working_folder())
            notice(f"Repaired. Undo it with: {orc_line('undo', row.id)}")
    elif report.mendable:
        notice(f"To repair it: {orc_line('repair', row.id, *['--force'] * doubtful)}")


def offer_task_repair(project: Project, name: str, asking: bool) -> None:
    store = project.store
    offer_repair(Library(store.root).task_row(store, name, store.load(name)), asking)


def run_task(project: Project, name: str, options: Json, asking: bool = True) -> int:
    """Start or resume a task, here or detached."""
    store = project.store
    offer_task_repair(project, name, asking)
    grace = Lease.TAKEOVER_SECONDS if options.get("force") else None
    if grace and store.has_runner(name):
        project.check_takeover(name, options)
        notice(f"Taking {name} over from its runner...")

    def show(text: str, style: str = "", write: Callable[[str, str], None] = say) -> None:
        try:
            if text:
                write(text, style)
        except OSError:  # the pipe or the terminal is closed, and nobody can see it work
            runner.interrupts = runner.interrupts or 1

    def show_event(event: Json) -> None:
        text, style = EventText(event).line(brief=True)
        show(text, style, notice if event["type"] in ("notice", "error") else say)

    def proceed(foreign: bool, reset: Reset) -> bool:
        if reset.changes():
            confirm("Rewind?")
        return True

    with Notification(store) as notification, project.lease(name, grace, Lease.TAKEN_OVER) as lease:
        before = store.load(name)
        if store.is_held_back(name):
            notice(f"{name} was paused before it could begin, and is still {before.status}.")
            return STOPPED_SHORT
        if_lost = ask_about_lost if asking and can_ask() else lambda task: "fresh"
        task = project.begin(lease, options, if_lost, proceed)
        runner = Runner(store, task, show_event)
        runner.announced = task.session_id
        with handling_signals(runner.interrupt):
            if options.get("detach"):
                lease.detach()
            if before.session_id or before.adopt_latest:
                show(f"Resuming {name} from {task.phase} phase...", "bold")
            else:
                show(f"Starting task {name}...", "bold")
            if task.session_id and (task.briefed or "preset_id" in AGENTS.of(task).can):
                show(f"Session ID: {task.session_id}")
            link = Server(store).monitor_link(name, start=sys.stdout.isatty())
            if link:
                show(f"\nMonitor in browser: {link}")
            if options.get("detach"):
                show(
                    f"Running in the background. Follow it with: {project.line('log', name, '-f')}"
                )
                return DONE
            show("Press Ctrl+C to pause (session preserved)", "dim")
            notification.plan(runner.run())
    return report_stop(project, task)


def cost_text(task: Task) -> str:
    if AGENTS.cost_of(task) is not None:
        return f"${task.cost:.4f}"
    if task.cost:
        return f"at least ${task.cost:.4f}"
    return "not reported"


def report_stop(project: Project, task: Task) -> int:
    ring_bell()
    if task.reason == Lease.TAKEN_OVER:
        say(
            f"\n{task.id} was taken over from elsewhere. Follow it: "
            f"{project.line('log', task.id, '-f')}"
        )
        return STOPPED_SHORT
    reason = f": {task.reason}" if task.reason else "."
    if task.status == "failed":
        notice(f"\norc: {task.id} failed{reason}", "bad")
    elif task.status == "completed":
        checked = " Its check passed." if task.verify else ""
        mark, style = ("!", "warn") if task.needs else ("✓", "ok")
        say(f"\n{mark} {task.id} completed.{checked}", style)
    else:
        say(f"\n⏸ {task.id} is {task.status}{reason}", "warn")
    say(f"Cost: {cost_text(task)}")
    say_steps(project.next_steps(Workspace(task)))
    if task.needs:
        say(f"⚠ {Library.denial_warning(task, project.prefix + task.id)}", "warn")
    return {"completed": DONE, "failed": FAILED}.get(task.status, STOPPED_SHORT)


@command(
    "run",
    "tasks",
    "run a task",
    TASK,
    DETACH,
    ACCEPT,
    option("--no-worktree", "run in its folder, though it asked for a worktree"),
)
def command_run(name: str, **options: Any) -> int:
    return run_task(*named_task(name), options)


def run_detached(root: str, name: str, descriptor: str, merge: str) -> int:
    """What `detach` starts. It inherits the lease."""
    store = Store(root)
    with Notification(store) as notification, Lease(store, name, int(descriptor), "runner"):
        notification.plan(Runner(store, store.read(name), lambda event: None).run())
    if json.loads(merge) is not None:
        note = functools.partial(Project(store).note, name)
        try:
            Project(store, note).merge_resolved(name, json.loads(merge))
        except (OSError, OrcError) as error:
            note(explain(error))
    return DONE


@command(
    "pause",
    "tasks",
    "pause a task once its running tool is done",
    TASK,
    option(
        "--timeout",
        "stop it hard after this long (default: 60)",
        "SECONDS",
        type=checked(As.amount),
        default=Lease.PAUSE_SECONDS,
    ),
)
def command_pause(name: str, timeout: float) -> int:
    project, name = named_task(name)
    store = project.store
    store.hold_back(name)
    if store.has_runner(name):
        notice(f"Pausing {name} once its running tool is done. Ctrl+C stops it now.", "dim")
    elif store.load(name).status == "queued":
        notice(f"Taking {name} out of the queue.", "dim")
    try:
        task = project.pause(name, timeout)
    except KeyboardInterrupt:
        task = project.pause(name, 0)
    session = f" Session: {task.session_id}" if task.session_id else ""
    say(f"{name} is {task.status}.{session}")
    say_steps(project.next_steps(Workspace(task)))
    return DONE


def show_row(row: Session, as_json: bool) -> int:
    if as_json:
        print_json(row.to_json())
        return DONE
    say(f"{row.id} - {one_line(row.name)}", "bold")
    say("─" * 32, "dim")
    say_facts(
        ("Agent", AGENTS[row.agent].label),
        ("Problem", row.reason),
        ("Warning", row.warning),
        ("Directory", row.directory),
        ("Worktree", row.worktree),
        ("Branch", row.branch),
        ("Specs", ", ".join(row.specs)),
        ("Begun", local_time(row.created_at)),
        ("Last used", local_time(row.updated_at)),
    )
    say("\nNext:")
    reading = [Step(orc_line("log", row.id), "Read it")] if row.ref else []
    say_steps([Step(orc_line("continue", "--session", row.id), "Resume it"), *reading])
    return DONE


@command("show", "tasks", "show a task, its checkpoints and what to do next", TASK, AS_JSON)
def command_show(name: str, as_json: bool) -> int:
    library, row = named_row(name)
    if row.kind != "task":
        return show_row(row, as_json)
    project = Project.of(library, row, notice)
    name = row.id
    store = project.store
    task = store.load(name)
    if as_json:
        print_json(project.describe(task))
        return DONE
    say(f"{name} - {one_line(task.title)}", "bold")
    say("─" * 32, "dim")
    stray = task.status == "interrupted" and store.stray_client(name)
    budget = f" of ${task.budget_from + task.budget:g}" if task.budget else ""
    say_facts(
        ("Status", task.status),
        ("Reason", task.reason),
        (
            "Note",
            stray
            and f"{AGENTS.of(task).label} (pid {stray}) works on alone; resuming stops it first.",
        ),
        ("Problem", Workspace(task).problem),
        ("Phase", f"{task.phase} (iteration {task.iteration})"),
        ("Phases", f"{' → '.join(task.phases)} ({task.weight})"),
        ("Session", task.session_id),
        ("Paused at", task.paused_at and local_time(task.paused_at)),
        ("Directory", task.folder),
        (
            "Worktree",
            f"{task.worktree} (merged)" if task.worktree and task.is_merged else task.worktree,
        ),
        ("Branch", task.branch),
        ("Specs", ", ".join(task.specs)),
        ("Allowed", ",".join(task.allow)),
        ("Denied", Library.denial_warning(task, project.prefix + name)),
        ("Set-up", task.setup),
        (
            "Check",
            task.verify and f"{task.verify} ({Workspace(task).verdict})",
        ),
        ("Notify", task.notify),
        ("Offered", task.offered and project.offer_text(task)),
        (
            "Agent",
            ", then ".join(agent.label for agent in AGENTS.order(task)) if task.agents else None,
        ),
        ("Cost", f"{cost_text(task)}{budget}"),
        ("Summary", task.closing_summary),
        *(("Warning", remark) for remark in task.remarks),
    )
    if task.checkpoints:
        say("\nCheckpoints:")
    for each in task.checkpoints:
        when = local_time(each["time"])
        label = ": ".join(filter(None, [task.checkpoint_name(each), member(each, "note", str)]))
        say(f"  {each['number']:>2}  {when}  {each['commit'][:8]}  {label}")
    say("\nNext:" if task.status in ("running", "created") else "\nResume options:")
    link = Server(store).monitor_link(name, start=sys.stdout.isatty())
    web = Step(link or f"http://localhost:{Server.default_port()}/tasks/{name}", "Resume in UI")
    if not link:
        web.purpose += f", after: {orc_line('serve')}"
    say_steps([*project.next_steps(Workspace(task)), web])
    return DONE


@command(
    "session",
    "tasks",
    "show, copy or open a task's conversation",
    TASK,
    option("--copy", "copy its id"),
    option("--open", "open it in its client", dest="opening"),
    AS_JSON,
    exclusive=("--copy", "--open", "--json"),
)
def command_session(name: str, opening: bool, as_json: bool, copy: bool) -> int:
    project, name = named_task(name)
    task = project.store.load(name)
    if opening:
        if task.status == "running":
            raise OrcError(f"{name} is currently running. Step in with: {orc_line('attach', name)}")
        say(f"Opening {AGENTS.of(task).label} with session...")
        return step_in(project, name, None)
    described = project.describe_session(task)
    if as_json:
        print_json(described)
    elif copy:
        if not task.session_id:
            raise OrcError(f"{name} has no session yet. Start one: {orc_line('run', name)}")
        copy_to_clipboard(task.session_id)
        say("Session ID copied to clipboard.")
    else:
        say(f"Task:     {name}\nSession:  {task.session_id or 'none yet'}")
        say(f"Phase:    {task.phase}\nStatus:   {task.status}")
        other = orc_line("session", name, "--open") if task.session_id else orc_line("run", name)
        say(f"\nResume with:\n  {project.client_line(task) or other}")
    return DONE


def step_in(project: Project, name: str, grace: float | None, begins: bool = False) -> int:
    if not sys.stdin.isatty():
        instead = orc_line("resume", name, "--message", "TEXT")
        notice(
            f"Interactive {AGENTS.of(project.store.load(name)).label} needs"
            f" a terminal. Without one, use: {instead}",
            "warn",
        )
    offer_task_repair(project, name, True)
    task = project.attach(name, grace, begins)
    if task.status != "completed" and not begins and can_ask():
        with contextlib.suppress(KeyboardInterrupt):
            if ask(f"Resume managed execution of {name}? [Y/n] ").lower() in ("", "y", "yes"):
                return run_task(project, name, {})
    say(f"{name} is {task.status}.")
    say_steps(project.next_steps(Workspace(task)))
    return DONE


@command(
    "diff",
    "files",
    "show all that a task changed",
    TASK,
    option("paths", "only these", "PATH", nargs="*"),
    option("--stat", "only a summary"),
)
def command_diff(name: str, stat: bool, paths: list[str]) -> int:
    project, name = named_task(name)
    workspace = Workspace(project.store.load(name))
    here = working_folder()
    changes = workspace.changes()
    place = Place.of(here)
    top = (place.root == workspace.repo.folder and place.checkout) or here
    paths = [p if p.startswith(":") else os.path.relpath(os.path.join(here, p), top) for p in paths]
    diff = workspace.diff(changes, "--stat" if stat else "--patch", "--", *paths)
    if diff and changes and changes.merged:
        notice(f"{name} is merged, and has nothing new. This is what it brought.", "dim")
    if not diff:
        notice(f"{name} has changed nothing{' there' if paths else ''}.")
    elif not sys.stdout.isatty():  # byte for byte, for `git apply`
        sys.stdout.buffer.write(os.fsencode(diff) + b"\n")
    else:
        for line, style in diff_lines(diff):
            say(line, style)
    return DONE


def for_each_task(names: list[str], act: Callable[[Project, str, str], str]) -> int:
    """One that fails does not stop the rest. `act` also gets what marks them as one command."""
    status = DONE
    batch = str(time.time_ns())
    tasks = {(project.store.root, name): project for project, name in map(named_task, names)}
    for (_, name), project in tasks.items():
        try:
            said = act(project, name, batch)
        except (OSError, OrcError) as error:
            if getattr(error, "kind", "") == "cancelled":
                raise
            notice(f"orc: {explain(error)}")
            status = FAILED
        else:
            say(said)
    return status


@command(
    "merge",
    "daily",
    "merge tasks' worktrees into the branches that they began on",
    TASKS,
    option("-m --message", "the commit's message", "MESSAGE"),
    option("--no-verify", "skip the task's check and the repository's commit hooks"),
    option("--resolve", "have the task's agent mend a conflict or a failed check first"),
    option("--force", "even with conflict markers, or with work whose merge was undone"),
)
def command_merge(
    names: list[str], message: str | None, no_verify: bool, resolve: bool, force: bool
) -> int:
    def merge(project: Project, name: str, batch: str) -> str:
        task = project.store.load(name)
        if task.origin and task.status not in ("completed", "running"):
            confirm(f"{name} is {task.status}, not completed. Merge what it has so far?")
        options: Json = {"message": message, "hooks": not no_verify, "force": force, "batch": batch}
        if resolve:
            run = functools.partial(run_task, project, name)
            return project.resolve(name, options, run).message
        return project.files.merge(name, **options).message

    if message is not None:
        message = As.message("message", message)
    return for_each_task(names, merge)


@command(
    "rewind",
    "files",
    "put a task and its files back to a checkpoint",
    TASK,
    option("checkpoint", "its number (default: the last that differs)", "CHECKPOINT", nargs="?"),
    DRY_RUN,
)
def command_rewind(name: str, dry_run: bool, checkpoint: str | None) -> int:
    def proceed(foreign: bool, reset: Reset) -> bool:
        if foreign and not dry_run:
            confirm("Some of that is not the task's work. Rewind it too?")
        return not dry_run

    project, name = named_task(name)
    with project.lease(name):
        done = FileActions(project.store, say, project.prefix).rewind(
            project.store.load(name), checkpoint, proceed
        )
    if done.message:
        say(done.message)
    return DONE


def consent_to_delete(problem: str) -> bool:
    if can_ask():
        notice(problem, "warn")
        confirm("Delete them for good?")
    return can_ask()


@command(
    "rm",
    "files",
    "remove tasks and their worktrees",
    TASKS,
    option("--force", "even with unmerged work, or ignored files too large to save"),
)
def command_rm(names: list[str], force: bool) -> int:
    def remove(project: Project, name: str, batch: str) -> str:
        return project.files.remove(name, force, consent_to_delete, batch).message

    return for_each_task(names, remove)


@command(
    "clean",
    "files",
    "remove the worktrees of merged tasks",
    DRY_RUN,
    option("--force", "even with ignored files too large to save"),
)
def command_clean(dry_run: bool, force: bool) -> int:
    files = own_project().files
    batch = str(time.time_ns())
    consent = (lambda problem: False) if dry_run else consent_to_delete
    sizes = []
    freed = 0
    status = DONE
    for task in files.store.tasks():
        try:
            done = files.is_merged(task) and files.clean(task.id, dry_run, force, consent, batch)
        except (OSError, OrcError) as error:
            notice(f"{task.id} was left as it is: {explain(error)}")
            if getattr(error, "kind", "") not in ("busy", "running", "cancelled"):
                status = FAILED
            continue
        if done:
            freed += sum(done[1].values())
            sizes.append(done[0] - sum(done[1].values()))
            verb = "Would remove" if dry_run else "Removed"
            say(f"{verb} the worktree of {task.id}: {task.directory}{files.deleted_note(done[1])}")
    later = f"{byte_size(sum(sizes))} once {Journal.DAYS} days of undo are over"
    if not sizes:
        say("No merged task has a worktree to remove.")
    elif dry_run:
        say(f"Would free {byte_size(freed)} now, and {later}.")
    else:
        say(f"Freed {byte_size(freed)} now, and {later}. Undo it with: {orc_line('undo')}")
    return status


# Queue commands ###################################################################################


class QueueBoard:
    """A live line for each task on a terminal; elsewhere a line for each change."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self.store = dispatcher.store
        self.tasks: dict[str, Task] = {}  # every one that has been in the queue meanwhile
        self.offsets: dict[str, int] = {}
        self.doing: dict[str, str] = {}
        self.drawn: list[str] = []
        self.note = ""
        self.live = sys.stdout.isatty() and os.environ.get("TERM", "dumb") != "dumb"

    @staticmethod
    def line(task: Task, doing: str = "") -> str:
        if task.status == "running":
            doing = f"{task.phase} {task.iteration}  {doing}"
        else:
            doing = task.reason or ""
        title = pad(one_line(task.title), 32)
        doing = one_line(doing[:300])
        return f"{task.id}  {task.status:11}  {title}  ${task.cost:.2f}  {doing}".rstrip()

    def refresh(self, note: str = "") -> None:
        until = self.dispatcher.resumes_at()
        if until and not note:
            note = f"Waiting for the usage limit to reset at {local_time(until)}."
        changes = [note] if note and note != self.note else []
        self.note = note
        for name in dict.fromkeys([*self.tasks, *(task.id for task in self.dispatcher.queue())]):
            before = self.tasks.get(name)
            task = self.dispatcher.watcher.tasks.get(name)
            if not task:
                self.tasks.pop(name, None)
                continue
            self.tasks[name] = task
            if not before or (before.status, before.phase) != (task.status, task.phase):
                changes.append(self.line(task))
                if before and task.status in ("completed", "failed", "blocked"):
                    ring_bell()
            if self.live and task.status == "running":
                self.follow(name)
        if self.live:
            self.draw()
        elif changes:
            say("\n".join(changes))

    def follow(self, name: str) -> None:
        start = self.offsets.get(name, self.store.log_size(name))
        events, self.offsets[name] = self.store.events(name, start)
        for event in events:
            if event["type"] in ("tool", "reply", "retry"):
                self.doing[name] = EventText(event).line(brief=True)[0]

    def draw(self) -> None:
        height, columns = terminal_size()
        styles = {"completed": "ok", "failed": "bad", "blocked": "warn", "queued": "dim"}
        tasks = list(self.tasks.values())
        if len(tasks) > height - 3:
            tasks = sorted(tasks, key=lambda task: task.status != "running")[: max(height - 3, 1)]
        texts = [(self.line(t, self.doing.get(t.id, "")), styles.get(t.status, "")) for t in tasks]
        texts.append((self.note or "Ctrl+C pauses everything.", "dim"))
        lines = [paint(clip(for_locale(text), columns - 1), style) for text, style in texts]
        if lines != self.drawn:
            back = f"\x1b[{len(self.drawn)}A" if self.drawn else ""
            write_line(f"\r{back}\x1b[J" + "\n".join(lines))
            self.drawn = lines

    def wind_down(self, interrupts: list[None]) -> None:
        """Suspend what the queue runs: gently, and at once after another interrupt."""
        dispatcher = self.dispatcher
        store = self.store
        names = dispatcher.suspend_all(Lease.PAUSE_SECONDS)
        while any(
            store.holder(name) and os.path.exists(store.path(name, "stop")) for name in names
        ):
            if len(interrupts) > 1:
                dispatcher.suspend_all(0)
                del interrupts[1:]
            with contextlib.suppress(OSError):
                self.refresh("Pausing once the running tools are done. Ctrl+C stops them now.")
            time.sleep(0.1)
        dispatcher.watcher.poll(thorough=True)


def note_empty_queue() -> None:
    notice(f"The queue is empty. Add to it with: {orc_line('queue', 'add', 'ID')}")


@command("queue", "queue", "show the queue", AS_JSON)
def command_queue(as_json: bool) -> int:
    project = own_project()
    tasks = Dispatcher.ordered(project.store.tasks())
    if as_json:
        print_json([{"id": task.id, **project.describe(task)} for task in tasks])
    elif tasks:
        say("\n".join(map(QueueBoard.line, tasks)))
    else:
        note_empty_queue()
    return DONE


@command("queue add", "queue", "add tasks to the queue", TASKS)
def command_queue_add(names: list[str]) -> int:
    return for_each_task(names, lambda project, name, batch: f"Queued {project.enqueue(name).id}.")


@command("queue remove", "queue", "take tasks out of the queue", TASKS)
def command_queue_remove(names: list[str]) -> int:
    def remove(project: Project, name: str, batch: str) -> str:
        project.dequeue(name)
        return f"Took {name} out of the queue."

    return for_each_task(names, remove)


@command(
    "queue run",
    "queue",
    "work until the queue is empty",
    DETACH,
    option("--parallel", "tasks at a time (default: 2)", "N", type=checked(As.positive), default=2),
    option(
        "--slice",
        "suspend a task after this long if others wait",
        "MINUTES",
        dest="minutes",
        type=checked(As.positive_amount),
    ),
)
def command_queue_run(parallel: int, minutes: float | None, detach: bool) -> int:
    store = Store.around(working_folder())
    dispatcher = Dispatcher(store, parallel, minutes and minutes * 60)
    board = QueueBoard(dispatcher)
    interrupts: list[None] = []
    dispatcher.watcher.poll()
    if not dispatcher.queue():
        note_empty_queue()
        return DONE
    for agent in {AGENTS.of(task) for task in Dispatcher.ordered(own_project().store.tasks())} or [
        AGENTS.usual()
    ]:
        agent.driver().refuse_if_unfit()
    if detach:
        flags = [f"--parallel={parallel}"]
        if minutes:
            flags.append(f"--slice={minutes}")
        pid = Project(store).dispatch(*flags)
        say(f"The queue runs in the background. Watch it with: {orc_line('queue')}")
        say(f"Pause it with: kill {pid}")
        return DONE
    with handling_signals(lambda: interrupts.append(None)):
        board.refresh()
        while dispatcher.queue() and not interrupts:
            dispatcher.step()
            board.refresh()
            time.sleep(0.1)
        if interrupts:
            board.wind_down(interrupts)
        for name in board.tasks:
            while not interrupts and (store.is_notifying(name) or store.has_runner(name)):
                if store.is_vacant(name) or store.load(name).status == "running":
                    break  # someone has resumed it
                time.sleep(0.02)
    paused = f"Paused. Carry on with: {orc_line('queue', 'run')}"
    board.refresh(paused if interrupts else "The queue is empty.")
    for task in board.tasks.values():
        if Status.state_of(task) in ("failed", "waiting", "review") or task.needs:
            cause = task.reason or "but calls were denied." * bool(task.needs)
            say(f"\n{task.id} is {task.status}{': ' + cause if cause else '.'}")
            say_steps(Project(store).next_steps(Workspace(task))[:1])
    statuses = {task.status for task in board.tasks.values()}
    if "failed" in statuses:
        return FAILED
    if statuses <= {"completed"}:
        return DONE
    return STOPPED_SHORT


@command(
    "serve",
    "queue",
    "serve the web page, and dispatch the queue",
    option(
        "--port", "default: ORC_PORT, else 8080 or the next free one", "PORT", type=checked(As.port)
    ),
    option("--open", "open it in a browser", dest="opening"),
    option("--stop", "stop this project's server"),
)
def command_serve(stop: bool, opening: bool, port: int | None) -> int:
    store = Store.around(working_folder())
    if stop:
        stopped = Server(store).stop()
        say("Stopped the server." if stopped else "No server is running for this project.")
        return DONE

    def announce(link: str, ours: bool) -> None:
        say(f"{'Serving' if ours else 'Already serving'} {store.root} at {link}")
        if ours:
            notice("It dispatches the queue. Ctrl+C stops the server; tasks go on.", "dim")
        if opening:
            import threading
            import webbrowser

            threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()

    Server(store).serve(port, announce, dispatch=True)
    return DONE


# Session commands #################################################################################


def look_around(everywhere: bool, only: Filter | None = None) -> Library:
    library = Library(working_folder(), everywhere, only)
    with progress_bar("Reading conversations") as library.progress:
        library.synced()
    return library


@command(
    "list",
    "daily",
    "list sessions, newest activity first",
    QUERY,
    ALL,
    *FILTER,
    option("--hidden", "also the rows that were removed"),
    LIMIT,
    AS_JSON,
)
def command_list(
    query: list[str],
    everywhere: bool,
    only: Filter,
    hidden: bool,
    limit: int | None,
    as_json: bool,
) -> int:
    library = look_around(everywhere, only)
    rows = Session.named_by(library.rows(hidden=hidden), " ".join(query))[:limit]
    tell_news(library)
    if as_json:
        print_rows(rows)
    elif rows:
        write_lines(itertools.chain.from_iterable(RowText.table(rows, library, terminal_size()[1])))
    else:
        hint = "" if everywhere else f" For every project: {orc_line('list', '--all')}"
        notice(f"No sessions match.{hint}" if query or only else f"No sessions.{hint}")
    return DONE


class Picking(Record):
    """How `continue` comes to one row. It starts nothing that the person has not picked."""

    query: str = ""
    everywhere: bool = False
    only: Filter | None = None
    select: bool = False
    interactive: bool = False
    retelling: bool = False  # then one that is live or stuck will do too

    def library(self) -> Library:
        return Library(working_folder(), self.everywhere, self.only)

    def candidates(self, rows: list[Session], library: Library) -> str:
        table = RowText.table(rows[:15], library, 1000)
        lines = ["".join(text for text, _ in line).rstrip() for lines in table for line in lines]
        if len(rows) > 15:
            lines.append(f"and {len(rows) - 15:,} more")
        return indented(lines)

    def by_worktree(self, name: str) -> Choice:
        rows = Session.named_by(look_around(self.everywhere, self.only).rows(), self.query)
        own = [row for row in rows if row.worktree == name]
        if not own:
            known = ", ".join(sorted({row.worktree for row in rows if row.worktree}))
            hint = f"\nWith sessions: {known}" if known else ""
            raise OrcError(f"worktree not found: {name}{hint}")
        if own[0].reason:
            advice = f"To recover or remove it: {orc_line('continue', '--select')}"
            raise OrcError(f'worktree "{name}" is invalid: {own[0].reason}\n{advice}')
        return Choice(own[0])

    def by_row(self, row: Session) -> Choice:
        if self.retelling:
            return Choice(row)
        if row.hidden:
            Carry(row).hide(False)
        if not row.reason:
            return Choice(row)
        if not self.interactive:
            advice = (
                f"For the ways back, run in a terminal: {orc_line('continue', '--session', row.id)}"
            )
            verdict = "may be in use" if "anyway" in row.remedies else "is invalid"
            raise OrcError(f'session "{row.id}" {verdict}: {row.reason}\n{advice}')
        selection = Selection(Library(working_folder()), [row])
        selection.state = selection.state.update("enter")
        return selection.run()

    def identified(self, library: Library) -> Session | OrcError:
        """The row whose id the query is, or the reason why none is."""
        try:
            row = library.find(self.query)
        except OrcError as error:
            return error
        if library.only.admits(row):
            return row
        return OrcError("", "missing")

    def by_query(self) -> Choice:
        # Once the selector is certain to open, it fetches what is missing behind its first screen.
        if self.interactive and not self.query and not self.only:
            glance = Library.glance(working_folder(), self.everywhere)
            rows = glance.rows(dear=False) if glance else []
            if glance and len(self.valid(rows)) > 1:
                return Selection(glance, rows, missing=["quick", "dear"]).run()
        library = look_around(self.everywhere, self.only)
        named = self.identified(library) if len(self.query.split()) == 1 else None
        # A short prefix may be meant as a word, so titles go before it.
        is_sure = len(self.query) >= Library.SHORTEST_FAR_PREFIX or task_name(self.query)
        if isinstance(named, Session) and is_sure and not self.is_unbegun(named):
            return self.by_row(named)
        rows = library.rows(dear=False)
        found = Session.matching(rows, self.query)
        if self.interactive and ((self.select and found) or len(self.valid(found)) > 1):
            tell_news(library)
            return Selection(library, rows, self.query, missing=["dear"]).run()
        rows = Session.newest_first(rows + library.dear_rows())
        tell_news(library)
        if named and not Session.matching(rows, self.query):
            if isinstance(named, Session):
                return self.by_row(named)
            if named.kind == "invalid":  # it fits several
                raise named
        found, spoken = self.matches(library, rows)
        valid = self.valid(found)
        if (
            len(valid) == 1
            and not self.is_unbegun(valid[0])
            and not (self.select and self.interactive)
        ):
            if len(found) > 1:
                more = orc_line("continue", "--select", *(["--all"] if self.everywhere else []))
                notice(f"Skipped {count(len(found) - 1, 'invalid session')}; see {more}", "dim")
            return Choice(valid[0])
        if not found and isinstance(named, OrcError) and named.kind == "far":
            if not spoken or spoken[0].approximate:
                raise named
        if not found and not spoken:
            return self.among_orphans(library)
        if not self.interactive:
            raise self.unclear(found, spoken, library)
        return Selection(library, rows, self.query).run()

    @staticmethod
    def valid(rows: list[Session]) -> list[Session]:
        return [row for row in rows if not row.reason]

    @staticmethod
    def is_unbegun(row: Session) -> bool:
        return row.status in ("created", "queued") and not row.session_id

    def matches(self, library: Library, rows: list[Session]) -> tuple[list[Session], list[Session]]:
        """The rows that the query names; else those in which it, or a word like it, was said."""
        found = Session.matching(rows, self.query)
        phrases = Search.phrases(self.query)
        if found or not phrases:
            return found, []
        with progress_bar("Searching") as library.progress:
            search = Search(library)
            spoken = search.exactly(phrases)
            found = [] if spoken else Session.matching(rows, self.query, folders=True)
            return found, spoken or ([] if found else search.nearly(phrases))

    def unclear(self, found: list[Session], spoken: list[Session], library: Library) -> OrcError:
        """What is said in the selector's stead."""
        advice = (
            "Name one with --session ID or --continue-worktree NAME, or narrow it with a QUERY."
        )
        problem = "multiple sessions found"
        valid = self.valid(found)
        if spoken and spoken[0].approximate:
            problem = "nothing matches exactly; the closest"
        elif spoken:
            problem = f"{problem if len(spoken) > 1 else 'one session found'}, by what was said"
        elif len(valid) == 1:
            problem = "no session to continue, only a task that was never started"
            advice = f"To start it: {orc_line('continue', '--session', library.handles(valid)[0])}"
        elif not valid:
            problem = "no valid sessions to resume"
            advice = (
                f"To recover or remove them, run in a terminal: {orc_line('continue', '--select')}"
            )
        return OrcError(f"{problem}:{self.candidates(spoken or found, library)}\n{advice}")

    def among_orphans(self, library: Library) -> Choice:
        """With nothing here, this may be the new place of a folder that has gone."""
        message = "no session to continue in this directory"
        if self.query:
            message += f" that matches {json.dumps(self.query, ensure_ascii=False)}"
        if self.everywhere:
            raise OrcError(message, "missing")
        world = Library(library.here, True, self.only)
        elsewhere = Session.named_by(world.rows(), self.query)
        gone = [
            row for row in elsewhere if row.reason == FOLDER_GONE and row.remedies[:1] == ("move",)
        ]
        if gone and self.interactive:
            rows = [row.but(remedies=("here", *row.remedies)) for row in gone]
            selection = Selection(library, rows, "")
            said = "None here. These have lost their folder; was it this one?"
            selection.state = selection.state.but(notice=said)
            if len(rows) == 1:
                selection.state = selection.state.update("enter")
            return selection.run()
        if gone:
            message += f"\nThese have lost their folder:{self.candidates(gone, world)}"
            message += (
                f"\nIf it was this one, point them here in a terminal: {orc_line('continue')}"
            )
        if len(elsewhere) > len(gone):
            hint = orc_line("continue", "--all", *self.query.split())
            message += (
                f"\nOther projects have {count(len(elsewhere) - len(gone), 'session')}: {hint}"
            )
        raise OrcError(message, "missing")


@command(
    "continue",
    "daily",
    "pick a session and resume it; arguments after -- go to its client",
    option("query", "words of the title, folder or branch; or an id's prefix", "QUERY", nargs="*"),
    ALL,
    *FILTER,
    option("--session", "this session, by id or unique prefix", "ID"),
    option("--continue-worktree", "this worktree's newest session", "NAME"),
    option("--select", "show the selector even for one valid session"),
    option("--non-interactive", "never ask; fail if the choice is not clear"),
    option("--with", "go on in a copy for another agent", "AGENT", dest="other"),
    option("--print", "print the command instead of running it", dest="printing"),
    exclusive=("--session", "--continue-worktree"),
)
def command_continue(
    query: list[str],
    everywhere: bool,
    only: Filter,
    session: str | None,
    continue_worktree: str | None,
    select: bool,
    non_interactive: bool,
    printing: bool,
    extra: list[str],
    other: str | None,
) -> int:
    interactive = can_ask() and (sys.stdout.isatty() or printing) and not non_interactive
    agent = AGENTS.named("with", other) if other else None
    picking = Picking(" ".join(query), everywhere, only, select, interactive, bool(agent))
    if session is not None:
        choice = picking.by_row(picking.library().find(session, far_tasks=True))
    elif continue_worktree is not None:
        choice = picking.by_worktree(continue_worktree)
    else:
        choice = picking.by_query()
    if not agent:
        return go_on(choice, interactive, printing, extra)
    if not printing:
        agent.executable()
    row = Carry(choice.row, notice).hand_over(agent)
    if agent.open_in(row.id):
        agent.refuse_if_open(row.id)
    Carry(row, notice).mend_endangered()
    return start_client(Carry(row).launch(extra), printing)


def jump_to(pid: int | None, row: Session) -> int:
    jump = Pane.reach(pid, row)
    if jump.attach and sys.stdin.isatty() and sys.stdout.isatty():
        Pane.attach(jump.attach)
    say(jump.message)
    return DONE


def go_on(
    choice: Choice, interactive: bool, printing: bool = False, extra: Sequence[str] = ()
) -> int:
    row = choice.row
    forcing = choice.way == "takeover"
    if choice.way == "jump":
        return jump_to(AGENTS[row.agent].open_in(row.session_id), row)
    if forcing and row.status != "running":
        AGENTS[row.agent].end_client(row.session_id or "")
    if row.is_conversation or row.status == "completed":
        return open_conversation(choice, interactive, printing, extra)
    if extra:
        raise OrcError(
            f"{row.name} runs as a task, which takes no arguments for its client.", "usage"
        )
    if printing:
        words = ("resume", row.id) if row.kind == "task" else ("continue", "--session", row.id)
        print(shell_line([*own_name(), *words], row.project, AGENTS[row.agent].environment()))
        return DONE
    if row.kind == "task":
        return run_task(
            Project.of(Library(working_folder()), row, notice),
            row.id,
            {"force": forcing},
            asking=interactive,
        )
    project = Project(Store.around(row.project or ""), notice)
    name = project.adopt_orbital(row)
    notice(f"Resuming {one_line(row.name)} as {name}.")
    return run_task(project, name, {}, asking=interactive)


def open_conversation(choice: Choice, asking: bool, printing: bool, extra: Sequence[str]) -> int:
    row = choice.row
    fork = choice.way == "fork"
    agent = AGENTS[row.agent]
    pid = None if fork or choice.way == "anyway" else agent.open_in(row.session_id)
    if pid:  # since the selector opened
        raise OrcError(
            f'session "{row.id}" is invalid: {Library.open_elsewhere(agent, pid)}', "busy"
        )
    offer_repair(row.but(ref=Carry(row, notice).ready()), asking)
    launch = Carry(row).launch(extra, fork=fork)
    if not printing:
        agent.executable()  # which says how to get it
    verb = "Forking" if fork else "Resuming"
    title = clip(one_line(row.name), 70)
    notice(f'{verb} "{title}" ({row.id}) in {one_line(launch.directory)}', "dim")
    return start_client(launch, printing)


def start_client(launch: Launch, printing: bool) -> int:
    """In this process's place."""
    import signal

    if printing:
        print(launch.line)
        return DONE
    program = launch.agent.executable()
    command = [launch.agent.program(), *launch.words]
    os.chdir(launch.directory)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores these, and exec would keep that
    try:
        os.execve(program, command, {**os.environ, "PWD": launch.directory})
    except OSError as error:
        raise OrcError(f"cannot start {program}: {error.strerror}. Reinstall it.") from None


def go_on_in(row: Session) -> int:
    interactive = can_ask() and sys.stdout.isatty()
    return go_on(Picking(interactive=interactive).by_row(row), interactive)


@command(
    "resume",
    "tasks",
    "continue a task's own conversation",
    TASK,
    option("--force", "take it over from a running orc"),
    option("--message", "an answer, or a follow-up", "TEXT"),
    option("--agent", "hand it to another agent", "NAME"),
    option("--verify", "another check", "CMD"),
    ALLOW,
    BUDGET,
    DETACH,
    ACCEPT,
)
def command_resume(name: str, **options: Any) -> int:
    library, row = named_row(name)
    if row.kind == "task":
        return run_task(Project.of(library, row, notice), row.id, options)
    if any(options.values()):
        advice = (
            f"Give its client's own after --: {orc_line('continue', '--session', row.id, '--')}"
        )
        raise OrcError(f"those options are for tasks, and {row.id} is none. {advice}", "usage")
    return go_on_in(row)


@command("attach", "tasks", "pause a task and talk to its agent yourself", TASK)
def command_attach(name: str) -> int:
    library, row = named_row(name)
    if row.kind != "task":
        return go_on_in(row)
    project = Project.of(library, row, notice)
    if project.store.has_runner(row.id):
        notice("⚠  Attaching to running session. Orc execution will pause.", "warn")
    return step_in(project, row.id, Lease.PAUSE_SECONDS)


def marked_snippet(row: Session, spellings: Sequence[str]) -> str:
    text = one_line(row.snippet or "")
    spans = (Search.span(text, one_line(word)) for word in spellings)
    start, end = next(filter(None, spans), (0, 0))
    match = paint(text[start:end], "match")
    if match and match == text[start:end]:  # there is no colour
        match = f"[{match}]"
    return text[:start] + match + text[end:]


@command(
    "search",
    "daily",
    "find a conversation by what was said",
    option("phrases", "each must occur; quote a phrase", "TEXT", nargs="+"),
    ALL,
    *FILTER,
    option("--deep", "also thinking, tool calls, tool output and subagents"),
    option("--fuzzy", "with --json: the closest matches, if none is exact"),
    LIMIT,
    AS_JSON,
)
def command_search(
    phrases: list[str],
    everywhere: bool,
    only: Filter,
    deep: bool,
    fuzzy: bool,
    limit: int | None,
    as_json: bool,
) -> int:
    with progress_bar("Searching") as progress:
        library = Library(working_folder(), everywhere, only, progress)
        search = Search(library, deep, limit)
        rows = search.exactly(phrases)
        if not rows and (fuzzy or not as_json):
            rows = search.nearly(phrases)
    tell_news(library)
    if as_json:
        print_rows(rows)
    elif rows:
        if rows[0].approximate:
            notice(
                f"No exact match. Showing the closest: {', '.join(search.spellings[:5])}", "warn"
            )
        for row, lines in zip(rows, RowText.table(rows, library, terminal_size()[1])):
            write_lines(lines)
            write_line(f"    {marked_snippet(row, search.spellings)}")
    else:
        hints = [] if everywhere else ["--all looks in every project"]
        hints += [] if deep else ["--deep also in thinking, tools and subagents"]
        notice(f"No match. ({'; '.join(hints)}.)" if hints else "No match.")
    if rows:
        return DONE
    return FAILED


def say_kept(rows: list[Session]) -> None:
    shelf = Keeper(working_folder()).users
    for row in rows:
        paths = (each for each in shelf.files(AGENTS[row.agent], row.id) if not each.endswith(LINK))
        size = sum(
            folder_size(each) if os.path.isdir(each) else os.path.getsize(each) for each in paths
        )
        say(f"{row.id}  {byte_size(size):>9}  {row.caption}")
    say(f"{count(len(rows), 'conversation')} kept in {shelf.folder}")


@command(
    "keep",
    "conversations",
    "protect conversations from their client's clean-up, or list the kept ones",
    option("names", "conversations, by id or unique prefix", "ID", nargs="*"),
    option("--all", "every conversation of every project", dest="everything"),
    option("--forget", "delete every copy that orc has of them, and keep them no more"),
    option("--force", "with --forget: even a last copy, unasked"),
)
def command_keep(names: list[str], everything: bool, forget: bool, force: bool) -> int:
    if forget and not names and not everything:
        raise OrcError("--forget needs the ids to forget, or --all.", "usage")
    library = look_around(everything)
    rows = list(map(library.find, names))
    library.project_rows(True)
    every = Session.newest_first(library.rows_of(library.index.conversations()))
    every = [
        row
        for row in every
        if row.kept or not (row.id in library.owners or Carry(row).why_not_kept())
    ]
    for row in every:  # the copies catch up
        if row.kept and not forget and not Carry(row).is_last_copy:
            Carry(row).keep()
    if not names and not everything:
        say_kept([row for row in every if row.kept])
        return DONE
    if forget:
        linked = {ref.id for shelf in library.reserve.shelves()[2:] for ref in shelf.refs([])}
        copies = [
            row
            for row in every
            if row.kept or Carry(row).is_last_copy or (row.ref and row.ref.id in linked)
        ]
        return forget_rows(library, rows or copies + library.vanished_rows(), force)
    for row in rows or [row for row in every if not row.kept]:
        if not Carry(row).why_not_kept():
            Carry(row).keep()
        say(Carry(row).why_not_kept() or f'Kept "{row.caption}" ({row.id})')
    return DONE


def forget_rows(library: Library, rows: list[Session], force: bool) -> int:
    for row in rows:
        if Carry(row).why_not_kept():
            raise OrcError(Carry(row).why_not_kept() or "")
        if Carry(row).is_last_copy and not force:
            if not can_ask():
                problem = f'orc has the last copy of "{row.caption}", so nothing was deleted.'
                raise OrcError(f"{problem} To delete it for good, add --force.", "busy")
            confirm(f'Its client has deleted "{row.caption}". Delete the last copy too?')
    for row in rows:
        verb = "Deleted the last copy of" if Carry(row).is_last_copy else "Forgot"
        if row.ref and row.ref.alias:  # it has to get its own id first
            Carry(row).keeper.restore(AGENTS[row.agent], row.ref.id)
        Keeper.of(row).forget(AGENTS[row.agent], row.id, library.registered)
        say(f'{verb} "{row.caption}" ({row.id})')
    Library(library.here).synced()  # so that their text leaves the index
    return DONE


def task_log(store: Store, name: str, follow: bool) -> Iterator[Json]:
    offset = 0
    while True:
        # The lease first: a runner writes its last event just before it lets go.
        active = follow and (store.holder(name) or store.load(name).status == "queued")
        events, end = store.events(name, offset)
        yield from Turn.paired(events)
        if end == offset and not active:
            return
        if end == offset:
            time.sleep(0.05)
        offset = end


def conversation_log(row: Session, follow: bool) -> Iterator[Json]:
    agent = AGENTS[row.agent]
    ref = row.ref
    last = -1
    while ref:
        seen = last
        for event in agent.events(ref, max(seen, 0)):
            if event["offset"] > seen:
                last = max(last, event["offset"])
                yield event
        stamp = ref.stamp if follow else None
        while ref and stamp == ref.stamp:
            time.sleep(0.1 if agent.appends else 0.5)
            ref = agent.refreshed(ref, row.id)
        ref = ref if follow else None


@command(
    "log",
    "conversations",
    "read a task's log or any conversation",
    SESSION,
    option("-f --follow", "go on printing as it grows"),
    option("--markdown", "as Markdown, with edits, and with keys and tokens masked"),
    option("--raw", "with --markdown: mask nothing"),
    AS_JSON,
    exclusive=("--markdown", "--json"),
)
def command_log(name: str, follow: bool, markdown: bool, raw: bool, as_json: bool) -> int:
    if as_json and follow:
        raise OrcError("--json gives one value, so it cannot follow. Leave one out.", "usage")
    row = named_row(name)[1]
    title = row.name
    events = conversation_log(row, follow)
    if row.kind == "task":
        store = Store(row.project or "")
        title = f"{row.id}: {store.load(row.id).title}"
        events = task_log(store, row.id, follow)
    if as_json:
        print_json(list(events))
        return DONE
    mask = EventText.masked if markdown and not raw else str
    say(f"# {mask(one_line(title))}\n" if markdown else one_line(title), "bold")
    if row.kind != "task" and not row.ref:
        notice("It has no conversation yet.")
    for event in events:
        reading = EventText(event, RowText(row).speaker)
        text, style = reading.line(brief=False)
        if markdown:
            text = mask(reading.markdown())
            style = ""
        elif text and event.get("abandoned"):
            text = f"(abandoned) {text.strip()}"
            style = "dim"
        if text:
            say(text, style)
    return DONE


# Status commands ##################################################################################


def status_ending(found: list[Standing]) -> str:
    tasks = [each for each in found if each.row.kind == "task"]
    if not tasks:
        if found:
            return ""
        return "Nothing is running, and nothing needs you."
    return (
        f"The {count(len(tasks), 'task')} shown cost"
        f" ${sum(each.cost or 0 for each in tasks):.2f} so far."
    )


def has_full_screen() -> bool:
    return can_ask() and sys.stdout.isatty() and Screen.is_possible()


@command(
    "status",
    "daily",
    "show who needs you, in all projects",
    AS_JSON,
    option("--short", "one line, for a prompt or a status bar"),
    option("--watch", "the screen of bare `orc`, where you act on the rows"),
    exclusive=("--json", "--short"),
)
def command_status(as_json: bool = False, short: bool = False, watch: bool = False) -> int:
    if watch and (as_json or short or not has_full_screen()):
        raise OrcError("--watch needs a terminal, and goes with no other flag.", "usage")
    if watch:
        Desk(working_folder()).stay()
        return DONE
    status = Status(working_folder())
    if short:
        if status.short():
            write_line(status.short())
        status.keep_up(60)  # a prompt runs this every few seconds
        return DONE
    found = status.standings()
    status.keep_up()
    for text in status.library.news():
        notice(text, "dim")
    is_whole = not status.problems
    warn_of(status.problems)
    if as_json:
        print_json([each.to_json() for each in found])
        return DONE
    for each in found:
        write_lines(RowText.standing(each, terminal_size()[1]))
    if status_ending(found) and (found or is_whole):
        say(status_ending(found), "dim")
    return DONE


@command(
    "jump",
    "daily",
    "go to the terminal of the conversation that has waited longest",
    option("name", "this one instead", "ID", nargs="?"),
)
def command_jump(name: str | None) -> int:
    found = Status(working_folder()).standings()
    if name:
        library = Library(working_folder())
        row = library.find(
            name,
            others=[
                each.row
                for each in found
                if each.pid and each.row.is_conversation and not each.row.ref
            ],
        )
        found = [
            each
            for each in found
            if row.key == each.row.key or (each.pid and row.id == each.row.session_id)
        ]
        if not found:
            return jump_to(None, row)
    else:
        found = sorted((e for e in found if e.state == "waiting"), key=lambda each: not each.pid)
        if not found:
            raise OrcError(
                f"nothing is waiting for you. See what is going on: {orc_line('status')}"
            )
    first = found[0]
    if first.pid:
        return jump_to(first.pid, first.row)
    say(f"{first.row.id} is a task, which has no terminal. {first.detail}\n  {first.step.command}")
    return DONE


def pick_several(found: list[Reopenable]) -> list[Reopenable]:
    for number, each in enumerate(found, 1):
        row = each.row
        how = each.how
        where = one_line(row.directory or "")
        notice(
            f"  {number}. {clip(RowText(row).title(), 60)}  ({how},"
            f" {age(row.updated_at, time.time())})\n     {where}"
        )
    numbers = [str(number) for number in range(1, len(found) + 1)]
    while True:
        words = ask("Reopen which? Numbers, or none [all]: ").lower().replace(",", " ").split()
        if words in (["none"], ["n"], ["q"]):
            raise OrcError("cancelled", "cancelled")
        if words in ([], ["all"], ["a"], ["y"]):
            return found
        if set(words) <= set(numbers):
            return [each for number, each in zip(numbers, found) if number in words]
        notice(f"Type numbers from 1 to {len(found)}.")


def reopen_one(each: Reopenable, session: str | None) -> str | None:
    """Gives the tmux session that the next window goes in."""
    row = each.row
    if each.how == "interrupted":
        Carry(row, notice).project.enqueue(row.id)
        start = orc_line("queue", "run", "--detach", directory=row.project)
        say(f"Queued {row.id}. Start it with: {start}")
    elif row.reason:
        raise OrcError(f"{row.reason}. For the ways back: {each.line}")
    elif find_program("tmux"):
        offer_repair(row.but(ref=Carry(row, notice).ready()), True)
        launch = Carry(row).launch()
        words = [launch.agent.executable(), *launch.words]
        session = Pane.open_window(row.name, launch.directory, words, session).session
        say(f'Opened "{row.caption}" in {row.directory}')
    else:
        print(each.line)
    return session


@command(
    "reopen",
    "conversations",
    "bring back what was open before a reboot or a crash",
    option("--print", "only print the commands", dest="printing"),
    AS_JSON,
    exclusive=("--print", "--json"),
)
def command_reopen(printing: bool, as_json: bool) -> int:
    library = look_around(True)
    found = Status.reopenable(library)
    status = DONE
    tell_news(library)
    unsure = [a.label for a in AGENTS if not a.notes_its_end and os.path.isdir(a.root())]
    if unsure and not as_json:
        notice(
            f"Of {', '.join(unsure)}, orc knows only what a listing or"
            f" `{orc_line('status')}` last saw open.",
            "dim",
        )
    if as_json:
        print_json(
            [{**each.row.to_json(), "ended": each.how, "command": each.line} for each in found]
        )
    elif not found:
        notice(
            "orc finds nothing that was cut off. For any other session:"
            f" {orc_line('continue', '--all')}"
        )
    elif printing:
        print("\n".join(each.line for each in found))
    else:
        session = "" if Pane.own_socket() else None
        for each in pick_several(found) if can_ask() else found:
            try:
                session = reopen_one(each, session)
            except (OSError, OrcError) as error:
                notice(f"orc: {each.row.id} was not reopened: {explain(error)}")
                status = FAILED
        if session and not Pane.own_socket():
            command = ["tmux", "attach-session", "-t", session]
            say(f"They are in tmux: {shell_line(command)}")
            if can_ask() and not status and all(each.how != "interrupted" for each in found):
                Pane.attach(command)
    return status


# Carry commands ###################################################################################


def say_findings(findings: Iterable[Finding], remedies: bool = False) -> None:
    for finding in findings:
        remedy = f" {finding.remedy}" if remedies else ""
        say(f"    {one_line(finding.text)}{remedy}", "dim" if finding.effect == "note" else "warn")


@command(
    "check",
    "conversations",
    "say whether conversations would load whole",
    option("names", "default: this project's", "ID", nargs="*"),
    ALL,
    AS_JSON,
)
def command_check(names: list[str], everywhere: bool, as_json: bool) -> int:
    library = Library(working_folder(), everywhere)
    with progress_bar("Checking") as library.progress:
        rows = list(map(library.find, names)) or [row for row in library.rows() if row.session_id]
        reports = library.check(rows, insist=bool(names))
    unread = bool(library.notes) and not names
    tell_news(library)
    unwell = [report for report in reports if report.health != "healthy"]
    status = STOPPED_SHORT if unwell or unread else DONE
    if as_json:
        print_json([report.to_json() for report in reports])
        return status
    marks = {"healthy": ("✓", "ok"), "damaged": ("✗", "bad"), "unknown": ("?", "warn")}
    for row, handle, report in zip(rows, library.handles(rows), reports):
        if names or report.health != "healthy":
            mark, style = marks[report.health]
            say(f"{mark} {handle}  {report.health}  {row.caption}", style)
            say_findings(report.findings)
            if report.mendable:
                say(
                    "    To repair it: "
                    f"{orc_line('repair', handle, *['--force'] * report.needs_force)}"
                )
    if not names:
        say(
            f"{len(reports) - len(unwell):,} of "
            f"{count(len(reports), 'conversation')} found healthy."
        )
    return status


@command(
    "repair",
    "conversations",
    "mend a damaged conversation, after a backup",
    SESSION,
    option("--force", "also where two writers cannot be told from a rewind"),
    DRY_RUN,
    AS_JSON,
)
def command_repair(name: str, force: bool, dry_run: bool, as_json: bool) -> int:
    library, row = named_row(name)
    report, entry = Carry(row, notice).repair(force, dry_run, library.here)
    mended = [each for each in report.findings if each.mended]
    left = [each for each in report.findings if not each.mended]
    if any(each.needs_force for each in left):
        advice = f"If you did not rewind it: {orc_line('repair', row.id, '--force')}"
        notice(f"Two writers cannot be told from a rewind here. {advice}")
    after = report
    if entry:  # checked again, not assumed
        library, row = named_row(name)
        after = library.check([row])[0]
    if as_json:
        facts = {
            "findings": [{**each.to_json(), "mended": each.mended} for each in report.findings]
        }
        if entry and "backup_id" in entry.facts:
            facts["backup_id"] = entry.facts["backup_id"]
        print_json({**after.to_json(), **facts, "repaired": bool(entry), "dry_run": dry_run})
    elif mended:
        say(f"{'Would repair' if dry_run else 'Repaired'} {row.id}:")
        say_findings(mended, remedies=True)
        say("Nothing was changed." if dry_run else f"Undo it with: {orc_line('undo', row.id)}")
    else:
        say(
            f"{row.id} has nothing that orc {'can' if left else 'needs to'}"
            " mend. Nothing was changed."
        )
    if left and not as_json:
        say("Left as it is:")
        say_findings(left)
    if mended and (dry_run or after.health == "healthy"):
        return DONE
    return STOPPED_SHORT


def list_undoable(history: Undo, subject: str | None, as_json: bool) -> int:
    entries = list(map(history.describe, history.entries(subject)))
    warn_of(history.problems)
    if as_json:
        print_json(entries)
    elif not entries:
        notice("There is nothing to undo.")
    for entry in () if as_json else entries:
        line = f"{entry['id']}  {local_time(entry['time']) if entry['time'] else '':19}"
        line += f"  {entry['operation']:6}  {entry['subject']}"
        if entry["operation"] == "lost":
            line += "  (deleted with .orc/)"
        elif entry["project"] not in (None, history.store.root):
            line += f"  (in {entry['project']})"
        say(one_line(line) if "\n" in line else line)
    return DONE


@command(
    "undo",
    "daily",
    "take back the latest rm, clean, rewind, merge, repair or import",
    option(
        "name", "an entry of --list; or a task or a conversation, for its latest", "ID", nargs="?"
    ),
    option("--list", "show what can be undone", dest="listing"),
    DRY_RUN,
    option("--force", "even if files were changed since; they are saved first"),
    option("--json", "with --list: print JSON", dest="as_json"),
)
def command_undo(name: str | None, listing: bool, dry_run: bool, force: bool, as_json: bool) -> int:
    def proceed(foreign: bool) -> bool:
        if foreign and not dry_run and not force:
            if not can_ask():
                raise OrcError(
                    "some of that changed since, so nothing was done. To go on, add --force.",
                    "busy",
                )
            confirm("Some of that changed since. It is saved first. Go on?")
        return not dry_run

    if as_json and not listing:
        raise OrcError("--json goes with --list.", "usage")
    store = Store.around(working_folder())
    subject = None
    entry = None
    if name and re.fullmatch(r"(?i)u[0-9a-f]{6}", name):
        entry = name.lower()
    elif name:
        home, _, wanted = name.rpartition(":")
        subject = task_name(wanted)
        if subject and home and os.path.isabs(home):  # it may be a removed one, which has no row
            store = Store.around(real_path(home))
        elif (
            not subject
            or home
            or (
                store.is_vacant(subject)
                and len(wanted) >= Library.SHORTEST_FAR_PREFIX
                and wanted.isdecimal()
            )
        ):
            row = named_row(name)[1]
            store = Store.around(row.project or "/") if row.kind == "task" else store
            subject = row.id
    if listing:
        return list_undoable(Undo(store), subject, as_json)
    Undo(store, say).undo(subject, entry, proceed)
    say("Nothing was changed." if dry_run else "Done.")
    return DONE


@command(
    "export",
    "conversations",
    "put a conversation, its task and its work in one archive",
    SESSION,
    option("-o --output", "the archive; - is stdout", "FILE"),
    option(
        "--include",
        "an untracked file that is to go, though it looks like a secret",
        "PATH",
        action="append",
    ),
)
def command_export(name: str, output: str | None, include: list[str] | None) -> int:
    import shutil
    import tempfile

    row = named_row(name)[1]
    if output == "-":
        if sys.stdout.isatty():
            raise OrcError("an archive is not for a terminal. Pipe it, or give -o FILE.", "usage")
        Carry(row, notice).export(sys.stdout.buffer, include or ())
        return DONE
    names = (
        f"{row.id}{f'-{number}' * (number > 1)}{Archive.ENDING}" for number in itertools.count(1)
    )
    path = output or next(each for each in names if not os.path.lexists(each))
    if os.path.isfile(path) and os.path.getsize(path):
        task = Carry(row).task
        if not set(task.conversations if task else [row.id]) & set(Archive.conversations_in(path)):
            raise OrcError(f"{path} is there, and is no archive of {row.id}. Name another file.")
    with tempfile.TemporaryFile() as archive:  # or it would be among the uncommitted work
        Carry(row, notice).export(archive, include or ())
        archive.seek(0)
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device
            with open(path, "wb") as file:
                shutil.copyfileobj(archive, file)
        else:
            write_atomic(path, iter(functools.partial(archive.read, MB), b""))
    say(path)
    return DONE


@command(
    "import",
    "conversations",
    "take an archive in, with its work in a new worktree",
    option("file", "the archive; - is stdin", "FILE"),
    option("--dir", "a clone of the project (default: here)", "DIR", dest="directory"),
    option("--force", "in another repository: take the conversation without its work"),
    AS_JSON,
)
def command_import(file: str, directory: str | None, force: bool, as_json: bool) -> int:
    here = real_path(os.path.expanduser(directory or working_folder()))
    if not os.path.isdir(here):
        raise OrcError(f"{here} is not a directory. Name a clone of the project.")
    with Scratch(data_folder()) as folder:
        with (
            contextlib.nullcontext(sys.stdin.buffer) if file == "-" else open(file, "rb")
        ) as source:
            Archive.unpack(source, folder)
        importing = Import(Archive(folder), here, notice, force)
        result = importing.run()
    for row in Library(here).with_ids(importing.names.values() if result["changed"] else ()):
        offer_repair(row, asking=not as_json and file != "-")
    if as_json:
        print_json(result)
        return DONE
    done = (
        "Imported {id} into"
        if result["changed"]
        else "Nothing was changed: all of {id} is already in"
    )
    say(f"{done.format(**result)} {result['directory']}")
    say(f"Go on with: {shell_line([*own_name(), 'continue', '--session', result['id']], here)}")
    return DONE


# Install ##########################################################################################

LAUNCHER_MARK = "# Made by `orc install`, which also upgrades and removes it."
LAUNCHERS = {"orc": "orc", "opencode-repair": "opencode_repair"}  # each one's module


def launcher_text(folder: str, module: str) -> str:
    """Python compiles a script at every run, but keeps the bytecode of a module."""
    start = f"#!{sys.executable} -IS"
    if len(start) > 120 or re.search(r"\s", sys.executable):  # too much for the first line
        start = f'#!/bin/sh\n"exec" {json.dumps(sys.executable)} "-IS" "$0" "$@"'
    lines = ["import gc, os, sys", "gc.set_threshold(100_000)", f"sys.path.insert(0, {folder!r})"]
    lines.append(f"from {module} import main")
    # It leaves at once, since tidying up would take a twentieth of a listing's time.
    lines += ["status = main()", "try: sys.stdout.flush()", "finally: os._exit(status)"]
    return "\n".join([start, LAUNCHER_MARK, *lines, ""])


def is_launcher(path: str) -> bool:
    with contextlib.suppress(OSError, OrcError):
        return not os.path.islink(path) and LAUNCHER_MARK in read_text(path, 16 * KB).split("\n")
    return False


def uninstall(folder: str) -> None:
    import shutil

    ours = [path for path in (f"{folder}/{name}" for name in LAUNCHERS) if is_launcher(path)]
    for path in ours:
        os.unlink(path)
        say(f"Removed {path}")
    shutil.rmtree(f"{folder}/{INSTALLED}", ignore_errors=True)
    if not ours:
        say(f"Nothing of orc's is installed in {folder}.")


@command(
    "install",
    "set-up",
    "put orc and opencode-repair on the PATH, or upgrade them",
    option("--to", "the folder (default: ~/.local/bin)", "DIR", default="~/.local/bin"),
    option("--remove", "take them away again"),
)
def command_install(to: str, remove: bool) -> int:
    import py_compile

    folder = os.path.abspath(os.path.expanduser(to))
    if remove:
        uninstall(folder)
        return DONE
    sources = {name: f"{os.path.dirname(SCRIPT)}/{module}.py" for name, module in LAUNCHERS.items()}
    sources = {
        name: path for name, path in {**sources, "orc": SCRIPT}.items() if os.path.isfile(path)
    }
    for path in (f"{folder}/{name}" for name in sources):
        if os.path.lexists(path) and not is_launcher(path):
            advice = "Nothing was changed. Move it away, or give another --to."
            raise OrcError(f"{path} is there, and is not one of orc's launchers. {advice}")
    modules = f"{folder}/{INSTALLED}"
    os.makedirs(modules, exist_ok=True)
    for name, source in sources.items():
        target = f"{modules}/{LAUNCHERS[name]}.py"
        with open(source, "rb") as file:
            write_atomic(target, file.read(), mode=0o644)
        py_compile.compile(target)
        write_atomic(
            f"{folder}/{name}", launcher_text(modules, LAUNCHERS[name]).encode(), mode=0o755
        )
        say(f"Installed {folder}/{name}")
    if real_path(folder) not in map(real_path, os.get_exec_path()):
        line = f'export PATH={shell_word(folder)}:"$PATH"'
        notice(f"That folder is not on PATH. Add this to your shell's profile: {line}", "warn")
    return DONE


# Doctor ###########################################################################################


def check_client() -> Iterator[tuple[str, str, str]]:
    agent = AGENTS.default
    label = AGENTS.default.label
    try:
        driver = agent.driver()
        version = run(driver.program, "--version")
        if version.status:
            raise OrcError(
                f"{driver.program} does not run ({version.errors or version.text}). Reinstall it."
            )
        driver.refuse_if_unfit()  # an old one might take the question of its sign-in for a prompt
        yield "ok", label, f"{version.text} at {driver.program}"
        label = "Sign-in"
        yield "ok", label, driver.sign_in()
    except OrcError as error:
        yield "bad", label, str(error)


def check_versions() -> Iterator[tuple[str, str, str]]:
    for agent in (each for each in AGENTS if find_program(each.program())):
        version = agent.version()
        text = f"{'.'.join(map(str, version)) or 'An unknown version'} at {agent.executable()}"
        if version > tuple(map(int, agent.tested.split("."))):
            yield "warn", agent.label, f"{text} is newer than any tested ({agent.tested})."
        elif agent is not AGENTS.default:
            yield "ok" if version else "warn", agent.label, text


def check_machine() -> Iterator[tuple[str, str, str]]:
    import importlib.util

    yield "ok", "orc", f"{__version__} at {SCRIPT}, on Python {sys.version.split()[0]}"
    answer = run("git", "--version")
    status = answer.status
    version = answer.text
    if status or tuple(map(int, re.findall(r"\d+", version)[:2])) < (2, 27):
        found = "not found" if status else version
        yield "warn", "git", f"{found}. Install git 2.27 or newer for checkpoints and worktrees."
    else:
        yield "ok", "git", version
    if not importlib.util.find_spec("_curses"):
        yield "warn", "curses", "missing, so the selector is a plain list. Install Python's curses."


def check_other_agents(rows: list[Session]) -> Iterator[tuple[str, str, str]]:
    for agent in (each for each in AGENTS if each is not AGENTS.default):
        own = [row for row in rows if row.agent == agent.name]
        stuck = sum("repair" in row.remedies for row in own)
        unchecked = [row.warning for row in own if row.warning and agent.is_dear]
        found = f"{count(len(own), 'session')} in {agent.root()}"
        if stuck:
            yield "warn", agent.label, f"{found}, {stuck} stuck. Run opencode_repair.py."
        elif unchecked:
            yield "warn", agent.label, f"{found}. {unchecked[0]}"
        elif own and not find_program(agent.program()):
            yield "warn", agent.label, f"{found}, but `{agent.name}` is not on PATH."
        elif own:
            yield "ok", agent.label, found


def check_clean_ups(library: Library, rows: list[Session]) -> Iterator[tuple[str, str, str]]:
    for agent in (each for each in AGENTS if each.retention_setting):
        own = [row for row in rows if row.agent == agent.name and row.is_conversation]
        if not own and agent is not AGENTS.default:
            continue
        days = library.retention(agent.name)
        when = f"after {days:g} days" if days < float("inf") else "never"
        period = f"{agent.label} deletes them {when} ({agent.retention_setting})"
        expiring = sum(bool(row.warning) for row in own)
        if expiring:
            advice = f"Run `{orc_line('keep', '--all')}`, or lengthen that period."
            yield "warn", "Clean-up", f"{period}; {expiring} within a week. {advice}"
        elif library.is_safe[agent.name]:
            yield "ok", "Clean-up", f"{period}, and orc keeps them"
        else:
            yield "ok", "Clean-up", period
    if library.trouble:
        yield "warn", "Keeping", library.trouble


def check_stores() -> Iterator[tuple[str, str, str]]:
    library = look_around(True)
    rows = library.rows()
    agent = AGENTS.default
    found = count(
        sum(ref[0] == agent.name for _, ref, _ in library.conversations()), "conversation"
    )
    advice = "" if rows else f". If they are elsewhere, set {agent.variables[0]}."
    yield "ok", "Conversations", f"{found} in {agent.root()}{advice}"
    yield from check_clean_ups(library, rows)
    yield from check_other_agents(rows)
    room = byte_size(Keeper(library.here).own_size())
    for label, folder, what in (
        ("Tasks", library.store.folder, count(len(library.store.names()), "task")),
        (
            "Kept",
            data_folder(),
            f"{count(len(library.kept), 'conversation')} by name; {room} that only orc has",
        ),
        ("Cache", library.index.folder, byte_size(folder_size(library.index.folder))),
    ):
        existing = folder
        while not os.path.exists(existing):
            existing = os.path.dirname(existing)
        if os.access(existing, os.W_OK):
            yield "ok", label, f"{what} in {folder}"
        else:
            yield "warn", label, f"{existing} is not writable. Check its owner and permissions."
    invalid = sum("remove" in row.remedies and "repair" not in row.remedies for row in rows)
    if invalid:
        advice = f"Recover or remove them: {orc_line('continue', '--all', '--select')}"
        yield "warn", "Stale", f"{count(invalid, 'session')} cannot be resumed. {advice}"
    yield from (("warn", "Unreadable", note) for note in dict.fromkeys(library.notes))


@command("doctor", "set-up", "check the client, git and the stores")
def command_doctor() -> int:
    styles = []
    for check in (check_machine, check_client, check_versions, check_stores):
        for style, label, text in check():
            styles.append(style)
            mark = paint({"ok": "✓", "warn": "⚠", "bad": "✗"}[style], style)
            write_line(f"{mark} {label:14} {one_line(text)}")
    if "bad" in styles:
        return FAILED
    return DONE


# Command line #####################################################################################

# Each shell passes the words so far to `orc _complete`, which prints what may come next.
COMPLETION_SCRIPTS = {
    "bash": """_orc() {
    local word
    COMPREPLY=()
    while IFS= read -r word; do
        COMPREPLY+=("$(printf %q "$word")")
    done < <(ORC _complete "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
}
complete -o default -F _orc orc orc.py""",
    "zsh": """#compdef orc orc.py
_orc() {
    local -a found
    found=(${(f)"$(ORC _complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
    if (( $#found )); then compadd -U -- $found; else _files; fi
}
if [[ $funcstack[1] == _orc ]]; then
    _orc "$@"
else
    (( $+functions[compdef] )) || { autoload -Uz compinit && compinit -i }
    compdef _orc orc orc.py
fi""",
    "fish": """function __orc_complete
    set -l words (commandline -opc)
    set -l current (commandline -ct)
    set -e words[1]
    set -l found (ORC _complete $words "$current" 2>/dev/null)
    if set -q found[1]; printf '%s\\n' $found; else; __fish_complete_path "$current"; end
end
complete -c orc -f -a '(__orc_complete)'
complete -c orc.py -f -a '(__orc_complete)'""",
}


@command(
    "completion",
    "set-up",
    "print a completion script",
    option("shell", "bash, zsh or fish", "SHELL", choices=tuple(COMPLETION_SCRIPTS)),
)
def command_completion(shell: str) -> int:
    print(COMPLETION_SCRIPTS[shell].replace("ORC", orc_line()))
    return DONE


def overview() -> str:
    lines = [
        "usage: orc COMMAND [OPTIONS]",
        "",
        "Find, check and resume coding agents' conversations.",
        "With no command, on a terminal: one screen of who needs you, where you act on them.",
    ]
    for group, heading in GROUPS.items():
        own = [name for name, each in COMMANDS.items() if each.group == group]
        own.sort(key=lambda name: name not in ("status", "continue"))
        lines += ["", f"{heading}:", *(f"  {name:14}{COMMANDS[name].help}" for name in own)]
    return "\n".join([*lines, "", "Each command has --help. `orc --version` prints the version."])


def split_command(words: list[str]) -> tuple[str, list[str]]:
    length = 2 if " ".join(words[:2]) in COMMANDS else 1
    return " ".join(words[:length]), words[length:]


def build_parser(name: str) -> argparse.ArgumentParser:
    import argparse

    command = COMMANDS[name]
    formatter = functools.partial(argparse.HelpFormatter, width=min(terminal_size()[1], 100) - 2)
    related = [other for other in COMMANDS if other.startswith(f"{name} ")]
    parser = argparse.ArgumentParser(
        f"orc {name}",
        description=command.help,
        epilog=f"See also: {', '.join(related)}" if related else None,
        formatter_class=formatter,
        allow_abbrev=False,
    )
    group = parser.add_mutually_exclusive_group() if command.exclusive else parser
    for names, details in command.arguments:
        (group if names[0] in command.exclusive else parser).add_argument(*names, **details)
    return parser


def completions(words: list[str]) -> list[str]:
    """What may stand in the place of the last word."""
    *before, current = words or [""]
    name, rest = split_command(before)
    flag = rest[-1] if rest else ""
    arguments = COMMANDS[name].arguments if name in COMMANDS else ()
    fixed = {
        "--weight": PHASES,
        "--permission-mode": PERMISSION_MODES,
        "--agent": AGENTS.by_name,
        "--with": AGENTS.by_name,
    }
    found: Iterable[str] = ()
    if not before:
        found = [*(name for name in COMMANDS if " " not in name), "--help", "--version"]
    elif flag in fixed:
        found = fixed[flag]
    elif flag == "--continue-worktree":
        found = filter(None, (row.worktree for row in look_around(False).rows(dear=False)))
    elif current.startswith("-"):
        found = ["--help", *(each for names, _ in arguments for each in names)]
    elif flag != "--session" and any(flag in names and "metavar" in d for names, d in arguments):
        found = ()
    elif name in ("continue", "log", "keep", "check", "repair", "export", "jump"):
        rows = look_around(False).rows()
        found = [row.id for row in rows if name != "keep" or row.kind == "conversation"]
    elif TASK in arguments or TASKS in arguments:
        found = Store.around(working_folder()).names()
    elif not rest:
        found = [other.split()[1] for other in COMMANDS if other.startswith(f"{name} ")]
        found += COMPLETION_SCRIPTS if name == "completion" else ()
    fitting = (word for word in found if word.lower().startswith(current.lower()))
    return [word for word in dict.fromkeys(fitting) if word.isprintable()]


def unknown_command(name: str) -> OrcError:
    import difflib

    if not name:
        return OrcError(f"give a command.\n\n{overview()}", "usage")
    problem = f"unknown command `{name}`."
    for close in difflib.get_close_matches(name.lower(), COMMANDS, 1):
        problem += f" Did you mean `{close}`?"
    return OrcError(f"{problem} For them all: {orc_line('--help')}", "usage")


def dispatch(words: list[str]) -> int:
    name, rest = split_command(words)
    if name in ("-h", "--help", "help"):
        if split_command(rest)[0] in COMMANDS:
            return dispatch([*rest, "--help"])
        print(overview())
        return DONE
    if name in ("-V", "--version"):
        print(f"orc {__version__}")
        return DONE
    if not name.startswith("_"):
        with contextlib.suppress(OrcError):  # the command says so, if its folder is gone
            Project.recover_all(working_folder(), notice)
    if not words and has_full_screen():
        return command_status(watch=True)
    if not words and sys.stdout.isatty():
        status = command_status()
        say(f"For every command: {orc_line('--help')}", "dim")
        return status
    # These are how orc calls itself, and are no part of its interface.
    if name == "_complete":
        sys.stdout.writelines(f"{word}\n" for word in completions(rest))
        return DONE
    if name == "_search":
        print(Search.answer(sys.stdin.read()))
        return DONE
    if name == "_runner" and len(rest) == 4:
        return run_detached(*rest)
    if name == "_open" and len(rest) == 2:
        row = named_row(rest[0])[1]
        if rest[1]:
            return go_on(Choice(row, rest[1]), True)
        return go_on_in(row)
    if name == "_notify" and len(rest) == 2:
        UserCommands(Store(rest[0]), Store(rest[0]).load(rest[1])).send_notification()
        return DONE
    if name == "_server" and len(rest) == 1:
        Server(Store(rest[0])).serve(None, ignore, dispatch=False)
        return DONE
    if name not in COMMANDS:
        raise unknown_command(name)
    extra: list[str] = []
    if name in ("continue", "diff") and "--" in rest[1 if name == "diff" else 0 :]:
        rest, extra = rest[: rest.index("--")], rest[rest.index("--") + 1 :]
    given = COMMANDS[name].switched(rest)
    if given is None:
        parser = build_parser(name)
        args, left_over = parser.parse_known_args(rest)
        if left_over:  # words on both sides of a flag, or a mistake; this way takes longer
            args = parser.parse_args(rest) if "--" in rest else parser.parse_intermixed_args(rest)
        given = vars(args)
    if "since" in given:
        given["only"] = Filter.typed(*map(given.pop, Filter.FIELDS))
    if name == "continue":
        given["extra"] = extra
    elif extra:
        given["paths"] += extra
    return COMMANDS[name].run(**given)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, given its words without the program's name. Returns the exit status."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed; and the next file opened would take its number
            setattr(sys, name, open(os.devnull, mode))
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    gc.set_threshold(100_000)  # rows hold no cycles, and looking for them slows a listing
    try:
        status = dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except SystemExit as leaving:  # argparse's
        if isinstance(leaving.code, int):
            return leaving.code
        return FAILED
    except KeyboardInterrupt:
        return CANCELLED
    except BrokenPipeError:
        for descriptor in (1, 2):  # or the flush at exit would complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        return DONE
    except (OSError, OrcError) as error:
        with contextlib.suppress(OSError):
            notice(f"orc: {explain(error)}")
        return {"usage": BAD_USAGE, "cancelled": CANCELLED}.get(getattr(error, "kind", ""), FAILED)


if __name__ == "__main__":
    exit_status = main()
    gc.freeze()  # spares the collection on the way out
    sys.exit(exit_status)
