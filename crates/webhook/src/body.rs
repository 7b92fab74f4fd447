//! Reads and decompresses a request body within limits on size, time and memory.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::{HeaderMap, StatusCode, header};
use bytes::Bytes;
use flate2::read::MultiGzDecoder;
use http_body_util::BodyExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::rejection::Rejection;

/// 25 MiB, the largest interpretation of GitHub's 25 MB limit.
pub const MAX_BODY_BYTES: usize = 25 << 20;
/// A body up to this size needs no memory permit, so large bodies never delay it.
pub const SMALL_BODY_BYTES: usize = 64 << 10;
/// The files of a body up to this size are deferred, so its translation does not block.
const INLINE_BODY_BYTES: usize = 16 << 10;
/// The longest wait for body data or for memory capacity.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
const TOTAL_BODY_TIMEOUT: Duration = Duration::from_secs(120);

/// Limits the total size of the large bodies in memory.
pub struct MemoryLimiter(Arc<Semaphore>);

pub type MemoryPermit = Option<OwnedSemaphorePermit>;

#[derive(Default)]
pub struct BufferedBody {
    pub bytes: Vec<u8>,
    pub permit: MemoryPermit,
}

impl MemoryLimiter {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(2 * MAX_BODY_BYTES)))
    }

    /// Waits for capacity, in arrival order.
    pub async fn read_body(&self, body: Body) -> Result<BufferedBody, Rejection> {
        timeout(TOTAL_BODY_TIMEOUT, self.read_frames(body)).await.map_err(|_| make_timeout_rejection())?
    }

    async fn read_frames(&self, mut body: Body) -> Result<BufferedBody, Rejection> {
        let (declared_length, mut buffer) = (get_declared_length(&body), BufferedBody::default());
        let total = declared_length.unwrap_or(MAX_BODY_BYTES);
        self.reserve_memory(&mut buffer, declared_length.unwrap_or(0), total).await?;
        while let Some(data) = read_next_chunk(&mut body).await? {
            let length = buffer.bytes.len() + data.len();
            self.reserve_memory(&mut buffer, length, total).await?;
            buffer.bytes.extend_from_slice(&data);
        }
        Ok(buffer)
    }

    /// Acquires the permit for all `total` bytes at once, so that partly read bodies can't deadlock.
    async fn reserve_memory(&self, buffer: &mut BufferedBody, length: usize, total: usize) -> Result<(), Rejection> {
        check_length(length)?;
        if length > SMALL_BODY_BYTES && buffer.permit.is_none() {
            buffer.permit = Some(self.acquire_permit(total).await?);
        }
        buffer.bytes.reserve(length.saturating_sub(buffer.bytes.len()));
        Ok(())
    }

    async fn acquire_permit(&self, length: usize) -> Result<OwnedSemaphorePermit, Rejection> {
        let permit = timeout(READ_TIMEOUT, self.0.clone().acquire_many_owned(length as u32)).await;
        permit.ok().and_then(Result::ok).ok_or_else(make_capacity_rejection)
    }

    /// Fails instead of waiting for capacity. Only received bytes use capacity, so a declared length reserves none.
    pub async fn try_read_body(&self, mut body: Body) -> Result<BufferedBody, Rejection> {
        check_length(get_declared_length(&body).unwrap_or(0))?;
        let mut buffer = BufferedBody::default();
        let read_frames = async {
            while let Some(data) = read_next_chunk(&mut body).await? {
                let length = buffer.bytes.len() + data.len();
                check_length(length)?;
                if length > SMALL_BODY_BYTES {
                    let extra_permit = self.0.clone().try_acquire_many_owned(data.len() as u32);
                    let extra_permit = extra_permit.map_err(|_| make_capacity_rejection())?;
                    match &mut buffer.permit {
                        Some(permit) => permit.merge(extra_permit),
                        None => buffer.permit = Some(extra_permit),
                    }
                }
                buffer.bytes.extend_from_slice(&data);
            }
            Ok(())
        };
        timeout(READ_TIMEOUT, read_frames).await.map_err(|_| make_timeout_rejection())??;
        Ok(buffer)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ContentEncoding {
    Identity,
    Gzip,
}

impl ContentEncoding {
    pub fn from_headers(headers: &HeaderMap) -> Result<Self, Rejection> {
        let values = headers.get_all(header::CONTENT_ENCODING).iter().map(|value| value.to_str().unwrap_or("unknown"));
        let mut codings = (values.flat_map(|value| value.split(',')).map(str::trim))
            .filter(|coding| !coding.is_empty() && !coding.eq_ignore_ascii_case("identity"));
        match (codings.next().map(str::to_ascii_lowercase).as_deref(), codings.next()) {
            (None, _) => Ok(Self::Identity),
            (Some("gzip" | "x-gzip"), None) => Ok(Self::Gzip),
            _ => Err(Rejection::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "a compressed body must use gzip")),
        }
    }
}

