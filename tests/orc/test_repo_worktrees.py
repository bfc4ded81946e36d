"""Tasks in worktrees."""

import json
import shutil
from pathlib import Path

import pytest

import orc

WORK = {
    "write": {"README": "changed\n", "new": "untracked\n"},
    "bash": ["echo c > done && git add done && git commit -qm Done"],
}


def worked(home, step=WORK, code=0, weight="trivial"):
    home.steps(step)
    name = home.new("Fix the login", "--worktree", "--run", weight=weight, code=code)
    return Path(home.task(name)["directory"])


def test_only_the_first_launch_passes_worktree_and_the_main_checkout_stays(home):
    path = worked(home, weight="small")
    home.orc("resume", 1, "--message", "More")
    first, *later = home.calls()
    assert path.name in first["args"] and "--worktree" in first["args"] and path != home.project
    assert {(call["cwd"], "--worktree" in call["args"]) for call in later} == {(str(path), False)}
    assert (
        home.git("status", "--porcelain") == ""
        and (home.project / "README").read_text() == "hello\n"
    )
    assert home.json("list")[0]["worktree"] == home.task()["worktree"] == path.name
    diff = home.orc("diff", 1).stdout
    assert all(line in diff for line in ("+changed", "+untracked", "+c"))
    assert "3 files changed" in home.orc("diff", 1, "--stat").stdout


def test_worktree_session_isolation(home):
    paths = worked(home), worked(home, {"write": {"new": "other"}})
    assert [(path / "new").read_text() for path in paths] == ["untracked\n", "other"]
    for name, path in enumerate(paths, 1):
        line = home.orc("continue", "--continue-worktree", path.name, "--print").stdout
        assert line == f"cd {path} && claude --resume {home.task(name)['session_id']}\n"


def test_outside_a_repository(home):
    assert (
        "needs a git repository"
        in home.orc("new", "Go", "--worktree", cwd=home.home, code=1).stderr
    )
    assert not (home.home / ".orc").exists()
    home.new("Go", "--worktree")
    shutil.rmtree(home.project / ".git")
    assert "--no-worktree" in home.orc("run", 1, code=1).stderr
    home.orc("run", 1, "--no-worktree")


@pytest.mark.parametrize("loss", ["folder", "hollow", "pruned", "branch"])
def test_a_lost_worktree_comes_back_with_its_uncommitted_work(home, loss):
    path = worked(home, {**WORK, "report": "blocked"}, code=3)
    status = home.git("status", "--porcelain", cwd=path)
    if loss in ("pruned", "branch"):
        home.git("worktree", "remove", "-ff", path)
    else:
        shutil.rmtree(path)
    if loss == "hollow":
        path.mkdir()
    if loss == "branch":
        home.git("branch", "-D", home.task()["branch"])
    assert not home.json("list")[0]["valid"]
    assert "is invalid" in home.orc("continue", "--continue-worktree", path.name, code=1).stderr
    assert "+untracked" in home.orc("diff", 1).stdout
    assert "rebuilt" in home.orc("resume", 1).stderr
    assert home.calls()[-1]["cwd"] == str(path)
    assert home.git("status", "--porcelain", cwd=path) == status and (path / "done").exists()


def test_the_dialog_rebuilds_a_tasks_worktree(home, terminal):
    path = worked(home, {**WORK, "report": "blocked"}, code=3)
    shutil.rmtree(path)
    screen = terminal()
    screen.run("orc continue")
    screen.wait("Worktree directory not found")
    screen.keys("Enter", "r")
    screen.wait_exit(0)
    assert (path / "new").exists() and home.task()["status"] == "completed"


