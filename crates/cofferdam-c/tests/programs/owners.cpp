// cofferdam.hpp.
#include "check.h"

#include <cofferdam.hpp>
#include <math.h>
#include <thread>
#include <zlib.h>

using namespace std::literals;
namespace cd = cofferdam;

template <> inline constexpr std::string_view cd::layout<div_t> = "struct { int quot, rem; }";

template <class P> concept dereferences = requires(P p) { *p; } || requires(P p) { p[0]; } || requires(P p) { p.operator->(); };
static_assert(!dereferences<cd::ptr<int>> && !dereferences<cd::buffer<int>> && dereferences<int *>);
static_assert(!std::is_convertible_v<cd::ptr<int>, int *> && !std::is_constructible_v<cd::ptr<int>, int *>);
static_assert(!std::is_convertible_v<cd::ptr<const int>, cd::ptr<int>> && !cd::plain<z_stream>);

static cd::image open(const char *name) { return cd::image::open(name, cd::policy().engine(getenv("COFFERDAM_TEST_ENGINE"))); }

template <class Exception, class Body> static Exception thrown_by(Body body) {
    try {
        body();
    } catch (const Exception &thrown) {
        return thrown;
    }
    give_up(__LINE__, "nothing was thrown");
}

TEST(calls_are_typed_by_their_declarations) {
    auto zlib = open("libz.so.1");
    auto domain = zlib.spawn();
    CHECK(domain.call(COFFERDAM_FUNCTION(zlib, crc32), 0, "hello"sv, 5) == 0x3610a686);
    CHECK(domain.read_string(domain.call(COFFERDAM_FUNCTION(zlib, zlibVersion))) == ZLIB_VERSION);

    const std::vector<unsigned char> text(1000, 'x');
    std::vector<std::byte> packed(100);
    std::string unpacked(1000, ' ');
    uLongf packed_size = packed.size(), size = unpacked.size();
    CHECK(domain.call(COFFERDAM_FUNCTION(zlib, compress), packed, std::ref(packed_size), text, text.size()) == Z_OK);
    auto used = std::span(packed).first(packed_size);
    CHECK(domain.call(COFFERDAM_FUNCTION(zlib, uncompress), unpacked, std::ref(size), used, used.size()) == Z_OK);
    CHECK(packed_size < 100 && unpacked == std::string(1000, 'x'));
    CHECK(domain.call(COFFERDAM_FUNCTION(zlib, crc32), 7, std::vector<Bytef>(), 0) == 7);
}

TEST(numbers_strings_and_structs_cross) {
    auto libm = open("libm.so.6");
    auto domain = libm.spawn(COFFERDAM_TRANSIENT);
    CHECK(domain.call(COFFERDAM_FUNCTION(libm, ldexpf), 1.5, 3) == 12 && domain.call(COFFERDAM_FUNCTION(libm, fabsl), -2.5) == 2.5);
    CHECK(domain.call(COFFERDAM_FUNCTION(libm, atoi), "-421"sv.substr(0, 3)) == -42);
    CHECK(domain.read_string(domain.call(COFFERDAM_FUNCTION(libm, strdup), "dam")) == "dam");
    div_t parts = domain.call(libm.find<div_t(int, int)>("div"), 7, 2);
    CHECK(parts.quot == 3 && parts.rem == 1);
    char line[16];
    domain.call(libm.find<int(char *, size_t, const char *, int, double)>("snprintf"), line, sizeof line, "%d %.1f", 4, 0.5);
    CHECK(line == "4 0.5"sv);
}

TEST(a_struct_with_pointers_is_used_by_its_fields) {
    auto zlib = open("libz.so.1");
    auto domain = zlib.spawn();
    auto stream = domain.alloc<z_stream>();
    CHECK(domain.call(COFFERDAM_FUNCTION(zlib, inflateInit_), stream, ZLIB_VERSION, sizeof(z_stream)) == Z_OK);
    auto input = domain.copy_in(std::array<Bytef, 4>{1, 2, 3, 4}), output = domain.alloc<Bytef>(8);
    domain.write(stream.field(&z_stream::next_in), input);
    domain.write(stream.field(&z_stream::avail_in), 4);
    domain.write(stream.field(&z_stream::next_out), output);
    CHECK(domain.call(COFFERDAM_FUNCTION(zlib, inflate), stream, Z_NO_FLUSH) == Z_DATA_ERROR);
    CHECK(domain.read_string(domain.read(stream.field(&z_stream::msg))) == "incorrect header check");
    CHECK(domain.read(stream.field(&z_stream::next_in)) == input + 2);
    std::array<Bytef, 2> middle{8, 9};
    domain.write(input + 2, middle);
    domain.read(input + 1, middle);
    CHECK(middle[0] == 2 && middle[1] == 8);
}

