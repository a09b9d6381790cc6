//! Typed indices, so that a device number cannot be mistaken for a value's.

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident $prefix:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        pub struct $name(pub u32);

        impl $name {
            pub fn new(index: usize) -> Self {
                Self(u32::try_from(index).expect("tables hold fewer than 2^32 rows"))
            }

            pub fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "{}{}", $prefix, self.0)
            }
        }
    )*};
}

ids! {
    /// A node of a graph, and the one value that it computes.
    ValueId "%";
    /// A device of a topology.
    DeviceId "device ";
    /// An axis of a mesh.
    AxisId "axis ";
    /// A param or state of a module.
    StorageId "storage ";
    /// A source file.
    FileId "file ";
    /// A kernel of a plan.
    KernelId "k";
    /// An expression of a kernel.
    ExprId "e";
    /// A column of the per-device table.
    SlotId "slot ";
    /// A reshard that needs communication.
    CollectiveId "c";
    /// A list of instructions that a procedure calls.
    RoutineId "routine ";
    /// One of the offsets that a call passes to its routine.
    BaseId "base ";
    /// A point in one stream that another stream waits for.
    EventId "event ";
}
