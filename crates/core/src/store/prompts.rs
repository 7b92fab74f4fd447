//! Permission prompts and questions. Each accepts one answer, which goes to the session that opened it.

use rusqlite::{Row, params};

use crate::model::ids::{EventId, ProcessId, PromptId, QueueId};
use crate::model::permission::{PROMPT_TTL, Verdict};
use crate::store::audit::AuditRecord;
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult};
use crate::store::grants::NewGrant;
use crate::store::sql_types::Json;

#[derive(Default)]
pub(crate) struct PromptResponse {
    /// Serialized as JSON.
    pub answer: String,
    pub answerer: String,
    /// Why the approver denied the request.
    pub reason: Option<String>,
    /// The sentence that replaces the prompt's buttons.
    pub result: String,
    /// The deduplication key of the message that contained the answer. `None` for a button click.
    pub dedup_key: Option<String>,
    pub grant: Option<NewGrant>,
    pub audit_record: Option<AuditRecord>,
}

pub(crate) struct RecordedAnswer {
    pub answer: String,
    pub reason: Option<String>,
}

pub(crate) struct OpenPrompt {
    pub id: PromptId,
    pub session: ProcessId,
    /// The request ID of a permission prompt. Empty for a question.
    pub code: String,
    pub detail: String,
    /// The chat messages that display the prompt's buttons, each as JSON.
    pub messages: Vec<String>,
}

/// An answered or expired prompt whose buttons are not yet removed.
pub(crate) struct EndedPrompt {
    pub result: Option<String>,
    pub messages: Vec<String>,
}

define_handle!(QueueStore::prompts -> Prompts);

impl Prompts<'_> {
    /// Opens a permission prompt whose verdict is forwarded to the host through [`Store::verdicts`].
    ///
    /// [`Store::verdicts`]: crate::store::Store::verdicts
    pub async fn open_permission(self, request_id: String) -> Result<PromptId> {
        let open = move |tx: &mut Tx| {
            // Two open prompts with one request ID would make a typed verdict ambiguous, so the older one expires.
            let expire = "UPDATE prompts SET expires = 0 WHERE queue = ? AND lower(code) = lower(?) AND answer IS NULL";
            tx.execute(expire, params![self.queue, request_id])?;
            insert_prompt(tx, self.queue, "permission", &request_id, None)
        };
        self.store.write(open).await
    }

    /// Opens a permission prompt whose verdict the caller reads with [`Self::get_answer`]. Returns its ID, and the
    /// first result of `generate_id` that no other prompt has.
    pub async fn open_approval(self, generate_id: fn() -> String, detail: String) -> Result<(PromptId, String)> {
        let open = move |tx: &mut Tx| {
            let (is_used, mut code) = ("SELECT EXISTS (SELECT 1 FROM prompts WHERE lower(code) = ?)", generate_id());
            while tx.query_value(is_used, [&code])? {
                code = generate_id();
            }
            let id = insert_prompt(tx, self.queue, "permission", &code, Some(&detail))?;
            tx.execute("UPDATE prompts SET taken = TRUE WHERE id = ?", [id])?;
            Ok((id, code))
        };
        self.store.write(open).await
    }

    /// Opens a question of this session. Its code is empty.
    pub(crate) async fn open_question(self, detail: String) -> Result<PromptId> {
        self.store.write(move |tx| insert_prompt(tx, self.queue, "question", "", Some(&detail))).await
    }

    /// Records the verdict of `approver`. Returns false if no open prompt has its request ID, or if the message with
    /// `dedup_key` was already processed.
    pub async fn record_verdict(self, verdict: Verdict, approver: String, dedup_key: Option<String>) -> Result<bool> {
        let record = move |tx: &mut Tx| {
            let query = "SELECT id FROM prompts WHERE queue = ? AND kind = 'permission' AND lower(code) = lower(?)
                         ORDER BY id DESC LIMIT 1";
            let Some(id) = tx.query_optional(query, params![self.queue, verdict.request_id])? else { return Ok(false) };
            let answer = serde_json::to_string(&verdict.behavior).unwrap_or_default();
            answer_once(
                tx,
                self.queue,
                id,
                PromptResponse { answer, answerer: approver, dedup_key, ..Default::default() },
            )
        };
        self.store.write(record).await
    }

    /// Records `response` with its grant and audit record. Returns false if the prompt `id` is not open.
    pub(crate) async fn record_answer(self, id: PromptId, response: PromptResponse) -> Result<bool> {
        self.store.write(move |tx| answer_once(tx, self.queue, id, response)).await
    }

    /// Returns the open questions of all sessions, newest first.
    pub(crate) async fn list_open_questions(self) -> Result<Vec<OpenPrompt>> {
        self.store.read(move |tx| query_open_prompts(tx, self.queue, "question")).await
    }

    /// Returns the open permission prompts of all sessions, newest first.
    pub(crate) async fn list_open_permissions(self) -> Result<Vec<OpenPrompt>> {
        self.store.read(move |tx| query_open_prompts(tx, self.queue, "permission")).await
    }

    pub async fn is_open(self, id: PromptId) -> Result<bool> {
        let query = "SELECT EXISTS (SELECT 1 FROM prompts WHERE id = ? AND answer IS NULL AND expires > ?)";
        self.store.read(move |tx| tx.query_value(query, params![id, tx.now])).await
    }

    pub(crate) async fn set_detail(self, id: PromptId, detail: String) -> Result<()> {
        self.store.write(move |tx| tx.execute("UPDATE prompts SET detail = ? WHERE id = ?", params![detail, id])).await
    }

    /// Returns the answer as JSON, which for a permission prompt is a `Behavior`.
    pub async fn get_answer(self, id: PromptId) -> Result<Option<String>> {
        Ok(self.get_recorded_answer(id).await?.map(|recorded| recorded.answer))
    }

    pub(crate) async fn get_recorded_answer(self, id: PromptId) -> Result<Option<RecordedAnswer>> {
        let query = "SELECT answer, reason FROM prompts WHERE id = ? AND answer IS NOT NULL";
        let map_row = |row: &Row| Ok(RecordedAnswer { answer: row.get(0)?, reason: row.get(1)? });
        self.store.read(move |tx| tx.query_row(query, [id], map_row)).await
    }

    /// Returns this process's name if it is a session.
    pub(crate) async fn get_session_name(self) -> Result<Option<String>> {
        let query = "SELECT name FROM processes WHERE id = ? AND role = 'session'";
        self.store.read(move |tx| tx.query_optional(query, [tx.process_id])).await
    }

    /// Expires this session's unanswered prompt `id`, or all of them if `id` is `None`.
    pub async fn expire_prompts(self, id: Option<PromptId>) -> Result<()> {
        let expire = move |tx: &mut Tx| {
            let update = "UPDATE prompts SET expires = 0
                          WHERE session = ? AND coalesce(id = ?, TRUE) AND answer IS NULL AND expires > 0";
            tx.should_notify |= tx.execute_and_check(update, params![tx.process_id, id])?;
            Ok(())
        };
        self.store.write(expire).await
    }
}

