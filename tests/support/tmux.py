"""A shell in a tmux server of its own, typed into and read as a person would."""

import subprocess
import tempfile
import time


class Tmux:
    def __init__(self, executable, home, size=(100, 30), cwd=None):
        self.scratch = tempfile.TemporaryDirectory(prefix="tmux")  # a socket's path must be short
        self.base = [executable, "-u", "-f", "/dev/null", "-S", f"{self.scratch.name}/socket"]
        self.env = home.env
        self.shell = (
            f"env TERM=xterm-256color PS1='$ ' PATH='{home.env['PATH']}' bash --norc --noprofile"
        )
        self.folder = cwd or home.project
        self.tmux("new-session", "-d", "-c", self.folder, "-x", size[0], "-y", size[1], self.shell)
        self.wait("$")

    def tmux(self, *words):
        command = [*self.base, *map(str, words)]
        return subprocess.run(
            command, env=self.env, capture_output=True, text=True, check=True
        ).stdout

    def add_window(self):
        """Another such shell, to which keys go from now on."""
        self.tmux("new-window", "-c", self.folder, self.shell)
        self.wait("$")

    def pane(self):
        """The id of the pane that is selected."""
        return self.tmux("display", "-p", "#{pane_id}").strip()

    def keys(self, *keys):
        for key in keys:
            self.tmux("send-keys", key)
            time.sleep(0.1 if key == "Escape" else 0)

    def type(self, text):
        self.tmux("send-keys", "-l", "--", text)

    def enter(self, text):
        self.type(text)
        self.keys("Enter")

    def run(self, command):
        """`wait_exit` then gives its exit status."""
        self.enter(f'clear; {command}; echo "exit=$?."')

    def screen(self, *flags):
        lines = self.tmux("capture-pane", "-p", "-J", *flags).splitlines()
        return "".join(line.rstrip() + "\n" for line in lines)

    def wait(self, *texts, seconds=40, present=True):
        """The screen once it shows all `texts` together, and fails if it never does.

        A frame arrives in pieces, top to bottom, so name here all that must be seen. To check
        that something is absent from a frame, name its last line too.
        """
        deadline = time.monotonic() + seconds
        while True:
            screen = self.screen()
            if all((text in screen) == present for text in texts):
                return screen
            assert time.monotonic() < deadline, f"waiting for {texts!r}:\n{screen}"
            time.sleep(0.05)

    def wait_exit(self, status):
        return self.wait(f"exit={status}.")

    def tell_claude(self, text):
        """Type into interactive Claude, which takes a quick Enter for part of a paste."""
        self.type(text)
        self.wait(text[:20])
        time.sleep(0.5)
        self.keys("Enter")

    def close(self):
        subprocess.run([*self.base, "kill-server"], capture_output=True)
        self.scratch.cleanup()
