//! Declares C structs and constants, and lists them so that a test can compare them with C's.

/// A struct as it is declared here.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// Its name in C, without `struct`.
    pub name: &'static str,
    /// Its size in bytes.
    pub size: usize,
    /// Its fields.
    pub fields: &'static [Field],
}

/// A field as it is declared here.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    /// How `offsetof` names it. Padding starts with an underscore.
    pub name: &'static str,
    /// Where it starts.
    pub offset: usize,
    /// Its size in bytes.
    pub size: usize,
}

/// `field as "a.b": T` declares a member of a C union or nested struct.
macro_rules! structs {
    ($list:ident; $(
        $(#[$note:meta])*
        $name:ident { $($field:ident $(as $c_name:literal)?: $type:ty),* $(,)? }
    )*) => {
        $(
            #[doc = concat!("C's `struct ", stringify!($name), "`.")]
            $(#[$note])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name {
                $(
                    #[doc = concat!("`", c_name!($field $($c_name)?), "`")]
                    pub $field: $type,
                )*
            }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: every field is made of integers, raw pointers and optional
                    // function pointers, for which zero is valid.
                    unsafe { core::mem::zeroed() }
                }
            }
        )*

        /// The layouts of one header's structs.
        pub const $list: &[$crate::Layout] = &[$($crate::Layout {
            name: stringify!($name),
            size: size_of::<$name>(),
            fields: &[$($crate::Field {
                name: c_name!($field $($c_name)?),
                offset: core::mem::offset_of!($name, $field),
                size: size_of::<$type>(),
            }),*],
        }),*];
    };
}

macro_rules! c_name {
    ($field:ident) => {
        stringify!($field)
    };
    ($field:ident $c_name:literal) => {
        $c_name
    };
}

macro_rules! constants {
    ($list:ident; $($group:literal: $type:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(
            #[doc = concat!("A value for `", $group, "`.")]
            pub const $name: $type = $value;
        )*)*

        /// The names and values of one header's constants.
        pub const $list: &[(&str, u64)] = &[$($((stringify!($name), $name as u64),)*)*];
    };
}

/// An optional C function pointer.
macro_rules! call {
    (($($argument:ty),*) $(-> $result:ty)?) => {
        Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>
    };
}
