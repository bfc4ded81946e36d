"""Merging and pushing: hooks, signing, conflicts, pull requests, and what counts as merged."""

import json
import random
import re
import sys
from pathlib import Path

import pytest
from support.home import DATA, ROOT, STRESS, wait_for
from support.web import Server


def worked(home, files, *flags, title="Fix the login", code=0, **step):
    home.steps({"write": files, **step})
    return Path(home.task(home.new(title, "--worktree", *flags, "--run", code=code))["directory"])


def committed(home, name, text, cwd=None):
    ((cwd or home.project) / name).write_text(text)
    home.commit(f"Write {name}", cwd)


def hook(home, name, script, folder=".git/hooks"):
    path = home.project / folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def sign_commits(home):
    home.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home.root / "key")
    settings = {"gpg.format": "ssh", "user.signingkey": home.root / "key", "commit.gpgsign": "true"}
    for key, value in settings.items():
        home.git("config", key, value)


def is_signed(home, commit, cwd=None):
    return "\ngpgsig " in home.git("cat-file", "commit", commit, cwd=cwd)


@pytest.fixture
def colleague(home):
    """A colleague's clone of the project's bare remote."""
    remote, clone = home.root / "remote.git", home.root / "colleague"
    home.git("init", "-q", "--bare", remote)
    home.git("remote", "add", "origin", remote), home.git("push", "-qu", "origin", "main")
    (remote / "hooks/post-receive").write_text("#!/bin/sh\necho Open https://forge.example/new\n")
    (remote / "hooks/post-receive").chmod(0o755)
    home.git("clone", "-q", remote, clone)
    return clone


def states(home):
    return [row["state"] for row in home.json("status")]


# Commits ##########################################################################################


def test_commits_are_signed_and_hooked_on_a_branch_and_main_stays_the_first_parent(home):
    sign_commits(home)
    (home.project / ".git/info/exclude").write_text(".husky/_\ninstalled\n")
    home.git("config", "core.hooksPath", ".husky/_")
    script = 'test -e installed && echo "On $(git symbolic-ref --short HEAD)" >> "$1"'
    worked(home, {"a": "A"}, "--setup", "touch installed")
    committed(home, "later", "x")
    hook(home, "commit-msg", script, ".husky/_")
    before = home.git("rev-parse", "main")
    home.orc("merge", 1)
    assert home.git("rev-parse", "main^") == before
    for commit in ("main", "main^2"):
        assert is_signed(home, commit) and "On worktree-" in home.git("show", "-s", commit)


@pytest.mark.parametrize("verb", ["merge", "push"])
def test_a_hooks_refusal_goes_to_the_agent(home, colleague, verb):
    hook(home, "pre-commit", "! git diff --cached | grep '^+import os'")
    worked(home, {"a.py": "import os\n"})
    assert "+import os" in home.orc(verb, 1, code=1).stderr
    assert home.task()["next"]["command"].endswith(f"{verb} TASK-001 --resolve")
    home.steps({"write": {"a.py": "pass\n"}})
    home.orc(verb, 1, "--resolve")
    assert "+import os" in home.calls()[-1]["prompt"] and states(home) == []
    assert (
        home.git("show", f"{'main' if verb == 'merge' else 'origin/fix-the-login'}:a.py") == "pass"
    )


def test_a_resolution_is_committed_with_the_hooks(home):
    worked(home, {"README": "task\n"})
    committed(home, "README", "mine\n")
    hook(home, "pre-commit", "! git diff --cached | grep AKIA")
    home.steps({"write": {"README": "both\n", "key": "AKIA1\n"}}, {"bash": ["rm key"]})
    assert "AKIA1" in home.orc("merge", 1, "--resolve", code=1).stderr
    (row,) = home.json("status")
    assert row["state"] == "failed" and "resolution failed" in row["detail"]
    before = home.git("rev-parse", "main")
    home.orc("merge", 1, "--resolve")
    assert "AKIA" not in home.git("log", "-p", "main") and home.git("rev-parse", "main^") == before


