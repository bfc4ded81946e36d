"""Agents for orc's server: HTTP, WebSocket, and Chromium through ChromeDriver's protocol."""

import base64
import http.client
import json
import os
import re
import socket
from pathlib import Path

from support import programs
from support.home import holder, wait_for

ENTER, ESCAPE, TAB, SHIFT, CONTROL = "\ue007", "\ue00c", "\ue004", "\ue008", "\ue009"
DOWN, HOME, END = "\ue015", "\ue011", "\ue010"
TITLE, SEARCH = "//textarea[@name='title']", "//input[@type='search']"


def row(title):
    """Return the XPath of a row of the first screen."""
    return f"//article[*[contains(@class, 'title')] = '{title}']"


def other_project(home):
    other = home.root / "other"
    home.git("init", "-q", other)
    home.commit("Start", other)
    return other


def settle(home):
    """The page shows a task's new state a moment before its runner or its merge has let go."""
    wait_for(lambda: not any(map(holder, home.root.glob("*/.orc/tasks/*/lease"))))


def pretend_client(home, name, status, pid=None, **facts):
    """Gives the record of a Claude Code that has that session open."""
    path = home.pretend_open(name, pid or home.spawn("sleep", 600).pid)
    facts = {**json.loads(path.read_text()), "status": status, "cwd": str(home.project), **facts}
    path.write_text(json.dumps(facts))
    return path


def exchange(port, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=90)
    try:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request(method, path, data, headers or {})
        response = connection.getresponse()
        response.body = response.read()
        return response
    finally:
        connection.close()


class Server:
    def __init__(self, home, port=0):
        self.child = home.start("serve", "--port", port)
        line = self.child.stdout.readline()
        self.link, port, self.token = re.search(
            r"(http://localhost:(\d+)/#token=(\S+))", line
        ).groups()
        self.port, self.url = int(port), f"http://localhost:{port}"

    def call(self, method, path, body=None, status=200, **headers):
        headers = {"Authorization": f"Bearer {self.token}", **headers}
        response = exchange(self.port, method, path, body, headers)
        assert response.status == status, response.body
        value = json.loads(response.body)
        assert status < 400 or value["error"]
        return value

    def socket(self, query=""):
        return WebSocket(self.port, f"/api/events?token={self.token}&{query}")

    def stop(self):
        self.child.terminate()
        assert self.child.wait(20) == 0


class WebSocket:
    def __init__(self, port, path, extra=""):
        self.socket = socket.create_connection(("127.0.0.1", port), 40)
        self.file = self.socket.makefile("rb")
        head = f"GET {path} HTTP/1.1\r\nHost: localhost:{port}\r\nUpgrade: websocket\r\n{extra}"
        self.socket.sendall(f"{head}Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n".encode())
        self.head = b"".join(iter(lambda: self.file.readline().strip(), b"")).decode()

    def frame(self):
        first, size = self.file.read(2)
        if size > 125:
            size = int.from_bytes(self.file.read(2 if size == 126 else 8), "big")
        return first & 15, self.file.read(size)

    def until(self, condition):
        """The messages up to the first that meets the condition."""
        messages = []
        while not messages or not condition(messages[-1]):
            opcode, payload = self.frame()
            messages += [json.loads(payload)] if opcode == 1 else []
        return messages

    def until_status(self, status):
        return self.until(lambda message: message.get("status") == status)

    def close(self):
        self.file.close()
        self.socket.close()


