"""Which repository and worktree a folder belongs to."""

import shutil

import pytest


def ids(rows):
    return [row["id"] for row in rows]


def test_a_project_is_its_subdirectories_and_worktrees(home):
    (home.project / "src").mkdir()
    outside, nested, sibling = (
        home.root / "outside",
        home.project / "vendor",
        home.root / "project-2",
    )
    home.git("worktree", "add", "-q", "-b", "outside", outside)
    home.git("init", "-q", nested)
    sibling.mkdir()
    folders = [home.project, home.project / "src", home.worktree("one"), outside]
    ours = {home.conversation("Ours", folder) for folder in folders}
    theirs = {home.conversation("Theirs", folder) for folder in (nested, sibling)}
    for folder in folders:
        assert set(ids(home.json("list", cwd=folder))) == ours
    assert set(ids(home.json("list", "--all"))) == ours | theirs
    assert {row["worktree"] for row in home.json("list")} == {None, "one", "outside"}


def test_outside_git_it_is_the_directory_alone(home):
    (home.root / "plain" / "sub").mkdir(parents=True)
    here = home.conversation("Here", home.root / "plain")
    home.conversation("Below", home.root / "plain" / "sub")
    assert ids(home.json("list", cwd=home.root / "plain")) == [here]


def test_a_worktree_that_git_forgot(home):
    home.conversation("In the worktree", home.worktree("one"))
    shutil.rmtree(home.project / ".git" / "worktrees")
    assert home.json("list")[0]["reason"] == "Git no longer knows this worktree"


@pytest.mark.parametrize("inside", [(), ("HEAD",), ("objects/", "refs/")], ids=repr)
def test_only_what_git_takes_for_a_repository_is_one(home, inside):
    """Codex's sandbox leaves an empty .git."""
    above = home.root / "above"
    for folder in (".git", "one", "two"):
        (above / folder).mkdir(parents=True)
    for name in inside:
        path = above / ".git" / name
        path.mkdir() if name.endswith("/") else path.write_text("ref: refs/heads/main\n")
    home.run("git", "rev-parse", "--git-dir", cwd=above / "one", code=128)
    here = home.conversation("Here", above / "one")
    home.conversation("Beside", above / "two")
    assert ids(home.json("list", cwd=above / "one")) == [here]
    home.new(cwd=above / "one")
    assert (above / "one/.orc").is_dir() and not (above / ".orc").exists()


def test_an_empty_git_directory_does_not_split_a_repository(home):
    (home.project / "src/.git").mkdir(parents=True)
    both = {home.conversation("Ours", folder) for folder in (home.project, home.project / "src")}
    for folder in (home.project, home.project / "src"):
        assert set(ids(home.json("list", cwd=folder))) == both
