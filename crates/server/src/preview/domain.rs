//! The names of previews' origins: `PORT-ID.DOMAIN`.

use std::str::FromStr;

use url::Url;
use uuid::Uuid;

/// Written `DOMAIN` when browsers reach the daemon itself, or as a URL when they reach a proxy in front of it.
#[derive(Debug, Clone)]
pub struct PreviewDomain {
    name: String,
    https: bool,
    port: Port,
}

#[derive(Debug, Clone, Copy)]
enum Port {
    Daemon,
    /// `None` for the scheme's default.
    Fixed(Option<u16>),
}

impl Default for PreviewDomain {
    fn default() -> Self {
        Self { name: "localhost".into(), https: false, port: Port::Daemon }
    }
}

impl FromStr for PreviewDomain {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let expected = "expected a domain such as preview.example.com, or https:// and a domain";
        let url = if text.contains("://") { Url::parse(text) } else { Url::parse(&format!("http://{text}")) };
        let url = url.map_err(|_| expected)?;
        let plain =
            |name: &&str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte));
        let name = url.domain().filter(plain).ok_or(expected)?.into();
        (matches!(url.scheme(), "http" | "https") && url.path() == "/").ok_or(expected)?;
        let port = if text.contains(':') { Port::Fixed(url.port()) } else { Port::Daemon };
        Ok(Self { name, https: url.scheme() == "https", port })
    }
}

impl PreviewDomain {
    pub(super) fn is_https(&self) -> bool {
        self.https
    }

    pub(super) fn scheme(&self) -> &'static str {
        if self.https { "https" } else { "http" }
    }

    pub(super) fn is_localhost(&self) -> bool {
        self.name == "localhost"
    }

    pub(super) fn authority(&self, daemon_port: Option<u16>) -> String {
        let port = match self.port {
            Port::Daemon => daemon_port,
            Port::Fixed(port) => port,
        };
        self.name.clone() + &port.map_or_default(|port| format!(":{port}"))
    }

    pub(super) fn origin(&self, sandbox_id: &str, guest_port: u16, daemon_port: Option<u16>) -> String {
        format!("{}://{guest_port}-{sandbox_id}.{}", self.scheme(), self.authority(daemon_port))
    }

    /// The sandbox and port that a `Host` names, if it is a preview's.
    pub(super) fn parse(&self, host: &str) -> Option<(String, u16)> {
        let (label, domain) = host.split(':').next()?.split_once('.')?;
        let (port, id) = label.split_once('-').filter(|_| domain.eq_ignore_ascii_case(&self.name))?;
        Some((Uuid::try_parse(id).ok()?.to_string(), port.parse().ok()?))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_bare_domain_takes_the_port_of_the_daemon() {
        let origin = |text: &str| text.parse().map(|domain: PreviewDomain| domain.origin("id", 80, Some(7)));
        assert_eq!(origin("P.test").unwrap(), "http://80-id.p.test:7");
        assert_eq!(origin("p.test:8").unwrap(), "http://80-id.p.test:8");
        assert_eq!(origin("https://p.test").unwrap(), "https://80-id.p.test");
        for bad in ["", "*.p.test", "10.0.0.1", "ftp://p.test", "p.test/path"] {
            assert!(origin(bad).is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn only_an_origin_of_ours_names_a_preview(id: u128, port: u16, label in "[a-z]{1,8}") {
            let (domain, id) = (PreviewDomain::default(), Uuid::from_u128(id).to_string());
            let host = domain.origin(&id, port, None).replace("http://", "");
            prop_assert_eq!(domain.parse(&format!("{host}:7777")), Some((id, port)));
            for other in [format!("{label}.{host}"), format!("{host}.{label}"), format!("{host}{label}")] {
                prop_assert_eq!(domain.parse(&other), None);
            }
        }
    }
}
