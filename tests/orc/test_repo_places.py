"""Which repository and worktree a folder belongs to."""

import shutil


def ids(rows):
    return [row["id"] for row in rows]


def test_a_project_is_its_subfolders_and_worktrees(home):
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


def test_outside_git_it_is_the_folder_alone(home):
    (home.root / "plain" / "sub").mkdir(parents=True)
    here = home.conversation("Here", home.root / "plain")
    home.conversation("Below", home.root / "plain" / "sub")
    assert ids(home.json("list", cwd=home.root / "plain")) == [here]


def test_a_worktree_that_git_forgot(home):
    home.conversation("In the worktree", home.worktree("one"))
    shutil.rmtree(home.project / ".git" / "worktrees")
    assert home.json("list")[0]["reason"] == "Git no longer knows this worktree"