def test_merge_then_clean(home):
    path, unmerged = worked(home), worked(home, {"write": {"other": "x"}})
    (home.project / "meanwhile").write_text("x")
    home.commit("Meanwhile")
    (home.project / "meanwhile").write_text("mine, and not in the way")
    assert "Merged TASK-001 into main" in home.orc("merge", 1).stdout
    assert home.orc("list").stdout.count("completed · merged") == 1
    assert (home.project / "new").read_text() == "untracked\n"
    assert (
        home.git("status", "--porcelain") == "M meanwhile"
        and home.git("status", "--porcelain", cwd=path) == ""
    )
    assert "nothing that is not already in" in home.orc("merge", 1).stdout
    assert "Would free" in home.orc("clean", "--dry-run").stdout and path.exists()
    assert "Freed" in home.orc("clean").stdout
    assert not path.exists() and unmerged.exists() and len(home.git("branch").splitlines()) == 2
    assert (
        all(row["valid"] for row in home.json("list"))
        and "+untracked" in home.orc("diff", 1).stdout
    )
    assert "worktree is gone" in home.orc("rewind", 1, code=1).stderr
    assert "goes on in" in home.orc("resume", 1, "--message", "More").stderr
    home.orc("rewind", 1, 1, code=1)  # that one is of the worktree, not of this checkout
    assert "has nothing new" in home.orc("diff", 1).stderr and (home.project / "meanwhile").exists()


def test_merging_into_a_branch_that_is_not_verified_out(home):
    worked(home)
    home.git("switch", "-qc", "other")
    home.orc("merge", 1)
    assert home.git("show", "main:new") == "untracked" and not (home.project / "new").exists()


@pytest.mark.parametrize(
    "obstacle, words",
    [
        ("conflict", "conflict in README"),
        ("changed", "in the way (README)"),
        ("untracked", "in the way (new)"),
    ],
)
def test_a_merge_that_cannot_be_made_changes_nothing(home, obstacle, words):
    def both_sides():
        return [
            home.git(*command.split(), cwd=side)
            for side in (home.project, path)
            for command in ("status --porcelain", "diff HEAD", "rev-parse HEAD", "worktree list")
        ]

    path = worked(home)
    home.commit("Work", path)
    (home.project / ("new" if obstacle == "untracked" else "README")).write_text("mine\n")
    if obstacle == "conflict":
        home.commit("Mine")
    before = both_sides()
    error = home.orc("merge", 1, code=1).stderr
    assert words in error and both_sides() == before
    if obstacle == "conflict":  # follow the advice
        home.run("sh", "-c", error.splitlines()[-1], code=1)
        assert "conflict in README" in home.orc("merge", 1, code=1).stderr
        (path / "README").write_text("both\n")
        home.commit("Resolve", cwd=path)
        home.orc("merge", 1)
        assert (home.project / "README").read_text() == "both\n"


def test_a_commit_leaves_out_what_was_ignored_until_a_rewind(home):
    path = worked(home, {"write": {".gitignore": ".env\n", ".env": "KEY\n"}})
    home.orc("rewind", 1, 1)
    (path / "README").write_text("task\n"), (home.project / "README").write_text("mine\n")
    home.commit("Mine")
    assert "conflict in README" in home.orc("merge", 1, "--force", code=1).stderr
    assert home.git("show", "HEAD:README", cwd=path) == "task"
    assert home.git("ls-files", ".env", cwd=path) == "" and (path / ".env").exists()


def test_diff_shows_the_real_files_after_the_project_has_moved(home):
    inside = worked(home).relative_to(home.project)
    home.project = home.project.rename(home.root / "moved")
    (home.project / inside / "new").write_text("by hand\n")
    diff = home.orc("diff", 1).stdout
    assert "+by hand" in diff and "+changed" in diff and "+untracked" not in diff


def test_rm_refuses_to_lose_work_and_force_leaves_a_way_back(home):
    path = worked(home)
    error = home.orc("rm", 1, code=1).stderr
    assert all(line in error for line in ("M README", "A new", " Done")) and path.exists()
    home.run("sh", "-c", home.orc("rm", 1, "--force").stdout.splitlines()[-1])
    assert not path.exists() and home.git("show", "recovered-task-001:new") == "untracked"
    assert "Done" in home.git("log", "--format=%s", "recovered-task-001")
    path = worked(home, {})
    home.orc("rm", 2)
    assert not path.exists() and not orc.RepoLocation.worktree_records(str(home.project))


def test_clean_spares_work_done_after_the_merge(home):
    path = worked(home)
    home.orc("merge", 1)
    (path / "later").write_text("x")
    assert "No merged task" in home.orc("clean").stdout and path.exists()


