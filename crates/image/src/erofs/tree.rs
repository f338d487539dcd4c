//! The image's names and inodes, in memory.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, bail, ensure};

const MAX_NAME: usize = 255;
const MAX_PATH: usize = 4096;
/// As many as Linux follows.
const MAX_SYMLINKS: u32 = 40;
/// The memory that the tree may take, which is room for about two million files.
const MAX_METADATA: usize = 512 << 20;
/// About what an inode or a name takes, apart from its text.
const OVERHEAD: usize = 120;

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
    Directory(Entries),
    Symlink(Box<[u8]>),
    CharacterDevice(u32),
    BlockDevice(u32),
    Fifo,
}

type Entries = BTreeMap<Box<[u8]>, Child>;

#[derive(Clone, Copy)]
pub(super) struct Child {
    pub id: Id,
    /// The last layer that wrote to this name or below it. A whiteout hides only what earlier ones left.
    layer: u32,
}

/// An inode that loses its last name stays here, and is left out of the image.
pub(super) struct Tree {
    inodes: Vec<Inode>,
    layer: u32,
    /// Directories that hold nothing from before this layer.
    cleared: HashSet<Id>,
    room: usize,
}

impl Tree {
    pub fn new() -> Self {
        Self { inodes: vec![implied_directory()], layer: 0, cleared: HashSet::new(), room: MAX_METADATA }
    }

    pub fn inodes(&self) -> &[Inode] {
        &self.inodes
    }

    pub fn begin_layer(&mut self) {
        self.layer += 1;
        self.cleared.clear();
    }

    /// Puts `inode` at `path`. A directory over a directory changes only its attributes.
    pub fn insert(&mut self, path: &[u8], inode: Inode) -> Result<()> {
        let names = split(path)?;
        if let Kind::Directory(_) = inode.kind
            && self.find(&names)?.is_some_and(|id| self.is_directory(id))
        {
            self.spend(inode.attributes.xattrs.len())?;
            let existing = self.make_directories(&names)?;
            self.inodes[existing].attributes = inode.attributes;
            return Ok(());
        }
        let id = self.push(inode)?;
        self.name(&names, id)
    }

    /// Makes `path` another name for what is at `target`.
    pub fn link(&mut self, path: &[u8], target: &[u8]) -> Result<()> {
        let id = split(target)
            .and_then(|names| self.find(&names)?.context("it is not in the image"))
            .with_context(|| format!("cannot link to \"{}\"", target.escape_ascii()))?;
        ensure!(!self.is_directory(id), "it is a hard link to a directory");
        self.name(&split(path)?, id)
    }

    /// Hides what earlier layers have at `name` in the directory `parents`.
    pub fn hide(&mut self, parents: &[&[u8]], name: &[u8]) -> Result<()> {
        let Some(parent) = self.walk(parents, false)? else { return Ok(()) };
        match self.entries(parent).get(name).copied() {
            Some(child) if child.layer == self.layer => self.clear(child.id),
            _ => drop(self.entries(parent).remove(name)),
        }
        Ok(())
    }

    /// Hides all that earlier layers have below `id`.
    pub fn clear(&mut self, id: Id) {
        let mut pending = vec![id];
        while let Some(id) = pending.pop() {
            if let Kind::Directory(entries) = &mut self.inodes[id].kind
                && self.cleared.insert(id)
            {
                entries.retain(|_, child| child.layer == self.layer);
                pending.extend(entries.values().map(|child| child.id));
            }
        }
    }

    pub fn is_directory(&self, id: Id) -> bool {
        matches!(self.inodes[id].kind, Kind::Directory(_))
    }

    /// As `mkdir -p`.
    pub fn make_directories(&mut self, names: &[&[u8]]) -> Result<Id> {
        Ok(self.walk(names, true)?.expect("what is missing gets made"))
    }

    /// A symbolic link in the last place is not followed.
    fn find(&mut self, names: &[&[u8]]) -> Result<Option<Id>> {
        let Some((&last, parents)) = names.split_last() else { return Ok(Some(ROOT)) };
        Ok(self.walk(parents, false)?.and_then(|parent| Some(self.entries(parent).get(last)?.id)))
    }

    /// The directory that `names` lead to. Symbolic links are followed as if the image were the root.
    fn walk(&mut self, names: &[&[u8]], make: bool) -> Result<Option<Id>> {
        let mut pending: Vec<_> = names.iter().rev().map(|&name| Cow::Borrowed(name)).collect();
        let (mut here, mut above, mut followed, layer) = (ROOT, Vec::new(), 0, self.layer);
        while let Some(name) = pending.pop() {
            if *name == *b".." {
                here = above.pop().unwrap_or(ROOT);
                continue;
            }
            let child = self.entries(here).get(&*name).copied();
            let next = match child.map(|child| (child, &self.inodes[child.id].kind)) {
                Some((child, Kind::Directory(_))) => child.id,
                Some((_, Kind::Symlink(target))) => {
                    followed += 1;
                    ensure!(followed <= MAX_SYMLINKS, "its path leads through too many symbolic links");
                    pending.extend(components(target).rev().map(|name| Cow::Owned(name.to_vec())));
                    if target.starts_with(b"/") {
                        here = ROOT;
                        above.clear();
                    }
                    continue;
                }
                _ if !make => return Ok(None),
                Some((child, _)) if child.layer == layer => bail!("one of its parents is not a directory"),
                _ => self.push(implied_directory())?,
            };
            if make && child.is_none_or(|child| child.layer != layer) {
                self.set(here, &name, next)?;
            }
            above.push(std::mem::replace(&mut here, next));
        }
        Ok(Some(here))
    }

    fn name(&mut self, names: &[&[u8]], id: Id) -> Result<()> {
        let (&last, parents) = names.split_last().context("the root must be a directory")?;
        let parent = self.make_directories(parents)?;
        self.set(parent, last, id)
    }

    fn set(&mut self, parent: Id, name: &[u8], id: Id) -> Result<()> {
        ensure!(name.len() <= MAX_NAME, "a name is longer than {MAX_NAME} bytes");
        let child = Child { id, layer: self.layer };
        match self.entries(parent).insert(name.into(), child) {
            None => self.spend(OVERHEAD + name.len()),
            Some(_) => Ok(()),
        }
    }

    fn entries(&mut self, directory: Id) -> &mut Entries {
        match &mut self.inodes[directory].kind {
            Kind::Directory(entries) => entries,
            _ => unreachable!("`walk` gives only directories"),
        }
    }

    fn push(&mut self, inode: Inode) -> Result<Id> {
        let target = if let Kind::Symlink(target) = &inode.kind { target.len() } else { 0 };
        self.spend(OVERHEAD + target + inode.attributes.xattrs.len())?;
        self.inodes.push(inode);
        Ok(self.inodes.len() - 1)
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.room = self.room.checked_sub(bytes).with_context(|| {
            format!("the image's names and attributes pass the limit of {} MiB", MAX_METADATA >> 20)
        })?;
        Ok(())
    }
}

fn implied_directory() -> Inode {
    let attributes = Attributes { mode: 0o755, ..Attributes::default() };
    Inode { attributes, kind: Kind::Directory(BTreeMap::new()) }
}

pub(super) fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

/// The names in an entry's path.
pub(super) fn split(path: &[u8]) -> Result<Vec<&[u8]>> {
    ensure!(path.len() <= MAX_PATH, "the path is longer than {MAX_PATH} bytes");
    ensure!(!path.contains(&0), "the path contains a NUL byte");
    ensure!(components(path).all(|name| name != b".."), "the path contains \"..\"");
    Ok(components(path).collect())
}
