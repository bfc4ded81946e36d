"""Every command, flag, route, rule and variable is in the manual, and its links lead somewhere."""

import re

from support.home import ROOT

import opencode_repair
import orc


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def has(text, word):
    return re.search(rf"{re.escape(word)}(?![\w/-])", text)


def test_every_command_has_its_flags_beside_it():
    entries = re.split(r"(?m)^(?=### |\| `orc )", page("commands"))
    for name, command in orc.COMMANDS.items():
        own = "".join(
            entry for entry in entries if re.match(rf"(### |\| )`orc {name}(`| [A-Z\[])", entry)
        )
        assert own, name
        for flag in (flag for names, _ in command.arguments for flag in names if flag[0] == "-"):
            assert has(own, flag), (name, flag)
    for variable in set(re.findall(r"ORC_[A-Z]+(?=\")", (ROOT / "orc.py").read_text())):
        assert has(page("commands"), variable)


def test_every_route():
    for route in [*orc.ROUTES, orc.Exchange.SOCKET_ROUTE]:
        assert f"`{route}`" in page("api")


def test_every_repair_flag_and_rule():
    flags = set(re.findall(r"--[a-z-]+", opencode_repair.build_parser().format_usage()))
    for word in [
        *flags,
        *(f"`{rule.name}`" for rule in (*opencode_repair.RULES, opencode_repair.LAST_RESORT)),
    ]:
        assert has(page("repair"), word), word


def test_every_stored_field_and_the_sample():
    for field in orc.Task.fields().values():
        assert has(page("formats"), field.path[-1]), field.path
    assert (
        orc.Task.parse(
            page("formats").split("```")[1].removeprefix("yaml"), "TASK-001", "/"
        ).iteration
        == 3
    )


def test_links():
    for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", path.read_text()):
            target = path.parent / name if name else path
            assert target.exists(), (path, name)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.+)", target.read_text().lower())
                slugs = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in slugs, (path, name, anchor)
