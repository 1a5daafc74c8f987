// Cofferdam for C++20, over the C library. The guide is docs/cpp.md.
//
// Whatever can fail has two forms: `call` throws a cofferdam::error, and `try_call` returns it in a
// cofferdam::result. Without exceptions, the first form prints the report and aborts.
//
// Each owner frees its handle, in any order. Its get() gives that handle, for the rest of cofferdam.h.
#ifndef COFFERDAM_HPP
#define COFFERDAM_HPP

#if __cplusplus < 202002L
#error "cofferdam.hpp needs C++20: compile with -std=c++20, or use cofferdam.h"
#endif

#include <cofferdam.h>

#include <array>
#include <bit>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <ranges>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

// The type that `function` is declared with, less its attributes.
#define COFFERDAM_TYPE_OF(function) typename decltype(::cofferdam::detail::type_of(&function))::type
// Finds a function in an image, by the name and the type that its header gives it.
#define COFFERDAM_FUNCTION(image, function) COFFERDAM_FIND(image, find, function)
#define COFFERDAM_TRY_FUNCTION(image, function) COFFERDAM_FIND(image, try_find, function)
#define COFFERDAM_FIND(image, how, function) (image).template how<COFFERDAM_TYPE_OF(function)>(#function)

namespace cofferdam {

// Specialise this to copy a struct or a union whole, or to pass it by value. It may hold no pointer.
//     template <> inline constexpr std::string_view cofferdam::layout<div_t> = "struct { int q, r; }";
template <class T> inline constexpr std::string_view layout;

// ---- Errors -------------------------------------------------------------------------------------

class error : public std::runtime_error {
  public:
    // This thread's latest failure in the C library.
    static error latest() { return {}; }

    cofferdam_status status() const noexcept { return details_.status; }
    const cofferdam_details &details() const noexcept { return details_; }
    // These are worked out when they are asked for. In a guest, they give what() and nothing.
    std::string report() const { return recall() ? cofferdam_error_report() : what(); }
    std::string fingerprint() const { return recall() ? cofferdam_error_fingerprint() : ""; }
    // What a callback threw, if that ended the call.
    std::exception_ptr cause() const noexcept { return cause_; }

    // Throws cause() if there is one, and otherwise this.
    [[noreturn]] void raise() const {
#ifdef __cpp_exceptions
        if (cause_)
            std::rethrow_exception(cause_);
        throw *this;
#else
        std::fprintf(stderr, "%s\n", report().c_str());
        std::abort();
#endif
    }

    // Keeps the exception in flight for the error that it is about to cause, and fails a callback.
    static cofferdam_status carry(const char *what) noexcept {
        thrown_ = std::current_exception();
        return cofferdam_callback_error(what);
    }

  private:
    error() : runtime_error(cofferdam_error()), details_(cofferdam_error_details()) {
        if (auto thrown = std::exchange(thrown_, nullptr); status() == COFFERDAM_CALLBACK_FAILED)
            cause_ = thrown;
        if (cofferdam_failure *kept; !cofferdam_is_guest() && !cofferdam_failure_keep(&kept))
            failure_.reset(kept, cofferdam_failure_free);
    }
    bool recall() const { return failure_ && cofferdam_failure_recall(failure_.get()) == status(); }

