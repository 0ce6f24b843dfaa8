#!/bin/bash
# Run on the host, in the tree that holds the compiler that Debian built a kernel with. A module
# needs that compiler's options, and the compiler may need a newer C library than the host has.
set -euo pipefail

cat >run <<'END'
#!/bin/sh
# run NAME PROGRAM ARGUMENTS...: runs a program on this tree's libraries, with NAME as argument 0.
split=${0%/*}/lib/x86_64-linux-gnu merged=${0%/*}/usr/lib/x86_64-linux-gnu
loader=$merged/ld-linux-x86-64.so.2
[ -e "$loader" ] || loader=$split/ld-linux-x86-64.so.2
exec "$loader" --library-path "$merged:$split" --argv0 "$@"
END
cat >stage <<'END'
#!/bin/sh
# Runs a stage of the compiler. The assembler is the host's.
case $1 in
*/cc1) exec "${0%/*}/run" "$1" "$@" ;;
*) exec "$@" ;;
esac
END
cat >cc <<'END'
#!/bin/sh
tree=${0%/*}
exec "$tree/run" "$tree/usr/bin/gcc" "$tree/usr/bin/gcc" -wrapper "$tree/stage" "$@"
END
chmod +x run stage cc

rm -rf usr/share usr/bin/*lto-dump* usr/lib*/gcc/*/*/{lto1,*.a} usr/lib/*/lib*san.so*
