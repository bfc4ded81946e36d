"""Recognising a usage limit, and when it ends."""

import time

import pytest

import orc


def local(text):
    return time.mktime(time.strptime(text, "%Y-%m-%d %H:%M"))


NOW = local("2026-12-30 14:00")


@pytest.mark.parametrize(
    "error, reset",
    [
        ("You’ve hit your usage limit. Try again at 2:56 PM.", local("2026-12-30 14:57")),
        ("You’ve hit your usage limit. Try again at 1:58 PM.", local("2026-12-30 13:59")),
        ("usage limit, or try again at Jan 3rd, 2027 12:05 AM.", local("2027-01-03 00:06")),
        ("You've hit your session limit · resets 3pm (Europe/Rome)", local("2026-12-30 15:01")),
        ("You've hit your limit · resets 1:30am (Europe/Rome)", local("2026-12-31 01:31")),
        ("You've hit your weekly limit · resets Jan 2 at 9am", local("2027-01-02 09:01")),
        ("You're out of extra usage · resets Dec 31, 9:30pm", local("2026-12-31 21:31")),
        ("Usage limit reached. It will reset in 1 day 2 hours. To continue", NOW + 26 * 3600),
        ("You have exhausted your capacity. Your quota will reset after 2h3m4s.", NOW + 7384),
        ("You exceeded your current quota. Please retry in 34.07s.", NOW + 34),
        ("Rate limit reached. Please try again in 120ms.", NOW),
        ("You’ve hit your usage limit. Try again at 77:99 PM.", 0),
        ("Your workspace is out of credits. Add credits to continue.", 0),
        ("You hit your spend cap set by the owner of your workspace.", 0),
        ("Quota exceeded. Check your plan and billing details.", 0),
        ("You have exhausted your daily quota on this model.", 0),
        ("Credit balance is too low", 0),
        ("exceeded retry limit, last status: 429", 0),
        ("Anything at all (429)", 0),
        ("Anything at all usage_limit_exceeded", 0),
        ("EDQUOT: disk quota exceeded, write", None),
        ("Quota exceeded (os error 122)", None),
        ("TypeError at main.js:429:7", None),
        ("prompt is too long. Try again at 2:56 PM.", None),
        ("", None),
    ],
)
def test_a_usage_limit_and_its_end_are_read_from_the_error(error, reset):
    assert orc.usage_limit_reset(error, NOW) == reset
