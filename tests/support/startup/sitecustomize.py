"""Under `make coverage`, every Python process notes the lines of the scripts that it runs.

This is what coverage.py's `sysmon` core does, without its start-up: that takes longer than most
of orc's commands, and the tests run thousands. check_coverage.py hands the lines to coverage.py.
"""

import atexit
import os
import sys

ROOT = os.path.realpath(f"{__file__}/../../../..")
LINES = {f"{ROOT}/orc.py": set(), f"{ROOT}/opencode_repair.py": set()}


def on_start(code, offset):
    if code.co_filename in LINES:
        monitoring.set_local_events(monitoring.COVERAGE_ID, code, monitoring.events.LINE)
    return monitoring.DISABLE


def on_line(code, number):
    LINES[code.co_filename].add(number)
    return monitoring.DISABLE


def save(path):
    text = "".join(
        f"{os.path.basename(script)} {' '.join(map(str, numbers))}\n"
        for script, numbers in LINES.items()
        if numbers
    )
    try:
        with open(path, "ab", buffering=0) as file:  # one write, so that processes do not mix
            file.write(text.encode())
    except OSError:
        pass  # a test has limited this process's files


def include_children(event, arguments):
    """orc starts its children with -IS, which would keep this file from being loaded in them."""
    if event == "subprocess.Popen" and arguments[1][1:3] == ["-IS", "-c"]:
        arguments[1][1] = "-P"


if os.environ.get("COVERAGE_LINES") and hasattr(sys, "monitoring"):
    monitoring = sys.monitoring
    sys.addaudithook(include_children)
    monitoring.use_tool_id(monitoring.COVERAGE_ID, "lines")
    monitoring.register_callback(monitoring.COVERAGE_ID, monitoring.events.PY_START, on_start)
    monitoring.register_callback(monitoring.COVERAGE_ID, monitoring.events.LINE, on_line)
    monitoring.set_events(monitoring.COVERAGE_ID, monitoring.events.PY_START)
    atexit.register(save, os.environ["COVERAGE_LINES"])
