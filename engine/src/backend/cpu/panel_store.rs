//! Keeps a model's quantized matrices in the kernels' layout, in a mapped file.
//!
//! A copy on the heap could not be paged out, which is fatal on a small board. The file is just
//! the matrices' panels in the order of use, so that decoding reads it from start to end.

use std::cell::OnceCell;
use std::io::{self, Write};
use std::path::Path;

use tokscope_base::atomic_file::{AtomicFile, write_buffered};
use tokscope_base::bytes::Bytes;
use tokscope_base::checksum::{self, Checksum};
use tokscope_base::error::{InFile, Result};
use xxhash_rust::xxh3::xxh3_64;

use crate::format::tensor::Tensor;
use crate::kernels::panel::LAYOUT_VERSION;
use crate::kernels::thread_pool::ThreadPool;
use crate::model::Model;

/// Up to this size, panels are not worth a file.
const HEAP_LIMIT: usize = 4 << 20;
/// Bytes that one task lays out.
const TASK_BYTES: usize = 128 << 10;

/// Attaches panels to the model's matrices where it can, and returns warnings where it cannot.
pub(crate) fn prepare(
    model: &Model,
    cache_dir: Option<&Path>,
    thread_pool: &ThreadPool,
) -> Vec<String> {
    let Some(cache_dir) = cache_dir else { return Vec::new() };
    let id = OnceCell::new();
    let mut warnings = Vec::new();
    // A shard has a file for each layer, which serves however the layers are divided.
    for nodes in model.graph().nodes().chunk_by(|a, b| !model.is_shard() || a.layer == b.layer) {
        let matrices = nodes.iter().filter(|node| node.op.is_matmul()).flat_map(|it| &it.weights);
        // A packed model may still have matrices that need a stand-in.
        let matrices: Vec<_> =
            matrices.filter(|it| it.panel_bytes() > 0 && !it.is_packed()).collect();
        if matrices.iter().all(|matrix| matrix.panels().is_some()) {
            continue;
        }
        let layout = Layout { matrices, thread_pool };
        let checksum = || {
            let id = id.get_or_init(|| model.weights_id(Some(cache_dir)));
            let order = layout.order_id();
            let part = if model.is_shard() { format!("-{order:016x}") } else { String::new() };
            let name = format!("panels/{id:032x}-v{LAYOUT_VERSION}{part}.bin");
            Checksum::of(cache_dir, &name).seeded(order)
        };
        let found = layout.attach_anywhere(checksum);
        warnings = if warnings.is_empty() { found } else { warnings };
        model.release();
    }
    warnings
}

/// The same matrix with panels of its own, which last only as long as this copy.
pub(super) fn with_panels_on_heap(matrix: &Tensor, thread_pool: &ThreadPool) -> Tensor {
    let mut copy = matrix.clone();
    if matrix.panel_bytes() > 0 && matrix.panels().is_none() {
        copy.panels = Default::default();
        let layout = Layout { matrices: vec![&copy], thread_pool };
        layout.attach(&layout.on_heap().expect("a vector takes any write"));
    }
    copy
}

struct Layout<'a> {
    matrices: Vec<&'a Tensor>,
    thread_pool: &'a ThreadPool,
}

fn size_of_panels(matrix: &Tensor) -> usize {
    matrix.panel_count() * matrix.panel_bytes()
}

impl Layout<'_> {
    fn len(&self) -> usize {
        self.matrices.iter().copied().map(size_of_panels).sum()
    }

    /// Returns warnings if the panels are in a worse place than they should be.
    fn attach_anywhere(&self, checksum: impl FnOnce() -> Checksum) -> Vec<String> {
        let mut warnings = Vec::new();
        let panels = if self.len() <= HEAP_LIMIT {
            self.on_heap()
        } else {
            self.in_cache(&checksum()).or_else(|cause| {
                warnings.push(format!(
                    "cannot cache the weights' fast layout ({cause}), so every start makes it \
                     anew; set TOKSCOPE_CACHE to a writable folder with {} MiB free",
                    self.len().div_ceil(1 << 20)
                ));
                self.in_temporary_file()
            })
        };
        match panels {
            Ok(panels) => self.attach(&panels),
            Err(cause) => warnings.push(format!(
                "cannot write a temporary file either ({cause}), so decoding is several times slower"
            )),
        }
        warnings
    }

    fn on_heap(&self) -> io::Result<Bytes> {
        let mut panels = Vec::with_capacity(self.len());
        self.write(&mut panels)?;
        Ok(Bytes::aligned(panels))
    }

    /// Changes with the matrices' order, which the file's name and length do not show.
    fn order_id(&self) -> u64 {
        let line = |matrix: &&Tensor| {
            let (name, dtype) = (matrix.name(), matrix.panel_dtype());
            format!("{name} {dtype} {} {}\n", matrix.rows(), size_of_panels(matrix))
        };
        xxh3_64(self.matrices.iter().map(line).collect::<String>().as_bytes())
    }

    fn in_cache(&self, checksum: &Checksum) -> Result<Bytes> {
        let path = checksum.path();
        let kept = checksum.verified().and_then(|file| Bytes::map_opened(path, &file).ok());
        if let Some(panels) = kept.filter(|panels| panels.len() == self.len()) {
            return Ok(panels);
        }
        let out = AtomicFile::create(path)?;
        write_buffered(out.file(), |out| self.write(out)).in_file(path)?;
        // Done after mapping, this would look like another program's write.
        checksum::settle(out.file());
        let panels = Bytes::map_opened(path, out.file())?;
        out.commit()?;
        checksum.record()?;
        Ok(panels)
    }

    /// The file has no name, so it goes when the process does.
    fn in_temporary_file(&self) -> io::Result<Bytes> {
        let file = tempfile::tempfile()?;
        write_buffered(&file, |out| self.write(out))?;
        Bytes::map_file(&file)
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut batch = Vec::new();
        self.thread_pool.scope(|workers| {
            for matrix in &self.matrices {
                let per_task = TASK_BYTES.div_ceil(matrix.panel_bytes());
                for first in (0..matrix.panel_count()).step_by(16 * per_task) {
                    let count = (16 * per_task).min(matrix.panel_count() - first);
                    batch.resize(count * matrix.panel_bytes(), 0);
                    let tasks = batch.chunks_mut(per_task * matrix.panel_bytes()).enumerate();
                    workers.for_each(tasks, |(task, out)| {
                        matrix.pack_panels(first + task * per_task, out)
                    });
                    out.write_all(&batch)?;
                }
                matrix.release();
            }
            Ok(())
        })
    }

    fn attach(&self, panels: &Bytes) {
        let mut start = 0;
        for matrix in &self.matrices {
            let len = size_of_panels(matrix);
            matrix.attach_panels(panels.slice(start, len).expect("the length was checked"));
            start += len;
        }
    }
}
