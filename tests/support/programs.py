"""The outside programs that tests use. The real agents are fetched once into a cache."""

import fcntl
import functools
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("ORC_TEST_CACHE") or Path.home() / ".cache" / "orc-tests")
PYENV = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
USER_ENV = dict(os.environ)  # for npm and pip, which need their own settings
CLAUDE_VERSION = "2.1.358"
OPENCODE_VERSIONS = ("1.0.185", "1.1.65", "1.2.27", "1.19.5", "2.2.5")
PLATFORM = f"{sys.platform}-{'arm64' if platform.machine() in ('arm64', 'aarch64') else 'x64'}"


def unavailable(reason):
    import pytest  # here, so that the demo runs without it

    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(*names):
    """The first of these that is on PATH."""
    return next(filter(None, map(shutil.which, names)), None) or unavailable(f"needs {names[0]}")


@functools.cache
def fetch(folder, package, executable, whole=False):
    """The executable's path, or the reason why it cannot be had. `whole` installs all it needs."""
    path = CACHE / folder / executable
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock, tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if path.exists():
            return path
        if not shutil.which("npm"):
            return f"needs npm to fetch {package}"
        made = Path(scratch, "made")
        install = ["install", "--ignore-scripts", "--omit=optional", "--no-audit", "--prefix", made]
        command = ["npm", *(install if whole else ["pack"]), package]
        done = subprocess.run(command, cwd=scratch, env=USER_ENV, capture_output=True, text=True)
        if done.returncode:
            return f"cannot fetch {package}: {done.stderr[-300:]}"
        if not whole:
            (made / executable).parent.mkdir(parents=True)
            with tarfile.open(next(Path(scratch).glob("*.tgz"))) as archive:
                with open(made / executable, "wb") as target:
                    shutil.copyfileobj(archive.extractfile(executable), target)
        (made / executable).chmod(0o755)
        made.rename(CACHE / folder)
    return path


def claude():
    package = f"@anthropic-ai/claude-code-{PLATFORM}@{CLAUDE_VERSION}"
    found = fetch(f"claude-{CLAUDE_VERSION}", package, "package/claude")
    return found if isinstance(found, Path) else unavailable(found)


def opencode(version):
    program("rg")  # without it OpenCode tries a download, and looks stuck
    name = "@opencode/cli" if version.startswith("2.") else "opencode"
    found = fetch(f"opencode-{version}", f"{name}-{PLATFORM}@{version}", "package/bin/opencode")
    return found if isinstance(found, Path) else unavailable(found)


def codex(version):
    machine = "aarch64" if "arm64" in PLATFORM else "x86_64"
    system = "apple-darwin" if sys.platform == "darwin" else "unknown-linux-musl"
    inner = "codex" if version == "0.114.0" else "bin"
    executable = f"package/vendor/{machine}-{system}/{inner}/codex"
    found = fetch(f"codex-{version}", f"@openai/codex@{version}-{PLATFORM}", executable)
    return found if isinstance(found, Path) else unavailable(found)


def gemini(version):
    package = f"@google/gemini-cli@{version}"
    found = fetch(f"gemini-{version}", package, "node_modules/.bin/gemini", whole=True)
    return found if isinstance(found, Path) else unavailable(found)


def eslint():
    found = fetch("eslint-9.39.1", "eslint@9.39.1", "node_modules/.bin/eslint", whole=True)
    return found if isinstance(found, Path) else unavailable(found)


def find_python(version):
    """An interpreter of that minor version: on PATH, from pyenv, or where .ci/run puts one."""
    paths = [
        *PYENV.glob(f"versions/{version}.*/bin/python"),
        CACHE / f"python-{version}/bin/python",
    ]
    for path in [*paths, shutil.which(f"python{version}")]:
        if path and os.path.exists(path):
            if subprocess.run([path, "-c", ""], capture_output=True).returncode == 0:
                return str(path)
    return None


def python(version):
    return find_python(version) or unavailable(f"needs Python {version}")


if __name__ == "__main__":  # for the Makefile and .ci/run
    print(find_python(sys.argv[1]) or sys.exit(f"This needs Python {sys.argv[1]}."))
