"""The server's routes, guards and WebSocket."""

import concurrent.futures
import contextlib
import json
import os
import re
import resource
import selectors
import socket
import threading

import pytest
from support.home import jsonl, record, wait_for
from support.web import Server, WebSocket, exchange, other_project, pretend_client, settle

import orc

WAIT = {"until": "go", "say": "Half way."}
TASK = "/api/tasks/TASK-001"


@pytest.fixture
def server(home):
    return Server(home)


def started(home, server):
    home.steps(WAIT)
    server.call("POST", "/api/tasks", {"title": "Go", "weight": "trivial"}, 201)
    assert server.call("POST", f"{TASK}/run")["status"] == "running"
    home.wait_tool()


def test_create_and_read(home, server):
    options = {
        "title": "Go",
        "worktree": True,
        "weight": "large",
        "spec": ["README"],
        "allow": "Bash",
        "budget": 2,
    }
    task = server.call("POST", "/api/tasks", options, 201)
    assert task.pop("warnings") == []
    assert (
        task
        == home.task()
        == server.call("GET", "/api/tasks/1")
        == server.call("GET", "/api/tasks")[0]
    )
    assert task["worktree"] and (task["allow"], task["spec_files"], task["budget_usd"]) == (
        ["Bash"],
        ["README"],
        2,
    )
    assert server.call("POST", "/api/tasks", {"title": "Plain"}, 201)["worktree"] is None
    home.conversation("Hi")
    assert server.call("GET", "/api/sessions") == home.json("list")
    assert server.call("GET", "/api/sessions?content=true&q=a%00b") == []


def test_pause_api_preserves_the_session_and_get_session_endpoint(home, server):
    started(home, server)
    assert "currently running" in server.call("POST", f"{TASK}/resume", {}, 409)["error"]
    answer, task = server.call("POST", f"{TASK}/pause"), home.task()
    assert answer == {
        "status": "paused",
        "session_id": task["session_id"],
        "paused_at": task["paused_at"],
        "can_resume": True,
    }
    assert task["session_id"] in home.state_file().read_text() and task["paused_at"]
    assert server.call("GET", f"{TASK}/session") == home.json("session", 1)


def test_resume_api_constructs_the_prompt_also_by_force(home, server):
    started(home, server)
    server.call("POST", f"{TASK}/resume", {"force": True, "budget": "lots"}, 400)
    assert home.task()["status"] == "running"
    server.call("POST", f"{TASK}/resume", {"force": True, "message": "Use SQLite"})
    session = home.wait_status("completed")["session_id"]
    call = home.calls()[1]
    assert session in call["args"] and all(
        words in call["prompt"] for words in ("Resuming", "Half way.", "Use SQLite")
    )


def test_it_dispatches_the_queue_and_offers_diff_merge_rewind_and_remove(home, server):
    home.steps({"write": {"new": "text\n"}})
    server.call("POST", "/api/tasks", {"title": "Go", "weight": "trivial", "worktree": True}, 201)
    server.call("POST", f"{TASK}/queue")
    home.wait_status("completed")
    assert "+text" in server.call("GET", f"{TASK}/diff")["diff"]
    server.call("DELETE", TASK, status=409)
    for checkpoint in (1, None):  # there, and back again
        assert "new" in server.call("POST", f"{TASK}/rewind", {"checkpoint": checkpoint})["message"]
    server.call("POST", f"{TASK}/merge")
    server.call("DELETE", TASK)
    assert (home.project / "new").exists() and server.call("GET", "/api/tasks") == []


def test_websocket_session_events_whoever_caused_them(home, server):
    feed = server.socket()
    assert "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=" in feed.head
    feed.until(lambda message: message["type"] == "ready")
    home.new()
    home.steps(WAIT)
    home.orc("run", 1, "--detach")
    messages = feed.until(lambda message: message.get("event", {}).get("type") == "tool")
    assert {"phase", "prompt", "reply"} <= {
        message.get("event", {}).get("type") for message in messages
    }
    home.orc("pause", 1)
    assert feed.until_status("paused")[-1]["task"]["paused_at"]
    home.steps(WAIT)
    server.call("POST", f"{TASK}/resume")
    feed.until_status("running")
    wait_for(lambda: len(home.calls()) == 2)
    orc.send_signal(orc.TaskStore(str(home.project)).lease_holder("TASK-001")["pid"], "SIGKILL")
    feed.until_status("interrupted")
    home.orc("rm", 1)
    feed.until(lambda message: message["type"] == "removed")
    feed.socket.sendall(b"\x89\x82\0\0\0\0hi\x88\x80\0\0\0\0")
    assert [feed.frame(), feed.frame(), feed.file.read()] == [(10, b"hi"), (8, b""), b""]


