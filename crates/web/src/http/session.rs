//! Session cookies, login links and pairing.

use std::sync::Arc;

use axum::Json;
use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{AppendHeaders, IntoResponse};
use serde::Deserialize;
use serde_json::{Value, json};
use sluice_core::chat::{COMMANDS, ChatAddress, ChatScope, Message, SenderRole, Update, User, UserKind, allow_sender};
use sluice_core::model::time::Timestamp;

use crate::database::browsers::Browser;
use crate::http::app::App;
use crate::http::error::{HttpError, HttpResult};
use crate::model::MAX_FILE_BYTES;
use crate::settings::PROFILE;

/// The longest lifetime that browsers accept: 400 days.
const COOKIE_MAX_AGE_SECONDS: u32 = 400 * 24 * 60 * 60;

/// Proof that a request comes from a browser that is paired now.
pub struct PairedBrowser {
    pub user: User,
    pub role: SenderRole,
}

impl PairedBrowser {
    pub fn get_address(&self, conversation: &str) -> ChatAddress {
        ChatAddress { chat: self.user.id.clone(), thread: Some(conversation.to_owned()).filter(|id| !id.is_empty()) }
    }

    pub fn get_scope(&self) -> ChatScope {
        ChatScope::Direct(self.user.id.clone())
    }
}

impl FromRequestParts<Arc<App>> for PairedBrowser {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> HttpResult<Self> {
        match authenticate(app, &parts.headers).await? {
            Some((browser, Some(role))) => return Ok(Self { user: make_user(&browser, &parts.headers), role }),
            Some((browser, None)) if !parts.method.is_safe() => {
                report_unpaired_user(app, make_user(&browser, &parts.headers)).await?;
            }
            None if !parts.method.is_safe() => {
                let reason = "the sender is not paired, or the browser's session has ended";
                app.sink.submit(Update::ignored(None, None, reason)).await?;
            }
            _ => {}
        }
        Err(HttpError::new(StatusCode::UNAUTHORIZED, "This browser is not paired"))
    }
}

/// Browsers share cookies among the ports of a host, so each port has its own name.
fn get_cookie_name(app: &App) -> String {
    format!("sluice_session_{}", app.settings.address.port())
}

/// Returns the cookie's browser, with its role if it is paired. Applies a manual edit of `access.json`.
async fn authenticate(app: &App, headers: &HeaderMap) -> HttpResult<Option<(Browser, Option<SenderRole>)>> {
    let prefix = format!("{}=", get_cookie_name(app));
    let cookie_headers = headers.get_all(header::COOKIE).iter();
    let mut cookies = cookie_headers.flat_map(|value| value.as_bytes().split(|&byte| byte == b';'));
    let token = cookies.find_map(|cookie| str::from_utf8(cookie).ok()?.trim().strip_prefix(&prefix)).map(str::to_owned);
    let token = token.unwrap_or_default();
    let Some(browser) = app.database.find_browser(&token).await? else { return Ok(None) };
    let role = app.get_role(&browser.sender_id).await?;
    if role.is_some() != browser.was_paired {
        let result = app.database.sync_browsers().await;
        // While `access.json` is invalid, its last valid content still authorizes a sender.
        if role.is_none() {
            result?;
        }
        return Ok(app.database.find_browser(&token).await?.map(|browser| (browser, role)));
    }
    if browser.is_expired() {
        app.database.delete_browser(browser.sender_id).await?;
        return Ok(None);
    }
    Ok(Some((browser, role)))
}

