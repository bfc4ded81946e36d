# .orc/tasks/TASK-001/state.yaml
task_id: TASK-001
current_phase: implement
status: running

# Session tracking
session:
  id: 550e8400-e29b-41d4-a716-446655440000
  started_at: 2026-01-10T14:30:00Z
  last_activity: 2026-01-10T14:45:00Z
  paused_at: null  # Set when paused
  iterations: 3

# Phase-specific sessions (if phases use different sessions)
phase_sessions:
  spec: abc12345-...
  implement: 550e8400-...

# For resume context
resume_context:
  last_prompt: "Continue implementing the auth timeout fix..."
  last_response_summary: "Modified authClient.go, running tests..."
  pending_action: null
