//! Gives every inode its place, then writes directories, inodes and the superblock.

use std::borrow::Cow;

use anyhow::{Context, Result};

use super::blocks::Blocks;
use super::encoding::{self, BLOCK_SIZE, DirectoryEntry, INODE_SIZE, Place, SLOT_SIZE};
use super::tree::{Id, Kind, ROOT, Tree};

struct Layout<'a> {
    tree: &'a Tree,
    /// The inodes that have a name. Siblings are neighbours, so listing a directory reads few blocks.
    order: Vec<Id>,
    /// By [`Id`].
    slots: Vec<Slot>,
}

#[derive(Clone, Copy)]
struct Slot {
    parent: Id,
    links: u32,
    /// In the inode area.
    offset: usize,
    place: Place,
}

pub(super) fn write(tree: &Tree, mut blocks: Blocks) -> Result<()> {
    let mut layout = Layout::walk(tree);
    let mut area = vec![0; layout.place(&mut blocks)?];
    for (index, &id) in layout.order.iter().enumerate() {
        let (inode, slot, content) = (&tree.inodes()[id], layout.slots[id], layout.content(id));
        let size = match inode.kind {
            Kind::File { size, .. } => size,
            _ => content.len() as u64,
        };
        let serial = u32::try_from(index + 1).context("there are too many files")?;
        let mut record = encoding::inode(inode, serial, slot.links, size, slot.place)?;
        match slot.place {
            Place::Inline => record.extend_from_slice(&content),
            Place::Blocks(first) => blocks.write(first, &content)?,
        }
        area[slot.offset..][..record.len()].copy_from_slice(&record);
    }
    let inode_area = blocks.append(&area[..], area.len() as u64)?;
    let root_nid = u16::try_from(layout.nid(ROOT)).expect("the root comes first");
    blocks
        .write(0, &encoding::superblock(root_nid, layout.order.len() as u64, blocks.count(), inode_area))?;
    blocks.close()
}

impl<'a> Layout<'a> {
    /// Finds the inodes that can be reached from the root, and counts their links.
    fn walk(tree: &'a Tree) -> Self {
        let unvisited = Slot { parent: ROOT, links: 0, offset: 0, place: Place::Blocks(0) };
        let (mut order, mut slots) = (vec![ROOT], vec![unvisited; tree.inodes().len()]);
        slots[ROOT].links = 1;
        let mut next = 0;
        while let Some(&id) = order.get(next) {
            next += 1;
            let Kind::Directory(entries) = &tree.inodes()[id].kind else { continue };
            // "." is a link to it, and so is each subdirectory's "..".
            slots[id].links += 1;
            for child in entries.values().map(|child| child.id) {
                if slots[child].links == 0 {
                    order.push(child);
                }
                slots[child].parent = id;
                slots[child].links += 1;
                slots[id].links += u32::from(tree.is_directory(child));
            }
        }
        Self { tree, order, slots }
    }

    /// Decides where each inode and its content go, and returns the size of the inode area.
    fn place(&mut self, blocks: &mut Blocks) -> Result<usize> {
        // Nids become inode numbers, and C libraries skip directory entries whose number is 0.
        let mut end = INODE_SIZE;
        for &id in &self.order {
            let inode = &self.tree.inodes()[id];
            let head = INODE_SIZE + inode.attributes.xattrs.len();
            // A directory's size does not depend on the nids in it, which are not all known yet.
            let content = self.content(id).len();
            let (place, length) = match inode.kind {
                Kind::File { first_block, size: 1.. } => (Place::Blocks(first_block), head),
                _ if content == 0 => (Place::Blocks(0), head),
                _ if head + content <= BLOCK_SIZE => (Place::Inline, head + content),
                _ => (Place::Blocks(blocks.reserve(content as u64)?), head),
            };
            let crosses_blocks = end % BLOCK_SIZE + length > BLOCK_SIZE;
            let offset = if crosses_blocks { end.next_multiple_of(BLOCK_SIZE) } else { end };
            self.slots[id] = Slot { offset, place, ..self.slots[id] };
            end = (offset + length).next_multiple_of(SLOT_SIZE);
        }
        Ok(end)
    }

    fn nid(&self, id: Id) -> u64 {
        (self.slots[id].offset / SLOT_SIZE) as u64
    }

    /// The content that is still to be written. A file's is in the image already.
    fn content(&self, id: Id) -> Cow<'a, [u8]> {
        let inodes = self.tree.inodes();
        match &inodes[id].kind {
            Kind::Directory(entries) => {
                let dots = [(&b"."[..], id), (b"..", self.slots[id].parent)];
                let named = entries.iter().map(|(name, child)| (&**name, child.id)).chain(dots);
                let entry = |(name, id)| DirectoryEntry { name, nid: self.nid(id), kind: &inodes[id].kind };
                encoding::directory(named.map(entry).collect()).into()
            }
            Kind::Symlink(target) => Cow::Borrowed(target),
            Kind::File { .. } | Kind::CharacterDevice(_) | Kind::BlockDevice(_) | Kind::Fifo => {
                Cow::default()
            }
        }
    }
}
