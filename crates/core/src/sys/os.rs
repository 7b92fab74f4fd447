//! Platform-specific operating system calls.

use std::fs::{DirBuilder, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

pub use imp::*;

/// Creates a directory, and its parents, that only this user can access.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    set_private_dir_mode(DirBuilder::new().recursive(true)).create(path)?;
    make_private(path);
    Ok(())
}

/// Options for read-write access. Only this user can read a file that is created with them.
pub fn private_file_options() -> OpenOptions {
    let mut options = OpenOptions::new();
    set_private_file_mode(options.read(true).write(true));
    options
}

pub struct ProcessInfo {
    pub pid: u32,
    pub command: Vec<String>,
    pub program: Option<PathBuf>,
    pub parent: Option<u32>,
}

pub fn get_process_info(pid: u32) -> Option<ProcessInfo> {
    let refresh_kind = ProcessRefreshKind::nothing().with_cmd(UpdateKind::Always).with_exe(UpdateKind::Always);
    load_process(pid, refresh_kind)?.process(Pid::from_u32(pid)).map(|process| ProcessInfo {
        pid,
        command: process.cmd().iter().map(|argument| argument.to_string_lossy().into_owned()).collect(),
        program: process.exe().map(Path::to_owned),
        parent: process.parent().map(Pid::as_u32),
    })
}

fn load_process(pid: u32, refresh_kind: ProcessRefreshKind) -> Option<System> {
    let (mut system, pids) = (System::new().ok()?, [Pid::from_u32(pid)]);
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&pids), false, refresh_kind.without_tasks());
    Some(system)
}

/// Whether the process is stopped by a signal, such as Ctrl-Z.
pub fn is_process_suspended(pid: u32) -> bool {
    cfg_select! {
        // Routing calls this for each batch of events, and sysinfo would also read the system's statistics.
        target_os = "linux" => {
            let stat = std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
            stat.rsplit(|&byte| byte == b')').next().is_some_and(|fields| fields.starts_with(b" T"))
        }
        _ => {
            let system = load_process(pid, ProcessRefreshKind::nothing());
            let status = system.and_then(|system| Some(system.process(Pid::from_u32(pid))?.status()));
            status == Some(sysinfo::ProcessStatus::Stop)
        }
    }
}

/// Writes without blocking, and returns the number of bytes written. Only Linux supports this on a blocking pipe.
pub fn try_write_stdout(bytes: &[u8]) -> usize {
    cfg_select! {
        target_os = "linux" => {
            let flags = rustix::io::ReadWriteFlags::NOWAIT;
            rustix::io::pwritev2(io::stdout(), &[io::IoSlice::new(bytes)], u64::MAX, flags).unwrap_or(0)
        }
        _ => {
            let _ = bytes;
            0
        }
    }
}

