//! Rotary position embeddings.

use super::memory::Shared;
use super::pool::Pool;

pub struct Rope {
    frequencies: Vec<f32>,
    scale: f32,
    /// For each row of the batch, its cosines and then its sines.
    angles: Vec<f32>,
}

impl Rope {
    pub fn new(frequencies: &[f32], scale: f32, max_rows: usize) -> Self {
        let angles = vec![0.0; max_rows * 2 * frequencies.len()];
        Self { frequencies: frequencies.to_vec(), scale, angles }
    }

    pub fn turn(&mut self, pool: &mut Pool, positions: &[usize]) {
        let pairs = self.frequencies.len();
        let angles = Shared::new(&mut self.angles, 2 * pairs);
        pool.run(positions.len(), |row| {
            // SAFETY: each task has a row of its own.
            let (cosines, sines) = unsafe { angles.part(row, 0, 2 * pairs) }.split_at_mut(pairs);
            for (pair, frequency) in self.frequencies.iter().enumerate() {
                let (sine, cosine) = (positions[row] as f32 * frequency).sin_cos();
                (cosines[pair], sines[pair]) = (cosine * self.scale, sine * self.scale);
            }
        });
    }

    /// Rotates one head of the batch's `row`, whose halves pair up.
    #[inline(always)]
    pub fn rotate(&self, row: usize, head: &mut [f32]) {
        let (first, second) = head.split_at_mut(self.frequencies.len());
        self.rotate_pairs(row, first.iter_mut().zip(second));
    }

    /// The same for a head in which neighbours pair up.
    #[inline(always)]
    pub fn rotate_neighbours(&self, row: usize, head: &mut [f32]) {
        self.rotate_pairs(row, head.as_chunks_mut().0.iter_mut().map(|[a, b]| (a, b)));
    }

    #[inline(always)]
    fn rotate_pairs<'a>(
        &self,
        row: usize,
        pairs: impl Iterator<Item = (&'a mut f32, &'a mut f32)>,
    ) {
        let count = self.frequencies.len();
        let (cosines, sines) = self.angles[row * 2 * count..][..2 * count].split_at(count);
        for ((a, b), (cosine, sine)) in pairs.zip(cosines.iter().zip(sines)) {
            (*a, *b) = (*a * cosine - *b * sine, *b * cosine + *a * sine);
        }
    }
}
