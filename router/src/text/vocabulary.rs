//! The tokenizer, and the bytes that each token stands for.
//!
//! The library decodes whole sequences to strings. Streaming needs one token's bytes in constant
//! time, even where they are half a character, so each token is worked out once, when first seen.

use std::borrow::Cow;
use std::sync::OnceLock;

use anyhow::{Context, Error, Result};
use lockstep_common::files::ModelFiles;
use lockstep_common::ids::Token;
use tokenizers::{DecodeOptions, EncodeOptions, Tokenizer};

use super::Detokenizer;

pub struct Vocabulary {
    tokenizer: Tokenizer,
    pieces: Box<[OnceLock<Piece>]>,
}

/// What a token adds to a text. An id that the tokenizer lacks is special and has no bytes.
pub struct Piece {
    pub bytes: Box<[u8]>,
    /// Leading bytes that fall away when the token opens a text: SentencePiece's extra space.
    pub lead: u8,
    pub special: bool,
}

impl Piece {
    /// The token on its own, as logprobs show it. Part of a character becomes U+FFFD.
    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.bytes)
    }
}

impl Vocabulary {
    /// `size` is the model's, which may be more or less than the tokenizer's.
    pub fn load(files: &ModelFiles, size: usize) -> Result<Self> {
        let name = "tokenizer.json";
        let tokenizer = tokenizers::from_str(&files.text(name)?).map_err(Error::from_boxed);
        let tokenizer =
            tokenizer.with_context(|| format!("cannot read {}", files.path(name).display()))?;
        Ok(Self { tokenizer, pieces: (0..size).map(|_| OnceLock::new()).collect() })
    }

    /// With `add_special_tokens`, the tokenizer puts its own around the text, such as a BOS.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<Token>> {
        // Some tokenizer files keep the truncation that they were trained with.
        let options = EncodeOptions::default().without_truncation().without_padding();
        let options = options.with_add_special_tokens(add_special_tokens);
        let mut tokens = Vec::new();
        // Unlike `encode`, this stays on the calling thread.
        self.tokenizer.encode_into(text, &options, &mut tokens).map_err(Error::from_boxed)?;
        Ok(tokens.into_iter().map(Token::from).collect())
    }

    /// The text that `tokens` would be as an output of their own.
    pub fn decode(&self, tokens: &[Token], skip_special_tokens: bool) -> String {
        let (mut detokenizer, mut text) = (Detokenizer::new(true), String::new());
        let pieces = tokens.iter().map(|&token| self.piece(token));
        for piece in pieces.filter(|piece| !(piece.special && skip_special_tokens)) {
            detokenizer.push(piece, &mut text);
        }
        detokenizer.finish(&mut text);
        text
    }

    pub fn token(&self, spelling: &str) -> Option<Token> {
        self.tokenizer.token_to_id(spelling)
    }

    /// Whether the model has this token.
    pub fn has(&self, token: Token) -> bool {
        (token as usize) < self.pieces.len()
    }

    /// `token` is inside the model's vocabulary.
    pub fn piece(&self, token: Token) -> &Piece {
        self.pieces[token as usize].get_or_init(|| self.work_out(token))
    }

    fn work_out(&self, token: Token) -> Piece {
        let special = self.tokenizer.decode_tokens(&[token], &DecodeOptions::default()).is_empty();
        let decode = |tokens: &[Token]| {
            self.tokenizer.decode(tokens, &DecodeOptions::keep_specials()).unwrap_or_default()
        };
        let opening = decode(&[token]);
        if opening.contains(char::REPLACEMENT_CHARACTER)
            && let Some(bytes) = self.tokenizer.id_to_token(token).as_deref().and_then(raw_bytes)
        {
            return Piece { bytes, lead: 0, special };
        }
        // The second of a pair shows the token as it reads inside a text.
        let pair = decode(&[token, token]);
        let inside = pair.strip_prefix(&opening).unwrap_or(&opening);
        let lead = inside.strip_suffix(&opening).map_or(0, str::len);
        Piece { bytes: inside.as_bytes().into(), lead: lead.try_into().unwrap_or(0), special }
    }
}

/// Reads the spelling of a token that is not whole characters: SentencePiece's `<0xE2>`, or
/// byte-level BPE's letter for each byte.
fn raw_bytes(spelling: &str) -> Option<Box<[u8]>> {
    match spelling.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')) {
        Some(hex) => Some([u8::from_str_radix(hex, 16).ok()?].into()),
        None => spelling.chars().map(byte_of_letter).collect(),
    }
}

/// Visible Latin-1 letters stand for themselves, and the other bytes follow in order from U+0100.
fn byte_of_letter(letter: char) -> Option<u8> {
    let mut invisible = (0..=0x20).chain(0x7f..=0xa0).chain([0xad]);
    u8::try_from(letter).ok().or_else(|| invisible.nth(letter as usize - 0x100))
}
