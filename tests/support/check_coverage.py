"""80% of each script's lines, and all of id capture and state persistence.

Reads what startup/sitecustomize.py noted, and leaves .coverage for `coverage report -m`.
"""

import json
import os
import re
import subprocess
import sys

import coverage

WHOLE = """ClaudeDriver.events ClaudeDriver.attach new_session_id Iteration.capture_session
Task.use_session Task.set_status Task.parse Task.dump TaskStore.read TaskStore.load
TaskStore.save TaskStore.relative write_atomic replacing yaml_scalar yaml_block""".split()

lines = {"orc.py": set(), "opencode_repair.py": set()}
with open(sys.argv[1]) as noted:
    # A process that was killed as it wrote leaves a part of a line, which the next one goes on in.
    for script, numbers in re.findall(r"(orc\.py|opencode_repair\.py)([ \d]*)\n", noted.read()):
        lines[script].update(map(int, numbers.split()))
data = coverage.CoverageData()
data.erase()
data.add_lines({os.path.realpath(script): numbers for script, numbers in lines.items()})
data.write()

report = subprocess.check_output([sys.executable, "-m", "coverage", "json", "-q", "-o", "-"])
files = json.loads(report)["files"]
wanted = {name: (files[name]["summary"], 80) for name in lines}
wanted.update({name: (files["orc.py"]["functions"][name]["summary"], 100) for name in WHOLE})
for name, (summary, least) in wanted.items():
    print(f"{summary['percent_covered']:5.1f}% (at least {least}%)  {name}")
sys.exit(any(summary["percent_covered"] < least for summary, least in wanted.values()))
