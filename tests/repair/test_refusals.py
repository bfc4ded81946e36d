"""Refusals in each provider's wording, on OpenCode 1 and 2. Each is also run on real OpenCode."""

import base64
import json
import random
import struct
import zlib
from typing import NamedTuple

import pytest
from support.captures import Capture

import opencode_repair as tool

GENERATIONS = pytest.mark.parametrize("version", ["1.19.5", "2.2.5"])
CLAUDE, FOREIGN = "anthropic/claude-opus-4-5", "ab12" * 6
BAD_SIGNATURE = "messages.1.content.0: Invalid `signature` in `thinking` block"
PDF = base64.b64encode(b"%PDF-1.4 a report").decode()
BIG = "THE-START " + "word " * 200_000 + "THE-END"


def png(width=4, padding=0):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, 1, 8, 0, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(bytes(width + 1))) + chunk(b"paDd", bytes(padding))
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + head + body + chunk(b"IEND", b"")).decode()


def use_model(capture, model):
    provider, _, name = model.partition("/")
    for own, data in capture.rows("assistant"):
        capture.put_row(own, {**data, "model": {"providerID": provider, "id": name}})
    for own, parent, data in [] if capture.rows() else capture.records("message"):
        ids = {"providerID": provider, "modelID": name}
        capture.put(
            "message", own, parent, {**data, **({"model": ids} if "model" in data else ids)}
        )


def edit_first(capture, kind, old, new):
    """Change the first part of a type: by `old` in OpenCode 1's form, by `new` in OpenCode 2's."""
    for own, data in capture.rows("assistant"):
        for item in (item for item in data["content"] if item["type"] == kind):
            new(item)
            return capture.put_row(own, data)
    own, parent, data = capture.parts(kind)[0]
    old(data)
    return capture.put("part", own, parent, data)


def attach(capture, *images):
    """To the first prompt."""
    for own, data in capture.rows("user")[:1]:
        source = {"mime": "image/png", "source": {"type": "inline"}}
        files = [{**source, "data": each, "name": f"{n}.png"} for n, each in enumerate(images)]
        return capture.put_row(own, {**data, "files": files})
    own, parent, _ = capture.parts("text")[0]
    for n, each in enumerate(images):
        file = {"mime": "image/png", "filename": f"{n}.png", "url": f"data:image/png;base64,{each}"}
        capture.put("part", f"{own}{n:03}", parent, {"type": "file", **file})


def signed(provider, **fields):
    def plant(capture):
        edit_first(
            capture,
            "reasoning",
            lambda data: data.update(metadata={provider: fields}),
            lambda item: item.update(native=fields),
        )

    return plant


def empty_turn(capture):
    for own, data in capture.rows("assistant")[1:2]:
        return capture.put_row(own, {**data, "content": data["content"][:1]})
    own, parent, data = next(p for p in capture.parts("text") if p[2]["text"].startswith("Done"))
    return capture.put("part", own, parent, {**data, "text": ""})


def pdf_result(capture):
    url = f"data:application/pdf;base64,{PDF}"
    file = {"type": "file", "mime": "application/pdf"}
    edit_first(
        capture,
        "tool",
        lambda data: data["state"].update(attachments=[{**file, "url": url}]),
        lambda item: item["state"]["content"].append({**file, "uri": url}),
    )


def big_prompt(capture):
    for own, data in capture.rows("user")[-1:]:
        return capture.put_row(own, {**data, "text": BIG})
    prompt = [m for m in capture.records("message") if m[2]["role"] == "user"][-1][0]
    own, parent, data = next(part for part in capture.parts("text") if part[1] == prompt)
    return capture.put("part", own, parent, {**data, "text": BIG})


def aborted(capture):
    message, state = "Tool execution aborted", {"status": "error", "input": {"command": "make"}}
    edit_first(
        capture,
        "tool",
        lambda data: data.update(
            callID="toolu_cut", state={**state, "error": message, "time": {"start": 1, "end": 2}}
        ),
        lambda item: item.update(
            id="toolu_cut", state={**state, "error": {"type": "aborted", "message": message}}
        ),
    )


def stored(capture):
    return json.dumps([capture.rows() or capture.records("part")])


