//! Links over virtio serial ports.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::thread;
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use sandfork_protocol::serial::Marker;

/// A read waits even while the host is away, when the port itself reports the end of the file.
pub struct Port {
    file: File,
    changes: OwnedFd,
}

impl Port {
    /// The driver adds ports in its own time. The host's deadline bounds the wait.
    pub fn open(number: u32) -> io::Result<Self> {
        let suffix = format!("p{number}");
        let is_ours = |name: &str| name.starts_with("vport") && name.ends_with(&suffix);
        let path = loop {
            match fs::read_dir("/dev")?
                .flatten()
                .find(|entry| entry.file_name().to_str().is_some_and(is_ours))
            {
                Some(entry) => break entry.path(),
                None => thread::sleep(Duration::from_millis(5)),
            }
        };
        let (file, changes) =
            (File::options().read(true).write(true).open(path)?, epoll::create(CreateFlags::CLOEXEC)?);
        epoll::add(&changes, &file, EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?;
        Ok(Self { file, changes })
    }

    /// One step of the handshake. Links here end in good order, so nothing stale precedes the marker.
    pub fn echo_marker(&mut self) -> io::Result<()> {
        let mut marker = [0; size_of::<Marker>()];
        self.read_exact(&mut marker)?;
        self.write_all(&marker)
    }
}

impl Read for Port {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.file.read(buffer)? {
                0 => _ = epoll::wait(&self.changes, &mut [MaybeUninit::uninit()], None)?,
                length => return Ok(length),
            }
        }
    }
}

impl Write for Port {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.file.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
