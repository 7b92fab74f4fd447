//! The web chat's HTTP interface. `cargo xtask e2e` tests the page in a browser.

mod access;
pub mod browsers;
mod chat;
mod client;

use crate::support::{Session, TestEnv, find_free_port};
use client::Browser;

struct WebFixture {
    env: TestEnv,
    port: u16,
}

impl WebFixture {
    fn new() -> Self {
        let (mut env, port) = (TestEnv::new(env!("CARGO_BIN_EXE_sluice-web"), "web"), find_free_port());
        env.flags = vec!["--listen-port".into(), port.to_string()];
        Self { env, port }
    }

    async fn start_session(&self) -> Session {
        let session = self.env.build_session().start().await;
        self.env.wait_for_status("Receiving as").await;
        session
    }

    async fn create_login_code(&self) -> String {
        let output = self.env.run(&["open"]).await;
        output
            .lines()
            .next()
            .unwrap()
            .strip_prefix(&format!("http://127.0.0.1:{}/#login=", self.port))
            .unwrap()
            .to_owned()
    }

    /// Returns a paired browser and its sender ID.
    async fn log_in(&self) -> (Browser, String) {
        let mut browser = Browser::new(self.port);
        let session = browser.open_session(Some(&self.create_login_code().await)).await;
        (browser, session["sender_id"].as_str().unwrap().to_owned())
    }
}