    static inline thread_local std::exception_ptr thrown_;
    cofferdam_details details_;
    std::shared_ptr<cofferdam_failure> failure_;
    std::exception_ptr cause_;
};

// A value or an error, with the members of C++23's std::expected. Taking a missing value throws.
template <class T> class [[nodiscard]] result {
    using held = std::conditional_t<std::is_void_v<T>, std::monostate, T>;

  public:
    result() requires std::is_void_v<T> = default;
    result(held value) : state_(std::move(value)) {}
    result(cofferdam::error failure) : state_(std::move(failure)) {}

    bool has_value() const noexcept { return state_.index() == 0; }
    explicit operator bool() const noexcept { return has_value(); }
    const cofferdam::error &error() const { return std::get<1>(state_); }

    std::add_lvalue_reference_t<T> value() & {
        if (!has_value())
            error().raise();
        if constexpr (!std::is_void_v<T>)
            return std::get<0>(state_);
    }
    T value() && {
        if constexpr (std::is_void_v<T>)
            value();
        else
            return std::move(value());
    }
    std::add_lvalue_reference_t<T> operator*() & { return value(); }
    T operator*() && { return std::move(*this).value(); }
    held *operator->() { return std::addressof(value()); }

  private:
    std::variant<held, cofferdam::error> state_;
};

// ---- Pointers and functions in a domain ---------------------------------------------------------

// A guest's T *. It has no operator *, -> or [], and only a domain can follow it.
template <class T> class ptr {
  public:
    ptr() = default;
    ptr(std::nullptr_t) noexcept {}
    explicit ptr(cofferdam_ptr raw) noexcept : raw_(raw) {}
    template <class U> requires std::is_convertible_v<U *, T *> && (!std::is_class_v<T> || std::is_same_v<const U, const T>)
    ptr(ptr<U> other) noexcept : raw_(other.get()) {}

    cofferdam_ptr get() const noexcept { return raw_; }
    explicit operator bool() const noexcept { return raw_.address != 0; }
    bool operator==(const ptr &other) const noexcept { return raw_.address == other.raw_.address; }
    ptr operator+(std::ptrdiff_t count) const noexcept {
        return ptr(cofferdam_ptr_add(raw_, static_cast<std::size_t>(count) * sizeof(T)));
    }
    template <class U> ptr<U> cast() const noexcept { return ptr<U>(raw_); }

    // A pointer to a member, as in stream.field(&z_stream::avail_in).
    template <class Member, class Owner> requires std::is_same_v<const Owner, const T>
    auto field(Member Owner::*member) const noexcept {
        using element = std::remove_all_extents_t<Member>;
        // In the ABI of Linux, a pointer to a data member is that member's offset.
        auto place = cofferdam_ptr_add(raw_, std::bit_cast<std::size_t>(member));
        return ptr<std::conditional_t<std::is_const_v<T>, const element, element>>(place);
    }

  private:
    cofferdam_ptr raw_{};
};

// A function in a domain. Copy it freely, and pass it where the guest wants a function pointer.
template <class Signature> class function {
  public:
    explicit function(cofferdam_function raw) noexcept : raw_(raw) {}
    const cofferdam_function &get() const noexcept { return raw_; }
    operator ptr<Signature>() const noexcept { return ptr<Signature>(raw_.code); }

  private:
    cofferdam_function raw_;
};

// What the host has in place of a guest's T.
template <class T>
using host_t = std::conditional_t<std::is_pointer_v<T>, ptr<std::remove_pointer_t<T>>, std::remove_cv_t<T>>;

// A type for which any bytes that a guest leaves are safe for the host to use.
template <class T>
concept plain = (std::is_arithmetic_v<T> && !std::is_same_v<const T, const bool>) || std::is_enum_v<T> ||
                (std::is_trivially_copyable_v<T> && !layout<std::remove_cv_t<T>>.empty() &&
                 layout<std::remove_cv_t<T>>.find('*') == std::string_view::npos);

// A span, a vector, an array or the like, of plain elements.
template <class Range>
concept plain_range = std::ranges::contiguous_range<Range> && std::ranges::sized_range<Range> &&
                      plain<std::ranges::range_value_t<Range>>;

namespace detail {

template <class R, class... A> std::type_identity<R(A...)> type_of(R (*)(A...));

template <class T, auto Free> struct deleter {
    void operator()(T *handle) const noexcept { static_cast<void>(Free(handle)); }
};
template <class T, auto Free> using owner = std::unique_ptr<T, deleter<T, Free>>;

inline result<void> check(cofferdam_status status) {
    return status ? result<void>(error::latest()) : result<void>();
}

// Calls `make`, whose last parameter is its output, and makes a T of that.
template <class T, class Raw, class Make, class... A> result<T> make(Make make, A... arguments) {
    Raw raw;
    return make(arguments..., &raw) ? result<T>(error::latest()) : result<T>(T(raw));
}

template <class Make, class... A> result<std::string> make_text(Make make, A... arguments) {
    char *text;
    if (make(arguments..., &text))
        return error::latest();
    return std::string(std::unique_ptr<char, void (*)(void *)>(text, std::free).get());
}

// A name as C takes it. One with a NUL in it becomes null, which the C library refuses.
struct text {
    template <class T> requires std::is_constructible_v<std::string, const T &>
    text(const T &given) : value(given) {}
    const char *get() const { return value.find('\0') == value.npos ? value.c_str() : nullptr; }
    std::string value;
};

template <class T> inline constexpr bool is_number = (std::is_arithmetic_v<T> || std::is_enum_v<T>) && sizeof(T) <= 8;

template <class T> std::string spell() {
    if constexpr (std::is_void_v<T>)
        return "void";
    else if constexpr (std::is_pointer_v<T>)
        return "void *";
    else if constexpr (std::is_enum_v<T>)
        return spell<std::underlying_type_t<T>>();
    else if constexpr (std::is_same_v<T, bool>)
        return "bool";
    else if constexpr (std::is_floating_point_v<T>)
        return sizeof(T) == 4 ? "float" : sizeof(T) == 8 ? "double" : "long double";
    else if constexpr (std::is_integral_v<T> && sizeof(T) <= 8)
        return (std::is_signed_v<T> ? "int" : "uint") + std::to_string(8 * sizeof(T)) + "_t";
    else {
        static_assert(plain<T>, "to pass this by value, give it a cofferdam::layout with no pointer in it");
        return std::string(layout<T>);
    }
}

template <class R, class... A> std::string signature(std::type_identity<R(A...)>) {
    std::string parameters;
    ((parameters += (parameters.empty() ? "" : ", ") + spell<A>()), ...);
    return spell<R>() + " (" + parameters + ")";
}
template <class Signature> std::string signature() { return signature(std::type_identity<Signature>()); }

// A struct's value refers to `value` itself.
template <class T> cofferdam_value to_value(host_t<T> &value) {
    if constexpr (std::is_pointer_v<T>)
        return cofferdam_pointer(value.get());
    else if constexpr (!is_number<T>)
        return cofferdam_bytes(&value, sizeof value);
    else if constexpr (std::is_floating_point_v<T>)
        return cofferdam_float(static_cast<double>(value));
    else
        return cofferdam_int(static_cast<std::int64_t>(value));
}

template <class T> host_t<T> from_value(const cofferdam_value &value) {
    if constexpr (std::is_pointer_v<T>) {
        return host_t<T>(value.ptr);
    } else if constexpr (!is_number<T>) {
        T copy;
        std::memcpy(&copy, value.bytes.data, sizeof copy);
        return copy;
    } else if constexpr (std::is_floating_point_v<T>) {
        return static_cast<T>(value.f);
    } else {
        return static_cast<T>(value.i);
    }
}

// Runs host code for the C library, which no exception may pass through.
template <class Body> cofferdam_status guarded(Body body) noexcept {
#ifdef __cpp_exceptions
    try {
        return body();
    } catch (const std::exception &thrown) {
        return error::carry(thrown.what());
    } catch (...) {
        return error::carry("it threw an exception");
    }
#else
    return body();
#endif
}

// The bodies of callbacks, by number. A checkpoint or a hostile guest may call a callback whose owner
// has gone, so the C library is given the number, and never the body's address.
class callbacks {
  public:
    using body = std::function<void(const cofferdam_value *, cofferdam_value *)>;

