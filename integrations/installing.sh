# shellcheck shell=bash
# What the `install` scripts share. Each adds to a prefix that scripts/install has filled.

here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=scripts/prefix.sh
source "$here/../../scripts/prefix.sh"

prefix=''
case ${1-} in
--prefix=*) prefix=${1#*=} && shift ;;
--prefix) prefix=${2-} && shift $(($# > 1 ? 2 : 1)) ;;
-h | --help) usage && exit ;;
esac
(($# == 0)) || fail "unknown argument $1: see --help"
prepare_prefix bin lib/cofferdam
[[ -e $destination/include/cofferdam.h ]] || fail "Cofferdam is not there yet: run scripts/install --prefix $prefix"
[[ $prefix != *' '* ]] || fail "LD_PRELOAD cannot name $prefix: choose a path with no space"

# Binding a symbol late would save the registers, and any secret in them, on the stack.
compile=(cc -O2 -g -Wall -Wextra -Werror -D_GNU_SOURCE -I"$destination/include" -iquote "$here/.." -iquote "$here" -fPIC)
link=(-L"$destination/lib" -lcofferdam "-Wl,-rpath,$prefix/lib" "-Wl,-z,now")

# install_preload NAME ARGUMENT...
# Builds lib/cofferdam/NAME.so. `install` replaces the file, so a running program keeps the old one.
install_preload() {
    "${compile[@]}" -shared -fvisibility=hidden -o "$work/$1.so" "${@:2}" "${link[@]}"
    install -m 644 "$work/$1.so" "$destination/lib/cofferdam"
}

# install_launcher COMMAND NAME
# Writes bin/COMMAND, which runs a program with lib/cofferdam/NAME.so preloaded.
install_launcher() {
    local text
    text=$(<"$here/../launcher.in")
    text=${text//@PRELOAD@/"$prefix/lib/cofferdam/$2.so"}
    printf '%s\n' "$text" >"$work/$1"
    install "$work/$1" "$destination/bin"
    echo "Installed $destination/bin/$1"
}
