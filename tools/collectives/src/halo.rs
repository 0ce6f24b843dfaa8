//! Halo exchange.
//!
//! Each face has a queue pair of its own, connected to the opposite face of the neighbour there.
//! So a message's side is never in doubt, even if both neighbours are one rank, or this one.

use ehca_driver::{Connection, Context, Cq, Endpoint, Qp, QpOptions, Work};
use ehca_payload::halo::{Face, Layout, Packer};
use ehca_payload::{Backend, Src};

use crate::collective::{begin, expect_message};
use crate::error::require;
use crate::registered::Incoming;
use crate::{Collective, Error, Outbox, Result};

/// One rank of a halo exchange: the faces that it sends, and the ghosts that it receives.
pub struct Halo {
    borders: Vec<Border>,
    cq: Cq,
    packer: Packer,
    busy: bool,
}

/// What one face shares with its neighbour.
struct Border {
    face: Face,
    size: usize,
    qp: Qp,
    outbox: Outbox,
    ghost: Incoming,
}

/// The immediate data of a face's message.
fn tag(face: Face) -> u32 {
    2 * face.dimension() as u32 + face.side() as u32
}

impl Halo {
    /// Makes a rank that exchanges both faces of each dimension that is `partitioned`.
    pub fn new(
        context: &Context,
        backend: &Backend,
        layout: &Layout,
        partitioned: [bool; 4],
    ) -> Result<Self> {
        let packer = Packer::new(backend, layout)?;
        let (pd, cq) = (
            context.create_pd(),
            context.create_cq(4 * Face::ALL.len() as u32)?,
        );
        let options = QpOptions::default().send_depth(1).receive_depth(1);
        let border = |face| {
            let size = packer.face_size(face);
            Ok(Border {
                face,
                size,
                qp: pd.create_qp(&cq, &cq, &options)?,
                outbox: Outbox::new(backend, &pd, size)?,
                ghost: Incoming::new(backend, &pd, size)?,
            })
        };
        let faces = Face::ALL
            .into_iter()
            .filter(|face| partitioned[face.dimension()]);
        let borders = faces.map(border).collect::<Result<_>>()?;
        Ok(Self {
            borders,
            cq,
            packer,
            busy: false,
        })
    }

    fn border(&self, face: Face) -> Result<&Border> {
        self.borders
            .iter()
            .find(|border| border.face == face)
            .ok_or_else(|| {
                Error::Invalid(format!("dimension {} is not partitioned", face.dimension()))
            })
    }

    /// What the neighbour beyond `face` connects its opposite face to.
    pub fn endpoint(&self, face: Face) -> Result<Endpoint> {
        Ok(self.border(face)?.qp.endpoint()?)
    }

    /// Connects a face. `settings` must have unlimited RNR retries, as the default does.
    pub fn connect(&self, face: Face, neighbour: &Endpoint, settings: &Connection) -> Result<()> {
        Ok(self.border(face)?.qp.connect(neighbour, settings)?)
    }

    /// Starts to send the faces of `field` and to receive the neighbours'.
    pub fn exchange<'a>(&'a mut self, field: impl Into<Src<'a>>) -> Result<Exchange<'a>> {
        let field = field.into().range(0..self.packer.field_size())?;
        begin(&mut self.busy)?;
        for (index, border) in self.borders.iter().enumerate() {
            border
                .qp
                .post_receive(index as u64, &[border.ghost.sge(0..border.size)])?;
        }
        self.busy = !self.borders.is_empty();
        Ok(Exchange {
            halo: self,
            field,
            packed: 0,
            completed: 0,
        })
    }

    /// The sites beyond `face` as of the last exchange, in place: the neighbour's opposite face.
    ///
    /// Do not restore a [`Snapshot`](ehca_driver::Snapshot) while they are borrowed, since that writes to them.
    pub fn ghost(&self, face: Face) -> Result<&[u8]> {
        require(!self.busy, || {
            "the rank's last exchange did not finish".into()
        })?;
        let border = self.border(face)?;
        // SAFETY: receives are posted only while the rank is busy, and that needs `&mut self`.
        Ok(unsafe { border.ghost.bytes(0..border.size) })
    }
}

/// One rank's share of a halo exchange.
#[must_use = "nothing happens until it is polled"]
pub struct Exchange<'a> {
    halo: &'a mut Halo,
    field: Src<'a>,
    packed: usize,
    completed: usize,
}

impl Collective for Exchange<'_> {
    /// Packs one face at a time, so that the adapter sends it while the next is packed.
    fn poll(&mut self) -> Result<bool> {
        let (before, halo) = (self.packed + self.completed, &mut *self.halo);
        if let Some(border) = halo.borders.get_mut(self.packed) {
            let packed = border.outbox.pack(&halo.packer, self.field, border.face)?;
            border
                .qp
                .post(Work::send(packed).immediate(tag(border.face)))?;
            self.packed += 1;
        }
        while let Some(completion) = halo.cq.poll()? {
            if completion.ok()?.is_receive() {
                let border = &halo.borders[completion.id as usize];
                expect_message(&completion, border.size, tag(border.face.opposite()))?;
            }
            self.completed += 1;
        }
        halo.busy = self.completed < 2 * halo.borders.len();
        Ok(self.packed + self.completed > before)
    }

    fn progress(&self) -> (usize, usize) {
        (self.completed, 2 * self.halo.borders.len())
    }

    fn context(&self) -> &Context {
        self.halo.cq.context()
    }
}
