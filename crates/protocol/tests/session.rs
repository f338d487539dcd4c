//! Sessions over links that break at arbitrary bytes, and against a peer that sends garbage.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sandfork_protocol::serial::Marker;
use sandfork_protocol::{Call, CallError, Channel, Hello, Session};
use tokio::io::{AsyncReadExt, duplex};

fn run<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

/// Joins two sessions until either has read its allowance of bytes.
async fn link(host: &Session, guest: &Session, to_guest: u64, to_host: u64, accept: impl Fn(Call)) {
    let (host_writer, guest_reader) = duplex(5000);
    let (guest_writer, host_reader) = duplex(5000);
    let guest_end = async {
        let mut reader = guest_reader.take(to_guest);
        let hello = Hello::read(&mut reader).await?;
        guest.serve_guest(hello, reader, guest_writer, accept).await
    };
    let Err(broken) = tokio::select! {
        broken = host.serve_host(host_reader.take(to_host), host_writer) => broken,
        broken = guest_end => broken,
    };
    assert_ne!(broken.kind(), std::io::ErrorKind::InvalidData, "{broken}");
}

async fn echo(mut call: Call) {
    while let Ok(Some(data)) = call.receiver.data().await {
        if call.sender.send_data(Channel::Main, data).await.is_err() {
            return;
        }
    }
    let _ = call.sender.send_end().await;
}

async fn round_trip(session: Session, size: usize) {
    let sent: Vec<u8> = (0..size).map(|i| (i % 251).try_into().unwrap()).collect();
    let Call { sender, mut receiver } = session.open();
    let send = async {
        sender.send_data(Channel::Main, sent.clone().into()).await.unwrap();
        sender.send_end().await.unwrap();
    };
    let mut received = Vec::new();
    tokio::join!(send, async {
        while let Some(data) = receiver.data().await.unwrap() {
            received.extend_from_slice(&data);
        }
    });
    assert!(received == sent, "{size} bytes came back changed");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn calls_run_once_and_lose_nothing_however_links_break(
        sizes in prop::collection::vec(prop_oneof![0..100usize, 0..1_500_000usize], 1..6),
        cuts in prop::collection::vec((prop_oneof![0..200u64, 0..900_000u64], 0..900_000u64), 0..20),
    ) {
        let opened = Arc::new(AtomicUsize::new(0));
        run(async {
            let (host, guest) = (Session::new(7), Session::new(7));
            let calls: Vec<_> = sizes.iter().map(|&size| tokio::spawn(round_trip(host.clone(), size))).collect();
            let links = async {
                for (to_guest, to_host) in cuts.into_iter().chain([(u64::MAX, u64::MAX)]) {
                    link(&host, &guest, to_guest, to_host, |call| {
                        opened.fetch_add(1, Ordering::Relaxed);
                        tokio::spawn(echo(call));
                    })
                    .await;
                }
            };
            tokio::select! {
                () = links => panic!("the last link broke"),
                () = async { for call in calls { call.await.unwrap() } } => {}
            }
        });
        prop_assert_eq!(opened.load(Ordering::Relaxed), sizes.len());
    }

    #[test]
    fn arbitrary_frames_end_the_link_without_a_panic(
        frames in prop::collection::vec((0..10u8, 0..3u64, 0..4u64, prop::collection::vec(any::<u8>(), 0..10)), 0..30),
    ) {
        let mut bytes = [&1u32.to_le_bytes()[..], &7u64.to_le_bytes(), &0u64.to_le_bytes()].concat();
        for (kind, call, acknowledged, payload) in frames {
            let length = u32::try_from(payload.len()).unwrap().to_le_bytes();
            bytes.extend([&[kind][..], &length, &call.to_le_bytes(), &acknowledged.to_le_bytes(), &payload].concat());
        }
        run(async {
            let host = Session::new(7);
            let mut call = host.open();
            let Err(broken) = host.serve_host(&bytes[..], tokio::io::sink()).await;
            assert!(matches!(broken.kind(), std::io::ErrorKind::InvalidData | std::io::ErrorKind::UnexpectedEof));
            host.end();
            while call.receiver.next::<u8>().await.is_ok() {}
        });
    }

    #[test]
    fn a_marker_is_found_after_any_leftovers(stale in "[<0-9a-f ]{0,200}", random: u128) {
        run(async {
            let marker = Marker::new(random);
            let mut port = stale.into_bytes();
            marker.write(&mut port).await.unwrap();
            port.extend(b"next");
            let mut port = &port[..];
            marker.skip_past(&mut port).await.unwrap();
            assert_eq!(port, b"next");
        });
    }
}

#[test]
fn a_call_that_nobody_reads_does_not_hold_up_another() {
    run(async {
        let (host, guest) = (Session::new(1), Session::new(1));
        let stalled = host.open();
        tokio::select! {
            () = link(&host, &guest, u64::MAX, u64::MAX, |call| drop(tokio::spawn(echo(call)))) => panic!("broke"),
            _ = stalled.sender.send_data(Channel::Main, Bytes::from(vec![0; 8 << 20])) => panic!("no backpressure"),
            () = round_trip(host.clone(), 4 << 20) => {}
        }
    });
}

#[test]
fn many_calls_with_small_frames_wait_for_a_link() {
    run(async {
        let (host, guest) = (Session::new(1), Session::new(1));
        let send = async |call: Call| {
            for _ in 0..100 {
                call.sender.send_data(Channel::Main, Bytes::from_static(&[0; 4000])).await.unwrap();
            }
        };
        let calls: Vec<_> = (0..200).map(|_| tokio::spawn(send(host.open()))).collect();
        for _ in 0..10 {
            tokio::task::yield_now().await;
        }
        tokio::select! {
            () = link(&host, &guest, u64::MAX, u64::MAX, |call| drop(tokio::spawn(echo(call)))) => panic!("broke"),
            () = async { for call in calls { call.await.unwrap() } } => {}
        }
    });
}

#[test]
fn the_end_of_a_session_fails_its_calls() {
    let host = Session::new(1);
    let mut call = host.open();
    host.end();
    assert_eq!(run(call.receiver.data()), Err(CallError::SessionEnded));
    assert_eq!(run(host.open().sender.send_end()), Err(CallError::SessionEnded));
}
