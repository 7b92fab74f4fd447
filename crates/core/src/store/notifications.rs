//! The notifications that are due in chats: unrouted, expired and unconfirmed events, and ended prompts.

use std::time::Duration;

use rusqlite::params;

use crate::model::ids::QueueId;
use crate::model::origin::RejectionReason;
use crate::model::process::WaitReason;
use crate::model::routing::Session;
use crate::model::time::Timestamp;
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult};
use crate::store::events::activity::UnconfirmedEvents;
use crate::store::outbox::NewMessage;
use crate::store::prompts::EndedPrompt;
use crate::store::records::EventStatus;
use crate::store::sql::sql;

pub(crate) enum Notice {
    Expired { count: u64 },
    Unrouted(UnroutedChat),
    Unconfirmed(UnconfirmedEvents),
}

/// A chat whose events have no session.
pub(crate) struct UnroutedChat {
    pub is_bound: bool,
    pub is_direct: bool,
    /// The sessions of the queue.
    pub sessions: Vec<Session>,
    pub reason: Option<WaitReason>,
}

/// The remaining work after the notices are stored.
#[derive(Default)]
pub(crate) struct PendingNotifications {
    pub ended_prompts: Vec<EndedPrompt>,
    pub unconfirmed_chats: Vec<String>,
    /// When the next notification is due if the store does not change.
    pub deadline: Option<Timestamp>,
}

define_handle!(QueueStore::notifications -> Notifications);

impl Notifications<'_> {
    /// Expires overdue unrouted events, then moves the due notices to the outbox in the same transaction. `build_row`
    /// gets each notice with its chat ID. An event is reported as unconfirmed after `activity_timeout` without session
    /// activity.
    pub(crate) async fn enqueue_due_notices(
        self,
        activity_timeout: Duration,
        build_row: impl Fn(&str, Notice) -> NewMessage + Send + 'static,
    ) -> Result<PendingNotifications> {
        let Self { store, queue } = self;
        let (is_any_due, deadline) = store
            .read(move |tx| Ok((has_due_notifications(tx, queue)?, get_next_deadline(tx, queue, activity_timeout)?)))
            .await?;
        if !is_any_due && deadline.is_none_or(|deadline| deadline > Timestamp::now()) {
            return Ok(PendingNotifications { deadline, ..PendingNotifications::default() });
        }
        let take_all = move |tx: &mut Tx| {
            let expired = take_expired_counts(tx, queue)?.into_iter();
            let mut notices: Vec<_> = expired.map(|(chat, count)| (chat, Notice::Expired { count })).collect();
            for (chat, is_bound) in take_unrouted_chats(tx, queue)? {
                let notice = Notice::Unrouted(describe_unrouted_chat(tx, queue, &chat, is_bound)?);
                notices.push((chat, notice));
            }
            let unconfirmed = tx.take_unconfirmed_events(queue, activity_timeout)?;
            let unconfirmed_chats = unconfirmed.iter().map(|events| events.chat.clone()).collect();
            notices.extend(unconfirmed.into_iter().map(|events| (events.chat.clone(), Notice::Unconfirmed(events))));
            for (chat, notice) in notices {
                tx.insert_outbox_message(queue, &build_row(&chat, notice))?;
            }
            Ok(PendingNotifications {
                ended_prompts: tx.take_ended_prompts(queue)?,
                unconfirmed_chats,
                deadline: get_next_deadline(tx, queue, activity_timeout)?,
            })
        };
        store.write(take_all).await
    }
}

fn describe_unrouted_chat(tx: &mut Tx, queue: QueueId, chat: &str, is_bound: bool) -> SqlResult<UnroutedChat> {
    let query = sql!("SELECT room IS NULL FROM events WHERE" IS_UNROUTED "AND queue = ? AND chat = ? LIMIT 1");
    let is_direct = tx.query_optional(query, params![queue, chat])?.unwrap_or(false);
    Ok(UnroutedChat {
        is_bound,
        is_direct,
        sessions: tx.list_sessions(queue)?,
        reason: tx.find_wait_reason(queue, chat)?,
    })
}

fn take_expired_counts(tx: &mut Tx, queue: QueueId) -> SqlResult<Vec<(String, u64)>> {
    let query = sql!("SELECT id FROM events WHERE" IS_UNROUTED "AND queue = ? AND expires <= ?");
    for id in tx.query_column(query, params![queue, tx.now])? {
        tx.mark_undeliverable(id, EventStatus::Expired, &RejectionReason::EXPIRED)?;
    }
    let query = "SELECT chat, expired FROM chats WHERE queue = ? AND expired > 0";
    let counts = tx.query_rows(query, [queue], |row| row.try_into())?;
    tx.execute("UPDATE chats SET expired = 0 WHERE queue = ? AND expired > 0", [queue])?;
    Ok(counts)
}

fn take_unrouted_chats(tx: &Tx, queue: QueueId) -> SqlResult<Vec<(String, bool)>> {
    tx.execute(
        sql!("UPDATE chats SET unrouted_notice =" NO_NOTICE "WHERE queue = ?1 AND unrouted_notice !=" NO_NOTICE
             "AND chat NOT IN (SELECT chat FROM events WHERE" IS_UNROUTED "AND queue = ?1 AND chat IS NOT NULL)"),
        [queue],
    )?;
    let update = sql!("UPDATE chats SET unrouted_notice =" NOTICE_SENT
                      "WHERE queue = ? AND unrouted_notice =" NOTICE_DUE "RETURNING chat, binding !=" UNBOUND);
    tx.query_rows(update, [queue], |row| row.try_into())
}

fn has_due_notifications(tx: &Tx, queue: QueueId) -> SqlResult<bool> {
    tx.query_value(
        sql!("SELECT EXISTS (SELECT 1 FROM chats WHERE queue = ?1 AND unrouted_notice =" NOTICE_DUE ")
                  OR EXISTS (SELECT 1 FROM chats WHERE queue = ?1 AND expired > 0)
                  OR EXISTS (SELECT 1 FROM prompts WHERE queue = ?1 AND messages IS NOT NULL AND answer IS NOT NULL)"),
        [queue],
    )
}

fn get_next_deadline(tx: &Tx, queue: QueueId, activity_timeout: Duration) -> SqlResult<Option<Timestamp>> {
    // The oldest 100 events suffice: later ones are checked once those are dequeued, and again at delivery.
    tx.query_value(
        sql!("SELECT min(at) FROM (SELECT ?2 AS at
              UNION ALL SELECT expires FROM prompts WHERE queue = ?1 AND messages IS NOT NULL
              UNION ALL SELECT * FROM (SELECT expires FROM events
                                       WHERE" IS_UNROUTED "AND queue = ?1 ORDER BY sequence_number LIMIT 100))"),
        params![queue, tx.get_oldest_unconfirmed_time(queue)?.map(|sent_at| sent_at.plus(activity_timeout))],
    )
}
