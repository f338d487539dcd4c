//! Block maps, qcow2 layers and digests against plain arrays.

use std::fs::File;
use std::os::unix::fs::FileExt;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sandfork_blocks::{BLOCK, BlockMap, Digest, Extent, Layered, ZEROS, bytes, qcow2, sparse};

const BLOCKS: u64 = 1500;

/// Runs of blocks filled with one byte. Later ones win.
type Writes = Vec<(u64, u64, u8)>;

fn writes() -> impl Strategy<Value = Writes> {
    prop::collection::vec((0..BLOCKS - 600, prop_oneof![1..4u64, 1..600u64], 0..4u8), 0..6)
}

/// Each write as a layer of its own, and the byte that each block should hold.
fn layered(writes: &[(u64, u64, u8)]) -> (Layered, Vec<Option<u8>>) {
    let (mut layered, mut model) = (Layered::default(), vec![None; BLOCKS.try_into().unwrap()]);
    for (source, &(start, count, byte)) in (1..).zip(writes) {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&vec![byte; bytes(count).try_into().unwrap()], bytes(3)).unwrap();
        layered.files.insert(source, file);
        let extent = Extent { start, count, source: if byte == 0 { ZEROS } else { source }, offset: 3 };
        layered.map = layered.map.under(&BlockMap::try_from(vec![extent]).unwrap());
        extent.blocks().for_each(|block| model[usize::try_from(block).unwrap()] = Some(byte));
    }
    (layered, model)
}

fn content(layered: &Layered) -> Vec<u8> {
    let mut all = vec![9; bytes(BLOCKS).try_into().unwrap()];
    layered.read(0, &mut all).unwrap();
    all
}

fn flat(layered: &Layered) -> File {
    let file = tempfile::tempfile().unwrap();
    file.set_len(bytes(BLOCKS)).unwrap();
    layered.copy_to(&layered.map.changes_from(&BlockMap::default()), &file, 0).unwrap();
    file
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn later_layers_win(writes in writes()) {
        let (layered, model) = layered(&writes);
        prop_assert!(content(&layered) == model.iter().flat_map(|byte| [byte.unwrap_or(0); BLOCK]).collect::<Vec<_>>());
        prop_assert!(BlockMap::try_from(layered.map.extents().to_vec()).is_ok());
    }

    #[test]
    fn patching_an_ancestor_gives_its_descendant(old in writes(), more in writes()) {
        let (ancestor, descendant) = (layered(&old).0, layered(&[old, more].concat()).0);
        let (before, patched) = (flat(&ancestor), tempfile::tempfile().unwrap());
        sparse::clone(&before, &patched).unwrap();
        let changes = descendant.map.changes_from(&ancestor.map);
        descendant.copy_to(&changes, &patched, 0).unwrap();
        let expected = Digest::of_bytes(&content(&descendant));
        prop_assert_eq!(Digest::of_file(&patched).unwrap(), expected);
        prop_assert_eq!(Digest::of_file(&before).unwrap().updated(&before, &patched, &changes).unwrap(), expected);
        prop_assert_eq!(expected == Digest::of_file(&before).unwrap(), content(&ancestor) == content(&descendant));
    }

    #[test]
    fn a_qcow2_layer_reads_back_as_written(writes in writes()) {
        let (original, model) = layered(&writes);
        let file = tempfile::tempfile().unwrap();
        qcow2::write(&file, BLOCKS, &original).unwrap();
        let read = Layered { map: qcow2::read_map(&file, BLOCKS, 1).unwrap(), files: [(1, file)].into() };
        prop_assert!(content(&read) == content(&original));
        let held: u64 = read.map.extents().iter().map(|extent| extent.count).sum();
        prop_assert_eq!(held, model.iter().flatten().count() as u64);
    }

    #[test]
    fn a_damaged_qcow2_layer_never_maps_past_the_disk(
        writes in writes(),
        damage in prop::collection::vec((0..3u64, 0..110u64, any::<u8>()), 1..9),
    ) {
        let file = tempfile::tempfile().unwrap();
        qcow2::write(&file, BLOCKS, &layered(&writes).0).unwrap();
        for (block, offset, byte) in damage {
            file.write_all_at(&[byte], bytes(block) + offset).unwrap();
        }
        let map = qcow2::read_map(&file, BLOCKS, 1).unwrap_or_default();
        prop_assert!(map.extents().iter().all(|extent| extent.blocks().end <= BLOCKS));
    }
}