def test_pages_and_the_socket_give_each_line_once_and_a_stalled_reader_holds_up_nobody(
    home, server
):
    home.new()
    store, stalled, silent = (
        orc.TaskStore(str(home.project)),
        server.socket(),
        socket.create_connection(("127.0.0.1", server.port)),
    )
    texts = [
        f"{number} " + "x" * (300_000 if number % 500 == 0 else 4000) for number in range(3000)
    ]
    for text in texts:
        store.log("TASK-001", "reply", text)
    found, page = [], {"start": 2**40}
    while page["start"]:
        page = server.call("GET", f"{TASK}/events?before={page['start']}")
        found[:0] = page["events"]
    assert [event["text"] for event in found] == texts
    feed = server.socket(f"task=1&after={found[1000]['offset']}")
    messages = feed.until(lambda message: message.get("event") == found[-1])
    assert [message["event"] for message in messages if "event" in message] == found[1001:]
    for each in (stalled, silent, feed):
        each.close()


def test_guards(home, server):
    for route in orc.ROUTES:
        method, path = route.replace(":id", "1").split()
        assert exchange(server.port, method, path).status == 401
        server.call(method, f"{path}?token={server.token}", status=401, Authorization="Bearer é")
    assert " 401 " in WebSocket(server.port, "/api/events?token=wrong").head
    assert (
        " 403 "
        in WebSocket(
            server.port, f"/api/events?token={server.token}", "Origin: http://localhost:1\r\n"
        ).head
    )
    for headers in (
        {"Host": "evil.example"},
        {"Host": "localhost.evil.example"},
        {"Origin": "http://evil.example"},
        {"Origin": "null"},
    ):
        server.call("GET", "/api/tasks", status=403, **headers)
        server.call("GET", "/", status=403, **headers)
    server.call("GET", "/api/tasks", Host="localhost:9999", Origin="http://localhost:9999")
    server.call("POST", "/api/tasks", status=413, **{"Content-Length": "99999999999"})
    server.call("POST", "/api/tasks", b"x" * 2_000_000, 413)
    for body in (
        b"{",
        b"[]",
        b"[" * 100_000,
        {},
        {"title": 5},
        {"title": "a", "worktree": "maybe"},
        {"title": "a", "directory": "a\0"},
        {"title": "a", "directory": "\ud83d"},
        {"title": "a", "model": "--bare"},
    ):
        server.call("POST", "/api/tasks", body, 400)
    for path in (
        "/api/tasks/9",
        "/api/tasks/..%2F..",
        "/api/nothing",
        "/api/sessions/zzz",
        "/../etc/passwd",
    ):
        server.call("GET", path, status=404)
    page = exchange(server.port, "GET", "/tasks/TASK-001")
    assert (
        "default-src 'none'" in page.getheader("Content-Security-Policy")
        and server.token.encode() not in page.body
    )
    assert not re.search(
        r"innerHTML|insertAdjacentHTML|https?://(?!\$)", orc.JAVASCRIPT + orc.HTML + orc.CSS
    )
    assert server.call("GET", "/api/tasks") == []


def test_it_listens_on_loopback_and_moves_on_from_a_taken_default_port(home, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setenv("ORC_PORT", str(port))
        with orc.Server(orc.Project.around(str(home.project))).listen(None) as listener:
            assert listener.server_address[0] == "127.0.0.1" and listener.server_address[1] > port
        assert "Give another --port" in home.orc("serve", "--port", port, code=1).stderr


def test_the_token_is_private_and_stable_and_tasks_outlive_the_server(home, server):
    started(home, server)
    assert server.link in home.orc("serve").stdout
    assert f"{server.url}/tasks/TASK-001#token=" in home.orc("show", 1).stdout
    home.orc("serve", "--stop")
    assert server.child.wait() == 0 and home.task()["status"] == "running"
    again = Server(home, server.port)
    assert again.token == server.token
    holders = [
        path
        for path in home.root.rglob("*")
        if path.is_file() and server.token.encode() in path.read_bytes()
    ]
    assert holders and not any(path.stat().st_mode & 0o077 for path in holders)
    again.stop()
    home.env["ORC_TOKEN"] = "chosen"
    assert Server(home).call("GET", TASK, Authorization="Bearer chosen")["status"] == "running"


def test_a_run_in_a_terminal_starts_a_server_that_dispatches_nothing(home, terminal):
    home.env.update(ORC_WEB="1", ORC_PORT="0")
    home.new(), home.new("Queued", "--queue")
    screen = terminal(size=(150, 30))
    screen.run("orc run 1")
    port, token = re.search(
        r"Monitor in browser: http://localhost:(\d+)/tasks/TASK-001#token=(\w+)",
        screen.wait_exit(0),
    ).groups()
    tasks = json.loads(
        exchange(int(port), "GET", "/api/tasks", None, {"Authorization": f"Bearer {token}"}).body
    )
    assert [task["status"] for task in tasks] == ["completed", "queued"]
    assert f":{port}/" in home.start("serve").stdout.readline()
    home.wait_status("completed", "2")


def test_a_server_that_was_started_automatically_exits_when_idle(home, monkeypatch):
    monkeypatch.setattr(orc.Server, "IDLE_SECONDS", 0.3)
    store, links, before = orc.TaskStore(str(home.project)), [], threading.active_count()
    orc.Server(orc.Project(store)).serve(0, lambda link, ours: links.append(link), dispatch=False)
    assert links and not store.server_info()
    wait_for(lambda: threading.active_count() <= before)


def test_half_open_connections_meet_a_bound_and_the_server_recovers(home, server):
    def status():
        headers = {"Authorization": f"Bearer {server.token}"}
        return exchange(server.port, "GET", "/api/tasks", None, headers).status

    with contextlib.ExitStack() as stack:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        waiting = stack.enter_context(selectors.DefaultSelector())
        for _ in range(1100):
            each = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 40))
            each.sendall(b"GET /api/tasks HTTP/1.1\r\n")
            waiting.register(each, selectors.EVENT_READ)
        answers = [key.fileobj.recv(12) for key, _ in waiting.select(10)[:1]]
        assert [answer[-3:] for answer in answers] == [b"503"]
    wait_for(lambda: status() == 200)
    server.stop()
    assert "Traceback" not in server.child.stdout.read()


