"""Each script is a row of sections that use only those above them. orc.py's are in layers."""

import ast
import re
import symtable
import sys

import pytest
from support.home import ROOT

SCRIPTS = sorted(ROOT.glob("*.py"))
IMPURE = {"os", "subprocess", "curses", "sqlite3", "fcntl", "shutil", "open", "print"}
IMPURE |= {"exists", "lexists", "isdir", "isfile", "islink", "getsize", "expanduser"}
LAYERS = ["Core", "Adapters", "Services", "Interfaces"]
AGENTS = ("claude", "codex", "gemini", "opencode")
# The attributes in which services hold their adapters.
ADAPTER_ATTRIBUTES = {"store", "repo", "main", "journal", "index", "backups", "driver", "agent"}


def parts_under(heading, text):
    """Each heading's name, with the text up to the next."""
    _, *parts = re.split(f"(?m)^{heading}\n", text)
    found = dict(zip(parts[::2], parts[1::2]))
    assert len(found) == len(parts) // 2, "a heading is there twice"
    return found


def sections(source):
    return parts_under(r"# ([A-Z][\w ]+) #{20,}", source)


def layers(source):
    return parts_under(r"# ==== (\w+) layer =+", source)


def mapped_sections(overview):
    """Each section that a map lists, with what it says of it."""
    return dict(re.findall(r"(?m)^    ([A-Z]\w+(?: [a-z]+)?) {2,}(.+)", overview))


def lines_naming_an_agent(source):
    """In any identifier, or as a whole string. Text for people may speak of one."""
    lines = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant):
            named = isinstance(node.value, str) and node.value in AGENTS
        else:  # every other string in the tree is an identifier
            values = (value for _, value in ast.iter_fields(node))
            words = " ".join(value for value in values if isinstance(value, str)).lower()
            named = any(agent in words for agent in AGENTS)
        if named:
            lines.add(source.split("\n")[node.lineno - 1].strip())
    return lines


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


def lines_using_an_adapter(source, adapter_names):
    """The lines that name an adapter outside an annotation, or reach one through an attribute."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        for part in ("annotation", "returns"):
            if getattr(node, part, None):
                setattr(node, part, ast.Constant(None))
    names = adapter_names & global_names(ast.unparse(tree))[1]
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}

    def is_use(node):
        if isinstance(node, ast.Name):
            return node.id in names
        if not isinstance(node, ast.Attribute) or node.attr not in ADAPTER_ATTRIBUTES:
            return False
        parent = parents[node]
        if node.attr == "agent":  # in a row or a task it is only a name
            return isinstance(parent, ast.Attribute) and not hasattr(str, parent.attr)
        return not (node.attr == "index" and getattr(parent, "func", None) is node)  # list.index

    return sorted({source.split("\n")[node.lineno - 1].strip() for node in filter(is_use, parents)})


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_sections(script):
    overview = ast.get_docstring(ast.parse(script.read_text()))
    listed = mapped_sections(overview)
    names = {name: global_names(source) for name, source in sections(script.read_text()).items()}
    assert list(listed) == list(names), "the docstring is the map"
    below = set()
    for name, (defined, used) in reversed(names.items()):
        assert not (used - defined) & below, f"{name} uses what is defined below it"
        if "(pure" in listed[name]:
            assert not used & IMPURE, f"{name} is meant to be pure"
        below |= defined


def test_the_four_layers_hold_the_sections_that_the_docstring_lists():
    source = (ROOT / "orc.py").read_text()
    mapped = parts_under(r"([A-Z]\w+): .+(?=\n    \w)", ast.get_docstring(ast.parse(source)))
    built = layers(source)
    assert list(built) == LAYERS
    assert list(mapped) == list(built)
    for name, text in built.items():
        assert list(sections(text)) == list(mapped_sections(mapped[name])) != [], name
        assert text.split()[:2] == ["#", next(iter(sections(text))).split()[0]], name
    assert [name for text in built.values() for name in sections(text)] == list(sections(source))


def test_interfaces_use_no_adapter():
    built = layers((ROOT / "orc.py").read_text())
    adapter_names = global_names(built["Adapters"])[0]
    assert lines_using_an_adapter(built["Interfaces"], adapter_names) == []


@pytest.mark.parametrize(
    "line, is_found",
    [
        ("TaskStore(root)", True),
        ("project.store.load(name)", True),
        ("catalog.index.tasks(name)", True),
        ("launch.agent.executable()", True),
        ("def show(store: TaskStore) -> TaskStore: ...", False),
        ("names.index(row.agent.upper())", False),
    ],
)
def test_what_counts_as_using_an_adapter(line, is_found):
    assert bool(lines_using_an_adapter(line, {"TaskStore"})) == is_found


def test_only_the_agents_sections_name_an_agent():
    source = (ROOT / "orc.py").read_text()
    start, end = source.index("\n# Agent ###"), source.index("\n# Backups ###")
    assert lines_naming_an_agent(source[start:end])
    assert lines_naming_an_agent(source[:start] + source[end:]) == set()


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_only_the_standard_library_is_imported_and_importing_does_nothing(script, home):
    nodes = list(ast.walk(ast.parse(script.read_text())))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    code = f"import {', '.join(modules)}, runpy; runpy.run_path({str(script)!r})"
    before = set(home.root.rglob("*"))
    assert home.run(sys.executable, "-I", "-S", "-c", code).text == ""
    assert set(home.root.rglob("*")) == before


SHARED = """get_typed count printable one_line character_width width prefix_within clip pad wrap fitted
is_within print_json is_ascii_locale for_locale handling_signals full_screen""".split()


def test_the_helpers_that_both_scripts_carry_are_identical():
    def helpers(script):
        found = {n.name: n for n in ast.parse(script.read_text()).body if hasattr(n, "name")}
        for name in SHARED:  # orc.py imports where it uses
            found[name].body = [n for n in found[name].body if not isinstance(n, ast.Import)]
        return {
            name: ast.unparse(found[name]).replace("'curses.window'", "curses.window")
            for name in SHARED
        }

    assert helpers(SCRIPTS[0]) == helpers(SCRIPTS[1])


@pytest.mark.parametrize("script", SCRIPTS)
def test_no_conditional_expression_holds_another(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.IfExp):
            assert sum(isinstance(each, ast.IfExp) for each in ast.walk(node)) == 1, node.lineno
