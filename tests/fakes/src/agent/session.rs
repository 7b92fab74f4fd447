//! A scripted agent's pipes and its session, which is stored in `HOME`.

use std::fs::{self, File};
use std::io::{BufRead, Write};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use serde_json::Value;

pub const MODELS: [&str; 2] = ["small", "large"];
pub const COMMANDS: [&str; 4] = ["compact", "review", "config", "telegram:access"];
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct Session {
    pub id: String,
    pub model: String,
    pub mode: String,
    pub system_prompt: String,
    input: Receiver<Value>,
    output: File,
}

pub fn get_home_path(name: &str) -> PathBuf {
    std::env::home_dir().unwrap().join(name)
}

pub fn get_text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

impl Session {
    /// The session starts in a mode that asks for nothing, as some real agents do.
    pub fn connect() -> Self {
        let (sender, input) = mpsc::channel();
        std::thread::spawn(move || {
            for line in std::io::stdin().lock().lines().map_while(Result::ok) {
                let _ = sender.send(line.parse::<Value>().unwrap());
            }
        });
        let output = File::options().write(true).open("/dev/fd/3").unwrap();
        Self {
            id: String::new(),
            model: MODELS[0].into(),
            mode: "auto".into(),
            system_prompt: String::new(),
            input,
            output,
        }
    }

    pub fn send_frame(&mut self, frame: Value) {
        let _ = self.output.write_all(format!("{frame}\n").as_bytes());
    }

    /// Returns `None` after a short wait. Exits at the end of input.
    pub fn poll_frame(&self) -> Option<Value> {
        match self.input.recv_timeout(POLL_INTERVAL) {
            Err(RecvTimeoutError::Disconnected) => std::process::exit(0),
            result => result.ok(),
        }
    }

    fn get_history_path(&self) -> PathBuf {
        get_home_path("agent-sessions").join(&self.id)
    }

    /// Returns `None` if the session is not stored.
    pub fn read_history(&self) -> Option<Vec<String>> {
        serde_json::from_slice(&fs::read(self.get_history_path()).ok()?).ok()
    }

    pub fn write_history(&self, history: &[String]) {
        fs::create_dir_all(get_home_path("agent-sessions")).unwrap();
        // The agent may be killed at any time.
        let temporary_path = get_home_path(&format!("agent-history-{}", std::process::id()));
        fs::write(&temporary_path, serde_json::to_vec(history).unwrap()).unwrap();
        fs::rename(temporary_path, self.get_history_path()).unwrap();
    }
}
