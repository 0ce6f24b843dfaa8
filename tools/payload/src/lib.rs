//! Reductions, a wavefront model and lattice halo packing. Knows nothing of InfiniBand.
//!
//! - A [`Backend`] is where work runs: the CPU, a CUDA GPU, or the model of an AMD wavefront in
//!   [`wave`]. It owns [`Buffer`]s; ordinary byte slices are operands too.
//! - An [`Operator`] is built in or the user's own. Bound to a back end it is a [`RedOpDesc`], with
//!   the twelve entry points of Realm's `HipRedOpDesc`.
//! - [`halo`] has QUDA's `DslashConstant` and packs the faces of a lattice field.
//! - [`cuda`] gives the kernel source, which also compiles as HIP. It has never run on a GPU.
//!
//! ```
//! use ehca_payload::{Backend, Element, Operation, Operator, Shape};
//! use zerocopy::IntoBytes;
//!
//! let sum = Backend::cpu().bind(&Operator::builtin(Operation::Sum, Element::F32)?)?;
//! let mut total = [1.0f32, 2.0, 3.0];
//! sum.apply(total.as_mut_bytes(), [10.0f32; 3].as_bytes(), &Shape::plain(3, 4, 4))?;
//! assert_eq!(total, [11.0, 12.0, 13.0]);
//!
//! let mut one = 0.0f32;
//! sum.reduce(one.as_mut_bytes(), total.as_bytes())?;
//! assert_eq!(one, 36.0);
//! # Ok::<(), ehca_payload::Error>(())
//! ```

mod backend;
pub mod cuda;
mod element;
mod error;
pub mod halo;
mod memory;
mod names;
#[doc(hidden)]
pub mod npy;
mod reduce;
pub mod wave;

pub use backend::{Backend, BackendKind, Pinned};
pub use element::{Element, Operation};
pub use error::{Error, Result};
pub use memory::{Buffer, Dst, Shared, Src};
pub use reduce::{CustomOperator, Operator, RedOpDesc, Registry, Shape, Value};
