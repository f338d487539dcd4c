//! The EROFS writer, judged by erofs-utils.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use sandfork_image::erofs::Writer;
use tar::{Builder, EntryType, Header};
use tempfile::{NamedTempFile, TempDir};

#[derive(Clone, Debug, PartialEq)]
enum Content {
    Directory,
    File(Vec<u8>),
    Symlink(Vec<u8>),
    Fifo,
    Device(u32, u32),
}

#[derive(Clone, Debug, PartialEq)]
struct Node {
    content: Content,
    mode: u32,
    owner: (u32, u32),
    mtime: (i64, i64),
}

/// One entry of an archive. `link` makes it a hard link to an earlier one.
#[derive(Clone, Debug)]
struct Step {
    parent: Index,
    name: Vec<u8>,
    node: Node,
    xattr: Option<Vec<u8>>,
    link: Option<Index>,
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Only root can extract devices, other owners and unreadable files.
fn node() -> impl Strategy<Value = Node> {
    let size = prop_oneof![0..100_usize, 4090..4100_usize, 0..600_000_usize];
    let file = (size, 0..4_usize)
        .prop_map(|(size, step)| (0..size).map(|at| (at * step % 251).to_le_bytes()[0]).collect());
    let target = prop_oneof![1..50_usize, 3990..4096_usize].prop_map(|length| vec![b'x'; length]);
    let device = |(major, minor)| if is_root() { Content::Device(major, minor) } else { Content::Fifo };
    let content = prop_oneof![
        2 => Just(Content::Directory),
        3 => file.prop_map(Content::File),
        1 => target.prop_map(Content::Symlink),
        1 => Just(Content::Fifo),
        1 => (0..256_u32, 0..1_u32 << 20).prop_map(device),
    ];
    let owner = (0..u32::MAX, 0..u32::MAX);
    (content, 0..0o10000_u32, owner, (0..1_i64 << 33, 0..1_000_000_000_i64)).prop_map(
        |(content, mode, owner, mtime)| {
            let ourselves = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
            // fsck.erofs sets owners after modes, which clears the setuid and setgid bits.
            let mode = match content {
                Content::Symlink(_) => 0o777,
                _ => mode & 0o1777 | if is_root() { 0 } else { 0o700 },
            };
            Node { content, mode, owner: if is_root() { owner } else { ourselves }, mtime }
        },
    )
}

fn step() -> impl Strategy<Value = Step> {
    let byte = any::<u8>().prop_map(|byte| if matches!(byte, 0 | b'/') { b'\n' } else { byte });
    // The short names collide, and some sort before "." and "..".
    let name = prop_oneof![vec(prop::sample::select(&b"+a"[..]), 1..3), vec(byte, 3..256)];
    let xattr = prop::option::weighted(0.3, vec(any::<u8>(), 0..3000));
    (any::<Index>(), name, node(), xattr, prop::option::weighted(0.15, any::<Index>()))
        .prop_map(|(parent, name, node, xattr, link)| Step { parent, name, node, xattr, link })
}

fn header(entry_type: EntryType, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(entry_type);
    header.set_size(size);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    header
}

/// Appends an entry whose path and other details are in PAX records.
fn append(tar: &mut Builder<Vec<u8>>, mut header: Header, records: &[(&str, &[u8])], content: &[u8]) {
    tar.append_pax_extensions(records.iter().copied()).unwrap();
    header.set_cksum();
    tar.append(&header, content).unwrap();
}

fn append_node(tar: &mut Builder<Vec<u8>>, path: &Path, node: &Node, xattr: Option<&[u8]>) {
    let mtime = format!("{}.{:09}", node.mtime.0, node.mtime.1);
    let uid = node.owner.0.to_string();
    let mut records =
        vec![("path", path.as_os_str().as_bytes()), ("mtime", mtime.as_bytes()), ("uid", uid.as_bytes())];
    records.extend(xattr.map(|value| ("SCHILY.xattr.user.note", value)));
    let (entry_type, content) = match &node.content {
        Content::Directory => (EntryType::Directory, &[][..]),
        Content::File(content) => (EntryType::Regular, &content[..]),
        Content::Symlink(target) => {
            records.push(("linkpath", target));
            (EntryType::Symlink, &[][..])
        }
        Content::Fifo => (EntryType::Fifo, &[][..]),
        Content::Device(..) => (EntryType::Char, &[][..]),
    };
    let mut header = header(entry_type, content.len() as u64);
    header.set_mode(node.mode);
    header.set_gid(node.owner.1.into());
    if let Content::Device(major, minor) = node.content {
        header.set_device_major(major).unwrap();
        header.set_device_minor(minor).unwrap();
    }
    append(tar, header, &records, content);
}

/// The archive that the steps describe, and the tree that it should become.
fn play(steps: &[Step]) -> (Vec<u8>, BTreeMap<PathBuf, Node>) {
    let (mut tar, mut tree) = (Builder::new(Vec::new()), BTreeMap::<PathBuf, Node>::new());
    for step in steps {
        let (mut directories, others): (Vec<_>, Vec<_>) =
            tree.keys().cloned().partition(|path| tree[path].content == Content::Directory);
        directories.retain(|path| path.as_os_str().len() < 2000);
        directories.push(PathBuf::new());
        let path = step.parent.get(&directories).join(OsStr::from_bytes(&step.name));
        let node = match step.link.filter(|_| !others.is_empty()).map(|index| index.get(&others)) {
            Some(target) => {
                let records = [("path", &path), ("linkpath", target)]
                    .map(|(key, path)| (key, path.as_os_str().as_bytes()));
                append(&mut tar, header(EntryType::Link, 0), &records, b"");
                tree[target].clone()
            }
            None => {
                append_node(&mut tar, &path, &step.node, step.xattr.as_deref());
                step.node.clone()
            }
        };
        if node.content != Content::Directory {
            tree.retain(|other, _| !other.starts_with(&path));
        }
        tree.insert(path, node);
    }
    (tar.into_inner().unwrap(), tree)
}

fn image_of(tar: impl Read) -> anyhow::Result<NamedTempFile> {
    let image = NamedTempFile::new()?;
    let mut writer = Writer::new(image.as_file());
    writer.append_tar(tar)?;
    writer.finish()?;
    Ok(image)
}

fn run(program: &str, args: &[&str], image: &NamedTempFile) -> String {
    let output =
        Command::new(program).args(args).arg(image.path()).output().expect("erofs-utils is installed");
    assert!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy_owned(output.stdout)
}

fn extract(image: &NamedTempFile) -> BTreeMap<PathBuf, Node> {
    let dir = TempDir::new().unwrap();
    let root = dir.path().join("root");
    run("fsck.erofs", &[&format!("--extract={}", root.display()), "--preserve-perms"], image);
    let (mut tree, mut pending) = (BTreeMap::new(), vec![root.clone()]);
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(directory).unwrap() {
            let path = entry.unwrap().path();
            let stat = path.symlink_metadata().unwrap();
            let content = match stat.file_type() {
                kind if kind.is_dir() => Content::Directory,
                kind if kind.is_symlink() => {
                    Content::Symlink(path.read_link().unwrap().into_os_string().into_vec())
                }
                kind if kind.is_fifo() => Content::Fifo,
                kind if kind.is_char_device() => {
                    Content::Device(rustix::fs::major(stat.rdev()), rustix::fs::minor(stat.rdev()))
                }
                _ => Content::File(fs::read(&path).unwrap()),
            };
            pending.extend(stat.is_dir().then(|| path.clone()));
            let (owner, mtime) = ((stat.uid(), stat.gid()), (stat.mtime(), stat.mtime_nsec()));
            let node = Node { content, mode: stat.mode() & 0o7777, owner, mtime };
            tree.insert(path.strip_prefix(&root).unwrap().to_owned(), node);
        }
    }
    tree
}

fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Config::default()
    }
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn an_image_extracts_to_what_its_archive_held(steps in vec(step(), 0..60)) {
        let (tar, expected) = play(&steps);
        let extracted = extract(&image_of(&tar[..]).unwrap());
        prop_assert!(extracted.keys().eq(expected.keys()));
        for (path, node) in &expected {
            prop_assert!(extracted[path] == *node, "{path:?} differs");
        }
    }

    #[test]
    fn a_damaged_archive_is_refused_or_gives_a_sound_image(
        steps in vec(step(), 1..6),
        damage in vec((0..2048_usize, prop::sample::select(&b"\0\n =./019"[..])), 1..4),
    ) {
        let (mut tar, _) = play(&steps);
        for (offset, byte) in damage {
            tar[offset] = byte;
        }
        if let Ok(image) = image_of(&tar[..]) {
            run("fsck.erofs", &["--extract"], &image);
        }
    }
}

#[test]
fn a_directory_can_span_many_blocks() {
    let names: Vec<_> =
        (0..10_000).map(|n| PathBuf::from(format!("big/{n}-{}", "x".repeat(n % 200)))).collect();
    let mut tar = Builder::new(Vec::new());
    for name in &names {
        tar.append_data(&mut header(EntryType::Regular, 0), name, io::empty()).unwrap();
    }
    let extracted = extract(&image_of(&tar.into_inner().unwrap()[..]).unwrap());
    assert_eq!(extracted.len(), names.len() + 1);
    assert!(names.iter().all(|name| extracted.contains_key(name)));
}

