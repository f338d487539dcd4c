//! A client of one repository in a registry, by the OCI distribution specification.

mod challenge;
mod credentials;
mod login;

use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
pub use challenge::Challenge;
use reqwest::header::{ACCEPT, AUTHORIZATION, HeaderValue, RANGE};
use reqwest::{Client, RequestBuilder, Response, StatusCode, Url};
use tokio::runtime::Handle;

use crate::reference::DOCKER_HUB;
use crate::{Blobs, Digest, Fault, Job, Reference, Sink, manifest};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*;q=0.1";
const CONNECT_PATIENCE: Duration = Duration::from_secs(15);
const READ_PATIENCE: Duration = Duration::from_mins(1);
/// For each blob, after a broken connection or a server's error.
const RETRIES: u32 = 3;
const RETRY_AFTER: Duration = Duration::from_millis(250);

pub(crate) struct Registry {
    http: Client,
    reference: Reference,
    /// Of the repository, with a closing slash.
    base: Url,
    authorization: Mutex<Option<HeaderValue>>,
    runtime: Handle,
    job: Arc<Job>,
}

/// A failure that trying again may cure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Passing(String);

impl Registry {
    /// Also returns the document that `reference` names.
    pub fn open(reference: &Reference, insecure: &[String], job: Arc<Job>) -> Result<(Self, Vec<u8>)> {
        let host =
            if reference.registry == DOCKER_HUB { "registry-1.docker.io" } else { &reference.registry };
        let address = |scheme| Url::parse(&format!("{scheme}://{host}/v2/{}/", reference.repository));
        let base = address("https")?;
        let local = is_loopback(&base);
        let plain_allowed =
            local || insecure.iter().any(|host| host.eq_ignore_ascii_case(&reference.registry));
        let mut builder = Client::builder()
            .user_agent(concat!("sandfork/", env!("CARGO_PKG_VERSION")))
            .https_only(!plain_allowed)
            .connect_timeout(CONNECT_PATIENCE)
            .read_timeout(READ_PATIENCE);
        if local {
            builder = builder.no_proxy();
        }
        let mut registry = Self {
            http: builder.build().context("cannot set up TLS")?,
            reference: reference.clone(),
            base,
            authorization: Mutex::default(),
            runtime: Handle::current(),
            job,
        };
        if plain_allowed
            && let Err(error) = registry.wait(|| registry.http.head(registry.base.clone()).send())?
            && error.is_connect()
        {
            registry.base = address("http")?;
        }
        let version = reference.digest.as_ref().map(Digest::to_string).or_else(|| reference.tag.clone());
        let top = manifest::read(&registry, &format!("manifests/{}", version.unwrap_or_default()), None)?;
        Ok((registry, top))
    }

    /// `begin` runs inside the runtime, where reqwest sets its timers.
    fn wait<F: Future>(&self, begin: impl FnOnce() -> F) -> Result<F::Output> {
        let work = self.job.stop.run_until_cancelled(async { begin().await });
        Ok(self.runtime.block_on(work).ok_or(Fault::Cancelled)?)
    }

    fn send(&self, request: RequestBuilder) -> Result<Response> {
        self.wait(|| request.send())?.map_err(|error| {
            let host = error.url().map_or(&*self.reference.registry, Url::authority);
            let message = format!("cannot reach {host:.300}: {}", root_cause(&error));
            let hopeless =
                error.is_connect() || error.is_timeout() || error.is_builder() || error.is_redirect();
            if hopeless { Fault::Registry(message).into() } else { Passing(message).into() }
        })
    }

    /// Passes on the body of `response`, less its first `skip` bytes.
    fn read(&self, mut response: Response, mut skip: u64, sink: Sink<'_>) -> Result<()> {
        let broken = |error| Passing(format!("the download broke off: {}", root_cause(&error)));
        while let Some(mut piece) = self.wait(|| response.chunk())?.map_err(broken)? {
            let skipped = piece.split_to(usize::try_from(skip).unwrap_or(usize::MAX).min(piece.len()));
            skip -= skipped.len() as u64;
            sink(piece)?;
        }
        Ok(())
    }

    fn read_whole(&self, response: Response) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        self.read(response, 0, &mut |piece| manifest::append(&mut body, &piece)).map(|()| body)
    }

    /// A redirect to another origin goes without the authorization.
    fn get(&self, name: &str, offset: u64) -> Result<Response> {
        let mut authorization = self.authorization.lock().unwrap_or_else(PoisonError::into_inner);
        let request = |authorization: &Option<HeaderValue>| {
            let range =
                (offset > 0).then(|| HeaderValue::try_from(format!("bytes={offset}-"))).transpose()?;
            let headers = [(AUTHORIZATION, authorization.clone()), (RANGE, range)];
            let headers = headers.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
            self.send(
                self.http.get(format!("{}{name}", self.base)).header(ACCEPT, MANIFEST_TYPES).headers(headers),
            )
        };
        let mut response = request(&authorization)?;
        // A token may also run out during a long pull. Only the registry itself may ask for credentials.
        if response.status() == StatusCode::UNAUTHORIZED && response.url().origin() == self.base.origin() {
            *authorization = self.log_in(&response)?;
            response = request(&authorization)?;
        }
        self.require_success(response)
    }

    fn require_success(&self, response: Response) -> Result<Response> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body = self.read_whole(response).unwrap_or_default();
        let body: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let reason = body["errors"][0]["message"].as_str().map_or_default(|text| format!(": {text:.300?}"));
        let message = format!("{} answered {status}{reason}", self.reference.registry);
        match status {
            StatusCode::NOT_FOUND => bail!(Fault::NotInRegistry(message)),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => bail!(Fault::Registry(format!(
                "{message}; either there is no such image, or {} lacks credentials for it",
                credentials::config_path().display()
            ))),
            _ if status.is_server_error() => bail!(Passing(message)),
            _ => bail!(Fault::Registry(message)),
        }
    }
}

impl Blobs for Registry {
    /// A download that breaks goes on from where it stopped.
    fn stream(&self, name: &str, sink: Sink<'_>) -> Result<()> {
        let (mut done, mut failures) = (0, 0);
        loop {
            let outcome = self.get(name, done).and_then(|response| {
                let skip = if response.status() == StatusCode::PARTIAL_CONTENT { 0 } else { done };
                self.read(response, skip, &mut |piece| {
                    done += piece.len() as u64;
                    sink(piece)
                })
            });
            let Err(error) = outcome else { return Ok(()) };
            let Passing(message) = error.downcast()?;
            if failures == RETRIES {
                bail!(Fault::Registry(message));
            }
            self.wait(|| tokio::time::sleep(RETRY_AFTER * (1 << failures)))?;
            failures += 1;
        }
    }

    fn manifest_name(&self, digest: &Digest) -> String {
        format!("manifests/{digest}")
    }

    fn blob_name(&self, digest: &Digest) -> String {
        format!("blobs/{digest}")
    }
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// The outer layers add only the URL, which after a redirect may hold a signature.
fn root_cause(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(std::error::Error::source(error), |cause| cause.source());
    causes.last().map_or_else(|| "the request failed".into(), ToString::to_string)
}
