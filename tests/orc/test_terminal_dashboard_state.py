"""The dashboard's state and view, with no terminal."""

import random

import pytest

import orc

SIZE = (24, 80)
SMALLEST = (orc.MIN_LINES, orc.MIN_COLUMNS)
MOMENT = "2026-01-25T10:00:00.000Z"


def row(name, kind="conversation", **fields):
    made = orc.Session(name, kind, name, "claude", MOMENT, MOMENT, name, "/p", project="/p")
    return made.replace(**fields)


def status(own, state, action, **fields):
    return orc.StatusRow(own, state, MOMENT, orc.NextStep("", "", action), **fields)


def dashboard(*statuses, recent=()):
    state = orc.DashboardState(now=orc.parse_time(MOMENT))
    return refreshed(state, *statuses).refreshed(recent=recent)


def refreshed(state, *statuses):
    return state.refreshed(statuses={each.row.key: each for each in statuses})


def lines(state, size=SIZE):
    focus = state.statuses.get(state.row.key) if state.row else None
    view = state.replace(focus=focus).scrolled(size).view(size)
    return ["".join(text for text, _ in line).rstrip() for line in view]


def press(state, *keys):
    for key in keys:
        state = state.update(key).scrolled(SIZE)
    return state


TASK = row("TASK-001", "task", status="completed", worktree="task-001-ffdc1a")
REVIEW = status(TASK.replace(name="Give logins a timeout"), "review", "merge", detail="1 file")
ASKING = status(row("Asks"), "waiting", "jump", pid=7, detail="permission: Bash make")


def test_rows_that_need_the_user_are_on_top_once_and_the_title_comes_first():
    state = dashboard(ASKING, REVIEW, recent=[row("Newest"), TASK, ASKING.row])
    assert [each.id for each in state.shown] == ["Asks", "TASK-001", "Newest"]
    assert lines(state, (24, 40))[4].startswith("  Give logins a timeout")
    assert "1 waiting · 1 review" in lines(state)[0]
    assert orc.RowText(REVIEW.row.replace(kind="conversation")).title().startswith("Give logins")


def test_a_refresh_leaves_the_highlight_on_its_row():
    state = press(dashboard(REVIEW, recent=[row("Other"), TASK]), "j")
    assert refreshed(state, ASKING, REVIEW).row.id == "Other"
    settled = refreshed(press(state, "k"))
    assert (settled.row.id, settled.cursor) == ("TASK-001", 1)


def test_the_footer_has_the_keys_of_this_row():
    running = status(TASK.replace(id="TASK-002", status="running"), "working", "follow")
    state = dashboard(ASKING, REVIEW, running, recent=[row("Old")])
    footers = [lines(state.replace(cursor=at), (24, 120))[-1] for at in range(4)]
    assert [each.partition("  x hide")[0].strip() for each in footers] == [
        "⏎ jump",
        "⏎ review  r reply  d diff  m merge  P push  o open",
        "⏎ follow  r reply  d diff  p pause  o open",
        "⏎ resume",
    ]
    narrow = lines(state.replace(cursor=1), (24, 40))[-1]
    assert narrow.startswith(" ⏎ review") and narrow.endswith("? keys")


def test_a_paste_is_text_in_a_field_and_nothing_in_the_list():
    pasted = orc.PASTED + "x\nm\ny\x1b[31m"
    assert press(dashboard(REVIEW), pasted).effect == ""
    state = press(
        dashboard(REVIEW).replace(dialog=orc.Dialog("", "", fields={"A": ""})), "q", pasted
    )
    assert (state.effect, state.dialog.fields) == ("", {"A": "qx\nm\ny\ufffd[31m"})


@pytest.mark.parametrize("is_search", [False, True])
def test_a_field_is_edited_where_its_caret_is(is_search):
    rng = random.Random(2)
    state = dashboard(REVIEW).replace(dialog=orc.Dialog("", "", fields={"A": ""}))
    if is_search:
        state = press(dashboard(), "/")
    before, after = "", ""
    moves = ["left", "right", "home", "end", "delete", "backspace"]
    for key in rng.choices([*moves, *"ab. " * 5], k=1000):
        state = state.update(key)
        before, after = {
            "left": (before[:-1], before[-1:] + after),
            "right": (before + after[:1], after[1:]),
            "home": ("", before + after),
            "end": (before + after, ""),
            "delete": (before, after[1:]),
            "backspace": (before[:-1], after),
        }.get(key, (before + key, after))
        assert (state.query if is_search else state.dialog.fields["A"]) == before + after
        shown = [piece for line in state.view((12, 40)) for piece in line]
        (caret,) = (text for text, style in shown if style == "chosen")
        assert caret == after[:1] or (caret == " " and (not after or len(before + after) > 30))


