-- Format 1. Times are milliseconds since the Unix epoch.

-- One row. Neither `last_` counter ever gives a number twice. `file_bytes` totals the table `files`.
CREATE TABLE counters (
    last_event   INTEGER NOT NULL,
    last_turn    INTEGER NOT NULL,
    pruned_event INTEGER NOT NULL,
    pruned_at    INTEGER NOT NULL,
    file_bytes   INTEGER NOT NULL
) STRICT;
INSERT INTO counters VALUES (0, 0, 0, 0, 0);

-- `waiting` and `bytes` total the queue's events of state 0. `skew` is how far the platform's clock, which an
-- event's `at` and `expires` are by, is ahead of this machine's.
CREATE TABLE queues (
    id      INTEGER PRIMARY KEY,
    name    TEXT NOT NULL UNIQUE,
    waiting INTEGER NOT NULL DEFAULT 0,
    bytes   INTEGER NOT NULL DEFAULT 0,
    skew    INTEGER NOT NULL DEFAULT 0
) STRICT;

-- The queue and the log in one. `session` is 0 while an event has none. `turn` orders a session's events, and an
-- event gets a new one whenever it gets a session, so that a session only ever has to look past its last turn.
-- `watched` is 1 until the session has given some sign of life after it, or its sender was told that none came.
CREATE TABLE events (
    id         INTEGER PRIMARY KEY,
    queue      INTEGER NOT NULL,
    state      INTEGER NOT NULL,
    session    INTEGER NOT NULL,
    turn       INTEGER NOT NULL,
    at         INTEGER NOT NULL,
    changed_at INTEGER NOT NULL,
    bytes      INTEGER NOT NULL,
    bare       INTEGER NOT NULL,
    watched    INTEGER NOT NULL,
    sender     TEXT NOT NULL,
    room       TEXT,
    chat       TEXT,
    message    TEXT,
    address    TEXT,
    meant_for  TEXT,
    expires    INTEGER,
    note       TEXT,
    extra      TEXT,
    meta       TEXT NOT NULL,
    content    TEXT NOT NULL
) STRICT;
CREATE INDEX waiting ON events (session, turn) WHERE state = 0;
CREATE INDEX messages ON events (chat, id) WHERE message IS NOT NULL;
CREATE INDEX watched ON events (state, changed_at) WHERE watched;

-- What has been accepted before.
CREATE TABLE keys (
    id    INTEGER PRIMARY KEY,
    queue INTEGER NOT NULL,
    key   TEXT NOT NULL,
    event INTEGER NOT NULL,
    at    INTEGER NOT NULL,
    UNIQUE (queue, key)
) STRICT;

-- Files under inbox/, each kept as long as its event.
CREATE TABLE files (
    name  TEXT PRIMARY KEY,
    event INTEGER NOT NULL,
    bytes INTEGER NOT NULL
) STRICT;
CREATE INDEX files_of_event ON files (event);
CREATE TRIGGER file_added AFTER INSERT ON files BEGIN UPDATE counters SET file_bytes = file_bytes + new.bytes; END;
CREATE TRIGGER file_removed AFTER DELETE ON files BEGIN UPDATE counters SET file_bytes = file_bytes - old.bytes; END;

-- Who was turned away and why, never what they said.
CREATE TABLE drops (
    queue  INTEGER NOT NULL,
    sender TEXT NOT NULL,
    room   TEXT NOT NULL,
    reason TEXT NOT NULL,
    name   TEXT,
    count  INTEGER NOT NULL,
    at     INTEGER NOT NULL,
    UNIQUE (queue, sender, room, reason)
) STRICT;

-- `stranded` is 1 while a chat's events have no session, and 2 once its sender has been told. `expired` counts
-- the expired events that its sender is yet to be told of.
CREATE TABLE chats (
    queue    INTEGER NOT NULL,
    chat     TEXT NOT NULL,
    owner    TEXT,
    label    TEXT,
    project  TEXT,
    session  INTEGER,
    bound    INTEGER NOT NULL DEFAULT 0,
    stranded INTEGER NOT NULL DEFAULT 0,
    expired  INTEGER NOT NULL DEFAULT 0,
    at       INTEGER NOT NULL,
    PRIMARY KEY (queue, chat)
) STRICT, WITHOUT ROWID;
CREATE INDEX untold ON chats (queue) WHERE stranded = 1;
CREATE INDEX with_expired ON chats (queue) WHERE expired > 0;

-- Messages that sessions sent. `place` is the chat with its thread.
CREATE TABLE said (
    id       INTEGER PRIMARY KEY,
    queue    INTEGER NOT NULL,
    chat     TEXT NOT NULL,
    place    TEXT NOT NULL,
    message  TEXT NOT NULL,
    session  INTEGER NOT NULL,
    project  TEXT NOT NULL,
    is_reply INTEGER NOT NULL,
    at       INTEGER NOT NULL,
    text     TEXT NOT NULL,
    UNIQUE (queue, chat, message)
) STRICT;
CREATE INDEX said_in ON said (place, id);

-- Cursors, and other small facts that a channel keeps.
CREATE TABLE facts (
    queue INTEGER NOT NULL,
    name  TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (queue, name)
) STRICT, WITHOUT ROWID;

-- What waits for subscribers to fetch it.
CREATE TABLE posts (
    id       INTEGER PRIMARY KEY AUTOINCREMENT,
    queue    INTEGER NOT NULL,
    audience TEXT,
    kind     TEXT NOT NULL,
    at       INTEGER NOT NULL,
    data     TEXT NOT NULL
) STRICT;

-- Questions from a session to people. `answer` is set once; `taken` when the session has it. `shown` lists the
-- messages that still have its buttons. `kind` is `permission`, under the host's `code`, or `question`, with its `detail`.
CREATE TABLE prompts (
    id       INTEGER PRIMARY KEY AUTOINCREMENT,
    queue    INTEGER NOT NULL,
    session  INTEGER NOT NULL,
    code     TEXT NOT NULL,
    kind     TEXT NOT NULL,
    expires  INTEGER NOT NULL,
    answer   TEXT,
    answerer TEXT,
    taken    INTEGER NOT NULL DEFAULT 0,
    shown    TEXT,
    detail   TEXT
) STRICT;

-- Requests to end a session's turn, until that session takes them. `at` is by the platform's clock, and
-- `last_event` the last one before the request.
CREATE TABLE stops (
    session    INTEGER NOT NULL,
    place      TEXT NOT NULL,
    at         INTEGER NOT NULL,
    last_event INTEGER NOT NULL
) STRICT;

-- Running processes, and ended ones until another notices. A lower `rank` has run longer.
CREATE TABLE processes (
    id        INTEGER PRIMARY KEY,
    rank      INTEGER NOT NULL,
    pid       INTEGER NOT NULL,
    queue     INTEGER,
    role      TEXT NOT NULL,
    terms     TEXT NOT NULL,
    name      TEXT NOT NULL,
    project   TEXT NOT NULL,
    reason    TEXT NOT NULL,
    started   INTEGER NOT NULL,
    receiver  INTEGER NOT NULL DEFAULT 0,
    receiving TEXT,
    problems  TEXT NOT NULL DEFAULT '[]'
) STRICT;
