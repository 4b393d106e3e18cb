//! The batch sizes that a server's kernels meet.

use tiletune_tunecfg::{Engine, STANDARD_BATCH_SIZES};

use crate::{Error, Release, Server};

/// Of a longer list of graph sizes, those nearest to the standard sizes are enough.
const MOST_GRAPHS: usize = 24;
/// Above the standard sizes the best tile hardly changes.
const LARGE: [u32; 4] = [8192, 16384, 32768, 65536];

/// The tokens of a server's steps, ascending.
#[derive(Clone, Debug, PartialEq)]
pub struct Batches {
    pub decode: Vec<u32>,
    /// Those above the largest decode step, up to the largest chunk of prefill.
    pub prefill: Vec<u32>,
}

impl Batches {
    pub fn all(&self) -> Vec<u32> {
        [&self.decode[..], &self.prefill].concat()
    }

    /// The largest step.
    pub fn largest(&self) -> u32 {
        self.prefill.last().or(self.decode.last()).copied().unwrap_or(1)
    }
}

/// What the command says, or the engine's defaults for the GPU.
struct Limits {
    /// The tokens that one request brings to a decode step.
    per_request: u32,
    /// The sizes that graphs are captured at, in tokens, if they are listed.
    graphs: Vec<u32>,
    most_decode: u32,
    chunk: u32,
}

impl Server {
    /// The steps of this server on a GPU of this name and memory. `experts` see all replicas' tokens together.
    pub fn batches(&self, release: &Release, gpu: &str, memory_bytes: u64, experts: bool) -> Result<Batches, Error> {
        let gib = (memory_bytes >> 30) as u32;
        let Limits { per_request, mut graphs, most_decode, mut chunk } = match self.engine() {
            Engine::Sglang => self.sglang_limits(gib)?,
            _ => self.vllm_limits(release, if gpu.contains("A100") { 0 } else { gib })?,
        };
        let replicas = if experts && self.engine() == Engine::Vllm { self.layout()?.dp_size } else { 1 };
        chunk = chunk.saturating_mul(replicas).min(1 << 20);
        if graphs.len() > MOST_GRAPHS {
            let nearest = |size: u32| graphs.iter().copied().min_by_key(|graph| graph.abs_diff(size * per_request));
            graphs = STANDARD_BATCH_SIZES.into_iter().filter_map(nearest).collect();
        }
        if graphs.is_empty() {
            graphs = STANDARD_BATCH_SIZES.map(|requests| (requests * per_request).min(most_decode)).into();
        }
        let mut decode: Vec<u32> = graphs.into_iter().map(|size| size.saturating_mul(replicas).min(chunk)).collect();
        decode.sort_unstable();
        decode.dedup();
        let sizes = STANDARD_BATCH_SIZES.into_iter().chain(LARGE).filter(|&size| size < chunk).chain([chunk]);
        let prefill = sizes.filter(|size| decode.last().is_none_or(|most| size > most)).collect();
        Ok(Batches { decode, prefill })
    }

    fn vllm_limits(&self, release: &Release, gib: u32) -> Result<Limits, Error> {
        let flags = &self.flags;
        let either = |flag: &str, field: &str| Ok::<_, Error>(flags.size(flag)?.or(flags.size(field)?));
        let per_request =
            1 + either("spec-tokens", "speculative-config.num_speculative_tokens")?.unwrap_or(0).min(1024);
        let mut graphs = flags.sizes("cudagraph-capture-sizes")?;
        graphs.extend(flags.sizes("compilation-config.cudagraph_capture_sizes")?);
        graphs.retain(|_| !flags.is_on("enforce-eager"));
        graphs.iter_mut().for_each(|size| *size = size.next_multiple_of(per_request));
        let requests = flags.size("max-num-seqs")?.unwrap_or(if gib >= 70 { 1024 } else { 256 });
        let captured = either("max-cudagraph-capture-size", "compilation-config.max_cudagraph_capture_size")?;
        let usual_chunk = match gib {
            160.. if release.since([0, 28, 0]) => 16384,
            70.. => 8192,
            _ => 2048,
        };
        let most_decode = (requests * per_request).min(captured.unwrap_or(512) / per_request * per_request).max(1);
        Ok(Limits {
            per_request,
            graphs,
            most_decode,
            chunk: flags.size("max-num-batched-tokens")?.unwrap_or(usual_chunk),
        })
    }

    fn sglang_limits(&self, gib: u32) -> Result<Limits, Error> {
        let flags = &self.flags;
        let drafted = flags.size("speculative-num-draft-tokens")?.unwrap_or(4).min(1024);
        let per_request = if flags.get("speculative-algorithm").is_some() { drafted } else { 1 };
        let listed = flags.sizes("cuda-graph-bs-decode")?.into_iter().filter(|_| !flags.is_on("disable-cuda-graph"));
        let wide = usize::from(self.layout()?.tp_size >= 4);
        let (usual_chunk, usual_requests) = match gib {
            ..20 => (2048, 8),
            20..35 => (2048, [24, 80][wide]),
            35..60 => (4096, [32, 160][wide]),
            60..160 => (8192, [256, 512][wide]),
            _ => (16384, 512),
        };
        let requests = flags.size("cuda-graph-max-bs-decode")?.unwrap_or(usual_requests);
        let requests = requests.min(flags.size("max-running-requests")?.unwrap_or(requests));
        let chunk = match flags.text("chunked-prefill-size").as_deref() {
            Some("-1") => flags.size("max-prefill-tokens")?.unwrap_or(16384),
            _ => flags.size("chunked-prefill-size")?.unwrap_or(usual_chunk),
        };
        let graphs = listed.map(|requests| requests * per_request).collect();
        Ok(Limits { per_request, graphs, most_decode: requests * per_request, chunk })
    }
}
