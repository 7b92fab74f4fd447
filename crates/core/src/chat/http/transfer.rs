//! Connects uploads and downloads to HTTP bodies.

use futures_util::TryStreamExt;
use reqwest::multipart::Part;
use reqwest::{Body, Response};
use tokio_util::io::ReaderStream;

use crate::chat::model::error::AdapterError;
use crate::chat::transfer::download::Download;
use crate::chat::transfer::upload::Upload;

pub fn make_upload_body(upload: &Upload) -> Result<Body, AdapterError> {
    Ok(Body::wrap_stream(ReaderStream::with_capacity(upload.open_reader()?, 256 << 10)))
}

pub fn make_upload_part(upload: &Upload) -> Result<Part, AdapterError> {
    Ok(Part::stream_with_length(make_upload_body(upload)?, upload.size).file_name(upload.name.clone()))
}

/// Streams the body of a successful `response` into `download`.
pub async fn save_response(response: Response, download: &mut Download) -> Result<(), AdapterError> {
    download.save(response.content_length(), response.bytes_stream().map_err(AdapterError::from)).await
}
