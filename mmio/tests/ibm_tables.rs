//! Compares the declarations with tables measured from IBM's headers by a big-endian ppc64 compiler.

use std::collections::BTreeMap;

use ehca_mmio::{BLOCKS, CONSTANTS, Field, LAYOUTS, Layout, Origin, WORDS};

fn rows(table: &'static str) -> impl Iterator<Item = Vec<&'static str>> {
    table.lines().skip(1).map(|line| line.split('\t').collect())
}

fn number(text: &str) -> i128 {
    match text.strip_prefix("0x") {
        Some(digits) => i128::from_str_radix(digits, 16).unwrap(),
        None => text.parse().unwrap(),
    }
}

/// Offset, element size and count, by structure and member.
type Table = BTreeMap<(String, String), [usize; 3]>;

fn add(table: &mut Table, layout: &Layout, (structure, prefix, base): (&str, &str, usize)) {
    for member in layout.members {
        let name = format!("{prefix}{}", member.name).replace("grh_word", "grh.word");
        let name = if name.starts_with("dest_gid") {
            name + ".dw"
        } else {
            name
        };
        table.insert(
            (structure.into(), name),
            [base + member.offset, member.size, member.count],
        );
    }
}

/// Our layouts, under IBM's names.
fn ours() -> Table {
    let mut table = Table::new();
    for layout in LAYOUTS
        .iter()
        .chain(BLOCKS.iter().map(|block| &block.layout))
    {
        let base = layout.base;
        match layout.name {
            // These are our definition.
            "bar0"
            | "ehca_error_data"
            | "ehca_qp_shadow"
            | "ehca_cq_shadow"
            | "ehca_wqe_fast_register" => {}
            "ehca_wqe_header" => add(&mut table, layout, ("ehca_wqe", "", base)),
            "ehca_wqe_remote" => add(&mut table, layout, ("ehca_wqe", "u.nud.", base)),
            "ehca_wqe_bind" => add(&mut table, layout, ("ehca_wqe", "u.bind.", base)),
            name => {
                let mut base = base;
                if name == "ehca_ud_av" {
                    add(&mut table, layout, ("ehca_wqe", "u.ud_av.ud_av.", base));
                    base = 0;
                }
                add(&mut table, layout, (name, "", base));
                table.insert((name.into(), "(total)".into()), [0, base + layout.size, 1]);
            }
        }
    }
    table
}

fn ibm() -> Table {
    let entry = |row: Vec<&str>| {
        (
            (row[0].into(), row[1].into()),
            [2, 3, 4].map(|column| number(row[column]) as usize),
        )
    };
    rows(include_str!("data/layouts.tsv")).map(entry).collect()
}

#[test]
fn every_offset_and_size_is_ibms() {
    let mut ibm = ibm();
    let key = |structure: &str, member: &str| (structure.to_owned(), member.to_owned());
    // IBM's padding forgets `cqx_n1`, so their structure overruns its page by a word.
    ibm.get_mut(&key("hipz_cqtemm", "reserved2")).unwrap()[2] -= 1;
    ibm.get_mut(&key("hipz_cqtemm", "(total)")).unwrap()[1] -= 8;
    // Three adjacent reserved arrays are one here.
    for member in ["reserved_ext", "reserved2"] {
        let words = ibm[&key("hipz_qptemm", member)][2];
        ibm.get_mut(&key("hipz_qptemm", "reserved")).unwrap()[2] += words;
    }
    for (member, place) in ours() {
        assert_eq!(Some(&place), ibm.get(&member), "{member:?}");
    }
}

#[test]
fn no_member_of_ibms_is_missing() {
    let ours = ours();
    let declared = |structure: &str| ours.keys().any(|(name, _)| name == structure);
    // Other views of the same bytes, and parts of the union that no software produces.
    let left_out = [
        "grh_l.",
        ".byte",
        "u.ud_avp.",
        "u.all_rcv.",
        "u.inline_data.",
        "sg_list",
    ];
    for key @ (structure, member) in ibm().keys() {
        let excused = member.starts_with("reserved")
            || left_out.iter().any(|part| member.contains(part))
            || structure == "ehca_wqe" && matches!(&**member, "(total)" | "u.ud_av.ud_av");
        assert!(
            !declared(structure) || excused || ours.contains_key(key),
            "{key:?}"
        );
    }
}

#[test]
fn scatter_lists_are_where_ibm_has_them() {
    use ehca_mmio::work::{MAX_SGES, SGE_OFFSET, UD_SGE_OFFSET};
    let place = |member: &str| ibm()[&("ehca_wqe".into(), member.into())];
    assert_eq!(place("u.nud.sg_list"), [SGE_OFFSET, 16, MAX_SGES]);
    assert_eq!(place("u.all_rcv.sg_list"), [SGE_OFFSET, 16, MAX_SGES]);
    assert_eq!(place("u.ud_av.sg_list"), [UD_SGE_OFFSET, 16, MAX_SGES - 2]);
}

#[test]
fn fields_marked_as_ibms_are_ibms() {
    let known: Vec<_> = rows(include_str!("data/bitfields.tsv")).collect();
    let check = |word: &str, fields: &[Field]| {
        for field in fields.iter().filter(|field| field.origin == Origin::Ibm) {
            let same =
                |row: &Vec<&str>| row[0].contains(word) && number(row[4]) == field.mask().into();
            assert!(known.iter().any(same), "{word} {}", field.name);
        }
    };
    for register in BLOCKS.iter().flat_map(|block| block.registers) {
        check(register.name, register.fields);
    }
    for word in WORDS {
        let ibm_name = match word.name {
            "alloc_controls" => ").in.r5",
            "alloc_qp_owner" => "(QP).in.r9",
            "alloc_qp_sizes" => "(QP).in.r10",
            "alloc_qp_srq" => "(QP).in.r12",
            "alloc_qp_wqes" => "(QP).out.r6",
            "alloc_qp_sges" => "(QP).out.r7",
            "alloc_qp_pages" => "(QP).out.r8",
            "region_controls" => ".in.r8",
            "region_keys" => "H_QUERY_MR.out.r9",
            "rpages_controls" => "H_REGISTER_RPAGES",
            "modify_port" => "H_MODIFY_PORT",
            "event_log" => "qp_aff_asyn_ev_log_reg",
            "error_type" => "error_data.word2",
            "av_grh" => "grh.word_0",
            name => name,
        };
        check(ibm_name, word.fields);
    }
}

#[test]
fn constants_have_ibms_values() {
    let groups = [
        ("hcall", "opcode", ""),
        ("return_code", "return_code", ""),
        ("modify_qp_mask", "qp_mask", "MQPCB_MASK_"),
        ("qp_state", "qp_state", "EHCA_QPS_"),
        ("hca_capability", "capability", "HCA_CAP_"),
        ("cqe_optype", "operation", ""),
    ];
    for (group, set, prefix) in groups {
        let ours = CONSTANTS
            .iter()
            .find(|constants| constants.name == set)
            .unwrap()
            .values;
        for row in rows(include_str!("data/constants.tsv")).filter(|row| row[0] == group) {
            let name = row[1].strip_prefix(prefix).unwrap();
            assert!(ours.contains(&(name, number(row[2]))), "{row:?}");
        }
    }
}
