// Holds instructions that the translator accepts and the verifier does not: `addss` and `subss`,
// with a second prefix that contradicts the first.

int avoid(int way) {
    if (way == 1) __asm__ volatile(".byte 0xf2, 0xf3, 0x0f, 0x58, 0xc0" ::: "xmm0");
    if (way == 2) __asm__ volatile(".byte 0xf2, 0xf3, 0x0f, 0x5c, 0xc0" ::: "xmm0");
    return way + 40;
}
