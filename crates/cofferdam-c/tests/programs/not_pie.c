/* A host whose own code lies at low addresses, as a Go program's does. */
#include "check.h"

#include <sys/syscall.h>

/* Go makes its system calls itself, and not through the C library. */
static bool can_make_own_system_call(void) {
#ifdef __x86_64__
    long id;
    __asm__ volatile("syscall" : "=a"(id) : "0"((long)SYS_getpid) : "rcx", "r11", "memory");
#else
    register long id __asm__("x0"), number __asm__("x8") = SYS_getpid;
    __asm__ volatile("svc 0" : "=r"(id) : "r"(number) : "memory");
#endif
    return id == getpid();
}

TEST(a_private_domain_works) {
    cofferdam_policy *policy;
    cofferdam_image *image;
    OK(cofferdam_policy_new(&policy)), OK(cofferdam_policy_private(policy));
    OK(cofferdam_image_open("libc.so.6", policy, &image));
    string_in(spawn(image, COFFERDAM_PERSISTENT), "a secret");
    CHECK(can_make_own_system_call());
}

TEST(the_keys_engine_is_refused) {
    cofferdam_policy *policy;
    cofferdam_image *image;
    bool has_keys = cofferdam_vault_new("probe", 1, "keys");
    OK(cofferdam_policy_new(&policy)), OK(cofferdam_policy_engine(policy, "keys"));
    FAILS(cofferdam_image_open("libc.so.6", policy, &image), COFFERDAM_UNSUPPORTED, has_keys ? "PIE" : "keys engine");
    CHECK(can_make_own_system_call());
}
