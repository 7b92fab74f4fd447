-- Format 2: the outbox, typing indicators, and the relay between the stores of two channels.

-- Outbound messages, and their log. The messages of one `chat` are sent in `id` order. `owner` is the process that
-- sends the message; once it has exited, any other process may claim it. `payload` holds the unsent parts, and is NULL
-- when `status` is no longer 'queued'. `nonce` also names the message's directory under outbox/.
CREATE TABLE outbox (
    id            INTEGER PRIMARY KEY AUTOINCREMENT,
    queue         INTEGER NOT NULL,
    chat          TEXT NOT NULL,
    chat_address  TEXT NOT NULL,
    kind          TEXT NOT NULL,
    status        TEXT NOT NULL DEFAULT 'queued',
    status_reason TEXT,
    owner         INTEGER NOT NULL,
    nonce         TEXT NOT NULL,
    dedup_key     TEXT,
    at            INTEGER NOT NULL,
    changed_at    INTEGER NOT NULL,
    message_ids   TEXT NOT NULL DEFAULT '[]',
    text          TEXT NOT NULL,
    payload       TEXT
) STRICT;
CREATE INDEX queued_messages ON outbox (queue, chat, id) WHERE status = 'queued';
CREATE INDEX failed_messages ON outbox (queue, changed_at) WHERE status = 'failed';
CREATE UNIQUE INDEX outbox_by_dedup_key ON outbox (queue, dedup_key) WHERE dedup_key IS NOT NULL;

-- Typing indicators that stay until they are removed, so that another process can remove them.
CREATE TABLE typing_indicators (
    queue        INTEGER NOT NULL,
    chat_address TEXT NOT NULL,
    message      TEXT NOT NULL,
    process      INTEGER NOT NULL,
    PRIMARY KEY (queue, chat_address, message)
) STRICT, WITHOUT ROWID;

-- Written by a process of another channel, and deleted once processed. `addressee` is 0 for a 'request', a process ID
-- for a 'response', and a queue ID for a 'reply'.
CREATE TABLE relay_messages (
    id        INTEGER PRIMARY KEY AUTOINCREMENT,
    kind      TEXT NOT NULL,
    addressee INTEGER NOT NULL,
    key       TEXT NOT NULL UNIQUE,
    at        INTEGER NOT NULL,
    body      TEXT NOT NULL
) STRICT;

-- The conversations of other channels that are shown in a chat. `source` is their latest `RelaySource`, and
-- `root_message` the first message that was sent for them.
CREATE TABLE relay_origins (
    id           INTEGER PRIMARY KEY AUTOINCREMENT,
    queue        INTEGER NOT NULL,
    chat_address TEXT NOT NULL,
    conversation TEXT NOT NULL,
    source       TEXT NOT NULL,
    root_message TEXT,
    at           INTEGER NOT NULL,
    UNIQUE (queue, chat_address, conversation)
) STRICT;

ALTER TABLE sent_messages ADD relay_origin INTEGER;