/// The name helps the user to recognize the browser in `access`. It proves nothing.
fn make_user(browser: &Browser, headers: &HeaderMap) -> User {
    let user_agent = headers.get(header::USER_AGENT).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let find_name = |names: &[&'static str]| names.iter().copied().find(|name| user_agent.contains(name));
    let product = user_agent.split(['/', ' ']).next().filter(|product| !product.is_empty());
    let program = find_name(&["Firefox", "Chrome", "Safari"]).or(product).unwrap_or("browser");
    let name = match find_name(&["Android", "iPhone", "iPad", "Windows", "Mac", "Linux"]) {
        Some(system) => format!("{program} on {system}"),
        None => program.to_owned(),
    };
    User { id: browser.sender_id.clone(), name, kind: UserKind::Human }
}

#[derive(Deserialize)]
pub struct SessionRequest {
    login_code: Option<String>,
    /// Set when the page loads: the conversation whose newest messages the response includes. An unpaired browser then
    /// also requests a pairing code again.
    conversation: Option<String>,
}

/// Responds with a `Session`, and sets the cookie if the browser has no valid one.
pub async fn open_session(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    Json(request): Json<SessionRequest>,
) -> HttpResult<impl IntoResponse> {
    let mut known = authenticate(&app, &headers).await?;
    let is_login = match &request.login_code {
        Some(code) => app.database.redeem_login_code(code).await?,
        None => false,
    };
    if known.as_ref().is_none_or(|(_, role)| role.is_none()) && request.login_code.is_some() {
        if !is_login {
            let message = "This login link was used or has expired. Run `sluice-web open` for a new one.";
            return Err(HttpError::new(StatusCode::UNAUTHORIZED, message));
        }
        // A cookie from before the login may have been planted, so the login gets a new one.
        known = None;
    }
    let (browser, role, cookie) = match known {
        Some((browser, role)) => {
            if role.is_none() && request.conversation.is_some() {
                report_unpaired_user(&app, make_user(&browser, &headers)).await?;
            }
            (browser, role, None)
        }
        None => {
            let (browser, token) = app.database.create_browser().await?;
            let user = make_user(&browser, &headers);
            if is_login {
                pair_user(&app, user).await?
            } else {
                report_unpaired_user(&app, user).await?
            }
            let role = app.get_role(&browser.sender_id).await?;
            (browser, role, Some((header::SET_COOKIE, format_cookie(&app, &token, &headers))))
        }
    };
    let session = match role {
        Some(role) => describe_paired_session(&app, browser.sender_id, role, request.conversation).await?,
        // Under the policy `disabled`, the newest message of a paired browser is not a pairing code.
        None if browser.was_paired => json!({ "is_paired": false, "pairing_text": null }),
        None => {
            let newest = app.database.list_messages(browser.sender_id, String::new(), i64::MAX).await?.pop();
            json!({ "is_paired": false, "pairing_text": newest.map(|message| message.text) })
        }
    };
    Ok((AppendHeaders(cookie), Json(session)))
}

async fn pair_user(app: &App, user: User) -> anyhow::Result<()> {
    let state = app.settings.state.clone();
    tokio::task::spawn_blocking(move || allow_sender(&state, &PROFILE, &user.id, Some(&user.name))).await??;
    app.database.sync_browsers().await
}

/// Submits an empty message, which core logs as rejected and, under the pairing policy, answers with a code. Its time
/// predates any pairing, so it is never delivered.
async fn report_unpaired_user(app: &App, user: User) -> anyhow::Result<()> {
    let (address, scope) = (ChatAddress::new(&*user.id), ChatScope::Direct(user.id.clone()));
    let message = Message::new("0".into(), address, scope, user, Timestamp(0), String::new());
    app.sink.submit(message.into()).await.map(drop)
}

fn format_cookie(app: &App, token: &str, headers: &HeaderMap) -> String {
    let is_https = headers.get(header::ORIGIN).is_some_and(|origin| origin.as_bytes().starts_with(b"https://"));
    let (name, secure) = (get_cookie_name(app), if is_https { "; Secure" } else { "" });
    format!("{name}={token}; Path=/; Max-Age={COOKIE_MAX_AGE_SECONDS}; HttpOnly; SameSite=Strict{secure}")
}

async fn describe_paired_session(
    app: &App,
    sender_id: String,
    role: SenderRole,
    conversation: Option<String>,
) -> anyhow::Result<Value> {
    let overview = app.database.get_overview(sender_id.clone()).await?;
    // Read after the revision, so that no change falls between the two.
    let messages = match conversation {
        Some(conversation) => Some(app.database.list_messages(sender_id.clone(), conversation, i64::MAX).await?),
        None => None,
    };
    let commands = COMMANDS.iter().map(|command| json!({ "name": command.name, "description": command.description }));
    Ok(json!({
        "is_paired": true,
        "sender_id": sender_id,
        "is_approver": role == SenderRole::Approver,
        "banner": app.settings.banner,
        "revision": overview.revision,
        "max_file_size": MAX_FILE_BYTES,
        "conversations": overview.conversations,
        "open_prompts": overview.open_prompts,
        "messages": messages,
        "commands": commands.collect::<Vec<_>>(),
    }))
}
