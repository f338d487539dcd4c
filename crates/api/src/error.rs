use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The body of every failed request.
#[derive(Debug, Clone, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    #[serde(rename = "error")]
    pub message: String,
    pub code: Code,
}

/// The stable part of an error, by which a harness tells a failed sandbox from a failed task.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidRequest,
    /// Well-formed JSON with a missing or mistyped field.
    InvalidField,
    UnsupportedMediaType,
    MethodNotAllowed,
    TooLarge,
    RangeNotSatisfiable,
    Unauthorized,
    Forbidden,
    RouteNotFound,
    SandboxNotFound,
    SnapshotNotFound,
    ImageNotFound,
    DriveNotFound,
    PoolNotFound,
    MountNotFound,
    ProcessNotFound,
    NameTaken,
    Conflict,
    /// The guest has no such path.
    FileNotFound,
    /// The guest's kernel refused the operation; the sandbox is fine.
    GuestError,
    /// The command ran out of time; the sandbox is fine.
    TimedOut,
    /// The sandbox was stopped, suspended or rolled back during the call.
    Interrupted,
    /// The guest crashed, or could not start.
    SandboxFailed,
    /// No program in the guest listens on that port; the sandbox is fine.
    NotListening,
    /// A previewed server's reply was not HTTP; the sandbox is fine.
    BadReply,
    /// An image registry could not be reached, or refused.
    RegistryFailed,
    /// The guest did not answer in time.
    SandboxUnresponsive,
    SnapshotDamaged,
    SnapshotIncompatible,
    OutOfCapacity,
    OutOfDisk,
    Internal,
}

impl Code {
    pub fn http_status(self) -> u16 {
        match self {
            Self::InvalidRequest | Self::FileNotFound | Self::GuestError => 400,
            Self::Unauthorized => 401,
            Self::Forbidden => 403,
            Self::RouteNotFound
            | Self::SandboxNotFound
            | Self::SnapshotNotFound
            | Self::ImageNotFound
            | Self::DriveNotFound
            | Self::PoolNotFound
            | Self::MountNotFound
            | Self::ProcessNotFound => 404,
            Self::MethodNotAllowed => 405,
            Self::NameTaken | Self::Conflict | Self::Interrupted | Self::SnapshotIncompatible => 409,
            Self::TooLarge => 413,
            Self::UnsupportedMediaType => 415,
            Self::RangeNotSatisfiable => 416,
            Self::InvalidField => 422,
            Self::SnapshotDamaged | Self::Internal => 500,
            Self::SandboxFailed | Self::NotListening | Self::BadReply | Self::RegistryFailed => 502,
            Self::OutOfCapacity => 503,
            Self::TimedOut | Self::SandboxUnresponsive => 504,
            Self::OutOfDisk => 507,
        }
    }

    pub fn because(self, message: impl Into<String>) -> Error {
        Error { message: message.into(), code: self }
    }
}
