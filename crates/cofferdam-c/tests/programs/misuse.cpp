// Each line with a comment gives one error, which has those words.
#include <cofferdam.hpp>
#include <zlib.h>

void misuse(cofferdam::image &zlib, cofferdam::domain &domain, const std::vector<Bytef> &text, uLongf size) {
    domain.call(COFFERDAM_FUNCTION(zlib, crc32), 0, text, 5);
    domain.call(COFFERDAM_FUNCTION(zlib, crc32), 0, text.data(), 5); // for a host's pointer, pass a span
    domain.call(COFFERDAM_FUNCTION(zlib, crc32), 0, std::vector<int>(5), 5); // elements are of another type
    domain.call(COFFERDAM_FUNCTION(zlib, uncompress), text, std::ref(size), text, 5); // pass mutable elements
    *domain.call(COFFERDAM_FUNCTION(zlib, zlibVersion)); // indirection requires pointer operand
    domain.read(domain.alloc<z_stream>()); // members one by one
}
