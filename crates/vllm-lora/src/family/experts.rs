//! The four tasks of the experts' adapters, and the rule that binds their files.

use std::collections::BTreeSet;

use tiletune_family::engines::Lora;
use tiletune_family::{
    Companion, ConfigUse, Draft, Error, Family, Fault, GpuTask, MOST_OUTPUTS, Recording, Scope, json, size,
};
use tiletune_launch::Dtype;
use tiletune_space::GemmTile;
use tiletune_tunecfg::{ConfigFile, Entry, FileName, Layout, STANDARD_BATCH_SIZES, Section, Table};

use crate::experts::{Experts, PARTS, file_name};

const BUDGET: usize = 32;
/// What a launcher takes with no file, or for an entry without the key.
const USUAL_BLOCK_M: u64 = 64;
/// The kernels count a slice's elements in 32 bits.
const MOST_WEIGHTS: u64 = 1 << 31;

/// The inner error is why the experts cannot be tuned.
pub fn unit(
    scope: &Scope,
    served: Option<&Lora>,
    rank: u32,
    adapters: u32,
) -> Result<Result<Vec<Draft>, String>, Error> {
    let layers = scope.model(Family::VllmLora)?.moe_layers(scope.parallel, scope.conventions())?;
    let Some(moe) = layers.iter().max_by_key(|moe| moe.count) else {
        return Ok(Err("their sizes are not known".into()));
    };
    let shards = served.is_some_and(|served| served.fully_sharded).then(|| scope.parallel.tp());
    if shards.is_some_and(|shards| !rank.is_multiple_of(shards) || !moe.hidden.is_multiple_of(shards)) {
        return Ok(Err("--fully-sharded-loras cannot split them evenly".into()));
    }
    let first = Experts {
        part: PARTS[0],
        experts: [moe.local_experts, moe.global_experts],
        top_k: moe.top_k,
        hidden: moe.hidden,
        width: moe.width,
        gated: moe.gated,
        rank,
        adapters,
        dtype: scope.activations()?,
        adds: shards.is_some() || !served.is_some_and(|served| served.own_stream),
        shards,
        most_apart: if scope.release.since([0, 34, 0]) { 64 } else { 0 },
        leader: None,
    };
    let mut sizes = match (&scope.job.server, &scope.job.batch_sizes[..]) {
        (Some(server), []) => {
            server.command.batches(scope.release, &scope.gpu().name, scope.gpu().memory_bytes, true)?.all()
        }
        (None, []) => STANDARD_BATCH_SIZES.into(),
        (_, given) => given.into(),
    };
    sizes.retain(|&tokens| first.reads_entry(tokens));
    let Some(&largest) = sizes.iter().max() else {
        return Ok(Err("vLLM reads no entry for them at these batch sizes".into()));
    };
    let product = |factors: &[u32]| factors.iter().fold(1, |all: u64, &each| all.saturating_mul(each.into()));
    let widest = moe.hidden.max(moe.width.saturating_mul(2));
    if product(&[adapters, moe.local_experts, rank, widest]) >= MOST_WEIGHTS
        || product(&[largest, moe.top_k, widest.max(adapters.saturating_mul(rank))]) > MOST_OUTPUTS
    {
        return Ok(Err("they are too large for one launch".into()));
    }

    let draft = |part @ (product, kernel)| {
        let shape = json!({
            "kernel": format!("{product}-{kernel}"), "E": moe.local_experts, "global_experts": moe.global_experts,
            "top_k": moe.top_k, "hidden": moe.hidden, "width": moe.width, "gated": moe.gated, "R": rank,
            "max_loras": adapters, "shards": shards, "dtype": first.dtype.name(),
        });
        let pair =
            |own: Experts, led: Option<&Table>| Ok(Experts { leader: led.map(Table::to_typed).transpose()?, ..own });
        let task = GpuTask {
            workload: format!(
                "requests spread over all adapters; shrink and expand apart up to {} tokens",
                first.most_apart
            ),
            forwards_keys: false,
            binaries_per_config: 2.0,
            companion: (part != PARTS[0]).then(|| Companion { name: first.file_name(), leads: true, pair }),
            ..GpuTask::new(Experts { part, ..first.clone() }, BUDGET)
        };
        let title = format!("experts {product} {kernel} E={} N={} R={rank}", moe.local_experts, moe.width);
        let draft = scope.draft(title, shape, Box::new(task));
        // The first task's time is that of all four kernels, so only it counts toward the model's total.
        let count = if part == PARTS[0] { moe.count } else { Some(0) };
        Draft { layers: vec!["experts".into()], count, batch_sizes: sizes.clone(), ..draft }
    };
    Ok(Ok(PARTS.map(draft).into()))
}

