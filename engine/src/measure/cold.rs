//! Weights that are in no cache.

use std::hint::black_box;
use std::io::{self, Write};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use tokscope_base::bytes::Bytes;

use super::cold_bytes;
use crate::format::tensor::Tensor;
use crate::kernels::prefetch::LINE_BYTES;

const PAGE_BYTES: usize = 4096;

/// Each process of each round maps all of it, which is much of a comparison's time.
fn pool_bytes() -> usize {
    cold_bytes() / 2
}

/// The memory that cold cases read in turn: four times the largest cache. The default is made on
/// first use. Clones share it.
///
/// Two allocations can differ in speed by a tenth. So processes that are to be compared map one
/// pool, and each goes on where the last one stopped.
#[derive(Clone, Default)]
pub struct ColdPool(Arc<Shared>);

#[derive(Default)]
struct Shared {
    given: Option<Bytes>,
    ready: OnceLock<Bytes>,
    position: AtomicUsize,
}

impl ColdPool {
    /// Writes a pool's contents.
    pub fn write(out: &mut dyn Write) -> io::Result<()> {
        // Such bytes are ordinary numbers in every float format, so they serve as any type.
        let mut random = Pcg64::seed_from_u64(2);
        let pattern: Vec<u8> = (0..1 << 16).map(|_| random.random_range(0x28..0x3c)).collect();
        (0..pool_bytes() / pattern.len()).try_for_each(|_| out.write_all(&pattern))
    }

    /// Uses what [`write`](Self::write) wrote.
    pub fn of(contents: Bytes) -> Self {
        Self(Arc::new(Shared { given: Some(contents), ..Shared::default() }))
    }

    /// The byte at which the next matrix starts.
    pub fn position(&self) -> usize {
        self.0.position.load(Relaxed)
    }

    /// Sets the [`position`](Self::position). Past the end, reading starts again.
    pub fn seek(&self, position: usize) {
        self.0.position.store(position, Relaxed);
    }

    fn bytes(&self) -> &Bytes {
        self.0.ready.get_or_init(|| match &self.0.given {
            Some(bytes) => {
                // So that no page is first mapped while it is being timed.
                bytes.iter().step_by(PAGE_BYTES).for_each(|byte| _ = black_box(*byte));
                bytes.clone()
            }
            None => {
                let mut bytes = Vec::with_capacity(pool_bytes());
                Self::write(&mut bytes).expect("memory takes every byte");
                bytes.into()
            }
        })
    }

    /// Cuts the pool into matrices of another's type and shape.
    pub(super) fn matrices_like(&self, other: &Tensor) -> ColdMatrices {
        let size = other.size_bytes();
        let panels = other.panel_count() * other.panel_bytes();
        let pool = self.bytes();
        let spacing = size.max(panels).next_multiple_of(LINE_BYTES);
        let matrix_at = |start| {
            let data = pool.slice(start, size)?;
            let matrix = Tensor::new("cold", other.dtype(), other.rows(), other.columns(), data);
            if panels > 0 {
                matrix.attach_panels(pool.slice(start, panels)?);
            }
            Some(matrix)
        };
        let first = pool.as_ptr().addr().wrapping_neg() % LINE_BYTES;
        let matrices = (first..).step_by(spacing).map_while(matrix_at).collect();
        ColdMatrices { pool: self.clone(), matrices, spacing }
    }
}

pub(super) struct ColdMatrices {
    pool: ColdPool,
    matrices: Vec<Tensor>,
    spacing: usize,
}

impl ColdMatrices {
    /// `None` if the pool is too small for one.
    pub fn next(&self) -> Option<&Tensor> {
        let index = self.pool.position().div_ceil(self.spacing);
        let index = if index < self.matrices.len() { index } else { 0 };
        self.pool.seek((index + 1) * self.spacing);
        self.matrices.get(index)
    }
}