    static void *add(body run) {
        auto shared = std::make_shared<body>(std::move(run));
        std::lock_guard lock(all().mutex_);
        auto number = reinterpret_cast<void *>(++all().count_);
        all().bodies_.emplace(number, std::move(shared));
        return number;
    }
    static void remove(void *number) {
        std::shared_ptr<body> destroyed_unlocked = find(number);
        std::lock_guard lock(all().mutex_);
        all().bodies_.erase(number);
    }
    static cofferdam_status run(cofferdam_domain *, const cofferdam_value *arguments, cofferdam_value *result,
                                void *number) noexcept {
        return guarded([&] {
            auto found = find(number);
            return found ? ((*found)(arguments, result), COFFERDAM_OK)
                         : cofferdam_callback_error("the callback has been destroyed: keep its owner alive");
        });
    }

  private:
    // Never destroyed, since a callback may be a global.
    static callbacks &all() {
        static auto *instance = new callbacks;
        return *instance;
    }
    static std::shared_ptr<body> find(void *number) {
        std::lock_guard lock(all().mutex_);
        auto found = all().bodies_.find(number);
        return found == all().bodies_.end() ? nullptr : found->second;
    }

    std::mutex mutex_;
    std::uintptr_t count_ = 0;
    std::unordered_map<void *, std::shared_ptr<body>> bodies_;
};

template <class R, class... A, class Lambda> callbacks::body adapt(std::type_identity<R(A...)>, Lambda lambda) {
    static_assert(std::is_invocable_r_v<host_t<R>, Lambda &, host_t<A>...>,
                  "a callback takes and returns a cofferdam::ptr<T> for each T * in its signature");
    // A std::function must be copyable, and the lambda need not be.
    return [shared = std::make_shared<Lambda>(std::move(lambda))]([[maybe_unused]] const cofferdam_value *arguments,
                                                                  [[maybe_unused]] cofferdam_value *result) {
        [[maybe_unused]] auto next = [&]() -> const cofferdam_value & { return *arguments++; };
        std::tuple<host_t<A>...> converted{from_value<A>(next())...};
        if constexpr (std::is_void_v<R>) {
            std::apply(*shared, converted);
        } else {
            host_t<R> returned = std::apply(*shared, converted);
            if constexpr (std::is_pointer_v<R> || is_number<R>)
                *result = to_value<R>(returned);
            else
                std::memcpy(result->bytes.data, &returned, sizeof returned);
        }
    };
}

// The status of a clean-up says nothing new: a rollback has made the pointer stale, or the domain has gone.
struct free_in {
    cofferdam_ptr block;
    void operator()(cofferdam_domain *domain) const noexcept { static_cast<void>(cofferdam_free(domain, block)); }
};

struct forget_in {
    cofferdam_function code;
    void *number;
    void operator()(cofferdam_domain *domain) const noexcept {
        static_cast<void>(cofferdam_callback_free(domain, &code));
        callbacks::remove(number);
    }
};

} // namespace detail

// ---- Owners within a domain ---------------------------------------------------------------------

// Elements on a guest's heap. Use it as a ptr<T>.
template <class T> class buffer : public ptr<T> {
  public:
    std::size_t size() const noexcept { return size_; }
    // Leaves the memory to the guest, or to the next rollback.
    ptr<T> release() noexcept { return static_cast<void>(owner_.release()), *this; }

  private:
    friend class domain;
    buffer(cofferdam_domain *home, cofferdam_ptr block, std::size_t size)
        : ptr<T>(block), owner_(home, {block}), size_(size) {}
    std::unique_ptr<cofferdam_domain, detail::free_in> owner_;
    std::size_t size_;
};

// A lambda that the guest can call, until this is destroyed or the domain is rolled back past it.
template <class Signature> class callback : public function<Signature> {
    friend class domain;
    callback(cofferdam_domain *home, cofferdam_function code, void *number)
        : function<Signature>(code), owner_(home, {code, number}) {}
    std::unique_ptr<cofferdam_domain, detail::forget_in> owner_;
};

// ---- Domains ------------------------------------------------------------------------------------

// One instance of an image. It serves one thread at a time.
class domain {
  public:
    explicit domain(cofferdam_domain *handle) noexcept : handle_(handle) {}
    cofferdam_domain *get() const noexcept { return handle_.get(); }
    cofferdam_domain *release() noexcept { return handle_.release(); }

