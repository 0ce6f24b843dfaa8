//! Each back end against naive loops. The same checks run on all three.

mod constants;
mod halo;
mod kernels;
mod naive;
mod reduce;
mod refusals;
mod threads;

use std::sync::LazyLock;

use ehca_payload::{Backend, BackendKind};

static CUDA: LazyLock<Backend> = LazyLock::new(|| Backend::open(BackendKind::Cuda).unwrap());

/// Makes a test of each check for each back end.
macro_rules! on_every_backend {
    ($($module:ident::$check:ident,)*) => {
        mod cpu {
            $(#[test]
            fn $check() {
                crate::$module::$check(&ehca_payload::Backend::cpu());
            })*
        }
        mod wave {
            $(#[test]
            fn $check() {
                let wave = ehca_payload::Backend::open(ehca_payload::BackendKind::Wave);
                crate::$module::$check(&wave.unwrap());
            })*
        }
        mod cuda {
            $(#[test]
            #[ignore = "needs an NVIDIA GPU and NVRTC: see gpu/check.sh"]
            fn $check() {
                crate::$module::$check(&crate::CUDA);
            })*
        }
    };
}

on_every_backend! {
    reduce::twelve_entry_points_match_naive_loops,
    reduce::large_boxes_match_naive_loops,
    reduce::special_floats_meet_in_every_pair,
    threads::each_call_works_as_the_first_of_a_new_thread,
    reduce::threads_share_a_destination,
    reduce::whole_arrays_fold_as_a_balanced_tree,
    reduce::identities_change_nothing,
    reduce::host_memory_is_an_operand_pinned_or_not,
    reduce::an_operand_may_be_pinned_in_part,
    reduce::users_operators_run_or_are_refused,
    halo::faces_match_naive_loops,
    halo::faces_start_with_qudas_indices,
    refusals::bad_shapes_write_nothing,
    refusals::bad_faces_write_nothing,
}