def test_git_crypt_finds_its_key_in_a_worktree(home):
    cipher = 'test -e "$(git rev-parse --git-dir)/git-crypt/key" && tr a-z n-za-m'
    (home.project / ".git/git-crypt").mkdir(), (home.project / ".git/git-crypt/key").touch()
    for key, value in {"clean": cipher, "smudge": cipher, "required": "true"}.items():
        home.git("config", f"filter.git-crypt.{key}", value)
    (
        committed(home, ".gitattributes", "secret filter=git-crypt\n"),
        committed(home, "secret", "hush"),
    )
    path = worked(home, {}, bash=["cat secret > seen; echo more >> secret"])
    home.orc("merge", 1)
    assert (path / "seen").read_text() == "hush" and home.git("show", "main:secret") == "uhfuzber"
    assert (home.project / "secret").read_text() == "hushmore\n"


# Conflicts ########################################################################################


def test_a_conflict_without_markers_stays_open_until_a_side_is_chosen(home):
    committed(home, "logo", "a\0"), committed(home, "gone", "old")
    path = worked(home, {"logo": "task\0", "gone": "changed"})
    (home.project / "gone").unlink(), committed(home, "logo", "main\0")
    before = home.git("rev-parse", "main")
    assert "conflict in gone, logo" in home.orc("merge", 1, "--resolve", code=1).stderr
    home.steps({"bash": ["rm gone"]})
    assert "conflict in logo" in home.orc("merge", 1, "--resolve", "--force", code=1).stderr
    assert home.git("rev-parse", "main") == before
    home.git("add", "logo", cwd=path), home.orc("merge", 1)
    assert (home.project / "logo").read_text() == "task\0" and not (home.project / "gone").exists()


@pytest.mark.parametrize("undoing", [False, True])
def test_a_rewind_after_a_resolution_reverts_nothing_on_main(home, undoing):
    worked(home, {"README": "task\n"})
    committed(home, "README", "mine\n"), committed(home, "theirs", "x")
    home.steps({"write": {"README": "both\n"}})
    home.orc("merge", 1, "--resolve")
    if undoing:
        home.orc("undo")
    home.orc("rewind", 1, 2)
    assert "theirs" not in home.orc("diff", 1).stdout
    home.orc("merge", 1, code=None)
    assert (home.project / "theirs").exists()
    home.orc("undo")
    assert "theirs" not in home.orc("diff", 1).stdout


@pytest.mark.stress
@pytest.mark.parametrize("fault", ["ENOSPC-cut", "kill-locked", "kill-cut", "kill-checkout"])
@pytest.mark.parametrize("verb", ["merge", "push"])
def test_git_may_be_cut_short_at_any_step(home, colleague, tmp_path, fault, verb):
    """The points are a sample of the git commands that write files, which grows with STRESS."""
    large = "".join(f"{number}\n" for number in range(9000))
    committed(home, "large", large)
    worked(home, {"README": "task\n", "large-too": large}, "--verify", "true")
    committed(home, "large", large * 2), committed(home, "README", "mine\n")
    home.steps(default={"write": {"README": "both\n"}})
    home.run("cp", "-a", f"{home.root}/.", tmp_path)
    trace, words = home.root / "trace", (verb, 1, "--resolve")

    def attempt(at):
        home.run("sh", "-ec", f"rm -rf *; cp -a {tmp_path}/. .", cwd=home.root)
        script = ROOT / "tests/support/faults.py"
        home.run(sys.executable, script, "--trace", trace, fault, at, "orc", *words, code=None)
        return trace.read_text().splitlines()

    main = (" commit --quiet", " checkout --quiet", " merge --", " push ", " read-tree ")
    calls = {at: line for at, line in enumerate(attempt(0), 1) if line.startswith("git ")}
    points = [at for at, line in calls.items() if any(word in line for word in main)]
    chosen = set(random.Random(fault).sample(points, min(STRESS, len(points))))
    if fault == "ENOSPC-cut":  # git checkout reports success although it has truncated a file
        chosen |= {at for at in points if " checkout " in calls[at]}
    assert chosen
    for at in sorted(chosen):
        call = attempt(at)[-1]
        if home.task()["status"] != "completed":
            home.orc("resume", 1)
        done = home.orc(*words, code=None)
        assert done.returncode == 0, f"after {call}: {done.text}"
        branch = "main" if verb == "merge" else f"origin/{home.task()['remote_branch']}"
        wanted = [large * 2, large, "both"] if verb == "merge" else [large, large, "task"]
        found = [home.git("show", f"{branch}:{name}") for name in ("large", "large-too", "README")]
        assert found == [text.strip() for text in wanted], call
        assert home.git("status", "--short") == "", call


