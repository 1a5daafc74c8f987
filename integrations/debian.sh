# shellcheck shell=bash
# Getting programs from Debian's archive, without installing them or changing the machine's lists.

# download_source APT NAME [OPTION]...
# Leaves a package's source files in APT/NAME, with a private list of Debian's sources in APT.
download_source() {
    local apt=$1
    local command=(apt-get -q -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts="$apt/parts"
        -o Dir::State::Lists="$apt/lists" -o Dir::Cache="$apt/cache" -o APT::Sandbox::User="$(id -un)")
    mkdir -p "$apt"/{parts,lists/partial,cache,"$2"}
    if [[ -e /etc/apt/sources.list.d/debian.sources ]]; then
        sed 's/^Types:.*/Types: deb-src/' /etc/apt/sources.list.d/debian.sources >"$apt/parts/debian.sources"
    else
        sed -n 's/^deb /deb-src /p' /etc/apt/sources.list >"$apt/parts/debian.list"
    fi
    "${command[@]}" update
    (cd "$apt/$2" && "${command[@]}" source --download-only "${@:3}" "$2")
}

# unpack_packages DIRECTORY PACKAGE...
# Installing a server would start it.
unpack_packages() {
    [[ ! -d $1 ]] || return 0
    local package
    rm -rf "$1.partial" && mkdir -p "$1.partial"
    (cd "$1.partial" && apt-get -q -o APT::Sandbox::User="$(id -un)" download "${@:2}")
    for package in "$1.partial"/*.deb; do
        dpkg --extract "$package" "$1.partial" && rm "$package"
    done
    mv "$1.partial" "$1"
}
