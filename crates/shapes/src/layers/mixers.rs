//! The projections of what hybrids have in place of attention.

use super::stack::Mixer;
use super::{LayerKind, Shape, hidden};
use crate::config::View;
use crate::config::fields::*;
use crate::{Conventions, Error, Parallel};

pub(super) fn shapes(
    view: View,
    mixer: Mixer,
    parallel: Parallel,
    engine: Option<Conventions>,
) -> Result<Vec<Shape>, Error> {
    let hidden = hidden(view)?;
    match mixer {
        Mixer::GatedDelta => {
            let keys =
                parallel.share(view.size(GDN_KEY_HEADS)?, "linear-attention key heads")? * view.size(GDN_KEY_DIM)?;
            let value_heads = parallel.share(view.size(GDN_VALUE_HEADS)?, "linear-attention value heads")?;
            let values = value_heads * view.size(GDN_VALUE_DIM)?;
            Ok(vec![
                (LayerKind::GdnQkvz, vec![keys, keys, values, values], hidden),
                (LayerKind::GdnBa, vec![value_heads; 2], hidden),
                (LayerKind::GdnOut, vec![hidden], values),
            ])
        }
        Mixer::Mamba => mamba(view, hidden, parallel),
        Mixer::Convolution => {
            let width = parallel.share(hidden, "convolution channels")?;
            Ok(vec![(LayerKind::ConvIn, vec![width; 3], hidden), (LayerKind::ConvOut, vec![hidden], width)])
        }
        Mixer::KimiDelta => {
            let heads = parallel.share(view.size(KDA_HEADS)?, "linear-attention heads")?;
            let dim = view.size(KDA_HEAD_DIM)?;
            let (width, gate_b) = (heads * dim, (LayerKind::KdaGateB, vec![heads * dim], dim));
            let mut shapes = vec![gate_b.clone(), gate_b, (LayerKind::O, vec![hidden], width)];
            if engine == Some(Conventions::Vllm) {
                shapes.push((LayerKind::Qkv, vec![width, width, width, heads, dim, dim], hidden));
            } else {
                let gate_a = (LayerKind::KdaGateA, vec![dim], hidden);
                shapes.extend([(LayerKind::Qkv, vec![width; 3], hidden), gate_a.clone(), gate_a]);
            }
            Ok(shapes)
        }
        Mixer::Unknown => Ok(Vec::new()),
    }
}

fn mamba(view: View, hidden: u64, parallel: Parallel) -> Result<Vec<Shape>, Error> {
    let is_mamba_2 = view.has(MAMBA_HEADS) || view.has(MAMBA_GROUPS);
    let has_head_dim = view.scalar(MAMBA_HEAD_DIM)?.is_some_and(|dim| dim != "auto");
    let all_inner = match view.optional_size(MAMBA_WIDTH)? {
        Some(width) => width,
        None if has_head_dim => view.size(MAMBA_HEADS)? * view.size(MAMBA_HEAD_DIM)?,
        None => view.size(MAMBA_EXPAND)? * hidden,
    };
    let inner = parallel.share(all_inner, "Mamba channels")?;
    let mut slices = vec![inner; 2];
    if is_mamba_2 {
        // A single group is repeated on every rank.
        let groups = match view.size(MAMBA_GROUPS)? {
            1 => 1,
            groups => parallel.share(groups, "Mamba groups")?,
        };
        let state = groups * view.size(MAMBA_STATE)?;
        slices.extend([state, state, parallel.share(view.size(MAMBA_HEADS)?, "Mamba heads")?]);
    }
    Ok(vec![(LayerKind::MambaIn, slices, hidden), (LayerKind::MambaOut, vec![hidden], inner)])
}
