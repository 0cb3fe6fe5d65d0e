//! Joins tokens into text, one at a time, and never gives out half a character.

use super::Piece;

#[derive(Clone)]
pub struct Detokenizer {
    /// The start of a character that a later token may complete.
    partial: Vec<u8>,
    opening: bool,
}

impl Detokenizer {
    /// `opening` says that the first token opens a text, rather than continuing one.
    pub fn new(opening: bool) -> Self {
        Self { partial: Vec::new(), opening }
    }

    pub fn push(&mut self, piece: &Piece, text: &mut String) {
        if piece.bytes.is_empty() {
            return;
        }
        let lead = if std::mem::take(&mut self.opening) { piece.lead.into() } else { 0 };
        self.partial.extend_from_slice(&piece.bytes[lead..]);
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let settled = self.partial.len() - if unfinished { tail.len() } else { 0 };
        text.push_str(&String::from_utf8_lossy(&self.partial[..settled]));
        self.partial.drain(..settled);
    }

    /// Ends the text. A character that was never completed becomes U+FFFD.
    pub fn finish(&mut self, text: &mut String) {
        text.push_str(&String::from_utf8_lossy(&std::mem::take(&mut self.partial)));
    }
}
