//! Request targets (a path and a query), and redirects to them.

use std::borrow::Cow;

use axum::http::{HeaderMap, HeaderValue, header};
use url::{Host, Position, Url};

/// Removes the parameters that `unwanted` picks by decoded name and value, and returns them too, as they were
/// written. The rest stays byte for byte.
pub fn without(target: &str, unwanted: impl Fn(&str, &str) -> bool) -> (String, Vec<&str>) {
    let Some((path, query)) = target.split_once('?') else { return (target.into(), Vec::new()) };
    let (removed, kept): (Vec<_>, Vec<_>) = query.split('&').partition(|pair| {
        form_urlencoded::parse(pair.as_bytes()).any(|(name, value)| unwanted(&name, &value))
    });
    (if kept.is_empty() { path.into() } else { format!("{path}?{}", kept.join("&")) }, removed)
}

pub fn value(parameter: &str) -> Cow<'_, str> {
    form_urlencoded::parse(parameter.as_bytes()).next().unwrap_or_default().1
}

pub fn with_parameter(target: &str, parameter: &str) -> String {
    format!("{target}{}{parameter}", if target.contains('?') { '&' } else { '?' })
}

fn is_this_machine(address: std::net::IpAddr) -> bool {
    address.is_loopback() || address.is_unspecified()
}

/// Where a guest's reply came from.
pub struct Source<'a> {
    pub port: u16,
    pub target: &'a str,
    /// The `Host` that the client asked for.
    pub host: &'a str,
    /// Some clients leave it out of `Host`.
    pub listening_port: Option<u16>,
}

impl Source<'_> {
    /// Passes a redirect within the guest's server through `outside`, which gets its resolved target. One to
    /// the client's own `Host`, by any name for loopback, counts as within, so that a guest cannot steer a
    /// client at the API.
    pub fn relocate(&self, headers: &mut HeaderMap, outside: impl Fn(&str) -> String) {
        let Some(location) = headers.remove(header::LOCATION) else { return };
        let base = Url::parse(&format!("http://localhost:{}{}", self.port, self.target));
        let Ok(url) = base.and_then(|base| base.join(&String::from_utf8_lossy(location.as_bytes()))) else {
            return;
        };
        let loopback = match url.host() {
            Some(Host::Domain(name)) => name.trim_suffix('.') == "localhost",
            Some(Host::Ipv4(address)) => is_this_machine(address.into()),
            Some(Host::Ipv6(address)) => is_this_machine(address.to_canonical()),
            None => false,
        };
        let ports = [
            Some(self.port),
            self.listening_port,
            self.host.rsplit_once(':').and_then(|(_, port)| port.parse().ok()),
        ];
        let within = (loopback && ports.contains(&url.port_or_known_default()))
            || url[Position::BeforeHost..Position::AfterPort].eq_ignore_ascii_case(self.host);
        let location = if within {
            outside(&url[Position::BeforePath..Position::AfterQuery]) + &url[Position::AfterQuery..]
        } else {
            url.into()
        };
        headers.extend(HeaderValue::try_from(location).ok().map(|location| (header::LOCATION, location)));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn no_name_for_loopback_leads_to_the_api() {
        for host in ["127.0.0.1", "127.9", "localhost.", "0.0.0.0", "[::1]", "[::ffff:127.0.0.1]"] {
            let location = format!("http://{host}:7/sandboxes").parse().unwrap();
            let mut headers = HeaderMap::from_iter([(header::LOCATION, location)]);
            Source { port: 80, target: "/", host: "localhost", listening_port: Some(7) }
                .relocate(&mut headers, |target| format!("/p{target}"));
            assert_eq!(headers[header::LOCATION], "/p/sandboxes", "{host}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn only_the_named_parameter_goes(target in "/[a-c/]{0,5}(\\?[a-c%+=&]{0,12})?") {
            let marked = with_parameter(&with_parameter(&target, "token=1"), "t%6Fken");
            prop_assert_eq!(without(&marked, |name, _| name == "token"), (target, vec!["token=1", "t%6Fken"]));
        }

        #[test]
        fn no_redirect_climbs_out_of_the_prefix(location in "(http://api:7/)?(/|\\\\|\\.\\.|%2e|a|\\?|#){0,8}") {
            let mut headers = HeaderMap::from_iter([(header::LOCATION, location.parse().unwrap())]);
            Source { port: 80, target: "/a/b", host: "api:7", listening_port: None }.relocate(&mut headers, |target| format!("/p{target}"));
            if let Some(location) = headers.get(header::LOCATION) {
                let url = Url::parse("http://api:7/p/a/b").unwrap().join(location.to_str().unwrap()).unwrap();
                prop_assert!(url.host_str() != Some("api") || url.path().starts_with("/p/"), "{url}");
            }
        }
    }
}
