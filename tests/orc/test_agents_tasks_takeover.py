"""What a takeover may change in a running task."""


def test_a_takeover_changes_the_check(home):
    home.new("Apples", "--verify", "false")
    home.steps({"until": "go"})
    runner = home.start("run", 1)
    home.wait_tool()
    home.orc("resume", 1, "--force", "--verify", "touch checked")
    assert runner.wait(10) == 3 and (home.project / "checked").exists()
    assert (home.task()["verify"], home.task()["verified"]) == ("touch checked", True)
