"""Causes beyond the captures' shapes, alone and together."""

import base64
import json
import random
import struct
import time

import pytest
from support.captures import Capture

import opencode_repair as tool

SIGNATURE = "messages.1.content.0: Invalid `signature` in `thinking` block"
VALID = [
    "1.0.185-valid-thinking",
    "1.1.65-valid-thinking",
    "1.2.27-valid-thinking",
    "1.19.5-valid-thinking",
]


def signatures(capture):
    return [
        data.get("metadata", {}).get("anthropic", {}).get("signature")
        for _, _, data in capture.parts("reasoning")
    ]


def rules(capture, *flags):
    return {
        finding["rule"]
        for finding in capture.json("--check", capture.id, *flags, code=None)["findings"]
    }


def image(mime, data):
    return {
        "type": "file",
        "mime": mime,
        "filename": "a",
        "url": f"data:{mime};base64,{base64.b64encode(data).decode()}",
    }


def damage(capture):
    """Seven causes at once."""
    name, parent, data = capture.parts("reasoning")[1]
    capture.put("part", name, parent, {**data, "metadata": {"anthropic": {"signature": "ab" * 12}}})
    name, parent, data = capture.parts("tool")[0]
    state = {**data["state"], "output": "cut \ud83c"}
    capture.put("part", name + "a", parent, {**data, "tool": "a.b", "state": state})
    capture.put("part", name + "b", parent, {"type": "text", "text": "After the call"})
    name, parent, _ = capture.parts("text")[0]
    capture.put(
        "part",
        name + "a",
        parent,
        image("image/png", b"\x89PNG" + bytes(12) + struct.pack(">II", 4, 9000)),
    )
    capture.put("part", name + "b", parent, '{"type": "te')
    capture.refuse(SIGNATURE)


@pytest.mark.parametrize("name", VALID)
def test_one_repair_fixes_many_causes_and_keeps_valid_signatures(home, name):
    capture = Capture(home, name)
    valid = signatures(capture)
    damage(capture)
    assert rules(capture) >= {"signature", "call-id", "tool-name", "image", "unreadable-part"}
    capture.run("--repair", capture.id)
    assert signatures(capture) == [valid[0], None, *valid[2:]]
    capture.run("--repair", capture.id, code=3)


@pytest.mark.real
@pytest.mark.parametrize("name", VALID)
def test_real_opencode_continues_after_many_causes(home, name):
    capture = Capture(home, name)
    damage(capture)
    capture.go_on(code=1)
    capture.run("--repair", capture.id)
    assert capture.go_on().startswith("ok:")


@pytest.mark.real
@pytest.mark.parametrize(
    "name",
    [
        "1.1.65-id-wrap",
        "1.0.185-reasoning-only-message",
        "1.1.65-nul-message",
        "1.1.65-other-account",
    ],
)
def test_real_opencode_continues_a_stuck_session_that_was_also_left_behind(home, name):
    capture = Capture(home, name)
    capture.go_on(code=1, version="1.19.5")
    capture.run("--repair", capture.id)
    assert capture.go_on(version="1.19.5").startswith("ok:")


def test_a_later_refusal_of_well_formed_signatures_is_a_new_cause(home):
    capture = Capture(home, "1.0.185-minimax-between-claude")
    capture.run("--repair", capture.id)
    assert [bool(each) for each in signatures(capture)] == [True, False, False]
    capture.refuse(SIGNATURE)
    capture.run("--repair", capture.id)
    assert not any(signatures(capture))


def test_signatures_that_opencode_does_not_send_are_not_blamed(home):
    capture = Capture(home, "1.19.5-model-switch")
    foreign = signatures(capture)[:-1]
    capture.refuse(SIGNATURE)
    capture.run("--repair", capture.id)
    assert signatures(capture) == [*foreign, None]


@pytest.mark.parametrize(
    "status, message",
    [
        (429, "Too many requests"),
        (529, "Overloaded"),
        (401, "invalid x-api-key"),
        (400, "Your credit balance is too low"),
    ],
)
def test_errors_that_are_not_about_the_session(home, status, message):
    capture = Capture(home, "1.19.5-valid-thinking")
    capture.refuse(message, status)
    assert capture.health() == "healthy"
    capture = Capture(home, "1.19.5-base-url-swap")
    capture.refuse(message, status)
    assert capture.health() == "stuck"


