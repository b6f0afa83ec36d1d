//! The one error type.

/// What went wrong. Each kind has a status in C and an exception class in Python.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// r4d cannot serve this. Nothing was launched: fall back.
    Unsupported,
    /// The call is wrong. Nothing was launched.
    InvalidArgument,
    /// A wait for a peer reached its deadline.
    Timeout,
    /// A peer failed, left or gave up.
    PeerFailed,
    /// The ranks disagree on a call or a setting.
    Mismatch,
    /// This rank's application asked to stop.
    Aborted,
    /// Device or host memory ran out.
    OutOfMemory,
    /// The driver or the operating system refused.
    System,
}

/// A failure, with a message that names the cause.
#[derive(Clone, Debug, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The result of anything that can fail.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// An error of `kind` that displays as `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub(crate) fn within(self, context: &str) -> Self {
        Self::new(self.kind, format!("{context}: {}", self.message))
    }

    /// For a failure that is a reason to fall back. An interrupt never is.
    pub(crate) fn into_unsupported(self) -> Self {
        match self.kind {
            ErrorKind::Aborted => self,
            _ => Self::new(ErrorKind::Unsupported, self.message),
        }
    }

    /// Short enough to send to the other ranks.
    pub(crate) fn clipped(mut self) -> Self {
        let end = (0..=600).rfind(|&end| self.message.is_char_boundary(end));
        self.message.truncate(end.unwrap_or(0));
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// `error!(Kind, "format", ...)`
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns `error!(...)` unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $($error:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err($crate::error::error!($($error)+));
        }
    };
}

pub(crate) use {ensure, error};

/// Says what was being attempted when the operating system refused.
pub(crate) trait Attempt<T> {
    fn attempting(self, what: &str) -> Result<T>;
}

impl<T, E: Into<std::io::Error>> Attempt<T> for std::result::Result<T, E> {
    fn attempting(self, what: &str) -> Result<T> {
        use std::io::ErrorKind::{FileTooLarge, OutOfMemory, StorageFull};
        self.map_err(Into::into).map_err(|cause| match cause.kind() {
            OutOfMemory | StorageFull | FileTooLarge => {
                error!(OutOfMemory, "cannot {what}: {cause}")
            }
            _ => error!(System, "cannot {what}: {cause}"),
        })
    }
}