def notes(*numbers):
    def check(capture):
        (session,) = (folder := tool.DataFolder(str(capture.data))).sessions()
        texts = [part.text for part in folder.load(session).history.parts()]
        folder.close()
        found = [text.split()[2] for text in texts if text.startswith("[The attachment")]
        assert found == [f"{number}.png" for number in numbers]

    return check


def holds(*wanted, gone=()):
    def check(capture):
        text = stored(capture)
        assert all(each in text for each in wanted) and not any(each in text for each in gone)

    return check


class Case(NamedTuple):
    plant: object
    model: str
    limit: dict
    rule: str
    check: object


def refusing(message, pattern, status=400, **more):
    return {"status": status, "words": message, "pattern": pattern, **more}


UNSIGNED = holds("The user asks", gone=[FOREIGN])
BEDROCK = "amazon-bedrock/anthropic.claude-opus-4-5"
CASES = {
    "bedrock signature": Case(
        signed("bedrock", signature=FOREIGN),
        BEDROCK,
        refusing(f"The model returned the following errors: {BAD_SIGNATURE}", FOREIGN),
        "signature",
        UNSIGNED,
    ),
    "copilot signature": Case(
        signed("copilot", reasoningOpaque=FOREIGN),
        "github-copilot/claude-opus-4.5",
        refusing(BAD_SIGNATURE, FOREIGN),
        "signature",
        UNSIGNED,
    ),
    "gemini signature": Case(
        signed("google", thoughtSignature=FOREIGN),
        "google/gemini-3-pro",
        refusing("Corrupted thought signature.", FOREIGN),
        "signature",
        UNSIGNED,
    ),
    "empty for kimi": Case(
        empty_turn,
        "moonshot/kimi-k2",
        refusing(
            "the message at position 4 with role 'assistant' must not be empty",
            r'"role":"assistant","content":(""|null)(,"reasoning\w*":"[^"]*")?}',
        ),
        "empty-reply",
        holds("The result is in"),
    ),
    "empty for bedrock": Case(
        empty_turn,
        BEDROCK,
        refusing(
            "The content field in the Message object at messages.3 is empty.", r'"content":\[\]'
        ),
        "empty-reply",
        holds("The result is in"),
    ),
    "lost item": Case(
        signed("openai", itemId="rs_0a1", reasoningEncryptedContent=FOREIGN),
        "openai/gpt-5",
        refusing("Item with id 'rs_0a1' not found.", f"rs_0a1|{FOREIGN}", 404),
        "lost-item",
        holds("The user asks", gone=['"itemId"']),
    ),
    "one wide image of 21": Case(
        lambda capture: attach(capture, *[png()] * 9, png(2100), *[png()] * 11),
        CLAUDE,
        refusing(
            "image dimensions exceed max allowed size for many-image requests: 2000 pixels", "(?!)"
        ),
        "many-images",
        notes(0),
    ),
    "one wide image of 30": Case(
        lambda capture: attach(capture, *[png()] * 9, png(2100), *[png()] * 20),
        CLAUDE,
        refusing(
            "image dimensions exceed max allowed size for many-image requests: 2000 pixels", "(?!)"
        ),
        "many-images",
        notes(9),
    ),
    "52 images": Case(
        lambda capture: attach(capture, *[png()] * 52),
        CLAUDE,
        refusing(
            "request contains 52 images, exceeding the maximum of 50 allowed per request",
            '"type":"image"',
            most=50,
        ),
        "image-count",
        notes(0, 1),
    ),
    "8 MB of images": Case(
        lambda capture: attach(capture, *[png(padding=1_000_000)] * 8),
        CLAUDE,
        refusing("Request Entity Too Large", "(?!)", 413, size=5e6),
        "too-large",
        notes(0, 1, 2, 3, 4),
    ),
    "a named size": Case(
        lambda capture: attach(capture, png(), *[png(padding=1_000_000)] * 8),
        CLAUDE,
        refusing("Request body too large: the limit is 9 MB", "(?!)", 413, size=9e6),
        "too-large",
        notes(1, 2),
    ),
    "pdf": Case(
        pdf_result,
        CLAUDE,
        refusing(
            "messages.2.content.0.tool_result.content.1: The PDF specified was not valid.", PDF
        ),
        "attachment",
        holds("application/pdf was taken out", gone=[PDF]),
    ),
    "1 MB prompt": Case(
        big_prompt,
        CLAUDE,
        refusing("prompt is too long: 250012 tokens > 200000 maximum", "(?!)", size=8e5),
        "too-large",
        holds("THE-START", "THE-END", "were cut here", gone=["word " * 2000]),
    ),
    "aborted call": Case(
        aborted,
        CLAUDE,
        refusing("No tool output found for function call toolu_cut.", "toolu_cut"),
        "aborted-call",
        holds("Tool execution aborted", '"make"', gone=['"toolu_cut"']),
    ),
}