def test_a_stored_marker_of_an_interrupted_delivery_is_acted_on(home):
    path = worked(home, {"a": "whole"})
    note = (DATA / "formats/delivering-1.json").read_text()
    commit = home.task()["checkpoints"][-1]["commit"]
    (home.project / ".git/orc/delivering").mkdir()
    (home.project / ".git/orc/delivering/TASK-001").write_text(note.replace("a" * 40, commit))
    (path / "a").write_text("wh")
    assert "Rolled back" in home.orc("list").stderr and (path / "a").read_text() == "whole"
    assert home.git("show", f"{home.task()['checkpoints'][-1]['commit']}:a") == "wh"


# What is delivered ################################################################################


def test_a_file_saved_while_the_verify_command_runs_is_not_verified(home):
    worked(home, {"a": "0"}, "--verify", "echo more >> a")
    assert home.task()["verified"] is False
    assert "not verified" in home.orc("merge", 1, code=1).stderr
    assert not (home.project / "a").exists()


@pytest.mark.parametrize("step", [{"write": {"lib/util": "x"}}, {"bash": ["echo x > lib/util"]}])
def test_an_ignored_file_that_the_agent_wrote_needs_confirmation(home, terminal, step):
    committed(home, ".gitignore", "lib/\n")
    home.steps({"write": {"a": "A", **step.get("write", {})}, "bash": step.get("bash", [])})
    home.new("Go", "--worktree", "--setup", "mkdir lib; touch lib/installed", "--run")
    said = home.orc("merge", 1, code=1).stderr
    assert "lib/util" in said and "--force" in said and "installed" not in said
    screen = terminal()
    screen.run("orc merge 1")
    screen.wait("lib/util", "Merge it anyway?")
    screen.enter("y")
    screen.wait_exit(0)
    assert (home.project / "a").exists()


def test_a_failed_task_is_not_merged_by_its_notify_command(home):
    worked(home, {"half": "x"}, "--notify", 'orc merge "$ORC_TASK"', crash=1, code=1)
    assert not (home.project / "half").exists()
    Server(home).call("POST", "/api/tasks/1/merge", {}, status=409)
    home.orc("merge", 1, "--force")
    assert (home.project / "half").exists()


def test_a_merged_task_that_is_edited_is_in_review_again(home):
    path = worked(home, {"a": "A"}, "--verify", "true")
    home.orc("merge", 1)
    assert states(home) == []
    (path / "a").write_text("B")
    assert "changed since" in home.json("status")[0]["detail"] and not home.task()["merged"]
    home.orc("merge", 1)
    assert (home.project / "a").read_text() == "B" and states(home) == []


