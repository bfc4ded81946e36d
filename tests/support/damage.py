"""Damage to a Claude Code session as users report it, and what Anthropic's API refuses."""

from __future__ import annotations

import base64
import copy
import json
import re
import struct
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from support import opencode_provider as strict

Json = dict[str, Any]
Records = list[Any]  # a damage may put a line of raw text among them
TURNS = (
    "apple [[say pear]]",
    "banana [[bash echo kiwi]] [[say plum]]",
    "cherry [[write c.txt fig]] [[say lime]]",
    "guava [[say melon]]",
)
WORDS = ("apple", "pear", "banana", "plum", "cherry", "lime", "guava", "melon")


def refusal(body: Json) -> tuple[int, str] | None:
    if len(json.dumps(body)) > 32_000_000:
        return 413, "Request exceeds the maximum allowed number of bytes."
    messages: list[Json] = []
    for message in body["messages"]:  # the API joins neighbours of one role
        if message["role"] == "system":
            continue
        if messages and messages[-1]["role"] == message["role"]:
            messages[-1]["content"] += strict.blocks(message)
        else:
            messages.append({"role": message["role"], "content": strict.blocks(message)})
    try:
        strict.validate("anthropic", {"messages": messages})
    except strict.Refusal as reason:
        return 400, str(reason)
    return None


def damaged_copy(sound: Path, damage: Callable[[Records], object]) -> Path:
    session = str(uuid.uuid4())
    records = [
        json.loads(line) for line in sound.read_text().replace(sound.stem, session).splitlines()
    ]
    damage(records)
    lines = (r if isinstance(r, str) else json.dumps(r, separators=(",", ":")) for r in records)
    path = sound.with_stem(session)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def lost(heard: str, words: tuple[str, ...] = WORDS) -> list[str]:
    prose = re.sub(r"\[\[.*?\]\]", "", heard)  # a prompt's directives name the reply too
    return [word for word in words if not re.search(rf"\b{word}\b", prose)]


def message(records: Records, role: str, word: str) -> Json:
    talk = (r for r in records if isinstance(r, dict) and r["type"] == role)
    return next(r for r in talk if word in re.sub(r"\[\[.*?\]\]", "", json.dumps(r["message"])))


def result(records: Records) -> Json:
    return message(records, "user", "kiwi")["message"]["content"][0]


def unlink(records: Records, record: Json) -> None:
    records.remove(record)
    for child in records:
        if child.get("parentUuid") == record["uuid"]:
            child["parentUuid"] = record["parentUuid"]


def png(side: int, padding: int = 0) -> Json:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", side, 1, 8, 0, 0, 0, 0))
    data = b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(bytes(side + 1)))
    data += chunk(b"prVt", bytes(padding)) + chunk(b"IEND", b"")
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def missing_parent(records: Records) -> None:
    message(records, "user", "cherry")["parentUuid"] = str(uuid.uuid4())


def missing_parent_a_day_later(records: Records) -> None:  # on the first prompt after a resume
    missing_parent(records)
    for record in records[: records.index(message(records, "user", "cherry"))]:
        if "timestamp" in record:
            record["timestamp"] = f"{int(record['timestamp'][:4]) - 1}{record['timestamp'][4:]}"


def behind_a_hook(records: Records, parent: str | None) -> None:
    """Put a hook's progress record, dated as the reply before, between "cherry" and this parent."""
    prompt, reply = message(records, "user", "cherry"), message(records, "assistant", "plum")
    hook = {**reply, "type": "progress", "uuid": str(uuid.uuid4()), "parentUuid": parent}
    hook["data"] = {"type": "hook_progress", "hookEvent": "Stop", "hookName": "Stop"}
    del hook["message"]
    records.insert(records.index(prompt), hook)
    prompt["parentUuid"] = hook["uuid"]


def missing_parent_behind_a_hook(records: Records) -> None:
    missing_parent_a_day_later(records)
    behind_a_hook(records, str(uuid.uuid4()))


