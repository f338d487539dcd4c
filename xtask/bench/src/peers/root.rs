//! The default image in the forms that peers take, kept for as long as it is the default.

use std::fs::{self, DirBuilder, File};
use std::io::{BufWriter, Read, Seek};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::finish;
use crate::inputs::{Inputs, note};

/// What the rows run. Loading the whole image takes microsandbox many minutes in the lab.
const ESSENTIALS: &str = "bin lib lib64 root tmp etc etc/group etc/passwd usr usr/bin usr/bin/cat usr/bin/dash \
    usr/bin/sh usr/bin/sort usr/bin/true usr/lib usr/lib/x86_64-linux-gnu usr/lib/x86_64-linux-gnu/libc.so.6 \
    usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2 usr/lib64 usr/lib64/ld-linux-x86-64.so.2";

/// Makes the form `name` once. It appears only when whole.
fn cached(inputs: &Inputs, name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let images = inputs.cache.join("images");
    let directory = images.join(inputs.image.file_stem().context("the image has no name")?);
    let path = directory.join(name);
    if path.exists() {
        return Ok(path);
    }
    note(&format!("making {}, once", path.display()));
    if !directory.exists() && images.exists() {
        fs::remove_dir_all(&images).with_context(|| format!("cannot remove {}", images.display()))?;
    }
    // The image has setuid programs.
    DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
    let staging = tempfile::tempdir_in(&directory)?;
    make(&staging.path().join(name))?;
    fs::rename(staging.path().join(name), &path)?;
    Ok(path)
}

pub fn directory(inputs: &Inputs) -> Result<PathBuf> {
    cached(inputs, "root", |path| {
        let extract = format!("--extract={}", path.display());
        finish(Command::new("fsck.erofs").args([&extract, "--preserve-perms"]).arg(&inputs.image))
            .context("cannot unpack the image, which takes erofs-utils 1.5 or later")
    })
}

/// [`ESSENTIALS`] as `docker save` would write them, in one layer.
pub fn archive(inputs: &Inputs) -> Result<PathBuf> {
    let root = directory(inputs)?;
    cached(inputs, "essentials.tar", |path| {
        let mut layer = tar::Builder::new(BufWriter::new(tempfile::tempfile_in(&inputs.cache)?));
        layer.follow_symlinks(false);
        layer.sparse(false);
        for name in ESSENTIALS.split_whitespace() {
            layer
                .append_path_with_name(root.join(name), name)
                .with_context(|| format!("cannot pack {name}"))?;
        }
        let mut layer = layer.into_inner()?.into_inner()?;
        let rootfs = json!({ "type": "layers", "diff_ids": [format!("sha256:{}", sha256(&mut layer)?)] });
        let environment = json!({ "Env": ["PATH=/usr/bin"] });
        let config =
            json!({ "architecture": "amd64", "os": "linux", "config": environment, "rootfs": rootfs });
        let manifest =
            json!([{ "Config": "config.json", "RepoTags": ["bench:latest"], "Layers": ["layer.tar"] }]);

        let mut archive = tar::Builder::new(BufWriter::new(File::create(path)?));
        archive.sparse(false);
        for (name, content) in [("manifest.json", manifest.to_string()), ("config.json", config.to_string())]
        {
            let mut header = tar::Header::new_gnu();
            header.set_mode(0o644);
            header.set_size(content.len() as u64);
            archive.append_data(&mut header, name, content.as_bytes())?;
        }
        archive.append_file("layer.tar", &mut layer)?;
        Ok(archive.into_inner()?.into_inner().map(drop)?)
    })
}

/// Leaves the file at its start.
fn sha256(file: &mut File) -> Result<String> {
    let (mut hash, mut buffer) = (Sha256::new(), vec![0; 1 << 20]);
    file.rewind()?;
    while let length @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..length]);
    }
    file.rewind()?;
    Ok(hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
