#!/bin/bash
# What was written against a release still works: its Rust interfaces, examples, C tests, scripts and recordings.
set -euo pipefail

releases=(34704e3)
# The other crates serve these or the command, and promise no Rust interface.
libraries=(mmio device driver payload collectives script guest)
semver_checks=0.51.0

checkout=$PWD
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$checkout/target}
built=$CARGO_TARGET_DIR/debug
tools=${XDG_CACHE_HOME:-$HOME/.cache}/ehca/semver-checks-$semver_checks
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Left to itself, cargo-semver-checks would check every dependency again for each library.
describe_interfaces() {
    local flags='-Zunstable-options --output-format=json --document-private-items --document-hidden-items'
    CARGO_TARGET_DIR=$scratch/target RUSTC_BOOTSTRAP=1 RUSTDOCFLAGS="$flags --cap-lints=allow" \
        cargo doc -q --manifest-path "$1/Cargo.toml" --lib --no-deps "${libraries[@]/#/-pehca-}"
    mv "$scratch/target/doc" "$2"
}

compare_interfaces() {
    describe_interfaces "$1" "$1/interfaces"
    for library in "${libraries[@]}"; do
        "$tools/bin/cargo-semver-checks" semver-checks --release-type minor \
            --baseline-rustdoc "$1/interfaces/ehca_$library.json" \
            --current-rustdoc "$scratch/interfaces/ehca_$library.json"
    done
}

# They are linked with the libraries that the tests use, so that nothing is built twice.
run_examples() {
    local rustc=(rustc --edition 2024 --out-dir "$scratch" -L "dependency=$built/deps")
    for crate in ehca_device ehca_payload fastrand rustix vm_memory; do
        rustc+=(--extern "$crate=$(grep -om1 "[^\"]*/lib$crate-[0-9a-f]*\.rlib" "$scratch/artifacts.json")")
    done
    "${rustc[@]}" "$1/device/examples/embed.rs"
    "${rustc[@]}" "$1/tools/payload/examples/rates.rs"
    "$scratch/embed"
    "$scratch/rates" cpu "sum_i64 plain" | grep sum_i64
}

run_c_tests() {
    for name in send edges; do
        cc -Wall -Wextra -Werror -I tools/capi/include -o "$scratch/$name" "$1/tools/capi/tests/$name.c" \
            -L "$built/deps" -Wl,-rpath,"$built/deps" -lehca_capi
    done
    [[ $("$scratch/send") == 'received 13 bytes: hello from C' ]]
    "$scratch/edges"
}

# Optimising the tool would take several times as long as all of its work here.
[[ -x $tools/bin/cargo-semver-checks ]] ||
    cargo install -q --debug --locked --root "$tools" --target-dir "$scratch/tool" \
        --config profile.dev.debug=false --config 'profile.dev.package."*".opt-level=0' \
        "cargo-semver-checks@$semver_checks"
cargo test -q --workspace --no-run --message-format=json >"$scratch/artifacts.json"
describe_interfaces "$checkout" "$scratch/interfaces"

for release in "${releases[@]}"; do
    if ! git cat-file -e "$release^{commit}"; then
        echo "Release $release is not in this clone's history. Run \`git fetch --unshallow\`." >&2
        exit 1
    fi
    old=$scratch/$release
    mkdir "$old"
    git archive "$release" | tar -xm -C "$old"
    compare_interfaces "$old"
    run_examples "$old"
    run_c_tests "$old"
    "$built/ehca-under-test" run "$old"/tests/scripts/*.poke "$old"/tools/script/tests/data/*.poke
    for recording in "$old"/tests/data/*.ehcarec; do "$built/ehca-under-test" replay "$recording"; done
done
