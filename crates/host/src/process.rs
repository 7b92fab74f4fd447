//! A child process and its descendants. A server or an agent often runs under a shell or a launcher.

use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use process_wrap::tokio::{ChildWrapper, CommandWrap, KillOnDrop};
use tokio::process::{ChildStdin, ChildStdout, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::{os, transcript};

/// How long a process has to exit after its stdin is closed, and again after SIGTERM.
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a pipe is read after its process has exited. A descendant may keep the pipe open.
pub const PIPE_DRAIN_TIMEOUT: Duration = Duration::from_millis(500);

/// Puts the Sluice servers that `command` starts on standby: their tools work, and their events stay queued.
pub fn disable_event_delivery(command: &mut Command) {
    command.env("SLUICE_CHANNEL", "off");
}

pub struct ProcessGroup {
    child: Box<dyn ChildWrapper>,
    stderr_task: JoinHandle<()>,
}

impl ProcessGroup {
    /// Starts `command` as the leader of a new group, and forwards its stderr with the prefix `name`.
    pub fn spawn(name: &str, command: Command) -> io::Result<(Self, ChildStdin, ChildStdout)> {
        let (mut group, stdout) = Self::spawn_with_stdin(name, command, Stdio::piped())?;
        let stdin = group.child.stdin().take().expect("stdin is piped");
        Ok((group, stdin, stdout))
    }

    pub fn spawn_with_stdin(name: &str, mut command: Command, stdin: Stdio) -> io::Result<(Self, ChildStdout)> {
        command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = CommandWrap::from(command).wrap(KillOnDrop).wrap(os::create_group_wrapper()).spawn()?;
        let (stdout, stderr) = child.stdout().take().zip(child.stderr().take()).expect("stdout and stderr are piped");
        let stderr_task = tokio::spawn(transcript::forward_stderr(name.into(), stderr));
        Ok((Self { child, stderr_task }, stdout))
    }

    /// Does not wait for descendants, which the leader may have left running on purpose.
    pub async fn wait_for_leader(&mut self) -> io::Result<ExitStatus> {
        self.child.inner_mut().wait().await
    }

    /// Sends SIGTERM to the group, then SIGKILL after at most [`EXIT_TIMEOUT`]. Returns the leader's exit status.
    pub async fn terminate(mut self) -> io::Result<ExitStatus> {
        os::request_termination(&*self.child);
        // A shell exits immediately. End of file on stderr shows that its children have exited too.
        let leader_exit = self.child.inner_mut().wait();
        let _ = timeout(EXIT_TIMEOUT, async { tokio::join!(leader_exit, &mut self.stderr_task) }).await;
        let _ = self.child.start_kill();
        // The leader may have moved to another group.
        let _ = self.child.inner_mut().start_kill();
        self.wait_for_leader().await
    }
}
