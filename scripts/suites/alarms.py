"""Looks for false alarms: see the script `alarms` beside this file."""

import ctypes
import re
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from ctypes import byref, c_char_p, c_double, c_int, c_long, c_size_t, c_void_p
from ctypes import create_string_buffer as room
from pathlib import Path
from typing import Any

ENVIRONMENT = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "TZ": "Europe/Lisbon"}

MAKE_INPUTS = r"""
mkdir -p in/tree; cd in
printf 'pear 3\nfig 10\nçagla 7\n' | tee text >tree/leaf
echo '<a><b n="1">x</b></a>' >doc.xml; echo '{"a": [1, 2]}' >doc.json
echo '<stylesheet version="1.0" xmlns="http://www.w3.org/1999/XSL/Transform"/>' >empty.xsl
convert -size 60x40 gradient:red-blue image.png; convert image.png image.jpg
cwebp -quiet image.png -o image.webp
tar -cf tree.tar tree; zip -qr tree.zip tree; gzip -k text
sqlite3 items.db 'create table t as select 6 n'
echo '%PDF-1.4
1 0 obj <</Type/Catalog/Pages 2 0 R>> endobj 2 0 obj <</Type/Pages/Kids[3 0 R]/Count 1>> endobj
3 0 obj <</Type/Page/Parent 2 0 R/MediaBox[0 0 99 40]/Contents 4 0 R
/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>> endobj
4 0 obj <</Length 34>> stream
BT /F 18 Tf 9 9 Td (Otters) Tj ET
endstream endobj trailer <</Root 1 0 R>>' >page.pdf
"""

COMMANDS = r"""
b2sum in/text
base64 in/text
bash --norc -c 'read -r a <<<é; echo ${#a} ~'
bc -l -q /dev/null
brotli -c in/text
bzip2 -c in/text
cmp in/text in/tree/leaf
convert in/image.png -resize 50% -font DejaVu-Sans -annotate 0 Hi ppm:-
cp in/text /dev/stdout
cut -c2 in/text
date -d @1000000000
dd if=in/text status=none
diff -r in/tree in/tree
djpeg in/image.jpg
du -s in/tree
dwebp -quiet -ppm in/image.webp -o -
env -i /bin/echo hello
fc-match serif
file in/image.png in/text.gz in/page.pdf
find in/tree -ls
gawk '{ print length($1), strftime("%Z", 0) }' in/text
getconf PAGESIZE
grep -ri ÇAG in/tree
gzip -l in/text.gz
iconv -t UTF-16 in/text
id
identify -format %wx%h in/image.jpg
jq .a in/doc.json
locale charmap
ls -lR in/tree
lua5.4 -e 'print(os.date("%c", 0))'
lz4 -c in/text
m4 in/text
nl in/text
nm -D /usr/lib/x86_64-linux-gnu/libz.so.1
od in/text
openssl dgst in/text
pdftoppm -r 72 in/page.pdf
pdftotext in/page.pdf -
perl -MEncode -MList::Util=sum -e 'print sum 1..9'
python3 -c 'import json, decimal, zoneinfo; print(json.dumps(str(zoneinfo.ZoneInfo("UTC"))))'
readelf -h /usr/bin/env
realpath in/text
ruby -rjson -e 'puts [1].to_json'
sed s/ç/c/ in/text
sh -c 'read a <in/text; echo $a'
sort -k2n in/text
sqlite3 in/items.db 'select n * 7 from t'
stat -c '%U %G %y' in/text
tac -
tar -tvf in/tree.tar
tput -Txterm bold
unzip -l in/tree.zip
wc -m in/text
whoami
xmllint --format in/doc.xml
xsltproc in/empty.xsl in/doc.xml
xz -T1 -c in/text
zip -qX - in/text
zstd -c in/text
"""


def typed(function: Any, result: Any) -> Any:
    function.restype = result
    return function


def made(function: Any, *args: Any) -> c_void_p:
    return c_void_p(typed(function, c_void_p)(*args))


def filled(call: Callable[[Any], object], size: int = 64) -> object:
    return call(buffer := room(size)), buffer.raw


def magic(lib: Any) -> object:
    lib.magic_load(cookie := made(lib.magic_open, 0), None)
    return typed(lib.magic_file, c_char_p)(cookie, b"in/image.png")


def archive(lib: Any) -> object:
    lib.archive_read_support_format_all(reader := made(lib.archive_read_new))
    lib.archive_read_open_filename(reader, b"in/tree.zip", c_size_t(512))
    lib.archive_read_next_header(reader, byref(entry := c_void_p()))
    return typed(lib.archive_entry_pathname, c_char_p)(entry)


def sqlite(lib: Any) -> object:
    lib.sqlite3_open(b"in/items.db", byref(database := c_void_p()))
    return lib.sqlite3_exec(database, b"select datetime(n, 'localtime') from t", None, None, None)


def lua(lib: Any) -> object:
    lib.luaL_openlibs(state := made(lib.luaL_newstate))
    lib.luaL_loadstring(state, b"print(os.date('%H', 1e9))")
    return lib.lua_pcallk(state, 0, 0, 0, c_long(0), None)


def freetype(lib: Any) -> object:
    lib.FT_Init_FreeType(byref(library := c_void_p()))
    font = b"/usr/share/fonts/truetype/dejavu/DejaVuSans.ttf"
    lib.FT_New_Face(library, font, c_long(0), byref(face := c_void_p()))
    return lib.FT_Get_Char_Index(face, c_long(65))


def yaml(lib: Any) -> object:
    lib.yaml_parser_initialize(parser := room(1024))
    return lib.yaml_parser_delete(parser) is not None


