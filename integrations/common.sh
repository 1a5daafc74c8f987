# shellcheck shell=bash
# What the `run` scripts share. Each is called as:
#
#   run            builds it, starts it on loopback, and runs the short checks
#   run --full     also runs the long ones
#   run --build    only builds it, and prints where
#
# PROFILE=dev uses the unoptimised library that the tests have built.

here=$(cd "$(dirname "$0")" && pwd)
root=$(cd "$here/../.." && pwd)
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
profile=${PROFILE:-release}
mode=${1:---short}
[[ $mode =~ ^--(short|full|build)$ ]] || { echo "usage: $0 [--full | --build]" >&2 && exit 2; }

work=$target/integrations
prefix=$work/$profile/prefix
out=$work/$profile/$(basename "$here")
mkdir -p "$out"
exec 3>&1 >&2

# shellcheck disable=SC2034 # The scripts use them.
{
    strict=(-O2 -g -Wall -Wextra -Werror -I"$prefix/include" -iquote "$here/..")
    libcofferdam=(-L"$prefix/lib" -lcofferdam "-Wl,-rpath,$prefix/lib:$out")
}

install_cofferdam() {
    local built=$target/debug/deps
    if [[ $profile == release ]]; then
        built=$target/release
        (cd "$root" && cargo build --quiet --release --package cofferdam-c --package cofferdam-cli)
    fi
    [[ $prefix/include/cofferdam.h -nt $built/libcofferdam_c.so ]] ||
        "$root/scripts/install" --prefix "$prefix" --library-from "$built"
}

# Unpacks a package's upstream source in $work/NAME, with a private list of Debian's sources.
fetch_source() {
    [[ ! -d $work/$1 ]] || return 0
    local apt=$work/apt
    local command=(apt-get -q -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts="$apt/parts"
        -o Dir::State::Lists="$apt/lists" -o Dir::Cache="$apt/cache" -o APT::Sandbox::User="$(id -un)")
    mkdir -p "$apt"/{parts,lists/partial,cache,"$1"}
    if [[ -e /etc/apt/sources.list.d/debian.sources ]]; then
        sed 's/^Types:.*/Types: deb-src/' /etc/apt/sources.list.d/debian.sources >"$apt/parts/debian.sources"
    else
        sed -n 's/^deb /deb-src /p' /etc/apt/sources.list >"$apt/parts/debian.list"
    fi
    "${command[@]}" update
    (cd "$apt/$1" && "${command[@]}" source --download-only --tar-only "$1")
    mkdir -p "$apt/$1/unpacked"
    tar -xf "$apt/$1"/*.orig.tar.?z -C "$apt/$1/unpacked" --strip-components=1
    mv "$apt/$1/unpacked" "$work/$1"
}

# The linker's options that send each of these symbols to its __wrap_ in a file of ours.
wraps_in() {
    nm --defined-only "$@" | sed -n 's/.* __wrap_/-Wl,--wrap=/p'
}

check() {
    [[ $mode != --build ]] || { echo "$out" >&3 && return; }
    PYTHONPATH=$here/.. timeout 30m python3 -B "$here/check.py" "$out" "$mode"
}
