//! Tells from a guest's first bytes what it speaks, and to whom. It consumes nothing.

use hyper::http::uri::Authority;
use rustls::server::Acceptor;

use crate::domain;
use crate::flows::Connection;

const MAX_OPENING: usize = 16 << 10;
const TLS_HANDSHAKE: [u8; 2] = [22, 3];
/// An unfinished line that begins otherwise may be all that another protocol says before it waits.
const METHODS: [&str; 7] = ["GET ", "HEAD ", "POST ", "PUT ", "DELETE ", "OPTIONS ", "PATCH "];

#[derive(Debug, PartialEq, Eq)]
pub enum Opening {
    Tls(Option<String>),
    Http(Option<String>),
    Other,
    /// The guest closed its side without a word.
    Nothing,
}

/// Unless `is_patient`, it goes by the first segment alone and never holds a connection up.
pub async fn read(guest: &Connection, is_patient: bool) -> Opening {
    let mut seen = 0;
    loop {
        let bytes = guest.peek(seen, MAX_OPENING).await;
        match recognise(&bytes) {
            Ok(opening) => return opening,
            Err(best_guess) if !is_patient || bytes.len() == seen => return best_guess,
            Err(_) => seen = bytes.len(),
        }
    }
}

/// The name in a `Host` header.
pub fn host_name(value: &[u8]) -> Option<String> {
    domain::canonical(Authority::try_from(value).ok().filter(|_| !value.contains(&b'@'))?.host())
}

/// An error is the best guess while more bytes could tell more.
fn recognise(bytes: &[u8]) -> Result<Opening, Opening> {
    let begins = |start: &[u8]| bytes.starts_with(start) || start.starts_with(bytes);
    if bytes.is_empty() {
        return Ok(Opening::Nothing);
    }
    if begins(&TLS_HANDSHAKE) {
        let (mut acceptor, mut rest) = (Acceptor::default(), bytes);
        while acceptor.read_tls(&mut rest).is_ok_and(|read| read > 0) {
            match acceptor.accept() {
                Ok(Some(hello)) => {
                    return Ok(Opening::Tls(hello.client_hello().server_name().and_then(domain::canonical)));
                }
                Ok(None) => {}
                Err(_) => return Ok(Opening::Tls(None)),
            }
        }
        return Err(Opening::Tls(None));
    }
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut request = httparse::Request::new(&mut headers);
    let parsed = request.parse(bytes);
    let host = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case("host"));
    match (parsed, request.version) {
        (_, Some(_)) => Ok(Opening::Http(host.and_then(|host| host_name(host.value)))),
        (Ok(_), None) if bytes.trim_ascii().is_empty() => Err(Opening::Other),
        (Ok(_), None) if METHODS.iter().any(|method| begins(method.as_bytes())) => Err(Opening::Http(None)),
        // Servers forgive much that a parser does not.
        _ if memchr::memmem::find(bytes, b" HTTP/").is_some() => Ok(Opening::Http(None)),
        _ if matches!(bytes, [20..=24, 3, ..]) => Ok(Opening::Tls(None)),
        _ => Ok(Opening::Other),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use rustls::{ClientConfig, ClientConnection, RootCertStore};

    use super::*;

    fn greeting(name: &str, record_size: usize) -> Vec<u8> {
        let mut config = ClientConfig::builder_with_provider(crate::web::authority::provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(RootCertStore::empty())
            .with_no_client_auth();
        config.max_fragment_size = Some(record_size);
        let mut client =
            ClientConnection::new(Arc::new(config), name.to_owned().try_into().unwrap()).unwrap();
        let mut bytes = Vec::new();
        while client.wants_write() {
            client.write_tls(&mut bytes).unwrap();
        }
        bytes
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_greeting_cut_anywhere_is_awaited(name in "[a-z]{1,20}\\.test", size in 32..2000usize, cut: prop::sample::Index) {
            let bytes = greeting(&name, size);
            prop_assert!(recognise(&bytes[..=cut.index(bytes.len() - 1)]).is_err());
            prop_assert_eq!(recognise(&bytes), Ok(Opening::Tls(Some(name))));
        }

        #[test]
        fn a_request_cut_anywhere_is_never_taken_for_something_else(cut in 1..40usize) {
            let bytes = b"GET /path HTTP/1.1\r\nHost: A.test:80\r\n\r\n";
            prop_assert!(matches!(recognise(&bytes[..cut]), Ok(Opening::Http(_)) | Err(_)));
            prop_assert_eq!(recognise(bytes), Ok(Opening::Http(Some("a.test".into()))));
        }
    }

    #[test]
    fn other_protocols_are_not_held_up() {
        for first in [
            &b"SSH-2.0-OpenSSH_10.0\r\n"[..],
            b"*1\r\n$4\r\nPING\r\n",
            b"GET key\r\n",
            b"\x16\0\0\0",
            b"ping",
        ] {
            assert_eq!(recognise(first), Ok(Opening::Other), "{}", first.escape_ascii());
        }
    }
}
