//! Blocks a process inside a write transaction, by preloading `transaction.c` into the binary.

use std::fs;

use super::session::Session;
use super::test_env::TestEnv;
use super::wait::wait_until;

const DIRECTORY_NAME: &str = "transaction";

impl TestEnv {
    /// Applies to every process that is started afterwards.
    pub fn install_transaction_blocker(&mut self) {
        self.preload_library(include_str!("transaction.c"));
        self.set_env("TEST_TRANSACTION", self.ensure_directory(DIRECTORY_NAME).display());
    }

    /// Makes `session` block after `write_count` more writes to the write-ahead log. The future resolves once it has.
    pub fn block_in_transaction(&self, session: &Session, write_count: usize) -> impl Future<Output = ()> + use<> {
        let trigger_path = self.ensure_directory(DIRECTORY_NAME).join(session.pid.to_string());
        let staged_path = trigger_path.with_extension("staged");
        fs::write(&staged_path, vec![0; write_count]).unwrap();
        fs::rename(staged_path, &trigger_path).unwrap();
        wait_until("a write transaction", async move || !trigger_path.exists())
    }

    pub fn unblock_transactions(&self) {
        fs::write(self.ensure_directory(DIRECTORY_NAME).join("continue"), "").unwrap();
    }
}
