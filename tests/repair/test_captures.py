"""Every data folder that a real OpenCode wrote."""

import pytest
from support.captures import Capture, index, unpack

STUCK = [name for name, entry in index().items() if entry["state"] == "stuck"]
HEALTHY = [name for name in index() if name not in STUCK]


def flags(capture):
    name = capture.entry["name"]
    return (
        ["--force"]
        if "not-yet-tried" in name
        else ["--directory", capture.folder]
        if "moved" in name
        else []
    )


def test_the_captures_are_all_there():
    assert (len(STUCK), len(HEALTHY)) == (48, 32)


@pytest.mark.parametrize("name", STUCK)
def test_one_repair_fixes_it_and_restore_undoes_that(home, name):
    capture = Capture(home, name)
    if "unmigrated" in name:
        assert capture.health() == "healthy"
        unpack("1.19.5-valid-thinking", capture.data)
    before, content, files = capture.state(), capture.content(), capture.bytes()
    (row,) = (row for row in capture.json("--list") if row["id"] == capture.id)
    assert row["health"] == ("at_risk" if "not-yet-tried" in name else "stuck")
    assert capture.json("--repair", capture.id, "--dry-run", *flags(capture))["findings"]
    assert capture.bytes() == files
    backup = capture.json("--repair", capture.id, *flags(capture))["backup_id"]
    after = capture.state()
    assert capture.content() >= content and after != before
    assert capture.json("--repair", capture.id, code=3)["health"] != "stuck"
    assert capture.state() == after
    undo = capture.json("--restore", backup)["backup_id"]
    assert capture.state() == before
    capture.run("--restore", undo)
    assert capture.state() == after


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_one_is_left_alone(home, name):
    capture = Capture(home, name)
    files = capture.bytes()
    assert capture.json("--repair", capture.id, code=3)["health"] in ("healthy", "at_risk")
    capture.run("--repair-all", code=3)
    assert capture.bytes() == files


@pytest.mark.real
@pytest.mark.parametrize("name", STUCK)
def test_real_opencode_continues_it(home, name):
    capture = Capture(home, name)
    content = capture.content()
    if "unmigrated" in name:
        capture.go_on(code=1)  # which creates the database
    capture.run("--repair", capture.id, *flags(capture))
    assert capture.go_on().startswith("ok:")
    assert capture.content() >= content and capture.health() != "stuck"