@pytest.mark.parametrize(
    "way", ["merge -q --no-edit", "merge -q --squash", "cherry-pick main..", "rebase-with-changes"]
)
def test_work_that_reached_main_in_any_way_counts_as_merged(home, way):
    committed(home, "lines", "".join(f"{number}\n" for number in range(30)))
    path = worked(
        home,
        {},
        bash=[f"sed -i.bak s/^{n}$/x{n}/ lines; rm *.bak; git commit -qam {n}" for n in (1, 2)],
    )
    committed(home, "lines", (home.project / "lines").read_text() + "theirs\n")
    assert states(home) == ["review"]
    verb = "cherry-pick main.." if way.startswith("rebase") else way
    home.run("sh", "-c", f"git {verb}{' ' * ('..' not in verb)}{home.task()['branch']}")
    home.commit("Merged elsewhere")
    if way.startswith("rebase"):
        committed(home, "lines", "rewritten since\n")
    assert states(home) == [] and home.task()["merged"] and "merged" in home.orc("list").stdout
    assert "nothing that is not already" in home.orc("merge", 1).stdout
    home.orc("clean")
    assert not path.exists() and "+x2" in home.orc("diff", 1).stdout


def squashed(home, colleague, files):
    """Return the worktree of a task that was pushed, squash-merged and pulled."""
    path = worked(home, files)
    home.orc("push", 1), home.git("pull", "-q", cwd=colleague)
    home.git("merge", "-q", "--squash", "origin/fix-the-login", cwd=colleague)
    home.commit("PR", colleague), home.git("push", "-q", cwd=colleague), home.git("pull", "-q")
    assert states(home) == []
    return path


@pytest.mark.parametrize("commit", ["", "; git commit -qam More"])
@pytest.mark.parametrize("edit", ["rm debug", "echo 'b()' > code", "echo three > README"])
def test_only_the_follow_up_of_a_squashed_task_is_merged(home, colleague, edit, commit):
    path = squashed(
        home, colleague, {"README": "two\n", "debug": "x", "code": "  b()\n", "old": "x"}
    )
    (home.project / "old").unlink(), home.commit("Revert a part")
    before = home.git("rev-parse", "main")
    home.run("sh", "-c", edit + commit, cwd=path)
    assert states(home) == ["review"] and "No merged task" in home.orc("clean").stdout
    home.orc("merge", 1)
    assert home.git("diff", "--name-only", before, "main") == edit.split()[-1]


def test_a_rewind_never_makes_a_push_delete_a_colleagues_work(home, colleague):
    path = worked(home, {"a": "A"})
    home.orc("push", 1), home.git("fetch", "-q", cwd=colleague)
    home.git("checkout", "-q", "fix-the-login", cwd=colleague), committed(home, "c", "x", colleague)
    (
        home.git("push", "-q", cwd=colleague),
        home.git("pull", "-q", "origin", "fix-the-login", cwd=path),
    )
    home.orc("rewind", 1, 2), home.orc("push", 1, code=1)
    assert home.git("show", "origin/fix-the-login:c") == "x"


def test_undoing_a_rewind_brings_back_an_open_merge(home):
    path = worked(home, {"README": "task\n"})
    committed(home, "README", "mine\n"), committed(home, "theirs", "x")
    home.orc("merge", 1, "--resolve", code=1)
    before = home.git("status", "--short", cwd=path)
    home.orc("rewind", 1), home.orc("undo")
    assert home.git("status", "--short", cwd=path) == before and "UU README" in before
    assert "theirs" not in home.orc("diff", 1).stdout


def test_a_commit_that_main_dropped_does_not_come_back_silently(home):
    worked(home, {"a": "A"}, "--verify", "test ! -e secret")
    committed(home, "secret", "x"), home.orc("merge", 1, code=1)
    home.git("reset", "-q", "--hard", "HEAD^")
    assert "Write secret" in home.orc("merge", 1, "--resolve", code=1).stderr


# No dead ends #####################################################################################


def test_renamed_branches_are_followed(home):
    path = worked(home, {"a": "A"})
    home.git("branch", "-m", "main", "trunk"), home.git("branch", "-m", "mine", cwd=path)
    assert "1 file" in home.json("status")[0]["detail"]
    assert "into trunk" in home.orc("merge", 1).stdout
    home.orc("clean")
    assert home.git("branch", "--format=%(refname:short)") == "trunk"


