//! Handles the host's MCP requests and notifications.

use std::borrow::Cow;
use std::sync::Arc;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, CustomNotification, Implementation,
    JsonObject, ListToolsResult, MetaObject, PaginatedRequestParams, ProtocolVersion, ServerCapabilities, ServerConfig,
    Tool,
};
use rmcp::service::{NotificationContext, RequestContext};
use rmcp::{ErrorData, RoleServer, ServerHandler};
use sluice_types::event::{CHANNEL_CAPABILITY, PERMISSION_CAPABILITY, PERMISSION_REQUEST_METHOD, RECEIPTS_CAPABILITY};
use sluice_types::extension;
use tokio::sync::{mpsc, oneshot, watch};

use crate::mcp::message::{ClientInfo, Request};
use crate::model::tool::{ServerInfo, ToolCall};

/// A host that negotiates a later protocol version does not register the server as a channel.
const MAX_PROTOCOL_VERSION: ProtocolVersion = ProtocolVersion::V_2025_11_25;

#[derive(Clone)]
pub(super) struct Handler {
    pub name: String,
    pub server_info: Arc<ServerInfo>,
    pub client_info: watch::Sender<Option<ClientInfo>>,
    pub requests: mpsc::UnboundedSender<Request>,
}

impl ServerHandler for Handler {
    fn supported_protocol_versions(&self) -> Cow<'static, [ProtocolVersion]> {
        ProtocolVersion::known_up_to(&MAX_PROTOCOL_VERSION).into()
    }

    fn get_info(&self) -> ServerConfig {
        let relay = self.server_info.relays_permissions.then_some(PERMISSION_CAPABILITY);
        let mut capabilities = ServerCapabilities::default();
        let names = [CHANNEL_CAPABILITY, extension::CAPABILITY].into_iter().chain(relay);
        capabilities.experimental = Some(names.map(|name| (name.into(), JsonObject::new())).collect());
        capabilities.tools = (!self.server_info.tools.is_empty()).then(Default::default);
        ServerConfig::new(capabilities)
            .with_protocol_version(MAX_PROTOCOL_VERSION)
            .with_server_info(Implementation::new(&self.name, env!("CARGO_PKG_VERSION")))
            .with_instructions(&self.server_info.instructions)
    }

    async fn on_initialized(&self, context: NotificationContext<RoleServer>) {
        let Some(host) = context.peer.peer_info() else { return };
        let get_window = |capability: &str| {
            let window = host.capabilities.experimental.as_ref()?.get(capability)?.get("window")?.as_u64()?;
            usize::try_from(window.max(1)).ok()
        };
        self.client_info.send_replace(Some(ClientInfo {
            name: host.client_info.name.clone(),
            receipt_window: get_window(RECEIPTS_CAPABILITY),
            turn_window: get_window(extension::CAPABILITY),
        }));
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let tools = self.server_info.tools.iter().map(|tool| {
            let definition = Tool::new(tool.name, tool.description.clone(), tool.input_schema.clone());
            // Claude Code hides other tools until the model searches for them, and every event needs `reply`.
            let meta = JsonObject::from_iter([("anthropic/alwaysLoad".into(), true.into())]);
            if tool.name == "reply" { definition.with_meta(MetaObject(meta)) } else { definition }
        });
        Ok(ListToolsResult::with_all_items(tools.collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let call = ToolCall {
            name: request.name.into_owned(),
            arguments: request.arguments.unwrap_or_default(),
            is_from_model: context.meta.contains_key("claudecode/toolUseId"),
            project_directory: context
                .meta
                .get(extension::PROJECT_DIRECTORY_KEY)
                .and_then(|path| Some(path.as_str()?.into())),
        };
        let (responder, response) = oneshot::channel();
        let _ = self.requests.send(Request::CallTool(call, responder));
        // Dropping `response` cancels the call.
        let response = context.ct.run_until_cancelled(response).await.and_then(Result::ok);
        Ok(match response.unwrap_or_else(|| Err(anyhow::anyhow!("the call was interrupted"))) {
            Ok(text) => CallToolResult::success(vec![ContentBlock::text(text)]),
            Err(error) => CallToolResult::error(vec![ContentBlock::text(format!("{error:#}"))]),
        }
        .into())
    }

    async fn on_custom_notification(&self, notification: CustomNotification, _: NotificationContext<RoleServer>) {
        if notification.method == PERMISSION_REQUEST_METHOD && self.server_info.relays_permissions {
            match serde_json::from_value(notification.params.unwrap_or_default()) {
                Ok(request) => drop(self.requests.send(Request::Permission(request))),
                Err(error) => tracing::warn!("Ignored a malformed permission request: {error}"),
            }
        }
    }
}