@pytest.mark.parametrize("more", ["", "&& git add . && git commit -qm Inner"])
def test_a_nested_repository_is_not_merged_empty_and_not_lost(home, more):
    path = worked(
        home, {"bash": [f"echo x > outer && git init -q app && cd app && echo x > inner {more}"]}
    )
    assert "+x" in home.orc("diff", 1).stdout
    error = home.orc("merge", 1, code=1).stderr
    assert "app is a repository of its own" in error and not (home.project / "outer").exists()
    assert "repository app" in home.orc("rm", 1, code=1).stderr
    home.orc("rm", 1, "--force"), home.orc("undo")
    assert (path / "app/.git").is_dir()
    home.run("sh", "-c", error.splitlines()[-1])
    home.orc("merge", 1)
    assert (home.project / "app/inner").read_text() == "x\n"


def test_a_rebuild_that_was_interrupted_resumes_and_one_off_its_branch_is_complete(
    home, monkeypatch
):
    def fail(*arguments):
        raise orc.OrcError("cut short")

    commands = ["git switch -qc other && echo 1 > a && git add a && git commit -qm A && echo 2 > a"]
    path = worked(home, {"bash": commands, "report": "blocked"}, code=3)
    shutil.rmtree(path)
    monkeypatch.setattr(orc.Repo, "restore_uncommitted", fail)
    with pytest.raises(orc.OrcError):
        orc.Workspace(orc.TaskStore(str(home.project)).load("TASK-001")).repair_worktree(print)
    assert not home.json("list")[0]["valid"]
    home.orc("resume", 1)
    assert (path / "a").read_text() == "2\n" and home.git(
        "log", "-1", "--format=%s", cwd=path
    ) == "A"


def test_no_merge_into_a_rebase_and_no_removal_from_under_another_task(home):
    path = worked(home)
    home.commit("Second")
    home.run("git", "rebase", "--exec", "false", "HEAD^", code=1)
    assert "not merged" in home.orc("merge", 1, code=1).stderr
    home.git("rebase", "--abort")
    home.orc("merge", 1)
    home.new("Inside", "--dir", path)
    assert (
        "TASK-002 works in" in home.orc("clean").stderr
        and "TASK-002" in home.orc("rm", 1, code=1).stderr
    )


def test_a_rewind_after_a_merge_takes_nothing_out_of_main(home):
    path = worked(home)
    home.orc("merge", 1), home.orc("rewind", 1, 1)
    assert not (path / "new").exists() and home.orc("diff", 1).stdout == ""
    assert "nothing" in home.orc("merge", 1).stdout and (home.project / "new").exists()


@pytest.mark.parametrize("settled", [False, True])
def test_diff_leaves_out_what_was_merged_in_from_main(home, settled):
    path = worked(home)
    home.commit("Mine", path)
    (home.project / "theirs").write_text("x"), (home.project / "README").write_text("theirs\n")
    home.commit("Theirs")
    home.run("git", "merge", "main", cwd=path, code=1)
    (path / "README").write_text("both\n")
    if settled:
        home.commit("Settle", path)
    stat = home.orc("diff", 1, "--stat").stdout
    assert "theirs" not in stat and "3 files" in stat
    assert "1 file" in home.orc("diff", 1, "--stat", "--", "new").stdout


def test_a_task_inside_a_submodule(home):
    home.git("init", "-q", home.root / "lib"), home.commit("Lib", home.root / "lib")
    home.git("-c", "protocol.file.allow=always", "submodule", "add", home.root / "lib", "lib")
    home.project /= "lib"
    path = worked(home)
    assert home.json("list", cwd=path)[0]["project"] == str(home.project)
    home.orc("merge", 1), home.orc("clean")
    assert (home.project / "new").exists() and not path.exists()
    home.orc("undo"), home.orc("undo")
    assert not (home.project / "new").exists() and (path / "new").exists()


