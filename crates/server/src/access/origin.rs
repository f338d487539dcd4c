//! Keeps web pages away from a daemon that has no token.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, header};
use sandfork_api::{Code, Result};

pub fn check(headers: &HeaderMap) -> Result<()> {
    // A foreign name that resolves to loopback would make its pages same-origin with us.
    let host = headers.get(header::HOST);
    if let Some(host) = host.filter(|host| !is_loopback(host)) {
        return Err(Code::Forbidden.because(format!(
            "Host {host:?} is not localhost or a loopback address; other names need a daemon with a token"
        )));
    }
    let foreign_origin = headers.get(header::ORIGIN).is_some_and(|origin| {
        host.is_none_or(|host| origin.as_bytes().strip_prefix(b"http://") != Some(host.as_bytes()))
    });
    // Browsers leave Origin off most GETs, but send this.
    let foreign_site =
        headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin" && site != "none");
    if foreign_origin || foreign_site {
        return Err(Code::Forbidden.because("requests from another web origin need a daemon with a token"));
    }
    Ok(())
}

/// A request from the address bar keeps that label through redirects, so a preview could aim it at the API.
pub fn refuse_address_bar(headers: &HeaderMap) -> Result<()> {
    headers.get("sec-fetch-site").is_none_or(|site| site != "none").ok_or_else(|| {
        Code::Forbidden.because("the API is not open to a browser's address bar; use curl or `sandfork`")
    })
}

/// Any port will do: some clients leave it out, and a forwarded one differs from ours.
fn is_loopback(host: &HeaderValue) -> bool {
    Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
        let name = authority.host();
        let address = name.strip_circumfix('[', ']').unwrap_or(name).parse::<IpAddr>();
        name.eq_ignore_ascii_case("localhost") || address.is_ok_and(|ip| ip.to_canonical().is_loopback())
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn allows(headers: &[(&str, &str)]) -> bool {
        let parsed = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        check(&parsed.collect()).is_ok()
    }

    #[test]
    fn loopback_hosts_and_their_own_pages_pass() {
        for host in ["127.0.0.1", "127.0.0.1:7777", "localhost:8000", "[::1]:7777"] {
            assert!(allows(&[("host", host)]), "{host}");
            assert!(allows(&[("host", host), ("origin", &format!("http://{host}"))]), "{host}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn lookalike_names_are_foreign(label in "[a-z0-9][a-z0-9-]{0,20}") {
            for name in [format!("{label}.localhost"), format!("localhost.{label}"), format!("127.0.0.1.{label}")] {
                let (host, origin) = (format!("{name}:7777"), format!("http://{name}:7777"));
                prop_assert!(!allows(&[("host", &host)]));
                prop_assert!(!allows(&[("host", "localhost:7777"), ("origin", &origin)]));
            }
        }
    }
}