/// Returns at most `max_length` bytes.
fn decompress_gzip(compressed: &[u8], max_length: usize) -> Result<Vec<u8>, Rejection> {
    let mut bytes = Vec::new();
    let result = MultiGzDecoder::new(compressed).take(max_length as u64).read_to_end(&mut bytes);
    result.map_err(|error| Rejection::bad_request("the body is not valid gzip").with_detail(error))?;
    Ok(bytes)
}

/// Processes large bodies on blocking threads, so that they don't delay other requests.
pub struct BodyProcessor {
    threads: Arc<Semaphore>,
    /// Separate from the limiter of the compressed body, whose permit is held meanwhile.
    decompressed_memory: MemoryLimiter,
}

impl BodyProcessor {
    /// Uses at most two threads, because the allocator keeps a heap for each thread.
    pub fn new() -> Self {
        Self { threads: Arc::new(Semaphore::new(2)), decompressed_memory: MemoryLimiter::new() }
    }

    pub async fn process_body<T: Send + 'static>(
        &self,
        bytes: Vec<u8>,
        process: impl FnOnce(Vec<u8>) -> Result<T, Rejection> + Send + 'static,
    ) -> Result<T, Rejection> {
        if bytes.len() <= SMALL_BODY_BYTES { process(bytes) } else { self.run_blocking(|| process(bytes)).await }
    }

    /// Only for an authenticated request.
    pub async fn decode_body(&self, body: BufferedBody, encoding: ContentEncoding) -> Result<BufferedBody, Rejection> {
        if encoding == ContentEncoding::Identity {
            return Ok(body);
        }
        if body.bytes.len() <= SMALL_BODY_BYTES {
            let bytes = decompress_gzip(&body.bytes, SMALL_BODY_BYTES + 1)?;
            if bytes.len() <= SMALL_BODY_BYTES {
                return Ok(BufferedBody { bytes, permit: None });
            }
        }
        let mut permit = self.decompressed_memory.acquire_permit(MAX_BODY_BYTES).await?;
        let bytes = self.run_blocking(move || decompress_gzip(&body.bytes, MAX_BODY_BYTES + 1)).await?;
        check_length(bytes.len())?;
        Ok(BufferedBody { permit: permit.split(bytes.len()), bytes })
    }

    async fn run_blocking<T: Send + 'static>(
        &self,
        process: impl FnOnce() -> Result<T, Rejection> + Send + 'static,
    ) -> Result<T, Rejection> {
        let permit = self.threads.clone().acquire_owned().await;
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            process()
        });
        task.await.map_err(|_| Rejection::shutting_down())?
    }
}

/// Runs `translate` on a blocking thread, unless `body_length` is so small that the transfer would take longer.
pub async fn run_by_size<T: Send + 'static>(
    body_length: usize,
    translate: impl FnOnce() -> Result<T, Rejection> + Send + 'static,
) -> Result<T, Rejection> {
    if body_length <= INLINE_BODY_BYTES {
        return translate();
    }
    tokio::task::spawn_blocking(translate).await.map_err(|_| Rejection::shutting_down())?
}

fn get_declared_length(body: &Body) -> Option<usize> {
    body.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX))
}

async fn read_next_chunk(body: &mut Body) -> Result<Option<Bytes>, Rejection> {
    if body.is_end_stream() {
        return Ok(None);
    }
    let frame = timeout(READ_TIMEOUT, body.frame()).await.map_err(|_| make_timeout_rejection())?;
    let frame = frame.transpose().map_err(|_| Rejection::bad_request("the body is incomplete"))?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

fn check_length(length: usize) -> Result<(), Rejection> {
    if length > MAX_BODY_BYTES {
        return Err(Rejection::new(StatusCode::PAYLOAD_TOO_LARGE, "the body exceeds 25 MB"));
    }
    Ok(())
}

fn make_capacity_rejection() -> Rejection {
    Rejection::unavailable("too many large bodies in progress")
}

fn make_timeout_rejection() -> Rejection {
    Rejection::new(StatusCode::REQUEST_TIMEOUT, "timed out reading the body")
}

#[cfg(test)]
mod tests {
    use flate2::Compression;
    use flate2::read::GzEncoder;
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    proptest! {
        #![proptest_config(crate::proptest_config::make_seeded_config())]

        #[test]
        fn decompress_gzip_is_bounded_and_rejects_truncated_or_corrupt_input(
            text in "[aé\n]{0,200}", max_length in 0..500usize, index: Index, mask in 1..=u8::MAX,
        ) {
            let mut compressed = Vec::new();
            GzEncoder::new(text.as_bytes(), Compression::fast()).read_to_end(&mut compressed).unwrap();
            prop_assert_eq!(decompress_gzip(&compressed, max_length).unwrap(), &text.as_bytes()[..max_length.min(text.len())]);
            let index = index.index(compressed.len());
            prop_assert!(decompress_gzip(&compressed[..index], MAX_BODY_BYTES).is_err());
            compressed[index] ^= mask;
            prop_assert!(decompress_gzip(&compressed, MAX_BODY_BYTES).ok().is_none_or(|bytes| bytes == text.as_bytes()));
        }
    }
}
