//! What the embedder's own calls can get wrong. A guest's errors are codes, completions and mistakes.

/// Why a call on a [`Subnet`](crate::Subnet) or an [`Adapter`](crate::Adapter) was refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The subnet has no room for another adapter.
    #[error("a subnet has at most {} adapters", crate::offer::MAX_ADAPTERS)]
    SubnetFull,
    /// No adapter has this index.
    #[error("there is no adapter {0}")]
    NoAdapter(usize),
    /// No port has this number.
    #[error("there is no port {0}: an adapter has ports 1 and 2")]
    NoPort(u8),
    /// An argument breaks this rule.
    #[error("{0}")]
    Invalid(String),
    /// Saved state cannot be used, for this reason.
    #[error("the saved state {0}")]
    BadState(String),
    /// The adapter with this index has the LIDs and GUIDs that a restored adapter needs.
    #[error("adapter {0} is running with the same LIDs and GUIDs; stop and save it, or reset it")]
    IdentityInUse(usize),
    /// The system refused to map a file.
    #[error("cannot map the file: {0}")]
    Map(std::io::Error),
}

pub(crate) fn require(holds: bool, rule: &str) -> Result<(), Error> {
    match holds {
        true => Ok(()),
        false => Err(Error::Invalid(rule.into())),
    }
}
