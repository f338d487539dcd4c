//! Answers a registry's challenge, with a password or with a token from the server that it names.

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::header::{CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use reqwest::{Response, Url};

use super::credentials::{self, Credentials};
use super::{Challenge, Registry};
use crate::Fault;

impl Registry {
    /// The `Authorization` to send from now on, if we have one that may do.
    pub(super) fn log_in(&self, refusal: &Response) -> Result<Option<HeaderValue>> {
        let headers = refusal.headers().get_all(WWW_AUTHENTICATE);
        let challenges: Vec<_> =
            headers.iter().filter_map(|text| text.to_str().ok()).map(Challenge::parse).collect();
        let offered = |scheme| challenges.iter().find(|challenge| challenge.scheme == scheme);
        let value = match (offered("bearer"), credentials::find(&self.reference.registry)?) {
            (Some(challenge), credentials) => format!("Bearer {}", self.fetch_token(challenge, credentials)?),
            (None, Some(Credentials::Password { user, password })) if offered("basic").is_some() => {
                format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
            }
            _ => return Ok(None),
        };
        let mut value = HeaderValue::try_from(value).context(malformed("token"))?;
        value.set_sensitive(true);
        Ok(Some(value))
    }

    fn fetch_token(&self, challenge: &Challenge, credentials: Option<Credentials>) -> Result<String> {
        let realm = challenge.parameters.get("realm").and_then(|realm| Url::parse(realm).ok());
        let realm = realm.context(malformed("address for its token server"))?;
        let scope = format!("repository:{}:pull", self.reference.repository);
        let mut fields = vec![("scope", scope.as_str())];
        fields.extend(challenge.parameters.get("service").map(|service| ("service", service.as_str())));
        let request = match &credentials {
            None => self.http.get(realm).query(&fields),
            Some(Credentials::Password { user, password }) => {
                self.http.get(realm).query(&fields).basic_auth(user, Some(password))
            }
            Some(Credentials::Identity(token)) => {
                fields.extend([
                    ("grant_type", "refresh_token"),
                    ("client_id", "sandfork"),
                    ("refresh_token", token),
                ]);
                let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
                self.http.post(realm).header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(form)
            }
        };
        let answer = self.read_whole(self.require_success(self.send(request)?)?)?;
        let answer: serde_json::Value = serde_json::from_slice(&answer).unwrap_or_default();
        let mut tokens = ["token", "access_token"].into_iter().filter_map(|key| answer[key].as_str());
        Ok(tokens.find(|token| !token.is_empty()).context(malformed("token"))?.into())
    }
}

fn malformed(what: &str) -> Fault {
    Fault::Registry(format!("the registry gave no usable {what}"))
}
