//! The chunked LoRA shrink and expand family of tiletune.
