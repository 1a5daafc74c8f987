/* A JIT that appends functions, calls between them, and patches them, beside a model of itself. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { MOST = 400, SIZE = 43, ARENA = MOST * SIZE, NONE = -1 };
enum { ADD = 0x05, NOP_5 = 0xa9, CALL = 0xe8, JUMP = 0xe9, RET = 0xc3 };

/* Each adds its number to the result of an earlier one, which it calls or jumps to. */
static struct { uint32_t number; int next, jumps; } model[MOST];
static unsigned char *arena;
static int count;

static unsigned char *put(unsigned char *at, int opcode, uint32_t operand) {
    *at = (unsigned char)opcode;
    memcpy(at + 1, &operand, 4);
    return at + 5;
}

/* The odd size makes some lie across two pages. */
static void write_function(int index) {
    unsigned char *at = arena + index * SIZE;
    memset(at, 0x90, SIZE);
    at = put(at + SIZE - 11, ADD, model[index].number);
    int opcode = model[index].next == NONE ? NOP_5 : model[index].jumps ? JUMP : CALL;
    *put(at, opcode, (uint32_t)(model[index].next * SIZE - (at + 5 - arena))) = RET;
}

static int is_right(int index) {
    uint32_t sum = 0, expected = 0;
    for (int each = index; each != NONE; each = model[each].next) expected += model[each].number;
    __asm__ volatile("lea -128(%%rsp), %%rsp; call *%1; lea 128(%%rsp), %%rsp"
                     : "+a"(sum) : "r"(arena + index * SIZE) : "memory", "cc");
    return sum == expected;
}

/* Of `steps` changes, one in `patch_every` is to old code. Returns the number of wrong results. */
int patch_and_run(unsigned seed, int steps, int patch_every, int flips_rights) {
    const int writable = PROT_READ | PROT_WRITE;
    if (!arena) arena = mmap(NULL, ARENA, writable | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int wrong = 0;
    for (int step = 1; step <= steps; step++) {
        int patches = count == MOST || (count && step % patch_every == 0);
        int index = patches ? rand_r(&seed) % count : count++;
        model[index].number = (uint32_t)rand_r(&seed);
        model[index].next = rand_r(&seed) % (index + 1) - 1, model[index].jumps = rand_r(&seed) % 2;
        if (flips_rights) mprotect(arena, ARENA, writable);
        write_function(index);
        if (flips_rights) mprotect(arena, ARENA, PROT_READ | PROT_EXEC);
        for (int round = 0; round < 8; round++) wrong += !is_right(rand_r(&seed) % count);
    }
    return wrong;
}

/* Finishes, and then patches, an instruction whose end is on a page that was not code at first. */
int straddle(void) {
    const int writable = PROT_READ | PROT_WRITE, runnable = PROT_READ | PROT_EXEC;
    unsigned char *first = mmap(NULL, 8192, writable, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *second = first + 4096;
    /* `if (!edi) return 0; return constant;`, with the constant's top half on the second page. */
    static const unsigned char start[] = {0x31, 0xc0, 0x85, 0xff, 0x75, 1, RET, 0xb8, 0, 0};
    int (*function)(int) = (int (*)(int))memcpy(second - sizeof start, start, sizeof start);
    mprotect(first, 4096, runnable);
    int sum = function(0);
    for (second[2] = RET; sum < 3 << 16; mprotect(second, 4096, writable)) {
        sum += function(0), second[0]++;
        mprotect(second, 4096, runnable);
        sum += function(1);
    }
    return second[0];
}
