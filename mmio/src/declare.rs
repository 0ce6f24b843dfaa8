//! The macros by which one declaration gives both a Rust item and a table row.

/// A big-endian structure without padding, which starts `$base` bytes into its page or entry.
macro_rules! layout {
    (
        $(#[$meta:meta])*
        $type:ident = $name:literal at $base:literal {
            $($(#[doc = $doc:literal])* $member:ident: $member_type:ty,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(C)]
        #[allow(missing_docs, reason = "members keep IBM's names")]
        pub struct $type {
            $($(#[doc = $doc])* pub $member: $member_type,)*
        }

        impl $type {
            /// The structure's description.
            pub const LAYOUT: $crate::Layout = $crate::Layout {
                name: $name,
                base: $base,
                size: size_of::<Self>(),
                members: &[$({
                    let count = <$member_type as $crate::describe::Elements>::COUNT;
                    $crate::Member {
                        name: stringify!($member),
                        offset: core::mem::offset_of!(Self, $member),
                        size: size_of::<$member_type>() / count,
                        count,
                    }
                },)*],
            };
        }

        impl core::fmt::Debug for $type {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                let bytes = zerocopy::IntoBytes::as_bytes(self);
                write!(f, "{}", $crate::decode::Structure(&Self::LAYOUT, bytes))
            }
        }

        impl Default for $type {
            #[inline]
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }
    };
}

macro_rules! fields {
    ($($field:ident $first:literal $last:literal $origin:ident),*) => {
        $(
            #[doc = concat!("Bits ", $first, " to ", $last, ".")]
            pub const $field: $crate::Field = $crate::Field {
                name: stringify!($field),
                first: $first,
                last: $last,
                origin: $crate::Origin::$origin,
            };
        )*
    };
}

/// A block of registers: its structure, a module for each register, and `BLOCK`.
macro_rules! registers {
    (
        $(#[$meta:meta])*
        $type:ident = $name:literal at $base:literal {
            $(
                $(#[doc = $doc:literal])*
                $register:ident: $access:ident { $($field:ident: $first:literal..=$last:literal $origin:ident),* }
                $(then $reserved:ident: $reserved_type:ty)?,
            )*
        }
    ) => {
        layout! {
            $(#[$meta])*
            $type = $name at $base {
                $(
                    $(#[doc = $doc])* $register: zerocopy::big_endian::U64,
                    $($reserved: $reserved_type,)?
                )*
            }
        }

        $(
            #[doc = concat!("The `", stringify!($register), "` register.")]
            $(#[doc = $doc])*
            pub mod $register {
                /// Bytes from the start of the page.
                pub const OFFSET: u64 = $base + core::mem::offset_of!(super::$type, $register) as u64;
                fields!($($field $first $last $origin),*);

                /// What the register holds, with its fields as constants that fit no other register.
                #[derive(Clone, Copy, Default, PartialEq, Eq)]
                pub struct Value(pub u64);

                impl core::fmt::Debug for Value {
                    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                        let (owner, fields) = (stringify!($register), &[$($field),*]);
                        write!(f, "{owner} {}", $crate::decode::Packed { owner, fields, value: self.0 })
                    }
                }

                impl Value {
                    $(
                        #[doc = concat!("Bits ", $first, " to ", $last, ".")]
                        pub const $field: $crate::FieldOf<Self> = $crate::FieldOf::new($field);
                    )*
                }

                impl $crate::RegisterValue for Value {
                    const BLOCK: &'static str = $name;
                    const OFFSET: u64 = OFFSET;
                }

                impl From<u64> for Value {
                    fn from(bits: u64) -> Self {
                        Self(bits)
                    }
                }

                impl From<Value> for u64 {
                    fn from(value: Value) -> Self {
                        value.0
                    }
                }
            }
        )*

        /// The block's description.
        pub const BLOCK: $crate::Block = $crate::Block {
            name: $name,
            layout: $type::LAYOUT,
            registers: &[$($crate::Register {
                name: stringify!($register),
                offset: $register::OFFSET,
                access: $crate::Access::$access,
                fields: &[$($register::$field),*],
                about: concat!($($doc),*).trim_ascii(),
            }),*],
        };
    };
}

/// Packed words, each a module of fields.
macro_rules! words {
    ($(
        $(#[doc = $doc:literal])*
        $word:ident { $($field:ident: $first:literal..=$last:literal $origin:ident),* $(,)? }
    )*) => {$(
        $(#[doc = $doc])*
        pub mod $word {
            fields!($($field $first $last $origin),*);
            pub(crate) const WORD: $crate::Word = $crate::Word {
                name: stringify!($word),
                fields: &[$($field),*],
                about: concat!($($doc),*).trim_ascii(),
            };
        }
    )*};
}

/// Loose constants of one module.
macro_rules! constants {
    ($set:literal { $($(#[$meta:meta])* $name:ident: $type:ty = $value:expr,)* }) => {
        $($(#[$meta])* pub const $name: $type = $value;)*
        pub(crate) const CONSTANTS: $crate::Constants = $crate::Constants {
            name: $set,
            values: &[$((stringify!($name), $name as i128)),*],
        };
    };
}

/// An enumeration that can hold unknown values, since a guest may send any.
macro_rules! codes {
    (
        $(#[$meta:meta])*
        $type:ident($integer:ty) = $set:literal { $($(#[$value_meta:meta])* $name:ident = $value:expr,)* }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $type(pub $integer);

        #[allow(missing_docs, reason = "the names are the description")]
        impl $type {
            $($(#[$value_meta])* pub const $name: Self = Self($value);)*

            /// The named values.
            pub const CONSTANTS: $crate::Constants = $crate::Constants {
                name: $set,
                values: &[$((stringify!($name), Self::$name.0 as i128)),*],
            };

            /// The value's name, if it has one.
            pub const fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some(stringify!($name)),)*
                    _ => None,
                }
            }
        }

        impl core::fmt::Display for $type {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                match self.name() {
                    Some(name) => f.pad(name),
                    None => write!(f, "{:#x}", self.0),
                }
            }
        }

        impl core::fmt::Debug for $type {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                core::fmt::Display::fmt(self, f)
            }
        }
    };
}

/// A set of flags.
macro_rules! flags {
    (
        $(#[doc = $doc:literal])*
        $type:ident($integer:ty) = $set:literal { $($(#[doc = $value_doc:literal])* $name:ident = $value:expr,)* }
    ) => {
        bitflags::bitflags! {
            $(#[doc = $doc])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
            pub struct $type: $integer {
                $(#[doc = concat!("`", stringify!($value), "`.")] $(#[doc = $value_doc])* const $name = $value;)*
            }
        }

        impl $type {
            /// The named values.
            pub const CONSTANTS: $crate::Constants = $crate::Constants {
                name: $set,
                values: &[$((stringify!($name), Self::$name.bits() as i128)),*],
            };
        }
    };
}
