//! What the backend remembers of each running sequence, and where the batch's rows sit in them.

use lockstep_common::ids::{PageId, Token};
use lockstep_common::sampling::Sampling;

use crate::Span;

#[derive(Clone)]
pub struct Sequence {
    pub tokens: Vec<Token>,
    pub prompt_len: usize,
    pub sampling: Sampling,
    pub pages: Vec<PageId>,
}

impl Sequence {
    pub const VACANT: Self =
        Self { tokens: Vec::new(), prompt_len: 0, sampling: Sampling::GREEDY, pages: Vec::new() };
}

/// Part of a span, with the batch row at which it starts.
#[derive(Clone, Copy)]
pub struct Piece {
    pub row: usize,
    pub span: Span,
}

/// The spans that attend on this rank, and every slot's sequence.
#[derive(Clone, Copy)]
pub struct Own<'a> {
    pub spans: &'a [Span],
    pub sequences: &'a [Sequence],
}

impl Own<'_> {
    /// Cuts the spans wherever their position is a multiple of `tokens`.
    pub fn pieces(self, tokens: usize) -> Vec<Piece> {
        let mut pieces = Vec::new();
        let mut row = 0;
        for span in self.spans {
            let (mut start, end) = (span.start, span.start + span.len);
            while start < end {
                let len = end.min((start + 1).next_multiple_of(tokens)) - start;
                pieces.push(Piece { row, span: Span { slot: span.slot, start, len } });
                (row, start) = (row + len, start + len);
            }
        }
        pieces
    }
}
