"""Whatever happens to the transcripts of two agent homes, the backups keep their promises."""

import os
import random
import time
import uuid

import pytest
from support.home import STRESS, jsonl, record

import orc


class Account:
    """One agent home, with a model of what orc has to be able to recover in it."""

    def __init__(self, home, name):
        self.folder = home.root / name
        (self.folder / "projects/p").mkdir(parents=True)
        self.seen = {}  # for each session, the turns that orc has seen while it had a backup
        self.pinned, self.forgotten, self.is_off = set(), {}, False

    def paths(self):
        return sorted((self.folder / "projects/p").glob("*.jsonl"))


def turns_in(path):
    return {line.split(b'"content":"')[1][:12] for line in path.read_bytes().splitlines()}


@pytest.mark.stress
@pytest.mark.parametrize("seed", range(4 * STRESS))
def test_no_turn_is_lost_and_no_forgotten_text_stays(home, monkeypatch, capsys, seed):
    rng, accounts = random.Random(seed), [Account(home, name) for name in "ab"]
    monkeypatch.chdir(home.project)
    own = home.home / ".local/share/orc", home.home / ".cache"

    def turn():
        text = f"{rng.getrandbits(48):012x}"
        return jsonl(record("user", text, home.project, time.time() - rng.random()))

    def run(account, *words):
        """Every command first backs up what it finds."""
        monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(account.folder))
        assert orc.main(list(words)) == 0, capsys.readouterr()
        for path in account.paths():
            if path.stem in account.forgotten:
                account.forgotten[path.stem] |= turns_in(path)
            elif not account.is_off or path.stem in account.pinned:
                account.seen.setdefault(path.stem, set()).update(turns_in(path))
            else:  # with backups off, a live session has none
                account.seen.get(path.stem, set()).difference_update(turns_in(path))

    steps = "new append append replace delete clean-up reuse settings pin forget list list list"
    for _ in range(120):
        account, step = rng.choice(accounts), rng.choice(steps.split())
        path = rng.choice(account.paths() or [None])
        gone = sorted(set(account.seen) - {each.stem for each in account.paths()})
        if step == "reuse" and gone:
            (account.folder / f"projects/p/{rng.choice(gone)}.jsonl").write_bytes(turn())
        elif step == "new" or not path:
            name = uuid.UUID(int=rng.getrandbits(128))
            (account.folder / f"projects/p/{name}.jsonl").write_bytes(turn() + turn())
        elif step == "append":
            with open(path, "ab") as file:
                file.write(turn())
        elif step == "replace":
            first = path.read_bytes().splitlines(keepends=True)[0]
            path.with_suffix(".new").write_bytes(first + turn() * rng.randrange(2))
            path.with_suffix(".new").replace(path)
        elif step in ("delete", "clean-up"):
            os.utime(path, (time.time() - 40 * orc.DAY * (step == "clean-up"),) * 2)
            path.unlink()
        elif step == "settings":
            account.is_off = not account.is_off
            text = '{"cleanupPeriodDays": 30}' if account.is_off else "{}"
            (account.folder / "settings.json").write_text(text)
        elif step == "pin":
            run(account, "list")
            account.pinned.add(path.stem), account.forgotten.pop(path.stem, None)
            run(account, "keep", path.stem)
        elif step == "forget":
            account.pinned.discard(path.stem)
            account.forgotten.setdefault(path.stem, set()).update(account.seen.pop(path.stem, ()))
            run(account, "keep", "--forget", "--force", path.stem)
        else:
            run(account, *rng.choice([["list"], ["list", "--hidden"], ["status"]]))

        stored = b"".join(p.read_bytes() for top in own for p in top.rglob("*") if p.is_file())
        for each in accounts:
            monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(each.folder))
            backups = home.root / orc.BackupStore.homes(orc.AGENTS["claude"])[0].directory
            reachable = set().union(*map(turns_in, [*each.paths(), *backups.rglob("*.jsonl")]))
            assert set().union(*each.seen.values()) <= reachable, step
            assert not [
                text for texts in each.forgotten.values() for text in texts if text in stored
            ]

    for account in accounts:  # and each of them is in a row of its own home only
        run(account, "list")
        rows = orc.SessionCatalog(str(home.project)).rows(hidden=True)
        listed = set().union(*(turns_in(home.root / row.source) for row in rows))
        assert set().union(*account.seen.values()) <= listed
        others = (each for each in accounts if each is not account)
        assert not listed & {
            text for each in others for texts in each.seen.values() for text in texts
        }
