//! Kernels as source text, their arguments and their grids.

use std::fmt::{Display, Write};
use std::sync::{Arc, Mutex};

/// The threads of every block.
pub(crate) const THREADS: usize = 256;
/// The threads that run in step.
pub(crate) const WARP: usize = 32;
/// The shared memory that a block has on every device, without opting in to more.
pub(crate) const PLAIN_SHARED_BYTES: usize = 48 << 10;

/// An address in a device's memory. 0 stands for an absent array.
pub(crate) type Address = u64;

/// Declares a struct for Rust and, as `DECLARATION`, for the kernels, so that the two cannot drift apart.
macro_rules! shared_struct {
    ($(#[$about:meta])* $visibility:vis struct $name:ident {
        $($(#[$doc:meta])* $field:ident: $rust:ty = $c:literal $([$count:literal])?,)*
    }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        $visibility struct $name {
            $($(#[$doc])* pub $field: $rust,)*
        }

        // With no padding, and fields in the same order, equal sizes mean equal layouts. `Source::finish` checks those.
        const _: () = assert!(align_of::<$name>() == 8 $(&& size_of::<$rust>() % 8 == 0)*);

        impl $crate::kernel::Shared for $name {
            const DECLARATION: &str = concat!(
                "struct ", stringify!($name), " {\n",
                $("    ", $c, " ", stringify!($field), $("[", $count, "]",)? ";\n",)*
                "};\n",
            );
        }
    };
}
pub(crate) use shared_struct;

/// A struct made by [`shared_struct`].
pub(crate) trait Shared: bytemuck::Pod {
    const DECLARATION: &str;

    fn words(&self) -> &[u64] {
        bytemuck::cast_slice(std::slice::from_ref(self))
    }
}

/// The text of a module, as it is being written.
pub(crate) struct Source(String);

impl Source {
    /// It begins with `common.cuh`, and its type `T` is `element`.
    pub fn new(element: &str) -> Self {
        let common = include_str!("../kernels/common.cuh");
        Self(format!("#define THREADS {THREADS}\n{common}using T = {element};\n"))
    }

    pub fn define(mut self, name: &str, value: impl Display) -> Self {
        writeln!(self.0, "#define {name} {value}").expect("a string takes any text");
        self
    }

    pub fn with(mut self, parts: &[&str]) -> Self {
        self.0.extend(parts.iter().copied());
        self
    }

    /// Each of the `entries` takes one struct called `Arguments`, of `argument_bytes`.
    pub fn finish(self, entries: &[&str], argument_bytes: usize) -> Module {
        let source = format!("{}static_assert(sizeof(Arguments) == {argument_bytes}, \"as in Rust\");\n", self.0);
        Module { source, entries: entries.iter().map(|&entry| entry.to_owned()).collect(), loaded: Mutex::default() }
    }
}

/// Kernels that are compiled together.
#[derive(Debug)]
pub(crate) struct Module {
    pub source: String,
    /// What `KERNEL` was given in it.
    pub entries: Vec<String>,
    /// The entry points on each device that has loaded it, by ordinal.
    pub loaded: Mutex<Vec<(usize, Arc<[Function]>)>>,
}

/// A kernel that a device has loaded.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Function(pub usize);

/// The blocks of one launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    /// Along x and y.
    pub blocks: [usize; 2],
    /// The dynamic shared memory of each.
    pub shared_bytes: usize,
    /// They wait for each other, so all must be resident at once.
    pub cooperative: bool,
}
