//! The bytes of one file.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use rustix::buffer::spare_capacity;
use sandfork_protocol::{ByteRange, Failure, FailureKind, MAX_PAYLOAD, Opened, Reply};

use super::Host;

fn require_regular(metadata: &Metadata) -> io::Result<()> {
    match metadata.file_type() {
        kind if kind.is_file() => Ok(()),
        kind if kind.is_dir() => Err(rustix::io::Errno::ISDIR.into()),
        _ => Err(io::Error::other("not a regular file (a device, FIFO or socket)")),
    }
}

/// Never waits for the other end of a FIFO, and never hands out something endless like `/dev/zero`.
pub fn open_regular(options: &mut OpenOptions, path: &str) -> io::Result<(File, Metadata)> {
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path).map_err(|error| {
        fs::metadata(path).ok().and_then(|metadata| require_regular(&metadata).err()).unwrap_or(error)
    })?;
    let metadata = file.metadata()?;
    require_regular(&metadata)?;
    Ok((file, metadata))
}

pub fn read(host: &Host, path: &str, range: Option<ByteRange>) -> Reply<()> {
    let failed = |error| Failure::os(path, error);
    let (mut file, metadata) = open_regular(File::options().read(true), path).map_err(failed)?;
    // Generated files misstate their size, so a short file is measured by reading it.
    let mut start = Vec::new();
    let size = if metadata.len() > MAX_PAYLOAD as u64 {
        Some(metadata.len())
    } else {
        start.reserve(usize::try_from(metadata.len()).unwrap_or(0) + 64);
        let length = (&file).take(MAX_PAYLOAD as u64 + 1).read_to_end(&mut start).map_err(failed)?;
        (length <= MAX_PAYLOAD).then_some(length as u64)
    };
    let range = range.zip(size).map(|(range, size)| {
        range
            .within(size)
            .ok_or_else(|| FailureKind::BadRange.because(format!("{path} has only {size} bytes")))
    });
    let range = range.transpose()?;
    let wanted = range.clone().unwrap_or(0..size.unwrap_or(u64::MAX));
    host.reply(&Ok(Opened { size, range })).map_err(failed)?;

    let mut left = wanted.end - wanted.start;
    if start.is_empty() {
        file.seek(SeekFrom::Start(wanted.start)).map_err(failed)?;
    } else {
        let within =
            |offset| usize::try_from(offset).map_or(start.len(), |offset: usize| offset.min(start.len()));
        let part = within(wanted.start)..within(wanted.end);
        left -= part.len() as u64;
        host.send(Bytes::from(start).slice(part)).map_err(failed)?;
    }
    while left > 0 {
        let mut piece =
            Vec::with_capacity(usize::try_from(left).map_or(MAX_PAYLOAD, |left| left.min(MAX_PAYLOAD)));
        match rustix::io::read(&file, spare_capacity(&mut piece)).map_err(|errno| failed(errno.into()))? {
            0 if size.is_none() => break,
            0 => return Err(FailureKind::Other.because(format!("{path} shrank while it was read"))),
            length => left -= length as u64,
        }
        host.send(piece.into()).map_err(failed)?;
    }
    Ok(())
}

pub fn write(host: &mut Host, path: &str, atomic: bool) -> Reply<()> {
    let written = if atomic { replace(host, path) } else { overwrite(host, path) };
    written.map_err(|error| Failure::os(path, error))
}

fn overwrite(host: &mut Host, path: &str) -> io::Result<()> {
    let (file, old) = open_regular(File::options().write(true).create(true).truncate(false), path)?;
    refill(host, file, &old)
}

/// Cuts the old content off last, and only if it was longer: freeing pages costs more than writing them.
pub fn refill(host: &mut Host, mut file: File, old: &Metadata) -> io::Result<()> {
    let filled = fill(host, &file);
    if old.len() > 0
        && let length = file.stream_position()?
        && length < old.len()
        && (length > 0 || filled.is_ok())
    {
        file.set_len(length)?;
    }
    filled
}

fn fill(host: &mut Host, mut file: &File) -> io::Result<()> {
    while let Some(data) = host.receive()? {
        file.write_all(&data)?;
    }
    Ok(())
}

fn replace(host: &mut Host, path: &str) -> io::Result<()> {
    let old = fs::metadata(path).ok();
    old.as_ref().map(require_regular).transpose()?;
    // Writing through a link changes its target, as any editor would.
    let target = if old.is_some() { fs::canonicalize(path)? } else { std::path::absolute(path)? };
    let directory = target.parent().filter(|_| !path.ends_with('/')).ok_or(rustix::io::Errno::ISDIR)?;
    fs::create_dir_all(directory)?;
    let (partial, file) = create_partial(directory, if old.is_some() { 0o600 } else { 0o666 })?;
    let replaced = fill(host, &file).and_then(|()| {
        if let Some(old) = old {
            fchown(&file, Some(old.uid()), Some(old.gid()))?;
            file.set_permissions(old.permissions())?;
        }
        fs::rename(&partial, &target)
    });
    replaced.inspect_err(|_| drop(fs::remove_file(&partial)))
}

fn create_partial(directory: &Path, mode: u32) -> io::Result<(PathBuf, File)> {
    let mut random = [0; 8];
    rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
    let path = directory.join(format!(".sandfork-{:016x}", u64::from_le_bytes(random)));
    let file = File::options().write(true).create_new(true).mode(mode).open(&path)?;
    Ok((path, file))
}