def hook_in_the_chain(records: Records) -> None:
    parent = message(records, "user", "cherry")["parentUuid"]
    missing_parent_a_day_later(records)
    behind_a_hook(records, parent)


def torn_line(records: Records) -> None:
    at = records.index(message(records, "assistant", "plum"))
    records[at] = json.dumps(records[at])[:200]


def nul_hole(records: Records) -> None:
    first = records.index(message(records, "assistant", "plum"))
    records[first : records.index(message(records, "user", "cherry"))] = ["\0" * 4096]


def second_root(records: Records) -> None:  # a resume that loaded nothing went on from there
    message(records, "user", "cherry")["parentUuid"] = None


def two_writers(records: Records) -> None:  # "guava" was typed in a second terminal
    message(records, "user", "guava")["parentUuid"] = message(records, "user", "cherry")[
        "parentUuid"
    ]


def parent_loop(records: Records) -> None:
    message(records, "user", "cherry")["parentUuid"] = message(records, "assistant", "melon")[
        "uuid"
    ]


def call_without_result(records: Records) -> None:
    unlink(records, message(records, "user", "kiwi"))


def result_without_call(records: Records) -> None:
    unlink(records, message(records, "assistant", "kiwi"))


def repeated_call_id(records: Records) -> None:
    call = message(records, "assistant", "c.txt")["message"]["content"][0]
    answer = message(records, "user", call["id"])["message"]["content"][0]
    call["id"] = answer["tool_use_id"] = result(records)["tool_use_id"]


def foreign_call_id(records: Records) -> None:  # after a turn with another vendor's model
    call = message(records, "assistant", "kiwi")["message"]["content"][0]
    call["id"] = result(records)["tool_use_id"] = "functions.Bash:0"


def bad_tool_name(records: Records) -> None:
    message(records, "assistant", "kiwi")["message"]["content"][0]["name"] = "Bash" + " x" * 120


def empty_text(records: Records) -> None:
    message(records, "assistant", "plum")["message"]["content"].insert(
        0, {"type": "text", "text": ""}
    )


def empty_text_beside_image(records: Records) -> None:
    text = {"type": "text", "text": "cherry"}
    message(records, "user", "cherry")["message"]["content"] = [
        text,
        png(8),
        {"type": "text", "text": ""},
    ]


def foreign_signature(records: Records) -> None:
    thought = {"type": "thinking", "thinking": "Hmm.", "signature": "abcdef012345"}
    message(records, "assistant", "plum")["message"]["content"].insert(0, thought)


def half_surrogate(records: Records) -> None:
    result(records)["content"] = "kiwi \ud83d"


def large_image(records: Records) -> None:
    result(records)["content"] = [png(8, 5_000_000)]


def wide_image(records: Records) -> None:
    result(records)["content"] = [png(9000)]


def mislabelled_image(records: Records) -> None:
    image = png(8)
    image["source"]["media_type"] = "image/jpeg"
    result(records)["content"] = [image]


def many_images(records: Records) -> None:  # over 32 MB in one request
    result(records)["content"] = [copy.deepcopy(png(8, 3_000_000)) for _ in range(9)]


def too_long(records: Records) -> None:  # one tool output fills the context
    result(records)["content"] = "kiwi " * 200_000


def too_long_at_the_end(records: Records) -> None:  # the same, from a pasted prompt
    message(records, "user", "guava")["message"]["content"] = "guava " + "log line\n" * 110_000


def untouched(records: Records) -> None:
    pass


DAMAGES = {
    damage.__name__: damage
    for damage in (
        untouched, missing_parent, missing_parent_a_day_later, torn_line, nul_hole, second_root, two_writers,
        parent_loop, call_without_result, result_without_call, repeated_call_id, foreign_call_id, bad_tool_name,
        empty_text, empty_text_beside_image, foreign_signature, half_surrogate, large_image, wide_image,
        mislabelled_image, many_images, too_long, too_long_at_the_end, missing_parent_behind_a_hook, hook_in_the_chain,
    )
}  # fmt: skip
