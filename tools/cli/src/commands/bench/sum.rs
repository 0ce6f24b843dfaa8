//! The CPU back end's sum of two arrays of floats, in bytes read and written.

use std::cell::RefCell;
use std::hint::black_box;
use std::rc::Rc;

use anyhow::{Result, ensure};
use ehca_payload::{Backend, Element, Operation, Operator, Shape};

use super::rows::Comparison;
use super::workloads::time;

/// Larger than any cache.
const BYTES: usize = 256 << 20;

/// A page of small whole numbers, whose sums are exact.
fn page(times: f32) -> Vec<u8> {
    (0..1024)
        .flat_map(|index| (times * (index % 13) as f32).to_ne_bytes())
        .collect()
}

pub(super) fn beside_memcpy() -> Result<Comparison> {
    let sum = Backend::cpu().bind(&Operator::builtin(Operation::Sum, Element::F32)?)?;
    let source = page(1.0).repeat(BYTES / 4096);
    let arrays = Rc::new((RefCell::new(source.clone()), source));
    let same = Rc::clone(&arrays);
    let ours = Comparison::alone(move |length| {
        let (mut total, source, mut terms) = (arrays.0.borrow_mut(), &arrays.1, 1.0);
        total.copy_from_slice(source);
        let nanoseconds = time(length, 1, || {
            terms += 1.0;
            Ok(sum.apply(&mut total[..], &source[..], &Shape::plain(BYTES / 4, 4, 4))?)
        })?;
        let expected = page(terms);
        ensure!(
            total.chunks(4096).all(|page| page == expected),
            "the sum is wrong"
        );
        Ok(3.0 * BYTES as f64 / nanoseconds)
    });
    Ok(ours.against(move |length| {
        let mut copy = same.0.borrow_mut();
        let nanoseconds = time(length, 1, || {
            black_box(&mut copy[..]).copy_from_slice(&same.1);
            Ok(())
        })?;
        Ok(2.0 * BYTES as f64 / nanoseconds)
    }))
}
