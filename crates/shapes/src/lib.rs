//! Turns a model's config into the layer shapes of one rank.
