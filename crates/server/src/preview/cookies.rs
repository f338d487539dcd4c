//! Keeps the daemon's cookies from guests, and each guest's cookies to its own preview.

use axum::http::header::{COOKIE, SET_COOKIE};
use axum::http::{HeaderMap, HeaderValue};

use super::GRANT;

/// Every cookie of the daemon's has a name that starts so.
const RESERVED: &[u8] = b"sandfork_";

fn pieces(value: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    value.as_bytes().split(|&byte| byte == b';').map(<[u8]>::trim_ascii)
}

/// A cookie with no name is sent back as its bare value, which could pose as one of ours.
fn is_ours(cookie: &[u8]) -> bool {
    cookie.strip_prefix(b"=").unwrap_or(cookie).trim_ascii().starts_with(RESERVED)
}

fn joined(pieces: &[&[u8]]) -> Option<HeaderValue> {
    HeaderValue::from_bytes(&pieces.join(&b"; "[..])).ok().filter(|value| !value.is_empty())
}

/// Removes our cookies from a request, and returns the grants among them. There may be several, since a page
/// can plant a cookie on a domain that it shares.
pub fn take_grants(headers: &mut HeaderMap) -> Vec<String> {
    let (ours, theirs): (Vec<_>, Vec<_>) =
        headers.get_all(COOKIE).iter().flat_map(pieces).partition(|cookie| is_ours(cookie));
    let grants =
        ours.iter().filter_map(|cookie| str::from_utf8(cookie).ok()?.strip_prefix(GRANT)?.strip_prefix('='));
    let grants = grants.map(str::to_owned).collect();
    match joined(&theirs) {
        Some(rest) => headers.insert(COOKIE, rest),
        None => headers.remove(COOKIE),
    };
    grants
}

pub fn holding_grant(grant: &str, seconds: u64, secure: bool) -> Option<HeaderValue> {
    let secure = if secure { "; Secure" } else { "" };
    format!("{GRANT}={grant}; Path=/; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}").try_into().ok()
}

/// Confines the cookies that a reply to `target` sets to this host, and to paths under `prefix`.
pub fn confine(headers: &mut HeaderMap, prefix: &str, target: &str) {
    let confined: Vec<_> =
        headers.get_all(SET_COOKIE).iter().filter_map(|cookie| confine_one(cookie, prefix, target)).collect();
    headers.remove(SET_COOKIE);
    headers.extend(confined.into_iter().map(|cookie| (SET_COOKIE, cookie)));
}

fn confine_one(cookie: &HeaderValue, prefix: &str, target: &str) -> Option<HeaderValue> {
    let mut pieces = pieces(cookie);
    let mut kept = vec![pieces.next().filter(|pair| !is_ours(pair))?];
    let mut path = None;
    for attribute in pieces {
        let mut halves = attribute.splitn(2, |&byte| byte == b'=').map(<[u8]>::trim_ascii);
        match &halves.next()?.to_ascii_lowercase()[..] {
            b"domain" => {}
            b"path" if !prefix.is_empty() => path = halves.next().filter(|path| path.starts_with(b"/")),
            _ => kept.push(attribute),
        }
    }
    let directory = target.split(['?', ';']).next()?.rsplit_once('/')?.0.as_bytes();
    let path = path.map_or(directory, |path| if path == b"/" { b"" } else { path });
    let path = [b"Path=", prefix.as_bytes(), path].concat();
    kept.extend((!prefix.is_empty()).then_some(&path[..]));
    joined(&kept)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_cookie_has_no_domain_and_one_path_under_the_prefix(
            attributes in "(; ?(Domain|dOMAIN |Path|path |Secure)(= ?[/a.]{0,4})?){0,5}",
        ) {
            let cookie = confine_one(&format!("a=b{attributes}").parse().unwrap(), "/p", "/x/y?z=/").unwrap();
            let cookie = cookie.to_str().unwrap().to_lowercase();
            prop_assert!(cookie.starts_with("a=b;") && !cookie.contains("domain"));
            prop_assert_eq!((cookie.matches("path").count(), cookie.matches("; path=/p").count()), (1, 1));
        }
    }
}
