"""Each script is a row of sections, and each section uses only those above it."""

import ast
import re
import symtable
import sys

import pytest
from support.home import ROOT

SCRIPTS = sorted(ROOT.glob("*.py"))
IMPURE = {"os", "subprocess", "curses", "sqlite3", "fcntl", "shutil", "open", "print"}


def sections(script):
    """Each banner's name, with the source of the statements under it."""
    source = script.read_text()
    _, *parts = re.split(r"(?m)^# ([A-Z][\w ]+) #{20,}\n", source)
    return dict(zip(parts[::2], parts[1::2]))


def global_names(source):
    """The module-level names that this source defines, and those that it uses."""
    top = symtable.symtable(source, "section", "exec")
    defined = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
    used, tables = set(), [top]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        used |= {
            s.get_name()
            for s in table.get_symbols()
            if s.is_referenced() and (table is top or s.is_global())
        }
    for node in ast.walk(ast.parse(source)):
        used |= {alias.name for alias in node.names} if isinstance(node, ast.Import) else set()
    return defined, used


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_sections(script):
    overview = ast.get_docstring(ast.parse(script.read_text()))
    listed = dict(re.findall(r"(?m)^    ([A-Z]\w+(?: [a-z]+)?) {2,}(.+)", overview))
    names = {name: global_names(source) for name, source in sections(script).items()}
    assert list(listed) == list(names), "the docstring is the map"
    below = set()
    for name, (defined, used) in reversed(names.items()):
        assert not (used - defined) & below, f"{name} uses what is defined below it"
        if "(pure" in listed[name]:
            assert not used & IMPURE, f"{name} is meant to be pure"
        below |= defined


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_only_the_standard_library_is_imported_and_importing_does_nothing(script, home):
    nodes = list(ast.walk(ast.parse(script.read_text())))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    code = f"import {', '.join(modules)}, runpy; runpy.run_path({str(script)!r})"
    before = set(home.root.rglob("*"))
    assert home.run(sys.executable, "-I", "-S", "-c", code).text == ""
    assert set(home.root.rglob("*")) == before


SHARED = """member count printable one_line character_width width prefix_within clip pad wrap fitted
is_within print_json is_ascii_locale for_locale handling_signals full_screen""".split()


def test_the_helpers_that_both_scripts_carry_are_identical():
    def helpers(script):
        found = {n.name: n for n in ast.parse(script.read_text()).body if hasattr(n, "name")}
        for name in SHARED:  # orc.py imports where it uses
            found[name].body = [n for n in found[name].body if not isinstance(n, ast.Import)]
        return {name: ast.unparse(found[name]) for name in SHARED}

    assert helpers(SCRIPTS[0]) == helpers(SCRIPTS[1])


@pytest.mark.parametrize("script", SCRIPTS)
def test_no_conditional_expression_holds_another(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.IfExp):
            assert sum(isinstance(each, ast.IfExp) for each in ast.walk(node)) == 1, node.lineno
