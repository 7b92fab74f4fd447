//! Assigns events to sessions by the rules of `model::routing`, and records each chat's project and session.

use rusqlite::params;

use crate::event::inbound::EventOptions;
use crate::model::ids::{EventId, ProcessId, QueueId, SequenceNumber};
use crate::model::process::{RoleReasonCode, WaitReason};
use crate::model::routing::{self, ChatBinding, RouteTarget, Session};
use crate::state::lock;
use crate::store::engine::transaction::Tx;
use crate::store::error::SqlResult;
use crate::store::sql::sql;
use crate::store::sql_types::Json;
use crate::sys::os;

pub struct Router {
    queue: QueueId,
    sessions: Vec<Session>,
}

impl Router {
    /// Routes to the sessions of `queue` that are not suspended.
    pub fn new(tx: &mut Tx, queue: QueueId) -> SqlResult<Self> {
        tx.mark_suspended_sessions(queue)?;
        let mut sessions = tx.list_sessions(queue)?;
        sessions.retain(|session| !session.is_suspended);
        Ok(Self { queue, sessions })
    }

    /// Returns the session for a new event, or zero if there is none, and assigns the event's chat to that session.
    pub fn route_new_event(&self, tx: &Tx, event: &mut EventOptions) -> SqlResult<ProcessId> {
        if let (RouteTarget::Chat, Some(thread), Some(parent)) = (&event.target, &event.chat, &event.parent) {
            self.inherit_binding(tx, thread, parent)?;
        }
        let can_reassign_chat = !matches!(event.target, RouteTarget::Project { keeps_binding: true, .. });
        self.route_event(tx, &mut event.target, event.chat.as_deref(), can_reassign_chat)
    }

