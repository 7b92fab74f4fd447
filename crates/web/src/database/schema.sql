-- Format 1. Times are milliseconds since the Unix epoch. Secrets are stored as SHA-256 digests.

CREATE TABLE browsers (
    sender_id    TEXT PRIMARY KEY,
    token_digest TEXT NOT NULL UNIQUE,
    was_paired   INTEGER NOT NULL DEFAULT 0,
    created_at   INTEGER NOT NULL
) STRICT;

CREATE TABLE login_codes (
    code_digest TEXT PRIMARY KEY,
    expires_at  INTEGER NOT NULL
) STRICT;

-- `chat` is a browser's sender ID. `dedup_key` is the browser's key or, for an outbound message, core's nonce.
CREATE TABLE messages (
    id           INTEGER PRIMARY KEY AUTOINCREMENT,
    chat         TEXT NOT NULL,
    revision     INTEGER NOT NULL,
    conversation TEXT NOT NULL,
    is_inbound   INTEGER NOT NULL,
    dedup_key    TEXT NOT NULL,
    at           INTEGER NOT NULL,
    text         TEXT NOT NULL,
    buttons      TEXT NOT NULL,
    -- The message that this one replies to, and the start of its text at that time.
    quoted_id    INTEGER,
    quoted_text  TEXT,
    reaction     TEXT,
    is_working   INTEGER NOT NULL DEFAULT 0,
    UNIQUE (chat, is_inbound, dedup_key)
) STRICT;
CREATE INDEX messages_by_revision ON messages (chat, revision);
CREATE INDEX messages_by_conversation ON messages (chat, conversation, id);
CREATE INDEX messages_with_buttons ON messages (chat, conversation, id) WHERE buttons != '[]';

-- Every conversation but the main one, so that listing them reads no message.
CREATE TABLE conversations (
    chat  TEXT NOT NULL,
    id    TEXT NOT NULL,
    title TEXT NOT NULL,
    UNIQUE (chat, id)
) STRICT;

CREATE TABLE files (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    message_id INTEGER NOT NULL REFERENCES messages ON DELETE CASCADE,
    name       TEXT NOT NULL,
    image_type TEXT,
    content    BLOB NOT NULL
) STRICT;
CREATE INDEX files_by_message ON files (message_id);

-- One row: where the receiver last listened.
CREATE TABLE listener (
    id      INTEGER PRIMARY KEY,
    address TEXT NOT NULL
) STRICT;