def test_a_rebuilt_worktree_is_populated_and_set_up_again(home):
    (home.project / ".gitignore").write_text(".env\nother\nready\n")
    (home.project / ".worktreeinclude").write_text("# secrets\r\n.env\r\n")
    home.commit("Ignore")
    (home.project / ".env").write_text("KEY"), (home.project / "other").write_text("x")
    home.steps({"bash": ["cat ready > seen"], "report": "blocked"})
    home.new("Go", "--worktree", "--setup", "cat .env >> ready", "--run", code=3)
    path = Path(home.task()["directory"])
    assert (path / "seen").read_text() == "KEY"
    shutil.rmtree(path)
    home.orc("resume", 1), home.orc("resume", 1, "--message", "More")
    assert (path / "ready").read_text() == "KEY" and not (path / "other").exists()


def test_a_merge_in_a_rebase_is_refused(home):
    path = worked(home, {"bash": [f"echo > {n} && git add . && git commit -qm {n}" for n in "ab"]})
    home.run("git", "rebase", "--exec", "false", "main", cwd=path, code=1)
    assert "git rebase --continue" in home.orc("merge", 1, code=1).stderr
    assert not (home.project / "a").exists()


def test_six_merges_at_once(home):
    for number in range(6):
        worked(home, {"write": {f"file{number}": "x"}})
    children = [home.start("merge", number + 1) for number in range(6)]
    assert [child.wait(120) for child in children] == [0] * 6
    assert len(list(home.project.glob("file?"))) == 6 and home.git("status", "--short") == ""


def test_merge_runs_the_hooks_and_takes_a_message_and_several_ids(home):
    path, _ = worked(home), worked(home, {"write": {"other": "x"}})
    (home.project / ".git/info/exclude").write_text(".hooks\n")
    (home.project / ".hooks").mkdir()
    (home.project / ".hooks/pre-commit").write_text("#!/bin/sh\necho Not tidy >&2; exit 1\n")
    (home.project / ".hooks/pre-commit").chmod(0o755)
    home.git("config", "core.hooksPath", ".hooks")
    error = home.orc("merge", 1, code=1).stderr
    assert "Not tidy" in error and "--no-verify" in error
    assert (path / "new").exists() and home.orc("undo", "--list").stdout == ""
    home.orc("merge", 1, 2, "--no-verify", "-m", "My words")
    assert home.git("log", "-1", "--format=%s") == "My words" and (home.project / "other").exists()


def test_a_subdirectory_and_uncommitted_files(home):
    (home.project / "web").mkdir(), (home.project / "web/draft").write_text("x")
    home.steps(WORK)
    done = home.orc(
        "new", "Go", "--weight=trivial", "--worktree", "--run", cwd=home.project / "web"
    )
    assert "without your uncommitted files: web/" in done.stderr
    assert home.calls()[0]["cwd"] == home.task()["directory"] == home.json("list")[0]["directory"]
    home.orc("merge", 1)
    assert (home.project / "web/new").exists()


@pytest.mark.parametrize("flags", [[], ["--setup", "test -L node_modules -a ! -e far"]])
def test_real_links_and_a_sparse_checkout_are_no_changes(real, flags):
    for name in ("src/a", "far/b", "node_modules/c", ".claude/settings.json"):
        (real.project / name).parent.mkdir()
        (real.project / name).write_text("x")
    settings = {"worktree": {"symlinkDirectories": ["node_modules"], "sparsePaths": ["src"]}}
    (real.project / ".claude/settings.json").write_text(json.dumps(settings))
    (real.project / ".gitignore").write_text("node_modules/\n")
    real.commit("More")
    real.new("[[write src/new x]] [[write docs/new y]]", "--worktree", *flags, "--run")
    path = Path(real.task()["directory"])
    assert (path / "node_modules").is_symlink() and not (path / "far").exists()
    real.orc("rewind", 1, 1), real.orc("undo")
    assert "2 files changed" in real.orc("diff", 1, "--stat").stdout
    real.orc("merge", 1)
    assert real.git("show", "--name-only", "--format=").split() == ["docs/new", "src/new"]
    real.orc("clean"), real.orc("undo")
    assert (real.project / "node_modules/c").exists() and (path / "src/a").exists()
