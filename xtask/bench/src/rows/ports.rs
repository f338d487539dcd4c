//! Requests and bulk bytes through a preview and through a tunnel.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use sandfork_api::Exec;
use sandfork_client::ProcessEvent;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use super::Findings;
use crate::bench::Bench;
use crate::finding::{Finding, Samples, interleave, time};

const PORT: u16 = 8000;
/// Answers `GET /N` with N bytes, on one connection that it accepts or makes, with the least work it can.
const SERVER: &str = r#"
import socket, sys
address, zeros = ("127.0.0.1", int(sys.argv[2])), bytes(1 << 20)
listener = socket.create_server(address) if sys.argv[1] == "preview" else None
print("ready", flush=True)
peer = listener.accept()[0] if listener else socket.create_connection(address)
peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
while request := peer.recv(4096):
    size = int(request.split(b" ", 2)[1][1:])
    peer.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % size)
    for _ in range(size >> 20):
        peer.sendall(zeros)
"#;

async fn start_server(bench: &Bench, id: &str, way: &str) -> Result<()> {
    let args = ["-c", SERVER, way, &PORT.to_string()].map(str::to_owned).into();
    let client = bench.daemon().client();
    let process =
        client.start(id, &Exec { command: "python3".into(), args: Some(args), ..Exec::default() }).await?;
    let mut log = client.logs(id, &process).await?;
    log.next().await?;
    ensure!(matches!(log.next().await?, ProcessEvent::Stdout(_)), "the guest's server did not start");
    Ok(())
}

async fn fetch(stream: &mut BufReader<TcpStream>, prefix: &str, size: usize) -> Result<()> {
    stream.write_all(format!("GET {prefix}/{size} HTTP/1.1\r\nhost: localhost\r\n\r\n").as_bytes()).await?;
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await? > 0 {}
    ensure!(head.starts_with("HTTP/1.1 200"), "the reply was {head:?}");
    let received = tokio::io::copy_buf(&mut stream.take(size as u64), &mut tokio::io::sink()).await?;
    ensure!(received == size as u64, "{received} bytes came, not {size}");
    Ok(())
}

async fn measure(bench: &Bench, title: &str, stream: TcpStream, prefix: &str) -> Findings {
    stream.set_nodelay(true)?;
    let (mut stream, mib) = (BufReader::with_capacity(256 << 10, stream), bench.load(256, 16));
    let mut round =
        async || Ok([time(fetch(&mut stream, prefix, 0)).await?, time(bench.resident().exec()).await?]);
    interleave(20, &mut round).await?;
    let [request, exec] = interleave(bench.rounds(50), &mut round).await?;
    let bulk = Samples(vec![time(fetch(&mut stream, prefix, mib << 20)).await?]);
    let raw = Samples(vec![time(bench.resident().download(mib << 20)).await?]);
    Ok(vec![
        Finding::new(format!("{title}: one request"), request, "bare exec", exec)
            .at_most(0.1)
            .plus(bench.allowance(1))
            .note("with the work of the guest's Python server".into()),
        Finding::new(format!("{title}: {mib} MiB"), bulk, "the raw channel", raw)
            .at_most(2.0)
            .plus(bench.allowance(1)),
    ])
}

pub async fn preview(bench: &Bench) -> Findings {
    let daemon = bench.daemon();
    let id = daemon.create().await?;
    start_server(bench, &id, "preview").await?;
    daemon.settle().await?;
    let stream = TcpStream::connect(daemon.url().trim_prefix("http://")).await?;
    measure(bench, "Preview", stream, &format!("/sandboxes/{id}/preview/{PORT}")).await
}

pub async fn tunnel(bench: &Bench) -> Findings {
    let daemon = bench.daemon();
    let id = daemon.create().await?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = listener.local_addr()?;
    let connect = || async move {
        TcpStream::connect(address).await.and_then(|stream| stream.set_nodelay(true).map(|()| stream))
    };
    let tunnel = daemon.client().tunnel(&id, PORT).await?;
    let findings = async {
        start_server(bench, &id, "tunnel").await?;
        daemon.settle().await?;
        measure(bench, "Tunnel", listener.accept().await?.0, "").await
    };
    tokio::select! { findings = findings => findings, Err(error) = tunnel.serve(connect) => Err(error).context("the tunnel ended") }
}
