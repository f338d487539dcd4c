//! Empty disks, judged by e2fsprogs.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use sandfork_image::format_disk;

#[test]
fn a_disk_of_any_size_is_sound_and_nearly_free() {
    let dir = tempfile::tempdir().unwrap();
    let disk = dir.path().join("disk");
    for size_mib in [64, 1000, 256 << 10] {
        format_disk(&disk, size_mib).unwrap();
        let stat = disk.metadata().unwrap();
        assert_eq!(stat.len(), u64::from(size_mib) << 20);
        assert!(stat.blocks() * 512 < 4 << 20, "{size_mib} MiB take {} sectors", stat.blocks());

        assert!(Command::new("/sbin/e2fsck").arg("-fn").arg(&disk).output().unwrap().status.success());
        let dump = Command::new("/sbin/dumpe2fs").env("LC_ALL", "C").arg(&disk).output().unwrap().stdout;
        let dump = String::from_utf8(dump).unwrap();
        assert!(dump.contains("has_journal"));
        // The guest's kernel would fill any other inode table with zeros.
        assert!(
            dump.lines().filter(|line| line.starts_with("Group ")).all(|line| line.contains("ITABLE_ZEROED"))
        );
    }
}

#[test]
fn a_disk_too_small_for_a_journal_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let disk = dir.path().join("disk");
    assert!(format_disk(&disk, 0).unwrap_err().to_string().contains("at least 16 MiB"));
    assert!(!disk.exists());
}