def planted(home, version, case):
    capture = Capture(home, f"{version}-valid-thinking")
    use_model(capture, case.model)
    case.plant(capture)
    return capture


def repair(capture, case):
    (row,) = capture.json("--list")
    assert (row["health"], row["repairable"]) == ("stuck", True)
    report = capture.json("--repair", capture.id)
    assert report["repaired"] and case.rule in [each["rule"] for each in report["findings"]]
    case.check(capture)
    assert capture.json("--repair", capture.id, code=3)["health"] == "healthy"
    return report["backup_id"]


@GENERATIONS
@pytest.mark.parametrize("name", CASES)
def test_it_is_stuck_then_repaired_and_the_backup_has_what_was_cut(home, version, name):
    case = CASES[name]
    capture = planted(home, version, case)
    capture.refuse(case.limit["words"], case.limit["status"])
    before = capture.state()
    capture.run("--restore", repair(capture, case))
    assert capture.state() == before


@pytest.mark.real
@GENERATIONS
@pytest.mark.parametrize("name", CASES)
def test_real_opencode_is_refused_and_then_continues(home, version, name):
    case = CASES[name]
    # Later clients never send an empty reply, and 1.19 compacts its way past a 413.
    if case.rule == "empty-reply" and name.endswith("bedrock"):
        version = {"1.19.5": "1.1.65", "2.2.5": "1.0.185"}[version]
    elif case.rule == "empty-reply" or case.limit["status"] == 413:
        version = version.replace("1.19.5", "1.1.65")
    capture = planted(home, version, case)
    capture.go_on(code=1, model=case.model, limit=case.limit)
    repair(capture, case)
    assert capture.go_on(model=case.model, limit=case.limit).startswith("ok:")


@pytest.mark.real
@GENERATIONS
def test_reasoning_that_was_encrypted_for_another_account(home, version):
    capture = Capture(home, f"{version}-valid-thinking")
    log = home.root / "requests.jsonl"
    (capture.folder / "fruit.txt").write_text("kiwi")

    def send(key, message="", code=0):
        capture.go_on("--key", key, "--say", message, "--log", log, code=code, model="openai/gpt-5")
        return json.loads(log.read_text().splitlines()[-1])

    # The call's result goes back with the reasoning before it, so its own account takes that.
    accepted = send("first", "@think @read=fruit.txt")
    assert "encrypted_content" in json.dumps(accepted["body"]["input"])
    refused = send("second", code=1)
    assert "could not be verified" in refused["refusal"]
    report = capture.json("--check", capture.id)
    assert report["health"] == "stuck"
    assert {each["rule"] for each in report["findings"]} == {"encrypted-reasoning"}
    content = capture.content()
    assert capture.json("--repair", capture.id)["repaired"]
    assert capture.content() == content and "Thinking about" in str(content)

    def turns(exchange):
        items = exchange["body"]["input"]
        spoken = [item for item in items if item.get("role") not in ("system", "developer")]
        return [tool.omit(item, "id") for item in spoken if item.get("type") != "reasoning"]

    before = turns(refused)
    assert "kiwi" in str(before) and turns(send("second"))[: len(before)] == before


def lacking(name):
    return lambda data: data["state"].pop(name)


INCOMPLETE = {
    "no time": ("tool", lacking("time"), lambda item: item.pop("time")),
    "no output": ("tool", lacking("output"), lacking("content")),
    "no input": ("tool", lacking("input"), lacking("input")),
    "no state": ("tool", lambda data: data.pop("state"), lambda item: item.pop("state")),
    "no text": ("reasoning", *[lambda data: data.update(text=None)] * 2),
    "flat metadata": (
        "reasoning",
        lambda data: data["metadata"].update(stray=1),
        lambda item: item.update(native="stray"),
    ),
}


