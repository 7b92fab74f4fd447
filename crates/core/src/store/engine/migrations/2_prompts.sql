-- Permission grants, and the details of a verdict.

-- `reason` is the approver's reason for a denial, and `result` the sentence that replaces the prompt's buttons.
ALTER TABLE prompts ADD reason TEXT;
ALTER TABLE prompts ADD result TEXT;

-- Approvals that cover later tool calls. `session` is a process, and `agent_session` one agent session inside it.
-- `scope` identifies the tool, and its input or rule.
CREATE TABLE grants (
    id            INTEGER PRIMARY KEY AUTOINCREMENT,
    queue         INTEGER NOT NULL,
    session       INTEGER NOT NULL,
    conversation  TEXT NOT NULL,
    agent_session TEXT NOT NULL,
    scope         TEXT NOT NULL,
    description   TEXT NOT NULL,
    approver_id   TEXT NOT NULL,
    approver_name TEXT NOT NULL
) STRICT;
CREATE INDEX grants_by_session ON grants (session, conversation);
CREATE TRIGGER grants_end_with_process AFTER DELETE ON processes BEGIN DELETE FROM grants WHERE session = old.id; END;