    // Where the function takes a pointer, pass a ptr, a buffer, a callback or nullptr. Or pass one of
    // these, which lasts for the call: a string, a lambda, a span or another contiguous range, or
    // std::ref of a number. What the guest may write is copied back if the call succeeds.
    template <class R, class... P, class... A>
    result<host_t<R>> try_call(const function<R(P...)> &callee, A &&...arguments) {
        static_assert(sizeof...(P) == sizeof...(A), "the function takes another number of arguments");
        frame<sizeof...(P)> call;
        std::tuple<host_t<P>...> converted{pass<P>(call, std::forward<A>(arguments))...};
        if (!call.outcome)
            return call.outcome.error();
        auto values = std::apply([](host_t<P> &...each) {
            return std::array<cofferdam_value, sizeof...(P)>{detail::to_value<P>(each)...};
        }, converted);
        std::conditional_t<std::is_void_v<R>, char, R> room{};
        cofferdam_value returned = cofferdam_bytes(&room, sizeof room);
        if (cofferdam_call(get(), &callee.get(), values.data(), values.size(), &returned))
            return error::latest();
        for (auto &[copy, original] : std::span(call.copies).first(call.copy_count))
            if (!original.empty() && cofferdam_read(get(), copy.get_deleter().block, original.data(), original.size()))
                return error::latest();
        if constexpr (std::is_void_v<R>)
            return {};
        else
            return detail::from_value<R>(returned);
    }
    template <class Signature, class... A> auto call(const function<Signature> &callee, A &&...arguments) {
        return *try_call(callee, std::forward<A>(arguments)...);
    }

