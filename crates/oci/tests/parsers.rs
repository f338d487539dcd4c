//! What comes from users, registries and archives is either refused or safe to use.

use std::fs::{self, File};
use std::io::Write;
use std::sync::Arc;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use sandfork_oci::{Challenge, Digest, Job, Reference, Source};
use serde_json::json;
use tar::{Builder, EntryType, Header};

const LIMIT: u64 = 1 << 20;

/// Content that starts with `->` makes a symbolic link.
fn archive(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut tar = Builder::new(Vec::new());
    for (path, content) in members {
        let mut header = Header::new_gnu();
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        if let Some(target) = content.strip_prefix(b"->") {
            header.set_entry_type(EntryType::Symlink);
            header.set_size(0);
            tar.append_link(&mut header, path, str::from_utf8(target).unwrap()).unwrap();
        } else {
            header.set_size(content.len() as u64);
            tar.append_data(&mut header, path, *content).unwrap();
        }
    }
    tar.into_inner().unwrap()
}

/// As `docker save` writes an image that has the same layer twice. The second is a link to `twin`.
fn saved(layer: &[u8], twin: &str) -> Vec<u8> {
    let digest = Digest::of(layer).to_string();
    let process = json!({ "Env": ["A=b=c", "BARE"], "WorkingDir": "app", "User": "" });
    let config = json!({ "config": process, "rootfs": { "diff_ids": [digest, digest] } }).to_string();
    let name = format!("{}.json", Digest::of(config.as_bytes()).to_string().trim_prefix("sha256:"));
    let manifest = json!([{ "Config": name, "Layers": ["one/layer.tar", "two/layer.tar"] }]).to_string();
    archive(&[
        (&name, config.as_bytes()),
        ("one/layer.tar", layer),
        ("two/layer.tar", format!("->{twin}").as_bytes()),
        ("manifest.json", manifest.as_bytes()),
    ])
}

fn import(content: &[u8]) -> anyhow::Result<(Source, Vec<u8>)> {
    let scratch = tempfile::tempdir()?;
    let (input, output) = (scratch.path().join("input"), scratch.path().join("output"));
    fs::write(&input, content)?;
    let source = Source::from_path(
        &input,
        None,
        scratch.path(),
        Arc::new(Job { max_bytes: LIMIT, ..Job::default() }),
    )?;
    source.write(&File::create(&output)?)?;
    Ok((source, fs::read(output)?))
}

fn refusal(content: &[u8]) -> String {
    format!("{:#}", import(content).err().expect("it should be refused"))
}

#[test]
fn references_get_dockers_defaults() {
    let digest = Digest::of(b"");
    for (short, full) in [
        ("python", "docker.io/library/python:latest"),
        ("python:3.12-slim", "docker.io/library/python:3.12-slim"),
        ("index.docker.io/team/a__b", "docker.io/team/a__b:latest"),
        ("localhost/app", "localhost/app:latest"),
        ("localhost:5000", "docker.io/library/localhost:5000"),
        ("[::1]:5000/app:v1", "[::1]:5000/app:v1"),
        (&format!("Example.com/app@{digest}"), &format!("example.com/app@{digest}")),
    ] {
        assert_eq!(short.parse::<Reference>().unwrap().to_string(), full);
    }
    for bad in
        ["", "a/../b", "a//b", "a:", "a:b?c", "a@sha256:00", "http://a.b/c", "a.b:99999/c", "a..b", "A"]
    {
        assert!(bad.parse::<Reference>().is_err(), "{bad}");
    }
}

#[test]
fn links_in_an_archive_of_images_stay_in_it() {
    let layer = archive(&[("file", b"content")]);
    let defaults = import(&saved(&layer, "../one/layer.tar")).unwrap().0.defaults;
    assert_eq!(defaults.env, [("A".into(), "b=c".into())].into());
    assert_eq!((defaults.workdir.as_deref(), defaults.user), (Some("/app"), None));

    let mut outside = tempfile::NamedTempFile::new().unwrap();
    outside.write_all(&layer).unwrap();
    let escape = format!("../../../..{}", outside.path().display());
    assert!(refusal(&saved(&layer, &escape)).contains("not in the archive"));
    assert!(refusal(&saved(&layer, "layer.tar")).contains("too many links"));
}

#[test]
fn a_small_file_that_expands_past_the_limit_is_refused() {
    let zeros = vec![0; 8 << 20];
    for plain in [archive(&[("file", &zeros)]), archive(&[("blobs/file", &zeros)])] {
        assert!(refusal(&zstd::encode_all(&plain[..], 1).unwrap()).contains("limit of 1 MiB"));
    }
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_reference_is_stable_and_cannot_bend_its_url(
        text in "([aB.]{1,4}(:[0-9+]{1,5})?/)?[ab]{1,2}([._/%?#@ -]{1,2}[ab]{1,2}){0,2}(:[aB._?/-]{0,3})?",
    ) {
        if let Ok(reference) = text.parse::<Reference>() {
            prop_assert_eq!(&reference.to_string().parse::<Reference>().unwrap(), &reference);
            let path = format!("/v2/{}/manifests/{}", reference.repository, reference.tag.unwrap());
            let url = reqwest::Url::parse(&format!("https://{}{path}", reference.registry)).unwrap();
            prop_assert_eq!((url.path(), url.username(), url.query()), (&*path, "", None));
        }
    }

    #[test]
    fn a_challenge_gives_back_its_parameters(
        parameters in btree_map("[a-z]{1,6}", "[a-z\"\\\\,= :/]{0,12}", 0..5),
        separator in ", ?",
        next in "(, Basic realm=\"other\")?",
    ) {
        let quoted = parameters.iter().map(|(name, value)| format!("{}={value:?}", name.to_uppercase()));
        let header = format!("Bearer {}{next}", quoted.collect::<Vec<_>>().join(&separator));
        prop_assert_eq!(Challenge::parse(&header), Challenge { scheme: "bearer".into(), parameters });
    }

    #[test]
    fn any_header_is_some_challenge(header in "[a é\"\\\\,=]{0,30}") {
        prop_assert!(Challenge::parse(&header).parameters.len() <= header.matches('=').count());
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_damaged_archive_of_images_is_refused_or_gives_the_same_file(
        damage in vec((any::<Index>(), any::<u8>()), 1..3),
        compressed: bool,
    ) {
        let sound = saved(&archive(&[("file", b"content")]), "../one/layer.tar");
        let mut damaged = sound.clone();
        // No digest covers manifest.json, which comes last.
        let covered = damaged.len() - 2048;
        for (at, byte) in damage {
            damaged[at.index(covered)] = byte;
        }
        if compressed {
            damaged = zstd::encode_all(&damaged[..], 1).unwrap();
        }
        if let Ok((_, file)) = import(&damaged) {
            prop_assert!(file == import(&sound).unwrap().1);
        }
    }
}
