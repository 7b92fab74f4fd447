-- Format 2: priorities, suspended sessions, and the turns that a host reports.

-- A `Priority`. A session gets the events with the greatest value first.
ALTER TABLE events ADD priority INTEGER NOT NULL DEFAULT 0;
CREATE INDEX prioritized_events ON events (session, priority DESC, sequence_number) WHERE status = 0 AND priority > 0;

-- The queued events of a chat inherit the priority of a later one, so that they stay in order.
CREATE INDEX pending_events_by_chat ON events (chat, priority) WHERE status = 0 AND chat IS NOT NULL;
CREATE TRIGGER prioritized_event_added AFTER INSERT ON events WHEN new.priority > 0 AND new.status = 0 BEGIN
    UPDATE events SET priority = new.priority
    WHERE status = 0 AND chat = new.chat AND priority < new.priority AND queue = new.queue;
END;

-- Routing sets `is_suspended` when it finds the process `host_pid` stopped. The session clears it.
ALTER TABLE processes ADD host_pid INTEGER;
ALTER TABLE processes ADD is_suspended INTEGER NOT NULL DEFAULT FALSE;

-- The running turns, and the latest ended ones, by which a repeated report is recognized. `session` is a process ID,
-- and `agent_session` is the host's ID of the conversation.
CREATE TABLE host_turns (
    id            INTEGER PRIMARY KEY,
    turn_id       TEXT NOT NULL UNIQUE,
    queue         INTEGER NOT NULL,
    session       INTEGER NOT NULL,
    agent_session TEXT NOT NULL,
    chat          TEXT,
    event         INTEGER,
    is_running    INTEGER NOT NULL
) STRICT;
CREATE INDEX running_host_turns ON host_turns (queue) WHERE is_running;