#[test]
fn a_file_can_pass_4_gib() {
    const ZEROS: u64 = 4 << 30;
    let mut header = header(EntryType::Regular, ZEROS + 4);
    header.set_path("huge").unwrap();
    header.set_cksum();
    let image = image_of(header.as_bytes().chain(io::repeat(0).take(ZEROS)).chain(&b"tail"[..])).unwrap();
    assert!(run("dump.erofs", &["--path=/huge"], &image).contains(&format!("Size: {} ", ZEROS + 4)));
    let mut tail = [0; 4];
    std::os::unix::fs::FileExt::read_exact_at(&File::open(&image).unwrap(), &mut tail, 4096 + ZEROS).unwrap();
    assert_eq!(&tail, b"tail");
}

#[test]
fn hard_links_share_an_inode_with_its_setuid_bit_and_xattrs() {
    let mut tar = Builder::new(Vec::new());
    let mut program = header(EntryType::Regular, 2);
    program.set_mode(0o4755);
    let records: [(&str, &[u8]); 3] = [
        ("path", b"first"),
        ("SCHILY.xattr.security.capability", b"\n\0=\n"),
        ("SCHILY.xattr.com.apple.x", b"dropped"),
    ];
    append(&mut tar, program, &records, b"hi");
    tar.append_link(&mut header(EntryType::Link, 0), "second", "first").unwrap();
    let image = image_of(&tar.into_inner().unwrap()[..]).unwrap();

    let [first, second] =
        ["first", "second"].map(|name| run("dump.erofs", &[&format!("--path=/{name}")], &image));
    let inode = |dump: &str| dump.lines().find(|line| line.starts_with("NID:")).map(str::to_owned);
    assert_eq!(inode(&first), inode(&second));
    assert!(first.contains("Links: 2") && first.contains("Xattr size: 32"), "{first}");
    // dump.erofs does not show the bit. The mode follows the xattr count in the inode.
    let bytes = fs::read(&image).unwrap();
    let stored = [&6_u16.to_le_bytes()[..], &0o104_755_u16.to_le_bytes()].concat();
    assert!(bytes.windows(4).any(|window| window == stored));
}