@GENERATIONS
@pytest.mark.parametrize("fault", INCOMPLETE)
@pytest.mark.parametrize("with_opencode", [False, pytest.param(True, marks=pytest.mark.real)])
def test_a_part_that_opencode_cannot_convert_is_filled_in(home, version, fault, with_opencode):
    capture = Capture(home, f"{version}-valid-thinking")
    edit_first(capture, *INCOMPLETE[fault])
    if with_opencode:
        capture.go_on(code=1)
    assert capture.json("--list")[0]["health"] == "stuck"
    assert "Filled in" in capture.run("--repair", capture.id).stdout
    assert capture.health() == "healthy"
    assert not with_opencode or capture.go_on().startswith("ok:")


@GENERATIONS
def test_an_aborted_call_alone_is_no_damage(home, version):
    capture = planted(home, version, CASES["aborted call"])
    assert capture.health() == "healthy"
    capture.refuse("No tool output found for function call toolu_cut2.")
    assert "no rule finds the cause" in capture.run("--repair", capture.id, code=1).stderr


@GENERATIONS
@pytest.mark.parametrize(
    "status, message",
    [
        (400, "messages.3.content.1: `tool_use` ids must be unique"),
        (400, "prompt is too long: 201000 tokens > 200000 maximum"),
        (400, "insufficient tool messages following tool_calls message"),
        (404, "The model does not exist"),
        (413, "Request Entity Too Large"),
        (403, "Your input was flagged by moderation"),
        (502, "Upstream said: invalid_request_error"),
    ],
)
def test_a_refusal_whose_cause_is_not_found_is_quoted_and_never_repaired(
    home, version, status, message
):
    capture = Capture(home, f"{version}-valid-thinking")
    capture.refuse(message, status)
    before, listing = capture.state(), capture.run("--list")
    assert "1 stuck" in listing.stderr and "--repair-all" not in listing.stderr
    done = capture.run("--repair", capture.id, code=1)
    assert all(each in done.stderr for each in (message, "/fork", "another model"))
    assert capture.state() == before
    forced = capture.run("--repair", capture.id, "--force", code=None)
    assert "Repaired" not in forced.text and capture.health() != "healthy"


def test_a_repair_is_reported_in_the_past_tense(home):
    capture = Capture(home, "2.2.5-base-url-swap")
    assert "→ Remove the signature" in capture.run("--check", capture.id).stdout
    output = capture.run("--repair", capture.id).stdout
    assert "✓ Removed the signature" in output and "→" not in output


def test_the_size_of_an_image_depends_on_the_host(home):
    capture = Capture(home, "1.19.5-valid-thinking")
    attach(capture, png(padding=5_000_000))
    assert capture.health() == "healthy"
    use_model(capture, BEDROCK)
    assert "over 5 MB" in capture.json("--list")[0]["problem"]


def compact(capture, number):
    text = f"Summary {number}"
    if capture.rows():
        return capture.add_row(
            "compaction", {"status": "completed", "reason": "auto", "summary": text}
        )
    (_, _, prompt), *_, (last, _, reply) = capture.records("message")
    times = {"created": reply["time"]["created"] + 9, "completed": reply["time"]["created"] + 9}
    capture.put("message", f"{last}1", capture.id, {**prompt, "time": times})
    capture.put("part", f"prt_c{number}", f"{last}1", {"type": "compaction", "auto": True})
    summary = {**reply, "parentID": f"{last}1", "summary": True, "time": times}
    capture.put("message", f"{last}2", capture.id, summary)
    return capture.put("part", f"prt_s{number}", f"{last}2", {"type": "text", "text": text})


