//! Lattice halos, after QUDA 1.0.
//!
//! A [`Layout`] says how one node stores a spinor field. A [`Packer`] checks it and copies the
//! field's [`Face`]s into ghost buffers, which the receiver reads in place. `plan` works out which
//! sites and reals a face takes, in one form for the CPU (`host`) and the GPU.
//!
//! ```
//! use ehca_payload::halo::{Face, Fermion, Layout, Packer, Parity, Projection};
//!
//! let mut layout = Layout::new(Fermion::Wilson, [32, 32, 32, 32]);
//! layout.parity = Parity::Even;
//! layout.projection = Projection::Dslash;
//! let packer = Packer::new(&ehca_payload::Backend::cpu(), &layout)?;
//! assert_eq!(packer.face_size(Face::ALL[0]), 786_432);
//! # Ok::<(), ehca_payload::Error>(())
//! ```

mod constant;
mod fastdiv;
mod host;
mod layout;
mod plan;
mod sites;

pub use constant::DslashConstant;
pub use fastdiv::FastDiv;
pub use layout::{Face, Fermion, Layout, Parity, Precision, Projection, Side};
pub(crate) use plan::Plan;

use crate::backend::Engine;
use crate::cuda::PackKernel;
use crate::{Backend, Dst, Element, Error, Operation, Operator, RedOpDesc, Result, Src};

/// Packs the faces of fields that have one layout.
pub struct Packer {
    layout: Layout,
    constant: DslashConstant,
    field_size: usize,
    code: Code,
}

enum Code {
    /// The CPU gathers, and the back end adds the two halves of a projection.
    Host(Box<RedOpDesc>),
    Cuda(PackKernel),
}

impl Packer {
    /// Checks the layout and binds it to a back end.
    pub fn new(backend: &Backend, layout: &Layout) -> Result<Self> {
        let (constant, field_size) = layout.check()?;
        let code = if let Engine::Cuda(gpu) = &backend.0 {
            Code::Cuda(PackKernel::load(gpu, layout)?)
        } else {
            let real = match layout.precision {
                Precision::F32 => Element::F32,
                Precision::F64 => Element::F64,
            };
            Code::Host(Box::new(
                backend.bind(&Operator::builtin(Operation::Sum, real)?)?,
            ))
        };
        Ok(Self {
            layout: layout.clone(),
            constant,
            field_size,
            code,
        })
    }

    /// Bytes in a field.
    pub fn field_size(&self) -> usize {
        self.field_size
    }

    /// Bytes in a packed face.
    pub fn face_size(&self, face: Face) -> usize {
        Plan::new(&self.layout, &self.constant, face).ghost_reals() * self.layout.precision.size()
    }

    /// Packs one face of `field` into the start of `ghost`.
    pub fn pack<'d, 's>(
        &self,
        ghost: impl Into<Dst<'d>>,
        field: impl Into<Src<'s>>,
        face: Face,
    ) -> Result<()> {
        let (ghost, field) = (ghost.into(), field.into());
        let ghost_size = self.face_size(face);
        Error::check_fit("field", self.field_size, field.size())?;
        Error::check_fit("face", ghost_size, ghost.size())?;
        let (ghost, field) = (
            ghost.range(0..ghost_size)?,
            field.range(0..self.field_size)?,
        );
        let plan = Plan::new(&self.layout, &self.constant, face);
        match &self.code {
            Code::Cuda(kernel) => kernel.pack(ghost, field, &plan),
            Code::Host(sum) => host::pack(sum, ghost.0.host()?, field.0.host()?, &plan),
        }
    }
}
