// All that the freestanding test has in place of libc: an entry point, two system calls, and the
// five memory functions that the library calls.
#include "suite.h"

void run(void);

#if defined(__x86_64__)
enum { WRITE = 1, EXIT = 60 };
__asm__(".globl _start; _start: and $-16, %rsp; call start");

static void system_call(long number, long first, const void *second, long third) {
    __asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second), "d"(third) : "rcx", "r11", "memory");
}
#else
#error "the freestanding test has an entry point only for x86-64"
#endif

static void print(const char *text) {
    while (*text) system_call(WRITE, 2, text++, 1);
}

static _Noreturn void leave(int status) {
    for (;;) system_call(EXIT, status, NULL, 0);
}

_Noreturn void fail(const char *file, int line, const char *what) {
    const char number[] = {':', '0' + line / 100, '0' + line / 10 % 10, '0' + line % 10, 0};
    print(file), print(number), print(": this does not hold: "), print(what), print("\n");
    leave(1);
}

_Noreturn void start(void) {
    run();
    print("freestanding: passed\n");
    leave(0);
}

void *memcpy(void *to, const void *from, size_t len) {
    for (size_t at = 0; at < len; at++) ((char *)to)[at] = ((const char *)from)[at];
    return to;
}

void *memmove(void *to, const void *from, size_t len) {
    if ((uintptr_t)to <= (uintptr_t)from) return memcpy(to, from, len);
    while (len--) ((char *)to)[len] = ((const char *)from)[len];
    return to;
}

void *memset(void *to, int byte, size_t len) {
    while (len--) ((char *)to)[len] = byte;
    return to;
}

int memcmp(const void *left, const void *right, size_t len) {
    for (const uint8_t *a = left, *b = right; len--; a++, b++) {
        if (*a != *b) return *a - *b;
    }
    return 0;
}

int bcmp(const void *left, const void *right, size_t len) {
    return memcmp(left, right, len);
}
