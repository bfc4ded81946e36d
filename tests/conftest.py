import os

import pytest
from support import programs
from support.claude_provider import Provider
from support.home import Home
from support.tmux import Tmux
from support.web import Browser


def pytest_collection_modifyitems(items):
    for item in items:
        if {"real", "browser"} & set(item.fixturenames):
            item.add_marker("real")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter.stats.get("skipped"):
        session.exitstatus = 1


@pytest.fixture(autouse=True)
def no_real_home(tmp_path_factory, monkeypatch):
    """Code that runs inside the test process never sees the user's own folders."""
    monkeypatch.setenv("HOME", str(tmp_path_factory.getbasetemp() / "nobody"))
    for name in list(os.environ):
        if name.startswith(("XDG_", "CLAUDE", "ANTHROPIC", "OPENCODE", "ORC_")):
            monkeypatch.delenv(name)


@pytest.fixture
def home(tmp_path_factory, monkeypatch):
    """With the fake client."""
    box = Home(tmp_path_factory.mktemp("h"))
    for name in ("HOME", "PATH", "FAKE_CLAUDE"):
        monkeypatch.setenv(name, box.env[name])
    yield box
    box.close()


@pytest.fixture
def real(home):
    """With the real Claude Code and a loopback provider."""
    with Provider(home.root / "requests.jsonl") as provider:
        home.use_real_claude(programs.claude(), provider)
        yield home
        home.close()


@pytest.fixture
def terminal(home):
    """Opens a terminal in the project."""
    opened = []

    def open_terminal(**options):
        opened.append(Tmux(programs.program("tmux"), home, **options))
        return opened[-1]

    yield open_terminal
    for each in opened:
        each.close()


@pytest.fixture
def browser(home):
    opened = Browser(home)
    yield opened
    assert opened.close() == []
