/* The board has megabytes. These sizes are ceilings: a program that outgrows one does not link. */
MEMORY {
    FLASH (rx) : ORIGIN = 0x00000000, LENGTH = 96K
    RAM (rw) : ORIGIN = 0x20000000, LENGTH = 64K
}

ENTRY(reset)

SECTIONS {
    .text : {
        LONG(stack_top)
        KEEP(*(.vectors))
        *(.text .text.*)
    } > FLASH
    .rodata : { *(.rodata .rodata.*) } > FLASH

    /* It has all the RAM that is left. It is lowest, so that an overflow faults and harms no data. */
    .stack (NOLOAD) : {
        stack_bottom = .;
        . += (LENGTH(RAM) - SIZEOF(.bss) - 8) & ~7;
        stack_top = .;
    } > RAM
    .bss (NOLOAD) : ALIGN(4) {
        bss_start = .;
        *(.bss .bss.*)
        . = ALIGN(4);
        bss_end = .;
    } > RAM
    .data : { *(.data .data.*) } > RAM

    /DISCARD/ : { *(.ARM.exidx .ARM.exidx.*) }
}

ASSERT(SIZEOF(.data) == 0, "nothing copies initialised data into RAM")
