//! Gives a failure from below its stable code.

use sandfork_api::{Code, Error};
use sandfork_store::Damaged;

pub trait Coded<T> {
    /// `code` applies unless the cause has a better one.
    fn or_code(self, code: Code, doing: &str) -> Result<T, Error>;

    fn internal(self, doing: &str) -> Result<T, Error>
    where
        Self: Sized,
    {
        self.or_code(Code::Internal, doing)
    }
}

impl<T> Coded<T> for anyhow::Result<T> {
    fn or_code(self, code: Code, doing: &str) -> Result<T, Error> {
        self.map_err(|error| {
            let message = format!("cannot {doing}: {error:#}");
            if let Some(known) = error.downcast_ref::<Error>() {
                known.code.because(message)
            } else if error.is::<Damaged>() {
                Code::SnapshotDamaged.because(message)
            } else if sandfork_store::is_out_of_space(&error) {
                Code::OutOfDisk.because(message + "; free disk space, or delete snapshots or sandboxes")
            } else {
                code.because(message)
            }
        })
    }
}

pub fn no_sandbox(key: &str) -> Error {
    Code::SandboxNotFound.because(format!("sandbox not found: {key}"))
}

pub fn no_snapshot(id: &str) -> Error {
    Code::SnapshotNotFound.because(format!("snapshot not found: {id}"))
}
