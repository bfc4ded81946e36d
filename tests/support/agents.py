"""The real Codex, Gemini and OpenCode in a throw-away home, each with a loopback provider."""

import contextlib
import json
import threading

from support import agents_provider, opencode_client, opencode_provider, programs
from support.home import read_jsonl


class Client:
    """`say` begins a session; `headless` are the words that send a prompt after a resume."""

    def __init__(self, home, name, version):
        self.home, self.name, self.version = home, name, version
        self.stack = contextlib.ExitStack()
        (home.bin / name).unlink(missing_ok=True)
        (home.bin / name).symlink_to(getattr(programs, name)(version))
        if name == "opencode":
            self.provider = opencode_provider.Provider()
            threading.Thread(target=self.provider.serve_forever, daemon=True).start()
            self.stack.callback(self.provider.server_close)
            self.stack.callback(self.provider.shutdown)
            data = home.home / ".local/share/opencode"
            data.mkdir(parents=True, exist_ok=True)
            env = opencode_client.environment(home.root / "opencode", data, self.provider.url)
            del env["XDG_DATA_HOME"]
        else:
            (home.root / name).mkdir(exist_ok=True)
            if not (home.root / name / "home").exists():
                (home.root / name / "home").symlink_to(home.home)
            other = home.home / (
                ".gemini/settings.json" if name == "codex" else ".codex/config.toml"
            )
            before = other.read_text() if other.exists() else None
            env = self.stack.enter_context(agents_provider.sandbox(home.root / name))
            if before:  # it points at the other agent's provider
                other.write_text(before)
            if name == "codex":
                env = {}
        home.env.update(
            {k: v for k, v in env.items() if k not in ("PATH", "HOME", "TMPDIR", "NO_COLOR")}
        )

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.stack.close()

    def headless(self, words, prompt):
        """The agent's own command line, changed to send one prompt and leave."""
        if self.name == "codex":
            return ["codex", "exec", "--skip-git-repo-check", *words, prompt]
        if self.name == "gemini":
            return ["gemini", *words, "-y", "-p", prompt]
        apart = ["--standalone"] if self.version.startswith("2.") else []
        return ["opencode", "run", *words, *apart, prompt]

    def say(self, prompt, words=(), cwd=None):
        cwd = cwd or self.home.project
        return self.home.run(*self.headless(words, prompt), cwd=cwd, env={"PWD": str(cwd)})

    def follow(self, line, prompt):
        """Run a line that orc printed, from elsewhere, as far as can be done without a terminal."""
        import shlex

        _, folder, _, program, *words = shlex.split(line)
        assert program == self.name
        self.say(prompt, words, folder)
        return self.heard(prompt)

    def heard(self, prompt):
        """The last request that had this prompt, as text."""
        if self.name == "opencode":
            bodies = [each.body for each in self.provider.exchanges if "tools" in each.body]
        else:
            bodies = [
                each["body"] for each in read_jsonl(self.home.root / self.name / "requests.jsonl")
            ]
        return [text for text in map(json.dumps, bodies) if prompt in text][-1]