def test_a_task_begun_on_no_branch_or_whose_base_is_gone_can_be_merged(home):
    home.git("checkout", "-q", "--detach"), worked(home, {"a": "A"})
    home.git("checkout", "-qb", "brief"), worked(home, {"b": "B"})
    home.git("checkout", "-q", "main"), home.git("branch", "-D", "brief")
    home.orc("merge", 1)
    assert "main takes its place" in home.orc("merge", 2, code=1).stderr
    home.orc("merge", 2, "--force")
    assert home.git("ls-files").split() == ["README", "a", "b"]


def test_work_that_was_undone_and_merged_again_holds_nothing_up(home):
    worked(home, {"a": "A"}), home.orc("merge", 1), worked(home, {"b": "B"})
    home.orc("undo"), home.commit("Later"), home.orc("merge", 1), home.orc("merge", 2)
    assert home.git("ls-files").split() == ["README", "a", "b"]


def test_a_bare_clone_with_worktrees_below_is_one_project(home):
    top = home.root / "top"
    home.git("clone", "-q", "--bare", home.project, top / ".bare")
    (top / ".git").write_text("gitdir: ./.bare\n")
    home.git("worktree", "add", "-q", "main", "main", cwd=top)
    home.project = top / "main"
    worked(home, {"a": "A"})
    listed = home.orc("list", cwd=top)
    assert "TASK-001" in listed.stdout and "deleted" not in listed.stderr
    home.orc("merge", 1, cwd=top)
    assert (top / "main/a").exists()


def test_rm_force_works_where_git_does_not(home):
    path = worked(home, {"a": "A"})
    (home.project / ".git/worktrees" / path.name / "index").write_text("damaged")
    home.orc("rm", 1, code=1), home.orc("rm", 1, "--force"), home.orc("undo")
    assert (path / "a").read_text() == "A"


def test_rm_force_stops_a_running_task_and_keeps_its_work(home):
    home.steps({"write": {"a": "A"}, "until": "go"})
    home.new("Busy", "--worktree", "--detach")
    wait_for(lambda: "worktree-" in (home.task()["branch"] or ""))
    path = Path(home.task()["directory"])
    wait_for((path / "a").exists)
    assert "is currently running" in home.orc("rm", 1, code=1).stderr
    assert "refs/orc/removed/" in home.orc("rm", 1, "--force").stdout and not path.exists()
    home.orc("undo")
    assert home.task()["status"] == "paused" and (path / "a").read_text() == "A"
    assert home.task()["reason"] == "orc rm stopped it."


def test_rm_force_does_not_let_the_queue_start_a_task_that_it_is_about_to_remove(home):
    home.steps({"until": "go"})
    home.new("First", "--worktree", "--queue"), home.new("Second", "--worktree", "--queue")
    home.orc("queue", "run", "--parallel", 1, "--detach"), home.wait_tool("TASK-001")
    assert "rm TASK-001 --force" in home.orc("rm", 1, code=1).stderr
    removed = home.orc("rm", 1, 2, "--force").stdout
    assert re.findall(r"Removed (TASK-\d+)", removed) == ["TASK-002", "TASK-001"]
    assert len(home.calls()) == 1


def test_a_finished_task_offers_both_ways_to_deliver_it(home):
    worked(home, {"a": "A"})
    assert re.findall(r" (merge|push) TASK-001", home.orc("show", 1).stdout) == ["merge", "push"]
    home.git("config", "orc.finish", "push")
    assert re.findall(r" (merge|push) TASK-001", home.orc("show", 1).stdout) == ["push", "merge"]


def test_a_slow_verify_command_holds_up_only_merges_into_that_branch(home):
    hold = f"touch {home.fake}/held; until test -e {home.fake}/go; do sleep 0.05; done"
    worked(home, {"a": "A"}, "--verify", f"test ! -e later || {{ {hold}; }}")
    worked(home, {"b": "B"}), committed(home, "later", "x")
    first = home.start("merge", 1)
    wait_for((home.fake / "held").exists)
    worked(home, {"c": "C"}, "--setup", "true"), home.orc("rm", 3, "--force")
    second = home.start("merge", 2)
    assert "Waiting for another merge" in second.stdout.readline()
    home.release()
    assert (first.wait(40), second.wait(40)) == (0, 0)


