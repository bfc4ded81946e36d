version: 1
task_id: TASK-001
title: "Fix the login timeout"
weight: trivial
current_phase: implement
status: created
created_at: "2027-01-01T00:11:34Z"
updated_at: "2027-01-01T00:11:34Z"
directory: "."
allow:
  - "Bash(make:*)"
task_commands:
  verify: "make test"
worktree: false
session:
  id: null
  started_at: null
  last_activity: null
  paused_at: null
  iterations: 0
phase_sessions: {}
resume_context:
  last_prompt: null
  last_response_summary: null
  pending_action: null
