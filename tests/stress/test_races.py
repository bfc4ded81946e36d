import random

import pytest
from support.home import STRESS

import orc

ROUNDS = range(STRESS)


@pytest.mark.parametrize("seed", ROUNDS)
def test_twenty_processes_race(home, seed):
    rng, store = random.Random(seed), orc.TaskStore(str(home.project))
    names = [
        child.communicate()[0].strip()
        for child in [home.start("new", "Go", "--weight", "trivial") for _ in range(20)]
    ]
    assert sorted(names) == [f"TASK-{number:03}" for number in range(1, 21)]
    home.steps(default={"bash": ["sleep 0.1"] * 10, "report": "continue"})
    commands = (
        ["run", "--detach"],
        ["resume", "--force", "--detach"],
        ["resume", "--force", "--detach"],
        ["pause"],
        ["new"],
    )
    children = [home.start(*rng.choice(commands), rng.choice("12")) for _ in range(20)]
    for child in children:
        said = child.communicate(timeout=150)[0]
        assert child.returncode == 0 or "running" in said or "paused before" in said, said
    home.steps(default={})
    for name in ("TASK-001", "TASK-002"):
        assert home.orc("resume", name, "--force", "--message", "End", code=None).returncode == 0
        assert len(list(filter(orc.AGENTS["claude"].find, store.load(name).session_ids))) == 1
    assert not (home.fake / "overlaps.jsonl").exists()
