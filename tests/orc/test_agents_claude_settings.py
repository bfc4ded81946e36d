"""Claude Code's version, and its clean-up period."""

import json
import os

import pytest

import orc


def test_an_old_agent_is_refused_for_tasks_alone(home):
    home.env["FAKE_VERSION"] = "2.1.100"
    for words in (["run", home.new()], ["doctor"]):
        assert "2.1.100 is too old" in home.orc(*words, code=1).text
    assert not home.calls()
    home.orc("continue", "--session", home.conversation("Hi"))


@pytest.mark.parametrize("place", ["settings.json", "settings.local.json", "managed-settings.json"])
def test_the_clean_up_period_is_read_wherever_it_is_set(home, monkeypatch, place):
    home.conversation("Hi", ago=3 * orc.DAY)
    monkeypatch.setattr(orc.Claude, "MANAGED_DIR", str(home.root))
    folder = home.root if place.startswith("managed") else home.project / ".claude"
    os.makedirs(folder, exist_ok=True)
    (folder / place).write_text(json.dumps({"cleanupPeriodDays": 5}))
    warning = orc.SessionCatalog(str(home.home), True).rows()[0].warning
    # A project's period leaves the backups on, so the session is in no danger.
    assert "in 2 days" in warning if place.startswith("managed") else warning is None


def test_the_expiry_warning_follows_the_users_setting(home):
    home.conversation("Old", ago=25 * orc.DAY)
    assert home.json("list")[0]["warning"] is None
    (home.config / "settings.json").write_text('{"cleanupPeriodDays": 30}')
    assert "in 5 days" in home.json("list")[0]["warning"]
    assert "in 5 days" in home.orc("list").stdout
    (home.config / "settings.json").write_text(
        '\ufeff{\r\n// mine\r\n"cleanupPeriodDays": 90, "u": "a//b"}'
    )
    assert home.json("list")[0]["warning"] is None
