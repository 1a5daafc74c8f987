#!/usr/bin/env bash
# Runs programs that start others, or reserve many addresses, natively and under `cofferdam run`. All
# that each prints and leaves in its folder must be the same. `run` says how to use it.
#
#   pipelines.sh COFFERDAM [--engine=E] [JOB]...
# shellcheck disable=SC2016,SC2317 # Jobs are called by name, and their scripts are another shell's.
set -euo pipefail
cofferdam=$1
shift
engine=--engine=auto
[[ ${1-} != --engine=* ]] || { engine=$1 && shift; }

# For root, LibreOffice writes to its own installation.
if ((EUID == 0)); then
    copies=$(mktemp -d)
    trap 'rm -rf "$copies"' EXIT
    chmod 755 "$copies" && cp "$0" "$copies/pipelines" && cp "$cofferdam" "$copies/cofferdam" && cd /
    setpriv --reuid=65534 --regid=65534 --clear-groups "$copies"/{pipelines,cofferdam} "$engine" "$@"
    exit
fi

# Each job makes its input in the working directory, and sets `script` and any more `grants`.

job_make() {
    local name
    for name in one two three; do
        printf '#include <string.h>\nint %s(const char *s) { return strlen(s) * %d; }\n' \
            "$name" "${#name}" >"$name.c"
    done
    cat >main.c <<'END'
#include <stdio.h>
int one(const char *), two(const char *), three(const char *);
int main(void) { printf("%d\n", one("a") + two("bb") + three("ccc")); }
END
    printf '%s\n' 'CFLAGS = -O2 -g' 'main: main.o parts.a' 'parts.a: one.o two.o three.o ; ar rcsD $@ $^' >Makefile
    script='make -s -j4 && ./main'
}

job_git() {
    seq 1000 >numbers
    script='export GIT_CONFIG_NOSYSTEM=1 GIT_{AUTHOR,COMMITTER}_{NAME=tester,EMAIL=tester@example.invalid,DATE=2001-02-03T04:05:06Z}
        git init -q -b main one && cd one && cp ../numbers . && git add . && git commit -qm first
        printf "#!/bin/sh\nwc -l numbers\n" >.git/hooks/pre-commit && chmod +x .git/hooks/pre-commit
        git switch -qc side && sed -i 5d numbers && git commit -qam second
        git switch -q main && sed -i 900d numbers && git commit -qam third
        git merge -q --no-edit side && git gc -q && git clone -q "file://$PWD" ../two
        cd ../two && git fsck && git log --graph --stat --format=%H
        cd .. && rm -rf one/.git two/.git'
}

# ImageMagick has no coder for this format, and runs Netpbm through a shell.
job_imagemagick() {
    script='convert rose: -resize 300% rose.ilbm && convert rose.ilbm -rotate 90 rose.ppm && test -s rose.ppm'
}

# The PDF has the time in it, so its text and its pixels are compared.
job_libreoffice() {
    printf '<h1>Report</h1><p>Some <b>bold</b> text.</p><table border=1><tr><td>1<td>2</table>' >report.html
    grants=(--read /etc --read /var/lib/libreoffice --read /var/spool/libreoffice --scratch)
    script='soffice --headless --convert-to pdf:writer_pdf_Export report.html
        pdftotext report.pdf && pdftoppm -r 50 report.pdf page && rm -rf report.pdf .config .cache'
}

job_node() {
    cat >add.js <<'END'
const code = "AGFzbQEAAAABBwFgAn9/AX8DAgEABQMBAAEHDQIDYWRkAAADbWVtAgAKDAEKACAAKAIAIAFqCw==";
const { add, mem } = new WebAssembly.Instance(new WebAssembly.Module(Buffer.from(code, "base64"))).exports;
new Int32Array(mem.buffer)[2] = 40;
console.log(add(8, 2), require("child_process").execSync("echo child").toString());
try { add(1 << 20, 0); } catch (error) { console.log(error.message); }
END
    grants=(--preset system --preset certificates)
    script='node add.js'
}

job_java() {
    cat >Sum.java <<'END'
public class Sum {
    public static void main(String[] arguments) throws Exception {
        long sum = 0;
        for (int round = 0; round < 2000; round++) sum += new long[100_000].length;
        var child = new ProcessBuilder("echo", "child").start();
        System.out.println(sum + " " + new String(child.getInputStream().readAllBytes()));
    }
}
END
    javac Sum.java
    grants=(--read /etc)
    script='java Sum && java -Xmx16g Sum'
}

compare() {
    local top=$1 job=$2 mode script grants=() confinement=()
    local variables=(PATH=/usr/bin:/bin "HOME=$top/work" LANG=C.UTF-8)
    for mode in native confined; do
        mkdir "$top/work" && cd "$top/work"
        "job_$job"
        [[ $mode == native ]] || confinement=(
            "COFFERDAM_CACHE=${COFFERDAM_CACHE:-off}" "$cofferdam" run "$engine" --timeout 5m
            --write . --env PATH --env HOME "${grants[@]}" --
        )
        SECONDS=0
        env -i "${variables[@]}" "${confinement[@]}" bash -ec "$script" </dev/null >../said 2>&1 ||
            { echo "$job: $mode: status $?" && cat ../said && return 1; }
        echo "$job: $mode: $SECONDS s"
        cd .. && mv said work && mv work "$mode"
    done
    diff -r native confined
}

jobs=("$@")
(($#)) || jobs=(make git imagemagick libreoffice node java)
status=0
for job in "${jobs[@]}"; do
    top=$(mktemp -d)
    if (compare "$top" "$job"); then echo "$job: the same"; else status=1; fi
    rm -rf "$top"
done
exit $status
