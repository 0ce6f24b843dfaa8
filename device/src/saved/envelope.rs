//! The bytes of saved state.
//!
//! They are [`SIGNATURE`], then the version, the body's length and its CRC-32 in 32 big-endian bits each,
//! then the body: one [`Content`] in MessagePack, with its members' names.

use serde::{Deserialize, Serialize};
use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::adapter::Function;
use super::subnet::{Adapter, Subnet};
use crate::error::Error;

const SIGNATURE: [u8; 8] = *b"EHCASAV\0";
const VERSION: u32 = 1;
/// About twice what an adapter takes that is at all of its limits.
pub(crate) const MAX_SIZE: usize = 512 << 20;
/// The most of a parser's complaint that is passed on. It may quote its input.
const MAX_COMPLAINT: usize = 80;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    signature: [u8; 8],
    version: U32,
    length: U32,
    checksum: U32,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Content {
    Adapter(Box<Adapter>),
    Function(Box<Adapter>, Function),
    Subnet(Box<Subnet>),
}

fn too_large() -> Error {
    Error::BadState(format!("is larger than {} MiB", MAX_SIZE >> 20))
}

impl Content {
    pub(crate) fn to_bytes(&self) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; size_of::<Header>()];
        rmp_serde::encode::write_named(&mut bytes, self).map_err(|_| too_large())?;
        if bytes.len() > MAX_SIZE {
            return Err(too_large());
        }
        let (start, body) = bytes.split_at_mut(size_of::<Header>());
        let header = Header {
            signature: SIGNATURE,
            version: VERSION.into(),
            length: (body.len() as u32).into(),
            checksum: crc32fast::hash(body).into(),
        };
        start.copy_from_slice(header.as_bytes());
        Ok(bytes)
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let refuse = |reason: &str| Err(Error::BadState(reason.into()));
        if !SIGNATURE.starts_with(&bytes[..bytes.len().min(SIGNATURE.len())]) {
            return refuse("is not that of an ehca");
        }
        let Ok((header, body)) = Header::read_from_prefix(bytes) else {
            return refuse("is cut short");
        };
        let (version, length) = (header.version.get(), header.length.get() as usize);
        if version != VERSION {
            return refuse(&format!(
                "has version {version}, and this release reads only version {VERSION}"
            ));
        } else if bytes.len().max(length) > MAX_SIZE {
            return Err(too_large());
        } else if body.len() < length {
            return refuse("is cut short");
        } else if body.len() > length {
            return refuse("has more bytes after its end");
        } else if crc32fast::hash(body) != header.checksum.get() {
            return refuse("is damaged: its checksum is wrong");
        }
        rmp_serde::from_slice(body).map_err(|error| {
            let complaint: String = error.to_string().chars().take(MAX_COMPLAINT).collect();
            Error::BadState(format!(
                "is from a later release, or is malformed: {complaint:?}"
            ))
        })
    }

    /// The error for state that is not of the kind that the caller restores.
    pub(crate) fn is_not(&self, wanted: &str) -> Error {
        let kind = match self {
            Self::Adapter(_) => "an adapter",
            Self::Function(..) => "a PCI function",
            Self::Subnet(_) => "a subnet",
        };
        Error::BadState(format!("is that of {kind}, not of {wanted}"))
    }
}
