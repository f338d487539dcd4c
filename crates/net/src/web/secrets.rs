//! Puts secrets in the place of their placeholders.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::header::{AUTHORIZATION, HOST, HeaderMap, HeaderValue};
use sandfork_api::{Code, Result, Secret};

use super::mask::Mask;
use crate::domain::Domains;

const MAX_SECRETS: usize = 100;
const MAX_VALUE_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Secrets(Vec<Entry>);

struct Entry {
    placeholder: String,
    value: String,
    domains: Domains,
}

impl Secrets {
    /// Each secret comes with its placeholder. No error quotes a value.
    pub fn parse<'a>(secrets: impl ExactSizeIterator<Item = (&'a Secret, &'a str)>) -> Result<Self> {
        let invalid = |message| Err(Code::InvalidRequest.because(message));
        if secrets.len() > MAX_SECRETS {
            return invalid(format!("a sandbox has at most {MAX_SECRETS} secrets"));
        }
        let mut entries = Vec::new();
        for (Secret { env, value, domains }, placeholder) in secrets {
            if !(1..=MAX_VALUE_BYTES).contains(&value.len()) || value.contains(char::is_control) {
                return invalid(format!(
                    "the secret {env:.80?} must have 1 to {MAX_VALUE_BYTES} bytes, and no line break or other \
                     control character"
                ));
            }
            if domains.is_empty() {
                return invalid(format!("the secret {env:.80?} needs at least one domain"));
            }
            let domains = Domains::parse(&format!("the domains of the secret {env:.80?}"), domains)?;
            entries.push(Entry { placeholder: placeholder.into(), value: value.clone(), domains });
        }
        Ok(Self(entries))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn for_domain(&self, name: &str) -> impl Iterator<Item = &Entry> {
        self.0.iter().filter(move |entry| entry.domains.contains(name))
    }

    pub(crate) fn covers(&self, name: &str) -> bool {
        self.for_domain(name).next().is_some()
    }

    /// `None` if `text` holds no placeholder.
    fn reveal(&self, name: &str, text: &[u8]) -> Option<String> {
        let text = str::from_utf8(text).ok()?;
        let revealed = self
            .for_domain(name)
            .fold(text.to_owned(), |text, entry| text.replace(&entry.placeholder, &entry.value));
        (revealed != text).then_some(revealed)
    }

    /// Changes the headers of a request to `name`. Returns whether any changed, and what to hide in the reply.
    pub(crate) fn swap(&self, name: &str, headers: &mut HeaderMap) -> (bool, Mask) {
        let mut hidden: Vec<_> = self.for_domain(name).map(|entry| entry.value.clone()).collect();
        let mut swapped = false;
        for (header, value) in headers.iter_mut().filter(|(header, _)| *header != HOST) {
            // Git and pip send a token as a password.
            let in_basic = || {
                let encoded = value.as_bytes().strip_prefix(b"Basic ").filter(|_| header == AUTHORIZATION)?;
                let encoded =
                    BASE64_STANDARD.encode(self.reveal(name, &BASE64_STANDARD.decode(encoded).ok()?)?);
                hidden.push(encoded.clone());
                Some(format!("Basic {encoded}"))
            };
            let revealed = self.reveal(name, value.as_bytes()).or_else(in_basic);
            if let Some(revealed) = revealed.and_then(|text| HeaderValue::try_from(text).ok()) {
                (*value, swapped) = (revealed, true);
                value.set_sensitive(true);
            }
        }
        (swapped, Mask::new(hidden))
    }
}
