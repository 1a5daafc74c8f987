# shellcheck shell=bash disable=SC2034,SC2154
# Fetches the libraries into the working directory, and says how to compile $module: `from` is its
# directory, and `files`, `flags` and `wasm_flags` are arrays. $here is this file's directory.
if [[ ! -d sources ]]; then
    cp "$here/Cargo.toml" .
    cargo vendor --quiet --respect-source-config sources >/dev/null
fi

flags=() wasm_flags=()
case $module in
zlib)
    from=sources/libz-sys/src/zlib
    files=("$from"/{adler32,compress,crc32,deflate,inffast,inflate,inftrees,trees,uncompr,zutil}.c)
    ;;
zstd)
    from=sources/zstd-sys/zstd/lib
    files=("$from"/{common,compress,decompress}/*.c)
    flags=(-DZSTD_DISABLE_ASM)
    ;;
expat)
    from=sources/expat-sys/expat/lib
    files=("$from"/{xmlparse,xmlrole,xmltok}.c)
    flags=(-DHAVE_MEMMOVE -DXML_NS -DXML_DTD -DBYTEORDER=1234)
    ;;
sqlite)
    from=sources/libsqlite3-sys/sqlite3
    files=("$from/sqlite3.c")
    flags=(-DSQLITE_OS_OTHER -DSQLITE_THREADSAFE=0 -DSQLITE_TEMP_STORE=3 -DSQLITE_OMIT_LOCALTIME)
    ;;
lua)
    from=$(echo sources/lua-src/lua-5.4.*)
    mapfile -t files < <(find "$from" -name '*.c' -not -name 'l[io][os]lib.c' -not -name loadlib.c -not -name linit.c)
    wasm_flags=(-I"$here/stubs" -D_WASI_EMULATED_SIGNAL -D_WASI_EMULATED_PROCESS_CLOCKS
        '-Dluai_makeseed(L)=1' '-Dl_randomizePivot()=1')
    ;;
*) echo "no library is called $module" && exit 2 ;;
esac
