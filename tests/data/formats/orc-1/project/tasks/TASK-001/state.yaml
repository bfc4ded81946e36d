version: 1
task_id: TASK-001
title: "Fix the login"
weight: small
current_phase: implement
status: blocked
created_at: "2026-12-25T16:32:25Z"
updated_at: "2026-12-25T16:32:25Z"
directory: "."
worktree: false
session:
  id: 5b468d5a-2bd0-43a2-83d7-5be0451d66c2
  started_at: "2026-12-25T16:32:25Z"
  last_activity: "2026-12-25T16:32:25Z"
  paused_at: null
  iterations: 1
phase_sessions:
  spec: 8a6f2ba2-6d1b-43df-b163-d840f929544b
  implement: 5b468d5a-2bd0-43a2-83d7-5be0451d66c2
resume_context:
  last_prompt: "You are working on TASK-001, in its implement phase.\n\n<task>\nFix the login\n</task>\n\n<summary phase=\"spec\">\nThe plan.\n</summary>\n\nMake the change. Follow the conventions of the code around it, finish what you start, and leave unrelated code alone.\n\nNobody is watching this run. End your turn with the structured report. Its status is `complete` when this phase is done, `continue` when work remains that you can do in another turn, or `blocked` when you cannot go on without an answer or a permission; then put the question in the summary. Later phases see your summary and not this conversation."
  last_response_summary: "Which database?"
  pending_action: null
reason: "Which database?"
git:
  snapshot: c2c9da71ec517b0bbbfca09f2374c14e764c0d19
finished_phases:
  - spec
summaries:
  spec: "The plan."
conversations:
  8a6f2ba2-6d1b-43df-b163-d840f929544b: 0.01
  5b468d5a-2bd0-43a2-83d7-5be0451d66c2: 0.01
checkpoints:
  - number: 1
    label: start
    commit: "4f137c43c49a53b5481675fd71ca85ee0b74c5d5"
    time: "2026-12-25T16:32:25Z"
    phase: spec
    finished: []
    iteration: 0
    session: null
  - number: 2
    label: "after spec"
    commit: "0e35c4846f29f95e1f8c7b652f01dc6c5bc71e3e"
    time: "2026-12-25T16:32:25Z"
    phase: spec
    finished:
      - spec
    iteration: 1
    session: 8a6f2ba2-6d1b-43df-b163-d840f929544b
  - number: 3
    label: blocked
    commit: c2c9da71ec517b0bbbfca09f2374c14e764c0d19
    time: "2026-12-25T16:32:25Z"
    phase: implement
    finished:
      - spec
    iteration: 1
    session: 5b468d5a-2bd0-43a2-83d7-5be0451d66c2
