//! Writes to stdout. The caller writes what it can without blocking, and a thread writes the remainder, so that a
//! stalled host blocks no other task.

use std::io::{self, Write};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use sluice_types::text::sanitize_line;
use tokio::sync::oneshot;

use crate::sys::os;

#[derive(Clone)]
pub(super) struct Output {
    pending_writes: mpsc::Sender<PendingWrite>,
    /// While the thread has pending writes, a direct write would reorder the frames.
    pending_count: Arc<Mutex<usize>>,
    is_tracing: bool,
}

struct PendingWrite {
    frames: Vec<u8>,
    offset: usize,
    completion: oneshot::Sender<()>,
}

impl Output {
    /// Returns the output and the function for its thread, which returns `true` when stdout is closed.
    pub fn new(is_tracing: bool) -> (Self, impl FnOnce() -> bool + Send) {
        let ((pending_writes, receiver), pending_count) = (mpsc::channel(), Arc::new(Mutex::new(0)));
        (Self { pending_writes, pending_count: pending_count.clone(), is_tracing }, move || {
            let mut stdout = io::stdout().lock();
            for PendingWrite { frames, offset, completion } in receiver {
                if is_tracing {
                    log_frames("-->", &frames);
                }
                if stdout.write_all(&frames[offset..]).and_then(|()| stdout.flush()).is_err() {
                    break;
                }
                *pending_count.lock() -= 1;
                let _ = completion.send(());
            }
            true
        })
    }

    /// Enqueues complete `frames` immediately. The future resolves when they are written.
    pub fn write_frames(&self, frames: Vec<u8>) -> impl Future<Output = io::Result<()>> + use<> {
        let (mut pending_count, (completion, completed)) = (self.pending_count.lock(), oneshot::channel());
        // Only the thread traces frames, because stderr can also block.
        let written_length = (*pending_count == 0 && !self.is_tracing).then(|| os::try_write_stdout(&frames));
        if written_length == Some(frames.len()) {
            let _ = completion.send(());
        } else {
            *pending_count += 1;
            let _ = self.pending_writes.send(PendingWrite { frames, offset: written_length.unwrap_or(0), completion });
        }
        async { completed.await.map_err(|_| io::ErrorKind::BrokenPipe.into()) }
    }
}

pub(super) fn log_frames(direction: &str, frames: &[u8]) {
    for frame in String::from_utf8_lossy(frames).lines() {
        let _ = io::stderr().write_all(format!("{direction} {}\n", sanitize_line(frame, usize::MAX)).as_bytes());
    }
}
