version: 1
task_id: TASK-001
title: "Fix the login"
weight: small
current_phase: spec
status: created
created_at: "2026-12-27T11:02:13Z"
updated_at: "2026-12-27T11:02:13Z"
directory: "."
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
