#!/usr/bin/env bash
# Builds a qemu-system-ppc64 that has the spapr-ehca device. Needs no root.
set -euo pipefail

usage() {
    cat <<'END'
Usage: tools/qemu/build.sh [--preload] [--dir DIR] [--mirror URL]

Builds QEMU 7.2 with the spapr-ehca device from Debian 12's source package, and
prints the path of the program. Run it again after editing the device.

  --preload     Compile only the device, and load it into Debian 12's installed
                qemu-system-ppc64. Takes seconds instead of minutes.
  --dir DIR     Where to build (default: ~/.cache/ehca/pseries, where
                `ehca pseries` looks)
  --mirror URL  A Debian mirror (default: those that apt uses for Debian 12)

The Debian packages that it needs are listed in tools/qemu/packages.
END
}

fail() {
    echo "build.sh: $*" >&2
    exit 2
}

# Runs a step quietly, and shows the end of its output if it fails.
step() {
    echo "$1" >&2
    shift
    "$@" >"$dir/build.log" 2>&1 || {
        tail -n 40 "$dir/build.log" >&2
        echo "build.sh: that step failed; its output is in $dir/build.log" >&2
        exit 1
    }
}

source_list() {
    if [[ -n $mirror ]]; then
        echo "$mirror bookworm"
    else
        # shellcheck disable=SC2016 # apt expands these
        apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE)' |
            grep -E ' bookworm(-security|-updates)?$' | sort -u
    fi | sed 's|.*|deb-src & main|'
}

# Unpacks the source package into $tree, with apt state of its own.
fetch_source() (
    local apt=$dir/apt
    rm -rf "$apt"
    mkdir -p "$apt/lists/partial" "$apt/parts" && cd "$apt" || exit
    source_list >sources.list || {
        echo "apt has no Debian 12 mirror here; name one with --mirror"
        exit 1
    }
    local options=(-o "Dir::State::lists=$apt/lists" -o "Dir::Cache=$apt"
        -o "Dir::Etc::sourcelist=$apt/sources.list" -o "Dir::Etc::sourceparts=$apt/parts")
    apt-get "${options[@]}" update &&
        apt-get "${options[@]}" source --download-only "$package" &&
        dpkg-source -x qemu_*.dsc unpacked &&
        mv unpacked "$tree" &&
        rm -rf "$apt"
)

configure() (
    # pSeries does not link without USB, nor start without NVDIMM.
    printf 'CONFIG_%s=y\n' PSERIES USB NVDIMM VIRTIO_PCI VIRTIO_BLK \
        >"$tree/configs/devices/ppc64-softmmu/ehca.mak"
    mkdir -p "$tree/out" && cd "$tree/out" &&
        ../configure --target-list=ppc64-softmmu --prefix=/usr --with-git-submodules=ignore \
            --without-default-features --without-default-devices \
            --with-devices-ppc64=ehca --enable-tcg --enable-fdt=system --disable-debug-info \
            --disable-install-blobs --disable-werror &&
        touch configured
)

build_whole() {
    # Debian ships the firmware apart from the source, and QEMU looks only beside itself.
    ninja -C "$tree/out" -j "$(nproc)" qemu-system-ppc64 &&
        ln -sf /usr/share/qemu/{slof,vof}.bin "$tree/out/qemu-bundle/usr/share/qemu" &&
        ln -sfn "$tree/out/qemu-system-ppc64" "$program"
}

build_preload() (
    cd "$tree/out" || exit
    local headers flags
    mapfile -t headers < <(ninja -t targets all | cut -d: -f1 |
        grep -E '^(qapi/.*|qemu-version|config-poison|ppc64-softmmu-config-devices)\.h$')
    read -ra flags < <(pkg-config --cflags glib-2.0 pixman-1)
    ninja "${headers[@]}" &&
        cc -std=gnu11 -O2 -shared -fPIC -fno-strict-aliasing -fwrapv -Wall -Werror \
            -D_GNU_SOURCE -DEHCA_PRELOADED -DNEED_CPU_H \
            -DCONFIG_TARGET='"ppc64-softmmu-config-target.h"' \
            -DCONFIG_DEVICES='"ppc64-softmmu-config-devices.h"' "${flags[@]}" \
            -iquote . -iquote .. -iquote ../include -iquote ../target/ppc \
            -isystem ../linux-headers -o "$dir/spapr-ehca.so" ../hw/ppc/spapr_ehca*.c || exit
    rm -f "$program"
    cat >"$program" <<END
#!/usr/bin/env bash
# QEMU's structures differ between builds, so the device fits one package version only.
if [[ \$(dpkg-query -W -f '\${source:Version}' qemu-system-ppc) != ${version@Q} ]]; then
    echo "Debian's QEMU has changed; run tools/qemu/build.sh --preload again" >&2
    exit 2
fi
LD_PRELOAD=${dir@Q}/spapr-ehca.so exec /usr/bin/qemu-system-ppc64 "\$@"
END
    chmod +x "$program"
)

here=$(dirname "$(realpath "$0")")
dir=${XDG_CACHE_HOME:-$HOME/.cache}/ehca/pseries
mirror=
form=whole
while (($#)); do
    case $1 in
    --preload) form=preload ;;
    --dir | --mirror)
        (($# > 1)) || fail "$1 needs a value"
        printf -v "${1#--}" %s "$2"
        shift
        ;;
    -h | --help) usage && exit ;;
    *) fail "unknown argument '$1'; try --help" ;;
    esac
    shift
done

command -v dpkg-query >/dev/null || fail "this needs Debian's apt and dpkg"
mapfile -t needed <"$here/packages"
[[ $form == whole ]] || needed+=(qemu-system-ppc)
missing=()
for name in "${needed[@]}"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$name" 2>/dev/null) == installed* ]] ||
        missing+=("$name")
done
((${#missing[@]} == 0)) || fail "first install the build tools: apt-get install ${missing[*]}"

dir=$(realpath -m "$dir")
[[ $dir != *[[:space:]:]* ]] || fail "QEMU cannot be built under a path with a space or a colon; use --dir"
mkdir -p "$dir"
exec {lock}>"$dir/lock"
flock "$lock"
program=$dir/qemu-system-ppc64
package=qemu
tree=$dir/source
if [[ $form == preload ]]; then
    version=$(dpkg-query -W -f '${source:Version}' qemu-system-ppc)
    [[ $version == 1:7.2+* ]] || fail "the installed QEMU is $version, not 7.2; leave out --preload"
    package=qemu=$version
    tree=$dir/source-${version#*:}
fi

[[ -d $tree ]] || step "Fetching Debian's QEMU source" fetch_source
for file in "$here"/spapr_ehca*.[ch] "$here/../capi/include/ehca.h"; do
    install -C -m 644 "$file" "$tree/hw/ppc"
done
sources="ppc_ss.add(files('spapr_ehca.c', 'spapr_ehca_link.c', 'spapr_ehca_migration.c'))"
grep -qxF "$sources" "$tree/hw/ppc/meson.build" ||
    sed -i -e /spapr_ehca/d -e "/^hw_arch += /i $sources" "$tree/hw/ppc/meson.build"
[[ -e $tree/out/configured ]] || step "Configuring" configure
step "Compiling" "build_$form"
echo "$program"
