//! Flags that several commands share.

use anyhow::Result;
use clap::Args;
use sandfork_api::{CreateSandbox, Exec, Map};
use sandfork_client::Client;

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7777";

#[derive(Args)]
#[command(next_help_heading = "Daemon")]
pub struct Connection {
    /// The daemon's address; http://127.0.0.1:7777 unless given (`run` then needs no daemon)
    #[arg(long, env = "SANDFORK_URL", global = true)]
    pub url: Option<String>,
    /// The daemon's token, if it has one
    #[arg(long, env = "SANDFORK_TOKEN", hide_env_values = true, global = true)]
    token: Option<String>,
}

impl Connection {
    pub fn client(&self) -> Result<Client> {
        let url = self.url.clone().unwrap_or_else(|| format!("http://{DEFAULT_ADDRESS}"));
        Ok(Client::new(&url, self.token.as_deref())?)
    }
}

#[derive(Args)]
pub struct Size {
    /// Virtual CPUs [default: 2]
    #[arg(long, value_name = "COUNT")]
    vcpus: Option<u32>,
    /// Memory [default: 512]
    #[arg(long, value_name = "MIB")]
    memory: Option<u32>,
    /// Writable disk, which takes only the space that is used [default: 8192]
    #[arg(long, value_name = "MIB")]
    disk: Option<u32>,
}

impl Size {
    pub fn settings(&self) -> CreateSandbox {
        CreateSandbox {
            vcpu_count: self.vcpus,
            mem_size_mib: self.memory,
            disk_size_mib: self.disk,
            ..CreateSandbox::default()
        }
    }
}

#[derive(Args)]
pub struct Process {
    /// Set an environment variable (repeatable)
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    env: Vec<(String, String)>,
    /// Run as this user [default: the image's, else root]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Start in this directory
    #[arg(short = 'w', long, value_name = "DIR")]
    cwd: Option<String>,
    /// Kill the command and its children after this long, and exit 124
    #[arg(long, value_name = "SECS")]
    timeout: Option<u64>,
    /// The program and its arguments; no shell is involved
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Process {
    pub fn into_exec(self) -> Exec {
        let mut words = self.command.into_iter();
        Exec {
            command: words.next().unwrap_or_default(),
            args: Some(words.collect()),
            env: Some(Map::from_iter(self.env)),
            cwd: self.cwd,
            user: self.user,
            timeout_secs: self.timeout,
            ..Exec::default()
        }
    }
}

pub fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("expected KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}
