//! The page's embedded files.

use axum::http::{StatusCode, Uri, header};
use axum::response::IntoResponse;
use include_dir::{Dir, include_dir};

use crate::http::error::{HttpError, HttpResult};

static ASSETS: Dir = include_dir!("$CARGO_MANIFEST_DIR/assets");
const MEDIA_TYPES: [(&str, &str); 4] = [
    (".html", "text/html; charset=utf-8"),
    (".css", "text/css; charset=utf-8"),
    (".js", "text/javascript; charset=utf-8"),
    (".svg", "image/svg+xml"),
];

pub async fn get_asset(uri: Uri) -> HttpResult<impl IntoResponse> {
    let name = if uri.path() == "/" { "index.html" } else { uri.path().trim_start_matches('/') };
    let media_type = MEDIA_TYPES.into_iter().find(|(extension, _)| name.ends_with(extension));
    match ASSETS.get_file(name).zip(media_type) {
        Some((file, (_, media_type))) => Ok(([(header::CONTENT_TYPE, media_type)], file.contents())),
        None => Err(HttpError::new(StatusCode::NOT_FOUND, "Not found")),
    }
}
