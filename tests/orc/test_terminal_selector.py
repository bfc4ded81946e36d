import random

import orc

SIZE = (24, 80)
NOW = orc.parse_time("2026-01-25T12:00:00Z")


def row(name, **fields):
    moment = "2026-01-25T10:00:00.000Z"
    return orc.Session(
        name, "conversation", name, "claude", moment, moment, name, "/p", project="/p"
    ).replace(**fields)


STALE = row(
    "deft-lemur",
    kind="orbital",
    worktree="deft-lemur",
    branch="feature/new-thing",
    specs=("docs/plans/story-1.md",),
    reason="Worktree directory not found",
    remedies=("remove",),
)


def selector(*rows):
    return orc.SelectorState(now=NOW).with_rows(list(rows))


def press(state, *keys):
    for key in keys:
        state = state.update(key).scrolled(SIZE)
    return state


def text(state, size=SIZE):
    return "\n".join("".join(piece for piece, _ in line) for line in state.view(size))


def test_the_list_looks_as_the_specification_shows():
    state = selector(STALE, row("Main session", health="healthy"))
    for part in (
        "[1] ⎇ deft-lemur (worktree)",
        "Branch: feature/new-thing",
        "Specs: docs/plans/story-1.md",
        "2 hours ago",
        "⚠ Worktree directory not found",
        "[2] Main session",
        "✓ Valid",
        "q quit",
    ):
        assert part in text(state)
    assert {
        style for line in state.row_lines(0, 80) for piece, style in line[1:] if piece.strip()
    } == {"grey"}


def test_navigation_stops_at_both_ends():
    state = selector(*map(row, "abc"))
    assert [
        press(state, *keys).cursor
        for keys in (["up"], ["j"], ["down"] * 5, ["end", "k"], ["page-down"], ["G", "home"], ["3"])
    ] == [0, 1, 2, 1, 2, 0, 2]


def test_selecting_a_valid_session():
    state = press(selector(row("a"), row("b")), "j", "enter")
    assert (state.effect, state.row.id) == ("resume", "b")


def test_an_invalid_session_opens_the_dialog_which_defaults_to_no():
    state = press(selector(STALE), "enter")
    assert not state.effect and "Remove Stale Session?" in text(state)
    assert "[Yes, remove] ❯[No, go back]" in text(state)
    for keys in (["enter"], ["n"], ["esc"], ["h", "l", "enter"]):
        assert (press(state, *keys).dialog, press(state, *keys).effect) == (None, "")
    for keys in (["y"], ["Y"], ["left", "enter"], ["tab", "enter"]):
        assert press(state, *keys).effect == "remove"


def test_cancelling():
    assert {press(selector(row("a")), key).effect for key in ("q", "esc", "ctrl-c")} == {"quit"}


def test_the_filter_takes_letters_as_text_and_content_matches_come_after():
    state = press(selector(row("one"), row("jq quirk"), row("three")), *"/jq q")
    assert [each.id for each in state.shown] == ["jq quirk"] and not state.effect
    state = state.refiltered(snippets={"one": "said jq q"})
    assert [each.id for each in state.shown] == ["jq quirk", "one"]
    assert len(press(state, "esc").shown) == 3


def test_a_filter_typed_key_by_key_shows_what_the_whole_query_would():
    rng, letters = random.Random(1), "abE \u0301ßs"

    def some_rows():
        return [row("".join(rng.choices(letters, k=12)), id=str(n)) for n in range(40)]

    state, counts = press(selector(*some_rows()), "/"), set()
    for _ in range(2000):
        if rng.random() < 0.05:
            state = state.with_rows(some_rows())
        elif rng.random() < 0.1:
            state.refiltered(snippets={"7": "said"})  # must leave no trace
        state = press(state, rng.choice([*letters, *["backspace"] * 5, "ctrl-w", "ctrl-u"]))
        assert state.shown == orc.Session.matching(state.rows, state.query)
        counts.add(len(state.shown))
    assert {0, 40} < counts


def test_any_keys_at_any_size_give_a_screen_that_fits():
    rng = random.Random(1)
    names = ["認証" * 60, "a\x1b[31m\0\n", "👩‍👩‍👧 e\u0301", "\ud83d", "", "plain"]
    rows = [
        row(
            rng.choice(names),
            id=str(n),
            **rng.choice(
                [
                    {},
                    {"warning": "soon"},
                    {"reason": names[0], "remedies": ("rebuild", "main", "move", "remove")},
                ]
            ),
        )
        for n in range(60)
    ]
    keys = [
        *"jk/?qyna sp認5",
        "enter",
        "esc",
        "tab",
        "up",
        "down",
        "end",
        "home",
        "page-down",
        "backspace",
        "ctrl-w",
    ]
    state, turns = selector(*rows), [orc.Turn("prompt", name * 9) for name in names]
    for _ in range(3000):
        size = rng.randrange(1, 50), rng.randrange(1, 200)
        state = state.update(rng.choice(keys)).scrolled(size)
        lines = ["".join(piece for piece, _ in line) for line in state.view(size, turns)]
        assert len(lines) == size[0]
        assert all(orc.width(line) <= size[1] and orc.printable(line) == line for line in lines)
        if state.row and not state.dialog and size[0] >= 10 and size[1] >= 40:
            assert any(line.startswith(f"❯ [{state.cursor + 1}]") for line in lines)
