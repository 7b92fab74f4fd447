-- A stop request is for a process, and every process of format 1 has exited.
DROP TABLE stop_requests;

-- Chat commands, until their session takes them. `at` is by the platform's clock, and `last_event` is the last event
-- that was stored before the command.
CREATE TABLE session_commands (
    id           INTEGER PRIMARY KEY,
    queue        INTEGER NOT NULL,
    session      INTEGER NOT NULL,
    name         TEXT NOT NULL,
    arguments    TEXT NOT NULL,
    chat_address TEXT NOT NULL,
    sender_id    TEXT NOT NULL,
    is_direct    INTEGER NOT NULL,
    at           INTEGER NOT NULL,
    turn_key     TEXT,
    last_event   INTEGER NOT NULL
) STRICT;

-- The status messages and streams of running turns, so that another process can close them if `session` exits.
CREATE TABLE progress_messages (
    queue        INTEGER NOT NULL,
    chat_address TEXT NOT NULL,
    id           TEXT NOT NULL,
    is_stream    INTEGER NOT NULL,
    session      INTEGER NOT NULL,
    PRIMARY KEY (queue, chat_address, id, is_stream)
) STRICT, WITHOUT ROWID;
