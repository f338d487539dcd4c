//! A preview at `PORT-ID.DOMAIN`.
//!
//! The grant comes once in the URL, and from then on in a cookie. Browsers attach cookies to requests from
//! other pages too, and previews may all count as one site, so `SameSite` is not relied on.

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, Method, header};
use axum::response::{IntoResponse, Redirect};
use sandfork_api::Code;

use super::target::{self, Source};
use super::{Admission, GRANT, Previews, cookies, host, is_navigation};
use crate::access::Access;
use crate::reply::Reply;

impl Previews {
    /// The sandbox and port whose origin a request is for. Such a request never reaches the API.
    pub fn addressee(&self, headers: &HeaderMap) -> Option<(String, u16)> {
        self.domain.parse(host(headers))
    }

    pub async fn answer_own_origin(
        &self,
        (id, port): (String, u16),
        access: &Access,
        admission: Admission,
        mut request: Request,
    ) -> Reply {
        let host = host(request.headers()).to_owned();
        let origin = format!("{}://{host}", self.domain.scheme());
        let uri = request.uri().clone();
        let asked = uri.path_and_query().map_or("/", |target| target.as_str());
        let (target, in_url) = target::without(asked, |name, _| name == GRANT);
        let (target, _) =
            target::without(&target, |name, value| name == "token" && access.is_token(value.as_bytes()));

        let in_cookies = cookies::take_grants(request.headers_mut());
        let new_cookie = in_url.into_iter().map(target::value).find_map(|grant| {
            cookies::holding_grant(&grant, self.core.check_grant(&id, port, &grant)?, self.domain.is_https())
        });
        if new_cookie.is_none() && admission != Admission::Open {
            let granted = admission == Admission::AsTheUser
                || in_cookies.iter().any(|grant| self.core.check_grant(&id, port, grant).is_some());
            let hint = "this preview needs a link that has not expired: get one from `sandfork preview`";
            granted.ok_or_else(|| Code::Unauthorized.because(hint))?;
            is_from_itself_or_the_user(&request, &origin)
                .ok_or_else(|| Code::Forbidden.because("a preview is closed to pages of other origins"))?;
        }

        let mut response =
            if new_cookie.is_some() && request.method() == Method::GET && is_navigation(request.headers()) {
                // Takes the grant out of the address bar.
                ([(header::CACHE_CONTROL, "no-store")], Redirect::to(&format!("{origin}{target}")))
                    .into_response()
            } else {
                if access.is_bearer(request.headers()) {
                    request.headers_mut().remove(header::AUTHORIZATION);
                }
                let mut response = self.forward(&id, port, &target, &origin, request).await?;
                let headers = response.headers_mut();
                Source { port, target: &target, host: &host, listening_port: self.listening_port }
                    .relocate(headers, |target| format!("{origin}{target}"));
                cookies::confine(headers, "", &target);
                shield(headers);
                response
            };
        if let Some(cookie) = new_cookie {
            response.headers_mut().append(header::SET_COOKIE, cookie);
        }
        Ok(response)
    }
}

fn is_from_itself_or_the_user(request: &Request, origin: &str) -> bool {
    let header = |name| request.headers().get(name).map(HeaderValue::as_bytes);
    match header("sec-fetch-site") {
        Some(b"same-origin" | b"none") => true,
        // Any page may link to a preview, since it learns nothing by that.
        Some(_) => request.method() == Method::GET && header("sec-fetch-dest") == Some(b"document"),
        // Origin comes with every CORS request, POST and WebSocket. `shield` makes the others' replies useless.
        None => header("origin").is_none_or(|given| given == origin.as_bytes()),
    }
}

/// Keeps a reply from other origins' tags, frames and cache lookups, whatever the guest allows.
fn shield(headers: &mut HeaderMap) {
    headers.insert("cross-origin-resource-policy", HeaderValue::from_static("same-origin"));
    headers.append(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static("frame-ancestors 'self'"));
    headers.append(header::VARY, HeaderValue::from_static("Origin, Cookie"));
}
