use sandfork_api::Code;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The daemon answered, and said no.
    #[error(transparent)]
    Api(#[from] sandfork_api::Error),
    #[error("{0}")]
    Settings(String),
    #[error("cannot reach the daemon at {url} ({cause}); is `sandfork serve` running?")]
    Unreachable { url: String, cause: String },
    #[error("the connection to the daemon broke: {0}")]
    Broken(String),
    #[error("the reply is not from a sandfork daemon: {0}")]
    Unexpected(String),
}

impl Error {
    pub fn code(&self) -> Option<Code> {
        if let Self::Api(error) = self { Some(error.code) } else { None }
    }

    pub(crate) fn broken(error: impl std::error::Error) -> Self {
        Self::Broken(root_cause(&error))
    }
}

/// The HTTP stack wraps one fact in several layers that add none.
pub(crate) fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(cause) = error.source() {
        error = cause;
    }
    error.to_string()
}
