//! Unpacks a tar that a hostile guest made.

use std::cell::Cell;
use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tar::{Archive, EntryType};

/// Long names and extended headers are read into memory whole.
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// Nothing becomes writable by other users.
const UMASK: u32 = 0o022;

/// Nothing lands outside `destination`, and owners, setuid bits, pipes and devices are dropped.
pub fn untrusted(tar: impl Read, destination: &Path, skipped: impl Fn(&Path)) -> Result<()> {
    fs::create_dir_all(destination)?;
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive = Archive::new(Rationed { source: tar, allowance: &allowance });
    archive.set_mask(UMASK);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        allowance.set(u64::MAX);
        let kind = entry.header().entry_type();
        if matches!(
            kind,
            EntryType::Regular
                | EntryType::GNUSparse
                | EntryType::Directory
                | EntryType::Symlink
                | EntryType::Link
        ) {
            // This refuses `..`, and any path or hard link that leaves through a symbolic link.
            let inside = name.is_relative() && entry.unpack_in(destination)?;
            ensure!(inside, "the sandbox sent {}, which is outside the directory", name.display());
            if kind.is_dir() {
                keep_writable(&destination.join(&name))
                    .with_context(|| format!("cannot make {}", name.display()))?;
            }
        } else {
            skipped(&name);
        }
        allowance.set(MAX_HEADER_BYTES);
    }
    // The transfer's own end says whether the archive was complete.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok(())
}

/// A directory's content comes after it, so it cannot be read-only.
fn keep_writable(dir: &Path) -> io::Result<()> {
    let mode = dir.symlink_metadata()?.permissions().mode();
    if mode & 0o700 == 0o700 {
        Ok(())
    } else {
        fs::set_permissions(dir, Permissions::from_mode(mode | 0o700))
    }
}

struct Rationed<'a, R> {
    source: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        let left = self.allowance.get().checked_sub(length as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("the sandbox sent an oversized tar header"))?);
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;
    use tar::{Builder, Header};

    use super::*;

    /// Writes names straight into the header, past the checks of the tar crate's builder.
    fn archive(entries: &[(EntryType, String, String)]) -> Vec<u8> {
        let mut tar = Builder::new(Vec::new());
        for (kind, name, target) in entries {
            let content: &[u8] = if kind.is_file() { b"guest" } else { b"" };
            let mut header = Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
            header.set_entry_type(*kind);
            header.set_mode(0o6577);
            header.set_mtime(7);
            header.set_size(content.len() as u64);
            header.set_cksum();
            tar.append(&header, content).unwrap();
        }
        tar.into_inner().unwrap()
    }

    /// Everything about a tree that an escape could change.
    fn survey(dir: &Path, except: &Path) -> Vec<(std::path::PathBuf, u32, u64, u64, i64)> {
        let mut found = Vec::new();
        for path in
            fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path != except)
        {
            let file = path.symlink_metadata().unwrap();
            if file.is_dir() {
                found.extend(survey(&path, except));
            }
            found.push((path, file.mode(), file.nlink(), file.len(), file.mtime()));
        }
        found.sort();
        found
    }

    fn entry() -> impl Strategy<Value = (EntryType, String, String)> {
        use EntryType::{Char, Directory, Fifo, Link, Regular, Symlink};
        let names = [
            "a",
            "a",
            "a/",
            "b",
            "a/b",
            "a/.",
            "a/secret",
            "a/outside",
            "a/b/secret",
            "../new",
            "a/../../new",
        ];
        let targets = ["..", "../outside", "../outside/secret", "../..", "a", "b", "a/secret", "."];
        (
            select(vec![Regular, Directory, Symlink, Symlink, Link, Char, Fifo]),
            select(names.to_vec()),
            select(targets.to_vec()),
        )
            .prop_map(|(kind, name, target)| (kind, name.to_owned(), target.to_owned()))
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn nothing_outside_changes_and_nothing_inside_is_special(entries in prop::collection::vec(entry(), 1..5)) {
            let world = tempfile::tempdir().unwrap();
            let (outside, destination) = (world.path().join("up/outside"), world.path().join("up/destination"));
            fs::create_dir_all(&outside).unwrap();
            fs::create_dir_all(&destination).unwrap();
            fs::write(outside.join("secret"), "the host's").unwrap();
            let before = survey(world.path(), &destination);

            let _ = untrusted(&archive(&entries)[..], &destination, |_| ());

            prop_assert_eq!(survey(world.path(), &destination), before);
            for (path, mode, ..) in survey(&destination, world.path()) {
                let plain = matches!(mode & libc::S_IFMT, libc::S_IFREG | libc::S_IFDIR) && mode & 0o6022 == 0;
                prop_assert!(plain || path.is_symlink(), "{} has mode {mode:o}", path.display());
            }
        }
    }

    #[test]
    fn an_endless_name_is_refused() {
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::GNULongName);
        header.set_size(1 << 32);
        header.set_cksum();
        let dir = tempfile::tempdir().unwrap();
        let error = untrusted(header.as_bytes().chain(io::repeat(b'a')), dir.path(), |_| ()).unwrap_err();
        assert!(error.to_string().contains("oversized"), "{error}");
    }
}
