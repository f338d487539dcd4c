//! QEMU's control protocol: one JSON object a line.

use anyhow::{Result, bail};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::Vm;

pub const SOCKET: &str = "qmp.sock";
const MAX_LINE: u64 = 1 << 20;

pub struct Qmp {
    socket: BufReader<UnixStream>,
    /// QEMU may answer a crashed daemon's last command on the next connection, so replies are matched.
    last_id: u32,
    migration: Option<String>,
}

impl Qmp {
    pub async fn connect(vm: &Vm) -> Result<Self> {
        let socket = BufReader::new(vm.dial(SOCKET).await?);
        let mut qmp = Self { socket, last_id: uuid::Uuid::new_v4().as_fields().0, migration: None };
        while qmp.read().await?.get("QMP").is_none() {}
        qmp.run("qmp_capabilities", json!({})).await?;
        Ok(qmp)
    }

    async fn read(&mut self) -> Result<Value> {
        let mut line = Vec::new();
        if (&mut self.socket).take(MAX_LINE).read_until(b'\n', &mut line).await? == 0 {
            bail!(std::io::Error::from(std::io::ErrorKind::UnexpectedEof));
        }
        // The first line may be the rest of one that was meant for an earlier connection.
        let message: Value = serde_json::from_slice(&line).unwrap_or_default();
        if message["event"] == "MIGRATION" {
            self.migration = message["data"]["status"].as_str().map(str::to_owned);
        }
        Ok(message)
    }

    pub async fn run(&mut self, command: &str, arguments: Value) -> Result<Value> {
        self.last_id = self.last_id.wrapping_add(1);
        let request = json!({ "execute": command, "arguments": arguments, "id": self.last_id });
        self.socket.write_all(request.to_string().as_bytes()).await?;
        loop {
            let mut reply = self.read().await?;
            if reply["id"] != self.last_id {
                continue;
            }
            if let Some(cause) = reply["error"]["desc"].as_str() {
                bail!("QEMU refused {command}: {cause}");
            }
            return Ok(reply["return"].take());
        }
    }

    /// A load that fails ends QEMU, which then says why.
    pub async fn loaded(&mut self) -> Result<()> {
        while self.migration.as_deref() != Some("completed") {
            self.read().await?;
        }
        Ok(())
    }
}
