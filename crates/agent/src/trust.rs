//! Certificate authorities that the host asks the guest to trust.

use std::fs::{self, File};
use std::io::{self, Read, Write};

use sandfork_protocol::network::CA_BUNDLE;

use crate::files::open_regular;

/// `update-ca-certificates` keeps what is here when it writes the bundle anew.
const DIRECTORY: &str = "/usr/local/share/ca-certificates";
/// Where images of other families keep their bundle.
const OTHER_BUNDLES: [&str; 2] = ["/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];

pub fn add(certificates: &str, roots: Option<String>) -> io::Result<bool> {
    let (ours, mut installed) = (format!("{DIRECTORY}/sandfork.crt"), String::new());
    let _ = open_regular(File::options().read(true), &ours)
        .and_then(|(mut file, _)| file.read_to_string(&mut installed));
    if installed == certificates {
        return Ok(true);
    }
    if !fs::exists(CA_BUNDLE)? {
        fs::create_dir_all("/etc/ssl/certs")?;
        match (OTHER_BUNDLES.iter().find_map(|other| fs::canonicalize(other).ok()), roots) {
            (Some(other), _) => std::os::unix::fs::symlink(other, CA_BUNDLE)?,
            (None, Some(roots)) => fs::write(CA_BUNDLE, roots)?,
            (None, None) => return Ok(false),
        }
    }
    open_regular(File::options().append(true).create(true), CA_BUNDLE)?
        .0
        .write_all(format!("\n{certificates}").as_bytes())?;
    fs::create_dir_all(DIRECTORY)?;
    open_regular(File::options().write(true).create(true).truncate(true), &ours)?
        .0
        .write_all(certificates.as_bytes())
        .map(|()| true)
}
