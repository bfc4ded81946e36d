"""After `coverage combine`: 80% of each script, and all of id capture and state persistence."""

import json
import subprocess
import sys

WHOLE = """started_conversation new_conversation_id cleared_into Call.confirm Task.use_conversation
Task.move_to load_task dump_task Store.read Store.load Store.save Store.relative write_atomic
replacing yaml_scalar yaml_lines""".split()

report = subprocess.check_output([sys.executable, "-m", "coverage", "json", "-q", "-o", "-"])
files = json.loads(report)["files"]
wanted = {name: (files[name]["summary"], 80) for name in ("orc.py", "opencode_repair.py")}
wanted.update({name: (files["orc.py"]["functions"][name]["summary"], 100) for name in WHOLE})
for name, (summary, least) in wanted.items():
    print(f"{summary['percent_covered']:5.1f}% (at least {least}%)  {name}")
sys.exit(any(summary["percent_covered"] < least for summary, least in wanted.values()))