@GENERATIONS
@pytest.mark.parametrize("with_opencode", [False, pytest.param(True, marks=pytest.mark.real)])
def test_compactions_in_a_row_and_a_revert_are_risks_that_force_clears(
    home, version, with_opencode
):
    capture = Capture(home, f"{version}-valid-thinking")
    compact(capture, 1)
    assert capture.health() == "healthy"
    compact(capture, 2), compact(capture, 3)
    table, first = (
        "session_v2" if capture.rows() else "session",
        capture.rows() or capture.records("message"),
    )
    assert capture.json("--list")[0]["health"] == "at_risk"
    capture.sql(f"UPDATE {table} SET revert = ?", json.dumps({"messageID": first[-1][0]}))
    report = capture.json("--repair", capture.id, code=3)
    assert {each["rule"] for each in report["findings"]} == {"revert", "compaction-loop"}
    capture.run("--repair", capture.id, "--force")
    holds("Summary 1", gone=["Summary 2", "Summary 3"])(capture)
    assert capture.sql(f"SELECT revert FROM {table}") == [(None,)] and capture.health() == "healthy"
    assert not with_opencode or capture.go_on().startswith("ok:")


@pytest.mark.parametrize("version", ["1.1.65", "1.19.5"])
def test_a_diff_file_of_nuls_is_named_and_moved_into_the_backup(home, version):
    capture = Capture(home, f"{version}-valid-thinking")
    diff = capture.data / "storage/session_diff" / f"{capture.id}.json"
    diff.parent.mkdir(parents=True, exist_ok=True)
    diff.write_bytes(bytes(300))
    (row,) = capture.json("--list")
    assert row["health"] == "at_risk" and str(diff) in row["problem"]  # a prompt still works
    backup = capture.json("--repair", capture.id)["backup_id"]
    assert (capture.data / "repair-backups" / backup / "session_diff.json").read_bytes() == bytes(
        300
    )
    assert not diff.exists() and capture.health() == "healthy"
    capture.run("--restore", backup)
    assert diff.read_bytes() == bytes(300)


def test_the_fewest_and_oldest_attachments_are_removed():
    rng, session = random.Random(1), tool.Key("session", "global", "ses_1")
    for _ in range(200):
        sizes = [rng.randrange(1, 4000) for _ in range(rng.randrange(1, 8))]
        limit = rng.randrange(1, sum(sizes) + 1)
        refusal = {"data": {"statusCode": 413, "message": f"The limit is {limit} bytes"}}
        records = {
            session: {"version": "1.19.5"},
            tool.Key("message", "ses_1", "a"): {"role": "user"},
            tool.Key("message", "ses_1", "b"): {"role": "assistant", "error": refusal},
        }
        for number, size in enumerate(sizes):
            file = {"type": "file", "mime": "audio/wav", "url": "data:," + "A" * size}
            records[tool.Key("part", "a", str(number))] = file
        request = tool.Request(tool.History(records, tool.Setting("D", 0)))
        gone = [int(finding.part) for finding in tool.too_large(request)]
        enough = [
            [n for n in range(len(sizes)) if mask >> n & 1]
            for mask in range(2 ** len(sizes))
            if sum(size for n, size in enumerate(sizes) if not mask >> n & 1) <= limit * 0.95
        ]
        assert gone == min(enough, key=lambda each: (len(each), each))


@GENERATIONS
@pytest.mark.parametrize(
    "status, message, health",
    [
        (429, "Request too large for gpt-4o on tokens per min (TPM): Limit 30000", "stuck"),
        (413, "Request too large for model `llama`. Upgrade at /settings/billing", "stuck"),
        (400, "Value 'billing.get' at 'messages.2.member.toolUse.name' failed", "stuck"),
        (500, "Could not process image", "stuck"),
        (500, "Invalid 'input[3].name': string does not match pattern", "stuck"),
        (500, "No tool output found for function call call_1.", "stuck"),
        (429, "Rate limit reached for gpt-4o on tokens per min (TPM): Limit 30000", "healthy"),
        (400, "Your credit balance is too low. Go to Plans & Billing.", "healthy"),
    ],
)
def test_a_message_about_the_request_outweighs_the_status(home, version, status, message, health):
    capture = Capture(home, f"{version}-valid-thinking")
    capture.refuse(message, status)
    assert capture.json("--list")[0]["health"] == health