#[test]
fn bad_entries_are_refused_with_their_cause() {
    let refusal = |entry_type, size, records: &[(&str, &[u8])]| {
        let mut tar = Builder::new(Vec::new());
        tar.append_link(&mut header(EntryType::Symlink, 0), "etc", "/etc").unwrap();
        append(&mut tar, header(entry_type, size), records, b"");
        format!("{:#}", image_of(&tar.into_inner().unwrap()[..]).unwrap_err())
    };
    let file = |size, records: &[(&str, &[u8])]| refusal(EntryType::Regular, size, records);
    for (message, cause) in [
        (file(0, &[("path", b"a/../../b")]), r#"cannot add "a/../../b": the path contains "..""#),
        (file(0, &[("path", b"etc/passwd")]), "too many symbolic links"),
        (file(0, &[("path", &[b'a'; 256])]), "longer than 255 bytes"),
        (file(0, &[("path", b".")]), "the root must be a directory"),
        (file(0, &[("path", b"a"), ("uid", b"4294967296")]), "uid is too large"),
        (file(0, &[("path", b"a"), ("size", b"18446744073709551615")]), "would pass 16 TiB"),
        (file(0, &[("path", b"a"), ("comment", &vec![b'a'; 1 << 20])]), "larger than 1 MiB"),
        (file(1 << 20, &[("path", b"a")]), "cannot read its content"),
        (refusal(EntryType::Link, 0, &[("path", b"a"), ("linkpath", b"b")]), "not in the image"),
        (refusal(EntryType::Link, 0, &[("path", b"a"), ("linkpath", b".")]), "link to a directory"),
    ] {
        assert!(message.contains(cause), "{message:?} lacks {cause:?}");
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Change {
    File,
    Directory,
    Whiteout,
    Opaque,
}

fn layer() -> impl Strategy<Value = Vec<(PathBuf, Change)>> {
    let path = vec(prop::sample::select(&["a", "b"][..]), 1..4).prop_map(PathBuf::from_iter);
    let change =
        prop::sample::select(&[Change::File, Change::Directory, Change::Whiteout, Change::Opaque][..]);
    vec((path, change), 0..8).prop_map(|mut changes: Vec<(PathBuf, Change)>| {
        let files: Vec<_> =
            changes.iter().filter(|each| each.1 == Change::File).map(|each| each.0.clone()).collect();
        // No tool writes a layer that has both a file and something inside it.
        changes.retain(|(path, change)| {
            files.iter().all(|file| !path.starts_with(file) || (path == file && *change != Change::Opaque))
        });
        changes
    })
}

/// As the OCI specification words it: whiteouts come first, wherever they are in the layer.
fn stack(tree: &mut BTreeMap<PathBuf, Content>, layer: &[(PathBuf, Change)], number: u8) {
    for (path, change) in layer {
        match change {
            Change::Whiteout => tree.retain(|old, _| !old.starts_with(path)),
            Change::Opaque => tree.retain(|old, _| !old.starts_with(path) || old == path),
            Change::File | Change::Directory => {}
        }
    }
    for (path, change) in layer.iter().filter(|each| each.1 != Change::Whiteout) {
        let directories = path.ancestors().filter(|path| !path.is_empty());
        tree.extend(directories.map(|path| (path.to_owned(), Content::Directory)));
        if *change == Change::File {
            tree.retain(|old, _| !old.starts_with(path));
            tree.insert(path.clone(), Content::File(vec![number]));
        }
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn layers_stack_whatever_the_order_of_their_whiteouts(layers in vec(layer(), 1..4)) {
        let (image, mut expected) = (NamedTempFile::new().unwrap(), BTreeMap::new());
        let mut writer = Writer::new(image.as_file());
        for (layer, number) in layers.iter().zip(0..) {
            let mut tar = Builder::new(Vec::new());
            for (path, change) in layer {
                let hidden = format!(".wh.{}", path.file_name().unwrap().display());
                let (entry_type, path, content) = match change {
                    Change::File => (EntryType::Regular, path.clone(), &[number][..]),
                    Change::Directory => (EntryType::Directory, path.clone(), &[][..]),
                    Change::Whiteout => (EntryType::Regular, path.with_file_name(hidden), &[][..]),
                    Change::Opaque => (EntryType::Regular, path.join(".wh..wh..opq"), &[][..]),
                };
                tar.append_data(&mut header(entry_type, content.len() as u64), path, content).unwrap();
            }
            writer.append_tar(&tar.into_inner().unwrap()[..]).unwrap();
            stack(&mut expected, layer, number);
        }
        writer.finish().unwrap();
        let found: BTreeMap<_, _> = extract(&image).into_iter().map(|(path, node)| (path, node.content)).collect();
        prop_assert_eq!(found, expected);
    }
}
