//! The Firecracker download, against a server on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sandfork_engine::{FIRECRACKER_RELEASE as RELEASE, download_firecracker};
use sha2::{Digest, Sha256};

/// Laid out as upstream's, with a decoy before the binary.
fn archive() -> Vec<u8> {
    let mut archive =
        tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
    for program in ["jailer", "firecracker"] {
        let mut header = tar::Header::new_gnu();
        header.set_size(program.len() as u64);
        let name = format!("release-{RELEASE}-x86_64/{program}-{RELEASE}-x86_64");
        archive.append_data(&mut header, name, program.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap().finish().unwrap()
}

fn download(served: Vec<u8>, base_path: &str, engines: &Path) -> anyhow::Result<PathBuf> {
    let name = format!("firecracker-{RELEASE}-x86_64.tgz");
    let digest: String = Sha256::digest(archive()).iter().map(|byte| format!("{byte:02x}")).collect();
    let checksum = format!("{digest}  {name}\n");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let releases = format!("http://{}{base_path}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten().take(2) {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let asked =
                head.first().and_then(|line| line.strip_prefix(&format!("GET /releases/{RELEASE}/{name}")));
            let (status, body) = match asked {
                Some(" HTTP/1.1") => (200, &served[..]),
                Some(".sha256.txt HTTP/1.1") => (200, checksum.as_bytes()),
                _ => (404, &[][..]),
            };
            let head =
                format!("HTTP/1.1 {status} x\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
            let _ = client.write_all(&[head.as_bytes(), body].concat());
        }
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(download_firecracker(&releases, engines))
}

#[test]
fn the_binary_is_taken_from_a_matching_archive() {
    let engines = tempfile::tempdir().unwrap();
    let binary = download(archive(), "/releases", engines.path()).unwrap();
    assert_eq!(std::fs::read(&binary).unwrap(), b"firecracker");
    assert_eq!(binary.metadata().unwrap().permissions().mode() & 0o111, 0o111);
}

#[test]
fn a_changed_or_missing_archive_installs_nothing() {
    let engines = tempfile::tempdir().unwrap();
    let changed = download([archive(), vec![0]].concat(), "/releases", engines.path()).unwrap_err();
    assert!(changed.to_string().contains("does not match its checksum"), "{changed:#}");
    let missing = download(archive(), "/elsewhere", engines.path()).unwrap_err();
    assert!(format!("{missing:#}").contains("404"), "{missing:#}");
    assert_eq!(engines.path().read_dir().unwrap().count(), 0);
}
