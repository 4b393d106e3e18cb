//! Attention's projections: grouped-query, and the low-rank kinds.

use super::stack::Span;
use super::{LayerKind, Shape, hidden};
use crate::config::View;
use crate::config::fields::*;
use crate::{Error, Parallel};

pub(super) fn shapes(view: View, span: Span, parallel: Parallel) -> Result<Vec<Shape>, Error> {
    if is_unknown(view) {
        return Ok(Vec::new());
    }
    // Some models size their sliding and their full layers apart.
    let pick = |usual: Field, sliding: Field, full: Option<Field>| {
        let special = if span == Span::Sliding { Some(sliding) } else { full };
        special.filter(|&special| view.has(special) && !view.config.is_overridden(usual)).unwrap_or(usual)
    };
    let hidden = hidden(view)?;
    let all_heads = view.size(pick(HEADS, SLIDING_HEADS, None))?;
    let heads = parallel.share(all_heads, "attention heads")?;
    if view.has(O_RANK) {
        return grouped_output(view, hidden, heads, parallel);
    }
    if view.switch(USE_MLA)? != Some(false) && view.has(KV_RANK) {
        return latent(view, hidden, heads);
    }

    let dim = match view.optional_size(pick(HEAD_DIM, SLIDING_HEAD_DIM, Some(GLOBAL_HEAD_DIM)))? {
        Some(dim) => dim,
        None if hidden.is_multiple_of(all_heads) => hidden / all_heads,
        None => {
            let reason = format!("is not given, and {all_heads} heads do not divide the hidden size {hidden}");
            return Err(view.config.invalid(HEAD_DIM.name(), format!("{reason}; supply it with {}", HEAD_DIM.flag())));
        }
    };
    let value_dim = view.nonzero(pick(VALUE_DIM, SLIDING_VALUE_DIM, None))?.unwrap_or(dim);
    let output = (LayerKind::O, vec![hidden], heads * value_dim);
    if let Some(rank) = view.nonzero(SHARED_Q_RANK)? {
        // Step-3 has one KV head, and its queries pass through a narrow projection that every rank holds whole.
        return Ok(vec![
            (LayerKind::QkvA, vec![rank, dim, dim], hidden),
            (LayerKind::QB, vec![heads * dim], rank),
            output,
        ]);
    }

    let all_kv_heads = kv_heads(view, pick(KV_HEADS, SLIDING_KV_HEADS, Some(GLOBAL_KV_HEADS)), all_heads)?;
    let is_replicated = u64::from(parallel.tp()).is_multiple_of(all_kv_heads);
    let kv_heads = if is_replicated { 1 } else { parallel.share(all_kv_heads, "KV heads")? };
    // The hybrids built on gated delta networks gate their attention too, and fuse the gate with the queries.
    let gate = if view.switch(OUTPUT_GATE)?.unwrap_or(view.has(GDN_KEY_HEADS)) { 2 } else { 1 };
    Ok(vec![(LayerKind::Qkv, vec![gate * heads * dim, kv_heads * dim, kv_heads * value_dim], hidden), output])
}

/// Whether attention is low-rank in a way that none of the rules here describes.
pub(super) fn is_unknown(view: View) -> bool {
    view.has(O_RANK) && !view.has(O_GROUPS) || view.config.is_of(&["dots3"])
}

/// DeepSeek-V4's attention, which has one KV head and a low-rank output for each group of heads. The first half of
/// that output is a batched product, and no linear layer.
fn grouped_output(view: View, hidden: u64, heads: u64, parallel: Parallel) -> Result<Vec<Shape>, Error> {
    let (q_rank, dim) = (view.size(Q_RANK)?, view.size(HEAD_DIM)?);
    let groups = parallel.share(view.size(O_GROUPS)?, "groups of attention heads")?;
    let mut shapes = vec![
        (LayerKind::QkvA, vec![q_rank, dim], hidden),
        (LayerKind::QB, vec![heads * dim], q_rank),
        (LayerKind::O, vec![hidden], groups * view.size(O_RANK)?),
    ];
    // In V4 only the layers that compress by 4 have an indexer.
    let is_indexed = view.config.is_of(&["deepseekv41"]) || view.count(COMPRESS_RATIO)?.is_none_or(|ratio| ratio == 4);
    if let Some(index_heads) = view.nonzero(INDEX_HEADS)?.filter(|_| is_indexed) {
        shapes.push((LayerKind::IndexQ, vec![index_heads * view.size(INDEX_DIM)?], q_rank));
    }
    Ok(shapes)
}

fn kv_heads(view: View, field: Field, heads: u64) -> Result<u64, Error> {
    if !view.config.is_overridden(field) {
        let falcon_style = view.is_on(MULTI_QUERY)? && !view.is_on(GROUPED_FALCON)?;
        if falcon_style || view.text(ATTENTION_TYPE)? == Some("multiquery_attention") {
            return Ok(1);
        }
        if view.switch(GROUPED_CHATGLM)? == Some(false) {
            return Ok(heads);
        }
    }
    let kv_heads = view.optional_size(field)?.unwrap_or(heads);
    if !heads.is_multiple_of(kv_heads) {
        return Err(view.reject(field, &format!("a divisor of the {heads} attention heads")));
    }
    Ok(kv_heads)
}

/// Multi-head latent attention, for the `heads` of one rank.
fn latent(view: View, hidden: u64, heads: u64) -> Result<Vec<Shape>, Error> {
    let (kv_rank, nope, value) = (view.size(KV_RANK)?, view.size(NOPE_DIM)?, view.size(VALUE_DIM)?);
    let rope = view.count(ROPE_DIM)?.ok_or_else(|| view.missing(ROPE_DIM))?;
    let queries = vec![heads * (nope + rope)];
    let mut shapes =
        vec![(LayerKind::KvB, vec![heads * (nope + value)], kv_rank), (LayerKind::O, vec![hidden], heads * value)];
    let Some(q_rank) = view.nonzero(Q_RANK)? else {
        shapes.extend([(LayerKind::Q, queries, hidden), (LayerKind::KvA, vec![kv_rank + rope], hidden)]);
        return Ok(shapes);
    };
    shapes.extend([(LayerKind::QkvA, vec![q_rank, kv_rank + rope], hidden), (LayerKind::QB, queries, q_rank)]);
    if let Some(index_heads) = view.nonzero(INDEX_HEADS)? {
        let dim = view.size(INDEX_DIM)?;
        shapes.extend([(LayerKind::IndexQ, vec![index_heads * dim], q_rank), (LayerKind::IndexK, vec![dim], hidden)]);
    }
    Ok(shapes)
}
