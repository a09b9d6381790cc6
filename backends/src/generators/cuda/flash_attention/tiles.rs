//! The layout of flash attention's shared memory: the rows, and then each stage of terms and values.

use crate::builder::{ElementType, KernelBuilder};
use crate::generators::cuda::shared_tile::{SharedLayout, SharedTile};
use tg_ir::kernel::{AttentionLoops, Cores, CudaFlashAttention};

/// The tiles of [`CudaFlashAttention::tiles`]. Those of terms and values are in the first stage.
pub struct AttentionTiles<'k> {
    /// One of each for each score matmul.
    pub rows: Vec<SharedTile<'k>>,
    pub terms: Vec<SharedTile<'k>>,
    /// One for each output.
    pub values: Vec<ValueTile<'k>>,
    /// The bytes from one stage to the next.
    pub stage_bytes: u32,
}

pub struct ValueTile<'k> {
    pub tile: SharedTile<'k>,
    /// In a gradient the values are a score matmul's terms, as K is in dQ, and may need no tile of their own.
    pub is_shared_with_terms: bool,
}

impl<'k> AttentionTiles<'k> {
    pub fn allocate(k: &'k KernelBuilder, attention: &AttentionLoops, config: &CudaFlashAttention) -> Self {
        let [row_shapes, term_shapes, value_shapes] = config.tiles(attention);
        let mut allocator = TileAllocator { k, config, end: 0 };
        let rows = allocator.allocate(&row_shapes);
        let stage_start = allocator.end;
        let terms = allocator.allocate(&term_shapes);
        let mut separate_tiles = allocator.allocate(&value_shapes).into_iter();

        let mut values = Vec::new();
        for output in &attention.outputs {
            values.push(match config.score_sharing_tile(attention, output) {
                Some(score) => ValueTile { tile: terms[score], is_shared_with_terms: true },
                None => {
                    let tile = separate_tiles.next().expect("each output has a tile");
                    ValueTile { tile, is_shared_with_terms: false }
                }
            });
        }
        Self { rows, terms, values, stage_bytes: allocator.end - stage_start }
    }
}

struct TileAllocator<'a, 'k> {
    k: &'k KernelBuilder,
    config: &'a CudaFlashAttention,
    /// The bytes that have been taken.
    end: u32,
}

impl<'k> TileAllocator<'_, 'k> {
    fn allocate(&mut self, shapes: &[[u32; 2]]) -> Vec<SharedTile<'k>> {
        let (element, layout) = match self.config.cores {
            Cores::Simt => (ElementType::F32, SharedLayout::Padded),
            Cores::Mma | Cores::Wgmma => (ElementType::I16, SharedLayout::Swizzled),
        };
        let mut tiles = Vec::new();
        for &[rows, columns] in shapes {
            tiles.push(SharedTile {
                bytes: self.k.scratch(self.end.into(), ElementType::I8),
                element,
                layout,
                rows,
                columns,
            });
            self.end += self.config.tile_bytes([rows, columns]);
        }
        tiles
    }
}