ONE, SIZE = c_size_t(1), c_size_t(64)
LIBRARIES: dict[str, Callable[[Any], object]] = {
    "libarchive.so.13": archive,
    "libbrotlienc.so.1": lambda lib: filled(
        lambda to: lib.BrotliEncoderCompress(5, 22, 0, ONE, b"x", byref(c_size_t(64)), to)
    ),
    "libbz2.so.1.0": lambda lib: filled(
        lambda to: lib.BZ2_bzBuffToBuffCompress(to, byref(c_int(64)), b"x", 1, 9, 0, 0)
    ),
    "libc.so.6": lambda lib: typed(lib.ctime, c_char_p)(byref(c_long(10**9))),
    "libcrypto.so.3": lambda lib: filled(lambda to: made(lib.SHA256, b"x", ONE, to).value is None),
    "libexpat.so.1": lambda lib: lib.XML_Parse(made(lib.XML_ParserCreate, None), b"<a/>", 4, 1),
    "libfontconfig.so.1": lambda lib: (
        made(lib.FcFontMatch, None, made(lib.FcNameParse, b"serif"), byref(c_int())).value is None
    ),
    "libfreetype.so.6": freetype,
    "libgcrypt.so.20": lambda lib: filled(
        lambda to: typed(lib.gcry_md_hash_buffer, None)(8, to, b"x", ONE)
    ),
    "libglib-2.0.so.0": lambda lib: lib.g_date_time_get_hour(
        made(lib.g_date_time_new_from_unix_local, c_long(10**9))
    ),
    "libicui18n.so.72": lambda lib: filled(
        lambda to: lib.ucal_getDefaultTimeZone_72(to, 32, byref(c_int()))
    ),
    "libidn2.so.0": lambda lib: lib.idn2_lookup_u8("é.example".encode(), byref(c_void_p()), 0),
    "liblua5.4.so.0": lua,
    "liblz4.so.1": lambda lib: filled(lambda to: lib.LZ4_compress_default(b"x", to, 1, 64)),
    "liblzma.so.5": lambda lib: filled(
        lambda to: lib.lzma_easy_buffer_encode(1, 1, None, b"x", ONE, to, byref(c_size_t()), SIZE)
    ),
    "libm.so.6": lambda lib: typed(lib.tgamma, c_double)(c_double(4.5)),
    "libmagic.so.1": magic,
    "libpcre2-8.so.0": lambda lib: lib.pcre2_jit_compile_8(
        made(lib.pcre2_compile_8, b"a", ONE, 0, room(4), room(8), None), 1
    ),
    "libsodium.so.23": lambda lib: (lib.sodium_init(), made(lib.sodium_malloc, SIZE).value is None),
    "libsqlite3.so.0": sqlite,
    "libtiff.so.6": lambda lib: made(lib.TIFFOpen, b"in/text", b"r").value,
    "libxml2.so.2": lambda lib: made(lib.xmlReadFile, b"in/doc.xml", None, 0).value is None,
    "libyaml-0.so.2": yaml,
    "libz.so.1": lambda lib: filled(
        lambda to: lib.gzread(made(lib.gzopen, b"in/text.gz", b"r"), to, 64)
    ),
    "libzstd.so.1": lambda lib: filled(lambda to: lib.ZSTD_compress(to, SIZE, b"x", ONE, 3)),
}


def use_library(name: str, how: str) -> None:
    import cofferdam

    print(
        LIBRARIES[name](cofferdam.CDLL(name, read="in") if how == "confined" else ctypes.CDLL(name))
    )


def is_the_machines_own(path: str) -> bool:
    """Whether no package installed it, or it has been edited, by the word of dpkg itself."""
    owner = subprocess.run(["dpkg", "--search", path], capture_output=True, text=True).stdout
    if not owner:
        return path.startswith(("/etc/", "/usr/", "/var/lib/", str(Path.home())))
    verify = ["dpkg", "--verify", owner.split(": ")[0].split(", ")[0]]
    return path in subprocess.run(verify, capture_output=True, text=True).stdout


def compare(folder: str, native: list[str], confined: list[str]) -> str:
    expected, got = (
        subprocess.run(
            command, cwd=folder, env=ENVIRONMENT, input=b"1\n2\n", capture_output=True, timeout=300
        )
        for command in (native, confined)
    )
    if (got.returncode, got.stdout, got.stderr) == (
        expected.returncode,
        expected.stdout,
        expected.stderr,
    ):
        return "the native answer" if expected.returncode == 0 else "FAILS NATIVELY"
    refused = re.findall(r"refused \w+ (/\S+):", got.stderr.decode(errors="replace"))
    if refused and all(map(is_the_machines_own, refused)):
        print(f"{shlex.join(native)[-60:]}: {' '.join(refused)}")
        return "an alarm about the machine's own files"
    print(f"{shlex.join(native)}: status {got.returncode}: {got.stderr[-600:]!r}")
    return "DIFFERS"


def main(cofferdam: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["sh", "-ec", MAKE_INPUTS], cwd=folder, env=ENVIRONMENT, check=True)
        commands = map(shlex.split, COMMANDS.strip().splitlines())
        run, use = [cofferdam, "run", "--read", "in", "--"], [sys.executable, "-B", __file__]
        tallies = {
            "commands": Counter(compare(folder, it, run + it) for it in commands),
            "libraries": Counter(
                compare(folder, [*use, it, "native"], [*use, it, "confined"]) for it in LIBRARIES
            ),
        }
    for kind, tally in tallies.items():
        print(
            f"{tally.total()} {kind}:",
            ", ".join(f"{count} {what}" for what, count in tally.items()),
        )
    return any(what.isupper() for tally in tallies.values() for what in tally)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        use_library(*sys.argv[1:])
    else:
        sys.exit(main(sys.argv[1]))
