//! The same work through E2B's protocol, MCP and the plain API, and the code interpreter's warm start.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use reqwest::RequestBuilder;
use sandfork_api::{CodeOutput, CreateSandbox, INTERPRETER_IMAGE};
use serde_json::{Value, json};
use tokio::process::Command;

use super::Findings;
use crate::bench::{Bench, in_lab};
use crate::finding::{Finding, Samples, interleave, time};
use crate::inputs::note;
use crate::report::Skipped;

const LIMIT: f64 = 1.25;
const FILE: &str = "/etc/hostname";
const DRIVER: &str = include_str!("drive_sdks.py");

/// Fails unless the reply holds `expected`.
async fn send(request: RequestBuilder, expected: &str) -> Result<()> {
    let body = request.send().await?.error_for_status()?.text().await?;
    ensure!(body.contains(expected), "expected {expected} in {body}");
    Ok(())
}

async fn compare(
    bench: &Bench,
    title: &str,
    face: impl AsyncFn() -> Result<()>,
    plain: impl AsyncFn() -> Result<()>,
) -> Result<Finding> {
    let round = async || Ok([time(face()).await?, time(plain()).await?]);
    interleave(5, round).await?;
    let [ours, http] = interleave(bench.rounds(50), round).await?;
    Ok(Finding::new(title, ours, "the same over HTTP", http).at_most(LIMIT))
}

/// The requests that the SDKs send, without the SDKs.
pub async fn on_the_wire(bench: &Bench) -> Findings {
    let daemon = bench.daemon();
    let (id, url) = (daemon.create().await?, daemon.url());
    let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
    let handle = http.post(format!("{url}/e2b/v2/sandboxes/{id}/connect")).send().await?;
    let handle: Value = handle.error_for_status()?.json().await?;
    let token = handle["envdAccessToken"].as_str().context("no access token")?;
    daemon.settle().await?;

    let envd =
        |request: RequestBuilder| request.header("e2b-sandbox-id", &id).header("x-access-token", token);
    let start = json!({ "process": { "cmd": "/bin/bash", "args": ["-l", "-c", "true"] }, "stdin": false })
        .to_string();
    let start = [&[0][..], &u32::try_from(start.len())?.to_be_bytes(), start.as_bytes()].concat();
    let e2b_exec = async || {
        let request = envd(http.post(format!("{url}/e2b/process.Process/Start")));
        send(request.header("content-type", "application/connect+json").body(start.clone()), "exit status 0")
            .await
    };
    let login_shell = json!({ "command": "/bin/bash", "args": ["-l", "-c", "true"], "user": "user" });
    let plain_login = async || daemon.post(&id, "exec", &login_shell).await.map(drop);
    let e2b_read = async || send(envd(http.get(format!("{url}/e2b/files?path={FILE}"))), "sandbox").await;
    let plain_read =
        async || send(http.get(format!("{url}/sandboxes/{id}/files?path={FILE}")), "sandbox").await;

    let tool = |name: &str, key: &str, value: &str| {
        let params = json!({ "name": name, "arguments": { "sandbox_id": id, key: value } });
        let call = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params });
        http.post(format!("{url}/mcp")).header("accept", "application/json, text/event-stream").json(&call)
    };
    let mcp_exec = async || send(tool("exec", "command", "true"), "exit code 0").await;
    let mcp_read = async || send(tool("read_file", "path", FILE), "sandbox\\n").await;
    Ok(vec![
        compare(bench, "E2B command, on the wire", e2b_exec, plain_login).await?,
        compare(bench, "E2B file read, on the wire", e2b_read, plain_read).await?,
        compare(bench, "MCP exec, on the wire", mcp_exec, async || {
            daemon.exec(&id, "bash", &["-c", "true"]).await
        })
        .await?,
        compare(bench, "MCP file read, on the wire", mcp_read, plain_read).await?,
    ])
}

/// The Python SDKs, beside `httpx` in the same process.
pub async fn through_sdks(bench: &Bench) -> Findings {
    let python = bench.inputs.cache.with_file_name("venv/bin/python");
    ensure!(python.exists(), Skipped(format!("{} is missing; scripts/test makes it", python.display())));
    let mut command = Command::new(python);
    command.args(["-I", "-c", DRIVER, bench.daemon().url(), &bench.rounds(50).to_string()]);
    let output = command.env_clear().kill_on_drop(true).output().await?;
    ensure!(output.status.success(), "the driver failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    let rows: Vec<(String, Vec<f64>, Vec<f64>)> = serde_json::from_slice(&output.stdout)?;
    let finding =
        |(title, ours, http)| Finding::new(title, Samples(ours), "httpx", Samples(http)).at_most(LIMIT);
    Ok(rows.into_iter().map(finding).collect())
}

/// Built beside the guest, so that only the first run pays for it.
fn provide_interpreter(guest: &Path, data_dir: &Path) -> Result<()> {
    let name = sandfork_image::interpreter_file();
    let (source, target) = (guest.join(&name), data_dir.join("guest").join(&name));
    ensure!(
        source.exists() || !in_lab(),
        Skipped("run this row outside the lab once, to build its image".into())
    );
    sandfork_image::prepare_interpreter(guest, &note)?;
    if !target.exists() && fs::hard_link(&source, &target).is_err() {
        fs::copy(&source, &target)?;
    }
    Ok(())
}

pub async fn first_cell(bench: &Bench) -> Findings {
    let daemon = bench.daemon();
    provide_interpreter(&bench.inputs.guest, &daemon.data_dir)?;
    let settings = CreateSandbox { image_id: Some(INTERPRETER_IMAGE.into()), ..CreateSandbox::default() };
    let cell = json!({ "code": "import pandas as pd\nint(pd.DataFrame({'a': [1, 2]}).a.sum())" });
    let round = async || {
        let (warm, cold) =
            (daemon.client().create(&settings).await?, daemon.client().create(&settings).await?);
        daemon.settle().await?;
        let first_cell = time(async {
            let output: CodeOutput = serde_json::from_slice(&daemon.post(&warm, "code", &cell).await?)?;
            ensure!(output.results.first().is_some_and(|sum| sum.data["text/plain"] == "3"), "{output:?}");
            Ok(())
        });
        let times = [first_cell.await?, time(daemon.exec(&cold, "python3", &["-c", "import pandas"])).await?];
        daemon.clear().await.map(|()| times)
    };
    let [ours, import] = interleave(bench.rounds(5), round).await?;
    Ok(vec![Finding::new("First run_code, using pandas", ours, "cold import pandas", import).at_most(0.2)])
}