def test_many_searches_at_once_do_not_each_get_a_process(home, server):
    def search():
        headers = {"Authorization": f"Bearer {server.token}"}
        return exchange(server.port, "GET", "/api/sessions?content=true&q=quokka", None, headers)

    name, most = home.conversation("Hi", reply="A quokka"), 0
    with concurrent.futures.ThreadPoolExecutor(20) as pool:
        searches = [pool.submit(search) for _ in range(20)]
        while concurrent.futures.wait(searches, 0.02).not_done:
            children = home.run("pgrep", "-P", server.child.pid, code=None).stdout.split()
            most = max(most, len(children))
    answers = [each.result() for each in searches]
    assert most <= 8 and {each.status for each in answers} in ({200}, {200, 503})
    for answer in answers:
        body = json.loads(answer.body)
        assert body["error"] if answer.status == 503 else [row["id"] for row in body] == [name]
    assert search().status == 200


def test_notices_from_creating_a_task_go_into_its_log(home, server):
    home.program("codex", "true")
    server.call("POST", "/api/tasks", {"title": "Go", "agent": "claude,codex"}, 201)
    assert ["workspace-write sandbox" in event["text"] for event in home.events()] == [True]


def test_of_reaches_the_projects_that_orc_knows_and_no_other_directory(home, server):
    other = other_project(home)
    home.new("Ours")
    for folder in (other, home.home, home.root / "missing", "../other", "a%00b"):
        server.call("GET", f"/api/tasks?of={folder}", status=404)
        server.call("POST", f"/api/tasks?of={folder}", {"title": "Go"}, 404)
        assert " 404 " in server.socket(f"of={folder}").head
    assert not (other / ".orc").exists() and not (home.home / ".orc").exists()
    home.new("Theirs", cwd=other)
    assert server.call("GET", f"{TASK}?of={other}")["title"] == "Theirs"
    assert server.call("GET", f"{TASK}?of={home.project}")["title"] == "Ours"
    feed = server.socket(f"of={other}")
    server.call("POST", f"{TASK}/run?of={other}")
    assert feed.until_status("completed")[-1]["task"]["title"] == "Theirs"
    assert home.task()["status"] == "created" and home.calls()[0]["cwd"] == str(other)
    feed.close()


def test_a_merge_takes_only_what_its_dry_run_showed_and_can_be_resolved(home, server):
    home.steps({"write": {"README": "task\n"}}, {"write": {"README": "both\n"}})
    home.new("Go", "--worktree", "--run")
    readme = home.project / "README"
    first = server.call("POST", f"{TASK}/merge", {"dry_run": True})
    assert "1 file, +1 -1" in first["message"] and "README" in first["message"]
    home.run("touch", "more", cwd=home.task()["directory"])
    assert server.call("POST", f"{TASK}/merge", {"expect": first["expect"]}, 409)["kind"] == "busy"
    server.call("POST", f"{TASK}/merge", {"expect": "--all"}, 400)
    assert readme.read_text() == "hello\n"

    readme.write_text("mine\n"), home.commit("Mine")
    expect = server.call("POST", f"{TASK}/merge", {"dry_run": True})["expect"]
    assert server.call("POST", f"{TASK}/merge", {"expect": expect}, 409)["kind"] == "conflict"
    assert server.call("POST", f"{TASK}/merge", {"resolve": True})["undo"] is None
    wait_for(lambda: server.call("GET", TASK)["merged"], pause=0.15), settle(home)
    assert readme.read_text() == "both\n" and (home.project / "more").exists()
    assert server.call("POST", f"{TASK}/merge", {"dry_run": True})["expect"] is None