    // Zeros. T can be any struct, whose fields are then read and written one by one.
    template <class T> result<buffer<T>> try_alloc(std::size_t count = 1) {
        cofferdam_ptr block;
        if (cofferdam_alloc(get(), count > SIZE_MAX / sizeof(T) ? SIZE_MAX : count * sizeof(T), &block))
            return error::latest();
        return buffer<T>(get(), block, count);
    }
    template <class T> buffer<T> alloc(std::size_t count = 1) { return *try_alloc<T>(count); }

    template <plain_range Range, class T = std::ranges::range_value_t<Range>>
    result<buffer<T>> try_copy_in(const Range &values) {
        std::span<const T> all(values);
        cofferdam_ptr block;
        if (cofferdam_copy_in(get(), all.data(), all.size_bytes(), &block))
            return error::latest();
        return buffer<T>(get(), block, all.size());
    }
    template <plain_range Range> auto copy_in(const Range &values) { return *try_copy_in(values); }

    // Adds a NUL.
    result<buffer<char>> try_copy_in_string(std::string_view text) { return try_copy_in(std::string(text) + '\0'); }
    buffer<char> copy_in_string(std::string_view text) { return *try_copy_in_string(text); }

    // One number, pointer or plain struct.
    template <class T> result<host_t<T>> try_read(ptr<T> from) {
        constexpr bool is_bool = std::is_same_v<host_t<T>, bool>;
        static_assert(plain<T> || std::is_pointer_v<T> || is_bool, "read a struct's members one by one, with ptr::field");
        std::conditional_t<std::is_pointer_v<T>, std::uint64_t, std::conditional_t<is_bool, unsigned char, host_t<T>>> raw;
        if (cofferdam_read(get(), from.get(), &raw, sizeof raw))
            return error::latest();
        if constexpr (std::is_pointer_v<T>)
            return detail::make<host_t<T>, cofferdam_ptr>(cofferdam_ptr_from_address, get(), raw);
        else
            return static_cast<host_t<T>>(raw);
    }
    template <class T> host_t<T> read(ptr<T> from) { return *try_read(from); }

    template <plain T> result<void> try_read(ptr<T> from, std::span<std::remove_const_t<T>> into) {
        return detail::check(cofferdam_read(get(), from.get(), into.data(), into.size_bytes()));
    }
    template <plain T> void read(ptr<T> from, std::span<std::remove_const_t<T>> into) { *try_read(from, into); }

    template <class T> requires(sizeof(T) == 1) result<std::string> try_read_string(ptr<T> from) {
        return detail::make_text(cofferdam_copy_out_string, get(), from.get());
    }
    template <class T> std::string read_string(ptr<T> from) { return *try_read_string(from); }

