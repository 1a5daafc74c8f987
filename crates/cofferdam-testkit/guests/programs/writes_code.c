// Runs code that it has written itself, in the way that its argument names.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define CASE(name) if (strcmp(argv[1], name) == 0)
#define PAGE 4096
#define ALL_RIGHTS (PROT_READ | PROT_WRITE | PROT_EXEC)

#ifdef __x86_64__
// mov $1, %eax; ret
static const unsigned char constant[] = {0xb8, 1, 0, 0, 0, 0xc3};

__asm__(".pushsection .text\nin_text: mov $1, %eax\nret\n.popsection");
#else
// mov w0, 1; ret
static const unsigned char constant[] = {0x20, 0, 0x80, 0x52, 0xc0, 0x03, 0x5f, 0xd6};

__asm__(".pushsection .text\n.balign 8\nin_text: mov w0, 1\nret\n.popsection");
#endif

int in_text(void);

// GCC builds a trampoline on the stack for a nested function that uses its parent's variables.
__attribute__((noinline)) static void sort_by_remainder(int divisor) {
    int numbers[] = {10, 11, 12};
    int compare(const void *a, const void *b) {
        return *(const int *)a % divisor - *(const int *)b % divisor;
    }
    qsort(numbers, 3, sizeof(int), compare);
    printf("%d %d %d\n", numbers[0], numbers[1], numbers[2]);
}

static void patch_and_call(volatile unsigned char *code) {
    for (int i = 2; i < 50; i++) {
        printf("%d ", ((int (*)(void))code)());
        code[1] = i;
        __builtin___clear_cache((char *)code, (char *)code + sizeof constant);
    }
}

int main(int, char **argv) {
    unsigned char *page = mmap(NULL, PAGE, ALL_RIGHTS, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CASE("trampoline") for (int divisor = 3; divisor < 13; divisor++) sort_by_remainder(divisor);
    CASE("rewrite") patch_and_call(memcpy(page, constant, sizeof constant));
    CASE("ahead") {
        // mov %dil, 1(%rip), which is the constant in the very next instruction
        static const unsigned char store[] = {0x40, 0x88, 0x3d, 1, 0, 0, 0};
        memcpy(page, store, sizeof store);
        memcpy(page + sizeof store, constant, sizeof constant);
        for (int i = 2; i < 50; i++) printf("%d ", ((int (*)(int))page)(i));
    }
    CASE("text") {
        if (mprotect((void *)(((size_t)in_text + 1) & -PAGE), PAGE, ALL_RIGHTS)) return 1;
        patch_and_call((unsigned char *)in_text);
    }
    return 0;
}
