//! Runs a command in a pseudo-terminal and types input into it.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, tcgetattr};
use tokio::process::Child;

use super::test_env::TestEnv;
use super::wait::{run_with_timeout, wait_for_value, wait_until};

pub struct Terminal {
    child: Child,
    master: File,
    screen: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
    /// The offset in `screen` after the last match of `wait_for_text`.
    search_offset: usize,
}

impl TestEnv {
    pub fn spawn_in_terminal(&self, args: &[&str]) -> Terminal {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        let slave = ioctl_tiocgptpeer(&master, flags).unwrap();
        let clone_slave = || slave.try_clone().unwrap();
        let mut command = self.build_command();
        command.args(args).env("TERM", "xterm").env_remove("SLUICE_LOG");
        let child = command.stdin(clone_slave()).stdout(clone_slave()).stderr(clone_slave()).spawn().unwrap();
        let screen = Arc::<Mutex<Vec<u8>>>::default();
        let (mut output, buffer) = (master.try_clone().unwrap(), screen.clone());
        let reader = std::thread::spawn(move || {
            let mut chunk = [0; 4096];
            while let Ok(length @ 1..) = output.read(&mut chunk) {
                buffer.lock().unwrap().extend(&chunk[..length]);
            }
        });
        Terminal { child, master, screen, reader, search_offset: 0 }
    }
}

impl Terminal {
    /// Returns all output, including escape sequences.
    pub fn read_screen(&self) -> String {
        String::from_utf8_lossy(&self.screen.lock().unwrap()).into_owned()
    }

    /// Waits until `text` appears after the previous match.
    pub async fn wait_for_text(&mut self, text: &str) {
        let find = async || self.read_screen().get(self.search_offset..)?.find(text);
        self.search_offset += wait_for_value(&format!("the terminal to show {text:?}"), find).await + text.len();
    }

    pub async fn answer_prompt(&mut self, prompt: &str, line: &str) {
        self.wait_for_text(prompt).await;
        writeln!(self.master, "{line}").unwrap();
    }

    /// Waits until `prompt` appears and echo is disabled, then types `line`.
    pub async fn answer_hidden_prompt(&mut self, prompt: &str, line: &str) {
        self.wait_for_text(prompt).await;
        let is_echo_disabled = async || !tcgetattr(&self.master).unwrap().local_modes.contains(LocalModes::ECHO);
        wait_until("the echo to be off", is_echo_disabled).await;
        writeln!(self.master, "{line}").unwrap();
    }

    pub fn interrupt(&self) {
        kill_process(Pid::from_raw(self.child.id().unwrap().cast_signed()).unwrap(), Signal::INT).unwrap();
    }

    /// Asserts that the command exits with `expected_code`, and returns its output.
    pub async fn wait_for_exit_code(mut self, expected_code: i32) -> String {
        let status = run_with_timeout("the command to exit", self.child.wait()).await.unwrap();
        wait_until("the last output", async || self.reader.is_finished()).await;
        assert_eq!(status.code(), Some(expected_code));
        self.read_screen()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The terminal showed:\n{}", self.read_screen().replace('\x1b', "␛"));
        }
    }
}
