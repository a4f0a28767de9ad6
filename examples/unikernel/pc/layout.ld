ENTRY(pvh_start)

SECTIONS {
    . = 1M;
    .note : { KEEP(*(.note.pvh)) }
    .text : { *(.text .text.*) }
    .rodata : { *(.rodata .rodata.*) *(.data.rel.ro .data.rel.ro.*) }
    .data : { *(.got) *(.data .data.*) }
    .bss : { *(.bss .bss.*) }

    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}
