import collections
import math
import os
import random

import pytest
from support import programs
from support.claude_provider import Provider
from support.home import SEED, Home
from support.tmux import Tmux
from support.web import Browser

# The smoke set: the fast tests whose node ids begin so.
SMOKE = tuple(
    """
    tests/test_docs.py
    tests/test_sections.py
    tests/test_install.py::test_install_upgrade_and_remove
    tests/test_install.py::test_without_git_or_curses
    tests/orc/test_core_
    tests/orc/test_repo_places.py
    tests/orc/test_repo_worktrees.py::test_merge_then_clean
    tests/orc/test_store_state.py
    tests/orc/test_store_undo.py::test_rewind_then_rm_loses_nothing
    tests/orc/test_agents_claude_stream.py
    tests/orc/test_agents_claude_transcripts.py::test_real_transcripts
    tests/orc/test_agents_others.py
    tests/orc/test_sessions_orbital.py::test_only_worktree_sessions
    tests/orc/test_sessions_search.py::test_a_typo_finds
    tests/orc/test_sessions_search.py::test_keep_follows
    tests/orc/test_sessions_search.py::test_since_and_until
    tests/orc/test_sessions_transfer.py::test_markdown_shows
    tests/orc/test_sessions_transfer.py::test_what_goes_over
    tests/orc/test_sessions_transfer.py::test_work_goes_through_a_pipe
    tests/orc/test_sessions_repair.py::test_repair_changes_one_value
    tests/orc/test_project_verify.py::test_a_failed_verify_command_goes_back_to_the_same_session
    tests/orc/test_project_queue.py::test_first_in_first_out
    tests/orc/test_project_runner.py::test_graceful_pause
    tests/orc/test_project_runner.py::test_phases_iterations
    tests/orc/test_status.py::test_every_state
    tests/orc/test_status.py::test_what_counts_as_cut_off
    tests/orc/test_terminal_selector.py
    tests/orc/test_web_server.py::test_guards
    tests/orc/test_web_server.py::test_websocket_session_events
    tests/orc/test_commands_continue.py::test_the_selector_moves
    tests/orc/test_commands_usage.py
    tests/repair/test_captures.py::test_one_repair_fixes_it_and_restore_undoes_that[1.1.65-id-wrap
    tests/repair/test_captures.py::test_one_repair_fixes_it_and_restore_undoes_that[2.2.5-other-acc
    tests/repair/test_rules.py::test_one_repair_fixes_many_causes
    tests/repair/test_scan.py::test_a_generated_store
    tests/repair/test_screens.py::test_list_detail_confirm_progress
    tests/repair/test_shrink.py::test_a_dry_run
    """.split()
)


def pytest_addoption(parser):
    parser.addoption(
        "--sample", type=int, default=1, metavar="N", help="run one in N cases of each matrix"
    )


def outside_sample(items, one_in):
    """Return the cases to leave out. A file's parametrized tests of real agents are one matrix."""
    matrices = collections.defaultdict(list)
    for item in items:
        is_matrix = item.get_closest_marker("real") and hasattr(item, "callspec")
        if is_matrix and not item.path.name.startswith(("test_web_", "test_install")):
            matrices[item.path.name].append(item)
    for name, cases in matrices.items():
        random.Random(name + SEED).shuffle(cases)
    return [case for cases in matrices.values() for case in cases[math.ceil(len(cases) / one_in) :]]


def pytest_collection_modifyitems(config, items):
    for item in items:
        if {"real", "browser"} & set(item.fixturenames):
            item.add_marker("real")
        if item.path.parent.name == "stress":
            item.add_marker("stress")
        if item.nodeid.startswith(SMOKE) and not item.get_closest_marker("real"):
            item.add_marker("smoke")
    left_out = outside_sample(items, config.option.sample)
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
    if config.option.markexpr == "smoke" and not config.option.file_or_dir:
        for start in SMOKE:
            if not any(item.nodeid.startswith(start) for item in items):
                raise pytest.UsageError(f"SMOKE in conftest.py names no test: {start}")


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
    """With the fake agent."""
    box = Home(tmp_path_factory.mktemp("h"))
    for name in ("HOME", "PATH", "FAKE_CLAUDE"):
        monkeypatch.setenv(name, box.env[name])
    yield box
    box.close()


@pytest.fixture
def away(home, tmp_path_factory):
    """Another home, with a clone at another path."""
    other = Home(tmp_path_factory.mktemp("away"))
    other.git("clone", "-q", home.project, other.root / "clone")
    other.project = other.root / "clone"
    yield other
    other.close()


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