    template <class T> requires(!std::is_const_v<T>) result<void> try_write(ptr<T> to, host_t<T> value) {
        if constexpr (std::is_pointer_v<T>) {
            std::uint64_t address;
            if (cofferdam_ptr_to_address(get(), value.get(), &address))
                return error::latest();
            return try_write(to.template cast<std::uint64_t>(), address);
        } else {
            static_assert(plain<T> || std::is_same_v<T, bool>, "write a struct's members one by one, with ptr::field");
            return detail::check(cofferdam_write(get(), to.get(), &value, sizeof value));
        }
    }
    template <class T> void write(ptr<T> to, host_t<T> value) { *try_write(to, value); }

    template <plain T> requires(!std::is_const_v<T>)
    result<void> try_write(ptr<T> to, std::span<const std::type_identity_t<T>> values) {
        return detail::check(cofferdam_write(get(), to.get(), values.data(), values.size_bytes()));
    }
    template <plain T> void write(ptr<T> to, std::span<const std::type_identity_t<T>> values) { *try_write(to, values); }

    // Frees what the guest has allocated with malloc.
    result<void> try_free(ptr<const void> block) { return detail::check(cofferdam_free(get(), block.get())); }
    void free(ptr<const void> block) { *try_free(block); }

    // For a callback that the guest keeps. It may use this domain, and an exception ends the guest's call.
    template <class Signature, class Lambda> result<callback<Signature>> try_make_callback(Lambda lambda) {
        std::string signature = detail::signature<Signature>();
        void *number = detail::callbacks::add(detail::adapt(std::type_identity<Signature>(), std::move(lambda)));
        if (cofferdam_function code; !cofferdam_callback_new(get(), signature.c_str(), detail::callbacks::run, number, &code))
            return callback<Signature>(get(), code, number);
        error failure = error::latest();
        detail::callbacks::remove(number);
        return failure;
    }
    template <class Signature, class Lambda> callback<Signature> make_callback(Lambda lambda) {
        return *try_make_callback<Signature>(std::move(lambda));
    }

    // Makes the present state the one that rollbacks return to.
    result<void> try_checkpoint() { return detail::check(cofferdam_domain_checkpoint(get(), nullptr)); }
    void checkpoint() { *try_checkpoint(); }
    // The same, at the cost of the pages that have been written. It ends a transaction.
    result<void> try_commit() { return detail::check(cofferdam_domain_commit(get())); }
    void commit() { *try_commit(); }
    result<void> try_rollback() { return detail::check(cofferdam_domain_rollback(get())); }
    void rollback() { *try_rollback(); }
    // What the policy has refused since the last rollback, a line each.
    result<std::string> try_refusals() { return detail::make_text(cofferdam_domain_refusals, get()); }
    std::string refusals() { return *try_refusals(); }

  private:
    // What a call with `count` arguments has made in the guest, and the first error in doing so.
    template <std::size_t count> struct frame {
        struct copy {
            std::unique_ptr<cofferdam_domain, detail::free_in> owner;
            std::span<std::byte> original; // empty unless it is copied back
        };
        std::array<copy, count> copies;
        std::array<std::unique_ptr<cofferdam_domain, detail::forget_in>, count> callbacks;
        std::size_t copy_count = 0, callback_count = 0;
        result<void> outcome;
    };