/// The layer of a landscape, if it is one of these. Its name does not tell the release, so every key counts as read.
pub fn recorded(recording: &Recording) -> Result<Option<Experts>, Error> {
    let is_named = |(product, kernel): &_| recording.words[0].ends_with(&format!("{product}-{kernel}"));
    let Some(part) = PARTS.into_iter().find(is_named) else { return Ok(None) };
    let size = |tag| recording.size(tag);
    Ok(Some(Experts {
        part,
        experts: [size("e")?, size("of")?],
        top_k: size("topk")?,
        hidden: size("hidden")?,
        width: size("n")?,
        gated: true,
        rank: size("r")?,
        adapters: size("l")?,
        dtype: Dtype::Bf16,
        adds: true,
        shards: None,
        most_apart: u32::MAX,
        leader: None,
    }))
}

/// The launcher takes a key in either of two spellings, and has a value for each that is missing.
pub fn judge_entry(file: &ConfigUse, entry: &Entry) -> Result<(), Fault> {
    let key = |lower, upper, usual| Ok(size(entry, lower)?.or(size(entry, upper)?).unwrap_or(usual));
    let tile = GemmTile::new(
        key("block_m", "BLOCK_SIZE_M", USUAL_BLOCK_M as u32)?,
        key("block_n", "BLOCK_SIZE_N", 64)?,
        key("block_k", "BLOCK_SIZE_K", 32)?,
        key("group_size_m", "GROUP_SIZE_M", 8)?,
        key("num_warps", "NUM_WARPS", 4)?,
        key("num_stages", "NUM_STAGES", 3)?,
    );
    match (tile.block_m, key("split_k", "SPLIT_K", 1)?) {
        (..16, _) => Err(Fault::error("has a block_m under 16, which the launcher refuses".into())),
        (_, 0) => Err(Fault::error("has 0 for split_k, which the kernel divides by".into())),
        _ => file.fits(&tile, tile.block_k, [16, 16]),
    }
}

/// Holds one of the four files to the others in its folder, wherever they have a table under the same sizes.
pub fn judge(own: &ConfigFile, beside: &dyn Fn(&FileName) -> Option<ConfigFile>) -> Result<(), Fault> {
    let place = |section: Option<&Section>| section.map(|at| (at.lora.map(|[slots, _]| slots), at.k, at.n, at.width));
    let block_m = |table: &Table, tokens| {
        let entry = table.lookup(tokens);
        entry.and_then(|entry| entry.get("block_m").or(entry.get("BLOCK_SIZE_M"))?.as_u64()).unwrap_or(USUAL_BLOCK_M)
    };
    for part @ (product, kernel) in PARTS {
        let (other, none) = (beside(&file_name(part)), Table::new());
        for (section, table) in own.tables() {
            let alike = other.iter().flat_map(ConfigFile::tables).filter(|(at, _)| place(*at) == place(section));
            for theirs in alike.map(|(_, table)| table).chain(other.is_none().then_some(&none)) {
                let differs = |&tokens: &u32| block_m(table, tokens) != block_m(theirs, tokens);
                if let Some(tokens) = steps(table).union(&steps(theirs)).copied().find(differs) {
                    let missing = if other.is_none() { ", which is missing," } else { "" };
                    return Err(Fault::error(format!(
                        "at {tokens} tokens it has a block_m of {}, and the file of {product} {kernel}{missing} gives {}, \
                         so results would be wrong; tune all four again",
                        block_m(table, tokens),
                        block_m(theirs, tokens)
                    )));
                }
            }
        }
    }
    Ok(())
}

/// A table's keys, and the sizes on either side of where the nearest one changes.
fn steps(table: &Table) -> BTreeSet<u32> {
    let keys = table.batch_sizes();
    let middles = keys.windows(2).map(|pair| pair[0].midpoint(pair[1]));
    middles.flat_map(|middle| [middle, middle + 1]).chain(keys.iter().copied()).collect()
}
