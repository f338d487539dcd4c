//! The host's side, which all guests share: its resolver, its sockets, and what the operator has set.

mod proxy;
mod resolver;

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hickory_resolver::proto::rr::{RData, RecordType};
use ipnet::Ipv4Net;
pub use proxy::Proxy;
pub use resolver::Unresolved;
use rustix::process::{Resource, getrlimit};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::policy::{STAND_INS, private_range};
use crate::web::{Authority, encode_certificate};
use crate::{domain, hold};

const DIAL_PATIENCE: Duration = Duration::from_mins(1);
const OWN_ADDRESSES_LIFETIME: Duration = Duration::from_millis(250);
/// The last quarter of the host's sockets is kept for guests that hold no more than this.
const MODEST_SOCKETS: usize = 64;

#[derive(Debug, Clone, Default)]
pub struct UplinkConfig {
    /// Private ranges that count as public for every sandbox.
    pub open_ranges: Vec<Ipv4Net>,
    pub proxy: Option<Proxy>,
    /// PEM files of authorities that guests trust, and the daemon on their behalf.
    pub ca_files: Vec<PathBuf>,
    pub api_port: Option<u16>,
}

pub struct Uplink {
    config: UplinkConfig,
    extra_certificates: String,
    pub(crate) authority: Authority,
    resolver: resolver::Resolver,
    own_addresses: Mutex<Option<(Instant, Vec<Ipv4Addr>)>>,
    sockets: Arc<Semaphore>,
    socket_reserve: usize,
}

/// How a destination is reached.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    Direct,
    Tunnelled,
    /// Proxies seldom tunnel to port 80, and take the requests themselves.
    Forwarded,
}

impl Uplink {
    /// `authority_file` holds the key that vouches for intercepted domains, and is made when first needed.
    pub fn new(config: UplinkConfig, authority_file: PathBuf) -> Result<Self> {
        let mut roots = Vec::new();
        for path in &config.ca_files {
            let read = || {
                let text = std::fs::read(path)?;
                let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
                let found = CertificateDer::pem_slice_iter(text).collect::<Result<Vec<_>, _>>()?;
                ensure!(!found.is_empty(), "it holds no PEM certificate");
                Ok(found)
            };
            roots.extend(read().with_context(|| format!("cannot use {}", path.display()))?);
        }
        // The other half is for the daemon's own work.
        let sockets = getrlimit(Resource::Nofile).current.map_or(1 << 20, |files| files.min(1 << 20)) / 2;
        let sockets = usize::try_from(sockets)?;
        Ok(Self {
            config,
            // Encoded anew, so that a key in the same file stays out of guests.
            extra_certificates: roots.iter().map(encode_certificate).collect(),
            authority: Authority::new(authority_file, roots),
            resolver: Default::default(),
            own_addresses: Mutex::default(),
            sockets: Arc::new(Semaphore::new(sockets)),
            socket_reserve: sockets / 4,
        })
    }

    /// As PEM, all that a guest must trust beyond what its image does.
    pub fn certificates(&self, has_secrets: bool) -> Result<String> {
        let ours = if has_secrets { self.authority.certificate()? } else { String::new() };
        Ok(ours + &self.extra_certificates)
    }

    /// As PEM, for a guest whose image trusts nobody. Blocks.
    pub fn hosts_roots() -> String {
        rustls_native_certs::load_native_certs().certs.iter().map(encode_certificate).collect()
    }

    pub fn has_extra_certificates(&self) -> bool {
        !self.extra_certificates.is_empty()
    }

    /// For a guest that has `held` sockets.
    pub(crate) fn take_socket(&self, held: usize) -> Option<OwnedSemaphorePermit> {
        (held <= MODEST_SOCKETS || self.sockets.available_permits() > self.socket_reserve).then_some(())?;
        self.sockets.clone().try_acquire_owned().ok()
    }

    /// In doubt, every address is.
    fn is_own(&self, ip: Ipv4Addr) -> bool {
        let mut own = hold(&self.own_addresses);
        if own.as_ref().is_none_or(|(read, _)| read.elapsed() > OWN_ADDRESSES_LIFETIME) {
            *own = nix::ifaddrs::getifaddrs().ok().map(|interfaces| {
                let addresses =
                    interfaces.filter_map(|interface| Some(interface.address?.as_sockaddr_in()?.ip()));
                (Instant::now(), addresses.collect())
            });
        }
        ip.is_loopback() || own.as_ref().is_none_or(|(_, addresses)| addresses.contains(&ip))
    }

    fn is_stand_in(&self, ip: Ipv4Addr) -> bool {
        self.config.proxy.is_some() && STAND_INS.contains(&ip)
    }

    pub(crate) fn private_range(&self, ip: Ipv4Addr) -> Option<Ipv4Net> {
        let is_open = self.is_stand_in(ip) || self.config.open_ranges.iter().any(|range| range.contains(&ip));
        private_range(ip, self.is_own(ip)).filter(|_| !is_open)
    }

    pub(crate) fn route(&self, to: SocketAddrV4) -> Route {
        let ip = *to.ip();
        match &self.config.proxy {
            Some(_) if !self.is_stand_in(ip) && private_range(ip, self.is_own(ip)).is_some() => Route::Direct,
            Some(_) if to.port() == 80 => Route::Forwarded,
            Some(_) => Route::Tunnelled,
            None => Route::Direct,
        }
    }

    /// A proxy resolves names for itself, and may be on this host.
    pub(crate) fn may_be_api(&self, to: SocketAddrV4) -> bool {
        Some(to.port()) == self.config.api_port && (self.is_own(*to.ip()) || self.route(to) != Route::Direct)
    }

    pub(crate) fn proxy(&self) -> Option<&Proxy> {
        self.config.proxy.as_ref()
    }

    /// Behind a proxy the host often cannot resolve public names, so each such name gets an address of its own.
    pub(crate) async fn look_up(&self, name: &str, kind: RecordType) -> Result<Vec<RData>, Unresolved> {
        match self.resolver.look_up(name, kind).await {
            Err(_) if self.config.proxy.is_some() && kind == RecordType::A && domain::is_wordy(name) => {
                let [a, b, c, d, ..] = xxhash_rust::xxh3::xxh3_64(name.as_bytes()).to_le_bytes();
                Ok(vec![RData::A(
                    (STAND_INS.network() | (STAND_INS.hostmask() & Ipv4Addr::new(a, b, c, d))).into(),
                )])
            }
            found => found,
        }
    }

    /// A proxy is asked for `name`, since many allow or refuse by it.
    pub(crate) async fn dial(&self, to: SocketAddrV4, name: Option<&str>) -> io::Result<TcpStream> {
        let dialled = async {
            match (self.route(to), &self.config.proxy, name) {
                (Route::Forwarded, Some(proxy), _) => proxy.connect().await,
                (Route::Tunnelled, Some(proxy), Some(name)) => {
                    proxy.tunnel(&format!("{name}:{}", to.port())).await
                }
                (Route::Tunnelled, Some(proxy), None) => proxy.tunnel(&to.to_string()).await,
                _ => TcpSocket::new_v4()?.connect(to.into()).await,
            }
        };
        let stream =
            tokio::time::timeout(DIAL_PATIENCE, dialled).await.map_err(|_| io::ErrorKind::TimedOut)??;
        // The guest's kernel has already decided when to send.
        stream.set_nodelay(true)?;
        rustix::net::sockopt::set_socket_keepalive(&stream, true)?;
        Ok(stream)
    }
}
