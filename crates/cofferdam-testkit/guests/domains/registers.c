/* Looks at the CPU as the host hands it over, and leaves it in disorder. */

unsigned long general[15];
__attribute__((aligned(64))) unsigned char extended[4096];

#define EACH "rax, rcx, rdx, rbx, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15"
#define FUNCTION(name) ".globl " #name "\n.type " #name ", @function\n" #name ":\n"

__asm__(
    ".text\n"
    FUNCTION(record_registers)
    ".Lrecord:\n"
    ".irp r, " EACH "\n push %\\r\n .endr\n"
    "mov general@GOTPCREL(%rip), %rdi\n"
    ".rept 15\n pop %rax\n stosq\n .endr\n"
    "mov extended@GOTPCREL(%rip), %rdi\n"
    "mov $0xe7, %eax\n" /* x87, SSE, AVX and AVX-512, as far as they exist */
    "xor %edx, %edx\n"
    "xsave (%rdi)\n"
    "ret\n"

    /* Calls back with 7 in every register, and records what is there afterwards. */
    FUNCTION(record_after_callback)
    ".irp r, rbx, rbp, r12, r13, r14, r15, rdi\n push %\\r\n .endr\n"
    ".irp r, " EACH "\n mov $7, %\\r\n .endr\n"
    "call *(%rsp)\n"
    "call .Lrecord\n"
    ".irp r, rdi, r15, r14, r13, r12, rbp, rbx\n pop %\\r\n .endr\n"
    "ret\n");

/* MXCSR in the high half and the x87 control word in the low. */
unsigned long modes(void) {
    unsigned short control;
    __asm__ volatile("fnstcw %0" : "=m"(control));
    return (unsigned long)(__builtin_ia32_stmxcsr() & ~0x3f) << 32 | control;
}

enum ending { RETURN, CALL_BACK, CRASH, SPIN };

unsigned long disorder(enum ending ending, void (*host)(void)) {
    unsigned short control = 0x0c7f;
    __builtin_ia32_ldmxcsr(0x7f80);
    __asm__ volatile("fldcw %0\n .rept 8\n fld1\n .endr\n std" : : "m"(control));
    if (ending == CALL_BACK) host();
    if (ending == CRASH) __builtin_trap();
    while (ending == SPIN) __asm__ volatile("");
    return modes();
}
