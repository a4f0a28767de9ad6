# From the PVH entry point, in 32-bit mode without paging, to Rust in 64-bit mode. The loader has
# zeroed the bss.

.section .note.pvh, "a", @note
.balign 4
    .long 4, 8, 18              # The lengths of name and value, and XEN_ELFNOTE_PHYS32_ENTRY.
    .asciz "Xen"
    .quad pvh_start

.section .text.boot, "ax"
.code32
.global pvh_start
pvh_start:
    # Map the first 4 GiB to themselves, in 2 MiB pages.
    movl $directory_pointers + 3, top_table
    .irp gib, 0, 1, 2, 3
    movl $directories + \gib * 4096 + 3, directory_pointers + \gib * 8
    .endr
    mov $directories, %edi
    mov $0x83, %eax
2:  mov %eax, (%edi)
    add $8, %edi
    add $0x200000, %eax
    jnc 2b

    mov $top_table, %eax
    mov %eax, %cr3
    mov $0x20, %eax             # Physical address extension.
    mov %eax, %cr4
    mov $0xc0000080, %ecx       # Long mode, in EFER.
    rdmsr
    or $0x100, %eax
    wrmsr
    mov $0x80000001, %eax       # Paging and protection.
    mov %eax, %cr0
    lgdt segments_pointer
    ljmp $8, $3f

.code64
3:  xor %eax, %eax
    mov %ax, %ss
    lea stack_top(%rip), %rsp
    call {start}

.section .rodata.boot, "a"
.balign 8
segments:
    .quad 0, 0x00209b0000000000 # None, and 64-bit code.
segments_pointer:
    .word 15
    .long segments

.section .bss.boot, "aw", @nobits
.balign 4096
top_table:
    .skip 4096
directory_pointers:
    .skip 4096
directories:
    .skip 4 * 4096
    .skip 256 * 1024
stack_top:
