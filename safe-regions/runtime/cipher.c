/*
 * Encrypted regions. Each word is kept with its own address as one AES-128 block, in ordinary memory.
 * So a block that was changed or moved fails to decrypt, and an access costs the same in a region of
 * any size. The region's own addresses are inaccessible, except while they are exposed.
 */
#include <cpuid.h>
#include <immintrin.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>

#include "runtime.h"

#define ROUNDS 10
#define WORD sizeof(uint64_t)

/* Closed by the protection key, or else by page rights. */
static struct __attribute__((aligned(PAGE))) {
    __m128i encrypt[ROUNDS + 1], decrypt[ROUNDS + 1];
} keys;

static _Thread_local unsigned openings;

static void open_keys(void) {
    if (settings.has_key) {
        switch_key(true);
        return;
    }
    lock();
    if (!openings++)
        protect((uintptr_t)&keys, PAGE, PROT_READ);
}

static void close_keys(void) {
    if (settings.has_key) {
        switch_key(false);
        return;
    }
    if (!--openings)
        protect((uintptr_t)&keys, PAGE, PROT_NONE);
    unlock();
}

static __m128i next_round_key(__m128i key, __m128i assist) {
    key ^= _mm_slli_si128(key, 4);
    key ^= _mm_slli_si128(key, 8);
    return key ^ _mm_shuffle_epi32(assist, 0xff);
}