    template <class P, class Frame, class A> host_t<P> pass(Frame &call, A &&argument) {
        using pointee = std::remove_pointer_t<P>;
        using given = std::remove_cvref_t<A>;
        if constexpr (!std::is_pointer_v<P>) {
            static_assert(std::is_convertible_v<A, P>, "an argument does not convert to its parameter's type");
            return static_cast<P>(argument);
        } else if constexpr (std::is_convertible_v<A, host_t<P>>) {
            return argument;
        } else if constexpr (std::is_function_v<pointee>) {
            auto made = try_make_callback<pointee>(std::forward<A>(argument));
            if (!made)
                return fail(call, made.error());
            call.callbacks[call.callback_count++] = std::move(made->owner_);
            return *made;
        } else if constexpr (!std::is_same_v<std::unwrap_reference_t<given>, given>) {
            return pass<P>(call, std::span(&argument.get(), 1));
        } else if constexpr (std::is_same_v<pointee, const char> && requires { std::string_view(std::data(argument), std::size(argument)); }) {
            // All of an array is copied, since it may be data with a NUL in it.
            return host_t<P>(keep(call, try_copy_in_string({std::data(argument), std::size(argument)}), {}));
        } else if constexpr (plain_range<A>) {
            using element = std::remove_reference_t<std::ranges::range_reference_t<A>>;
            static_assert(std::is_const_v<pointee> || !std::is_const_v<element>, "the guest may write here: pass mutable elements");
            static_assert(is_alike<std::remove_cv_t<pointee>, std::remove_cv_t<element>>(), "the elements are of another type");
            std::span<element> all(std::ranges::data(argument), std::ranges::size(argument));
            if constexpr (std::is_const_v<pointee> || std::is_const_v<element>)
                return host_t<P>(keep(call, try_copy_in(all), {}));
            else
                return host_t<P>(keep(call, try_copy_in(all), std::as_writable_bytes(all)));
        } else {
            static_assert(!sizeof(A *), "a guest cannot use this: for a host's pointer, pass a span, a string_view or std::ref");
        }
    }

    // Any kind of byte serves for another.
    template <class Wanted, class Given> static constexpr bool is_alike() {
        if constexpr (std::is_void_v<Wanted> || std::is_same_v<Wanted, Given>)
            return true;
        else
            return sizeof(Wanted) == 1 && sizeof(Given) == 1;
    }

    template <class Frame, class T> static cofferdam_ptr keep(Frame &call, result<buffer<T>> made, std::span<std::byte> original) {
        if (!made)
            return fail(call, made.error()), cofferdam_ptr{};
        call.copies[call.copy_count++] = {std::move(made->owner_), original};
        return made->get();
    }

    template <class Frame> static std::nullptr_t fail(Frame &call, const error &failure) {
        if (call.outcome)
            call.outcome = failure;
        return nullptr;
    }

    detail::owner<cofferdam_domain, cofferdam_domain_free> handle_;
};

// ---- Policies and images ------------------------------------------------------------------------

// Grants and limits: see docs/policy.md. A mistake here is the error of whatever opens an image with it.
class policy {
  public:
    policy() {
        cofferdam_policy *made = nullptr;
        outcome_ = detail::check(cofferdam_policy_new(&made));
        handle_.reset(made, cofferdam_policy_free);
    }
    policy(policy &&) = default;
    policy &operator=(policy &&) = default;
    cofferdam_policy *get() const noexcept { return handle_.get(); }

    policy &load(detail::text file) { return set(cofferdam_policy_load, file.get()); }
    policy &engine(detail::text name) { return set(cofferdam_policy_engine, name.get()); }
    policy &read(detail::text path) { return set(cofferdam_policy_read, path.get()); }
    policy &write(detail::text path) { return set(cofferdam_policy_write, path.get()); }
    policy &hide(detail::text path) { return set(cofferdam_policy_hide, path.get()); }
    policy &preset(detail::text name) { return set(cofferdam_policy_preset, name.get()); }
    policy &env(detail::text name, detail::text value) { return set(cofferdam_policy_env, name.get(), value.get()); }
    policy &timeout(std::chrono::duration<double> time) { return set(cofferdam_policy_timeout, time.count()); }
    policy &memory(std::uint64_t bytes) { return set(cofferdam_policy_memory, bytes); }
    policy &core_directory(detail::text path) { return set(cofferdam_policy_core_directory, path.get()); }
    // Any other option, as in set(cofferdam_policy_max_threads, 4).
    template <class... P> policy &set(cofferdam_status (*setter)(cofferdam_policy *, P...), std::type_identity_t<P>... values) {
        if (outcome_)
            outcome_ = detail::check(setter(get(), values...));
        return *this;
    }

  private:
    friend class image;
    std::shared_ptr<cofferdam_policy> handle_;
    result<void> outcome_;
};

// A library that has been loaded and frozen. Copies share it, and any thread may use it.
class image {
  public:
    explicit image(cofferdam_image *handle) : handle_(handle, cofferdam_image_free) {}
    cofferdam_image *get() const noexcept { return handle_.get(); }

