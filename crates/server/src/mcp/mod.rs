//! The Model Context Protocol, over HTTP at `/mcp` and over any pair of streams. Only this file and
//! [`catalog`] know the SDK's protocol types.

mod catalog;
mod render;
mod tools;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::HeaderMap;
use axum::http::request::Parts;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use sandfork_api::{Code, Result};
use sandfork_core::Core;
use tokio::io::{AsyncRead, AsyncWrite};

use self::render::{Answer, Piece};
use crate::preview::Previews;
use crate::request::MAX_JSON_BYTES;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);
const INSTRUCTIONS: &str = "Each sandbox is a Linux virtual machine of your own, in which you are root. Create \
    one, and pass its id to the other tools. Checkpoints and forks hold memory and running processes as well as \
    files, and are cheap: checkpoint before a risky step, and fork to try several things at once.";

/// What the tools work on.
#[derive(Clone)]
pub struct Backend {
    pub(crate) core: Core,
    pub(crate) previews: Arc<Previews>,
}

/// The backend may still be starting: only tool calls wait for it.
#[derive(Clone)]
struct Mcp(Shared<BoxFuture<'static, Result<Backend>>>);

impl ServerHandler for Mcp {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("sandfork", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(catalog::tools()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let tool = catalog::find(&request.name)
            .ok_or_else(|| ErrorData::invalid_params(format!("no such tool: {:.64}", request.name), None))?;
        let headers =
            context.extensions.get::<Parts>().map_or_else(HeaderMap::new, |parts| parts.headers.clone());
        let call =
            async { tool(self.0.clone().await?, headers, request.arguments.unwrap_or_default()).await };
        let call = async {
            tokio::select! { biased; answer = call => answer, never = report_progress(&context) => never }
        };
        let answer = context.ct.run_until_cancelled(call).await;
        let answer = answer.unwrap_or_else(|| Err(Code::Interrupted.because("the call was cancelled")));
        // As a result and not a protocol error, so that the model sees it and can try again.
        let Answer { pieces, failed } =
            answer.unwrap_or_else(|error| Answer::text(error.message).failed_if(true));
        let content = pieces.into_iter().map(|piece| match piece {
            Piece::Text(text) => ContentBlock::text(text),
            Piece::Image { base64, media_type } => ContentBlock::image(base64, media_type),
        });
        Ok(if failed { CallToolResult::error } else { CallToolResult::success }(content.collect()).into())
    }
}

/// Clients give up on a call that stays silent, as one that builds an image would.
async fn report_progress(context: &RequestContext<RoleServer>) -> ! {
    let mut waited = Duration::ZERO;
    loop {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        waited += PROGRESS_INTERVAL;
        if let Some(token) = context.meta.get_progress_token() {
            let _ = context
                .peer
                .notify_progress(ProgressNotificationParam::new(token, waited.as_secs_f64()))
                .await;
        }
    }
}

/// Each request stands alone, so there are no sessions to lose or to leak.
pub(crate) fn router(backend: Backend) -> Router {
    let mcp = Mcp(std::future::ready(Ok(backend)).boxed().shared());
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(MAX_JSON_BYTES)
        // The API's own access rules have judged these.
        .disable_allowed_hosts()
        .disable_allowed_origins();
    let service =
        StreamableHttpService::new(move || Ok(mcp.clone()), Arc::new(NeverSessionManager::default()), config);
    Router::new().route_service("/mcp", service)
}

/// Serves one client until `input` ends.
pub async fn serve(
    backend: impl Future<Output = Result<Backend>> + Send + 'static,
    input: impl AsyncRead + Send + Unpin + 'static,
    output: impl AsyncWrite + Send + Unpin + 'static,
) -> std::io::Result<()> {
    let running =
        Mcp(backend.boxed().shared()).serve((input, output)).await.map_err(std::io::Error::other)?;
    running.waiting().await.map(drop).map_err(std::io::Error::other)
}
