"""A task's fields as people type them."""

import pytest

import orc

UUID = "550e8400-e29b-41d4-a716-446655440000"


@pytest.mark.parametrize(
    "text, attribute, value",
    [
        ("Status: paused", "status", "paused"),
        (f"Session:\n  ID: {UUID}", "session_id", UUID),
        (f"session:\nid: {UUID}", "session_id", UUID),
        ("budget: 2.50", "budget", 2.5),
        ("Max-Iterations: 3", "max_iterations", 3),
        ("title: No", "title", "No"),
        ("Title: 1.10  # a version", "title", "1.10"),
        ("id: 7", "document", {"id": 7}),
        ("Git:\n  Branch: 1.10", "branch", "1.10"),
        ("Git:\n  Branch: main\nmine: 1", "document", {"mine": 1}),
        ('{"session": {"iterations": 3}}', "iteration", 3),
        (
            "status: created\nStatus: paused",
            "remarks",
            ["state.yaml, line 2: `Status` is ignored, since `status` is set. Remove one."],
        ),
        (
            "Status: asleep",
            "remarks",
            ["state.yaml, line 1: `Status` is ignored; check its value."],
        ),
    ],
)
def test_keys_and_values_as_people_type_them(text, attribute, value):
    assert getattr(orc.Task.parse(text, "TASK-001", "/"), attribute) == value


@pytest.mark.parametrize(
    "text, cause",
    [
        ("title: `make` fails", "cannot begin with `"),
        ("version: 0", "no version 0"),
        ("version: 2", "newer"),
    ],
)
def test_a_refusal_names_the_true_cause(text, cause):
    with pytest.raises(orc.OrcError, match=cause):
        orc.Task.parse(text, "TASK-001", "/")


def test_a_message_that_is_already_pending_is_not_added_twice():
    task = orc.Task.parse("title: Go", "TASK-001", "/")
    for message in ("Use UTC", "None", "Use UTC", "UTC"):
        task.add_pending_message(message)
    assert task.pending == "Use UTC\n\nNone\n\nUTC"
