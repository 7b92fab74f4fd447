-- Format 2: coalescing, the history of each event, the audit log, and detection of clock jumps.

-- The times of an event are now by the local clock.
UPDATE events SET at = at - clock_skew, expires = expires - clock_skew
FROM queues WHERE queue = queues.id AND clock_skew != 0;

-- The boot time by the wall clock that the waiting events' times refer to. A change within one boot is a clock jump.
ALTER TABLE counters ADD boot_time INTEGER NOT NULL DEFAULT 0;
ALTER TABLE counters ADD boot_id TEXT;

-- Each row is a set of events with one key, of which only the latest, the `carrier`, is delivered. `dispatched_at`
-- closes the set. `release_at` is set while the carrier is held. `min_interval` is in milliseconds.
CREATE TABLE coalescing_groups (
    id            INTEGER PRIMARY KEY AUTOINCREMENT,
    queue         INTEGER NOT NULL,
    key           TEXT NOT NULL,
    carrier       INTEGER NOT NULL,
    event_count   INTEGER NOT NULL,
    rank          INTEGER NOT NULL,
    min_interval  INTEGER NOT NULL,
    release_at    INTEGER,
    dispatched_at INTEGER
) STRICT;
CREATE INDEX coalescing_groups_by_key ON coalescing_groups (queue, key);
CREATE INDEX held_coalescing_groups ON coalescing_groups (queue) WHERE release_at IS NOT NULL;
ALTER TABLE events ADD coalescing_group INTEGER;

-- The earlier statuses of an event. The initial `queued` is implied, so an event that is only sent has no row.
CREATE TABLE event_transitions (
    id     INTEGER PRIMARY KEY,
    event  INTEGER NOT NULL,
    status INTEGER NOT NULL,
    at     INTEGER NOT NULL,
    reason TEXT
) STRICT;
CREATE INDEX transitions_by_event ON event_transitions (event);
CREATE TRIGGER event_status_changed AFTER UPDATE OF status ON events
WHEN old.status != new.status AND (old.status != 0 OR EXISTS (SELECT 1 FROM event_transitions WHERE event = old.id))
BEGIN
    INSERT INTO event_transitions (event, status, at, reason) VALUES (old.id, old.status, old.changed_at, old.status_reason);
END;

-- The content of a deferred file, which is created when its event is delivered or shown.
ALTER TABLE files ADD content BLOB;

-- `kind` is an `AuditKind`.
CREATE TABLE audit_records (
    id     INTEGER PRIMARY KEY AUTOINCREMENT,
    at     INTEGER NOT NULL,
    kind   TEXT NOT NULL,
    actor  TEXT NOT NULL,
    chat   TEXT,
    detail TEXT NOT NULL
) STRICT;