#[cfg(unix)]
mod imp {
    use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions};
    use std::io;
    use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
    use std::path::Path;

    use rustix::event::{PollFd, PollFlags, poll};
    use rustix::fs::FileType;
    use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setpgid, setrlimit};
    use tokio::signal::unix::{SignalKind, signal};

    pub(crate) fn set_private_dir_mode(builder: &mut DirBuilder) -> &mut DirBuilder {
        builder.mode(0o700)
    }

    pub(crate) fn set_private_file_mode(options: &mut OpenOptions) {
        options.mode(0o600);
    }

    /// Whether users other than the owner have any permission on the file.
    pub fn is_shared(metadata: &Metadata) -> bool {
        metadata.mode() & 0o077 != 0
    }

    /// Removes other users' permissions if possible. A sticky directory, such as `/tmp`, is shared intentionally.
    pub fn make_private(path: &Path) {
        if let Ok(metadata) = fs::metadata(path)
            && is_shared(&metadata)
            && metadata.mode() & 0o1000 == 0
        {
            let _ = fs::set_permissions(path, Permissions::from_mode(metadata.mode() & 0o700));
        }
    }

    /// Distinguishes a file from a later one at the same path.
    pub fn get_file_id(metadata: &Metadata) -> u64 {
        metadata.ino()
    }

    /// Formats an absolute path for Claude Code's permission rules.
    pub fn to_posix_path(path: &Path) -> String {
        path.to_string_lossy().into_owned()
    }

    /// Makes the entries of a directory durable.
    pub fn sync_dir(path: &Path) -> io::Result<()> {
        File::open(path)?.sync_all()
    }

    /// Whether stdin can be connected to a host: it is neither a terminal nor `/dev/null`.
    pub fn can_stdin_be_host() -> bool {
        rustix::fs::fstat(io::stdin())
            .is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) != FileType::CharacterDevice)
    }

    /// The stdio threads use blocking I/O, and the host may have set non-blocking mode.
    pub fn make_stdio_blocking() {
        let _ = rustix::io::ioctl_fionbio(io::stdin(), false);
        let _ = rustix::io::ioctl_fionbio(io::stdout(), false);
    }

    /// Blocks until the read end of stdout is closed. Returns false if that cannot be detected.
    pub fn wait_for_stdout_hangup() -> bool {
        let stdout = io::stdout();
        let mut descriptors = [PollFd::new(&stdout, PollFlags::empty())];
        rustix::io::retry_on_intr(|| poll(&mut descriptors, None)).is_ok()
            && descriptors[0].revents().intersects(PollFlags::HUP | PollFlags::ERR)
    }

    /// Installs the signal handlers immediately. The future resolves at SIGINT, SIGTERM or SIGHUP.
    pub fn listen_for_stop_signal() -> io::Result<impl Future<Output = ()>> {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut hangup = signal(SignalKind::hangup())?;
        // A write past `ulimit -f` then returns an error instead of terminating the process.
        drop(signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?);
        Ok(async move {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
                _ = hangup.recv() => {}
            }
        })
    }

    /// Moves this process to a process group of its own, so that the terminal's Ctrl-Z stops only its host.
    pub fn leave_process_group() {
        let _ = setpgid(None, None);
    }

    /// Sends SIGCONT.
    pub fn resume_process(pid: u32) {
        if let Some(pid) = pid.try_into().ok().and_then(Pid::from_raw) {
            let _ = kill_process(pid, Signal::CONT);
        }
    }

    /// Raises the limit on open files toward `requested`. Returns the new limit, capped at `requested`.
    pub fn raise_open_file_limit(requested: u64) -> u64 {
        let limit = getrlimit(Resource::Nofile);
        if limit.current.is_some_and(|current| current < requested) {
            let current = Some(limit.maximum.map_or(requested, |maximum| maximum.min(requested)));
            let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
        }
        getrlimit(Resource::Nofile).current.map_or(requested, |current| current.min(requested))
    }
}

/// On Windows, files under the user's profile inherit an ACL that excludes other users.
#[cfg(windows)]
mod imp {
    use std::fs::{DirBuilder, Metadata, OpenOptions};
    use std::io::{self, IsTerminal};
    use std::os::windows::fs::MetadataExt;
    use std::path::Path;

    pub(crate) fn set_private_dir_mode(builder: &mut DirBuilder) -> &mut DirBuilder {
        builder
    }

    pub(crate) fn set_private_file_mode(_: &mut OpenOptions) {}

    pub fn is_shared(_: &Metadata) -> bool {
        false
    }

    pub fn make_private(_: &Path) {}

    pub fn get_file_id(metadata: &Metadata) -> u64 {
        metadata.creation_time()
    }

    pub fn to_posix_path(path: &Path) -> String {
        let path = path.to_string_lossy().replace('\\', "/");
        path.split_once(':').map_or(path.clone(), |(drive, rest)| format!("/{}{rest}", drive.to_lowercase()))
    }

    pub fn sync_dir(_: &Path) -> io::Result<()> {
        Ok(())
    }

    pub fn can_stdin_be_host() -> bool {
        !io::stdin().is_terminal()
    }

    pub fn make_stdio_blocking() {}

    pub fn leave_process_group() {}

    pub fn resume_process(_: u32) {}

    pub fn wait_for_stdout_hangup() -> bool {
        false
    }

    pub fn listen_for_stop_signal() -> io::Result<impl Future<Output = ()>> {
        let mut interrupt = tokio::signal::windows::ctrl_c()?;
        let mut close = tokio::signal::windows::ctrl_close()?;
        Ok(async move {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = close.recv() => {}
            }
        })
    }

    pub fn raise_open_file_limit(requested: u64) -> u64 {
        requested
    }
}
