import json
import os
import random
import sys
import venv

import pytest
from support import programs

import orc

AWKWARD = ["", " ", "yes", "No", "y", "null", "~", "1", "1.5", "0x1f", "1e3", "1_000", "2026-01-10", "12:30", "a: b", "a #b", "- x", "[", "{a}", "'", '"', "\\", "*a", "&a", "!a", "|", "%", "@", "line\nbreak\n", "\t", "\r\n", "\x00\x1b\x7f\x85\xa0", "\u2028\ufeff", "認証🚀", "...", "---", "550e8400-e29b-41d4-a716-446655440000", "plain"]  # fmt: skip


def load(text):
    return orc.YamlReader(text).document()


def dump(value):
    return orc.yaml_block(value).lstrip() + "\n"


def random_value(rng, depth=0):
    kind = rng.randrange(5 if depth < 4 else 3) if depth else 3
    if kind == 3:
        return {rng.choice(AWKWARD): random_value(rng, depth + 1) for _ in range(rng.randrange(4))}
    if kind == 4:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    if kind:
        return " ".join(rng.choices(AWKWARD, k=rng.choice([1, 1, 2, 30])))
    return rng.choice([None, True, False, 0, -7, 10**18, 0.5, 1e-07, 1e20])


DOCUMENTS = [random_value(random.Random(seed)) for seed in range(600)]


def test_what_is_written_is_read_back():
    for value in DOCUMENTS:
        assert load(dump(value)) == value


@pytest.mark.real
def test_a_full_parser_agrees_both_ways(home):
    """PyYAML runs in an environment of its own, so that the tests import only pytest."""
    folder = programs.CACHE / f"pyyaml-{sys.version_info[1]}"
    if not list(folder.glob("lib/*/site-packages/yaml")):
        venv.create(folder, with_pip=True)
        if home.run(
            folder / "bin/pip", "install", "pyyaml", env=programs.USER_ENV, code=None
        ).returncode:
            programs.unavailable("cannot install PyYAML")
    code = "import json, sys, yaml\nvalues = [yaml.safe_load(t) for t in json.load(sys.stdin)]\n"
    code += "json.dump([values, [yaml.safe_dump(v, default_flow_style=f) for v in values for f in (False, None)]], sys.stdout)"
    values, texts = json.loads(
        home.run(
            folder / "bin/python", "-c", code, input=json.dumps([dump(v) for v in DOCUMENTS])
        ).stdout
    )
    assert values == DOCUMENTS
    for number, text in enumerate(texts):
        if "? " not in text:  # explicit keys are outside the subset
            assert load(text) == DOCUMENTS[number // 2], text


@pytest.mark.parametrize(
    "text, value",
    [
        ("---\n# c\na: 1  # c\n\n'b': 'it''s'\n...\n", {"a": 1, "b": "it's"}),
        (
            "a:\n- 1\n- b: 2\n  c: [x, 'y', {z: null}]\n",
            {"a": [1, {"b": 2, "c": ["x", "y", {"z": None}]}]},
        ),
        (
            "a: |\n  one\n  # two\nb: >-\n  one\n  two\n\n  three\n",
            {"a": "one\n# two\n", "b": "one two\nthree"},
        ),
        (
            "a: one\n  two\nb: http://x/#y\nc: 2026-01-10T14:30:00Z",
            {"a": "one two", "b": "http://x/#y", "c": "2026-01-10T14:30:00Z"},
        ),
        ('{\n  "a": "\\ud83d\\ude80",\n  "b": [\n    1\n  ]\n}\n', {"a": "🚀", "b": [1]}),
        ("a:   Yes  \nb :\tx\nc:", {"a": True, "b": "x", "c": None}),
    ],
)
def test_as_people_write_it(text, value):
    assert load(text) == value


@pytest.mark.parametrize(
    "text, message",
    [
        ("a: 1\n\tb: 2", "line 2: a tab"),
        ("a: 1\na: 2", "line 2: `a` is given twice"),
        ("a: 1\n  b: 2", "line 2: unexpected `:`"),
        ("a: 1\noops", "line 2: expected `name: value`"),
        ('a: 1\nb: "open', "line 2: a quote is not closed"),
        ("a: [1, 2", "line 1: expected `,` or `]`"),
        ("a: &x 1", "line 1: anchors"),
        ("a: 1\n---\nb: 2", "line 3"),
        ("a: " + "[" * 5000, "limit of 32 levels"),
        ("- " * 5000, "limit of 32 levels"),
    ],
    ids=lambda value: value[:20],
)
def test_errors_name_the_line(text, message):
    with pytest.raises(orc.OrcError, match=message.replace("[", r"\[")):
        load(text + os.linesep)
