# From gcc's list of the prototypes in sodium.h, writes a wrapper for each function that reads
# through a pointer.
BEGIN { print "#include <sodium.h>\n#include \"allocation.h\"" }

/extern .*[ *](crypto|sodium|randombytes)_[a-z0-9_]* \(/ {
    sub(/.*extern /, "")
    head = substr($0, 1, index($0, " (") - 1)
    name = head
    sub(/.*[ *]/, "", name)
    count = split(substr($0, length(head) + 3, length($0) - length(head) - 4), types, ", ")
    parameters = arguments = inputs = ""
    for (i = 1; i <= count; i++) {
        parameters = parameters (i > 1 ? ", " : "") types[i] " a" i
        arguments = arguments (i > 1 ? ", " : "") "a" i
        if (types[i] ~ /^const [^*]*\*[^*]*$/)
            inputs = inputs (inputs ? ", " : "") "a" i
    }
    if (inputs && !seen[name]++)
        printf "EXPORT %s(%s) { LEND(%s); return NEXT(%s)(%s); }\n", head, parameters, inputs, name, arguments
}
