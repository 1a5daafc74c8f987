# shellcheck shell=bash
# What the installers share. Each sets `prefix`, and then calls prepare_prefix.

version=$(sed -n 's/^version = "\(.*\)"$/\1/p' "$(dirname "${BASH_SOURCE[0]}")/../Cargo.toml")
abi=${version%.*}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

usage() {
    sed -n '2,/^set /s/^# \{0,1\}//p' "$0"
}

fail() {
    echo "$0: $*" >&2
    exit 2
}

# prepare_prefix DIRECTORY...
# Makes `prefix` absolute, sets `destination`, and makes these directories there.
prepare_prefix() {
    [[ $prefix ]] || fail "say where to install, as in --prefix /usr/local or --prefix ~/.local"
    # No shell expands the tilde in --prefix=~/x.
    [[ $prefix != \~ && $prefix != \~/* ]] || prefix=$HOME${prefix#\~}
    prefix=$(realpath --canonicalize-missing --no-symlinks -- "$prefix")
    [[ $prefix != *[:,\$\#\"\'\\$'\n']* ]] || fail "pkg-config and the linker cannot name $prefix: choose a plainer path"

    destination=${DESTDIR-}$prefix
    if ! mkdir -p "${@/#/"$destination/"}" || [[ ! -w $destination/lib ]]; then
        fail "cannot write to $destination: choose another prefix, or run this as its owner"
    fi
}

# fill DIRECTORY TEMPLATE...
fill() {
    local template text
    for template in "${@:2}"; do
        text=$(<"$template")
        text=${text//@VERSION@/$version} && text=${text//@ABI@/$abi}
        printf '%s\n' "${text//@PREFIX@/"${prefix// /\\ }"}" >"$work/filled"
        install -m 644 "$work/filled" "$1/$(basename "$template" .in)"
    done
}
