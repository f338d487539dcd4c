//! Each engine's own way to save all of a guest's memory, which sandfork never uses.

use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use sandfork_engine::Vm;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::UnixStream;

/// Firecracker syncs both files itself.
pub async fn firecracker(vm: &Vm, file: &Path) -> Result<()> {
    let socket = vm.process().proc_path("cwd/work/api.sock");
    let api = reqwest::Client::builder().unix_socket(socket).tls_certs_only([]).build()?;
    let full = json!({ "snapshot_type": "Full", "snapshot_path": "work/full-state", "mem_file_path": file });
    for request in [
        api.patch("http://localhost/vm").json(&json!({ "state": "Paused" })),
        api.put("http://localhost/snapshot/create").json(&full),
    ] {
        let reply = request.send().await?;
        ensure!(reply.status().is_success(), "Firecracker refused: {}", reply.text().await?);
    }
    Ok(())
}

/// A migration of the stopped guest straight into the file, with QEMU's limit on its rate lifted.
pub async fn qemu(vm: &Vm, file: &Path) -> Result<()> {
    let file = File::create_new(file)?;
    let mut qmp = BufReader::new(UnixStream::connect(vm.process().proc_path("cwd/work/qmp.sock")).await?);
    let events = json!({ "capabilities": [{ "capability": "events", "state": true }] });
    for (command, arguments) in [
        ("qmp_capabilities", json!({})),
        ("migrate-set-capabilities", events),
        ("migrate-set-parameters", json!({ "max-bandwidth": 1_u64 << 40 })),
        ("getfd", json!({ "fdname": "file" })),
        ("stop", json!({})),
        ("migrate", json!({ "uri": "fd:file" })),
    ] {
        let request = json!({ "execute": command, "arguments": arguments }).to_string();
        send(qmp.get_ref(), &request, (command == "getfd").then_some(&file))?;
        while receive(&mut qmp).await.context(command)?.get("return").is_none() {}
    }
    while receive(&mut qmp).await?["data"]["status"] != "completed" {}
    Ok(file.sync_all()?)
}

fn send(socket: &UnixStream, request: &str, file: Option<&File>) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, descriptor) = (SendAncillaryBuffer::new(&mut space), file.map(File::as_fd));
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    let sent = sendmsg(socket, &[IoSlice::new(request.as_bytes())], &mut control, SendFlags::empty())?;
    ensure!(sent == request.len(), "QEMU took only part of a command");
    Ok(())
}

async fn receive(qmp: &mut BufReader<UnixStream>) -> Result<Value> {
    let mut line = String::new();
    qmp.read_line(&mut line).await?;
    let message: Value = serde_json::from_str(&line).context("QEMU is gone")?;
    ensure!(message.get("error").is_none() && message["data"]["status"] != "failed", "QEMU said {message}");
    Ok(message)
}