# Pull requests ####################################################################################


def test_a_pull_request_from_start_to_clean(real, colleague):
    real.git("push", "-q", "origin", "HEAD:refs/heads/feature", cwd=colleague)
    real.git("checkout", "-q", "feature", cwd=colleague), committed(real, "draft", "x", colleague)
    real.git("push", "-q", cwd=colleague), real.git("fetch", "-q")
    sign_commits(real), hook(real, "pre-commit", f"echo ran >> {real.root}/hook")
    real.new(
        "[[write a.txt first]]", "--from", "origin/feature", "--verify", "test -e draft", "--run"
    )
    assert real.task()["next"]["action"] == "push"
    assert "https://forge.example/new" in real.orc("push", 1).stdout and states(real) == []
    real.orc("resume", 1, "--message", "[[write b.txt second]]")
    assert states(real) == ["review"]
    real.orc("push", 1)
    assert (real.root / "hook").read_text() == "ran\n" * 2
    assert is_signed(real, "origin/feature") and is_signed(real, "origin/feature^")
    real.git("fetch", "-q", cwd=colleague), real.git("checkout", "-q", "main", cwd=colleague)
    committed(real, "other", "x", colleague)
    (
        real.git("merge", "-q", "--squash", "origin/feature", cwd=colleague),
        real.commit("PR", colleague),
    )
    real.git("push", "-q", "origin", "main", ":feature", cwd=colleague)
    assert "No merged task" in real.orc("clean").stdout
    real.git("fetch", "-q", "--prune")
    assert "Removed the worktree of TASK-001" in real.orc("clean").stdout


def test_a_remote_with_a_relative_path_is_found_from_the_worktree(home, colleague):
    home.git("remote", "set-url", "origin", "../remote.git")
    worked(home, {"a": "1"})
    home.orc("push", 1, "--branch", "mine")
    assert home.git("show", "origin/mine:a") == "1"


def test_a_push_and_its_preview_name_the_other_commits_that_go_along(home, colleague):
    committed(home, "mine", "x"), worked(home, {"a": "1"})
    server = Server(home)
    for body in ({"dry_run": True}, {}):
        answer = server.call("POST", "/api/tasks/TASK-001/push", body)
        assert "This also pushes 1 commit that TASK-001 started from.\n" in answer["message"]


def test_the_branch_is_named_after_the_title_and_remembered(home, colleague):
    home.git("config", "orc.finish", "push")
    for name in "ab":
        worked(home, {name: "x"}, title="Don't drop: the café's orders!\nMore")
    assert [row["next"]["action"] for row in home.json("status")] == ["push", "push"]
    home.orc("push", 1, 2)
    names = ["dont-drop-the-cafés-orders", "dont-drop-the-cafés-orders-task-002"]
    assert [home.task(n)["remote_branch"] for n in (1, 2)] == names
    home.steps({"write": {"a": "y"}})
    home.orc("resume", 1, "--message", "More")
    Server(home).call("POST", "/api/tasks/1/push", {})
    assert home.git("show", f"origin/{names[0]}:a") == "y" and home.task()["pushed"]


@pytest.mark.parametrize("branch", ["main", "MAIN", "a..b", "-f", "a:main", "+x y"])
def test_no_push_goes_to_the_base_branch_or_to_a_bad_name(home, colleague, branch):
    worked(home, {"a": "A"}, "--from", "origin/main")
    before = home.git("ls-remote", "origin")
    home.orc("push", 1, f"--branch={branch}", code=1)
    assert home.git("ls-remote", "origin") == before and home.task()["remote_branch"] is None