    static result<image> try_open(detail::text library, const policy &rules = {}) {
        return load(cofferdam_image_open, library.get(), rules);
    }
    static image open(detail::text library, const policy &rules = {}) { return *try_open(library, rules); }

    // Your own executable or shared object: the one that holds `code`. Its globals are fresh copies.
    template <class R, class... A> static result<image> try_containing(R (*code)(A...), const policy &rules = {}) {
        return load(cofferdam_image_containing, reinterpret_cast<cofferdam_code>(code), rules);
    }
    template <class R, class... A> static image containing(R (*code)(A...), const policy &rules = {}) {
        return *try_containing(code, rules);
    }

    // COFFERDAM_FUNCTION calls this with the declared type. An overloaded or variadic function needs its type written.
    template <class Signature> result<function<Signature>> try_find(detail::text name) const {
        return detail::make<function<Signature>, cofferdam_function>(cofferdam_image_function, get(), name.get(),
                                                                     detail::signature<Signature>().c_str());
    }
    template <class Signature> function<Signature> find(detail::text name) const { return *try_find<Signature>(name); }

    // The guest's copy of one of your own functions.
    template <class R, class... A> result<function<R(A...)>> try_own(R (*code)(A...)) const {
        return detail::make<function<R(A...)>, cofferdam_function>(
            cofferdam_image_own_function, get(), reinterpret_cast<cofferdam_code>(code), detail::signature<R(A...)>().c_str());
    }
    template <class R, class... A> function<R(A...)> own(R (*code)(A...)) const { return *try_own(code); }

    result<domain> try_spawn(unsigned flags = COFFERDAM_PERSISTENT) const {
        return detail::make<domain, cofferdam_domain *>(cofferdam_domain_new, get(), flags);
    }
    domain spawn(unsigned flags = COFFERDAM_PERSISTENT) const { return *try_spawn(flags); }

    result<void> try_prepare() const { return detail::check(cofferdam_image_prepare(get())); }
    void prepare() const { *try_prepare(); }
    result<cofferdam_metrics> try_metrics() const {
        return detail::make<cofferdam_metrics, cofferdam_metrics>(cofferdam_image_metrics, get());
    }
    cofferdam_metrics metrics() const { return *try_metrics(); }

  private:
    template <class Load, class Source> static result<image> load(Load how, Source source, const policy &rules) {
        if (!rules.outcome_)
            return rules.outcome_.error();
        return detail::make<image, cofferdam_image *>(how, source, rules.get());
    }
    std::shared_ptr<cofferdam_image> handle_;
};

// Domains for many threads. Destroying a leased domain returns it, rolled back to how it was made.
class pool {
  public:
    // `make` returns a domain, or a result of one. Any thread may run it.
    static result<pool> try_create(std::size_t capacity, std::function<result<domain>()> make) {
        auto maker = std::make_unique<decltype(make)>(std::move(make));
        cofferdam_pool *handle;
        if (cofferdam_pool_new(capacity, run, maker.get(), &handle))
            return error::latest();
        return pool(std::move(maker), handle);
    }
    static pool create(std::size_t capacity, std::function<result<domain>()> make) {
        return *try_create(capacity, std::move(make));
    }
    cofferdam_pool *get() const noexcept { return handle_.get(); }

    // Both wait while all domains are in use.
    result<domain> try_lease() const { return detail::make<domain, cofferdam_domain *>(cofferdam_pool_lease, get()); }
    domain lease() const { return *try_lease(); }

  private:
    using maker = std::function<result<domain>()>;
    pool(std::unique_ptr<maker> make, cofferdam_pool *handle) : make_(std::move(make)), handle_(handle) {}

    static cofferdam_status run(cofferdam_domain **made, void *make) noexcept {
        return detail::guarded([&] {
            result<domain> outcome = (*static_cast<maker *>(make))();
            return outcome ? (*made = outcome->release(), COFFERDAM_OK) : cofferdam_callback_error(outcome.error().what());
        });
    }

    std::unique_ptr<maker> make_;
    detail::owner<cofferdam_pool, cofferdam_pool_free> handle_;
};

} // namespace cofferdam

#endif
