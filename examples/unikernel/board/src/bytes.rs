//! Copying and clearing, in place of the compiler's routines, which take 2 KB to be faster.
//!
//! The Cortex-M4 loads and stores words at any alignment, so one loop serves for all.

core::arch::global_asm!(
    ".section .text.bytes, \"ax\"",
    ".irp name, memcpy, memcpy4, memcpy8",
    ".global __aeabi_\\name; .thumb_func; __aeabi_\\name:",
    ".endr",
    "2: subs r2, #4; ittt hs; ldrhs r3, [r1], #4; strhs r3, [r0], #4; bhs 2b",
    "adds r2, #4",
    "2: subs r2, #1; ittt hs; ldrbhs r3, [r1], #1; strbhs r3, [r0], #1; bhs 2b",
    "bx lr",
    ".irp name, memclr, memclr4, memclr8",
    ".global __aeabi_\\name; .thumb_func; __aeabi_\\name:",
    ".endr",
    "movs r2, #0",
    // The length comes before the byte, unlike in C.
    ".irp name, memset, memset4, memset8",
    ".global __aeabi_\\name; .thumb_func; __aeabi_\\name:",
    ".endr",
    "2: subs r1, #1; itt hs; strbhs r2, [r0], #1; bhs 2b",
    "bx lr",
);
