//! Failures, and the ways in which libibverbs reports them.

use std::borrow::Cow;
use std::ffi::c_int;
use std::fmt::{self, Display, Formatter};
use std::io::ErrorKind;
use std::ops::RangeInclusive;

use ehca_driver::mmio::hypercall::ReturnCode;
use log::Level;

use crate::shield::{TsanIgnore, shielded};

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// An errno, and the reason that `RUST_LOG=info` shows.
pub(crate) struct Error {
    errno: c_int,
    reason: Cow<'static, str>,
    level: Level,
}

impl Error {
    pub(crate) fn new(errno: c_int, reason: impl Into<Cow<'static, str>>) -> Self {
        let reason = reason.into();
        // These two come from how the program was started or forked, which its own error message
        // cannot explain, so they are logged by default.
        let level = match errno {
            libc::ENODEV | libc::EACCES => Level::Error,
            libc::EAGAIN => Level::Trace,
            _ => Level::Info,
        };
        Self {
            errno,
            reason,
            level,
        }
    }

    /// The process or its server has met the limit that `ulimit` sets with `option`.
    pub(crate) fn over_limit(errno: c_int, what: &str, option: char) -> Self {
        let reason = format!(
            "this process or the subnet's server has reached its limit on {what} (ulimit -{option})"
        );
        Self {
            level: Level::Error,
            ..Self::new(errno, reason)
        }
    }

    /// A failure to join the subnet. Unless a limit is to blame, the program has no device.
    pub(crate) fn or_no_device(self) -> Self {
        match self.errno {
            libc::EMFILE | libc::ENOMEM | libc::EFBIG => self,
            _ => Self::new(libc::ENODEV, self.reason),
        }
    }

    #[cold]
    pub(crate) fn subnet_gone() -> Self {
        Self::new(libc::EIO, "the subnet has gone")
    }

    pub(crate) fn invalid(reason: impl Into<Cow<'static, str>>) -> Self {
        Self::new(libc::EINVAL, reason)
    }

    pub(crate) fn unsupported(what: &'static str) -> Self {
        Self::new(libc::EOPNOTSUPP, format!("not supported: {what}"))
    }

    /// Logs the reason, sets `errno`, and returns its value.
    #[cold]
    pub(crate) fn report(self, verb: &str) -> c_int {
        let (tsan, errno) = (TsanIgnore::new(), self.errno);
        log::log!(self.level, "{verb}: {}", self.reason);
        drop((self, tsan));
        // SAFETY: this is the calling thread's own errno.
        unsafe { *libc::__errno_location() = errno };
        errno
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        let errno = error.raw_os_error().unwrap_or(match error.kind() {
            ErrorKind::PermissionDenied => libc::EACCES,
            ErrorKind::OutOfMemory => libc::ENOMEM,
            ErrorKind::FileTooLarge => libc::EFBIG,
            _ => libc::EIO,
        });
        match errno {
            libc::EMFILE => Self::over_limit(errno, "open files", 'n'),
            libc::EFBIG => Self::over_limit(errno, "the size of a file", 'f'),
            libc::ENOMEM => Self::over_limit(errno, "memory", 'v'),
            _ => Self::new(errno, error.to_string()),
        }
    }
}

impl From<ehca_driver::Error> for Error {
    fn from(error: ehca_driver::Error) -> Self {
        use ehca_driver::Error::{Hypercall, Invalid, Link, QueueFull};
        let (errno, reason) = match error {
            Link(error) => return error.into(),
            Invalid(rule) => (libc::EINVAL, rule),
            QueueFull => (
                libc::ENOMEM,
                "the work queue is full: an entry is freed when its completion, or a later one, is polled",
            ),
            Hypercall { code, .. } => {
                log::debug!("{error}");
                match code {
                    ReturnCode::H_NOT_ENOUGH_RESOURCES
                    | ReturnCode::H_CONSTRAINED
                    | ReturnCode::H_NO_MEM => (
                        libc::ENOMEM,
                        "the adapter has no room for it; ibv_devinfo -v prints the limits",
                    ),
                    ReturnCode::H_RESOURCE | ReturnCode::H_BUSY | ReturnCode(9900..=9905) => {
                        (libc::EBUSY, "the adapter is busy, or the object is in use")
                    }
                    ReturnCode::H_HARDWARE => (libc::EIO, "the adapter has failed"),
                    _ => (
                        libc::EINVAL,
                        "the adapter refused an argument; `ehca status` says which",
                    ),
                }
            }
            _ => return Self::new(libc::EIO, error.to_string()),
        };
        Self::new(errno, reason)
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.reason.fmt(f)
    }
}

/// `name` is the member's or argument's name in the header.
pub(crate) fn within(
    name: impl Display,
    value: impl Into<u32>,
    range: RangeInclusive<u32>,
) -> Result<()> {
    let (value, least, most) = (value.into(), range.start(), range.end());
    match range.contains(&value) {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "{name} is {value}, and must be from {least} to {most}"
        ))),
    }
}

#[inline]
pub(crate) fn require(condition: bool, rule: &'static str) -> Result<()> {
    condition.then_some(()).ok_or_else(|| Error::invalid(rule))
}

pub(crate) fn supported(condition: bool, what: &'static str) -> Result<()> {
    (condition.then_some(())).ok_or_else(|| Error::unsupported(what))
}

/// For a verb that returns 0 or an errno.
pub(crate) fn errno(verb: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    shielded(|| body().map_or_else(|error| error.report(verb), |()| 0))
}

/// The same for the data path, where `body` must reach no cancellation point.
#[inline]
pub(crate) fn quick_errno(verb: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    let _tsan = TsanIgnore::new();
    body().map_or_else(|error| error.report(verb), |()| 0)
}

/// For a verb that fails with -1.
pub(crate) fn or_minus_one(verb: &str, body: impl FnOnce() -> Result<c_int>) -> c_int {
    shielded(|| unshielded_or_minus_one(verb, body))
}

/// The same with no shield, for a verb that polls, or that waits and can be cancelled.
/// `body` must hide its own accesses from ThreadSanitizer.
#[inline]
pub(crate) fn unshielded_or_minus_one(verb: &str, body: impl FnOnce() -> Result<c_int>) -> c_int {
    body().map_err(|error| error.report(verb)).unwrap_or(-1)
}

/// For a verb that fails with NULL.
pub(crate) fn or_null<T>(verb: &str, body: impl FnOnce() -> Result<*const T>) -> *const T {
    shielded(|| (body().map_err(|error| error.report(verb))).unwrap_or_default())
}
