// Calls zlib in a domain, with the types that zlib.h declares.
#include <cofferdam.hpp>
#include <cstdio>
#include <zlib.h>

int main() {
    auto zlib = cofferdam::image::open("libz.so.1");
    auto checksum = COFFERDAM_FUNCTION(zlib, crc32);
    auto domain = zlib.spawn();

    std::string_view text = "hello";
    std::printf("%lx\n", domain.call(checksum, 0, text, text.size()));

    // With a wrong length, zlib reads off the end of the domain's heap.
    auto outcome = domain.try_call(checksum, 0, text, 1 << 30);
    std::puts(outcome ? "no crash" : outcome.error().what());
}
