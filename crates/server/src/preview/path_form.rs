//! A preview at `/sandboxes/:id/preview/:port`, for a caller that has passed the API's access rules.

use axum::extract::Request;
use axum::http::{HeaderValue, header};
use axum::response::{IntoResponse, Redirect};
use sandfork_api::{Code, GrantPreview};

use super::target::{self, Source};
use super::{Previews, cookies, host, is_navigation};
use crate::reply::Reply;

/// With these a guest would speak for the API's whole origin, or have the URLs of its requests reported.
const ORIGIN_WIDE: [&str; 7] = [
    "alt-svc",
    "nel",
    "refresh",
    "report-to",
    "reporting-endpoints",
    "service-worker-allowed",
    "strict-transport-security",
];

pub fn is_path_form(path: &str) -> bool {
    split(path).is_some()
}

/// The sandbox's key, the port, and what follows.
fn split(target: &str) -> Option<(&str, &str, &str)> {
    let (key, rest) = target.strip_prefix("/sandboxes/")?.split_once('/')?;
    let rest = rest.strip_prefix("preview/")?;
    let (port, rest) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    Some((key, port, rest))
}

impl Previews {
    pub async fn answer_path_form(&self, mut request: Request) -> Reply {
        let uri = request.uri().clone();
        let (key, port, rest) = uri
            .path_and_query()
            .and_then(|target| split(target.as_str()))
            .ok_or_else(|| Code::RouteNotFound.because("not the path of a preview"))?;
        let prefix = format!("/sandboxes/{key}/preview/{port}");
        let port = port.parse().map_err(|_| {
            Code::InvalidRequest.because(format!("port must be from 1 to 65535, not {port:?}"))
        })?;
        let rest = format!("/{}", rest.trim_prefix('/'));
        let (target, tokens) = target::without(&rest, |name, _| name == "token");

        let mut response = if is_navigation(request.headers()) {
            let link = self.link(key, &GrantPreview { port, ttl_secs: None }, &target, request.headers())?;
            ([(header::CACHE_CONTROL, "no-store")], Redirect::temporary(&link.url)).into_response()
        } else {
            let host = host(request.headers()).to_owned();
            let headers = request.headers_mut();
            headers.remove(header::AUTHORIZATION);
            // It may be a URL with the token in it.
            headers.remove(header::REFERER);
            cookies::take_grants(headers);
            let mut response = self.forward(key, port, &target, &format!("http://{host}"), request).await?;
            let headers = response.headers_mut();
            Source { port, target: &target, host: &host, listening_port: self.listening_port }.relocate(
                headers,
                |target| {
                    let target = format!("{prefix}{target}");
                    tokens.first().map(|token| target::with_parameter(&target, token)).unwrap_or(target)
                },
            );
            cookies::confine(headers, &prefix, &target);
            for name in ORIGIN_WIDE {
                headers.remove(name);
            }
            headers.append(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
            // A navigation must not be served this from the cache.
            headers
                .append(header::VARY, HeaderValue::from_static("Sec-Fetch-Mode, Upgrade-Insecure-Requests"));
            response
        };
        response.headers_mut().insert(header::REFERRER_POLICY, HeaderValue::from_static("no-referrer"));
        Ok(response)
    }
}
