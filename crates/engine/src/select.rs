//! Which engine runs on this host, and why.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::firecracker::download;
use crate::{Bundle, Identity, Kind, blocking, qemu};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum EngineChoice {
    #[default]
    Auto,
    Firecracker,
    Qemu,
}

impl std::str::FromStr for EngineChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(Self::Auto),
            "firecracker" => Ok(Self::Firecracker),
            "qemu" => Ok(Self::Qemu),
            _ => Err("expected auto, firecracker or qemu".into()),
        }
    }
}

fn cpu_field<'a>(cpuinfo: &'a str, name: &str) -> &'a str {
    let fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
    fields.filter(|(key, _)| key.trim() == name).map(|(_, value)| value.trim()).next().unwrap_or_default()
}

pub fn cpu_name() -> Result<String> {
    Ok(cpu_field(&fs::read_to_string("/proc/cpuinfo")?, "model name").into())
}

/// The processor's name if guests can run on it directly, or else why they cannot.
pub fn hardware_virtualization() -> Result<String> {
    judge(&fs::read_to_string("/proc/cpuinfo")?, || {
        fs::File::options().read(true).write(true).open("/dev/kvm").map(drop)
    })
}

/// Some virtual machines have a `/dev/kvm` that opens and cannot run a guest, so the processor decides first.
fn judge(cpuinfo: &str, open_kvm: impl FnOnce() -> std::io::Result<()>) -> Result<String> {
    if !cpu_field(cpuinfo, "flags").split(' ').any(|flag| flag == "vmx" || flag == "svm") {
        bail!("the CPU has no hardware virtualization (no vmx or svm flag)");
    }
    open_kvm().context("/dev/kvm does not open (load the kvm module, and join the group kvm)")?;
    Ok(cpu_field(cpuinfo, "model name").into())
}

fn on_path(program: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|directory| directory.join(program))
        .find(|path| path.is_file())
}

/// A decision that has touched nothing yet.
pub struct Plan {
    pub kind: Kind,
    pub reason: String,
    /// `None` if Firecracker is still to be downloaded.
    pub program: Option<PathBuf>,
    cpu: Option<String>,
    choice: EngineChoice,
}

/// The engine that new sandboxes run on.
#[derive(Debug, Clone)]
pub struct Installed {
    pub identity: Identity,
    pub bundle: Bundle,
    pub reason: String,
}

impl Plan {
    pub fn make(choice: EngineChoice, firecracker: Option<&Path>, engines: &Path) -> Result<Self> {
        match (hardware_virtualization(), choice) {
            (Err(why), EngineChoice::Firecracker) => {
                Err(why.context("Firecracker cannot run here; use --engine qemu"))
            }
            (Err(why), _) => Self::qemu(None, format!("{why:#}, so guests are emulated")),
            (Ok(cpu), EngineChoice::Qemu) => Self::qemu(Some(cpu), "it was asked for, and KVM works".into()),
            (Ok(cpu), _) => {
                let downloaded = Some(download::path(engines)).filter(|path| path.is_file());
                let program =
                    firecracker.map(Path::to_owned).or_else(|| on_path("firecracker")).or(downloaded);
                let reason = "the CPU has hardware virtualization and /dev/kvm opens".into();
                Ok(Self { kind: Kind::Firecracker, reason, program, cpu: Some(cpu), choice })
            }
        }
    }

    fn qemu(cpu: Option<String>, reason: String) -> Result<Self> {
        let program = on_path(qemu::PROGRAM).with_context(|| {
            format!("{} is not on PATH; install the package qemu-system-x86", qemu::PROGRAM)
        })?;
        let kind = if cpu.is_some() { Kind::QemuKvm } else { Kind::QemuEmulated };
        Ok(Self { kind, reason, program: Some(program), cpu, choice: EngineChoice::Qemu })
    }

    pub async fn install(mut self, engines: &Path, progress: &(dyn Fn(&str) + Sync)) -> Result<Installed> {
        if self.program.is_none() {
            progress(&format!("engine: downloading Firecracker {}", download::RELEASE));
            let releases =
                std::env::var("SANDFORK_FIRECRACKER_RELEASES").unwrap_or_else(|_| download::UPSTREAM.into());
            match download::download(&releases, engines).await {
                Ok(program) => self.program = Some(program),
                Err(why) if self.choice == EngineChoice::Auto => {
                    let reason = format!("KVM works, but Firecracker is absent: {why:#}");
                    self = Self::qemu(self.cpu, reason.clone()).context(reason)?;
                }
                Err(why) => return Err(why),
            }
        }
        let Self { kind, reason, program, cpu, .. } = self;
        let (engines, program) = (engines.to_owned(), program.context("no engine")?);
        let extras = |program: &Path| {
            if program.ends_with(qemu::PROGRAM) { qemu::extras(program) } else { Ok(Vec::new()) }
        };
        let bundle =
            blocking(move || Bundle::install(&engines, kind.name(), &program, || extras(&program))).await?;
        Ok(Installed { identity: Identity { kind, version: bundle.version()?, cpu }, bundle, reason })
    }
}

#[cfg(test)]
mod tests {
    use super::judge;

    #[test]
    fn a_kvm_device_that_merely_opens_is_not_enough() {
        let cpuinfo =
            |flags| format!("model name\t: Some CPU\nvmx flags\t: vmx\nflags\t\t: fpu {flags} sse\n");
        assert!(judge(&cpuinfo("svm_lock hypervisor"), || panic!("the device was opened")).is_err());
        assert!(judge(&cpuinfo("vmx"), || Err(std::io::ErrorKind::PermissionDenied.into())).is_err());
        assert_eq!(judge(&cpuinfo("svm"), || Ok(())).unwrap(), "Some CPU");
    }
}