static void make_keys(void) {
    __m128i *key = keys.encrypt;
    if (getrandom(key, sizeof *key, 0) != sizeof *key)
        die("cannot make a key for safe regions (%m): allow getrandom");
    for (unsigned round = 1, constant = 1; round <= ROUNDS; round++) {
        __m128i assist = _mm_aeskeygenassist_si128(key[round - 1], 0) ^ _mm_set1_epi32((int)constant);
        key[round] = next_round_key(key[round - 1], assist);
        constant = constant & 0x80 ? 0x1b : constant << 1;
    }
    for (unsigned round = 0; round <= ROUNDS; round++)
        keys.decrypt[round] = round % ROUNDS ? _mm_aesimc_si128(key[ROUNDS - round]) : key[ROUNDS - round];
    __asm__ volatile("vzeroall"
                     :
                     :
                     : "memory", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8",
                       "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
}

/* A block for each word of `size` bytes. */
static char *reserve_blocks(size_t size) {
    char *blocks = reserve(0, 2 * size);
    protect((uintptr_t)blocks, 2 * size, PROT_READ | PROT_WRITE);
    return blocks;
}

void start_cipher(void) {
    /* A CPU with AVX loads and stores an aligned block atomically. */
    unsigned eax, ebx, ecx = 0, edx, needed = bit_AES | bit_AVX | bit_OSXSAVE;
    __get_cpuid(1, &eax, &ebx, &ecx, &edx);
    if ((ecx & needed) != needed)
        die("this CPU lacks AES-NI or AVX: build with -mllvm -cofferdam-technique=mask");
    settings.ciphertext = reserve_blocks(MIRROR_END - HEAP);
    settings.snapshot = reserve_blocks(HEAP_SIZE);
    madvise(&keys, PAGE, MADV_DONTDUMP);
    make_keys();
    if (!settings.has_key)
        protect((uintptr_t)&keys, PAGE, PROT_NONE);
    else if (pkey_mprotect(&keys, PAGE, PROT_READ, PROTECTION_KEY))
        die("cannot protect the key of safe regions (%m): allow pkey_mprotect");
}

/* The round keys are memory operands, so that no register holds one for a signal to save. */
#define AES(operation, block, schedule)                                                             \
    __asm__ volatile("pxor (%1), %0\n"                                                              \
                     ".irp round, 1, 2, 3, 4, 5, 6, 7, 8, 9\n" operation " 16 * \\round(%1), %0\n"  \
                     ".endr\n" operation "last 160(%1), %0"                                         \
                     : "+x"(block)                                                                  \
                     : "r"(schedule), "m"(schedule))

static volatile __m128i *block_of(char *blocks, uintptr_t word) { return (__m128i *)(blocks + 2 * (word - HEAP)); }

static __m128i encrypt(uintptr_t word, uint64_t value) {
    __m128i block = {(long long)value, (long long)word};
    AES("aesenc", block, keys.encrypt);
    return block;
}

static uint64_t value_of(uintptr_t word, __m128i plain) {
    if ((uintptr_t)plain[1] != word)
        die("the safe region at %#lx has been tampered with, or was never allocated", word);
    return (uint64_t)plain[0];
}

static uint64_t decrypt(uintptr_t word, __m128i block) {
    AES("aesdec", block, keys.decrypt);
    return value_of(word, block);
}

/* Changes the bits in `mask`, while other threads may change the others. */
static void update(uintptr_t word, uint64_t value, uint64_t mask) {
    volatile __m128i *block = block_of(settings.ciphertext, word);
    if (mask == UINT64_MAX) {
        *block = encrypt(word, value);
        return;
    }
    __m128i old, new;
    do {
        old = *block;
        new = encrypt(word, (decrypt(word, old) & ~mask) | (value & mask));
    } while (!__sync_bool_compare_and_swap((volatile __int128 *)block, (__int128)old, (__int128)new));
}

static bool is_encrypted(uintptr_t address) { return is_within(address, HEAP, MIRROR_END); }

/* Moves bytes that lie within one word on each side. */
static void move_piece(uintptr_t to, uintptr_t from, size_t size) {
    uint64_t value = 0;
    if (is_encrypted(from)) {
        uintptr_t word = round_down(from, WORD);
        value = decrypt(word, *block_of(settings.ciphertext, word)) >> from % WORD * 8;
    } else if (size == WORD) {
        value = *(volatile uint64_t *)from;
    } else {
        for (size_t index = 0; index < size; index++)
            value |= (uint64_t)((volatile uint8_t *)from)[index] << index * 8;
    }
    if (is_encrypted(to)) {
        update(round_down(to, WORD), value << to % WORD * 8, UINT64_MAX >> (WORD - size) * 8 << to % WORD * 8);
    } else if (size == WORD) {
        *(volatile uint64_t *)to = value;
    } else {
        for (size_t index = 0; index < size; index++)
            ((volatile uint8_t *)to)[index] = (uint8_t)(value >> index * 8);
    }
}

static size_t min(size_t a, size_t b) { return a < b ? a : b; }

/* The other side of a move is accessed while the keys are open, and must not be they. */
static void check_not_keys(uintptr_t start, size_t size) {
    if (start - (uintptr_t)&keys < PAGE || (uintptr_t)&keys - start < size)
        die("stopped an access to the key of safe regions");
}

static __attribute__((noinline)) void move(uintptr_t to, uintptr_t from, size_t size) {
    if (!is_encrypted(to) && !is_encrypted(from)) {
        memmove((void *)to, (void *)from, size);
        return;
    }
    check_not_keys(is_encrypted(to) ? from : to, size);
    open_keys();
    bool goes_backwards = to - from < size;
    for (size_t piece; size; size -= piece) {
        if (goes_backwards) {
            piece = min(size, min((to + size - 1) % WORD, (from + size - 1) % WORD) + 1);
            move_piece(to + size - piece, from + size - piece, piece);
        } else {
            piece = min(size, min(WORD - to % WORD, WORD - from % WORD));
            move_piece(to, from, piece);
            to += piece;
            from += piece;
        }
    }
    close_keys();
}

void __cofferdam_cipher_move(uintptr_t to, uintptr_t from, size_t size) {
    /* Most moves read one word. All else is done outside the switches, which nothing can overlap. */
    if (size != WORD || from % WORD || !is_encrypted(from) || is_encrypted(to) || !settings.has_key) {
        move(to, from, size);
        return;
    }
    __m128i block = *block_of(settings.ciphertext, from);
    switch_key(true);
    AES("aesdec", block, keys.decrypt);
    switch_key(false);
    memcpy((void *)to, &(uint64_t){value_of(from, block)}, WORD);
}

void cipher_zero(uintptr_t start, size_t size) {
    open_keys();
    for (uintptr_t word = start; word < start + size; word += WORD)
        update(word, 0, UINT64_MAX);
    close_keys();
}

static void expose_words(uintptr_t start, uintptr_t end) {
    open_keys();
    for (uintptr_t word = round_down(start, WORD); word < end; word += WORD) {
        __m128i block = *block_of(settings.ciphertext, word);
        *block_of(settings.snapshot, word) = block;
        *(uint64_t *)word = decrypt(word, block);
    }
    close_keys();
}

/* Other threads' plain stores take no lock, so only the bytes that differ are written back. */
static void conceal_words(uintptr_t start, uintptr_t end) {
    open_keys();
    for (uintptr_t word = round_down(start, WORD); word < end; word += WORD) {
        uint64_t value = *(uint64_t *)word, mask = 0;
        uint64_t difference = value ^ decrypt(word, *block_of(settings.snapshot, word));
        for (uint64_t byte = 0xff; byte && difference; byte <<= 8)
            mask |= difference & byte ? byte : 0;
        if (mask)
            update(word, value, mask);
        *(volatile uint64_t *)word = 0;
    }
    close_keys();
}

/* Without a protection key, one opening serves all the arenas. */
static void visit_words(uintptr_t start, uintptr_t end, void visit(uintptr_t, uintptr_t)) {
    open_keys();
    visit_heap(start, end, visit);
    close_keys();
}

void cipher_expose(uintptr_t start, uintptr_t end) { visit_words(start, end, expose_words); }
void cipher_conceal(uintptr_t start, uintptr_t end) { visit_words(start, end, conceal_words); }
