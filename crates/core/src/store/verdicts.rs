//! The verdicts that this session has yet to forward to its host.

use rusqlite::Row;

use crate::model::permission::Verdict;
use crate::store::define_handle;
use crate::store::error::Result;
use crate::store::sql_types::Json;

define_handle!(Store::verdicts -> Verdicts);

impl Verdicts<'_> {
    /// Returns the verdicts on this session's permission prompts, and marks them as taken.
    pub(crate) async fn take_pending(self) -> Result<Vec<Verdict>> {
        const IS_PENDING: &str = "session = ? AND kind = 'permission' AND answer IS NOT NULL AND NOT taken";
        let query = format!("SELECT EXISTS (SELECT 1 FROM prompts WHERE {IS_PENDING})");
        if !self.store.read(move |tx| tx.query_value(&query, [tx.process_id])).await? {
            return Ok(Vec::new());
        }
        let update = format!("UPDATE prompts SET taken = TRUE WHERE {IS_PENDING} RETURNING code, answer");
        let map_row = |row: &Row| Ok(Verdict { request_id: row.get(0)?, behavior: row.get::<_, Json<_>>(1)?.0 });
        self.store.write(move |tx| tx.query_rows(&update, [tx.process_id], map_row)).await
    }
}
