//! What grouped-query attention does to its heads before they meet.

use super::isa::Kernel;
use super::kv::Kv;
use super::memory::Rows;
use super::norm::norm_in_place;
use super::pool::Pool;
use super::rope::Rope;
use super::sequences::Own;
use crate::HeadNorms;

pub fn rotate_and_store<K: Kernel>(
    pool: &mut Pool,
    own: Own,
    qkv: &mut Rows,
    norms: Option<&HeadNorms<Vec<f32>>>,
    rope: &Rope,
    kv: &mut Kv,
) {
    let (geometry, width) = (kv.geometry, qkv.width);
    let (dim, queries) = (geometry.key_dim, geometry.heads * geometry.group);
    let qkv = qkv.share::<f32>();
    kv.write::<K>(
        pool,
        own,
        #[inline(always)]
        |row, place| {
            // SAFETY: each row is visited once.
            let qkv = unsafe { qkv.part(row, 0, width) };
            let (turning, values) = qkv.split_at_mut((queries + geometry.heads) * dim);
            for (index, head) in turning.chunks_exact_mut(dim).enumerate() {
                if let Some(HeadNorms { query, key, epsilon }) = norms {
                    norm_in_place::<K::V>(
                        head,
                        if index < queries { query } else { key },
                        *epsilon,
                    );
                }
                rope.rotate(row, head);
            }
            let keys = turning[queries * dim..].chunks_exact(dim);
            for (head, (key, value)) in keys.zip(values.chunks_exact(dim)).enumerate() {
                place.store::<K>(head, key, value);
            }
        },
    );
}
