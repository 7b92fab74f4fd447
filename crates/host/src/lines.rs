//! Reads lines of any length from a pipe in bounded memory.

use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::Poll;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncRead, ReadBuf};

const READ_BYTES: usize = 16 << 10;

/// It holds no buffer while it waits, because the host reads two mostly idle pipes for each live agent.
pub struct LineReader<R> {
    reader: R,
    /// The result of the last read, of which `consumed_count` bytes are processed.
    chunk: Vec<u8>,
    consumed_count: usize,
    max_bytes: usize,
    line: Line,
}

#[derive(Default)]
pub struct Line {
    /// The first `max_bytes` bytes, without the line feed.
    pub prefix: Vec<u8>,
    length: usize,
    /// False if the pipe closed before a line feed.
    pub is_terminated: bool,
}

impl Line {
    /// Fails if the line was truncated or is not UTF-8.
    pub fn to_str(&self) -> Result<&str> {
        let Self { prefix, length, .. } = self;
        ensure!(*length == prefix.len(), "the line has {length} bytes; the limit is {}", prefix.len());
        str::from_utf8(prefix).context("the line is not UTF-8")
    }
}

impl<R: AsyncRead + Unpin> LineReader<R> {
    pub fn new(reader: R, max_bytes: usize) -> Self {
        Self { reader, chunk: Vec::new(), consumed_count: 0, max_bytes, line: Line::default() }
    }

    /// Returns `None` after end of file or a read error. Cancel safe.
    pub async fn read_line(&mut self) -> Option<Line> {
        while !self.line.is_terminated {
            if self.consumed_count == self.chunk.len() {
                (self.chunk, self.consumed_count) = (Vec::new(), 0);
                self.chunk = poll_fn(|context| poll_chunk(Pin::new(&mut self.reader), context)).await;
            }
            let bytes @ [_, ..] = &self.chunk[self.consumed_count..] else { break };
            let line_feed_index = memchr::memchr(b'\n', bytes);
            let length = line_feed_index.unwrap_or(bytes.len());
            self.line.prefix.extend_from_slice(&bytes[..length.min(self.max_bytes - self.line.prefix.len())]);
            self.line.length += length;
            self.line.is_terminated = line_feed_index.is_some();
            self.consumed_count += length + usize::from(self.line.is_terminated);
        }
        Some(std::mem::take(&mut self.line)).filter(|line| line.is_terminated || line.length > 0)
    }
}

/// The chunk is empty after end of file or a read error.
fn poll_chunk(reader: Pin<&mut impl AsyncRead>, context: &mut std::task::Context<'_>) -> Poll<Vec<u8>> {
    let mut bytes = [MaybeUninit::uninit(); READ_BYTES];
    let mut buffer = ReadBuf::uninit(&mut bytes);
    reader.poll_read(context, &mut buffer).map(|result| result.map(|()| buffer.filled().to_vec()).unwrap_or_default())
}