fn insert_prompt(tx: &mut Tx, queue: QueueId, kind: &str, code: &str, detail: Option<&str>) -> SqlResult<PromptId> {
    tx.should_notify = true;
    tx.query_value(
        "INSERT INTO prompts (queue, session, kind, code, expires, detail) VALUES (?, ?, ?, ?, ?, ?) RETURNING id",
        params![queue, tx.process_id, kind, code, tx.now.plus(PROMPT_TTL), detail],
    )
}

fn query_open_prompts(tx: &Tx, queue: QueueId, kind: &str) -> SqlResult<Vec<OpenPrompt>> {
    let query = "SELECT id, session, code, coalesce(detail, ''), coalesce(messages, '[]') FROM prompts
                 WHERE queue = ? AND kind = ? AND answer IS NULL AND expires > ? ORDER BY id DESC";
    tx.query_rows(query, params![queue, kind, tx.now], |row| {
        let (id, session, code, detail, Json(messages)) = row.try_into()?;
        Ok(OpenPrompt { id, session, code, detail, messages })
    })
}

/// Records the deduplication key with the answer. Thus a message answers at most one prompt, and is then not delivered
/// as an event.
fn answer_once(tx: &mut Tx, queue: QueueId, id: PromptId, response: PromptResponse) -> SqlResult<bool> {
    let PromptResponse { answer, answerer, reason, result, dedup_key, grant, mut audit_record } = response;
    if let Some(key) = &dedup_key
        && tx.find_event_by_dedup_key(queue, key)?.is_some()
    {
        return Ok(false);
    }
    let update = "UPDATE prompts SET answer = ?, answerer = ?, reason = ?, result = ?
                  WHERE queue = ? AND id = ? AND answer IS NULL AND expires > ?";
    if !tx.execute_and_check(update, params![answer, answerer, reason, result, queue, id, tx.now])? {
        return Ok(false);
    }
    if let Some(key) = &dedup_key {
        tx.insert_dedup_key(queue, key, EventId::default())?;
    }
    if let Some(grant) = &grant {
        let grant_id = tx.insert_grant(queue, id, grant)?;
        if let Some(record) = &mut audit_record {
            record.detail.insert_str(0, &format!("New grant {grant_id}: "));
        }
    }
    if let Some(record) = &audit_record {
        tx.record_audit(record)?;
    }
    tx.should_notify = true;
    Ok(true)
}

impl Tx<'_> {
    pub(super) fn take_ended_prompts(&self, queue: QueueId) -> SqlResult<Vec<EndedPrompt>> {
        const IS_ENDED: &str = "queue = ? AND messages IS NOT NULL AND (answer IS NOT NULL OR expires <= ?)";
        let query = format!("SELECT result, messages FROM prompts WHERE {IS_ENDED}");
        let ended = self.query_rows(&query, params![queue, self.now], |row| {
            let (result, Json(messages)) = row.try_into()?;
            Ok(EndedPrompt { result, messages })
        })?;
        self.execute(&format!("UPDATE prompts SET messages = NULL WHERE {IS_ENDED}"), params![queue, self.now])?;
        Ok(ended)
    }
}