def test_at_risk_explains_and_takes_force(home):
    capture = Capture(home, "1.0.185-model-switch-not-yet-tried")
    assert "--force" in capture.run("--repair", capture.id, code=3).stdout
    capture.run("--repair", capture.id, "--force")
    assert capture.health() == "healthy" and signatures(capture)[0]


@pytest.mark.parametrize(
    "message, metadata, left",
    [
        (
            '{"code": "invalid_encrypted_content"}',
            {"openai": {"itemId": "rs_1", "reasoningEncryptedContent": "x", "other": 1}},
            {"other": 1},
        ),
        (
            "Provider returned error: invalid reasoning_details",
            {"openrouter": {"reasoning_details": [{"data": "x"}]}},
            {},
        ),
    ],
)
def test_openai_and_openrouter(home, message, metadata, left):
    capture = Capture(home, "1.19.5-valid-thinking")
    for name, parent, data in capture.parts("reasoning") + capture.parts("tool"):
        capture.put("part", name, parent, {**data, "metadata": metadata})
    assert capture.health() == "healthy"
    content = capture.content()
    capture.refuse(message)
    capture.run("--repair", capture.id)
    for _, _, data in capture.parts("reasoning") + capture.parts("tool"):
        assert data["metadata"][next(iter(metadata))] == left
    assert capture.content() == content and capture.health() == "healthy"


def test_a_refusal_that_no_rule_explains(home):
    capture = Capture(home, "1.19.5-valid-thinking")
    capture.refuse("the moon is in the wrong phase")
    content, before = capture.content(), capture.state()
    assert capture.health() == "stuck"
    error = capture.run("--repair", capture.id, code=1).stderr
    assert "wrong phase" in error and "--force" in error and capture.state() == before
    capture.run("--repair", capture.id, "--force")
    assert not any(signatures(capture)) and capture.content() == content
    capture.run("--repair", capture.id, "--force", code=3)
    capture.refuse("still the moon")
    assert "another model" in capture.run("--repair", capture.id, "--force", code=1).stderr


def test_an_image_limit_that_the_rule_does_not_know_is_unexplained(home):
    capture = Capture(home, "1.19.5-valid-thinking")
    capture.refuse(
        "messages.2.content.1.image.source: image dimensions exceed max allowed size for many-image requests: 2000 pixels"
    )
    assert rules(capture) == {"unexplained-refusal"}


def test_when_the_space_is_refused_too_the_last_reply_is_unsigned(home):
    capture = Capture(home, "1.1.65-empty-text-between-thinking")
    capture.run("--repair", capture.id)
    assert all(signatures(capture))
    capture.refuse(capture.entry["refusal"])
    capture.run("--repair", capture.id)
    assert not any(signatures(capture))


def test_a_moved_folder_needs_to_be_named(home):
    capture = Capture(home, "1.19.5-moved-directory")
    assert "--directory NEW" in capture.run("--repair", capture.id, "--force", code=1).stderr
    assert (
        "not a directory"
        in capture.run("--repair", capture.id, "--directory", "/nowhere", code=1).stderr
    )
    capture = Capture(home, "1.1.65-moved-directory")
    capture.run("--repair", capture.id, "--directory", capture.folder)
    assert capture.json("--list")[0]["directory"] == str(capture.folder)


def test_a_left_behind_session_is_imported_only_by_name(home):
    capture = Capture(home, "1.19.5-json-left-behind")
    assert "on purpose" in capture.run("--repair-all", "--force", code=3).stderr
    assert not capture.in_database()


def test_metadata_that_is_not_json(home):
    capture = Capture(home, "1.19.5-valid-thinking")
    capture.sql("UPDATE session SET metadata = 'oops'")
    backup = capture.json("--repair", capture.id)["backup_id"]
    assert json.loads(capture.sql("SELECT metadata FROM session")[0][0]) == {"repairBackup": backup}