static int fill_and_crash(int *numbers) { return *numbers = 1, crash(), 0; }

TEST(an_error_is_an_exception_or_a_value) {
    auto own = cd::image::containing(fill_and_crash, cd::policy().engine(getenv("COFFERDAM_TEST_ENGINE")).timeout(60s));
    auto domain = own.spawn();
    auto stale = domain.alloc<int>();
    int number = 0;
    auto outcome = domain.try_call(own.own(fill_and_crash), std::ref(number));
    CHECK(!outcome && outcome.error().status() == COFFERDAM_BAD_WRITE && number == 0);
    CHECK(domain.try_read(stale).error().status() == COFFERDAM_BAD_POINTER);

    auto thrown = thrown_by<cd::error>([&] { domain.call(own.own(fill_and_crash), std::ref(number)); });
    std::thread([&] { CHECK(thrown.report().find("fill_and_crash") != std::string::npos); }).join();
    CHECK(thrown.details().address == 8 && thrown.fingerprint().size() == 16 && thrown.fingerprint() == outcome.error().fingerprint());
    CHECK(own.metrics().failures[COFFERDAM_BAD_WRITE] == 2);

    CHECK(strstr(cd::image::try_open("libz.so.1", cd::policy().preset("typo").memory(1 << 30)).error().what(), "typo"));
    CHECK(cd::image::try_open("libz.so.1\0x"sv).error().status() == COFFERDAM_INVALID_INPUT);
    CHECK(COFFERDAM_TRY_FUNCTION(own, crc32).error().status() == COFFERDAM_MISSING_SYMBOL);
    CHECK(!domain.try_alloc<long>(SIZE_MAX / 4));
}

TEST(lambdas_are_callbacks) {
    auto libc = open("libc.so.6");
    auto domain = libc.spawn();
    auto sort = COFFERDAM_FUNCTION(libc, qsort);
    using any = cd::ptr<const void>;
    std::vector numbers{3, 1, 2};
    domain.call(sort, numbers, 3, sizeof(int), [&, unique = std::make_unique<int>()](any one, any other) {
        return domain.read(one.cast<const int>()) - domain.read(other.cast<const int>());
    });
    CHECK((numbers == std::vector{1, 2, 3}));

    auto refuse = [](any, any) -> int { throw std::domain_error("unordered"); };
    CHECK(thrown_by<std::domain_error>([&] { domain.call(sort, numbers, 3, 4, refuse); }).what() == "unordered"sv);
    CHECK(domain.try_call(sort, numbers, 3, 4, refuse).error().cause());

    // A checkpoint brings back a callback whose owner has gone.
    cd::ptr<int(const void *, const void *)> code;
    {
        auto kept = domain.make_callback<int(const void *, const void *)>([](any, any) { return 0; });
        domain.call(sort, numbers, 3, 4, kept);
        domain.checkpoint();
        code = kept;
    }
    domain.rollback();
    CHECK(strstr(domain.try_call(sort, numbers, 3, 4, code).error().what(), "has been destroyed"));
}

TEST(a_rollback_returns_to_the_last_commit) {
    auto libc = open("libc.so.6");
    auto domain = libc.spawn();
    auto next = COFFERDAM_FUNCTION(libc, rand);
    domain.call(next);
    domain.commit();
    int second = domain.call(next);
    domain.rollback();
    CHECK(domain.call(next) == second);
}

TEST(owners_free_themselves) {
    auto libc = cd::image::open("libc.so.6", cd::policy().engine(getenv("COFFERDAM_TEST_ENGINE")).memory(32 << 20));
    {
        auto domain = libc.spawn();
        std::string text(4 << 20, 'x');
        for (int round = 0; round < 10; round++)
            CHECK(domain.alloc<char>(4 << 20) && domain.call(COFFERDAM_FUNCTION(libc, strlen), text) == text.size());
    }
    CHECK(libc.metrics().domains == 0);

    auto pool = cd::pool::create(2, [&] { return libc.spawn(); });
    auto next = libc.find<int()>("rand");
    int first = pool.lease().call(next);
    std::vector<std::jthread> threads;
    for (int count = 0; count < 4; count++)
        threads.emplace_back([&] { CHECK(pool.lease().call(next) == first); });
    threads.clear();
    CHECK(libc.metrics().domains <= 2);
    auto broken = cd::pool::create(1, []() -> cd::domain { throw std::range_error("no domain"); });
    thrown_by<std::range_error>([&] { broken.lease(); });
}
