//! An HTTP client that behaves like the page.

use reqwest::multipart::{Form, Part};
use reqwest::{Client, RequestBuilder, Response};
use serde_json::{Value, json};

use crate::support::run_with_timeout;

pub struct Browser {
    pub origin: String,
    pub cookie: String,
    client: Client,
}

pub fn generate_key() -> String {
    format!("{:016x}", fastrand::u64(..))
}

impl Browser {
    pub fn new(port: u16) -> Self {
        Self {
            origin: format!("http://127.0.0.1:{port}"),
            cookie: String::new(),
            client: crate::support::create_http_client(),
        }
    }

    pub fn get(&self, path: &str) -> RequestBuilder {
        self.client.get(format!("{}/{path}", self.origin)).header("Cookie", &self.cookie)
    }

    pub fn post_without_origin(&self, path: &str) -> RequestBuilder {
        self.client.post(format!("{}/api/{path}", self.origin)).header("Cookie", &self.cookie)
    }

    pub fn post(&self, path: &str) -> RequestBuilder {
        self.post_without_origin(path).header("Origin", &self.origin)
    }

    /// Keeps the cookie, if the response sets one.
    pub async fn open_session(&mut self, login_code: Option<&str>) -> Value {
        let response = expect_status(200, self.post("session").json(&json!({ "login_code": login_code }))).await;
        if let Some(cookie) = response.headers().get("set-cookie") {
            self.cookie = cookie.to_str().unwrap().split(';').next().unwrap().to_owned();
        }
        response.json().await.unwrap()
    }

    pub fn build_message(&self, key: &str, conversation: &str, text: &str, files: &[(&str, &[u8])]) -> RequestBuilder {
        let draft = json!({ "key": key, "conversation": conversation, "text": text });
        let add_file = |form: Form, (name, content): &(&str, &[u8])| {
            form.part("file", Part::bytes(content.to_vec()).file_name(name.to_string()))
        };
        self.post("messages").multipart(files.iter().fold(Form::new().text("message", draft.to_string()), add_file))
    }

    pub fn build_draft(&self, draft_json: String) -> RequestBuilder {
        self.post("messages").multipart(Form::new().text("message", draft_json))
    }

    pub async fn send_message(&self, conversation: &str, text: &str) -> Value {
        expect_json(self.build_message(&generate_key(), conversation, text, &[])).await
    }

    pub async fn subscribe(&self, revision: i64) -> ChangeStream {
        ChangeStream {
            response: expect_status(200, self.get(&format!("api/changes?after={revision}"))).await,
            buffer: Vec::new(),
        }
    }
}

pub async fn expect_status(expected: u16, request: RequestBuilder) -> Response {
    let response = run_with_timeout("a response", request.send()).await.unwrap();
    let status = response.status();
    assert!(status == expected, "expected {expected}, got {status}: {}", response.text().await.unwrap());
    response
}

pub async fn expect_json(request: RequestBuilder) -> Value {
    expect_status(200, request).await.json().await.unwrap()
}

pub struct ChangeStream {
    response: Response,
    buffer: Vec<u8>,
}

impl ChangeStream {
    /// Returns the next changed messages that the bot wrote, or `None` at the end of the stream.
    pub async fn receive_bot_messages(&mut self) -> Option<Vec<Value>> {
        loop {
            while let Some(end) = self.buffer.iter().position(|&byte| byte == b'\n') {
                let line: Vec<u8> = self.buffer.drain(..=end).collect();
                let mut messages: Vec<Value> =
                    line.strip_prefix(b"data:").map_or(Vec::new(), |data| serde_json::from_slice(data).unwrap());
                messages.retain(|message| message["client_key"].is_null());
                if !messages.is_empty() {
                    return Some(messages);
                }
            }
            self.buffer.extend(run_with_timeout("a change", self.response.chunk()).await.ok()??);
        }
    }
}

/// Lays out `rows` as the code block that the other platforms show for a table.
fn format_table(mut rows: Vec<Vec<String>>) -> String {
    let get_width = |column| rows.iter().filter_map(|row| row.get(column)).map(String::len).max().unwrap();
    let widths: Vec<usize> = (0..rows[0].len()).map(get_width).collect();
    for (cell, &width) in rows.iter_mut().flat_map(|row| row.iter_mut().zip(&widths)) {
        *cell = format!("{cell:width$}");
    }
    let mut lines: Vec<_> = rows.iter().map(|row| row.join(" | ").trim_end().to_owned()).collect();
    lines.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect::<Vec<_>>().join("-+-"));
    lines.join("\n")
}

/// Returns the text that the page displays for a tree of text nodes, and appends its styled parts to `styles`.
pub fn flatten_text(nodes: &Value, styles: &mut Vec<(&'static str, String)>) -> String {
    let (mut text, mut nodes) = (String::new(), nodes.as_array().unwrap().iter().peekable());
    while let Some(node) = nodes.next() {
        let Some(style) = node["style"].as_str() else {
            text += node.as_str().unwrap();
            continue;
        };
        let content = match style {
            "block" => node["code"].as_str().unwrap().to_owned(),
            "table" => format_table(serde_json::from_value(node["rows"].clone()).unwrap()),
            _ => flatten_text(&node["children"], styles),
        };
        text += &content;
        let is_block = ["block", "table", "quote", "heading"].contains(&style);
        text.extend((is_block && nodes.peek().is_some()).then_some('\n'));
        let style = if style == "table" { "block" } else { style };
        let known_styles = ["bold", "italic", "strike", "code", "block", "quote", "link"];
        styles.extend(known_styles.into_iter().find(|known| *known == style).map(|style| (style, content)));
    }
    text
}