def test_the_queue_takes_a_message(home, server):
    home.steps({"report": "blocked"})
    home.new("Go", "--run", code=3)
    server.call("POST", f"{TASK}/queue", {"message": ["Take 8080"]}, 400)
    assert home.task()["status"] == "blocked"
    server.call("POST", f"{TASK}/queue", {"message": "Take 8080"})
    home.wait_status("completed")
    assert "Take 8080" in home.calls()[1]["prompt"]


def test_the_status_of_all_has_finished_tasks_and_what_can_be_undone(home, server):
    other = other_project(home)
    home.new("Finished", "--run"), home.orc("rm", home.new("Dropped", cwd=other), cwd=other)
    plain, whole = server.call("GET", "/api/status"), server.call("GET", "/api/status?all=true")
    assert plain["rows"] == [] and "undoable" not in plain
    ((row,), (entry,)) = whole["rows"], whole["undoable"]
    assert (row["state"], row["needs_you"], row["next"]["label"]) == ("done", True, "Review")
    assert (entry["operation"], entry["title"], entry["of"]) == ("rm", "Dropped", str(other))
    since = f"/api/status?all=true&seen={whole['stamp']}"
    assert server.call("GET", since)["rows"] is None
    server.call("POST", f"{TASK}/hide")
    assert server.call("GET", since)["rows"][0]["hidden"]
    server.call("POST", f"/api/undo/{entry['id']}?of={entry['of']}")
    assert server.call("GET", since)["undoable"] == []
    assert home.json("show", 1, cwd=other)["title"] == "Dropped"


def test_jump_goes_only_to_an_agent(home, server):
    pid = home.spawn("sleep", 600).pid
    for body in ({}, {"pid": "one"}, {"pid": -1}):
        server.call("POST", "/api/jump", body, 400)
    for route in "jump", "dismiss", "hand-over":
        server.call("POST", f"/api/{route}", {"pid": pid}, 404)
    pretend_client(home, home.conversation("Mine"), "waiting", pid)
    server.call("POST", "/api/hand-over", {"pid": pid, "command": "orc continue"}, 409)
    answer = server.call("POST", "/api/jump", {"pid": pid})
    assert not answer["is_shown"] and f'"Mine" is not in tmux. It is pid {pid}' in answer["message"]


def test_a_session_tells_what_was_added_since_it_was_seen(home, server):
    def news(stamp):
        return server.call("GET", f"/api/sessions/{name}?seen={stamp}&after={last}")

    name = home.conversation("Hi")
    path, page = home.transcript(name), server.call("GET", f"/api/sessions/{name}")
    last, line = page["events"][-1]["offset"], jsonl(record("user", "More", home.project))
    assert news(page["stamp"])["added"] == [] and "events" not in news(page["stamp"])
    for piece, texts in ((line[:40], []), (line[40:], ["More"])):
        with open(path, "ab") as file:
            file.write(piece)
        page = news(page["stamp"])
        assert [event["text"] for event in page["added"]] == texts
    path.write_bytes(path.read_bytes().replace(b'"Hi"', b'"Hello"'))
    assert news(page["stamp"])["added"] is None and news("nonsense")["added"] is None
    assert page["pid"] is None
    home.pretend_open(name)
    assert news(page["stamp"])["pid"] == os.getpid()


def test_a_page_of_turns_can_be_asked_for_by_their_count(home, server):
    name = home.conversation("0", more=[record("user", str(n)) for n in range(1, 300)])
    last = server.call("GET", f"/api/sessions/{name}")
    assert last["events"][0]["text"] == str(last["skipped"]) != "0"
    assert server.call("GET", f"/api/sessions/{name}?skip=7")["events"][0]["text"] == "7"
    assert server.call("GET", f"/api/sessions/{name}?skip=999")["events"] == []


def test_check_examines_the_named_sessions_and_skips_missing_ones(home, server):
    name, unasked = home.conversation("Hi"), home.conversation("Unasked")
    found = server.call("POST", "/api/check", {"ids": [f"{home.project}:{name}", "gone"]})
    assert [(row["id"], row["health"]) for row in found] == [(name, "healthy")]
    assert not server.call("GET", f"/api/sessions/{unasked}")["session"]["health"]
    server.call("POST", "/api/check", {"ids": [{}]}, 400)