@pytest.mark.parametrize(
    "text, key, expected",
    [
        ("one t|wo three", "ctrl-k", "one t|"),
        ("a\n|b\nc", "ctrl-k", "a\n|\nc"),
        ("one| two three", "alt-d", "one| three"),
        ("one/two |three", "ctrl-w", "one/|three"),
        ("one t|wo", "ctrl-u", "|wo"),
        ("cafe\u0301|s", "left", "caf|e\u0301s"),
        ("caf|e\u0301s", "delete", "caf|s"),
        ("a\nlong one\nsh|ort", "up", "a\nlo|ng one\nshort"),
        ("a\nlong |one\nb", "up", "a|\nlong one\nb"),
        ("a\nlong |one\nb\nc", "down", "a\nlong one\nb|\nc"),
        ("a|b\nlong", "down", "ab\nl|ong"),
        ("a|b", "up", "a|b"),
    ],
)
def test_editing_keys(text, key, expected):
    assert orc.TextField(*text.split("|")).update(key) == orc.TextField(*expected.split("|"))


def test_alt_is_no_esc_in_any_field():
    gone = row("a").replace(reason=orc.DIRECTORY_GONE, remedies=("move", "remove"))
    state = dashboard(recent=[gone]).replace(dialog=orc.remedy_dialog(gone))
    assert not state.is_typing and state.update("p").effect == "move"
    assert state.replace(dialog=orc.Dialog("", "", fields={"A": ""})).is_typing
    assert press(dashboard(), "/").is_typing


def test_all_of_the_help_can_be_read_in_the_smallest_window():
    state, seen = press(dashboard(REVIEW), "?"), []
    for _ in range(40):
        seen += lines(state, SMALLEST)
        state = state.update("down").scrolled(SMALLEST)
    assert set(state.HELP.split()) <= set(" ".join(seen).split())
    assert lines(state.update("up"), SMALLEST) != lines(state, SMALLEST)
    assert state.update("page-up").dialog and not state.update("x").dialog


def test_any_keys_at_any_size_give_a_screen_that_fits():
    rng = random.Random(1)
    texts = ["認証" * 90, "a\x1b[31m\0\n\tb\r\n" * 30, "👩‍👩‍👧 e\u0301", "\ud83d", "", "plain"]
    rows = [
        row(str(n), "task", status="blocked").replace(name=rng.choice(texts)) for n in range(30)
    ]
    keys = [*"jk/?nyrx 認", "enter", "esc", "tab", "up", "down", "end", "page-down", "backspace"]
    keys += ["left", "home", "delete", *(orc.PASTED + text for text in texts)]
    state = dashboard(recent=rows)
    for _ in range(3000):
        if rng.random() < 0.1 and not state.dialog:
            words = {"detail": rng.choice(texts), "summary": rng.choice(texts)}
            own = (status(each, "waiting", "answer", **words) for each in rng.sample(rows, 3))
            state = refreshed(state, *own).replace(problem=rng.choice(texts))
        if rng.random() < 0.05:
            parts = rng.choice(
                [
                    {"buttons": [orc.Button(text) for text in rng.sample(texts, 2)]},
                    {"fields": {"Title": rng.choice(texts), "Worktree": False}},
                ]
            )
            state = state.replace(dialog=orc.Dialog(rng.choice(texts), rng.choice(texts), **parts))
        size = rng.randrange(1, 50), rng.randrange(1, 200)
        state = state.update(rng.choice(keys)).scrolled(size)
        shown = lines(state, size)
        assert len(shown) == size[0]
        for line in shown:
            assert orc.width(line) <= size[1] and orc.printable(line) == line
            assert "\n" not in line and "\t" not in line
