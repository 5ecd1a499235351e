//! A strict emulator of RDNA 3 and 4 machine code.
