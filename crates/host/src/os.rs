//! Code that differs between operating systems.

pub use imp::*;

#[cfg(unix)]
mod imp {
    use std::fs::{DirBuilder, File};
    use std::io;
    use std::os::unix::fs::DirBuilderExt;
    use std::path::Path;

    use process_wrap::tokio::{ChildWrapper, CommandWrapper, ProcessGroup};
    use rustix::process::Signal;
    use tokio::signal::unix::{SignalKind, signal};

    pub const MANAGED_SETTINGS_PATH: &str = "/etc/sluice/managed-settings.json";

    pub fn create_group_wrapper() -> impl CommandWrapper {
        ProcessGroup::leader()
    }

    pub fn request_termination(group: &dyn ChildWrapper) {
        let _ = group.signal(Signal::TERM.as_raw());
    }

    pub fn create_private_directory(path: &Path) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)
    }

    /// Makes a rename in the directory durable.
    pub fn sync_directory(path: &Path) -> io::Result<()> {
        File::open(path)?.sync_all()
    }

    /// Installs the handlers immediately. The future resolves on SIGINT, SIGTERM or SIGHUP.
    pub fn listen_for_shutdown_signal() -> io::Result<impl Future<Output = ()>> {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut hangup = signal(SignalKind::hangup())?;
        Ok(async move {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
                _ = hangup.recv() => {}
            }
        })
    }
}

#[cfg(windows)]
mod imp {
    use process_wrap::tokio::{ChildWrapper, CommandWrapper, JobObject};

    pub const MANAGED_SETTINGS_PATH: &str = r"C:\Program Files\sluice\managed-settings.json";

    pub fn create_group_wrapper() -> impl CommandWrapper {
        JobObject
    }

    /// The directory inherits the access rules of the user's profile.
    pub fn create_private_directory(path: &std::path::Path) -> std::io::Result<()> {
        std::fs::create_dir_all(path)
    }

    /// Windows cannot sync a directory.
    pub fn sync_directory(_: &std::path::Path) -> std::io::Result<()> {
        Ok(())
    }

    /// Windows has no equivalent of SIGTERM for a job object.
    pub fn request_termination(_: &dyn ChildWrapper) {}

    pub fn listen_for_shutdown_signal() -> std::io::Result<impl Future<Output = ()>> {
        let mut interrupt = tokio::signal::windows::ctrl_c()?;
        Ok(async move {
            interrupt.recv().await;
        })
    }
}