@pytest.mark.parametrize(
    "message, sizes, cuts",
    [
        ("prompt is too long: 900000 tokens > 200000 maximum", [95_000], 0),
        ("prompt is too long: 500000 tokens > 200000 maximum", [100_000] * 10, 9),
        ("Request too large on tokens per min (TPM): Limit 6000, Requested 35000", [35_000] * 4, 0),
        ("Request too large on tokens per min (TPM): Limit 30000, Requested 50000", [200_000], 1),
    ],
)
def test_a_cut_must_cover_the_tokens_that_the_refusal_counts(message, sizes, cuts):
    refusal = {"data": {"statusCode": 400, "message": message}}
    records = {
        tool.Key("session", "global", "ses_1"): {"version": "1.19.5"},
        tool.Key("message", "ses_1", "a"): {"role": "user"},
        tool.Key("message", "ses_1", "b"): {"role": "assistant", "error": refusal},
    }
    for number, size in enumerate(sizes):
        records[tool.Key("part", "a", str(number))] = {"type": "text", "text": "x" * size}
    diagnosis = tool.diagnose(tool.History(records, tool.Setting("D", 0)))
    assert diagnosis.health == "stuck"
    assert sum(each.rule == "too-large" for each in diagnosis.findings) == cuts


@pytest.mark.parametrize(
    "message",
    [
        "Too many images in request: 52, maximum allowed: 50.",
        "Exceeded maximum number of images (50) allowed in the request.",
        "Total number of images exceeds the maximum allowed of 50.",
        "The number of images cannot exceed 50.",
    ],
)
def test_a_count_of_images_in_other_phrasings(home, message):
    capture = planted(home, "1.19.5", CASES["52 images"])
    capture.refuse(message)
    repair(capture, CASES["52 images"])


def api_error(message, **fields):
    return {"error": {"name": "APIError", "data": {"message": message, **fields}}}


FINAL_REFUSALS = {
    "a content filter without an error": {"finish": "content-filter"},
    "not retryable, without a status": api_error("Unheard of", isRetryable=False),
    "also mentions a quota": api_error(
        "prompt is too long. See your quota.", statusCode=400, isRetryable=False
    ),
    "an error that is plain text": {"error": "messages.1: no"},
}


def assert_health(capture, health):
    assert capture.json("--list")[0]["health"] == capture.health() == health


@pytest.mark.parametrize("version", ["1.1.65", "1.19.5"])
@pytest.mark.parametrize("name", FINAL_REFUSALS)
def test_a_last_turn_that_was_refused_is_never_healthy(home, version, name):
    capture = Capture(home, f"{version}-valid-thinking")
    own, parent, data = capture.records("message")[-1]
    capture.put("message", own, parent, {**data, **FINAL_REFUSALS[name]})
    assert_health(capture, "stuck")


def test_a_later_prompt_without_a_model_does_not_hide_a_refusal(home):
    capture = Capture(home, "1.2.27-valid-thinking")
    capture.refuse("Unheard of")
    own, parent, data = capture.records("message")[-1]
    prompt = {"role": "user", "time": {"created": data["time"]["created"] + 1}}
    capture.put("message", own + "z", parent, prompt)
    assert_health(capture, "stuck")


@pytest.mark.parametrize("where", ["finish", "idle"])
def test_opencode_2_can_store_a_refusal_outside_the_replys_error(home, where):
    capture = Capture(home, "2.2.5-valid-thinking")
    own, data = capture.rows("assistant")[-1]
    if where == "finish":
        capture.put_row(own, {**data, "finish": "content-filter"})
    else:
        capture.put_row(own, {**data, "error": {"type": "unknown", "message": "Disconnected"}})
        error = {"type": "provider.invalid-request", "message": "Unheard of", "status": 400}
        capture.add_row("idle", {"outcome": "failed", "error": error})
    assert_health(capture, "stuck")


def test_an_upgrade_does_not_prove_that_any_refusal_is_resolved(home):
    capture = Capture(home, "2.2.5-valid-thinking")
    own, data = capture.rows("assistant")[-1]
    error = {"type": "provider.error", "message": "messages.1: `tool_use` ids must be unique"}
    capture.put_row(own, {**data, "error": error})
    assert_health(capture, "at_risk")
    capture.put_row(own, {**data, "error": error, "cost": None})
    capture.run("--repair", capture.id)
    assert_health(capture, "at_risk")