    /// An inherited binding retains the queued events of `thread`, and ends with the binding of `parent`.
    fn inherit_binding(&self, tx: &Tx, thread: &str, parent: &str) -> SqlResult<()> {
        if let ChatBinding { project: Some(project), is_bound: true, .. } = tx.get_binding(self.queue, parent)?
            && !tx.get_binding(self.queue, thread)?.is_bound
        {
            return tx.execute(
                sql!("INSERT INTO chats (queue, chat, project, binding, at) VALUES (?, ?, ?3," INHERITED ", ?)
                      ON CONFLICT DO UPDATE SET project = ?3, binding =" INHERITED),
                params![self.queue, thread, project, tx.now.truncate_to_day()],
            );
        }
        let update = sql!("UPDATE chats SET binding =" UNBOUND "WHERE queue = ? AND chat = ? AND binding =" INHERITED);
        tx.execute(update, params![self.queue, thread])
    }

    /// Selects a session, and narrows a chat event's `target` to its project once that is known. If
    /// `can_reassign_chat` is set, an unbound `chat` moves to the selected session's project.
    fn route_event(
        &self,
        tx: &Tx,
        target: &mut RouteTarget,
        chat: Option<&str>,
        can_reassign_chat: bool,
    ) -> SqlResult<ProcessId> {
        let Some(chat) = chat.filter(|_| matches!(target, RouteTarget::Chat | RouteTarget::Project { .. })) else {
            let session = routing::select_session(target, &ChatBinding::default(), &self.sessions);
            return Ok(session.map(|session| session.id).unwrap_or_default());
        };
        let mut binding = tx.get_binding(self.queue, chat)?;
        let session = routing::select_session(target, &binding, &self.sessions);
        let project = session.map(|session| &session.project).or(binding.project.as_ref());
        if let (RouteTarget::Chat, Some(project)) = (&target, project) {
            *target = RouteTarget::project(project, None);
        }
        // Rerouting an old event does not change the chat's current project.
        if let Some(session) = session
            && (binding.project.as_ref().is_none_or(|project| *project == session.project)
                || (can_reassign_chat && !binding.is_bound))
        {
            (binding.project, binding.session) = (Some(session.project.clone()), Some(session.id));
        }
        // A due notice remains due, because an earlier event may still be queued for another project.
        tx.execute(
            sql!("INSERT INTO chats (queue, chat, project, session, unrouted_notice, at)
                  VALUES (?1, ?2, ?3, ?4, iif(?5," NOTICE_DUE "," NO_NOTICE "), ?6)
                  ON CONFLICT DO UPDATE SET project = ?3, session = ?4, at = ?6, unrouted_notice = CASE unrouted_notice
                      WHEN" NO_NOTICE "THEN iif(?5," NOTICE_DUE "," NO_NOTICE ")
                      WHEN" NOTICE_SENT "THEN iif(?5," NOTICE_SENT "," NO_NOTICE ")
                      ELSE" NOTICE_DUE "END"),
            params![self.queue, chat, binding.project, binding.session, session.is_none(), tx.now.truncate_to_day()],
        )?;
        Ok(session.map(|session| session.id).unwrap_or_default())
    }
}

impl Tx<'_> {
    /// Returns the longest-running session first.
    pub(in crate::store) fn list_sessions(&self, queue: QueueId) -> SqlResult<Vec<Session>> {
        self.query_rows(
            "SELECT id, name, project, is_suspended FROM processes WHERE queue = ? AND role = 'session' ORDER BY rank",
            [queue],
            |row| row.try_into().map(|(id, name, project, is_suspended)| Session { id, name, project, is_suspended }),
        )
    }

    /// Marks the sessions whose host is stopped, and notifies them, so that they wait for it to run again.
    fn mark_suspended_sessions(&mut self, queue: QueueId) -> SqlResult<()> {
        let query = "SELECT id, host_pid FROM processes
                     WHERE queue = ? AND role = 'session' AND NOT is_suspended AND host_pid IS NOT NULL";
        for (id, host_pid) in self.query_rows(query, [queue], |row| <(ProcessId, u32)>::try_from(row))? {
            if os::is_process_suspended(host_pid) {
                self.execute("UPDATE processes SET is_suspended = TRUE WHERE id = ?", [id])?;
                self.should_notify = true;
            }
        }
        Ok(())
    }

    /// Returns why the events of `chat` have no session, unless the reason is that no host is running.
    pub(in crate::store) fn find_wait_reason(&self, queue: QueueId, chat: &str) -> SqlResult<Option<WaitReason>> {
        let (project, sessions) = (self.get_binding(queue, chat)?.project, self.list_sessions(queue)?);
        let is_in_project = |candidate: &str| project.as_deref().is_none_or(|project| project == candidate);
        if let Some(session) = sessions.iter().find(|session| session.is_suspended && is_in_project(&session.project)) {
            return Ok(Some(WaitReason::SessionSuspended { name: session.name.clone() }));
        }
        let discarding: Vec<(ProcessId, String, String)> = self.query_rows(
            "SELECT id, project, reason FROM processes WHERE queue = ? AND reason_code = ? ORDER BY rank",
            params![queue, RoleReasonCode::HostDiscardsEvents],
            |row| row.try_into(),
        )?;
        let found = discarding.into_iter().find(|(id, project, _)| {
            (sessions.is_empty() || is_in_project(project)) && lock::is_process_alive(self.state, *id)
        });
        Ok(found.map(|(_, _, reason)| WaitReason::HostDiscardsEvents { reason }))
    }

    pub(in crate::store) fn get_binding(&self, queue: QueueId, chat: &str) -> SqlResult<ChatBinding> {
        let binding = self.query_row(
            sql!("SELECT project, session, binding =" BOUND "FROM chats WHERE queue = ? AND chat = ?"),
            params![queue, chat],
            |row| row.try_into().map(|(project, session, is_bound)| ChatBinding { project, session, is_bound }),
        );
        binding.map(Option::unwrap_or_default)
    }

    /// Allocates `count` sequence numbers, and returns the one that precedes them.
    pub(super) fn allocate_sequence_numbers(&self, count: usize) -> SqlResult<SequenceNumber> {
        let update =
            "UPDATE counters SET last_sequence_number = last_sequence_number + ?1 RETURNING last_sequence_number - ?1";
        self.query_value(update, [count])
    }

    /// Assigns each unrouted event to a session, if a matching one is running.
    pub(in crate::store) fn route_unrouted_events(&mut self, queue: QueueId) -> SqlResult<()> {
        let router = Router::new(self, queue)?;
        self.should_notify = true;
        if router.sessions.is_empty() {
            return self.execute(
                sql!("UPDATE chats SET unrouted_notice =" NOTICE_DUE "WHERE queue = ?1 AND unrouted_notice =" NO_NOTICE
                     "AND chat IN (SELECT chat FROM events
                                   WHERE" IS_UNROUTED "AND queue = ?1 AND message IS NOT NULL)"),
                [queue],
            );
        }
        let mut after = SequenceNumber::default();
        loop {
            let page = self.query_rows(
                sql!("SELECT id, sequence_number, target, chat FROM events
                      WHERE" IS_UNROUTED "AND queue = ? AND sequence_number > ? ORDER BY sequence_number LIMIT 1024"),
                params![queue, after],
                |row| <(EventId, SequenceNumber, Option<Json<RouteTarget>>, Option<String>)>::try_from(row),
            )?;
            let Some(last) = page.last() else { return Ok(()) };
            after = last.1;
            let mut sequence_number = self.allocate_sequence_numbers(page.len())?;
            for (id, _, target, chat) in page {
                let mut target = target.map_or(RouteTarget::Any, |Json(target)| target);
                let session = router.route_event(self, &mut target, chat.as_deref(), false)?;
                if session != ProcessId::default() {
                    sequence_number.0 += 1;
                    let target = (target != RouteTarget::Any).then_some(Json(target));
                    let update = "UPDATE events SET session = ?, sequence_number = ?, target = ? WHERE id = ?";
                    self.execute(update, params![session, sequence_number, target, id])?;
                }
            }
        }
    }

    /// Assigns `chat`, or every unbound chat if it is `None`, to `session`, together with its unrouted events. Sets
    /// `meant_for` on the events that were addressed to another project.
    pub(in crate::store) fn assign_chats(
        &self,
        queue: QueueId,
        chat: Option<&str>,
        session: &Session,
    ) -> SqlResult<()> {
        self.execute(
            sql!("UPDATE events SET target = ?3,
                      meant_for = nullif(coalesce(meant_for, target ->> '$.Project.project'), ?4)
                  WHERE" IS_UNROUTED "AND queue = ?1 AND target ->> '$.Project.project' != ?4
                    AND chat IN (SELECT chat FROM chats
                                 WHERE queue = ?1 AND coalesce(chat = ?2, binding =" UNBOUND "))"),
            params![queue, chat, Json(RouteTarget::project(&session.project, None)), session.project],
        )?;
        self.set_chat_session(queue, chat, session)
    }

    /// Assigns every unbound chat to `session`, but leaves queued events with the project that they are addressed to.
    pub(in crate::store) fn assign_chats_without_events(&self, queue: QueueId, session: &Session) -> SqlResult<()> {
        // Their senders were notified that the next session gets the events, so routing must notify them again.
        let update = sql!("UPDATE chats SET unrouted_notice =" NO_NOTICE
                          "WHERE queue = ? AND unrouted_notice =" NOTICE_SENT "AND binding =" UNBOUND);
        self.execute(update, [queue])?;
        self.set_chat_session(queue, None, session)
    }

    /// Routes future events of `chat`, or of every unbound chat if it is `None`, to `session`.
    fn set_chat_session(&self, queue: QueueId, chat: Option<&str>, session: &Session) -> SqlResult<()> {
        self.execute(
            sql!("UPDATE chats SET project = ?3, session = ?4
                  WHERE queue = ?1 AND project IS NOT NULL AND coalesce(chat = ?2, binding =" UNBOUND ")"),
            params![queue, chat, session.project, session.id],
        )
    }
}
