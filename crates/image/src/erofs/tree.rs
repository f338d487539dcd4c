//! The image's names and inodes, in memory.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

const MAX_NAME: usize = 255;

/// An inode's place in the tree. Hard links share one.
pub(super) type Id = usize;
pub(super) const ROOT: Id = 0;

pub(super) struct Inode {
    pub attributes: Attributes,
    pub kind: Kind,
}

#[derive(Default)]
pub(super) struct Attributes {
    /// Permissions, with the setuid, setgid and sticky bits.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub mtime: i64,
    pub mtime_nanos: u32,
    /// As they are stored after the inode.
    pub xattrs: Vec<u8>,
}

pub(super) enum Kind {
    File { first_block: u32, size: u64 },
    Directory(BTreeMap<Box<[u8]>, Id>),
    Symlink(Box<[u8]>),
    CharacterDevice(u32),
    BlockDevice(u32),
    Fifo,
}

/// An inode that loses its last name stays here, and is left out of the image.
pub(super) struct Tree {
    inodes: Vec<Inode>,
}

impl Tree {
    pub fn new() -> Self {
        Self { inodes: vec![implied_directory()] }
    }

    pub fn inodes(&self) -> &[Inode] {
        &self.inodes
    }

    /// Puts `inode` at `path`. A directory over a directory changes only its attributes.
    pub fn insert(&mut self, path: &[u8], inode: Inode) -> Result<()> {
        let names = split(path)?;
        if let Kind::Directory(_) = inode.kind
            && let Some(existing) = self.find(&names).filter(|&id| self.is_directory(id))
        {
            self.inodes[existing].attributes = inode.attributes;
            return Ok(());
        }
        let id = self.push(inode);
        self.name(&names, id)
    }

    /// Makes `path` another name for what is at `target`.
    pub fn link(&mut self, path: &[u8], target: &[u8]) -> Result<()> {
        let id = split(target)
            .and_then(|names| self.find(&names).context("it is not in the image"))
            .with_context(|| format!("cannot link to \"{}\"", target.escape_ascii()))?;
        ensure!(!self.is_directory(id), "it is a hard link to a directory");
        self.name(&split(path)?, id)
    }

    pub fn is_directory(&self, id: Id) -> bool {
        matches!(self.inodes[id].kind, Kind::Directory(_))
    }

    fn find(&self, names: &[&[u8]]) -> Option<Id> {
        names.iter().try_fold(ROOT, |id, &name| match &self.inodes[id].kind {
            Kind::Directory(entries) => entries.get(name).copied(),
            _ => None,
        })
    }

    fn name(&mut self, names: &[&[u8]], id: Id) -> Result<()> {
        let (&last, parents) = names.split_last().context("the root must be a directory")?;
        let mut parent = ROOT;
        for &name in parents {
            parent = match self.entries(parent)?.get(name) {
                Some(&child) => child,
                None => {
                    let child = self.push(implied_directory());
                    self.entries(parent)?.insert(name.into(), child);
                    child
                }
            };
        }
        self.entries(parent)?.insert(last.into(), id);
        Ok(())
    }

    fn entries(&mut self, id: Id) -> Result<&mut BTreeMap<Box<[u8]>, Id>> {
        match &mut self.inodes[id].kind {
            Kind::Directory(entries) => Ok(entries),
            _ => bail!("one of its parents is not a directory"),
        }
    }

    fn push(&mut self, inode: Inode) -> Id {
        self.inodes.push(inode);
        self.inodes.len() - 1
    }
}

fn implied_directory() -> Inode {
    let attributes = Attributes { mode: 0o755, ..Attributes::default() };
    Inode { attributes, kind: Kind::Directory(BTreeMap::new()) }
}

fn split(path: &[u8]) -> Result<Vec<&[u8]>> {
    let names = path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
    names
        .map(|name| {
            ensure!(name != b"..", "the path contains \"..\"");
            ensure!(!name.contains(&0), "the path contains a NUL byte");
            ensure!(name.len() <= MAX_NAME, "a name is longer than {MAX_NAME} bytes");
            Ok(name)
        })
        .collect()
}
