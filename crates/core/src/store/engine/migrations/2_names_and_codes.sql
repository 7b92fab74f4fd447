-- Format 2: standard names, and typed columns for the values that format 1 encoded in message text.

ALTER TABLE keys RENAME TO dedup_keys;
ALTER TABLE drops RENAME TO rejections;
ALTER TABLE said RENAME TO sent_messages;
ALTER TABLE facts RENAME TO key_values;
ALTER TABLE posts RENAME TO published_events;
ALTER TABLE stops RENAME TO stop_requests;

DROP INDEX waiting;
DROP INDEX watched;
DROP INDEX untold;
DROP INDEX said_in;

ALTER TABLE counters RENAME last_turn TO last_sequence_number;
ALTER TABLE queues RENAME waiting TO pending_count;
ALTER TABLE queues RENAME bytes TO pending_bytes;
ALTER TABLE queues RENAME skew TO clock_skew;
ALTER TABLE events RENAME state TO status;
ALTER TABLE events RENAME turn TO sequence_number;
ALTER TABLE events RENAME bare TO is_passthrough;
ALTER TABLE events RENAME watched TO expects_activity;
ALTER TABLE events RENAME address TO target;
ALTER TABLE events RENAME note TO status_reason;
ALTER TABLE chats RENAME bound TO binding;
ALTER TABLE chats RENAME stranded TO unrouted_notice;
ALTER TABLE sent_messages RENAME place TO chat_address;
ALTER TABLE prompts RENAME shown TO messages;
ALTER TABLE stop_requests RENAME place TO chat_address;
ALTER TABLE processes RENAME terms TO config_fingerprint;

-- `store/sql.rs` names the numeric values.
CREATE INDEX pending_events ON events (session, sequence_number) WHERE status = 0;
CREATE INDEX events_expecting_activity ON events (status, changed_at) WHERE expects_activity;
CREATE INDEX chats_with_notice_due ON chats (queue) WHERE unrouted_notice = 1;
CREATE INDEX sent_messages_by_address ON sent_messages (chat_address, id);

UPDATE key_values SET name = 'access_snapshot' WHERE name = 'roster';

-- Set when the sender is notified that no session activity followed the event. Meaningful only in the status `sent`.
ALTER TABLE events ADD is_unconfirmed INTEGER NOT NULL DEFAULT FALSE;
UPDATE events SET is_unconfirmed = TRUE WHERE status_reason = 'unconfirmed: the session gave no sign after it';

-- A `RejectionCode`.
ALTER TABLE rejections ADD code TEXT NOT NULL DEFAULT 'other';
UPDATE rejections SET code = CASE
    WHEN instr(reason, 'policy is disabled') THEN 'policy_disabled'
    WHEN instr(reason, '--events') THEN 'event_filtered'
    WHEN instr(reason, '--authors') THEN 'author_not_allowed'
    WHEN instr(reason, 'no sender has this path') THEN 'unknown_path'
    WHEN instr(reason, 'was removed') THEN 'sender_removed'
    WHEN instr(reason, 'needs a token') THEN 'token_required'
    WHEN instr(reason, 'credential') THEN 'invalid_credential'
    WHEN instr(reason, 'stand-in') THEN 'shared_identity'
    WHEN instr(reason, 'needs a mention') THEN 'mention_required'
    ELSE 'other'
END;

-- Every listed process has exited. Its row remains until another process reroutes its events.
-- `reason_code` is a `RoleReasonCode`, and `problems` changes from an array of strings to an array of objects.
ALTER TABLE processes ADD reason_code TEXT NOT NULL DEFAULT 'other';
ALTER TABLE processes ADD listen_address TEXT;
UPDATE processes SET problems = '[]';