def test_a_rejected_push_forces_nothing_and_its_advice_works(home, colleague):
    worked(home, {"a": "A"})
    (
        committed(home, "theirs", "x", colleague),
        home.git("push", "-q", "origin", "HEAD:ours", cwd=colleague),
    )
    said = home.orc("push", 1, "--branch", "ours", code=1).stderr
    assert "[rejected]" in said
    home.run("sh", "-c", said.splitlines()[-1])
    assert home.git("ls-tree", "--name-only", "origin/ours").split() == ["README", "a", "theirs"]


def test_a_missing_remote_or_credential_is_an_error_and_no_hang(home):
    worked(home, {"a": "A"})
    assert "git remote add" in home.orc("push", 1, code=1).stderr
    home.program("asks", "echo Password: >&2; read -r word < /dev/tty; exit 1")
    home.git("config", "core.sshCommand", "asks"), home.git("remote", "add", "origin", "box:shop")
    said = home.orc("push", 1, code=1).stderr
    assert "Could not read from remote" in said and "your access to origin" in said


def test_a_task_starts_at_a_branch_or_a_tag(home):
    home.git("checkout", "-qb", "release"), committed(home, "old", "x"), home.git("tag", "v1")
    home.git("checkout", "-q", "main")
    for name in ("release", "v1"):
        assert (worked(home, {name: "x"}, "--from", name) / "old").exists()
    assert [home.task(n)["base_branch"] for n in (1, 2)] == ["release", "main"]
    assert "git fetch" in home.orc("new", "Go", "--from", "nowhere", code=2).stderr


# Fewer steps ######################################################################################


def test_a_task_has_one_phase_and_several_run_through_the_queue(home):
    home.orc("new", "One", "--detach"), home.orc("new", "Two"), home.orc("new", "Three")
    assert home.wait_status("completed")["phases"] == ["implement"]
    home.orc("run", 2, 3)
    assert [home.task(n)["status"] for n in (2, 3)] == ["completed"] * 2 and len(home.calls()) == 3


@pytest.mark.parametrize("verify", [".venv/test", "sh -c '. .venv/test || exit 2'"])
def test_a_verify_command_that_a_worktree_lacks_costs_no_more_turns(home, verify):
    committed(home, ".gitignore", ".venv\n"), hook(home, "test", "true", ".venv")
    said = home.orc("new", "Go", "--worktree", "--verify", verify, "--run", code=3).text
    assert "lacks the files that git ignores" in said and "--setup" in said
    home.orc("resume", 1, "--setup", f"cp -R {home.project}/.venv .")
    assert home.task()["verified"] and len(home.calls()) == 1


def test_undo_asks_before_it_moves_a_branch(home, terminal):
    worked(home, {"a": "A"}), home.orc("merge", 1)
    screen = terminal()
    for answer, status in (("n", 130), ("y", 0)):
        assert (home.project / "a").exists()
        screen.run("orc undo")
        screen.wait("D a", "Move main back?")
        screen.enter(answer)
        screen.wait_exit(status)
    assert not (home.project / "a").exists()


def test_the_dashboard_shows_the_diff_and_then_offers_merge_push_and_reply(
    home, colleague, terminal
):
    worked(home, {"a": "A quokka"})
    home.git("config", "core.pager", f"cat > {home.root}/paged")
    screen = terminal(size=(120, 40))
    screen.run("orc")
    screen.wait("⏎ review")
    screen.keys("Enter")
    screen.wait("Press Enter to go back")  # since this pager ends at once
    screen.keys("Enter")
    screen.wait("[Merge]", "[Push]", "[Reply]")
    assert "+A quokka" in (home.root / "paged").read_text()
    screen.keys("Up", "Up", "Enter")
    screen.wait("https://forge.example/new")
    assert json.loads(home.orc("show", 1, "--json").stdout)["pushed"]


def test_the_page_pushes_and_links_to_the_pull_request(home, colleague, browser):
    home.git("config", "orc.finish", "push"), worked(home, {"a": "A"})
    page = browser.log_in(Server(home))
    page.click("Review", "//article"), page.click("Push"), page.choose("Push")
    assert page.until(lambda: page.texts("dialog[open] a")) == ["https://forge.example/new"]
