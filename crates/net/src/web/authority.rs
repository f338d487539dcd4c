//! Both ends of an intercepted TLS connection: the certificates that guests are shown, and the check of the real
//! server's.

use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::{ClientConfig, ServerConfig};

use crate::hold;

const HTTP_1: &[u8] = b"http/1.1";
const DAY: Duration = Duration::from_hours(24);

pub struct Authority {
    file: PathBuf,
    extra_roots: Vec<CertificateDer<'static>>,
    /// Made on first use: most daemons never intercept, and reading the host's roots takes a while.
    signer: Mutex<Option<Arc<Signer>>>,
    client: Mutex<Option<Arc<ClientConfig>>>,
}

struct Signer {
    issuer: Issuer<'static, KeyPair>,
    certificate: CertificateDer<'static>,
}

pub fn encode_certificate(certificate: &CertificateDer<'_>) -> String {
    let lines: String = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

/// Part of the stored format: certificates name their issuer by it.
fn root_parameters() -> CertificateParams {
    let mut root = CertificateParams::default();
    root.distinguished_name.push(DnType::CommonName, "sandfork secrets");
    root.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    root.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    root
}

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn once<T>(slot: &Mutex<Option<Arc<T>>>, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
    match &mut *hold(slot) {
        Some(made) => Ok(made.clone()),
        empty => Ok(empty.insert(Arc::new(make()?)).clone()),
    }
}

impl Authority {
    pub fn new(file: PathBuf, extra_roots: Vec<CertificateDer<'static>>) -> Self {
        Self { file, extra_roots, signer: Mutex::default(), client: Mutex::default() }
    }

    fn signer(&self) -> Result<Arc<Signer>> {
        let load = || {
            if !self.file.try_exists()? {
                let key = KeyPair::generate()?;
                // Only its owner can read a temporary file.
                let mut draft = tempfile::NamedTempFile::new_in(self.file.with_file_name(""))?;
                draft.write_all(
                    (key.serialize_pem() + &root_parameters().self_signed(&key)?.pem()).as_bytes(),
                )?;
                draft.as_file().sync_all()?;
                draft.persist(&self.file)?;
            }
            let text = std::fs::read(&self.file)?;
            let key = KeyPair::try_from(&PrivatePkcs8KeyDer::from_pem_slice(&text)?)?;
            let certificate = CertificateDer::from_pem_slice(&text)?;
            anyhow::Ok(Signer { issuer: Issuer::new(root_parameters(), key), certificate })
        };
        once(&self.signer, || load().with_context(|| format!("cannot use {}", self.file.display())))
    }

    /// As PEM.
    pub fn certificate(&self) -> Result<String> {
        Ok(encode_certificate(&self.signer()?.certificate))
    }

    /// To speak to a guest as `name`.
    pub fn pose_as(&self, name: &str) -> Result<Arc<ServerConfig>> {
        let (mut leaf, key) = (CertificateParams::new([name.to_owned()])?, KeyPair::generate()?);
        leaf.distinguished_name.push(DnType::CommonName, "sandfork interception");
        (leaf.not_before, leaf.not_after) =
            ((SystemTime::now() - DAY).into(), (SystemTime::now() + 30 * DAY).into());
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        leaf.use_authority_key_identifier_extension = true;
        let chain = vec![leaf.signed_by(&key, &self.signer()?.issuer)?.into()];
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key.into())?;
        (config.alpn_protocols, config.send_tls13_tickets) = (vec![HTTP_1.into()], 0);
        Ok(Arc::new(config))
    }

    /// To speak to real servers.
    pub fn client(&self) -> Result<Arc<ClientConfig>> {
        once(&self.client, || {
            let builder =
                ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
            let verifier = rustls_platform_verifier::Verifier::new_with_extra_roots(
                self.extra_roots.clone(),
                provider(),
            )?;
            let mut config = builder
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(verifier))
                .with_no_client_auth();
            config.alpn_protocols = vec![HTTP_1.into()];
            // A shared ticket would tie one sandbox's connections to another's.
            config.resumption = rustls::client::Resumption::disabled();
            Ok(config)
        })
    }
}
