//! Our own C programs, in `c/`, built against the stock header and library.

use std::path::PathBuf;
use std::sync::LazyLock;

use rustix::process::Signal;

use crate::compiler::compile;
use crate::sandbox::Sandbox;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| build("plain", &[]));

pub(crate) fn build(variant: &str, flags: &[&str]) -> PathBuf {
    let sources = "rig.c delivery.c events.c keys.c memory.c objects.c posting.c process.c refusals.c setup.c";
    let mut arguments: Vec<_> = sources.split(' ').collect();
    arguments.extend([flags, &["-rdynamic", "-libverbs"]].concat());
    compile("cc", &format!("verbs-scenarios-{variant}"), &arguments)
}

pub(crate) fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.install(&PROGRAM, "scenario");
    sandbox
}

/// Gives all that it prints.
fn run(name: &str, log_level: &str) -> String {
    let output = sandbox().check(&["env", &format!("RUST_LOG={log_level}"), "./scenario", name]);
    assert!(output.ends_with("passed\n"), "{output}");
    output
}

macro_rules! scenarios {
    ($($name:ident,)*) => {$(
        #[test]
        #[ignore = "needs a C compiler and libibverbs-dev"]
        fn $name() {
            run(stringify!($name), "warn");
        }
    )*};
}

scenarios! {
    heap_stack_and_mappings_carry_data,
    unmapped_memory_gives_an_error_completion,
    memory_that_cannot_be_pinned_is_refused,
    a_window_grants_and_revokes,
    a_peer_invalidates_a_type_2_window,
    drafted_binds_and_invalidations_complete_in_order,
    reregistration_changes_domain_memory_and_rights,
    an_empty_region_grants_no_byte,
    an_on_demand_region_follows_the_mappings,
    a_resized_queue_keeps_its_completions_and_its_channel,
    the_last_vector_has_events_and_a_flow_label_has_20_bits,
    atomics_are_in_the_hosts_byte_order,
    a_list_is_posted_up_to_its_first_bad_request,
    drafted_requests_are_posted_all_or_none,
    a_multicast_reaches_each_member_and_can_be_answered,
    threads_share_queues,
    a_channel_works_with_poll,
    a_waiting_thread_can_be_cancelled_or_interrupted,
    queues_raise_asynchronous_events,
    a_link_fault_raises_port_events,
    unsupported_verbs_fail_with_their_errno,
    an_object_in_use_is_busy,
    closing_a_context_frees_what_it_holds,
    the_granted_capacity_can_be_asked_for_again,
    a_forked_child_gets_its_own_adapter,
    a_fork_handler_can_open_the_device,
    a_child_that_skips_fork_handlers_cannot_touch_its_parents_objects,
    a_child_forked_beside_a_busy_thread_works,
    a_busy_thread_can_be_cancelled,
    only_a_verb_that_waits_is_a_cancellation_point,
    signals_interrupt_no_verb_that_does_not_wait,
    the_main_thread_can_end_first,
    registered_memory_stays_reachable_when_access_is_forbidden,
    the_smallest_stack_is_enough,
    a_protected_page_inside_a_region_is_refused,
    a_region_needs_a_matching_iova_and_coherent_rights,
    a_garbled_handle_names_no_object,
    a_path_must_name_the_queue_pairs_port,
    a_controlled_qkey_needs_privilege,
    only_a_ud_queue_pair_joins_and_only_a_multicast_group,
    unknown_types_vectors_and_masks_are_invalid,
    destroying_unused_queues_touches_no_memory,
    the_largest_queues_take_few_round_trips,
    processes_connect_all_to_all,
    after_traffic_nothing_uses_a_cpu,
}

#[test]
#[ignore = "needs a C compiler and libibverbs-dev"]
fn errors_are_explained_in_the_applications_terms() {
    let output = run("common_errors", "info");
    for reason in [
        "ibv_reg_mr: part of the range is not mapped",
        "wr_id 0x77 on QP 6 failed with IBV_WC_LOC_PROT_ERR: the key is unknown or stale (L_Key",
        "IBV_WC_REM_ACCESS_ERR: the peer refused it: the range is not within the key's region",
    ] {
        assert!(output.contains(reason), "{output}");
    }
    assert!(
        !output.contains("driver") && !output.contains("endian"),
        "{output}"
    );
}

#[test]
#[ignore = "needs a C compiler and libibverbs-dev"]
fn forbidden_access_to_memory_is_explained() {
    let output = run("forbidden_memory", "warn");
    assert!(output.contains("the system forbids"), "{output}");
}

#[test]
#[ignore = "needs a C compiler and libibverbs-dev"]
fn the_log_names_missing_attributes() {
    let output = run("missing_attributes", "info");
    let reason = "RESET to INIT lacks attributes: IBV_QP_ACCESS_FLAGS IBV_QP_PKEY_INDEX";
    assert!(output.contains(reason), "{output}");
}

#[test]
#[ignore = "needs a C compiler and libibverbs-dev"]
fn losing_the_server_is_a_fatal_event_and_no_hang() {
    let sandbox = sandbox();
    let server = sandbox.serve();
    let mut program = sandbox.join("./scenario losing_the_server");
    program.wait_for("ready");
    server.signal(Signal::KILL);
    let (status, output) = program.finish();
    assert!(
        status.success() && output.contains("the adapter is lost"),
        "{output}"
    );
}

/// What the real library may keep: they take no device, context or object.
#[rustfmt::skip]
const HARMLESS: [&str; 9] = [
    "_str", "ibv_copy_", "_to_ibv_rate", "ibv_rate_to_", "fork_range", "ibv_get_sysfs_path",
    "ibv_read_sysfs_file", "ibv_register_driver", "ibv_static_providers",
];

#[test]
#[ignore = "needs binutils and libibverbs-dev"]
fn no_verb_is_left_to_the_real_library() {
    let script = r#"nm -D --defined-only "$LD_PRELOAD"; echo ==; nm -D --defined-only "$(cc -print-file-name=libibverbs.so)""#;
    let output = Sandbox::new().check(&["sh", "-c", script]);
    let (ours, theirs) = output.split_once("==\n").unwrap();
    let public = theirs.lines().filter(|line| !line.contains("PRIVATE"));
    let names = public.filter_map(|line| line.split_once(" T ")?.1.split('@').next());
    let names: Vec<_> = names.collect();
    assert!(names.contains(&"ibv_create_qp"));
    for name in names {
        let is_harmless = HARMLESS.iter().any(|part| name.contains(part));
        assert!(
            is_harmless || ours.contains(&format!(" T {name}\n")),
            "{name}"
        );
    }
}
