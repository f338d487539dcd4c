//! A guest's TCP, and its rate limits. The servers are on the host's loopback address.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::Result;
use sandfork_api::{CreateSandbox, Egress, EgressMode, RateLimit};
use sandfork_engine::Kind;
use sandfork_protocol::network::GATEWAY;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, UdpSocket};

use super::Findings;
use crate::bench::Bench;
use crate::finding::{Finding, interleave, time};

const BYTES_PER_SEC: u64 = 2 << 20;
const OPS_PER_SEC: u64 = 50;
const TOLERANCE: f64 = 1.15;
/// Long enough for a token bucket to fill.
const REST: Duration = Duration::from_millis(1100);

/// `GET /N` gives N bytes. Anything else is read to its end.
async fn serve(listener: TcpListener, echo: UdpSocket) -> Result<!> {
    let mut buffer = vec![0; 1 << 20];
    loop {
        tokio::select! {
            accepted = listener.accept() => {
                let mut peer = accepted?.0;
                let length = peer.read(&mut buffer).await?;
                let asked = String::from_utf8_lossy(&buffer[..length.min(40)]);
                let Some(size) = asked.strip_prefix("GET /").and_then(|rest| rest.split(' ').next()?.parse().ok()) else {
                    tokio::io::copy(&mut peer, &mut tokio::io::sink()).await?;
                    continue;
                };
                peer.write_all(format!("HTTP/1.1 200 OK\r\ncontent-length: {size}\r\n\r\n").as_bytes()).await?;
                for done in (0..size).step_by(buffer.len()) {
                    peer.write_all(&buffer[..buffer.len().min(size - done)]).await?;
                }
            }
            received = echo.recv_from(&mut buffer) => drop(echo.send_to(b"pong", received?.1).await?),
        }
    }
}

/// `measure` gets the TCP and the UDP port.
async fn with_servers(measure: impl AsyncFnOnce(u16, u16) -> Findings) -> Findings {
    let any = (Ipv4Addr::LOCALHOST, 0);
    let (listener, echo) = (TcpListener::bind(any).await?, UdpSocket::bind(any).await?);
    let (tcp, udp) = (listener.local_addr()?.port(), echo.local_addr()?.port());
    tokio::select! { findings = measure(tcp, udp) => findings, Err(error) = serve(listener, echo) => Err(error) }
}

async fn create(bench: &Bench, rate_limit: Option<RateLimit>) -> Result<String> {
    let egress =
        Egress { mode: EgressMode::DenyAll, allow_cidrs: vec!["127.0.0.1/32".into()], ..Egress::default() };
    let settings = CreateSandbox { egress: Some(egress), rate_limit, ..CreateSandbox::default() };
    let id = bench.daemon().client().create(&settings).await?;
    bench.daemon().settle().await.map(|()| id)
}

fn curl(port: u16, size: impl std::fmt::Display) -> String {
    format!("curl -fsS -o /dev/null http://{GATEWAY}:{port}/{size}")
}

pub async fn download(bench: &Bench) -> Findings {
    if bench.bare().kind() == Kind::Firecracker {
        return Ok(Vec::new());
    }
    with_servers(async |port, _| {
        let (id, bare) = (create(bench, None).await?, bench.bare().start_on_engines_own_network().await?);
        // QEMU's network takes only packets of the usual size.
        bare.shell("ip link set eth0 mtu 1500").await?;
        let round = async |size: usize| {
            let script = curl(port, size);
            Ok([time(bench.daemon().shell(&id, &script)).await?, time(bare.shell(&script)).await?])
        };
        round(1 << 20).await?;
        let mib = bench.load(256, 32);
        let [ours, own] = interleave(bench.rounds(3), async || round(mib << 20).await).await?;
        let rates = format!(
            "{:.0} against {:.0} MiB/s",
            mib as f64 * 1e3 / ours.median(),
            mib as f64 * 1e3 / own.median()
        );
        let finding =
            Finding::new(format!("Guest TCP download, {mib} MiB"), ours, "QEMU's `-netdev user`", own);
        Ok(vec![finding.goal_times_better(2.0).note(rates)])
    })
    .await
}

/// Times 5 seconds' worth less 2 seconds' worth, which takes out the burst and the programs' own start.
pub async fn limits(bench: &Bench) -> Findings {
    with_servers(async |tcp, udp| {
        let by_bytes = RateLimit { bandwidth_bytes_per_sec: Some(BYTES_PER_SEC), ops_per_sec: None };
        let by_ops = RateLimit { bandwidth_bytes_per_sec: None, ops_per_sec: Some(OPS_PER_SEC) };
        let python = |kind, port, work| {
            format!("python3 -Sc \"from _socket import *; s = socket(type={kind}); s.connect(('{GATEWAY}', {port})); {work}\"")
        };
        let jobs = [
            ("disk bytes", by_bytes, "dd if=/dev/zero of=/root/file oflag=direct bs=256k count=$((N >> 18))".into()),
            ("disk operations", by_ops, "dd if=/dev/vda of=/dev/null iflag=direct bs=4k count=$N".into()),
            ("bytes received", by_bytes, curl(tcp, "$N")),
            ("bytes sent", by_bytes, python("SOCK_STREAM", tcp, "s.sendall(bytes($N)); s.shutdown(1); s.recv(1)")),
            ("packets", by_ops, python("SOCK_DGRAM", udp, "[(s.send(b'ping'), s.recv(9)) for _ in range($N)]")),
        ];
        let mut findings = Vec::new();
        for (title, limit, script) in jobs {
            let (id, rate) = (create(bench, Some(limit)).await?, limit.bandwidth_bytes_per_sec.unwrap_or(OPS_PER_SEC));
            let run = async |amount: u64| {
                let took = time(bench.daemon().shell(&id, &format!("N={amount}; {script}"))).await;
                tokio::time::sleep(REST).await;
                took
            };
            run(1).await?;
            let took = run(5 * rate).await? - run(2 * rate).await?;
            // Too fast is as wrong as too slow.
            let (longer, shorter) = (took.max(3000.0), took.min(3000.0));
            let finding = Finding::new(format!("Rate limit on {title}"), longer.into(), "the shorter", shorter.into());
            findings.push(finding.at_most(TOLERANCE).note(format!("3 s' worth took {took:.0} ms")));
        }
        Ok(findings)
    })
    .await
}
