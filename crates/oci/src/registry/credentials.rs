//! What `docker login` stored for a registry: in Docker's config file, or with the helper that it names.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;

use crate::reference::{DOCKER_HUB, canonical_host};

pub(super) enum Credentials {
    Password {
        user: String,
        password: String,
    },
    /// An OAuth refresh token.
    Identity(String),
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
struct ConfigFile {
    auths: BTreeMap<String, Login>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct Login {
    auth: String,
    #[serde(alias = "Username")]
    username: String,
    #[serde(alias = "Secret")]
    password: String,
    identitytoken: String,
}

pub(super) fn config_path() -> PathBuf {
    let home = || std::env::home_dir().unwrap_or_else(|| "/".into()).join(".docker");
    std::env::var_os("DOCKER_CONFIG").map_or_else(home, PathBuf::from).join("config.json")
}

pub(super) fn find(registry: &str) -> Result<Option<Credentials>> {
    let path = config_path();
    let find = || {
        let mut config: ConfigFile = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            content => parse(&content?)?,
        };
        let names_it = |key: &str| {
            let address = key.trim_prefix("https://").trim_prefix("http://");
            canonical_host(address.split('/').next().unwrap_or_default()) == registry
        };
        let helper = config.cred_helpers.iter().find(|(key, _)| names_it(key));
        let login = match helper.map_or(&config.creds_store, |(_, helper)| helper).as_str() {
            "" => config.auths.extract_if(.., |key, _| names_it(key)).next().map(|(_, login)| login),
            helper => ask(helper, registry).with_context(|| format!("docker-credential-{helper} failed"))?,
        };
        login.map_or(Ok(None), Login::credentials)
    };
    find().with_context(|| format!("cannot use the credentials in {}", path.display()))
}

/// serde's own complaint could quote a password.
fn parse<T: serde::de::DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|error| anyhow!("line {} is malformed", error.line()))
}

fn ask(helper: &str, registry: &str) -> Result<Option<Login>> {
    let mut command = Command::new(format!("docker-credential-{helper}"));
    let mut child =
        command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let address = if registry == DOCKER_HUB { "https://index.docker.io/v1/" } else { registry };
    // A helper need not read its input.
    let _ = child.stdin.take().expect("it is piped").write_all(address.as_bytes());
    let output = child.wait_with_output()?;
    if output.stdout.starts_with(b"credentials not found") {
        return Ok(None);
    }
    ensure!(output.status.success(), "{}", output.status);
    parse(&output.stdout).map(Some)
}

impl Login {
    fn credentials(self) -> Result<Option<Credentials>> {
        if !self.identitytoken.is_empty() {
            return Ok(Some(Credentials::Identity(self.identitytoken)));
        }
        let pair = BASE64_STANDARD.decode(&self.auth).ok().context("an `auth` is not base64")?;
        let pair = String::from_utf8_lossy_owned(pair);
        Ok(match pair.split_once(':').unwrap_or((&self.username, &self.password)) {
            ("", _) => None,
            ("<token>", token) => Some(Credentials::Identity(token.into())),
            (user, password) => Some(Credentials::Password { user: user.into(), password: password.into() }),
        })
    }
}