class Browser:
    def __init__(self, home):
        chromium = programs.program("chromium", "chromium-browser", "google-chrome")
        self.port, self.path = self.start_driver(home), "/session"
        flags = (
            "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
        )
        flags += " --disable-component-update --disable-sync --window-size=1360,900"
        flags += " --no-sandbox" * (os.geteuid() == 0)
        options = {
            "binary": chromium,
            "args": [*flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost"],
        }
        wanted = {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "ALL"}}
        self.path += "/" + self.post("", capabilities={"alwaysMatch": wanted})["sessionId"]
        self.devtools(
            "Browser.grantPermissions",
            permissions=["clipboardReadWrite", "clipboardSanitizedWrite"],
        )

    @staticmethod
    def start_driver(home):
        """Gives its port. It picks one that is free for IPv6, and quits if IPv4's is taken."""
        for _ in range(20):
            said = ""
            for line in home.spawn(programs.program("chromedriver"), "--port=0").stdout:
                said += line
                if started := re.search(r"successfully on port (\d+)", line):
                    return int(started[1])
            assert "port not available" in said, said
        raise AssertionError(said)

    def post(self, path, **body):
        response = exchange(self.port, "POST", self.path + path, body)
        value = json.loads(response.body)["value"]
        if response.status != 200:
            raise LookupError(value["message"])
        return value

    def devtools(self, command, **parameters):
        return self.post("/goog/cdp/execute", cmd=command, params=parameters)

    def open(self, url):
        self.post("/url", url=url)

    def log_in(self, server, width=1280, height=800):
        """Open the server's link; `visit` then opens its other pages."""
        self.server = server
        self.emulate(width, height, "light")
        self.open(server.link)
        self.wait("Live")
        return self

    def visit(self, path):
        self.open(self.server.url + path)

    def script(self, source, *arguments):
        return self.post("/execute/sync", script=source, args=arguments)

    def text(self):
        return self.script("return document.body.innerText")

    def texts(self, selector):
        return self.script(
            "return [...document.querySelectorAll(arguments[0])].map(n => n.textContent)", selector
        )

    def value(self, selector):
        return self.script("return document.querySelector(arguments[0])?.value", selector)

    def in_sight(self, selector):
        """Whether all of it is in the window, with nothing over its middle."""
        return self.script(
            """const node = document.querySelector(arguments[0]);
            const { top, bottom, left, right } = node.getBoundingClientRect();
            return top >= 0 && bottom <= innerHeight && right <= innerWidth &&
              node.contains(document.elementFromPoint((left + right) / 2, (top + bottom) / 2));""",
            selector,
        )

    def until(self, condition):
        try:
            return wait_for(condition, pause=0.1)
        except AssertionError as error:
            raise AssertionError(f"{error} in:\n{self.text()}") from None

    def wait(self, *texts):
        """The page's text once it has all `texts`: its parts are filled in one by one."""

        def shown():
            page = self.text()
            return all(text in page for text in texts) and page

        try:
            return wait_for(shown)
        except AssertionError:
            raise AssertionError(f"not all of {texts!r} in:\n{self.text()}") from None

    def on(self, xpath, action, **body):
        """Act on an element once it is there; a live page may replace it under us."""

        def attempt():
            try:
                element = self.post("/element", using="xpath", value=xpath)
                (name,) = element.values()
                self.script("arguments[0].scrollIntoView({block: 'center'})", element)
                return self.post(f"/element/{name}/{action}", **body) or True
            except LookupError:
                return False

        try:
            wait_for(attempt)
        except AssertionError:
            raise AssertionError(f"cannot {action} {xpath} in:\n{self.text()}") from None

    def click(self, label, inside="(//dialog[@open] | //body[not(dialog[@open])])"):
        """The button or link with these words; in an open dialog, that dialog's."""
        self.on(
            f"{inside}//*[self::button or self::a or self::label or self::summary][.//text()[normalize-space() = '{label}']]",
            "click",
        )

    def choose(self, label):
        """In a dialog that may have yet to open."""
        self.click(label, "//dialog[@open]")

    def menu(self, label, inside="//main"):
        """Open the menu of a row, or else the screen's own, and choose an item."""
        self.on(f"{inside}//*[@aria-label='More actions']", "click")
        self.click(label, "//*[@role='menu']")

    def open_session(self, title):
        self.on(f"//a[.//b = '{title}']", "click")

    def rows(self, inside=".active"):
        """Return the first screen's rows, as a map from each title to its state and its button."""
        return dict(
            self.script(
                """return [...document.querySelectorAll(`${arguments[0]} .item`)].map((row) => {
                  const text = (selector) => row.querySelector(selector).textContent;
                  return [text(".title"), `${text(".badge")}: ${text(".step")}`];
                });""",
                inside,
            )
        )

    def focused(self):
        return self.script("return document.activeElement.textContent")

    def hold(self, part):
        """Hold back the responses to the requests that contain `part`, until `release`."""
        self.script(
            """const [real, part] = [fetch, arguments[0]];
            const gate = new Promise((open) => { window.release = open; });
            window.fetch = (url, more) => real(url, more).then((response) =>
              url.includes(part) ? gate.then(() => response) : response);""",
            part,
        )

    def release(self):
        self.script("release()")

    def type(self, xpath, text):
        self.on(xpath, "value", text=text)

    def retype(self, name, text):
        """Over what the control of that name holds."""
        self.type(f"//*[@name='{name}']", f"\ue009a\ue000\ue003{text}")  # Ctrl+A, Backspace

    def press(self, *keys):
        """Press each key in turn. The characters of one string are held down together."""
        actions = [
            {"type": kind, "value": key}
            for chord in keys
            for kind, order in (("keyDown", chord), ("keyUp", chord[::-1]))
            for key in order
        ]
        self.post("/actions", actions=[{"type": "key", "id": "keys", "actions": actions}])

    def clipboard(self):
        return self.script("return navigator.clipboard.readText()")

    def emulate(self, width, height, scheme):
        self.devtools(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )
        self.devtools(
            "Emulation.setEmulatedMedia",
            features=[{"name": "prefers-color-scheme", "value": scheme}],
        )

    def screenshot(self, path):
        Path(path).write_bytes(base64.b64decode(self.devtools("Page.captureScreenshot")["data"]))

    def close(self):
        """Gives the errors that the page's own script raised, or its policy blocked."""
        log = self.post("/se/log", type="browser")
        exchange(self.port, "DELETE", self.path)
        return [
            entry for entry in log if entry["level"] == "SEVERE" and entry["source"] != "network"
        ]