def test_a_mislabelled_image_is_kept(home):
    capture = Capture(home, "1.19.5-image-wrong-type")
    capture.run("--repair", capture.id)
    assert [data["mime"] for _, _, data in capture.parts("file")] == ["image/gif"]


@pytest.mark.parametrize(
    "mime, header",
    [
        ("image/gif", lambda side: b"GIF89a" + struct.pack("<HH", 1, side)),
        (
            "image/jpeg",
            lambda side: b"\xff\xd8\xff\xe0\0\4ab\xff\xc2\0\x11\x08" + struct.pack(">HH", side, 1),
        ),
        (
            "image/webp",
            lambda side: b"RIFF....WEBPVP8X" + bytes(11) + (side - 1).to_bytes(3, "little"),
        ),
    ],
)
def test_image_sides(mime, header):
    assert tool.check_image(image(mime, header(8000)))[0] is None
    assert "8000 pixels" in tool.check_image(image(mime, header(8001)))[0]


def random_part(rng):
    signature = rng.choice(
        [
            {},
            {"signature": "ab" * 12},
            {"signature": "Eo" * 60 + "z"},
            {"redactedData": "Eo" * 60 + "z"},
        ]
    )
    text = rng.choice(["", " ", "words", "half \ud83c", f"unique {rng.random()}"])
    state = {"status": "completed", "input": {"a": text}, "output": text}
    return rng.choice([
        {"type": "reasoning", "text": text, "metadata": {"anthropic": signature}},
        {"type": "reasoning", "text": text, "metadata": {"anthropic": signature}},
        {"type": "text", "text": text},
        {"type": "tool", "callID": rng.choice(["", "a.1", "a_1", str(rng.random())]), "tool": rng.choice(["bash", "a.b"]), "state": state},
        {"type": "step-start"},
        None,
    ])  # fmt: skip


def random_history(rng):
    now = int(time.time() * 1000)
    records = {
        tool.Key("session", "global", "ses_1"): {"version": rng.choice(["1.0.185", "1.19.5"])}
    }
    models = [
        {"providerID": "anthropic", "modelID": "claude"},
        {"providerID": "zai", "modelID": "glm"},
    ]
    length = rng.randrange(2, 12)
    for number in range(length):
        name, model = (
            f"msg_{rng.choice([0, 0, 0, 2**48 - 99]) + number + 50:012x}x{number}",
            rng.choice(models),
        )
        data = (
            {"role": "assistant", **model, "finish": "stop"}
            if number % 2
            else {"role": "user", "model": model}
        )
        data["time"] = {"created": now - 9999 + number + rng.choice([0] * 30 + [10**9])}
        if number == length - 1:
            message = rng.choice(
                [
                    SIGNATURE,
                    "`tool_use` ids must be unique",
                    "must have non-empty content",
                    "`thinking` blocks cannot be modified",
                    "odd",
                ]
            )
            data = {
                "role": "assistant",
                **models[0],
                "time": data["time"],
                "error": {"data": {"statusCode": 400, "message": message}},
            }
        records[tool.Key("message", "ses_1", name)] = data
        for at in range(0 if "error" in data else rng.randrange(6) if number % 2 else 1):
            part = random_part(rng) if number % 2 else {"type": "text", "text": "Go"}
            records[tool.Key("part", name, f"prt_{number:02}{at}")] = part
    return tool.History(records, tool.Setting(rng.choice("ABCD"), now))


def test_any_repair_leaves_it_unstuck_whole_and_with_nothing_more_to_do():
    repaired = 0
    for seed in range(3000):
        rng = random.Random(seed)
        history, force = random_history(rng), rng.random() < 0.5
        plan = tool.plan_repair(history, force)
        if plan.findings and not plan.blocker:
            repaired += 1
            assert tool.diagnose(plan.result).health != "stuck", seed
            assert tool.protected_content(history) <= tool.protected_content(plan.result), seed
            assert not tool.plan_repair(plan.result, force).findings, seed
    assert repaired > 1000


def test_base64_has_at_most_two_signs_of_padding():
    signatures = ("Zz+/_-09" * 12 + "=" * padding for padding in range(5))
    assert list(map(tool.is_foreign, signatures)) == [False, False, False, True, True]
